"""Reading whole pages: lines, unruled tables, orientation and box coordinates."""

import cv2
import numpy as np
import pytest

from inkfit.errors import ImageError
from inkfit.ocr import orientation
from inkfit.ocr.detection import detect_layout
from inkfit.ocr.pipeline import ReadOptions, read_page
from testkit.sheets import compose_sheet, photograph_page, render_handwriting, render_print

NUMBERS = ["2047", "35.2", "-73", "5230", "42", "7354"]


def read_pixels(pixels):
    return read_page(np.ascontiguousarray(pixels), "page.png", 1, ReadOptions())


def render_ink(text, height=36):
    return render_handwriting(text, height, np.random.default_rng(3))


def compose_page(inks, shape=(460, 420), paper=255):
    """`inks` has (x, y, ink): its top left corner, and ink from 0 to 1."""
    page = np.full(shape, paper, np.float32)
    for x, y, ink in inks:
        page[y : y + len(ink), x : x + ink.shape[1]] *= 1 - 0.85 * ink
    return np.dstack([page] * 3).astype(np.uint8)


def compose_column(texts, **options):
    return compose_page(
        [(90, 40 + 64 * row, render_ink(text)) for row, text in enumerate(texts)], **options
    )


def take_photo(page, **camera):
    return photograph_page(page, [(0, 0)], np.random.default_rng(0), **camera)[0]


def get_texts(cells):
    return [cell.text for cell in cells]


def get_block_shapes(pixels):
    """Each block's `is_table`, row count, and column or word count."""
    return [
        (block.is_table, len(block.rows), len(block.rows[0]))
        for block in detect_layout(pixels, 0).blocks
    ]


def test_a_column_of_numbers_on_a_desk_is_read_as_lines():
    document = read_pixels(take_photo(compose_column(NUMBERS), tilt=4, shadow=0.4, desk=True))
    assert get_texts(document.lines) == document.text.split("\n") == NUMBERS
    assert (document.tables, document.turn) == ([], 0)


def test_squared_paper_is_not_a_table():
    y, x = np.indices((460, 420))
    paper = np.where((x % 24 == 0) | (y % 24 == 0), 190, 255)
    document = read_pixels(compose_column(NUMBERS, paper=paper))
    assert (get_texts(document.lines), document.tables) == (NUMBERS, [])


def test_a_number_on_textured_paper_is_not_split():
    texture = cv2.GaussianBlur(np.random.default_rng(0).standard_normal((70, 220)), (0, 0), 1.2)
    paper = (200 + 20 * texture / texture.std()).clip(0, 255)
    assert (
        read_pixels(compose_page([(30, 10, render_ink("52307"))], (70, 220), paper)).text == "52307"
    )


def test_only_a_wide_gap_is_a_space():
    spread = [(30 + 52 * index, 30, render_ink(digit)) for index, digit in enumerate("2573")]
    assert (
        read_pixels(compose_page([*spread, (330, 30, render_ink("42"))], (110, 440))).text
        == "2573 42"
    )


def test_a_faint_point_is_read_or_unsure():
    page = compose_page([(30, 30, render_ink("37")), (110, 30, render_ink("52"))], (110, 220))
    cv2.circle(page, (100, 68), 2, (130, 130, 130), -1)
    (line,) = read_pixels(page).lines
    assert line.text == "37.52" or line.unsure


@pytest.mark.parametrize("rules", ["none", "horizontal"])
def test_an_aligned_table_keeps_its_empty_cells(rules):
    sheet = compose_sheet(2, 7, 4, cell=(130, 48), rules=rules, blanks=0.2, names=True, tilt=3)
    (block,) = detect_layout(sheet.photo, 0).blocks
    is_empty = [[crop.ink is None for crop in row] for row in block.rows]
    assert is_empty == [[not text for text in row] for row in sheet.grid]
    boxes = np.array([[crop.box for crop in row] for row in block.rows])
    assert np.abs((boxes[..., :2] + boxes[..., 2:]) / 2 - sheet.centres).max() < 48


