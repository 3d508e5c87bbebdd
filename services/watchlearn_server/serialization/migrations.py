"""Upgrades the arrays of agent files and checkpoints from format 2 to format 3.

No algorithm knows an earlier format. An agent's arrays may stand under any prefix, such as
"0.0.agent." in a job's checkpoint, so each component is found by a name that only it has.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from watchlearn.models.spaces import Spaces, Text
from watchlearn_server.serialization.arrays import FORMAT_VERSION, pop_prefixed
from watchlearn_server.serialization.trust_migration import convert_trust_arrays, is_migrated_trust
from watchlearn_server.state_tree import NamedArrays

_WATCHING = 4
_NORMALIZE_EPSILON = 1e-8
_OBSERVATION_FIELDS = ("shift", "observations", "next_observations", "starts")


class _Component(NamedTuple):
    marker: str  # A regular expression for a name that only this component has, after its prefix.
    renames: dict[str, str]  # Regular expressions, applied in order to the names after the prefix.
    convert: Callable[[NamedArrays], None]  # Then changes those arrays in place.


def _add_action_axis(arrays: NamedArrays, pattern: str) -> None:
    """An action was an integer, and is a row."""
    for name in arrays:
        if re.fullmatch(rf"(?:{pattern})(#\d+)?", name):
            arrays[name] = arrays[name][..., None]


def _add_zeros(arrays: NamedArrays, template: str, *names: str) -> None:
    if template in arrays:
        for name in names:
            arrays.setdefault(name, np.zeros_like(arrays[template]))


def _convert_dqn(arrays: NamedArrays) -> None:
    _add_action_axis(arrays, r"learner\.replay\.actions|n_step\.actions")
    _add_zeros(arrays, "envs.decisions.reason", "envs.decisions.policy_version")
    if "repeats.action" in arrays:
        arrays["repeats.action"] = arrays["repeats.action"].clip(min=0)
        arrays["envs.decisions.hold"] = arrays["envs.decisions.reason"] == _WATCHING
        for setting in "can_hold", "max_epsilon", "interrupted":
            arrays.pop(f"lanes.states.{setting}", None)


def _convert_bc(arrays: NamedArrays) -> None:
    if (is_clone_active := arrays.get("episodes.active_policy")) is not None:
        arrays["episodes.active_policy"] = is_clone_active.astype(np.int64) - 1


def _convert_runner(arrays: NamedArrays) -> None:
    _add_action_axis(arrays, r"demonstrations\.actions")
    _add_zeros(arrays, "loop.episodes", "loop.capped_episodes")


def _convert_stream(arrays: NamedArrays) -> None:
    arrays["envs.states.has_offer"] = arrays["envs.selected_actions"] >= 0
    arrays["envs.selected_actions"] = arrays["envs.selected_actions"].clip(min=0)
    _add_zeros(arrays, "envs.states.has_offer", "envs.states.corrected")
    for field in "reason", "teacher":  # The agent had the only copy.
        (name,) = (name for name in arrays if name.endswith(f".envs.decisions.{field}"))
        arrays[f"envs.states.{field}"] = arrays[name]
    _add_action_axis(arrays, r"envs\.(selected|repeated)_actions")


_ADAM = {
    r"\.adam\.mean$": ".adam.first_moment",
    r"\.adam\.square$": ".adam.second_moment",
}
_CLONING = {
    r"^dqn\.": "base.",
    r"\bclone\.optimiser\.": "clone.network.adam.",
    **_ADAM,
    r"\bstudy\.seen$": "progress.watched_steps",
    r"\bstudy\.": "progress.",
    r"^lanes\.counts$": "episodes.scored",
    r"^lanes\.": "episodes.",
}
_COMPONENTS = [
    _Component(r"history\.next_look|lanes\.driver", {r"^dqn\.": "base."}, convert_trust_arrays),
    _Component(
        r"learner\.online\.parameters|lanes\.window\.also",
        {
            r"^learner\.optimiser\.": "learner.online.adam.",
            **_ADAM,
            r"^learner\.replay\.written$": "learner.replay.rows_written",
            r"^learner\.replay\.outcomes\.action\b": "learner.replay.actions",
            r"^learner\.replay\.outcomes\.": "learner.replay.transitions.",
            r"^age\.owed$": "counters.pending_updates",
            r"^age\.": "counters.",
            r"^lanes\.states\.action$": "repeats.action",
            r"^lanes\.states\.holding$": "repeats.remaining",
            r"^lanes\.states\.oldest$": "n_step.windows.start",
            r"^lanes\.states\.waiting$": "n_step.windows.length",
            r"^lanes\.states\.(reason|teacher)$": r"envs.decisions.\1",
            r"^lanes\.(observations|masks)$": r"envs.\1",
            r"^lanes\.window_observations$": "n_step.observations",
            r"^lanes\.window\.action$": "n_step.actions",
            r"^lanes\.window\.": "n_step.transitions.",
            r"\.transitions\.also\b": ".transitions.extra_output",
        },
        _convert_dqn,
    ),
    _Component(
        r"study\.tainted|lanes\.clone_drives",
        {
            r"^study\.owed$": "progress.pending_updates",
            r"^study\.tainted$": "progress.stale",
            r"^clone_earnings\.": "clone_returns.",
            r"^dqn_earnings\.": "base_returns.",
            r"^watched$": "read_positions",
            r"^lanes\.clone_drives$": "episodes.active_policy",
            r"^lanes\.earned$": "episodes.score",
            **_CLONING,
        },
        _convert_bc,
    ),
    _Component(
        r"tally\.imitate|lanes\.entropy_here",
        {
            r"^dqn\.": "base.",
            r"^tally\.": "social_counters.",
            r"\.fits_anywhere$": ".matches_any_state",
            r"^log\.length\.steps$": "watch_log.length",
            r"^log\.": "watch_log.",
            r"^lanes\.done$": "social.enacted_steps",
            r"^lanes\.entropy_here$": "social.current_entropy",
            r"^lanes\.": "social.",
            r"^lane_actions$": "enacted_actions",
        },
        lambda arrays: _add_action_axis(arrays, r"watch_log\.actions"),
    ),
    _Component(
        r"clock\.episode_cap",
        {
            r"^clock\.episode_cap$": "loop.max_episode_steps",
            r"^clock\.": "loop.",
            r"^tapes\.tapes\.fits_anywhere$": "demonstrations.tracks.matches_any_state",
            r"^tapes\.tapes\.": "demonstrations.tracks.",
            r"^tapes\.steps\.action$": "demonstrations.actions",
            r"^tapes\.steps\.": "demonstrations.links.",
            r"^tapes\.": "demonstrations.",
        },
        _convert_runner,
    ),
    _Component(
        r"seats\.states\.offered",
        {
            r"^seats\.states\.offered$": "envs.selected_actions",
            r"^seats\.states\.action$": "envs.repeated_actions",
            r"^seats\.states\.broken$": "envs.states.after_gap",
            r"^seats\.": "envs.",
        },
        _convert_stream,
    ),
]
_METADATA_NAMES = {"ledger": "run_state", "ledgers": "run_states", "facts": "stream"}
_OMITTED_NAME = re.compile(r"(^|\.)(log|watched|rng|mentors|notebook|lanes)(\.|$)")


def get_omitted_arrays(initial_arrays: NamedArrays) -> NamedArrays:
    """Those of an extension agent's arrays that format 2 left out of its file, by their names."""
    return {name: array for name, array in initial_arrays.items() if _OMITTED_NAME.search(name)}


