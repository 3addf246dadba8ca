"""Charts: learning curves, gradients, the confusion matrix and the autograd graph, among others."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from graphlib import TopologicalSorter
from itertools import cycle
from typing import Any, Literal, cast

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import FormatStrFormatter, MaxNLocator, NullFormatter, PercentFormatter

from inkfit.errors import ModelError
from inkfit.i18n import Message, resolve_language, translate
from inkfit.imaging.ops import Array
from inkfit.inference.metrics import Evaluation
from inkfit.inference.model import Model
from inkfit.inference.results import AutogradGraph, Inspection, LearningRateSearch
from inkfit.inference.run import HISTORY_FILE, HistoryRecord, Run, resolve_run
from inkfit.io import StrPath, encode_data_uri
from inkfit.report.style import (
    BLUE,
    GRAY,
    PALETTE,
    RED,
    TEXT_COLOR,
    Figure,
    apply_style,
    measure_text_width,
    truncate_name,
)

type RunLike = Run | Model | StrPath

_METRICS = ("loss", "accuracy")
_LOG_SCALE_LOSS = 100  # above this, one run's loss would flatten the others on a linear scale
_MAX_CONFUSION_CLASSES = 30
_REPORT_CHART_INCHES = (4, 2.7)  # narrow enough for a phone
_NODE_COLORS = {"parameter": "#d6e4fb", "operation": "#eceef2", "loss": "#cdeedd"}
_NODE_BORDER_COLOR = "#b6bcc8"
_NODE_COLUMN_INCHES, _NODE_ROW_INCHES = 1.75, 0.55


@apply_style
def curves(
    *runs: RunLike | Mapping[Any, RunLike],
    by: Literal["epoch", "step"] | None = None,
    language: str | None = None,
) -> Figure:
    """The training and evaluation loss and accuracy of `runs`, or of one dict of runs by name."""
    language = resolve_language(language)
    if len(runs) == 1 and isinstance(runs[0], Mapping):
        names, loaded_runs = list(map(str, runs[0])), list(map(resolve_run, runs[0].values()))
    else:
        loaded_runs = list(map(resolve_run, cast(Iterable[Run], runs)))
        names = [run.name for run in loaded_runs]
    figure = Figure((9, 3), layout="constrained")
    for axes, metric in zip(figure.subplots(1, 2), _METRICS, strict=True):
        _plot_history(axes, loaded_runs, metric, by, language)
    color = BLUE if len(loaded_runs) == 1 else GRAY
    eval_label = describe_eval_split(loaded_runs).render(language)
    handles = [
        Line2D([], [], ls="--", lw=1, color=color, label=translate("report.training", language)),
        Line2D([], [], lw=1.8, color=color, label=eval_label),
    ]
    if _has_best_epoch(loaded_runs):
        label = translate("report.best_epoch", language)
        handles.append(Line2D([], [], ls=":", lw=1.3, color=color, label=label))
    add_legend(figure, handles + _create_run_handles(names))
    return figure


@apply_style
def gradients(*subjects: Inspection | RunLike, language: str | None = None) -> Figure:
    """Each layer's mean absolute gradient in an inspection, or averaged over a run."""
    loaded = [item if isinstance(item, Inspection) else resolve_run(item) for item in subjects]
    figure = Figure((6, 3), layout="constrained")
    _plot_gradients(figure.subplots(), loaded, resolve_language(language))
    add_legend(figure, _create_run_handles([subject.name for subject in loaded]))
    return figure


@apply_style
def render_report_charts(runs_by_title: Mapping[str, Run], language: str) -> dict[str, Any]:
    """The loss, accuracy and gradient charts as SVG data URIs, and the values of their legend."""
    runs = list(runs_by_title.values())
    figures = {
        name: Figure(_REPORT_CHART_INCHES, layout="constrained")
        for name in (*_METRICS, "gradients")
    }
    for metric in _METRICS:
        _plot_history(figures[metric].subplots(), runs, metric, None, language)
    _plot_gradients(figures["gradients"].subplots(), runs, language)
    charts: dict[str, Any] = {
        name: encode_data_uri(figure.to_bytes("svg"), "image/svg+xml")
        for name, figure in figures.items()
    }
    # With label smoothing, a rising loss is no evidence of overfitting.
    is_smoothed = any(run.recipe.learning.label_smoothing for run in runs)
    overfitting_code = "report.help.label_smoothing" if is_smoothed else "report.help.overfitting"
    return charts | {
        "overfitting_note": translate(overfitting_code, language),
        "gradient_notes": [note.render(language) for note in _explain_frozen_layers(runs)],
        "colors": dict(zip(runs_by_title, PALETTE, strict=False)),
        "eval_split": describe_eval_split(runs).render(language),
        "has_best_epoch": _has_best_epoch(runs),
    }


