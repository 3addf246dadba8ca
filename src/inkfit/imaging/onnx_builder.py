"""Building ONNX graphs from Python expressions: `op.Relu(x - 1)` adds two nodes."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

OPSET = 17
DYNAMO_OPSET = 18  # the lowest that torch's dynamo exporter implements
_IR_VERSION = 8  # the version of both opsets, so that older runtimes can load the file

FLOAT, INT, BOOL, BYTE = TensorProto.FLOAT, TensorProto.INT64, TensorProto.BOOL, TensorProto.UINT8
TEXT = TensorProto.STRING


@dataclass
class _Graph:
    name_counter: Iterator[int]
    nodes: list[onnx.NodeProto] = field(default_factory=list)
    constants: list[TensorProto] = field(default_factory=list)
    constant_names: dict[str, str] = field(default_factory=dict)  # by the constant's repr


_current_graph: ContextVar[_Graph] = ContextVar("graph")


def _create_operator(op_type: str, reflected: bool = False) -> Callable[["Value", Any], "Value"]:
    def apply_operator(value: "Value", other: Any) -> "Value":
        if not isinstance(other, Value):
            other = other.astype(np.float32) if isinstance(other, np.ndarray) else float(other)
        return getattr(op, op_type)(*((other, value) if reflected else (value, other)))  # type: ignore[no-any-return]

    return apply_operator


@dataclass(frozen=True)
class Value:
    """A tensor in the graph. Python numbers in arithmetic with it become float32 constants."""

    name: str

    __add__ = __radd__ = _create_operator("Add")
    __mul__ = __rmul__ = _create_operator("Mul")
    __sub__, __rsub__ = _create_operator("Sub"), _create_operator("Sub", reflected=True)
    __truediv__, __rtruediv__ = _create_operator("Div"), _create_operator("Div", reflected=True)
    __gt__, __lt__ = _create_operator("Greater"), _create_operator("Less")
    __and__, __or__, __matmul__ = (
        _create_operator("And"),
        _create_operator("Or"),
        _create_operator("MatMul"),
    )

    def __invert__(self) -> "Value":
        return op.Not(self)

    def float(self) -> "Value":
        return op.Cast(self, to=FLOAT)

    def sum(self, *axes: int) -> "Value":
        """Reduce with keepdims=True, as `max` and `mean` do."""
        return op.ReduceSum(self, list(axes))

    def max(self, *axes: int) -> "Value":
        return op.ReduceMax(self, axes=axes)

    def mean(self, *axes: int) -> "Value":
        return op.ReduceMean(self, axes=axes)


class _Operators:
    """Any operator by its ONNX name: inputs by position, and attributes by keyword."""

    def __getattr__(self, op_type: str) -> Callable[..., Value]:
        return lambda *inputs, **attributes: _add_node(op_type, inputs, 1, **attributes)[0]


op = _Operators()


def build_if(
    condition: Value, then_branch: Callable[[], Value], else_branch: Callable[[], Value], dtype: int
) -> Value:
    """An `if`: only the selected branch runs. Both return a tensor of `dtype`."""
    branches = [
        _build_subgraph(lambda branch=branch: [branch()], [], [dtype])
        for branch in (then_branch, else_branch)
    ]
    return op.If(condition, then_branch=branches[0], else_branch=branches[1])


def build_loop(
    step: Callable[..., Sequence[Value]], state: Sequence[Any], max_iterations: int
) -> list[Value]:
    """A do-while loop: `step(iteration, *state)` returns [should_continue, *next_float_state]."""
    dtypes = [FLOAT] * len(state)
    body = _build_subgraph(
        lambda iteration, _, *state_values: step(iteration, *state_values),
        [INT, BOOL, *dtypes],
        [BOOL, *dtypes],
    )
    return _add_node("Loop", [max_iterations, True, *state], len(state), body=body)


def build_batch_loop(function: Callable[[Value], Value], count: Value) -> Value:
    """Call `function` on each batch index, of shape (1,), and concatenate its (1, ...) results."""

    def step(index: Value, condition: Value) -> list[Value]:
        return [condition, op.Squeeze(function(op.Reshape(index, [1])), [0])]

    return op.Loop(op.Squeeze(count), True, body=_build_subgraph(step, [INT, BOOL], [BOOL, FLOAT]))


def inline_model(content: bytes, *inputs: Value) -> list[Value]:
    """Copy the graph of the ONNX file `content` into the current one, connected to `inputs`."""
    graph, prefix = _current_graph.get(), f"{_create_value().name}/"
    inlined = onnx.compose.add_prefix_graph(onnx.load_from_string(content).graph, prefix)
    for operand, model_input in zip(inputs, inlined.input, strict=True):
        graph.nodes.append(helper.make_node("Identity", [operand.name], [model_input.name]))
    graph.nodes += inlined.node
    graph.constants += inlined.initializer
    return [Value(output.name) for output in inlined.output]


def build_model(
    function: Callable[[Value], Sequence[Value]],
    input_shape: Sequence[int | str],
    outputs: Mapping[str, tuple[int, Sequence[Any] | None]],
) -> onnx.ModelProto:
    """Trace `function` on a float32 `input`. `outputs` maps each name to its dtype and shape."""
    with _enter_graph(itertools.count()) as graph:
        for result, name in zip(function(Value("input")), outputs, strict=True):
            graph.nodes.append(helper.make_node("Identity", [result.name], [name]))
    inputs = [helper.make_tensor_value_info("input", FLOAT, input_shape)]
    results = [helper.make_tensor_value_info(name, *spec) for name, spec in outputs.items()]
    return helper.make_model(
        helper.make_graph(graph.nodes, "inkfit", inputs, results, graph.constants),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=_IR_VERSION,
    )


def upgrade_opset(model: onnx.ModelProto) -> None:
    """Convert a model from `build_model`, which inlines nodes of `DYNAMO_OPSET`, to that opset."""
    model.opset_import[0].version = DYNAMO_OPSET
    for index, node in enumerate(iterate_nodes(model.graph)):
        # Of the operators that inkfit uses, only reductions differ: `axes` becomes an input.
        axes = next((attribute for attribute in node.attribute if attribute.name == "axes"), None)
        if axes is not None and node.op_type.startswith("Reduce"):
            constant = numpy_helper.from_array(np.array(axes.ints, np.int64), f"axes{index}")
            model.graph.initializer.append(constant)
            node.input.append(constant.name)
            node.attribute.remove(axes)


def iterate_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """Yield the nodes of `graph` and of its subgraphs."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from iterate_nodes(attribute.g)


