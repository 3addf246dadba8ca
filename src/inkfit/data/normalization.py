"""The affine map between a torch Dataset's values and pixel levels, and its inference."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from inkfit.imaging.ops import Array, infer_pixel_scale, to_channels_last

_SAMPLE_VALUES = 1 << 20
_LEVEL_TOLERANCE = 0.02  # far above float32's rounding error at level 255
_MIN_SIDE, _FLAT_SIDE = 8, 28
_CHUNK_VALUES = 1 << 17  # the float copies then fit in cache


@dataclass(frozen=True)
class Normalization:
    """value = (level - mean) / std, for levels in 0..255, with one entry or one per channel."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def from_arrays(cls, mean: Array, std: Array) -> Self:
        pairs = list(
            zip(*(a.ravel().tolist() for a in np.broadcast_arrays(mean, std)), strict=True)
        )
        return cls(*zip(*(pairs[:1] if len(set(pairs)) == 1 else pairs), strict=True))

    def scale_by(self, factor: float) -> Self:
        return self.from_arrays(factor * np.array(self.mean), factor * np.array(self.std))

    def to_levels(self, images: Array) -> Array:
        """Convert (N, H, W, C) values to levels, neither rounded nor clipped."""
        levels: Array = images * np.array(self.std, np.float32) + np.array(self.mean, np.float32)
        return levels

    def to_pixels(self, images: Array) -> Array:
        """Convert (N, H, W, C) values to uint8."""
        pixels = np.empty(images.shape, np.uint8)
        chunk_size = max(_CHUNK_VALUES // math.prod(images.shape[1:]), 1)
        for start in range(0, len(images), chunk_size):
            rows = slice(start, start + chunk_size)
            pixels[rows] = np.rint(self.to_levels(images[rows])).clip(0, 255)
        return pixels

    def __str__(self) -> str:
        mean, std = ([round(value / 255, 4) for value in row] for row in (self.mean, self.std))
        return f"mean={mean}, std={std}"


UNIT_RANGE = Normalization((0.0,), (255.0,))  # as after ToTensor
_LEVELS = Normalization((0.0,), (1.0,))

# These locate level 0 even if the data has no black or no white pixel.
_COMMON_NORMALIZATIONS = (
    Normalization((0.5,), (0.5,)).scale_by(255),
    Normalization((0.1307,), (0.3081,)).scale_by(255),  # MNIST
    Normalization((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)).scale_by(255),  # ImageNet
)


def view_as_images(values: Array) -> Array | None:
    """View float `values` as grey or RGB (N, H, W, C), or return None for another shape."""
    if values.dtype.kind != "f" or not values.size:
        return None
    if values.shape[1:] == (_FLAT_SIDE**2,):
        return values.reshape(-1, _FLAT_SIDE, _FLAT_SIDE, 1)
    if values.ndim != 3 and not (values.ndim == 4 and {1, 3} & {*values.shape[1::2]}):
        return None
    images = to_channels_last(values)
    is_image = images.shape[3] in (1, 3) and min(images.shape[1:3]) >= _MIN_SIDE
    return images if is_image else None


def infer_normalization(images: Array, hints: Sequence[Normalization]) -> Normalization | None:
    """Find the map from float (N, H, W, C) `images` to levels, trying `hints` first."""
    sample = images[:: max(images.size // _SAMPLE_VALUES, 1)]
    hints = [hint for hint in hints if len(hint.mean) in (1, images.shape[3])]
    for candidate in (*hints, UNIT_RANGE, _LEVELS, *_COMMON_NORMALIZATIONS):
        if _gives_whole_levels(candidate, sample):
            return candidate
    scale = infer_pixel_scale(images)
    if scale == 255 and not hints:
        return UNIT_RANGE
    for axes in ((0, 1, 2, 3), (0, 1, 2)):  # one map for all channels, then one for each
        candidate = _fit_level_grid(sample, images.min(axes).ravel(), images.max(axes).ravel())
        if _gives_whole_levels(candidate, sample):
            return candidate
    # Noise or interpolation was applied, so only the range remains as evidence.
    common = [c for c in _COMMON_NORMALIZATIONS if _starts_at_black(c, sample)]
    for candidate in (*hints, *common, UNIT_RANGE):
        if _gives_pixel_range(candidate, sample):
            return candidate
    return None if scale is None else _LEVELS


def _gives_whole_levels(normalization: Normalization, sample: Array) -> bool:
    if len(normalization.mean) not in (1, sample.shape[3]):
        return False
    levels = normalization.to_levels(sample)
    return bool(np.abs(levels - np.rint(levels).clip(0, 255)).max() < _LEVEL_TOLERANCE)


def _starts_at_black(normalization: Normalization, sample: Array) -> bool:
    """Whether the lowest level is 0 and the highest is at most 255, as after interpolation."""
    if len(normalization.mean) not in (1, sample.shape[3]):
        return False
    levels = normalization.to_levels(sample)
    return bool(abs(levels.min()) < _LEVEL_TOLERANCE and levels.max() < 255 + _LEVEL_TOLERANCE)


def _gives_pixel_range(normalization: Normalization, sample: Array) -> bool:
    """Whether most values, and the mean of nearly every image, are near 0..255."""
    distances = normalization.to_levels(sample) / 255 - 0.5  # from mid grey
    is_mean_in_range = np.abs(distances.mean((1, 2, 3))) < 0.55
    return bool(is_mean_in_range.mean() > 0.95 and (np.abs(distances) < 0.75).mean() > 0.65)


def _fit_level_grid(sample: Array, minima: Array, maxima: Array) -> Normalization:
    """Map each minimum to level 0, and each smallest gap between values to whole levels."""
    stds = []
    for values, span in zip(sample.reshape(-1, len(minima)).T, maxima - minima, strict=True):
        gaps = np.diff(np.unique(values))
        gaps = gaps[gaps > span / 512]  # smaller ones are rounding errors
        step_count = min(round(span / gaps.min()), 255) if len(gaps) else 255
        stds.append(255 // step_count * step_count / (float(span) or 1))
    return Normalization.from_arrays(-minima * np.array(stds), np.array(stds))
