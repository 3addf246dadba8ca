"""`Dataset` and `Split`, and their assembly from the raw labels that a reader returns."""

import logging
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, TypedDict

import numpy as np

from inkfit import limits
from inkfit.data.normalization import Normalization
from inkfit.errors import DataError, ImageError, format_names
from inkfit.i18n import Message
from inkfit.imaging.decode import ImageLike, split_named_pages
from inkfit.imaging.ops import Array
from inkfit.imaging.parallel import map_images
from inkfit.imaging.traits import TRAIT_BYTES
from inkfit.imaging.transforms import Transform, compute_checksums
from inkfit.io import normalize_text

log = logging.getLogger("inkfit")


SPLIT_NAMES = {
    **dict.fromkeys(("train", "training", "학습", "훈련", "트레인", "트레이닝"), "train"),
    **dict.fromkeys(("test", "testing", "t10k", "테스트", "시험", "평가"), "test"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "검증"), "validation"),
}


_SPLIT_WORD = re.compile(
    rf"(?<![a-z가-힣])({'|'.join(SPLIT_NAMES)})(?:용|데이터|셋|세트|set|data|images)*(?![a-z가-힣])"
)

_LONG_DIGIT_NAMES = (
    "0 - zero", "1 - one", "2 - two", "3 - three", "4 - four",
    "5 - five", "6 - six", "7 - seven", "8 - eight", "9 - nine",
)  # fmt: skip

ReaderKind = Literal["idx", "npz", "csv", "images"]


class LoadOptions(TypedDict, total=False):
    """The options of `load_data` that apply to files. A run stores them to reload its data."""

    encoding: str | None
    label_column: str | None
    labels_from: str | None
    decimal: str | None


class ConcatenatedImages(list[ImageLike]):
    """The images of several sources. Parts that are arrays are still preprocessed in batches."""

    def __init__(self, parts: Sequence[Array | Sequence[ImageLike]]) -> None:
        super().__init__(image for part in parts for image in part)
        self.parts = parts


