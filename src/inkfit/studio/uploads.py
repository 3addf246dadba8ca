"""The files of the Read page: uploads, their OCR results and the user's edits."""

import json
import logging
import re
import threading
import unicodedata
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from itertools import chain, count, groupby, takewhile
from pathlib import Path, PurePosixPath

from inkfit.api.read import PageError, PageSource
from inkfit.errors import InkfitError
from inkfit.i18n import Message
from inkfit.imaging.decode import decode_image, split_pages
from inkfit.imaging.segmentation import PAGE_SIDE
from inkfit.io import escape_control_characters, find_unique_path, write_atomic
from inkfit.ocr.document import Document
from inkfit.ocr.roster import list_missing_names, match_roster
from inkfit.studio.grid_edits import GridAction, edit_grid
from inkfit.studio.images import encode_jpeg
from inkfit.studio.page_json import (
    Page,
    align_pages,
    build_page_response,
    deserialize_document,
    has_same_layout,
    merge_grid,
    serialize_document,
)
from inkfit.studio.payloads import Json, serialize_error
from inkfit.studio.read_settings import (
    DEFAULT_SETTINGS,
    SettingsRequest,
    build_read_options,
    hash_settings,
    resolve_settings,
)

log = logging.getLogger("inkfit")

_UPLOAD_ID = re.compile(r"\d{8}-\d{6}-\d{6}(-\d+)?")
_MAX_UNDO_STEPS = 1000


class ConflictError(InkfitError):
    """A cell's saved correction differs from the one that the client last received."""


class NotFoundError(InkfitError):
    """An upload, page or cell that does not exist, for example because it was deleted."""


