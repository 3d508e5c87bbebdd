"""Creating an agent for step control, where the caller has the environment."""

from watchlearn.errors import InvalidInput, NotFound
from watchlearn.models.agents import AGENT_SPEC
from watchlearn.models.base import parse
from watchlearn.models.resources import AgentDescription, NewAgent
from watchlearn.models.spaces import Spaces
from watchlearn.models.teachers import DatasetTeacher, LiveTeacher, TeacherSpec
from watchlearn_server.agents import presets
from watchlearn_server.agents.base import AgentContext, OffPolicyAgent
from watchlearn_server.agents.registry import create_agent, resolve_teachers
from watchlearn_server.buffers.demonstrations import create_demonstration_buffer
from watchlearn_server.datasets.dataset import check_column_order
from watchlearn_server.jobs.base import Inputs, ResourceLoader
from watchlearn_server.serialization.agent_files import SavedAgent, save_agent


def build_named_agent(new: NewAgent, loader: ResourceLoader) -> tuple[AgentDescription, bytes]:
    given, spaces, initial_agent = new.settings, new.spaces, None
    for name in ("sweep", "demos_from"):
        if getattr(given, name, None):
            raise InvalidInput.at(f"settings.{name}", "only a train job takes this")
    if "env_count" in given.model_fields_set and given.env_count > 1:
        raise InvalidInput.at("settings.env_count", "only a train job takes this; use connect_many")
    if given.population > 1:
        raise InvalidInput.at(
            "settings.population", "make each member, with the others as teachers"
        )
    if given.start_from is not None:
        initial_agent = Inputs(loader).load_agent(given.start_from, "settings.start_from")
        spaces = spaces or initial_agent.description.spaces
        spaces.check_compatible(
            initial_agent.description.spaces, "settings.start_from", "the saved agent"
        )
        if not spaces.has_same_encoding(initial_agent.description.spaces):
            spaces = Spaces(
                observation=initial_agent.description.spaces.observation, action=spaces.action
            )
        given = parse(AGENT_SPEC, initial_agent.merge_settings(given, "settings"), "settings")
    if spaces is None:
        raise InvalidInput.at("spaces", "give the observation and action spaces")
    # No cell size is known here, even for an agent that a job trained on a grid.
    if initial_agent and getattr(given, "matching", None) == "neighbours":
        given = given.model_copy(update={"matching": "cosine"})
    settings = presets.resolve_settings(given, presets.TaskInfo(spaces), "settings")
    settings.teachers = resolve_teachers(settings, [], "settings")
    for i, teacher in enumerate(settings.teachers):
        _check_teacher(teacher, f"settings.teachers.{i}", new.name, spaces, loader)
    files = [teacher for teacher in settings.teachers if isinstance(teacher, DatasetTeacher)]
    datasets = {t.label: Inputs(loader).load_dataset(t, "settings.teachers") for t in files}
    check_column_order(datasets, spaces, "settings.teachers")
    settings.start_from, settings.env_count = None, 1
    is_background = getattr(settings, "background", False)
    if is_background and getattr(settings, "handover", None) == "weights":
        raise InvalidInput.at("settings.background", "does not go with `handover: weights`")
    context = AgentContext(spaces, create_demonstration_buffer([], spaces, new.seed), new.seed)
    agent = (initial_agent.load_agent if initial_agent else create_agent)(settings, context)
    if is_background and not isinstance(agent, OffPolicyAgent):
        message = f"{settings.algorithm} has no `split_learner`, which this needs"
        raise InvalidInput.at("settings.background", message)
    description = AgentDescription(settings=settings, spaces=spaces, seed=new.seed)
    if initial_agent:
        description.steps, description.env = (
            initial_agent.description.steps,
            initial_agent.description.env,
        )
    return description, save_agent(agent, description, with_replay=True)


def _check_teacher(
    teacher: TeacherSpec, field: str, name: str, spaces: Spaces, loader: ResourceLoader
) -> None:
    if isinstance(teacher, DatasetTeacher):
        dataset = Inputs(loader).load_dataset(teacher, field)
        dataset.check_group_column(teacher.group_column, field)
        dataset.check_fits(spaces, f"{field}.id")
    elif not isinstance(teacher, LiveTeacher):
        advice = "use kind live or dataset"
        raise InvalidInput.at(field, f"{teacher.kind} needs an environment of its own; {advice}")
    elif teacher.agent == name:
        raise InvalidInput.at(f"{field}.agent", "an agent cannot watch itself")
    elif teacher.agent is not None:
        try:
            other = SavedAgent.parse(loader.load_agent_file(teacher.agent))
        except NotFound:  # Of two agents that watch each other, one is made first.
            return
        spaces.check_teacher_spaces(other.description.spaces, f"{field}.agent", "that agent")
