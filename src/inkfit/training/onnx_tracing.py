"""Tracing a module to ONNX, and the backbone graph that training and the model file share."""

import copy
import io
import warnings
from collections.abc import Sequence

import onnx
import torch
from torch import Tensor, nn

from inkfit.imaging.onnx_builder import OPSET
from inkfit.training.quantization import quantize_graph

INPUT_NAME, FEATURES_NAME = "input", "features"


def trace_module(
    module: nn.Module, example: Tensor, output_names: Sequence[str], fold_constants: bool = True
) -> bytes:
    """An ONNX file of `module` alone, without preprocessing."""
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module, (example,), file,  # type: ignore[arg-type]
            input_names=[INPUT_NAME], output_names=output_names, opset_version=OPSET,
            dynamic_axes={name: {0: "batch"} for name in (INPUT_NAME, *output_names)},
            do_constant_folding=fold_constants, dynamo=False,
        )  # fmt: skip
    return file.getvalue()


class _ScaledBackbone(nn.Module):
    def __init__(self, backbone: nn.Module, scaling: nn.Module, shape: Sequence[int]) -> None:
        super().__init__()
        self.model, self.scaling, self.shape = nn.Sequential(backbone), scaling, shape

    def forward(self, pixels: Tensor) -> Tensor:
        # After a model file's preprocessing, onnxruntime cannot infer this shape. It would fuse
        # other operators than in training, and int8 rounding amplifies their float differences.
        features: Tensor = self.model(self.scaling(pixels.reshape(-1, *self.shape)))
        return features


def trace_backbone(
    backbone: nn.Module, scaling: nn.Module, shape: Sequence[int], quantize: bool
) -> bytes:
    """An ONNX file from unscaled pixels of `shape` to features.

    Its weights are named "model.KEY", for their keys in the whole network's state dict.
    """
    module = _ScaledBackbone(backbone, scaling, shape).eval()
    if not next(module.parameters()).is_cpu:
        module = copy.deepcopy(module).cpu()
    # Folding would rename the linear layers' weights.
    content = trace_module(module, torch.zeros(1, *shape), [FEATURES_NAME], fold_constants=False)
    if not quantize:
        return content
    model = onnx.load_from_string(content)
    quantize_graph(model.graph)
    return bytes(model.SerializeToString())
