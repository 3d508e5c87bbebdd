"""A training session: one seed of one agent, with its teachers and the peers that train with it."""

import time
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from watchlearn.models.agents import AgentSpec
from watchlearn.models.resources import AgentDescription
from watchlearn.models.spaces import Spaces
from watchlearn.models.specs import TrainSpec
from watchlearn.models.teachers import PeerTeacher
from watchlearn_server.agents.base import AgentContext, TeacherInfo
from watchlearn_server.agents.registry import create_agent
from watchlearn_server.buffers.demonstrations import (
    DemonstrationBuffer,
    Demonstrations,
    TeacherBufferOptions,
    create_demonstration_buffer,
)
from watchlearn_server.environments.base import BatchOptions, Task
from watchlearn_server.jit import bind, derive_seed
from watchlearn_server.serialization.agent_files import SavedAgent
from watchlearn_server.state_tree import State
from watchlearn_server.training.loop import UNLIMITED, LoopState
from watchlearn_server.training.runner import EnvRunner
from watchlearn_server.training.teachers import RECORDERS, RecordingContext, describe_teacher
from watchlearn_server.training.trainer import Trainer

PEER_SYNC_STEPS = 25  # Each peer takes this many in turn, and then shares them.
CLONED_PEER_STEPS = 2000  # For `trust`, which clones a peer's latest steps.
YIELD_SECONDS = 0.02
MAX_WATCH_LOG_STEPS = 1_000_000
MAX_EPISODE_STEPS = 100_000  # With a budget in episodes.


class JobContext(NamedTuple):
    spec: TrainSpec
    task: Task
    inputs: Mapping[str, bytes]


