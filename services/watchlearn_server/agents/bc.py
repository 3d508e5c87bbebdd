"""Behavioural cloning, followed by reinforcement learning with a base algorithm.

A clone's logits are not values, and Q-learning on top of them destroys what was cloned. So unless
`handover: weights` asks for that, the clone stays a separate network. It alternates with the base
algorithm, which learns from the steps of both, and it remains the policy until the base algorithm's
episodes score higher.
"""

from typing import NamedTuple

import numpy as np

from watchlearn.models.agents import BcSettings
from watchlearn.models.spaces import Spaces
from watchlearn_server.agents.base import AgentContext, Counters, LearnerSplit
from watchlearn_server.agents.base_algorithm import BaseAlgorithm, create_base_algorithm
from watchlearn_server.agents.bc_episodes import (
    BASE_POLICY,
    EpisodeState,
    ReturnStats,
    add_reward,
    record_score,
)
from watchlearn_server.agents.clone import Clone
from watchlearn_server.agents.env_states import NO_TEACHER, Decision, EnvOptions, Reason
from watchlearn_server.agents.policy import Policy
from watchlearn_server.buffers.demonstrations import DemonstrationBuffer
from watchlearn_server.jit import (
    Array,
    BoolArray,
    IntArray,
    Record,
    RecordArray,
    jit_struct,
    overridable,
    stored_as,
)
from watchlearn_server.networks.base import Network
from watchlearn_server.networks.normalization import RunningMoments
from watchlearn_server.state_tree import Scope, Scoped, State

CLONE_POLICY = 0
SCORE_HORIZON = 5  # Episodes in the moving average of a policy's scores.
DISCOUNTED_RETURN_WEIGHT = 0.01  # In an episode's score. It only breaks ties.
LEADING_CLONE_RATIO, TRAILING_CLONE_RATIO = 0.5, 0.1  # Clone steps for each step of the base.
MIN_STALL_STEPS = 50


class BcConfig(Record):
    demo_steps: int
    free_demos: bool
    updates_per_step: int
    clone_updates: int
    hand_over_weights: bool
    scale_observations: bool
    gamma: float


class CloningProgress(Record):
    watched_steps: int = stored_as("watched_steps")
    pending_updates: int = stored_as("pending_updates")
    last_teacher: int = stored_as("teacher", NO_TEACHER)
    max_episode_length: int = stored_as("longest_episode")
    is_stale: bool = stored_as("stale")  # The clone was trained on steps that were discarded.


@overridable
def load_network(base: BaseAlgorithm, source: Network) -> None:
    """For `handover: weights`, which is refused for a base algorithm without this method."""


