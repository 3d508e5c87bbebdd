"""Terminal output. Results go to standard output, and messages to standard error."""

from __future__ import annotations

import contextlib
import itertools
import json
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from pydantic import BaseModel

Item = TypeVar("Item", bound="BaseModel")


def print_status(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def print_tables(*tables: tuple[str, list[str], list[list[str]]]) -> None:
    """Print each (title, header, rows). Markup is off, because cells hold users' names."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    width = None if sys.stdout.isatty() else 200
    console = Console(markup=False, highlight=False, emoji=False, width=width)
    for title, header, rows in tables:
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
        for heading in header:
            table.add_column(heading, overflow="fold")
        for row in rows:
            table.add_row(*row)
        if title:
            console.print(f"\n{title}", style="bold")
        console.print(table)


def print_list(
    arguments: Namespace, items: Iterable[Item], **columns: Callable[[Item], object]
) -> None:
    selected = list(itertools.islice(items, getattr(arguments, "limit", None)))
    if arguments.json:
        print(json.dumps([item.model_dump(mode="json") for item in selected]))
    else:
        rows = [[_format_cell(column(item)) for column in columns.values()] for item in selected]
        print_tables(("", list(columns), rows))


def _format_cell(value: object) -> str:
    if isinstance(value, datetime):
        return f"{value.astimezone():%Y-%m-%d %H:%M}"
    return "" if value is None else str(value)


@contextlib.contextmanager
def show_progress(label: str) -> Iterator[Callable[[float], None]]:
    """Yield a callback that updates a progress bar, or prints each 25% if there is no terminal."""
    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("left"),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        disable=not sys.stderr.isatty(),
        refresh_per_second=4,
    )
    task = bar.add_task(label, total=1.0)

    def update(fraction: float) -> None:
        previous_fraction = bar.tasks[0].completed
        bar.update(task, completed=fraction)
        if bar.disable and int(4 * fraction) > int(4 * previous_fraction):
            seconds_left = bar.tasks[0].time_remaining
            print_status(
                f"{label}: {fraction:.0%}"
                + (f", {seconds_left:.0f} s left" if seconds_left else "")
            )

    with contextlib.nullcontext() if bar.disable else bar:
        yield update
