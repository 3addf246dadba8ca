"""A table checks itself: stated ranges, values unlike their column's, and totals."""

import numpy as np
import pytest

from inkfit import Cell
from inkfit.ocr.columns import parse_columns
from inkfit.ocr.validation import validate_table

MARKS = [
    ["Name", "Quiz", "Test", "Final", "Total"],
    ["Kim", "17", "64", "81", "162"],
    ["Lee", "12", "71", "58", "141"],
    ["Park", "19", "/", "93", "112"],
    ["Choi", "14", "88", "", "102"],
    ["Jung", "16", "47", "76", "139"],
]
COLUMN_TOTALS = ["Total", "78", "270", "308", "656"]


def build_cell(text, confidence=0.999, alternatives=None):
    if isinstance(text, Cell):
        return text
    others = tuple((alternatives or {}).items())
    return Cell(str(text), confidence, confidence < 0.9, (0, 0, 9, 9), alternatives=others)


def validate_rows(rows, changes=None, columns=None, exact_positions=()):
    table = [list(map(build_cell, row)) for row in rows]
    for (row, column), cell in (changes or {}).items():
        table[row][column] = build_cell(cell)
    return validate_table(table, parse_columns(columns), exact_positions)


def list_unsure_texts(table):
    return [cell.text for row in table for cell in row if cell.unsure]


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        ("Mark 67 82 5 100 74 91 0 58 77", []),
        ("88 85 90 87 86 89 5 88 91", []),
        ("7 9 10 6 8 7.5 3 8 9", []),
        ("0.5 1 2 4 8 16 32 64 128 256", []),
        ("99850 99870 99900 99910 99950 99990 100020", []),
        ("12000 35000 8000 41000 27000 19000 56000", []),
        ("36.5 36.8 37 36.6 36.9 37.2 36.4", []),
        ("-3 2 -1 4 0 6 -5 1", []),
        ("67 82 74 91 58 77 449", []),
        ("67 82 74 91 58 77 Absent", []),
        ("67 82 2489 74 91 58 77", ["2489"]),
        ("67 82 189 74 71 58 77", ["189"]),
        ("67 82 7.5 74 91 58 77", ["7.5"]),
        ("67 82 -75 74 91 58 77", ["-75"]),
        ("10 20 30 40 50 60 7111", ["7111"]),
        ("48213 90417 1305 27764 63901 35528 71142", ["1305"]),
        ("0412 0413 414 0415 0416 0417", ["414"]),
        ("7,66 7,59 759 7,61 7,70 7,48", ["759"]),
        ("7,66 7,59 1,59 7,61 7,70 7,48", ["1,59"]),
        ("4.5 3.8 3.65 2.9 4.1 3.3", ["3.65"]),
    ],
)
def test_a_value_unlike_its_column_is_unsure(texts, expected):
    assert list_unsure_texts(validate_rows([[text] for text in texts.split()])) == expected


def test_a_value_outside_its_range_is_unsure_even_if_an_alternative_fits():
    rows = [["ID", "Mark"], [1, 30], [2, 31], [3, -2], [4, "/"], [5, 0], ["Total", 500]]
    misread = build_cell("72", alternatives={"92": 0.2, "22": 0.1})
    table = validate_rows(rows, {(5, 1): misread}, {2: "-1.5..30"})
    assert list_unsure_texts(table) == ["31", "-2", "22"]
    assert table[5][1].alternatives[0][0] == "72"
    assert table[5][1].confidence < 0.9


