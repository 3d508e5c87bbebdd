"""The dashboard's overview of a job, from its result or from its partial scores."""

import json
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from watchlearn.models.results import (
    METRIC_LABELS,
    Curve,
    EvaluateResult,
    Overview,
    Result,
    Run,
    SearchResult,
    TrainResult,
)
from watchlearn.models.specs import Spec, TrainSpec
from watchlearn.models.statistics import Band
from watchlearn_server.analysis import curves, statistics

MAX_SHARDS = 3000  # Later shards are included only in the result.
MAX_METRIC_RUNS = 100  # Of one agent.
MAX_POINTS = 200
MAX_EVALUATION_POINTS = 1000

type Metrics = Mapping[str, Sequence[float | None]]


def encode(runs: Mapping[str, Run]) -> bytes:
    """Serialise the first `MAX_EVALUATION_POINTS` scores of each run of one shard."""

    def encode_run(run: Run) -> list[Any]:
        metrics = {name: each[:MAX_EVALUATION_POINTS] for name, each in run.metrics.copy().items()}
        return [run.status, run.scores[:MAX_EVALUATION_POINTS], metrics]

    return json.dumps({name: encode_run(run) for name, run in runs.items()}).encode()


def build_partial_overview(spec: Spec, metric: str, shards: Iterable[bytes]) -> Overview:
    overview = Overview(spec=spec)
    if not isinstance(spec, TrainSpec):
        return overview
    evaluation_points = spec.evaluation_points[:MAX_EVALUATION_POINTS]
    rows: dict[str, list[Any]] = {name: [] for name in spec.agents}
    metrics: dict[str, list[Metrics]] = {name: [] for name in spec.agents}
    for shard in shards:
        for name, (status, scores, *run_metrics) in json.loads(shard).items():  # 0.1.0 has none.
            metrics[name] += run_metrics
            padding = scores[-1] if status == "stopped" else np.nan
            rows[name].append(scores + [padding] * (len(evaluation_points) - len(scores)))
    overview.label = METRIC_LABELS[metric]
    overview.curves = {
        n: _compute_curve(evaluation_points, np.array(each)) for n, each in rows.items() if each
    }
    overview.metrics = compute_metric_curves(evaluation_points, metrics)
    return overview


def compute_metric_curves(
    evaluation_points: list[int], runs: Mapping[str, Sequence[Metrics]]
) -> dict[str, dict[str, Curve]]:
    """By metric and then by agent. Each point is a mean over the runs that have a value there."""
    metric_curves: dict[str, dict[str, Curve]] = {}
    for agent, all_runs in runs.items():
        agent_runs = all_runs[:MAX_METRIC_RUNS]
        for metric in dict.fromkeys(name for run in agent_runs for name in run):
            values = np.full((len(agent_runs), len(evaluation_points)), np.nan)
            for row, run in zip(values, agent_runs, strict=True):
                row[: len(run.get(metric, ()))] = run.get(metric, ())
            metric_curves.setdefault(metric, {})[agent] = _compute_curve(evaluation_points, values)
    return metric_curves


def get_metric_curves(result: TrainResult) -> dict[str, dict[str, Curve]]:
    runs = {name: [run.metrics for run in agent.runs] for name, agent in result.agents.items()}
    return compute_metric_curves(result.checkpoints, runs)


def _compute_curve(evaluation_points: list[int], scores: statistics.Scores) -> Curve:
    counts = np.isfinite(scores).sum(axis=0)
    available = np.flatnonzero(counts)
    indices = available[_subsample_indices(len(available))]
    with warnings.catch_warnings(action="ignore"):
        standard_error = np.nanstd(scores[:, indices], axis=0, ddof=1) / np.sqrt(counts[indices])
    mean = np.nanmean(scores[:, indices], axis=0)
    half_width = standard_error * statistics.compute_t_quantile(np.maximum(counts[indices] - 1, 1))
    low, high = ([None if np.isnan(v) else v for v in mean + sign * half_width] for sign in (-1, 1))
    x = [evaluation_points[i] for i in indices]
    return Curve(x=x, mean=mean.tolist(), low=low, high=high, seeds=counts[indices].tolist())


def _subsample_indices(count: int) -> list[int]:
    return list(range(count - 1, -1, -max(-(-count // MAX_POINTS), 1)))[::-1]


def build_final_overview(result: Result) -> Overview:
    overview = Overview(spec=result.spec, tables=result.tables())
    if isinstance(result, EvaluateResult) and result.video:
        overview.videos[result.spec.agent] = result.video
    if isinstance(result, SearchResult):
        result = result.final
    if isinstance(result, TrainResult):
        overview.metrics = get_metric_curves(result)
        overview.label, indices = (
            METRIC_LABELS[result.metric],
            _subsample_indices(len(result.checkpoints)),
        )

        def create_curve(band: Band) -> Curve:
            no_bounds = [None] * len(result.checkpoints)
            lists: Any = [
                result.checkpoints,
                band.value,
                band.low or no_bounds,
                band.high or no_bounds,
            ]
            x, mean, low, high = ([each[i] for i in indices] for each in lists)
            seeds = [len(result.spec.seed_list)] * len(x)
            return Curve(x=x, mean=mean, low=low, high=high, seeds=seeds)

        for name, agent in result.agents.items():
            overview.curves[name] = create_curve(agent.summary.mean)
            overview.steps_per_second[name] = result.get_steps_per_second(name)
            overview.videos |= {name: agent.video} if agent.video else {}
            overview.films |= {name: agent.films} if agent.films else {}
            for teacher, trust in curves.get_trust_curves(result, name).items():
                overview.trust.setdefault(name, {})[teacher] = create_curve(
                    statistics.mean_band(trust)
                )
    return overview
