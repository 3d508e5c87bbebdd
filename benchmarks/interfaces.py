"""Each feature through each interface, at two sizes, on inputs that were not used in tuning.

As a script, it compares only Taxi over HTTP with its in-process time.
"""

import contextlib
import statistics
import sys
import tempfile
from pathlib import Path

import gymnasium
import numpy as np

import watchlearn
from commands import prepare_run
from report import Report
from service_process import run_service
from timing import time_call

MAZE = ["S..#....", ".#.#.##.", ".#...#..", ".####.#.", "......#1"]
EXAMPLE_TRIALS = Path(__file__).parents[1] / "examples" / "trials.csv"
MAX_TAXI_OVERHEAD = 1.15


def write_demonstrations_csv(row_count):
    rng, path = np.random.default_rng(0), Path(f"log {row_count}.csv")
    observations = rng.normal(size=(row_count, 6))
    table = np.column_stack(
        [np.arange(row_count) // 200, observations, observations[:, :3].argmax(axis=1)]
    )
    header = "episode," + ",".join(f"obs_{i}" for i in range(6)) + ",action"
    np.savetxt(path, table, ["%d", *["%.5f"] * 6, "%d"], ",", header=header, comments="")
    return str(path)


def write_trials_csv(copy_count):
    header, *rows = EXAMPLE_TRIALS.read_text().splitlines()
    (path := Path(f"trials {copy_count}.csv")).write_text(
        "\n".join([header, *(f"c{i}{row}" for i in range(copy_count) for row in rows)])
    )
    return str(path)


def create_taxi_spec(scale):
    evaluation = {"every": 3000, "episodes": 2}
    return {"env": "Taxi-v4", "steps": 3000 * scale, "agents": ["dqn"], "eval": evaluation}


def create_specs(scale, agent):
    maze = {"id": "foraging", "options": {"map": MAZE}}
    return {
        "Train `trust` in a maze; seeds": {
            "env": maze,
            "steps": 3000,
            "seeds": 2 * scale,
            "teachers": ["expert"],
        },
        "Train `sldrl` on cart-pole; steps": {
            "env": "cartpole",
            "steps": 20_000 * scale,
            "teachers": ["random"],
            "agents": ["sldrl"],
            "eval": {"every": 10_000},
        },
        "Train `dqn` on Taxi; steps": create_taxi_spec(scale),
        "Clone a CSV with no environment; rows": {
            "teachers": [{"kind": "dataset", "path": write_demonstrations_csv(20_000 * scale)}]
        },
        "Evaluate an agent; episodes": {
            "kind": "evaluate",
            "agent": agent,
            "episodes": 200 * scale,
        },
        "Simulate bandit models; runs": {
            "kind": "bandit",
            "design": {"arms": 5},
            "estimators": ["naive"],
            "runs": 500 * scale,
        },
        "Fit bandit models; participants": {
            "kind": "bandit-fit",
            "trials": write_trials_csv(scale),
        },
    }


def time_grpc_steps(client, env_count, steps):
    envs = gymnasium.make_vec("MountainCar-v0", env_count, "sync")
    spaces = envs.single_observation_space, envs.single_action_space
    agent = client.agents.create(f"{env_count} {steps}", *spaces)
    return time_call(agent.drive, envs, steps)


def benchmark_interfaces():
    print("\n| Seconds, small and then ten times the | In-process | CLI | HTTP | gRPC |")
    print("|---|---|---|---|---|")
    with (
        tempfile.TemporaryDirectory() as directory,
        run_service(Path(directory, "data")) as service,
        contextlib.chdir(directory),
    ):
        client = service.client()
        result = watchlearn.run({"env": "cartpole", "steps": 500, "teachers": ["expert"]})
        small, large = (create_specs(scale, result.saved("trust", 0)) for scale in (1, 10))
        runners = (
            watchlearn.run,
            lambda spec: prepare_run(spec)(),
            lambda spec: client.submit(spec).wait(),
        )
        for label in small:
            cells = []
            for run_spec in runners:
                run_spec(small[label])  # Compilation and imports are not timed.
                times = [time_call(run_spec, spec) for spec in (small[label], large[label])]
                cells.append("{:.2f}, {:.2f}".format(*times))
            print(f"| {label} | {' | '.join(cells)} | |", flush=True)
        time_grpc_steps(client, 1, 10)
        for label, sizes in {
            "Drive one environment; steps": [(1, 1000), (1, 10_000)],
            "Drive 500 steps; environments": [(6, 500), (60, 500)],
        }.items():
            times = [time_grpc_steps(client, env_count, steps) for env_count, steps in sizes]
            print("| {} | | | | {:.2f}, {:.2f} |".format(label, *times))


def benchmark_taxi(report):
    """The medians of five runs, which alternate between the two interfaces."""
    with (
        tempfile.TemporaryDirectory() as directory,
        run_service(Path(directory, "data"), "--workers=1") as service,
        contextlib.chdir(directory),
    ):
        client = service.client()
        runners = lambda spec: client.submit(spec).wait(), watchlearn.run
        for run_spec in runners:
            run_spec(create_taxi_spec(1))  # Compilation and imports are not timed.
        times = [[time_call(run, create_taxi_spec(10)) for run in runners] for _ in range(5)]
    medians = map(statistics.median, zip(*times, strict=True))
    report.add_overhead("Taxi over HTTP, in-process", *medians, MAX_TAXI_OVERHEAD, "s")


if __name__ == "__main__":
    benchmark_taxi(taxi_report := Report())
    sys.exit(bool(taxi_report.missed_count))
