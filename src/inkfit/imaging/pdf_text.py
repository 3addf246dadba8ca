"""Extracting the visible words of a PDF page, and the values of its fields and text annotations.

Visibility is measured: the page is rendered without its text, and a character is visible if that
changes a pixel in its box. This one test excludes transparent, covered and clipped text.
"""

import ctypes
import math
import unicodedata
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import cv2
import numpy as np
from pypdfium2 import raw

from inkfit.imaging.geometry import Box, union_boxes
from inkfit.imaging.ops import Array, resize_longer_side, to_grey
from inkfit.imaging.pdf import open_pdf_page, render_page

CHECK_MARK = "✓"

_MIN_CONTRAST = 4  # of 255
_MAX_PAPER_STD = 10  # of the grey values
_GLYPH_MARGIN = 2  # pixels of antialiasing around a character's box

# In units of the font's line height.
_MIN_ADVANCE = 0.1
_MIN_SPACE_WIDTH = 0.05
_MAX_LETTER_SPACING = 0.5
_MAX_BASELINE_SHIFT = 0.15

_INVISIBLE_MODES = (raw.FPDF_TEXTRENDERMODE_INVISIBLE, raw.FPDF_TEXTRENDERMODE_CLIP)
_HIDDEN_FLAGS = raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW
_INVALID_CATEGORIES = ("Cc", "Cn", "Co", "Cs")  # control, unassigned, private use, surrogate
_HYPHENS = str.maketrans(dict.fromkeys("\N{SOFT HYPHEN}\N{HYPHEN}\N{MINUS SIGN}", "-"))


@dataclass(frozen=True)
class Word:
    text: str
    box: Box  # of its glyphs, in the page's pixels
    line_box: Box  # from the font's ascent to its descent
    angle: int = 0  # of its baseline, in degrees counterclockwise


@dataclass(frozen=True)
class TextLayer:
    words: list[Word]
    fields: list[Word]  # whole values, whose boxes are the fields' rectangles
    graphics: Array  # uint8 (H, W): the page without its text and `fields`
    unmapped: Array  # bool (H, W): the pixels of visible text that is not in `words`


@dataclass(frozen=True)
class _Character:
    text: str
    box: Box
    line_box: Box
    angle: int
    origin: complex  # x + yi, in a frame where the baseline runs along x
    size: complex  # the advance and the line height, in that frame
    object_index: int  # in drawing order
    follows_separator: bool  # PDFium infers a space or a line break before it
    has_glyph: bool


