"""Recognizing text crops: numbers, column priors and confidence."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from inkfit.ocr.document import TextCrop
from inkfit.ocr.readers.ctc import decode_beam_search
from inkfit.ocr.recognition import recognize_crops, recognize_grid, score_legibility
from testkit.sheets import render_handwriting, render_print


def build_crop(ink, **options):
    ink = (255 * ink).astype(np.uint8)
    left, top, width, height = cv2.boundingRect((ink > 60).view(np.uint8))
    return TextCrop(ink[top : top + height, left : left + width], (0, 0, 1, 1), height, **options)


def render_handwritten_crop(text, seed=0):
    return build_crop(render_handwriting(text, 32, np.random.default_rng(seed)))


def render_printed_crop(text):
    return build_crop(render_print(text, 30))


def get_texts(cells):
    return [cell.text for cell in cells]


def test_numbers_are_read_verbatim():
    numbers = ["7", "42", "007", "8.25", "3,5", "-12", "20240315"]
    assert (
        get_texts(
            recognize_crops(
                [render_handwritten_crop(text, seed) for seed, text in enumerate(numbers)]
            )
        )
        == numbers
    )


def test_only_a_space_makes_a_fraction_mixed():
    fractions = ["18/20", "+7", "21/2", "1/2", "2 3/4"]
    assert get_texts(recognize_crops(list(map(render_printed_crop, [*fractions, "3 1/2"])))) == [
        *fractions,
        "3½",
    ]


def test_touching_digits_are_separated():
    rng, pairs = np.random.default_rng(0), [str(number) for number in range(22, 100, 4)]
    crops = []
    for pair in pairs:
        first, second = (render_handwriting(digit, 32, rng) for digit in pair)
        shift = first.shape[1] - 4
        padded = (
            np.pad(first, ((0, 0), (0, second.shape[1] - 4))),
            np.pad(second, ((0, 0), (shift, 0))),
        )
        crops.append(build_crop(np.maximum(*padded)))
    assert np.mean(np.array(get_texts(recognize_crops(crops))) == pairs) >= 0.9


def test_a_half_is_read_with_or_without_a_leading_digit():
    assert get_texts(
        recognize_crops(
            [render_printed_crop("½"), render_printed_crop("6½"), render_printed_crop("12")]
        )
    ) == ["½", "6½", "12"]


def test_beam_search_sums_every_path_to_a_text():
    texts = decode_beam_search(np.array([[0.6, 0.4]] * 3), "7")
    assert texts == pytest.approx({"": 0.6**3, "77": 0.4 * 0.6 * 0.4, "7": 1 - 0.216 - 0.096})


def test_a_column_takes_its_majority_kind_and_headings_are_text():
    rows = [
        ("Q1", "Q2", "ID"),
        ("A", "31", "5"),
        ("O", "O", "6"),
        ("B+", "58", "7"),
        ("C", "4", "8"),
    ]
    table = recognize_grid([list(map(render_printed_crop, row)) for row in rows], {})
    assert list(map(get_texts, table)) == [
        list(row) for row in (*rows[:2], ("O", "0", "6"), *rows[3:])
    ]


@pytest.mark.parametrize("outlier", ["-", "100%", "$25", "(85)", "?", "12:30", "absent"])
def test_an_outlier_among_numbers_is_correct_or_unsure(outlier):
    column = [
        *(render_handwritten_crop(str(score), score) for score in range(40, 48)),
        replace(render_printed_crop(outlier), height=22),
    ]
    cell = recognize_grid([[crop] for crop in column], {})[-1][0]
    assert cell.text == outlier or (cell.unsure and outlier != "-")


def test_a_specified_kind_overrides_the_prior():
    grid = [[render_printed_crop("S")], [render_printed_crop("B")], [render_printed_crop("O")]]
    assert [row[0].text for row in recognize_grid(grid, {0: "letters"})] == ["S", "B", "O"]
    assert [row[0].text for row in recognize_grid(grid, {0: "numbers"})] == ["5", "8", "0"]


def read_column(crops, kinds=None):
    return [row[0] for row in recognize_grid([[crop] for crop in crops], kinds or {})]


def read_among_scores(crop):
    scores = [render_handwritten_crop(str(score), score) for score in range(40, 46)]
    return read_column([*scores, crop])[-1]


def draw_mark(*strokes):
    canvas = np.zeros((60, 60), np.uint8)
    cv2.polylines(canvas, list(map(np.int32, strokes)), False, 255, 2, cv2.LINE_AA)
    return replace(build_crop(canvas / 255), height=32)


def cross_out(ink):
    ink = np.pad(ink, ((0, 0), (6, 6)))
    for y in (16, 25):
        cv2.line(ink, (0, y + 2), (ink.shape[1], y - 2), 1, 2)
    return ink


def test_printed_hangul_is_read_in_a_font_that_training_excludes():
    texts = ["번호", "김민준", "이서연", "오미", "3반", "전출", "미제출", "이기리", "박지호"]
    assert get_texts(read_column(map(render_printed_crop, texts))) == texts


@pytest.mark.parametrize("word", ["전출", "미제출", "결석"])
def test_a_korean_status_among_scores_is_no_number(word):
    assert read_among_scores(render_printed_crop(word)).text == word


def test_printed_headings_stay_letters():
    rows = [["No", "A", "B", "D"], ["1", "14", "38", "20"], ["2", "45", "82", "60"]]
    table = recognize_grid([list(map(render_printed_crop, row)) for row in rows], {})
    assert list(map(get_texts, table)) == rows


def test_a_slash_or_a_dash_among_scores_is_that_symbol():
    assert read_among_scores(draw_mark([(8, 50), (50, 10)])).text == "/"
    assert read_among_scores(draw_mark([(8, 31), (40, 29)])).text == "-"


def test_a_column_of_marks_has_symbols_and_no_zeros():
    circle = cv2.ellipse2Poly((30, 30), (16, 17), 0, 0, 360, 20)
    marks = {
        "O": draw_mark(circle),
        "X": draw_mark([(14, 14), (46, 46)], [(45, 13), (15, 47)]),
        "△": draw_mark([(30, 12), (12, 46), (48, 45), (30, 12)]),
        "✓": draw_mark([(12, 32), (22, 46), (50, 12)]),
    }
    assert get_texts(read_column(marks.values())) == list(marks)
    assert get_texts(read_column([marks["O"]] * 3, {0: "symbols"})) == ["O"] * 3


def test_a_crossed_out_number_is_empty_or_gives_way_to_its_correction():
    random = np.random.default_rng(1)
    struck = cross_out(render_handwriting("24", 32, random))
    correction = np.pad(render_handwriting("89", 32, random), ((0, 0), (10, 0)))
    crops = build_crop(struck), build_crop(np.hstack([struck, correction]))
    cells = [
        *map(read_among_scores, crops),
        read_among_scores(build_crop(correction, is_struck=True)),
    ]
    assert [(cell.text, cell.unsure) for cell in cells] == [("", True), ("89", True), ("", True)]


def test_commas_and_raised_points_are_decimal_separators():
    crops = [render_handwritten_crop(text, 2) for text in ("7,66", "7,59")]
    assert get_texts(recognize_crops([*crops, render_printed_crop("3·5")])) == [
        "7,66",
        "7,59",
        "3.5",
    ]


def test_an_empty_crop_is_empty_and_an_ambiguous_one_is_unsure():
    ambiguous_crop = build_crop(render_print("12", 30), is_ambiguous=True)
    empty, clear, ambiguous = recognize_crops(
        [TextCrop(None, (0, 0, 1, 1), 30), render_printed_crop("12"), ambiguous_crop]
    )
    assert (empty.text, empty.unsure, clear.unsure, ambiguous.unsure) == ("", False, False, True)


def test_a_scribble_is_unsure_and_has_low_legibility():
    points = np.random.default_rng(0).integers(0, 60, (25, 2), dtype=np.int32)
    scribble = build_crop(cv2.polylines(np.zeros((60, 60)), [points], False, 1, 2))
    assert recognize_crops([scribble])[0].unsure
    low, high = score_legibility([scribble, render_handwritten_crop("42")])
    assert low < 0.5 < high
