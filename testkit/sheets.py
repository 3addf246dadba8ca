"""Synthetic photos of mark sheets, composed from MNIST digits, with their ground truth."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

import inkfit
from testkit.camera import photograph_page
from testkit.crops import crop_to_ink

FONT = Path(inkfit.__file__).parent / "report" / "font" / "NanumGothic.ttf"

HEADINGS = ["Quiz", "Test", "Essay", "Lab", "Oral", "Final", "Project", "Total"]

SURNAMES, SYLLABLES = "김이박최정강조윤장임", "민서지현준우영수하은도윤"

INK_COLORS = [(25, 25, 30), (30, 50, 150), (180, 35, 45), (95, 95, 100)]

# The indices of the row rules and of the column rules that are drawn. Rule 0 is the outer one.
RULE_SLICES = {
    "all": np.s_[:, :],
    "inner": np.s_[1:-1, 1:-1],
    "horizontal": np.s_[:, :0],
    "vertical": np.s_[:0, :],
    "two": np.s_[1:2, 1:2],  # under the first row, and after the first column
    "every fourth": np.s_[1::4, :],
    "none": np.s_[:0, :0],
}


@dataclass(frozen=True)
class ComposedSheet:
    photo: np.ndarray  # uint8 RGB
    grid: list[list[str]]  # a merged heading is in its first cell
    centres: np.ndarray  # (rows, columns, 2): x and y of each cell's centre in the photo
    ink_boxes: np.ndarray  # (rows, columns, 4): left, top, right, bottom; the centre if it is empty


def compose_sheet(
    seed,
    rows=10,
    columns=5,
    *,
    cell=(110, 48),  # width and height, in pixels
    headings=False,  # a printed row above the `rows`
    two_line_headings=False,  # the same, with a second line under each
    merged=False,  # above that, one heading across all columns but the first
    dark=False,  # light headings on a dark background
    names=False,  # a column of printed Korean names before the `columns`
    blanks=0.0,  # this and the next four are fractions of the cells
    decimals=0.0,
    signs=0.0,
    across=0.0,  # writing that crosses the rule below or above
    broken=0.0,  # gaps in the rules
    empty_rows=(),  # this and the next three index `rows` and `columns`, without headings or names
    empty_columns=(),
    ones_column=None,  # each of its numbers ends in a tall 1, and these 1s are collinear
    fold_column=None,  # the paper is creased through the middle of its numbers
    align=None,  # "left", "center" or "right"; by default, each number has a random offset
    rules="all",  # a key of RULE_SLICES
    dotted=False,
    missing_row_rule=None,  # this and the next are indices as in RULE_SLICES
    missing_column_rule=None,
    unruled_rows=0,  # how many of the `rows` are under the last rule
    rule_darkness=0.8,
    paper="plain",  # or "lined", "squared"
    point=".",
    **camera,  # see `photograph_page`
):
    """Generate a photo of a table of handwritten numbers."""
    random = np.random.default_rng(seed)
    grid = [
        [_sample_number(random, blanks, decimals, signs, point) for _ in range(columns)]
        for _ in range(rows)
    ]
    for row, column in np.ndindex(rows, columns):
        if row in empty_rows or column in empty_columns:
            grid[row][column] = ""
        elif column == ones_column:
            grid[row][column] = f"{random.integers(2, 10)}1"
        elif column == fold_column:
            grid[row][column] = str(random.integers(20, 100))
    if headings or two_line_headings or merged:
        suffix = "\nmark" if two_line_headings else ""
        grid.insert(0, [HEADINGS[column % len(HEADINGS)] + suffix for column in range(columns)])
    header_row_count = len(grid) - rows
    if names:
        for index, row in enumerate(grid):
            name = random.choice(list(SURNAMES)) + "".join(random.choice(list(SYLLABLES), 2))
            row.insert(0, "Name" if index < header_row_count else name)
    if merged:
        title = "Marks of the first term" if len(grid[0]) > 3 else "Marks"
        grid.insert(0, ["Class", title, *[""] * (len(grid[0]) - 2)])
        header_row_count += 1

    width, height = cell
    xs = 2 * height + width * np.arange(len(grid[0]) + 1)
    ys = 2 * height + height * np.arange(len(grid) + 1)
    page = _create_paper((ys[-1] + 2 * height, xs[-1] + 2 * height), paper, height)
    if dark:
        page[ys[0] : ys[header_row_count], xs[0] : xs[-1]] = 40, 60, 120
    missing_rules = missing_row_rule, missing_column_rule
    ruled_ys = ys[: len(ys) - unruled_rows]
    mask = _draw_rules(random, page.shape[:2], xs, ruled_ys, rules, missing_rules, broken, merged)
    if dotted:
        mask *= np.indices(mask.shape).sum(axis=0) % 7 < 3
    page *= 1 - rule_darkness * mask

    ink_color = INK_COLORS[random.integers(len(INK_COLORS))]
    centres = np.dstack(np.meshgrid(xs[:-1] + width / 2, ys[:-1] + height / 2))
    points = np.repeat(centres[:, :, None], 5, axis=2)  # each cell's centre, and its ink's corners
    for row, column in np.ndindex(centres.shape[:2]):
        text, (x, y) = grid[row][column], centres[row, column]
        if not text:
            continue
        if row < header_row_count or (names and column == 0):
            ink = render_print(text, round((0.34 if "\n" in text else 0.42) * height))
            color = (255, 255, 255) if dark and row < header_row_count else (20, 20, 20)
            x = (xs[1] + xs[-1]) / 2 if merged and (row, column) == (0, 1) else x
            x += _compute_alignment_offset(align or "center", width, ink)
        elif column - names == ones_column:
            ink, color = _render_with_tall_one(text[0], height, random), ink_color
            x += 0.2 * width - ink.shape[1] / 2
        else:
            ink = render_handwriting(text, round(random.uniform(0.52, 0.64) * height), random)
            color = ink_color
            if (x_scale := 0.88 * width / ink.shape[1]) < 1:
                ink = cv2.resize(ink, None, fx=x_scale, fy=1, interpolation=cv2.INTER_AREA)
            if alignment := "center" if column - names == fold_column else align:
                x += _compute_alignment_offset(alignment, width, ink)
            else:
                x += random.uniform(-0.35, 0.35) * (width - ink.shape[1])
            y += random.uniform(-0.07, 0.07) * height
            if random.random() < across:
                y += random.choice([-1, 1, 1]) * random.uniform(0.2, 0.3) * height
        points[row, column, 1:] = _blend_ink(page, ink, x, y, color)
    if fold_column is not None:
        _draw_fold(page, centres[0, fold_column + names, 0])

    photo, points = photograph_page(page, points, random, **camera)
    corners = points[:, :, 1:]
    ink_boxes = np.dstack([corners.min(axis=2), corners.max(axis=2)])
    return ComposedSheet(photo, grid, points[:, :, 0], ink_boxes)


def render_handwriting(text, height, random):
    """Render digits, points, commas and minus signs as ink intensities in 0..1."""
    parts = []
    for character in text:  # drawn 80 pixels high, with room below for a comma
        part = np.zeros((104, 44 if character == "-" else 20), np.uint8)
        if character.isdigit():
            digits = _load_digits_by_class()[int(character)]
            digit = cv2.resize(digits[random.integers(len(digits))], None, fx=4, fy=4)
            digit = cv2.erode(
                digit, np.ones((3, 3), np.uint8)
            )  # pen strokes are thinner than MNIST's
            digit = crop_to_ink(digit, 40)
            width = digit.shape[1]
            part = np.zeros((104, width), np.uint8)
            part[12:92] = cv2.resize(digit, (width, 80))
        elif character == "-":
            cv2.line(part, (4, 54), (38, int(random.integers(49, 57))), 255, 7)
        elif character == ",":
            cv2.line(part, (13, 82), (6, 100), 255, 7)
        else:
            cv2.circle(part, (10, 85), 6, 255, -1)
        parts += [part, np.zeros((104, random.integers(2, 14)), np.uint8)]
    line = np.hstack(parts[:-1]).astype(np.float32) / 255
    return cv2.resize(line, None, fx=height / 80, fy=height / 80, interpolation=cv2.INTER_AREA)


def render_print(text, size):
    """Render printed text, which may have several lines, as ink intensities in 0..1."""
    style = {"font": ImageFont.truetype(FONT, size), "align": "center"}
    box = ImageDraw.Draw(Image.new("L", (0, 0))).textbbox((0, 0), text, **style)
    left, top, right, bottom = map(round, box)
    image = Image.new("L", (right - left, bottom - top))
    ImageDraw.Draw(image).text((-left, -top), text, 255, **style)
    return np.asarray(image, np.float32) / 255


@cache
def _load_digits_by_class():
    """Return MNIST's test images by digit. The bundled model was not trained on them."""
    test = inkfit.load_data("mnist").test
    images = np.asarray(test.images).reshape(-1, 28, 28)
    return [images[test.labels == digit] for digit in range(10)]


