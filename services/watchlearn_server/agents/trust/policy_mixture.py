"""A mixture of policies, each a ridge regression on random features of the observation.

It is fitted to a set of episodes, and judged by the likelihood of held-out ones.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

type Matrix = NDArray[Any]
type Indices = NDArray[np.int64]
type Episode = tuple[Matrix, Matrix]  # Observations and actions.

FOLD_COUNT = 4
_MAX_LINEAR_FEATURES, _RELU_FEATURES = 48, 64
_MAX_CLASSES = 16  # Less frequent actions share the last class.
_MAX_ITERATIONS, _TOLERANCE = 8, 0.002
_RIDGE = 0.1
_MIN_VARIANCE, _MIN_PROBABILITY = 0.03**2, 0.02  # So that no policy is infinitely precise.


class _Encoder:
    """From steps to the features and targets of the regressions."""

    def __init__(self, observations: Matrix, actions: Matrix) -> None:
        rng, size = np.random.default_rng(0), observations.shape[1]
        self._shift = observations.mean(axis=0, dtype=np.float64)
        deviations = observations.std(axis=0, dtype=np.float64)
        self._scale = 1 / np.where(deviations > 0, deviations, np.inf)
        if size <= _MAX_LINEAR_FEATURES:
            linear = np.eye(size)
        else:
            linear = rng.normal(size=(size, _MAX_LINEAR_FEATURES)) / np.sqrt(size)
        hidden = rng.normal(size=(size, _RELU_FEATURES)) / np.sqrt(size)
        self._weights = np.hstack([linear, hidden, np.zeros((size, 1))]).astype(np.float32)
        self._linear_count = linear.shape[1]
        biases = np.r_[np.zeros(self._linear_count), rng.normal(size=_RELU_FEATURES), 1]
        self._biases = biases.astype(np.float32)
        self.is_discrete = actions.dtype.kind == "i"
        if self.is_discrete:
            values, counts = np.unique(actions, return_counts=True)
            self._frequent_actions = values[np.argsort(-counts, kind="stable")[: _MAX_CLASSES - 1]]

    def encode(self, observations: Matrix, actions: Matrix) -> tuple[Matrix, Matrix]:
        inputs = ((observations - self._shift) * self._scale).clip(-5, 5).astype(np.float32)
        features = inputs @ self._weights + self._biases
        hidden = features[:, self._linear_count :]
        np.maximum(hidden, 0, out=hidden)
        if not self.is_discrete:
            return features, actions.astype(np.float32)
        classes = actions == self._frequent_actions
        return features, np.c_[classes, ~classes.any(axis=1)].astype(np.float32)

    def compute_log_likelihoods(
        self, predictions: Matrix, targets: Matrix, variances: Matrix
    ) -> Matrix:
        """For each step, up to a constant."""
        if self.is_discrete:
            weights = predictions.clip(0, 1) + _MIN_PROBABILITY
            chosen, total = np.einsum("ij,ij->i", weights, targets), np.einsum("ij->i", weights)
            return np.asarray(np.log(chosen / total))
        errors = (predictions.clip(-1, 1) - targets) ** 2
        return np.asarray(-0.5 * (errors @ (1 / variances) + np.log(variances).sum()))


def _solve_ridge(gram: Matrix, moments: Matrix) -> Matrix:
    return np.linalg.solve(gram + _RIDGE * np.eye(gram.shape[-1]), moments).astype(np.float32)


def _estimate_variances(predictions: Matrix, targets: Matrix) -> Matrix:
    errors = predictions.clip(-1, 1) - targets
    return np.asarray(np.einsum("ij,ij->j", errors, errors) / len(errors) + _MIN_VARIANCE)


class Mixture(NamedTuple):
    groups: list[Indices]
    gain: float  # A lower bound on the nats for each step that it gains over one policy.
    reassigned: list[Indices]  # Each episode in the group under which it is most likely.


class Classifier(NamedTuple):
    encoder: _Encoder
    policies: list[tuple[Matrix, Matrix]]  # Weights, and the variances of their errors.

    def compute_log_likelihoods(self, observations: Matrix, actions: Matrix) -> Matrix:
        """[policy, step]"""
        features, targets = self.encoder.encode(observations, actions)
        return np.array(
            [
                self.encoder.compute_log_likelihoods(features @ weights, targets, variances)
                for weights, variances in self.policies
            ]
        )


class EpisodeSet:
    """Episodes with their sufficient statistics. A group is an array of episode indices."""

    def __init__(self, episodes: list[Episode]) -> None:
        self._encoder = _Encoder(*map(np.concatenate, zip(*episodes, strict=True)))
        self._episodes = episodes = list(itertools.starmap(self._encoder.encode, episodes))
        self._grams = np.stack([x.T.astype(np.float64) @ x for x, _ in episodes])
        self._moments = np.stack([x.T.astype(np.float64) @ y for x, y in episodes])
        self._lengths = np.array([len(targets) for _, targets in episodes])

    def _join(self, group: Indices) -> tuple[Matrix, Matrix]:
        features, targets = zip(*(self._episodes[index] for index in group), strict=True)
        return np.concatenate(features), np.concatenate(targets)

    def _sum_statistics(self, group: Indices) -> tuple[Matrix, Matrix]:
        return self._grams[group].sum(axis=0), self._moments[group].sum(axis=0)

    def create_classifier(self, groups: list[Indices]) -> Classifier:
        policies = []
        for group in groups:
            weights = _solve_ridge(*self._sum_statistics(group))
            features, targets = self._join(group)
            policies.append((weights, _estimate_variances(features @ weights, targets)))
        return Classifier(self._encoder, policies)

    def cross_validate(self, groups: list[Indices]) -> Mixture:
        """Each episode is scored by policies that were fitted without its fold."""
        episodes = np.concatenate(groups)
        labels = np.arange(len(groups)).repeat(list(map(len, groups)))
        folds = np.arange(len(episodes)) % FOLD_COUNT
        parts = [
            self._sum_statistics(episodes[(labels == label) & (folds == fold)])
            for fold, label in itertools.product(range(FOLD_COUNT), range(len(groups)))
        ]
        statistics = []
        for arrays in zip(*parts, strict=True):
            inside = np.reshape(arrays, (FOLD_COUNT, len(groups), *arrays[0].shape))
            outside = inside.sum(axis=0) - inside  # One policy for them all is added last.
            statistics.append(np.concatenate([outside, outside.sum(axis=1, keepdims=True)], axis=1))
        order = np.argsort(folds, kind="stable")
        episodes, labels, lengths = episodes[order], labels[order], self._lengths[episodes[order]]
        features, targets = self._join(episodes)
        fold_ends = np.bincount(folds[order], lengths, FOLD_COUNT).cumsum().astype(np.int64)
        fold_features = np.split(features, fold_ends[:-1])
        predictions = np.concatenate(
            list(map(np.matmul, fold_features, _solve_ridge(*statistics), strict=True)), axis=1
        )
        scores = np.empty((len(predictions), len(episodes)))
        for label, each in enumerate(predictions):
            members = (labels == label).repeat(lengths) if label < len(groups) else slice(None)
            variances = _estimate_variances(each[members], targets[members])
            steps = self._encoder.compute_log_likelihoods(each, targets, variances)
            scores[label] = np.add.reduceat(steps, np.cumsum(lengths) - lengths)
        log_shares = np.log([[len(group) / len(episodes)] for group in groups])
        gains = np.logaddexp.reduce(scores[:-1] + log_shares, axis=0) - scores[-1]
        mean_gain = gains.sum() / lengths.sum()
        error = np.linalg.norm(gains - mean_gain * lengths) / lengths.sum()
        best = scores[:-1].argmax(axis=0)
        reassigned = [np.sort(episodes[best == label]) for label in np.unique(best)]
        return Mixture(groups, float(mean_gain - error), reassigned)

    def fit_mixture(self, groups: list[Indices]) -> Mixture:
        """Expectation maximisation with hard assignments, while the likelihood keeps rising."""
        mixture = self.cross_validate(groups)
        for _ in range(_MAX_ITERATIONS):
            previous, groups = mixture, mixture.reassigned
            if all(map(np.array_equal, groups, previous.groups, strict=False)):
                break
            mixture = self.cross_validate(groups)
            if mixture.gain < previous.gain + _TOLERANCE:
                return max(mixture, previous, key=lambda each: each.gain)
        return mixture

    def split(self, group: Indices) -> Mixture | None:
        """The best of two starts: by the direction of each episode's errors, and by their size."""
        if len(group) < FOLD_COUNT:
            return None
        gram, moments = self._sum_statistics(group)
        weights = _solve_ridge(gram, moments)
        whitening = np.linalg.inv(np.linalg.cholesky(gram + _RIDGE * np.eye(len(gram))))
        episodes = [self._episodes[index] for index in group]
        errors = [targets - features @ weights for features, targets in episodes]
        gradients = np.array(
            [(whitening @ (x.T @ e)).ravel() for (x, _), e in zip(episodes, errors, strict=True)]
        )
        gradients /= np.linalg.norm(gradients, axis=1, keepdims=True) + 1e-12
        direction = np.linalg.eigh(gradients @ gradients.T).eigenvectors[:, -1]
        sizes = np.log([np.mean(each**2) + _MIN_VARIANCE for each in errors])
        starts = (values > values.mean() for values in (direction, sizes))
        mixtures = [self.fit_mixture([group[a], group[~a]]) for a in starts if a.any() != a.all()]
        return max(mixtures, key=lambda mixture: mixture.gain, default=None)
