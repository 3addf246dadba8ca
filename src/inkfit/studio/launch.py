"""Starting the studio: choosing its model and data directory, and running the server."""

import hashlib
import logging
import os
import signal
import socket
import sys
import tempfile
import threading
import webbrowser
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import uvicorn

import inkfit
from inkfit.data.archives import walk_directory
from inkfit.data.formats.sheets import is_studio_file
from inkfit.data.loading import DATASET_NAMES
from inkfit.errors import DataError, ImageError, InkfitError
from inkfit.i18n import Message
from inkfit.imaging.decode import decode_image, encode_png
from inkfit.inference.run import Run
from inkfit.inference.runtime import resolve_model_path
from inkfit.inference.staging import RUNS_DIRECTORY, build_directory_name
from inkfit.io import expand_path, find_unique_path, write_unique
from inkfit.studio.examples import STATE_DIRECTORY, ExampleStore
from inkfit.studio.images import MAX_STORED_SIDE
from inkfit.studio.layout import encode_distinct_directory, fold_name
from inkfit.studio.models import ModelRegistry
from inkfit.studio.server import create_app

log = logging.getLogger("inkfit")

_DEFAULT_PORT = 8765
_DEFAULT_DIRECTORY = Path("drawings")
_REDIRECT_FILE_SECONDS = 60
_MAX_COPIED_IMAGES = 20_000
_FINGERPRINT_FILE = Path(STATE_DIRECTORY, "copied-from")


def serve_studio(
    source: str | None,
    directory: Path | None,
    port: int | None,
    open_browser: bool,
    on_ready: Callable[[str], None],
) -> None:
    """Serve on the loopback address until interrupted. `on_ready` receives the URL."""
    app = create_app(*open_workspace(source, directory), prewarm=True)
    try:
        listener = socket.create_server(("127.0.0.1", _DEFAULT_PORT if port is None else port))
    except OSError as error:
        if port is not None:
            raise InkfitError(
                "studio.port_unavailable", port=port, reason=error.strerror
            ) from error
        listener = socket.create_server(("127.0.0.1", 0))
    # Without TCP_NODELAY, each small response waits 40 ms for a delayed acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/?token={app.state.token}"
    # The access log would contain the token.
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", access_log=False, ws="none"))
    # Closing the terminal sends SIGHUP, whose default action skips the shutdown handler.
    is_main_thread = threading.current_thread() is threading.main_thread()
    if (
        sys.platform != "win32"
        and is_main_thread
        and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL
    ):
        signal.signal(signal.SIGHUP, server.handle_exit)
    on_ready(url)
    with _open_browser(url) if open_browser else nullcontext():
        server.run([listener])


@contextmanager
def _open_browser(url: str) -> Iterator[None]:
    """Open `url` without exposing its token in a command line, which Linux shows to all users."""
    if sys.platform in ("win32", "darwin"):
        threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()
        yield
        return
    # A browser installed as a snap can read neither /tmp nor hidden directories.
    directory = Path.home() if os.access(Path.home(), os.W_OK) else None
    with tempfile.NamedTemporaryFile("w", dir=directory, prefix="inkfit-", suffix=".html") as file:
        file.write(f'<!doctype html><meta http-equiv="refresh" content="0; url={url}">')
        file.flush()
        deletion = threading.Timer(_REDIRECT_FILE_SECONDS, file.close)
        deletion.daemon = True
        deletion.start()
        file_url = Path(file.name).as_uri()
        threading.Thread(target=webbrowser.open, args=(file_url,), daemon=True).start()
        yield


def open_workspace(
    source: str | None, directory: Path | None
) -> tuple[ModelRegistry, ExampleStore]:
    """Open the models and examples for `source`, which names a model, a data set or nothing."""
    directory = directory and expand_path(directory)
    if source is not None and (Run(source).has_files() or _is_model_path(source)):
        model = inkfit.load(source)
        if not model.metadata.transform.takes_images:
            raise InkfitError("studio.tabular_model", path=source)
        examples = ExampleStore(directory or _find_training_directory(model) or _DEFAULT_DIRECTORY)
        return ModelRegistry(examples, model), examples
    if source is not None and directory is not None:
        raise InkfitError("studio.conflicting_directories")
    examples = ExampleStore(
        directory or _DEFAULT_DIRECTORY if source is None else _prepare_data_directory(source)
    )
    return ModelRegistry(examples, is_user_data=source is not None), examples


