"""Writing documents to an Excel workbook or a CSV file.

A workbook stores numbers as numbers, formatted as they were written, and everything else as text.
"""

import csv
import io
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, compress, pairwise, zip_longest
from math import dist
from pathlib import PurePath
from typing import NamedTuple

from openpyxl import Workbook
from openpyxl.comments import Comment
from openpyxl.drawing.image import Image
from openpyxl.drawing.spreadsheet_drawing import AnchorMarker, TwoCellAnchor
from openpyxl.styles import Alignment, Border, PatternFill, Side
from openpyxl.utils import get_column_letter
from openpyxl.utils.units import pixels_to_points
from openpyxl.worksheet.worksheet import Worksheet

from inkfit.data.formats.table_numbers import NumberNotation, detect_notation
from inkfit.i18n import Message
from inkfit.imaging.decode import encode_png
from inkfit.imaging.ops import Array, resize_image, to_grey
from inkfit.io import escape_control_characters, escape_formula
from inkfit.ocr.document import Cell, Document, Table
from inkfit.ocr.forms import find_headings, repeats_headings
from inkfit.ocr.roster import list_missing_names

_UNSURE_FILL = PatternFill("solid", fgColor="FFFFE699")
_UNSURE_BORDER = Side("thin", color="FFD9B84A")  # a fill covers the sheet's gridlines
_WARNING_TAB_COLOR = "FFE69138"

_EMU_PER_PIXEL = 9525  # English Metric Units, in which a workbook positions images

# In screen pixels.
_CHARACTER_WIDTH, _LINE_HEIGHT, _MARGIN = 7, 20, 3
_IMAGE_HEIGHT, _IMAGE_WIDTH = 36, 280
_MIN_COLUMN_WIDTH, _MAX_COLUMN_WIDTH = 42, 560
_NOTE_HEIGHT, _NOTE_WIDTH = 120, 360

_IMAGE_PIXEL_RATIO = 1.5  # image pixels per screen pixel, for zooming in

TEXT_FORMAT = "@"  # also keeps 7/10 from becoming a date when the cell is edited

_MAX_EXACT_DIGITS = 15  # a spreadsheet rounds longer numbers

_DECIMAL = re.compile(r"[+\-−]?[0-9.,]*[0-9]")
_FRACTION_DECIMALS = {"½": ".5", "¼": ".25", "¾": ".75"}
_MIXED_NUMBER = re.compile(r"([+\-−]?[0-9]*) ?([½¼¾])")
_SCORE_HEADING = re.compile(
    r"(scores?|marks?|points?|total|quiz|test|exam|midterm|final|점수|총점|합계) ?\d?",
    re.IGNORECASE,
)

TextTable = Sequence[Sequence[str]]


class Row(NamedTuple):
    source: str  # its file and page
    cells: list[Cell]  # empty for the separator between two tables of a page
    is_table_start: bool = False
    omitted_heading: Sequence[Cell] = ()  # the repeated heading row that was above it
    page_index: int = -1  # in the list of documents


class CellValue(NamedTuple):
    content: float | str
    format: str  # an Excel number format


def encode_spreadsheet(
    documents: Sequence[Document], suffix: str, roster: Sequence[str] = ()
) -> bytes:
    """Encode in the format of `suffix`, which is .csv or .xlsx."""
    return encode_csv(documents) if suffix.lower() == ".csv" else encode_xlsx(documents, roster)


def encode_xlsx(documents: Sequence[Document], roster: Sequence[str] = ()) -> bytes:
    """A workbook with sheets for the tables, and any other lines, warnings or missing names."""
    workbook, has_sources = Workbook(), len(documents) > 1
    workbook.remove(workbook.worksheets[0])
    rows = build_table_rows(documents)
    _write_rows(workbook.create_sheet("Tables"), rows, has_sources)
    if lines := build_line_rows(documents):
        _write_rows(workbook.create_sheet("Lines"), lines, has_sources)
    if any(document.warnings for document in documents):
        _write_warnings(workbook, documents, rows, has_sources)
    if missing_names := list_missing_names(documents, roster):
        sheet = workbook.create_sheet("Missing")
        sheet.sheet_properties.tabColor = _WARNING_TAB_COLOR
        for number, name in enumerate(missing_names, 1):
            _write_value(sheet, number, 1, CellValue(name, TEXT_FORMAT))
    workbook.save(file := io.BytesIO())
    return file.getvalue()


