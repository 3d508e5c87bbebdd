"""What a kind of job provides: spec -> shards -> result. It knows nothing of who runs it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from watchlearn.callbacks import EvaluationCallback
from watchlearn.errors import InvalidInput, NotFound
from watchlearn.models.resources import AgentDescription
from watchlearn.models.results import Result, Run
from watchlearn.models.teachers import DatasetTeacher
from watchlearn_server.datasets.dataset import Dataset
from watchlearn_server.serialization.agent_files import SavedAgent
from watchlearn_server.serialization.checkpoints import Pages


class ResourceLoader(Protocol):
    """Finds the agents and files that a spec names. Each raises `NotFound`."""

    def load_agent_file(self, agent: str) -> bytes: ...
    def load_dataset_file(self, teacher: DatasetTeacher) -> bytes: ...
    def load_trial_file(self, name: str) -> bytes: ...


class Inputs(dict[str, bytes]):
    """Copies of what a spec names, taken at submission, so that nothing changes under a job."""

    def __init__(self, loader: ResourceLoader) -> None:
        super().__init__()
        self._loader = loader

    def load_agent(self, agent: str, field: str) -> SavedAgent:
        try:
            file = self[f"agent:{agent}"] = self._loader.load_agent_file(agent)
            return SavedAgent.parse(file)
        except (NotFound, InvalidInput) as error:
            raise InvalidInput.at(field, str(error)) from error

    def load_dataset(self, teacher: DatasetTeacher, field: str) -> Dataset:
        field = f"{field}.{'id' if teacher.id else 'path'}"
        try:
            if teacher.key not in self:
                self[teacher.key] = self._loader.load_dataset_file(teacher)
        except (NotFound, InvalidInput) as error:
            raise InvalidInput.at(field, str(error).removeprefix("file: ")) from error
        return Dataset.decode(self[teacher.key])

    def load_trial_file(self, name: str, field: str) -> bytes:
        """Not copied: a plan keeps what it reads from it."""
        try:
            return self._loader.load_trial_file(name)
        except NotFound as error:
            raise InvalidInput.at(field, str(error)) from error


class OutputAgent(NamedTuple):
    name: str
    description: AgentDescription
    file: bytes


class Output(NamedTuple):
    data: bytes  # For the plan's `summarize`.
    agents: Sequence[OutputAgent] = ()


class Shard(ABC):
    """A piece of a job whose outcome depends neither on its worker nor on resumptions."""

    progress = 0.0  # From 0 to 1.
    on_evaluation: EvaluationCallback | None = None  # Its runner may set it.

    @abstractmethod
    def run_in_chunks(self) -> Iterator[bool]:
        """Yield every few hundredths of a second: whether `create_checkpoint` may be called."""

    @abstractmethod
    def get_output(self) -> Output:
        """Once `run_in_chunks` has ended."""

    def get_curves(self) -> dict[str, Run]:
        """Each agent's scores so far, for those who watch the job live."""
        return {}

    def create_checkpoint(self) -> Pages:
        """The pages that changed since the last checkpoint."""
        raise NotImplementedError


class Plan(ABC):
    """A resolved spec, cut into shards."""

    shards: int
    releases_gil: bool  # Whether threads are enough to use every core.
    env: str | None = None  # What a worker needs for it: an environment, and perhaps a GPU.
    gpu = False
    metric = "return"
    submitted_spec: bytes | None = None  # As JSON.
    max_parallel_shards = 2**31  # Shards that one machine's memory holds.

    @abstractmethod
    def __init__(self, spec: Any, inputs: Mapping[str, bytes]) -> None: ...

    @staticmethod
    @abstractmethod
    def resolve(spec: Any, inputs: Inputs) -> Any:
        """Fill in every default and gather the inputs, or raise `InvalidInput`."""

    @abstractmethod
    def open(self, shard: int, checkpoint: Pages) -> Shard:
        """Start a shard, or resume it from all the pages that its checkpoints wrote."""

    @abstractmethod
    def summarize(self, outputs: Sequence[bytes]) -> Result: ...
