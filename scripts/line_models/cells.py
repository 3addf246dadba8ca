"""Composed table cells: numbers, marks, crossed-out writing, Latin text and Hangul."""

import re
import string

import cv2
import numpy as np

import inkfit
from inkfit.data.synthetic import Glyph, get_digit_glyphs
from inkfit.ocr.readers.line_models import HANGUL, LETTERS, STRUCK
from scripts.line_models.capture import crop_ink, simulate_capture
from scripts.line_models.fonts import SIZE, load_fonts, render_glyph, render_text
from scripts.line_models.hangul import HangulComposer, sample_word

DIGIT_HEIGHT, BASELINE, CANVAS_HEIGHT = 36, 84, 132  # pixels
_SUBPIXEL_BITS = 3

# In `Glyph.parse`'s notation. A circle is labelled 0: only its column can tell them apart.
MARKS = {
    "0": ["40 11 04 18 49 78 84 71 40", "51 20 04 28 69 85 61 31", "60 21 04 28 59 86 73"],
    "X": ["00 89/80 09", "10 79/81 08", "00 44 89/70 45 19"],
    "△": ["40 09/09 89/89 40", "00 80/80 49/49 00", "00 09/09 84/84 00", "50 08/08 89/89 30"],
    "✓": ["05 29/29 80", "06 29/29 45 80", "04 38/38 81", "07 19/19 80"],
}
# Joined handwriting has forms that `get_digit_glyphs` lacks.
CURSIVE_DIGITS = {
    1: ["08 35 50/50 55 69 88", "09 50/50 79", "16 50/50 58 69 88", "07 50/50 59/29 89"],
    2: ["21 50 72 66 39 17 35 67 89", "11 40 62 57 29 08 26 58 88"],
    7: ["10 12 33 60/60 44 29", "02 10/10 31 60/60 29"],
    9: ["61 40 12 24 52/52 36 09"],
}


