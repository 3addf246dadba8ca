"""A roster: reading its names from a file, matching a table's names to them, and who is missing."""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from difflib import SequenceMatcher, get_close_matches
from itertools import zip_longest

from inkfit.data.archives import FileEntry
from inkfit.data.formats.table_file import open_table
from inkfit.errors import DataError
from inkfit.io import StrPath, expand_path, normalize_text
from inkfit.ocr.document import Cell, Document, Table
from inkfit.ocr.forms import count_heading_rows
from inkfit.ocr.validation import Position, confirm_cell, flag_cell, has_summary_label

type RosterSource = StrPath | bytes | Iterable[str]  # a file, a file's content, or the names

_MIN_SIMILARITY = 0.7  # accepts two wrong jamo in a name of three syllables
_MAX_CANDIDATES = 5  # names for each cell
_MAX_SAMPLE_CELLS = 20  # that decide whether a column holds names
_MAX_HEADING_ROWS = 5
_MAX_NAME_WORDS = 4

# These match a heading in lower case, with only its letters.
_NAME_HEADING = re.compile(
    "(students?|pupil|full)?names?|students?|pupils?|(학생)?(이름|성명|성함|명단)|학생명?"
)
_FIRST_NAME_HEADING = re.compile("(first|given|fore)name|이름")
_LAST_NAME_HEADING = re.compile("(last|family|sur)name|성")

_LIST_MARKER = re.compile(r"^(\d+ ?[.)번] ?|\d+ |[-*•] )")


def load_roster(source: RosterSource | None) -> tuple[str, ...]:
    """The names in a CSV file, a workbook, a text file or a list. Two people may share a name."""
    if source is None:
        return ()
    if isinstance(source, Iterable) and not isinstance(source, str | bytes):
        location, texts = "roster", list(source)
    elif isinstance(source, bytes):
        location = "roster.xlsx" if source.startswith(b"PK\x03\x04") else "roster"
        texts = _read_names(FileEntry(location, len(source), io.BytesIO, source))
    else:
        path = expand_path(source)
        location = str(path)
        texts = _read_names(FileEntry(location, 0, lambda path: path.open("rb"), path))
    names = tuple(normalize_text(text) for text in texts if isinstance(text, str))
    if not (names := tuple(filter(_has_letters, names))):
        raise DataError("ocr.empty_roster", location=location)
    return names


def _read_names(entry: FileEntry) -> list[str]:
    with open_table(entry, encoding=None) as table:
        lines = [line for _, line in table.lines]
    is_list = entry.suffix == ".txt" and all(re.fullmatch(r"[^,\t]+, [^,\t]+", s) for s in lines)
    rows = [  # a comma in a list is part of the name, as in "Kim, Minsu"
        [_LIST_MARKER.sub("", normalize_text(text)) for text in row]
        for row in csv.reader(lines, delimiter="\t" if is_list else table.delimiter)
    ]
    columns = list(zip_longest(*rows, fillvalue=""))
    for index in range(min(len(rows), _MAX_HEADING_ROWS)):
        first_names, last_names, names = (
            [column[index + 1 :] for column in columns if _is_heading(column[index], pattern)]
            for pattern in (_FIRST_NAME_HEADING, _LAST_NAME_HEADING, _NAME_HEADING)
        )
        if first_names and last_names:
            return list(map(_join_name, first_names[0], last_names[0]))
        if names := names or first_names:  # a long list continues in further columns
            return [name for column in names for name in column if not _is_heading(name)]
    if len(rows) == 1:
        return rows[0]
    column = max(columns, key=lambda column: len(set(filter(_resembles_name, column))))
    has_heading = any(
        not re.search(r"\d", top) and _has_letters(top) and all(map(str.isdecimal, body))
        for top, *body in columns
    )
    has_title = not _resembles_name(column[0]) and all(map(_resembles_name, column[1:]))
    return list(column[has_heading or has_title :])


def _join_name(first_name: str, last_name: str) -> str:
    is_korean = re.fullmatch("[가-힣]+", last_name)
    return last_name + first_name if is_korean else f"{first_name} {last_name}"


def _has_letters(text: str) -> bool:
    return any(map(str.isalpha, text))


def _resembles_name(text: str) -> bool:
    return _has_letters(text) and not re.search(r"[\d@]", text)


def _is_heading(text: str, pattern: re.Pattern[str] = _NAME_HEADING) -> bool:
    return bool(pattern.fullmatch("".join(filter(str.isalpha, text.casefold()))))


def _compute_key(name: str) -> str:
    """The jamo or letters of `name`, whatever its case, accents, spacing and order of words."""
    words = re.findall(r"[^\W_]+", re.sub("[\u0300-\u036f]", "", _decompose(name)))
    return "".join(sorted(words) if all(map(str.isascii, words)) else words)


def _decompose(text: str) -> str:
    return unicodedata.normalize("NFKD", text.casefold())


