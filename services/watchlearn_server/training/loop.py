"""The interaction loop. Training, evaluation and teachers' demonstrations all run here.

A round selects an action for every environment, and then takes those steps in order. The loop can
return after any step, so budgets are exact whatever the number of environments.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

from watchlearn.models.spaces import Spaces
from watchlearn_server.agents.base import Actor, prepare_actions
from watchlearn_server.buffers.replay import allocate_actions
from watchlearn_server.buffers.trajectory import TrajectoryBuffer
from watchlearn_server.environments.base import Environment, can_reset, get_task_reward, step_batch
from watchlearn_server.jit import Array, Record, RecordArray, bind, inline, jit_struct, stored_as
from watchlearn_server.state_tree import State

UNLIMITED = 2**62


class EpisodeProgress(Record):
    in_episode: bool = stored_as("in_episode")
    episode_return: float = stored_as("episode_return")
    episode_length: int = stored_as("episode_length")


class LoopState(EpisodeProgress):
    """Totals over all environments. A single environment keeps its `EpisodeProgress` here too."""

    seed: int = stored_as("seed")  # With the episode's index, it seeds each reset.
    max_episode_steps: int = stored_as("max_episode_steps", UNLIMITED)
    step_count: int = stored_as("steps")  # Holds included.
    episode_count: int = stored_as("episodes")  # Finished ones, which the next three sum over.
    total_return: float = stored_as("total_return")
    total_length: int = stored_as("total_length")
    capped_count: int = stored_as("capped_episodes")  # Truncated by `max_episode_steps` alone.


class RoundCursor(Record):
    env_index: int = 0  # Of the round's latest step.
    pending_count: int = 0  # Steps that are selected, but not yet taken.
    discarded_count: int = 0  # Episodes that a resumption could not continue. They have no score.


class Selection(Record):
    reason: int = 0
    is_hold: bool = False


@jit_struct
class BatchState(NamedTuple):
    """The arrays have a row for each environment."""

    cursor: RoundCursor
    episodes: RecordArray[EpisodeProgress]
    selections: RecordArray[Selection]
    actions: Array

    @staticmethod
    def create(state: LoopState, spaces: Spaces, env_count: int) -> BatchState:
        return BatchState(
            RoundCursor(),
            cast(Any, state).base if env_count == 1 else EpisodeProgress.create_array(env_count),
            Selection.create_array(env_count),
            allocate_actions(spaces, env_count),
        )

    def get_state(self) -> State:
        """It is saved only between rounds, when no step is pending."""
        return {"episodes": self.episodes, "cursor": self.cursor}


def run_loop(
    actor: Actor,
    envs: list[Environment],
    state: LoopState,
    batch: BatchState,
    trajectory: TrajectoryBuffer,
    until_step: int,
    until_episode: int,
) -> int:
    """Runs until either count is reached, and returns the `Reason` of the last step."""
    cursor, reason = batch.cursor, 0
    while state.step_count < until_step and state.episode_count < until_episode:
        if cursor.pending_count == 0:
            start_episodes(actor, envs, state, batch)
            select_actions(actor, batch)
            actor.update()
            step_batch(envs[0], batch.actions)
            cursor.env_index = -1
        cursor.env_index += 1
        index = cursor.env_index
        if batch.episodes[index].in_episode:
            cursor.pending_count -= 1
            state.step_count += 1
            reason = batch.selections[index].reason
            if not batch.selections[index].is_hold:
                take_step(actor, envs[index], index, state, batch, trajectory)
    return reason


@inline
def start_episodes(
    actor: Actor, envs: list[Environment], state: LoopState, batch: BatchState
) -> None:
    started_count = state.episode_count + batch.cursor.discarded_count
    for index in range(len(envs)):
        started_count += batch.episodes[index].in_episode
    for index in range(len(envs)):
        env, episode = envs[index], batch.episodes[index]
        if not episode.in_episode and can_reset(env):
            env.reset(state.seed, started_count)
            started_count += 1
            actor.observe_first(index, env.observation, env.mask)
            episode.in_episode, episode.episode_return, episode.episode_length = True, 0.0, 0


@inline
def select_actions(actor: Actor, batch: BatchState) -> None:
    if len(batch.episodes) > 1:
        prepare_actions(actor)
    for index in range(len(batch.episodes)):
        if batch.episodes[index].in_episode:
            decision = actor.select_action(index, batch.actions[index])
            selection = batch.selections[index]
            selection.reason, selection.is_hold = decision.reason, decision.is_hold
            batch.cursor.pending_count += 1


@inline
def take_step(
    actor: Actor,
    env: Environment,
    index: int,
    state: LoopState,
    batch: BatchState,
    trajectory: TrajectoryBuffer,
) -> None:
    episode, action = batch.episodes[index], batch.actions[index]
    is_recording = len(trajectory.episodes) > 0
    if is_recording:
        trajectory.append(env.observation, action, state.episode_count)
    reward, terminated, truncated = env.step(action)
    task_reward = get_task_reward(env, reward)
    if is_recording:
        trajectory.rewards[trajectory.length[0] - 1] = task_reward
    episode.episode_return += task_reward
    episode.episode_length += 1
    if episode.episode_length >= state.max_episode_steps and not truncated:
        state.capped_count += not terminated
        truncated = True
    actor.observe(index, action, reward, env.observation, env.mask, terminated, truncated)
    if terminated or truncated:
        actor.update()
        episode.in_episode = False
        state.episode_count += 1
        state.total_return += episode.episode_return
        state.total_length += episode.episode_length


def bind_loop(
    actor: Actor,
    env: Environment,
    state: LoopState,
    spaces: Spaces,
    trajectory: TrajectoryBuffer | None = None,
) -> Callable[[int, int], int]:
    """`run_loop` in one environment, as a compiled function of `until_step` and `until_episode`."""
    trajectory = trajectory or TrajectoryBuffer.create(0, spaces)
    return bind(run_loop, actor, [env], state, BatchState.create(state, spaces, 1), trajectory)
