"""Timers, CPU pinning and peer processes. The peers' environments import this module too."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

PEERS_PYTHON = os.environ.get("PEERS_PYTHON", sys.executable)
SBX_PYTHON = os.environ.get("SBX_PYTHON", sys.executable)


def time_call(function, *arguments, **options):
    """Wall time in seconds."""
    start = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start


def time_fastest_call(function, repeat_count):
    return min(time_call(function) for _ in range(repeat_count))


def time_median_call(function, repeat_count=5):
    return statistics.median(time_call(function) for _ in range(repeat_count))


@contextlib.contextmanager
def pin_to_one_core():
    """Child processes inherit the affinity. macOS has no such call, so JAX may use more there."""
    if not hasattr(os, "sched_setaffinity"):
        yield
        return
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def run_peer(function_name, *arguments, python=PEERS_PYTHON, timeout=None):
    """Call a function of peers.py in a new process on one core, and return its result."""
    # Without our OPENBLAS_ variables, a peer gets the best BLAS kernels for this processor.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("OPENBLAS_")}
    script = Path(__file__).with_name("peers.py")
    command = [python, script, function_name, *map(json.dumps, arguments)]
    with pin_to_one_core():
        output = subprocess.check_output(command, env=environment, timeout=timeout)
    return float(output.split()[-1])
