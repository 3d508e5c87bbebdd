"""Defaults, refusals, masks, divergence and overrides for SAC, PPO and regression cloning."""

import math
import time
import uuid
from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces

import watchlearn
from helpers import get_runs, get_store
from watchlearn.models.agents import AGENT_SPEC
from watchlearn.models.spaces import as_spaces
from watchlearn_server.agents import presets
from watchlearn_server.serialization.agent_files import SavedAgent
from watchlearn_server.serialization.checkpoints import Checkpoint
from watchlearn_server.serialization.onnx_export import export_onnx

TORQUE = spaces.Box(-2, 2, (1,))
SHORT = {"env": "Pendulum-v1", "steps": 300, "eval": {"every": 300, "episodes": 1}}


class ConstantEnv(gymnasium.Env):
    observation_space = spaces.Box(-1, 1, (1,))

    def __init__(self, action_space, reward=1.0):
        self.action_space, self.reward = action_space, reward

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return np.zeros(1, np.float32), self.reward, True, False, {}


@pytest.mark.long
def test_the_default_algorithm_is_sac_on_a_box_with_no_teacher():
    runs = get_runs(watchlearn.run(SHORT | {"agents": ["sac", "trust"]}))
    assert runs["trust"][0].scores == runs["sac"][0].scores


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"agents": ["dqn"]},
            "use sac, ppo, bc or trust, or discretise them with the option `bins`",
        ),
        ({"agents": ["sldrl"], "teachers": ["random"]}, "sldrl does not support continuous"),
        ({"agents": ["sac"], "env": "cartpole"}, "sac does not support discrete actions"),
        ({"agents": {"sac": {"preset": "paper"}}}, "the paper's settings are for DQN"),
        ({"agents": {"bc": {"handover": "weights"}}}, "`weights` needs discrete actions"),
        ({"agents": {"ppo": {"epsilon_end": 0.1}}}, "unknown field"),
        ({"agents": {"a2c": {"learning_rate": 0.1}}}, "the name 'a2c' suggests a2c"),
        ({"agents": {"PPO-large": {"hidden": [9]}}}, "suggests ppo"),
        ({"agents": {"my dqn": None}, "teachers": ["random"]}, "suggests dqn"),
    ],
)
def test_a_refusal_names_its_cause(changes, message):
    with pytest.raises(watchlearn.InvalidInput, match=message):
        watchlearn.run(SHORT | changes)


def test_unbounded_actions_are_refused():
    with pytest.raises(watchlearn.InvalidInput, match="finite bounds"):
        watchlearn.run({"steps": 9}, env=lambda: ConstantEnv(spaces.Box(0, np.inf, (1,))))


@pytest.mark.parametrize(
    "settings",
    [
        {"algorithm": "sac", "learning_starts": 1},
        {"algorithm": "ppo", "rollout_steps": 9, "learning_rate": 1e38},
    ],
)
def test_a_diverged_run_is_reported_and_its_actions_stay_in_bounds(settings):
    spec = {"steps": 100, "eval": {"every": 100}, "agents": {"a": settings}}
    result = watchlearn.run(spec, env=lambda: ConstantEnv(TORQUE, reward=1e38))
    assert result.agents["a"].runs[0].status == "diverged"


def test_ppo_never_takes_a_masked_action():
    class MaskedEnv(ConstantEnv):
        def action_masks(self):
            return np.array([True, False, True])

        def step(self, action):
            assert action != 1
            return np.zeros(1, np.float32), float(action == 2), True, False, {}

    spec = {"steps": 1000, "agents": {"ppo": {"rollout_steps": 100}}}
    result = watchlearn.run(spec, env=lambda: MaskedEnv(spaces.Discrete(3)))
    assert result.agents["ppo"].summary.final.value == 1


