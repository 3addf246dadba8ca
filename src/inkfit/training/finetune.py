"""The model that a run fine-tunes, with examples of its data to replay against forgetting."""

from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from inkfit.config import Recipe
from inkfit.config.schema import BACKBONE_FAMILIES
from inkfit.data.combining import reorder_features
from inkfit.data.dataset import Dataset, Split, concatenate_splits
from inkfit.data.loading import load_data, reload_data
from inkfit.data.splits import (
    compute_thumbnails,
    find_originals,
    project_signatures,
    sample_per_class,
)
from inkfit.data.synthetic import DIGITS
from inkfit.errors import IncompatibleModelError, ModelError
from inkfit.imaging.ops import Array
from inkfit.imaging.transforms import InkTransform
from inkfit.inference.metadata import ModelMetadata
from inkfit.inference.model import Model
from inkfit.inference.recipe_file import get_stable_model_name
from inkfit.inference.run import find_run
from inkfit.inference.runtime import DIGITS_FILE, DIGITS_NAME, resolve_model_path

_MAX_REPLAY_SIZE, _MAX_EVAL_SIZE = 6_000, 500  # per data set
_BACKBONE_REPLAY_SIZE, _BACKBONE_EVAL_SIZE = 20, 10  # per class, since the backbone is slow
# If some training data is missing, a few later corrections do not represent a class.
_MIN_REPRESENTATIVE_COUNT = 16
_MIN_MNIST_ACCURACY = 0.85  # a model of another script's digits scores far lower


@dataclass(frozen=True)
class PretrainedModel:
    """A trained model. Its classes come first in the new run, so their labels are unchanged."""

    path: Path
    metadata: ModelMetadata
    replay_splits: tuple[Split, ...]  # preprocessed; one for each data set that it was trained on
    eval_split: Split | None  # other examples of those sets, evaluated before and after
    missing_classes: Array  # the labels that have no examples to replay
    signatures: tuple[Array, ...] = ()  # of each replay split; empty for tabular data

    @property
    def recipe(self) -> Recipe:
        return Recipe(**self.metadata.recipe)

    def exclude_overlap(self, dataset: Dataset, signatures: dict[str, Array]) -> "PretrainedModel":
        """Remove old examples that are also in `dataset`, which may relabel or evaluate them.

        `signatures` maps the names of the splits of `dataset` to their signatures.
        """
        train_checksums = checksums = dataset.train.checksums
        if dataset.test:
            checksums = np.union1d(checksums, dataset.test.checksums)
        masks = [np.isin(split.checksums, checksums) for split in self.replay_splits]
        for mask, replay_signatures in zip(masks, self.signatures, strict=False):
            for references in signatures.values():
                mask |= find_originals(replay_signatures, references) >= 0
        replay_splits = tuple(
            split.take(np.flatnonzero(~mask))
            for split, mask in zip(self.replay_splits, masks, strict=True)
            if not mask.all()
        )
        eval_split = self.eval_split
        if eval_split is not None:
            is_trained = np.isin(eval_split.checksums, train_checksums)
            eval_split = eval_split.take(np.flatnonzero(~is_trained)) or None
        return replace(self, replay_splits=replay_splits, eval_split=eval_split, signatures=())


def open_pretrained_model(name: str) -> PretrainedModel:
    """Open the model that `start_from` names, and sample its training data."""
    model = Model(resolve_stored_name(name))
    transform, class_count = model.metadata.transform, len(model.classes)
    if model.metadata.recipe.get("network") == "own":
        raise ModelError("training.pretrained_is_custom", model=name)
    datasets, is_complete = _load_training_datasets(model)
    replay_splits, eval_splits, signatures = [], [], []
    counts = np.zeros(class_count, int)
    for dataset in datasets:
        replay, evaluation = _sample_examples(dataset, model)
        if evaluation is not None:
            eval_splits.append(evaluation)
        if replay is not None:
            replay_splits.append(replay)
            counts += np.bincount(replay.labels, minlength=class_count)
            if transform.takes_images:
                thumbnails = compute_thumbnails(replay, dataset.train, transform)
                signatures.append(project_signatures(thumbnails))
    eval_split = concatenate_splits(eval_splits) if eval_splits else None
    missing = np.flatnonzero(counts < (1 if is_complete else _MIN_REPRESENTATIVE_COUNT))
    return PretrainedModel(
        model.path, model.metadata, tuple(replay_splits), eval_split, missing, tuple(signatures)
    )


