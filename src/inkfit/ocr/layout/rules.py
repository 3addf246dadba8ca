"""The rules on a rectified page. They are evidence of cell boundaries, not a precondition."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import cv2
import numpy as np

from inkfit.imaging.geometry import UnionFind
from inkfit.imaging.ops import Array, label_regions
from inkfit.ocr.layout import constants

_MIN_DARKNESS, _FAINT_DARKNESS = 8, 30  # of 255
_MAX_INK_FRACTION = 0.6  # of a rule's pixels; a column of aligned 1s has more
_MIN_PATTERN_LINES = 8


class Rule(NamedTuple):
    position: float  # y of a horizontal rule, or x of a vertical one
    start: float
    end: float
    darkness: float

    @property
    def length(self) -> float:
        return self.end - self.start

    def compute_overlap(self, start: float, end: float) -> float:
        return max(min(self.end, end) - max(self.start, start), 0)


Boundary = list[Rule]  # the pieces of one rule; see `group_by_position`


class Rules(NamedTuple):
    horizontal: list[Rule]
    vertical: list[Rule]


def create_kernel(height: float, width: float) -> Array:
    """A rectangle with odd sides, for OpenCV's morphology."""
    return np.ones((int(height) | 1, int(width) | 1), np.uint8)


def estimate_paper(grey: Array, max_thickness: float) -> Array:
    """The page without its strokes."""
    return cv2.morphologyEx(grey, cv2.MORPH_CLOSE, create_kernel(max_thickness, max_thickness))


def compute_darkness(grey: Array, paper: Array) -> Array:
    """The fraction of the paper's light that each pixel lacks, which a shadow does not change."""
    return cv2.divide(cv2.subtract(paper, grey), paper.clip(40), scale=255)


def open_lines(image: Array, length: float, axis: int) -> Array:
    """Keep what runs for `length` along x (axis 0) or y (axis 1), with a one-pixel tolerance."""
    along, across = create_kernel(1, length), create_kernel(3, 1)
    along, across = (along.T, across.T) if axis else (along, across)
    spread = cv2.dilate(image, across)
    return cv2.morphologyEx(spread, cv2.MORPH_OPEN, along, borderValue=(0,))


def find_rules(darkness: Array, ink_mask: Array, runs: Array, height: float) -> Rules:
    """The rules of tables, without folds and the paper's own squares, which writing crosses.

    `runs` are the boxes, (N, 4), of symbols that nearly touch.
    """
    near_ink = cv2.dilate(ink_mask, create_kernel(5, 5))
    horizontal, _ = _find_pieces(darkness, near_ink, height)
    vertical, strokes = _find_pieces(cv2.transpose(darkness), cv2.transpose(near_ink), height)
    # The side of a box resembles a 1, but is taller, joins two rules and is as dark as they are.
    ys = np.array([piece.position for piece in horizontal] or [np.inf])
    min_darkness = 0.6 * np.median([piece.darkness for piece in horizontal] or 0)
    vertical += [
        stroke
        for stroke in strokes
        if stroke.length > constants.MAX_SYMBOL_HEIGHT * height
        and stroke.darkness > min_darkness
        and max(np.abs(ys - y).min() for y in (stroke.start, stroke.end))
        < constants.RULE_OFFSET * height
    ]
    vertical.sort()
    # A table may be drawn on squared paper, in darker lines.
    floor = _measure_squares(_join_pieces(vertical, height), runs, height) * 1.5 + _MIN_DARKNESS
    horizontal = _join_pieces([piece for piece in horizontal if piece.darkness > floor], height)
    vertical = [piece for piece in vertical if piece.darkness > floor]
    vertical = _join_pieces(vertical, height, [rule.position for rule in horizontal])

    def is_boundary(rule: Rule) -> bool:
        near_count = _find_crossed(runs, rule, -constants.CERTAIN_GAP * height).sum()
        crossed_count = _find_crossed(runs, rule, constants.TOUCHING_GAP * height).sum()
        is_clear = (
            rule.darkness > _FAINT_DARKNESS
            or rule.length > constants.MIN_FAINT_RULE_LENGTH * height
        )
        return bool(is_clear and crossed_count <= max(0.4 * near_count, 1))

    return Rules(horizontal, list(filter(is_boundary, vertical)))


def _find_crossed(boxes: Array, rule: Rule, inset: float) -> Array:
    left, top, right, bottom = boxes.T
    is_beside = (2 * rule.start < top + bottom) & (top + bottom < 2 * rule.end)
    is_crossed: Array = is_beside & (left + inset < rule.position) & (rule.position < right - inset)
    return is_crossed


