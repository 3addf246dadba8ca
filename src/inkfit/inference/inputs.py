"""Interpreting the input of `Model.predict`: one image, a batch, or flattened images."""

import math
from collections.abc import Sequence
from numbers import Real

import numpy as np

from inkfit.errors import ImageError
from inkfit.imaging.decode import ImageLike
from inkfit.imaging.ops import Array, as_array, to_channels_last, to_uint8
from inkfit.imaging.transforms import Transform

_MAX_ASPECT_RATIO = 16  # width / height; a wider 2-D array is a batch of flattened images


def unflatten_images[T](inputs: T, transform: Transform) -> T | Array:
    """Reshape flat rows, (784,) or (N, 784), to the model's shape. Return other inputs as is."""
    is_row = isinstance(inputs, list | tuple) and len(inputs) > 0 and isinstance(inputs[0], Real)
    if not is_row and not hasattr(inputs, "shape"):
        return inputs
    array, shape = as_array(inputs), transform.shape
    if array.ndim not in (1, 2) or array.shape == shape:
        return inputs
    if array.shape[-1] != math.prod(shape):
        if transform.takes_images:
            _reject_flattened_images(array, shape)
        return inputs
    if not transform.takes_images:
        return array.reshape(*array.shape[:-1], *shape)
    if array.ndim == 2 and _is_single_image(array, shape):
        return inputs
    images = _reshape_rows(array.reshape(-1, array.shape[-1]), shape)
    return images[0] if array.ndim == 1 else images


def convert_to_batch(inputs: object, transform: Transform) -> Array | Sequence[ImageLike] | None:
    """Return `inputs` as a batch, or None if it is a single input."""
    if not isinstance(inputs, list | tuple) and not hasattr(inputs, "shape"):
        return None
    if not transform.takes_images:
        rows = as_array(inputs)
        return rows.astype(np.float32) if rows.shape[1:] == transform.shape else None
    if isinstance(inputs, list | tuple):
        return inputs
    array = as_array(inputs)
    if array.ndim == 3 and array.shape[2] > 4 and _is_grayscale_batch(array, transform.shape):
        array = array[..., None]
    if array.ndim == 4 and not len(array):
        return []
    return to_channels_last(to_uint8(array)) if array.ndim == 4 and array.size else None


def _reshape_rows(rows: Array, shape: tuple[int, ...]) -> Array:
    """Reshape (N, values) to (N, H, W, C). torch flattens by channel, and NumPy by pixel."""
    height, width, channels = shape
    interleaved = rows.reshape(-1, *shape)
    if channels == 1 or not len(rows):
        return interleaved
    planar = rows.reshape(-1, channels, height, width).transpose(0, 2, 3, 1)
    # In the correct layout, neighbouring pixels are similar.
    return min(
        planar,
        interleaved,
        key=lambda images: sum(_compute_variation(images[:64], axis) for axis in (1, 2)),
    )


def _is_single_image(array: Array, shape: tuple[int, ...]) -> bool:
    """Whether `array` is one greyscale image whose width equals a flattened image's length."""
    if array.shape[1] > _MAX_ASPECT_RATIO * len(array):
        return False
    # An image's row resembles the next row. A flattened image resembles itself, shifted by a width.
    unflattened = _reshape_rows(array[:256], shape)
    return _compute_variation(array, 0) < 0.5 * _compute_variation(unflattened, 1)


def _reject_flattened_images(array: Array, shape: tuple[int, ...]) -> None:
    """Raise for flat rows of the wrong length, which would pass as one very wide image."""
    length = array.shape[-1]
    is_square = any(math.isqrt(length // count) ** 2 * count == length for count in (1, 3))
    if array.ndim == 1 or (is_square and length >= 64 and length > _MAX_ASPECT_RATIO * len(array)):
        raise ImageError("inference.flattened_size", expected=math.prod(shape), shape=array.shape)


def _compute_variation(values: Array, axis: int) -> float:
    """The mean absolute difference between neighbours along `axis`."""
    differences = np.abs(np.diff(values.astype(np.float32), axis=axis))
    return float(differences.sum() / max(differences.size, 1))


def _is_grayscale_batch(planes: Array, shape: tuple[int, ...]) -> bool:
    """Whether (N, H, W) is N greyscale images, rather than one channels-first image."""
    if len(planes) not in (3, 4):
        return len(planes) > 1
    # The channels of one image are correlated.
    nonconstant = [plane.ravel() for plane in planes if plane.min() < plane.max()]
    is_uncorrelated = len(nonconstant) > 2 and np.abs(np.corrcoef(nonconstant)).min() < 0.9
    return bool(is_uncorrelated and (*planes.shape[1:], 1) == shape)