@dataclass(frozen=True)
class Split:
    """Labelled examples: encoded images, a uint8 array (N, H, W, C), or float32 features."""

    images: Array | Sequence[ImageLike]
    labels: Array  # (N,) indices into the class names
    names: Sequence[str] | None = None  # file names, if the images are files
    rows: Array | None = None  # (N,) indices into the split as loaded, if this is a subset
    traits: Array | None = None  # (N, TRAIT_BYTES), after a transform that has traits
    # The next three are set only for a torch Dataset.
    tensors: Array | None = None  # float32 (N, H, W, C): the values that `images` came from
    normalization: Normalization | None = None  # between `tensors` and pixel levels
    reader: "Callable[[Array], Split] | None" = None  # draws `source_indices` again, if they vary

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def array(self) -> Array:
        """The images as one array, which requires that they are decoded."""
        if not isinstance(self.images, np.ndarray):
            raise TypeError("the images are not decoded yet; call preprocess() first")
        return self.images

    @property
    def is_tabular(self) -> bool:
        """Whether the examples are features rather than images."""
        return isinstance(self.images, np.ndarray) and self.images.dtype != np.uint8

    @property
    def source_indices(self) -> Array:
        """Each example's index in the split as it was loaded."""
        return np.arange(len(self)) if self.rows is None else self.rows

    @cached_property
    def checksums(self) -> Array:
        """A uint64 for each preprocessed example, which identifies it across data sets."""
        return compute_checksums(self.array, self.traits)

    def get_name(self, index: int) -> str:
        """Return the file name, or else the zero-based row number."""
        return f"#{self.source_indices[index]}" if self.names is None else self.names[index]

    def take(self, indices: Array) -> "Split":
        """Return the subset at `indices`."""
        all_images = self.images
        images = (
            all_images[indices]
            if isinstance(all_images, np.ndarray)
            else [all_images[i] for i in indices]
        )
        names = None if self.names is None else [self.names[i] for i in indices]
        traits = None if self.traits is None else self.traits[indices]
        return replace(
            self,
            images=images,
            labels=self.labels[indices],
            names=names,
            rows=self.source_indices[indices],
            traits=traits,
            tensors=None if self.tensors is None else self.tensors[indices],
        )

    def match_input_type(self, transform: Transform) -> "Split":
        """For a `transform` of numbers, replace recovered pixels with the Dataset's own values."""
        if transform.takes_images or self.tensors is None:
            return self
        is_channels_last = self.tensors.shape[1:] == transform.shape
        values = self.tensors if is_channels_last else self.tensors.transpose(0, 3, 1, 2)
        if values[0].size == np.prod(transform.shape):
            values = values.reshape(-1, *transform.shape)
        return replace(self, images=np.ascontiguousarray(values), tensors=None, normalization=None)

    def preprocess(self, transform: Transform) -> "Split":
        """Transform the images into model inputs, skipping those that cannot be decoded."""
        if isinstance(self.images, np.ndarray):
            split = self.match_input_type(transform)
            images, traits = transform.extract_batch(split.array)
            return replace(split, images=images, traits=traits)
        if isinstance(self.images, ConcatenatedImages):
            return self._preprocess_parts(self.images.parts, transform)
        if len(self) * np.prod(transform.shape) > limits.MAX_UNPACKED_BYTES:
            raise DataError(
                "data.split_too_large",
                count=len(self),
                shape=transform.shape,
                limit=limits.MAX_UNPACKED_BYTES >> 30,
            )
        images = np.empty((len(self), *transform.shape), transform.dtype)
        traits = np.empty((len(self), TRAIT_BYTES), np.uint8) if transform.has_traits else None
        kept: list[int] = []
        problems: list[str] = []
        for index, result in enumerate(map_images(transform.extract, self.images)):
            if isinstance(result, ImageError):
                problems.append(
                    Message("data.image_problem", name=self.get_name(index), error=result)
                )
            else:
                images[len(kept)], image_traits = result
                if traits is not None and image_traits is not None:
                    traits[index] = image_traits
                kept.append(index)
        report_unreadable(problems, len(self))
        if not problems:
            return replace(self, images=images, traits=traits)
        readable = replace(self, traits=traits).take(np.array(kept))
        return replace(readable, images=images[: len(kept)])

    def _preprocess_parts(self, parts: Sequence[Any], transform: Transform) -> "Split":
        part_indices = np.split(np.arange(len(self)), np.cumsum([len(part) for part in parts])[:-1])
        prepared = [
            replace(self.take(rows), images=part).preprocess(transform)
            for rows, part in zip(part_indices, parts, strict=True)
        ]
        kept = self.take(np.concatenate([split.source_indices for split in prepared]))
        combined = concatenate_splits(prepared)
        return replace(kept, images=combined.images, traits=combined.traits)

    def drop_blank_images(self, transform: Transform) -> "Split":
        """Drop blank images from a preprocessed split, unless their class is typically blank."""
        is_blank = np.array([transform.is_blank(image) for image in self.array])
        is_blank_class = transform.find_blank_classes(self.array, self.labels)
        is_kept = is_blank & is_blank_class[self.labels]
        if is_kept.any():
            names = map(self.get_name, np.flatnonzero(is_kept).tolist())
            log.warning(Message("data.kept_blank_images", names=format_names(names, 3)))
        is_dropped = is_blank & ~is_kept
        if not is_dropped.any():
            return self
        names = map(self.get_name, np.flatnonzero(is_dropped).tolist())
        log.warning(Message("data.skipped_blank_images", names=format_names(names, 20)))
        return self.take(np.flatnonzero(~is_dropped))


@dataclass(frozen=True)
class PlainReader:
    """How a few lines of NumPy or Pillow read a source. The script export renders it."""

    kind: ReaderKind
    path: Path
    arguments: dict[str, tuple[str, ...]]  # of the script's `read_data`, for each split
    options: dict[str, Any]  # the variables of the template for `kind`
    # The data as loaded. A Dataset that was modified afterwards no longer matches these.
    classes: tuple[str, ...]
    splits: dict[str, Split]


