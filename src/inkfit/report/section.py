"""The report's section for one run: the context of run.html, and the lookup of its images."""

import logging
import os
import re
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from inkfit.config import Recipe
from inkfit.config.schema import PATH_SETTINGS
from inkfit.data.dataset import Dataset
from inkfit.errors import ImageError
from inkfit.i18n import Message
from inkfit.imaging.decode import ImageLike, decode_image, encode_png
from inkfit.inference.baseline import build_baseline_warning
from inkfit.inference.explain import explain_prediction
from inkfit.inference.label_issues import labels_to_check
from inkfit.inference.metrics import Evaluation
from inkfit.inference.model import Model, Prediction
from inkfit.inference.recipe_file import format_recipe_file
from inkfit.inference.run import RECIPE_FILE, Run, SampleScores
from inkfit.io import encode_data_uri
from inkfit.report.charts import compute_confusion_matrix, render_report_charts
from inkfit.report.embedding import render_report_embedding
from inkfit.report.explanations import render_saliency
from inkfit.report.galleries import load_first_filters, render_filters, sample_images

log = logging.getLogger("inkfit")

_MAX_PREDICTIONS, _MAX_MISTAKES, _MAX_LABEL_ISSUES, _MAX_FILTERS = 20, 16, 60, 32
_MAX_EXPANDED_CLASSES = 20  # more classes get a compact layout
_ROW_NAME = re.compile(r"(.*/)?#\d+")  # the name of an image that is not a file


@dataclass(frozen=True)
class _Sample:
    """One image with its label and its prediction."""

    image: ImageLike | None
    name: str
    label: str
    prediction: str
    confidence: float | None = None
    split: str | None = None

    @property
    def thumbnail(self) -> str | None:
        return _encode_thumbnail(self.image)


class _ImageLookup:
    """Finds a run's images in a data set that may have changed since training.

    A file is identified by its name, and an array's row by its index, provided no row has moved.
    """

    def __init__(self, run: Run, dataset: Dataset | None) -> None:
        self.eval_split = "test" if run.summary.scored_on == "test" else "train"
        self._splits = dataset.splits if dataset else {}
        self._indices_by_name = {
            split_name: {name: index for index, name in enumerate(split.names or ())}
            for split_name, split in self._splits.items()
        }
        split_scores = [("train", run.scores["train"])]
        if run.summary.scored_on != "train":
            split_scores.append((self.eval_split, run.scores["eval"]))
        if "validation" in run.scores:
            split_scores.append(("validation", run.scores["validation"]))
        self._has_same_rows = all(self._has_same_labels(*pair) for pair in split_scores)
        self.image_count = sum(len(scores.rows) for _, scores in split_scores)
        self.missing_count = sum(self._count_missing(*pair) for pair in split_scores)

    def find_image(self, split: str, row: int, name: str) -> ImageLike | None:
        """The image that had this `row` and `name` in training, or None if it is missing."""
        index = self._find_index(split, row, name)
        if index is None or (not self._has_same_rows and _ROW_NAME.fullmatch(name)):
            return None
        image: ImageLike = self._splits[split].images[index]
        return image

    def _find_index(self, split: str, row: int, name: str) -> int | None:
        current = self._splits.get(split)
        if (
            current is not None
            and row < len(current)
            and name == (current.names[row] if current.names else f"#{row}")
        ):
            return row
        return self._indices_by_name.get(split, {}).get(name)

    def _has_same_labels(self, split: str, scores: SampleScores) -> bool:
        """Whether the array rows have their stored labels, up to a renaming of the classes."""
        keys = _list_image_keys(scores)
        positions = [i for i, (_, name) in enumerate(keys) if _ROW_NAME.fullmatch(name)]
        indices = [self._find_index(split, *keys[position]) for position in positions]
        if None in indices or not indices:
            return not indices
        stored = scores.evaluation.labels[positions].tolist()
        current = self._splits[split].labels[np.array(indices)].tolist()
        return len(set(zip(stored, current, strict=True))) == len(set(stored)) == len(set(current))

    def _count_missing(self, split: str, scores: SampleScores) -> int:
        if scores.names is None:
            return 0 if self._has_same_rows else len(scores.rows)
        return sum(self.find_image(split, *key) is None for key in _list_image_keys(scores))


