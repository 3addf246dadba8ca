"""A table's row boundaries: its horizontal rules, and the spacing of its lines."""

from itertools import compress

import numpy as np

from inkfit.imaging.ops import Array
from inkfit.ocr.layout import constants
from inkfit.ocr.layout.columns import find_index
from inkfit.ocr.layout.rules import Boundary, compute_coverage, get_position
from inkfit.ocr.layout.words import Line, get_level


def find_row_boundaries(
    lines: list[Line],
    rules: list[Boundary],
    vertical: list[Boundary],
    xs: list[float],
    height: float,
) -> list[float]:
    lines, positions = _resolve_crossings(_remove_minor_lines(lines, height), rules, xs, height)
    levels = np.array(list(map(get_level, lines)))
    bands = np.searchsorted(positions, levels)
    steps, band_steps = np.diff(levels), np.diff(bands)
    is_ruled = (band_steps == 1).sum() >= 3
    pitch = float(np.median(steps[band_steps == 1] if is_ruled else steps)) if len(steps) else 0
    columns = [_get_columns(line, xs) for line in lines]
    is_double_spaced = len(steps) > 3 and np.mean(band_steps == 1) < 0.2 < np.mean(band_steps == 2)

    def is_boxed(top: float, bottom: float) -> bool:
        """Whether vertical rules make it a row of cells, even if it is empty."""
        count = sum(compute_coverage(boundary, top, bottom) > 0.6 for boundary in vertical)
        return count >= max(len(vertical) / 2, 2) and not is_double_spaced

    skip_counts = np.rint(steps / max(pitch, 1)) - 1
    # Frequent gaps separate groups of rows.
    keeps_gaps = (skip_counts > 0).sum() <= len(steps) / 6
    ys: list[float] = []
    first = 0  # the first line of the current row
    for index, step in enumerate(steps):
        between, boundary_count = positions[bands[index] : bands[index + 1]], len(ys)
        is_multiple = abs(step / pitch - skip_counts[index] - 1) < 0.2 < skip_counts[index]
        if between and is_boxed(between[0], between[-1]):
            ys += between
        elif index and keeps_gaps and is_multiple:
            count = int(skip_counts[index]) + 1
            ys += (levels[index] + step * (np.arange(count) + 0.5) / count).tolist()
        elif between and step > 0.5 * pitch:
            ys.append(min(between, key=lambda y: abs(y - levels[index] - step / 2)))
        else:
            # Two full lines are two rows, even with a correction between them. A heading may wrap.
            is_full = len(columns[first] & columns[index + 1]) >= max(len(xs) // 2, 2)
            min_step = 0 if columns[index] & columns[index + 1] else height
            is_distant = step > max(constants.MAX_WRAPPED_PITCH * pitch, min_step)
            if is_distant or (is_full and not (first == 0 and positions and index < 2)):
                ys.append(float(levels[index] + step / 2))
        first = index + 1 if len(ys) > boundary_count else first
    above, below = positions[: bands[0]], positions[bands[-1] :]
    above = [y for y in above if y == above[-1] or is_boxed(y, above[above.index(y) + 1])]
    below = [y for y in below if y == below[0] or is_boxed(below[below.index(y) - 1], y)]
    margin = max(pitch / 2, height)
    return [*(above or [levels[0] - margin]), *ys, *(below or [levels[-1] + margin])]


def _get_columns(line: Line, xs: list[float]) -> set[int]:
    return {find_index(xs, word.x) for word in line}


def _resolve_crossings(
    lines: list[Line], rules: list[Boundary], xs: list[float], height: float
) -> tuple[list[Line], list[float]]:
    """A rule through a full line is a strike-through; a few words on a rule are misplaced."""
    positions = np.array(list(map(get_position, rules)))
    levels = np.array(list(map(get_level, lines)))[:, None]
    crosses = np.abs(levels - positions) < constants.RULE_OFFSET * height
    counts = np.array([len(_get_columns(line, xs)) for line in lines])
    is_full = counts > counts.max() / 2
    is_kept = is_full | ~crosses.any(axis=1)
    return list(compress(lines, is_kept)), positions[~crosses[is_full].any(axis=0)].tolist()


def _remove_minor_lines(lines: list[Line], height: float) -> list[Line]:
    """Omit superscripts, corrections and the stray words of a curved row, which make no row."""
    levels = np.array(list(map(get_level, lines)))
    areas = np.array([sum(word.width * word.height for word in line) for line in lines])
    is_near = np.abs(levels - levels[:, None]) < constants.MAX_MINOR_LINE_OFFSET * height
    is_minor: Array = (is_near & (areas[:, None] < 0.4 * areas)).any(axis=1)
    if len(lines) > 3:  # a stray mark between two adjacent rows would join them
        max_span = constants.MAX_ADJACENT_PITCH * np.median(np.diff(levels))
        is_small = areas[1:-1] < 0.4 * np.minimum(areas[:-2], areas[2:])
        is_minor[1:-1] |= is_small & (levels[2:] - levels[:-2] < max_span)
    return [line for line, flag in zip(lines, is_minor, strict=True) if not flag]
