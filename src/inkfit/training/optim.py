"""Optimizers: functional SGD, Adam and Muon, the classes of `torch.optim`, and a user's own."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce

import torch
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from inkfit.config import Recipe
from inkfit.config.schema import OWN, OptimizationConfig
from inkfit.config.torch_calls import build_optimizer_call
from inkfit.errors import RecipeError, TrainingError
from inkfit.training.networks import Network

_WARMUP_FRACTION, _DECAY_FRACTION = 0.05, 0.7  # of the run
_MUON_ADAM_LR_RATIO = 0.2  # with Muon, the learning rate of the parameters that Adam updates
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)  # from Jordan et al.
_NEWTON_SCHULZ_STEPS = 3


@dataclass
class CustomObjects:
    """A user's own torch objects, which replace the recipe's named ones."""

    optimizer: torch.optim.Optimizer | None = None
    scheduler: torch.optim.lr_scheduler.LRScheduler | None = None
    loss: Callable[[Tensor, Tensor], Tensor] | None = None
    trainer_count: int = field(default=0, init=False)  # a refit is the second

    def validate(self, recipe: Recipe, module: nn.Module | None) -> None:
        """Raise unless the objects fit each other, `recipe` and the user's `module`."""
        optimizer, scheduler, loss = self.optimizer, self.scheduler, self.loss
        for name, value in (("optimizer", optimizer), ("schedule", scheduler), ("loss", loss)):
            if value is None and getattr(recipe, name) == OWN:
                raise RecipeError("training.custom_object_required", name=name)
        if optimizer is not None and not isinstance(optimizer, torch.optim.Optimizer):
            raise TrainingError("training.invalid_optimizer", value=repr(optimizer))
        if not isinstance(scheduler, torch.optim.lr_scheduler.LRScheduler | None):
            raise TrainingError("training.invalid_schedule", value=repr(scheduler))
        if loss is not None and (isinstance(loss, type) or not callable(loss)):
            raise TrainingError("training.invalid_loss", value=repr(loss))
        if scheduler is not None and scheduler.optimizer is not optimizer:
            raise TrainingError("training.scheduler_of_another_optimizer")
        if optimizer is None:
            return
        if module is None:
            raise TrainingError("training.optimizer_needs_module")
        if isinstance(optimizer, torch.optim.LBFGS):
            raise TrainingError("training.optimizer_needs_closure")
        known = {*module.parameters(), *(loss.parameters() if isinstance(loss, nn.Module) else ())}
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        if foreign_count := sum(parameter not in known for parameter in parameters):
            raise TrainingError(
                "training.optimizer_of_another_module", foreign=foreign_count, total=len(parameters)
            )


def create_optimizer(
    network: Network, recipe: Recipe, custom_optimizer: torch.optim.Optimizer | None
) -> "Optimizer | TorchOptimizer":
    config, parameters = recipe.learning, list(network.parameters.values())
    if not recipe.length.epochs:  # it never steps, and the network may have nothing to train
        return Optimizer(network, config)
    if custom_optimizer is not None:
        if custom_optimizer.state:  # loading moves the state to the device of its parameters
            custom_optimizer.load_state_dict(custom_optimizer.state_dict())
        return TorchOptimizer(custom_optimizer, parameters)
    # torch's schedulers need an optimizer object, and one-cycle changes its momentum too.
    is_functional = config.optimiser in ("sgd", "adam") and config.schedule in ("constant", "decay")
    if is_functional or config.optimiser == "muon":
        return Optimizer(network, config)
    class_name, arguments = build_optimizer_call(config)
    return TorchOptimizer(getattr(torch.optim, class_name)(parameters, **arguments), parameters)


def compute_learning_rate(config: OptimizationConfig, progress: float) -> float:
    """The learning rate at `progress`, from 0 to 1: constant, or warmup, hold and linear decay."""
    if config.schedule == "constant":
        return config.lr
    factor = min(progress / _WARMUP_FRACTION, 1, (1 - progress) / _DECAY_FRACTION)
    return config.lr * max(factor, 1e-3)


