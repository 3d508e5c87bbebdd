"""The Markdown table that `make bench` prints, one row for each measurement."""

from typing import NamedTuple


class Target(NamedTuple):
    description: str
    is_met: bool


def format_quantity(value, unit):
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"


class Report:
    def __init__(self):
        self.missed_count = 0
        print("| Ours, against | Ours | Theirs | Ratio | Target |\n|---|---|---|---|---|")

    def add_speedup(self, label, ours, theirs, min_ratio, unit="µs", is_lower_bound=False):
        """With `is_lower_bound`, the peer was stopped at `theirs`, before it finished."""
        ratio, prefix = theirs / ours, "over " if is_lower_bound else ""
        self.add_row(
            label,
            format_quantity(ours, unit),
            prefix + format_quantity(theirs, unit),
            f"{prefix}{ratio:.1f}x",
            min_ratio and Target(f"at least {min_ratio}x", ratio >= min_ratio),
        )

    def add_overhead(self, label, ours, baseline, max_ratio, unit):
        ratio = ours / baseline
        self.add_row(
            label,
            format_quantity(ours, unit),
            format_quantity(baseline, unit),
            f"{ratio:.2f}x",
            max_ratio and Target(f"at most {max_ratio}x", ratio <= max_ratio),
        )

    def add_duration(self, label, seconds, max_seconds):
        target = Target(f"under {max_seconds} s", seconds < max_seconds)
        self.add_row(label, format_quantity(seconds, "s"), "", "", target)

    def add_row(self, label, ours, theirs, ratio, target):
        verdict = ""
        if target:
            verdict = f"{target.description}: {'met' if target.is_met else 'MISSED'}"
            self.missed_count += not target.is_met
        print(f"| {label} | {ours} | {theirs} | {ratio} | {verdict} |", flush=True)
