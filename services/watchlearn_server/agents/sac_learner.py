"""Soft actor-critic (Haarnoja et al. 2018): the networks, the temperature and the gradient step."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from watchlearn.models.agents import SacSettings
from watchlearn.models.spaces import Spaces
from watchlearn_server.agents.metrics import SacMetrics
from watchlearn_server.agents.prior import NoPrior, Prior
from watchlearn_server.buffers.replay import ReplayBuffer, allocate_actions
from watchlearn_server.jit import FloatArray, Generator, IntArray, derive_seed, jit_struct
from watchlearn_server.networks.base import Network
from watchlearn_server.networks.distributions import (
    backpropagate_squashed_gaussian,
    sample_squashed_gaussian,
)
from watchlearn_server.networks.flat_network import create_network
from watchlearn_server.networks.losses import compute_td_loss, compute_td_target
from watchlearn_server.networks.parameters import Parameters
from watchlearn_server.state_tree import Scope, Scoped, State

CRITIC_COUNT = 2


@jit_struct
class SacLearner(NamedTuple):
    actor: Network
    critics: list[Network]
    target_critics: list[Network]
    log_temperature: Parameters
    replay: ReplayBuffer
    rng: Generator
    tau: float
    target_entropy: float
    prior: Prior | NoPrior
    # Scratch space, for each row of a batch.
    batch_rows: IntArray
    noise: FloatArray
    actions: FloatArray
    log_probabilities: NDArray[np.float64]
    td_targets: NDArray[np.float64]
    action_gradient: FloatArray
    metrics: SacMetrics

    @staticmethod
    def create(settings: SacSettings, spaces: Spaces, seed: int) -> SacLearner:
        action_size, batch_size = spaces.action.row_size, settings.batch_size
        actor = create_network(settings, spaces, 2 * action_size, derive_seed(seed, "actor"))
        critics = [
            create_network(
                settings,
                spaces,
                output_size=1,
                seed=derive_seed(seed, "critic", index),
                action_size=action_size,
                normalizer=actor.normalizer,
                has_rms_norm=settings.critic_norm,
            )
            for index in range(CRITIC_COUNT)
        ]
        log_temperature = Parameters.create(1, settings.learning_rate)
        log_temperature.values[0] = math.log(settings.initial_temperature)
        assert settings.replay_size is not None, "settings are resolved before use"
        return SacLearner(
            actor,
            critics,
            [critic.create_copy() for critic in critics],
            log_temperature,
            ReplayBuffer.create(settings.replay_size, spaces, mask_size=0),
            Generator.from_labels(seed, "batches"),
            float(settings.tau),
            float(settings.target_entropy * action_size),
            NoPrior(),
            batch_rows=np.zeros(batch_size, np.int64),
            noise=allocate_actions(spaces, batch_size),
            actions=allocate_actions(spaces, batch_size),
            log_probabilities=np.zeros(batch_size),
            td_targets=np.zeros(batch_size),
            action_gradient=allocate_actions(spaces),
            metrics=SacMetrics(),
        )

    def get_state(self) -> State:
        return {
            "actor": self.actor,
            "critics": self.critics,
            "target_critics": self.target_critics,
            "log_temperature": self.log_temperature,
            "replay": self.replay,
            "rng": Scoped(Scope.RUN, self.rng),
            "metrics": Scoped(Scope.METRICS, self.metrics),
        }

    def update(self) -> tuple[float, float]:
        """One gradient step of each network on a batch. Returns the critic and actor losses."""
        for i in range(len(self.batch_rows)):
            self.batch_rows[i] = self.rng.integer(self.replay.get_size())
        temperature = math.exp(self.log_temperature.values[0])
        self.compute_td_targets(temperature)
        critic_loss = 0.0
        for index in range(CRITIC_COUNT):
            critic_loss += self.update_critic(self.critics[index])
            self.target_critics[index].polyak_update(self.critics[index], self.tau)
        actor_loss = self.update_actor(temperature)
        self.update_temperature()
        self.metrics.critic_loss += critic_loss / CRITIC_COUNT
        self.metrics.actor_loss += actor_loss
        self.metrics.temperature += temperature
        self.metrics.sample_count += 1
        return critic_loss, actor_loss

    def sample_actions(self, observations: FloatArray) -> None:
        """Fills `noise`, `actions` and `log_probabilities` for the batch's `observations`."""
        actor, batch_size = self.actor, len(self.batch_rows)
        for i in range(batch_size):
            actor.set_input(i, observations[self.batch_rows[i]])
        actor.forward(batch_size)
        for i in range(batch_size):
            self.log_probabilities[i] = sample_squashed_gaussian(
                actor.outputs[i], self.rng, self.noise[i], self.actions[i]
            )

    def compute_td_targets(self, temperature: float) -> None:
        """From the soft value of the next state: min Q_target(s', a') - temperature * log p(a')."""
        replay, batch_size = self.replay, len(self.batch_rows)
        self.sample_actions(replay.next_observations)
        for index in range(CRITIC_COUNT):
            target = self.target_critics[index]
            target.normalizer.copy_from(self.actor.normalizer)
            for i in range(batch_size):
                target.set_input(i, replay.next_observations[self.batch_rows[i]])
                target.set_action_input(i, self.actions[i])
            target.forward(batch_size)
        first, second = self.target_critics[0].outputs, self.target_critics[1].outputs
        for i in range(batch_size):
            transition = replay.transitions[self.batch_rows[i]]
            next_value = min(first[i, 0], second[i, 0]) - temperature * self.log_probabilities[i]
            self.td_targets[i] = compute_td_target(
                transition.reward, transition.discount, next_value
            )

    def update_critic(self, critic: Network) -> float:
        replay, batch_size, loss = self.replay, len(self.batch_rows), 0.0
        for i in range(batch_size):
            critic.set_input(i, replay.observations[self.batch_rows[i]])
            critic.set_action_input(i, replay.actions[self.batch_rows[i]])
        critic.forward(batch_size)
        for i in range(batch_size):
            values, gradients = critic.outputs[i], critic.output_gradients[i]
            loss += compute_td_loss(values, 0, self.td_targets[i], 1 / batch_size, gradients)
        critic.backward(batch_size)
        critic.apply_gradients(1.0)
        return loss

    def update_actor(self, temperature: float) -> float:
        """Its loss is the mean of temperature * log p(a) - min Q(s, a), with a sampled from it."""
        actor, batch_size = self.actor, len(self.batch_rows)
        weight, loss, q_magnitude = 1 / batch_size, 0.0, 0.0
        self.sample_actions(self.replay.observations)
        first, second = self.critics[0], self.critics[1]
        for critic in (first, second):  # They still hold the batch's observations.
            for i in range(batch_size):
                critic.set_action_input(i, self.actions[i])
            critic.forward(batch_size)
        for i in range(batch_size):
            is_first_lower = first.outputs[i, 0] <= second.outputs[i, 0]
            first.output_gradients[i, 0] = -weight if is_first_lower else 0
            second.output_gradients[i, 0] = 0 if is_first_lower else -weight
            value = min(first.outputs[i, 0], second.outputs[i, 0])
            loss += weight * (temperature * self.log_probabilities[i] - value)
            q_magnitude += weight * abs(value)
            self.metrics.q_value += weight * value
        first.backward_to_actions(batch_size)
        second.backward_to_actions(batch_size)
        for i in range(batch_size):
            for j in range(len(self.action_gradient)):
                self.action_gradient[j] = (
                    first.action_gradients[i, j] + second.action_gradients[i, j]
                )
            backpropagate_squashed_gaussian(
                actor.outputs[i],
                self.noise[i],
                self.actions[i],
                self.action_gradient,
                weight * temperature,
                actor.output_gradients[i],
            )
        loss += self.prior.add_penalty(
            actor, self.replay.observations, self.batch_rows, q_magnitude, self.action_gradient
        )
        actor.backward(batch_size)
        actor.apply_gradients(1.0)
        return loss

    def update_temperature(self) -> None:
        """Its loss is log_temperature * (entropy - target_entropy)."""
        entropy = 0.0
        for log_probability in self.log_probabilities:
            entropy -= log_probability / len(self.log_probabilities)
        self.metrics.entropy += entropy
        self.log_temperature.gradient[0] = entropy - self.target_entropy
        self.log_temperature.apply_adam_step(1.0)
