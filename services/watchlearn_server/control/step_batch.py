"""One Step message as arrays. One compiled call validates it and applies it to an actor."""

import math
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from watchlearn.models.spaces import Box, Spaces
from watchlearn.v1 import control_pb2 as wire
from watchlearn_server.agents.base import Actor, observe_correction
from watchlearn_server.agents.env_states import NO_TEACHER, Decision
from watchlearn_server.buffers.replay import allocate_actions
from watchlearn_server.buffers.trajectory import TrajectoryBuffer
from watchlearn_server.control.wire_actions import WireActions, create_wire_actions
from watchlearn_server.jit import (
    Array,
    BoolArray,
    IntArray,
    Record,
    RecordArray,
    copy_into,
    jit_struct,
    jitable,
    stored_as,
)
from watchlearn_server.state_tree import State

IDLE, START, RUNNING = int(wire.STATUS_IDLE), int(wire.STATUS_START), int(wire.STATUS_RUNNING)
TERMINATED, TRUNCATED = int(wire.STATUS_TERMINATED), int(wire.STATUS_TRUNCATED)
HELD = int(wire.STATUS_HELD)
MAX_REWARD = 1e12  # Its square must stay far inside float32.


class StepError(IntEnum):
    NONE = 0
    STATUS = 1
    NO_EPISODE = 2
    OBSERVATION = 3
    REWARD = 4
    ACTION = 5
    UNKNOWN_ACTION = 6
    MASK = 7
    NOT_UINT8 = 8


class StreamEnvState(Record):
    in_episode: bool = stored_as("in_episode")
    is_after_gap: bool = stored_as("after_gap")  # A step is missing before the next observation.
    episode: int = stored_as("episode")
    has_selected_action: bool = stored_as("has_offer")  # Whether the last reply had an action.
    reason: int = stored_as("reason")  # Of that action.
    teacher: int = stored_as("teacher")
    pending_steps: int = stored_as("repeated")  # Of a repeat that the actor has not yet observed.
    pending_reward: float = stored_as("reward")
    is_corrected: bool = stored_as("corrected")  # An operator overrode the last action.


class EpisodeStats(Record):
    """Shared by an agent's streams, so that their episodes have distinct numbers."""

    started_count: int = 0
    finished_count: int = 0  # Since the last history entry, as are the fields below.
    total_return: float = 0.0
    step_count: int = 0
    corrected_steps: int = 0
    missed_deadlines: int = 0


@jit_struct
class StreamEnvs(NamedTuple):
    """A stream's state between messages, beside the actor's own state for each environment."""

    states: RecordArray[StreamEnvState]
    observations: Array
    masks: BoolArray
    selected_actions: Array
    repeated_actions: Array  # Those of the pending steps.

    @staticmethod
    def create(env_count: int, spaces: Spaces) -> StreamEnvs:
        return StreamEnvs(
            StreamEnvState.create_array(env_count),
            np.zeros((env_count, spaces.observation.size), spaces.observation_dtype),
            np.ones((env_count, spaces.action.n), np.bool_),
            allocate_actions(spaces, env_count),
            allocate_actions(spaces, env_count),
        )

    def get_state(self) -> State:
        return {
            "states": self.states,
            "observations": self.observations,
            "masks": self.masks,
            "selected_actions": self.selected_actions,
            "repeated_actions": self.repeated_actions,
        }


