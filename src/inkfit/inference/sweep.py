"""Sweep results: the points in a sweep's directory, and their aggregation over seeds and folds.

A point that finished is an ordinary run. One that diverged has only a recipe and diverged.json.
"""

import json
import re
import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from inkfit.config import Recipe
from inkfit.i18n import Message
from inkfit.inference.migrations import FORMAT_VERSION, parse_versioned_json
from inkfit.inference.run import SUMMARY_FILE, Run
from inkfit.text_table import format_table

_DIVERGED_FILE = "diverged.json"


@dataclass(frozen=True)
class SweepRow:
    """One combination of settings, over seeds and folds. Lists have an item per finished run."""

    settings: dict[str, Any]
    runs: list[Path]
    accuracies: list[float]
    seconds: list[float]
    diverged: int  # the number of runs that diverged

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self.accuracies) if self.accuracies else None

    @property
    def spread(self) -> float | None:
        """The sample standard deviation of the accuracies."""
        return statistics.stdev(self.accuracies) if len(self.accuracies) > 1 else None

    @property
    def mean_seconds(self) -> float | None:
        return statistics.fmean(self.seconds) if self.seconds else None


@dataclass(frozen=True, repr=False)
class Sweep:
    """The results of `sweep`, with a row for each combination of settings. It prints as a table."""

    folder: Path
    rows: list[SweepRow]

    @property
    def runs(self) -> list[Path]:
        """The directories of the finished runs."""
        return [run for row in self.rows for run in row.runs]

    def __repr__(self) -> str:
        metrics = ("accuracy", "spread", "seconds", "runs")
        headers = [*self.rows[0].settings, *(Message(f"sweep.column.{name}") for name in metrics)]
        return format_table([headers, *map(_format_row, self.rows)], justify="left")


def _format_row(row: SweepRow) -> list[str]:
    run_count = len(row.runs)
    return [
        *map(format_setting_value, row.settings.values()),
        Message("sweep.diverged") if row.mean is None else f"{row.mean:.2%}",
        "-" if row.spread is None else f"±{row.spread:.2%}",
        "-" if row.mean_seconds is None else f"{row.mean_seconds:.1f}",
        Message("sweep.run_counts", finished=run_count, diverged=row.diverged)
        if row.diverged
        else str(run_count),
    ]


def aggregate_runs(
    points: Iterable[tuple[Run, dict[str, Any]]],
) -> list[tuple[SweepRow, list[Run]]]:
    """Group (run, settings) pairs that have the same data and differ only in `seed` and `fold`.

    Returns each group's row and all its runs, diverged ones included, in the order of `points`.
    """
    groups: list[tuple[str, dict[str, Any], dict[tuple[int, int], Run]]] = []
    for run, all_settings in points:
        fingerprint, settings = read_fingerprint(run), dict(all_settings)
        key = settings.pop("seed"), settings.pop("fold", 0)
        matches = [group[2] for group in groups if group[:2] == (fingerprint, settings)]
        runs_by_key = next((runs for runs in matches if key not in runs), None)
        # Custom modules all have the same recipe, so equal settings do not imply equal networks.
        if runs_by_key is None or settings.get("network") == "own":
            runs_by_key = {}
            groups.append((fingerprint, settings, runs_by_key))
        runs_by_key[key] = run
    return [
        (_build_row(settings, list(runs.values())), list(runs.values()))
        for _, settings, runs in groups
    ]


def _build_row(settings: dict[str, Any], runs: list[Run]) -> SweepRow:
    finished_runs = [run for run in runs if not has_diverged(run)]
    summaries = [run.summary for run in finished_runs]
    return SweepRow(
        settings,
        runs=[run.folder for run in finished_runs],
        accuracies=[summary.accuracy for summary in summaries],
        seconds=[summary.train_seconds for summary in summaries],
        diverged=len(runs) - len(finished_runs),
    )


def list_runs(run: Run) -> list[Run]:
    """The finished and diverged points if `run` is a sweep's directory, or else `run` itself."""
    points = [] if run.has_files() else map(Run, sorted(run.folder.glob("*/")))
    return [point for point in points if has_diverged(point) or _has_finished(point)] or [run]


def write_diverged(run: Run, recipe: Recipe, fingerprint: str, reason: str) -> None:
    """Record a point that produced no model, so that the report can list it."""
    run.write_recipe(recipe)
    record = {"format": FORMAT_VERSION, "fingerprint": fingerprint, "reason": reason}
    run.write(_DIVERGED_FILE, json.dumps(record, indent=1).encode())


def has_diverged(run: Run) -> bool:
    return (run.folder / _DIVERGED_FILE).exists() and not (run.folder / SUMMARY_FILE).exists()


def _has_finished(run: Run) -> bool:
    return (run.folder / SUMMARY_FILE).exists() and run.summary.finished


def read_fingerprint(run: Run) -> str:
    """The checksum of the data that a finished or diverged run was trained on."""
    if not has_diverged(run):
        return run.read_finished_summary().fingerprint
    record = parse_versioned_json(run.read(_DIVERGED_FILE), str(run.folder / _DIVERGED_FILE))
    return str(record.get("fingerprint"))


def is_sweep_point(run: Run) -> bool:
    """Whether the run has a name that a sweep generates, such as 03-lr=0.1-seed=0."""
    return bool(re.match(r"\d+-\w+=", run.name))


def format_setting_value(value: object) -> str:
    """Format a value as it is written in a sweep's grid: (128, 128) is 128x128."""
    return "x".join(map(str, value)) if isinstance(value, tuple) else str(value)