def encode_csv(documents: Sequence[Document]) -> bytes:
    """The workbook's first sheet as a plain grid, each text as it was written."""
    rows, file = build_table_rows(documents), io.StringIO()
    width = max((len(row.cells) for row in rows), default=0)
    for row in rows:
        texts = [cell.text for cell in row.cells] + [""] * (width - len(row.cells))
        if len(documents) > 1:
            texts.insert(0, row.source)
        csv.writer(file).writerow(
            text if is_numeral(text) else escape_formula(text) for text in texts
        )
    text = file.getvalue()
    return text.encode("utf-8" if text.isascii() else "utf-8-sig")  # Excel needs the BOM


def find_unsure_cells(documents: Sequence[Document]) -> Iterator[tuple[str, str, Cell]]:
    """Yield the source, the address (such as B7) and the cell of the first sheet's unsure cells."""
    for number, row in enumerate(build_table_rows(documents), 1):
        for column, cell in enumerate(row.cells, 2 if len(documents) > 1 else 1):
            if cell.unsure:
                yield row.source, f"{get_column_letter(column)}{number}", cell


def shrink_cell_images(document: Document) -> Document:
    """Downscale the thumbnails to their size in a workbook, so that many pages fit in memory."""

    def shrink_images(cells: list[Cell]) -> list[Cell]:
        return [
            cell if cell.picture is None else replace(cell, picture=_shrink_image(cell.picture))
            for cell in cells
        ]

    tables = [list(map(shrink_images, table)) for table in document.tables]
    return replace(document, lines=shrink_images(document.lines), tables=tables)


def _write_rows(sheet: Worksheet, rows: list[Row], has_sources: bool) -> None:
    tables: list[list[list[str]]] = []
    is_written: list[bool] = []
    for row in rows:
        if row.is_table_start or not tables:
            tables.append([])
        if row.omitted_heading:  # it still determines the types of its table's values
            tables[-1].append([cell.text for cell in row.omitted_heading])
            is_written.append(False)
        tables[-1].append([cell.text for cell in row.cells])
        is_written.append(True)
    value_rows = compress(chain.from_iterable(convert_tables(tables)), is_written)
    for number, (row, values) in enumerate(zip(rows, value_rows, strict=True), 1):
        if has_sources:
            _write_value(sheet, number, 1, CellValue(row.source, TEXT_FORMAT))
        pairs = zip(row.cells, values, strict=True)
        for column, (cell, value) in enumerate(pairs, 2 if has_sources else 1):
            _write_value(sheet, number, column, value)
            if cell.unsure:
                sheet.cell(number, column).fill = _UNSURE_FILL
                sheet.cell(number, column).border = Border(
                    _UNSURE_BORDER, _UNSURE_BORDER, _UNSURE_BORDER, _UNSURE_BORDER
                )
                if cell.picture is not None:
                    _add_image(sheet, number, column, cell.picture)


def _write_warnings(
    workbook: Workbook, documents: Sequence[Document], rows: list[Row], has_sources: bool
) -> None:
    """List the warnings on a sheet, and attach each as a note to the nearest cell of `rows`."""
    sheet = workbook.create_sheet("Warnings")
    sheet.sheet_properties.tabColor = _WARNING_TAB_COLOR
    corners: dict[int, dict[str, tuple[int, int]]] = defaultdict(dict)  # by page, then by address
    for number, row in enumerate(rows, 1):
        for column, cell in enumerate(row.cells, 2 if has_sources else 1):
            corners[row.page_index][f"{get_column_letter(column)}{number}"] = cell.box[:2]
    entries: list[tuple[str, str, str]] = []
    for page_index, (source, document) in enumerate(_name_sources(documents)):
        for warning in document.warnings:
            distances = {a: dist(xy, warning.box[:2]) for a, xy in corners[page_index].items()}
            address = min(distances, key=distances.__getitem__, default="")
            entries.append((source, address, warning.message))
    notes = defaultdict(list)
    for number, entry in enumerate(entries, 1):
        for column, text in enumerate(entry, 1):
            _write_value(sheet, number, column, CellValue(text, TEXT_FORMAT))
        notes[entry[1]].append(_escape_text(entry[2]))
    for address, messages in notes.items():
        if address:
            note = Comment("\n".join(messages), "inkfit", _NOTE_HEIGHT, _NOTE_WIDTH)
            workbook["Tables"][address].comment = note


def _escape_text(text: str) -> str:
    """Replace the code points that XML forbids."""
    return re.sub("[\ufffe\uffff]", "?", escape_control_characters(text))


def _write_value(sheet: Worksheet, row: int, column: int, value: CellValue) -> None:
    cell, content = sheet.cell(row, column), value.content
    cell.alignment = Alignment(vertical="bottom")  # an image goes above the value
    if content == "":  # with no format, so that a score typed here later is a number
        return
    cell.number_format = value.format
    if isinstance(content, str):
        cell.value = display_text = _escape_text(content)
        cell.data_type = "s"  # otherwise =1+1 is a formula
    else:
        cell.value = content
        display_text = f"{content:+,.{len(value.format.rpartition('.')[2])}f}"
    character_count = sum(1 if character.isascii() else 2 for character in display_text)
    _widen_column(sheet, column, _CHARACTER_WIDTH * (character_count + 2))


