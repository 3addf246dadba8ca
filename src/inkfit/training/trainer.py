"""The training loop. Every recipe and every network goes through `Trainer.train`."""

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import torch
from torch import Tensor, nn

from inkfit.config import Recipe
from inkfit.errors import DivergedError, RecipeError, TrainingError
from inkfit.inference.metrics import Evaluation
from inkfit.inference.results import Progress
from inkfit.inference.run import HistoryRecord
from inkfit.training.devices import should_use_bf16
from inkfit.training.evaluate import Evaluator, MarginTracker
from inkfit.training.inputs import ImageStore, create_input_store
from inkfit.training.losses import create_criterion
from inkfit.training.networks import Network, create_network
from inkfit.training.networks.custom import adapt_custom_module
from inkfit.training.networks.layers import init_weights
from inkfit.training.networks.trait_classifier import TraitClassifier
from inkfit.training.optim import CustomObjects, create_optimizer
from inkfit.training.plan import TrainingPlan
from inkfit.training.pretrained import has_pretrained_features, load_pretrained
from inkfit.training.sampler import BatchSampler, draw_seed
from inkfit.training.schedules import create_schedule

_PROGRESS_INTERVAL = 8  # steps
_EXPORT_SECONDS = 0.5  # of a time budget, reserved for the export and for exiting


