"""Reading a torch Dataset or DataLoader: once to load it, and again for each training batch."""

import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from inkfit.data.arrays import convert_pair, stack_examples
from inkfit.data.dataset import RawSplit, Split
from inkfit.data.normalization import Normalization, infer_normalization, view_as_images
from inkfit.data.random_streams import RandomStreams
from inkfit.data.torch_bulk import read_in_bulk
from inkfit.data.torch_inspection import (
    find_declared_normalizations,
    is_deterministic,
    is_torch_instance,
)
from inkfit.errors import DataError
from inkfit.i18n import Message
from inkfit.imaging.ops import Array, as_array

log = logging.getLogger("inkfit")


@dataclass(frozen=True)
class DatasetReader:
    """Reads rows of a loaded split again, with new draws of its random transforms."""

    dataset: Any
    keys: Sequence[Any]  # for each row, its index in `dataset`
    collate: Callable[[list[Any]], Any] | None  # a DataLoader's custom `collate_fn`
    loaded: RawSplit | None = None

    def read_items(self, rows: Sequence[int]) -> list[Any]:
        items = [self.dataset[self.keys[row]] for row in rows]
        return items if self.collate is None else _unbatch_items([self.collate(items)])

    def __call__(self, rows: Array) -> Split:
        """New draws of `rows`, in the form of the loaded split and with its raw labels."""
        loaded = self.loaded
        assert loaded is not None
        images, labels = _unzip_items(self.read_items(rows.tolist()))
        is_array = isinstance(loaded.images, np.ndarray)
        is_tabular = isinstance(loaded.images, np.ndarray) and loaded.images.dtype != np.uint8
        drawn = _convert_examples(stack_examples(images), labels, loaded.normalization, is_tabular)
        if not np.array_equal(drawn.labels, np.asarray(loaded.labels)[rows]):
            raise DataError("data.random_labels", type=type(self.dataset).__name__)
        if is_array and {np.asarray(image).shape for image in drawn.images} != {
            np.asarray(loaded.images[0]).shape
        }:
            raise DataError("data.random_shape", expected=np.asarray(loaded.images[0]).shape)
        return Split(
            drawn.images,
            np.asarray(drawn.labels),
            tensors=drawn.tensors,
            normalization=drawn.normalization,
        )


def read_torch_split(source: Any, train: RawSplit | None, as_numbers: bool = False) -> RawSplit:
    """Read `source` once. `train` is the training split, if `source` is its test split."""
    with seed_loading():
        reader = _create_reader(source)
        images, labels = _read_examples(source, reader)
    images = stack_examples(images)
    normalization = None if as_numbers else _find_normalization(source, images, train)
    split = _convert_examples(images, labels, normalization, as_numbers)
    if train is not None:
        return split
    if reader is None:
        log.warning(Message("data.iterable_read_once"))
    elif reader.collate or not is_deterministic(reader.dataset):
        return replace(split, reader=replace(reader, loaded=split))
    return split


@contextmanager
def seed_loading() -> Iterator[None]:
    """Make a Dataset's draws repeatable, and leave the caller's random streams unchanged."""
    torch = sys.modules["torch"]  # the caller has a torch object
    with torch.random.fork_rng([]), RandomStreams(0).activate():
        torch.default_generator.manual_seed(0)
        yield


def _create_reader(source: Any) -> DatasetReader | None:
    """Return None if the items of `source` cannot be read by index."""
    is_loader = is_torch_instance(source, "DataLoader")
    dataset = source.dataset if is_loader else source
    if is_torch_instance(dataset, "IterableDataset") or not hasattr(dataset, "__len__"):
        return None
    if not is_loader:
        return DatasetReader(dataset, range(len(dataset)), None)
    if source.batch_sampler is None:
        keys = list(source.sampler)
        return DatasetReader(dataset, keys, None) if np.ndim(keys[:1]) == 1 else None
    # The recipe shuffles. In the Dataset's order, a seed then gives a plain loop's batches.
    if is_torch_instance(sampler := source.sampler, "SubsetRandomSampler"):
        keys = sorted(map(int, sampler.indices))
    elif is_torch_instance(sampler, "RandomSampler") and len(sampler) == len(dataset):
        keys = list(range(len(dataset)))
    else:
        keys = [key for batch in source.batch_sampler for key in batch]
    is_default = source.collate_fn is sys.modules["torch.utils.data"].default_collate
    return DatasetReader(dataset, keys, None if is_default else source.collate_fn)


def _read_examples(source: Any, reader: DatasetReader | None) -> tuple[Any, ...]:
    """The images and the labels of all items."""
    if reader is None:
        return _unzip_items(_iterate_items(source))
    examples = None if reader.collate else read_in_bulk(reader.dataset, reader.keys)
    return examples or _unzip_items(_read_all_items(source, reader))


def _read_all_items(source: Any, reader: DatasetReader) -> list[Any]:
    rows = range(len(reader.keys))
    size = getattr(source, "batch_size", None) if reader.collate else None
    size = size or 256
    return [item for start in rows[::size] for item in reader.read_items(rows[start:][:size])]


def _iterate_items(source: Any) -> list[Any]:
    is_batched = is_torch_instance(source, "DataLoader") and source.batch_sampler is not None
    return _unbatch_items(list(source)) if is_batched else list(source)


def _unzip_items(items: list[Any]) -> tuple[Any, ...]:
    if not items or not all(isinstance(item, tuple | list) and len(item) == 2 for item in items):
        raise DataError("data.invalid_torch_items")
    return tuple(zip(*items, strict=True))


def _unbatch_items(batches: list[Any]) -> list[Any]:
    pairs = list(zip(*_unzip_items(batches), strict=True))
    if any(len(images) != len(labels) for images, labels in pairs):
        raise DataError("data.invalid_torch_batches")
    return [item for pair in pairs for item in zip(*pair, strict=True)]


def _find_normalization(source: Any, values: Any, train: RawSplit | None) -> Normalization | None:
    """The map from `values` to pixels, or None if they are not float images or it is unknown."""
    hints = find_declared_normalizations(source)
    inherited = train.normalization if train else None
    if not isinstance(values, np.ndarray):  # images of several sizes, or PIL images
        return hints[0] if hints and hasattr(values[0], "shape") else None
    images = view_as_images(values)
    if images is None or not np.isfinite([images.min(), images.max()]).all():
        return None
    found = infer_normalization(images, [*hints, *([inherited] if inherited else [])])
    if found and inherited and str(found) != str(inherited):  # equal to four decimals
        log.warning(Message("data.split_normalizations_differ", train=inherited, test=found))
    if not (found or train):
        low, high = float(images.min()), float(images.max())
        log.warning(Message("data.unknown_normalization", low=low, high=high))
    return found or inherited


def _convert_examples(
    values: Any, labels: Sequence[Any], normalization: Normalization | None, as_numbers: bool
) -> RawSplit:
    if normalization is None:
        return convert_pair((values, labels), as_numbers)
    if not isinstance(values, np.ndarray):
        views = (view_as_images(as_array(image)[None]) for image in values)
        pixels = [
            image if view is None else normalization.to_pixels(view)[0]
            for image, view in zip(values, views, strict=True)
        ]
        return replace(convert_pair((pixels, labels)), normalization=normalization)
    images = view_as_images(values.astype(np.float32, copy=False))
    if images is None:
        return convert_pair((values, labels))
    split = convert_pair((normalization.to_pixels(images), labels))
    return replace(split, tensors=images, normalization=normalization)
