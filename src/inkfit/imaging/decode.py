"""Decoding files, PIL images and arrays to upright, opaque uint8 pixels, and splitting pages."""

import io
import os
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import IO, TYPE_CHECKING, Any, NamedTuple, Protocol, cast

import cv2
import numpy as np

from inkfit import limits
from inkfit.errors import ImageError
from inkfit.imaging import pdf
from inkfit.imaging.ops import (
    Array,
    as_array,
    remove_alpha,
    resize_longer_side,
    to_channels_last,
    to_uint8,
)
from inkfit.io import StrPath, expand_path

if TYPE_CHECKING:
    from PIL import Image

    from inkfit.imaging.pdf_text import TextLayer

IMAGE_SUFFIXES = frozenset(
    f".{suffix}"
    for suffix in "png jpg jpeg jpe jfif webp bmp gif tif tiff heic heif avif pdf".split()
)

# An allowlist excludes the formats, such as EPS, for which Pillow starts a subprocess.
_PILLOW_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "WEBP", "TIFF", "AVIF")
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n\x00\x00\x00\rIHDR"
_PNG_CHUNKS_FOR_PILLOW = (b"tRNS", b"iCCP", b"acTL", b"Raw profile", b"tiff:Orientation")

_LARGE_IMAGE_PIXELS = 50_000_000
_LARGE_IMAGE_LOCK = threading.Lock()  # keeps peak memory independent of the thread count
_PILLOW_LIMIT_LOCK = threading.Lock()


class TensorLike(Protocol):
    """A torch tensor, described without importing torch."""

    def detach(self) -> Any: ...


class ReadableFile(Protocol):
    """An open binary file, or a member of an archive."""

    def read(self) -> bytes: ...


type EncodedImage = bytes | bytearray | memoryview

type ImageLike = StrPath | EncodedImage | ReadableFile | FilePage | Array | TensorLike | Image.Image


@dataclass(frozen=True, eq=False)
class PagedFile:
    """A multi-page PDF or TIFF. Its identity is the cache key under which its bytes are shared."""

    source: ImageLike


@dataclass(frozen=True)
class FilePage:
    file: PagedFile | bytes  # bytes after `read_encoded`
    index: int


class DecodedImage(NamedTuple):
    pixels: Array  # uint8, (H, W) or (H, W, 3)
    scale: float  # the original size divided by the size of `pixels`


def decode_image(image: ImageLike, max_side: int | None = None) -> DecodedImage:
    """Decode `image`, and downscale it if its longer side exceeds `max_side`."""
    content = read_encoded(image)
    if isinstance(content, FilePage):
        pixels, full_side = _decode_bytes(cast(bytes, content.file), content.index, max_side)
    elif isinstance(content, bytes):
        first_index, *other_indices = find_page_indices(content)
        if other_indices:
            raise ImageError("imaging.multiple_pages", count=1 + len(other_indices))
        pixels, full_side = _decode_bytes(content, first_index, max_side)
    else:
        is_pil = hasattr(content, "getexif")
        pixels = _convert_pil(cast("Image.Image", content)) if is_pil else _convert_array(content)
        full_side = max(pixels.shape[:2])
    if max_side is not None and max(pixels.shape[:2]) > max_side:
        pixels = resize_longer_side(pixels, max_side)
    return DecodedImage(pixels, full_side / max(pixels.shape[:2]))


def decode_page(image: ImageLike, max_side: int) -> tuple[Array, float, "TextLayer | None"]:
    """As `decode_image`, and also return the text layer of a PDF page that has one."""
    source = read_encoded(image)
    pixels, scale = decode_image(source, max_side)
    content, index = (source.file, source.index) if isinstance(source, FilePage) else (source, 0)
    if not (isinstance(content, bytes) and pdf.is_pdf(content)):
        return pixels, scale, None
    from inkfit.imaging.pdf_text import extract_text_layer  # it imports PDFium

    return pixels, scale, extract_text_layer(content, index, pixels, max_side)


def encode_png(pixels: Array) -> bytes:
    """Encode grey or RGB pixels."""
    return cv2.imencode(".png", pixels if pixels.ndim == 2 else pixels[..., ::-1])[1].tobytes()


def read_encoded(image: ImageLike) -> ImageLike:
    """Read an image file's bytes. An image that is already in memory is returned unchanged."""
    if isinstance(image, bytes | np.ndarray):
        return image
    if isinstance(image, bytearray | memoryview):
        return bytes(image)
    if isinstance(image, FilePage) and isinstance(image.file, PagedFile):
        return FilePage(_read_paged_file(image.file), image.index)
    try:
        if isinstance(image, str | os.PathLike):
            path = expand_path(image)
            check_file_size(path.stat().st_size)
            return path.read_bytes()
        return image.read() if hasattr(image, "read") else image
    except FileNotFoundError as error:
        raise ImageError("imaging.file_not_found") from error
    except OSError as error:
        raise ImageError("imaging.os_error", cause=error.strerror or str(error)) from error


