"""`inkfit export --to script`: the script is standalone, and reproduces the run's losses."""

import ast
import re
import runpy
import shutil
import subprocess
import sys
import unicodedata
from dataclasses import astuple
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import inkfit
from inkfit.config.presets import CLASSIC_RECIPES
from inkfit.config.schema import SETTINGS
from inkfit.data import loading
from inkfit.errors import InkfitError
from inkfit.i18n import load_catalog
from testkit.datasets import encode_idx, write_shapes_dataset
from testkit.drawings import draw_symbol
from testkit.files import encode_image, write_file


@pytest.fixture
def digits(small_mnist, monkeypatch):
    """A subset of MNIST, as a directory of IDX files and under the name `mnist`."""
    for name, (images, labels), count in zip(
        ("train", "t10k"), small_mnist, (230, 40), strict=True
    ):
        write_file(f"digits/{name}-images-idx3-ubyte", encode_idx(images[:count, ..., 0]))
        write_file(f"digits/{name}-labels-idx1-ubyte", encode_idx(labels[:count]))
    monkeypatch.setattr(loading, "get_dataset_directory", lambda _: Path("digits").resolve())
    return "mnist"


@pytest.fixture
def run_script(capsys):
    def export_and_run(model, max_lines=120, **options):
        """Export and run the script. Return the four metrics of each row, and its globals."""
        script = inkfit.export(model, to="script", out="out/train.py", **options)
        assert len(script.read_text(encoding="utf-8").splitlines()) < max_lines
        capsys.readouterr()
        names = runpy.run_path(str(script), run_name="__main__")
        metrics = re.findall(r"(?:loss|accuracy) (\S+)", capsys.readouterr().out)
        return np.array(metrics, float).reshape(-1, 4), names

    return export_and_run


def train_model(data, recipe="mlp", **settings):
    return inkfit.train(data, recipe, device="cpu", **{"epochs": 2, **settings})


def assert_same_history(rows, model):
    history = np.array([astuple(record)[2:] for record in model.history])
    assert rows[:, ::2] == pytest.approx(history[:, ::2], abs=0.001)
    assert rows[:, 1::2] == pytest.approx(history[:, 1::2], abs=0.02)


def list_output_files():
    return sorted(path.name for path in Path("out").iterdir())


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        *((name, {}) for name in CLASSIC_RECIPES),
        ("mlp", {"hidden": (32, 16), "dropout": 0.3, "batch_size": 64, "epochs": 3}),
        ("mlp", {"momentum": 0.9, "weight_decay": 0.01, "pixels": "standard", "init": "xavier"}),
        ("dnn", {"eval_every": 2, "shuffle": True, "score_train": True, "activation": "gelu"}),
        ("softmax", {"pixels": "per-pixel", "schedule": "decay", "score_train": True}),
    ],
)
def test_classic_recipe_reproduces_the_run_losses(digits, run_script, recipe, settings):
    model = train_model(digits, recipe, **settings)
    assert_same_history(run_script(model)[0], model)
    assert list_output_files() == ["train.py"]


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": "adamw", "lr": 0.01, "weight_decay": 1, "schedule": "cosine", "min_lr": 1e-3},
        {"optimizer": "rmsprop", "momentum": 0.5, "schedule": "step", "step_size": 1, "gamma": 0.5},
        {"optimizer": "adadelta", "schedule": "one-cycle", "activation": "leaky-relu"},
        {"optimizer": "nesterov", "lr": 0.1, "schedule": "one-cycle", "drop_last": True},
        {"optimizer": "adagrad", "schedule": "exponential", "gamma": 0.5, "loss": "mse"},
        {"lr": 0.1, "loss": "nll", "class_weights": "balanced", "eval_every": 3},
        {"lr": 0.1, "class_weights": list(range(1, 11)), "score_train": True},
        {"lr": 0.1, "folds": 4, "fold": 2},
    ],
    ids=str,
)
def test_named_choices_reproduce_the_run_losses(digits, run_script, settings):
    model = train_model(digits, hidden=(16,), batch_size=50, epochs=3, **settings)
    rows, script = run_script(model)
    assert_same_history(rows, model)
    assert "Omitted" not in script["__doc__"]


def test_plateau_follows_the_training_loss(digits, run_script):
    settings = {"lr": 2, "schedule": "plateau", "plateau_epochs": 0, "epochs": 6}
    model = train_model(digits, "softmax", **settings)
    rows, script = run_script(model)
    assert script["optimizer"].param_groups[0]["lr"] < 2
    assert_same_history(rows, model)


