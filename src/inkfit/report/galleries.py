"""Figures that show images: samples, predictions, class probabilities, weights and pixel values."""

import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from matplotlib.ticker import PercentFormatter

from inkfit.data.dataset import Dataset, normalize_class_name
from inkfit.errors import ImageError, InkfitError
from inkfit.i18n import resolve_language, translate
from inkfit.imaging.decode import ImageLike, decode_image
from inkfit.imaging.ops import Array, to_grey
from inkfit.inference.metadata import ModelMetadata
from inkfit.inference.model import Model, Prediction
from inkfit.inference.run import WEIGHTS_FILE, Run, resolve_run
from inkfit.report.charts import RunLike
from inkfit.report.style import (
    BLUE,
    GRAY,
    RED,
    TEXT_COLOR,
    Figure,
    apply_style,
    measure_text_width,
    truncate_name,
)

_MAX_SAMPLE_CLASSES = 40


@apply_style
def samples(dataset: Dataset, each: int = 8, language: str | None = None) -> Figure:
    """Up to `each` training images of each class, with the class's image count."""
    language = resolve_language(language)
    _check_images(dataset.train.images)
    counts, class_count = dataset.count_by_class(), min(len(dataset.classes), _MAX_SAMPLE_CLASSES)
    block_count = 1 if class_count <= 5 else 2 if class_count <= 20 else 3
    column_count, row_count = min(each, 18 // block_count - 2), math.ceil(class_count / block_count)
    names = [truncate_name(name, 14) for name in dataset.classes[:class_count]]
    margin = max(1.3, 0.19 * max(map(measure_text_width, names)) + 0.3)
    figure, axes = create_grid(block_count * (column_count + margin), row_count, 0.5)
    for label, images in enumerate(sample_images(dataset, column_count)):
        left, top = label // row_count * (column_count + margin) + margin, label % row_count
        axes.text(left - 0.15, top + 0.45, names[label], ha="right", va="bottom")
        axes.text(
            left - 0.15, top + 0.52, f"{counts[label]:,}", ha="right", va="top", size=7, color=GRAY
        )
        for column, image in enumerate(images):
            with suppress(ImageError):  # training reports undecodable images
                draw_image(axes, decode_image(image, 64).pixels, left + column, top, 0.93)
    if class_count < (total := len(dataset.classes)):
        note = translate("report.first_classes", language, count=class_count, total=total)
        axes.text(margin, -0.1, note, va="bottom", color=GRAY)
    return figure


def sample_images(dataset: Dataset, count: int) -> list[list[ImageLike]]:
    """A seeded random sample of `count` training images for each of the first 40 classes."""
    train, rng = dataset.train, np.random.default_rng(0)
    labels = range(min(len(dataset.classes), _MAX_SAMPLE_CLASSES))
    rows = (rng.permutation(np.flatnonzero(train.labels == label))[:count] for label in labels)
    return [[train.images[index] for index in np.sort(indices).tolist()] for indices in rows]


@apply_style
def predictions(
    model: Model,
    pictures: Dataset | Sequence[ImageLike] | Array,
    labels: Sequence[object] | Array | None = None,
    count: int = 30,
    columns: int = 10,
    seed: int | None = None,
    language: str | None = None,
) -> Figure:
    """A grid of images with their predictions. Incorrect ones have a red border.

    `pictures` is a Dataset, whose test split is used, or images with optional `labels`.
    The grid shows the first `count` images, or a random sample if `seed` is set.
    """
    language = resolve_language(language)
    if isinstance(pictures, Dataset):
        split = pictures.test or pictures.train
        labels = np.array(pictures.classes)[split.labels]
        pictures = split.images
    _check_images(pictures)
    total = len(pictures)
    order = np.arange(total) if seed is None else np.random.default_rng(seed).permutation(total)
    indices: list[int] = order[:count].tolist()
    images = [pictures[index] for index in indices]
    cells = [
        (index, image, result)
        for index, image, result in zip(indices, images, model.predict_each(images), strict=False)
        if isinstance(result, Prediction)
    ]
    columns = max(min(columns, len(cells)), 1)
    figure, axes = create_grid(columns, max(math.ceil(len(cells) / columns), 1) * 1.36, 0.9)
    for position, (index, image, prediction) in enumerate(cells):
        left, top = position % columns + 0.07, position // columns * 1.36
        label = None if labels is None else normalize_class_name(np.asarray(labels[index]).item())
        is_incorrect = label not in (None, prediction.label)
        draw_image(axes, decode_image(image, 96).pixels, left, top, 0.86, is_incorrect)
        caption = (
            f"{truncate_name(prediction.label, 8)} · {prediction.confidence:.0%}"
            if prediction.label
            else translate("report.blank", language)
        )
        color = RED if is_incorrect else TEXT_COLOR
        axes.text(left + 0.43, top + 0.92, caption, ha="center", va="top", size=7, color=color)
        if label is not None:
            caption = translate("report.true_label", language, name=truncate_name(label, 9))
            axes.text(left + 0.43, top + 1.09, caption, ha="center", va="top", size=7, color=GRAY)
    return figure


@apply_style
def probabilities(model: Model, picture: ImageLike, language: str | None = None) -> Figure:
    """One image before and after preprocessing, and its most probable classes."""
    language, prediction = resolve_language(language), model.predict(picture)
    assert isinstance(prediction, Prediction)
    figure = Figure((8, 2.6), layout="constrained")
    original_axes, input_axes, bar_axes = figure.subplots(1, 3, width_ratios=[1, 1, 2])
    for axes, pixels, title_code in (
        (original_axes, decode_image(picture, 400).pixels, "report.original_image"),
        (input_axes, prediction.seen, "report.preprocessed_image"),
    ):
        axes.imshow(pixels, cmap="gray", vmin=0, vmax=255)
        axes.set(title=translate(title_code, language), xticks=[], yticks=[])
        axes.spines[:].set_visible(True)
    top_classes = list(prediction.probabilities.items())[:8]
    rows = range(len(top_classes))
    bars = bar_axes.barh(rows, [probability for _, probability in top_classes], 0.7, color=BLUE)
    bar_axes.bar_label(bars, fmt="{:.1%}", padding=3, size=8)
    bar_axes.set_yticks(rows, [truncate_name(name) for name, _ in top_classes])
    status = "sure" if not prediction.unsure else "blank" if prediction.label is None else "unsure"
    bar_axes.set_title(translate(f"report.probability.{status}", language))
    bar_axes.set(xlim=(0, 1.17), xticks=[0, 0.5, 1])
    bar_axes.xaxis.set_major_formatter(PercentFormatter(1))
    bar_axes.invert_yaxis()
    return figure


@apply_style
def first_layer(run: RunLike, count: int = 32, language: str | None = None) -> Figure:
    """The weights of the first layer's first `count` units: red is positive, blue negative."""
    language, run = resolve_language(language), resolve_run(run)
    filters = load_first_filters(run, Model(run.folder).metadata)
    if filters is None:
        raise InkfitError("report.no_image_filters", path=run.folder)
    images = render_filters(run, filters, count)
    has_names = bool(images[0][1])
    column_count, row_height = min(len(images), 10 if has_names else 8), 1.25 if has_names else 1
    height = math.ceil(len(images) / column_count) * row_height
    figure, axes = create_grid(column_count, height, 0.9 if has_names else 0.56)
    if filters.shape[3] != 3:  # RGB filters are drawn in their own colours
        legend = translate("report.weight_legend", language)
        axes.text(0, -0.1, legend, va="bottom", size=8, color=GRAY)
    for index, (pixels, name) in enumerate(images):
        left, top = index % column_count, index // column_count * row_height
        draw_image(axes, pixels, left, top, 0.92)
        if has_names:
            caption = truncate_name(name, 11)
            axes.text(left + 0.46, top + 0.97, caption, ha="center", va="top", size=8)
    return figure


def load_first_filters(run: Run, metadata: ModelMetadata) -> Array | None:
    """The first layer's weights as (N, H, W, C), or None if they have no such shape."""
    weights = run.read_arrays(WEIGHTS_FILE)
    filters = next((weights[name] for name in run.summary.layers if weights[name].ndim > 1), None)
    input_shape = metadata.transform.input_shape
    if filters is None or len(input_shape) != 3:
        return None
    if filters.shape[1:] == (math.prod(input_shape),):
        filters = filters.reshape(-1, *input_shape)
    return filters.transpose(0, 2, 3, 1) if filters.ndim == 4 else None


def render_filters(run: Run, filters: Array, count: int) -> list[tuple[Array, str]]:
    """The first `count` filters in RGB, each with its class's name if the network has one layer."""
    summary, images = run.summary, []
    has_names = len(filters) == len(summary.classes) and len(summary.gradients) == 1
    for index, weights in enumerate(filters[:count]):
        if weights.shape[2] == 3:
            pixels = (255 * _rescale_signed(weights)).astype(np.uint8)
        else:
            pixels = colorize_signed(weights.mean(axis=2))
        images.append((pixels, summary.classes[index] if has_names else ""))
    return images


def colorize_signed(values: Array) -> Array:
    """Add an RGB axis, in which positive values are red, zero is white and negative ones blue."""
    return np.asarray(colormaps["RdBu_r"](_rescale_signed(values), bytes=True))[..., :3]


def _rescale_signed(values: Array) -> Array:
    """Scale `values` into 0..1, with zero at 0.5."""
    return 0.5 + values / (2 * max(float(np.abs(values).max()), 1e-12))


@apply_style
def pixel_values(picture: ImageLike, language: str | None = None) -> Figure:
    """A small greyscale image, annotated with the value of each pixel."""
    legend = translate("report.pixel_legend", resolve_language(language))
    pixels = to_grey(decode_image(picture, 32).pixels)
    height, width = pixels.shape[:2]
    figure, axes = create_grid(width, height, 0.23)
    axes.imshow(pixels, cmap="gray", vmin=0, vmax=255, extent=(0, width, height, 0))
    axes.text(0, -0.05, legend, va="bottom", size=6, color=GRAY)
    for (y, x), value in np.ndenumerate(pixels):
        color = "black" if value > 127 else "white" if value else GRAY
        axes.text(x + 0.5, y + 0.5, str(value), ha="center", va="center", size=6, color=color)
    return figure


def _check_images(images: object) -> None:
    if isinstance(images, np.ndarray) and images.ndim == 2:
        raise InkfitError("report.tabular_data", shape=images.shape)


def create_grid(width: float, height: float, cell_inches: float) -> tuple[Figure, Axes]:
    """One Axes for a whole grid, because an Axes for each cell takes seconds to draw."""
    figure = Figure(((width + 0.2) * cell_inches, (height + 0.6) * cell_inches))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(-0.1, width + 0.1), ylim=(height + 0.1, -0.5))
    axes.set_autoscale_on(False)
    axes.set_axis_off()
    return figure, axes


def draw_image(
    axes: Axes, pixels: Array, left: float, top: float, side: float, highlight: bool = False
) -> None:
    """Draw `pixels` centred in a square cell, with a red border if `highlight` is set."""
    height, width = (side * length / max(pixels.shape[:2]) for length in pixels.shape[:2])
    x, y = left + (side - width) / 2, top + (side - height) / 2
    rgb = pixels if pixels.ndim == 3 else np.dstack([pixels] * 3)
    axes.imshow(rgb, extent=(x, x + width, y + height, y), interpolation_stage="rgba")
    color, line_width = (RED, 2.5) if highlight else ("#d5d9e0", 0.5)
    axes.add_artist(Rectangle((x, y), width, height, fill=False, ec=color, lw=line_width))