@jit_struct
class StepBatch(NamedTuple):
    # The request.
    statuses: IntArray
    observations: Array
    rewards: NDArray[np.float64]
    executed_values: Array  # The executed actions, as the protocol has them.
    masks: NDArray[np.uint8]
    has_corrections: NDArray[np.uint8]  # One element.
    # The reply.
    reply_values: Array
    reply_decisions: IntArray  # [reasons, teachers]
    policy_version: IntArray  # One element.

    executed_actions: Array
    null_action: Array  # A valid action, for the reply's entry where there is none.
    episode_returns: NDArray[np.float64]
    replacements: Array  # As `ObservationSpace.get_replacements` gives them.
    is_uint8: BoolArray  # For each input. Empty if none is.
    wire_actions: WireActions
    action_repeat: int
    envs: StreamEnvs
    episode_stats: EpisodeStats
    trajectory: TrajectoryBuffer  # This message's steps, for the agents that watch this one.

    @staticmethod
    def create(
        env_count: int, spaces: Spaces, action_repeat: int, episode_stats: EpisodeStats
    ) -> StepBatch:
        wire_actions = create_wire_actions(spaces)
        return StepBatch(
            statuses=np.zeros(env_count, np.int64),
            observations=np.zeros((env_count, spaces.observation.size), spaces.observation_dtype),
            rewards=np.zeros(env_count),
            executed_values=wire_actions.allocate(env_count),
            masks=np.ones((env_count, spaces.action.n), np.uint8),
            has_corrections=np.zeros(1, np.uint8),
            reply_values=wire_actions.allocate(env_count),
            reply_decisions=np.zeros((2, env_count), np.int64),
            policy_version=np.zeros(1, np.int64),
            executed_actions=allocate_actions(spaces, env_count),
            null_action=allocate_actions(spaces),
            episode_returns=np.zeros(env_count),
            replacements=spaces.observation.get_replacements(),
            is_uint8=find_uint8_inputs(spaces),
            wire_actions=wire_actions,
            action_repeat=action_repeat,
            envs=StreamEnvs.create(env_count, spaces),
            episode_stats=episode_stats,
            trajectory=TrajectoryBuffer.create(env_count, spaces),
        )

    def validate(self, env_index: int, has_actions: bool) -> tuple[StepError, int]:
        """Returns the error in one environment's entries, and the index of a faulty input."""
        status, state = self.statuses[env_index], self.envs.states[env_index]
        if not IDLE <= status <= HELD:
            return StepError.STATUS, 0
        if status == IDLE:
            return StepError.NONE, 0
        if status != START and not (state.in_episode or state.is_after_gap):
            return StepError.NO_EPISODE, 0
        input_index = replace_non_finite(self.observations[env_index], self.replacements)
        if input_index >= 0:
            return StepError.OBSERVATION, input_index
        for i in range(len(self.is_uint8)):
            value = self.observations[env_index, i]
            if self.is_uint8[i] and not (0 <= value <= 255 and value == np.rint(value)):
                return StepError.NOT_UINT8, i
        if RUNNING <= status <= TRUNCATED and not state.is_after_gap:
            if not abs(self.rewards[env_index]) <= MAX_REWARD:
                return StepError.REWARD, 0
            values, executed = self.executed_values[env_index], self.executed_actions[env_index]
            selected = self.envs.selected_actions[env_index]
            if state.has_selected_action and (
                not has_actions or self.wire_actions.matches(values, selected)
            ):
                copy_into(selected, executed)
            elif not has_actions:
                return StepError.UNKNOWN_ACTION, 0
            elif not self.wire_actions.decode(values, executed):
                return StepError.ACTION, 0
        if _forbids_all(self.masks[env_index]) and status not in (TERMINATED, TRUNCATED):
            return StepError.MASK, 0
        return StepError.NONE, 0

    def apply(self, actor: Actor, env_index: int) -> None:
        status, envs = self.statuses[env_index], self.envs
        state, is_episode_end = envs.states[env_index], status in (TERMINATED, TRUNCATED)
        self.reply_decisions[0, env_index], self.reply_decisions[1, env_index] = 0, NO_TEACHER
        self.wire_actions.encode(self.null_action, self.reply_values[env_index])
        if status == IDLE:
            return
        if (
            status == START
            or state.is_after_gap
            or (status == HELD and self.has_changed(env_index))
        ):
            self.truncate_episode(actor, env_index, status != START)
            self.store_observation(env_index)
            actor.observe_first(env_index, envs.observations[env_index], envs.masks[env_index])
            self.episode_stats.started_count += 1
            state.episode, state.is_after_gap = self.episode_stats.started_count, False
            self.episode_returns[env_index], state.is_corrected = 0, False
        elif status == HELD:
            self.flush_repeat(actor, env_index, False, False)
        else:
            self.apply_transition(actor, env_index, status == TERMINATED, status == TRUNCATED)
        state.in_episode = not is_episode_end
        if is_episode_end:
            return
        if state.pending_steps == 0:
            self.store_decision(
                env_index, actor.select_action(env_index, envs.selected_actions[env_index])
            )
        self.wire_actions.encode(envs.selected_actions[env_index], self.reply_values[env_index])
        self.reply_decisions[0, env_index] = state.reason
        self.reply_decisions[1, env_index] = state.teacher

    def store_decision(self, env_index: int, decision: Decision) -> None:
        state = self.envs.states[env_index]
        state.has_selected_action = not decision.is_hold
        state.reason, state.teacher = decision.reason, decision.teacher
        self.policy_version[0] = decision.policy_version
        if decision.is_hold:
            copy_into(self.null_action, self.envs.selected_actions[env_index])

    def apply_transition(
        self, actor: Actor, env_index: int, terminated: bool, truncated: bool
    ) -> None:
        """A repeat ends early if its action is overridden or no longer allowed."""
        envs, action, reward = self.envs, self.executed_actions[env_index], self.rewards[env_index]
        state, is_episode_end = envs.states[env_index], terminated or truncated
        self.trajectory.append(envs.observations[env_index], action, state.episode)
        if not _are_equal(action, envs.repeated_actions[env_index]):
            self.flush_repeat(actor, env_index, False, False)
        state.is_corrected = self.is_correction(env_index)
        if state.is_corrected:
            observe_correction(actor, env_index, envs.selected_actions[env_index])
        self.episode_stats.step_count += 1
        self.episode_stats.corrected_steps += state.is_corrected
        copy_into(action, envs.repeated_actions[env_index])
        state.pending_steps += 1
        state.pending_reward += reward
        self.episode_returns[env_index] += reward
        if is_episode_end:
            self.episode_stats.finished_count += 1
            self.episode_stats.total_return += self.episode_returns[env_index]
        self.store_observation(env_index)
        can_repeat = (
            state.has_selected_action
            and _are_equal(action, envs.selected_actions[env_index])
            and self.wire_actions.is_allowed(action, envs.masks[env_index])
        )
        if is_episode_end or not can_repeat or state.pending_steps == self.action_repeat:
            self.flush_repeat(actor, env_index, terminated, truncated)

    def is_correction(self, env_index: int) -> bool:
        """An intervention starts with an action that no limit on size or rate would produce."""
        envs, action = self.envs, self.executed_actions[env_index]
        state, selected = envs.states[env_index], envs.selected_actions[env_index]
        if not (self.has_corrections[0] and state.has_selected_action) or _are_equal(
            action, selected
        ):
            return False
        previous = envs.repeated_actions[env_index]
        return state.is_corrected or not self.wire_actions.is_clipped(action, selected, previous)

    def has_changed(self, env_index: int) -> bool:
        """Whether the observation or mask of an environment that held has changed."""
        has_changed = not _are_equal(
            self.observations[env_index], self.envs.observations[env_index]
        )
        for action in range(self.masks.shape[1]):
            has_changed |= (self.masks[env_index, action] != 0) != self.envs.masks[
                env_index, action
            ]
        return has_changed

    def store_observation(self, env_index: int) -> None:
        copy_into(self.observations[env_index], self.envs.observations[env_index])
        is_empty = _forbids_all(self.masks[env_index])  # Only a final observation's mask may be.
        for action in range(self.masks.shape[1]):
            self.envs.masks[env_index, action] = self.masks[env_index, action] != 0 or is_empty

    def flush_repeat(self, actor: Actor, env_index: int, terminated: bool, truncated: bool) -> None:
        """The actor observes the steps since its last decision as one transition."""
        envs, state = self.envs, self.envs.states[env_index]
        if state.pending_steps > 0:
            action, reward = envs.repeated_actions[env_index], state.pending_reward
            observation, mask = envs.observations[env_index], envs.masks[env_index]
            actor.observe(env_index, action, reward, observation, mask, terminated, truncated)
        state.pending_steps, state.pending_reward = 0, 0.0

    def truncate_episode(self, actor: Actor, env_index: int, is_gap: bool) -> None:
        self.flush_repeat(actor, env_index, False, False)
        actor.truncate_episode(env_index, is_gap)


