"""Fine-tuning a trained model, and combining data sets."""

import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest

import inkfit
from inkfit.config import RecipeOverrides
from inkfit.errors import DataError, IncompatibleModelError, ModelError, RecipeError
from inkfit.inference.recipe_file import load_overrides
from inkfit.inference.runtime import DIGITS_FILE
from inkfit.training.plan import Planner
from testkit.commands import invoke_cli, parse_json_lines
from testkit.datasets import write_shapes_dataset
from testkit.drawings import draw_symbol
from testkit.files import ROOT, encode_image, write_file

SHAPES = ("circle", "cross", "triangle")

SHORT_TRAINING = {"epoch_size": 1000}


def compute_symbol_accuracy(model, names, seeds=range(100, 105)):
    predictions = model.predict([draw_symbol(name, seed) for name in names for seed in seeds])
    return np.mean([prediction.label for prediction in predictions] == np.repeat(names, len(seeds)))


def compute_mnist_accuracy(model, mnist):
    return model.evaluate((mnist.test.array[:1000], mnist.test.labels[:1000])).accuracy


def get_changes(model):
    return {change["on"]: change for change in model.run.summary.changes}


@pytest.fixture(scope="module")
def plus_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("plus")
    data = write_shapes_dataset(directory / "data", 5, ["+"])
    (output,) = parse_json_lines(
        invoke_cli("train", data, "--from", "digits", "--out", directory / "run", "--json")
    )
    return inkfit.load(directory / "run"), output


def test_adding_a_class_to_digits_reports_new_and_known_accuracy(plus_model, mnist):
    model, output = plus_model
    assert output["classes"] == [*"0123456789", "+"]
    assert compute_symbol_accuracy(model, ["+"]) == 1
    assert compute_mnist_accuracy(model, mnist) > 0.985
    new, known = output["changes"]
    assert new == {"on": "new", "count": 5, "before": 0, "after": 1}
    assert known["on"] == "known" and min(known["before"], known["after"]) > 0.985


def test_one_image_corrects_a_fine_tuned_model(plus_model, mnist):
    image_path = write_file("mine/4/open.png", draw_symbol("가", 0))
    assert plus_model[0].predict(image_path).label != "4"
    model = inkfit.train("mine", start_from=plus_model[0], **SHORT_TRAINING)
    assert model.predict(image_path).label == "4"
    assert compute_symbol_accuracy(model, ["+"]) == 1
    assert compute_mnist_accuracy(model, mnist) > 0.98
    assert not model.run.recipe.architecture.frozen


def test_the_report_and_model_file_omit_the_parent_directory(plus_model):
    write_shapes_dataset("more", 2, ["="])
    model = inkfit.train("more", start_from=plus_model[0], epoch_size=96, epochs=1)
    html = inkfit.write_report(model).read_text(encoding="utf-8")
    assert "moved or changed" not in html
    assert str(plus_model[0].path.parent) not in html
    assert model.metadata.recipe["start_from"] == "model.onnx"
    assert inkfit.inspect(model).gradients


def test_a_standalone_model_file_keeps_classes_without_data(shape_model):
    shape_model.save("standalone.onnx")
    model = inkfit.train(write_shapes_dataset("new", 5, ["7", "="]), start_from="standalone.onnx")
    assert model.classes == (*SHAPES, "7", "=")
    assert compute_symbol_accuracy(model, model.classes) == 1
    assert set(get_changes(model)) == {"new", "recalled"}
    corrected = inkfit.train(
        write_shapes_dataset("fixes", 1, first_seed=70), start_from=model, **SHORT_TRAINING
    )
    plan = Planner(inkfit.load_data("new")).build_plan(
        RecipeOverrides(changes={"start_from": str(corrected.path)})
    )
    assert plan.recipe.architecture.frozen
    resumed = inkfit.train("new", out=model.run.folder, resume=True, epochs=3)
    assert len(resumed.history) == 3 and compute_symbol_accuracy(resumed, model.classes) == 1


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("quick", {"epoch_size": 2000, "views": 2, "deskew": True}),
        ("mlp-adam", {"pixels": "per-pixel"}),
        ("cnn", {"epochs": 2}),
    ],
)
def test_weights_of_any_network_are_restored_from_a_standalone_file(recipe, settings, small_mnist):
    first = inkfit.train(small_mnist, recipe, **settings)
    first.save("standalone.onnx")
    second = inkfit.train(
        small_mnist, start_from="standalone.onnx", epoch_size=200, lr=1e-9, views=1
    )
    if "views" not in settings:
        assert get_changes(second)["new"]["before"] == pytest.approx(first.accuracy)
    assert second.accuracy == pytest.approx(first.accuracy, abs=0.03)