@pytest.mark.parametrize(
    ("splits", "settings"),
    [
        (["train"], {"pixels": "standard", "class_weights": "balanced"}),
        (["train"], {"holdout": 0}),
        (["train", "test"], {"schedule": "plateau", "plateau_epochs": 0, "gamma": 0.5}),
        (["train", "test", "val"], {"dropout": 0.2}),
    ],
)
def test_early_stopping_chooses_the_same_epoch(small_mnist, run_script, splits, settings):
    images, labels = small_mnist[0]
    labels = np.where(np.arange(600) % 3, labels, labels[::-1])  # label noise causes overfitting
    arrays = {}
    for index, name in enumerate(splits):
        arrays |= {f"x_{name}": images[index::3], f"y_{name}": labels[index::3]}
    np.savez("arrays.npz", **arrays)
    settings |= {"hidden": (32,), "lr": 0.005, "batch_size": 50, "epochs": 30, "early_stopping": 2}
    model = train_model("arrays.npz", "mlp-adam", **settings)
    rows, script = run_script(model, max_lines=135)
    best_epoch = model.run.summary.best_epoch
    assert (script["best_epoch"] + 1, len(rows)) == (best_epoch, best_epoch + 2)
    assert_same_history(rows, model)
    saved_loss, _ = script["evaluate"](script["loaded"], script["test_loader"])
    assert saved_loss == pytest.approx(model.history[best_epoch - 1].eval_loss, abs=0.001)


def test_rotation_has_the_same_range_and_a_note(digits, run_script):
    model = train_model(digits, "softmax", rotation=30)
    rows, script = run_script(model)
    assert "other random angles" in script["__doc__"]
    assert rows[-1, 0] == pytest.approx(model.history[-1].loss, abs=0.1)
    images = torch.zeros(200, 1, 29, 29)
    images[..., 14, 24] = 1  # to the right of the centre
    rotated, offsets = script["rotate_images"](images, 30)[:, 0], torch.arange(-14.0, 15)
    angles = torch.atan2(rotated.sum(2) @ offsets, rotated.sum(1) @ offsets).rad2deg()
    assert (angles.min(), angles.max()) == pytest.approx((-30, 30), abs=2)


def test_adaptive_recipe_keeps_the_named_choices(digits, run_script, monkeypatch):
    monkeypatch.setattr("inkfit.exporters.script.writing._PLAIN_SAMPLE_COUNT", 600)
    settings = {"optimizer": "adamw", "schedule": "cosine", "early_stopping": 1, "epoch_size": 128}
    _, script = run_script(train_model(digits, "quick", **settings))
    assert isinstance(script["optimizer"], torch.optim.AdamW)
    assert isinstance(script["scheduler"], torch.optim.lr_scheduler.CosineAnnealingLR)
    assert "early stopping" in " ".join(script["__doc__"].split())


def test_cnn_on_zipped_images_uses_the_same_holdout(run_script):
    names = {"circle": unicodedata.normalize("NFD", "원"), "cross": 'it\'s "x" {0}'}
    for shape, name in names.items():
        for seed in range(10):
            write_file(f"shapes/{name}/{seed}.png", encode_image(draw_symbol(shape, seed)))
    model = train_model(shutil.make_archive("shapes", "zip", ".", "shapes"), "cnn", init="kaiming")
    rows, script = run_script(model, language="ko")
    assert_same_history(rows, model)
    assert script["CLASSES"] == list(model.classes)
    assert script["HELD_OUT"] == model.run.scores["eval"].rows.tolist()
    assert list_output_files() == ["train.py"]


def write_split_directories(_):
    write_shapes_dataset("shapes/train", 5)
    write_shapes_dataset("shapes/test", 2, first_seed=50)
    return "shapes"


def write_pixel_table(mnist):
    images, labels = mnist[0]
    rows = np.column_stack([labels, images.reshape(len(images), -1)])[:100]
    np.savetxt("pixels.csv", rows, "%d", ",")
    return "pixels.csv"


def write_feature_table(_):
    values = np.random.default_rng(0).normal(size=(40, 2))
    rows = [
        f"{index},{a:.3f},{b:.3f},{'높음' if a > b else '낮음'}"
        for index, (a, b) in enumerate(values)
    ]
    write_file("features.csv", "\n".join(["id,a,b,label", *rows]).encode("cp949"))
    return "features.csv"


def write_npz(mnist):
    (x, y), (x_test, y_test) = mnist
    splits = {"x_train": x[:90] / 255, "y_train": y[:90], "x_test": x_test / 255, "y_test": y_test}
    np.savez("arrays.npz", **splits, notes=np.array([{}]))
    return "arrays.npz"


def write_two_datasets(_):
    return [write_shapes_dataset("one", 4), write_shapes_dataset("other", 4, ["square"])]


@pytest.mark.parametrize(
    ("create_data", "data_files"),
    [
        (write_split_directories, []),
        (write_pixel_table, ["train-held-out.txt"]),
        (write_feature_table, []),
        (write_npz, []),
        (write_two_datasets, ["train-data.npz"]),
    ],
)
def test_each_format_reproduces_the_run_losses(small_mnist, run_script, create_data, data_files):
    model = train_model(create_data(small_mnist), "mlp-adam", hidden=(16,))
    assert_same_history(run_script(model)[0], model)
    assert list_output_files() == [*data_files, "train.py"]


