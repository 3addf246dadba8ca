"""Labels in file names: `cat.0.jpg`, `7_12.png`, `img_12_cat.png`, `cir (2).jpg`."""

import logging
import re
from collections import Counter
from dataclasses import dataclass

from inkfit.data.formats.source import get_part
from inkfit.errors import DataError, format_names
from inkfit.i18n import Message

log = logging.getLogger("inkfit")


# The affixes that Windows, macOS and Google Drive add to a duplicate file name.
_COPY_AFFIX = re.compile(
    r"^copy of |(?<=.)(\s*\(\d+\)|[\s_]+(-\s+)?(copy|복사본|사본)( \d+)?|의 (사본|복사본))+$",
    re.IGNORECASE,
)

_DATE = re.compile(r"(?<!\d)20\d\d[-_.]?[01]\d[-_.]?[0-3]\d(?!\d)")
_CAMERA_WORDS = frozenset("img image dsc dscn pxl photo pic scan screenshot kakaotalk".split())
_DIGITS = set(range(10))
DELIMITER = r"(?:\s+-\s+|[\s._]+|-)"  # exactly one, so that `A-_2` keeps its minus sign

# Patterns that match the parts of a name.
_WORD = r"^[-.](?=[\s_]|$)|^\d+\.\d+(?=[\s_-])|[^\s._-]+"  # the first may be -, . or 1.5

_PHRASE = r"\d+|[^\d\s._-]+(?:[\s._-]+[^\d\s._-]+)*"  # ankle_boot_12, cat12


def strip_copy_suffix(stem: str) -> str:
    """Remove the affix that marks a copy, such as ` (2)`."""
    return _COPY_AFFIX.sub("", stem)


@dataclass(frozen=True)
class Tokenizer:
    """Splits names into parts. A hyphen next to the delimiter is a sign: `A-_1`, `-2_1`."""

    pattern: str
    delimiters: tuple[str, ...] = ()  # before, between and after the parts of a typical name
    has_plus: bool = False

    def split_name(self, stem: str) -> list[str]:
        name = strip_copy_suffix(stem)
        parts = re.findall(self.pattern, name)
        if "-" not in name or len(self.delimiters) != len(parts) + 1:
            return parts
        gaps = re.split(self.pattern, name)
        for index, (gap, delimiter) in enumerate(zip(gaps, self.delimiters, strict=True)):
            if index and gap == f"-{delimiter}":
                # `A-1` beside `A1` is a grade, whereas `cat-1` beside `cat1` has a delimiter.
                is_grade = self.has_plus or len(parts[index - 1]) == 1
                if delimiter or index == len(parts) or is_grade:
                    parts[index - 1] += "-"
            elif index < len(parts) and gap == f"{delimiter}-":
                parts[index] = f"-{parts[index]}"
        return parts


@dataclass(frozen=True)
class NamePart:
    """The position of the label within file names that share a pattern."""

    tokenizer: Tokenizer
    number: int  # from 1, or from the end if negative
    length: int | None = None  # the required number of parts

    def extract(self, stem: str) -> str | None:
        parts = self.tokenizer.split_name(stem)
        return get_part(parts, self.number) if self.length in (None, len(parts)) else None


def create_name_part(stems: list[str], number: int) -> NamePart:
    """Select the part that `--labels-from name:N` specifies."""
    candidates = _rank_tokenizers(stems)
    return NamePart(candidates[0][0] if candidates else Tokenizer(_WORD), number)


def infer_label_part(stems: list[str], location: str) -> NamePart | None:
    """Find the only part of the names that resembles a label, if there is one."""
    are_dated = all(map(_DATE.search, stems))
    for tokenizer, rows in _rank_tokenizers(stems):
        columns = list(zip(*rows, strict=True))
        label_indices = _find_label_candidates(columns, are_dated)
        if len(label_indices) > 1:
            choices = [
                describe_labels_choice(f"name:{i + 1}", set(columns[i])) for i in label_indices
            ]
            raise DataError(
                "data.ambiguous_name_part", location=location, name=stems[0], choices=choices
            )
        if label_indices:
            return NamePart(tokenizer, label_indices[0] + 1, len(columns))
        if len(columns) > 1:
            break  # a finer tokenizer would find patterns in serial numbers such as `a3f9`
    return None


