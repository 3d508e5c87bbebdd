"""The teachers that are recorded before training. `extend.add_teacher` adds others."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from watchlearn.errors import JobFailed
from watchlearn.models import teachers as specs
from watchlearn.models.agents import AgentSettings, QLearningSettings
from watchlearn.models.spaces import Spaces
from watchlearn_server.agents.base import Actor, AgentContext, TeacherInfo
from watchlearn_server.agents.base_algorithm import create_base_algorithm
from watchlearn_server.agents.env_states import Decision
from watchlearn_server.agents.policy import PolicyActor, select_greedy
from watchlearn_server.buffers.demonstrations import Demonstrations, create_demonstration_buffer
from watchlearn_server.buffers.replay import allocate_actions
from watchlearn_server.buffers.trajectory import TrajectoryBuffer
from watchlearn_server.datasets.dataset import Dataset
from watchlearn_server.environments.base import Environment, ExpertEnvironment, Task
from watchlearn_server.environments.foraging import MOVES, ForagingTask, find_cells
from watchlearn_server.jit import (
    Array,
    BoolArray,
    FloatArray,
    Generator,
    PythonCallback,
    copy_into,
    jit_struct,
)
from watchlearn_server.serialization.agent_files import SavedAgent
from watchlearn_server.training.loop import UNLIMITED, LoopState, bind_loop


class RecordingContext(NamedTuple):
    """What a teacher's demonstrations may depend on."""

    task: Task
    run_seed: int  # Selects the task's variant, which is that of the watching agent.
    seed: int  # The teacher's.
    watcher_settings: AgentSettings
    inputs: Mapping[str, bytes]  # Saved agents and datasets, as `Inputs` names them.

    def record(self, policy: Callable[[Array], Any], steps: int) -> Demonstrations:
        """Records a Python function from an observation's row to an action's index or row."""
        env = self.task.make(self.run_seed)
        callback = _PolicyCallback(policy, env.observation, self.task.spaces)
        source = CallbackSource(callback, callback.action)
        return self.record_actor(ScriptedActor(source, Decision()), env, steps)

    def record_actor(self, actor: Actor, env: Environment, steps: int) -> Demonstrations:
        state = LoopState(seed=self.seed, max_episode_steps=self.task.max_evaluation_steps)
        return record_steps(actor, env, state, self.task.spaces, steps)


def record_steps(
    actor: Actor, env: Environment, state: LoopState, spaces: Spaces, step_count: int
) -> Demonstrations:
    """The next `step_count` steps of an actor."""
    trajectory = TrajectoryBuffer.create(step_count, spaces)
    bind_loop(actor, env, state, spaces, trajectory)(int(state.step_count) + step_count, UNLIMITED)
    return trajectory.get_demonstrations()


class _PolicyCallback(PythonCallback):
    def __init__(self, policy: Callable[[Array], Any], observation: Array, spaces: Spaces) -> None:
        self._policy, self._observation, self._space = policy, observation, spaces.action
        self.action = allocate_actions(spaces)

    def select_action(self) -> None:
        action = self._policy(self._observation.copy())
        if self._space.n:
            is_valid, expected = action in range(self._space.n), "action's index"
        else:
            is_valid = np.shape(action) == self.action.shape and bool(np.all(np.abs(action) <= 1))
            expected = f"row of {len(self.action)} values from -1 to 1"
        if not is_valid:
            raise JobFailed(f"a teacher chose {action}, which is no {expected}")
        self.action[:] = action


@jit_struct
class CallbackSource(NamedTuple):
    callback: _PolicyCallback
    action: Array

    def write_action(self, action: Array) -> None:
        self.callback.select_action()
        copy_into(self.action, action)


@jit_struct
class ExpertSource(NamedTuple):
    env: ExpertEnvironment

    def write_action(self, action: Array) -> None:
        action[0] = self.env.select_expert_action()


@jit_struct
class RandomSource(NamedTuple):
    mask: BoolArray  # The environment's.
    equal_values: FloatArray
    rng: Generator

    def write_action(self, action: Array) -> None:
        for i in range(len(action)):
            if len(self.mask):
                action[i] = select_greedy(self.equal_values, self.mask, self.rng)
            else:
                action[i] = 2 * self.rng.uniform() - 1


