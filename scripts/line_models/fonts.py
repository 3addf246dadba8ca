"""The open fonts that the line models are trained on.

They are those of scripts/fonts.txt, and of Debian's fonts-baekmuk, fonts-dejavu-core,
fonts-liberation, fonts-nanum, fonts-nanum-extra, fonts-noto-cjk and fonts-unfonts-core.
"""

import io
import re
from functools import cache
from pathlib import Path

import numpy as np
from PIL import ImageFont

from scripts.font_glyphs import FONTS, fetch_font_files

SIZE = 40  # pixels
_SYSTEM_DIRECTORY = Path("/usr/share/fonts")
_HELD_OUT = re.compile(
    r"nanum-?gothic|UnGraphic", re.IGNORECASE
)  # the tests and benchmarks use them
_KOREAN_FILES = re.compile(r"nanum|unfonts|baekmuk|CJK")
_HANDWRITTEN_FILES = re.compile(r"Brush|Pen|pen|Pilgi")
_PRINTED_PACKAGES = re.compile(r"gothic|noto|myeongjo|gowun|hahmlet|orbit|jua|diphylleia")


@cache
def load_fonts():
    """Return the fonts by script, `latin` or `korean`, and by whether they imitate handwriting."""
    fonts = {(script, flag): [] for script in ("latin", "korean") for flag in (False, True)}
    for path in sorted(_SYSTEM_DIRECTORY.rglob("*.tt[fc]")):
        is_korean = _KOREAN_FILES.search(str(path))
        if re.search("Yet|Eco", path.name) or _HELD_OUT.search(path.name):
            continue
        if is_korean or re.search("dejavu|liberation", str(path)):
            index = 1 if "CJK" in path.name else 0  # the Korean face
            font = ImageFont.truetype(path, SIZE, index, layout_engine=ImageFont.Layout.BASIC)
            for script in ["latin", "korean"][: 2 if is_korean else 1]:
                fonts[script, bool(_HANDWRITTEN_FILES.search(path.name))].append(font)
    for package in FONTS:
        files = {} if _HELD_OUT.search(package) else fetch_font_files(package)
        for script in sorted(files.keys() & {"latin", "korean"}):
            font = ImageFont.truetype(
                io.BytesIO(files[script]), SIZE, layout_engine=ImageFont.Layout.BASIC
            )
            if (
                script == "latin"
                or render_glyph(font, "뷁")[0].any()
                or render_glyph(font, "쏸")[0].any()
            ):
                fonts[script, not _PRINTED_PACKAGES.search(package)].append(font)
    return fonts


@cache
def render_glyph(font, character):
    """Return a character's ink, its offset from the pen on the baseline, and its advance."""
    mask, offset = font.getmask2(character, "L", anchor="ls")
    ink = np.frombuffer(bytes(mask), np.uint8).reshape(mask.size[::-1])
    return ink, offset, font.getlength(character)


def render_text(text, get_font, spacing=0.0):
    """Render each character in `get_font(character)`, with `spacing` more pixels between them."""
    canvas = np.zeros((3 * SIZE, int((1.5 * SIZE + max(spacing, 0)) * (len(text) + 2))), np.uint8)
    x = SIZE
    for character in text:
        ink, (left, top), advance = render_glyph(get_font(character), character)
        region = canvas[max(2 * SIZE + top, 0) :, max(int(x) + left, 0) :][
            : len(ink), : ink.shape[1]
        ]
        np.maximum(region, ink[: len(region), : region.shape[1]], out=region)
        x += advance + spacing
    return canvas
