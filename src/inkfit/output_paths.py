"""Validating and writing the output paths that users pass to commands and API functions."""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from inkfit.errors import InkfitError
from inkfit.io import StrPath, expand_path, write_atomic


def check_output_file(
    out: StrPath,
    overwrite: bool,
    *,
    suffixes: Sequence[str] = (),
    inputs: Iterable[StrPath] = (),
    is_regenerable: Callable[[bytes], bool] | None = None,
) -> Path:
    """Return `out` with `~` expanded, or raise if it cannot or must not be written.

    An existing file needs `overwrite`, unless `is_regenerable` accepts its content.
    None of `inputs` is ever replaced. The check creates nothing, so call it before any slow work.
    """
    path = expand_path(out)
    if suffixes and path.suffix.lower() not in suffixes:
        raise InkfitError("output_paths.invalid_suffix", path=path, suffixes=list(suffixes))
    if os.path.lexists(path):
        if not path.is_file():
            raise InkfitError("output_paths.not_a_file", path=path)
        if any(_is_input_file(path, expand_path(source)) for source in inputs):
            raise InkfitError("output_paths.is_input", path=path)
        if not overwrite and not _is_replaceable(path, is_regenerable):
            raise InkfitError("output_paths.file_exists", path=path)
    _check_writable(path, Path(os.path.realpath(path)).parent)
    return path


def check_output_directory(out: StrPath, overwrite: bool | None = None) -> Path:
    """As `check_output_file`, for a directory. `overwrite` is None if there is no such option."""
    path = expand_path(out)
    if os.path.lexists(path) and not path.is_dir():
        raise InkfitError("output_paths.not_a_directory", path=path)
    if not overwrite and path.is_dir() and any(path.iterdir()):
        if overwrite is None:
            raise InkfitError("output_paths.not_empty", path=path)
        raise InkfitError("output_paths.not_empty_without_overwrite", path=path)
    _check_writable(path, path.absolute())
    return path


def write_output_file(path: Path, content: bytes) -> None:
    """Write a checked path atomically. A symlink is kept, and its target is replaced."""
    target = path.resolve() if path.is_symlink() else path
    target.parent.mkdir(parents=True, exist_ok=True)
    write_atomic(target, content)


def _is_replaceable(path: Path, is_regenerable: Callable[[bytes], bool] | None) -> bool:
    if is_regenerable is None:
        return False
    content = path.read_bytes()
    return not content or is_regenerable(content)  # `tempfile` reserves a name with an empty file


def _check_writable(path: Path, directory: Path) -> None:
    ancestor = next(filter(os.path.lexists, (directory, *directory.parents)), directory)
    if not ancestor.is_dir() or not os.access(ancestor, os.W_OK | os.X_OK):
        raise InkfitError("output_paths.not_writable", path=path, directory=ancestor)


def _is_input_file(path: Path, source: Path) -> bool:
    if not source.is_dir():
        return source.exists() and path.samefile(source)
    if not path.resolve().is_relative_to(source.resolve()):
        return False
    from inkfit.imaging.decode import is_image_file  # OpenCV is slow to import

    try:
        with path.open("rb") as file:
            return is_image_file(file)
    except PermissionError:  # locked by another program, so it cannot be read as an input either
        return False