class _PageTransform:
    """Maps PDF coordinates to pixels, through the page's crop box and rotation."""

    def __init__(self, page: Any, shape: Sequence[int]) -> None:
        left, bottom, right, top = page.get_bbox()
        self._center = complex(left + right, bottom + top) / 2
        self._pixel_center = complex(shape[1], shape[0]) / 2
        self._factor = max(shape[:2]) / max(page.get_size()) * 1j ** (page.get_rotation() // 90)

    def map_vector(self, x: float, y: float) -> complex:
        return complex(complex(x, -y) * self._factor)

    def map_point(self, x: float, y: float) -> complex:
        return self._pixel_center + self.map_vector(x - self._center.real, y - self._center.imag)

    def map_box(self, left: float, bottom: float, right: float, top: float) -> Box:
        first, second = self.map_point(left, bottom), self.map_point(right, top)
        left, right = sorted((first.real, second.real))
        top, bottom = sorted((first.imag, second.imag))
        return math.floor(left), math.floor(top), math.ceil(right), math.ceil(bottom)


def extract_text_layer(
    content: bytes, index: int, pixels: Array, max_side: int
) -> TextLayer | None:
    """The text of page `index`, which was decoded to `pixels` at `max_side`. None for a scan."""
    with open_pdf_page(content, index) as page:
        transform = _PageTransform(page, pixels.shape)
        objects = list(page.get_objects([raw.FPDF_PAGEOBJ_TEXT]))

        def render_with_text(object_indices: Collection[int] = ()) -> Array:
            for object_index, text_object in enumerate(objects):
                raw.FPDFPageObj_SetIsActive(text_object, object_index in object_indices)
            return resize_longer_side(render_page(page, max_side)[0], max(pixels.shape[:2]))

        characters = _read_characters(page, objects, transform)
        if not characters and not raw.FPDFPage_GetAnnotCount(page):
            return None
        background = render_with_text()
        text_mask = _compare_pixels(pixels, background)
        characters = [_blank_if_hidden(c, text_mask, background) for c in characters]
        words = _resolve_overlaps(characters, render_with_text, background)
        graphics = to_grey(background)
        if fields := list(_take_fields(page, transform, graphics)):
            # The maximum excludes graphics that an opaque field covers.
            graphics = np.maximum(graphics, to_grey(render_with_text()))
    for word in words:
        get_region(text_mask, word.box, _GLYPH_MARGIN)[:] = False
    return TextLayer(words, fields, graphics, text_mask) if words or fields else None


def get_region(image: Array, box: Box, margin: int = 0) -> Array:
    """A view of `box` and its margin, clipped to `image`."""
    left, top, right, bottom = box
    rows = slice(max(top - margin, 0), max(bottom + margin, 0))
    return image[rows, max(left - margin, 0) : max(right + margin, 0)]


def compute_overlaps(box: Box, boxes: Array) -> Array:
    """The area that `box` shares with each of `boxes` (N, 4)."""
    sizes = np.minimum(boxes[:, 2:], box[2:]) - np.maximum(boxes[:, :2], box[:2])
    areas: Array = sizes.clip(0).prod(axis=1)
    return areas


def _compare_pixels(first: Array, second: Array) -> Array:
    return to_grey(cv2.absdiff(first, second)) >= _MIN_CONTRAST


def _read_characters(
    page: Any, objects: Sequence[Any], transform: _PageTransform
) -> list[_Character]:
    """The characters in drawing order, without those in an invisible render mode."""
    object_indices = {
        ctypes.addressof(text_object.raw.contents): index
        for index, text_object in enumerate(objects)
        if raw.FPDFTextObj_GetTextRenderMode(text_object) not in _INVISIBLE_MODES
    }
    characters = []
    matrix, x, y = raw.FS_MATRIX(), ctypes.c_double(), ctypes.c_double()
    with closing(page.get_textpage()) as text_page:
        for index in range(text_page.count_chars()):
            handle = raw.FPDFText_GetTextObject(text_page, index)
            object_index = object_indices.get(ctypes.addressof(handle.contents)) if handle else None
            if object_index is None or raw.FPDFText_IsGenerated(text_page, index):
                continue
            code = raw.FPDFText_GetUnicode(text_page, index)
            if raw.FPDFText_HasUnicodeMapError(text_page, index) or code > 0x10FFFF:
                code = 0
            raw.FPDFText_GetMatrix(text_page, index, matrix)
            raw.FPDFText_GetCharOrigin(text_page, index, x, y)
            baseline = transform.map_vector(matrix.a, matrix.b)
            radians = math.atan2(-baseline.imag, baseline.real)
            cos, sin = math.cos(radians), math.sin(radians)
            left, bottom, right, top = text_page.get_charbox(index)
            loose_box = text_page.get_charbox(index, loose=True)
            line_box = transform.map_box(*loose_box)
            diagonal = transform.map_point(*loose_box[2:]) - transform.map_point(*loose_box[:2])
            width, height = abs(diagonal.real), abs(diagonal.imag)
            has_glyph = 200 * min(right - left, top - bottom) > max(right - left, top - bottom)
            character = _Character(
                "-" if raw.FPDFText_IsHyphen(text_page, index) else chr(code),
                transform.map_box(left, bottom, right, top) if has_glyph else line_box,
                line_box,
                round(math.degrees(radians)) % 360,
                transform.map_point(x.value, y.value) * complex(cos, sin),
                complex(width, height) if abs(cos) > abs(sin) else complex(height, width),
                object_index,
                raw.FPDFText_IsGenerated(text_page, index - 1) == 1,
                has_glyph,
            )
            characters.append(character)
    return sorted(characters, key=lambda character: character.object_index)


def _blank_if_hidden(character: _Character, text_mask: Array, background: Array) -> _Character:
    """A hidden character becomes a space, so that it still separates its neighbours."""
    is_visible = _is_visible(character, text_mask, background)
    return character if is_visible else replace(character, text=" ")


def _is_visible(character: _Character, text_mask: Array, background: Array) -> bool:
    if character.has_glyph:
        return bool(get_region(text_mask, character.box).any())
    # Its font is neither embedded nor installed. It counts unless it lies on a scan's writing.
    region = get_region(background, character.box)
    return bool(character.text.isalnum() and region.size and to_grey(region).std() < _MAX_PAPER_STD)


def _is_space(character: _Character) -> bool:
    return unicodedata.category(character.text) == "Zs"


def _resolve_overlaps(
    characters: list[_Character], render: Callable[[Collection[int]], Array], background: Array
) -> list[Word]:
    """Group `characters` into words, without those that are unmapped or printed over another.

    A hidden word passes the visibility test where a visible one lies on it, as a correction does,
    so each side of the overlaps is tested again alone.
    """
    groups = _group_characters(characters)
    for side in zip(*_find_overlaps(list(map(_build_word, groups))), strict=True):
        indices = {character.object_index for index in side for character in groups[index]}
        mask = _compare_pixels(render(indices), background)
        characters = [
            _blank_if_hidden(c, mask, background) if c.object_index in indices else c
            for c in characters
        ]
    words = list(map(_build_word, _group_characters(characters)))
    rejected = set()
    for first, second in _find_overlaps(words):
        if _is_overprinted(words[first], words[second]):
            # Simulated bold type draws the same word twice.
            rejected |= {second} if words[first].text == words[second].text else {first, second}
    return [word for i, word in enumerate(words) if i not in rejected and _is_valid(word.text)]


def _group_characters(characters: Sequence[_Character]) -> list[list[_Character]]:
    groups: list[list[_Character]] = []
    for previous, character in zip([None, *characters], characters, strict=False):
        if _is_space(character):
            continue
        if previous is None or not _continues_word(previous, character):
            groups.append([])
        groups[-1].append(character)
    return groups


def _continues_word(previous: _Character, character: _Character) -> bool:
    step, height = character.origin - previous.origin, previous.size.imag
    max_gap = _MIN_SPACE_WIDTH if character.follows_separator else _MAX_LETTER_SPACING
    return (
        not _is_space(previous)
        and character.angle == previous.angle
        and abs(step.imag) <= _MAX_BASELINE_SHIFT * height
        and abs(step.real) - previous.size.real <= max_gap * height
        and (character.object_index == previous.object_index or step.real > _MIN_ADVANCE * height)
    )


def _build_word(characters: Sequence[_Character]) -> Word:
    return Word(
        _normalize_text("".join(character.text for character in characters)),
        union_boxes(character.box for character in characters),
        union_boxes(character.line_box for character in characters),
        characters[0].angle,
    )


def _find_overlaps(words: Sequence[Word]) -> list[tuple[int, int]]:
    """The index pairs of words whose boxes intersect."""
    boxes = np.array([word.box for word in words])
    return [
        (int(other_index), index)
        for index, word in enumerate(words)
        for other_index in np.flatnonzero(compute_overlaps(word.box, boxes[:index]))
    ]


def _is_overprinted(first: Word, second: Word) -> bool:
    """Whether the words share half of the smaller one. A watermark's angle or size differs."""
    boxes = np.array([first.box, second.box])
    sizes = boxes[:, 2:] - boxes[:, :2]
    return bool(
        first.angle == second.angle
        and sizes.min(axis=1).max() < 3 * sizes.min()
        and 2 * compute_overlaps(first.box, boxes)[1] > sizes.prod(axis=1).min()
    )


def _normalize_text(text: str) -> str:
    return unicodedata.normalize("NFC", text).translate(_HYPHENS)


def _is_valid(text: str) -> bool:
    """False for the characters that a broken or missing ToUnicode map produces."""
    return not any(c == "\ufffd" or unicodedata.category(c) in _INVALID_CATEGORIES for c in text)


def _take_fields(page: Any, transform: _PageTransform, graphics: Array) -> Iterator[Word]:
    """Yield the value of each displayed field and text annotation, and hide it on `page`."""
    rectangle = raw.FS_RECTF()
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, index)
        try:
            if raw.FPDFAnnot_GetFlags(annotation) & _HIDDEN_FLAGS:
                continue
            value = _read_value(page.formenv, annotation)
            if value is None or not _is_valid("".join(value.split())):
                continue
            raw.FPDFAnnot_GetRect(annotation, rectangle)
            box = transform.map_box(
                rectangle.left, rectangle.bottom, rectangle.right, rectangle.top
            )
            if get_region(graphics, box).size:
                raw.FPDFAnnot_SetFlags(annotation, raw.FPDF_ANNOT_FLAG_HIDDEN)
                yield Word(_normalize_text(value), box, box)
        finally:
            raw.FPDFPage_CloseAnnot(annotation)


