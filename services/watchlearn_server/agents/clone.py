"""A clone: a network that predicts a teacher's actions, by classification or regression."""

from typing import Any, NamedTuple

import numpy as np

from watchlearn.models.agents import CloningSettings
from watchlearn.models.spaces import Spaces
from watchlearn_server.agents.metrics import CloneMetrics
from watchlearn_server.agents.policy import ContinuousPolicy, GreedyPolicy, Policy
from watchlearn_server.buffers.demonstrations import DemonstrationBuffer
from watchlearn_server.buffers.replay import allocate_actions
from watchlearn_server.jit import (
    Array,
    FloatArray,
    Generator,
    IntArray,
    bind,
    copy_into,
    jit_struct,
    jitable,
)
from watchlearn_server.networks.base import Network
from watchlearn_server.networks.flat_network import create_network
from watchlearn_server.networks.losses import compute_cross_entropy_loss, compute_regression_loss
from watchlearn_server.networks.normalization import EPSILON
from watchlearn_server.state_tree import Scope, Scoped, State

WEIGHT_DECAY_EPOCHS, MAX_WEIGHT_DECAY = 25, 0.001
_MAX_SAMPLED_VALUES = 2**24


class CloningDataset(NamedTuple):
    """Some rows of two arrays."""

    observations: Array
    actions: Array
    rows: IntArray

    def select(self, indices: Any) -> CloningDataset:
        return self._replace(rows=np.ascontiguousarray(self.rows[indices]))

    def get_actions(self) -> Array:
        return self.actions[self.rows]

    def sample_evenly(self) -> CloningDataset:
        """Few enough of them to be copied."""
        value_count = len(self.rows) * self.observations.shape[1]
        return self.select(slice(None, None, value_count // _MAX_SAMPLED_VALUES + 1))

    def join(self, other: CloningDataset) -> CloningDataset:
        """Copies of these and of `other`."""
        parts = self, other.sample_evenly()
        observations = np.vstack([part.observations[part.rows] for part in parts])
        actions = np.vstack([part.get_actions() for part in parts])
        return CloningDataset(observations, actions, np.arange(len(actions)))


@jit_struct
class Clone(NamedTuple):
    network: Network
    policy: Policy
    is_continuous: int
    rng: Generator
    batch_actions: Array
    metrics: CloneMetrics

    @staticmethod
    def create(settings: CloningSettings, spaces: Spaces, seed: int) -> Clone:
        learning_rate = settings.clone_learning_rate or settings.learning_rate
        settings = settings.model_copy(update={"learning_rate": learning_rate})
        network = create_network(settings, spaces, spaces.action.n or spaces.action.row_size, seed)
        return Clone(
            network,
            (ContinuousPolicy if spaces.action.is_continuous else GreedyPolicy)(
                network, is_clone=True
            ),
            spaces.action.is_continuous,
            Generator.from_labels(seed, "cloning"),
            allocate_actions(spaces, settings.batch_size),
            CloneMetrics(),
        )

    def get_state(self) -> State:
        metrics = Scoped(Scope.METRICS, self.metrics)
        return {"network": self.network, "rng": Scoped(Scope.RUN, self.rng), "metrics": metrics}

    def update(
        self,
        demonstrations: DemonstrationBuffer,
        end_positions: IntArray,
        learning_rate_scale: float,
    ) -> float:
        """One gradient step on a random batch from before `end_positions[teacher]`."""
        step_count = 0
        for teacher in range(len(end_positions)):
            step_count += demonstrations.count_steps_before(teacher, end_positions[teacher])
        if step_count == 0:
            return 0.0
        for i in range(len(self.batch_actions)):
            row = _find_row(demonstrations, end_positions, self.rng.integer(step_count))
            self.set_example(i, demonstrations.observations[row], demonstrations.actions[row])
        return self.train_on_batch(0.0, learning_rate_scale)

    def fit_normalizer(self, examples: CloningDataset) -> None:
        """An input that never varies in the examples is ignored."""
        normalizer, sample = self.network.normalizer, examples.sample_evenly()
        observations = sample.observations[sample.rows]
        is_constant = (observations == observations[0]).all(axis=0)
        deviations = np.where(is_constant, np.inf, observations.std(axis=0, dtype=np.float64))
        normalizer.shift[:] = observations.mean(axis=0, dtype=np.float64)
        normalizer.scale[:] = 1 / (deviations + EPSILON)

    def train(
        self, examples: CloningDataset, updates: range, total: int, decays: bool, label_noise: float
    ) -> None:
        """Part of `total` updates, over which the learning rate falls to 0."""
        run_updates = bind(Clone.run_updates, self, examples)
        run_updates(updates.start, updates.stop, total, decays, label_noise)

    def run_updates(
        self,
        examples: CloningDataset,
        start: int,
        end: int,
        total: int,
        decays: bool,
        label_noise: float,
    ) -> None:
        for update in range(start, end):
            for i in range(len(self.batch_actions)):
                row = examples.rows[self.rng.integer(len(examples.rows))]
                self.set_example(i, examples.observations[row], examples.actions[row])
            if decays:
                self.apply_weight_decay(len(examples.rows), 1 - update / total)
            self.train_on_batch(label_noise, 1 - update / total)

    def predict(self, examples: CloningDataset) -> FloatArray:
        """The network's outputs for each example."""
        outputs = np.zeros((len(examples.rows), self.network.architecture.output_size), np.float32)
        bind(Clone.write_predictions, self, examples)(outputs)
        return outputs

    def write_predictions(self, examples: CloningDataset, outputs: FloatArray) -> None:
        network, batch_size = self.network, len(self.batch_actions)
        for start in range(0, len(outputs), batch_size):
            row_count = min(batch_size, len(outputs) - start)
            for i in range(row_count):
                network.set_input(i, examples.observations[examples.rows[start + i]])
            network.forward(row_count)
            for i in range(row_count):
                copy_into(network.outputs[i], outputs[start + i])

    def apply_weight_decay(self, step_count: int, learning_rate_scale: float) -> None:
        """Its time constant is a number of epochs, so a large dataset is hardly regularised."""
        decay = len(self.batch_actions) / (WEIGHT_DECAY_EPOCHS * step_count)
        self.network.scale_parameters(1 - learning_rate_scale * min(decay, MAX_WEIGHT_DECAY))

    def set_example(self, index: int, observation: Array, action: Array) -> None:
        self.network.set_input(index, observation)
        copy_into(action, self.batch_actions[index])

    def train_on_batch(self, label_noise: float, learning_rate_scale: float) -> float:
        """Returns the mean loss."""
        network, batch_size, loss = self.network, len(self.batch_actions), 0.0
        network.forward(batch_size)
        for i in range(batch_size):
            outputs, gradients = network.outputs[i], network.output_gradients[i]
            action, weight = self.batch_actions[i], 1 / batch_size
            if self.is_continuous:
                loss += compute_regression_loss(outputs, action, weight, gradients)
            else:
                label = int(action[0])
                loss += compute_cross_entropy_loss(outputs, label, label_noise, weight, gradients)
        network.backward(batch_size)
        network.apply_gradients(learning_rate_scale)
        self.metrics.clone_loss += loss
        self.metrics.sample_count += 1
        return loss


@jitable
def _find_row(demonstrations: DemonstrationBuffer, end_positions: IntArray, index: int) -> int:
    for teacher in range(len(end_positions)):
        step_count = demonstrations.count_steps_before(teacher, end_positions[teacher])
        if index < step_count:
            break
        index -= step_count
    return demonstrations.get_row(teacher, demonstrations.get_oldest_position(teacher) + index)
