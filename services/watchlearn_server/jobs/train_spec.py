"""Checking a `train` spec, and filling in its defaults."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from watchlearn.errors import InvalidInput
from watchlearn.models.agents import (
    AGENT_SPEC,
    AgentSettings,
    AgentSpec,
    BcSettings,
)
from watchlearn.models.base import format_suggestion, parse
from watchlearn.models.spaces import Spaces
from watchlearn.models.specs import MAX_AGENTS, Evaluation, TrainSpec
from watchlearn.models.teachers import (
    AgentTeacher,
    DatasetTeacher,
    ExtensionTeacher,
    RecordedTeacher,
    TeacherSpec,
)
from watchlearn_server.agents import memory_limits, presets
from watchlearn_server.agents.registry import resolve_teachers
from watchlearn_server.datasets.dataset import check_column_order
from watchlearn_server.environments import create_task
from watchlearn_server.environments.base import Task
from watchlearn_server.environments.foraging import ForagingTask
from watchlearn_server.jobs.base import Inputs
from watchlearn_server.serialization.agent_files import SavedAgent
from watchlearn_server.training.runner import check_env_count
from watchlearn_server.training.teachers import RECORDERS

MAX_EVALUATION_POINTS = 100_000
MAX_SCORES = 10_000_000
DEMO_STEPS = 1000
OFFLINE_UPDATES = 5000
OFFLINE_REGRESSION_UPDATES = 10_000
MAX_KEPT_BYTES = 240 * 2**20
_NOT_SWEPT = {"algorithm", "sweep", "teachers", "start_from", "demos_from"}


class _JobContext(NamedTuple):
    """What the settings of a job's agents are resolved against."""

    spec: TrainSpec
    task: Task | None
    spaces: Spaces
    inputs: Inputs


def resolve(spec: TrainSpec, inputs: Inputs) -> TrainSpec:
    task = create_task(spec.env) if spec.env else None
    if task is None:
        spec = _resolve_offline(spec, inputs)
    elif spec.spaces is not None:
        raise InvalidInput.at("spaces", "the environment has its own; leave one of the two out")
    spaces = task.spaces if task else spec.spaces
    assert spaces is not None
    if spec.target == "optimal" and (task is None or task.get_optimal_score(0) is None):
        raise InvalidInput.at("target", f"{spec.title} has no known optimum; give a score")
    if spec.stop_at_target and spec.target is None:
        raise InvalidInput.at("stop_at_target", "there is no target; give one")
    agents: dict[str, AgentSpec] = {}
    has_explicit_demos = set()
    for name, given, field in _expand_sweeps(spec):
        if name in agents:
            raise InvalidInput.at(field, f"two agents would be named {name!r}")
        agents[name] = _resolve_agent(given, field, _JobContext(spec, task, spaces, inputs))
        if given.model_fields_set & {"demo_steps", "demos_from"}:
            has_explicit_demos.add(name)
    _pair_clones(agents, has_explicit_demos)
    evaluation = _resolve_evaluation(spec, task, len(agents))
    changes = {
        "agents": agents,
        "eval": evaluation,
        "sweep": {},
        "compare": _resolve_pairs(spec, agents),
    }
    changes["keep_at"] = _resolve_keep_at(spec)
    return TrainSpec.model_validate(spec.model_copy(update=changes).model_dump())


def _resolve_evaluation(spec: TrainSpec, task: Task | None, agents: int) -> Evaluation:
    given = spec.eval
    if given.source == "training" and spec.episodes is None:
        raise InvalidInput.at("eval.source", "training scores need a budget in episodes")
    # In Gymnasium, a hundred evaluations would take far longer than the training.
    is_cheap = (task and task.compiled) or given.source == "training"
    every = given.every or math.ceil(spec.budget / (100 if is_cheap else 25))
    evaluation_count = math.ceil(spec.budget / every)
    if (
        evaluation_count > MAX_EVALUATION_POINTS
        or evaluation_count * agents * len(spec.seed_list) > MAX_SCORES
    ):
        raise InvalidInput.at(
            "eval.every",
            f"a job may have {MAX_EVALUATION_POINTS:,} checkpoints "
            f"and {MAX_SCORES:,} scores in all; "
            "evaluate less often, or use fewer seeds",
        )
    episodes = given.episodes or (task.evaluation_episodes if task else 1)
    return Evaluation(every=every, episodes=episodes, source=given.source)


def _expand_sweeps(spec: TrainSpec) -> Iterator[tuple[str, AgentSpec, str]]:
    """Each agent's name, its settings, and where in the spec it comes from."""
    _check_swept(spec.sweep, list(spec.agents.values()), "sweep")
    count = 0
    for name, agent in spec.agents.items():
        field = f"agents.{name}"
        _check_swept(agent.sweep, [agent], f"{field}.sweep")
        shared = {k: values for k, values in spec.sweep.items() if k in type(agent).model_fields}
        sweep = shared | agent.sweep
        count += math.prod(map(len, sweep.values()))
        if count > MAX_AGENTS:
            raise InvalidInput.at("sweep", f"a job may have {MAX_AGENTS} agents at most")
        for combination in itertools.product(*sweep.values()):
            changes = dict(zip(sweep, combination, strict=True))
            settings = parse(AGENT_SPEC, agent.to_wire() | changes | {"sweep": {}}, field)
            label = ",".join([name, *(f"{k}={_format_value(v)}" for k, v in changes.items())])
            if len(label) > 100:
                raise InvalidInput.at(field, f"the name {label!r} is over 100 characters")
            yield label, settings, field


