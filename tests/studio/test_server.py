"""The studio's server: its request validation, and its handling of a user's files."""

import sys
from base64 import b64encode
from itertools import product
from pathlib import Path
from queue import SimpleQueue

import pytest
from fastapi.testclient import TestClient

import inkfit
from inkfit import limits
from inkfit.studio.examples import Change, Journal
from inkfit.studio.launch import _open_browser, open_workspace
from inkfit.studio.layout import load_examples
from inkfit.studio.server import create_app
from testkit.datasets import generate_image_files, write_shapes_dataset, write_zip_dataset
from testkit.drawings import draw_symbol
from testkit.files import encode_image, write_file

SEVEN = encode_image(draw_symbol("7"))


def create_client(start, directory=None):
    app = create_app(*open_workspace(start, directory))
    headers = {"Authorization": f"token {app.state.token}"}
    return TestClient(app, base_url="http://127.0.0.1:8765", headers=headers)


@pytest.fixture
def client():
    write_shapes_dataset("data/train", 2), write_shapes_dataset("data/test", 1, first_seed=9)
    return create_client("data")


def read_file_tree(directory="."):
    paths = (path for path in Path(directory).rglob("*") if path.name != "changes.jsonl")
    return {path: path.read_bytes() for path in paths if path.is_file()}


def move_example(client, example, **query):
    return client.post("/api/move-examples", params=query, json=[example])


def post_request(client, route, content=None, **query):
    return client.post(f"/api/{route}", params=query, content=content)


def add_drawing(client, name, seed):
    return post_request(client, "add-example", encode_image(draw_symbol("7", seed)), name=name)


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "other.example"},
        {"Origin": "http://other.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
    ],
)
def test_a_foreign_host_or_origin_is_rejected(client, headers):
    assert client.post("/api/add-class?name=x", headers=headers).status_code == 403
    assert client.get("/api/state", headers=headers).status_code == 403
    assert client.get("/api/state", headers={"Origin": "http://127.0.0.1:8765"}).status_code == 200


def test_uploads_are_limited(client):
    assert post_request(client, "predict", bytes(limits.MAX_UPLOAD_BYTES + 1)).status_code == 413
    assert post_request(client, "predict", iter([SEVEN])).status_code == 411
    assert "PNG" in post_request(client, "add-example", b"hello", name="new").json()["error"]
    assert not Path("data/train/new").exists()


@pytest.mark.parametrize(
    "name", ["../x", "<img src=x onerror=alert(1)>", "..", "/", "test", ".inkfit", "세모"]
)
def test_any_class_name_stays_inside_and_trains_as_itself(client, name):
    before = read_file_tree()
    assert post_request(client, "add-example", SEVEN, name=name).status_code == 200
    (new,) = read_file_tree().keys() - before.keys()
    assert new.parent.parent == Path("data/train")
    assert name in inkfit.load_data("data").classes


def test_path_traversal_is_rejected(client):
    outside = write_file("outside.png", SEVEN)
    for example in (
        "../outside.png",
        "train/../../outside.png",
        str(outside.resolve()),
        "train/cross",
    ):
        assert client.get("/api/example", params={"example": example}).status_code == 400
        assert move_example(client, example).status_code == 400
    assert outside.exists()


def test_nothing_is_deleted_or_overwritten_and_all_is_undone(client):
    before = read_file_tree()
    move_example(client, "train/cross/000.png", name="circle")
    move_example(client, "train/cross/001.png")
    move_example(client, "test/cross/009.png", name="circle")
    post_request(client, "rename-class", name="triangle", to="three")
    post_request(client, "rename-class", name="three", to="circle")
    assert post_request(client, "rename-class", name="cross").json()["last_change"]["names"] == [
        "cross"
    ]
    assert sorted(read_file_tree().values()) == sorted(before.values())
    assert inkfit.load_data("data").count_by_class("test").tolist() == [3]
    for _ in range(6):
        state = post_request(client, "undo").json()
    assert read_file_tree() == before
    assert not state["last_change"]


def add_burst(client, frames):
    encoded = [b64encode(frame).decode() for frame in frames]
    return client.post("/api/add-burst", params={"name": "new"}, json=encoded)


