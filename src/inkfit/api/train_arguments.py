"""Interpreting the arguments of `train`, as users of scikit-learn and PyTorch write them."""

import os
import sys
from collections.abc import Mapping
from typing import Any

from inkfit.config import Recipe
from inkfit.config.schema import SETTING_ALIASES
from inkfit.errors import InkfitError
from inkfit.io import StrPath

# The settings that take a torch object, and their fields in `CustomObjects`.
_OBJECT_FIELDS = {"optimiser": "optimizer", "schedule": "scheduler", "loss": "loss"}


def split_data_and_recipe(
    arguments: tuple[Any, ...], recipe: Any
) -> tuple[Any, StrPath | Recipe | None]:
    """Parse (data[, recipe]), (images, labels[, recipe]) or (train, test[, recipe])."""
    sources, received = list(arguments), [*arguments, *([] if recipe is None else [recipe])]
    if len(sources) > 1 and recipe is None and _is_recipe(sources[-1]):
        recipe = sources.pop()
    if _is_recipe(recipe) and not any(map(_is_module, sources)):
        if len(sources) == 1:
            return sources[0], recipe
        if len(sources) == 2 and (
            all(map(_is_split, sources)) or all(map(_is_array_like, sources))
        ):
            return tuple(sources), recipe
    types = [type(value).__name__ for value in received]
    raise InkfitError("api.invalid_train_arguments", types=types)


def extract_custom_objects(settings: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return `settings` with "own" for each torch object, and the fields of `CustomObjects`."""
    named_settings, objects = dict(settings), {}
    for key, value in settings.items():
        field = _OBJECT_FIELDS.get(SETTING_ALIASES.get(key, key))
        if field is not None and (callable(value) or hasattr(value, "step")):
            named_settings[key], objects[field] = "own", value
    return named_settings, objects


def _is_recipe(value: object) -> bool:
    return value is None or isinstance(value, str | os.PathLike | Recipe)


def _is_module(value: object) -> bool:
    nn = sys.modules.get("torch.nn")  # which a caller that has a module has already imported
    return isinstance(value, getattr(nn, "Module", ()))


def _is_split(value: object) -> bool:
    """Whether `value` is a torch Dataset or DataLoader, or a tuple of images and labels."""
    if isinstance(value, tuple) and len(value) == 2:
        return all(map(_is_array_like, value))
    return any(base.__module__.startswith("torch.utils.data") for base in type(value).__mro__)


def _is_array_like(value: Any) -> bool:
    if isinstance(value, str | bytes | Mapping) or _is_split(value):
        return False
    is_sequence = hasattr(value, "__len__") and hasattr(value, "__getitem__")
    return is_sequence and getattr(value, "ndim", 1) > 0
