"""Class names: signs, whitespace, class directories, Teachable Machine and `classes`."""

import zipfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import inkfit
from inkfit.data.formats.directories import encode_class_directory
from inkfit.data.formats.file_names import infer_sheet_labels
from inkfit.data.loading import reload_data
from inkfit.errors import DataError
from testkit.datasets import write_directory_dataset, write_zip_dataset
from testkit.drawings import draw_symbol
from testkit.files import encode_image, write_file

PNG = encode_image(draw_symbol("7"))

CLASSES = ("cir", "tri", "x")


def write_images(names):
    return write_directory_dataset(dict.fromkeys(names, PNG))


def write_zip(path, names):
    return write_file(path, Path(write_zip_dataset(dict.fromkeys(names, PNG))).read_bytes())


def count_labels(dataset, split="train"):
    return Counter(dataset.classes[label] for label in dataset.splits[split].labels)


def list_children():
    return sorted(Path("data").iterdir())


@pytest.mark.parametrize(
    "pattern",
    [
        "{label}_{n}", "{label}-{n}", "{label}.{n}", "{label} ({n})", "{label} {n}", "{label}{n}",
        "img_{n}_{label}", "{n}-{label}", "{label} - {n}", "{label}_train/{n}",
    ],
)  # fmt: skip
@pytest.mark.parametrize("labels", ["A+ A A-", "A A-", "AB+ AB- O+ O-"])
def test_a_sign_is_part_of_the_label(pattern, labels):
    names = [f"{pattern.format(label=x, n=n)}.png" for x in labels.split() for n in range(6)]
    tests = [name.replace("_train", "_test") for name in names]
    dataset = inkfit.load_data(write_images(names + tests))
    assert count_labels(dataset) == dict.fromkeys(labels.split(), 6)


@pytest.mark.parametrize("labels", ["-1 0 1", "-1 1", "1 1.5 2", "0.5 1.0 1.5"])
@pytest.mark.parametrize("labels_from", [None, "name:1"])
def test_a_label_may_be_negative_or_fractional(labels, labels_from):
    path = write_images(f"{label}_{n}.png" for label in labels.split() for n in range(6))
    dataset = inkfit.load_data(path, labels_from=labels_from)
    assert count_labels(dataset) == dict.fromkeys(labels.split(), 6)


def test_inconsistent_delimiters_are_not_signs():
    names = [f"{x}{gap}{n}.png" for x in ("cat", "dog") for n, gap in enumerate(["", *"-_ --"])]
    assert count_labels(inkfit.load_data(write_images(names))) == {"cat": 6, "dog": 6}


def test_numbered_sheets_keep_their_signs():
    assert infer_sheet_labels(["A_1", "A_2", "A-_1", "A-_2"]) == ["A", "A", "A-", "A-"]


@pytest.mark.parametrize(
    "variant",
    [
        "red\xa0oak", "red  oak", "red\u3000oak", "red\u202foak", "red\u3164oak", "red oak\u200b",
        "\ufeffred oak", "\u202ared oak\u202c", "re\xadd oak", "red\u200d oak", "red \u2060 oak",
    ],
)  # fmt: skip
def test_whitespace_and_invisible_characters_are_normalized(variant):
    labels = ["red oak", variant, "elm"] * 3
    rows = "".join(f"{n}.5,{n % 2}.25,{label}\n" for n, label in enumerate(labels))
    write_file("rows.csv", f"a,b,label\u200b\n{rows}".encode())
    rows = "".join(f"{n}.png,{label}\n" for n, label in enumerate(labels))
    write_file("listed/labels.csv", f"file,label\n{rows}".encode())
    for n, label in enumerate(labels):
        for name in (f"listed/{n}", f"directories/{label}/{n}", f"names/{label}_{n}"):
            write_file(f"{name}.png", PNG)
    for data in ("rows.csv", "listed", "directories", "names", (np.eye(9), labels)):
        assert count_labels(inkfit.load_data(data)) == {"red oak": 6, "elm": 3}


