"""`make faults`: random faults on real processes, while jobs run and an agent is driven.

Arguments: the number of faults (default 100), and the seed (default 0).
"""

import itertools
import random
import sys
import tempfile
import threading
import time
from pathlib import Path

import gymnasium

import watchlearn
from lab import Lab, wait_until
from watchlearn_server.serialization.agent_files import SavedAgent
from watchlearn_server.store.leases import LEASE_SECONDS

RESUME_TIMEOUT = 20
SPECS = [
    {"env": "cartpole", "steps": 150_000, "seeds": 2, "agents": ["dqn"], "eval": {"every": 30_000}},
    {
        "env": "CartPole-v1",
        "steps": 60_000,
        "agents": ["trust"],
        "eval": {"every": 30_000, "episodes": 2},
    },
    {
        "env": "Pendulum-v1",
        "steps": 12_000,
        "agents": {"sac": {"hidden": [32, 32]}},
        "eval": {"every": 6000, "episodes": 2},
        "teachers": [],
    },
    {
        "env": "Pendulum-v1",
        "steps": 60_000,
        "agents": ["ppo"],
        "eval": {"every": 30_000, "episodes": 2},
        "teachers": [],
    },
]


class FaultInjector:
    """The methods in FAULT_KINDS inject one fault each, and restart what an operator would."""

    def __init__(self, lab, seed):
        self.lab, self.rng = lab, random.Random(seed)
        self.gateway, self.control = lab.start_gateway(), lab.start_control()
        self.workers = [lab.start_worker(), lab.start_worker()]
        for command in self.gateway, self.control, *self.workers:
            command.wait_until_ready()

    def choose_pool_child(self):
        command = self.rng.choice(self.workers)
        return wait_until(command.list_children)[0]

    def kill_and_restart(self, command):
        for process in [*command.list_children(), command.process]:
            process.kill()
        command.process.wait()
        time.sleep(0.2)
        command.start()
        command.wait_until_ready()

    def kill_pool_child(self):
        self.choose_pool_child().kill()

    def kill_worker(self):
        self.kill_and_restart(self.rng.choice(self.workers))

    def kill_gateway(self):
        self.kill_and_restart(self.gateway)

    def kill_control_server(self):
        self.kill_and_restart(self.control)

    def kill_redis(self):
        self.lab.redis.kill()
        self.lab.redis.wait()
        time.sleep(self.rng.random())
        self.lab.start_redis()

    def suspend_worker(self):
        (child := self.choose_pool_child()).suspend()
        time.sleep(LEASE_SECONDS + 1.5)
        child.resume()

    def close_redis_connections(self):
        self.lab.store.connection.call("client_kill_filter", _type="normal", skipme=True)


FAULT_KINDS = [
    "kill_pool_child",
    "kill_worker",
    "kill_gateway",
    "kill_control_server",
    "kill_redis",
    "suspend_worker",
    "close_redis_connections",
]


class Robot(threading.Thread):
    """Drives an agent over step control until `is_running` is false."""

    def __init__(self, client):
        super().__init__(daemon=True)
        self.env, self.steps, self.is_running = gymnasium.make("CartPole-v1"), 0, True
        self.agent = client.agents.create(
            "robot", self.env.observation_space, self.env.action_space, algorithm="dqn"
        )
        self.start()

    def run(self):
        with self.agent.connect() as control:
            action = None
            while self.is_running:
                if action is None:
                    action = control.reset(self.env.reset()[0])
                action = control.step(*self.env.step(action)[:4])
                self.steps += 1
                time.sleep(0.01)


def read_arrays(agent_file):
    arrays = SavedAgent.parse(agent_file).arrays
    return {name: array.tobytes() for name, array in arrays.items() if name != "description"}


def get_scores_and_arrays(result, read_agent):
    """The scores, and every saved agent's arrays."""
    files = {
        (name, seed): read_agent(result.saved(name, seed))
        for name in result.agents
        for seed in result.spec.seed_list
    }
    arrays = {key: read_arrays(content) for key, content in files.items()}
    scores = {name: [run.scores for run in agent.runs] for name, agent in result.agents.items()}
    return scores, arrays


