"""The HTML representations of a model, a data set and an explanation in a Jupyter notebook."""

from html import escape

import numpy as np

from inkfit.data.dataset import Dataset
from inkfit.i18n import Message
from inkfit.inference.explain import Explanation
from inkfit.inference.model import Model
from inkfit.inference.run import Run
from inkfit.io import encode_data_uri
from inkfit.report.charts import curves, describe_eval_split
from inkfit.report.explanations import explanation
from inkfit.report.galleries import samples
from inkfit.report.style import Figure


def render_model_html(model: Model, run: Run | None) -> str:
    if run is None or not run.summary.finished:
        return _render_html(repr(model), None)
    summary, evaluation = run.summary, run.scores["eval"].evaluation
    low, high = evaluation.interval
    caption = Message(
        "report.model_caption", name=run.name, accuracy=evaluation.accuracy, low=low, high=high,
        count=evaluation.count, images=describe_eval_split([run]), class_count=len(model.classes),
        parameter_count=summary.parameters, seconds=summary.train_seconds,
    )  # fmt: skip
    return _render_html(caption, curves(run))


def render_dataset_html(dataset: Dataset) -> str:
    images = dataset.train.images
    is_tabular = isinstance(images, np.ndarray) and images.dtype != np.uint8
    return _render_html(repr(dataset), None if is_tabular else samples(dataset))


def render_explanation_html(result: Explanation) -> str:
    return _render_html(Message("report.help.saliency"), explanation(result))


def _render_html(caption: str, figure: Figure | None) -> str:
    image = f'<img alt="" src="{encode_data_uri(figure.to_bytes("png"))}">' if figure else ""
    return f"<p>{escape(caption)}</p>{image}"
