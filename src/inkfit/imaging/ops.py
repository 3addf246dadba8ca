"""Array operations on images: conversion to uint8 with channels last, resizing and features."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from inkfit.errors import ImageError

# OpenCV's annotations give its results no single dtype, so comments carry dtypes and shapes.
Array = NDArray[Any]

_CHANNEL_COUNTS = (1, 2, 3, 4)
_TOLERANCE = 1e-3  # for rounding errors at the ends of a pixel range
_HOG_GRID_SIZE = 6


def as_array(values: Any) -> Array:
    """Convert an array, a nested list, or a tensor on any device."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.float() if values.is_floating_point() else values
    return np.asarray(values)


def infer_pixel_scale(values: Array) -> float | None:
    """The factor that scales `values` to 0..255, or None if they are outside every pixel range."""
    if values.dtype == np.uint8:
        return 1.0
    if values.dtype == np.uint16:
        return 1 / 257 if values.max() > 255 else 1.0
    min_value, max_value = float(values.min()), float(values.max())
    if not -_TOLERANCE <= min_value <= max_value <= 255 + _TOLERANCE:
        return None
    return 255.0 if is_unit_range(max_value) else 1.0


def is_unit_range(max_value: float) -> bool:
    """Whether pixels up to `max_value` are in 0..1, rather than 0..255."""
    return max_value <= 1 + _TOLERANCE


def to_uint8(values: Array) -> Array:
    """Convert pixels in 0..1, 0..255 or 16 bits."""
    if values.dtype == np.uint8:
        return values
    if values.dtype.kind not in "biuf":
        raise ImageError("imaging.invalid_dtype", dtype=str(values.dtype))
    scale = infer_pixel_scale(values)
    if scale is None:
        raise ImageError(
            "imaging.invalid_range", minimum=float(values.min()), maximum=float(values.max())
        )
    pixels = np.empty(values.shape, np.uint8)
    for start in range(0, len(values), 4096):  # in chunks, to keep the float copy small
        chunk = values[start : start + 4096].astype(np.float32) * scale
        pixels[start : start + 4096] = np.rint(chunk).clip(0, 255)
    return pixels


def to_channels_last(batch: Array) -> Array:
    """Convert (N, H, W), (N, C, H, W) or (N, H, W, C) to (N, H, W, C)."""
    if batch.ndim == 3:
        return batch[..., None]
    if batch.ndim == 4 and batch.shape[3] in _CHANNEL_COUNTS:
        return batch
    if batch.ndim == 4 and batch.shape[1] in _CHANNEL_COUNTS:
        return batch.transpose(0, 2, 3, 1)
    raise ImageError("imaging.invalid_channels", shape=batch.shape[1:])


def remove_alpha(pixels: Array) -> Array:
    """Composite (H, W, 1 to 4) on a contrasting background, as grey (H, W) or RGB (H, W, 3)."""
    channels = pixels.shape[2]
    color = np.ascontiguousarray(pixels[..., 0] if channels < 3 else pixels[..., :3])
    if channels in (1, 3) or pixels[..., -1].min() == 255:
        return color
    alpha = np.ascontiguousarray(pixels[..., -1])
    opaque_mask = (alpha > alpha.max() // 2).view(np.uint8)
    is_light_ink = opaque_mask.any() and cv2.minMaxLoc(to_grey(color), opaque_mask)[0] > 170
    opacity = alpha if color.ndim == 2 else cv2.merge([alpha] * 3)
    if is_light_ink:  # composite on black, because it would be invisible on white
        return cv2.multiply(color, opacity, scale=1 / 255)
    return cv2.bitwise_not(cv2.multiply(~color, opacity, scale=1 / 255))


def to_grey(pixels: Array) -> Array:
    """Convert grey or RGB to (H, W)."""
    return pixels if pixels.ndim == 2 else cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)


def resize_image(pixels: Array, height: int, width: int) -> Array:
    """Resize. Downscaling averages over areas, which preserves thin strokes."""
    if pixels.shape[:2] == (height, width):
        return pixels
    is_downscaling = height * width < pixels.shape[0] * pixels.shape[1]
    interpolation = cv2.INTER_AREA if is_downscaling else cv2.INTER_LINEAR
    return cv2.resize(pixels, (width, height), interpolation=interpolation)


def resize_longer_side(pixels: Array, side: int) -> Array:
    """Resize the longer side to `side`, keeping the aspect ratio."""
    height, width = pixels.shape[:2]
    scale = side / max(height, width)
    return resize_image(pixels, max(1, round(height * scale)), max(1, round(width * scale)))


def compute_max_value(pixels: Array) -> int:
    return int(cv2.norm(pixels, cv2.NORM_INF))  # a third of the cost of `max` on a small image


def threshold_image(pixels: Array, threshold: float) -> Array:
    """1 where a pixel exceeds `threshold` and 0 elsewhere, as uint8."""
    return cv2.threshold(pixels, threshold, 1, cv2.THRESH_BINARY)[1]


def label_regions(mask: Array) -> tuple[int, Array, Array, Array]:
    """OpenCV's connected components of a mask: their count, labels, statistics and centres."""
    count, labels, statistics, centres = cv2.connectedComponentsWithStats(mask.view(np.uint8))
    return count, labels, statistics, centres


def get_border_pixels(pixels: Array) -> Array:
    """The first and last rows and columns, concatenated."""
    return np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])


def normalize_rows(rows: Array) -> Array:
    """L2-normalize along the last axis, so that dot products are cosine similarities."""
    normalized: Array = rows / (np.linalg.norm(rows, axis=-1, keepdims=True) + 1e-6)
    return normalized


def compute_hog_features(images: Array) -> Array:
    """Histograms of oriented gradients of grey images, with four bins, as unit vectors."""
    rows = []
    for image in images:
        blurred = cv2.GaussianBlur(image.astype(np.float32), (0, 0), 1.2)
        magnitude, angle = cv2.cartToPolar(
            cv2.Sobel(blurred, -1, 1, 0), cv2.Sobel(blurred, -1, 0, 1)
        )
        histograms = magnitude[..., None] * np.cos(
            2 * angle[..., None] - np.arange(4) * np.pi / 2
        ).clip(0)
        histograms = cv2.GaussianBlur(histograms, (0, 0), 1.5)[2:-2, 2:-2]
        rows.append(
            cv2.resize(
                histograms, (_HOG_GRID_SIZE, _HOG_GRID_SIZE), interpolation=cv2.INTER_AREA
            ).ravel()
        )
    return normalize_rows(np.stack(rows))
