"""Stratified splits, and the duplicate detection that keeps copies of an image in one split.

A `groups` array holds, for each image, the index of the first image of its group.
"""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain

import cv2
import numpy as np

from inkfit.data.dataset import Split
from inkfit.errors import ImageError
from inkfit.imaging.decode import ImageLike, decode_image
from inkfit.imaging.geometry import UnionFind
from inkfit.imaging.ops import Array, normalize_rows, to_grey
from inkfit.imaging.parallel import map_images
from inkfit.imaging.transforms import InkTransform, Transform
from inkfit.inference.run import SIGNATURE_SIZE

_THUMBNAIL_SIDE = 12
_FRAMED_WEIGHT = 0.2  # re-saving an image can move its framed symbol by a pixel

# Fractions of the median distance between images. Distinct photos are rarely within 0.35.
_NEAR_DISTANCE = 0.12
_IDENTICAL_DISTANCE = 0.02  # closer images are duplicates in any neighbourhood
# A duplicate is this much closer to its original than to its neighbour of rank _NEIGHBOR_RANK.
_MAX_DISTANCE_RATIO, _NEIGHBOR_RANK = 0.25, 8

_BLOCK_SIZE = 1024
_PROBED_CELLS = 3

_BURST_PATTERN = re.compile(r"(.*)\.frame-\d+[^./]*\.\w+")


def split_stratified_groups(labels: Array, groups: Array, fraction: float, seed: int) -> Array:
    """Mask `fraction` of each class. Groups stay whole, and each class keeps an unmasked image."""
    _, first_indices, group_indices, sizes = np.unique(groups, True, True, True)
    group_labels = labels[first_indices]
    is_majority = 2 * sizes > np.bincount(labels)[group_labels]
    order = np.random.default_rng(seed).permutation(len(sizes))
    # Sort by class, shuffled within it. A group with most of its class's images comes last.
    sort_keys: Array = 2 * group_labels + is_majority
    order = order[np.argsort(sort_keys[order], kind="stable")]
    sorted_labels = group_labels[order]
    counts = np.bincount(sorted_labels)
    # Even a small class contributes one group, so that its recall is defined.
    rounded: Array = np.rint(counts * fraction)
    quotas = rounded.clip(int(fraction > 0), counts - 1)
    is_selected = np.zeros(len(sizes), bool)
    is_selected[order] = _rank_within_class(sorted_labels) < quotas[sorted_labels]
    mask: Array = is_selected[group_indices]
    emptied = np.setdiff1d(labels, labels[~mask])  # by duplicates that have different labels
    mask[np.isin(groups, groups[np.isin(labels, emptied)])] = False
    return mask


def sample_per_class(labels: Array, max_count: int, seed: int) -> Array:
    """Sample the indices of up to `max_count` images of each class, sorted by class."""
    order = np.random.default_rng(seed).permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    indices: Array = order[_rank_within_class(labels[order]) < max_count]
    return indices


def _rank_within_class(sorted_labels: Array) -> Array:
    """Return each label's index among the labels of its class."""
    counts = np.bincount(sorted_labels)
    ranks: Array = np.arange(len(sorted_labels)) - (np.cumsum(counts) - counts)[sorted_labels]
    return ranks


def group_duplicates(*splits: Split) -> Array:
    """Group the identical images in the concatenation of the preprocessed `splits`."""
    checksums = np.concatenate([split.checksums for split in splits])
    _, first_indices, inverse = np.unique(checksums, return_index=True, return_inverse=True)
    groups: Array = first_indices[inverse]
    return groups


