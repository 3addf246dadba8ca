"""Detecting PDF files, and rendering their pages with PDFium."""

import re
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from math import prod
from typing import Any

from inkfit import limits
from inkfit.errors import ImageError
from inkfit.imaging.ops import Array

_PIXELS_PER_POINT = 200 / 72  # 200 dpi
_MAX_SIDE = 5000  # a photo saved as a PDF often declares a page a metre wide
_PDFIUM_LOCK = threading.Lock()  # PDFium is not thread-safe, even between different documents

HEADER_SEARCH_BYTES = 1024 + len("%PDF-1.7")  # PDFium accepts a header at offsets up to 1024
_HEADER = re.compile(rb"\A%PDF-|%PDF-\d\.\d")

# Images and archives, whose metadata or first member may contain a PDF header.
_OTHER_SIGNATURE = re.compile(
    rb"\x89PNG|\xff\xd8\xff|GIF8|BM|RIFF|II[*+]\0|MM\0[*+]|.{4}ftyp|PK\x03\x04|.{257}ustar",
    re.DOTALL,
)


def is_pdf(content: bytes) -> bool:
    header = _HEADER.search(content, 0, HEADER_SEARCH_BYTES)
    return header is not None and not _OTHER_SIGNATURE.match(content, 0, header.start())


def count_pdf_pages(content: bytes) -> int:
    with _open_document(content) as document:
        return len(document)


@contextmanager
def open_pdf_page(content: bytes, index: int) -> Iterator[Any]:
    with _open_document(content) as document, closing(document[index]) as page:
        _check_embedded_images(page)
        yield page


def render_page(page: Any, max_side: int | None) -> tuple[Array, int]:
    """Render a page as RGB, at up to twice `max_side`. Also return its full longer side."""
    side_points = max(page.get_size())
    full_side = max(1, min(round(side_points * _PIXELS_PER_POINT), _MAX_SIDE))
    render_side = full_side if max_side is None else min(full_side, 2 * max_side)
    with closing(page.render(scale=render_side / side_points, rev_byteorder=True)) as bitmap:
        return bitmap.to_numpy()[:render_side, :render_side, :3].copy(), full_side


def _check_embedded_images(page: Any) -> None:
    """PDFium decodes a page's images at full size, regardless of the rendering scale."""
    from pypdfium2.raw import FPDF_PAGEOBJ_IMAGE

    area = sum(prod(image.get_px_size()) for image in page.get_objects([FPDF_PAGEOBJ_IMAGE]))
    if area > limits.MAX_PHOTO_PIXELS:
        raise ImageError("imaging.pdf_images_too_large", area=area, limit=limits.MAX_PHOTO_PIXELS)


def _init_forms(document: Any) -> None:
    """Make form fields render. This must precede loading a page.

    `init_forms` skips a PDF without an /AcroForm entry, which tools that merge or split PDFs often
    drop while they keep the filled-in fields.
    """
    from pypdfium2 import PdfFormEnv, raw

    document.init_forms()
    if not document.formenv:
        config = raw.FPDF_FORMFILLINFO(version=2)
        if handle := raw.FPDFDOC_InitFormFillEnvironment(document, config):
            document.formenv = PdfFormEnv(handle, config)


@contextmanager
def _open_document(content: bytes) -> Iterator[Any]:
    import pypdfium2

    with _PDFIUM_LOCK:
        try:
            with closing(pypdfium2.PdfDocument(content)) as document:
                _init_forms(document)
                yield document
        except pypdfium2.PdfiumError as error:
            raise ImageError("imaging.damaged_pdf", cause=str(error)) from error
