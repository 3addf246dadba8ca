"""Profiling of a data set from a sample: its kind, its image size and its relevant traits."""

import logging
import zlib
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from inkfit.config import DataSummary, Recipe
from inkfit.data.confusable import ConfusableGroup, find_confusable_groups
from inkfit.data.dataset import Dataset, Split
from inkfit.data.splits import sample_per_class
from inkfit.data.synthetic import DIGITS, get_digit_glyphs
from inkfit.errors import ImageError
from inkfit.i18n import Message
from inkfit.imaging.components import is_ink_image
from inkfit.imaging.decode import FilePage, ImageLike, decode_image, read_encoded
from inkfit.imaging.ops import Array, as_array, get_border_pixels, normalize_rows, to_grey
from inkfit.imaging.parallel import map_images
from inkfit.imaging.transforms import InkTransform, ResizeTransform, TabularTransform, Transform

log = logging.getLogger("inkfit")

_SAMPLE_SIZE = 40
_MAX_COMPARED_IMAGES = 2400  # over all classes

_MIRROR_TEST_SIDE = 32
_MIRROR_FILTER_COUNT = 192
_MIRROR_BATCH_SIZE = 16
_MIN_MIRROR_Z_SCORE = 4.5


@dataclass(frozen=True)
class DatasetProfile:
    summary: DataSummary
    background: str  # "light" paper, "dark" as in MNIST, or "mixed" as in photos
    confusable_groups: tuple[ConfusableGroup, ...] = ()
    mirrored_classes: tuple[int, int] | None = None
    # A user's module gets a Dataset's tensors as they are, so its model file must not invert them.
    inversion_alters_tensors: bool = False
    has_augmented_frames: bool = False  # the training images are random draws of framed ones

    def build_transform(self, recipe: Recipe) -> Transform:
        """Build the transform of `recipe` for this data, and for the model's later inputs."""
        inputs, array_shape = recipe.inputs, self.summary.array_shape
        if self.summary.kind == "numbers" and array_shape:
            return TabularTransform(array_shape)
        if inputs.frames_ink:
            return InkTransform.from_size(inputs.size, bool(inputs.traits))
        if inputs.preparation == "classic" and array_shape:
            is_fixed = self.inversion_alters_tensors and recipe.architecture.network == "own"
            return ResizeTransform(array_shape, inverts=self.background == "dark" and not is_fixed)
        is_paper = self.background == "light" and self.summary.kind == "ink"
        inverts = not inputs.colour and (self.background == "dark" or is_paper)
        return ResizeTransform((inputs.size, inputs.size, 3 if inputs.colour else 1), inverts)


def profile_dataset(dataset: Dataset) -> DatasetProfile:
    """Profile `dataset` from evenly spaced training images."""
    train = dataset.train
    shape = train.images.shape[1:] if isinstance(train.images, np.ndarray) else None
    summary = DataSummary(
        count=len(train),
        class_count=len(dataset.classes),
        array_shape=shape,
        has_test_split=bool(dataset.test),
    )
    if shape and train.array.dtype != np.uint8:
        return DatasetProfile(replace(summary, kind="numbers", western_digits=False), "mixed")
    sample = train.take(np.unique(np.linspace(0, len(train) - 1, _SAMPLE_SIZE).astype(int)))
    results = map_images(lambda image: decode_image(image, 256).pixels, sample.images)
    images = [result for result in results if not isinstance(result, ImageError)]
    images = images or [np.zeros((28, 28), np.uint8)]
    summary = replace(summary, side=int(np.median([max(image.shape[:2]) for image in images])))
    if np.mean([is_ink_image(image) for image in images]) > 0.5:
        profile = _profile_ink(dataset, summary, images)
    else:
        profile = _profile_photos(train, summary, images)
    if train.tensors is None or shape is None or profile.background != "dark":
        return profile
    is_identity = ResizeTransform(shape, inverts=True).is_identity_on(train.array)
    return replace(profile, inversion_alters_tensors=not is_identity)


