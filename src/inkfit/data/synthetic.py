"""Synthetic handwriting: digits and outliers, rendered from strokes with random variation."""

from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np

from inkfit.imaging.ops import Array
from inkfit.imaging.transforms import InkTransform

DIGITS = tuple("0123456789")

_CANVAS_SIZE = 60
_SUBPIXEL_BITS = 3
_PEN_WIDTHS = (1, 1, 1, 2, 2, 2, 2, 2, 3, 4, 4, 6)


@dataclass(frozen=True)
class Glyph:
    """A symbol as strokes, each (K, 2) control points in a unit square."""

    strokes: tuple[Array, ...]

    @classmethod
    def parse(cls, notation: str) -> "Glyph":
        """Parse `xy` points on a 10x10 grid, y downwards. `/` starts a stroke or a corner.

        A stroke of three or more points is a smooth curve through them.
        """
        strokes = ([divmod(int(xy), 10) for xy in stroke.split()] for stroke in notation.split("/"))
        return cls(tuple(np.array(stroke) / (8, 9) for stroke in strokes))

    def __add__(self, other: "Glyph") -> "Glyph":
        return Glyph(self.strokes + other.strokes)

    def map_to_box(self, left: float, top: float, right: float, bottom: float) -> "Glyph":
        """Return the glyph with its unit square mapped to the box."""
        scale = right - left, bottom - top
        return Glyph(tuple(stroke * scale + (left, top) for stroke in self.strokes))

    def draw(self, count: int, random: np.random.Generator, jitter: float = 0.04) -> Array:
        """Render `count` random variants, white on black: (count, H, W)."""
        curves = self.sample_paths(count, random, jitter)
        all_points = np.concatenate(curves, axis=1)  # (count, samples, 2)
        low = all_points.min(axis=1, keepdims=True)
        extent = np.maximum((all_points - low).max(axis=(1, 2), keepdims=True), 1e-3)
        lines = [
            (((curve - low) / extent * (_CANVAS_SIZE - 12) + 6) * 2**_SUBPIXEL_BITS).astype(
                np.int32
            )
            for curve in curves
        ]
        # The images are stacked vertically, so that one call draws all strokes of a pen width.
        canvas = np.zeros((count * _CANVAS_SIZE, _CANVAS_SIZE), np.uint8)
        for line in lines:
            line[..., 1] += np.arange(count)[:, None] * _CANVAS_SIZE << _SUBPIXEL_BITS
        widths = random.choice(_PEN_WIDTHS, count)
        for width in set(widths.tolist()):
            strokes = [line[index] for index in np.flatnonzero(widths == width) for line in lines]
            cv2.polylines(canvas, strokes, False, 255, width, shift=_SUBPIXEL_BITS)
        return canvas.reshape(count, _CANVAS_SIZE, _CANVAS_SIZE)

    def sample_paths(self, count: int, random: np.random.Generator, jitter: float) -> list[Array]:
        """Sample `count` random pen paths for each stroke: (count, samples, 2)."""
        # Strokes that share a point move together there, so corners stay nearly joined.
        points, point_indices = np.unique(np.concatenate(self.strokes), axis=0, return_inverse=True)
        noise_scale = jitter * random.uniform(0.3, 1.3, (count, 1, 1))
        # Enlarge one half of the symbol and shrink the other.
        warp = 1.3 * jitter * random.normal(size=(count, 1, 2)) * np.sin(np.pi * points)
        moved = points + warp + noise_scale * random.normal(size=warp.shape)
        moved = moved[:, point_indices.ravel()]
        moved += 0.3 * noise_scale * random.normal(size=moved.shape)
        moved @= np.eye(2) + random.normal(size=(count, 2, 2)) * [[0.17, 0.07], [0.15, 0.1]]
        stroke_ends = np.cumsum([len(stroke) for stroke in self.strokes])[:-1]
        curves = [
            _sample_curve(part, noise_scale, random)
            for part in np.split(moved, stroke_ends, axis=1)
        ]
        rounding = sample_sparse_uniform(0.4, count, random) * (noise_scale / 0.05).clip(max=1)
        for index in range(len(curves) - 1):
            before, after = curves[index : index + 2]
            if (self.strokes[index][-1] == self.strokes[index + 1][0]).all():
                _round_corner(before, after, rounding)
            else:  # the pen lifts late on its way to the next stroke
                drag = 0.4 * rounding * sample_sparse_uniform(0.4, count, random)
                before[:, -1:] += drag * (after[:, :1] - before[:, -1:])
        return curves


def sample_sparse_uniform(probability: float, count: int, random: np.random.Generator) -> Array:
    """Sample values that are uniform in (0, 1] with `probability`, else 0: (count, 1, 1)."""
    return (1 - random.random((count, 1, 1)) / probability).clip(min=0)


