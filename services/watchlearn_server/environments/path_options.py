"""Refuses the options of a request that could make an environment open a path."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from pydantic import JsonValue

from watchlearn.errors import InvalidInput

_PATH_OPTION = re.compile(r"(file(name)?|path|dir(ectory)?|folder|ur[il])s?$", re.IGNORECASE)
_PATH_TEXT = re.compile(r"[/\\]|^~\w*$|\w\.[a-z][a-z0-9]{1,4}$")


def check_path_options(options: dict[str, JsonValue], allowed_directories: Sequence[Path]) -> None:
    """Native code opens files unobserved, so the test is on the strings, at any depth."""
    roots = [directory.resolve() for directory in allowed_directories]
    if Path("/") in roots:
        return
    for field, name, text in _iterate_strings(options, "env.options", ""):
        if _is_path_like(name, text) and not _is_inside(text, roots):
            raise InvalidInput.at(
                field,
                "this could be a path, and the service opens only absolute paths in the "
                "directories that its operator lists in WATCHLEARN_ENV_PATHS",
            )


def _iterate_strings(value: JsonValue, field: str, name: str) -> Iterator[tuple[str, str, str]]:
    """Yield each string and each key, with its field and the name of the option that holds it."""
    if isinstance(value, str):
        yield field, name, value
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _iterate_strings(item, f"{field}.{index}", name)
    elif isinstance(value, dict):
        for key, item in value.items():
            if name:  # The top level's keys are parameter names.
                yield field, name, key
            yield from _iterate_strings(item, f"{field}.{key}", key or name or "?")


def _is_path_like(name: str, text: str) -> bool:
    last_word = re.split(r"[_\W]|(?<=[a-z])(?=[A-Z])", name)[-1]
    has_path_name = _PATH_OPTION.match(last_word) or last_word.lower() in ("filepath", "fname")
    return bool(text) and bool(has_path_name or _PATH_TEXT.search(text) or os.path.lexists(text))


def _is_inside(text: str, roots: Sequence[Path]) -> bool:
    if "\0" in text or not Path(text).is_absolute():
        return False
    resolved = Path(os.path.realpath(text))
    return any(resolved.is_relative_to(root) for root in roots)
