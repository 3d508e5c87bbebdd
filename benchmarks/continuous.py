"""SAC and PPO against Stable-Baselines3 and SBX, on one core."""

import contextlib
import math
import statistics
import subprocess
import tempfile
from typing import NamedTuple

import workload
from commands import prepare_run, time_to_target
from engine import time_run
from report import Target
from timing import PEERS_PYTHON, SBX_PYTHON, pin_to_one_core, run_peer, time_call


class Peer(NamedTuple):
    name: str
    module: str
    python: str


class SacCase(NamedTuple):
    width: int
    batch_size: int
    our_steps: int
    peer_steps: int
    min_speedups: dict[Peer, float]


class Task(NamedTuple):
    env: str
    target: float
    eval_interval: int
    max_steps: int  # Ours. A peer has a timeout instead.


SB3 = Peer("Stable-Baselines3", "stable_baselines3", PEERS_PYTHON)
SBX = Peer("SBX", "sbx", SBX_PYTHON)
SAC_CASES = [
    SacCase(64, 128, 8000, 600, {SBX: 3, SB3: 8}),
    SacCase(256, 256, 700, 400, {SBX: 1.25}),
]
PPO_MIN_SPEEDUP = 5

TASKS = [Task("Pendulum-v1", -200, 1000, 20_000), Task("Reacher-v5", -5, 2000, 100_000)]
SEEDS = range(3)  # An odd count, so that a median is one run's time.
EVAL_EPISODES = 10
TIME_TO_TARGET_MIN_SPEEDUP = 5
PEER_TIMEOUT_FACTOR = 10  # A peer is stopped at this multiple of our median time.


def time_step_after_warm_up(settings, warm_up_steps, steps):
    """Microseconds for each step: a long run's time less that of a run of `warm_up_steps`.

    The subtraction removes start-up and the first steps, which have no update. Taking the fastest
    of three runs removes compilation.
    """
    warm_up_seconds, total_seconds = (
        min(time_run(workload.CONTINUOUS_ENV, settings, step_count) for _ in range(3))
        for step_count in (warm_up_steps, warm_up_steps + steps)
    )
    return (total_seconds - warm_up_seconds) / steps * 1e6


def benchmark_step_time(report):
    env = workload.CONTINUOUS_ENV
    for width, batch_size, our_steps, peer_steps, min_speedups in SAC_CASES:
        settings = workload.get_sac_settings(width, batch_size)
        ours = time_step_after_warm_up(settings, workload.SAC_WARM_UP_STEPS, our_steps)
        for peer, min_speedup in min_speedups.items():
            arguments = peer.module, width, batch_size, peer_steps
            theirs = run_peer("time_sac_step", *arguments, python=peer.python)
            label = f"SAC 2x{width}, batch {batch_size}, {env}, {peer.name}"
            report.add_speedup(label, ours, theirs, min_speedup)
    rollout_steps = workload.PPO_SETTINGS["rollout_steps"]
    ours = time_step_after_warm_up(workload.PPO_SETTINGS, rollout_steps, 8 * rollout_steps)
    theirs = run_peer("time_sb3_ppo_step")
    report.add_speedup(f"PPO 2x64, batch 64, {env}, {SB3.name}", ours, theirs, PPO_MIN_SPEEDUP)


def time_ours_to_target(task):
    """The median over SEEDS of the whole command's seconds, with the kernels already compiled."""
    spec = {
        "env": task.env,
        "steps": task.max_steps,
        "agents": ["sac"],
        "eval": {"every": task.eval_interval, "episodes": EVAL_EPISODES},
        "target": task.target,
        "stop_at_target": True,
    }
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory), pin_to_one_core():
        prepare_run(spec | {"steps": task.eval_interval})()
        return statistics.median(time_to_target(spec | {"seeds": [seed]}) for seed in SEEDS)


def time_peer_to_target(peer, task, seed, timeout):
    """Seconds for the whole process, or infinity if it is stopped after `timeout` seconds."""
    arguments = peer.module, task.env, task.target, task.eval_interval, EVAL_EPISODES, seed
    try:
        return time_call(
            run_peer, "train_sac_to_target", *arguments, python=peer.python, timeout=timeout
        )
    except subprocess.TimeoutExpired:
        return math.inf


def benchmark_time_to_target(report):
    """Each side runs SAC with its own defaults, and is evaluated at the same intervals."""
    for task in TASKS:
        label, ours = f"SAC on {task.env} to {task.target}", time_ours_to_target(task)
        if math.isinf(ours):
            target = Target(f"reached within {task.max_steps:,} steps", is_met=False)
            report.add_row(label, "never", "", "", target)
            continue
        timeout = PEER_TIMEOUT_FACTOR * ours
        for peer in SB3, SBX:  # To meet the target against both is to meet it against the faster.
            theirs = statistics.median(
                time_peer_to_target(peer, task, seed, timeout) for seed in SEEDS
            )
            timed_out = math.isinf(theirs)
            note = (
                " (stopped before the target, so the ratio is a lower bound)" if timed_out else ""
            )
            report.add_speedup(
                f"{label}, {peer.name}{note}",
                ours,
                timeout if timed_out else theirs,
                TIME_TO_TARGET_MIN_SPEEDUP,
                "s",
                is_lower_bound=timed_out,
            )
