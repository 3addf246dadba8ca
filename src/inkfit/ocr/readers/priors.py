"""What the rest of a column says about a cell: its kind, and the format of its numbers."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from inkfit.imaging.ops import Array
from inkfit.ocr.readers.hypotheses import Hypothesis

KINDS = ("numbers", "letters", "text", "symbols")

_USUAL_SHARES = np.array([0.75, 0.07, 0.12, 0.06])
_MIN_SHARES = np.array([0.02, 0.01, 0.06, 0.06])  # such as a word or a dash for an absence
_USUAL_WEIGHT = 1.5  # in cells
_LOST_SEPARATOR_RATE = 0.3
_STRUCK_SHARE = 0.15
_LOOSE_CORRECTION_WEIGHT = 0.1  # outside a table, a crossed-out digit is more often a barred 7
_USUAL_NUMBER = re.compile(r"[-+]?\d*([.,/]\d+)?[%½]?")  # unlike dates and ranges


@dataclass(frozen=True)
class ColumnPrior:
    """The statistics of a column, or of any other group of crops."""

    shares: Array  # of KINDS
    formats: tuple[Counter[str], ...] = ()  # of its numbers, for each aspect in `_get_format`

    @classmethod
    def fit(
        cls,
        cells: Sequence[Sequence[Hypothesis]],
        usual_shares: Array = _USUAL_SHARES,
        stated_kind: str | None = None,
    ) -> Self:
        cells = [cell for cell in cells if cell]
        sums = [[sum(h.likelihood for h in cell if h.kind == k) for k in KINDS] for cell in cells]
        likelihoods, shares = np.reshape(sums, (-1, len(KINDS))) + 1e-12, usual_shares
        for _ in range(20):  # expectation-maximization: each cell's kind depends on the shares
            joint: Array = likelihoods * shares
            counts: Array = (joint / joint.sum(axis=1, keepdims=True)).sum(axis=0)
            shares = (counts + _USUAL_WEIGHT * usual_shares) / (len(cells) + _USUAL_WEIGHT)
        if stated_kind is not None:
            shares = np.where(np.array(KINDS) == stated_kind, 1.0, 0)
        best = [max(cell, key=cls(shares).score) for cell in cells]
        formats = [_get_format(h.text) for h in best if h.kind == "numbers"]
        return cls(shares, tuple(map(Counter, zip(*formats, strict=True))))

    def restore_separators(self, hypotheses: Sequence[Hypothesis]) -> list[Hypothesis]:
        """In a column of decimals, a whole number may have lost its point, or read it as a 1."""
        if not self.formats:
            return []
        (rest, count), separators = self.formats[1].most_common(1)[0], self.formats[2]
        if not re.fullmatch(r"\.0+", rest) or count < max(self.formats[1].total() / 2, 3):
            return []
        separator, index = "," if separators[","] > count / 2 else ".", 1 - len(rest)
        return [
            hypothesis._replace(
                text=whole + separator + hypothesis.text[index:],
                likelihood=_LOST_SEPARATOR_RATE * hypothesis.likelihood,
            )
            for hypothesis in hypotheses
            if hypothesis.kind == "numbers" and re.fullmatch(rf"-?\d{{{-index},}}", hypothesis.text)
            for whole in dict.fromkeys(
                [hypothesis.text[:index], hypothesis.text[:index].removesuffix("1")]
            )
        ]

    def score(self, hypothesis: Hypothesis) -> float:
        """Its posterior probability, up to a factor that is constant for the cell."""
        text, kind = hypothesis.text, hypothesis.kind
        if kind not in KINDS:
            return _STRUCK_SHARE * hypothesis.likelihood
        share = float(self.shares[KINDS.index(kind)])
        # A stated kind has all shares, and leaves little to the others.
        floor = _MIN_SHARES[KINDS.index(kind)] * (1 if share or text in "/-" else 1e-3)
        weight = share**2 if text == "O" and kind == "symbols" else max(share, floor)
        if kind == "numbers":
            if text == "0":  # only the column tells it from O
                weight *= (1.01 - self.shares[KINDS.index("symbols")]) ** 2
            if hypothesis.is_corrected and not self.formats:
                weight *= _LOOSE_CORRECTION_WEIGHT
            weight *= 1 if _USUAL_NUMBER.fullmatch(text) else 0.15
            for counts, value, power in zip(
                self.formats, _get_format(text), (0.4, 0.9, 0.5), strict=False
            ):
                count = max(counts[value] - 0.5, 0.4)  # one number may be its own only example
                weight *= (count / max(max(counts.values()) - 0.5, 0.4)) ** power
        return float(weight * hypothesis.likelihood)


def _get_format(number: str) -> tuple[str, str, str]:
    """The layout of its whole part, that of the rest, and whether its separator is a comma."""
    whole, rest = re.split(r"(?![-+\d])", re.sub(r"\d", "0", number), maxsplit=1)
    return whole, rest.replace(",", "."), "," * ("," in rest)
