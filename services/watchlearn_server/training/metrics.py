"""Training metrics: the means, between two evaluations, of what an agent's learners record."""

import math

import numpy as np

from watchlearn.models.results import Run
from watchlearn.models.specs import TrainSpec
from watchlearn_server.agents.base import Agent
from watchlearn_server.state_tree import NamedArrays, Scope, iterate_leaves
from watchlearn_server.training.loop import LoopState

MAX_EVALUATION_POINTS = (
    100_000  # Over the runs of a job that have metrics. The first seed's always do.
)
_COUNT_NAME, _EPISODE_TOTALS = "sample_count", "episode_totals"


def has_metrics(spec: TrainSpec, seed: int) -> bool:
    evaluation_count = len(spec.agents) * math.ceil(spec.budget / (spec.eval.every or spec.budget))
    seed_count = max(MAX_EVALUATION_POINTS // evaluation_count, 1)
    return seed < seed_count if isinstance(spec.seeds, int) else seed in spec.seeds[:seed_count]


class MetricRecorder:
    """Learners that record the same name, such as the clones of `trust`, are pooled."""

    def __init__(self, agent: Agent) -> None:
        self._sums: NamedArrays = {
            name: array
            for name, array, scope in iterate_leaves(agent)
            if scope is Scope.METRICS and isinstance(array, np.ndarray)
        }
        self._terms = [
            (metric, array, self._sums[f"{record}.{_COUNT_NAME}"])
            for (record, _, metric), array in (
                (name.rpartition("."), array) for name, array in self._sums.items()
            )
            if metric != _COUNT_NAME
        ]
        self._episode_totals = np.zeros(3)  # The count, return and length at the last evaluation.

    def capture(self) -> NamedArrays:
        arrays = self._sums | {_EPISODE_TOTALS: self._episode_totals}
        return {name: array.copy() for name, array in arrays.items()}

    def restore(self, arrays: NamedArrays) -> None:
        """A checkpoint of format 2 has none."""
        for name, array in (self._sums | {_EPISODE_TOTALS: self._episode_totals}).items():
            array[...] = arrays.get(name, 0)

    def record(self, run: Run, state: LoopState | None = None) -> None:
        """Adds the means since the last call to `run`, whose `steps` end with this checkpoint."""
        totals: dict[str, tuple[float, float]] = {}
        if state is not None:
            current = np.array([state.episode_count, state.total_return, state.total_length])
            episode_count, total_return, total_length = (current - self._episode_totals).tolist()
            self._episode_totals = current
            totals["episode_return"] = total_return, episode_count
            totals["episode_length"] = total_length, episode_count
        for name, total, sample_count in self._terms:
            pooled_total, pooled_count = totals.get(name, (0.0, 0))
            totals[name] = pooled_total + total.item(), pooled_count + sample_count.item()
        for array in self._sums.values():
            array.fill(0)
        for name, (pooled_total, pooled_count) in totals.items():
            has_mean = pooled_count > 0 and math.isfinite(pooled_total)
            if has_mean or name in run.metrics:
                values = run.metrics.setdefault(name, [])
                values += [None] * (len(run.steps) - 1 - len(values))
                values.append(float(f"{pooled_total / pooled_count:.6g}") if has_mean else None)
