"""Processing the images that the browser sends: into predictions, or into example files.

Example files are keyed by file name suffix; `ExampleStore` prefixes a timestamp.
"""

import io
import re
from collections import Counter
from collections.abc import Sequence

import cv2
import numpy as np
from PIL import Image

import inkfit
from inkfit.data.formats.directories import decode_class_directory
from inkfit.data.formats.directory_layout import parse_split_directory
from inkfit.data.formats.sheets import find_repeated_symbols, find_sheet_symbols
from inkfit.data.splits import group_bursts
from inkfit.errors import DataError, ImageError
from inkfit.imaging.components import find_components
from inkfit.imaging.decode import ImageLike, decode_image, encode_png, split_pages
from inkfit.imaging.ops import Array, to_grey
from inkfit.imaging.segmentation import PAGE_SIDE
from inkfit.imaging.transforms import InkTransform
from inkfit.inference.model import Page
from inkfit.io import encode_data_uri
from inkfit.report.boxes import draw_boxes
from inkfit.studio.layout import SheetMode
from inkfit.studio.payloads import Json

_MAX_TOP_CLASSES = 10
_DOT_CLASS_PATTERN = re.compile(r"^[.,·•ㆍ]$|dot|point|period|stop|점|마침표", re.IGNORECASE)
MAX_STORED_SIDE = 1000
_MIN_SHEET_SYMBOLS = 6  # fewer similar components may be the petals of a flower
_MIN_ROTATION_GAIN = 0.05  # in mean confidence
_MIN_ROTATED_SYMBOLS = 3  # fewer often resemble other symbols at another rotation


def predict_symbol(model: inkfit.Model, image: bytes) -> Json:
    """Classify `image` as one symbol, as `inkfit predict` does."""
    (prediction,) = model.predict_each([image])
    if isinstance(prediction, ImageError):
        raise prediction
    model_input = encode_data_uri(
        encode_png(prediction.seen if prediction.seen.shape[2] == 3 else prediction.seen[..., 0])
    )
    is_ink = isinstance(model.metadata.transform, InkTransform)
    if is_ink and not _DOT_CLASS_PATTERN.search(prediction.label or "") and _is_dot(image):
        return {"label": None, "is_dot": True, "seen": model_input}
    probabilities: Counter[str] = Counter()
    for name, probability in zip(prediction.classes, prediction.scores.tolist(), strict=True):
        probabilities[name] += probability  # merged classes have one name
    top_classes = probabilities.most_common(_MAX_TOP_CLASSES)
    label, confidence = top_classes[0]
    is_several = prediction.note is not None
    return {
        "label": prediction.label and label,
        "confidence": confidence,
        "unsure": is_several or confidence < model.metadata.unsure_below,
        "is_several": is_several,
        "top_classes": top_classes,
        "seen": model_input,
    }


def predict_file(model: inkfit.Model, image: bytes, many: bool | None) -> Json:
    """Read `image` as a page if `many`, or if it is None and there are several symbols."""
    result = {} if many else predict_symbol(model, image)
    is_page = many or (many is None and result.get("is_several"))
    # A sideways line is often classified as one unsure symbol.
    is_ink = isinstance(model.metadata.transform, InkTransform)
    if is_page or (many is None and is_ink and result.get("unsure")):
        pixels, page = read_upright_page(model, image)
        if is_page or (len(page.symbols) >= _MIN_ROTATED_SYMBOLS and not page.unsure):
            annotated = encode_data_uri(encode_png(draw_boxes(pixels, page, 1000)))
            return {"lines": page.lines, "unsure": page.unsure, "image": annotated}
    return result | {"image": encode_data_uri(encode_png(decode_image(image, 600).pixels))}


