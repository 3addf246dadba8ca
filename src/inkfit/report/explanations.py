"""Drawing an `Explanation`: the saliency over its image, and each convolution's feature maps."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb

from inkfit.errors import InkfitError
from inkfit.i18n import resolve_language, translate
from inkfit.imaging.ops import Array
from inkfit.inference.explain import Explanation
from inkfit.report.galleries import colorize_signed, create_grid, draw_image
from inkfit.report.style import BLUE, GRAY, RED, Figure, apply_style, truncate_name

_COLUMN_COUNT = 16  # of feature maps; the figure's unit of length is one column
_IMAGE_SIDE, _HEADER_HEIGHT, _TITLE_HEIGHT = 4.5, 5.6, 0.6


@apply_style
def explanation(result: Explanation, count: int = 16, language: str | None = None) -> Figure:
    """The result of `explain_prediction`, with the first `count` channels of each convolution."""
    language = resolve_language(language)
    if not isinstance(result, Explanation):
        raise InkfitError("report.explanation_required", type=type(result).__name__)
    if not isinstance(count, int) or count < 1:
        raise InkfitError("report.invalid_channel_count", value=count)
    heights = [
        _TITLE_HEIGHT + math.ceil(min(len(maps), count) / _COLUMN_COUNT)
        for maps in result.feature_maps
    ]
    figure, axes = create_grid(_COLUMN_COUNT, _HEADER_HEIGHT + sum(heights) + 0.1, 0.52)
    _draw_header(axes, result, language)
    code = "report.feature_map_legend" if result.feature_maps else "report.no_convolutions"
    axes.text(0, _HEADER_HEIGHT, translate(code, language), va="bottom", size=8, color=GRAY)
    for layer_index, maps in enumerate(result.feature_maps):
        top = _HEADER_HEIGHT + sum(heights[:layer_index]) + _TITLE_HEIGHT
        title = translate(
            "report.convolution", language, number=layer_index + 1, shown=len(maps[:count]),
            total=len(maps), height=maps.shape[1], width=maps.shape[2],
        )  # fmt: skip
        axes.text(0, top - 0.1, title, va="bottom", size=8)
        # One scale for the layer, so that a channel that does not respond is pale.
        for index, pixels in enumerate(colorize_signed(maps[:count])):
            row, column = divmod(index, _COLUMN_COUNT)
            draw_image(axes, pixels, column, top + row, 0.93)
    return figure


def render_saliency(result: Explanation) -> Array:
    """The image in grey, tinted red where it supports the prediction and blue where it opposes."""
    gray = result.image.mean(2, keepdims=True) / 255
    strength = result.saliency[..., None] / max(np.abs(result.saliency).max(), 1e-6)
    tint = np.where(strength > 0, to_rgb(RED), to_rgb(BLUE))
    # The tint multiplies a lightened image, so that both dark and light regions show it.
    pixels = (0.55 + 0.45 * gray) * (1 - np.abs(strength) * (1 - tint / tint.max(2, keepdims=True)))
    rgb: Array = (255 * pixels).round().astype(np.uint8)
    return rgb


def _draw_header(axes: Axes, result: Explanation, language: str) -> None:
    """The preprocessed image, its saliency and the most probable classes."""
    prediction = result.prediction
    status, name = "unsure" if prediction.unsure else "sure", truncate_name(prediction.label or "")
    saliency_left, bars_left = _IMAGE_SIDE + 0.4, 2 * _IMAGE_SIDE + 0.8
    for left, title in (
        (0, translate("report.preprocessed_image", language)),
        (saliency_left, translate("report.saliency_for", language, name=name)),
        (bars_left, translate(f"report.probability.{status}", language)),
    ):
        axes.text(left, -0.1, title, va="bottom", size=10)
    draw_image(axes, np.dstack([result.image] * (3 // result.image.shape[2])), 0, 0, _IMAGE_SIDE)
    draw_image(axes, render_saliency(result), saliency_left, 0, _IMAGE_SIDE)
    legend = translate("report.saliency_legend", language)
    axes.text(saliency_left, _IMAGE_SIDE + 0.1, legend, va="top", size=8, color=GRAY)
    for row, (name, probability) in enumerate(list(prediction.probabilities.items())[:5]):
        top = 0.9 * row
        axes.text(bars_left, top + 0.45, f"{truncate_name(name, 30)} · {probability:.1%}")
        axes.barh(
            top + 0.68, (_COLUMN_COUNT - bars_left) * probability, 0.22, bars_left, color=BLUE
        )
