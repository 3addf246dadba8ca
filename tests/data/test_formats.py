"""A contract test for every reader: the same data in any format loads as the same Dataset."""

import gzip
import io
import json
import pickle
from pathlib import Path

import numpy as np
import pyarrow
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pyarrow import parquet
from torch.utils.data import TensorDataset

import inkfit
from inkfit.imaging.transforms import ResizeTransform
from testkit.datasets import (
    SPLITS,
    encode_npz,
    generate_csv_files,
    generate_idx_files,
    generate_image_files,
    write_directory_dataset,
    write_tar_dataset,
    write_zip_dataset,
)
from testkit.files import encode_image, write_file

IDENTITY_TRANSFORM = ResizeTransform((28, 28, 1))


UNRELATED_FILES = {
    "__MACOSX/data/train/5/._0.png": b"\0\5\26\7",
    "data/train/5/._0.png": b"\0\5\26\7",
    "data/.DS_Store": b"\0",
    "data/train/3/Thumbs.db": b"\0",
    "data/train/.ipynb_checkpoints/0-checkpoint.png": encode_image(SPLITS["train"][0][0]),
    "data/train/4/notes.txt": b"drawn on Tuesday",
    "data/scores.csv": b"name,score\nann,3\n",
    "README.md": b"# digits",
}


def generate_sorted_csv():
    """Sort the headings as text (pixel0, pixel1, pixel10), and add a note column."""
    files = {}
    for name, content in generate_csv_files(after=",note").items():
        columns = sorted(zip(*(line.split(b",") for line in content.split()), strict=True))
        files[name] = b"\n".join(map(b",".join, zip(*columns, strict=True)))
    return files


def generate_listed_images():
    files = generate_image_files("images/", pattern="{split}/{index}.png")
    for name, (_, labels) in SPLITS.items():
        rows = "".join(f"{index}.png,{label}\r\n" for index, label in enumerate(labels))
        files[f"{name}.csv"] = f"\ufefffile name,label\r\n{rows}".encode()
    return files


def encode_keras_npz():
    return encode_npz(
        **{f"{xy}_{name}": split[i] for name, split in SPLITS.items() for i, xy in enumerate("xy")}
    )


def generate_parquet_files():
    files = {}
    reversed_metadata = {"info": {"features": {"label": {"names": list("9876543210")}}}}
    for name, (images, labels) in SPLITS.items():
        cells = [{"bytes": encode_image(image), "path": "0.png"} for image in images]
        table = pyarrow.table(
            {"image": cells, "label": 9 - labels},
            metadata={"huggingface": json.dumps(reversed_metadata)},
        )
        parquet.write_table(table, file := io.BytesIO())
        files[f"data/{name}-00000-of-00001.parquet"] = file.getvalue()
    return files


def generate_cifar_files(is_cifar_100=False):
    """Pad the digits to 32x32 RGB, which `check_contract` crops again."""
    names, prefix = list("9876543210"), "fine_" if is_cifar_100 else ""
    batches = {}
    for name, (images, labels) in SPLITS.items():
        rows = np.pad(images, ((0, 0), (2, 2), (2, 2))).reshape(len(images), -1)
        batches[name] = {"data": np.tile(rows, 3), f"{prefix}labels": (9 - labels).tolist()}
    if is_cifar_100:
        files = batches | {"meta": {"fine_label_names": names, "coarse_label_names": ["digit"]}}
        return {f"cifar-100-python/{k}": pickle.dumps(v, 2) for k, v in files.items()}
    files = {
        f"data_batch_{number + 1}": {k: v[number::5] for k, v in batches["train"].items()}
        for number in range(5)
    } | {"test_batch": batches["test"], "batches.meta": {"label_names": names}}
    return {f"cifar-10-batches-py/{k}": pickle.dumps(v) for k, v in files.items()}


def map_splits(convert):
    return tuple(convert(images, labels) for images, labels in SPLITS.values())


