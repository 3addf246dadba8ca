"""Mirroring, colour, size and position are kept where the classes depend on them."""

import cv2
import numpy as np
import pytest

import inkfit
from inkfit.errors import RecipeError
from testkit.drawings import STROKES, create_paper, draw_strokes

RED, BLUE, BLACK = (210, 30, 30), (30, 30, 210), (20, 20, 20)

SHORT_TRAINING = {"epoch_size": 384}


def has_log_message(caplog, *parts):
    return any(all(part in message.lower() for part in parts) for message in caplog.messages)


def draw_image(seed, name="circle", size=60, top=30, ink=BLACK):
    shift = np.random.default_rng(seed).integers(-5, 6, 3)
    return draw_strokes(
        create_paper(120, 120), name, 30 + shift[0], top + shift[1], size + shift[2], 3, ink, seed
    )


def create_split(classes, first_seed, count_per_class=8):
    seeds = iter(range(first_seed, first_seed + 999))
    pairs = [
        (draw_image(next(seeds), **options), name)
        for name, options in classes.items()
        for _ in range(count_per_class)
    ]
    return tuple(map(list, zip(*pairs, strict=True)))


@pytest.mark.parametrize("recipe", ["auto", "quick"])
@pytest.mark.parametrize(
    ("trait", "first", "second"),
    [
        ("colour", {"ink": RED}, {"ink": BLUE}),
        ("size", {"size": 30, "top": 45}, {"size": 70, "top": 25}),
        ("position", {"size": 40, "top": 10}, {"size": 40, "top": 65}),
    ],
)
def test_a_trait_that_the_classes_depend_on_is_kept_and_named(recipe, trait, first, second, caplog):
    classes = {"a": first, "b": second}
    model = inkfit.train(
        (create_split(classes, 0), create_split(classes, 1000)), recipe, **SHORT_TRAINING
    )
    assert model.accuracy == model.evaluate(create_split(classes, 1000)).accuracy == 1
    assert has_log_message(caplog, trait, "'a', 'b'")


def test_two_classes_among_many_may_differ_by_size_alone(caplog):
    classes = {name: {"name": name} for name in STROKES} | {"small": {"size": 28, "top": 46}}
    model = inkfit.train((create_split(classes, 0), create_split(classes, 1000)), **SHORT_TRAINING)
    assert model.accuracy == 1
    assert has_log_message(caplog, "size", "'circle', 'small'")
    assert model.predict(draw_image(7, "triangle", size=28, top=46)).label == "triangle"


def test_color_decides_only_among_classes_of_the_same_shape():
    classes = {"red": {"ink": RED}, "blue": {"ink": BLUE}, "x": {"name": "cross", "ink": RED}}
    model = inkfit.train(create_split(classes, 0), holdout=0, **SHORT_TRAINING)
    images = [draw_image(99, "cross", ink=BLUE), draw_image(99, ink=BLUE), draw_image(99, ink=RED)]
    assert [prediction.label for prediction in model.predict(images)] == ["x", "blue", "red"]
    by_shape = create_split({"o": {"ink": BLUE}, "x": classes["x"]}, 0)
    one_step = {"epochs": 1, "epoch_size": 16, "holdout": 0}
    assert not inkfit.train(by_shape, **one_step).run.recipe.inputs.traits
    assert inkfit.train(by_shape, colour=True, **one_step).run.recipe.inputs.traits == ["colour"]


def create_photos(count, seed, has_arrows=True):
    random = np.random.default_rng(seed)
    coarse = random.integers(0, 200, (count, 6, 6, 3), np.uint8)
    images = np.stack([cv2.resize(grid, (32, 32)) for grid in coarse])
    for index, image in enumerate(images if has_arrows else []):
        row = int(random.integers(12, 20))
        cv2.arrowedLine(image, (5, row), (27, row), (255, 255, 0), 2, tipLength=0.4)
        image[:] = image[:, ::-1] if index % 2 else image
    return images, np.arange(count) % 2


def test_photos_are_mirrored_unless_that_swaps_two_classes(caplog):
    model = inkfit.train(
        (create_photos(40, 0), create_photos(40, 1)), classes=["right", "left"], **SHORT_TRAINING
    )
    assert model.accuracy >= 0.95
    assert has_log_message(caplog, "mirror", "'right'", "'left'")
    assert "near chance" not in caplog.text
    noise = inkfit.train(
        (create_photos(40, 0, False), create_photos(200, 1, False)), epochs=1, **SHORT_TRAINING
    )
    assert noise.run.recipe.flip
    assert "near chance" in caplog.text


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("mlp", {"convolutions": "8"}),
        ("mlp", {"size": 14}),
        ("mlp", {"colour": True}),
        ("mlp", {"holdout": 0.3}),
        ("mlp-adam", {"momentum": 0.5}),
        ("softmax", {"dropout": 0.5}),
        ("perceptron", {"label_smoothing": 0.1}),
    ],
)
def test_an_ineffective_setting_is_rejected(small_mnist, recipe, settings):
    with pytest.raises(
        RecipeError,
    ) as caught:
        inkfit.train(small_mnist, recipe, **settings)
    assert caught.value.code == "config.ineffective_setting"
    assert caught.value.params["name"] in settings
