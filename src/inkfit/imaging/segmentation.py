"""Segmenting a page into lines of separate symbols.

Connected components are grouped into symbols, and the symbols into lines. Punctuation is classified
by size and position: a model sees each symbol alone and enlarged, where a comma resembles a 1.

Boxes are (left, top, right, bottom). `size` is the typical symbol size, the unit of the thresholds.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal

import cv2
import numpy as np
from numpy.typing import ArrayLike

from inkfit import limits
from inkfit.errors import ImageError
from inkfit.imaging.components import (
    InkComponents,
    estimate_stroke_width,
    estimate_symbol_size,
    find_components,
)
from inkfit.imaging.decode import ImageLike, decode_image
from inkfit.imaging.geometry import Box, UnionFind, compute_box_distances, group_lines, union_boxes
from inkfit.imaging.ops import Array, compute_max_value, resize_longer_side, threshold_image

UNREADABLE_TEXT = "?"  # the text of a symbol or a cell that cannot be read

# Maximum longer sides, in pixels.
PAGE_SIDE = 2000
_PREVIEW_SIDE = 500
_SYMBOL_SIDE = 128

_MAX_SYMBOL_PARTS = 12
_MAX_SEPARATE_PARTS = 4  # parts of one symbol that are spaced like separate symbols

# A model classifies `-3` as 3 with high confidence, so merging a sign must be expensive.
_SIGN_MERGE_COST = 1.5

_POINT_NAMES = ("dot", "point", "period", "stop", "decimal", "comma", "colon", "점", "쉼표")

Sign = Literal["point", "dash", "slash"]  # commas and colons count as points

ConfidenceFunction = Callable[[Sequence[Array]], Array]  # a model's confidence for each image


@dataclass(frozen=True)
class Symbol:
    box: Box  # in the pixels of the upright original image
    image: Array  # uint8 (H, W): the symbol alone, dark on white
    starts_word: bool
    sign: Sign | None = None


@dataclass(frozen=True)
class _Group:
    """Components that may form one symbol."""

    indices: Array
    box: Box
    sign: Sign | None = None


_Pair = tuple[float, int, int]  # the distance between two groups, and their indices


def segment_page(
    image: ImageLike, get_confidences: ConfidenceFunction | None = None
) -> list[list[Symbol]]:
    """The symbols of each line.

    Adjacent parts may be one symbol (가) or two (11), which `get_confidences` decides. Without it,
    the page is assumed to be a collection sheet: one symbol, repeated with clear spacing.
    """
    pixels, scale = decode_image(image, PAGE_SIDE)
    if (components := find_components(pixels)) is None:
        return []
    ink_scale = np.divide(pixels.shape[1::-1], components.ink.shape[::-1])
    return _segment_components(components, get_confidences, scale * ink_scale)


def check_component_count(components: InkComponents) -> None:
    if (count := len(components.ids)) > limits.MAX_COMPONENTS:
        raise ImageError("imaging.too_many_components", count=count, limit=limits.MAX_COMPONENTS)


def _segment_components(
    components: InkComponents, get_confidences: ConfidenceFunction | None, scale: ArrayLike = 1
) -> list[list[Symbol]]:
    """The symbols of each line, with their boxes multiplied by `scale`, (x, y)."""
    check_component_count(components)
    if get_confidences is None:
        groups = _merge_stacked(components, np.arange(len(components.ids)))
        groups = _cluster_by_gap(groups)
        size = estimate_symbol_size(_stack_boxes(groups))
        lines = _split_lines(groups, size)
    else:
        lines, size = _find_text_lines(components)
        lines = [_merge_by_confidence(components, line, size, get_confidences) for line in lines]
    return [_build_symbols(components, line, size, scale) for line in lines]


def _build_symbols(
    components: InkComponents, line: list[_Group], size: float, scale: ArrayLike
) -> list[Symbol]:
    gaps = [second.box[0] - first.box[2] for first, second in pairwise(line)]
    typical_gap = float(np.percentile(gaps, 35)) if gaps else 0
    word_starts = [True, *(gap > max(0.8 * size, typical_gap + 0.7 * size) for gap in gaps)]
    symbols = []
    for group, starts_word in zip(line, word_starts, strict=True):
        corners: Array = np.reshape(group.box, (2, 2)) * np.asarray(scale)
        left, top, right, bottom = corners.round().astype(int).ravel().tolist()
        image = _render_group(components, group)
        symbols.append(Symbol((left, top, right, bottom), image, starts_word, group.sign))
    return symbols


def _render_group(components: InkComponents, group: _Group) -> Array:
    """The group's ink alone, dark on a white square with a margin."""
    ink: Array = components.crop_ink(group.indices)
    ink = cv2.convertScaleAbs(ink, alpha=255 / max(int(ink.max()), 1))
    height, width = ink.shape
    side = round(1.4 * max(height, width)) + 2
    top, left = (side - height) // 2, (side - width) // 2
    square = np.pad(ink, ((top, side - height - top), (left, side - width - left)))
    return cv2.bitwise_not(resize_longer_side(square, min(side, _SYMBOL_SIDE)))


