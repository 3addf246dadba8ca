"""The int8 graph of a backbone."""

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from torch import nn

from inkfit.imaging.parallel import create_session
from inkfit.training.onnx_tracing import trace_backbone
from inkfit.training.quantization import dequantize_weight

SHAPE = (3, 16, 16)


class TinyTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.linear = nn.Conv2d(3, 128, 8, 8), nn.Linear(128, 160)

    def forward(self, images):
        return self.linear(self.patches(images).flatten(2).transpose(1, 2)).mean(1)


@pytest.fixture(scope="module")
def traced():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        module = TinyTransformer().requires_grad_(False)
    return module, trace_backbone(module, nn.Identity(), SHAPE, quantize=True)


def test_features_match_float32_and_do_not_depend_on_the_batch(traced):
    module, content = traced
    images = np.random.default_rng(0).random((3, *SHAPE), np.float32)
    images[2] *= 100  # it would set the range of the whole batch
    session = create_session(content)
    features = session.run(None, {"input": images})[0]
    assert np.array_equal(features[:1], session.run(None, {"input": images[:1]})[0])
    assert features[:2] == pytest.approx(module(torch.as_tensor(images[:2])).numpy(), abs=0.015)


def test_weights_are_recoverable_and_cannot_saturate_without_vnni(traced):
    module, content = traced
    graph = onnx.load_from_string(content).graph
    scan = next(node for node in graph.node if node.op_type == "Scan")
    tensors = [*graph.initializer, *onnx.helper.get_node_attr_value(scan, "body").initializer]
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in tensors}
    for name in ("patches", "linear"):
        integers, scale = (constants[f"model.0.{name}.weight.{key}"] for key in ("int8", "scale"))
        expected = module.get_submodule(name).weight.numpy()
        assert abs(dequantize_weight(integers, scale) - expected).max() < 0.51 * scale.max()
    assert 2 * 255 * int(abs(constants["model.0.linear.weight.int8"]).max()) < 2**15
