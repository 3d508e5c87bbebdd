"""Simulation of Bernoulli bandits and their teachers, batched over independent runs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from watchlearn.models.bandits import Payoffs
from watchlearn_server.bandits.solvers import Float64Array, Solver, create_solver
from watchlearn_server.jit import Generator, IntArray, bind

UNOBSERVED = -1  # Sentinel for a hidden reward, or for the arm in the padding of a short window.


class PullHistory(NamedTuple):
    """The chosen arms and their rewards, for a batch of runs."""

    arms: IntArray  # [run, pull]
    rewards: IntArray

    def count_outcomes(self, arm_count: int) -> Float64Array:
        """[run, arm, (successes, failures)]. Unobserved rewards are excluded."""
        return np.stack(
            [self.sum_by_arm(self.rewards == value, arm_count) for value in (1, 0)], axis=-1
        )

    def sum_by_arm(self, weights: np.ndarray, arm_count: int) -> Float64Array:
        """[run, arm]: the sum of `weights` over each arm's pulls."""
        bin_indices = np.arange(len(self.arms))[:, None] * arm_count + self.arms.clip(0)
        sums = np.bincount(
            bin_indices.ravel(), (weights * (self.arms >= 0)).ravel(), len(bin_indices) * arm_count
        )
        return sums.reshape(-1, arm_count).astype(float)

    def without_rewards(self) -> PullHistory:
        return PullHistory(self.arms, np.full_like(self.rewards, UNOBSERVED))


def draw_payoffs(
    groups: Sequence[Payoffs], run_count: int, rng: np.random.Generator
) -> Float64Array:
    """[run, arm]: reward probabilities, with the arms shuffled in each run."""
    payoffs = [rng.uniform(group.low, group.high, (run_count, group.arms)) for group in groups]
    return np.ascontiguousarray(rng.permuted(np.hstack(payoffs), axis=1))


def _simulate_pulls(
    solver: Solver,
    rng: Generator,
    payoffs: Float64Array,
    own_counts: Float64Array,
    social_counts: Float64Array,
    arms: IntArray,
    rewards: IntArray,
) -> None:
    for run in range(len(payoffs)):
        for pull in range(arms.shape[1]):
            arm = arms[run, pull] = solver.select_arm(own_counts[run], social_counts[run], rng)
            reward = rewards[run, pull] = int(rng.uniform() < payoffs[run, arm])
            own_counts[run, arm, 1 - reward] += 1


def simulate_game(
    solver_name: str,
    payoffs: Float64Array,
    own_counts: Float64Array,
    social_counts: Float64Array,
    pull_count: int,
    rng: Generator,
) -> PullHistory:
    """Simulate one game on each bandit, and update `own_counts` in place."""
    history = PullHistory(*np.zeros((2, len(payoffs), pull_count), np.int64))
    solver = create_solver(solver_name, payoffs.shape[1])
    bind(_simulate_pulls, solver, rng)(payoffs, own_counts, social_counts, *history)
    return history


def simulate_teacher(
    payoffs: Float64Array, experience: int, pull_count: int, rng: Generator
) -> tuple[PullHistory, Float64Array]:
    """Return a Thompson sampler's game after `experience` pulls, and its final true counts."""
    own_counts, zero_counts = np.zeros((2, *payoffs.shape, 2))
    simulate_game("thompson", payoffs, own_counts, zero_counts, experience, rng)
    return simulate_game("thompson", payoffs, own_counts, zero_counts, pull_count, rng), own_counts


def compute_measures(history: PullHistory, arm_count: int) -> dict[str, Float64Array]:
    """Return each run's total reward, and the variance and entropy of its chosen arm indices."""
    frequencies = history.sum_by_arm(np.ones(history.arms.shape), arm_count) / history.arms.shape[1]
    log_frequencies = np.log2(np.where(frequencies > 0, frequencies, 1))
    return {
        "reward": history.rewards.sum(axis=1).astype(float),
        "position_variance": history.arms.var(axis=1),
        "entropy_bits": -(frequencies * log_frequencies).sum(axis=1),
    }
