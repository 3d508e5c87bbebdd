"""Running and resuming a job in-process, with no Redis, on every core."""

import contextlib
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from watchlearn.callbacks import EvaluationCallback
from watchlearn.dataset_files import log_import_report, read_dataset_file
from watchlearn.engine import check_training_options
from watchlearn.errors import InvalidInput, JobFailed, NotFound
from watchlearn.models.results import Result
from watchlearn.models.specs import FACTORY, EnvSpec, Spec, TrainSpec
from watchlearn.models.teachers import DatasetTeacher
from watchlearn.output_directory import claim_directory, create_directory
from watchlearn.paths import RUNS, find_agent_path, generate_id, read_file
from watchlearn.tensorboard import TensorBoardLog
from watchlearn_server import datasets, jobs
from watchlearn_server.environments import override_task_factory
from watchlearn_server.environments.gym_adapter import Factory, GymnasiumTask
from watchlearn_server.environments.registry import import_modules
from watchlearn_server.jobs import local_workers
from watchlearn_server.jobs.base import Plan
from watchlearn_server.jobs.local_events import combine_callbacks
from watchlearn_server.jobs.local_state import Manifest, RunDirectory
from watchlearn_server.networks.feature_extractors import ModuleSource, use_feature_extractor
from watchlearn_server.serialization.agent_files import SavedAgent


class FileResourceLoader:
    """An agent is a file, or `job/name/seed` of a run in the default output directory."""

    def load_agent_file(self, agent: str) -> bytes:
        candidates = [Path(agent), Path(f"{agent}.safetensors")]
        if agent.count("/") == 2:
            job_id, name, seed = agent.split("/")
            candidates.append(find_agent_path(RUNS / job_id, name, seed))
        for path in candidates:
            if path.is_file():
                content = path.read_bytes()
                SavedAgent.parse(content).check()
                return content
        raise NotFound(f"there is no agent file {agent}; for an agent on a service, give its URL")

    def load_dataset_file(self, teacher: DatasetTeacher) -> bytes:
        if teacher.path is None:
            raise NotFound(f"dataset {teacher.id!r} would be on a service; give its URL, or a path")
        dataset = datasets.read(read_dataset_file(teacher.path), teacher.layout)
        log_import_report(teacher.path, dataset.import_report)
        return dataset.encode()

    def load_trial_file(self, name: str) -> bytes:
        return read_file(name)


class RunOptions(NamedTuple):
    max_workers: int | None = None
    env_modules: Sequence[str] = ()
    on_progress: local_workers.ProgressCallback | None = None
    env_factory: Factory | None = None
    feature_extractor: ModuleSource | None = None
    on_evaluation: EvaluationCallback | None = None
    tensorboard_directory: Path | None = None

    def check_supported_by(self, spec: Spec) -> None:
        check_training_options(
            spec, on_evaluation=self.on_evaluation, tensorboard=self.tensorboard_directory
        )


class _TaskFactory:
    """Creates tasks from the caller's `env` factory, and records their spaces as JSON."""

    def __init__(self, env_factory: Factory) -> None:
        self._env_factory = env_factory
        self.spaces: str | None = None

    def __call__(self, spec: EnvSpec) -> GymnasiumTask:
        task = GymnasiumTask(spec, factory=self._env_factory)
        self.spaces = task.spaces.model_dump_json()
        return task


def run_job(spec: Spec, output_directory: Path | None, options: RunOptions) -> Result:
    """Run `spec`, and save its result and agents in `output_directory` or a new subdirectory."""
    options.check_supported_by(spec)
    import_modules(options.env_modules)
    task_factory = _TaskFactory(options.env_factory) if options.env_factory else None
    with override_task_factory(task_factory), use_feature_extractor(options.feature_extractor):
        resolved_spec, inputs = jobs.resolve(spec, FileResourceLoader())
        plan = jobs.create_plan(resolved_spec, inputs)
    log_directory = options.tensorboard_directory
    manifest = Manifest(
        job_id=generate_id(),
        spec=resolved_spec,
        input_names=list(inputs),
        env_modules=list(options.env_modules),
        factory_spaces=task_factory.spaces if task_factory else None,
        tensorboard_directory=log_directory and create_directory(log_directory).absolute(),
    )
    directory = RunDirectory(claim_directory(output_directory or RUNS / manifest.job_id))
    with directory.lock():
        directory.save_job(manifest, inputs)
        return _finish_job(plan, manifest, directory, options)


