"""Recording the learned features of some evaluation samples, for the report's map of them."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from inkfit.data.splits import sample_per_class
from inkfit.imaging.ops import Array
from inkfit.training.devices import get_rng_state, set_rng_state
from inkfit.training.inputs import Inputs
from inkfit.training.trainer import Trainer

_MAX_SAMPLES, _MAX_FEATURES = 500, 128
_MAX_CLASSES = 30  # more would leave each too few samples to form a cluster


def record_embedding(trainer: Trainer) -> dict[str, Array]:
    """The head's inputs, `features`, of the samples at `indices` in the evaluation split."""
    store, model = trainer.store, trainer.network.model
    indices = _select_samples(trainer.plan.eval_split.labels)
    split, batch_size = trainer.plan.eval_split.take(indices), store.eval_batch_size
    batches = []
    with _evaluate_without_side_effects(model, store.device):
        for start in range(0, len(split), batch_size):
            inputs = store.get_eval_inputs(split, slice(start, start + batch_size))
            batches.append(_reduce_width(_capture_head_input(model, inputs).float().cpu()))
    return {"features": torch.cat(batches).numpy(), "indices": indices}


def _select_samples(labels: Array) -> Array:
    """The sorted indices of an equal sample from each of the largest classes."""
    classes, counts = np.unique(labels, return_counts=True)
    classes = classes[np.argsort(-counts, kind="stable")[:_MAX_CLASSES]]
    candidates = np.flatnonzero(np.isin(labels, classes))
    sample = sample_per_class(labels[candidates], _MAX_SAMPLES // len(classes), seed=0)
    return np.sort(candidates[sample])


@contextmanager
def _evaluate_without_side_effects(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Restore each layer's mode, and the random state, which `functional.dropout` may advance."""
    modes, rng_state = {layer: layer.training for layer in model.modules()}, get_rng_state(device)
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        set_rng_state(rng_state, device)
        for layer, is_training in modes.items():
            layer.training = is_training


def _capture_head_input(model: nn.Module, inputs: Inputs) -> Tensor:
    """The input of the last weight layer that runs, or without one the logits: (N, features).

    A custom module may define its layers in any order, and leave some unused.
    """
    batch_size, captured = len(inputs[0]), list[Tensor]()

    def capture_input(_: nn.Module, arguments: tuple[object, ...]) -> None:
        if arguments and isinstance(x := arguments[0], Tensor) and x.shape[:1] == (batch_size,):
            captured[:] = [x]

    hooks = [
        layer.register_forward_pre_hook(capture_input)
        for layer in model.modules()
        if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d)
    ]
    try:
        logits: Tensor = model(*inputs)
    finally:
        for hook in hooks:
            hook.remove()
    return (captured[0] if captured else logits).reshape(batch_size, -1)


def _reduce_width(features: Tensor) -> Tensor:
    """Sum wide rows into `_MAX_FEATURES` columns with random signs, which preserves distances."""
    width = features.shape[1]
    if width <= _MAX_FEATURES:
        return features
    signs = torch.randint(2, (width,), generator=torch.Generator().manual_seed(0)) * 2 - 1
    padded = functional.pad(features * signs, (0, -width % _MAX_FEATURES))
    return padded.reshape(len(features), -1, _MAX_FEATURES).sum(1)
