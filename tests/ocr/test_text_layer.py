"""Taking text from a PDF's text layer, fields and annotations, and recognizing only the rest."""

import zipfile

import numpy as np
import pytest

import inkfit
from inkfit.imaging.decode import decode_image, decode_page
from inkfit.ocr import recognition, text_layer
from testkit.files import require_public_data
from testkit.pdfs import (
    PAGE_SIZE,
    build_annotation,
    build_pdf,
    build_stream,
    draw_image,
    draw_table,
    draw_text,
    encode_string,
    get_cell_origin,
)
from testkit.sheets import render_handwriting

ROWS = [["Name", "Quiz", "Test"], ["Kim Min", "7.50", "-3"], ["Lee", "0412", "88"]]
INCOMPLETE_ROWS = [*ROWS[:2], ["Lee", "", "88"]]
X, Y = get_cell_origin(2, 1)  # the empty cell of INCOMPLETE_ROWS


@pytest.fixture
def recognized_crops(monkeypatch):
    """The crops that reach the recognizers."""
    crops, read_hypotheses = [], recognition.read_hypotheses

    def record_crops(batch, is_numeric):
        results = read_hypotheses(batch, is_numeric)
        crops.extend(crop for crop, hypotheses in zip(batch, results, strict=True) if hypotheses)
        return results

    monkeypatch.setattr(recognition, "read_hypotheses", record_crops)
    return crops


def read_pdf(*arguments, **options):
    return inkfit.read(build_pdf(*arguments, **options))[0]


def get_rows(page):
    return [[cell.text for cell in row] for row in page.tables[0]]


def extract_words(*arguments, **options):
    layer = decode_page(build_pdf(*arguments, **options), 2000)[2]
    return [word.text for word in layer.words + layer.fields] if layer else []


def test_text_is_taken_without_recognition_or_orientation_search(recognized_crops, monkeypatch):
    monkeypatch.setattr(text_layer, "detect_upright_layout", None)
    content = draw_text("Class 3 - xy", 30, 175, font="M") + draw_table(ROWS)
    page = read_pdf(content, unicode_map={"x": "국", "y": "어"})
    assert [line.text for line in page.lines] == ["Class 3 - 국어"]
    assert get_rows(page) == ROWS
    assert {cell.confidence for cell in page.cells} == {1}
    assert not recognized_crops


@pytest.mark.parametrize("rotation", [0, 90, 180, 270])
def test_rotation_and_crop_box_are_applied(rotation, recognized_crops):
    page = read_pdf(draw_table(ROWS), page_entries=f"/Rotate {rotation}/CropBox[15 45 295 180]")
    assert (get_rows(page), page.turn) == (ROWS, -rotation % 360)
    assert not recognized_crops


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (draw_text("17", 50, 50, "3 Tr"), []),
        (draw_text("17", 50, 50, "/Transparent gs"), []),
        (draw_text("17", 50, 50, "1 g"), []),
        (draw_text("17", 50, 50) + draw_image(0, 0, *PAGE_SIZE), []),
        (draw_text("17", -50, 50), []),
        (draw_text("17", 50, 50) + "1 g 45 45 30 20 re f 0 g " + draw_text("28", 50, 50), ["28"]),
        (f"q 0 0 63 99 re W n {draw_text('1234', 50, 50)} Q {draw_text('9', 66, 50)}", ["12", "9"]),
        (draw_text("17", 50, 50) + draw_text("42", 50, 50), []),
        (draw_text("17", 50, 50) + draw_text("17", 50.4, 50), ["17"]),
        (draw_text("1", 50, 50) + draw_text("7", 56.7, 50), ["17"]),
        (draw_text("1", 50, 50) + draw_text("7", 61, 50), ["1", "7"]),
        (draw_text("17", 50, 50, "30 Tc"), ["1", "7"]),
        (draw_text("2-", 50, 50) + draw_text("b", 50, 36), ["2-", "b"]),
        (draw_text("김민준", 50, 50, font="K"), ["김민준"]),
    ],
    ids=(
        "invisible transparent white covered off-page corrected clipped overprinted bold adjacent "
        "separate spaced hyphenated missing-font"
    ).split(),
)
def test_only_visible_words_are_extracted(content, expected):
    assert extract_words(content) == expected


@pytest.mark.parametrize("state", ["3 Tr", "/Transparent gs", ""])
def test_hidden_ocr_layer_is_ignored(state):
    scan = decode_image(build_pdf(draw_table(ROWS))).pixels[..., 0]
    hidden = draw_text("9999", X, Y, state) + draw_text("김", *get_cell_origin(2, 2), state, "K")
    image = draw_image(0, 0, *PAGE_SIZE)
    assert get_rows(read_pdf(image + hidden if state else hidden + image, image=scan)) == ROWS


def test_stamp_on_sideways_scan_does_not_set_rotation():
    scan = np.rot90(decode_image(build_pdf(draw_table(ROWS))).pixels[..., 0], 2)
    page = read_pdf(draw_image(0, 0, *PAGE_SIZE) + draw_text("Scanned", 9, 9, size=7), image=scan)
    assert (page.turn, get_rows(page)) == (180, ROWS)
    assert [line.text for line in page.lines] == ["Scanned"]


