"""`DataSource`: one path with its load options and its files, as every reader receives it."""

import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from io import BytesIO
from pathlib import Path

from inkfit.data.archives import FileEntry, get_directory_name, is_archive, list_entries
from inkfit.data.dataset import LoadOptions
from inkfit.data.formats.table_layout import is_file_list
from inkfit.data.formats.table_numbers import parse_decimal_option
from inkfit.data.published import parse_idx_dataset_name
from inkfit.errors import DataError
from inkfit.io import TABLE_SUFFIXES


@dataclass(frozen=True)
class LabelsFrom:
    """The parsed `--labels-from` option."""

    kind: str | None = None  # "table", "folder" or "name"; None to infer it
    number: int | None = (
        None  # the directory level or name part: from 1, or from the end if negative
    )
    sheets: bool = False

    @classmethod
    def parse(cls, text: str | None) -> "LabelsFrom":
        if text is None:
            return cls()
        if text == "table":
            return cls("table")
        if text == "sheets":
            return cls(sheets=True)
        match = re.fullmatch(r"(folder|name)(?::(-?[1-9][0-9]{0,2}))?(,sheets)?", text)
        if match is None:
            raise DataError("data.invalid_labels_from", value=text)
        return cls(match[1], int(match[2]) if match[2] else None, bool(match[3]))


def get_part(parts: list[str], number: int) -> str | None:
    """Return the part at the one-based or negative `number`, or None if it is out of range."""
    if abs(number) > len(parts):
        return None
    return parts[number - 1] if number > 0 else parts[number]


@dataclass(frozen=True)
class DataSource:
    path: Path
    options: LoadOptions = field(hash=False)
    children: tuple["DataSource", ...] = ()  # read as the only subdirectories of `path`

    @property
    def encoding(self) -> str | None:
        return self.options.get("encoding")

    @property
    def label_column(self) -> str | None:
        return self.options.get("label_column")

    @cached_property
    def labels_from(self) -> LabelsFrom:
        return LabelsFrom.parse(self.options.get("labels_from"))

    @property
    def decimal(self) -> str | None:
        return parse_decimal_option(self.options.get("decimal"))

    @property
    def directory(self) -> Path:
        """The path if it is a directory, and otherwise its parent."""
        return self.path if self.path.is_dir() else self.path.parent

    @property
    def location(self) -> str:
        return " + ".join(child.location for child in self.children) or str(self.path)

    @property
    def is_single_file(self) -> bool:
        return self.path.is_file() and not is_archive(self.path)

    @cached_property
    def entries(self) -> list[FileEntry]:
        """The files and empty directories."""
        if self.children:
            return [entry for child in self.children for entry in child.list_prefixed_entries()]
        entries = list_entries(self.path, self.encoding)
        return (
            entries + self._list_required_siblings(entries[0]) if self.is_single_file else entries
        )

    @cached_property
    def files(self) -> list[FileEntry]:
        return [entry for entry in self.entries if entry.base]

    @cached_property
    def images(self) -> list[FileEntry]:
        return [entry for entry in self.files if entry.is_image()]

    @cached_property
    def tables(self) -> list[FileEntry]:
        tables = self.filter_by_suffix(*TABLE_SUFFIXES)
        # The labels in a competition's sample submission are placeholders.
        others = [table for table in tables if "submission" not in table.base.lower()]
        return others if others or (self.images and not self.is_single_file) else tables

    def list_prefixed_entries(self) -> list[FileEntry]:
        """List the entries prefixed with the source's name, which is not repeated if present."""
        prefix = f"{get_directory_name(self.path.resolve())}/"
        entries = self.entries or [FileEntry("", 0, BytesIO, b"")]
        return [replace(entry, name=prefix + entry.name.removeprefix(prefix)) for entry in entries]

    def filter_by_suffix(self, *suffixes: str) -> list[FileEntry]:
        return [entry for entry in self.files if entry.name.lower().endswith(suffixes)]

    def get_relative_paths(self, *entries: FileEntry) -> tuple[str, ...] | None:
        """Return the paths of `entries` relative to `directory`, or None if any is archived."""
        paths = [entry.path for entry in entries if entry.path]
        if self.children or len(paths) < len(entries):
            return None
        return tuple(path.relative_to(self.directory).as_posix() for path in paths)

    def _list_required_siblings(self, entry: FileEntry) -> list[FileEntry]:
        """List the sibling files that a single IDX file or label table requires."""
        path = self.path
        if (name := parse_idx_dataset_name(entry.name)) is not None:
            siblings = (p for p in sorted(path.parent.iterdir()) if p != path and p.is_file())
            return [list_entries(p)[0] for p in siblings if parse_idx_dataset_name(p.name) == name]
        if entry.suffix in TABLE_SUFFIXES and is_file_list(entry, self.encoding):
            return [other for other in list_entries(path.parent) if other.base and other.is_image()]
        return []
