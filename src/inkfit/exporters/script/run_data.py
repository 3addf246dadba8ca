"""Reloading a run's data, and deciding whether a script can read the original files.

The loader describes how plain code reads a source (`Dataset.plain_reader`). This module checks
that the description still holds after the run's preprocessing.
"""

import unicodedata
import zipfile
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image

from inkfit.config import RecipeOverrides
from inkfit.data.dataset import Dataset, PlainReader, Split
from inkfit.data.loading import filter_load_options, is_on_disk, load_data, reload_data
from inkfit.data.profiling import compute_fingerprint
from inkfit.data.splits import split_stratified_groups
from inkfit.errors import DataError
from inkfit.imaging.ops import Array
from inkfit.imaging.transforms import ResizeTransform, Transform
from inkfit.inference.migrations import has_legacy_fingerprint
from inkfit.inference.run import Run
from inkfit.training.plan import Planner

# What Pillow decodes as inkfit does, without plugins and without rescaling 16-bit values.
_PLAIN_FORMATS = ("PNG", "JPEG", "MPO", "BMP", "GIF", "WEBP", "TIFF", "AVIF")
_PLAIN_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")
_MIN_BOX_FILTER_RATIO = 4  # at a smaller downscaling ratio, Pillow's box filter differs visibly


@dataclass(frozen=True)
class RunData:
    """Preprocessed data: greyscale (N, H, W), colour (N, H, W, 3), or features."""

    dataset: Dataset
    transform: Transform
    held_out: Array  # indices into dataset.train; empty if there is a test split
    validation: Array  # for early stopping: indices among the examples that are not held out
    has_changed: bool
    reader: PlainReader | None = None  # None if plain code cannot reproduce `dataset`

    @property
    def splits(self) -> dict[str, Split]:
        """The splits that a script reads."""
        return self.dataset.splits

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one network input, with channels first."""
        shape: tuple[int, ...] = self.dataset.train.array.shape[1:]
        if not self.transform.takes_images:
            return shape
        return (1 if len(shape) == 2 else shape[2], *shape[:2])

    @property
    def train_count(self) -> int:
        return len(self.dataset.train) - len(self.held_out) - len(self.validation)


def load_run_data(run: Run, transform: Transform, data: Any, stops_early: bool) -> RunData:
    """Load `data`, or else the data that `run` refers to, and preprocess it as training did.

    The result has validation examples only if the script `stops_early`.
    """
    summary, recipe = run.read_finished_summary(), run.recipe
    loaded = _load_dataset(run, data)
    # Training with `classes=` renames or reorders the classes.
    renamed = replace(loaded, classes=tuple(summary.classes))
    variants = loaded, renamed, loaded.with_classes(summary.classes)
    match = next((d for d in variants if compute_fingerprint(d) == summary.fingerprint), None)
    dataset, is_unchanged = match or loaded, match is not None
    if recipe.architecture.start_from:
        dataset = dataset.with_classes(summary.classes)
    validation = np.arange(0)
    if stops_early:  # a run does not store these indices, but its seed determines them
        validation = Planner(dataset).build_plan(RecipeOverrides(recipe)).validation_indices
    else:
        dataset = replace(dataset, validation=None)
    if recipe.scoring.folds:  # a fold replaces the test split
        dataset = replace(dataset, test=None)
    dataset = dataset.preprocess(transform)
    train = dataset.train
    if has_legacy_fingerprint(summary.format):
        is_unchanged = run.scores["train"].matches_split(
            train.source_indices, train.names, train.labels
        )

    is_held_out = np.zeros(len(train), bool)
    if dataset.test is None and summary.scored_on != "train":
        if is_unchanged:
            is_held_out = np.isin(train.source_indices, run.scores["eval"].rows)
        else:
            groups, seed, folds = np.arange(len(train)), recipe.sampling.seed, recipe.scoring.folds
            fraction = 1 / folds if folds else recipe.scoring.holdout
            is_held_out = split_stratified_groups(train.labels, groups, fraction, seed)
    splits: dict[str, Any] = {
        name: replace(split, images=_drop_grey_axis(split.array, transform))
        for name, split in dataset.splits.items()
    }
    held_out = np.flatnonzero(is_held_out)
    validation = np.flatnonzero(np.isin(np.flatnonzero(~is_held_out), validation))
    run_data = RunData(
        replace(dataset, **splits), transform, held_out, validation, not is_unchanged
    )
    return replace(run_data, reader=_resolve_reader(loaded.plain_reader, run_data))


def _load_dataset(run: Run, data: Any) -> Dataset:
    summary = run.summary
    if data is not None:
        options = filter_load_options(summary.source_options if is_on_disk(data) else {})
        return load_data(data, **options)
    if summary.data_location is None:
        raise DataError("script.data_in_memory", directory=run.folder)
    dataset = reload_data(summary.data_location, summary.source_options)
    if dataset is None:
        raise DataError("script.data_moved", directory=run.folder, source=summary.source)
    return dataset


def _drop_grey_axis(inputs: Array, transform: Transform) -> Array:
    return inputs[..., 0] if transform.takes_images and inputs.shape[3] == 1 else inputs


def _resolve_reader(reader: PlainReader | None, data: RunData) -> PlainReader | None:
    """Return `reader`, with its preprocessing options, if it yields the examples of `data`."""
    if reader is None or not data.splits.keys() <= reader.splits.keys():
        return None
    pairs = [(reader.splits[name], split) for name, split in data.splits.items()]
    # IDX and NPZ files store class indices; the script looks up other labels by name.
    indices = np.arange(len(reader.classes))
    if reader.kind in ("csv", "images"):
        indices_by_name = {name: index for index, name in enumerate(data.dataset.classes)}
        indices = np.array([indices_by_name.get(name, -1) for name in reader.classes])
    if not all(np.array_equal(indices[raw.labels], split.labels) for raw, split in pairs):
        return None
    if reader.kind == "images":
        return _resolve_image_reader(reader, data)
    is_unmodified = (np.array_equal(raw.array.ravel(), split.array.ravel()) for raw, split in pairs)
    return reader if all(is_unmodified) else None


def _resolve_image_reader(reader: PlainReader, data: RunData) -> PlainReader | None:
    transform = data.transform
    if not isinstance(transform, ResizeTransform):  # ink framing takes more than a few lines
        return None
    if transform.inverts and not all(_is_light_on_dark(s.array) for s in data.splits.values()):
        return None
    sizes = _read_image_sizes(reader, data)
    if sizes is None:
        return None
    height, width = transform.shape[:2]
    is_resized = bool((sizes != (width, height)).any())
    # inkfit downscales a large image in two stages, which the box filter only approximates.
    is_approximate = bool(sizes.max() > transform.max_side)
    min_side = max(height, width) * (_MIN_BOX_FILTER_RATIO if is_approximate else 1)
    if is_resized and sizes.min() < min_side:
        return None
    options = {
        "inverts": transform.inverts,
        "averages": is_resized and not is_approximate,
        "is_approximate": is_approximate,
        # macOS stores Hangul file names decomposed.
        "normalizes": not all(unicodedata.is_normalized("NFD", name) for name in reader.classes),
    }
    return replace(reader, options=reader.options | options)


def _is_light_on_dark(images: Array) -> bool:
    """Whether the script's simpler inversion rule gives every image the same polarity."""
    pixels = images.reshape(len(images), -1)
    midpoints = (pixels.min(axis=1) + pixels.max(axis=1).astype(float)) / 2
    return bool((np.median(pixels, axis=1) < midpoints).all())


