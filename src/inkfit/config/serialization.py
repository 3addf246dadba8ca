"""Recipes as TOML."""

from itertools import groupby
from typing import Any

from inkfit.config.schema import SETTINGS, Recipe
from inkfit.errors import RecipeError
from inkfit.io import detect_encoding


def format_recipe_toml(recipe: Recipe, as_changes: bool = False) -> str:
    """Format every setting with its note. `as_changes` comments them out, below a `base` line."""
    lines = []
    if as_changes:
        lines += [
            f'base = "{recipe.name}"  # adapts to the data; the values below are for MNIST',
            "# Uncomment a line to override that setting.",
        ]
    prefix = "# " if as_changes else ""
    for group, members in groupby(recipe.settings().items(), lambda item: SETTINGS[item[0]].group):
        if group is not None:
            lines += ["", f"## {group}"]
        lines += [prefix + _format_setting(key, value) for key, value in members]
    return "\n".join(lines) + "\n"


def read_toml(content: bytes, location: str) -> dict[str, Any]:
    """Decode and parse `content`. Errors name `location`."""
    import tomllib

    encoding = detect_encoding(content)
    if encoding is None:
        raise RecipeError("config.unknown_encoding", path=location)
    try:
        return tomllib.loads(content.decode(encoding))
    except tomllib.TOMLDecodeError as error:
        raise RecipeError("config.invalid_toml", path=location, reason=str(error)) from error


def _format_setting(key: str, value: Any) -> str:
    import tomli_w

    setting = SETTINGS[key]
    items = value if isinstance(value, tuple) else [value]
    text = ", ".join(tomli_w.dumps({"_": item}).removeprefix("_ = ").strip() for item in items)
    line = f"{key} = [{text}]" if isinstance(value, tuple) else f"{key} = {text}"
    choices = ", ".join(setting.allowed) if isinstance(value, str) else ""
    return f"{line:<28}  # {setting.note}" + (f" ({choices})" if choices else "")
