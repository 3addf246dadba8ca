"""Deciding between numbers of one length by the shapes of their separate digits.

The bundled digit model gives one opinion, and the writer's other digits give another: a 4 that
resembles a 9 still resembles that writer's other 4s more.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache

import numpy as np

from inkfit.imaging.ops import Array, compute_hog_features, label_regions
from inkfit.imaging.parallel import map_parallel
from inkfit.imaging.transforms import InkTransform
from inkfit.inference.runtime import DIGITS_FILE, OnnxRuntime
from inkfit.ocr.document import TextCrop
from inkfit.ocr.readers.hypotheses import Hypothesis

_MIN_DIGIT_HEIGHT = 0.5  # of the crop's
_MIN_RIVAL_SHARE = 1e-3  # of the best number's likelihood; below it, the digits are not in doubt
_MIN_EXAMPLE_SHARE = 0.9
_DIGIT_MODEL_WEIGHT, _DIGIT_MODEL_FLOOR = 0.8, 0.003

_NEIGHBOUR_COUNT = 3
_MIN_EXAMPLES, _MAX_EXAMPLES = 60, 2000
_USUAL_CONFUSION = 0.04  # the fraction of one writer's examples that are nearest to another digit
_SIMILARITY_SCALE = 0.012  # a difference of this much makes a digit e times less likely
_MAX_PENALTY = 5


class WriterModel:
    """The HOG features of the digits in a table's clearest numbers."""

    def __init__(self, features: Array, digits: Array, owners: Array) -> None:
        self._features, self._digits, self._owners = features, digits, owners
        self._trust = 0.0  # 1 for one consistent hand, and 0 for a mix of many
        if len(digits) >= _MIN_EXAMPLES:
            similarities: Array = features @ features.T - np.eye(len(digits))
            confusion = float(np.mean(digits[similarities.argmax(1)] != digits))
            self._trust = min(max(2 - confusion / _USUAL_CONFUSION, 0), 1)

    def score(self, features: Array, owner: int) -> Array:
        """The log-likelihood of each digit, (N, 10), by the examples of other cells."""
        if not self._trust:
            return np.zeros((len(features), 10))
        similarities: Array = features @ self._features.T
        means = np.full((len(features), 10), np.nan)
        for digit in range(10):
            is_example = (self._digits == digit) & (self._owners != owner)
            if is_example.sum() >= _NEIGHBOUR_COUNT:
                nearest = np.sort(similarities[:, is_example])[:, -_NEIGHBOUR_COUNT:]
                means[:, digit] = nearest.mean(axis=1)
        penalties: Array = (np.nanmax(means, axis=1, keepdims=True) - means) / _SIMILARITY_SCALE
        scores: Array = -self._trust * np.nan_to_num(penalties, nan=1).clip(max=_MAX_PENALTY)
        return scores


def rescore_digits(
    crops: Sequence[TextCrop], hypotheses: Sequence[list[Hypothesis]]
) -> list[list[Hypothesis]]:
    """Redistribute the likelihood among each crop's numbers that have as many digits as its ink."""
    frames, rivals = {}, {}
    for index, (crop, cell) in enumerate(zip(crops, hypotheses, strict=True)):
        numbers = [h for h in cell if h.kind == "numbers" and not h.is_corrected]
        if crop.ink is None or not numbers or not len(images := _split_digits(crop.ink)):
            continue
        if matches := [h for h in numbers if len(_get_digits(h)) == len(images)]:
            frames[index], rivals[index] = _get_transform().frame_batch(images), matches
    features = {index: compute_hog_features(images) for index, images in frames.items()}

    examples = [
        (row, digit, index)
        for index, matches in rivals.items()
        if (best := max(matches, key=_get_likelihood)).likelihood
        > _MIN_EXAMPLE_SHARE * sum(map(_get_likelihood, hypotheses[index]))
        for row, digit in zip(features[index], _get_digits(best), strict=True)
    ][:_MAX_EXAMPLES]
    writer = WriterModel(*(np.array([example[part] for example in examples]) for part in range(3)))

    def rescore_crop(index: int) -> list[Hypothesis]:
        matches = rivals.get(index, [])
        totals: dict[tuple[int, ...], float] = defaultdict(float)
        for hypothesis in matches:
            totals[_get_digits(hypothesis)] += hypothesis.likelihood
        if sum(total > _MIN_RIVAL_SHARE * max(totals.values()) for total in totals.values()) < 2:
            return hypotheses[index]
        probabilities: Array = _load_digit_model().run(frames[index]).probabilities
        scores: Array = _DIGIT_MODEL_WEIGHT * np.log(probabilities + _DIGIT_MODEL_FLOOR)
        scores = scores + writer.score(features[index], index)
        factors = {key: float(np.exp(scores[range(len(key)), key].sum())) for key in totals}
        scale = sum(totals.values()) / sum(totals[key] * factors[key] for key in totals)
        return [h for h in hypotheses[index] if h not in matches] + [
            h._replace(likelihood=h.likelihood * factors[_get_digits(h)] * scale) for h in matches
        ]

    return list(map_parallel(rescore_crop, range(len(crops))))


def _get_likelihood(hypothesis: Hypothesis) -> float:
    return hypothesis.likelihood


def _get_digits(hypothesis: Hypothesis) -> tuple[int, ...]:
    return tuple(int(character) for character in hypothesis.text if character.isdecimal())


def _split_digits(ink: Array) -> Array:
    """Each tall component with the fragments above it, from the left: (N, H, W)."""
    _, labels, statistics, centres = label_regions(ink > 50)
    left, top, width, height = statistics[1:, :4].T
    tall = np.flatnonzero(height > _MIN_DIGIT_HEIGHT * len(ink))
    images = []
    for index in tall[np.argsort(centres[1:, 0][tall])]:
        overlaps = np.minimum(left + width, left[index] + width[index]) - np.maximum(
            left, left[index]
        )
        # Such as the bar of a 5. A point is lower, and a sign does not overlap.
        is_own = (overlaps > 0) & (top < len(ink) / 3) & (height <= _MIN_DIGIT_HEIGHT * len(ink))
        is_own[index] = True
        images.append(ink * np.append(False, is_own)[labels])
    return np.array(images)


def _get_transform() -> InkTransform:
    transform = _load_digit_model().metadata.transform
    assert isinstance(transform, InkTransform)
    return transform


@cache
def _load_digit_model() -> OnnxRuntime:
    return OnnxRuntime(DIGITS_FILE)
