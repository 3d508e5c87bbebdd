"""A user's torch module as the first part of an agent's networks."""

import functools
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces as gym
from gymnasium.wrappers import TimeLimit
from policy_checks import assert_same_actions, train_agent
from torch import nn

import watchlearn
from custom_envs import Recall
from helpers import create_test_agent, get_runs
from watchlearn.models.agents import DqnSettings
from watchlearn.models.spaces import as_spaces
from watchlearn_server import extend
from watchlearn_server.jobs import local_workers
from watchlearn_server.networks.feature_extractors import FEATURE_EXTRACTORS
from watchlearn_server.serialization.checkpoints import capture_state, restore_state
from watchlearn_server.training import session

CAMERA = gym.Dict(eye=gym.Box(0, 255, (2, 20, 24), np.uint8), door=gym.Discrete(2))
create_camera_env = functools.partial(Recall, CAMERA, gym.Discrete(2))


class Eye(nn.Module):
    """With a random buffer, a frozen layer, batch normalisation and an unused parameter."""

    def __init__(self, space):
        super().__init__()
        self.register_buffer("projection", torch.randn(space["eye"].shape[-1], 4))
        self.frozen = nn.Conv2d(2, 2, 3, padding=1).requires_grad_(False)
        self.layers = nn.Sequential(nn.Flatten(), nn.Linear(160, 8), nn.BatchNorm1d(8), nn.Tanh())
        self.unused = nn.Parameter(torch.zeros(3))

    def forward(self, observation):
        return self.layers(self.frozen(observation["eye"] - 0.5) @ self.projection)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.fixture
def register(monkeypatch):
    def register_module(module):
        monkeypatch.setitem(FEATURE_EXTRACTORS, "lab/net", None)  # Removed after the test.
        extend.add_feature_extractor("lab/net", module)

    return register_module


def test_a_module_trains_and_needs_to_be_passed_again():
    path = train_agent({"algorithm": "dqn"}, 500, create_camera_env, Eye)
    env, policy = create_camera_env(), watchlearn.load_policy(path, feature_extractor=Eye)
    assert policy.predict(env.cues).tolist() == env.answers
    assert policy.description.settings.conv == []
    with pytest.raises(watchlearn.InvalidInput, match=r"'factory:Eye' .* pass it again"):
        watchlearn.load_policy(path)


@pytest.mark.long
@pytest.mark.parametrize("algorithm", ["dqn", "bc", "sldrl", "trust", "ppo", "sac"])
def test_every_algorithm_trains_and_exports_a_module(algorithm):
    action_space = gym.Box(-1, 1, (1,)) if algorithm == "sac" else gym.Discrete(2)

    def factory():
        return TimeLimit(Recall(CAMERA, action_space), 1)

    env = factory().unwrapped
    watchlearn.record(env, lambda _: env.answers[env.cue], 60, file="log.npz")
    settings = {"algorithm": algorithm, "train_every": 1, "hidden": [16], "learning_rate": 0.003}
    if algorithm == "ppo":
        settings = {"algorithm": "ppo", "rollout_steps": 64}
    teachers = [{"kind": "dataset", "path": "log.npz"}]
    path = train_agent(settings, 400, factory, Eye, teachers=teachers)
    assert_same_actions(path, factory, Eye)


