"""Gymnasium environments and their wrappers, as jobs, `record` and `drive` see them."""

import functools
import random

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces as gym
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import watchlearn
from watchlearn.models.spaces import Spaces
from watchlearn.models.specs import EnvSpec
from watchlearn_server.environments import create_task
from watchlearn_server.environments.base import DEFAULT_MAX_EVALUATION_STEPS
from watchlearn_server.environments.gym_adapter import GymnasiumTask
from watchlearn_server.environments.wrappers import get_state


class StepCounter(gymnasium.Env):
    """Observes 1000 plus the step count, pays 50 a step, and ends after four steps."""

    observation_space = gym.Box(0, 2000, (1,))
    action_space = gym.Discrete(3)
    reward = 50

    def __init__(self, **attributes):
        vars(self).update(attributes)
        self.actions = []

    def get_observation(self):
        return np.float32([1000 + self.step_count])

    def get_info(self):
        return {}

    def reset(self, *, seed=None, options=None):
        self.step_count = 0
        return self.get_observation(), self.get_info()

    def step(self, action):
        assert self.action_space.contains(action), action
        self.actions.append(action)
        self.step_count += 1
        return self.get_observation(), self.reward, self.step_count == 4, False, self.get_info()


class MaskInInfo(StepCounter):
    def get_info(self):
        return {"action_mask": np.arange(3) == self.step_count % 3}


class MaskInMethod(StepCounter):
    def action_masks(self):
        return np.arange(3) == self.step_count % 3


class MaskInObservation(StepCounter):
    observation_space = gym.Dict(action_mask=gym.MultiBinary(3))

    def get_observation(self):
        return {"action_mask": np.int8(np.arange(3) == self.step_count % 3)}


class DoubleObservation(gymnasium.Wrapper):
    def step(self, action):
        observation, *rest = self.env.step(action)
        return 2 * observation, *rest


MASKED_ENVS = [MaskInInfo, MaskInMethod, MaskInObservation]


def create_gym_task(factory):
    return GymnasiumTask(EnvSpec(id="test"), factory)


def start_host(factory):
    host = create_gym_task(factory).create_host()
    host.reset(0, 0)
    return host


def normalize_and_clip(env):
    env = wrappers.NormalizeObservation(env)
    return wrappers.TransformObservation(env, lambda x: np.clip(x, -10, 10), None)


def scale_rewards(env):
    return wrappers.ClipReward(wrappers.NormalizeReward(env), -10, 10)


@pytest.mark.parametrize("env_class", MASKED_ENVS)
def test_every_mask_source_is_applied(env_class):
    host = start_host(lambda: wrappers.TimeLimit(env_class(), 9))
    assert host.mask.tolist() == [True, False, False]
    host.step(0)
    assert host.mask.tolist() == [False, True, False]


def test_an_ambiguous_mask_is_refused_before_the_job_starts():
    attributes = {"action_space": gym.MultiDiscrete([2, 2]), "action_masks": lambda: [1, 0, 0, 1]}
    with pytest.raises(watchlearn.InvalidInput, match=r"action_masks.*ambiguous"):
        create_gym_task(functools.partial(StepCounter, **attributes))


def test_a_vector_reward_is_refused_unless_a_wrapper_reduces_it():
    factory = functools.partial(StepCounter, reward=np.array([1.0, 2.0]))
    with pytest.raises(watchlearn.InvalidInput, match="reward should be one number"):
        start_host(factory).step(0)
    host = start_host(lambda: wrappers.TransformReward(factory(), np.sum))
    host.step(0)
    assert host.step_result.tolist() == [3, 0, 0, 3]


def test_the_task_reward_is_unscaled_and_covers_skipped_frames():
    def create_env():
        return wrappers.MaxAndSkipObservation(wrappers.ClipReward(StepCounter(), 0, 1), 3)

    host = start_host(create_env)
    host.step(0)
    assert host.step_result.tolist() == [3, 0, 0, 150]
    host.step(0)
    assert host.step_result.tolist() == [1, 1, 0, 50]


