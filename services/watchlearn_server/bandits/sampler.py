"""Markov chain Monte Carlo for a hierarchical model of the participants' parameters.

A participant's unit coordinate is logistic(1.7 z), with z ~ Normal(mean, deviation),
mean ~ Normal(0, 1) and deviation ~ HalfNormal(1). The logistic link straightens the ridge on which
the product of a small learning rate and a large inverse temperature is constant.

Each sweep updates the population's parameters with z fixed, then every participant, and then one
parameter's mean and deviation together with all z. The first mixes well only when the data
constrain z, so the last is needed when they do not. Proposals come from a Gaussian surrogate of
the likelihood, and Metropolis-Hastings steps with the exact likelihood correct its error.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from watchlearn_server.bandits.likelihood import Objective
from watchlearn_server.bandits.solvers import Float64Array
from watchlearn_server.bandits.surrogate import Surrogate
from watchlearn_server.jit import (
    FloatArray,
    Generator,
    IntArray,
    bind,
    copy_into,
    inline,
    jit_struct,
)

LINK_SLOPE = 1.7  # The unit coordinate of a standard normal z is then nearly uniform.
WARMUP_WINDOWS = (40, 40, 80, 160)  # In sweeps. The surrogate is refitted after each window.
DRAW_COUNT, THINNING = 1000, 2
EVALUATIONS_PER_CHUNK = 2000
TARGET_ACCEPTANCE = 0.3
ADAPTATION_RATE = 0.15
# Random-walk steps need no good surrogate, and independent proposals mix far faster with one.
WARMUP_WALK_FRACTION, WALK_FRACTION = 0.5, 0.1
PROPOSAL_SCALE = 0.9
PROBES_PER_DIMENSION, PROBE_SCALE = 30, 0.5
DEVIATION_STEP_COUNT = 6  # Under the surrogate, for each joint proposal.


@inline
def _accept(log_ratio: float, rng: Generator) -> bool:
    return log_ratio >= 0 or rng.uniform() < math.exp(log_ratio)


@inline
def _sample_student_t2(rng: Generator) -> float:
    """Student's t with two degrees of freedom, by its quantile function."""
    uniform = max(rng.uniform(), 2.0**-53)
    return (2 * uniform - 1) / math.sqrt(2 * uniform * (1 - uniform))


