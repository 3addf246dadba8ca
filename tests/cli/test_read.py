"""`inkfit read` and `inkfit.read`: their inputs, outputs and handling of unreadable pages."""

import io
import os
import signal
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from openpyxl import load_workbook
from PIL import Image
from typer.testing import CliRunner

import inkfit
from inkfit import limits
from inkfit.cli.app import app
from inkfit.errors import ImageError
from inkfit.imaging.decode import decode_image
from testkit.commands import parse_json_lines, run_cli
from testkit.datasets import write_zip_dataset
from testkit.files import ROOT, encode_image, write_file
from tests.ocr.test_forms import FIRST_PAGE, NARROW_ROWS, build_page
from tests.ocr.test_spreadsheet import build_document, build_unsure_cell

BLANK_PAGE = np.full((20, 30), 255, np.uint8)

TABLE = [["이름", "Mark"], [build_unsure_cell("?"), "7.5"], ["Kim", build_unsure_cell("10")]]


@pytest.fixture
def read_calls(monkeypatch):
    """Make every decodable page contain TABLE, and record each call's `columns`."""
    calls = []

    def read_page(image, path, page, options):
        if decode_image(image).pixels.max() == 0:
            raise ZeroDivisionError
        calls.append({index: spec.kind for index, spec in options.columns.items()})
        return build_document(TABLE, lines=["Class 3"], path=path, page=page)

    monkeypatch.setattr("inkfit.api.read.read_page", read_page)
    write_file("marks.png", BLANK_PAGE)
    return calls


def write_multipage_file(name, *pages):
    first, *others = map(Image.fromarray, pages)
    first.save(name, save_all=True, append_images=others)
    return name


def invoke_read(*arguments):
    return CliRunner().invoke(app, ["read", *arguments])


def test_every_kind_of_source_is_read(read_calls):
    content = encode_image(BLANK_PAGE)
    write_file("scans/a.png", BLANK_PAGE)
    archive = write_zip_dataset({"b.png": content})
    sources = [
        write_multipage_file("two.pdf", BLANK_PAGE, BLANK_PAGE),
        Path("scans"),
        archive,
        BLANK_PAGE,
        io.BytesIO(content),
    ]
    assert [(Path(page.path).name, page.page) for page in inkfit.read(sources)] == [
        ("two.pdf", 1), ("two.pdf", 2), ("a.png", 1), ("b.png", 1), ("picture 4", 1),
        ("picture 5", 1),
    ]  # fmt: skip
    for source in (
        BLANK_PAGE,
        content,
        io.BytesIO(content),
        Image.fromarray(BLANK_PAGE),
        Path().glob("*g"),
    ):
        assert len(inkfit.read(source)) == 1
    assert len(inkfit.read(Path("two.pdf").read_bytes())) == 2


def test_an_unreadable_page_does_not_discard_the_others(read_calls, caplog, monkeypatch):
    monkeypatch.setattr("inkfit.api.read.log.handlers", [caplog.handler])
    sources = [
        write_multipage_file("three.tiff", BLANK_PAGE, 0 * BLANK_PAGE, BLANK_PAGE),
        write_file("truncated.zip", b"PK"),
        "missing.png",
    ]
    assert [page.page for page in inkfit.read(sources)] == [1, 3]
    assert "three.tiff, page 2 cannot be read" in caplog.text
    errors = [page for page in inkfit.read_each(sources) if isinstance(page, inkfit.PageError)]
    assert [(e.path, e.page) for e in errors] == [
        ("three.tiff", 2),
        ("truncated.zip", 1),
        ("missing.png", 1),
    ]
    assert isinstance(errors[0].__cause__, ZeroDivisionError)
    with pytest.raises(inkfit.PageError, match=r"missing\.png"):
        inkfit.read("missing.png")


def test_a_pdf_page_of_too_many_pixels_is_rejected_alone(read_calls, monkeypatch):
    monkeypatch.setattr(limits, "MAX_PHOTO_PIXELS", BLANK_PAGE.size)
    large, small = inkfit.read_each(
        write_multipage_file("two.pdf", np.tile(BLANK_PAGE, 2), BLANK_PAGE)
    )
    assert ("1,200" in large.reason, small.page) == (True, 2)


def test_a_column_is_named_by_number_or_letter(read_calls):
    inkfit.read("marks.png", {3: "letters", "aa": "text"})
    invoke_read("marks.png", "--column", "B=numbers", "--column", "1=text")
    assert read_calls == [{2: "letters", 26: "text"}, {1: "numbers", 0: "text"}]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--column", "0=text"], "0"),
        (["--column", "3=leters"], "Did you mean 'letters'"),
        (["--column", "letters"], "3=letters"),
        (["--out", "marks.xls"], ".xlsx or .csv"),
        (["--out", "old.csv"], "--overwrite"),
        (["old.csv", "--out", "old.csv", "--overwrite"], "one of the inputs"),
        (["marks.png", "marks.png", "--out", "new.csv"], "at most 2 pages"),
    ],
)
def test_invalid_arguments_are_rejected_before_reading(read_calls, monkeypatch, arguments, message):
    monkeypatch.setattr(limits, "MAX_SPREADSHEET_PAGES", 2)
    old = write_file("old.csv", b"kept")
    assert message in str(invoke_read("marks.png", *arguments).exception)
    assert (read_calls, Path(old).read_bytes()) == ([], b"kept")


