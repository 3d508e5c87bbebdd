"""Hierarchical estimates of one model's parameters: posterior summaries of two chains."""

from collections.abc import Iterator

import numpy as np
import scipy
from pydantic import BaseModel

from watchlearn.models.bandit_fits import PopulationEstimate
from watchlearn.models.statistics import Estimate
from watchlearn_server.bandits.model_trials import ModelTrials
from watchlearn_server.bandits.sampler import (
    DRAW_COUNT,
    LINK_SLOPE,
    THINNING,
    WARMUP_WINDOWS,
    Sampler,
)
from watchlearn_server.bandits.solvers import Float64Array
from watchlearn_server.jit import derive_seed

CHAIN_COUNT = 2
MAX_DOUBLINGS = 2
TARGET_R_HAT = 1.05


class HierarchicalFit(BaseModel):
    population: dict[str, PopulationEstimate]
    participants: list[dict[str, Estimate]]


def compute_split_r_hat(draws: Float64Array) -> Float64Array:
    """`draws` is [chain, draw, ...]. Each chain's halves are compared as two chains."""
    halves = draws.reshape(2 * len(draws), -1, *draws.shape[2:])
    length, within = halves.shape[1], halves.var(axis=1, ddof=1).mean(axis=0)
    between = halves.mean(axis=1).var(axis=0, ddof=1)
    return np.asarray(np.sqrt((length - 1) / length + between / np.maximum(within, 1e-300)))


def compute_r_hats(draws: Float64Array) -> Float64Array:
    """For each parameter, the largest of its mean's, its deviation's and the participants' average.

    The participants' maximum would grow with their number, even in a converged run.
    """
    r_hats = compute_split_r_hat(draws)
    return np.asarray(np.maximum(r_hats[:-2].mean(axis=0), r_hats[-2:].max(axis=0)))


def _create_estimate(quantiles: Float64Array) -> Estimate:
    low, median, high = quantiles.tolist()
    return Estimate(value=median, low=low, high=high)


class Hierarchy:
    def __init__(self, data: ModelTrials, participant_count: int, seed: int) -> None:
        subset, self._parameters = data.select_choices(), data.model.parameters
        offsets = np.searchsorted(subset.participants, np.arange(participant_count + 1))
        self._samplers = [
            Sampler(subset.objective, offsets, len(self._parameters), derive_seed(seed, chain))
            for chain in range(CHAIN_COUNT)
        ]

    def run(self) -> Iterator[float]:
        """Sample until the chains agree, yielding the fraction done of the shortest run."""
        sweep_count = CHAIN_COUNT * (sum(WARMUP_WINDOWS) + DRAW_COUNT * THINNING)
        for _ in self._sample():
            yield min(sum(sampler.sweep_count for sampler in self._samplers) / sweep_count, 1)

    def _sample(self) -> Iterator[None]:
        for sampler in self._samplers:
            yield from sampler.warm_up()
            yield from sampler.sample()
        for _ in range(MAX_DOUBLINGS):
            if compute_r_hats(self.get_draws()).max() < TARGET_R_HAT:
                return
            for sampler in self._samplers:
                yield from sampler.double_length()

    def get_draws(self) -> Float64Array:
        """[chain, draw, participant + (mean, deviation), parameter], on the latent scale."""
        return np.stack([sampler.draws for sampler in self._samplers], dtype=float)

    def summarise(self) -> HierarchicalFit:
        draws = self.get_draws()
        r_hats = compute_r_hats(draws)
        quantiles = np.quantile(draws, [0.025, 0.5, 0.975], axis=(0, 1))
        fit = HierarchicalFit(population={}, participants=[{} for _ in range(draws.shape[2] - 2)])
        for i, (name, parameter) in enumerate(self._parameters.items()):
            *participants, median = parameter.to_value(
                scipy.special.expit(LINK_SLOPE * quantiles[:, :-1, i].T)
            )
            fit.population[name] = PopulationEstimate(
                median=_create_estimate(median),
                deviation=_create_estimate(quantiles[:, -1, i]),
                r_hat=r_hats[i],
            )
            for estimates, values in zip(fit.participants, participants, strict=True):
                estimates[name] = _create_estimate(values)
        return fit
