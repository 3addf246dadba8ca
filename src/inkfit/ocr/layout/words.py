"""Grouping the components of a page's ink into words."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import cv2
import numpy as np

from inkfit.imaging.components import estimate_text_height
from inkfit.imaging.geometry import Box, compute_box_distances, group_lines, union_boxes
from inkfit.imaging.ops import Array
from inkfit.imaging.segmentation import is_speck
from inkfit.ocr.layout import constants
from inkfit.ocr.layout.rules import Rule
from inkfit.ocr.layout.writing import Writing


@dataclass(frozen=True, eq=False)
class Word:
    """Components with no clear gap among them."""

    indices: Array  # (N,) into the page's components, from the left
    boxes: Array  # (N, 4)

    @classmethod
    def merge(cls, words: Iterable["Word"]) -> Self:
        indices, boxes = map(
            np.concatenate, zip(*((w.indices, w.boxes) for w in words), strict=True)
        )
        order = np.argsort(boxes[:, 0])
        return cls(indices[order], boxes[order])

    @cached_property
    def box(self) -> Box:
        return union_boxes(self.boxes)

    @property
    def width(self) -> int:
        return self.box[2] - self.box[0]

    @cached_property
    def height(self) -> float:
        """That of digits and capitals, among points and small letters."""
        heights = np.sort(self.boxes[:, 3] - self.boxes[:, 1])
        return float(heights[int(0.8 * len(heights))])

    @property
    def x(self) -> float:
        return (self.box[0] + self.box[2]) / 2

    @cached_property
    def y(self) -> float:
        """The middle of the tall components, which commas and tails do not move."""
        top, bottom = self.boxes[:, 1::2].T
        return float(np.average((top + bottom) / 2, weights=(bottom - top) ** 2))

    @cached_property
    def gaps(self) -> Array:
        """(N - 1,) the blank width before each component but the first."""
        gaps: Array = self.boxes[1:, 0] - np.maximum.accumulate(self.boxes[:-1, 2])
        return gaps

    def split(self, is_boundary: Array) -> list["Word"]:
        """Split at the `gaps` that the mask selects."""
        starts = np.flatnonzero(is_boundary) + 1
        return list(map(Word, np.split(self.indices, starts), np.split(self.boxes, starts)))


Line = list[Word]  # from the left


def find_lines(words: Sequence[Word], height: float) -> list[Line]:
    """Sort words into lines, from the top."""
    if not words:
        return []
    groups = group_lines(stack_boxes(words), np.array([word.y for word in words]), height)
    return [[words[index] for index in group] for group in groups]


def get_level(line: Line) -> float:
    return float(np.median([word.y for word in line]))


def stack_boxes(words: Sequence[Word]) -> Array:
    return np.reshape([word.box for word in words], (-1, 4))


def find_runs(writing: Writing, max_gap: float, separators: Sequence[Rule] = ()) -> list[Word]:
    """Join components whose gap is under `max_gap` of their own height, so that sizes may mix."""
    boxes = writing.components.boxes
    heights = (boxes[:, 3] - boxes[:, 1])[:, None]
    reach = max_gap / 2 * heights.clip(max=constants.MAX_SYMBOL_HEIGHT * writing.height)
    # The middle thirds of a line's symbols overlap, while their tails may reach the next line.
    bands = np.rint((boxes + reach * [-1, 0, 1, 0] + heights * [0, 0.33, 0, -0.33]).clip(0) / 2)
    canvas = np.zeros(np.add(writing.darkness.shape, 4) // 2, np.uint8)
    for left, top, right, bottom in bands.astype(int).tolist():
        canvas[top : bottom + 1, left:right] = 1
    for x, top, bottom, _ in (np.reshape(separators, (-1, 4)) // 2).astype(int).tolist():
        canvas[top:bottom, x] = 0
    x, y = ((boxes[:, :2] + boxes[:, 2:]) // 4).T
    labels = cv2.connectedComponents(canvas)[1]
    run_ids = np.where(labels[y, x] > 0, labels[y, x], labels[y, x + 1])
    run_ids = np.where(run_ids > 0, run_ids, -1 - np.arange(len(boxes)))
    order = np.lexsort((boxes[:, 0], run_ids))
    groups = np.split(order, np.flatnonzero(np.diff(run_ids[order])) + 1)
    return [Word(indices, boxes[indices]) for indices in groups if len(indices)]


def find_words(writing: Writing, separators: Sequence[Rule]) -> list[Word]:
    """Give points, signs and fragments to the run beside them, and drop the specks."""
    runs, size = find_runs(writing, constants.WORD_GAP, separators), writing.height
    rule_x, rule_top, rule_bottom, _ = np.reshape(separators, (-1, 4)).T
    words: list[Word] = []
    all_boxes, all_heights = np.empty((len(runs), 4)), np.empty(len(runs))
    for run in sorted(runs, key=lambda run: -run.height):
        box, boxes, heights = np.array(run.box), all_boxes[: len(words)], all_heights[: len(words)]
        width, height = box[2:] - box[:2]
        distances = compute_box_distances(boxes, box)
        overlaps = np.minimum(boxes[:, 3], box[3]) - np.maximum(boxes[:, 1], box[1])
        heights = heights.clip(max=constants.MAX_SYMBOL_HEIGHT * size)
        is_sign = height < constants.MAX_SIGN_HEIGHT * heights
        is_sign &= width < constants.MAX_SIGN_WIDTH * heights
        is_sign &= overlaps > -constants.MAX_SIGN_OFFSET * heights
        is_sign &= distances < constants.COLUMN_GAP * heights
        is_hanging = (box[1] > boxes[:, 1] + heights / 2) & (overlaps > -0.1 * heights)  # a comma
        is_hanging &= width < constants.MAX_COMMA_WIDTH * heights
        is_sign |= is_hanging & (distances < constants.WORD_GAP * heights)
        # Such as the lower letters of a Hangul syllable, or the detached bar of a 5.
        merged_heights = boxes[:, 3] - boxes[:, 1] + height - overlaps
        is_fragment = (distances < constants.FRAGMENT_GAP * size) & (
            (overlaps > 0.8 * height) | (merged_heights < constants.MAX_SYLLABLE_HEIGHT * size)
        )
        separator_xs = rule_x[(rule_top < run.y) & (run.y < rule_bottom)]
        hosts = [
            index
            for index in np.flatnonzero(is_sign | is_fragment).tolist()
            if not ((separator_xs - run.x) * (separator_xs - words[index].x) < 0).any()
        ]
        if hosts:
            # A comma may be nearer to the line below than to the symbol that it follows.
            host = hosts[(distances - 3 * overlaps.clip(max=0))[hosts].argmin()]
            is_between = boxes[hosts, 2].min() < box[0] < boxes[hosts, 0].max()
            if is_between or not is_speck(writing.components, run.indices, words[host].indices):
                words[host] = Word.merge([words[host], run])
                all_boxes[host] = words[host].box
        elif _is_word(run, writing):
            all_boxes[len(words)], all_heights[len(words)] = box, estimate_text_height(run.boxes)
            words.append(run)
    return words


def _is_word(run: Word, writing: Writing) -> bool:
    height, is_detected = (run.box[3] - run.box[1]) / writing.height, is_text(run, writing)
    if height > constants.MIN_SYMBOL_HEIGHT:
        return is_detected or height < 2 * constants.MAX_SYMBOL_HEIGHT
    is_small_print = is_detected and len(run.indices) > 2
    return is_small_print or is_dash(run, writing.height)


def is_text(word: Word, writing: Writing) -> bool:
    """Whether the text detector marked any of it."""
    return bool(writing.is_detected[word.indices].any())


def is_dash(word: Word, text_height: float) -> bool:
    height = word.box[3] - word.box[1]
    is_flat = height < constants.MIN_SYMBOL_HEIGHT * text_height and word.width > 2 * height
    return (
        is_flat and len(word.indices) == 1 and word.width > constants.MIN_DASH_WIDTH * text_height
    )


def split_phrases(line: Sequence[Word]) -> list[Word]:
    """Join a line's words, and split it where a gap is clearly wider than its usual ones."""
    whole = Word.merge(line)
    heights = {index: word.height for word in line for index in word.indices.tolist()}
    sizes = np.array([heights[index] for index in whole.indices.tolist()])
    gaps = whole.gaps / np.maximum(sizes[1:], sizes[:-1])
    usual_gap = np.percentile(gaps[gaps > 0], 25) if (gaps > 0).any() else 0
    return whole.split(gaps > np.clip(usual_gap + 0.7, constants.SPACE_GAP, constants.CERTAIN_GAP))
