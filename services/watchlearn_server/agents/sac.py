"""SAC for continuous actions: acting, and n-step transitions. sac_learner.py has the update."""

from typing import NamedTuple

from watchlearn.models.agents import SacSettings
from watchlearn.models.spaces import Spaces
from watchlearn_server.agents.base import (
    AgentContext,
    Counters,
    LearnerSplit,
    StepCounters,
    count_step,
)
from watchlearn_server.agents.env_states import NO_TEACHER, Decision, EnvOptions, EnvStates, Reason
from watchlearn_server.agents.policy import ContinuousPolicy
from watchlearn_server.agents.prior import Prior
from watchlearn_server.agents.sac_learner import SacLearner
from watchlearn_server.buffers.n_step import NStepBuffer
from watchlearn_server.buffers.replay import NO_OUTPUT, ReplayBuffer, allocate_actions
from watchlearn_server.jit import Array, BoolArray, FloatArray, Generator, Record, bind, jit_struct
from watchlearn_server.networks.distributions import sample_squashed_gaussian
from watchlearn_server.networks.normalization import RunningMoments
from watchlearn_server.state_tree import Scope, Scoped, State


class SacConfig(Record):
    gamma: float
    train_every: int
    learning_starts: int
    scale_observations: bool


@jit_struct
class Sac(NamedTuple):
    config: SacConfig
    counters: StepCounters
    learner: SacLearner
    policy: ContinuousPolicy
    moments: RunningMoments
    rng: Generator
    noise: FloatArray  # Scratch space.
    env_states: EnvStates
    n_step_buffer: NStepBuffer

    @staticmethod
    def create(settings: SacSettings, context: AgentContext) -> Sac:
        spaces, learner = context.spaces, SacLearner.create(settings, context.spaces, context.seed)
        config = SacConfig(
            gamma=settings.gamma,
            train_every=settings.train_every,
            learning_starts=settings.learning_starts,
            scale_observations=settings.scale_observations,
        )
        return Sac(
            config,
            StepCounters(),
            learner,
            ContinuousPolicy(learner.actor, is_squashed=True),
            RunningMoments.create(spaces.observation.size),
            Generator.from_labels(context.seed, "choices"),
            allocate_actions(spaces),
            EnvStates.create(spaces, output_size=2 * spaces.action.row_size),
            NStepBuffer.create(spaces, 1, settings.n_step),
        )

    def get_state(self) -> State:
        return {
            "counters": self.counters,
            "learner": self.learner,
            "moments": self.moments,
            "rng": Scoped(Scope.RUN, self.rng),
            "envs": self.env_states,
            "n_step": self.n_step_buffer,
        }

    def observe_first(self, env_index: int, observation: Array, mask: BoolArray) -> None:
        self.env_states.set_observation(env_index, observation, mask)

    def prepare_actions(self) -> None:
        self.env_states.compute_all_outputs(self.policy.network)

    def select_action(self, env_index: int, action: Array) -> Decision:
        """A sample of the policy. Under `max_epsilon`, only that share of actions is sampled."""
        states, network = self.env_states, self.policy.network
        states.compute_outputs(network, env_index)
        if self.rng.uniform() < states.max_epsilon:
            sample_squashed_gaussian(states.outputs[env_index], self.rng, self.noise, action)
            reason = Reason.EXPLORING
        else:
            self.policy.write_action(states.outputs[env_index], action)
            reason = Reason.OWN
        return states.set_decision(env_index, reason, NO_TEACHER, network.get_update_count())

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
        config, previous_observation = self.config, self.env_states.observations[env_index]
        if config.scale_observations:
            self.moments.add(previous_observation)
            self.moments.write_to(self.policy.network.normalizer)
        discount = 0.0 if terminated else config.gamma
        self.n_step_buffer.add(env_index, previous_observation, action, NO_OUTPUT, reward, discount)
        self.env_states.set_observation(env_index, observation, mask)
        self.flush_transitions(env_index, terminated or truncated)
        count_step(self.counters, terminated or truncated, config.train_every)

    def update(self) -> None:
        if self.learner.replay.rows_written[0] >= self.config.learning_starts:
            for _ in range(self.counters.pending_updates):
                self.learner.update()
        self.counters.pending_updates = 0

    def truncate_episode(self, env_index: int, is_gap: bool) -> None:
        self.flush_transitions(env_index, True)

    def flush_transitions(self, env_index: int, is_episode_end: bool) -> None:
        observation, mask = (
            self.env_states.observations[env_index],
            self.env_states.masks[env_index],
        )
        self.n_step_buffer.flush(env_index, observation, mask, is_episode_end, self.learner.replay)

    def get_policy(self) -> ContinuousPolicy:
        return self.policy

    def get_counters(self) -> Counters:
        return Counters(int(self.counters.step_count), activity={})

    def with_envs(self, options: EnvOptions) -> Sac:
        return self._replace(
            env_states=self.env_states.with_envs(options),
            n_step_buffer=self.n_step_buffer.with_env_count(options.env_count),
        )

    def with_prior(self, prior: Prior) -> Sac:
        return self._replace(learner=self.learner._replace(prior=prior))

    def is_finite(self) -> bool:
        learner = self.learner
        are_finite = (network.is_finite() for network in [learner.actor, *learner.critics])
        return all(are_finite) and learner.log_temperature.is_finite()

    def split_learner(self, spaces: Spaces, queue_capacity: int) -> LearnerSplit:
        learner, network = self.learner, self.learner.actor.create_copy()
        transition_queue = ReplayBuffer.create(queue_capacity, spaces, mask_size=0)
        actor = self._replace(
            policy=self.policy._replace(network=network),
            learner=learner._replace(replay=transition_queue),
        )
        update = bind(SacLearner.update, learner)
        return LearnerSplit(
            actor, network, transition_queue, learner.actor, learner.replay, self.counters, update
        )