def test_a_sum_does_not_confirm_a_value_that_replaced_one_out_of_range():
    misread = build_cell("77", alternatives={"17": 0.1})
    assert list_unsure_texts(validate_rows(MARKS, {(1, 1): misread}, {2: "0..20"})) == ["17"]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, []),
        ({(2, 2): "77"}, ["12", "77", "58", "141"]),
        ({(2, 2): build_cell("77", 0.93)}, ["77"]),
        ({(2, 2): build_cell("77", 0.6)}, ["77"]),
        ({(2, 2): build_cell("?", 0)}, ["?"]),
        ({(2, 2): "38", (2, 3): build_cell("58", 0.6)}, ["12", "38", "58", "141"]),
        ({(2, 2): build_cell("77", 0.95, {"71": 0.04})}, ["77"]),
        ({(2, 2): build_cell("71", 0.6), (2, 4): build_cell("141", 0.4)}, []),
        ({(4, 3): build_cell("", 0.5)}, [""]),
        (
            {
                (2, 2): build_cell("72", 0.6, {"71": 0.3}),
                (2, 3): build_cell("58", 0.6, {"57": 0.3}),
            },
            ["72", "58"],
        ),
    ],
)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_sums_flag_and_confirm_cells(changes, expected, is_transposed):
    rows = list(zip(*MARKS, strict=True)) if is_transposed else MARKS
    changes = {position[::-1] if is_transposed else position: c for position, c in changes.items()}
    assert list_unsure_texts(validate_rows(rows, changes)) == expected


def test_the_one_alternative_that_completes_a_sum_is_chosen():
    table = validate_rows(MARKS, {(2, 2): build_cell("77", 0.6, {"11": 0.2, "71": 0.1})})
    assert (table[2][2].text, table[2][2].unsure) == ("71", False)


def test_row_and_column_totals_locate_a_wrong_cell():
    assert list_unsure_texts(validate_rows([*MARKS, COLUMN_TOTALS], {(2, 2): "17"})) == ["17"]


def test_averages_are_not_taken_for_failed_sums():
    rows = [*MARKS, ["Total", 78, 270, 77, 656], ["Average", 15.6, 67.5, 77, 131.2]]
    assert "81" not in list_unsure_texts(validate_rows(rows))
    assert list_unsure_texts(validate_rows([*MARKS, rows[-1]])) == []


def test_subtotals_and_a_leading_total_are_found_without_headings():
    terms = np.random.default_rng(0).integers(10, 99, (8, 4)).tolist()
    rows = [[a, b, a + b, c, d, c + d, a + b + c + d] for a, b, c, d in terms]
    assert list_unsure_texts(validate_rows(rows, {(3, 5): "77", (6, 6): "198"})) == ["77", "198"]
    rows = [[a + b + c, a, b, c] for a, b, c, _ in terms]
    assert len(list_unsure_texts(validate_rows(rows, {(0, 0): rows[0][0] + 1}))) == 4


def test_decimal_sums_are_exact():
    rows = [["A1", "A2", "Sum"], ["0,1", "0,2", "0,3"], ["7,66", "3½", "11,16"], [1.1, 2.2, 3.3]]
    assert list_unsure_texts(validate_rows(rows, {(1, 2): build_cell("0,3", 0.5)})) == []


@pytest.mark.parametrize("maximum", [1, 2, 5, 10, 100])
def test_sums_that_hold_by_coincidence_change_nothing(maximum):
    random = np.random.default_rng(0)
    matrices = [random.integers(0, maximum + 1, random.integers(2, 12, 2)) for _ in range(40)]
    for matrix in [*matrices, np.outer(range(1, 10), range(1, 10)), np.tile([10, 10, 20], (9, 1))]:
        rows = [[build_cell(value, 0.6) for value in row] for row in matrix]
        assert len(list_unsure_texts(validate_rows(rows))) == matrix.size


def test_a_long_column_has_a_total():
    matrix = np.random.default_rng(0).integers(10, 99, (150, 4))
    rows = [*matrix.tolist(), matrix.sum(axis=0).tolist()]
    cell = build_cell("1", 0.5, {str(matrix[70, 2]): 0.3})
    assert validate_rows(rows, {(70, 2): cell})[70][2].text == str(matrix[70, 2])


def test_exact_text_is_never_changed():
    cell = build_cell("77", 1.0, {"17": 0.1})
    table = validate_rows(MARKS, {(1, 1): cell}, {2: "0..20"}, exact_positions={(1, 1)})
    assert table[1][1] == cell
    assert list_unsure_texts(table) == ["64", "81", "162"]