def test_joiners_that_change_glyphs_are_kept():
    labels = ["👨\u200d🔬", "👨🔬", "می\u200cروم"]
    assert set(inkfit.load_data((np.eye(3), labels)).classes) == set(labels)


def test_stored_class_names_match_their_normalized_form():
    dataset = inkfit.load_data((np.eye(2), ["elm", "red oak"]))
    matched = dataset.with_classes(["red\xa0oak", "elm"])
    assert (matched.classes, matched.train.labels.tolist()) == (("red\xa0oak", "elm"), [1, 0])


@pytest.mark.parametrize("name", ["circle (2)", "circle - Copy", "circle\u200b"])
def test_merged_directories_are_reported(name, caplog):
    dataset = inkfit.load_data(write_images(["circle/1.png", f"{name}/1.png", "x/1.png"]))
    assert count_labels(dataset) == {"circle": 2, "x": 1}
    assert f"'circle', {name!r}" in caplog.text


def test_labels_from_keeps_a_numbered_directory_apart():
    path = write_images(["circle/1.png", "circle (2)/1.png"])
    assert inkfit.load_data(path, labels_from="folder").classes == ("circle", "circle (2)")


@pytest.mark.parametrize(
    "name",
    ["원 (2)", "원(2)", "원 copy", "Copy of 원", "원의 사본", "테스트", "test", "원-samples"],
)
def test_an_escaped_directory_is_its_own_class(name):
    path = write_images(["원/1.png", f"{encode_class_directory(name)}/1.png"])
    assert set(inkfit.load_data(path).classes) == {"원", name}


