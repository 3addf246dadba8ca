"""Inferring splits, batches, labels and sheets from directory and file names."""

import io
import os
import tarfile
import zipfile
from collections import Counter
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, TensorDataset

import inkfit
from inkfit import limits
from inkfit.data import archives
from inkfit.data.archives import count_tar_files
from inkfit.data.loading import reload_data
from inkfit.errors import DataError
from inkfit.imaging.transforms import InkTransform
from testkit.datasets import (
    generate_csv_files,
    write_directory_dataset,
    write_shapes_dataset,
    write_tar_dataset,
    write_zip_dataset,
)
from testkit.drawings import create_paper, draw_strokes, draw_symbol
from testkit.files import encode_image, write_file

PNG = encode_image(draw_symbol("7"))

SHAPES = ("circle", "cross", "triangle")

INK = InkTransform.from_size(28)


def load_images(names, **options):
    return inkfit.load_data(write_directory_dataset(dict.fromkeys(names, PNG)), **options)


def count_labels(dataset, split="train"):
    return Counter(dataset.classes[label] for label in dataset.splits[split].labels)


def get_labels_by_name(dataset):
    train = dataset.train
    return {name: dataset.classes[i] for name, i in zip(train.names, train.labels, strict=True)}


def draw_sheet(name, count=12, seed=0):
    page = create_paper(640, 480)
    for i in range(count):
        draw_strokes(page, name, 40 + 150 * (i % 4), 40 + 150 * (i // 4), 70, seed=seed + i)
    return page


@pytest.mark.parametrize(
    "names",
    [
        "train_set,test_set", "train-images,test-images", "Training Data,Testing Data",
        "학습,테스트", "훈련 데이터,검증용", "학습데이터셋,평가", "1.Training,2.Validation",
        "trainset,TestSet", "seg_train,seg_test", "mnistTrain,mnistTest", "train2017,dev",
        "seg_train/seg_train,seg_test/seg_test", "train/images,test/images",
    ],
)  # fmt: skip
def test_splits_in_their_usual_spellings(names):
    train, test = names.split(",")
    dataset = load_images(
        [f"{train}/a/1.png", f"{train}/a/2.png", f"{train}/b/1.png", f"{test}/b/1.png"]
    )
    assert (count_labels(dataset), count_labels(dataset, "test")) == ({"a": 2, "b": 1}, {"b": 1})


@pytest.mark.parametrize("inner", ["", "batch1/"])
@pytest.mark.parametrize("names", ["car,train", "steam train,test tube", "test1,test2"])
def test_classes_named_like_splits_stay_classes(names, inner):
    dataset = load_images(f"{name}/{inner}1.png" for name in names.split(","))
    assert (dataset.classes, dataset.test) == (tuple(names.split(",")), None)


@pytest.mark.parametrize(
    "pattern",
    [
        "writer{writer}/{label}/1.png", "작성자_{writer}/{label}/1.png",
        "{label}/writer{writer}/1.png", "{label}/batch_{writer}/1.png",
        "2024-05-0{writer}/{label}/1.png", "{label}/{label}{writer}/1.png",
        "user{writer}/session{writer}/{label}/1.png", "batch{writer}/{label}_{writer}.png",
    ],
)  # fmt: skip
def test_writers_and_batches_are_not_classes(pattern):
    names = {
        pattern.format(writer=writer, label=label): label for writer in "123" for label in SHAPES
    }
    assert get_labels_by_name(load_images(names)) == names


def test_digits_are_the_classes_under_any_writers():
    dataset = load_images(
        f"{writer}/{digit}/1.png" for writer in ("ann", "bob") for digit in range(10)
    )
    assert dataset.classes == tuple("0123456789")


def test_ambiguous_directory_levels_are_rejected():
    with pytest.raises(DataError, match=r"--labels-from folder:2 for 'cat', 'dog'"):
        load_images(
            f"{writer}/{label}/1.png" for writer in ("ann", "bob") for label in ("cat", "dog")
        )
    assert inkfit.load_data("data", labels_from="folder:1").classes == ("ann", "bob")
    dataset = inkfit.load_data("data", labels_from="folder:2")
    assert reload_data(dataset.source, dataset.options).classes == ("cat", "dog")
    with pytest.raises(DataError, match="takes table, folder"):
        inkfit.load_data("data", labels_from="folder:0")


@pytest.mark.parametrize(
    ("pattern", "labels"),
    [
        ("{label}.{n}.jpg", "cat dog"),
        ("train/{label}.{serial}.jpg", "cat dog"),
        ("{label}_{n}.png", "3 7"),
        ("{label}_{n}.png", "0 1 2 3 4 5 6 7 8 9"),
        ("{serial}_{label}.png", "0 1 2"),
        ("img_{n}_{label}.png", "cat dog"),
        ("{label}{n}.png", "세모 네모"),
        ("{label} ({n}).png", "7 8"),
        ("{label}_{n}.png", "ankle_boot t-shirt bag"),
        ("{label}_{n}.png", "+ - ="),
    ],
)
def test_labels_in_file_names(pattern, labels, caplog):
    caplog.set_level("INFO")
    pairs = enumerate((label, n) for label in labels.split() for n in range(12))
    names = {pattern.format(label=label, n=n, serial=i): label for i, (label, n) in pairs}
    assert get_labels_by_name(load_images(names)) == names
    assert "The labels are in the file names" in caplog.text


@pytest.mark.parametrize("pattern", ["w{other}_{digit}_{n}.png", "{other}{n}_{digit}.png"])
def test_ambiguous_name_parts_are_rejected(pattern):
    names = [
        pattern.format(other=other, digit=digit, n=n)
        for other in (("a", "b") if pattern[0] == "w" else ("",))
        for digit in range(10)
        for n in range(3)
    ]
    with pytest.raises(DataError, match="--labels-from name:2 for '0', '1'"):
        load_images(names)
    assert inkfit.load_data("data", labels_from="name:2").classes == tuple("0123456789")


def test_camera_file_names_have_no_labels():
    with pytest.raises(DataError, match="--labels-from name:N"):
        load_images(f"IMG_2024050{day}_1015{day}{n}.jpg" for day in (1, 2) for n in range(4))


def test_unlabelled_test_split_is_skipped(caplog):
    names = [f"train/{label}.{n}.jpg" for label in ("cat", "dog") for n in range(4)]
    dataset = load_images([*names, "test1/1.jpg", "test1/img.2.jpg"])
    assert (count_labels(dataset), dataset.test) == ({"cat": 4, "dog": 4}, None)
    assert "test1/1.jpg" in caplog.text


@pytest.mark.parametrize(
    "patterns",
    [
        "{},{} (2)", "{},{} - Copy", "{},{} - 복사본 (2)", "{},{} copy 2", "{},{}_2", "{}-1,{}-2",
        "{}1,{}2", "{}/page0,{}/page1", "writer1/{},writer2/{}", "writer1/{}/a,writer2/{}/a",
    ],
)  # fmt: skip
def test_several_sheets_of_a_class(patterns):
    for pattern in patterns.split(","):
        for name in SHAPES:
            write_file(f"data/{pattern.format(name)}.png", draw_sheet(name))
    assert count_labels(inkfit.load_data("data")) == dict.fromkeys(SHAPES, 24)


def test_a_sheets_examples_may_differ():
    for label, names in {"shapes": SHAPES, "signs": ("7", "+", "left", "3")}.items():
        page = create_paper(640, 480)
        for i in range(12):
            draw_strokes(page, names[i % len(names)], 40 + 150 * (i % 4), 40 + 150 * (i // 4), 70)
        write_file(f"data/{label}/page.png", page)
    assert count_labels(inkfit.load_data("data")) == {"shapes": 12, "signs": 12}


def test_numbered_sheets_may_be_classes():
    write_file("data/digit_3.png", draw_sheet("3")), write_file("data/digit_7.png", draw_sheet("7"))
    assert count_labels(inkfit.load_data("data")) == {"digit_3": 12, "digit_7": 12}


def test_single_images_among_sheets_are_not_segmented():
    for name in ("÷", "가"):
        write_file(f"data/{name}/page.png", draw_sheet(name))
        write_file(f"data/{name}/one.png", draw_symbol(name, side=200))
    assert count_labels(inkfit.load_data("data")) == {"÷": 13, "가": 13}


def test_multipart_symbols_dice_and_photos_are_not_segmented():
    random = np.random.default_rng(0)
    for count in (6, 8):
        face = create_paper(300, 300)
        for i in range(count):
            cv2.circle(face, (60 + 90 * (i % 3), 60 + 90 * (i // 3)), 15, (0, 0, 0), -1)
        write_file(f"dice/{count}/1.png", face)
        photo = cv2.resize(random.integers(0, 256, (20, 20, 3), np.uint8), (300, 300))
        write_file(f"photos/{count}/1.png", photo)
    for name in ("÷", "가"):
        write_file(f"symbols/{name}/1.png", draw_symbol(name, side=300))
    assert [len(inkfit.load_data(name).train) for name in ("dice", "photos", "symbols")] == [2] * 3


def test_tally_classes_require_labels_from():
    for count in (7, 9):
        write_file(f"data/{count}/1.png", draw_sheet("circle", count))
    with pytest.raises(DataError, match="--labels-from folder:1,sheets"):
        inkfit.load_data("data")
    assert len(inkfit.load_data("data", labels_from="folder:1").train) == 2
    assert len(inkfit.load_data("data", labels_from="folder:1,sheets").train) == 16


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("kind", ["tiff", "pdf"])
def test_every_page_is_an_example(kind, listed):
    for number, name in enumerate(SHAPES):
        first, *others = (Image.fromarray(draw_symbol(name, seed)) for seed in range(4))
        path = f"data/{number}.{kind}" if listed else f"data/{name}/scan.{kind}"
        write_file(path, encode_image(first, kind, save_all=True, append_images=others))
    if listed:
        rows = "".join(f"{number}.{kind},{name}\n" for number, name in enumerate(SHAPES))
        write_file("data/labels.csv", f"file,label\n{rows}".encode())
    dataset = inkfit.load_data("data").preprocess(INK)
    assert count_labels(dataset) == dict.fromkeys(SHAPES, 4)
    assert len(np.unique(dataset.train.array, axis=0)) == 12
    assert dataset.train.get_name(1).endswith(f".{kind}#2")


def test_blank_images_are_dropped_only_from_training(caplog):
    for split in ("train", "test"):
        write_shapes_dataset(f"data/{split}", 2)
        write_file(f"data/{split}/cross/blank.png", create_paper(96, 96))
    dataset = inkfit.load_data("data")
    assert len(dataset.train.preprocess(INK)) == 7
    preprocessed = dataset.preprocess(INK)
    assert (len(preprocessed.train), len(preprocessed.test)) == (6, 7)
    assert "Skipped blank images: 'train/cross/blank.png'" in caplog.text


def test_blank_arrays_and_blank_classes_are_kept():
    images = np.stack([draw_symbol("7"), create_paper(96, 96), draw_symbol("3")])
    assert len(inkfit.load_data((images, [0, 0, 1])).preprocess(INK).train) == 3
    write_file("data/empty/1.png", create_paper(96, 96)), write_file("data/ticked/1.png", PNG)
    assert count_labels(inkfit.load_data("data").preprocess(INK)) == {"empty": 1, "ticked": 1}


def test_a_list_labels_images_in_batches():
    names = {f"batch{n % 2}/{n}.png": SHAPES[n % 3] for n in range(6)}
    rows = "".join(f"{name},{label}\n" for name, label in names.items())
    write_file("data/labels.csv", f"file,label\n{rows}".encode())
    assert get_labels_by_name(load_images(names)) == names
    assert inkfit.load_data("data", labels_from="folder").classes == ("batch0", "batch1")


def test_covers_do_not_hide_a_table_of_pixels():
    covers = {
        "cover.png": PNG,
        "figures/grid.png": encode_image(draw_sheet("7")),
        "plots/loss.png": PNG,
    }
    assert inkfit.load_data(
        write_directory_dataset(generate_csv_files() | covers)
    ).train.array.shape == (24, 28, 28, 1)


def test_covers_do_not_hide_a_table_of_two_columns():
    write_file("data/t.csv", b"a,label\n" + b"1,0\n2,1\n" * 10)
    assert load_images(["holiday.png", "plot.png"]).train.array.shape == (20, 1)


@pytest.mark.skipif(os.name == "nt", reason="needs symbolic links")
@pytest.mark.parametrize("path", ["repo", "repo/snapshots/abc", "repo/snapshots/abc/data"])
def test_a_hub_cache_is_read_through_its_links(path, caplog):
    targets = {"a": "repo/blobs/11", "b": "repo/blobs/22", "c": "elsewhere/blobs/33"}
    for name, target in targets.items():
        link = Path(f"repo/snapshots/abc/data/{name}/1.png")
        link.parent.mkdir(parents=True)
        link.symlink_to(write_file(target, PNG).resolve())
    assert inkfit.load_data(path).preprocess(INK).classes == ("a", "b")
    assert "c/1.png" in caplog.text


NUMBERED = TensorDataset(torch.arange(10.0).reshape(10, 1) - 5, torch.arange(10) % 2)


@pytest.mark.parametrize(
    ("loader", "rows"),
    [
        (DataLoader(NUMBERED, 4), range(10)),
        (DataLoader(NUMBERED, None), range(10)),
        (DataLoader(NUMBERED, 4, drop_last=True), range(8)),
        (DataLoader(Subset(NUMBERED, [1, 2, 7]), 2), [1, 2, 7]),
        (DataLoader(NUMBERED, 2, sampler=SubsetRandomSampler([0, 3, 9])), [0, 3, 9]),
    ],
)
def test_data_loader_items_are_the_dataset(loader, rows):
    dataset = inkfit.load_data((loader, DataLoader(NUMBERED, 3)))
    actual = zip(dataset.train.array[:, 0].tolist(), dataset.train.labels.tolist(), strict=True)
    assert sorted(actual) == [(row - 5, row % 2) for row in rows]
    assert len(dataset.test) == 10


def test_shuffling_loader_is_deterministic():
    first, second = (inkfit.load_data(DataLoader(NUMBERED, 4, shuffle=True)) for _ in range(2))
    assert np.array_equal(first.train.array, second.train.array)


@pytest.mark.parametrize(
    "container", [write_directory_dataset, write_zip_dataset, write_tar_dataset]
)
def test_too_many_files_are_rejected_before_listing(container, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP_FILECOUNT_LIMIT", 5)  # a ZIP64 record, as large zips have
    path = container({f"a/{number}.png": b"" for number in range(9)})
    monkeypatch.setattr(limits, "MAX_ENTRIES", 8)
    monkeypatch.setattr(archives, "_TAR_COUNT_THRESHOLD", 0)
    monkeypatch.setattr(archives, "FileEntry", None)  # so that listing a file would fail
    with pytest.raises(DataError, match="limit of 8 files"):
        inkfit.load_data(path)


def test_a_tars_long_names_and_contents_are_not_counted():
    with tarfile.open("data.tar", "w") as archive:
        for size in (0, 1, 512, 3 << 20, 7):
            member = tarfile.TarInfo(f"{'long' * 40}{size}")
            member.size = size
            archive.addfile(member, io.BytesIO(b"1" * size))
    assert count_tar_files(Path("data.tar")) == 5


def test_a_directory_may_name_both_a_class_and_a_split():
    names = [f"{c}_{s}/{n}.png" for c in ("cat", "dog") for s in ("train", "test") for n in "012"]
    dataset = load_images(names)
    assert count_labels(dataset) == count_labels(dataset, "test") == {"cat": 3, "dog": 3}


def test_copied_class_directory_is_merged():
    assert count_labels(load_images(["cat/1.png", "cat (2)/1.png", "dog/1.png"])) == {
        "cat": 2,
        "dog": 1,
    }


def test_digit_file_names_conflict_with_directories():
    names = [
        f"{writer}/{digit}_{n}.png"
        for writer in ("kim", "lee")
        for digit in range(10)
        for n in "12"
    ]
    with pytest.raises(DataError, match="--labels-from name:1"):
        load_images(names)
    assert count_labels(load_images(names, labels_from="name:1")) == dict.fromkeys("0123456789", 4)


def test_each_batch_may_have_its_own_list():
    files = {f"batch{batch}/00{n}.png": PNG for batch in "12" for n in "12"}
    files["batch1/labels.csv"] = b"file,label\n001.png,0\n002.png,1\n"
    files["batch2/labels.csv"] = b"file,label\n001.png,1.0\n002.png,0.0\n"
    assert (
        "".join(get_labels_by_name(inkfit.load_data(write_directory_dataset(files))).values())
        == "0110"
    )


def test_a_list_may_have_lost_its_leading_zeros():
    files = {"001.png": PNG, "002.png": PNG, "labels.csv": b"no,label\n2,a\n1,b\n"}
    assert get_labels_by_name(inkfit.load_data(write_directory_dataset(files))) == {
        "001.png": "b",
        "002.png": "a",
    }


def test_row_numbers_do_not_name_the_images():
    files = {"1.png": PNG, "2.png": PNG, "labels.csv": b"no,image,label\n1,2,a\n2,1,b\n"}
    assert get_labels_by_name(inkfit.load_data(write_directory_dataset(files))) == {
        "1.png": "b",
        "2.png": "a",
    }