def _explain_frozen_layers(runs: Sequence[Run]) -> list[Message]:
    """Why some layers of `runs` have no bar in the gradient chart."""
    notes = []
    if any(map(_count_frozen_layers, runs)):
        notes.append(Message("report.help.frozen_layers"))
    if any(run.recipe.architecture.is_frozen for run in runs):
        notes.append(Message("report.help.frozen_body"))
    return notes


def _count_frozen_layers(run: Run) -> int:
    """The convolutions that `frozen_layers` excludes from training, if others were trained."""
    config = run.recipe.architecture
    return 0 if config.is_frozen else min(config.frozen_layers, len(config.convolutions))


def _has_best_epoch(runs: Sequence[Run]) -> bool:
    return any(run.summary.best_epoch is not None for run in runs)


def describe_eval_split(runs: Sequence[Run]) -> Message:
    """The name of the images that `runs` were evaluated on, such as "test images"."""
    # With epochs=0, data that has no test split is evaluated whole, and is not training data.
    splits = {
        "mixed"
        if run.summary.scored_on == "train" and not run.recipe.length.epochs
        else run.summary.scored_on
        for run in runs
    }
    split = splits.pop() if len(splits) == 1 else "mixed"
    return Message(f"report.eval_split.{split}")


def _plot_history(
    axes: Axes, runs: Sequence[Run], metric: str, x_unit: str | None, language: str
) -> None:
    """Plot `metric` with a dashed line for training and a solid line for evaluation."""
    histories = list(map(_read_history, runs))
    has_step_records = any(len(history) > max(history[-1].epoch, 1) for history in histories)
    x_unit = x_unit or ("step" if has_step_records else "epoch")
    for run, history, color in zip(runs, histories, cycle(PALETTE)):
        records = list({getattr(record, x_unit): record for record in history}.values())
        x, train_values, eval_values = (
            [getattr(record, key) for record in records]
            for key in (x_unit, metric, f"eval_{metric}")
        )
        marker = "o" if len(records) < 25 else ""
        axes.plot(x, train_values, "--", color=color, lw=1, marker=marker, ms=3.5, mfc="white")
        axes.plot(x, eval_values, color=color, lw=1.8, marker=marker, ms=3.5)
        epoch_ends = {record.epoch: getattr(record, x_unit) for record in history}
        if (best_epoch := run.summary.best_epoch) is not None and best_epoch in epoch_ends:
            axes.axvline(epoch_ends[best_epoch], color=color, ls=":", lw=1.3)
    axes.set_title(translate(f"report.metric.{metric}", language))
    axes.set_xlabel(translate(f"report.unit.{x_unit}", language))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    axes.grid(axis="y")
    if metric == "accuracy":
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.set_ylim(top=min(axes.get_ylim()[1], 1.002))
    elif axes.get_ylim()[1] > _LOG_SCALE_LOSS:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter(FormatStrFormatter("%g"))
        axes.yaxis.set_minor_formatter(NullFormatter())


def _read_history(run: Run) -> list[HistoryRecord]:
    if history := run.history:
        return history
    raise ModelError("report.empty_history", path=run.folder / HISTORY_FILE)


def _plot_gradients(axes: Axes, subjects: Sequence[Inspection | Run], language: str) -> None:
    """Plot a bar for each layer of each subject."""
    bar_width, last_layer = 0.7 / len(subjects), 0
    for index, (subject, color) in enumerate(zip(subjects, cycle(PALETTE))):
        if isinstance(subject, Inspection):
            first_layer, magnitudes = 1, list(subject.gradients.values())
        else:
            first_layer = 1 + _count_frozen_layers(subject)
            magnitudes = [float(np.mean(values)) for values in subject.summary.gradients.values()]
        last_layer = max(last_layer, first_layer + len(magnitudes) - 1)
        offset = (index - (len(subjects) - 1) / 2) * bar_width
        axes.bar(
            first_layer + np.arange(len(magnitudes)) + offset, magnitudes, bar_width, color=color
        )
    if last_layer * len(subjects) <= 1.5 * axes.figure.bbox.width / axes.figure.dpi:  # labels fit
        for bars in axes.containers:
            axes.bar_label(bars, fmt="%.2g", size=8, padding=2)  # type: ignore[arg-type]
    axes.set_title(translate("report.mean_absolute_gradient", language))
    axes.set_xlabel(translate("report.layer", language))
    axes.set_xlim(left=0.5)  # frozen layers keep their positions
    axes.set_ylim(0, axes.get_ylim()[1] * 1.1)
    axes.xaxis.set_major_locator(MaxNLocator(12, integer=True, min_n_ticks=1))
    axes.grid(axis="y")


