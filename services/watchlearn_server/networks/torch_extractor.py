"""A user's `torch.nn.Module` as the first part of a network.

Its trainable parameters are views of the network's flat vector. Its buffers and frozen parameters
are views of a byte array, the network's constants. So it is saved as arrays, like any network.
"""

import contextlib
import copy
import threading
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import gymnasium
import numpy as np
import torch

from watchlearn.errors import Error, InvalidInput, JobFailed
from watchlearn.models.spaces import Box, Dict, Tuple
from watchlearn.models.spaces.base import ObservationSpace
from watchlearn_server.networks.feature_extractors import ModuleSource

_ALIGNMENT_BYTES = 16
_PROBE_ROW_COUNTS = 3, 1
_LIBRARY_PATHS = str(Path(__file__).parent), contextlib.__file__, *torch.__path__
_generator_lock = threading.Lock()


class FeatureExtractor:
    """Creates and calls one kind of module. The constructor raises InvalidInput for a bad one."""

    def __init__(self, name: str, source: ModuleSource, space: ObservationSpace) -> None:
        self.name, self._source, self._space = name, source, space
        self.is_pixel = np.zeros(space.size, np.bool_)
        for leaf, span in space.locate_leaves().values():
            self.is_pixel[span] = _is_pixels(leaf)
        module, other = self.create_module(seed=0), self.create_module(seed=1)
        self.parameter_count = sum(parameter.numel() for parameter in list_trainable(module))
        self.constant_bytes = sum(map(_get_aligned_bytes, _list_constants(module)))
        self.feature_count = self._probe_module(module, other)

    def create_module(self, seed: int) -> torch.nn.Module:
        """On the CPU and in evaluation mode. It leaves torch's global generator as it was."""
        source = self._source
        with _generator_lock, torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            with self.translate_errors("could not be created", InvalidInput):
                module = (
                    copy.deepcopy(source)
                    if isinstance(source, torch.nn.Module)
                    else source(_to_gymnasium_space(self._space))
                )
                if not isinstance(module, torch.nn.Module):
                    raise TypeError(f"expected a torch.nn.Module, not {type(module).__name__}")
                module = module.cpu().float().eval()
                _enable_recurrent_gradients(module)
            with torch.no_grad():  # A lazy module creates its parameters in its first call.
                self.compute_features(module, torch.zeros(1, self._space.size), InvalidInput)
        return module

    def _probe_module(self, module: torch.nn.Module, other: torch.nn.Module) -> int:
        """Returns the feature count. `other` must give the same features with the same tensors."""
        values, constants = self._allocate_storage()
        self._write_tensors(module, values, constants)
        self.bind_tensors(other, values, constants)
        feature_counts = set()
        for row_count in _PROBE_ROW_COUNTS:
            rows = torch.rand(row_count, self._space.size, generator=torch.Generator())
            with torch.no_grad():
                expected, actual = (
                    self.compute_features(each, rows.clone(), InvalidInput)
                    for each in (module, other)
                )
            if not torch.allclose(actual, expected, rtol=1e-3, atol=1e-5, equal_nan=True):
                raise InvalidInput(
                    f"the feature extractor {self.name!r} cannot be saved: two copies with equal "
                    "parameters and buffers return different features; use register_buffer for "
                    "random tensors, and draw no random numbers in forward"
                )
            feature_counts.add(expected.shape[1])
        if len(feature_counts) > 1:
            raise InvalidInput(
                f"the feature count of the feature extractor {self.name!r} depends on the batch "
                f"size: {sorted(feature_counts)}"
            )
        return feature_counts.pop()

    def _allocate_storage(self) -> tuple[torch.Tensor, torch.Tensor]:
        constants = torch.zeros(self.constant_bytes, dtype=torch.uint8)
        return torch.zeros(self.parameter_count), constants

    def initialize(self, values: np.ndarray, constants: np.ndarray, seed: int) -> None:
        """Writes the initial tensors of a new module to the start of `values`, and `constants`."""
        storage = torch.from_numpy(values), torch.from_numpy(constants)
        self._write_tensors(self.create_module(seed), *storage)

    def _write_tensors(
        self, module: torch.nn.Module, values: torch.Tensor, constants: torch.Tensor
    ) -> None:
        for tensor, view in _pair_with_views(module, values, constants):
            view.copy_(tensor.detach())

    def load_tensors(
        self, module: torch.nn.Module, values: np.ndarray, constants: np.ndarray
    ) -> None:
        """The inverse of `initialize`: copies the two arrays into the tensors of `module`."""
        for tensor, view in _pair_with_views(module, *map(torch.from_numpy, (values, constants))):
            tensor.detach().copy_(view)

    def bind_tensors(
        self, module: torch.nn.Module, values: torch.Tensor, constants: torch.Tensor
    ) -> None:
        """Moves `module` to the device of `values`, and makes its tensors views of the two."""
        for tensor, view in _pair_with_views(module.to(values.device), values, constants):
            tensor.data = view

    def compute_features(
        self, module: torch.nn.Module, rows: torch.Tensor, error_type: type[Error] = JobFailed
    ) -> torch.Tensor:
        """From preprocessed rows [batch, input] to [batch, feature]."""
        row_count = rows.shape[0]
        with self.translate_errors("raised an exception", error_type):
            features = module(_split_rows(rows, self._space))
        is_matrix = isinstance(features, torch.Tensor) and features.ndim == 2
        if not (is_matrix and features.shape[0] == row_count and features.shape[1] > 0):
            actual = (
                f"shape {tuple(features.shape)}"
                if isinstance(features, torch.Tensor)
                else f"a {type(features).__name__}"
            )
            raise error_type(
                f"the feature extractor {self.name!r} returned {actual} for a batch of "
                f"{row_count}; expected a tensor of shape ({row_count}, feature_count)"
            )
        return cast(torch.Tensor, features).float()

    @contextlib.contextmanager
    def translate_errors(self, problem: str, error_type: type[Error]) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A user's code can raise anything.
            frames = traceback.extract_tb(error.__traceback__)
            own = [f for f in frames if not f.filename.startswith(_LIBRARY_PATHS)]
            location = f" in {own[-1].name}, line {own[-1].lineno}" if own else ""
            raise error_type(
                f"the feature extractor {self.name!r} {problem}{location}: "
                f"{type(error).__name__}: {error}"
            ) from error


