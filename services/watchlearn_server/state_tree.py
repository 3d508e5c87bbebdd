"""The saved state of a struct, as a tree of named arrays.

A struct's `get_state()` maps stored names to arrays, records, lists, other structs and `Ring`s.
These names are the checkpoint format: they stay when a field is renamed. What is not listed, such
as settings, scratch space and caches, is not saved. A struct with no `get_state` saves every field
under its own name. A child with an empty name has the name of its parent.
"""

import enum
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

type State = Mapping[str, Any]
type NamedArrays = dict[str, NDArray[Any]]

STORED_NAMES = "stored_names"  # The key, in a record dtype's metadata, of its fields' stored names.


class Scope(enum.Flag):
    """The lifetime of an array, which decides where it is saved."""

    AGENT = enum.auto()  # In agent files. This is the default.
    REPLAY = enum.auto()  # In checkpoints, and in agent files with `keep: full`.
    RUN = enum.auto()  # In checkpoints only: it belongs to one run and its list of teachers.
    ENV = enum.auto()  # The same, for one set of environments. Each stream saves its own.
    METRICS = enum.auto()  # Sums that a trainer reads, resets and saves. See agents/metrics.py.
    ALL = AGENT | REPLAY | RUN | ENV


class Scoped(NamedTuple):
    scope: Scope
    state: Any


class Ring(NamedTuple):
    """Columns of a ring buffer. A checkpoint writes only the rows added since the previous one."""

    rows_written: NDArray[np.int64]  # One element.
    columns: State


class Leaf(NamedTuple):
    name: str
    value: NDArray[Any] | Ring  # A writable view.
    scope: Scope


def iterate_leaves(state: Any, name: str = "", scope: Scope = Scope.AGENT) -> Iterator[Leaf]:
    if hasattr(state, "get_state"):
        yield from iterate_leaves(state.get_state(), name, scope)
    elif isinstance(state, Scoped):
        yield from iterate_leaves(state.state, name, state.scope)
    elif isinstance(state, Ring) or (isinstance(state, np.ndarray) and not state.dtype.names):
        yield Leaf(name, state, scope)
    else:
        for key, child in _get_children(state).items():
            yield from iterate_leaves(child, ".".join(filter(None, (name, key))), scope)


def _get_children(state: Any) -> State:
    if isinstance(state, np.void):  # A record is the only row of its base array.
        state = state.base
    if isinstance(state, np.ndarray):
        names = (state.dtype.metadata or {}).get(STORED_NAMES, {})
        return {names.get(field, field): np.asarray(state)[field] for field in state.dtype.names}
    if isinstance(state, list):
        return {str(index): item for index, item in enumerate(state)}
    if hasattr(state, "_asdict"):
        state = state._asdict()
    return state if isinstance(state, Mapping) else {}
