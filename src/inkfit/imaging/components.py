"""Ink segmentation, and the connected components of the ink.

The ink finder is a small U-Net that separates writing from paper, shadows, rules and backgrounds.
`python -m scripts.finder` retrains it, and every ink model embeds a copy in its file.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Self

import cv2
import numpy as np

from inkfit.imaging.geometry import Box, union_boxes
from inkfit.imaging.ops import Array, resize_image, threshold_image
from inkfit.imaging.parallel import create_session

FINDER_FILE = Path(__file__).parent / "ink-finder.onnx"
FINDER_STRIDE = 16  # the finder's input sides are multiples of this

# The longer side of the finder's input, in pixels.
_MIN_SIDE, _INITIAL_SIDE, _MAX_SIDE = 64, 320, 2400
_MAX_PIXELS = 2_500_000  # the finder uses 130 bytes per pixel
_MAX_UPSCALE = 2.5
_TARGET_SYMBOL_SIZE = 40  # pixels
_MAX_PAPER_TEXTURE = 0.07  # as a fraction of the ink's contrast


@dataclass(frozen=True)
class InkComponents:
    """The N connected components of an image's ink. Methods take indices below N."""

    ink: Array  # uint8 (H, W), 0 on paper
    labels: Array  # int32 (H, W): each pixel's component ID, 0 on paper
    ids: Array  # (N,) the IDs in `labels` that were kept
    boxes: Array  # (N, 4), each row a `Box`
    areas: Array  # (N,)

    def compute_box(self, indices: Array) -> Box:
        return union_boxes(self.boxes[indices])

    def crop_ink(self, indices: Array) -> Array:
        """The ink of only those components, cropped to their bounding box."""
        left, top, right, bottom = self.compute_box(indices)
        labels = self.labels[top:bottom, left:right]
        ids = self.ids[indices]
        mask = labels == int(ids[0])
        if len(ids) > 1:
            mask = (np.bincount(ids, minlength=labels.max() + 1) > 0).take(labels)
        ink: Array = self.ink[top:bottom, left:right] * mask
        return ink

    def compute_mask(self) -> Array:
        """uint8 (H, W): 1 on these components."""
        is_kept = np.bincount(self.ids, minlength=self.labels.max() + 1) > 0
        return is_kept.view(np.uint8).take(self.labels)

    def compute_means(self, image: Array) -> Array:
        """The mean of `image`, (H, W), over each component's pixels."""
        is_ink = self.labels > 0
        means: Array = np.bincount(self.labels[is_ink], image[is_ink])[self.ids] / self.areas
        return means

    def select(self, mask: Array) -> Self:
        return replace(self, ids=self.ids[mask], boxes=self.boxes[mask], areas=self.areas[mask])


def estimate_symbol_size(boxes: Array) -> float:
    """The typical longer side of a symbol."""
    return _compute_weighted_median((boxes[:, 2:] - boxes[:, :2]).max(axis=1))


def estimate_text_height(boxes: Array) -> float:
    """The typical height, for writing in which one component may be a whole word."""
    return _compute_weighted_median(boxes[:, 3] - boxes[:, 1])


def _compute_weighted_median(lengths: Array) -> float:
    """The median with each length as its own weight, so that dots and specks have little effect."""
    lengths = np.sort(lengths)
    cumulative = lengths.clip(max=np.percentile(lengths, 90)).cumsum()
    return float(lengths[np.searchsorted(cumulative, cumulative[-1] / 2)])


def estimate_stroke_width(ink: Array) -> float:
    """Twice the area divided by the perimeter, which is the width of a long stroke."""
    padded = cv2.copyMakeBorder(ink, 1, 1, 1, 1, cv2.BORDER_CONSTANT, value=0)
    perimeter = cv2.norm(padded[1:], padded[:-1], cv2.NORM_L1)
    perimeter += cv2.norm(padded[:, 1:], padded[:, :-1], cv2.NORM_L1)
    # The L1 length overestimates a contour of mixed directions by 4/pi.
    return 2 * cv2.sumElems(ink)[0] / max(perimeter * np.pi / 4, 1)