def _check_swept(sweep: dict[str, Any], agents: list[AgentSpec], field: str) -> None:
    known = {name: None for a in agents for name in type(a).model_fields if name not in _NOT_SWEPT}
    for name in sweep.keys() - known:
        raise InvalidInput.at(
            f"{field}.{name}", f"no such setting to vary; {format_suggestion(name, known)}"
        )


def _format_value(value: Any) -> str:
    return "x".join(map(str, value)) if isinstance(value, list) else str(value).lower()


def _resolve_offline(spec: TrainSpec, inputs: Inputs) -> TrainSpec:
    agents = spec.agents if "agents" in spec.model_fields_set else {"bc": BcSettings()}
    lists = spec.teacher_lists()
    first = next((t for each in lists for t in each if isinstance(t, DatasetTeacher)), None)
    if first is None:
        raise InvalidInput.at("env", "name an environment, or give bc a dataset to clone")
    if spec.episodes or spec.eval.source != "greedy":
        raise InvalidInput.at("episodes", "with no environment, give `steps`: the clone's updates")
    for name, agent in agents.items():
        if agent.algorithm != "bc" or agent.start_from or agent.population > 1 or agent.preset:
            message = "with no environment, only a new `bc` with no preset or population can train"
            raise InvalidInput.at(f"agents.{name}", message)
    spaces = spec.spaces or inputs.load_dataset(first, "teachers.0").spaces
    changes = {"agents": agents, "spaces": spaces, "keep_at": "end"}
    steps = OFFLINE_REGRESSION_UPDATES if spaces.action.is_continuous else OFFLINE_UPDATES
    return spec.model_copy(update=changes | {"steps": spec.steps or steps})


def _resolve_keep_at(spec: TrainSpec) -> str:
    """Only greedy scores tell which checkpoint was best, and a replay is kept only at the end."""
    can_choose = spec.keep != "full" and spec.eval.source == "greedy"
    if spec.keep_at == "best" and not can_choose:
        raise InvalidInput.at("keep_at", "does not go with `keep: full` or with training scores")
    is_paper_preset = all(agent.preset == "paper" for agent in spec.agents.values())
    return spec.keep_at or ("best" if can_choose and not is_paper_preset else "end")


def _resolve_agent(given: AgentSpec, field: str, context: _JobContext) -> AgentSpec:
    spec, task, spaces, inputs = context
    if given.start_from is not None:
        saved = _load_initial_agent(given.start_from, f"{field}.start_from", spec, inputs)
        spaces.check_compatible(saved.description.spaces, f"{field}.start_from", "the saved agent")
        given = parse(AGENT_SPEC, saved.merge_settings(given, field), field)
    task_info = presets.TaskInfo(
        spaces, steps=1, agent_defaults=presets.get_offline_defaults(spaces)
    )
    if task:
        is_grid = task.match_radius is not None
        task_info = presets.TaskInfo(
            spaces, is_grid, spec.steps, spec.episodes, task.get_agent_defaults()
        )
    task_info = task_info._replace(has_teachers=bool(spec.teachers) and given.teachers is None)
    agent = presets.resolve_settings(given, task_info, field)
    if task and task.requires_observation_scaling and given.start_from is None:
        if "scale_observations" in given.model_fields_set and not given.scale_observations:
            message = "must be true, as it takes the place of the NormalizeObservation wrapper"
            raise InvalidInput.at(f"{field}.scale_observations", message)
        agent.scale_observations = True
    teachers_field = "teachers" if agent.teachers is None else f"{field}.teachers"
    agent.teachers = resolve_teachers(agent, spec.teachers, field)
    check_env_count(agent, task, field)
    lengths = [
        _check_teacher(teacher, f"{teachers_field}.{i}", context)
        for i, teacher in enumerate(agent.teachers)
    ]
    files = [teacher for teacher in agent.teachers if isinstance(teacher, DatasetTeacher)]
    datasets = {str(t.path or t.label): inputs.load_dataset(t, field) for t in files}
    check_column_order(datasets, spaces, teachers_field)
    if isinstance(agent, BcSettings) and task:
        dataset_steps = sum(
            n for n, t in zip(lengths, agent.teachers, strict=True) if t.kind == "dataset"
        )
        max_demo_steps = ((spec.steps or 10**9) + 3) // 4
        agent.demo_steps = agent.demo_steps or min(max(DEMO_STEPS, dataset_steps), max_demo_steps)
        agent.teachers = [
            _extend_recording(teacher, agent.demo_steps) for teacher in agent.teachers
        ]
    _check_size(agent, sum(lengths), field, context)
    return agent


