"""The learning rate over a run: constant, decay, or set by one of torch's schedulers."""

import warnings
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import lr_scheduler

from inkfit.config.torch_calls import build_scheduler_call
from inkfit.errors import TrainingError
from inkfit.training.optim import CustomObjects, Optimizer, TorchOptimizer, compute_learning_rate
from inkfit.training.plan import TrainingPlan

if TYPE_CHECKING:
    from inkfit.training.trainer import TrainState


class Schedule:
    """Gives each step's learning rate. This base class implements `constant` and `decay`."""

    needs_metric = False  # whether `finish_epoch` reads its arguments

    def __init__(self, plan: TrainingPlan, lr: float) -> None:
        self._config = replace(plan.recipe.learning, lr=lr)

    def get_lr(self, state: "TrainState", batch_size: int) -> float:
        return compute_learning_rate(self._config, state.get_mid_step_progress(batch_size))

    def finish_step(self) -> None:
        """Called after each optimizer step."""

    def finish_epoch(self, loss: float, accuracy: float) -> None:
        """Called after each epoch with the validation metrics or else the training metrics."""


class TorchSchedule(Schedule):
    """Steps a torch scheduler after each epoch or after each batch."""

    def __init__(
        self, optimizer: TorchOptimizer, scheduler: lr_scheduler.LRScheduler, per_batch: bool
    ) -> None:
        self._optimizer, self._scheduler, self._per_batch = optimizer, scheduler, per_batch
        self.needs_metric = isinstance(scheduler, lr_scheduler.ReduceLROnPlateau)

    def get_lr(self, state: "TrainState", batch_size: int) -> float:
        return self._optimizer.lr

    def finish_step(self) -> None:
        if self._per_batch and _count_remaining_steps(self._scheduler) > 1:
            self._scheduler.step()

    def finish_epoch(self, loss: float, accuracy: float) -> None:
        if isinstance(self._scheduler, lr_scheduler.ReduceLROnPlateau):
            self._scheduler.step(accuracy if self._scheduler.mode == "max" else loss)
        elif not self._per_batch and _count_remaining_steps(self._scheduler) > 1:
            _step_without_order_warning(self._scheduler)


class OneCycleSchedule(Schedule):
    """`OneCycleLR`, positioned at each step, since the length of an epoch may change in a run."""

    def __init__(self, plan: TrainingPlan, optimizer: TorchOptimizer) -> None:
        self._config, self._optimizer = plan.recipe.learning, optimizer
        self._max_lrs = [group["lr"] for group in optimizer.wrapped.param_groups]
        self._scheduler: lr_scheduler.OneCycleLR | None = None

    def get_lr(self, state: "TrainState", batch_size: int) -> float:
        total_steps, wrapped = state.epochs * state.steps_per_epoch, self._optimizer.wrapped
        if self._scheduler is None or self._scheduler.total_steps != total_steps:
            call = build_scheduler_call(self._config, state.epochs, state.steps_per_epoch)
            assert call is not None
            has_momentum = bool({"momentum", "betas"} & wrapped.defaults.keys())
            arguments: dict[str, Any] = dict(call.arguments)
            arguments.update(max_lr=self._max_lrs, cycle_momentum=has_momentum)
            self._scheduler = lr_scheduler.OneCycleLR(wrapped, **arguments)
            _step_without_order_warning(self._scheduler)  # only the first step warns
        self._scheduler.last_epoch = min(state.nominal_step, total_steps - 1) - 1
        self._scheduler.step()
        return self._optimizer.lr


def create_schedule(
    plan: TrainingPlan, optimizer: Optimizer | TorchOptimizer, custom_objects: CustomObjects
) -> Schedule:
    config, epochs = plan.recipe.learning, plan.recipe.length.epochs
    if config.schedule in ("constant", "decay") or not epochs:
        return Schedule(plan, optimizer.lr)
    if isinstance(optimizer, Optimizer):  # Muon is no torch optimizer, so a proxy holds its rate
        optimizer = TorchOptimizer(torch.optim.SGD([torch.zeros(1)], config.lr), [])
    if config.schedule == "one-cycle":
        return OneCycleSchedule(plan, optimizer)
    if (call := build_scheduler_call(config, epochs, steps_per_epoch=1)) is not None:
        scheduler = getattr(lr_scheduler, call.class_name)(optimizer.wrapped, **call.arguments)
        return TorchSchedule(optimizer, scheduler, per_batch=False)
    scheduler, interval = custom_objects.scheduler, config.schedule_interval
    assert scheduler is not None
    per_batch = _steps_per_batch(scheduler, plan) if interval == "auto" else interval == "batch"
    # A refit has more samples than the scheduler was built for, and keeps its last rate.
    if custom_objects.trainer_count == 1 and not plan.recipe.length.seconds:
        epoch_size = plan.get_round_size(len(plan.train_indices))
        batch_size = plan.recipe.sampling.batch_size
        step_count = epochs * max(epoch_size // batch_size, 1) if per_batch else epochs
        if step_count > (remaining_count := _count_remaining_steps(scheduler)):
            raise TrainingError(
                "training.scheduler_too_short",
                remaining=remaining_count, required=step_count,
                epochs=epochs, batch_size=batch_size,
            )  # fmt: skip
    return TorchSchedule(optimizer, scheduler, per_batch)


def _steps_per_batch(scheduler: Any, plan: TrainingPlan) -> bool:
    """Whether a script steps `scheduler` after each batch, by its class or by its length."""
    if isinstance(scheduler, lr_scheduler.OneCycleLR | lr_scheduler.CyclicLR):
        return True
    if isinstance(scheduler, lr_scheduler.CosineAnnealingLR):  # T_max=epochs * len(loader)
        epochs, batch_size = plan.recipe.length.epochs, plan.recipe.sampling.batch_size
        return scheduler.T_max > epochs and any(
            abs(scheduler.T_max / epochs - sample_count / batch_size) < 1
            for sample_count in (len(plan.dataset.train), len(plan.train_indices))
        )
    # SequentialLR and ChainedScheduler have no public list of their parts.
    return any(_steps_per_batch(part, plan) for part in getattr(scheduler, "_schedulers", ()))


def _count_remaining_steps(scheduler: lr_scheduler.LRScheduler) -> float:
    if isinstance(scheduler, lr_scheduler.OneCycleLR):
        return scheduler.total_steps - scheduler.last_epoch
    return torch.inf


def _step_without_order_warning(scheduler: lr_scheduler.LRScheduler) -> None:
    """torch warns if the optimizer has not stepped, as with a proxy or when a run resumes."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
        scheduler.step()