def _enable_recurrent_gradients(module: torch.nn.Module) -> None:
    """cuDNN differentiates a recurrent layer only in training mode, which also enables dropout."""
    for layer in module.modules():
        if isinstance(layer, torch.nn.RNNBase):
            layer.train().dropout = 0.0


def list_trainable(module: torch.nn.Module) -> list[torch.Tensor]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def split_like(flat: torch.Tensor, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Consecutive views of `flat`, from its start, with the shapes of `tensors`."""
    sizes = [tensor.numel() for tensor in tensors]
    parts = flat[: sum(sizes)].split_with_sizes(sizes)
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


def _list_constants(module: torch.nn.Module) -> list[torch.Tensor]:
    return [*(each for each in module.parameters() if not each.requires_grad), *module.buffers()]


def _get_aligned_bytes(tensor: torch.Tensor) -> int:
    return -(-tensor.nbytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES


def _pair_with_views(
    module: torch.nn.Module, values: torch.Tensor, constants: torch.Tensor
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    trainable, offset = list_trainable(module), 0
    yield from zip(trainable, split_like(values, trainable), strict=True)
    for tensor in _list_constants(module):
        if tensor.numel():
            block = constants[offset : offset + tensor.nbytes]
            yield tensor, block.view(tensor.dtype).view(tensor.shape)
            offset += _get_aligned_bytes(tensor)


def _is_pixels(leaf: ObservationSpace) -> bool:
    return isinstance(leaf, Box) and leaf.dtype == "uint8" and leaf.image_shape is not None


def _get_shape(leaf: ObservationSpace) -> tuple[int, ...]:
    return tuple(leaf.shape or [1]) if isinstance(leaf, Box) else (leaf.size,)


def _to_gymnasium_space(space: ObservationSpace) -> gymnasium.Space[Any]:
    """With the structure and the shapes of the module's input."""
    if isinstance(space, Dict):
        members = space.get_members().items()
        return gymnasium.spaces.Dict([(key, _to_gymnasium_space(each)) for key, each in members])
    if isinstance(space, Tuple):
        return gymnasium.spaces.Tuple(map(_to_gymnasium_space, space.items))
    if _is_pixels(space):
        return gymnasium.spaces.Box(0, 255, _get_shape(space), np.uint8)
    return gymnasium.spaces.Box(-np.inf, np.inf, _get_shape(space), np.float32)


def _split_rows(rows: torch.Tensor, space: ObservationSpace) -> Any:
    if not isinstance(space, Dict | Tuple):
        return rows.reshape(-1, *_get_shape(space))
    members = space.get_members()
    parts = rows.split_with_sizes([member.size for member in members.values()], dim=1)
    batches = {
        key: _split_rows(part, member)
        for (key, member), part in zip(members.items(), parts, strict=True)
    }
    return batches if isinstance(space, Dict) else tuple(batches.values())
