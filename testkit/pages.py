"""Synthetic page photos, composed from images of single symbols."""

import cv2
import numpy as np


def compose_page(images, columns, seed, cell_size=100):
    """Arrange dark-on-white images in rows, then rotate the page and apply uneven illumination.

    Return the page and the centre of each image on it.
    """
    random = np.random.default_rng(seed)
    rows = -(-len(images) // columns)
    page = np.full(
        (int(1.4 * cell_size * (rows + 1.5)), cell_size * (columns + 3), 3), 255, np.uint8
    )
    centers = []
    for index, image in enumerate(images):
        rgb = image if image.ndim == 3 else np.dstack([image] * 3)
        left, top, width, height = cv2.boundingRect((rgb.min(axis=2) < 200).view(np.uint8))
        ink = rgb[top : top + height, left : left + width]
        if index % columns == 0:
            x = cell_size
        y = (
            int(1.4 * cell_size * (index // columns + 1.2) + random.normal(0, cell_size / 25))
            - height // 2
        )
        page[y : y + height, x : x + width] = ink
        # Use the centroid: a speck on the scan can move the crop's centre off the symbol.
        centroid_y, centroid_x = np.argwhere(ink.min(axis=2) < 200).mean(axis=0)
        centers.append((x + centroid_x, y + centroid_y, 1))
        x += width + int(random.uniform(0.12, 0.35) * cell_size)
    size = page.shape[1::-1]
    rotation = cv2.getRotationMatrix2D((size[0] / 2, size[1] / 2), random.uniform(-3, 3), 1)
    page = cv2.warpAffine(page, rotation, size, borderValue=(255, 255, 255))
    illumination = cv2.resize(
        random.uniform(0.5, 0.95, (3, 3)), size, interpolation=cv2.INTER_LINEAR
    )
    shadow = (
        np.arange(size[0]) + 0.4 * np.arange(size[1])[:, None] > random.uniform(0.3, 0.9) * size[0]
    )
    illumination *= cv2.GaussianBlur(1 - 0.3 * shadow, (0, 0), 8)
    photo = page * illumination[..., None] * (1, 0.98, 0.93) + random.normal(
        0, 2.5, (*illumination.shape, 1)
    )
    return photo.clip(0, 255).astype(np.uint8), np.array(centers) @ rotation.T


def count_correct_symbols(page, centers, labels):
    """Count the correctly labelled boxes that contain one centre, minus those that contain none."""
    correct_count = 0
    for symbol in page.symbols:
        inside = np.flatnonzero(
            ((centers >= symbol.box[:2]) & (centers <= symbol.box[2:])).all(axis=1)
        )
        correct_count += (
            -1 if not len(inside) else len(inside) == 1 and symbol.label == labels[inside[0]]
        )
    return correct_count