class TorchOptimizer:
    """A `torch.optim.Optimizer` behind the interface of `Optimizer`."""

    def __init__(self, wrapped: torch.optim.Optimizer, parameters: list[Tensor]) -> None:
        self.wrapped, self._parameters = wrapped, parameters
        self._initial_lrs = [float(group["lr"]) for group in wrapped.param_groups]
        self._reference_index = self._initial_lrs.index(max(self._initial_lrs))
        self._can_fuse = _can_fuse_step(wrapped)

    @property
    def lr(self) -> float:
        """The current learning rate of the parameter group that started with the highest."""
        return float(self.wrapped.param_groups[self._reference_index]["lr"])

    def state_dict(self) -> dict[str, Tensor]:
        """Each parameter's state tensors, by their keys in a checkpoint."""
        return {
            f"{name}.{index}": value
            for index, state in self.wrapped.state_dict()["state"].items()
            for name, value in state.items()
            if isinstance(value, Tensor)
        }

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        states: dict[int, dict[str, Tensor]] = {}
        for key, tensor in tensors.items():
            name, _, index = key.rpartition(".")
            states.setdefault(int(index), {})[name] = tensor.clone()
        self.wrapped.load_state_dict(self.wrapped.state_dict() | {"state": states})

    def zero_grad(self) -> None:
        self.wrapped.zero_grad()
        for parameter in self._parameters:  # a user's optimizer may hold only some of them
            parameter.grad = None

    def step(self, lr: float) -> None:
        if lr != self.lr:  # the parameter groups keep their ratios
            factor = lr / self._initial_lrs[self._reference_index]
            for group, initial_lr in zip(self.wrapped.param_groups, self._initial_lrs, strict=True):
                group["lr"] = factor * initial_lr
        # Only during the step, so that a user's optimizer keeps its settings.
        fused_groups = self.wrapped.param_groups if self._can_fuse else []
        for group in fused_groups:
            group["fused"] = True
        try:
            self.wrapped.step()
        finally:
            for group in fused_groups:
                group["fused"] = None


def _can_fuse_step(optimizer: torch.optim.Optimizer) -> bool:
    """Whether it is Adam on a CPU, where torch defaults to its slowest implementation."""
    return type(optimizer) in (torch.optim.Adam, torch.optim.AdamW) and all(
        group["fused"] is None
        and group["foreach"] is None
        and not (group["capturable"] or group["differentiable"])
        and all(p.is_cpu and p.is_contiguous() and p.is_floating_point() for p in group["params"])
        for group in optimizer.param_groups
    )


