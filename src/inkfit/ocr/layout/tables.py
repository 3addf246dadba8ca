"""Dividing a page's words among its tables. The rest are lines."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from inkfit.imaging.geometry import UnionFind, union_boxes
from inkfit.ocr.layout import constants
from inkfit.ocr.layout.columns import find_column_boundaries, get_spans, split_at_boundaries
from inkfit.ocr.layout.grid import WordGrid, build_grid
from inkfit.ocr.layout.rules import (
    Boundary,
    Rule,
    Rules,
    compute_coverage,
    get_position,
    group_by_position,
    merge_rules,
)
from inkfit.ocr.layout.words import Line, Word, find_lines, get_level, split_phrases

_MIN_ROW_COUNT = 3  # without rules
_MIN_FILLED_FRACTION = 0.4  # of the cells; scattered numbers fill fewer
_MIN_RULE_COVERAGE = 0.35  # of a table's width or height
_MAX_IRREGULAR_RULE_COUNT = 12  # in a small form, a rule in one row makes a column
_MAX_STRAY_DISTANCE, _MAX_STRAY_STRENGTH = 0.55, 0.45  # of the median among a table's rules


def find_tables(
    words: list[Word], rules: Rules, height: float
) -> tuple[list[WordGrid], list[Line]]:
    """The tables, and the lines outside them."""
    grids = []
    for network in _find_networks(rules, height):
        for top, bottom in _split_sections(network, height):
            lines = _select_lines(words, network, top, bottom, height)
            if sum(map(len, lines)) < 2:
                continue
            horizontal, vertical = _select_boundaries(lines, network, height, (top, bottom))
            grid = build_grid(lines, horizontal, vertical, height)
            if len(grid.xs) < 2 * len(vertical):  # or else they are a notebook's margins and spine
                grids.append(grid)
                used = {word for line in lines for word in line}
                words = [word for word in words if word not in used]
    other_lines = find_lines(words, height)
    for block in _split_blocks(other_lines, grids):
        for lines in _find_aligned_lines(block, rules, height):
            grid = build_grid(lines, *_select_boundaries(lines, rules, height, None), height)
            is_filled = np.array([[bool(cell) for cell in row] for row in grid.cells])
            row_count = (is_filled.sum(axis=1) > 1).sum()
            if row_count >= _MIN_ROW_COUNT and is_filled.mean() >= _MIN_FILLED_FRACTION:
                grids.append(grid)
                other_lines = [line for line in other_lines if line not in lines]
    return grids, other_lines


def _select_boundaries(
    lines: list[Line], rules: Rules, height: float, extent: tuple[float, float] | None
) -> tuple[list[Boundary], list[Boundary]]:
    """The horizontal and the vertical rules that run along enough of the table.

    `extent` is the top and the bottom of a ruled table.
    """
    left, top, right, bottom = union_boxes(word.box for line in lines for word in line)
    start, end = extent or (top, bottom)
    margin = constants.JUNCTION_DISTANCE * height
    horizontal = [
        boundary
        for boundary in group_by_position(rules.horizontal, height)
        if min(start, top) - margin < get_position(boundary) < max(end, bottom) + margin
        and compute_coverage(boundary, left, right) > _MIN_RULE_COVERAGE
    ]
    ys = np.array([get_position(boundary) for boundary in horizontal] or [np.inf])

    def is_anchored(rule: Rule) -> bool:
        """Whether it runs from one horizontal rule to another, as under a merged cell."""
        is_inside = rule.compute_overlap(start, end) > constants.MIN_RULE_LENGTH * height
        distance = max(float(np.abs(ys - y).min()) for y in (rule.start, rule.end))
        return is_inside and distance < margin / 2

    overlapping = [rule for rule in rules.vertical if rule.compute_overlap(start, end) > height]
    candidates = [
        boundary
        for boundary in group_by_position(overlapping, height)
        if extent or left < get_position(boundary) < right
    ]
    min_coverage = _MIN_RULE_COVERAGE if extent else 0.6
    vertical = [b for b in candidates if compute_coverage(b, start, end) > min_coverage]
    if extent and max(len(ys), len(vertical)) < _MAX_IRREGULAR_RULE_COUNT:
        vertical = [b for b in candidates if b in vertical or any(map(is_anchored, b))]
    horizontal, vertical = (
        _remove_strays(horizontal),
        _remove_margins(_remove_strays(vertical), height),
    )
    for index, step in (0, 1), (-1, -1):  # a frame or a margin beside the table encloses no column
        while len(vertical) > 2:
            low, high = sorted(map(get_position, (vertical[index], vertical[index + step])))
            coverages = [compute_coverage(boundary, low, high) for boundary in horizontal]
            usual_width = np.median(np.diff(list(map(get_position, vertical))))
            is_column = np.median(coverages or 1) > 0.7 and high - low > usual_width / 3
            if is_column or any(low < word.x < high for line in lines for word in line):
                break
            del vertical[index]
    return horizontal, vertical


def _remove_strays(boundaries: list[Boundary]) -> list[Boundary]:
    """Omit each weak line, such as a crease, that lies too close to a stronger one."""
    if len(boundaries) < 4:
        return boundaries
    strengths = np.array([sum(r.darkness * r.length for r in rules) for rules in boundaries])
    steps = np.diff(list(map(get_position, boundaries)))
    strays = {
        index + int(strengths[index + 1] < strengths[index])
        for index in np.flatnonzero(steps < _MAX_STRAY_DISTANCE * np.median(steps)).tolist()
        if strengths[index : index + 2].min() < _MAX_STRAY_STRENGTH * np.median(strengths)
    }
    return [boundary for index, boundary in enumerate(boundaries) if index not in strays]


def _remove_margins(vertical: list[Boundary], height: float) -> list[Boundary]:
    """Of two rules with no room for a column between them, omit the longer: a notebook's margin."""
    if len(vertical) < 4:
        return vertical
    rules = list(map(merge_rules, vertical))
    steps = np.diff([rule.position for rule in rules])
    max_step = min(constants.MIN_COLUMN_WIDTH * height, float(np.median(steps)) / 3)
    margins = {
        index + int(rules[index + 1].length > rules[index].length)
        for index in np.flatnonzero(steps < max_step).tolist()
    }
    return [boundary for index, boundary in enumerate(vertical) if index not in margins]