def test_offline_cloning_reports_the_held_out_error_in_the_actions_units():
    rng = np.random.default_rng(0)
    observations = rng.uniform(-1, 1, (2000, 2))
    actions = 100 * observations[:, :1] + rng.normal(0, 5, (2000, 1))
    np.savez("log.npz", observations=observations, actions=actions, episode=np.arange(2000) // 20)
    teachers = [{"kind": "dataset", "path": "log.npz"}]
    result = watchlearn.run({"teachers": teachers, "steps": 1000, "target": 7})
    assert result.metric == "action_error"
    assert result.agents["bc"].summary.final.value == pytest.approx(5.3, abs=0.8)
    assert result.agents["bc"].summary.target.reached == 1


def test_the_saved_regression_clone_has_learned_the_held_out_episodes_too():
    cues = np.arange(500) // 100
    actions = np.array([-0.9, 0.7, -0.5, 0.9, 0.1])[cues, None]
    np.savez("log.npz", observations=np.eye(5)[cues], actions=actions, episode=cues)
    result = watchlearn.run({"teachers": [{"kind": "dataset", "path": "log.npz"}], "steps": 500})
    assert result.agents["bc"].summary.final.value > 0.1
    saved = SavedAgent.parse(Path(result.saved("bc", 0)).read_bytes())
    model = onnxruntime.InferenceSession(export_onnx(saved))
    (predicted,) = model.run(["action"], {"observation": np.eye(5, dtype=np.float32)})
    assert predicted == pytest.approx(actions[::100], abs=0.02)


@pytest.mark.long
def test_sac_solves_pendulum_with_its_defaults():
    spec = {"env": "Pendulum-v1", "steps": 10_000, "eval": {"every": 1000}, "agents": ["sac"]}
    result = watchlearn.run(spec | {"target": -200, "stop_at_target": True})
    assert result.agents["sac"].summary.target.reached == 1


def get_stored_actions(service, name):
    _, pages, _ = get_store(service).agents.load(name)
    return Checkpoint.decode(pages).arrays["learner.replay.actions#0"][:, 0].tolist()


def test_an_override_is_learned_and_one_out_of_bounds_is_refused(client, service):
    name = uuid.uuid4().hex
    with client.agents.create(name, 1, TORQUE, algorithm="sac", n_step=1).connect() as control:
        first = control.reset([0])
        control.step([1], 0)
        control.step([2], 0, action=[1.5])
        for invalid in 45, math.nan:
            with pytest.raises(watchlearn.InvalidStep, match="from -2 to 2"):
                control.step([3], 0, action=[invalid])
    assert get_stored_actions(service, name) == pytest.approx([first[0] / 2, 0.75])


def test_a_repeated_action_is_one_transition(client, service):
    name = uuid.uuid4().hex
    agent = client.agents.create(name, 1, TORQUE, algorithm="sac", n_step=1)
    with agent.connect(action_repeat=3) as control:
        actions = [control.reset([0]), *(control.step([step], 0) for step in range(6))]
    assert [action[0] for action in actions[:6]] == [actions[0][0]] * 3 + [actions[3][0]] * 3
    assert get_stored_actions(service, name) == pytest.approx(
        [actions[0][0] / 2, actions[3][0] / 2]
    )


@pytest.mark.parametrize(
    ("settings", "steps", "expected"),
    [
        ({"algorithm": "sac"}, None, 256),
        ({"algorithm": "sac"}, 1000, 256),
        ({"algorithm": "sac"}, 40_000, 2000),
        ({"algorithm": "sac"}, 10**6, 5000),
        ({"algorithm": "sac", "learning_starts": 7}, 10**6, 7),
        ({"algorithm": "trust"}, 40_000, 2000),
        ({"algorithm": "trust", "teachers": [{"kind": "random"}]}, 40_000, 256),
    ],
)
def test_the_default_warm_up_grows_with_the_job(settings, steps, expected):
    task = presets.TaskInfo(as_spaces(1, TORQUE), steps=steps)
    resolved = presets.resolve_settings(AGENT_SPEC.validate_python(settings), task, "")
    assert resolved.learning_starts == expected


def test_a_fallback_is_learned_as_the_executed_action(client, service):
    name = uuid.uuid4().hex
    agent = client.agents.create(name, 1, TORQUE, algorithm="sac", n_step=1)
    with agent.connect(deadline=1e-9, fallback=[-1.0]) as control:
        actions = [control.reset([0]), *(control.step([step], 0) for step in range(20))]
        assert control.missed > 0
    reported_count = sum(entry.missed_deadlines for entry in agent.history())
    assert 0 < reported_count <= control.missed
    assert [-1.0] in [action.tolist() for action in actions]
    assert get_stored_actions(service, name) == pytest.approx([a[0] / 2 for a in actions[:-1]])


def test_live_demonstrations_teach_a_clone(client):
    name = uuid.uuid4().hex
    agent = client.agents.create(name, 1, TORQUE, teachers=[{"kind": "live", "dataset": name}])
    with client.datasets.demonstrate(name, 1, TORQUE) as demonstrator:
        for value in np.linspace(-1, 1, 20):
            demonstrator.show([value], [-1.5 * value])
        with pytest.raises(watchlearn.InvalidStep):
            demonstrator.show([0], [45])
    with agent.connect() as control:
        for _ in range(100):
            control.reset([0])
    with agent.connect(learn=False) as control:
        assert control.reset([0.5]) == pytest.approx([-0.75], abs=0.1)
    rows = np.loadtxt(client.datasets.download(name, "log.csv"), delimiter=",", skiprows=1)
    assert rows[:, 2] == pytest.approx(-1.5 * rows[:, 1], abs=1e-6)


def test_sac_learns_in_the_background(client):
    settings = {"algorithm": "sac", "background": True, "learning_starts": 8, "hidden": [8]}
    with client.agents.create(uuid.uuid4().hex, 1, TORQUE, **settings).connect() as control:
        control.reset([0])
        deadline = time.monotonic() + 60
        while not control.decision.policy_version and time.monotonic() < deadline:
            control.step([0], 1)
        assert control.decision.policy_version > 0
