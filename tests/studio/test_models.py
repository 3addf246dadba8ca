"""Which model is active in the studio, and which one its training fine-tunes."""

import json
import logging
import shutil
import time
from pathlib import Path

import pytest

import inkfit
from inkfit.errors import IncompatibleModelError
from inkfit.i18n import Message
from inkfit.inference.run import Run
from inkfit.studio import worker
from testkit.datasets import write_shapes_dataset
from testkit.drawings import draw_symbol
from testkit.files import encode_image
from testkit.studio import SHAPES_RUN, stub_training
from tests.studio.test_server import SEVEN, create_client, post_request


def get_training_plan(state):
    return state["model"]["name"], state["base"], state["from_scratch"]


def copy_run(model, name, start_from=""):
    """A copy of a run, as if the studio had trained it in data/ before that directory was moved."""
    run = Run(shutil.copytree(model.run.folder, Path("data/.inkfit/runs", name)))
    run.write_recipe(run.recipe.but(start_from=start_from))
    return run


def test_data_trains_from_scratch_until_it_has_a_digit_or_the_user_chooses():
    assert get_training_plan(create_client(None).get("/api/state").json()) == (
        "digits",
        "digits",
        False,
    )
    client = create_client(str(write_shapes_dataset("data", 1)))
    assert client.get("/api/state").json()["from_scratch"]
    assert not post_request(client, "add-example", SEVEN, name="7").json()["from_scratch"]
    post_request(client, "from-scratch", enabled=True)
    assert client.get("/api/state").json()["from_scratch"]


def test_a_model_of_other_data_is_fine_tuned_and_one_of_this_directory_is_not(shape_model):
    directory = shape_model.run.folder
    state = create_client(str(directory), Path("more")).get("/api/state").json()
    assert get_training_plan(state) == (directory.name, directory.name, False)
    assert get_training_plan(create_client(str(directory)).get("/api/state").json()) == (
        directory.name,
        None,
        False,
    )
    state = create_client(str(shape_model.save("alone.onnx"))).get("/api/state").json()
    assert get_training_plan(state) == ("alone.onnx", "alone.onnx", False)
    assert [model["name"] for model in state["models"]] == ["alone.onnx", "digits"]


def test_any_complete_run_can_be_activated(shape_model):
    write_shapes_dataset("data", 1)
    copy_run(shape_model, "1")
    copy_run(shape_model, "2", start_from="digits")
    copy_run(shape_model, "3").write("run.json", b"damaged")
    client = create_client("data")
    state = client.get("/api/state").json()
    paths = {model["name"]: model["path"] for model in state["models"]}
    assert list(paths) == ["2", "1", "digits"]
    assert get_training_plan(state) == ("2", "digits", False)

    assert get_training_plan(post_request(client, "activate-model", path=paths["1"]).json()) == (
        "1",
        None,
        False,
    )
    assert post_request(client, "predict", SEVEN).json()["label"] in shape_model.classes
    post_request(client, "activate-model", path=paths["digits"])
    assert get_training_plan(client.get("/api/state").json()) == ("digits", "digits", False)
    assert post_request(client, "predict", SEVEN).json()["label"] == "7"
    assert post_request(client, "activate-model", path=str(shape_model.path)).status_code == 400


def test_a_rename_does_not_relabel_a_class_of_the_base_model():
    shape_model = inkfit.load(SHAPES_RUN)
    write_shapes_dataset("data", 1)
    copy_run(shape_model, "1", start_from=str(shape_model.save("base.onnx").resolve()))
    client = create_client("data")
    state = post_request(client, "rename-class", name="circle", to="cross").json()
    assert state["model"]["classes"] == ["circle", "cross", "triangle"]
    assert (
        post_request(client, "predict", encode_image(draw_symbol("circle"))).json()["label"]
        == "circle"
    )


def test_a_rename_does_not_relabel_a_removed_class_of_the_same_name():
    write_shapes_dataset("data", 1)
    copy_run(inkfit.load(SHAPES_RUN), "1")
    client = create_client("data")
    post_request(client, "rename-class", name="circle")
    post_request(client, "add-class", name="circle")
    state = post_request(client, "rename-class", name="circle", to="star").json()
    assert state["model"]["classes"] == ["circle", "cross", "triangle"]


# Lists the classes, and reports progress or fails only after the test has renamed one.
_DELAYED_TRAINING = """
import json, os, pathlib, shutil, sys, time
names = sorted(path.name for path in pathlib.Path(data).glob("[!.]*"))
pathlib.Path("listed").touch()
while not os.path.exists("renamed"):
    time.sleep(0.01)
if {fails} and "circle" in names:
    sys.exit(1)
print(json.dumps(dict(fraction=1, warning=" ".join(names))), flush=True)
shutil.copytree(run, out)
"""


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("fails", [False, True])
def test_a_rename_before_the_files_are_read_restarts_training(monkeypatch, fails):
    stub_training(monkeypatch, _DELAYED_TRAINING.format(fails=fails))
    with create_client(str(write_shapes_dataset("data", 1))) as client:
        post_request(client, "train")
        wait_until(Path("listed").exists)
        post_request(client, "rename-class", name="circle", to="ring")
        Path("renamed").touch()
        wait_until(lambda: client.get("/api/training").json()["state"] != "running")
        status = client.get("/api/training").json()
    assert (status["state"], status["warnings"]) == ("done", ["cross ring triangle"])
    assert len(list(Path("data/.inkfit/runs").iterdir())) == 1


def test_an_incompatible_model_is_skipped_and_warnings_are_forwarded(shapes, monkeypatch, capsys):
    log = logging.getLogger("inkfit")

    def train(data, start_from=None, **options):
        if start_from:
            raise IncompatibleModelError("It reads ink.")
        log.warning("Downloading %d MB.", 88)
        log.warning(Message("studio.already_training"))

    monkeypatch.setattr(inkfit, "train", train)
    monkeypatch.setattr(log, "handlers", [])
    worker.run_training(str(shapes), "run", "digits")
    events = list(map(json.loads, capsys.readouterr().out.splitlines()))
    incompatible, plain, coded, last = events[-4:]
    assert last == {"finished": True, "error": None}
    assert incompatible["incompatible"]["error"] == "It reads ink."
    assert plain["warning"]["translations"] == dict.fromkeys(["en", "ko"], "Downloading 88 MB.")
    assert coded["warning"]["code"] == "studio.already_training"
    assert coded["warning"]["translations"]["ko"] == "이미 학습 중입니다."
