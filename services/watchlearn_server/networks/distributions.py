"""Action distributions, parameterised by one row of a network's outputs, with their gradients."""

import math
from typing import NamedTuple

import numpy as np

from watchlearn_server.jit import (
    Array,
    BoolArray,
    FloatArray,
    Generator,
    inline,
    jit_struct,
    jitable,
)
from watchlearn_server.networks.parameters import Parameters
from watchlearn_server.state_tree import State

MIN_LOG_STD, MAX_LOG_STD = -10.0, 2.0
_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
_MIN_EXPONENT = -30.0  # Keeps exp() away from subnormal numbers, which are slow.
_SQUASH_EPSILON = 1e-6


@inline
def _clip_log_std(log_std: float) -> float:
    return min(max(log_std, MIN_LOG_STD), MAX_LOG_STD)


@jitable
def sample_squashed_gaussian(
    outputs: FloatArray, rng: Generator, noise: FloatArray, action: FloatArray
) -> float:
    """action = tanh(mean + std * noise), where `outputs` is [means, log stds].

    Writes `noise` and `action`, and returns the action's log probability.
    """
    size, log_probability, jacobian = len(action), 0.0, 1.0
    for i in range(size):
        noise[i] = rng.normal()
        log_std = _clip_log_std(outputs[size + i])
        action[i] = 1 - 2 / (1 + math.exp(2 * (outputs[i] + math.exp(log_std) * noise[i])))
        log_probability -= 0.5 * noise[i] ** 2 + log_std + _HALF_LOG_TWO_PI
        jacobian *= 1 - float(action[i]) ** 2 + _SQUASH_EPSILON
        if i % 32 == 31 or i == size - 1:  # One logarithm serves many factors without underflow.
            log_probability -= math.log(jacobian)
            jacobian = 1.0
    return log_probability


@jitable
def backpropagate_squashed_gaussian(
    outputs: FloatArray,
    noise: FloatArray,
    action: FloatArray,
    action_gradient: FloatArray,
    log_probability_gradient: float,
    output_gradients: FloatArray,
) -> None:
    """The reparameterisation gradient of a sample and its log probability, with `noise` fixed."""
    size = len(action)
    for i in range(size):
        slope = 1 - float(action[i]) ** 2
        jacobian_gradient = 2 * action[i] / (slope + _SQUASH_EPSILON)
        gradient = slope * (action_gradient[i] + log_probability_gradient * jacobian_gradient)
        output_gradients[i] = gradient
        log_std = outputs[size + i]
        log_std_gradient = gradient * math.exp(log_std) * noise[i] - log_probability_gradient
        output_gradients[size + i] = log_std_gradient if MIN_LOG_STD < log_std < MAX_LOG_STD else 0


@jit_struct
class Categorical(NamedTuple):
    """A softmax over the allowed actions."""

    probabilities: FloatArray  # Scratch space.

    def get_state(self) -> State:
        return {}

    def compute_probabilities(self, logits: FloatArray, mask: BoolArray) -> None:
        maximum, total = -np.inf, 0.0
        for i in range(len(mask)):
            maximum = max(maximum, logits[i] if mask[i] else -np.inf)
        for i in range(len(mask)):
            self.probabilities[i] = (
                math.exp(max(logits[i] - maximum, _MIN_EXPONENT)) if mask[i] else 0
            )
            total += self.probabilities[i]
        for i in range(len(mask)):
            self.probabilities[i] /= total

    def sample(self, logits: FloatArray, mask: BoolArray, rng: Generator, sample: Array) -> None:
        self.compute_probabilities(logits, mask)
        remaining, is_first = rng.uniform(), True
        for i in range(len(mask)):
            if mask[i] and (remaining >= 0 or is_first):
                sample[0], is_first = i, False
                remaining -= self.probabilities[i]

    def to_action(self, sample: Array, i: int) -> float:
        return float(sample[i])

    def compute_log_probability(self, logits: FloatArray, mask: BoolArray, sample: Array) -> float:
        self.compute_probabilities(logits, mask)
        return math.log(max(self.probabilities[sample[0]], 1e-30))

    def backpropagate(
        self,
        logits: FloatArray,
        sample: Array,
        log_probability_gradient: float,
        entropy_gradient: float,
        output_gradients: FloatArray,
    ) -> float:
        """Follows `compute_log_probability`. Returns the entropy."""
        probabilities, entropy = self.probabilities, 0.0
        for i in range(len(probabilities)):
            entropy -= probabilities[i] * math.log(max(probabilities[i], 1e-30))
        for i in range(len(probabilities)):
            gradient = log_probability_gradient * ((i == sample[0]) - probabilities[i])
            if entropy_gradient:
                log_probability = math.log(max(probabilities[i], 1e-30))
                gradient -= entropy_gradient * probabilities[i] * (log_probability + entropy)
            output_gradients[i] = gradient
        return entropy

    def apply_gradients(self) -> None:
        pass

    def is_finite(self) -> bool:
        return True


@jit_struct
class Gaussian(NamedTuple):
    """Independent normal components, with learned standard deviations that no input changes."""

    log_std: Parameters
    inverse_std: FloatArray  # A cache of exp(-log_std), which checkpoints save with it.

    @staticmethod
    def create(size: int, initial_std: float, learning_rate: float) -> Gaussian:
        log_std = Parameters.create(size, learning_rate)
        log_std.values[:] = math.log(initial_std)
        return Gaussian(log_std, np.full(size, 1 / initial_std, np.float32))

    def get_state(self) -> State:
        return {"log_std": self.log_std, "inverse_std": self.inverse_std}

    def sample(self, means: FloatArray, mask: BoolArray, rng: Generator, sample: Array) -> None:
        for i in range(len(sample)):
            sample[i] = means[i] + rng.normal() / self.inverse_std[i]

    def to_action(self, sample: Array, i: int) -> float:
        return float(min(max(sample[i], -1.0), 1.0))

    def compute_log_probability(self, means: FloatArray, mask: BoolArray, sample: Array) -> float:
        log_probability = 0.0
        for i in range(len(sample)):
            z = (sample[i] - means[i]) * self.inverse_std[i]
            log_probability -= 0.5 * z * z + self.log_std.values[i] + _HALF_LOG_TWO_PI
        return log_probability

    def backpropagate(
        self,
        means: FloatArray,
        sample: Array,
        log_probability_gradient: float,
        entropy_gradient: float,
        output_gradients: FloatArray,
    ) -> float:
        """It accumulates the gradient of `log_std`. Returns the entropy."""
        entropy = 0.0
        for i in range(len(sample)):
            z = (sample[i] - means[i]) * self.inverse_std[i]
            output_gradients[i] = log_probability_gradient * z * self.inverse_std[i]
            self.log_std.gradient[i] += log_probability_gradient * (z * z - 1) + entropy_gradient
            entropy += 0.5 + _HALF_LOG_TWO_PI + self.log_std.values[i]
        return entropy

    def apply_gradients(self) -> None:
        log_std = self.log_std
        log_std.apply_adam_step(1.0)
        for i in range(len(log_std.values)):
            log_std.values[i], log_std.gradient[i] = _clip_log_std(log_std.values[i]), 0
            self.inverse_std[i] = math.exp(-log_std.values[i])

    def is_finite(self) -> bool:
        return self.log_std.is_finite()
