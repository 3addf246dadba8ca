"""One complete run: build a trainer, train, evaluate, export, and write the run directory."""

import logging
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from inkfit.errors import ExportError, TrainingError
from inkfit.i18n import Message
from inkfit.imaging.ops import Array, compute_hog_features
from inkfit.inference import label_issues
from inkfit.inference.metrics import Evaluation
from inkfit.inference.results import Progress
from inkfit.inference.run import (
    METADATA_FILE,
    WEIGHTS_FILE,
    Run,
    RunSummary,
    SampleScores,
    embed_checksums,
)
from inkfit.inference.runtime import MODEL_FILE
from inkfit.training.checkpoint import load_checkpoint, save_checkpoint
from inkfit.training.devices import preserve_device, seed_training, select_device, should_use_bf16
from inkfit.training.embedding import record_embedding
from inkfit.training.initial_state import InitialState
from inkfit.training.onnx_export import build_metadata, export_onnx
from inkfit.training.optim import CustomObjects
from inkfit.training.plan import TrainingPlan
from inkfit.training.pretrained import has_pretrained_features
from inkfit.training.refit import get_refit_time_fraction, refit_on_all_data
from inkfit.training.tensorboard import EventWriter
from inkfit.training.trainer import Trainer, create_trainer
from inkfit.training.weights import serialize_tensors

log = logging.getLogger("inkfit")

_CHECKPOINT_SECONDS = 1  # the minimum interval; saving would otherwise dominate short epochs
_BACKBONE_TIME_FRACTION = 0.9  # of a run on a backbone, spent extracting features
_MAX_UNSAMPLED_FRACTION = 0.3  # above it, the run is too short to afford evaluating the rest


@dataclass(frozen=True)
class TrainOptions:
    """The arguments of a run that are not part of its plan."""

    device: str | None = None
    custom_module: nn.Module | None = None  # trained in place
    on_progress: Callable[[Progress], None] = lambda _: None
    start_time: float | None = None  # the `time.perf_counter` at which a time budget starts
    custom_objects: CustomObjects = field(default_factory=CustomObjects)
    tensorboard_directory: Path | None = None  # where event files are written


def fit_run(plan: TrainingPlan, run: Run, resume_from: Run | None, options: TrainOptions) -> None:
    """Train into `run`, continuing from the checkpoint of `resume_from` if there is one."""
    recipe, dataset, device = plan.recipe, plan.dataset, select_device(options.device)
    summary = RunSummary(
        list(dataset.classes), dataset.source, dict(dataset.options), plan.fingerprint,
        plan.scored_on,
        train_seconds=resume_from.summary.train_seconds if resume_from else 0,
        sources=list(dataset.sources), notes=list(plan.notes),
    )  # fmt: skip
    module, initial_state = options.custom_module, InitialState(options.custom_objects)
    # With epochs=0, a recipe's `init` must not replace the weights of a trained module.
    is_trained = module is not None and not (recipe.length.epochs or recipe.architecture.weights)
    with seed_training(recipe.sampling.seed, device), preserve_device(module):
        start_time, budget = time.perf_counter(), recipe.length.seconds
        deadline = None if budget is None else (options.start_time or start_time) + budget
        initialize = resume_from is None and not is_trained
        trainer, options = _create_with_progress(plan, device, options, initialize)
        needs_refit = plan.needs_refit
        if needs_refit and module is not None:
            needs_refit = initial_state.store_weights(module, run, resume_from)
            if not needs_refit:
                summary.notes.append(Message("training.refit_skipped"))
        initial_accuracies = _measure_finetuning(trainer, old_classes_only=True)
        leave_one_out = predict_leave_one_out(trainer)
        _train_with_checkpoints(trainer, run, resume_from, summary, options, deadline, needs_refit)
        train_seconds = time.perf_counter() - start_time
        if (best_epoch := trainer.state.best_epoch) is not None:
            completed = trainer.state.history[-1].epoch
            log.info(Message("api.best_epoch", epoch=best_epoch, completed=completed))
        scores = _collect_scores(trainer, leave_one_out)
        final_accuracies = _measure_finetuning(trainer, old_classes_only=False)
        embedding = record_embedding(trainer)
        final_trainer = trainer
        if needs_refit:
            final_trainer = _refit_with_progress(trainer, initial_state, run, options, deadline)
            train_seconds = time.perf_counter() - start_time
        checksums, signatures = _identify_training_images(final_trainer.plan)
        model_file, model_content, export_error = _export_model(final_trainer, checksums)
    if export_error is not None:
        summary.notes.append(Message("training.export_skipped", cause=export_error))
    module = final_trainer.network.module
    run.write_scores(scores, checksums, signatures, embedding)
    run.write_history(trainer.state.history)
    run.write(WEIGHTS_FILE, serialize_tensors(module.state_dict()))
    run.write(model_file, model_content)
    precision = "bf16" if should_use_bf16(recipe.learning.precision, device) else "fp32"
    precision = "int8" if recipe.is_quantized else precision
    run.write_summary(
        replace(
            summary,
            finished=True,
            refitted=needs_refit,
            best_epoch=best_epoch,
            export_error=export_error,
            accuracy=scores["eval"].evaluation.accuracy,
            train_seconds=summary.train_seconds + train_seconds,
            device=f"{device.type}, {precision}",
            parameters=sum(parameter.numel() for parameter in module.parameters()),
            layers=list(module.state_dict()),
            gradients=trainer.state.gradient_history,
            changes=[
                {"on": name, "count": count, "before": accuracy, "after": final_accuracies[name][1]}
                for name, (count, accuracy) in initial_accuracies.items()
            ],
        )
    )


