"""`InkfitClassifier`: `train` as a scikit-learn estimator. It needs the `sklearn` extra."""

import copy
import logging
import numbers
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self, cast

import numpy as np

from inkfit.api.train import train
from inkfit.config import Recipe
from inkfit.data.arrays import convert_array
from inkfit.data.dataset import normalize_class_name
from inkfit.errors import DataError, format_names
from inkfit.i18n import Message
from inkfit.imaging.ops import Array, infer_pixel_scale
from inkfit.inference.model import Model, Prediction
from inkfit.inference.runtime import MODEL_FILE
from inkfit.io import StrPath

try:
    from sklearn.base import BaseEstimator, ClassifierMixin
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, check_random_state, validate_data
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(Message("sklearn.missing"), name=error.name) from error

log = logging.getLogger("inkfit")


class EstimatorInputError(DataError, ValueError):
    """Invalid `X` or `y`. scikit-learn expects a ValueError."""


class InkfitClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """A classifier for feature rows, flattened images or image arrays.

    `recipe`, `device` and `settings`, such as `lr=0.01`, are those of `inkfit.train`. Every
    setting is a parameter for `set_params` and `GridSearchCV`. `random_state` replaces the
    recipe's `seed`. After `fit`, `classes_` has the sorted labels and `model_` the `inkfit.Model`.
    """

    def __init__(
        self,
        recipe: StrPath | Recipe = "quick",
        *,
        random_state: int | np.random.RandomState | None = None,
        device: str | None = None,
        **settings: Any,
    ) -> None:
        self.recipe, self.random_state, self.device = recipe, random_state, device
        self._settings = settings

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {**super().get_params(deep), **self._settings}

    def set_params(self, **params: Any) -> Self:
        """Set parameters and settings. As scikit-learn requires, only `fit` validates them."""
        named = {key: params.pop(key) for key in self._get_param_names() if key in params}
        super().set_params(**named)
        self._settings = self._settings | params
        return self

    def fit(self, X: Any, y: Any) -> Self:  # noqa: N803
        """Train on all of `X`, (N, features) or (N, *image shape), in a temporary directory."""
        inputs, labels = validate_data(self, X, y, allow_nd=True)
        check_classification_targets(labels)
        classes, class_indices = np.unique(labels, return_inverse=True)
        class_names = _build_class_names(classes)
        # A module in `net` is trained in place, and `fit` must not modify a parameter.
        settings = {"holdout": 0} | copy.deepcopy(self._settings)
        if isinstance(self.random_state, numbers.Integral):
            settings["seed"] = int(self.random_state)
        elif self.random_state is not None:
            settings["seed"] = check_random_state(self.random_state).randint(2**31 - 1)
        with tempfile.TemporaryDirectory() as directory, _suppress_holdout_warning():
            options: dict[str, Any] = {"out": Path(directory, "run"), "device": self.device}
            options |= settings
            model = train((inputs, class_indices), self.recipe, classes=class_names, **options)
            self.model_ = _InMemoryModel(model.runtime.content)
        self.classes_, self._input_shape = classes, inputs.shape[1:]
        # With `start_from`, the model has further classes, and another order.
        self._class_columns = [model.classes.index(name) for name in class_names]
        takes_images = model.metadata.transform.takes_images
        self._pixel_scale = infer_pixel_scale(inputs) if takes_images else None
        return self

    def predict_proba(self, X: Any) -> Array:  # noqa: N803
        """Return probabilities, (N, classes), in the order of `classes_`."""
        check_is_fitted(self)
        predictions = cast(list[Prediction], self.model_.predict(self._convert_inputs(X)))
        scores = np.stack([prediction.scores for prediction in predictions])[:, self._class_columns]
        scores[~scores.any(axis=1)] = 1  # a blank image has no scores, so all classes are equal
        probabilities: Array = scores / scores.sum(axis=1, keepdims=True)
        return probabilities

    def predict(self, X: Any) -> Array:  # noqa: N803
        """Return labels, (N,), of the type that `fit` was given."""
        class_indices = self.predict_proba(X).argmax(axis=1)
        labels: Array = self.classes_[class_indices]
        return labels

    def _convert_inputs(self, data: Any) -> Array:
        """Convert `data` as `fit` did, whatever the range of values in this batch."""
        inputs: Array = validate_data(self, data, allow_nd=True, reset=False)
        if inputs.shape[1:] != self._input_shape:
            raise EstimatorInputError(
                "sklearn.shape_mismatch", expected=self._input_shape, shape=inputs.shape[1:]
            )
        if self._pixel_scale is None:
            return inputs.astype(np.float32)
        pixels = np.rint(inputs.astype(np.float32) * self._pixel_scale).clip(0, 255)
        return convert_array(pixels.astype(np.uint8), "X")

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "classes_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        return tags


class _InMemoryModel(Model):
    """A model without a run directory, which pickles as the content of its model file."""

    def __init__(self, content: bytes) -> None:
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, MODEL_FILE)
            path.write_bytes(content)
            super().__init__(path)

    def __reduce__(self) -> tuple[Any, ...]:
        return _InMemoryModel, (self.runtime.content,)


def _build_class_names(classes: Array) -> list[str]:
    """Name the classes for the model file: by label, or by index if labels normalize to equals."""
    names = [normalize_class_name(label) for label in classes.tolist()]
    if len(names) == 1:
        raise EstimatorInputError("sklearn.one_class", label=format_names(names))
    return names if len(set(names)) == len(names) else list(map(str, range(len(names))))


@contextmanager
def _suppress_holdout_warning() -> Iterator[None]:
    """The caller splits the data and scores the estimator, so no split is held out by design."""

    def is_relevant(record: logging.LogRecord) -> bool:
        return getattr(record.msg, "code", None) != "api.nothing_held_out"

    log.addFilter(is_relevant)
    try:
        yield
    finally:
        log.removeFilter(is_relevant)
