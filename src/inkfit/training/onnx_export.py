"""Exporting a trained network as a self-contained ONNX model file."""

import copy
import io
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import PurePath

import numpy as np
import torch
from torch import Tensor, nn

from inkfit.config.schema import PATH_SETTINGS
from inkfit.data.splits import sample_per_class
from inkfit.errors import ExportError
from inkfit.i18n import Message
from inkfit.imaging.onnx_builder import DYNAMO_OPSET, OPSET, iterate_nodes
from inkfit.imaging.parallel import create_session
from inkfit.inference.assembly import assemble_model
from inkfit.inference.metadata import ModelMetadata
from inkfit.inference.metrics import compute_unsure_threshold
from inkfit.training.augment import wrap_with_tta
from inkfit.training.evaluate import compute_probabilities
from inkfit.training.inputs import BackboneFeatureCache
from inkfit.training.networks.custom import ModuleAdapter, preserve_module_state
from inkfit.training.novelty import fit_novelty_gate
from inkfit.training.onnx_tracing import INPUT_NAME, trace_module
from inkfit.training.onnx_weights import embed_tensor_names
from inkfit.training.plan import TrainingPlan
from inkfit.training.trainer import Trainer

_BLANK_SAMPLE_SIZE = 100  # images per class
_OUTPUT_NAMES = ["probabilities", "logits"]
# A trace may record its example's batch size, or the branch that its values select, as constant.
_EXAMPLE_BATCH_SIZE, _VERIFIED_BATCH_SIZES = 2, (1, 1, 1, 3, 7, 32)
_CPU_TOLERANCE, _GPU_TOLERANCE = 1e-3, 0.02  # of the largest logit; a GPU may compute in TF32


def export_onnx(trainer: Trainer) -> bytes:
    """The model file: the preprocessing graph, the network and the metadata.

    Raises `ExportError` for a custom module whose outputs no exporter reproduces.
    """
    metadata, model = build_metadata(trainer), _ExportedModel(trainer).eval()
    if isinstance(adapter := trainer.network.model, ModuleAdapter):
        if adapter.fixed_batch_size:
            raise ExportError("training.export_fixed_batch", batch_size=adapter.fixed_batch_size)
        with preserve_module_state(adapter, trainer.store.device), _suppress_output():
            return _export_custom_module(model, trainer, metadata)
    model = model if trainer.store.device.type == "cpu" else copy.deepcopy(model).cpu()
    shape: tuple[int, ...] = metadata.transform.packed_shape
    backbone = None
    if isinstance(trainer.store, BackboneFeatureCache):
        shape, backbone = trainer.store.features.shape[1:], trainer.store.backbone_graph
    network = _export_by_tracing(model, torch.zeros(_EXAMPLE_BATCH_SIZE, *shape))
    content = assemble_model(network, metadata, backbone=backbone)
    module, temperature = trainer.network.module, trainer.evaluator.temperature
    return embed_tensor_names(content, module, trainer.store.scaling, temperature)


def build_metadata(trainer: Trainer) -> ModelMetadata:
    plan, dataset = trainer.plan, trainer.plan.dataset
    # The file is meant for sharing, and a full path would reveal its author's directories.
    settings = plan.recipe.settings()
    settings |= {key: PurePath(settings[key]).name for key in PATH_SETTINGS}
    unsure_below = compute_unsure_threshold(len(dataset.classes))
    detects_blank = not _has_blank_class(plan)
    return ModelMetadata(
        dataset.classes, plan.transform, unsure_below, settings, dataset.features, detects_blank
    )


