"""The observations of a replay buffer, for stacks of frames: each frame is stored once.

A frame that equals a recent one is stored as a reference to it, so consecutive observations of one
environment take one new frame each, whatever the n-step horizon or the number of environments.
Nothing is assumed of the observations: if few frames repeat, the ring of frames grows.
"""

from typing import Any, NamedTuple

import numpy as np

import watchlearn_server.jit.indexing  # noqa: F401
from watchlearn.models.spaces import Box, Spaces
from watchlearn_server.jit import Array, IntArray, Record, copy_into, jit_struct, stored_as
from watchlearn_server.state_tree import Ring, State

MIN_WINDOW, MAX_WINDOW = 64, 8192
HASH_TABLE_SIZE = 65_537
GROWTH_DIVISOR = 8


def get_stack_size(spaces: Spaces) -> int:
    """The length of the leading axis of a uint8 image that has one, and otherwise 1."""
    space = spaces.observation
    if isinstance(space, Box) and space.dtype == "uint8" and space.image_shape:
        return space.shape[0] if space.image_shape.before > 1 else 1
    return 1


class FrameCounters(Record):
    frame_count: int = stored_as("frames")  # Stored so far. The next frame has this id.
    ring_size: int = stored_as("ring_size")


@jit_struct
class FrameRing(NamedTuple):
    counters: FrameCounters
    rows_written: IntArray  # One element: the write position, which growth and restoring move.
    frames: Array  # Enough for frames that never repeat. Rows past `ring_size` take no memory.

    def get_state(self) -> Ring:
        """`counters` must be restored before this is called."""
        ring_size = min(max(self.counters.ring_size, 1), len(self.frames))
        self.counters.ring_size = ring_size
        return Ring(self.rows_written, {"pixels": self.frames[:ring_size]})

    def get_index(self, frame_id: int) -> int:
        age = self.counters.frame_count - frame_id
        return int((self.rows_written[0] - age) % self.counters.ring_size)

    def append(self, frame: Array, oldest_needed_id: int) -> None:
        counters = self.counters
        if counters.frame_count - oldest_needed_id >= counters.ring_size:
            self.grow()
        copy_into(frame, self.frames[self.get_index(counters.frame_count)])
        counters.frame_count += 1
        self.rows_written[0] += 1

    def grow(self) -> None:
        """Opens a gap at the write position, and makes the next checkpoint write every page."""
        size = self.counters.ring_size
        gap = min(size // GROWTH_DIVISOR + 1, len(self.frames) - size)
        cursor = self.rows_written[0] % size
        for index in range(size - 1, cursor - 1, -1):
            copy_into(self.frames[index], self.frames[index + gap])
        self.counters.ring_size = size + gap
        self.rows_written[0] = (self.rows_written[0] // (size + gap) + 2) * (size + gap) + cursor


@jit_struct
class StackedColumn(NamedTuple):
    """Indexed like an array of observations. A row is valid until the next one is read."""

    ring: FrameRing
    frame_ids: IntArray  # [transition, frame]
    row: Array

    def __getitem__(self, index: Any) -> Array:  # type: ignore[override]
        self.load_row(index)
        return self.row.copy()

    def load_row(self, index: int) -> None:
        frame_size = self.ring.frames.shape[1]
        for depth in range(self.frame_ids.shape[1]):
            frame = self.ring.frames[self.ring.get_index(self.frame_ids[index, depth])]
            copy_into(frame, self.row[depth * frame_size :])


@jit_struct
class FrameStorage(NamedTuple):
    """It has the methods of `ArrayStorage`."""

    ring: FrameRing
    observations: StackedColumn
    next_observations: StackedColumn
    min_ids: IntArray  # For each transition: neither it nor a later one refers to an older frame.
    window: int  # Only this many of the latest frames are reused.
    recent_ids: IntArray  # By a frame's hash. A cache, whose entries are verified.
    hash_weights: Array
    frame: Array  # Scratch space.

    @staticmethod
    def create(capacity: int, spaces: Spaces) -> FrameStorage:
        stack_size, size = get_stack_size(spaces), spaces.observation.size
        frame_size, window = size // stack_size, min(max(capacity // 16, MIN_WINDOW), MAX_WINDOW)
        # MAX_WINDOW allows for transitions that were saved by a buffer with another capacity.
        max_ring_size = 2 * stack_size * (capacity + 1) + MAX_WINDOW
        ring = FrameRing(
            FrameCounters(ring_size=capacity + 2 * window),
            np.zeros(1, np.int64),
            np.zeros((max_ring_size, frame_size), np.uint8),
        )
        observations, next_observations = (
            StackedColumn(
                ring, np.zeros((capacity, stack_size), np.int64), np.zeros(size, np.uint8)
            )
            for _ in range(2)
        )
        return FrameStorage(
            ring,
            observations,
            next_observations,
            min_ids=np.zeros(capacity, np.int64),
            window=window,
            recent_ids=np.full(HASH_TABLE_SIZE, -2 * MAX_WINDOW),
            hash_weights=np.random.default_rng(0).integers(2**16, size=frame_size, dtype=np.uint16),
            frame=np.zeros(frame_size, np.uint8),
        )

    def get_columns(self) -> State:
        return {
            "frame_ids": self.observations.frame_ids,
            "next_frame_ids": self.next_observations.frame_ids,
            "min_ids": self.min_ids,
        }

    def get_state(self) -> State:
        return {"counters": self.ring.counters, "ring": self.ring}

    def store(self, row: int, oldest_row: int, observation: Array, next_observation: Array) -> None:
        self.min_ids[row] = max(self.ring.counters.frame_count - self.window, 0)
        oldest_needed_id = self.min_ids[oldest_row]
        self.store_stack(observation, self.observations.frame_ids[row], oldest_needed_id)
        self.store_stack(next_observation, self.next_observations.frame_ids[row], oldest_needed_id)

    def store_stack(self, stack: Array, frame_ids: IntArray, oldest_needed_id: int) -> None:
        ring, frame = self.ring, self.frame
        for depth in range(len(frame_ids)):
            copy_into(stack[depth * len(frame) : (depth + 1) * len(frame)], frame)
            digest = 0
            for i in range(len(frame)):
                digest += int(frame[i]) * int(self.hash_weights[i])
            slot = digest % len(self.recent_ids)
            if not self.is_reusable(self.recent_ids[slot]):
                self.recent_ids[slot] = ring.counters.frame_count
                ring.append(frame, oldest_needed_id)
            frame_ids[depth] = self.recent_ids[slot]

    def is_reusable(self, frame_id: int) -> bool:
        """Whether the frame with this id is recent, and equals `frame`."""
        if not 0 < self.ring.counters.frame_count - frame_id <= self.window:
            return False
        stored, is_equal = self.ring.frames[self.ring.get_index(frame_id)], True
        for i in range(len(stored)):
            is_equal &= stored[i] == self.frame[i]
        return is_equal
