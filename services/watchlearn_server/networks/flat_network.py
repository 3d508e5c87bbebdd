"""The `Network` whose parameters are one flat vector. Numba or torch computes its passes."""

import functools
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from watchlearn.models.agents import AgentSettings
from watchlearn.models.spaces import Spaces
from watchlearn_server.jit import Array, FloatArray, IntArray, copy_into, derive_seed, jit_struct
from watchlearn_server.networks.architecture import Architecture
from watchlearn_server.networks.base import Network
from watchlearn_server.networks.mlp import Mlp
from watchlearn_server.networks.normalization import Normalizer
from watchlearn_server.networks.parameters import Parameters
from watchlearn_server.networks.torch_backend import TorchBackend
from watchlearn_server.state_tree import State

if TYPE_CHECKING:
    from watchlearn_server.networks.torch_parameters import TorchParameters


@dataclass(frozen=True)
class ParameterStorage:
    """What the networks that share one set of parameters have in common."""

    architecture: Architecture
    device: str
    observation_dtype: Any
    host: Parameters
    constants: Array  # The bytes of a feature extractor's buffers and frozen parameters.

    @functools.cached_property
    def tensors(self) -> TorchParameters | None:
        """None if Numba computes the network. torch is slow to import."""
        if self.architecture.is_dense and self.device != "cuda":
            return None
        from watchlearn_server.networks.torch_parameters import TorchParameters

        return TorchParameters(self.architecture, self.host, self.constants, self.device)

    def get_host_parameters(self) -> Parameters:
        return self.tensors.get_host_parameters() if self.tensors else self.host

    def create_network(self, normalizer: Normalizer, row_count: int) -> FlatNetwork:
        architecture = self.architecture
        backend: Mlp | TorchBackend
        if self.tensors:
            from watchlearn_server.networks.torch_model import TorchModel

            model = TorchModel(architecture, self.tensors, normalizer)
            backend = model.create_backend(row_count, self.observation_dtype)
        else:
            backend = Mlp.create(architecture, row_count)
        return FlatNetwork(
            architecture,
            self,
            backend,
            self.tensors.create_struct() if self.tensors else self.host,
            self.constants,
            normalizer,
            architecture.dense_layers[-1].offset,
            backend.outputs,
            backend.output_gradients,
            backend.action_gradients,
        )


def create_network(
    settings: AgentSettings,
    spaces: Spaces,
    output_size: int,
    seed: int,
    action_size: int = 0,
    normalizer: Normalizer | None = None,
    has_rms_norm: bool = False,
) -> Network:
    """A critic has `action_size` further inputs. Networks may share one `normalizer`."""
    architecture = Architecture.create(settings, spaces, output_size, action_size, has_rms_norm)
    parameters = Parameters.create(architecture.parameter_count, settings.learning_rate)
    architecture.initialize(parameters.values, derive_seed(seed, "weights"))
    extractor = architecture.extractor
    constants = np.zeros(extractor.constant_bytes if extractor else 0, np.uint8)
    if extractor:
        extractor.initialize(parameters.values, constants, derive_seed(seed, "extractor"))
    normalizer = normalizer or Normalizer.create(spaces, is_clipped=settings.scale_observations)
    storage = ParameterStorage(architecture, settings.device, spaces.storage, parameters, constants)
    return storage.create_network(normalizer, settings.batch_size)


@jit_struct
class FlatNetwork(NamedTuple):
    """`Network` documents the methods."""

    architecture: Architecture
    storage: ParameterStorage
    backend: Mlp | TorchBackend
    parameters: Any  # `Parameters`, or `DeviceParameters` on a GPU.
    constants: Array
    normalizer: Normalizer
    output_layer_offset: int
    outputs: FloatArray
    output_gradients: FloatArray
    action_gradients: FloatArray

    def get_state(self) -> State:
        constants = {"constants": self.constants if len(self.constants) else None}
        return {**self.parameters.get_state(), **constants, **self.normalizer.get_state()}

    @property
    def update_counter(self) -> IntArray:
        return self.storage.host.update_count

    def set_input(self, row: int, observation: Array) -> None:
        self.backend.set_input(row, observation, self.normalizer)

    def set_action_input(self, row: int, action: FloatArray) -> None:
        self.backend.set_action_input(row, action)

    def forward(self, row_count: int) -> None:
        self.backend.forward(self.parameters, row_count)

    def predict(self, observation: Array) -> None:
        self.backend.set_input(0, observation, self.normalizer)
        self.backend.predict(self.parameters)

    def backward(self, row_count: int) -> None:
        self.backend.backward(self.parameters, row_count)

    def backward_to_actions(self, row_count: int) -> None:
        self.backend.backward_to_actions(self.parameters, row_count)

    def clip_gradient_norm(self, max_norm: float) -> None:
        self.parameters.clip_gradient_norm(max_norm)

    def apply_gradients(self, learning_rate_scale: float) -> None:
        self.parameters.apply_adam_step(learning_rate_scale)

    def get_update_count(self) -> int:
        return int(self.parameters.update_count[0])

    def copy_from(self, source: Any) -> None:
        self.parameters.copy_from(source.parameters)
        copy_into(source.constants, self.constants)
        self.normalizer.copy_from(source.normalizer)

    def polyak_update(self, source: Any, tau: float) -> None:
        self.parameters.polyak_update(source.parameters, tau)

    def scale_parameters(self, factor: float) -> None:
        self.parameters.scale(factor)

    def reset_output_layer(self) -> None:
        self.parameters.zero_from(self.output_layer_offset)

    def create_copy(self) -> FlatNetwork:
        source = self.storage.get_host_parameters()
        parameters = Parameters.create(len(source.values), learning_rate=None)
        parameters.values[:], parameters.update_count[:] = source.values, source.update_count
        storage = replace(self.storage, host=parameters, constants=self.constants.copy())
        return storage.create_network(self.normalizer.create_copy(), len(self.outputs))

    def share_parameters(self, row_count: int = 1) -> FlatNetwork:
        return self.storage.create_network(self.normalizer, row_count)

    def get_weights(self) -> list[tuple[FloatArray, FloatArray]]:
        values = self.storage.get_host_parameters().values
        return [layer.get_views(values) for layer in self.architecture.layers]

    def is_finite(self) -> bool:
        return bool(self.parameters.is_finite())
