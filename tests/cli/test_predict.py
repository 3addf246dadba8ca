"""Predicting and evaluating: unsure results, input shapes, output formats and training overlap."""

import json
import shutil
import tracemalloc
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from typer.testing import CliRunner

import inkfit
from inkfit.cli.app import app
from inkfit.imaging.transforms import ResizeTransform, TabularTransform
from inkfit.inference.inputs import unflatten_images
from inkfit.inference.metadata import METADATA_KEY, ModelMetadata
from inkfit.inference.run import Run
from inkfit.inference.runtime import DIGITS_FILE
from testkit.commands import invoke_cli, parse_json_lines
from testkit.datasets import write_shapes_dataset
from testkit.drawings import create_paper, draw_strokes, draw_symbol
from testkit.files import write_file

INK_COLOR = (20, 20, 20)

# Each sign's stroke from the top left of a line 60 high, and its width.
SIGNS = {
    ".": ((4, 57), (5, 57), 10),
    ",": ((8, 52), (3, 70), 12),
    "-": ((0, 30), (30, 30), 32),
    "/": ((30, -7), (0, 67), 32),
}


@pytest.fixture(scope="module")
def digits():
    return inkfit.load(DIGITS_FILE)


def draw_page(*lines):
    page = create_paper(600, 110 * len(lines) + 80)
    for row, line in enumerate(lines):
        left, top = 50, 60 + 110 * row
        for name in line:
            if name in SIGNS:
                *endpoints, width = SIGNS[name]
                stroke = np.array(endpoints, np.int32) + np.array([left, top], np.int32)
                cv2.polylines(
                    page, [stroke], False, INK_COLOR, 7 if name == "." else 4, cv2.LINE_AA
                )
            else:
                width = 44
                draw_strokes(page, name, left - 9, top, 60, 4)
            left += width + 12
    return page


