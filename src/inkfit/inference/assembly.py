"""Assembling a model file from the preprocessing graph, the network and the label lookup."""

import numpy as np
import onnx

from inkfit.imaging.onnx_builder import (
    BOOL,
    BYTE,
    FLOAT,
    OPSET,
    TEXT,
    Value,
    build_model,
    inline_model,
    op,
    upgrade_opset,
)
from inkfit.imaging.transforms import DYNAMIC_IMAGE_SHAPE, MIN_CONTRAST
from inkfit.inference.metadata import METADATA_KEY, ModelMetadata
from inkfit.inference.runtime import OnnxRuntime


def assemble_model(
    network: bytes, metadata: ModelMetadata, opset: int = OPSET, backbone: bytes | None = None
) -> bytes:
    """Wrap `network`, an ONNX model from preprocessed inputs to probabilities and logits.

    With `backbone`, another ONNX model, `network` takes its output instead.
    """
    transform, class_count = metadata.transform, len(metadata.classes)

    def build_outputs(inputs: Value) -> list[Value]:
        prepared = transform.build_graph(inputs)
        features = inline_model(backbone, prepared) if backbone else [prepared]
        probabilities, logits = inline_model(network, *features)
        confidence = op.ReduceMax(probabilities, axes=[1], keepdims=0)
        top_class, unsure = (
            op.ArgMax(probabilities, axis=1, keepdims=0),
            confidence < metadata.unsure_below,
        )
        names = np.array([*metadata.classes, ""], object)
        if not transform.takes_images:
            return [probabilities, logits, op.Gather(names, top_class), confidence < 0, unsure]
        contrast = prepared.max(2, 3) - op.ReduceMin(prepared, axes=[2, 3])
        min_contrast = MIN_CONTRAST if metadata.detects_blank else 0
        blank = op.ReduceMax(contrast, axes=[1, 2, 3], keepdims=0) < min_contrast
        label = op.Gather(names, op.Where(blank, class_count, top_class))
        return [probabilities, logits, label, blank, unsure | blank, op.Cast(prepared, to=BYTE)]

    outputs: dict[str, tuple[int, tuple[int | str, ...]]] = {
        "probabilities": (FLOAT, ("batch", class_count)),
        "logits": (FLOAT, ("batch", class_count)),
        "label": (TEXT, ("batch",)),
        "blank": (BOOL, ("batch",)),
        "unsure": (BOOL, ("batch",)),
    }
    shape: tuple[int | str, ...] = ("batch", *transform.packed_shape)
    if transform.takes_images:
        outputs["prepared"], shape = (BYTE, shape), DYNAMIC_IMAGE_SHAPE
    model = build_model(build_outputs, shape, outputs)
    if opset != OPSET:
        upgrade_opset(model)
    onnx.helper.set_model_props(model, {METADATA_KEY: metadata.to_json()})
    content: bytes = model.SerializeToString()
    return content


def build_published_model(runtime: OnnxRuntime) -> bytes:
    """Return an image model that includes its preprocessing, whatever its stored format."""
    if runtime.has_preprocessing:
        return runtime.content
    return assemble_model(runtime.content, runtime.metadata)
