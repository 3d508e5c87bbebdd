"""`make scale`: the service under load, on loopback. Arguments select the parts.

`machines` makes network namespaces, so it needs root, and iproute2.
"""

import concurrent.futures
import contextlib
import io
import resource
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import zipfile
from pathlib import Path

import httpx

import interfaces
import watchlearn
from commands import TINY_SPEC
from lab import Lab, wait_until
from timing import time_call, time_median_call
from watchlearn_server.store.jobs import PlanSummary, Submission, WorkerRequirements

LARGE_SPEC = {"env": "cartpole", "steps": 200_000, "agents": ["dqn"], "eval": {"every": 50_000}}


@contextlib.contextmanager
def start_deployment(worker_count=2, **options):
    with (
        tempfile.TemporaryDirectory() as directory,
        Lab(directory, **options) as lab,
        contextlib.chdir(directory),
    ):
        lab.commands = [lab.start_gateway(), *(lab.start_worker() for _ in range(worker_count))]
        for command in lab.commands:
            command.wait_until_ready()
        lab.http = httpx.Client(base_url=lab.url, headers={"Authorization": f"Bearer {lab.token}"})
        yield lab


def get_memory_megabytes(lab):
    return [round(command.list_children()[0].memory_info().rss / 1e6) for command in lab.commands]


def benchmark_fairness():
    with start_deployment() as lab:
        lab.client.submit(LARGE_SPEC | {"steps": 100, "seeds": 20}).wait()
        large, queue_times = lab.client.submit(LARGE_SPEC | {"seeds": 10_000}), []
        for _ in range(10):
            time.sleep(0.7)
            small = lab.client.submit(LARGE_SPEC | {"steps": 100})
            small.wait()
            queue_times.append((small.info.started - small.info.created).total_seconds())
        print(
            "A one-seed job behind 10,000 seeds starts within "
            f"{max(queue_times):.2f} s (longest of 10)."
        )
        large.cancel()
        next_job = lab.client.submit(LARGE_SPEC | {"steps": 100})
        next_job.wait()
        cancel_latency = (next_job.info.started - large.info.ended).total_seconds()
        print(f"After a cancel, a worker is on the next job in {cancel_latency:.2f} s.")


def benchmark_concurrent_clients():
    with start_deployment() as lab:

        def submit_jobs(job_count):
            with watchlearn.Client(lab.url, lab.token) as client:
                return [client.submit(TINY_SPEC).wait(300).kind for _ in range(job_count)]

        def run_clients(jobs_per_client):
            with concurrent.futures.ThreadPoolExecutor(50) as pool:
                return sum(map(len, pool.map(submit_jobs, [jobs_per_client] * 50)))

        def time_job_listing():
            return time_median_call(lambda: lab.http.get("/v1/jobs").raise_for_status(), 200) * 1000

        run_clients(2)
        initial_listing_time = time_job_listing()
        memory_samples = [get_memory_megabytes(lab)]
        start = time.perf_counter()
        job_count = run_clients(10)
        memory_samples.append(get_memory_megabytes(lab))
        job_count += run_clients(10)
        print(
            f"{job_count:,} jobs from 50 clients succeeded, in {time.perf_counter() - start:.0f} s."
        )
        print(
            f"The gateway and two workers, in MB: before {memory_samples[0]}, "
            f"halfway {memory_samples[1]}, after {get_memory_megabytes(lab)}."
        )
        store_jobs(lab, 10_000 - 1100)
        print(
            f"A page of jobs takes {initial_listing_time:.1f} ms with 100 stored, "
            f"and {time_job_listing():.1f} ms with 10,000."
        )


def store_jobs(lab, job_count):
    """Store cancelled jobs, which are quick to create and cost as much to list as any other."""
    spec = watchlearn.load_spec(TINY_SPEC)
    for i in range(job_count):
        lab.store.jobs.create(
            f"old-{i}", Submission(None, spec), spec, PlanSummary(1, WorkerRequirements("none")), {}
        )
        lab.store.jobs.cancel(f"old-{i}")


def benchmark_dashboard():
    """It needs Chromium on PATH."""
    from playwright.sync_api import sync_playwright

    long_task_observer = """() => new PerformanceObserver((list) => {
        window.longest = Math.max(window.longest ?? 0, ...list.getEntries().map((e) => e.duration))
    }).observe({type: "longtask"})"""
    with start_deployment(worker_count=1) as lab, sync_playwright() as playwright:
        store_jobs(lab, 10_000)
        job = lab.client.submit(
            {
                "env": "cartpole",
                "steps": 2000,
                "seeds": 1000,
                "agents": ["dqn"],
                "eval": {"episodes": 2},
            }
        )
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()

        def time_page_load(label, url, selector):
            duration = time_call(lambda: (page.goto(url), page.locator(selector).first.wait_for()))
            print(f"{label} shows in {duration:.2f} s.")

        time_page_load("The list of 10,000 jobs", lab.client.dashboard_link(), "tbody tr")
        wait_until(lambda: job.refresh().progress > 0.5, 300)
        time_page_load("A running job of 1,000 seeds", f"{lab.url}/#/jobs/{job.id}", ".legendtext")
        page.evaluate(long_task_observer)
        page.get_by_text("Mean over the curve").wait_for(timeout=300_000)
        print(
            "Until its end, the page's longest task takes "
            f"{page.evaluate('window.longest') or 50:.0f} ms at most."
        )
        lab.commands[0].stop()
        duration = time_call(page.locator("#outage-banner").wait_for)
        lab.commands[0].start()
        lab.commands[0].wait_until_ready()
        recovery_time = time_call(lambda: page.locator("#outage-banner").wait_for(state="hidden"))
        print(
            f"It reports that the service is unreachable in {duration:.1f} s, "
            f"and recovers in {recovery_time:.1f} s."
        )


