"""A choice model: win-stay, lose-shift, with a bias toward the last demonstrated arm."""

from typing import NamedTuple

import numpy as np

from watchlearn_server.extend import Parameter, add_choice_model, apply_softmax
from watchlearn_server.jit import jit_struct


@jit_struct
class Copier(NamedTuple):
    values: np.ndarray  # Each field has a number for each arm, and is 0 when a bandit starts.
    demonstrated: np.ndarray

    def compute_probabilities(self, parameters, out):
        for arm in range(len(out)):
            out[arm] = parameters.sensitivity * self.values[arm]
            out[arm] += parameters.social_weight * self.demonstrated[arm]
        apply_softmax(out)

    def update(self, parameters, trial):
        for arm in range(len(self.values)):
            if trial.is_demonstration:
                self.demonstrated[arm] = arm == trial.arm
            elif not np.isnan(trial.reward):
                self.values[arm] = trial.reward if arm == trial.arm else 0.0


add_choice_model(
    "lab/copier",
    Copier,
    parameters={"sensitivity": Parameter(0, 10, typical=(0.5, 3))},
    social_parameters={"social_weight": Parameter(0, 10, typical=(0.5, 3))},
)
