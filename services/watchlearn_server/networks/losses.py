"""Losses for one row of a batch. Each returns its value, and writes its gradient.

`weight` multiplies both: it is 1 / batch_size for a mean.
"""

import math

import numpy as np

from watchlearn_server.jit import FloatArray, inline

# At zero, a state where the clone is wrong would be treated as label noise for ever.
MIN_LABEL_WEIGHT = 0.03
_MIN_EXPONENT = np.float32(-30)  # Keeps exp() away from subnormal numbers, which are slow.
_MAX_LOG_RATIO = 20.0  # Keeps the gradient finite for an action that the old policy hardly takes.


@inline
def get_maximum(values: FloatArray) -> float:
    maximum: float = values[0]
    for value in values:
        maximum = max(maximum, value)
    return maximum


@inline
def compute_td_target(reward: float, discount: float, next_value: float) -> float:
    return reward + discount * next_value


@inline
def compute_td_loss(
    values: FloatArray, index: int, td_target: float, weight: float, gradients: FloatArray
) -> float:
    """The TD loss: the squared temporal-difference error of `values[index]`."""
    td_error: float = values[index] - td_target
    gradients[index] = td_error * (2 * weight)
    return weight * td_error**2


@inline
def compute_cross_entropy_loss(
    logits: FloatArray, label: int, label_noise: float, weight: float, gradients: FloatArray
) -> float:
    """-log((1 - label_noise) * softmax(logits)[label] + label_noise / len(logits))

    `label_noise` is the probability that the label is random. The gradient is that of plain cross
    entropy, times the posterior probability that it is not, or MIN_LABEL_WEIGHT if that is more.
    """
    maximum, total = get_maximum(logits), 0.0
    for i in range(len(logits)):
        gradients[i] = math.exp(max(logits[i] - maximum, _MIN_EXPONENT))
        total += gradients[i]
    noiseless_likelihood = (1 - label_noise) * gradients[label] / total
    likelihood = noiseless_likelihood + label_noise / len(logits)
    gradient_weight = weight
    if label_noise > 0:
        gradient_weight *= max(noiseless_likelihood / likelihood, MIN_LABEL_WEIGHT)
    for i in range(len(logits)):
        gradients[i] = gradient_weight * (gradients[i] / total - (i == label))
    return -weight * math.log(likelihood)


@inline
def compute_regression_loss(
    outputs: FloatArray, action: FloatArray, weight: float, gradients: FloatArray
) -> float:
    """The squared error of an action in [-1, 1], summed over its components.

    The policy clips its outputs, so one that is past a bound where the action lies has no error.
    """
    loss = 0.0
    for i in range(len(action)):
        error = outputs[i] - action[i]
        is_saturated = abs(action[i]) >= 1 and error * action[i] > 0
        error = 0 if is_saturated else error
        gradients[i] = 2 * weight * error
        loss += weight * error**2
    return loss


@inline
def compute_clipped_surrogate_loss(
    log_ratio: float, advantage: float, clip_range: float, weight: float
) -> tuple[float, float]:
    """PPO's policy loss. Returns its value and its gradient with respect to `log_ratio`."""
    ratio = math.exp(min(log_ratio, _MAX_LOG_RATIO))
    unclipped = -ratio * advantage
    clipped = -min(max(ratio, 1 - clip_range), 1 + clip_range) * advantage
    return weight * max(unclipped, clipped), weight * unclipped if unclipped >= clipped else 0.0
