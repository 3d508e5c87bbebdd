"""A network's parameters as torch tensors.

On the CPU they are views of the NumPy arrays, which the compiled optimiser updates. On a GPU they
and Adam stay on the device, and the arrays are updated only when the state is saved or exported.
"""

import functools
import math
import weakref
from typing import NamedTuple

import numpy as np
import torch

from watchlearn.errors import JobFailed
from watchlearn_server.jit import Array, PythonCallback
from watchlearn_server.networks.architecture import Architecture
from watchlearn_server.networks.parameters import BETA1, BETA2, EPSILON, Parameters
from watchlearn_server.networks.torch_backend import DeviceParameters
from watchlearn_server.networks.torch_extractor import list_trainable, split_like

# Compiled code passes only integers, so it refers to another instance by its `id`.
_instances: weakref.WeakValueDictionary[int, TorchParameters] = weakref.WeakValueDictionary()


class Placement(NamedTuple):
    device: torch.device
    shares_memory: bool  # With the NumPy arrays.


def select_placement(device_name: str) -> Placement:
    """It does not use the GPU, because a gateway builds agents that it never runs."""
    is_cuda = device_name == "cuda" or (device_name == "auto" and torch.cuda.is_available())
    return Placement(torch.device("cuda" if is_cuda else "cpu"), shares_memory=not is_cuda)


class FlatTensors(NamedTuple):
    values: torch.Tensor
    first_moment: torch.Tensor
    second_moment: torch.Tensor
    constants: torch.Tensor
    gradient: torch.Tensor  # Scratch space, so it is never copied between the host and the device.


class LayerTensors(NamedTuple):
    """Views of `FlatTensors`."""

    module: torch.nn.Module | None  # The feature extractor.
    weights: list[torch.Tensor]  # The weights and then the biases of each of the other layers.
    trainable: list[torch.Tensor]
    gradients: list[torch.Tensor]  # One for each of `trainable`.


class TorchParameters(PythonCallback):
    def __init__(
        self, architecture: Architecture, host: Parameters, constants: Array, device_name: str
    ) -> None:
        self._architecture, self._host = architecture, host
        arrays = host.values, host.first_moment, host.second_moment, constants, host.gradient
        self._host_tensors = FlatTensors(*map(torch.from_numpy, arrays))
        self.device, self.shares_memory = select_placement(device_name)
        self.is_trainable = len(host.gradient) > 0
        self._is_host_stale = self._is_device_stale = False
        self._argument = np.zeros(1)
        _instances[id(self)] = self

    def create_struct(self) -> Parameters | DeviceParameters:
        if self.shares_memory:
            return self._host
        return DeviceParameters(self, id(self), self._argument, self._host.update_count)

    @functools.cached_property
    def _flat(self) -> FlatTensors:
        if self.shares_memory:
            torch.set_num_threads(1)  # The order of a sum, and so its result, depends on the count.
            return self._host_tensors
        if self.device.type == "cuda" and not torch.cuda.is_available():
            raise JobFailed("the agent has `device: cuda`, and torch finds no GPU here")
        return FlatTensors(*(each.to(self.device, copy=True) for each in self._host_tensors))

    @functools.cached_property
    def _layers(self) -> LayerTensors:
        flat, extractor, module = self._flat, self._architecture.extractor, None
        weights = [view.detach().requires_grad_() for view in self._get_views(flat.values)]
        module_parameters = []
        if extractor:
            module = extractor.create_module(seed=0)
            extractor.bind_tensors(module, flat.values, flat.constants)
            module_parameters = list_trainable(module)
        if not self.is_trainable:
            return LayerTensors(module, weights, [], [])
        gradients = split_like(flat.gradient, module_parameters) + self._get_views(flat.gradient)
        return LayerTensors(module, weights, module_parameters + weights, gradients)

    def _get_views(self, flat: torch.Tensor) -> list[torch.Tensor]:
        return [view for layer in self._architecture.layers for view in layer.get_views(flat)]

    def get_layers(self) -> LayerTensors:
        self._get_flat()
        return self._layers

    def get_host_parameters(self) -> Parameters:
        """They are current, and what the caller writes to them is uploaded before the next use."""
        if self._is_host_stale:
            _copy_state(self._flat, self._host_tensors)
        self._is_host_stale, self._is_device_stale = False, not self.shares_memory
        return self._host

    def _get_flat(self, for_writing: bool = False) -> FlatTensors:
        flat = self._flat
        if self._is_device_stale:
            _copy_state(self._host_tensors, flat)
            self._is_device_stale = False
        self._is_host_stale |= for_writing
        return flat

    # The methods of `Parameters`. `DeviceParameters` writes a real argument to `_argument`.

    def apply_adam_step(self) -> None:
        values, first_moment, second_moment, _, gradient = self._get_flat(for_writing=True)
        update_count = int(self._host.update_count[0])
        step_size = self._argument.item() * self._host.learning_rate / (1 - BETA1**update_count)
        bias_correction = math.sqrt(1 - BETA2**update_count)
        first_moment.lerp_(gradient, 1 - BETA1)
        second_moment.mul_(BETA2).addcmul_(gradient, gradient, value=1 - BETA2)
        denominator = second_moment.sqrt().add_(EPSILON * bias_correction)
        values.addcdiv_(first_moment, denominator, value=-step_size * bias_correction)

    def clip_gradient_norm(self) -> None:
        gradient = self._get_flat().gradient
        gradient.mul_((self._argument.item() / torch.linalg.vector_norm(gradient)).clamp_(max=1))

    def copy_from(self, source_id: int) -> None:
        source, flat = _instances[source_id], self._get_flat(for_writing=True)
        flat.values.copy_(source._get_flat().values)
        flat.constants.copy_(source._get_flat().constants)
        if not self.is_trainable:
            self._host.update_count[:] = source._host.update_count

    def polyak_update(self, source_id: int) -> None:
        source_values = _instances[source_id]._get_flat().values
        self._get_flat(for_writing=True).values.lerp_(source_values, self._argument.item())

    def scale(self) -> None:
        self._get_flat(for_writing=True).values.mul_(self._argument.item())

    def zero_from(self, start: int) -> None:
        flat = self._get_flat(for_writing=True)
        flat.values[start:] = flat.first_moment[start:] = 0

    def is_finite(self) -> bool:
        if not self._is_host_stale:
            return self._host.is_finite()
        return bool(self._flat.values.isfinite().all() & self._flat.second_moment.isfinite().all())


def _copy_state(source: FlatTensors, destination: FlatTensors) -> None:
    for source_tensor, destination_tensor in zip(source[:-1], destination[:-1], strict=True):
        destination_tensor.copy_(source_tensor)
