"""Intervals and paired tests. Matrices are [seed, checkpoint]: the seeds are the sample."""

import itertools
from collections.abc import Sequence

import numpy as np
import scipy  # It loads `stats`, which takes a second, at first use.
from numpy.typing import ArrayLike, NDArray

from watchlearn.models.statistics import (
    Band,
    Comparison,
    Estimate,
    PointwiseTests,
    TargetSummary,
    Window,
)

Scores = NDArray[np.float64]
ALPHA = 0.05
ROUND_OFF_TOLERANCE = 1e-12  # Relative to the scores.
MAX_EXACT_SAMPLE_SIZE = 25  # Non-zero differences, in the signed-rank test.


def compute_t_quantile(degrees_of_freedom: ArrayLike) -> Scores:
    return np.asarray(scipy.special.stdtrit(degrees_of_freedom, 1 - ALPHA / 2))


def _create_band(centre: Scores, error: Scores, degrees_of_freedom: int) -> Band:
    half_width = compute_t_quantile(degrees_of_freedom) * error
    return Band(
        value=centre.tolist(),
        low=(centre - half_width).tolist(),
        high=(centre + half_width).tolist(),
    )


def mean_band(scores: Scores) -> Band:
    """The mean, with Student's interval."""
    n = len(scores)
    if n < 2:
        return Band(value=scores[0].tolist())
    return _create_band(scores.mean(axis=0), scores.std(axis=0, ddof=1) / np.sqrt(n), n - 1)


def compute_iqm_band(scores: Scores) -> Band:
    """The interquartile mean, with Yuen's interval from the winsorised variance."""
    n, trim_count = len(scores), len(scores) // 4
    if trim_count == 0:
        return mean_band(scores)
    ordered, kept_count = np.sort(scores, axis=0), n - 2 * trim_count
    winsorised = ordered.clip(ordered[trim_count], ordered[n - trim_count - 1])
    error = np.sqrt(n * winsorised.var(axis=0) / (kept_count * (kept_count - 1)))
    return _create_band(scipy.stats.trim_mean(scores, 0.25, axis=0), error, kept_count - 1)


def mean_estimate(values: ArrayLike, least: float = -np.inf, most: float = np.inf) -> Estimate:
    """Return the mean, with its interval clipped to [`least`, `most`]."""
    band = mean_band(np.asarray(values, float)[:, None])
    if band.low is None or band.high is None:
        return Estimate(value=band.value[0])
    return Estimate(value=band.value[0], low=max(band.low[0], least), high=min(band.high[0], most))


def summarise_target(steps: Sequence[int | None]) -> TargetSummary:
    """The median and its distribution-free interval, with unfinished runs ranked last."""
    ranked = np.sort([np.inf if each is None else each for each in steps])
    never_count = int(np.isinf(ranked).sum())
    interval = -np.inf, np.inf  # No 95% interval exists for five seeds or fewer.
    if len(ranked) > 5:
        interval = scipy.stats.quantile_test(ranked).confidence_interval(1 - ALPHA)
    value, low, high = (
        float(each) if np.isfinite(each) else None for each in (np.median(ranked), *interval)
    )
    median = Estimate(value=value, low=low, high=high)
    return TargetSummary(reached=len(ranked) - never_count, never=never_count, median_steps=median)


def subtract_scores(a: Scores, b: Scores) -> Scores:
    """Return `a - b`, with the zeros and ties that round-off split restored in each column.

    Means of returns are inexact: 20.15 - 20.1 and 9.05 - 9.0 differ in their last bits, which a
    rank test would take for an ordering.
    """
    magnitudes = np.maximum(np.abs(a), np.abs(b))
    # A score near zero may be a sum of larger terms, so the column's typical score is the minimum.
    tolerances = ROUND_OFF_TOLERANCE * np.maximum(magnitudes, np.median(magnitudes, axis=0))
    differences = np.where(np.abs(a - b) > tolerances, a - b, 0.0)
    order = np.argsort(np.abs(differences), axis=0)
    distances = np.take_along_axis(np.abs(differences), order, axis=0)
    tolerances = np.take_along_axis(tolerances, order, axis=0)
    is_tied = np.diff(distances, axis=0) <= np.maximum(tolerances[:-1], tolerances[1:])
    distances[1:][is_tied] = 0  # The running maximum replaces it with the first value of its tie.
    tied_distances = np.empty_like(distances)
    np.put_along_axis(tied_distances, order, np.maximum.accumulate(distances, axis=0), axis=0)
    return np.asarray(np.sign(differences) * tied_distances)


def _is_constant(differences: Scores) -> NDArray[np.bool_]:
    return np.asarray(np.ptp(differences, axis=0) <= 1e-9 * np.abs(differences).max(axis=0))


