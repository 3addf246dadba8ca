"""Reading pages of handwritten numbers, and saving them as a spreadsheet."""

import ctypes
import logging
import os
import sys
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import cast

from inkfit.api.predict import find_files
from inkfit.errors import DataError, ImageError, InkfitError
from inkfit.i18n import Message
from inkfit.imaging.decode import FilePage, ImageLike, decode_image, read_encoded, split_file_pages
from inkfit.imaging.parallel import map_parallel
from inkfit.io import StrPath
from inkfit.ocr.columns import Columns, parse_columns
from inkfit.ocr.document import Document
from inkfit.ocr.forms import align_forms
from inkfit.ocr.pipeline import ReadOptions, read_page
from inkfit.ocr.roster import RosterSource, list_missing_names, load_roster, match_roster
from inkfit.output_paths import check_output_file, write_output_file

log = logging.getLogger(__name__)

type Sources = ImageLike | Iterable[ImageLike]  # images, PDFs, directories or archives

SPREADSHEET_SUFFIXES = (".xlsx", ".csv")

# One page's layout overlaps another's recognition, which uses every core. More cost only memory.
_MAX_PAGE_WORKERS = 2


class PageError(ImageError):
    """A page that could not be read. A file that does not open counts as its page 1."""

    def __init__(self, name: str, path: str, page: int, reason: Message) -> None:
        super().__init__("api.page_unreadable", name=name, reason=reason)
        self.path, self.page, self.reason = path, page, reason


@dataclass(frozen=True)
class PageSource:
    """A page that has not been decoded yet."""

    path: str
    number: int  # from 1
    is_only_page: bool
    image: ImageLike | Exception

    @property
    def name(self) -> str:
        if self.is_only_page:
            return self.path
        return Message("api.page_name", path=self.path, number=self.number)

    def load(self) -> "PageSource":
        """Take the content, so that another thread can read the page.

        An archive's members share a file position, and an iterator may reuse one image or array.
        """
        if isinstance(self.image, Exception):
            return self
        try:
            content = read_encoded(self.image)
            if not isinstance(content, bytes | FilePage):
                content = decode_image(content).pixels.copy()
        except Exception as error:  # `read` reports it
            return replace(self, image=error)
        return replace(self, image=content)

    def read(self, options: ReadOptions) -> Document | PageError:
        try:
            if isinstance(self.image, Exception):
                raise self.image
            return read_page(self.image, self.path, self.number, options)
        except InkfitError as cause:
            return PageError(self.name, self.path, self.number, cause.message)
        except Exception as cause:  # even a bug must not discard the other pages of a long job
            reason = Message("api.internal_error", cause=repr(cause))
            error = PageError(self.name, self.path, self.number, reason)
            error.__cause__ = cause
            return error
        finally:
            _release_freed_memory()


def _release_freed_memory() -> None:
    """glibc keeps each thread's freed memory, so that a job would hold the sum of their peaks."""
    if sys.platform == "linux":
        with suppress(AttributeError):  # musl lacks the function
            ctypes.CDLL(None).malloc_trim(0)


def read(
    sources: Sources, columns: Columns | None = None, roster: RosterSource | None = None
) -> list[Document]:
    """Read the lines and tables of each page: `inkfit.read("marks.pdf")[0].tables[0]`.

    `sources` is an image, PDF, directory or archive (a path, bytes or an array), or a list.
    `columns` has a kind (numbers, letters, text or symbols), a range or a model for any column,
    as in `{3: "letters", 4: "0..30", 5: "runs/my-marks"}`.
    `roster` is a file or list of names, to which a column of names is matched.
    A page that cannot be read is skipped with a warning. If none can be, its error is raised.
    """
    names = load_roster(roster)
    results = list(read_each(sources, columns, names or None))
    documents = [result for result in results if isinstance(result, Document)]
    for result in results:
        if isinstance(result, PageError):
            if not documents:
                raise result
            log.warning(result.message)
    if missing_names := list_missing_names(documents, names):
        log.warning(Message("ocr.missing_names", count=len(missing_names), names=missing_names))
    return documents


def find_missing_names(documents: Document | Iterable[Document], roster: RosterSource) -> list[str]:
    """The names of `roster` that are on none of the pages, in the roster's order."""
    pages = [documents] if isinstance(documents, Document) else documents
    return list_missing_names(pages, load_roster(roster))


def read_each(
    sources: Sources, columns: Columns | None = None, roster: RosterSource | None = None
) -> Iterator[Document | PageError]:
    """As `read`, but yield one page at a time, and an error for each unreadable page."""
    options = ReadOptions(parse_columns(columns), load_roster(roster))
    return read_page_sources(find_pages(sources), options)


def read_page_sources(
    pages: Iterable[PageSource], options: ReadOptions
) -> Generator[Document | PageError]:
    """Yield a result for each page, in order. Only a few pages are in memory at a time."""
    loaded_pages = (page.load() for page in pages)
    first_pages = list(islice(loaded_pages, 2))
    results = map_parallel(
        lambda page: page.read(options),
        # A list of one page is read on this thread, where Ctrl-C stops it immediately.
        first_pages if len(first_pages) < 2 else chain(first_pages, loaded_pages),
        _MAX_PAGE_WORKERS,
        tasks_per_worker=2,
    )
    yield from match_roster(align_forms(results, options.columns), options.roster)


def find_pages(sources: Sources) -> Iterator[PageSource]:
    """Yield every page. Sources with no path are named `picture 1`, `picture 2`..."""
    is_list = isinstance(sources, list | tuple | Iterator) and not hasattr(sources, "read")
    items = cast(Iterable[ImageLike], sources if is_list else [sources])
    for source_number, source in enumerate(items, 1):
        for path, file in _find_source_files(source, source_number):
            images: Sequence[ImageLike | ImageError] = (
                [file] if isinstance(file, ImageError) else split_file_pages(path, file)
            )
            for number, image in enumerate(images, 1):
                yield PageSource(path, number, len(images) == 1, image)


def _find_source_files(
    source: ImageLike, source_number: int
) -> Iterator[tuple[str, ImageLike | ImageError]]:
    if not isinstance(source, str | os.PathLike):
        yield f"picture {source_number}", source
        return
    path = os.path.expanduser(source)
    try:
        yield from find_files(path)
    except DataError as error:  # such as a corrupt archive
        yield path, ImageError(error.message)
    except OSError as error:  # such as a directory without read permission
        yield path, ImageError("api.os_error", cause=error)


def save_spreadsheet(
    documents: Document | Iterable[Document],
    path: StrPath,
    overwrite: bool = False,
    roster: RosterSource | None = None,
) -> Path:
    """Write pages to an .xlsx or .csv file. An existing one is replaced only with `overwrite`.

    With `roster`, a workbook also lists the names that are missing.
    """
    from inkfit.ocr.spreadsheet import encode_spreadsheet

    path = check_output_file(path, overwrite, suffixes=SPREADSHEET_SUFFIXES)
    pages = [documents] if isinstance(documents, Document) else list(documents)
    for page in pages:
        if not isinstance(page, Document):
            raise InkfitError("api.not_a_document", value=repr(page))
    write_output_file(path, encode_spreadsheet(pages, path.suffix, load_roster(roster)))
    return path