def _find_networks(rules: Rules, height: float) -> list[Rules]:
    """The sets of rules that meet one another, and enclose at least two columns."""
    horizontal, vertical = (np.reshape(side, (-1, 4)) for side in rules)
    margin = constants.JUNCTION_DISTANCE * height
    y, left, right = horizontal.T[:3, :, None]
    x, top, bottom = vertical.T[:3]
    meets = (left - margin < x) & (x < right + margin) & (top - margin < y) & (y < bottom + margin)
    meets &= (meets.sum(axis=0) >= 2) & (meets.sum(axis=1, keepdims=True) >= 2)
    sets = UnionFind(len(horizontal) + len(vertical))
    for row, column in np.argwhere(meets).tolist():
        sets.union(row, len(horizontal) + column)
    networks = [
        Rules(
            [rules.horizontal[index] for index in group if index < len(horizontal)],
            [
                rules.vertical[index - len(horizontal)]
                for index in group
                if index >= len(horizontal)
            ],
        )
        for group in sets.get_groups()
    ]
    networks = [
        network
        for network in networks
        if len(group_by_position(network.vertical, height)) >= 3
        and len(group_by_position(network.horizontal, height)) >= 2
    ]
    return sorted(networks, key=lambda network: sum(rule.length for rule in network.vertical))[::-1]


def _split_sections(network: Rules, height: float) -> Iterator[tuple[float, float]]:
    """Yield the top and bottom of each table in a form whose parts have different columns."""
    ys = [get_position(boundary) for boundary in group_by_position(network.horizontal, height)]
    top = min(ys[0], float(np.median([rule.start for rule in network.vertical])))
    xs, starts, ends, _ = np.array(network.vertical).T
    margin = constants.JUNCTION_DISTANCE * height
    for y, next_y in pairwise(ys[1:]):
        # A band with no columns, such as a title, may lie between the two tables.
        is_above, is_below = starts < y - margin, ends > y + margin
        ending = xs[is_above & (np.abs(ends - y) <= margin)]
        starting = xs[(starts >= y - margin) & (starts <= next_y + margin)]
        # A dark row interrupts the rules, which then continue at the same positions.
        continues = np.abs(ending[:, None] - starting) < constants.RULE_OFFSET * height
        ending_count, starting_count = (int((~continues.any(axis)).sum()) for axis in (1, 0))
        inner_count = (is_above & is_below).sum() + continues.any(axis=1).sum() - 2
        if min(ending_count, starting_count) >= 2 and ending_count + starting_count > inner_count:
            yield top, y
            top = y
    yield top, max(ys[-1], float(np.median([rule.end for rule in network.vertical])))


