"""Drawing the bounding box and label of each symbol on the image of a page."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from inkfit.imaging.decode import ImageLike, decode_image, encode_png
from inkfit.imaging.ops import Array
from inkfit.imaging.segmentation import PAGE_SIDE
from inkfit.inference.model import Page
from inkfit.io import escape_control_characters, expand_path, write_unique
from inkfit.report.fonts import FONT_FILE

_BLUE, _RED = "#2563c9", "#d03a2f"  # as in `style`, which imports matplotlib and so loads slowly


def draw_boxes(image: ImageLike, page: Page, side: int = PAGE_SIDE) -> Array:
    """`image` in RGB and at most `side` pixels long, with blue boxes, or red ones where unsure."""
    pixels, scale = decode_image(image, side)
    canvas = Image.fromarray(pixels).convert("RGB")
    boxes = np.array([symbol.box for symbol in page.symbols]).reshape(-1, 4) / scale
    heights = boxes[:, 3] - boxes[:, 1]
    font_size = int(np.clip(np.median(heights) / 2.5, 11, 60)) if len(boxes) else 11
    font, draw = ImageFont.truetype(FONT_FILE, font_size), ImageDraw.Draw(canvas)
    padding, line_width = font_size // 5, font_size // 14 + 1
    for symbol, (left, top, right, bottom) in zip(page.symbols, boxes, strict=True):
        color = _RED if symbol.unsure else _BLUE
        label = escape_control_characters(symbol.label or "")
        outline = (left - padding, top - padding, right + padding, bottom + padding)
        draw.rectangle(outline, None, color, line_width)
        x, y = left - padding, max(top - padding, font_size + 2)
        draw.rectangle((x, y - font_size - 2, x + font.getlength(label) + 2 * padding, y), color)
        draw.text((x + padding, y - 1), label, "white", font, "ld")
    return np.asarray(canvas)


def save_boxes(image: ImageLike, page: Page, directory: Path, stem: str) -> Path:
    """Save the result of `draw_boxes` in `directory` under an unused name, and return its path."""
    path = expand_path(directory) / f"{stem}-boxes.png"
    return write_unique(path, encode_png(draw_boxes(image, page)))
