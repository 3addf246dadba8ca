"""The studio's HTTP application: its JSON routes and static files."""

import io
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Body, Depends, FastAPI, Query, Request, Response
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles
from fontTools.ttLib import TTFont
from pydantic import Base64Bytes

import inkfit
from inkfit import limits
from inkfit.data.archives import is_system_file
from inkfit.data.dataset import normalize_class_name
from inkfit.imaging.decode import decode_image, encode_png, split_pages
from inkfit.io import StrPath
from inkfit.ocr.roster import load_roster
from inkfit.report.fonts import FONT_FILE
from inkfit.studio.examples import Change, ExampleStore
from inkfit.studio.grid_edits import GridAction
from inkfit.studio.images import (
    encode_burst,
    encode_example,
    extract_examples,
    infer_class_name,
    is_one_burst,
    predict_file,
    predict_symbol,
)
from inkfit.studio.layout import SheetMode
from inkfit.studio.models import DIGITS_PATH, ModelRegistry, get_model_name, list_open_label_issues
from inkfit.studio.payloads import Json, serialize_error, serialize_message
from inkfit.studio.read_settings import SettingsRequest
from inkfit.studio.security import SecurityMiddleware
from inkfit.studio.training import PhotoRecipe, TrainingOptions, TrainingProcess
from inkfit.studio.uploads import ConflictError, NotFoundError, UploadStore
from inkfit.web import CATALOG_FILE, SHARED_DIRECTORY, build_catalog_module


async def _read_body(request: Request) -> bytes:
    return await request.body()


RequestBody = Annotated[bytes, Depends(_read_body)]
Frames = Annotated[list[Base64Bytes], Body(min_length=1, max_length=99)]
Correction = Annotated[str | None, Body(embed=True, max_length=1000)]

_XLSX_MEDIA_TYPE = "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet"
_STATIC_DIRECTORY = Path(__file__).parent / "static"
_MEDIA_TYPES = {
    ".html": "text/html; charset=utf-8",
    ".css": "text/css; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".svg": "image/svg+xml",
}


class _StaticFiles(StaticFiles):
    """Ignores the Windows registry, which may map scripts to text/plain so that none runs."""

    def file_response(self, full_path: StrPath, *details: Any, **options: Any) -> Response:
        response = super().file_response(full_path, *details, **options)
        response.headers["content-type"] = _MEDIA_TYPES.get(Path(full_path).suffix, "text/plain")
        return response


