"""The layers of a network, and the position of each in the flat vector of parameters."""

import itertools
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from watchlearn.models.agents import AgentSettings
from watchlearn.models.spaces import Spaces
from watchlearn.models.spaces.simple import ImageShape
from watchlearn_server.jit import FloatArray, IntArray
from watchlearn_server.jit.matrices import RMS_EPSILON, get_padded_width
from watchlearn_server.networks.feature_extractors import get_feature_extractor

if TYPE_CHECKING:
    from watchlearn_server.networks.torch_extractor import FeatureExtractor


class LayerLayout(NamedTuple):
    offset: int
    shape: tuple[int, ...]  # Of the weights: [output, ...inputs].
    stride: int = 0  # Of a convolution.
    is_padded: bool = False  # Stored for the SIMD kernels, as [input, padded outputs].

    @property
    def end(self) -> int:
        output_size, input_size = self.shape[0], math.prod(self.shape[1:])
        width = get_padded_width(output_size) if self.is_padded else output_size
        return self.offset + (input_size + 1) * width

    def get_views(self, flat: Any) -> tuple[Any, Any]:
        """The weights and biases in `flat`: an array or a tensor with the parameters' layout."""
        block, output_size = flat[self.offset : self.end], self.shape[0]
        if self.is_padded:
            rows = block.reshape(self.shape[1] + 1, -1)[:, :output_size]
            return rows[:-1].T, rows[-1]
        return block[:-output_size].reshape(self.shape), block[-output_size:]


class ImageEncoder(NamedTuple):
    """The convolutions over one image. Kernels and outputs have their channels last."""

    inputs: slice
    shape: ImageShape
    is_pixels: bool  # Pixels are divided by 255. All other inputs are standardised.
    layers: list[LayerLayout]


@dataclass(frozen=True)
class Architecture:
    """The encoders' outputs, the vector inputs and the action inputs feed the dense layers.

    A feature extractor replaces the first two, and its parameters precede those of the layers.
    """

    observation_size: int
    action_size: int
    encoders: list[ImageEncoder]
    vector_inputs: IntArray  # Indices of the inputs that are in no encoder's image.
    dense_layers: list[LayerLayout]
    activation_count: int  # For one row of a batch.
    has_rms_norm: bool  # Whether hidden dense layers are normalised before their ReLU.
    extractor: FeatureExtractor | None

    @classmethod
    def create(
        cls,
        settings: AgentSettings,
        spaces: Spaces,
        output_size: int,
        action_size: int = 0,
        has_rms_norm: bool = False,
    ) -> Self:
        encoders, offset, feature_count, activation_count = [], 0, 0, 0
        extractor = None
        if settings.feature_extractor:
            extractor = get_feature_extractor(settings.feature_extractor, spaces)
            offset, feature_count = extractor.parameter_count, extractor.feature_count
        is_vector_input = np.full(spaces.observation.size, extractor is None)
        for start, shape, is_pixels in spaces.list_images() if settings.conv else ():
            encoder = ImageEncoder(slice(start, start + math.prod(shape)), shape, is_pixels, [])
            height, width, channels = shape.height, shape.width, shape[0] * shape[-1]
            for filters, size, stride in settings.conv or ():
                kernel = min(size, height), min(size, width)
                encoder.layers.append(LayerLayout(offset, (filters, *kernel, channels), stride))
                height = (height - kernel[0]) // stride + 1
                width = (width - kernel[1]) // stride + 1
                offset, channels = encoder.layers[-1].end, filters
                activation_count += height * width * filters
            feature_count += height * width * channels
            is_vector_input[encoder.inputs] = False
            encoders.append(encoder)
        vector_inputs = np.flatnonzero(is_vector_input)
        sizes = [feature_count + len(vector_inputs) + action_size, *settings.hidden, output_size]
        dense_layers: list[LayerLayout] = []
        is_padded = not (encoders or extractor)
        for inputs, outputs in itertools.pairwise(sizes):
            dense_layers.append(LayerLayout(offset, (outputs, inputs), is_padded=is_padded))
            offset = dense_layers[-1].end
        activation_count += sum(map(get_padded_width, sizes))
        return cls(
            spaces.observation.size,
            action_size,
            encoders,
            vector_inputs,
            dense_layers,
            activation_count,
            has_rms_norm,
            extractor,
        )

    @property
    def rms_epsilon(self) -> float:
        """Zero without RMS normalisation."""
        return float(RMS_EPSILON) if self.has_rms_norm else 0.0

    @property
    def is_dense(self) -> bool:
        return not (self.encoders or self.extractor)

    @property
    def layers(self) -> list[LayerLayout]:
        return [layer for encoder in self.encoders for layer in encoder.layers] + self.dense_layers

    @property
    def parameter_count(self) -> int:
        return self.dense_layers[-1].end

    @property
    def output_size(self) -> int:
        return self.dense_layers[-1].shape[0]

    def initialize(self, parameters: FloatArray, seed: int) -> None:
        """The output layer stays zero. With convolutions, the others get He initialisation."""
        rng = np.random.default_rng(seed)
        for layer in self.layers[:-1]:
            weights, biases = layer.get_views(parameters)
            fan_in = weights[0].size
            if self.encoders:
                weights[:] = rng.uniform(-1, 1, weights.shape) * math.sqrt(6 / fan_in)
            else:  # As in torch.nn.Linear.
                for values in weights.T, biases:
                    values[:] = rng.uniform(-1, 1, values.shape) / np.sqrt(fan_in)
