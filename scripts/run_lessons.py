"""Build each lesson's notebooks from examples/source/, run them, and store their outputs.

    python scripts/run_lessons.py [NAME...]

A source is Markdown. A prose cell is a part under `<!-- en -->` and then one under `<!-- ko -->`.
A code cell is a `python` block, shared by both languages: in it, `«English|한국어»` stands for a
comment or string in each.
A `python solution` block becomes a collapsed prose cell, so it is shown on request and never run.
`<!-- include NAME.md -->` inserts a shared source, and install.md follows every first cell.
"""

import base64
import io
import re
import sys
import tempfile
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbformat import v4
from PIL import Image

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
SOURCES = EXAMPLES / "source"
LESSONS = sorted(path.stem for path in SOURCES.glob("[0-9]*.md"))
NOTEBOOK_DIRECTORIES = {"en": EXAMPLES, "ko": EXAMPLES / "ko"}

_KERNEL = {"display_name": "Python 3", "language": "python", "name": "python3"}
_CELL_START = re.compile(r"^(?=<!-- en -->$|```python(?: solution)?$)", re.MULTILINE)
_INCLUDE = re.compile(r"^<!-- include (\S+) -->$", re.MULTILINE)
_CODE = re.compile(r"```python(?P<solution> solution)?\n(?P<source>.*?)\n```\s*", re.DOTALL)
_PROSE = re.compile(r"<!-- en -->\n(?P<en>.+?)\n<!-- ko -->\n(?P<ko>.+)", re.DOTALL)
_TRANSLATION = re.compile(r"«(?P<en>[^|»]*)\|(?P<ko>[^»]*)»")
_SOLUTION = "<details><summary>«Solution|풀이»</summary>\n\n```python\n{}\n```\n\n</details>"
_PALETTE_SIZE = 256  # a palette PNG is far smaller than an RGB one


def get_notebook_path(lesson, language):
    return NOTEBOOK_DIRECTORIES[language] / f"{lesson}.ipynb"


def parse_cells(source, language):
    """The cells of a source file, in one language."""

    def translate_text(text):
        return _TRANSLATION.sub(lambda match: match[language], text)

    def read_include(match):
        return (source.parent / match[1]).read_text(encoding="utf-8")

    cells, text = [], _INCLUDE.sub(read_include, source.read_text(encoding="utf-8"))
    for part in filter(str.strip, _CELL_START.split(text)):
        if (code := _CODE.fullmatch(part)) and code["solution"]:
            cells.append(v4.new_markdown_cell(translate_text(_SOLUTION.format(code["source"]))))
        elif code:
            cells.append(v4.new_code_cell(translate_text(code["source"])))
        elif (prose := _PROSE.fullmatch(part)) and "<!--" not in prose["ko"]:
            cells.append(v4.new_markdown_cell(prose[language].strip()))
        else:
            raise ValueError(
                f"{source.name}: expected code, or English and then Korean, at {part[:80]!r}."
            )
    return cells


def build_notebook(lesson, language):
    """The lesson's notebook, without outputs."""
    title, *body = parse_cells(SOURCES / f"{lesson}.md", language)
    cells = [title, *parse_cells(SOURCES / "install.md", language), *body]
    for index, cell in enumerate(cells):
        cell.id = f"cell-{index}"  # a random ID would change with every build
    return v4.new_notebook(cells=cells, metadata={"kernelspec": _KERNEL})


def execute_notebook(notebook, directory):
    """The notebook after running it in `directory`."""
    resources = {"metadata": {"path": directory}}
    client = NotebookClient(
        notebook, record_timing=False, coalesce_streams=True, resources=resources
    )
    return client.execute()


def list_figures(notebook):
    """The data of each output that is an image."""
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    return [output.data for output in outputs if "image/png" in output.get("data", {})]


def _quantize_png(encoded_png):
    image, buffer = Image.open(io.BytesIO(base64.b64decode(encoded_png))), io.BytesIO()
    quantized = image.convert("RGB").quantize(_PALETTE_SIZE, Image.Quantize.MAXCOVERAGE)
    quantized.save(buffer, "PNG", optimize=True)
    return base64.b64encode(buffer.getvalue()).decode()


def write_notebook(lesson, language):
    with tempfile.TemporaryDirectory() as directory:
        notebook = execute_notebook(build_notebook(lesson, language), directory)
    for figure in list_figures(notebook):
        figure["image/png"] = _quantize_png(figure["image/png"])
    NOTEBOOK_DIRECTORIES[language].mkdir(exist_ok=True)
    nbformat.write(notebook, get_notebook_path(lesson, language))


if __name__ == "__main__":
    for lesson in [Path(name).stem for name in sys.argv[1:]] or LESSONS:
        for language in NOTEBOOK_DIRECTORIES:
            start_time = time.perf_counter()
            write_notebook(lesson, language)
            print(f"{lesson} ({language}): {time.perf_counter() - start_time:.0f} s")
