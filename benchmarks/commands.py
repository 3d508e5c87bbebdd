"""Wall time of whole commands: start-up, a tiny job, and solving CartPole."""

import contextlib
import functools
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from service_process import run_service
from timing import pin_to_one_core, run_peer, time_call, time_median_call
from watchlearn.models.results import RESULT

TINY_SPEC = {"env": "cartpole", "steps": 200, "eval": {"every": 200, "episodes": 1}}
WATCHLEARN = Path(sys.executable).with_name("watchlearn")


def prepare_command(*command, **variables):
    """Return a function that runs `command` with these extra environment variables."""
    environment = os.environ | variables
    return functools.partial(
        subprocess.run, command, env=environment, check=True, capture_output=True
    )


def prepare_run(spec, **variables):
    """Write `spec` in the working directory, and return a function that runs it with the CLI."""
    Path("spec.json").write_text(json.dumps(spec))
    return prepare_command(WATCHLEARN, "run", "spec.json", "--json", **variables)


def time_to_target(spec):
    """Seconds for `watchlearn run` of one agent and seed, or infinity if it misses its target."""
    run_spec, start = prepare_run(spec), time.perf_counter()
    output = run_spec().stdout
    seconds = time.perf_counter() - start
    (agent,) = RESULT.validate_json(output).agents.values()
    return seconds if agent.summary.target.reached else math.inf


def benchmark_commands(report):
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        with pin_to_one_core():
            seconds = time_median_call(prepare_command(WATCHLEARN, "--help"))
            report.add_duration("`watchlearn --help`", seconds, 0.3)
            seconds = time_median_call(prepare_command(sys.executable, "-c", "import watchlearn"))
            report.add_duration("`import watchlearn`", seconds, 0.3)
            cache = {"WATCHLEARN_CACHE_DIR": str(Path(directory, "cache"))}
            seconds = time_call(prepare_run(TINY_SPEC, **cache))
            report.add_duration("First use, with compiling", seconds, 45)
            resized_spec = TINY_SPEC | {"agents": {"a": {"hidden": [7, 300, 9]}}}
            seconds = time_median_call(prepare_run(resized_spec, **cache))
            label = "Then a tiny `watchlearn run --json`, of a new network size"
            report.add_duration(label, seconds, 2)
        start = time.perf_counter()
        with run_service(Path(directory, "data")) as service:
            report.add_duration("`watchlearn serve` to ready", time.perf_counter() - start, 5)
            client = service.client()
            client.submit(TINY_SPEC | {"seeds": 20}).wait()
            seconds = time_median_call(lambda: client.submit(TINY_SPEC).wait(), 15)
            report.add_duration("A tiny job, submit to result", seconds, 0.3)


def benchmark_time_to_target(report):
    """Each side's whole command, for seeds 0 to 9. It takes Stable-Baselines3 ten minutes."""
    spec = {"env": "CartPole-v1", "steps": 50_000, "target": 475, "stop_at_target": True}
    our_times, peer_times, peer_steps = [], [], []
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory), pin_to_one_core():
        prepare_run(spec | {"steps": 10})()
        for seed in range(10):
            our_times.append(time_to_target(spec | {"seeds": [seed]}))
            start = time.perf_counter()
            peer_steps.append(run_peer("train_sb3_dqn_to_target", seed))
            peer_times.append(time.perf_counter() - start)
    label = f"CartPole-v1 to 475, Stable-Baselines3 ({statistics.median(peer_steps):,.0f} steps)"
    report.add_speedup(label, statistics.median(our_times), statistics.median(peer_times), 5, "s")
