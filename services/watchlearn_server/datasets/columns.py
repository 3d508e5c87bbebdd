"""Assigns roles to a file's columns by their names, and records why the others have none."""

import re
from collections.abc import Sequence

from watchlearn.errors import InvalidInput
from watchlearn.models.base import format_suggestion
from watchlearn.models.datasets import Layout, abbreviate_names
from watchlearn_server.datasets.table import Column
from watchlearn_server.sheets import normalize_key

NEXT_OBSERVATION = "next observation"
EPISODE_ID_PATTERN = r"(eps?|episodes?|traj|trajectory)_?(ids?|index|idx|number|num|no)?"
ENV_ID_PATTERN = r"env_?(ids?|index|idx|number|num|no)?|agent_index"
# Matched against normalized names. Of a role's patterns, the first that matches any name decides.
ROLE_PATTERNS = {
    "observation": [r"obs(ervations?)?(_.+|\d*)", r"states?_?\d*"],
    "action": [r"act(ion)?s?_?\d*"],
    "episode": [f"{EPISODE_ID_PATTERN}|{ENV_ID_PATTERN}"],
    "reward": [r"rew(ard)?s?", r"next_reward"],
    "time": [r"(date_?)?time_?(stamps?)?_?(s|sec|ms|ns)?"],
    "done": [
        r"(is_|next_)?(dones?|terminals?|(termin|trunc)at(ed|ion)s?|timeouts?)"
        r"|(is_)?last|episode_ends?"
    ],
    "start": [r"episode_?starts?|is_first"],
    "step": [r"(time_?)?steps?|frame_index"],
    "group": [],
}
_NEXT_MARKER = re.compile(r"(^|_)(next|nxt|new|prime|after|tp1|t_plus_1)(?=_|$)")
_PREVIOUS_MARKER = re.compile(r"(^|_)(prev|previous|last|old|before)(?=_|$)")
_CURRENT_MARKER = re.compile(r"_t(?=_|$)")


def normalize_name(name: str) -> str:
    """In lower case, with one underscore for each run of punctuation."""
    return re.sub(r"[\W_]+", "_", name.casefold().replace("t+1", "tp1")).strip("_")


def split_name(name: str) -> list[str]:
    """Its words and numbers, in lower case."""
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).casefold())


def get_numbers(name: str) -> list[int]:
    """A sort key that puts obs_2 before obs_10."""
    return [int(digits) for digits in re.findall(r"\d{1,18}", name)]


def is_numbered(names: Sequence[str]) -> bool:
    """Whether the names differ only in a trailing number."""
    stems = {normalize_key(name).rstrip("0123456789") for name in names}
    return len(stems) == 1 and all(normalize_key(name)[-1:].isdigit() for name in names)


def _is_observation_name(normalized_name: str) -> bool:
    return any(re.fullmatch(pattern, normalized_name) for pattern in ROLE_PATTERNS["observation"])