def resume_job(output_directory: Path, options: RunOptions) -> Result:
    """Finish the run in `output_directory`, or return its result if it has finished."""
    directory = RunDirectory(output_directory.absolute())
    if not (directory.manifest_path.exists() or directory.result_path.exists()):
        raise InvalidInput(f"cannot resume {output_directory}: it is not a run's output directory")
    if not directory.state_path.exists():
        return directory.load_result()
    with directory.lock():
        if directory.result_path.exists():  # The run was killed while it deleted its state.
            result = directory.load_result()
            directory.delete_state()
            return result
        manifest = directory.load_manifest()
        options.check_supported_by(manifest.spec)
        options = options._replace(env_modules=[*manifest.env_modules, *options.env_modules])
        import_modules(options.env_modules)
        with use_feature_extractor(options.feature_extractor):
            plan = _restore_plan(manifest, directory, options.env_factory)
        return _finish_job(plan, manifest, directory, options)


def _restore_plan(manifest: Manifest, directory: RunDirectory, env_factory: Factory | None) -> Plan:
    if manifest.factory_spaces and not env_factory:
        call = _format_resume_call(manifest, directory)
        raise InvalidInput.at("env", f"the run had an environment factory; pass it again: {call}")
    if env_factory and not manifest.factory_spaces:
        raise InvalidInput.at("env", "the run had no environment factory; resume it without one")
    task_factory = _TaskFactory(env_factory) if env_factory else None
    with override_task_factory(task_factory):
        plan = jobs.create_plan(manifest.spec, directory.load_inputs(manifest))
    if task_factory and task_factory.spaces != manifest.factory_spaces:
        raise InvalidInput.at("env", "its spaces differ from those of the run's environment")
    return plan


def _finish_job(
    plan: Plan, manifest: Manifest, directory: RunDirectory, options: RunOptions
) -> Result:
    runner = local_workers.ShardRunner(
        plan,
        directory,
        list(manifest.spec.agents) if isinstance(manifest.spec, TrainSpec) else [],
        options.env_modules,
        local_workers.CHECKPOINT_INTERVAL_SECONDS,
        options.feature_extractor,
    )
    try:
        with _open_callback(manifest, options) as callback:
            runner = runner._replace(on_evaluation=callback)
            outputs = local_workers.run_shards(runner, options.max_workers, options.on_progress)
        with use_feature_extractor(options.feature_extractor):
            result = jobs.build_result(manifest.job_id, plan, outputs)
    except (KeyboardInterrupt, SystemExit) as interrupt:
        interrupt.add_note(f"Interrupted. To continue: {_format_resume_call(manifest, directory)}")
        if scores_path := directory.export_scores():
            interrupt.add_note(f"The scores of the finished seeds are in {scores_path}")
        raise
    except JobFailed as error:
        if directory.has_shard_files():
            error.add_note(f"To continue after a fix: {_format_resume_call(manifest, directory)}")
        else:
            directory.delete_state()  # The next run can then use the same output directory.
        raise
    result.directory = str(directory.path)
    directory.save_result(result)
    directory.delete_state()
    return result


@contextlib.contextmanager
def _open_callback(manifest: Manifest, options: RunOptions) -> Iterator[EvaluationCallback | None]:
    callbacks: list[EvaluationCallback] = [options.on_evaluation] if options.on_evaluation else []
    with contextlib.ExitStack() as stack:
        if log_directory := options.tensorboard_directory or manifest.tensorboard_directory:
            log = TensorBoardLog(log_directory, manifest.job_id)
            stack.callback(log.close)
            callbacks.insert(0, log.add_event)
        yield combine_callbacks(callbacks) if callbacks else None


def _format_resume_call(manifest: Manifest, directory: RunDirectory) -> str:
    agents = manifest.spec.agents.values() if isinstance(manifest.spec, TrainSpec) else ()
    arguments = ", env=..." if manifest.factory_spaces else ""
    if any((agent.feature_extractor or "").startswith(FACTORY) for agent in agents):
        arguments += ", feature_extractor=..."
    if arguments:
        return f"watchlearn.resume({str(directory.path)!r}{arguments})"
    return f"watchlearn run --resume {shlex.quote(str(directory.path))}"
