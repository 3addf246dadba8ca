"""Parsing table cells as numbers, with a decimal point or a decimal comma."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from inkfit.errors import DataError

_DECIMAL_SEPARATORS = {"point": ".", ".": ".", "comma": ",", ",": ","}
_PLAIN_NUMBER = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][+-]?[0-9]+)?")

# A thousands separator, and optionally a different decimal separator.
_GROUPED_NUMBER = re.compile(
    r"[+-]?[1-9][0-9]{0,2}([.,'’\s])[0-9]{3}(?:\1[0-9]{3})*(?:(?!\1)[.,][0-9]+)?"
)

_AMBIGUOUS_NUMBER = re.compile(r"[+-]?[1-9][0-9]{0,2}([.,])[0-9]{3}")
QUANTITY = re.compile(r"\W?[\d.,\s]+\D{0,4}")  # 12, 12 kg, $3 or 5%
MISSING_VALUE = re.compile(r"nan|-?inf(inity)?|n/?a|null|none|#.+[!?A]|[-?]?", re.IGNORECASE)


def parse_number(cell: str) -> float | None:
    """Parse one cell. In an ambiguous cell such as 1,487, the separator is taken as decimal."""
    cell = cell.strip().replace("−", "-")
    if not _PLAIN_NUMBER.fullmatch(cell):
        if not (grouped := _GROUPED_NUMBER.fullmatch(cell)):
            return None
        cell = cell.replace(grouped[1], "")
    return float(cell.replace(",", "."))


@dataclass(frozen=True)
class NumberNotation:
    """A table's decimal separator and thousands separator; None if unknown."""

    decimal: str | None
    thousands: str | None

    def parse(self, cell: str) -> float | None:
        """Return the value of `cell`, or None if it is ambiguous or not a number."""
        ambiguous = _AMBIGUOUS_NUMBER.fullmatch(cell)
        if ambiguous is None or ambiguous[1] == self.decimal:
            return parse_number(cell)
        return float(cell.replace(ambiguous[1], "")) if ambiguous[1] == self.thousands else None


def parse_decimal_option(decimal: str | None) -> str | None:
    """Return the separator that `--decimal` names."""
    if decimal is not None and decimal not in _DECIMAL_SEPARATORS:
        raise DataError("data.invalid_decimal", value=decimal)
    return None if decimal is None else _DECIMAL_SEPARATORS[decimal]


def detect_notation(
    columns: Sequence[Sequence[str]], delimiter: str, named: str | None
) -> NumberNotation:
    """Use the `named` decimal separator, or else infer it from unambiguous cells such as 0,5."""
    cells = {cell for column in columns for cell in column}
    decimals = {named} if named else set(map(_infer_decimal_separator, cells)) - {None}
    if decimals == {","}:
        return NumberNotation(",", ".")
    if len(decimals) == 2:
        return NumberNotation(".", None)
    if decimals or delimiter == ",":
        return NumberNotation(".", ",")
    # In a column that contains 778, 1.487 may mean 1487.
    is_ambiguous = any(
        any(map(_AMBIGUOUS_NUMBER.fullmatch, column))
        and any(c.isdecimal() and len(c) == 3 for c in column)
        for column in columns
    )
    return NumberNotation(None if is_ambiguous else ".", None)


def _infer_decimal_separator(cell: str) -> str | None:
    """Return the decimal separator that `cell` implies, if it is unambiguous."""
    separators = re.findall("[.,]", cell)
    if not separators or _AMBIGUOUS_NUMBER.fullmatch(cell) or parse_number(cell) is None:
        return None
    if separators.count(separators[-1]) > 1:  # 1,234,567
        return "." if separators[-1] == "," else ","
    return str(separators[-1])
