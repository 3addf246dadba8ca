"""Functions that take a trained model: `load`, `predict`, `evaluate` and `export`."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, Never, TypeGuard, cast, overload

from inkfit.errors import InkfitError, ModelError, suggest_choice
from inkfit.i18n import resolve_language
from inkfit.inference.model import ListInput, Model, Prediction, SingleInput
from inkfit.io import StrPath, expand_path

if TYPE_CHECKING:
    from torch import nn

    from inkfit.inference.metrics import Evaluation

_EXPORT_OPTIONS = {"web": ("onnxruntime_web", "title"), "script": ("language", "data")}


def load(model: StrPath | Model) -> Model:
    """Open a run directory, a model file, or `digits`, the bundled model."""
    if not isinstance(model, Model | str | os.PathLike):
        raise ModelError("api.invalid_model_type", type=type(model).__name__)
    return model if isinstance(model, Model) else Model(model)


@overload
def predict(model: StrPath | Model, picture: SingleInput) -> Prediction: ...
@overload
def predict(model: StrPath | Model, picture: ListInput) -> list[Prediction]: ...
@overload
def predict(model: StrPath | Model, picture: object) -> Prediction | list[Prediction]: ...
def predict(model: StrPath | Model, picture: object) -> Prediction | list[Prediction]:
    """Classify one image, or each image of a list or a batch array."""
    return load(model).predict(picture)


def evaluate(
    model: "StrPath | Model | nn.Module", data: Any, *labels: Never, **options: Any
) -> "Evaluation":
    """Score `model` on the test split of `data`, or on all of it if it has none.

    `options` are those of `load_data`. A trained `nn.Module`, which is left unchanged, receives
    the inputs that `train` would give it, so it also takes `device`, `recipe` and settings such as
    `pixels`. `labels` only catches the call `evaluate(model, X, y)`.
    """
    if labels:
        raise InkfitError("api.evaluate_data_arguments")
    if _is_module(model):
        from inkfit.api.evaluation import evaluate_module

        return evaluate_module(model, data, **options)
    return load(cast("StrPath | Model", model)).evaluate(data, **options)


def _is_module(value: object) -> "TypeGuard[nn.Module]":
    """Like `isinstance`, without importing torch: whoever has a module has imported it."""
    torch_nn = sys.modules.get("torch.nn")
    return isinstance(value, getattr(torch_nn, "Module", ()))


def export(
    model: StrPath | Model,
    to: str = "web",
    *,
    out: StrPath,
    overwrite: bool = False,
    onnxruntime_web: StrPath | None = None,
    title: str | None = None,
    language: str | None = None,
    data: Any = None,
) -> Path:
    """Write `model` to `out` as a static web page or a plain PyTorch script, and return the path.

    `to="web"` fills a directory. The page loads onnxruntime-web from a CDN, unless
    `onnxruntime_web` is the npm package's directory, from which it is then copied. `title` is
    the page's heading.

    `to="script"` writes a file that trains a run's network, with comments in `language`, "en" or
    "ko". `data` is the run's data, if that has moved or was only in memory.
    """
    if to not in _EXPORT_OPTIONS:
        suggestion = suggest_choice(to, _EXPORT_OPTIONS)
        raise InkfitError("api.unknown_export", target=to, suggestion=suggestion)
    options = {
        "onnxruntime_web": onnxruntime_web,
        "title": title,
        "language": language,
        "data": data,
    }
    for name, value in options.items():
        if value is not None and name not in _EXPORT_OPTIONS[to]:
            raise InkfitError("api.unused_export_option", option=name.replace("_", "-"), target=to)
    model, path = load(model), expand_path(out)
    if to == "web":
        from inkfit.exporters.web import write_site

        if path.suffix == ".py":
            raise InkfitError("api.site_path_is_script", path=path)
        write_site(model, path, overwrite, onnxruntime_web, title)
    else:
        from inkfit.exporters.script.writing import write_script

        if not model.has_run:
            raise ModelError("api.script_needs_run", path=model.path)
        language = resolve_language(language)
        write_script(model.run, model.metadata.transform, path, overwrite, language, data)
    return path
