"""Records of the images that a model was trained on, which later runs exclude from evaluation."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from inkfit.data.dataset import Dataset, Split
from inkfit.data.loading import reload_data
from inkfit.data.splits import compute_thumbnails, find_originals, project_signatures
from inkfit.imaging.ops import Array
from inkfit.imaging.transforms import Transform
from inkfit.inference.model import Model
from inkfit.inference.run import (
    SIGNATURE_SIZE,
    Run,
    find_run,
    read_embedded_checksums,
)
from inkfit.inference.runtime import DIGITS_FILE, DIGITS_NAME
from inkfit.training.finetune import load_mnist, resolve_stored_name


@dataclass(frozen=True)
class TrainingRecord:
    """Checksums identify identical images, and signatures identify re-saved copies."""

    checksums: Array = field(default_factory=lambda: np.zeros(0, np.uint64))
    signatures: Array = field(default_factory=lambda: np.zeros((0, SIGNATURE_SIZE), np.float16))
    is_complete: bool = True  # every training image has a signature

    def __add__(self, other: "TrainingRecord") -> "TrainingRecord":
        return TrainingRecord(
            np.union1d(self.checksums, other.checksums),
            np.concatenate([self.signatures, other.signatures]),
            self.is_complete and other.is_complete,
        )

    def match_images(self, split: Split, signatures: Array | None, tolerance: float) -> Array:
        """Mask the images of the preprocessed `split` that duplicate a recorded image."""
        if not len(self.checksums):
            return np.zeros(len(split), bool)
        is_recorded: Array = np.isin(split.checksums, self.checksums)
        if signatures is not None:
            is_recorded |= find_originals(signatures, self.signatures, tolerance) >= 0
        return is_recorded


def load_stored_record(path: Path) -> TrainingRecord:
    """Load the record in the run or file of the model at `path`. It includes the ancestors'."""
    if (run := _get_finished_run(path)) is None:
        return TrainingRecord(read_embedded_checksums(path))
    checksums, signatures = run.read_train_checksums(), run.read_signatures()
    empty = TrainingRecord()
    return TrainingRecord(
        empty.checksums if checksums is None else checksums,
        empty.signatures if signatures is None else signatures,
    )


def load_lineage_record(path: Path, transform: Transform) -> TrainingRecord:
    """Load the record of the model at `path`, reloading the data of runs without signatures."""
    record, visited = TrainingRecord(), set()
    is_inherited = False  # whether a descendant's stored record already covers `path`
    while path not in visited:
        visited.add(path)
        if path == DIGITS_FILE:
            return record + _record_dataset(load_mnist(), transform, None)
        if not path.is_file():
            return record + TrainingRecord(is_complete=is_inherited)
        if not is_inherited:
            record += load_stored_record(path)
        if (run := _get_finished_run(path)) is None:
            record += TrainingRecord(is_complete=False)
            if Model(path).metadata.recipe.get("start_from") != DIGITS_NAME:
                break
            path = DIGITS_FILE
            continue
        is_inherited = run.read_signatures() is not None
        if not is_inherited and transform.takes_images:
            dataset = reload_data(run.summary.data_location, run.summary.source_options)
            record += _record_dataset(dataset, transform, run.read_train_checksums())
        if (parent_name := run.recipe.architecture.start_from) is None:
            break
        path = resolve_stored_name(parent_name)
    return record


def _get_finished_run(path: Path) -> Run | None:
    run = find_run(path)
    return run if run is not None and run.summary.finished else None


def _record_dataset(
    dataset: Dataset | None, transform: Transform, trained_checksums: Array | None
) -> TrainingRecord:
    """Record the training images that match `trained_checksums`, or all of them if it is None."""
    if dataset is None or dataset.train.is_tabular or not transform.takes_images:
        return TrainingRecord(is_complete=False)
    train = dataset.train.preprocess(transform)
    checksums = train.checksums
    is_trained = np.isin(checksums, checksums if trained_checksums is None else trained_checksums)
    signatures = project_signatures(compute_thumbnails(train, dataset.train, transform))
    is_complete = trained_checksums is None or bool(np.isin(trained_checksums, checksums).all())
    return TrainingRecord(checksums[is_trained], signatures[is_trained], is_complete)