def benchmark_uploads():
    with start_deployment(worker_count=0) as lab:
        (gateway,) = lab.commands[0].list_children()
        lab.client.datasets.upload(interfaces.write_demonstrations_csv(100))
        for row_count in 100_000, 1_000_000:
            file = interfaces.write_demonstrations_csv(row_count)
            baseline = gateway.memory_info().rss
            latencies = []
            peak = 0
            upload_thread = threading.Thread(
                target=lab.client.datasets.upload, args=(file, str(row_count))
            )
            start = time.perf_counter()
            upload_thread.start()
            while upload_thread.is_alive():
                latencies.append(time_call(lambda: lab.http.get("/v1/jobs").raise_for_status()))
                peak = max(peak, gateway.memory_info().rss - baseline)
                time.sleep(0.01)
            duration, size = time.perf_counter() - start, Path(file).stat().st_size
            assert lab.client.datasets.get(str(row_count)).steps == row_count
            print(
                f"{row_count:,} rows ({size / 1e6:.0f} MB) upload in {duration:.1f} s "
                f"and {peak / 1e6:.0f} MB; "
                f"the slowest concurrent request took {max(latencies):.2f} s."
            )
        address_space_limit = gateway.memory_info().vms + 2**29
        gateway.rlimit(resource.RLIMIT_AS, (address_space_limit, address_space_limit))
        for name, (route, body) in create_oversized_requests().items():
            start = time.perf_counter()
            file = io.BytesIO(body.encode() if isinstance(body, str) else body)  # Streamed.
            status = lab.http.post(route, content=file).status_code
            print(
                f"With 512 MiB to spare, {name} gets {status} "
                f"in {time.perf_counter() - start:.2f} s."
            )


def create_oversized_requests():
    aliases = "a0: &a0 [x]\n" + "".join(
        f"a{i + 1}: &a{i + 1} [{', '.join([f'*a{i}'] * 9)}]\n" for i in range(12)
    )
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as files:
        with files.open("obs.npy", "w", force_zip64=True) as member:
            member.writelines(bytes(2**24) for _ in range(128))
    return {
        "a YAML alias bomb": ("/v1/jobs", aliases),
        "a spec of 20 MB": ("/v1/jobs", bytes(20 * 10**6)),
        "a job of 10⁹ seeds": ("/v1/jobs", "{env: cartpole, steps: 1, seeds: 1000000000}"),
        "a network of 10¹⁰ weights": (
            "/v1/jobs",
            f"{{env: cartpole, steps: 1, agents: {{dqn: {{hidden: {[16384] * 40}}}}}}}",
        ),
        "an archive of 2 GiB of zeros": ("/v1/datasets", archive.getvalue()),
        "a file of 300 MB": ("/v1/datasets", bytes(300 * 10**6)),
    }


def run_ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)


def benchmark_machines():
    """Each worker has a separate network namespace, /tmp and home, so each compiles kernels."""
    with contextlib.ExitStack() as stack:
        for i in 1, 2:
            namespace, namespace_options = f"watchlearn-{i}", ["-n", f"watchlearn-{i}"]
            run_ip("netns", "add", namespace)
            stack.callback(run_ip, "netns", "delete", namespace)
            run_ip(
                "link", "add", f"wl{i}", "type", "veth", "peer", "name", "eth0", "netns", namespace
            )
            for ip_options, name, host in ([], f"wl{i}", 1), (namespace_options, "eth0", 2):
                run_ip(*ip_options, "address", "add", f"198.18.{i}.{host}/24", "dev", name)
                run_ip(*ip_options, "link", "set", name, "up")
        lab = stack.enter_context(
            start_deployment(0, hosts=["127.0.0.1", "198.18.1.1", "198.18.2.1"])
        )
        private_tmp_prefix = ["sh", "-c", 'mount -t tmpfs none /tmp && cd /tmp && exec "$@"', "-"]
        spec, times = LARGE_SPEC | {"seeds": 8}, []
        for i in 1, 2:
            url = lab.redis_url.replace("127.0.0.1", f"198.18.{i}.1")
            variables = {
                "WATCHLEARN_REDIS_URL": url,
                "HOME": "/tmp",
                "WATCHLEARN_CACHE_DIR": "/tmp",
                "TMPDIR": "/tmp",
            }
            lab.start_worker(
                variables=variables,
                prefix=["ip", "netns", "exec", f"watchlearn-{i}", *private_tmp_prefix],
            ).wait_until_ready()
            lab.client.submit(spec | {"steps": 50_000, "seeds": 4}).wait()  # Warm-up.
            baseline = get_redis_totals(lab)
            times.append(time_call(lambda: lab.client.submit(spec).wait()))
            traffic, commands, cpu = (
                (final - initial) / times[-1] / i
                for initial, final in zip(baseline, get_redis_totals(lab), strict=True)
            )
            print(
                f"{i} workers: {times[-1]:.1f} s. "
                f"For each worker and second: {traffic / 1e6:.2f} MB, {commands:.0f} commands, "
                f"{cpu:.2%} of a Redis core."
            )
        print(f"Two workers are {times[0] / times[1]:.2f}x as fast as one.")


def get_redis_totals(lab):
    info = lab.store.connection.call("info")
    traffic = info["total_net_input_bytes"] + info["total_net_output_bytes"]
    return traffic, info["total_commands_processed"], info["used_cpu_sys"] + info["used_cpu_user"]


if __name__ == "__main__":
    parts = {
        "fairness": benchmark_fairness,
        "crowd": benchmark_concurrent_clients,
        "dashboard": benchmark_dashboard,
        "uploads": benchmark_uploads,
        "machines": benchmark_machines,
    }
    for name in sys.argv[1:] or parts:
        parts[name]()
