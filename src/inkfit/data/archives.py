"""Listing and opening the files of a directory, zip or tar, within the size limits.

Files are counted before they are listed, so that an oversized source is rejected in seconds.
"""

import logging
import os
import stat
import struct
import sys
import tarfile
import unicodedata
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from lzma import LZMAError
from pathlib import Path
from typing import IO, Any, cast

from inkfit import limits
from inkfit.errors import DataError, ImageError, format_names
from inkfit.i18n import Message
from inkfit.imaging.decode import IMAGE_SUFFIXES, check_file_size, is_image_file
from inkfit.io import detect_encoding

log = logging.getLogger("inkfit")


_ZIP_END_BYTES = 66_000  # the end records plus the longest comment
_TAR_BLOCK_BYTES = tarfile.BLOCKSIZE
_TAR_EXTENDED_HEADER_TYPES = b"xgLK"  # header types that only describe the next member

# What the standard library raises on a corrupt, truncated, encrypted or unsupported archive.
ARCHIVE_ERRORS: tuple[type[Exception], ...] = (
    OSError, EOFError, ValueError, RuntimeError, zlib.error, LZMAError,
    zipfile.BadZipFile, tarfile.TarError,
)  # fmt: skip


if sys.version_info >= (3, 14):
    with suppress(ImportError):  # an optional part of the standard library
        from compression.zstd import ZstdError

        ARCHIVE_ERRORS += (ZstdError,)

_SYSTEM_FILE_NAMES = frozenset({"__macosx", "thumbs.db", "desktop.ini", "@eadir", "__pycache__"})
_UTF8_FLAG = 0x800
_TAR_COUNT_THRESHOLD = 20_000  # members; counting decompresses the archive a second time
_ZIP_SUFFIXES = (".zip", ".tm")  # a Teachable Machine project is a zip
_TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")