@pytest.mark.parametrize(
    "pattern",
    ["{n}", "w{n}_{serial}", "writer{n}_{serial}", "{label}_{n}", "batch{n}/0", "train/{n}"],
)
def test_class_directories_may_be_passed_separately(pattern):
    names = {
        f"{label}/{pattern.format(label=label, n=serial % 2, serial=serial)}.png"
        for label in CLASSES
        for serial in range(8)
    }
    write_images(names)
    Path("data/empty").mkdir()
    dataset = inkfit.load_data(list_children())
    assert count_labels(dataset) == dict.fromkeys(CLASSES, len(names) // 3)
    assert reload_data(list(dataset.sources), dataset.options).classes == CLASSES


def test_minor_subdirectory_is_part_of_its_class():
    write_images([f"{label}/{n}.png" for label in CLASSES for n in range(3)] + ["x/old/0.png"])
    assert count_labels(inkfit.load_data(list_children())) == {"cir": 3, "tri": 3, "x": 4}


def test_directories_and_file_names_that_could_both_be_labels_are_rejected():
    write_images(
        f"{x}/{writer}_{n}.png" for x in CLASSES for writer in ("kim", "lee") for n in range(4)
    )
    with pytest.raises(DataError, match=r"--labels-from folder for 'cir'.*name for 'kim'"):
        inkfit.load_data(list_children())
    assert inkfit.load_data(list_children(), labels_from="folder").classes == CLASSES
    assert inkfit.load_data(list_children(), labels_from="name").classes == ("kim", "lee")


def test_batches_with_labels_in_file_names_are_combined():
    write_images(f"part{i}/{x}_{n}.png" for i in "12" for x in CLASSES for n in range(4))
    assert count_labels(inkfit.load_data(list_children())) == dict.fromkeys(CLASSES, 8)


@pytest.mark.parametrize("name", ["test", "Test images", "val", "테스트"])
def test_unlabelled_test_images_are_not_a_class(name):
    write_images(f"{label}/1.png" for label in (*CLASSES, name))
    for data in ("data", list_children()):
        with pytest.raises(DataError, match=f"{name}.*--labels-from folder:1"):
            inkfit.load_data(data)
        assert name in inkfit.load_data(data, labels_from="folder:1").classes


def test_valid_is_a_class_beside_invalid():
    path = write_images(["valid/1.png", "invalid/1.png"])
    assert inkfit.load_data(path).classes == ("invalid", "valid")


def test_a_test_split_may_be_beside_the_class_directories():
    dataset = inkfit.load_data(
        write_images(f"{s}{x}/1.png" for s in ("", "test/") for x in CLASSES)
    )
    assert count_labels(dataset) == count_labels(dataset, "test") == dict.fromkeys(CLASSES, 1)


def test_teachable_machine_project_is_loaded():
    expected = {"Class 1": 3, "Class 2": 1, "A-": 2, "v1.5_가": 2, "test": 1}
    names = [f"{label}-!-{n}.jpg" for label, count in expected.items() for n in range(count)]
    files = {"manifest.json": b'{"type":"image"}', **dict.fromkeys(names, PNG)}
    write_file("saved/project.tm", Path(write_zip_dataset(files)).read_bytes())
    for data in ("saved/project.tm", "saved", "data.zip", write_directory_dataset(files)):
        assert count_labels(inkfit.load_data(data)) == expected
    write_zip("slash.tm", ["yes/no-!-0.jpg", "no-!-0.jpg"])
    assert inkfit.load_data("slash.tm").classes == ("no", "yes/no")


def test_teachable_machine_samples_are_loaded():
    for name in ("Class 1-samples", "가-samples (1)"):
        write_zip(f"samples/{name}.zip", ["0.jpg", "1.jpg"])
        with zipfile.ZipFile(f"samples/{name}.zip") as archive:
            archive.extractall(f"extracted/{name}")
    for data in ("samples", sorted(Path("samples").iterdir()), "extracted"):
        assert count_labels(inkfit.load_data(data)) == {"Class 1": 2, "가": 2}


def test_archives_of_whole_data_sets_are_not_classes():
    for name in ("pets", "more"):
        write_zip(f"downloads/{name}.zip", ["cat/0.png", "dog/0.png"])
    with pytest.raises(DataError, match=r"found 'more\.zip', 'pets\.zip'"):
        inkfit.load_data("downloads")


def test_classes_renames_or_reorders_a_dataset():
    numbered = inkfit.load_data((np.eye(3), [0, 2, 2]))
    named = inkfit.load_data(numbered, classes=["a", "b", "c"])
    assert count_labels(named) == {"a": 1, "c": 2}
    assert count_labels(inkfit.load_data(named, classes=["x", "y"])) == {"x": 1, "y": 2}
    reordered = inkfit.load_data(named, classes=["c", "a"])
    assert (reordered.classes, count_labels(reordered)) == (("c", "a"), {"a": 1, "c": 2})
    with pytest.raises(DataError, match="Expected 2 different names"):
        inkfit.load_data(named, classes=["x"])


@pytest.mark.parametrize(
    "option", ["encoding=cp949", "label_column=last", "labels_from=name", "decimal=comma"]
)
def test_file_options_are_rejected_for_data_in_memory(option):
    name, value = option.split("=")
    arrays = np.eye(2), [0, 1]
    for data in (arrays, inkfit.load_data(arrays)):
        with pytest.raises(DataError, match=f"{name}='{value}' applies only"):
            inkfit.load_data(data, **{name: value})


@pytest.mark.parametrize("header", ["{'shape': (", "{[]: 1}", "  a\n b", "{'descr': ',,'}", "\0"])
def test_a_damaged_npz_header_is_a_data_error(header):
    content = b"\x93NUMPY\x01\x00" + len(header).to_bytes(2, "little") + header.encode()
    path = Path(write_zip_dataset({"x.npy": content, "y.npy": content})).rename("data.npz")
    with pytest.raises(DataError, match=r"header of x\.npy"):
        inkfit.load_data(path)
