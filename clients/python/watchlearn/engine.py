"""The SDK's calls into the engine, which a client-only install does not have."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from watchlearn.callbacks import EvaluationCallback
from watchlearn.errors import Error, InvalidInput
from watchlearn.models.results import Result
from watchlearn.models.specs import FACTORY, EnvSpec, EvaluateSpec, Spec, TrainSpec
from watchlearn.spec_files import SpecLike, load_spec

if TYPE_CHECKING:
    from watchlearn.models.resources import AgentDescription
    from watchlearn.policy import PolicyNetwork
    from watchlearn_server.jobs.local import RunOptions


def require_engine(
    feature: str, advice: str = "To use a service instead, pass --url or set WATCHLEARN_URL."
) -> None:
    if importlib.util.find_spec("watchlearn_server") is None:
        raise Error(
            f"{feature} needs the full watchlearn install, and this is watchlearn-client. {advice}"
        )


def run(
    spec: SpecLike,
    *,
    env: Callable[..., Any] | None = None,
    feature_extractor: Callable[..., Any] | None = None,
    out: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    env_modules: Sequence[str] = (),
    on_progress: Callable[[float], None] | None = None,
    on_evaluation: EvaluationCallback | None = None,
    tensorboard: str | os.PathLike[str] | None = None,
) -> Result:
    """Run a job in-process, on every core, and save its agents and result under `out`.

    `out` defaults to a new directory in ./watchlearn-runs. `env` creates a Gymnasium environment,
    with its wrappers, and replaces the spec's. It is called with the spec's `env.options`.
    `feature_extractor` is a `torch.nn.Module`, or is called with the observation space to create
    one. `on_evaluation` gets an `EvaluationEvent` at each checkpoint of each run. `tensorboard` is
    a directory for event files.
    """
    job_spec = load_spec(spec) if env is None else _replace_env(load_spec(spec), env)
    require_engine("Running in-process")
    from watchlearn_server.jobs.local import run_job

    options = _create_run_options(
        env, feature_extractor, workers, env_modules, on_progress, on_evaluation, tensorboard
    )
    return run_job(job_spec, _to_path(out), options)


def resume(
    directory: str | os.PathLike[str],
    *,
    env: Callable[..., Any] | None = None,
    feature_extractor: Callable[..., Any] | None = None,
    workers: int | None = None,
    env_modules: Sequence[str] = (),
    on_progress: Callable[[float], None] | None = None,
    on_evaluation: EvaluationCallback | None = None,
    tensorboard: str | os.PathLike[str] | None = None,
) -> Result:
    """Finish the in-process run in `directory`, or return its result if it has finished.

    Pass `env`, `feature_extractor` and `on_evaluation` again if the run had them. The run's own
    `env_modules` are imported again, and its TensorBoard logs are continued.
    """
    require_engine("Resuming a run")
    from watchlearn_server.jobs.local import resume_job

    options = _create_run_options(
        env, feature_extractor, workers, env_modules, on_progress, on_evaluation, tensorboard
    )
    return resume_job(Path(directory), options)


def _to_path(path: str | os.PathLike[str] | None) -> Path | None:
    return None if path is None else Path(path)


def _create_run_options(
    env: Callable[..., Any] | None,
    feature_extractor: Callable[..., Any] | None,
    workers: int | None,
    env_modules: Sequence[str],
    on_progress: Callable[[float], None] | None,
    on_evaluation: EvaluationCallback | None,
    tensorboard: str | os.PathLike[str] | None,
) -> RunOptions:
    from watchlearn_server.jobs.local import RunOptions

    for field, value, message in [
        ("env", env, "should make an environment, as `lambda: gymnasium.make(ID)`"),
        ("feature_extractor", feature_extractor, "should be a torch.nn.Module, or create one"),
        ("on_progress", on_progress, "should be a function of the finished fraction"),
        ("on_evaluation", on_evaluation, "should be a function of an EvaluationEvent"),
    ]:
        if value is not None and not callable(value):
            raise InvalidInput.at(field, message)
    return RunOptions(
        max_workers=workers,
        env_modules=env_modules,
        on_progress=on_progress,
        env_factory=env,
        feature_extractor=feature_extractor,
        on_evaluation=on_evaluation,
        tensorboard_directory=_to_path(tensorboard),
    )


def check_training_options(spec: Spec, **options: object) -> None:
    for field, value in options.items():
        if value is not None and not isinstance(spec, TrainSpec):
            raise InvalidInput.at(field, f"a job of kind {spec.kind} has no training to report")


def _replace_env(spec: Spec, factory: Callable[..., Any]) -> Spec:
    if not isinstance(spec, TrainSpec | EvaluateSpec):
        raise InvalidInput.at("env", f"a {spec.kind} job has no environment")
    if isinstance(spec, TrainSpec) and not spec.budget:
        raise InvalidInput.at("steps", "give either steps or episodes, such as `steps: 10000`")
    name = FACTORY + getattr(factory, "__name__", type(factory).__name__)
    env = EnvSpec(id=name[:200], options=spec.env.options if spec.env else {})
    return spec.model_copy(update={"env": env})


def save_report(result: Result, directory: str | os.PathLike[str]) -> Path:
    """Write a result's HTML page, figures, CSV files and spec, and return the page's path.

    They go into a new subdirectory if they would overwrite a file in `directory`.
    """
    require_engine("Rendering a report")
    from watchlearn_server.analysis.report import render_report, write_files

    return write_files(render_report(result), Path(directory))


def load_policy_network(
    file: bytes, feature_extractor: Callable[..., Any] | None
) -> tuple[AgentDescription, PolicyNetwork]:
    require_engine(
        "A policy that has convolutions or a feature extractor, or that 0.1.0 saved,",
        "Export it to ONNX with the full install, and use an ONNX runtime here.",
    )
    from watchlearn_server.networks.feature_extractors import use_feature_extractor
    from watchlearn_server.serialization.agent_files import SavedAgent
    from watchlearn_server.serialization.policy_networks import create_policy_network

    saved = SavedAgent.parse(file)
    with use_feature_extractor(feature_extractor):
        policy = saved.load_policy()
    return saved.description, create_policy_network(policy, saved.description.spaces)


def export_policy(file: bytes, feature_extractor: Callable[..., Any] | None) -> bytes:
    require_engine(
        "Exporting a file", "To use a service instead, upload the agent and export that."
    )
    from watchlearn_server.networks.feature_extractors import use_feature_extractor
    from watchlearn_server.serialization.agent_files import SavedAgent
    from watchlearn_server.serialization.onnx_export import export_onnx

    with use_feature_extractor(feature_extractor):
        return export_onnx(SavedAgent.parse(file))


def import_env_modules(names: Sequence[str]) -> None:
    if names:
        require_engine("--env-module")
        from watchlearn_server.environments.registry import import_modules

        import_modules(names)
