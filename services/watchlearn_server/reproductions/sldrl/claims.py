"""The SLDRL paper's claims. Each effect is signed so that the claim makes it positive.

Where the paper gives a window, the effect is the mean over that window. A run is named
"experiment/agent".
"""

import math
from collections.abc import Callable

import numpy as np

from watchlearn.models.results import TrainResult
from watchlearn_server.analysis.curves import activity_rate, score_matrices
from watchlearn_server.analysis.statistics import Scores
from watchlearn_server.reproductions.verdicts import (
    Claim,
    Effect,
    Results,
    judge_no_difference,
    make_range_rule,
)

type Window = tuple[float, float]
type Measure = Callable[[TrainResult, str], Scores]
ALL_STEPS, EARLY_STEPS, LATE_STEPS = (0, math.inf), (0, 1000), (9001, math.inf)
FIRST_EPISODES, LAST_EPISODES = (1, 10), (91, 100)
CART_POLE_EXPERIMENTS = ("cartpole", "threshold")


def get_signed_scores(result: TrainResult, agent: str) -> Scores:
    """Return the scores, negated if necessary so that higher is better."""
    lower_is_better = result.metric == "path_length"
    runs = {name: agent_result.runs for name, agent_result in result.agents.items()}
    scores = score_matrices(runs, len(result.checkpoints), lower_is_better)[agent]
    return -scores if lower_is_better else scores


def make_rate_measure(*activities: str) -> Measure:
    return lambda result, agent: activity_rate(result, agent, *activities)


type Term = tuple[str, Measure, Window]


def _compute_window_mean(results: Results, run: str, measure: Measure, window: Window) -> Scores:
    experiment, agent = run.split("/")
    checkpoints = np.array(results[experiment].checkpoints)
    in_window = (window[0] <= checkpoints) & (checkpoints <= window[1])
    return np.asarray(measure(results[experiment], agent)[:, in_window].mean(axis=1))


def _compare_terms(a: Term, b: Term, unit: str = "in 100 steps") -> Effect:
    experiments = tuple({run.split("/")[0]: None for run, _, _ in (a, b)})
    return Effect(
        experiments,
        unit,
        lambda results: _compute_window_mean(results, *a) - _compute_window_mean(results, *b),
    )


def compare_scores(a: str, b: str, window: Window = ALL_STEPS) -> Effect:
    """The signed score of run `a` minus that of `b`, whose experiment defaults to that of `a`."""
    experiment = a.split("/")[0]
    unit = "more return" if experiment in CART_POLE_EXPERIMENTS else "steps shorter"
    return _compare_terms(
        (a, get_signed_scores, window),
        (b if "/" in b else f"{experiment}/{b}", get_signed_scores, window),
        unit,
    )


def make_social_decline_claim(experiment: str) -> Claim:
    run, social_rate = f"{experiment}/sldrl", make_rate_measure("imitate", "enact")
    effect = _compare_terms((run, social_rate, EARLY_STEPS), (run, social_rate, LATE_STEPS))
    section = f"5.{['compass', 'expert', 'experienced', 'peer'].index(experiment) + 1}"
    return Claim(
        section, "Social actions are commoner in the first 1,000 steps than the last", effect
    )


def _compute_overhead_percent(results: Results) -> Scores:
    seconds = results["overhead"].cpu_seconds
    return np.asarray(100 * (np.divide(seconds["sldrl"], seconds["dqn"]) - 1))


def _compare_sweep_values(experiment: str, setting: str, a: object, b: object) -> Effect:
    return compare_scores(f"{experiment}/sldrl,{setting}={a}", f"sldrl,{setting}={b}")


IMITATE = make_rate_measure("imitate")
ENACT = make_rate_measure("enact")
COPIED = make_rate_measure("copied")

