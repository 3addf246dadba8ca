"""Storing the weights of a traced ONNX graph in 8 bits, with a scale for each output channel.

A linear layer also computes in integers. A convolution is only stored so, since onnxruntime's
integer convolution is slower than its float one.
"""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from inkfit.imaging.ops import Array

INTEGER_SUFFIX, SCALE_SUFFIX = ".int8", ".scale"  # appended to a weight's name
_MAX_CONV_LEVEL = 127
# Without VNNI, x86 sums two products of a uint8 and an int8 in 16 bits: 2 * 255 * 63 < 2**15.
_MAX_LINEAR_LEVEL = 63
_MIN_WEIGHT_COUNT = 15_000  # smaller layers save little, and are the most sensitive to rounding


def quantize_graph(graph: onnx.GraphProto) -> None:
    """Quantize `graph` in place. It has one output, and was traced without constant folding."""
    weights = {t.name: t for t in graph.initializer if np.prod(t.dims) >= _MIN_WEIGHT_COUNT}
    transposed = {
        node.output[0]: node.input[0]
        for node in graph.node
        if node.op_type == "Transpose" and node.input[0] in weights
    }
    nodes: list[onnx.NodeProto] = []
    constants = {tensor.name: tensor for tensor in graph.initializer}

    def store_integers(name: str, is_linear: bool) -> tuple[str, str]:
        weight = numpy_helper.to_array(constants.pop(name))
        integers, scale = _round_weight(weight, _MAX_LINEAR_LEVEL if is_linear else _MAX_CONV_LEVEL)
        arrays = (integers.T, scale.ravel()) if is_linear else (integers, scale)
        names = name + INTEGER_SUFFIX, name + SCALE_SUFFIX
        constants.update(zip(names, map(numpy_helper.from_array, arrays, names), strict=True))
        return names

    for node in graph.node:
        if node.output[0] in transposed:
            continue
        if node.op_type == "MatMul" and node.input[1] in transposed:
            if (name := transposed[node.input[1]]) in constants:  # a layer may run twice
                store_integers(name, is_linear=True)
            nodes += _build_integer_matmul(node.input[0], name, node.output[0])
            continue
        if node.op_type == "Conv" and (name := node.input[1]) in weights and name in constants:
            integers, scale = store_integers(name, is_linear=False)
            # Unlike DequantizeLinear, these two are evaluated once, when the file is loaded.
            nodes.append(helper.make_node("Cast", [integers], [f"{name}.f"], to=TensorProto.FLOAT))
            nodes.append(helper.make_node("Mul", [f"{name}.f", scale], [name]))
        nodes.append(node)
    if transposed:
        nodes = _scan_over_batch(nodes, constants, graph.output[0].name)
    graph.CopyFrom(
        helper.make_graph(nodes, graph.name, graph.input, graph.output, list(constants.values()))
    )


def dequantize_weight(integers: Array, scale: Array) -> Array:
    """The weight that two constants of a quantized graph store, in torch's layout."""
    weight: Array = integers * scale
    return weight.T if weight.ndim == 2 else weight


def _round_weight(weight: Array, max_level: int) -> tuple[Array, Array]:
    """Integers of `weight`'s shape, and their scales: (output channels, 1, ...)."""
    peaks = np.abs(weight).max(tuple(range(1, weight.ndim)), keepdims=True)
    scale = np.maximum(peaks, 1e-12) / np.float32(max_level)
    return np.rint(weight / scale).astype(np.int8), scale


def _build_integer_matmul(inputs: str, weight: str, output: str) -> list[onnx.NodeProto]:
    """Standard operators, in the pattern that onnxruntime fuses into one kernel."""
    levels, scale, zero, sums, floats, scales = (f"{output}.{index}" for index in range(6))
    return [
        helper.make_node("DynamicQuantizeLinear", [inputs], [levels, scale, zero]),
        helper.make_node("MatMulInteger", [levels, weight + INTEGER_SUFFIX, zero], [sums]),
        helper.make_node("Cast", [sums], [floats], to=TensorProto.FLOAT),
        helper.make_node("Mul", [scale, weight + SCALE_SUFFIX], [scales]),
        helper.make_node("Mul", [floats, scales], [output]),
    ]


def _scan_over_batch(
    nodes: list[onnx.NodeProto], constants: dict[str, TensorProto], output: str
) -> list[onnx.NodeProto]:
    """Run the nodes after the convolutions on one image at a time, and move their `constants`.

    DynamicQuantizeLinear takes its range from the whole tensor, so in a batch the images would
    affect each other. The convolutions stay outside, where `explain_prediction` reads them.
    """
    feature_maps = [node.output[0] for node in nodes if node.op_type == "Conv"]
    outer_names = set(feature_maps)
    for node in reversed(nodes):  # the nodes are in topological order
        if node.output[0] in outer_names:
            outer_names.update(node.input)
    outer = [node for node in nodes if node.output[0] in outer_names]
    inner = [node for node in nodes if node.output[0] not in outer_names]
    renamed = {name: f"{name}.image" for name in (*feature_maps, output)}
    for node in inner:
        node.input[:] = [renamed.get(name, name) for name in node.input]
        node.output[:] = [renamed.get(name, name) for name in node.output]
    *body_inputs, body_output = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in renamed.values()
    )
    # `onnx.compose` does not rename a subgraph's references to outer initializers.
    body_constants = [constants.pop(name) for name in list(constants) if name not in outer_names]
    body = helper.make_graph(inner, "image", body_inputs, [body_output], body_constants)
    batches = [f"{name}.batches" for name in feature_maps]  # (N, 1, C, H, W)
    outer.append(helper.make_node("Constant", [], ["batch_axis"], value_ints=[1]))
    for name, batch in zip(feature_maps, batches, strict=True):
        outer.append(helper.make_node("Unsqueeze", [name, "batch_axis"], [batch]))
    scan = helper.make_node("Scan", batches, ["stacked"], body=body, num_scan_inputs=len(batches))
    return [*outer, scan, helper.make_node("Flatten", ["stacked"], [output])]