FILES = {
    "directories": generate_image_files,
    "directories with system files and a wrapper": lambda: (
        generate_image_files("data/") | UNRELATED_FILES
    ),
    "Train and Valid": lambda: generate_image_files(names=("Train", "Valid")),
    "TRAINING and validation": lambda: generate_image_files(
        "a/b/", names=("TRAINING", "validation")
    ),
    "splits inside classes": lambda: generate_image_files(pattern="{label}/{split}/{index}.png"),
    "no extensions": lambda: generate_image_files(pattern="{split}/{label}/{index}"),
    "IDX": generate_idx_files,
    "IDX gzipped": lambda: generate_idx_files(suffix=".gz", pack=gzip.compress),
    "IDX unpacked by a browser": lambda: generate_idx_files(suffix=".gz", dot="."),
    "torchvision": lambda: (
        generate_idx_files("MNIST/raw/") | generate_idx_files("MNIST/raw/", ".gz", gzip.compress)
    ),
    "Kaggle CSV": lambda: generate_csv_files() | {"sample_submission.csv": b"ImageId,Label\n1,0\n"},
    "CSV without a header": lambda: generate_csv_files(header=False),
    "CSV, label last": lambda: generate_csv_files(last=True),
    "CSV, label last, no header": lambda: generate_csv_files(header=False, last=True),
    "CSV from Excel": lambda: generate_csv_files(mark=";", end="\r\n", start="\ufeff"),
    "CSV with a title and blank rows": lambda: generate_csv_files(
        start="My digits, 2024,,,\n,,,\n", end="\n\n"
    ),
    "CSV of fractions": lambda: generate_csv_files(cell=lambda value: f"{value / 255:.4f}"),
    "CSV with decimal commas": lambda: generate_csv_files(
        mark=";", cell=lambda value: f"{value},0"
    ),
    "CSV, quoted and padded": lambda: generate_csv_files(mark=", ", cell='"{}"'.format),
    "CSV with an index and trailing commas": lambda: generate_csv_files(numbered=True, after=","),
    "CSV with sorted columns": generate_sorted_csv,
    "CSV of tabs": lambda: generate_csv_files(mark="\t"),
    "CSV of file names": generate_listed_images,
    "NPZ": lambda: {"mnist.npz": encode_keras_npz()},
    "NPZ, an array a file": lambda: {
        f"digits-{name}-{role}.npz": encode_npz(arr_0=split[i])
        for name, split in SPLITS.items()
        for i, role in enumerate(("imgs", "labels"))
    },
    "Parquet": generate_parquet_files,
    "CIFAR-10": generate_cifar_files,
    "CIFAR-100": lambda: generate_cifar_files(is_cifar_100=True),
}

IN_MEMORY = {
    "arrays": lambda x, y: (x, y),
    "flat floats": lambda x, y: (x.reshape(-1, 784) / 255, y.astype(float)),
    "one-hot labels": lambda x, y: (x[..., None], np.eye(10)[y]),
    "tensors": lambda x, y: (torch.tensor(x)[:, None] / 255, torch.tensor(y)),
    "torch Dataset": lambda x, y: TensorDataset(torch.tensor(x)[:, None] / 255, torch.tensor(y)),
    "normalized torch Dataset": lambda x, y: TensorDataset(
        (torch.tensor(x)[:, None] / 255 - 0.2) / 0.7, torch.tensor(y)
    ),
    "PIL and strings": lambda x, y: ([Image.fromarray(image) for image in x], list(map(str, y))),
}


def check_contract(data, padding=0):
    side, crop = 28 + 2 * padding, slice(padding, 28 + padding)
    dataset = inkfit.load_data(data).preprocess(ResizeTransform((side, side, 1)))
    assert sorted(dataset.classes) == list("0123456789")
    assert dataset.splits.keys() == SPLITS.keys()
    for name, (images, labels) in SPLITS.items():
        split = dataset.splits[name]
        actual = zip(split.array[:, crop, crop], split.labels, strict=True)
        assert sorted((x.tobytes(), dataset.classes[y]) for x, y in actual) == sorted(
            (x.tobytes(), str(y)) for x, y in zip(images, labels, strict=True)
        )


