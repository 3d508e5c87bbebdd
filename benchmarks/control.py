"""Step control against a bare grpcio echo, and against Stable-Baselines3 in-process."""

import contextlib
import queue
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import grpc
import gymnasium
import numpy as np
from gymnasium.spaces import Box

import workload
from engine import time_sb3_step
from service_process import run_service

BLOCK_STEPS = 250  # The two sides alternate in blocks, so that both see the same noise.


class SimulatedArm(gymnasium.Env):
    """A 7-joint arm's spaces, with random observations and a step that computes for 1 ms."""

    STEP_SECONDS = 0.001
    observation_space = Box(-np.inf, np.inf, (23,))
    action_space = Box(-1, 1, (7,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._sample_observation(), {}

    def step(self, action):
        deadline = time.perf_counter() + self.STEP_SECONDS
        while time.perf_counter() < deadline:  # A simulator occupies its core; a sleep would not.
            pass
        observation = self._sample_observation()
        return observation, -abs(float(observation[0])), False, False, {}

    def _sample_observation(self):
        return self.np_random.standard_normal(self.observation_space.shape, np.float32)


class EchoClient:
    """It has the `reset` and `step` of a control stream, and sends `payload` for each."""

    def __init__(self, channel, requests, payload):
        self._requests, self._payload = requests, payload
        self._replies = channel.stream_stream("/bare/Echo")(iter(requests.get, None))

    def step(self, *transition):
        self._requests.put(self._payload)
        return next(self._replies)[0]

    reset = step


@contextlib.contextmanager
def connect_echo(message_size):
    command = [sys.executable, str(Path(__file__).with_name("echo.py"))]
    server, requests = subprocess.Popen(command, stdout=subprocess.PIPE), queue.SimpleQueue()
    try:
        with grpc.insecure_channel(f"127.0.0.1:{int(server.stdout.readline())}") as channel:
            yield EchoClient(channel, requests, bytes(message_size))
    finally:
        requests.put(None)
        server.terminate()
        server.wait()


def time_round_trips(env, stream):
    """Microseconds for each `stream.step` of one block. The environment's time is excluded."""
    latencies = []
    action = stream.reset(env.reset(seed=0)[0])
    for _ in range(BLOCK_STEPS):
        observation, reward, terminated, truncated, _ = env.step(action)
        start = time.perf_counter()
        action = stream.step(observation, reward, terminated, truncated)
        latencies.append((time.perf_counter() - start) * 1e6)
        if terminated or truncated:
            action = stream.reset(env.reset()[0])
    return latencies


def time_interleaved(env, streams, block_count):
    """Latencies in microseconds, with one row for each of `streams`."""
    blocks = [[time_round_trips(env, stream) for stream in streams] for _ in range(block_count)]
    return np.swapaxes(blocks, 0, 1).reshape(len(streams), -1)


def benchmark_discrete_round_trip(report, client):
    env, label = gymnasium.make("CartPole-v1"), "Round trip with learning, bare echo"
    settings = workload.get_dqn_settings(24, 64)
    agent = client.agents.create("single", env.observation_space, env.action_space, **settings)
    with agent.connect() as control, connect_echo(message_size=40) as echo:
        latencies = time_interleaved(env, (control, echo), block_count=60)
        report.add_overhead(f"{label}: median", *np.median(latencies, axis=1), 1.3, "µs")
        report.add_overhead(f"{label}: p99", *np.percentile(latencies, 99, axis=1), None, "µs")
        job = client.submit(
            {"env": "cartpole", "steps": 10**8, "seeds": 8, "eval": {"every": 10**7}}
        )
        next(info for info in job.events() if info.progress > 0)
        latencies = time_interleaved(env, (control, echo), block_count=60)
        job.cancel()
        label += ": p99 under a training job"
        report.add_overhead(label, *np.percentile(latencies, 99, axis=1), None, "µs")
    time.sleep(1)  # For the workers to stop the cancelled job.


def benchmark_vector_throughput(report, client):
    envs = gymnasium.make_vec("CartPole-v1", 64, vectorization_mode="sync")
    spaces = envs.single_observation_space, envs.single_action_space
    agent = client.agents.create("vector", *spaces, **workload.get_dqn_settings(24, 64))
    agent.drive(envs, 10)
    initial_steps, start = agent.refresh().steps, time.perf_counter()
    agent.drive(envs, 3000)
    ours = (time.perf_counter() - start) / (agent.refresh().steps - initial_steps) * 1e6
    label = "64 CartPole-v1 a message, Stable-Baselines3"
    report.add_speedup(label, ours, time_sb3_step(24, 64), 25)


def benchmark_continuous_round_trip(report, client):
    env = gymnasium.wrappers.TimeLimit(SimulatedArm(), 100)
    settings = workload.get_sac_settings(64, 128)
    agent = client.agents.create("arm", env.observation_space, env.action_space, **settings)
    with agent.connect() as control, connect_echo(message_size=120) as echo:
        time_interleaved(env, (control, echo), block_count=1)  # Updates start during this block.
        latencies = time_interleaved(env, (control, echo), block_count=20)
    label = "Round trip of `sac` with a 7-joint action, bare echo: median"
    report.add_overhead(label, *np.median(latencies, axis=1), 1.4, "µs")


def benchmark_control(report):
    with tempfile.TemporaryDirectory() as data_dir, run_service(Path(data_dir)) as service:
        client = service.client()
        benchmark_discrete_round_trip(report, client)
        benchmark_vector_throughput(report, client)
        benchmark_continuous_round_trip(report, client)
