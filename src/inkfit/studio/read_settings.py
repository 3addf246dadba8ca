"""The Read page's settings: the kinds of its columns, and its roster.

They are stored as JSON. `columns` maps a zero-based index to a `kind`, with the `minimum` and
`maximum` of a range, or the `model_path` and `model_name` of a model. `roster` lists the names.
"""

import hashlib
import json
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, FiniteFloat

from inkfit.errors import InkfitError
from inkfit.ocr.columns import ColumnValue, parse_columns
from inkfit.ocr.pipeline import ReadOptions
from inkfit.ocr.roster import load_roster
from inkfit.studio.models import get_model_name
from inkfit.studio.payloads import Json

DEFAULT_SETTINGS: Json = {"columns": {}, "roster": []}


class ColumnRequest(BaseModel):
    """It has no path: "model" is the studio's active model, and "saved_model" the column's own."""

    kind: Literal["numbers", "range", "letters", "text", "symbols", "model", "saved_model"]
    minimum: FiniteFloat | None = None
    maximum: FiniteFloat | None = None


class SettingsRequest(BaseModel):
    columns: dict[Annotated[int, Field(ge=0)], ColumnRequest]
    roster: str  # a name on each line, or cells pasted from a spreadsheet


def resolve_settings(request: SettingsRequest, previous: Json, model_path: Path) -> Json:
    """Return the settings to store, or raise if no page could be read with them."""

    def resolve_column(index: int, column: ColumnRequest) -> Json:
        if column.kind == "range":
            return column.model_dump()
        if column.kind == "model":
            name = get_model_name(model_path)
            return {"kind": "model", "model_path": str(model_path), "model_name": name}
        if column.kind != "saved_model":
            return {"kind": column.kind}
        saved_column: Json = previous["columns"].get(str(index), {})
        if saved_column.get("kind") != "model":
            raise InkfitError("studio.no_saved_model", column=index + 1)
        return saved_column

    columns = {str(i): resolve_column(i, request.columns[i]) for i in sorted(request.columns)}
    settings = {"columns": columns, "roster": _parse_names(request.roster)}
    build_read_options(settings)
    return settings


def build_read_options(settings: Json) -> ReadOptions:
    columns = {int(i) + 1: _get_column_value(column) for i, column in settings["columns"].items()}
    return ReadOptions(parse_columns(columns), settings["roster"])


def hash_settings(settings: Json) -> str | None:
    """None for the defaults, with which a stored page that has no hash was read."""
    if settings == DEFAULT_SETTINGS:
        return None
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()


def _parse_names(text: str) -> list[str]:
    if not (lines := text.strip().splitlines()):
        return []
    has_comma_in_name = len(lines) > 1 and ", " in text and "\t" not in text  # "Kim, Minsu"
    return list(load_roster(lines if has_comma_in_name else text.encode()))


def _get_column_value(column: Json) -> ColumnValue:
    if column["kind"] == "range":
        return column["minimum"], column["maximum"]
    return Path(column["model_path"]) if column["kind"] == "model" else str(column["kind"])
