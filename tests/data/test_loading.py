"""Class names, ambiguous and invalid data, limits, and held-out splits."""

import gzip
import os
import re
import struct
import sys
import unicodedata
import zipfile
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import inkfit
from inkfit import limits
from inkfit.data.dataset import Split, normalize_class_name
from inkfit.data.formats.directories import decode_class_directory, encode_class_directory
from inkfit.data.splits import group_duplicates, split_stratified_groups
from inkfit.errors import DataError
from inkfit.inference.recipe_file import load_overrides
from inkfit.training.plan import Planner
from testkit.commands import run_cli
from testkit.datasets import (
    SPLITS,
    encode_idx,
    encode_npz,
    generate_csv_files,
    generate_idx_files,
    write_directory_dataset,
    write_shapes_dataset,
    write_tar_dataset,
    write_zip_dataset,
)
from testkit.drawings import draw_symbol
from testkit.files import encode_image, require_public_data, write_file

IMAGES, LABELS = SPLITS["train"]

PNG = encode_image(draw_symbol("7"))


def create_plan(data, **settings):
    return Planner(inkfit.load_data(data)).build_plan(load_overrides("quick", **settings))


def write_zip_without_utf8_flag(names, encoding):
    """Write a zip whose names are in `encoding`, without the UTF-8 flag."""
    raw = [name.encode(encoding) for name in names]
    placeholders = [chr(65 + index) * len(name) for index, name in enumerate(raw)]
    content = Path(write_zip_dataset(dict.fromkeys(placeholders, PNG))).read_bytes()
    for placeholder, name in zip(placeholders, raw, strict=True):
        content = content.replace(placeholder.encode(), name)
    return write_file("data.zip", content)


@pytest.mark.parametrize(
    ("encoding", "form"), [("cp949", "NFC"), ("utf-8", "NFD"), ("utf-8", "NFC")]
)
def test_korean_zip_names_are_decoded(encoding, form):
    names = [
        unicodedata.normalize(form, name) for name in ("도형/세모/1.png", "도형/동그라미/1.png")
    ]
    assert inkfit.load_data(write_zip_without_utf8_flag(names, encoding)).classes == (
        "동그라미",
        "세모",
    )


def test_zip_encoding_can_be_specified():
    path = write_zip_without_utf8_flag(["まる/1.png", "さんかく/1.png"], "cp932")
    assert inkfit.load_data(path, encoding="cp932").classes == ("さんかく", "まる")


def test_classes_match_by_name(caplog):
    names = [
        "train/가",
        "train/나",
        "train/다",
        f"test/{unicodedata.normalize('NFD', '다')}",
        "test/라",
    ]
    shapes = ["circle", "cross", "7", "3", "+"]
    write_directory_dataset(
        {
            f"{name}/1.png": encode_image(draw_symbol(shape))
            for name, shape in zip(names, shapes, strict=True)
        }
    )
    Path("data/train/마").mkdir()
    dataset = create_plan("data").dataset
    assert [dataset.classes[label] for label in dataset.test.labels] == ["다", "라"]
    assert "train/마" in caplog.text
    assert "'라'" in caplog.text


def test_a_class_may_be_called_train():
    assert inkfit.load_data(
        write_directory_dataset({"car/1.png": PNG, "train/1.png": PNG})
    ).classes == (
        "car",
        "train",
    )


@given(
    st.text(min_size=1, max_size=12)
    | st.sampled_from(["..", "../x", "train", "NUL", "%2F", ".git"])
)
def test_class_directory_encoding_round_trips(name):
    name = normalize_class_name(name)
    assert decode_class_directory(encode_class_directory(name)) == name
    assert not set(encode_class_directory(name)) & set('/\\\0<>:"|?*')
    assert not encode_class_directory(name).startswith(".")


def test_emnist_is_transposed_and_its_letters_count_from_one():
    files = {
        "emnist-letters-train-images-idx3-ubyte": encode_idx(IMAGES[:2].transpose(0, 2, 1)),
        "emnist-letters-train-labels-idx1-ubyte": encode_idx(np.array([1, 26])),
    }
    dataset = inkfit.load_data(write_directory_dataset(files))
    assert dataset.classes == ("A", "Z")
    assert np.array_equal(dataset.train.array[..., 0], IMAGES[:2])
    write_directory_dataset(generate_idx_files("emnist-digits-"))
    with pytest.raises(DataError, match="several data sets"):
        inkfit.load_data("data")
    assert inkfit.load_data(f"data/{next(iter(files))}").classes == ("A", "Z")