@pytest.mark.parametrize("version", [1, 2])
def test_models_of_earlier_formats_can_be_fine_tuned(version):
    shutil.copy(ROOT / f"tests/fixtures/format-{version}/model.onnx", "old.onnx")
    model = inkfit.train(
        write_shapes_dataset("new", 3, ["="]), start_from="old.onnx", **SHORT_TRAINING
    )
    assert model.classes == (*inkfit.load("old.onnx").classes, "=")
    assert get_changes(model)["new"]["after"] == 1


def test_a_run_as_weights_selects_fine_tuning(shape_model):
    data = write_shapes_dataset("more", 3, ["cross"], first_seed=50)
    model = inkfit.train(data, weights=shape_model.run.folder, epoch_size=300)
    assert model.classes == SHAPES and compute_symbol_accuracy(model, SHAPES) == 1


def test_a_relabelled_example_is_not_replayed_under_its_old_label(shape_model, shapes):
    write_file("moved/cross/000.png", (shapes / "circle/000.png").read_bytes())
    overrides = RecipeOverrides(changes={"start_from": str(shape_model.path)})
    (replay_split,) = (
        Planner(inkfit.load_data("moved")).build_plan(overrides).pretrained.replay_splits
    )
    assert len(replay_split) == 35 and "circle/000.png" not in replay_split.names


def test_a_tabular_model_gains_a_class_from_reordered_columns():
    random = np.random.default_rng(0)

    def format_rows(label, a, b):
        return "".join(f"{x:.3f},{y:.3f},{label}\n" for x, y in random.normal((a, b), 1, (40, 2)))

    write_file(
        "old.csv", f"a,b,label\n{format_rows('low', 10, 50)}{format_rows('high', 20, 50)}".encode()
    )
    write_file("new.csv", f"b,a,label\n{format_rows('wide', 65, 15)}".encode())
    model = inkfit.train("new.csv", start_from=inkfit.train("old.csv"), label_column="label")
    predictions = model.predict(np.array([[10, 50], [20, 50], [15, 65]]))
    assert [prediction.label for prediction in predictions] == ["low", "high", "wide"]


def test_invalid_fine_tuning_is_rejected_with_the_reason(shapes):
    photos = np.random.default_rng(0).integers(256, size=(8, 64, 64, 3), dtype=np.uint8)
    with pytest.raises(IncompatibleModelError, match="preparation=ink"):
        inkfit.train((photos, [0, 1] * 4), start_from="digits")
    with pytest.raises(RecipeError, match="auto, quick, best"):
        inkfit.train(shapes, "mlp", start_from="digits")
    with pytest.raises(RecipeError, match="hidden must stay"):
        inkfit.train(shapes, start_from="digits", hidden=64)
    with pytest.raises(ModelError, match=r"nowhere\.onnx"):
        inkfit.train(shapes, start_from="nowhere.onnx")
    with pytest.raises(DataError, match="--from MODEL"):
        inkfit.train(write_shapes_dataset("one", 3, ["+"]))


def test_data_sets_are_combined_by_class_name():
    write_shapes_dataset("a", 5, ["circle", "cross"])
    write_shapes_dataset("b", 5, ["cross", "triangle"], first_seed=20)
    invoke_cli("train", "a", "b", "--out", "run", "--set", "epoch_size=400", "--set", "holdout=0")
    model = inkfit.load("run")
    assert model.classes == SHAPES and compute_symbol_accuracy(model, SHAPES) == 1
    assert inkfit.load_data(["a", "b", "a"]).count_by_class().tolist() == [5, 10, 5]
    html = inkfit.write_report(model).read_text(encoding="utf-8")
    assert "inkfit train a b" in html and "moved or changed" not in html


def test_arrays_and_files_are_combined_and_an_unreadable_file_shifts_no_label(small_mnist):
    images, labels = small_mnist[0]
    np.savez("some.npz", images=images, labels=labels)
    write_shapes_dataset("mine", 3, ["+", "7"])
    write_file("mine/+/000.png", b"broken")
    dataset = inkfit.load_data(["mine", "some.npz"])
    train = dataset.train.preprocess(inkfit.load("digits").metadata.transform)
    assert [dataset.classes[label] for label in train.labels] == [*"++777", *map(str, labels)]
    assert np.array_equal(train.array[5:], images)


def test_images_and_numbers_cannot_be_combined(shapes):
    write_file("rows.csv", b"a,b,label\n" + b"1.5,-2,x\n3.5,4,y\n" * 10)
    with pytest.raises(DataError, match="must all be"):
        inkfit.load_data([shapes, "rows.csv"])


