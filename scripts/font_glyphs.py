"""Glyphs of many writing systems and styles, traced from the skeletons of open fonts.

fonts.txt lists the fonts: Google Fonts families, as Fontsource's npm packages.
"""

import io
import re
import subprocess
import tarfile
from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np
from fontTools.ttLib import TTFont
from joblib import Parallel, delayed
from PIL import ImageFont

from inkfit.data.download import get_cache_directory
from scripts.glyph_styles import TracedGlyph
from scripts.skeleton import trace_strokes

FONTS = Path(__file__).with_name("fonts.txt").read_text().split()
_FONT_SIZE = 160  # pixels


def _get_character_range(first, last):
    return "".join(map(chr, range(ord(first), ord(last) + 1)))


# Characters that differ from another only in size or position are excluded.
COMMON_CHARACTERS = "0123456789abcdefghijkmnpqrstuvwxyzABDEFGHJKLMNPQRTY+-/=÷<>()[]{}?!#*&%$@~^€£"
HANGUL_LETTERS = "ㄱㄲㄴㄷㄸㄹㅁㅂㅃㅅㅆㅇㅈㅉㅊㅋㅌㅍㅎ" + _get_character_range("ㅏ", "ㅣ")
_SYLLABLES = bytes(
    b for row in range(0xB0, 0xC9) for column in range(0xA1, 0xFF, 5) for b in (row, column)
)
CHARACTERS_BY_SUBSET = {
    "latin": COMMON_CHARACTERS,
    "korean": HANGUL_LETTERS + _SYLLABLES.decode("euc-kr"),
    "japanese": "あいうえおかきくけこさしすせそたちつてと"
    "なにぬねのはひふほまみむめもやゆよらりるれろわをん"
    "アイウエオカキクケサシスセソタチツテナニヌネハヒホマミムメモヤユヨラリルワヲン"
    "三上下中九五人今六円入公出分北千古右四土大天女子小山川左年心手文日月木本正水火犬"
    "王生田白目石立竹米耳花虫車金雨",
    "greek": "βγδεζηθλμξπρσφψωΔΛΞΠΣΦΨΩ",
    "cyrillic": "бджилфцчшщъыэюяБДЖЙЯ",
    "thai": _get_character_range("ก", "ฮ"),
    "devanagari": "अइउऋए" + _get_character_range("क", "न") + _get_character_range("प", "र")
    + "लवशषसह" + _get_character_range("१", "९"),
    "hebrew": "אבגדהחטכלמםנעפףצץקשת",
    "arabic": "بتثجحخدذرزسشصضطعغفقكلمنوي",
    "tamil": "அஆஇஈஉஊஎஏஐஒகஙசஞணதநமயரலவழளறன",
    "malayalam": "അഇഉഋഎഏഒകഖഗഘങചജഞഡണതദധനപഫബഭമയരലവശഷസഹളഴ",
}  # fmt: skip


def trace_characters():
    """Return each character's glyphs, one per font."""
    forms = defaultdict(list)
    for traced in Parallel(-1)(delayed(_trace_family)(package) for package in FONTS):
        for character, glyph in traced:
            forms[character].append(glyph)
    return {character: _drop_ornate_glyphs(glyphs) for character, glyphs in forms.items()}


def _drop_ornate_glyphs(glyphs):
    lengths = [
        sum(np.linalg.norm(np.diff(stroke, axis=0), axis=1).sum() for stroke in glyph.strokes)
        for glyph in glyphs
    ]
    return [g for g, n in zip(glyphs, lengths, strict=True) if n < 1.6 * np.median(lengths)]


def _trace_family(package):
    files = fetch_font_files(package)
    slant = _estimate_slant(
        _render_character(ImageFont.truetype(io.BytesIO(files["latin"]), _FONT_SIZE), "l")
    )
    traced = []
    for subset in sorted(files.keys() & CHARACTERS_BY_SUBSET.keys()):
        character_map = TTFont(io.BytesIO(files[subset])).getBestCmap()
        font = ImageFont.truetype(io.BytesIO(files[subset]), _FONT_SIZE)
        for character in CHARACTERS_BY_SUBSET[subset]:
            if (
                ord(character) in character_map
                and (ink := _render_character(font, character)).any()
            ):
                # Calligraphic fonts slant more than handwriting does.
                traced.append(
                    (character, _trace_glyph(ink, 0.7 * slant if subset == "latin" else 0))
                )
    return traced


def fetch_font_files(package):
    """Return the regular font file of each subset, downloading the package unless it is cached."""
    directory = get_cache_directory() / "fonts"
    archive = directory / f"fontsource-{package.replace('@', '-')}.tgz"
    if not archive.exists():
        directory.mkdir(parents=True, exist_ok=True)
        subprocess.run(["npm", "pack", "-s", f"@fontsource/{package}"], cwd=directory, check=True)
    with tarfile.open(archive) as tar:
        matches = ((re.search(r"-([a-z]+)-400-normal\.woff$", file.name), file) for file in tar)
        return {match[1]: tar.extractfile(file).read() for match, file in matches if match}


def _render_character(font, character):
    mask = font.getmask(character)
    return np.pad(np.array(mask, np.uint8).reshape(mask.size[::-1]) > 90, 2)


def _estimate_slant(ink):
    moments = cv2.moments(ink.view(np.uint8))
    return moments["mu11"] / moments["mu02"]


def _trace_glyph(ink, slant):
    strokes = [stroke @ np.array([[1, 0], [-slant, 1]]) for stroke in trace_strokes(ink)]
    points = np.concatenate(strokes)
    center = (points.min(axis=0) + points.max(axis=0)) / 2
    side = max(np.ptp(points, axis=0).max(), 1)
    return TracedGlyph(tuple((stroke - center) / side + 0.5 for stroke in strokes))
