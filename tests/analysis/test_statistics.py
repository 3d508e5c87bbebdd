import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from pytest import approx  # noqa: PT013
from scipy import stats

import watchlearn
from helpers import SMALL
from watchlearn_server.analysis import statistics


def compare(a, b, lower_is_better=False):
    checkpoints = list(range(100, 100 * a.shape[1] + 1, 100))
    return statistics.compare({"a": a, "b": b}, [("a", "b")], checkpoints, lower_is_better)[0]


def test_mean_and_interquartile_mean():
    values = np.array([1.0, 2, 3, 4, 5, 6, 7, 100])
    mean = statistics.mean_estimate(values)
    assert (mean.value, mean.low, mean.high) == approx(
        (16, *stats.ttest_1samp(values, 0).confidence_interval())
    )
    iqm = statistics.compute_iqm_band(values[:, None])
    # Winsorised it is 3 3 3 4 5 6 6 6, whose squares sum to 14: sqrt(14 / 12) times t(3), 3.182.
    assert (*iqm.value, *iqm.low, *iqm.high) == approx((4.5, 4.5 - 3.4374, 4.5 + 3.4374), abs=1e-3)


def test_the_interval_of_a_bounded_quantity_stops_at_its_bounds():
    rate = statistics.mean_estimate([0.0, 0.1, 0.2], least=0, most=1)
    assert (rate.low, rate.value, rate.high) == approx((0, 0.1, 0.1 + 4.303 * 0.1 / 3**0.5), 1e-3)


def test_the_interquartile_means_interval_covers_95_per_cent():
    band = statistics.compute_iqm_band(np.random.default_rng(0).standard_t(2, (20, 4000)))
    assert np.mean((np.array(band.low) < 0) & (np.array(band.high) > 0)) == approx(0.95, abs=0.015)


def test_runs_that_never_reach_the_target_are_counted():
    summary = statistics.summarise_target([100, 200, 300, 400, 500, 600, None, None, None])
    assert (summary.reached, summary.never) == (6, 3)
    assert tuple(dict(summary.median_steps).values()) == (500, 200, None)
    assert statistics.summarise_target([100, None, None]).median_steps.value is None


def test_windows_follow_where_each_agent_leads():
    random = np.random.default_rng(1)
    a = random.normal(size=(40, 10)) + np.array([0, 3, 3, 3, 0, 0, -3, 0, 3, 3])
    b = random.normal(size=(40, 10))
    a[:, [0, 4, 5, 7]] = b[::-1, [0, 4, 5, 7]]  # The same scores, so none leads by chance.
    comparison = compare(a, b, lower_is_better=True)
    for tests in comparison.t_test, comparison.wilcoxon:
        windows = [(w.first, w.last, w.better) for w in tests.windows]
        assert windows == [(200, 400, "b"), (700, 700, "a"), (900, 1000, "b")]
    assert comparison.t_test.p_adjusted == approx(
        stats.false_discovery_control(stats.ttest_rel(a, b).pvalue)
    )
    assert comparison.p == approx(stats.ttest_rel(a.mean(1), b.mean(1)).pvalue)
    assert comparison.effect_size == approx(
        stats.ttest_rel(a.mean(1), b.mean(1)).statistic / np.sqrt(40)
    )
    assert comparison.statement.startswith("b is better")


@pytest.mark.parametrize(
    "differences", [[1, 1, 1, 1, 0, 0], [3, -1, 3, 2, 2, -2, 5, 0], [1, 2, 3, -4, 5, 6, 7]]
)
def test_the_signed_rank_test_is_exact_with_ties(differences):
    exact = stats.wilcoxon(differences, method=stats.PermutationMethod()).pvalue
    assert statistics.compute_wilcoxon_p(np.array(differences, float)[:, None])[0] == approx(exact)


@pytest.mark.parametrize("seed_count", [12, 60])
@pytest.mark.parametrize("episode_count", [3, 20])
def test_round_off_in_mean_returns_does_not_split_ties(seed_count, episode_count):
    rng = np.random.default_rng(0)
    totals_a = rng.integers(200, 10_000, (seed_count, 30)).astype(float)
    totals_b = totals_a + rng.integers(-2, 4, totals_a.shape)
    expected = compare(totals_a, totals_b).wilcoxon
    actual = compare(totals_a / episode_count, totals_b * (1 / episode_count)).wilcoxon
    assert actual.p_adjusted == approx(expected.p_adjusted)
    assert actual.windows == expected.windows


