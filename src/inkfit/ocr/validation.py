"""Checking a recognized table against itself: stated ranges, each column's values, and totals."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from itertools import pairwise
from math import inf
from statistics import median

import numpy as np

from inkfit.data.formats.table_numbers import detect_notation, parse_number
from inkfit.ocr.columns import ColumnSpec
from inkfit.ocr.document import Cell, Table
from inkfit.ocr.forms import count_heading_rows
from inkfit.ocr.totals import find_totals

type Position = tuple[int, int]  # row, column

_FLAGGED_CONFIDENCE, _CONFIRMED_CONFIDENCE = 0.5, 0.95
_MIN_ALTERNATIVE_PROBABILITY = 0.01  # a rarer one completes a sum mostly by coincidence
_MIN_DOUBT, _MIN_DOUBT_SHARE = 0.02, 0.8  # of a sure cell that is blamed for a failed sum alone

_MIN_COLUMN_VALUES = 6  # fewer do not show what is usual
_MIN_USUAL_SHARE = 0.82  # of a column that has one length, or one number of decimals
_MIN_ID_LENGTH = 5

_SCALE = 10_000  # sums are compared as integers, with four decimals
_MAX_TERM = 1e10  # a larger number is an ID, and its sums would overflow

# These match a text in lower case, with only its letters.
_TOTAL_LABEL = re.compile(r".*totals?|totals?.*|sum|.*(합계|소계|총계|총점|총합|총액)|계|합")
_STATISTIC_LABEL = re.compile(
    r".*(average|평균)|avg|mean|median|(max|min)(imum)?(marks|points|score)?|outof|sd|stdev|count"
    r"|최[고저대소][점값]?|표준편차|만점|배점"
)


def flag_cell(cell: Cell, text: str | None = None) -> Cell:
    """Make `cell` unsure. If `text` replaces its text, that becomes its first alternative."""
    confidence = min(cell.confidence, _FLAGGED_CONFIDENCE)
    return replace(_replace_text(cell, text), confidence=confidence, unsure=True)


def confirm_cell(cell: Cell, text: str | None = None) -> Cell:
    """Make `cell` sure, because independent evidence agrees with it, or with `text`."""
    confidence = max(cell.confidence, _CONFIRMED_CONFIDENCE)
    return replace(_replace_text(cell, text), confidence=confidence, unsure=False, picture=None)


def _replace_text(cell: Cell, text: str | None) -> Cell:
    if text is None or text == cell.text:
        return cell
    others = [alternative for alternative in cell.alternatives if alternative[0] != text]
    return replace(cell, text=text, alternatives=((cell.text, cell.confidence), *others))


def has_summary_label(cells: Sequence[Cell]) -> bool:
    """Whether one of `cells` is a word such as Total or Average."""
    return _has_label(cells, _TOTAL_LABEL) or _has_label(cells, _STATISTIC_LABEL)


def _has_label(cells: Sequence[Cell], pattern: re.Pattern[str]) -> bool:
    return any(pattern.fullmatch("".join(filter(str.isalpha, c.text.casefold()))) for c in cells)


def validate_table(
    table: Table, columns: Mapping[int, ColumnSpec], exact_positions: Collection[Position] = ()
) -> Table:
    """Flag the cells that disagree with the table, and confirm those that its totals support.

    The cells at `exact_positions`, such as a PDF's text, are evidence and are never changed.
    """
    validator = TableValidator(table, columns, exact_positions)
    validator.check_columns()
    validator.check_sums()
    return validator.rows


@dataclass(frozen=True)
class Equation:
    total: Position
    terms: list[Position]

    @property
    def positions(self) -> list[Position]:
        return [*self.terms, self.total]


class TableValidator:
    def __init__(
        self, table: Table, columns: Mapping[int, ColumnSpec], exact_positions: Collection[Position]
    ) -> None:
        self.rows, self.columns = [list(row) for row in table], columns
        self.start = count_heading_rows(table)
        self.locked_positions = set(exact_positions)  # no later check changes these
        self.outliers: set[Position] = set()
        self.notations = [
            detect_notation([[cell.text for cell in column]], delimiter=",", named=None)
            for column in zip(*table, strict=True)
        ]
        self.values = {  # of the body's numbers
            (row, column): value
            for row in range(self.start, len(table))
            for column, cell in enumerate(table[row])
            if (value := self._parse_value(cell.text, column)) is not None
        }
        self.summary_rows = {i for i, row in enumerate(table) if has_summary_label(row)}
        self.equations = self._find_equations()
        self.summary_rows |= {e.total[0] for e in self.equations if e.total[0] != e.terms[0][0]}

    def _parse_value(self, text: str, column: int) -> float | None:
        if "e" in text.lower():  # 1E5 is a code
            return None
        value = self.notations[column].parse(re.sub(" ?½$", ".5", text))
        if value is not None and not self._is_in_range(value, column):
            # 7,125 is a decimal if the range excludes thousands.
            decimal = parse_number(text)
            return decimal if decimal is not None and self._is_in_range(decimal, column) else value
        return value

    def _is_in_range(self, value: float, column: int) -> bool:
        low, high = self.columns.get(column, ColumnSpec()).bounds or (-inf, inf)
        return low <= value <= high

    def _get_cell(self, position: Position) -> Cell:
        return self.rows[position[0]][position[1]]

    def _set_cell(self, position: Position, cell: Cell) -> None:
        if position not in self.locked_positions:
            self.rows[position[0]][position[1]] = cell
            if (value := self._parse_value(cell.text, position[1])) is not None:
                self.values[position] = value

    def _list_alternatives(self, position: Position) -> Iterator[tuple[str, float, float]]:
        """Yield the text, value and probability of each alternative that is a number in range."""
        row, column = position
        for text, probability in self._get_cell(position).alternatives:
            value = self._parse_value(text, column)
            if value is not None and (row in self.summary_rows or self._is_in_range(value, column)):
                yield text, value, probability

    def check_columns(self) -> None:
        """Flag the values outside their stated range, and collect those unlike their column's."""
        body = [row for row in range(self.start, len(self.rows)) if row not in self.summary_rows]
        for column in range(len(self.notations)):
            spec = self.columns.get(column, ColumnSpec("numbers"))
            positions: list[Position] = []
            for position in [(row, column) for row in body if (row, column) in self.values]:
                if self._is_in_range(self.values[position], column):
                    positions.append(position)
                    continue
                text = next((text for text, _, _ in self._list_alternatives(position)), None)
                self._set_cell(position, flag_cell(self._get_cell(position), text))
                self.locked_positions.add(position)
            if spec.kind == "numbers" and len(positions) >= _MIN_COLUMN_VALUES:
                texts = [self._get_cell(position).text for position in positions]
                values = [self.values[position] for position in positions]
                indices = [*_find_length_outliers(texts), *_find_decimal_outliers(texts, values)]
                indices += [] if spec.bounds else _find_range_outliers(values)
                self.outliers.update(positions[index] for index in indices)

    def _find_equations(self) -> list[Equation]:
        values = np.zeros((len(self.rows), len(self.notations)), np.int64)
        is_number = np.zeros(values.shape, bool)
        for position, value in self.values.items():
            values[position], is_number[position] = _scale_value(value), abs(value) < _MAX_TERM
        # Rounded averages, or maxima, do not add up.
        is_number[[_has_label(row, _STATISTIC_LABEL) for row in self.rows]] = False
        values[~is_number] = 0
        is_total_row = np.array([_has_label(row, _TOTAL_LABEL) for row in self.rows])
        is_total_row[: self.start] = False
        is_total_column = np.array(
            [_has_label(c[: self.start], _TOTAL_LABEL) for c in zip(*self.rows, strict=True)]
        )
        equations = [
            Equation((row, total.index), [(row, column) for column in total.term_indices])
            for total in find_totals(values, is_number, is_total_column)
            for row in np.flatnonzero(is_number[:, total.index]).tolist()
        ]
        for total in find_totals(values.T, is_number.T, is_total_row):
            for column in np.flatnonzero(is_number[total.index]).tolist():
                rows = [row for row in total.term_indices if not self._is_statistic(row)]
                terms, value = values[rows, column], int(values[total.index, column])
                numbers = terms[is_number[rows, column]]
                # A row of totals has an average under a column of prices or percentages.
                is_average = len(numbers) > 1 and np.isclose(value, numbers.mean(), rtol=0.05)
                if len(numbers) and (value == terms.sum() or not is_average):
                    equations.append(Equation((total.index, column), [(r, column) for r in rows]))
        return equations

    def _is_statistic(self, row: int) -> bool:
        return row in self.summary_rows and _has_label(self.rows[row], _STATISTIC_LABEL)

    def _get_term(self, position: Position) -> int:
        """An empty cell, or a mark of absence, counts as 0."""
        return _scale_value(self.values.get(position, 0))

    def _compute_residual(self, equation: Equation) -> int:
        return self._get_term(equation.total) - sum(map(self._get_term, equation.terms))

    def _compute_required_terms(
        self, equation: Equation, verified: set[Position]
    ) -> dict[Position, int]:
        """For each cell that may be misread, the term that would make a failed `equation` hold."""
        residual = self._compute_residual(equation)
        return {
            p: self._get_term(p) + (-residual if p == equation.total else residual)
            for p in equation.positions
            if residual and p not in verified and p not in self.locked_positions
        }

    def check_sums(self) -> None:
        """Confirm the cells of sums that hold. Flag the outliers that remain, and failed sums."""
        verified = {p for e in self.equations if not self._compute_residual(e) for p in e.positions}
        for position in self.outliers - verified:
            self._set_cell(position, flag_cell(self._get_cell(position)))
        for equation in self.equations:
            repairs = self._find_repairs(self._compute_required_terms(equation, verified))
            # A sure cell keeps its text, since the writer may have added incorrectly.
            if len(repairs) == 1 and self._get_cell(repairs[0][0]).unsure:
                position, text = repairs[0]
                self._set_cell(position, confirm_cell(self._get_cell(position), text))
            if not self._compute_residual(equation):
                verified.update(equation.positions)
        for position in verified & self.values.keys():
            if self._get_cell(position).unsure:
                self._set_cell(position, confirm_cell(self._get_cell(position)))
        failed = [equation for equation in self.equations if self._compute_residual(equation)]
        for position in {p for equation in failed for p in self._find_suspects(equation, verified)}:
            self._set_cell(position, flag_cell(self._get_cell(position)))

    def _find_repairs(self, required_terms: dict[Position, int]) -> list[tuple[Position, str]]:
        return [
            (position, text)
            for position, term in required_terms.items()
            for text, value, probability in self._list_alternatives(position)
            if _scale_value(value) == term and probability >= _MIN_ALTERNATIVE_PROBABILITY
        ]

    def _find_suspects(self, equation: Equation, verified: set[Position]) -> list[Position]:
        """The least confident cells of a failed sum if they explain it, and otherwise all."""
        required_terms = self._compute_required_terms(equation, verified)
        cells = {position: self._get_cell(position) for position in required_terms}
        total_doubt = sum(1 - cell.confidence for cell in cells.values())
        min_doubt = max(_MIN_DOUBT, _MIN_DOUBT_SHARE * total_doubt)
        suspects = [position for position, _ in self._find_repairs(required_terms)] + [
            position
            for position, cell in cells.items()
            if (cell.unsure or 1 - cell.confidence >= min_doubt)
            and (
                position not in self.values
                or _is_one_edit(self._get_term(position), required_terms[position])
            )
        ]
        # A cell outside its stated range is locked, and is flagged already.
        is_out_of_range = any(
            self._get_cell(p).unsure for p in equation.positions if p not in cells
        )
        if suspects or is_out_of_range:
            return suspects
        return [position for position, cell in cells.items() if cell.text] or [equation.total]


