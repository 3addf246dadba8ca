"""`Model`: a model file that classifies images on onnxruntime, with access to its run."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack, overload

import numpy as np

from inkfit.errors import ImageError, ModelError, format_names
from inkfit.i18n import Message
from inkfit.imaging.decode import ImageLike
from inkfit.imaging.geometry import Box
from inkfit.imaging.ops import Array
from inkfit.imaging.parallel import map_images, map_parallel
from inkfit.imaging.segmentation import (
    Symbol,
    has_multiple_symbols,
    is_label_for_sign,
    is_single_component,
    segment_page,
)
from inkfit.imaging.transforms import InkTransform
from inkfit.inference.inputs import convert_to_batch, unflatten_images
from inkfit.inference.metadata import ModelMetadata
from inkfit.inference.runtime import ModelOutputs, OnnxRuntime, resolve_model_path
from inkfit.io import StrPath
from inkfit.output_paths import check_output_file, write_output_file

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import nn

    from inkfit.data.dataset import Dataset
    from inkfit.data.loading import LoadOptions
    from inkfit.inference.metrics import Evaluation
    from inkfit.inference.run import HistoryRecord, Run

log = logging.getLogger("inkfit")

UNKNOWN_LABEL = "?"

# Input types for which `predict` is known to return one prediction, or a list of them.
type SingleInput = StrPath | bytes | Image
type ListInput = list[ImageLike] | list[str] | list[Path] | list[Array] | tuple[ImageLike, ...]


@dataclass(frozen=True, slots=True)
class Prediction:
    """A model's result for one image."""

    label: str | None  # None for a blank image
    confidence: float
    unsure: bool
    classes: tuple[str, ...] = field(repr=False)
    scores: Array = field(repr=False, compare=False)  # probabilities, in the order of `classes`
    seen: Array = field(repr=False, compare=False)  # the preprocessed image
    box: Box | None = None  # on a page: left, top, right, bottom
    note: Message | None = None  # why it is unsure, if low confidence is not the reason

    @property
    def class_index(self) -> int | None:
        """The index of `label` in `classes`. None for a blank image or an unknown symbol."""
        return self.classes.index(self.label) if self.label in self.classes else None

    @property
    def probabilities(self) -> dict[str, float]:
        """Each class's probability, in descending order."""
        return {self.classes[i]: float(self.scores[i]) for i in np.argsort(-self.scores)}


@dataclass(frozen=True)
class Page:
    """The symbols on a page, in reading order."""

    symbols: tuple[Prediction, ...]
    lines: tuple[str, ...]

    @property
    def text(self) -> str:
        return "\n".join(self.lines)

    @property
    def unsure(self) -> bool:
        """Whether the page has no symbols, or one that is unsure or unknown."""
        return not self.symbols or any(symbol.unsure for symbol in self.symbols)


