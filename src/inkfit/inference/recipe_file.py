"""Loading a recipe by name or from a TOML file of any format version, and writing one."""

import os
from pathlib import Path
from typing import Any

from inkfit.config import RECIPE_DESCRIPTIONS, Recipe, RecipeOverrides
from inkfit.config.presets import ENCODERS
from inkfit.config.schema import parse_settings
from inkfit.config.serialization import format_recipe_toml, read_toml
from inkfit.errors import RecipeError, suggest_choice
from inkfit.inference.migrations import FORMAT_VERSION, migrate_recipe_file
from inkfit.inference.runtime import DIGITS_FILE, DIGITS_NAME, resolve_model_path
from inkfit.io import StrPath, expand_path


def load_overrides(recipe: StrPath | Recipe | None = None, /, **settings: Any) -> RecipeOverrides:
    """Validate a name, a TOML file or a Recipe, and the settings that override it."""
    changes = _resolve_start_from(parse_settings(settings))
    if isinstance(recipe, Recipe):
        return RecipeOverrides(recipe, changes)
    name = "auto" if recipe is None else os.fspath(recipe)
    if name in RECIPE_DESCRIPTIONS:
        return RecipeOverrides(name, changes)
    if not name.lower().endswith(".toml") and not expand_path(name).is_file():
        raise RecipeError(
            "inference.unknown_recipe",
            name=name,
            suggestion=suggest_choice(name, RECIPE_DESCRIPTIONS),
        )
    try:
        from_file = parse_recipe_file(expand_path(name).read_bytes(), expand_path(name))
    except OSError as error:
        raise RecipeError("inference.recipe_unreadable", path=name, cause=error.strerror) from error
    return RecipeOverrides(from_file.base, from_file.changes | changes)


def get_stable_model_name(path: Path) -> str:
    """Return a name for the model file that is valid in any working directory."""
    return DIGITS_NAME if path.resolve() == DIGITS_FILE.resolve() else str(path.resolve())


def resolve_weight_paths(settings: dict[str, Any]) -> dict[str, Any]:
    """Make the `weights` and `backbone` paths absolute, so that they can be compared."""
    return settings | {
        key: str(expand_path(value).absolute())
        for key in ("weights", "backbone")
        if (value := settings.get(key)) and not (key == "weights" and value in ENCODERS)
    }


def _resolve_start_from(settings: dict[str, Any]) -> dict[str, Any]:
    """Replace `start_from` with its stable name."""
    if not (name := settings.get("start_from")):
        return settings
    return settings | {"start_from": get_stable_model_name(resolve_model_path(name))}


def parse_recipe_file(content: bytes, path: Path) -> RecipeOverrides:
    """Parse a complete recipe, as in a run directory, or overrides of `base` (default `auto`)."""
    table = {"name": path.stem} | migrate_recipe_file(read_toml(content, str(path)), str(path))
    try:
        if "base" not in table and "network" in table:
            return RecipeOverrides(Recipe(**table))
        base = str(table.pop("base", "auto")).lower()
        if base not in RECIPE_DESCRIPTIONS:
            raise RecipeError(
                "inference.unknown_base",
                name=base,
                suggestion=suggest_choice(base, RECIPE_DESCRIPTIONS),
            )
        return RecipeOverrides(base, _resolve_start_from(parse_settings(table)))
    except RecipeError as error:
        raise RecipeError("inference.located_error", location=path, cause=error) from error


def format_recipe_file(recipe: Recipe) -> str:
    """Serialize a complete recipe with its format version, so later releases can migrate it."""
    return f"format = {FORMAT_VERSION}\n{format_recipe_toml(recipe)}"
