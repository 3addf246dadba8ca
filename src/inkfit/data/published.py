"""Published data sets: their file names, their class names, and EMNIST's transposition."""

import hashlib
import re
import string

import numpy as np

from inkfit.data.dataset import SPLIT_NAMES, Dataset, RawSplit, assemble_dataset
from inkfit.imaging.ops import Array

FASHION_CLASSES = (
    "T-shirt/top", "Trouser", "Pullover", "Dress", "Coat",
    "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot",
)  # fmt: skip


# MD5 of the decompressed files, so that a recompressed copy also matches.
FASHION_MD5 = {
    "train-images-idx3-ubyte": "f4a8712d7a061bf5bd6d2ca38dc4d50a",
    "train-labels-idx1-ubyte": "9018921c3c673c538a1fc5bad174d6f9",
    "t10k-images-idx3-ubyte": "8181f5470baa50b63fa0f6fddb340f0a",
    "t10k-labels-idx1-ubyte": "15d484375f8d13e6eb1aabb0c3f46965",
}


IDX_NAME = re.compile(
    rf"(?P<set>.*?)(?:(?P<split>{'|'.join(SPLIT_NAMES)})[-_.])?(?P<role>images|labels)"
    r"[-_.]idx\d[-_.]ubyte(\.gz)?",
    re.IGNORECASE,
)

_KMNIST_CLASSES = "おきすつなはまやれを"
_MERGED_CASES = string.digits + string.ascii_uppercase + "abdefghnqrt"

_EMNIST_CLASSES = {
    "letters": "-" + string.ascii_uppercase,  # its labels start at 1
    "balanced": _MERGED_CASES,
    "bymerge": _MERGED_CASES,
    "byclass": string.digits + string.ascii_uppercase + string.ascii_lowercase,
    "digits": string.digits,
    "mnist": string.digits,
}


def parse_idx_dataset_name(name: str) -> str | None:
    """Return the data set prefix of an IDX file name, such as `emnist-letters-`, or None."""
    match = "ubyte" in name.lower() and IDX_NAME.fullmatch(name.rpartition("/")[2])
    return match["set"] if match else None


def parse_emnist_subset(file_name: str) -> str | None:
    """Return the EMNIST subset, such as `letters`. EMNIST stores its images transposed."""
    match = re.search(rf"\bemnist[-_]({'|'.join(_EMNIST_CLASSES)})[-_]", file_name.lower())
    return match[1] if match else None


def assemble_published(parts: dict[str, RawSplit], location: str, file_name: str) -> Dataset:
    """Call `assemble_dataset`, with the class names of a published data set if it is one."""
    file_name = file_name.lower()
    classes: tuple[str, ...] | None = None
    if subset := parse_emnist_subset(file_name):
        classes = tuple(_EMNIST_CLASSES[subset])
        parts = {
            name: RawSplit(_transpose_images(np.asarray(part.images)), part.labels)
            for name, part in parts.items()
        }
    elif any(_has_fashion_labels(np.asarray(part.labels)) for part in parts.values()):
        classes = FASHION_CLASSES
    elif re.search(
        r"(^|/)kmnist(/raw)?[-_/][^/]*$", f"{location.lower()}/{file_name}".replace("\\", "/")
    ):
        classes = tuple(_KMNIST_CLASSES)
    return assemble_dataset(parts, location, classes)


def _transpose_images(images: Array) -> Array:
    if images.shape[1:] != (28, 28, 1):
        return images
    for start in range(0, len(images), 4096):  # in place, as the largest set is 550 MB
        images[start : start + 4096] = images[start : start + 4096].swapaxes(1, 2).copy()
    return images


def _has_fashion_labels(labels: Array) -> bool:
    if labels.dtype.kind not in "iu":
        return False
    as_idx = b"\0\0\x08\x01" + len(labels).to_bytes(4) + labels.astype("u1").tobytes()
    return hashlib.md5(as_idx, usedforsecurity=False).hexdigest() in FASHION_MD5.values()