class _ExportedModel(nn.Module):
    """Maps unscaled pixels, or a backbone's features, to calibrated probabilities and logits."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__()
        self.temperature, self.recipe = trainer.evaluator.temperature, trainer.plan.recipe
        self.scaling: nn.Module = trainer.store.scaling
        self.model = wrap_with_tta(trainer.network.full_model, self.recipe)
        if self.recipe.architecture.has_backbone:  # it is traced already, with the scaling
            self.scaling = nn.Identity()
            self.model = nn.Sequential(*trainer.network.body[1:], trainer.network.head)
        self.gate = fit_novelty_gate(trainer.network, trainer.plan, trainer.store)
        # By name: a second reference to the head would rename its weights in the model file.
        names = {module: name for name, module in self.model.named_modules()}
        self.head_name = names[trainer.network.head] if self.gate else ""

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        if self.gate is None:  # dynamo cannot trace the registration of a hook
            logits = self.model(self.scaling(pixels))
            return compute_probabilities(logits, self.temperature, self.recipe), logits
        features: list[Tensor] = []  # the head's input for each view, the unshifted one first
        head = self.model.get_submodule(self.head_name)
        with head.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0])):
            logits = self.model(self.scaling(pixels))
        probabilities = compute_probabilities(logits, self.temperature, self.recipe)
        # A backbone's features are compared before centring removes what the classes share.
        gate_input = pixels if self.recipe.architecture.has_backbone else features[0]
        return self.gate(probabilities, gate_input), logits


def _export_custom_module(model: nn.Module, trainer: Trainer, metadata: ModelMetadata) -> bytes:
    """The model file from the first exporter that reproduces the logits of `model`."""
    images = trainer.plan.dataset.train.array
    indices = np.random.default_rng(0).integers(len(images), size=sum(_VERIFIED_BATCH_SIZES))
    pixels = trainer.store.to_tensor(images[indices]).float()
    pixels = pixels.clone(memory_format=torch.contiguous_format)
    with torch.no_grad():
        if not _are_logits_close(model(pixels)[1], model(pixels)[1]):
            raise ExportError("training.export_random_outputs")
    causes: list[str] = []
    # The tracing exporter takes 0.1 seconds, and the dynamo exporter takes 4.
    for export_network, opset in ((_export_by_tracing, OPSET), (_export_by_dynamo, DYNAMO_OPSET)):
        try:
            network = export_network(model, pixels[:_EXAMPLE_BATCH_SIZE].clone())
            content = assemble_model(network, metadata, opset)
            _verify_model_file(content, model, pixels, metadata.transform.takes_images)
        except Exception as error:  # the exporters and onnxruntime share no narrower base class
            causes.append(_summarize_error(error))
        else:
            return content
    raise ExportError("training.export_failed", tracing_cause=causes[0], dynamo_cause=causes[1])


def _export_by_tracing(model: nn.Module, example: Tensor) -> bytes:
    return trace_module(model, example, _OUTPUT_NAMES)


def _export_by_dynamo(model: nn.Module, example: Tensor) -> bytes:
    """As `_export_by_tracing`, with a symbolic batch size and more operators."""
    program = torch.onnx.export(
        model, (example,),
        input_names=[INPUT_NAME], output_names=_OUTPUT_NAMES, opset_version=DYNAMO_OPSET,
        dynamic_shapes=({0: torch.export.Dim.DYNAMIC},), dynamo=True, verbose=False,
    )  # fmt: skip
    assert program is not None
    network = program.model_proto
    for node in iterate_nodes(network.graph):
        node.ClearField("metadata_props")  # stack traces, with the paths of the author's files
    return bytes(network.SerializeToString())


@torch.no_grad()
def _verify_model_file(
    content: bytes, model: nn.Module, pixels: Tensor, takes_images: bool
) -> None:
    """Raise unless the model file `content` has the logits of `model`, at several batch sizes."""
    session = create_session(content)
    for batch in pixels.split(list(_VERIFIED_BATCH_SIZES)):
        output_names = ["logits", "prepared"] if takes_images else ["logits"]
        logits, *prepared = session.run(output_names, {INPUT_NAME: batch.cpu().numpy()})
        expected = model(torch.as_tensor(prepared[0]).to(batch) if prepared else batch)[1]
        if not _are_logits_close(torch.as_tensor(logits).to(expected), expected):
            raise ExportError("training.export_mismatch", batch_size=len(batch))


def _are_logits_close(actual: Tensor, expected: Tensor) -> bool:
    tolerance = _CPU_TOLERANCE if expected.is_cpu else _GPU_TOLERANCE
    scale = max(float(expected.nan_to_num(0, 0, 0).abs().max()), 0.1)
    return actual.shape == expected.shape and actual.allclose(expected, 0, tolerance * scale)


def _summarize_error(error: BaseException) -> str:
    """The first sentence of the root cause. An exporter's own message runs to pages."""
    if isinstance(error, ExportError):
        return error.message
    while error.__cause__ is not None:
        error = error.__cause__
    sentence = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".:")
    return Message("training.export_exception", type=type(error).__name__, text=sentence[:200])


@contextmanager
def _suppress_output() -> Iterator[None]:
    """Discard warnings, log records and prints. A failing exporter dumps its IR, from C++ too."""
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(redirect_stdout(io.StringIO()))
        stack.enter_context(redirect_stderr(io.StringIO()))
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        null_file = stack.enter_context(open(os.devnull, "wb"))
        for descriptor in (1, 2):
            with suppress(OSError):  # a process without a console has neither
                original = os.dup(descriptor)
                stack.callback(os.close, original)
                stack.callback(os.dup2, original, descriptor)
                os.dup2(null_file.fileno(), descriptor)
        yield


def _has_blank_class(plan: TrainingPlan) -> bool:
    """Whether this model, or the one that it starts from, has a class of uniform images."""
    if plan.pretrained and not plan.pretrained.metadata.detects_blank:
        return True
    train = plan.dataset.train
    indices = sample_per_class(train.labels, _BLANK_SAMPLE_SIZE, seed=0)
    is_blank_class = plan.transform.find_blank_classes(train.array[indices], train.labels[indices])
    return bool(is_blank_class.any())
