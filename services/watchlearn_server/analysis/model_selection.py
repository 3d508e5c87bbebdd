"""Random-effects Bayesian model selection (Stephan and others, 2009; Rigoux and others, 2014).

Arrays are [..., participant, model], so that many studies can be analysed at once.
"""

from typing import NamedTuple

import numpy as np
import scipy
from numpy.typing import NDArray

type FloatArray = NDArray[np.float64]
MAX_ITERATIONS = 2000
TOLERANCE = 1e-4  # Of the Dirichlet counts.
GRID_STEP = 0.05  # In the square root of a gamma variate, whose deviation is about 0.5.


class Selection(NamedTuple):
    counts: FloatArray  # Of the Dirichlet posterior over the models' frequencies.
    omnibus_risk: FloatArray  # The probability that all models are equally frequent.

    def compute_support(self) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return the frequencies, exceedance probabilities and protected ones."""
        exceedance, risk = compute_exceedance(self.counts), self.omnibus_risk[..., None]
        protected = (1 - risk) * exceedance + risk / self.counts.shape[-1]
        return self.counts / self.counts.sum(axis=-1, keepdims=True), exceedance, protected


def compute_exceedance(counts: FloatArray) -> FloatArray:
    """The probability that each component of Dirichlet(`counts`) is the largest.

    The components are proportional to independent gamma variates, so this is one integral.
    """
    largest = np.sqrt(counts.max(axis=-1))
    roots = np.arange(max(largest.min() - 4, 0), largest.max() + 4, GRID_STEP)
    cdf = scipy.special.gammainc(counts[..., None], roots**2)
    midpoints = np.maximum((cdf[..., 1:] + cdf[..., :-1]) / 2, 1e-300)
    others = midpoints.prod(axis=-2, keepdims=True) / midpoints
    probabilities = (np.diff(cdf) * others).sum(axis=-1)
    return np.asarray(probabilities / probabilities.sum(axis=-1, keepdims=True))


def _compute_log_beta(counts: FloatArray) -> FloatArray:
    gammaln = scipy.special.gammaln
    return np.asarray(gammaln(counts).sum(axis=-1) - gammaln(counts.sum(axis=-1)))


def select_models(log_evidence: FloatArray) -> Selection:
    """Fit the Dirichlet posterior by variational Bayes. The prior counts sum to one participant."""
    model_count = log_evidence.shape[-1]
    log_evidence = log_evidence - log_evidence.max(axis=-1, keepdims=True)
    evidence, prior = np.exp(log_evidence), np.full(model_count, 1 / model_count)
    counts = prior + np.zeros_like(evidence[..., 0, :])
    for _ in range(MAX_ITERATIONS):
        assignments = evidence * np.exp(scipy.special.digamma(counts))[..., None, :]
        assignments /= assignments.sum(axis=-1, keepdims=True)
        previous_counts, counts = counts, prior + assignments.sum(axis=-2)
        if abs(counts - previous_counts).max() < TOLERANCE:
            break
    fit = (assignments * log_evidence + scipy.special.entr(assignments)).sum(axis=(-2, -1))
    free_energy = fit + _compute_log_beta(counts) - _compute_log_beta(prior)
    null_energy = np.log(evidence.mean(axis=-1)).sum(axis=-1)  # All models equally frequent.
    return Selection(counts, np.asarray(scipy.special.expit(null_energy - free_energy)))
