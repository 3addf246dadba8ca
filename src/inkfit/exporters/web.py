"""Exporting a static web page that runs a model in the visitor's browser."""

import base64
import hashlib
import html
import json
import logging
import re
from pathlib import Path

from inkfit.errors import InkfitError, ModelError
from inkfit.i18n import Message
from inkfit.imaging.components import FINDER_FILE
from inkfit.imaging.transforms import InkTransform, OnnxTransform, ResizeTransform
from inkfit.inference.assembly import build_published_model
from inkfit.inference.metadata import ModelMetadata
from inkfit.inference.model import Model
from inkfit.inference.run import SUMMARY_FILE
from inkfit.inference.runtime import MODEL_FILE
from inkfit.io import StrPath, expand_path, write_atomic
from inkfit.output_paths import check_output_directory
from inkfit.report.fonts import subset_font
from inkfit.web import CATALOG_FILE, SHARED_DIRECTORY, build_catalog_module

log = logging.getLogger("inkfit")

# The Makefile installs this version for the tests, which verify the checksums against its files.
RUNTIME_PACKAGE = "onnxruntime-web@1.31.1"
CDN = f"https://cdn.jsdelivr.net/npm/{RUNTIME_PACKAGE}/dist/"
_RUNTIME_FILES = {"script": "ort.wasm.bundle.min.mjs", "wasm": "ort-wasm-simd-threaded.wasm"}
_RUNTIME_CHECKSUMS = {
    "script": "sha384-6BIdAwCg9wGA2hDYLN3zCVAyr+OTK4s2qFUOqXyyOMHOmbTE+W9CyVIpApOKhHN8",
    "wasm": "sha384-bQJgW/bZhNOlc9KU45Zu0dyd0EFfNpkOZjfHyH/90dkZQSBBGkFTsAJaabSyYA4Z",
}
_RUNTIME_SIZES = {"script": 77_024, "wasm": 14_848_852}  # bytes, for the page's progress bar
_LARGE_MODEL_BYTES = 15_000_000
_DEFAULT_TITLE = "inkfit"
_PAGE_DIRECTORY = Path(__file__).parent / "page"
_INDEX_FILE = "index.html"
_SERVICE_WORKER_FILE = "service-worker.js"  # browsers update it themselves, at a constant URL
_TEXT_SUFFIXES = (".html", ".css", ".js")

type _Request = dict[str, str | int]


def write_site(
    model: Model,
    out: Path,
    overwrite: bool,
    onnxruntime_web: StrPath | None = None,
    title: str | None = None,
) -> None:
    """Write the site into the directory `out`, with a copy of `onnxruntime_web` if set."""
    transform = model.metadata.transform
    if not isinstance(transform, OnnxTransform):
        raise ModelError("exporters.web.tabular_model", path=model.path)
    files = {} if onnxruntime_web is None else _read_runtime_files(onnxruntime_web)
    requests = _build_runtime_requests(files)
    files[MODEL_FILE] = build_published_model(model.runtime)
    requests["model"] = _build_request(MODEL_FILE, files[MODEL_FILE])
    if isinstance(transform, InkTransform):  # the page uses the finder to detect several symbols
        files[FINDER_FILE.name] = FINDER_FILE.read_bytes()
        requests["finder"] = _build_request(FINDER_FILE.name, files[FINDER_FILE.name])
    title = (title or "").strip() or _DEFAULT_TITLE
    assets = _read_assets(title + "".join(model.classes))
    version = hashlib.sha384(b"".join(assets.values())).hexdigest()[:16]
    assets = _add_version_queries(assets, version)
    escaped_title = html.escape(title).encode(errors="replace")
    assets[_INDEX_FILE] = assets[_INDEX_FILE].replace(b"{title}", escaped_title)
    reads_photos = _is_photo_model(model.metadata)
    # onnxruntime-web does not expose a model's metadata, so the page reads it from settings.json.
    settings = {
        "classes": model.classes,
        "unsureBelow": model.metadata.unsure_below,
        "readsPhotos": reads_photos,
        "inputSide": max(transform.shape[:2]),
        "maxSide": transform.max_side,
        "files": requests,
        "assets": [f"{name}?v={version}" for name in assets],
    }
    files["settings.json"] = json.dumps(settings, indent=2).encode()
    _write_directory(out, files | assets, overwrite, model.path)
    if reads_photos and (size := len(files[MODEL_FILE])) > _LARGE_MODEL_BYTES:
        log.warning(Message("exporters.web.large_model", megabytes=round(size / 1e6)))


