"""The registry of users' torch modules. A spec names one, and never supplies its code."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from watchlearn.errors import InvalidInput
from watchlearn.models.agents import AgentSettings
from watchlearn.models.base import format_suggestion
from watchlearn.models.spaces import Spaces
from watchlearn.models.specs import FACTORY

if TYPE_CHECKING:
    from watchlearn_server.networks.torch_extractor import FeatureExtractor

# A `torch.nn.Module` to copy, or a function from a Gymnasium observation space to a new one.
type ModuleSource = Callable[..., Any]

FEATURE_EXTRACTORS: dict[str, ModuleSource] = {}
_in_process_source: ContextVar[ModuleSource | None] = ContextVar("extractor", default=None)


@contextlib.contextmanager
def use_feature_extractor(source: ModuleSource | None) -> Iterator[None]:
    """Within the block and in this thread, a name that starts with FACTORY refers to `source`."""
    token = _in_process_source.set(source)
    try:
        yield
    finally:
        _in_process_source.reset(token)


def get_feature_extractor(
    name: str, spaces: Spaces, field: str = "feature_extractor"
) -> FeatureExtractor:
    """Raises InvalidInput at `field` if `name` is unknown, or its module does not fit `spaces`."""
    is_in_process = name.startswith(FACTORY)
    source = _in_process_source.get() if is_in_process else FEATURE_EXTRACTORS.get(name)
    if source is None and is_in_process:
        advice = "pass it again as `feature_extractor=`"
        raise InvalidInput.at(field, f"{name!r} was passed to watchlearn.run; {advice}")
    if source is None:
        advice = format_suggestion(name, FEATURE_EXTRACTORS, "register it with --env-module")
        raise InvalidInput.at(field, f"unknown feature extractor {name!r}; {advice}")
    from watchlearn_server.networks.torch_extractor import FeatureExtractor  # Slow to import.

    try:
        return FeatureExtractor(name, source, spaces.observation)
    except InvalidInput as error:
        raise InvalidInput.at(field, str(error)) from error


def resolve_feature_extractor(given: AgentSettings, spaces: Spaces, field: str) -> dict[str, Any]:
    """The settings that follow from an agent's extractor, which defaults to the in-process one."""
    name, source = given.feature_extractor, _in_process_source.get()
    if source is not None and "feature_extractor" not in given.model_fields_set:
        name = (FACTORY + getattr(source, "__name__", type(source).__name__))[:200]
    if name is None:
        return {}
    if given.conv:
        raise InvalidInput.at(f"{field}.conv", f"the feature extractor {name!r} replaces it")
    get_feature_extractor(name, spaces, f"{field}.feature_extractor")
    return {"feature_extractor": name, "conv": []}
