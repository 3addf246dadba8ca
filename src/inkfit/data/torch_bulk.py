"""Reading all items of an in-memory torch Dataset at once, instead of calling it for each index."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
from PIL import Image

from inkfit.data.torch_inspection import is_deterministic, is_torch_instance, split_transform
from inkfit.imaging.ops import Array, as_array

_CHUNK_VALUES = 1 << 18  # the transform's intermediate tensors then fit in cache
_VERIFIED_ITEM_COUNT = 32


def read_in_bulk(dataset: Any, keys: Sequence[Any]) -> tuple[Array, Array] | None:
    """The stacked images and labels at `keys`, or None if they must be read one at a time."""
    if not len(keys) or not is_deterministic(dataset):
        return None
    examples = _read_arrays(dataset, np.asarray(keys))
    if examples is None:
        return None
    # A Dataset's `__getitem__` may do more than its attributes show.
    for row in np.unique(np.linspace(0, len(keys) - 1, _VERIFIED_ITEM_COUNT, dtype=int)):
        item = dataset[keys[row]]
        if len(item) != 2 or not all(
            np.array_equal(as_array(value), array[row])
            for value, array in zip(item, examples, strict=True)
        ):
            return None
    return examples


def _read_arrays(dataset: Any, indices: Array) -> tuple[Array, Array] | None:
    if indices.dtype.kind not in "iu" or indices.ndim != 1:
        return None
    if is_torch_instance(dataset, "Subset"):
        return _read_arrays(dataset.dataset, as_array(dataset.indices)[indices])
    if is_torch_instance(dataset, "TensorDataset") and len(dataset.tensors) == 2:
        images, labels = map(as_array, dataset.tensors)
        return images[indices], labels[indices]
    # torchvision's MNIST, CIFAR and their relatives store pixels as (N, H, W) or (N, H, W, 3).
    if not (hasattr(getattr(dataset, "data", None), "shape") and hasattr(dataset, "targets")):
        return None
    pixels, steps = as_array(dataset.data), split_transform(dataset)
    is_image = pixels.dtype == np.uint8 and pixels.ndim > 2 and pixels.shape[3:] in ((), (3,))
    if steps is None or not is_image:
        return None
    return _transform_images(pixels[indices], *steps), as_array(dataset.targets)[indices]


def _transform_images(pixels: Array, image_steps: list[Any], pixel_steps: list[Any]) -> Array:
    """Apply `image_steps` to each image, and `pixel_steps` to many joined into one tall image."""
    if image_steps:
        pixels = np.stack([_apply_steps(image_steps, image) for image in pixels])
    example = _apply_steps(pixel_steps, pixels[0])
    images = np.empty((len(pixels), *example.shape), example.dtype)  # (N, C, H, W)
    chunk_size = max(_CHUNK_VALUES // example.size, 1)
    for start in range(0, len(pixels), chunk_size):
        rows = slice(start, start + chunk_size)
        joined = _apply_steps(pixel_steps, pixels[rows].reshape(-1, *pixels.shape[2:]))
        images[rows] = joined.reshape(len(joined), -1, *example.shape[1:]).swapaxes(0, 1)
    return images


def _apply_steps(steps: list[Any], pixels: Array) -> Array:
    return as_array(reduce(lambda image, step: step(image), steps, Image.fromarray(pixels)))
