"""The compiled side of a network that torch computes: with convolutions, a module, or a GPU."""

from typing import Any, NamedTuple

from watchlearn_server.jit import Array, FloatArray, IntArray, copy_into, jit_struct
from watchlearn_server.networks.normalization import Normalizer
from watchlearn_server.networks.parameters import Parameters
from watchlearn_server.state_tree import State


@jit_struct
class TorchBackend(NamedTuple):
    """It has the methods of `Mlp`. Its arrays are the buffers of `model`."""

    model: Any  # A `TorchModel`, whose module imports torch.
    observations: Array
    actions: FloatArray
    outputs: FloatArray
    output_gradients: FloatArray
    action_gradients: FloatArray

    def set_input(self, row: int, observation: Array, normalizer: Normalizer) -> None:
        copy_into(observation, self.observations[row])

    def set_action_input(self, row: int, action: FloatArray) -> None:
        copy_into(action, self.actions[row])

    def forward(self, parameters: Parameters, row_count: int) -> None:
        self.model.forward(row_count)

    def predict(self, parameters: Parameters) -> None:
        self.model.predict()

    def backward(self, parameters: Parameters, row_count: int) -> None:
        self.model.backward(row_count)

    def backward_to_actions(self, parameters: Parameters, row_count: int) -> None:
        self.model.backward_to_actions(row_count)


@jit_struct
class DeviceParameters(NamedTuple):
    """It has the methods of `Parameters`, for tensors that stay on a GPU."""

    tensors: Any  # A `TorchParameters`, whose module imports torch.
    tensors_id: int
    argument: Array  # One element, because a callback takes only integers.
    update_count: IntArray

    def get_state(self) -> State:
        host: Parameters = self.tensors.get_host_parameters()
        return host.get_state()

    def apply_adam_step(self, learning_rate_scale: float) -> None:
        self.update_count[0] += 1
        self.argument[0] = learning_rate_scale
        self.tensors.apply_adam_step()

    def clip_gradient_norm(self, max_norm: float) -> None:
        self.argument[0] = max_norm
        self.tensors.clip_gradient_norm()

    def copy_from(self, source: Any) -> None:
        self.tensors.copy_from(source.tensors_id)

    def polyak_update(self, source: Any, tau: float) -> None:
        self.argument[0] = tau
        self.tensors.polyak_update(source.tensors_id)

    def scale(self, factor: float) -> None:
        self.argument[0] = factor
        self.tensors.scale()

    def zero_from(self, start: int) -> None:
        self.tensors.zero_from(start)

    def is_finite(self) -> bool:
        return bool(self.tensors.is_finite())
