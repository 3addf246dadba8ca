"""Commands for exploring recipes: `inkfit inspect`, `sweep`, `find-lr` and `recipes`."""

import csv
import sys
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import inkfit
from inkfit.cli import options
from inkfit.cli.output import (
    print_json,
    print_lines,
    print_result,
    print_status,
    print_table,
    quote_path,
    redirect_results,
    resolve_format,
)
from inkfit.errors import InkfitError
from inkfit.i18n import Message

if TYPE_CHECKING:
    from inkfit.report.style import Figure


def inspect(
    subjects: Annotated[
        list[str], Argument(metavar="MODEL|RECIPE...", help="Several are compared.")
    ],
    data: Annotated[str | None, Option(help="[default: a run's own, or mnist]")] = None,
    graph: Annotated[
        Path | None,
        Option(metavar="FILE", help="Save the first one's autograd graph as .png or .svg."),
    ] = None,
    overwrite: options.Overwrite = False,
    step: Annotated[bool, Option("--step", help="Show one training step in detail.")] = False,
    changes: options.Settings = None,
) -> None:
    """Show a network's layers, parameters and gradients.

    \b
      inkfit inspect mlp --step --graph graph.png
      inkfit inspect mlp-deep mlp-sigmoid
    """
    graph = _check_figure_option(graph, overwrite)
    dataset = None if data is None else inkfit.load_data(data)
    settings = options.parse_overrides(changes)
    inspections = [inkfit.inspect(subject, dataset, **settings) for subject in subjects]
    for inspection in inspections:
        print_result(inspection.name)
        print_lines(inspection.table)
        if step and inspection.step:
            print_lines(repr(inspection.step))
        print_result("")
    columns = [
        [f"{name}  {magnitude:.8f}" for name, magnitude in inspection.gradients.items()]
        for inspection in inspections
    ]
    if any(columns):
        print_result(Message("cli.gradients_heading"))
        layers = [("", *cells) for cells in zip_longest(*columns, fillvalue="")]
        print_table([("", *(inspection.name for inspection in inspections)), *layers])
    if graph is not None:
        _save_figure(inkfit.figures.autograd_graph(inspections[0].graph), graph, overwrite)


@options.add_load_options
def sweep(
    data: options.Data,
    grid: Annotated[
        list[str] | None, Argument(metavar="KEY=V1,V2...", help="Values to try.")
    ] = None,
    recipe: options.RecipeName = None,
    seeds: Annotated[int, Option(help="Runs for each combination.")] = 1,
    folds: Annotated[
        int | None, Option(metavar="K", help="Cross-validate each combination over K folds.")
    ] = None,
    out: Annotated[
        str | None, Option(metavar="DIRECTORY", help="[default: a new one in runs/]")
    ] = None,
    jobs: Annotated[int | None, Option(help="Parallel runs. [default: one per core]")] = None,
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="A Dask scheduler.")] = None,
    device: options.Device = None,
    changes: options.Settings = None,
    as_json: options.AsJson = False,
    **load_options: Any,
) -> None:
    """Train every combination of some settings, and compare them.

    \b
      inkfit sweep mnist --recipe mlp batch_size=500,200,100,50
      inkfit sweep mnist --recipe mlp hidden=128,128x128 lr=0.01,0.1 --seeds 3
      inkfit sweep shapes.zip --folds 5
    """
    axes = {key: values.split(",") for key, values in options.parse_pairs(grid).items()}
    settings = options.parse_overrides(changes)
    if folds is not None:  # `--set folds=K` is the same argument
        settings["folds"] = folds
    dataset = inkfit.load_data(data, **load_options)
    result = inkfit.sweep(
        dataset, recipe, axes,
        seeds=seeds, out=out, jobs=jobs, scheduler=scheduler, device=device, **settings,
    )  # fmt: skip
    if as_json:
        rows = [
            vars(row) | {"runs": list(map(str, row.runs)), "mean": row.mean, "spread": row.spread}
            for row in result.rows
        ]
        print_json({"folder": str(result.folder), "rows": rows})
    else:
        print_lines(repr(result))
    if result.runs:
        print_status(Message("cli.next_report", path=quote_path(result.folder)))


@options.add_load_options
def find_lr(
    data: options.Data,
    recipe: options.RecipeName = None,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Save the curve as .png or .svg.")
    ] = None,
    overwrite: options.Overwrite = False,
    device: options.Device = None,
    changes: options.Settings = None,
    **load_options: Any,
) -> None:
    """Try increasing learning rates, and suggest one.

    \b
      inkfit find-lr mnist --recipe mlp --plot rates.png
    """
    plot = _check_figure_option(plot, overwrite)
    settings = options.parse_overrides(changes)
    dataset = inkfit.load_data(data, **load_options)
    search = inkfit.find_lr(dataset, recipe, device=device, **settings)
    print_result(Message("cli.suggested_lr", lr=search.suggestion))
    if plot is not None:
        _save_figure(inkfit.figures.learning_rates(search), plot, overwrite)


def _check_figure_option(path: Path | None, overwrite: bool) -> Path | None:
    if path is None:
        return None
    from inkfit.report.style import check_figure_path  # matplotlib is slow to import

    return check_figure_path(path, overwrite)


def _save_figure(figure: "Figure", path: Path, overwrite: bool) -> None:
    figure.save(path, overwrite)
    print_status(Message("cli.saved", path=path))


def recipes(
    name: Annotated[str | None, Argument(help="Print this one as TOML.")] = None,
    out: Annotated[Path | None, Option(metavar="FILE", help="Write to this file.")] = None,
    overwrite: options.Overwrite = False,
) -> None:
    """List the recipes, or print one as TOML to edit.

    \b
      inkfit recipes
      inkfit recipes mlp --out mine.toml
    """
    from inkfit.config import RECIPE_DESCRIPTIONS, DataSummary
    from inkfit.config.presets import ADAPTIVE_RECIPES
    from inkfit.config.serialization import format_recipe_toml
    from inkfit.inference.recipe_file import format_recipe_file, load_overrides

    if name is None:
        if out is not None and out.suffix.lower() == ".toml":
            raise InkfitError("cli.recipe_name_required", path=out)
        output_format = resolve_format(out)
        with redirect_results(out, overwrite, [], is_csv=output_format == "csv"):
            _print_recipe_list(RECIPE_DESCRIPTIONS, output_format)
        return
    if out is not None and out.suffix.lower() != ".toml":
        raise InkfitError("cli.recipe_suffix", path=out)
    recipe = load_overrides(name).resolve(DataSummary())
    with redirect_results(out, overwrite, [name]):
        text = (
            format_recipe_toml(recipe, as_changes=True)
            if name in ADAPTIVE_RECIPES
            else format_recipe_file(recipe)
        )
        print_lines(text.rstrip())


def _print_recipe_list(descriptions: dict[str, str], output_format: str) -> None:
    rows = list(descriptions.items())
    if output_format == "csv":
        csv.writer(sys.stdout, lineterminator="\n").writerows([("name", "note"), *rows])
    elif output_format == "json":
        for name, description in rows:
            print_json({"name": name, "note": description})
    else:
        print_table(rows, justify="left")
