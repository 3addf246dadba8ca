"""Giving the pages of one form the same columns, and recognizing a table's heading row.

Without rules, an empty column leaves no trace on its own page. An earlier page shows where it is.
"""

import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from itertools import combinations, compress, pairwise
from math import comb

import numpy as np

from inkfit.i18n import Message
from inkfit.imaging.geometry import union_boxes
from inkfit.imaging.ops import Array
from inkfit.ocr.document import Cell, Document, PageWarning, Table

_MAX_FORMS = 32  # remembered by their headings, which keeps the time per page constant
_MAX_HEADING_ROWS = 3
_MAX_MAPPINGS = 5000  # allows any 3 of 30 columns to be missing

# The fractions of the shorter and of the longer heading row that two pages of one form share.
_MIN_SHARED_OF_SHORTER, _MIN_SHARED_OF_LONGER = 0.9, 0.6

# In median column widths: the error of a matching edge, and the best mapping's lead over the next.
_MAX_EDGE_ERROR, _MIN_ERROR_MARGIN = 0.15, 0.1

_ASPECT_RATIOS = np.linspace(0.9, 1.1, 9)  # perspective scales columns and rows differently

# Data that has letters: a grade, a mark or an absence.
_LETTERED_VALUE = re.compile(r"[a-f][+-]?|[ox]|ab|abs\.?|absent|exempt|n/?a|none|결석|결시|미응시")

type ColumnMapping = Sequence[int]  # for each column of a table, its index in a wider table


@dataclass(frozen=True, eq=False)
class Form:
    """What identifies a table on another page."""

    path: str
    page: int
    turn: int
    headings: list[str]  # empty without a heading row
    edges: Array  # (columns + 1,): x on the upright page, up to a constant
    row_pitch: float
    text_lengths: Array  # (columns,): the median; -1 for text without digits, NaN if empty

    @property
    def column_count(self) -> int:
        return len(self.text_lengths)


def align_forms[Other](
    pages: Iterable[Document | Other], typed_columns: Collection[int] = ()
) -> Iterator[Document | Other]:
    """Yield each page with the empty columns that an earlier page of its form has.

    If their positions are ambiguous, the page gets a warning instead. Other items, such as errors,
    pass through. `typed_columns` has the indices of the columns whose kind the user specified.
    """
    previous_forms: list[Form] = []  # of the last page that had tables
    headed_forms: deque[Form] = deque(maxlen=_MAX_FORMS)
    for page in pages:
        if not isinstance(page, Document) or not page.tables:
            yield page
            continue
        forms, tables, warnings = [], [], list(page.warnings)
        for table in page.tables:
            own_form = _measure_form(table, page)
            form, mapping = _find_form(
                own_form, headed_forms if own_form.headings else previous_forms
            )
            message = None
            if mapping is None:
                message = Message(
                    "ocr.form_width_differs",
                    found=own_form.column_count,
                    expected=form.column_count,
                    source=Message("ocr.page_source", name=form.path, page=form.page),
                )
            else:
                table = _insert_columns(table, mapping, form.column_count, page.turn)
                shifted = [index for index in typed_columns if _is_shifted(index, mapping)]
                if shifted:
                    message = Message("ocr.shifted_column", column=min(shifted) + 1)
            if message:
                box = union_boxes(cell.box for row in table for cell in row)
                warnings.append(PageWarning(message, box))
            tables.append(table)
            forms.append(max(form, own_form, key=lambda form: form.column_count))
        previous_forms = forms
        headed_forms.extendleft(f for f in forms if f.headings and f not in headed_forms)
        yield replace(page, tables=tables, warnings=warnings)


def find_headings(table: Table) -> list[str]:
    """The normalized texts of the first row if it is a heading row, and otherwise an empty list.

    A heading row has a word above a column of values. Its own values, if any, count up: 1, 2, 3.
    """
    columns = [[_normalize_text(cell) for cell in column] for column in zip(*table, strict=True)]
    headings = [column[0] for column in columns]
    values = [text for text in headings if _is_value(text)]
    ordinals = [int(text) if text.isdecimal() else ord(text[0]) for text in values]
    counts_up = len(values) != 1 and all(b - a == 1 for a, b in pairwise(ordinals))
    has_label = any(
        heading not in ("", "?", *values, *body)
        and 2 * sum(map(_is_value, body)) > _count_filled(body)
        for heading, *body in columns
    )
    return (
        headings if has_label and counts_up and 2 * _count_filled(headings) > len(headings) else []
    )