@pytest.mark.parametrize("rules", ["none", "all"])
def test_text_outside_a_table_is_read_as_lines(rules):
    sheet = compose_sheet(1, 3, 3, rules=rules, noise=0)
    words = [
        (100, 40, render_print("Marks of the first term", 26)),
        (100, 280, render_print("Signed by the teacher", 22)),
    ]
    document = read_pixels(compose_page(words, sheet.photo.shape[:2], sheet.photo[..., 1]))
    (table,) = document.tables
    assert [len(row) for row in table] == [3, 3, 3]
    title, remark = get_texts(document.lines)
    assert title == "Marks of the first term"
    assert document.text.split("\n") == [
        title,
        *(" ".join(get_texts(row)) for row in table),
        remark,
    ]


def test_prose_is_not_a_table():
    prose = ["Write each mark in its cell,", "and leave the others empty.", "Sign below it."] * 2
    page = compose_page(
        [(30, 30 + 34 * row, render_print(text, 24)) for row, text in enumerate(prose)]
    )
    assert get_block_shapes(page) == [(False, 1, 1)] * len(prose)


def test_skewed_lines_of_unequal_length_stay_in_order():
    inks = [
        (40, 40, render_ink("42")),
        (40, 90, render_ink("2357" * 6)),
        (40, 140, render_ink("73")),
    ]
    blocks = detect_layout(take_photo(compose_page(inks, (230, 1100)), tilt=9), 0).blocks
    assert [np.ptp(block.rows[0][0].box[::2]) > 300 for block in blocks] == [False, True, False]


@pytest.mark.parametrize("rotation", [90, 180, 270])
def test_a_rotated_page_has_boxes_in_original_coordinates(rotation):
    rotated = np.rot90(compose_column(NUMBERS), rotation // 90)
    document = read_pixels(rotated)
    assert (document.turn, get_texts(document.lines)) == (rotation, NUMBERS)
    left, top, right, bottom = document.lines[0].box
    first_line_mask = np.rot90(compose_column(NUMBERS[:1]), rotation // 90)[..., 0] < 128
    x, y, width, height = cv2.boundingRect(first_line_mask.astype(np.uint8))
    assert (left, top, right, bottom) == pytest.approx((x, y, x + width, y + height), abs=4)


def test_an_upside_down_ruled_table_is_read():
    sheet = compose_sheet(4, 4, 3)
    document = read_pixels(np.rot90(sheet.photo, 2))
    assert document.turn == 180
    assert get_texts(document.tables[0][0]) == sheet.grid[0]


@pytest.mark.parametrize("number", ["68", "9", "106"])
def test_a_single_number_is_not_rotated(number):
    document = read_pixels(255 - 255 * np.pad(render_print(number, 50), 4))
    assert (document.text, document.turn) == (number, 0)


def test_a_point_as_small_as_the_pen_is_kept():
    page = np.full((80, 130), 255, np.uint8)
    for x in 30, 95:
        cv2.ellipse(page, (x, 40), (14, 25), 0, 0, 360, 0, 2, cv2.LINE_AA)
    page[62:65, 61:64] = 0
    assert read_pixels(page).text == "0.0"


def test_korean_is_read_and_not_rotated():
    lines = ["중간 고사 점수는 아래와 같습니다", "우리 반 학생들의 이름"]
    inks = [(200, 300 + 400 * row, render_print(text, 150)) for row, text in enumerate(lines)]
    document = read_pixels(compose_page(inks, (1200, 3000)))
    assert (document.turn, get_texts(document.lines)) == (0, lines)
    assert document.lines[0].box[:2] == pytest.approx((200, 300), abs=15)  # despite downscaling


def test_an_unsure_line_has_a_small_thumbnail_that_does_not_keep_the_page():
    page = compose_page([(0, 300, render_print("2573", 150))], (900, 900))
    (line,) = read_pixels(page[:, 15:].copy()).lines
    assert line.unsure  # the page's edge cuts it
    assert len(line.picture) <= 96 and line.picture.base is None


@pytest.mark.parametrize("shape", [(1, 1), (3, 900), (300, 200)])
def test_a_blank_page_is_empty(shape):
    document = read_pixels(compose_page([], shape, 230))
    assert (document.text, document.lines, document.tables) == ("", [], [])


def test_noise_is_rejected(monkeypatch):
    monkeypatch.setattr(orientation, "_MAX_ILLEGIBLE_WORDS", 3)
    noise = cv2.GaussianBlur(np.random.default_rng(0).standard_normal((400, 400)), (0, 0), 3)
    with pytest.raises(ImageError) as caught:
        read_pixels(np.where(noise < 0.12, 255, 0).astype(np.uint8))
    assert caught.value.code == "ocr.illegible_page"