@pytest.mark.parametrize("character", ["\ue004", "\x04", "\ufffd"])
def test_broken_unicode_map_is_recognized(character, recognized_crops):
    page = read_pdf(draw_table(ROWS, font="M"), unicode_map={"4": character})
    assert get_rows(page) == ROWS
    assert len(recognized_crops) == 1


@pytest.mark.parametrize("printed", ["", "No"])
def test_cell_with_handwriting_is_recognized(printed, recognized_crops):
    ink = render_handwriting("35", 40, np.random.default_rng(3))
    content = draw_table(INCOMPLETE_ROWS) + draw_text(printed, X, Y)
    content += draw_image(X + 22, Y - 2, 14 * ink.shape[1] / len(ink), 14)
    page = read_pdf(content, image=(255 - 230 * ink).astype(np.uint8))
    assert get_rows(page)[2][1].endswith("35")
    assert len(recognized_crops) == 1


def test_faint_and_small_text_is_kept():
    content = draw_table(INCOMPLETE_ROWS) + draw_text("61", X, Y, "0.97 g")
    page = read_pdf(content + draw_text("page 1 of 2", 30, 20, "0.9 g", size=2))
    assert get_rows(page)[2] == ["Lee", "61", "88"]
    assert [line.text for line in page.lines] == ["page 1 of 2"]


def test_watermark_stays_out_of_cells():
    watermark = "q 0.8 0.6 -0.6 0.8 80 30 cm " + draw_text("DRAFT", 0, 0, "0.93 g", size=50) + "Q "
    page = read_pdf(watermark + draw_table(ROWS))
    assert get_rows(page) == ROWS
    assert [line.text for line in page.lines] == ["DRAFT"]


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        ("/FT/Tx/V(007.5)", "007.5"),
        (f"/FT/Tx/V{encode_string('김민준')}", "김민준"),
        ("/FT/Tx/Ff 4096/DA(/F 7 Tf)/V(came late\\rleft early)", "came late left early"),
        ("/FT/Tx/F 2/V(17)", ""),
        ("/FT/Ch/Ff 131072/Opt[[(1)(Pass)][(2)(Fail)]]/V(2)", "Fail"),
        ("/FT/Btn/V/Yes/AS/Yes", "✓"),
        ("/FT/Btn/V/Off/AS/Off", ""),
        ("/FT/Btn/Ff 32768/V/Other/AS/Off", ""),
    ],
    ids="text hangul multiline hidden choice checked unchecked other-radio".split(),
)
def test_field_value_fills_its_cell(entries, expected, recognized_crops):
    size = (12, 12) if "Btn" in entries else (60, 20)
    outline = f"{X} {Y - 4} 12 12 re S" if "Btn" in entries else ""
    fields = [build_annotation(entries, X, Y - 4, *size)]
    page = read_pdf(draw_table(INCOMPLETE_ROWS) + outline, fields)
    assert get_rows(page) == [*ROWS[:2], ["Lee", expected, "88"]]
    assert not page.lines and not recognized_crops


def test_password_is_not_extracted():
    assert extract_words("", [build_annotation("/FT/Tx/Ff 8192/V(secret)", 50, 50)]) == []


def test_multiline_field_keeps_its_lines():
    field = build_annotation("/FT/Tx/Ff 4096/V(First line here\\rand a second)", 30, 80, 200, 80)
    assert read_pdf("", [field]).text == "First line here\nand a second"


def test_text_annotation_is_distributed_over_its_cells(recognized_crops):
    entries = "/Contents(0412     88)/AP<</N 10 0 R>>"
    appearance = build_stream(
        draw_text("0412", 0, 4) + draw_text("88", 80, 4),
        "/Subtype/Form/BBox[0 0 140 20]/Resources<</Font<</F 5 0 R>>>>",
    )
    annotations = [build_annotation(entries, X, Y - 4, 140, subtype="FreeText"), appearance]
    assert get_rows(read_pdf(draw_table([*ROWS[:2], ["Lee", "", ""]]), annotations)) == ROWS
    assert not recognized_crops


def test_correction_that_repeats_a_covered_digit_is_whole():
    """PDFium drops the second 1 as a duplicate."""
    correction = f"q 1 g {X} {Y - 4} 30 18 re f Q " + draw_text("18", X, Y)
    page = read_pdf(draw_table(INCOMPLETE_ROWS) + draw_text("17", X, Y) + correction)
    assert get_rows(page)[2] == ["Lee", "18", "88"]


def test_embedded_hangul_font_is_read():
    with zipfile.ZipFile(require_public_data("awkward-files.zip")) as archive:
        name = next(name for name in archive.namelist() if name.endswith("hangul-text-layer.pdf"))
        page = inkfit.read(archive.read(name))[0]
    assert get_rows(page)[:3] == [
        ["번호", "국어", "수학"],
        ["1", "88", "결시"],
        ["2", "전출", "64"],
    ]


def test_digits_in_comb_are_one_id():
    content = "".join(
        f"{50 + 20 * index} 90 20 24 re S " + draw_text(digit, 56 + 20 * index, 97)
        for index, digit in enumerate("204173")
    )
    assert read_pdf(content).text == "204173"