def group_near_duplicates(thumbnails: Array, groups: Array) -> Array:
    """Merge the `groups` whose thumbnails are nearly equal."""
    left, right = thumbnails[np.random.default_rng(0).integers(len(thumbnails), size=(2, 500))]
    radius = _NEAR_DISTANCE * np.median(np.linalg.norm(left - right, axis=1))
    principal_axis = np.linalg.svd(left - left.mean(0), full_matrices=False)[2][0]
    order = np.argsort(thumbnails @ principal_axis)

    def find_pairs() -> Iterator[list[int]]:
        # Near duplicates are close on any axis, so a block is compared only with the next one.
        for start in range(0, len(order), _BLOCK_SIZE):
            indices = order[start : start + 2 * _BLOCK_SIZE]
            block = thumbnails[indices]
            norms = (block**2).sum(1)
            squared_distances = (
                norms[:_BLOCK_SIZE, None] + norms - 2 * block[:_BLOCK_SIZE] @ block.T
            )
            is_near = np.triu(squared_distances < radius**2, 1)
            is_near &= is_near.cumsum(1) <= 8  # enough edges to connect a group of any size
            yield from indices[np.argwhere(is_near)].tolist()

    return _merge_groups(groups, find_pairs())


def group_bursts(names: Sequence[str], groups: Array) -> Array:
    """Merge the `groups` of one burst's frames, such as NAME.frame-1.jpg and NAME.frame-2.jpg."""
    first_indices: dict[str, int] = {}
    pairs = [
        (first_indices.setdefault(match[1], index), index)
        for index, name in enumerate(names)
        if (match := _BURST_PATTERN.fullmatch(name))
    ]
    return _merge_groups(groups, pairs) if pairs else groups


def _merge_groups(groups: Array, pairs: Iterable[Sequence[int]]) -> Array:
    """Merge the groups of each pair of image indices."""
    sets = UnionFind(len(groups))
    existing = ((first, index) for index, first in enumerate(groups.tolist()) if first != index)
    for pair in chain(existing, pairs):
        sets.union(*sorted(map(sets.find, pair)))  # the lowest index stays the root
    return np.array([sets.find(index) for index in range(len(groups))])


def compute_thumbnails(preprocessed: Split, raw: Split, transform: Transform) -> Array:
    """Compute (N, D) vectors that barely change when an image is re-saved, resized or brightened.

    For ink, they combine the whole image in `raw` with the framed symbol in `preprocessed`.
    """
    thumbnails = normalize_rows(_shrink_images(preprocessed.array))
    if not isinstance(transform, InkTransform):
        return thumbnails
    rows = np.searchsorted(raw.source_indices, preprocessed.source_indices)
    images = replace(raw, tensors=None).take(rows).images
    if isinstance(images, np.ndarray) and images.shape[3] == 1:
        is_unchanged = np.array_equal(images, preprocessed.array)
        unframed = thumbnails if is_unchanged else normalize_rows(_shrink_images(images))
    else:
        blank = np.zeros(_THUMBNAIL_SIDE**2, np.float32)
        results = map_images(_decode_thumbnail, images)
        vectors = [blank if isinstance(result, ImageError) else result for result in results]
        unframed = normalize_rows(np.stack(vectors))
    return np.concatenate([unframed, _FRAMED_WEIGHT * thumbnails], axis=1)


def _decode_thumbnail(image: ImageLike) -> Array:
    return _shrink_image(to_grey(decode_image(image, 4 * _THUMBNAIL_SIDE).pixels))


def _shrink_images(images: Array) -> Array:
    """Shrink (N, H, W, C) images. Shrinking is linear, so for small ones it is a matrix product."""
    height, width, channels = images.shape[1:]
    if channels == 3 or height * width > min(len(images), 1024):
        return np.stack([_shrink_image(image) for image in images])
    basis = np.eye(height * width, dtype=np.float32).reshape(-1, height, width)
    matrix = np.stack([_shrink_image(image) for image in basis])
    blocks = np.split(images[..., 0], range(_BLOCK_SIZE, len(images), _BLOCK_SIZE))
    return np.concatenate([block.reshape(len(block), -1) @ matrix for block in blocks])


def _shrink_image(image: Array) -> Array:
    """Downsample `image` to a zero-mean vector."""
    image = image if image.ndim == 2 or image.shape[2] == 3 else image[..., 0]
    size = (2 * _THUMBNAIL_SIDE, 2 * _THUMBNAIL_SIDE)
    resized = cv2.resize(image.astype(np.float32), size, interpolation=cv2.INTER_AREA)
    values: Array = cv2.pyrDown(resized).ravel()
    values -= values.mean()
    return values


