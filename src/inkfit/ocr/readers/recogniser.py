"""PP-OCRv6's recognizer, from RapidOCR: each character's probability at each step of a line."""

from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from inkfit.imaging.ops import Array, resize_image
from inkfit.imaging.parallel import create_session
from inkfit.ocr.document import TextCrop

HEIGHT, STEP = 48, 8  # pixels of the network's input, and of one step along it
_MAX_WIDTH = 3200


def bundled_model(name: str) -> bytes:
    """One of RapidOCR's models. Its own classes give only the best text, and load slowly."""
    package = find_spec("rapidocr")
    assert package is not None and package.origin is not None
    return (Path(package.origin).parent / "models" / name).read_bytes()


@cache
def get_characters() -> list[str]:
    """The character of each output after CTC's blank."""
    listed = _load_session().get_modelmeta().custom_metadata_map["character"]
    return [*listed.split("\n")[: _load_session().get_outputs()[0].shape[2] - 2], " "]


def frame_crop(crop: TextCrop) -> Array:
    """The page's own pixels or, without them, the ink, dark on light: uint8 (HEIGHT, W)."""
    if (image := crop.pixels) is None:
        assert crop.ink is not None
        margin = round(0.2 * (height := max(len(crop.ink), 0.7 * crop.height)))
        rows = margin + round(height - len(crop.ink)) // 2
        image = ~np.pad(crop.ink, ((rows, rows), (margin, margin)))
    width = int(np.clip(round(image.shape[1] * HEIGHT / len(image)), 1, _MAX_WIDTH))
    image = resize_image(image, HEIGHT, width)
    return cv2.normalize(image, image.copy(), 0, 255, cv2.NORM_MINMAX)


def recognize_lines(images: Sequence[Array]) -> Array:
    """Probabilities, (lines, steps, 1 + characters), for the results of `frame_crop`."""
    width = STEP * max(-(-max(image.shape[1] for image in images) // STEP), 4)
    batch = np.empty((len(images), 3, HEIGHT, width), np.float32)
    for channels, image in zip(batch, images, strict=True):
        left = (width - image.shape[1]) // 2
        channels[:] = np.median(image)  # the paper
        channels[..., left : left + image.shape[1]] = image
    probabilities: Array = _load_session().run(None, {"x": batch / 127.5 - 1})[0]
    return probabilities


@cache
def _load_session() -> Any:
    return create_session(bundled_model("PP-OCRv6_rec_small.onnx"))