# Grouping components into symbols


def _merge_stacked(components: InkComponents, indices: Array) -> list[_Group]:
    """Merge what is clearly one symbol: vertically stacked parts, and fragments of a stroke."""
    groups = [_Group(index, components.compute_box(index)) for index in indices[:, None]]
    size = estimate_symbol_size(components.boxes)

    def should_merge(first: Box, second: Box, gap: float) -> bool:
        overlap = min(first[2], second[2]) - max(first[0], second[0])
        min_width = min(first[2] - first[0], second[2] - second[0])
        min_height = min(first[3] - first[1], second[3] - second[1])
        merged_height = max(first[3], second[3]) - min(first[1], second[1])
        min_extent, max_extent = sorted([_get_extent(first), _get_extent(second)])
        is_stacked = overlap > 0.5 * min_width and (gap < 0.25 * size or min_height < 0.45 * size)
        is_fragment = min_extent < 0.35 * max(size, max_extent) and gap < 0.12 * size
        return (is_stacked or is_fragment) and merged_height < max(1.65 * size, 1.2 * max_extent)

    for _ in range(2):  # the second pass uses the boxes that the first one merged
        groups, _ = _merge_pairs(groups, _find_near_pairs(groups, 0.55 * size), should_merge)
    return groups


def _cluster_by_gap(groups: list[_Group]) -> list[_Group]:
    """Single-linkage clustering, cut where the gaps split into two clearly different sizes."""
    size = estimate_symbol_size(_stack_boxes(groups))
    pairs = _find_near_pairs(groups, 6 * size)
    gaps = np.array(_merge_pairs(groups, pairs)[1])  # the edges of a minimum spanning tree
    ratios = (gaps[1:] + 0.1 * size) / (gaps[:-1] + 0.1 * size)
    cutoffs = [0.1 * size]
    cutoffs += [
        gap for gap, ratio in zip(gaps, ratios, strict=False) if ratio > 1.25 and gap < size
    ]
    best = groups
    for cutoff in cutoffs:
        clusters, _ = _merge_pairs(groups, [pair for pair in pairs if pair[0] <= cutoff])
        boxes = _stack_boxes(clusters)
        sides = boxes[:, 2:] - boxes[:, :2]
        is_compact = sides.max() < 3 * size and np.median(sides[:, 0] / sides[:, 1]) < 2.2
        if is_compact and (len(clusters) != 2 or cutoff == cutoffs[0]):
            best = clusters
    return best


def _merge_by_confidence(
    components: InkComponents, line: list[_Group], size: float, get_confidences: ConfidenceFunction
) -> list[_Group]:
    """Partition a line into spans of up to three groups, at minimum cost (dynamic programming)."""
    spans = {}  # (start, end): the merged group, and its geometric cost
    for start in range(len(line)):
        spans[start, start + 1] = line[start], 0.0
        for end in range(start + 2, min(start + 3, len(line)) + 1):
            parts = line[start:end]
            group = _merge_groups(*parts)
            gap = max(second.box[0] - first.box[2] for first, second in pairwise(parts))
            width, height = group.box[2] - group.box[0], max(size, group.box[3] - group.box[1])
            if gap < 0.4 * size and width < 1.7 * height:
                # Parts are more likely one symbol if they overlap, or if together they are
                # narrower than most symbols.
                cost = 0.3 + 4 * gap / size - max(0.9 - width / height, 0)
                if any(part.sign for part in parts):
                    cost = max(cost, 0.3) + _SIGN_MERGE_COST
                spans[start, end] = group, cost
    if len(spans) == len(line):
        return line
    confidences = get_confidences([_render_group(components, group) for group, _ in spans.values()])
    best: dict[int, tuple[float, list[_Group]]] = {0: (0.0, [])}  # by prefix length
    for ((start, end), (group, cost)), confidence in zip(spans.items(), confidences, strict=True):
        total_cost = best[start][0] + cost
        if group.sign is None:  # a sign is valid even if the model has no class for it
            total_cost -= np.log(max(confidence, 1e-6))
        if end not in best or total_cost < best[end][0]:
            best[end] = total_cost, [*best[start][1], group]
    return best[len(line)][1]


