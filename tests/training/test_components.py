"""Muon, the augmenter, deskewing and the registry of networks, each in isolation."""

import cv2
import numpy as np
import pytest
import torch
from torch import nn

import inkfit
from inkfit.errors import RecipeError
from inkfit.training.augment import Augmenter
from inkfit.training.networks import FAMILIES, Network
from inkfit.training.networks.layers import Deskew
from inkfit.training.optim import Optimizer, orthogonalize_matrix


@pytest.mark.parametrize("shape", [(8, 30), (30, 8)])
def test_orthogonalization_keeps_singular_vectors_and_equalizes_singular_values(shape):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    singular_values = (
        left.T @ orthogonalize_matrix(left * torch.linspace(1, 20, 8) @ right) @ right.T
    )
    assert (singular_values - singular_values.diag().diag()).abs().max() < 1e-3
    assert 0.6 < singular_values.diag().min() < singular_values.diag().max() < 1.3


def test_muon_matches_torch_on_the_body_and_adam_updates_the_head():
    torch.manual_seed(0)
    network = Network.from_layers([nn.Linear(16, 16, bias=False)], nn.Linear(16, 3, bias=False))
    body, head = network.parameters.values()
    reference, before = (
        nn.Parameter(body.detach().clone()),
        [p.detach().clone() for p in (body, head)],
    )
    gradients = torch.randn(16, 16), torch.randn(3, 16)
    body.grad, head.grad = gradients
    reference.grad = gradients[0].clone()
    torch.optim.Muon([reference], lr=0.1, weight_decay=0, momentum=0.85).step()
    Optimizer(network, inkfit.Recipe(optimiser="muon", momentum=0.85).learning).step(0.1)
    actual, expected = ((weights.detach() - before[0]).flatten() for weights in (body, reference))
    assert torch.cosine_similarity(actual, expected, dim=0) > 0.9
    assert actual.norm() / expected.norm() == pytest.approx(1, abs=0.2)
    torch.testing.assert_close(before[1] - head, 0.02 * gradients[1].sign())


def augment_squares(strength=1, **settings):
    """500 versions of a square that lies left of the centre."""
    torch.manual_seed(0)
    images = torch.zeros(500, 1, 28, 28)
    images[..., 11:17, 5:11] = 200
    recipe = inkfit.Recipe(preparation="ink", **settings)
    return images, Augmenter(recipe, (1, 28, 28), torch.device("cpu"))(images.clone(), strength)


def compute_centroids(images):
    columns = images.sum((1, 2))
    return columns @ torch.arange(float(images.shape[3])) / columns.sum(1)


def test_zero_strength_augmentation_is_the_identity():
    images, outputs = augment_squares(0, distort=0.1, shift=0.1, elastic=0.05, tone=0.5)
    torch.testing.assert_close(outputs, images, atol=0.01, rtol=0)


def test_shift_has_the_configured_standard_deviation():
    centroids = compute_centroids(augment_squares(shift=0.05)[1])
    assert centroids.mean() == pytest.approx(7.5, abs=0.2)
    assert centroids.std() == pytest.approx(0.05 * 28, rel=0.1)


@pytest.mark.parametrize("width", [40, 60])
def test_rotation_is_rigid_and_uniform_in_degrees(width):
    torch.manual_seed(0)
    images = torch.zeros(3000, 1, 40, width)
    images[..., 19:21, width // 2 + 11 : width // 2 + 13] = 200  # 12 pixels right of the centre
    recipe = inkfit.Recipe(preparation="ink", rotation=30)
    outputs = Augmenter(recipe, (1, 40, width), torch.device("cpu"))(images, 1)
    x = compute_centroids(outputs) - (width - 1) / 2
    y = compute_centroids(outputs.mT) - 19.5
    assert (x.hypot(y) - 12).abs().max() < 0.1
    quantiles = y.atan2(x).rad2deg().quantile(torch.linspace(0, 1, 5))
    assert quantiles.tolist() == pytest.approx([-30, -15, 0, 15, 30], abs=2.5)


def test_flip_mirrors_half_of_the_images():
    images, outputs = augment_squares(flip=True)
    is_mirrored = compute_centroids(outputs) > 14
    assert 200 < is_mirrored.sum() < 300
    torch.testing.assert_close(outputs[is_mirrored].flip(3), images[is_mirrored], atol=0.01, rtol=0)


def test_tone_changes_stroke_weight_but_not_the_background():
    images, outputs = augment_squares(tone=0.5)
    assert not outputs[images == 0].any()
    assert outputs.amax((1, 2, 3)).min() < 190 < 250 < outputs.max() <= 255


@pytest.mark.parametrize("slant", [-5, 0, 5])
def test_deskew_removes_slant_and_centers_the_stroke(slant):
    stroke = cv2.line(np.zeros((28, 28), np.float32), (12 + slant, 5), (12 - slant, 22), 1, 2)
    moments = cv2.moments(Deskew(28)(torch.tensor(stroke)[None, None])[0, 0].numpy())
    assert abs(moments["mu11"] / moments["mu02"]) < 0.02
    assert moments["m10"] / moments["m00"] == pytest.approx(13.5, abs=0.1)


def test_registered_family_trains_and_exports(small_mnist, monkeypatch):
    def build_coarse(settings, shape, classes):
        return [nn.AvgPool2d(4), nn.Flatten()], nn.Linear(49, classes)

    with pytest.raises(RecipeError, match="no family 'coarse'"):
        inkfit.train(small_mnist, "softmax", network="coarse")
    monkeypatch.setitem(FAMILIES, "coarse", build_coarse)
    model = inkfit.train(small_mnist, "softmax", network="coarse", lr=1)
    assert model.evaluate(small_mnist).accuracy == model.accuracy > 0.6
