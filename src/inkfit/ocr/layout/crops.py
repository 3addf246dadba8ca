"""Cutting each word or cell out of the rectified page, as one clean line of writing."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from inkfit.imaging.components import estimate_stroke_width
from inkfit.imaging.geometry import Box
from inkfit.imaging.ops import Array, threshold_image
from inkfit.ocr.document import Grid, TextCrop
from inkfit.ocr.layout import constants
from inkfit.ocr.layout.grid import WordGrid
from inkfit.ocr.layout.isolation import IsolatedWord, isolate_word
from inkfit.ocr.layout.rectification import Rectifier
from inkfit.ocr.layout.rules import create_kernel
from inkfit.ocr.layout.words import Word, find_lines
from inkfit.ocr.layout.writing import Writing

_MIN_STRUCK_FRACTION = 0.6  # of a row's non-empty cells
_MIN_LINK_DARKNESS = 0.3  # of a symbol's usual darkness, where the ink finder broke it
_MAX_SYMBOL_ASPECT = 0.8  # width divided by height


@dataclass(frozen=True)
class Cropper:
    writing: Writing
    rectifier: Rectifier
    page_shape: tuple[int, ...]

    def crop_word(self, word: Word) -> TextCrop:
        box = self.to_page_box(word.box)
        ink, pixels = _assemble_lines([isolate_word(word, self.writing)], word.height)
        # An image of one number is often cropped to its ink, but a page's edge cuts a word.
        is_page = len(self.writing.view) > 4 * word.height
        is_cut = min(*box[:2], self.page_shape[1] - box[2], self.page_shape[0] - box[3]) <= 1
        return TextCrop(ink, box, word.height, is_page and is_cut, box, pixels=pixels)

    def crop_grid(self, grid: WordGrid) -> tuple[Grid, list[Box]]:
        """The crop of each cell, and the boxes of the cells that hold two lines of writing."""
        corners = self.rectifier.to_page(np.dstack(np.meshgrid(grid.xs, grid.ys)))
        rows, multiline_boxes = [], []
        for row, cells in enumerate(grid.cells):
            heights = [word.height for cell in cells for word in cell]
            height = max(float(np.median(heights or 0)), self.writing.height / 2)
            crops = []
            for column, words in enumerate(cells):
                box = _get_bounds(corners[row : row + 2, column : column + 2])
                if not words:
                    crops.append(TextCrop(None, box, height))
                    continue
                lines = _split_lines(words, self.writing.darkness, height)
                is_multiline = len(lines) > 1 and row > 0  # a heading often wraps
                multiline_boxes += [box] * is_multiline
                is_ambiguous = is_multiline or (row, column) in grid.ambiguous
                crops.append(self._crop_cell(lines, box, height, is_ambiguous))
            rows.append(crops)
        return _mark_struck_rows(rows), multiline_boxes

    def to_page_box(self, box: Box) -> Box:
        return _get_bounds(self.rectifier.get_page_corners(box))

    def _crop_cell(
        self, lines: list[Word], box: Box, height: float, is_ambiguous: bool
    ) -> TextCrop:
        parts = []
        for line in lines:
            part, touches_circle = _remove_circle(isolate_word(line, self.writing), height)
            is_ambiguous |= touches_circle
            parts.append(part)
        ink, pixels = _assemble_lines(parts, height)
        ink_box = self.to_page_box(Word.merge(lines).box)
        is_struck = any(part.is_struck for part in parts)
        return TextCrop(ink, box, height, is_ambiguous, ink_box, pixels=pixels, is_struck=is_struck)


def _split_lines(words: list[Word], darkness: Array, height: float) -> list[Word]:
    """The parts of a fraction, of a syllable or of one broken symbol stay above one another."""
    lines = list(map(Word.merge, find_lines(words, height)))
    is_line = [line.height > constants.MIN_SYMBOL_HEIGHT * height for line in lines]
    if len(lines) == 1 or not all(is_line):
        return [Word.merge(words)]
    left, top, right, bottom = (whole := Word.merge(words)).box
    profile = darkness[top:bottom, left:right].max(axis=1)
    is_connected = profile[2:-2].min(initial=255) > _MIN_LINK_DARKNESS * np.median(profile)
    is_narrow = max(line.width for line in lines) < (bottom - top) * _MAX_SYMBOL_ASPECT
    is_single = all(len(line.indices) <= 2 for line in lines)
    return [whole] if is_connected and is_narrow and is_single else lines


def _mark_struck_rows(rows: Grid) -> Grid:
    """A row is struck if most of its cells are. Lines through many rows are the paper's own."""
    flags = [[crop.is_struck for crop in row if crop.ink is not None] for row in rows]
    is_struck = [sum(row) >= max(_MIN_STRUCK_FRACTION * len(row), 2) for row in flags]
    is_paper = sum(map(any, flags)) > len(rows) / 2
    return [
        [replace(crop, is_struck=flag and not is_paper) for crop in row]
        for row, flag in zip(rows, is_struck, strict=True)
    ]


