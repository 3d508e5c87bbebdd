"""`watchlearn.load_policy`: a loaded policy, its export and an `evaluate` job agree."""

import functools
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime
import pytest
import safetensors.numpy
from gymnasium import spaces as gym
from gymnasium import wrappers
from policy_checks import assert_same_actions, train_agent

import watchlearn
from custom_envs import Recall
from helpers import ROOT, run_cli
from watchlearn.dense_policy import PREFIX
from watchlearn.models.agents import AGENT_SPEC
from watchlearn.models.resources import AgentDescription
from watchlearn.models.spaces import Box, Spaces, as_spaces
from watchlearn_server.agents import presets
from watchlearn_server.agents.base import AgentContext
from watchlearn_server.agents.registry import create_agent
from watchlearn_server.buffers.demonstrations import create_demonstration_buffer
from watchlearn_server.serialization.agent_files import save_agent

pytestmark = pytest.mark.system

RELEASE = ROOT / "tests/formats/release-0.1.0"


def save_random_agent(spaces, **settings):
    """An untrained DQN with random weights, which needs no compilation."""
    given = AGENT_SPEC.validate_python({"algorithm": "dqn"} | settings)
    resolved = presets.resolve_settings(given, presets.TaskInfo(spaces), "")
    context = AgentContext(spaces, create_demonstration_buffer([], spaces, seed=0), seed=0)
    agent = create_agent(resolved, context)
    for array in agent.get_policy().network.get_weights()[-1]:
        array[:] = np.random.default_rng(0).normal(size=array.shape)
    description = AgentDescription(settings=resolved, spaces=spaces, seed=0)
    path = Path("agent.safetensors")
    path.write_bytes(save_agent(agent, description, with_replay=False))
    return path


@pytest.mark.parametrize("algorithm", ["dqn", "bc", "sldrl", "trust"])
def test_discrete_policies_agree(algorithm):
    path = train_agent({"algorithm": algorithm}, 1500, env="cartpole", teachers=["expert"])
    assert_same_actions(path)


@pytest.mark.parametrize(
    ("env_id", "settings"),
    [
        ("CartPole-v1", {"algorithm": "dqn"}),
        ("CartPole-v1", {"algorithm": "ppo", "rollout_steps": 128}),
        ("Pendulum-v1", {"algorithm": "sac", "hidden": [16]}),
        ("Pendulum-v1", {"algorithm": "ppo", "rollout_steps": 128}),
    ],
)
def test_policies_agree_under_observation_wrappers(env_id, settings):
    def create_raw_env():
        return wrappers.FrameStackObservation(gymnasium.make(env_id, max_episode_steps=50), 2)

    def create_env():
        return wrappers.NormalizeObservation(create_raw_env())

    path = train_agent(settings, 1500, create_env)
    episode = assert_same_actions(path, env=create_env)
    # The policy takes observations from before NormalizeObservation, and returns valid actions.
    env, policy = create_raw_env(), watchlearn.load_policy(path)
    assert env.observation_space.contains(np.float32(episode.observations[0]).reshape(2, -1))
    assert env.action_space.contains(policy.predict(env.reset(seed=0)[0]))


def test_a_convolutional_policy_takes_both_forms_of_a_dict_batch():
    space = gym.Dict(eye=gym.Box(0, 255, (2, 20, 24), np.uint8), door=gym.Discrete(2))
    factory = functools.partial(Recall, space, gym.MultiDiscrete([2, 2]))
    policy = watchlearn.load_policy(train_agent({"algorithm": "dqn"}, 500, factory))
    env = factory()
    columns = {key: np.array([cue[key] for cue in env.cues]) for key in space}
    expected = np.array(env.answers).tolist()
    assert [policy.predict(cue).tolist() for cue in env.cues] == expected
    assert policy.predict(env.cues).tolist() == policy.predict(columns).tolist() == expected


@pytest.mark.parametrize("name", ["dqn", "bc", "trust", "normalized"])
def test_a_released_file_loads(name):
    assert_same_actions(RELEASE / f"{name}.safetensors")


