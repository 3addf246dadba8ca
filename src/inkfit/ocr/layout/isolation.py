"""Isolating one word's ink from the rules, the paper and the other words around it.

The ink finder omits some points and strokes, so it only locates the word. The ink itself is the
page's darkness.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from inkfit.imaging.components import estimate_stroke_width
from inkfit.imaging.geometry import Box
from inkfit.imaging.ops import Array, label_regions, to_grey
from inkfit.ocr.layout import constants
from inkfit.ocr.layout.rules import compute_darkness, create_kernel, estimate_paper, open_lines
from inkfit.ocr.layout.words import Word
from inkfit.ocr.layout.writing import MIN_DARK_INK, Writing

# Fractions of the pen's darkness.
_MIN_INK, _MIN_POINT, _MIN_STROKE = 0.2, 0.45, 0.6
_MIN_POINT_AREA = 0.005  # of the square of the text height


@dataclass(frozen=True)
class IsolatedWord:
    """Arrays of one shape (H, W), which extend beyond the word on each side."""

    ink: Array  # uint8: 0 on paper, 255 at the pen's usual darkness
    grey: Array  # uint8: the page, without other words and vertical rules
    paper: Array  # uint8: the page without any ink
    is_struck: bool  # a long line runs through the middle of the word


def isolate_word(word: Word, writing: Writing) -> IsolatedWord:
    height = max(word.height, writing.height)
    margin = round(constants.CONTEXT_MARGIN * height)
    x, y = (max(edge - margin, 0) for edge in word.box[:2])
    region = np.s_[y : word.box[3] + margin, x : word.box[2] + margin]
    top, bottom = word.box[1] - y, word.box[3] - y
    box = word.box[0] - x, top, word.box[2] - x, bottom
    grey, labels = to_grey(writing.view[region]), writing.components.labels[region]
    is_own = np.isin(labels, writing.components.ids[word.indices], kind="table")
    is_own[:top] = is_own[bottom:] = False  # a component may be shared with the next row
    is_other = (writing.mask[region] > 0) & ~is_own
    paper = estimate_paper(grey, height)  # blurred bold print is solid for most of its height
    darkness = compute_darkness(grey, paper)
    pen = _get_quantile(darkness[is_own], 0.85)
    finder_ink: Array = writing.components.ink[region] * is_own
    if pen < MIN_DARK_INK:  # light text on a dark fill
        return IsolatedWord(finder_ink, ~finder_ink, np.full_like(grey, 255), is_struck=False)

    horizontal, is_struck = _find_horizontal_lines(darkness, box, pen, height)
    vertical = _find_vertical_lines(darkness, bottom - top, pen, height)
    ink: Array = _remove_line(_remove_line(darkness, horizontal, pen, 0), vertical, pen, 1)
    is_line = cv2.max(horizontal, vertical) > _MIN_INK * pen
    ink[is_own] = darkness[is_own]
    distances, other_distances = map(_compute_distances, (is_own, is_other))
    is_free = (distances > 3) & (other_distances > 3)
    noise = 1.5 * _get_quantile(ink[is_free], 0.95) if is_free.any() else 0
    # Relative to the stroke beside it, pencil counts as well as print, and a blur does not.
    is_ink: Array = ink > cv2.dilate(ink, create_kernel(5, 5)) // 3
    is_ink &= is_own | (ink > max(noise, _MIN_INK * pen))
    is_ink &= (distances <= other_distances) & _find_own_side(vertical, box, pen)
    is_ink = _select_marks(ink * is_ink, is_own, is_line, box, pen, height)
    ink = cv2.convertScaleAbs(ink * (is_ink if is_ink.any() else is_own), alpha=255 / pen)
    if not ink.any():
        ink = finder_ink

    is_foreign = (other_distances < np.minimum(distances, 4)) | (vertical > _MIN_INK * pen)
    is_foreign &= cv2.dilate(ink, create_kernel(3, 3)) == 0
    return IsolatedWord(ink, np.where(is_foreign, paper, grey), paper, is_struck)


def _get_quantile(values: Array, fraction: float) -> float:
    """Several times as fast as `np.quantile`, on a few thousand bytes."""
    return float(np.sort(values, kind="stable")[int(fraction * len(values))])


def _compute_distances(mask: Array) -> Array:
    return cv2.distanceTransform((~mask).view(np.uint8), cv2.DIST_L2, 3)


def _find_horizontal_lines(
    darkness: Array, box: Box, pen: float, height: float
) -> tuple[Array, bool]:
    """The darkness of all lines but a short strike-through, and whether there is a long one."""
    left, top, right, bottom = box
    lines: Array = open_lines(darkness, constants.MIN_RULE_LENGTH * height, axis=0)
    is_dark = lines > _MIN_STROKE * pen / 2
    count, labels, stats, centres = label_regions(is_dark)
    starts, ends = stats[:, 0], stats[:, 0] + stats[:, 2]
    is_central = np.abs(centres[:, 1] - (top + bottom) / 2) < 0.3 * max(bottom - top, height)
    is_central[0] = False
    is_long = (starts <= 1) | (ends >= lines.shape[1] - 1)
    is_long &= (starts < left - height / 2) | (ends > right + height / 2)
    is_struck = any(
        lines[labels == index].max() > _MIN_STROKE * pen
        for index in range(count)
        if is_central[index] and is_long[index] and starts[index] < left and ends[index] > right
    )
    is_kept = (is_central & ~is_long).view(np.uint8).take(labels)
    lines[cv2.dilate(is_kept, create_kernel(3, 3)) > 0] = 0
    return lines, is_struck


def _find_vertical_lines(darkness: Array, word_height: int, pen: float, height: float) -> Array:
    """The darkness of the lines that are clearly taller than the word, even if they lean."""
    length = max(constants.MIN_RULE_LENGTH * height, word_height + constants.WORD_GAP * height)
    pieces = open_lines(darkness, constants.MIN_STROKE_HEIGHT * height, axis=1)
    is_dark = (pieces > _MIN_INK * pen).view(np.uint8)
    _, labels, stats, _ = label_regions(is_dark)
    is_long = (stats[:, 3] > length + height / 2) & (stats[:, 2] < constants.WORD_GAP * height)
    return cv2.max(open_lines(darkness, length, axis=1), pieces * is_long.take(labels))


def _remove_line(darkness: Array, line: Array, pen: float, axis: int) -> Array:
    """Subtract a `line` that runs along `axis`, and restore the strokes that cross it."""
    rest = cv2.subtract(darkness, cv2.convertScaleAbs(line, alpha=1.3))
    if not axis:
        # `open_lines` dilates the line by one pixel, which covers an adjacent stroke: a 2's base.
        core: Array = cv2.convertScaleAbs(cv2.erode(line, create_kernel(3, 1)), alpha=1.15)
        exact = cv2.divide(cv2.subtract(darkness, core), np.maximum(~core, 128), scale=255)
        is_near = cv2.dilate(rest, create_kernel(5, 9)) > _MIN_POINT * pen
        rest = np.where(is_near & (exact > _MIN_POINT * pen), exact, rest)
    across = create_kernel(9, 1)
    bridges = cv2.morphologyEx(rest, cv2.MORPH_CLOSE, across.T if axis else across)
    restored: Array = np.where(bridges > _MIN_POINT * pen, darkness, rest)
    return restored


def _find_own_side(vertical: Array, box: Box, pen: float) -> Array:
    """(W,) the columns that no vertical rule separates from the word."""
    left, top, right, bottom = box
    is_rule = vertical[(top + bottom) // 2] > _MIN_POINT * pen
    is_rule[left:right] = False
    counts = is_rule.cumsum()
    is_own_side: Array = counts == counts[left]
    return is_own_side


def _select_marks(
    ink: Array,
    is_own: Array,
    is_line: Array,
    box: Box,
    pen: float,
    height: float,
) -> Array:
    """The mask of the components of `ink` that are the word's strokes, points and signs."""
    mask = ink > 0
    count, labels, stats, _ = label_regions(mask)
    near_line = cv2.dilate(is_line.view(np.uint8), create_kernel(3, 3))
    own_counts, line_counts, dark_counts = (
        np.bincount(labels[mask], values[mask], count)
        for values in (is_own, near_line, ink > _MIN_POINT * pen)
    )
    reach = height * np.array(constants.INK_REACH)
    left, top, right, bottom = np.rint(box + reach * [-1, -1, 1, 1]).clip(0).astype(int).tolist()
    starts, ends, areas = stats[:, :2], stats[:, :2] + stats[:, 2:4], stats[:, 4]
    is_inside = ((starts >= (left, top)) & (ends <= (right, bottom))).all(axis=1)
    # A minus sign stands further from its number than a point does.
    is_minus = (stats[:, 2] > 2 * stats[:, 3]) & (stats[:, 2] > constants.MIN_DASH_WIDTH * height)
    is_minus &= (starts[:, 0] > 0) & (left <= ends[:, 0]) & (ends[:, 0] <= box[0] + height / 4)
    is_minus &= (top <= starts[:, 1]) & (ends[:, 1] < box[3] - height / 4)
    is_inside |= is_minus
    is_between = (starts[:, 0] > box[0]) & (ends[:, 0] < box[2])
    is_remnant = (line_counts > 0.6 * areas) & ~(is_between & (stats[:, 2] < height / 3))
    # On dotted or dirty paper, a point must be larger than the specks further away.
    specks = np.sort(dark_counts[~is_inside & (own_counts == 0) & (line_counts == 0)])
    # Between two digits, a point may be no wider than a fine pen's stroke.
    stroke_width = estimate_stroke_width(((ink > _MIN_POINT * pen) & is_own).view(np.uint8))
    min_area = np.where(is_between, max(stroke_width**2 / 2, 2), np.inf)
    min_area = min_area.clip(max=_MIN_POINT_AREA * height**2)
    min_area = min_area.clip(min=1.5 * specks[-3] if len(specks) > 2 else 0)
    # A point may be raised to the middle of the line, but not to its top.
    is_low = ends[:, 1] > box[1] + height / 4
    is_plausible = is_low | is_between | (stats[:, 2:4].max(axis=1) > height / 4)
    # A crease, or print from the other side, may be as tall as a symbol but is fainter.
    peak_counts = np.bincount(labels[ink > _MIN_STROKE * pen], minlength=count)
    is_plausible &= (stats[:, 3] < constants.MIN_SYMBOL_HEIGHT * height) | (peak_counts > areas / 5)
    is_kept = (own_counts > 0) | (is_inside & is_plausible & ~is_remnant & (dark_counts > min_area))
    selected: Array = np.zeros_like(mask)
    selected[top:bottom, left:right] = is_kept.take(labels[top:bottom, left:right])
    selected |= (is_kept & is_minus).take(labels)
    return selected