def find_name_cells(table: Table, roster: Sequence[str]) -> list[Position]:
    """The filled body cells of each column that has a heading such as Name, or mostly `roster`."""
    if not roster:
        return []
    keys, start = set(map(_compute_key, roster)), count_heading_rows(table)
    if any(_is_heading(cell.text) for cell in table[0]):
        start = max(start, 1)
    body = [
        index
        for index, row in enumerate(table)
        if any(_compute_key(cell.text) in keys for cell in row)
        or (index >= start and not has_summary_label(row))
    ]
    positions = []
    for index, column in enumerate(zip(*table, strict=True)):
        rows = [row for row in body if column[row].text]
        texts = [column[row].text for row in rows if _has_letters(column[row].text)]
        sample = list(map(_compute_key, texts[:_MAX_SAMPLE_CELLS]))
        match_count = sum(key in keys or bool(_find_near_keys(key, keys)) for key in sample)
        if 2 * match_count > len(sample) or any(_is_heading(c.text) for c in column[:start]):
            positions += [(row, index) for row in rows]
    return positions


def _find_near_keys(key: str, keys: Iterable[str]) -> dict[str, float]:
    return {
        other: SequenceMatcher(None, other, key).ratio()
        for other in get_close_matches(key, keys, _MAX_CANDIDATES, _MIN_SIMILARITY)
    }


def match_roster[Other](
    pages: Iterable[Document | Other], roster: Sequence[str]
) -> Iterator[Document | Other]:
    """Yield each page with its unsure names matched to `roster`. Other items pass through.

    `read_page` leaves every recognized name unsure, so that it has its thumbnail if it stays so.
    """
    matcher = RosterMatcher(roster)
    for page in pages:
        if not isinstance(page, Document) or not roster:
            yield page
            continue
        tables = list(map(matcher.match_table, page.tables))
        new_lines = {
            _join_row(old_row): _join_row(new_row)
            for old_table, new_table in zip(page.tables, tables, strict=True)
            for old_row, new_row in zip(old_table, new_table, strict=True)
        }
        text = "\n".join(new_lines.get(line, line) for line in page.text.split("\n"))
        yield replace(page, tables=tables, text=text)


def _join_row(row: Sequence[Cell]) -> str:
    return " ".join(cell.text for cell in row if cell.text)


class RosterMatcher:
    """Assigns each name to one cell of a job, until a table starts the roster again."""

    def __init__(self, roster: Sequence[str]) -> None:
        self.roster = roster
        self.names = {_compute_key(name): name for name in roster}
        self.counts = Counter(map(_compute_key, roster))
        self.free_counts = self.counts.copy()

    def match_table(self, table: Table) -> Table:
        rows = [list(row) for row in table]
        cells = {(r, c): table[r][c] for r, c in find_name_cells(table, self.roster)}
        keys = {position: _compute_key(cell.text) for position, cell in cells.items()}
        exact_counts = Counter(key for key in keys.values() if key in self.names)
        # The same people may have a table for each test, or a row for each subject.
        if 2 * len(exact_counts.keys() & (+self.free_counts).keys()) < len(exact_counts):
            self.free_counts = self.counts.copy()
        has_repeats = exact_counts.total() >= max(2 * (exact_counts & self.counts).total(), 3)
        duplicates = set() if has_repeats else set(exact_counts - self.free_counts)
        unmatched = {}
        for row, column in sorted(cells, key=lambda p: (cells[p].unsure, -cells[p].confidence)):
            cell, key = cells[row, column], keys[row, column]
            if key not in self.names or (key in duplicates and self.free_counts[key] <= 0):
                if cell.unsure:
                    unmatched[row, column] = cell
                    rows[row][column] = flag_cell(cell)
                continue
            self.free_counts[key] -= 1
            if cell.unsure:
                update_cell = flag_cell if key in duplicates else confirm_cell
                rows[row][column] = update_cell(cell, self.names[key])
        for (row, column), name in self._assign_near_names(unmatched):
            rows[row][column] = flag_cell(cells[row, column], name)
        return rows

    def _assign_near_names(self, cells: dict[Position, Cell]) -> Iterator[tuple[Position, str]]:
        """Assign the most similar pairs first. A cell between two names gets neither."""
        free_keys = +self.free_counts
        scores: dict[Position, dict[str, float]] = {}
        for position, cell in cells.items():
            scores[position] = _find_near_keys(_compute_key(cell.text), free_keys)
            for text, probability in cell.alternatives:
                if (key := _compute_key(text)) in free_keys:
                    scores[position][key] = 1 + probability
        for position in sorted(scores, key=lambda p: -max(scores[p].values(), default=0)):
            free = {key: s for key, s in scores[position].items() if self.free_counts[key] > 0}
            best_keys = [key for key, score in free.items() if score == max(free.values())]
            if len(best_keys) == 1:
                self.free_counts[best_keys[0]] -= 1
                yield position, self.names[best_keys[0]]


def list_missing_names(documents: Iterable[Document], roster: Sequence[str]) -> list[str]:
    """The names of `roster` that are in no cell, nor in a line such as "Name: Kim Minsu"."""
    if not roster:
        return []
    counts: Counter[str] = Counter()
    for document in documents:
        counts.update(_compute_key(c.text) for t in document.tables for row in t for c in row)
        for line in document.lines:
            words = re.split(r"[\s:]+", line.text)
            counts.update({
                _compute_key(" ".join(words[start : start + length + 1]))
                for start in range(len(words))
                for length in range(_MAX_NAME_WORDS)
            })  # fmt: skip
    missing_names = []
    for name in roster:
        counts[key := _compute_key(name)] -= 1
        if counts[key] < 0:
            missing_names.append(name)
    return missing_names
