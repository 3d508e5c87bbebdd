"""The engine against its peers, on one core."""

import functools
import itertools
import tempfile
import time

import gymnasium
import numpy as np
import psutil

import watchlearn
import workload
from catch import create_stacked_env
from report import Target
from timing import pin_to_one_core, run_peer, time_fastest_call
from watchlearn.models.spaces import as_spaces

# For each width, the minimum speed-up: over Stable-Baselines3, over rejax, and over
# Stable-Baselines3 when we use Gymnasium's CartPole-v1 too.
DQN_TARGETS = {24: (150, 10, 45), 64: (None, 3.5, 15), 256: (None, 1.3, 2.5)}


def time_run(env, settings, steps, env_factory=None, **spec_fields):
    """Seconds for a whole `watchlearn.run`, including one evaluation episode and saving."""
    spec = {
        "env": env,
        "steps": steps,
        "eval": {"every": steps, "episodes": 1},
        "agents": {"a": settings},
        **spec_fields,
    }
    with pin_to_one_core(), tempfile.TemporaryDirectory() as output_directory:
        start = time.perf_counter()
        result = watchlearn.run(spec, env=env_factory, out=output_directory, workers=1)
        seconds = time.perf_counter() - start
    (run,) = result.agents["a"].runs
    assert run.status == "completed", f"the run's status is {run.status}, so its time is invalid"
    return seconds


def time_step(env, settings, steps, **options):
    """Microseconds for each step, in the fastest of three runs. Compilation is not timed."""
    time_run(env, settings, 100, **options)
    return min(time_run(env, settings, steps, **options) for _ in range(3)) / steps * 1e6


@functools.cache
def time_sb3_step(width, batch_size):
    """Cached, because the `control` part compares with the same measurement."""
    return run_peer("time_sb3_dqn_step", width, batch_size)


