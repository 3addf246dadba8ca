"""Explaining one prediction from the model file alone: occlusion saliency and feature maps.

Occlusion (Zeiler and Fergus, 2014) needs only forward passes, so it needs neither torch nor the
network's source.
"""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import numpy as np
import onnx
from onnx import helper

from inkfit.errors import ImageError, ModelError
from inkfit.imaging.decode import ImageLike
from inkfit.imaging.onnx_builder import iterate_nodes
from inkfit.imaging.ops import Array
from inkfit.imaging.parallel import create_session, map_parallel
from inkfit.imaging.traits import pack_traits
from inkfit.inference.inputs import convert_to_batch, unflatten_images
from inkfit.inference.model import Model, Prediction
from inkfit.io import StrPath

# The side of the occlusion grid, by a bound on the cost of one forward pass: the model file's
# bytes times the input's pixels. They take 169, 49 and 9 passes; the last is DINOv2's.
_GRID_SIZES = {2e10: 14, 3e11: 8, math.inf: 4}
_MAX_BATCH_SIZE = 32  # so that a small network's passes are spread over the cores too


@dataclass(frozen=True, eq=False)
class Explanation:
    """Which pixels decided a prediction, and what each convolution computed."""

    prediction: Prediction
    # (H, W): the decrease in the predicted class's log-odds when the pixel's region is occluded.
    saliency: Array = field(repr=False)
    # (channels, H, W) for each convolution in order of execution, before its activation.
    feature_maps: tuple[Array, ...] = field(repr=False)

    @property
    def image(self) -> Array:
        """The preprocessed image that `saliency` is aligned with: uint8 (H, W, C)."""
        return self.prediction.seen

    def _repr_html_(self) -> str:
        from inkfit.report.notebook import render_explanation_html

        return render_explanation_html(self)


def explain_prediction(model: StrPath | Model, image: ImageLike) -> Explanation:
    """Classify one image, and compute its saliency and each convolution's feature maps."""
    if isinstance(model, str | os.PathLike):
        model = Model(model)
    elif not isinstance(model, Model):
        raise ModelError("inference.explain.invalid_model", type=type(model).__name__)
    check_explainable(model)
    image = _select_single_image(model, image)
    prediction = model.predict(image)
    assert isinstance(prediction, Prediction)
    if prediction.label is None:
        raise ImageError("inference.explain.blank_image")

    has_traits = model.metadata.transform.has_traits
    network = _Network(model, model.run_image(image).traits if has_traits else None)
    logits, *outputs = network.run(prediction.seen[None], ["logits", *network.convolution_outputs])
    # A 1-D convolution's maps have one row, and a 3-D one's slices are stacked vertically.
    feature_maps = tuple(x[0].reshape(x.shape[1], -1, x.shape[-1]) for x in outputs)
    saliency = _compute_saliency(network, prediction.seen, logits, int(prediction.scores.argmax()))
    return Explanation(prediction, saliency, feature_maps)


def check_explainable(model: Model) -> None:
    model.check_has_model_file()
    if not model.metadata.transform.takes_images:
        raise ModelError("inference.explain.tabular_model", path=model.path)


def _select_single_image(model: Model, image: ImageLike) -> ImageLike:
    """`image` itself, or the only image of a batch, such as a tensor of (1, C, H, W)."""
    image = unflatten_images(image, model.metadata.transform)
    batch = convert_to_batch(image, model.metadata.transform)
    if batch is not None and len(batch) != 1:
        raise ImageError("inference.explain.batch_input", count=len(batch))
    return image if batch is None else batch[0]


