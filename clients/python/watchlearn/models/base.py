"""What all input models share: strictness, field types and readable errors."""

from __future__ import annotations

import difflib
import functools
import operator
import unicodedata
from collections.abc import Iterable
from typing import Annotated, Any, TypeVar, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    TypeAdapter,
    ValidationError,
    model_validator,
)
from pydantic_core import PydanticCustomError

from watchlearn.errors import InvalidInput

T = TypeVar("T")
MAX_STEPS = 10**9
EXTENSION = "your/own"  # A name with a slash refers to an extension from --env-module.


def format_suggestion(word: str, known: Iterable[str], otherwise: str = "") -> str:
    """Return a hint for an unknown `word`: its close matches in `known`, or else all of them."""
    choices = {choice.lower(): choice for choice in known}
    matches = difflib.get_close_matches(word.lower(), choices, n=3, cutoff=0.75)
    if matches:
        return f"did you mean {' or '.join(choices[choice] for choice in matches)}?"
    return otherwise or f"choose from {', '.join(choices.values())}"


class Input(BaseModel):
    """A model of user input. Unknown fields are errors."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_fields(cls, data: Any) -> Any:
        for key in data if isinstance(data, dict) else ():
            if key not in cls.model_fields:
                name = str(key).encode(errors="replace").decode()
                context = {"field": name, "hint": format_suggestion(name, cls.model_fields)}
                raise PydanticCustomError("unknown_field", "unknown field; {hint}", context)
        return data

    def to_wire(self) -> dict[str, Any]:
        """Serialise only the fields that were set. Presets and saved agents supply the rest."""
        return self.model_dump(mode="json", exclude_unset=True)

    def model_post_init(self, context: Any, /) -> None:
        # A union's discriminator field always counts as set.
        self.model_fields_set.update({"kind", "algorithm"} & type(self).model_fields.keys())


def _reject_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number, not true or false")
    return value


def _validate_name(name: str) -> str:
    if (
        any(unicodedata.category(each) in ("Cc", "Cs") for each in name)
        or "/" in name
        or name.strip(". ") == ""
    ):
        raise ValueError("a name needs a letter or sign, and takes no slash or control character")
    return name


Integer = Annotated[int, BeforeValidator(_reject_boolean)]
Real = Annotated[float, BeforeValidator(_reject_boolean)]
Count = Annotated[int, Field(ge=1, le=MAX_STEPS), BeforeValidator(_reject_boolean)]
Probability = Annotated[float, Field(ge=0, le=1), BeforeValidator(_reject_boolean)]
Seed = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_reject_boolean)]
Name = Annotated[str, Field(min_length=1, max_length=100), AfterValidator(_validate_name)]


class JobSpec(Input):
    kind: str
    name: Name | None = None
    """A label for lists and reports."""

    @property
    def summary(self) -> str:
        return ""


def parse(adapter: TypeAdapter[T], data: Any, within: str = "") -> T:
    """Validate `data`, or raise `InvalidInput` naming every invalid field."""
    try:
        return adapter.validate_python(data)
    except ValidationError as error:
        raise convert_validation_errors(error.errors(), within) from None


def convert_validation_errors(errors: Iterable[Any], within: str = "") -> InvalidInput:
    """Convert pydantic's validation errors to one `InvalidInput`."""
    problems = []
    for error in errors:
        location = [within, *error["loc"], error.get("ctx", {}).get("field", "")]
        # Union branches are tagged "<<name", which is not part of the field's path.
        field = ".".join(str(p) for p in location if p != "" and not _is_tag(p)) or "spec"
        problems.append({"field": field, "message": error["msg"].removeprefix("Value error, ")})
    return InvalidInput("\n".join(f"{p['field']}: {p['message']}" for p in problems), problems)


def _is_tag(part: object) -> bool:
    return isinstance(part, str) and part.startswith("<<")


def create_tagged_union(union: Any, field: str, default: str | None = None) -> Any:
    """Create a union discriminated by `field`, which reports only the selected model's errors."""
    models = {model.model_fields[field].default: model for model in get_args(union)}

    def get_tag(data: Any) -> str:
        value = data.get(field, default) if isinstance(data, dict) else getattr(data, field, None)
        is_extension = isinstance(value, str) and "/" in value and EXTENSION in models
        return f"<<{EXTENSION if is_extension else value}"

    names = ", ".join(name for name in models if name != EXTENSION)
    branches = [Annotated[model, Tag(f"<<{value}")] for value, model in models.items()]
    discriminator = Discriminator(
        get_tag,
        custom_error_type="unknown_choice",
        custom_error_message=f"{field} should be one of {names}",
    )
    return Annotated[functools.reduce(operator.or_, branches), discriminator]
