"""Reading one page: decode it, detect its layout, recognize the text and build a `Document`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from math import prod

import numpy as np

from inkfit.imaging.decode import ImageLike, decode_page
from inkfit.imaging.geometry import Box, union_boxes
from inkfit.imaging.ops import Array, resize_image
from inkfit.imaging.segmentation import PAGE_SIDE
from inkfit.ocr.columns import ColumnSpec, apply_column_models
from inkfit.ocr.detection import PageLayout
from inkfit.ocr.document import Cell, Document, Grid, Table
from inkfit.ocr.orientation import detect_upright_layout
from inkfit.ocr.recognition import recognize_crops, recognize_grid
from inkfit.ocr.roster import find_name_cells
from inkfit.ocr.validation import validate_table

_MAX_THUMBNAIL_HEIGHT = 96


@dataclass(frozen=True)
class ReadOptions:
    """What the user specifies about the pages."""

    columns: Mapping[int, ColumnSpec] = field(default_factory=dict)  # from `parse_columns`
    roster: Sequence[str] = ()  # from `load_roster`; pass the pages on to `match_roster`


def read_page(image: ImageLike, path: str, page: int, options: ReadOptions) -> Document:
    pixels, scale, text_layer = decode_page(image, PAGE_SIDE)
    if text_layer is None:
        layout = detect_upright_layout(pixels)
    else:
        from inkfit.ocr.text_layer import detect_layout_with_text  # it imports PDFium

        layout = detect_layout_with_text(pixels, text_layer)
    # All words outside tables are recognized together: they mostly share a kind and a writer.
    word_crops = [crop for block in layout.blocks if not block.is_table for crop in block.rows[0]]
    words = iter(recognize_crops(word_crops))
    lines, tables = [], []
    texts: list[str] = []
    for block in layout.blocks:
        if block.is_table:
            rows = _read_table(block.rows, options)
            tables.append([[_finalize_cell(cell, layout, scale) for cell in row] for row in rows])
            texts += map(_join_texts, rows)
        else:
            line = _merge_words(list(islice(words, len(block.rows[0]))))
            lines.append(_finalize_cell(line, layout, scale))
            texts.append(line.text)
    warnings = [replace(w, box=_to_image_box(w.box, layout, scale)) for w in layout.warnings]
    text = "\n".join(filter(None, texts))
    return Document(path, page, text, lines, tables, layout.rotation, warnings)


def _read_table(grid: Grid, options: ReadOptions) -> Table:
    kinds = {index: spec.kind for index, spec in options.columns.items() if spec.kind}
    table = apply_column_models(recognize_grid(grid, kinds), grid, options.columns)
    exact_positions = {
        (row, column)
        for row, crops in enumerate(grid)
        for column, crop in enumerate(crops)
        if crop.text is not None
    }
    table = validate_table(table, options.columns, exact_positions)
    # `match_roster` decides later, with the other pages, which names need their thumbnails.
    for row, column in set(find_name_cells(table, options.roster)) - exact_positions:
        table[row][column] = replace(table[row][column], unsure=True)
    return table


def _merge_words(words: Sequence[Cell]) -> Cell:
    confidence = prod(word.confidence for word in words)
    unsure = any(word.unsure for word in words)
    return Cell(_join_texts(words), confidence, unsure, union_boxes(word.box for word in words))


def _join_texts(cells: Sequence[Cell]) -> str:
    return " ".join(cell.text for cell in cells if cell.text)


def _finalize_cell(cell: Cell, layout: PageLayout, scale: float) -> Cell:
    """Map the box to the original image's coordinates, and give an unsure cell its thumbnail."""
    box = _clip_box(cell.box, layout.pixels)
    thumbnail = crop_thumbnail(layout.pixels, box) if cell.unsure else None
    return replace(cell, box=_to_image_box(box, layout, scale), picture=thumbnail)


def _clip_box(box: Box, pixels: Array) -> Box:
    height, width = pixels.shape[:2]
    left, top, right, bottom = np.clip(box, 0, [width - 1, height - 1, width, height]).tolist()
    return left, top, right, bottom


def _to_image_box(box: Box, layout: PageLayout, scale: float) -> Box:
    (height, width), (left, top, right, bottom) = (
        layout.pixels.shape[:2],
        _clip_box(box, layout.pixels),
    )
    for _ in range(layout.rotation // 90):  # undo 90 degrees
        left, top, right, bottom = top, width - right, bottom, width - left
        height, width = width, height
    left, top, right, bottom = (round(edge * scale) for edge in (left, top, right, bottom))
    return left, top, right, bottom


def crop_thumbnail(pixels: Array, box: Box) -> Array:
    """A copy of `box` with a margin, downscaled. The part of `box` outside `pixels` is omitted."""
    left, top, right, bottom = _clip_box(box, pixels)
    margin = (bottom - top) // 8 + 1
    crop = pixels[max(top - margin, 0) : bottom + margin, max(left - margin, 0) : right + margin]
    height = min(len(crop), _MAX_THUMBNAIL_HEIGHT)
    width = max(crop.shape[1] * height // len(crop), 1)
    return resize_image(crop, height, width).copy()  # a view would keep the whole page in memory
