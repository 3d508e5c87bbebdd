"""SLDRL's social memory: watched action sequences, their start states and their statistics."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from watchlearn.models.agents import SldrlSettings
from watchlearn_server.agents.base import AgentContext
from watchlearn_server.agents.sldrl import equations
from watchlearn_server.buffers.demonstrations import DemonstrationBuffer
from watchlearn_server.jit import (
    Array,
    BoolArray,
    FloatArray,
    Generator,
    IntArray,
    Record,
    RecordArray,
    copy_into,
    jit_struct,
    stored_as,
)
from watchlearn_server.networks.normalization import Normalizer
from watchlearn_server.state_tree import State


class Behaviour(Record):
    serial: int = stored_as("serial")  # From 1, in the order watched. Zero marks an empty slot.
    teacher: int = stored_as("teacher")
    length: int = stored_as("length")
    matches_any_state: bool = stored_as("matches_any_state")
    decrease_count: int = stored_as("decreases")  # Enactments that lowered the entropy.
    enactment_count: int = stored_as("enactments")


@jit_struct
class SocialMemory(NamedTuple):
    slots: RecordArray[Behaviour]
    start_states: Array  # [slot, input]
    actions: IntArray  # [slot, step]
    match_radius: FloatArray  # The maximum distance along each input. Empty: any.
    min_similarity: float  # The minimum cosine similarity. -1: any.
    normalizer: Normalizer  # The demonstrations', for the cosine similarity.
    selection_weights: NDArray[np.float64]

    @staticmethod
    def create(settings: SldrlSettings, context: AgentContext) -> SocialMemory:
        spaces, slot_count = context.spaces, settings.memory_size
        is_by_cell = settings.matching == "neighbours" and context.match_radius is not None
        return SocialMemory(
            Behaviour.create_array(slot_count),
            np.zeros((slot_count, spaces.observation.size), spaces.observation_dtype),
            np.zeros((slot_count, settings.sequence_length), np.int64),
            match_radius=np.array(context.match_radius if is_by_cell else [], np.float32),
            min_similarity=settings.similarity_threshold if settings.matching == "cosine" else -1.0,
            normalizer=context.demonstrations.normalizer,
            selection_weights=np.zeros(slot_count),
        )

    def get_state(self) -> State:
        return {"slots": self.slots, "starts": self.start_states, "actions": self.actions}

    def add(
        self, demonstrations: DemonstrationBuffer, teacher: int, rows: IntArray, serial: int
    ) -> None:
        slot = self.find_eviction_slot()
        behaviour = self.slots[slot]
        behaviour.serial, behaviour.teacher, behaviour.length = serial, teacher, len(rows)
        behaviour.matches_any_state = demonstrations.teacher_buffers[teacher].matches_any_state
        behaviour.decrease_count = behaviour.enactment_count = 0
        copy_into(demonstrations.observations[rows[0]], self.start_states[slot])
        for step in range(len(rows)):
            self.actions[slot, step] = demonstrations.actions[rows[step], 0]

    def find_eviction_slot(self) -> int:
        """An empty slot, or else the oldest of those with the lowest decrease rate."""
        chosen, min_rate = 0, np.inf
        for slot in range(len(self.slots)):
            serial = self.slots[slot].serial
            if serial == 0:
                return slot
            rate = self.get_decrease_rate(slot)
            if rate < min_rate or (rate == min_rate and serial < self.slots[chosen].serial):
                chosen, min_rate = slot, rate
        return chosen

    def get_decrease_rate(self, slot: int) -> float:
        behaviour = self.slots[slot]
        return equations.compute_decrease_rate(behaviour.decrease_count, behaviour.enactment_count)

    def matches(self, slot: int, observation: Array, mask: BoolArray) -> bool:
        if self.slots[slot].serial == 0 or not mask[self.actions[slot, 0]]:
            return False
        if self.slots[slot].matches_any_state:
            return True
        start = self.start_states[slot]
        for i in range(len(self.match_radius)):
            if abs(observation[i] - start[i]) > self.match_radius[i]:
                return False
        shift, scale = self.normalizer.shift, self.normalizer.scale
        return self.min_similarity == -1 or (
            equations.compute_cosine_similarity(observation, start, shift, scale)
            >= self.min_similarity
        )

    def has_match(self, observation: Array, mask: BoolArray) -> bool:
        for slot in range(len(self.slots)):  # noqa: SIM110 (Numba has no generators)
            if self.matches(slot, observation, mask):
                return True
        return False

    def sample_slot(self, observation: Array, mask: BoolArray, rng: Generator) -> int:
        """Equation 7, over the behaviours that match the observation."""
        for slot in range(len(self.slots)):
            is_match = self.matches(slot, observation, mask)
            self.selection_weights[slot] = self.get_decrease_rate(slot) if is_match else 0
        return equations.select_behaviour(self.selection_weights, rng.uniform())