@lru_cache(maxsize=1)  # a file's pages are read consecutively
def _read_paged_file(file: PagedFile) -> bytes:
    return cast(bytes, read_encoded(file.source))


def check_file_size(size: int) -> None:
    """Reject an image file of `size` bytes, before it is read, if it exceeds the limit."""
    if size > limits.MAX_IMAGE_BYTES:
        raise ImageError("imaging.file_too_large", size=size, limit=limits.MAX_IMAGE_BYTES)


def is_image_file(file: IO[bytes]) -> bool:
    """Whether a file has an image header, regardless of its name."""
    try:
        if not pdf.is_pdf(file.read(pdf.HEADER_SEARCH_BYTES)):
            file.seek(0)
            _open_image(file)
    except Exception:  # Pillow's plugins raise many exception types on other formats
        return False
    return True


def split_pages(image: ImageLike) -> list[ImageLike]:
    """Split a multi-page PDF or TIFF into its pages, without decoding them.

    Any other image is returned as the only item. So is an unreadable file, whose error is raised
    when it is decoded.
    """
    try:
        content = read_encoded(image)
        if isinstance(image, io.IOBase):
            image = content  # a stream can be read only once
        indices = find_page_indices(content) if isinstance(content, bytes) else []
    except ImageError:
        return [image]
    if len(indices) < 2:
        return [image]
    file = PagedFile(image)
    return [FilePage(file, index) for index in indices]


def split_file_pages(name: str, image: ImageLike) -> list[ImageLike]:
    """As `split_pages`, but skip reading PNG and JPEG files, which make up most data sets."""
    return [image] if name.lower().endswith((".png", ".jpg", ".jpeg")) else split_pages(image)


def split_named_pages(name: str, image: ImageLike) -> list[tuple[str, ImageLike]]:
    """As `split_file_pages`, with names. Multiple pages are named NAME#1, NAME#2 and so on."""
    pages = split_file_pages(name, image)
    if len(pages) == 1:
        return [(name, pages[0])]
    return [(f"{name}#{number}", page) for number, page in enumerate(pages, 1)]


def find_page_indices(content: bytes) -> list[int]:
    """The frame indices of a file's pages. Only PDF and TIFF files can have more than one."""
    if pdf.is_pdf(content):
        indices = list(range(min(pdf.count_pdf_pages(content), limits.MAX_PAGES + 1)))
    elif content.startswith(_TIFF_SIGNATURES):
        with _convert_pillow_errors(content):
            indices = _find_tiff_pages(_open_image(io.BytesIO(content)))
    else:
        return [0]
    if len(indices) > limits.MAX_PAGES:
        raise ImageError("imaging.too_many_pages", limit=limits.MAX_PAGES)
    return indices or [0]


def _find_tiff_pages(image: Any) -> list[int]:
    """The indices of the frames that are not thumbnails, masks or pyramid levels."""
    from PIL import ExifTags, ImageSequence

    tags, indices, page_width = ExifTags.Base, [], 0
    for index, frame in enumerate(ImageSequence.Iterator(image)):
        if index > 4 * limits.MAX_PAGES:
            raise ImageError("imaging.too_many_pages", limit=limits.MAX_PAGES)
        is_reduced_or_mask = image.tag_v2.get(tags.NewSubfileType, 0) & 0b101
        # Some writers do not flag pyramid levels, but pyramids are tiled and scans are not.
        is_pyramid_level = tags.TileWidth in image.tag_v2 and frame.width < 0.6 * page_width
        if not is_reduced_or_mask and not is_pyramid_level:
            indices.append(index)
            page_width = frame.width
    return indices


