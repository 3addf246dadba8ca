"""Writing on the patterned paper of cheques and receipts."""

import cv2
import numpy as np

PATTERNS = ("guilloche", "hatched", "dotted")


def compose_on_pattern(ink, pattern, random):
    """Return an RGB image of `ink`, (H, W) in 0..1, over a tinted `pattern`."""
    ink = np.pad(ink, len(ink) // 6)
    y, x = np.indices(ink.shape)
    period, phase = random.uniform(6, 11), random.uniform(0, 2 * np.pi)

    def draw_lines(positions):
        return (1 - np.abs(positions % period - period / 2)).clip(min=0)

    if pattern == "guilloche":
        wave = 9 * np.sin(x / random.uniform(7, 16) + phase)
        tint = np.maximum(draw_lines(y + wave), draw_lines(y - wave))
    elif pattern == "hatched":
        tint = draw_lines(x * np.cos(phase) + y * np.sin(phase))
    else:
        tint = cv2.dilate(draw_lines(x) * draw_lines(y), np.ones((2, 2)))
    paper = random.uniform(215, 250, 3) * (1 - tint[..., None] * random.uniform(0.15, 0.5, 3))
    image = paper * (1 - ink[..., None] * random.uniform(0.6, 0.9, 3))
    return (image + random.normal(0, 3, image.shape)).clip(0, 255).astype(np.uint8)
