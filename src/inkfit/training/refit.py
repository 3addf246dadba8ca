"""The refit: after a small data set is scored, the model learns the held-out images too."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from inkfit.config import Recipe
from inkfit.i18n import Message
from inkfit.imaging.ops import Array
from inkfit.inference.results import Progress
from inkfit.training.inputs import BackboneFeatureCache
from inkfit.training.linear_probe import fit_linear_probe
from inkfit.training.networks.trait_classifier import TraitClassifier
from inkfit.training.optim import CustomObjects
from inkfit.training.plan import TrainingPlan
from inkfit.training.pretrained import has_pretrained_features
from inkfit.training.trainer import Trainer, create_trainer

log = logging.getLogger("inkfit")

_CONTINUATION_LENGTH = 0.25  # relative to the scored model's training
_MIN_CONTINUATION_STEPS = 8


def can_continue(recipe: Recipe) -> bool:
    """Whether the refit starts from the scored model's weights instead of the initial ones.

    The pretrained features need little training, and `decay` can be compressed to any length.
    """
    is_custom = recipe.architecture.network == "own"
    return has_pretrained_features(recipe) and recipe.learning.schedule == "decay" and not is_custom


def get_refit_time_fraction(recipe: Recipe) -> float:
    """The refit's share of a run's time budget and of its progress."""
    is_short = can_continue(recipe) and not _is_linear_probe(recipe)
    return _CONTINUATION_LENGTH / (1 + _CONTINUATION_LENGTH) if is_short else 0.5


def refit_on_all_data(
    scored: Trainer,
    custom_module: nn.Module | None,
    custom_objects: CustomObjects,
    reset_custom_module: Callable[[nn.Module], None],
    deadline: float | None,
    on_progress: Callable[[Progress], None],
) -> Trainer:
    """Return the trainer of the model to save. It may overwrite the weights of `scored`."""
    state, recipe = scored.state, scored.plan.recipe
    recipe = recipe.but(epochs=state.best_epoch or state.epochs, early_stopping=0)
    plan = _build_plan(scored.plan, recipe, np.arange(len(scored.plan.dataset.train)))
    if state.best_epoch is not None and deadline is not None and (budget := recipe.length.seconds):
        # The refit is shortened in proportion to the epochs that early stopping discarded.
        seconds = budget * get_refit_time_fraction(recipe) * state.best_epoch / state.epochs
        deadline = min(deadline, time.perf_counter() + seconds)
    if custom_module is not None:
        scheduler = custom_objects.scheduler
        last_step = scheduler.last_epoch if scheduler else 0
        reset_custom_module(custom_module)
        if scheduler and last_step - scheduler.last_epoch > state.epoch:
            # The interval is inferred from `epochs`, which early stopping has changed.
            plan = _build_plan(plan, recipe.but(schedule_interval="batch"), plan.train_indices)

    torch.manual_seed(recipe.sampling.seed)
    if can_continue(recipe):
        trainer = _create_continuation(scored, plan, custom_objects)
    else:
        if state.best_epoch is not None:
            count = len(plan.train_indices)
            log.info(Message("api.refit_epochs", count=count, epoch=state.best_epoch))
        device, initialize = scored.store.device, custom_module is None
        trainer = create_trainer(
            plan, device, custom_module, initialize, custom_objects=custom_objects
        )
    trainer.state.deadline, trainer.evaluator.temperature = deadline, scored.evaluator.temperature
    trainer.train(on_progress)
    trainer.plan = plan  # the model file records the whole recipe, not the continuation's length
    return trainer


def _create_continuation(
    scored: Trainer, plan: TrainingPlan, custom_objects: CustomObjects
) -> Trainer:
    """A trainer of the scored network and its inputs, with a new optimizer and schedule."""
    network, store = scored.network, scored.store
    if isinstance(network.module, TraitClassifier) and plan.pretrained is None:
        network.module.fit_groups(plan)
    if _is_linear_probe(plan.recipe):
        # Regression replaces the whole head, and steps on cached features cost almost nothing.
        assert isinstance(store, BackboneFeatureCache)
        fit_linear_probe(network, plan, store)
        store.refresh_features()
    else:
        trained_indices = scored.plan.get_train_indices(plan.recipe.length.epochs - 1)
        plan = _build_continuation_plan(plan, trained_indices)
    network.model.train()
    return Trainer(plan, network, store, scored.evaluator.temperature, custom_objects)


def _build_continuation_plan(plan: TrainingPlan, trained_indices: Array) -> TrainingPlan:
    """One short epoch, in which about half of the real samples are not in `trained_indices`."""
    recipe, new_indices = plan.recipe, np.setdiff1d(plan.train_indices, trained_indices)
    repeat_count = max(round(len(trained_indices) / len(new_indices)), 1)
    repeat_count = min(repeat_count, round(1 / _CONTINUATION_LENGTH))
    indices = np.concatenate([trained_indices, new_indices.repeat(repeat_count)])
    if not recipe.length.seconds:
        total_size = recipe.length.epochs * plan.get_round_size(len(plan.train_indices))
        pass_size = min(_estimate_pass_size(plan, indices), total_size)  # so no image is skipped
        epoch_size = max(_CONTINUATION_LENGTH * total_size, pass_size)
        batch_size = recipe.sampling.batch_size
        step_count = max(math.ceil(epoch_size / batch_size), _MIN_CONTINUATION_STEPS)
        recipe = recipe.but(epoch_size=step_count * batch_size)
    return _build_plan(plan, recipe.but(epochs=1, eval_every=0), indices)


def _estimate_pass_size(plan: TrainingPlan, indices: Array) -> float:
    """The samples in one pass over `indices`, with oversampled classes and the extra splits."""
    counts = np.unique(plan.dataset.train.labels[indices], return_counts=True)[1]
    real_count = int(counts.max()) * len(counts) if plan.recipe.sampling.balance else len(indices)
    return real_count / max(1 - sum(fraction for fraction, _ in plan.extra_splits), 0.01)


def _build_plan(plan: TrainingPlan, recipe: Recipe, train_indices: Array) -> TrainingPlan:
    """`plan` without calibration and validation splits. `train_indices` may have repeats."""
    refit_plan = replace(
        plan,
        recipe=recipe,
        train_indices=train_indices,
        calibration_indices=train_indices[:0],
        calibration_split=None,
        validation_indices=train_indices[:0],
        validation_split=None,
    )
    vars(refit_plan)["extra_splits"] = plan.extra_splits  # share the cache, to generate images once
    return refit_plan


def _is_linear_probe(recipe: Recipe) -> bool:
    config = recipe.architecture
    return config.has_backbone and not (config.start_from or config.weights)
