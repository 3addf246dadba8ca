"""Filling a detected layout with a PDF's own text, so that only the other ink is recognized."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby, pairwise
from statistics import median

import cv2
import numpy as np

from inkfit.imaging.geometry import Box, union_boxes
from inkfit.imaging.ops import Array
from inkfit.imaging.pdf_text import CHECK_MARK, TextLayer, Word, compute_overlaps, get_region
from inkfit.ocr.detection import Block, PageLayout, detect_layout
from inkfit.ocr.document import TextCrop
from inkfit.ocr.orientation import detect_upright_layout

_MIN_INK_CONTRAST = 30  # of 255
_MIN_BODY_CHARACTERS = 100  # fewer may be a scanner's stamp on a sideways page
_MIN_COMB_LENGTH = 3
_MAX_LINE_HEIGHT = 50  # pixels; a field's rectangle may be many lines high

# In units of the text's line height.
_MAX_STROKE_WIDTH = 0.4
_MIN_MARK_SIZE = 0.3
_MIN_RULE_LENGTH = 3


def detect_layout_with_text(pixels: Array, layer: TextLayer) -> PageLayout:
    """Detect the layout, and set the `text` of each crop whose ink `layer` accounts for."""
    graphics_ink, writing = _find_ink(layer)
    rotation = _infer_rotation(layer, writing)
    layout = detect_upright_layout(pixels) if rotation is None else detect_layout(pixels, rotation)
    graphics_ink, writing = (np.rot90(m, -layout.rotation // 90) for m in (graphics_ink, writing))
    words = [_rotate_word(word, layout.rotation, pixels.shape) for word in layer.words]
    fields = [_rotate_word(field, layout.rotation, pixels.shape) for field in layer.fields]

    crops = _CropIndex(layout.blocks)
    for word in words:
        crops.assign_word(word)
    for field in fields:
        crops.assign_field(replace(field, angle=0))

    def fill_crop(crop: TextCrop) -> TextCrop:
        if crop not in crops.words:
            return crop
        if crop.ink is not None and get_region(writing, _get_ink_box(crop)).any():
            # Recognition sees only the words among the crop's ink.
            ink_boxes = np.array([_get_ink_box(crop)])
            crops.unassigned += [
                word
                for word in crops.words[crop]
                if word.text and not compute_overlaps(word.box, ink_boxes).any()
            ]
            return crop
        return replace(crop, text=_join_words(crops.words[crop], graphics_ink))

    blocks = [
        replace(block, rows=[list(map(fill_crop, row)) for row in block.rows])
        for block in layout.blocks
    ]
    blocks = [b for b in blocks if b.is_table or any(crop.text != "" for crop in b.rows[0])]
    added = sorted(map(_build_line, _group_lines(crops.unassigned)), key=_get_top)
    return replace(layout, blocks=list(heapq.merge(blocks, added, key=_get_top)))


class _CropIndex:
    """A page's crops, and the words that are assigned to each."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        rows = [(row, block.is_table) for block in blocks for row in block.rows]
        self._crops = [crop for row, _ in rows for crop in row]
        lengths = [len(row) for row, _ in rows]
        heights = [max(crop.box[3] - crop.box[1] for crop in row) for row, _ in rows]
        self._row_indices = np.repeat(np.arange(len(rows)), lengths)
        self._row_heights = np.repeat(heights, lengths)
        self._is_cell = np.repeat(np.array([is_table for _, is_table in rows], bool), lengths)
        self._has_ink = np.array([crop.ink is not None for crop in self._crops], bool)
        self._boxes = np.reshape([crop.box for crop in self._crops], (-1, 4))
        self._ink_boxes = np.reshape(list(map(_get_ink_box, self._crops)), (-1, 4))
        # The list is empty for a crop that holds only part of a word assigned to another.
        self.words: dict[TextCrop, list[Word]] = {}
        self.unassigned: list[Word] = []

    def assign_word(self, word: Word, is_field: bool = False) -> None:
        """Assign `word` whole, so that a number is never split, to the crop it overlaps most."""
        left, top, right, bottom = word.box
        ink_overlaps = compute_overlaps(word.box, self._ink_boxes) * self._has_ink
        for index in np.flatnonzero(ink_overlaps):
            self.words.setdefault(self._crops[index], [])
        scores = 2 * ink_overlaps + compute_overlaps(word.box, self._boxes)
        if not scores.any():  # it may belong to a line, as a dash that detection missed does
            reach = word.line_box[3] - word.line_box[1]
            extended = left - reach, top, right + reach, bottom
            scores = compute_overlaps(extended, self._boxes) * ~self._is_cell
        if not is_field:  # a watermark belongs to none of the rows that it crosses
            scores = scores * (min(right - left, bottom - top) < 2 * self._row_heights)
        if scores.any():
            self.words.setdefault(self._crops[scores.argmax()], []).append(word)
        elif word.text:
            self.unassigned.append(word)

    def assign_field(self, field: Word) -> None:
        """Distribute a value over the crops in its rectangle, since its words have no boxes."""
        areas = (self._ink_boxes[:, 2:] - self._ink_boxes[:, :2]).prod(axis=1)
        is_inside = self._has_ink & (2 * compute_overlaps(field.box, self._ink_boxes) > areas)
        indices = [i for i in np.flatnonzero(is_inside) if not self.words.get(self._crops[i])]
        by_crop = [[index] for index in indices]
        by_row = [list(row) for _, row in groupby(indices, self._row_indices.__getitem__)]
        lines = [line for line in field.text.splitlines() if line.strip()]
        is_in_one_cell = self._is_cell[indices].sum() < 2
        for texts, groups in (
            (field.text.split(), by_crop),
            (lines, by_row if is_in_one_cell else []),
        ):
            if len(texts) == len(groups) > 1:
                for text, group in zip(texts, groups, strict=True):
                    box = union_boxes(self._ink_boxes[group])
                    self.assign_word(Word(text, box, box), is_field=True)
                return
        if is_in_one_cell:  # otherwise only recognition can tell which cell has which text
            self.assign_word(field, is_field=True)


