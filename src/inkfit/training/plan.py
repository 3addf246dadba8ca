"""The training plan: a resolved recipe, preprocessed data, its splits and the extra examples.

Nothing here imports torch, so a plan can be built while another thread imports it.
"""

import copy
import logging
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from inkfit.config import DataSummary, Recipe, RecipeOverrides
from inkfit.config.presets import ENCODERS
from inkfit.config.resolve import ResolvedRecipe, resolve_recipe
from inkfit.data.combining import reorder_features
from inkfit.data.confusable import ConfusableGroup, get_trait_columns
from inkfit.data.dataset import Dataset, Split
from inkfit.data.download import fetch_backbone
from inkfit.data.loading import DATASET_NAMES
from inkfit.data.profiling import DatasetProfile, compute_fingerprint, profile_dataset
from inkfit.data.splits import (
    compute_thumbnails,
    find_originals,
    group_bursts,
    group_duplicates,
    group_near_duplicates,
    project_signatures,
)
from inkfit.data.synthetic import DIGITS, generate_digits, generate_outliers
from inkfit.data.synthetic_cache import load_synthetic
from inkfit.errors import DataError, DownloadError, RecipeError, format_names
from inkfit.i18n import Message
from inkfit.imaging.ops import Array
from inkfit.imaging.transforms import InkTransform, Transform
from inkfit.inference.recipe_file import get_stable_model_name, resolve_weight_paths
from inkfit.inference.run import WEIGHTS_FILE, find_run
from inkfit.inference.runtime import MODEL_FILE
from inkfit.training.finetune import PretrainedModel, check_compatible, open_pretrained_model
from inkfit.training.holdout import PreprocessedData, SplitSelection, select_splits
from inkfit.training.lineage import TrainingRecord, load_lineage_record, load_stored_record

log = logging.getLogger("inkfit")

_REFIT_THRESHOLD = 1000  # with fewer images, the final model is trained on all of them
_MIN_TIMED_ROUND_SIZE = 4096
_MAX_SYNTHETIC_DIGITS = 12_000
_MAX_SYNTHETIC_OUTLIERS = 2400
_MAX_SYNTHETIC_REPLAY = 10_000
_MAX_REPLAY_CLASS_WEIGHT = 16  # in examples
_MAX_GROUPED_WITH_TEST_SPLIT = 3000  # near-duplicate groups then affect only calibration