def _find_near_pairs(groups: list[_Group], max_distance: float) -> list[_Pair]:
    """Pair each group with its eight nearest neighbours, sorted by distance."""
    boxes = _stack_boxes(groups)
    pairs = set()
    for index, box in enumerate(boxes):
        is_in_band = (boxes[:, 1] < box[3] + max_distance) & (boxes[:, 3] > box[1] - max_distance)
        candidates = np.flatnonzero(is_in_band)
        distances = compute_box_distances(boxes[candidates], box)
        for nearest in np.argsort(distances)[:9].tolist():
            other = int(candidates[nearest])
            if other != index and distances[nearest] <= max_distance:
                pairs.add((float(distances[nearest]), min(index, other), max(index, other)))
    return sorted(pairs)


def _merge_pairs(
    groups: list[_Group],
    pairs: list[_Pair],
    should_merge: Callable[[Box, Box, float], bool] = lambda *_: True,
) -> tuple[list[_Group], list[float]]:
    """Merge pairs in order, as Kruskal's algorithm does. Also return the gap of each merge."""
    sets, by_root, merged_gaps = UnionFind(len(groups)), dict(enumerate(groups)), []
    for gap, first, second in pairs:
        first, second = sets.find(first), sets.find(second)
        if first != second and should_merge(by_root[first].box, by_root[second].box, gap):
            sets.union(first, second)
            by_root[first] = _merge_groups(by_root[first], by_root.pop(second))
            merged_gaps.append(gap)
    return list(by_root.values()), merged_gaps


def _merge_groups(*groups: _Group) -> _Group:
    indices = np.concatenate([group.indices for group in groups])
    return _Group(indices, union_boxes(group.box for group in groups))


def _stack_boxes(groups: list[_Group]) -> Array:
    return np.array([group.box for group in groups])


def _get_extent(box: Box) -> int:
    return max(box[2] - box[0], box[3] - box[1])


# Grouping symbols into lines


def _find_text_lines(components: InkComponents) -> tuple[list[list[_Group]], float]:
    """The lines, without specks and with their signs classified, and the typical symbol size."""
    is_point = _find_baseline_points(components, estimate_symbol_size(components.boxes))
    groups = _merge_stacked(components, np.flatnonzero(~is_point))
    size = estimate_symbol_size(_stack_boxes(groups))
    small_groups = [group for group in groups if _get_extent(group.box) < 0.3 * size]
    for index in np.flatnonzero(is_point)[:, None]:
        small_groups.append(_Group(index, components.compute_box(index), "point"))
    # Small groups lie off a line's centre, so each joins the line of its nearest symbol.
    lines = _split_lines(groups, size)
    anchors = [(group, line) for line in lines for group in line]
    boxes = _stack_boxes([group for group, _ in anchors])
    for group in small_groups:
        # A comma may be nearer to the line below than to the symbol that it follows.
        is_aligned = (boxes[:, 1] < group.box[3]) & (group.box[1] < boxes[:, 3] + 0.25 * size)
        distances = compute_box_distances(boxes, np.array(group.box))
        nearest = int((distances + np.where(is_aligned, 0, size)).argmin())
        neighbor, line = anchors[nearest]
        is_in_line = is_aligned[nearest] and distances[nearest] < size
        if _get_extent(group.box) >= 0.2 * size or (
            is_in_line and not is_speck(components, group.indices, neighbor.indices)
        ):
            line.append(group)
    for line in lines:
        line.sort(key=lambda group: group.box[0] + group.box[2])
        signs = _classify_signs(components, line, size)
        line[:] = [
            replace(group, sign=group.sign or sign) for group, sign in zip(line, signs, strict=True)
        ]
    return lines, size


def _split_lines(groups: list[_Group], size: float) -> list[list[_Group]]:
    """Sort the full-size groups into lines, allowing for skew. Small groups are omitted."""
    groups = [group for group in groups if _get_extent(group.box) >= 0.3 * size]
    boxes = _stack_boxes(groups)
    x, y = (boxes[:, :2] + boxes[:, 2:]).T / 2
    lines = group_lines(boxes, y - _estimate_line_slope(boxes, size) * x, size)
    return [[groups[index] for index in line] for line in lines]


