"""Upgrades the arrays of a `trust` agent from format 2, whose method was another.

The agent keeps its DQN and its policy. The rest starts afresh, and it reads its teachers again.
"""

import math
from typing import Any

import numpy as np

from watchlearn.errors import InvalidInput
from watchlearn_server.agents.trust.policy_store import DEPLOYED_DEEP, DEPLOYED_LINEAR
from watchlearn_server.agents.trust.returns import SHORT_WINDOW
from watchlearn_server.agents.trust.state import NO_NETWORK
from watchlearn_server.state_tree import NamedArrays, Ring, Scope, iterate_leaves

_MARKER = "migrated_trust"  # It stands for the arrays that format 2 did not have.
_FLEXIBLE, _REGULARIZED, _LINEAR = range(3)


class _ReleasedAgent:
    """The rules by which release 0.1.0 chose a saved agent's policy. `legacy` led at the save."""

    def __init__(self, arrays: NamedArrays) -> None:
        self._arrays = arrays

    def get_array(self, name: str) -> Any:
        if name not in self._arrays:
            raise InvalidInput(
                f"the saved state does not match the agent: array {name!r} is missing"
            )
        return self._arrays[name]

    def get_number(self, name: str) -> float:
        return float(self.get_array(name).ravel()[0])

    def find_best_clone(self) -> int:
        def get_lead(first: int, second: int, accuracy: str) -> float:
            values = [
                self.get_number(f"legacy.pupils.{i}.marks.{accuracy}") for i in (first, second)
            ]
            return values[0] - values[1]

        deep = _REGULARIZED if get_lead(_REGULARIZED, _FLEXIBLE, "agreement") > 0.01 else _FLEXIBLE
        if not np.any(self._arrays.get(f"legacy.pupils.{_LINEAR}.clone.optimiser.updates", 0)):
            return deep
        scored_steps = (self.get_number("legacy.study.seen") + 1) / 2
        return deep if get_lead(deep, _LINEAR, "career") * scored_steps >= 1 else _LINEAR

    def is_clone_deployed(self) -> bool:
        get = self.get_number
        trial_count, mean = get("legacy.earnings.episodes"), get("legacy.earnings.average")
        if get("legacy.study.seen") == 0 or trial_count == 0 or get("explorer.episodes") == 0:
            return get("legacy.study.seen") > 0
        worst, deviation = get("history.worst"), get("legacy.earnings.deviation")
        score = worst
        for policy in "explorer", "greedy":
            if get(f"{policy}.episodes") > 0:
                latest = min(get(f"{policy}.last"), get(f"{policy}.previous"))
                score = max(score, get(f"{policy}.average"), latest)
        if trial_count == 1 and mean > worst + 0.1 * (get("history.best") - worst):
            return max(score, get("explorer.last"), get("explorer.previous")) < mean
        is_deterministic = trial_count > 1 and deviation == 0 and get("greedy.episodes") > 0
        score = max(score, get("greedy.last") if is_deterministic else -math.inf)
        return score - mean <= 0.25 * deviation


def convert_trust_arrays(arrays: NamedArrays) -> None:
    """For an agent's file, for the pages of its checkpoint, and for a stream's state."""
    upgraded = {_MARKER: np.zeros(0)}
    if "history.acted" in arrays:
        upgraded |= _convert_policy(_ReleasedAgent(arrays))
    upgraded |= {name: arrays[name] for name in arrays if not _is_released_trust_array(name)}
    arrays.clear()
    arrays |= upgraded


def _is_released_trust_array(name: str) -> bool:
    return name.partition(".")[0] in {
        "history",
        "explorer",
        "greedy",
        "legacy",
        "mentors",
        "rng",
        "lanes",
    }


def _convert_policy(agent: _ReleasedAgent) -> NamedArrays:
    best, is_deployed = agent.find_best_clone(), agent.is_clone_deployed()
    name, network = ("linear", DEPLOYED_LINEAR) if best == _LINEAR else ("deep", DEPLOYED_DEEP)
    weights = {
        f"supervisor.policies.deployed.{name}.{field}": agent.get_array(
            f"legacy.pupils.{best}.clone.network.{field}"
        )
        for field in ("parameters", "shift", "scale")
    }
    has_learned = agent.get_number("history.acted") > 0
    deployment = {
        "network": network if is_deployed else NO_NETWORK,
        "confirmed": is_deployed,
        "learning_episodes": (SHORT_WINDOW + 1) * has_learned,  # No untried clone replaces it.
    }
    return {
        **weights,
        **{f"supervisor.selector.deployment.{k}": np.array([v]) for k, v in deployment.items()},
        f"supervisor.policies.deployed.{name}.updates": agent.get_array(
            f"legacy.pupils.{best}.clone.optimiser.updates"
        ),
        "counters.steps": agent.get_array("history.acted"),
        "counters.copied": agent.get_array("history.copied"),
    }


def is_migrated_trust(arrays: NamedArrays) -> bool:
    return any(name.endswith(_MARKER) for name in arrays)


def add_new_trust_arrays(state: Any, arrays: NamedArrays, scopes: Scope) -> NamedArrays:
    """`state` is newly created, and has the initial values of what a migrated agent lacks."""
    if _MARKER not in arrays:
        return arrays
    initial: NamedArrays = {}
    for name, value, scope in iterate_leaves(state):
        if scope in scopes and not name.startswith("base."):
            initial |= (
                {f"{name}.rows_written": value.rows_written}
                if isinstance(value, Ring)
                else {name: value}
            )
    return initial | {name: array for name, array in arrays.items() if name != _MARKER}
