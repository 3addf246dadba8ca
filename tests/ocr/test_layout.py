"""The layout of composed pages: each cell's position and ink, whatever rules the table has."""

import cv2
import numpy as np
import pytest

from inkfit import limits
from inkfit.errors import ImageError
from inkfit.ocr.detection import detect_layout
from inkfit.ocr.orientation import detect_upright_layout
from testkit.camera import photograph_page
from testkit.sheets import compose_sheet, render_handwriting, render_print

CONDITIONS = {
    "plain": {},
    "tilted": {"tilt": -17, "perspective": 0.15},
    "curved": {"curve": 0.025},
    "on a desk": {"desk": True, "shadow": 0.4, "tilt": 3},
    "blurred": {"blur": 1.3, "jpeg": 50, "noise": 4},
    "faint and broken": {"rule_darkness": 0.2, "broken": 0.4},
    "no outer rules": {"rules": "inner"},
    "across rules": {"across": 0.3},
    "merged heading": {"merged": True, "names": True},
    "dark heading": {"merged": True, "dark": True},
}

LAYOUTS = {
    "column rules only": {"rules": "vertical"},
    "row rules only": {"rules": "horizontal"},
    "two rules": {"rules": "two"},
    "no rules": {"rules": "none"},
    "dotted rules": {"dotted": True},
    "every fourth rule": {"rules": "every fourth"},
    "missing row rule": {"missing_row_rule": 3},
    "missing column rule": {"missing_column_rule": 2},
    "row under the last rule": {"unruled_rows": 1},
    "lined paper": {"rules": "none", "paper": "lined"},
    "squared paper": {"rules": "none", "paper": "squared"},
    "column rules on lined paper": {"rules": "vertical", "paper": "lined"},
    "left-aligned": {"rules": "none", "align": "left"},
    "right-aligned": {"rules": "horizontal", "align": "right"},
    "right-aligned to the rules": {"rules": "vertical", "align": "right"},
    "two-line headings": {"two_line_headings": True},
    "two-line headings and two rules": {"two_line_headings": True, "rules": "two"},
    "wood grain": {"rules": "vertical", "desk": "wood"},
}

INK_BOX_TOLERANCE = 8  # pixels; a digit is about 20 wide and 28 high


def detect_blocks(pixels):
    return detect_layout(np.ascontiguousarray(pixels), 0).blocks


def detect_table(pixels):
    """Return the rows of the page's table, which must be its only block."""
    blocks = detect_blocks(pixels)
    assert [block.is_table for block in blocks] == [True]
    return blocks[0].rows


def get_ink_flags(rows):
    return [[crop.ink is not None for crop in row] for row in rows]


def get_boxes(rows):
    return np.array([[crop.box for crop in row] for row in rows])


def assert_table_matches(sheet):
    """Assert that each cell is at its position, and has all of its own ink and no other."""
    rows = detect_table(sheet.photo)
    assert get_ink_flags(rows) == get_text_flags(sheet.grid)
    boxes, centres = get_boxes(rows).reshape(-1, 4), sheet.centres.reshape(-1, 2)
    # Without rules a cell's edges are arbitrary, so only the nearest centre is compared.
    distances = np.linalg.norm((boxes[:, None, :2] + boxes[:, None, 2:]) / 2 - centres, axis=-1)
    assert distances.argmin(axis=1).tolist() == list(range(len(centres)))
    for row, column in np.argwhere(get_text_flags(sheet.grid)).tolist():
        expected = pytest.approx(sheet.ink_boxes[row, column].tolist(), abs=INK_BOX_TOLERANCE)
        assert rows[row][column].ink_box == expected, f"row {row}, column {column}"


def get_text_flags(grid):
    return [[bool(text) for text in row] for row in grid]


def count_components(crop):
    return cv2.connectedComponents((crop.ink > 80).view(np.uint8))[0] - 1


def create_blank_page(height=400, width=700):
    return np.full((height, width), 255, np.uint8)


def draw_rules(page, xs, ys, grey_level=0):
    for x in xs:
        cv2.line(page, (x, ys[0]), (x, ys[-1]), grey_level, 2)
    for y in ys:
        cv2.line(page, (xs[0], y), (xs[-1], y), grey_level, 2)
    return page