def count_heading_rows(table: Table) -> int:
    """The number of rows above the data, such as a title, the headings and their units."""
    has_values = [
        2 * sum(map(_is_value, texts)) > _count_filled(texts)
        for texts in (list(map(_normalize_text, column)) for column in zip(*table[1:], strict=True))
    ]
    count = int(bool(find_headings(table)))
    for index, row in enumerate(table[: min(_MAX_HEADING_ROWS, len(table) - 1)]):
        texts = list(filter(None, map(_normalize_text, compress(row, has_values))))
        number_count = sum(_is_value(text) and any(map(str.isdigit, text)) for text in texts)
        if sum(not _is_value(text) and text != "?" for text in texts) > number_count:
            count = index + 1
        elif any(map(_is_value, texts)) and index >= count:
            break
    return count


def repeats_headings(table: Table, headings: Sequence[str]) -> bool:
    """Whether the first row is `headings`, except above columns that are empty."""
    if len(table[0]) != len(headings) or not any(cell.text for cell in table[0]):
        return False
    return all(
        _normalize_text(column[0]) == heading != "?" or not any(cell.text for cell in column)
        for heading, column in zip(headings, zip(*table, strict=True), strict=True)
    )


def _normalize_text(cell: Cell) -> str:
    return "".join(cell.text.casefold().split())


def _is_value(text: str) -> bool:
    is_lettered = any(map(str.isalpha, text))
    return bool(_LETTERED_VALUE.fullmatch(text)) if is_lettered else text not in ("", "?", "#", "%")


def _count_filled(texts: Iterable[str]) -> int:
    return sum(map(bool, texts))


