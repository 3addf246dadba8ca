"""Spreadsheets: numeric conversion, verbatim text and the highlighting of unsure cells."""

import csv
import io
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openpyxl import load_workbook
from openpyxl.utils.units import points_to_pixels

import inkfit
from inkfit import Cell, Document
from inkfit.i18n import Message
from inkfit.ocr.spreadsheet import (
    convert_column,
    encode_csv,
    encode_xlsx,
    find_unsure_cells,
    shrink_cell_images,
)


def build_cell(text):
    if isinstance(text, Cell):
        return text
    return Cell(text, 1.0, False, (0, 0, 9, 9))


def build_unsure_cell(text, shape=(40, 90)):
    return Cell(text, 0.3, True, (0, 0, 9, 9), np.zeros(shape, np.uint8))


def build_document(*tables, lines=(), path="marks.jpg", page=1):
    grids = [[list(map(build_cell, row)) for row in table] for table in tables]
    return Document(path, page, "text", list(map(build_cell, lines)), grids)


def build_workbook(*documents):
    return load_workbook(io.BytesIO(encode_xlsx(documents)))


def build_csv_rows(*documents):
    return list(csv.reader(io.StringIO(encode_csv(documents).decode("utf-8-sig"))))


@pytest.mark.parametrize(
    ("text", "number", "number_format"),
    [
        ("7", 7, "0"), ("-3", -3, "0"), ("−3", -3, "0"), ("+7", 7, "+0;-0"), ("10.0", 10, "0.0"),
        ("0.0", 0, "0.0"), ("8,25", 8.25, "0.00"), (".5", 0.5, "0.0"), ("0,250", 0.25, "0.000"),
        ("3½", 3.5, "0.0"), ("-½", -0.5, "0.0"), ("1,234,567", 1234567, "#,##0"),
        ("1.234,50", 1234.5, "#,##0.00"), ("9" * 15, 10**15 - 1, "0"),
    ],
)  # fmt: skip
def test_a_number_is_formatted_as_it_was_written(text, number, number_format):
    sheet_cell = build_workbook(build_document([[text]])).active["A1"]
    assert (sheet_cell.value, sheet_cell.number_format) == (number, number_format)


@pytest.mark.parametrize(
    "text", ["7/10", "007", "1" * 16, "1e5", "3-4", "1.2.3", "-", "A+", "=1+1", "#N/A", "1,250"]
)
def test_other_text_is_stored_as_text(text):
    sheet_cell = build_workbook(build_document([[text]])).active["A1"]
    assert (sheet_cell.value, sheet_cell.data_type, sheet_cell.number_format) == (text, "s", "@")


@pytest.mark.parametrize(
    ("texts", "values"),
    [
        (["1,250", "0,5"], [1.25, 0.5]),
        (["1,250", "2.5"], [1250, 2.5]),
        (["1,250", "0,5", "2.5"], ["1,250", 0.5, 2.5]),
        (["ID", "00123", "20245", "?"], ["ID", "00123", "20245", "?"]),
        (["08", "09", "10"], ["08", "09", "10"]),
        (["05", "12", "12"], [5, 12, 12]),
        (["045", "51", "7"], ["045", 51, 7]),
    ],
)
def test_the_column_disambiguates_its_cells(texts, values):
    assert [value.content for value in convert_column(texts)] == values


@settings(max_examples=40)
@given(st.text("0123456789+-.,½/= \x00\x1b\r\n\uffff\ud800가²", max_size=8))
def test_no_text_breaks_a_file_or_becomes_a_formula(text):
    page = build_document([[text, "7"]])
    first, second = build_workbook(page).active[1]
    assert (first.data_type != "f", second.value) == (True, 7)
    [[first, second]] = build_csv_rows(page)
    assert (first.lstrip().startswith("="), second) == (False, "7")


def test_csv_is_the_plain_grid_and_opens_in_excel():
    row = ["이름", "007", "-7,5", "+7", "3½", ""]
    page = build_document([row, ["=A1", "-2+3", "@x", "", "", ""]], lines=["Title"])
    assert build_csv_rows(page) == [row, ["'=A1", "'-2+3", "'@x", "", "", ""]]
    assert encode_csv([page]).startswith(b"\xef\xbb\xbf")
    assert encode_csv([build_document([["1", "2"]])]) == b"1,2\r\n"