def test_a_burst_is_one_change_and_its_frames_keep_their_names(client):
    before = read_file_tree("data/train")
    assert add_burst(client, []).status_code == 422
    assert "PNG" in add_burst(client, [SEVEN, b"hello"]).json()["error"]
    assert read_file_tree("data/train") == before

    classes = add_burst(client, [SEVEN] * 3).json()["classes"]
    (burst,) = [item["examples"] for item in classes if item["is_one_burst"]]
    stem = burst[0].removesuffix(".frame-01.jpg")
    assert burst == [f"{stem}.frame-0{number}.jpg" for number in (1, 2, 3)]
    move_example(client, burst[0], name="cross")
    assert Path("data/train/cross", Path(burst[0]).name).exists()
    post_request(client, "undo"), post_request(client, "undo")
    assert read_file_tree("data/train") == before


def test_an_archive_is_copied_to_a_directory_to_edit():
    state = create_client(write_zip_dataset(generate_image_files())).get("/api/state").json()
    assert sum(item["count"] for item in state["classes"]) == 24
    assert len(inkfit.load_data(state["directory"]).test) == 6


def test_a_changed_archive_gets_a_copy_of_its_own():
    first = (
        create_client(write_zip_dataset({"a/1.png": SEVEN, "b/1.png": SEVEN}))
        .get("/api/state")
        .json()
    )
    second = (
        create_client(write_zip_dataset({"a/1.png": SEVEN, "c/1.png": SEVEN}))
        .get("/api/state")
        .json()
    )
    assert inkfit.load_data(first["directory"]).classes == ("a", "b")
    assert inkfit.load_data(second["directory"]).classes == ("a", "c")


@pytest.mark.parametrize("name", ["missing.zip", "missing.onnx", "runs/missing"])
def test_a_missing_file_or_run_is_not_taken_for_a_new_directory(name):
    with pytest.raises(inkfit.InkfitError, match="missing"):
        open_workspace(name, None)


def test_directories_that_are_not_the_classes_are_copied_to_ones_that_are():
    write_shapes_dataset("data/writer1", 1), write_shapes_dataset("data/writer2", 1)
    state = create_client("data").get("/api/state").json()
    assert [item["name"] for item in state["classes"]] == ["circle", "cross", "triangle"]


def test_names_follow_swaps_and_an_undo_that_comes_after_training(tmp_path):
    journal = Journal(tmp_path / "changes.jsonl")
    for time, (old, new) in enumerate([("a", "x"), ("b", "a"), ("x", "b")], 1):
        journal.record_change(Change("renamed", [old, new], time, moves={old: new}))
    assert journal.resolve_paths(["a/1.png", "b/1.png"], 0) == ["b/1.png", "a/1.png"]
    journal.record_change(Change("renamed", ["x", "b"], 3, moves={"x": "b"}, undone=5))
    journal = Journal(tmp_path / "changes.jsonl")
    assert [journal.resolve_class_name("b", timestamp) for timestamp in (0, 4, 6)] == [
        "a",
        "x",
        "b",
    ]


def test_with_no_argument_it_reads_digits_and_writes_nothing():
    assert post_request(create_client(None), "predict", SEVEN).json()["label"] == "7"
    assert not list(Path().iterdir())


def test_media_types_do_not_come_from_the_system(monkeypatch):
    monkeypatch.setattr("starlette.responses.guess_type", lambda *_, **__: ("text/plain", None))
    client = create_client(None)
    types = [client.get(path).headers["content-type"] for path in ("/", "/main.js", "/style.css")]
    assert [kind.split(";")[0] for kind in types] == ["text/html", "text/javascript", "text/css"]


def test_the_styles_need_no_recent_safari():
    client = create_client(None)
    styles = client.get("/studio.css").text + client.get("/read.css").text
    assert "prefers-color-scheme: dark" in styles
    assert "light-dark(" not in styles


def test_classes_that_differ_in_case_get_directories_that_differ_in_more():
    client, names = create_client(None), ["A", "AB", "Ab", "a", "ab", "É", "é"]
    for seed, name in enumerate(names):
        state = add_drawing(client, name, seed).json()
    assert sorted((c["name"], c["count"]) for c in state["classes"]) == [(n, 1) for n in names]
    assert len({directory.name.casefold() for directory in Path("drawings").iterdir()}) == len(
        names
    )
    assert inkfit.load_data("drawings").classes == tuple(names)


