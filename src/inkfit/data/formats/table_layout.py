"""Detecting a table's layout: its header, its label column, and its pixel or feature columns."""

import logging
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from inkfit.data.archives import FileEntry
from inkfit.data.formats.table_columns import (
    LABEL_NAMES,
    find_label_column,
    has_unique_text,
    infer_feature_label_column,
    infer_pixel_label_column,
    is_id_column,
    is_measurement_heading,
    normalize_heading,
)
from inkfit.data.formats.table_file import Table, open_table
from inkfit.data.formats.table_numbers import MISSING_VALUE, QUANTITY, parse_number
from inkfit.errors import DataError, format_names
from inkfit.i18n import Message, join_messages
from inkfit.imaging.decode import IMAGE_SUFFIXES

log = logging.getLogger("inkfit")


_YEARS = frozenset(range(1900, 2100))
MNIST_PIXEL_COUNT = 28 * 28
_PIXEL_HEADING = re.compile(r"pix|px|픽셀|\d+x\d", re.IGNORECASE)


@dataclass(frozen=True)
class TableLayout:
    """The roles of a table's columns, by zero-based index."""

    has_header: bool
    names: list[str]  # each column's heading, or `column 1` and so on
    sample: list[tuple[str, ...]]  # each column's first cells
    values: list[int]  # the columns of pixels or features
    label: int | None = None
    are_pixels: bool = False

    @cached_property
    def is_contiguous(self) -> bool:
        return self.values == list(range(self.values[0], self.values[-1] + 1))

    @property
    def headings(self) -> tuple[str, ...]:
        """The normalized headings of the value columns, as a model stores them."""
        return (
            tuple(normalize_heading(self.names[i]) for i in self.values) if self.has_header else ()
        )

    @property
    def ignored_columns(self) -> list[int]:
        return sorted(set(range(len(self.names))) - {self.label, *self.values})

    def log_summary(self, location: str) -> None:
        """Log how the table is interpreted, so that a misinterpretation is noticed."""
        count = len(self.values)
        if self.are_pixels:
            sentences = [Message("data.read_pixels", location=location, side=math.isqrt(count))]
        else:
            sentences = [Message("data.read_features", location=location, count=count)]
        if self.label is not None:
            sentences.append(Message("data.read_label", label=self.names[self.label]))
        ignored = [self.names[i] or f"column {i + 1}" for i in self.ignored_columns]
        if ignored:
            sentences.append(Message("data.ignored_columns", names=format_names(ignored, 20)))
        log.log(logging.WARNING if ignored else logging.INFO, join_messages(sentences))


def detect_table_layout(table: Table, label_column: str | None) -> TableLayout:
    """Detect the layout from the header and the first rows. `label` is None if there is none."""
    layout = create_initial_layout(table, has_header(table, label_column))
    label = _find_label(layout, label_column, table.location)
    values = [
        i
        for i in layout.values
        if i != label and _could_be_values(layout.names[i], layout.sample[i])
    ]
    layout = replace(layout, label=label, values=values)
    if pixels := _find_pixel_columns(layout):
        return replace(layout, values=pixels, are_pixels=True)
    is_near_square = abs(round(len(values) ** 0.5) ** 2 - len(values)) in (1, 2)
    if len(values) > 700 and is_near_square:
        raise DataError("data.non_square_pixels", location=table.location, count=len(values))
    if not values:
        raise DataError(
            "data.no_value_columns", location=table.location, names=format_names(layout.names)
        )
    return layout


def create_initial_layout(table: Table, has_header_row: bool) -> TableLayout:
    """Create a layout in which every column is a value column."""
    rows = table.sample[1:] if has_header_row else table.sample
    if not rows:
        raise DataError("data.header_without_rows", location=table.location)
    names = table.sample[0] if has_header_row else [f"column {i + 1}" for i in range(table.width)]
    return TableLayout(
        has_header_row, names, list(zip(*rows, strict=True)), list(range(table.width))
    )


