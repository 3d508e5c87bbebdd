import concurrent.futures
import json
import math
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime
import pytest
from probes import (
    ONE_STEP,
    drive_counter,
    load_agent,
    load_parameters,
    load_replay,
    load_transitions,
)

import watchlearn
from helpers import ROOT, run_cli, wait_until
from watchlearn.models.specs import EnvSpec
from watchlearn_server.agents.base import AgentContext
from watchlearn_server.agents.registry import create_agent
from watchlearn_server.buffers.demonstrations import create_demonstration_buffer
from watchlearn_server.buffers.trajectory import TrajectoryBuffer
from watchlearn_server.environments import create_task
from watchlearn_server.jit import bind, derive_seed
from watchlearn_server.training.loop import UNLIMITED, LoopState, bind_loop

pytestmark = pytest.mark.system


def test_synchronous_control_equals_the_in_process_agent(client, service, name):
    task, env = create_task(EnvSpec(id="CartPole-v1")), gymnasium.make("CartPole-v1")
    agent = client.agents.create(
        name, env.observation_space, env.action_space, seed=7, algorithm="dqn"
    )
    local = create_agent(
        agent.info.settings,
        AgentContext(task.spaces, create_demonstration_buffer([], task.spaces, 7), seed=7),
    )
    trajectory = TrajectoryBuffer.create(3000, task.spaces)
    bind_loop(local, task.make(0), LoopState(seed=3), task.spaces, trajectory)(3000, UNLIMITED)
    expected = trajectory.actions[:, 0]
    actions, action, episode = [], None, 0
    with agent.connect() as control:
        while len(actions) < len(expected):
            if action is None:
                action = control.reset(env.reset(seed=derive_seed(3, episode) >> 32)[0])
                episode += 1
            actions.append(action)
            action = control.step(*env.step(action)[:4])
        assert control.decision.policy_version == local.learner.online.get_update_count() > 1000
    assert actions == expected.tolist()
    bind(type(local).update, local)()
    assert (load_parameters(service, name) == local.get_policy().network.parameters.values).all()


def test_termination_truncation_overrides_and_empty_episodes(client, service, name):
    with client.agents.create(
        name, 1, watchlearn.Discrete(n=3, start=5), algorithm="dqn", **ONE_STEP
    ).connect() as control:
        control.reset([99])
        assert control.reset([0]) in (5, 6, 7)
        control.step([1], 10, action=7)
        assert control.step([2], 20, truncated=True, action=5) is None
        assert control.decision[:3] == (None, "none", None)
        with pytest.raises(watchlearn.InvalidStep, match="no episode is going"):
            control.step([3], 0)
        control.reset([4])
        assert control.step([5], 30, terminated=True, truncated=True, action=6) is None
    assert load_transitions(service, name) == [
        (0, 2, 10, 0.5, 1),
        (1, 0, 20, 0.5, 2),
        (4, 1, 30, 0, 5),
    ]


def test_masks_constrain_the_action_and_the_td_target(client, service, name):
    masks = np.random.default_rng(0).permuted(np.tile([True, True, False, False], (300, 1)), axis=1)
    with client.agents.create(name, 1, 4, epsilon_decay=200, **ONE_STEP).connect() as control:
        actions, reasons = [control.reset([0], masks[0])], set()
        for mask in masks[1:]:
            actions.append(control.step([0], 1, mask=mask))
            reasons.add(control.decision.reason)
    assert masks[range(300), actions].all()
    assert reasons == {"own", "exploring"}
    assert (load_replay(service, name).next_masks[:299] == masks[1:]).all()


@pytest.mark.parametrize(
    ("fault", "field"),
    [
        ({"observation": [2, math.nan]}, "observations[0][1]"),
        ({"observation": [math.inf, 2]}, "observations[0][0]"),
        ({"observation": [2]}, "observations"),
        ({"observation": [[2], [2]]}, "observations"),
        ({"reward": math.nan}, "rewards[0]"),
        ({"reward": "much"}, "rewards"),
        ({"action": 2}, "actions[0]"),
        ({"action": 0.5}, "actions"),
        ({"mask": [False, False]}, "masks[0]"),
        ({"mask": [True]}, "masks"),
        ({"mask": []}, "masks"),
    ],
)
def test_a_refused_step_is_named_and_no_transition_spans_it(client, service, name, fault, field):
    with client.agents.create(name, 2, 2, n_step=3, gamma=0.5).connect() as control:
        control.reset([0, 0])
        control.step([1, 1], 1, action=0)
        with pytest.raises(watchlearn.InvalidStep) as raised:
            control.step(**{"observation": [2, 2], "reward": 100} | fault)
        assert raised.value.problems[0]["field"] == field
        assert control.step([3, 3], 100) in (0, 1)
        control.step([4, 4], 2, action=1)
    assert load_transitions(service, name) == [(0, 0, 1, 0.5, 1), (3, 1, 2, 0.5, 4)]


