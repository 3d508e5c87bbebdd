"""Gaussian approximations of the participants' likelihoods, which guide the sampler's proposals."""

import math
from typing import NamedTuple

import numpy as np

from watchlearn_server.bandits.solvers import Float64Array
from watchlearn_server.jit import jit_struct

RIDGE_PENALTY = 0.1  # On the regression's coefficients, for standardised draws.


@jit_struct
class Surrogate(NamedTuple):
    """Approximates a log-likelihood by shift . z - z . precision . z / 2, up to a constant.

    Every array's first index is the participant.
    """

    precisions: Float64Array
    shifts: Float64Array
    # The approximate posterior under the population's current normal distribution.
    centres: Float64Array
    factors: Float64Array  # L, lower triangular, where L L' is the posterior's precision.

    @staticmethod
    def create(participant_count: int, dimension: int) -> Surrogate:
        """Flat, until `fit` is called."""
        precisions, factors = np.zeros((2, participant_count, dimension, dimension))
        shifts, centres = np.zeros((2, participant_count, dimension))
        return Surrogate(precisions, shifts, centres, factors)

    def fit(self, participant: int, latents: Float64Array, log_likelihoods: Float64Array) -> None:
        """Regress `log_likelihoods` on a quadratic in `latents`, which is [point, parameter]."""
        centre, scale, dimension = latents.mean(axis=0), latents.std(axis=0), latents.shape[1]
        linear, (rows, columns) = (latents - centre) / scale, np.triu_indices(dimension)
        targets = log_likelihoods - np.median(log_likelihoods)
        # A point far below the others would dominate an unweighted regression.
        weights = 1 / (1 + (targets.clip(max=0) / (2 * np.median(abs(targets)) + 1e-9)) ** 2)
        features = np.hstack([linear, linear[:, rows] * linear[:, columns]])
        features -= np.average(features, axis=0, weights=weights)
        gram = features.T * weights @ features + RIDGE_PENALTY * np.eye(features.shape[1])
        coefficients = np.linalg.solve(gram, features.T @ (weights * targets))
        quadratic = np.zeros((dimension, dimension))
        quadratic[rows, columns] = coefficients[dimension:]
        eigenvalues, vectors = np.linalg.eigh(-quadratic - quadratic.T)
        precision = vectors * eigenvalues.clip(min=0) @ vectors.T / np.outer(scale, scale)
        self.precisions[participant] = precision
        self.shifts[participant] = coefficients[:dimension] / scale + precision @ centre

    def evaluate(self, participant: int, latent: Float64Array) -> float:
        total = 0.0
        for i in range(len(latent)):
            slope = self.shifts[participant, i]
            for j in range(len(latent)):
                slope -= self.precisions[participant, i, j] * latent[j] / 2
            total += slope * latent[i]
        return total

    def update_posterior(
        self, participant: int, means: Float64Array, deviations: Float64Array
    ) -> None:
        factor, centre = self.factors[participant], self.centres[participant]
        for i in range(len(means)):
            prior_precision = 1 / deviations[i] ** 2
            centre[i] = self.shifts[participant, i] + means[i] * prior_precision
            for j in range(i + 1):  # Cholesky's decomposition.
                remainder = self.precisions[participant, i, j]
                for k in range(j):
                    remainder -= factor[i, k] * factor[j, k]
                if j < i:
                    factor[i, j] = remainder / factor[j, j]
                else:
                    factor[i, i] = math.sqrt(max(remainder, 0.0) + prior_precision)
        self.multiply_by_covariance(participant, centre)

    def multiply_by_covariance(self, participant: int, vector: Float64Array) -> None:
        factor = self.factors[participant]
        for i in range(len(vector)):
            for j in range(i):
                vector[i] -= factor[i, j] * vector[j]
            vector[i] /= factor[i, i]
        self.unwhiten(participant, vector)

    def unwhiten(self, participant: int, vector: Float64Array) -> None:
        """Turn standard normal noise into noise with the posterior's covariance."""
        factor = self.factors[participant]
        for i in range(len(vector) - 1, -1, -1):
            for j in range(i + 1, len(vector)):
                vector[i] -= factor[j, i] * vector[j]
            vector[i] /= factor[i, i]

    def whiten(self, participant: int, latent: Float64Array, axis: int) -> float:
        """Return one coordinate of the noise that `unwhiten` turns into `latent` - centre."""
        factor, centre, total = self.factors[participant], self.centres[participant], 0.0
        for i in range(axis, len(latent)):
            total += factor[i, axis] * (latent[i] - centre[i])
        return total
