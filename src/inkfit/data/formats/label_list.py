"""Images labelled by a table of file names, and conflicts between it and class directories."""

import logging
import os
import posixpath
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from inkfit.data.archives import FileEntry
from inkfit.data.dataset import (
    Dataset,
    RawSplit,
    Split,
    assemble_dataset,
    expand_pages,
    infer_split,
    normalize_class_name,
)
from inkfit.data.formats.directory_layout import parse_split_directory
from inkfit.data.formats.file_names import infer_label_part
from inkfit.data.formats.sheets import find_repeated_symbols
from inkfit.data.formats.source import DataSource
from inkfit.data.formats.table_columns import (
    check_labels_are_categorical,
    describe_label_column,
    find_label_column,
    is_id_column,
)
from inkfit.data.formats.table_file import Table, open_table
from inkfit.data.formats.table_layout import is_image_file_name
from inkfit.errors import DataError, format_names
from inkfit.i18n import Message

log = logging.getLogger("inkfit")


_MIN_AGREEMENT = 0.8
_LABEL_TABLE_NAME = re.compile("label|class|truth|라벨|레이블|정답", re.IGNORECASE)
_FILE_HEADING = re.compile("file|image|img|path|파일|이미지|사진", re.IGNORECASE)
_SPLIT_HEADINGS = ("split", "subset", "set", "usage", "partition")
_MAX_COVER_IMAGES = 30
_MIN_PIXEL_COLUMNS = 64


class _ImageIndex:
    """A case-insensitive index of images by any path suffix, with or without the extension.

    Lookups return only indexed images, so a table cannot refer to a path outside the data.
    """

    def __init__(self, images: list[FileEntry]) -> None:
        self._indices: dict[str, list[int]] = defaultdict(list)
        self.images = images
        for image_index, entry in enumerate(images):
            parts = entry.name.casefold().split("/")
            for path_suffix in ("/".join(parts[start:]) for start in range(len(parts))):
                for key in _get_path_variants(path_suffix):
                    self._indices[key].append(image_index)

    def find_images(self, cell: str, table: str) -> list[int]:
        """Return the indices of the images that `cell` of the table at `table` may name."""
        name = unicodedata.normalize("NFC", cell).replace("\\", "/").removeprefix("./")
        matches = self._indices.get(name.casefold(), [])
        if not matches and name.isdecimal():  # Excel saves 007 as 7
            padded = (self._indices.get(name.zfill(width)) for width in range(2, 13))
            matches = next(filter(None, padded), [])
        while not matches and "/" in name:  # the path may start above the data
            name = name.partition("/")[2]
            suffix_match = self._indices.get(name.casefold(), [])
            matches = [i for i in suffix_match if self.images[i].name.count("/") == name.count("/")]
        if len(matches) > 1:  # train/1.png beside test/1.png
            sibling_path, split = (
                posixpath.join(posixpath.dirname(table), name),
                _infer_table_split(table),
            )
            exact = [i for i in matches if sibling_path in _get_path_variants(self.images[i].name)]
            exact = exact or [i for i in matches if name in _get_path_variants(self.images[i].name)]
            return (
                exact
                or [i for i in matches if infer_split(self.images[i].name) == split]
                or matches
            )
        return matches


@dataclass(frozen=True)
class _Columns:
    header: list[str] | None
    file: int
    label: int
    split: int | None


def read_listed_images(source: DataSource) -> Dataset | None:
    """Read images that a table labels. Return None if there is none or directories prevail."""
    labels_from = source.labels_from
    if labels_from.kind not in (None, "table") or labels_from.sheets:
        return None
    dataset = None
    if source.tables and source.images:
        is_explicit = labels_from.kind == "table" or source.is_single_file
        dataset = read_label_tables(
            source.tables,
            source.images,
            source.encoding,
            source.label_column,
            is_explicit=is_explicit,
        )
    if dataset is None:
        if labels_from.kind == "table":
            raise DataError("data.no_label_table", location=source.location)
        if source.is_single_file and source.tables and source.images:
            raise DataError("data.listed_files_missing", location=source.location)
        return None
    splits: dict[str, Any] = {
        name: _expand_split_pages(split) for name, split in dataset.splits.items()
    }
    return replace(dataset, **splits)


