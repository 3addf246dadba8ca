"""Atomic file writes, and escaping, normalizing and decoding untrusted text."""

import binascii
import itertools
import math
import os
import re
import stat
import sys
import time
import unicodedata
from contextlib import suppress
from pathlib import Path
from typing import IO

StrPath = str | os.PathLike[str]

PARTIAL_SUFFIX = ".partial"
TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx")
ENCODINGS = "UTF-8, UTF-16 or cp949"

_ACL_ATTRIBUTE = "system.posix_acl_access"
_CODECS = ["utf_8", "utf_16", "cp949"]  # in priority order: other text is rarely valid UTF-8
_SAMPLE_BYTES = 1 << 16

_INVISIBLE = re.compile(
    # NUL padding, the soft hyphen, zero-width spaces, bidirectional controls and the BOM
    r"[\0\xad\u034f\u061c\u180e\u200b\u200e\u200f\u202a-\u202e\u2060-\u206f\ufeff]"
    # Joiners, except in Arabic and Indic scripts and emoji sequences, where they change the glyphs
    r"|(?<![\u0600-\u0dff\u2190-\u2bff\ufe0f\U0001f000-\U0001faff])[\u200c\u200d]"
    r"|[\u200c\u200d]+(?!\S)"
)

_WHITESPACE = re.compile(r"[\s\u3164\uffa0]+")  # Hangul fillers are typed as spaces


def expand_path(path: StrPath) -> Path:
    """Expand `~`. Unlike `Path.expanduser`, accept a file name such as `~draft.png`."""
    return Path(os.path.expanduser(path))


def write_atomic(path: Path, content: bytes, permissions_from: Path | None = None) -> None:
    """Write `path` so that a kill or a full disk leaves either the old file or the new one.

    It gets the permissions of the file that it replaces, or else those of `permissions_from`.
    """
    temporary_path = path.with_name(f".{path.name}.{os.urandom(4).hex()}{PARTIAL_SUFFIX}")
    reference = permissions_from or path
    try:
        # Owner-only from creation: a later chmod would not revoke a descriptor that is open.
        is_restricted = os.name == "posix" and reference.is_file()
        mode = reference.stat().st_mode & 0o600 if is_restricted else 0o666
        with open(
            temporary_path, "xb", opener=lambda name, flags: os.open(name, flags, mode)
        ) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if permissions_from is not None:
            _copy_permissions(permissions_from, temporary_path)
        replace_with_retry(temporary_path, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        temporary_path.unlink(missing_ok=True)


def _copy_permissions(source: Path, target: Path) -> None:
    """Copy the owner, group, ACL and mode of `source`, as far as the file system allows."""
    if os.name != "posix" or not source.is_file():
        return
    status = source.stat()
    for user_id, group_id in (-1, status.st_gid), (status.st_uid, -1):
        with suppress(OSError):
            os.chown(target, user_id, group_id)
    mode = status.st_mode & 0o777
    if target.stat().st_gid != status.st_gid:
        mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3  # another group gets what others had
    elif sys.platform == "linux":
        with suppress(OSError):  # an ACL inherited from the directory
            os.removexattr(target, _ACL_ATTRIBUTE)
        with suppress(OSError):
            os.setxattr(target, _ACL_ATTRIBUTE, os.getxattr(source, _ACL_ATTRIBUTE))
    with suppress(OSError):  # FAT and some network file systems have no modes
        target.chmod(mode)


def replace_with_retry(source: Path, target: Path) -> None:
    """Rename a file, retrying for a few seconds while a virus scanner or an editor locks it.

    An existing `target` keeps its permissions.
    """
    _copy_permissions(target, source)
    for delay in (0.05, 0.1, 0.2, 0.4, 0.8, 1.5, 2):
        try:
            source.replace(target)
        except PermissionError:  # on Windows, a file that is open cannot be replaced
            time.sleep(delay)
        else:
            return
    source.replace(target)


def encode_data_uri(content: bytes, media_type: str = "image/png") -> str:
    """Encode a file for embedding in a web page."""
    return f"data:{media_type};base64,{binascii.b2a_base64(content, newline=False).decode()}"


def write_unique(path: Path, content: bytes) -> Path:
    """Write to `find_unique_path(path)`, and return that path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path = find_unique_path(path)
    write_atomic(path, content)
    return path


def find_unique_path(path: Path) -> Path:
    """The first of `path`, NAME-2, NAME-3 and so on that does not exist."""
    names = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    return next(name for name in itertools.chain([path], names) if not os.path.lexists(name))


def escape_control_characters(text: str) -> str:
    """Escape terminal control and bidirectional characters, in JSON's notation."""
    unsafe = r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
    return re.sub(unsafe, lambda match: f"\\u{ord(match[0]):04x}", text)


def escape_formula(text: str) -> str:
    """Prefix a quote to text that a spreadsheet would evaluate as a formula."""
    text = escape_control_characters(text)
    is_formula = re.match(r"\s*[=+\-@]", text) and not re.fullmatch(r"[+-]?\d*\.?\d*", text)
    return f"'{text}" if is_formula else text


def normalize_text(text: str) -> str:
    """Convert `text` to NFC, without invisible characters and with single ASCII spaces."""
    return unicodedata.normalize("NFC", _WHITESPACE.sub(" ", _INVISIBLE.sub("", text))).strip()


def detect_encoding(sample: bytes) -> str | None:
    """The codec among `ENCODINGS` that decodes `sample`, or None.

    The sample must end on a whole character, as a whole file and `read_sample` do.
    """
    from charset_normalizer import from_bytes

    # Its scores are tuned for prose, and would reject or misclassify numbers and lists of names.
    matches = from_bytes(sample, threshold=math.inf, cp_isolation=_CODECS)
    best = min(matches, key=lambda match: _CODECS.index(match.encoding), default=None)
    if best is None:
        return None
    return "utf_8_sig" if best.bom and best.encoding == "utf_8" else best.encoding


def read_sample(file: IO[bytes]) -> bytes:
    """Read the first block that is not ASCII, since ASCII is identical in UTF-8 and cp949."""
    while (sample := file.read(_SAMPLE_BYTES)) and sample.isascii():
        pass
    # A byte below "0" at an even length ends a character in each of the encodings.
    while sample[-1:] >= b"0" and len(sample) < 2 * _SAMPLE_BYTES and (extra_bytes := file.read(2)):
        sample += extra_bytes
    return sample