@jit_struct
class Bc(NamedTuple):
    base: BaseAlgorithm
    config: BcConfig
    progress: CloningProgress
    clone: Clone
    moments: RunningMoments
    clone_returns: ReturnStats
    base_returns: ReturnStats
    demonstrations: DemonstrationBuffer
    read_positions: IntArray  # For each teacher, the next position to watch.
    episodes: RecordArray[EpisodeState]

    @staticmethod
    def create(settings: BcSettings, context: AgentContext) -> Bc:
        config = BcConfig(
            demo_steps=settings.demo_steps or 2**62,
            free_demos=settings.free_demos,
            updates_per_step=settings.clone_pace,
            clone_updates=settings.clone_updates,
            hand_over_weights=settings.handover == "weights",
            scale_observations=settings.scale_observations,
            gamma=settings.gamma,
        )
        return Bc(
            create_base_algorithm(settings, context),
            config,
            CloningProgress(),
            Clone.create(settings, context.spaces, context.seed),
            RunningMoments.create(context.spaces.observation.size),
            ReturnStats(),
            ReturnStats(),
            context.demonstrations,
            np.zeros(len(context.demonstrations.teacher_buffers), np.int64),
            EpisodeState.create_array(1),
        )

    def get_state(self) -> State:
        return {
            "base": self.base,
            "progress": self.progress,
            "clone": self.clone,
            "moments": self.moments,
            "clone_returns": self.clone_returns,
            "base_returns": self.base_returns,
            "read_positions": Scoped(Scope.RUN, self.read_positions),
            "episodes": Scoped(Scope.ENV, self.episodes),
        }

    def observe_first(self, env_index: int, observation: Array, mask: BoolArray) -> None:
        self.base.observe_first(env_index, observation, mask)
        episode = self.episodes[env_index]
        episode.step_count, episode.score, episode.discount = 0, 0.0, 1.0

    def prepare_actions(self) -> None:
        self.base.prepare_actions()

    def select_action(self, env_index: int, action: Array) -> Decision:
        config, progress = self.config, self.progress
        states, episode = self.base.env_states, self.episodes[env_index]
        if progress.is_stale:
            self.reset_clone()
        if self.watch_step():
            if states.can_hold and not config.free_demos:
                self.train_clone(config.updates_per_step)
                return self.set_clone_decision(env_index, Reason.WATCHING)
            self.watch_all_steps()
        if progress.pending_updates > 0 and config.hand_over_weights:
            self.train_clone(progress.pending_updates)
            load_network(self.base, self.clone.network)
        self.train_clone(config.updates_per_step)
        if episode.step_count == 0:
            episode.active_policy = CLONE_POLICY if self.is_clone_due() else BASE_POLICY
            episode.is_scored = True
        if episode.active_policy == BASE_POLICY:
            return self.base.select_action(env_index, action)
        observation, mask = states.observations[env_index], states.masks[env_index]
        self.clone.policy.select_action(observation, mask, self.base.rng, action)
        return self.set_clone_decision(env_index, Reason.COPIED)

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
        self.base.observe(env_index, action, reward, observation, mask, terminated, truncated)
        episode = self.episodes[env_index]
        is_clone_active = episode.active_policy == CLONE_POLICY
        returns = self.clone_returns if is_clone_active else self.base_returns
        returns.step_count += 1
        add_reward(episode, reward, self.config.gamma, DISCOUNTED_RETURN_WEIGHT)
        # A clone never explores, so with no time limit it could loop for ever.
        stall_steps = max(2 * self.progress.max_episode_length, MIN_STALL_STEPS)
        is_stalled = is_clone_active and episode.step_count >= stall_steps and episode.score <= 0
        if episode.is_scored and (terminated or truncated or is_stalled):
            record_score(returns, episode.score, SCORE_HORIZON)
            episode.active_policy, episode.is_scored = BASE_POLICY, False

    def update(self) -> None:
        self.base.update()

    def truncate_episode(self, env_index: int, is_gap: bool) -> None:
        self.base.truncate_episode(env_index, is_gap)

    def set_clone_decision(self, env_index: int, reason: Reason) -> Decision:
        teacher, version = self.progress.last_teacher, self.clone.network.get_update_count()
        return self.base.env_states.set_decision(env_index, reason, teacher, version)

    def watch_step(self) -> bool:
        """Reads one new step, from the teachers in rotation. Returns whether there was one."""
        progress, demonstrations, positions = (
            self.progress,
            self.demonstrations,
            self.read_positions,
        )
        if progress.watched_steps >= self.config.demo_steps:
            return False
        for offset in range(len(positions)):
            teacher = (progress.last_teacher + 1 + offset) % len(positions)
            steps_written = demonstrations.teacher_buffers[teacher].steps_written
            if positions[teacher] > steps_written:  # The buffer was cleared.
                positions[teacher] = 0
            position = max(positions[teacher], demonstrations.get_oldest_position(teacher))
            if position < steps_written:
                row = demonstrations.get_row(teacher, position)
                positions[teacher], progress.last_teacher = position + 1, teacher
                progress.watched_steps += 1
                progress.pending_updates = self.config.clone_updates
                length = demonstrations.links[row].episode_length
                progress.max_episode_length = max(progress.max_episode_length, length)
                if self.config.scale_observations:
                    self.moments.add(demonstrations.observations[row])
                    self.moments.write_to(self.clone.network.normalizer)
                return True
        return False

    def watch_all_steps(self) -> None:
        while self.watch_step():
            pass

    def train_clone(self, max_updates: int) -> None:
        for _ in range(min(max_updates, self.progress.pending_updates)):
            self.clone.update(self.demonstrations, self.read_positions, 1.0)
            self.progress.pending_updates -= 1

    def train_offline(self, update_count: int, total_updates: int) -> None:
        """With no environment: reads all demonstrations, and trains the clone.

        Regression has weight decay, and a learning rate that falls to 0 over `total_updates`.
        """
        self.watch_all_steps()
        clone, self.progress.pending_updates = self.clone, 0
        for _ in range(update_count):
            scale = 1.0
            if clone.is_continuous:
                scale -= clone.network.get_update_count() / total_updates
                clone.apply_weight_decay(self.progress.watched_steps, scale)
            clone.update(self.demonstrations, self.read_positions, scale)

    def reset_clone(self) -> None:
        """The clone is trained again on the demonstrations that remain."""
        progress = self.progress
        self.clone.network.reset_output_layer()
        progress.pending_updates = self.config.clone_updates if progress.watched_steps else 0
        progress.is_stale, self.clone_returns.episode_count = False, 0

    def is_clone_best(self) -> bool:
        clone, base, progress = self.clone_returns, self.base_returns, self.progress
        if self.config.hand_over_weights or not (progress.watched_steps > 0 or progress.is_stale):
            return False
        is_undecided = clone.episode_count == 0 or base.episode_count < SCORE_HORIZON
        return is_undecided or clone.average >= base.average

    def is_clone_due(self) -> bool:
        if self.progress.watched_steps == 0 or self.config.hand_over_weights:
            return False
        ratio = LEADING_CLONE_RATIO if self.is_clone_best() else TRAILING_CLONE_RATIO
        return self.clone_returns.step_count <= ratio * self.base_returns.step_count

    def get_policy(self) -> Policy:
        is_before_handover = self.config.hand_over_weights and self.progress.pending_updates > 0
        uses_clone = self.is_clone_best() or is_before_handover
        return self.clone.policy if uses_clone else self.base.get_policy()

    def get_counters(self) -> Counters:
        activity = {"watched": self.progress.watched_steps, "copied": self.clone_returns.step_count}
        return self.base.get_counters()._replace(activity=activity)

    def with_envs(self, options: EnvOptions) -> Bc:
        episodes = EpisodeState.create_array(options.env_count)
        return self._replace(base=self.base.with_envs(options), episodes=episodes)

    def is_finite(self) -> bool:
        return self.base.is_finite() and self.clone.network.is_finite()

    def discard_demonstrations(self, teacher: int, position: int) -> None:
        progress, discarded_steps = self.progress, self.read_positions[teacher] - position
        if discarded_steps > 0:
            progress.watched_steps -= min(discarded_steps, progress.watched_steps)
            self.read_positions[teacher], progress.is_stale = position, True

    def split_learner(self, spaces: Spaces, queue_capacity: int) -> LearnerSplit:
        split = self.base.split_learner(spaces, queue_capacity)
        return split._replace(actor=self._replace(base=split.actor))