def read_label_tables(
    tables: list[FileEntry],
    images: list[FileEntry],
    encoding: str | None,
    label_column: str | None,
    *,
    is_explicit: bool = False,
) -> Dataset | None:
    """Label `images` from `tables`. Return None if they have no labels or directories prevail.

    `is_explicit` means that the user selected the tables, so they override the directories.
    """
    index, paths = _ImageIndex(images), [image.name for image in images]
    overrides_directories = is_explicit or label_column is not None
    may_be_metadata = not overrides_directories and _could_be_class_directories(paths)
    labels: dict[str, dict[int, str]] = defaultdict(dict)
    used: dict[str, _Columns] = {}
    for entry in tables:
        columns = None
        try:
            with open_table(entry, encoding) as table:
                columns = _find_columns(table, index, label_column, may_be_metadata)
                if columns is not None:
                    _read_rows(table, columns, index, labels)
                    used[entry.name] = columns
        except DataError as error:
            if columns is not None or not may_be_metadata:
                raise
            log.warning(Message("data.skipped_invalid_label_table", error=error))
    if not labels:
        return None
    location = next(iter(used))
    by_path = {
        paths[i]: label for split_labels in labels.values() for i, label in split_labels.items()
    }
    if not overrides_directories and _are_directories_classes(by_path, paths, location):
        return None
    for name, columns in used.items():
        _report_columns(name, columns, by_path)
    if unlisted := [path for path in paths if path not in by_path]:
        log.warning(Message("data.skipped_unlisted_images", names=format_names(unlisted, 3)))
    parts = {}
    for split, split_labels in labels.items():
        files = [images[image_index] for image_index in sorted(split_labels)]
        parts[split] = RawSplit(
            files, [split_labels[i] for i in sorted(split_labels)], [f.name for f in files]
        )
    return assemble_dataset(parts, location)


def _find_columns(
    table: Table, index: _ImageIndex, label_column: str | None, may_be_metadata: bool
) -> _Columns | None:
    file = _find_file_column(table, index)
    if file is None or table.width < 2:
        return None
    first = table.sample[0]
    has_header = not is_image_file_name(first[file]) and not index.find_images(
        first[file], table.location
    )
    header = first if has_header else [""] * table.width
    label = find_label_column(header, label_column, table.location)
    columns = list(zip(*table.sample[has_header:], strict=True))
    splits = [i for i, name in enumerate(header) if name.lower() in _SPLIT_HEADINGS]
    split_column = next((i for i in splits if columns and any(map(infer_split, columns[i]))), None)
    others = [i for i in range(table.width) if i not in (file, split_column)]
    if has_header and columns and len(others) > 1:
        others = [i for i in others if not is_id_column(header[i], columns[i])] or others
    if label is None:
        if not others:
            return None
        # Next to class directories, a table is as likely to list writers or dates as labels.
        is_metadata = may_be_metadata and not _LABEL_TABLE_NAME.search(
            table.location.rpartition("/")[2]
        )
        if is_metadata or len(others) > 1:
            raise DataError(
                "data.ambiguous_list_label_column", location=table.location, count=table.width
            )
        label = others[0]
    return _Columns(first if has_header else None, file, label, split_column)


def _find_file_column(table: Table, index: _ImageIndex) -> int | None:
    """Find the column that refers to the most images."""
    scores = []
    for cells in zip(*table.sample, strict=True):
        matches = {cell for cell in set(cells) if index.find_images(cell, table.location)}
        # A feature with the values 1, 2 and 3 does not refer to the covers 1.png, 2.png and 3.png.
        are_names = any(map(is_image_file_name, matches))
        is_list = are_names or 2 * len(matches) >= len(cells) - 1
        # Row numbers also match 1.png and 2.png, so an extension or a heading ranks higher.
        has_file_heading = is_list and bool(_FILE_HEADING.search(cells[0]))
        scores.append((are_names, has_file_heading, len(matches) if is_list else 0))
    return scores.index(max(scores)) if max(scores)[-1] else None


def _read_rows(
    table: Table,
    columns: _Columns,
    index: _ImageIndex,
    labels: dict[str, dict[int, str]],
) -> None:
    if columns.header:
        next(table.lines)
    for number, line in table.lines:
        cells = table.split_line(number, line)
        details = {"location": table.location, "line": number, "name": cells[columns.file]}
        matches = index.find_images(cells[columns.file], table.location)
        if len(matches) > 1:
            names = format_names(index.images[image_index].name for image_index in matches)
            raise DataError("data.ambiguous_listed_file", candidates=names, **details)
        label = normalize_class_name(cells[columns.label])
        if not matches or not label:
            code = "data.listed_file_unlabelled" if matches else "data.listed_file_missing"
            log.warning(Message(code, **details))
            continue
        column_split = None if columns.split is None else infer_split(cells[columns.split])
        directory_split = infer_split(index.images[matches[0]].name.rpartition("/")[0])
        label = re.sub(r"^(-?\d+)\.0$", r"\1", label)  # as pandas writes 7
        split = column_split or _infer_table_split(table.location) or directory_split or "train"
        if (previous := labels[split].setdefault(matches[0], label)) != label:
            raise DataError("data.conflicting_labels", first=previous, second=label, **details)


