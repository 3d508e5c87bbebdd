"""What the default settings learn on well-known tasks. Arguments select the tasks."""

import sys
import tempfile
import time

import numpy as np

import watchlearn
import workload

# Steps and a target return. The last four targets are far above a random policy's return.
TASKS = {
    "CartPole-v1": (30_000, 475),
    "Acrobot-v1": (120_000, -100),
    "MountainCar-v0": (120_000, -130),
    "LunarLander-v3": (400_000, 200),
    "FrozenLake-v1": (50_000, 0.6),
    "Taxi-v4": (50_000, 5),
    "Blackjack-v1": (50_000, -0.1),
    "MiniGrid": (20_000, 0.9),
}


def benchmark_task(name, output_directory):
    steps, target = TASKS[name]
    env_factory = workload.create_pixel_env if name == "MiniGrid" else None
    start = time.perf_counter()
    spec = {"env": name, "steps": steps, "seeds": 2 if env_factory else 10, "target": target}
    result = watchlearn.run(spec | {"agents": ["dqn"]}, env=env_factory, out=output_directory)
    seconds, reached = time.perf_counter() - start, result.agents["dqn"].summary.target
    evaluation_spec = {
        "kind": "evaluate",
        "episodes": 2000 if name == "Blackjack-v1" else 50,
        "seeds": [999],
    }
    saved_scores = [
        watchlearn.run(
            evaluation_spec | {"agent": result.saved("dqn", seed)},
            env=env_factory,
            out=output_directory,
        ).score.value
        for seed in result.spec.seed_list
    ]
    cells = (
        name,
        f"{steps:,}",
        target,
        f"{reached.reached} of {len(saved_scores)}",
        reached.median_steps,
    )
    print(
        "|",
        *(f"{cell} |" for cell in cells),
        f"{np.median(saved_scores):.3g} | {seconds:.0f} s |",
        flush=True,
    )


if __name__ == "__main__":
    print("| Task | Steps | Target | Reached | Median steps to it | Saved agent | Time |")
    print("|---|---|---|---|---|---|---|")
    for task in sys.argv[1:] or TASKS:
        with tempfile.TemporaryDirectory() as directory:
            benchmark_task(task, directory)
