"""`inkfit evaluate`."""

import math
import sys
from typing import TYPE_CHECKING, Any

import inkfit
from inkfit.cli import options
from inkfit.cli.output import format_json, print_result, print_status, print_table
from inkfit.i18n import Message

if TYPE_CHECKING:
    from inkfit.imaging.ops import Array
    from inkfit.inference.metrics import Evaluation

_MAX_UNSORTED_CLASSES = 60


@options.add_load_options
def evaluate(
    model: options.ModelPath,
    data: options.Data,
    as_json: options.AsJson = False,
    **load_options: Any,
) -> None:
    """Score a model on DATA's test split, or on all of it where it has no splits.

    \b
      inkfit evaluate runs/digits mnist
    """
    from inkfit.api.evaluation import evaluate_model

    evaluation = evaluate_model(inkfit.load(model), data, **load_options)
    if not as_json:
        _print_metrics(evaluation)
        return
    if evaluation.note:
        print_status(evaluation.note)
    _print_metrics_json(evaluation)


def _print_metrics(evaluation: "Evaluation") -> None:
    print_result(Message("cli.accuracy", score=evaluation.message))
    columns = (
        _replace_nan(evaluation.precision),
        _replace_nan(evaluation.recall),
        evaluation.support.tolist(),
    )
    rows = list(zip(evaluation.classes, *columns, strict=True))
    if len(rows) > _MAX_UNSORTED_CLASSES:
        rows.sort(key=lambda row: -(row[2] or 0))  # lowest recall last, next to the prompt
    print_result("")
    headings = [Message(f"cli.heading.{key}") for key in ("class", "precision", "recall", "images")]
    cells = [
        (name, _format_percent(precision), _format_percent(recall), f"{count:,}")
        for name, precision, recall, count in rows
    ]
    print_table([headings, *cells])
    if confusions := evaluation.confusions():
        print_result("")
        print_result(Message("cli.confusions_heading"))
        print_table(
            [
                (Message("cli.confusion", label=label, predicted=predicted), f"{count:,}")
                for label, predicted, count in confusions
            ]
        )


def _print_metrics_json(evaluation: "Evaluation") -> None:
    result = _serialize_score(evaluation) | {
        "learned": evaluation.learned,
        "held_out": evaluation.held_out and _serialize_score(evaluation.held_out),
        "note": evaluation.note,
        "classes": evaluation.classes,
        "precision": _replace_nan(evaluation.precision),
        "recall": _replace_nan(evaluation.recall),
    }
    # 20,000 classes make 400 million cells, so the matrix is written one row at a time.
    sys.stdout.write(format_json(result).removesuffix("}") + ', "confusion": [')
    for label, row in enumerate(evaluation.confusion_rows()):
        cells = ["0"] * len(row)
        for column in row.nonzero()[0]:
            cells[column] = str(row[column])
        sys.stdout.write(f"{', ' if label else ''}[{','.join(cells)}]")
    print_result("]}")


def _serialize_score(evaluation: "Evaluation") -> dict[str, Any]:
    return {
        "accuracy": evaluation.accuracy,
        "count": evaluation.count,
        "interval": evaluation.interval,
    }


def _replace_nan(values: "Array") -> list[float | None]:
    return [None if math.isnan(value) else value for value in values.tolist()]


def _format_percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.1%}"
