"""`make bench`: our times beside the peers' from the same run. Exits 1 if a target is missed.

Arguments select the parts. `solving` and `continuous-solving` run only when they are named.
"""

import sys

import bandits
import commands
import continuous
import control
import engine
import interfaces
import service
from learning import short
from report import Report

DEFAULT_PARTS = {
    "engine": engine.benchmark_dqn,
    "validation": engine.benchmark_validation,
    "pixels": engine.benchmark_pixels,
    "frames": engine.benchmark_frames,
    "replay-memory": engine.benchmark_replay_memory,
    "prediction": engine.benchmark_prediction,
    "agents": engine.benchmark_agents,
    "continuous": continuous.benchmark_step_time,
    "learning": short.benchmark_learning,
    "service": service.benchmark_service,
    "control": control.benchmark_control,
    "bandits": bandits.benchmark_bandits,
    "commands": commands.benchmark_commands,
    "interfaces": lambda _: interfaces.benchmark_interfaces(),  # It prints a separate table.
}
PARTS = DEFAULT_PARTS | {
    "solving": commands.benchmark_time_to_target,
    "continuous-solving": continuous.benchmark_time_to_target,
}

if __name__ == "__main__":
    names = sys.argv[1:] or list(DEFAULT_PARTS)
    if unknown := [name for name in names if name not in PARTS]:
        sys.exit(f"Unknown part {unknown[0]!r}. The parts are {', '.join(PARTS)}.")
    report = Report()
    for name in names:
        PARTS[name](report)
    sys.exit(bool(report.missed_count))