def _profile_ink(dataset: Dataset, summary: DataSummary, images: list[Array]) -> DatasetProfile:
    train, is_array = dataset.train, summary.array_shape is not None
    is_identity_on, test = InkTransform.from_size(28).is_identity_on, dataset.test
    is_framed = is_array and is_identity_on(train.array)
    # A random transform moves symbols out of their frame, but the test split does not have it.
    has_draws = train.reader is not None and train.tensors is not None
    has_augmented_frames = False
    if not is_framed and has_draws and test is not None and isinstance(test.images, np.ndarray):
        is_same_shape = test.array.shape[1:] == summary.array_shape
        is_framed = has_augmented_frames = is_same_shape and is_identity_on(test.array)
    summary = replace(summary, is_framing_safe=is_framed or not is_array)
    groups, framed = [], None
    if not is_framed:  # framing an already framed symbol discards no size or position
        framed = _sample_classes(train, 24, InkTransform.from_size(28, traits=True))
        has_ink, labels = framed.array.any(axis=(1, 2, 3)), framed.labels
        blank_counts = np.bincount(labels, ~has_ink)
        # Segmentation finds no ink in a class such as empty boxes, which is still a valid class.
        is_blank = (blank_counts > 2) & (blank_counts > 0.7 * np.bincount(labels))
        if is_blank.any():
            log.warning(Message("data.class_without_ink", name=dataset.classes[is_blank.argmax()]))
            profile = _profile_photos(train, summary, images)
            return replace(profile, summary=replace(profile.summary, allows_flip=False))
        groups = find_confusable_groups(framed.take(np.flatnonzero(has_ink)))
    traits = tuple(dict.fromkeys(trait for group in groups for trait in group.traits))
    summary = replace(summary, traits=traits, western_digits=_has_western_digits(dataset, framed))
    is_light = np.mean([_is_mostly_light(to_grey(image)) for image in images]) > 0.5
    background = "light" if is_light else "dark"
    return DatasetProfile(
        summary, background, tuple(groups), has_augmented_frames=has_augmented_frames
    )


def _profile_photos(train: Split, summary: DataSummary, images: list[Array]) -> DatasetProfile:
    is_dark = np.mean([np.median(get_border_pixels(to_grey(image))) < 16 for image in images]) > 0.9
    transform = ResizeTransform((_MIRROR_TEST_SIDE, _MIRROR_TEST_SIDE, 3))
    sample = _sample_classes(train, 48, transform)
    resized, labels = sample.array, sample.labels
    is_colored = np.ptp(resized, axis=3).max(axis=(1, 2), initial=0) > 24
    has_color = bool((np.bincount(labels, is_colored) > 0.2 * np.bincount(labels)).any())
    mirrored = _find_mirrored_classes(resized if has_color else resized[..., :1], labels)
    summary = replace(
        summary,
        kind="photo",
        western_digits=False,
        colour=has_color,
        allows_flip=mirrored is None,
        has_mirrored_classes=mirrored is not None,
    )
    return DatasetProfile(summary, "dark" if is_dark else "mixed", mirrored_classes=mirrored)