def has_header(table: Table, label_column: str | None) -> bool:
    """Whether the first row is a header. Headings may be numbers, and data rows may have text."""
    first, *other_rows = table.sample
    numbers = [number for number in map(parse_number, first) if number is not None]
    # pandas writes 0, 1, 2 and so on for unnamed columns.
    if len(numbers) >= 64 and (np.diff(numbers) == 1).all():
        return True
    text_columns = [i for i, cell in enumerate(first) if parse_number(cell) is None]
    label_names = {*LABEL_NAMES, normalize_heading(label_column or "")} - {
        "y"
    }  # y can also mean yes
    if not other_rows:
        is_named = any(normalize_heading(first[i]) in label_names for i in text_columns if first[i])
        return is_named or len(text_columns) > max(1, table.width // 4)
    if not numbers or (len(numbers) > 2 and numbers == list(range(len(numbers)))):
        return True
    columns = {
        i: [row[i] for row in other_rows]
        for i in text_columns
        if not MISSING_VALUE.fullmatch(first[i])
    }
    # A label recurs in its column; a heading does not.
    unique = {i: cells for i, cells in columns.items() if first[i] not in cells}
    if any(normalize_heading(first[i]) in label_names for i in unique):
        return True
    numeric_columns = [i for i, cells in unique.items() if parse_number(cells[0]) is not None]
    if len(numeric_columns) > table.width // 4:
        return True
    categorical_columns = [i for i, cells in unique.items() if 4 * len(set(cells)) <= len(cells)]
    steps = np.diff(numbers)
    is_series = len(numbers) > 1 and ((steps > 0).all() or (steps < 0).all())
    are_years = len(set(numbers)) == len(numbers) > 1 and all(n in _YEARS for n in numbers)
    return bool((is_series or are_years) and (numeric_columns or categorical_columns))


def is_square_image_size(count: int) -> bool:
    """Whether `count` pixels form a square image of at least 8x8."""
    return count >= 64 and math.isqrt(count) ** 2 == count


def _could_be_values(name: str, cells: Sequence[str]) -> bool:
    """Exclude ids, dates and notes. Stray text among numbers is rejected later, at its cell."""
    has_numbers = any(QUANTITY.fullmatch(cell) or parse_number(cell) is not None for cell in cells)
    return has_numbers and not is_id_column(name, cells) and not has_unique_text(cells)


def _find_label(layout: TableLayout, requested: str | None, location: str) -> int | None:
    if requested not in (None, "first", "last"):
        return find_label_column(layout.names, requested, location)
    columns = [i for i in layout.values if not is_id_column(layout.names[i], layout.sample[i])]
    names, sample = [layout.names[i] for i in columns], [layout.sample[i] for i in columns]
    if len(columns) < 2:
        return None
    if requested is not None or is_square_image_size(len(columns)):
        label_index = find_label_column(names, requested, location)
    else:
        label_index = _infer_label(names, sample, location)
    return None if label_index is None else columns[label_index]


def _infer_label(names: list[str], sample: list[tuple[str, ...]], location: str) -> int | None:
    if is_square_image_size(len(names) - 1):
        named_index = find_label_column(names, None, location)
        if named_index is not None:
            return named_index
        # Among numbered columns, the one that is not numbered holds the labels.
        unnumbered = [i for i, name in enumerate(names) if not re.search("[0-9]", name)]
        return (
            unnumbered[0]
            if unnumbered in ([0], [len(names) - 1])
            else infer_pixel_label_column(sample, location)
        )
    # A column of unique text is a candidate only if it has a label heading.
    columns = [
        i
        for i, name in enumerate(names)
        if len(sample[i]) < 5
        or not has_unique_text(sample[i])
        or find_label_column([name], None, location) is not None
    ]
    if not columns:
        return None
    label_index = infer_feature_label_column(
        [names[i] for i in columns], [sample[i] for i in columns], location
    )
    return None if label_index is None else columns[label_index]


def _find_pixel_columns(layout: TableLayout) -> list[int] | None:
    """Find columns numbered like pixel0 or 1x1, sorted by their numbers."""
    heading_numbers = {
        i: list(map(int, re.findall("[0-9]{1,9}", layout.names[i]))) for i in layout.values
    }
    numbered = sorted(
        (i for i in layout.values if heading_numbers[i]), key=heading_numbers.__getitem__
    )
    if not is_square_image_size(len(numbered)) or len(layout.values) - len(numbered) >= 10:
        is_image = (
            is_square_image_size(len(layout.values)) and len(layout.values) >= MNIST_PIXEL_COUNT
        )
        return layout.values if is_image else None
    if len(numbered) >= MNIST_PIXEL_COUNT:
        return numbered
    # 64 or 100 columns may be survey responses rather than an image.
    first = layout.names[numbered[0]]
    if layout.has_header and not first.isdecimal():
        return numbered if _PIXEL_HEADING.match(first) else None
    cells = {cell for i in numbered for cell in layout.sample[i]}
    is_rating = 1 < max(parse_number(cell) or 0 for cell in cells) <= 10
    return None if is_rating or len(numbered) < len(layout.values) else numbered


def is_file_list(entry: FileEntry, encoding: str | None) -> bool:
    """Whether a table lists image files rather than numbers, judging by its cells and header."""
    with open_table(entry, encoding) as table:
        if any(is_image_file_name(cell) for row in table.sample[:5] for cell in row):
            return True
        # A table of only an id and a label has no features, so the ids must be file names.
        return table.width == 2 and any(
            is_id_column(heading, cells)
            or has_unique_text(cells)
            or _are_distinct_integers(heading, cells)
            for heading, *cells in zip(*table.sample, strict=True)
            if find_label_column([heading], None, entry.name) is None
        )


def is_image_file_name(cell: str) -> bool:
    return os.path.splitext(cell)[1].lower() in IMAGE_SUFFIXES


def _are_distinct_integers(heading: str, cells: list[str]) -> bool:
    if is_measurement_heading(heading):
        return False
    return len(set(cells)) == len(cells) and all(map(str.isdecimal, cells))
