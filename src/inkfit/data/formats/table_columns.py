"""Classifying a table's columns as features, row ids or labels, and validating the labels."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

import numpy as np

from inkfit.data.formats.table_numbers import MISSING_VALUE, QUANTITY, parse_number
from inkfit.errors import DataError, format_names, suggest_choice
from inkfit.i18n import Message
from inkfit.imaging.ops import Array
from inkfit.io import normalize_text

log = logging.getLogger("inkfit")


_ID_HEADING = re.compile(
    r"|unnamed: 0.*|(image|row|sample|uu)?id|.*[\s_.-]id|id[\s_.-].*|.*번호|학번|순번|연번|아이디"
)


# These can also be headings of measurements: NO is a gas.
_COUNTER_HEADING = re.compile(r"(.*[\s_])?(no\.?|nr|num|number|index|idx|row|serial|#)")


# A table may be sorted by a measurement, which then increases as an id does.
_MEASUREMENT_HEADING = re.compile(
    r"(.*[\W_])?(age|year|height|weight|length|width|size|area|price|cost|income|salary|amount"
    r"|score|나이|연도|키|몸무게|가격|소득|점수)([\W_].*)?|.+[(\[].+[)\]]"
)

_MIN_ROWS_FOR_ID_DETECTION = 20  # fewer measurements could resemble row numbers by coincidence
_UNAMBIGUOUS_LABEL_NAMES = ("label", "labels", "라벨", "레이블", "정답", "target")

# These can also be headings of features, as y is together with x.
_LIKELY_LABEL_NAMES = (
    "class",
    "y",
    "category",
    "digit",
    "species",
    "outcome",
    "survived",
    "클래스",
    "분류",
)

LABEL_NAMES = _UNAMBIGUOUS_LABEL_NAMES + _LIKELY_LABEL_NAMES
_MAX_NUMERIC_CLASSES = 20


def normalize_heading(heading: str) -> str:
    """Normalize a heading for storage and comparison."""
    return normalize_text(heading).casefold()


def match_features(
    actual: Sequence[str], expected: Sequence[str], location: str
) -> list[int] | None:
    """Return the index in `actual` of each `expected` heading, or None to match by order.

    Columns are matched by order only if either table has no meaningful headings.
    """
    actual, expected = list(map(normalize_heading, actual)), list(map(normalize_heading, expected))
    if not actual or not expected:
        return None
    if actual == expected:  # even if a heading is duplicated
        return list(range(len(actual)))
    if set(actual).isdisjoint(expected) and (
        _are_default_headings(actual) or _are_default_headings(expected)
    ):
        return None
    if unmatched := [name for name in expected if actual.count(name) != 1]:
        raise DataError(
            "data.feature_mismatch",
            location=location,
            expected=format_names(expected),
            actual=format_names(actual),
            unmatched=format_names(unmatched),
        )
    return [actual.index(name) for name in expected]


def _are_default_headings(headings: list[str]) -> bool:
    """Whether `headings` are 0, 1, 2 and so on, as pandas writes for unnamed columns."""
    return headings == [str(index) for index in range(len(headings))]


def is_id_column(heading: str, cells: Sequence[str]) -> bool:
    """Whether `heading` names an id column and the sampled `cells` are consistent with that."""
    is_unambiguous = _ID_HEADING.fullmatch(heading.casefold()) or re.search("[a-z]I[dD]$", heading)
    if not is_unambiguous and not _COUNTER_HEADING.fullmatch(heading.casefold()):
        return False
    numbers = [number for number in map(parse_number, cells) if number is not None]
    if not all(number.is_integer() for number in numbers):
        return False
    if is_unambiguous or not numbers:
        return True
    steps = np.diff(numbers)
    # A counter may restart for each class.
    return bool((steps > 0).all() or (steps == 1).mean() > 0.5)


def is_measurement_heading(heading: str) -> bool:
    """Whether `heading` names a common quantity or has a unit, as in `mass (g)`."""
    return bool(_MEASUREMENT_HEADING.fullmatch(heading.casefold()))


def has_unique_text(cells: Sequence[str]) -> bool:
    """Whether a column is text with a distinct value in nearly every row."""
    names = {c for c in set(cells) if c and parse_number(c) is None and not QUANTITY.fullmatch(c)}
    return len(names) > max(1, 0.8 * len(cells))


def is_row_number_column(heading: str, values: Array) -> bool:
    """Whether a numeric column is an id, judging by all of its `values`."""
    count = len(values)
    if count < _MIN_ROWS_FOR_ID_DETECTION or is_measurement_heading(heading):
        return False
    if (values % 1).any() or len(np.unique(values)) < count:
        return False
    # Measurements in so narrow a range would repeat. This holds for shuffled rows too.
    is_dense = np.ptp(values) < 2 * count
    # Sparse ids are monotonic, except for a jump at the start of each class.
    increasing_fraction = (np.diff(values) > 0).mean()
    return bool(is_dense or max(increasing_fraction, 1 - increasing_fraction) >= 0.9)


def find_label_column(
    header: Sequence[str],
    requested: str | None,
    location: str,
    default_names: Sequence[str] = LABEL_NAMES,
) -> int | None:
    """Return the index of the `requested` column, or else of a conventional label heading."""
    names = list(map(normalize_heading, header))
    if requested in ("first", "last") and requested not in names:
        return 0 if requested == "first" else len(names) - 1
    if requested is not None and normalize_heading(requested) not in names:
        raise DataError(
            "data.unknown_column",
            location=location,
            name=requested,
            suggestion=suggest_choice(requested, header[:9]),
        )
    for name in default_names if requested is None else [normalize_heading(requested)]:
        if names.count(name) > 1:
            raise DataError("data.duplicate_column", location=location, name=name)
        if name in names:
            return names.index(name)
    return None


def infer_feature_label_column(
    header: Sequence[str], columns: Sequence[Sequence[str]], location: str
) -> int | None:
    """Find the label among feature columns, by heading or as a text column at either end."""
    if (
        label_index := find_label_column(header, None, location, _UNAMBIGUOUS_LABEL_NAMES)
    ) is not None:
        return label_index
    names, last = list(map(normalize_heading, header)), len(header) - 1
    likely = [i for i, name in enumerate(names) if name in _LIKELY_LABEL_NAMES]
    if "x" in names and len(names) > 2:
        likely = [i for i in likely if names[i] != "y"]
    candidates = likely or [end for end in (0, last) if _is_text_column(columns[end])]
    if not candidates or last in candidates:
        return max(candidates, default=None)
    # Labels are usually last, so another column is accepted only if neither end is a candidate.
    ends = [end for end in (0, last) if _could_be_labels(names[end], columns[end])]
    all_candidates = sorted({*candidates, *ends})
    if len(all_candidates) > 1:
        raise DataError(
            "data.ambiguous_label_column",
            location=location,
            names=format_names(header[i] for i in all_candidates),
        )
    return candidates[0]


def infer_pixel_label_column(columns: Sequence[Sequence[str]], location: str) -> int:
    """Return the first or last column, whichever is text or differs from the adjacent pixel."""
    ends = (0, 1), (len(columns) - 1, len(columns) - 2)
    differences = []
    for end, neighbor in ends:
        if _is_text_column(columns[end]):
            return end
        pairs = np.array([list(map(parse_number, columns[i])) for i in (end, neighbor)], float)
        pairs = np.nan_to_num(pairs)
        differences.append(np.abs(pairs[0] - pairs[1]).mean() / (pairs.std(axis=1).sum() + 1e-9))
    if max(differences) > 0.3 and max(differences) > 2 * min(differences):
        return ends[int(np.argmax(differences))][0]
    raise DataError("data.ambiguous_label_end", location=location)


def parse_labels(labels: list[str], location: str) -> Array | list[str]:
    """Convert the labels to integers if all are integers. A zero-padded 007 remains text."""
    numbers = {label: parse_number(unicodedata.normalize("NFKC", label)) for label in set(labels)}
    words = [label for label, number in numbers.items() if number is None]
    if words and len(words) < len(numbers) and all(map(_is_missing, words)):
        row = labels.index(words[0]) + 1
        raise DataError("data.missing_label", location=location, row=row, value=words[0])
    is_integer = (n is not None and n.is_integer() and abs(n) < 1e15 for n in numbers.values())
    if not all(is_integer) or any(re.match("0[0-9]", label) for label in numbers):
        return labels
    return np.array([numbers[label] for label in labels], np.int64)


def check_labels_are_categorical(labels: list[str], heading: str, location: str) -> None:
    """Reject labels that are a continuous quantity, as a regression target is."""
    counts = Counter(labels)
    parsed = [parse_number(label.strip("$€£₩%원 ")) for label in counts]
    numbers = [number for number in parsed if number is not None]
    if len(numbers) < len(parsed):
        return
    has_many_values, is_mostly_unique = (
        len(numbers) > _MAX_NUMERIC_CLASSES,
        2 * len(numbers) > len(labels),
    )
    if all(number.is_integer() for number in numbers):
        # Classes are numbered from 0 or 1, whereas ages start anywhere and have sparse tails.
        has_sparse_tails = min(numbers) > 1 and 10 * list(counts.values()).count(1) > len(numbers)
        is_quantity = has_many_values and (is_mostly_unique or has_sparse_tails)
    else:
        is_quantity = has_many_values or is_mostly_unique
    if is_quantity:
        raise DataError(
            "data.regression_target",
            location=location,
            heading=heading,
            value_count=len(numbers),
            row_count=len(labels),
        )


def warn_singleton_labels(labels: list[str], location: str) -> None:
    """Warn about labels that occur only once among large classes, which suggests a typo."""
    counts = Counter(labels)
    singletons = [label for label, count in counts.items() if count == 1]
    if singletons and len(labels) >= 10 * len(counts):
        log.warning(
            Message("data.singleton_labels", location=location, labels=format_names(singletons))
        )


def _is_missing(label: str) -> bool:
    return len(label) > 1 and bool(MISSING_VALUE.fullmatch(label))  # - and ? are valid classes


def _is_text_column(cells: Sequence[str]) -> bool:
    return 2 * sum(parse_number(cell) is None for cell in cells) > len(cells)


def _could_be_labels(name: str, cells: Sequence[str]) -> bool:
    if _is_text_column(cells):
        return True
    has_numbered_heading = name[-1:].isdigit()  # such as q64
    numbers = set(map(parse_number, cells))
    are_integers = all(number is None or number.is_integer() for number in numbers)
    has_few_values = 1 < len(numbers) <= min(_MAX_NUMERIC_CLASSES, len(cells) / 2)
    return are_integers and has_few_values and not has_numbered_heading


def describe_label_column(location: str, heading: str, ignored: Sequence[str]) -> Message:
    """State which column is the label and which columns are ignored."""
    code = "data.label_column_with_ignored" if ignored else "data.label_column"
    return Message(code, location=location, label=heading, ignored=format_names(ignored))
