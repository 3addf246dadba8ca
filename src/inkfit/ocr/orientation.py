"""Orientation detection: choose the rotation at which a sample of a page's text reads best."""

from dataclasses import replace
from statistics import fmean

import cv2

from inkfit.errors import ImageError
from inkfit.imaging.ops import Array
from inkfit.ocr.detection import PageLayout, detect_layout
from inkfit.ocr.document import TextCrop
from inkfit.ocr.recognition import score_legibility

_FIRST_SAMPLE_COUNT, _SAMPLE_COUNT = 8, 24  # the first suffices for a page that reads well
_MAX_SAMPLE_ASPECT = 6  # width divided by height
_MIN_ROTATION_SCORE = 0.4  # a script that the recognizer lacks scores less at every rotation
_MAX_NOISE_SCORE = 0.25
_MAX_SIDEWAYS_SCORE = 0.7  # sideways text never scores this high
_MAX_SIDEWAYS_TALL_FRACTION = 0.52
_CERTAIN_SCORE = 0.95  # no other rotation is tried
_MAX_ILLEGIBLE_WORDS = 300  # more are noise, which is slow to recognize


def detect_upright_layout(pixels: Array) -> PageLayout:
    """The layout at the best rotation. The page is rotated only if that is clearly better."""
    original = detect_layout(pixels, 0)
    crops = _get_crops(original)
    samples = _sample_crops(crops, _FIRST_SAMPLE_COUNT)
    if not samples or (upright_score := _score_crops(samples)) > _CERTAIN_SCORE:
        return original
    if upright_score < _MAX_SIDEWAYS_SCORE and len(samples) < len(crops):
        samples = _sample_crops(crops, _SAMPLE_COUNT)
        upright_score = _score_crops(samples)
    # Short text is more likely to be legible at another rotation too, as 68 is.
    upright_bonus = 1.3 / sum(max(ink.shape[1] / len(ink), 1) for ink in _get_inks(samples))
    layouts = {0: original}
    scores = {
        0: max(upright_score + upright_bonus, _MIN_ROTATION_SCORE),
        180: _score_crops(_rotate_180(samples)),
    }
    best_score = max(upright_score, scores[180])
    if best_score < _MIN_ROTATION_SCORE or (
        best_score < _MAX_SIDEWAYS_SCORE
        and _compute_tall_fraction(crops) < _MAX_SIDEWAYS_TALL_FRACTION
    ):
        layouts[90] = detect_layout(pixels, 90)
        if samples := _sample_crops(_get_crops(layouts[90]), _SAMPLE_COUNT):
            scores |= {90: _score_crops(samples), 270: _score_crops(_rotate_180(samples))}
    rotation = max(scores, key=scores.__getitem__)
    selected_score = scores[rotation] if rotation else upright_score
    if len(crops) > _MAX_ILLEGIBLE_WORDS and selected_score < _MAX_NOISE_SCORE:
        raise ImageError("ocr.illegible_page", count=len(crops))
    return layouts.get(rotation) or detect_layout(pixels, rotation)


def _get_crops(layout: PageLayout) -> list[TextCrop]:
    rows = [row for block in layout.blocks for row in block.rows]
    return [crop for row in rows for crop in row if crop.ink is not None]


def _sample_crops(crops: list[TextCrop], max_count: int) -> list[TextCrop]:
    """Evenly spaced in reading order."""
    count = min(len(crops), max_count)
    samples = [crops[(2 * index + 1) * len(crops) // (2 * count)] for index in range(count)]
    pairs = zip(samples, _get_inks(samples), strict=True)
    return [replace(crop, ink=_truncate_line(ink), pixels=None) for crop, ink in pairs]


def _truncate_line(ink: Array) -> Array:
    """The start of a long line, cut at the column with the least ink."""
    max_width = _MAX_SAMPLE_ASPECT * len(ink)
    if ink.shape[1] <= max_width:
        return ink
    offset = ink[:, max_width : max_width // 2 : -1].sum(axis=0).argmin()
    return ink[:, : max_width - offset].copy()


def _score_crops(crops: list[TextCrop]) -> float:
    """From 0 to 1. The recognizer accepts many sideways digits, so aspect ratios count too."""
    legibility = fmean(score_legibility(crops))
    return legibility * (1 + _compute_tall_fraction(crops)) / 2


def _compute_tall_fraction(crops: list[TextCrop]) -> float:
    """The fraction of symbols that are taller than they are wide, as upright digits are."""
    is_tall = [
        height > width
        for ink in _get_inks(crops)
        for width, height in cv2.connectedComponentsWithStats(ink)[2][1:, 2:4]
        if max(width, height) > len(ink) / 2
    ]
    return fmean(is_tall) if is_tall else 0.5


def _get_inks(crops: list[TextCrop]) -> list[Array]:
    return [crop.ink for crop in crops if crop.ink is not None]


def _rotate_180(crops: list[TextCrop]) -> list[TextCrop]:
    pairs = zip(crops, _get_inks(crops), strict=True)
    return [replace(crop, ink=ink[::-1, ::-1].copy()) for crop, ink in pairs]