def benchmark_dqn(report):
    for width, (sb3_target, rejax_target, gymnasium_target) in DQN_TARGETS.items():
        batch_size, steps = 128 if width == 256 else 64, min(200_000, 200_000_000 // width**2)
        settings = workload.get_dqn_settings(width, batch_size)
        sb3_time = time_sb3_step(width, batch_size)
        compiled_time = time_step("cartpole", settings, steps)
        gymnasium_time = time_step("CartPole-v1", settings, steps)
        rejax_time = run_peer("time_rejax_dqn_step", width, batch_size)
        for comparison, ours, theirs, min_ratio in [
            ("cartpole, Stable-Baselines3", compiled_time, sb3_time, sb3_target),
            ("cartpole, rejax", compiled_time, rejax_time, rejax_target),
            ("CartPole-v1, Stable-Baselines3", gymnasium_time, sb3_time, gymnasium_target),
        ]:
            label = f"DQN 2x{width}, batch {batch_size}, {comparison}"
            report.add_speedup(label, ours, theirs, min_ratio)


def benchmark_validation(report, step_count=20_000):
    """The time that validation adds to copying an observation, against the environment's step."""
    env = gymnasium.make("CartPole-v1")
    observation, _ = env.reset(seed=0)
    row, actions = np.zeros_like(observation), itertools.cycle([0, 1])
    write = as_spaces(env.observation_space, env.action_space).observation.create_writer(row)

    def write_unvalidated(value):
        row[...] = value

    def take_step(_):
        if any(env.step(next(actions))[2:4]):
            env.reset()

    validated, unvalidated, step = (
        time_fastest_call(lambda f=function: [f(observation) for _ in range(step_count)], 5)
        * (1e6 / step_count)
        for function in (write, write_unvalidated, take_step)
    )
    label = "Validating an observation, a step of Gymnasium's CartPole-v1"
    report.add_overhead(label, validated - unvalidated, step, 0.05, "µs")


def benchmark_pixels(report):
    settings = workload.get_dqn_settings(workload.HEAD_WIDTH, workload.PIXEL_BATCH_SIZE) | {
        "conv": workload.CONV_LAYERS,
        "hidden": [workload.HEAD_WIDTH],
        "device": "cpu",
        "learning_starts": 1,
    }
    ours = time_step("MiniGrid", settings, 1500, env_factory=workload.create_pixel_env)
    theirs = run_peer("time_sb3_pixel_step")
    report.add_speedup("DQN on MiniGrid's pixels, Stable-Baselines3", ours, theirs, 1.2)


def sample_evaluations(measure, settings, steps, interval):
    """Trains on stacked frames, and returns `measure()` at each evaluation."""
    samples = []
    spec = {"steps": steps, "eval": {"every": interval, "episodes": 1}, "keep": "none"}
    with pin_to_one_core(), tempfile.TemporaryDirectory() as output_directory:
        watchlearn.run(
            spec | {"agents": {"a": settings}},
            env=create_stacked_env,
            out=output_directory,
            workers=1,
            on_evaluation=lambda _: samples.append(measure()),
        )
    return samples


def benchmark_frames(report):
    benchmark_frames_on_device(report, "cpu", steps=250, min_ratio=1.5)
    benchmark_frames_on_device(report, "cuda", steps=2000, min_ratio=2)


def benchmark_frames_on_device(report, device, steps, min_ratio):
    """The fastest of three intervals. Ours each include one evaluation episode."""
    import torch

    label = f"DQN, the Nature network on 4x84x84 frames, {device}, Stable-Baselines3"
    if device == "cuda" and not torch.cuda.is_available():
        report.add_row(label, "no GPU here", "", "", None)
        return
    settings = workload.get_nature_dqn_settings(device)
    total_steps = workload.FRAME_PREFILL_STEPS + 3 * steps
    times = sample_evaluations(time.perf_counter, settings, total_steps, steps)
    ours = min(np.diff(times[-4:])) / steps * 1e6
    report.add_speedup(label, ours, run_peer("time_sb3_nature_step", device, steps), min_ratio)


def benchmark_replay_memory(report):
    """The growth of the resident memory while random actions fill the buffer and wrap around."""
    capacity, process = workload.FRAME_REPLAY_SIZE, psutil.Process()
    settings = workload.get_nature_dqn_settings("cpu")
    settings |= {"epsilon_start": 1, "epsilon_end": 1, "learning_starts": 10 * capacity}
    before, after = (
        sample_evaluations(lambda: process.memory_info().rss, settings, steps, steps)[0]
        for steps in (10, capacity * 13 // 10)
    )
    megabytes, label = (after - before) / 1e6, f"A replay of {capacity:,} steps of 4x84x84 frames"
    report.add_row(label, f"{megabytes:,.0f} MB", "", "", Target("under 1 GB", megabytes < 1000))


def benchmark_prediction(report, call_count=5000):
    spec = {"env": "cartpole", "steps": 500, "agents": {"a": workload.get_dqn_settings(64, 64)}}
    with tempfile.TemporaryDirectory() as output_directory:
        policy = watchlearn.load_policy(watchlearn.run(spec, out=output_directory).saved("a", 0))
    observations = [gymnasium.make("CartPole-v1").reset(seed=0)[0]] * call_count
    with pin_to_one_core():
        seconds = time_fastest_call(lambda: [policy.predict(x) for x in observations], 5)
    theirs = run_peer("time_sb3_prediction", call_count)
    report.add_speedup("`predict`, 2x64, Stable-Baselines3", seconds / call_count * 1e6, theirs, 5)


def benchmark_agents(report):
    """With the default settings. The cases are interleaved, because the machine's speed drifts.

    A run of one step is subtracted, because demonstrations are read before the first step.
    """
    noisy_expert = {"kind": "expert", "noise": 0.5}
    teacher_sets = {
        "an expert and four random teachers": ["expert", *["random"] * 4],
        "a half-random teacher": [noisy_expert],
        "five half-random teachers": [noisy_expert] * 5,
    }
    cases = [("dqn", []), ("sldrl", ["expert"])]
    cases += [("trust", teachers) for teachers in teacher_sets.values()]
    rounds = [
        [
            time_step("cartpole", {"algorithm": algorithm}, 50_000, teachers=teachers)
            - time_step("cartpole", {"algorithm": algorithm}, 1, teachers=teachers) / 50_000
            for algorithm, teachers in cases
        ]
        for _ in range(2)
    ]
    dqn_time, sldrl_time, *trust_times = map(min, zip(*rounds, strict=True))
    report.add_overhead("A step of `sldrl`, `dqn`", sldrl_time, dqn_time, 1.05, "µs")
    for description, trust_time in zip(teacher_sets, trust_times, strict=True):
        label = f"A step of `trust` with {description}, `dqn`"
        report.add_overhead(label, trust_time, dqn_time, 1.5, "µs")