def test_non_finite_observations_are_replaced(client, service, name):
    lidar = watchlearn.Box(shape=[3], nan=-1, posinf=30, neginf=0)
    with client.agents.create(name, lidar, 2).connect() as control:
        control.reset([math.nan, math.inf, -math.inf])
        control.step([1, 2, 3], 0)
    assert load_replay(service, name).observations[0].tolist() == [-1, 30, 0]


def test_action_repeat_stores_each_repeat_as_one_transition(client, service, name):
    agent = client.agents.create(name, 1, 9, **ONE_STEP)
    with agent.connect(action_repeat=3) as control:
        first = control.reset([0])
        assert [control.step([1], 1), control.step([2], 1)] == [first] * 2
        second = control.step([3], 1)
        control.step([4], 10)
        control.step([5], 100, action=(second + 1) % 9, corrected=False)
    assert load_transitions(service, name) == [
        (0, first, 3, 0.5, 3),
        (3, second, 10, 0.5, 4),
        (4, (second + 1) % 9, 100, 0.5, 5),
    ]


def test_exploration_is_capped(client, name):
    with client.agents.create(name, 1, 2).connect_many(100, max_epsilon=0.1) as control:
        control.reset(np.zeros((100, 1)))
        reasons = []
        for _ in range(30):
            control.step(np.zeros((100, 1)), np.zeros(100), [False] * 100, [False] * 100)
            reasons += [control.decision(i).reason for i in range(100)]
    assert reasons.count("exploring") / len(reasons) == pytest.approx(0.1, abs=0.02)


class CounterEnv(gymnasium.Env):
    observation_space, action_space = (
        gymnasium.spaces.Box(0, 99, (1,)),
        gymnasium.spaces.Discrete(2),
    )

    def __init__(self, first, length):
        self.first, self.last = first, first + length

    def reset(self, **options):
        self.position = self.first
        return np.float32([self.position]), {"action_mask": np.int8([0, 1])}

    def step(self, action):
        self.position += 1
        is_done = self.position == self.last
        return (
            np.float32([self.position]),
            1.0,
            is_done and self.first == 0,
            is_done and self.first > 0,
            {"action_mask": np.int8([1, 0])},
        )


@pytest.mark.parametrize("mode", gymnasium.vector.AutoresetMode)
def test_a_vector_environment_in_each_autoreset_mode(client, service, name, mode):
    envs = gymnasium.vector.SyncVectorEnv(
        [lambda: CounterEnv(0, 2), lambda: CounterEnv(10, 3)], autoreset_mode=mode
    )
    returns = client.agents.create(name, 1, 2, **ONE_STEP).drive(envs, steps=12)
    assert set(returns) == {2, 3}
    assert set(load_transitions(service, name)) == {
        (0, 1, 1, 0.5, 1),
        (1, 0, 1, 0, 2),
        (10, 1, 1, 0.5, 11),
        (11, 0, 1, 0.5, 12),
        (12, 0, 1, 0.5, 13),
    }
    assert len(load_transitions(service, name)) == (17 if mode.value == "NextStep" else 24)


def test_streams_share_an_agent_without_mixing_or_waiting(client, service, name):
    agent = client.agents.create(name, 1, 2, **ONE_STEP)

    def drive_stream(start):
        with agent.connect() as control:
            return drive_counter(control, 300, start)

    with agent.connect() as idle, concurrent.futures.ThreadPoolExecutor(4) as pool:
        idle.reset([-1])
        expected = [
            step for steps in pool.map(drive_stream, range(0, 4000, 1000)) for step in steps
        ]
    assert sorted(load_transitions(service, name)) == expected


def test_acting_without_learning_changes_nothing(client, name):
    agent = client.agents.create(name, 1, 2)
    before = agent.download("before").read_bytes()
    with agent.connect(learn=False) as control:
        drive_counter(control, 200)
        assert control.decision.reason == "own"
    assert agent.download("after").read_bytes() == before


def test_a_large_network_learns_in_the_background(client, service, name):
    agent = client.agents.create(
        name, 1, 2, hidden=[512, 512], background=True, epsilon_decay=300, **ONE_STEP
    )
    signs = np.random.default_rng(0).choice([-1, 1], 600)
    with agent.connect() as control:
        for sign in signs:
            control.step([0], float(control.reset([sign]) == (sign > 0)), terminated=True)
        wait_until(lambda: control.reset([0]) is not None and control.decision.policy_version > 250)
    assert [transition[0] for transition in load_transitions(service, name)] == signs.tolist()
    with agent.connect(learn=False) as control:
        assert [control.reset([-1]), control.reset([1])] == [0, 1]