def test_the_grid_is_aligned_and_marks_what_is_unsure(read_calls):
    assert invoke_read("marks.png").stdout.splitlines() == [
        "marks.png  2 unsure, in [brackets]",
        " Class 3",
        "",
        " 이름   Mark",
        "[?]      7.5",
        " Kim     [10]",
        "",
    ]


def test_json_has_a_line_for_every_page(read_calls):
    result = invoke_read(
        "missing.png",
        write_multipage_file("three.pdf", BLANK_PAGE, BLANK_PAGE, BLANK_PAGE),
        "--json",
        "--out",
        "a.xlsx",
    )
    failure, *pages = parse_json_lines(result)
    assert (result.exit_code, failure["tables"], failure["unsure"], "error" in failure) == (
        1,
        [],
        True,
        True,
    )
    assert failure["code"] == next(inkfit.read_each("missing.png")).reason.code
    assert [page["page"] for page in pages] == [1, 2, 3]
    assert set(pages[0]) == {"path", "page", "text", "unsure", "lines", "tables", "warnings"}
    cell = {"text": "10", "confidence": 0.3, "unsure": True, "box": [0, 0, 9, 9]}
    assert pages[0]["tables"][0][2][1] == cell
    for expected in ("missing.png cannot be read", "Read 2 of 4 pages", "1 of 4 could not"):
        assert expected in result.stderr
    assert load_workbook("a.xlsx").active.max_row == 7


def test_csv_names_its_unsure_cells(read_calls):
    result = invoke_read(
        write_multipage_file("two.pdf", BLANK_PAGE, BLANK_PAGE),
        "--out",
        write_file("a.csv", b"old"),
        "--overwrite",
    )
    assert (result.exit_code, result.stdout) == (0, "")
    assert "two.pdf, page 2: cell C5 is unsure: 10" in result.stderr
    assert Path("a.csv").read_text("utf-8-sig").splitlines()[4] == '"two.pdf, page 2",Kim,10'


@pytest.mark.parametrize("options", [[], ["--json"], ["--out", "a.csv"], ["--out", "a.xlsx"]])
def test_a_warning_is_shown_with_every_output(monkeypatch, options):
    pages = [FIRST_PAGE, build_page(NARROW_ROWS, [0, 100, 300, 400])]
    monkeypatch.setattr("inkfit.api.read.read_page", lambda image, path, page, _: pages[page - 1])
    result = invoke_read(write_multipage_file("a.pdf", BLANK_PAGE, BLANK_PAGE), *options)
    [warning] = inkfit.read("a.pdf")[1].warnings
    assert result.exit_code == 0
    assert f"a.pdf, page 2: warning: {warning.message}" in result.stderr
    if "--json" in options:
        expected = {"code": warning.code, "message": warning.message, "box": [0, 0, 400, 60]}
        assert [page["warnings"] for page in parse_json_lines(result)] == [[], [expected]]


def test_a_page_over_a_limit_is_named_and_fails_the_command(monkeypatch):
    def read_page(image, path, page, options):
        if page == 2:
            raise ImageError("ocr.too_many_cells", limit=10_000)
        return build_document(TABLE)

    monkeypatch.setattr("inkfit.api.read.read_page", read_page)
    result = invoke_read(write_multipage_file("two.pdf", BLANK_PAGE, BLANK_PAGE))
    assert result.exit_code == 1
    assert "two.pdf, page 2 cannot be read: the page's tables have over 10,000" in result.stderr


def test_pages_are_read_concurrently_in_order_and_few_at_a_time(monkeypatch):
    second_page_done, loaded_values = threading.Event(), []

    def generate_frames():
        frame = BLANK_PAGE.copy()  # reused, as a camera's buffer is
        for value in range(10, 30):
            frame[:] = value
            loaded_values.append(value)
            yield frame

    def read_page(image, path, page, options):
        if path == "picture 1":
            assert second_page_done.wait(timeout=10)
        second_page_done.set()
        return replace(build_document(), text=str(image.max()))

    monkeypatch.setattr("cv2.getNumberOfCPUs", lambda: 64)
    monkeypatch.setattr("inkfit.api.read.read_page", read_page)
    pages = inkfit.read_each(generate_frames())
    assert (next(pages).text, len(loaded_values) <= 5) == ("10", True)
    assert [int(page.text) for page in pages] == list(range(11, 30))