class Trainer:
    """Trains a network on a plan's data. Build it with `create_trainer`."""

    def __init__(
        self,
        plan: TrainingPlan,
        network: Network,
        store: ImageStore,
        temperature: float,
        custom_objects: CustomObjects,
    ) -> None:
        recipe = plan.recipe
        self.plan, self.network, self.store = plan, network, store
        self.state = TrainState(recipe)
        self.criterion = create_criterion(plan, network, store, custom_objects.loss)
        self.optimizer = create_optimizer(network, recipe, custom_objects.optimizer)
        self.schedule = create_schedule(plan, self.optimizer, custom_objects)
        self.margins = MarginTracker(plan, store.labels)
        self.sampler = BatchSampler(plan, store, self.margins, network.has_batch_norm)
        self.evaluator = Evaluator(plan, store, network, self.criterion, temperature)
        self.last_evaluation: Evaluation | None = None  # of the final weights on `eval_split`
        self.best_weights: dict[str, Tensor] = {}  # of `state.best_epoch`
        self._initial_lr = self.optimizer.lr
        # A head on cached features is too small to gain from bf16.
        self._use_bf16 = (
            should_use_bf16(recipe.learning.precision, store.device) and not network.is_frozen
        )

    def train(
        self,
        on_progress: Callable[[Progress], None],
        on_epoch_end: Callable[[], None] = lambda: None,
    ) -> None:
        """Train from the current `state` to the recipe's last epoch, or until early stopping."""
        state, model, optimizer = self.state, self.network.model, self.optimizer
        while not state.is_finished:
            self.margins.start_epoch()
            for indices, inputs, labels in self.sampler.iterate_batches(state):
                lr = self.schedule.get_lr(state, len(labels))
                with self.autocast():
                    logits = model(*inputs).float()  # (B, C, H, W) -> (B, classes)
                loss = self.criterion(logits, labels)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step(lr)
                self.schedule.finish_step()

                self.margins.add_batch(indices, logits.detach(), loss)
                state.finish_step(len(labels))
                if state.is_evaluation_due:
                    record = self._record_history()
                    on_progress(Progress(state.progress, state.epochs, record, state.is_epoch_done))
                elif state.step % _PROGRESS_INTERVAL == 0:
                    if logits.is_cpu:  # on a GPU, reading a value would force a synchronization
                        self._check_finite(float(logits.detach().max()))
                    on_progress(Progress(state.progress, state.epochs, None, False))
            self._finish_epoch()
            on_epoch_end()
        optimizer.zero_grad()
        if state.best_epoch is not None:
            self._restore_best_weights(state.best_epoch)
        elif not state.history:  # epochs=0
            on_progress(Progress(1.0, 0, self._record_initial_weights(), True))

    def autocast(self) -> AbstractContextManager[object]:
        """The mixed-precision context of a forward pass."""
        if self._use_bf16:
            return torch.autocast(self.store.device.type, torch.bfloat16)
        return nullcontext()

    def _finish_epoch(self) -> None:
        """Step the schedule, and copy the weights if they have the lowest validation loss."""
        plan, state, start_time = self.plan, self.state, time.perf_counter()
        loss, accuracy = state.history[-1].loss, state.history[-1].accuracy
        split = plan.validation_split or plan.dataset.validation  # never the reported split
        stops_early = plan.recipe.scoring.early_stopping is not None
        if split is not None and (stops_early or self.schedule.needs_metric):
            loss, evaluation = self.evaluator.evaluate(split, use_tta=False)
            self._check_finite(loss)
            accuracy = evaluation.accuracy
            if stops_early and all(loss < earlier for earlier, _ in state.epoch_metrics):
                weights = self.network.trainable_module.state_dict()
                self.best_weights = {key: tensor.clone() for key, tensor in weights.items()}
                state.best_epoch = state.epoch + 1
            state.evaluation_seconds += time.perf_counter() - start_time
        self.schedule.finish_epoch(loss, accuracy)
        state.epoch_metrics.append((loss, accuracy))
        state.finish_epoch()

    def _restore_best_weights(self, best_epoch: int) -> None:
        """Load the weights of `best_epoch`, and make that epoch's record measure the export."""
        plan, history = self.plan, self.state.history
        self.network.trainable_module.load_state_dict(self.best_weights)
        if best_epoch <= plan.calibration_epoch:  # later weights have trained on those images
            self._calibrate_temperature()
        loss, evaluation = self.evaluator.evaluate(plan.eval_split, use_tta=True)
        self.last_evaluation = evaluation
        index = max(i for i, record in enumerate(history) if record.epoch == best_epoch)
        history[index] = replace(history[index], eval_loss=loss, eval_accuracy=evaluation.accuracy)

    @torch.no_grad()
    def _record_initial_weights(self) -> HistoryRecord:
        """Append the only record of a run without epochs, and each training sample's margin."""
        plan, store, batch_size = self.plan, self.store, self.plan.recipe.sampling.batch_size
        indices = torch.as_tensor(plan.train_indices, device=store.device)
        split = plan.dataset.train.take(plan.train_indices)
        for group in self.evaluator.iterate_logits(split, use_tta=True):
            for logits in group.split(batch_size):
                batch_indices, indices = indices[: len(logits)], indices[len(logits) :]
                loss = self.criterion(logits, store.labels[batch_indices])
                self.margins.add_batch(batch_indices, logits, loss)
        train_metrics = self.margins.get_running_means()
        if not math.isfinite(train_metrics[0]):
            raise TrainingError("training.initial_loss_not_finite")
        self._calibrate_temperature()
        eval_loss, self.last_evaluation = self.evaluator.evaluate(plan.eval_split, use_tta=True)
        record = HistoryRecord(0, 0, *train_metrics, eval_loss, self.last_evaluation.accuracy)
        self.state.history.append(record)
        return record

    def _record_history(self) -> HistoryRecord:
        """Evaluate, and append a record. Only the exported weights' record averages the views."""
        plan, state, start_time = self.plan, self.state, time.perf_counter()
        loss, accuracy = self._compute_train_metrics()
        self._check_finite(loss)
        if state.is_epoch_done and state.epoch + 1 == plan.calibration_epoch:
            self._calibrate_temperature()
        if plan.recipe.scoring.eval_draws:
            draw_seed()
        use_tta = state.is_finished and state.best_epoch is None
        eval_loss, evaluation = self.evaluator.evaluate(plan.eval_split, use_tta)
        self._check_finite(eval_loss)
        self.last_evaluation = evaluation
        state.history.append(
            HistoryRecord(
                state.epoch + 1, state.step, loss, accuracy, eval_loss, evaluation.accuracy
            )
        )
        for name, magnitude in self.network.measure_gradients().items():
            state.gradient_history.setdefault(name, []).append(magnitude)
        state.evaluation_seconds = time.perf_counter() - start_time
        return state.history[-1]

    def _compute_train_metrics(self) -> tuple[float, float]:
        """The loss and accuracy: running means or, with `score_train`, of the current weights."""
        running_means = self.margins.get_running_means()  # also flushes the pending batches
        if not self.plan.recipe.scoring.score_train:
            return running_means
        train, indices = self.plan.dataset.train, self.plan.get_train_indices(self.state.epoch)
        split = train if len(indices) == len(train) else train.take(indices)
        loss, evaluation = self.evaluator.evaluate(split, use_tta=self.state.is_finished)
        return loss, evaluation.accuracy

    def _calibrate_temperature(self) -> None:
        plan, indices = self.plan, self.plan.calibration_indices
        if plan.calibration_split is not None:
            self.evaluator.fit_temperature(plan.calibration_split)
            # Record the margins of the calibration images, so that their labels are checked too.
            logits = self.evaluator.iterate_logits(plan.dataset.train.take(indices), use_tta=True)
            self.margins.add_predictions(indices, logits)

    def _check_finite(self, value: float) -> None:
        if not math.isfinite(value):
            lr = self._initial_lr
            raise DivergedError(
                "training.diverged", step=self.state.step, lr=lr, suggested_lr=min(lr / 10, 0.1)
            )


