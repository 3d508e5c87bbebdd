"""PPO for discrete and continuous actions: acting, and rollouts. ppo_learner.py has the update."""

import math
from typing import NamedTuple

from watchlearn.models.agents import PpoSettings
from watchlearn_server.agents.base import AgentContext, Counters
from watchlearn_server.agents.env_states import NO_TEACHER, Decision, EnvOptions, EnvStates, Reason
from watchlearn_server.agents.policy import ContinuousPolicy, GreedyPolicy, Policy
from watchlearn_server.agents.ppo_learner import PpoLearner
from watchlearn_server.buffers.replay import allocate_actions
from watchlearn_server.buffers.rollout import NO_POSITION
from watchlearn_server.jit import (
    Array,
    BoolArray,
    Generator,
    Record,
    RecordArray,
    copy_into,
    jit_struct,
    stored_as,
)
from watchlearn_server.networks.normalization import RunningMoments
from watchlearn_server.state_tree import Scope, Scoped, State


class RolloutConfig(Record):
    gamma: float
    rollout_steps: int
    scale_observations: bool


class ReturnScale(Record):
    """The running mean square of the discounted return, by whose root rewards are divided."""

    step_count: int = stored_as("steps")
    mean_square: float = stored_as("mean_square")


class Trajectory(Record):
    """The current one of an environment."""

    last_position: int = stored_as("last_position", NO_POSITION)  # In the rollout buffer.
    discounted_return: float = stored_as("discounted_return")


@jit_struct
class Ppo(NamedTuple):
    config: RolloutConfig
    learner: PpoLearner
    policy: Policy
    moments: RunningMoments
    return_scale: ReturnScale
    rng: Generator
    env_states: EnvStates
    trajectories: RecordArray[Trajectory]
    samples: Array  # [environment, component]: the last ones, before they were clipped to actions.

    @staticmethod
    def create(settings: PpoSettings, context: AgentContext) -> Ppo:
        spaces, learner = context.spaces, PpoLearner.create(settings, context.spaces, context.seed)
        config = RolloutConfig(
            gamma=settings.gamma,
            rollout_steps=settings.rollout_steps,
            scale_observations=settings.scale_observations,
        )
        return Ppo(
            config,
            learner,
            (ContinuousPolicy if spaces.action.is_continuous else GreedyPolicy)(learner.actor),
            RunningMoments.create(spaces.observation.size),
            ReturnScale(),
            Generator.from_labels(context.seed, "choices"),
            EnvStates.create(spaces, learner.actor.architecture.output_size),
            Trajectory.create_array(1),
            allocate_actions(spaces, 1),
        )

    def get_state(self) -> State:
        return {
            "learner": self.learner,
            "moments": self.moments,
            "return_scale": self.return_scale,
            "rng": Scoped(Scope.RUN, self.rng),
            "envs": self.env_states,
            "trajectories": Scoped(Scope.ENV, self.trajectories),
            "samples": Scoped(Scope.ENV, self.samples),
        }

    def observe_first(self, env_index: int, observation: Array, mask: BoolArray) -> None:
        self.env_states.set_observation(env_index, observation, mask)
        trajectory = self.trajectories[env_index]
        trajectory.last_position, trajectory.discounted_return = NO_POSITION, 0.0

    def prepare_actions(self) -> None:
        self.env_states.compute_all_outputs(self.learner.actor)

    def select_action(self, env_index: int, action: Array) -> Decision:
        """A sample of the policy. Under `max_epsilon`, only that share of actions is sampled."""
        states, actor, distribution = self.env_states, self.learner.actor, self.learner.distribution
        sample, mask = self.samples[env_index], states.masks[env_index]
        if self.rng.uniform() < states.max_epsilon:
            states.compute_outputs(actor, env_index)
            distribution.sample(states.outputs[env_index], mask, self.rng, sample)
            reason = Reason.EXPLORING
        else:
            self.policy.select_action(states.observations[env_index], mask, self.rng, sample)
            reason = Reason.OWN
        for i in range(len(action)):
            action[i] = distribution.to_action(sample, i)
        return states.set_decision(env_index, reason, NO_TEACHER, actor.get_update_count())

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
        config, states, trajectory = self.config, self.env_states, self.trajectories[env_index]
        previous_observation, sample = states.observations[env_index], self.samples[env_index]
        previous_mask, is_overridden = states.masks[env_index], False
        for i in range(len(action)):
            is_overridden |= action[i] != self.learner.distribution.to_action(sample, i)
        if is_overridden:
            copy_into(action, sample)
            if len(previous_mask):  # An override may be an action that the mask forbade.
                previous_mask[int(action[0])] = True
        trajectory.last_position = self.learner.rollout.add(
            previous_observation,
            previous_mask,
            sample,
            reward,
            0.0 if terminated else config.gamma,
            observation,
            trajectory.last_position,
        )
        if config.scale_observations:
            self.moments.add(previous_observation)
            self.moments.write_to(self.learner.actor.normalizer)
        trajectory.discounted_return = config.gamma * trajectory.discounted_return + reward
        scale = self.return_scale
        scale.step_count += 1
        scale.mean_square += (
            trajectory.discounted_return**2 - scale.mean_square
        ) / scale.step_count
        states.set_observation(env_index, observation, mask)

    def update(self) -> None:
        if self.learner.rollout.get_size() >= self.config.rollout_steps:
            self.learner.update(1 / (math.sqrt(self.return_scale.mean_square) + 1e-8))

    def truncate_episode(self, env_index: int, is_gap: bool) -> None:
        self.trajectories[env_index].last_position = NO_POSITION

    def get_policy(self) -> Policy:
        return self.policy

    def get_counters(self) -> Counters:
        return Counters(int(self.return_scale.step_count), activity={})

    def with_envs(self, options: EnvOptions) -> Ppo:
        return self._replace(
            env_states=self.env_states.with_envs(options),
            trajectories=Trajectory.create_array(options.env_count),
            samples=self.samples[:1].repeat(options.env_count, axis=0),
        )

    def is_finite(self) -> bool:
        learner = self.learner
        return (
            learner.actor.is_finite()
            and learner.critic.is_finite()
            and learner.distribution.is_finite()
        )
