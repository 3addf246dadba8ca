"""Tables with one image or one feature vector in each row, for training and for prediction."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import cv2
import numpy as np

from inkfit.data.archives import FileEntry, check_unpacked_size
from inkfit.data.arrays import convert_array
from inkfit.data.dataset import Dataset, RawSplit, infer_split, normalize_class_name
from inkfit.data.formats.source import DataSource
from inkfit.data.formats.table_columns import (
    LABEL_NAMES,
    check_labels_are_categorical,
    has_unique_text,
    is_id_column,
    is_row_number_column,
    match_features,
    normalize_heading,
    parse_labels,
    warn_singleton_labels,
)
from inkfit.data.formats.table_file import Line, Table, open_table
from inkfit.data.formats.table_layout import (
    MNIST_PIXEL_COUNT,
    TableLayout,
    create_initial_layout,
    detect_table_layout,
    has_header,
    is_square_image_size,
)
from inkfit.data.formats.table_numbers import NumberNotation, detect_notation, parse_number
from inkfit.data.published import assemble_published, parse_emnist_subset
from inkfit.errors import DataError, format_names
from inkfit.i18n import Message
from inkfit.imaging.ops import Array, infer_pixel_scale, is_unit_range
from inkfit.io import normalize_text

log = logging.getLogger("inkfit")


_BLOCK_ROWS = 128  # small enough for the CPU cache
Lines = list[Line]
Block = tuple[Array, list[str]]  # the values, and each row's label or id


def read_number_table(source: DataSource) -> Dataset | None:
    """Read one table, or one table for each split."""
    entries, location = source.tables, source.location
    encoding, label_column = source.encoding, source.label_column
    if not entries:
        return None
    by_split = _group_tables_by_split(entries, location)
    parts: dict[str, RawSplit] = {}
    train_layout: TableLayout | None = None
    id_indices: list[int] = []
    plain_options: dict[str, dict[str, Any] | None] = {}
    for split, entry in by_split.items():
        with open_table(entry, encoding, source.decimal) as table:
            layout = detect_table_layout(table, label_column)
            if layout.label is None and len(by_split) > 1 and split != "train":
                log.warning(Message("data.skipped_unlabelled_table", name=entry.name))
                continue
            if layout.label is None:
                raise DataError(
                    "data.no_label_column", name=entry.name, columns=format_names(layout.names)
                )
            heading = layout.names[layout.label]
            if train_layout is not None:
                layout = _align_layout(train_layout, layout, entry.name)
            values, raw_labels = _read_values(table, layout)
        labels = list(map(normalize_class_name, raw_labels))
        if train_layout is None:  # the training table determines the columns of every split
            train_layout = layout
            warn_singleton_labels(labels, entry.name)
            if not layout.are_pixels:
                id_indices = _find_row_number_columns(values, layout, entry.name)
                if split != "test":  # a small test set may have one example of each class
                    check_labels_are_categorical(labels, heading, entry.name)
        if train_layout.are_pixels:
            is_rescaled = is_unit_range(values.max())
            images = _convert_to_images(values, entry.name)
            is_plain = not is_rescaled and (
                values.dtype == np.uint8 or np.array_equal(values.ravel(), images.ravel())
            )
        else:
            images = convert_array(
                np.delete(values, id_indices, axis=1), entry.name, as_numbers=True
            )
            is_plain = True
        layout = _finalize_layout(layout, id_indices, images)
        layout.log_summary(entry.name)
        parts[split] = RawSplit(images, parse_labels(labels, entry.name))
        # np.loadtxt squeezes a single row, and a script does not normalize labels such as 7.0.
        is_plain &= len(labels) > 1 and list(map(str, parts[split].labels)) == raw_labels
        plain_options[split] = _get_loadtxt_options(table, layout) if is_plain else None
    dataset = assemble_published(parts, location, next(iter(by_split.values())).name)
    dataset = _add_plain_reader(dataset, source, by_split, plain_options)
    if train_layout is None or dataset.train.array.ndim > 2:
        return dataset
    features = _finalize_layout(train_layout, id_indices, dataset.train.array).headings
    return replace(dataset, features=features)


def _group_tables_by_split(entries: list[FileEntry], location: str) -> dict[str, FileEntry]:
    """Map each split to its table, with the training table first."""
    split_tables = [entry for entry in entries if infer_split(entry.base)]
    if split_tables and len(split_tables) < len(entries):  # such as sample_submission.csv
        others = format_names(entry.name for entry in entries if not infer_split(entry.base))
        log.info(Message("data.skipped_tables", names=others))
    tables = {infer_split(entry.base) or "train": entry for entry in split_tables or entries}
    if len(tables) < len(split_tables or entries):
        raise DataError("data.duplicate_split_tables", location=location)
    return dict(sorted(tables.items(), key=lambda item: item[0] != "train"))


def _read_values(table: Table, layout: TableLayout) -> tuple[Array, list[str]]:
    # Ids as large as 20240001 are distinct only in float64.
    float_dtype = np.dtype(np.float32 if layout.are_pixels else np.float64)
    dtype = np.dtype(np.uint8) if layout.are_pixels else float_dtype
    content = bytearray()
    labels: list[str] = []
    for values, block_labels in read_blocks(table, layout, layout.label):
        if values.dtype != np.uint8 and dtype == np.uint8:
            dtype = float_dtype
            content = bytearray(np.frombuffer(content, np.uint8).astype(dtype))
        content += values.astype(dtype, copy=False).tobytes()
        labels += block_labels
        check_unpacked_size(len(content), table.location)
    return np.frombuffer(content, dtype).reshape(len(labels), -1), labels


def _convert_to_images(values: Array, location: str) -> Array:
    if values.shape[1] >= MNIST_PIXEL_COUNT and infer_pixel_scale(values) is None:
        row = int(((values < 0) | (values > 255)).any(axis=1).argmax())
        raise DataError("data.pixels_out_of_range", location=location, row=row + 1)
    if values.dtype == np.uint8 and is_unit_range(values.max()):
        values *= 255  # the integer 1 is full intensity, as 1.0 is
    return convert_array(values, location)


def _find_row_number_columns(values: Array, layout: TableLayout, location: str) -> list[int]:
    """Return the indices, among the value columns, of those that only number the rows."""
    names = [layout.names[i] for i in layout.values]
    id_indices = [
        index for index, name in enumerate(names) if is_row_number_column(name, values[:, index])
    ]
    if len(id_indices) == len(layout.values):
        raise DataError("data.only_id_columns", location=location, names=format_names(names))
    return id_indices


def _finalize_layout(layout: TableLayout, id_indices: list[int], images: Array) -> TableLayout:
    """Update `layout` with what is known only after every row is read."""
    kept = [column for index, column in enumerate(layout.values) if index not in id_indices]
    return replace(layout, values=kept, are_pixels=images.ndim > 2)


def _align_layout(first: TableLayout, other: TableLayout, location: str) -> TableLayout:
    """Reorder the features of `other` to match those of `first`."""
    if first.are_pixels and other.are_pixels:
        return other
    if indices := match_features(other.headings, first.headings, location):
        return replace(other, values=[other.values[index] for index in indices])
    if len(other.values) != len(first.values):
        raise DataError(
            "data.value_count_mismatch",
            location=location,
            expected=len(first.values),
            actual=len(other.values),
        )
    return other


def read_blocks(table: Table, layout: TableLayout, text_column: int | None) -> Iterator[Block]:
    """Yield blocks of values, as uint8 or float64, with the cells of `text_column`."""
    notation = detect_notation(
        [layout.sample[i] for i in layout.values], table.delimiter, table.decimal
    )
    lines = islice(table.lines, 1, None) if layout.has_header else table.lines
    while block := list(islice(lines, _BLOCK_ROWS)):
        parsed = _parse_block_fast(table, layout, text_column, notation, block)
        values, texts = parsed or _parse_block_by_cell(table, layout, text_column, notation, block)
        is_bytes = values.dtype.kind == "i" and 0 <= values.min() <= values.max() <= 255
        yield values.astype(np.uint8 if is_bytes else np.float64, copy=False), texts


def _parse_block_fast(
    table: Table,
    layout: TableLayout,
    text_column: int | None,
    notation: NumberNotation,
    block: Lines,
) -> Block | None:
    """Parse rows with NumPy, which avoids a Python string for each pixel; None if it cannot."""
    if not layout.is_contiguous or notation.decimal is None:
        return None
    delimiter, first, last = table.delimiter, layout.values[0], layout.values[-1]
    rows, texts = [], []
    for number, line in block:
        *before, rest = line.split(delimiter, first)
        row, *after = rest.rsplit(delimiter, table.width - 1 - last)
        if '"' in line or not row or len(before) + len(after) + len(layout.values) != table.width:
            return None
        if notation.decimal == ",":
            if "." in row:
                return None
            if delimiter != "," and "," in row:
                row = row.replace(",", ".")
                table.irregular_lines.append(number)
        rows.append(row)
        if text_column is not None:
            texts.append(
                (
                    before[text_column] if text_column < first else after[text_column - last - 1]
                ).strip()
            )
    dtype = np.float64 if any(sign in row for row in rows for sign in ".eEnN") else np.int64
    try:
        values = np.loadtxt(rows, dtype, delimiter=delimiter, comments=None, ndmin=2)
    except ValueError:
        return None
    is_complete = values.shape == (len(block), len(layout.values)) and all(
        map(normalize_text, texts)
    )
    return (values, texts) if is_complete and np.isfinite(values).all() else None


def _parse_block_by_cell(
    table: Table,
    layout: TableLayout,
    text_column: int | None,
    notation: NumberNotation,
    block: Lines,
) -> Block:
    """Parse rows cell by cell, and report the first invalid cell."""
    rows, texts = [], []
    for number, line in block:
        cells = table.split_line(number, line)
        if (
            text_column is not None
            and text_column == layout.label
            and not normalize_text(cells[text_column])
        ):
            raise DataError("data.empty_label_cell", location=table.location, line=number)
        rows.append(
            [
                _parse_cell(cells, column, notation, table.location, number)
                for column in layout.values
            ]
        )
        if not table.irregular_lines and not _is_plain_row(
            line, [cells[i] for i in layout.values], rows[-1]
        ):
            table.irregular_lines.append(number)
        if text_column is not None:
            texts.append(cells[text_column])
    return np.array(rows), texts


def _parse_cell(
    cells: list[str], column: int, notation: NumberNotation, location: str, line_number: int
) -> float:
    cell = cells[column]
    if cell.isdecimal() and len(cell) < 16:
        return int(cell)
    if (value := notation.parse(cell)) is not None:
        return value
    details = {"location": location, "line": line_number, "column": column + 1, "cell": cell}
    if (fraction := parse_number(cell)) is None:
        raise DataError("data.non_numeric_cell", **details)
    as_fraction, as_thousands = ("comma", "point") if "," in cell else ("point", "comma")
    raise DataError(
        "data.ambiguous_number",
        fraction=fraction,
        thousands=1000 * fraction,
        as_fraction=as_fraction,
        as_thousands=as_thousands,
        **details,
    )


def detect_feature_layout(table: Table, expected: Sequence[str], count: int) -> TableLayout:
    """Select a tabular model's `count` input columns. `expected` is their headings, if any."""
    first = list(map(normalize_heading, table.sample[0]))
    has_expected_headings = bool(expected) and set(first) >= set(map(normalize_heading, expected))
    layout = create_initial_layout(table, has_expected_headings or has_header(table, None))
    if not layout.has_header or set(first).isdisjoint(map(normalize_heading, expected)):
        layout = _select_columns_by_order(table, layout, count)
    indices = match_features(layout.headings, expected, table.location)
    values = layout.values if indices is None else [layout.values[index] for index in indices]
    if len(values) != count:
        raise DataError(
            "data.value_count_mismatch", location=table.location, expected=count, actual=len(values)
        )
    return replace(layout, values=values, are_pixels=False)