def create_app(models: ModelRegistry, examples: ExampleStore, prewarm: bool = False) -> FastAPI:
    """Create the server. Clients must send `app.state.token` with each request for user data.

    With `prewarm`, the training worker starts as soon as the user is likely to train.
    """
    training = TrainingProcess(examples, models, prewarm)
    uploads = UploadStore(examples.uploads_directory)
    uploads.erase_removed()  # after a crash, the previous shutdown did not

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        if models.is_user_data:
            training.warm_up_worker()
        yield
        training.stop_worker()
        uploads.erase_removed()

    app = FastAPI(openapi_url=None, lifespan=lifespan)
    app.state.token = secrets.token_hex(24)
    assets = [*_STATIC_DIRECTORY.iterdir(), *SHARED_DIRECTORY.iterdir()]
    public_paths = {"/", "/hangul.ttf", f"/{CATALOG_FILE}", *(f"/{file.name}" for file in assets)}
    app.add_middleware(SecurityMiddleware, token=app.state.token, public_paths=public_paths)

    @app.exception_handler(inkfit.InkfitError)
    @app.exception_handler(OSError)
    def handle_error(_: Request, error: Exception) -> Response:
        content = serialize_error(error)
        if isinstance(error, ConflictError):
            return JSONResponse(content | {"correction": error.params["correction"]}, 409)
        return JSONResponse(content, 404 if isinstance(error, NotFoundError) else 400)

    @app.get("/api/state")
    def get_state() -> Json:
        examples_by_class = examples.list_examples()
        classes = [
            {
                "name": name,
                "examples": files,
                "versions": [examples.get_version(file) for file in files],
                "count": len(files),
                "is_one_burst": is_one_burst(files),
            }
            for name, files in examples_by_class.items()
        ]
        path, base = models.active_path, models.find_base_model()
        return {
            "model": {
                "classes": list(dict.fromkeys(models.get_renamed_model().classes)),
                "path": str(path),
                "name": get_model_name(path),
                "is_digits": path == DIGITS_PATH,
                "recipe": models.active.metadata.recipe.get("name"),
            },
            "models": models.list_models(),
            "base": base and get_model_name(base),
            "from_scratch": models.is_from_scratch(examples_by_class),
            "has_photos": models.are_photos(examples_by_class),
            "directory": str(examples.directory),
            "classes": classes,
            "label_issues": list_open_label_issues(models, examples),
            "last_change": _serialize_change(examples.last_change),
            "revision": examples.revision,
            "max_upload_bytes": limits.MAX_UPLOAD_BYTES,
        }

    @app.post("/api/predict")
    def predict_drawing(image: RequestBody) -> Json:
        return predict_symbol(models.get_renamed_model(), image)

    @app.post("/api/predict-file")
    def predict_uploaded_file(image: RequestBody, many: bool | None = None) -> Json:
        return predict_file(models.get_renamed_model(), image, many)

    @app.post("/api/activate-model")
    def activate_model(path: str) -> Json:
        models.activate_model(path)
        return get_state()

    @app.post("/api/from-scratch")
    def set_from_scratch(enabled: bool) -> Json:
        models.from_scratch = enabled
        return get_state()

    @app.get("/api/training")
    def get_training_status(timeout: Annotated[float, Query(ge=0, le=1)] = 0) -> Json:
        return training.get_status(timeout)

    @app.post("/api/warm-up")
    def warm_up_worker() -> Json:
        training.warm_up_worker()
        return {}

    @app.post("/api/train")
    def start_training(recipe: PhotoRecipe = "auto", sheet_mode: SheetMode = "auto") -> Json:
        training.start_training(TrainingOptions(recipe, sheet_mode))
        return get_training_status()

    @app.post("/api/cancel")
    def cancel_training() -> Json:
        training.cancel_training()
        return get_training_status()

    @app.get("/model.onnx")
    def download_model() -> Response:
        headers = {"content-disposition": 'attachment; filename="model.onnx"'}
        return Response(models.encode_renamed_model(), 200, headers, "application/octet-stream")

    @app.get("/hangul.ttf")
    def get_font() -> Response:
        return Response(_build_browser_font(), media_type="font/ttf")

    @app.get(f"/{CATALOG_FILE}")
    def get_catalog() -> Response:
        return Response(build_catalog_module("web.", "studio.ui."), media_type=_MEDIA_TYPES[".js"])

    example_router = _create_example_router(examples, get_state, training.warm_up_worker)
    app.include_router(example_router)
    app.include_router(_create_read_router(uploads, models))
    app.mount(
        "/",
        _StaticFiles(directory=_STATIC_DIRECTORY, packages=[("inkfit.web", "static")], html=True),
    )
    return app


@cache
def _build_browser_font() -> bytes:
    """Drop the font's VTT source tables, for which Chromium rejects the whole file."""
    file = io.BytesIO()
    with TTFont(FONT_FILE) as font:
        for tag in ("TSI0", "TSI1", "TSI2", "TSI3", "TSI5"):
            del font[tag]
        font.save(file)
    return file.getvalue()


