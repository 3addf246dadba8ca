"""The layout of a data directory: CLASS/, SPLIT/CLASS/ or CLASS/SPLIT/."""

import logging
import os
import unicodedata
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Literal

from inkfit.data.archives import FileEntry, is_system_file, list_entries
from inkfit.data.dataset import Dataset, LoadOptions, RawSplit, assemble_dataset, expand_pages
from inkfit.data.formats.directories import decode_class_directory, encode_class_directory
from inkfit.data.formats.directory_layout import find_split_directories
from inkfit.data.formats.sheets import are_sheets, cut_sheets
from inkfit.errors import DataError, format_names
from inkfit.i18n import Message

log = logging.getLogger("inkfit")

SheetMode = Literal["auto", "whole", "sheets"]  # whether to segment images; "auto" detects sheets


class DirectoryLayout:
    """A snapshot of a data directory. A split root is a directory of class directories."""

    def __init__(self, root: Path) -> None:
        self.split_roots = _find_split_roots(root)  # the training split first
        self._inner_splits = _find_inner_splits(self.split_roots[0])
        self._outer_splits = find_split_directories([root.name for root in self.split_roots])

    def locate_file(self, file: Path) -> tuple[str, str] | None:
        """Return the split and the class of `file`, or None if it is in no class directory."""
        root = next((root for root in self.split_roots if file.is_relative_to(root)), None)
        if root is None or file.parent == root:
            return None
        class_directory, child, *_ = file.relative_to(root).parts
        split: str | None = (
            "train" if root == self.split_roots[0] else self._outer_splits[root.name]
        )
        if self._inner_splits:
            split = self._inner_splits.get(child)
        return (split, decode_class_directory(class_directory)) if split else None

    def find_class_directories(self, name: str) -> list[Path]:
        """Return the directories of the class `name` in every split root."""
        return [
            directory for root in self.split_roots for directory in _find_by_class_name(root, name)
        ]

    def find_training_directories(self, directory: Path) -> list[Path]:
        """Return the parts of a class directory that belong to the training split."""
        if not self._inner_splits:
            return [directory]
        return [
            child
            for child in list_subdirectories(directory)
            if self._inner_splits[child.name] == "train"
        ]

    def resolve_example_directory(self, name: str, sibling: Path | None = None) -> Path:
        """Return the directory of class `name` in the split of `sibling`, by default training."""
        root = next(
            (root for root in self.split_roots if sibling and sibling.is_relative_to(root)),
            self.split_roots[0],
        )
        directory = resolve_class_directory(root, name)
        if not self._inner_splits:
            return directory
        if sibling and (child := sibling.relative_to(root).parts[1]) in self._inner_splits:
            return directory / child
        default_name = next(
            child for child, split in self._inner_splits.items() if split == "train"
        )
        return next(iter(self.find_training_directories(directory)), directory / default_name)


def resolve_class_directory(root: Path, name: str, replaced: Path | None = None) -> Path:
    """Return the existing or new directory of class `name`, ignoring `replaced` as a conflict."""
    if existing := _find_by_class_name(root, name):
        return existing[0]
    used_names = {
        fold_name(directory.name)
        for directory in list_subdirectories(root)
        if directory != replaced
    }
    directory = root / encode_distinct_directory(name, used_names)
    if os.path.lexists(directory) and not (replaced and is_case_alias(replaced, directory)):
        raise DataError("studio.name_in_use", name=name, directory=root)
    return directory


def fold_name(name: str) -> str:
    """Return a key that is equal for the names that Windows or macOS treats as one file."""
    return unicodedata.normalize("NFD", name).casefold()


def encode_distinct_directory(name: str, used_names: set[str]) -> str:
    """Encode `name` so that it differs from the folded `used_names` on any file system."""
    return encode_class_directory(
        name, spell_case=fold_name(encode_class_directory(name)) in used_names
    )