@pytest.mark.parametrize("shape", [(40, 90), (300, 20, 3), (20, 3000)])
def test_an_unsure_cell_is_highlighted_with_its_image_above_its_value(shape):
    sheet = build_workbook(
        build_document([["1", "2"], ["3", build_unsure_cell("4", shape)]])
    ).active
    assert [c.coordinate for row in sheet for c in row if c.fill.fill_type] == ["B2"]
    [image] = sheet._images
    start, end = image.anchor._from, image.anchor.to
    assert (start.row, start.col, end.row, end.col) == (1, 1, 1, 1)
    assert end.colOff / 9525 < 7 * sheet.column_dimensions["B"].width
    assert end.rowOff / 9525 + 18 < points_to_pixels(sheet.row_dimensions[2].height)
    assert (sheet["B2"].value, sheet["B2"].alignment.vertical) == (4, "bottom")


def test_cell_images_are_downscaled():
    page = build_document(
        [[build_unsure_cell("1", (96, 192, 3)), "2"]], lines=[build_unsure_cell("3", (20, 30))]
    )
    downscaled = shrink_cell_images(page)
    assert downscaled == page
    assert [cell.picture.shape for cell in downscaled.cells if cell.unsure] == [(20, 30), (54, 108)]


def test_every_line_and_table_is_written():
    workbook = build_workbook(build_document([["1", "2"]], [["3"]], lines=["Class 3", "75"]))
    assert list(workbook["Tables"].values) == [(1, 2), (None, None), (3, None)]
    assert list(workbook["Lines"].values) == [("Class 3",), (75,)]
    lines_only = build_document(lines=["7.5", "12"])
    assert [list(sheet.values) for sheet in build_workbook(lines_only)] == [[(7.5,), (12,)]]
    assert build_csv_rows(lines_only) == [["7.5"], ["12"]]


def test_multiple_pages_share_a_sheet_with_a_source_column():
    pages = [
        build_document([["0123", "5"]], path="scans/=one.jpg"),
        build_document([["4567", "6"]], path="a/two.pdf"),
        build_document([["8901", build_unsure_cell("7")]], path="a/two.pdf", page=2),
        build_document([["2345", "8"]], path="b/two.pdf"),
    ]
    assert list(build_workbook(*pages).active.values) == [
        ("=one.jpg", "0123", 5),
        ("a/two.pdf, page 1", "4567", 6),
        ("a/two.pdf, page 2", "8901", 7),
        ("b/two.pdf", "2345", 8),
    ]
    assert build_csv_rows(*pages)[0] == ["'=one.jpg", "0123", "5"]
    assert [entry[:2] for entry in find_unsure_cells(pages)] == [("a/two.pdf, page 2", "C3")]


def test_saving_replaces_a_file_only_with_overwrite():
    path = inkfit.save_spreadsheet(build_document([["1"]]), "new/marks.csv")
    with pytest.raises(inkfit.InkfitError, match="overwrite=True"):
        inkfit.save_spreadsheet([build_document([["2"]])], path)
    assert path.read_text() == "1\n"
    assert (
        inkfit.save_spreadsheet([build_document([["2"]])], path, overwrite=True).read_text()
        == "2\n"
    )
    with pytest.raises(inkfit.InkfitError, match=r"\.xlsx or \.csv"):
        inkfit.save_spreadsheet([], "marks.xls")


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (["Price", "1,250"], ["Kg", "7,5"], ["Price", "1,250", "Kg", 7.5]),
        (["Kg", "1,250"], ["Kg", "7.5"], ["Kg", "1,250", 7.5]),
        (["7,5"], ["1.250"], [7.5, "1.250"]),
        (["Kg", "7,5"], ["Litres", "1.250"], ["Kg", 7.5, "Litres", 1.25]),
        (["1,250", "2.5"], ["1,250", "2,5"], [1250, 2.5, 1.25, 2.5]),
        (["ID", "001", "002"], ["Sum", "100"], ["ID", "001", "002", "Sum", 100]),
        (["ID", "098", "099"], ["100"], ["ID", "098", "099", "100"]),
        (["001", "002"], ["88"], ["001", "002", 88]),
    ],
)
def test_another_table_never_changes_a_value(first, second, expected):
    tables = [[[text] for text in texts] for texts in (first, second)]
    for pages in [build_document(*tables)], [build_document(table) for table in tables]:
        values = [row[-1] for row in build_workbook(*pages).active.values if row[-1]]
        if len(pages) == 1 and first[0] == second[0] == "Kg":  # only a later page omits its heading
            assert values.pop(len(first)) == "Kg"
        assert values == expected


