"""Finding the example that has the same content as a new file."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from inkfit.data.archives import walk_directory
from inkfit.studio.layout import DirectoryLayout


class DuplicateIndex:
    """The examples of every split by content. It reads only files of a size that is looked up."""

    def __init__(self, directory: Path) -> None:
        self._layout = DirectoryLayout(directory)
        self._unread_by_size: dict[int, list[Path]] = defaultdict(list)
        self._examples_by_digest: dict[bytes, tuple[Path, str]] = {}
        for entry in walk_directory(directory) if directory.is_dir() else ():
            if entry.base and entry.is_image():
                self._unread_by_size[entry.size].append(Path(entry.handle))

    def add_file(self, path: Path, size: int) -> None:
        self._unread_by_size[size].append(path)

    def find_example(self, contents: Iterable[bytes]) -> tuple[Path, str] | None:
        """Return the file and the class of an example that equals one of `contents`."""
        for content in contents:
            for path in self._unread_by_size.pop(len(content), ()):
                if location := self._layout.locate_file(path):
                    with suppress(OSError):  # training reports an unreadable file
                        digest = hashlib.sha256(path.read_bytes()).digest()
                        self._examples_by_digest[digest] = path, location[1]
            if example := self._examples_by_digest.get(hashlib.sha256(content).digest()):
                return example
        return None
