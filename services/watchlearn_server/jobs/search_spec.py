"""Checking a `search` spec, and deriving the `train` specs of its trials."""

import math
from collections.abc import Mapping
from typing import Any

from pydantic import JsonValue, TypeAdapter

from watchlearn.errors import InvalidInput
from watchlearn.models.agents import AGENT_SPEC, AgentSpec
from watchlearn.models.base import format_suggestion, parse
from watchlearn.models.specs import Range, SearchSpec, TrainSpec
from watchlearn_server.environments import create_task, override_task_factory
from watchlearn_server.jobs.base import Inputs
from watchlearn_server.jobs.train import TrainPlan

TRIALS_PER_STUDY, MAX_DEFAULT_STUDIES = 10, 16
MAX_STUDY_SCORES = 1_000_000
# These decide the job's inputs, its workers or the defaults of other settings.
_FIXED_SETTINGS = {
    "algorithm",
    "demos_from",
    "device",
    "feature_extractor",
    "preset",
    "start_from",
    "sweep",
    "teachers",
}
_TRAIN_SPEC = TypeAdapter(TrainSpec)


def resolve(spec: SearchSpec, inputs: Inputs) -> SearchSpec:
    all_seeds = spec.seed_list + spec.final_seed_list
    given = to_train_spec(spec).model_copy(update={"seeds": all_seeds})
    task = create_task(spec.env) if spec.env else None
    with override_task_factory((lambda _: task) if task else None):
        base = TrainPlan.resolve(given, inputs)
        for name in spec.ranges:
            _check_range(spec, base, name, inputs)
    studies = spec.studies or min(math.ceil(spec.trials / TRIALS_PER_STUDY), MAX_DEFAULT_STUDIES)
    trial_score_count = len(spec.seed_list) * len(base.evaluation_points)
    if math.ceil(spec.trials / studies) * trial_score_count > MAX_STUDY_SCORES:
        message = (
            f"a study may have {MAX_STUDY_SCORES:,} scores; use fewer trials, seeds or checkpoints"
        )
        raise InvalidInput.at("trials", message)
    changes = {"kind": spec.kind, "seeds": spec.seeds, "studies": studies}
    return SearchSpec.model_validate(spec.model_dump() | base.model_dump() | changes)


def _check_range(spec: SearchSpec, base: TrainSpec, name: str, inputs: Inputs) -> None:
    ((agent_name, agent),) = base.agents.items()
    field, values = f"ranges.{name}", spec.ranges[name]
    known = [each for each in type(agent).model_fields if each not in _FIXED_SETTINGS]
    if name not in known:
        message = f"{agent.algorithm} has no such setting to search"
        raise InvalidInput.at(field, f"{message}; {format_suggestion(name, known)}")
    for value in (values.low, values.high) if isinstance(values, Range) else values:
        try:
            TrainPlan.resolve(apply_settings(base, agent_name, {name: value}), inputs)
        except InvalidInput as error:
            reason = error.problems[0]["message"] if error.problems else str(error)
            raise InvalidInput.at(field, f"the value {value!r} is invalid: {reason}") from None
    if isinstance(values, Range) and get_setting_type(base, name, values.low) not in (int, float):
        raise InvalidInput.at(field, "the setting is not a number; give a list of values")


def to_train_spec(spec: SearchSpec) -> TrainSpec:
    fields = {k: v for k, v in spec.to_wire().items() if k in TrainSpec.model_fields}
    return parse(_TRAIN_SPEC, fields | {"kind": "train"})


def _override_settings(spec: TrainSpec, settings: Mapping[str, Any]) -> AgentSpec:
    (agent,) = spec.agents.values()
    return parse(AGENT_SPEC, agent.model_dump(mode="json") | dict(settings))


def apply_settings(spec: TrainSpec, agent_name: str, settings: Mapping[str, Any]) -> TrainSpec:
    """The resolved `spec`, with its one agent renamed and given these settings."""
    return spec.model_copy(update={"agents": {agent_name: _override_settings(spec, settings)}})


def get_setting_type(spec: TrainSpec, name: str, value: float) -> type:
    return type(getattr(_override_settings(spec, {name: value}), name))


def get_settings(spec: SearchSpec, parameters: Mapping[str, float]) -> dict[str, JsonValue]:
    """From a study's parameters, in which a choice is its index."""
    return {
        name: parameters[name] if isinstance(values, Range) else values[int(parameters[name])]
        for name, values in spec.ranges.items()
    }


def get_final_name(study: int) -> str:
    """Of the agent that a study trains on the new seeds."""
    return f"study-{study}"
