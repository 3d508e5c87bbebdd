"""The worker process: Celery triggers the worker loop, which is in shard_worker.py."""

import os
import signal
import warnings

from celery import signals
from celery.exceptions import SecurityWarning

from watchlearn_server import celery_app
from watchlearn_server.config import initialize_process, notify_ready
from watchlearn_server.environments.checker import EnvironmentChecker
from watchlearn_server.environments.registry import import_modules
from watchlearn_server.store import Store
from watchlearn_server.worker.heartbeat import Heartbeat
from watchlearn_server.worker.shard_worker import ShardWorker


def main() -> None:
    config = initialize_process("worker")
    app, store = celery_app.create_app(config.redis_url), Store(config.redis_url)
    instance = config.create_instance("worker")
    import_modules(config.env_modules)
    checker = EnvironmentChecker(config.env_modules, config.check_limits)
    heartbeat = Heartbeat(store.instances, instance, checker)

    def shut_down() -> None:
        worker.release_suspended()
        heartbeat.stop()
        os._exit(0)

    worker = ShardWorker(store, name=instance.id, can_run=heartbeat.can_run, on_stuck=shut_down)

    def poll_queue() -> None:
        if worker.run_time_slice():
            celery_app.notify_workers(app, store, 1)
        if worker.stopping:
            shut_down()

    def handle_sigterm(*_: object) -> None:
        """Exit once the current shard is checkpointed. Celery has no state to save."""
        worker.stopping = True
        if worker.job is None:
            shut_down()

    def handle_ready(**_: object) -> None:
        signal.signal(signal.SIGTERM, handle_sigterm)
        heartbeat.start(lambda: worker.job)
        notify_ready()

    app.task(name=celery_app.TASK_NAME)(poll_queue)
    signals.worker_ready.connect(handle_ready, weak=False)
    signals.setup_logging.connect(lambda **_: None, weak=False)
    warnings.simplefilter("ignore", SecurityWarning)  # About pickle as root; pickle is disabled.
    # Not `app.start`: Celery's command line reads variables such as APP and BROKER_URL.
    app.Worker(
        hostname=f"watchlearn-{instance.id}@{instance.host}",
        pool_cls="solo",  # Numba is not fork-safe, so the supervisor starts one process per core.
        quiet=True,
        without_gossip=True,
        without_mingle=True,
        without_heartbeat=True,
    ).start()


if __name__ == "__main__":
    main()