def detect_pixel_layout(table: Table) -> TableLayout:
    """Select the input columns of an image model."""
    layout = detect_table_layout(table, None)
    if not is_square_image_size(len(layout.values)):
        raise DataError("data.non_square_pixels", location=table.location, count=len(layout.values))
    return replace(layout, are_pixels=True)


def find_id_column(layout: TableLayout) -> int | None:
    """Find the column that identifies the rows, among those that are not model inputs."""
    columns = [
        i for i in layout.ignored_columns if normalize_heading(layout.names[i]) not in LABEL_NAMES
    ]
    id_columns = [i for i in columns if is_id_column(layout.names[i], layout.sample[i])]
    if id_columns:  # prefer a heading such as `id` to pandas' unnamed index
        return max(
            id_columns, key=lambda i: _are_unique_ids(layout.sample[i]) + bool(layout.names[i])
        )
    if 0 in columns and _are_unique_ids(layout.sample[0]):
        return 0
    return next((i for i in columns if has_unique_text(layout.sample[i])), None)


def convert_to_pixels(blocks: Iterable[Block], location: str) -> Iterator[Block]:
    """Convert blocks of pixels in 0..255 or 0..1 to uint8."""
    # Rows of only 0 and 1 fit either scale, so buffer them until a later block determines it.
    pending: list[Block] = []
    scale = None
    for values, ids in blocks:
        if infer_pixel_scale(values) is None or (scale == 255 and not is_unit_range(values.max())):
            raise DataError("data.inconsistent_pixel_range", location=location)
        if scale is None and not is_unit_range(values.max()):
            scale = 1
        elif scale is None and (values % 1).any():
            scale = 255
        if scale is None:
            pending.append((values.astype(np.uint8), ids))
        else:
            yield from _scale_blocks([*pending, (values, ids)], scale)
            pending.clear()
    yield from _scale_blocks(pending, 255)


