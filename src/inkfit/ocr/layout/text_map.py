"""Finding where a page has text, with PP-OCRv6's detector, and the paper around that text."""

from dataclasses import dataclass
from functools import cache
from threading import Lock
from typing import Any

import cv2
import numpy as np

from inkfit.imaging.components import (
    estimate_stroke_width,
    estimate_text_height,
    find_components,
    is_ink_image,
)
from inkfit.imaging.ops import Array, resize_image, threshold_image, to_grey
from inkfit.imaging.parallel import create_session
from inkfit.ocr.document import check_cell_count
from inkfit.ocr.readers.recogniser import bundled_model

# In the detector's pixels.
_MIN_SIDE, _SIDE, _SMALL_TEXT_SIDE, _STRIDE = 224, 960, 1440, 32
_MIN_CORE_HEIGHT = 4.5

_MIN_PROBABILITY = 0.3
_CORE_TO_TEXT_HEIGHT = 1.1
_MIN_CELL_AREA = 50  # pixels of the page
_MIN_CORE_COUNT = 24  # fewer give an unreliable text height
_MAX_STROKE_WIDTH = 0.25  # of the extent of the writing
_MAX_HUE_DIFFERENCE = 0.1
_PAPER_EDGE_CONTRAST = 0.12
_MIN_PAPER_BRIGHTNESS = 0.5  # of the paper under most of the text

_DETECTOR_LOCK = Lock()  # its activations are the largest use of memory, so one runs at a time


@dataclass(frozen=True)
class TextMap:
    """Masks of a reduced copy of the page. Lengths are in its pixels."""

    grey: Array  # uint8 (H, W)
    cores: Array  # uint8 (H, W): 1 along the middle of each detected line or word
    paper: Array  # uint8 (H, W): 1 on the sheets that hold them
    rectangles: Array  # (N, 5): each core's x, y, length, thickness and angle in radians
    text_height: float
    paper_color: list[float]


def detect_text(pixels: Array) -> TextMap | None:
    """Return None if the page has no writing."""
    page_side = max(pixels.shape[:2])
    first_side = min(max(page_side, _MIN_SIDE), _SIDE)
    for side in (first_side, min(2 * first_side, _SMALL_TEXT_SIDE)):
        scale = side / page_side
        image = resize_image(
            pixels, *(max(round(length * scale), 1) for length in pixels.shape[:2])
        )
        cores = _run_detector(image)
        rectangles = _fit_rectangles(cores)
        core_height = float(np.median(rectangles[:, 3])) if len(rectangles) else 0
        if core_height > _MIN_CORE_HEIGHT:
            break
    text_height = _CORE_TO_TEXT_HEIGHT * core_height
    if len(rectangles) < _MIN_CORE_COUNT:
        # The detector sees nothing in a grid of too many cells.
        areas = cv2.connectedComponentsWithStats(
            threshold_image(to_grey(pixels), 127), connectivity=4
        )[2][:, 4]
        check_cell_count(int((areas > _MIN_CELL_AREA).sum()))
        components = find_components(pixels, estimate_text_height)
        if components is None or not (len(rectangles) or is_ink_image(pixels)):
            return None
        ink = components.compute_mask()
        if is_solid(ink):
            return None
        if not len(rectangles):  # the detector misses some symbols that stand alone
            cores = (resize_image(ink.astype(np.float32), *cores.shape) > 0).view(np.uint8)
        boxes = components.boxes * len(cores) // len(components.ink)
        is_text = [cores[top:bottom, left:right].any() for left, top, right, bottom in boxes]
        text_height = estimate_text_height(boxes[is_text] if any(is_text) else boxes)
    text_height = max(text_height, _MIN_CORE_HEIGHT)
    paper = _find_paper(image, cores, text_height)
    paper_color = np.median(np.atleast_3d(image)[paper > 0][::16], axis=0).tolist()
    return TextMap(to_grey(image), cores, paper, rectangles, text_height, paper_color)


def is_solid(mask: Array) -> bool:
    """Whether it is too thick to be writing, as a blank sheet on a desk is."""
    return estimate_stroke_width(mask) > _MAX_STROKE_WIDTH * max(cv2.boundingRect(mask)[2:])


def _run_detector(image: Array) -> Array:
    height, width = image.shape[:2]
    padding = (0, -height % _STRIDE), (0, -width % _STRIDE), (0, 0)
    padded = np.pad(np.atleast_3d(image), padding, "edge")[..., ::-1].transpose(2, 0, 1)  # BGR
    batch = np.broadcast_to(padded, (1, 3, *padded.shape[1:])).astype(np.float32, "C") / 127.5 - 1
    with _DETECTOR_LOCK:
        probabilities: Array = _load_detector().run(None, {"x": batch})[0][0, 0, :height, :width]
    return (probabilities > _MIN_PROBABILITY).astype(np.uint8)


@cache
def _load_detector() -> Any:
    return create_session(
        bundled_model("PP-OCRv6_det_small.onnx"), use_memory_arena=False, is_parallel=True
    )


def _fit_rectangles(cores: Array) -> Array:
    rectangles = []
    for contour in cv2.findContours(cores, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]:
        (x, y), (width, height), degrees = cv2.minAreaRect(contour)
        angle = np.radians(degrees if width >= height else degrees + 90)
        if min(width, height) >= 2:
            rectangles.append((x, y, max(width, height) + 1, min(width, height) + 1, angle))
    return np.reshape(rectangles, (-1, 5))


def _find_paper(image: Array, cores: Array, text_height: float) -> Array:
    """The convex hull of each region that holds text and has no sharp change of colour."""
    step = max(text_height / 4, 1)
    size = [max(round(side / step), 1) for side in cores.shape]
    background = cv2.medianBlur(resize_image(image, *size), 7)
    gradient = cv2.morphologyEx(background, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
    is_smooth = np.atleast_3d(gradient).max(axis=2) < _PAPER_EDGE_CONTRAST * to_grey(background)
    has_text = resize_image(cores.astype(np.float32), *size) > 0
    # The detector marks a little of a desk too, which is darker than the paper or of another hue.
    colors = np.atleast_3d(background) + 1.0
    ratios = colors / np.median(colors[has_text], axis=0)
    is_lit = ratios.mean(axis=2) > _MIN_PAPER_BRIGHTNESS
    is_lit &= ratios.std(axis=2) < _MAX_HUE_DIFFERENCE * ratios.mean(axis=2)
    has_text &= is_lit | ((has_text & ~is_lit).sum() > 0.15 * has_text.sum())
    labels = cv2.connectedComponents((is_smooth | has_text).view(np.uint8), connectivity=4)[1]
    paper: Array = (np.isin(labels, labels[has_text]) & is_lit).view(np.uint8)
    paper |= cv2.dilate(has_text.view(np.uint8), np.ones((7, 7), np.uint8))
    for contour in cv2.findContours(paper, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]:
        cv2.fillConvexPoly(paper, cv2.convexHull(contour), (1,))
    return cv2.resize(paper, cores.shape[::-1], interpolation=cv2.INTER_NEAREST)
