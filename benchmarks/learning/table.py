"""The table of median steps to target, and each claim about `trust` as a ratio of two cells."""

from typing import NamedTuple

import numpy as np

from learning import tasks, trials

# From `tuning`. Like `trust`, `bc` reads all its demonstrations at no cost in steps.
# `bc` has the network that the others have. `small bc` was the best of all that were tried.
SETTINGS = {
    "dqn": {},
    "trust": {},
    "bc": {"free_demos": True, "demo_steps": 25_000, "clone_learning_rate": 0.001, "clone_pace": 8},
    "small bc": {
        "algorithm": "bc",
        "free_demos": True,
        "demo_steps": 25_000,
        "clone_learning_rate": 0.01,
        "clone_pace": 8,
        "hidden": [32],
    },
    "sldrl": {"sequence_length": 20, "memory_size": 100, "similarity_threshold": 0.9},
}
GOOD_TEACHERS = ["expert", "half-random"]
MEDIOCRE_TEACHERS = ["mediocre", "partial"]
BAD_TEACHERS = ["random", "misleading"]
CLONING_AGENTS = ["bc", "small bc"]
BASELINE = ("dqn", "none")  # A cell is an algorithm and a teacher condition.
REQUIRED_CELLS = [
    BASELINE,
    *(("trust", teacher) for teacher in [*tasks.TEACHERS, "mixed"]),
    *(
        (comparator, teacher)
        for comparator in (*CLONING_AGENTS, "sldrl")
        for teacher in GOOD_TEACHERS
    ),
    *((comparator, "mixed") for comparator in CLONING_AGENTS),
]
OPTIONAL_CELLS = [
    (comparator, teacher)
    for comparator in ("bc", "sldrl")
    for teacher in MEDIOCRE_TEACHERS + BAD_TEACHERS
]
RESAMPLE_COUNT = 5000


class Interval(NamedTuple):
    estimate: float
    low: float
    high: float


def run_cells(output_directory, task_name, cells, seed_count, workers=-1):
    results = {}
    for algorithm, teacher in cells:
        settings = {"algorithm": algorithm, **SETTINGS[algorithm]}
        results[algorithm, teacher] = trials.run_trials(
            output_directory, task_name, teacher, settings, range(seed_count), workers
        )
    return results


def bootstrap_medians(task_name, runs):
    """The median steps to target, then each resample's. A miss counts as `max_steps`."""
    steps = np.minimum(trials.get_steps_to_target(runs), tasks.TASKS[task_name].max_steps)
    rng = np.random.default_rng(len(task_name))
    indices = rng.integers(len(steps), size=(RESAMPLE_COUNT, len(steps)))
    return np.median(np.vstack([steps, steps[indices]]), axis=1)


def bootstrap_ratio(task_name, results, numerator, denominator):
    numerators = bootstrap_medians(task_name, results[numerator])
    return numerators / bootstrap_medians(task_name, results[denominator])


def get_interval(ratios):
    return Interval(ratios[0], *np.percentile(ratios[1:], [2.5, 97.5]))


def format_interval(ratios):
    return "{} [{}, {}]".format(
        *(f"{value:,.0f}" if value >= 20 else f"{value:.2f}" for value in get_interval(ratios))
    )


def check_claims(task_name, results):
    """Yield each claim's text, its measured value, and whether it holds."""
    for teacher in GOOD_TEACHERS:
        for comparator, min_ratio in (BASELINE, 5), (("sldrl", teacher), 2):
            gain = bootstrap_ratio(task_name, results, comparator, ("trust", teacher))
            yield (
                f"{teacher}: {comparator[0]} / trust, at least {min_ratio}",
                format_interval(gain),
                gain[0] >= min_ratio,
            )
        for comparator in CLONING_AGENTS:
            cost = bootstrap_ratio(task_name, results, ("trust", teacher), (comparator, teacher))
            claim = f"{teacher}: trust / {comparator}, not measurably over 1"
            yield claim, format_interval(cost), get_interval(cost).low <= 1
    for teacher in BAD_TEACHERS + MEDIOCRE_TEACHERS:
        cost = bootstrap_ratio(task_name, results, ("trust", teacher), BASELINE)
        max_ratio = 1.3 if teacher in BAD_TEACHERS else 1
        yield (
            f"{teacher}: trust / dqn, not measurably over {max_ratio}",
            format_interval(cost),
            get_interval(cost).low <= max_ratio,
        )
    for teacher in MEDIOCRE_TEACHERS:
        above_fraction = np.mean([run["above"] for run in results["trust", teacher]])
        yield (
            f"{teacher}: seeds that end above it, most",
            f"{above_fraction:.0%}",
            above_fraction > 0.5,
        )
    first_fraction = np.mean([run["first"] == "expert" for run in results["trust", "mixed"]])
    yield (
        "mixed: seeds that rank the expert first, 90%",
        f"{first_fraction:.0%}",
        first_fraction >= 0.9,
    )
    for comparator in CLONING_AGENTS:
        gain = bootstrap_ratio(task_name, results, (comparator, "mixed"), ("trust", "mixed"))
        yield f"mixed: pooled {comparator} / trust, at least 2", format_interval(gain), gain[0] >= 2


def format_steps(steps):
    if steps is None:
        return "-"
    return "never" if np.isinf(steps) else f"{steps:,.0f}"


def print_row(*cells):
    print("| " + " | ".join(cells) + " |")


def print_tables(task_results):
    """As Markdown."""
    print_row(
        "Agent, teacher",
        *(f"{task_name} ({len(results[BASELINE])})" for task_name, results in task_results.items()),
    )
    print_row(*["---"] * (len(task_results) + 1))
    for cell in REQUIRED_CELLS + OPTIONAL_CELLS:
        values = (
            np.median(trials.get_steps_to_target(results[cell])) if cell in results else None
            for results in task_results.values()
        )
        print_row(", ".join(cell), *map(format_steps, values))
    print()
    print_row("Claim", *task_results)
    print_row(*["---"] * (len(task_results) + 1))
    claims = [check_claims(task_name, results) for task_name, results in task_results.items()]
    for claim_row in zip(*claims, strict=True):
        print_row(
            claim_row[0][0],
            *(value if holds else f"**{value} missed**" for _, value, holds in claim_row),
        )
    print()
    for teacher in BAD_TEACHERS:
        costs = [
            bootstrap_ratio(task_name, results, ("trust", teacher), BASELINE)
            for task_name, results in task_results.items()
        ]
        mean = np.exp(np.log(costs).mean(axis=0))
        verdict = "met" if mean[0] <= 1.15 else "**missed**"
        summary = f"{format_interval(mean)}; at most 1.15: {verdict}"
        print(f"- {teacher}: trust / dqn over all tasks: {summary}")