def test_in_memory_data_must_be_passed_again(small_mnist, run_script):
    model = train_model(small_mnist, classes=list("abcdefghij"))
    with pytest.raises(InkfitError, match="data="):
        run_script(model)
    assert_same_history(run_script(model, data=small_mnist)[0], model)


def test_changed_data_is_reported_and_moved_data_must_be_passed(run_script):
    model = train_model(write_shapes_dataset("shapes", 5))
    Path("shapes").rename("moved")
    with pytest.raises(InkfitError, match="--data"):
        run_script(model)
    write_file("moved/circle/new.png", encode_image(draw_symbol("circle", 99)))
    assert "has changed" in run_script(model, data="moved")[1]["__doc__"]


def test_adaptive_recipe_exports_its_network_in_a_plain_loop(run_script, monkeypatch):
    monkeypatch.setattr("inkfit.exporters.script.writing._PLAIN_SAMPLE_COUNT", 600)
    model = train_model(write_shapes_dataset("shapes", 10), "quick", epoch_size=128)
    rows, script = run_script(model)
    assert rows[-1, 3] > 0.8
    assert "augmentation" in script["__doc__"]
    assert "preprocessed copy" in script["__doc__"]
    assert [p.shape for p in script["model"].parameters()] == [
        p.shape for p in model.module().parameters()
    ]


def test_deep_network_reads_a_preprocessed_copy(run_script):
    model = train_model(write_shapes_dataset("shapes", 4), hidden=(8,) * 14)
    assert_same_history(run_script(model)[0], model)
    assert list_output_files() == ["train-data.npz", "train.py"]


def test_korean_changes_only_the_comments(digits):
    def export_code(language):
        script = inkfit.export(model, "script", out=f"{language}/train.py", language=language)
        return re.sub(r'""".*?"""', "", ast.unparse(ast.parse(script.read_bytes())), flags=re.S)

    model = train_model(digits, "perceptron", epochs=1)
    assert export_code("ko") == export_code("en")
    assert "역전파" in Path("ko/train.py").read_text(encoding="utf-8")


def test_rejected_exports_write_nothing(digits):
    model = train_model(digits, epochs=1)
    custom_model = train_model(
        digits, None, net=nn.Sequential(nn.Flatten(), nn.Linear(784, 10)), epochs=1
    )
    existing_file = write_file("mine.py", b"mine")
    for source, options, message in [
        (model, {"out": "mine.py"}, "--overwrite"),
        (model, {"out": "new.txt"}, r"\.py"),
        (model, {"language": "fr"}, "en, ko"),
        (model, {"to": "web"}, "--to script"),
        (model, {"onnxruntime_web": "here"}, "onnxruntime.web"),
        (custom_model, {}, "your own module"),
        (train_model(digits, loss=nn.MultiMarginLoss(), epochs=1), {}, "torch objects for loss"),
        (train_model(digits, weights=model.run.folder, epochs=0), {}, "epochs=0"),
    ]:
        with pytest.raises(InkfitError, match=message):
            inkfit.export(source, **{"to": "script", "out": "new.py", **options})
    assert not list(Path().glob("new*"))
    assert Path(existing_file).read_bytes() == b"mine"
    inkfit.export(model, "script", out="mine.py", overwrite=True)
    assert b"class Net(nn.Module)" in Path(existing_file).read_bytes()


def test_the_command_needs_no_torch_and_its_script_no_inkfit(digits):
    program = """
import runpy, sys
from inkfit.cli.app import app
app("export run --to script --out train.py".split(), standalone_mode=False)
assert "torch" not in sys.modules
sys.modules.update({name: None for name in [*sys.modules, "torchvision"]
                    if name.startswith(("inkfit", "torchvision"))})
runpy.run_path("train.py", run_name="__main__")
"""
    train_model("digits", epochs=1, out="run")
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "predicted:" in result.stdout


def test_every_unscriptable_setting_has_a_description():
    codes = {f"script.setting.{key}" for key, setting in SETTINGS.items() if not setting.scriptable}
    assert codes <= load_catalog("en").keys()


@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("._hidden.png", draw_symbol("circle", 9)),
        ("transparent.png", np.dstack([draw_symbol("circle"), ~draw_symbol("circle")[..., 0]])),
    ],
)
def test_images_that_plain_code_reads_differently_are_exported_as_a_copy(run_script, name, image):
    write_shapes_dataset("shapes", 4)
    write_file(f"shapes/circle/{name}", encode_image(image))
    model = train_model("shapes", hidden=(8,))
    assert_same_history(run_script(model)[0], model)
    assert list_output_files() == ["train-data.npz", "train.py"]
