"""Writing YAML, and explaining its syntax errors."""

import io
import re
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import DuplicateKeyError
from ruamel.yaml.error import MarkedYAMLError

from watchlearn.errors import InvalidInput

_BRACKETS = {
    "while parsing a flow sequence": ("[", "]"),
    "while parsing a flow mapping": ("{", "}"),
}
_MISSING_COLON = "a field needs a colon and a space after its name, as in `steps: 1000`"
_BAD_INDENTATION = "the indentation does not line up with the lines above"


def dump_yaml(data: Any) -> str:
    text, yaml = io.StringIO(), YAML(typ="safe", pure=True)
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.default_flow_style, yaml.width = None, 100
    yaml.dump(data, text)
    return text.getvalue()


def convert_yaml_error(error: MarkedYAMLError, content: bytes) -> InvalidInput:
    """Name the line to correct, which is often before the one at which the parser stopped."""
    lines = content.decode(errors="replace").split("\n")
    line_index, cause = _find_cause(error, lines)
    problem = {"field": "spec", "message": cause, "line": str(line_index + 1)}
    return InvalidInput(f"the spec is not valid YAML: line {line_index + 1}: {cause}", [problem])


def _find_cause(error: Any, lines: list[str]) -> tuple[int, str]:
    """Return the index of the faulty line, and a description of the fault."""
    mark, problem = error.problem_mark or error.context_mark, error.problem or error.context
    index = min(mark.line, len(lines) - 1)
    previous_index = _find_previous_line(lines, index)
    is_line_start = not lines[index][: mark.column].strip()
    if isinstance(error, DuplicateKeyError):
        name = problem.partition(" with value")[0].removeprefix("found ")
        return index, f"{name}; remove this one or the earlier one"
    if "'\\t'" in problem:
        return index, "YAML does not allow a tab here; use spaces"
    if error.context == "while scanning a simple key":
        return error.context_mark.line, _MISSING_COLON
    if error.context == "while scanning a quoted scalar":
        return error.context_mark.line, "a quotation mark is not closed"
    if brackets := _BRACKETS.get(error.context):
        opening, closing = brackets
        if sum(line.count(opening) - line.count(closing) for line in lines) > 0:
            return error.context_mark.line, f"a {opening} is not closed with {closing}"
        return previous_index if is_line_start else index, f"a comma or a {closing} is missing"
    if error.context == "while parsing a flow node" and "<stream end>" in problem:
        return _find_previous_line(lines, len(lines)), "a [ or a { is not closed"
    if problem.startswith(("mapping values are not allowed", "expected '<document start>'")):
        if lines[index].count(": ") > 1:
            return index, "a value that contains a colon needs quotation marks"
        if not re.search(r":(\s|$)|^\s*- ", lines[previous_index]):
            return previous_index, _MISSING_COLON
        return index, _BAD_INDENTATION
    if problem.startswith("expected <block end>"):
        return index, _BAD_INDENTATION if is_line_start else "there is extra text after the value"
    return index, problem


def _find_previous_line(lines: list[str], index: int) -> int:
    """Skip blank lines and comments. Return `index` if no other line precedes it."""
    has_content = (i for i in reversed(range(index)) if lines[i].partition("#")[0].strip())
    return next(has_content, index)
