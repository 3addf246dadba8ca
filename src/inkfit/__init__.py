"""Train a classifier for handwriting and small images in seconds, and ship it as one file.

model = inkfit.train("shapes.zip")
model.predict("photo.jpg").label
model.save("shapes.onnx")
inkfit.read("marks.pdf")[0].tables[0]
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from inkfit.errors import InkfitError
from inkfit.i18n import set_language

if TYPE_CHECKING:
    from inkfit.api.inspect import find_lr, inspect
    from inkfit.api.model import evaluate, export, load, predict
    from inkfit.api.read import PageError, find_missing_names, read, read_each, save_spreadsheet
    from inkfit.api.sweep import sweep
    from inkfit.api.train import train
    from inkfit.config import Recipe, recipes
    from inkfit.data.dataset import Dataset
    from inkfit.data.loading import load_data
    from inkfit.imaging.decode import split_pages
    from inkfit.inference.explain import Explanation, explain_prediction
    from inkfit.inference.label_issues import labels_to_check, suspected_labels
    from inkfit.inference.metrics import Evaluation
    from inkfit.inference.model import Model, Page, Prediction
    from inkfit.inference.results import Progress
    from inkfit.ocr.document import Cell, Document, PageWarning
    from inkfit.report import figures
    from inkfit.report.page import write_report

# Libraries read these as they load, and child processes inherit them. Without the first,
# onnxruntime sends a persistent device id and the interpreter's path to Microsoft.
os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")

__version__ = "0.4.0"

__all__ = [
    "Cell",
    "Dataset",
    "Document",
    "Evaluation",
    "Explanation",
    "InkfitError",
    "Model",
    "Page",
    "PageError",
    "PageWarning",
    "Prediction",
    "Progress",
    "Recipe",
    "evaluate",
    "explain_prediction",
    "export",
    "figures",
    "find_lr",
    "find_missing_names",
    "inspect",
    "labels_to_check",
    "load",
    "load_data",
    "predict",
    "read",
    "read_each",
    "recipes",
    "save_spreadsheet",
    "set_language",
    "split_pages",
    "suspected_labels",
    "sweep",
    "train",
    "write_report",
]  # fmt: skip

# Names are imported on first use, so that `import inkfit` loads nothing heavy.
_HOMES = {
    "data.dataset": ("Dataset",),
    "data.loading": ("load_data",),
    "api.inspect": ("find_lr", "inspect"),
    "api.model": ("evaluate", "export", "load", "predict"),
    "api.read": ("PageError", "find_missing_names", "read", "read_each", "save_spreadsheet"),
    "api.sweep": ("sweep",),
    "api.train": ("train",),
    "imaging.decode": ("split_pages",),
    "ocr.document": ("Cell", "Document", "PageWarning"),
    "inference.model": ("Model", "Page", "Prediction"),
    "inference.explain": ("Explanation", "explain_prediction"),
    "inference.metrics": ("Evaluation",),
    "inference.results": ("Progress",),
    "config": ("Recipe", "recipes"),
    "report.page": ("write_report",),
    "inference.label_issues": ("labels_to_check", "suspected_labels"),
}


def __getattr__(name: str) -> Any:
    if name == "figures":
        return import_module("inkfit.report.figures")
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"inkfit.{module}"), name)
    raise AttributeError(f"module 'inkfit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
