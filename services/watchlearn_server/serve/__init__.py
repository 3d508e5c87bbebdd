"""Run the service's processes under a supervisor: every kind for `serve`, or a single kind."""

import contextlib
import logging
import os
import secrets
import socket
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import joblib

from watchlearn import discovery
from watchlearn.errors import Conflict, Error, InvalidInput
from watchlearn_server import config, logs
from watchlearn_server.serve.private_redis import lock_data_dir, private_redis, wait_for_redis
from watchlearn_server.serve.supervisor import Child, Supervisor
from watchlearn_server.store import migration
from watchlearn_server.store.leases import LeaseStore
from watchlearn_server.store.tokens import TokenStore, hash_token

ALL_KINDS = ("gateway", "control", "worker")
# These would override the broker, the result backend or the loader of our Celery app.
_IGNORED_VARIABLE_PREFIXES = ("CELERY_", "KOMBU_")


@dataclass
class Options:
    kinds: Sequence[str] = ALL_KINDS
    data_dir: Path | None = None  # Only `serve` has one.
    host: str = "127.0.0.1"
    port: int = 0
    grpc_port: int | None = None
    advertise: str | None = None
    beside_gateway: bool = False
    workers: int | None = None
    redis_url: str | None = None
    env_modules: Sequence[str] = ()
    tls_cert: Path | None = None
    tls_key: Path | None = None


def serve(options: Options, print_line: Callable[[str], None]) -> None:
    """Run until SIGINT, SIGTERM or SIGHUP, and leave no process behind."""
    environment = config.load_settings()
    log_level = logs.parse_level(environment.log_level)
    logs.configure_logging("supervisor", log_level)

    def print_warning(text: str) -> None:
        if log_level <= logging.WARNING:
            print_line(text)

    _validate_options(options)
    with contextlib.ExitStack() as stack:
        data_dir = options.data_dir and stack.enter_context(lock_data_dir(options.data_dir))
        process_config, url = _build_config(options, environment, data_dir), None
        if "gateway" in options.kinds:
            listener = stack.enter_context(_listen(options.host, options.port, "--port"))
            process_config.http_socket, options.port = listener.fileno(), listener.getsockname()[1]
            scheme = "https" if options.tls_cert else "http"
            url = f"{scheme}://{config.format_address(process_config.local_host, options.port)}"
        if "control" in options.kinds:
            process_config.grpc_port = _choose_grpc_port(options)
        redis = None
        if data_dir and not options.redis_url:
            process_config.redis_url, redis = stack.enter_context(private_redis(data_dir))
        supervisor = stack.enter_context(Supervisor(print_warning))
        if redis:
            supervisor.start(redis)
        connection = wait_for_redis(process_config.redis_url, redis)
        migration.migrate(connection)
        if warning := connection.get_durability_warning():
            print_warning(warning)
        workers = joblib.cpu_count() if options.workers is None else options.workers
        names = [kind for kind in options.kinds for _ in range(workers if kind == "worker" else 1)]
        leases = LeaseStore(connection)
        supervisor.start(
            *(
                _create_child(name, index, process_config, leases)
                for index, name in enumerate(names)
            )
        )
        if url and process_config.token and data_dir:
            stack.enter_context(discovery.advertise(url, process_config.token))
            print_line(
                f"watchlearn is ready at {url} (step control on port {process_config.grpc_port})."
            )
            print_line(f"Its data is in {data_dir}. Clients on this machine find it by themselves.")
            code = TokenStore(connection).create_sign_in_code(hash_token(process_config.token))
            print_line(f"Open the dashboard, once and within five minutes: {url}/#code={code}")
        elif "worker" in options.kinds:
            print_line(f"{workers} workers are ready." if workers > 1 else "The worker is ready.")
        else:
            address = url or config.format_address(
                process_config.advertise or "", process_config.grpc_port
            )
            print_line(f"The {names[0]} is ready at {address}")
        supervisor.monitor_children()


def _validate_options(options: Options) -> None:
    if (options.tls_cert is None) != (options.tls_key is None):
        raise InvalidInput("--tls-cert and --tls-key go together")
    if not (options.data_dir or options.redis_url):
        raise InvalidInput(
            "name the Redis that the processes share: --redis-url or WATCHLEARN_REDIS_URL"
        )
    if options.env_modules:  # Report an import error once, and not from every child.
        from watchlearn_server.environments.registry import import_modules

        import_modules(options.env_modules)


def _build_config(
    options: Options, environment: config.Settings, data_dir: Path | None
) -> config.ProcessConfig:
    default_name = (
        socket.gethostname() if options.host in config.WILDCARD_TO_LOOPBACK else options.host
    )
    return config.ProcessConfig(
        redis_url=options.redis_url or "",
        token=environment.token or (data_dir and _load_or_create_token(data_dir / "token")),
        supervisor_id=secrets.token_hex(4),
        host=options.host,
        advertise=options.advertise or default_name,
        beside_gateway=options.beside_gateway,
        tls_cert=options.tls_cert and str(options.tls_cert),
        tls_key=options.tls_key and str(options.tls_key),
        ca_file=environment.ca_file,
        env_modules=list(options.env_modules),
        check_limits=environment.get_check_limits(),
        log_level=logs.parse_level(environment.log_level),
    )


def _create_child(
    name: str, index: int, process_config: config.ProcessConfig, leases: LeaseStore
) -> Child:
    # One thread per process, because there is already one worker per core.
    defaults = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")
    if process_config.log_level > logging.WARNING:
        # Warnings raised during imports, and gRPC's native logs, bypass the logging module.
        defaults |= {"PYTHONWARNINGS": "ignore", "GRPC_VERBOSITY": "ERROR"}
    inherited = {
        variable: value
        for variable, value in os.environ.items()
        if not variable.startswith(_IGNORED_VARIABLE_PREFIXES)
    }
    child_config = process_config.model_copy(update={"index": index})

    def report_worker_exit(exit_status: str) -> None:
        with contextlib.suppress(Error):  # Otherwise the shard is requeued when its lease expires.
            leases.report_worker_exit(child_config.create_instance("worker").id, exit_status)

    return Child(
        name,
        [sys.executable, "-P", "-m", f"watchlearn_server.{name}"],
        defaults | inherited | {config.CONFIG_VARIABLE: child_config.model_dump_json()},
        pass_fds=[process_config.http_socket] if name == "gateway" else [],
        notifies_ready=True,
        on_exit=report_worker_exit if name == "worker" else None,
    )


def _load_or_create_token(path: Path) -> str:
    if not path.exists() or not path.read_text().strip():
        discovery.write_private(path, f"wl_{secrets.token_urlsafe(32)}\n")
    return path.read_text().strip()


def _listen(host: str, port: int, option: str) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=1024)
    except (OSError, OverflowError) as error:
        raise Conflict(
            f"cannot listen on {host}:{port} ({error}); choose another {option}"
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _choose_grpc_port(options: Options) -> int:
    """Return the requested port; by default the HTTP port plus one, or else any free port."""
    port, default_port = options.grpc_port, (options.port or discovery.DEFAULT_PORT) + 1
    if port is None:
        with contextlib.suppress(Conflict), _listen(options.host, default_port, ""):
            return default_port
    with _listen(options.host, port or 0, "--grpc-port") as listener:
        return int(listener.getsockname()[1])
