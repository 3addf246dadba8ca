"""Composed lines of Korean, labelled in jamo."""

import unicodedata

import cv2

from inkfit.ocr.readers.hangul import COMMON_SYLLABLES, SYLLABLES
from scripts.line_models.capture import simulate_capture
from scripts.line_models.fonts import SIZE, load_fonts, render_glyph, render_text


def sample_word(random):
    pool = SYLLABLES if random.random() < 0.45 else COMMON_SYLLABLES
    word = [
        pool[index] for index in random.integers(len(pool), size=random.choice([1, 2, 2, 3, 3, 4]))
    ]
    return "".join(word)


class HangulComposer:
    def __init__(self, random):
        self._random, self._fonts = random, load_fonts()

    def compose_sample(self):
        """Return the ink, the height of its text and its label."""
        text = self._sample_text()
        ink, height = self.render_line(text)
        return ink, height, unicodedata.normalize("NFD", text)

    def render_line(self, text, handwritten_fraction=0.15):
        random = self._random
        is_handwritten = random.random() < handwritten_fraction
        korean, latin = (
            self._choose(self._fonts[key]) for key in (("korean", is_handwritten), ("latin", False))
        )

        def get_font(character):
            if character == " " or render_glyph(korean, character)[0].any():
                is_missing = (
                    render_glyph(korean, character)[0].tobytes()
                    == render_glyph(korean, "\uffff")[0].tobytes()
                )
                if not is_missing:
                    return korean
            return latin if character.isascii() else self._fonts["korean", False][0]

        # Headings are often letter-spaced, which is not labelled as a space.
        is_spaced = " " not in text and random.random() < 0.12
        spacing = random.uniform(4, 20) if is_spaced else random.uniform(-2, 3)
        ink = render_text(text, get_font, spacing)
        if random.random() < 0.2:  # a bitmap font or a photocopy, at 12 to 18 pixels
            factor = random.uniform(0.3, 0.45)
            small = cv2.resize(ink, None, fx=factor, fy=factor, interpolation=cv2.INTER_AREA)
            small = cv2.convertScaleAbs(small, alpha=2 * 255 / max(int(small.max()), 1))
            ink = cv2.resize(small, ink.shape[::-1])
        ink, scale = simulate_capture(ink, random, is_handwritten, (0.7, 1.2))
        return ink, 0.8 * SIZE * scale

    def _sample_text(self):
        random, word = self._random, sample_word(self._random)
        number, capital = (
            str(random.integers(10 ** random.integers(1, 5))),
            chr(random.integers(65, 91)),
        )
        if random.random() < 0.62:
            return word
        short = sample_word(random)[:2]
        return self._choose(
            [
                f"{word[:3]} {short}",
                f"{word[:3]} {short}",
                f"{number}{word[0]}",
                f"{number[:2]}{word[0]} {number[-1]}{short[0]}",
                f"{word[:2]} {number[:2]}",
                f"{word[0]}{number[:2]}{short[0]}",
                f"({word[:3]})",
                f"[{word[:3]}]",
                f"*{word}",
                f"{short}({word[:2]})",
                f"{capital}-{number[:3]} {short}",
                f"{capital}{word[:2]}",
                f"{short}{capital}",
                f"{short}{self._choose(':/,.-')}{word[:2]}",
                f"{word[0]}{self._choose(['₩', ' ', ':'])}{number[:2]},{number[0]}0",
                f"{short}({self._choose(['%', capital])})",
            ]
        )

    def _choose(self, items):
        return items[self._random.integers(len(items))]
