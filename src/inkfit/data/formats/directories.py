"""Images labelled by their directories or file names, and Teachable Machine projects."""

import logging
import os
import posixpath
import re
import zipfile
from collections import Counter, defaultdict
from functools import lru_cache
from itertools import compress
from typing import NamedTuple
from urllib.parse import unquote

from inkfit.data.archives import FileEntry, detect_zip_encoding, is_system_file
from inkfit.data.dataset import (
    Dataset,
    RawSplit,
    assemble_dataset,
    expand_pages,
    normalize_class_name,
)
from inkfit.data.formats.directory_layout import (
    ImagePath,
    are_batches,
    get_directory_names,
    infer_class_level,
    parse_image_paths,
    parse_split_directory,
    warn_skipped_images,
)
from inkfit.data.formats.file_names import (
    create_name_part,
    infer_label_part,
    infer_sheet_labels,
    strip_copy_suffix,
)
from inkfit.data.formats.label_list import are_images_the_dataset
from inkfit.data.formats.sheets import are_sheets, cut_sheets, find_repeated_symbols, is_sheet
from inkfit.data.formats.source import DataSource, LabelsFrom, get_part
from inkfit.errors import DataError, format_names
from inkfit.i18n import Message
from inkfit.inference.migrations import migrate_class_directory_name

log = logging.getLogger("inkfit")


_SAMPLED_SHEET_COUNT = 5
_SAMPLES_SUFFIX = "-samples"  # Teachable Machine downloads a class as CLASS-samples.zip
_SAMPLE_NAME = re.compile(r"(.+)-!-\d+\.\w+", re.DOTALL)


class _Labels(NamedTuple):
    labels: list[str | None]  # one for each image; None if it is unlabelled
    option: str  # the value of --labels-from that yields these labels
    are_sheets: bool = False


def read_image_directories(source: DataSource) -> Dataset | None:
    """Read image files, with labels and splits inferred from their paths."""
    entries, image_files = source.entries, source.images
    location, labels_from = source.location, source.labels_from
    has_other_data = source.tables or source.filter_by_suffix(".npz")
    if not image_files or (has_other_data and not are_images_the_dataset(source)):
        return None
    images = parse_image_paths(
        image_files, location, is_level_specified=labels_from.kind == "folder"
    )
    inferred = _infer_labels(images, location, labels_from)
    by_split: dict[str, list[tuple[FileEntry, str]]] = defaultdict(list)
    unlabelled = []
    for image, label in zip(images, inferred.labels, strict=True):
        if label is None:
            unlabelled.append(image)
        else:
            by_split[image.split].append((image.entry, label))
    are_in_names = inferred.option.startswith("name")
    warn_skipped_images(
        "data.images_without_name_label" if are_in_names else "data.images_outside_classes",
        unlabelled,
    )
    if not by_split:
        raise DataError(
            "data.labels_from_matches_nothing", location=location, option=inferred.option
        )
    files, labels = zip(*(pair for pairs in by_split.values() for pair in pairs), strict=True)
    if are_in_names:
        log.info(Message("data.labels_in_file_names", name=files[0].name, label=labels[0]))
    are_known_sheets = labels_from.sheets or inferred.are_sheets
    should_segment = are_known_sheets or (
        labels_from.kind is None and are_sheets(files, labels, location, inferred.option)
    )
    parts = {}
    for split, pairs in by_split.items():
        files, labels = zip(*pairs, strict=True)
        part = expand_pages(RawSplit(files, labels, [file.name for file in files]))
        parts[split] = cut_sheets(part, are_known_sheets) if should_segment else part
    dataset = assemble_dataset(parts, location)
    _warn_empty_directories(entries, image_files, dataset)
    return dataset if should_segment else _add_plain_reader(dataset, source, by_split)


def _add_plain_reader(
    dataset: Dataset, source: DataSource, by_split: dict[str, list[tuple[FileEntry, str]]]
) -> Dataset:
    """Record a plain reader if each split is one directory of subdirectories named as classes."""
    files = [file for pairs in by_split.values() for file, _ in pairs]
    is_zip = isinstance(files[0].handle, zipfile.ZipInfo)
    if source.children or not (is_zip or source.path.is_dir()):
        return dataset
    arguments: dict[str, tuple[str, ...]] = {}
    for split, pairs in by_split.items():
        root = posixpath.dirname(posixpath.dirname(pairs[0][0].name))
        prefix = f"{root}/" if root else ""
        if any(file.name != f"{prefix}{label}/{file.base}" for file, label in pairs):
            return dataset
        arguments[split] = (root or ".",)
    members = [entry.handle for entry in source.entries] if is_zip else []
    return dataset.with_plain_reader(
        "images",
        source.path.resolve(),
        arguments,
        suffixes=sorted({os.path.splitext(file.name)[1] for file in files}),
        is_zip=is_zip,
        encoding=detect_zip_encoding(members, source.encoding),
    )