@contextmanager
def _enter_graph(name_counter: Iterator[int]) -> Iterator[_Graph]:
    token = _current_graph.set(graph := _Graph(name_counter))
    try:
        yield graph
    finally:
        _current_graph.reset(token)


def _build_subgraph(
    function: Callable[..., Sequence[Value]], input_dtypes: list[int], output_dtypes: list[int]
) -> onnx.GraphProto:
    with _enter_graph(_current_graph.get().name_counter) as graph:
        inputs = [_create_value() for _ in input_dtypes]
        outputs = [op.Identity(result) for result in function(*inputs)]

    def describe_values(values: list[Value], dtypes: list[int]) -> list[onnx.ValueInfoProto]:
        # A loop's counter and condition are scalars; the other shapes vary.
        shapes: list[Any] = [[] if dtype != FLOAT and input_dtypes else None for dtype in dtypes]
        return list(
            map(helper.make_tensor_value_info, [value.name for value in values], dtypes, shapes)
        )

    signature = describe_values(inputs, input_dtypes), describe_values(outputs, output_dtypes)
    return helper.make_graph(graph.nodes, _create_value().name, *signature, graph.constants)


def _create_value() -> Value:
    return Value(f"v{next(_current_graph.get().name_counter)}")


def _add_node(
    op_type: str, inputs: Sequence[Any], output_count: int, **attributes: Any
) -> list[Value]:
    outputs = [_create_value() for _ in range(output_count)]
    names = [_get_input_name(operand) for operand in inputs]
    node = helper.make_node(op_type, names, [output.name for output in outputs], **attributes)
    _current_graph.get().nodes.append(node)
    return outputs


def _get_input_name(operand: Any) -> str:
    """The name of a value, or of a constant: int64 for integers, and float32 for floats."""
    if isinstance(operand, Value):
        return operand.name
    graph, key = _current_graph.get(), None if isinstance(operand, np.ndarray) else repr(operand)
    if key in graph.constant_names:
        return graph.constant_names[key]
    array, name = np.asarray(operand), _create_value().name
    array = array.astype({"f": np.float32, "i": np.int64}.get(array.dtype.kind, array.dtype))
    graph.constants.append(numpy_helper.from_array(array, name))
    if key is not None:
        graph.constant_names[key] = name
    return name