def _scale_blocks(blocks: list[Block], scale: int) -> Iterator[Block]:
    return ((cv2.convertScaleAbs(values, alpha=scale), ids) for values, ids in blocks)


def _select_columns_by_order(table: Table, layout: TableLayout, count: int) -> TableLayout:
    """Select the columns other than ids and the label."""
    columns = [i for i in layout.values if not is_id_column(layout.names[i], layout.sample[i])]
    return (
        replace(layout, values=columns)
        if len(columns) == count
        else detect_table_layout(table, None)
    )


def _are_unique_ids(cells: Sequence[str]) -> bool:
    are_integers = all(number is None or number.is_integer() for number in map(parse_number, cells))
    return are_integers and len(set(cells)) == len(cells)


def _is_plain_row(line: str, cells: list[str], values: list[float]) -> bool:
    """Whether np.loadtxt parses `cells` as `values`. It does not allow spaces around quotes."""
    with suppress(ValueError):
        return ' "' not in line and '" ' not in line and list(map(float, cells)) == values
    return False


def _get_loadtxt_options(table: Table, layout: TableLayout) -> dict[str, Any] | None:
    """Return the options with which np.loadtxt reads a fully consumed `table`, if it can."""
    if table.encoding is None or table.irregular_lines:
        return None
    return {
        "encoding": table.encoding,
        "delimiter": table.delimiter,
        "skipped_rows": table.first_line_number - 1 + layout.has_header,
        "label_column": layout.label,
        "value_columns": layout.values,
    }


def _add_plain_reader(
    dataset: Dataset,
    source: DataSource,
    tables: dict[str, FileEntry],
    options_by_split: dict[str, dict[str, Any] | None],
) -> Dataset:
    """Record a plain reader if np.loadtxt reads every table with the same options."""
    options, *others = options_by_split.values()
    paths = source.get_relative_paths(*(tables[split] for split in options_by_split))
    if not options or not paths or any(other != options for other in others):
        return dataset
    if any(parse_emnist_subset(table.name) for table in tables.values()):
        return dataset
    directory = source.directory.resolve()
    if source.is_single_file:
        return dataset.with_plain_reader("csv", directory / paths[0], {"train": ()}, **options)
    arguments: dict[str, tuple[str, ...]] = {
        split: (path,) for split, path in zip(options_by_split, paths, strict=True)
    }
    return dataset.with_plain_reader("csv", directory, arguments, **options)
