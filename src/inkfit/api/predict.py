"""Streaming predictions for paths: image files, directories, archives and tables."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from inkfit.data.archives import is_archive, list_entries, walk_directory
from inkfit.data.arrays import convert_array
from inkfit.data.formats.table_file import Table, open_table
from inkfit.data.formats.table_layout import TableLayout
from inkfit.data.formats.table_numbers import parse_decimal_option
from inkfit.data.formats.tabular import (
    convert_to_pixels,
    detect_feature_layout,
    detect_pixel_layout,
    find_id_column,
    read_blocks,
)
from inkfit.data.loading import check_encoding
from inkfit.errors import ImageError
from inkfit.imaging.decode import IMAGE_SUFFIXES, ImageLike, split_named_pages
from inkfit.inference.model import Model, Page, Prediction
from inkfit.io import TABLE_SUFFIXES, StrPath, expand_path


def find_images(
    paths: Iterable[StrPath], encoding: str | None = None
) -> Iterator[tuple[str, ImageLike | ImageError]]:
    """Yield each image's name and content. The pages of a file are named NAME#1, NAME#2..."""
    for source in paths:
        for name, file in find_files(source, encoding):
            yield from (
                [(name, file)] if isinstance(file, ImageError) else split_named_pages(name, file)
            )


def find_files(
    source: StrPath, encoding: str | None = None
) -> Iterator[tuple[str, ImageLike | ImageError]]:
    """Yield the name and content of a file, or of each image file in a directory or archive."""
    path = expand_path(source)
    if not path.exists() or (path.is_file() and path.suffix.lower() in IMAGE_SUFFIXES):
        yield str(source), path
        return
    if not path.is_dir() and not is_archive(path):
        yield str(source), path
        return
    entries = walk_directory(path) if path.is_dir() else list_entries(path, encoding)
    is_empty = True
    for entry in entries:
        if entry.base and entry.is_image():
            is_empty = False
            yield str(entry.handle if path.is_dir() else path / entry.name), entry
    if is_empty:
        yield str(source), ImageError("api.no_images")


def predict_paths(
    model: Model, paths: Iterable[StrPath], encoding: str | None = None
) -> Iterator[tuple[str, Prediction | ImageError]]:
    """Stream each image's name and prediction."""
    names: deque[str] = deque()

    def generate_images() -> Iterator[ImageLike | ImageError]:
        for name, image in find_images(paths, encoding):
            names.append(name)
            yield image

    return ((names.popleft(), result) for result in model.predict_each(generate_images()))


def read_pages(
    model: Model, paths: Iterable[StrPath], encoding: str | None = None
) -> Iterator[tuple[str, ImageLike | ImageError, Page | ImageError]]:
    """Yield each image's name, content and symbols."""
    for name, image in find_images(paths, encoding):
        page: Page | ImageError
        try:
            page = image if isinstance(image, ImageError) else model.read_page(image)
        except ImageError as error:
            page = error
        yield name, image, page


def is_table(path: StrPath) -> bool:
    return Path(path).suffix.lower() in TABLE_SUFFIXES and expand_path(path).is_file()


def predict_table(
    model: Model, path: StrPath, encoding: str | None = None, decimal: str | None = None
) -> Iterator[tuple[str | None, Prediction]]:
    """Stream each row's id verbatim, or None if it has none, and its prediction."""
    with _open_model_table(model, path, encoding, decimal) as (table, layout):
        layout.log_summary(table.location)
        blocks = read_blocks(table, layout, find_id_column(layout))
        for values, ids in (
            convert_to_pixels(blocks, table.location) if layout.are_pixels else blocks
        ):
            rows = convert_array(values, table.location, as_numbers=not layout.are_pixels)
            predictions = model.predict(rows)
            assert isinstance(predictions, list)
            for index, prediction in enumerate(predictions):
                yield ids[index] if ids else None, prediction


def predict_tables(
    model: Model,
    paths: Iterable[StrPath],
    encoding: str | None = None,
    decimal: str | None = None,
) -> Iterator[tuple[str, Prediction]]:
    """Stream each row's name, PATH#ID or PATH#NUMBER, and its prediction."""
    for path in paths:
        for number, (row_id, prediction) in enumerate(
            predict_table(model, path, encoding, decimal), 1
        ):
            yield f"{path}#{number if row_id is None else row_id}", prediction


def find_id_heading(model: Model, path: StrPath, encoding: str | None = None) -> str | None:
    """Return the heading of the table's id column, or None if it has none."""
    with _open_model_table(model, path, encoding) as (_, layout):
        column = find_id_column(layout)
    if column is None:
        return None
    return layout.names[column] if layout.has_header and layout.names[column] else "id"


@contextmanager
def _open_model_table(
    model: Model, path: StrPath, encoding: str | None, decimal: str | None = None
) -> Iterator[tuple[Table, TableLayout]]:
    check_encoding(encoding)
    transform = model.metadata.transform
    entry = list_entries(expand_path(path))[0]
    with open_table(entry, encoding, parse_decimal_option(decimal)) as table:
        if transform.takes_images:
            yield table, detect_pixel_layout(table)
        else:
            feature_count = math.prod(transform.shape)
            yield table, detect_feature_layout(table, model.metadata.features, feature_count)
