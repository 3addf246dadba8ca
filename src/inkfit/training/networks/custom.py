"""Adapting a user's `nn.Module`, passed as `net=`, to the trainer's inputs and outputs."""

import copy
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from inkfit.config import Recipe
from inkfit.errors import RecipeError, TrainingError
from inkfit.i18n import Message
from inkfit.training.devices import get_rng_state, set_rng_state
from inkfit.training.networks import Network
from inkfit.training.networks.channels_last import ChannelsLastMode, can_use_channels_last

log = logging.getLogger("inkfit")

# The reshapes of (N, C, H, W) that training loops apply before calling a module, in probing order.
_INPUT_LAYOUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "unchanged": lambda x: x,
    "flat": lambda x: x.flatten(1),
    "rows": lambda x: x.reshape(x.shape[0], x.shape[-2], -1),  # (N, H, W) for one channel
    "time-major rows": lambda x: _INPUT_LAYOUTS["rows"](x).transpose(0, 1).contiguous(),
    "sequence": lambda x: x.flatten(1).unsqueeze(2),  # one value at each time step
    "one channel": lambda x: x.flatten(1).unsqueeze(1),
}
_RESHAPE_OPERATIONS = ("View", "Reshape", "Squeeze", "Unsqueeze", "Clone")

_logged_warnings: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()


def adapt_custom_module(
    module: object,
    recipe: Recipe,
    example: Tensor,
    class_count: int,
    class_names: Sequence[str],
) -> Network:
    """`module` on the device of `example`, a batch that it must accept."""
    if not isinstance(module, nn.Module):
        raise TrainingError("training.not_a_module", value=repr(module))
    adapter = create_adapter(module, recipe, example)
    adapter.output_indices = adapter.find_output_indices(class_count, class_names)
    if adapter.output_indices:
        counts = {"actual": adapter.output_count, "expected": class_count}
        _warn_once(module, Message("training.unused_outputs", **counts))
    weight_layers = [
        layer
        for layer in module.modules()
        if any(not is_lazy(p) and p.ndim > 1 for p in layer.parameters(False))
    ]
    return Network(module, adapter, nn.Sequential(), weight_layers[-1] if weight_layers else module)


def create_adapter(module: nn.Module, recipe: Recipe, example: Tensor) -> "ModuleAdapter":
    """Move `module` to the device of `example`, and probe it."""
    if recipe.inputs.traits:
        raise RecipeError("training.custom_module_traits")
    adapter = ModuleAdapter(module.to(example.device), example, recipe.sampling.batch_size)
    if adapter.has_unconditional_dropout:
        _warn_once(module, Message("training.dropout_in_eval_mode"))
    return adapter


def _warn_once(module: nn.Module, warning: Message) -> None:
    """A refit adapts its module a second time."""
    if warning not in _logged_warnings.setdefault(module, set()):
        _logged_warnings[module].add(warning)
        log.warning(warning)


