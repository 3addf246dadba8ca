"""Pages of one form get the same columns or a warning, and unrelated pages get neither."""

from itertools import pairwise

import pytest

from inkfit import Cell, Document
from inkfit.ocr.forms import align_forms

HEADINGS = ["ID", "Quiz", "Test", "Final"]
FIRST_ROWS = [HEADINGS, ["101", "48", "76", "94"], ["102", "91", "88", "44"]]
NARROW_ROWS = [["103", "47", "60"], ["104", "52", "71"]]


def build_page(rows, edges, page=2, path="a.pdf", scale=1, offset=0, turn=0, row_pitch=30):
    """`edges` has the columns' x on the upright page, before `scale` and `offset`."""

    def build_cell(text, left, right, row_index):
        box = [left, row_index * row_pitch, right, (row_index + 1) * row_pitch]
        left, top, right, bottom = (round(edge * scale + offset) for edge in box)
        for _ in range(turn // 90):
            left, top, right, bottom = top, 2000 - right, bottom, 2000 - left
        return Cell(text, 1.0, False, (left, top, right, bottom))

    table = [
        [build_cell(text, *span, index) for text, span in zip(row, pairwise(edges), strict=True)]
        for index, row in enumerate(rows)
    ]
    return Document(path, page, "", [], [table], turn)


FIRST_PAGE = build_page(FIRST_ROWS, [0, 100, 200, 300, 400], page=1)


def get_last_row(page):
    return [cell.text for cell in page.tables[0][-1]]


def get_warning_codes(page):
    return [warning.code for warning in page.warnings]


@pytest.mark.parametrize(
    ("edges", "expected"),
    [
        ([0, 150, 300, 400], ["104", "", "52", "71"]),
        ([0, 100, 250, 400], ["104", "52", "", "71"]),
        ([0, 100, 200, 300], ["104", "52", "71", ""]),
    ],
)
def test_the_boxes_locate_a_missing_column(edges, expected):
    first, second = align_forms([FIRST_PAGE, build_page(NARROW_ROWS, edges)])
    assert (first, get_last_row(second), second.warnings) == (FIRST_PAGE, expected, [])


@pytest.mark.parametrize("turn", [0, 90, 180, 270])
def test_another_image_may_have_another_scale_offset_and_turn(turn):
    geometry = {"path": "b.jpg", "scale": 1.7, "offset": 230, "turn": turn}
    _, page = align_forms([FIRST_PAGE, build_page(NARROW_ROWS, [0, 150, 300, 400], **geometry)])
    rows = [[row[0], "", *row[1:]] for row in NARROW_ROWS]
    assert page == build_page(rows, [0, 150, 150, 300, 400], **geometry)


def test_headings_locate_a_missing_column_after_other_pages():
    other_page = build_page([["Day", "Rain"], ["1", "0.5"]], [0, 50, 100])
    page = build_page([["ID", "Test", "Final"], *NARROW_ROWS], [0, 10, 20, 30], path="b.jpg")
    _, error, _, page = align_forms([FIRST_PAGE, "error", other_page, page])
    assert (error, get_last_row(page), page.warnings) == ("error", ["104", "", "52", "71"], [])


@pytest.mark.parametrize(
    "page",
    [
        build_page(NARROW_ROWS, [0, 100, 300, 400]),
        build_page(NARROW_ROWS, [500, 600, 700, 800], path="b.jpg"),
        build_page([["103", "47 60", "9"], ["104", "52 71", "8"]], [0, 100, 300, 400]),
        build_page([["ID", "Quiz Test", "Final"], *NARROW_ROWS], [0, 100, 300, 400]),
        build_page([[*HEADINGS, "Sum"], list("12345")], range(0, 501, 100)),
        build_page([["103", "47", "6", "1", "70"]] * 2, [0, 100, 200, 250, 300, 400]),
    ],
    ids=["either-column", "either-offset", "joined", "joined-headings", "wider", "split"],
)
def test_an_ambiguous_table_is_unchanged_and_gets_a_warning(page):
    _, aligned = align_forms([FIRST_PAGE, page])
    assert (aligned.tables, get_warning_codes(aligned)) == (page.tables, ["ocr.form_width_differs"])
    assert "but 4 on an earlier page of its form (a.pdf, page 1)" in aligned.warnings[0].message


@pytest.mark.parametrize(
    "page",
    [
        build_page([["ID", "Height", "Weight"], *NARROW_ROWS], [0, 150, 300, 400]),
        build_page(NARROW_ROWS, [0, 150, 300, 400], row_pitch=80),
        build_page(NARROW_ROWS, [0, 30, 370, 400]),
        build_page([["Kim", "Seoul", "7"], ["Lee", "Busan", "8"]], [0, 150, 300, 400]),
        build_page([["103", "47"], ["104", "52"]], [0, 100, 200]),
        build_page(FIRST_ROWS, [0, 100, 200, 300, 400]),
    ],
    ids=["headings", "aspect-ratio", "edges", "contents", "half-the-columns", "same-columns"],
)
def test_other_tables_are_unchanged_without_a_warning(page):
    assert list(align_forms([FIRST_PAGE, page])) == [FIRST_PAGE, page]


def test_a_form_outlasts_its_narrow_and_blank_pages():
    narrow_page = build_page(NARROW_ROWS, [0, 150, 300, 400])
    *_, page = align_forms([FIRST_PAGE, narrow_page, Document("a.pdf", 3, "", [], []), narrow_page])
    assert get_last_row(page) == ["104", "", "52", "71"]


@pytest.mark.parametrize(("index", "expected"), [(0, []), (3, ["ocr.shifted_column"])])
def test_a_specified_kind_that_missed_its_column_gets_a_warning(index, expected):
    _, page = align_forms([FIRST_PAGE, build_page(NARROW_ROWS, [0, 150, 300, 400])], [index])
    assert get_warning_codes(page) == expected