def _sample_classes(train: Split, max_count: int, transform: Transform) -> Split:
    """Sample and preprocess up to `max_count` readable images of each class."""
    count_per_class = int(np.clip(_MAX_COMPARED_IMAGES // (train.labels.max() + 1), 6, max_count))
    indices = sample_per_class(train.labels, count_per_class, seed=0)[:_MAX_COMPARED_IMAGES]
    sample = train.take(np.sort(indices))
    results = zip(map_images(transform.extract, sample.images), sample.labels, strict=True)
    readable = [(*result, label) for result, label in results if not isinstance(result, ImageError)]
    images, traits, labels = (np.array([row[column] for row in readable]) for column in range(3))
    images = images.astype(np.uint8).reshape(-1, *transform.shape)  # also if none is readable
    return Split(images, labels.astype(int), traits=traits if transform.has_traits else None)


def _is_mostly_light(image: Array) -> bool:
    return bool(2 * np.median(image) > int(image.min()) + int(image.max()))


def _has_western_digits(dataset: Dataset, framed: Split | None) -> bool:
    """Whether classes 0 to 9 resemble the synthetic digits. Other scripts use those names too.

    `framed` is a preprocessed sample of the train split, if the caller has one.
    """
    if not set(DIGITS) <= set(dataset.classes):
        return False
    train = dataset.train if framed is None else framed
    transform, random = InkTransform.from_size(28), np.random.default_rng(0)
    samples = [np.flatnonzero(train.labels == dataset.classes.index(name))[:24] for name in DIGITS]
    if not all(map(len, samples)):
        return False
    splits = map(train.take, samples)
    real = [(split if framed else split.preprocess(transform)).array.mean(0) for split in splits]
    synthetic = [
        transform.frame_batch(get_digit_glyphs(digit)[0].draw(6, random)).mean(axis=0)
        for digit in range(10)
    ]
    means = np.reshape([real, synthetic], (2, 10, -1))
    correlations = np.corrcoef(*(means - means.mean(axis=1, keepdims=True)))[:10, 10:]
    return bool((correlations.argmax(axis=1) == np.arange(10)).sum() >= 7)


def _find_mirrored_classes(images: Array, labels: Array) -> tuple[int, int] | None:
    """Find two classes of `images`, (N, H, W, C), with opposite left-right asymmetry."""
    if not len(images):
        return None
    flipped, filters, classes = images[:, :, ::-1], _sample_filters(images), np.unique(labels)
    membership = (labels == classes[:, None]).astype(np.float32)  # (classes, N)
    for asymmetry in (
        _compute_layout_features(images) - _compute_layout_features(flipped),
        _compute_filter_responses(images, filters) - _compute_filter_responses(flipped, filters),
    ):
        z_scores = _score_opposite_asymmetry(asymmetry, membership)
        if z_scores.max() > _MIN_MIRROR_Z_SCORE:
            first, second = np.unravel_index(z_scores.argmax(), z_scores.shape)
            return int(classes[first]), int(classes[second])
    return None


def _score_opposite_asymmetry(asymmetry: Array, membership: Array) -> Array:
    """For each pair of classes, compute the z-score of their mean asymmetries being opposite."""
    products = asymmetry @ asymmetry.T
    np.fill_diagonal(products, 0)
    agreement = membership @ products @ membership.T
    # If each image were as likely as its mirror image, each product would have a random sign.
    standard_error = np.sqrt(membership @ products**2 @ membership.T) + 1e-9
    norms = np.sqrt(agreement.diagonal().clip(min=0))
    is_opposite = agreement < -0.5 * np.outer(norms, norms)
    z_scores: Array = np.where(is_opposite, -agreement / standard_error, 0)
    np.fill_diagonal(z_scores, 0)
    return z_scores


def _compute_layout_features(images: Array) -> Array:
    """Average the brightness and the gradient magnitudes over an 8x8 grid."""
    values, cell_size = images.astype(np.float32), _MIRROR_TEST_SIDE // 8
    dy, dx = np.gradient(values, axis=(1, 2))
    features = []
    for feature_map in (values - values.mean((1, 2), keepdims=True), np.abs(dy), np.abs(dx)):
        pooled = feature_map.reshape(len(images), 8, cell_size, 8, cell_size, -1).mean((2, 4))
        features.append(normalize_rows(pooled.reshape(len(images), -1)))
    return np.concatenate(features, axis=1)


def _compute_filter_responses(images: Array, filters: Array) -> Array:
    """Compute each filter's maximum response in each image: (N, filters)."""
    batches = np.split(images, range(_MIRROR_BATCH_SIZE, len(images), _MIRROR_BATCH_SIZE))
    return np.concatenate([(_extract_edge_patches(batch) @ filters.T).max(1) for batch in batches])


def _sample_filters(images: Array) -> Array:
    """Sample high-contrast patches of `images` as filters."""
    random, filters = np.random.default_rng(0), []
    for index in random.integers(len(images), size=_MIRROR_FILTER_COUNT):
        patches = _extract_edge_patches(images[[index]])[0]
        contrast = np.linalg.norm(patches, axis=1)
        filters.append(patches[random.choice(np.argsort(contrast)[-len(patches) // 4 :])])
    return normalize_rows(np.stack(filters))


def _extract_edge_patches(images: Array) -> Array:
    """Extract oriented edge energy, (N, patches, D), with a norm near 1 unless a patch is flat."""
    dy, dx = np.gradient(images.transpose(3, 0, 1, 2).astype(np.float32, "C"), axis=(2, 3))
    gradients = np.stack([dx, dy, 0.7 * (dx + dy), 0.7 * (dx - dy)], axis=2)
    edges = (gradients**2).max(axis=0)  # (N, 4, H, W), the maximum over colour channels
    edges = edges[:, :, ::2] + edges[:, :, 1::2]
    edges = np.sqrt(edges[..., ::2] + edges[..., 1::2])
    windows = np.moveaxis(sliding_window_view(edges, (6, 6), axis=(2, 3)), 1, 3)
    patches = windows.reshape(len(images), -1, 4 * 6 * 6)
    patches = patches - patches.mean(axis=2, keepdims=True)
    normalized: Array = patches / (np.linalg.norm(patches, axis=2, keepdims=True) + 300)
    return normalized


def compute_fingerprint(dataset: Dataset) -> str:
    """Compute a checksum of the raw data, by which a run recognises its data set."""
    checksum = zlib.crc32("\n".join(dataset.classes).encode())
    for split in dataset.splits.values():
        images = [split.images] if isinstance(split.images, np.ndarray) else split.images
        for part in (*images, split.labels):
            with suppress(ImageError):  # preprocessing reports it
                checksum = zlib.crc32(_read_bytes(part), checksum)
    return f"{checksum:08x}"


def _read_bytes(image: ImageLike) -> bytes | memoryview:
    content = read_encoded(image)
    if isinstance(content, FilePage):  # a file with several pages counts once
        assert isinstance(content.file, bytes)
        return b"" if content.index else content.file
    if isinstance(content, bytes):
        return content
    return np.ascontiguousarray(as_array(content)).data
