"""Simulating what a camera and the layout's cropping do to a line of ink."""

import cv2
import numpy as np


def crop_ink(ink, threshold=40):
    left, top, width, height = cv2.boundingRect((ink > threshold).view(np.uint8))
    return ink[top : top + height, left : left + width] if width else np.full((2, 2), 255, np.uint8)


def simulate_capture(ink, random, is_handwritten, stretch=(0.75, 1.25)):
    """Return degraded, cropped ink, and the factor by which its height was scaled."""
    ink = np.pad(crop_ink(ink), 12)
    height, width = ink.shape
    scale = random.uniform(0.45, 0.95) if random.random() < 0.85 else random.uniform(0.3, 0.45)
    slant = random.normal(0.05, 0.16) if is_handwritten else random.normal(0, 0.04)
    slope = random.normal(0, (0.05 if is_handwritten else 0.015) * min(100 / width, 1))
    matrix = np.array([[random.uniform(*stretch), -slant], [slope, 1]])
    corners = np.array([(0, 0), (width, 0), (0, height), (width, height)]) @ matrix.T
    size = np.ptp(corners, axis=0).astype(int) + 1
    ink = cv2.warpAffine(ink, np.column_stack([matrix, -corners.min(axis=0)]), size.tolist())
    if random.random() < 0.2:
        _add_rule_remnant(ink, random)
    ink = cv2.resize(ink, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA).astype(np.float32)
    ink = cv2.GaussianBlur(ink, (5, 5), random.uniform(0.2, 0.35 + 0.8 * scale))
    if random.random() < 0.5:  # uneven pressure or toner
        ink *= cv2.resize(
            random.uniform(0.62, 1, (3, 2 + width // 25)).astype("f"), ink.shape[::-1]
        )
    ink *= 255 / max(ink.max(), 1)
    ink += random.uniform(0, 14) * random.standard_normal(ink.shape, np.float32) * (ink > 8)
    # The threshold and the gain thin or thicken the strokes.
    threshold = random.uniform(8, 50)
    ink = ((ink - threshold) * random.uniform(255, 520) / (255 - threshold)).clip(0, 255)
    return crop_ink(ink.astype(np.uint8)), scale


def _add_rule_remnant(ink, random):
    """Draw a piece of a rule above or below, or cut the gap that erasing one leaves."""
    height, width = ink.shape
    if random.random() < 0.3:
        y = random.integers(12, height - 11)
        ink[y : y + random.integers(1, 4)] //= 4
    elif height > 45:
        y = int(
            height - 12 + random.normal(0, 3) if random.random() < 0.75 else 8 + random.normal(0, 2)
        )
        left = int(random.integers(0, width // 2))
        right = left + int(random.integers(18, width))
        cv2.line(
            ink, (left, y), (right, y), int(random.integers(70, 220)), int(random.integers(1, 3))
        )
