"""Figures of `bandit` and `bandit-fit` jobs."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from watchlearn.models.bandit_results import BanditFitResult, BanditModel, BanditResult
from watchlearn_server.analysis import figures
from watchlearn_server.analysis.figures import COLOURS, Drawing


class RewardPoint(NamedTuple):
    block: str
    teacher: str
    game: str
    reward: float
    error: float = 0.0  # Half the width of the confidence interval.


def get_reward_points(model: BanditModel) -> list[RewardPoint]:
    return [
        RewardPoint(c.block, c.teacher, c.game, c.reward, c.intervals["reward"][1] - c.reward)
        for c in model.cells
    ]


def plot_rewards(
    name: str,
    caption: str,
    solid: Mapping[str, Sequence[RewardPoint]],
    dashed: Mapping[str, Sequence[RewardPoint]] | None = None,
) -> Drawing:
    """Plot one panel per model, with the blocks side by side and a line for each teacher."""
    cells = list({(p.block, p.game): None for points in solid.values() for p in points})
    blocks = list({block: None for block, _ in cells})
    cell_positions = {cell: i + 0.5 * blocks.index(cell[0]) for i, cell in enumerate(cells)}
    teachers = list({p.teacher: None for points in solid.values() for p in points})
    colours = dict(
        zip(teachers, itertools.cycle([COLOURS[6], COLOURS[4], COLOURS[0], *COLOURS[1:4]]))
    )
    figure, grid = figures.create_panels(
        len(solid), 2 if len(cells) <= 8 else 1, max(4.8, 0.6 * len(cells)), 2.7
    )
    for axes, (title, points) in zip(grid, solid.items(), strict=True):
        lines: dict[str, Any] = {}
        for series, style in (points, "-o"), ((dashed or {}).get(title, []), "--"):
            for (_, teacher), line in itertools.groupby(series, lambda p: (p.block, p.teacher)):
                positions, means, errors = zip(
                    *((cell_positions[p.block, p.game], p.reward, p.error) for p in line),
                    strict=True,
                )
                container = axes.errorbar(
                    positions, means, errors, fmt=style, color=colours[teacher], markersize=4
                )
                lines.setdefault(teacher, container[0])
        axes.set_xticks(list(cell_positions.values()), [game for _, game in cells], fontsize=8)
        block_centres = [
            np.mean([cell_positions[cell] for cell in cells if cell[0] == block])
            for block in blocks
        ]
        block_axis = axes.secondary_xaxis("bottom")
        block_axis.set_xticks(block_centres, [f"\n{block}" for block in blocks], fontsize=8)
        block_axis.tick_params(length=0, pad=9)
        axes.set(title=title, ylabel="Reward")
        axes.grid(axis="y")
    limits = [axes.get_ylim() for axes in grid]
    for axes in grid:
        axes.set_ylim(np.min(limits), np.max(limits))
    figure.legend(
        lines.values(),
        [f"teacher: {teacher}" for teacher in lines],
        loc="outside upper right",
        ncols=4,
    )
    return figures.render_figure(figure, name, caption)


def plot_model_comparison(result: BanditFitResult) -> Drawing:
    figure, (axes,) = figures.create_panels(1, 1, 10, 1.2 + 0.35 * len(result.group))
    for row, group in enumerate(result.group):
        bic_differences = [
            p.models[group.model].bic - p.models[p.best].bic for p in result.participants
        ]
        axes.plot(
            bic_differences,
            row + np.linspace(-0.25, 0.25, len(bic_differences)),
            "o",
            color=COLOURS[0],
            ms=3,
            alpha=0.6,
        )
    axes.set_yticks(range(len(result.group)), [group.model for group in result.group])
    axes.invert_yaxis()
    axes.set_xlabel("BIC above the participant's best model")
    axes.grid(axis="x")
    return figures.render_figure(figure, "models", "A dot for each participant. Lower is better.")


def plot_simulated_behaviour(result: BanditFitResult) -> Drawing:
    figure, grid = figures.create_panels(3, 3, 3, 3)
    for axes, rate in zip(grid, ["reward_rate", "switch_rate", "copy_rate"], strict=True):
        pairs = [
            (getattr(p.observed, rate), getattr(p.models[p.best].simulated, rate))
            for p in result.participants
        ]
        axes.plot(*np.array(pairs, float).T, "o", color=COLOURS[0], ms=4, alpha=0.7)
        axes.axline((0, 0), slope=1, color="#999999", linewidth=1)
        title = rate.replace("_", " ").capitalize()
        axes.set(title=title, xlabel="Observed", ylabel="Simulated", xlim=(0, 1), ylim=(0, 1))
    return figures.render_figure(
        figure, "behaviour", "Each participant beside simulations of their best model."
    )


def plot_parameter_recovery(result: BanditResult) -> Drawing | None:
    """Plot one panel per parameter, with a colour for each model that has it."""
    points: dict[str, dict[str, list[tuple[float, float]]]] = {}
    for participant in result.participants if result.recovery else ():
        fitted = participant.fits[participant.model].parameters
        for name, value in participant.parameters.items():
            points.setdefault(name, {}).setdefault(participant.model, []).append(
                (value, fitted[name])
            )
    if not points:
        return None
    figure, grid = figures.create_panels(len(points), 3, 3.2, 3.2)
    models = dict.fromkeys(model for by_model in points.values() for model in by_model)
    styles = dict(zip(models, itertools.product("os^vDP*Xh", COLOURS), strict=False))
    lines = {}
    for axes, (name, by_model) in zip(grid, points.items(), strict=True):
        for model, pairs in by_model.items():
            marker, colour = styles[model]
            (lines[model],) = axes.plot(*np.transpose(pairs), marker, color=colour, ms=3, alpha=0.7)
        axes.axline((0, 0), slope=1, color="#999999", linewidth=1)
        axes.set(title=name, xlabel="True", ylabel="Fitted")
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=2, fontsize=7)
    return figures.render_figure(figure, "recovery", "A dot for each simulated participant.")
