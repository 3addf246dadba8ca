"""Conversion of arrays and tensors to the images, or features, and labels of a split."""

import math
from typing import Any

import numpy as np

from inkfit.data.dataset import RawSplit
from inkfit.errors import DataError, ImageError
from inkfit.i18n import Message
from inkfit.imaging.ops import (
    Array,
    as_array,
    infer_pixel_scale,
    remove_alpha,
    to_channels_last,
    to_uint8,
)


def build_raw_split(
    images: Array, labels: Array, location: str, as_numbers: bool = False
) -> RawSplit:
    """Convert an array of examples and an array of labels to a split."""
    return RawSplit(convert_array(images, location, as_numbers), _flatten_labels(labels, location))


def convert_array(images: Array, location: str, as_numbers: bool = False) -> Array:
    """Convert pixels to uint8 (N, H, W, C), and any other numbers to float32."""
    if images.dtype.kind not in "biuf" or images.ndim == 0 or images.size == 0:
        raise DataError(
            "data.non_numeric_array", location=location, dtype=images.dtype, shape=images.shape
        )
    if images.dtype.kind == "f" and not np.isfinite([images.min(), images.max()]).all():
        raise DataError("data.non_finite_array", location=location)
    images = images.reshape(-1, 1) if images.ndim == 1 else images
    side = math.isqrt(images.shape[1])
    is_flat_image = side**2 == images.shape[1] and (
        side == 28 or (side >= 8 and images.dtype == np.uint8)
    )
    if as_numbers or infer_pixel_scale(images) is None or (images.ndim == 2 and not is_flat_image):
        return np.array(images, np.float32)
    try:
        batch = to_channels_last(images.reshape(-1, side, side) if images.ndim == 2 else images)
        batch = to_uint8(batch)
    except ImageError as error:
        raise DataError("data.invalid_image_array", location=location, error=error) from error
    if batch.shape[3] in (2, 4):
        batch = np.stack([np.atleast_3d(remove_alpha(image)) for image in batch])
    return np.require(batch, requirements=["C", "W"])


def _flatten_labels(labels: Array, location: str) -> Array:
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and labels.dtype.kind in "biuf" and (labels.sum(axis=1) == 1).all():
        labels = labels.argmax(axis=1)  # one-hot
    if labels.ndim != 1 or labels.dtype.kind not in "biufUSO":
        raise DataError(
            "data.invalid_label_array", location=location, dtype=labels.dtype, shape=labels.shape
        )
    return labels


def stack_examples(images: Any) -> Any:
    """Convert `images` to one array or, if they are not arrays of one shape, to a list."""
    if not isinstance(images, list | tuple):
        return as_array(images)
    if all(isinstance(image, list | tuple) or hasattr(image, "shape") for image in images):
        images = [as_array(image) for image in images]
        if len({image.shape for image in images}) == 1:
            return np.stack(images)
    return list(images)


def convert_pair(source: Any, as_numbers: bool = False) -> RawSplit:
    """Convert (images, labels), each an array, a tensor or a list."""
    images, labels = source
    if isinstance(labels, list | tuple):
        labels = [as_array(label) for label in labels]
    images, labels = stack_examples(images), as_array(labels)
    if isinstance(images, np.ndarray):
        return build_raw_split(images, labels, Message("data.in_memory"), as_numbers)
    return RawSplit(images, _flatten_labels(labels, Message("data.in_memory")))