@dataclass(frozen=True, slots=True)
class FileEntry:
    """One file. Entries are listed in the order that is fastest to read."""

    name: str  # the relative path, with forward slashes, in NFC
    size: int
    opener: Callable[[Any], IO[bytes]]
    handle: Any

    @property
    def base(self) -> str:
        return self.name.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        _, dot, extension = self.base.rpartition(".")
        return f".{extension.lower()}" if dot else ""

    @property
    def path(self) -> Path | None:
        """The path on disk, or None for a member of an archive."""
        return Path(self.handle) if self.opener is _open_file else None

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Open the file. A read error becomes a DataError that names the file."""
        try:
            with self.opener(self.handle) as file:
                yield file
        except ARCHIVE_ERRORS as error:
            raise DataError("data.unreadable_file", name=self.name, reason=str(error)) from error

    def read(self) -> bytes:
        """Read the bytes of an image file."""
        check_file_size(self.size)
        try:
            with self.opener(self.handle) as file:
                return file.read(self.size)
        except ARCHIVE_ERRORS as error:
            raise ImageError("data.unreadable_image_file", reason=str(error)) from error

    def is_image(self) -> bool:
        """Whether the file has an image's suffix or an image's header."""
        if self.suffix in IMAGE_SUFFIXES:
            return True
        try:
            with self.open() as file:
                return is_image_file(file)
        except DataError:
            return False


def is_archive(path: Path) -> bool:
    """Whether `path` has the suffix of a zip or tar file."""
    return path.name.lower().endswith((*_ZIP_SUFFIXES, *_TAR_SUFFIXES))


def is_system_file(name: str) -> bool:
    """Whether an operating system or an editor created this file or directory."""
    # Hidden files qualify, but a directory such as `..` or `.5` may name a class of symbols.
    return (
        name.lower() in _SYSTEM_FILE_NAMES
        or name.startswith("._")
        or (name[:1] == "." and name[1:2].isalpha())
    )


def get_directory_name(path: Path) -> str:
    """Return the name of a directory, or of the directory that an archive extracts to."""
    name = _normalize_name(path.name)
    suffixes = () if path.is_dir() else (*_ZIP_SUFFIXES, *_TAR_SUFFIXES)
    return next((name[: -len(end)] for end in suffixes if name.lower().endswith(end)), name)


def list_entries(path: Path, encoding: str | None = None) -> list[FileEntry]:
    """List a directory or archive without its system files. A plain file lists itself."""
    entries: list[FileEntry] = []
    unpacked_size = 0
    try:
        if path.is_dir():
            check_file_count(count_directory_files(path), path)
        for entry in walk_directory(path, encoding):
            entries.append(entry)
            unpacked_size += 0 if entry.opener is _open_file else entry.size
            check_file_count(len(entries), path)
            check_unpacked_size(unpacked_size, str(path))
    except ARCHIVE_ERRORS as error:
        raise DataError("data.unreadable_archive", path=path, reason=str(error)) from error
    return entries


def walk_directory(path: Path, encoding: str | None = None) -> Iterator[FileEntry]:
    """Like `list_entries`, but lazy and without the limits."""
    if path.is_dir():
        return _walk_file_tree(path)
    if not is_archive(path):
        return iter([FileEntry(_normalize_name(path.name), path.stat().st_size, _open_file, path)])
    is_zip = path.suffix.lower() in _ZIP_SUFFIXES
    entries = _walk_zip(path, encoding) if is_zip else _walk_tar(path, encoding)
    return (entry for entry in entries if not any(map(is_system_file, entry.name.split("/"))))


def _walk_file_tree(root: Path) -> Iterator[FileEntry]:
    real_root = root.resolve()
    # In Hugging Face's cache, the files of REPO/snapshots/REVISION are links into REPO/blobs.
    snapshots = [
        directory for directory in (real_root, *real_root.parents) if directory.name == "snapshots"
    ]
    blobs = [directory.with_name("blobs") for directory in snapshots]
    external_links: list[str] = []

    def visit_directory(directory: str, prefix: str) -> Iterator[FileEntry]:
        children = sorted(
            (name for name in os.listdir(directory) if not is_system_file(name)),
            key=_normalize_name,
        )
        if not children and prefix:
            yield FileEntry(prefix, 0, _open_file, directory)
        for child in children:
            name, path = prefix + _normalize_name(child), directory + os.sep + child
            status = os.lstat(path)
            if stat.S_ISLNK(status.st_mode):
                target = Path(os.path.realpath(path))
                if not target.is_relative_to(real_root) and target.parent not in blobs:
                    external_links.append(name)
                elif target.is_file():
                    yield FileEntry(name, target.stat().st_size, _open_file, path)
            elif stat.S_ISDIR(status.st_mode):
                yield from visit_directory(path, f"{name}/")
            elif stat.S_ISREG(status.st_mode):
                yield FileEntry(name, status.st_size, _open_file, path)

    yield from visit_directory(str(_find_snapshot(root)), "")
    if external_links:
        log.warning(
            Message("data.skipped_external_links", path=root, names=format_names(external_links))
        )


def _find_snapshot(root: Path) -> Path:
    """Return the only snapshot if `root` is a repository in Hugging Face's cache, else `root`."""
    snapshots = root / "snapshots"
    if not (root / "blobs").is_dir() or not snapshots.is_dir() or snapshots.is_symlink():
        return root
    revisions = [path for path in snapshots.iterdir() if path.is_dir() and not path.is_symlink()]
    if len(revisions) > 1:
        names = format_names(sorted(f"snapshots/{path.name}" for path in revisions))
        raise DataError("data.multiple_revisions", path=root, names=names)
    return revisions[0] if revisions else root


def _walk_zip(path: Path, encoding: str | None) -> Iterator[FileEntry]:
    check_file_count(count_zip_files(path), path)
    archive = zipfile.ZipFile(path)
    members = archive.infolist()
    raw_names = _get_raw_names(members)
    codec = detect_zip_encoding(members, encoding)
    try:
        names = {member: name.decode(codec or "ascii") for member, name in raw_names.items()}
    except UnicodeDecodeError as error:
        raise DataError(
            "data.undecodable_file_names", path=path, encoding=encoding or "UTF-8/cp949"
        ) from error
    opener = archive.open
    entries = (
        FileEntry(_normalize_member_name(names.get(m, m.filename)), m.file_size, opener, m)
        for m in members
    )
    return iter(sorted(entries, key=lambda entry: entry.name.split("/")))


def detect_zip_encoding(members: list[zipfile.ZipInfo], encoding: str | None) -> str | None:
    """Return the encoding of the names that declare none; None if unneeded or undetectable."""
    raw_names = _get_raw_names(members)
    return (encoding or detect_encoding(b"\n".join(raw_names.values()))) if raw_names else None


def _get_raw_names(members: list[zipfile.ZipInfo]) -> dict[zipfile.ZipInfo, bytes]:
    """Return the non-ASCII names without the UTF-8 flag, which zipfile decodes as cp437."""
    return {
        member: member.orig_filename.encode("cp437")
        for member in members
        if not member.flag_bits & _UTF8_FLAG and not member.orig_filename.isascii()
    }


