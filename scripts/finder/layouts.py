"""Layouts of a scene's ink and printed lines: a tight crop, a cell, a single symbol or a page."""

from dataclasses import dataclass

import cv2
import numpy as np


@dataclass
class Layout:
    ink: np.ndarray  # the target mask, in 0..1
    lines: np.ndarray  # uint8: rules, cell borders and underlines
    distractors: np.ndarray  # ink outside the target, such as a neighbouring cell's
    has_margin: bool = False  # whether a desk can be drawn around the writing

    @classmethod
    def create_empty(cls, shape):
        return cls(np.zeros(shape, "f4"), np.zeros(shape, np.uint8), np.zeros(shape, "f4"))

    def draw_line(self, start, end, width):
        ends = ((np.array(point) * 8).astype(int).tolist() for point in (start, end))
        cv2.draw_line(self.lines, *ends, 255, max(round(width), 1), shift=3)

    def draw_box(self, left, top, right, bottom, width):
        corners = [(left, top), (right, top), (right, bottom), (left, bottom)]
        for start, end in zip(corners, corners[1:] + corners[:1], strict=True):
            self.draw_line(start, end, width)


def sample_log_uniform(low, high, random):
    """Sample a number whose logarithm is uniform between those of `low` and `high`."""
    return float(np.exp(random.uniform(np.log(low), np.log(high))))


def paste_ink(canvas, ink, left, top):
    left, top = round(left), round(top)
    part = ink[max(-top, 0) : max(len(canvas) - top, 0), max(-left, 0) :]
    part = part[:, : max(canvas.shape[1] - max(left, 0), 0)]
    window = canvas[max(top, 0) :, max(left, 0) :][: part.shape[0], : part.shape[1]]
    np.maximum(window, part, out=window)