def draw_text(page, text, x, y, size=34):
    """Draw printed text, whose components can be counted, centred at (x, y)."""
    ink = render_print(text, size)
    region = page[y - len(ink) // 2 :, x - ink.shape[1] // 2 :][: len(ink), : ink.shape[1]]
    region[:] = region * (1 - ink)


def draw_two_by_three_table():
    """A table whose corner cells have text. The top middle cell is centred at (300, 140)."""
    page = draw_rules(create_blank_page(), [60, 220, 380, 540], [100, 180, 260])
    for x, y in (140, 140), (460, 140), (140, 220), (460, 220):
        draw_text(page, "47", x, y)
    return page


@pytest.mark.parametrize("condition", CONDITIONS)
def test_each_ruled_cell_is_detected_at_its_position(condition):
    sheet = compose_sheet(3, 7, 5, blanks=0.2, decimals=0.3, **CONDITIONS[condition])
    rows = detect_table(sheet.photo)
    assert get_ink_flags(rows) == get_text_flags(sheet.grid)
    boxes = get_boxes(rows)
    assert ((boxes[..., :2] < sheet.centres) & (sheet.centres < boxes[..., 2:])).all()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_cell_of_any_layout_has_its_own_ink(layout):
    options = {"headings": True, "blanks": 0.15, "decimals": 0.2, "tilt": 2} | LAYOUTS[layout]
    assert_table_matches(compose_sheet(3, 8, 4, cell=(130, 48), **options))


@pytest.mark.parametrize("rules", ["all", "vertical", "horizontal", "none"])
def test_empty_rows_and_columns_keep_their_position(rules):
    options = {"empty_rows": [3], "empty_columns": [1], "rules": rules}
    assert_table_matches(compose_sheet(2, 7, 4, headings=True, tilt=-2, **options))


def test_empty_ruled_rows_and_columns_at_the_edges_are_kept():
    assert_table_matches(compose_sheet(2, 6, 5, empty_rows=[4, 5], empty_columns=[0, 4]))


@pytest.mark.parametrize(
    "options",
    [
        {"cell": (110, 36), "missing_row_rule": 2},
        {"cell": (110, 36), "rules": "vertical"},
        {"cell": (76, 48), "missing_column_rule": 2, "align": "center"},
        {"cell": (76, 48), "rules": "horizontal", "align": "center"},
    ],
    ids=["missing row rule", "no row rules", "missing column rule", "no column rules"],
)
def test_two_numbers_in_tight_cells_are_not_joined(options):
    assert_table_matches(compose_sheet(8, 6, 4, tilt=1, **options))


@pytest.mark.parametrize("rules", ["all", "horizontal", "none"])
@pytest.mark.parametrize("option", ["fold_column", "ones_column"])
def test_a_fold_or_aligned_ones_do_not_split_a_number(option, rules):
    assert_table_matches(compose_sheet(9, 8, 3, rules=rules, tilt=1, **{option: 1}))


@pytest.mark.parametrize("rotation", [90, 270])
def test_a_sideways_table_has_the_same_cells(rotation):
    sheet = compose_sheet(4, 5, 3, blanks=0.3, tilt=2)
    layout = detect_upright_layout(np.rot90(sheet.photo, rotation // 90).copy())
    assert layout.rotation == rotation
    assert [get_ink_flags(block.rows) for block in layout.blocks] == [get_text_flags(sheet.grid)]


@pytest.mark.parametrize("desk", [False, "wood"])
@pytest.mark.parametrize(("rows", "columns", "rules"), [(2, 2, "all"), (3, 1, "none")])
def test_a_small_upright_page_stays_upright(rows, columns, rules, desk):
    sheet = compose_sheet(5, rows, columns, cell=(60, 26), rules=rules, desk=desk, blur=0.6)
    layout = detect_upright_layout(sheet.photo)
    assert layout.rotation == 0
    assert sum(len(row) for block in layout.blocks for row in block.rows) == rows * columns


@pytest.mark.parametrize("tilt", [0, 12])
def test_wood_grain_around_a_blank_page_gives_no_lines(tilt):
    sheet = compose_sheet(0, 4, 3, blanks=1, rules="none", desk="wood", tilt=tilt)
    assert detect_blocks(sheet.photo) == []


def test_objects_on_the_desk_give_no_lines():
    sheet = compose_sheet(1, 5, 3, desk="wood")
    cv2.line(sheet.photo, (30, 150), (70, 480), (20, 30, 90), 12)  # a pen
    cv2.circle(sheet.photo, (680, 60), 38, (235, 235, 230), -1)  # a cup of coffee
    cv2.circle(sheet.photo, (680, 60), 30, (50, 30, 20), -1)
    assert get_ink_flags(detect_table(sheet.photo)) == get_text_flags(sheet.grid)


def test_narrow_columns_of_digits_are_not_rules():
    sheet = compose_sheet(0, 30, 12, cell=(36, 22), tilt=1, blur=0.7)
    assert get_ink_flags(detect_table(sheet.photo)) == get_text_flags(sheet.grid)


def test_a_cropped_table_keeps_its_last_column():
    sheet = compose_sheet(5, 5, 4)
    rows = detect_table(sheet.photo[:, : int(sheet.centres[0, -1, 0]) + 45])
    assert get_ink_flags(rows) == get_text_flags(sheet.grid)


def test_tables_in_one_frame_stay_separate():
    sheets = compose_sheet(6, 3, 4), compose_sheet(7, 4, 4, blanks=0.3)
    page = np.vstack([sheet.photo for sheet in sheets])
    cv2.rectangle(page, (70, 70), (page.shape[1] - 70, len(page) - 70), (0, 0, 0), 2)
    assert [get_ink_flags(block.rows) for block in detect_blocks(page)] == [
        get_text_flags(sheet.grid) for sheet in sheets
    ]


@pytest.mark.parametrize("text", ["-3.5", "7,25", "-"])
def test_signs_are_kept_and_specks_are_not(text):
    page = draw_two_by_three_table()
    draw_text(page, text, 300, 140)
    cv2.circle(page, (300, 220), 2, 0, -1)
    rows = detect_table(page)
    assert count_components(rows[0][1]) == len(text)
    assert rows[1][1].ink is None


def test_writing_across_a_rule_is_not_split():
    page = draw_two_by_three_table()
    draw_text(page, "70", 300, 173, 48)
    rows = detect_table(page)
    assert rows[1][1].ink is None
    assert rows[0][1].ink_box == pytest.approx((272, 155, 328, 191), abs=4)
    assert len(rows[0][1].ink) >= len(render_print("70", 48)) - 2


def test_writing_that_spans_two_cells_is_split():
    page = draw_two_by_three_table()
    cv2.line(page, (310, 140), (290, 220), 0, 3)
    rows = detect_table(page)
    assert [row[1].ink_box[1::2] for row in rows] == [
        pytest.approx(extent, abs=5) for extent in ((140, 180), (180, 220))
    ]


def test_a_circle_around_text_is_removed():
    page = draw_two_by_three_table()
    draw_text(page, "25", 300, 140)
    cv2.circle(page, (300, 140), 32, 0, 2)
    crop = detect_table(page)[0][1]
    assert count_components(crop) == 2
    assert len(crop.ink) < 34


def test_two_lines_in_a_cell_are_concatenated():
    page = draw_two_by_three_table()
    draw_text(page, "Final", 300, 122, 28)
    draw_text(page, "mark", 300, 156, 28)
    height, width = detect_table(page)[0][1].ink.shape
    assert width > 4 * height


def test_a_strike_through_is_kept_and_a_rule_is_not():
    page = draw_two_by_three_table()
    draw_text(page, "25", 300, 140)
    cv2.line(page, (274, 140), (326, 140), 0, 2)
    draw_text(page, "25", 300, 247)  # it stands on the last rule
    struck, plain = (row[1] for row in detect_table(page))
    assert count_components(struck) == 1
    height, width = render_print("25", 34).shape
    assert plain.ink.shape[1] / len(plain.ink) == pytest.approx(width / height, rel=0.2)
    assert not struck.is_struck


def test_only_a_crossed_out_row_is_struck():
    page = draw_rules(create_blank_page(), [60, 220, 380, 540], range(40, 361, 80))
    for x, y in np.ndindex(3, 4):
        draw_text(page, "47", 140 + 160 * x, 80 + 80 * y)
    cv2.line(page, (70, 159), (530, 162), 0, 2)
    flags = [[crop.is_struck for crop in row] for row in detect_table(page)]
    assert flags == [[index == 1] * 3 for index in range(4)]


def test_the_pixels_of_a_crop_omit_a_vertical_rule():
    page = draw_two_by_three_table()
    draw_text(page, "25", 244, 140)
    crop = detect_table(page)[0][1]
    assert crop.pixels.shape > crop.ink.shape
    assert crop.pixels.min() < 60
    assert min(crop.pixels[0].min(), crop.pixels[-1].min()) > 200


def test_stacked_comb_fields_are_not_a_table():
    page = create_blank_page()
    for y in 40, 120, 200, 280:
        draw_rules(page, range(60, 411, 50), [y, y + 60])
        for index, digit in enumerate("2025347"):
            draw_text(page, digit, 85 + 50 * index, y + 30)
    assert [list(map(count_components, block.rows[0])) for block in detect_blocks(page)] == [
        [7]
    ] * 4


@pytest.mark.parametrize("gap", [0, 6, 10, 20])
def test_an_id_in_boxes_is_one_crop(gap):
    page = create_blank_page()
    for y in 100, 220:
        for index, digit in enumerate("2025347"):
            x = 60 + index * (50 + gap)
            draw_text(draw_rules(page, [x, x + 50], [y, y + 60]), digit, x + 25, y + 30)
    crops = [crop for block in detect_blocks(page) for row in block.rows for crop in row]
    assert [count_components(crop) for crop in crops] == [7, 7]


@pytest.mark.parametrize("combs", [1, 4])
def test_a_comb_field_in_a_table_is_one_cell(combs):
    page = draw_rules(create_blank_page(), [40, 200, 500, 660], range(40, 341, 60))
    draw_text(page, "Student number", 350, 70, 24)
    for row, y in enumerate(range(100, 281, 60)):
        draw_text(page, "85", 580, y + 30)
        if row < combs:
            draw_rules(page, range(200, 501, 50), [y, y + 60])
            for index, digit in enumerate("202534"):
                draw_text(page, digit, 225 + 50 * index, y + 30)
    rows = detect_table(page)
    assert np.shape(get_ink_flags(rows)) == (5, 3)
    assert count_components(rows[1][1]) == 6


@pytest.mark.parametrize("size", [16, 70])
@pytest.mark.parametrize("paper", ["squared", "lined", "framed"])
def test_a_paper_pattern_is_not_a_table(paper, size):
    xs = {"squared": range(-10, 730, 25), "lined": [-10, 90, 730], "framed": [30, 670]}[paper]
    page = draw_rules(
        create_blank_page(), xs, [30, 370] if paper == "framed" else range(-10, 430, 25), 170
    )
    rng = np.random.default_rng(0)
    for x, y in (150, 92), (400, 192), (250, 267):
        ink = render_handwriting("358", size, rng)
        region = page[y : y + len(ink), x : x + ink.shape[1]]
        region[:] = region * (1 - ink)
    photo, _ = photograph_page(np.dstack([page] * 3), [(0, 0)], rng, desk=True, tilt=2)
    assert [block.is_table for block in detect_blocks(photo)] == [False] * 3


def test_a_table_on_squared_paper_is_detected():
    squares = draw_rules(create_blank_page(), range(0, 701, 20), range(0, 401, 20), 205)
    rows = detect_table(np.minimum(squares, draw_two_by_three_table()))
    assert get_ink_flags(rows) == [[True, False, True]] * 2


@pytest.mark.parametrize("shape", [(1, 1), (3, 2000), (2000, 2), (300, 300, 3)])
def test_noise_has_no_tables(shape):
    noise = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    assert not any(block.is_table for block in detect_blocks(noise))


@pytest.mark.parametrize("rules", ["all", "none"])
def test_the_cell_limit_counts_every_table_of_the_page(monkeypatch, rules):
    page = np.vstack([compose_sheet(seed, 4, 3, rules=rules).photo for seed in (0, 1)])
    monkeypatch.setattr(limits, "MAX_CELLS", 100)
    cell_count = sum(len(row) for block in detect_blocks(page) for row in block.rows)
    assert cell_count >= 24  # without rules, the gap may count as empty rows of one table
    monkeypatch.setattr(limits, "MAX_CELLS", cell_count)
    assert detect_blocks(page)
    monkeypatch.setattr(limits, "MAX_CELLS", cell_count - 1)
    with pytest.raises(ImageError, match=str(cell_count - 1)) as caught:
        detect_blocks(page)
    assert caught.value.code == "ocr.too_many_cells"


def test_a_page_of_10302_cells_is_rejected():
    cell = create_blank_page(19, 19)
    cell[0] = cell[:, 0] = 0
    draw_text(cell, "7", 10, 10, 14)
    table = np.pad(np.tile(cell, (102, 101)), (0, 1))  # the padding is the last two rules
    with pytest.raises(ImageError) as caught:
        detect_blocks(np.pad(table, 20, constant_values=255))
    assert caught.value.code == "ocr.too_many_cells"
