"""Sheets, duplicates and class directories on a disk that ignores case."""

import unicodedata
from pathlib import Path

import pytest

import inkfit
from inkfit.studio.layout import load_examples
from testkit.drawings import draw_sheet, draw_symbol
from testkit.files import encode_image, write_file
from testkit.studio import draw_repeated_parts, simulate_case_insensitive_disk
from tests.studio.test_server import add_drawing, create_client, post_request, read_file_tree


def count_examples(state):
    return {item["name"]: item["count"] for item in state["classes"]}


def test_symbols_of_repeated_parts_are_not_sheets():
    for name in ("川", "ㅋㅋㅋ"):
        for seed in range(2):
            write_file(f"data/{name}/{seed}.png", draw_repeated_parts(name, seed))
    assert inkfit.load_data("data").count_by_class().tolist() == [2, 2]


def test_an_ambiguous_sheet_does_not_block_training(caplog):
    for count in (3, 4):
        write_file(f"data/{count}/1.png", draw_sheet("circle", 1, count))
    counts = {
        mode: load_examples(Path("data"), mode).count_by_class().tolist()
        for mode in ("auto", "whole", "sheets")
    }
    assert counts == {"auto": [1, 1], "whole": [1, 1], "sheets": [3, 4]}
    assert caplog.text.count("4/1.png may be a sheet") == 1


def test_an_example_that_was_added_whole_stays_whole_among_sheets():
    for name in ("circle", "cross"):
        write_file(f"data/{name}/1.png", draw_sheet(name, 1, 6))
    row = encode_image(draw_sheet("cross", 1, 7))
    query = {"path": "cross/row.png", "batch": "1", "sheet_mode": "whole"}
    post_request(create_client("data"), "add-file", row, **query)
    for dataset in (load_examples(Path("data")), inkfit.load_data("data")):
        assert dataset.count_by_class().tolist() == [6, 7]


def test_a_file_of_any_split_is_a_duplicate_until_it_is_removed():
    content = encode_image(draw_symbol("7"), "JPEG")
    write_file("data/train/a/1.png", draw_symbol("3")), write_file("data/test/a/2.jpg", content)
    client, query = create_client("data"), {"path": "b/copy.jpg", "batch": "1"}
    error = post_request(client, "add-file", content, **query).json()["error"]
    assert error == "This image is already an example of a: test/a/2.jpg"
    client.post("/api/move-examples", json=["test/a/2.jpg"])
    assert post_request(client, "add-file", content, **query).json() == {"count": 1}


@pytest.mark.parametrize("decomposes", [False, True])
def test_classes_stay_apart_on_a_case_insensitive_disk(monkeypatch, decomposes):
    simulate_case_insensitive_disk(monkeypatch, decomposes)
    write_file(unicodedata.normalize("NFD", "data/É/x.png"), draw_symbol("3"))
    write_file("data/a/X.png", draw_symbol("cross"))
    assert Path("DATA/é/X.PNG").exists()
    client, before = create_client("data"), read_file_tree()
    for seed, name in enumerate(["é", "A", "세모", unicodedata.normalize("NFD", "세모")]):
        state = add_drawing(client, name, seed).json()
    assert count_examples(state) == {"É": 1, "é": 1, "a": 1, "A": 1, "세모": 2}
    post_request(client, "rename-class", name="é", to="b")
    post_request(client, "rename-class", name="É", to="é")
    assert len(list(Path("data").glob("%*"))) == 1  # only A is escaped
    post_request(client, "rename-class", name="세모", to="B")
    post_request(client, "rename-class", name="é", to="a")  # x.png joins X.png
    state = post_request(client, "rename-class", name="A").json()
    assert count_examples(state) == {"a": 2, "b": 1, "B": 2}
    dataset = load_examples(Path("data"))
    assert (dataset.classes, dataset.count_by_class().tolist()) == (("B", "a", "b"), [2, 2, 1])
    for _ in range(9):
        state = post_request(client, "undo").json()
    assert count_examples(state) == {"É": 1, "a": 1}
    assert read_file_tree("data/a").items() <= before.items()
