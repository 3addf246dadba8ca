"""In-memory data: one split or two, each a pair of arrays or a torch Dataset or DataLoader."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from inkfit.data.arrays import convert_pair
from inkfit.data.dataset import Dataset, RawSplit, assemble_dataset, normalize_class_name
from inkfit.data.torch_datasets import read_torch_split, seed_loading
from inkfit.data.torch_inspection import find_class_names, is_torch_instance
from inkfit.errors import DataError
from inkfit.i18n import Message

_MAX_UNNAMED_CLASSES = 1000  # larger integer labels are identifiers, not indices


def read_in_memory(data: Any, classes: Sequence[str] | None = None) -> Dataset:
    """Read one split, or a pair of training and test splits."""
    is_pair = isinstance(data, tuple | list) and len(data) == 2
    sources = data if is_pair and all(map(_is_split, data)) else [data]
    if not _is_split(sources[0]):
        raise DataError("data.unsupported_type", type=type(data).__name__)
    parts = _read_splits(sources, as_numbers=False)
    if len({isinstance(p.images, np.ndarray) and p.images.dtype != np.uint8 for p in parts}) > 1:
        parts = _read_splits(sources, as_numbers=True)
    by_role = dict(zip(("train", "test"), parts, strict=False))
    if not _is_torch_data(sources[0]):
        return assemble_dataset(by_role, Message("data.in_memory"), classes)
    if classes is None:
        with seed_loading():  # it calls `target_transform`
            classes = find_class_names(sources[0])
    dataset = assemble_dataset(by_role, Message("data.in_memory"), classes)
    return _align_classes(dataset, parts, classes)


def _is_torch_data(data: Any) -> bool:
    return is_torch_instance(data, "Dataset", "DataLoader")


def _is_split(data: Any) -> bool:
    if not isinstance(data, tuple | list) or len(data) != 2:
        return _is_torch_data(data)
    if not all(
        hasattr(member, "__len__") and not isinstance(member, str | bytes) for member in data
    ):
        return False
    # Two rows of features look like a pair too, but they hold plain numbers.
    images = data[0]
    return len(images) > 0 and not (isinstance(images, list) and isinstance(images[0], int | float))


def _read_splits(sources: Sequence[Any], as_numbers: bool) -> list[RawSplit]:
    parts: list[RawSplit] = []
    for source in sources:
        if _is_torch_data(source):
            parts.append(read_torch_split(source, parts[0] if parts else None, as_numbers))
        else:
            parts.append(convert_pair(source, as_numbers))
    return parts


def _align_classes(
    dataset: Dataset, parts: list[RawSplit], classes: Sequence[str] | None
) -> Dataset:
    """Restore absent classes, so that each class index equals the Dataset's integer label."""
    if any(np.asarray(part.labels).dtype.kind not in "iuf" for part in parts):
        return dataset
    labels = np.concatenate([part.labels for part in parts])
    class_count = int(labels.max()) + 1
    if class_count == len(dataset.classes) and labels.min() == 0:
        return dataset  # none is absent below the highest label, and a head may end there
    if classes is not None:
        return dataset.with_classes([*map(normalize_class_name, classes)])
    if labels.min() < 0 or class_count > _MAX_UNNAMED_CLASSES:
        return dataset
    return dataset.with_classes([*map(str, range(class_count))])