def _get_top(block: Block) -> int:
    return min(crop.box[1] for crop in block.rows[0])


def _get_ink_box(crop: TextCrop) -> Box:
    return crop.ink_box or crop.box


def _find_ink(layer: TextLayer) -> tuple[Array, Array]:
    """Two masks: all ink of `layer.graphics`, and the writing that `layer` has no text for."""
    boxes = [word.line_box for word in layer.words or layer.fields]
    line_height = median(min(right - left, bottom - top) for left, top, right, bottom in boxes)
    line_height = min(line_height, _MAX_LINE_HEIGHT)
    stroke_kernel = np.ones((int(_MAX_STROKE_WIDTH * line_height) // 2 * 2 + 3,) * 2, np.uint8)
    contrast = cv2.morphologyEx(layer.graphics, cv2.MORPH_BLACKHAT, stroke_kernel)
    ink = (contrast > _MIN_INK_CONTRAST).astype(np.uint8)
    rule_kernel = np.ones((1, int(_MIN_RULE_LENGTH * line_height) | 1), np.uint8)
    rules = (cv2.morphologyEx(ink, cv2.MORPH_OPEN, k) for k in (rule_kernel, rule_kernel.T))
    marks: Array = cv2.subtract(ink, cv2.dilate(cv2.max(*rules), np.ones((5, 5), np.uint8)))
    for field in layer.fields:  # a check box's outline is not writing, but a mark inside it is
        inset = (field.box[3] - field.box[1]) // 4
        is_empty_box = not field.text and not get_region(marks, field.box, -inset).any()
        if is_empty_box or field.text == CHECK_MARK:
            get_region(marks, field.box, inset)[:] = 0
    _, labels, statistics, _ = cv2.connectedComponentsWithStats(marks)
    widths, heights, areas = statistics[:, 2:].T
    # An exact rectangle is a dash of a rule or a tick of a comb.
    is_writing = np.maximum(widths, heights) > _MIN_MARK_SIZE * line_height
    is_writing &= areas < widths * heights
    is_writing[0] = False  # the paper
    return ink, is_writing[labels] | layer.unmapped


def _infer_rotation(layer: TextLayer, writing: Array) -> int | None:
    """The rotation that makes most text upright, or None if the page is mostly other writing."""
    character_counts: Counter[int] = Counter()
    for word in layer.words or layer.fields:
        character_counts[round(word.angle / 90) % 4 * 90] += len(word.text)
    text_area = sum(get_region(writing, word.box).size for word in layer.words + layer.fields)
    # Ink covers about a quarter of a word's box.
    if character_counts.total() < _MIN_BODY_CHARACTERS and text_area < 4 * writing.sum():
        return None
    return character_counts.most_common(1)[0][0]


def _rotate_word(word: Word, rotation: int, shape: Sequence[int] = (0, 0)) -> Word:
    """The word on a page of `shape` that is rotated clockwise by `rotation`."""
    height, width = shape[:2]
    boxes = [word.box, word.line_box]
    for _ in range(rotation // 90):
        boxes = [(height - bottom, left, height - top, right) for left, top, right, bottom in boxes]
        height, width = width, height
    return Word(word.text, boxes[0], boxes[1], (word.angle - rotation) % 360)


def _group_lines(words: Iterable[Word]) -> list[list[Word]]:
    """Lines from top to bottom and their words from left to right, for each text direction."""
    by_rotation = defaultdict(list)
    for word in words:
        rotation = round(word.angle / 90) % 4 * 90
        left, top, right, bottom = _rotate_word(word, rotation).line_box
        by_rotation[rotation].append(((top + bottom) / 2, (left + right) / 2, bottom - top, word))
    lines: list[list[tuple[float, Word]]] = []
    for entries in by_rotation.values():
        line_y, line_height = -np.inf, 0
        for y, x, height, word in sorted(entries, key=lambda entry: entry[0]):
            if y - line_y > min(height, line_height) / 2:
                lines.append([])
                line_y, line_height = y, height
            lines[-1].append((x, word))
    return [[word for _, word in sorted(line, key=lambda entry: entry[0])] for line in lines]


def _join_words(words: Iterable[Word], graphics_ink: Array) -> str:
    texts = [
        ("" if _is_comb(line, graphics_ink) else " ").join(word.text for word in line)
        for line in _group_lines(words)
    ]
    return " ".join(" ".join(texts).split())


def _is_comb(line: Sequence[Word], graphics_ink: Array) -> bool:
    """Whether it is an ID with one character in each box."""
    return (
        len(line) >= _MIN_COMB_LENGTH
        and all(len(word.text) == 1 for word in line)
        and all(
            get_region(graphics_ink, (left.box[2], left.box[1], right.box[0], left.box[3])).any()
            for left, right in pairwise(line)
        )
    )


def _build_line(words: Sequence[Word]) -> Block:
    crops = [TextCrop(None, word.box, 0, text=" ".join(word.text.split())) for word in words]
    return Block([crops], is_table=False)
