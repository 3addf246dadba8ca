"""What the user specifies about a column: its kind, its range, or the model that reads it."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from inkfit.data.formats.table_numbers import parse_number
from inkfit.errors import InkfitError, suggest_choice
from inkfit.inference.model import Model
from inkfit.io import StrPath
from inkfit.ocr.document import Cell, Grid, Table, TextCrop
from inkfit.ocr.forms import count_heading_rows

COLUMN_KINDS = ("numbers", "letters", "text", "symbols")

_RANGE = re.compile(r"([-+−\d.,\s]*?)\.\.([-+−\d.,\s]*)")
_MAX_ALTERNATIVES = 3
_MAX_AMBIGUOUS_CONFIDENCE = 0.5

type Bounds = tuple[float, float]  # both are inclusive
type ColumnValue = StrPath | Bounds | Model

# By one-based column number or by spreadsheet letter.
type Columns = (
    Mapping[int, ColumnValue] | Mapping[str, ColumnValue] | Mapping[int | str, ColumnValue]
)


@dataclass(frozen=True)
class ColumnSpec:
    kind: str | None = None  # one of COLUMN_KINDS; None with a model
    bounds: Bounds | None = None
    model: Model | None = None


def parse_columns(columns: Columns | None) -> dict[int, ColumnSpec]:
    """Validate `columns`, load their models, and return them by zero-based column index."""
    if not isinstance(columns, Mapping | None):
        raise InkfitError("ocr.invalid_columns", columns=repr(columns))
    return {
        _parse_column_index(str(name).strip()): _parse_column_spec(str(name), value)
        for name, value in (columns or {}).items()
    }


def _parse_column_index(name: str) -> int:
    if re.fullmatch("[1-9][0-9]{0,3}", name):
        return int(name) - 1
    if not re.fullmatch("[A-Za-z]{1,2}", name):
        raise InkfitError("ocr.invalid_column", column=name)
    from openpyxl.utils import column_index_from_string

    return column_index_from_string(name.upper()) - 1


def _parse_column_spec(name: str, value: ColumnValue) -> ColumnSpec:
    text = str(value)
    if isinstance(value, str) and value in COLUMN_KINDS:
        return ColumnSpec(value)
    if isinstance(value, tuple | list):
        return ColumnSpec("numbers", _parse_bounds(name, list(map(str, value))))
    if isinstance(value, str) and (match := _RANGE.fullmatch(value)):
        return ColumnSpec("numbers", _parse_bounds(name, list(match.groups())))
    is_path = text == "digits" or re.search(r"[/\\]|\.onnx$", text) or os.path.exists(text)
    if not (is_path or isinstance(value, Model | os.PathLike)):
        hint = suggest_choice(text, COLUMN_KINDS)
        raise InkfitError("ocr.unknown_column_kind", column=name, kind=value, hint=hint)
    model = value if isinstance(value, Model) else Model(value)
    model.check_takes_images()
    return ColumnSpec(model=model)


def _parse_bounds(name: str, texts: list[str]) -> Bounds:
    match list(map(parse_number, texts)):
        case [float(low), float(high)] if low <= high:
            return low, high
    raise InkfitError("ocr.invalid_range", column=name, value="..".join(texts))


def apply_column_models(table: Table, grid: Grid, columns: Mapping[int, ColumnSpec]) -> Table:
    """Read the body of each column that has a model again. `table` is `grid`, recognized."""
    rows = [list(row) for row in table]
    for index, spec in columns.items():
        if spec.model is None or index >= len(rows[0]):
            continue
        # A model's classes are single symbols, so a word at the top is a heading.
        top_cell = table[0][index]
        is_word = sum(map(str.isalpha, top_cell.text)) > 1 and not top_cell.unsure
        for row_index in range(max(count_heading_rows(table), is_word), len(rows)):
            is_struck = not table[row_index][index].text
            if not is_struck and (cell := _classify_crop(grid[row_index][index], spec.model)):
                rows[row_index][index] = cell
    return rows


def _classify_crop(crop: TextCrop, model: Model) -> Cell | None:
    """None for a crop that is empty, or from a PDF's text layer."""
    if crop.ink is None or crop.text is not None:
        return None
    # Dark on white with a margin, like a photo of one symbol.
    (prediction,) = model.predict([255 - np.pad(crop.ink, max(crop.ink.shape) // 4 + 1)])
    confidence = min(prediction.confidence, _MAX_AMBIGUOUS_CONFIDENCE if crop.is_ambiguous else 1)
    alternatives = list(prediction.probabilities.items())[1 : 1 + _MAX_ALTERNATIVES]
    return Cell(
        prediction.label or "",
        round(confidence, 4),
        prediction.unsure or crop.is_ambiguous,
        crop.box,
        alternatives=tuple(alternatives),
    )