def infer_sheet_labels(stems: list[str]) -> list[str]:
    """Return each sheet's class: its name, without a number that distinguishes it in the class."""
    names = list(map(strip_copy_suffix, stems))
    bases = [
        re.sub(rf"(?<=.){DELIMITER}\d+$|(?<=[^\W\d_]{{2}})\d+$|(?<=[가-힣])\d+$", "", n)
        for n in names
    ]
    # `digit_1` and `digit_2` are two classes, unless beside `digit`, or `cross_1` and `cross_2`.
    if len(set(bases)) > 1 and not any(map(str.__eq__, bases, names)):
        return bases
    known = set(names)
    labels = [base if base in known else name for base, name in zip(bases, names, strict=True)]
    if len(set(labels)) > len(set(bases)) > 1:
        log.warning(
            Message("data.numbered_sheets", names=format_names(sorted(set(labels) - set(bases)), 2))
        )
    return labels


def _rank_tokenizers(stems: list[str]) -> list[tuple[Tokenizer, list[list[str]]]]:
    """Return the tokenizers that split most names consistently, best first, with their output."""
    candidates = []
    for pattern in (_WORD, _PHRASE):
        gaps = {stem: re.split(pattern, strip_copy_suffix(stem)) for stem in stems}
        length, count = Counter(len(gaps[stem]) for stem in stems).most_common(1)[0]
        if count >= 0.8 * len(stems):
            typical = [stem for stem in stems if len(gaps[stem]) == length]
            columns = zip(*(gaps[stem] for stem in typical), strict=True)
            delimiters = tuple(min(column, key=len) for column in columns)
            tokenizer = Tokenizer(pattern, delimiters, any("+" in stem for stem in typical))
            candidates.append((tokenizer, list(map(tokenizer.split_name, typical))))
    # If names such as `cat12` are one word, prefer splitting into letters and digits.
    return sorted(
        candidates,
        key=lambda candidate: (len(candidate[1]), len(candidate[1][0]) > 1),
        reverse=True,
    )


def _find_label_candidates(columns: list[tuple[str, ...]], are_dated: bool) -> list[int]:
    """Find the parts that vary, repeat, and are not file counters."""
    words, numbers, has_serial = [], {}, False
    for index, column in enumerate(columns):
        values = set(column)
        if len(values) > len(column) / 2:
            has_serial = True
        elif len(values) < 2 or {value.lower() for value in values} <= _CAMERA_WORDS:
            continue
        elif not all(map(str.isdecimal, values)):
            words.append(index)
        elif max(map(len, values)) <= 4 and not are_dated:
            numbers[index] = set(map(int, values))
    if numbers and not has_serial and len(words) + len(numbers) > 1:
        # One part must number the files of a class; by convention it is the last number.
        *labels, counter = numbers.values()
        if not labels or words or _is_file_counter(counter, labels[0]):
            numbers.popitem()
    return sorted([*words, *numbers])


def _is_file_counter(last: set[int], first: set[int]) -> bool:
    """Whether the 12 in `7_12` must be the file counter, rather than the 7."""
    could_be_counter = min(first) <= 1 and len(first) == max(first) - min(first) + 1
    return first == _DIGITS or not could_be_counter or (last != _DIGITS and len(last) > len(first))


def describe_labels_choice(option: str, labels: set[str]) -> Message:
    """Describe one value of --labels-from with the first classes that it yields."""
    return Message("data.labels_from_choice", option=option, labels=format_names(sorted(labels), 3))
