"""Opening a CSV file or an Excel workbook as a `Table` of numbered lines.

Blank rows, a title above the table and summary rows below it are skipped.
"""

import csv
import io
import logging
import re
import warnings
import zipfile
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import IO, Any

from inkfit import limits
from inkfit.data.archives import FileEntry, check_unpacked_size
from inkfit.errors import DataError, format_names
from inkfit.i18n import Message
from inkfit.io import detect_encoding, read_sample

log = logging.getLogger("inkfit")


Line = tuple[int, str]  # the line number and the text

# A summary row has one such word, and otherwise only numbers and empty cells.
_SUMMARY_ROW = re.compile(
    r"[\d\W]*+\b((?:grand )?totals?|sum|average|avg|mean|합 ?계|총계|총합계?|계|평균)\b[\d\W]*+",
    re.IGNORECASE,
)

_MAX_SUMMARY_ROWS = 3
_MAX_SUMMARY_LENGTH = 1500  # longer lines contain pixels, which have no totals
_SAMPLE_ROWS = 200
_BLANK_CHARACTERS = ' \t\r\n,;"\u00a0'


@dataclass(frozen=True)
class Table:
    """An open table. `lines` starts at the first full row, which may be a header."""

    location: str
    delimiter: str
    width: int
    sample: list[list[str]]  # the first rows of `lines`, as cells
    lines: Iterator[Line]
    first_line_number: int
    # Filled while `lines` is consumed: the lines that np.loadtxt would read differently.
    irregular_lines: list[int]
    encoding: str | None = None  # None for a workbook
    decimal: str | None = None  # the decimal separator, if the user specified it

    def split_line(self, number: int, line: str) -> list[str]:
        """Split `line` into stripped cells, and check their count against the table's width."""
        cells = _split_cells(line, self.delimiter)
        if any(cells[self.width :]) or len(cells) < self.width:
            raise DataError(
                "data.cell_count_mismatch",
                location=self.location,
                line=number,
                expected=self.width,
                actual=len(cells),
            )
        return cells[: self.width]


@contextmanager
def open_table(
    entry: FileEntry, encoding: str | None, decimal: str | None = None
) -> Iterator[Table]:
    """Open a CSV file or a workbook, and detect its encoding, delimiter and width."""
    with entry.open() as file:
        try:
            if entry.suffix == ".xlsx":
                yield _create_table(_read_workbook_lines(file, entry.name), entry.name, ",")
            else:
                text = _open_text(file, encoding, entry.name)
                table = _create_table(_read_csv_lines(text, entry.name), entry.name, None)
                yield replace(table, encoding=text.encoding, decimal=decimal)
        except UnicodeError as error:
            raise _create_encoding_error(entry.name, encoding) from error
        except csv.Error as error:
            raise DataError("data.invalid_csv", name=entry.name, reason=str(error)) from error


def _create_table(texts: Iterable[str], location: str, delimiter: str | None) -> Table:
    irregular_lines: list[int] = []
    lines = _enumerate_nonblank_lines(texts, location, irregular_lines)
    head = list(islice(lines, _SAMPLE_ROWS))
    if not head:
        raise DataError("data.empty_table", location=location)
    if "\0" in head[0][1]:
        raise _create_encoding_error(location, None)
    is_workbook = delimiter is not None
    delimiter = delimiter or _detect_delimiter([line for _, line in head])
    rows = [_split_cells(line, delimiter) for _, line in _drop_summary_rows(head)]
    row_widths = [max((i + 1 for i, cell in enumerate(row) if cell), default=0) for row in rows]
    width = max(Counter(row_widths).items(), key=lambda item: (item[1], item[0]))[0]
    start = next((i for i, row in enumerate(rows) if not _is_title(row, width)), 0)
    width = max(width, row_widths[start])
    sample = [(row + [""] * width)[:width] for row in rows[start:]]

    def report_summary_row(number: int) -> None:
        log.warning(Message("data.skipped_summary_row", location=location, line=number))
        irregular_lines.append(number)

    lines = _drop_summary_rows(chain(head[start:], lines), report_summary_row)
    if is_workbook:  # a workbook omits trailing empty cells
        lines = ((n, line + "," * (width - len(_split_cells(line, ",")))) for n, line in lines)
    return Table(location, delimiter, width, sample, lines, head[start][0], irregular_lines)


def _detect_delimiter(lines: list[str]) -> str:
    unquoted = [re.sub(r'"[^"]*"', "", line).strip(" ") for line in lines]
    # The comma is the fallback: together with semicolons or tabs, it is part of a number.
    candidates = (
        candidate
        for candidate in ";\t"
        if 2 * sum(candidate in line for line in unquoted) > len(lines)
    )
    return next(candidates, ",")


def _is_title(row: list[str], width: int) -> bool:
    words = [cell for cell in row if cell]
    is_short = len(words) == 1 < width or 2 * len(words) < width
    return is_short and any(character.isalpha() for character in "".join(words))