def _measure_squares(vertical: list[Rule], runs: Array, height: float) -> float:
    """The darkness of the lines if the paper is squared, or else 0."""
    max_side = constants.MAX_BOX_SIDE * height
    lines = [rule for rule in vertical if rule.length > max_side]
    positions = [group[0].position for group in group_by_position(lines, height / 2)]
    if len(positions) < _MIN_PATTERN_LINES:
        return 0
    pitch, inset = np.percentile(np.diff(positions), 30), constants.TOUCHING_GAP * height
    is_wide = runs[:, 2] - runs[:, 0] > pitch
    if is_wide.sum() >= 3:
        is_crossed = np.any([_find_crossed(runs[is_wide], line, inset) for line in lines], axis=0)
        is_ignored = is_crossed.mean() > 0.4
    else:  # the writing fits the squares, but fills few of them
        is_ignored = len(positions) > 12 and len(runs) < 0.1 * sum(x.length for x in lines) / pitch
    return (
        float(np.median([line.darkness for line in lines]))
        if is_ignored and pitch < max_side
        else 0
    )


def _find_pieces(darkness: Array, near_ink: Array, height: float) -> tuple[list[Rule], list[Rule]]:
    """The horizontal lines that are not ink, and those that are."""
    blurred = cv2.blur(darkness, (5, 1))  # joins the dots of a dotted rule
    long = open_lines(blurred, constants.MIN_RULE_LENGTH * height, axis=0)[:, ::2]
    across = create_kernel(constants.MAX_RULE_THICKNESS * height + 4, 1)
    ridges = cv2.morphologyEx(long, cv2.MORPH_TOPHAT, across)
    floor = cv2.max(cv2.dilate(ridges, across) // 2, (long - ridges).clip(_MIN_DARKNESS))
    mask = ridges > floor
    count, labels, stats, centres = label_regions(mask)
    ink_fractions, means = (
        np.bincount(labels[mask], values[mask], count) / stats[:, 4].clip(1)
        for values in (near_ink[:, ::2], ridges)
    )
    pieces: tuple[list[Rule], list[Rule]] = [], []
    for index in np.argsort(centres[1:, 1]) + 1:
        left, _, width = (2 * stats[index, :3]).tolist()
        if width >= constants.MIN_RULE_LENGTH * height:
            is_ink = int(ink_fractions[index] > _MAX_INK_FRACTION)
            pieces[is_ink].append(Rule(centres[index, 1], left, left + width, means[index]))
    return pieces


def _join_pieces(pieces: list[Rule], height: float, stops: Sequence[float] = ()) -> list[Rule]:
    """Join collinear pieces, which are sorted by position, across short gaps.

    A gap from one of `stops` to another separates two boxes, and stays open.
    """
    sets = UnionFind(len(pieces))
    for index, piece in enumerate(pieces):
        for other_index in range(index + 1, len(pieces)):
            other = pieces[other_index]
            if other.position - piece.position > constants.RULE_OFFSET * height:
                break
            start, end = min(piece.end, other.end), max(piece.start, other.start)
            if end - start >= constants.RULE_GAP * height:
                continue
            tolerance = min((end - start) / 2, constants.RULE_OFFSET * height)
            if not all(
                any(abs(stop - edge) < tolerance for stop in stops) for edge in (start, end)
            ):
                sets.union(index, other_index)
    return sorted(merge_rules([pieces[index] for index in group]) for group in sets.get_groups())


def merge_rules(rules: Sequence[Rule]) -> Rule:
    positions, starts, ends, darkness = np.array(rules).T
    position, mean = np.average([positions, darkness], axis=1, weights=ends - starts).tolist()
    return Rule(position, float(starts.min()), float(ends.max()), mean)


def get_position(boundary: Boundary) -> float:
    return merge_rules(boundary).position


def group_by_position(rules: Iterable[Rule], height: float) -> list[Boundary]:
    """Group the pieces of each boundary, a double rule's too, in order."""
    groups: list[Boundary] = []
    for rule in sorted(rules):
        if not groups or rule.position - groups[-1][0].position > constants.MIN_CELL_SIDE * height:
            groups.append([])
        groups[-1].append(rule)
    return groups


def compute_coverage(rules: Sequence[Rule], start: float, end: float) -> float:
    """The fraction of the interval that at least one of `rules` covers."""
    covered, cursor = 0.0, start
    for rule in sorted(rules, key=lambda rule: rule.start):
        covered += rule.compute_overlap(cursor, end)
        cursor = max(cursor, rule.end)
    return covered / max(end - start, 1)
