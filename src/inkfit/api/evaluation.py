"""Evaluating a model on labelled data, and detecting overlap with its training images."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from inkfit.data.combining import reorder_features
from inkfit.data.dataset import Split, report_unreadable
from inkfit.data.loading import LoadOptions, load_data
from inkfit.data.profiling import compute_fingerprint
from inkfit.errors import DataError, ImageError, format_names
from inkfit.i18n import Message
from inkfit.imaging.ops import Array
from inkfit.imaging.parallel import map_images
from inkfit.imaging.transforms import compute_checksums
from inkfit.inference.metrics import Evaluation
from inkfit.inference.migrations import estimate_learned_count
from inkfit.inference.model import Model
from inkfit.inference.runtime import ModelOutputs
from inkfit.io import StrPath

if TYPE_CHECKING:
    from torch import nn

    from inkfit.config import Recipe

log = logging.getLogger("inkfit")


def evaluate_model(model: Model, data: Any, **options: Any) -> Evaluation:
    """Score the test split of `data`, or all of it if it has none. Classes match by name."""
    model.check_has_model_file()
    dataset = load_data(data, **options)
    aligned = dataset.with_classes(model.classes)
    unknown_classes = _find_unknown_classes(model, aligned.classes, aligned.test or aligned.train)
    aligned = reorder_features(model.metadata.features, aligned)
    split, classes = aligned.test or aligned.train, (*model.classes, *unknown_classes)
    split = split.match_input_type(model.metadata.transform)
    class_indices = {name: index for index, name in enumerate(classes)}
    labels = np.array([class_indices.get(name, 0) for name in aligned.classes])[split.labels]
    checksums, is_readable = [], np.ones(len(split), bool)

    def generate_scores() -> Iterator[tuple[Array, Array]]:
        padding = (0, 0), (0, len(unknown_classes))  # these classes are never predicted
        for outputs in _run_split(model, split, is_readable):
            checksums.append(compute_checksums(outputs.prepared, outputs.traits))
            logits = np.pad(outputs.logits, padding, constant_values=-np.inf)
            yield np.pad(outputs.probabilities, padding), logits

    unfiltered = Evaluation.from_batches(classes, labels, generate_scores())
    columns = labels, unfiltered.predicted, unfiltered.confidence, unfiltered.margin
    labels, predicted, confidence, margin = (column[is_readable] for column in columns)
    evaluation = Evaluation(classes, labels, predicted, confidence, margin)
    if not model.has_run or not model.run.summary.finished:
        return evaluation
    run = model.run
    if (train_checksums := run.read_train_checksums()) is None:
        learned = estimate_learned_count(run, dataset, evaluation.count, compute_fingerprint)
    else:
        learned = int(np.isin(np.concatenate(checksums)[is_readable], train_checksums).sum())
    held_out = None if run.summary.scored_on == "train" else run.scores["eval"].evaluation
    return replace(evaluation, learned=learned, held_out=held_out)


def evaluate_module(
    module: "nn.Module",
    data: Any,
    *,
    recipe: "StrPath | Recipe | None" = None,
    device: str | None = None,
    classes: Sequence[str] | None = None,
    **settings: Any,
) -> Evaluation:
    """Score `module` on the inputs that `train` would give it. Classes match by index."""
    from inkfit.inference.recipe_file import load_overrides
    from inkfit.training.module_evaluation import score_module
    from inkfit.training.plan import Planner

    load_options = {
        key: settings.pop(key) for key in LoadOptions.__annotations__ if key in settings
    }
    dataset = load_data(data, classes=classes, **load_options)
    overrides = load_overrides(recipe, **settings | ({} if dataset.test else {"holdout": 0}))
    return score_module(module, Planner(dataset).build_plan(overrides, own_network=True), device)


def _find_unknown_classes(model: Model, classes: tuple[str, ...], split: Split) -> list[str]:
    """Return the classes in `split` that `model` lacks. Raise if it lacks all of them."""
    present, known = [classes[label] for label in np.unique(split.labels)], set(model.classes)
    unknown = [name for name in present if name not in known]
    if len(unknown) == len(present):
        raise DataError(
            "api.no_common_class", names=format_names(present), expected=format_names(model.classes)
        )
    if unknown:
        log.warning(Message("api.unknown_classes", names=format_names(unknown)))
    return unknown


def _run_split(model: Model, split: Split, is_readable: Array) -> Iterator[ModelOutputs]:
    """Yield the outputs in order. An unreadable image yields zeros and clears `is_readable`."""
    transform, problems = model.metadata.transform, []
    if isinstance(split.images, np.ndarray) and transform.matches_shape(split.images):
        yield from model.run_batches(split.images)
        return
    zeros = np.zeros((1, len(model.classes)), np.float32)
    placeholder = ModelOutputs(zeros, zeros, np.ones(1, bool), np.zeros((1, *transform.shape)))
    for index, result in enumerate(map_images(model.run_image, split.images)):
        if isinstance(result, ImageError):
            if isinstance(split.images, np.ndarray):
                raise DataError("api.incompatible_data", cause=result)
            name = split.get_name(index)
            problems.append(Message("inference.located_error", location=name, cause=result))
            is_readable[index] = False
        yield placeholder if isinstance(result, ImageError) else result
    report_unreadable(problems, len(split))
