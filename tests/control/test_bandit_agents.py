import numpy as np
import pytest

import watchlearn
from watchlearn.models.bandits import Design
from watchlearn_server.bandits.simulation import draw_payoffs, simulate_teacher
from watchlearn_server.jit import Generator


def test_agent_updates_beliefs_and_persists_across_reconnects(client, name, proxy):
    proxy.disconnect_probability = 0.02
    with client.bandits.connect(
        name, design={"arms": 3}, estimator="naive", social_weight=0.5
    ) as agent:
        agent.report(0, 1)
        agent.watch([1, 1, 2], [1, 1, 0], teacher="ann")
        assert agent.beliefs() == ([2, 2, 1], [1, 1, 1.5], {"ann": 3})
        for arm, reward, field in (3, 1, "arms"), (0, 0.5, "rewards"), (0, -1, "rewards"):
            with pytest.raises(watchlearn.InvalidStep, match=rf"{field}\[0\]"):
                agent.report(arm, reward)
        agent.new_bandit()
        for _ in range(100):
            arm = agent.choose()
            agent.report(arm, arm == 2)
    with client.bandits.connect(name) as reopened:
        alpha, beta, experience = reopened.beliefs()
    assert (sum(alpha + beta), alpha[2] > 80, experience, proxy.disconnect_count > 3) == (
        106,
        True,
        {},
        True,
    )
    with pytest.raises(watchlearn.Conflict, match="other settings"):
        client.bandits.connect(name, solver="ucb")
    assert name in client.bandits.list()
    client.bandits.delete(name)
    assert name not in client.bandits.list()


def test_choice_only_estimator_distinguishes_experts_from_novices(client, name):
    """At the end of a game, the paper's novice has 24 pulls of experience and its expert 72."""
    payoffs, estimates = draw_payoffs(Design().arms, 40, np.random.default_rng(1)), []
    novices, experts = (
        simulate_teacher(payoffs, n, 24, Generator.from_labels(n))[0].arms for n in (0, 48)
    )
    with client.bandits.connect(name) as agent:
        for novice, expert in zip(novices, experts, strict=True):
            agent.new_bandit()
            agent.watch(novice, teacher="novice")
            agent.watch(expert, teacher="expert")
            experience = agent.beliefs().experience
            estimates.append((experience["novice"], experience["expert"]))
    novice_estimates, expert_estimates = np.transpose(estimates)
    assert 24 < novice_estimates.mean() < 48 < expert_estimates.mean() < 72
    assert np.mean(expert_estimates > novice_estimates) >= 0.8


def test_second_stream_preempts_the_first_with_a_conflict(client, name):
    first, second = (client.bandits.connect(name, estimator="naive") for _ in range(2))
    with pytest.raises(watchlearn.Conflict, match="another stream"):
        first.report(0, 1)
    with second:
        assert sum(second.beliefs().alpha) == 12
