"""The JSON in which messages and errors reach the browser.

A message carries its text in every language, so the page can switch language without a request.
"""

import errno
from typing import Any

from inkfit.i18n import LANGUAGES, Message, localize

Json = dict[str, Any]

_OS_ERROR_NAMES = {
    errno.EPERM: "permission_denied",
    errno.EACCES: "permission_denied",
    errno.EROFS: "permission_denied",
    errno.ENOSPC: "disk_full",
    errno.EDQUOT: "disk_full",
    errno.ENOENT: "not_found",
    errno.EEXIST: "not_a_directory",
    errno.ENOTDIR: "not_a_directory",
    errno.ENAMETOOLONG: "name_too_long",
}
_WINDOWS_ERROR_NAMES = {32: "file_locked", 206: "name_too_long"}


def serialize_message(message: str) -> Json:
    """A plain string has no code, and the same text in every language."""
    return {
        "code": getattr(message, "code", None),
        "translations": {language: localize(message, language) for language in LANGUAGES},
    }


def serialize_error(error: Exception | str) -> Json:
    """Serialize an error as a message, with its text in the server's language as `error`."""
    message = _describe_os_error(error) if isinstance(error, OSError) else error
    text = message if isinstance(message, str) else getattr(message, "message", str(message))
    return {"error": text, **serialize_message(text)}


def _describe_os_error(error: OSError) -> str:
    name = _WINDOWS_ERROR_NAMES.get(getattr(error, "winerror", 0))
    name = name or _OS_ERROR_NAMES.get(error.errno or 0)
    if name is None or (error.filename is None and name != "disk_full"):
        return Message("studio.os_error.other", reason=str(error))
    return Message(f"studio.os_error.{name}", path=error.filename)
