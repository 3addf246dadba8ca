"""Assigning one table's words to its cells."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from inkfit.ocr.document import check_cell_count
from inkfit.ocr.layout import constants
from inkfit.ocr.layout.columns import (
    add_outer_boundaries,
    find_column_boundaries,
    find_index,
    split_at_boundaries,
)
from inkfit.ocr.layout.rows import find_row_boundaries
from inkfit.ocr.layout.rules import Boundary, compute_coverage, get_position
from inkfit.ocr.layout.words import Line, Word, stack_boxes


@dataclass(frozen=True)
class WordGrid:
    xs: list[float]  # the column boundaries, with the outer ones
    ys: list[float]
    cells: list[list[list[Word]]]
    ambiguous: set[tuple[int, int]]  # cells whose writing may belong to another column


def build_grid(
    lines: list[Line], horizontal: list[Boundary], vertical: list[Boundary], height: float
) -> WordGrid:
    words = [word for line in lines for word in line]
    boxes = stack_boxes(words)
    xs = find_column_boundaries(lines, vertical, height)
    xs = add_outer_boundaries(xs, [word.x for word in words], boxes[:, ::2], height)
    ys = find_row_boundaries(lines, horizontal, vertical, xs, height)
    check_cell_count((len(xs) - 1) * (len(ys) - 1))
    grid = WordGrid(xs, ys, [[[] for _ in xs[1:]] for _ in ys[1:]], set())
    rule_by_x = {get_position(boundary): boundary for boundary in vertical}
    symbol_height = max(height, float(np.median(np.diff(ys))) / 3)
    for word in words:
        pieces = split_at_boundaries(word, xs, height)
        for piece in pieces or [word]:
            column = find_index(xs, piece.x if pieces else piece.box[0] + height)
            parts = _split_tall_word(piece, ys, symbol_height)
            for part in parts:
                grid.cells[row := find_index(ys, part.y)][column].append(part)
                if pieces is None or len(parts) > 1:
                    grid.ambiguous.add((row, column))
    for row, (top, bottom) in enumerate(pairwise(ys)):
        is_open = [x in rule_by_x and compute_coverage(rule_by_x[x], top, bottom) < 0.3 for x in xs]
        _join_merged_cells(grid, row, is_open, height)
        _separate_numbers(grid, row, [x in rule_by_x for x in xs], height)
    return grid


def _split_tall_word(word: Word, ys: list[float], height: float) -> list[Word]:
    """Cut the writing of two rows apart where it touches."""
    _, top, _, bottom = word.box
    margin = constants.MAX_SYMBOL_HEIGHT * height / 2
    y = next((round(y) for y in ys[1:-1] if top + margin < y < bottom - margin), None)
    if y is None:
        return [word]
    parts = []
    for low, high in (top, y), (y, bottom):
        boxes = word.boxes.copy()
        boxes[:, 1::2] = boxes[:, 1::2].clip(low, high)
        is_inside = boxes[:, 3] > boxes[:, 1]
        parts += [Word(word.indices[is_inside], boxes[is_inside])] * int(is_inside.any())
    return parts


def _join_merged_cells(grid: WordGrid, row: int, is_open: list[bool], height: float) -> None:
    """Move one phrase in cells that no rule separates to the first of them."""
    cells = grid.cells[row]
    starts = [0, *(index for index in range(1, len(cells)) if not is_open[index]), len(cells)]
    for start, end in pairwise(starts):
        words = [word for cell in cells[start:end] for word in cell]
        if end - start < 2 or not words:
            continue
        phrase = Word.merge(words)
        is_centred = abs(phrase.x - (grid.xs[start] + grid.xs[end]) / 2) < height
        spans_columns = any(phrase.box[0] < x < phrase.box[2] for x in grid.xs[start + 1 : end])
        # In the body of a table, a rule has more likely faded.
        is_merged = spans_columns or (is_centred and row < 2)
        if is_merged and (phrase.gaps < constants.RULED_COLUMN_GAP * height).all():
            cells[start:end] = [words, *([] for _ in range(end - start - 1))]
            grid.ambiguous.difference_update((row, column) for column in range(start, end))


def _separate_numbers(grid: WordGrid, row: int, is_ruled: list[bool], height: float) -> None:
    """Flag each cell with two distant words, and move one across a gutter to an empty cell."""
    cells = grid.cells[row]
    for column, words in enumerate(cells):
        if not words:
            continue
        whole = Word.merge(words)
        if len(parts := whole.split(whole.gaps > constants.CERTAIN_GAP * height)) < 2:
            continue
        grid.ambiguous.add((row, column))
        for other, boundary, index in (column - 1, column, 0), (column + 1, column + 1, -1):
            is_free = 0 <= other < len(cells) and not (cells[other] or is_ruled[boundary])
            if is_free and abs(parts[index].x - grid.xs[boundary]) < constants.CERTAIN_GAP * height:
                cells[other], cells[column] = [parts.pop(index)], parts
                grid.ambiguous.add((row, other))
                break