def _sample_number(random, blanks, decimals, signs, point):
    if random.random() < blanks:
        return ""
    sign = "-" if random.random() < signs else ""
    fraction = f"{point}{random.integers(1, 10)}" if random.random() < decimals else ""
    return f"{sign}{random.integers(1, 10 if random.random() < 0.25 else 100)}{fraction}"


def _render_with_tall_one(digit, cell_height, random):
    """Render `digit` and then a straight 1, which is nearly as high as the cell."""
    first_digit = render_handwriting(digit, round(0.6 * cell_height), random)
    ink = np.pad(first_digit, ((0, 0), (0, cell_height // 4)))
    ink[:, -max(cell_height // 20, 1) :] = 1
    return ink


def _compute_alignment_offset(align, cell_width, ink):
    """Return the x offset of `ink` from the cell's centre."""
    direction = {"left": -1, "center": 0, "right": 1}[align]
    return direction * (0.88 * cell_width - ink.shape[1]) / 2


def _create_paper(shape, paper, row_height):
    """Return a float RGB page. Its pattern continues beyond the table, in step with the rows."""
    page = np.full((*shape, 3), 255, np.float32)
    if paper == "lined":
        page[::row_height] = 130, 160, 205
        page[:, 3 * row_height // 2] = 225, 120, 120  # the margin line
    elif paper == "squared":
        page[:: row_height // 2] = page[:, :: row_height // 2] = 150, 175, 205
    return page


def _draw_rules(random, shape, xs, ys, rules, missing_rules, broken, merged):
    """Return an (H, W, 1) mask that is 1 on the rules."""
    mask = np.zeros((*shape, 1), np.float32)
    thickness = max(round((ys[1] - ys[0]) / 30), 1)
    rule_ys, rule_xs = (
        [position for index, position in list(enumerate(positions))[visible] if index != missing]
        for positions, visible, missing in zip(
            (ys, xs), RULE_SLICES[rules], missing_rules, strict=True
        )
    )
    for y in rule_ys:
        mask[y : y + thickness, xs[0] : xs[-1] + thickness] = 1
    for x in rule_xs:
        top = ys[1] if merged and xs[1] < x < xs[-1] else ys[0]
        mask[top : ys[-1], x : x + thickness] = 1
    for _ in range(round(broken * len(xs) * len(ys))):
        gap = round(random.uniform(0.15, 0.7) * (ys[1] - ys[0]))
        x, y = random.integers(xs[0], xs[-1]), random.integers(ys[0], ys[-1])
        if random.random() < 0.5:
            mask[y : y + gap, random.choice(xs) + np.arange(thickness)] = 0
        else:
            mask[random.choice(ys) + np.arange(thickness), x : x + gap] = 0
    return mask


def _draw_fold(page, x):
    """Draw a vertical crease at `x` in place: a thin dark line, and a shadow to its right."""
    distances = np.arange(page.shape[1]) - x
    shadow = (distances > 0) * np.exp(-np.abs(distances) / 30)
    page *= (1 - 0.4 * np.exp(-(distances**2) / 2) - 0.12 * shadow)[:, None]


def _blend_ink(page, ink, x, y, color):
    """Blend `ink` into `page` in place, centred at (x, y). Return its bounding box's corners."""
    top, left = round(y - len(ink) / 2), round(x - ink.shape[1] / 2)
    part = page[top : top + len(ink), left : left + ink.shape[1]]
    target = color if min(color) == 255 else part * color / 255  # multiplied, so rules stay visible
    part += ink[..., None] * (target - part)
    x, y, width, height = cv2.boundingRect((ink > 0.2).view(np.uint8))
    return np.array([(0, 0), (width, 0), (width, height), (0, height)]) + np.array(
        [left + x, top + y]
    )