def _get_bounds(points: Array) -> Box:
    points = points.reshape(-1, 2)
    left, top, right, bottom = (
        np.rint([*points.min(axis=0), *points.max(axis=0)]).astype(int).tolist()
    )
    return left, top, right, bottom


def _get_ink_region(ink: Array) -> tuple[slice, slice]:
    left, top, width, height = cv2.boundingRect(ink)
    return slice(top, top + height), slice(left, left + width)


def _assemble_lines(lines: Sequence[IsolatedWord], height: float) -> tuple[Array, Array]:
    """`TextCrop.ink` and `TextCrop.pixels`: the lines side by side, with their middles level."""
    boxes = [cv2.boundingRect(line.ink) for line in lines]
    margin = max(round(constants.CROP_MARGIN * height), 1)
    row_count = max(max(box[3] for box in boxes), round(height / 2)) + 2 * margin
    parts = []
    for line, (left, top, width, ink_height) in zip(lines, boxes, strict=True):
        rows = np.arange(row_count) + top - (row_count - ink_height) // 2
        columns = np.arange(left - margin, left + width + margin)
        # Beyond the page's edge there is only paper.
        border = np.dstack([np.zeros_like(line.ink), line.paper])
        padded = np.pad(border, ((1, 1), (1, 1), (0, 0)), "edge")
        padded[1:-1, 1:-1] = np.dstack([line.ink, line.grey])
        parts.append(padded.take(rows + 1, 0, mode="clip").take(columns + 1, 1, mode="clip"))
    both: Array = np.hstack(parts)  # (H, W, 2)
    is_blank = ~both[..., 0].any(axis=0, keepdims=True)
    distances = cv2.distanceTransform(is_blank.view(np.uint8), cv2.DIST_L1, 3)[0]
    both = both[:, distances <= max(constants.MAX_CROP_GAP * height / 2, margin)]
    ink, pixels = both[..., 0].copy(), both[..., 1].copy()
    return ink[_get_ink_region(ink)].copy(), pixels


def _remove_circle(word: IsolatedWord, height: float) -> tuple[IsolatedWord, bool]:
    """The word without any circle around it, and whether the circle touched it."""
    region, ink = _get_ink_region(word.ink), np.zeros_like(word.ink)
    ink[region], is_touching = _find_circled_ink(word.ink[region], height)
    is_circle = cv2.dilate(word.ink - ink, create_kernel(3, 3)) > 0
    return replace(word, ink=ink, grey=np.where(is_circle, word.paper, word.grey)), is_touching


def _find_circled_ink(ink: Array, height: float) -> tuple[Array, bool]:
    """What is inside a circle, if there is one, and whether the circle touched it."""
    if min(ink.shape) < 0.9 * height or len(ink) < 16:
        return ink, False
    outlines = cv2.findContours(ink, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    hull = max(map(cv2.convexHull, outlines), key=cv2.contourArea)
    if cv2.contourArea(hull) < 0.5 * ink.size or (len(outlines) > 1 and len(ink) < 1.2 * height):
        return ink, False
    inside = np.pad(cv2.fillConvexPoly(np.zeros_like(ink), hull, (1,)), 1)
    depth = cv2.distanceTransform(inside, cv2.DIST_L2, 3)[1:-1, 1:-1]
    rim = 1.5 * estimate_stroke_width(threshold_image(ink, 100)) + 1
    if rim > 0.3 * len(ink):  # a bold or blurred symbol
        return ink, False
    rim = min(rim, 0.16 * len(ink))
    outline = cv2.dilate(ink, create_kernel(5, 5))[(depth > 0) & (depth < 2)]
    # The waist of an 8 is inside its outline too, but is not as tall as a character.
    is_filled = ((ink > 100) & (depth > 1.5 * rim)).any(axis=1).mean() > 0.35
    core: Array = ink * (depth > rim)
    is_touching = bool((core[depth < rim + 1] > 100).any())
    is_round = np.count_nonzero(outline) > 0.75 * outline.size
    if not (is_round and is_filled) or (is_touching and len(ink) < 1.25 * height):
        return ink, False
    labels = cv2.connectedComponents(threshold_image(core, 0))[1]
    core *= np.isin(labels, labels[depth > 1.5 * rim])  # the rest are fragments of the circle
    return core, is_touching