def _select_lines(
    words: list[Word], network: Rules, top: float, bottom: float, height: float
) -> list[Line]:
    """The lines between `top` and `bottom`, and the rows that continue the table beyond them."""
    left, right = np.median([(rule.start, rule.end) for rule in network.horizontal], axis=0)
    xs = [rule.position for rule in network.vertical]
    words = [word for word in words if min(left, *xs) < word.x < max(right, *xs)]
    lines = find_lines([word for word in words if top < word.y < bottom], height)
    if len(lines) < 2:
        return lines
    _, vertical = _select_boundaries(lines, network, height, (top, bottom))
    xs = find_column_boundaries(lines, vertical, height)
    pitch = float(np.median(np.diff(list(map(get_level, lines)))))
    ys = [rule.position for rule in network.horizontal]
    above = find_lines([word for word in words if word.y <= top <= min(ys) + height], height)
    below = find_lines([word for word in words if word.y >= bottom >= max(ys) - height], height)
    for candidates, edge, index in ((above[::-1], top, 0), (below, bottom, -1)):
        for line in candidates:
            phrases = split_phrases(line)
            is_near = abs(get_level(line) - edge) < (constants.MAX_EXTENSION_PITCH - 0.5) * pitch
            crosses = any(p.box[0] + height < x < p.box[2] - height for p in phrases for x in xs)
            if not is_near or crosses or len(phrases) < (2 if index == 0 else 1):
                break
            lines.insert(len(lines) if index else 0, line)
            edge = get_level(line) + (pitch / 2 if index else -pitch / 2)
    return lines


def _split_blocks(lines: list[Line], grids: list[WordGrid]) -> Iterator[list[Line]]:
    """Yield runs of lines with neither a large gap nor a ruled table between them."""
    levels = list(map(get_level, lines))
    steps, start = np.diff(levels), 0
    for index, step in enumerate(steps):
        pitch = np.median(steps[max(index - 3, 0) : index + 4])
        has_table = any(levels[index] < g.ys[0] and g.ys[-1] < levels[index + 1] for g in grids)
        if has_table or step > constants.MAX_ROW_PITCH * pitch:
            yield lines[start : index + 1]
            start = index + 1
    yield lines[start:]


def _find_aligned_lines(lines: list[Line], rules: Rules, height: float) -> Iterator[list[Line]]:
    """Yield runs of lines in columns. Each grows from its fullest line until it meets prose."""
    counts = [
        sum(right - left < constants.MAX_NUMBER_WIDTH * height for left, right in spans)
        * (len(spans) > 1)
        + (len(spans) > 1)
        for spans in (get_spans(line, constants.COLUMN_GAP * height) for line in lines)
    ]
    if np.count_nonzero(counts) < _MIN_ROW_COUNT - 1 or len(lines) < _MIN_ROW_COUNT:
        return
    seed = int((np.convolve(counts, np.ones(3), "same") + 2 * np.array(counts)).argmax())
    start, end = max(seed - 2, 0), seed + 3
    for _ in range(2):  # more lines give better columns
        vertical = _select_boundaries(lines[start:end], rules, height, None)[1]
        xs = find_column_boundaries(lines[start:end], vertical, height)
        is_prose = [_is_prose(line, xs, height) for line in lines]
        start = max((index + 1 for index in range(seed) if is_prose[index]), default=0)
        end = next((i for i in range(seed + 1, len(lines)) if is_prose[i]), len(lines))
    while not counts[start]:  # a lone word starts no table
        start += 1
    yield from _find_aligned_lines(lines[:start], rules, height)
    if xs and end - start >= _MIN_ROW_COUNT and np.count_nonzero(counts[start:end]) >= 2:
        yield lines[start:end]
    yield from _find_aligned_lines(lines[end:], rules, height)


def _is_prose(line: Line, xs: list[float], height: float) -> bool:
    """Whether phrases that span columns are much of the line."""
    whole = Word.merge(line)
    phrases = whole.split(whole.gaps > constants.COLUMN_GAP * height)
    # The numbers of a crowded row fill it from side to side.
    is_full = np.ptp(np.searchsorted(xs, whole.box[::2])) >= 0.8 * len(xs)
    parts = [split_at_boundaries(phrase, xs, height) for phrase in phrases]
    width = sum(
        phrase.width
        for phrase, words in zip(phrases, parts, strict=True)
        if words is None or (len(words) > 2 and not is_full)
    )
    return width > max(constants.MIN_PROSE_WIDTH * height, 0.5 * sum(p.width for p in phrases))
