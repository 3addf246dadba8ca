"""The list of commands. Each imports what it needs only when it runs."""

from typing import Annotated

import typer

import inkfit
from inkfit.cli import evaluate, explore, predict, publish, read, train

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"inkfit {inkfit.__version__}")
        raise typer.Exit


@app.callback()
def parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Train a classifier for handwriting and small images in seconds, and ship it as one file.

    \b
      inkfit train mnist --out runs/digits
      inkfit predict runs/digits photo.jpg
      inkfit read marks.jpg --out marks.xlsx
      inkfit studio
    """


for command in (
    train.train, predict.predict, read.read, evaluate.evaluate, explore.recipes, explore.inspect,
    explore.sweep, explore.find_lr, publish.report, publish.studio, publish.export,
):  # fmt: skip
    app.command()(command)
