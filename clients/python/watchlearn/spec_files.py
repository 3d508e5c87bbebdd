"""Reading a spec from a file, a request's body or a dictionary."""

import json
import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import MappingNode, SequenceNode

from watchlearn.errors import Error, InvalidInput, LimitExceeded
from watchlearn.models.base import JobSpec, parse
from watchlearn.models.specs import SPEC, Spec, TrainSpec
from watchlearn.yaml_text import convert_yaml_error

SpecLike = Spec | Mapping[str, Any] | str | os.PathLike[str]

MAX_BYTES = 2**20
MAX_YAML_BYTES = 2**17  # It is a hundred times slower to read than JSON.
MAX_YAML_ITEMS = 4000
MAX_DEPTH = 16
MAX_VALUES = 250_000


def load_spec(source: SpecLike) -> Spec:
    """Validate a spec given as a model, as a dictionary, or as the path of a YAML or JSON file."""
    if isinstance(source, JobSpec):
        return source
    if isinstance(source, Mapping):
        return parse(SPEC, dict(source))
    try:
        with Path(source).open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InvalidInput(f"cannot read the spec {source}: {error.strerror}") from None
    spec = decode_spec(content, is_json=Path(source).suffix.lower() == ".json")
    for teacher in spec.files() if isinstance(spec, TrainSpec) else ():
        teacher.path = _find_beside_spec(str(teacher.path), Path(source))
    if spec.kind == "bandit-fit":
        spec.trials = _find_beside_spec(spec.trials, Path(source))
    return spec


def _find_beside_spec(path: str, spec_path: Path) -> str:
    """A file in the working directory has priority over one beside the spec."""
    relative_path = spec_path.parent / path
    return str(relative_path) if relative_path.exists() and not Path(path).exists() else path


def decode_spec(content: bytes, is_json: bool) -> Spec:
    return parse(SPEC, decode(content, is_json))


def decode(content: bytes, is_json: bool) -> dict[str, Any]:
    if len(content) > MAX_BYTES:
        raise LimitExceeded(f"a spec may have {MAX_BYTES:,} bytes at most")
    try:
        if is_json:
            data = json.loads(content, object_pairs_hook=_reject_duplicate_keys)
        else:
            data = _parse_yaml(content)
    except RecursionError:
        raise LimitExceeded(f"a spec may be nested {MAX_DEPTH} deep at most") from None
    except Error:
        raise
    except MarkedYAMLError as error:
        raise convert_yaml_error(error, content) from None
    except Exception as error:  # The YAML parser raises many exception types.
        reason = str(error).split("\nTo suppress")[0].strip()
        raise InvalidInput(
            f"the spec is not valid {'JSON' if is_json else 'YAML'}: {reason}"
        ) from None
    if not isinstance(data, dict):
        raise InvalidInput("a spec is a set of fields, such as `env: foraging` and `steps: 10000`")
    _check_size(data, _get_child_values, MAX_DEPTH)
    try:
        json.dumps(data, ensure_ascii=False, default=str, skipkeys=True).encode()
    except ValueError:
        raise InvalidInput(
            "the spec has an invalid Unicode escape, or a number with too many digits"
        ) from None
    return data


def _parse_yaml(content: bytes) -> Any:
    yaml, root = _compose_yaml(content)
    return root and yaml.constructor.construct_document(root)


def add_lines(error: InvalidInput, content: bytes) -> None:
    """Give each problem the `line` of its field, or of its nearest ancestor in the spec."""
    if len(content) > MAX_YAML_BYTES // 8:  # A spec of this size is generated, and slow to parse.
        return
    try:
        _, root = _compose_yaml(content)
    except Exception:
        return
    for problem in error.problems:
        node, remaining_path = root, problem["field"] + "."
        while entry := next(
            (e for e in _get_entries(node) if remaining_path.startswith(f"{e[0]}.")), None
        ):
            name, mark, node = entry
            problem["line"], remaining_path = (
                str(mark.line + 1),
                remaining_path.removeprefix(f"{name}."),
            )


def _get_entries(node: Any) -> list[tuple[object, Any, Any]]:
    if isinstance(node, MappingNode):
        return [(key.value, key.start_mark, value) for key, value in node.value]
    return [(i, item.start_mark, item) for i, item in enumerate(_get_child_nodes(node))]


def _compose_yaml(content: bytes) -> tuple[YAML, Any]:
    if len(content) > MAX_YAML_BYTES:
        raise LimitExceeded(f"a spec in YAML may have {MAX_YAML_BYTES:,} bytes at most; use JSON")
    if sum(map(content.count, (b",", b"\n", b"[", b"{", b"- "))) > MAX_YAML_ITEMS:
        raise LimitExceeded(f"a spec in YAML may have {MAX_YAML_ITEMS:,} items at most; use JSON")
    yaml = YAML(typ="safe", pure=True)
    yaml.max_depth = MAX_DEPTH + 1
    root = yaml.compose(content)
    _check_size(root, _get_child_nodes, 2 * MAX_DEPTH)  # Before merge keys multiply it.
    return yaml, root


def _get_child_nodes(node: Any) -> Collection[Any]:
    if isinstance(node, MappingNode):
        return [each for pair in node.value for each in pair]
    return node.value if isinstance(node, SequenceNode) else ()


def _get_child_values(value: Any) -> Collection[Any]:
    return value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise ValueError(f"{key!r} is given twice")
        fields[key] = value
    return fields


def _check_size(data: Any, get_children: Callable[[Any], Collection[Any]], depth: int) -> None:
    """Limit size and depth: YAML aliases can expand a small file to a huge or cyclic value."""
    level, count = [data], 0
    for _ in range(depth):
        next_level: list[Any] = []
        for each in level:
            next_level += get_children(each)
            if count + len(next_level) > MAX_VALUES:
                raise LimitExceeded(f"a spec may hold {MAX_VALUES:,} values at most")
        level, count = next_level, count + len(next_level)
    if level:
        raise LimitExceeded(f"a spec may be nested {MAX_DEPTH} deep at most")
