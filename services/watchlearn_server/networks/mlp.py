"""The forward and backward passes of a ReLU multilayer perceptron, on the SIMD kernels."""

from typing import NamedTuple

import numpy as np

from watchlearn_server.jit import (
    Array,
    FloatArray,
    Record,
    RecordArray,
    allocate_aligned,
    inline_view,
    jit_struct,
    matrix_view,
)
from watchlearn_server.jit.matrices import (
    affine,
    apply_relu_mask,
    apply_rms_norm_relu,
    backpropagate_rms_norm,
    get_padded_width,
    sum_rows,
    transpose,
)
from watchlearn_server.networks.architecture import Architecture
from watchlearn_server.networks.normalization import Normalizer
from watchlearn_server.networks.parameters import Parameters


class Layer(Record):
    input_size: int = 0
    output_size: int = 0
    parameter_offset: int = 0
    input_column: int = 0  # In the activations.
    output_column: int = 0


@inline_view
def get_weights(layer: Layer, flat: FloatArray) -> FloatArray:
    """The layer's [input, output] matrix in the parameters, or in their gradient."""
    stride = get_padded_width(layer.output_size)
    return matrix_view(flat, layer.parameter_offset, layer.input_size, layer.output_size, stride)


@inline_view
def get_biases(layer: Layer, flat: FloatArray) -> FloatArray:
    """The [1, output] row that follows the weights."""
    offset = layer.parameter_offset + layer.input_size * get_padded_width(layer.output_size)
    return matrix_view(flat, offset, 1, layer.output_size, 0)


@inline_view
def get_inputs(layer: Layer, units: FloatArray, row_count: int) -> FloatArray:
    """The layer's [row, input] matrix in the activations, or in their gradients."""
    return matrix_view(units, layer.input_column, row_count, layer.input_size, units.shape[1])


@inline_view
def get_outputs(layer: Layer, units: FloatArray, row_count: int) -> FloatArray:
    return matrix_view(units, layer.output_column, row_count, layer.output_size, units.shape[1])


@jit_struct
class Mlp(NamedTuple):
    layers: RecordArray[Layer]
    observation_size: int
    activations: FloatArray  # [row, the units of every layer]
    activation_gradients: FloatArray
    normalized: FloatArray  # The units before their ReLU. Empty without RMS normalisation.
    inverse_rms: FloatArray  # [layer, row]
    transposed_weights: FloatArray  # Scratch space.
    zeros: FloatArray
    outputs: FloatArray  # These three are views of the activations and their gradients.
    output_gradients: FloatArray
    action_gradients: FloatArray

    @staticmethod
    def create(architecture: Architecture, row_count: int) -> Mlp:
        layers, column = Layer.create_array(len(architecture.dense_layers)), 0
        for layer, layout in zip(layers, architecture.dense_layers, strict=True):
            layer.output_size, layer.input_size = layout.shape
            layer.parameter_offset, layer.input_column = layout.offset, column
            column += get_padded_width(layer.input_size)
            layer.output_column = column
        # With one row the views would be contiguous, which is another type to compile for.
        shape = max(row_count, 2), architecture.activation_count
        activations, gradients = allocate_aligned(*shape), allocate_aligned(*shape)
        transposed_sizes = [each.output_size * get_padded_width(each.input_size) for each in layers]
        transposed_sizes[0] = layers[0].output_size * get_padded_width(architecture.action_size)
        action_size = max(architecture.action_size, 1)
        return Mlp(
            layers,
            architecture.observation_size,
            activations,
            gradients,
            normalized=allocate_aligned(shape[0] if architecture.has_rms_norm else 0, shape[1]),
            inverse_rms=allocate_aligned(len(layers), shape[0]),
            transposed_weights=allocate_aligned(max(transposed_sizes)),
            zeros=allocate_aligned(1, shape[1]),
            outputs=get_outputs(layers[-1], activations, shape[0]),
            output_gradients=get_outputs(layers[-1], gradients, shape[0]),
            action_gradients=matrix_view(gradients, 0, shape[0], action_size, shape[1]),
        )

    def set_input(self, row: int, observation: Array, normalizer: Normalizer) -> None:
        limit = np.float32(normalizer.limit)
        for i in range(len(observation)):
            standardized = (observation[i] - normalizer.shift[i]) * normalizer.scale[i]
            self.activations[row, i] = min(max(standardized, -limit), limit)

    def set_action_input(self, row: int, action: FloatArray) -> None:
        for i in range(len(action)):
            self.activations[row, self.observation_size + i] = action[i]

    def forward(self, parameters: Parameters, row_count: int) -> None:
        last = len(self.layers) - 1
        for depth in range(last + 1):
            layer = self.layers[depth]
            is_normalized = depth < last and len(self.normalized) > 0
            result = get_outputs(
                layer, self.normalized if is_normalized else self.activations, row_count
            )
            affine(
                get_inputs(layer, self.activations, row_count),
                get_weights(layer, parameters.values),
                get_biases(layer, parameters.values),
                0.0 if depth < last and not is_normalized else -np.inf,
                result,
            )
            if is_normalized:
                outputs = get_outputs(layer, self.activations, row_count)
                apply_rms_norm_relu(result, self.inverse_rms[depth], outputs)

    def predict(self, parameters: Parameters) -> None:
        self.forward(parameters, 1)

    def backward(self, parameters: Parameters, row_count: int) -> None:
        for depth in range(len(self.layers) - 1, -1, -1):
            layer = self.layers[depth]
            inputs = get_inputs(layer, self.activations, row_count)
            gradients = get_outputs(layer, self.activation_gradients, row_count)
            zeros = matrix_view(self.zeros, 0, 1, layer.output_size, 0)
            affine(inputs.T, gradients, zeros, -np.inf, get_weights(layer, parameters.gradient))
            sum_rows(gradients, zeros, get_biases(layer, parameters.gradient))
            if depth > 0:
                self.backpropagate(parameters, depth, 0, row_count)

    def backward_to_actions(self, parameters: Parameters, row_count: int) -> None:
        for depth in range(len(self.layers) - 1, -1, -1):
            self.backpropagate(parameters, depth, 0 if depth else self.observation_size, row_count)

    def backpropagate(
        self, parameters: Parameters, depth: int, first_input: int, row_count: int
    ) -> None:
        """The gradient for a layer's inputs from `first_input` on, written to its first columns."""
        layer, gradients = self.layers[depth], self.activation_gradients
        input_size, output_size = layer.input_size - first_input, layer.output_size
        stride = get_padded_width(output_size)
        offset = layer.parameter_offset + first_input * stride
        transposed = matrix_view(
            self.transposed_weights, 0, output_size, input_size, get_padded_width(input_size)
        )
        transpose(
            matrix_view(parameters.values, offset, input_size, output_size, stride), transposed
        )
        result = matrix_view(
            gradients, layer.input_column, row_count, input_size, gradients.shape[1]
        )
        zeros = matrix_view(self.zeros, 0, 1, input_size, 0)
        affine(get_outputs(layer, gradients, row_count), transposed, zeros, -np.inf, result)
        if depth > 0:
            apply_relu_mask(result, get_inputs(layer, self.activations, row_count))
            if len(self.normalized):
                normalized = get_inputs(layer, self.normalized, row_count)
                backpropagate_rms_norm(result, normalized, self.inverse_rms[depth - 1])
