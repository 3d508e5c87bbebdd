"""Trains one clone on a set of steps, and measures how predictable those steps are."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from watchlearn.models.agents import TrustSettings
from watchlearn.models.spaces import Spaces
from watchlearn_server.agents.clone import Clone, CloningDataset

LEARNING_RATE, LINEAR_LEARNING_RATE = 0.003, 0.1
MAX_EPOCHS, MIN_UPDATES = 200, 500
LINEAR_UPDATE_SHARE = 0.25
HOLD_OUT_SHARE = 0.6  # Of the updates: those before the held-out steps are scored and included.
_BLOCK_STEPS, _BLOCK_PERIOD = 10, 7  # Adjacent steps are alike, so every seventh block is held out.
_MAX_HELD_OUT_STEPS = 5000
_MIN_STEPS_TO_HOLD_OUT = 200
_LABEL_NOISE_SHARE = 0.8  # Of a clone's held-out errors, the share that is taken as label noise.
_MIN_CONCENTRATION = 0.1  # Nats by which a teacher that ignores the state must beat random play.
_MIN_VARIANCE = 1e-4


class TrainedClone(NamedTuple):
    clone: Clone
    is_linear: bool
    predictability: float  # The nats for each step that the state tells of the action.
    is_random: bool
    update_count: int


class _Fit(NamedTuple):
    clone: Clone
    errors: NDArray[np.float64]  # Of its deterministic action, at each held-out step.
    log_likelihoods: NDArray[np.float64]


def create_clone(settings: TrustSettings, spaces: Spaces, seed: int, is_linear: bool) -> Clone:
    changes: dict[str, Any] = {"clone_learning_rate": settings.clone_learning_rate or LEARNING_RATE}
    if spaces.action.is_continuous:  # Regression is more precise with one more layer.
        changes["hidden"] = settings.hidden + settings.hidden[-1:]
    if is_linear:
        changes = {"hidden": [], "clone_learning_rate": LINEAR_LEARNING_RATE}
    return Clone.create(settings.model_copy(update=changes), spaces, seed)


def supports_linear_clones(settings: TrustSettings) -> bool:
    return not (settings.conv or settings.feature_extractor)


def train_clone(
    settings: TrustSettings,
    spaces: Spaces,
    examples: CloningDataset,
    seed: int,
    allows_linear: bool,
) -> TrainedClone:
    """A linear policy generalises further from few or noisy steps than a deep one does.

    So it is chosen unless the deep one's held-out errors are lower by a standard error.
    """
    step_count = len(examples.rows)
    is_held_out = np.arange(step_count) // _BLOCK_STEPS % _BLOCK_PERIOD == _BLOCK_PERIOD - 1
    has_held_out = step_count >= _MIN_STEPS_TO_HOLD_OUT
    training = examples.select(~is_held_out) if has_held_out else examples
    held_out = examples.select(is_held_out) if has_held_out else examples
    held_out = held_out.select(slice(None, None, -(-len(held_out.rows) // _MAX_HELD_OUT_STEPS)))
    max_updates = max(MAX_EPOCHS * step_count // settings.batch_size, MIN_UPDATES)
    update_counts = {False: min(settings.clone_updates, max_updates)}
    if allows_linear and supports_linear_clones(settings):
        update_counts[True] = math.ceil(LINEAR_UPDATE_SHARE * update_counts[False])
    fits = {}
    for is_linear, total in update_counts.items():
        clone = create_clone(settings, spaces, seed, is_linear)
        if settings.scale_observations:
            clone.fit_normalizer(examples)
        clone.train(training, range(int(HOLD_OUT_SHARE * total)), total, not is_linear, 0.0)
        fits[is_linear] = _score_clone(clone, held_out)
    is_linear = True in fits and not _is_positive(fits[True].errors - fits[False].errors)
    fit, total = fits[is_linear], update_counts[is_linear]
    error_ratio = fit.errors.mean() / (1 - 1 / spaces.action.n) if spaces.action.n > 1 else 0.0
    label_noise = _LABEL_NOISE_SHARE * min(float(error_ratio), 1.0) * has_held_out
    updates = range(int(HOLD_OUT_SHARE * total), total)
    fit.clone.train(examples, updates, total, not is_linear, label_noise)
    marginal, uniform = _score_baselines(spaces, examples, held_out)
    gains = max((each.log_likelihoods - marginal for each in fits.values()), key=np.mean)
    is_concentrated = marginal.mean() - uniform > _MIN_CONCENTRATION
    is_random = has_held_out and not (is_concentrated or _is_positive(gains))
    update_count = sum(update_counts.values())
    return TrainedClone(fit.clone, is_linear, float(gains.mean()), is_random, update_count)


def _is_positive(values: NDArray[np.float64]) -> bool:
    """Whether their mean is above zero by more than its standard error."""
    return bool(values.mean() > values.std() / math.sqrt(len(values)))


def _compute_gaussian_log_likelihoods(errors: NDArray[Any]) -> NDArray[np.float64]:
    variances = (errors**2).mean(axis=0) + _MIN_VARIANCE
    return np.asarray(-0.5 * (errors**2 / variances + np.log(2 * np.pi * variances)).sum(axis=1))


def _score_clone(clone: Clone, examples: CloningDataset) -> _Fit:
    outputs, actions = clone.predict(examples).astype(np.float64), examples.get_actions()
    if clone.is_continuous:
        errors = outputs.clip(-1, 1) - actions
        return _Fit(clone, (errors**2).mean(axis=1), _compute_gaussian_log_likelihoods(errors))
    logits = np.take_along_axis(outputs, actions, axis=1)[:, 0]
    is_wrong = outputs.argmax(axis=1) != actions[:, 0]
    return _Fit(clone, is_wrong.astype(np.float64), logits - np.logaddexp.reduce(outputs, axis=1))


def _score_baselines(
    spaces: Spaces, examples: CloningDataset, held_out: CloningDataset
) -> tuple[NDArray[np.float64], float]:
    """The log likelihoods under the best policy that ignores the state, and under random play."""
    actions = held_out.get_actions()
    if spaces.action.is_continuous:
        errors = actions - actions.mean(axis=0, dtype=np.float64)
        return _compute_gaussian_log_likelihoods(errors), -actions.shape[1] * math.log(2)
    counts = np.bincount(examples.get_actions()[:, 0], minlength=spaces.action.n)
    return np.log(counts[actions[:, 0]] / counts.sum()), -math.log(spaces.action.n)