@jit_struct
class Chain(NamedTuple):
    objective: Objective
    offsets: IntArray  # Participant i has the objective's rows offsets[i] to offsets[i + 1].
    rng: Generator
    latents: Float64Array  # [participant, parameter]
    log_likelihoods: Float64Array
    means: Float64Array
    deviations: Float64Array
    surrogate: Surrogate
    step_sizes: Float64Array  # Of each participant's random walk.
    # Scratch arrays.
    point: Float64Array
    proposed_latents: Float64Array
    proposed_log_likelihoods: Float64Array
    covariances: Float64Array  # [participant, parameter]: with the jointly updated parameter.
    marginals: Float64Array  # [participant, (precision, shift)]: that parameter's surrogate.

    def evaluate(self, participant: int, latent: Float64Array) -> float:
        for i in range(len(latent)):
            self.point[i] = 1 / (1 + math.exp(-LINK_SLOPE * latent[i]))
        return self.objective.compute_log_likelihood(
            self.point, self.offsets[participant], self.offsets[participant + 1]
        )

    # Participants

    def compute_log_prior(self, latent: Float64Array) -> float:
        total = 0.0
        for i in range(len(latent)):
            total -= ((latent[i] - self.means[i]) / self.deviations[i]) ** 2 / 2
        return total

    def compute_log_proposal(self, participant: int, latent: Float64Array) -> float:
        """The independent proposal's log density, up to a constant."""
        product = 1.0
        for axis in range(len(latent)):
            product *= 2 + (self.surrogate.whiten(participant, latent, axis) / PROPOSAL_SCALE) ** 2
        return -1.5 * math.log(product)

    def propose_independently(self, participant: int, out: Float64Array) -> None:
        """Each axis has its own heavy tail, since a likelihood often levels off along one."""
        for i in range(len(out)):
            out[i] = PROPOSAL_SCALE * _sample_student_t2(self.rng)
        self.surrogate.unwhiten(participant, out)
        for i in range(len(out)):
            out[i] += self.surrogate.centres[participant, i]

    def propose_nearby(
        self, participant: int, origin: Float64Array, scale: float, out: Float64Array
    ) -> None:
        for i in range(len(out)):
            out[i] = scale * self.rng.normal()
        self.surrogate.unwhiten(participant, out)
        for i in range(len(out)):
            out[i] += origin[i]

    def update_participant(self, participant: int, is_walk: bool, rate: float) -> None:
        latent, proposal = self.latents[participant], self.proposed_latents[participant]
        log_ratio = 0.0
        if is_walk:
            scale = self.step_sizes[participant] * math.exp(0.7 * self.rng.normal())
            self.propose_nearby(participant, latent, scale, proposal)
        else:
            self.propose_independently(participant, proposal)
            log_ratio += self.compute_log_proposal(participant, latent)
            log_ratio -= self.compute_log_proposal(participant, proposal)
        log_likelihood = self.evaluate(participant, proposal)
        log_ratio += log_likelihood - self.log_likelihoods[participant]
        log_ratio += self.compute_log_prior(proposal) - self.compute_log_prior(latent)
        is_accepted = _accept(log_ratio, self.rng)
        if is_accepted:
            copy_into(proposal, latent)
            self.log_likelihoods[participant] = log_likelihood
        if is_walk:
            self.step_sizes[participant] *= math.exp(rate * (is_accepted - TARGET_ACCEPTANCE))

    def probe(self, participant: int, latents: Float64Array, log_likelihoods: Float64Array) -> None:
        """Perturb `latents` and evaluate them. A chain's own draws repeat when it is stuck."""
        proposal = self.proposed_latents[participant]
        for index in range(len(latents)):
            self.propose_nearby(participant, latents[index], PROBE_SCALE, proposal)
            copy_into(proposal, latents[index])
            log_likelihoods[index] = self.evaluate(participant, proposal)

    # The population

    def update_population(self, parameter: int) -> None:
        count, deviation, total = len(self.latents), self.deviations[parameter], 0.0
        for participant in range(count):
            total += self.latents[participant, parameter]
        precision = 1 + count / deviation**2
        mean = total / deviation**2 / precision + self.rng.normal() / math.sqrt(precision)
        self.means[parameter], squares = mean, 0.0
        for participant in range(count):
            squares += (self.latents[participant, parameter] - mean) ** 2
        log_change = self.rng.normal() * 1.7 / math.sqrt(count)
        proposed = deviation * math.exp(log_change)
        log_ratio = (1 - count) * log_change - (proposed**2 - deviation**2) / 2
        if _accept(log_ratio - squares / 2 * (proposed**-2 - deviation**-2), self.rng):
            self.deviations[parameter] = proposed

    def update_marginals(self, parameter: int) -> None:
        """Integrate each participant's other parameters out of the surrogate likelihood."""
        prior_precision = 1 / self.deviations[parameter] ** 2
        for participant in range(len(self.latents)):
            covariances = self.covariances[participant]
            for i in range(len(covariances)):
                covariances[i] = i == parameter
            self.surrogate.multiply_by_covariance(participant, covariances)
            precision = 1 / covariances[parameter]
            shift = precision * self.surrogate.centres[participant, parameter]
            self.marginals[participant, 0] = max(precision - prior_precision, 0.0)
            self.marginals[participant, 1] = shift - prior_precision * self.means[parameter]

    def integrate_marginals(self, deviation: float) -> tuple[float, float, float]:
        """Return the log posterior of log(deviation), and the mean's centre and precision."""
        log_density, precision, shift = math.log(deviation) - deviation**2 / 2, 1.0, 0.0
        for marginal in self.marginals:
            shrinkage = 1 / (1 + marginal[0] * deviation**2)
            log_density += (math.log(shrinkage) + (marginal[1] * deviation) ** 2 * shrinkage) / 2
            precision += marginal[0] * shrinkage
            shift += marginal[1] * shrinkage
        log_density += (shift**2 / precision - math.log(precision)) / 2
        return log_density, shift / precision, precision

    def propose_population(self, deviation: float) -> tuple[float, float]:
        """Return a mean and a deviation, by a move that is reversible under the surrogate."""
        log_density, centre, precision = self.integrate_marginals(deviation)
        for _ in range(DEVIATION_STEP_COUNT):
            step_size = 2 * len(self.latents) ** (-self.rng.uniform() / 2)
            proposed = deviation * math.exp(step_size * self.rng.normal())
            integrals = self.integrate_marginals(proposed)
            if _accept(integrals[0] - log_density, self.rng):
                deviation, (log_density, centre, precision) = proposed, integrals
        return centre + self.rng.normal() / math.sqrt(precision), deviation

    def update_jointly(self, parameter: int) -> None:
        """Redraw a mean and a deviation. Each z keeps its quantile in the surrogate's posterior.

        The move would be exact for a Gaussian likelihood, so only the surrogate's error rejects it.
        """
        self.update_marginals(parameter)
        mean, deviation = self.propose_population(self.deviations[parameter])
        surrogate, log_ratio = self.surrogate, 0.0
        for participant in range(len(self.latents)):
            latent, proposal = self.latents[participant], self.proposed_latents[participant]
            marginal, covariances = self.marginals[participant], self.covariances[participant]
            variance = 1 / (marginal[0] + 1 / deviation**2)
            centre = variance * (marginal[1] + mean / deviation**2)
            residual = latent[parameter] - surrogate.centres[participant, parameter]
            moved = centre + residual * math.sqrt(variance / covariances[parameter])
            for i in range(len(latent)):  # The other parameters follow their regression on it.
                slope = covariances[i] / covariances[parameter]
                proposal[i] = latent[i] + slope * (moved - latent[parameter])
            log_likelihood = self.evaluate(participant, proposal)
            self.proposed_log_likelihoods[participant] = log_likelihood
            log_ratio += log_likelihood - surrogate.evaluate(participant, proposal)
            log_ratio -= self.log_likelihoods[participant] - surrogate.evaluate(participant, latent)
        if _accept(log_ratio, self.rng):
            for participant in range(len(self.latents)):
                copy_into(self.proposed_latents[participant], self.latents[participant])
            copy_into(self.proposed_log_likelihoods, self.log_likelihoods)
            self.means[parameter], self.deviations[parameter] = mean, deviation

    def run(self, first_sweep: int, thinning: int, rate: float, draws: FloatArray) -> None:
        """Fill `draws`, which is [draw, participant + (mean, deviation), parameter]."""
        walk_fraction = WARMUP_WALK_FRACTION if rate > 0 else WALK_FRACTION
        count, dimension = self.latents.shape
        for offset in range(len(draws) * thinning):
            for parameter in range(dimension):
                self.update_population(parameter)
            for participant in range(count):
                self.surrogate.update_posterior(participant, self.means, self.deviations)
                for _ in range(2):
                    self.update_participant(participant, self.rng.uniform() < walk_fraction, rate)
            self.update_jointly((first_sweep + offset) % dimension)
            draw = draws[offset // thinning]
            for participant in range(count):
                copy_into(self.latents[participant], draw[participant])
            copy_into(self.means, draw[count])
            copy_into(self.deviations, draw[count + 1])


class Sampler:
    """One chain. After `sample`, `draws` is [draw, participant + (mean, deviation), parameter]."""

    def __init__(self, objective: Objective, offsets: IntArray, dimension: int, seed: int) -> None:
        count, numpy_rng = len(offsets) - 1, np.random.default_rng(seed)
        self._chain = Chain(
            objective,
            offsets,
            Generator.from_labels(seed),
            latents=numpy_rng.normal(0, 0.5, (count, dimension)),
            log_likelihoods=np.full(count, -np.inf),  # The first proposal is then accepted.
            means=np.zeros(dimension),
            deviations=np.ones(dimension),
            surrogate=Surrogate.create(count, dimension),
            step_sizes=np.full(count, 0.5),
            point=np.zeros(dimension),
            proposed_latents=np.zeros((count, dimension)),
            proposed_log_likelihoods=np.zeros(count),
            covariances=np.zeros((count, dimension)),
            marginals=np.zeros((count, 2)),
        )
        self._run_sweeps, self.sweep_count = bind(Chain.run, self._chain), 0
        self._thinning = THINNING
        self.draws = np.zeros((DRAW_COUNT, count + 2, dimension), np.float32)

    def warm_up(self) -> Iterator[None]:
        for window in WARMUP_WINDOWS:
            yield from self._fill(self.draws[:window], 1, ADAPTATION_RATE)
            yield from self._fit_surrogate(self.draws[window // 4 : window])

    def sample(self) -> Iterator[None]:
        yield from self._fill(self.draws, self._thinning, 0.0)

    def double_length(self) -> Iterator[None]:
        """Continue the chain for as long again, and thin it to the same number of draws."""
        self.draws[: DRAW_COUNT // 2] = self.draws[1::2]
        yield from self._fit_surrogate(self.draws[: DRAW_COUNT // 2])
        self._thinning *= 2
        yield from self._fill(self.draws[DRAW_COUNT // 2 :], self._thinning, 0.0)

    def _fill(self, draws: FloatArray, thinning: int, rate: float) -> Iterator[None]:
        chunk_size = max(EVALUATIONS_PER_CHUNK // (3 * thinning * draws.shape[1]), 1)
        for start in range(0, len(draws), chunk_size):
            chunk = draws[start : start + chunk_size]
            self._run_sweeps(self.sweep_count, thinning, rate, chunk)
            self.sweep_count += len(chunk) * thinning
            yield

    def _fit_surrogate(self, draws: FloatArray) -> Iterator[None]:
        probe, probe_count = bind(Chain.probe, self._chain), PROBES_PER_DIMENSION * draws.shape[2]
        indices = np.arange(probe_count) * len(draws) // probe_count
        for participant in range(len(self._chain.latents)):
            latents, log_likelihoods = (
                draws[indices, participant].astype(float),
                np.zeros(probe_count),
            )
            probe(participant, latents, log_likelihoods)
            self._chain.surrogate.fit(participant, latents, log_likelihoods)
            yield
