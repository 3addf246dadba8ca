"""The two-dimensional map of a run's learned features."""

from itertools import product
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.transforms import Bbox

from inkfit.errors import ModelError
from inkfit.i18n import resolve_language, translate
from inkfit.imaging.ops import Array
from inkfit.inference.run import Run, resolve_run
from inkfit.io import encode_data_uri
from inkfit.report.charts import RunLike, add_legend
from inkfit.report.style import TEXT_COLOR, Figure, apply_style, truncate_name
from inkfit.report.tsne import compute_tsne

_CLASS_STYLES = list(product("o^s", colormaps["tab10"](range(10))))  # marker and colour
_REPORT_INCHES = (4, 3.6)  # narrow enough for a phone


@apply_style
def embedding(run: RunLike, language: str | None = None) -> Figure:
    """A t-SNE map of the last layer's inputs for a sample of the evaluation images, by class."""
    language, run = resolve_language(language), resolve_run(run)
    arrays = run.read_embedding()
    if not arrays:
        raise ModelError("report.no_embedding", path=run.folder)
    return _draw_embedding(run, arrays, (6, 5), language)


@apply_style
def render_report_embedding(run: Run, language: str) -> dict[str, Any] | None:
    """The map as an SVG data URI with its sample count, or None if `run` recorded no features."""
    arrays = run.read_embedding()
    if not arrays:
        return None
    content = _draw_embedding(run, arrays, _REPORT_INCHES, language).to_bytes("svg")
    return {"chart": encode_data_uri(content, "image/svg+xml"), "count": len(arrays["indices"])}


def _draw_embedding(
    run: Run, arrays: dict[str, Array], size: tuple[float, float], language: str
) -> Figure:
    evaluation, points = run.scores["eval"].evaluation, compute_tsne(arrays["features"])
    labels = evaluation.labels[arrays["indices"]]
    is_mistake = labels != evaluation.predicted[arrays["indices"]]
    figure = Figure(size, layout="constrained")
    axes = figure.subplots()
    marker_size = 3.5 if len(points) > 100 else 6
    handles: list[Line2D] = []
    centers = []
    for label, (marker, color) in zip(np.unique(labels), _CLASS_STYLES, strict=False):
        members, name = points[labels == label], truncate_name(evaluation.classes[label], 14)
        # The leading space stops matplotlib from hiding a label that starts with an underscore.
        handles += axes.plot(
            *members.T, marker, color=color, ms=marker_size, mew=0, alpha=0.85, label=f" {name}"
        )
        # The member nearest the median, since the median itself may lie between two clusters.
        centers.append((name, members[np.abs(members - np.median(members, 0)).sum(1).argmin()]))
    if is_mistake.any():
        handles += axes.plot(
            *points[is_mistake].T, "o", ms=marker_size + 2.5, mfc="none", mec=TEXT_COLOR, mew=0.6,
            label=f" {translate('report.misclassified', language)}",
        )  # fmt: skip
    if len(centers) < (total := len(evaluation.classes)):
        axes.set_title(translate("report.some_classes", language, count=len(centers), total=total))
    axes.set(xticks=[], yticks=[])
    axes.margins(0.1)
    axes.spines[:].set_visible(True)
    add_legend(figure, handles, handlelength=0.8, handletextpad=0.2, columnspacing=1.2, fontsize=8)
    _label_clusters(figure, axes, centers)
    return figure


def _label_clusters(figure: Figure, axes: Axes, centers: list[tuple[str, Array]]) -> None:
    """Write each name above its point, unless it would overlap another or leave the axes."""
    figure.draw_without_rendering()
    boxes: list[Bbox] = []
    for name, (x, y) in centers:
        text = axes.annotate(
            name, (x, y), (0, 5), textcoords="offset points", ha="center", size=8, in_layout=False,
            bbox={"boxstyle": "round,pad=0.15", "fc": "white", "ec": "none", "alpha": 0.75},
        )  # fmt: skip
        box = text.get_window_extent().padded(2)
        if box.count_overlaps(boxes) or box.x0 < axes.bbox.x0 or box.x1 > axes.bbox.x1:
            text.remove()
        else:
            boxes.append(box)