def is_case_alias(path: Path, other: Path) -> bool:
    """Whether a case-insensitive file system resolves `other` to the existing `path`."""
    return fold_name(str(path)) == fold_name(str(other)) and other.exists() and path.samefile(other)


def list_subdirectories(directory: Path) -> list[Path]:
    children = sorted(directory.iterdir()) if directory.is_dir() else []
    return [
        child
        for child in children
        if not is_system_file(child.name) and child.is_dir() and not child.is_symlink()
    ]


def _find_by_class_name(root: Path, name: str) -> list[Path]:
    return [
        directory
        for directory in list_subdirectories(root)
        if decode_class_directory(directory.name) == name
    ]


def _find_split_roots(directory: Path) -> list[Path]:
    children = list_subdirectories(directory)
    splits = find_split_directories([child.name for child in children])
    split_roots = [child for child in children if child.name in splits]
    if "train" in splits.values() and any(map(list_subdirectories, split_roots)):
        return sorted(split_roots, key=lambda root: splits[root.name] != "train")
    grandchildren = list_subdirectories(children[0]) if len(children) == 1 else []
    is_one_class = _find_inner_splits(directory) and not any(
        map(list_subdirectories, grandchildren)
    )
    return _find_split_roots(children[0]) if grandchildren and not is_one_class else [directory]


def _find_inner_splits(root: Path) -> dict[str, str]:
    """Map directory names to splits, if the layout is CLASS/SPLIT/ with a training split."""
    names = sorted(
        {
            child.name
            for directory in list_subdirectories(root)
            for child in list_subdirectories(directory)
        }
    )
    splits = find_split_directories(names)
    return splits if len(splits) == len(names) and "train" in splits.values() else {}


def load_examples(directory: Path, sheet_mode: SheetMode = "auto") -> Dataset:
    """Load exactly the classes that the Teach page lists, labelling images by class directory.

    `load_data` infers the layout from names, so it may treat a class as a split, a writer or a
    copy of another class.
    """
    directory = directory.resolve()
    layout = DirectoryLayout(directory)
    by_split: dict[str, list[tuple[FileEntry, str]]] = defaultdict(list)
    unlabelled = []
    for entry in list_entries(directory):
        if not entry.base or not entry.is_image():
            continue
        if location := layout.locate_file(Path(entry.handle)):
            by_split[location[0]].append((entry, location[1]))
        else:
            unlabelled.append(entry.name)
    if unlabelled:
        log.warning(Message("studio.unlabelled_images", names=format_names(unlabelled, 3)))
    is_forced = sheet_mode == "sheets"
    has_sheets = is_forced or (
        sheet_mode == "auto" and _detect_sheets([p for pairs in by_split.values() for p in pairs])
    )
    raw_splits = {}
    for split, pairs in by_split.items():
        entries, labels = zip(*pairs, strict=True)
        raw_split = expand_pages(RawSplit(entries, labels, [entry.name for entry in entries]))
        raw_splits[split] = cut_sheets(raw_split, is_forced) if has_sheets else raw_split
    dataset = assemble_dataset(raw_splits, str(directory))
    class_names = {
        decode_class_directory(child.name) for child in list_subdirectories(layout.split_roots[0])
    }
    if empty := sorted(class_names - set(dataset.classes)):
        log.warning(Message("studio.empty_classes", names=format_names(empty)))
    options = LoadOptions(labels_from="folder,sheets" if is_forced else "folder")
    if has_sheets and not is_forced:
        options = LoadOptions()
    return replace(dataset, source=str(directory), options=options)


def _detect_sheets(pairs: list[tuple[FileEntry, str]]) -> bool:
    """Like `are_sheets`, whose error asks for a command-line option that the studio lacks."""
    try:
        return are_sheets([file for file, _ in pairs], [label for _, label in pairs], "", "folder")
    except DataError as error:
        log.warning(Message("studio.ambiguous_sheet", name=error.params["name"]))
        return False
