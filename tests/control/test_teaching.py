import math
from pathlib import Path

import pytest
from probes import (
    load_agent,
    load_parameters,
)

import watchlearn


def create_watcher(client, name, **settings):
    teachers = [{"kind": "live", "dataset": "unused"}, {"kind": "live", "dataset": name}]
    return client.agents.create(name, 1, 3, teachers=teachers, **settings)


def download_csv(client, name):
    return Path(client.datasets.download(name, "demos.csv")).read_text().split()


def test_demonstrations_are_kept_by_episode(client, name):
    with client.datasets.demonstrate(name, 1, 3) as a, client.datasets.demonstrate(name, 1, 3) as b:
        a.show([0], 0)
        b.show([10], 1)
        a.show([1], 2)
        a.end_episode()
        a.show([2], 2)
        with pytest.raises(watchlearn.InvalidStep, match=r"observations\[0\]\[0\]"):
            a.show([math.nan], 0)
        a.show([3], 2)
        a.end_episode()
        a.discard()
        a.discard()  # Only the last episode is discarded.
        for invalid_step in ([11], 3), ([11, 11], 0):
            with pytest.raises(watchlearn.InvalidStep):
                b.show(*invalid_step)
        b.show([12], 1)
    assert download_csv(client, name) == [
        "episode,obs_0,action",
        "0,0,0",
        "0,1,2",
        "1,10,1",
        "2,12,1",
    ]
    assert client.datasets.get(name).steps == 4
    with pytest.raises(watchlearn.InvalidInput, match="has 1 inputs and 3 actions"):
        client.datasets.demonstrate(name, 2, 3)
    client.datasets.delete(name)
    assert name not in [dataset.id for dataset in client.datasets.list()]


def test_demonstrations_reach_a_watcher_at_once_and_holding_requires_can_hold(client, name):
    agent = create_watcher(client, name, algorithm="bc")
    with agent.connect(can_hold=True) as holding, agent.connect() as moving:
        assert holding.reset([0]) in range(3)
        with client.datasets.demonstrate(name, 1, 3) as demo:
            demo.show([0], 2)
            demo.show([0], 2)
            assert holding.reset([0]) is watchlearn.HOLD
            assert holding.decision[:3] == (None, "watching", 1)
            assert [holding.hold(), holding.hold()] == [watchlearn.HOLD, 2]
            demo.show([0], 2)
            assert moving.reset([0]) == 2
            assert moving.decision[:3] == (2, "copied", 1)


@pytest.mark.parametrize("algorithm", ["bc", "sldrl"])
def test_a_discarded_episode_is_no_longer_copied(client, name, algorithm):
    settings = {"matching": "none"} if algorithm == "sldrl" else {}

    def get_copied_actions(control):
        decisions = []
        for _ in range(150):
            assert control.reset([0]) is not watchlearn.HOLD
            decisions.append(control.decision)
            control.step([0], 0, terminated=True)
        return {decision.action for decision in decisions if decision.reason == "copied"}

    with create_watcher(client, name, algorithm=algorithm, **settings).connect() as control:
        with client.datasets.demonstrate(name, 1, 3) as demo:
            demo.show([0], 1)
            assert get_copied_actions(control) == {1}
            demo.discard()
            assert get_copied_actions(control) == set()
            demo.show([0], 2)
            assert get_copied_actions(control) == {2}


def test_one_agent_sees_only_anothers_states_and_actions(client, service, name):
    """The executed actions are shared, and the watched agent's rewards are not."""
    weights = []
    for reward in -5, 5:
        first = client.agents.create(f"{name}{reward}", 1, 3)
        teachers = [{"kind": "live", "agent": first.id}]
        second = client.agents.create(f"{first.id}b", 1, 3, algorithm="bc", teachers=teachers)
        with first.connect() as leading, second.connect() as watching:
            leading.reset([0])
            for _ in range(5):
                leading.step([0], reward, action=1)
            assert (watching.reset([0]), watching.decision.reason) == (1, "copied")
        weights.append(load_parameters(service, second.id))
    assert (weights[0] == weights[1]).all()


def test_a_job_can_learn_from_what_was_demonstrated(client, name):
    with client.datasets.demonstrate(name, 1, watchlearn.Discrete(n=2, start=-1)) as demo:
        demo.show([-1], -1)
        demo.show([1], 0)
    teachers = [{"kind": "dataset", "id": name}]
    spec = {"env": "Match-v0", "steps": 20, "teachers": teachers, "agents": ["bc"]}
    assert client.submit(spec).wait().agents["bc"].summary.final.value == 1


def test_discarding_demonstrations_never_changes_a_frozen_policy(client, name):
    agent = create_watcher(client, name, algorithm="bc")
    with (
        client.datasets.demonstrate(name, 1, 3) as demo,
        agent.connect_many(30, learn=False) as frozen,
    ):
        demo.show([0], 2)
        with agent.connect() as learning:
            learning.reset([0])
        demo.discard()
        assert set(frozen.reset([[0]] * 30)) == {2}
        client.datasets.delete(name)
        client.datasets.demonstrate(name, 4, 2).close()
        with pytest.raises(watchlearn.NotFound):  # The old stream may not write to the new one.
            demo.show([0], 2)
        assert set(frozen.reset([[0]] * 30)) == {2}


def test_discarding_an_unread_episode_does_not_reset_the_clone(client, service, name):
    with create_watcher(client, name, algorithm="bc").connect() as control:
        with client.datasets.demonstrate(name, 1, 3) as demo:
            demo.show([0], 2)
            control.reset([0])
            demo.end_episode()
            demo.show([0], 1)
            demo.discard()
        control.reset([0])
    assert load_agent(service, name).progress.pending_updates == 1000 - 2 * 4


def test_holding_environments_make_no_transitions(client, service, name):
    agent = create_watcher(client, name, algorithm="bc")
    with client.datasets.demonstrate(name, 1, 3) as demo:
        for _ in range(10):
            demo.show([0], 2)
    with agent.connect_many(2, can_hold=True) as control:
        actions = control.reset([[0], [0]])
        for _ in range(3):
            assert control.holding.all()
            control.step([[0], [0]], [0, 0], [False] * 2, [False] * 2, actions=actions)
    assert agent.refresh().steps == 0
