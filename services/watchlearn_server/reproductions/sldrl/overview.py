"""The reproduction's summary report: reproduced and published curves, and the verdicts."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from watchlearn.models.job_result import Table
from watchlearn.models.results import TrainResult
from watchlearn_server.analysis import figures
from watchlearn_server.analysis.figures import COLOURS, Drawing
from watchlearn_server.analysis.report import Contents, Files, render_files
from watchlearn_server.analysis.statistics import mean_band, mean_estimate
from watchlearn_server.reproductions.sldrl.claims import COPIED, ENACT, IMITATE
from watchlearn_server.reproductions.verdicts import ReproductionResult, Results

TEACHERS = ["compass", "expert", "experienced", "peer"]
APPENDIX_EXPERIMENTS = ["length", "memory", "threshold", "ablation", "noise"]
LINE_STYLE_CAPTION = "Ours are solid, with 95% intervals. The authors' means are dashed."
NOTES = [
    "The paper is Erbas and Gulen, Electronics 15(13):2940, 2026. Their curves are means over the "
    "runs in GitHub gulenceren/SLDRL-Datasets. Their code and map are not public, so this is the "
    "paper as we read it, on a map of our own with the same shortest paths.",
    "An effect is the mean over the paper's own window, paired by seed. A claim holds if its whole "
    "95% interval agrees with it; a claim of no difference holds if the interval includes zero. "
    "The intervals are not corrected for the number of claims.",
    "BC's demonstrations cost it no steps, as in the paper. Each experiment's folder has its own "
    "report, with tests at every checkpoint, and a spec.yaml to copy and change.",
]


def _load_published_means(task: str) -> Any:
    path = Path(__file__).parent / "reference" / f"sldrl_{task}_means.csv"
    return np.genfromtxt(path, delimiter=",", names=True)


def _plot_scores(axes: Axes, result: TrainResult) -> None:
    bands = {
        name.removeprefix("sldrl,"): agent.summary.mean for name, agent in result.agents.items()
    }
    figures.draw_bands(axes, result.checkpoints, bands, fontsize=9)
    label = "Path length" if result.metric == "path_length" else "Return"
    axes.set(title=result.spec.name, xlabel=result.spec.unit.capitalize(), ylabel=label)


def _plot_published_curves(axes: Axes, x: Any, curves: dict[int, Any]) -> None:
    """Draw dashed curves. Each key of `curves` is the colour index of the matching solid curve."""
    for colour_index, curve in curves.items():
        axes.plot(x, curve, color=COLOURS[colour_index], linestyle="--", linewidth=1.2)


def _plot_foraging(results: Results) -> list[Drawing]:
    published = _load_published_means("foraging")
    (path_figure, path_grid), (count_figure, count_grid) = (
        figures.create_panels(4, 2, 4.8, 3.3) for _ in range(2)
    )
    for teacher, path_axes, count_axes in zip(TEACHERS, path_grid, count_grid, strict=True):
        result = results[teacher]
        _plot_scores(path_axes, result)
        _plot_published_curves(
            path_axes,
            published["step"],
            {0: published["dqn_path_length"], 2: published[f"{teacher}_path_length"]},
        )
        bands = {
            "imitate": mean_band(IMITATE(result, "sldrl")),
            "enact": mean_band(ENACT(result, "sldrl")),
        }
        figures.draw_bands(count_axes, result.checkpoints, bands)
        _plot_published_curves(
            count_axes,
            published["step"],
            {i: published[f"{teacher}_{activity}"] for i, activity in enumerate(bands)},
        )
        count_axes.set(
            title=result.spec.name, xlabel="Steps", ylabel="Times in 100 steps", ylim=(0, 18)
        )
    return [
        figures.render_figure(
            path_figure, "foraging", f"Greedy path length; lower is better. {LINE_STYLE_CAPTION}"
        ),
        figures.render_figure(
            count_figure, "social", f"How often SLDRL imitates and enacts. {LINE_STYLE_CAPTION}"
        ),
    ]


def _plot_cart_pole(result: TrainResult) -> Drawing:
    published = _load_published_means("cartpole")
    figure, (left, right) = figures.create_panels(2, 2, 4.8, 3.3)
    _plot_scores(left, result)
    _plot_published_curves(
        left, published["episode"], {0: published["dqn_return"], 2: published["sldrl_return"]}
    )
    figures.draw_bands(right, result.checkpoints, {"sldrl": mean_band(COPIED(result, "sldrl"))})
    _plot_published_curves(right, published["episode"], {0: 100 * published["enact_share"]})
    right.set(title="Enacted steps", xlabel="Episodes", ylabel="Per cent")
    return figures.render_figure(
        figure, "cartpole", f"Training episodes on cart-pole. {LINE_STYLE_CAPTION}"
    )


def _plot_appendix(results: Results) -> Drawing:
    figure, grid = figures.create_panels(len(APPENDIX_EXPERIMENTS), 2, 4.8, 3.3)
    for axes, name in zip(grid, APPENDIX_EXPERIMENTS, strict=True):
        _plot_scores(axes, results[name])
    return figures.render_figure(
        figure, "appendix", "Appendix B. The authors published no data for it."
    )


def build_tables(results: Results) -> list[Table]:
    foraging, cart_pole = _load_published_means("foraging"), _load_published_means("cartpole")
    published = {t: (foraging["dqn_path_length"], foraging[f"{t}_path_length"]) for t in TEACHERS}
    published["cartpole"] = cart_pole["dqn_return"], cart_pole["sldrl_return"]
    names = ["dqn", "bc", "sldrl", "sldrl-1-step"]
    means = [
        [
            experiment,
            *(str(agents[n].summary.overall) if n in agents else "" for n in names),
            *(f"{curve.mean():.1f}" for curve in curves),
        ]
        for experiment, curves in published.items()
        for agents in [results[experiment].agents]
    ]
    header = ["Experiment", *names, "Their DQN", "Their SLDRL"]
    seconds = results["overhead"].cpu_seconds
    times = [
        [name, str(mean_estimate(1000 * np.array(seconds[name]))), published_time]
        for name, published_time in {"dqn": "205 s", "sldrl": "210 s"}.items()
    ]
    return [
        Table("Mean over the curve: path length, or return on cart-pole", header, means),
        Table("Time to train one run", ["Agent", "Ours, in milliseconds", "Theirs"], times),
    ]


def build_report(reproduction: ReproductionResult, results: Results) -> Files:
    with figures.use_style():
        drawings = [
            *_plot_foraging(results),
            _plot_cart_pole(results["cartpole"]),
            _plot_appendix(results),
        ]
    rows = [
        {
            "section": claim.section,
            "claim": claim.claim,
            "reading": interpretation,
            "unit": claim.unit,
        }
        | outcome.effect.model_dump()
        | {"verdict": outcome.verdict}
        for claim in reproduction.claims
        for interpretation, outcome in {"main": claim, **claim.exploratory}.items()
    ]
    contents = Contents(reproduction.tables(), drawings, {"claims": rows}, NOTES)
    return render_files("The SLDRL paper, reproduced", contents) | {
        "result.json": reproduction.model_dump_json().encode()
    }
