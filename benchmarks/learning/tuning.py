"""The settings tried for each agent that watches, on the three development tasks and other seeds.

`dqn` keeps its defaults, which were tuned on these tasks too, and which all the others share.
"""

import numpy as np

from learning import tasks, trials

SEEDS = range(tasks.FIRST_TUNING_SEED, tasks.FIRST_TUNING_SEED + 10)
CANDIDATES = {
    "bc": [
        {"demo_steps": 5000, "clone_learning_rate": rate, "clone_pace": pace, "hidden": hidden}
        for hidden, rates, paces in [
            ([64, 64], (0.0001, 0.0003, 0.001, 0.003, 0.01), (2, 8, 32)),
            ([32], (0.003, 0.01, 0.03, 0.1), (2, 8)),
            ([], (0.03, 0.3, 3), (8,)),
        ]
        for rate in rates
        for pace in paces
    ],
    "sldrl": [
        {"sequence_length": length, "memory_size": size, "similarity_threshold": threshold}
        for length in (5, 20)
        for size in (10, 100)
        for threshold in (0.9, 0.98)
    ],
}


def get_median_steps(output_directory, task_name, teacher, settings):
    results = trials.run_trials(output_directory, task_name, teacher, settings, SEEDS)
    return min(np.median(trials.get_steps_to_target(results)), tasks.TASKS[task_name].max_steps)


def evaluate_candidates(output_directory, algorithms):
    """Print each candidate's geometric mean steps to target, with the two good teachers."""
    for algorithm in algorithms:
        for candidate in CANDIDATES[algorithm]:
            settings = {"algorithm": algorithm, **candidate}
            medians = [
                get_median_steps(output_directory, name, teacher, settings)
                for name, task in tasks.TASKS.items()
                for teacher in ("expert", "half-random")
                if not task.held_out
            ]
            print(f"{np.exp(np.log(medians).mean()):8.0f}", settings, np.round(medians), flush=True)
