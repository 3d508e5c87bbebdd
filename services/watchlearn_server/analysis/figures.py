"""Figures, drawn without pyplot or a display."""

import io
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter, StrMethodFormatter

from watchlearn.models import plots
from watchlearn.models.results import (
    METRIC_LABELS,
    EvaluateResult,
    GridPaths,
    SearchResult,
    TrainResult,
)
from watchlearn.models.statistics import Band
from watchlearn_server.analysis.curves import activity_rate, get_trust_curves
from watchlearn_server.analysis.live import get_metric_curves
from watchlearn_server.analysis.statistics import mean_band

COLOURS = plots.COLOURS
STYLE: Any = {
    "text.parse_math": False,  # A dollar sign in a user's name is not mathtext.
    "font.size": 10,
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 11,
    "axes.titlelocation": "left",
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
    "svg.hashsalt": "watchlearn",
}
MAX_POINTS = 2000
MAX_PANELS = 12
LINE_STYLES = list(itertools.product(["-", "--", "-.", ":"], COLOURS))


class Drawing(NamedTuple):
    name: str
    caption: str
    svg: bytes
    png: bytes


def use_style() -> Any:
    return matplotlib.rc_context(STYLE)


def render_figure(figure: Figure, name: str, caption: str) -> Drawing:
    svg, png = io.BytesIO(), io.BytesIO()
    figure.savefig(png, format="png", dpi=130)
    figure.set_layout_engine("none")  # The layout is done, and is half the work.
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return Drawing(name, caption, svg.getvalue(), png.getvalue())