def find_uint8_inputs(spaces: Spaces) -> BoolArray:
    is_uint8 = np.zeros(spaces.observation.size, np.bool_)
    for leaf, span in spaces.observation.locate_leaves().values():
        is_uint8[span] = isinstance(leaf, Box) and leaf.dtype == "uint8"
    return is_uint8 if is_uint8.any() else is_uint8[:0]


@jitable
def _forbids_all(mask: NDArray[np.uint8]) -> bool:
    """False for the empty mask of continuous actions."""
    allows_any = len(mask) == 0
    for is_allowed in mask:
        allows_any |= is_allowed != 0
    return not allows_any


@jitable
def _are_equal(first: Array, second: Array) -> bool:
    are_equal = True
    for i in range(len(first)):
        are_equal &= first[i] == second[i]
    return are_equal


@jitable
def replace_non_finite(observation: Array, replacements: Array) -> int:
    """Returns the index of the first non-finite input that has no replacement, or -1."""
    for i in range(len(observation)):
        value = observation[i]
        if not math.isfinite(value):
            replacement = replacements[i, 0 if math.isnan(value) else 1 if value > 0 else 2]
            if math.isnan(replacement):
                return i
            observation[i] = replacement
    return -1


def describe_non_finite(value: float) -> str:
    return f"{value} is not a finite number; a Box space can declare what stands in for it"


def apply_batch(
    actor: Actor, batch: StepBatch, has_actions: bool, is_disconnect: bool
) -> tuple[int, int, int]:
    """Applies all of the message or none. Returns a `StepError`, its environment and its input.

    With `is_disconnect` there is no message, and every episode is truncated. That shares this entry
    point because a second one would double the compile time.
    """
    batch.trajectory.clear()
    for env_index in range(0 if is_disconnect else len(batch.statuses)):
        error, input_index = batch.validate(env_index, has_actions)
        if error != StepError.NONE:
            return error.value, env_index, input_index
    for env_index in range(len(batch.statuses)):
        if is_disconnect:
            batch.truncate_episode(actor, env_index, True)
        else:
            batch.apply(actor, env_index)
    return StepError.NONE.value, 0, 0
