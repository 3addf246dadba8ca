"""The writing on a rectified page: its ink, without rules, specks or the desk's clutter."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import cv2
import numpy as np

from inkfit.imaging.components import (
    InkComponents,
    estimate_text_height,
    label_components,
    segment_ink,
)
from inkfit.imaging.ops import Array, label_regions, resize_image, to_grey
from inkfit.imaging.parallel import map_parallel
from inkfit.imaging.segmentation import check_component_count
from inkfit.ocr.layout import constants
from inkfit.ocr.layout.rectification import Rectifier
from inkfit.ocr.layout.rules import (
    Rules,
    compute_darkness,
    create_kernel,
    estimate_paper,
    open_lines,
)
from inkfit.ocr.layout.text_map import TextMap, is_solid

_MAX_STRIP_PIXELS = 700_000  # the ink finder uses 130 bytes per pixel
_PLAIN_PAPER_DEVIATION = 4  # grey levels
_MAX_RULE_FRACTION = 0.75  # of a component's darkness; with more, it is the remnant of a rule
_MAX_FILL_BRIGHTNESS = 0.45  # of the paper
_MIN_FILL_CONTRAST = 1.4  # the ratio of brightness across its edge
MIN_DARK_INK = 10  # of 255; light text on a dark fill has less
_MIN_DETECTED_FRACTION = 0.3  # of a component's pixels
_MIN_PEN_FRACTION = 0.45  # of the usual darkness, for ink that the detector did not mark


@dataclass(frozen=True)
class Writing:
    view: Array  # uint8 grey or RGB: the rectified page
    darkness: Array  # uint8 (H, W): the fraction of light that ink or a rule absorbs, of 255
    components: InkComponents
    is_detected: Array  # (N,) whether the text detector marked each component
    height: float  # of the text, in pixels

    @cached_property
    def mask(self) -> Array:
        """uint8 (H, W): 1 on the components."""
        return self.components.compute_mask()


def find_writing(pixels: Array, text: TextMap, rectifier: Rectifier) -> Writing | None:
    view, height = rectifier.rectify(pixels, text.paper_color), rectifier.text_height
    paper, cores = rectifier.rectify(text.paper), rectifier.rectify(text.cores)
    _invert_dark_fills(view, cores, float(np.mean(text.paper_color)), height)
    ink = _segment_strips(_fade_pattern(view), height) * paper
    long_strokes = (open_lines(ink, constants.LONG_STROKE_LENGTH * height, axis) for axis in (0, 1))
    if (components := label_components(cv2.subtract(ink, cv2.max(*long_strokes)))) is None:
        return None
    check_component_count(components)
    margin = 2 * constants.DETECTION_MARGIN * height
    components = _separate_lines(components, cores, height)
    near_text = cv2.dilate(cores, create_kernel(margin, margin))
    is_detected = components.compute_means(near_text) > _MIN_DETECTED_FRACTION
    if is_detected.any():
        height = estimate_text_height(components.boxes[is_detected])

    grey = to_grey(view)
    darkness: Array = compute_darkness(
        grey, estimate_paper(grey, constants.MAX_RULE_THICKNESS * height)
    )
    darkness *= paper
    if is_detected.any():
        pen = float(np.median(components.compute_means(darkness)[is_detected]))
        components = _add_missed_strokes(components, darkness > pen / 3, near_text, height)
        is_detected = components.compute_means(near_text) > _MIN_DETECTED_FRACTION
    lines = (open_lines(darkness, 2 * constants.MIN_RULE_LENGTH * height, axis) for axis in (0, 1))
    pens, rule_darkness = map(components.compute_means, (darkness, cv2.max(*lines)))
    is_remnant = (rule_darkness > _MAX_RULE_FRACTION * pens) & (pens > MIN_DARK_INK)
    usual_pen = np.percentile(pens[is_detected], 30) if is_detected.any() else 0
    is_kept = ~is_remnant & (is_detected | (pens > _MIN_PEN_FRACTION * usual_pen))
    writing = Writing(view, darkness, components.select(is_kept), is_detected[is_kept], height)
    return writing if is_kept.any() and not is_solid(writing.mask) else None


def remove_rule_ink(writing: Writing, rules: Rules) -> Writing:
    """Remove what the ink finder took for writing: the sides of boxes, and a dotted rule's dots."""
    boxes, height = writing.components.boxes, writing.height
    centres, sizes = (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]
    is_kept, is_dot = (
        np.ones(len(boxes), bool),
        sizes.max(axis=1) < constants.MIN_DASH_WIDTH * height,
    )
    for axis, side in enumerate(rules):  # `axis` runs along the rule
        is_thin = sizes[:, 1 - axis] < constants.TOUCHING_GAP * height
        is_long = sizes[:, axis] > constants.MIN_RULE_LENGTH * height
        for rule in side:
            offsets = np.abs(centres[:, 1 - axis] - rule.position)
            is_on = offsets < constants.TOUCHING_GAP * height
            is_on &= is_thin & (rule.start < centres[:, axis]) & (centres[:, axis] < rule.end)
            # Decimal points lie on a rule too, but far fewer.
            if (is_on & is_dot).sum() > max(rule.length / height / 2, 4):
                is_kept &= ~(is_on & is_dot)
            if axis:  # a horizontal stroke may be a dash
                is_kept &= ~(is_on & (is_long | (offsets < sizes[:, 0])))
    components = writing.components.select(is_kept)
    return replace(writing, components=components, is_detected=writing.is_detected[is_kept])


