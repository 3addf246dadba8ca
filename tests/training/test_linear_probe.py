"""The linear probe on the pretrained backbone, and the fallback without it."""

import json
import os
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import inkfit
from inkfit.config import DataSummary, RecipeOverrides
from inkfit.errors import ModelError
from inkfit.training.networks.mobilenet import MobileNet
from testkit.commands import invoke_cli
from testkit.files import require_public_data, write_file

SMALL_INPUT = {"size": 112}


def generate_scenes(names, count_per_class, seed=0):
    """A coloured disc or an arrow on a smooth noise background."""
    rng, photos = np.random.default_rng(seed), []
    for name in np.repeat(names, count_per_class):
        background = rng.integers(30, 150, (6, 6, 3), dtype=np.uint8)
        photo = cv2.resize(background, (96, 96), interpolation=cv2.INTER_CUBIC)
        x, y = map(int, rng.integers(38, 58, 2))
        if name in ("left", "right"):
            half_length = 32 if name == "right" else -32
            cv2.arrowedLine(
                photo, (x - half_length, y), (x + half_length, y), (250, 230, 0), 7, tipLength=0.45
            )
        else:
            color = {"red": (230, 20, 20), "green": (20, 220, 20), "white": (250,) * 3}[name]
            cv2.circle(photo, (x, y), 26, color, -1)
        photos.append(photo)
    return np.stack(photos), np.repeat(names, count_per_class)


def test_flowers_are_learned_from_few_samples(backbone):
    flowers = inkfit.load_data(require_public_data("flowers.zip"))
    splits = flowers.train.take(np.arange(0, 100, 2)), flowers.test.take(np.arange(0, 300, 6))
    model = inkfit.train(inkfit.Dataset(flowers.classes, *splits), backbone=backbone, size=140)
    assert model.accuracy >= 0.84
    evaluation = model.evaluate(inkfit.Dataset(flowers.classes, splits[1]))
    assert evaluation.accuracy == model.accuracy
    assert evaluation.margin == pytest.approx(model.run.scores["eval"].evaluation.margin, abs=1e-3)
    assert backbone not in json.dumps(model.metadata.recipe)


def test_colors_and_mirrored_classes_are_separated_and_a_class_can_be_added(backbone):
    names = ["green", "left", "red", "right"]
    model = inkfit.train(generate_scenes(names, 15), backbone=backbone, **SMALL_INPUT)
    photos, labels = generate_scenes(names, 4, seed=1)
    predictions = model.predict(photos)
    assert [prediction.label for prediction in predictions] == labels.tolist()

    inputs = torch.as_tensor(predictions[0].seen).permute(2, 0, 1)[None] / 255
    with torch.no_grad():  # in float32, where the file computes in int8
        probabilities = model.module()(inputs).softmax(1)[0]
    assert probabilities == pytest.approx(predictions[0].scores, abs=0.02)
    assert model.path.stat().st_size < 25e6
    assert np.array_equal(model.predict(photos[0]).scores, predictions[0].scores)
    assert inkfit.explain_prediction(model, photos[0]).feature_maps[0].shape == (384, 8, 8)

    model.save("standalone.onnx")
    extended = inkfit.train(generate_scenes(["white"], 6), start_from="standalone.onnx")
    assert extended.evaluate(generate_scenes([*names, "white"], 4, seed=1)).accuracy >= 0.9


def test_mobilenet_recognizes_daisies_with_its_imagenet_head(small_backbone):
    flowers, path = inkfit.load_data(require_public_data("flowers.zip")), Path(small_backbone)
    train, hub_state = flowers.train, load_file(path / "model.safetensors")
    indices = np.flatnonzero(train.labels == flowers.classes.index("daisy"))[:10]
    photos = [cv2.imdecode(np.frombuffer(train.images[i].read(), np.uint8), 1) for i in indices]
    pixels = np.stack([cv2.resize(photo[..., ::-1], (224, 224)) for photo in photos])
    network = MobileNet(side=14, direction=False).requires_grad_(False)
    network.load_hub_weights(path / "model.safetensors")
    images = (torch.as_tensor(pixels).permute(0, 3, 1, 2) / 255 - network.mean) / network.std
    pooled = network.late(network.middle(network.early(images))).mean((2, 3), keepdim=True)
    features = network.output(pooled).flatten(1)
    logits = features @ hub_state["classifier.weight"].T + hub_state["classifier.bias"]
    assert (logits.argmax(1) == 985).sum() >= 7  # ImageNet's index of "daisy"


