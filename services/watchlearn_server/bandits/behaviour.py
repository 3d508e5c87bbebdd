"""Statistics of a participant's choices, and of a fitted model's on the same schedule."""

import numpy as np

from watchlearn.models.bandit_fits import ChoiceStatistics
from watchlearn_server.bandits.model_trials import FitContext, ModelTrials
from watchlearn_server.bandits.simulation import UNOBSERVED
from watchlearn_server.bandits.solvers import Float64Array
from watchlearn_server.bandits.trials import Trials
from watchlearn_server.jit import Generator, IntArray

SIMULATION_COUNT = 50
NEIGHBOUR_COUNT = 10  # On each side. Drawing from nearby pulls follows a drifting payoff.
PRIOR_COUNT = 2  # The weight, in pulls, of a draw from all of the participant's rewards.


class PredictiveCheck:
    def __init__(self, trials: Trials, context: FitContext) -> None:
        """`trials` is one participant's, with no missed trials."""
        self._scale, is_own = context.rewards, trials.is_own
        self._own = own = trials.select_rows(is_own)
        demonstration_rows = np.where(is_own, -1, np.arange(len(is_own)))
        last_demonstration = np.maximum.accumulate(demonstration_rows)[is_own]
        same_bandit = (last_demonstration >= 0) & (
            trials.bandits[last_demonstration] == own.bandits
        )
        self._demonstrated_arms = np.where(same_bandit, trials.arms[last_demonstration], UNOBSERVED)
        self.observed = self._compute_statistics(own.arms[None], own.rewards[None])
        self._index_rewards(trials, context.arm_count)

    def _index_rewards(self, trials: Trials, arm_count: int) -> None:
        """Sort the seen rewards by bandit, arm and time, and find each own trial's neighbours."""
        row_count, is_seen = len(trials.arms), ~np.isnan(trials.rewards)
        keys = (trials.bandits * arm_count + trials.arms) * row_count + np.arange(row_count)
        order = np.argsort(keys[is_seen])
        keys, rewards = keys[is_seen][order], trials.rewards[is_seen][order]
        self._rewards = self._scale.standardise(rewards) if len(rewards) else np.zeros(1)
        first_keys = (self._own.bandits[:, None] * arm_count + np.arange(arm_count)) * row_count
        positions = np.searchsorted(keys, first_keys + np.flatnonzero(trials.is_own)[:, None])
        self._starts = np.maximum(np.searchsorted(keys, first_keys), positions - NEIGHBOUR_COUNT)
        stops = np.minimum(
            np.searchsorted(keys, first_keys + row_count), positions + NEIGHBOUR_COUNT
        )
        self._counts = stops - self._starts

    def _draw_payoffs(self, rng: np.random.Generator) -> Float64Array:
        """[own trial, arm]. The true payoffs are unknown, so seen rewards are resampled."""
        offsets = rng.integers(self._counts + PRIOR_COUNT)
        any_rows = rng.integers(len(self._rewards), size=offsets.shape)
        rows = np.where(offsets < self._counts, self._starts + offsets, any_rows)
        return np.asarray(self._rewards[rows])

    def _compute_statistics(self, arms: IntArray, rewards: Float64Array) -> ChoiceStatistics:
        """`arms` and `rewards` are [simulation, own trial]. Forced trials are left out."""
        is_free, low, high = ~self._own.forced, self._scale.low, self._scale.high
        follows_choice = (np.diff(self._own.bandits) == 0) & is_free[1:]
        rates = {
            "reward_rate": (rewards[~np.isnan(rewards) & is_free] - low) / (high - low),
            "switch_rate": (np.diff(arms) != 0)[:, follows_choice],
            "copy_rate": (arms == self._demonstrated_arms)[
                :, (self._demonstrated_arms >= 0) & is_free
            ],
        }
        return ChoiceStatistics(
            **{name: values.mean() if values.size else None for name, values in rates.items()}
        )

    def simulate(self, data: ModelTrials, point: Float64Array, seed: int) -> ChoiceStatistics:
        numpy_rng, rng = np.random.default_rng(seed), Generator.from_labels(seed)
        payoffs = (self._draw_payoffs(numpy_rng) for _ in range(SIMULATION_COUNT))
        arms, rewards = data.simulate(point, payoffs, rng)
        return self._compute_statistics(arms, self._scale.restore(rewards))
