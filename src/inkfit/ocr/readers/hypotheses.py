"""Every text that a crop may be, with its likelihood by the readers, before any prior applies."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import batched
from typing import NamedTuple

from inkfit.imaging.ops import Array
from inkfit.imaging.parallel import map_parallel
from inkfit.imaging.segmentation import UNREADABLE_TEXT
from inkfit.ocr.document import TextCrop
from inkfit.ocr.readers import line_models
from inkfit.ocr.readers.alphabets import LETTERS, NUMBERS
from inkfit.ocr.readers.ctc import decode_beam_search, decode_greedy
from inkfit.ocr.readers.hangul import read_hangul
from inkfit.ocr.readers.line_models import CELL_MODEL
from inkfit.ocr.readers.recogniser import frame_crop, get_characters, recognize_lines

SYMBOLS = "/-OX△✓"

# Neither reader alone can rule a text out.
_CELL_FLOOR, _RECOGNIZER_FLOOR = 0.01, 0.004
_SOLE_READER_WEIGHT = 0.8  # where the recognizer cannot read, the cell model counts twice
_SEPARATOR_ERROR_RATE = 0.15  # the recognizer often drops a point, or reads a comma as 1
_COMMA_WEIGHT = 0.3  # a point that is written fast has a tail
_ILLEGIBLE_LIKELIHOOD = 3e-4
_MIN_HANGUL_PROBABILITY = 0.02
_CERTAIN_PROBABILITY = 0.99  # by the cell model; the recognizer, ten times slower, is skipped
_BATCH_SIZE = 6
_FREQUENT_LETTERS = "ABCDFO"  # as grades and marks
_DISTINCT_LOWERCASE = "abdefghinqrt"  # their shapes differ from their capitals'


class Hypothesis(NamedTuple):
    text: str
    kind: str  # a column's kind, or "struck" if all of the writing is crossed out
    likelihood: float
    reliability: float = 1.0  # the probability that `text` is right if `kind` is
    is_corrected: bool = False  # other writing in the crop is crossed out


def read_hypotheses(
    crops: Sequence[TextCrop], is_numeric: Sequence[bool]
) -> list[list[Hypothesis]]:
    """No hypotheses for an empty crop. `is_numeric` is false where a digit may well be a letter."""
    inks = {
        i: crop.ink for i, crop in enumerate(crops) if crop.ink is not None and crop.text is None
    }

    def read_batch(indices: tuple[int, ...]) -> dict[int, list[Hypothesis]]:
        tokens = {index: _read_tokens(inks[index], crops[index].height) for index in indices}
        doubtful = [i for i in indices if not (is_numeric[i] and _is_certain(tokens[i]))]
        images = [frame_crop(crops[index]) for index in doubtful]
        steps = dict(zip(doubtful, recognize_lines(images), strict=True)) if images else {}
        return {
            i: _fuse_readers(inks[i], crops[i].height, tokens[i], steps.get(i)) for i in indices
        }

    # A batch is padded to its widest line.
    order = sorted(inks, key=lambda index: inks[index].shape[1] / len(inks[index]))
    batches = list(batched(order, _BATCH_SIZE))
    results = {i: item for batch in map_parallel(read_batch, batches) for i, item in batch.items()}
    return [results.get(index, []) for index in range(len(crops))]


def score_marks_and_hangul(ink: Array, text_height: float) -> float:
    """The probability that it is legible as what PP-OCR cannot read."""
    tokens = _read_tokens(ink, text_height)
    has_hangul = _sum_containing(tokens, line_models.HANGUL) > 0.5
    return read_hangul(ink, text_height)[1] if has_hangul else sum(tokens.get(s, 0) for s in "X△✓")


def _read_tokens(ink: Array, text_height: float) -> dict[str, float]:
    """The cell model's most probable outputs."""
    texts: dict[str, float] = defaultdict(float)
    steps = CELL_MODEL.predict(ink, text_height)
    for text, probability in decode_beam_search(steps, CELL_MODEL.alphabet).items():
        texts[re.sub(r"([^\d])\1+", r"\1", text)] += probability
    return texts


def _is_certain(tokens: dict[str, float]) -> bool:
    """Whether it is surely one plain number. A lone 0, 1, 2 or 5 may be a letter or a mark."""
    best = max(tokens, key=tokens.__getitem__)
    return tokens[best] > _CERTAIN_PROBABILITY and bool(re.fullmatch(r"[346-9]|\d+[.,]?\d+", best))


