"""Keeps an agent's demonstration buffer up to date with its datasets and the agents it watches."""

import asyncio
import contextlib
import functools
from collections.abc import Callable
from datetime import datetime

import numpy as np

from watchlearn.errors import InvalidInput, NotFound
from watchlearn.models.resources import AgentDescription
from watchlearn.models.spaces import Spaces
from watchlearn.models.teachers import DatasetTeacher, LiveTeacher, TeacherSpec
from watchlearn_server.agents.base import Agent, Imitator, TeacherInfo
from watchlearn_server.buffers.demonstrations import (
    DemonstrationBuffer,
    Demonstrations,
    TeacherBufferOptions,
    create_demonstration_buffer,
)
from watchlearn_server.control.executor import AgentExecutor
from watchlearn_server.jit import Array, IntArray, bind
from watchlearn_server.store.datasets import DatasetStore, ReadCursor, ReadResult

SPARE_DATASET_STEPS = 100_000  # A buffer's capacity beyond its dataset's present length.
AGENT_TEACHER_CAPACITY = 2_000  # The latest steps of another agent.
MAX_SPARE_BYTES = 256 * 2**20


def _get_dataset_name(teacher: TeacherSpec) -> str | None:
    return teacher.id if isinstance(teacher, DatasetTeacher) else getattr(teacher, "dataset", None)


class DemonstrationSubscriber:
    def __init__(
        self,
        store: DatasetStore,
        description: AgentDescription,
        agent_created: datetime,
        saved_revisions: IntArray | None,
    ) -> None:
        """It blocks on Redis. `saved_revisions` is `get_revisions()` at the last checkpoint."""
        self._store, self._spaces, self._agent_created = store, description.spaces, agent_created
        self._teachers = teachers = description.settings.teachers or []
        self.dataset_names = {
            index: name
            for index, teacher in enumerate(teachers)
            if (name := _get_dataset_name(teacher))
        }
        self.agent_names = {
            index: teacher.agent
            for index, teacher in enumerate(teachers)
            if isinstance(teacher, LiveTeacher) and teacher.agent
        }
        self._cursors = {
            index: ReadCursor(0 if saved_revisions is None else int(saved_revisions[index]))
            for index in self.dataset_names
        }
        # A cursor advances when a reading is queued, and a revision when it has been applied.
        self._revisions = {index: cursor.revision for index, cursor in self._cursors.items()}
        self._discarded_from: dict[int, int] = {}  # A position, for each teacher.
        max_spare_steps = MAX_SPARE_BYTES // (4 * self._spaces.observation.size)
        sources: list[tuple[TeacherBufferOptions, Demonstrations | None]] = []
        self.teacher_infos: list[TeacherInfo] = []
        for index, teacher in enumerate(teachers):
            steps, capacity = None, min(AGENT_TEACHER_CAPACITY, max_spare_steps)
            info = TeacherInfo(f"{index}: {teacher.label}", is_agent=index in self.agent_names)
            if index in self.dataset_names:
                read_result = self._read(index)
                steps, self._cursors[index] = self._advance(index, read_result), read_result.cursor
                capacity = min(SPARE_DATASET_STEPS, max_spare_steps) + len(steps.actions)
                group_by = getattr(teacher, "group_by", "auto")
                info = info._replace(is_dataset=True, group_by=group_by, labels=read_result.labels)
            self.teacher_infos.append(info)
            sources.append((TeacherBufferOptions(capacity, teacher.noise), steps))
        self.buffer = create_demonstration_buffer(sources, self._spaces, description.seed)
        if teachers:
            self._add_steps = bind(DemonstrationBuffer.add, self.buffer)
            self._add_steps(0, *Demonstrations.create_empty(self._spaces))  # It compiles here.
        self._lock = asyncio.Lock()

    def _read(self, teacher: int) -> ReadResult:
        """Deleting a dataset does not change the agent, nor does a later one of that name.

        The exception is a `live` teacher, which follows a new live dataset of its name.
        """
        name, cursor = self.dataset_names[teacher], self._cursors[teacher]
        with contextlib.suppress(NotFound):
            info = self._store.get_info(name)
            # A teacher's dataset exists before its agent, so a newer one has only taken its name.
            is_original = info.created <= self._agent_created
            is_live = isinstance(self._teachers[teacher], LiveTeacher) and not info.uploaded
            if is_original or is_live:
                return self._store.read(name, self._spaces, cursor)
        return ReadResult(Demonstrations.create_empty(self._spaces), cursor)

    def _advance(self, teacher: int, read_result: ReadResult) -> Demonstrations:
        if read_result.unchanged_step_count is not None and self._revisions[teacher]:
            self._discarded_from[teacher] = read_result.unchanged_step_count
        self._revisions[teacher] = read_result.cursor.revision
        return read_result.steps

    def create_sink(self, teacher: int, spaces: Spaces) -> Callable[..., None]:
        """A function that adds the steps of a watched agent. Raises `InvalidInput`."""
        self._spaces.check_teacher_spaces(spaces, "teachers", "the watched agent")
        if self._spaces.has_same_encoding(spaces):
            return functools.partial(self._add_steps, teacher)

        def add_converted(observations: Array, actions: Array, episodes: IntArray) -> None:
            rows = self._spaces.convert_rows(observations, spaces)
            self._add_steps(teacher, rows.astype(self._spaces.observation_dtype), actions, episodes)

        try:
            add_converted(*Demonstrations.create_empty(spaces))
        except ValueError as error:
            raise InvalidInput.at("teachers", str(error)) from None
        return add_converted

    def apply_discards(self, agent: Agent) -> None:
        while self._discarded_from:
            teacher, position = self._discarded_from.popitem()
            if isinstance(agent, Imitator):
                agent.discard_demonstrations(teacher, position)

    def get_revisions(self) -> IntArray:
        revisions = np.zeros(len(self._teachers), np.int64)
        for teacher, revision in self._revisions.items():
            revisions[teacher] = revision
        return revisions

    async def poll(self, agent: Agent, executor: AgentExecutor) -> None:
        """The agent has the new steps before any message that arrives after this returns."""
        async with self._lock:
            for teacher in self.dataset_names:
                read_result = await asyncio.to_thread(self._read, teacher)
                if read_result.cursor != self._cursors[teacher]:
                    self._cursors[teacher] = read_result.cursor
                    executor.enqueue(self._apply_read_result, agent, teacher, read_result)

    def _apply_read_result(self, agent: Agent, teacher: int, read_result: ReadResult) -> None:
        if read_result.unchanged_step_count is not None:
            self.buffer.clear_teacher_buffer(teacher)
        for chunk in self._advance(teacher, read_result).iterate_chunks(self._spaces):
            self._add_steps(teacher, *chunk)
        self.apply_discards(agent)
