"""Recording where a model file stores its network's tensors, and reading them back.

The record is a JSON metadata property:

- `unchanged` maps "scaling.KEY" and "model.KEY", for state-dict keys, to constants of the graph.
- `quantized` maps "model.KEY" to the stem of two constants' names: int8 values and their scales.
- `transposed` has `[weight]` for each other linear layer, in layer order.
- `fused` has `[weight, bias]` for each convolution that is fused with its batch norm, likewise.
- `temperature` is the softmax temperature.
"""

import json
from collections import defaultdict
from collections.abc import Container, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from torch import Tensor, nn

from inkfit.errors import ModelError
from inkfit.imaging.ops import Array
from inkfit.inference.migrations import infer_tensor_names
from inkfit.training.inputs import InputScaling
from inkfit.training.quantization import INTEGER_SUFFIX, SCALE_SUFFIX, dequantize_weight

TENSOR_NAMES_KEY = "inkfit.tensor_names"


def embed_tensor_names(
    content: bytes, module: nn.Module, scaling: InputScaling, temperature: float
) -> bytes:
    """Append the record to the ONNX file `content`. Float tensors are matched by value."""
    by_shape: dict[tuple[int, ...], list[tuple[str, Array]]] = defaultdict(list)
    quantized = {}
    for name, constant in _collect_constants(onnx.load_from_string(content).graph).items():
        if constant.data_type == onnx.TensorProto.FLOAT:
            by_shape[tuple(constant.dims)].append((name, numpy_helper.to_array(constant)))
        elif name.endswith(INTEGER_SUFFIX):  # "PREFIX/model.KEY.int8"
            stem = name.removesuffix(INTEGER_SUFFIX)
            quantized[stem.rpartition("/")[2]] = stem

    def find_constant(tensor: Tensor) -> str | None:
        values = tensor.detach().cpu().float().numpy()
        for name, stored in by_shape[values.shape]:
            if np.array_equal(stored.flat[:4], values.flat[:4]) and np.array_equal(stored, values):
                return name
        return None

    def find_nearest_constant(tensor: Tensor) -> str | None:
        values = tensor.detach().cpu().numpy()
        errors = {name: abs(stored - values).max() for name, stored in by_shape[values.shape]}
        return min(errors, key=errors.__getitem__, default=None)

    state = scaling.state_dict(prefix="scaling.") | module.state_dict(prefix="model.")
    unchanged = {
        key: constant_name
        for key, tensor in state.items()
        if isinstance(tensor, Tensor) and tensor.is_floating_point()
        if (constant_name := find_constant(tensor))
    }
    transposed, fused = [], []
    for _, layer, norm_name, norm in _find_converted_layers(module, unchanged | quantized):
        if norm is None:
            transposed.append([find_constant(layer.weight.T)])
            continue
        assert norm.running_mean is not None and norm.running_var is not None
        scale = norm.weight / (norm.running_var + norm.eps).sqrt()
        weight, bias = layer.weight * scale.view(-1, 1, 1, 1), norm.bias - norm.running_mean * scale
        fused.append([find_nearest_constant(weight), find_nearest_constant(bias)])  # to rounding
        for key in norm.state_dict(prefix=f"model.{norm_name}."):  # any match is a coincidence
            unchanged.pop(key, None)
    record = {
        "unchanged": unchanged,
        "quantized": quantized,
        "transposed": transposed,
        "fused": fused,
        "temperature": float(np.float32(temperature)),
    }
    suffix = onnx.ModelProto()
    suffix.metadata_props.add(key=TENSOR_NAMES_KEY, value=json.dumps(record))
    return content + bytes(suffix.SerializeToString())  # concatenated protobuf messages merge