# fmt: off
CLAIMS = [
    Claim("5.1", "Compass: SLDRL beats DQN, steps 1,100 to 4,800",
          compare_scores("compass/sldrl", "dqn", (1100, 4800))),
    Claim("5.1", "Compass: SLDRL beats BC, steps 1,100 to 4,800",
          compare_scores("compass/sldrl", "bc", (1100, 4800))),
    Claim("5.1", "Compass: BC and DQN do not differ",
          compare_scores("compass/bc", "dqn"), judge_no_difference),
    make_social_decline_claim("compass"),
    Claim("5.2", "Expert: SLDRL beats DQN, steps 1,000 to 4,800",
          compare_scores("expert/sldrl", "dqn", (1000, 4800))),
    Claim("5.2", "Expert: BC beats SLDRL, up to step 4,000",
          compare_scores("expert/bc", "sldrl", (0, 4000))),
    make_social_decline_claim("expert"),
    Claim("5.2", "An expert helps more than the compass, steps 1,300 to 4,000",
          compare_scores("expert/sldrl", "compass/sldrl", (1300, 4000))),
    Claim("5.2", "It enacts more with an expert than with the compass, early on",
          _compare_terms(("expert/sldrl", ENACT, EARLY_STEPS),
                         ("compass/sldrl", ENACT, EARLY_STEPS))),
    Claim("5.3", "Experienced: SLDRL beats DQN, steps 2,400 to 5,500",
          compare_scores("experienced/sldrl", "dqn", (2400, 5500))),
    Claim("5.3", "Experienced: SLDRL beats BC, up to step 4,700",
          compare_scores("experienced/sldrl", "bc", (0, 4700))),
    Claim("5.3", "Experienced: BC and DQN do not differ",
          compare_scores("experienced/bc", "dqn"), judge_no_difference),
    make_social_decline_claim("experienced"),
    Claim("5.4", "Peer: SLDRL beats DQN, steps 3,300 to 3,900",
          compare_scores("peer/sldrl", "dqn", (3300, 3900))),
    Claim("5.4", "Peer: SLDRL beats BC, from step 2,000",
          compare_scores("peer/sldrl", "bc", (2000, math.inf))),
    Claim("5.4", "Peer: DQN beats BC, from step 6,000",
          compare_scores("peer/dqn", "bc", (6000, math.inf))),
    Claim("5.4", "Peer: it enacts more often than it imitates",
          _compare_terms(("peer/sldrl", ENACT, ALL_STEPS), ("peer/sldrl", IMITATE, ALL_STEPS))),
    Claim("5.4", "An experienced agent helps more than a peer, steps 2,400 to 5,500",
          compare_scores("experienced/sldrl", "peer/sldrl", (2400, 5500))),
    Claim("5.4", "It imitates an experienced agent more than a peer, early on",
          _compare_terms(("experienced/sldrl", IMITATE, EARLY_STEPS),
                         ("peer/sldrl", IMITATE, EARLY_STEPS))),
    Claim("5.4", "It enacts a peer more than an experienced agent, early on",
          _compare_terms(("peer/sldrl", ENACT, EARLY_STEPS),
                         ("experienced/sldrl", ENACT, EARLY_STEPS))),
    Claim("6", "Cart-pole: SLDRL beats DQN, from episode 15",
          compare_scores("cartpole/sldrl", "dqn", (15, 100))),
    Claim("6", "Cart-pole: SLDRL beats BC, in the last two thirds",
          compare_scores("cartpole/sldrl", "bc", (34, 100))),
    Claim("6", "Cart-pole: BC beats DQN, in the first 10 episodes",
          compare_scores("cartpole/bc", "dqn", FIRST_EPISODES)),
    Claim("6", "Cart-pole: it imitates more in the first 10 episodes than the last",
          _compare_terms(("cartpole/sldrl", IMITATE, FIRST_EPISODES),
                         ("cartpole/sldrl", IMITATE, LAST_EPISODES))),
    Claim("6", "Cart-pole: the share of enacted steps rises",
          _compare_terms(("cartpole/sldrl", COPIED, LAST_EPISODES),
                         ("cartpole/sldrl", COPIED, FIRST_EPISODES))),
    Claim("6", "Cart-pole: that share ends near 40% (30 to 50)",
          Effect(("cartpole",), "in 100 steps",
                 lambda results: _compute_window_mean(
                     results, "cartpole/sldrl", COPIED, LAST_EPISODES)),
          make_range_rule(30, 50)),
    Claim("7", "SLDRL takes little longer than DQN (2.4%; at most 5)",
          Effect(("overhead",), "% longer", _compute_overhead_percent),
          make_range_rule(-math.inf, 5)),
    Claim("B.1", "Sequences of 5 beat 2", _compare_sweep_values("length", "sequence_length", 5, 2)),
    Claim("B.1", "Sequences of 5 beat 10",
          _compare_sweep_values("length", "sequence_length", 5, 10)),
    Claim("B.2", "A memory of 10 beats 5", _compare_sweep_values("memory", "memory_size", 10, 5)),
    Claim("B.2", "Memories of 20 and 10 do not differ",
          _compare_sweep_values("memory", "memory_size", 20, 10), judge_no_difference),
    Claim("B.3", "A threshold of 0.99 beats 0.97",
          _compare_sweep_values("threshold", "similarity_threshold", 0.99, 0.97)),
    Claim("B.3", "A threshold of 0.99 beats 1",
          _compare_sweep_values("threshold", "similarity_threshold", 0.99, 1.0)),
    Claim("B.4", "State matching helps", compare_scores("ablation/sldrl", "no-matching")),
    Claim("B.4", "Entropy reinforcement helps", compare_scores("ablation/sldrl", "no-entropy")),
    Claim("B.4", "Entropy reinforcement matters more than matching",
          compare_scores("ablation/no-matching", "no-entropy")),
    Claim("B.5", "20% noise does harm", compare_scores("noise/sldrl", "noise-20")),
    Claim("B.5", "With 10% noise SLDRL still beats DQN", compare_scores("noise/noise-10", "dqn")),
    Claim("B.5", "With 20% noise SLDRL still beats DQN", compare_scores("noise/noise-20", "dqn")),
]
# fmt: on