def _add_image(sheet: Worksheet, row: int, column: int, pixels: Array) -> None:
    """Anchor the image inside its cell and above the value, so that it covers nothing."""
    height, width = _compute_display_size(pixels)

    def create_anchor(x: int, y: int) -> AnchorMarker:
        x_offset, y_offset = (x + _MARGIN) * _EMU_PER_PIXEL, (y + _MARGIN) * _EMU_PER_PIXEL
        return AnchorMarker(column - 1, x_offset, row - 1, y_offset)

    image = Image(io.BytesIO(encode_png(_shrink_image(pixels))))
    # With both corners anchored, the image moves with its row when it is sorted or filtered.
    image.anchor = TwoCellAnchor("twoCell", create_anchor(0, 0), create_anchor(width, height))
    sheet.add_image(image)
    sheet.row_dimensions[row].height = pixels_to_points(_IMAGE_HEIGHT + _MARGIN + _LINE_HEIGHT)
    _widen_column(sheet, column, width + 2 * _MARGIN + _CHARACTER_WIDTH)


def _compute_display_size(pixels: Array, zoom: float = 1) -> tuple[int, int]:
    height, width = pixels.shape[:2]
    scale = zoom * min(_IMAGE_HEIGHT / height, _IMAGE_WIDTH / width)
    return max(round(scale * height), 1), max(round(scale * width), 1)


def _shrink_image(pixels: Array) -> Array:
    height, width = _compute_display_size(pixels, _IMAGE_PIXEL_RATIO)
    return resize_image(to_grey(pixels), height, width) if height < len(pixels) else to_grey(pixels)


def _widen_column(sheet: Worksheet, column: int, pixels: int) -> None:
    letter = get_column_letter(column)
    current_width = (
        sheet.column_dimensions[letter].width if letter in sheet.column_dimensions else 0
    )
    required_width = min(max(pixels, _MIN_COLUMN_WIDTH), _MAX_COLUMN_WIDTH) / _CHARACTER_WIDTH
    sheet.column_dimensions[letter].width = max(current_width, required_width)


def build_table_rows(documents: Sequence[Document]) -> list[Row]:
    """The rows of every table. A page without tables contributes its lines.

    A page's first row is omitted if it repeats the headings that its rows will be under anyway.
    """
    rows = []
    headings: list[str] = []
    for page_index, (source, document) in enumerate(_name_sources(documents)):
        for number, table in enumerate(document.tables or [_wrap_lines(document.lines)]):
            if number:
                rows.append(Row("", []))
            if not table:
                continue
            omitted_heading: list[Cell] = []
            if not number and repeats_headings(table, headings):
                omitted_heading, *table = table
            elif number or len(table[0]) != len(headings) or _may_have_headings(table):
                headings = find_headings(table)
            rows += [
                Row(source, cells, index == 0, () if index else omitted_heading, page_index)
                for index, cells in enumerate(table)
            ]
    return rows


def _may_have_headings(table: Table) -> bool:
    return bool(find_headings(table)) or not any(is_numeral(cell.text) for cell in table[0])


def build_line_rows(documents: Sequence[Document]) -> list[Row]:
    """The rows that `build_table_rows` omits: the lines of pages that have tables."""
    return [
        Row(source, cells, index == 0)
        for source, document in _name_sources(documents)
        if document.tables
        for index, cells in enumerate(_wrap_lines(document.lines))
    ]


def _wrap_lines(lines: list[Cell]) -> Table:
    return [[line] for line in lines]


def _name_sources(documents: Sequence[Document]) -> Iterator[tuple[str, Document]]:
    """Pair each page with its file name, or with its path if that name is not unique."""
    name_counts = Counter(PurePath(path).name for path in {document.path for document in documents})
    multi_page_paths = {document.path for document in documents if document.page > 1}
    for document in documents:
        name = PurePath(document.path).name
        name = name if name_counts[name] == 1 else document.path
        if document.path in multi_page_paths:
            name = Message("ocr.page_source", name=name, page=document.page)
        yield name, document


# Converting texts to typed values


@dataclass(frozen=True)
class ColumnContext:
    """A column's properties over all tables of one form, such as the pages of a class list."""

    id_length: int | None  # the minimum length of an ID; None unless the column holds IDs
    is_score: bool
    has_decimal_commas: bool

    @classmethod
    def from_texts(cls, texts: Sequence[str]) -> "ColumnContext":
        is_score = bool(texts and _SCORE_HEADING.fullmatch(texts[0]))
        notation = detect_notation([texts], delimiter="", named=None)
        return cls(None if is_score else _find_id_length(texts), is_score, notation.decimal == ",")