def _enumerate_nonblank_lines(
    lines: Iterable[str], location: str, irregular_lines: list[int]
) -> Iterator[Line]:
    for number, line in enumerate(lines, 1):
        if len(line) >= limits.MAX_TABLE_LINE_BYTES or number > limits.MAX_IMAGES:
            raise _create_limit_error(location)
        text = line.rstrip("\n").lstrip("\ufeff")
        is_blank = not text.strip(_BLANK_CHARACTERS)
        if (text and is_blank) or "\n" in text or line.startswith("\ufeff"):
            irregular_lines.append(number)
        if not is_blank:
            yield number, text


def _split_cells(line: str, delimiter: str) -> list[str]:
    row = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip() for cell in row]


def _drop_summary_rows(
    lines: Iterable[Line], on_drop: Callable[[int], None] | None = None
) -> Iterator[Line]:
    """Drop trailing summary rows. A summary word that also occurs earlier is a class name."""
    tail: deque[Line] = deque()
    words: list[str | None] = []
    for line in lines:
        tail.append(line)
        if len(tail) > _MAX_SUMMARY_ROWS:
            if (word := _parse_summary_word(tail[0][1])) not in words:
                words.append(word)
            yield tail.popleft()
    has_rows_above = bool(words)
    words += [_parse_summary_word(text) for _, text in tail]
    while has_rows_above and tail and (word := words.pop()) and word not in words:
        number, _ = tail.pop()
        if on_drop:
            on_drop(number)
    yield from tail


def _parse_summary_word(line: str) -> str | None:
    match = _SUMMARY_ROW.fullmatch(line) if len(line) <= _MAX_SUMMARY_LENGTH else None
    return match[1].casefold() if match else None


def _open_text(file: IO[bytes], encoding: str | None, location: str) -> io.TextIOWrapper:
    _check_row_count(file, location)
    file.seek(0)
    encoding = encoding or detect_encoding(read_sample(file))
    if encoding is None:
        raise _create_encoding_error(location, None)
    file.seek(0)
    return io.TextIOWrapper(file, encoding)


def _check_row_count(file: IO[bytes], location: str) -> None:
    """Check the limits by counting line breaks, which is 100 times as fast as parsing rows."""
    row_count = 0
    while chunk := file.read(limits.MAX_TABLE_LINE_BYTES):
        line_break_count = chunk.count(b"\n") or chunk.count(b"\r")
        row_count += line_break_count
        if row_count > limits.MAX_IMAGES or (
            not line_break_count and len(chunk) == limits.MAX_TABLE_LINE_BYTES
        ):
            raise _create_limit_error(location)


def _read_csv_lines(text: IO[str], location: str) -> Iterator[str]:
    """Yield each row's text, which spans several lines if a quoted cell has a line break."""
    number = 0
    while line := text.readline(limits.MAX_TABLE_LINE_BYTES):
        number += 1
        while '"' in line and line.count('"') % 2 and len(line) < limits.MAX_TABLE_LINE_BYTES:
            next_line = text.readline(limits.MAX_TABLE_LINE_BYTES)
            if not next_line or line.count("\n") > 100:
                raise DataError("data.unclosed_quote", location=location, line=number)
            line += next_line
        yield line


def _read_workbook_lines(file: IO[bytes], location: str) -> Iterator[str]:
    """Yield the first non-empty visible worksheet as CSV lines. Formulas give cached values."""
    import openpyxl

    with zipfile.ZipFile(file) as archive:
        check_unpacked_size(sum(member.file_size for member in archive.infolist()), location)
    try:
        with warnings.catch_warnings(action="ignore"):  # about unsupported styles
            workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
        sheets: list[Any] = [s for s in workbook.worksheets if s.sheet_state == "visible"]
        for sheet in sheets:
            sheet.reset_dimensions()  # some programs store incorrect dimensions
        nonempty = [sheet for sheet in sheets if any(map(any, sheet.values))]
        if len(nonempty) > 1:
            others = format_names(sheet.title for sheet in nonempty[1:])
            log.warning(
                Message(
                    "data.skipped_worksheets",
                    location=location,
                    name=nonempty[0].title,
                    others=others,
                )
            )
        for sheet in nonempty[:1]:
            yield from map(_format_csv_line, sheet.values)
    except Exception as error:  # openpyxl's errors share no narrower base
        raise DataError("data.invalid_workbook", location=location, reason=str(error)) from error


def _format_csv_line(row: tuple[Any, ...]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerow(row)
    return text.getvalue()


def _create_encoding_error(location: str, encoding: str | None) -> DataError:
    return DataError(
        "data.undecodable_table", location=location, encoding=encoding or "UTF-8/UTF-16/cp949"
    )


def _create_limit_error(location: str) -> DataError:
    return DataError(
        "data.table_too_large",
        location=location,
        max_rows=limits.MAX_IMAGES,
        max_length=limits.MAX_TABLE_LINE_BYTES,
    )