class _Network:
    """The part of a model file between its preprocessing and its logits."""

    def __init__(self, model: Model, traits: Array | None) -> None:
        runtime, transform = model.runtime, model.metadata.transform
        proto = onnx.load_from_string(runtime.content)
        graph, self._traits = proto.graph, traits
        producers = {name: node for node in graph.node for name in node.output}
        self._input_name = "input"
        if runtime.has_preprocessing:  # `prepared` is Identity(Cast(the network's input))
            self._input_name = producers[producers["prepared"].input[0]].input[0]
        _remove_unused_nodes(graph, self._input_name, "logits")

        names = [node.output[0] for node in graph.node if node.op_type in ("Conv", "ConvTranspose")]
        # Test-time augmentation repeats the network for each view, the unshifted one first.
        self.convolution_outputs = names[: len(names) // model.metadata.recipe.get("views", 1)]
        del graph.input[:], graph.output[:], graph.value_info[:]
        shape: tuple[str | int, ...] = ("batch", *transform.packed_shape)
        graph.input.append(
            helper.make_tensor_value_info(self._input_name, onnx.TensorProto.FLOAT, shape)
        )
        for name in ("logits", *self.convolution_outputs):
            graph.output.add(name=name)
        self._session = create_session(proto.SerializeToString())

        cost = len(runtime.content) * math.prod(transform.shape[:2])
        self.grid_size = next(size for limit, size in _GRID_SIZES.items() if cost < limit)
        self.batch_size = min(runtime.batch_size, _MAX_BATCH_SIZE)

    def run(self, images: Array, output_names: list[str]) -> Any:
        """Compute the named outputs for preprocessed `images`, (N, H, W, C)."""
        if self._traits is not None:  # every variant of the image keeps the original's traits
            images = pack_traits(images, self._traits)
        inputs = images.transpose(0, 3, 1, 2).astype(np.float32, "C")
        return self._session.run(output_names, {self._input_name: inputs})


def _remove_unused_nodes(graph: onnx.GraphProto, input_name: str, output_name: str) -> None:
    """Keep only the nodes that compute `output_name` from `input_name`.

    `onnx.utils.Extractor` would need the inferred shape of both.
    """
    required = {output_name}
    for index in reversed(range(len(graph.node))):  # the nodes are in topological order
        node = graph.node[index]
        if input_name in node.output or required.isdisjoint(node.output):
            del graph.node[index]
        else:
            required.update(filter(None, _iterate_input_names(node)))  # "" is an omitted input


def _iterate_input_names(node: onnx.NodeProto) -> Iterator[str]:
    """The node's inputs, including those that the body of an If or a Loop captures."""
    yield from node.input
    for attribute in node.attribute:
        for inner_node in iterate_nodes(attribute.g):
            yield from inner_node.input


def _compute_saliency(network: _Network, image: Array, logits: Array, class_index: int) -> Array:
    """Each pixel's mean decrease in log-odds, over the occluding windows that contain it."""
    # The border's median is the background: black for ink, and a neutral colour for a photo.
    background = np.median(np.concatenate([*image[[0, -1]], *image.swapaxes(0, 1)[[0, -1]]]), 0)
    background = background.astype(image.dtype)
    all_windows = list(product(*(_list_spans(n, network.grid_size) for n in image.shape[:2])))
    windows = [window for window in all_windows if (image[window] != background).any()]

    def score_batch(start: int) -> Array:
        batch = windows[start : start + network.batch_size]
        images = np.repeat(image[None], len(batch), axis=0)
        for occluded, window in zip(images, batch, strict=True):
            occluded[window] = background
        return _compute_log_odds(network.run(images, ["logits"])[0], class_index)

    batches = map_parallel(score_batch, range(0, len(windows), network.batch_size))
    scores = [score for batch in batches for score in batch]
    (original_score,) = _compute_log_odds(logits, class_index)
    totals, counts = np.zeros((2, *image.shape[:2]), np.float32)
    for window, score in zip(windows, scores, strict=True):
        totals[window] += original_score - score
    for window in all_windows:
        counts[window] += 1
    saliency: Array = totals / counts
    return saliency


def _list_spans(length: int, cell_count: int) -> list[slice]:
    """Divide an axis into cells, and return the span of each two adjacent ones."""
    edges = np.linspace(0, length, max(min(cell_count, length), 2) + 1).round().astype(int).tolist()
    return list(map(slice, edges, edges[2:]))


def _compute_log_odds(logits: Array, class_index: int) -> Array:
    """log(p / (1 - p)), which unlike a probability still changes for a confident prediction."""
    others = np.delete(logits, class_index, axis=1)
    log_odds: Array = logits[:, class_index] - np.logaddexp.reduce(others, axis=1)
    return log_odds