def convert_tables(tables: Sequence[TextTable]) -> Iterator[list[list[CellValue]]]:
    """Convert each table's texts to values, keeping its shape."""
    form_keys = []
    form_rows: dict[tuple[int, tuple[str, ...] | None], list[Sequence[str]]] = defaultdict(list)
    last_headings: dict[int, tuple[str, ...]] = {}  # by column count
    for table in tables:
        first_row = tuple(table[0])
        # A table without headings continues the previous table that has as many columns.
        if not any(map(is_numeral, first_row)):
            last_headings[len(first_row)] = first_row
        form_keys.append((len(first_row), last_headings.get(len(first_row))))
        form_rows[form_keys[-1]].extend(table)
    contexts = {
        key: [ColumnContext.from_texts(texts) for texts in zip_longest(*rows, fillvalue="")]
        for key, rows in form_rows.items()
    }
    for table, key in zip(tables, form_keys, strict=True):
        columns = list(map(convert_column, zip_longest(*table, fillvalue=""), contexts[key]))
        yield [[column[index] for column in columns[: len(row)]] for index, row in enumerate(table)]


def convert_column(texts: Sequence[str], context: ColumnContext | None = None) -> list[CellValue]:
    """Convert texts together: the column disambiguates 1,250, and distinguishes IDs from scores.

    `texts` is one table's column. Other tables, through `context`, never change a magnitude.
    """
    context = context or ColumnContext.from_texts(texts)
    if context.id_length is not None and _has_mostly_ids(texts, context.id_length):
        return [CellValue(text, TEXT_FORMAT) for text in texts]
    notation = detect_notation([texts], delimiter="", named=None)
    if notation.thousands is None and context.has_decimal_commas:
        notation = NumberNotation(None, None)  # 1.250 may be either, so it stays text
    return [
        _parse_number(text, notation, context.is_score) or CellValue(text, TEXT_FORMAT)
        for text in texts
    ]


def is_numeral(text: str) -> bool:
    """Whether it has only a number's characters, and so cannot be a formula."""
    return bool(_DECIMAL.fullmatch(text) or _MIXED_NUMBER.fullmatch(text))


def _find_id_length(texts: Sequence[str]) -> int | None:
    numerals = [text for text in texts if is_numeral(text)]
    if lengths := [len(text) for text in numerals if _is_id(text)]:
        # One misread 045 among scores must not turn the rest into text.
        min_length = min(*lengths, _MAX_EXACT_DIGITS // 2)
        return min_length if _has_mostly_ids(numerals, min_length) else None
    # 01, 02... number the rows. Scores may be zero-padded too, but they are not consecutive.
    if not all(len(text) == 2 and text.isdigit() for text in numerals):
        return None
    steps = [int(second) - int(first) for first, second in pairwise(numerals)]
    is_sequence = len(steps) > 1 and min(steps) > 0 and 2 * steps.count(1) > len(steps)
    return 2 if is_sequence and numerals[0].startswith("0") else None


def _has_mostly_ids(texts: Sequence[str], id_length: int) -> bool:
    id_count = sum(text.isdigit() and len(text) >= id_length for text in texts)
    return 2 * id_count > sum(map(is_numeral, texts))


def _is_id(text: str) -> bool:
    return bool(re.match("0[0-9]{2}", text)) or sum(map(str.isdigit, text)) > _MAX_EXACT_DIGITS


def _parse_number(text: str, notation: NumberNotation, is_score: bool) -> CellValue | None:
    is_padded_score = is_score and re.fullmatch(r"0\d\d([.,]\d\d?)?", text)
    if not is_numeral(text) or (_is_id(text) and not is_padded_score):
        return None
    if mixed := _MIXED_NUMBER.fullmatch(text):
        text = mixed[1] + _FRACTION_DECIMALS[mixed[2]]
    text = text.replace("−", "-")
    number = notation.parse(text)
    return None if number is None else CellValue(number, _build_number_format(text, number))


def _build_number_format(text: str, number: float) -> str:
    """The Excel number format that displays `number` as `text`."""
    groups = re.split("[.,]", text.lstrip("+-"))
    if len(groups) == 1:
        code = "0" * len(groups[0]) if groups[0].startswith("0") else "0"
    elif abs(number) == int("".join(groups)) != 0:  # all are thousands separators
        code = "#,##0"
    else:
        code = ("#,##0." if len(groups) > 2 else "0.") + "0" * len(groups[-1])
    return f"+{code};-{code}" if text.startswith("+") else code
