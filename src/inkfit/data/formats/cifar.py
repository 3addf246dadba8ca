"""CIFAR-10 and CIFAR-100 in their Python version, which torchvision downloads."""

import re
from collections import defaultdict
from typing import Any

import numpy as np

from inkfit.data.archives import FileEntry, list_entries
from inkfit.data.dataset import Dataset, RawSplit, assemble_dataset
from inkfit.data.formats.array_pickle import PickledArray, load_array_pickle
from inkfit.data.formats.source import DataSource
from inkfit.errors import DataError, format_names
from inkfit.imaging.ops import Array

_MAX_FILE_BYTES = 256 << 20  # CIFAR-100's training file has 148 MiB
_FILE_NAME = re.compile(r"batches\.meta|data_batch_\d|test_batch|meta|train|test")
_ARCHIVE_NAME = re.compile(r"cifar-100?-python\.tar\.gz")


def read_cifar(source: DataSource) -> Dataset | None:
    """Read torchvision's root directory, the extracted directory, or the archive."""
    directories = _find_directories(source.files)
    if not directories and not source.images:  # a root directory with only the download
        paths = [e.path for e in source.files if e.path and _ARCHIVE_NAME.fullmatch(e.base)]
        directories = _find_directories([entry for p in paths for entry in list_entries(p)])
    if not directories:
        return None
    if len(directories) > 1:
        names = format_names(directories)
        raise DataError("data.multiple_cifar_datasets", location=source.location, names=names)
    (files,) = directories.values()
    if not {"meta", "batches.meta"} & files.keys():
        raise DataError("data.missing_cifar_metadata", location=source.location)
    classes: list[str] = []
    batches: dict[str, tuple[Array, Array]] = {}
    for name, entry in files.items():  # in the listed order, which a compressed tar needs
        if entry.size > _MAX_FILE_BYTES:
            raise DataError("data.cifar_too_large", name=entry.name, limit=_MAX_FILE_BYTES >> 20)
        with entry.open() as file:
            content = file.read(_MAX_FILE_BYTES)
        try:
            fields = {_decode_text(k): v for k, v in load_array_pickle(content).items()}
            if name.endswith("meta"):
                key = "label_names" if "label_names" in fields else "fine_label_names"
                classes = [_decode_text(label) for label in fields[key]]
            else:
                batches[name] = _convert_batch(fields)
        except Exception as error:  # a corrupt pickle fails in many ways
            reason = f"{type(error).__name__}: {error}"
            raise DataError("data.invalid_cifar_file", name=entry.name, reason=reason) from error
    by_split = defaultdict(list)
    for name in sorted(batches):
        by_split["test" if name.startswith("test") else "train"].append(batches[name])
    parts = {
        split: RawSplit(
            np.concatenate([b[0] for b in pairs]), np.concatenate([b[1] for b in pairs])
        )
        for split, pairs in by_split.items()
    }
    return assemble_dataset(parts, source.location, classes)


def _find_directories(entries: list[FileEntry]) -> dict[str, dict[str, FileEntry]]:
    """The files of each CIFAR data set by base name, grouped by directory."""
    directories: dict[str, dict[str, FileEntry]] = defaultdict(dict)
    for entry in entries:
        if _FILE_NAME.fullmatch(entry.base):
            directories[entry.name.rpartition("/")[0]][entry.base] = entry
    return {
        name: files
        for name, files in directories.items()
        if "data_batch_1" in files or {"meta", "train"} <= files.keys()
    }


def _convert_batch(fields: dict[str, Any]) -> tuple[Array, Array]:
    """Return the images, (N, 32, 32, 3), and the labels. CIFAR-100's are the fine ones."""
    rows, labels = (
        fields["data"].to_array(),
        fields["labels" if "labels" in fields else "fine_labels"],
    )
    labels = labels.to_array() if isinstance(labels, PickledArray) else labels
    if rows.dtype != np.uint8 or rows.shape != (len(labels), 3 * 32 * 32):
        raise ValueError(f"data is {rows.dtype} {rows.shape}, for {len(labels)} labels")
    images = rows.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    return np.ascontiguousarray(images), np.fromiter(labels, np.int64)


def _decode_text(value: object) -> str:
    text = value.decode("latin1") if isinstance(value, bytes) else value
    if not isinstance(text, str) or len(text) > 100:
        raise TypeError("a name is not text of up to 100 characters")
    return text