def read_upright_page(model: inkfit.Model, image: bytes) -> tuple[Array, Page]:
    """Read `image` as it is, or at the rotation that at least halves the model's uncertainty."""
    pixels = decode_image(image, PAGE_SIDE).pixels
    best = pixels, model.read_page(pixels)
    confidence = _compute_mean_confidence(best[1])
    min_confidence = confidence + max((1 - confidence) / 2, _MIN_ROTATION_GAIN)
    for quarter_turns in (1, 2, 3) if min_confidence < 1 else ():
        rotated = np.ascontiguousarray(np.rot90(pixels, quarter_turns))
        page = model.read_page(rotated)
        confidence = _compute_mean_confidence(page)
        if confidence > min_confidence and len(page.symbols) >= _MIN_ROTATED_SYMBOLS:
            best, min_confidence = (rotated, page), confidence
    return best


def _compute_mean_confidence(page: Page) -> float:
    return sum(symbol.confidence for symbol in page.symbols) / max(len(page.symbols), 1)


def _is_dot(image: bytes) -> bool:
    """Whether the only ink is a small solid dot, which cropping would enlarge to a confident 0."""
    pixels = to_grey(decode_image(image, 320).pixels)
    contrast = cv2.absdiff(pixels, np.full_like(pixels, np.median(pixels[::8, ::8])))
    ink_mask = (contrast > max(contrast.max() // 2, 30)).view(np.uint8)
    extent = max(cv2.boundingRect(ink_mask)[2:])
    return bool(0 < extent < 0.08 * max(pixels.shape) and ink_mask.sum() > 0.45 * extent**2)


def encode_example(image: ImageLike) -> dict[str, bytes]:
    return _encode_by_suffix([decode_image(image, MAX_STORED_SIDE).pixels])


def extract_examples(file: bytes, sheet_mode: SheetMode) -> dict[str, bytes]:
    """Encode one example for each page of `file`, or for each symbol of a page that is a sheet."""
    images = []
    for page in split_pages(file):
        pixels = decode_image(page, MAX_STORED_SIDE).pixels
        is_sheet = _is_sheet(page, pixels) if sheet_mode == "auto" else sheet_mode == "sheets"
        images += find_sheet_symbols(page) if is_sheet else [pixels]
    return _encode_by_suffix(images)


def _is_sheet(page: ImageLike, pixels: Array) -> bool:
    repeat_count = len(find_repeated_symbols(page))
    return repeat_count >= _MIN_SHEET_SYMBOLS or (repeat_count > 0 and _is_colorless(pixels))


def encode_burst(frames: Sequence[ImageLike]) -> dict[str, bytes]:
    """Encode camera frames under suffixes that keep them in the same split."""
    photos = [encode_jpeg(decode_image(frame, MAX_STORED_SIDE).pixels) for frame in frames]
    return {f".frame-{number:02}.jpg": photo for number, photo in enumerate(photos, 1)}


def is_one_burst(examples: list[str]) -> bool:
    """Whether `examples` are all from one burst, so that none of them can be held out."""
    return len(examples) > 1 and len(set(group_bursts(examples, np.arange(len(examples))))) == 1


def infer_class_name(path: str, default: str | None) -> str:
    """Return the class of the nearest directory in `path` that is not a split, or `default`."""
    directories = [name for name in path.split("/")[:-1] if not parse_split_directory(name)]
    if name := decode_class_directory(directories[-1]) if directories else default:
        return name
    raise DataError("studio.no_class")


def encode_jpeg(pixels: Array) -> bytes:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=92)
    return file.getvalue()


def _encode_by_suffix(images: list[Array]) -> dict[str, bytes]:
    files = [encode_png(pixels) for pixels in images if not _is_blank(pixels)]
    if not files:
        raise ImageError("studio.blank_image")
    if len(files) == 1:
        return {".png": files[0]}
    return {f"-{number:03}.png": file for number, file in enumerate(files, 1)}


def _is_blank(pixels: Array) -> bool:
    """Whether `pixels` show blank paper. A photo of the sky has no ink either, but has colour."""
    is_uniform = np.ptp(to_grey(pixels)) < 128
    return bool(is_uniform) and _is_colorless(pixels) and find_components(pixels) is None


def _is_colorless(pixels: Array) -> bool:
    return bool(np.ptp(np.median(np.atleast_3d(pixels)[::4, ::4], axis=(0, 1))) < 60)