def can_resume(
    arrays: NamedArrays, format_version: int, spaces: Spaces, bypasses_normalization: bool
) -> bool:
    """Whether a job's checkpoint has today's encoding of observations, and today's algorithms.

    If it does not, its shard starts again, and so gives the same result as a new job.
    """
    paths = [path for path, _ in spaces.observation.iter_leaves()]
    has_text = any(isinstance(leaf, Text) for leaf in spaces.observation.leaves())
    is_unchanged = paths == sorted(paths) and spaces.observation_dtype == np.float32
    return format_version == FORMAT_VERSION or (
        is_unchanged and not (has_text or bypasses_normalization or is_migrated_trust(arrays))
    )


def upgrade_agent_arrays(arrays: NamedArrays) -> NamedArrays:
    arrays = upgrade_arrays(arrays)
    for name in sorted(arrays, reverse=True):  # From the outermost wrapper.
        if match := re.fullmatch(r"(wrappers\.NormalizeObservation \d+\.obs_rms)\.mean\.\w+", name):
            statistics = pop_prefixed(f"{match[1]}.", arrays)
            fields = {key.partition(".")[0]: value.ravel() for key, value in statistics.items()}
            deviation = np.sqrt(np.float64(fields.get("var", 1)) + _NORMALIZE_EPSILON)
            _fold_normalization(arrays, fields["mean"], deviation)
    return arrays


def _fold_normalization(arrays: NamedArrays, mean: NDArray[Any], deviation: NDArray[Any]) -> None:
    """The agent saw (x - mean) / deviation from a NormalizeObservation wrapper, and now sees x."""
    for name, array in arrays.items():
        field = name.partition("#")[0].rpartition(".")[2]
        is_moment = ".features." in name
        size = array.shape[-1] if array.ndim else 0  # A stack of frames repeats the statistics.
        offset, factor = np.resize(mean, size), np.resize(deviation, size)
        if field in _OBSERVATION_FIELDS or (is_moment and field == "average"):
            arrays[name] = (offset + factor * array).astype(array.dtype)
        elif field == "scale":
            arrays[name] = (array / factor).astype(array.dtype)
        elif is_moment and field == "squares":
            arrays[name] = array * factor**2


def upgrade_arrays(arrays: NamedArrays) -> NamedArrays:
    arrays = {_METADATA_NAMES.get(name, name): array for name, array in arrays.items()}
    for component in _COMPONENTS:
        marker = re.compile(rf"(|.*[. ])(?:{component.marker})")
        for prefix in {match[1] for name in arrays if (match := marker.fullmatch(name))}:
            upgraded = {}
            for name in [name for name in arrays if name.startswith(prefix)]:
                new_name = name.removeprefix(prefix)
                for pattern, replacement in component.renames.items():
                    new_name = re.sub(pattern, replacement, new_name)
                upgraded[new_name] = arrays.pop(name)
            component.convert(upgraded)
            arrays |= {prefix + name: array for name, array in upgraded.items()}
    return arrays
