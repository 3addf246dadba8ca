"""Classification metrics, and the confidence threshold below which a prediction is unsure."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from inkfit.i18n import Message
from inkfit.imaging.ops import Array


@dataclass(frozen=True, repr=False)
class Evaluation:
    """A model's predictions on labelled images. Every image counts once."""

    classes: tuple[str, ...]
    labels: Array  # (N,) indices into `classes`
    predicted: Array  # (N,)
    confidence: Array  # (N,) the probability of the predicted class
    margin: Array  # (N,) the label's logit minus the largest other logit; negative for an error
    learned: int | None = None  # how many of these images the model trained on; None if unknown
    held_out: "Evaluation | None" = None  # the run's own estimate, from images not trained on

    @classmethod
    def from_outputs(
        cls, classes: tuple[str, ...], labels: Array, probabilities: Array, logits: Array
    ) -> "Evaluation":
        cells, other_logits = (np.arange(len(labels)), labels), logits.copy()
        other_logits[cells] = -np.inf
        margin = logits[cells] - other_logits.max(axis=1)
        return cls(classes, labels, probabilities.argmax(axis=1), probabilities.max(axis=1), margin)

    @classmethod
    def from_batches(
        cls, classes: tuple[str, ...], labels: Array, outputs: Iterable[Sequence[Array]]
    ) -> "Evaluation":
        """As `from_outputs`, from a stream of each batch's probabilities and logits."""
        # Preallocated: small arrays kept between the large ones would fragment the heap.
        predicted, start = np.empty(len(labels), np.int64), 0
        confidence, margin = np.empty((2, len(labels)), np.float32)
        for probabilities, logits in outputs:
            rows = slice(start, start := start + len(logits))
            batch = cls.from_outputs(classes, labels[rows], probabilities, logits)
            predicted[rows], confidence[rows] = batch.predicted, batch.confidence
            margin[rows] = batch.margin
        return cls(classes, labels, predicted, confidence, margin)

    @property
    def count(self) -> int:
        return len(self.labels)

    @property
    def accuracy(self) -> float:
        return float(np.mean(self.labels == self.predicted))

    @property
    def interval(self) -> tuple[float, float]:
        """The accuracy's 95% Wilson interval."""
        z2_over_n = 1.96**2 / self.count
        center = (self.accuracy + z2_over_n / 2) / (1 + z2_over_n)
        variance = self.accuracy * (1 - self.accuracy) * z2_over_n + z2_over_n**2 / 4
        half_width = math.sqrt(variance) / (1 + z2_over_n)
        return max(center - half_width, 0), min(center + half_width, 1)

    @cached_property
    def confusion(self) -> Array:
        """Counts, with a row for each label and a column for each prediction."""
        size = len(self.classes)
        cells = np.bincount(self.labels * size + self.predicted, minlength=size * size)
        return cells.reshape(size, size)

    def confusion_rows(self) -> Iterator[Array]:
        """Yield the rows of `confusion` without allocating the whole matrix."""
        by_label = self.predicted[np.argsort(self.labels)]
        for predicted in np.split(by_label, self.support.cumsum()[:-1]):
            yield np.bincount(predicted, minlength=len(self.classes))

    @property
    def support(self) -> Array:
        """The image count of each class."""
        return np.bincount(self.labels, minlength=len(self.classes))

    @property
    def recall(self) -> Array:
        """By class; NaN for a class with no images."""
        return self._compute_class_accuracy(self.labels)

    @property
    def precision(self) -> Array:
        """By class; NaN for a class that was never predicted."""
        return self._compute_class_accuracy(self.predicted)

    def confusions(self, max_count: int = 5) -> list[tuple[str, str, int]]:
        """Return the most frequent errors as (label, prediction, count)."""
        pairs = np.stack([self.labels, self.predicted], axis=1)[self.labels != self.predicted]
        distinct, counts = np.unique(pairs, axis=0, return_counts=True)
        return [
            (self.classes[distinct[i, 0]], self.classes[distinct[i, 1]], int(counts[i]))
            for i in np.argsort(-counts, kind="stable")[:max_count]
        ]

    @property
    def note(self) -> Message | None:
        """A warning that the accuracy is optimistic, if the model trained on these images."""
        if not self.learned:
            return None
        counts = {"learned": self.learned, "count": self.count}
        if self.held_out is None:
            return Message("inference.overlap", **counts)
        return Message("inference.overlap_with_estimate", **counts, estimate=self.held_out.message)

    @property
    def message(self) -> Message:
        """The accuracy with its count and interval, followed by `note` if there is one."""
        score = self.format_score("inference.score")
        note = self.note
        return Message("inference.score_with_note", score=score, note=note) if note else score

    def format_score(self, code: str) -> Message:
        """Fill the template `code` with `accuracy`, `count`, and the interval's bounds."""
        low, high = self.interval
        return Message(code, accuracy=self.accuracy, count=self.count, low=low, high=high)

    def _compute_class_accuracy(self, groups: Array) -> Array:
        correct = np.bincount(groups, self.labels == self.predicted, len(self.classes))
        totals = np.bincount(groups, minlength=len(self.classes))
        return np.asarray(correct / np.where(totals, totals, np.nan))

    def __str__(self) -> str:
        return self.message

    def __repr__(self) -> str:
        return f"Evaluation({self})"


def compute_unsure_threshold(class_count: int) -> float:
    """Return the confidence two thirds of the way from a uniform prediction to 1."""
    return round(1 - (1 - 1 / class_count) / 3, 4)
