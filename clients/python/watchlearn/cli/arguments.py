"""The argument parser.

It imports every command's module. To keep --help quick, those import the SDK, pydantic and rich
only inside their functions.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

from watchlearn import __version__
from watchlearn.cli import bandits, operations, resources, work
from watchlearn.discovery import DEFAULT_PORT

Parser = argparse.ArgumentParser
Handler = Callable[[argparse.Namespace], None]


def _create_integer_parser(minimum: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"should be {minimum} or more")
        return int(text)

    return integer


def _add_client_command(
    commands: Any, name: str, handler: Handler, summary: str, *positionals: str
) -> Parser:
    command: Parser = commands.add_parser(name, help=summary, description=summary)
    command.set_defaults(handler=handler, command=name)
    for positional in positionals:
        command.add_argument(positional)
    command.add_argument("--url", help="the service (default: WATCHLEARN_URL)")
    command.add_argument("--json", action="store_true", help="print JSON alone")
    return command


def _add_engine_options(command: Parser, min_workers: int) -> None:
    command.add_argument(
        "--workers",
        type=_create_integer_parser(min_workers),
        metavar="N",
        help="default: one for each core",
    )
    _add_env_module_option(command)


def _add_env_module_option(command: Parser) -> None:
    command.add_argument(
        "--env-module",
        action="append",
        default=[],
        metavar="M",
        help="import a module that registers environments, agents, teachers or networks",
    )


def create_parser() -> Parser:
    root = Parser("watchlearn", description="Agents that learn by doing and by watching others.")
    root.add_argument("--version", action="version", version=__version__)
    commands = root.add_subparsers(required=True, metavar="COMMAND")
    run = _add_client_command(
        commands, "run", work.run_spec, "run a spec, in-process or on a service"
    )
    source = run.add_mutually_exclusive_group(required=True)
    source.add_argument("spec", nargs="?")
    source.add_argument("--resume", type=Path, metavar="DIR", help="finish an interrupted run")
    run.add_argument("--tensorboard", type=Path, metavar="DIR", help="write event files there")
    reproduce = _add_client_command(
        commands, "reproduce", work.reproduce_paper, "run a paper's experiments"
    )
    reproduce.add_argument("paper", choices=["sldrl", "bandits"])
    reproduce.add_argument("--quick", action="store_true", help="few runs, to see it work")
    fit = _add_client_command(
        commands, "fit", bandits.fit_trials, "fit bandit models to a table", "trials"
    )
    recover = _add_client_command(
        commands, "recover", bandits.recover_models, "test a bandit design by simulation", "spec"
    )
    bandits.add_fit_options(fit)
    bandits.add_recover_options(recover)
    for command in run, reproduce, fit, recover:
        _add_engine_options(command, min_workers=1)
        command.add_argument(
            "--out", type=Path, metavar="DIR", help="default: a new directory in ./watchlearn-runs"
        )
    _add_job_commands(commands)
    _add_agent_commands(commands)
    _add_dataset_commands(commands)
    _add_token_commands(commands)
    _add_operation_commands(commands)
    return root


def _add_operation_commands(commands: Any) -> None:
    serve, gateway, worker, control = (
        _add_local_command(commands, name, operations.start_service, summary)
        for name, summary in {
            "serve": "start the whole service on this machine",
            "gateway": "start the HTTP API and the dashboard alone",
            "worker": "start workers alone",
            "control": "start a step-control server alone",
        }.items()
    )
    for command in serve, gateway, control:
        command.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
        command.add_argument("--tls-cert", type=Path, metavar="PEM", help="serve over TLS")
        command.add_argument("--tls-key", type=Path, metavar="PEM")
    for command in serve, gateway:
        command.add_argument("--port", type=int, default=DEFAULT_PORT, help="default: %(default)s")
    for command in serve, control:
        command.add_argument("--grpc-port", type=int, metavar="G", help="default: the next port")
        command.add_argument(
            "--advertise", metavar="HOST", help="the name that clients reach it by"
        )
    control.add_argument(
        "--beside-gateway", action="store_true", help="clients reach it at the gateway's host"
    )
    _add_engine_options(serve, min_workers=0)
    _add_engine_options(worker, min_workers=1)
    _add_env_module_option(gateway)
    _add_env_module_option(control)
    backup = _add_local_command(
        commands, "backup", operations.write_backup, "write all stored data to a file"
    )
    restore = _add_local_command(
        commands, "restore", operations.restore_backup, "add a backup's data to a service's"
    )
    for command in serve, backup, restore:
        command.add_argument(
            "--data-dir", type=Path, metavar="D", help="default: your data directory"
        )
    for command in backup, restore:
        command.add_argument("file", type=Path)
    health = _add_local_command(
        commands, "health", operations.check_health, "check that an instance on this host is alive"
    )
    health.add_argument("kind", choices=["worker", "control"])
    commands.add_parser("warm-up", help="compile the usual kernels now").set_defaults(
        handler=operations.warm_up
    )
    _add_client_command(
        commands, "status", operations.show_status, "show the workers, the queue and storage"
    )
    _add_client_command(
        commands,
        "dashboard",
        operations.print_dashboard_link,
        "print a link that signs a browser in",
    )


def _add_local_command(commands: Any, name: str, handler: Handler, summary: str) -> Parser:
    command: Parser = commands.add_parser(name, help=summary, description=summary)
    command.set_defaults(handler=handler, command=name)
    command.add_argument("--redis-url", metavar="U", help="default: WATCHLEARN_REDIS_URL")
    return command


def _add_token_commands(commands: Any) -> None:
    actions = _add_group(commands, "tokens")
    create = _add_client_command(
        actions, "create", operations.create_token, "print a new token", "name"
    )
    create.add_argument("--scope", choices=["read", "full"], default="full")
    create.add_argument("--redis-url", metavar="U", help="for the first one, which needs no token")
    _add_client_command(actions, "list", operations.list_tokens, "list their names")
    _add_client_command(actions, "revoke", operations.revoke_token, "revoke one", "name")


def _add_group(commands: Any, name: str) -> Any:
    group = commands.add_parser(name, help=f"manage a service's {name}")
    return group.add_subparsers(required=True, metavar="ACTION")


def _add_resource_commands(
    actions: Any, name: str, list_all: Handler, show: Handler, delete: Handler
) -> Parser:
    """Add `list`, `show` and `delete`, and return the parser of `list`."""
    list_command = _add_client_command(actions, "list", list_all, f"list {name}, newest first")
    list_command.add_argument(
        "--limit", type=_create_integer_parser(1), default=50, help="default: %(default)s"
    )
    _add_client_command(actions, "show", show, "show one", "id")
    _add_client_command(actions, "delete", delete, "delete one permanently", "id")
    return list_command


def _add_job_commands(commands: Any) -> None:
    actions = _add_group(commands, "jobs")
    _add_resource_commands(
        actions, "jobs", resources.list_jobs, resources.show_job, resources.delete_job
    )
    _add_client_command(
        actions, "submit", resources.submit_job, "queue a spec and print the job's id", "spec"
    )
    _add_client_command(actions, "cancel", resources.cancel_job, "stop a job", "id")
    result = _add_client_command(
        actions, "result", work.show_result, "wait for a job, and show its result", "id"
    )
    result.add_argument("--out", type=Path, metavar="DIR", help="save its report there")


def _add_agent_commands(commands: Any) -> None:
    actions = _add_group(commands, "agents")
    list_command = _add_resource_commands(
        actions, "agents", resources.list_agents, resources.show_agent, resources.delete_agent
    )
    list_command.add_argument("--job", help="only this job's")
    _add_client_command(
        actions, "versions", resources.list_agent_versions, "list a named agent's versions", "id"
    )
    restore = _add_client_command(
        actions, "restore", resources.restore_agent, "restore a version", "id"
    )
    restore.add_argument("version", type=int)
    summary = "write the policy of an agent, or of an agent file, as ONNX"
    _add_env_module_option(
        _add_client_command(actions, "export", resources.export_agent, summary, "id", "file")
    )
    _add_client_command(
        actions, "download", resources.download_agent, "write its file", "id", "file"
    )
    _add_client_command(actions, "upload", resources.upload_agent, "store an agent's file", "file")


def _add_dataset_commands(commands: Any) -> None:
    actions = _add_group(commands, "datasets")
    _add_resource_commands(
        actions,
        "datasets",
        resources.list_datasets,
        resources.show_dataset,
        resources.delete_dataset,
    )
    _add_client_command(
        actions, "download", resources.download_dataset, "write CSV or NPZ", "id", "file"
    )
    summary = "store a demonstration file or dataset directory"
    upload = _add_client_command(actions, "upload", resources.upload_dataset, summary, "file")
    upload.add_argument("--name", help="default: one made from the content")
    upload.add_argument(
        "--bins", type=int, help="discretise continuous actions into this many values"
    )
    upload.add_argument("--gap", type=float, help="the longest pause within an episode")
    columns = upload.add_argument_group("columns (found by their usual names; each takes a,b,c)")
    for role in ("observation", "action", "episode", "reward", "time", "done", "group"):
        columns.add_argument(f"--{role}", type=lambda t: t.split(","), default=[], metavar="NAME")