@dataclass(frozen=True, repr=False)
class Dataset:
    """Class names and splits. Data without splits is all in `train`."""

    classes: tuple[str, ...]
    train: Split
    test: Split | None = None
    validation: Split | None = None  # only together with `test`; it calibrates confidence
    source: str | None = None  # the name or absolute path that reloads it
    options: LoadOptions = field(default_factory=LoadOptions)  # the options that reload it
    features: tuple[str, ...] = ()  # the column headings of tabular data
    sources: tuple[str, ...] = ()  # of combined data sets; `source` is then only for display
    plain_reader: PlainReader | None = field(default=None, compare=False)  # None if there is none

    @property
    def splits(self) -> dict[str, Split]:
        """The splits that are present, by name."""
        by_name = {"train": self.train, "validation": self.validation, "test": self.test}
        return {name: split for name, split in by_name.items() if split is not None}

    @property
    def stem(self) -> str:
        """A short name for the data set."""
        return "+".join(Path(source).stem for source in self.sources or [self.source or "data"])

    def preprocess(self, transform: Transform) -> "Dataset":
        """Transform every split into model inputs. Blank images are dropped only from `train`."""
        splits: dict[str, Any] = {k: v.preprocess(transform) for k, v in self.splits.items()}
        if not isinstance(self.train.images, np.ndarray):
            splits["train"] = splits["train"].drop_blank_images(transform)
        return replace(self, **splits, plain_reader=None)

    def with_classes(self, first: Sequence[str]) -> "Dataset":
        """Reindex the labels so that the classes `first` precede the remaining classes."""
        # A stored model's names may contain whitespace that `normalize_class_name` changes.
        # It may also have torchvision's long names for the digits.
        aliases = {shorten_digit_name(name): name for name in first if name not in self.classes}
        known = {*first, *map(normalize_class_name, first), *aliases}
        classes = (*dict.fromkeys(first), *(name for name in self.classes if name not in known))
        class_indices = {normalize_class_name(name): index for index, name in enumerate(classes)}
        class_indices |= {name: index for index, name in enumerate(classes)}
        class_indices = {k: class_indices[name] for k, name in aliases.items()} | class_indices
        new_indices = np.array([class_indices[name] for name in self.classes])
        splits: dict[str, Any] = {
            name: replace(split, labels=new_indices[split.labels])
            for name, split in self.splits.items()
        }
        return replace(self, classes=classes, **splits)

    def with_plain_reader(
        self, kind: ReaderKind, path: Path, arguments: Mapping[str, tuple[str, ...]], **options: Any
    ) -> "Dataset":
        """Record a `PlainReader`. `arguments` is keyed by the split names in the source."""
        reader = PlainReader(
            kind, path, assign_split_roles(dict(arguments)), options, self.classes, self.splits
        )
        return replace(self, plain_reader=reader)

    def count_by_class(self, split: str = "train") -> Array:
        """Count the examples of each class in `split`."""
        return np.bincount(self.splits[split].labels, minlength=len(self.classes))

    def _repr_html_(self) -> str:
        from inkfit.report.notebook import render_dataset_html

        return render_dataset_html(self)

    def __repr__(self) -> str:
        sizes = ", ".join(f"{len(split):,} {name}" for name, split in self.splits.items())
        return f"Dataset({sizes}; {len(self.classes)} classes: {format_names(self.classes, 10)})"


@dataclass(frozen=True)
class RawSplit:
    """One split as a reader returns it, with the labels as the source stores them."""

    images: Array | Sequence[ImageLike]
    labels: Array | Sequence[Any]
    names: Sequence[str] | None = None
    tensors: Array | None = None  # these three are as in `Split`
    normalization: Normalization | None = None
    reader: Callable[[Array], Split] | None = None


def assemble_dataset(
    parts: dict[str, RawSplit], location: str, classes: Sequence[str] | None = None
) -> Dataset:
    """Match the splits' labels by name. With `classes`, numeric labels are indices into it."""
    parts = {name: part for name, part in parts.items() if len(part.images) or len(part.labels)}
    if not parts:
        raise DataError("data.no_labelled_images", location=location)
    encoded = {split: _encode_labels(part, location, classes) for split, part in parts.items()}
    label_names = {name for names, _ in encoded.values() for name in names}
    if len(label_names) > limits.MAX_CLASSES:
        raise DataError(
            "data.too_many_classes",
            location=location,
            count=len(label_names),
            limit=limits.MAX_CLASSES,
        )
    declared = dict.fromkeys(map(normalize_class_name, classes)) if classes is not None else None
    order = (
        sort_classes(label_names)
        if declared is None
        else [name for name in declared if name in label_names]
    )
    class_indices = {name: index for index, name in enumerate(order)}
    splits = {}
    for split, (names, codes) in encoded.items():
        labels = np.array([class_indices[name] for name in names], np.int64)[codes]
        attributes: dict[str, Any] = vars(parts[split]) | {"labels": labels}
        splits[split] = Split(**attributes)
    if len({s.array.shape[1:] for s in splits.values() if s.is_tabular}) > 1:
        raise DataError("data.split_column_mismatch", location=location)
    roles = assign_split_roles(splits)
    return Dataset(tuple(order), roles["train"], roles.get("test"), roles.get("validation"))