@pytest.mark.parametrize(
    "texts", [["?", "88", "71", "05", "93"], ["?", "05", "12"], ["Score", "088", "100", "075"]]
)
def test_zero_padded_scores_are_numbers_that_show_their_zeros(texts):
    values = convert_column(texts)[1:]
    assert [value.content for value in values] == list(map(int, texts[1:]))
    assert [f"{value.content:0{len(value.format)}.0f}" for value in values] == texts[1:]


def test_a_repeated_heading_row_is_written_once():
    pages = [
        build_document([["ID", "Quiz", "Test"], ["1", "48", "088"]]),
        build_document([["2", "50", "070"]]),
        build_document([["id", "", "Test"], ["3", "", build_unsure_cell("075")]]),
    ]
    rows = [row[1:] for row in build_workbook(*pages).active.values]
    assert rows == [("ID", "Quiz", "Test"), (1, 48, 88), (2, 50, 70), (3, None, 75)]
    assert [row[1] for row in build_csv_rows(*pages)] == ["ID", "1", "2", "3"]
    assert [address for _, address, _ in find_unsure_cells(pages)] == ["D4"]


@pytest.mark.parametrize(
    ("first_row", "second_row", "expected_count"),
    [
        (["ID", "1", "2"], ["7", "80", "90"], 1),
        (["Name", "Maths", "Art"], ["Lee", "A", "B+"], 1),
        (["Kim", "A", "B"], ["Lee", "B", "C"], 2),
        (["Kim", "absent", "absent"], ["Lee", "80", "90"], 2),
        (["Kim", "sick", "88"], ["Lee", "80", "90"], 2),
        (["Kim", "Seoul", "red"], ["Lee", "Busan", "blue"], 2),
        (["1", "2", "3"], ["7", "80", "90"], 2),
        (["ID", "Name", "?"], ["7", "Lee", "90"], 2),
        (["", "", ""], ["7", "80", "90"], 2),
    ],
)
def test_a_repeated_row_is_omitted_only_if_it_is_a_heading(first_row, second_row, expected_count):
    page = build_document([first_row, second_row])
    assert [row[1:] for row in build_csv_rows(page, page)].count(first_row) == expected_count


def test_headings_are_written_again_after_another_table():
    pages = [build_document([["ID", heading], ["1", "2"]]) for heading in ("Quiz", "Test", "Quiz")]
    assert [row[2] for row in build_csv_rows(*pages)] == ["Quiz", "2", "Test", "2", "Quiz", "2"]


def test_a_warning_is_listed_and_attached_to_the_nearest_cell():
    message = Message("ocr.shifted_column", column=2)
    warnings = [inkfit.PageWarning(message, (90, 5, 120, 20))]
    table = [["1", Cell("2", 1.0, False, (100, 0, 150, 9))]]
    workbook = build_workbook(
        build_document(table, path="a.jpg"),
        replace(build_document(table, path="=b.jpg"), warnings=warnings),
        replace(build_document(path="blank.jpg"), warnings=warnings),
    )
    sheet = workbook["Warnings"]
    assert list(sheet.values) == [("=b.jpg", "C2", message), ("blank.jpg", None, message)]
    assert sheet["A1"].data_type == "s"
    notes = {c.coordinate: c.comment.text for row in workbook["Tables"] for c in row if c.comment}
    assert notes == {"C2": message}


def test_symbols_stay_text_beside_decimal_commas():
    texts = ["7,66", "7,59", "3.5", *"/-OX△✓"]
    document = build_document([[text] for text in texts])
    values = [value for (value,) in build_workbook(document)["Tables"].values]
    assert values == [7.66, 7.59, 3.5, *texts[3:]]
    assert [text for (text,) in build_csv_rows(document)] == texts
