"""Axis-aligned boxes, their grouping into lines, and a union-find."""

from collections.abc import Iterable, Sequence

import numpy as np

from inkfit.imaging.ops import Array

Box = tuple[int, int, int, int]  # left, top, right, bottom; right and bottom are exclusive


def union_boxes(boxes: Iterable[Sequence[int]] | Array) -> Box:
    """The smallest box that contains all `boxes`."""
    rows = boxes.tolist() if isinstance(boxes, np.ndarray) else boxes
    left, top, right, bottom = zip(*rows, strict=True)
    return min(left), min(top), max(right), max(bottom)


def compute_box_distances(boxes: Array, other_boxes: Array) -> Array:
    """The Euclidean distances between two broadcastable arrays of boxes; 0 where they overlap."""
    gaps = np.maximum(boxes[..., :2] - other_boxes[..., 2:], other_boxes[..., :2] - boxes[..., 2:])
    gaps = gaps.clip(0)
    distances: Array = np.hypot(gaps[..., 0], gaps[..., 1])
    return distances


def group_lines(boxes: Array, levels: Array, height: float) -> list[Array]:
    """The indices of each line's `boxes`, from the top and the left. `levels` are their y."""
    order = np.argsort(levels)
    pending = np.split(order, np.flatnonzero(np.diff(levels[order]) > 0.55 * height) + 1)[::-1]
    lines = []
    while pending:
        group = pending.pop()
        if index := _find_line_break(boxes[group], levels[group], height):
            pending += [group[index:], group[:index]]
        else:
            lines.append(group[np.argsort(boxes[group, 0] + boxes[group, 2])])
    return lines


def _find_line_break(boxes: Array, levels: Array, height: float) -> int:
    """Where to split boxes, sorted by level, of which some are stacked; 0 if none are."""
    if np.ptp(levels) < 0.8 * height:
        return 0
    left, right = boxes[:, 0], boxes[:, 2]
    overlaps = np.minimum(right[:, None], right) - np.maximum(left[:, None], left)
    upper, lower = np.nonzero((overlaps > 0.3 * height) & (levels - levels[:, None] > 0.8 * height))
    if not len(upper):
        return 0
    # Between the closest stacked pair, cut where the levels are least dense.
    closest = (levels[lower] - levels[upper]).argmin()
    indices = np.arange(upper[closest], lower[closest]) + 1
    middles = (levels[indices - 1] + levels[indices]) / 2
    densities = np.exp(-(((middles[:, None] - levels) / (0.3 * height)) ** 2)).sum(axis=1)
    return int(indices[densities.argmin()])


class UnionFind:
    """Disjoint sets of the indices below `count`."""

    def __init__(self, count: int) -> None:
        self._parents = list(range(count))

    def find(self, index: int) -> int:
        """The root of the set that contains `index`."""
        parents = self._parents
        while parents[index] != index:
            parents[index] = parents[parents[index]]  # path halving
            index = parents[index]
        return index

    def union(self, kept: int, absorbed: int) -> None:
        """Merge two indices' sets, under the root of `kept`."""
        self._parents[self.find(absorbed)] = self.find(kept)

    def get_groups(self) -> list[list[int]]:
        groups: dict[int, list[int]] = {}
        for index in range(len(self._parents)):
            groups.setdefault(self.find(index), []).append(index)
        return list(groups.values())
