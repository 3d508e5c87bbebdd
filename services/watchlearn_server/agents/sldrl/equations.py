"""Equations 2 to 9 of the SLDRL paper (Erbas and Gulen 2026). Equation 1 is in dqn_learner.py."""

import math

import numpy as np
from numpy.typing import NDArray

from watchlearn_server.jit import FloatArray, jitable
from watchlearn_server.networks.normalization import EPSILON


@jitable
def compute_entropy(values: FloatArray) -> float:
    """Equation 2: the entropy of the policy that these Q-values imply."""
    minimum = maximum = float(values[0])
    for value in values:
        minimum, maximum = min(minimum, value), max(maximum, value)
    total = 0.0
    for value in values:
        total += normalize_value(value, minimum, maximum)
    result = 0.0
    for value in values:
        probability = compute_action_probability(
            normalize_value(value, minimum, maximum), total, len(values)
        )
        result -= probability * math.log(probability + EPSILON)
    return result


@jitable
def normalize_value(value: float, minimum: float, maximum: float) -> float:
    """Equation 3."""
    return (value - minimum) / (maximum - minimum + EPSILON)


@jitable
def compute_action_probability(normalized_value: float, total: float, actions: int) -> float:
    """Equation 4. Equal Q-values would give 0/0, which is read as uniform."""
    return normalized_value / total if total > 0 else 1 / actions


@jitable
def update_decrease_count(count: int, entropy_before: float, entropy_after: float) -> int:
    """Equation 5. Each entropy is summed over the states that an enactment visited."""
    return count + 1 if entropy_after < entropy_before else count


@jitable
def compute_decrease_rate(decreases: int, enactments: int) -> float:
    """Equation 6."""
    return (decreases + 1) / (enactments + 1)


@jitable
def select_behaviour(rates: NDArray[np.float64], sample: float) -> int:
    """Equation 7: behaviour b, with probability rates[b] / sum(rates), for a uniform `sample`."""
    total = 0.0
    for rate in rates:
        total += rate
    remaining, chosen = sample * total, 0
    for behaviour in range(len(rates)):
        if rates[behaviour] > 0 and remaining >= 0:
            chosen = behaviour
            remaining -= rates[behaviour]
    return chosen


@jitable
def compute_z_score(value: float, mean: float, inverse_deviation: float) -> float:
    """Equation 8. `RunningMoments.write_to` gives the mean and 1 / (deviation + delta)."""
    return (value - mean) * inverse_deviation


@jitable
def compute_cosine_similarity(
    a: FloatArray, b: FloatArray, shift: FloatArray, scale: FloatArray
) -> float:
    """Equation 9, of the two states' z-scores."""
    product = squares_a = squares_b = 0.0
    for i in range(len(a)):
        za, zb = (
            compute_z_score(a[i], shift[i], scale[i]),
            compute_z_score(b[i], shift[i], scale[i]),
        )
        product += za * zb
        squares_a += za * za
        squares_b += zb * zb
    if squares_a == 0 or squares_b == 0:
        return 1.0 if squares_a == squares_b else 0.0
    return product / math.sqrt(squares_a * squares_b)
