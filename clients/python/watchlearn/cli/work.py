"""The commands that run a job or wait for its result."""

from __future__ import annotations

import os
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import watchlearn
from watchlearn.cli.display import print_status, print_tables, show_progress
from watchlearn.errors import InvalidInput
from watchlearn.output_directory import (
    REPORT_FILE,
    RESULT_FILE,
    create_directory,
    select_directory,
    write_new_files,
)
from watchlearn.paths import RUNS, generate_id

if TYPE_CHECKING:
    from watchlearn.jobs import Job
    from watchlearn.models.results import Result
    from watchlearn.models.specs import Spec
    from watchlearn.spec_files import SpecLike


class JobOutput(NamedTuple):
    result: Result
    directory: Path | None


def run_spec(arguments: Namespace) -> None:
    if arguments.resume is None:
        run_and_print(arguments.spec, arguments)
    else:
        _resume_run(arguments)


def _resume_run(arguments: Namespace) -> None:
    if arguments.out or arguments.url:
        raise InvalidInput("--resume continues in its own directory; omit --out and --url")
    with show_progress(str(arguments.resume)) as update_progress:
        result = watchlearn.resume(
            arguments.resume,
            workers=arguments.workers,
            env_modules=arguments.env_module,
            on_progress=update_progress,
            tensorboard=arguments.tensorboard,
        )
    has_report = (arguments.resume / REPORT_FILE).exists()
    _print_output(_save_local_report(result, arguments.resume, not has_report), arguments)


def reproduce_paper(arguments: Namespace) -> None:
    from watchlearn.engine import require_engine

    require_engine("`watchlearn reproduce`")
    from watchlearn_server import reproductions

    directory = select_directory(arguments.out or RUNS / f"{arguments.paper}-{generate_id()}")
    findings = reproductions.PAPERS[arguments.paper](
        lambda spec, out, with_report: _run_job(spec, arguments, out, with_report).result,
        directory,
        arguments.quick,
    )
    if arguments.json:
        print(findings.model_dump_json())
    else:
        print_tables(*findings.tables())
    print_status(f"\nReport: {directory / REPORT_FILE}")


def show_result(arguments: Namespace) -> None:
    job = watchlearn.Client(arguments.url).jobs.get(arguments.id)
    directory = arguments.out and create_directory(arguments.out)
    _print_output(_download_output(job, directory, with_report=True), arguments)


def run_and_print(spec: SpecLike, arguments: Namespace) -> None:
    with_report = arguments.out is not None or not arguments.json
    output = _run_job(watchlearn.load_spec(spec), arguments, arguments.out, with_report)
    _print_output(output, arguments)


def _run_job(spec: Spec, arguments: Namespace, out: Path | None, with_report: bool) -> JobOutput:
    log_directory = getattr(arguments, "tensorboard", None)
    if arguments.url or os.environ.get("WATCHLEARN_URL"):
        if log_directory:
            _check_tensorboard(spec, log_directory)
        output = _run_on_service(spec, arguments, out, with_report)
        if log_directory:
            watchlearn.save_tensorboard(output.result, log_directory)
        return output
    with show_progress(spec.name or spec.kind) as update_progress:
        result = watchlearn.run(
            spec,
            out=out,
            workers=arguments.workers,
            env_modules=arguments.env_module,
            on_progress=update_progress,
            tensorboard=log_directory,
        )
    return _save_local_report(result, Path(result.directory or "."), with_report)


def _check_tensorboard(spec: Spec, log_directory: Path) -> None:
    """Before the job is submitted, because a service's logs are written when it has ended."""
    from watchlearn.engine import check_training_options
    from watchlearn.tensorboard import import_writer_class

    check_training_options(spec, tensorboard=log_directory)
    import_writer_class()
    create_directory(log_directory)


def _save_local_report(result: Result, directory: Path, with_report: bool) -> JobOutput:
    if with_report:
        directory = watchlearn.save_report(result, directory).parent
    return JobOutput(result, directory)


def _run_on_service(
    spec: Spec, arguments: Namespace, out: Path | None, with_report: bool
) -> JobOutput:
    if arguments.env_module:
        raise InvalidInput("a service loads its own modules: pass --env-module to `serve`")
    if out:
        create_directory(out)  # An invalid --out fails before the job is submitted.
    job = watchlearn.Client(arguments.url).submit(spec)
    print_status(f"Job {job.id}")
    try:
        return _download_output(job, out or (RUNS / job.id if with_report else None), with_report)
    except KeyboardInterrupt:
        print_status(f"Job {job.id} is {job.cancel().state}.")
        raise


def _download_output(job: Job, directory: Path | None, with_report: bool) -> JobOutput:
    with show_progress(job.info.name or job.info.kind) as update_progress:
        previous_reason = None
        for info in job.events():
            update_progress(info.progress)
            reason = info.waiting
            if reason and reason != previous_reason and not reason.startswith("the workers"):
                print_status(f"Waiting: {reason}")
            previous_reason = reason
    result = job.result()
    if directory is None:
        return JobOutput(result, None)
    files = job.fetch_report() if with_report else {}
    files[RESULT_FILE] = result.model_dump_json().encode()
    return JobOutput(result, write_new_files(files, select_directory(directory)))


def _print_output(output: JobOutput, arguments: Namespace) -> None:
    if arguments.json:
        print(output.result.model_dump_json())
    else:
        print_tables(*output.result.tables())
    if output.directory:
        names = sorted(path.name for path in output.directory.iterdir())
        print_status(f"\nSaved in {output.directory}: {', '.join(names)}")
