"""Held-out scores are free of leakage, and a model is refitted on all of a small data set."""

import re

import cv2
import numpy as np
import pytest

import inkfit
from inkfit.inference.recipe_file import load_overrides
from inkfit.training.plan import Planner
from testkit.commands import invoke_cli, parse_json_lines
from testkit.datasets import write_shapes_dataset
from testkit.drawings import draw_symbol
from testkit.files import encode_image, write_file


def generate_photo(seed):
    coarse = np.random.default_rng(seed).integers(0, 256, (8, 8, 3), np.uint8)
    return cv2.resize(coarse, (64, 64))


def generate_scribble(seed):
    points = np.random.default_rng(seed).integers(15, 85, (1, 6, 2), np.int32)
    return cv2.polylines(np.full((100, 100), 255, np.uint8), points, False, 0, 3, cv2.LINE_AA)


@pytest.mark.parametrize("generate_image", [generate_photo, generate_scribble])
def test_reencoded_duplicates_stay_in_one_split(generate_image):
    for seed in range(30):
        original, stem = generate_image(seed), f"data/{'ab'[seed % 2]}/{seed}"
        write_file(f"{stem}_a.png", original)
        write_file(f"{stem}_b.jpg", encode_image(original, "JPEG", quality=70))
        write_file(f"{stem}_c.png", cv2.resize(original, (48, 48), interpolation=cv2.INTER_AREA))
    eval_split = Planner(inkfit.load_data("data")).build_plan(load_overrides("auto")).eval_split
    assert len(eval_split) == 18
    assert len({name.partition("_")[0] for name in eval_split.names}) == 6


def test_a_score_comes_with_its_count_and_interval():
    process = invoke_cli(
        "train", write_shapes_dataset("data", 3), "--set", "epoch_size=96", "--json"
    )
    (result,) = parse_json_lines(process)
    assert "100.00% on 3 held-out images (95% interval 43.85% to 100.00%)" in process.stderr
    assert "the saved model has learned all of it" in process.stderr
    assert (result["count"], result["refitted"]) == (3, True)


def test_the_saved_model_has_learned_the_held_out_examples_too():
    # The labels are random, so a model classifies an image only by memorising it.
    data = np.stack([generate_photo(seed) for seed in range(40)]), np.arange(40) % 4
    model, reference = (inkfit.train(data, "mlp-adam", epochs=40, holdout=h) for h in (0.2, 0))
    assert model.accuracy < 0.7
    assert model.evaluate(data).accuracy == 1
    assert model.run.read("weights.safetensors") == reference.run.read("weights.safetensors")


def test_a_model_of_a_thousand_images_is_not_refitted(mnist):
    model = inkfit.train((mnist.train.array[:1000], mnist.train.labels[:1000]), "softmax", epochs=1)
    assert not model.run.summary.refitted
    assert len(model.run.read_train_checksums()) < 820
    assert model.predict(draw_symbol("7")).label in model.classes


@pytest.mark.parametrize(
    "rows", [slice(300), slice(2000), slice(2000, 4000), slice(10_000, 12_000)]
)
def test_similar_digits_are_not_reported_as_copies(mnist, caplog, rows):
    train, test = mnist.train, mnist.test
    splits = (train.array[rows], train.labels[rows]), (test.array[:2000], test.labels[:2000])
    Planner(inkfit.load_data(splits)).build_plan(load_overrides("quick"))
    assert not re.search("copies|duplicates", caplog.text)


def test_near_copies_are_reported_in_a_large_data_set(mnist, caplog):
    train, test = mnist.train.take(np.arange(6000)), mnist.test.take(np.arange(500))
    for index in range(20):
        jpeg = cv2.imencode(".jpg", train.array[300 * index], [cv2.IMWRITE_JPEG_QUALITY, 85])[1]
        test.array[index, ..., 0] = cv2.imdecode(jpeg, cv2.IMREAD_GRAYSCALE)
    splits = [(split.array, split.labels) for split in (train, test)]
    Planner(inkfit.load_data(splits)).build_plan(load_overrides("quick"))
    assert re.search(r"\b20 test .*(copies|duplicates)", caplog.text)
