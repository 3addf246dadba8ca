"""Generating small data sets in every supported format."""

import io
import struct
import tarfile
import zipfile
from pathlib import Path

import cv2
import numpy as np

import inkfit
from inkfit.imaging.decode import encode_png
from testkit.drawings import draw_symbol, generate_noise_image
from testkit.files import encode_image, write_file

_DIGITS = inkfit.load_data("mnist").train
SPLITS = {
    "train": (_DIGITS.array[:24, ..., 0], _DIGITS.labels[:24]),
    "test": (_DIGITS.array[24:30, ..., 0], _DIGITS.labels[24:30]),
}


def write_shapes_dataset(directory, each, names=("circle", "cross", "triangle"), first_seed=0):
    for name in names:
        for seed in range(first_seed, first_seed + each):
            write_file(Path(directory) / name / f"{seed:03}.png", draw_symbol(name, seed))
    return Path(directory)


def write_digit_dataset(directory, image_count, class_count=10):
    """Write MNIST digits as PNGs in class directories. `class_count` is a multiple of 10."""
    for index in range(image_count):
        source_index = index % len(_DIGITS)
        label = _DIGITS.labels[source_index] + 10 * (index // 10 % (class_count // 10))
        content = encode_png(_DIGITS.array[source_index, ..., 0])
        write_file(directory / str(label) / f"{index}.png", content)
    return directory


def write_color_dataset(directory, image_count, size):
    """Write smooth noise images of `size` (width, height), in three classes that differ in tint."""
    random = np.random.default_rng(0)
    suffix = ".jpg" if size[0] > 100 else ".png"
    for index in range(image_count):
        image = generate_noise_image(random, size, 12, 200, offset=50 * np.eye(3)[index % 3])
        content = cv2.imencode(suffix, image)[1].tobytes()
        write_file(directory / str(index % 3) / f"{index}{suffix}", content)
    return directory


def generate_image_files(prefix="", names=("train", "test"), pattern="{split}/{label}/{index}.png"):
    return {
        prefix + pattern.format(split=name, label=label, index=index): encode_image(image)
        for name, split in zip(names, SPLITS.values(), strict=True)
        for index, (image, label) in enumerate(zip(*split, strict=True))
    }


def write_directory_dataset(files):
    for name, content in files.items():
        write_file(Path("data") / name, content)
    return "data"


def write_zip_dataset(files):
    with zipfile.ZipFile("data.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return "data.zip"


def write_tar_dataset(files, name="data.tar.gz"):
    with tarfile.open(name, "w:gz" if name.endswith("gz") else "w") as archive:
        for path, content in files.items():
            member = tarfile.TarInfo(f"./{path}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return name


def encode_idx(array):
    return (
        struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
        + array.astype("u1").tobytes()
    )


def generate_idx_files(prefix="", suffix="", pack=bytes, dot="-"):
    return {
        f"{prefix}{name}-{role}{dot}idx{array.ndim}-ubyte{suffix}": pack(encode_idx(array))
        for name, split in zip(("train", "t10k"), SPLITS.values(), strict=True)
        for role, array in zip(("images", "labels"), split, strict=True)
    }


def generate_csv_files(
    header=True, last=False, mark=",", end="\n", start="", cell=str, numbered=False, after=""
):
    def format_row(label, values, row_id):
        cells = [*values, label] if last else [label, *values]
        return mark.join([row_id] * numbered + cells) + after + end

    files = {}
    for name, (images, labels) in SPLITS.items():
        text = start + format_row("label", [f"pixel{i}" for i in range(784)], "") * header
        for row_id, (image, label) in enumerate(zip(images, labels, strict=True)):
            text += format_row(str(label), list(map(cell, image.ravel().tolist())), str(row_id))
        files[f"mnist_{name}.csv"] = text.encode()
    return files


def encode_npz(**arrays):
    file = io.BytesIO()
    np.savez_compressed(file, **arrays)
    return file.getvalue()
