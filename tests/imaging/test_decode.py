"""Every image format and array type decodes to the same pixels."""

import io
import struct
import zipfile
import zlib

import cv2
import numpy as np
import pillow_heif
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, TiffImagePlugin

from inkfit import limits
from inkfit.api.predict import find_images
from inkfit.errors import ImageError
from inkfit.imaging.decode import decode_image, split_pages
from inkfit.imaging.ops import to_grey
from inkfit.imaging.parallel import map_images
from inkfit.imaging.transforms import InkTransform
from testkit.drawings import compute_similarity, draw_symbol
from testkit.files import encode_image, require_public_data, write_file

RGB = draw_symbol("7", ink=(0, 0, 0), pen=6)

GREY = RGB[..., 0].copy()

INK_TRANSFORM = InkTransform.from_size(28)


def draw_in_alpha(color):
    return np.dstack([np.full_like(RGB, color), 255 - GREY])


def encode_transparent_palette():
    image = Image.fromarray((GREY < 128).astype(np.uint8), "P")
    image.putpalette([0] * 6)  # the paper is black too, and only transparent
    return encode_image(image, transparency=0)


def encode_heic():
    file = io.BytesIO()
    pillow_heif.from_pillow(Image.fromarray(RGB)).save(file, quality=90)
    return file.getvalue()


INPUTS = {
    **{
        file_format: encode_image(RGB, file_format)
        for file_format in "PNG JPEG WEBP BMP GIF TIFF AVIF PDF".split()
    },
    "HEIC": encode_heic(),
    "grey": encode_image(GREY),
    "1-bit": encode_image(GREY > 127),
    "16-bit": encode_image(GREY.astype(np.uint16) * 200 + 3000),
    "16-bit TIFF": encode_image(GREY.astype(np.uint16) * 257, "TIFF"),
    "float TIFF": encode_image(GREY / np.float32(255), "TIFF"),
    "CMYK": encode_image(Image.fromarray(RGB).convert("CMYK"), "JPEG"),
    "ink in alpha": encode_image(draw_in_alpha(0)),
    "white ink on transparency": encode_image(draw_in_alpha(255)),
    "grey and alpha": encode_image(draw_in_alpha(0)[..., 2:]),
    "transparent palette": encode_transparent_palette(),
    "PIL": Image.fromarray(RGB),
    "bytearray": bytearray(encode_image(RGB)),
    "open file": None,
    "array": RGB,
    "channels first": RGB.transpose(2, 0, 1),
    "float 0..1": RGB / 255,
    "float 0..255": GREY.astype(np.float32),
    "int64": GREY.astype(np.int64),
    "bool": GREY > 127,
    "RGBA array": draw_in_alpha(0),
    "tensor": torch.tensor(GREY)[None],
    "tensor with a gradient": (torch.tensor(GREY)[None, None] / 255).requires_grad_(),
}


def compute_mean_difference(first, second):
    return np.abs(first.astype(int) - second).mean()


@pytest.mark.parametrize("input_name", INPUTS)
def test_every_input_type_matches_the_reference_image(input_name):
    image = io.BytesIO(INPUTS["PNG"]) if input_name == "open file" else INPUTS[input_name]
    assert compute_similarity(image, RGB) > 0.95


def test_the_file_extension_is_ignored():
    assert np.array_equal(decode_image(write_file("seven.JPG", INPUTS["PNG"])).pixels, RGB)


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(file_format, orientation):
    upright = RGB[:, 8:]
    mirrored = upright[:, ::-1]
    stored = [
        upright, mirrored, upright[::-1, ::-1], upright[::-1],
        np.rot90(mirrored), np.rot90(upright), np.rot90(mirrored, -1), np.rot90(upright, -1),
    ][orientation - 1]  # fmt: skip
    exif = Image.Exif()
    exif[0x0112] = orientation
    assert (
        compute_mean_difference(
            decode_image(encode_image(stored.copy(), file_format, exif=exif)).pixels, upright
        )
        < 3
    )


def test_real_photos_in_every_orientation_match():
    with zipfile.ZipFile(require_public_data("exif-orientation.zip")) as archive:
        for photo in ("Landscape", "Portrait"):
            first, *others = (
                decode_image(archive.read(f"exif-orientation/{photo}_{n}.jpg"), 100).pixels
                for n in range(1, 9)
            )
            assert max(compute_mean_difference(first, rotated) for rotated in others) < 3


def test_pngsuite_matches_libpng():
    with zipfile.ZipFile(require_public_data("pngsuite.zip")) as archive:
        files = {name: archive.read(name) for name in archive.namelist() if name.endswith(".png")}
    assert len(files) == 161
    for name, content in files.items():
        decoded = to_grey(decode_image(content).pixels)
        reference = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR_RGB)
        is_opaque = np.asarray(Image.open(io.BytesIO(content)).convert("RGBA"))[..., 3] == 255
        is_opaque &= b"tRNS" not in content or decoded != 255
        assert np.abs(decoded.astype(int) - to_grey(reference))[is_opaque].max(initial=0) <= 2, name
        assert INK_TRANSFORM(content).shape == (28, 28, 1)


