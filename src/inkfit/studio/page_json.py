"""A page of the Read page as JSON: its conversion from and to a `Document`, and its alignment.

Its boxes are in the pixels of the upright image that the browser shows.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from inkfit.i18n import Message
from inkfit.imaging.decode import DecodedImage
from inkfit.imaging.geometry import Box, union_boxes
from inkfit.imaging.ops import Array
from inkfit.ocr.document import Cell, Document, PageWarning
from inkfit.ocr.forms import align_forms
from inkfit.ocr.pipeline import crop_thumbnail
from inkfit.studio.grid_edits import Corrections, apply_correction
from inkfit.studio.payloads import Json, serialize_message


class Page(NamedTuple):
    upload: str
    name: str
    number: int
    content: Json  # its size, warnings, lines and tables; or its error; empty until it is read
    corrections: Corrections
    is_grid_edited: bool
    is_stale: bool  # it was read with other settings than the current ones

    @property
    def is_read(self) -> bool:
        return "tables" in self.content

    @property
    def cells(self) -> Iterator[Json]:
        return _iterate_cells(self.content)


def serialize_document(document: Document, image: DecodedImage) -> tuple[Json, Array]:
    """Return the page as JSON, and its upright image."""
    quarter_turns = document.turn // 90
    upright = np.rot90(image.pixels, -quarter_turns)
    cell_ids = count()

    def serialize_cell(cell: Cell) -> Json:
        return _serialize_cell(cell, next(cell_ids), _rotate_box(cell.box, image, quarter_turns))

    warnings = [
        _serialize_warning(warning.message, _rotate_box(warning.box, image, quarter_turns))
        for warning in document.warnings
    ]
    page = {"size": (upright.shape[1], upright.shape[0]), "warnings": warnings}
    return page | _map_cells(serialize_cell, document.lines, document.tables), upright


def merge_grid(reading: Json, grid: Json) -> Json:
    """A page's content: the user's `grid`, if any, with the texts of the latest `reading`.

    A cell that an edit created is in no reading, and keeps its text.
    """
    if "tables" not in reading:
        return reading
    first_rows: list[list[Json]] = [rows[0] for rows in reading["tables"]]
    content = reading | {"headings": [cell["text"] for cell in max([[], *first_rows], key=len)]}
    if not grid:
        return content
    read_cells = {cell["id"]: cell for cell in _iterate_cells(reading)}

    def update_cell(cell: Json) -> Json:
        source = read_cells.get(cell["id"], cell)
        return cell | {key: source[key] for key in ("text", "confidence", "unsure")}

    return content | _map_cells(update_cell, grid["lines"], grid["tables"])


def has_same_layout(first: Json, second: Json) -> bool:
    """Whether each cell id has the same box in two readings of a page."""
    first_boxes, second_boxes = (
        [tuple(cell["box"]) for cell in _iterate_cells(reading)] for reading in (first, second)
    )
    return first_boxes == second_boxes


def deserialize_document(page: Page, load_image: Callable[[], Array] | None = None) -> Document:
    """Build the corrected document, without its omitted tables and lines.

    With `load_image`, which returns the upright image, unsure cells get their thumbnails.
    """

    def deserialize_cell(cell: Json) -> Cell:
        cell = apply_correction(cell, page.corrections)
        thumbnail = None
        if cell["unsure"] and load_image:
            thumbnail = crop_thumbnail(load_image(), cell.get("context_box") or cell["box"])
        return Cell(cell["text"], cell["confidence"], cell["unsure"], tuple(cell["box"]), thumbnail)

    lines = [line for line in page.content["lines"] if not line.get("is_omitted")]
    tables = [table for table in page.content["tables"] if not table[0][0].get("is_omitted")]
    cells = _map_cells(deserialize_cell, lines, tables)
    return Document(page.name, page.number, "", **cells, warnings=_deserialize_warnings(page))


def align_pages(pages: Sequence[Page], typed_columns: Collection[int]) -> list[Page]:
    """Give the pages of one form the same columns, or a warning. An edited grid is not changed."""
    documents = [deserialize_document(page) if page.is_read else None for page in pages]
    aligned_documents = align_forms(documents, typed_columns)
    return [
        _apply_alignment(page, document, aligned) if document and aligned else page
        for page, document, aligned in zip(pages, documents, aligned_documents, strict=True)
    ]


def build_page_response(page: Page) -> Json | None:
    """Keep the fields that the browser uses, and add each cell's correction."""
    if not page.is_read:
        return page.content | {"is_stale": page.is_stale} if page.content else None

    def select_fields(cell: Json) -> Json:
        return {name: cell[name] for name in ("id", "text", "unsure", "box")} | {
            "context_box": cell.get("context_box"),
            "is_omitted": cell.get("is_omitted", False),
            "correction": page.corrections.get(str(cell["id"])),
        }

    warnings = [
        serialize_message(warning.message) | {"box": warning.box}
        for warning in _deserialize_warnings(page)
    ]
    cells = _map_cells(select_fields, page.content["lines"], page.content["tables"])
    fields = {name: page.content[name] for name in ("size", "headings")}
    return fields | cells | {"warnings": warnings, "is_stale": page.is_stale}


def _apply_alignment(page: Page, document: Document, aligned: Document) -> Page:
    warnings = [_serialize_warning(warning.message, warning.box) for warning in aligned.warnings]
    if page.is_grid_edited:
        for table, aligned_table in zip(document.tables, aligned.tables, strict=True):
            if (found := len(table[0])) != (expected := len(aligned_table[0])):
                message = Message("studio.edited_width_differs", found=found, expected=expected)
                box = union_boxes(cell.box for row in table for cell in row)
                warnings.append(_serialize_warning(message, box))
        return page._replace(content=page.content | {"warnings": warnings})
    stored_cells = dict(zip(map(id, document.cells), page.cells, strict=True))
    inserted_ids = count(-1, -1)  # by position, so that every request gives a cell the same id

    def serialize_cell(cell: Cell) -> Json:
        cell_id = next(inserted_ids)
        return stored_cells.get(id(cell)) or _serialize_cell(cell, cell_id, cell.box)

    cells = _map_cells(serialize_cell, aligned.lines, aligned.tables)
    return page._replace(content=page.content | cells | {"warnings": warnings})


def _serialize_cell(cell: Cell, cell_id: int, box: Box) -> Json:
    return {
        "id": cell_id,
        "text": cell.text,
        "confidence": float(cell.confidence),
        "unsure": bool(cell.unsure),
        "box": box,
    }


def _serialize_warning(message: Message, box: Box) -> Json:
    return {"code": message.code, "params": message.params, "box": box}


def _deserialize_warnings(page: Page) -> list[PageWarning]:
    return [
        PageWarning(Message(warning["code"], **warning["params"]), tuple(warning["box"]))
        for warning in page.content.get("warnings", [])
    ]


def _iterate_cells(content: Json) -> Iterator[Json]:
    yield from content.get("lines", [])
    yield from (cell for rows in content.get("tables", []) for row in rows for cell in row)


def _map_cells(convert: Callable[[Any], Any], lines: list[Any], tables: list[Any]) -> Json:
    return {
        "lines": [convert(line) for line in lines],
        "tables": [[[convert(cell) for cell in row] for row in table] for table in tables],
    }


def _rotate_box(box: Box, image: DecodedImage, quarter_turns: int) -> Box:
    left, top, right, bottom = (round(edge / image.scale) for edge in box)
    height, width = image.pixels.shape[:2]
    for _ in range(quarter_turns):  # clockwise
        left, top, right, bottom = height - bottom, left, height - top, right
        height, width = width, height
    return left, top, right, bottom
