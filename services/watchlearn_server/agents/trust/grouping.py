"""Finds who is in a log: it groups episodes by behaviour, with no labels and no rewards.

A group is split in two while a mixture of two policies predicts held-out episodes better than one
policy does. Then the parts that one policy explains as well as two are merged again. All of that
uses a sample of bounded size, so only the assignment of the other episodes grows with the log.
"""

import itertools
from typing import NamedTuple

import numpy as np
import threadpoolctl

from watchlearn_server.agents.trust.policy_mixture import (
    FOLD_COUNT,
    Classifier,
    Episode,
    EpisodeSet,
    Indices,
    Matrix,
)

MAX_GROUPS = 8
MIN_GAIN = 0.02  # In nats for each step, by which two policies must beat one.
_MAX_SAMPLE_EPISODES, _MAX_SAMPLE_STEPS, _MAX_SAMPLE_VALUES = 400, 20_000, 2**25
_CHUNK_STEPS, _CHUNK_VALUES = 10_000, 2**22


class Grouping(NamedTuple):
    groups: Indices  # For each episode. Groups are numbered in the order of their first episodes.
    distances: Matrix  # [group, group]: the nats for each step that merging the two would lose.


def _sample_episodes(observations: Matrix, actions: Matrix, lengths: Indices) -> dict[int, Episode]:
    """By their lengths, so that an operator's share of the sample is that of its steps."""
    rng, starts = np.random.default_rng(0), np.cumsum(lengths) - lengths
    max_steps = min(_MAX_SAMPLE_STEPS, _MAX_SAMPLE_VALUES // observations.shape[1])
    priorities = rng.exponential(size=len(lengths)) / lengths
    chosen = np.sort(np.argsort(priorities)[: min(_MAX_SAMPLE_EPISODES, max_steps // 10)])
    share, sample = max_steps / max(int(lengths[chosen].sum()), 1), {}
    for index in chosen.tolist():
        quota = int(np.ceil(share * lengths[index]))
        rows = starts[index] + rng.permutation(lengths[index])[:quota]
        sample[index] = observations[rows], actions[rows]
    return sample


def _split_groups(episodes: EpisodeSet, episode_count: int) -> list[Indices]:
    groups, pending = list[Indices](), [np.arange(episode_count)]
    while pending and len(groups) + len(pending) < MAX_GROUPS:
        mixture = episodes.split(group := pending.pop(0))
        if mixture and mixture.gain > MIN_GAIN:
            pending += mixture.groups
        else:
            groups.append(group)
    return groups + pending


def _merge_groups(episodes: EpisodeSet, groups: list[Indices]) -> tuple[list[Indices], Matrix]:
    """Returns the groups that remain, and the distances between them."""
    while True:
        groups = episodes.fit_mixture(groups).groups if len(groups) > 1 else groups
        distances = np.full((len(groups), len(groups)), np.inf)
        for i, j in itertools.combinations(range(len(groups)), 2):
            distances[i, j] = distances[j, i] = episodes.cross_validate([groups[i], groups[j]]).gain
        if distances.min() > MIN_GAIN:
            return groups, distances
        i, j = divmod(int(distances.argmin()), len(groups))
        groups[i] = np.union1d(groups[i], groups.pop(j))


def _classify_episodes(
    classifier: Classifier, observations: Matrix, actions: Matrix, lengths: Indices
) -> Indices:
    chunk_size = min(_CHUNK_STEPS, _CHUNK_VALUES // observations.shape[1] + 1)
    chunks = (slice(start, start + chunk_size) for start in range(0, len(actions), chunk_size))
    scores = np.hstack(
        [classifier.compute_log_likelihoods(observations[rows], actions[rows]) for rows in chunks]
    )
    totals = np.add.reduceat(scores, np.cumsum(lengths) - lengths, axis=1, dtype=np.float64)
    return np.asarray(totals.argmax(axis=0))


def group_episodes(observations: Matrix, actions: Matrix, lengths: Indices) -> Grouping:
    """Each episode's rows are together. Continuous actions are scaled to [-1, 1]."""
    sample = _sample_episodes(observations, actions, lengths)
    assignments = np.zeros(len(lengths), np.int64)
    if len(sample) < FOLD_COUNT:
        return Grouping(assignments, np.full((1, 1), np.inf))
    # Beside other workers, the threads of small BLAS calls spend most of their time waiting.
    with threadpoolctl.threadpool_limits(1, "blas"):
        episodes = EpisodeSet(list(sample.values()))
        groups, distances = _merge_groups(episodes, _split_groups(episodes, len(sample)))
        if len(groups) > 1 and len(sample) < len(lengths):
            classifier = episodes.create_classifier(groups)
            assignments = _classify_episodes(classifier, observations, actions, lengths)
    for index, group in enumerate(groups):
        assignments[np.array(list(sample))[group]] = index
    order = np.argsort(np.unique(assignments, return_index=True)[1])
    return Grouping(np.argsort(order)[assignments], distances[np.ix_(order, order)])