def _encode_labels(
    part: RawSplit, location: str, classes: Sequence[str] | None
) -> tuple[list[str], Array]:
    """Return the distinct label names, and each example's index into them."""
    if len(part.labels) != len(part.images):
        raise DataError(
            "data.label_count_mismatch",
            location=location,
            image_count=len(part.images),
            label_count=len(part.labels),
        )
    if isinstance(part.labels, np.ndarray) and part.labels.dtype != object:
        distinct, codes = np.unique(part.labels, return_inverse=True)
        values = distinct.tolist()
    else:
        seen: dict[Any, int] = {}
        codes = np.array([seen.setdefault(label, len(seen)) for label in part.labels])
        values = list(seen)
    for value in values:
        if value is None or (isinstance(value, float) and not value.is_integer()):
            raise DataError("data.invalid_label", location=location, value=value)
    if classes is None or any(isinstance(value, str) for value in values):
        names = [normalize_class_name(value) for value in values]
        unknown = set() if classes is None else set(names) - set(map(normalize_class_name, classes))
        if unknown:
            raise DataError(
                "data.labels_not_in_classes",
                location=location,
                labels=format_names(sorted(unknown)),
            )
        return names, codes
    if not 0 <= min(values) <= max(values) < len(classes):
        raise DataError(
            "data.labels_out_of_range",
            location=location,
            limit=len(classes) - 1,
            low=min(values),
            high=max(values),
        )
    return [normalize_class_name(classes[int(value)]) for value in values], codes


def assign_split_roles[T](by_split: dict[str, T]) -> dict[str, T]:
    """Promote splits to fill missing roles: without "test", "validation" becomes "test"."""
    roles = ("train", "test", "validation")
    return dict(zip(roles, (by_split[name] for name in roles if name in by_split), strict=False))


def infer_split(path: str) -> str | None:
    """Return the split that the last split word in `path` names, as in `data/mnist_test.csv`."""
    words = _SPLIT_WORD.findall(path.lower())
    return SPLIT_NAMES[words[-1]] if words else None


def normalize_class_name(label: Any) -> str:
    """Convert a label to normalized text. The float 7.0 becomes "7"."""
    if isinstance(label, bytes):
        label = label.decode(errors="replace")
    if isinstance(label, float):
        return f"{label:.15g}"
    # Undecodable bytes in a file name arrive as lone surrogates, which no file can store.
    text = str(label).encode(errors="backslashreplace").decode()
    return normalize_text(text)


def shorten_digit_name(name: str) -> str:
    """Convert torchvision's name for a digit, such as "0 - zero", to the digit."""
    return name[0] if name in _LONG_DIGIT_NAMES else name


def sort_classes(names: Iterable[str]) -> list[str]:
    """Sort names numerically if all are integers, and otherwise as text."""
    ordered = sorted(names)
    are_numbers = all(re.fullmatch(r"-?[0-9]{1,18}", name) for name in ordered)
    return sorted(ordered, key=int) if are_numbers else ordered


def concatenate_splits(splits: Sequence[Split]) -> Split:
    """Concatenate the images, labels and traits of preprocessed `splits`."""
    traits = [split.traits for split in splits if split.traits is not None]
    return Split(
        np.concatenate([split.array for split in splits]),
        np.concatenate([split.labels for split in splits]),
        traits=np.concatenate(traits) if traits else None,
    )


def report_unreadable(problems: Sequence[str], count: int) -> None:
    """Log each unreadable image, and raise an error if all `count` images are unreadable."""
    if len(problems) == count:
        raise DataError("data.no_readable_images", count=count, problem=problems[0])
    for problem in problems:
        log.warning(Message("data.unreadable_image", problem=problem))
    if problems:
        log.warning(Message("data.skipped_unreadable_images", count=len(problems), total=count))


def expand_pages(part: RawSplit) -> RawSplit:
    """Replace each multi-page file of a split with one image for each page."""
    pages = [
        (page, label, page_name)
        for file, label, name in zip(part.images, part.labels, part.names or (), strict=True)
        for page_name, page in split_named_pages(name, file)
    ]
    images, labels, names = map(list, zip(*pages, strict=True))
    return RawSplit(images, labels, names)


def has_index_labels(dataset: Dataset, parts: dict[str, RawSplit]) -> bool:
    """Whether the raw labels in `parts` already equal the class indices of `dataset`."""
    return all(
        np.array_equal(part.labels, dataset.splits[role].labels)
        for role, part in assign_split_roles(parts).items()
    )