class Optimizer:
    """Updates a network's parameters from their `grad`, with the recipe's algorithm.

    It calls the functional API of `torch.optim`, because constructing the first
    `torch.optim.Optimizer` of a process costs two seconds of imports.
    """

    def __init__(self, network: Network, config: OptimizationConfig) -> None:
        self._config, self._parameters = config, list(network.parameters.values())
        self.lr = config.lr
        for parameter in self._parameters:  # a slice of a larger tensor cannot be updated in place
            if _to_memory_order(parameter, parameter).data_ptr() != parameter.data_ptr():
                parameter.data = parameter.data.contiguous()
        head_parameters = set(network.head.parameters())
        self._uses_muon = [
            config.optimiser == "muon" and parameter.ndim > 1 and parameter not in head_parameters
            for parameter in self._parameters
        ]
        self._adam_step_count = 0
        self._exp_avgs = [torch.zeros_like(parameter) for parameter in self._parameters]
        self._exp_avg_sqs = [torch.zeros_like(parameter) for parameter in self._parameters]
        self._steps = [torch.zeros((), device=parameter.device) for parameter in self._parameters]
        self._contiguous_views = [
            [_to_memory_order(tensor.detach(), tensor) for tensor in tensors]
            for tensors in (self._parameters, self._exp_avgs, self._exp_avg_sqs)
        ]

    def state_dict(self) -> dict[str, Tensor]:
        """The state tensors themselves, not copies, by their keys in a checkpoint."""
        groups = {"mean": self._exp_avgs, "square": self._exp_avg_sqs, "count": self._steps}
        return {
            f"{name}.{index}": tensor
            for name, tensors in groups.items()
            for index, tensor in enumerate(tensors)
        }

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        for key, tensor in self.state_dict().items():
            tensor.copy_(tensors[key])

    def zero_grad(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    @torch.no_grad()
    def step(self, lr: float) -> None:
        config, indices, grads = self._config, [], []
        for index, parameter in enumerate(self._parameters):
            if (grad := parameter.grad) is None:  # the loss does not depend on it
                continue
            if self._uses_muon[index]:
                self._apply_muon(parameter, grad, self._exp_avgs[index], lr)
            else:
                indices.append(index)
                grads.append(_to_memory_order(grad, parameter))
        params, exp_avgs, exp_avg_sqs = (
            [views[index] for index in indices] for views in self._contiguous_views
        )
        if config.optimiser == "sgd":
            sgd(
                params, grads, list(exp_avgs) if config.momentum else [None] * len(indices),
                fused=True, lr=lr, momentum=config.momentum, weight_decay=config.weight_decay,
                dampening=0, nesterov=False, maximize=False,
            )  # fmt: skip
            return
        self._adam_step_count += 1
        if self._adam_step_count % 128 == 0:  # a dead unit's average decays into slow denormals
            for exp_avg in exp_avgs:
                exp_avg.mul_(exp_avg.abs() > 1e-24)
        beta1, beta2, weight_decay = 0.9, 0.999, config.weight_decay
        if config.optimiser == "muon":
            lr, beta1, beta2, weight_decay = lr * _MUON_ADAM_LR_RATIO, 0.8, 0.95, 0
        adam(
            params, grads, exp_avgs, exp_avg_sqs, [], [self._steps[index] for index in indices],
            lr=lr, beta1=beta1, beta2=beta2, weight_decay=weight_decay,
            fused=True, eps=1e-8, amsgrad=False, maximize=False,
        )  # fmt: skip

    def _apply_muon(self, weight: Tensor, grad: Tensor, exp_avg: Tensor, lr: float) -> None:
        momentum = self._config.momentum
        exp_avg.lerp_(grad, 1 - momentum)
        update = grad.lerp(exp_avg, momentum)
        if weight.ndim == 4:  # in channels-last order, flattening copies nothing
            weight, update = weight.permute(0, 2, 3, 1), update.permute(0, 2, 3, 1)
        update = orthogonalize_matrix(update.flatten(1)).reshape(weight.shape)
        weight.mul_(1 - lr * self._config.weight_decay).sub_(update, alpha=lr)


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Newton-Schulz iteration on the small Gram matrix; `matrix` is multiplied only twice."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize_matrix(matrix.T).T
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    gram = matrix @ matrix.T
    norm = gram.norm() + 1e-20
    gram /= norm
    factors = []
    for remaining_steps in reversed(range(_NEWTON_SCHULZ_STEPS)):
        factors.append(factor := torch.addmm(gram, gram, gram, beta=b, alpha=c))
        factor.diagonal().add_(a)
        if remaining_steps:
            gram = factor @ gram @ factor
    return reduce(torch.mm, [*factors[:0:-1], factors[0] / norm.sqrt(), matrix])


def _to_memory_order(tensor: Tensor, parameter: Tensor) -> Tensor:
    """Permute `tensor` to the memory order of `parameter`; fused kernels copy any other order."""
    if not parameter.is_contiguous():
        tensor = tensor.permute(sorted(range(parameter.ndim), key=parameter.stride, reverse=True))
    return tensor.contiguous()