def _is_photo_model(metadata: ModelMetadata) -> bool:
    """Whether the page opens on the camera. A classic recipe's grey images may be drawings."""
    transform = metadata.transform
    if not isinstance(transform, ResizeTransform) or transform.inverts:
        return False
    return transform.shape[2] == 3 or metadata.recipe.get("preparation") == "photo"


def _read_assets(user_text: str) -> dict[str, bytes]:
    """Collect the page's scripts, styles and message catalog, and a font subset for its text."""
    paths = sorted([*SHARED_DIRECTORY.glob("[!.]*"), *_PAGE_DIRECTORY.glob("[!.]*")])
    assets = {path.name: path.read_bytes() for path in paths}
    assets[CATALOG_FILE] = build_catalog_module("web.")
    index = assets.pop(_INDEX_FILE)
    if font := subset_font((assets[CATALOG_FILE] + index).decode() + user_text):
        assets["hangul.woff"] = font
    return assets | {_INDEX_FILE: index}  # written last, so it never refers to a missing file


def _build_runtime_requests(copies: dict[str, bytes]) -> dict[str, _Request]:
    """Describe the runtime's files: the local `copies` if there are any, or else the CDN's."""
    if copies:
        return {part: _build_request(name, copies[name]) for part, name in _RUNTIME_FILES.items()}
    return {
        part: {
            "url": CDN + name,
            "integrity": _RUNTIME_CHECKSUMS[part],
            "size": _RUNTIME_SIZES[part],
        }
        for part, name in _RUNTIME_FILES.items()
    }


def _read_runtime_files(package: StrPath) -> dict[str, bytes]:
    """Read the runtime's files from the npm package's directory or from its `dist`."""
    package_directory = expand_path(package)
    for directory in (package_directory / "dist", package_directory):
        if all((directory / name).is_file() for name in _RUNTIME_FILES.values()):
            return {name: (directory / name).read_bytes() for name in _RUNTIME_FILES.values()}
    raise InkfitError(
        "exporters.web.missing_runtime",
        path=package_directory,
        files=list(_RUNTIME_FILES.values()),
        package=RUNTIME_PACKAGE,
    )


def _build_request(name: str, content: bytes) -> _Request:
    """The `url`, `integrity` and `size` with which the page fetches exactly `content`."""
    digest = hashlib.sha384(content).digest()
    return {
        "url": f"{name}?v={digest.hex()[:16]}",
        "integrity": f"sha384-{base64.b64encode(digest).decode()}",
        "size": len(content),
    }


def _add_version_queries(assets: dict[str, bytes], version: str) -> dict[str, bytes]:
    """Append `version` to each "NAME", "./NAME" or url(NAME) that refers to one of `assets`."""
    names = "|".join(re.escape(name) for name in assets if name != _SERVICE_WORKER_FILE)
    reference = re.compile(rf'["(](\./)?({names})(?=[")])'.encode())
    replacement = rf"\g<0>?v={version}".encode()
    return {
        name: reference.sub(replacement, content) if name.endswith(_TEXT_SUFFIXES) else content
        for name, content in assets.items()
    }


def _write_directory(
    directory: Path, files: dict[str, bytes], overwrite: bool, source: Path
) -> None:
    """Write `files`. `overwrite` replaces files of the same names, but never a run or `source`."""
    if directory.is_dir() and (
        directory.samefile(source.parent) or (directory / SUMMARY_FILE).exists()
    ):
        raise InkfitError("exporters.web.run_directory", path=directory)
    check_output_directory(directory, overwrite)
    directory.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        write_atomic(directory / name, content)
