"""A flat vector of parameters, with its gradient and the Adam optimiser."""

import math
from typing import Any, NamedTuple

import numpy as np

from watchlearn_server.jit import FloatArray, IntArray, allocate_aligned, copy_into, jit_struct
from watchlearn_server.state_tree import State

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8
_FLUSH_BELOW = np.float32(1e-30)  # Smaller moments become zero: subnormal numbers are very slow.


@jit_struct
class Parameters(NamedTuple):
    values: FloatArray
    gradient: FloatArray  # This and Adam's moments are empty if the parameters are not trainable.
    first_moment: FloatArray
    second_moment: FloatArray
    update_count: IntArray  # One element.
    learning_rate: float

    @staticmethod
    def create(size: int, learning_rate: float | None) -> Parameters:
        """Zeros. They are not trainable if `learning_rate` is None."""
        optimizer_size = 0 if learning_rate is None else size
        return Parameters(
            allocate_aligned(size),
            gradient=allocate_aligned(optimizer_size),
            first_moment=allocate_aligned(optimizer_size),
            second_moment=allocate_aligned(optimizer_size),
            update_count=np.zeros(1, np.int64),
            learning_rate=float(learning_rate or 0),
        )

    def get_state(self) -> State:
        adam = {
            "updates": self.update_count,
            "first_moment": self.first_moment,
            "second_moment": self.second_moment,
        }
        return {"parameters": self.values, "adam": adam if len(self.gradient) else None}

    def apply_adam_step(self, learning_rate_scale: float) -> None:
        self.update_count[0] += 1
        update_count = float(self.update_count[0])
        learning_rate = learning_rate_scale * self.learning_rate
        step_size = np.float32(learning_rate / (1 - BETA1**update_count))
        bias_correction = np.float32(1 / math.sqrt(1 - BETA2**update_count))
        values, first_moment, second_moment = self.values, self.first_moment, self.second_moment
        for i in range(len(values)):
            gradient = self.gradient[i]
            first = np.float32(BETA1) * first_moment[i] + np.float32(1 - BETA1) * gradient
            second = np.float32(BETA2) * second_moment[i] + np.float32(1 - BETA2) * gradient**2
            first_moment[i] = np.float32(0) if abs(first) < _FLUSH_BELOW else first
            second_moment[i] = np.float32(0) if second < _FLUSH_BELOW else second
            denominator = np.sqrt(second) * bias_correction + np.float32(EPSILON)
            values[i] -= step_size * first / denominator

    def clip_gradient_norm(self, max_norm: float) -> None:
        gradient, squared_norm = self.gradient, 0.0
        for i in range(len(gradient)):
            squared_norm += gradient[i] * gradient[i]
        if squared_norm > max_norm**2:
            factor = np.float32(max_norm / math.sqrt(squared_norm))
            for i in range(len(gradient)):
                gradient[i] *= factor

    def copy_from(self, source: Any) -> None:
        copy_into(source.values, self.values)
        if len(self.gradient) == 0:  # With no optimiser, the count is that of the source.
            self.update_count[0] = source.update_count[0]

    def polyak_update(self, source: Any, tau: float) -> None:
        values = self.values
        for i in range(len(values)):
            values[i] += np.float32(tau) * (source.values[i] - values[i])

    def scale(self, factor: float) -> None:
        values = self.values
        for i in range(len(values)):
            values[i] *= np.float32(factor)

    def zero_from(self, start: int) -> None:
        for i in range(start, len(self.values)):
            self.values[i] = self.first_moment[i] = 0

    def is_finite(self) -> bool:
        return bool(np.isfinite(self.values).all() and np.isfinite(self.second_moment).all())
