"""Running a choice model over trials: for its likelihood, its trial-wise values, or a simulation.

All three call the same methods of the model. A *point* holds the free parameters, each in unit
coordinates from 0 to 1, which `Parameter.to_value` converts to the parameter's value.
"""

import math
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from watchlearn_server.bandits.solvers import Float64Array
from watchlearn_server.jit import (
    Generator,
    IntArray,
    Record,
    copy_into,
    inline,
    jit_struct,
    jitable,
    overridable,
)

MIN_PROBABILITY = 1e-100  # A choice that a model rules out has this probability.


class Trial(Record):
    arm: int
    reward: float  # Standardised. NaN if it was not seen.
    is_demonstration: bool
    is_free: bool  # The participant chose the arm, so a simulation chooses it too.
    is_scored: bool  # The choice enters the likelihood.
    starts_bandit: bool
    own_index: int  # The number of the participant's trials before this one.


class ChoiceModel(Protocol):
    @property
    def values(self) -> Float64Array: ...
    def compute_probabilities(self, parameters: Any, out: Float64Array) -> None: ...
    def update(self, parameters: Any, trial: Trial) -> None: ...


@overridable
def reset(model: ChoiceModel, parameters: Any) -> None:
    """A model's optional method, which is called at the start of each bandit."""


class Objective(Protocol):
    def compute_log_likelihood(self, point: Float64Array, start: int, stop: int) -> float: ...


@inline
def _accumulate(log_sum: float, product: float, probability: float) -> tuple[float, float]:
    """Multiply the likelihood exp(log_sum) * product by `probability`, with few logarithms."""
    product *= probability if probability > MIN_PROBABILITY else MIN_PROBABILITY
    if product < MIN_PROBABILITY:
        return log_sum + math.log(product), 1.0
    return log_sum, product


@inline
def _to_value(ranges: Float64Array, index: int, unit: float) -> float:
    return float(
        ranges[index, 0] + (ranges[index, 1] - ranges[index, 0]) * unit ** ranges[index, 2]
    )


@jit_struct
class ModelRunner(NamedTuple):
    model: ChoiceModel
    state: Float64Array  # The model's arrays that are zeroed at the start of each bandit.
    parameters: Any  # A record that shares its memory with `parameter_values`.
    parameter_values: Float64Array
    free_indices: IntArray  # For each coordinate of a point, its index in `parameter_values`.
    ranges: Float64Array  # [coordinate, (low, high, exponent)]
    trials: NDArray[Any]  # Of `Trial`.
    probabilities: Float64Array

    def set_point(self, point: Float64Array) -> None:
        for i in range(len(point)):
            self.parameter_values[self.free_indices[i]] = _to_value(self.ranges, i, point[i])

    def start_bandit(self) -> None:
        for i in range(len(self.state)):
            self.state[i] = 0.0
        reset(self.model, self.parameters)

    def compute_log_likelihood(self, point: Float64Array, start: int, stop: int) -> float:
        self.set_point(point)
        log_sum, product = 0.0, 1.0
        for index in range(start, stop):
            trial = self.trials[index]
            if trial.starts_bandit:
                self.start_bandit()
            if trial.is_scored:
                self.model.compute_probabilities(self.parameters, self.probabilities)
                log_sum, product = _accumulate(log_sum, product, self.probabilities[trial.arm])
            self.model.update(self.parameters, trial)
        return log_sum + math.log(product)

    def trace(self, point: Float64Array, probabilities: Float64Array, values: Float64Array) -> None:
        """Write the choice probabilities and the values before each trial, both [trial, arm]."""
        self.set_point(point)
        for index in range(len(self.trials)):
            trial = self.trials[index]
            if trial.starts_bandit:
                self.start_bandit()
            if not trial.is_demonstration:
                self.model.compute_probabilities(self.parameters, probabilities[index])
                copy_into(self.model.values, values[index])
            self.model.update(self.parameters, trial)

    def simulate(self, rng: Generator, point: Float64Array, payoffs: Float64Array) -> None:
        """Overwrite the participant's free choices and rewards. `payoffs` is [own trial, arm]."""
        self.set_point(point)
        for index in range(len(self.trials)):
            trial = self.trials[index]
            if trial.starts_bandit:
                self.start_bandit()
            if trial.is_free:
                self.model.compute_probabilities(self.parameters, self.probabilities)
                trial.arm = _sample_index(self.probabilities, rng)
                if not math.isnan(trial.reward):
                    trial.reward = payoffs[trial.own_index, trial.arm]
            self.model.update(self.parameters, trial)


@inline
def _sample_index(probabilities: Float64Array, rng: Generator) -> int:
    remaining_mass = rng.uniform()
    for index in range(len(probabilities) - 1):
        remaining_mass -= probabilities[index]
        if remaining_mass < 0:
            return index
    return len(probabilities) - 1


@jit_struct
class InterpolatedLikelihood(NamedTuple):
    """The likelihood of a model whose point is (lapse) or (lapse, social_weight), from a table.

    Thompson sampling needs a numerical integral for each choice. Searches and samplers therefore
    interpolate its probabilities between weights. Reported likelihoods come from `ModelRunner`.
    """

    table: Float64Array  # [node, choice]: probabilities with no lapse, at evenly spaced nodes.
    ranges: Float64Array
    arm_count: int

    def compute_log_likelihood(self, point: Float64Array, start: int, stop: int) -> float:
        lapse, table = _to_value(self.ranges, 0, point[0]), self.table
        position = point[1] * (len(table) - 1) if len(point) > 1 else 0.0
        first = min(max(int(position) - 1, 0), len(table) - 4)
        t = position - first  # The cubic Lagrange basis on the nodes `first` to `first + 3`.
        w0, w1 = -(t - 1) * (t - 2) * (t - 3) / 6, t * (t - 2) * (t - 3) / 2
        w2, w3 = -t * (t - 1) * (t - 3) / 2, t * (t - 1) * (t - 2) / 6
        log_sum, product, lapse_probability = 0.0, 1.0, lapse / self.arm_count
        for i in range(start, stop):
            probability = (
                w0 * table[first, i]
                + w1 * table[first + 1, i]
                + w2 * table[first + 2, i]
                + w3 * table[first + 3, i]
            )
            probability = (1 - lapse) * max(probability, 0.0) + lapse_probability
            log_sum, product = _accumulate(log_sum, product, probability)
        return log_sum + math.log(product)


@jitable
def evaluate_points(
    objective: Objective, points: Float64Array, row_count: int, out: Float64Array
) -> None:
    for i in range(len(points)):
        out[i] = objective.compute_log_likelihood(points[i], 0, row_count)


def create_parameter_record(names: tuple[str, ...]) -> tuple[Any, Float64Array]:
    """Return a record with the fields `names`, and an array that shares its memory."""
    values = np.zeros(len(names))
    return values.view(np.dtype([(name, float) for name in names]))[0], values
