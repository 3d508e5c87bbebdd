"""Recovery, false positives and interval coverage of `bandit-fit`, as docs/bandits.md reports them.

python benchmarks/recovery.py [models | asocial | coverage]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from scipy.special import expit

import watchlearn
from watchlearn.models.bandit_fits import is_social
from watchlearn.models.bandits import Design, SimulatedParticipants
from watchlearn_server.bandits.fitting import convert_point
from watchlearn_server.bandits.hierarchy import Hierarchy
from watchlearn_server.bandits.model_trials import FitContext, ModelTrials, RewardScale
from watchlearn_server.bandits.models import parse_model
from watchlearn_server.bandits.sampler import LINK_SLOPE
from watchlearn_server.bandits.social_counts import create_training_config
from watchlearn_server.bandits.synthetic import Schedule
from watchlearn_server.bandits.trials import Trials
from watchlearn_server.sheets import write_csv

TWO_ARMS = {
    "arms": [{"arms": 1, "low": 0.7, "high": 0.7}, {"arms": 1, "low": 0.3, "high": 0.3}],
    "pulls": 20,
    "blocks": ["watch-play"],
    "teachers": {"novice": 0, "expert": 40},
    "rewards_seen": False,
}
FOUR_ARMS = TWO_ARMS | {"arms": 4, "rewards_seen": True}
SCHEDULE = {"repeats": 6, "interleave": True}  # 240 choices.
# None of these is in a default set.
ASOCIAL_MODELS = [
    "rw+asymmetric softmax+lapse",
    "rw+asymmetric+forgetting softmax",
    "kalman thompson",
    "kalman+forgetting ucb",
    "counts softmax",
    "ucb",
]
POPULATION_MODEL = "rw softmax+perseveration value-shaping"
# The mean and the deviation of each parameter, on the hierarchical model's latent scale.
POPULATION_MEANS, POPULATION_DEVIATIONS = [-0.5, 0.0, 0.1, -0.9], [0.5, 0.25, 0.15, 0.5]


def run_job(spec):
    with tempfile.TemporaryDirectory() as directory:
        return watchlearn.run(spec, out=directory)


def fit_rows(rows, **fields):
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory, "trials.csv")).write_bytes(write_csv(rows))
        return run_job({"kind": "bandit-fit", "trials": str(path), **fields})


def simulate_participants(design, seed=0, **settings):
    participants = SCHEDULE | settings
    return run_job({"kind": "bandit", "design": design, "participants": participants, "seed": seed})


def simulate_population(participant_count, seed, **settings):
    """Return the trials, and each participant's true parameters."""
    rng, model = np.random.default_rng(seed), parse_model(POPULATION_MODEL)
    schedule = Schedule.create(Design(**TWO_ARMS), SimulatedParticipants(**SCHEDULE | settings))
    config = create_training_config(schedule.trials, 2)
    context = FitContext([model], schedule.get_reward_scale(), config)
    participants, true_parameters = [], []
    for index in range(participant_count):
        latent = rng.normal(POPULATION_MEANS, POPULATION_DEVIATIONS)
        true_parameters.append(convert_point(model, expit(LINK_SLOPE * latent)))
        trials = schedule.simulate_participant(model, true_parameters[-1], context, rng)
        trials.participants[:] = index
        trials.bandits[:] += index * len(trials.bandits)
        participants.append(trials)
    return Trials(*map(np.concatenate, zip(*participants, strict=True))), true_parameters


def sample_hierarchy(trials):
    model = parse_model(POPULATION_MODEL)
    scale, config = RewardScale.from_rewards(trials.rewards), create_training_config(trials, 2)
    data = ModelTrials(model, trials, FitContext([model], scale, config))
    hierarchy = Hierarchy(data, trials.participants[-1] + 1, seed=0)
    list(hierarchy.run())
    return hierarchy


def list_coverage(participant_count, seed):
    """Return, for each participant and parameter, whether the 95% interval holds the truth."""
    trials, true_parameters = simulate_population(participant_count, seed)
    return [
        [estimate.low <= truth[name] <= estimate.high for name, estimate in estimates.items()]
        for estimates, truth in zip(
            sample_hierarchy(trials).summarise().participants, true_parameters, strict=True
        )
    ]


def report_coverage():
    covered = np.concatenate([list_coverage(24, seed) for seed in range(8)])
    names = parse_model(POPULATION_MODEL).parameters
    for name, coverage in zip(names, covered.mean(axis=0), strict=True):
        print(f"{name}: {coverage:.1%} of {len(covered)} intervals")
    print(f"All: {covered.mean():.1%}")


def report_asocial_learners():
    print("| Simulated learners | Arms | Called social | The group's best | AIC's rule; nested |")
    print("|---" * 5 + "|")
    for design in TWO_ARMS, FOUR_ARMS:
        for model in ASOCIAL_MODELS:
            rows = simulate_participants(design, models=[model], count=20).rows()
            result = fit_rows(rows, columns={"condition": []}, hierarchical=False, trialwise=[])
            social_count = sum(is_social(fit.best) for fit in result.participants)
            rules = result.selection[0].social_rules
            rule = max(rules, key=lambda name: rules[name].frequency)
            if nested := result.selection[0].nested:
                rule += f"; {max(nested, key=lambda name: nested[name].frequency).split()[-1]}"
            cells = model, len(result.reading.arms), f"{social_count} of 20", result.group[0].model
            print(f"| {' | '.join(map(str, cells))} | {rule} |", flush=True)


def report_model_recovery():
    for table in simulate_participants(TWO_ARMS, count=20, recover=True).tables()[1:]:
        print(f"\n{table.title}\n\n| {' | '.join(table.header)} |\n{'|---' * len(table.header)}|")
        print("\n".join(f"| {' | '.join(row)} |" for row in table.rows))


if __name__ == "__main__":
    reports = {
        "models": report_model_recovery,
        "asocial": report_asocial_learners,
        "coverage": report_coverage,
    }
    for name in sys.argv[1:] or reports:
        reports[name]()
