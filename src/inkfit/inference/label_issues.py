"""Finding samples whose labels are probably wrong.

A network memorises its training labels, wrong ones included, so its final predictions cannot check
them. Two scorers avoid that: `score_leave_one_out` for small data sets with usable features, and
`score_area_under_margin` for any run. A run stores their margins, and those of its held-out splits,
and `_rank_issues` orders them.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, get_args

import numpy as np

from inkfit.imaging.ops import Array
from inkfit.inference.metrics import Evaluation
from inkfit.inference.run import Run, resolve_run
from inkfit.io import StrPath

if TYPE_CHECKING:
    from inkfit.inference.model import Model

SplitName = Literal["train", "validation", "test"]

MAX_LEAVE_ONE_OUT_SAMPLES = 1200  # more take too long, and a short run does not memorise them
_RIDGE_PENALTY, _KERNEL_GAMMA, _LOGIT_SCALE = 0.3, 1.5, 5.0
_MAX_LEAVE_ONE_OUT_MARGIN = -1.5  # below it, a leave-one-out error is reported
# An error on a held-out sample is reported at this confidence, or below this margin, because
# calibration on a few samples never reaches that confidence.
_MIN_HELD_OUT_CONFIDENCE, _MAX_HELD_OUT_MARGIN = 0.9, -4.0
_MAX_REPORTED_ISSUES = 50  # for each entry of `Run.scores`


@dataclass(frozen=True)
class LabelIssue:
    name: str  # the file name, or #N for row N of an array
    split: SplitName
    row: int  # the index in that split as loaded
    label: str
    likely: str  # the predicted class
    margin: float  # the label's logit minus the highest other logit


def suspected_labels(
    run: "StrPath | Run | Model", split: SplitName = "train", count: int = 50
) -> list[LabelIssue]:
    """The `count` labels of `split` with the lowest margins, the lowest first.

    `train` includes any samples that inkfit held out of it.
    """
    return _rank_issues(resolve_run(run), [split], count, likely_only=False)[:count]


def labels_to_check(run: "StrPath | Run | Model") -> list[LabelIssue]:
    """The labels in any split that are probably wrong, the lowest margin first."""
    return _rank_issues(
        resolve_run(run), get_args(SplitName), _MAX_REPORTED_ISSUES, likely_only=True
    )


def _rank_issues(
    run: Run, splits: Iterable[SplitName], max_count: int, likely_only: bool
) -> list[LabelIssue]:
    """Sort by margin up to `max_count` samples from each entry of `run.scores` for `splits`."""
    issues, score_names = [], _get_score_names(run)
    for split in splits:
        for name in score_names[split]:
            scores = run.scores[name]
            evaluation = scores.evaluation
            order = np.argsort(evaluation.margin, kind="stable")
            if likely_only:
                order = order[_is_likely_mislabeled(evaluation, name)[order]]
            issues += [
                LabelIssue(
                    scores.get_name(index),
                    split,
                    int(scores.rows[index]),
                    evaluation.classes[evaluation.labels[index]],
                    evaluation.classes[evaluation.predicted[index]],
                    float(evaluation.margin[index]),
                )
                for index in order[:max_count]
            ]
    return sorted(issues, key=lambda issue: issue.margin)


def _get_score_names(run: Run) -> dict[SplitName, list[str]]:
    """The keys of `run.scores` that cover each split."""
    scored_on, scores = run.summary.scored_on, run.scores
    train_names = ["train", "eval"] if scored_on == "held-out" else ["train"]
    return {
        "train": ["left_out"] if "left_out" in scores else train_names,
        "validation": ["validation"] if "validation" in scores else [],
        "test": ["eval"] if scored_on == "test" else [],
    }


def _is_likely_mislabeled(evaluation: Evaluation, score_name: str) -> Array:
    mask: Array = evaluation.predicted != evaluation.labels
    if score_name == "left_out":
        mask &= evaluation.margin < _MAX_LEAVE_ONE_OUT_MARGIN
    elif score_name != "train":
        is_confident = evaluation.confidence >= _MIN_HELD_OUT_CONFIDENCE
        mask &= is_confident | (evaluation.margin < _MAX_HELD_OUT_MARGIN)
    return mask


def score_area_under_margin(
    classes: tuple[str, ...],
    labels: Array,
    counts: Array,
    margin_sums: Array,
    top_other_classes: Array,
) -> tuple[Array, Evaluation]:
    """The indices of the samples with a nonzero count, and predictions from their mean margins.

    A network fits a wrong label late, if at all, so the mean margin over training reveals it
    better than the final prediction does (Pleiss et al., "area under the margin").
    """
    indices = np.flatnonzero(counts)
    margins, labels = margin_sums[indices] / counts[indices], labels[indices]
    predicted = np.where(margins < 0, top_other_classes[indices], labels)
    confidence = 1 / (1 + np.exp(-abs(margins)))
    return indices, Evaluation(classes, labels, predicted, confidence, margins)


def score_leave_one_out(
    classes: tuple[str, ...],
    labels: Array,
    features: Array,
    duplicate_groups: Array,
    confusable_labels: Iterable[Sequence[int]],
) -> Evaluation:
    """Predict each sample by kernel ridge regression on all samples outside its duplicate group.

    `features`, (N, features), must not have been trained on these labels.
    """
    features = (features - features.mean(0)).astype(np.float32)
    features /= np.linalg.norm(features, axis=1, keepdims=True).clip(min=1e-12)
    kernel = np.exp(_KERNEL_GAMMA * (features @ features.T - 1))
    targets = (labels[:, None] == np.arange(len(classes))).astype(np.float32)
    logits = _LOGIT_SCALE * fit_kernel_ridge(kernel, targets, duplicate_groups, _RIDGE_PENALTY)[1]
    for group in confusable_labels:  # shape cannot separate these classes, so pool their scores
        members = np.flatnonzero(np.isin(labels, group))
        logits[members, labels[members]] = logits[members][:, group].clip(min=0).sum(1) + 1e-3
    unverifiable = np.flatnonzero(is_only_group_of_class(labels, duplicate_groups))
    logits[unverifiable, labels[unverifiable]] = logits[unverifiable].max(1) + 1e-3
    probabilities = np.exp(logits - logits.max(1, keepdims=True))
    probabilities /= probabilities.sum(1, keepdims=True)
    return Evaluation.from_outputs(classes, labels, probabilities, logits)


def fit_kernel_ridge(
    kernel: Array, targets: Array, groups: Array, penalty: float
) -> tuple[Array, Array]:
    """The dual coefficients, and each sample's scores with its group left out: both (N, classes).

    `groups` has one number for each sample, which duplicates and the frames of a burst share.
    """
    inverse = np.linalg.inv(kernel + penalty * np.eye(len(kernel), dtype=kernel.dtype))
    duals = inverse @ targets
    residuals = duals / inverse.diagonal()[:, None]
    for group in np.flatnonzero(np.bincount(groups) > 1):
        indices = np.flatnonzero(groups == group)
        residuals[indices] = np.linalg.solve(inverse[np.ix_(indices, indices)], duals[indices])
    return duals, targets - residuals


def is_only_group_of_class(labels: Array, groups: Array) -> Array:
    """A mask of the samples whose class has no other group, and so nothing to predict them from."""
    group_labels = np.unique(np.stack([labels, groups]), axis=1)[0]
    mask: Array = np.bincount(group_labels)[labels] == 1
    return mask