def test_scores_that_differ_only_by_round_off_are_identical():
    comparison = compare(np.full((10, 2), 0.1 + 0.2), np.full((10, 2), 0.3))
    assert (comparison.statement, comparison.better) == ("The runs are identical.", None)


def test_small_differences_survive_beside_a_large_score():
    a, b = np.array([[1 + 1e-9], [1 + 2e-9], [1 - 3e-9], [1e15]]), np.ones((4, 1))
    assert statistics.subtract_scores(a, b).tolist() == (a - b).tolist()


def sample_noise(random, seeds):
    return random.normal(size=(seeds, 20))


def sample_path_lengths(random, seeds):
    """As foraging gives: all fail at first, then ties abound, and a run's scores are correlated."""
    solved = np.arange(20) >= random.integers(3, 15, (seeds, 1))
    return np.where(
        solved & (random.random((seeds, 20)) < 0.95), random.choice([9, 10], (seeds, 1)), 40.0
    )


@pytest.mark.parametrize(
    ("sample", "seeds"),
    [(sample_noise, 5), (sample_noise, 30), (sample_path_lengths, 8), (sample_path_lengths, 120)],
)
def test_with_no_true_difference_at_most_five_per_cent_are_flagged(sample, seeds):
    random, trials = np.random.default_rng(0), 300
    comparisons = [compare(sample(random, seeds), sample(random, seeds)) for _ in range(trials)]
    flagged = np.sum(
        [[bool(c.t_test.windows), bool(c.wilcoxon.windows), bool(c.better)] for c in comparisons],
        axis=0,
    )
    assert flagged.max() <= stats.binom.ppf(1 - 0.01 / 12, trials, 0.05)  # Twelve counts in all.


@pytest.mark.parametrize(
    ("sample", "seeds"), [(sample_noise, 5), (sample_path_lengths, 8), (sample_path_lengths, 40)]
)
def test_the_corrected_t_tests_rate_over_many_experiments(sample, seeds):
    random, trials = np.random.default_rng(0), 10_000
    differences = np.hstack([sample(random, seeds) - sample(random, seeds) for _ in range(trials)])
    adjusted = stats.false_discovery_control(
        statistics.compute_t_test_p(differences).reshape(trials, -1), axis=1
    )
    assert (adjusted < 0.05).any(axis=1).sum() <= stats.binom.ppf(0.99, trials, 0.05)


@given(
    st.integers(1, 30).flatmap(
        lambda n: arrays(float, (2, n, 3), elements=st.sampled_from([0.1, 9, 40]))
    )
)
def test_ties_and_constant_stretches_break_nothing(scores):
    with np.errstate(all="raise"):
        comparison = compare(*scores)
        bands = statistics.mean_band(scores[0]), statistics.compute_iqm_band(scores[0])
    for tests in filter(None, [comparison.t_test, comparison.wilcoxon]):
        assert all(0 <= p <= 1 for p in tests.p_adjusted)
    assert comparison.statement
    assert "nan" not in repr([comparison, *bands])


def test_one_seed_and_identical_runs_get_a_plain_statement():
    identical_agents = {"a": {"preset": "paper"}, "b": {"preset": "paper"}}
    for seeds, statement in (1, "One seed allows no test."), (3, "The runs are identical."):
        (comparison,) = watchlearn.run(
            SMALL | {"seeds": seeds, "agents": identical_agents}
        ).comparisons
        assert (comparison.statement, comparison.p, comparison.better) == (statement, None, None)


def test_more_evaluation_episodes_do_not_pass_for_more_seeds():
    spec = {"env": "cartpole", "steps": 1000, "seeds": 3, "eval": {"every": 1000, "episodes": 500}}
    agent = watchlearn.run(spec).agents["trust"]
    interval = stats.ttest_1samp([run.scores[0] for run in agent.runs], 0).confidence_interval()
    assert (agent.summary.final.low, agent.summary.final.high) == approx(interval)
