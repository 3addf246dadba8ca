"""The model file, and prediction on images and pages."""

import json
import re
import shutil
from difflib import SequenceMatcher
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import inkfit
from inkfit.api.predict import predict_tables
from inkfit.errors import DataError, ImageError, ModelError
from inkfit.imaging.decode import decode_image
from inkfit.imaging.ops import resize_longer_side, to_grey
from inkfit.inference.metrics import Evaluation
from inkfit.inference.recipe_file import load_overrides
from testkit.datasets import write_shapes_dataset
from testkit.drawings import (
    create_paper,
    create_ruled_paper,
    draw_strokes,
    draw_symbol,
    simulate_photo,
)
from testkit.files import require_public_data, write_file

FIXTURES = Path(__file__).parents[1] / "fixtures"


def test_the_default_recipe_reads_mnist(digit_model, mnist):
    evaluation = digit_model.evaluate(mnist)
    assert digit_model.accuracy > 0.993
    assert evaluation.accuracy == pytest.approx(digit_model.accuracy, abs=0.0005)
    assert evaluation.confidence.mean() == pytest.approx(evaluation.accuracy, abs=0.01)


# One seed, on any CPU, so these thresholds are slightly below the benchmark's means.
@pytest.mark.parametrize(
    ("name", "min_accuracy"), [("pen", 0.978), ("phone", 1), ("canvas", 0.996)]
)
def test_the_digit_model_reads_real_handwriting(digit_model, name, min_accuracy):
    assert digit_model.evaluate(require_public_data(f"{name}-digits.zip")).accuracy >= min_accuracy


def test_the_digit_model_is_unsure_of_letters_and_not_of_digits(digit_model):
    def compute_unsure_fraction(split):
        return np.mean(
            [prediction.unsure for prediction in digit_model.predict(list(split.images))]
        )

    assert compute_unsure_fraction(inkfit.load_data(require_public_data("hangul.zip")).test) >= 0.75
    assert (
        compute_unsure_fraction(inkfit.load_data(require_public_data("pen-digits.zip")).train)
        <= 0.03
    )


