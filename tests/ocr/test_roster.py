"""Rosters: the files that people save, matching names, and reporting who is missing."""

import io
import unicodedata
from dataclasses import replace
from pathlib import Path

import pytest
from openpyxl import Workbook

from inkfit import InkfitError
from inkfit.ocr.roster import list_missing_names, load_roster, match_roster
from tests.ocr.test_spreadsheet import build_document, build_unsure_cell

NAMES = ("김민수", "이서연", "박지훈", "최유진", "정하늘")


@pytest.mark.parametrize(
    "text",
    [
        "김민수\n이서연\n박지훈",
        "이름\r\n김민수 \r\n\r\n이서연\r\n박지훈\r\n",
        "3학년 2반\n1. 김민수\n2. 이서연\n3) 박지훈",
        "김민수, 이서연, 박지훈",
        "1,남,김민수\n2,여,이서연\n3,남,박지훈",
        "번호\t대상자\n1\t김민수\n2\t이서연\n3\t박지훈",
        "3학년 2반;;\n번호;보호자;성 명\n1;김철수;김민수\n2;이영희;이서연\n3;박영수;박지훈",
        "번호,이름,번호,이름\n1,김민수,3,박지훈\n2,이서연,,",
        "성,이름\n김,민수\n이,서연\n박,지훈",
    ],
)
@pytest.mark.parametrize("encoding", ["cp949", "utf-8-sig", "utf-16", "NFD"])
def test_a_roster_is_read_as_people_save_it(text, encoding):
    is_decomposed = encoding == "NFD"
    content = (
        unicodedata.normalize("NFD", text).encode() if is_decomposed else text.encode(encoding)
    )
    assert load_roster(content) == NAMES[:3]


def test_a_roster_is_a_workbook_a_text_file_or_a_list():
    workbook = Workbook()
    for row in [["Class 3"], ["No", "Last name", "First name"], [1, "Doe", "Jo"], [2, "Li", "Al"]]:
        workbook.active.append(row)
    workbook.save(file := io.BytesIO())
    workbook.save("names.xlsx")
    assert load_roster("names.xlsx") == load_roster(file.getvalue()) == ("Jo Doe", "Al Li")
    Path("names.txt").write_text("Doe, Jo\nLi, Al\n", encoding="utf-8")
    assert load_roster(Path("names.txt")) == load_roster(["Doe, Jo", "", "Li, Al"])


@pytest.mark.parametrize("source", ["missing.csv", ".", b"", b"1,2\n3,4", b"PK\x03\x04", [], [7]])
def test_a_roster_without_names_is_rejected(source):
    with pytest.raises(InkfitError):
        load_roster(source)


def build_page(*names, heading="이름"):
    return build_document([[heading, "점수"], *([build_unsure_cell(name), "7"] for name in names)])


def match_names(*pages, roster=NAMES):
    """Each name, in brackets if it is unsure."""
    return [
        f"[{cell.text}]" if cell.unsure else cell.text
        for page in match_roster(pages, roster)
        for cell, _ in page.tables[0][1:]
    ]


@pytest.mark.parametrize("heading", ["이름", "대상"])
def test_an_exact_match_is_sure_and_a_near_match_is_unsure(heading):
    page = replace(build_page("김 민수", "이서언", "황보영", heading=heading), text="이서언 7")
    assert match_names(page) == ["김민수", "[이서연]", "[황보영]"]
    (page,) = match_roster([page], NAMES)
    assert [row[0].picture is None for row in page.tables[0][1:]] == [True, False, False]
    assert page.text == "이서연 7"
    assert list_missing_names([page], NAMES) == ["박지훈", "최유진", "정하늘"]


def test_a_name_is_assigned_once_in_a_job():
    pages = (
        build_page("김민주", "김민수", "이서연"),
        build_page("박지훈", "최유진", "이서언", "김민수"),
    )
    assert match_names(*pages) == [
        "[김민주]", "김민수", "이서연", "박지훈", "최유진", "[이서언]", "[김민수]",
    ]  # fmt: skip


def test_the_roster_starts_again_on_another_sheet_of_the_same_class():
    pages = build_page(*NAMES[:3]), build_page("김민수", "이서연", "박지흔")
    assert match_names(*pages)[3:] == ["김민수", "이서연", "[박지훈]"]


def test_a_cell_between_two_names_gets_neither():
    roster = ["김민수", "김민주"]
    assert match_names(build_page("김민부"), roster=roster) == ["[김민부]"]
    assert match_names(build_page("김민부", "김민수"), roster=roster) == ["[김민주]", "김민수"]


def test_two_people_may_share_a_name():
    roster = ["Jo Doe", "Jo Doe", "José Li"]
    assert match_names(build_page("DOE, JO", "jo doe", "Jose Li"), roster=roster) == roster
    assert list_missing_names([build_document(lines=["Name: Jo Doe"])], roster) == roster[1:]
