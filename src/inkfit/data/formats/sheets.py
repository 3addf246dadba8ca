"""Detecting sheets, which are images of many examples of one class, and segmenting them."""

import logging
import re
from collections.abc import Sequence

import cv2
import numpy as np

from inkfit.data.archives import FileEntry
from inkfit.data.dataset import RawSplit
from inkfit.errors import DataError, ImageError
from inkfit.i18n import Message
from inkfit.imaging.components import estimate_stroke_width, is_ink_image
from inkfit.imaging.decode import ImageLike, decode_image, split_pages
from inkfit.imaging.geometry import compute_box_distances
from inkfit.imaging.ops import Array, resize_longer_side, threshold_image
from inkfit.imaging.segmentation import Symbol, segment_page

log = logging.getLogger("inkfit")


MIN_SHEET_SYMBOLS = 3
_MIN_CERTAIN_SHEET_SYMBOLS = 6  # more equally sized components than a single symbol has
_SAMPLED_CLASS_COUNT = 4
_MAX_SHEETS_PER_CLASS = 3  # per class; too few to train on unless they are sheets
_DETECTION_SIDE = 640
_MIN_SHEET_SIDE = 100  # pixels
_MIN_CORRELATION = 0.4  # between examples of the same symbol
_MAX_REPEATED_PARTS = 4  # of one symbol, such as 川 or ㅋㅋㅋㅋ
_MAX_PART_GAP = 0.6  # between such parts, as a fraction of their size


def is_studio_file(path: str) -> bool:
    """Whether the file's name has the studio's timestamp. Such a file is always one example."""
    return bool(re.match(r"\d{8}-\d{6}-\d{3}[-.]", path.rpartition("/")[2]))


def find_sheet_symbols(image: ImageLike) -> list[Array]:
    return [symbol.image for line in segment_page(image) for symbol in line]


def is_sheet(file: FileEntry) -> bool:
    """Whether an otherwise unlabelled image has enough symbols to be a sheet."""
    try:
        return len(find_sheet_symbols(split_pages(file)[0])) >= MIN_SHEET_SYMBOLS
    except ImageError:
        return False


def are_sheets(
    files: Sequence[FileEntry], labels: Sequence[str], location: str, option: str
) -> bool:
    """Whether labelled files are sheets, judging by the largest file of the first classes.

    `option` is the value of --labels-from that yields these labels.
    """
    pairs = [pair for pair in zip(files, labels, strict=True) if not is_studio_file(pair[0].name)]
    largest: dict[str, FileEntry] = {}
    for file, label in pairs:
        if label not in largest or file.size > largest[label].size:
            largest[label] = file
    sampled = list(largest.values())[:_SAMPLED_CLASS_COUNT]
    symbols_by_file = [find_repeated_symbols(file) for file in sampled[:2]]
    if not any(map(len, symbols_by_file)):
        return False
    symbols_by_file += map(find_repeated_symbols, sampled[2:])
    has_many_symbols = [len(symbols) >= _MIN_CERTAIN_SHEET_SYMBOLS for symbols in symbols_by_file]
    if not any(has_many_symbols) and not all(map(len, symbols_by_file)):
        return False
    example = sampled[int(np.argmax(list(map(len, symbols_by_file))))].name
    if 2 * sum(has_many_symbols) <= len(has_many_symbols) and not all(map(len, symbols_by_file)):
        log.warning(Message("data.possible_sheet", name=example, option=option))
        return False
    # If every class repeats the same symbol, the classes differ in the symbol count.
    mean_symbols = [symbols.mean(axis=0) for symbols in symbols_by_file if len(symbols)]
    counts = {len(symbols) for symbols in symbols_by_file if len(symbols)}
    are_tallies = len(counts) > 1 and np.corrcoef(mean_symbols).min() > 0.95
    if not are_tallies and (
        2 * sum(has_many_symbols) > len(has_many_symbols)
        or len(pairs) <= _MAX_SHEETS_PER_CLASS * len(largest)
    ):
        return True
    raise DataError("data.ambiguous_sheet", location=location, name=example, option=option)