def test_known_sets_get_their_class_names():
    assert inkfit.load_data(write_directory_dataset(generate_idx_files("KMNIST/raw/"))).classes[
        :2
    ] == ("お", "き")
    assert inkfit.load_data(require_public_data("fashion-mnist")).classes[9] == "Ankle boot"


def test_digits_among_other_classes_are_drawn_under_their_own_labels(mnist):
    images, labels = mnist.train.array[:200], [*map(str, mnist.train.labels[:195]), *"+++++"]
    planner = Planner(inkfit.load_data((images, labels)))
    training_plan = planner.build_plan(load_overrides("auto"))
    assert {
        training_plan.dataset.classes[label] for label in training_plan.extra_splits[0][1].labels
    } == set("0123456789")
    assert not planner.build_plan(
        load_overrides("quick")
    ).recipe.architecture.deskew  # which would turn / into 1


def test_latin_digits_are_not_drawn_for_other_scripts(mnist):
    images, labels = mnist.train.array[:12_000], mnist.train.labels[:12_000]
    for shift, is_drawn in (0, True), (1, False):
        training_plan = Planner(inkfit.load_data((images, (labels + shift) % 10))).build_plan(
            load_overrides("auto")
        )
        assert any(split.labels.max() < 10 for _, split in training_plan.extra_splits) == is_drawn


@pytest.mark.parametrize(
    ("name", "kind", "colour"),
    [
        ("fashion-mnist", "photo", False),
        ("cifar-sample.zip", "photo", True),
        ("phone-digits.zip", "ink", False),
        ("maths-symbols.zip", "ink", False),
    ],
)
def test_ink_is_distinguished_from_photos(name, kind, colour):
    profile = Planner(inkfit.load_data(require_public_data(name))).profile.summary
    assert (profile.kind, profile.colour) == (kind, colour)


@pytest.mark.parametrize("side", [32, 64, 200])
@pytest.mark.parametrize("grain", [4, 12, 60])
def test_textured_images_are_photos(side, grain):
    coarse = np.random.default_rng(0).integers(0, 256, (8, grain, grain, 3), np.uint8)
    photos = np.stack([cv2.resize(image, (side, side)) for image in coarse])
    assert Planner(inkfit.load_data((photos, np.arange(8) % 2))).profile.summary.kind == "photo"


def test_unreadable_image_is_reported_and_skipped(caplog):
    write_shapes_dataset("data", 5)
    write_file("data/circle/cut.png", PNG[:90])
    assert len(create_plan("data").dataset.train) == 15
    assert "circle/cut.png" in caplog.text
    assert "Skipped 1 of 16" in caplog.text


def test_image_in_both_splits_is_reported(caplog):
    write_shapes_dataset("data/train", 3)
    write_file("data/test/cross/copy.bmp", encode_image(draw_symbol("cross", 1), "BMP"))
    create_plan("data")
    assert re.search(r"test/cross/copy\.bmp.*train/cross/001\.png", caplog.text)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 9)), min_size=1), st.integers(0, 99))
def test_holding_out_keeps_copies_together_and_every_class_in_training(items, seed):
    labels = np.array(items)[:, 0]
    groups = group_duplicates(Split(np.array(items), labels))
    is_held_out = split_stratified_groups(labels, groups, 0.3, seed)
    assert not set(groups[is_held_out]) & set(groups[~is_held_out])
    assert set(labels[~is_held_out]) == set(labels)


def test_holdout_is_stratified_seeded_and_reported(caplog):
    write_shapes_dataset("data", 10)
    first, second, other = (create_plan("data", seed=seed).eval_split for seed in (0, 0, 1))
    assert np.bincount(first.labels).tolist() == [2, 2, 2]
    assert first.names == second.names != other.names
    inkfit.train("data", "softmax", epochs=1)
    assert re.search(r"\b6 .*held out", caplog.text)


