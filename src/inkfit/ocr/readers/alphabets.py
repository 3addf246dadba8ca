"""Restricting PP-OCR's output to a number or to a grade."""

import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from inkfit.imaging.ops import Array
from inkfit.ocr.readers.ctc import decode_beam_search
from inkfit.ocr.readers.recogniser import get_characters

_LOOKALIKE_WEIGHT = 0.5  # of a look-alike's probability, which counts for the symbol


@dataclass(frozen=True, eq=False)
class Alphabet:
    symbols: dict[str, str]  # each with the characters that the recognizer mistakes it for
    pattern: re.Pattern[str]  # the valid texts

    def decode(self, steps: Array) -> dict[str, float]:
        """The most probable valid texts of the recognizer's `steps`."""
        columns, weights = self._projection
        texts = decode_beam_search(steps[:, columns] @ weights, list(self.symbols))
        return {text: p for text, p in texts.items() if self.pattern.fullmatch(text)}

    def has_only_lookalikes(self, text: str) -> bool:
        """Whether the recognizer may give `text` for a valid one, as it gives 人 for 1."""
        known = "".join([*self.symbols, *self.symbols.values()])
        return all(character in known for character in text)

    @cached_property
    def _projection(self) -> tuple[list[int], Array]:
        """The recognizer's outputs that count, and a matrix that maps them to the symbols."""
        columns = {character: index for index, character in enumerate(["", *get_characters()])}
        entries = [("", 0, 1.0), (" ", 0, 1.0)]
        for index, (symbol, lookalikes) in enumerate(self.symbols.items(), 1):
            entries += [(symbol, index, 1.0)]
            # A look-alike that is a symbol too, as a slash is beside 1, is more likely itself.
            entries += [
                (c, index, _LOOKALIKE_WEIGHT ** (1 + (c in self.symbols))) for c in lookalikes
            ]
        entries = [entry for entry in entries if entry[0] in columns]
        weights = np.zeros((len(entries), 1 + len(self.symbols)), np.float32)
        for row, (_, index, weight) in enumerate(entries):
            weights[row, index] = weight
        return [columns[character] for character, *_ in entries], weights


NUMBERS = Alphabet(
    {
        "0": "OoDQ○〇°。ОоΟοøØ口",
        "1": "7lI|i!/\\丨∧ΛλA人入()[]∣Ⅰ",
        "2": "Zzαa乙²",
        "3": "Зз了ʒ³}",
        "4": "YyuhH",
        "5": "Ss",
        "6": "bGб",
        "7": "T>フ子干于",
        "8": "B&γ",
        "9": "gqaJ",
        ".": "·•．。、'`-",
        ",": "，、",
        "-": "−–—一_~－",
        "+": "＋十t",
        "/": "／",
        "%": "％",
        ":": "：",
        "½": "kKhr%¼",
    },
    re.compile(r"[-+]?(\d+([.,]\d+)*|\.\d+)(/\d+([.,]\d+)?|%)?|\d*½|\d+([-:]\d+)+|\d+/\d+/\d+"),
)

_CAPITALS = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"

_LIKE_CAPITALS = {
    "A": "АΑ4",
    "B": "8ßβВ3",
    "C": "e(<С匚已己ℓL",
    "D": "0",
    "G": "6a",
    "I": "1l|",
    "O": "0○〇",
    "S": "5",
    "X": "×",
    "Z": "2",
}

LETTERS = Alphabet(
    {capital: capital.lower() + _LIKE_CAPITALS.get(capital, "") for capital in _CAPITALS}
    | {sign: NUMBERS.symbols[sign] for sign in "+-"}
    | {"0": ""},
    re.compile(r"[A-Z][-+]?|[A-D]0"),  # Korean grades run A+, A0, A-
)
