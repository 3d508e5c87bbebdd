"""A small SVG line plot for notebooks. The client has no plotting library."""

from __future__ import annotations

import html
from collections.abc import Mapping, Sequence
from typing import NamedTuple

# Okabe and Ito's colours, which are distinguishable under the common kinds of colour blindness.
COLOURS = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9", "#555555"]
MAX_POINTS = 200
MAX_LABEL_LENGTH = 24
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 660, 280, 70, 480, 30, 240


class Plot(NamedTuple):
    x_label: str
    y_label: str
    x: Sequence[float]
    lines: Mapping[str, Sequence[float]]
    """Only as many as there are colours are drawn."""

    def format_svg(self) -> str:
        lines = dict(list(self.lines.items())[: len(COLOURS)])
        indices = range(len(self.x) - 1, -1, -(len(self.x) // MAX_POINTS + 1))
        values = [line[i] for line in lines.values() for i in indices]
        x_range, y_range = (min(self.x), max(self.x)), (min(values), max(values))
        parts = [
            '<rect width="100%" height="100%" fill="white"/>',
            f'<path d="M{_LEFT},{_TOP}V{_BOTTOM}H{_RIGHT}" fill="none" stroke="#999"/>',
            _format_text(self.y_label, _LEFT, _TOP - 14),
            _format_text(self.x_label, (_LEFT + _RIGHT) / 2, _BOTTOM + 20, "middle"),
        ]
        for value, x in zip(x_range, (_LEFT, _RIGHT), strict=True):
            parts.append(_format_text(f"{value:,}", x, _BOTTOM + 20, "middle"))
        for value, y in zip(y_range, (_BOTTOM, _TOP), strict=True):
            parts.append(_format_text(f"{value:,.5g}", _LEFT - 6, y + 4, "end"))
        for row, (name, line) in enumerate(lines.items()):
            points = [
                f"{_rescale(self.x[i], x_range, _LEFT, _RIGHT):.1f},"
                f"{_rescale(line[i], y_range, _BOTTOM, _TOP):.1f}"
                for i in indices
            ]
            # The first point is repeated, so that a line of one point is a dot.
            parts.append(
                f'<polyline points="{points[0]} {" ".join(points)}" fill="none" '
                f'stroke="{COLOURS[row]}" stroke-width="2" stroke-linecap="round"/>'
            )
            label = name[:MAX_LABEL_LENGTH]
            parts.append(_format_text(label, _RIGHT + 14, _TOP + 18 * row, colour=COLOURS[row]))
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT}" '
            f'font-family="sans-serif" font-size="12">{"".join(parts)}</svg>'
        )


def _rescale(value: float, bounds: tuple[float, float], start: int, end: int) -> float:
    low, high = bounds
    return start + (end - start) * ((value - low) / (high - low) if high > low else 0.5)


def _format_text(text: str, x: float, y: float, anchor: str = "start", colour: str = "#333") -> str:
    attributes = f'x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}"'
    return f"<text {attributes}>{html.escape(text)}</text>"