def test_calibration_never_uses_the_test_split(small_mnist):
    training_plan = create_plan(small_mnist)
    assert len(training_plan.calibration_indices) == len(training_plan.calibration_split) > 0
    assert not set(training_plan.calibration_indices) & set(training_plan.train_indices)
    assert np.array_equal(
        training_plan.calibration_split.array, small_mnist[0][0][training_plan.calibration_indices]
    )


def test_a_table_of_features_keeps_its_numbers():
    rows = "".join(f"{n},{n / 2},-{n},{'ab'[n % 2]}\n" for n in range(6))
    dataset = inkfit.load_data(
        write_file("plants.csv", f"id,width,height,species\n{rows}".encode())
    )
    assert dataset.classes == ("a", "b")
    assert dataset.train.array[3].tolist() == [1.5, -3]


@pytest.mark.parametrize(("heading", "shape"), [("q", (65,)), ("pixel", (8, 8, 1))])
def test_unnumbered_column_is_kept_or_reported(heading, shape, caplog):
    header = ",".join(["label", *(f"{heading}{n}" for n in range(64)), "age"])
    values = np.random.default_rng(0).integers(0, 3, (9, 66))
    np.savetxt("table.csv", values, "%d", ",", header=header, comments="")
    assert inkfit.load_data("table.csv").train.array.shape[1:] == shape
    assert ("age" in caplog.text) == (heading == "pixel")


@pytest.mark.parametrize("cell", ["%d", "%.1f"])
def test_binary_pixels_are_scaled_to_255(cell):
    ink = IMAGES.reshape(len(IMAGES), -1) > 127
    header = "label," + ",".join(f"pixel{n}" for n in range(784))
    np.savetxt("table.csv", np.c_[LABELS, ink], cell, ",", header=header, comments="")
    assert np.array_equal(inkfit.load_data("table.csv").train.array.reshape(ink.shape), ink * 255)


def test_a_table_of_file_names_can_be_data_itself():
    write_file("images/1.png", PNG), write_file("images/2.png", PNG)
    table = write_file("labels.csv", "파일,정답\n1.png,세모\n2.png,네모\n".encode("cp949"))
    assert inkfit.load_data(table).classes == ("네모", "세모")


def edit_table(old, new):
    lines = generate_csv_files()["mnist_train.csv"].split(b"\n")
    lines[3] = lines[3].replace(old, new, 1)
    return {"t.csv": b"\n".join(lines)}


def replace_idx_images(images):
    return generate_idx_files() | {"train-images-idx3-ubyte": images}


INVALID_DATA = {
    "found no files": {".DS_Store": b""},
    "one subdirectory for each class": {"a.png": PNG, "b.png": encode_image(draw_symbol("3"))},
    "line 4: expected 785 cells, found 784": edit_table(b",0,", b","),
    "line 4, column 2: expected a number, found 'x'": edit_table(b",0,", b",x,"),
    "line 4, column 2: expected a number, found ''": edit_table(b",0,", b",,"),
    "line 4: expected a label": edit_table(b"4,", b","),
    "row 3: expected a label, found 'NaN'": edit_table(b"4,", b"NaN,"),
    "found 783 pixels": {"t.csv": b"label" + b",p" * 783 + b"\n1" + b",0" * 783},
    "columns": {"train.csv": b"a,b,label\n1,2,x\n3,1,y", "test.csv": b"b,c,label\n2,1,x"},
    "row 3: expected pixels": edit_table(b",0,", b",300,"),
    "first column or the last": {"t.csv": b"0," * 784 + b"0\n"},
    "expected a column of labels": {"t.csv": b"0," * 783 + b"0\n"},
    "rows below the header": {"t.csv": b"label,a,b\n"},
    "is both 'a' and 'b'": {"1.png": PNG, "2.png": PNG, "t.csv": b"1.png,a\n2.png,b\n1.png,b\n"},
    "expected an IDX header": replace_idx_images(b"<html>Forbidden</html>"),
    "declares 18,816 bytes, found 100": replace_idx_images(encode_idx(IMAGES)[:116]),
    "found more": replace_idx_images(encode_idx(IMAGES) + b"\0"),
    "23 images but 24 labels": replace_idx_images(encode_idx(IMAGES[:23])),
    "ends inside its header": replace_idx_images(b"\0\0\x08\x03\0"),
    "cannot be read": replace_idx_images(gzip.compress(encode_idx(IMAGES))[:500]),
    "IDX file of labels": {"train-images-idx3-ubyte": encode_idx(IMAGES)},
    "pickled objects": {"a.npz": encode_npz(x=np.array([{}, {}]), y=np.arange(2))},
    "found 'first', 'second'": {"a.npz": encode_npz(first=IMAGES, second=LABELS)},
    "integers as labels": {"a.npz": encode_npz(x=IMAGES, y=LABELS + 0.5)},
    "two or more classes": {"only/1.png": PNG, "only/2.png": PNG},
}


