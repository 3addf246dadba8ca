"""Saliency and feature maps, checked against the same networks in PyTorch."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import inkfit
from inkfit.errors import ImageError, ModelError
from testkit.drawings import draw_symbol
from testkit.files import ROOT

IMAGES = np.random.default_rng(0).integers(1, 256, (40, 14, 14), np.uint8)
IMAGES[:, [0, -1]] = IMAGES[:, :, [0, -1]] = 0  # a black border, so occlusion fills with 0
DATA = IMAGES, np.arange(40) % 2


class PooledNet(nn.Module):
    """Only the dynamo exporter supports an adaptive pool whose size does not divide its input's."""

    def __init__(self, pool_size):
        super().__init__()
        self.head = nn.Linear(5 * pool_size**2, 2)
        self.second, self.first = nn.Conv2d(3, 5, 3), nn.Conv2d(1, 3, 3)
        self.pool = nn.AdaptiveAvgPool2d(pool_size)

    def forward(self, x):
        return self.head(self.pool(self.second(self.first(x).relu())).flatten(1))


def train_model(*arguments, **options):
    return inkfit.train(DATA, *arguments, preparation="photo", size=14, epochs=1, **options)


def to_network_input(image):
    return torch.tensor(image).permute(2, 0, 1)[None] / 255


def test_saliency_of_a_linear_model_is_the_mean_contribution_of_each_window():
    model = train_model("softmax", batch_size=8)
    result = inkfit.explain_prediction(model, IMAGES[0])
    weights = model.module()[-1].weight.detach().numpy().reshape(2, 14, 14)
    index = result.prediction.class_index
    contributions = (weights[index] - weights[1 - index]) * IMAGES[0] / 255
    window_sums = np.lib.stride_tricks.sliding_window_view(contributions, (2, 2)).sum((2, 3))
    padded = np.pad(window_sums, 1, constant_values=np.nan)
    expected = np.nanmean(np.lib.stride_tricks.sliding_window_view(padded, (2, 2)), (2, 3))
    np.testing.assert_allclose(result.saliency, expected, atol=1e-5)
    assert np.abs(expected).max() > 0.01 and result.feature_maps == ()


@pytest.mark.parametrize("pool_size", [5, 4], ids=["tracing", "dynamo"])
def test_feature_maps_of_a_custom_module_equal_its_convolution_outputs(pool_size):
    torch.manual_seed(0)
    net = PooledNet(pool_size)
    result = inkfit.explain_prediction(train_model(net=net, pixels="0..1"), IMAGES[0])
    with torch.no_grad():
        first = net.first(to_network_input(result.image))
        expected = [first[0], net.second(first.relu())[0]]
    torch.testing.assert_close(list(map(torch.tensor, result.feature_maps)), expected)
    assert result.saliency.shape == (14, 14) and result.saliency.any()


def test_test_time_augmentation_exposes_only_the_unshifted_view():
    model = train_model("cnn", convolutions=("4",), views=3, pixels="0..1")
    result = inkfit.explain_prediction(model, IMAGES[0])
    expected = model.module()[0](to_network_input(result.image)).detach()
    torch.testing.assert_close(torch.tensor(np.stack(result.feature_maps)), expected)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_every_stored_format_is_explained(version):
    model, image = inkfit.load(ROOT / f"tests/fixtures/format-{version}"), draw_symbol("cross")
    result = inkfit.explain_prediction(model, image)
    weights = model.run.read_arrays("weights.safetensors")
    channel_counts = [
        len(weights[name]) for name in model.run.summary.layers if weights[name].ndim == 4
    ]
    assert [len(maps) for maps in result.feature_maps] == channel_counts
    assert result.prediction == model.predict(image)
    assert result.saliency.shape == result.image.shape[:2] and result.saliency.max() > 0


def test_digits_is_explained_without_torch():
    np.save("seven.npy", draw_symbol("7"))
    script = """
import sys, numpy, inkfit
result = inkfit.explain_prediction("digits", numpy.load("seven.npy"))
ink = result.image[..., 0] > 127
assert result.prediction.label == "7" and "<img" in result._repr_html_()
assert result.saliency[ink].mean() > 3 * abs(result.saliency[~ink].mean())
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_batch_of_one_is_accepted_and_invalid_input_is_rejected():
    model, image = inkfit.load("digits"), draw_symbol("7")
    assert inkfit.explain_prediction(model, [image]).prediction.label == "7"
    with pytest.raises(ImageError, match="a batch of 2"):
        inkfit.explain_prediction(model, [image, image])
    with pytest.raises(ImageError, match="blank"):
        inkfit.explain_prediction(model, np.full((40, 40), 255, np.uint8))
    with pytest.raises(ModelError, match="epochs=0"):
        inkfit.explain_prediction(nn.Linear(1, 2), image)
