"""Layout detection: a page's lines and tables, in reading order."""

from dataclasses import dataclass, field

import numpy as np

from inkfit.i18n import Message
from inkfit.imaging.ops import Array
from inkfit.ocr.document import Grid, PageWarning, check_cell_count
from inkfit.ocr.layout import constants
from inkfit.ocr.layout.combs import join_combs
from inkfit.ocr.layout.crops import Cropper
from inkfit.ocr.layout.grid import WordGrid
from inkfit.ocr.layout.rectification import Rectifier
from inkfit.ocr.layout.rules import Rules, find_rules
from inkfit.ocr.layout.tables import find_tables
from inkfit.ocr.layout.text_map import detect_text
from inkfit.ocr.layout.words import (
    Line,
    find_runs,
    find_words,
    get_level,
    is_dash,
    is_text,
    split_phrases,
    stack_boxes,
)
from inkfit.ocr.layout.writing import Writing, find_writing, remove_rule_ink

_MIN_DENSE_WORD_COUNT = 40


@dataclass(frozen=True)
class Block:
    """A table, or a line as one row of words."""

    rows: Grid
    is_table: bool


@dataclass(frozen=True)
class PageLayout:
    pixels: Array  # the rotated page, to which all boxes refer
    rotation: int  # degrees clockwise
    blocks: list[Block]
    warnings: list[PageWarning] = field(default_factory=list)


def detect_layout(pixels: Array, rotation: int) -> PageLayout:
    """Find the writing, straighten the page, and then build tables from the words' alignment."""
    pixels = np.ascontiguousarray(np.rot90(pixels, -rotation // 90))
    if (text := detect_text(pixels)) is None:
        return PageLayout(pixels, rotation, [])
    rectifier = Rectifier(text, pixels.shape)
    if (writing := find_writing(pixels, text, rectifier)) is None:
        return PageLayout(pixels, rotation, [])
    boxes = writing.components.boxes
    sizes = (boxes[:, 2:] - boxes[:, :2]) / writing.height
    is_symbol = writing.is_detected | (sizes[:, 1] < constants.MAX_SYMBOL_HEIGHT)
    is_symbol &= sizes.max(axis=1) > constants.MIN_DASH_WIDTH  # a dot may be part of a rule
    ink_mask = writing.components.select(is_symbol).compute_mask()
    runs = stack_boxes(find_runs(writing, constants.TOUCHING_GAP))
    rules = find_rules(writing.darkness, ink_mask, runs, writing.height)
    writing = remove_rule_ink(writing, rules)
    grids, lines = _arrange_words(writing, rules)
    check_cell_count(sum(len(row) for grid in grids for row in grid.cells))

    cropper, blocks, warnings = Cropper(writing, rectifier, pixels.shape), [], []
    for grid in grids:
        rows, multiline_boxes = cropper.crop_grid(grid)
        blocks.append((grid.ys[0], Block(rows, is_table=True)))
        warnings += [PageWarning(Message("ocr.multiline_cell"), box) for box in multiline_boxes]
    for line in lines:
        phrases = split_phrases(line)
        blocks.append((get_level(line), Block([list(map(cropper.crop_word, phrases))], False)))
        warnings += [
            PageWarning(Message("ocr.unassigned_writing"), cropper.to_page_box(phrase.box))
            for phrase in phrases
            if any(grid.ys[0] < phrase.y < grid.ys[-1] for grid in grids)
        ]
    blocks.sort(key=lambda item: item[0])
    return PageLayout(pixels, rotation, [block for _, block in blocks], warnings)


def _arrange_words(writing: Writing, rules: Rules) -> tuple[list[WordGrid], list[Line]]:
    height = writing.height
    words, rules = join_combs(find_words(writing, rules.vertical), rules, height)
    grids, lines = find_tables(words, rules, height)
    # Outside tables, the detector misses only the large, scattered symbols of a sparse page.
    is_sparse = sum(is_text(word, writing) for word in words) < _MIN_DENSE_WORD_COUNT
    lines = [
        [w for w in line if is_text(w, writing) or (is_sparse and not is_dash(w, height))]
        for line in lines
    ]
    return grids, list(filter(None, lines))
