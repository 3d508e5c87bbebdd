"""What `sac`, `ppo` and `bc` learn with only `steps` given, in the median of five seeds.

Arguments select rows, as `sac:Hopper-v5` or `bc`. The `bc` rows need the directory of teacher
policies in the variable TEACHER_POLICIES: one TASK-ALGORITHM.npz of network weights for each.
"""

import sys
import tempfile
from pathlib import Path

import gymnasium
import numpy as np

import watchlearn
from learning.operators import load_mujoco_policy

SEED_COUNT = 5
# Steps and a target return.
TARGETS = {
    "sac:Pendulum-v1": (10_000, -200),
    "sac:InvertedPendulum-v5": (30_000, 950),
    "sac:Reacher-v5": (50_000, -5),
    "sac:Hopper-v5": (300_000, 2300),
    "sac:HalfCheetah-v5": (200_000, 5000),
    "ppo:CartPole-v1": (100_000, 475),
    "ppo:Hopper-v5": (1_000_000, 2000),
}
TEACHERS = ["Hopper-ppo", "HalfCheetah-ppo", "Walker2d-sac"]
DEMONSTRATION_STEPS, EVALUATION_EPISODES = 5000, 10


def report_target(row, output_directory):
    (algorithm, env), (steps, target) = row.split(":"), TARGETS[row]
    spec = {"env": env, "steps": steps, "seeds": SEED_COUNT, "agents": [algorithm]}
    result = watchlearn.run(spec | {"target": target, "stop_at_target": True}, out=output_directory)
    counts = sorted(run.steps_to_target or np.inf for run in result.agents[algorithm].runs)
    cells = ", ".join(f"{count:,}" if count < np.inf else "never" for count in counts)
    print(f"| `{algorithm}` | {env} | {target:,} within {steps:,} | {cells} |", flush=True)


def report_cloning(teacher, output_directory):
    """Each seed has its own log of the teacher, and clones it with no environment."""
    env_id = f"{teacher.partition('-')[0]}-v5"
    policy = load_mujoco_policy(teacher)
    env, teacher_returns, clone_returns = gymnasium.make(env_id), [], []
    for seed in range(SEED_COUNT):
        path = Path(output_directory) / f"{seed}.npz"
        recording = watchlearn.record(env, policy, EVALUATION_EPISODES, path, seed=1000 * seed)
        teacher_returns += recording.returns
        arrays = {n: a[:DEMONSTRATION_STEPS] if a.ndim else a for n, a in np.load(path).items()}
        np.savez(path, **arrays)
        result = watchlearn.run({"teachers": [path], "seeds": [seed]}, out=output_directory)
        spec = {"kind": "evaluate", "agent": result.saved("bc", seed), "env": env_id}
        scores = watchlearn.run(spec | {"episodes": EVALUATION_EPISODES}, out=output_directory)
        clone_returns.append(scores.score.value)
    expected = np.mean(teacher_returns)
    cells = ", ".join(f"{value / expected:.0%}" for value in sorted(clone_returns))
    print(f"| `bc` | {teacher} | 90% of {expected:,.0f} | {cells} |", flush=True)


if __name__ == "__main__":
    print("| Algorithm | Task | Target | Each seed |\n|---|---|---|---|")
    for row in sys.argv[1:] or [*TARGETS, "bc"]:
        for teacher in TEACHERS if row == "bc" else [None]:
            with tempfile.TemporaryDirectory() as directory:
                report_cloning(teacher, directory) if teacher else report_target(row, directory)
