"""IDX files, plain or gzipped: MNIST, Fashion-MNIST, KMNIST and EMNIST."""

import gzip
import math
import re
import struct
from collections import defaultdict
from typing import IO, cast

import numpy as np

from inkfit import limits
from inkfit.data.archives import FileEntry, check_unpacked_size
from inkfit.data.arrays import build_raw_split
from inkfit.data.dataset import SPLIT_NAMES, Dataset, has_index_labels
from inkfit.data.formats.source import DataSource
from inkfit.data.published import (
    IDX_NAME,
    assemble_published,
    parse_emnist_subset,
    parse_idx_dataset_name,
)
from inkfit.errors import DataError, format_names
from inkfit.imaging.ops import Array

_DTYPES_BY_CODE = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_BLOCK_BYTES = 1 << 22


def read_idx(source: DataSource) -> Dataset | None:
    """Read IDX files, pairing images with labels by file name."""
    entries = [entry for entry in source.files if parse_idx_dataset_name(entry.name) is not None]
    location = source.location
    if not entries:
        return None
    dataset_names = {parse_idx_dataset_name(entry.name) for entry in entries}
    if len(dataset_names) > 1:
        raise DataError(
            "data.multiple_idx_datasets",
            location=location,
            names=format_names(sorted(map(str, dataset_names)), 6),
        )
    files: dict[str, dict[str, FileEntry]] = defaultdict(dict)
    for entry in sorted(entries, key=lambda entry: (entry.suffix == ".gz", len(entry.name))):
        match = cast(re.Match[str], IDX_NAME.fullmatch(entry.base))
        split = SPLIT_NAMES[(match["split"] or "train").lower()]
        first = files[split].setdefault(match["role"].lower(), entry)
        if _get_parent_directories(first) != _get_parent_directories(entry):
            raise DataError(
                "data.duplicate_idx_files", location=location, first=first.name, second=entry.name
            )
    parts, has_standard_layout = {}, True
    for split, pair in files.items():
        if len(pair) < 2:
            ((role, entry),) = pair.items()
            code = "data.missing_idx_labels" if role == "images" else "data.missing_idx_images"
            raise DataError(code, location=location, name=entry.name)
        images, labels = read_idx_array(pair["images"]), read_idx_array(pair["labels"])
        has_standard_layout &= (images.ndim, labels.ndim) == (3, 1)
        has_standard_layout &= images.dtype == labels.dtype == np.uint8
        parts[split] = build_raw_split(images, labels, location)
    dataset = assemble_published(parts, location, entries[0].name)
    if not has_standard_layout or parse_emnist_subset(entries[0].name):
        return dataset
    return (
        _add_plain_reader(dataset, source, files) if has_index_labels(dataset, parts) else dataset
    )


def read_idx_array(entry: FileEntry) -> Array:
    """Read one IDX file. Memory use follows the actual content, not the size in the header."""
    with entry.open() as raw:
        file = cast(IO[bytes], gzip.GzipFile(fileobj=raw)) if _is_gzipped(raw) else raw
        header = file.read(4)
        sizes = file.read(4 * header[3]) if len(header) == 4 else b""
        if (
            len(header) < 4
            or any(header[:2])
            or header[2] not in _DTYPES_BY_CODE
            or not 1 <= header[3] <= 4
        ):
            raise DataError("data.invalid_idx_header", name=entry.name, header=header)
        if len(sizes) < 4 * header[3]:
            raise DataError("data.truncated_idx_header", name=entry.name)
        shape, dtype = struct.unpack(f">{header[3]}I", sizes), np.dtype(_DTYPES_BY_CODE[header[2]])
        if not 0 < shape[0] <= limits.MAX_IMAGES or 0 in shape:
            raise DataError(
                "data.invalid_idx_shape", name=entry.name, limit=limits.MAX_IMAGES, shape=shape
            )
        size = math.prod(shape) * dtype.itemsize
        check_unpacked_size(size, entry.name)
        content = bytearray()
        while len(content) <= size and (block := file.read(_BLOCK_BYTES)):
            content += block
    if len(content) != size:
        code = "data.idx_too_short" if len(content) < size else "data.idx_too_long"
        raise DataError(code, name=entry.name, expected=size, actual=len(content))
    return np.frombuffer(content, dtype).reshape(shape)


def _get_parent_directories(entry: FileEntry) -> list[str]:
    """Return the parent directories, except one named after the file, as in Kaggle's copy."""
    return [
        directory
        for directory in entry.name.split("/")[:-1]
        if parse_idx_dataset_name(directory) is None
    ]


def _is_gzipped(file: IO[bytes]) -> bool:
    """Check the magic number, because browsers decompress downloads and keep the .gz suffix."""
    magic = file.read(2)
    file.seek(0)
    return magic == b"\x1f\x8b"


def _add_plain_reader(
    dataset: Dataset, source: DataSource, files: dict[str, dict[str, FileEntry]]
) -> Dataset:
    """Record a plain reader if the files are on disk, and either all or none are gzipped."""
    arguments, gzip_flags = {}, set()
    for split, pair in files.items():
        if (paths := source.get_relative_paths(pair["images"], pair["labels"])) is None:
            return dataset
        arguments[split] = paths
        for entry in pair.values():
            with entry.open() as file:
                gzip_flags.add(_is_gzipped(file))
    if len(gzip_flags) > 1:
        return dataset
    return dataset.with_plain_reader(
        "idx", source.directory.resolve(), arguments, is_gzipped=gzip_flags.pop()
    )