@pytest.mark.parametrize(
    "names",
    [
        ["circle", "circle (2)", "circle copy"],
        ["writer1", "writer2"],
        ["train station", "test station"],
        ["테스트", "시험", "평가", "학습", "test"],
    ],
)
def test_training_has_exactly_the_listed_classes(names):
    client = create_client("data")
    for seed, name in enumerate(names * 2):
        add_drawing(client, name, seed)
    state = create_client("data").get("/api/state").json()
    assert {item["name"]: item["count"] for item in state["classes"]} == dict.fromkeys(names, 2)
    dataset = load_examples(Path("data"))
    assert (dataset.classes, dataset.test) == (tuple(sorted(names)), None)
    assert dataset.count_by_class().tolist() == [2] * len(names)


def test_directories_escaped_by_earlier_releases_keep_their_classes():
    expected = {"%D14C스트": "테스트", "%C2DC험": "시험", "%74est (2)": "test (2)", "%41%62": "Ab"}
    for directory in expected:
        write_file(f"data/{directory}/1.png", SEVEN)
    client = create_client("data")
    for seed, name in enumerate(expected.values()):
        add_drawing(client, name, seed)
    assert {child.name for child in Path("data").iterdir()} == expected.keys()
    dataset = load_examples(Path("data"))
    assert dataset.classes == tuple(sorted(expected.values()))
    assert dataset.count_by_class().tolist() == [2] * 4


@pytest.mark.parametrize("pattern", ["{split}/{name}", "{name}/{split}", "all/{split}/{name}"])
def test_examples_keep_their_splits(pattern):
    for split, count in {"train": 3, "val": 2, "test": 1}.items():
        for name, index in product("ab", range(count)):
            write_file(f"data/{pattern.format(split=split, name=name)}/{index}.png", SEVEN)
    actual, expected = load_examples(Path("data")), inkfit.load_data("data")
    assert (actual.classes, actual.source) == (expected.classes, expected.source)
    for name, split in expected.splits.items():
        assert list(actual.splits[name].names) == list(split.names)
        assert actual.splits[name].labels.tolist() == split.labels.tolist()


def test_a_rename_that_changes_only_case_is_not_escaped(client):
    before = read_file_tree()
    post_request(client, "rename-class", name="circle", to="Circle")
    for split in ("train", "test"):
        assert {path.name for path in Path("data", split).iterdir()} == {
            "Circle",
            "cross",
            "triangle",
        }
    post_request(client, "undo")
    assert read_file_tree() == before


def test_every_route_with_user_data_requires_the_token(client):
    anonymous = TestClient(client.app, base_url="http://127.0.0.1:8765")
    paths = set(client.app.openapi()["paths"]) - {"/hangul.ttf", "/catalog.js"}
    assert {"/model.onnx", "/api/example", "/api/read/spreadsheet"} <= paths
    other_token = create_client(None).app.state.token
    for path, method, token in product(paths, ["GET", "POST"], [None, "", "한", other_token]):
        query = {} if token is None else {"token": token}
        assert anonymous.request(method, path, params=query).status_code == 403
    assert anonymous.get("/api/state", params={"token": client.app.state.token}).is_success
    page = anonymous.get("/")
    assert page.headers["referrer-policy"] == "no-referrer"
    assert client.app.state.token not in page.text


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows command lines to all users")
def test_the_browser_command_does_not_contain_the_token(monkeypatch, tmp_path):
    opened_urls = SimpleQueue()
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("webbrowser.open", opened_urls.put)
    with _open_browser("http://127.0.0.1:8765/?token=secret"):
        (file,) = tmp_path.glob("*.html")
        assert opened_urls.get(timeout=10) == file.as_uri()
        assert "?token=secret" in file.read_text()
        assert file.stat().st_mode & 0o077 == 0
    assert not file.exists()


def test_a_copy_keeps_classes_that_differ_in_case_apart():
    state = (
        create_client(write_zip_dataset({"a/1.png": SEVEN, "A/1.png": SEVEN}))
        .get("/api/state")
        .json()
    )
    assert (
        len({directory.name.casefold() for directory in Path(state["directory"]).glob("[!.]*")})
        == 2
    )
    assert inkfit.load_data(state["directory"]).classes == ("A", "a")


def test_an_accuracy_comes_with_its_count_and_interval(shape_model):
    evaluation = shape_model.run.scores["eval"].evaluation
    score = (
        create_client(str(shape_model.run.folder)).get("/api/state").json()["models"][0]["score"]
    )
    assert score == {
        "count": evaluation.count,
        "interval": list(evaluation.interval),
        "on": "held-out",
    }
    assert str(evaluation).replace("images", "held-out images") in shape_model._repr_html_()
