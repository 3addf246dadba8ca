"""`inkfit predict`."""

import csv
import sys
from collections.abc import Iterator
from itertools import groupby, islice, starmap
from pathlib import Path
from string import digits
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

import inkfit
from inkfit.cli import options
from inkfit.cli.output import (
    print_json,
    print_result,
    print_status,
    redirect_results,
    resolve_format,
)
from inkfit.errors import ImageError, InkfitError, format_names
from inkfit.i18n import Message
from inkfit.io import escape_formula

if TYPE_CHECKING:
    from inkfit.inference.model import Model, Prediction

Row = dict[str, Any]

_COLUMNS = ["path", "label", "confidence", "unsure"]
_BOX_COLUMNS = ["left", "top", "right", "bottom"]
_MAX_NOTES = 5


def predict(
    model: options.ModelPath,
    images: Annotated[
        list[str], Argument(help="Images, directories, archives or a CSV of pixels.")
    ],
    many: Annotated[bool, Option("--many", help="Read every symbol on a page.")] = False,
    boxes: Annotated[
        Path | None,
        Option(metavar="DIRECTORY", help="As --many, and save the pages with boxes drawn."),
    ] = None,
    explain: Annotated[
        Path | None,
        Option(metavar="FILE", help="Save one image's saliency and feature maps as a figure."),
    ] = None,
    as_json: options.AsJson = False,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV; for a table, id and label.")] = False,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Write to this .csv, .json or .txt file.")
    ] = None,
    overwrite: options.Overwrite = False,
    encoding: options.Encoding = None,
    decimal: options.Decimal = None,
) -> None:
    """Classify images with a trained model.

    \b
      inkfit predict runs/digits seven.jpg
      inkfit predict runs/digits seven.jpg --explain why.png
      inkfit predict runs/digits page.jpg --many --boxes marked
      inkfit predict runs/digits test.csv --out submission.csv
    """
    from inkfit.api.predict import is_table
    from inkfit.inference.run import RUN_FILES

    output_format, many = resolve_format(out, as_json, as_csv), many or boxes is not None
    classifier = inkfit.load(model)
    inputs: list[str | Path] = [*images, classifier.path]
    if classifier.has_run:
        inputs += [classifier.path.with_name(name) for name in RUN_FILES]
    columns = [*_COLUMNS, "error"]
    if explain is not None:
        if many:
            raise InkfitError("cli.explain_with_many")
        from inkfit.report.style import check_figure_path

        explain = check_figure_path(explain, overwrite, inputs)
        rows = _generate_explained_row(classifier, images, explain, overwrite, encoding)
    elif many:
        classifier.check_takes_images()
        if set(classifier.classes) == set(digits):
            print_status(Message("cli.use_read"))
        rows = _generate_page_rows(classifier, images, boxes, encoding)
        columns = [*_COLUMNS, *_BOX_COLUMNS, "error"]
    else:
        rows = _generate_image_rows(classifier, images, encoding, decimal)
    with redirect_results(out, overwrite, inputs, is_csv=output_format == "csv"):
        is_single_table = len(images) == 1 and is_table(images[0])
        if output_format == "csv" and is_single_table and not many and explain is None:
            _print_submission(classifier, images[0], encoding, decimal)
            return
        count, error_count = _print_rows(
            rows, output_format, columns, print_notes=output_format != "text" or bool(out)
        )
    if error_count:
        print_status(Message("cli.unreadable_count", failed=error_count, total=count))
        raise Exit(1)


def _print_rows(
    rows: Iterator[Row], output_format: str, columns: list[str], print_notes: bool
) -> tuple[int, int]:
    """Print each row, and return the counts of all rows and of unreadable ones."""
    writer = csv.writer(sys.stdout, lineterminator="\n")
    count = error_count = note_count = 0
    for count, row in enumerate(rows, 1):
        error_count += "error" in row
        if print_notes and "note" in row:
            note_count += 1
            if note_count <= _MAX_NOTES:
                print_status(Message("cli.unsure_note", path=row["path"], note=row["note"]))
        if output_format == "json":
            print_json(row)
        elif output_format == "text":
            _print_text_row(row)
        else:
            if count == 1:
                writer.writerow(columns)
            for symbol in row.get("symbols") or [{}]:
                cells = row | symbol | dict(zip(_BOX_COLUMNS, symbol.get("box", ()), strict=False))
                writer.writerow([_format_csv_cell(cells.get(column)) for column in columns])
    if note_count > _MAX_NOTES:
        print_status(Message("cli.more_unsure", count=note_count - _MAX_NOTES))
    return count, error_count


