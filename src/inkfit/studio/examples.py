"""The editable examples of a data directory. No file is ever deleted or overwritten.

A journal of changes maps the class names and paths of an earlier run to the current ones.
"""

import hashlib
import json
import os
import threading
import time
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path, PurePosixPath

from inkfit.data.archives import is_system_file, walk_directory
from inkfit.data.dataset import normalize_class_name
from inkfit.data.formats.directories import decode_class_directory, encode_class_directory
from inkfit.data.formats.sheets import is_studio_file
from inkfit.errors import DataError
from inkfit.io import find_unique_path, write_unique
from inkfit.studio.duplicates import DuplicateIndex
from inkfit.studio.layout import (
    DirectoryLayout,
    is_case_alias,
    list_subdirectories,
    resolve_class_directory,
)

STATE_DIRECTORY = ".inkfit"  # hidden, so data loading skips it
_MAX_CLASS_NAME_LENGTH = 60


@dataclass
class Change:
    """One user action. Paths are relative to the data directory; field names are stored keys."""

    action: str  # selects the page's message, which `names` fills in
    names: list[str]
    time: float
    batch: str | None = None  # requests with the same batch form one action
    count: int = 0  # of examples
    made: list[str] = field(default_factory=list)
    moves: dict[str, str] = field(default_factory=dict)
    confirmed: str | None = None  # the digest of an image whose label was confirmed
    undone: float | None = None  # the time of the undo

    def create_inverse(self) -> "Change":
        moves = {new: old for old, new in self.moves.items()}
        # A model that was trained on merged classes cannot separate them again.
        action = {"merged": "split", "removedClass": "addedClass"}.get(self.action, self.action)
        return replace(self, action=action, names=self.names[::-1], moves=moves)


