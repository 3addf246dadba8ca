"""The novelty gate of a photo backbone: its thresholds, and its effect in the model file."""

import zipfile

import numpy as np
import pytest
import torch
from torch.nn import functional

import inkfit
from inkfit.inference.metrics import compute_unsure_threshold
from inkfit.training.novelty import FeatureSpace, fit_photo_gate
from testkit.files import require_public_data
from tests.training.test_linear_probe import generate_scenes

SPACE = FeatureSpace(width=128, min_threshold=0.3, max_threshold=0.8)


def generate_features(labels, noise=1.0, seed=0):
    """Each label is an axis. With noise=1, a sample's similarity to that axis is about 0.7."""
    labels, generator = torch.as_tensor(labels), torch.Generator().manual_seed(seed)
    offsets = functional.normalize(torch.randn(len(labels), SPACE.width, generator=generator))
    return functional.one_hot(labels, SPACE.width) + noise * offsets, labels


def fit_gate(features, labels, groups=None):
    groups = torch.arange(len(labels)) if groups is None else groups
    return fit_photo_gate(features, labels, groups, SPACE)


def compute_unsure_fraction(gate, features, predicted):
    probabilities = gate(functional.one_hot(predicted, 2).float(), features)
    assert torch.equal(probabilities.argmax(1), predicted)
    return float((probabilities.amax(1) < compute_unsure_threshold(2)).float().mean())


@pytest.mark.parametrize("count_per_class", [1, 3, 20, 200])
def test_only_an_unknown_class_is_unsure(count_per_class):
    gate = fit_gate(*generate_features([0, 1] * count_per_class))
    features, labels = generate_features([0, 1] * 200, seed=1)
    assert compute_unsure_fraction(gate, features, labels) < 0.12
    assert compute_unsure_fraction(gate, generate_features([2, 3] * 200, seed=2)[0], labels) > 0.98


@pytest.mark.parametrize(("noise", "is_grouped"), [(0, False), (0.2, False), (0.6, True)])
def test_duplicates_and_bursts_do_not_raise_the_threshold(noise, is_grouped):
    features, labels = generate_features([0, 1] * 5)
    groups = torch.arange(10).repeat(10)
    offsets = generate_features([0] * 100, seed=1)[0] - generate_features([0], noise=0)[0]
    frames = features[groups] + noise * offsets
    gate = fit_gate(frames, labels[groups], groups if is_grouped else None)
    expected = fit_gate(features, labels).thresholds[0]
    assert expected - 0.08 < gate.thresholds[0] < expected + 0.005


def test_similar_photos_raise_the_threshold_only_to_its_maximum():
    gate = fit_gate(*generate_features([0, 1] * 20, noise=0.45))
    assert gate.thresholds.tolist() == pytest.approx([SPACE.max_threshold] * 2)


def test_a_small_varied_class_has_a_lower_threshold():
    parts = generate_features([0] * 200, noise=0.8), generate_features([1] * 10, noise=1.3)
    gate = fit_gate(*map(torch.cat, zip(*parts, strict=True)))
    assert compute_unsure_fraction(gate, *generate_features([1] * 200, 1.3, seed=1)) < 0.25
    assert gate.thresholds[0] > gate.thresholds[1] + 0.1


def test_a_training_photo_far_from_its_class_is_not_unsure():
    features, labels = generate_features([0, 1] * 20 + [5])
    labels[-1] = 0
    assert compute_unsure_fraction(fit_gate(features, labels), features, labels) == 0


@pytest.mark.parametrize(
    ("recipe", "fixture", "size"), [("auto", "backbone", 112), ("quick", "small_backbone", 224)]
)
def test_the_model_file_is_unsure_of_unrelated_photos_after_fine_tuning_too(
    request, recipe, fixture, size
):
    flowers = inkfit.load_data(require_public_data("flowers.zip"))
    is_selected = np.isin(np.array(flowers.classes), ["dandelion", "sunflowers"])
    train = flowers.train.take(np.flatnonzero(is_selected[flowers.train.labels])[::2])
    directory = request.getfixturevalue(fixture)
    model = inkfit.train(
        inkfit.Dataset(flowers.classes, train), recipe, backbone=directory, size=size
    )
    model.save("standalone.onnx")
    extended = inkfit.train(generate_scenes(["red"], 3), start_from="standalone.onnx")
    with zipfile.ZipFile(require_public_data("tables.zip")) as archive:
        sheet = archive.extract("exam-2.jpg")
    for trained in (model, extended):
        assert trained.predict(sheet).confidence < 0.25  # chance level is 0.2 or less
        predictions = trained.predict(list(train.images[:5]))
        assert sum(prediction.unsure for prediction in predictions) <= 1
    assert not extended.predict(generate_scenes(["red"], 1)[0][0]).unsure