def _find_training_directory(model: inkfit.Model) -> Path | None:
    """Return the directory that `model` was trained on, if the studio can edit it."""
    path = Path(model.run.summary.source or "") if model.has_run else Path()
    return path if path.is_absolute() and path.is_dir() and _has_class_directories(path) else None


def _is_model_path(source: str) -> bool:
    return not expand_path(source).is_dir() and resolve_model_path(source).suffix == ".onnx"


def _prepare_data_directory(data: str) -> Path:
    """Return the directory to edit: `data` itself, or a copy with one directory a class."""
    path = expand_path(data)
    if data not in DATASET_NAMES and _is_new_directory_path(path):
        log.info(Message("studio.new_directory", path=path))
        return path
    if path.is_dir() and (
        _has_class_directories(path) or not any(entry.base for entry in walk_directory(path))
    ):
        return path
    dataset, fingerprint = inkfit.load_data(data), _compute_fingerprint(path)
    default_directory = Path(build_directory_name(path.stem, "studio"))
    for marker in sorted(Path().glob(f"{default_directory}*/{_FINGERPRINT_FILE.as_posix()}")):
        if marker.read_bytes() == fingerprint:
            log.info(Message("studio.reusing_copy", path=marker.parents[1]))
            return marker.parents[1]
    if sum(map(len, dataset.splits.values())) > _MAX_COPIED_IMAGES:
        raise DataError("studio.too_many_images", path=data, max_count=_MAX_COPIED_IMAGES)
    copy_directory = find_unique_path(default_directory)
    if copy_directory != default_directory:
        log.warning(Message("studio.outdated_copy", path=default_directory, source=data))
    _write_copy(dataset, copy_directory)
    # Written last, so a partial copy is never reused.
    write_unique(copy_directory / _FINGERPRINT_FILE, fingerprint)
    log.info(Message("studio.copied_images", path=copy_directory))
    return copy_directory


def _has_class_directories(directory: Path) -> bool:
    """Whether `load_data` labels by the subdirectories, which it does not for ann/ in ann/cat/."""
    examples_by_class = ExampleStore(directory).list_examples()
    names = {name for name, examples in examples_by_class.items() if examples}
    files = (file for examples in examples_by_class.values() for file in examples)
    if not names or any(map(is_studio_file, files)):
        return bool(names)
    try:
        return not names.isdisjoint(inkfit.load_data(directory).classes)
    except DataError:
        return True  # the user can repair the data in the studio


def _is_new_directory_path(path: Path) -> bool:
    """A missing file or run is a typing error to report, not a directory to create."""
    return not path.exists() and not path.suffix[1:2].isalpha() and path.parent != RUNS_DIRECTORY


def _compute_fingerprint(path: Path) -> bytes:
    """Hash the data at `path`, independently of its location."""
    if path.is_file():
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest().encode()
    files = (
        [(entry.name, entry.size) for entry in walk_directory(path)] if path.is_dir() else path.name
    )
    return hashlib.sha256(ascii(files).encode()).hexdigest().encode()


def _write_copy(dataset: inkfit.Dataset, copy_directory: Path) -> None:
    directories: list[str] = []
    used_names: set[str] = set()
    for name in dataset.classes:
        directories.append(encode_distinct_directory(name, used_names))
        used_names.add(fold_name(directories[-1]))
    for split_name, split in dataset.splits.items():
        split_root = copy_directory / split_name if dataset.test else copy_directory
        for index, (image, label) in enumerate(zip(split.images, split.labels, strict=True)):
            try:
                content = encode_png(decode_image(image, MAX_STORED_SIDE).pixels)
            except ImageError as error:
                log.warning(
                    Message("studio.unreadable_image", name=split.get_name(index), reason=error)
                )
                continue
            write_unique(split_root / directories[label] / f"{index:05}.png", content)
