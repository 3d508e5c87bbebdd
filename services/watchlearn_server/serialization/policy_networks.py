"""A saved agent's policy in the forms that `watchlearn.load_policy` computes."""

from typing import TYPE_CHECKING

import numpy as np

from watchlearn.dense_policy import DenseNetwork
from watchlearn.errors import InvalidInput
from watchlearn.models.spaces import Spaces
from watchlearn_server.agents.policy import ContinuousPolicy, GreedyPolicy, Policy
from watchlearn_server.networks.flat_network import FlatNetwork
from watchlearn_server.networks.torch_backend import TorchBackend
from watchlearn_server.state_tree import NamedArrays

if TYPE_CHECKING:
    from watchlearn.policy import PolicyNetwork

type StandardPolicy = GreedyPolicy | ContinuousPolicy


def check_standard(policy: Policy, operation: str) -> StandardPolicy:
    if not isinstance(policy, GreedyPolicy | ContinuousPolicy):
        raise InvalidInput(
            f"{type(policy).__name__} cannot be {operation}, because its select_action is "
            "arbitrary code; return a GreedyPolicy or a ContinuousPolicy from get_policy"
        )
    return policy


def _is_squashed(policy: Policy) -> bool:
    return isinstance(policy, ContinuousPolicy) and bool(policy.is_squashed)


def get_dense_arrays(policy: Policy) -> NamedArrays:
    """Copies of the arrays of a `DenseNetwork`, or none if that cannot compute `policy`."""
    network = policy.network
    if not (isinstance(policy, GreedyPolicy | ContinuousPolicy) and network.architecture.is_dense):
        return {}
    shift, scale, limit = network.normalizer
    arrays: NamedArrays = {
        "shift": shift.copy(),
        "scale": scale.copy(),
        "limit": np.array([limit], np.float32),
        "rms_epsilon": np.array([network.architecture.rms_epsilon], np.float32),
        "is_squashed": np.array([_is_squashed(policy)]),
    }
    for index, (weights, biases) in enumerate(network.get_weights()):
        arrays |= {f"weights.{index}": weights.T.copy(), f"biases.{index}": biases.copy()}
    return arrays


class _TorchNetwork:
    def __init__(self, backend: TorchBackend, is_squashed: bool) -> None:
        self.compute_outputs, self.is_squashed = backend.model.predict_rows, is_squashed


def create_policy_network(policy: Policy, spaces: Spaces) -> PolicyNetwork:
    network = check_standard(policy, "loaded").network
    if arrays := get_dense_arrays(policy):
        return DenseNetwork(arrays, spaces)
    assert isinstance(network, FlatNetwork), "create_network returns no other kind"
    assert isinstance(network.backend, TorchBackend), "it is not dense"
    return _TorchNetwork(network.backend, _is_squashed(policy))