class Journal:
    """A JSON Lines log of changes. A later line with the same time replaces an earlier one."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._changes: dict[float, Change] = {}
        for line in file.read_bytes().splitlines() if file.is_file() else []:
            with suppress(ValueError, TypeError):  # a crash may have truncated a line
                change = Change(**json.loads(line))
                self._changes[change.time] = change

    def record_change(self, change: Change) -> None:
        if not change.moves and not change.confirmed:
            return  # new files do not affect the paths or labels of earlier runs
        self._file.parent.mkdir(parents=True, exist_ok=True)
        with self._file.open("a", encoding="utf-8") as file:
            file.write(f"\n{json.dumps(asdict(change))}")
        self._changes[change.time] = change

    def resolve_class_name(self, name: str, timestamp: float) -> str:
        """Return the current name of the class that was called `name` at `timestamp`."""
        for change in self._get_changes_since(timestamp):
            if change.action == "removedClass" and name == change.names[0]:
                break  # a later class with this name is a different class
            if change.action in ("renamed", "merged") and name == change.names[0]:
                name = change.names[1]
        return name

    def resolve_paths(self, paths: list[str], timestamp: float) -> list[str]:
        """Return the current NFC paths of the files that were at `paths` at `timestamp`."""
        paths = list(map(normalize_nfc, paths))
        for change in self._get_changes_since(timestamp):
            moves = {normalize_nfc(old): normalize_nfc(new) for old, new in change.moves.items()}
            paths = [_apply_moves(path, moves) for path in paths]
        return paths

    def get_confirmed_labels(self) -> set[tuple[str, str]]:
        """Return the class and the digest of each image whose label the user confirmed."""
        return {
            (self.resolve_class_name(change.names[0], change.time), change.confirmed)
            for change in list(self._changes.values())
            if change.confirmed and not change.undone
        }

    def _get_changes_since(self, timestamp: float) -> list[Change]:
        changes = list(self._changes.values())
        # Undo is last in, first out, so the undone changes precede those still in effect.
        undone = [
            change.create_inverse()
            for change in reversed(changes)
            if change.undone and change.time <= timestamp < change.undone
        ]
        return undone + [
            change for change in changes if change.time > timestamp and not change.undone
        ]


def normalize_nfc(text: str) -> str:
    """macOS decomposes Hangul in file names (NFD), while runs store NFC."""
    return unicodedata.normalize("NFC", text)


def _apply_moves(path: str, moves: dict[str, str]) -> str:
    for ancestor in (path, *map(str, PurePosixPath(path).parents)):
        if ancestor in moves:
            return moves[ancestor] + path.removeprefix(ancestor)
    return path


class ExampleStore:
    """Examples are identified by their path relative to `directory`. Every change is undoable."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory.resolve()
        self.runs_directory = self.directory / STATE_DIRECTORY / "runs"
        self.uploads_directory = self.directory / STATE_DIRECTORY / "read"
        self.journal = Journal(self.directory / STATE_DIRECTORY / "changes.jsonl")
        self.revision = 0  # incremented whenever files change
        self._move_count = 0
        self._removed_directory = self.directory / STATE_DIRECTORY / "removed"
        self._undo_stack: list[Change] = []
        self._duplicates: DuplicateIndex | None = None
        self._duplicates_key: tuple[str | None, int] | None = None  # its batch and revision
        self._lock = threading.RLock()

    @property
    def last_change(self) -> Change | None:
        return self._undo_stack[-1] if self._undo_stack else None

    def get_move_count(self) -> int:
        """The number of moves so far; each invalidates the paths that were listed before it."""
        with self._lock:
            return self._move_count

    def get_version(self, example: str) -> str:
        """A cache key that changes when a different file takes the path `example`."""
        try:
            status = os.stat(f"{self.directory}/{example}")
        except FileNotFoundError:  # a concurrent request moved it
            return ""
        return f"{status.st_ino:x}-{status.st_mtime_ns:x}"

    def list_examples(self) -> dict[str, list[str]]:
        """Map each class to its training examples. The studio's own are last, oldest first."""
        with self._lock:
            layout = DirectoryLayout(self.directory)
            examples_by_class: dict[str, list[str]] = {}
            for directory in list_subdirectories(layout.split_roots[0]):
                examples_by_class.setdefault(decode_class_directory(directory.name), []).extend(
                    self._get_relative_path(Path(entry.handle))
                    for subdirectory in layout.find_training_directories(directory)
                    for entry in walk_directory(subdirectory)
                    if entry.base and entry.is_image()
                )
            for examples in examples_by_class.values():
                examples.sort(key=is_studio_file)  # stable, and their names are timestamps
            return examples_by_class

    def resolve_path(self, example: str) -> Path:
        """Return the file of `example`, rejecting any path outside the class directories."""
        path = self.directory / example
        parts = Path(example).parts
        is_inside = "\0" not in example and Path(os.path.realpath(path)).is_relative_to(
            self.directory
        )
        if (
            not is_inside
            or len(parts) < 2
            or ".." in parts
            or any(map(is_system_file, parts))
            or not os.path.isfile(path)
        ):
            raise DataError("studio.unknown_example", example=example)
        return path

    def compute_digest(self, example: str) -> str:
        return hashlib.sha256(self.resolve_path(example).read_bytes()).hexdigest()

    def add_class(self, name: str) -> None:
        name = _validate_class_name(name)
        with self._track_change("addedClass", name) as change:
            self._ensure_class(change, name)

    def add_examples(
        self, name: str, files: dict[str, bytes], batch: str | None = None
    ) -> list[str]:
        """Save `files`, keyed by file name suffix, in the class `name`. Return their paths."""
        name = _validate_class_name(name)
        with self._track_change("added", name, batch=batch) as change:
            file_stem = f"{time.strftime('%Y%m%d-%H%M%S')}-{time.time_ns() // 10**6 % 1000:03}"
            directory = self._ensure_class(change, name)
            for suffix, content in files.items():
                path = write_unique(directory / f"{file_stem}{suffix}", content)
                change.made.append(self._get_relative_path(path))
                change.count += 1
            if name not in change.names:
                change.names.append(name)
            return change.made[-len(files) :]

    def add_unique_examples(
        self, name: str, files: dict[str, bytes], upload: bytes, batch: str | None = None
    ) -> list[str]:
        """Like `add_examples`, but reject `files` if they or their source `upload` are examples.

        Outside a `batch`, an example of another class is moved to `name`, and nothing is saved.
        """
        with self._lock:
            # Listing a large directory is slow, so the requests of one batch share an index.
            if not (batch and self._duplicates and self._duplicates_key == (batch, self.revision)):
                self._duplicates = DuplicateIndex(self.directory)
                self._duplicates_key = batch, self.revision
            if duplicate := self._duplicates.find_example([upload, *files.values()]):
                example, label = self._get_relative_path(duplicate[0]), duplicate[1]
                if batch or label == normalize_class_name(name):
                    raise DataError("studio.duplicate", name=label, path=normalize_nfc(example))
                self.move_examples([example], name)
                return []
            saved = self.add_examples(name, files, batch)
            for example, content in zip(saved, files.values(), strict=True):
                self._duplicates.add_file(self.directory / example, len(content))
            self._duplicates_key = batch, self.revision
            return saved

    def move_examples(self, examples: Sequence[str], name: str | None) -> None:
        """Move `examples` to the class `name` of their split, or remove them if it is None."""
        names = [] if name is None else [_validate_class_name(name)]
        with self._track_change("moved" if names else "removed", *names) as change:
            layout = DirectoryLayout(self.directory)
            for path in [self.resolve_path(example) for example in examples]:
                target = self._get_removed_path(path)
                if names:
                    directory = layout.resolve_example_directory(names[0], sibling=path)
                    target = self._create_directory(change, directory) / path.name
                if target != path:
                    change.moves |= self._move_path(path, target)
                    change.count += 1

    def remove_class(self, name: str) -> None:
        with self._track_change("removedClass", name) as change:
            for directory in self._require_class_directories(name):
                change.moves |= self._move_path(directory, self._get_removed_path(directory))

    def rename_class(self, name: str, new_name: str) -> None:
        """Rename a class in every split. If the new name is a class already, the two merge."""
        new_name = _validate_class_name(new_name)
        with self._track_change("renamed", name, new_name) as change:
            if DirectoryLayout(self.directory).find_class_directories(new_name):
                change.action = "merged"
            for directory in self._require_class_directories(name) if new_name != name else []:
                target = resolve_class_directory(directory.parent, new_name, replaced=directory)
                if target.exists() and not is_case_alias(directory, target):
                    for file in [path for path in sorted(directory.rglob("*")) if path.is_file()]:
                        change.moves |= self._move_path(file, target / file.relative_to(directory))
                    target = self._get_removed_path(directory)
                change.moves |= self._move_path(directory, target)

    def confirm_label(self, example: str, label: str) -> None:
        """Record that `label` is correct for this file's content, even if the file moves."""
        with self._track_change("confirmed", label, example) as change:
            change.confirmed = self.compute_digest(example)

    def undo_change(self) -> Change | None:
        """Revert the last change and return it."""
        with self._lock:
            if (change := self.last_change) is None:
                return None
            moves = [(new, self.directory / old) for old, new in reversed(change.moves.items())]
            moves += [(path, self._removed_directory / path) for path in reversed(change.made)]
            for source, target in moves:
                if os.path.lexists(self.directory / source):  # the user may have deleted it
                    self._move_path(self.directory / source, target)
            self._undo_stack.pop().undone = time.time()
            self._commit_change(change)
            return change

    @contextmanager
    def _track_change(self, action: str, *names: str, batch: str | None = None) -> Iterator[Change]:
        """Record the block's file operations as one change, even if it raises."""
        with self._lock:
            last = self.last_change
            continues_batch = last is not None and batch is not None and last.batch == batch
            change = (
                last
                if last and continues_batch
                else Change(action, list(names), time.time(), batch)
            )
            try:
                yield change
            finally:
                if change.made or change.moves or change.confirmed:
                    self._undo_stack += [] if continues_batch else [change]
                    self._commit_change(change)

    def _commit_change(self, change: Change) -> None:
        if not change.confirmed:
            self.revision += 1
        self.journal.record_change(change)

    def _require_class_directories(self, name: str) -> list[Path]:
        if directories := DirectoryLayout(self.directory).find_class_directories(name):
            return directories
        raise DataError("studio.unknown_class", name=name)

    def _ensure_class(self, change: Change, name: str) -> Path:
        directory = DirectoryLayout(self.directory).resolve_example_directory(name)
        return self._create_directory(change, directory)

    def _create_directory(self, change: Change, directory: Path) -> Path:
        self.directory.mkdir(parents=True, exist_ok=True)
        if not directory.exists():
            self._create_directory(change, directory.parent)
            directory.mkdir()
            change.made.append(self._get_relative_path(directory))
        return directory

    def _move_path(self, source: Path, target: Path) -> dict[str, str]:
        if not Path(os.path.realpath(target.parent)).is_relative_to(self.directory):
            raise DataError("studio.external_symlink", path=target.parent, directory=self.directory)
        target.parent.mkdir(parents=True, exist_ok=True)
        target = target if is_case_alias(source, target) else find_unique_path(target)
        self._move_count += 1
        return {self._get_relative_path(source): self._get_relative_path(source.rename(target))}

    def _get_removed_path(self, path: Path) -> Path:
        return self._removed_directory / path.relative_to(self.directory)

    def _get_relative_path(self, path: Path) -> str:
        return path.relative_to(self.directory).as_posix()


def _validate_class_name(name: str) -> str:
    name = normalize_class_name(name)
    if (
        not 0 < len(name) <= _MAX_CLASS_NAME_LENGTH
        or len(encode_class_directory(name).encode()) > 250
    ):
        raise DataError(
            "studio.invalid_class_name", length=len(name), max_length=_MAX_CLASS_NAME_LENGTH
        )
    return name