def test_no_file_is_saved_if_no_page_was_read():
    assert "missing.png" in run_cli("read", "missing.png", "--out", "a.xlsx", status=1).stderr
    assert not Path("a.xlsx").exists()


def test_reading_needs_no_torch():
    script = (
        "import sys, inkfit; pages = inkfit.read(sys.argv[1]); "
        "inkfit.save_spreadsheet(pages, 'a.xlsx'); print(pages[0].text, 'torch' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, ROOT / "examples/seven.png"])
    assert printed.split() == [b"7", b"False"]


def build_form_pdf(catalog_entry):
    """A page whose only content is a filled-in text field. PDFium rebuilds the missing xref."""
    objects = [
        f"<</Type/Catalog/Pages 2 0 R{catalog_entry}>>",
        "<</Type/Pages/Kids[3 0 R]/Count 1>>",
        "<</Type/Page/Parent 2 0 R/MediaBox[0 0 200 100]/Annots[4 0 R]>>",
        "<</Type/Annot/Subtype/Widget/FT/Tx/T(score)/V(85)/F 4/Rect[50 30 150 70]/AP<</N 5 0 R>>>>",
        "<</Subtype/Form/BBox[0 0 100 40]/Resources<</Font<</F 6 0 R>>>>/Length 32>>\n"
        "stream\nBT /F 24 Tf 20 10 Td (85) Tj ET \nendstream",
        "<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>",
    ]
    body = "".join(f"{number} 0 obj\n{text}\nendobj\n" for number, text in enumerate(objects, 1))
    return f"%PDF-1.4\n{body}trailer\n<</Root 1 0 R>>\n%%EOF".encode()


@pytest.mark.parametrize("catalog_entry", ["/AcroForm<</Fields[4 0 R]>>", ""])
def test_pdf_form_fields_are_read(catalog_entry):
    assert inkfit.read(build_form_pdf(catalog_entry))[0].text == "85"


@pytest.mark.parametrize("prefix", [b"\n", b"\xef\xbb\xbf", b"x" * 1024], ids=len)
def test_a_pdf_header_may_follow_other_bytes(read_calls, prefix):
    write_file(
        "scans/no-suffix",
        prefix + Path(write_multipage_file("two.pdf", BLANK_PAGE, BLANK_PAGE)).read_bytes(),
    )
    assert len(inkfit.read("scans")) == 2


def test_an_image_whose_metadata_has_a_pdf_header_is_an_image():
    assert (
        decode_image(encode_image(BLANK_PAGE, "JPEG", comment=b"%PDF-1.4")).pixels.shape
        == BLANK_PAGE.shape
    )


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_saves_the_pages_read_and_keeps_an_earlier_file(
    monkeypatch, request, signal_number
):
    # A background job inherits an ignored SIGINT, which the command would leave ignored.
    inherited_handler = signal.signal(signal_number, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal_number, inherited_handler))

    def read_page(image, path, page, options):
        return build_document(TABLE, path=path, page=page)

    def interrupt_at_third_page(document):
        if document.page == 3:
            signal.raise_signal(signal_number)
        return document

    monkeypatch.setattr("inkfit.api.read.read_page", read_page)
    monkeypatch.setattr("inkfit.ocr.spreadsheet.shrink_cell_images", interrupt_at_third_page)
    source = write_multipage_file("three.pdf", BLANK_PAGE, BLANK_PAGE, BLANK_PAGE)
    result = invoke_read(source, "--out", "new.xlsx")
    assert (result.exit_code, load_workbook("new.xlsx").active.max_row) == (130, 5)
    assert "first unread page is three.pdf, page 3" in result.stderr
    earlier_file = write_file("old.xlsx", b"complete")
    earlier_file.chmod(0o600)
    assert (
        "Saved old-partial.xlsx" in invoke_read(source, "--out", "old.xlsx", "--overwrite").stderr
    )
    assert earlier_file.read_bytes() == b"complete"
    assert load_workbook("old-partial.xlsx").active.max_row == 5
    assert Path("old-partial.xlsx").stat().st_mode == earlier_file.stat().st_mode


def test_a_locked_workbook_is_saved_under_another_name(read_calls, monkeypatch):
    def replace_unless_locked(source, target):
        if Path(target).name == "open.xlsx":
            raise PermissionError(13, "Access is denied")
        os.replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_unless_locked)
    monkeypatch.setattr("inkfit.io.time.sleep", lambda seconds: None)
    locked_file = write_file("open.xlsx", b"old")
    result = invoke_read("marks.png", "--out", "open.xlsx", "--overwrite")
    assert (result.exit_code, locked_file.read_bytes()) == (1, b"old")
    assert "Saved open-recovered.xlsx" in result.stderr
    assert load_workbook("open-recovered.xlsx").active.max_row == 3