def _scale_value(value: float) -> int:
    return round(value * _SCALE) if abs(value) < _MAX_TERM else 0


def _is_one_edit(first_term: int, second_term: int) -> bool:
    """Whether one wrong, missing or extra character turns one scaled value into the other."""
    first, second = (f"{term / _SCALE:.14g}" for term in (first_term, second_term))
    if len(first) == len(second):
        return sum(a != b for a, b in zip(first, second, strict=True)) == 1
    shared = sum(block.size for block in SequenceMatcher(None, first, second).get_matching_blocks())
    return shared + 1 == max(len(first), len(second))


def _find_usual(counts: Sequence[int]) -> int | None:
    usual, frequency = Counter(counts).most_common(1)[0]
    return usual if frequency >= _MIN_USUAL_SHARE * len(counts) else None


def _find_length_outliers(texts: Sequence[str]) -> list[int]:
    """The indices of IDs that have a digit too many or too few."""
    length = _find_usual(list(map(len, texts)))
    ids = [text for text in texts if len(text) == length]
    if length is None or not all(map(str.isdecimal, ids)):
        return []
    is_padded = length > 2 and any(text.startswith("0") for text in ids)
    is_amount = 2 * sum(text.endswith("0") for text in ids) > len(ids)
    is_rising = list(texts) == sorted(texts, key=lambda text: (len(text), text))
    crosses_power = is_rising and (max(ids)[0] == "9" or texts[0][0] == "9")  # 99870, 100120
    if not is_padded and (length < _MIN_ID_LENGTH or is_amount or crosses_power):
        return []
    return [index for index, text in enumerate(texts) if len(text) != length]


