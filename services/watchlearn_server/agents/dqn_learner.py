"""Deep Q-learning: the online and target networks, the replay buffer and the gradient step."""

from typing import NamedTuple

import numpy as np

from watchlearn.models.agents import QLearningSettings
from watchlearn.models.spaces import Spaces
from watchlearn_server.agents.metrics import DqnMetrics
from watchlearn_server.buffers.replay import NO_OUTPUT, ReplayBuffer
from watchlearn_server.jit import BoolArray, FloatArray, Generator, IntArray, inline, jit_struct
from watchlearn_server.networks.base import Network
from watchlearn_server.networks.flat_network import create_network
from watchlearn_server.networks.losses import compute_td_loss, compute_td_target
from watchlearn_server.state_tree import Scope, Scoped, State


@inline
def get_masked_maximum(values: FloatArray, mask: BoolArray) -> float:
    maximum = -np.inf
    for action in range(len(mask)):
        maximum = max(maximum, values[action] if mask[action] else -np.inf)
    return maximum


@jit_struct
class DqnLearner(NamedTuple):
    online: Network
    target: Network
    replay: ReplayBuffer
    rng: Generator
    target_update_period: int
    reuses_next_values: bool
    batch_rows: IntArray  # Rows of the replay buffer.
    uncached_rows: IntArray  # Those of them whose next value must be computed.
    metrics: DqnMetrics

    @staticmethod
    def create(
        settings: QLearningSettings, spaces: Spaces, output_size: int, seed: int
    ) -> DqnLearner:
        online = create_network(settings, spaces, output_size, seed)
        assert settings.replay_size is not None, "settings are resolved before use"
        return DqnLearner(
            online,
            online.create_copy(),
            ReplayBuffer.create(settings.replay_size, spaces, output_size),
            Generator.from_labels(seed, "batches"),
            settings.target_sync,
            # torch rounds a row differently in another batch. The cache is not saved, so with
            # reuse a resumed run would differ from an uninterrupted one.
            reuses_next_values=online.architecture.is_dense and settings.device != "cuda",
            batch_rows=np.zeros(settings.batch_size, np.int64),
            uncached_rows=np.zeros(settings.batch_size, np.int64),
            metrics=DqnMetrics(),
        )

    def get_state(self) -> State:
        return {
            "online": self.online,
            "target": self.target,
            "replay": self.replay,
            "rng": Scoped(Scope.RUN, self.rng),
            "metrics": Scoped(Scope.METRICS, self.metrics),
        }

    def update(self) -> float:
        """One gradient step on a random batch (equation 1 of SLDRL). Returns the mean TD loss."""
        online, replay, batch_size = self.online, self.replay, len(self.batch_rows)
        for i in range(batch_size):
            self.batch_rows[i] = self.rng.integer(replay.get_size())
            online.set_input(i, replay.observations[self.batch_rows[i]])
        self.compute_next_values()
        online.forward(batch_size)
        loss, weight = 0.0, 1 / batch_size
        for i in range(batch_size):
            row, q_values, gradients = (
                self.batch_rows[i],
                online.outputs[i],
                online.output_gradients[i],
            )
            transition, next_value = replay.transitions[row], replay.next_values[row].value
            td_target = compute_td_target(transition.reward, transition.discount, float(next_value))
            for action in range(len(gradients)):
                gradients[action] = 0
            loss += compute_td_loss(q_values, replay.actions[row, 0], td_target, weight, gradients)
            self.metrics.q_value += weight * q_values[replay.actions[row, 0]]
            if transition.extra_output != NO_OUTPUT:
                loss += compute_td_loss(
                    q_values, transition.extra_output, td_target, weight, gradients
                )
        online.backward(batch_size)
        online.apply_gradients(1.0)
        if online.get_update_count() % self.target_update_period == 0:
            self.target.copy_from(online)  # The target update.
        self.metrics.td_loss += loss
        self.metrics.sample_count += 1
        return loss

    def compute_next_values(self) -> None:
        """Caches max Q(s', a') under the target network, over the actions allowed in s'."""
        replay, target = self.replay, self.target
        version = np.int32(self.online.get_update_count() // self.target_update_period + 1)
        count = 0
        for row in self.batch_rows:
            self.uncached_rows[count] = row
            is_current = replay.next_values[row].target_version == version
            count += not (is_current and self.reuses_next_values)
        for i in range(count):
            target.set_input(i, replay.next_observations[self.uncached_rows[i]])
        target.forward(count)
        for i in range(count):
            row = self.uncached_rows[i]
            cached = replay.next_values[row]
            cached.value = np.float32(get_masked_maximum(target.outputs[i], replay.next_masks[row]))
            cached.target_version = version

    def load_network(self, source: Network) -> None:
        """Overwrites the online and target networks."""
        self.online.copy_from(source)
        self.target.copy_from(source)
        self.replay.invalidate_next_values()
