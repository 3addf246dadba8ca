"""`sweep`: a grid search over settings, seeds and folds, in which each point is an ordinary run."""

import itertools
import logging
import math
from collections.abc import Iterable, Mapping
from typing import Any

from inkfit.config import Recipe, RecipeOverrides
from inkfit.config.schema import parse_settings
from inkfit.data.loading import load_data
from inkfit.errors import RecipeError
from inkfit.i18n import Message
from inkfit.inference.recipe_file import load_overrides
from inkfit.inference.run import SUMMARY_FILE, Run
from inkfit.inference.staging import build_directory_name, create_run_directory, lock_run
from inkfit.inference.sweep import Sweep, aggregate_runs, format_setting_value, write_diverged
from inkfit.io import StrPath
from inkfit.output_paths import check_output_directory
from inkfit.training import require_torch
from inkfit.training.plan import Planner

log = logging.getLogger("inkfit")

_MAX_POINTS = 10_000


def sweep(
    data: Any,
    recipe: StrPath | Recipe | None = None,
    grid: Mapping[str, Iterable[Any]] | None = None,
    *,
    seeds: int = 1,
    folds: int | None = None,
    out: StrPath | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    device: str | None = None,
    **settings: Any,
) -> Sweep:
    """Train every combination in `grid`, such as {"lr": [0.1, 0.01]}, with `seeds` seeds each.

    `folds` cross-validates: each combination and seed is trained once for each held-out fold.
    `jobs` is the number of concurrent runs, by default one for each physical core.
    `scheduler` is the address of a Dask scheduler.
    """
    require_torch()
    from inkfit.training.sweep import run_sweep_points

    axes = dict(_parse_axis(key, values) for key, values in (grid or {}).items())
    _check_point_count(math.prod(map(len, axes.values())) * seeds)
    if (jobs or 1) < 1:
        raise RecipeError("sweep.invalid_jobs", jobs=jobs)
    if folds is not None:
        settings["folds"] = folds
    base = load_overrides(recipe, **settings)
    output_directory = None if out is None else check_output_directory(out)
    planner = Planner(load_data(data))
    base_recipe = base.resolve(planner.profile.summary)
    first_seed = base_recipe.sampling.seed
    axes["seed"] = axes.pop("seed", list(range(first_seed, first_seed + seeds)))  # the last axis
    points = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    if "fold" not in axes and "fold" not in base.changes:
        points = [part for point in points for part in _expand_folds(point, base_recipe)]
        _check_point_count(len(points))
    overrides = [RecipeOverrides(base.base, base.changes | point) for point in points]
    # Planning here preprocesses the images once, and rejects an invalid setting before training.
    recipes = [planner.build_plan(point_overrides).recipe for point_overrides in overrides]
    longest_first = sorted(
        range(len(points)), key=lambda i: -recipes[i].length.epochs / recipes[i].sampling.batch_size
    )
    output_directory = output_directory or create_run_directory(
        build_directory_name(planner.dataset.stem, recipes[0].name, "sweep")
    )
    runs: dict[int, Run] = {}
    for index, result in run_sweep_points(
        planner.copy_for_worker(), {i: overrides[i] for i in longest_first}, jobs, scheduler, device
    ):
        pairs = [f"{key}={format_setting_value(value)}" for key, value in points[index].items()]
        name = build_directory_name(f"{index + 1:0{len(str(len(points)))}}", *pairs)
        with lock_run(output_directory / name, resume=False) as run:
            runs[index] = run
            if isinstance(result, str):
                fingerprint = planner.build_plan(overrides[index]).fingerprint
                write_diverged(run, recipes[index], fingerprint, result)
                log.info(Message("sweep.point_diverged", settings=" ".join(pairs)))
                continue
            # The summary marks the run as finished, so it is written last.
            for file_name in sorted(result, key=lambda file_name: file_name == SUMMARY_FILE):
                run.write(file_name, result[file_name])
        accuracy = run.summary.accuracy
        log.info(Message("sweep.point_finished", settings=" ".join(pairs), accuracy=accuracy))
    groups = aggregate_runs((runs[index], point) for index, point in enumerate(points))
    return Sweep(output_directory, [row for row, _ in groups])


def _check_point_count(count: int) -> None:
    if not 0 < count <= _MAX_POINTS:
        raise RecipeError("sweep.invalid_point_count", count=count, limit=_MAX_POINTS)


def _expand_folds(point: dict[str, Any], base_recipe: Recipe) -> list[dict[str, Any]]:
    """A copy of `point` for each fold, or `point` itself without cross-validation."""
    fold_count = point.get("folds", base_recipe.scoring.folds) or 0
    return [point | {"fold": fold} for fold in range(fold_count)] or [point]


def _parse_axis(key: str, values: Iterable[Any]) -> tuple[str, list[Any]]:
    """The canonical name of the setting `key`, and its distinct parsed values."""
    if isinstance(values, str) or not isinstance(values, Iterable) or not (values := list(values)):
        raise RecipeError("sweep.invalid_axis", key=key, value=repr(values))
    settings = [parse_settings({key: value}).popitem() for value in values]
    return settings[0][0], list(dict.fromkeys(value for _, value in settings))
