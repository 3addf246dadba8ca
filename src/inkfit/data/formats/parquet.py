"""Parquet image data sets in the layout of a Hugging Face repository.

The hub stores them as CONFIG/SPLIT-00000-of-00002.parquet or as CONFIG/SPLIT/0000.parquet.
"""

import json
import logging
import re
from collections import defaultdict
from typing import Any

from inkfit.data.archives import FileEntry, check_unpacked_size
from inkfit.data.dataset import SPLIT_NAMES, Dataset, RawSplit, assemble_dataset, infer_split
from inkfit.data.formats.directory_layout import parse_split_directory
from inkfit.data.formats.source import DataSource
from inkfit.data.formats.table_columns import describe_label_column, find_label_column
from inkfit.errors import DataError, format_names
from inkfit.i18n import Message

log = logging.getLogger("inkfit")


_SHARD_SUFFIX = re.compile(r"-\d+-of-\d+.*|^part[-_.]?\d.*|[-_.]?\d*$")
_UNLABELLED = -1  # Hugging Face's label for rows whose labels are withheld


def read_parquet(source: DataSource) -> Dataset | None:
    """Read the encoded images and their labels. A `path` in a row is never opened."""
    entries, location, label_column = (
        source.filter_by_suffix(".parquet"),
        source.location,
        source.label_column,
    )
    if not entries:
        return None
    try:
        import pyarrow
        from pyarrow import parquet
    except ImportError as error:
        raise DataError("data.pyarrow_missing", location=location) from error
    rows: dict[str, list[tuple[bytes, Any, str]]] = defaultdict(list)
    classes: dict[str, None] = {}  # an ordered set
    summaries: set[Message] = set()
    size = 0
    for entry, split in _select_files(entries, location):
        with entry.open() as file:
            try:
                table = parquet.ParquetFile(file)
                groups = map(table.metadata.row_group, range(table.num_row_groups))
                size += sum(group.total_byte_size for group in groups)
                check_unpacked_size(size, location)
                image, label = _find_columns(table.schema_arrow, entry.name, label_column)
                names = _read_class_names(table.schema_arrow, label)
                batches = table.iter_batches(columns=[image, label])
                for number, row in enumerate(row for b in batches for row in b.to_pylist()):
                    content = (row[image] or {}).get("bytes") or b""
                    name = f"{entry.name} #{number}"
                    rows[split].append((content, _resolve_label(row[label], names, name), name))
            except pyarrow.ArrowException as error:
                raise DataError(
                    "data.invalid_parquet", name=entry.name, reason=str(error)
                ) from error
        classes |= dict.fromkeys(names or ())
        ignored = [name for name in table.schema_arrow.names if name not in (image, label)]
        summaries.add(describe_label_column(location, label, ignored))
    for message in sorted(summaries):
        log.info(message)
    parts = {}
    for split, split_rows in rows.items():
        labelled = [row for row in split_rows if row[1] != _UNLABELLED]
        # Without class names, -1 among other labels is a class, as it is beside +1.
        kept = labelled if classes or not labelled else split_rows
        if len(kept) < len(split_rows):
            log.warning(
                Message(
                    "data.skipped_unlabelled_rows", count=len(split_rows) - len(kept), split=split
                )
            )
        if kept:
            columns: list[Any] = list(map(list, zip(*kept, strict=True)))
            parts[split] = RawSplit(*columns)
    return assemble_dataset(parts, location, list(classes) or None)


def _select_files(entries: list[FileEntry], location: str) -> list[tuple[FileEntry, str]]:
    """Pair each file with its split, skipping unknown splits such as `extra`."""
    parsed_paths = [_parse_file_path(entry) for entry in entries]
    configs = sorted({config or "." for config, _ in parsed_paths})
    if len(configs) > 1:
        raise DataError(
            "data.multiple_parquet_configs", location=location, names=format_names(configs)
        )
    names = list(dict.fromkeys(name for _, name in parsed_paths))
    by_split: dict[str, list[str]] = defaultdict(list)
    for name in names:
        if split := infer_split(name) or parse_split_directory(name):
            by_split[split].append(name)
    if not by_split:
        by_split["train"] = names
    selected = {}
    for split, candidates in by_split.items():
        # Prefer `train` to `train_extra`.
        exact = [name for name in candidates if name.lower() in SPLIT_NAMES] or candidates
        if len(exact) > 1:
            raise DataError(
                "data.ambiguous_parquet_split",
                location=location,
                split=split,
                names=format_names(exact),
            )
        selected[exact[0]] = split
    if others := [name for name in names if name not in selected]:
        log.warning(Message("data.skipped_splits", names=format_names(others)))
    files = zip(entries, parsed_paths, strict=True)
    return [(entry, selected[name]) for entry, (_, name) in files if name in selected]


def _parse_file_path(entry: FileEntry) -> tuple[str, str]:
    """Return a file's config name and split name."""
    directory, _, base = entry.name.rpartition("/")
    grandparent, _, parent = directory.rpartition("/")
    name = _SHARD_SUFFIX.sub("", base.rpartition(".")[0])
    if not name or (
        parent.lower() in SPLIT_NAMES and infer_split(name) in (None, infer_split(parent))
    ):
        return grandparent, parent
    return directory, name


def _resolve_label(label: Any, names: list[str] | None, location: str) -> Any:
    """Map a label to its own file's class name, since files may order the classes differently."""
    if names is None or not isinstance(label, int) or label == _UNLABELLED:
        return label
    if not 0 <= label < len(names):
        raise DataError(
            "data.label_out_of_range", location=location, limit=len(names) - 1, label=label
        )
    return names[label]


def _find_columns(schema: Any, location: str, label_column: str | None) -> tuple[str, str]:
    images = [f.name for f in schema if f.type.num_fields and "bytes: " in str(f.type)]
    others = [field.name for field in schema if not field.type.num_fields]
    label = (
        0
        if len(others) == 1 and not label_column
        else find_label_column(others, label_column, location)
    )
    if len(images) != 1 or label is None:
        raise DataError(
            "data.invalid_parquet_columns", location=location, names=format_names(schema.names)
        )
    return images[0], others[label]


def _read_class_names(schema: Any, label: str) -> list[str] | None:
    try:
        metadata = json.loads(schema.metadata[b"huggingface"])
        return [str(name) for name in metadata["info"]["features"][label]["names"]]
    except (KeyError, TypeError):
        return None