def create_panels(
    count: int, columns: int, width: float, height: float
) -> tuple[Figure, list[Axes]]:
    columns = min(count, columns)
    rows = -(-count // columns)
    figure = Figure(figsize=(width * columns, height * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, i + 1) for i in range(count)]


def draw_bands(axes: Axes, x: Sequence[int], bands: Mapping[str, Band], **legend: Any) -> None:
    lines, stride = [], slice(None, None, -(-len(x) // MAX_POINTS))
    line_styles = itertools.cycle(LINE_STYLES)
    for band, (dashes, colour) in zip(bands.values(), line_styles, strict=False):
        marker = "o" if len(x) < 10 else ""
        lines += axes.plot(x[stride], band.value[stride], color=colour, ls=dashes, marker=marker)
        if band.low and band.high:
            low, high = band.low[stride], band.high[stride]
            axes.fill_between(x[stride], low, high, color=colour, alpha=0.18, linewidth=0)
    axes.legend(lines, [f" {name}" for name in bands], **legend)  # "_x" alone would be hidden.
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.grid(axis="y")


def draw_learning_curves(result: TrainResult) -> Drawing:
    figure, (axes,) = create_panels(1, 1, 8, 4.5 + max(len(result.agents) - 18, 0) * 0.22)
    bands = {name: agent.summary.mean for name, agent in result.agents.items()}
    legend_options = {"loc": "upper left", "bbox_to_anchor": (1, 1)} if len(bands) > 4 else {}
    draw_bands(axes, result.checkpoints, bands, **legend_options)
    if isinstance(result.spec.target, float):
        axes.axhline(result.spec.target, color="#999999", linewidth=1, linestyle=":")
    seeds = len(result.spec.seed_list)
    axes.set(xlabel=result.spec.unit.capitalize(), ylabel=METRIC_LABELS[result.metric])
    axes.set_title(result.spec.title)
    caption = f"Means over {seeds:,} seeds, with 95% intervals." if seeds > 1 else "One seed."
    return render_figure(figure, "curves", caption)


def draw_metrics(result: TrainResult) -> bytes | None:
    """One panel for each training metric, as SVG. An agent has the colour of its learning curve."""
    curves = get_metric_curves(result)
    if not curves:
        return None
    figure, grid = create_panels(len(curves), 3, 3.3, 2.3)
    styles, lines = dict(zip(result.agents, itertools.cycle(LINE_STYLES), strict=False)), {}
    for axes, (metric, by_agent) in zip(grid, curves.items(), strict=True):
        for name, curve in by_agent.items():
            (dashes, colour), marker = styles[name], "o" if len(curve.x) < 10 else ""
            (lines[name],) = axes.plot(curve.x, curve.mean, c=colour, ls=dashes, marker=marker)
        axes.set_title(metric)
        axes.xaxis.set_major_locator(MaxNLocator(3, integer=True))
        axes.yaxis.set_major_locator(MaxNLocator(4))
    labels = [f" {name}" for name in lines]
    figure.legend(list(lines.values()), labels, loc="outside upper left", ncols=min(len(lines), 4))
    figure.supxlabel(result.spec.unit.capitalize(), fontsize=10)
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return svg.getvalue()


def draw_trials(result: SearchResult) -> Drawing:
    ranges = result.spec.ranges
    figure, grid = create_panels(len(ranges), 3, 8 / min(len(ranges), 3), 3)
    completed = [trial for trial in result.trials if trial.state == "completed"]
    for axes, (name, values) in zip(grid, ranges.items(), strict=True):
        settings: Any = [trial.settings[name] for trial in completed]
        if isinstance(values, list):
            settings = [values.index(setting) for setting in settings]
            axes.set_xticks(range(len(values)), map(str, values), rotation=30)
        elif values.log:
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
            axes.xaxis.set_minor_formatter(NullFormatter())
        colours = [COLOURS[trial.number == result.best.number] for trial in completed]
        axes.scatter(settings, [trial.value or 0 for trial in completed], c=colours)
        axes.set_xlabel(name)
    grid[0].set_ylabel("Objective")
    return render_figure(figure, "search", "The completed trials, with the winner in orange.")


def draw_social_activity(result: TrainResult) -> Drawing | None:
    rates = {
        name: {key: mean_band(activity_rate(result, name, key)) for key in ("imitate", "enact")}
        for name, agent in result.agents.items()
        if any("enact" in run.activity for run in agent.runs)
    }
    if not rates:
        return None
    figure, grid = create_panels(min(len(rates), MAX_PANELS), 2, 8 / min(len(rates), 2), 3)
    for axes, (name, bands) in zip(grid, rates.items(), strict=False):
        draw_bands(axes, result.checkpoints, bands)
        axes.set(title=name, xlabel=result.spec.unit.capitalize(), ylabel="Times in 100 steps")
        axes.set_ylim(bottom=0)
    return render_figure(
        figure,
        "social",
        "How often SLDRL chose to imitate and to enact. A run that ended early counts as zero.",
    )


def draw_trust(result: TrainResult) -> Drawing | None:
    curves = {
        name: teachers for name in result.agents if (teachers := get_trust_curves(result, name))
    }
    if not curves:
        return None
    figure, grid = create_panels(min(len(curves), MAX_PANELS), 2, 8 / min(len(curves), 2), 3.2)
    for axes, (name, teachers) in zip(grid, curves.items(), strict=False):
        draw_bands(axes, result.checkpoints, {t: mean_band(each) for t, each in teachers.items()})
        axes.set(title=name, xlabel=result.spec.unit.capitalize(), ylabel="Trust", ylim=(0, 1))
        axes.axhline(0.5, color="#999999", linewidth=1, linestyle=":")
    caption = "Trust in each teacher. Above the dotted line its clone earns more than the agent."
    return render_figure(figure, "trust", caption)


def _draw_map(axes: Axes, paths: GridPaths) -> None:
    walls = np.array([[cell == "#" for cell in row] for row in paths.map])
    axes.imshow(walls, cmap="Greys", vmin=-0.1, vmax=1.3)
    for i, behaviour in enumerate(paths.behaviours):
        rows, columns = np.array(behaviour).T + (i % 5 - 2) * 0.09  # Offset overlapping paths.
        axes.plot(columns, rows, color=COLOURS[1], linewidth=1.2, marker="o", markevery=[0], ms=4)
    rows, columns = np.array(paths.path).T
    axes.plot(columns, rows, color=COLOURS[0], linewidth=2.5)
    for (row, column), marker, size in (paths.path[0], "s", 9), (paths.target, "*", 15):
        axes.plot(column, row, marker, color=COLOURS[2], markersize=size)
    axes.set_axis_off()


def draw_maps(result: TrainResult) -> Drawing | None:
    grid_paths = {name: agent.sketch for name, agent in result.agents.items() if agent.sketch}
    if not grid_paths:
        return None
    figure, grid = create_panels(min(len(grid_paths), MAX_PANELS), 3, 2.9, 3.5)
    for axes, (name, paths) in zip(grid, grid_paths.items(), strict=False):
        _draw_map(axes, paths)
        arrived = paths.path[-1] == paths.target
        outcome = f"{len(paths.path) - 1} steps" if arrived else "does not arrive"
        axes.set_title(f"{name}\n{outcome}", fontsize=9)
    caption = (
        f"Seed {result.spec.seed_list[0]} after training: the greedy path (blue) from the start "
        "(square) to the food (star), and SLDRL's stored behaviours (orange, each from its dot)."
    )
    return render_figure(figure, "map", caption)


def draw_score_histogram(result: EvaluateResult) -> Drawing:
    figure, (axes,) = create_panels(1, 1, 8, 3.5)
    axes.hist([episode.score for episode in result.episodes], bins=21, color=COLOURS[0])
    axes.set(xlabel=METRIC_LABELS[result.metric], ylabel="Episodes")
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    return render_figure(figure, "scores", "The score of each greedy episode.")
