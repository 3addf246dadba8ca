"""Directories and archives that each contain one class, as `data/*` expands to."""

from dataclasses import replace
from pathlib import Path

from inkfit.data.archives import is_archive
from inkfit.data.formats.directories import find_name_labels
from inkfit.data.formats.directory_layout import are_batches, parse_split_directory
from inkfit.data.formats.source import DataSource
from inkfit.errors import DataError, format_names


def group_class_directories(sources: list[DataSource]) -> list[DataSource]:
    """Replace the `sources` that are class directories with one source that contains them."""
    candidates = list(filter(_is_unlabelled_directory, sources))
    if len(candidates) < 2 or not _are_classes(candidates):
        return sources
    parent = replace(candidates[0], path=Path(), children=tuple(candidates))
    return [parent, *(source for source in sources if source not in candidates)]


def find_class_archives(source: DataSource) -> tuple[DataSource, ...]:
    """List a directory's archives, if each is one class or one is a Teachable Machine project."""
    if source.children or not source.path.is_dir():
        return ()
    paths = [Path(file.handle) for file in source.files]
    archives = tuple(replace(source, path=path) for path in paths if is_archive(path))
    projects = tuple(archive for archive in archives if archive.path.suffix.lower() == ".tm")
    if projects:
        return projects if len(archives) == 1 else ()
    is_supported = len(archives) > 1 and all(map(_is_unlabelled_directory, archives))
    return archives if is_supported else ()


def _is_unlabelled_directory(source: DataSource) -> bool:
    """Whether `source` has no class directories, label table or other data of its own."""
    kind = source.labels_from.kind
    if source.is_single_file or kind not in (None, "folder") or source.path.suffix.lower() == ".tm":
        return False
    if not source.images:
        return not source.files
    if kind is None and (source.tables or source.filter_by_suffix(".npz", ".parquet")):
        return False
    paths = [
        entry.name.split("/")[1:-1]
        for entry in source.list_prefixed_entries()
        if entry.base and entry.is_image()
    ]
    inner = [[name for name in path if not parse_split_directory(name)] for path in paths]
    # A subdirectory with a minority of the images is not a class directory.
    nested = [names for names in inner if names and (kind or not are_batches(names))]
    return 2 * len(nested) < len(paths)


def _are_classes(sources: list[DataSource]) -> bool:
    """Whether the directory names are the labels, rather than the file names."""
    if sources[0].labels_from.kind:
        return True
    sources = [source for source in sources if source.images]
    label_sets = list(map(find_name_labels, sources))
    labels = {label for label_set in label_sets for label in label_set}
    if len(labels) < 2 or not all(label_sets) or are_batches(labels):
        return True
    names = {source.list_prefixed_entries()[0].name.partition("/")[0] for source in sources}
    if labels == names:
        return True
    if len(names) < 2 or are_batches(names) or all(map(parse_split_directory, names)):
        return False
    raise DataError(
        "data.ambiguous_label_source",
        location=format_names((source.location for source in sources), 3),
        directories=format_names(sorted(names), 3),
        labels=format_names(sorted(labels), 3),
    )