def _estimate_line_slope(boxes: Array, size: float) -> float:
    """The slope, dy/dx, along which the symbols' boxes align best."""
    x, y = (boxes[:, :2] + boxes[:, 2:]).T / 2
    slopes = []
    for index in range(0, len(boxes), len(boxes) // 200 + 1):
        dx, dy = x - x[index], y - y[index]
        is_to_right = (dx > 0.5 * size) & (np.abs(dy) < 0.4 * size + 0.1 * dx)
        nearest = np.flatnonzero(is_to_right)[np.argsort(dx[is_to_right])[:4]]
        slopes += (dy[nearest] / dx[nearest]).tolist()
    candidates = (np.median(slopes) if slopes else 0) + np.linspace(-0.06, 0.06, 25)

    def compute_spread(slope: float) -> float:
        steps = np.diff(np.sort(y - slope * x))
        return float(np.sqrt(steps.clip(max=0.6 * size)).sum() + abs(slope - candidates[12]))

    return float(min(candidates, key=compute_spread))


def is_speck(components: InkComponents, indices: Array, neighbor_indices: Array) -> bool:
    """Whether small components are thinner or fainter than their neighbour's strokes."""
    ink, neighbor_ink = components.crop_ink(indices), components.crop_ink(neighbor_indices)
    stroke_width = estimate_stroke_width((neighbor_ink > 0).view(np.uint8))
    is_thin = components.areas[indices].max() < 0.6 * stroke_width**2
    return bool(is_thin or ink.max() < 0.8 * np.median(neighbor_ink[neighbor_ink > 0]))


# Points, dashes and slashes


def is_label_for_sign(sign: Sign, label: str) -> bool:
    """Whether the class `label` can represent `sign`."""
    if sign == "point":  # an enlarged point resembles any round or filled class
        is_punctuation = not any(map(str.isalnum, label))
        return is_punctuation or any(name in label.lower() for name in _POINT_NAMES)
    return not _is_digit_or_letter(label)


def _is_digit_or_letter(label: str) -> bool:
    return len(label) == 1 and label.isascii() and label.isalnum()


def _find_baseline_points(components: InkComponents, size: float) -> Array:
    """Which components are points or commas on the baseline, and not parts of a symbol: bool."""
    left, top, right, bottom = components.boxes.T
    width, height = right - left, bottom - top
    is_point = np.zeros(len(components.ids), bool)
    for index in np.flatnonzero((width < 0.4 * size) & (height < 0.65 * size)).tolist():
        x, y = (left[index] + right[index]) / 2, (top[index] + bottom[index]) / 2
        distances = compute_box_distances(components.boxes, components.boxes[index])
        is_adjacent = (height > 0.45 * size) & (distances < size) & (top < y)
        is_adjacent &= (top[index] > top + 0.5 * height) & (top[index] < bottom + 0.25 * size)
        if not (is_adjacent & (y > top + 0.7 * height)).any():
            continue
        is_in_column = (left < x) & (x < right)
        is_in_column[index] = False
        if (is_in_column & (bottom <= top[index]) & (distances < 0.4 * size)).any():
            continue  # the lower dot of ÷ or !
        is_overhanging = is_in_column & (distances == 0)  # such as the bar of a 7
        if (is_overhanging & (np.abs(x - (left + right) / 2) < 0.2 * width)).any():
            continue
        clearance = 0.14 if is_overhanging.any() else 0.05
        is_point[index] = _is_isolated(components, index, round(clearance * size))
    return is_point


def _is_isolated(components: InkComponents, index: int, radius: int) -> bool:
    """Whether no other component is within `radius`. Breaks in one stroke are narrower."""
    left, top, right, bottom = components.boxes[index]
    labels = components.labels[
        max(top - radius, 0) : bottom + radius, max(left - radius, 0) : right + radius
    ]
    is_outside = labels != components.ids[index]
    distances = cv2.distanceTransform(is_outside.view(np.uint8), cv2.DIST_L2, 3)
    return not np.isin(labels[is_outside & (distances <= radius)], components.ids).any()


def _classify_signs(
    components: InkComponents, line: list[_Group], size: float
) -> list[Sign | None]:
    """The sign that each group is, or None for an ordinary symbol."""
    boxes = _stack_boxes(line)
    signs = [_classify_small_sign(components.boxes[group.indices], size) for group in line]
    for index in range(1, len(line)):
        if signs[index] == "dash" and _is_detached_top_bar(boxes[index], boxes[index - 1], size):
            signs[index] = None
    indices = [index for index, sign in enumerate(signs) if sign is None]
    fits = {index: _fit_slant(components.crop_ink(line[index].indices)) for index in indices}
    heights = boxes[:, 3] - boxes[:, 1]
    for previous, index, following in zip(indices, indices[1:], indices[2:], strict=False):
        slant, residual = fits[index]
        if residual > 0.07 or slant < 0.2:
            continue
        # Unlike a slash, a 1 has the height and the slant of its neighbours.
        is_taller = heights[index] > 1.12 * max(heights[previous], heights[following])
        median_slant = np.median([fits[other][0] for other in indices if other != index])
        if (is_taller and slant > median_slant + 0.05) or slant > max(median_slant, 0) + 0.35:
            signs[index] = "slash"
    return signs


def _classify_small_sign(boxes: Array, size: float) -> Sign | None:
    width, height = (boxes[:, 2:] - boxes[:, :2]).T
    if (np.maximum(width, height) < 0.3 * size).all() and len(boxes) <= 2:
        return "dash" if (width > 2 * height).all() else "point"
    if ((width > 2 * height) & (height < 0.3 * size)).all():
        return "dash"
    return None


def _is_detached_top_bar(dash: Array, previous: Array, size: float) -> bool:
    """Whether a dash is the top stroke of the previous symbol, as is common in a 5."""
    is_high = (dash[1] + dash[3]) / 2 < previous[1] + 0.25 * (previous[3] - previous[1])
    return bool(is_high and dash[0] - previous[2] < 0.2 * size)


def _fit_slant(ink: Array) -> tuple[float, float]:
    """The least-squares slant to the right, and the RMS residual as a fraction of the height."""
    moments = cv2.moments(ink)
    slope = moments["mu11"] / max(moments["mu02"], 1e-9)
    variance = max(moments["mu20"] - slope * moments["mu11"], 0) / max(moments["m00"], 1e-9)
    return -slope, variance**0.5 / len(ink)


# Detecting several symbols in an image that should contain one


def is_single_component(framed: Array) -> bool:
    """A fast test of framed ink, (H, W), that makes `has_multiple_symbols` unnecessary if true."""
    mask = threshold_image(framed, 0.6 * compute_max_value(framed))
    count, _, stats, _ = cv2.connectedComponentsWithStats(mask)
    if count != 2:  # it includes the background
        return count < 2
    _, _, width, height, area = stats[1].tolist()
    is_solid = area > 0.55 * width * height  # as a downscaled page or column is
    return bool(width <= 1.15 * height and not is_solid)


def has_multiple_symbols(
    image: ImageLike,
    get_confidences: ConfidenceFunction,
    prediction: tuple[str, float],
    threshold: float,
) -> bool:
    """Whether `image` contains several symbols.

    `prediction` is the label and confidence of the whole image; below `threshold` it is unsure.
    """
    components = find_components(decode_image(image, _PREVIEW_SIDE).pixels)
    if components is None or len(components.ids) == 1:
        return False
    label, confidence = prediction
    # ㅔ is one letter although ㅓ and ㅣ are letters too, but no digit consists of other digits.
    may_be_compound = confidence >= threshold and not _is_digit_or_letter(label)
    extents = (components.boxes[:, 2:] - components.boxes[:, :2]).max(axis=1)
    components = components.select(extents >= 0.25 * np.sort(extents)[-2:].min())
    if len(components.ids) > _MAX_SYMBOL_PARTS and not may_be_compound:
        return True
    symbols = [
        symbol for line in _segment_components(components, get_confidences) for symbol in line
    ]
    min_height = 0.4 * max(symbol.box[3] - symbol.box[1] for symbol in symbols)
    parts = [
        symbol
        for symbol in symbols
        if symbol.sign is None and symbol.box[3] - symbol.box[1] > min_height
    ]
    if len(parts) > _MAX_SYMBOL_PARTS:
        return True
    if not parts or (len(parts) == 1 and not _is_minus_sign(symbols[0], parts[0])):
        return False
    left, top, right, bottom = union_boxes(components.boxes)
    short_side, long_side = sorted([right - left, bottom - top])
    is_compact = long_side < 2.5 * short_side and len(parts) <= _MAX_SEPARATE_PARTS
    if is_compact and may_be_compound:
        return False
    part_confidences = get_confidences([symbol.image for symbol in parts])
    if is_compact and len(parts) > 1 and confidence >= threshold:
        return bool(part_confidences.min() > confidence)
    return bool(part_confidences.mean() >= threshold or confidence < threshold)


def _is_minus_sign(candidate: Symbol, symbol: Symbol) -> bool:
    left, top, _, bottom = symbol.box
    is_aligned = abs(candidate.box[1] + candidate.box[3] - top - bottom) < 0.5 * (bottom - top)
    return candidate.sign == "dash" and is_aligned and candidate.box[2] <= left