@dataclass(frozen=True)
class TrainingPlan:
    """A run's recipe and data."""

    recipe: Recipe
    transform: Transform
    dataset: Dataset  # preprocessed
    train_indices: Array  # into dataset.train; trained on from the first epoch
    calibration_indices: Array  # into dataset.train; held out for calibration
    eval_split: Split
    scored_on: str  # "test", "held-out" or "train"
    calibration_split: Split | None
    confusable_groups: tuple[ConfusableGroup, ...] = ()
    fingerprint: str = ""
    # For each training image, the index of its first duplicate.
    duplicate_groups: Array = field(default_factory=lambda: np.arange(0))
    pretrained: PretrainedModel | None = None
    data_summary: DataSummary = field(default_factory=DataSummary)  # the recipe is resolved for it
    notes: tuple[Message, ...] = ()  # about what limits the accuracy or the score's validity
    signatures: Array | None = None  # of dataset.train; None for tabular and published data
    inherited_record: TrainingRecord = field(default_factory=TrainingRecord)  # the starting model's
    # By an image's checksum: whether a GPU approximated them, and the backbone's features.
    feature_cache: dict[int, tuple[bool, Array]] = field(default_factory=dict)
    dropped_settings: dict[str, str] = field(default_factory=dict)  # as in ResolvedRecipe
    drops_pretraining: bool = False
    validation_split: Split | None = None  # on which early stopping chooses the epoch
    # Into dataset.train; empty unless `validation_split` is held out of it.
    validation_indices: Array = field(default_factory=lambda: np.arange(0))

    @property
    def needs_refit(self) -> bool:
        """Whether a second model should be trained on all images, the held-out ones included."""
        if self.recipe.scoring.folds or not self.recipe.length.epochs:
            return False
        trained_count = len(self.get_train_indices(self.recipe.length.epochs - 1))
        return trained_count < len(self.dataset.train) < _REFIT_THRESHOLD

    @property
    def calibration_epoch(self) -> int:
        """The last epoch, counted from 1, in which the calibration images are held out."""
        rejoin_epoch, epoch_count = self.recipe.scoring.calibrate_after, self.recipe.length.epochs
        if rejoin_epoch is None or not len(self.calibration_indices):
            return epoch_count
        return min(rejoin_epoch, epoch_count)

    def get_train_indices(self, epoch: int) -> Array:
        """Return the indices that are trained on in `epoch`, counted from 0."""
        if epoch < self.calibration_epoch:
            return self.train_indices
        return np.union1d(self.train_indices, self.calibration_indices)

    def get_round_size(self, available_count: int) -> int:
        """Return how many images are shuffled together. A timed epoch repeats such rounds."""
        if self.recipe.length.seconds:
            return max(available_count, _MIN_TIMED_ROUND_SIZE)
        return self.recipe.length.epoch_size or available_count

    @cached_property
    def extra_splits(self) -> list[tuple[float, Split]]:
        """The synthetic and replayed examples, each split with its fraction of an epoch."""
        synthetic, replay_fraction = self._generate_splits(), self.recipe.sampling.rehearsal
        if not (self.pretrained and replay_fraction):
            return synthetic
        replay = [*self.pretrained.replay_splits, self.synthetic_replay]
        # Each class of each data set has equal weight, unless it has only a few examples.
        new_weight, *weights = (
            np.bincount(split.labels).clip(max=_MAX_REPLAY_CLASS_WEIGHT).sum()
            for split in (self.dataset.train, *replay)
        )
        if not any(weights):
            return synthetic
        # A few replayed examples must not dominate the batches.
        replay_fraction = min(replay_fraction, 1 - new_weight / (new_weight + 3 * sum(weights)))
        remainder = 1 - sum(fraction for fraction, _ in synthetic) / 2
        fractions = replay_fraction * remainder * np.array(weights) / sum(weights)
        return [
            *((replay_fraction * fraction / 2, split) for fraction, split in synthetic),
            *((part, split) for part, split in zip(fractions, replay, strict=True) if part),
        ]

    @cached_property
    def synthetic_replay(self) -> Split:
        """Labels for the pretrained classes without examples. Training synthesises the features."""
        missing = np.arange(0)
        if self.pretrained and self.recipe.sampling.rehearsal:
            missing = self.pretrained.missing_classes  # if there are any, the body is frozen
        count_per_class = np.clip(_MAX_SYNTHETIC_REPLAY // max(len(missing), 1), 2, 100)
        return Split((), missing.repeat(count_per_class))

    def _generate_splits(self) -> list[tuple[float, Split]]:
        """Generate synthetic digits, and outliers, whose label is one past the last class."""
        if not isinstance(self.transform, InkTransform):
            return []
        augmentation, classes = self.recipe.augmentation, self.dataset.classes
        random = np.random.default_rng(self.recipe.sampling.seed)
        # This must not depend on `epochs`, which may change on resuming.
        sample_count = (1 if self.pretrained else 3) * self.get_round_size(len(self.train_indices))
        splits = []
        for fraction, generate, max_count, names in (
            (augmentation.drawn_digits, generate_digits, _MAX_SYNTHETIC_DIGITS, DIGITS),
            (augmentation.outliers, generate_outliers, _MAX_SYNTHETIC_OUTLIERS, [None]),
        ):
            if not fraction:
                continue
            if (count := int(fraction * sample_count)) < max_count:
                images, name_indices = generate(count, self.transform, random)
            else:  # a full-size set is varied enough for all seeds to share it
                images, name_indices = load_synthetic(generate, max_count, self.transform)
            labels = np.array([[*classes, None].index(name) for name in names])
            splits.append((fraction, Split(images, labels[name_indices])))
        return [(fraction, self._sample_traits(split, random)) for fraction, split in splits]

    def _sample_traits(self, synthetic: Split, random: np.random.Generator) -> Split:
        """Assign the traits of random real images, of the same class where there are any."""
        train = self.dataset.train
        if train.traits is None:
            return synthetic
        sources = random.integers(len(train), size=len(synthetic))
        for label in np.intersect1d(synthetic.labels, train.labels):
            mask = synthetic.labels == label
            sources[mask] = random.choice(np.flatnonzero(train.labels == label), mask.sum())
        return replace(synthetic, traits=train.traits[sources])


class Planner:
    """Builds plans for one data set, preprocessing its images once for each transform."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self.profile: DatasetProfile = profile_dataset(dataset)
        self._fingerprint = compute_fingerprint(dataset)
        self._preprocessed: dict[tuple[object, ...], PreprocessedData] = {}
        self._records: dict[tuple[Path, Transform], TrainingRecord] = {}
        self._pretrained_models: dict[str, PretrainedModel] = {}

    def copy_for_worker(self) -> "Planner":
        """Return a copy for another process, with the preprocessed images and no open files."""
        planner = copy.copy(self)
        planner.dataset = next(iter(self._preprocessed.values())).dataset
        return planner

    def build_plan(self, overrides: RecipeOverrides, own_network: bool = False) -> TrainingPlan:
        """Resolve the recipe, preprocess the data and split it."""
        pretrained = self._open_pretrained(overrides)
        resolved, summary, notes = self._resolve_recipe(overrides, pretrained, own_network)
        recipe = Recipe(**resolve_weight_paths(resolved.recipe.settings()))
        if pretrained is None:
            transform, parent = self.profile.build_transform(recipe), _find_weights_model(recipe)
        else:
            _check_replayable(pretrained, recipe)
            transform, parent = pretrained.metadata.transform, pretrained.path
            recipe = recipe.but(start_from=get_stable_model_name(parent))

        if not recipe.length.epochs:
            _check_has_weights(recipe, summary)

        scoring = recipe.scoring
        # A custom module trains on its Dataset's own draws, and its model file frames new images.
        is_preprocessed = (
            own_network
            and self.profile.has_augmented_frames
            and transform == InkTransform.from_size(28)
        )
        flags = not pretrained, not scoring.folds, not scoring.early_stopping, is_preprocessed
        key = transform, parent, *flags
        if key not in self._preprocessed:
            self._preprocessed[key] = _preprocess_dataset(
                replace(self.dataset, test=None) if scoring.folds else self.dataset,
                transform,
                pretrained,
                has_parent=parent is not None,
                needs_groups=bool(scoring.early_stopping),
                is_preprocessed=is_preprocessed,
            )
        data = self._preprocessed[key]
        dataset, train = data.dataset, data.dataset.train
        if recipe.augmentation.drawn_digits and not set(DIGITS) <= set(dataset.classes):
            raise RecipeError("training.drawn_digits_need_classes")

        is_scored = scoring.holdout or scoring.folds or dataset.test or not recipe.length.epochs
        record = self._load_record(parent if is_scored else None, transform)
        selection = select_splits(data, recipe, record)
        return TrainingPlan(
            recipe=recipe,
            transform=transform,
            dataset=dataset,
            train_indices=selection.train_indices,
            calibration_indices=selection.calibration_indices,
            eval_split=selection.eval_split,
            scored_on=selection.scored_on,
            calibration_split=selection.calibration_split,
            validation_split=selection.validation_split,
            validation_indices=selection.validation_indices,
            confusable_groups=() if pretrained else self._select_confusable_groups(recipe, train),
            fingerprint=self._fingerprint,
            duplicate_groups=data.duplicate_groups,
            pretrained=pretrained and pretrained.exclude_overlap(dataset, data.signatures),
            data_summary=summary,
            notes=notes + _collect_notes(summary, selection, record),
            signatures=None if dataset.source in DATASET_NAMES else data.signatures.get("train"),
            inherited_record=load_stored_record(parent) if parent else TrainingRecord(),
            dropped_settings=resolved.dropped_settings,
            drops_pretraining=resolved.drops_pretraining and summary.has_backbone,
        )

    def _open_pretrained(self, overrides: RecipeOverrides) -> PretrainedModel | None:
        if (name := overrides.start_from) is None:
            return None
        if name not in self._pretrained_models:
            self._pretrained_models[name] = open_pretrained_model(name)
        data_kind = overrides.changes.get("preparation", self.profile.summary.kind)
        check_compatible(self._pretrained_models[name], self.dataset, data_kind)
        return self._pretrained_models[name]

    def _resolve_recipe(
        self, overrides: RecipeOverrides, pretrained: PretrainedModel | None, own_network: bool
    ) -> tuple[ResolvedRecipe, DataSummary, tuple[Message, ...]]:
        """Resolve the recipe. If the backbone is unavailable, train from scratch, with a note."""
        summary = self.profile.summary
        if pretrained is not None:
            summary = replace(
                summary,
                pretrained_recipe=pretrained.recipe,
                pretrained_class_count=len(pretrained.metadata.classes),
                new_class_count=len(set(self.dataset.classes) - set(pretrained.metadata.classes)),
                lacks_replay_data=bool(len(pretrained.missing_classes)),
            )
        resolved = resolve_recipe(overrides, summary, own_network)
        network = resolved.recipe.architecture
        if network.has_backbone and not (pretrained or network.weights):
            try:
                fetch_backbone(network.backbone, network.network)
            except DownloadError as error:
                summary = replace(summary, has_backbone=False)
                resolved = resolve_recipe(overrides, summary)
                if resolved.recipe.architecture.has_backbone:  # the user asked for it by name
                    raise
                note = Message("training.backbone_unavailable", hint=error.params["hint"])
                return resolved, summary, (note,)
        return resolved, summary, ()

    def _load_record(self, parent: Path | None, transform: Transform) -> TrainingRecord:
        if parent is None:
            return TrainingRecord()
        if (parent, transform) not in self._records:
            self._records[parent, transform] = load_lineage_record(parent, transform)
        return self._records[parent, transform]

    def _select_confusable_groups(
        self, recipe: Recipe, train: Split
    ) -> tuple[ConfusableGroup, ...]:
        """Return the profile's groups or, if the recipe adds a trait, one group of all classes."""
        columns = get_trait_columns(recipe.inputs.traits)
        if not set(recipe.inputs.traits) <= set(self.profile.summary.traits):
            return (ConfusableGroup(tuple(np.unique(train.labels).tolist()), columns),)
        groups = (
            replace(group, columns=tuple(column for column in group.columns if column in columns))
            for group in self.profile.confusable_groups
        )
        return tuple(group for group in groups if group.columns)


def _check_has_weights(recipe: Recipe, summary: DataSummary) -> None:
    """With epochs=0, the head is never trained, so an encoder or a backbone is not enough."""
    network = recipe.architecture
    has_stored_weights = network.weights is not None and network.weights not in ENCODERS
    has_every_class = network.start_from is not None and not summary.new_class_count
    if not (network.network == "own" or has_stored_weights or has_every_class):
        raise RecipeError("training.zero_epochs_need_weights")


def _check_replayable(pretrained: PretrainedModel, recipe: Recipe) -> None:
    """A class without examples can be replayed only as synthetic features of a frozen body."""
    if len(pretrained.missing_classes) and not recipe.architecture.is_frozen:
        names = (pretrained.metadata.classes[label] for label in pretrained.missing_classes)
        raise DataError("training.missing_replay_data", classes=format_names(names))


def _find_weights_model(recipe: Recipe) -> Path | None:
    """Return the model file of the run that `weights` names, if it names a run."""
    weights = recipe.architecture.weights
    if weights is None or weights in ENCODERS:
        return None
    path = Path(weights)
    model_path = (path.parent if path.name == WEIGHTS_FILE else path) / MODEL_FILE
    return model_path if model_path.is_file() and find_run(model_path) else None


def _preprocess_dataset(
    raw: Dataset,
    transform: Transform,
    pretrained: PretrainedModel | None,
    has_parent: bool,
    needs_groups: bool,
    is_preprocessed: bool,
) -> PreprocessedData:
    """Preprocess the data, group its duplicates, and warn about test images in the train split.

    `needs_groups` groups near duplicates even in a large set that has a test split.
    """
    if pretrained is not None:
        metadata = pretrained.metadata
        raw = reorder_features(metadata.features, raw).with_classes(metadata.classes)
    dataset = raw if is_preprocessed else raw.preprocess(transform)
    _check_classes(dataset, len(pretrained.metadata.classes) if pretrained else 0)
    train, test = dataset.train, dataset.test
    groups = group_duplicates(train, *([] if test is None else [test]))
    # For each test image, the index of the training image that it duplicates, or -1.
    originals = np.where(groups[len(train) :] < len(train), groups[len(train) :], -1)
    thumbnails: dict[str, Array] = {}
    # A published benchmark's splits are fixed, so only its exact duplicates are reported.
    if transform.takes_images and (has_parent or dataset.source not in DATASET_NAMES):
        thumbnails = {
            name: compute_thumbnails(split, raw.splits[name], transform)
            for name, split in dataset.splits.items()
            if name != "validation"
        }
        if test is None or needs_groups or len(groups) <= _MAX_GROUPED_WITH_TEST_SPLIT:
            groups = group_near_duplicates(np.concatenate(list(thumbnails.values())), groups)
        if test is not None:
            near_originals = find_originals(thumbnails["test"], thumbnails["train"], is_strict=True)
            originals = np.where(originals < 0, near_originals, originals)
    leaked = np.flatnonzero(originals >= 0).tolist()
    if test is not None and leaked and transform.takes_images:
        warning = Message(
            "training.leaked_test_images",
            count=len(leaked),
            test_name=test.get_name(leaked[0]),
            train_name=train.get_name(originals[leaked[0]]),
        )
        log.warning(warning)
    signatures = {name: project_signatures(vectors) for name, vectors in thumbnails.items()}
    groups = group_bursts(train.names or (), groups[: len(train)])
    return PreprocessedData(dataset, groups, signatures)


def _check_classes(dataset: Dataset, pretrained_class_count: int) -> None:
    counts = list(zip(dataset.classes, dataset.count_by_class(), strict=True))
    untrained = [name for name, count in counts[pretrained_class_count:] if not count]
    if untrained:
        log.warning(Message("training.untrained_classes", classes=format_names(untrained)))
    if len(dataset.classes) - len(untrained) < 2:
        raise DataError(
            "training.too_few_classes",
            source=dataset.source or Message("training.unnamed_data"),
            classes=format_names(name for name in dataset.classes if name not in untrained),
        )


def _collect_notes(
    summary: DataSummary, selection: SplitSelection, record: TrainingRecord
) -> tuple[Message, ...]:
    has_only_new_classes = selection.eval_split.labels.min() >= summary.pretrained_class_count > 0
    if selection.note:
        return (selection.note,)
    if record.is_complete or selection.scored_on == "train" or has_only_new_classes:
        return ()
    return (Message("training.unverified_score"),)
