"""A job's report: one self-contained page, its figures, its numbers and its spec, as files."""

import base64
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from watchlearn.models.bandit_results import BanditFitResult, BanditResult
from watchlearn.models.job_result import Table
from watchlearn.models.results import EvaluateResult, Result, SearchResult, TrainResult
from watchlearn.models.statistics import PointwiseTests
from watchlearn.models.videos import Video
from watchlearn.output_directory import REPORT_FILE, write_new_files
from watchlearn.yaml_text import dump_yaml
from watchlearn_server.analysis import bandit_data, bandit_figures, figures
from watchlearn_server.analysis.figures import Drawing
from watchlearn_server.sheets import write_csv

Files = dict[str, bytes]
Rows = Sequence[Mapping[str, Any]]

_RUN_SERIES = {"steps", "scores", "activity", "trust", "members", "metrics", "findings"}
_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True
)
_TEMPLATES.filters["base64"] = lambda content: base64.b64encode(content).decode()


class MetricsSection(NamedTuple):
    svg: bytes | None
    steps_per_second: Mapping[str, float | None]


class Contents(NamedTuple):
    tables: Sequence[Table]
    drawings: Sequence[Drawing | None]
    data: Mapping[str, Rows]  # Each becomes a CSV file.
    notes: Sequence[str] = ()
    videos: Mapping[str, Video] = {}  # These two are only in the page.
    metrics: MetricsSection | None = None


def render_report(result: Result, extra_contents: Contents | None = None) -> Files:
    """Render the report. `extra_contents` has figures and notes that precede the job's."""
    with figures.use_style():
        contents = _CONTENT_BUILDERS[result.kind](result)
    if extra_contents:
        contents = contents._replace(
            drawings=[*extra_contents.drawings, *contents.drawings], notes=extra_contents.notes
        )
    versions = ", ".join(f"{name} {version}" for name, version in result.versions.items())
    comment, resolved = (
        f"# Job {result.job}, run with {versions}\n",
        result.spec.model_dump(mode="json"),
    )
    spec = comment + dump_yaml(result.submitted_spec or resolved)
    specs = {
        "spec.yaml": spec.encode(),
        "resolved-spec.yaml": (comment + dump_yaml(resolved)).encode(),
    }
    title = result.spec.name or f"{result.kind.capitalize()} job {result.job}"
    return render_files(title, contents, spec) | specs


def render_files(title: str, contents: Contents, spec: str = "") -> Files:
    drawings = [drawing for drawing in contents.drawings if drawing]
    page = _TEMPLATES.get_template("report.html").render(
        contents._asdict(), title=title, drawings=drawings, spec=spec
    )
    files = {REPORT_FILE: page.encode()}
    for drawing in drawings:
        files |= {f"{drawing.name}.svg": drawing.svg, f"{drawing.name}.png": drawing.png}
    return files | {f"{name}.csv": write_csv(rows) for name, rows in contents.data.items() if rows}


def write_files(files: Files, directory: Path) -> Path:
    """Write `files` without overwriting any other file, and return the path of the HTML page."""
    return write_new_files(files, directory) / REPORT_FILE


def _build_evaluate_contents(result: EvaluateResult) -> Contents:
    steps = [
        {"seed": episode.seed, "episode": episode.episode}
        | {f"obs_{i}": value for i, value in enumerate(observation)}
        | _get_action_columns(action)
        | {"reward": reward}
        for episode in result.episodes
        for observation, action, reward in zip(
            episode.observations or (), episode.actions or (), episode.rewards or (), strict=False
        )
    ]
    data = {"scores": result.rows(), "steps": steps}
    videos = {result.spec.agent: result.video} if result.video else {}
    return Contents(result.tables(), [figures.draw_score_histogram(result)], data, videos=videos)


def _get_action_columns(action: Any) -> dict[str, Any]:
    if isinstance(action, list):
        return {f"action_{i}": value for i, value in enumerate(action)}
    return {"action": action}


def _build_bandit_contents(result: BanditResult) -> Contents:
    if result.participants:
        drawings = [bandit_figures.plot_parameter_recovery(result)]
        return Contents(result.tables(), drawings, bandit_data.list_simulation_data(result))
    points = {model.name: bandit_figures.get_reward_points(model) for model in result.models}
    drawing = bandit_figures.plot_rewards("rewards", "Mean reward, with 95% intervals.", points)
    agreement = [
        {"solver": model.solver, "estimator": model.estimator, "measure": measure, **dict(each)}
        for model in result.models
        for measure, each in model.humans.items()
    ]
    return Contents(result.tables(), [drawing], {"cells": result.rows(), "humans": agreement})


