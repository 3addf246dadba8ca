"""`inkfit read`."""

import signal
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from inkfit import limits
from inkfit.cli import options
from inkfit.cli.output import print_json, print_result, print_status, print_table
from inkfit.errors import InkfitError
from inkfit.i18n import Message
from inkfit.io import find_unique_path, write_atomic
from inkfit.output_paths import check_output_file

if TYPE_CHECKING:
    from inkfit.api.read import PageError, PageSource
    from inkfit.ocr.document import Cell, Document

_MAX_PAGES_WITHOUT_PROGRESS = 3


def read(
    images: Annotated[list[str], Argument(help="Images, PDFs, directories or archives.")],
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Write to this .xlsx or .csv file.")
    ] = None,
    overwrite: options.Overwrite = False,
    column: Annotated[
        list[str] | None,
        Option(
            metavar="N=KIND",
            help="A column holds numbers, letters, text, symbols or a range such as 0..30, "
            "or is read by a model of yours; may be repeated.",
        ),
    ] = None,
    roster: Annotated[
        Path | None,
        Option(metavar="FILE", help="Match the names to this list, and report who is missing."),
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Read handwritten numbers and tables into a spreadsheet. It needs no model.

    \b
      inkfit read marks.jpg
      inkfit read marks.pdf --out marks.xlsx
      inkfit read scans --out class.csv --column 3=letters
      inkfit read marks.jpg --column 4=symbols --column 6=0..30 --roster names.csv
    """
    from inkfit.api.read import SPREADSHEET_SUFFIXES, PageError, find_pages, read_page_sources
    from inkfit.ocr.columns import parse_columns
    from inkfit.ocr.pipeline import ReadOptions
    from inkfit.ocr.roster import list_missing_names, load_roster

    columns = parse_columns(options.parse_pairs(column, example="3=letters"))
    names = load_roster(roster)
    missing_names = list(names)
    if out is not None:
        inputs = images if roster is None else [*images, str(roster)]
        out = check_output_file(out, overwrite, suffixes=SPREADSHEET_SUFFIXES, inputs=inputs)
    pages = list(find_pages(images))
    if out is not None and len(pages) > limits.MAX_SPREADSHEET_PAGES:
        raise InkfitError(
            "cli.too_many_pages", path=out, limit=limits.MAX_SPREADSHEET_PAGES, count=len(pages)
        )
    documents: list[Document] = []
    error_count, saved_path = 0, out
    try:
        with (
            _handle_stop_signals(signal.default_int_handler),
            closing(read_page_sources(pages, ReadOptions(columns, names))) as results,
        ):
            for page, result in zip(_track_progress(pages), results, strict=True):
                if isinstance(result, PageError):
                    error_count += 1
                    print_status(result.message)
                elif out is not None:
                    from inkfit.ocr.spreadsheet import shrink_cell_images

                    documents.append(shrink_cell_images(result))
                elif not as_json:
                    _print_page(page.name, result)
                if not isinstance(result, PageError):
                    missing_names = list_missing_names([result], missing_names)
                if as_json:
                    roster_fields = {"missing_names": missing_names} if names else {}
                    print_json(_serialize_page(result) | roster_fields)
                for warning in [] if isinstance(result, PageError) else result.warnings:
                    print_status(
                        Message("cli.page_warning", name=page.name, message=warning.message)
                    )
    finally:  # Ctrl-C or a closed pipe must not discard the pages that were read
        if out is not None and documents:
            done_count = len(documents) + error_count
            is_complete = done_count == len(pages)
            with _handle_stop_signals(signal.SIG_IGN):
                saved_path = _save_documents(documents, out, overwrite, is_complete, names)
            if not is_complete:
                print_status(
                    Message(
                        "cli.read_interrupted",
                        done=done_count,
                        total=len(pages),
                        page=pages[done_count].name,
                    )
                )
    if missing_names:
        print_status(Message("ocr.missing_names", count=len(missing_names), names=missing_names))
    elif names:
        print_status(Message("cli.roster_complete"))
    if error_count and len(pages) > 1:
        print_status(Message("cli.unreadable_count", failed=error_count, total=len(pages)))
    if error_count or saved_path != out:
        raise Exit(1)


@contextmanager
def _handle_stop_signals(handler: Any) -> Iterator[None]:
    """Use `handler` for Ctrl-C, `kill` and a closed terminal, except where `nohup` ignores one."""
    stop_signals = [
        number
        for number in signal.Signals
        if number.name in ("SIGINT", "SIGTERM", "SIGHUP")
        and signal.getsignal(number) != signal.SIG_IGN
        and threading.current_thread() is threading.main_thread()
    ]
    previous_handlers = {number: signal.signal(number, handler) for number in stop_signals}
    try:
        yield
    finally:
        for number, previous_handler in previous_handlers.items():
            signal.signal(number, previous_handler)


def _track_progress(pages: Sequence["PageSource"]) -> Iterator["PageSource"]:
    start_time, total = time.monotonic(), len(pages)
    is_long = total > _MAX_PAGES_WITHOUT_PROGRESS
    if is_long:
        print_status(Message("cli.reading_pages", count=total))
    for done, page in enumerate(pages, 1):
        yield page
        if is_long and done < total and (total <= 20 or done % 10 == 0):
            seconds = (time.monotonic() - start_time) / done * (total - done)
            unit, remaining = ("minutes", seconds / 60) if seconds > 90 else ("seconds", seconds)
            print_status(
                Message(f"cli.read_progress.{unit}", done=done, total=total, remaining=remaining)
            )


def _serialize_page(result: "Document | PageError") -> dict[str, Any]:
    def serialize_cell(cell: "Cell") -> dict[str, Any]:
        return {
            "text": cell.text,
            "confidence": round(float(cell.confidence), 6),
            "unsure": bool(cell.unsure),
            "box": [int(edge) for edge in cell.box],
        }

    location = {"path": result.path, "page": result.page}
    if isinstance(result, InkfitError):
        return location | {
            "text": "",
            "unsure": True,
            "lines": [],
            "tables": [],
            "warnings": [],
            "error": result.reason,
            "code": result.reason.code,
        }
    return location | {
        "text": result.text,
        "unsure": result.unsure,
        "lines": [serialize_cell(line) for line in result.lines],
        "tables": [[list(map(serialize_cell, row)) for row in table] for table in result.tables],
        "warnings": [
            {"code": warning.code, "message": warning.message, "box": list(map(int, warning.box))}
            for warning in result.warnings
        ],
    }


def _format_cell(cell: "Cell") -> str:
    return f"[{cell.text or ' '}]" if cell.unsure else f" {cell.text} "


def _print_page(name: str, document: "Document") -> None:
    if unsure_count := sum(cell.unsure for cell in document.cells):
        print_result(Message("cli.unsure_page", name=name, count=unsure_count))
    else:
        print_result(name if document.text.strip() else Message("cli.blank_page", name=name))
    for line in document.lines:
        print_result(_format_cell(line).rstrip())
    for table in document.tables:
        print_result("")
        print_table([[_format_cell(cell) for cell in row] for row in table], gap=1)
    print_result("")


def _save_documents(
    documents: list["Document"],
    out: Path,
    overwrite: bool,
    is_complete: bool,
    roster: Sequence[str],
) -> Path:
    """Save to `out`, or else to a recovery file, and return the path that was written."""
    from inkfit.api.read import save_spreadsheet
    from inkfit.ocr.spreadsheet import build_line_rows, build_table_rows, find_unsure_cells

    try:
        save_spreadsheet(documents, out, overwrite and is_complete, roster or None)
    except (InkfitError, OSError) as error:
        unsaved_path = out
        label = "recovered" if is_complete else "partial"
        out = _save_recovery_file(documents, out, label, roster)
        if isinstance(error, OSError):
            print_status(
                Message("cli.write_failed", path=unsaved_path, cause=error.strerror or error)
            )
        else:
            print_status(
                error.message if is_complete else Message("cli.unchanged", path=unsaved_path)
            )
    if out.suffix.lower() == ".csv":
        for source, address, cell in find_unsure_cells(documents):
            text = cell.text or Message("cli.empty_cell")
            print_status(Message("cli.unsure_cell", source=source, address=address, text=text))
        if line_rows := build_line_rows(documents):
            print_status(Message("cli.csv_omits_lines"))
        for source, (line,), *_ in line_rows:
            print_status(
                Message("cli.omitted_line", source=source, text=_format_cell(line).strip())
            )
    else:
        rows = build_table_rows(documents) + build_line_rows(documents)
        if unsure_count := sum(cell.unsure for row in rows for cell in row.cells):
            print_status(Message("cli.unsure_cells", count=unsure_count))
    print_status(Message("cli.saved", path=out))
    return out


def _save_recovery_file(
    documents: list["Document"], out: Path, label: str, roster: Sequence[str]
) -> Path:
    """Write NAME-`label` beside `out`, or in a private temporary directory if that fails."""
    from inkfit.ocr.spreadsheet import encode_spreadsheet

    content = encode_spreadsheet(documents, out.suffix, roster)
    path = find_unique_path(out.with_stem(f"{out.stem}-{label}"))
    try:
        write_atomic(path, content, permissions_from=out)
    except OSError:
        path = Path(tempfile.mkdtemp(prefix="inkfit-"), out.name)
        write_atomic(path, content)
    return path
