"""The service's overhead on a job, and a worker's peak memory."""

import tempfile
import threading
import time
from pathlib import Path

import psutil

import watchlearn
import workload
from service_process import run_service
from timing import time_call

DEMO_SPEC = Path(__file__).parents[1] / "examples" / "foraging.yaml"
CARTPOLE_SPEC = {
    "env": "cartpole",
    "steps": 100_000,
    "seeds": 8,
    "eval": {"every": 10_000},
    "agents": {"dqn": workload.get_dqn_settings(24, 64)},
}


def run_in_process(spec, worker_count):
    with tempfile.TemporaryDirectory() as output_directory:
        watchlearn.run(spec, out=output_directory, workers=worker_count)


def benchmark_overhead(report, label, spec, worker_count, repeat_count):
    with tempfile.TemporaryDirectory() as data_dir:
        with run_service(Path(data_dir), f"--workers={worker_count}") as service:
            client = service.client()
            warm_up_spec = watchlearn.load_spec(spec).to_wire() | {"steps": 200, "seeds": 8}
            client.submit(warm_up_spec).wait()
            run_in_process(warm_up_spec, worker_count)
            timings = [
                (
                    time_call(lambda: client.submit(spec).wait()),
                    time_call(run_in_process, spec, worker_count),
                )
                for _ in range(repeat_count)
            ]
    served, local = map(min, zip(*timings, strict=True))
    report.add_overhead(f"{label} through the service, in-process", served, local, 1.1, "s")


def benchmark_worker_memory(report):
    """The peak over the demo's job. The cache is empty, because compilation uses the most."""
    with tempfile.TemporaryDirectory() as data_dir:
        empty_cache = {"WATCHLEARN_CACHE_DIR": data_dir}
        with run_service(Path(data_dir), "--workers=1", environment=empty_cache) as service:
            children = psutil.Process(service.process.pid).children()
            (worker,) = (child for child in children if "worker" in child.cmdline()[-1])
            job_thread = threading.Thread(target=service.client().submit(DEMO_SPEC).wait)
            job_thread.start()
            peak_bytes = 0
            while job_thread.is_alive():
                peak_bytes = max(peak_bytes, worker.memory_info().rss)
                time.sleep(0.02)
    report.add_overhead("A worker's peak memory, the limit", peak_bytes / 1e6, 400, 1, "MB")


def benchmark_service(report):
    label = "8 x 100,000 steps of DQN 2x24 on one worker"
    benchmark_overhead(report, label, CARTPOLE_SPEC, worker_count=1, repeat_count=3)
    label = "The demo's job on two workers"
    benchmark_overhead(report, label, DEMO_SPEC, worker_count=2, repeat_count=2)
    benchmark_worker_memory(report)