def _create_run_handles(names: Sequence[str]) -> list[Line2D]:
    """A legend handle for each run, or none for a single run."""
    # The leading space stops matplotlib from hiding a label that starts with an underscore.
    return [
        Line2D([], [], lw=5, color=color, label=f" {truncate_name(name, 60)}")
        for name, color in zip(names if len(names) > 1 else [], cycle(PALETTE))
    ]


def add_legend(figure: Figure, handles: list[Line2D], **options: Any) -> None:
    """Add a legend below the axes, in as many columns as fit, and enlarge `figure` to hold it."""
    for column_count in range(min(len(handles), 6), 0, -1):
        legend = figure.legend(
            handles=handles, loc="outside lower center", ncols=column_count, **options
        )
        legend_width, legend_height = np.divide(legend.get_window_extent().size, figure.dpi)
        if legend_width < figure.get_figwidth() or column_count == 1:
            width, height = figure.get_size_inches()
            figure.set_size_inches(max(width, legend_width + 0.1), height + legend_height)
            return
        legend.remove()


@apply_style
def confusion(evaluation: Evaluation, language: str | None = None) -> Figure:
    """The confusion matrix. Of more than 30 classes, it shows the 30 most confused."""
    language = resolve_language(language)
    classes, counts = compute_confusion_matrix(evaluation)
    names, class_count = [truncate_name(name, 32) for name in classes], len(classes)
    name_width = max(map(measure_text_width, names))
    side = 1.8 + 0.06 * name_width + class_count * (0.42 if class_count <= 12 else 0.23)
    figure = Figure((side, side), layout="constrained")
    axes = figure.subplots()
    diagonal = np.eye(class_count, dtype=bool)
    for mask, colormap, scale in ((~diagonal, "Blues", 1.4), (diagonal | (counts == 0), "Reds", 2)):
        cells = np.ma.masked_array(counts, mask)
        vmax = max(cells.filled(0).max(), 1) * scale
        axes.imshow(cells, cmap=colormap, norm=PowerNorm(0.7, 0, vmax))
    for row, column in np.argwhere(counts).tolist():
        is_dark = row == column and counts[row, row] > 0.6 * counts.max()
        axes.text(
            column, row, str(counts[row, column]), ha="center", va="center",
            size=8 if class_count <= 12 else 6, color="white" if is_dark else TEXT_COLOR,
        )  # fmt: skip
    axes.set_xticks(range(class_count), names)
    for name, tick_label in zip(names, axes.get_xticklabels(), strict=True):
        if measure_text_width(name) > 3:  # a rotated letter may resemble another: N and Z
            tick_label.set(rotation=90)
    axes.set_yticks(range(class_count), names)
    axes.set_xlabel(translate("report.prediction", language))
    axes.set_ylabel(translate("report.label", language))
    axes.tick_params(length=0)
    axes.spines[:].set_visible(True)
    if class_count < (total := len(evaluation.classes)):
        axes.set_title(translate("report.most_confused", language, count=class_count, total=total))
    return figure


def compute_confusion_matrix(evaluation: Evaluation) -> tuple[list[str], Array]:
    """The names of at most 30 classes, and their counts by label (row) and prediction (column)."""
    classes = evaluation.classes
    indices = list(range(len(classes)))
    if len(classes) > _MAX_CONFUSION_CLASSES:
        confused_names = [name for *pair, _ in evaluation.confusions(200) for name in pair]
        names = list(dict.fromkeys([*confused_names, *classes]))[:_MAX_CONFUSION_CLASSES]
        indices = sorted(map(classes.index, names))
    predictions = (evaluation.predicted[evaluation.labels == index] for index in indices)
    counts = [np.bincount(row, minlength=len(classes))[indices] for row in predictions]
    return [classes[index] for index in indices], np.array(counts)