class UploadStore:
    """An upload is identified by the name of its directory, which contains:

    original, about.json    the uploaded file; its name and page count
    N.json, N.jpg           the result or the error of page N; its upright image
    N.corrections.json      the text that the user confirmed or typed, by cell id
    N.grid.json             the lines and tables, once the user has edited them

    settings.json, beside those directories, applies to all uploads.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._settings_file = directory / "settings.json"
        self._write_lock = threading.Lock()
        self._ocr_lock = threading.Lock()  # separate, so a correction never waits for OCR
        # For each edit: its description, and the previous bytes of the files that it wrote.
        self._history: deque[tuple[Json, dict[Path, bytes]]] = deque(maxlen=_MAX_UNDO_STEPS)
        _restrict_to_owner(directory)  # it may have been created with the default mode

    @property
    def can_undo(self) -> bool:
        return bool(self._history)

    def list_uploads(self) -> list[Json]:
        """List the uploads that are not removed, oldest first."""
        groups = groupby(self._load_aligned_pages(), lambda page: page.upload)
        return [_serialize_upload(list(pages)) for _, pages in groups]

    def serialize_upload(self, upload: str) -> Json:
        return _serialize_upload(self._load_pages([upload]))

    def load_settings(self) -> Json:
        return DEFAULT_SETTINGS | _read_json(self._settings_file)

    def save_settings(self, request: SettingsRequest, model_path: Path) -> Json:
        """Store the settings, which makes the pages that were read with others stale."""
        with self._write_lock:
            if not self._list_ids():
                raise NotFoundError("studio.no_uploads")
            settings = resolve_settings(request, self.load_settings(), model_path)
            return self._commit_edit({"action": "settings"}, {self._settings_file: settings})

    def find_missing_names(self) -> list[str]:
        """The roster's names that are on no page, after the user's corrections."""
        if not (roster := self.load_settings()["roster"]):
            return []
        pages = self._load_pages(self._list_ids())
        return list_missing_names([deserialize_document(p) for p in pages if p.is_read], roster)

    def add_upload(self, name: str, content: bytes) -> str:
        metadata = {"pages": len(split_pages(content)), "is_removed": False}
        with self._write_lock:
            directory = find_unique_path(
                self._directory / datetime.now(UTC).strftime("%Y%m%d-%H%M%S-%f")
            )
            self._directory.mkdir(0o700, parents=True, exist_ok=True)
            directory.mkdir(0o700)
            _write_private(directory / "original", content)
            _write_json(
                directory / "about.json", {"name": self._make_unique_name(name), **metadata}
            )
        return directory.name

    def remove_uploads(self, upload_id: str | None) -> Json:
        """Hide `upload_id`, or all uploads. Their files remain until `erase_removed`."""
        with self._write_lock:
            contents = {
                self._directory / upload / "about.json": self._read_metadata(upload)
                | {"is_removed": True}
                for upload in ([upload_id] if upload_id else self._list_ids())
            }
            # The next files may be of another form and class, and a roster is personal data.
            if self._settings_file.exists() and (not upload_id or self._list_ids() == [upload_id]):
                contents[self._settings_file] = {}
            if not upload_id:
                return self._commit_edit({"action": "remove_all"}, contents)
            name = self._read_metadata(upload_id)["name"]
            return self._commit_edit({"action": "remove", "name": name}, contents)

    def erase_removed(self) -> None:
        """Delete the files of removed uploads, and of those that a crash left incomplete."""
        for directory in list(self._directory.glob("*/")):
            if not _UPLOAD_ID.fullmatch(directory.name) or directory.is_symlink():
                continue
            metadata_file = directory / "about.json"
            try:
                if _read_json(metadata_file).get("is_removed", True):
                    # about.json is last, so that an interrupted deletion is resumed.
                    for file in sorted(directory.iterdir(), key=lambda file: file == metadata_file):
                        file.unlink()
                    directory.rmdir()
            except (OSError, ValueError) as error:
                log.warning(Message("studio.erase_failed", path=directory, reason=error))

    def read_page(self, upload: str, page_number: int) -> Json | None:
        """Run OCR on a page, unless it has been read with the current settings."""
        with self._ocr_lock:
            page = self._load_page(upload, page_number)
            if page.is_stale or not page.content:
                self._recognize_page(page)
        return build_page_response(self._load_page(upload, page_number))

    def correct_cell(
        self, upload: str, page_number: int, cell: int, text: str | None, previous: str | None
    ) -> None:
        """Replace a cell's correction `previous` with `text`. None means no correction."""
        text = text and unicodedata.normalize("NFC", text)
        with self._write_lock:
            page, contents = self._load_page(upload, page_number), {}
            if not _has_cell(page, cell):
                # The alignment inserted it, so the grid is saved to keep it in its position.
                page = self._find_aligned_page(upload, page_number, cell)
                grid = {key: page.content[key] for key in ("lines", "tables")}
                contents[self.get_page_path(upload, page_number, "grid.json")] = grid
            if (saved := page.corrections.get(str(cell))) == text:
                return
            if saved != previous:
                raise ConflictError("studio.correction_conflict", correction=saved)
            path = self.get_page_path(upload, page_number, "corrections.json")
            contents[path] = {**page.corrections, str(cell): text}
            address = {"file": upload, "page": page_number, "cell": cell}
            self._commit_edit({"action": "correct", "address": address}, contents)

    def edit_grid(self, upload: str, page_number: int, cell: int, action: GridAction) -> Json:
        """Apply `action` at `cell`, and describe it with the address of the cell to select."""
        with self._write_lock:
            page = self._find_aligned_page(upload, page_number, cell)
            grid, selected_cell = edit_grid(page.content, page.corrections, action, cell)
            address = {"file": upload, "page": page_number, "cell": cell}
            path = self.get_page_path(upload, page_number, "grid.json")
            edit = self._commit_edit({"action": action, "address": address}, {path: grid})
        return edit | {"address": address | {"cell": selected_cell}}

    def undo_edit(self) -> Json | None:
        """Revert the last edit and return its description, or None if there is none."""
        with self._write_lock:
            if not self._history:
                return None
            edit, previous_contents = self._history[-1]
            for path, content in previous_contents.items():
                if path.parent.is_dir():  # the user may have deleted the upload's directory
                    _write_private(path, content)
            self._history.pop()  # last, so that it can be repeated if a write fails
            return edit

    def load_documents(self, upload_id: str | None = None) -> list[Document]:
        """Return the pages of `upload_id`, or of all uploads, as the browser shows them."""
        from inkfit.ocr.spreadsheet import shrink_cell_images

        def load_document(page: Page) -> Document:
            image_file = self.get_page_path(page.upload, page.number, "jpg")
            load_image = cache(lambda: decode_image(image_file).pixels)
            return shrink_cell_images(deserialize_document(page, load_image))

        if upload_id:
            self._read_metadata(upload_id)  # raises if it does not exist
        pages = (page for page in self._load_aligned_pages() if upload_id in (None, page.upload))
        return [load_document(page) for page in pages if page.is_read]

    def get_page_path(self, upload: str, page_number: int, suffix: str) -> Path:
        if not 1 <= page_number <= self._read_metadata(upload)["pages"]:
            raise NotFoundError("studio.unknown_page", page=page_number, upload=upload)
        return self._directory / upload / f"{page_number}.{suffix}"

    def _recognize_page(self, page: Page) -> None:
        path, settings = self.get_page_path(page.upload, page.number, "json"), self.load_settings()
        image = split_pages(path.with_name("original").read_bytes())[page.number - 1]
        result = PageSource(page.name, page.number, True, image).read(build_read_options(settings))
        if isinstance(result, PageError):
            if page.is_read:
                raise result  # the earlier reading stays
            reading = serialize_error(result.reason)
        else:
            result = self._match_names(page, result, settings["roster"])
            reading, upright = serialize_document(result, decode_image(image, PAGE_SIDE))
            # Edits refer to cells by id. The settings do not change the layout, but a release may.
            latest = self._load_page(page.upload, page.number)
            is_edited = latest.corrections or latest.is_grid_edited
            if is_edited and not has_same_layout(_read_json(path), reading):
                raise InkfitError("studio.layout_changed", name=page.name, page=page.number)
            _write_private(path.with_suffix(".jpg"), encode_jpeg(upright))
        _write_json(path, reading | {"settings_hash": hash_settings(settings)})

    def _match_names(self, page: Page, document: Document, roster: list[str]) -> Document:
        """As in `inkfit read`, the earlier pages take their names from `roster` first."""
        earlier_pages = takewhile(
            lambda other: (other.upload, other.number) < (page.upload, page.number),
            self._load_pages(self._list_ids()) if roster else [],
        )
        documents = [deserialize_document(other) for other in earlier_pages if other.is_read]
        matched_documents: list[Document] = list(match_roster([*documents, document], roster))
        return matched_documents[-1]

    def _commit_edit(self, edit: Json, contents: Mapping[Path, Json]) -> Json:
        previous_contents = {path: _read_bytes(path) for path in contents}
        self._history.append((edit, previous_contents))
        for path, content in contents.items():
            _write_json(path, content)
        return edit

    def _load_page(self, upload: str, page_number: int) -> Page:
        path = self.get_page_path(upload, page_number, "json")
        grid = _read_json(path.with_suffix(".grid.json"))
        corrections = _read_json(path.with_suffix(".corrections.json"))
        name = self._read_metadata(upload)["name"]
        content = merge_grid(_read_json(path), grid)
        is_stale = content.get("settings_hash") != hash_settings(self.load_settings())
        return Page(upload, name, page_number, content, corrections, bool(grid), is_stale)

    def _load_pages(self, uploads: Iterable[str]) -> list[Page]:
        return [
            self._load_page(upload, page_number)
            for upload in uploads
            for page_number in range(1, self._read_metadata(upload)["pages"] + 1)
        ]

    def _load_aligned_pages(self) -> list[Page]:
        typed_columns = list(map(int, self.load_settings()["columns"]))
        return align_pages(self._load_pages(self._list_ids()), typed_columns)

    def _find_aligned_page(self, upload: str, page_number: int, cell: int) -> Page:
        for page in self._load_aligned_pages():
            if (page.upload, page.number) == (upload, page_number) and _has_cell(page, cell):
                return page
        raise NotFoundError("studio.unknown_cell")

    def _read_metadata(self, upload: str) -> Json:
        path = self._directory / upload / "about.json"
        is_plain_name = upload.replace("-", "").isdigit()  # prevents path traversal
        if not is_plain_name or not path.is_file():
            raise NotFoundError("studio.unknown_upload", upload=upload)
        return _read_json(path)

    def _list_ids(self) -> list[str]:
        metadata_files = sorted(self._directory.glob("[0-9]*/about.json"))
        return [path.parent.name for path in metadata_files if not _read_json(path)["is_removed"]]

    def _make_unique_name(self, name: str) -> str:
        """Every pasted image is named image.png, and a spreadsheet must distinguish them."""
        used_names = {self._read_metadata(upload)["name"] for upload in self._list_ids()}
        name = escape_control_characters(unicodedata.normalize("NFC", name))
        suffix = PurePosixPath(name).suffix
        alternatives = (f"{name.removesuffix(suffix)}-{number}{suffix}" for number in count(2))
        return next(unique for unique in chain([name], alternatives) if unique not in used_names)


def _serialize_upload(pages: list[Page]) -> Json:
    responses = list(map(build_page_response, pages))
    return {"id": pages[0].upload, "name": pages[0].name, "pages": responses}


def _has_cell(page: Page, cell_id: int) -> bool:
    return any(cell["id"] == cell_id for cell in page.cells)


def _read_bytes(json_file: Path) -> bytes:
    return json_file.read_bytes() if json_file.exists() else b"{}"


def _read_json(path: Path) -> Json:
    content: Json = json.loads(_read_bytes(path))
    return content


def _write_json(path: Path, content: Json) -> None:
    _write_private(path, json.dumps(content).encode())


def _write_private(path: Path, content: bytes) -> None:
    write_atomic(path, content)
    _restrict_to_owner(path)


def _restrict_to_owner(path: Path) -> None:
    with suppress(OSError):  # the path may not exist, and FAT file systems have no modes
        path.chmod(path.stat().st_mode & 0o700)