def create_crop_layout(shape, symbols, random):
    """Lay out a symbol that touches the image's edges, often with thick strokes."""
    layout, size = Layout.create_empty(shape), max(shape)
    stroke_width = size * (
        random.uniform(0.1, 0.26)
        if random.random() < 0.5
        else sample_log_uniform(0.015, 0.12, random)
    )
    is_narrow = 3 * min(shape) < size
    draw = symbols.draw_straight if is_narrow or random.random() < 0.25 else symbols.draw
    # Choose the candidate whose aspect ratio is closest to the crop's.
    choices = [draw(size, stroke_width, random) for _ in range(1 if shape[0] == shape[1] else 6)]
    ink = min(
        choices, key=lambda ink: abs(np.log(ink.shape[0] / ink.shape[1] * shape[1] / shape[0]))
    )
    margin = round(size * random.choice([0, 0, 0, 0.03, 0.06]))
    height, width = (side - 2 * min(margin, side // 4) for side in shape)
    stretch = width / height * ink.shape[0] / ink.shape[1]
    if not 0.25 < stretch < 4 or random.random() < 0.3:
        scale = min(height / ink.shape[0], width / ink.shape[1])
        height, width = (max(round(side * scale), 2) for side in ink.shape)
    ink = cv2.resize(ink, (width, height))
    paste_ink(layout.ink, ink, (shape[1] - width) / 2, (shape[0] - height) / 2)
    return layout


def create_symbol_layout(shape, symbols, random):
    """Lay out at most one symbol, optionally on ruled paper, underlined or in a box."""
    layout, side = Layout.create_empty(shape), min(shape)
    fraction = (
        random.uniform(0.4, 0.95)
        if random.random() < 0.62
        else sample_log_uniform(0.055, 0.4, random)
    )
    size = max(fraction * side, 8)
    stroke_width = size * sample_log_uniform(0.008, 0.2, random)
    ink = symbols.draw(size, stroke_width, random, is_small=fraction < 0.64)
    position, clutter = random.random(2), random.random()
    if clutter < 0.06 and 0.2 < fraction < 0.75:
        ink = symbols.draw_straight(size, stroke_width, random)
    if random.random() < 0.5:
        position = 0.35 + 0.3 * position
    top, left = position * np.subtract(shape, ink.shape)
    bottom, right = top + ink.shape[0], left + ink.shape[1]
    layout.has_margin = fraction < 0.62
    is_bar = min(ink.shape) < 0.25 * size
    if clutter < 0.2:
        _draw_ruled_paper(layout, side * sample_log_uniform(0.05, 0.5, random), random)
    if random.random() < 0.1:
        return layout
    paste_ink(layout.ink, ink, left, top)
    if 0.2 <= clutter < 0.27 and size > 30 and not is_bar:
        overhang, y = size * random.uniform(0.3, 2, 2), bottom + size * random.uniform(-0.05, 0.2)
        tilt = random.normal(0, 0.02) * size
        layout.draw_line(
            (left - overhang[0], y),
            (right + overhang[1], y + tilt),
            stroke_width * sample_log_uniform(0.3, 1, random),
        )
    elif 0.27 <= clutter < 0.35 and size > 24:
        spacing = (
            size * random.uniform(0.04, 0.4, 4) + np.tile(size - np.array(ink.shape[::-1]), 2) / 2.5
        )
        edges = np.add((left, top, right, bottom), spacing * (-1, -1, 1, 1))
        layout.draw_box(*edges, size * sample_log_uniform(0.01, 0.06, random))
    return layout


def create_cell_layout(shape, symbols, random):
    """Lay out a table cell or form box with its borders. About 40% are empty."""
    layout, side = Layout.create_empty(shape), min(shape)
    height, width = shape
    is_closed = random.random() < 0.3
    inset = (
        random.uniform(0, 0.14) + random.normal(0, 0.01, 4)
        if is_closed
        else random.uniform(-0.06, 0.19, 4)
    )
    left, top, right, bottom = np.add(
        (0, 0, width, height), inset * (width, height, -width, -height)
    )
    line_width = side * sample_log_uniform(0.008, 0.05, random)
    if is_closed:
        layout.draw_box(left, top, right, bottom, line_width)
    else:
        tilt = random.normal(0, 0.03) * side / 2
        for x in left, right:
            layout.draw_line(
                (x + tilt, 0), (x - tilt, height), line_width * random.choice([1, 1, 1, 2.5])
            )
        for y in top, bottom:
            layout.draw_line(
                (0, y - tilt), (width, y + tilt), line_width * random.choice([1, 1, 1, 2.5])
            )
    size = min(right - left, bottom - top) * random.uniform(0.4, 0.95)
    stroke_width = size * sample_log_uniform(0.03, 0.2, random)
    if random.random() < 0.6:
        ink = symbols.draw(size, stroke_width, random, in_text=True)
        x, y = np.array([left + right, top + bottom]) / 2 + random.normal(0, 0.06 * side, 2)
        paste_ink(layout.ink, ink, x - ink.shape[1] / 2, y - ink.shape[0] / 2)
    for _ in range(0 if is_closed else random.choice([0, 0, 1, 2])):
        ink, extent = (
            symbols.draw(size, stroke_width, random, in_text=True),
            random.uniform(-0.1, 0.04) * side,
        )
        x, y = (width - ink.shape[1]) / 2, (height - ink.shape[0]) / 2
        positions = [
            (left + extent - ink.shape[1], y), (right - extent, y),
            (x, top + extent - ink.shape[0]), (x, bottom - extent),
        ]  # fmt: skip
        paste_ink(layout.distractors, ink, *positions[random.integers(4)])
    return layout


def create_page_layout(shape, symbols, random):
    """Lay out lines of symbols: on plain or ruled paper, underlined, in boxes or in a grid."""
    layout, (height, width) = Layout.create_empty(shape), shape
    size = sample_log_uniform(0.06, 0.55, random) * max(shape)
    size = float(np.clip(size, 12, min(0.8 * height, 0.8 * width, 130)))
    stroke_width, line_width = (
        size * sample_log_uniform(0.025, 0.16, random),
        size * sample_log_uniform(0.015, 0.08, random),
    )
    style = random.choice(
        ["plain", "ruled", "underlined", "boxes", "grid"], p=[0.3, 0.2, 0.14, 0.11, 0.25]
    )
    step_x, step_y = size * random.uniform(1.05, 2), size * random.uniform(1.15, 2.2)
    fill_probability, symbols_per_cell = (
        random.choice([0.3, 0.7, 1, 1]),
        random.choice([1, 1, 2, 3]),
    )
    layout.has_margin = style in ("plain", "ruled") and random.random() < 0.7
    inset = random.uniform(0.05, 0.3) if layout.has_margin else random.uniform(-0.25, 0.1)
    start_x, start_y = inset * width, inset * height
    end_x, end_y = (
        (width - start_x - size, height - start_y - size) if layout.has_margin else shape[::-1]
    )
    # The vertical offset between the rules is random, and often on the lower rule.
    above = (step_y - size) * random.choice([0.5, 0.5, random.uniform(0.3, 1.05)])
    below = step_y - size - above
    if style == "ruled":
        _draw_ruled_paper(layout, size * sample_log_uniform(0.4, 2.2, random), random)
    for y in np.arange(start_y, max(end_y, start_y + 1), step_y):
        x, column = start_x, 0
        while x < end_x or not column:
            ink = symbols.draw(size * random.uniform(0.75, 1), stroke_width, random, in_text=True)
            has_fixed_pitch = style in ("boxes", "grid")
            spacing = step_x if has_fixed_pitch else ink.shape[1] + size * random.uniform(0.06, 0.6)
            top = y + (size - ink.shape[0]) / 2 + random.normal(0, 0.05 * size)
            if random.random() < fill_probability or style == "boxes":
                paste_ink(layout.ink, ink, x + (spacing - ink.shape[1]) / 2, top)
                if not has_fixed_pitch and size > 30 and random.random() < 0.12:
                    _draw_decimal_mark(layout, x + spacing, y + size, stroke_width, size, random)
                    spacing += 0.3 * size
            if style == "boxes":
                layout.draw_box(
                    x + 0.04 * size,
                    y - 0.8 * above,
                    x + spacing - 0.04 * size,
                    y + size + 0.8 * below,
                    line_width,
                )
            elif style == "grid" and column % symbols_per_cell == 0:
                layout.draw_box(
                    x, y - above, x + symbols_per_cell * spacing, y + size + below, line_width
                )
            x, column = x + spacing, column + 1
        if style == "underlined" and x - start_x > 2 * size:
            low = y + size * random.uniform(0.95, 1.2)
            layout.draw_line(
                (start_x, low),
                (x, low + random.normal(0, 0.04) * size),
                random.choice([line_width, stroke_width]),
            )
    rotation = cv2.getRotationMatrix2D((width / 2, height / 2), random.normal(0, 2.5), 1)
    layout.ink, layout.lines = (
        cv2.warpAffine(layer, rotation, (width, height)) for layer in (layout.ink, layout.lines)
    )
    return layout


def _draw_decimal_mark(layout, x, y, stroke_width, size, random):
    """Draw a decimal point or a comma."""
    tail = np.array([-0.06, 0.2]) * size * random.choice([0.05, 0.2, 1])
    start = np.array([x + 0.12 * size, y - 0.08 * size])
    ends = (point.astype(int).tolist() for point in (start, start + tail))
    cv2.draw_line(layout.ink, *ends, 1, round(max(stroke_width * random.uniform(1, 1.6), 3)))


def _draw_ruled_paper(layout, gap, random):
    """Draw the lines of ruled or squared paper."""
    height, width = layout.ink.shape
    gap, slope = max(gap, 7), random.normal(0, 0.05)
    line_width, extent = min(sample_log_uniform(0.7, 3.5, random), gap / 5), height + width
    for y in np.arange(-extent + random.random() * gap, 2 * extent, gap):
        layout.draw_line((0, y), (width, y + slope * width), line_width)
    if random.random() < 0.5:
        for x in np.arange(-extent + random.random() * gap, 2 * extent, gap):
            layout.draw_line((x, 0), (x - slope * height, height), line_width)