def test_float64_observations_keep_their_precision():
    space, value = gym.Box(0, 1e7, (1,), np.float64), np.array([5_400_000.1])
    host = start_host(lambda: StepCounter(observation_space=space, get_observation=value.copy))
    assert host.observation.tolist() == [5_400_000.1]


@pytest.mark.parametrize("wrap", [lambda env: env, wrappers.ClipAction])
def test_continuous_rows_reach_the_environment_in_its_units(wrap):
    host = start_host(lambda: wrap(StepCounter(action_space=gym.Box(0, 8, (1, 2), np.float64))))
    host.action[:] = -0.5, 3
    host.step_continuous()
    assert host.env.unwrapped.actions[0].tolist() == [[2, 8]]


def test_a_task_encodes_by_the_spaces_of_a_released_agent():
    def create_env():
        return StepCounter(
            observation_space=gym.Dict(b=gym.Box(0, 9, (1,), np.float64), a=gym.Box(0, 9)),
            action_space=gym.Box(-0.1, 0.1, (1,), np.float64),
            get_observation=lambda: {"a": [1], "b": [2]},
        )

    released = Spaces(
        observation={"keys": {"b": {"shape": [1]}, "a": {"shape": [1]}}},
        action={"low": [-0.1], "high": [0.1], "bins": [3]},
    )
    assert start_host(create_env).observation.tolist() == [2, 1]
    host = create_gym_task(create_env).with_spaces(released).create_host()
    host.reset(0, 0)
    host.step(2)
    assert (host.observation.dtype, host.observation.tolist()) == (np.float32, [1, 2])
    assert host.env.actions[0] == pytest.approx([0.1])


def test_normalization_is_bypassed():
    def create_env():
        return scale_rewards(normalize_and_clip(StepCounter()))

    host = start_host(create_env)
    host.step(0)
    assert host.observation.tolist() == [1001]
    assert create_gym_task(create_env).requires_observation_scaling
    assert not create_gym_task(StepCounter).requires_observation_scaling


@pytest.mark.parametrize(
    ("wrap", "name"),
    [
        (lambda env: wrappers.TransformObservation(env, np.tanh, None), "TransformObservation"),
        (lambda env: wrappers.FrameStackObservation(env, 2), "FrameStackObservation"),
        (DoubleObservation, "DoubleObservation"),
    ],
)
def test_transforms_of_normalized_observations_are_refused(wrap, name):
    with pytest.raises(watchlearn.InvalidInput, match=f"{name} changes observations"):
        start_host(lambda: wrap(wrappers.NormalizeObservation(StepCounter()))).step(0)


def test_record_stores_raw_observations_and_commands():
    def create_env():
        return normalize_and_clip(wrappers.ClipAction(StepCounter(action_space=gym.Box(-2, 2))))

    def policy(observation):
        inputs.append(observation.item())
        return np.float32([len(inputs)])

    inputs, env, reference = [], create_env(), create_env()
    with np.load(watchlearn.record(env, policy, 1)) as arrays:
        assert arrays["observations"].ravel().tolist() == [1000, 1001, 1002, 1003]
        assert arrays["actions"].ravel().tolist() == [1, 2, 2, 2]
    expected = [reference.reset()[0], *(reference.step(np.float32([0]))[0] for _ in range(4))]
    assert inputs == np.ravel(expected[:4]).tolist()
    assert env.reset()[0] == reference.reset()[0]


def test_record_refuses_an_action_outside_the_space():
    with pytest.raises(watchlearn.InvalidInput, match="is 45, and should be a number from -1 to 1"):
        watchlearn.record(StepCounter(action_space=gym.Box(-1, 1)), lambda _: [45], 1)


@pytest.mark.parametrize(
    ("factory", "expected"),
    [
        (functools.partial(StepCounter, _max_episode_steps=None), DEFAULT_MAX_EVALUATION_STEPS),
        (lambda: wrappers.TimeLimit(StepCounter(), 400_000), 400_000),
    ],
)
def test_the_evaluation_cap_applies_only_without_a_time_limit(factory, expected):
    assert create_gym_task(factory).max_evaluation_steps == expected


