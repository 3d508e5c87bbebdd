"""The commands for operating a service."""

from __future__ import annotations

import contextlib
import json
import os
from argparse import Namespace
from collections.abc import Iterator
from typing import TYPE_CHECKING

import watchlearn
from watchlearn import discovery
from watchlearn.cli.display import print_list, print_status, print_tables
from watchlearn.errors import InvalidInput, Unavailable

if TYPE_CHECKING:
    from watchlearn_server.store import Store
    from watchlearn_server.store.backup import BackupSummary


def _require_engine(feature: str) -> None:
    from watchlearn.engine import require_engine

    require_engine(feature)


def _get_redis_url(arguments: Namespace) -> str | None:
    """The environment variable keeps a password out of the process list."""
    return arguments.redis_url or os.environ.get("WATCHLEARN_REDIS_URL")


def start_service(arguments: Namespace) -> None:
    _require_engine(f"`watchlearn {arguments.command}`")
    import dataclasses

    from watchlearn_server import serve

    names = {field.name for field in dataclasses.fields(serve.Options)}
    options = serve.Options(**{k: v for k, v in vars(arguments).items() if k in names})
    options.redis_url, options.env_modules = (
        _get_redis_url(arguments),
        getattr(arguments, "env_module", []),
    )
    if arguments.command == "serve":
        options.data_dir = options.data_dir or discovery.get_home_directory() / "data"
    else:
        options.kinds = [arguments.command]
    serve.serve(options, lambda text: print(text, flush=True))


@contextlib.contextmanager
def _open_store(arguments: Namespace) -> Iterator[Store]:
    _require_engine("Connecting to Redis")
    from watchlearn_server.serve.private_redis import open_data_dir_redis
    from watchlearn_server.store import Store

    url, data_directory = _get_redis_url(arguments), getattr(arguments, "data_dir", None)
    if not (url or arguments.command == "restore"):
        data_directory = data_directory or discovery.get_home_directory() / "data"
    if (
        data_directory
        and arguments.command != "restore"
        and not (data_directory / "redis").is_dir()
    ):
        raise InvalidInput(
            f"{data_directory} holds no service's data; pass --data-dir or --redis-url"
        )
    explicit_url = contextlib.nullcontext(url or "")
    with (
        explicit_url
        if url and not data_directory
        else open_data_dir_redis(
            data_directory or discovery.get_home_directory() / "data"
        ) as redis_url
    ):
        store = Store(redis_url)
        store.connection.check()
        yield store


def write_backup(arguments: Namespace) -> None:
    with _open_store(arguments) as store:
        _print_counts(f"Wrote {arguments.file}", store.back_up(arguments.file))


def restore_backup(arguments: Namespace) -> None:
    with _open_store(arguments) as store:
        _print_counts("Restored", store.restore(arguments.file))


def _print_counts(action: str, summary: BackupSummary) -> None:
    print_status(
        f"{action}: {', '.join(f'{count:,} {kind}' for kind, count in summary.copied.items())}."
    )
    if summary.skipped:
        count, examples = len(summary.skipped), ", ".join(summary.skipped[:10])
        print_status(f"{count:,} already existed or were revoked, and were skipped: {examples}")


def check_health(arguments: Namespace) -> None:
    import socket

    with _open_store(arguments) as store:
        if not any(
            instance.host == socket.gethostname()
            for instance in store.instances.list_alive(arguments.kind)
        ):
            raise Unavailable(f"no {arguments.kind} on this host has sent a recent heartbeat")


def warm_up(arguments: Namespace) -> None:
    _require_engine("`watchlearn warm-up`")
    from watchlearn_server.serve.warm_up import warm_up

    warm_up()


def create_token(arguments: Namespace) -> None:
    from pydantic import TypeAdapter

    from watchlearn.models.base import parse
    from watchlearn.models.service import NewToken

    new_token = parse(TypeAdapter(NewToken), {"name": arguments.name, "scope": arguments.scope})
    if _get_redis_url(arguments) and not arguments.url:
        with _open_store(arguments) as store:
            issued = store.tokens.create(new_token.name, new_token.scope)
    else:
        issued = watchlearn.Client(arguments.url).tokens.create(new_token.name, new_token.scope)
    print(issued.model_dump_json() if arguments.json else issued.token)


def list_tokens(arguments: Namespace) -> None:
    print_list(
        arguments,
        watchlearn.Client(arguments.url).tokens.list(),
        name=lambda token: token.name,
        scope=lambda token: token.scope,
        created=lambda token: token.created,
    )


def revoke_token(arguments: Namespace) -> None:
    watchlearn.Client(arguments.url).tokens.revoke(arguments.name)


def print_dashboard_link(arguments: Namespace) -> None:
    link = watchlearn.Client(arguments.url).dashboard_link()
    print(json.dumps(link) if arguments.json else link)


def show_status(arguments: Namespace) -> None:
    status = watchlearn.Client(arguments.url).status()
    if arguments.json:
        print(status.model_dump_json())
        return
    storage = status.storage
    limit = f" of {storage.limit_bytes / 2**20:,.0f}" if storage.limit_bytes else ""
    counts = [
        f"{n:,}" for n in (status.active_jobs, storage.jobs, storage.agents, storage.datasets)
    ]
    used = f"{storage.used_bytes / 2**20:,.1f}{limit} MiB" + " (full)" * storage.full
    rows = [
        [p.kind, p.host, "yes" * p.gpu, p.job or (f"{p.streams} streams" if p.port else "idle")]
        for p in status.parts
    ]
    print_tables(
        ("", ["active jobs", "jobs", "agents", "datasets", "storage"], [[*counts, used]]),
        (" ", ["part", "host", "GPU", "doing"], rows),
    )
