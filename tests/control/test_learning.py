"""What a driven agent learns and reports, for each algorithm."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict
from probes import ONE_STEP, load_agent, load_learner, load_parameters, load_transitions

import watchlearn
from helpers import wait_until
from service_process import run_service

ALGORITHMS = ["dqn", "bc", "sldrl", "trust"]
NO_UPDATES = {"learning_starts": 10_000}  # So the policy depends on the teacher alone.
CUES = np.random.default_rng(0).integers(2, size=400)


def demonstrate_cues(client, dataset, actions):
    with client.datasets.demonstrate(dataset, 1, 2) as demo:
        for cue, action in zip(CUES[:100], actions, strict=False):
            demo.show([cue], action)
            demo.end_episode()


def create_agent(client, name, algorithm, **settings):
    """Unless it is `dqn`, it has a teacher whose action equals the observed cue."""
    demonstrate_cues(client, name, CUES)
    teachers = [] if algorithm == "dqn" else [{"kind": "live", "dataset": name}]
    return client.agents.create(name, 1, 2, algorithm=algorithm, teachers=teachers, **settings)


def play_cues(control):
    """Episodes of one step. The final observation is the episode's index."""
    for index, cue in enumerate(CUES):
        control.step([index], float(control.reset([cue]) == cue), terminated=True)


def get_frozen_actions(agent):
    with agent.connect(learn=False) as control:
        return [control.reset([cue]) for cue in (0, 1)]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_background_learning_stores_each_transition_once_and_learns(
    client, service, name, algorithm
):
    agent = create_agent(client, name, algorithm, background=True, epsilon_decay=200, **ONE_STEP)

    def get_update_count():
        return load_learner(service, name).online.get_update_count()

    with agent.connect() as control:
        play_cues(control)
        wait_until(lambda: control.reset([0]) is not None and get_update_count() > 100)
    indices = [transition[-1] for transition in load_transitions(service, name)]
    assert (indices, agent.refresh().steps) == (sorted(set(indices)), len(CUES))
    assert len(indices) == len(CUES)
    assert get_frozen_actions(agent) == [0, 1]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_frozen_streams_policy_version_is_its_networks_update_count(
    client, service, name, algorithm
):
    agent = create_agent(client, name, algorithm)
    with agent.connect() as control:
        play_cues(control)
    with agent.connect(learn=False) as control:
        control.reset([0])
        update_count = load_agent(service, name).get_policy().network.get_update_count()
        assert control.decision.policy_version == update_count > 0


def test_policy_version_is_the_update_count_of_the_network_that_chose(client, name):
    agent = create_agent(
        client, name, "bc", clone_pace=7, train_every=2, learning_starts=1, **ONE_STEP
    )
    with agent.connect() as control:
        reasons = set()
        for step_count in range(40):
            control.reset([0])
            decision = control.decision
            expected = 7 * (step_count + 1) if decision.reason == "copied" else step_count // 2
            assert decision.policy_version == expected
            reasons.add(decision.reason)
            control.step([0], 0, terminated=True)
    assert {"copied", "exploring"} <= reasons


@pytest.mark.long
def test_a_dataset_that_takes_a_deleted_ones_name_does_not_change_the_agent(tmp_path):
    def upload_cues(client, dataset, actions):
        np.savez(
            "cues.npz",
            observations=CUES[:, None].astype(np.float32),
            actions=actions,
            episodes=np.arange(len(CUES)),
        )
        client.datasets.upload("cues.npz", dataset)

    with run_service(tmp_path, "--workers=0") as service, service.client() as client:
        upload_cues(client, "recorded", CUES)
        teachers = [{"kind": "dataset", "id": "recorded"}]
        agents = [
            client.agents.create(
                "recorded", 1, 2, algorithm="trust", teachers=teachers, **NO_UPDATES
            ),
            create_agent(client, "live", "trust", **NO_UPDATES),
        ]
        expected = {}
        for agent in agents:
            with agent.connect() as control:
                play_cues(control)
            expected[agent.id] = agent.history()[-1].trust, load_parameters(service, agent.id)
            assert agent.history()[-1].trust[0] > 0.4
            client.datasets.delete(agent.id)
            upload_cues(client, agent.id, 1 - CUES)
    with run_service(tmp_path, "--workers=0") as service, service.client() as client:
        for name, (trust, parameters) in expected.items():
            agent = client.agents.get(name)
            with agent.connect() as control:
                control.reset([0])
                assert control.trust == pytest.approx(trust)
            assert agent.history()[-1].trust == trust
            assert load_parameters(service, name).tolist() == parameters.tolist()
            assert get_frozen_actions(agent) == [0, 1]


def test_agent_with_uint8_inputs_cannot_watch_one_with_float_inputs(client):
    image = Box(0, 255, (16, 16), np.uint8)
    floats, pixels = (Dict(image=image, x=Box(0, 9, (2,), t)) for t in (np.float32, np.uint8))
    client.agents.create("float images", floats, 2, algorithm="dqn")
    teachers = [{"kind": "live", "agent": "float images"}]
    with pytest.raises(watchlearn.InvalidInput, match="cannot hold the float values"):
        client.agents.create("uint8 images", pixels, 2, teachers=teachers)
