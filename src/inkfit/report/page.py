"""`write_report`: one self-contained HTML file for a run, or for a comparison of several."""

import re
from collections import Counter
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from inkfit.data.dataset import Dataset
from inkfit.data.loading import load_data, reload_data
from inkfit.errors import InkfitError
from inkfit.i18n import LANGUAGES, localize, resolve_language, translate
from inkfit.inference.model import Model
from inkfit.inference.run import Run, resolve_run
from inkfit.inference.sweep import (
    Sweep,
    SweepRow,
    aggregate_runs,
    format_setting_value,
    has_diverged,
    is_sweep_point,
    list_runs,
)
from inkfit.io import StrPath, encode_data_uri, escape_control_characters
from inkfit.output_paths import check_output_file, write_output_file
from inkfit.report.charts import RunLike, render_report_charts
from inkfit.report.fonts import subset_font
from inkfit.report.section import build_section, redact_settings
from inkfit.report.style import PALETTE, measure_text_width

_FONT_PLACEHOLDER = "/* hangul font */"
_MAX_SECTIONS = 3
_MAX_DIFFERING_SETTINGS = 5  # runs that differ in more settings are titled by name


def write_report(
    *runs: RunLike | Sweep,
    out: StrPath | None = None,
    language: str | None = None,
    data: Any = None,
    overwrite: bool = False,
) -> Path:
    """Write the report for runs, models or a sweep, and return its path.

    Images are loaded from each run's data source, or from `data`. An earlier report at `out` is
    replaced; any other file is replaced only if `overwrite` is set.
    """
    language = resolve_language(language)
    inputs = [resolve_run(run.folder if isinstance(run, Sweep) else run) for run in runs]
    if not inputs:
        raise InkfitError("report.no_runs")
    all_runs = [point for run in inputs for point in list_runs(run)]
    default_name = "report.html" if len(inputs) == 1 else "comparison.html"
    output_path = check_output_file(
        inputs[0].folder / default_name if out is None else out,
        overwrite,
        suffixes=(".html", ".htm"),
        is_regenerable=_is_report,
    )
    comparison = _Comparison(all_runs)
    section_runs = comparison.select_runs(_MAX_SECTIONS)
    in_memory = {run.run.folder: run.in_memory_data for run in runs if isinstance(run, Model)}
    datasets = _load_datasets(list(section_runs.values()), data, in_memory)
    has_comparison = len(all_runs) > 1 or not section_runs
    chart_runs = comparison.select_runs(len(PALETTE)) if has_comparison else {}
    html = _load_template(language).render(
        names=[run.name for run in inputs],
        comparison=comparison if has_comparison else None,
        comparison_charts=render_report_charts(chart_runs, language) if chart_runs else None,
        sections=[
            build_section(title, run, dataset, language)
            for (title, run), dataset in zip(section_runs.items(), datasets, strict=True)
        ],
    )
    if font := subset_font(html):
        uri = encode_data_uri(font, "font/woff")
        font_face = f"@font-face {{ font-family: Hangul; src: url({uri}); }}"
        html = html.replace(_FONT_PLACEHOLDER, font_face, 1)
    write_output_file(output_path, html.encode())
    return output_path


class _RunGroup:
    """The runs of one recipe on one data set: a row of the comparison table."""

    def __init__(self, row: SweepRow, runs: list[Run]) -> None:
        self.row, self.runs = row, runs
        # The first seed represents the group, because the best seed would be a biased choice.
        self.first_run = next((run for run in runs if not has_diverged(run)), None)


