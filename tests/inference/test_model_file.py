"""model.onnx on plain onnxruntime, in Python and in a browser."""

import json
import re
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest

import inkfit
from testkit.browser import serve_directory
from testkit.drawings import create_paper, draw_strokes, draw_symbol
from testkit.files import ROOT, write_file

DOCUMENTATION = (ROOT / "docs/model-file.md").read_text(encoding="utf-8")


# Programs that were written for format 2 frame the ink themselves, and must keep working.
MANUAL_FRAMING_EXAMPLE = """
import json

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

runtime = onnxruntime.InferenceSession("runs/digits/model.onnx")
metadata = json.loads(runtime.get_modelmeta().custom_metadata_map["inkfit"])
size, box = metadata["preparation"]["shape"][0], metadata["preparation"]["box"]

ink = Image.open("examples/seven.png").convert("L").point(lambda v: 255 * (v < 128))
ink = np.asarray(ImageOps.contain(ink.crop(ink.getbbox()), (box, box)), np.float32)
centre = [np.average(axis, weights=ink) for axis in np.indices(ink.shape)]
top, left = np.clip(np.rint(size / 2 - np.array(centre)), 0, size - np.array(ink.shape)).astype(int)
frame = np.zeros((1, 1, size, size), np.float32)
frame[0, 0, top : top + ink.shape[0], left : left + ink.shape[1]] = ink

(probabilities,) = runtime.run(["probabilities"], {"input": frame})
print(metadata["classes"][probabilities.argmax()], probabilities.max())
"""


@pytest.fixture(scope="module")
def models(small_mnist, shapes, tmp_path_factory):
    rows = np.random.default_rng(0).normal(size=(200, 5))
    runs = {
        "ink": (small_mnist, "quick", {"epoch_size": 6000}),
        "photo": (shapes, "auto", {"preparation": "photo", "colour": True, "epoch_size": 64}),
        "classic": (small_mnist, "softmax", {"epochs": 2}),
        "features": ((rows, np.where(rows[:, 0] > 0, "높음", "low")), "auto", {}),
    }
    return {
        kind: inkfit.train(data, recipe, out=tmp_path_factory.mktemp(kind), **settings)
        for kind, (data, recipe, settings) in runs.items()
    }


@pytest.fixture
def example_files(models):
    models["ink"].save("runs/digits/model.onnx")
    write_file("examples/seven.png", (ROOT / "examples/seven.png").read_bytes())


def run_session(model, inputs):
    session = onnxruntime.InferenceSession(model.path)
    outputs = session.run(None, {"input": inputs.astype(np.float32)})
    return {node.name: values for node, values in zip(session.get_outputs(), outputs, strict=True)}


def assert_outputs_match(outputs, expected):
    assert list(outputs["label"]) == [prediction.label or "" for prediction in expected]
    assert list(outputs["blank"]) == [prediction.label is None for prediction in expected]
    for row, prediction in enumerate(expected):
        assert prediction.note or outputs["unsure"][row] == prediction.unsure
        if prediction.label is not None:
            assert outputs["probabilities"][row] == pytest.approx(prediction.scores, abs=1e-3)


@pytest.mark.parametrize("kind", ["ink", "photo", "classic"])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(("width", "height"), [(37, 53), (211, 97)])
def test_outputs_match_predict_at_any_image_size(models, kind, channels, width, height):
    size = 0.6 * min(width, height)
    drawings = [
        draw_strokes(create_paper(width, height), name, 8, 10, size, 3, (20, 30, 140))
        for name in ("7", "3", "circle")
    ]
    images = np.stack([*drawings, create_paper(width, height)])[..., :channels]
    outputs = run_session(models[kind], images.transpose(0, 3, 1, 2))
    expected = [models[kind].predict(image) for image in images]
    assert_outputs_match(outputs, expected)
    assert list(outputs["blank"]) == [False, False, False, True]
    seen = np.stack([prediction.seen for prediction in expected]).transpose(0, 3, 1, 2)
    assert np.abs(outputs["prepared"].astype(int) - seen).max() <= 1