def _sample_curve(points: Array, noise_scale: Array, random: np.random.Generator) -> Array:
    """Interpolate (count, K, 2) points, adding random curvature, tremor, overshoot and hooks."""
    count = len(points)
    if points.shape[1] == 2:
        length = np.linalg.norm(np.diff(points, axis=1), axis=2, keepdims=True)
        curvature = 0.8 * noise_scale * length * random.normal(size=(count, 1, 2))
        points = np.concatenate(
            [points[:, :1], points.mean(1, keepdims=True) + curvature, points[:, 1:]], 1
        )
    curve = _compute_spline_weights(points.shape[1]) @ points
    curve += (
        0.2
        * noise_scale
        * sample_sparse_uniform(0.3, count, random)
        * random.normal(size=curve.shape)
    )
    endpoints = curve[:, [0, -1]]
    overshoot = (
        30 * noise_scale * random.random((count, 2, 1)) * sample_sparse_uniform(0.4, count, random)
    )
    endpoints += overshoot * (endpoints - curve[:, [2, -3]]).clip(-0.1, 0.1)
    is_hooked = random.random((count, 2, 1)) < [[0.25], [0.1]]
    endpoints += 1.3 * noise_scale * random.normal(size=endpoints.shape) * is_hooked
    return np.concatenate([endpoints[:, :1], curve, endpoints[:, 1:]], axis=1)


def _round_corner(before: Array, after: Array, rounding: Array) -> None:
    """Round the corner where two strokes meet, in place."""
    corner = (before[:, -4:-3] + before[:, -2:-1] + after[:, 1:2] + after[:, 3:4]) / 4
    before[:, -2:] += rounding * (corner - before[:, -2:])
    after[:, :2] += rounding * (corner - after[:, :2])


@cache
def _compute_spline_weights(point_count: int) -> Array:
    """Compute the weights, (samples, point_count), of a Catmull-Rom spline's control points."""
    t = np.linspace(0, 1, 6)[:, None]
    basis = np.hstack([t**0, t, t**2, t**3]) @ np.array(
        [[0, 2, 0, 0], [-1, 0, 1, 0], [2, -5, 4, -1], [-1, 3, -3, 1]]
    )
    padded = np.eye(point_count)[[0, *range(point_count), point_count - 1]]
    return np.concatenate([basis / 2 @ padded[i : i + 4] for i in range(point_count - 1)])


# In the notation of `Glyph.parse`.
_DIGIT_VARIANTS = {
    0: [
        "50 22 15 28 49 77 84 71 50 31", "60 31 24 27 49 67 74 72 41", "41 14 17 49 87 83 50 21",
        "60 31 15 28 59 86 82 51 32 43", "30 13 17 49 77 82 60",
    ],
    1: [
        "50 49", "23 50/50 59", "15 60/60 69", "06 33 60/60 59", "14 42 60/60 49", "32 50/50 59",
        "22 50/50 59/29 89", "23 60/60 59/19 99", "17 50/50 69", "24 60/60 55 69",
        "05 70/70 65 69", "06 42 80/80 74 58 69",
    ],
    2: [
        "22 40 61 63 46 19/19 89", "12 40 71 64 38 19 17 37 69 98", "21 50 71 55 29/29 58 89",
        "10 70/70 19/19 89", "33 22 40 71 64 19/19 38 59 88", "20 51 54 27 29 58 98",
        "21 50 61 46 19/19 99",
    ],
    3: [
        "21 50 71 63 44/44 75 77 49 18", "20 70/70 34/34 65 77 49 18", "20 61 53 34/34 76 68 29",
        "31 50 62 44/44 66 58 39 07", "10 70/70 44/44 75 78 49 19",
    ],
    4: [
        "40 16/16 86/63 69", "60 16/16 86/60 69", "20 15/15 75/70 69", "30 23 25 45 74/72 69",
        "50 16/16 96/54 59", "30 05/05 95/42 49", "50 23 16 46 86/64 69",
        "10 03 15 44 61/61 66 89", "30 15/15 75/53 59",
        "60 31 13 35 64 73/73 66 59", "50 22 24 45 64/63 56 59",
    ],
    5: [
        "30 24/24 53 75 68 49 18/30 80", "30 34/34 65 77 49 18/30 90", "80 30/30 23/23 65 78 49 29",
        "31 24/24 54 66 58 29/41 90", "90 41 33 65 77 49 18", "21 24 56 58 39 08/50 90",
        "20 24/24 54 76 58 29/30 90",
    ],
    6: [
        "60 32 16 28 49 77 65 45 27", "70 41 24 27 49 78 76 55 36 38", "50 24 28 59 77 55 26",
        "71 50 23 17 39 78 76 45 16", "70 25 18 49 67 56 27",
    ],
    7: [
        "10 80/80 39", "10 80/80 39/25 85", "10 70/70 55 49/25 85", "12 10/10 80/80 49/35 85",
        "11 30 51 80/80 49/25 84", "20 70/70 69/35 95", "13 10/10 70/70 69", "11 70/70 59/15 94",
        "31 60/60 49/15 95", "12 30 61 56 49/05 55 95",
    ],
    8: [
        "71 50 21 33 66 68 49 28 36 63 71", "50 31 33 54 73 71 50/54 26 28 59 88 76 54",
        "60 31 33 56 58 39 28 36 63 81", "71 60 51 55 57 39 18 36 65 83",
        "44 41 60 72 44 17 39 57 44", "70 31 23 66 68 49 28 45 81",
    ],
    9: [
        "71 50 21 23 44 72/71 69", "71 50 21 23 44 72/71 76 68 49 18",
        "70 31 13 34 63 70/70 75 59 29", "71 40 22 34 63 71/71 76 59 28 17",
        "61 40 21 23 44 62/61 66 58 39 19", "72 44 23 21 50 72 75 58 29",
        "60 31 23 44 61/61 76 78 49 08", "70 40 11 22 52 71/70 74 59", "61 32 11 40 70 73 49",
    ],
}  # fmt: skip


