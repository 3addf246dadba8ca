"""Command output: results to standard output or to `--out FILE`, messages to standard error."""

import io
import json
import logging
import os
import shlex
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, Literal

from inkfit.errors import InkfitError
from inkfit.i18n import Message
from inkfit.io import StrPath, escape_control_characters
from inkfit.output_paths import check_output_file, write_output_file
from inkfit.text_table import format_table

_FORMATS_BY_SUFFIX = {".csv": "csv", ".json": "json", ".jsonl": "json", ".txt": "text"}


class _StatusHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_status(record.getMessage())


def configure_streams() -> None:
    """Send inkfit's log to standard error, and make every class name printable."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(
                encoding=None if stream.isatty() else "utf-8", errors="backslashreplace"
            )
    log = logging.getLogger("inkfit")
    log.handlers, log.propagate = [_StatusHandler()], False
    log.setLevel(logging.INFO)
    warnings.filterwarnings("ignore", module="PIL|matplotlib")


def print_status(message: str) -> None:
    print(escape_control_characters(message), file=sys.stderr, flush=True)


def print_result(result: str) -> None:
    print(escape_control_characters(result))


def print_lines(text: str) -> None:
    for line in text.split("\n"):
        print_result(line)


def format_json(result: dict[str, Any]) -> str:
    return escape_control_characters(json.dumps(result, ensure_ascii=False))


def print_json(result: dict[str, Any]) -> None:
    print(format_json(result))


def print_table(
    rows: Sequence[Sequence[str]], gap: int = 2, justify: Literal["left", "right"] = "right"
) -> None:
    print_lines(format_table(rows, gap, justify))


def quote_path(path: StrPath) -> str:
    """Quote `path` for this system's shell."""
    return f'"{path}"' if os.name == "nt" else shlex.quote(str(path))


def resolve_format(out: Path | None, as_json: bool = False, as_csv: bool = False) -> str:
    """Return `json`, `csv` or `text`, from the options or else from the suffix of `out`."""
    if as_json and as_csv:
        raise InkfitError("cli.conflicting_formats")
    if as_json or as_csv:
        return "json" if as_json else "csv"
    if out is None:
        return "text"
    if out.suffix.lower() not in _FORMATS_BY_SUFFIX:
        raise InkfitError("cli.unknown_format", path=out)
    return _FORMATS_BY_SUFFIX[out.suffix.lower()]


@contextmanager
def redirect_results(
    out: Path | None, overwrite: bool, inputs: Iterable[StrPath], is_csv: bool = False
) -> Iterator[None]:
    """Write results to `out`, if set; a shell's `>` may re-encode them. Failure leaves no file."""
    if out is None:
        yield
        return
    out = check_output_file(out, overwrite, inputs=inputs)
    with redirect_stdout(io.StringIO()) as buffer:
        yield
    text = buffer.getvalue()
    # Without a byte order mark, Excel decodes CSV in the system's code page.
    encoding = "utf-8-sig" if is_csv and not text.isascii() else "utf-8"
    write_output_file(out, text.encode(encoding))
    print_status(Message("cli.saved", path=out))