def test_the_digit_model_reads_a_page_of_real_digits(digit_model):
    digits = inkfit.load_data(require_public_data("pen-digits.zip")).train
    digits, page = digits.take(np.arange(0, 1980, 33)), create_paper(1300, 1100)
    for index, image in enumerate(digits.images):
        pixels = resize_longer_side(to_grey(decode_image(image).pixels), 90)
        top, left = 80 + 160 * (index // 10), 60 + 120 * (index % 10)
        page[top : top + pixels.shape[0], left : left + pixels.shape[1]] = pixels[..., None]
    text = digit_model.read_page(simulate_photo(page, 0.3)).text.replace(" ", "").replace("\n", "")
    assert SequenceMatcher(None, text, "".join(map(str, digits.labels))).ratio() >= 0.95


def test_a_few_examples_of_a_real_script_are_enough():
    assert inkfit.train(require_public_data("hangul.zip")).accuracy >= 0.95


@pytest.mark.parametrize(
    "page",
    [create_paper(700, 700), create_ruled_paper(side=700, gap=75, tilt=12)],
    ids=["plain", "ruled"],
)
def test_a_page_is_read_in_lines_and_words(digit_model, page):
    page = page.copy()
    for row, line in enumerate(["377 73", "73"]):
        for column, name in enumerate(line):
            if name != " ":
                draw_strokes(
                    page, name, 60 + 75 * column, 110 + 150 * row + 3 * column, 60, 5, seed=column
                )
    result = digit_model.read_page(simulate_photo(page, 0.3))
    assert result.lines == ("377 73", "73")
    assert np.abs(np.subtract(result.symbols[0].box, (69, 108, 111, 172))).max() < 8


def test_a_blank_image_gets_no_label(digit_model):
    prediction = digit_model.predict(simulate_photo(create_paper(300, 200)))
    assert (prediction.label, prediction.confidence, prediction.unsure) == (None, 0, True)
    assert digit_model.read_page(create_paper(300, 200)).symbols == ()


def test_predict_takes_one_image_or_many(digit_model, mnist):
    images, expected = mnist.test.array[:5], list("72104")
    tensors = torch.tensor(images).permute(0, 3, 1, 2) / 255
    for batch in (
        images,
        images[..., 0],
        tensors,
        list(images),
        images[:3, ..., 0],
        images[:1],
        [],
    ):
        assert [prediction.label for prediction in digit_model.predict(batch)] == expected[
            : len(batch)
        ]
    for image in (images[0], tensors[0], tensors[0].expand(3, -1, -1), ~images[0]):
        assert digit_model.predict(image).label == "7"
    with pytest.raises(ImageError, match=r"missing\.png"):
        digit_model.predict([images[0], "missing.png"])


@pytest.mark.parametrize(("scale", "number_format"), [(1, "%d"), (1, "%.1f"), (1 / 255, "%.3g")])
def test_blank_rows_do_not_set_a_tables_scale(digit_model, mnist, scale, number_format):
    images = mnist.test.array[:5]
    np.savetxt(
        "rows.csv", np.r_[np.zeros((300, 784)), images.reshape(5, -1) * scale], number_format, ","
    )
    confidences = [
        prediction.confidence for _, prediction in predict_tables(digit_model, ["rows.csv"])
    ]
    expected = [prediction.confidence for prediction in digit_model.predict(images)]
    assert confidences == pytest.approx([0] * 300 + expected, abs=1e-5)


def test_a_square_count_of_features_stays_features():
    features = np.random.default_rng(0).random((40, 64)).astype(np.float32)
    model = inkfit.train((features, features[:, 0] > 0.5), epochs=1, epoch_size=64)
    np.savetxt("rows.csv", features, "%.9f", ",")
    confidences = [prediction.confidence for _, prediction in predict_tables(model, ["rows.csv"])]
    assert confidences == pytest.approx(
        [prediction.confidence for prediction in model.predict(features)]
    )


def test_features_are_matched_by_heading():
    x, y, z = np.random.default_rng(0).normal(size=(3, 60)).round(3)

    def write_table(**columns):
        values = np.stack(list(columns.values()), axis=1)
        np.savetxt("rows.csv", values, "%g", ",", header=",".join(columns), comments="")
        return "rows.csv"

    def predict_confidences(**columns):
        return [
            prediction.confidence
            for _, prediction in predict_tables(model, [write_table(**columns)])
        ]

    model = inkfit.train(write_table(x=x, y=y, z=z, label=x > 0), epochs=1)
    expected = [prediction.confidence for prediction in model.predict(np.c_[x, y, z])]
    assert predict_confidences(Z=z, note=x, x=x, y=y) == pytest.approx(expected)
    with pytest.raises(inkfit.InkfitError, match="'a', 'b', 'c'"):
        predict_confidences(a=x, b=y, c=z)
    assert model.evaluate(write_table(label=x > 0, z=z, y=y, x=x)).confidence == pytest.approx(
        expected
    )
    with pytest.raises(inkfit.InkfitError, match=r"'x', 'y', 'z'.*'z', 'b', 'x'"):
        predict_confidences(z=z, b=y, x=x)
    with pytest.raises(inkfit.InkfitError, match="'x', 'y', 'z'"):
        model.evaluate(write_table(z=z, b=y, x=x, label=x > 0))


def test_a_classic_model_inverts_a_dark_on_light_image(mnist):
    model = inkfit.train(mnist, "softmax", epochs=1)
    assert model.predict(write_file("seven.png", ~mnist.test.array[0, ..., 0])).label == "7"


def test_the_saved_file_is_all_that_plain_onnxruntime_needs(digit_model, mnist):
    path = digit_model.save("digits.onnx")
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    classes = json.loads(session.get_modelmeta().custom_metadata_map["inkfit"])["classes"]
    pixels = mnist.test.array[:5].transpose(0, 3, 1, 2).astype(np.float32)
    (probabilities,) = session.run(["probabilities"], {"input": pixels})
    assert [classes[index] for index in probabilities.argmax(1)] == list("72104")
    assert probabilities.sum(1) == pytest.approx(1, abs=1e-5)
    assert inkfit.load(path).predict(mnist.test.array[0]).confidence == pytest.approx(
        probabilities[0].max()
    )


def test_evaluate_matches_classes_by_name(shape_model):
    evaluation = shape_model.evaluate(
        write_shapes_dataset("data", 3, ["square", "triangle"], first_seed=50)
    )
    assert evaluation.classes == ("circle", "cross", "triangle", "square")
    assert (evaluation.accuracy, evaluation.confusion[2, 2]) == (0.5, 3)
    with pytest.raises(DataError, match="not the model's"):
        shape_model.evaluate(write_shapes_dataset("other", 1, ["3", "7"]))


def test_scores_count_every_image_once():
    labels = np.repeat([0, 1], 30)
    predicted = np.where(np.arange(60) < 4, 1, labels)
    evaluation = Evaluation.from_outputs(
        ("a", "b"), labels, np.eye(2)[predicted], np.eye(2)[predicted]
    )
    assert evaluation.accuracy == 56 / 60
    assert evaluation.interval == pytest.approx((0.8407, 0.9738), abs=1e-4)
    assert (evaluation.recall.tolist(), evaluation.precision.tolist()) == (
        [26 / 30, 1],
        [1, 30 / 34],
    )
    assert evaluation.confusions() == [("a", "b", 4)]


@pytest.mark.parametrize("fixture", sorted(FIXTURES.glob("format-*")), ids=lambda path: path.name)
def test_a_run_of_every_format_supports_every_operation(fixture):
    shutil.copytree(fixture, "run")
    model, data = inkfit.load("run"), FIXTURES / "shapes.npz"
    assert [model.predict(draw_symbol(name, 77)).label for name in model.classes] == [
        "circle",
        "cross",
        "triangle",
    ]
    assert model.evaluate(data).accuracy == model.accuracy == model.history[-1].eval_accuracy
    assert model.module()(torch.zeros(1, 1, 28, 28)).shape == (1, 3)
    assert inkfit.write_report("run", data=data).stat().st_size > 10_000
    assert len(inkfit.train(data, out="run", resume=True, epochs=3).history) == 3
    repeated = inkfit.train(data, fixture / "recipe.toml", out="again")
    assert repeated.run.recipe == inkfit.load(fixture).run.recipe
    assert inkfit.inspect(fixture / "model.onnx").parameters == model.run.summary.parameters


def test_an_earlier_recipe_file_is_migrated():
    stored = (FIXTURES / "format-2/recipe.toml").read_text(encoding="utf-8")
    stored = re.sub(r"(?m)^(review|neighbours) = \S+", r"\1 = 0.5", stored)
    recipe = load_overrides(write_file("old.toml", stored.encode())).base
    assert recipe.sampling.hard_examples == 0.5
    with pytest.raises(ModelError, match="Upgrade inkfit"):
        load_overrides(write_file("new.toml", f"format = 99\n{stored}".encode()))


def edit_model(change):
    model = onnx.load(FIXTURES / "format-1/model.onnx")
    change(model)
    return model.SerializeToString()


def edit_metadata(**changes):
    def update_metadata(model):
        model.metadata_props[0].value = json.dumps(
            json.loads(model.metadata_props[0].value) | changes
        )

    return edit_model(update_metadata)


@pytest.mark.parametrize(
    ("content", "code"),
    [
        (edit_metadata(format=99), "inference.format_too_new"),
        (edit_metadata(classes=["one"]), "inference.metadata_mismatch"),
        (edit_metadata(preparation={}), "inference.metadata_corrupt"),
        (
            edit_model(lambda model: model.ClearField("metadata_props")),
            "inference.metadata_missing",
        ),
        (edit_model(lambda _: None)[:3000], "inference.invalid_onnx"),
        (b"", "inference.invalid_onnx"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_invalid_model_file_raises_a_specific_error(content, code):
    with pytest.raises(ModelError) as caught:
        inkfit.load(write_file("model.onnx", content))
    assert caught.value.code == code


def test_a_model_cannot_read_another_file():
    model = onnx.load(FIXTURES / "format-1/model.onnx")
    onnx.save(model, "model.onnx", save_as_external_data=True, location="private.bin")
    assert onnxruntime.InferenceSession("model.onnx")
    with pytest.raises(ModelError, match="self-contained"):
        inkfit.load("model.onnx")


def test_a_run_of_a_newer_format_is_not_resumed():
    shutil.copytree(FIXTURES / "format-1", "run")
    write_file("run/run.json", b'{"format": 99}')
    with pytest.raises(ModelError, match="Upgrade inkfit"):
        inkfit.train(FIXTURES / "shapes.npz", out="run", resume=True)


def test_an_earlier_run_on_files_resumes_only_on_those_files():
    inkfit.train(write_shapes_dataset("data", 5), "softmax", out="run", epochs=1)
    stored = json.loads(Path("run/run.json").read_text())
    write_file(
        "run/run.json", json.dumps(stored | {"format": 2, "fingerprint": "0123abcd"}).encode()
    )
    with pytest.raises(inkfit.InkfitError, match="other data"):
        inkfit.train(
            write_shapes_dataset("other", 5, first_seed=20), out="run", resume=True, epochs=2
        )
    assert len(inkfit.train("data", out="run", resume=True, epochs=2).history) == 2


def test_digits_names_the_model_in_the_package_unless_that_path_exists():
    assert inkfit.predict("digits", draw_symbol("3")).label == "3"
    shutil.copytree(FIXTURES / "format-2", "digits")
    assert inkfit.load("digits").classes == ("circle", "cross", "triangle")