def _decode_bytes(content: bytes, index: int, max_side: int | None) -> tuple[Array, int]:
    """The pixels of frame `index`, possibly downscaled, and its original longer side."""
    if pdf.is_pdf(content):
        with pdf.open_pdf_page(content, index) as page:
            return pdf.render_page(page, max_side)
    if (pixels := _decode_simple_png(content)) is not None:
        return pixels, max(pixels.shape[:2])
    with _convert_pillow_errors(content):
        image = _open_image(io.BytesIO(content))
        if index:
            image.seek(index)
        full_side, area = max(image.size), image.width * image.height
        is_photo = image.format in ("JPEG", "HEIF")
        _check_size(*image.size, limits.MAX_PHOTO_PIXELS if is_photo else limits.MAX_IMAGE_PIXELS)
        if max_side is None and area > limits.MAX_IMAGE_PIXELS:
            max_side = full_side // 2
        if max_side is None or full_side <= max_side:
            return _convert_pil(image), full_side
        if image.format == "JPEG":  # libjpeg can decode at 1/2, 1/4 or 1/8 scale
            width, height = (max(1, length * max_side // full_side) for length in image.size)
            image.draft(None, (width, height))
        if area <= _LARGE_IMAGE_PIXELS:
            return _convert_pil(image), full_side
        with _LARGE_IMAGE_LOCK:
            if image.format == "HEIF":
                return _decode_large_heif(content, max_side), full_side
            return resize_longer_side(_convert_pil(image), max_side), full_side


def _decode_simple_png(content: bytes) -> Array | None:
    """The fast path for small PNGs without alpha or metadata, where OpenCV outruns Pillow."""
    if not content.startswith(_PNG_SIGNATURE) or not content.endswith(b"IEND\xaeB`\x82"):
        return None
    width, height, bit_depth, color_type = struct.unpack_from(">IIBB", content.ljust(26), 16)
    if not 0 < width * height <= 1 << 18 or bit_depth > 8 or color_type not in (0, 2, 3):
        return None
    header = content[: content.find(b"IDAT")]
    if b"eXIf" in content or any(map(header.__contains__, _PNG_CHUNKS_FOR_PILLOW)):
        return None
    mode = cv2.IMREAD_GRAYSCALE if color_type == 0 else cv2.IMREAD_COLOR_RGB
    return cv2.imdecode(np.frombuffer(content, np.uint8), mode)


def _decode_large_heif(content: bytes, side: int) -> Array:
    """Downscale from the decoder's buffer, because Pillow would first copy it twice."""
    from pillow_heif import open_heif

    return remove_alpha(resize_longer_side(np.atleast_3d(np.asarray(open_heif(content))), side))


def _open_image(file: IO[bytes]) -> "Image.Image":
    """Parse the header, without decoding the pixels."""
    from PIL import Image

    header = file.read(32)
    file.seek(0)
    if header.startswith(b"\xff\xd8\xff"):
        return _open_jpeg(file)
    if header[4:8] == b"ftyp" and b"avif" not in header and b"avis" not in header:
        from pillow_heif import HeifImageFile

        return HeifImageFile(file)
    return Image.open(file, formats=_PILLOW_FORMATS)


def _open_jpeg(file: IO[bytes]) -> "Image.Image":
    """Suspend Pillow's limit, which is below 200 megapixels. `_check_size` applies inkfit's."""
    from PIL import Image, JpegImagePlugin

    with _PILLOW_LIMIT_LOCK:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            return JpegImagePlugin.JpegImageFile(file)
        finally:
            Image.MAX_IMAGE_PIXELS = limit


@contextmanager
def _convert_pillow_errors(content: bytes) -> Iterator[None]:
    from PIL import Image, UnidentifiedImageError

    try:
        yield
    except ImageError:
        raise
    except Image.DecompressionBombError as error:
        raise ImageError("imaging.too_many_pixels", limit=limits.MAX_IMAGE_PIXELS) from error
    except UnidentifiedImageError as error:
        raise ImageError("imaging.unknown_format" if content else "imaging.empty_file") from error
    except Exception as error:  # Pillow's decoders raise many exception types on corrupt input
        raise ImageError("imaging.damaged_file", cause=str(error)) from error


def _check_size(width: int, height: int, max_pixels: int) -> None:
    if not 0 < width * height <= max_pixels:
        raise ImageError("imaging.invalid_size", width=width, height=height, limit=max_pixels)


def _convert_pil(image: "Image.Image") -> Array:
    from PIL import ExifTags, ImageOps

    image.load()
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # Pillow's conversion would clip these, not scale them
        values = np.asarray(image)
        pixels = to_uint8(values if image.mode == "F" else values.astype(np.uint16))
        if "transparency" not in image.info:
            return pixels
        return remove_alpha(np.dstack([pixels, to_uint8(values != image.info["transparency"])]))
    if image.has_transparency_data:
        return remove_alpha(np.asarray(image.convert("RGBA")))
    if image.mode not in ("L", "RGB"):
        image = image.convert("L" if image.mode == "1" else "RGB")
    return np.asarray(image)


def _convert_array(values: object) -> Array:
    array = as_array(values)
    if array.ndim == 4 and len(array) == 1:
        array = array[0]
    if array.ndim == 0:
        raise ImageError("imaging.invalid_type", type=type(values).__name__)
    if array.ndim not in (2, 3):
        raise ImageError("imaging.invalid_dimensions", shape=array.shape)
    array = to_channels_last(array[None])[0]
    _check_size(array.shape[1], array.shape[0], limits.MAX_IMAGE_PIXELS)
    return remove_alpha(to_uint8(array))
