"""Inspecting a recipe or a trained model, and searching for a learning rate."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from inkfit.api.model import load
from inkfit.config import RECIPE_DESCRIPTIONS, DataSummary, Recipe, RecipeOverrides
from inkfit.config.schema import OWN, SETTINGS
from inkfit.data.dataset import Dataset, Split
from inkfit.data.loading import load_data, reload_data
from inkfit.errors import DataError
from inkfit.i18n import Message
from inkfit.imaging.traits import TRAIT_BYTES
from inkfit.inference.model import Model
from inkfit.inference.recipe_file import load_overrides
from inkfit.inference.results import Inspection, LearningRateSearch
from inkfit.inference.runtime import resolve_model_path
from inkfit.io import StrPath
from inkfit.training import require_torch
from inkfit.training.plan import Planner, TrainingPlan

if TYPE_CHECKING:
    from torch import nn

log = logging.getLogger("inkfit")


def inspect(
    subject: StrPath | Recipe | Model | None = None,
    data: Any = None,
    *,
    net: "nn.Module | None" = None,
    **settings: Any,
) -> Inspection:
    """Return the layers, gradients, autograd graph and one training step of a recipe or a model.

    A recipe is inspected untrained, on `data` or else MNIST; a run with its trained weights,
    on `data` or else its own.
    """
    require_torch()
    from inkfit.training.inspect import inspect_plan

    if not _is_model(subject):
        assert not isinstance(subject, Model)
        planner = Planner(load_data("mnist" if data is None else data))
        plan = planner.build_plan(load_overrides(subject, **settings), net is not None)
        return inspect_plan(plan, net, None)
    assert isinstance(subject, Model | str | Path)
    model = load(subject)
    run = model.run if model.has_run else None
    # Only a run's own recipe has the path of its pretrained model.
    recipe = run.recipe if run else Recipe(**model.metadata.recipe).but(start_from="", backbone="")
    overrides = load_overrides(_build_trainable_recipe(recipe), **settings)
    if run is not None and data is None:
        data = reload_data(run.summary.data_location, run.summary.source_options)
    if run is not None and data is not None:
        plan = Planner(load_data(data)).build_plan(overrides, net is not None)
        if plan.dataset.classes != model.classes:
            raise DataError("api.class_mismatch", path=model.path)
        return inspect_plan(plan, net, run)
    log.warning(Message("api.layers_only"))
    inspection = inspect_plan(_build_placeholder_plan(model, overrides), net, None)
    return replace(inspection, gradients={}, step=None)


def find_lr(
    data: Any,
    recipe: StrPath | Recipe | None = None,
    *,
    net: "nn.Module | None" = None,
    device: str | None = None,
    **settings: Any,
) -> LearningRateSearch:
    """Measure the loss at increasing learning rates, and suggest a rate."""
    require_torch()
    from inkfit.training.inspect import search_learning_rates

    plan = Planner(load_data(data)).build_plan(load_overrides(recipe, **settings), net is not None)
    return search_learning_rates(plan, net, device)


def _is_model(subject: object) -> bool:
    if isinstance(subject, str | Path) and subject not in RECIPE_DESCRIPTIONS:
        return resolve_model_path(subject).suffix == ".onnx"
    return isinstance(subject, Model)


def _build_trainable_recipe(recipe: Recipe) -> Recipe:
    """Return a run's recipe without its weights file and torch objects, which it does not store."""
    settings = recipe.settings()
    keys = [key for key in ("optimiser", "schedule", "loss") if settings[key] == OWN]
    defaults = {key: SETTINGS[key].default for key in keys}
    return recipe.but(weights="", epochs=max(recipe.length.epochs, 1), **defaults)


def _build_placeholder_plan(model: Model, overrides: RecipeOverrides) -> TrainingPlan:
    """Build a plan with two zero images, which is enough to compute each layer's shape."""
    transform, indices = model.metadata.transform, np.arange(2)
    traits = np.zeros((2, TRAIT_BYTES), np.uint8) if transform.has_traits else None
    split = Split(np.zeros((2, *transform.shape), transform.dtype), indices, traits=traits)
    recipe = overrides.resolve(DataSummary()).but(drawn_digits=0, outliers=0, epoch_size=0)
    dataset = Dataset(model.classes, split)
    return TrainingPlan(
        recipe,
        transform,
        dataset,
        indices,
        indices[:0],
        split,
        "train",
        None,
        duplicate_groups=indices,
    )