def build_tabular_model(classes):
    """A model file that takes one number and predicts the class with that index."""
    positions = np.arange(len(classes), dtype=np.float32)[None]
    nodes = [
        helper.make_node("Sub", ["input", "positions"], ["difference"]),
        helper.make_node("Abs", ["difference"], ["distance"]),
        helper.make_node("Neg", ["distance"], ["logits"]),
        helper.make_node("Softmax", ["logits"], ["probabilities"]),
    ]
    widths = {"input": 1, "probabilities": len(classes), "logits": len(classes)}
    values = [helper.make_tensor_value_info(k, 1, ["batch", width]) for k, width in widths.items()]
    weights = [numpy_helper.from_array(positions, "positions")]
    graph = helper.make_graph(nodes, "nearest", values[:1], values[1:], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    metadata = ModelMetadata(tuple(classes), TabularTransform((1,)), 0.3, {}, ("x",))
    helper.set_model_props(model, {METADATA_KEY: metadata.to_json()})
    onnx.save(model, "features.onnx")
    return inkfit.load("features.onnx")


@pytest.mark.parametrize(
    ("line", "text"),
    [("7.3", "7?3"), ("3,77", "3?77"), ("-3", "?3"), ("7/37", "7?37"), ("-7.3", "?7?3")],
)
def test_a_sign_of_no_class_is_a_question_mark(digits, line, text):
    page = digits.read_page(draw_page("37", line, "73"))
    assert (page.lines, page.unsure) == (("37", text, "73"), True)


def test_the_detached_top_stroke_of_a_five_is_not_a_dash(digits):
    page = draw_page("37")
    body = [(176, 62), (172, 86), (192, 83), (204, 97), (200, 114), (184, 121), (168, 115)]
    cv2.polylines(page, [np.array(body), np.array([(186, 62), (226, 60)])], False, INK_COLOR, 4)
    assert digits.read_page(page).text == "375"


def test_small_noise_components_are_ignored(digits):
    page = draw_page("37", "73")
    cv2.circle(
        page, (100, 117), 1, INK_COLOR, -1
    )  # thinner than a stroke, at a decimal point's position
    cv2.circle(page, (400, 40), 3, INK_COLOR, -1)  # far from the writing
    result = digits.read_page(page)
    assert (result.text, result.unsure) == ("37\n73", False)


def test_a_model_reads_the_signs_that_it_has_classes_for():
    for seed in range(10):
        dash, dot = create_paper(96, 96), create_paper(96, 96)
        write_file(
            f"sums/-/{seed}.png", cv2.line(dash, (25, 48), (70, 44 + seed), INK_COLOR, 3 + seed % 4)
        )
        write_file(f"sums/dot/{seed}.png", cv2.circle(dot, (48, 48), 4 + seed, INK_COLOR, -1))
    model = inkfit.train(write_shapes_dataset("sums", 10, ("3", "7")), calibration=0, holdout=0)
    assert [symbol.label for symbol in model.read_page(draw_page("-7.3")).symbols] == [
        "-", "7", "dot", "3",
    ]  # fmt: skip


@pytest.mark.parametrize("lines", [["37"], ["-3"], ["7.3"], ["7"] * 12, ["37733773"] * 9])
def test_an_image_of_several_symbols_is_unsure(digits, lines):
    prediction = digits.predict(draw_page(*lines))
    assert prediction.unsure
    assert prediction.note.code == "inference.multiple_symbols"
    assert "--many" in prediction.note


def test_every_format_names_the_option():
    page = write_file("page.png", draw_page("37", "73"))
    assert "unsure: it holds several symbols" in invoke_cli("predict", DIGITS_FILE, page).stdout
    process = invoke_cli("predict", DIGITS_FILE, page, "--json")
    assert parse_json_lines(process)[0]["unsure"]
    assert "--many" in process.stderr
    assert "--many" in invoke_cli("predict", DIGITS_FILE, page, "--csv").stderr


def test_many_with_a_digit_model_points_to_read_once():
    page = write_file("page.png", draw_page("37"))
    process = invoke_cli("predict", DIGITS_FILE, page, page, "--many")
    assert (process.stderr.count("inkfit read"), process.stdout.count("inkfit read")) == (1, 0)


def test_a_symbol_of_several_components_is_one_symbol(digits):
    names = ("가", "÷", "=", "7")
    model = inkfit.train(write_shapes_dataset("parts", 10, names), epoch_size=640, holdout=0)
    predictions = model.predict([draw_symbol(name, 50) for name in names])
    assert [(result.label, result.note) for result in predictions] == [
        (name, None) for name in names
    ]
    broken = draw_symbol("7")
    broken[42:47] = 255
    assert digits.predict(broken).note is None


@pytest.mark.parametrize("convert", [np.array, lambda rows: torch.tensor(rows) / 255])
def test_flattened_images_are_reshaped(digits, mnist, convert):
    images = mnist.test.array[:200]
    labels, rows = (
        [prediction.label for prediction in digits.predict(images)],
        images.reshape(200, 784),
    )
    assert [prediction.label for prediction in digits.predict(convert(rows))] == labels
    assert [prediction.label for prediction in digits.predict(convert(rows[:1]))] == ["7"]
    assert digits.predict(convert(rows[1])).label == "2"
    with pytest.raises(inkfit.InkfitError, match="784 values"):
        digits.predict(convert(np.zeros((2, 1024), np.uint8)))


def test_an_image_784_wide_stays_one_image(digits):
    assert (
        digits.predict(draw_strokes(create_paper(784, 300), "7", 300, 50, 200, 12)[..., 0]).label
        == "7"
    )


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 3, 1, 2)])
def test_color_images_are_unflattened_from_either_layout(order):
    images = np.array([draw_symbol("circle", seed, 32, ground=(200, 90, 20)) for seed in range(3)])
    rows = images.transpose(order).reshape(3, -1)
    assert np.array_equal(unflatten_images(rows, ResizeTransform((32, 32, 3))), images)


def test_out_writes_the_format_of_its_extension():
    image = write_file("일곱.png", draw_symbol("7"))
    assert not invoke_cli("predict", DIGITS_FILE, image, "--out", "read.csv").stdout
    assert Path("read.csv").read_bytes().startswith("\ufeffpath,label".encode())
    assert "일곱.png,7," in Path("read.csv").read_text("utf-8")
    invoke_cli("predict", DIGITS_FILE, image, "--out", "read.json")
    assert json.loads(Path("read.json").read_bytes())["label"] == "7"
    assert (
        ".csv" in invoke_cli("predict", DIGITS_FILE, image, "--out", "read.xlsx", status=1).stderr
    )
    invoke_cli("recipes", "mlp", "--out", "mine.toml")
    assert Path("mine.toml").read_text("utf-8") == invoke_cli("recipes", "mlp").stdout


def test_out_needs_overwrite_and_never_replaces_an_input():
    image, old = write_file("in/7.png", draw_symbol("7")), write_file("in/read.csv", b"mine")
    command = "predict", DIGITS_FILE, "in", "--csv", "--out"
    assert "--overwrite" in invoke_cli(*command, old, status=1).stderr
    assert old.read_bytes() == b"mine"
    assert "one of the inputs" in invoke_cli(*command, image, "--overwrite", status=1).stderr
    invoke_cli(*command, old, "--overwrite")
    assert "7.png,7," in old.read_text()


def test_rows_keep_their_ids():
    model = build_tabular_model("abc").path
    named, plain = (
        write_file("t.csv", b"id,x\n007,2.25\nB-2,0.25\n"),
        write_file("u.csv", b"x\n1.25\n"),
    )
    assert invoke_cli("predict", model, named, "--csv").stdout == "id,Label\n007,c\nB-2,a\n"
    assert invoke_cli("predict", model, plain, "--csv").stdout == "ImageId,Label\n1,b\n"
    assert parse_json_lines(invoke_cli("predict", model, named, "--json"))[1]["path"] == "t.csv#B-2"