def _print_submission(model: "Model", path: str, encoding: str | None, decimal: str | None) -> None:
    """Print a table's ids and labels in the format of a Kaggle submission."""
    from inkfit.api.predict import find_id_heading, predict_table

    writer = csv.writer(sys.stdout, lineterminator="\n")
    heading = find_id_heading(model, path, encoding) or "ImageId"
    for number, (row_id, prediction) in enumerate(predict_table(model, path, encoding, decimal), 1):
        if number == 1:
            writer.writerow([_format_csv_cell(heading), "Label"])
        writer.writerow(
            [
                number if row_id is None else _format_csv_cell(row_id),
                _format_csv_cell(prediction.label),
            ]
        )


def _format_csv_cell(value: Any) -> Any:
    if isinstance(value, bool):
        return str(value).lower()
    return escape_formula(value) if isinstance(value, str) else value


def _serialize_prediction(prediction: "Prediction") -> Row:
    row: Row = {
        "label": prediction.label,
        "class_index": prediction.class_index,
        "confidence": round(prediction.confidence, 6),
        "unsure": prediction.unsure,
    }
    if prediction.box is not None:
        row["box"] = prediction.box
    if prediction.note is not None:
        row["note"] = prediction.note
    return row


def _build_row(name: str, result: "Prediction | ImageError") -> Row:
    if isinstance(result, ImageError):
        unlabelled = {"label": None, "class_index": None, "confidence": 0.0, "unsure": True}
        return {"path": name, **unlabelled, "error": result.message, "code": result.code}
    return {"path": name} | _serialize_prediction(result)


def _generate_image_rows(
    model: "Model", paths: list[str], encoding: str | None, decimal: str | None
) -> Iterator[Row]:
    from inkfit.api.predict import is_table, predict_paths, predict_tables

    for are_tables, group in groupby(paths, key=is_table):
        if are_tables:
            yield from starmap(_build_row, predict_tables(model, group, encoding, decimal))
        else:
            yield from starmap(_build_row, predict_paths(model, group, encoding))


def _generate_explained_row(
    model: "Model", paths: list[str], figure_path: Path, overwrite: bool, encoding: str | None
) -> Iterator[Row]:
    """Save the explanation of the only image in `paths`, and yield its row."""
    from inkfit.api.predict import find_images, is_table
    from inkfit.inference.explain import check_explainable

    check_explainable(model)
    (name, image), *others = islice(find_images(paths, encoding), 2)
    if others or is_table(name):
        raise InkfitError("cli.explain_needs_one_image", paths=format_names(paths))
    try:
        if isinstance(image, ImageError):
            raise image
        result = inkfit.explain_prediction(model, image)
    except ImageError as error:
        if "location" in error.params:
            raise
        raise ImageError("inference.located_error", location=name, cause=error) from error
    inkfit.figures.explanation(result).save(figure_path, overwrite)
    print_status(Message("cli.saved", path=figure_path))
    yield _build_row(name, result.prediction)


def _generate_page_rows(
    model: "Model", paths: list[str], boxes: Path | None, encoding: str | None
) -> Iterator[Row]:
    from inkfit.api.predict import read_pages

    for name, image, page in read_pages(model, paths, encoding):
        if isinstance(page, ImageError):
            yield _build_row(name, page) | {"symbols": []}
            continue
        if boxes is not None:
            assert not isinstance(image, ImageError)  # its page would be that error
            from inkfit.report.boxes import save_boxes

            path = save_boxes(image, page, boxes, Path(name).stem)
            print_status(Message("cli.saved", path=path))
        notes = [symbol.note for symbol in page.symbols if symbol.note]
        yield {
            "path": name,
            "label": page.text or None,
            "confidence": round(min((s.confidence for s in page.symbols), default=0.0), 6),
            "unsure": page.unsure,
            "lines": page.lines,
            "symbols": [_serialize_prediction(symbol) for symbol in page.symbols],
        } | ({"note": notes[0]} if notes else {})


def _print_text_row(row: Row) -> None:
    note = row.get("note")
    unsure = Message("cli.unsure_because", note=note) if note else Message("cli.unsure")
    if "error" in row:
        result: str = Message("cli.unreadable", cause=row["error"])
    elif row["label"] is None:
        result = Message("cli.blank")
    elif "symbols" in row:
        unsure_count = sum(symbol["unsure"] for symbol in row["symbols"])
        code = "cli.unsure_symbols" if unsure_count else "cli.symbols"
        result = Message(code, count=len(row["symbols"]), unsure_count=unsure_count, unsure=unsure)
    else:
        result = f"{row['label']}  {row['confidence']:.1%}"
        result = f"{result}  {unsure}" if row["unsure"] else result
    print_result(f"{row['path']}  {result}")
    for line in row.get("lines", ()):
        print_result(f"  {line}")
