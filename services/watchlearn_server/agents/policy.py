"""Policies: deterministic functions from an observation to an action, preprocessing included.

Evaluation, `learn=False`, saved teachers and ONNX export all use them, so they cannot disagree.
"""

import math
from typing import NamedTuple, Protocol, Self

from watchlearn.models.spaces import Spaces
from watchlearn_server.agents.env_states import NO_TEACHER, Decision, EnvOptions, EnvStates, Reason
from watchlearn_server.jit import Array, BoolArray, FloatArray, Generator, bind, jit_struct, jitable
from watchlearn_server.networks.base import Network


@jitable
def select_greedy(values: FloatArray, mask: BoolArray, rng: Generator) -> int:
    """The allowed action with the highest value. Ties are broken at random."""
    best, tie_count = -1, 0
    for action in range(len(mask)):
        if not mask[action]:
            continue
        if best < 0 or values[action] > values[best]:
            best, tie_count = action, 1
        elif values[action] == values[best]:
            tie_count += 1
            if rng.integer(tie_count) == 0:
                best = action
    return best


@jitable
def select_random(mask: BoolArray, rng: Generator) -> int:
    allowed_count = 0
    for action in range(len(mask)):
        allowed_count += mask[action]
    skip_count = rng.integer(allowed_count)
    for action in range(len(mask)):
        skip_count -= mask[action]
        if skip_count < 0:
            break
    return action


class Policy(Protocol):
    @property
    def network(self) -> Network: ...

    @property
    def is_clone(self) -> int:
        """Whether it imitates a teacher, and was not learned from rewards."""

    def select_action(
        self, observation: Array, mask: BoolArray, rng: Generator, action: Array
    ) -> None:
        """Writes `action`. `rng` only breaks ties."""

    def _replace(self, *, network: Network) -> Self: ...


def copy_parameters(source: Policy, destination: Policy) -> None:
    bind(type(source.network).copy_from, destination.network, source.network)()


@jit_struct
class GreedyPolicy(NamedTuple):
    """For discrete actions: the argmax of Q-values or logits."""

    network: Network
    is_clone: int = False

    def select_action(
        self, observation: Array, mask: BoolArray, rng: Generator, action: Array
    ) -> None:
        self.network.predict(observation)
        action[0] = select_greedy(self.network.outputs[0], mask, rng)


@jit_struct
class ContinuousPolicy(NamedTuple):
    """For continuous actions: the first outputs, squashed by tanh or clipped to [-1, 1]."""

    network: Network
    is_squashed: int = False
    is_clone: int = False

    def select_action(
        self, observation: Array, mask: BoolArray, rng: Generator, action: Array
    ) -> None:
        self.network.predict(observation)
        self.write_action(self.network.outputs[0], action)

    def write_action(self, outputs: FloatArray, action: Array) -> None:
        for i in range(len(action)):
            action[i] = math.tanh(outputs[i]) if self.is_squashed else min(max(outputs[i], -1), 1)


@jit_struct
class PolicyActor(NamedTuple):
    """Follows a policy, with no exploration or learning. It shares the policy's parameters."""

    policy: Policy
    env_states: EnvStates
    rng: Generator

    @staticmethod
    def create(policy: Policy, spaces: Spaces, seed: int, env_count: int = 1) -> PolicyActor:
        return PolicyActor(
            policy._replace(network=policy.network.share_parameters()),
            EnvStates.create(spaces).with_envs(EnvOptions(env_count)),
            Generator.from_labels(seed, "ties"),
        )

    def observe_first(self, env_index: int, observation: Array, mask: BoolArray) -> None:
        self.env_states.set_observation(env_index, observation, mask)

    def select_action(self, env_index: int, action: Array) -> Decision:
        states = self.env_states
        observation, mask = states.observations[env_index], states.masks[env_index]
        self.policy.select_action(observation, mask, self.rng, action)
        version = self.policy.network.get_update_count()
        return states.set_decision(env_index, Reason.OWN, NO_TEACHER, version)

    def observe(
        self,
        env_index: int,
        action: Array,
        reward: float,
        observation: Array,
        mask: BoolArray,
        terminated: bool,
        truncated: bool,
    ) -> None:
        self.env_states.set_observation(env_index, observation, mask)

    def update(self) -> None:
        pass

    def truncate_episode(self, env_index: int, is_gap: bool) -> None:
        pass
