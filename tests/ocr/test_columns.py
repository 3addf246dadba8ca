"""Column specifications, and how the pipeline applies them and a roster to a page."""

from dataclasses import replace

import numpy as np
import pytest
from openpyxl import load_workbook

import inkfit
from inkfit.ocr import pipeline
from inkfit.ocr.columns import ColumnSpec, apply_column_models, parse_columns
from inkfit.ocr.detection import Block, PageLayout
from inkfit.ocr.document import TextCrop
from testkit.commands import parse_json_lines
from testkit.files import write_file
from tests.cli.test_read import invoke_read
from tests.ocr.test_recognition import render_handwritten_crop
from tests.ocr.test_validation import build_cell

EMPTY_CROP = TextCrop(None, (0, 0, 9, 9), 9)


def test_a_column_has_a_kind_or_a_range():
    assert parse_columns({1: "symbols", "B": "-1.5..-0,5", "3": (0, 30)}) == {
        0: ColumnSpec("symbols"),
        1: ColumnSpec("numbers", (-1.5, -0.5)),
        2: ColumnSpec("numbers", (0, 30)),
    }


@pytest.mark.parametrize(
    ("value", "expected"),
    [("30..0", "range"), ("0..", "range"), ((1, 2, 3), "range"), ("symbol", "symbols"),
     (7, "kind"), ("../runs/missing", "missing")],
)  # fmt: skip
def test_an_invalid_specification_is_rejected(value, expected):
    with pytest.raises(inkfit.InkfitError, match=expected):
        parse_columns({1: value})


def test_a_model_reads_the_written_cells_below_the_heading():
    crop = render_handwritten_crop("3")
    crops = [crop, crop, EMPTY_CROP, replace(crop, text="x"), replace(crop, is_ambiguous=True)]
    table = [[build_cell(text)] for text in ["Mark", "?", "", "x", "?"]]
    columns = parse_columns({1: "digits", 2: inkfit.load("digits")})
    table = apply_column_models(table, [[crop] for crop in crops], columns)
    assert [(cell.text, cell.unsure) for (cell,) in table] == [
        ("Mark", False), ("3", False), ("", False), ("x", False), ("3", True),
    ]  # fmt: skip


@pytest.fixture
def mark_sheet(monkeypatch):
    """Stub detection and recognition, which find a table with a crossed-out cell."""
    rows = [["이름", "점수"], ["김민수", "31"], ["이서언", build_cell("", 0.3)]]
    table = [list(map(build_cell, row)) for row in rows]

    def detect_layout(pixels):
        return PageLayout(pixels=pixels, rotation=0, blocks=[Block([[EMPTY_CROP] * 2] * 3, True)])

    monkeypatch.setattr(pipeline, "detect_upright_layout", detect_layout)
    monkeypatch.setattr(pipeline, "recognize_grid", lambda *_: table)
    write_file("marks.png", np.full((20, 30), 255, np.uint8))
    write_file("names.csv", "김민수\n이서연\n박지훈\n".encode("cp949"))
    return ["marks.png", "--column", "2=0..30", "--roster", "names.csv"]


def test_only_the_cells_that_end_unsure_have_thumbnails(mark_sheet):
    (page,) = inkfit.read("marks.png", columns={2: (0, 30)}, roster="names.csv")
    assert [cell.text for cell in page.cells if cell.picture is not None] == ["31", "이서연", ""]
    assert all(cell.unsure == (cell.picture is not None) for cell in page.cells)


def test_the_command_shows_doubts_and_missing_names_in_every_output(mark_sheet):
    result = invoke_read(*mark_sheet)
    assert all(text in result.stdout for text in ["[31]", "[이서연]", "[ ]"])
    assert "(1): 박지훈" in result.stderr
    result = invoke_read(*mark_sheet, "--json", "--out", "marks.xlsx")
    assert parse_json_lines(result)[0]["missing_names"] == ["박지훈"]
    workbook = load_workbook("marks.xlsx")
    assert list(workbook["Missing"].values) == [("박지훈",)]
    assert len(workbook["Tables"]._images) == 3
    assert "B3 is unsure: (empty)" in invoke_read(*mark_sheet, "--out", "marks.csv").stderr
    assert invoke_read(*mark_sheet, "--out", "names.csv", "--overwrite").exit_code != 0
