"""`train`: load the data, resolve the recipe, and train into a new or resumed run directory."""

import logging
import os
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from inkfit.api.train_arguments import extract_custom_objects, split_data_and_recipe
from inkfit.api.training_log import log_plan, warn_if_near_baseline
from inkfit.config import Recipe, RecipeOverrides
from inkfit.config.presets import ADAPTIVE_RECIPES, ENCODERS
from inkfit.config.schema import SETTINGS
from inkfit.data.loading import LoadOptions, load_data
from inkfit.errors import RecipeError, TrainingError
from inkfit.i18n import Message
from inkfit.inference.migrations import matches_legacy_run
from inkfit.inference.model import Model
from inkfit.inference.recipe_file import get_stable_model_name, load_overrides, resolve_weight_paths
from inkfit.inference.results import Progress
from inkfit.inference.run import CHECKPOINT_FILE, RECIPE_FILE, SUMMARY_FILE, Run
from inkfit.inference.runtime import resolve_model_path
from inkfit.inference.staging import (
    build_directory_name,
    check_resumable,
    check_run_directory,
    create_run_directory,
    find_latest_run,
    find_staged_run,
    lock_run,
    stage_run,
)
from inkfit.io import StrPath, expand_path
from inkfit.training import require_torch
from inkfit.training.plan import Planner, TrainingPlan
from inkfit.training.tensorboard import require_tensorboard

if TYPE_CHECKING:
    from torch import nn

log = logging.getLogger("inkfit")


def train(
    data: Any,
    *arguments: Any,
    recipe: StrPath | Recipe | None = None,
    start_from: StrPath | Model | None = None,
    net: "nn.Module | None" = None,
    out: StrPath | None = None,
    device: str | None = None,
    resume: bool = False,
    tensorboard: bool = False,
    classes: Sequence[str] | None = None,
    progress: Callable[[Progress], None] | None = None,
    start_time: float | None = None,
    **settings: Any,
) -> Model:
    """Train a classifier and save it in the run directory `out`, by default a new one in runs/.

    `data` is a name, a path, a list of those, (images, labels), a torch Dataset, or a pair of
    training and test splits; a pair may also be two arguments, as in `train(X, y)`. `start_from`
    is a model to build on, whose classes are kept. `recipe`, which may follow the data without
    its keyword, is a name, a TOML file or a Recipe, and `settings` such as `epochs=3` override it.
    `optimizer`, `schedule` and `loss` take a name or a torch object.
    `settings` may also contain the options of `load_data`, such as `encoding`. `net` is a custom
    module, which is trained in place. A budget of `seconds` counts from the call, or from
    `start_time`, a value of `time.perf_counter`. `tensorboard` writes event files in `out`.
    """
    start_time = start_time or time.perf_counter()
    load_options = {
        key: settings.pop(key) for key in LoadOptions.__annotations__ if key in settings
    }
    data, recipe = split_data_and_recipe((data, *arguments), recipe)
    is_custom = net is not None
    settings, torch_objects = extract_custom_objects(settings)
    if tensorboard:
        require_tensorboard()
    if start_from is not None:
        settings["start_from"] = getattr(start_from, "path", start_from)
    overrides = _convert_weights_override(load_overrides(recipe, **settings), is_custom)
    if out is not None:
        (check_resumable if resume else check_run_directory)(out)
    dataset = load_data(data, classes=classes, **load_options)
    if resume:
        recipe_name = None if recipe is None else overrides.name
        run = find_latest_run(dataset.source, recipe_name) if out is None else Run(out)
        out, overrides = run.folder, _build_resume_overrides(run, overrides, recipe_name)
    planner = Planner(dataset)
    plan = planner.build_plan(overrides, is_custom)
    log_plan(plan, planner.profile, plan.dropped_settings)
    if plan.drops_pretraining:
        log.warning(Message("api.pretraining_unused"))
    _ = plan.extra_splits  # computed while the command's other thread imports torch
    require_torch()
    from inkfit.training.fit import TrainOptions, fit_run
    from inkfit.training.optim import CustomObjects

    stem = build_directory_name(dataset.stem, plan.recipe.name)
    with lock_run(create_run_directory(stem) if out is None else expand_path(out), resume) as run:
        options = TrainOptions(
            device, net, progress or (lambda _: None), start_time, CustomObjects(**torch_objects),
            tensorboard_directory=run.folder if tensorboard else None,
        )  # fmt: skip
        if (run.folder / SUMMARY_FILE).exists() and not _has_same_data(run, plan):
            raise TrainingError("api.resume_data_mismatch", path=run.folder)
        if not (run.folder / CHECKPOINT_FILE).exists():
            fit_run(plan, run, None, options)
        elif not run.summary.finished:
            fit_run(plan, run, run, options)
        else:
            with stage_run(run, plan.recipe) as (previous, staged):
                fit_run(plan, staged, previous, options)
    model = Model(run.folder)
    model.in_memory_data = dataset if dataset.source is None else None
    warn_if_near_baseline(plan, model.run.scores["eval"].evaluation)
    return model


def import_training() -> None:
    """Import torch and the training modules, which takes a second or two."""
    import inkfit.training.fit  # noqa: F401


def _convert_weights_override(overrides: RecipeOverrides, is_custom: bool) -> RecipeOverrides:
    """Turn `weights=MODEL` into `start_from` for an adaptive recipe, whose network may differ."""
    changes = dict(overrides.changes)
    name = changes.get("weights")
    weights = resolve_model_path(name if name and name not in ENCODERS else os.devnull)
    is_model = weights.suffix == ".onnx" and weights.is_file()
    if (
        is_model
        and overrides.base in ADAPTIVE_RECIPES
        and not is_custom
        and not overrides.start_from
    ):
        del changes["weights"]
        changes["start_from"] = get_stable_model_name(weights)
    return RecipeOverrides(overrides.base, changes)


def _has_same_data(run: Run, plan: TrainingPlan) -> bool:
    return run.summary.fingerprint == plan.fingerprint or (
        plan.transform.takes_images and matches_legacy_run(run, plan.dataset, plan.eval_split)
    )


def _build_resume_overrides(
    run: Run, overrides: RecipeOverrides, recipe_name: str | None
) -> RecipeOverrides:
    """Return the run's recipe with the resumable overrides. Raise if another setting differs."""
    check_resumable(run.folder)
    if not (run.folder / CHECKPOINT_FILE).exists():
        log.warning(Message("api.resume_restarts", path=run.folder))
    if not (run.folder / RECIPE_FILE).exists():
        return overrides
    stored = run.recipe
    settings = resolve_weight_paths(stored.settings())
    requested = overrides.changes | ({} if recipe_name is None else {"name": recipe_name})
    if isinstance(overrides.base, Recipe):
        requested = overrides.base.settings() | requested
    resumable = sorted(key for key, setting in SETTINGS.items() if setting.resumable)
    for key, value in resolve_weight_paths(requested).items():
        is_custom_default = stored.architecture.network == "own" and key not in overrides.changes
        if key not in resumable and value != settings[key] and not is_custom_default:
            raise RecipeError(
                "api.not_resumable",
                path=run.folder,
                key=key,
                stored=settings[key],
                value=value,
                allowed=resumable,
            )
    changes = {key: value for key, value in requested.items() if key in resumable}
    if not changes and (staged := find_staged_run(run)):
        return RecipeOverrides(staged.recipe)
    return RecipeOverrides(stored, changes)