class _Comparison:
    """The context of comparison.html: groups of runs, their titles and their ranking."""

    def __init__(self, runs: list[Run]) -> None:
        self.run_count = len(runs)
        points = ((run, run.recipe.settings()) for run in runs)
        self.groups = [_RunGroup(*group) for group in aggregate_runs(points)]
        first, *others = (group.row.settings for group in self.groups)
        keys = [key for key in first if any(other[key] != first[key] for other in others)]
        self._differing_keys = keys if len(keys) <= _MAX_DIFFERING_SETTINGS else []
        eval_keys = {_get_eval_key(group.first_run) for group in self.groups if group.first_run}
        self.has_same_data = len(eval_keys) <= 1
        self.ranking = [group for group in self.groups if group.first_run]
        if self.has_same_data:
            # A mean that omits diverged seeds is biased upwards, so those groups rank last.
            self.ranking.sort(key=lambda group: (group.row.diverged > 0, -(group.row.mean or 0)))

    def is_best(self, group: _RunGroup) -> bool:
        if not self.has_same_data or len(self.groups) == 1 or group.row.diverged:
            return False
        return round(group.row.mean or 0, 9) == round(self.ranking[0].row.mean or 0, 9)

    def format_differences(self, group: _RunGroup) -> str:
        """The group's values of the settings that differ between groups."""
        settings = redact_settings(group.row.settings)
        pairs = (f"{key}={format_setting_value(settings[key])}" for key in self._differing_keys)
        return ", ".join(pairs)

    def format_title(self, group: _RunGroup) -> str:
        """The differing settings of a sweep's point or of several seeds, or else the run names."""
        if self._differing_keys and (len(group.runs) > 1 or is_sweep_point(group.runs[0])):
            return self.format_differences(group)
        return ", ".join(run.name for run in group.runs)

    def select_runs(self, max_count: int) -> dict[str, Run]:
        """The first run of each of the `max_count` top-ranked groups, by unique title."""
        runs, title_counts = {}, Counter[str]()
        for group in self.groups:
            title = self.format_title(group)
            title_counts[title] += 1
            if group.first_run and group in self.ranking[:max_count]:
                suffix = f" ({title_counts[title]})" if title_counts[title] > 1 else ""
                runs[title + suffix] = group.first_run
        return runs


def _get_eval_key(run: Run) -> tuple[str, str, float | None, int | None]:
    """The values that must be equal for the accuracies of two runs to be comparable."""
    summary = run.summary
    holdout = run.recipe.settings()["holdout"] if summary.scored_on == "held-out" else None
    return summary.fingerprint, summary.scored_on, holdout, run.recipe.scoring.folds


def _is_report(content: bytes) -> bool:
    """Whether `content` starts its body as report.html does, in any language."""
    titles = "|".join(re.escape(translate("report.title", language)) for language in LANGUAGES)
    signature = f'<body>\\s<p class="note">({titles})</p>'.encode()
    return content.startswith(b"<!doctype html>") and bool(re.search(signature, content))


def _load_datasets(
    runs: list[Run], data: Any, in_memory: dict[Path, Dataset | None]
) -> list[Dataset | None]:
    """Each run's data set. One that several runs share is loaded once."""
    if data is not None:
        return [load_data(data)] * len(runs)
    summaries = {run.summary.source: run.summary for run in runs}
    datasets = {
        source: reload_data(summary.data_location, summary.source_options)
        for source, summary in summaries.items()
    }
    return [in_memory.get(run.folder) or datasets[run.summary.source] for run in runs]


@cache
def _load_template(language: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True,
        lstrip_blocks=True, undefined=jinja2.StrictUndefined,
    )  # fmt: skip
    environment.filters |= {
        "percent": _format_percent,
        "thousands": "{:,}".format,
        "printable": escape_control_characters,
        "text_width": measure_text_width,
        "localize": lambda value: localize(value, language),
    }
    # `translate` returns a plain string, so autoescaping covers its parameters too.
    environment.globals.update(
        language=language, translate=lambda code, **params: translate(code, language, **params)
    )
    return environment.get_template("report.html")


def _format_percent(fraction: float, digits: int = 1) -> str:
    return "–" if np.isnan(fraction) else f"{fraction:.{digits}%}"
