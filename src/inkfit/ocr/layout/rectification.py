"""Undoing a page's tilt, perspective and curl, so that its rows and columns are straight.

The evidence is pairs of points that should be level, or plumb: the ends of straight lines, and
neighbouring words. One smooth displacement for each axis is fitted to them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np
from numpy.polynomial.legendre import legvander

from inkfit.imaging.geometry import Box
from inkfit.imaging.ops import Array, resize_image
from inkfit.ocr.layout.text_map import TextMap

# Of the rectified page, in pixels. A small page can afford the larger text.
_MIN_TEXT_HEIGHT, _MAX_TEXT_HEIGHT, _SMALL_AREA, _MAX_AREA = 26, 48, 400_000, 3_000_000
_MAX_UPSCALE = 2.5
_MAP_STEP = 8  # pixels between the points at which the map is computed
_DEGREES = 4, 2  # of the displacement, along the lines that it straightens and across them

# The expected error of each kind of evidence, in text heights.
_LINE_ERROR, _ROW_ERROR, _COLUMN_ERROR = 0.05, 0.2, 0.8
_MIN_LINE_LENGTH, _MAX_LINK_LENGTH = 3, 20
_LINE_SCALES = 0.8, 0.3  # a dotted rule is continuous only at the second
_MAX_SLOPE = 0.3  # of evidence, after the rotation


@dataclass(frozen=True)
class Displacement:
    """A polynomial of (x, y) that is added to y. It is constant outside `bounds`."""

    bounds: Array  # (2, 2): the minimum and the maximum point
    coefficients: Array

    @classmethod
    def fit(cls, pairs: Array, errors: Array, bounds: Array) -> Self:
        """Robust ridge regression that makes both points of `pairs`, (N, 2, 2), level."""
        terms = _compute_terms(pairs[:, 1], bounds) - _compute_terms(pairs[:, 0], bounds)
        rises = pairs[:, 1, 1] - pairs[:, 0, 1]
        orders = np.add.outer(np.arange(_DEGREES[0]), np.arange(_DEGREES[1] + 1)).ravel()
        prior = np.diag((0.03 * np.ptp(bounds[:, 0]) * 0.35**orders) ** -2)
        coefficients = np.zeros(len(orders))
        for tolerance in (128, 48, 16, 8, 4, 3):  # outliers lose their weight gradually
            residuals = (rises + terms @ coefficients) / (tolerance * errors)
            weighted = terms.T / errors**2 / (1 + residuals**2) ** 2
            coefficients = np.linalg.solve(weighted @ terms + prior, -weighted @ rises)
        return cls(bounds, coefficients)

    def __call__(self, points: Array) -> Array:
        displacements: Array = _compute_terms(points, self.bounds) @ self.coefficients
        return displacements


def _compute_terms(points: Array, bounds: Array) -> Array:
    x, y = (np.interp(points[..., axis], bounds[:, axis], (-1, 1)) for axis in (0, 1))
    # Only the terms that vary with x straighten a line.
    terms = legvander(x, _DEGREES[0])[..., 1:, None] * legvander(y, _DEGREES[1])[..., None, :]
    return terms.reshape(*x.shape, _DEGREES[0] * (_DEGREES[1] + 1))


class Rectifier:
    """Maps between a page and its rectified view, in which the text has a standard height."""

    def __init__(self, text: TextMap, page_shape: tuple[int, ...]) -> None:
        self._page_scale = max(page_shape[:2]) / max(text.grey.shape)
        height, lines = text.text_height, _detect_lines(text)
        angle = _estimate_angle(lines, text)
        self._rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        lines, centres = lines @ self._rotation, text.rectangles[:, :2] @ self._rotation
        baselines = _get_baselines(text) @ self._rotation
        paper = cv2.findContours(text.paper, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
        outline = np.vstack(paper)[:, 0] @ self._rotation
        points = np.vstack([*lines, *baselines, centres]) if len(centres) else outline
        bounds = np.array([points.min(axis=0) - height, points.max(axis=0) + height])

        rows = np.vstack([baselines, _link_neighbours(centres, height)])
        self._dy = _fit_axis(lines, rows, _ROW_ERROR, bounds, height)
        columns = _link_neighbours(centres[:, ::-1], 2 * height)
        self._dx = _fit_axis(lines[..., ::-1], columns, _COLUMN_ERROR, bounds[:, ::-1], height)

        outline = outline + self._compute_offsets(outline)
        self._origin, extent = (
            outline.min(axis=0) - height / 4,
            np.ptp(outline, axis=0) + height / 2,
        )
        small_zoom, max_zoom = ((area / extent.prod()) ** 0.5 for area in (_SMALL_AREA, _MAX_AREA))
        zoom = np.clip(small_zoom, _MIN_TEXT_HEIGHT / height, _MAX_TEXT_HEIGHT / height)
        self._zoom = float(min(zoom, max_zoom, _MAX_UPSCALE * self._page_scale))
        self.text_height = height * self._zoom  # an estimate, in the view's pixels
        width, height = (extent * self._zoom // _MAP_STEP + 1).astype(int).tolist()
        grid = (np.dstack(np.meshgrid(np.arange(width), np.arange(height))) + 0.5) * _MAP_STEP
        coarse_map = self.to_page(grid).astype(np.float32)
        self._map = cv2.resize(coarse_map, None, fx=_MAP_STEP, fy=_MAP_STEP)  # (H, W, 2)
        self._page_shape = page_shape[:2]

    def to_page(self, points: Array) -> Array:
        """Convert (..., 2) points of the view to the page's pixels."""
        source = target = points / self._zoom + self._origin
        for _ in range(4):  # the offsets depend on the point that is sought
            source = target - self._compute_offsets(source)
        page_points: Array = source @ self._rotation.T * self._page_scale
        return page_points

    def get_page_corners(self, box: Box) -> Array:
        """As `to_page`, but faster, for the corners of a box inside the view: (2, 2, 2)."""
        left, top, right, bottom = box
        corners: Array = self._map[np.ix_([top, bottom - 1], [left, right - 1])]
        return corners

    def rectify(self, image: Array, fill: Sequence[float] = (0,)) -> Array:
        """Resample the page, or a mask of it at any resolution. `fill` is the colour beyond it."""
        if (zoom := self._zoom / self._page_scale) < 0.7 and image.shape[:2] == self._page_shape:
            image = resize_image(image, *(max(round(zoom * side), 1) for side in image.shape[:2]))
        scale = max(image.shape[:2]) / max(self._page_shape)
        xs, ys = cv2.split(self._map * np.float32(scale) - 0.5)
        return cv2.remap(image, xs, ys, cv2.INTER_LINEAR, borderValue=fill)

    def _compute_offsets(self, points: Array) -> Array:
        return np.stack([self._dx(points[..., ::-1]), self._dy(points)], axis=-1)


