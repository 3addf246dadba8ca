"""Tracing the skeleton of a rendered character into pen strokes."""

from collections import defaultdict
from itertools import combinations, pairwise

import cv2
import numpy as np
from skimage.morphology import skeletonize

_POINT_SPACING = 6  # pixels between a stroke's points
_DIRECTION_WINDOW = 10  # pixels over which a direction is estimated


def trace_strokes(ink):
    """Return the strokes of a binary image, each (K, 2) in x and y, directed down or right."""
    distances = cv2.distanceTransform(ink.view(np.uint8), cv2.DIST_L2, 3)
    pixels = set(map(tuple, np.argwhere(skeletonize(ink))[:, ::-1].tolist()))
    # Prune the spurs that thinning leaves in the corners of a stroke's outline.
    for path, (first, last) in _find_branches(pixels):
        path = path if first == 1 else path[::-1]
        if (
            min(first, last) == 1
            and max(first, last) > 2
            and len(path) < 1.5 * distances.T[path[-1]]
        ):
            pixels -= set(path[:-1])
    strokes = []
    for path in _merge_collinear_paths([path for path, _ in _find_branches(pixels)]):
        for part in _split_at_corners(np.array(path, np.int32)):
            part = part if (part[-1] - part[0]) @ (0.4, 1) >= 0 else part[::-1]
            indices = np.linspace(0, len(part) - 1, len(part) // _POINT_SPACING + 2)
            strokes.append(part[indices.round().astype(int)].astype(float))
    return strokes


def _find_branches(pixels):
    """Return the paths between endpoints and junctions, each with the degrees of its two ends."""

    def get_neighbors(x, y):
        orthogonal = [p for p in ((x + 1, y), (x - 1, y), (x, y + 1), (x, y - 1)) if p in pixels]
        corners = [(x + a, y + b) for a in (1, -1) for b in (1, -1)]
        return orthogonal + [
            (a, b) for a, b in corners if (a, b) in pixels and not {(a, y), (x, b)} & pixels
        ]

    neighbors, visited, branches = {pixel: get_neighbors(*pixel) for pixel in pixels}, set(), []
    for start in sorted(neighbors, key=lambda p: (len(neighbors[p]) == 2, p[::-1])):  # cycles last
        if not neighbors[start]:
            branches.append(([start, start], (0, 0)))
        for pixel in neighbors[start]:
            path = [start]
            while (path[-1], pixel) not in visited:
                visited |= {(path[-1], pixel), (pixel, path[-1])}
                path.append(pixel)
                if len(neighbors[pixel]) == 2:
                    pixel = next(
                        candidate for candidate in neighbors[pixel] if candidate != path[-2]
                    )
                else:
                    break
            if len(path) > 1:
                branches.append((path, (len(neighbors[start]), len(neighbors[path[-1]]))))
    return branches


def _merge_collinear_paths(paths):
    """Merge pairs of paths that continue nearly straight through a junction."""
    while True:
        paths_by_endpoint = defaultdict(list)
        for index, path in enumerate(paths):
            for candidate in path, path[::-1]:
                paths_by_endpoint[candidate[0]].append((index, candidate))
        pairs = [
            (
                _compute_direction(path_a) @ _compute_direction(path_b),
                first,
                second,
                path_a[:0:-1] + path_b,
            )
            for incident in paths_by_endpoint.values()
            for (first, path_a), (second, path_b) in combinations(incident, 2)
            if first != second
        ]
        if not pairs or (straightest := min(pairs))[0] > -0.7:
            return paths
        _, *merged_indices, merged = straightest
        paths = [merged, *(path for index, path in enumerate(paths) if index not in merged_indices)]


def _compute_direction(path):
    direction = np.subtract(path[min(_DIRECTION_WINDOW, len(path) - 1)], path[0])
    return direction / (np.linalg.norm(direction) + 1e-6)


def _split_at_corners(path):
    """Split `path` at each sharp turn."""
    indices = np.arange(_DIRECTION_WINDOW, len(path) - _DIRECTION_WINDOW)
    before, after = (
        path[indices] - path[indices - _DIRECTION_WINDOW],
        path[indices + _DIRECTION_WINDOW] - path[indices],
    )
    angles = np.abs(np.angle((after @ (1, 1j)) * (before @ (1, -1j))))
    corners = []
    for index in np.argsort(-angles, kind="stable")[: np.count_nonzero(angles > 1.15)]:
        if all(abs(indices[index] - corner) > _DIRECTION_WINDOW for corner in corners):
            corners.append(indices[index])
    return [path[start : end + 1] for start, end in pairwise([0, *sorted(corners), len(path)])]
