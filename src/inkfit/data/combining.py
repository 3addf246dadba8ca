"""Combining several data sets into one, with classes and features matched by name."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from inkfit.data.dataset import ConcatenatedImages, Dataset, Split, sort_classes
from inkfit.data.formats.table_columns import match_features
from inkfit.errors import DataError, format_names
from inkfit.i18n import Message

log = logging.getLogger("inkfit")


def combine_datasets(datasets: Sequence[Dataset]) -> Dataset:
    """Concatenate the corresponding splits of `datasets`."""
    first = datasets[0]
    sources = tuple(str(dataset.source) for dataset in datasets)
    classes = sort_classes({name for dataset in datasets for name in dataset.classes})
    matched = [reorder_features(first.features, d).with_classes(classes) for d in datasets]
    if len({d.train.array.shape[1:] if d.train.is_tabular else None for d in matched}) > 1:
        raise DataError("data.incompatible_datasets", sources=format_names(sources))
    names = [Path(source).name for source in sources]
    if len(set(names)) < len(names):
        names = [f"{name} ({number})" for number, name in enumerate(names, 1)]
    by_name = dict(zip(names, matched, strict=True))
    untested = [name for name, dataset in by_name.items() if dataset.test is None]
    if 0 < len(untested) < len(datasets):
        log.warning(Message("data.sources_without_test_split", names=format_names(untested)))
    splits: dict[str, Any] = {
        role: _concatenate_splits(parts)
        for role in ("train", "test", "validation")
        if (parts := [(name, d.splits[role]) for name, d in by_name.items() if role in d.splits])
    }
    return replace(first, classes=tuple(classes), **splits, plain_reader=None)


def reorder_features(headings: tuple[str, ...], dataset: Dataset) -> Dataset:
    """Reorder the columns of a tabular `dataset` to match `headings`."""
    columns = match_features(
        dataset.features, headings, dataset.source or Message("data.in_memory")
    )
    if not columns:
        return dataset
    splits: dict[str, Any] = {
        k: replace(split, images=split.array[:, columns]) for k, split in dataset.splits.items()
    }
    return replace(dataset, features=headings, **splits)


def _concatenate_splits(parts: list[tuple[str, Split]]) -> Split:
    splits = [split for _, split in parts]
    labels = np.concatenate([split.labels for split in splits])
    names = [f"{name}/{s.get_name(i)}" for name, s in parts for i in range(len(s))]
    images = [split.images for split in splits]
    if all(isinstance(part, np.ndarray) for part in images) and (
        len({split.array.shape[1:] for split in splits}) == 1
    ):
        return Split(np.concatenate([split.array for split in splits]), labels, names)
    return Split(ConcatenatedImages(images), labels, names)