def fit_in_memory(plan: TrainingPlan) -> bytes:
    """Train and return the model file, without a run directory, scores or a refit."""
    device = select_device()
    with seed_training(plan.recipe.sampling.seed, device):
        trainer = create_trainer(plan, device, None, initialize=True)
        trainer.train(lambda _: None)
        return export_onnx(trainer)


def _create_with_progress(
    plan: TrainingPlan, device: torch.device, options: TrainOptions, initialize: bool
) -> tuple[Trainer, TrainOptions]:
    """The trainer, and `options` whose progress starts where a backbone's extraction ends."""
    module, objects = options.custom_module, options.custom_objects
    if not plan.recipe.architecture.has_backbone:
        return create_trainer(plan, device, module, initialize, custom_objects=objects), options
    replay_splits = plan.pretrained.replay_splits if plan.pretrained else ()
    image_count = sum(map(len, (*plan.dataset.splits.values(), *replay_splits)))

    def report_extraction(count: int) -> None:
        fraction = _BACKBONE_TIME_FRACTION * min(count / image_count, 1)
        options.on_progress(Progress(fraction, plan.recipe.length.epochs, None, False))

    def report_training(progress: Progress) -> None:
        fraction = _BACKBONE_TIME_FRACTION + (1 - _BACKBONE_TIME_FRACTION) * progress.fraction
        options.on_progress(replace(progress, fraction=fraction))

    trainer = create_trainer(plan, device, None, initialize, report_extraction, objects)
    return trainer, replace(options, on_progress=report_training)


def _train_with_checkpoints(
    trainer: Trainer,
    run: Run,
    resume_from: Run | None,
    summary: RunSummary,
    options: TrainOptions,
    deadline: float | None,
    needs_refit: bool,
) -> None:
    plan, state, last_save_time = trainer.plan, trainer.state, time.perf_counter()
    time_fraction = 1 - get_refit_time_fraction(plan.recipe) if needs_refit else 1.0
    if deadline is not None:
        state.deadline = last_save_time + time_fraction * (deadline - last_save_time)
    events: EventWriter | None = None

    def write_config() -> None:
        run.write_summary(summary)
        run.write_recipe(plan.recipe)

    def save_if_due() -> None:
        nonlocal last_save_time
        if state.is_finished or time.perf_counter() - last_save_time > _CHECKPOINT_SECONDS:
            if resume_from is not None:  # only now, so that a diverging `lr` is not stored
                write_config()
            save_checkpoint(run, trainer)
            last_save_time = time.perf_counter()

    def report_progress(progress: Progress) -> None:
        if events is not None and progress.record is not None:
            events.write_new_records()
        options.on_progress(replace(progress, fraction=time_fraction * progress.fraction))

    if resume_from is None:
        write_config()
    else:
        load_checkpoint(resume_from, trainer)
    if state.epoch > state.epochs:
        raise TrainingError("training.too_few_epochs", epochs=state.epochs, completed=state.epoch)
    if state.is_finished:
        save_if_due()
    with ExitStack() as stack:
        if (directory := options.tensorboard_directory) is not None:
            events = stack.enter_context(closing(EventWriter(directory, state, plan.scored_on)))
        trainer.train(report_progress, on_epoch_end=save_if_due)


def _refit_with_progress(
    scored: Trainer,
    initial_state: InitialState,
    run: Run,
    options: TrainOptions,
    deadline: float | None,
) -> Trainer:
    time_fraction = get_refit_time_fraction(scored.plan.recipe)

    def report_progress(progress: Progress) -> None:
        fraction = 1 - time_fraction * (1 - progress.fraction)
        options.on_progress(Progress(fraction, scored.state.epochs, None, False))

    reset_module = partial(initial_state.restore_objects, run=run)
    module, objects = options.custom_module, options.custom_objects
    return refit_on_all_data(scored, module, objects, reset_module, deadline, report_progress)


def _export_model(trainer: Trainer, checksums: Array) -> tuple[str, bytes, Message | None]:
    """The model file's name and content or, if the export fails, the metadata's, and the cause."""
    try:
        return MODEL_FILE, embed_checksums(export_onnx(trainer), checksums), None
    except ExportError as error:
        return METADATA_FILE, build_metadata(trainer).to_json().encode(), error.message


