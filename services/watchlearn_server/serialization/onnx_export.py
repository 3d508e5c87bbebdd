"""An agent's policy as an ONNX model."""

import json
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from watchlearn.models.spaces import Box, BoxActions, Discrete, Spaces
from watchlearn_server.agents.policy import ContinuousPolicy
from watchlearn_server.networks import normalization
from watchlearn_server.networks.base import Network
from watchlearn_server.networks.normalization import Normalizer
from watchlearn_server.serialization.agent_files import SavedAgent
from watchlearn_server.serialization.policy_networks import check_standard

OPSET, IR_VERSION = 13, 7  # Old enough for the runtimes that robots have.
MAX_INPUT_ROUNDING = 1e-3  # In standard deviations of the input.


class _GraphBuilder:
    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.model_options: dict[str, Any] = {
            "opset_imports": [helper.make_opsetid("", OPSET)],
            "ir_version": IR_VERSION,
        }

    def add_model(self, model: Any, operand: str) -> str:
        """Inlines a model of one input and one output. The graph adopts its newer operator set."""
        self.add("Identity", operand, name=model.graph.input[0].name)
        self.nodes += model.graph.node
        self.constants += model.graph.initializer
        self.model_options = {
            "opset_imports": model.opset_import,
            "ir_version": model.ir_version,
            "functions": model.functions,
        }
        return str(model.graph.output[0].name)

    def add(self, operator: str, *operands: Any, name: str = "", **attributes: Any) -> str:
        """Adds a node, and returns its output's name. An operand is such a name, or a constant."""
        names = []
        for operand in operands:
            if not isinstance(operand, str):
                constant = numpy_helper.from_array(np.array(operand), f"c{len(self.constants)}")
                self.constants.append(constant)
            names.append(operand if isinstance(operand, str) else self.constants[-1].name)
        output = name or f"t{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [output], **attributes))
        return output


def export_onnx(saved: SavedAgent) -> bytes:
    """`observation` [batch, inputs] gives `action` [batch, ...], and for discrete actions `values`.

    The metadata `observation_layout` says which inputs hold each part of an observation.
    """
    policy = check_standard(saved.load_policy(), "exported")
    spaces, graph = saved.description.spaces, _GraphBuilder()
    network, dtype = policy.network, _select_input_dtype(policy.network.normalizer)
    x = _add_features(graph, _add_replacements(graph, "observation", spaces, dtype), network, dtype)
    dense_layers = network.get_weights()[-len(network.architecture.dense_layers) :]
    for weights, biases in dense_layers[:-1]:
        x = graph.add("Gemm", x, weights.T, biases)
        if epsilon := network.architecture.rms_epsilon:
            x = _add_rms_norm(graph, x, len(biases), epsilon)
        x = graph.add("Relu", x)
    space, (weights, biases) = spaces.action, dense_layers[-1]
    count = space.n or space.row_size  # Without SLDRL's imitate and enact, or SAC's log stds.
    values = graph.add("Gemm", x, weights[:count].T, biases[:count], name="values")
    outputs = [_describe("action", space.dtype, *space.action_shape)]
    if isinstance(space, BoxActions):
        assert isinstance(policy, ContinuousPolicy), "only it has continuous actions"
        _add_box_action(graph, graph.add("Tanh", values) if policy.is_squashed else values, space)
    else:
        index = graph.add("ArgMax", _add_mask(graph, values, spaces), axis=1, keepdims=0)
        graph.add("Gather", space.list_actions(), index, name="action")
        outputs.append(_describe(values, np.float32, count))
    inputs = [_describe("observation", dtype, spaces.observation.size)]
    model = helper.make_model(
        helper.make_graph(graph.nodes, "watchlearn policy", inputs, outputs, graph.constants),
        producer_name="watchlearn",
        **graph.model_options,
    )
    metadata = {
        "observation_layout": json.dumps(spaces.observation.get_layout()),
        "spaces": spaces.model_dump_json(),
    }
    helper.set_model_props(model, metadata)
    return bytes(model.SerializeToString())


def _get_tensor_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _describe(name: str, dtype: Any, *shape: int) -> Any:
    return helper.make_tensor_value_info(name, _get_tensor_type(dtype), ["batch", *shape])


def _select_input_dtype(normalizer: Normalizer) -> Any:
    """float32, unless its rounding would be visible in an input that varies."""
    shift, scale, _ = normalizer
    with np.errstate(over="ignore", invalid="ignore"):
        is_precise = np.spacing(np.abs(shift).astype(np.float32)) * scale <= MAX_INPUT_ROUNDING
    is_constant = scale >= 0.5 / normalization.EPSILON
    return np.float32 if (is_precise | is_constant).all() else shift.dtype.type