class CellComposer:
    def __init__(self, directory, random):
        self._random, self._fonts, self._hangul = random, load_fonts(), HangulComposer(random)
        mnist, pendigits = inkfit.load_data("mnist").train, np.load(directory / "pendigits.npz")
        self._omniglot = np.load(directory / "omniglot.npz")["images"]
        pen_images, pen_labels = pendigits["images"], pendigits["labels"]
        # By source, then by digit.
        self._digits = {
            "mnist": [mnist.array[mnist.labels == digit, ..., 0] for digit in range(10)],
            "pen": [pen_images[pen_labels == digit] for digit in range(10)],
            "strokes": [
                self._draw_variants(
                    [*get_digit_glyphs(d), *map(Glyph.parse, CURSIVE_DIGITS.get(d, []))]
                )
                for d in range(10)
            ],
        }
        self._marks = {
            name: self._draw_variants(map(Glyph.parse, forms)) for name, forms in MARKS.items()
        }
        self._pen = 3.0  # the stroke width of the current sample

    def compose_sample(self):
        """Return the ink, the height of its text and its label."""
        random, kind = self._random, self._random.random()
        self._pen = random.uniform(2, 5)
        is_handwritten, height = True, DIGIT_HEIGHT * random.uniform(0.8, 1.25)
        if kind < 0.06:
            text = sample_word(random)[:3]
            text = self._choose([text, text, text, f"{random.integers(1, 32)}{text[0]}"])
            return *self._hangul.render_line(text, 0.4), re.sub("[가-힣]+", HANGUL, text)
        if kind < 0.14:
            ink, label, is_handwritten = self._compose_letters()
        elif kind < 0.21:
            (ink, label), is_handwritten, height = self._compose_print(), False, 0.72 * SIZE
        elif kind < 0.28:
            ink, label = self._compose_mark()
        elif kind < 0.38:
            ink, label = self._compose_correction()
        else:
            ink = self._write_number(label := self._sample_number())
            if len(label) < 4 and random.random() < 0.05:
                ink = self._draw_circle(crop_ink(ink))
        if is_handwritten and random.random() < (0.5 if label == "-" else 0.18):  # a felt pen
            side = int(random.integers(2, 7 if label == "-" else 4))
            ink = cv2.dilate(ink, np.ones((side, side), np.uint8))
        ink, scale = simulate_capture(ink, random, is_handwritten and label not in "/-")
        return ink, height * scale, label

    def _compose_print(self):
        random, font = self._random, self._choose(self._fonts["latin", False])
        label = self._sample_number() if random.random() < 0.75 else str(random.integers(10))
        text = label.replace(".", "·") if random.random() < 0.05 else label
        ink = render_text(text, lambda _: font, random.uniform(-1.5, 4))
        if random.random() < 0.25:  # out of focus, which nearly fills the loops
            ink = cv2.GaussianBlur(ink, (0, 0), random.uniform(1.5, 3.4))
        return ink, label

    def _draw_circle(self, ink):
        """A teacher's ring around a mark, which may touch it or be left open."""
        random, canvas = self._random, np.pad(ink, 40)
        radii = np.array(ink.shape[::-1]) * random.uniform(0.55, 0.8, 2) + random.uniform(3, 10)
        angles = random.uniform(0, 7) + np.linspace(0, random.uniform(5, 7), 16)
        centre = np.array(canvas.shape[::-1]) / 2 + random.normal(0, 2, 2)
        self._draw_stroke(
            canvas, centre + radii * np.stack([np.cos(angles), np.sin(angles)], 1), 0.7
        )
        return canvas

    def _sample_number(self):
        random = self._random

        def sample_digits(*lengths):
            digits = random.choice(10, self._choose(lengths), p=[0.12, 0.15, *[0.09] * 7, 0.1])
            return "".join(map(str, digits))

        kind = random.random()
        if kind < 0.52:
            number = sample_digits(1, 1, 2, 2, 2, 2, 3, 3, 4, 5)
        elif kind < 0.86:
            point = self._choose(".,")
            whole = (
                "" if point == "." and random.random() < 0.12 else sample_digits(1, 1, 1, 2, 2, 3)
            )
            number = f"{whole}{point}{sample_digits(1, 1, 2, 2, 3)}"
        elif kind < 0.92:
            return f"{sample_digits(1, 2)}{self._choose('//-:')}{sample_digits(1, 2, 2)}"
        else:
            return self._choose([f"{sample_digits(0, 1, 1, 1)}½"] * 2 + [f"{sample_digits(1, 2)}%"])
        return self._choose("--+") + number if random.random() < 0.09 else number

    def _write_number(self, text):
        """Write characters in one hand, from widely spaced to overlapping."""
        random = self._random
        source = self._choose(
            ["mnist", "mnist", "mnist", "pen", "pen", "strokes", "strokes", "strokes", "font"]
        )
        font, aspect = self._choose(self._fonts["latin", True]), random.uniform(0.7, 1.15)
        canvas = np.zeros((CANVAS_HEIGHT, 100 * len(text) + 60), np.uint8)
        x, y, spacing = 30, BASELINE, self._choose([-2, 1, 3, 5, 8, 12, 18]) + random.normal(0, 1.5)

        has_tails = random.random() < 0.2  # as in old-style figures

        def get_digit(character, height):
            if source == "font":
                return self._resize(render_glyph(font, character)[0], height, aspect)
            name = source if random.random() < 0.8 else self._choose(list(self._digits))
            return self._resize(self._choose(self._digits[name][int(character)]), height, aspect)

        def paste(ink, left, bottom):
            region = canvas[max(int(bottom) - len(ink), 0) :, max(int(left), 0) :][
                : len(ink), : ink.shape[1]
            ]
            np.maximum(region, ink[: len(region), : region.shape[1]], out=region)
            return left + ink.shape[1]

        for character in text:
            y = np.clip(y + random.normal(0, 1.6), BASELINE - 8, BASELINE + 8)
            if character.isdigit():
                height = DIGIT_HEIGHT * np.clip(random.normal(1, 0.11), 0.7, 1.35)
                is_small = character in "012" and random.random() < (0.4 if has_tails else 0.08)
                has_tail = character in "34579" and random.random() < (0.6 if has_tails else 0.06)
                descent = random.uniform(4, 24 if character in "79" else 12) if has_tail else 0
                ink = get_digit(character, 0.72 * height if is_small else height + descent)
                gap = max(spacing + random.normal(0, 2), -0.2 * ink.shape[1])
                x = paste(ink, x + gap + 2 * (ink.shape[1] < 12), y + descent)
            elif character == "½":
                left, size = x + max(spacing, 1), random.uniform(14, 28)
                end = paste(get_digit("1", size), left, y - random.uniform(36, 46) + size)
                if random.random() < 0.65:  # slanted; a hasty 1 and 2 touch the bar
                    reach = random.uniform(4, 16)
                    bar = [(left + random.uniform(-2, 6), y + 2), (end + reach, y - 36)]
                    left = end + reach * random.uniform(0, 0.6)
                else:
                    bar, left = [(left - 4, y - 17), (end + 10, y - 19)], left - 2
                self._draw_stroke(canvas, bar, 2)
                x = paste(get_digit("2", random.uniform(13, 22)), left, y + random.uniform(0, 9))
            else:
                x = self._draw_sign(
                    canvas, character, x + max(spacing, 0) + random.uniform(-1, 6), y
                )
        if random.random() < 0.03:  # a speck is not a point
            self._draw_stroke(
                canvas, [(random.uniform(30, x), y - random.uniform(42, 50))] * 2, 0.5
            )
        return canvas

    def _draw_sign(self, canvas, character, x, y):
        """Draw a sign that starts at `x` on the baseline `y`, and return where it ends."""
        random, uniform = self._random, self._random.uniform
        if character == ".":
            y -= uniform(8, 22) if random.random() < 0.25 else uniform(-2, 6)
            strokes, width = (
                [[(x + 2, y), (x + 2 + uniform(-1, 3), y + uniform(-2, 2))]],
                uniform(3, 10),
            )
        elif character == ",":
            is_long = random.random() < 0.5  # nearly a 1, but lower
            top, length = y - uniform(2, 18) if is_long else y - uniform(0, 9), uniform(9, 22)
            bottom = y + uniform(9, 26) if is_long else max(top + length, y + 4)
            lean, x = (bottom - top) * uniform(-0.08, 0.35), x + uniform(0, 6)
            middle = x + 3 - lean / 2 + uniform(-1, 2), (top + bottom) / 2
            strokes, width = [[(x + 3, top), middle, (x + 3 - lean, bottom)]], uniform(1, 9)
        elif character == ":":
            strokes, width = (
                [[(x + 3, y - level)] * 2 for level in (uniform(3, 9), uniform(20, 28))],
                8,
            )
        elif character in "-+":
            width, y = uniform(11, 28), y - uniform(12, 30)
            vertical = (
                [[(x + width / 2, y - 10), (x + width / 2, y + 10)]] if character == "+" else []
            )
            strokes = [[(x, y), (x + width, y + uniform(-3, 2))], *vertical]
        else:  # / or %
            width = uniform(14, 30)
            strokes = [[(x - 2, y + uniform(2, 12)), (x + width, y - uniform(38, 48))]]
            angles = np.linspace(0, 2 * np.pi, 7)
            ring = uniform(2, 5) * np.stack([np.cos(angles), np.sin(angles)], 1)
            strokes += [ring + centre for centre in ((x, y - 28), (x + width, y - 7))] * (
                character == "%"
            )
        for stroke in strokes:
            self._draw_stroke(
                canvas, stroke, 0.7, random.uniform(0.9, 1.5) if character in ".:" else 1
            )
        return x + width

    def _compose_mark(self):
        random, name = self._random, self._choose("0XXX△△✓✓//---")
        if name in self._marks:
            return self._resize(
                self._choose(self._marks[name]), DIGIT_HEIGHT, random.uniform(0.85, 1.3)
            ), name
        # A slash leans further than a 1.
        angle = np.radians(random.normal(0, 6) if name == "-" else random.uniform(25, 58))
        reach = random.uniform(8 if name == "-" else 22, 36) * np.array(
            [np.cos(angle), -np.sin(angle)]
        )
        reach[0] *= -1 if random.random() < 0.1 else 1
        canvas = np.zeros((100, 100), np.uint8)
        self._draw_stroke(canvas, [50 - reach, (50, 50), 50 + reach], 0.8)
        return canvas, name

    def _compose_correction(self):
        """Crossed-out writing: alone, or beside or under its correction."""
        random = self._random
        old, new = (self._sample_number()[:4].strip(".,-:/") or "5" for _ in range(2))
        struck = self._cross_out(crop_ink(self._write_number(old)), len(old) > 1)
        if (kind := random.random()) < 0.45:
            return struck, STRUCK
        ink, gap = crop_ink(self._write_number(new)), random.integers(1, 28)
        ink = cv2.resize(
            ink,
            None,
            fx=(scale := random.uniform(0.65, 1.05)),
            fy=scale,
            interpolation=cv2.INTER_AREA,
        )
        if kind < 0.6:  # stacked
            left = random.integers(0, 20)
            canvas = np.zeros(
                (len(ink) + len(struck) + 4, max(ink.shape[1] + left, struck.shape[1])), np.uint8
            )
            canvas[-len(struck) :, : struck.shape[1]] = struck
            region = canvas[random.integers(0, 9) :][: len(ink), left : left + ink.shape[1]]
            np.maximum(region, ink, out=region)
            return canvas, STRUCK + new
        parts, height = [struck, np.zeros((1, gap), np.uint8), ink], max(len(ink), len(struck)) + 6
        tops = [
            np.clip((height - len(part)) // 2 + random.integers(-3, 4), 0, height - len(part))
            for part in parts
        ]
        parts = [
            np.pad(part, ((top, height - len(part) - top), (0, 0)))
            for part, top in zip(parts, tops, strict=True)
        ]
        return (
            (np.hstack(parts), STRUCK + new)
            if kind < 0.85
            else (np.hstack(parts[::-1]), new + STRUCK)
        )

    def _cross_out(self, ink, is_wide):
        random, (height, width) = self._random, ink.shape
        canvas, style = (
            np.pad(ink, 14),
            self._choose(
                [
                    "line",
                    "line",
                    "lines",
                    "diagonal",
                    "diagonal",
                    "cross",
                    "zigzag",
                    "zigzag",
                    "blot",
                    "blot",
                ]
            ),
        )
        left, right = (
            14 - random.uniform(0 if is_wide else 5, 11),
            14 + width + random.uniform(0 if is_wide else 5, 11),
        )
        if style == "blot" and (is_wide or random.random() < 0.5):
            count = random.integers(8, 14) + width // 4
            u = (np.linspace(0, 1, count) + random.normal(0, 6 / width + 0.05, count)).clip(0, 1)
            strokes = [14 + np.stack([u * width, height * random.uniform(0.1, 0.9, count)], 1)]
        elif style in ("zigzag", "blot"):
            count, is_vertical = random.integers(5, 8 + width // 6), random.random() < 0.65
            sweep, swing = np.linspace(0, 1, count), 0.1 + np.arange(count) % 2 * 0.8
            u, v = (sweep, swing) if is_vertical else (swing * 1.2 - 0.1, 0.15 + 0.7 * sweep)
            spread = random.uniform(0.5, 1.1)
            strokes = [
                np.stack([left + u * (right - left), 14 + height * (0.5 + (v - 0.5) * spread)], 1)
            ]
        else:
            levels = {
                "line": [(0.5, 0.5)],
                "lines": [(0.35, 0.35), (0.65, 0.65), (0.5, 0.5)][: random.integers(2, 4)],
                "diagonal": [self._choose([(0.9, 0.1), (0.75, 0.25), (0.1, 0.9)])],
                "cross": [(0.9, 0.1), (0.1, 0.9)],
            }[style]
            ys = 14 + height * (np.array(levels) + random.normal(0, 0.06, (len(levels), 2)))
            strokes = [[(left, a), ((left + right) / 2, (a + b) / 2), (right, b)] for a, b in ys]
        for stroke in strokes:
            self._draw_stroke(canvas, stroke, 1.2, random.uniform(0.7, 1.1))
        return crop_ink(canvas)

    def _compose_letters(self):
        """Return the ink, the label and whether it is handwritten. Other scripts count too."""
        random = self._random
        if (kind := random.random()) < 0.05:
            glyphs = [self._resize(self._choose(self._omniglot), DIGIT_HEIGHT, 1) for _ in range(3)]
            return (
                np.hstack(
                    [np.pad(glyph, ((0, DIGIT_HEIGHT - len(glyph)), (0, 4))) for glyph in glyphs]
                ),
                LETTERS,
                True,
            )
        is_handwritten = random.random() < 0.5
        font = self._choose(self._fonts["latin", is_handwritten])
        word = "".join(
            random.choice(list(string.ascii_lowercase + "aeiounrst" * 2), random.integers(2, 7))
        )
        word, number = (
            self._choose([word, word.title(), word.title(), word.upper()]),
            random.integers(10 ** random.integers(1, 4)),
        )
        if kind < 0.1:
            font, is_handwritten = self._fonts["korean", False][0], False
            text = "".join(map(chr, random.integers(0x4E00, 0x9000, random.integers(1, 4))))
        elif kind < 0.45:
            text = self._choose("AABBCCDDEFFGHKLMNPRTUVWYabcdefhkmnptw") + self._choose(
                ["", "", "", "", "+", "-"]
            )
        else:
            text = self._choose(
                [word] * 4
                + [
                    f"{word[:2].upper()}-{number}",
                    f"{word[0].upper()}{number}",
                    f"{number}{word[:2]}",
                ]
            )
        ink = render_text(text, lambda _: font, random.uniform(-1, 3))
        return ink, re.sub(r"[^\d+-]+", LETTERS, text), is_handwritten

    def _draw_variants(self, glyphs):
        return np.concatenate([glyph.draw(500, self._random, jitter=0.055) for glyph in glyphs])

    def _resize(self, image, height, aspect):
        """Scale a glyph to `height`, and move its stroke width towards that of the sample's pen."""
        ink = crop_ink(image, 60)
        scale = height / max(len(ink), 0.6 * ink.shape[1])
        size = max(round(ink.shape[1] * scale * aspect), 3), max(round(len(ink) * scale), 3)
        ink = cv2.resize(ink, size, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR)
        if len(image) == 28 and self._pen < 4:  # MNIST's strokes are thick
            floor = min(45 * (4.5 - self._pen), ink.max() / 2)
            return cv2.convertScaleAbs(cv2.subtract(ink, floor), alpha=255 / (255 - floor))
        if ink.max() < 200 or self._pen > 4:
            ink = cv2.dilate(ink, np.ones((2, 2), np.uint8))
        return cv2.convertScaleAbs(ink, alpha=255 / max(np.percentile(ink[ink > 0], 80), 1))

    def _draw_stroke(self, canvas, points, jitter, weight=1.0):
        points = np.asarray(points) + self._random.normal(0, jitter, np.shape(points))
        thickness, points = (
            max(round(0.75 * self._pen * weight), 1),
            (points * 2**_SUBPIXEL_BITS).astype(np.int32),
        )
        cv2.polylines(canvas, [points], False, 255, thickness, cv2.LINE_AA, _SUBPIXEL_BITS)

    def _choose(self, items):
        return items[self._random.integers(len(items))]
