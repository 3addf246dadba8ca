"""Sampling symbols for scenes, each rendered at any size as ink intensities in 0..1."""

from pathlib import Path

import cv2
import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont

import inkfit
from inkfit.data.synthetic import Glyph, get_digit_glyphs, sample_glyph
from inkfit.report.fonts import FONT_FILE
from scripts.glyph_templates import build_hangul_templates, build_western_templates
from testkit.crops import crop_to_ink

_PLAIN_FORMS = [
    "04 94", "40 49", "09 90", "00 99", "04 94/40 49", "02 92/06 96", "00 99/90 09", "00 90/40 49",
    "04 94/41 41/47 47", "40 46/49 49", "42 49/40 40", "42 42/47 47",
    "40 99/99 09/09 40", "04 94/61 94/94 67", "00 90/04 94/09 99",
]  # fmt: skip
_CORNERS = ["00 09/09 99", "00 90/90 99"]  # if exactly straight, these would be cell borders
_SQUARE = "00 90/90 99/99 09/09 00"


class SymbolSampler:
    def __init__(self, directory: Path, random: np.random.Generator):
        mnist = inkfit.load_data("mnist").train.array[::5, ..., 0]
        real = [np.load(directory / f"{name}.npz")["images"] for name in ("pendigits", "omniglot")]
        self.bitmaps = [
            [crop_to_ink(image, 60) for image in images]
            for images in (mnist, *real, _render_font_glyphs(random))
        ]
        digits = [glyph for digit in range(10) for glyph in get_digit_glyphs(digit)]
        templates = [
            glyph
            for forms in (build_western_templates() | build_hangul_templates()).values()
            for glyph in forms
        ]
        hangul = [glyph for forms in build_hangul_templates().values() for glyph in forms[:1]]
        random_glyphs = [sample_glyph(random) for _ in range(1500)]
        plain, corners = (list(map(Glyph.parse, forms)) for forms in (_PLAIN_FORMS, _CORNERS))
        self.paths = [
            _sample_strokes(digits, 40, 0.05, random),
            _sample_strokes(templates, 8, 0.04, random)
            + _sample_strokes(random_glyphs, 2, 0.04, random),
            _sample_strokes(plain + corners, 60, 0.025, random)
            + 40 * [glyph.strokes for glyph in plain],
        ]
        self.ruled_forms = [glyph.strokes for glyph in 4 * plain + hangul]
        self.ones = [image for image in self.bitmaps[0] if image.shape[1] < 0.55 * len(image)]
        self.hand_drawn_boxes = _sample_strokes([Glyph.parse(_SQUARE)], 2000, 0.03, random)
        self.exact_box = list(Glyph.parse(_SQUARE).strokes)

    def draw(self, size, stroke_width, random, in_text=False, is_small=False):
        """Render a random symbol, `size` pixels long, with strokes about `stroke_width` wide."""
        kind = random.random() * (0.83 if in_text else 1)
        if kind < 0.42:
            bitmaps = self.bitmaps[random.choice(4, p=[0.35, 0.2, 0.2, 0.25])]
            return _resize_bitmap(bitmaps[random.integers(len(bitmaps))], size, stroke_width)
        if kind < 0.88:
            paths = self.paths[random.choice(3, p=[0.45, 0.37, 0.18])]
            return _rasterize_strokes(paths[random.integers(len(paths))], size, stroke_width)
        if kind < 0.94:
            # An exact rectangle is a symbol only if it is too small to be a form's box.
            is_exact = is_small and random.random() < 0.4
            box = self.exact_box if is_exact else self.hand_drawn_boxes[random.integers(2000)]
            scale_factors = random.permutation([1, random.uniform(0.25, 1)])
            return _rasterize_strokes(
                [stroke * scale_factors for stroke in box], size, stroke_width
            )
        return _draw_filled_shape(size, is_small, random)

    def draw_straight(self, size, stroke_width, random):
        """Render a symbol that resembles rules: a 1, or an exactly straight + or =."""
        if random.random() < 0.35:
            return _resize_bitmap(self.ones[random.integers(len(self.ones))], size, stroke_width)
        strokes = self.ruled_forms[random.integers(len(self.ruled_forms))]
        scale_factors = 1, random.choice([1, random.uniform(0.6, 1.2)])
        return _rasterize_strokes(
            [stroke * scale_factors for stroke in strokes], size, stroke_width
        )