SHAPES = [draw_symbol(name, pen=6) for name in ("7", "circle", "cross")]


def encode_pages(file_format):
    first, *others = map(Image.fromarray, SHAPES)
    return encode_image(first, file_format, save_all=True, append_images=others)


@pytest.mark.parametrize("file_format", ["TIFF", "PDF"])
def test_each_page_is_a_separate_image(file_format, monkeypatch):
    path = write_file(f"scans/a.{file_format}", encode_pages(file_format))
    names, images = zip(*find_images(["scans"]), strict=True)
    assert names == tuple(f"{path}#{number}" for number in (1, 2, 3))
    for page, shape in zip(map_images(decode_image, images), SHAPES, strict=True):
        assert compute_similarity(page.pixels, shape) > 0.95
    assert (
        compute_similarity(split_pages(io.BytesIO(encode_pages(file_format)))[2], SHAPES[2]) > 0.95
    )
    with pytest.raises(ImageError, match=r"inkfit\.split_pages") as caught:
        decode_image(path)
    assert caught.value.code == "imaging.multiple_pages"
    monkeypatch.setattr(limits, "MAX_PAGES", 2)
    with pytest.raises(ImageError, match="2") as caught:
        decode_image(*split_pages(path))
    assert caught.value.code == "imaging.too_many_pages"


def encode_tiff_with_thumbnail():
    file = io.BytesIO()
    with TiffImagePlugin.AppendingTiffWriter(file) as writer:
        for image, subfile_type in [(SHAPES[0][::4, ::4], 1), (SHAPES[0], 0)]:
            Image.fromarray(image).save(writer, "TIFF", tiffinfo={254: subfile_type})
            writer.newFrame()
    return file.getvalue()


@pytest.mark.parametrize("file_format", ["MPO", "GIF", "PNG", "WEBP", "thumbnail"])
def test_frames_and_thumbnails_are_not_pages(file_format):
    (page,) = split_pages(
        encode_tiff_with_thumbnail() if file_format == "thumbnail" else encode_pages(file_format)
    )
    assert compute_mean_difference(to_grey(decode_image(page).pixels), to_grey(SHAPES[0])) < 3


@pytest.mark.filterwarnings("error")
def test_a_200_megapixel_photo_is_downscaled_while_decoding():
    photo = np.full((12_240, 16_320), 255, np.uint8)
    photo[:, :4080] = 0
    pixels, scale = decode_image(encode_image(photo, "JPEG"), 400)
    assert (pixels.shape, scale) == ((300, 400), 40.8)
    assert (pixels[:, :99].max(), pixels[:, 101:].min()) == (0, 255)


def encode_png_with_declared_size(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + INPUTS["PNG"][24:29]
    return INPUTS["PNG"][:12] + header + struct.pack(">I", zlib.crc32(header)) + INPUTS["PNG"][33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("image", "code", "detail"),
    [
        (b"", "empty_file", "PNG"),
        (b"<html>", "unknown_format", "PNG"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9", "unknown_format", "PNG"),
        (INPUTS["PNG"][:200], "damaged_file", "truncated"),
        (INPUTS["JPEG"][:900], "damaged_file", "truncated"),
        (encode_png_with_declared_size(12_000, 12_000), "invalid_size", "120,000,000"),
        (encode_png_with_declared_size(90_000, 90_000), "too_many_pixels", "120,000,000"),
        (GREY / 127.5 - 1, "invalid_range", "-1 to 1"),
        (np.zeros((9, 9, 9)), "invalid_channels", "9, 9, 9"),
        (np.zeros((0, 5), np.uint8), "invalid_size", "5x0"),
        (None, "invalid_type", "NoneType"),
        ("missing.png", "file_not_found", "No such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_input_raises_a_specific_error(image, code, detail):
    with pytest.raises(ImageError, match=detail) as caught:
        decode_image(image)
    assert caught.value.code == f"imaging.{code}"


@pytest.mark.filterwarnings("ignore")
@given(
    st.sampled_from([input_name for input_name in INPUTS if isinstance(INPUTS[input_name], bytes)]),
    st.lists(st.tuples(st.integers(0, 400), st.integers(0, 255)), max_size=4),
    st.integers(1, 40_000),
)
def test_a_corrupt_file_decodes_or_raises_image_error(input_name, changes, length):
    content = bytearray(INPUTS[input_name])
    for position, value in changes:
        content[position % len(content)] = value
    try:
        prepared = INK_TRANSFORM(bytes(content[:length]))
    except ImageError:
        return
    assert prepared.shape == INK_TRANSFORM.shape
