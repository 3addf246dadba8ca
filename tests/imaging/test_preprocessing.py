"""Ink segmentation and framing are invariant to the background, the pen and the position."""

from itertools import product

import cv2
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import inkfit
from inkfit.data.synthetic import generate_outliers
from inkfit.imaging.ops import resize_longer_side
from inkfit.imaging.segmentation import segment_page
from inkfit.imaging.transforms import InkTransform
from testkit.drawings import (
    compute_similarity,
    create_paper,
    create_ruled_paper,
    draw_sheet,
    draw_strokes,
    draw_symbol,
    simulate_photo,
)
from testkit.files import encode_image

INK_TRANSFORM = InkTransform.from_size(28)


@pytest.mark.parametrize("size", [28, 32])
def test_framed_outliers_are_detected_as_framed(size):
    transform = InkTransform.from_size(size)
    assert transform.is_identity_on(generate_outliers(400, transform, np.random.default_rng(0))[0])


# Without widening, the row counts would be 7 and 2.
@pytest.mark.parametrize(("thickness", "expected_row_counts"), [(3, (10, 11, 12)), (-1, (2, 3))])
def test_a_flat_outline_is_widened_and_a_bar_is_not(thickness, expected_row_counts):
    corner = (270, 200 if thickness > 0 else 160)
    page = cv2.rectangle(create_paper(300, 300), (30, 140), corner, (0, 0, 0), thickness)
    assert (
        np.count_nonzero(InkTransform.from_size(32)(page).max(axis=1) > 100) in expected_row_counts
    )


def test_a_faint_symbol_is_widened_as_much_as_a_dark_one():
    def count_ink_rows(ink):
        page = cv2.rectangle(create_paper(300, 300), (30, 140), (270, 190), (ink,) * 3, 8)
        return np.count_nonzero(InkTransform.from_size(32)(page).max(axis=1))

    assert count_ink_rows(190) == count_ink_rows(0) > 8


def draw_with_specks(name):
    page = draw_symbol(name, side=300, pen=6)
    for x, y in np.random.default_rng(1).integers(0, 298, (25, 2)):
        page[y : y + 2, x : x + 2] = 40
    return page


def draw_tight_crop(name, side, pen):
    page = draw_symbol(name, side=300, pen=pen)
    left, top, width, height = cv2.boundingRect((page[..., 0] < 128).view(np.uint8))
    crop = page[top : top + height, left : left + width]
    return cv2.resize(
        crop,
        None,
        fx=side / max(crop.shape),
        fy=side / max(crop.shape),
        interpolation=cv2.INTER_AREA,
    )


def draw_on_desk(name):
    desk = create_paper(600, 450, (70, 50, 35))
    cv2.fillPoly(desk, [np.array([(60, 20), (560, 45), (535, 440), (35, 410)])], (235, 235, 230))
    return simulate_photo(draw_strokes(desk, name, 220, 150, 150, pen=4), shadow=0)


def draw_in_form_box(name):
    return cv2.rectangle(draw_symbol(name, side=120), (0, 0), (119, 119), (90, 90, 90), 3)


CONDITIONS = {
    "faint pencil": lambda name: draw_symbol(name, ink=(215, 215, 215)),
    "yellow pen": lambda name: draw_symbol(name, ink=(250, 235, 60)),
    "red on green": lambda name: draw_symbol(name, ink=(230, 60, 60), ground=(40, 160, 60)),
    "black on yellow": lambda name: draw_symbol(name, ground=(255, 255, 0)),
    "white on black": lambda name: ~draw_symbol(name),
    "chalk": lambda name: simulate_photo(
        draw_symbol(name, None, 400, (40, 80, 60), ink=(230, 230, 230), pen=8), 0.3
    ),
    "hairline": lambda name: draw_symbol(name, side=600, pen=2),
    "marker": lambda name: draw_symbol(name, side=200, pen=15),
    "shadow": lambda name: simulate_photo(draw_symbol(name, side=400, pen=5)),
    "faint in shadow": lambda name: simulate_photo(
        draw_symbol(name, side=400, pen=5, ink=(150, 150, 150))
    ),
    "specks": draw_with_specks,
    "ruled": lambda name: draw_strokes(create_ruled_paper(), name, 100, 100, 200, pen=5),
    "ruled darkly, tilted": lambda name: draw_strokes(
        create_ruled_paper((60, 60, 60), 14), name, 100, 100, 200, pen=7
    ),
    "squared, in shadow": lambda name: simulate_photo(
        draw_strokes(create_ruled_paper(tilt=8, squared=True), name, 100, 100, 200, 6), 0.3
    ),
    "16-pixel crop": lambda name: draw_tight_crop(name, 16, 20),
    "large tight crop": lambda name: draw_tight_crop(name, 200, 6),
    "corner of a page": lambda name: encode_image(
        draw_strokes(create_paper(3000, 2200), name, 2780, 90, 110, pen=6), "JPEG"
    ),
    "on a desk": draw_on_desk,
    "in a form's box": draw_in_form_box,
}


