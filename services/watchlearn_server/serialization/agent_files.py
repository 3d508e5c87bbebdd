"""An agent file: one safetensors file with the agent's description and its arrays."""

from typing import NamedTuple

import numpy as np
from pydantic import ValidationError

from watchlearn import dense_policy
from watchlearn.errors import InvalidInput
from watchlearn.models.agents import AgentSpec
from watchlearn.models.resources import AgentDescription
from watchlearn_server.agents.base import Agent, AgentContext
from watchlearn_server.agents.policy import Policy
from watchlearn_server.agents.presets import TaskInfo, resolve_settings
from watchlearn_server.agents.registry import create_agent
from watchlearn_server.agents.trust.policy_store import DEPLOYED_SNAPSHOT
from watchlearn_server.agents.trust.state import NO_NETWORK
from watchlearn_server.buffers.demonstrations import create_demonstration_buffer
from watchlearn_server.serialization import migrations
from watchlearn_server.serialization.arrays import (
    FORMAT_VERSION,
    add_prefix,
    decode_with_version,
    encode_arrays,
    encode_text,
    pop_prefixed,
)
from watchlearn_server.serialization.checkpoints import capture_state, restore_state
from watchlearn_server.serialization.policy_networks import get_dense_arrays
from watchlearn_server.state_tree import NamedArrays, Scope, iterate_leaves

# The settings that give the arrays their shapes and meanings.
STRUCTURAL_SETTINGS = (
    "algorithm",
    "hidden",
    "conv",
    "feature_extractor",
    "scale_observations",
    "critic_norm",
    "memory_size",
    "sequence_length",
)
_RUN_SETTINGS = {"teachers", "replay_size", "demo_steps", "demos_from"}  # Never inherited.
_WRAPPER_PREFIX = "wrappers."


def snapshot_agent(agent: Agent, with_replay: bool, wrapper_state: NamedArrays) -> NamedArrays:
    """Copies of the arrays that an agent file holds. A dense policy is repeated for the client."""
    policy_arrays = add_prefix(dense_policy.PREFIX, get_dense_arrays(agent.get_policy()))
    arrays = capture_state(
        agent, Scope.AGENT | Scope.REPLAY if with_replay else Scope.AGENT
    ).get_arrays()
    return arrays | policy_arrays | add_prefix(_WRAPPER_PREFIX, wrapper_state)


def encode_agent_file(arrays: NamedArrays, description: AgentDescription) -> bytes:
    return encode_arrays(arrays | {"description": encode_text(description.model_dump_json())})


def save_agent(agent: Agent, description: AgentDescription, with_replay: bool) -> bytes:
    return encode_agent_file(snapshot_agent(agent, with_replay, {}), description)


class SavedAgent(NamedTuple):
    description: AgentDescription
    arrays: NamedArrays
    wrapper_state: NamedArrays
    format_version: int  # As it was stored. `arrays` are in the current format.

    @staticmethod
    def parse(file: bytes) -> SavedAgent:
        arrays, version = decode_with_version(file)
        try:
            description = AgentDescription.model_validate_json(arrays.pop("description").tobytes())
        except KeyError, ValidationError:
            raise InvalidInput("the file does not describe a watchlearn agent") from None
        description.settings.conv = description.settings.conv or []
        if version < FORMAT_VERSION:
            arrays = migrations.upgrade_agent_arrays(arrays)
        return SavedAgent.from_arrays(description, arrays)._replace(format_version=version)

    @staticmethod
    def from_arrays(description: AgentDescription, snapshot: NamedArrays) -> SavedAgent:
        arrays = dict(snapshot)
        pop_prefixed(dense_policy.PREFIX, arrays)
        return SavedAgent(
            description, arrays, pop_prefixed(_WRAPPER_PREFIX, arrays), FORMAT_VERSION
        )

    def load_agent(self, settings: AgentSpec, context: AgentContext) -> Agent:
        """The agent as it was saved, under these settings, with no episode in progress."""
        agent, arrays = create_agent(settings, context), self.arrays
        if self.format_version < FORMAT_VERSION:
            arrays = migrations.get_omitted_arrays(capture_state(agent, Scope.AGENT).core) | arrays
        replays = tuple(
            f"{leaf.name}." for leaf in iterate_leaves(agent) if leaf.scope is Scope.REPLAY
        )
        has_replay = any(name.startswith(replays) for name in arrays)
        restore_state(agent, arrays, Scope.AGENT | Scope.REPLAY if has_replay else Scope.AGENT)
        return agent

    def load_for_inference(self) -> Agent:
        """The agent with no teachers and a replay buffer of one row. It needs no GPU."""
        settings, spaces = self.description.settings, self.description.spaces
        changes = {
            "replay_size": 1,
            "device": "cpu" if settings.device == "cpu" else "auto",
            "feature_extractor": settings.feature_extractor,  # If unset, it would get a default.
        }
        settings = settings.model_copy(update=changes)
        settings = resolve_settings(settings, TaskInfo(spaces, is_grid=True), "settings")
        demonstrations = create_demonstration_buffer([], spaces, seed=0)
        return self.load_agent(settings, AgentContext(spaces, demonstrations, seed=0))

    def load_policy(self) -> Policy:
        return self.load_for_inference().get_policy()

    def check(self) -> None:
        """Refuses an untrusted file whose values would make a kernel index out of bounds."""
        settings, action_count = self.description.settings, self.description.spaces.action.n
        deployed_network = self.arrays.get("supervisor.selector.deployment.network", 0)
        if not np.isin(deployed_network, range(NO_NETWORK, DEPLOYED_SNAPSHOT + 1)).all():
            raise InvalidInput("the saved agent is damaged: its deployed network is out of range")
        output_size = self.load_policy().network.architecture.output_size
        ranges = {
            "replay.actions": (0, output_size - 1),
            "transitions.extra_output": (-1, output_size - 1),
            "memory.actions": (0, action_count - 1),
            "slots.length": (0, getattr(settings, "sequence_length", 0)),
        }
        for name, array in self.arrays.items():
            low, high = ranges.get(".".join(name.partition("#")[0].split(".")[-2:]), (-1, 2**62))
            if array.dtype.kind == "i" and not np.all((low <= array) & (array <= high)):
                raise InvalidInput(f"the saved agent is damaged: {name} is out of range")

    def merge_settings(self, given: AgentSpec, field: str) -> dict[str, object]:
        """The saved settings, overridden by those given."""
        saved, changes = self.description.settings.model_dump(mode="json"), given.to_wire()
        for name in STRUCTURAL_SETTINGS:
            if name in changes and changes[name] != saved.get(name):
                message = f"the saved agent has {saved.get(name)}, which cannot change"
                raise InvalidInput.at(f"{field}.{name}", message)
        return saved | dict.fromkeys(saved.keys() & _RUN_SETTINGS) | changes
