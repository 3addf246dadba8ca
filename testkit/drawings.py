"""Drawing symbols from stroke templates, on plain, ruled or photographed paper."""

import cv2
import numpy as np

from inkfit.imaging.transforms import InkTransform

_ANGLES = np.linspace(0, 2 * np.pi, 24)
_CIRCLE = np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], axis=1) / 2 + 0.5
_THREE = [
    (0.2, 0.1), (0.5, 0), (0.75, 0.1), (0.78, 0.3), (0.45, 0.48),
    (0.8, 0.6), (0.82, 0.85), (0.5, 1), (0.18, 0.9),
]  # fmt: skip

# Strokes in a unit square.
STROKES = {
    "circle": [_CIRCLE],
    "cross": [[(0, 0), (1, 1)], [(1, 0), (0, 1)]],
    "triangle": [[(0.5, 0), (1, 1), (0, 1), (0.5, 0)]],
    "square": [[(0, 0), (1, 0), (1, 1), (0, 1), (0, 0)]],
    "left": [[(1, 0.5), (0, 0.5)], [(0.35, 0.2), (0, 0.5), (0.35, 0.8)]],
    "right": [[(0, 0.5), (1, 0.5)], [(0.65, 0.2), (1, 0.5), (0.65, 0.8)]],
    "3": [_THREE],
    "7": [[(0.15, 0), (0.85, 0), (0.4, 1)]],
    "+": [[(0, 0.5), (1, 0.5)], [(0.5, 0), (0.5, 1)]],
    "=": [[(0, 0.3), (1, 0.3)], [(0, 0.7), (1, 0.7)]],
    "÷": [[(0, 0.5), (1, 0.5)], [(0.5, 0.1), (0.5, 0.11)], [(0.5, 0.89), (0.5, 0.9)]],
    "가": [[(0, 0.2), (0.45, 0.2), (0.1, 0.8)], [(0.75, 0), (0.75, 1)], [(0.75, 0.5), (1, 0.5)]],
}


def generate_strokes(name, seed):
    """Return a symbol's strokes under a small random skew, or unskewed if `seed` is None."""
    skew = np.eye(2) + (0 if seed is None else np.random.default_rng(seed).normal(0, 0.06, (2, 2)))
    return [(np.array(stroke) - 0.5) @ skew + 0.5 for stroke in STROKES[name]]


def draw_strokes(page, name, left, top, size, pen=3, ink=(20, 20, 20), seed=None):
    lines = [
        (stroke * size + (left, top)).round().astype(np.int32)
        for stroke in generate_strokes(name, seed)
    ]
    return cv2.polylines(page, lines, False, ink, pen, cv2.LINE_AA)


def create_paper(width, height, color=(255, 255, 255)):
    return np.full((height, width, 3), color, np.uint8)


def draw_symbol(name, seed=None, side=96, ground=(255, 255, 255), **pen):
    return draw_strokes(
        create_paper(side, side, ground), name, side / 5, side / 5, side * 0.6, seed=seed, **pen
    )


def generate_noise_image(random, size, grid_size=8, high=256, offset=0):
    """Return a photo-like RGB image of `size` (width, height), upsampled from a random grid."""
    grid = random.integers(0, high, (grid_size, grid_size, 3), np.uint8) + np.uint8(offset)
    return cv2.resize(grid, size)


def compute_similarity(first, second):
    """Return the correlation of two preprocessed images, maximized over one-pixel shifts."""
    transform = InkTransform.from_size(28)
    first, second = (cv2.GaussianBlur(transform(image), (0, 0), 0.8) for image in (first, second))
    return cv2.matchTemplate(first, second[1:-1, 1:-1], cv2.TM_CCOEFF_NORMED).max()


def simulate_photo(page, shadow=0.5):
    height, width = page.shape[:2]
    edge = np.arange(width) + 0.5 * np.arange(height)[:, None] > 0.75 * width
    illumination = np.linspace(0.9, 0.7, width) * cv2.GaussianBlur(1.0 - shadow * edge, (0, 0), 2)
    noise = np.random.default_rng(0).normal(0, 3, page.shape)
    return (page * illumination[..., None] + noise).clip(0, 255).astype(np.uint8)


def create_ruled_paper(color=(150, 180, 230), tilt=0, squared=False, side=400, gap=60):
    page = create_paper(side, side)
    for offset in range(25, side, gap):
        cv2.line(page, (0, offset), (side, offset + tilt), color, 2, cv2.LINE_AA)
        if squared:
            cv2.line(page, (offset, 0), (offset - tilt, side), color, 2, cv2.LINE_AA)
    return page


def draw_sheet(name, rows=4, columns=6, step=130):
    page = create_paper(step * columns + 100, step * rows + 100)
    for index in range(rows * columns):
        draw_strokes(
            page, name, 70 + index % columns * step, 70 + index // columns * step, 65, 4, seed=index
        )
    return simulate_photo(page, 0.3)