def find_repeated_symbols(file: ImageLike) -> Array:
    """Return a sheet's symbol thumbnails; empty for a photo, a word or a multi-part symbol."""
    empty = np.empty((0, 0))
    try:
        pixels = decode_image(split_pages(file)[0], _DETECTION_SIDE).pixels
        side = max(pixels.shape)
        is_paper = side >= _MIN_SHEET_SIDE and is_ink_image(
            resize_longer_side(pixels, min(side, 256))
        )
        lines = segment_page(pixels) if is_paper else []
    except ImageError:
        return empty
    symbols = [symbol for line in lines for symbol in line]
    if not _are_repetitions(symbols) and not _are_in_rows(lines, side):
        return empty
    if np.median([_compute_solidity(symbol.image) for symbol in symbols[:20]]) > 0.3:
        return empty  # solid components are the dots of a die or of Braille
    return _create_thumbnails(symbols)


def cut_sheets(part: RawSplit, surely_sheets: bool) -> RawSplit:
    """Replace each sheet with its symbols. An image of a single symbol is unchanged."""
    images: list[ImageLike] = []
    labels: list[str] = []
    names: list[str] = []
    for image, label, name in zip(part.images, part.labels, part.names or (), strict=True):
        try:
            lines = [] if is_studio_file(name) else segment_page(image)
        except ImageError:
            lines = []  # preprocessing reports the error later
        symbols = [symbol for line in lines for symbol in line]
        min_symbols = MIN_SHEET_SYMBOLS if surely_sheets else _MIN_CERTAIN_SHEET_SYMBOLS
        if len(symbols) >= min_symbols or _are_repetitions(symbols):
            log.info(Message("data.sheet_symbol_count", count=len(symbols), name=name))
            images += [symbol.image for symbol in symbols]
            labels += [label] * len(symbols)
            names += [f"{name} #{number}" for number in range(1, len(symbols) + 1)]
        else:
            if surely_sheets and not is_studio_file(name):
                log.warning(Message("data.sheet_not_segmented", name=name, count=len(symbols)))
            images.append(image)
            labels.append(label)
            names.append(name)
    return RawSplit(images, labels, names)


def _are_repetitions(symbols: list[Symbol]) -> bool:
    """Whether `symbols` are separate examples of the same symbol."""
    if len(symbols) < MIN_SHEET_SYMBOLS or _are_parts_of_one_symbol(symbols):
        return False
    correlations = np.corrcoef(_create_thumbnails(symbols[:50]))
    return bool(np.median(correlations[np.triu_indices_from(correlations, 1)]) > _MIN_CORRELATION)


def _are_parts_of_one_symbol(symbols: list[Symbol]) -> bool:
    """Whether `symbols` are few, and each is closer to the next than examples on a sheet are."""
    if len(symbols) > _MAX_REPEATED_PARTS:
        return False
    boxes = np.array([symbol.box for symbol in symbols])
    size = (boxes[:, 2:] - boxes[:, :2]).max()
    return bool(compute_box_distances(boxes[:-1], boxes[1:]).max() < _MAX_PART_GAP * size)


def _are_in_rows(lines: list[list[Symbol]], side: int) -> bool:
    """Whether many small symbols of similar size are arranged in rows, in any orientation."""
    rows = [line for line in lines if len(line) >= MIN_SHEET_SYMBOLS]
    if len(rows) < 2:
        return False
    boxes = np.array([symbol.box for line in lines for symbol in line])
    small, large = np.percentile((boxes[:, 2:] - boxes[:, :2]).max(axis=1), [15, 85])
    return bool(large < 2.5 * small and large < side / 4)


def _create_thumbnails(symbols: list[Symbol]) -> Array:
    """Crop, downscale and blur each symbol to suppress handwriting variation. Shape (N, 144)."""
    rows = []
    for symbol in symbols:
        side = len(symbol.image)
        margin = side // 8
        ink = 255 - symbol.image[margin : side - margin, margin : side - margin]
        small = cv2.resize(ink.astype(np.float32), (12, 12), interpolation=cv2.INTER_AREA)
        rows.append(cv2.GaussianBlur(small, (0, 0), 0.8).ravel())
    return np.array(rows)


def _compute_solidity(symbol: Array) -> float:
    """Return the stroke width as a fraction of the symbol's size."""
    mask = threshold_image(~symbol, 127)
    return estimate_stroke_width(mask) / max(*cv2.boundingRect(mask)[2:], 1)