def _check_size(
    agent: AgentSpec, demonstration_steps: int, field: str, context: _JobContext
) -> None:
    spaces, teachers = context.spaces, agent.teachers or []
    agent_count = agent.population + sum(getattr(teacher, "count", 0) for teacher in teachers)
    agent_bytes = memory_limits.estimate_agent_bytes(agent, spaces)
    demonstration_bytes = demonstration_steps * (
        4 * spaces.observation.size + agent_count * spaces.row_bytes
    )
    memory_limits.check_memory(agent_count * agent_bytes + demonstration_bytes, field)
    if (
        context.spec.keep == "full"
        and memory_limits.estimate_max_replay_bytes(agent, spaces) > MAX_KEPT_BYTES
    ):
        limit = f"{MAX_KEPT_BYTES // 2**20} MiB"
        raise InvalidInput.at("keep", f"a replay that is kept may have {limit}; lower replay_size")


def _extend_recording(teacher: TeacherSpec, steps: int) -> TeacherSpec:
    if isinstance(teacher, RecordedTeacher) and "steps" not in teacher.model_fields_set:
        return teacher.model_copy(update={"steps": min(max(steps, teacher.steps), 10**6)})
    return teacher


def _load_initial_agent(agent: str, field: str, spec: TrainSpec, inputs: Inputs) -> SavedAgent:
    """One saved agent for all seeds, or else `agent/seed` for each."""
    try:
        return inputs.load_agent(agent, field)
    except InvalidInput as error:
        try:
            first = inputs.load_agent(f"{agent}/{spec.seed_list[0]}", field)
        except InvalidInput:
            raise error from None
    for seed in spec.seed_list[1:]:
        inputs.load_agent(f"{agent}/{seed}", field)
    return first


def _check_teacher(teacher: TeacherSpec, field: str, context: _JobContext) -> int:
    """Returns how many steps it has to show."""
    spec, task, spaces, inputs = context
    if isinstance(teacher, DatasetTeacher):
        source_field = f"{field}.{'id' if teacher.id else 'path'}"
        dataset = inputs.load_dataset(teacher, field)
        dataset.check_group_column(teacher.group_column, field)
        dataset.check_fits(spaces, source_field)
        if len(dataset.steps.actions) == 0:
            raise InvalidInput.at(source_field, "the dataset is empty")
        return len(dataset.steps.actions)
    if teacher.kind == "live":
        raise InvalidInput.at(field, "live teachers are for step control; use kind dataset")
    if task is None:
        raise InvalidInput.at(field, f"{teacher.kind} needs an environment; use kind dataset")
    if isinstance(teacher, ExtensionTeacher) and teacher.kind not in RECORDERS:
        advice = format_suggestion(teacher.kind, RECORDERS, "add it with --env-module")
        raise InvalidInput.at(f"{field}.kind", f"unknown teacher {teacher.kind!r}; {advice}")
    if teacher.kind == "expert" and task.create_expert_env(0) is None:
        advice = "use kind experienced, agent or dataset"
        raise InvalidInput.at(field, f"{spec.env and spec.env.id} has no built-in expert; {advice}")
    if teacher.kind == "compass" and not isinstance(task, ForagingTask):
        raise InvalidInput.at(field, "compass walks need the foraging grid")
    if isinstance(teacher, AgentTeacher):
        teacher_spaces = inputs.load_agent(teacher.id, f"{field}.id").description.spaces
        spaces.check_compatible(teacher_spaces, f"{field}.id", "the saved agent")
    return getattr(teacher, "steps", 0)


def _pair_clones(agents: dict[str, AgentSpec], has_explicit_demos: set[str]) -> None:
    """Under the paper's preset, BC gets what the first SLDRL agent with its teachers watched."""
    watchers = {name: agent for name, agent in agents.items() if agent.algorithm == "sldrl"}
    for name, agent in agents.items():
        if not isinstance(agent, BcSettings):
            continue
        if agent.preset == "paper" and name not in has_explicit_demos:
            agent.demos_from = next(
                (n for n, w in watchers.items() if _have_same_teachers(w, agent)), None
            )
        if agent.demos_from is not None:
            if agent.demos_from not in watchers:
                advice = format_suggestion(agent.demos_from, watchers) if watchers else "add one"
                message = f"no sldrl agent is named {agent.demos_from!r}; {advice}"
                raise InvalidInput.at(f"agents.{name}.demos_from", message)
            agent.demo_steps, agent.teachers = None, watchers[agent.demos_from].teachers


def _have_same_teachers(a: AgentSettings, b: AgentSettings) -> bool:
    first, second = ([teacher.model_dump() for teacher in each.teachers or ()] for each in (a, b))
    return first == second


def _resolve_pairs(spec: TrainSpec, agents: dict[str, AgentSpec]) -> list[tuple[str, str]]:
    if spec.compare is None:
        pairs = [(b, a) for a, b in itertools.combinations(agents, 2)]
        return pairs if len(agents) <= 6 else pairs[: len(agents) - 1]
    for name in itertools.chain(*spec.compare):
        if name not in agents:
            raise InvalidInput.at(
                "compare", f"no agent is named {name!r}; {format_suggestion(name, agents)}"
            )
    return spec.compare
