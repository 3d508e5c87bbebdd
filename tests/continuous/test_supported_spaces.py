"""Each algorithm on each kind of space that it supports: in a job, resumed, driven and exported."""

import uuid

import gymnasium
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces

import watchlearn
from watchlearn.models.spaces import as_spaces
from watchlearn_server import jobs
from watchlearn_server.environments import override_task_factory
from watchlearn_server.environments.gym_adapter import GymnasiumTask
from watchlearn_server.jobs.local import FileResourceLoader
from watchlearn_server.serialization.agent_files import SavedAgent
from watchlearn_server.serialization.onnx_export import export_onnx
from watchlearn_server.training import session

VECTOR = spaces.Box(-1, 1, (2,))
OBSERVATION_SPACES = {
    "vector": VECTOR,
    "nested": spaces.Dict(z=spaces.Discrete(9), a=spaces.Box(0, 1e7, (2, 1), np.float64)),
    "image": spaces.Box(0, 255, (16, 16), np.uint8),
}
BOX_SPACES = {
    "float32": spaces.Box(np.float32([-2, 10]), np.float32([0.5, 30])),
    "float64 matrix": spaces.Box(-0.1, 0.1, (2, 2), np.float64),
    "scalar": spaces.Box(3, 4, ()),
    "integer": spaces.Box(-40, 60, (2,), np.int16),
    "float16 with a fixed component": spaces.Box(
        np.float16([0, 1]), np.float16([0.3, 1]), dtype=np.float16
    ),
}
DISCRETE_SPACES = {
    "discrete": spaces.Discrete(3, start=-1),
    "multi-discrete": spaces.MultiDiscrete([2, 3]),
    "multi-binary": spaces.MultiBinary(2),
}
SMALL = {"hidden": [32], "batch_size": 32, "learning_rate": 0.005}
SETTINGS = {
    "sac": SMALL | {"learning_starts": 32, "initial_temperature": 0.02, "train_every": 1},
    "ppo": SMALL | {"rollout_steps": 100},
    "bc": SMALL | {"clone_updates": 200},
}


def create_case(algorithm, observation, action):
    marks = [pytest.mark.long] * (algorithm != "sac" or observation != "vector")  # Compilation.
    action_space = (BOX_SPACES | DISCRETE_SPACES)[action]
    name = f"{algorithm}-{observation}-{action}"
    return pytest.param(
        algorithm, OBSERVATION_SPACES[observation], action_space, id=name, marks=marks
    )


CASES = [
    *(create_case(algorithm, "vector", action) for algorithm in SETTINGS for action in BOX_SPACES),
    *(create_case("ppo", "vector", action) for action in DISCRETE_SPACES),
    *(create_case(name, each, "float32") for name in SETTINGS for each in ("nested", "image")),
    *(create_case("ppo", each, "discrete") for each in ("nested", "image")),
]


class TargetEnv(gymnasium.Env):
    """Two steps. Each of two observations has a best action, whose reward is 1."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space
        observation_space.seed(3)
        self.observations = [observation_space.sample() for _ in range(2)]
        if isinstance(action_space, spaces.Box):
            low, high = np.float64(action_space.low), np.float64(action_space.high)
            self.scale = np.where(high > low, high - low, 1)
            self.targets = [
                np.array(low + share * (high - low), action_space.dtype) for share in (0.2, 1)
            ]
        else:
            actions = as_spaces(1, action_space).action.list_actions()
            self.scale, self.targets = 0.5, [actions[0], actions[-1]]

    def draw_observation(self):
        self.cue = int(self.np_random.integers(2))
        return self.observations[self.cue]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self.draw_observation(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        error = np.abs((np.float64(action) - self.targets[self.cue]) / self.scale).max()
        self.step_count += 1
        return self.draw_observation(), max(1 - 2 * error, -1), self.step_count == 2, False, {}


def get_settings(algorithm, env):
    settings = SETTINGS[algorithm] | {"algorithm": algorithm}
    if env.observation_space is OBSERVATION_SPACES["image"]:
        settings |= {"conv": [[4, 4, 4]], "learning_rate": 0.002}
    if algorithm == "bc":
        settings["teachers"] = [watchlearn.record(env, lambda _: env.targets[env.cue], 50)]
    return settings


def run_shard(spec, env_factory, resume_interval):
    with override_task_factory(lambda env: GymnasiumTask(env, env_factory)):
        plan = jobs.create_plan(*jobs.resolve(watchlearn.load_spec(spec), FileResourceLoader()))
    pages, shard, resume_count = {}, plan.open(0, {}), 0
    while any(can and i >= resume_interval for i, can in enumerate(shard.run_in_chunks())):
        pages |= shard.create_checkpoint()
        shard, resume_count = plan.open(0, pages), resume_count + 1
    output = shard.get_output()
    return plan.summarize([output.data]).agents["a"].runs[0], output.agents[0].file, resume_count


@pytest.mark.parametrize(("algorithm", "observation_space", "action_space"), CASES)
def test_a_job_learns_resumes_exactly_and_exports(
    algorithm, observation_space, action_space, monkeypatch
):
    def create_env():
        return TargetEnv(observation_space, action_space)

    env = create_env()
    spec = {"env": "target", "steps": 2000, "eval": {"every": 1000}, "keep_at": "end"}
    spec["agents"] = {"a": get_settings(algorithm, env)}
    run, file, _ = run_shard(spec, create_env, resume_interval=np.inf)
    assert run.scores[-1] > 1.5  # The best is 2, and a constant action gets at most 0.4.

    monkeypatch.setattr(session, "YIELD_SECONDS", 1e-9)
    resumed_run, resumed_file, resume_count = run_shard(spec, create_env, resume_interval=233)
    assert resume_count >= 3
    assert (resumed_run, resumed_file) == (run, file)

    saved = SavedAgent.parse(file)
    model = onnxruntime.InferenceSession(export_onnx(saved))
    rows = saved.description.spaces.observation.encode(env.observations, (2,))
    dtype = np.float64 if model.get_inputs()[0].type == "tensor(double)" else np.float32
    (actions,) = model.run(["action"], {"observation": rows.astype(dtype)})
    for cue in range(2):
        env.reset()
        env.cue = cue
        assert env.step(actions[cue, ...])[1] > 0.6


@pytest.mark.parametrize(("algorithm", "observation_space", "action_space"), CASES)
def test_step_control_learns(algorithm, observation_space, action_space, client):
    env = TargetEnv(observation_space, action_space)
    settings = get_settings(algorithm, env)
    agent = client.agents.create(uuid.uuid4().hex, observation_space, action_space, **settings)
    envs = gymnasium.vector.SyncVectorEnv([lambda: TargetEnv(observation_space, action_space)] * 10)
    agent.drive(envs, 300, seed=0)
    returns = []
    with agent.connect(learn=False) as control:
        for seed in range(10):
            action, total = control.reset(env.reset(seed=seed)[0]), 0
            while action is not None:
                outcome = env.step(action)[:4]
                action, total = control.step(*outcome), total + outcome[1]
            returns.append(total)
    assert np.mean(returns) > 1.2
