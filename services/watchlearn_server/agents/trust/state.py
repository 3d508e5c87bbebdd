"""The records and buffers of `trust`, which its compiled part and its Python part share."""

from typing import NamedTuple

import numpy as np

from watchlearn.models.spaces import Spaces
from watchlearn_server.buffers.replay import allocate_actions, allocate_observations
from watchlearn_server.jit import Array, IntArray, Record, copy_into, jit_struct, stored_as
from watchlearn_server.state_tree import Ring, Scope, Scoped

MAX_CORRECTIONS, MAX_CORRECTION_BYTES = 20_000, 256 * 2**20
NO_NETWORK = -1  # In place of the index of a frozen policy: the base algorithm acts.


class TrustCounters(Record):
    step_count: int = stored_as("steps")
    watched_steps: int = stored_as("watched")
    copied_steps: int = stored_as("copied")
    corrected_steps: int = stored_as("corrected")
    min_discounted_return: float = stored_as("min_discounted_return")  # At most zero.
    max_demonstration_length: int = stored_as("longest_demonstration")


class EpisodePlan(Record):
    """Who controls the current episode of one environment."""

    is_started: bool = stored_as("started")
    is_scored: bool = stored_as("scored")
    policy: int = stored_as("policy")  # Its index in the `ReturnLog`.
    version: int = stored_as("version")  # Of that policy, when the episode started.
    network: int = stored_as("network", NO_NETWORK)
    reason: int = stored_as("reason")
    teacher: int = stored_as("teacher")
    handover_step: int = stored_as("handover")  # When the base algorithm takes over. Zero: never.


class EpisodeTotals(Record):
    """The first five fields are those of an `Outcome`."""

    episode_return: float = stored_as("return")
    discounted_return: float = stored_as("discounted_return")
    corrected_steps: int = stored_as("corrected")
    step_count: int = stored_as("steps")
    is_stalled: bool = stored_as("stalled")
    discount: float = stored_as("discount", 1.0)
    is_corrected: bool = stored_as("is_corrected")  # The step that is about to be observed.


class Deployment(Record):
    network: int = stored_as("network", NO_NETWORK)
    is_confirmed: bool = stored_as("confirmed")  # A frozen policy has shown that it is useful.
    learning_episodes: int = stored_as("learning_episodes")


class Schedule(Record):
    """The state of a `PolicySelector` in one run."""

    incumbent: int = stored_as("incumbent")
    return_budget: float = stored_as("return_budget")  # In shares of the range of returns.
    trial_step_budget: float = stored_as("trial_step_budget")  # In steps.
    retrial_count: int = stored_as("retrials")
    prior_weight: float = stored_as("prior_weight", 1.0)


class CloneSlot(Record):
    """What one clone was trained on."""

    is_used: bool = stored_as("used")
    teacher: int = stored_as("teacher")
    groups: int = stored_as("groups")  # A bit for each group of that teacher's episodes.
    is_linear: bool = stored_as("linear")
    predictability: float = stored_as("predictability")


class ReadProgress(Record):
    """Of one source of demonstrations, when its clones were last trained."""

    read_steps: int = stored_as("read_steps")
    agent_step: int = stored_as("agent_step")
    update_count: int = stored_as("updates")


@jit_struct
class CorrectionBuffer(NamedTuple):
    """A ring of the observations at which an operator overrode the agent, with those actions."""

    rows_written: IntArray
    observations: Array
    actions: Array

    @staticmethod
    def create(spaces: Spaces) -> CorrectionBuffer:
        capacity = min(MAX_CORRECTIONS, MAX_CORRECTION_BYTES // spaces.row_bytes)
        observations = allocate_observations(spaces, capacity)
        actions = allocate_actions(spaces, capacity)
        return CorrectionBuffer(np.zeros(1, np.int64), observations, actions)

    def get_state(self) -> Scoped:
        columns = {"observations": self.observations, "actions": self.actions}
        return Scoped(Scope.RUN, Ring(self.rows_written, columns))

    def get_size(self) -> int:
        return min(int(self.rows_written[0]), len(self.actions))

    def add(self, observation: Array, action: Array) -> None:
        row = self.rows_written[0] % len(self.actions)
        self.rows_written[0] += 1
        copy_into(observation, self.observations[row])
        copy_into(action, self.actions[row])
