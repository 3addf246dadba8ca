"""Accuracy and speed of `inkfit read` on real documents, against RapidOCR and img2table.

img2table installs a second OpenCV, so it needs a separate environment: install `img2table` 2.0,
`rapidocr` 3.10 and `onnxruntime` there, and set INKFIT_IMG2TABLE to its Python executable.
"""

import csv
import json
import os
import re
import statistics
import sys
import time
from collections import Counter
from functools import partial
from itertools import cycle, product
from typing import NamedTuple

import cv2
import numpy as np
import pypdfium2

import inkfit
from benchmarks.harness import BASELINES, INKFIT, run_process, time_function
from testkit.files import write_file
from testkit.paper import PATTERNS, compose_on_pattern

TABLE_TARGETS = {"marks": 98, "sudoku": 99, "golf": 97, "exam": 88}
COMPOSED_TARGETS = {
    "layout": 98,
    "corrections": 97,
    "symbols": 97,
    "decimals": 97,
    "hangul": 97,
}
SIGNS = set("+-.,/")
HANGUL = re.compile("[\u1100-\u11ff\u3130-\u318f\uac00-\ud7a3]")  # jamo and syllables


class ScoredCell(NamedTuple):
    label: str
    text: str
    is_unsure: bool
    has_warning: bool  # a page warning's box contains the cell's centre


def measure_tables(bench):
    _measure_ruled_tables(bench, bench.extract_dataset("tables"))
    _measure_forms(bench, bench.extract_dataset("forms"))
    _measure_composed_sheets(bench, bench.extract_dataset("composed-sheets"))


def measure_numbers(bench):
    # The thresholds were fitted on tune/, so test/ is held out.
    _measure_single_numbers(bench, bench.extract_dataset("numbers") / "test")
    _measure_pages(bench, bench.extract_dataset("pages"))
    _measure_awkward_pages(bench, bench.extract_dataset("awkward") / "pages")


def measure_reading_speed(bench):
    sheets = sorted(bench.extract_dataset("tables").glob("marks-*.jpg"))
    _measure_latency(bench, sheets)
    _measure_long_pdf(bench, sheets)


def _normalize_text(text):
    """Remove the differences that are not scored: whitespace, case, and ½ versus .5."""
    text = re.sub(r"\s", "", text).upper().removeprefix("'")
    return re.sub("^½$", "0.5", text).replace("½", ".5")


def _normalize_decimal_commas(text):
    return _normalize_text(text).replace(",", ".")


def _normalize_cell(text):
    """Also remove the kind of decimal separator, and a point after the last digit."""
    return _normalize_text(re.sub(r"(?<=\d)[.,]$", "", "".join(text.split()))).replace(",", ".")


def _align_cells(labels, tables, normalize=_normalize_cell):
    """Return (label, text, location) for each scored cell; location is (table, row, column).

    `labels` is a sub-grid of one of `tables`, aligned at the offset with the most matches. Cells
    labelled `?` are not scored, nor are empty cells that were read as empty.
    """
    expected = {
        position: label
        for position, label in _index_cells(labels, normalize).items()
        if label != "?"
    }
    best, max_match_count = [(label, "", None) for label in expected.values()], 0
    for index, table in enumerate(tables):
        texts, width = _index_cells(table, normalize), max(map(len, table), default=0)
        for row_offset, column_offset in product(range(-2, len(table)), range(-2, width)):
            shifted = {
                (row + row_offset, column + column_offset): label
                for (row, column), label in expected.items()
            }
            match_count = sum(
                label == texts.get(position) for position, label in shifted.items() if label
            )
            if match_count > max_match_count:
                max_match_count = match_count
                best = [
                    (label, texts[key], (index, *key)) if key in texts else (label, "", None)
                    for key, label in shifted.items()
                ]
    return [(label, text, location) for label, text, location in best if label or text]


def _index_cells(grid, normalize):
    return {
        (row_index, column_index): normalize(text)
        for row_index, row in enumerate(grid)
        for column_index, text in enumerate(row)
    }


def _read_csv(path):
    return list(csv.reader(path.read_text(encoding="utf-8").splitlines()))


def _get_cell_texts(tables):
    return [[[cell.text for cell in row] for row in table] for table in tables]


def _read_labelled_pages(directory, pattern):
    """Return (labels, page) for each image. A page that is rejected has no tables."""
    paths = sorted(directory.glob(pattern))
    pages = [
        inkfit.Document(page.path, 1, "", [], []) if isinstance(page, inkfit.PageError) else page
        for page in inkfit.read_each(paths)
    ]
    return list(zip((_read_csv(path.with_suffix(".csv")) for path in paths), pages, strict=True))