class ColumnMapping:
    """Each role's column indices. Later checks on the data may exclude inferred columns."""

    def __init__(self, columns: Sequence[Column], layout: Layout) -> None:
        self.columns = columns
        self.explicit_names = {role: names for role, names in layout.columns if names}
        self.roles = {
            role: [index for name in names for index in self._find_named(name)]
            for role, names in self.explicit_names.items()
        }
        explicit = {index for indices in self.roles.values() for index in indices}
        self._reasons = dict.fromkeys(self._find_next_observations(), NEXT_OBSERVATION)
        self._reasons |= {i: each.exclusion for i, each in enumerate(columns) if each.exclusion}
        candidates = {
            index: normalize_name(column.root)
            for index, column in enumerate(columns)
            if index not in explicit and index not in self._reasons
        }
        self.roles = {
            role: self.roles[role] if role in self.roles else self._infer_role(role, candidates)
            for role in ROLE_PATTERNS
        }
        # A `state` column beside `obs`: it has no role, but could be what preceded the action.
        self.alternative_observations = [
            index
            for index, name in candidates.items()
            if _is_observation_name(name) and index not in self.roles["observation"]
        ]

    def _find_named(self, name: str) -> list[int]:
        """By its exact name, else ignoring case and punctuation, else as a group's members."""
        columns, key = list(enumerate(self.columns)), normalize_key(name)
        return (
            [index for index, column in columns if column.name == name]
            or [index for index, column in columns if normalize_key(column.name) == key]
            or [
                index
                for index, column in columns
                if column.group and normalize_key(column.group) == key
            ]
        )

    def _find_next_observations(self) -> list[int]:
        """Columns named as an observation with a marker, such as new_obs, obs_x_next or obs_."""
        names = {column.name for column in self.columns}
        current_names = {_CURRENT_MARKER.sub("", normalize_name(name)) for name in names}
        indices = []
        for index, column in enumerate(self.columns):
            normalized_name = normalize_name(column.name)
            unmarked = _NEXT_MARKER.sub("", normalized_name).strip("_")
            if unmarked == normalized_name:
                unprimed = column.name.rstrip("_'\N{PRIME}")
                is_next = unprimed != column.name and unprimed in names
            else:
                is_next = (
                    unmarked in current_names
                    or bool(_NEXT_MARKER.match(normalized_name))
                    or bool(re.fullmatch(r"[a-z]+[_\d]*", unmarked))
                )
            if is_next and _is_observation_name(unmarked):
                indices.append(index)
        return indices

    def _infer_role(self, role: str, candidates: dict[int, str]) -> list[int]:
        for pattern in ROLE_PATTERNS[role]:
            if indices := [i for i, name in candidates.items() if re.fullmatch(pattern, name)]:
                if is_numbered([self.columns[index].name for index in indices]):
                    indices.sort(key=lambda index: get_numbers(self.columns[index].name))
                return indices
        return []

    def validate(self) -> None:
        """Raises `InvalidInput` for a name that is unknown, missing or ambiguous."""
        names = [column.name for column in self.columns if column.name]
        available = f"the columns are {abbreviate_names(names, 40)}"
        for role, explicit_names in self.explicit_names.items():
            for name in explicit_names:
                if not self._find_named(name):
                    advice = format_suggestion(name, names, available)
                    raise create_role_error(role, f"none is named {name!r}; {advice}")
        for role in "observation", "action":
            if not self.roles[role]:
                excluded = "".join(
                    f"; {self.columns[index].name} is left out: {reason}"
                    for index, reason in list(self._reasons.items())[:3]
                )
                message = f"say which columns hold the {role}; {available}{excluded}"
                raise create_role_error(role, message)
        for role in self.roles:
            self._check_unambiguous(role)

    def _check_unambiguous(self, role: str) -> None:
        names = self.get_names(role)
        roots = {self.columns[index].root for index in self.roles[role]}
        is_inferred = not self.is_explicit(role)
        has_duplicates = len(set(map(normalize_key, names) if is_inferred else names)) < len(names)
        takes_one = role in ("reward", "time") or (
            role == "action" and is_inferred and not all(map(get_numbers, roots))
        )
        if has_duplicates or (takes_one and len(roots) > 1):
            raise create_role_error(
                role, f"it could be {' and '.join(names[:5])}; name or rename one"
            )
        if role == "observation" and is_inferred:
            self._check_precedes_action(names)

    def _check_precedes_action(self, names: list[str]) -> None:
        """In a log of (prev_obs, action, obs), `obs` is the next observation."""
        previous_names = {
            _PREVIOUS_MARKER.sub("", normalized_name).strip("_"): column.name
            for column in self.columns
            if _PREVIOUS_MARKER.search(normalized_name := normalize_name(column.name))
        }
        markers = set(previous_names.values())
        current = [name for name in names if name not in markers]
        has_previous = current and all(normalize_name(name) in previous_names for name in current)
        if has_previous and NEXT_OBSERVATION not in self._reasons.values():
            previous = previous_names[normalize_name(current[0])]
            raise create_leak_error(current[0], f": the file also has {previous}")
        for name in names:
            if re.match(r"obs(ervations?)?_next_", normalize_name(name)):
                raise create_leak_error(name)

    def is_explicit(self, role: str) -> bool:
        return role in self.explicit_names

    def get_names(self, role: str) -> list[str]:
        return [self.columns[index].name for index in self.roles[role]]

    def matches_pattern(self, index: int, pattern: str) -> bool:
        return bool(re.fullmatch(pattern, normalize_name(self.columns[index].root)))

    def exclude(self, role: str, index: int, reason: str) -> None:
        self.roles[role].remove(index)
        self._reasons[index] = reason

    def get_unused_columns(self) -> dict[str, str]:
        used = {index for indices in self.roles.values() for index in indices}
        return {
            column.name: self._reasons.get(index, "no role")
            for index, column in enumerate(self.columns)
            if index not in used and column.name
        }


def map_columns(columns: Sequence[Column], layout: Layout) -> ColumnMapping:
    mapping = ColumnMapping(columns, layout)
    mapping.validate()
    return mapping


def create_role_error(role: str, message: str) -> InvalidInput:
    return InvalidInput.at(f"columns.{role}", message)


def create_leak_error(name: str, evidence: str = "") -> InvalidInput:
    return create_role_error(
        "observation",
        f"{name} could be an input, or the next observation, which reveals the action{evidence}; "
        "name the columns that were observed before the action",
    )