def compute_t_test_p(differences: Scores) -> Scores:
    """Two-sided p for each column. A constant column gets the sign test's p."""
    p = np.where(differences[0] == 0, 1.0, 2.0 ** (1 - len(differences)))
    varying = ~_is_constant(differences)
    if varying.any():
        p[varying] = scipy.stats.ttest_1samp(differences[:, varying], 0).pvalue
    return p


def compute_wilcoxon_p(differences: Scores) -> Scores:
    """Two-sided signed-rank p for each column. Zero differences are left out."""
    p = np.ones(differences.shape[1])
    is_large_sample = np.count_nonzero(differences, axis=0) > MAX_EXACT_SAMPLE_SIZE
    if is_large_sample.any():
        p[is_large_sample] = scipy.stats.wilcoxon(
            differences[:, is_large_sample], method="asymptotic", correction=True
        ).pvalue
    for column in np.flatnonzero(~is_large_sample):
        p[column] = _compute_exact_signed_rank_p(differences[:, column])
    return p


def _compute_exact_signed_rank_p(differences: Scores) -> float:
    """With ties, SciPy either approximates, inflating false positives, or tries all 2**n signs."""
    differences = differences[differences != 0]
    if len(differences) == 0:
        return 1.0
    ranks = np.rint(2 * scipy.stats.rankdata(np.abs(differences))).astype(int)
    probabilities = np.zeros(ranks.sum() + 1)  # For each sum of the positive ranks.
    probabilities[0] = 1
    for rank in ranks:
        probabilities = (probabilities + np.roll(probabilities, rank)) / 2
    smaller = min(ranks[differences > 0].sum(), ranks[differences < 0].sum())
    return float(min(2 * probabilities[: smaller + 1].sum(), 1))


def _summarise_tests(
    p: Scores, leaders: Sequence[str], checkpoints: Sequence[int]
) -> PointwiseTests:
    adjusted = scipy.stats.false_discovery_control(p)
    windows = []
    winners = [leader if q < ALPHA else None for leader, q in zip(leaders, adjusted, strict=True)]
    for winner, group in itertools.groupby(zip(winners, checkpoints, strict=True), lambda w: w[0]):
        if winner is not None:
            points = [point for _, point in group]
            windows.append(Window(first=points[0], last=points[-1], better=winner))
    return PointwiseTests(p_adjusted=adjusted.tolist(), windows=windows)


def compare(
    scores: dict[str, Scores],
    pairs: Sequence[tuple[str, str]],
    checkpoints: Sequence[int],
    lower_is_better: bool,
) -> list[Comparison]:
    def select_leader(a: str, b: str, difference: float) -> str:
        return a if (difference < 0) == lower_is_better else b

    comparisons = []
    for a, b in pairs:
        differences = subtract_scores(scores[a], scores[b])
        overall = subtract_scores(scores[a].mean(axis=1), scores[b].mean(axis=1))
        comparison = Comparison(a=a, b=b, difference=mean_estimate(overall))
        comparisons.append(comparison)
        if len(differences) == 1:
            comparison.statement = "One seed allows no test."
        elif not differences.any():
            comparison.statement = "The runs are identical."
        else:
            comparison.p = float(compute_t_test_p(overall[:, None])[0])
            if not _is_constant(overall):
                comparison.effect_size = float(overall.mean() / overall.std(ddof=1))
            by_mean = [select_leader(a, b, each) for each in differences.mean(axis=0)]
            by_rank = [select_leader(a, b, each) for each in _sum_signed_ranks(differences)]
            comparison.t_test = _summarise_tests(
                compute_t_test_p(differences), by_mean, checkpoints
            )
            comparison.wilcoxon = _summarise_tests(
                compute_wilcoxon_p(differences), by_rank, checkpoints
            )
    tested = [each for each in comparisons if each.p is not None]
    adjusted = scipy.stats.false_discovery_control([each.p for each in tested]) if tested else []
    for each, p in zip(tested, np.atleast_1d(adjusted), strict=True):
        each.p_adjusted = float(p)
        each.better = (
            select_leader(each.a, each.b, each.difference.value or 0) if p < ALPHA else None
        )
        size = "" if each.effect_size is None else f", d = {each.effect_size:.2f}"
        finding = f"{each.better} is better" if each.better else "No clear difference"
        each.statement = f"{finding} ({format_p_value(p)}{size})."
    return comparisons


def _sum_signed_ranks(differences: Scores) -> Scores:
    ranks = scipy.stats.rankdata(np.abs(differences), axis=0) - (differences == 0).sum(axis=0)
    return np.asarray((ranks * np.sign(differences)).sum(axis=0))


def format_p_value(p: float) -> str:
    return "p < 0.0001" if p < 1e-4 else f"p = {p:.2g}"