def test_a_mask_selects_the_best_allowed_action():
    policy = watchlearn.load_policy(save_random_agent(as_spaces(3, gym.Discrete(4, start=-2))))
    rng = np.random.default_rng(0)
    observations, masks = rng.normal(size=(50, 3)), rng.random((50, 4)) < 0.5
    masks[:, 3] = True
    session = onnxruntime.InferenceSession(policy.export("policy.onnx"))
    (values,) = session.run(["values"], {"observation": np.float32(observations)})
    expected = (np.where(masks, values, -np.inf).argmax(1) - 2).tolist()
    assert policy.predict(observations, masks).tolist() == expected
    assert list(map(policy.predict, observations, masks, strict=True)) == expected
    assert policy.predict(observations).tolist() != expected
    assert policy.predict(observations[:1]).shape == (1,)
    assert policy.predict(observations[:0]).shape == (0,)


def test_a_mask_in_the_observation_applies_to_the_policy_and_its_export():
    space = gym.Dict(state=gym.Box(-1, 1, (2,)), action_mask=gym.MultiBinary(4))
    policy = watchlearn.load_policy(save_random_agent(as_spaces(space, 4)))
    batch = {"state": np.zeros((4, 2)), "action_mask": np.eye(4, dtype=np.int8)}
    rows = policy.description.spaces.observation.encode(batch, (4,))
    session = onnxruntime.InferenceSession(policy.export("policy.onnx"))
    assert session.run(["action"], {"observation": rows})[0].tolist() == [0, 1, 2, 3]
    assert policy.predict(batch).tolist() == [0, 1, 2, 3]
    assert policy.predict({"state": [0, 0], "action_mask": [0, 1, 1, 0]}, [1, 1, 0, 1]) == 1


def test_a_declared_replacement_applies():
    spaces = Spaces(observation=Box(shape=[2], posinf=-4), action={"n": 50})
    policy = watchlearn.load_policy(save_random_agent(spaces))
    assert policy.predict([np.inf, 0]) == policy.predict([-4, 0]) != policy.predict([4, 0])


@pytest.mark.parametrize(
    ("observation", "mask", "message"),
    [
        ([0, 0], None, r"observation: expected Box\(3,\).*not \(2,\)"),
        (np.zeros((2, 2, 3)), None, "observation: expected"),
        ("left", None, "observation: expected"),
        (None, None, "observation: expected"),
        ([0, np.nan, 0], None, "observation: input 1 is nan"),
        ([0, 0, 0], [1, 0, 1], "mask: .* 2 entries"),
        ([0, 0, 0], [0, 0], "mask: it allows no action"),
        (np.zeros((3, 3)), [[1, 0]], "mask: a batch of 3"),
    ],
)
def test_invalid_input_is_refused(observation, mask, message):
    policy = watchlearn.load_policy(save_random_agent(as_spaces(3, 2)))
    with pytest.raises(watchlearn.InvalidInput, match=message):
        policy.predict(observation, mask)


def test_a_damaged_file_is_refused():
    path = save_random_agent(as_spaces(3, 2))
    content, arrays = path.read_bytes(), safetensors.numpy.load_file(path)
    files = [b"", b"policy", content[:200], content[: len(content) // 2]]
    for name in ["description", *(name for name in arrays if name.startswith(PREFIX))]:
        files.append(safetensors.numpy.save({k: a for k, a in arrays.items() if k != name}))
    for file in files:
        path.write_bytes(file)
        with pytest.raises(watchlearn.InvalidInput, match=r"damaged|does not describe"):
            watchlearn.load_policy(path)


def test_a_dense_policy_needs_only_the_client():
    path = save_random_agent(as_spaces(3, 20))
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["watchlearn_server", "numba", "torch", "safetensors", "onnx"]))
import watchlearn
print(watchlearn.load_policy({str(path)!r}).predict([1, 2, 3]))
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert int(output) == watchlearn.load_policy(path).predict([1, 2, 3])


def test_the_cli_exports_a_file_without_a_service():
    path = save_random_agent(as_spaces(3, 2))
    run_cli("agents", "export", path, "cli.onnx")
    expected = watchlearn.load_policy(path).export("sdk.onnx").read_bytes()
    assert Path("cli.onnx").read_bytes() == expected