def test_outputs_match_predict_for_tabular_rows(models):
    rows = np.random.default_rng(1).normal(size=(20, 5)) * (np.arange(20) > 0)[:, None]
    outputs = run_session(models["features"], rows)
    assert_outputs_match(outputs, models["features"].predict(rows))
    assert set(outputs["label"]) == {"높음", "low"}


def test_flat_images_are_classified_by_a_model_that_learned_them(tmp_path):
    colors = {"red": (200, 40, 40), "blue": (40, 40, 200), "grey": (128, 128, 128)}
    labels = list(colors) * 6
    offsets = np.random.default_rng(0).integers(-12, 13, (len(labels), 3))
    images = [
        create_paper(40, 40, (colors[label] + offset).tolist())
        for label, offset in zip(labels, offsets, strict=True)
    ]
    model = inkfit.train((images, labels), "quick", out=tmp_path, epoch_size=1000)
    samples = np.stack([create_paper(50, 50, color) for color in colors.values()])
    predictions = model.predict(list(samples))
    assert [prediction.label for prediction in predictions] == list(colors)
    assert_outputs_match(run_session(model, samples.transpose(0, 3, 1, 2)), predictions)
    assert not inkfit.load(model.path).metadata.detects_blank


@pytest.mark.parametrize(
    ("name", "expected_unsure"),
    [("circle", False), ("cross", False), ("triangle", False), ("square", True), ("3", True)],
)
def test_only_a_symbol_of_an_unknown_class_is_unsure(shape_model, name, expected_unsure):
    images = np.stack([draw_symbol(name, seed) for seed in range(200, 210)])
    outputs = run_session(shape_model, images.transpose(0, 3, 1, 2))
    assert_outputs_match(outputs, shape_model.predict(list(images)))
    assert np.mean(outputs["unsure"] == expected_unsure) >= 0.9
    assert (outputs["probabilities"].argmax(1) == outputs["logits"].argmax(1)).all()
    assert outputs["probabilities"].sum(1) == pytest.approx(1, abs=1e-5)


def iterate_operators(graph):
    for node in graph.node:
        yield node.domain, node.op_type
        for attribute in node.attribute:
            yield from iterate_operators(attribute.g)


def test_only_standard_operators_are_used(models):
    for model in models.values():
        file = onnx.load(model.path)
        onnx.checker.check_model(file, full_check=True)
        assert [(opset.domain, opset.version) for opset in file.opset_import] == [("", 17)]
        assert {domain for domain, _ in iterate_operators(file.graph)} == {""}


@pytest.mark.parametrize(
    "example",
    [re.search(r"```python\n(.*?)```", DOCUMENTATION, re.DOTALL)[1], MANUAL_FRAMING_EXAMPLE],
    ids=["documented", "manual framing"],
)
def test_a_python_example_reads_seven(example, example_files, capsys):
    exec(example, {})
    assert capsys.readouterr().out.split()[0] == "7"


def test_the_javascript_example_reads_seven(page, npm_package, example_files):
    example = re.search(r"```js\n(.*?)```", DOCUMENTATION, re.DOTALL)[1]
    shutil.copytree(
        npm_package / "dist", "ort", ignore=shutil.ignore_patterns("*.map", "*threaded.*.wasm")
    )
    imports = json.dumps({"imports": {"onnxruntime-web/wasm": "./ort/ort.wasm.bundle.min.mjs"}})
    html = f"""<link rel="icon" href="data:,">
        <script type="importmap">{imports}</script><script type="module">{example}</script>"""
    write_file("index.html", html.encode())
    with (
        serve_directory(".") as address,
        page.expect_console_message(lambda message: message.type == "log") as printed,
    ):
        page.goto(address)
    assert printed.value.text.split()[0] == "7"
