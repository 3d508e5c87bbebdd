"""What a finished job gives."""

from __future__ import annotations

from collections import Counter
from itertools import accumulate
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, JsonValue, TypeAdapter

from watchlearn.errors import NotFound
from watchlearn.models.bandit_results import BanditFitResult, BanditResult
from watchlearn.models.datasets import ImportReport
from watchlearn.models.findings import Findings, create_findings_table
from watchlearn.models.job_result import BriefModel, JobResult, Table
from watchlearn.models.plots import Plot
from watchlearn.models.specs import EvaluateSpec, SearchSpec, Spec, TrainSpec
from watchlearn.models.statistics import Comparison, Estimate, Summary
from watchlearn.models.videos import Video
from watchlearn.paths import find_agent_path

Metric = Literal["return", "path_length", "agreement", "action_error"]
METRIC_LABELS = {
    "return": "Return",
    "path_length": "Path length (lower is better)",
    "agreement": "Agreement on held-out episodes",
    "action_error": "Root mean square action error on held-out episodes (lower is better)",
}
LOWER_IS_BETTER = ("path_length", "action_error")
CAPPED_LABEL = "Episodes cut at the step limit"


class Run(BriefModel):
    seed: int
    status: Literal["completed", "stopped", "diverged"] = "completed"
    """`stopped` at its target or by a callback, or `diverged`: then its lists end early."""
    steps: list[int] = []
    scores: list[float] = []
    steps_to_target: int | None = None
    total_steps: int = 0
    activity: dict[str, list[int]] = {}
    """What the agent did between checkpoints, such as `imitate` and `enact`."""
    trust: dict[str, list[float]] = {}
    """At each checkpoint, in each teacher, from 0 to 1. A half is as good as the agent itself."""
    members: list[list[float]] = []
    """In a population: at each checkpoint, each member's score. `scores` has their means."""
    kept_step: int | None = None
    """The checkpoint whose agent was saved."""
    kept_score: float | None = None
    """The saved agent's score, on episodes that played no part in selecting it."""
    capped_episodes: int = 0
    """Scored episodes that watchlearn's step limit ended, so that their returns are incomplete."""
    findings: Findings | None = None
    """What a `trust` agent had found when the run ended."""
    metrics: dict[str, list[float | None]] = {}
    """At each checkpoint, means over the training since the last. Null where there was none."""

    def get_metrics(self, index: int) -> dict[str, float]:
        """Those that have a value at one checkpoint."""
        values = {name: values[index] for name, values in self.metrics.items()}
        return {name: value for name, value in values.items() if value is not None}


class GridPaths(BaseModel):
    """The first seed's agent on its map, as paths of (row, column)."""

    map: list[str]
    target: tuple[int, int]
    path: list[tuple[int, int]]
    behaviours: list[list[tuple[int, int]]]


class TrajectorySegment(BaseModel):
    """Consecutive steps of the first seed's training."""

    first_step: int
    observations: list[list[float]] = []
    """After each step."""
    reasons: list[str] = []
    """own, exploring, copied or watching."""
    ends: list[int] = []
    """The frames at which an episode ended."""


class AgentResult(BriefModel):
    runs: list[Run]
    summary: Summary = Field(repr=False)
    kept_score: Estimate | None = None
    """The mean of the runs' `kept_score`."""
    sketch: GridPaths | None = Field(None, repr=False)
    films: list[TrajectorySegment] = []
    video: Video | None = None
    """Of the first seed's saved agent, if the spec has `video`."""