def test_quick_gives_a_small_file_that_resumes_and_takes_a_new_class(small_backbone):
    names = ["green", "left", "red", "right"]
    data = generate_scenes(names, 15), generate_scenes(names, 4, seed=1)
    model = inkfit.train(data, "quick", backbone=small_backbone, out="run", **SMALL_INPUT)
    assert model.run.recipe.architecture.network == "mobilenet"
    assert model.path.stat().st_size < 4e6
    assert model.evaluate(data[1]).accuracy == model.accuracy >= 0.9
    assert inkfit.train(data, out="run", resume=True, epochs=4).accuracy == model.accuracy

    model.save("standalone.onnx")
    extended = inkfit.train(generate_scenes(["white"], 6), start_from="standalone.onnx")
    assert extended.evaluate(generate_scenes([*names, "white"], 4, seed=1)).accuracy >= 0.9


@pytest.mark.parametrize(("recipe", "repository"), [("auto", "dinov2"), ("quick", "mobilenetv4")])
def test_offline_training_falls_back_to_scratch_with_a_note(recipe, repository):
    for index, (photo, name) in enumerate(zip(*generate_scenes(["green", "red"], 6), strict=True)):
        write_file(f"photos/{name}/{index}.png", photo)
    options = "--recipe", recipe, "--set", "epoch_size=128", "--epochs", 1
    result = invoke_cli("train", "photos", "--out", "run", *options)
    for line in (result.stderr.splitlines()[0], result.stdout.splitlines()[-1]):
        assert "from scratch" in line and "backbone=" in line
        assert "HF_HUB_OFFLINE" in line and repository in line
    assert inkfit.load("run").run.recipe.architecture.network == "convnet"


def test_directory_without_backbone_weights_is_rejected():
    os.mkdir("empty")
    with pytest.raises(ModelError, match=r"empty.*model\.safetensors"):
        inkfit.train(generate_scenes(["green", "red"], 4), backbone="empty")
    write_file("wrong/model.safetensors", b"not weights")
    with pytest.raises(ModelError, match="damaged"):
        inkfit.train(generate_scenes(["green", "red"], 4), backbone="wrong")


@pytest.mark.parametrize(
    ("recipe", "overrides", "count", "side", "network"),
    [
        ("auto", {}, 40, 256, "dinov2"),
        ("best", {}, 5000, 256, "dinov2"),
        ("auto", {}, 200, 32, "dinov2"),
        ("auto", {}, 5000, 32, "convnet"),
        ("quick", {}, 40, 256, "mobilenet"),
        ("quick", {}, 5000, 32, "convnet"),
        ("quick", {"flip": True}, 40, 256, "convnet"),
        ("quick", {"network": "dinov2"}, 40, 256, "dinov2"),
        ("auto", {"network": "mobilenet"}, 5000, 32, "mobilenet"),
        ("auto", {"seconds": 6.0}, 40, 256, "mobilenet"),
        ("auto", {"network": "convnet"}, 40, 256, "convnet"),
        ("auto", {"hidden": (64,)}, 40, 256, "convnet"),
        ("auto", {"seconds": 3.0}, 400, 256, "convnet"),
    ],
)
def test_backbone_selection(recipe, overrides, count, side, network):
    profile = DataSummary("photo", count, side=side, western_digits=False)
    assert RecipeOverrides(recipe, overrides).resolve(profile).architecture.network == network