def _list_image_keys(scores: SampleScores) -> list[tuple[int, str]]:
    """The row and the name of each image in `scores`."""
    rows = scores.rows.tolist()
    return list(zip(rows, scores.names or [f"#{row}" for row in rows], strict=True))


def build_section(title: str, run: Run, dataset: Dataset | None, language: str) -> dict[str, Any]:
    """The context of run.html."""
    summary, evaluation = run.summary, run.scores["eval"].evaluation
    model, recipe = Model(run.folder), run.recipe
    takes_images = model.metadata.transform.takes_images
    lookup = _ImageLookup(run, dataset if takes_images else None)
    is_data_missing = takes_images and lookup.missing_count == lookup.image_count
    if is_data_missing and summary.source is None:
        log.warning(Message("report.images_in_memory", path=run.folder))
    elif is_data_missing:
        log.warning(Message("report.images_omitted", path=run.folder))
    has_images = takes_images and not is_data_missing
    incorrect = np.flatnonzero(evaluation.labels != evaluation.predicted)
    by_confidence = incorrect[np.argsort(-evaluation.confidence[incorrect], kind="stable")]
    mistakes = list(_iterate_samples(run, lookup, by_confidence[:_MAX_MISTAKES]))
    shuffled = _iterate_samples(run, lookup, np.random.default_rng(0).permutation(evaluation.count))
    available = (sample for sample in shuffled if sample.image is not None)
    # Data that was passed to `write_report` may have moved since training.
    origin = dataset if dataset and dataset.source else summary
    sources = list(map(redact_path, origin.sources or [origin.source or "DATA"]))
    return {
        "title": title,
        "summary": summary,
        "evaluation": evaluation,
        "baseline_warning": build_baseline_warning(evaluation, recipe, takes_images),
        "source": " + ".join(sources),
        "is_data_missing": is_data_missing,
        "missing_count": lookup.missing_count if has_images else 0,
        "samples": _build_class_samples(run, dataset, lookup) if dataset and has_images else None,
        "charts": render_report_charts({title: run}, language),
        "embedding": render_report_embedding(run, language),
        "is_trained": recipe.length.epochs > 0,
        "has_one_record": len(run.history) == 1,
        "has_running_means": not recipe.scoring.score_train,
        "is_augmented": any(vars(recipe.augmentation).values()),
        "predictions": list(islice(available, _MAX_PREDICTIONS)) if has_images else [],
        "confusion": _build_confusion_matrix(evaluation),
        "class_metrics": _list_class_metrics(evaluation),
        "mistakes": mistakes,
        "mistake_detail": _build_mistake_detail(model, mistakes) if model.has_model_file else None,
        "label_issues": _list_label_issues(run, lookup),
        "has_out_of_sample_scores": "left_out" in run.scores,
        "filters": _build_filters(run, model),
        "command": _format_train_command(sources, summary.source_options),
        "recipe": format_recipe_file(Recipe(**redact_settings(recipe.settings()))),
        "seed": recipe.sampling.seed,
    }


def _iterate_samples(run: Run, lookup: _ImageLookup, indices: Iterable[int]) -> Iterator[_Sample]:
    """Yield the stored predictions, since the saved model may have been refitted on the images."""
    scores = run.scores["eval"]
    evaluation = scores.evaluation
    for index in indices:
        name = scores.get_name(index)
        yield _Sample(
            lookup.find_image(lookup.eval_split, int(scores.rows[index]), name),
            name,
            evaluation.classes[evaluation.labels[index]],
            evaluation.classes[evaluation.predicted[index]],
            float(evaluation.confidence[index]),
        )


def _list_label_issues(run: Run, lookup: _ImageLookup) -> list[_Sample]:
    has_splits = lookup.eval_split == "test"
    return [
        _Sample(
            lookup.find_image(suspect.split, suspect.row, suspect.name),
            suspect.name,
            suspect.label,
            suspect.likely,
            split=suspect.split if has_splits else None,
        )
        for suspect in labels_to_check(run)[:_MAX_LABEL_ISSUES]
    ]


