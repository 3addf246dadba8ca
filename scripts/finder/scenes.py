"""Rendering a layout as a screenshot, scan or photo, with its ink mask."""

import cv2
import numpy as np

from scripts.finder.layouts import (
    create_cell_layout,
    create_crop_layout,
    create_page_layout,
    create_symbol_layout,
    sample_log_uniform,
)

SUPERSAMPLING = 2  # layouts are drawn at this multiple of the scene's size
_LAYOUTS = (create_crop_layout, create_symbol_layout, create_cell_layout, create_page_layout)
_LAYOUT_PROBABILITIES = {
    "small": (0.24, 0.46, 0.2, 0.1),
    "large": (0.1, 0.42, 0.03, 0.45),
    "narrow": (0.7, 0.1, 0, 0.2),
}


def render_scene(shape, symbols, random):
    """Return a uint8 (H, W, 4) array: red, green, blue and the target ink mask."""
    probabilities = _LAYOUT_PROBABILITIES[
        "large" if max(shape) > 64 else "narrow" if min(shape) <= 32 else "small"
    ]
    create_layout = _LAYOUTS[random.choice(4, p=probabilities)]
    layout = create_layout((SUPERSAMPLING * shape[0], SUPERSAMPLING * shape[1]), symbols, random)
    ink, lines, distractors = (
        cv2.resize(layer, shape[::-1], interpolation=cv2.INTER_AREA)
        for layer in (layout.ink, layout.lines.astype(np.float32) / 255, layout.distractors)
    )
    # Normalize the mask, so that thin and faint strokes also have a target of 1.
    ink_level = np.percentile(ink[ink > 0.05], 80) if ink.max() > 0.05 else 1
    target_mask = (ink / ink_level).clip(max=1)
    is_photo = random.random() < (0.35 if create_layout is create_crop_layout else 0.65)
    paper_color, ink_color = _sample_colors(is_photo, random)
    if (
        target_mask.mean() > 0.62 and ink_color.mean() > paper_color.mean() and shape[0] == shape[1]
    ):  # a mostly light image has light paper
        paper_color, ink_color = ink_color, paper_color
    if target_mask.sum() > 0 and ink_level < 0.75:  # a hairline covers only part of its pixels
        ink = ink * sample_log_uniform(0.35, 1, random)
    ink = _vary_pressure(np.maximum(ink, distractors), random)
    contrast = np.abs(ink_color - paper_color).max() * (ink.max() or 1)
    image = np.full((*shape, 3), paper_color, np.float32)
    if is_photo and random.random() < 0.2:  # bleed-through from the reverse side
        bleed_through = cv2.GaussianBlur(symbols.draw(40, 5, random), (0, 0), 1.5)
        image = _blend_color(
            image,
            cv2.resize(bleed_through, shape[::-1])
            * min(0.12, 14 / np.abs(ink_color - paper_color).max())
            * (ink.max() or 1),
            ink_color,
        )
    image = _blend_color(image, lines, _sample_line_color(paper_color, ink_color, random))
    image = _blend_color(image, np.maximum(ink, _sample_specks(shape, random)), ink_color)
    if layout.has_margin and random.random() < (0.35 if is_photo else 0.1):
        image = _add_desk(image, target_mask, is_photo, random)
    if is_photo:
        image *= _sample_illumination(shape, random)[..., None]
    is_crop = create_layout in (create_crop_layout, create_cell_layout) or (
        create_layout is create_symbol_layout and not layout.has_margin
    )
    image = _simulate_capture(
        image, contrast, is_photo, is_crop and max(shape) <= 64 and ink_level > 0.7, random
    )
    return np.dstack([image, (255 * target_mask).round().astype(np.uint8)])


def _sample_colors(is_photo, random):
    """Return a paper colour and an ink colour with enough contrast."""
    while True:
        kind = random.random()
        if kind < 0.7:
            paper_color = np.full(3, 255.0)
            if is_photo:
                paper_color = random.uniform(110, 255) * (
                    1 - random.random(3) * random.choice([0.05, 0.3])
                )
            tint = random.random(3) if random.random() < 0.4 else np.zeros(3)
            ink_color = paper_color * np.maximum(
                tint, random.choice([0, 0.1, random.uniform(0, 0.85)])
            )
        elif kind < 0.88:
            paper_color = (
                random.uniform(0, 90) * random.uniform(0.5, 1, 3) if is_photo else np.zeros(3)
            )
            ink_color = np.full(3, 255.0) if random.random() < 0.6 else random.uniform(100, 255, 3)
        else:
            paper_color, ink_color = random.uniform(0, 255, (2, 3))
        if np.abs(ink_color - paper_color).max() > 25:
            return paper_color.astype(np.float32), ink_color.astype(np.float32)


def _sample_line_color(paper_color, ink_color, random):
    kind = random.random()
    if kind < 0.55:
        return paper_color + (ink_color - paper_color) * (
            1 if kind < 0.25 else random.uniform(0.15, 1)
        )
    if kind < 0.75 and paper_color.mean() > 100:
        return paper_color * random.uniform(0, 0.8)
    return paper_color + (random.uniform(0, 255, 3) - paper_color) * random.uniform(0.3, 1)


def _blend_color(image, alpha, color):
    return image + alpha[..., None] * (np.float32(color) - image)


def _sample_smooth_noise(shape, grid_size, random):
    """Return smooth noise in 0..1."""
    coarse = random.random((grid_size, grid_size), np.float32)
    return cv2.resize(coarse, shape[::-1], interpolation=cv2.INTER_CUBIC).clip(0, 1)


