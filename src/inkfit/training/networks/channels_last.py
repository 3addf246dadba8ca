"""Running a user's module in the channels-last memory format, without changing the module."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

# `view` fails in channels-last format, and dropout draws its mask in memory order.
# A transposed convolution uses the kernels that `_select_memory_format` avoids.
_CONTIGUOUS_FUNCTIONS = frozenset({
    Tensor.view, Tensor.view_as, Tensor.reshape, Tensor.flatten, torch.reshape, torch.flatten,
    functional.dropout, functional.alpha_dropout, torch.conv_transpose2d,
})  # fmt: skip
_MAX_SIMD_WIDTH = 16  # float32 values
_RELATIVE_TOLERANCE = 1e-3


class ChannelsLastMode(TorchFunctionMode):
    """Makes each convolution's input channels-last. The layers after it preserve that format."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if args and isinstance(x := args[0], Tensor) and x.ndim == 4:
            if func is torch.conv2d:
                weight = args[1] if len(args) > 1 else kwargs["weight"]
                # Unlike `contiguous`, `to` also sets the strides of a single channel.
                args = x.to(memory_format=_select_memory_format(weight)), *args[1:]
            elif func in _CONTIGUOUS_FUNCTIONS and _is_channels_last(x):
                args = _to_contiguous(x), *args[1:]
        return func(*args, **kwargs)


def can_use_channels_last(module: nn.Module, forward: Callable[[], Tensor]) -> bool:
    """Whether `forward`, a call of `module` on a CPU, has the same results in that mode."""
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]

    def compute_results(mode: AbstractContextManager[object]) -> list[Tensor]:
        """The output and, if it has any, the gradients as one vector."""
        with torch.random.fork_rng([]), mode:
            output = forward()
        if not output.requires_grad:
            return [output]
        gradients = torch.autograd.grad(output.square().sum(), parameters, materialize_grads=True)
        return [output, torch.cat([gradient.flatten() for gradient in gradients])]

    try:
        results = compute_results(ChannelsLastMode()), compute_results(nullcontext())
        return all(
            (actual - expected).norm() <= _RELATIVE_TOLERANCE * expected.norm()
            for actual, expected in zip(*results, strict=True)
        )
    except Exception:  # forward() is the user's code, and may raise any type
        return False


def _select_memory_format(weight: Tensor) -> torch.memory_format:
    """In channels-last format, oneDNN's strided 1x1 kernel corrupts the heap on few channels."""
    is_unsafe = weight.shape[2:] == (1, 1) and weight.shape[1] % _MAX_SIMD_WIDTH
    return torch.contiguous_format if is_unsafe else torch.channels_last


def _is_channels_last(x: Tensor) -> bool:
    return x.is_contiguous(memory_format=torch.channels_last) and not x.is_contiguous()


def _to_contiguous(x: Tensor) -> Tensor:
    x = x.contiguous()
    if x.requires_grad:  # a gradient in the other format triples the previous layer's cost
        x.register_hook(lambda grad: grad.contiguous(memory_format=torch.channels_last))
    return x
