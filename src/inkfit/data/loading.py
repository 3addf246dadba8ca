"""`load_data`: reading a name, a path, a list of those, or in-memory data as a `Dataset`."""

import codecs
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from inkfit.data.combining import combine_datasets
from inkfit.data.dataset import Dataset, normalize_class_name
from inkfit.data.dataset import LoadOptions as LoadOptions
from inkfit.data.formats import cifar, directories, idx, label_list, npz, parquet, tabular
from inkfit.data.formats.class_directories import find_class_archives, group_class_directories
from inkfit.data.formats.source import DataSource, LabelsFrom
from inkfit.data.formats.table_numbers import parse_decimal_option
from inkfit.data.in_memory import read_in_memory
from inkfit.errors import DataError, format_names
from inkfit.i18n import Message
from inkfit.io import StrPath, expand_path

log = logging.getLogger("inkfit")


# Tried in this order. A reader returns None if the source is not in its format.
READERS = (
    idx.read_idx,
    cifar.read_cifar,
    parquet.read_parquet,
    directories.read_teachable_machine,
    label_list.read_listed_images,
    directories.read_image_directories,
    npz.read_npz,
    tabular.read_number_table,
)

DATASET_NAMES = ("mnist", "fashion-mnist")


def load_data(
    data: Any,
    *,
    classes: Sequence[str] | None = None,
    encoding: str | None = None,
    label_column: str | None = None,
    labels_from: str | None = None,
    decimal: str | None = None,
) -> Dataset:
    """Load a name, a path, a list of those, arrays, or a torch Dataset or DataLoader.

    `classes` renames the classes in order, or reorders them if it has the same names.
    `encoding` is the encoding of a CSV file or of an archive's file names.
    `label_column` is a table's heading, or `first` or `last`.
    `labels_from` is the source of image labels, such as `folder:2`, `name:1` or `table`.
    `decimal` is a CSV file's decimal separator, `point` or `comma`.
    Image files are decoded later, by `Dataset.preprocess`.
    """
    options = filter_load_options(
        LoadOptions(
            encoding=encoding, label_column=label_column, labels_from=labels_from, decimal=decimal
        )
    )
    if isinstance(data, Dataset):
        _check_options_are_applied(options, data.options)
        return data if classes is None else _apply_class_names(data, classes)
    if not is_on_disk(data):
        _check_options_are_applied(options, {})
        return read_in_memory(data, classes)
    check_encoding(encoding)
    LabelsFrom.parse(labels_from)  # validated even if no reader uses it
    parse_decimal_option(decimal)
    paths = dict(map(_resolve_source, data if isinstance(data, list | tuple) else [data]))
    names = {DataSource(path, options): name for name, path in paths.items()}
    sources = group_class_directories(list(names)) if len(names) > 1 else list(names)
    datasets = [
        replace(read_source(source), source=names.get(source, "classes")) for source in sources
    ]
    _warn_unused_options(options, sources)
    dataset = replace(
        combine_datasets(datasets) if len(datasets) > 1 else datasets[0], options=options
    )
    if len(paths) > 1:
        dataset = replace(dataset, source=" + ".join(paths), sources=tuple(paths))
    return dataset if classes is None else _apply_class_names(dataset, classes)


def reload_data(source: str | list[str] | None, options: Mapping[str, object]) -> Dataset | None:
    """Load a run's data with its stored options. Return None if it moved or was in memory."""
    try:
        return None if source is None else load_data(source, **filter_load_options(options))
    except DataError:
        return None


def read_source(source: DataSource) -> Dataset:
    """Read `source` with the first reader that recognizes it."""
    for read in READERS:
        if (dataset := read(source)) is not None:
            return dataset
    if archives := find_class_archives(source):
        return read_source(replace(source, children=archives))
    names = format_names(entry.name for entry in source.files)
    code = "data.unknown_format" if names else "data.no_files"
    raise DataError(
        code, location=source.location, formats=Message("data.supported_formats"), names=names
    )


def is_on_disk(data: Any) -> bool:
    """Whether `data` is a name, a path or a list of them."""
    items = data if isinstance(data, list | tuple) else [data]
    return bool(items) and all(isinstance(item, str | os.PathLike) for item in items)


def _check_options_are_applied(options: LoadOptions, applied: LoadOptions) -> None:
    for name, value in options.items():
        if applied.get(name) != value:
            raise DataError("data.option_requires_files", name=name, value=value)


def _warn_unused_options(options: LoadOptions, sources: list[DataSource]) -> None:
    if not options:
        return  # `tables` and `images` open files
    has_tables = any(source.tables or source.filter_by_suffix(".parquet") for source in sources)
    for name in ("label_column", "decimal"):
        if name in options and not has_tables:
            log.warning(Message("data.option_requires_table", name=name, value=options.get(name)))
    if "labels_from" in options and not any(source.images for source in sources):
        log.warning(Message("data.option_requires_images", value=options["labels_from"]))


def _resolve_source(data: StrPath) -> tuple[str, Path]:
    """Return the name or absolute path that reloads `data`, and the path of its files."""
    if isinstance(data, str) and data in DATASET_NAMES:
        if Path(data).exists():
            log.warning(Message("data.name_shadows_directory", name=data))
        return data, get_dataset_directory(data)
    path = expand_path(data)
    if not path.exists():
        raise DataError(
            "data.not_found",
            path=data,
            names=list(DATASET_NAMES),
            formats=Message("data.supported_formats"),
        )
    # A symbolic link to a file keeps its own name, whose suffix determines the format.
    return str(path.parent.resolve() / path.name if path.is_file() else path.resolve()), path


def filter_load_options(options: Mapping[str, object]) -> LoadOptions:
    """Keep the items of `options` that are load options and have a value."""
    names = LoadOptions.__optional_keys__
    return cast(LoadOptions, {k: value for k, value in options.items() if value and k in names})


def check_encoding(encoding: str | None) -> None:
    """Reject an `encoding` that is not a text encoding known to Python."""
    try:
        "".encode(codecs.lookup(encoding or "utf-8").name)
    except LookupError as error:
        raise DataError("data.unknown_encoding", encoding=encoding) from error


def get_dataset_directory(name: str) -> Path:
    """Return the directory of one of DATASET_NAMES, downloading it if necessary."""
    if name == "mnist":
        return Path(__file__).parent / "mnist"
    from inkfit.data.download import fetch_fashion_mnist

    return fetch_fashion_mnist()


def _apply_class_names(dataset: Dataset, classes: Sequence[str]) -> Dataset:
    names = tuple(map(normalize_class_name, classes))
    if len(set(names)) == len(names):
        if set(dataset.classes) <= set(map(str, range(len(names)))):  # labels are indices
            return replace(dataset, classes=tuple(names[int(name)] for name in dataset.classes))
        if set(names) == set(dataset.classes):  # renaming by position would swap the labels
            return dataset.with_classes(names)
    if not len(set(names)) == len(names) == len(dataset.classes):
        raise DataError(
            "data.class_count_mismatch",
            count=len(dataset.classes),
            classes=format_names(dataset.classes),
            names=format_names(names),
        )
    return replace(dataset, classes=names)