def test_versions_are_listed_and_restored(client, name):
    agent, files = client.agents.create(name, 1, 2), []
    for _ in range(2):
        with agent.connect() as control:
            drive_counter(control, 100)
            for operation in agent.delete, lambda: agent.restore(1):
                with pytest.raises(watchlearn.Conflict, match="streams connected"):
                    operation()
        files.append(agent.download("file").read_bytes())
    assert [(v.version, v.steps) for v in agent.versions()] == [(3, 200), (2, 100), (1, 0)]
    assert agent.restore(2).steps == 100
    assert agent.download("file").read_bytes() == files[0] != files[1]
    with agent.connect() as control:  # The server must drop the copy that it has loaded.
        drive_counter(control, 10)
    assert [v.steps for v in agent.versions()] == [110, 100, 200, 100, 0]
    with pytest.raises(watchlearn.Conflict, match="already"):
        client.agents.create(name, 1, 2)
    agent.delete()
    with pytest.raises(watchlearn.NotFound):
        agent.connect()


def test_agents_pass_between_jobs_and_step_control(client, name):
    spec = {"env": "cartpole", "steps": 3000, "teachers": ["expert"], "agents": ["bc"]}
    trained = client.agents.get(client.submit(spec).wait().saved("bc", 0))
    envs = gymnasium.make_vec("CartPole-v1", 2)
    assert trained.drive(envs, 500, seed=0, learn=False) == [500, 500]
    with pytest.raises(watchlearn.Conflict, match="never changes"):
        trained.connect()
    client.agents.create(name, start_from=trained.id).drive(envs, 3, seed=0)
    continued = client.submit(
        {"env": "cartpole", "steps": 100, "keep_at": "end", "agents": {"a": {"start_from": name}}}
    ).wait()
    assert continued.agents["a"].summary.final.value >= 475
    assert client.agents.get(continued.saved("a", 0)).info.steps == trained.info.steps + 106


@pytest.mark.parametrize("algorithm", ["dqn", "bc", "sldrl"])
def test_the_exported_model_gives_the_same_actions(client, service, name, algorithm):
    spec = {"env": "cartpole", "steps": 3000, "teachers": ["expert"], "agents": [algorithm]}
    space = watchlearn.Box(shape=[4], nan=0.5, posinf=1)
    origin = client.submit(spec).wait().saved(algorithm, 0)
    with pytest.raises(watchlearn.InvalidInput, match="start=-1"):
        client.agents.create(name, space, watchlearn.Discrete(n=2, start=-1), start_from=origin)
    agent = client.agents.create(name, space, 2, start_from=origin)
    run_cli("agents", "export", name, "policy.onnx", env=service.environment)
    observations = np.random.default_rng(0).normal(0, [1, 1, 0.1, 1], (1000, 4)).astype(np.float32)
    observations[:20, 0], observations[20:40, 3] = np.nan, np.inf
    (exported,) = onnxruntime.InferenceSession("policy.onnx").run(
        ["action"], {"observation": observations}
    )
    with agent.connect_many(1000, learn=False) as control:
        assert (control.reset(observations) == exported).all()
    assert set(exported) == {0, 1}


def test_the_exported_model_applies_the_start_of_its_actions(client, service, name):
    agent = client.agents.create(name, 1, watchlearn.Discrete(n=2, start=-1), algorithm="dqn")
    with agent.connect() as control:
        for sign in (-1, 1) * 300:
            control.step([0], float(control.reset([sign]) == min(sign, 0)), terminated=True)
    run_cli("agents", "export", name, "policy.onnx", env=service.environment)
    (exported,) = onnxruntime.InferenceSession("policy.onnx").run(
        ["action"], {"observation": np.float32([[-1], [1]])}
    )
    assert exported.tolist() == [-1, 0]


def test_a_diverged_agent_is_not_saved(client, service, name):
    with pytest.raises(watchlearn.Conflict, match="diverged"):
        with client.agents.create(name, 1, 2, learning_rate=1e30).connect() as control:
            drive_counter(control, 200)
    assert load_agent(service, name).is_finite()


@pytest.mark.parametrize("example", ["teleoperation", "two_robots"])
def test_the_examples_learn_by_watching(service, example):
    command = [sys.executable, ROOT / "examples" / f"control_{example}.py"]
    output = subprocess.run(
        command, env=service.environment, stdout=subprocess.PIPE, text=True, check=True
    ).stdout
    assert "copied" in output
    assert float(output.split()[-1]) >= 400


def test_a_node_client_written_from_the_proto_trains_an_agent(client, service, name):
    directory = Path(__file__).parent / "node"
    if not (directory / "node_modules").exists():
        pytest.skip("`make test` installs the Node.js packages if it finds npm")
    command = ["node", directory / "train.mjs", name]
    output = subprocess.run(
        command, env=service.environment, stdout=subprocess.PIPE, check=True
    ).stdout
    assert json.loads(output) == {"correct": 100}
    assert client.agents.get(name).info.steps == 3200