class TrainResult(JobResult):
    kind: Literal["train"] = "train"
    spec: TrainSpec
    """With every default filled in. It runs again to the same scores."""
    metric: Metric
    checkpoints: list[int]
    """In the unit of the budget, steps or episodes."""
    agents: dict[str, AgentResult]
    comparisons: list[Comparison]
    cpu_seconds: dict[str, list[float]]
    """For each agent and seed, in training alone. The one thing that is not repeatable."""
    import_reports: dict[str, ImportReport] = {}
    """How the file of each `dataset` teacher was read."""

    def saved(self, name: str, seed: int) -> str:
        """A trained agent's id, or its file: what `start_from` and `evaluate` take."""
        if name not in self.agents or seed not in self.spec.seed_list:
            raise NotFound(f"this job has no agent {name!r} with seed {seed}")
        if self.directory is None:
            return f"{self.job}/{name}/{seed}"
        return str(find_agent_path(Path(self.directory), name, seed))

    def get_steps_per_second(self, name: str) -> float | None:
        """Training steps for each of `cpu_seconds`, over all the runs of an agent."""
        seconds = sum(self.cpu_seconds[name])
        return sum(run.total_steps for run in self.agents[name].runs) / seconds if seconds else None

    def rows(self) -> list[dict[str, Any]]:
        return [
            {
                "agent": name,
                "seed": run.seed,
                "checkpoint": self.checkpoints[i],
                "step": run.steps[i],
                "score": score,
                **{name: counts[i] for name, counts in run.activity.items()},
                **{f"trust {teacher}": trust[i] for teacher, trust in run.trust.items()},
                **run.get_metrics(i),
            }
            for name, agent in self.agents.items()
            for run in agent.runs
            for i, score in enumerate(run.scores)
        ]

    def tables(self) -> list[Table]:
        summaries = {name: agent.summary for name, agent in self.agents.items()}
        seeds = len(self.spec.seed_list)
        columns = {
            "Agent": list(summaries),
            "Mean over the curve": [str(s.overall) for s in summaries.values()],
            "Final": [str(s.final) for s in summaries.values()],
        }
        if self.spec.keep_at == "best" and any(agent.kept_score for agent in self.agents.values()):
            columns["Saved agent"] = [str(a.kept_score or "-") for a in self.agents.values()]
        if targets := [s.target for s in summaries.values() if s.target]:
            columns["Reached target"] = [f"{t.reached} of {seeds}" for t in targets]
            columns["Median steps to it"] = [str(t.median_steps) for t in targets]
        if any(s.diverged for s in summaries.values()):
            columns["Diverged"] = [f"{s.diverged} of {seeds}" for s in summaries.values()]
        capped = [sum(run.capped_episodes for run in a.runs) for a in self.agents.values()]
        if any(capped):
            columns[CAPPED_LABEL] = [f"{count:,}" for count in capped]
        metric_label = METRIC_LABELS[self.metric]
        sample = (
            f"{seeds:,} seeds, with 95% intervals" if seeds > 1 else "one seed, so no intervals"
        )
        rows = [list(row) for row in zip(*columns.values(), strict=True)]
        tables = [Table(f"{metric_label}: {sample}", list(columns), rows)]
        if rows := self._get_trust_rows():
            header = ["Agent", "Teacher", "Mean trust", "At the end", "Most trusted at the end"]
            tables.append(Table("Trust, from 0 to 1; a half is as good as the agent", header, rows))
        for name, agent in self.agents.items():
            if (run := agent.runs[0]).findings:
                tables.append(create_findings_table(run.findings, f"{name}, seed {run.seed}"))
        if self.comparisons:
            header = ["Pair", "Difference", "Finding"]
            rows = [[f"{c.a} - {c.b}", str(c.difference), c.statement] for c in self.comparisons]
            tables.append(Table("Over the whole curve, paired by seed", header, rows))
        if self.import_reports:
            rows = [
                [name, line] for name, r in self.import_reports.items() for line in r.format_lines()
            ]
            tables.append(Table("How the datasets were read", ["Dataset", "Mapping"], rows))
        return tables

    def _get_plot(self) -> Plot:
        means = {name: agent.summary.mean.value for name, agent in self.agents.items()}
        unit, label = self.spec.unit.capitalize(), METRIC_LABELS[self.metric]
        return Plot(unit, label, self.checkpoints, means)

    def _get_trust_rows(self) -> list[list[str]]:
        rows = []
        for name, agent in self.agents.items():
            runs = [run.trust for run in agent.runs if run.trust]
            most_trusted = [max(trust, key=lambda teacher: trust[teacher][-1]) for trust in runs]
            for teacher in runs[0] if runs else ():
                overall = fmean(fmean(trust[teacher]) for trust in runs)
                final = fmean(trust[teacher][-1] for trust in runs)
                first = f"{most_trusted.count(teacher)} of {len(runs)}"
                rows.append([name, teacher, f"{overall:.2f}", f"{final:.2f}", first])
        return rows


class Trial(BaseModel):
    number: int
    study: int
    settings: dict[str, JsonValue]
    state: Literal["running", "completed", "pruned", "failed"] = "running"
    """`failed`: it diverged, or did not fit in memory."""
    value: float | None = None
    """The objective, if it completed."""

    def format_settings(self) -> str:
        return ", ".join(
            f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value}"
            for name, value in self.settings.items()
        )