def test_an_interrupted_run_resumes_to_the_same_agent(monkeypatch):
    spec = {"steps": 300, "eval": {"every": 50, "episodes": 2}, "agents": ["dqn"]}
    options = {"env": create_camera_env, "feature_extractor": Eye, "workers": 1}
    expected = watchlearn.run(spec, **options)

    def fail_at_step_200(event):
        assert event.step < 200

    monkeypatch.setattr(local_workers, "CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(local_workers, "MAX_CHECKPOINT_OVERHEAD", 100)
    monkeypatch.setattr(session, "YIELD_SECONDS", 0.005)
    with pytest.raises(watchlearn.JobFailed) as failure:
        watchlearn.run(spec, out="out", on_evaluation=fail_at_step_200, **options)
    assert "env=..., feature_extractor=..." in failure.value.__notes__[0]
    events = []
    actual = watchlearn.resume("out", on_evaluation=events.append, **options)
    assert events[0].step > 50
    assert get_runs(actual) == get_runs(expected)
    assert Path(actual.saved("dqn", 0)).read_bytes() == Path(expected.saved("dqn", 0)).read_bytes()


def test_updates_match_torch_and_leave_frozen_tensors_and_the_users_module_alone(register):
    module = nn.Sequential(nn.Linear(3, 4).requires_grad_(False), nn.Linear(4, 5), nn.Tanh())
    register(module)
    settings = {"feature_extractor": "lab/net", "hidden": [], "scale_observations": False}
    network = create_test_agent(3, 2, batch_size=4, **settings).learner.online
    head, inputs = nn.Linear(5, 2), torch.randn(4, 3)
    for view, parameter in zip(network.get_weights()[0], head.parameters(), strict=True):
        view[:] = parameter.detach()
    initial_outputs = module(inputs)
    for _ in range(3):
        network.backend.observations[:] = inputs
        network.forward(4)
        network.output_gradients[:] = 2 * network.outputs
        network.backward(4)
        network.apply_gradients(1.0)
    assert torch.equal(module(inputs), initial_outputs)

    model = nn.Sequential(module, head)
    adam = torch.optim.Adam(model.parameters(), 0.001)
    for _ in range(3):
        adam.zero_grad()
        model(inputs).square().sum().backward()
        adam.step()
    network.forward(4)
    np.testing.assert_allclose(network.outputs, model(inputs).detach(), atol=1e-5)


def test_a_network_with_other_initial_tensors_is_restored_and_copied_whole(register):
    register(lambda space: nn.Linear(*space.shape, 4).requires_grad_(False))
    spaces = as_spaces(3, 2)
    settings = DqnSettings(feature_extractor="lab/net", hidden=[])
    source, restored, copied = (extend.create_network(settings, spaces, 2, s) for s in range(3))
    source.get_weights()[0][0][:] = 1
    restore_state(restored, capture_state(source).get_arrays())
    copied.copy_from(source)
    for network in source, restored, copied:
        network.predict(np.ones(3))
    assert source.outputs[0].any()
    assert source.outputs[0].tolist() == restored.outputs[0].tolist() == copied.outputs[0].tolist()


class Unregistered(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.projection = torch.randn(4, 2)

    def forward(self, x):
        return x @ self.projection


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (Function(lambda x: x[:, None]), r"returned shape \(1, 1, 4\) for a batch of 1"),
        (Function(lambda x: x[:1]), r"returned shape \(1, 4\) for a batch of 3"),
        (Function(lambda x: x @ x.T), "depends on the batch size"),
        (Function(lambda x: (x, x)), "returned a tuple"),
        (Function(lambda x: 1 / 0), "raised an exception in <lambda>, line .* ZeroDivisionError"),
        (nn.Linear(7, 2), "raised an exception: RuntimeError: .* shapes cannot be multiplied"),
        (lambda: nn.Identity(), "could not be created: TypeError"),
        (lambda space: "net", "could not be created.* not str"),
        (Unregistered, "cannot be saved.*register_buffer"),
    ],
)
def test_a_bad_module_is_refused_by_name(module, message):
    spec = {"env": "cartpole", "steps": 10, "agents": ["dqn"]}
    with pytest.raises(watchlearn.InvalidInput, match=message) as refusal:
        watchlearn.run(spec, feature_extractor=module)
    assert re.match(r"agents\.dqn\.feature_extractor: .*'factory:\S+'", str(refusal.value))


def test_an_exception_during_training_names_the_module():
    def fail_for_batches(observation):
        assert len(observation["door"]) < 10, "the batch is too large"
        return observation["door"]

    with pytest.raises(watchlearn.JobFailed, match=r"'factory:Function' raised .* too large"):
        train_agent({"algorithm": "dqn"}, 100, create_camera_env, Function(fail_for_batches))


def test_an_exception_during_backpropagation_names_the_module(register):
    register(nn.Sequential(nn.Linear(3, 4), nn.Sigmoid(), nn.ReLU(inplace=True)))
    network = extend.create_network(DqnSettings(feature_extractor="lab/net"), as_spaces(3, 2), 2, 0)
    network.forward(1)
    message = "'lab/net' raised an exception during backpropagation: RuntimeError: .* inplace"
    with pytest.raises(watchlearn.JobFailed, match=message):
        network.backward(1)


@pytest.mark.parametrize("name", ["torch.nn:Identity", "lab/missing", "factory:Identity"])
def test_a_request_cannot_name_code(name, client):
    spec = {"env": "cartpole", "steps": 10, "agents": {"dqn": {"feature_extractor": name}}}
    with pytest.raises(watchlearn.InvalidInput, match=f"agents.dqn.feature_extractor: .*{name}"):
        client.submit(spec)


def test_an_agent_can_opt_out_of_the_module():
    agents = {"dqn": {}, "plain dqn": {"algorithm": "dqn", "feature_extractor": None}}
    spec = {"steps": 1, "eval": {"episodes": 1}, "agents": agents}
    result = watchlearn.run(spec, env=create_camera_env, feature_extractor=Eye, workers=1)
    assert [a.feature_extractor for a in result.spec.agents.values()] == ["factory:Eye", None]
