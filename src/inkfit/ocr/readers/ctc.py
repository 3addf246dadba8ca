"""Decoding a CTC model's output, (steps, 1 + symbols), whose first column is the blank."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby

import numpy as np

from inkfit.imaging.ops import Array

_BEAM_WIDTH = 24
_MIN_PROBABILITY = 2e-4  # of a symbol at one step


def decode_beam_search(steps: Array, symbols: Sequence[str]) -> dict[str, float]:
    """The most probable texts, each with the sum over its paths."""
    beam = {("", ""): 1.0}  # by the text so far and the last step's symbol
    for step in steps:
        indices = np.flatnonzero(step > _MIN_PROBABILITY).tolist()
        choices = [(symbols[index - 1] if index else "", float(step[index])) for index in indices]
        grown: dict[tuple[str, str], float] = defaultdict(float)
        for (text, last), probability in beam.items():
            for symbol, factor in choices:  # a repeat with no blank between is one symbol
                grown[text if symbol == last else text + symbol, symbol] += probability * factor
        beam = dict(sorted(grown.items(), key=lambda item: -item[1])[:_BEAM_WIDTH])
    totals: dict[str, float] = defaultdict(float)
    for (text, _), probability in beam.items():
        totals[text] += probability
    return dict(totals)


def decode_greedy(steps: Array, symbols: Sequence[str]) -> tuple[str, float]:
    """The best path's text, and the probability that all of its characters are correct."""
    pairs = zip(steps.argmax(1).tolist(), steps.max(1).tolist(), strict=True)
    runs = groupby(pairs, lambda pair: pair[0])
    characters = [(symbols[index - 1], max(p for _, p in run)) for index, run in runs if index]
    text = "".join(character for character, _ in characters).strip()
    return text, float(np.prod([p for c, p in characters if c != " "])) if text else 0.0