def _score_cells(labels, tables, warnings=(), normalize=_normalize_cell):
    """Score the cells that `_align_cells` selects. One outside every table has no flag."""
    scored_cells = []
    for label, text, location in _align_cells(labels, _get_cell_texts(tables), normalize):
        is_unsure = has_warning = False
        if location is not None:
            table, row, column = location
            cell = tables[table][row][column]
            is_unsure = cell.unsure
            has_warning = any(_contains_centre(warning.box, cell.box) for warning in warnings)
        scored_cells.append(ScoredCell(label, text, is_unsure, has_warning))
    return scored_cells


def _contains_centre(box, other_box):
    left, top, right, bottom = other_box
    return box[0] <= (left + right) / 2 <= box[2] and box[1] <= (top + bottom) / 2 <= box[3]


def _score_pages(pages):
    return [
        cell for labels, page in pages for cell in _score_cells(labels, page.tables, page.warnings)
    ]


def _select_numeric_labels(labels):
    """Mark the labels that have Hangul or no digit as not scored."""
    return [
        [label if re.search(r"\d", label) and not HANGUL.search(label) else "?" for label in row]
        for row in labels
    ]


def _check_cells(cells):
    return [label == text for label, text, *_ in cells]


def _run_ocr_baseline(name, paths, python=sys.executable):
    return json.loads(run_process(python, BASELINES, name, *paths).stdout.splitlines()[-1])


def _run_img2table(name, paths):
    python = os.environ.get("INKFIT_IMG2TABLE")
    return _run_ocr_baseline(name, paths, python) if python else None


def _measure_ruled_tables(bench, directory):
    all_cells = []
    for kind, target in TABLE_TARGETS.items():
        pages = _read_labelled_pages(directory, f"{kind}-*.jpg")
        cells = _score_pages(pages)
        bench.print_rate(f"tables, {kind}: correct cells", _check_cells(cells), minimum=target)
        all_cells += cells
        if baseline_results := _run_img2table("img2table", [page.path for _, page in pages]):
            outcomes = []
            for (labels, _), tables_by_setting in zip(pages, baseline_results, strict=True):
                scores = [
                    _check_cells(_align_cells(labels, tables)) for tables in tables_by_setting
                ]
                outcomes += max(scores, key=sum)
            bench.print_rate("  img2table, with its better setting on each page", outcomes)
    bench.print_rate("cells unsure", [cell.is_unsure for cell in all_cells], maximum=10)
    unflagged = [cell.label != cell.text and not cell.is_unsure for cell in all_cells]
    bench.print_rate("cells wrong and not unsure", unflagged, maximum=0.5)


def _print_cell_rates(bench, name, cells, minimum=None):
    bench.print_rate(f"{name}: correct cells", _check_cells(cells), minimum=minimum)
    bench.print_rate("  unsure", [cell.is_unsure for cell in cells])
    unflagged = [
        cell.label != cell.text and not (cell.is_unsure or cell.has_warning) for cell in cells
    ]
    bench.print_rate("  wrong or missing, with no flag", unflagged)


def _measure_forms(bench, directory):
    start_time = time.perf_counter()
    pages = _read_labelled_pages(directory, "*.jpg")
    seconds = time.perf_counter() - start_time
    numeric_cells = _score_pages((_select_numeric_labels(labels), page) for labels, page in pages)
    _print_cell_rates(bench, "forms, labels with a digit and no Hangul", numeric_cells, minimum=85)
    _print_cell_rates(bench, "forms, all labels", _score_pages(pages), minimum=88)
    bench.print_metric(f"forms: all {len(pages)} pages, warm", seconds, "s")


def _measure_composed_sheets(bench, directory):
    for kind, target in COMPOSED_TARGETS.items():
        cells = _score_pages(_read_labelled_pages(directory, f"{kind}-*.jpg"))
        _print_cell_rates(bench, f"composed sheets, {kind}", cells, target)


def _compare_with_rapidocr(bench, labels, baseline, metrics):
    """Print the exact-match rates of inkfit and RapidOCR.

    `labels` maps paths to expected text. `metrics` has (name, normalize, minimum) for each rate.
    """

    def check_texts(texts, normalize):
        pairs = zip(labels.values(), texts, strict=True)
        return [normalize(label) == normalize(text) for label, text in pairs]

    texts = [page.text for page in inkfit.read(list(labels))]
    baseline_texts = _run_ocr_baseline(baseline, labels)
    for name, normalize, minimum in metrics:
        bench.print_rate(name, check_texts(texts, normalize), minimum=minimum)
        bench.print_rate("  RapidOCR", check_texts(baseline_texts, normalize))