class OnnxWeights:
    """The weights, input scaling and temperature that a model file contains."""

    def __init__(self, path: Path, has_tta: bool) -> None:
        model = onnx.load_from_string(path.read_bytes())
        self._path, self._constants = path, _collect_constants(model.graph)
        text = next((p.value for p in model.metadata_props if p.key == TENSOR_NAMES_KEY), None)
        try:
            self._record: dict[str, Any] = (
                json.loads(text)
                if text
                else infer_tensor_names(model.graph, self._constants, has_tta)
            )
            self._unchanged = {
                key: self._constants[name] for key, name in self._record["unchanged"].items()
            }
            self._quantized = {
                key: [self._constants[stem + suffix] for suffix in (INTEGER_SUFFIX, SCALE_SUFFIX)]
                for key, stem in self._record.get("quantized", {}).items()
            }
            self.temperature = float(self._record["temperature"])
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ModelError("training.weights_not_recoverable", path=path) from error

    @property
    def is_quantized(self) -> bool:
        return bool(self._quantized)

    def read_scaling(self) -> InputScaling:
        if "scaling.gain" not in self._unchanged:
            raise ModelError("training.weights_not_recoverable", path=self._path)
        gain, mean = _to_tensor(self._unchanged["scaling.gain"]), None
        if "scaling.offset" in self._unchanged:
            mean = -_to_tensor(self._unchanged["scaling.offset"]) / gain
        return InputScaling(torch.zeros_like(gain) if mean is None else mean, 1 / gain)

    def load_into(self, module: nn.Module) -> None:
        """Load the file's tensors into `module`, which keeps any that the file lacks."""
        state = module.state_dict()
        for key in state:
            if f"model.{key}" in self._unchanged:
                state[key] = _to_tensor(self._unchanged[f"model.{key}"])
        try:
            for key, constants in self._quantized.items():
                weight_values = dequantize_weight(*map(numpy_helper.to_array, constants))
                state[key.removeprefix("model.")] = torch.from_numpy(weight_values)
            stored_keys = self._unchanged.keys() | self._quantized.keys()
            transposed, fused = iter(self._record["transposed"]), iter(self._record["fused"])
            for name, _, norm_name, norm in _find_converted_layers(module, stored_keys):
                if norm is None:
                    state[f"{name}.weight"] = _to_tensor(self._constants[next(transposed)[0]]).T
                    continue
                weight, bias = (_to_tensor(self._constants[key]) for key in next(fused))
                # Restore filters of unit norm, so that an update changes all of them equally.
                norms = weight.flatten(1).norm(dim=1).clamp(min=1e-12)
                state[f"{name}.weight"] = weight / norms.view(-1, 1, 1, 1)
                state[f"{norm_name}.weight"], state[f"{norm_name}.bias"] = norms, bias
                state[f"{norm_name}.running_var"] = torch.ones_like(bias) - norm.eps
            module.load_state_dict(state)
        except (StopIteration, RuntimeError, LookupError, TypeError, ValueError) as error:
            raise ModelError("training.weights_not_recoverable", path=self._path) from error


def _find_converted_layers(
    module: nn.Module, stored_keys: Container[str]
) -> Iterator[tuple[str, nn.Linear | nn.Conv2d, str, nn.BatchNorm2d | None]]:
    """Yield the transposed linear layers, and the fused convolutions with their batch norms."""
    for (name, layer), (next_name, next_layer) in pairwise([*module.named_modules(), ("", None)]):
        if f"model.{name}.weight" in stored_keys:
            continue
        if isinstance(layer, nn.Linear):
            yield name, layer, "", None
        elif isinstance(layer, nn.Conv2d) and isinstance(next_layer, nn.BatchNorm2d):
            yield name, layer, next_name, next_layer


def _collect_constants(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant":
            constants[node.output[0]] = node.attribute[0].t
        elif node.op_type == "Identity" and node.input[0] in constants:  # a deduplicated tensor
            constants[node.output[0]] = constants[node.input[0]]
        elif node.op_type == "Scan":  # a quantized backbone
            constants |= _collect_constants(onnx.helper.get_node_attr_value(node, "body"))
    return constants


def _to_tensor(constant: onnx.TensorProto) -> Tensor:
    return torch.from_numpy(numpy_helper.to_array(constant).copy())