class ModuleAdapter(nn.Module):
    """Maps images to logits through a module, whose conventions it finds by probing.

    Probing changes neither the module nor the random state, but it initializes lazy layers.
    """

    def __init__(self, network: nn.Module, example: Tensor, batch_size: int) -> None:
        super().__init__()
        # The wrappers of DataParallel and torch.compile cannot be exported.
        network = network.module if isinstance(network, nn.DataParallel) else network
        self.network: nn.Module = getattr(network, "_orig_mod", network)
        is_double = any(parameter.dtype == torch.float64 for parameter in network.parameters())
        self.input_dtype = torch.float64 if is_double else torch.float32
        self.input_layout = "unchanged"
        self.fixed_batch_size: int | None = None  # of a module that accepts no other
        self.output_indices: list[int] | None = None  # by class, if there are more outputs
        self.outputs_probabilities: dict[bool, bool] = {}  # by the value of `training`

        with preserve_module_state(self, example.device), torch.enable_grad():
            self.eval()
            batch = self._select_input_format(example, batch_size)
            with _DisableDropout() as dropout_mode:
                output = self._probe_forward(self.network, batch)
            self.has_unconditional_dropout = dropout_mode.has_disabled_dropout
            self.output_count = output[0].numel()
            self.outputs_probabilities[False] = _is_probability_output(output)
            # `x.squeeze()` also removes the batch dimension of a single sample.
            self.accepts_single_sample = False
            with suppress(TrainingError):
                self._probe_forward(self.network, batch[:1])
                self.accepts_single_sample = True
            self.train()
            output = self._probe_forward(self.network, batch)
            self.outputs_probabilities[True] = _is_probability_output(output)
            forward = partial(self._call_module, self.network, batch)
            self.uses_channels_last = (
                example.is_cpu
                and any(isinstance(layer, nn.Conv2d) for layer in self.network.modules())
                and all(can_use_channels_last(self.train(mode), forward) for mode in (False, True))
            )

    def find_output_indices(self, class_count: int, class_names: Sequence[str]) -> list[int] | None:
        """Each class's output, or None if there are no other outputs. Raise if any is missing."""
        if max(self.output_count, 2) == class_count:  # a single output scores the second class
            return None
        if self.output_count < class_count:
            raise TrainingError(
                "training.output_count_mismatch", actual=self.output_count, expected=class_count
            )
        # In a plain loop, an integer label is the index of its output.
        if set(class_names) <= set(map(str, range(self.output_count))):
            return list(map(int, class_names))
        return list(range(class_count))

    def forward(self, images: Tensor) -> Tensor:
        disables_dropout = self.has_unconditional_dropout and not self.training
        is_tracing = torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        is_exporting = is_tracing or torch.compiler.is_compiling()
        with (
            _DisableDropout() if disables_dropout else nullcontext(),
            ChannelsLastMode() if self.uses_channels_last and not is_exporting else nullcontext(),
        ):
            output = self._compute_outputs(images)
        # Cross-entropy expects logits; it trains poorly on probabilities.
        is_probability = self.outputs_probabilities[self.training]
        if self.output_count == 1:
            other = 1 - output if is_probability else torch.zeros_like(output)
            output = torch.cat([other, output], dim=1)
        if self.output_indices:
            output = output[:, self.output_indices]
        return output.clamp_min(1e-12).log() if is_probability else output

    def _compute_outputs(self, images: Tensor) -> Tensor:
        """The module's outputs, (N, output_count), from batches of a size that it accepts."""
        if size := self.fixed_batch_size:
            batches = _repeat_samples(images, -(-len(images) // size) * size).split(size)
            output = torch.cat([self._call_module(self.network, batch) for batch in batches])
            output = output[: len(images)]
        elif not self.accepts_single_sample:
            count = images.shape[0]  # a single sample is duplicated, in a way that can be traced
            output = self._call_module(self.network, torch.cat([images, images[: 1 // count]]))
            output = output[:count]
        else:
            output = self._call_module(self.network, images)
        output = output.reshape(-1, self.output_count)
        return output.float() if self.input_dtype == torch.float64 else output

    def create_example_input(self, images: Tensor) -> Tensor:
        """The smallest batch of `images` that `network` accepts, in its layout."""
        count = self.fixed_batch_size or (1 if self.accepts_single_sample else 2)
        return self._format_input(_repeat_samples(images, count))

    def _format_input(self, images: Tensor) -> Tensor:
        # The module may mutate its input, and `view` needs the strides of a DataLoader's batch.
        images = images.to(self.input_dtype).clone(memory_format=torch.contiguous_format)
        return _INPUT_LAYOUTS[self.input_layout](images)

    def _call_module(self, module: nn.Module, images: Tensor) -> Any:
        """Call `module` as a plain loop does. Of several outputs, the first is the logits."""
        output = module(self._format_input(images))
        if isinstance(output, Mapping) and output:
            return output.get("logits", next(iter(output.values())))
        return output[0] if isinstance(output, tuple | list) and output else output

    def _select_input_format(self, example: Tensor, batch_size: int) -> Tensor:
        """Set the first layout and batch size that the module accepts, and return that batch."""
        # A lazy layer takes the shape of its first input, even if a later layer then fails.
        has_lazy_layers = any(map(is_lazy, self.network.parameters()))
        errors: dict[str, TrainingError] = {}
        for fixed_batch_size in (None, batch_size):
            batch = _repeat_samples(example, fixed_batch_size or len(example))
            for layout in _INPUT_LAYOUTS:
                self.input_layout, self.fixed_batch_size = layout, fixed_batch_size
                module = _copy_lazy_module(self.network) if has_lazy_layers else self.network
                try:
                    self._probe_forward(module, batch)
                except TrainingError as error:
                    errors.setdefault(layout, error)
                else:
                    return batch
        # If a layer rejects the images themselves, report the layout that its type implies.
        params = errors["unchanged"].params
        if (
            errors["unchanged"].code == "training.forward_failed"
            and params["shape"] == example.shape
        ):
            layer = self.network.get_submodule(params["name"])
            if isinstance(layer, nn.Linear | nn.RNNBase):
                raise errors["flat" if isinstance(layer, nn.Linear) else "rows"]
        raise errors["unchanged"]

    def _probe_forward(self, module: nn.Module, batch: Tensor) -> Tensor:
        """The output for `batch`, one row for each sample. An error names the layer at fault."""
        code, location = "training.forward_failed_before_layers", dict[str, Any]()

        def record_layer(name: str, layer: nn.Module, inputs: Any, *outputs: Any) -> None:
            nonlocal code, location
            code = (
                "training.forward_failed_between_layers" if outputs else "training.forward_failed"
            )
            value = outputs or inputs
            while isinstance(value, tuple) and value:
                value = value[0]
            location = {"name": name, "layer": str(layer), "shape": (*getattr(value, "shape", ()),)}

        with ExitStack() as hooks:
            for name, layer in module.named_modules():
                if not list(layer.children()) and not isinstance(layer, torch.jit.ScriptModule):
                    hooks.enter_context(
                        layer.register_forward_pre_hook(partial(record_layer, name))
                    )
                    hooks.enter_context(layer.register_forward_hook(partial(record_layer, name)))
            try:
                output = self._call_module(module, batch)
            except Exception as error:  # forward() is the user's code, and may raise any type
                cause = f"{type(error).__name__}: {error}"
                raise TrainingError(
                    code, batch_shape=tuple(batch.shape), cause=cause, **location
                ) from error
        # (N,), (N, outputs) or, from a convolution, (N, outputs, 1, 1).
        shape = tuple(output.shape) if isinstance(output, Tensor) else ()
        if shape[:1] != (len(batch),) or sum(size > 1 for size in shape[1:]) > 1:
            actual = shape if isinstance(output, Tensor) else type(output).__name__
            expected = Message("training.logits_shape", batch_size=len(batch))
            raise TrainingError("training.output_shape_mismatch", expected=expected, actual=actual)
        assert isinstance(output, Tensor)
        return output


class _DisableDropout(TorchFunctionMode):
    """Disables functional dropout, whose `training` defaults to True whatever the module's mode."""

    has_disabled_dropout = False

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if "dropout" in name and kwargs.get("training") and kwargs.get("p"):
            kwargs["training"], self.has_disabled_dropout = False, True
        elif name == "scaled_dot_product_attention" and kwargs.get("dropout_p"):
            kwargs["dropout_p"], self.has_disabled_dropout = 0.0, True
        return func(*args, **kwargs)


@contextmanager
def preserve_module_state(module: nn.Module, device: torch.device) -> Iterator[None]:
    """Restore what forward passes change: each layer's mode, the buffers and the random state."""
    modes = [(layer, layer.training) for layer in module.modules()]
    buffers = {name: b.clone() for name, b in module.named_buffers() if not is_lazy(b)}
    lazy_norms = [
        layer
        for layer in module.modules()
        if hasattr(layer, "reset_running_stats") and any(map(is_lazy, layer.buffers(False)))
    ]
    rng_state = get_rng_state(device)
    try:
        yield
    finally:
        set_rng_state(rng_state, device)
        for layer, is_training in modes:
            layer.training = is_training
        for name, buffer in module.named_buffers():
            if name in buffers:
                buffer.data = buffers[name]
        for layer in lazy_norms:
            if not any(map(is_lazy, layer.buffers(False))):
                layer.reset_running_stats()  # type: ignore[operator]


def _copy_lazy_module(module: nn.Module) -> nn.Module:
    """`deepcopy`, which uninitialized buffers do not support."""
    lazy_buffers: Iterator[Any] = filter(is_lazy, module.buffers())
    replacements = {id(b): type(b)(device=b.device, dtype=b.dtype) for b in lazy_buffers}
    return copy.deepcopy(module, replacements)


def _repeat_samples(batch: Tensor, count: int) -> Tensor:
    """`count` samples, cycling through those of `batch`."""
    return batch[torch.arange(count, device=batch.device) % len(batch)]


def _is_probability_output(output: Tensor) -> bool:
    """Whether the last operation, apart from reshapes, is a sigmoid or a softmax."""
    node = output.grad_fn
    while node is not None and node.name().startswith(_RESHAPE_OPERATIONS):
        node = node.next_functions[0][0]
    if node is None:  # a frozen module records no graph
        sums = output.reshape(len(output), -1).sum(1)
        return bool(output.min() >= 0) and sums.allclose(torch.ones_like(sums))
    return node.name().startswith(("Sigmoid", "Softmax"))
