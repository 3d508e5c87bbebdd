"""Upgrades a replay buffer of format 2, which stored stacked frames in full, to a ring of frames.

Unlike the other migrations it needs the agent, whose observation space gives the size of a frame.
"""

from typing import Any

import numpy as np

from watchlearn.errors import InvalidInput
from watchlearn_server.serialization.arrays import pop_prefixed
from watchlearn_server.state_tree import NamedArrays, Ring, iterate_leaves


def upgrade_frame_stacks(state: Any, arrays: NamedArrays) -> NamedArrays:
    arrays = dict(arrays)
    for name, ring, _ in iterate_leaves(state):
        if not (isinstance(ring, Ring) and "next_frame_ids" in ring.columns):
            continue
        if f"{name}.rows_written" in arrays and f"{name}.frames.ring.rows_written" not in arrays:
            try:
                _upgrade_replay(arrays, name, stack_size=ring.columns["next_frame_ids"].shape[1])
            except (LookupError, TypeError, ValueError) as error:
                raise InvalidInput(f"the saved replay buffer is damaged ({error})") from None
    return arrays


def _pop_column(arrays: NamedArrays, name: str) -> list[Any]:
    pages = pop_prefixed(f"{name}#", arrays)
    return [pages[first_row] for first_row in sorted(pages, key=int)]


def _upgrade_replay(arrays: NamedArrays, name: str, stack_size: int) -> None:
    """Every frame gets an id of its own, in the order in which the transitions were added."""
    columns = [_pop_column(arrays, f"{name}.{c}") for c in ("observations", "next_observations")]
    row_count = sum(map(len, columns[0]))
    frame_count = 2 * stack_size * row_count
    if row_count:
        shift = int(arrays[f"{name}.rows_written"][0])
        pairs = np.roll(np.hstack([np.concatenate(pages) for pages in columns]), -shift, axis=0)
        ids = np.roll(np.arange(frame_count).reshape(row_count, -1), shift, axis=0)
        arrays[f"{name}.frames.ring.pixels#0"] = pairs.reshape(frame_count, -1)
        arrays[f"{name}.frame_ids#0"] = ids[:, :stack_size]
        arrays[f"{name}.next_frame_ids#0"] = ids[:, stack_size:]
        arrays[f"{name}.min_ids#0"] = ids[:, 0]
    for counter in "ring.rows_written", "counters.frames", "counters.ring_size":
        arrays[f"{name}.frames.{counter}"] = np.array([frame_count])