def segment_ink(pixels: Array, side: float) -> Array:
    """The ink of a grey or RGB image, resized to a longer side of about `side`: uint8 (H, W)."""
    scale = side / max(pixels.shape[:2])
    size = [max(round(length * scale), 1) for length in pixels.shape[:2]]
    input_size = [FINDER_STRIDE * max(round(length / FINDER_STRIDE), 1) for length in size]
    resized = resize_image(pixels, *input_size)
    batch = np.broadcast_to(np.atleast_3d(resized).transpose(2, 0, 1), (1, 3, *input_size))
    (ink,) = _load_finder().run(None, {"pixels": batch.astype(np.float32, "C")})
    return resize_image(cv2.convertScaleAbs(ink[0, 0], alpha=255), *size)


@cache
def _load_finder() -> Any:
    return create_session(FINDER_FILE.read_bytes(), use_memory_arena=False)


def find_components(
    pixels: Array,
    estimate_size: Callable[[Array], float] = estimate_symbol_size,
    mask: Array | None = None,
) -> InkComponents | None:
    """The components of an image's ink where `mask` is 1, or None if there are none.

    The image is rescaled until its symbols suit the finder, so the result has its own resolution.
    """
    image_side = max(pixels.shape[:2])
    memory_limit_side = image_side * (_MAX_PIXELS / (pixels.shape[0] * pixels.shape[1])) ** 0.5
    max_side = max(min(_MAX_UPSCALE * image_side, _MAX_SIDE, memory_limit_side), _MIN_SIDE)
    side: float = max(min(_INITIAL_SIDE, image_side), _MIN_SIDE)
    for _ in range(3):
        ink = segment_ink(pixels, side)
        components = label_components(ink if mask is None else ink * resize_image(mask, *ink.shape))
        size = _TARGET_SYMBOL_SIZE / 3 if components is None else estimate_size(components.boxes)
        next_side = min(max(side * min(_TARGET_SYMBOL_SIZE / size, 4), _MIN_SIDE), max_side)
        if 0.6 < next_side / side < 1.3 or (components is None and side >= image_side):
            break
        side = next_side
    return components


def label_components(ink: Array) -> InkComponents | None:
    """Hysteresis thresholding: keep the components that have at least two strong pixels."""
    count, labels, stats, _ = cv2.connectedComponentsWithStats(threshold_image(ink, 100))
    strong_counts = np.bincount(labels[ink > 200].astype(int), minlength=count)
    ids = np.flatnonzero(strong_counts[1:] >= 2) + 1  # ID 0 is the background
    if not len(ids):
        return None
    corners = stats[ids, :2].astype(int)
    boxes = np.hstack([corners, corners + stats[ids, 2:4]])
    return InkComponents(ink, labels, ids, boxes, stats[ids, 4])


def is_ink_image(pixels: Array) -> bool:
    """Whether an image shows strokes on mostly blank paper, as opposed to a photo of an object."""
    if min(pixels.shape[:2]) < 12:
        return False
    side = _MIN_SIDE if max(pixels.shape) <= 200 else 160
    ink_mask = threshold_image(segment_ink(pixels, side), 127)
    paper_mask = cv2.dilate(ink_mask, np.ones((5, 5), np.uint8)) == 0
    if not ink_mask.any() or paper_mask.mean() < 0.1:
        return False
    resized = np.atleast_3d(resize_image(pixels, *ink_mask.shape))
    paper_colors = resized[paper_mask].astype(int)
    contrast = np.abs(resized - np.median(paper_colors, axis=0)).max(axis=2)
    ink_contrast = np.median(contrast[ink_mask > 0])
    # Paper is smooth away from the strokes, whereas a photo has texture everywhere.
    texture = np.atleast_3d(cv2.absdiff(resized, cv2.medianBlur(resized, 21))).max(axis=2)
    is_paper = np.median(texture[paper_mask]) < _MAX_PAPER_TEXTURE * ink_contrast
    if resized.shape[2] == 3:  # lighting changes the brightness of paper, but hardly its hue
        is_paper = is_paper and np.diff(paper_colors).std(axis=0).max() < 16
    # The finder may mark only the edges of a solid object, so measure thickness in the image.
    near_ink = cv2.dilate(ink_mask, np.ones((11, 11), np.uint8))
    foreground = (contrast > ink_contrast / 4).view(np.uint8) & near_ink
    extent = max(cv2.boundingRect(ink_mask)[2:])
    return bool(is_paper and estimate_stroke_width(foreground) < 0.21 * extent)