def _read_image_sizes(reader: PlainReader, data: RunData) -> Array | None:
    """Return each image's (width, height), or None if the script would read other images.

    The script does not skip hidden files or links as the loader does, and ignores transparency.
    """
    sizes = []
    with ExitStack() as stack:
        archive = None
        if reader.options["is_zip"]:
            encoding = reader.options["encoding"]
            archive = stack.enter_context(zipfile.ZipFile(reader.path, metadata_encoding=encoding))
        for name, split in data.splits.items():
            files = _list_image_files(reader, Path(*reader.arguments[name]), archive)
            if [unicodedata.normalize("NFC", file) for file in files] != list(split.names or ()):
                return None
            try:
                for file in files:
                    with archive.open(file) if archive else (reader.path / file).open("rb") as raw:
                        sizes.append(_read_opaque_image_size(raw))
            except (OSError, KeyError):  # another format, or a member name such as ./a/1.png
                return None
    return None if None in sizes else np.array(sizes)


def _list_image_files(
    reader: PlainReader, directory: Path, archive: zipfile.ZipFile | None
) -> list[str]:
    """List the files that the script's `read_data` opens, in its order."""
    if archive:
        files = [file for file in map(Path, archive.namelist()) if file.parent.parent == directory]
    else:
        files = [file.relative_to(reader.path) for file in (reader.path / directory).glob("*/*")]
    return [file.as_posix() for file in sorted(files) if file.suffix in reader.options["suffixes"]]


def _read_opaque_image_size(file: IO[bytes]) -> tuple[int, int] | None:
    """Read the size from the header. Only an image with transparency data is decoded."""
    image = Image.open(file)
    if image.format not in _PLAIN_FORMATS or image.mode not in _PLAIN_MODES:
        return None
    if image.has_transparency_data and np.asarray(image.convert("RGBA"))[..., 3].min() < 255:
        return None
    return image.size
