"""The roles of directory levels: wrappers, splits such as `train_set`, batches and classes."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Collection
from typing import NamedTuple

from inkfit.data.archives import FileEntry
from inkfit.data.dataset import SPLIT_NAMES, infer_split
from inkfit.data.formats.file_names import DELIMITER, describe_labels_choice
from inkfit.errors import DataError, format_names
from inkfit.i18n import Message

log = logging.getLogger("inkfit")


_SPLITS_BY_WORD = SPLIT_NAMES | dict.fromkeys(
    ("dev", "eval", "evaluation", "holdout"), "validation"
)
_SPLIT_WORD = "|".join(sorted(_SPLITS_BY_WORD, key=len, reverse=True))

_GENERIC_WORDS = (
    r"(?:[\W\d_]|(?:set|data|image|img|picture|pic|photo|file|sample|example|split|folder|dir)s?"
    "|용|데이터|셋|세트|이미지|사진|그림|자료|폴더)*"
)

_PLAIN_NAME = re.compile(f"{_GENERIC_WORDS}({_SPLIT_WORD}){_GENERIC_WORDS}")
_WORD_IN_NAME = re.compile(f"(?<![a-z])({_SPLIT_WORD})(?![a-z])")

# Directory names that identify a writer, batch or date rather than a class.
_BATCH_NAME = re.compile(
    r"(writer|author|user|person|student|subject|participant|batch|session|scan|part|shard|fold"
    r"|set|round|take|day|week|page|hsf|images?|작성자|필기자|사용자|참가자|학생|사람|배치|회차)"
    r"([\W_].*|\d+|[a-z])|w\d+|\d+(차|회차|일차|주차)|20\d\d\W?[01]\d\W?[0-3]\d(\D.*)?",
    re.IGNORECASE,
)


class ImagePath(NamedTuple):
    """An image file, with the directories in its path that are neither wrappers nor splits."""

    directories: list[str]
    entry: FileEntry
    split: str = "train"


def parse_image_paths(
    entries: list[FileEntry], location: str, is_level_specified: bool
) -> list[ImagePath]:
    """Assign each image to a split, and remove wrapper and split directories from its path."""
    images = _strip_wrapper_directories(
        [ImagePath(entry.name.split("/")[:-1], entry) for entry in entries]
    )
    level, splits = 0, _find_top_level_splits(images, location, is_level_specified)
    max_depth = max(len(image.directories) for image in images)
    while not splits and (level := level + 1) < max_depth:
        names = get_directory_names(images, level)
        level_splits = find_split_directories(names)
        if len(level_splits) == len(names) and len(set(level_splits.values())) > 1:
            splits = level_splits
    if not splits:
        return images
    # cat_train and dog_train name both a class and a split.
    remainders = {name: strip_split_name(name) for name in splits}
    splits_name_classes = 1 < len(set(remainders.values())) < len(splits) and all(
        remainders.values()
    )
    # Beside test/cat/ and with no train/, the directory cat/ holds training images.
    outer_classes = (
        set() if "train" in splits.values() else get_directory_names(images, 0) - splits.keys()
    )
    has_outer_classes = level == 0 and _has_class_subdirectory(images, splits, outer_classes)
    kept: list[ImagePath] = []
    skipped: list[ImagePath] = []
    for image in images:
        outer, inner = image.directories[:level], image.directories[level:]
        if not inner or inner[0] not in splits:
            (kept if inner and has_outer_classes else skipped).append(image)
            continue
        name = inner.pop(0)
        if len(inner) > 1 and inner[0] == name:  # unzipping makes seg_train/seg_train/
            inner.pop(0)
        if splits_name_classes:
            outer.append(remainders[name])
        kept.append(ImagePath(outer + inner, image.entry, splits[name]))
    warn_skipped_images("data.images_outside_splits", skipped)
    return kept


def _strip_wrapper_directories(images: list[ImagePath]) -> list[ImagePath]:
    """Remove the directories that enclose all the data, skipping any image outside them."""
    while len(get_directory_names(images, 0)) == 1:
        root_images = [image for image in images if not image.directories]
        if 4 * len(root_images) > len(images) and not get_directory_names(images, 1):
            break
        warn_skipped_images("data.images_outside_classes", root_images)
        images = [
            ImagePath(image.directories[1:], image.entry) for image in images if image.directories
        ]
    return images


def _find_top_level_splits(
    images: list[ImagePath], location: str, is_level_specified: bool
) -> dict[str, str]:
    """Find the top-level split directories. Next to `car` and `plane`, `train` is a class."""
    inner: dict[str, set[str]] = defaultdict(set)
    for image in images:
        if image.directories:
            inner[image.directories[0]].update(image.directories[1:2])
    splits = find_split_directories(inner)
    others = inner.keys() - splits.keys()
    if not others:
        # `test1` and `test2` alone are two classes or two batches, not one split.
        return splits if len(splits) == 1 or len(set(splits.values())) > 1 else {}
    subdirectories = {name for directory in splits for name in inner[directory]}
    if not subdirectories or all(map(infer_split, subdirectories)) or are_batches(subdirectories):
        return {}
    if len(set(splits.values())) > 1 or (
        "train" not in splits.values() and subdirectories & others
    ):
        return splits
    if is_level_specified or len(subdirectories) == 1:
        return {}
    split_image_count = sum(bool(p.directories) and p.directories[0] in splits for p in images)
    if split_image_count > 0.75 * len(images) or not any(inner[name] for name in others):
        return splits
    raise DataError(
        "data.ambiguous_split_directory",
        location=location,
        names=format_names(splits),
        classes=format_names(sorted(others), 3),
    )


def _has_class_subdirectory(
    images: list[ImagePath], splits: Collection[str], classes: set[str]
) -> bool:
    """Whether one of the top-level `splits` has a subdirectory named in `classes`."""
    return any(
        p.directories[0] in splits and p.directories[1] in classes
        for p in images
        if p.directories[1:]
    )


def infer_class_level(images: list[ImagePath], location: str) -> int | None:
    """Return the zero-based directory level of the classes, or None if no level varies."""
    depths = sorted(len(image.directories) for image in images)
    # A level that few images have is an incidental subdirectory, unless it is the only level.
    depth = max(1, depths[len(depths) // 2])
    names = {level: get_directory_names(images, level) for level in range(depth)}
    varying = [level for level in names if len(names[level]) > 1]
    if len(varying) < 2:
        return varying[0] if varying else None
    first, *deeper = [level for level in varying if not are_batches(names[level])] or varying
    # cat/tabby and dog/pug are subclasses, but ann/cat and bob/cat are ambiguous.
    candidates = [first, *(level for level in deeper if _has_recurring_names(images, level, first))]
    digits = [level for level in candidates if names[level] >= set("0123456789")]
    if len(candidates) > 1 and len(digits) != 1:
        choices = [
            describe_labels_choice(f"folder:{level + 1}", names[level]) for level in candidates
        ]
        raise DataError("data.ambiguous_class_level", location=location, choices=choices)
    level = digits[0] if digits else first
    log.info(
        Message("data.class_level", names=format_names(sorted(names[level]), 3), level=level + 1)
    )
    return level


def _has_recurring_names(images: list[ImagePath], level: int, outer: int) -> bool:
    """Whether many directory names at `level` occur under several parents at `outer`."""
    pairs = {
        (p.directories[outer], p.directories[level]) for p in images if len(p.directories) > level
    }
    parents = Counter(name for _, name in pairs)
    return sum(count for count in parents.values() if count > 1) >= len(pairs) / 4


def parse_split_directory(name: str) -> str | None:
    """Return the split that the entire `name` denotes: `Training Data` does, `test tube` not."""
    match = _PLAIN_NAME.fullmatch(name.lower())
    return _SPLITS_BY_WORD[match[1]] if match else None


def strip_split_name(name: str) -> str:
    """Remove the split word from `name`: `cat_train` becomes `cat`."""
    if parse_split_directory(name):
        return ""
    word = _WORD_IN_NAME.pattern
    return re.sub(f"^{word}{DELIMITER}|{DELIMITER}{word}$|{word}", "", name, count=1, flags=re.I)


def find_split_directories(names: Collection[str]) -> dict[str, str]:
    """Map the names of the split directories among sibling directories to their splits."""
    splits = {name: split for name in names if (split := parse_split_directory(name))}
    # `seg_train` and `seg_test` are splits too, as they differ in nothing else.
    families: dict[str, dict[str, str]] = {}
    for name in names:
        words = re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()
        if match := _WORD_IN_NAME.search(words):
            remainder = re.sub(r"[\W\d_]", "", words[: match.start()] + words[match.end() :])
            families.setdefault(remainder, {})[name] = _SPLITS_BY_WORD[match[1]]
    for family in families.values():
        if len(set(family.values())) > 1:
            splits |= family
    return splits


def are_batches(names: Collection[str]) -> bool:
    """Whether all `names` are like `writer1`, `batch_a` or a date."""
    return all(map(_BATCH_NAME.fullmatch, names))


def warn_skipped_images(code: str, skipped: list[ImagePath]) -> None:
    if skipped:
        log.warning(Message(code, names=format_names((image.entry.name for image in skipped), 3)))


def get_directory_names(images: list[ImagePath], level: int) -> set[str]:
    return {image.directories[level] for image in images if len(image.directories) > level}