def _build_class_samples(run: Run, dataset: Dataset, lookup: _ImageLookup) -> dict[str, Any]:
    """Each class's name, image count and thumbnails."""
    run_classes, class_count = run.summary.classes, len(dataset.classes)
    is_renamed = len(run_classes) == class_count and set(run_classes) != set(dataset.classes)
    if is_renamed and not lookup.missing_count and not run.recipe.architecture.start_from:
        dataset = replace(dataset, classes=tuple(run_classes))
    samples = sample_images(dataset, 7 if class_count <= _MAX_EXPANDED_CLASSES else 4)
    thumbnails = [list(map(_encode_thumbnail, images)) for images in samples]
    rows = zip(dataset.classes, dataset.count_by_class(), thumbnails, strict=False)
    return {"class_count": class_count, "rows": list(rows)}


def _build_confusion_matrix(evaluation: Evaluation) -> dict[str, Any]:
    names, counts = compute_confusion_matrix(evaluation)
    diagonal = np.eye(len(names), dtype=bool)
    # Off-diagonal counts are much smaller, so they have their own colour scale.
    max_counts = np.where(diagonal, counts[diagonal].max(), counts[~diagonal].max(initial=0))
    opacities = np.round(55 * (counts / np.maximum(max_counts, 1)) ** 0.7).astype(int)
    return {"names": names, "counts": counts.tolist(), "opacities": opacities.tolist()}


def _list_class_metrics(evaluation: Evaluation) -> list[tuple[str, float, float, int]]:
    """Each class's name, precision, recall and support. A long list is sorted by recall."""
    columns = evaluation.classes, evaluation.precision, evaluation.recall, evaluation.support
    rows = list(zip(*columns, strict=True))
    if len(rows) > _MAX_EXPANDED_CLASSES:
        rows.sort(key=lambda row: np.nan_to_num(row[2], nan=2))
    return rows


def _build_mistake_detail(model: Model, mistakes: list[_Sample]) -> dict[str, Any] | None:
    """The input, saliency and output of the first mistake that the saved model still makes.

    A refitted model may make none of them. The first is then shown as it was recorded.
    """
    recorded = None
    for mistake in mistakes:
        if mistake.image is None or not mistake.thumbnail:
            continue
        prediction = model.predict(mistake.image)
        assert isinstance(prediction, Prediction)
        detail: dict[str, Any] = {
            "name": mistake.name,
            "label": mistake.label,
            "original": _encode_thumbnail(mistake.image, 200),
            "preprocessed": _encode_thumbnail(prediction.seen, 200),
            "saliency": None,
            "is_recorded": prediction.label == mistake.label,
            "top_classes": [(mistake.prediction, mistake.confidence)],
        }
        if detail["is_recorded"]:
            recorded = recorded or detail
            continue
        if prediction.label is not None:  # a blank image has no prediction to explain
            saliency = render_saliency(explain_prediction(model, mistake.image))
            detail["saliency"] = _encode_thumbnail(saliency, 200)
        return detail | {"top_classes": list(prediction.probabilities.items())[:5]}
    return recorded


def _build_filters(run: Run, model: Model) -> dict[str, Any] | None:
    filters = load_first_filters(run, model.metadata)
    if filters is None:
        return None
    images = render_filters(run, filters, _MAX_FILTERS)
    return {
        "is_rgb": filters.shape[3] == 3,
        "thumbnails": [(_encode_thumbnail(pixels), name) for pixels, name in images],
    }


def _format_train_command(sources: list[str], options: dict[str, str]) -> str:
    arguments = ["inkfit", "train", *sources, "--recipe", RECIPE_FILE]
    for key, value in options.items():
        arguments += [f"--{key.replace('_', '-')}", redact_path(value)]
    return shlex.join(arguments)


def _encode_thumbnail(image: ImageLike | None, side: int = 56) -> str | None:
    """A PNG data URI, or None if `image` is missing or cannot be decoded."""
    if image is None:
        return None
    try:
        return encode_data_uri(encode_png(decode_image(image, side).pixels))
    except ImageError:
        return None


def redact_path(name: str) -> str:
    """An equivalent path that names neither the home directory nor those above the working one.

    Reports are shared, and those names often include the user's.
    """
    path, home = Path(name), Path(os.path.expanduser("~")).resolve()
    if path.is_relative_to(home) and not Path.cwd().is_relative_to(home):
        return str("~" / path.relative_to(home))
    # The anchor differs for a name, for a relative path, and on another Windows drive.
    return os.path.relpath(path) if path.anchor == Path.cwd().anchor else name


def redact_settings(settings: dict[str, Any]) -> dict[str, Any]:
    return settings | {key: redact_path(settings[key]) for key in PATH_SETTINGS}