def _measure_form(table: Table, page: Document) -> Form:
    headings = find_headings(table)
    boxes = np.array([[cell.box for cell in row] for row in table], float)  # (rows, columns, 4)
    for _ in range(page.turn // 90):  # clockwise about the origin
        boxes = boxes[..., [3, 0, 1, 2]] * [-1, 1, -1, 1]
    lefts, _, rights, _ = np.median(boxes, axis=0).T
    edges = np.r_[lefts[0], (rights[:-1] + lefts[1:]) / 2, rights[-1]]
    tops, bottoms = boxes[..., 1], boxes[..., 3]
    row_pitch = np.median(np.diff(tops + bottoms, axis=0) / 2 if len(table) > 1 else bottoms - tops)
    text_lengths = []
    for column in zip(*table[bool(headings) :], strict=True):
        lengths = [len(c.text) if re.search(r"\d", c.text) else -1 for c in column if c.text]
        text_lengths.append(np.median(lengths) if lengths else np.nan)
    return Form(
        page.path, page.page, page.turn, headings, edges, max(float(row_pitch), 1),
        np.array(text_lengths),
    )  # fmt: skip


def _find_form(table: Form, forms: Iterable[Form]) -> tuple[Form, ColumnMapping | None]:
    """The form that `table` continues, or else itself, and its mapping unless that is in doubt."""
    match_columns = _match_headings if table.headings else _match_boxes
    for form in sorted(forms, key=lambda form: abs(form.column_count - table.column_count)):
        narrow, wide = sorted([table, form], key=lambda form: form.column_count)
        if (mappings := match_columns(narrow, wide)) is None:
            continue
        if table.column_count != form.column_count:
            # The earlier page is already yielded, so only `table` can gain columns.
            return form, mappings[0] if len(mappings) == 1 and narrow is table else None
        return table if table.headings else form, range(table.column_count)
    return table, range(table.column_count)


def _match_headings(narrow: Form, wide: Form) -> list[ColumnMapping] | None:
    """The mappings that the headings allow, or None if the tables are unrelated."""
    # Joined, the texts still match where one page has two columns read as one.
    shorter, longer = sorted(["".join(narrow.headings), "".join(wide.headings)], key=len)
    shared = sum(b.size for b in SequenceMatcher(None, shorter, longer).get_matching_blocks())
    if shared < max(_MIN_SHARED_OF_SHORTER * len(shorter), _MIN_SHARED_OF_LONGER * len(longer)):
        return None
    mappings = _list_mappings(narrow, wide)  # (mappings, columns)
    return list(mappings[(np.array(wide.headings)[mappings] == narrow.headings).all(axis=1)])


def _match_boxes(narrow: Form, wide: Form) -> list[ColumnMapping] | None:
    """The mappings that the columns' edges and contents allow, or None for unrelated tables."""
    is_same_file = narrow.path == wide.path
    # Tables of different files match by chance too often, unless one continues under headings.
    if not is_same_file and (narrow.column_count < 3 or not (narrow.headings or wide.headings)):
        return None
    mappings = _list_mappings(narrow, wide)  # (mappings, columns)
    lefts, rights = wide.edges[mappings], wide.edges[mappings + 1]
    centres, ones = (lefts + rights) / 2, np.ones((len(mappings), 1))
    # An edge may lie anywhere in the missing columns beside it. An outer edge may follow the text.
    min_edges = np.hstack([ones * wide.edges[0], rights[:, :-1], centres[:, -1:]])
    max_edges = np.hstack([centres[:, :1], lefts[:, 1:], ones * wide.edges[-1]])
    unit = max(np.median(np.diff(wide.edges)), 1)

    def compute_offset_range(scale: float) -> tuple[Array, Array]:
        """For each mapping, the least and the greatest offset that keep every edge in range."""
        edges = scale * narrow.edges
        return (min_edges - edges).max(axis=1) / unit, (max_edges - edges).min(axis=1) / unit

    scales = _ASPECT_RATIOS * wide.row_pitch / narrow.row_pitch
    errors = np.min([(low - high) / 2 for low, high in map(compute_offset_range, scales)], axis=0)
    errors = errors.clip(0)
    mismatches = (abs(wide.text_lengths[mappings] - narrow.text_lengths) > 1).mean(axis=1)
    if not ((errors <= _MAX_EDGE_ERROR) & (mismatches <= 1 / 3)).any():
        return None
    is_candidate = (errors <= errors.min() + _MIN_ERROR_MARGIN) & (mismatches == 0)
    if is_same_file and narrow.turn == wide.turn:
        # Equal columns fit at several offsets, but a file's pages usually need none.
        low, high = compute_offset_range(1)
        is_in_position = is_candidate & (np.maximum(low, -high) <= 2 * _MAX_EDGE_ERROR)
        is_candidate = is_in_position if is_in_position.any() else is_candidate
    return list(mappings[is_candidate])


def _list_mappings(narrow: Form, wide: Form) -> Array:
    """Every order-preserving mapping; none if too many columns are missing."""
    count, wide_count = narrow.column_count, wide.column_count
    is_feasible = 2 * count > wide_count and comb(wide_count, count) <= _MAX_MAPPINGS
    mappings = list(combinations(range(wide_count), count)) if is_feasible else []
    return np.array(mappings, int).reshape(-1, count)


def _is_shifted(index: int, mapping: ColumnMapping) -> bool:
    """Whether the form's column `index` was another column when the page was recognized."""
    return mapping[index] != index if index < len(mapping) else index in mapping


def _insert_columns(table: Table, mapping: ColumnMapping, column_count: int, turn: int) -> Table:
    """An inserted cell's box has no width, and lies on the edge of its neighbour."""
    right_side, left_side = (2 - turn // 90) % 4, -(turn // 90) % 4  # indices into a box
    rows = [list(row) for row in table]
    for index in sorted(set(range(column_count)) - set(mapping)):
        side = right_side if index else left_side
        for row in rows:
            box = list(row[max(index - 1, 0)].box)
            box[(side + 2) % 4] = box[side]
            row.insert(index, Cell("", 1.0, False, (box[0], box[1], box[2], box[3])))
    return rows