def test_evaluate_counts_the_images_that_were_learned(shape_model, shapes, caplog):
    learned = len(shape_model.run.read_train_checksums())
    estimate = shape_model.run.scores["eval"].evaluation
    copy = write_shapes_dataset(shutil.copytree(shapes, "copy"), 2, first_seed=100)
    evaluation = shape_model.evaluate(copy)
    assert (evaluation.learned, evaluation.count) == (learned, 42)
    assert f"learned from {learned} of these 42 images" in caplog.text
    assert str(estimate) in invoke_cli("evaluate", shape_model.run.folder, copy).stdout
    archive = shutil.make_archive("copy", "zip", copy)
    (result,) = parse_json_lines(invoke_cli("evaluate", shape_model.run.folder, archive, "--json"))
    assert (result["learned"], result["held_out"]["count"]) == (learned, estimate.count)
    fresh = shape_model.evaluate(write_shapes_dataset("fresh", 2, first_seed=100))
    assert (fresh.learned, fresh.note) == (0, None)


def test_a_run_without_checksums_matches_its_data_by_fingerprint(shape_model, shapes, monkeypatch):
    monkeypatch.setattr(Run, "read_train_checksums", lambda _: None)
    learned = len(shape_model.run.scores["train"].rows)
    assert shape_model.evaluate(shutil.copytree(shapes, "copy")).learned == learned
    assert shape_model.evaluate(write_shapes_dataset("fresh", 2, first_seed=100)).learned is None


def test_many_classes_are_scored_in_little_memory():
    model, numbers = build_tabular_model([str(n) for n in range(20_000)]), np.arange(2000)
    tracemalloc.start()
    evaluation = model.evaluate((numbers[:, None] + np.float32(0.25), numbers))
    correct_count = sum(row[label] for label, row in enumerate(evaluation.confusion_rows()))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (correct_count, evaluation.accuracy) == (2000, 1)
    assert peak < 300e6  # the scores and logits of them all would take 320 MB


def test_the_rows_of_confusion_are_the_matrix():
    evaluation = build_tabular_model("abc").evaluate(
        (np.array([[0.25], [2.25], [2.25]]), list("aac"))
    )
    assert np.array(list(evaluation.confusion_rows())).tolist() == [[1, 0, 1], [0, 0, 0], [0, 0, 1]]
    assert next(replace(evaluation, predicted=evaluation.labels).confusion_rows()).tolist() == [
        2,
        0,
        0,
    ]


def test_many_rejects_a_model_of_features():
    process = invoke_cli(
        "predict",
        build_tabular_model("ab").path,
        write_file("7.png", draw_symbol("7")),
        "--many",
        status=1,
    )
    assert "Omit --many" in process.stderr


@pytest.mark.parametrize("lines", [0, 1])
def test_a_report_names_an_empty_history(shape_model, lines):
    history = Path(shutil.copytree(shape_model.run.folder, "run"), "history.csv")
    history.write_text("".join(history.read_text().splitlines(keepends=True)[:lines]))
    with pytest.raises(inkfit.InkfitError, match=r"history\.csv"):
        inkfit.write_report("run")


def test_explain_saves_a_figure_and_prints_the_prediction():
    image = write_file("7.png", draw_symbol("7"))
    process = invoke_cli("predict", "digits", image, "--explain", "out/why.png", "--json")
    (row,) = parse_json_lines(process)
    assert (row["label"], row["class_index"]) == ("7", 7)
    assert cv2.imread("out/why.png").shape[1] > 1000


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("digits 7.png --explain 7.png --overwrite", "one of the inputs"),
        ("digits 7.png --explain blank.png", "exists"),
        ("digits 7.png --explain why.txt", "ends in .png"),
        ("digits 7.png --explain why.png --many", "cannot be combined"),
        ("digits . --explain why.png", "exactly one image"),
        ("digits blank.png --explain why.png", "blank.png: The image is blank"),
        ("digits missing.png --explain why.png", "^missing.png: (?!missing.png)"),
        ("features.onnx 7.png --explain why.png", "rows of numbers"),
    ],
)
def test_explain_rejects_invalid_arguments(arguments, message):
    write_file("7.png", draw_symbol("7"))
    write_file("blank.png", np.full((40, 40), 255, np.uint8))
    build_tabular_model("ab")
    with pytest.raises(inkfit.InkfitError, match=message):
        CliRunner().invoke(app, ["predict", *arguments.split()], catch_exceptions=False)
    assert not Path("why.png").exists()
