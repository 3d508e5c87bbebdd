"""An algorithm of your own: REINFORCE on n-step returns, for discrete actions without masks."""

import math
from typing import NamedTuple

from watchlearn_server.extend import (
    NO_OUTPUT,
    NO_TEACHER,
    Counters,
    EnvStates,
    Network,
    NStepBuffer,
    Reason,
    ReplayBuffer,
    RunningMoments,
    Scope,
    Scoped,
    StepCounters,
    add_agent,
    compute_cross_entropy_loss,
    create_network,
    select_greedy,
)
from watchlearn_server.jit import Generator, jit_struct


@jit_struct
class MostProbablePolicy(NamedTuple):
    network: Network
    is_clone: bool = False

    def select_action(self, observation, mask, rng, action):
        self.network.predict(observation)
        action[0] = select_greedy(self.network.outputs[0], mask, rng)


@jit_struct
class Reinforce(NamedTuple):
    network: Network  # Its outputs are logits.
    moments: RunningMoments
    batch: ReplayBuffer  # The latest transitions, of all environments.
    counters: StepCounters
    rng: Generator
    env_states: EnvStates
    n_step_buffer: NStepBuffer
    gamma: float

    def get_state(self):
        return {
            "network": self.network,
            "moments": self.moments,
            "batch": self.batch,
            "counters": self.counters,
            "rng": Scoped(Scope.RUN, self.rng),
            "envs": self.env_states,
            "n_step": self.n_step_buffer,
        }

    def observe_first(self, env_index, observation, mask):
        self.env_states.set_observation(env_index, observation, mask)

    def select_action(self, env_index, action):
        """Samples from the softmax, as the argmax of the logits plus Gumbel noise."""
        states = self.env_states
        states.compute_outputs(self.network, env_index)
        logits = states.outputs[env_index]
        for i in range(len(logits)):
            logits[i] -= math.log(-math.log(self.rng.uniform()))
        action[0] = select_greedy(logits, states.masks[env_index], self.rng)
        version = self.network.get_update_count()
        return states.set_decision(env_index, Reason.OWN, NO_TEACHER, version)

    def observe(self, env_index, action, reward, observation, mask, terminated, truncated):
        previous = self.env_states.observations[env_index]
        self.moments.add(previous)
        self.moments.write_to(self.network.normalizer)
        self.n_step_buffer.add(env_index, previous, action, NO_OUTPUT, reward, self.gamma)
        self.n_step_buffer.flush(env_index, observation, mask, terminated or truncated, self.batch)
        self.env_states.set_observation(env_index, observation, mask)
        self.counters.step_count += 1
        if self.counters.step_count % len(self.batch.actions) == 0:
            self.counters.pending_updates = 1

    def update(self):
        """The policy gradient is that of the cross entropy, weighted by the advantage."""
        network, batch, row_count = self.network, self.batch, self.batch.get_size()
        if self.counters.pending_updates == 0 or row_count == 0:
            return
        self.counters.pending_updates, baseline = 0, 0.0
        for row in range(row_count):
            network.set_input(row, batch.observations[row])
            baseline += batch.transitions[row].reward / row_count
        network.forward(row_count)
        for row in range(row_count):
            weight = (batch.transitions[row].reward - baseline) / row_count
            logits, gradients = network.outputs[row], network.output_gradients[row]
            compute_cross_entropy_loss(logits, batch.actions[row, 0], 0.0, weight, gradients)
        network.backward(row_count)
        network.apply_gradients(1.0)

    def truncate_episode(self, env_index, is_gap):
        states = self.env_states
        observation, mask = states.observations[env_index], states.masks[env_index]
        self.n_step_buffer.flush(env_index, observation, mask, True, self.batch)

    # The methods below run as Python.

    def get_policy(self):
        return MostProbablePolicy(self.network)

    def get_counters(self):
        return Counters(int(self.counters.step_count), activity={})

    def with_envs(self, options):
        return self._replace(
            env_states=self.env_states.with_envs(options),
            n_step_buffer=self.n_step_buffer.with_env_count(options.env_count),
        )

    def is_finite(self):
        return self.network.is_finite()


def create_reinforce(settings, context):
    spaces, action_count = context.spaces, context.spaces.action.n
    return Reinforce(
        create_network(settings, spaces, action_count, context.seed),
        RunningMoments.create(spaces.observation.size),
        ReplayBuffer.create(settings.batch_size, spaces, action_count),
        StepCounters(),
        Generator.from_labels(context.seed, "actions"),
        EnvStates.create(spaces, action_count),
        NStepBuffer.create(spaces, 1, settings.n_step),
        settings.gamma,
    )


add_agent("lab/reinforce", create_reinforce)