class SearchResult(JobResult):
    kind: Literal["search"] = "search"
    spec: SearchSpec
    metric: Metric
    trials: list[Trial]
    best: Trial
    """The winner. Its `value` is the best of many noisy ones, and so is biased."""
    score: Estimate
    """The winner's objective on new seeds, which played no part in selecting it."""
    final: TrainResult
    """The winner's training on those seeds. Its `spec` has all the winner's settings."""

    def model_post_init(self, context: Any, /) -> None:
        self.final.job, self.final.directory = self.job, self.directory

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        self.model_post_init(None)  # `final.saved` needs the job and the directory too.

    def saved(self, seed: int | None = None) -> str:
        """The id or the file of the winner's agent for one of the new seeds, or for the first."""
        (name,) = self.final.agents
        return self.final.saved(name, self.final.spec.seed_list[0] if seed is None else seed)

    def rows(self) -> list[dict[str, Any]]:
        return [
            {"trial": t.number, "study": t.study, "state": t.state, "value": t.value, **t.settings}
            for t in self.trials
        ]

    def tables(self) -> list[Table]:
        best, seed_count = self.best, self.spec.final_seeds
        measure = "final" if self.spec.objective == "final" else "mean over the curve"
        winner = Table(
            f"{METRIC_LABELS[self.metric]}, {measure}: the best of {len(self.trials):,} trials",
            ["Trial", "Settings", "In the search", f"On new seeds ({seed_count})"],
            [[str(best.number), best.format_settings(), f"{best.value:.4g}", str(self.score)]],
        )
        completed = [trial for trial in self.trials if trial.state == "completed"]
        completed.sort(key=lambda t: t.value or 0, reverse=self.metric not in LOWER_IS_BETTER)
        counts = Counter(trial.state for trial in self.trials)
        title = "The best trials; " + ", ".join(f"{n:,} {state}" for state, n in counts.items())
        rows = [[str(t.number), t.format_settings(), f"{t.value:.4g}"] for t in completed[:10]]
        return [winner, Table(title, ["Trial", "Settings", "Value"], rows), *self.final.tables()]

    def _get_plot(self) -> Plot:
        completed = [trial for trial in self.trials if trial.state == "completed"]
        values = [trial.value or 0 for trial in completed]
        best = list(accumulate(values, min if self.metric in LOWER_IS_BETTER else max))
        lines = {"Completed trials": values, "The best so far": best}
        return Plot("Trial", METRIC_LABELS[self.metric], [t.number for t in completed], lines)


class Episode(BriefModel):
    seed: int
    episode: int
    score: float
    length: int
    capped: bool = False
    """Whether watchlearn's step limit ended it, so that its return is incomplete."""
    observations: list[list[float]] | None = None
    """If recorded: one more than the actions."""
    actions: list[Any] | None = None
    rewards: list[float] | None = None


class EvaluateResult(JobResult):
    kind: Literal["evaluate"] = "evaluate"
    spec: EvaluateSpec
    metric: Metric
    score: Estimate
    """The mean over the episodes. Its interval is about this one agent, not its algorithm."""
    episodes: list[Episode]
    copying: bool = False
    """Whether the policy is a clone of a teacher, and not the agent's own Q-network."""
    video: Video | None = None
    """Of the first episode, if the spec has `video`."""

    def rows(self) -> list[dict[str, Any]]:
        return [e.model_dump(include={"seed", "episode", "score", "length"}) for e in self.episodes]

    def tables(self) -> list[Table]:
        header = ["Agent", "Episodes", f"Mean {self.metric.replace('_', ' ')}"]
        row = [self.spec.agent, f"{len(self.episodes):,}", str(self.score)]
        if capped_count := sum(episode.capped for episode in self.episodes):
            header, row = [*header, CAPPED_LABEL], [*row, f"{capped_count:,}"]
        return [Table("Greedy episodes, with a 95% interval", header, [row])]

    def _get_plot(self) -> Plot:
        scores = sorted(episode.score for episode in self.episodes)
        ranks = range(1, len(scores) + 1)
        return Plot("Episodes, sorted", METRIC_LABELS[self.metric], ranks, {"Score": scores})


class Curve(BaseModel):
    """Means over seeds with 95% intervals, at up to 200 checkpoints."""

    x: list[int]
    mean: list[float]
    low: list[float | None]
    high: list[float | None]
    seeds: list[int]


class Overview(BaseModel):
    """A job in brief. While it runs, the curves are of the seeds that have come so far."""

    spec: Spec
    label: str = ""
    curves: dict[str, Curve] = {}
    trust: dict[str, dict[str, Curve]] = {}
    tables: list[Table] = []
    films: dict[str, list[TrajectorySegment]] = {}
    metrics: dict[str, dict[str, Curve]] = {}
    """By the name of a training metric, and then by agent."""
    steps_per_second: dict[str, float | None] = {}
    videos: dict[str, Video] = {}


Result = TrainResult | SearchResult | EvaluateResult | BanditResult | BanditFitResult
RESULT: TypeAdapter[Result] = TypeAdapter(Annotated[Result, Field(discriminator="kind")])
