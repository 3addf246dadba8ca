"""Cropping images: to their ink, to tight 16x16 digits, and to the cells of sudoku photos."""

import csv
import zipfile

import cv2
import numpy as np

# Each grid's corners in tables.zip, clockwise from the top left. They are model-labelled.
SUDOKU_CORNERS = {
    1: [(152, 439), (854, 445), (863, 1160), (152, 1121)],
    2: [(52, 334), (868, 325), (879, 1139), (60, 1144)],
    3: [(49, 295), (907, 278), (909, 1121), (71, 1127)],
    4: [(19, 144), (930, 119), (938, 1160), (-8, 1119)],
    5: [(102, 165), (844, 147), (894, 898), (87, 913)],
    6: [(71, 154), (713, 135), (726, 767), (88, 778)],
    7: [(115, 306), (813, 305), (839, 1016), (97, 1021)],
    8: [(24, 62), (483, 56), (494, 447), (25, 461)],
    9: [(95, 13), (539, 18), (541, 461), (87, 467)],
    10: [(21, 28), (413, 36), (417, 428), (18, 427)],
    11: [(39, 11), (569, 16), (582, 458), (33, 475)],
}

_CELL_SIZE, _MARGIN = 64, 4  # pixels; the margin includes the full width of each cell border


def crop_to_ink(image, threshold=0):
    """Crop a light-on-dark image to the bounding box of the pixels above `threshold`."""
    left, top, width, height = cv2.boundingRect((image > threshold).view(np.uint8))
    return image[top : top + height, left : left + width]


def crop_digit_tightly(image):
    """Dilate an MNIST digit, crop it to a square around its ink and resize it to 16x16."""
    crop = crop_to_ink(cv2.dilate(image, np.ones((2, 2), np.uint8)))
    height, width = crop.shape
    pad_x, pad_y = (max(width, height) - side for side in (width, height))
    square = np.pad(crop, ((pad_y // 2, pad_y - pad_y // 2), (pad_x // 2, pad_x - pad_x // 2)))
    return cv2.resize(square, (16, 16), interpolation=cv2.INTER_AREA)


def extract_sudoku_cells(archive_path):
    """Yield each cell as an RGB image, with its digit or an empty string."""
    grid_end = 9 * _CELL_SIZE + _MARGIN
    target_corners = np.float32(
        [(_MARGIN, _MARGIN), (grid_end, _MARGIN), (grid_end, grid_end), (_MARGIN, grid_end)]
    )
    with zipfile.ZipFile(archive_path) as archive:
        paths = {name.rpartition("/")[2]: name for name in archive.namelist()}
        for number, corners in SUDOKU_CORNERS.items():
            content = np.frombuffer(archive.read(paths[f"sudoku-{number}.jpg"]), np.uint8)
            grid = cv2.warpPerspective(
                cv2.imdecode(content, cv2.IMREAD_COLOR_RGB),
                cv2.getPerspectiveTransform(np.float32(corners), target_corners),
                (grid_end + _MARGIN,) * 2,
                borderMode=cv2.BORDER_REPLICATE,
            )
            rows = csv.reader(archive.read(paths[f"sudoku-{number}.csv"]).decode().splitlines())
            for (row, column), label in np.ndenumerate(list(rows)):
                top, left, side = row * _CELL_SIZE, column * _CELL_SIZE, _CELL_SIZE + 2 * _MARGIN
                yield grid[top : top + side, left : left + side], str(label)
