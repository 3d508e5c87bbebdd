"""Bandit policies: Thompson sampling and UCB.

Both act on the sum of two [arm, (successes, failures)] arrays: `own_counts`, from the learner's
pulls, and `social_counts`, estimated from demonstrations. `select_arm` samples an arm, and
`compute_probabilities` writes each arm's selection probability to `out`, for likelihoods.
"""

import math
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from watchlearn_server.bandits.sampling import sample_beta
from watchlearn_server.jit import Generator, jit_struct

Float64Array = NDArray[np.float64]
GRID_SIZE = 128  # Quadrature points for integrating over an arm's reward probability.


class Solver(Protocol):
    def select_arm(
        self, own_counts: Float64Array, social_counts: Float64Array, rng: Generator
    ) -> int: ...
    def compute_probabilities(
        self, own_counts: Float64Array, social_counts: Float64Array, out: Float64Array
    ) -> None: ...


@jit_struct
class ThompsonSampling(NamedTuple):
    """Samples each arm's Beta(1 + successes, 1 + failures) posterior, and selects the argmax."""

    log_grid: Float64Array  # [2, point]: log(p) and log(1 - p) at each grid point p.
    pmf: Float64Array  # [arm, point]: the discretised posterior.
    cdf: Float64Array  # [arm, point]: its cumulative distribution, at cell midpoints.
    cached_counts: Float64Array  # [arm, 2]: the counts that `pmf` and `cdf` were computed from.

    @staticmethod
    def create(arm_count: int) -> ThompsonSampling:
        points = (np.arange(GRID_SIZE) + 0.5) / GRID_SIZE
        grids = np.zeros((2, arm_count, GRID_SIZE))
        return ThompsonSampling(
            np.log([points, 1 - points]), grids[0], grids[1], np.full((arm_count, 2), -1.0)
        )

    def select_arm(
        self, own_counts: Float64Array, social_counts: Float64Array, rng: Generator
    ) -> int:
        best_arm, maximum = 0, -1.0
        for arm in range(len(own_counts)):
            sample = sample_beta(
                1 + own_counts[arm, 0] + social_counts[arm, 0],
                1 + own_counts[arm, 1] + social_counts[arm, 1],
                rng,
            )
            if sample > maximum:
                best_arm, maximum = arm, sample
        return best_arm

    def compute_probabilities(
        self, own_counts: Float64Array, social_counts: Float64Array, out: Float64Array
    ) -> None:
        for arm in range(len(own_counts)):
            self.update_posterior(
                arm,
                own_counts[arm, 0] + social_counts[arm, 0],
                own_counts[arm, 1] + social_counts[arm, 1],
            )
            out[arm] = 0
        total = 0.0
        for point in range(GRID_SIZE):
            joint_cdf = 1.0
            for arm in range(len(own_counts)):
                joint_cdf *= self.cdf[arm, point]
            for arm in range(len(own_counts) if joint_cdf > 1e-30 else 0):
                win_probability = self.pmf[arm, point] * joint_cdf / self.cdf[arm, point]
                out[arm] += win_probability
                total += win_probability
        for arm in range(len(own_counts)):
            out[arm] /= total

    def update_posterior(self, arm: int, successes: float, failures: float) -> None:
        if successes == self.cached_counts[arm, 0] and failures == self.cached_counts[arm, 1]:
            return
        self.cached_counts[arm, 0], self.cached_counts[arm, 1] = successes, failures
        pmf, maximum, total = self.pmf[arm], -np.inf, 0.0
        for point in range(GRID_SIZE):
            pmf[point] = successes * self.log_grid[0, point] + failures * self.log_grid[1, point]
            maximum = max(maximum, pmf[point])
        for point in range(GRID_SIZE):
            pmf[point] = math.exp(max(pmf[point] - maximum, -60.0))
            self.cdf[arm, point] = total + pmf[point] / 2
            total += pmf[point]
        for point in range(GRID_SIZE):
            pmf[point] /= total
            self.cdf[arm, point] /= total


@jit_struct
class Ucb(NamedTuple):
    """Selects untried arms first, then the argmax of mean + coefficient * sqrt(ln(total) / n)."""

    exploration_coefficient: float
    warmup_passes: int  # Initial round-robin passes over the arms, if `social_counts` is zero.
    probabilities: Float64Array

    def select_arm(
        self, own_counts: Float64Array, social_counts: Float64Array, rng: Generator
    ) -> int:
        self.compute_probabilities(own_counts, social_counts, self.probabilities)
        remaining_mass, selected_arm = rng.uniform(), 0
        for arm in range(len(own_counts)):
            if self.probabilities[arm] > 0 and remaining_mass >= 0:
                selected_arm = arm
                remaining_mass -= self.probabilities[arm]
        return selected_arm

    def compute_probabilities(
        self, own_counts: Float64Array, social_counts: Float64Array, out: Float64Array
    ) -> None:
        own_pulls = social_pulls = 0.0
        for arm in range(len(own_counts)):
            own_pulls += own_counts[arm, 0] + own_counts[arm, 1]
            social_pulls += social_counts[arm, 0] + social_counts[arm, 1]
        is_warmup = social_pulls == 0 and own_pulls < self.warmup_passes * len(own_counts)
        log_total_pulls, maximum = math.log(max(own_pulls + social_pulls, 1.0)), -np.inf
        for arm in range(len(own_counts)):
            successes = own_counts[arm, 0] + social_counts[arm, 0]
            pulls = successes + own_counts[arm, 1] + social_counts[arm, 1]
            if is_warmup:
                out[arm] = -pulls
            else:
                out[arm] = (
                    successes / pulls
                    + self.exploration_coefficient * math.sqrt(log_total_pulls / pulls)
                    if pulls
                    else np.inf
                )
            maximum = max(maximum, out[arm])
        tie_count = 0
        for arm in range(len(own_counts)):
            tie_count += out[arm] >= maximum - 1e-12
        for arm in range(len(own_counts)):
            out[arm] = 1 / tie_count if out[arm] >= maximum - 1e-12 else 0


def create_solver(name: str, arm_count: int) -> Solver:
    if name == "thompson":
        return ThompsonSampling.create(arm_count)
    exploration_coefficient, warmup_passes = {"ucb": (0.4, 2), "ucb1": (math.sqrt(2), 1)}[name]
    return Ucb(exploration_coefficient, warmup_passes, np.zeros(arm_count))
