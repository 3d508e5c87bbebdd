"""The commands that manage a service's jobs, agents and datasets."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

import watchlearn
from watchlearn.cli.display import print_list, print_status

if TYPE_CHECKING:
    from pydantic import BaseModel

    from watchlearn.agents import Agent


def _print_json(item: BaseModel) -> None:
    print(item.model_dump_json(indent=2))


def _get_agent(arguments: Namespace) -> Agent:
    return watchlearn.Client(arguments.url).agents.get(arguments.id)


def list_jobs(arguments: Namespace) -> None:
    print_list(
        arguments,
        watchlearn.Client(arguments.url).jobs.list(),
        id=lambda job: job.id,
        kind=lambda job: job.kind,
        name=lambda job: job.name,
        state=lambda job: job.state,
        progress=lambda job: f"{job.progress:.0%}",
        created=lambda job: job.created,
        MB=lambda job: f"{job.stored_bytes / 1e6:,.1f}",
        waiting=lambda job: job.waiting,
    )


def show_job(arguments: Namespace) -> None:
    _print_json(watchlearn.Client(arguments.url).jobs.get(arguments.id).info)


def submit_job(arguments: Namespace) -> None:
    info = watchlearn.Client(arguments.url).submit(arguments.spec).info
    print(info.model_dump_json() if arguments.json else info.id)


def cancel_job(arguments: Namespace) -> None:
    info = watchlearn.Client(arguments.url).jobs.get(arguments.id).cancel()
    print(info.model_dump_json() if arguments.json else info.state)


def delete_job(arguments: Namespace) -> None:
    watchlearn.Client(arguments.url).jobs.get(arguments.id).delete()


def list_agents(arguments: Namespace) -> None:
    print_list(
        arguments,
        watchlearn.Client(arguments.url).agents.list(arguments.job),
        id=lambda agent: agent.id,
        algorithm=lambda agent: agent.settings.algorithm,
        env=lambda agent: agent.env and agent.env.id,
        steps=lambda agent: agent.steps,
        streams=lambda agent: agent.streams,
        created=lambda agent: agent.created,
    )


def show_agent(arguments: Namespace) -> None:
    _print_json(_get_agent(arguments).info)


def delete_agent(arguments: Namespace) -> None:
    _get_agent(arguments).delete()


def list_agent_versions(arguments: Namespace) -> None:
    print_list(
        arguments,
        _get_agent(arguments).versions(),
        version=lambda each: each.version,
        steps=lambda each: each.steps,
        created=lambda each: each.created,
    )


def restore_agent(arguments: Namespace) -> None:
    _print_json(_get_agent(arguments).restore(arguments.version))


def export_agent(arguments: Namespace) -> None:
    is_file = Path(arguments.id).is_file() or (
        "/" in arguments.id and arguments.id.endswith(".safetensors")  # No agent has such an id.
    )
    if not is_file:
        print_status(f"Wrote {_get_agent(arguments).export(arguments.file)}")
        return
    from watchlearn.engine import import_env_modules

    import_env_modules(arguments.env_module)
    print_status(f"Wrote {watchlearn.load_policy(arguments.id).export(arguments.file)}")


def download_agent(arguments: Namespace) -> None:
    print_status(f"Wrote {_get_agent(arguments).download(arguments.file)}")


def upload_agent(arguments: Namespace) -> None:
    info = watchlearn.Client(arguments.url).agents.upload(arguments.file).info
    print(info.model_dump_json() if arguments.json else info.id)


def list_datasets(arguments: Namespace) -> None:
    print_list(
        arguments,
        watchlearn.Client(arguments.url).datasets.list(),
        id=lambda dataset: dataset.id,
        steps=lambda dataset: dataset.steps,
        created=lambda dataset: dataset.created,
    )


def show_dataset(arguments: Namespace) -> None:
    _print_json(watchlearn.Client(arguments.url).datasets.get(arguments.id))


def upload_dataset(arguments: Namespace) -> None:
    from watchlearn.models.datasets import Columns

    columns = {role: getattr(arguments, role) for role in Columns.model_fields}
    info = watchlearn.Client(arguments.url).datasets.upload(
        arguments.file, arguments.name, columns=columns, bins=arguments.bins, gap=arguments.gap
    )
    print(info.model_dump_json() if arguments.json else info.id)


def download_dataset(arguments: Namespace) -> None:
    print_status(
        f"Wrote {watchlearn.Client(arguments.url).datasets.download(arguments.id, arguments.file)}"
    )


def delete_dataset(arguments: Namespace) -> None:
    watchlearn.Client(arguments.url).datasets.delete(arguments.id)