@apply_style
def learning_rates(search: LearningRateSearch, language: str | None = None) -> Figure:
    """The loss against the learning rate, with the suggested rate marked."""
    language = resolve_language(language)
    figure = Figure((6, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.plot(search.rates, search.losses, color=BLUE)
    label = translate("report.suggested_rate", language, rate=search.suggestion)
    axes.axvline(search.suggestion, color=RED, ls="--", lw=1, label=label)
    axes.set(xscale="log", ylim=(0, 1.5 * search.losses[0]))
    axes.set_title(translate("report.metric.loss", language))
    axes.set_xlabel(translate("report.learning_rate", language))
    axes.xaxis.set_major_formatter(FormatStrFormatter("%g"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.grid(axis="y")
    axes.legend(loc="lower left")
    return figure


@apply_style
def activations(language: str | None = None) -> Figure:
    """ReLU and the sigmoid, each with its derivative."""
    language, x = resolve_language(language), np.linspace(-5, 5, 401)
    figure = Figure((8, 2.8), layout="constrained")
    functions = {
        "ReLU": np.maximum(x, 0),
        translate("report.sigmoid", language): 1 / (1 + np.exp(-x)),
    }
    for axes, (name, y) in zip(figure.subplots(1, 2), functions.items(), strict=True):
        axes.plot(x, y, color=BLUE, lw=2, label=translate("report.function_value", language))
        label = translate("report.derivative", language)
        axes.plot(x, np.gradient(y, x), "--", color=PALETTE[1], label=label)
        axes.set(title=name, xlabel="x")
        axes.grid()
        axes.legend(loc="upper left")
    return figure


@apply_style
def autograd_graph(graph: AutogradGraph, language: str | None = None) -> Figure:
    """The graph from parameters (blue) through operations (grey) down to the loss (green)."""
    language = resolve_language(language)
    columns, levels = _compute_graph_layout(graph)
    left, right = min(columns.values()) - 0.5, max(columns.values()) + 0.5
    top = max(levels.values()) + 1.2
    figure = Figure(((right - left) * _NODE_COLUMN_INCHES, (top + 0.5) * _NODE_ROW_INCHES))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(left, right), ylim=(-0.5, top))
    axes.set_axis_off()
    handles = [
        Patch(fc=color, ec=_NODE_BORDER_COLOR, label=translate(f"report.node.{kind}", language))
        for kind, color in _NODE_COLORS.items()
    ]
    axes.legend(handles=handles, loc="upper center", ncols=3, fontsize=8)
    operations, boxes = {target for _, target in graph.edges}, {}
    for node, name in enumerate(graph.nodes):
        kind = "loss" if node == 0 else "operation" if node in operations else "parameter"
        label = "\n".join(
            truncate_name(line.removeprefix("torch::autograd::"), 28) for line in name.split("\n")
        )
        boxes[node] = axes.text(
            columns[node], levels[node], label, ha="center", va="center", size=8,
            bbox={"boxstyle": "round,pad=0.35", "fc": _NODE_COLORS[kind], "ec": _NODE_BORDER_COLOR},
        ).get_bbox_patch()  # fmt: skip
    for source, target in graph.edges:
        curvature = 0.4 if levels[source] - levels[target] > 1 else 0  # for skip connections
        axes.annotate(
            "", (columns[target], levels[target]), (columns[source], levels[source]),
            arrowprops={
                "arrowstyle": "-|>", "color": GRAY, "lw": 0.8,
                "connectionstyle": f"arc3,rad={curvature}",
                "patchA": boxes[source], "patchB": boxes[target],
            },
        )  # fmt: skip
    return figure


def _compute_graph_layout(graph: AutogradGraph) -> tuple[dict[int, int], dict[int, int]]:
    """Each node's column and level, without Graphviz. A level is the longest path to the loss."""
    targets, sources = defaultdict(list), defaultdict(list)
    for source, target in graph.edges:
        targets[source].append(target)
        sources[target].append(source)
    sorter = TopologicalSorter({node: targets[node] for node in range(len(graph.nodes))})
    order = list(sorter.static_order())
    levels: dict[int, int] = {}
    for node in order:
        levels[node] = max((levels[target] + 1 for target in targets[node]), default=0)
    depths: dict[int, int] = {}  # the longest path from a parameter
    for node in reversed(order):
        depths[node] = max((depths[source] + 1 for source in sources[node]), default=0)
    # Deeper nodes take the free column nearest their target first, so the main path is straight.
    columns: dict[int, int] = {}
    for level in range(max(levels.values()) + 1):
        used: set[int] = set()
        for node in sorted((n for n in order if levels[n] == level), key=lambda n: -depths[n]):
            preferred = columns[targets[node][0]] if targets[node] else 0
            candidates = range(preferred - len(used) - 1, preferred + len(used) + 1)
            columns[node] = min(
                (column for column in candidates if column not in used),
                key=lambda column: (abs(column - preferred), -abs(column)),
            )
            used.add(columns[node])
    return columns, levels
