"""DQN: epsilon-greedy exploration and n-step Q-learning. dqn_learner.py has the gradient step."""

from typing import NamedTuple

from watchlearn.models.agents import QLearningSettings
from watchlearn.models.spaces import Spaces
from watchlearn_server.agents.base import (
    AgentContext,
    Counters,
    LearnerSplit,
    StepCounters,
    count_step,
)
from watchlearn_server.agents.dqn_learner import DqnLearner
from watchlearn_server.agents.env_states import NO_TEACHER, Decision, EnvOptions, EnvStates, Reason
from watchlearn_server.agents.metrics import ExplorationMetrics
from watchlearn_server.agents.policy import GreedyPolicy, select_greedy, select_random
from watchlearn_server.agents.prior import Prior
from watchlearn_server.buffers.n_step import NStepBuffer
from watchlearn_server.buffers.replay import NO_OUTPUT, ReplayBuffer
from watchlearn_server.jit import (
    Array,
    BoolArray,
    Generator,
    Record,
    RecordArray,
    bind,
    jit_struct,
    stored_as,
)
from watchlearn_server.networks.base import Network
from watchlearn_server.networks.normalization import RunningMoments
from watchlearn_server.state_tree import Scope, Scoped, State


class DqnConfig(Record):
    action_count: int  # The environment's. Any further outputs are the agent's own actions.
    gamma: float
    train_every: int
    learning_starts: int
    scale_observations: bool
    epsilon_start: float
    epsilon_end: float
    epsilon_decay: int
    decay_by_episode: bool
    max_repeats: int


class ActionRepeat(Record):
    """Temporally extended exploration in one environment."""

    action: int = stored_as("action")  # The last one selected.
    remaining: int = stored_as("remaining")


