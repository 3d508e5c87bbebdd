import uuid

import gymnasium
import numpy as np
import pytest

import watchlearn
from helpers import get_store
from learning import corrections
from watchlearn_server.serialization.checkpoints import Checkpoint

ENV = gymnasium.make("CartPole-v1")


def create_agent(client, spaces=(ENV.observation_space, ENV.action_space), **settings):
    return client.agents.create(uuid.uuid4().hex, *spaces, **settings)


def run_episodes(agent, episode_count, **options):
    with agent.connect(**options) as control:
        return [
            corrections.run_episode(ENV, control, lambda _, action: action, seed)[0]
            for seed in range(episode_count)
        ]


def record_expert():
    return watchlearn.record(ENV, corrections.balance_pole, 4)


def test_a_new_agent_follows_its_dataset_without_learning(client):
    agent = create_agent(client, teachers=[record_expert()])
    assert run_episodes(agent, 2, learn=False) == [500, 500]
    assert agent.refresh().steps == 0
    policy = watchlearn.load_policy(agent.download("agent.safetensors"))
    assert [policy.predict(np.float32([0, 0, angle, 0])) for angle in (-0.02, 0.02)] == [0, 1]


def test_executed_episodes_stay_near_the_deployed_policy_and_trust_is_reported(client):
    rng = np.random.default_rng(0)
    teachers = [watchlearn.record(ENV, lambda _: int(rng.integers(2)), 50), record_expert()]
    agent = create_agent(client, teachers=teachers)
    returns = run_episodes(agent, 25)
    assert 0.85 * 500 < np.mean(returns[5:]) < 500
    bad, good = agent.history()[-1].trust
    assert bad < 0.6 < good
    assert agent.history()[-1].deployed.startswith("the clone of 1: ")
    assert [group.keep for group in agent.refresh().findings.groups] == [False, True]


def test_corrections_alone_teach_a_policy_that_needs_none(client):
    agent = create_agent(client)
    rates, mean_return = corrections.train_with_operator(agent, "CartPole-v1", 0, episode_count=25)
    assert np.mean(rates[-10:]) < 0.2 * np.mean(rates[:2])
    assert mean_return > 450
    history = [entry for entry in agent.history() if entry.intervention_rate is not None]
    assert history[0].intervention_rate > history[-1].intervention_rate


def test_a_rejected_action_is_learned_as_terminal_and_counts_as_no_step(client, service):
    agent = create_agent(client, (1, 2), n_step=1, gamma=0.5)
    with agent.connect() as control:
        rejected = control.reset([7])
        control.step([8], 3, action=1 - rejected)
    _, pages, _ = get_store(service).agents.load(agent.id)
    arrays = Checkpoint.decode(pages).arrays
    columns = "actions", "transitions.reward", "transitions.discount"
    stored = [arrays[f"base.learner.replay.{name}#0"].ravel().tolist() for name in columns]
    assert stored == [[rejected, 1 - rejected], [0, 3], [0, 0.5]]
    assert (agent.refresh().steps, agent.history()[-1].intervention_rate) == (1, 1)


def measure_intervention_rate(client, override, **options):
    agent = create_agent(client, (1, gymnasium.spaces.Box(-2, 2)), algorithm="sac")
    with agent.connect() as control:
        action = control.reset([0])
        for _ in range(100):
            action = control.step([0], 0, action=override(action), **options)
    entries = [entry for entry in agent.history() if entry.intervention_rate is not None]
    return max(entry.intervention_rate for entry in entries)


@pytest.mark.long
def test_a_limit_on_size_or_rate_is_no_correction(client):
    executed = [np.zeros(1)]

    def limit_rate(action):
        executed.append(action.clip(executed[-1] - 0.1, executed[-1] + 0.1))
        return executed[-1]

    assert measure_intervention_rate(client, lambda action: action.clip(-0.5, 0.5)) == 0
    assert measure_intervention_rate(client, limit_rate) == 0
    assert measure_intervention_rate(client, np.negative, corrected=False) == 0
    assert measure_intervention_rate(client, np.negative) > 0.8