def _find_decimal_outliers(texts: Sequence[str], values: Sequence[float]) -> list[int]:
    """The indices of values with an unusual number of decimals."""
    counts = [
        len(re.split("[.,]", text)[-1]) if re.search(r"[.,](?!\d{3}$)", text) or value % 1 else 0
        for text, value in zip(texts, values, strict=True)
    ]
    if (usual := _find_usual(counts)) is None:
        return []
    others = [value for value, count in zip(values, counts, strict=True) if count == usual]
    # Many write 37 for 37.0, and 7.5 for 7.50, unless the column shows otherwise.
    writes_zeros = any(t.endswith("0") for t, n in zip(texts, counts, strict=True) if n == usual)
    min_count = usual if writes_zeros else usual - 1
    min_half_mark = min(others) / 2  # 7.5 among 6 to 9 is a half mark, but among 60 to 90 it is 75
    return [
        index
        for index, (text, value, count) in enumerate(zip(texts, values, counts, strict=True))
        if not (min_count <= count <= usual or value == 0 or "½" in text)
        and not (usual == 0 and value % 1 == 0.5 and value >= min_half_mark)
    ]


def _find_range_outliers(values: Sequence[float]) -> list[int]:
    """The indices of values that are as far from the others as a misread digit or sign is."""
    trim_count = max(len(values) // 8, 1)
    bulk = sorted(values)[trim_count:-trim_count]
    low, middle, high = bulk[0], median(bulk), bulk[-1]
    # Any mark from 0 to 100 is plausible, however the others cluster.
    are_marks = low >= 0 and high <= 100 and all(value % 0.5 == 0 for value in bulk)

    def is_outlier(value: float) -> bool:
        has_extra_digit = len(f"{value:.0f}") > len(f"{abs(high):.0f}") and value not in (10, 100)
        if has_extra_digit and value > max(1.5 * high, high + 3 * (high - middle)):
            return True
        if value < 0 < low and -value >= max(low, middle / 2):
            return True
        if value == 0 or (are_marks and 0 <= value <= 100):
            return False
        return max(low - value, value - high) > max(4 * (high - low), abs(middle) / 5)

    steps = [second - first for first, second in pairwise(values)]
    # A monotonic series may grow or settle quickly, but its steps change gradually.
    is_series = min(steps) >= 0 or max(steps) <= 0
    sizes = [abs(step) for step in steps if step]
    if is_series and len(sizes) > 2 and all(max(p) <= 10 * min(p) for p in pairwise(sizes)):
        return []
    is_total_last = _scale_value(values[-1]) == _scale_value(sum(values[:-1]))
    return [index for index in range(len(values) - is_total_last) if is_outlier(values[index])]
