"""A 50 Hz control loop beside a large agent, and beside a first compilation.

A second loop runs at the same time on a server of its own, so both see the same machine load.
"""

import contextlib
import multiprocessing
import secrets
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil

import watchlearn
from lab import wait_until
from service_process import run_service

PERIOD_SECONDS = 0.02
DEADLINE_SECONDS = 0.01
ENV_COUNT = 256
MAX_EXTRA_MISSED_SHARE = 0.01


def run_loop(control, step_count, delay):
    """Return the number of missed deadlines."""
    start, missed_before = time.monotonic() + delay, control.missed
    for index in range(step_count):
        time.sleep(max(start + index * PERIOD_SECONDS - time.monotonic(), 0))
        control.step([index % 7] * 4, 1.0)
    return control.missed - missed_before


@contextlib.contextmanager
def connect_loop(service):
    agent = service.client().agents.create(f"loop {secrets.token_hex(4)}", 4, 2, algorithm="dqn")
    with agent.connect(deadline=DEADLINE_SECONDS, fallback=0) as control:
        control.reset([0] * 4)
        yield control


def run_loops(controls, step_count):
    delays = [PERIOD_SECONDS * index / len(controls) for index in range(len(controls))]
    with ThreadPoolExecutor() as pool:
        return list(pool.map(run_loop, controls, [step_count] * len(controls), delays))


def count_missed_deadlines(services, step_count):
    with contextlib.ExitStack() as stack:
        return run_loops([stack.enter_context(connect_loop(s)) for s in services], step_count)


def _drive_agent(url, token, settings, message_count, is_stopped):
    client = watchlearn.Client(url, token)
    agent = client.agents.create(f"neighbour {secrets.token_hex(4)}", 4, 2, **settings)
    rng, flags = np.random.default_rng(0), np.zeros(ENV_COUNT, bool)
    with agent.connect_many(ENV_COUNT) as control:
        control.reset(rng.random((ENV_COUNT, 4)))
        while not is_stopped.is_set():
            control.step(rng.random((ENV_COUNT, 4)), rng.random(ENV_COUNT), flags, flags)
            message_count.value += 1


@contextlib.contextmanager
def drive_agent(service, settings):
    """Drive it at full speed from another process. Yield a function that counts its messages."""
    context = multiprocessing.get_context("spawn")
    message_count, is_stopped = context.Value("i"), context.Event()
    arguments = service.url, service.token, settings, message_count, is_stopped
    process = context.Process(target=_drive_agent, args=arguments)
    process.start()
    try:
        yield lambda: message_count.value
    finally:
        is_stopped.set()
        process.join()


@contextlib.contextmanager
def drive_large_agent(service):
    with drive_agent(service, {"algorithm": "dqn", "hidden": [256, 256]}) as get_message_count:
        wait_until(lambda: get_message_count() > 5, 300)
        yield get_message_count


def measure_beside_compilation(shared, controls):
    """Return the number of steps until the other agent's first reply, and each loop's misses."""
    step_count, missed = 0, np.zeros(2, int)
    with drive_agent(shared, {"algorithm": "ppo"}) as get_message_count:
        while not get_message_count():
            assert step_count < 15_000, "the compilation took over five minutes"
            missed += run_loops(controls, 50)
            step_count += 50
    return step_count, *missed


def main():
    with tempfile.TemporaryDirectory() as directory, contextlib.ExitStack() as stack:
        empty_cache = {"WATCHLEARN_CACHE_DIR": f"{directory}/cache"}
        shared, own = (
            stack.enter_context(
                run_service(Path(directory, name), "--workers=0", environment=empty_cache)
            )
            for name in ("shared", "own")
        )
        controls = [stack.enter_context(connect_loop(service)) for service in (shared, own)]
        rows = {"A first compilation": measure_beside_compilation(shared, controls)}
        with drive_large_agent(shared):
            rows["256 environments, `hidden: [256, 256]`"] = 1000, *run_loops(controls, 1000)
    print(f"Load average: {psutil.getloadavg()[0]:.1f}\n")
    print("| Beside | Deadlines | Missed | Missed on a server of its own |\n|---|---|---|---|")
    for label, counts in rows.items():
        print("| {} | {} | {} | {} |".format(label, *counts))
    return any(ours - idle > MAX_EXTRA_MISSED_SHARE * total for total, ours, idle in rows.values())


if __name__ == "__main__":
    sys.exit(int(main()))
