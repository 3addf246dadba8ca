"""A wrong label is reported, even if the network has memorised it."""

import shutil

import pytest

import inkfit
from testkit.datasets import write_shapes_dataset
from testkit.drawings import draw_symbol
from testkit.files import write_file


def list_issues(model):
    return [(issue.split, issue.name, issue.likely) for issue in inkfit.labels_to_check(model)]


@pytest.mark.parametrize(("recipe", "seed"), [("auto", 0), ("auto", 1), ("quick", 2)])
def test_mislabeled_duplicate_is_reported(recipe, seed):
    write_shapes_dataset("data", 10)
    shutil.copy(f"data/circle/00{seed}.png", "data/triangle/copy.png")
    model = inkfit.train("data", recipe, seed=seed, epoch_size=256)
    assert list_issues(model) == [("train", "triangle/copy.png", "circle")]


def test_correct_labels_and_a_singleton_class_are_not_reported():
    write_shapes_dataset("data", 10)
    write_file("data/square/only.png", draw_symbol("square", 0))
    assert list_issues(inkfit.train("data", epoch_size=256)) == []


def test_every_split_is_checked():
    for split, first_seed in ("train", 0), ("val", 20), ("test", 40):
        write_shapes_dataset(f"data/{split}", 10, first_seed=first_seed)
        write_file(f"data/{split}/cross/wrong.png", draw_symbol("circle", 99 + first_seed))
    issues = list_issues(inkfit.train("data", epoch_size=512))
    assert {(split, name.partition("/")[2]) for split, name, _ in issues} == {
        (split, "cross/wrong.png") for split in ("train", "validation", "test")
    }
