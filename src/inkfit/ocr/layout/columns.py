"""A table's column boundaries: its vertical rules, and the gutters between its words."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from inkfit.imaging.ops import Array
from inkfit.ocr.layout import constants
from inkfit.ocr.layout.rules import Boundary, get_position
from inkfit.ocr.layout.words import Line, Word

_CUT_WEIGHT = 2  # a word that a gutter cuts outweighs this many gaps that it runs through


def find_column_boundaries(lines: list[Line], rules: list[Boundary], height: float) -> list[float]:
    """The positions of the vertical `rules`, and of the gutters between and beside them."""
    positions = list(map(get_position, rules))
    gutters, usual_width = [], np.median(np.diff(positions)) if len(positions) > 3 else np.inf
    for left, right in pairwise([-np.inf, *positions, np.inf]):
        parts = [part for line in lines if (part := [w for w in line if left < w.x < right])]
        is_enclosed = bool(np.isfinite(right - left))
        lacks_rule = is_enclosed and abs((right - left) / usual_width - 2) < 0.25
        min_gap = (
            constants.RULED_COLUMN_GAP if is_enclosed and not lacks_rule else constants.COLUMN_GAP
        )
        gutters += _find_gutters(parts, min_gap * height, height, is_enclosed)
    return sorted(positions + gutters)


def _find_gutters(
    lines: list[Line], min_gap: float, height: float, is_enclosed: bool
) -> list[float]:
    """Greedily choose the positions that lie in more gaps between words than they cut words."""
    spans_by_line = [get_spans(line, min_gap) for line in lines]
    # The index of the span after each gap.
    indices = np.flatnonzero([i > 0 for line in spans_by_line for i in range(len(line))])
    if not len(indices):
        return []
    spans = np.concatenate(spans_by_line)
    widths = (spans[:, 1] - spans[:, 0]) / height
    # Handwritten columns are staggered, so a gutter may overlap a word's edge.
    margins = np.minimum(widths / 3, 0 if is_enclosed else constants.TOUCHING_GAP) * height
    cores = spans + margins[:, None] * [1, -1]
    gaps = np.column_stack([cores[indices - 1, 1], cores[indices, 0]])
    xs = np.arange(gaps.min(), gaps.max(), height / 8)
    # A span that is much wider than the others holds several numbers, and so has no veto.
    max_width = max(2 * float(np.median(widths)), constants.MIN_CROWDED_WIDTH)
    is_number = widths < min(max_width, constants.MAX_NUMBER_WIDTH)
    cut_counts = _CUT_WEIGHT * _count_covering(spans if is_enclosed else cores[is_number], xs)
    min_votes = max(0.6 * len(lines), 3) if is_enclosed else min(max(0.4 * len(lines), 2), 3)
    gutters = []
    while len(gaps) and (votes := _count_covering(gaps, xs) - cut_counts).max() >= min_votes:
        start = int(votes.argmax())
        width = int(np.append(votes[start:] == votes[start], False).argmin())
        gutters.append(x := float(xs[start + width // 2]))
        gaps = gaps[(x <= gaps[:, 0]) | (gaps[:, 1] < x)]
    if is_enclosed:
        return sorted(gutters)
    # A note in the margin gets a column of its own.
    is_note = np.isin(cores[:, 0], gaps[:, 1]) & (spans[:, 0] > np.percentile(spans[:, 1], 90))
    if is_note.any() and spans[is_note].min() - spans[~is_note].max() > min_gap:
        gutters.append(float(spans[is_note].min() - min_gap))
    return _fit_to_headings(sorted(gutters), spans_by_line)


def _fit_to_headings(
    gutters: list[float], spans_by_line: list[list[tuple[int, int]]]
) -> list[float]:
    """Remove each column of a few stray words, and add an empty one under each spare heading."""
    headings, *body = spans_by_line
    spans = np.reshape([span for line in body for span in line], (-1, 2))
    for right in gutters[1:]:
        left, centres = gutters[gutters.index(right) - 1], spans.mean(axis=1)
        has_heading = len(headings) == len(gutters) + 1
        if not has_heading and ((left < centres) & (centres < right)).sum() < max(len(body) / 8, 2):
            gutters.remove([left, right][_count_covering(spans, np.array([left, right])).argmax()])
    for gutter in list(gutters):  # two columns that no line fills both of are one
        index = gutters.index(gutter)
        filled = (np.searchsorted(gutters, np.mean(line, axis=1)) for line in spans_by_line)
        if not any(index in columns and index + 1 in columns for columns in filled):
            gutters.remove(gutter)
    spare = [(a, b) for a, b in headings if not ((spans[:, 0] < b) & (a < spans[:, 1])).any()]
    columns = [np.searchsorted(gutters, h).tolist() for h in headings if h not in spare]
    is_one_each = all(a == b for a, b in columns) and len({a for a, _ in columns}) == len(columns)
    if not (spare and is_one_each and len(columns) >= max(len(gutters), 2)):
        return gutters
    for previous, heading in pairwise(headings):
        if previous in spare or heading in spare:
            gutters = [x for x in gutters if not previous[0] < x < heading[1]]
    for previous, heading in pairwise(headings):
        if previous in spare or heading in spare:
            gutters.append((previous[1] + heading[0]) / 2)
    return sorted(gutters)


def get_spans(line: Line, min_gap: float) -> list[tuple[int, int]]:
    whole = Word.merge(line)
    return [word.box[::2] for word in whole.split(whole.gaps > min_gap)]


def _count_covering(spans: Array, xs: Array) -> Array:
    lefts, rights = np.sort(spans, axis=0).T
    counts: Array = np.searchsorted(lefts, xs) - np.searchsorted(rights, xs)
    return counts


def split_at_boundaries(word: Word, xs: Sequence[float], height: float) -> list[Word] | None:
    """Split the numbers of a crowded row, or return None if `word` really spans columns."""
    margin = constants.SNAP_DISTANCE * height
    crossed = [x for x in xs if word.box[0] + margin < x < word.box[2] - margin]
    if not crossed:
        return [word]
    distances = np.abs(word.boxes[1:, 0] - word.gaps / 2 - np.array(crossed)[:, None])
    if not (distances < margin).any(axis=1).all():
        return None
    indices = np.where(distances < margin, word.gaps - 0.1 * distances, -np.inf).argmax(axis=1)
    is_boundary, usual_gap = np.isin(range(len(word.gaps)), indices), np.median(word.gaps[indices])
    # Prose has gaps near some boundaries by chance, but has as many elsewhere.
    rival_count = (word.gaps[~is_boundary] > 0.8 * usual_gap).sum()
    is_clear = (
        usual_gap > constants.WORD_GAP * height / len(crossed)
        and rival_count <= len(crossed) // 1.2
    )
    return word.split(is_boundary) if is_clear else None


def add_outer_boundaries(
    inner: list[float], centres: list[float], spans: Array, height: float
) -> list[float]:
    """Enclose the words that lie beyond the first or the last boundary."""
    margin = constants.WORD_GAP * height
    first = [] if inner and inner[0] < min(centres) else [float(spans.min() - margin)]
    last = [] if inner and inner[-1] > max(centres) else [float(spans.max() + margin)]
    return first + inner + last


def find_index(boundaries: list[float], value: float) -> int:
    return int(np.searchsorted(boundaries[1:-1], value))