def _read_value(form: Any, annotation: Any) -> str | None:
    """An annotation's text: empty for an unchecked box, and None if it has no value."""
    if raw.FPDFAnnot_GetSubtype(annotation) == raw.FPDF_ANNOT_FREETEXT:
        return _read_string(raw.FPDFAnnot_GetStringValue, annotation, b"Contents") or None
    value = _read_string(raw.FPDFAnnot_GetFormFieldValue, form, annotation)
    match raw.FPDFAnnot_GetFormFieldType(form, annotation):
        case raw.FPDF_FORMFIELD_TEXTFIELD:
            flags = raw.FPDFAnnot_GetFormFieldFlags(form, annotation)
            return None if flags & raw.FPDF_FORMFLAG_TEXT_PASSWORD else value or None
        case raw.FPDF_FORMFIELD_COMBOBOX | raw.FPDF_FORMFIELD_LISTBOX:
            labels = [  # `value` may be an option's export code
                _read_string(raw.FPDFAnnot_GetOptionLabel, form, annotation, index)
                for index in range(raw.FPDFAnnot_GetOptionCount(form, annotation))
                if raw.FPDFAnnot_IsOptionSelected(form, annotation, index)
            ]
            return ", ".join(labels) or value or None
        case raw.FPDF_FORMFIELD_CHECKBOX | raw.FPDF_FORMFIELD_RADIOBUTTON:
            # A group of buttons shares `value`, but each has its own appearance state.
            state = _read_string(raw.FPDFAnnot_GetStringValue, annotation, b"AS")
            state = state or _read_string(raw.FPDFAnnot_GetStringValue, annotation, b"V")
            return "" if state in ("", "Off") else CHECK_MARK
    return None


def _read_string(function: Callable[..., int], *arguments: Any) -> str:
    """Call a PDFium function that fills a UTF-16 buffer, first to get the size in bytes."""
    size = function(*arguments, None, 0)
    buffer = (ctypes.c_ushort * (size // 2))()
    function(*arguments, buffer, size)
    return bytes(buffer)[:-2].decode("utf-16-le", "replace").strip()