def resolve_stored_name(name: str) -> Path:
    """Invert `get_stable_model_name`, whatever the working directory contains."""
    return DIGITS_FILE if name == DIGITS_NAME else resolve_model_path(name)


@cache
def load_mnist() -> Dataset:
    """Load the packaged MNIST once, for both replay and the record of `digits`."""
    return load_data("mnist")


def check_compatible(pretrained: PretrainedModel, dataset: Dataset, data_kind: str) -> None:
    """Raise IncompatibleModelError if the model's transform does not suit `dataset`."""
    transform, train = pretrained.metadata.transform, dataset.train
    name = get_stable_model_name(pretrained.path)
    if not transform.takes_images:
        if not (train.is_tabular and transform.matches_shape(train.array)):
            raise IncompatibleModelError(
                "training.pretrained_expects_numbers", model=name, shape=transform.shape
            )
    elif train.is_tabular:
        raise IncompatibleModelError("training.pretrained_expects_images", model=name)
    elif isinstance(transform, InkTransform) and data_kind == "photo":
        raise IncompatibleModelError("training.pretrained_expects_ink", model=name)


def _load_training_datasets(model: Model) -> tuple[list[Dataset], bool]:
    """Load the available data of `model` and its ancestors, and tell whether that is all of it."""
    by_source: dict[str | None, Dataset | None] = {}
    path, run = model.path, find_run(model.path)
    visited: set[Path] = set()
    while run is not None and run.folder not in visited:
        visited.add(run.folder)
        summary, parent_name = run.summary, run.recipe.architecture.start_from
        if summary.source not in by_source:
            by_source[summary.source] = reload_data(summary.data_location, summary.source_options)
        if parent_name is None:
            break
        run = find_run(path := resolve_stored_name(parent_name))
    datasets = [dataset for dataset in by_source.values() if dataset is not None]
    all_loaded = len(datasets) == len(by_source)
    if not (all_loaded and run) and "mnist" not in by_source and set(DIGITS) <= set(model.classes):
        mnist = load_mnist()  # substitutes for the missing data of a digit model
        if _is_accurate_on_mnist(model, mnist):
            datasets.append(mnist)
    return datasets, all_loaded and (run is not None or path == DIGITS_FILE)


def _is_accurate_on_mnist(model: Model, mnist: Dataset) -> bool:
    if not model.metadata.transform.takes_images:
        return False
    predicted = [prediction.label for prediction in model.predict(list(mnist.train.array[:100]))]
    expected = np.array(DIGITS)[mnist.train.labels[:100]]
    return bool(np.mean(predicted == expected) >= _MIN_MNIST_ACCURACY)


def _sample_examples(dataset: Dataset, model: Model) -> tuple[Split | None, Split | None]:
    """Sample and preprocess examples of the model's classes: to replay, and to evaluate."""
    class_count = len(model.classes)
    if model.metadata.recipe.get("network") in BACKBONE_FAMILIES:
        replay_count, eval_count = _BACKBONE_REPLAY_SIZE, _BACKBONE_EVAL_SIZE
    else:
        replay_count = max(_MAX_REPLAY_SIZE // class_count, 3)
        eval_count = max(_MAX_EVAL_SIZE // class_count, 1)
    dataset = reorder_features(model.metadata.features, dataset).with_classes(model.classes)

    def sample_split(split: Split, count_per_class: int, seed: int) -> Split | None:
        indices = sample_per_class(split.labels, count_per_class, seed)
        indices = indices[split.labels[indices] < class_count]
        return split.take(indices).preprocess(model.metadata.transform) if len(indices) else None

    return (
        sample_split(dataset.train, replay_count, seed=0),
        sample_split(dataset.test or dataset.train, eval_count, seed=1),
    )