@torch.no_grad()
def predict_leave_one_out(trainer: Trainer) -> Evaluation | None:
    """Leave-one-out predictions from pretrained or HOG features, if any. Call before training."""
    plan, store, train = trainer.plan, trainer.store, trainer.plan.dataset.train
    if len(train) > label_issues.MAX_LEAVE_ONE_OUT_SAMPLES:
        return None
    if has_pretrained_features(plan.recipe):
        indices = torch.arange(len(train), device=store.device)
        use_bf16 = should_use_bf16(plan.recipe.learning.precision, store.device)
        with torch.random.fork_rng([]), torch.autocast(store.device.type, torch.bfloat16, use_bf16):
            features = store.get_features(trainer.network, indices).float().cpu().numpy()
        trainer.network.model.train()
    elif plan.data_summary.kind == "ink" and (
        plan.confusable_groups or not plan.data_summary.traits
    ):
        features = compute_hog_features(train.array[..., :1])  # one channel, if in colour
    else:
        return None
    confusable_labels = [group.labels for group in plan.confusable_groups]
    return label_issues.score_leave_one_out(
        plan.dataset.classes, train.labels, features, plan.duplicate_groups, confusable_labels
    )


def _collect_scores(trainer: Trainer, leave_one_out: Evaluation | None) -> dict[str, SampleScores]:
    """The per-sample scores that a run stores, by their names in `Run.scores`."""
    plan, evaluator, margins = trainer.plan, trainer.evaluator, trainer.margins
    train, eval_split = plan.dataset.train, plan.eval_split
    # Evaluate the images that no batch contained, so that their labels are checked too.
    unsampled = np.setdiff1d(plan.train_indices, np.flatnonzero(margins.get_margin_sums()[0]))
    if len(unsampled) > _MAX_UNSAMPLED_FRACTION * len(plan.train_indices):
        unsampled = unsampled[:0]
    unsampled = np.union1d(unsampled, plan.validation_indices)
    logits = evaluator.iterate_logits(train.take(unsampled), use_tta=False)
    margins.add_predictions(unsampled, logits)
    indices, train_evaluation = label_issues.score_area_under_margin(
        plan.dataset.classes, train.labels, *margins.get_margin_sums()
    )
    names = train.names and [train.names[index] for index in indices]
    evaluation = trainer.last_evaluation or evaluator.evaluate(eval_split, use_tta=True)[1]
    scores = {
        "train": SampleScores(train.source_indices[indices], names, train_evaluation),
        "eval": SampleScores(eval_split.source_indices, eval_split.names, evaluation),
    }
    if leave_one_out is not None:
        scores["left_out"] = SampleScores(train.source_indices, train.names, leave_one_out)
    if (split := plan.dataset.validation) is not None:
        _, evaluation = evaluator.evaluate(split, use_tta=False)
        scores["validation"] = SampleScores(split.source_indices, split.names, evaluation)
    return scores


def _measure_finetuning(trainer: Trainer, old_classes_only: bool) -> dict[str, tuple[int, float]]:
    """The sample count and accuracy on the new data, the old data and synthetic replay features."""
    plan, store, pretrained = trainer.plan, trainer.store, trainer.plan.pretrained
    if pretrained is None:
        return {}
    classes = slice(len(pretrained.metadata.classes) if old_classes_only else None)

    def measure_accuracy(logits: Tensor, labels: Tensor) -> tuple[int, float]:
        return len(labels), int((logits[:, classes].argmax(1) == labels).sum()) / len(labels)

    accuracies = {}
    for name, split in (("new", plan.eval_split), ("known", pretrained.eval_split)):
        if split is not None:
            logits = trainer.evaluator.compute_logits(split)
            accuracies[name] = measure_accuracy(logits, torch.as_tensor(split.labels))
    if replay := plan.synthetic_replay:
        indices = torch.arange(len(store.labels), device=store.device)[-len(replay) :]
        with torch.no_grad():
            logits = trainer.network.model(*store.get_train_inputs(indices, 0))
        accuracies["recalled"] = measure_accuracy(logits, store.labels[indices])
    return accuracies


def _identify_training_images(plan: TrainingPlan) -> tuple[Array, Array | None]:
    """The checksums and signatures of the images that the model or its ancestors learned."""
    indices = np.union1d(plan.train_indices, plan.calibration_indices)
    if not plan.recipe.length.epochs and plan.scored_on != "test":
        indices = indices[:0]  # only a test split marks the other images as training data
    inherited = plan.inherited_record
    checksums = plan.dataset.train.checksums[indices]
    signatures = plan.signatures
    if signatures is not None:
        signatures = np.concatenate([inherited.signatures, signatures[indices]])
        if len(inherited.signatures):  # a lineage may train on one image many times
            signatures = np.unique(signatures, axis=0)
    return np.union1d(inherited.checksums, checksums), signatures