def _report_columns(location: str, columns: _Columns, labels: dict[str, str]) -> None:
    header = columns.header or []
    heading = header[columns.label] if header else f"column {columns.label + 1}"
    if any("." in label for label in labels.values()):
        check_labels_are_categorical(list(labels.values()), heading, location)
    used_columns = (columns.file, columns.label, columns.split)
    ignored = [name or f"column {i + 1}" for i, name in enumerate(header) if i not in used_columns]
    level = logging.WARNING if ignored else logging.INFO
    log.log(level, describe_label_column(location, heading, ignored))


def _could_be_class_directories(paths: Iterable[str]) -> bool:
    """Whether images are in several directories that are not splits or a numbered series."""
    names = {directories[-1] for directories in map(_get_directories, paths) if directories}
    stems = {re.sub(r"[\W_]*\d[\W\d_]*", "", name) for name in names}
    return len(names) > 1 and (len(stems) > 1 or stems == {""})


def _are_directories_classes(labels: dict[str, str], paths: list[str], location: str) -> bool:
    """Whether the directories of `paths` take precedence over the `labels` from a table."""
    classes = {label.casefold() for label in labels.values()}
    in_class_directory = {
        path: directory
        for path in labels
        for directory in _get_directories(path)
        if directory.casefold() in classes
    }
    if len({_get_directories(path) for path in paths}) < 2:
        return False
    if in_class_directory:
        agreements = (
            label.casefold() in map(str.casefold, _get_directories(p))
            for p, label in labels.items()
        )
        _check_no_conflicts(
            [
                p
                for p, agrees in zip(labels, agreements, strict=True)
                if p in in_class_directory and not agrees
            ],
            labels,
            location,
        )
        # A table may also label images that are outside the class directories.
        return all(map(_get_directories, labels))
    if not _could_be_class_directories(paths):
        return False
    if 2 * len(labels) < len(paths):
        log.warning(Message("data.skipped_sparse_label_table", location=location))
        return True
    # The table may encode the same classes differently, such as 0 for cat and 1 for dog.
    counts: dict[tuple[str, ...], Counter[str]] = defaultdict(Counter)
    for path, label in labels.items():
        counts[_get_directories(path)][label] += 1
    majority_labels = {directory: count.most_common(1)[0][0] for directory, count in counts.items()}
    conflicts = [
        path for path, label in labels.items() if label != majority_labels[_get_directories(path)]
    ]
    if len(set(majority_labels.values())) < len(majority_labels) or len(conflicts) > (
        1 - _MIN_AGREEMENT
    ) * len(labels):
        return False
    _check_no_conflicts(conflicts, labels, location)
    return True


def _get_directories(path: str) -> tuple[str, ...]:
    return tuple(
        normalize_class_name(directory)
        for directory in path.split("/")[:-1]
        if infer_split(directory) is None
    )


def _check_no_conflicts(paths: list[str], labels: dict[str, str], location: str) -> None:
    if paths:
        raise DataError(
            "data.table_directory_conflict",
            location=location,
            count=len(paths),
            path=paths[0],
            label=labels[paths[0]],
        )


def _get_path_variants(path: str) -> set[str]:
    return {path, os.path.splitext(path)[0]}


def _infer_table_split(table: str) -> str | None:
    return infer_split(posixpath.basename(table))


def are_images_the_dataset(source: DataSource) -> bool:
    """Whether the images next to a table or NPZ file are the data, rather than covers or plots."""
    images, labels_from = source.images, source.labels_from
    if not images:
        return False
    if labels_from.kind or labels_from.sheets or len(images) > _MAX_COVER_IMAGES:
        return True
    if len(images) > 1 and not any(
        len(_read_header(t, source)) >= _MIN_PIXEL_COLUMNS for t in source.tables
    ):
        stems = [image.base.rpartition(".")[0] for image in images]
        if len(_get_leaf_directories(images)) > 1 or infer_label_part(stems, source.location):
            return True
        if sum(len(find_repeated_symbols(image)) > 0 for image in images) > len(images) / 2:
            return True
    log.info(
        Message(
            "data.skipped_cover_images", names=format_names((image.name for image in images), 3)
        )
    )
    return False


def _get_leaf_directories(images: list[FileEntry]) -> set[str]:
    """Return the names of the innermost non-split directories that contain images."""
    names = set()
    for path in {image.name.rpartition("/")[0] for image in images}:
        directories = [name for name in path.split("/") if name]
        names.update([name for name in directories if not parse_split_directory(name)][-1:])
    return names


def _read_header(table: FileEntry, source: DataSource) -> list[str]:
    try:
        with open_table(table, source.encoding) as opened:
            return opened.sample[0]
    except DataError:
        return []


def _expand_split_pages(split: Split) -> Split:
    part = expand_pages(RawSplit(split.images, split.labels, split.names))
    return Split(part.images, np.array(part.labels), part.names)
