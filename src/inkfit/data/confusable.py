"""Detection of classes that have the same shape and differ only in size, position or colour."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from inkfit.data.dataset import Split
from inkfit.imaging.geometry import UnionFind
from inkfit.imaging.ops import Array, compute_hog_features
from inkfit.imaging.traits import MEASURES, TRAIT_BYTES

_MAX_SHAPE_DISTANCE = 0.08  # squared, between mean HOG features; 8 and 9 are at about twice this
_MIN_TRAIT_DISTANCE = 2  # the Mahalanobis distance between two classes' traits
_MIN_Z_SCORE = 5  # high, since thousands of pairs may be tested
_MAX_TESTED_GROUP_SIZE = 20  # further pairs within a larger group would add nothing

# Each trait column's measurement noise, as a standard deviation.
_TRAIT_NOISE = np.array([3, 3, 4, 4, 10, 10, 10, 10, 10, 10])
_PIXEL_SIZE_MEASURE = MEASURES["size"][1]


@dataclass(frozen=True)
class ConfusableGroup:
    """Classes of one shape, and the trait columns that separate them."""

    labels: tuple[int, ...]
    columns: tuple[int, ...]  # indices into the trait bytes

    @property
    def traits(self) -> list[str]:
        return [name for name in MEASURES if set(get_trait_columns([name])) & set(self.columns)]


def get_trait_columns(traits: Sequence[str]) -> tuple[int, ...]:
    return tuple(column for name in traits for measure in MEASURES[name] for column in measure)


def find_confusable_groups(split: Split) -> list[ConfusableGroup]:
    """Find the groups in a preprocessed `split` of framed ink with traits."""
    assert split.traits is not None
    labels = split.labels
    masks = {int(label): labels == label for label in np.unique(labels)}
    masks = {label: mask for label, mask in masks.items() if mask.sum() > 1}
    if len(masks) < 2:
        return []
    features, traits = compute_hog_features(split.array), split.traits.astype(float)
    sets = UnionFind(max(masks) + 1)
    groups: dict[int, ConfusableGroup] = {}  # by root label
    for pair in _find_same_shape_pairs(features, masks):
        roots = set(map(sets.find, pair))
        if len(roots) == 1 and len(groups[min(roots)].labels) > _MAX_TESTED_GROUP_SIZE:
            continue
        first, second = (masks[label] for label in pair)
        columns = _select_separating_measure(traits[first], traits[second])
        if not columns or _is_separable_by_shape(features[first], features[second]):
            continue
        merged = [groups.pop(root) for root in roots if root in groups]
        sets.union(*pair)
        groups[sets.find(pair[0])] = ConfusableGroup(
            tuple(sorted(set(pair).union(*(group.labels for group in merged)))),
            tuple(sorted(set(columns).union(*(group.columns for group in merged)))),
        )
    return list(groups.values())


def fit_traits(group: ConfusableGroup, traits: Array, labels: Array) -> tuple[Array, Array]:
    """Fit a linear discriminant for the group: weights (classes, TRAIT_BYTES) and biases."""
    columns = list(group.columns)
    samples = [traits[labels == label][:, columns].astype(float) for label in group.labels]
    means = np.stack([values.mean(0) for values in samples])
    covariance = _compute_pooled_covariance(samples, columns)
    directions = np.linalg.solve(covariance, (means - means.mean(0)).T).T
    weights = np.zeros((len(means), TRAIT_BYTES))
    weights[:, columns] = directions
    return weights, -(directions * (means + means.mean(0))).sum(1) / 2


def _find_same_shape_pairs(features: Array, masks: dict[int, Array]) -> list[list[int]]:
    """Find the pairs of labels whose mean features are close. `masks` selects each class."""
    means = np.stack([features[mask].mean(0) for mask in masks.values()])
    variances = [features[mask].var(0, ddof=1).sum() / mask.sum() for mask in masks.values()]
    norms = (means**2).sum(1) - np.array(variances)  # corrected for the sampling error of a mean
    distances = norms[:, None] + norms - 2 * means @ means.T
    is_close = np.triu(distances < _MAX_SHAPE_DISTANCE, 1)
    pairs: list[list[int]] = np.array(list(masks))[np.argwhere(is_close)].tolist()
    return pairs


def _select_separating_measure(first: Array, second: Array) -> tuple[int, ...] | None:
    """Select the columns that best separate two classes' traits, if any do so significantly."""
    threshold = max(_MIN_TRAIT_DISTANCE, _MIN_Z_SCORE * np.sqrt(1 / len(first) + 1 / len(second)))
    distances = {}
    for measure in (measure for measures in MEASURES.values() for measure in measures):
        columns = list(measure)
        difference = first[:, columns].mean(0) - second[:, columns].mean(0)
        covariance = _compute_pooled_covariance([first[:, columns], second[:, columns]], columns)
        if (distance := np.sqrt(difference @ np.linalg.solve(covariance, difference))) > threshold:
            distances[measure] = distance
    if len(distances) > 1:  # a size in pixels depends on the camera, so it is only a fallback
        distances.pop(_PIXEL_SIZE_MEASURE, None)
    return max(distances, key=distances.__getitem__, default=None)


def _compute_pooled_covariance(samples: list[Array], columns: list[int]) -> Array:
    residuals = np.concatenate([values - values.mean(0) for values in samples])
    pooled = residuals.T @ residuals / max(len(residuals) - len(samples), 1)
    covariance: Array = pooled + np.diag(_TRAIT_NOISE[columns] ** 2)
    return covariance


def _is_separable_by_shape(first: Array, second: Array) -> bool:
    """Whether leave-one-out kernel ridge regression separates two classes' HOG features.

    The bandwidth is fixed, so that a small consistent difference such as stroke weight is ignored.
    """
    features = np.concatenate([first, second])
    targets = np.repeat([1, -1], [len(first), len(second)])
    inverse = np.linalg.inv(np.exp(4 * (features @ features.T - 1)) + 0.3 * np.eye(len(features)))
    predictions = targets - inverse @ targets / inverse.diagonal()
    distance = ((first.mean(0) - second.mean(0)) ** 2).sum()
    return bool((predictions * targets > 0).mean() >= 0.85 and distance > _MAX_SHAPE_DISTANCE)