class Model:
    """A trained classifier. `run`, `accuracy`, `history` and `module` need its run directory."""

    def __init__(self, path: StrPath) -> None:
        self.path = resolve_model_path(path)
        self._runtime: OnnxRuntime | None = None
        # Set by `train` for data that no path can reload, so that a report can show its images.
        self.in_memory_data: Dataset | None = None
        if not self.path.exists() and self.has_run and self.run.summary.export_error:
            from inkfit.inference.run import METADATA_FILE

            text = self.run.read(METADATA_FILE).decode(errors="replace")
            self.metadata = ModelMetadata.from_json(text, str(self.run.folder / METADATA_FILE))
        else:
            self._runtime = OnnxRuntime(self.path)
            self.metadata = self._runtime.metadata

    @property
    def has_model_file(self) -> bool:
        """False for a run whose network could not be exported."""
        return self._runtime is not None

    @property
    def runtime(self) -> OnnxRuntime:
        self.check_has_model_file()
        assert self._runtime is not None
        return self._runtime

    @property
    def path(self) -> Path:
        """The model file. It becomes absolute if the working directory changes."""
        return self._path if self._path.absolute() == self._absolute_path else self._absolute_path

    @path.setter
    def path(self, path: Path) -> None:
        self._path, self._absolute_path = path, path.absolute()
        self._run: Run | None = None

    @property
    def classes(self) -> tuple[str, ...]:
        return self.metadata.classes

    @property
    def has_run(self) -> bool:
        """Whether the model file is in its run directory."""
        from inkfit.inference.run import find_run  # prediction alone does not need the config

        return find_run(self.path) is not None

    @property
    def run(self) -> "Run":
        from inkfit.inference.run import find_run

        if self._run is None or self._run.folder != self.path.parent:
            self._run = find_run(self.path)
        if self._run is None:
            raise ModelError("inference.run_required", path=self.path)
        return self._run

    @property
    def accuracy(self) -> float:
        """The accuracy on the test split or, without one, on the held-out images."""
        return self.run.read_finished_summary().accuracy

    @property
    def train_seconds(self) -> float:
        return self.run.read_finished_summary().train_seconds

    @property
    def history(self) -> "list[HistoryRecord]":
        return self.run.history

    # The keyword `picture` is part of the documented interface.
    @overload
    def predict(self, picture: SingleInput) -> Prediction: ...
    @overload
    def predict(self, picture: ListInput) -> list[Prediction]: ...
    @overload
    def predict(self, picture: object) -> Prediction | list[Prediction]: ...
    def predict(self, picture: Any) -> Prediction | list[Prediction]:
        """Classify one image, or each image of a list or a batch array."""
        self.check_has_model_file()
        transform, inputs = self.metadata.transform, picture
        try:
            inputs = unflatten_images(inputs, transform)
            batch = convert_to_batch(inputs, transform)
            if batch is None:
                return self._predict_image(inputs)
        except ImageError as error:
            return _unwrap_result(inputs, error)
        if isinstance(batch, np.ndarray) and transform.matches_shape(batch):
            return [
                prediction
                for outputs in self.run_batches(batch)
                for prediction in self._decode_outputs(outputs)
            ]
        results = zip(batch, self.predict_each(batch), strict=True)
        return [_unwrap_result(image, result) for image, result in results]

    def predict_each(
        self, images: Iterable[ImageLike | ImageError]
    ) -> Iterator[Prediction | ImageError]:
        """Stream predictions for any number of images. An unreadable image yields its error."""
        self.check_has_model_file()
        return map_images(self._predict_image, images)

    def read_page(self, image: ImageLike) -> Page:
        """Segment and classify every symbol in `image`. A symbol of no known class is `?`."""
        self.check_takes_images()
        symbols: list[Prediction] = []
        lines = []
        for line in segment_page(image, self._compute_confidences):
            isolated = self._predict_symbols([symbol.image for symbol in line])
            predictions = list(map(self._apply_page_context, line, isolated))
            labels = [prediction.label or UNKNOWN_LABEL for prediction in predictions]
            has_words = any(len(label) > 1 for label in labels)
            spaces = [" " if has_words or symbol.starts_word else "" for symbol in line]
            lines.append("".join(map(str.__add__, spaces, labels)).strip())
            symbols += predictions
        return Page(tuple(symbols), tuple(lines))

    def evaluate(
        self,
        data: Any,
        *,
        classes: Sequence[str] | None = None,
        **load_options: "Unpack[LoadOptions]",
    ) -> "Evaluation":
        """Score the test split of `data`, or all of it if it has none. Classes match by name."""
        from inkfit.api.evaluation import evaluate_model

        evaluation = evaluate_model(self, data, classes=classes, **load_options)
        if evaluation.note:
            log.warning(evaluation.note)
        return evaluation

    def module(self, net: "nn.Module | None" = None) -> "nn.Module":
        """Return the trained network in eval mode, or `net` with the trained weights loaded.

        The module takes pixels scaled according to the recipe's `pixels`.
        """
        from inkfit.training import require_torch

        require_torch()
        from inkfit.training.weights import load_trained_module

        return load_trained_module(self.run, self.metadata.transform.input_shape, net)

    def save(self, path: StrPath) -> Path:
        """Write the model file, which is all that `load` needs."""
        self.check_has_model_file()
        output_path = check_output_file(path, overwrite=True)
        write_output_file(output_path, self.runtime.content)
        return output_path

    def check_has_model_file(self) -> None:
        if not self.has_model_file:
            cause = self.run.summary.export_error
            raise ModelError("inference.model_not_exported", path=self.run.folder, cause=cause)

    def check_takes_images(self) -> None:
        """Raise unless the model can classify images."""
        self.check_has_model_file()
        if not self.metadata.transform.takes_images:
            raise ModelError("inference.image_model_required", path=self.path)

    def run_batches(self, images: Array) -> Iterator[ModelOutputs]:
        """Yield the outputs of each batch of `images`, which have the transform's shape."""
        size = self.runtime.batch_size
        batches = [images[start : start + size] for start in range(0, len(images), size)]
        return map_parallel(self.runtime.run, batches)

    def run_image(self, image: ImageLike) -> ModelOutputs:
        """Return the outputs for one input of any size, as a batch of one."""
        return self.runtime.run(self.metadata.transform.load_pixels(image)[None])

    def _predict_image(self, image: ImageLike) -> Prediction:
        """Classify `image`. The result is unsure if the image contains several symbols."""
        transform = self.metadata.transform
        pixels = transform.load_pixels(unflatten_images(image, transform))
        (prediction,) = self._decode_outputs(self.runtime.run(pixels[None]))
        if (
            isinstance(transform, InkTransform)
            and prediction.label is not None
            and not transform.matches_shape(pixels[None])
            and not is_single_component(prediction.seen[..., 0])
            and has_multiple_symbols(
                pixels,
                self._compute_confidences,
                (prediction.label, prediction.confidence),
                self.metadata.unsure_below,
            )
        ):
            return replace(prediction, unsure=True, note=Message("inference.multiple_symbols"))
        return prediction

    def _predict_symbols(self, images: Sequence[Array]) -> list[Prediction]:
        """Classify images that are known to contain one symbol each."""
        return [self._decode_outputs(self.run_image(image))[0] for image in images]

    def _compute_confidences(self, images: Sequence[Array]) -> Array:
        return np.array([prediction.confidence for prediction in self._predict_symbols(images)])

    def _apply_page_context(self, symbol: Symbol, prediction: Prediction) -> Prediction:
        """Add the symbol's box, and label it `?` if it belongs to none of the model's classes."""
        label, transform = prediction.label, self.metadata.transform
        # Twice as far from 1 as the unsure threshold: 0.4 for ten classes.
        is_known = label is not None and prediction.confidence >= 2 * self.metadata.unsure_below - 1
        if symbol.sign and label is not None:
            is_known = not prediction.unsure and is_label_for_sign(symbol.sign, label)
        prediction = replace(prediction, box=symbol.box)
        if not is_known:
            return replace(prediction, label=UNKNOWN_LABEL, confidence=0.0, unsure=True)
        if transform.has_traits:
            return replace(prediction, unsure=True, note=Message("inference.attributes_lost"))
        return prediction

    def _decode_outputs(self, outputs: ModelOutputs) -> list[Prediction]:
        classes, threshold, predictions = self.classes, self.metadata.unsure_below, []
        top_classes = outputs.probabilities.argmax(1).tolist()
        for index, is_blank in enumerate(outputs.blank.tolist()):
            scores, image = outputs.probabilities[index], outputs.prepared[index]
            if is_blank:
                predictions.append(Prediction(None, 0.0, True, classes, scores * 0, image))
                continue
            label, confidence = classes[top_classes[index]], scores.item(top_classes[index])
            is_unsure = confidence < threshold
            predictions.append(Prediction(label, confidence, is_unsure, classes, scores, image))
        return predictions

    def __repr__(self) -> str:
        names = format_names(self.classes, 10)
        return Message(
            "inference.model_repr", path=str(self.path), count=len(self.classes), names=names
        )

    def _repr_html_(self) -> str:
        from inkfit.report.notebook import render_model_html

        return render_model_html(self, self.run if self.has_run else None)


def _unwrap_result(image: object, result: Prediction | ImageError) -> Prediction:
    """Return a prediction, or raise an error with the image's path added."""
    if isinstance(result, Prediction):
        return result
    if isinstance(image, str | os.PathLike):
        raise ImageError("inference.located_error", location=image, cause=result) from result
    raise ImageError("inference.image_error", cause=result) from result
