"""A prior policy, which SAC's actor is kept close to while it improves on it."""

import math
from typing import Any, NamedTuple

from watchlearn_server.jit import Array, FloatArray, IntArray, Record, jit_struct, stored_as
from watchlearn_server.networks.base import Network


class PriorChoice(Record):
    index: int = stored_as("index")
    weight: float = stored_as("weight")


@jit_struct
class Prior(NamedTuple):
    """The chosen one of several continuous policies. Its owner changes and saves the choice."""

    policies: list[Any]
    choice: PriorChoice

    def add_penalty(
        self, actor: Network, observations: Array, rows: IntArray, scale: float, action: FloatArray
    ) -> float:
        """The mean squared distance from the actor's mode to the prior's action, as in TD3+BC.

        It is multiplied by the choice's weight and by `scale`, the mean magnitude of the Q-values.
        Its gradient is added to the actor's output gradients. `action` is scratch space.
        """
        if self.choice.weight == 0:
            return 0.0
        policy, batch_size, loss = self.policies[self.choice.index], len(rows), 0.0
        for i in range(batch_size):
            policy.network.set_input(i, observations[rows[i]])
        policy.network.forward(batch_size)
        weight = self.choice.weight * scale / (batch_size * len(action))
        for i in range(batch_size):
            policy.write_action(policy.network.outputs[i], action)
            for j in range(len(action)):
                mode = math.tanh(actor.outputs[i, j])
                loss += weight * (mode - action[j]) ** 2
                actor.output_gradients[i, j] += 2 * weight * (mode - action[j]) * (1 - mode**2)
        return loss


@jit_struct
class NoPrior(NamedTuple):
    def add_penalty(
        self, actor: Network, observations: Array, rows: IntArray, scale: float, action: FloatArray
    ) -> float:
        return 0.0