@jit_struct
class Dqn(NamedTuple):
    config: DqnConfig
    counters: StepCounters
    learner: DqnLearner
    moments: RunningMoments
    rng: Generator
    env_states: EnvStates
    n_step_buffer: NStepBuffer
    repeats: RecordArray[ActionRepeat]
    metrics: ExplorationMetrics

    @staticmethod
    def create(settings: QLearningSettings, context: AgentContext, extra_actions: int = 0) -> Dqn:
        spaces = context.spaces
        config = DqnConfig(
            action_count=spaces.action.n,
            gamma=settings.gamma,
            train_every=settings.train_every,
            learning_starts=settings.learning_starts,
            scale_observations=settings.scale_observations,
            epsilon_start=settings.epsilon_start,
            epsilon_end=settings.epsilon_end,
            epsilon_decay=settings.epsilon_decay,
            decay_by_episode=settings.epsilon_unit == "episodes",
            max_repeats=settings.max_hold,
        )
        return Dqn(
            config,
            StepCounters(),
            DqnLearner.create(settings, spaces, spaces.action.n + extra_actions, context.seed),
            RunningMoments.create(spaces.observation.size),
            Generator.from_labels(context.seed, "choices"),
            EnvStates.create(spaces, spaces.action.n + extra_actions, extra_actions),
            NStepBuffer.create(spaces, 1, settings.n_step),
            ActionRepeat.create_array(1),
            ExplorationMetrics(),
        )

    def get_state(self) -> State:
        return {
            "counters": self.counters,
            "learner": self.learner,
            "moments": self.moments,
            "rng": Scoped(Scope.RUN, self.rng),
            "envs": self.env_states,
            "n_step": self.n_step_buffer,
            "repeats": Scoped(Scope.ENV, self.repeats),
            "metrics": Scoped(Scope.METRICS, self.metrics),
        }

    def observe_first(self, env_index: int, observation: Array, mask: BoolArray) -> None:
        self.env_states.set_observation(env_index, observation, mask)
        self.repeats[env_index].remaining = 0

    def prepare_actions(self) -> None:
        self.env_states.compute_all_outputs(self.learner.online)

    def select_action(self, env_index: int, action: Array) -> Decision:
        action[0] = self.select_epsilon_greedy(env_index, self.counters.step_count)
        return self.env_states.decisions[env_index]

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
        self.add_step(env_index, action, NO_OUTPUT, reward, terminated)
        self.set_observation(env_index, observation, mask)
        self.finish_step(env_index, terminated or truncated)

    def update(self) -> None:
        if self.learner.replay.rows_written[0] >= self.config.learning_starts:
            for _ in range(self.counters.pending_updates):
                self.learner.update()
        self.counters.pending_updates = 0

    def truncate_episode(self, env_index: int, is_gap: bool) -> None:
        self.flush_transitions(env_index, True)

    def select_epsilon_greedy(self, env_index: int, decay_steps: int) -> int:
        """With epsilon as it is after `decay_steps` steps."""
        if self.consume_repeat(env_index):
            return self.repeats[env_index].action
        if self.rng.uniform() < self.get_epsilon(decay_steps):
            return self.explore(env_index)
        return self.exploit(env_index)

    def get_epsilon(self, decay_steps: int) -> float:
        config = self.config
        elapsed = self.counters.episode_count if config.decay_by_episode else decay_steps
        progress = min(elapsed / config.epsilon_decay, 1.0)
        epsilon = config.epsilon_start + progress * (config.epsilon_end - config.epsilon_start)
        self.metrics.epsilon += epsilon
        self.metrics.sample_count += 1
        return min(epsilon, self.env_states.max_epsilon)

    def exploit(self, env_index: int) -> int:
        states = self.env_states
        states.compute_outputs(self.learner.online, env_index)
        action = select_greedy(states.outputs[env_index], states.masks[env_index], self.rng)
        self.set_decision(env_index, Reason.OWN, NO_TEACHER)
        return action

    def explore(self, env_index: int) -> int:
        config, repeat = self.config, self.repeats[env_index]
        repeat.action = select_random(self.env_states.masks[env_index], self.rng)
        # Under `max_epsilon`, repeats would make the share of random steps several times the cap.
        can_repeat = config.max_repeats > 1 and self.env_states.max_epsilon == 1
        if can_repeat and repeat.action < config.action_count:
            repeat.remaining = min(self.rng.zipf(), config.max_repeats) - 1
        self.set_decision(env_index, Reason.EXPLORING, NO_TEACHER)
        return repeat.action

    def consume_repeat(self, env_index: int) -> bool:
        """Returns whether the last decision is to be repeated once more."""
        repeat, states = self.repeats[env_index], self.env_states
        is_allowed = states.decisions[env_index].is_hold or states.masks[env_index, repeat.action]
        is_repeating = repeat.remaining > 0 and is_allowed
        repeat.remaining = repeat.remaining - 1 if is_repeating else 0
        return is_repeating

    def set_decision(self, env_index: int, reason: Reason, teacher: int) -> Decision:
        version = self.learner.online.get_update_count()
        return self.env_states.set_decision(env_index, reason, teacher, version)

    def add_step(
        self, env_index: int, action: Array, extra_output: int, reward: float, terminated: bool
    ) -> None:
        """The first part of `observe`. Truncation bootstraps, and termination does not."""
        observation = self.env_states.observations[env_index]
        if self.config.scale_observations:
            self.moments.add(observation)
            self.moments.write_to(self.learner.online.normalizer)
        discount = 0.0 if terminated else self.config.gamma
        self.n_step_buffer.add(env_index, observation, action, extra_output, reward, discount)

    def set_observation(self, env_index: int, observation: Array, mask: BoolArray) -> bool:
        """Returns whether the observation changed. If it did not, the action is not repeated."""
        has_changed = False
        for i in range(len(observation)):
            has_changed |= observation[i] != self.env_states.observations[env_index, i]
        if not has_changed:
            self.repeats[env_index].remaining = 0
        self.env_states.set_observation(env_index, observation, mask)
        return has_changed

    def finish_step(self, env_index: int, is_episode_end: bool) -> None:
        """The last part of `observe`, once the next observation and mask are set."""
        self.flush_transitions(env_index, is_episode_end)
        count_step(self.counters, is_episode_end, self.config.train_every)

    def flush_transitions(self, env_index: int, is_episode_end: bool) -> None:
        observation, mask = (
            self.env_states.observations[env_index],
            self.env_states.masks[env_index],
        )
        self.n_step_buffer.flush(env_index, observation, mask, is_episode_end, self.learner.replay)

    def load_network(self, source: Network) -> None:
        self.learner.load_network(source)

    def get_policy(self) -> GreedyPolicy:
        return GreedyPolicy(self.learner.online)

    def get_counters(self) -> Counters:
        return Counters(int(self.counters.step_count), activity={})

    def with_envs(self, options: EnvOptions) -> Dqn:
        return self._replace(
            env_states=self.env_states.with_envs(options),
            n_step_buffer=self.n_step_buffer.with_env_count(options.env_count),
            repeats=ActionRepeat.create_array(options.env_count),
        )

    def with_prior(self, prior: Prior) -> Dqn:
        """DQN has no actor to constrain. It learns from the episodes that the prior starts."""
        return self

    def is_finite(self) -> bool:
        return self.learner.online.is_finite()

    def split_learner(self, spaces: Spaces, queue_capacity: int) -> LearnerSplit:
        learner = self.learner
        network = learner.online.create_copy()
        transition_queue = ReplayBuffer.create(
            queue_capacity, spaces, learner.replay.next_masks.shape[1]
        )
        actor = self._replace(learner=learner._replace(online=network, replay=transition_queue))
        update = bind(DqnLearner.update, learner)
        return LearnerSplit(
            actor, network, transition_queue, learner.online, learner.replay, self.counters, update
        )
