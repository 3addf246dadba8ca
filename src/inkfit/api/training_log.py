"""The log messages of `train`: the data, the resolved recipe, and a warning about poor accuracy."""

import logging

from inkfit.data.download import BACKBONES
from inkfit.data.profiling import DatasetProfile
from inkfit.errors import format_names
from inkfit.i18n import Message
from inkfit.inference.baseline import build_baseline_warning
from inkfit.inference.metrics import Evaluation
from inkfit.training.finetune import PretrainedModel
from inkfit.training.plan import TrainingPlan

log = logging.getLogger("inkfit")

_AUGMENTATIONS = ("distort", "rotation", "shift", "elastic", "tone", "flip")


def log_plan(plan: TrainingPlan, profile: DatasetProfile, unused_settings: dict[str, str]) -> None:
    """Log the data and the recipe. `unused_settings` maps a setting to why it has no effect."""
    for note in plan.notes:
        log.warning(note)
    counts = zip(plan.dataset.classes, plan.dataset.count_by_class(), strict=True)
    classes = [name for name, count in counts if count or not plan.pretrained]
    image_count = len(plan.train_indices) + len(plan.calibration_indices)
    class_list = Message("api.class_list", count=len(classes), names=format_names(classes, 10))
    log.info(Message("api.training_data", count=image_count, classes=class_list))
    if plan.pretrained is not None:
        _log_pretrained_model(plan, plan.pretrained)
    _log_splits(plan)
    if plan.pretrained is None:
        _log_preserved_attributes(plan, profile)
    for key, reason in unused_settings.items():
        log.warning(Message("api.unused_setting", key=key, reason=reason))
    log.info(Message("api.recipe", name=plan.recipe.name, parts=_describe_recipe(plan)))


def warn_if_near_baseline(plan: TrainingPlan, evaluation: Evaluation) -> None:
    """Warn if the model is barely better than always predicting the majority class."""
    if warning := build_baseline_warning(evaluation, plan.recipe, plan.transform.takes_images):
        log.warning(warning)


def _log_splits(plan: TrainingPlan) -> None:
    """Log which images give the score, and which choose the epoch."""
    scoring, count = plan.recipe.scoring, len(plan.eval_split)
    if scoring.folds:
        log.info(Message("api.fold", fold=scoring.fold, last=scoring.folds - 1, count=count))
    elif not plan.recipe.length.epochs:
        log.info(Message("api.zero_epochs", count=count))
    elif plan.scored_on == "held-out":
        code = "api.held_out_with_refit" if plan.needs_refit else "api.held_out"
        log.warning(Message(code, count=count))
    elif plan.scored_on == "train":
        log.warning(Message("api.nothing_held_out"))
    if len(plan.validation_indices):
        log.warning(Message("api.validation_held_out", count=len(plan.validation_indices)))
    elif plan.validation_split is not None:
        log.info(Message("api.validation_split", count=len(plan.validation_split)))


def _log_pretrained_model(plan: TrainingPlan, pretrained: PretrainedModel) -> None:
    known_classes = pretrained.metadata.classes
    new_classes = plan.dataset.classes[len(known_classes) :]
    code = "api.pretrained_with_new_classes" if new_classes else "api.pretrained"
    model, names = plan.recipe.architecture.start_from, format_names(new_classes, 10)
    log.info(Message(code, model=model, count=len(known_classes), names=names))
    if len(pretrained.missing_classes):
        names = format_names(known_classes[label] for label in pretrained.missing_classes)
        log.warning(Message("api.pretrained_data_missing", names=names))


def _log_preserved_attributes(plan: TrainingPlan, profile: DatasetProfile) -> None:
    """Log what distinguishes classes besides their shape, and is therefore preserved."""
    classes, recipe = plan.dataset.classes, plan.recipe
    profiled_groups = () if recipe.inputs.frames_ink else profile.confusable_groups
    for group in plan.confusable_groups or profiled_groups:
        if "colour" not in group.traits or recipe.inputs.colour:
            names = format_names(classes[label] for label in group.labels)
            attributes = [Message(f"api.attribute.{name}") for name in group.traits]
            log.warning(Message("api.attributes_kept", attributes=attributes, names=names))
    if profile.mirrored_classes and not recipe.augmentation.flip:
        first, second = (classes[label] for label in sorted(profile.mirrored_classes))
        log.warning(Message("api.flip_disabled", first=first, second=second))


def _describe_recipe(plan: TrainingPlan) -> list[str]:
    """Describe the preprocessing, the network, the augmentation and the duration."""
    recipe = plan.recipe
    architecture, length = recipe.architecture, recipe.length
    network = Message("api.network", name=architecture.network)
    if architecture.has_backbone:
        network = Message("api.backbone_network", credit=BACKBONES[architecture.network].credit)
    if architecture.weights:
        network = Message("api.network_with_weights", network=network, weights=architecture.weights)
    names = [key for key in _AUGMENTATIONS if getattr(recipe.augmentation, key)]
    augmentation = Message("api.augmentation" if names else "api.no_augmentation", names=names)
    if length.seconds:
        duration = Message("api.seconds", seconds=length.seconds)
    else:
        code = "api.sized_epochs" if length.epoch_size else "api.epochs"
        duration = Message(code, count=length.epochs, size=length.epoch_size)
    return [str(plan.transform), network, augmentation, duration]
