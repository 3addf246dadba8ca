"""Serializing state dicts, and loading them from run directories, safetensors and .pth files."""

import argparse
import pickle
import re
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor, nn

from inkfit.errors import ModelError, format_names
from inkfit.inference.run import SUMMARY_FILE, WEIGHTS_FILE, Run
from inkfit.io import StrPath
from inkfit.training.networks import create_network

_TENSOR_KINDS = ("weight", "bias", "running_mean", "running_var")  # in state-dict order
# Objects that training scripts save with their weights, and that run no code when unpickled:
# arguments, and NumPy values under the module names of NumPy 2 and 1.
_NUMPY_CONSTRUCTORS: list[Any] = [np.float64().__reduce__()[0], np.empty(0).__reduce__()[0]]
_SAFE_GLOBALS: list[Any] = [
    argparse.Namespace, SimpleNamespace, np.ndarray, np.dtype, *_NUMPY_CONSTRUCTORS,
    *((func, f"numpy.core.multiarray.{func.__name__}") for func in _NUMPY_CONSTRUCTORS),
    *{type(np.dtype(code)) for code in "?bBhHiIlLqQefdU"},
]  # fmt: skip
# Printed for users to run on their own files; inkfit never executes it.
_CONVERSION_SCRIPT = (
    "saved = torch.load({path!r}, weights_only=False); "
    "torch.save(saved.state_dict() if hasattr(saved, 'state_dict') else {{key: "
    "value.state_dict() if hasattr(value, 'state_dict') else value for key, value in "
    "saved.items() if 'model' in key or 'net' in key or 'state_dict' in key}}, 'weights.pth')"
)


def serialize_tensors(tensors: dict[str, Tensor]) -> bytes:
    """A safetensors file; copies undo shared storage and channels-last strides."""
    copies = {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    return save(copies)


def deserialize_tensors(content: bytes, path: StrPath) -> dict[str, Tensor]:
    try:
        return load(content)
    except SafetensorError as error:
        raise ModelError("training.corrupt_weights", path=path) from error


def read_weights(path: Path) -> dict[str, Tensor]:
    """The state dict in a run directory, a .safetensors file or a .pth file, in layer order."""
    if path.is_dir() or path.name == WEIGHTS_FILE:
        run = Run(path if path.is_dir() else path.parent)
        state = deserialize_tensors(run.read(WEIGHTS_FILE), path)
        order = run.summary.layers if (run.folder / SUMMARY_FILE).exists() else []
        return {name: state[name] for name in order if name in state} | state
    if not path.is_file():
        raise ModelError("training.weights_not_found", path=path)
    if path.suffix == ".safetensors":
        state = deserialize_tensors(path.read_bytes(), path)
        return {name: state[name] for name in sorted(state, key=_get_sort_key)}
    try:
        with torch.serialization.safe_globals(_SAFE_GLOBALS):
            loaded = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        script = _CONVERSION_SCRIPT.format(path=str(path))
        raise ModelError("training.unsafe_pickle", path=path, script=script) from error
    except Exception as error:  # torch.load raises many types on a file of another kind
        raise ModelError("training.no_state_dict", path=path) from error
    if _is_state_dict(loaded):
        return dict(loaded)
    # Tutorials nest it in a dict with the optimizer's state, the epoch and the arguments.
    entries = loaded.items() if isinstance(loaded, dict) else ()
    candidates = {key: value for key, value in entries if _is_state_dict(value)}
    conventional_keys = [
        key for key in ("model_state_dict", "state_dict", "model", "net") if key in candidates
    ]
    if not candidates:
        raise ModelError("training.no_state_dict", path=path)
    if not conventional_keys and len(candidates) > 1:
        keys = format_names(map(str, candidates))
        raise ModelError("training.ambiguous_state_dict", path=path, keys=keys)
    return dict(candidates[(conventional_keys or list(candidates))[0]])


def _is_state_dict(value: object) -> bool:
    return isinstance(value, dict) and {isinstance(v, Tensor) for v in value.values()} == {True}


def load_weights(module: nn.Module, state: dict[str, Tensor], source: StrPath) -> None:
    """Match tensors by name or, if the names differ, by order. Errors name `source`."""
    target = module.state_dict()
    if len(target) != len(state):
        raise ModelError(
            "training.tensor_count_mismatch", source=source,
            actual_count=len(state), actual=_format_shapes(state),
            expected_count=len(target), expected=_format_shapes(target),
        )  # fmt: skip
    source_keys = dict(zip(target, target if target.keys() == state.keys() else state, strict=True))
    for key, source_key in source_keys.items():
        if target[key].shape != state[source_key].shape:
            raise ModelError(
                "training.tensor_shape_mismatch", source=source,
                source_key=source_key, actual=tuple(state[source_key].shape),
                key=key, expected=tuple(target[key].shape),
            )  # fmt: skip
    module.load_state_dict({key: state[source_key] for key, source_key in source_keys.items()})


def _get_sort_key(name: str) -> tuple[list[str], int]:
    """A tensor's position in a state dict of numbered layers; safetensors files are unordered."""
    layer, _, kind = name.rpartition(".")
    padded_parts = [part.zfill(6) for part in re.split(r"(\d+)", layer)]
    return padded_parts, _TENSOR_KINDS.index(kind) if kind in _TENSOR_KINDS else len(_TENSOR_KINDS)


def _format_shapes(state: dict[str, Tensor]) -> str:
    weights = [f"{name} {tuple(t.shape)}" for name, t in state.items() if t.ndim > 1]
    return ", ".join(weights[:6]) + (", ..." if len(weights) > 6 else "")


def load_trained_module(
    run: Run, shape: tuple[int, ...], custom_module: nn.Module | None
) -> nn.Module:
    """The run's network, or `custom_module`, with the run's weights and in evaluation mode."""
    class_count, module = len(run.read_finished_summary().classes), custom_module
    if module is None:
        with torch.random.fork_rng([]):  # initialization must not advance the caller's generator
            module = create_network(run.recipe, shape, class_count).module.requires_grad_()
    load_weights(module, read_weights(run.folder), run.folder)
    return module.eval()
