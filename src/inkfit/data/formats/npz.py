"""NPZ files as Keras writes them, or with one array in each file as in KMNIST."""

import math
import re
import zipfile
from collections import defaultdict

import numpy as np

from inkfit.data.archives import check_unpacked_size
from inkfit.data.arrays import build_raw_split
from inkfit.data.dataset import Dataset, RawSplit, has_index_labels, infer_split
from inkfit.data.formats.source import DataSource
from inkfit.data.published import assemble_published, parse_emnist_subset
from inkfit.errors import DataError, format_names
from inkfit.imaging.ops import Array

_ROLES = {
    **dict.fromkeys(("x", "images", "image", "imgs", "data"), "images"),
    **dict.fromkeys(("y", "labels", "label", "target", "targets"), "labels"),
}

_SCALE_SAMPLE_COUNT = 256


def read_npz(source: DataSource) -> Dataset | None:
    """Identify each split's images and labels by array name, or else by file name."""
    entries, location = source.filter_by_suffix(".npz"), source.location
    if not entries:
        return None
    arrays: dict[str, dict[str, Array]] = defaultdict(dict)
    keys: dict[str, dict[str, str]] = defaultdict(dict)
    all_keys = []
    for entry in entries:
        with entry.open() as file, zipfile.ZipFile(file) as archive:
            check_unpacked_size(sum(member.file_size for member in archive.infolist()), entry.name)
            for member in archive.infolist():
                key = member.filename.removesuffix(".npy")
                all_keys.append(key)
                role = _infer_role(key) or (
                    _infer_role(entry.base) if len(archive.infolist()) == 1 else None
                )
                split = infer_split(key) or infer_split(entry.base) or "train"
                if role in arrays[split]:
                    raise DataError(
                        "data.duplicate_npz_arrays", location=location, split=split, role=role
                    )
                if role:
                    arrays[split][role] = _read_member(archive, member, entry.name)
                    keys[split][role] = key
    pairs = {split: pair for split, pair in arrays.items() if pair}
    if not pairs or any(len(pair) < 2 for pair in pairs.values()):
        raise DataError("data.missing_npz_arrays", location=location, names=format_names(all_keys))
    parts = {
        split: build_raw_split(p["images"], p["labels"], location) for split, p in pairs.items()
    }
    dataset = assemble_published(parts, location, entries[0].name)
    path = entries[0].path
    if len(entries) > 1 or not path or parse_emnist_subset(entries[0].name):
        return dataset
    scales = {_infer_scale(pairs[split], part) for split, part in parts.items()}
    if scales not in ({1}, {255}) or not has_index_labels(dataset, parts):
        return dataset
    arguments = {split: (keys[split]["images"], keys[split]["labels"]) for split in parts}
    return dataset.with_plain_reader("npz", path.absolute(), arguments, is_unit_range=255 in scales)


def _infer_role(name: str) -> str | None:
    words = re.findall("[a-z]+", name.lower())
    return next((_ROLES[word] for word in reversed(words) if word in _ROLES), None)


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, location: str) -> Array:
    npy = np.lib.format
    with archive.open(member) as file:
        is_first_version = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        try:
            shape, _, dtype = read_header(file)
        except Exception as error:  # NumPy parses it as Python source, which fails in many ways
            raise DataError(
                "data.invalid_npy_header",
                location=location,
                name=member.filename,
                reason=str(error),
            ) from error
        if dtype.hasobject:
            raise DataError("data.pickled_array", location=location, name=member.filename)
        if math.prod(shape) * dtype.itemsize > member.file_size:
            raise DataError(
                "data.truncated_array", location=location, name=member.filename, shape=shape
            )
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)


def _infer_scale(stored: dict[str, Array], part: RawSplit) -> int | None:
    """Return the factor, 1 or 255, that maps the stored arrays to `part`, if one does.

    All examples are converted alike, so a sample suffices.
    """
    step = max(1, len(part.images) // _SCALE_SAMPLE_COUNT)
    sample, expected = stored["images"][::step], np.asarray(part.images)[::step]
    if sample.size != expected.size or stored["labels"].size != len(part.labels):
        return None  # an alpha channel, or one-hot labels
    sample = sample.reshape(expected.shape)
    if np.array_equal(sample.astype(np.float32), expected):
        return 1
    is_unit_range = sample.dtype != np.int8 and np.array_equal(np.rint(sample * 255), expected)
    return 255 if is_unit_range else None
