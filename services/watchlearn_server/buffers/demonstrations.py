"""Demonstrations: for each teacher, a ring buffer of its latest observations and actions.

Every kind of teacher writes to a buffer, so no agent depends on the kind or number of its teachers.
A step's position counts all steps ever written to its buffer. Each step links to the previous one
of its episode, so the episodes of several demonstrators may interleave.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from watchlearn.models.spaces import Spaces
from watchlearn_server.buffers.replay import allocate_actions, allocate_observations
from watchlearn_server.jit import (
    Array,
    Generator,
    IntArray,
    Record,
    RecordArray,
    bind,
    copy_into,
    jit_struct,
    stored_as,
)
from watchlearn_server.networks.normalization import Normalizer, RunningMoments
from watchlearn_server.state_tree import State

NO_POSITION = -1
_MAX_LINK_DISTANCE = 4096  # How far back the previous step of an episode is searched for.
_SEGMENT_ATTEMPTS = 64
_CHUNK_VALUES = 2**22


class Demonstrations(NamedTuple):
    """Steps in the order shown, one row each, with no rewards."""

    observations: Array
    actions: Array
    episodes: IntArray

    @staticmethod
    def create_empty(spaces: Spaces) -> Demonstrations:
        observations = np.zeros((0, spaces.observation.size), spaces.observation_dtype)
        return Demonstrations(observations, allocate_actions(spaces, 0), np.zeros(0, np.int64))

    def select(self, indices: Array) -> Demonstrations:
        return Demonstrations(*(column[indices] for column in self))

    def iterate_chunks(self, spaces: Spaces) -> Iterator[Demonstrations]:
        """In the dtypes that `DemonstrationBuffer.add` takes. Pixels are converted by the chunk."""
        row_count = max(_CHUNK_VALUES // self.observations.shape[1], 1)
        dtypes = spaces.observation_dtype, spaces.action.row_dtype, np.int64
        for start in range(0, len(self.episodes), row_count):
            columns = (
                np.require(column[start : start + row_count], dtype, ["C", "W"])
                for column, dtype in zip(self, dtypes, strict=True)
            )
            yield Demonstrations(*columns)


class TeacherBufferOptions(NamedTuple):
    capacity: int
    noise: float = 0.0  # The probability that an action is replaced by a random one.
    matches_any_state: bool = False  # For SLDRL: its behaviours may be enacted anywhere.


class TeacherBuffer(Record):
    first_row: int = stored_as("first_row")
    capacity: int = stored_as("capacity")
    noise: float = stored_as("noise")
    matches_any_state: bool = stored_as("matches_any_state")
    steps_written: int = stored_as("written")
    max_episode: int = stored_as("latest_episode", -1)  # A higher one has no previous step.


class StepLink(Record):
    episode: int = stored_as("episode")
    previous_position: int = stored_as("previous")  # Or NO_POSITION.
    episode_length: int = stored_as("depth")  # Up to and including this step.


@jit_struct
class DemonstrationBuffer(NamedTuple):
    teacher_buffers: RecordArray[TeacherBuffer]
    observations: Array
    actions: Array
    links: RecordArray[StepLink]
    action_count: int  # Zero if the actions are continuous.
    moments: RunningMoments  # Of all observations that were added.
    normalizer: Normalizer
    rng: Generator

    @staticmethod
    def create(
        options: Sequence[TeacherBufferOptions], spaces: Spaces, seed: int
    ) -> DemonstrationBuffer:
        teacher_buffers, row_count = TeacherBuffer.create_array(len(options)), 0
        for buffer, option in zip(teacher_buffers, options, strict=True):
            buffer.first_row = row_count
            buffer.capacity, buffer.noise, buffer.matches_any_state = option
            row_count += option.capacity
        return DemonstrationBuffer(
            teacher_buffers,
            allocate_observations(spaces, row_count),
            allocate_actions(spaces, row_count),
            StepLink.create_array(row_count),
            spaces.action.n,
            RunningMoments.create(spaces.observation.size),
            Normalizer.create(spaces, is_clipped=False),
            Generator.from_labels(seed, "noise"),
        )

    def get_state(self) -> State:
        """Empty, because the buffer is the state of whoever fills it, not of an agent."""
        return {}

    def get_contents(self) -> State:
        return {
            "tracks": self.teacher_buffers,
            "observations": self.observations,
            "actions": self.actions,
            "links": self.links,
            "moments": self.moments,
            **self.normalizer.get_state(),
            "rng": self.rng,
        }

    def add(self, teacher: int, observations: Array, actions: Array, episodes: IntArray) -> None:
        buffer = self.teacher_buffers[teacher]
        for i in range(len(episodes)):
            previous, length = self.find_last_position(teacher, episodes[i]), 1
            if previous != NO_POSITION:
                length += self.links[self.get_row(teacher, previous)].episode_length
            row = self.get_row(teacher, buffer.steps_written)
            buffer.max_episode = max(buffer.max_episode, episodes[i])
            buffer.steps_written += 1
            copy_into(observations[i], self.observations[row])
            copy_into(actions[i], self.actions[row])
            if self.rng.uniform() < buffer.noise:
                self.randomize_action(row)
            self.moments.add(observations[i])
            link = self.links[row]
            link.episode, link.previous_position, link.episode_length = (
                episodes[i],
                previous,
                length,
            )
        self.moments.write_to(self.normalizer)

    def randomize_action(self, row: int) -> None:
        for i in range(self.actions.shape[1]):
            if self.action_count:
                self.actions[row, i] = self.rng.integer(self.action_count)
            else:
                self.actions[row, i] = 2 * self.rng.uniform() - 1

    def clear_teacher_buffer(self, teacher: int) -> None:
        self.teacher_buffers[teacher].steps_written = 0

    def get_row(self, teacher: int, position: int) -> int:
        buffer = self.teacher_buffers[teacher]
        return buffer.first_row + position % buffer.capacity

    def get_oldest_position(self, teacher: int) -> int:
        return max(
            self.teacher_buffers[teacher].steps_written - self.teacher_buffers[teacher].capacity, 0
        )

    def count_steps_before(self, teacher: int, position: int) -> int:
        """Counts only the steps that have not been overwritten."""
        end = min(position, self.teacher_buffers[teacher].steps_written)
        return max(end - self.get_oldest_position(teacher), 0)

    def find_last_position(self, teacher: int, episode: int) -> int:
        buffer = self.teacher_buffers[teacher]
        if episode > buffer.max_episode:
            return NO_POSITION
        first = max(self.get_oldest_position(teacher), buffer.steps_written - _MAX_LINK_DISTANCE)
        for position in range(buffer.steps_written - 1, first - 1, -1):
            if self.links[self.get_row(teacher, position)].episode == episode:
                return position
        return NO_POSITION

    def count_nonempty_buffers(self) -> int:
        count = 0
        for teacher in range(len(self.teacher_buffers)):
            count += self.teacher_buffers[teacher].steps_written > 0
        return count

    def sample_teacher(self, rng: Generator) -> int:
        """Uniformly, among those with a non-empty buffer."""
        skip_count = rng.integer(self.count_nonempty_buffers())
        for teacher in range(len(self.teacher_buffers)):
            skip_count -= self.teacher_buffers[teacher].steps_written > 0
            if skip_count < 0:
                break
        return teacher

    def sample_segment(self, teacher: int, rng: Generator, rows: IntArray) -> int:
        """Samples up to len(rows) consecutive steps of one episode, and returns their count.

        Their rows are written to the end of `rows`, in order.
        """
        oldest = self.get_oldest_position(teacher)
        last, max_length = NO_POSITION, 0
        for _ in range(_SEGMENT_ATTEMPTS):
            position = oldest + rng.integer(self.teacher_buffers[teacher].steps_written - oldest)
            link = self.links[self.get_row(teacher, position)]
            length = min(link.episode_length, position - oldest + 1)
            if length > max_length:
                last, max_length = position, length
            if max_length >= len(rows):
                break
        step_count = 0
        while last >= oldest and step_count < len(rows):
            step_count += 1
            rows[len(rows) - step_count] = self.get_row(teacher, last)
            last = self.links[self.get_row(teacher, last)].previous_position
        return step_count


def create_demonstration_buffer(
    sources: Sequence[tuple[TeacherBufferOptions, Demonstrations | None]], spaces: Spaces, seed: int
) -> DemonstrationBuffer:
    """A buffer for each source, filled with its demonstrations if it has any."""
    buffer = DemonstrationBuffer.create([options for options, _ in sources], spaces, seed)
    for teacher, (_, demonstrations) in enumerate(sources):
        for chunk in demonstrations.iterate_chunks(spaces) if demonstrations else ():
            bind(DemonstrationBuffer.add, buffer)(teacher, *chunk)
    return buffer