@pytest.mark.parametrize(
    "container", [write_directory_dataset, write_zip_dataset, write_tar_dataset]
)
@pytest.mark.parametrize("format_name", FILES)
def test_file_formats_load_the_same_dataset(format_name, container):
    check_contract(container(FILES[format_name]()), padding=2 * ("CIFAR" in format_name))


@pytest.mark.parametrize("format_name", IN_MEMORY)
def test_in_memory_formats_load_the_same_dataset(format_name):
    check_contract(map_splits(IN_MEMORY[format_name]))


def test_single_file_can_be_passed():
    check_contract(write_file("mnist.npz", encode_keras_npz()))
    check_contract(Path(write_directory_dataset(generate_idx_files())) / "train-images-idx3-ubyte")


_CHANGES = st.lists(st.tuples(st.integers(0, 10**6), st.binary(max_size=3)), min_size=1, max_size=4)


def corrupt_bytes(content, changes):
    for position, new in changes:
        offset = position % (
            max(len(content), 1) if position % 2 else 24
        )  # half of them in the header
        content = content[:offset] + new + content[offset + 1 :]
    return content


def loads_or_raises_inkfit_error(path):
    try:
        dataset = inkfit.load_data(path).preprocess(IDENTITY_TRANSFORM)
    except inkfit.InkfitError:
        return True
    return all(len(split.array) == len(split.labels) for split in dataset.splits.values())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "format_name",
    [
        "IDX",
        "IDX gzipped",
        "Kaggle CSV",
        "CSV without a header",
        "CSV of file names",
        "NPZ",
        "Parquet",
        "CIFAR-10",
    ],
)
def test_corrupt_file_loads_or_raises_inkfit_error(format_name):
    files = FILES[format_name]()
    write_directory_dataset(files)

    @given(st.sampled_from([name for name in files if not name.endswith(".png")]), _CHANGES)
    def check_corruption(name, changes):
        write_file(f"data/{name}", corrupt_bytes(files[name], changes))
        assert loads_or_raises_inkfit_error("data")
        write_file(f"data/{name}", files[name])

    check_corruption()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "container",
    [write_zip_dataset, write_tar_dataset, lambda files: write_tar_dataset(files, "data.tar")],
)
def test_corrupt_archive_loads_or_raises_inkfit_error(container):
    path = Path(container(generate_image_files()))
    content = path.read_bytes()

    @given(_CHANGES)
    def check_corruption(changes):
        path.write_bytes(corrupt_bytes(content, changes))
        assert loads_or_raises_inkfit_error(path)

    check_corruption()


@pytest.mark.parametrize(
    ("format_name", "kind"),
    [
        ("directories", "images"), ("Train and Valid", "images"), ("splits inside classes", None),
        ("IDX", "idx"), ("IDX gzipped", "idx"), ("IDX unpacked by a browser", "idx"),
        ("Kaggle CSV", "csv"), ("CSV, label last, no header", "csv"), ("CSV from Excel", "csv"),
        ("CSV with sorted columns", "csv"), ("CSV of fractions", None),
        ("CSV with decimal commas", None), ("CSV, quoted and padded", None),
        ("CSV with a title and blank rows", None), ("CSV of file names", None),
        ("NPZ", "npz"), ("NPZ, an array a file", None), ("Parquet", None),
    ],
)  # fmt: skip
def test_loader_describes_plain_reading(format_name, kind):
    files = FILES[format_name]()
    reader = inkfit.load_data(write_directory_dataset(files)).plain_reader
    assert (reader and reader.kind) == kind
    assert inkfit.load_data(write_tar_dataset(files)).plain_reader is None