def _create_example_router(
    examples: ExampleStore, get_state: Callable[[], Json], warm_up_worker: Callable[[], None]
) -> APIRouter:
    """The routes that edit examples. Each edit responds with the new state."""
    router = APIRouter(prefix="/api")
    warm_up = [Depends(warm_up_worker)]  # a user who adds examples is likely to train

    @router.get("/example")
    def get_thumbnail(example: str) -> Response:
        pixels = decode_image(split_pages(examples.resolve_path(example))[0], 128).pixels
        return Response(encode_png(pixels), media_type="image/png")

    @router.post("/add-example", dependencies=warm_up)
    def add_example(image: RequestBody, name: str) -> Json:
        saved = examples.add_unique_examples(name, encode_example(image), image)
        return get_state() | {"saved": str(examples.directory / saved[0]) if saved else None}

    @router.post("/add-file", dependencies=warm_up)
    def add_file(
        file: RequestBody,
        path: str,
        batch: str,
        name: str | None = None,
        sheet_mode: SheetMode = "auto",
    ) -> Json:
        """Add one file of a batch. The page requests the state after the last one."""
        if any(map(is_system_file, path.split("/"))):
            return {"count": 0}
        name, files = infer_class_name(path, name), extract_examples(file, sheet_mode)
        return {"count": len(examples.add_unique_examples(name, files, file, batch))}

    @router.post("/add-burst", dependencies=warm_up)
    def add_burst(frames: Frames, name: str) -> Json:
        examples.add_examples(name, encode_burst(frames))
        return get_state()

    @router.post("/move-examples")
    def move_examples(paths: Annotated[list[str], Body()], name: str | None = None) -> Json:
        examples.move_examples(paths, name)
        return get_state()

    @router.post("/confirm")
    def confirm_label(example: str, label: str) -> Json:
        examples.confirm_label(example, label)
        return get_state()

    @router.post("/add-class")
    def add_class(name: str) -> Json:
        examples.add_class(name)
        return get_state() | {"normalized": [name, normalize_class_name(name)]}

    @router.post("/rename-class")
    def rename_class(name: str, to: str | None = None) -> Json:
        if to is None:
            examples.remove_class(name)
            return get_state()
        examples.rename_class(name, to)
        return get_state() | {"normalized": [to, normalize_class_name(to)]}

    @router.post("/undo")
    def undo_change() -> Json:
        undone = examples.undo_change()
        return get_state() | {"undone": _serialize_change(undone)}

    return router


def _serialize_change(change: Change | None) -> Json | None:
    """Keep the fields with which the page describes a change."""
    if change is None:
        return None
    return {key: getattr(change, key) for key in ("action", "names", "count", "time")}


def _create_read_router(uploads: UploadStore, models: ModelRegistry) -> APIRouter:
    """The routes of the Read page, which requests one page at a time to show progress."""
    router = APIRouter(prefix="/api/read")

    @router.get("/files")
    def list_files() -> Json:
        return {
            "files": uploads.list_uploads(),
            "can_undo": uploads.can_undo,
            "settings": uploads.load_settings(),
            "missing_names": uploads.find_missing_names(),
        }

    @router.get("/missing-names")
    def list_missing_names() -> list[str]:
        return uploads.find_missing_names()

    @router.post("/settings")
    def save_settings(request: SettingsRequest) -> Json:
        return {"edit": uploads.save_settings(request, models.active_path)} | list_files()

    @router.post("/parse-roster")
    def parse_roster_file(content: RequestBody) -> Json:
        return {"names": load_roster(content)}

    @router.post("/add")
    def add_file(content: RequestBody, name: str) -> Json:
        return uploads.serialize_upload(uploads.add_upload(name, content))

    @router.post("/remove")
    def remove_files(file: str | None = None) -> Json:
        return {"edit": uploads.remove_uploads(file)} | list_files()

    @router.post("/edit")
    def edit_grid(file: str, page: int, cell: int, action: GridAction) -> Json:
        return {"edit": uploads.edit_grid(file, page, cell, action)} | list_files()

    @router.post("/undo")
    def undo_edit() -> Json:
        return {"edit": uploads.undo_edit()} | list_files()

    @router.post("/page")
    def read_page(file: str, page: int) -> Json | None:
        return uploads.read_page(file, page)

    @router.get("/image")
    def get_page_image(file: str, page: int) -> Response:
        return Response(
            uploads.get_page_path(file, page, "jpg").read_bytes(), media_type="image/jpeg"
        )

    @router.post("/correct")
    def correct_cell(
        file: str, page: int, cell: int, text: Correction = None, previous: Correction = None
    ) -> Json:
        uploads.correct_cell(file, page, cell, text, previous)
        return {}

    @router.get("/csv-notes")
    def list_csv_notes(file: str | None = None) -> list[Json]:
        from inkfit.studio.csv_notes import describe_csv_omissions  # it imports openpyxl

        return list(map(serialize_message, describe_csv_omissions(uploads.load_documents(file))))

    @router.get("/spreadsheet")
    def download_spreadsheet(kind: Literal["xlsx", "csv"], file: str | None = None) -> Response:
        from inkfit.ocr.spreadsheet import encode_csv, encode_xlsx

        documents = uploads.load_documents(file)
        if kind == "csv":
            return Response(encode_csv(documents), media_type="text/csv")
        roster = uploads.load_settings()["roster"]
        return Response(encode_xlsx(documents, roster), media_type=_XLSX_MEDIA_TYPE)

    return router
