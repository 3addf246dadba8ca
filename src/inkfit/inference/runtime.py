"""Loading, validating and running a model file on onnxruntime."""

import math
import os
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from inkfit import limits
from inkfit.errors import ModelError
from inkfit.imaging.ops import Array
from inkfit.imaging.parallel import create_session
from inkfit.inference.metadata import METADATA_KEY, ModelMetadata
from inkfit.inference.migrations import has_preprocessing_graph, run_bare_network
from inkfit.io import StrPath, expand_path

MODEL_FILE = "model.onnx"
DIGITS_NAME = "digits"
DIGITS_FILE = Path(__file__).parent / "digits.onnx"

_MAX_BATCH_INPUTS = 1 << 17  # values; small enough for a batch's activations to stay in cache
_MAX_BATCH_OUTPUTS = 1 << 20  # with thousands of classes, the outputs outweigh the inputs


class ModelOutputs(NamedTuple):
    probabilities: Array  # (N, classes)
    logits: Array  # (N, classes)
    blank: Array  # (N,)
    prepared: Array  # (N, *transform.shape): the network's input
    traits: Array | None = None  # (N, TRAIT_BYTES)


def resolve_model_path(name: StrPath) -> Path:
    """Return the model file for a run directory, a file path, or the bundled model's name."""
    path = expand_path(name)
    if os.fspath(name) == DIGITS_NAME and not path.exists():
        return DIGITS_FILE
    return path / MODEL_FILE if path.is_dir() else path


class OnnxRuntime:
    """An inference session, with the content and the metadata of its model file."""

    def __init__(self, path: Path) -> None:
        self.content = _read_model_file(path)
        self._session, self.metadata = _open_session(self.content, str(path))
        # False for tabular models, which need none, and for image models of an old format.
        self.has_preprocessing = has_preprocessing_graph(self._session)
        input_limit = _MAX_BATCH_INPUTS // math.prod(self.metadata.transform.shape)
        output_limit = _MAX_BATCH_OUTPUTS // len(self.metadata.classes)
        self.batch_size = max(min(input_limit, output_limit, 1024), 1)

    def run(self, pixels: Array) -> ModelOutputs:
        """Run the model on a batch of arrays from the transform's `load_pixels`."""
        transform = self.metadata.transform
        if not self.has_preprocessing:
            return ModelOutputs(*run_bare_network(self._session, transform, pixels))
        inputs = {"input": transform.to_channels_first(pixels).astype(np.float32, "C")}
        names = ["probabilities", "logits", "blank", "prepared"]
        probabilities, logits, blank, packed = self._session.run(names, inputs)
        prepared, traits = transform.unpack(packed.transpose(0, 2, 3, 1))
        return ModelOutputs(probabilities, logits, blank, prepared, traits)


def _read_model_file(path: Path) -> bytes:
    if not path.is_file():
        if path.name == MODEL_FILE and path.with_name("recipe.toml").exists():
            raise ModelError("inference.model_unfinished", path=path)
        raise ModelError("inference.model_missing", path=path, bundled=DIGITS_NAME)
    if path.stat().st_size > limits.MAX_MODEL_BYTES:
        raise ModelError("inference.model_too_large", path=path, limit=limits.MAX_MODEL_BYTES)
    return path.read_bytes()


@lru_cache(maxsize=1)  # fine-tuning opens its starting model three times
def _open_session(content: bytes, location: str) -> tuple[Any, ModelMetadata]:
    try:
        session = create_session(content)
    except Exception as error:  # onnxruntime's errors share no narrower base class
        raise ModelError("inference.invalid_onnx", path=location) from error
    stored = session.get_modelmeta().custom_metadata_map.get(METADATA_KEY)
    if stored is None:
        raise ModelError("inference.metadata_missing", path=location)
    metadata = ModelMetadata.from_json(stored, location)
    shapes = {node.name: node.shape[1:] for node in [*session.get_inputs(), *session.get_outputs()]}
    input_shape, output_shape = list(metadata.transform.packed_shape), [len(metadata.classes)]
    if shapes.get("prepared", shapes.get("input")) != input_shape or any(
        shapes.get(name) != output_shape for name in ("probabilities", "logits")
    ):
        raise ModelError("inference.metadata_mismatch", path=location)
    return session, metadata
