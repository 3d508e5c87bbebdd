"""The bytes that the service writes to disk for an agent that gets one step a second. Linux only.

The argument is the Python of an installation of release 0.1.0, which is measured the same way.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from report import Report
from service_process import run_service

SETTINGS = {"algorithm": "dqn", "hidden": [512, 512], "learning_starts": 32, "train_every": 1}
WARM_UP_STEPS = 300
MEASURED_STEPS = 95  # They span at least three checkpoints, which are 30 s apart.
MAX_RATIO = 0.1


def count_written_bytes(service):
    """A process's count includes its children that have exited, such as Redis's rewrites."""
    supervisor = psutil.Process(service.process.pid)
    return sum(each.io_counters().write_bytes for each in [supervisor, *supervisor.children()])


def measure_write_rate(**service_options):
    """In MiB a second. Every measured step changes the weights."""
    rng = np.random.default_rng(0)
    with (
        tempfile.TemporaryDirectory() as directory,
        run_service(Path(directory), "--workers=0", **service_options) as service,
    ):
        agent = service.client().agents.create("slow", 4, 2, **SETTINGS)
        with agent.connect(patience=300) as control:
            control.reset(rng.random(4))
            for _ in range(WARM_UP_STEPS):
                control.step(rng.random(4), rng.random())
            time.sleep(3)
            initial_bytes, start = count_written_bytes(service), time.monotonic()
            for _ in range(MEASURED_STEPS):
                control.step(rng.random(4), rng.random())
                time.sleep(1)
            written_bytes = count_written_bytes(service) - initial_bytes
            return written_bytes / 2**20 / (time.monotonic() - start)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    rate = measure_write_rate()
    released_rate = measure_write_rate(python=sys.argv[1], environment={"PYTHONPATH": ""})
    report = Report()
    report.add_overhead("One step a second, release 0.1.0", rate, released_rate, MAX_RATIO, "MiB/s")
    sys.exit(bool(report.missed_count))