def _build_bandit_fit_contents(result: BanditFitResult) -> Contents:
    drawings = [
        bandit_figures.plot_model_comparison(result),
        bandit_figures.plot_simulated_behaviour(result),
    ]
    return Contents(result.tables(), drawings, bandit_data.list_fit_data(result))


def _build_train_contents(result: TrainResult) -> Contents:
    tables, notes = result.tables(), []
    if tested := [each for each in result.comparisons if each.t_test]:
        header = ["Pair", "Paired t-test", "Wilcoxon signed-rank test"]
        rows = [
            [f"{c.a} - {c.b}", format_windows(c.t_test), format_windows(c.wilcoxon)] for c in tested
        ]
        title = f"Who is ahead at which {result.spec.unit} (Benjamini-Hochberg, 5%)"
        tables.append(Table(title, header, rows))
    summaries = [agent.summary for agent in result.agents.values()]
    if any(summary.diverged for summary in summaries):
        notes.append("From where it diverged, a run counts with the worst score of the job.")
    if any(summary.stopped for summary in summaries):
        notes.append("A run that stopped early counts with its last score from there on.")
    if any(getattr(agent, "free_demos", False) for agent in result.spec.agents.values()):
        notes.append(
            "BC's demonstrations cost it no steps, as in the paper. SLDRL pays for its own."
        )
    drawings = [
        draw(result)
        for draw in (
            figures.draw_learning_curves,
            figures.draw_trust,
            figures.draw_social_activity,
            figures.draw_maps,
        )
    ]
    data = {
        "scores": result.rows(),
        "runs": [
            {
                "agent": name,
                **run.model_dump(exclude=_RUN_SERIES),
            }
            for name, agent in result.agents.items()
            for run in agent.runs
        ],
        "curves": list(_generate_curve_rows(result)),
        "episodes": list(_generate_episode_rows(result)),
        "comparisons": [
            {"a": c.a, "b": c.b, "difference": c.difference.value}
            | c.difference.model_dump(exclude={"value"})
            | c.model_dump(include={"p", "p_adjusted", "effect_size"})
            for c in result.comparisons
        ],
        "tests": [
            {"a": c.a, "b": c.b, "checkpoint": checkpoint, "test": test, "p_adjusted": p}
            for c in tested
            for test, tests in {"t": c.t_test, "wilcoxon": c.wilcoxon}.items()
            for checkpoint, p in zip(
                result.checkpoints, tests.p_adjusted if tests else (), strict=True
            )
        ],
    }
    videos = {name: agent.video for name, agent in result.agents.items() if agent.video}
    speeds = {name: result.get_steps_per_second(name) for name in result.agents}
    metrics = MetricsSection(figures.draw_metrics(result), speeds)
    return Contents(tables, drawings, data, notes, videos, metrics)


def _generate_episode_rows(result: TrainResult) -> Iterator[dict[str, Any]]:
    """Each episode of each teacher, with its group and whether it is worth keeping."""
    for name, agent in result.agents.items():
        for run in agent.runs:
            for group in run.findings.groups if run.findings else ():
                source = {"agent": name, "seed": run.seed, "teacher": group.teacher}
                verdict = {"group": group.group, "clone_return": group.clone_return.value}
                for episode in group.episodes:
                    yield source | {"episode": episode} | verdict | {"keep": group.keep}


def _build_search_contents(result: SearchResult) -> Contents:
    final = _build_train_contents(result.final)
    return final._replace(
        tables=result.tables(),
        drawings=[figures.draw_trials(result), *final.drawings],
        data={"search": result.rows(), **final.data},
    )


_CONTENT_BUILDERS: dict[str, Callable[[Any], Contents]] = {
    "train": _build_train_contents,
    "search": _build_search_contents,
    "evaluate": _build_evaluate_contents,
    "bandit": _build_bandit_contents,
    "bandit-fit": _build_bandit_fit_contents,
}


def _generate_curve_rows(result: TrainResult) -> Iterable[dict[str, Any]]:
    for name, agent in result.agents.items():
        for statistic, band in {"mean": agent.summary.mean, "iqm": agent.summary.iqm}.items():
            for i, checkpoint in enumerate(result.checkpoints):
                row = {"agent": name, "checkpoint": checkpoint, "statistic": statistic}
                yield row | {field: values and values[i] for field, values in band}


def format_windows(tests: PointwiseTests | None) -> str:
    by_agent: dict[str, list[str]] = {}
    for window in tests.windows if tests else ():
        span = f"{window.first:,}" + (f" to {window.last:,}" if window.last > window.first else "")
        by_agent.setdefault(window.better, []).append(span)
    return ". ".join(f"{name}: {'; '.join(spans)}" for name, spans in by_agent.items()) or "Neither"
