"""Jobs, step control, datasets and ONNX exports agree on the encoding of any space."""

import itertools
import zlib
from pathlib import Path
from typing import NamedTuple

import gymnasium
import numpy as np
import onnx
import onnxruntime
from gymnasium import spaces as gym
from hypothesis import Phase, given, note, settings
from hypothesis import strategies as st
from space_strategies import INTEGER_SPACES, OBSERVATION_SPACES, boxes

import watchlearn
from watchlearn.models.datasets import Layout
from watchlearn_server import datasets
from watchlearn_server.serialization.agent_files import SavedAgent
from watchlearn_server.serialization.onnx_export import export_onnx

STEP_COUNT = 6
DQN = {"algorithm": "dqn", "learning_rate": 0.01, "n_step": 1, "gamma": 0, "learning_starts": 8}
SAC = DQN | {"algorithm": "sac", "hidden": [16], "batch_size": 16}


class ActionCase(NamedTuple):
    space: gym.Space
    options: dict  # Of the environment.
    agent: dict  # The settings of an algorithm that supports the space.


ACTION_CASES = st.one_of(
    INTEGER_SPACES.map(lambda space: ActionCase(space, {}, DQN)),
    boxes().map(lambda space: ActionCase(space, {"bins": 2}, DQN)),
    boxes().map(lambda space: ActionCase(space, {}, SAC)),
)


class Playback(gymnasium.Env):
    """Every episode has the same observations. An action's reward alternates in sign."""

    def __init__(self, observation_space, action_space, observations):
        self.observation_space, self.action_space = observation_space, action_space
        self.observations = observations

    def reset(self, *, seed=None, options=None):
        self.index = 0
        return self.observations[0], {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.index += 1
        flat = gym.flatten(self.action_space, action)
        reward = np.sin(zlib.crc32(flat.tobytes())) * (-1) ** self.index
        return self.observations[self.index], reward, self.index == STEP_COUNT, False, {}


def run_onnx(saved, rows):
    """Returns the actions, and whether each is one of several tied for the highest value."""
    file = export_onnx(saved)
    (model_input,) = onnx.load_from_string(file).graph.input
    dtype = onnx.helper.tensor_dtype_to_np_dtype(model_input.type.tensor_type.elem_type)
    inputs = {model_input.name: np.array(rows, dtype)}
    actions, *values = onnxruntime.InferenceSession(file).run(None, inputs)
    if not values:
        return actions, np.zeros(len(rows), bool)
    return actions, (values[0] >= values[0].max(axis=1, keepdims=True) - 1e-6).sum(axis=1) > 1


def get_tolerance(case):
    """A continuous action carries the float32 round-off of the network that computed it."""
    if case.agent is DQN:
        return 0
    return 1e-4 * np.max(np.float64(case.space.high) - np.float64(case.space.low))


def read_rows(path, spaces):
    dataset = datasets.read(Path(path).read_bytes(), Layout())
    return dataset.convert_to(spaces, "path").observations.tolist()


def test_every_interface_agrees_on_rows_and_actions(client):
    names, varied_policies = (f"agreement {index}" for index in itertools.count()), []

    @settings(max_examples=25, phases=[Phase.generate])
    @given(OBSERVATION_SPACES, ACTION_CASES)
    def check_spaces(observation_space, case):
        note(f"{observation_space} {case}")
        observation_space.seed(0)
        observations = [observation_space.sample() for _ in range(STEP_COUNT + 1)]
        expected_rows = [gym.flatten(observation_space, each).tolist() for each in observations]

        def factory():
            return Playback(observation_space, case.space, observations)

        spec = {
            "env": {"id": "playback", "options": case.options},
            "steps": 200,
            "eval": {"every": 200, "episodes": 1},
            "agents": {"a": case.agent},
        }
        file = watchlearn.run(spec, env=factory, workers=1).saved("a", 0)
        spec = {"kind": "evaluate", "agent": file, "episodes": 1, "record": True}
        (episode,) = watchlearn.run(spec, env=factory, workers=1).episodes
        assert episode.observations == expected_rows

        saved = SavedAgent.parse(Path(file).read_bytes())
        with client.agents.upload(file).connect(learn=False) as control:
            actions = [control.reset(observation) for observation in observations[:-1]]
        exported_actions, is_tied = run_onnx(saved, expected_rows[:-1])
        untied_actions = np.array(episode.actions)[~is_tied]  # Ties are broken at random.
        varied_policies.append(len(np.unique(untied_actions, axis=0)) > 1)
        for index, expected in enumerate(episode.actions):
            for action in actions[index], exported_actions[index, ...]:
                assert case.space.contains(action), (case.space, action)
                if not is_tied[index]:
                    np.testing.assert_allclose(action, expected, 1e-6, get_tolerance(case))

        env, name = factory(), next(names)
        recording = watchlearn.record(env, lambda _: actions[env.index], 1, **case.options)
        with client.datasets.demonstrate(
            name, observation_space, case.space, **case.options
        ) as demonstration:
            for observation, action in zip(observations, actions, strict=False):
                demonstration.show(observation, action)
        for path in recording.path, client.datasets.download(name, f"{name}.npz"):
            assert read_rows(path, saved.description.spaces) == expected_rows[:-1]
        client.datasets.delete(name)

    check_spaces()
    assert sum(varied_policies) >= 8, "equal actions show little if most policies are constant"
