"""The metadata stored in a model file: its classes, preprocessing and recipe."""

import json
import math
from dataclasses import dataclass
from typing import Any

from inkfit import limits
from inkfit.errors import ModelError
from inkfit.imaging.transforms import TRANSFORMS_BY_METHOD, Transform
from inkfit.inference.migrations import FORMAT_VERSION, migrate_metadata, parse_versioned_json

METADATA_KEY = "inkfit"


@dataclass(frozen=True)
class ModelMetadata:
    classes: tuple[str, ...]
    transform: Transform
    unsure_below: float
    recipe: dict[str, Any]
    features: tuple[str, ...] = ()  # the column headings of a tabular model's training data
    detects_blank: bool = True  # False if uniform images are examples of a class

    def to_json(self) -> str:
        stored = vars(self) | {"preparation": self.transform.to_metadata()}
        del stored["transform"]
        return json.dumps({"format": FORMAT_VERSION, **stored}, ensure_ascii=False)

    @classmethod
    def from_json(cls, text: str, location: str) -> "ModelMetadata":
        stored = parse_versioned_json(text, location)
        try:
            stored = migrate_metadata(stored)
            parameters = stored["preparation"]
            transform = TRANSFORMS_BY_METHOD[parameters["method"]].from_metadata(parameters)
            if min(transform.shape) < 1 or math.prod(transform.shape) > limits.MAX_IMAGE_PIXELS:
                raise ValueError(parameters)
            classes, features = (tuple(map(str, stored[key])) for key in ("classes", "features"))
            threshold, recipe = float(stored["unsure_below"]), dict(stored["recipe"])
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise ModelError(
                "inference.metadata_corrupt", path=location, cause=repr(error)
            ) from error
        return cls(classes, transform, threshold, recipe, features, bool(stored["detects_blank"]))