@pytest.mark.parametrize("seed", range(3))
def test_frames_of_a_burst_stay_in_one_split(seed):
    for name in SHAPES:
        for frame in range(12):
            write_file(
                f"data/{name}/take{frame // 4}.frame-{frame % 4}.png", draw_symbol(name, frame)
            )
    plan = Planner(inkfit.load_data("data")).build_plan(RecipeOverrides(changes={"seed": seed}))
    held_out = {name.partition(".")[0] for name in plan.eval_split.names}
    assert len(held_out) == 3 and len(plan.eval_split) == 12


def write_scribbles(directory, seeds, suffix="png"):
    for seed in seeds:
        points = np.random.default_rng(seed).integers(15, 85, (1, 6, 2), np.int32)
        image = cv2.polylines(np.full((100, 100), 255, np.uint8), points, False, 0, 3, cv2.LINE_AA)
        if suffix == "jpg":
            image = encode_image(cv2.resize(image, (80, 80), interpolation=cv2.INTER_AREA), "JPEG")
        write_file(f"{directory}/{'ab'[seed % 2]}/{seed}.{suffix}", image)
    return directory


def build_plan(data, recipe=None, **settings):
    return Planner(inkfit.load_data(data)).build_plan(load_overrides(recipe, **settings))


def get_seeds(split):
    return {int(Path(name).stem) for name in split.names}


@pytest.fixture(scope="module")
def scribble_model(tmp_path_factory):
    """A model of scribbles 0 to 59, whose data directory is deleted."""
    directory = tmp_path_factory.mktemp("scribbles")
    data = write_scribbles(directory / "data", range(60))
    model = inkfit.train(data, "quick", out=directory / "run", epoch_size=128)
    shutil.rmtree(data)
    return model


@pytest.mark.parametrize(
    ("suffix", "is_standalone"), [("png", False), ("jpg", False), ("png", True)]
)
def test_images_that_the_starting_model_learned_are_not_held_out(
    scribble_model, suffix, is_standalone
):
    start = (
        shutil.copy(scribble_model.path, "standalone.onnx")
        if is_standalone
        else scribble_model.path
    )
    plan = build_plan(write_scribbles("data", range(60), suffix), start_from=start)
    assert plan.scored_on == "train"
    assert plan.notes[0].code == "training.seen_images.none_held_out"
    assert plan.notes[0].params == {"seen": 60, "total": 60}
    plan = build_plan(write_scribbles("data", range(60, 90), suffix), start_from=start)
    assert plan.scored_on == "held-out"
    assert len(plan.eval_split) == 6 and min(get_seeds(plan.eval_split)) >= 60


def test_images_that_a_deleted_ancestor_learned_are_not_scored(scribble_model):
    shutil.copytree(scribble_model.run.folder, "parent")
    data = write_scribbles("second", range(60, 70))
    child = inkfit.train(data, start_from="parent", epoch_size=96, holdout=0)
    shutil.rmtree("parent")
    write_scribbles("third/train", range(100, 110))
    write_scribbles("third/test", range(55, 75), "jpg")
    assert get_seeds(build_plan("third", start_from=child.path).eval_split) == set(range(70, 75))


def test_the_weights_of_a_run_count_as_a_starting_model(scribble_model):
    recipe, data = scribble_model.run.recipe, write_scribbles("data", range(60))
    assert build_plan(data, recipe, weights=scribble_model.run.folder).scored_on == "train"


def test_a_held_out_image_is_not_replayed_from_the_old_data_directory():
    model = inkfit.train(write_scribbles("old", range(30)), "quick", epoch_size=128, holdout=0)
    write_scribbles("old", range(30, 90))
    plan = build_plan(write_scribbles("new", range(30, 90), "jpg"), start_from=model.path)
    assert plan.scored_on == "held-out"
    assert get_seeds(plan.pretrained.replay_splits[0]) == set(range(30))


def test_the_packaged_model_has_learned_the_mnist_training_split(mnist):
    plan = build_plan((mnist.train.array[:100], mnist.train.labels[:100]), start_from="digits")
    assert plan.scored_on == "train"


def test_a_digits_directory_shadows_only_the_bare_name(plus_model):
    data = write_shapes_dataset("digits", 2, ["="])
    assert build_plan(data, start_from=DIGITS_FILE).pretrained.path == DIGITS_FILE
    assert not len(build_plan(data, start_from=plus_model[0].path).pretrained.missing_classes)
    assert build_plan(data, plus_model[0].run.folder / "recipe.toml").pretrained.path == DIGITS_FILE
    with pytest.raises(ModelError, match="digits"):
        build_plan(data, start_from="digits")


def test_paths_stay_valid_in_another_working_directory(shapes, monkeypatch):
    first = inkfit.train(shapes, "softmax", out="first", epochs=1)
    second = inkfit.train(shapes, "softmax", out="second", epochs=1, weights="first")
    inkfit.train(shapes, "softmax", out="second", epochs=2, weights="first", resume=True)
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert Path(second.run.recipe.weights).samefile(first.run.folder)