def _warn_empty_directories(
    entries: list[FileEntry], images: list[FileEntry], dataset: Dataset
) -> None:
    """Warn about siblings of class directories that contain no image."""
    nonempty = {entry.name.rpartition("/")[0] for entry in images}
    parents = {directory.rpartition("/")[0] for directory in nonempty}
    for directory in list(nonempty):
        while directory := directory.rpartition("/")[0]:
            nonempty.add(directory)
    directories = {entry.name.rpartition("/")[0] for entry in entries} - nonempty - {""}
    empty = [
        directory
        for directory in sorted(directories)
        if directory.rpartition("/")[0] in parents
        and decode_class_directory(directory.rpartition("/")[2]) not in dataset.classes
    ]
    if empty:
        log.warning(Message("data.skipped_empty_directories", names=format_names(empty)))


def read_teachable_machine(source: DataSource) -> Dataset | None:
    """Read a Teachable Machine project file, or the directory that it was extracted to."""
    if source.labels_from.kind or source.labels_from.sheets:
        return None
    is_project = source.path.suffix.lower() == ".tm"
    samples: list[FileEntry] = []
    labels, ignored = [], []
    for image in source.images:
        # In the project file, a slash is part of the class name.
        if match := _SAMPLE_NAME.fullmatch(image.name if is_project else image.base):
            samples.append(image)
            labels.append(match[1])
        else:
            ignored.append(image.name)
    # Samples that were sorted into class or split directories are labelled by those.
    directories = {posixpath.dirname(sample.name) for sample in samples}
    projects = {posixpath.dirname(f.name) for f in source.files if f.base == "manifest.json"}
    is_extracted = directories <= projects or (len(directories) == 1 and not ignored)
    if not samples or not (is_project or is_extracted):
        return None
    if ignored:
        log.warning(
            Message("data.skipped_teachable_machine_images", names=format_names(ignored, 3))
        )
    names = [sample.name for sample in samples]
    return assemble_dataset({"train": RawSplit(samples, labels, names)}, source.location)


def find_name_labels(source: DataSource) -> set[str]:
    """Return the labels in the file names of `source`, or an empty set if there are none."""
    images = [ImagePath([], image) for image in source.images]
    try:
        inferred = _label_by_names(
            images, source.location, LabelsFrom(sheets=source.labels_from.sheets)
        )
    except DataError:
        return set()
    return set(filter(None, inferred.labels)) if inferred.option == "name" else set()


def _infer_labels(images: list[ImagePath], location: str, labels_from: LabelsFrom) -> _Labels:
    if labels_from.kind == "name":
        return _label_by_names(images, location, labels_from)
    if labels_from.number is not None:
        return _label_by_directories(images, labels_from.number, labels_from)
    level = infer_class_level(images, location)
    if level is None:
        if labels_from.kind == "folder":
            return _label_by_only_directory(images, location)
        return _label_by_names(images, location, labels_from)
    by_directory = _label_by_directories(images, level + 1, labels_from)
    directories = get_directory_names(images, level)
    if labels_from.kind == "folder":
        return by_directory
    if not are_batches(directories):
        _check_names_are_not_digit_labels(images, directories, location)
        _check_no_class_is_test_split(images, directories, location, by_directory.option)
        return by_directory
    # The directories are writers or batches. Names that differ in one number are only counters.
    stems = _get_stems(images)
    are_counters = len({re.sub(r"\d+(?=\D*$)", "", strip_copy_suffix(stem)) for stem in stems}) == 1
    if not are_counters and (part := infer_label_part(stems, location)):
        return _Labels([*map(part.extract, stems)], "name")
    log.warning(
        Message("data.batch_directories_as_classes", names=format_names(sorted(directories), 3))
    )
    return by_directory


def _label_by_directories(images: list[ImagePath], number: int, labels_from: LabelsFrom) -> _Labels:
    directories = [get_part(image.directories, number) for image in images]
    originals = {name: strip_copy_suffix(name) for name in sorted(set(filter(None, directories)))}
    are_samples = all(name.endswith(_SAMPLES_SUFFIX) for name in originals.values())
    classes: dict[str | None, str] = {}
    for name, original in originals.items():
        if are_samples:
            classes[name] = decode_class_directory(original.removesuffix(_SAMPLES_SUFFIX))
        else:
            is_copy = labels_from.kind is None and original in originals
            classes[name] = decode_class_directory(original if is_copy else name)
    for label, directory_count in Counter(classes.values()).items():
        if directory_count > 1:
            merged = [name for name in originals if classes[name] == label]
            log.warning(Message("data.merged_directories", names=format_names(merged), label=label))
    return _Labels(list(map(classes.get, directories)), f"folder:{number}")


def _label_by_only_directory(images: list[ImagePath], location: str) -> _Labels:
    """Label images of a single class, which is valid input for `evaluate`."""
    labels: list[str | None] = []
    for image in images:
        directories = [
            name for name in image.entry.name.split("/")[:-1] if not parse_split_directory(name)
        ]
        labels.append(decode_class_directory(directories[-1]) if directories else None)
    if not any(labels):
        raise DataError(
            "data.no_image_labels",
            location=location,
            names=format_names((p.entry.name for p in images), 3),
        )
    return _Labels(labels, "folder")