def _render_font_glyphs(random):
    directory = Path(matplotlib.get_data_path()) / "fonts/ttf"
    patterns = (
        "DejaVuS*s.ttf",
        "DejaVu*Bold*.ttf",
        "DejaVuSerif.ttf",
        "STIXGeneral*.ttf",
        "cm[rs]*10.ttf",
    )
    latin = [
        ImageFont.truetype(p, 64) for pattern in patterns for p in sorted(directory.glob(pattern))
    ]
    hangul = ImageFont.truetype(FONT_FILE, 64)
    letters = [(font, letter) for font in latin for letter in 4 * "0123456789" + "AaBbEgHkMRSTxy?+"]
    letters += [(hangul, chr(code)) for code in random.integers(0xAC00, 0xD7A4, 150)]
    images = []
    for font, letter in letters:
        ImageDraw.Draw(image := Image.new("L", (110, 110))).text((15, 10), letter, 255, font)
        images.append(np.asarray(image))
    return images


def _sample_strokes(glyphs, count_per_glyph, wobble, random):
    samples = (glyph.sample_paths(count_per_glyph, random, wobble) for glyph in glyphs)
    return [
        [stroke[index] for stroke in strokes]
        for strokes in samples
        for index in range(count_per_glyph)
    ]


def _resize_bitmap(bitmap, size, stroke_width):
    scale = size / max(bitmap.shape)
    shape = [max(round(side * scale), 1) for side in bitmap.shape[::-1]]
    interpolation = cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC
    ink = cv2.resize(bitmap, shape, interpolation=interpolation).astype(np.float32) / 255
    if scale > 1.5:  # enlarging blurs the edges
        ink = ((ink - 0.5) * min(scale, 3) + 0.5).clip(0, 1)
    if (dilation := round((stroke_width - 0.09 * size) / 2)) > 0:
        disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * dilation + 1,) * 2)
        ink = cv2.dilate(np.pad(ink, dilation), disc)
    return ink


def _rasterize_strokes(strokes, size, stroke_width):
    points, stroke_width = np.concatenate(strokes), max(round(stroke_width), 1)
    low = points.min(0)
    scale = max(size - stroke_width, 2) / max((points - low).max(), 1e-3)
    width, height = ((points.max(0) - low) * scale + stroke_width + 1).astype(int)
    lines = [
        (((stroke - low) * scale + stroke_width / 2) * 8).astype(np.int32) for stroke in strokes
    ]
    ink = cv2.polylines(
        np.zeros((height, width), np.uint8), lines, False, 255, stroke_width, shift=3
    )
    return ink.astype(np.float32) / 255


def _draw_filled_shape(size, is_small, random):
    """Render a filled dot, blob or polygon."""
    corners = random.choice([3, 4 if is_small else 7, 5, 9, 24, 24])
    angles = (np.arange(corners) + random.choice([0.5, random.random()])) / corners * 2 * np.pi
    radii = 1 - random.choice([0, 0, 0.12, 0.4 if corners < 10 else 0.1]) * random.random(corners)
    points = np.stack([np.cos(angles), np.sin(angles)], 1) * radii[:, None]
    points *= random.permutation([1, random.choice([1, random.uniform(0.4, 1)])])
    points = (points - points.min(0)) / np.ptp(points, axis=0).max() * (size - 1)
    ink = np.zeros((points.max(0)[::-1] + 1).astype(int), np.uint8)
    return cv2.fillPoly(ink, [(points * 8).astype(np.int32)], 255, shift=3).astype(np.float32) / 255
