"""From runs, some of which ended early, to summaries. No run is ever dropped."""

from collections.abc import Mapping, Sequence

import numpy as np

from watchlearn.models.results import Run, TrainResult
from watchlearn.models.statistics import Summary
from watchlearn_server.analysis import statistics
from watchlearn_server.analysis.statistics import Scores


def score_matrices(
    runs: Mapping[str, Sequence[Run]], checkpoints: int, lower_is_better: bool
) -> dict[str, Scores]:
    """A stopped run keeps its last score. A diverged one gets the worst that any run scored."""
    all_scores = [run.scores for agent_runs in runs.values() for run in agent_runs if run.scores]
    select_worst = max if lower_is_better else min
    worst = select_worst(map(select_worst, all_scores), default=0.0)
    matrices = {}
    for name, agent_runs in runs.items():
        matrices[name] = np.empty((len(agent_runs), checkpoints))
        for row, run in zip(matrices[name], agent_runs, strict=True):
            row[: len(run.scores)] = run.scores
            row[len(run.scores) :] = worst if run.status == "diverged" else run.scores[-1]
    return matrices


def activity_rate(result: TrainResult, agent: str, *activities: str) -> Scores:
    """Return counts per 100 steps, as [seed, checkpoint]. They are zero after a run ends."""
    runs = result.agents[agent].runs
    rates = np.zeros((len(runs), len(result.checkpoints)))
    for row, run in zip(rates, runs, strict=True):
        counts = np.sum([run.activity.get(name, []) for name in activities], axis=0)
        row[: len(run.steps)] = 100 * counts / np.diff(run.steps, prepend=0)
    return rates


def get_trust_curves(result: TrainResult, agent: str) -> dict[str, Scores]:
    """Return each teacher's trust, as [seed, checkpoint], padded with a run's last value."""
    runs = [run.trust for run in result.agents[agent].runs if run.trust]
    count = len(result.checkpoints)
    return {
        teacher: np.array(
            [np.pad(run[teacher], (0, count - len(run[teacher])), "edge") for run in runs]
        )
        for teacher in (runs[0] if runs else ())
    }


def summarize(runs: Sequence[Run], scores: Scores, has_target: bool) -> Summary:
    to_target = [run.steps_to_target for run in runs]
    return Summary(
        mean=statistics.mean_band(scores),
        iqm=statistics.compute_iqm_band(scores),
        overall=statistics.mean_estimate(scores.mean(axis=1)),
        final=statistics.mean_estimate(scores[:, -1]),
        target=statistics.summarise_target(to_target) if has_target else None,
        diverged=sum(run.status == "diverged" for run in runs),
        stopped=sum(run.status == "stopped" for run in runs),
    )