@jit_struct
class ScriptedActor(NamedTuple):
    """Takes its actions from a source that reads the environment directly."""

    source: CallbackSource | ExpertSource | RandomSource
    decision: Decision

    def observe_first(self, env_index: int, observation: Array, mask: BoolArray) -> None:
        pass

    def select_action(self, env_index: int, action: Array) -> Decision:
        self.source.write_action(action)
        return self.decision

    def observe(
        self,
        env_index: int,
        action: Array,
        reward: float,
        observation: Array,
        mask: BoolArray,
        terminated: bool,
        truncated: bool,
    ) -> None:
        pass

    def update(self) -> None:
        pass

    def truncate_episode(self, env_index: int, is_gap: bool) -> None:
        pass


def record_expert(teacher: specs.ExpertTeacher, context: RecordingContext) -> Demonstrations:
    env = context.task.create_expert_env(context.run_seed)
    assert env is not None, "checked at submission"
    return context.record_actor(ScriptedActor(ExpertSource(env), Decision()), env, teacher.steps)


def record_random(teacher: specs.RandomTeacher, context: RecordingContext) -> Demonstrations:
    env, rng = context.task.make(context.run_seed), Generator.from_labels(context.seed, "ties")
    source = RandomSource(env.mask, np.zeros(len(env.mask), np.float32), rng)
    return context.record_actor(ScriptedActor(source, Decision()), env, teacher.steps)


def record_compass(teacher: specs.CompassTeacher, context: RecordingContext) -> Demonstrations:
    """Each walk starts on a random floor cell, and keeps its direction even against a wall."""
    task = context.task
    assert isinstance(task, ForagingTask), "checked at submission"
    rng, walk_count = np.random.default_rng(context.seed), -(-teacher.steps // teacher.length)
    is_floor = np.pad(np.array([[cell != "#" for cell in row] for row in task.rows]), 1)
    cells = rng.choice(find_cells(task.options.map, "S."), walk_count)
    directions = rng.integers(len(MOVES), size=walk_count)
    visited = []
    for _ in range(teacher.length):
        visited.append(cells)
        ahead = cells + np.array(MOVES)[directions]
        cells = np.where(is_floor[ahead[:, 0] + 1, ahead[:, 1] + 1][:, None], ahead, cells)
    columns_and_rows = np.stack(visited, axis=1).reshape(-1, 2)[:, ::-1]
    return Demonstrations(
        np.ascontiguousarray(columns_and_rows * task.cell_size - 1, np.float32),
        directions.repeat(teacher.length)[:, None],
        np.arange(walk_count).repeat(teacher.length),
    )


def record_experienced(
    teacher: specs.ExperiencedTeacher, context: RecordingContext
) -> Demonstrations:
    spaces, settings, seed = context.task.spaces, context.watcher_settings, context.seed
    assert isinstance(settings, QLearningSettings), "only these take teachers"
    agent = create_base_algorithm(
        settings, AgentContext(spaces, create_demonstration_buffer([], spaces, seed), seed)
    )
    env, state = context.task.make(context.run_seed), LoopState(seed=seed)
    bind_loop(agent, env, state, spaces)(teacher.trained_steps, UNLIMITED)
    return record_steps(agent, env, state, spaces, teacher.steps)


def record_saved_agent(teacher: specs.AgentTeacher, context: RecordingContext) -> Demonstrations:
    saved = SavedAgent.parse(context.inputs[f"agent:{teacher.id}"])
    task = context.task.with_spaces(saved.description.spaces)
    actor = PolicyActor.create(saved.load_policy(), task.spaces, context.seed)
    env = task.make(context.run_seed)
    task.set_wrapper_state(env, saved.wrapper_state, frozen=bool(saved.wrapper_state))
    steps = context._replace(task=task).record_actor(actor, env, teacher.steps)
    try:
        return steps._replace(
            observations=context.task.spaces.convert_rows(steps.observations, task.spaces)
        )
    except ValueError as error:
        raise JobFailed(f"the teacher {teacher.id} does not fit: {error}") from None


def load_dataset(teacher: specs.DatasetTeacher, context: RecordingContext) -> Demonstrations:
    return Dataset.decode(context.inputs[teacher.key]).convert_to(context.task.spaces, "teachers")


def describe_teacher(
    teacher: specs.TeacherSpec, index: int, inputs: Mapping[str, bytes]
) -> TeacherInfo:
    info = TeacherInfo(f"{index}: {teacher.label}")
    if not isinstance(teacher, specs.DatasetTeacher):
        return info
    return info._replace(
        is_dataset=True,
        group_by=teacher.group_by,
        labels=Dataset.decode(inputs[teacher.key]).labels,
    )


RECORDERS: dict[str, Callable[[Any, RecordingContext], Demonstrations]] = {
    "expert": record_expert,
    "random": record_random,
    "compass": record_compass,
    "experienced": record_experienced,
    "agent": record_saved_agent,
    "dataset": load_dataset,
}
