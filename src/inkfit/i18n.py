"""Messages as a code and parameters, rendered from one catalog for each language.

A catalog in `locales/` maps each code to a `str.format` template, or to a "one" and an "other"
template that the parameter `count` selects between.
"""

import json
import os
from collections.abc import Iterable
from functools import cache, partial
from pathlib import Path
from typing import Any, Self

LANGUAGES = ("en", "ko")
LANGUAGE_VARIABLE = "INKFIT_LANGUAGE"


class Message(str):
    """Text in the current language that keeps its code, so it can be rendered in another.

    A parameter may be another message, an inkfit error, or a list. A list's format specification
    is its separator, as in `{remedies:; }`, and defaults to a comma.
    """

    code: str
    params: dict[str, Any]

    def __new__(cls, code: str, /, **params: Any) -> Self:
        message = super().__new__(cls, translate(code, get_language(), **params))
        message.code, message.params = code, params
        return message

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(Message, self.code, **self.params), ()

    def render(self, language: str) -> str:
        return translate(self.code, language, **self.params)


def get_language() -> str:
    language = os.environ.get(LANGUAGE_VARIABLE, "")
    return language if language in LANGUAGES else "en"


def set_language(language: str) -> None:
    """Set the language, "en" or "ko", of messages, figures and reports, in child processes too."""
    os.environ[LANGUAGE_VARIABLE] = resolve_language(language)


def resolve_language(language: str | None) -> str:
    """Validate a `language` argument. None means the current language."""
    from inkfit.errors import InkfitError  # it imports this module

    if language is not None and language not in LANGUAGES:
        raise InkfitError("i18n.unknown_language", language=language, allowed=list(LANGUAGES))
    return language or get_language()


@cache
def load_catalog(language: str) -> dict[str, Any]:
    return dict(json.loads((Path(__file__).parent / "locales" / f"{language}.json").read_bytes()))


def translate(code: str, language: str, /, **params: Any) -> str:
    """Render the template of `code`. As in gettext, an unknown code is returned unchanged."""
    template = load_catalog(language).get(code)
    if template is None:
        return code
    if isinstance(template, dict):
        template = template["one" if params["count"] == 1 else "other"]
    return str(template.format_map({k: localize(v, language) for k, v in params.items()}))


def localize(value: Any, language: str) -> Any:
    """Render `value` in `language` if it is a message, an inkfit error, or a list of those."""
    if isinstance(value, Exception):
        value = getattr(value, "message", value)
    if isinstance(value, list):
        return _JoinedList(localize(item, language) for item in value)
    return value.render(language) if isinstance(value, Message) else value


def join_messages(messages: Iterable[str]) -> Message:
    """Join sentences with spaces, keeping each one translatable."""
    return Message("i18n.sentences", sentences=list(messages))


class _JoinedList(list[Any]):
    def __format__(self, separator: str) -> str:
        return (separator or ", ").join(map(str, self))
