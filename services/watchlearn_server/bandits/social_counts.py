"""The counts that an estimator derives from a trial table's demonstrations."""

import numpy as np

from watchlearn.models.bandits import Payoffs
from watchlearn_server.bandits.estimators import Estimator, TrainingConfig, estimate_naive_counts
from watchlearn_server.bandits.simulation import UNOBSERVED, PullHistory
from watchlearn_server.bandits.solvers import Float64Array
from watchlearn_server.bandits.trials import Trials

MAX_WINDOW_LENGTH = 48  # A trained estimator reads at most this many recent choices.


def create_training_config(trials: Trials, arm_count: int) -> TrainingConfig:
    """Assume uniform payoffs, and up to two windows of earlier demonstrator experience."""
    demonstrations = trials.select_rows(~trials.is_own & (trials.arms >= 0))
    window_keys = [demonstrations.bandits, demonstrations.choosers]
    _, lengths = np.unique(window_keys, axis=1, return_counts=True)
    pulls = min(int(lengths.max(initial=1)), MAX_WINDOW_LENGTH)
    return TrainingConfig(
        payoffs=[Payoffs(arms=arm_count)], pulls=pulls, max_experience=2 * pulls, ragged=True
    )


def compute_social_counts(trials: Trials, estimator: Estimator, arm_count: int) -> Float64Array:
    """[own trial, arm, 2]: counts estimated from earlier trials, summed over demonstrators.

    The rewards of `trials` are standardised, so a success is positive.
    """
    is_own = trials.is_own
    total = np.zeros((is_own.sum(), arm_count, 2))
    for chooser in np.unique(trials.choosers[~is_own]):
        is_chooser = trials.choosers == chooser
        demonstrations = trials.select_rows(is_chooser)
        rewards = np.where(np.isnan(demonstrations.rewards), UNOBSERVED, demonstrations.rewards > 0)
        # For each own trial, rows starts[i]:ends[i] are the earlier demonstrations on its bandit.
        starts = np.searchsorted(demonstrations.bandits, trials.bandits[is_own])
        ends = np.cumsum(is_chooser)[is_own]
        if estimator.name == "naive":
            trial_counts = estimate_naive_counts(
                PullHistory(demonstrations.arms[:, None], rewards[:, None]),
                arm_count,
            )
            cumulative = np.concatenate([np.zeros((1, arm_count, 2)), trial_counts.cumsum(axis=0)])
            total += cumulative[ends] - cumulative[starts]
            continue
        rows = ends[:, None] + np.arange(-MAX_WINDOW_LENGTH, 0)
        in_window, has_demonstrations = rows >= starts[:, None], ends > starts
        window = (
            np.where(in_window, column[rows.clip(0)], UNOBSERVED)[has_demonstrations]
            for column in (demonstrations.arms, rewards)
        )
        total[has_demonstrations] += estimator.estimate(PullHistory(*window))
    return total
