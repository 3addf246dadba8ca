"""Edits to the rows and columns of a page, whose cells are JSON as `page_json.py` writes it.

A cell keeps its id, and so its correction, when it moves. A cell that an edit creates has a new
id, and may have a `context_box`: the area to show when its own `box` is only an estimate.
"""

import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Literal

from inkfit.errors import InkfitError
from inkfit.imaging.geometry import union_boxes
from inkfit.studio.payloads import Json

GridAction = Literal[
    "insert_row_before", "insert_row_after", "delete_row", "split_row", "join_row",
    "insert_column_before", "insert_column_after", "delete_column", "split_column", "join_column",
    "omit", "include",
]  # fmt: skip
Corrections = Mapping[str, str | None]  # by cell id
_Rows = list[list[Json]]

_X_AXIS, _Y_AXIS = 0, 1  # along an axis, a box spans from box[axis] to box[axis + 2]


def edit_grid(
    page: Json, corrections: Corrections, action: GridAction, cell_id: int
) -> tuple[Json, int]:
    """Apply `action` at a cell of `page`. Return the new grid, and the id of the cell to select."""
    line_count = len(page["lines"])
    blocks: list[_Rows] = [*([[line]] for line in page["lines"]), *page["tables"]]
    block_index, row_index, column_index = next(
        (block_index, row_index, column_index)
        for block_index, rows in enumerate(blocks)
        for row_index, row in enumerate(rows)
        for column_index, cell in enumerate(row)
        if cell["id"] == cell_id
    )
    rows = blocks[block_index]
    if action in ("omit", "include"):
        rows = [[cell | {"is_omitted": action == "omit"} for cell in row] for row in rows]
    elif block_index < line_count or rows[0][0].get("is_omitted"):
        raise InkfitError("studio.invalid_grid_edit", action=action)
    elif "column" in action:
        columns, column_index = _edit_rows(
            _transpose(rows), corrections, action, column_index, _X_AXIS
        )
        rows = _transpose(columns)
    else:
        rows, row_index = _edit_rows(rows, corrections, action, row_index, _Y_AXIS)
    blocks[block_index] = rows
    lines, tables = blocks[:line_count], blocks[line_count:]
    grid = {"lines": [line for ((line,),) in lines], "tables": list(filter(None, tables))}
    return grid, rows[row_index][column_index]["id"] if rows else cell_id


def _create_cell(box: Sequence[int], text: str = "", unsure: bool = False) -> Json:
    # A random id is never reused after an undo. JavaScript's integers have 53 bits.
    return {
        "id": secrets.randbits(53),
        "text": text,
        "confidence": float(not unsure),
        "unsure": unsure,
        "box": box,
    }


def apply_correction(cell: Json, corrections: Corrections) -> Json:
    """A corrected cell is no longer unsure."""
    text = corrections.get(str(cell["id"]))
    return cell if text is None else cell | {"text": text, "confidence": 1, "unsure": False}


def _edit_rows(
    rows: _Rows, corrections: Corrections, action: GridAction, index: int, axis: int
) -> tuple[_Rows, int]:
    """Edit `rows`, which are stacked along `axis`. Return them, and the index of the result."""
    before, row, after = rows[:index], rows[index], rows[index + 1 :]
    match action.split("_"):
        case ["insert", _, "before"]:
            return [*before, [_create_at_edge(cell, axis) for cell in row], row, *after], index
        case ["insert", _, "after"]:
            inserted = [_create_at_edge(cell, axis + 2) for cell in row]
            return [*before, row, inserted, *after], index + 1
        case ["delete", _]:
            return before + after, index if after else index - 1
        case ["split", _]:
            parts = [_split_cell(apply_correction(cell, corrections), axis) for cell in row]
            return before + _transpose(parts) + after, index
        case ["join", _] if after:
            pairs = zip(row, after[0], strict=True)
            joined = [_join_cells(pair, corrections, axis) for pair in pairs]
            return [*before, joined, *after[1:]], index
    raise InkfitError("studio.invalid_grid_edit", action=action)


def _create_at_edge(neighbor: Json, edge: int) -> Json:
    """An empty cell whose box is the line `box[edge]`, shown with the area on both sides."""
    box, axis = neighbor["box"], edge % 2
    context_box = _get_context_box(neighbor)
    position, size = box[edge], context_box[axis + 2] - context_box[axis]
    context_box = _replace_span(context_box, axis, position - size, position + size)
    return _create_cell(_replace_span(box, axis, position, position)) | {"context_box": context_box}


def _split_cell(cell: Json, axis: int) -> list[Json]:
    """Split at the first space. Unless the text has two words or none, that is only a guess."""
    words, box = cell["text"].split(), cell["box"]
    unsure = cell["unsure"] or len(words) not in (0, 2)
    start, end = box[axis], box[axis + 2]
    middle = (start + end) // 2
    return [
        _create_cell(_replace_span(box, axis, *span), " ".join(part), unsure)
        | {"context_box": _get_context_box(cell)}
        for span, part in (((start, middle), words[:1]), ((middle, end), words[1:]))
    ]


def _join_cells(cells: Sequence[Json], corrections: Corrections, axis: int) -> Json:
    first, second = (apply_correction(cell, corrections) for cell in cells)
    boxes = {
        "box": union_boxes(cell["box"] for cell in cells),
        "context_box": union_boxes(map(_get_context_box, cells)),
    }
    for kept, other in (cells[0], second), (cells[1], first):
        if not other["text"] and not other["unsure"]:
            return kept | boxes
    texts = first["text"], second["text"]
    # Side by side, 6 and 1 are parts of one number. One above the other, they are two numbers.
    is_one_number = axis == _X_AXIS and re.fullmatch(r"[\d.,/+\-−½¼¾]+", "".join(texts))
    text = ("" if is_one_number else " ").join(filter(None, texts))
    return _create_cell(boxes["box"], text, first["unsure"] or second["unsure"]) | boxes


def _get_context_box(cell: Json) -> list[int]:
    return list(cell.get("context_box") or cell["box"])


def _replace_span(box: Sequence[int], axis: int, start: int, end: int) -> list[int]:
    edges = list(box)
    edges[axis], edges[axis + 2] = start, end
    return edges


def _transpose(rows: _Rows) -> _Rows:
    return [list(column) for column in zip(*rows, strict=True)]
