"""A network's forward and backward passes in torch, between the NumPy buffers of one batch."""

import contextlib
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

from watchlearn.errors import JobFailed
from watchlearn_server.jit import Array, FloatArray, IntArray, PythonCallback
from watchlearn_server.networks.architecture import Architecture, ImageEncoder
from watchlearn_server.networks.normalization import Normalizer
from watchlearn_server.networks.torch_backend import TorchBackend
from watchlearn_server.networks.torch_extractor import FeatureExtractor
from watchlearn_server.networks.torch_parameters import TorchParameters


class _DenseTensors(NamedTuple):
    """One tensor for each dense layer."""

    inputs: list[torch.Tensor]
    outputs: list[torch.Tensor]  # Before the activation function.


class TorchModel(PythonCallback):
    def __init__(
        self, architecture: Architecture, parameters: TorchParameters, normalizer: Normalizer
    ) -> None:
        self._architecture, self._parameters = architecture, parameters
        self._normalizer, self._device = normalizer, parameters.device

    def create_backend(self, row_count: int, observation_dtype: Any) -> TorchBackend:
        architecture = self._architecture
        action_shape = row_count, architecture.action_size
        output_shape = row_count, architecture.output_size
        backend = TorchBackend(
            self,
            observations=np.zeros((row_count, architecture.observation_size), observation_dtype),
            actions=np.zeros(action_shape, np.float32),
            outputs=np.zeros(output_shape, np.float32),
            output_gradients=np.zeros(output_shape, np.float32),
            action_gradients=np.zeros(action_shape, np.float32),
        )
        self._observations, self._actions, self._outputs = map(torch.from_numpy, backend[1:4])
        self._output_gradients, self._action_gradients = map(torch.from_numpy, backend[4:])
        return backend

    def predict(self) -> None:
        with torch.no_grad():
            self._outputs[:1] = self._compute_layers(self._observations[:1]).outputs[-1]

    def predict_rows(self, rows: Array) -> FloatArray:
        """For callers in Python: from [..., input] to [..., output], for any number of rows."""
        if not rows.size:
            return np.zeros((0, self._architecture.output_size), np.float32)
        with torch.no_grad():
            outputs = self._compute_layers(torch.from_numpy(np.array(rows, ndmin=2))).outputs[-1]
        return outputs.reshape(*rows.shape[:-1], -1).cpu().numpy()

    def forward(self, row_count: int) -> None:
        if row_count:
            with torch.set_grad_enabled(self._parameters.is_trainable):
                self._dense_graph = self._compute_layers(self._observations[:row_count])
            self._outputs[:row_count] = self._dense_graph.outputs[-1].detach()

    def backward(self, row_count: int) -> None:
        layers, (inputs, outputs) = self._parameters.get_layers(), self._dense_graph
        start = len(layers.trainable) - 2 * len(outputs)  # Of the dense layers' parameters.
        gradients = self._differentiate(layers.trainable[:start] + outputs, row_count)
        for destination, gradient in zip(layers.gradients[:start], gradients, strict=False):
            destination.copy_(gradient)
        # autograd would allocate these, the largest gradients, and they would have to be copied.
        destinations = iter(layers.gradients[start:])
        for x, gradient in zip(inputs, gradients[start:], strict=True):
            torch.mm(gradient.T, x.detach(), out=next(destinations))
            torch.sum(gradient, 0, out=next(destinations))

    def backward_to_actions(self, row_count: int) -> None:
        (self._action_gradients[:row_count],) = self._differentiate(
            [self._graph_actions], row_count
        )

    def _differentiate(
        self, inputs: list[torch.Tensor], row_count: int
    ) -> tuple[torch.Tensor, ...]:
        output_gradients = self._upload(self._output_gradients[:row_count])
        with contextlib.ExitStack() as stack:
            if extractor := self._architecture.extractor:
                problem = "raised an exception during backpropagation"
                stack.enter_context(extractor.translate_errors(problem, JobFailed))
            # A feature extractor may have parameters that its forward pass does not use.
            return torch.autograd.grad(
                self._dense_graph.outputs[-1], inputs, output_gradients, materialize_grads=True
            )

    def _upload(self, tensor: torch.Tensor) -> torch.Tensor:
        # Pageable memory is staged before the call returns, so the buffer can be reused at once.
        return tensor.to(self._device, non_blocking=True)

    def _compute_layers(self, rows: torch.Tensor) -> _DenseTensors:
        """From encoded observations on the host to tensors on the device."""
        architecture, layers = self._architecture, self._parameters.get_layers()
        observations, weights, features = self._upload(rows), iter(layers.weights), []
        if architecture.extractor and layers.module is not None:
            inputs = self._preprocess_for_extractor(observations, architecture.extractor)
            features.append(architecture.extractor.compute_features(layers.module, inputs))
        for encoder in architecture.encoders:
            x = self._preprocess_image(observations, encoder)
            for layer in encoder.layers:
                kernel = next(weights).permute(0, 3, 1, 2)
                x = functional.conv2d(x, kernel, next(weights), layer.stride).relu_()
            features.append(x.permute(0, 2, 3, 1).flatten(1))
        if len(architecture.vector_inputs):
            columns = architecture.vector_inputs if architecture.encoders else slice(None)
            features.append(self._standardize(observations, columns))
        if architecture.action_size:
            self._graph_actions = self._upload(self._actions[: len(rows)].clone()).requires_grad_()
            features.append(self._graph_actions)
        x = torch.cat(features, 1) if len(features) > 1 else features[0]
        dense = _DenseTensors([], [])
        for index in range(len(architecture.dense_layers)):
            if index:
                x = self._apply_activation(x)
            dense.inputs.append(x)
            x = functional.linear(x, next(weights), next(weights))
            dense.outputs.append(x)
        return dense

    def _apply_activation(self, x: torch.Tensor) -> torch.Tensor:
        if self._architecture.has_rms_norm:
            x = functional.rms_norm(x, x.shape[1:], eps=self._architecture.rms_epsilon)
        return x.relu()

    def _preprocess_image(self, observations: torch.Tensor, encoder: ImageEncoder) -> torch.Tensor:
        """[row, channel, height, width], with the channels last in memory."""
        if encoder.is_pixels:  # Reordered before they are scaled, while they are bytes.
            return _scale_pixels(_interleave_channels(observations[:, encoder.inputs], encoder))
        return _interleave_channels(self._standardize(observations, encoder.inputs), encoder)

    def _preprocess_for_extractor(
        self, observations: torch.Tensor, extractor: FeatureExtractor
    ) -> torch.Tensor:
        if extractor.is_pixel.all():
            return _scale_pixels(observations)
        standardized = self._standardize(observations, slice(None))
        if not extractor.is_pixel.any():
            return standardized
        is_pixel = self._upload(torch.from_numpy(extractor.is_pixel))
        return torch.where(is_pixel, _scale_pixels(observations), standardized)

    def _standardize(self, observations: torch.Tensor, columns: slice | IntArray) -> torch.Tensor:
        shift, scale, limit = self._normalizer
        x = observations[:, columns] - self._upload(torch.from_numpy(shift[columns]))
        return (x * self._upload(torch.from_numpy(scale[columns]))).clamp(-limit, limit).float()


def _scale_pixels(pixels: torch.Tensor) -> torch.Tensor:
    return pixels.to(torch.float32, copy=True).mul_(1 / 255)


def _interleave_channels(rows: torch.Tensor, encoder: ImageEncoder) -> torch.Tensor:
    planes = rows.reshape(len(rows), *encoder.shape).unbind(1)
    return torch.cat(planes, 3).permute(0, 3, 1, 2)