def _add_rms_norm(graph: _GraphBuilder, x: str, width: int, epsilon: float) -> str:
    """The mean is a product, because ReduceMean's signature depends on the operator set."""
    weights = np.full((width, 1), 1 / width, np.float32)
    mean_square = graph.add("Gemm", graph.add("Mul", x, x), weights, np.float32(epsilon))
    return graph.add("Div", x, graph.add("Sqrt", mean_square))


def _add_mask(graph: _GraphBuilder, values: str, spaces: Spaces) -> str:
    """Applies the observation's own mask, if it has one with a flag for each action."""
    leaf, span = spaces.observation.locate_leaves().get((spaces.mask_key or "",), (None, slice(0)))
    is_flags = isinstance(leaf, Box) and leaf.size == spaces.action.n
    if not (spaces.mask_key and is_flags and isinstance(spaces.action, Discrete)):
        return values
    mask = graph.add("Slice", "observation", [span.start], [span.stop], [1])
    is_allowed = graph.add("Cast", mask, to=TensorProto.BOOL)
    return graph.add("Where", is_allowed, values, np.float32(-np.inf))


def _add_box_action(graph: _GraphBuilder, scaled: str, space: BoxActions) -> None:
    """`BoxActions.decode_actions`"""
    bounds, x = space.bounds, graph.add("Cast", scaled, to=TensorProto.DOUBLE)
    x = graph.add("Add", graph.add("Mul", x, bounds.radius), bounds.center)
    x = graph.add("Min", graph.add("Max", x, bounds.low), bounds.high)
    x = graph.add(
        "Reshape", graph.add("Round", x) if bounds.is_integer else x, [-1, *space.action_shape]
    )
    graph.add("Cast", x, to=_get_tensor_type(space.dtype), name="action")


def _add_replacements(graph: _GraphBuilder, x: str, spaces: Spaces, dtype: Any) -> str:
    """Replaces the non-finite inputs for which the space declares a value."""
    non_finite = np.array([np.nan, np.inf, -np.inf], dtype)
    columns = spaces.observation.get_replacements().astype(dtype).T
    for value, replacements in zip(non_finite, columns, strict=True):
        if not np.isnan(replacements).all():
            matches = graph.add("IsNaN", x) if np.isnan(value) else graph.add("Equal", x, value)
            x = graph.add(
                "Where", matches, np.where(np.isnan(replacements), value, replacements), x
            )
    return x


def _add_features(graph: _GraphBuilder, observation: str, network: Network, dtype: Any) -> str:
    """The input of the first dense layer."""
    architecture, (shift, scale, limit) = network.architecture, network.normalizer
    standardized = graph.add("Sub", observation, shift.astype(dtype))
    if dtype != np.float32:
        standardized = graph.add("Cast", standardized, to=TensorProto.FLOAT)
        observation = graph.add("Cast", observation, to=TensorProto.FLOAT)
    standardized = graph.add("Mul", standardized, scale)
    standardized = graph.add("Clip", standardized, np.float32(-limit), np.float32(limit))
    if architecture.is_dense:
        return standardized
    if architecture.extractor:
        from watchlearn_server.serialization.onnx_extractor import export_extractor  # Needs torch.

        pixels = graph.add("Mul", observation, np.float32(1 / 255))
        rows = graph.add("Where", architecture.extractor.is_pixel, pixels, standardized)
        return graph.add_model(export_extractor(network), rows)
    features, weights = [], iter(network.get_weights())
    for encoder in architecture.encoders:
        x = (
            graph.add("Mul", observation, np.float32(1 / 255))
            if encoder.is_pixels
            else standardized
        )
        x = graph.add("Slice", x, [encoder.inputs.start], [encoder.inputs.stop], [1])
        leading_channels, height, width, trailing_channels = encoder.shape
        x = graph.add("Reshape", x, [-1, *encoder.shape])
        x = graph.add("Transpose", x, perm=[0, 1, 4, 2, 3])
        x = graph.add("Reshape", x, [-1, leading_channels * trailing_channels, height, width])
        for layer in encoder.layers:
            kernel, biases = next(weights)
            x = graph.add(
                "Conv", x, kernel.transpose(0, 3, 1, 2), biases, strides=[layer.stride] * 2
            )
            x = graph.add("Relu", x)
        features.append(graph.add("Flatten", graph.add("Transpose", x, perm=[0, 2, 3, 1])))
    if len(architecture.vector_inputs):
        features.append(graph.add("Gather", standardized, architecture.vector_inputs, axis=1))
    return graph.add("Concat", *features, axis=1)
