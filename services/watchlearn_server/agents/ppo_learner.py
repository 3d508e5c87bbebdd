"""Proximal policy optimisation (Schulman et al. 2017): advantages, and epochs over a rollout."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from watchlearn.models.agents import PpoSettings
from watchlearn.models.spaces import Spaces
from watchlearn_server.agents.metrics import PpoMetrics
from watchlearn_server.buffers.rollout import RolloutBuffer
from watchlearn_server.jit import Array, Generator, IntArray, Record, derive_seed, jit_struct
from watchlearn_server.networks.base import Network
from watchlearn_server.networks.distributions import Categorical, Gaussian
from watchlearn_server.networks.flat_network import create_network
from watchlearn_server.networks.losses import (
    compute_clipped_surrogate_loss,
    compute_td_loss,
    compute_td_target,
)
from watchlearn_server.state_tree import Scope, Scoped, State

# The buffer's capacity beyond `rollout_steps`: an update waits for the step of every environment.
SPARE_ROWS = 1024


class PpoConfig(Record):
    batch_size: int
    epoch_count: int
    gae_lambda: float
    clip_range: float
    entropy_weight: float
    max_gradient_norm: float


@jit_struct
class PpoLearner(NamedTuple):
    config: PpoConfig
    actor: Network
    critic: Network
    distribution: Categorical | Gaussian
    rollout: RolloutBuffer
    rng: Generator
    # Scratch space, for each step of the rollout.
    order: IntArray
    old_log_probabilities: NDArray[np.float64]
    values: NDArray[np.float64]
    next_values: NDArray[np.float64]
    advantages: NDArray[np.float64]
    metrics: PpoMetrics

    @staticmethod
    def create(settings: PpoSettings, spaces: Spaces, seed: int) -> PpoLearner:
        config = PpoConfig(
            batch_size=settings.batch_size,
            epoch_count=settings.epochs,
            gae_lambda=settings.gae_lambda,
            clip_range=settings.clip_range,
            entropy_weight=settings.entropy_weight,
            max_gradient_norm=settings.max_gradient_norm,
        )
        space, capacity = spaces.action, settings.rollout_steps + SPARE_ROWS
        actor = create_network(
            settings, spaces, space.n or space.row_size, derive_seed(seed, "actor")
        )
        critic_seed = derive_seed(seed, "critic")
        return PpoLearner(
            config,
            actor,
            create_network(settings, spaces, 1, critic_seed, normalizer=actor.normalizer),
            Gaussian.create(space.row_size, settings.initial_std, settings.learning_rate)
            if space.is_continuous
            else Categorical(np.zeros(space.n, np.float32)),
            RolloutBuffer.create(capacity, spaces),
            Generator.from_labels(seed, "batches"),
            order=np.zeros(capacity, np.int64),
            old_log_probabilities=np.zeros(capacity),
            values=np.zeros(capacity),
            next_values=np.zeros(capacity),
            advantages=np.zeros(capacity),
            metrics=PpoMetrics(),
        )

    def get_state(self) -> State:
        return {
            "actor": self.actor,
            "critic": self.critic,
            "distribution": self.distribution,
            "rollout": self.rollout,
            "rng": Scoped(Scope.RUN, self.rng),
            "metrics": Scoped(Scope.METRICS, self.metrics),
        }

    def update(self, reward_scale: float) -> None:
        """Trains on the rollout, with its rewards multiplied by `reward_scale`, and clears it."""
        step_count, batch_size = self.rollout.get_size(), self.config.batch_size
        for index in range(step_count):
            self.order[index] = index
        for start in range(0, step_count, batch_size):
            self.evaluate_steps(self.order[start : min(start + batch_size, step_count)])
        self.compute_advantages(reward_scale)
        batch_count = -(-step_count // batch_size)  # Batches differ in size by one step at most.
        for _ in range(self.config.epoch_count):
            for index in range(step_count - 1, 0, -1):  # A Fisher-Yates shuffle.
                other = self.rng.integer(index + 1)
                self.order[index], self.order[other] = self.order[other], self.order[index]
            for batch in range(batch_count):
                start, end = (
                    batch * step_count // batch_count,
                    (batch + 1) * step_count // batch_count,
                )
                self.metrics.policy_loss += self.update_actor(self.order[start:end])
                self.metrics.value_loss += self.update_critic(self.order[start:end])
                self.metrics.sample_count += 1
        self.rollout.clear()

    def forward(self, network: Network, observations: Array, indices: IntArray) -> None:
        for i in range(len(indices)):
            network.set_input(i, observations[self.rollout.get_row(indices[i])])
        network.forward(len(indices))

    def evaluate_steps(self, indices: IntArray) -> None:
        """Under the current normalizer, so that every probability ratio starts at 1."""
        rollout, actor, critic = self.rollout, self.actor, self.critic
        self.forward(actor, rollout.observations, indices)
        self.forward(critic, rollout.observations, indices)
        for i in range(len(indices)):
            row = rollout.get_row(indices[i])
            self.values[indices[i]] = critic.outputs[i, 0]
            self.old_log_probabilities[indices[i]] = self.distribution.compute_log_probability(
                actor.outputs[i], rollout.masks[row], rollout.actions[row]
            )
        self.forward(critic, rollout.next_observations, indices)
        for i in range(len(indices)):
            self.next_values[indices[i]] = critic.outputs[i, 0]

    def compute_advantages(self, reward_scale: float) -> None:
        """Generalised advantage estimation, backwards along each trajectory."""
        rollout, advantages = self.rollout, self.advantages
        for index in range(rollout.get_size()):
            step = rollout.steps[rollout.get_row(index)]
            td_target = compute_td_target(
                reward_scale * step.reward, step.discount, self.next_values[index]
            )
            advantages[index] = td_target - self.values[index]
        for index in range(rollout.get_size() - 1, -1, -1):
            previous = rollout.get_previous_index(index)
            if 0 <= previous < index:
                discount = rollout.steps[rollout.get_row(previous)].discount
                advantages[previous] += discount * self.config.gae_lambda * advantages[index]

    def update_actor(self, indices: IntArray) -> float:
        """One gradient step, with the batch's advantages standardised. Returns the loss."""
        config, rollout, actor, weight = self.config, self.rollout, self.actor, 1 / len(indices)
        mean = variance = loss = 0.0
        for index in indices:
            mean += weight * self.advantages[index]
        for index in indices:
            variance += weight * (self.advantages[index] - mean) ** 2
        scale, entropy_gradient = 1 / (math.sqrt(variance) + 1e-8), -weight * config.entropy_weight
        self.forward(actor, rollout.observations, indices)
        for i in range(len(indices)):
            index, outputs = indices[i], actor.outputs[i]
            row = rollout.get_row(index)
            action, advantage = rollout.actions[row], (self.advantages[index] - mean) * scale
            log_probability = self.distribution.compute_log_probability(
                outputs, rollout.masks[row], action
            )
            surrogate_loss, gradient = compute_clipped_surrogate_loss(
                log_probability - self.old_log_probabilities[index],
                advantage,
                config.clip_range,
                weight,
            )
            entropy = self.distribution.backpropagate(
                outputs, action, gradient, entropy_gradient, actor.output_gradients[i]
            )
            loss += surrogate_loss + entropy_gradient * entropy
            self.metrics.entropy += weight * entropy
        self.apply_gradients(actor, len(indices))
        self.distribution.apply_gradients()
        return loss

    def update_critic(self, indices: IntArray) -> float:
        """One gradient step towards the lambda-returns. Returns the loss."""
        critic, loss = self.critic, 0.0
        self.forward(critic, self.rollout.observations, indices)
        for i in range(len(indices)):
            target = self.values[indices[i]] + self.advantages[indices[i]]
            loss += compute_td_loss(
                critic.outputs[i], 0, target, 1 / len(indices), critic.output_gradients[i]
            )
        self.apply_gradients(critic, len(indices))
        return loss

    def apply_gradients(self, network: Network, row_count: int) -> None:
        network.backward(row_count)
        network.clip_gradient_norm(self.config.max_gradient_norm)
        network.apply_gradients(1.0)