def get_progress(lab, jobs):
    return [lab.store.jobs.get_info(job).progress for job in jobs]


def get_stale_leases(lab):
    """Leases that no worker is renewing: their shards have not been reassigned yet."""
    expiry_cutoff = (time.time() + LEASE_SECONDS - 1.5) * 1000
    return lab.store.connection.call("zrangebyscore", "wl:leases", 0, expiry_cutoff)


def run_with_faults(directory, faults, seed=0, specs=SPECS):
    """Return the job count and, for each fault, its kind and the seconds until work resumed."""
    demonstrations = watchlearn.record(
        gymnasium.make("CartPole-v1"),
        lambda state: int(state[2] + state[3] > 0),
        3,
        directory / "demos.npz",
    )
    specs = [{"teachers": [demonstrations]} | spec for spec in specs]
    expected = [
        get_scores_and_arrays(
            watchlearn.run(spec, out=directory / "runs", workers=1),
            lambda path: Path(path).read_bytes(),
        )
        for spec in specs
    ]
    with Lab(directory) as lab:
        injector = FaultInjector(lab, seed)
        client = lab.client
        jobs = {}
        datasets = []
        recovery_times = []
        robot, spec_indices = Robot(client), itertools.cycle(range(len(specs)))
        wait_until(lambda: robot.steps, 120)
        for index, kind in enumerate(faults):
            while (
                len(active := [job for job in jobs if not lab.store.jobs.get_info(job).is_finished])
                < 3
            ):
                spec_index = next(spec_indices)
                jobs[client.submit(specs[spec_index]).id] = spec_index
            datasets.append(client.datasets.upload(demonstrations, f"dataset {index}").id)
            time.sleep(injector.rng.random())
            start = time.monotonic()
            getattr(injector, kind)()
            steps = robot.steps
            previous_progress = wait_until(lambda active=active: get_progress(lab, active))

            def has_work_resumed(active=active, previous_progress=previous_progress, steps=steps):
                pairs = zip(get_progress(lab, active), previous_progress, strict=True)
                all_jobs_advanced = all(
                    current != previous or current == 1 for current, previous in pairs
                )
                return (
                    all_jobs_advanced
                    and robot.steps > steps
                    and not get_stale_leases(lab)
                    and client.status()
                )

            wait_until(has_work_resumed, RESUME_TIMEOUT)
            recovery_times.append((kind, seconds := time.monotonic() - start))
            print(f"Fault {index + 1}, {kind}: work resumed in {seconds:.1f} s", file=sys.stderr)
        robot.is_running = False
        robot.join(60)
        assert robot.agent.refresh().steps == robot.steps, "a step was lost, or learned twice"
        for job, spec_index in jobs.items():
            result = client.jobs.get(job).wait(120)
            actual = get_scores_and_arrays(result, lab.store.agents.get_file)
            assert actual == expected[spec_index], f"job {job} differs from a run with no faults"
        for dataset in datasets:
            assert client.datasets.get(dataset).steps == demonstrations.steps
        assert not lab.store.connection.call("keys", "wl:checkpoint|*"), "a checkpoint was left"
        assert not any(secret in line for line in lab.log for secret in (lab.token, lab.password))
    return len(jobs), recovery_times


if __name__ == "__main__":
    arguments = list(map(int, sys.argv[1:]))
    fault_count, seed = arguments + [100, 0][len(arguments) :]
    with tempfile.TemporaryDirectory() as directory:
        kinds = random.Random(seed).choices(FAULT_KINDS, k=fault_count)
        job_count, recovery_times = run_with_faults(Path(directory), kinds, seed)
    print(f"{fault_count} faults: all {job_count} jobs and their agents equal fault-free ones.\n")
    print("| Fault | Count | Longest time until work resumed |\n|---|---|---|")
    for kind in FAULT_KINDS:
        times = [seconds for fault_kind, seconds in recovery_times if fault_kind == kind]
        print(f"| {kind.replace('_', ' ')} | {len(times)} | {max(times, default=0):.1f} s |")
    sys.exit(max(seconds for _, seconds in recovery_times) > RESUME_TIMEOUT)
