"""Exact t-SNE (van der Maaten and Hinton, 2008) for a few hundred points.

scikit-learn has it too, but is optional, and takes longer to import than this takes to run.
"""

import numpy as np

from inkfit.imaging.ops import Array

_PERPLEXITY = 30  # the effective number of each point's neighbours
_STEP_COUNT, _EXAGGERATED_STEP_COUNT, _EXAGGERATION = 300, 60, 6


def compute_tsne(features: Array) -> Array:
    """Map `features`, (N, D), to points, (N, 2), that have the same nearest neighbours."""
    centered = np.nan_to_num(features.astype(np.float64), posinf=0, neginf=0)
    centered -= centered.mean(0)
    count = len(centered)
    if count < 2 or not centered.any():
        return np.zeros((count, 2))
    affinities = _compute_affinities(centered).astype(np.float32)
    # Starting from the principal components makes the map deterministic.
    components = np.linalg.svd(np.pad(centered, ((0, 0), (0, 1))), full_matrices=False)[0][:, :2]
    points = (1e-2 * components).astype(np.float32)
    velocity = np.zeros_like(points)
    for step in range(_STEP_COUNT):
        exaggeration = _EXAGGERATION if step < _EXAGGERATED_STEP_COUNT else 1
        kernel = 1 / (1 + _compute_squared_distances(points))  # Student's t: (N, N)
        np.fill_diagonal(kernel, 0)
        forces = (exaggeration * affinities - kernel / kernel.sum()) * kernel
        gradient = forces.sum(1, keepdims=True) * points - forces @ points
        velocity = 0.8 * velocity - count / _EXAGGERATION * gradient
        points += velocity
    return points


def _compute_affinities(features: Array) -> Array:
    """The symmetric probability that two points are neighbours: (N, N), with a sum of 1."""
    count = len(features)
    distances = _compute_squared_distances(features)
    distances /= distances.max()
    np.fill_diagonal(distances, 1e9)  # a point is not its own neighbour
    distances -= distances.min(1, keepdims=True)
    target_entropy = np.log(np.clip((count - 1) / 4, 1.5, _PERPLEXITY))
    # Bisect each row's log precision until its Gaussian has the target entropy.
    log_precision = np.full((count, 1), 8.0)
    for step_size in 8 / 2 ** np.arange(12):
        exponents = np.minimum(np.exp(log_precision) * distances, 60)
        weights = np.exp(-exponents)
        totals = weights.sum(1, keepdims=True)
        entropy = np.log(totals) + (weights * exponents).sum(1, keepdims=True) / totals
        log_precision += np.where(entropy > target_entropy, step_size, -step_size)
    conditional = np.where(exponents < 30, weights / totals, 0)  # denormal floats are slow
    affinities: Array = (conditional + conditional.T) / (2 * count)
    return affinities


def _compute_squared_distances(points: Array) -> Array:
    norms = (points**2).sum(1)
    distances: Array = np.maximum(norms[:, None] + norms - (2 * points) @ points.T, 0)
    return distances