def _fuse_readers(
    ink: Array, text_height: float, tokens: dict[str, float], steps: Array | None
) -> list[Hypothesis]:
    """`steps` is the recognizer's output, if it ran."""
    numbers = {text: p for text, p in tokens.items() if NUMBERS.pattern.fullmatch(text)}
    if steps is None:
        return [Hypothesis(text, "numbers", p * p) for text, p in numbers.items()]
    text, text_probability = decode_greedy(steps, get_characters())
    hypotheses = [
        *_score_numbers(numbers, NUMBERS.decode(steps), text),
        *_score_marks(tokens),
        *_score_letters(tokens, LETTERS.decode(steps), text),
        Hypothesis(UNREADABLE_TEXT, "text", _ILLEGIBLE_LIKELIHOOD, reliability=0),
    ]
    has_letters = _sum_containing(tokens, line_models.LETTERS)
    if text and not any(a.pattern.fullmatch(text.rstrip(".").upper()) for a in (NUMBERS, LETTERS)):
        # Handwritten digits are often taken for letters, but seldom as surely as print is read.
        likelihood = (has_letters + 0.03 * text_probability**10) * text_probability**0.3
        # It gives a Chinese character for many a lone digit, letter or circled number.
        is_digits = NUMBERS.has_only_lookalikes(text) and (has_letters < 0.5 or not text.isascii())
        likelihood *= 0.03 if is_digits or (len(text) == 1 and not text.isascii()) else 1
        hypotheses.append(Hypothesis(text, "text", likelihood, text_probability))
    if (has_hangul := _sum_containing(tokens, line_models.HANGUL)) > _MIN_HANGUL_PROBABILITY:
        word, probability = read_hangul(ink, text_height)
        likelihood = has_hangul * (_SOLE_READER_WEIGHT * has_hangul + probability)
        hypotheses.append(Hypothesis(word, "text", likelihood, probability))
    return hypotheses


def _sum_containing(tokens: dict[str, float], token: str) -> float:
    return sum(probability for text, probability in tokens.items() if token in text)


def _score_numbers(
    by_cell_model: dict[str, float], by_recognizer: dict[str, float], text: str
) -> list[Hypothesis]:
    # Both readers confuse points and commas, so a value is scored before its separator is.
    read, recognized = map(_merge_separators, (by_cell_model, by_recognizer))
    spellings = {
        number: (by_cell_model.get(number, 0) + _CELL_FLOOR)
        * (by_recognizer.get(number, 0) + _SEPARATOR_ERROR_RATE)
        * (_COMMA_WEIGHT if "," in number else 1)
        for number in by_cell_model | by_recognizer
    }
    spelling_totals, hypotheses = _merge_separators(spellings), []
    for number, weight in spellings.items():
        value = number.replace(",", ".")
        misreadings = {value.replace(".", error) for error in ("", "1", "/")} - {value}
        support = recognized[value] + _SEPARATOR_ERROR_RATE * sum(
            recognized[m] for m in misreadings
        )
        if "½" in number:
            support = max(support, _SEPARATOR_ERROR_RATE)
        likelihood = (read[value] + _CELL_FLOOR) * (support + _RECOGNIZER_FLOOR)
        likelihood *= weight / spelling_totals[value]
        # Only the space distinguishes 2 1/2 from 21/2.
        if (mixed := re.fullmatch(r"(\d+) (\d+/\d+)", text)) and number == mixed[1] + mixed[2]:
            number = f"{mixed[1]}½" if mixed[2] == "1/2" else text
        hypotheses.append(Hypothesis(number, "numbers", likelihood))
    return hypotheses


def _merge_separators(numbers: dict[str, float]) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(float)
    for number, weight in numbers.items():
        totals[number.replace(",", ".")] += weight
    return totals


def _score_marks(tokens: dict[str, float]) -> list[Hypothesis]:
    """Symbols and crossed-out writing, which only the cell model knows."""
    hypotheses = []
    for token, probability in tokens.items():
        likelihood, rest = (
            _SOLE_READER_WEIGHT * probability**2,
            token.replace(line_models.STRUCK, ""),
        )
        if len(token) == 1 and (symbol := token.replace("0", "O")) in SYMBOLS:
            hypotheses.append(Hypothesis(symbol, "symbols", likelihood))
        elif token == line_models.STRUCK:
            hypotheses.append(Hypothesis("", "struck", likelihood))
        elif rest != token and NUMBERS.pattern.fullmatch(rest):
            hypotheses.append(Hypothesis(rest, "numbers", likelihood, is_corrected=True))
    return hypotheses


def _score_letters(
    tokens: dict[str, float], letters: dict[str, float], text: str
) -> list[Hypothesis]:
    # The cell model has no token for the letters that equal a digit or a mark.
    lookalikes = {"O": "0", "I": "1", "S": "5", "Z": "2", "X": "X"}
    has_letters, hypotheses = _sum_containing(tokens, line_models.LETTERS), []
    for letter, probability in letters.items():
        support = has_letters + 0.7 * tokens.get(lookalikes.get(letter, ""), 0) + _CELL_FLOOR
        likelihood = support * probability * (1 if letter[0] in _FREQUENT_LETTERS else 0.3)
        is_lowercase = text == letter.lower() and text in _DISTINCT_LOWERCASE
        hypotheses.append(Hypothesis(text if is_lowercase else letter, "letters", likelihood))
    return hypotheses
