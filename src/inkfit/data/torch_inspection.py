"""What a torch Dataset's attributes reveal: its determinism, `Normalize` and class names.

Types are identified by module and name, so that neither torch nor torchvision is imported.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from inkfit.data.dataset import shorten_digit_name
from inkfit.data.normalization import Normalization
from inkfit.errors import DataError
from inkfit.imaging.ops import as_array

# Of torchvision.transforms and its v2. GaussianBlur is absent because it samples its sigma.
_TENSOR_CONVERSIONS = frozenset({"PILToTensor", "ToImage", "ToTensor"})
_PER_PIXEL_TRANSFORMS = _TENSOR_CONVERSIONS | {
    "ConvertImageDtype", "Grayscale", "Identity", "Normalize", "RGB", "ToDtype", "ToPureTensor",
}  # fmt: skip
_DETERMINISTIC_TRANSFORMS = _PER_PIXEL_TRANSFORMS | {
    "CenterCrop", "ImageClassification", "LinearTransformation", "Pad", "Resize", "ToPILImage",
}  # fmt: skip
_DETERMINISTIC_DATASET_MODULES = ("torch.utils.data.dataset", "torchvision.datasets.")


def is_torch_instance(data: Any, *kinds: str) -> bool:
    """Like `isinstance` for classes in torch.utils.data."""
    return any(
        base.__module__.startswith("torch.utils.data") and base.__name__ in kinds
        for base in type(data).__mro__
    )


def is_deterministic(dataset: Any) -> bool:
    """Whether `dataset[i]` is known to return the same item every time."""
    if type(dataset) in (list, tuple):
        return True
    functions = type(dataset).__getitem__, getattr(dataset, "loader", type(dataset).__getitem__)
    modules = (getattr(function, "__module__", None) or "" for function in functions)
    steps = _list_steps(dataset, "transform") + _list_steps(dataset, "target_transform")
    return (
        all(module.startswith(_DETERMINISTIC_DATASET_MODULES) for module in modules)
        and all(_get_transform_name(step) in _DETERMINISTIC_TRANSFORMS for step in steps)
        and all(map(is_deterministic, _list_children(dataset)))
    )


def split_transform(dataset: Any) -> tuple[list[Any], list[Any]] | None:
    """The steps on a PIL image, and those from its conversion to a tensor onwards.

    Returns None unless each of the latter maps every pixel independently.
    """
    steps = _list_steps(dataset, "transform")
    names = list(map(_get_transform_name, steps))
    index = next((i for i, name in enumerate(names) if name in _TENSOR_CONVERSIONS), None)
    if index is None or not _PER_PIXEL_TRANSFORMS.issuperset(names[index:]):
        return None
    return steps[:index], steps[index:]


def find_declared_normalizations(dataset: Any) -> list[Normalization]:
    """The map that the `Normalize` steps declare, for inputs in 0..1 and in 0..255, if any."""
    declared = set(map(_compose_normalizations, _iterate_pipelines(dataset))) - {None}
    candidates = [found.scale_by(scale) for scale in (255, 1) for found in declared if found]
    if len(declared) > 1 and is_torch_instance(_unwrap_subsets(dataset), "ConcatDataset"):
        raise DataError("data.mixed_normalizations", first=candidates[0], second=candidates[1])
    return sorted(candidates, key=lambda candidate: (-max(candidate.std), candidate.mean))


def find_class_names(dataset: Any) -> list[str] | None:
    """The name of each label from 0, if the Dataset, or all that it wraps, state them."""
    classes = getattr(dataset, "classes", None)
    if not isinstance(classes, list | tuple | np.ndarray):
        first, *others = [find_class_names(child) for child in _list_children(dataset)] or [None]
        return first if all(names == first for names in others) else None
    names = [shorten_digit_name(str(name)) for name in classes]
    if (transform := getattr(dataset, "target_transform", None)) is None:
        return names
    # A name follows its label through the transform, unless several classes share a label.
    names_by_label: dict[int, list[str]] = {}
    for index, name in enumerate(names):
        with suppress(LookupError, TypeError, ValueError):  # it may cover only a subset's labels
            label = as_array(transform(index))
            key = int(label.argmax() if label.size > 1 else label.item())
            names_by_label.setdefault(key, []).append(name)
    groups = [names_by_label.get(label, []) for label in range(max(names_by_label, default=-1) + 1)]
    return [g[0] for g in groups] if groups and all(len(g) == 1 for g in groups) else None


def _unwrap_subsets(dataset: Any) -> Any:
    return _unwrap_subsets(dataset.dataset) if is_torch_instance(dataset, "Subset") else dataset


def _list_children(dataset: Any) -> list[Any]:
    """The data sets that a Subset, a ConcatDataset, a DataLoader or a user's wrapper reads."""
    if is_torch_instance(dataset, "Subset", "DataLoader"):
        return [dataset.dataset]
    if is_torch_instance(dataset, "ConcatDataset", "StackDataset"):
        return list(dataset.datasets)
    attributes = getattr(dataset, "__dict__", {}).values()
    return [value for value in attributes if is_torch_instance(value, "Dataset")]


def _iterate_pipelines(dataset: Any) -> Iterator[list[Any]]:
    """Yield the image transforms from each innermost data set outwards."""
    # A user's class may give its transform any name.
    names = ["transform"] if hasattr(dataset, "transform") else getattr(dataset, "__dict__", ())
    steps = [step for name in names for step in _list_steps(dataset, name)]
    inner = [p for child in _list_children(dataset) for p in _iterate_pipelines(child)]
    for pipeline in inner or [[]]:
        yield pipeline + steps


def _list_steps(dataset: Any, attribute: str) -> list[Any]:
    return _flatten_transform(getattr(dataset, attribute, None))


def _flatten_transform(transform: Any) -> list[Any]:
    kind = type(transform)
    if _get_transform_name(transform) == "Compose":
        transform = transform.transforms
    elif not (kind.__module__.startswith("torch.nn") and kind.__name__ == "Sequential"):
        return [] if transform is None else [transform]
    return [step for child in transform for step in _flatten_transform(child)]


def _get_transform_name(transform: Any) -> str | None:
    """The class name of one of torchvision's own transforms. A subclass may behave differently."""
    kind = type(transform)
    return kind.__name__ if kind.__module__.startswith("torchvision.transforms") else None


def _compose_normalizations(pipeline: list[Any]) -> Normalization | None:
    # ImageClassification is the type of a pretrained model's `weights.transforms()`.
    steps = [s for s in pipeline if _get_transform_name(s) in ("Normalize", "ImageClassification")]
    mean, std = np.zeros(1), np.ones(1)
    for step in steps:
        mean, std = mean + std * as_array(step.mean).ravel(), std * as_array(step.std).ravel()
    return Normalization.from_arrays(mean, std) if steps else None
