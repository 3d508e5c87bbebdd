"""Upper estimates of an agent's memory, so that one that cannot fit is refused at submission."""

import math
import os

from watchlearn.errors import InvalidInput
from watchlearn.models.agents import AgentSpec
from watchlearn.models.spaces import Spaces
from watchlearn_server.agents.trust.clone_pool import EXTRA_CLONES, TERCILE_CLONES, count_slots
from watchlearn_server.buffers.frames import GROWTH_DIVISOR, get_stack_size
from watchlearn_server.networks.architecture import Architecture

MEMORY_BYTES = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
MAX_AGENT_BYTES = min(16 * 2**30, MEMORY_BYTES // 2)
COLOR_CHANNEL_COUNT = 3


def check_memory(byte_count: int, field: str) -> None:
    if byte_count > MAX_AGENT_BYTES:
        raise InvalidInput.at(
            field,
            f"this agent needs {byte_count / 2**30:,.1f} GiB, and the limit here is "
            f"{MAX_AGENT_BYTES / 2**30:.3g}; lower replay_size, hidden, batch_size, "
            "or the number or steps of its teachers",
        )


def _estimate_max_transition_bytes(spaces: Spaces) -> int:
    """With both observations stored in full."""
    return 2 * spaces.row_bytes + spaces.action.n + 8 * spaces.action.row_size + 34


def estimate_transition_bytes(spaces: Spaces) -> int:
    """In a replay buffer, where a step adds one frame of a stack, or all channels of an image."""
    max_bytes, stack_size = _estimate_max_transition_bytes(spaces), get_stack_size(spaces)
    if stack_size == 1:
        return max_bytes
    new_bytes = spaces.row_bytes // (1 if stack_size == COLOR_CHANNEL_COUNT else stack_size)
    index_bytes = 8 * (2 * stack_size + 1)
    observation_bytes = new_bytes + new_bytes // GROWTH_DIVISOR + index_bytes
    expected_bytes = max_bytes - 2 * spaces.row_bytes + observation_bytes
    # If no frame repeats, a default replay of 1 GiB still takes at most 3/4 of MAX_AGENT_BYTES.
    max_compression_ratio = max(0.75 * MAX_AGENT_BYTES / 2**30, 1)
    return max(expected_bytes, math.ceil(max_bytes / max_compression_ratio))


def estimate_replay_bytes(settings: AgentSpec, spaces: Spaces) -> int:
    """Of its replay or rollout buffer."""
    if replay_size := getattr(settings, "replay_size", 0):
        return replay_size * estimate_transition_bytes(spaces)
    return estimate_max_replay_bytes(settings, spaces)


def estimate_max_replay_bytes(settings: AgentSpec, spaces: Spaces) -> int:
    """Of its replay or rollout buffer, if no frame repeats."""
    row_count = getattr(settings, "replay_size", 0) or getattr(settings, "rollout_steps", 0)
    return row_count * _estimate_max_transition_bytes(spaces)


def estimate_network_bytes(settings: AgentSpec, spaces: Spaces) -> int:
    """Of one network, with its optimiser and a batch's activations."""
    architecture = Architecture.create(
        settings, spaces, spaces.action.n + 2 * spaces.action.row_size
    )
    activation_count = 2 * settings.batch_size * architecture.activation_count
    return 4 * (4 * architecture.parameter_count + activation_count)


def estimate_agent_bytes(settings: AgentSpec, spaces: Spaces) -> int:
    """Without its demonstrations."""
    row_count = getattr(settings, "memory_size", 0) + 2 * getattr(settings, "n_step", 0)
    network_count = 6 if spaces.action.is_continuous else 3
    row_count += settings.env_count * (3 + getattr(settings, "n_step", 0))
    network_bytes = network_count * estimate_network_bytes(settings, spaces)
    total = network_bytes + 4 * row_count * spaces.observation.size
    if settings.algorithm == "trust":
        slot_counts = (
            getattr(teacher, "count", 1) * count_slots(getattr(teacher, "group_by", "none"))
            for teacher in settings.teachers or ()
        )
        frozen_count = sum(slot_counts) + settings.population + TERCILE_CLONES + EXTRA_CLONES + 3
        total += frozen_count * estimate_network_bytes(settings, spaces) // 2
    return total + estimate_max_replay_bytes(settings, spaces)
