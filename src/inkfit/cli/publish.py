"""Commands that present a model: `inkfit report`, `inkfit studio` and `inkfit export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import inkfit
from inkfit.cli.options import ModelPath
from inkfit.cli.output import print_result, print_status, quote_path
from inkfit.i18n import Message, resolve_language


def report(
    runs: Annotated[
        list[str], Argument(metavar="RUN...", help="Run directories, or a sweep's directory.")
    ],
    out: Annotated[
        Path | None,
        Option(metavar="FILE.html", help="[default: report.html in the first directory]"),
    ] = None,
    language: Annotated[
        str | None, Option(metavar="en|ko", help="[default: INKFIT_LANGUAGE, or en]")
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace a file that is not an inkfit report.")
    ] = False,
) -> None:
    """Write one HTML file that shows what a run learned, or compares several.

    \b
      inkfit report runs/digits
      inkfit report runs/digits --language ko --out digits.html
    """
    language = resolve_language(language)
    print_result(str(inkfit.write_report(*runs, out=out, language=language, overwrite=overwrite)))


def studio(
    start: Annotated[
        str | None, Argument(metavar="[MODEL|DATA]", help="[default: a digit model]")
    ] = None,
    port: Annotated[
        int | None, Option(min=0, max=65535, help="[default: 8765, or any free one]")
    ] = None,
    examples: Annotated[
        Path | None,
        Option(metavar="DIRECTORY", help="Where examples are saved. [default: drawings]"),
    ] = None,
    browser: Annotated[bool, Option(help="Open the page.")] = True,
) -> None:
    """Draw, teach and correct in the browser.

    \b
      inkfit studio
      inkfit studio my-shapes/    # a directory of classes, or a new one
      inkfit studio shapes.zip
    """
    from inkfit.studio.launch import serve_studio

    serve_studio(
        start,
        examples,
        port,
        browser,
        lambda url: print_status(Message("cli.studio_url", url=url)),
    )


def export(
    model: ModelPath,
    out: Annotated[
        Path, Option(metavar="PATH", help="The page's directory, or the script's file.")
    ],
    to: Annotated[
        str, Option(metavar="FORMAT", help="web, a static page; or script, plain PyTorch.")
    ] = "web",
    title: Annotated[
        str | None, Option(metavar="TEXT", help="The page's heading. [default: inkfit]")
    ] = None,
    language: Annotated[
        str | None, Option(metavar="en|ko", help="The language of the script's comments.")
    ] = None,
    data: Annotated[
        str | None, Option("--data", metavar="DATA", help="The script's data, if it has moved.")
    ] = None,
    onnxruntime_web: Annotated[
        Path | None,
        Option(metavar="DIRECTORY", help="Copy this npm package into the site, and use no CDN."),
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace files of the same names.")
    ] = False,
) -> None:
    """Write a web page that runs a model, or a PyTorch script that trains it.

    \b
      inkfit export digits --to web --out site
      inkfit export runs/insects --out site --title "Ant or bee?"
      inkfit export runs/shapes --out site --onnxruntime-web node_modules/onnxruntime-web
      inkfit export runs/mlp --to script --out train.py --language ko
    """
    path = inkfit.export(
        model, to, out=out, overwrite=overwrite, title=title,
        onnxruntime_web=onnxruntime_web, language=language, data=data,
    )  # fmt: skip
    print_result(str(path))
    print_status(Message(f"cli.exported.{to}", path=quote_path(path)))