class TrainingSession:
    def __init__(
        self,
        job: JobContext,
        name: str,
        seed: int,
        logs_watched_steps: bool = False,
        demonstrations: tuple[Demonstrations, Spaces] | None = None,
    ) -> None:
        """`demonstrations`, with the spaces that encode them, replace the agent's teachers."""
        self._spec, self._inputs, self._seed = job.spec, job.inputs, seed
        self.settings: AgentSpec = job.spec.agents[name]
        self._initial_agent = self._load_initial_agent()
        self.task = (
            job.task.with_spaces(self._initial_agent.description.spaces)
            if self._initial_agent
            else job.task
        )
        teachers = (self.settings.teachers or []) if demonstrations is None else []
        peer_noises = [0.0] * (self.settings.population - 1) + [
            peer.noise
            for peer in teachers
            if isinstance(peer, PeerTeacher)
            for _ in range(peer.count)
        ]
        self._peer_count = len(peer_noises)
        self._teachers = [TeacherInfo(f"peer {i + 1}", True) for i in range(self._peer_count)]
        peer_capacity = (
            CLONED_PEER_STEPS if self.settings.algorithm == "trust" else 2 * PEER_SYNC_STEPS
        )
        self._sources: list[tuple[TeacherBufferOptions, Demonstrations | None]] = [
            (TeacherBufferOptions(peer_capacity, noise), None) for noise in peer_noises
        ]
        # Continued training must not draw the random numbers of the first run again.
        initial_agent = self._initial_agent
        base_seed = (
            derive_seed(seed, "after", initial_agent.description.steps) if initial_agent else seed
        )
        for index, teacher in enumerate(teachers):
            if not isinstance(teacher, PeerTeacher):
                teacher_seed = derive_seed(base_seed, "teacher", index)
                context = RecordingContext(self.task, seed, teacher_seed, self.settings, job.inputs)
                steps = RECORDERS[teacher.kind](teacher, context)
                options = TeacherBufferOptions(
                    len(steps.actions), teacher.noise, teacher.kind == "compass"
                )
                self._sources.append((options, steps))
                self._teachers.append(describe_teacher(teacher, index, job.inputs))
        if demonstrations is not None:
            steps, spaces = demonstrations
            steps = steps._replace(
                observations=self.task.spaces.convert_rows(steps.observations, spaces)
            )
            self._sources.append((TeacherBufferOptions(len(steps.actions)), steps))
        self._runners: list[EnvRunner] = []
        self._buffers: list[DemonstrationBuffer] = []
        self._add_runner(base_seed, self._count_watchable_steps() if logs_watched_steps else 0)
        for index in range(self._peer_count):
            self._add_runner(derive_seed(base_seed, "peer", index), watch_log_capacity=0)
        self._add_steps = [
            bind(DemonstrationBuffer.add, buffer) for buffer in self._buffers if self._peer_count
        ]
        self._description = AgentDescription(
            settings=self.settings.model_copy(update={"start_from": None, "population": 1}),
            spaces=self.task.spaces,
            seed=seed,
            steps=initial_agent.description.steps if initial_agent else 0,
            env=job.spec.env,
        )
        labels = [teacher.label for teacher in self._teachers]
        members = self._runners[: self.settings.population]
        self.trainer = Trainer(members, job.spec, self.task, self._description, labels)

    def _load_initial_agent(self) -> SavedAgent | None:
        if (initial_agent := self.settings.start_from) is None:
            return None
        shared_file = self._inputs.get(f"agent:{initial_agent}")
        return SavedAgent.parse(shared_file or self._inputs[f"agent:{initial_agent}/{self._seed}"])

    def _add_runner(self, seed: int, watch_log_capacity: int) -> None:
        task, initial_agent = self.task, self._initial_agent
        buffer = create_demonstration_buffer(self._sources, task.spaces, seed)
        context = AgentContext(
            task.spaces, buffer, seed, task.match_radius, watch_log_capacity, self._teachers
        )
        agent = (initial_agent.load_agent if initial_agent else create_agent)(
            self.settings, context
        )
        max_steps = task.max_episode_steps or (
            MAX_EPISODE_STEPS if self._spec.episodes else UNLIMITED
        )
        state = LoopState(seed=derive_seed(seed, "training"), max_episode_steps=max_steps)
        options = BatchOptions(self.settings.env_count, int(state.seed), bool(self._sources))
        batch = task.make_batch(self._seed, options)
        batch.set_wrapper_state(initial_agent.wrapper_state if initial_agent else {})
        runner = EnvRunner(
            agent, batch, task.spaces, state, PEER_SYNC_STEPS if self._peer_count else 0
        )
        self._runners.append(runner)
        self._buffers.append(buffer)

    def _count_watchable_steps(self) -> int:
        """An upper bound on what an `sldrl` agent watches in the whole run."""
        length = getattr(self.settings, "sequence_length", 1)
        preloaded = length * (getattr(self.settings, "memory_size", 0) + 1)
        per_step = length if getattr(self.settings, "watch_steps", None) else 1
        return min(
            (self._spec.steps or MAX_WATCH_LOG_STEPS) * per_step + preloaded, MAX_WATCH_LOG_STEPS
        )

    def run_in_chunks(self) -> Iterator[bool]:
        """As `Shard.run_in_chunks`. A chunk's size adapts, to take about YIELD_SECONDS."""
        chunk_size, task, runner = 1, self.task, self.trainer.runner
        while not self.trainer.run_state.finished:
            start_time = time.perf_counter()
            run_chunk = self._run_sync_intervals if self._peer_count else self._run_steps
            for _ in run_chunk(chunk_size):
                if time.perf_counter() - start_time > 2 * YIELD_SECONDS:
                    yield False
            growth = YIELD_SECONDS / (time.perf_counter() - start_time)
            chunk_size = max(int(chunk_size * min(growth, 16)), 1)
            yield task.compiled or (not self._peer_count and runner.can_checkpoint())

    def _run_steps(self, step_count: int) -> Iterator[None]:
        """Then continues towards a point at which it can be saved."""
        runner, state = self.trainer.runner, self.trainer.runner.state
        yield from self.trainer.advance(int(state.step_count) + step_count)
        if runner.env_count > 1:
            yield from self.trainer.advance(int(state.step_count) + runner.pending_count)
        elif not self.task.compiled and state.in_episode:
            next_episode = int(state.episode_count) + 1
            yield from self.trainer.advance(int(state.step_count) + step_count, next_episode)

    def _run_sync_intervals(self, interval_count: int) -> Iterator[None]:
        until_step = int(self.trainer.runner.state.step_count)
        for _ in range(interval_count):
            until_step += PEER_SYNC_STEPS
            yield from self.trainer.advance(until_step)
            if self.trainer.run_state.finished:
                return
            self._share_steps(0)
            for index in range(1, len(self._runners)):
                self._runners[index].run_until(until_step, UNLIMITED)
                self._share_steps(index)

    def _share_steps(self, source: int) -> None:
        trajectory = self._runners[source].trajectory
        for index, add_steps in enumerate(self._add_steps):
            if index != source:
                add_steps(source - (source > index), *trajectory.get_demonstrations())
        trajectory.clear()

    def get_state(self) -> list[State]:
        """Teachers are recorded again on resumption. What peers demonstrated must be saved."""
        return [
            {**runner.get_state(), "demonstrations": self._peer_count and buffer.get_contents()}
            for runner, buffer in zip(self._runners, self._buffers, strict=True)
        ]

    def describe_output_agent(self) -> AgentDescription:
        steps = self._description.steps + (self.trainer.run_state.run.kept_step or 0)
        return self._description.model_copy(update={"steps": steps})