def project_signatures(thumbnails: Array) -> Array:
    """Project randomly, which preserves distances but keeps too few values to restore an image."""
    # Runs store signatures, and only RandomState's stream is the same in every NumPy release.
    matrix = np.random.RandomState(0).standard_normal((thumbnails.shape[1], SIGNATURE_SIZE))
    signatures: Array = (thumbnails @ matrix.astype(np.float32)).astype(np.float16)
    return signatures


def find_originals(
    queries: Array, references: Array, tolerance: float = 1.0, is_strict: bool = False
) -> Array:
    """For each query vector, find the index of the reference that it nearly duplicates, or -1.

    Simple symbols such as 1 are close without being duplicates, so the distance must also be small
    relative to the distance to other neighbours. `tolerance` scales the thresholds.
    `is_strict` trades a few missed duplicates for fewer false ones, which suits a warning.
    """
    originals = np.full(len(queries), -1)
    if not len(queries) or not len(references):
        return originals
    queries, references = (np.asarray(array, np.float32) for array in (queries, references))
    random = np.random.default_rng(0)
    differences = random.choice(queries, 500) - random.choice(references, 500)
    median = np.median(np.linalg.norm(differences, axis=1))
    indices, distances = _search_neighbors(queries, references)
    neighbor_distances = distances[:, _NEIGHBOR_RANK].copy()
    # Few references overstate the spacing of similar symbols, so the queries measure it too.
    is_candidate = distances[:, 0] < tolerance * _NEAR_DISTANCE * median
    if is_strict and is_candidate.any():
        query_distances = _search_neighbors(queries[is_candidate], queries)[1][:, _NEIGHBOR_RANK]
        neighbor_distances[is_candidate] = query_distances.clip(
            max=neighbor_distances[is_candidate]
        )
    local_limit = _MAX_DISTANCE_RATIO * neighbor_distances
    limit = tolerance * np.clip(local_limit, _IDENTICAL_DISTANCE * median, _NEAR_DISTANCE * median)
    return np.where(distances[:, 0] < limit, indices, originals)


def _search_neighbors(queries: Array, references: Array) -> tuple[Array, Array]:
    """Find each query's nearest reference, and the sorted distances to the rank + 1 nearest.

    An inverted-file index of sqrt(N) cells makes the cost N**1.5 rather than N**2.
    """
    count, cell_count = _NEIGHBOR_RANK + 1, math.isqrt(len(references))
    cell_count = cell_count if len(references) > _BLOCK_SIZE else 1
    centroids = np.random.default_rng(0).choice(references, cell_count, replace=False)
    cells = _find_nearest(references, centroids, 1)[0][:, 0]
    probes = _find_nearest(queries, centroids, _PROBED_CELLS)[0]
    indices = np.zeros((*probes.shape, count), int)
    distances = np.full((*probes.shape, count), np.inf)
    for cell in np.unique(cells):
        members, (rows, slots) = np.flatnonzero(cells == cell), np.nonzero(probes == cell)
        if len(rows):
            nearest, squared = _find_nearest(queries[rows], references[members], count)
            indices[rows, slots, : nearest.shape[1]] = members[nearest]
            distances[rows, slots, : nearest.shape[1]] = np.sqrt(squared)
    indices, distances = indices.reshape(len(queries), -1), distances.reshape(len(queries), -1)
    return indices[np.arange(len(queries)), distances.argmin(1)], np.sort(distances)[:, :count]


def _find_nearest(queries: Array, references: Array, count: int) -> tuple[Array, Array]:
    """Find the indices and squared distances of the `count` nearest references, unsorted."""
    count, norms = min(count, len(references)), (references**2).sum(1)
    indices, distances = [], []
    for start in range(0, len(queries), _BLOCK_SIZE):
        block = queries[start : start + _BLOCK_SIZE]
        partial = norms - 2 * block @ references.T
        if count == 1:
            indices.append(partial.argmin(1, keepdims=True))
        else:
            indices.append(np.argpartition(partial, count - 1)[:, :count].copy())
        distances.append(np.take_along_axis(partial, indices[-1], 1) + (block**2).sum(1)[:, None])
    return np.concatenate(indices), np.concatenate(distances).clip(min=0)