def _fit_axis(
    lines: Array, links: Array, link_error: float, bounds: Array, height: float
) -> Displacement:
    pairs = np.vstack([lines, links])
    errors = height * np.repeat([_LINE_ERROR, link_error], [len(lines), len(links)])
    run, rise = np.abs(pairs[:, 1] - pairs[:, 0]).T
    is_level = rise < _MAX_SLOPE * run
    return Displacement.fit(pairs[is_level], errors[is_level], bounds)


def _detect_lines(text: TextMap) -> Array:
    """The ends of the straight lines on the paper, such as rules: (N, 2, 2)."""
    fine, coarse = (_detect_segments(text, scale) for scale in _LINE_SCALES)
    fine_length, coarse_length = (np.abs(np.diff(lines, axis=1)).sum() for lines in (fine, coarse))
    return coarse if coarse_length > 1.5 * fine_length else fine


def _detect_segments(text: TextMap, scale: float) -> Array:
    segments = cv2.createLineSegmentDetector(cv2.LSD_REFINE_NONE, scale).detect(text.grey)[0]
    lines = np.reshape([] if segments is None else segments, (-1, 2, 2))
    x, y = lines.mean(axis=1).astype(int).clip(0, np.subtract(text.grey.shape[::-1], 1)).T
    is_long = np.hypot(*(lines[:, 1] - lines[:, 0]).T) > _MIN_LINE_LENGTH * text.text_height
    selected: Array = lines[is_long & (text.paper[y, x] > 0)]
    return selected


def _get_baselines(text: TextMap) -> Array:
    """The ends of each long core: (N, 2, 2)."""
    x, y, length, thickness, angle = text.rectangles.T
    centres, reach = np.stack([x, y], 1), length / 2 * np.array([np.cos(angle), np.sin(angle)])
    is_long = length > np.maximum(_MIN_LINE_LENGTH * text.text_height, 4 * thickness)
    baselines: Array = np.stack([centres - reach.T, centres + reach.T], 1)[is_long]
    return baselines


def _link_neighbours(centres: Array, height: float, max_slope: float = 0.06) -> Array:
    """Pair each word with the next one to its right: (N, 2, 2)."""
    pairs = []
    for centre in centres[:: len(centres) // 500 + 1]:
        dx, dy = (centres - centre).T
        is_in_row = (dx > height) & (np.abs(dy) < 0.6 * height + max_slope * dx)
        distances = np.where(is_in_row, dx + 4 * np.abs(dy), np.inf)
        if distances.min() < _MAX_LINK_LENGTH * height:
            pairs.append((centre, centres[distances.argmin()]))
    return np.reshape(pairs, (-1, 2, 2))


def _estimate_angle(lines: Array, text: TextMap) -> float:
    """The most common direction of lines and rows, in radians from -45 to 45 degrees."""
    links = _link_neighbours(text.rectangles[:, :2], text.text_height, _MAX_SLOPE)
    pairs = np.vstack([lines, _get_baselines(text), links])
    dx, dy = (pairs[:, 1] - pairs[:, 0]).T
    weights = np.hypot(dx, dy) * np.repeat([1, 0.3], [len(pairs) - len(links), len(links)])
    degrees = np.rint(np.degrees(np.arctan2(dy, dx)) + 45).astype(int) % 90
    votes = np.bincount(degrees, weights, 90).astype(float)
    votes[45] += 4 * text.text_height  # a little evidence does not justify a rotation
    return float(np.radians(np.convolve(votes, np.hanning(9), "same").argmax() - 45))