def _measure_single_numbers(bench, directory):
    labels = {directory / name: text for name, text in _read_csv(directory / "labels.csv")[1:]}
    metrics = [
        (f"numbers, {directory.name}/: exact match", _normalize_text, 97),
        # The labels have a point even where the writer wrote a comma.
        ("  the same, counting a comma as a point", _normalize_decimal_commas, None),
    ]
    _compare_with_rapidocr(bench, labels, "rapidocr-line", metrics)
    random, output_directory, patterned = np.random.default_rng(0), bench.create_directory(), {}
    for (path, text), pattern in zip(labels.items(), cycle(PATTERNS), strict=False):
        ink = 1 - cv2.imread(str(path), cv2.IMREAD_GRAYSCALE) / 255
        write_file(output_directory / path.name, compose_on_pattern(ink, pattern, random))
        patterned[output_directory / path.name] = text
    metrics = [("  the same, on patterned paper", _normalize_decimal_commas, 94)]
    _compare_with_rapidocr(bench, patterned, "rapidocr-line", metrics)


def _measure_pages(bench, directory):
    paths = sorted(path for path in directory.glob("page-*") if path.suffix != ".txt")
    labels = {path: path.with_suffix(".txt").read_text() for path in paths}
    metric, extract_digits = "pages: all digits correct and in order", partial(re.sub, r"\D", "")
    target = 95.8  # 23 of 24
    _compare_with_rapidocr(bench, labels, "rapidocr", [(metric, extract_digits, target)])


def _measure_awkward_pages(bench, directory):
    cells = []
    for name, lines in json.loads((directory / "labels.json").read_text()).items():
        pages = inkfit.read(next(directory.glob(f"{name}.*")))
        if isinstance(lines, dict):  # a multi-page file; only its first page is labelled
            bench.print_metric(f"awkward, {name}: pages", len(pages), minimum=lines["pages"])
            lines = lines["first"]
        labels = [line.replace("_", "").split(" ") for line in lines]
        if name.startswith("table"):
            cells += _score_cells(labels, pages[0].tables, normalize=_normalize_text)
        else:  # a line may be detected as a table row, and its spaces are unreliable
            joined = [["".join(row)] for row in labels]
            cells += _score_cells(joined, [_flatten_page(pages[0])], normalize=_normalize_text)
    bench.print_rate("awkward: correct value and position", _check_cells(cells), minimum=97)
    dropped_count = sum(
        not unsure and not SIGNS.isdisjoint(Counter(label) - Counter(text))
        for label, text, unsure, _ in cells
    )
    bench.print_metric("awkward: signs or points dropped, and not unsure", dropped_count, maximum=0)


def _flatten_page(page):
    """Return the page's lines and table rows in reading order, as a one-column table."""
    rows = [[line] for line in page.lines] + [row for table in page.tables for row in table]
    unsure_texts = {
        _normalize_text("".join(cell.text for cell in row))
        for row in rows
        if any(cell.unsure for cell in row)
    }
    lines = map(_normalize_text, page.text.splitlines())
    return [[inkfit.Cell(line, 0, line in unsure_texts, (0, 0, 0, 0))] for line in lines]


def _measure_latency(bench, sheets):
    seconds = statistics.median(time_function(partial(inkfit.read, sheet)) for sheet in sheets)
    bench.print_metric("a mark sheet, warm", seconds, "s")
    if baseline_results := _run_img2table("img2table-seconds", sheets):
        bench.print_ratio(
            "speedup over img2table", statistics.median(baseline_results), seconds, minimum=2
        )
    else:
        print("Skipped the img2table baseline: INKFIT_IMG2TABLE is not set.")


def _measure_long_pdf(bench, sheets, short_page_count=20, long_page_count=200):
    def convert_pdf(page_count):
        pdf = _write_pdf(bench, sheets, page_count)
        return run_process(INKFIT, "read", pdf, "--out", pdf.with_suffix(".xlsx"))

    short_run, long_run = convert_pdf(short_page_count), convert_pdf(long_page_count)
    bench.print_metric(f"{long_page_count}-page PDF to XLSX", long_run.seconds, "s")
    times = long_run.seconds / long_page_count, short_run.seconds / short_page_count
    bench.print_ratio(f"  time per page / that of {short_page_count} pages", *times, maximum=1.1)
    bench.print_metric("  peak memory", long_run.megabytes, "MB", maximum=1000)


def _write_pdf(bench, photos, page_count):
    """Write a PDF of `page_count` A4-width pages, cycling through the JPEG files in `photos`."""
    pdf, path = pypdfium2.PdfDocument.new(), bench.create_directory() / "marks.pdf"
    for index in range(page_count):
        image = pypdfium2.PdfImage.new(pdf)
        image.load_jpeg(photos[index % len(photos)], inline=True)
        columns, rows = image.get_px_size()
        size = 595, 595 * rows / columns
        image.set_matrix(pypdfium2.PdfMatrix().scale(*size))
        page = pdf.new_page(*size)
        page.insert_obj(image)
        page.gen_content()
    pdf.save(path)
    return path
