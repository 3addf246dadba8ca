"""The results of reading a page, and the text crops that detection passes to recognition."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from inkfit import limits
from inkfit.errors import ImageError
from inkfit.i18n import Message
from inkfit.imaging.geometry import Box
from inkfit.imaging.ops import Array


@dataclass(frozen=True)
class Cell:
    """A table's cell, or a line outside the tables."""

    text: str  # empty for an empty cell
    confidence: float  # the probability that all of `text` is correct
    unsure: bool
    box: Box  # left, top, right, bottom, in the original image's pixels
    # Only if it is unsure: an upright thumbnail of the box, as uint8 grey or RGB.
    picture: Array | None = field(default=None, repr=False, compare=False)
    # Other texts that the writing may be, with their probabilities, from the most probable.
    alternatives: tuple[tuple[str, float], ...] = field(default=(), repr=False, compare=False)


Table = list[list[Cell]]  # rows of equal length


@dataclass(frozen=True)
class PageWarning:
    """A doubt about the layout, which no cell's confidence expresses."""

    message: Message
    box: Box  # as in `Cell`

    @property
    def code(self) -> str:
        return self.message.code


@dataclass(frozen=True)
class Document:
    """One page."""

    path: str
    page: int  # from 1
    text: str  # everything, in reading order
    lines: list[Cell]
    tables: list[Table]
    turn: int = 0  # degrees clockwise that make the image upright: 0, 90, 180 or 270
    warnings: list[PageWarning] = field(default_factory=list)

    @property
    def cells(self) -> Iterator[Cell]:
        """The lines, and the cells of every table."""
        yield from self.lines
        yield from (cell for table in self.tables for row in table for cell in row)

    @property
    def unsure(self) -> bool:
        return any(cell.unsure for cell in self.cells)


@dataclass(frozen=True, eq=False)
class TextCrop:
    """One deskewed line of text, without rules, shadows or neighbouring text."""

    ink: Array | None  # uint8 (H, W): 0 on paper, up to 255, cropped to the ink; None if empty
    box: Box  # the cell or word on the page
    height: float  # the typical height of nearby text, in the pixels of `ink`
    is_ambiguous: bool = False  # detection may have dropped some of its ink, or included other ink
    ink_box: Box | None = None  # of `ink` on the page
    text: str | None = None  # from a PDF's text layer, which makes recognition unnecessary
    pixels: Array | None = None  # uint8 grey: the rectified page around `ink`, without neighbours
    is_struck: bool = False  # a line crosses out its whole row


Grid = list[list[TextCrop]]  # a table's rows, of equal length


def check_cell_count(count: int) -> None:
    if count > limits.MAX_CELLS:
        raise ImageError("ocr.too_many_cells", limit=limits.MAX_CELLS)
