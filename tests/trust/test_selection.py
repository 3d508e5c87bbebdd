"""The policy selector, on simulated returns. Random play scores 0."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from watchlearn_server.agents.trust.returns import (
    DEPLOYED,
    FIRST_CLONE,
    LEARNER,
    SNAPSHOT,
    Outcome,
    ReturnLog,
)
from watchlearn_server.agents.trust.selection import PolicySelector
from watchlearn_server.agents.trust.state import NO_NETWORK


def simulate(means, noise, seed, max_drop=0.1, episode_count=100, snapshot_range=(0, 0.7)):
    """Returns the policies that ran, their true means, and those of the deployed policy."""
    rng, selector = np.random.default_rng(seed), PolicySelector(len(means), 0.25, max_drop)
    clones = list(range(FIRST_CLONE, FIRST_CLONE + len(means)))
    true_means = {LEARNER: 0.0, **dict(zip(clones, means, strict=True))}
    policies, executed, deployed = [], [], []
    for _ in range(episode_count):
        if (winner := selector.select_deployed_policy(clones)) != selector.incumbent:
            true_means[DEPLOYED] = true_means[winner]
            selector.set_incumbent(winner, NO_NETWORK if winner == LEARNER else 0)
        deployed.append(true_means[selector.incumbent])
        policy = selector.select_trial(clones, []) or selector.select_behaviour_policy(clones, [])
        if policy == SNAPSHOT and selector.log.episode_counts[SNAPSHOT] == 0:
            true_means[SNAPSHOT] = rng.uniform(*snapshot_range)
        policies.append(policy)
        executed.append(true_means[policy])
        selector.record(policy, Outcome(rng.normal(true_means[policy], noise), step_count=50))
    return policies, np.array(executed), np.array(deployed)


def test_the_best_clone_is_deployed_and_stays_despite_noisy_returns():
    runs = [simulate([0.6, 0.2, 1.0, 0.5], 0.25, seed)[2] for seed in range(30)]
    assert sum(deployed[-1] == 1 for deployed in runs) >= 28
    assert all((deployed[deployed.argmax() :] == deployed.max()).all() for deployed in runs)


@pytest.mark.parametrize("max_drop", [0.05, 0.1, 0.3])
def test_executed_episodes_use_the_budget_and_stay_within_it(max_drop):
    _, executed, _ = simulate([1.0, 0.3], 0.02, seed=0, max_drop=max_drop, episode_count=400)
    assert executed[20:].mean() == pytest.approx(1 - max_drop, abs=0.015)


def test_a_budget_of_zero_allows_no_learning_episode():
    policies, _, deployed = simulate([0.3, 1.0], 0.02, seed=0, max_drop=0)
    assert {LEARNER, SNAPSHOT}.isdisjoint(policies)
    assert deployed[-1] == 1


def test_useless_teachers_do_not_block_learning():
    policies, _, deployed = simulate([-0.5, -0.3], 0.1, seed=0)
    assert policies.count(LEARNER) >= 94
    assert deployed[-1] == 0


def test_a_better_snapshot_replaces_the_clone():
    _, _, deployed = simulate([1.0], 0.1, seed=0, max_drop=None, snapshot_range=(1.5, 1.6))
    assert deployed[0] == 1 < 1.5 < deployed[-1]


def test_a_deterministic_task_needs_two_episodes_for_any_lead():
    log, first, second = ReturnLog(2), FIRST_CLONE, FIRST_CLONE + 1
    for is_significant in False, True:
        log.record(first, Outcome(1, discounted_return=0.9))
        log.record(second, Outcome(1, discounted_return=0.8))
        assert log.compare_means(first, second).is_significant == is_significant


def test_a_return_that_needed_corrections_is_worth_less_than_a_lower_one():
    log = ReturnLog(1)
    assisted, autonomous = Outcome(500, 0, 100, 500), Outcome(300, 0, 0, 300)
    for outcome in assisted, autonomous, Outcome(10, 0, 0, 10):
        log.record(LEARNER, outcome)
    assert (log.compute_score(assisted), log.compute_score(autonomous)) == (10, 300)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.lists(st.floats(-2, 2), min_size=1, max_size=6),
    st.sampled_from([0, 0.1, 1]),
    st.sampled_from([None, 0, 0.1, 1]),
)
def test_every_clone_is_tried_and_exact_returns_select_the_best(means, noise, max_drop):
    policies, _, deployed = simulate(means, noise, 0, max_drop, 60, snapshot_range=(-3, -2.5))
    assert set(range(FIRST_CLONE, FIRST_CLONE + len(means))) <= set(policies)
    if noise == 0 and max(means) > 0.01:
        assert deployed[-1] == pytest.approx(max(means))