def get_digit_glyphs(digit: int) -> list[Glyph]:
    """Return the glyph variants of `digit`, the most common one first."""
    return list(map(Glyph.parse, _DIGIT_VARIANTS[digit]))


def generate_digits(
    count: int, transform: InkTransform, random: np.random.Generator
) -> tuple[Array, Array]:
    """Generate about `count` digits and their labels, with each variant equally often."""
    variants = [(digit, glyph) for digit in _DIGIT_VARIANTS for glyph in get_digit_glyphs(digit)]
    repeat_count = max(1, count // len(variants))
    images = np.concatenate(
        [glyph.draw(repeat_count, random, jitter=0.06) for _, glyph in variants]
    )
    return transform.frame_batch(images), np.repeat([digit for digit, _ in variants], repeat_count)


def generate_outliers(
    count: int, transform: InkTransform, random: np.random.Generator
) -> tuple[Array, Array]:
    """Generate about `count` symbols that belong to no class, and a label of 0 for each."""
    repeat_count = max(2, count // 500)  # sampling a glyph is slower than rendering it
    glyphs = [sample_glyph(random) for _ in range(max(1, count // repeat_count))]
    images = np.concatenate([glyph.draw(repeat_count, random) for glyph in glyphs])
    return transform.frame_batch(images), np.zeros(len(images), int)


def sample_glyph(random: np.random.Generator) -> Glyph:
    """Sample a random symbol: bars, a curve, a closed shape, or two of those side by side."""
    if random.random() < 0.8:
        return Glyph(tuple(_sample_strokes(random, max_count=5)))
    first, second = (Glyph(tuple(_sample_strokes(random, max_count=3))) for _ in range(2))
    if random.random() < 0.5:
        return first.map_to_box(0, 0, 0.45, 1) + second.map_to_box(0.55, 0, 1, 1)
    return first.map_to_box(0, 0, 1, 0.45) + second.map_to_box(0, 0.55, 1, 1)


def _sample_strokes(random: np.random.Generator, max_count: int) -> list[Array]:
    selector = random.random()
    if selector < 0.55:
        return [
            stroke
            for _ in range(random.integers(2, max_count + 1))
            for stroke in sample_bar(random)
        ]
    extra_strokes = [
        stroke for _ in range(random.integers(max_count // 2 + 1)) for stroke in sample_bar(random)
    ]
    if selector < 0.8:
        return [random.random((random.integers(3, max_count + 4), 2)), *extra_strokes[:1]]
    corner_count = random.integers(3, 8)
    angles = (
        np.arange(corner_count) + random.uniform(-0.2, 0.2, corner_count)
    ) / corner_count + random.random()
    ring = np.stack([np.cos(2 * np.pi * angles), np.sin(2 * np.pi * angles)], axis=1)
    ring = 0.5 + ring * random.uniform(0.25, 0.5, 2)
    ring = np.concatenate([ring, ring[:1]])
    sides = [ring] if random.random() < 0.35 else [ring[i : i + 2] for i in range(corner_count)]
    return [*sides, *extra_strokes]


def sample_bar(random: np.random.Generator) -> list[Array]:
    """Sample a horizontal, vertical or diagonal stroke, a corner or a ring, on a 5x5 grid."""
    (x0, x1), (y0, y1) = random.permuted(np.tile(np.arange(5) / 4, (2, 1)), axis=1)[:, :2].tolist()
    selector = random.random()
    if selector < 0.12:  # most scripts' main strokes span the symbol
        x0, x1 = 0, 1
    if 0.3 <= selector < 0.45:
        y0, y1 = 0, 1
    horizontal, vertical = np.array([[x0, y0], [x1, y0]]), np.array([[x1, y0], [x1, y1]])
    if selector < 0.6:
        return [horizontal] if selector < 0.3 else [vertical]
    if selector < 0.8:
        return [horizontal, vertical]
    if selector < 0.95:
        return [np.array([[x0, y0], [x1, y1]])]
    angles = np.linspace(0, 2 * np.pi, 7)
    return [np.array([x0, y0]) + 0.22 * np.stack([np.cos(angles), np.sin(angles)], axis=1)]