def _label_by_names(images: list[ImagePath], location: str, labels_from: LabelsFrom) -> _Labels:
    stems = _get_stems(images)
    if labels_from.number is not None:
        return _Labels(
            [*map(create_name_part(stems, labels_from.number).extract, stems)],
            f"name:{labels_from.number}",
        )
    # A test split is often unlabelled, so infer the pattern from the training images.
    is_train = [image.split == "train" for image in images]
    is_train = is_train if any(is_train) else [True] * len(images)
    train = list(compress(images, is_train))
    if labels_from.sheets or (labels_from.kind is None and _are_named_sheets(train)):
        are_used = [used or is_sheet(p.entry) for used, p in zip(is_train, images, strict=True)]
        names = iter(infer_sheet_labels(list(compress(stems, are_used))))
        return _Labels([next(names) if used else None for used in are_used], "name", True)
    part = infer_label_part(list(compress(stems, is_train)), location)
    if part is not None:
        labels = list(map(part.extract, stems))
        train_labels = set(compress(labels, is_train))
        splits = {
            p.split
            for p, label in zip(images, labels, strict=True)
            if label and label in train_labels
        }
        pairs = zip(images, labels, strict=True)
        return _Labels([label if p.split in splits else None for p, label in pairs], "name")
    if labels_from.kind == "name":
        return _Labels([*map(strip_copy_suffix, stems)], "name")
    return _label_by_only_directory(images, location)


def _are_named_sheets(images: list[ImagePath]) -> bool:
    """Whether images outside class directories are sheets, each named after its class."""
    sampled = [image.entry for image in images[:: -(-len(images) // _SAMPLED_SHEET_COUNT)]]
    if not any(re.search(r"\d", stem) for stem in _get_stems(images)):
        return is_sheet(sampled[0])
    # Photos and multi-part symbols also have numbered names, so require repeated symbols.
    return any(len(find_repeated_symbols(file)) for file in sampled) and is_sheet(sampled[0])


def _get_stems(images: list[ImagePath]) -> list[str]:
    return [normalize_class_name(os.path.splitext(image.entry.base)[0]) for image in images]


def _check_names_are_not_digit_labels(
    images: list[ImagePath], directories: set[str], location: str
) -> None:
    """Reject kim/7_1.png and lee/7_1.png, whose directories are probably writers, not classes."""
    leading_digits = {re.sub(r"^(\d)[_-]\d+$|.+", r"\1", stem) for stem in _get_stems(images)}
    if (
        leading_digits == set("0123456789")
        and len(directories) < 10
        and not leading_digits & directories
    ):
        raise DataError(
            "data.ambiguous_digit_names",
            location=location,
            directories=format_names(sorted(directories), 3),
        )


def _check_no_class_is_test_split(
    images: list[ImagePath], directories: set[str], location: str, option: str
) -> None:
    """Reject test/1.png beside cat/1.png, which is more often an unlabelled image than a class."""
    splits = {name: parse_split_directory(name) for name in sorted(directories)}
    if all(splits.values()) or any(image.split != "train" for image in images):
        return
    has_invalid = "invalid" in map(str.lower, directories)
    for name, split in splits.items():
        if split not in (None, "train") and not (has_invalid and name.lower() == "valid"):
            raise DataError(
                "data.ambiguous_unlabelled_split",
                location=location,
                name=name,
                split=split,
                option=option,
            )


def encode_class_directory(name: str, spell_case: bool = False) -> str:
    """Return the directory name for a class, percent-encoding what file systems disallow.

    `spell_case` also encodes letters, which keeps `A` and `a` distinct on Windows and macOS.
    """
    if spell_case:
        return "".join(
            c if c.isalnum() and c.lower() == c.upper() else "%" + c.encode().hex("%").upper()
            for c in name
        )
    escaped = _escape_reserved(name)
    if strip_copy_suffix(name) != name or name.endswith(_SAMPLES_SUFFIX):
        return re.sub(
            r"(?<=.)[ (_-]|의", _percent_encode, escaped
        )  # so that the suffix is not stripped
    return escaped


def _escape_reserved(name: str) -> str:
    escaped = re.sub(r'[\x00-\x1f/\\<>:"|?*]|%(?=[0-9A-F]{2})|^\.|\.$', _percent_encode, name)
    is_device = re.fullmatch(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", name, re.IGNORECASE)
    is_reserved = is_device or is_system_file(escaped) or parse_split_directory(name)
    return re.sub("^.", _percent_encode, escaped) if is_reserved else escaped


@lru_cache(maxsize=64)
def decode_class_directory(directory: str) -> str:
    """Return the class that a directory name encodes."""
    migrated = migrate_class_directory_name(directory)
    if migrated != directory and parse_split_directory(normalize_class_name(migrated)):
        return normalize_class_name(migrated)
    name = unquote(directory) if "%" in directory else directory
    escapes = (
        encode_class_directory(name),
        encode_class_directory(name, True),
        _escape_reserved(name),
    )
    return normalize_class_name(name if directory in escapes else directory)


def _percent_encode(match: re.Match[str]) -> str:
    return "%" + match[0].encode().hex("%").upper()