# A straight stroke along a crop's edge resembles a box, and a tiny dot on a grid a speck.
AMBIGUOUS = {("large tight crop", "가"), ("16-pixel crop", "="), ("squared, in shadow", "÷")}


@pytest.mark.parametrize(
    ("condition", "name"), sorted(set(product(CONDITIONS, ["3", "÷", "가", "=", "+"])) - AMBIGUOUS)
)
def test_framing_is_invariant_to_the_condition(condition, name):
    assert compute_similarity(CONDITIONS[condition](name), draw_symbol(name)) > 0.8


def test_similarity_distinguishes_symbols():
    assert compute_similarity(draw_symbol("7"), draw_symbol("3")) < 0.8
    assert cv2.connectedComponents((INK_TRANSFORM(draw_symbol("÷")) > 100).view(np.uint8))[0] == 4


@pytest.mark.parametrize("side", [24, 100, 400])
@pytest.mark.parametrize("inverted", [False, True])
def test_a_filled_shape_stays_filled(side, inverted):
    disc = cv2.circle(create_paper(side, side), (side // 2, side // 2), side // 3, (0, 0, 0), -1)
    assert INK_TRANSFORM(~disc if inverted else disc)[9:19, 9:19].min() > 200


@pytest.mark.parametrize(
    "page",
    [
        create_paper(50, 50),
        create_paper(28, 28, (0, 0, 0)),
        create_paper(1, 1),
        np.zeros((80, 80, 4), np.uint8),
        simulate_photo(create_paper(500, 400)),
        simulate_photo(create_paper(40, 40), shadow=0),
        create_ruled_paper(),
        simulate_photo(create_ruled_paper(tilt=10)),
    ],
    ids=[
        "white",
        "black",
        "one pixel",
        "transparent",
        "photo",
        "small photo",
        "ruled",
        "ruled photo",
    ],
)
def test_blank_paper_has_no_ink(page):
    assert not INK_TRANSFORM(page).any()


@pytest.mark.parametrize("inset", [0, 4, 12])
@pytest.mark.parametrize("line_width", [1, 3])
def test_a_form_box_is_excluded_from_the_ink(inset, line_width):
    def add_box(page):
        corners = (inset, inset), (119 - inset, 119 - inset)
        return simulate_photo(cv2.rectangle(page, *corners, (30, 30, 30), line_width), shadow=0)

    assert not INK_TRANSFORM(add_box(create_paper(120, 120))).any()
    assert compute_similarity(add_box(draw_symbol("3", side=120)), draw_symbol("3")) > 0.85


def draw_square(side, span, thickness, angle=0):
    corners = cv2.boxPoints(((side / 2, side / 2), (span * side, span * side), angle))
    image = create_paper(side, side)
    return cv2.drawContours(image, [corners.round().astype(int)], 0, (0, 0, 0), thickness)


def assert_is_square(image, is_filled):
    mask = INK_TRANSFORM(image)[..., 0] > 100
    _, _, width, height = cv2.boundingRect(mask.view(np.uint8))
    hull = cv2.convexHull(cv2.findNonZero(mask.view(np.uint8))) if mask.any() else None
    assert min(width, height) >= 18 and cv2.contourArea(hull) > 280
    assert mask[12:17, 12:17].mean() == is_filled


@pytest.mark.parametrize("side", [64, 200, 600])
@pytest.mark.parametrize("span", [0.3, 0.6, 0.76])
@pytest.mark.parametrize("thickness", [1, 3, cv2.FILLED])
def test_a_rendered_square_is_a_symbol(side, span, thickness):
    image = draw_square(side, span, thickness)
    for polarity in image, ~image:
        assert_is_square(polarity, thickness == cv2.FILLED)


@pytest.mark.parametrize("angle", [0, 4])
@pytest.mark.parametrize("shadow", [0, 0.3])
@pytest.mark.parametrize("thickness", [3, cv2.FILLED])
def test_a_photographed_square_is_a_symbol(angle, shadow, thickness):
    image = simulate_photo(draw_square(400, 0.65, thickness, angle), shadow)
    assert_is_square(image, thickness == cv2.FILLED)


@pytest.mark.parametrize(("inset", "overhang"), [(0, 0), (3, 0), (6, 6), (18, 18)])
@pytest.mark.parametrize("thickness", [1, 3])
def test_an_empty_rendered_grid_cell_is_blank(inset, overhang, thickness):
    image, start, end = create_paper(120, 120), inset - overhang, 119 - inset + overhang
    for offset in inset, 119 - inset:
        cv2.line(image, (offset, start), (offset, end), (0, 0, 0), thickness)
        cv2.line(image, (start, offset), (end, offset), (0, 0, 0), thickness)
    assert not INK_TRANSFORM(image).any()


def test_writing_inside_a_square_takes_priority():
    image = draw_strokes(draw_square(400, 0.7, 2), "3", 160, 160, 80, pen=4)
    assert compute_similarity(image, draw_symbol("3")) > 0.8


def test_a_class_of_empty_boxes_trains_on_whole_images(caplog):
    def draw_box(seed):
        inset = 3 + seed % 5
        return cv2.rectangle(create_paper(96, 96), (inset, inset), (95 - inset, 92), (0, 0, 0), 2)

    ticked = [np.minimum(draw_box(seed), draw_symbol("cross", seed)) for seed in range(16)]
    data = [*map(draw_box, range(8)), *ticked], ["empty"] * 8 + ["ticked"] * 16
    model = inkfit.train(data, epoch_size=256)
    assert [model.predict(page).label for page in (draw_box(9), ticked[0])] == ["empty", "ticked"]
    assert "'empty'" in caplog.text


def test_a_tight_thick_crop_keeps_its_polarity(mnist):
    model, labels, crops = inkfit.load("digits"), mnist.test.labels[:200], []
    for image in mnist.test.array[:200, ..., 0]:
        thick = cv2.dilate(image, np.ones((2, 2), np.uint8))
        left, top, width, height = cv2.boundingRect(thick)
        crops.append(resize_longer_side(thick[top : top + height, left : left + width], 16))
    for images in crops, [~crop for crop in crops]:
        predicted = [prediction.label for prediction in model.predict(images)]
        assert np.mean(np.equal(predicted, labels.astype(str).astype(object))) >= 0.95


def test_an_underline_does_not_merge_symbols():
    page = create_paper(600, 200)
    for column, name in enumerate("37737"):
        draw_strokes(page, name, 60 + 95 * column, 50, 80, 5, seed=column)
    cv2.line(page, (40, 138), (560, 141), (20, 20, 20), 4)
    assert inkfit.load("digits").read_page(page).text == "37737"


def test_a_four_with_disconnected_strokes_is_one_symbol():
    page = draw_strokes(
        draw_strokes(create_paper(420, 180), "3", 40, 50, 80, 4), "7", 300, 50, 80, 4
    )
    cv2.polylines(page, [np.array([(195, 50), (182, 98), (212, 98)])], False, (20, 20, 20), 4)
    cv2.line(page, (222, 62), (220, 132), (20, 20, 20), 4)
    assert inkfit.load("digits").read_page(page).text.replace(" ", "") == "347"


def test_every_symbol_in_a_grid_is_read():
    page = create_paper(1240, 940)
    for row, column in np.ndindex(15, 20):
        left, top = 20 + 60 * column, 20 + 60 * row
        cv2.rectangle(page, (left, top), (left + 60, top + 60), (40, 40, 40), 2)
        draw_strokes(page, "37"[(row + column) % 2], left + 12, top + 12, 36, 3, seed=left + top)
    lines = inkfit.load("digits").read_page(simulate_photo(page, 0.3)).lines
    assert [line.replace(" ", "") for line in lines] == ["37" * 10, "73" * 10] * 7 + ["37" * 10]


def test_mnist_is_already_framed(mnist):
    images = mnist.train.array[:500]
    assert INK_TRANSFORM.extract_batch(images)[0] is images
    assert all(np.array_equal(INK_TRANSFORM(image), image) for image in images)
    assert np.mean([compute_similarity(~image, image) for image in images[:50]]) > 0.95


@given(st.integers(1, 300), st.integers(1, 300), st.integers(0, 2**32), st.sampled_from([1, 3, 4]))
@example(1, 300, 0, 1)
@example(300, 1, 1, 3)
def test_arbitrary_pixels_can_be_transformed_and_segmented(height, width, seed, channels):
    rng = np.random.default_rng(seed)
    coarse = rng.integers(0, 256, (*rng.integers(1, 40, 2), channels), np.uint8)
    coarse = np.where(coarse > rng.integers(0, 400), 255, coarse).astype(np.uint8)
    pixels = cv2.resize(coarse, (width, height), interpolation=cv2.INTER_NEAREST)
    assert INK_TRANSFORM(pixels).shape == (28, 28, 1)
    for line in segment_page(pixels):
        for left, top, right, bottom in (symbol.box for symbol in line):
            assert 0 <= left < right <= width
            assert 0 <= top < bottom <= height


@pytest.mark.parametrize("name", ["circle", "÷", "가", "=", "7"])
@pytest.mark.parametrize("step", [105, 160])
def test_a_sheet_splits_into_whole_symbols(name, step):
    lines = segment_page(draw_sheet(name, step=step))
    assert [len(line) for line in lines] == [6] * 4
    symbol = lines[2][3]
    assert compute_similarity(symbol.image, draw_symbol(name, seed=15)) > 0.8


def test_a_batch_has_the_same_images_and_traits_as_single_inputs():
    transform = InkTransform.from_size(28, traits=True)
    images = np.full((34, 48, 48, 1), 255, np.uint8)  # more than one chunk
    for index, image in enumerate(images):
        image[6 : 20 + index // 2, 5 + index : 8 + index] = 0
    expected = tuple(map(np.stack, zip(*map(transform.extract, images), strict=True)))
    assert len(np.unique(expected[1], axis=0)) > 20
    np.testing.assert_equal(transform.extract_batch(images), expected)
