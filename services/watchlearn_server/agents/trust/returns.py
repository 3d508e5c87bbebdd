"""The latest outcomes of each policy, and the evidence that one policy is better than another."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import scipy

from watchlearn_server.state_tree import Scope, Scoped, State

# Rows of the log. The first three are not fixed policies.
RANDOM_BASELINE = 0  # The base algorithm's first episodes.
LEARNER = 1  # Its latest ones, with exploration.
PAST_SNAPSHOTS = 2  # The first episode of each of its latest snapshots.
SNAPSHOT = 3  # A frozen copy of it, on trial.
DEPLOYED = 4  # The deployed policy, if no clone's row is its own.
FIRST_CLONE = 5

WINDOW = 32  # Episodes that are kept for a fixed policy.
SHORT_WINDOW = 10  # For the other rows.
DISCOUNTED_RETURN_WEIGHT = 0.01  # It breaks ties in favour of earlier rewards.
CONFIDENCE = 0.95  # One-sided.


class Outcome(NamedTuple):
    episode_return: float
    discounted_return: float = 0.0
    corrected_steps: int = 0
    step_count: int = 1
    is_stalled: bool = False


class Summary(NamedTuple):
    """Of the scores in a policy's window."""

    size: int
    mean: float
    squared_deviations: float


class MeanDifference(NamedTuple):
    """One policy's mean score less another's."""

    value: float
    standard_error: float  # Infinite while no policy has been run twice.
    is_significant: bool


class ReturnLog:
    def __init__(self, clone_count: int) -> None:
        row_count = FIRST_CLONE + clone_count
        self._outcomes = np.zeros((row_count, WINDOW, len(Outcome._fields)))
        self.episode_counts = np.zeros(row_count, np.int64)
        self.versions = np.zeros(row_count, np.int64)  # Raised when a row's policy is replaced.
        # The lowest and highest return, and the highest share of corrected steps.
        self._extremes = np.array([np.inf, -np.inf, 0.0])
        self._summaries: dict[int, Summary] = {}

    def get_state(self) -> State:
        """Random play cannot be measured again by a trained agent, so its file keeps that row."""
        outcomes, counts = self._outcomes, self.episode_counts
        others = {"outcomes": outcomes[1:], "episodes": counts[1:], "versions": self.versions}
        return {
            "random_play": {"outcomes": outcomes[0], "episodes": counts[:1]},
            "extremes": self._extremes,
            "policies": Scoped(Scope.RUN, others),
        }

    def record(self, policy: int, outcome: Outcome) -> None:
        window = WINDOW if policy >= SNAPSHOT else SHORT_WINDOW
        self._outcomes[policy, self.episode_counts[policy] % window] = outcome
        self.episode_counts[policy] += 1
        self._summaries.pop(policy, None)
        low, high, max_share = previous = self._extremes.tolist()
        value, share = outcome.episode_return, outcome.corrected_steps / outcome.step_count
        if (extremes := [min(low, value), max(high, value), max(max_share, share)]) != previous:
            self._extremes[:] = extremes
            self._summaries.clear()

    def clear(self, policy: int) -> None:
        self.episode_counts[policy] = 0
        self.versions[policy] += 1
        self._summaries.pop(policy, None)

    def move(self, source: int, destination: int) -> None:
        self.clear(destination)
        self._outcomes[destination] = self._outcomes[source]
        self.episode_counts[destination] = self.episode_counts[source]
        self.clear(source)

    def get_outcomes(self, policy: int) -> list[Outcome]:
        size = min(self.episode_counts[policy], WINDOW if policy >= SNAPSHOT else SHORT_WINDOW)
        return list(map(Outcome._make, self._outcomes[policy, :size].tolist()))

    def get_return_range(self) -> float:
        """From the lowest return of any episode to the highest, or 1 if all are equal."""
        low, high, _ = self._extremes.tolist()
        return float(high - low) if high > low else 1.0

    def compute_score(self, outcome: Outcome) -> float:
        """An operator's corrections count against the policy, up to the whole span of returns.

        The penalty is concave, because a single correction may have prevented a failure.
        """
        score = outcome.episode_return + DISCOUNTED_RETURN_WEIGHT * outcome.discounted_return
        if outcome.corrected_steps:
            share = outcome.corrected_steps / outcome.step_count
            score -= self.get_return_range() * math.sqrt(share / self._extremes[2])
        return score

    def summarize(self, policy: int) -> Summary:
        if policy not in self._summaries:
            scores = list(map(self.compute_score, self.get_outcomes(policy)))
            mean = math.fsum(scores) / len(scores) if scores else 0.0
            is_constant = len(set(scores)) < 2
            deviations = 0.0 if is_constant else sum((score - mean) ** 2 for score in scores)
            self._summaries[policy] = Summary(len(scores), mean, deviations)
        return self._summaries[policy]

    def find_best(self, policies: Iterable[int]) -> int | None:
        """Of those that have been tried, the one with the highest mean score."""
        tried = (policy for policy in policies if self.episode_counts[policy])
        return max(tried, key=lambda policy: self.summarize(policy).mean, default=None)

    def _get_pooled_variance(self) -> float:
        """Between episodes of one fixed policy."""
        repeated = np.flatnonzero(self.episode_counts[SNAPSHOT:] > 1) + SNAPSHOT
        summaries = list(map(self.summarize, repeated.tolist()))
        degrees = sum(summary.size - 1 for summary in summaries)
        return sum(each.squared_deviations for each in summaries) / degrees if degrees else math.inf

    def compare_means(self, challenger: int, incumbent: int) -> MeanDifference:
        """A t-test, in which the pooled variance counts as one more episode of each policy.

        There is no end to snapshots, so some are lucky in their first episodes. Unless the task is
        deterministic, a snapshot's mean and variance therefore shrink to those of its predecessors.
        """
        first, second = self.summarize(challenger), self.summarize(incumbent)
        pooled, past = self._get_pooled_variance(), self.summarize(PAST_SNAPSHOTS)
        difference = shrunk_difference = first.mean - second.mean
        first_prior = pooled
        if challenger == SNAPSHOT and pooled > 0 and past.size > 1:
            first_prior = max(pooled, past.squared_deviations / (past.size - 1))
            shrunk_difference -= max(first.mean - past.mean, 0) / (first.size + 1)
        error = math.sqrt(
            (first.squared_deviations + first_prior) / first.size**2
            + (second.squared_deviations + pooled) / second.size**2
        )
        is_significant = (
            min(first.size, second.size) > 1
            and shrunk_difference > 0
            and shrunk_difference > error * get_t_quantile(first.size + second.size - 2, CONFIDENCE)
        )
        return MeanDifference(difference, error, is_significant)


def get_t_quantile(degrees_of_freedom: int, probability: float) -> float:
    return float(scipy.special.stdtrit(degrees_of_freedom, probability))
