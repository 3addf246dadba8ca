"""Errors that input can cause. A message states the location, the problem and the fix."""

import difflib
from collections.abc import Iterable
from typing import Any

from inkfit.i18n import Message


class InkfitError(Exception):
    """Invalid input, as opposed to a bug. `code` names a template in the message catalogs."""

    def __init__(self, code: str, /, **params: Any) -> None:
        self.message = code if isinstance(code, Message) else Message(code, **params)
        self.code, self.params = self.message.code, self.message.params
        super().__init__(self.message)


class RecipeError(InkfitError):
    """An unknown recipe, or a setting with an invalid name or value."""


class ImageError(InkfitError):
    """An image that cannot be decoded."""


class DataError(InkfitError):
    """A data set that is unreadable or ambiguous."""


class ModelError(InkfitError):
    """An unusable model file, weights file or run directory."""


class IncompatibleModelError(ModelError):
    """A pretrained model whose input type differs from the data's."""


class DownloadError(InkfitError):
    """A file that is not cached and cannot be downloaded."""


class TrainingError(InkfitError):
    """Training that cannot start or continue."""


class DivergedError(TrainingError):
    """The loss became NaN or infinite."""


class ExportError(TrainingError):
    """A trained network that cannot be written as a model file with the same outputs."""


def suggest_choice(value: str, allowed: Iterable[str]) -> Message:
    """Suggest the allowed value that is closest to `value`, or else list them all."""
    choices = list(allowed)
    if closest := difflib.get_close_matches(value, choices, n=1):
        return Message("errors.closest_choice", choice=closest[0])
    return Message("errors.all_choices", choices=choices)


def format_names(names: Iterable[str], max_count: int = 5) -> str:
    """Quote the first `max_count` names, and count the rest."""
    all_names = list(names)
    quoted = ", ".join(map(repr, all_names[:max_count]))
    if len(all_names) <= max_count:
        return quoted
    return Message("errors.more_names", names=quoted, count=len(all_names) - max_count)