def test_a_shared_instance_is_refused_even_inside_new_wrappers():
    env = StepCounter()
    with pytest.raises(watchlearn.InvalidInput, match="same instance"):
        create_gym_task(lambda: wrappers.TimeLimit(env, 3))


def test_random_constructors_give_every_copy_the_same_task():
    spec = EnvSpec(id="FrozenLake-v1", options={"map_name": None})
    assert len({create_task(spec).create_host().env.unwrapped.desc.tobytes() for _ in "ab"}) == 1
    task = create_gym_task(lambda: StepCounter(goal=(random.random(), np.random.rand())))
    assert task.create_host().env.goal == task.create_host().env.goal
    assert np.random.default_rng().random() != np.random.default_rng().random()


def test_wrapper_state_is_in_c_order():
    env = DoubleObservation(StepCounter())
    env.visits = np.asfortranarray(np.arange(6).reshape(2, 3))
    (array,) = get_state(env).values()
    assert array.tobytes(order="A") == np.arange(6).tobytes()


def create_agent(client, request, env):
    name = request.node.name[-90:]
    return client.agents.create(name, env.observation_space, env.action_space, algorithm="dqn")


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
@pytest.mark.parametrize("wrap", [lambda envs: envs, wrappers.vector.DictInfoToList])
@pytest.mark.parametrize("env_class", MASKED_ENVS)
def test_drive_applies_masks_and_returns_task_rewards(client, request, env_class, wrap, mode):
    envs = SyncVectorEnv([lambda: scale_rewards(env_class())] * 2, autoreset_mode=mode)
    returns = create_agent(client, request, env_class()).drive(wrap(envs), 10)
    assert returns == [200] * 4
    assert envs.envs[1].unwrapped.actions[:8] == [0, 1, 2, 0] * 2


def test_drive_needs_no_final_info(client, request):
    class WithoutFinalInfo(gymnasium.vector.VectorWrapper):
        def step(self, actions):
            *step, info = self.env.step(actions)
            return *step, {"final_obs": np.stack(info["final_obs"])} if info else {}

    envs = WithoutFinalInfo(SyncVectorEnv([StepCounter] * 2, autoreset_mode="SameStep"))
    assert create_agent(client, request, StepCounter()).drive(envs, 4) == [200, 200]


@pytest.mark.parametrize(
    "create_envs",
    [
        lambda: wrappers.vector.NormalizeObservation(SyncVectorEnv([StepCounter])),
        lambda: SyncVectorEnv([lambda: normalize_and_clip(StepCounter())]),
    ],
    ids=["vector", "individual"],
)
def test_drive_bypasses_normalization(client, request, create_envs):
    def fallback(observation):
        observations.append(observation.item())
        return 0

    observations, envs = [], create_envs()
    create_agent(client, request, StepCounter()).drive(envs, 3, deadline=1e-9, fallback=fallback)
    assert observations
    assert set(observations) <= {1000, 1001, 1002, 1003}
    assert abs(envs.reset()[0].item()) < 10


def test_drive_refuses_what_it_cannot_convert(client, request):
    agent = create_agent(client, request, StepCounter())
    with pytest.raises(watchlearn.InvalidInput, match=r"Discrete\(3\), not Discrete\(4\)"):
        agent.drive(SyncVectorEnv([lambda: StepCounter(action_space=gym.Discrete(4))]), 1)
    envs = AsyncVectorEnv(
        [lambda: wrappers.NormalizeObservation(gymnasium.make("MountainCar-v0"))], context="spawn"
    )
    with pytest.raises(watchlearn.InvalidInput, match="NormalizeObservation"):
        agent.drive(envs, 1)
    envs.close()


def test_commands_outside_the_bounds_are_invalid_steps(client):
    spaces = 1, gym.Box(-1, 1)
    with client.agents.create("binned override", *spaces, bins=3).connect() as control:
        control.reset([0])
        with pytest.raises(watchlearn.InvalidStep, match="from -1 to 1"):
            control.step([0], 0, action=[45])
    with client.datasets.demonstrate("binned show", *spaces, bins=3) as demo:
        with pytest.raises(watchlearn.InvalidStep, match="from -1 to 1"):
            demo.show([0], [45])
