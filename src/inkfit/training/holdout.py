"""Dividing the data into the splits for training, scoring, early stopping and calibration."""

from typing import NamedTuple

import numpy as np

from inkfit.config import Recipe
from inkfit.data.dataset import Dataset, Split
from inkfit.data.splits import split_stratified_groups
from inkfit.errors import DataError
from inkfit.i18n import Message
from inkfit.imaging.ops import Array
from inkfit.training.lineage import TrainingRecord

_VALIDATION_FRACTION = 0.1
_MAX_HOLDOUT_SIZE = 10_000
_MAX_CALIBRATION_SIZE = 1000
_MIN_SPLITTABLE_SIZE = 20  # a truth table needs all of its rows for training
# Wrongly excluding an image from the held-out split costs less than missing a duplicate.
_HOLDOUT_TOLERANCE = 1.8


class PreprocessedData(NamedTuple):
    dataset: Dataset
    duplicate_groups: Array
    signatures: dict[str, Array]  # by split name; empty for tabular data


class SplitSelection(NamedTuple):
    """Fields of `TrainingPlan`, which describes them."""

    train_indices: Array
    eval_split: Split
    scored_on: str
    note: Message | None  # about images that the starting model was trained on
    validation_split: Split | None = None
    validation_indices: Array = np.arange(0)
    calibration_split: Split | None = None
    calibration_indices: Array = np.arange(0)


def select_splits(data: PreprocessedData, recipe: Recipe, record: TrainingRecord) -> SplitSelection:
    """Select every split of a run. `record` has the starting model's training images."""
    if (test := data.dataset.test) is not None:
        selection = _select_test_images(data, test, record)
    else:
        selection = _hold_out_eval_split(data, recipe, record)
    if recipe.scoring.early_stopping and recipe.length.epochs:
        selection = _add_validation_split(data, selection, recipe.sampling.seed)
    if recipe.scoring.calibration:
        selection = _add_calibration_split(data, selection, recipe)
    return selection


def assign_folds(labels: Array, groups: Array, fold_count: int, seed: int) -> Array:
    """Assign each image to one of `fold_count` stratified folds. Groups stay whole."""
    _, first_indices, group_indices, sizes = np.unique(groups, True, True, True)
    if len(sizes) < fold_count:
        raise DataError("training.too_many_folds", folds=fold_count, count=len(sizes))
    group_labels = labels[first_indices]
    order = np.random.default_rng(seed).permutation(len(sizes))
    order = order[np.lexsort((-sizes[order], group_labels[order]))]  # by class, largest first
    class_counts = np.zeros((labels.max() + 1, fold_count), int)
    fold_sizes, group_folds = np.zeros(fold_count, int), np.zeros(len(sizes), int)
    for group in order:
        # The fold with the fewest images of this class and, among those, the smallest.
        fold = np.lexsort((fold_sizes, class_counts[group_labels[group]]))[0]
        group_folds[group] = fold
        class_counts[group_labels[group], fold] += sizes[group]
        fold_sizes[fold] += sizes[group]
    folds: Array = group_folds[group_indices]
    return folds


def _select_test_images(
    data: PreprocessedData, test: Split, record: TrainingRecord
) -> SplitSelection:
    """Score on the `test` images that are not in `record` or, if there are none, on all."""
    indices = np.arange(len(data.dataset.train))
    is_seen = record.match_images(test, data.signatures.get("test"), tolerance=1.0)
    counts = {"seen": int(is_seen.sum()), "total": len(test)}
    if not is_seen.any():
        return SplitSelection(indices, test, "test", None)
    if is_seen.all():
        note = Message("training.seen_test_images.all", **counts)
        return SplitSelection(indices, test, "test", note)
    note = Message("training.seen_test_images.some", **counts)
    return SplitSelection(indices, test.take(np.flatnonzero(~is_seen)), "test", note)


def _hold_out_eval_split(
    data: PreprocessedData, recipe: Recipe, record: TrainingRecord
) -> SplitSelection:
    """Score on a fold or a fraction of the training images that are not in `record`."""
    train, groups = data.dataset.train, data.duplicate_groups
    indices, scoring, seed = np.arange(len(train)), recipe.scoring, recipe.sampling.seed
    is_seen = record.match_images(train, data.signatures.get("train"), _HOLDOUT_TOLERANCE)
    is_seen = np.isin(groups, groups[is_seen])
    unseen = np.flatnonzero(~is_seen)
    if scoring.folds:
        folds = assign_folds(train.labels[unseen], groups[unseen], scoring.folds, seed)
        held_out = unseen[folds == scoring.fold]
    elif not recipe.length.epochs:  # nothing is trained, so no image needs to be reserved
        held_out = unseen if is_seen.any() else unseen[:0]
    else:
        held_out = _sample_holdout(data, unseen, scoring.holdout, seed)
    note = None
    if is_seen.any():
        outcome = "others_held_out" if len(held_out) else "none_held_out"
        note = Message(f"training.seen_images.{outcome}", seen=int(is_seen.sum()), total=len(train))
    if not len(held_out):
        return SplitSelection(indices, train, "train", note)
    return SplitSelection(np.setdiff1d(indices, held_out), train.take(held_out), "held-out", note)


def _sample_holdout(data: PreprocessedData, indices: Array, fraction: float, seed: int) -> Array:
    """Sample `fraction` of each class at `indices`, keeping duplicates together."""
    train = data.dataset.train
    if not len(indices) or (train.is_tabular and len(train) < _MIN_SPLITTABLE_SIZE):
        return indices[:0]
    fraction = min(fraction, _MAX_HOLDOUT_SIZE / len(train))
    labels, groups = train.labels[indices], data.duplicate_groups[indices]
    held_out: Array = indices[split_stratified_groups(labels, groups, fraction, seed)]
    return held_out


def _add_validation_split(
    data: PreprocessedData, selection: SplitSelection, seed: int
) -> SplitSelection:
    """Add a split for early stopping that shares no image with the scored split."""
    train = data.dataset.train
    if data.dataset.validation is not None:
        return selection._replace(validation_split=data.dataset.validation)
    held_out = _sample_holdout(data, selection.train_indices, _VALIDATION_FRACTION, seed)
    if not len(held_out):
        raise DataError("training.no_validation_split", count=len(selection.train_indices))
    indices = np.setdiff1d(selection.train_indices, held_out)
    return selection._replace(
        train_indices=indices,
        eval_split=train.take(indices) if selection.scored_on == "train" else selection.eval_split,
        validation_split=train.take(held_out),
        validation_indices=held_out,
    )


def _add_calibration_split(
    data: PreprocessedData, selection: SplitSelection, recipe: Recipe
) -> SplitSelection:
    """Calibrate on a split that is not trained on, and reserve images only if there is none."""
    train, indices = data.dataset.train, selection.train_indices
    split = selection.eval_split if selection.scored_on == "held-out" else data.dataset.validation
    split = selection.validation_split if split is None else split
    # With epochs=0, the weights may already have been trained on any image of `train`.
    if split is not None or len(train) < _MIN_SPLITTABLE_SIZE or not recipe.length.epochs:
        return selection._replace(calibration_split=split)
    fraction = min(recipe.scoring.calibration, _MAX_CALIBRATION_SIZE / len(train))
    reserved = _sample_holdout(data, indices, fraction, recipe.sampling.seed)
    return selection._replace(
        train_indices=np.setdiff1d(indices, reserved),
        calibration_split=train.take(reserved) if len(reserved) else None,
        calibration_indices=reserved,
    )