def _vary_pressure(ink, random):
    """Modulate `ink` with uneven pen pressure and pencil grain."""
    if random.random() < 0.4:
        ink = ink * (
            1
            - random.uniform(0.2, 0.7)
            * _sample_smooth_noise(ink.shape, random.integers(3, 12), random)
        )
    if random.random() < 0.15:
        ink = ink * (1 - random.uniform(0.2, 0.8) * random.random(ink.shape, np.float32))
    return ink


def _sample_specks(shape, random):
    specks = np.zeros(shape, np.float32)
    for _ in range(random.choice([0, 0, 0, 0, 1, 2, 6, 20])):
        top, left = random.integers(shape)
        height, width = random.choice([1, 1, 1, 2, 2, 3], 2)
        specks[top : top + height, left : left + width] = (
            random.uniform(0.2, 1) / (height * width) ** 0.45
        )
    return specks


def _add_desk(image, target_mask, is_photo, random):
    """Replace the image outside a random quadrilateral around the ink with a desk."""
    shape = target_mask.shape
    height, width = shape
    left, top, ink_width, ink_height = cv2.boundingRect((target_mask > 0.2).view(np.uint8))
    if not ink_width:
        if not is_photo:  # a plain light shape on plain black is a symbol
            return image
        left, top, ink_width, ink_height = 0.3 * width, 0.3 * height, 0.4 * width, 0.4 * height
    margins = 1.5 + random.random(4) ** 2 * 0.6 * max(shape)
    x0, y0, x1, y1 = np.add(
        (left, top, left + ink_width, top + ink_height), margins * (-1, -1, 1, 1)
    )
    outwards = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)])
    corners = np.array([(x0, y0), (x1, y0), (x1, y1), (x0, y1)])
    corners += outwards * random.random((4, 2)) * random.choice([0, 0.12]) * max(shape)
    sheet = cv2.fillPoly(
        np.zeros(shape, np.uint8), [(corners * 8).astype(np.int32)], 255, cv2.LINE_AA, 3
    )
    color = (
        random.uniform(0, 230) * random.uniform(0.5, 1, 3)
        if is_photo
        else random.choice([0, 0, 128])
    )
    desk = np.full((*shape, 3), color, np.float32)
    if is_photo:
        noise = cv2.resize(random.random(random.integers(2, 40, 2), np.float32), shape[::-1])
        desk *= 1 - random.uniform(0, 0.6) * noise[..., None]
        for _ in range(random.choice([0, 0, 3, 10])):  # clutter on the desk
            ends = (random.random((2, 2)) * (width, height)).astype(int).tolist()
            shade = (random.uniform(0, 255) * random.uniform(0.7, 1, 3)).tolist()
            cv2.line(desk, *ends, shade, int(sample_log_uniform(1, 20, random)))
    alpha = sheet[..., None].astype(np.float32) / 255
    return alpha * image + (1 - alpha) * desk


def _sample_illumination(shape, random):
    """Return an illumination map with gradients, cast shadows and creases."""
    illumination = 1 - random.uniform(0, 0.5) * _sample_smooth_noise(
        shape, random.integers(2, 5), random
    )
    for _ in range(random.choice([0, 0, 1, 1, 2])):
        # Each shadow is centred outside the image.
        center = random.random(2)
        center[random.integers(2)] = random.choice([-0.1, 1.1])
        corners = (center + random.normal(0, 0.45, (6, 2))) * shape[::-1]
        shadow = cv2.fillConvexPoly(
            np.zeros(shape, np.float32), cv2.convexHull(corners.astype(np.int32)), 1
        )
        illumination *= 1 - random.uniform(0.1, 0.55) * cv2.GaussianBlur(
            shadow, (0, 0), sample_log_uniform(0.5, 6, random)
        )
    if random.random() < 0.2:
        creases = np.abs(_sample_smooth_noise(shape, random.integers(3, 9), random) - 0.5)
        illumination *= 1 - random.uniform(0.05, 0.3) * (0.3 - creases).clip(
            min=0
        ) / 0.3 * _sample_smooth_noise(shape, 4, random)
    return illumination


def _simulate_capture(image, contrast, is_photo, allow_low_resolution, random):
    """Apply blur, downsampling, sensor noise and JPEG compression."""
    size = image.shape[1::-1]
    if is_photo and random.random() < 0.4:
        image = cv2.GaussianBlur(
            image, (0, 0), sample_log_uniform(0.4, 2.4 if allow_low_resolution else 0.9, random)
        )
    if allow_low_resolution and random.random() < 0.5:
        scale = random.choice([16, 16, 20, 28, 28, 28, 32, 44]) / max(size)
        image = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        if not is_photo and random.random() < 0.3:  # a one-bit scan
            low, high = image.min((0, 1)), image.max((0, 1))
            image = np.where(image > (low + high) / 2, high, low)
    if is_photo:
        noise = random.standard_normal((*image.shape[:2], random.choice([1, 3])), np.float32)
        image = image + noise * min(sample_log_uniform(0.4, 9, random), contrast / 12)
    image = image.clip(0, 255).round().astype(np.uint8)
    if random.random() < 0.25:
        options = cv2.IMWRITE_JPEG_QUALITY, int(random.integers(55, 95))
        image = cv2.imdecode(cv2.imencode(".jpg", image, options)[1], cv2.IMREAD_COLOR)
    return cv2.resize(image, size)