def _add_missed_strokes(
    components: InkComponents, is_dark: Array, near_text: Array, height: float
) -> InkComponents:
    """The finder takes aligned 1s for a rule. Unlike a rule's pieces, each stands alone in text."""
    count, labels, stats, _ = label_regions(is_dark)
    found, detected = (
        np.bincount(labels[is_dark], mask[is_dark], count) / stats[:, 4].clip(1)
        for mask in (components.compute_mask(), near_text)
    )
    widths, heights = stats[:, 2:4].T / height
    is_missed = (heights > constants.MIN_STROKE_HEIGHT) & (heights < constants.MAX_SYMBOL_HEIGHT)
    is_missed &= (widths < constants.WORD_GAP) & (found < 0.7) & (detected > 0.6)
    if not is_missed.any():
        return components
    components.ink[is_missed[labels]] = 255
    return label_components(components.ink) or components


def _separate_lines(components: InkComponents, cores: Array, height: float) -> InkComponents:
    """Cut each tall component that joins two detected lines, halfway between them."""
    ink, boxes = components.ink, components.boxes
    is_tall = boxes[:, 3] - boxes[:, 1] > constants.MAX_SYMBOL_HEIGHT * height
    for left, top, right, bottom in boxes[is_tall].tolist():
        is_core = cores[top:bottom, left:right].mean(axis=1) > 0.5
        edges = np.flatnonzero(np.diff(is_core, prepend=False, append=False))
        for end, start in edges[1:-1].reshape(-1, 2).tolist():
            ink[top + (start + end) // 2, left:right] = 0
    return (label_components(ink) if is_tall.any() else None) or components


def _segment_strips(view: Array, height: float) -> Array:
    """Run the ink finder on overlapping horizontal strips, in parallel and in bounded memory."""
    pixel_count, overlap = view.shape[0] * view.shape[1], round(height)
    count = (
        1 if pixel_count < _MAX_STRIP_PIXELS / 2 else pixel_count // _MAX_STRIP_PIXELS // 2 * 2 + 2
    )

    def segment_strip(bounds: tuple[int, int]) -> Array:
        start = max(bounds[0] - overlap, 0)
        strip = view[start : bounds[1] + overlap]
        return segment_ink(strip, max(strip.shape[:2]))[bounds[0] - start : bounds[1] - start]

    edges = np.linspace(0, len(view), count + 1, dtype=int).tolist()
    return np.vstack(list(map_parallel(segment_strip, list(pairwise(edges)))))


def _invert_dark_fills(view: Array, cores: Array, paper_level: float, height: float) -> None:
    """Redraw each dark area that holds text, such as a heading row, as outlined dark on light."""
    grey = to_grey(view)
    small: Array = cv2.medianBlur(np.ascontiguousarray(grey[::4, ::4]), int(height / 3) | 1)
    is_dark: Array = (small < _MAX_FILL_BRIGHTNESS * paper_level).view(np.uint8)
    count, labels, stats, _ = label_regions(is_dark)
    is_edge = is_dark > cv2.erode(is_dark, create_kernel(3, 3))
    is_sharp = is_edge & (cv2.dilate(small, create_kernel(5, 5)) > _MIN_FILL_CONTRAST * small)
    text_counts, edge_counts, sharp_counts = (
        np.bincount(labels[selection], minlength=count)
        for selection in (cores[::4, ::4] > 0, is_edge, is_sharp)
    )
    # Unlike a fill, a shadow has a soft edge.
    is_fill = (text_counts > (height / 4) ** 2) & (sharp_counts > edge_counts / 2)
    # On a fill the text is lighter than the background, and in a shadow it is darker.
    detail: Array = grey[::4, ::4] - small.astype(np.float32)
    is_text = (cores[::4, ::4] > 0) & (is_dark > 0)
    is_fill &= np.bincount(labels[is_text], detail[is_text] ** 3, count) > 0
    if not is_fill.any():
        return
    fills = is_fill[labels]
    for left, top, width, row_count, area in stats[is_fill].tolist():
        if area > 0.85 * width * row_count:  # the median filter rounds a rectangle's corners
            fills[top : top + row_count, left : left + width] = True
    small = cv2.erode(small, create_kernel(height / 6, height / 6))
    background = resize_image(small, *grey.shape).astype(np.float32)
    mask = resize_image(255 * fills.view(np.uint8), *grey.shape) > 64
    difference = (grey - background)[mask]
    # The text is lighter than the fill, and a rule is darker.
    ink = np.maximum(difference / (256 - background[mask]), -difference / (background[mask] + 16))
    np.atleast_3d(view)[mask] = paper_level * (1 - ink[:, None])
    outlines = cv2.findContours(mask.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    cv2.drawContours(view, outlines, -1, (0, 0, 0), 2)


def _fade_pattern(view: Array) -> Array:
    """Move each pixel towards the paper's colour. The finder loses fine strokes in a pattern."""
    coarse = np.ascontiguousarray(view[::3, ::3])
    paper = cv2.medianBlur(coarse, 15)
    depth = 2 * int(np.median(cv2.absdiff(coarse, paper)[::3, ::3]))
    if depth <= _PLAIN_PAPER_DEVIATION:
        return view
    detail = view.astype(np.int16) - resize_image(paper, *view.shape[:2])
    faded: Array = (view - detail.clip(-depth, depth)).astype(np.uint8)
    return faded
