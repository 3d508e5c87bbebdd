"""The interface between algorithms and networks."""

from typing import Any, Protocol, Self

from watchlearn_server.jit import Array, FloatArray, IntArray
from watchlearn_server.networks.architecture import Architecture
from watchlearn_server.networks.normalization import Normalizer
from watchlearn_server.state_tree import State


class Network(Protocol):
    """A differentiable function with its optimiser. Its parameters are private.

    A gradient step is `set_input` for each row, `forward`, a loss that fills `output_gradients`,
    `backward` and `apply_gradients`.
    """

    @property
    def architecture(self) -> Architecture: ...

    @property
    def normalizer(self) -> Normalizer:
        """Standardises the observations that `set_input` is given."""

    @property
    def outputs(self) -> FloatArray:
        """[row, output], written by `forward`."""

    @property
    def output_gradients(self) -> FloatArray:
        """[row, output]: the gradient of the loss with respect to `outputs`."""

    @property
    def action_gradients(self) -> FloatArray:
        """[row, action dimension], written by `backward_to_actions`."""

    @property
    def update_counter(self) -> IntArray:
        """One element. `get_state` has it only for a network with an optimiser."""

    def set_input(self, row: int, observation: Array) -> None: ...

    def set_action_input(self, row: int, action: FloatArray) -> None:
        """For a critic, whose input is an observation and an action."""

    def forward(self, row_count: int) -> None: ...

    def predict(self, observation: Array) -> None:
        """Computes `outputs[0]` for one observation."""

    def backward(self, row_count: int) -> None:
        """Computes the gradient with respect to the parameters, after `forward`."""

    def backward_to_actions(self, row_count: int) -> None:
        """Computes the gradient with respect to the action inputs, after `forward`."""

    def clip_gradient_norm(self, max_norm: float) -> None: ...

    def apply_gradients(self, learning_rate_scale: float) -> None:
        """One optimiser step."""

    def get_update_count(self) -> int: ...

    def copy_from(self, source: Any) -> None:
        """A hard update, of the parameters and the normalizer, from a network of the same shape."""

    def polyak_update(self, source: Any, tau: float) -> None:
        """A soft target update: parameters += tau * (source's parameters - parameters)."""

    def scale_parameters(self, factor: float) -> None:
        """Decoupled weight decay."""

    def reset_output_layer(self) -> None: ...

    # The methods below run as Python.

    def create_copy(self) -> Self:
        """An independent copy with no optimiser, such as a target network."""

    def share_parameters(self, row_count: int = 1) -> Self:
        """The same parameters with separate activations, for inference beside training."""

    def get_weights(self) -> list[tuple[FloatArray, FloatArray]]:
        """Each layer's weights [output, ...inputs] and biases, for export."""

    def is_finite(self) -> bool: ...

    def get_state(self) -> State: ...