def _walk_tar(path: Path, encoding: str | None) -> Iterator[FileEntry]:
    archive = tarfile.open(path, encoding=encoding or "utf-8")  # noqa: SIM115 - the entries use it
    opener = partial(_open_tar_member, archive)
    sizes: dict[str, int] = {}
    for number, member in enumerate(archive):
        if number == _TAR_COUNT_THRESHOLD:
            check_file_count(count_tar_files(path), path)
        if member.isfile() or member.islnk():  # tar stores a second copy of a file as a hard link
            size = sizes[member.name] = sizes.get(member.linkname, member.size)
            yield FileEntry(_normalize_member_name(member.name), size, opener, member)
        elif member.isdir():
            yield FileEntry(_normalize_member_name(f"{member.name}/"), 0, opener, member)
        else:
            log.warning(Message("data.skipped_special_file", name=member.name))
    # tarfile treats a truncated or corrupt header as the end; a complete archive ends in zeros.
    file = cast(IO[bytes], archive.fileobj)
    file.seek(archive.offset)
    if file.read(tarfile.RECORDSIZE + 1024)[: tarfile.BLOCKSIZE] != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError("the end-of-archive marker is missing")


def _open_tar_member(archive: tarfile.TarFile, member: tarfile.TarInfo) -> IO[bytes]:
    try:
        file = archive.extractfile(member)
    except KeyError:
        file = None
    if file is None:
        raise tarfile.ReadError("it is not a file in this archive")
    return file


def _open_file(path: str | Path) -> IO[bytes]:
    return open(path, "rb")


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def _normalize_member_name(name: str) -> str:
    """Normalize backslashes and a leading ./ or /. A directory keeps its trailing slash."""
    name = name.replace("\\", "/")
    parts = [part for part in name.split("/") if part not in ("", ".")]
    return _normalize_name("/".join(parts) + ("/" if name.endswith("/") else ""))


def check_unpacked_size(size: int, location: str) -> None:
    """Reject data whose declared uncompressed `size` exceeds the limit."""
    if size > limits.MAX_UNPACKED_BYTES:
        raise DataError(
            "data.unpacked_size_too_large",
            location=location,
            size=size / 2**30,
            limit=limits.MAX_UNPACKED_BYTES >> 30,
        )


def check_file_count(count: int, path: Path) -> None:
    if count > limits.MAX_ENTRIES:
        raise DataError("data.too_many_files", path=path, limit=limits.MAX_ENTRIES)


def count_directory_files(root: Path) -> int:
    """Count the files below `root`, stopping once the limit is exceeded."""
    count, directories = 0, [str(root)]
    while directories:
        with os.scandir(directories.pop()) as children:
            for child in children:
                if child.is_dir(follow_symlinks=False):
                    if not is_system_file(child.name):
                        directories.append(child.path)
                elif not child.name.startswith("."):
                    count += 1
                    if count > limits.MAX_ENTRIES:
                        return count
    return count


def count_zip_files(path: Path) -> int:
    """Read the count in the ZIP64 end record. Return 0 without one, i.e. under 65,536 files."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _ZIP_END_BYTES))
        tail = file.read()
    record = tail.rfind(b"PK\x05\x06") - 76  # the ZIP64 record and its locator come just before
    if record < 0 or not tail.startswith(b"PK\x06\x06", record):
        return 0
    return int(struct.unpack_from("<Q", tail, record + 32)[0])


def count_tar_files(path: Path) -> int:
    """Count members until the limit is exceeded, 20 times as fast as tarfile does."""
    count = offset = 0
    with tarfile.open(path) as archive:
        file = cast(IO[bytes], archive.fileobj)
        while count <= limits.MAX_ENTRIES and offset <= limits.MAX_UNPACKED_BYTES:
            file.seek(offset)
            chunk, chunk_offset = file.read(1 << 20), 0
            if len(chunk) < _TAR_BLOCK_BYTES:
                break
            while chunk_offset + _TAR_BLOCK_BYTES <= len(chunk):
                digits = chunk[chunk_offset + 124 : chunk_offset + 135]
                if not digits.isdigit():
                    return count  # the end, or a header that only tarfile can parse
                if chunk[chunk_offset + 156] not in _TAR_EXTENDED_HEADER_TYPES:
                    count += 1
                chunk_offset += (
                    _TAR_BLOCK_BYTES
                    + (int(digits, 8) + _TAR_BLOCK_BYTES - 1) // _TAR_BLOCK_BYTES * _TAR_BLOCK_BYTES
                )
            offset += chunk_offset
    return count
