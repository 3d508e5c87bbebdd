"""The steps that `trust` takes to pass its teacher on Hopper-v5. The arguments are seeds."""

import sys
import tempfile
from pathlib import Path

import watchlearn
from learning import operators, table

MAX_STEPS = 150_000
# The policies in the log, and a target: 1.25 times the return of ppo, and twice that of a2c.
CASES = {"mixed": (["ppo", "sac", "a2c"], 1.25 * 2438), "a2c alone": (["a2c"], 2 * 760)}

if __name__ == "__main__":
    print("| Log | Target | Seed | Steps to it |\n|---|---|---|---|")
    for seed in map(int, sys.argv[1:] or range(5)):
        for name, (algorithms, target) in CASES.items():
            policies = [operators.load_mujoco_policy(f"Hopper-{each}") for each in algorithms]
            with tempfile.TemporaryDirectory() as directory:
                operators.write_log(
                    path := Path(directory) / "log.npz", "Hopper-v5", policies, seed
                )
                spec = {"env": "Hopper-v5", "steps": MAX_STEPS, "seeds": [seed], "teachers": [path]}
                spec |= {"target": target, "stop_at_target": True, "eval": {"every": 10_000}}
                (run,) = watchlearn.run(spec, out=directory, workers=1).agents["trust"].runs
            steps = table.format_steps(run.steps_to_target or float("inf"))
            table.print_row(name, f"{target:,.0f}", str(seed), steps)