class TrainState:
    """The position and the history of a run.

    An epoch ends after its number of samples or, with a deadline, after its share of the time.
    """

    def __init__(self, recipe: Recipe) -> None:
        self.epochs = recipe.length.epochs
        self.epoch = self.step = 0  # completed
        self.best_epoch: int | None = None  # counted from 1; None without early stopping
        self.history: list[HistoryRecord] = []
        # Each epoch's loss and accuracy, as given to the schedule and to early stopping.
        self.epoch_metrics: list[tuple[float, float]] = []
        self.gradient_history: dict[str, list[float]] = {}  # by layer, one value for each record
        self.deadline: float | None = None  # a value of `time.perf_counter`
        self.evaluation_seconds = 0.0  # of the last evaluation; later epochs reserve as much
        self._eval_every, self._view_count = recipe.scoring.eval_every, recipe.architecture.views
        self._batch_size = recipe.sampling.batch_size
        self._early_stopping = recipe.scoring.early_stopping
        self._sample_count, self._epoch_size, self._epoch_progress = 0, 1, 0.0
        self._epoch_start_time, self._epoch_seconds = 0.0, 0.0

    @property
    def progress(self) -> float:
        """The completed fraction of the run."""
        return (self.epoch + self._epoch_progress) / self.epochs if self.epochs else 1.0

    @property
    def steps_per_epoch(self) -> int:
        """In the current epoch. With a deadline, this is the number of steps in one pass."""
        return -(-self._epoch_size // self._batch_size)

    @property
    def nominal_step(self) -> int:
        """The index of the next step, if every epoch had `steps_per_epoch` steps."""
        step_in_epoch = round(self._epoch_progress * self._epoch_size / self._batch_size)
        return self.epoch * self.steps_per_epoch + step_in_epoch

    @property
    def is_epoch_done(self) -> bool:
        return self._epoch_progress >= 1

    @property
    def is_finished(self) -> bool:
        if self.best_epoch and self._early_stopping:
            return self.progress >= 1 or self.epoch - self.best_epoch >= self._early_stopping
        return self.progress >= 1

    @property
    def is_evaluation_due(self) -> bool:
        interval = self._eval_every
        return self.is_epoch_done or (interval is not None and self.step % interval == 0)

    def get_mid_step_progress(self, batch_size: int) -> float:
        """The run's progress halfway through the next step."""
        if self.deadline is not None:
            return self.progress
        return self.progress + batch_size / 2 / self._epoch_size / self.epochs

    def start_epoch(self, epoch_size: int) -> None:
        self._sample_count, self._epoch_size = 0, epoch_size
        if self.deadline is not None:
            self._epoch_start_time, remaining_epochs = time.perf_counter(), self.epochs - self.epoch
            evaluation_count = remaining_epochs - 1 + self._view_count
            reserved_seconds = self.evaluation_seconds * evaluation_count + _EXPORT_SECONDS
            remaining_seconds = self.deadline - self._epoch_start_time - reserved_seconds
            self._epoch_seconds = max(remaining_seconds / remaining_epochs, 0.1)

    def finish_step(self, batch_size: int) -> None:
        self.step += 1
        self._sample_count += batch_size
        if self.deadline is None:
            self._epoch_progress = self._sample_count / self._epoch_size
        else:
            elapsed_seconds = time.perf_counter() - self._epoch_start_time
            self._epoch_progress = min(elapsed_seconds / self._epoch_seconds, 1)

    def finish_epoch(self) -> None:
        self.epoch += 1
        self._epoch_progress = 0.0


def create_trainer(
    plan: TrainingPlan,
    device: torch.device,
    custom_module: nn.Module | None,
    initialize: bool,
    on_backbone_progress: Callable[[int], None] = lambda _: None,
    custom_objects: CustomObjects | None = None,
) -> Trainer:
    """Build the network, its inputs and their trainer. Call it inside `seed_training`.

    `initialize=False` is for a network that has its weights already, or is about to load them.
    """
    recipe, classes, class_count = plan.recipe, plan.dataset.classes, len(plan.dataset.classes)
    if custom_module is None:
        network = create_network(recipe, plan.transform.input_shape, class_count)
        network.move_to(device)
        store = create_input_store(plan, device, network, on_backbone_progress)
    else:
        store = ImageStore(plan, device)
        example = store.scale_images(plan.dataset.train.array[[0, 1, 0]]).contiguous()
        network = adapt_custom_module(custom_module, recipe, example, class_count, classes)
        if initialize:
            init_weights(custom_module, recipe.architecture.init)
    custom_objects = custom_objects or CustomObjects()
    custom_objects.validate(recipe, custom_module)
    custom_objects.trainer_count += 1
    if recipe.length.epochs:
        if not network.parameters:
            raise TrainingError("training.no_parameters")
        if network.has_batch_norm and 1 in (recipe.sampling.batch_size, recipe.length.epoch_size):
            raise RecipeError("training.batch_too_small")
    temperature = 1.0
    # A resumed run needs pretrained weights too: for the label check, for the accuracy before
    # fine-tuning, and because a checkpoint omits a frozen body.
    if initialize or network.is_frozen or has_pretrained_features(recipe):
        temperature = load_pretrained(network, plan, store)
    if isinstance(network.module, TraitClassifier) and plan.pretrained is None:
        network.module.fit_groups(plan)
    network.model.train()
    return Trainer(plan, network, store, temperature, custom_objects)