@pytest.mark.parametrize("cause", INVALID_DATA)
def test_invalid_data_error_states_the_cause(cause):
    with pytest.raises(DataError, match=cause):
        create_plan(write_directory_dataset(INVALID_DATA[cause]))


@pytest.mark.parametrize(
    "container",
    [write_zip_dataset, write_tar_dataset, lambda files: write_tar_dataset(files, "data.tar")],
)
def test_truncated_archive_is_rejected(container):
    files = {
        f"{name}/{seed}.png": encode_image(draw_symbol(name, seed))
        for name in "37"
        for seed in range(9)
    }
    path = Path(container(files))
    content = path.read_bytes()
    for length in range(len(content) // 3 // 512 * 512, len(content) // 2, 256):
        path.write_bytes(content[:length])
        with pytest.raises(DataError, match="truncated"):
            inkfit.load_data(path)


@pytest.mark.skipif(os.name == "nt", reason="needs symbolic links")
def test_paths_outside_the_data_are_skipped(caplog):
    outside = write_file("outside.png", PNG).resolve()
    write_shapes_dataset("data", 2)
    Path("data/circle/link.png").symlink_to(outside)
    assert len(inkfit.load_data("data").train) == 6
    assert "circle/link.png" in caplog.text
    write_file("listed/1.png", PNG), write_file("listed/2.png", PNG)
    write_file("listed/t.csv", f"1.png,a\n2.png,b\n../outside.png,c\n{outside},d\n".encode())
    assert inkfit.load_data("listed").classes == ("a", "b")


def write_oversized_zip():
    with zipfile.ZipFile("data.zip", "w") as archive:
        archive.writestr("a/1.png", PNG)
        archive.infolist()[0].file_size = 1 << 40
    return "data.zip"


def write_oversized_npz():
    with zipfile.ZipFile("a.npz", "w") as archive, archive.open("x.npy", "w") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "u1", "fortran_order": False, "shape": (10**11,)}
        )
    return "a.npz"


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's resource limits")
@pytest.mark.parametrize(
    ("create_data", "cause"),
    [
        (
            lambda: write_directory_dataset(
                replace_idx_images(struct.pack(">4I", 0x803, 2**32 - 1, 28, 28))
            ),
            "20,000,000",
        ),
        (
            lambda: write_directory_dataset(
                replace_idx_images(struct.pack(">4I", 0x803, 9, 2**31, 2**31))
            ),
            "16 GiB",
        ),
        (
            lambda: write_directory_dataset(
                replace_idx_images(struct.pack(">4I", 0x803, 19_000_000, 28, 28))
            ),
            "found 0",
        ),
        (write_oversized_zip, "16 GiB"),
        (write_oversized_npz, "shorter than its shape"),
        (lambda: write_zip_dataset({"t.csv": b"1" * 10**8}), "characters"),
        (
            lambda: write_file("a.npz", encode_npz(x=np.zeros((20_001, 2)), y=np.arange(20_001))),
            "20,000",
        ),
    ],
)
def test_oversized_input_is_rejected_within_resource_limits(create_data, cause):
    import resource

    def set_resource_limits():
        resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))

    model = Path(__file__).parents[1] / "fixtures/format-1"
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # each thread reserves memory
    assert (
        cause
        in run_cli(
            "evaluate",
            model,
            create_data(),
            status=1,
            preexec_fn=set_resource_limits,
            env=environment,
        ).stderr
    )


def test_too_many_files_are_rejected(monkeypatch):
    monkeypatch.setattr(limits, "MAX_ENTRIES", 5)
    with pytest.raises(DataError, match="limit of 5 files"):
        inkfit.load_data(write_shapes_dataset("data", 2))
