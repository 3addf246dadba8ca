"""The loss that training minimises: a named one, or a user's own module or function."""

import copy
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from inkfit.config import Recipe
from inkfit.config.schema import BALANCED, OWN
from inkfit.errors import RecipeError, TrainingError
from inkfit.training.inputs import ImageStore
from inkfit.training.networks import Network
from inkfit.training.networks.custom import ModuleAdapter, preserve_module_state
from inkfit.training.plan import TrainingPlan

LossFunction = Callable[[Tensor, Tensor], Tensor]  # (output, targets) -> a scalar


def create_criterion(
    plan: TrainingPlan, network: Network, store: ImageStore, custom_loss: LossFunction | None
) -> LossFunction:
    """The function from a batch's logits, (B, classes), and labels, (B,), to its loss."""
    recipe, config = plan.recipe, plan.recipe.learning
    if config.loss == "mse" or custom_loss is not None:
        return RawOutputLoss(custom_loss or functional.mse_loss, plan, network, store)
    class_weights = compute_class_weights(plan, store.device)

    def compute_loss(logits: Tensor, labels: Tensor) -> Tensor:
        if recipe.augmentation.outliers:
            # The outlier class is one more logit, fixed at 0, so the network has no output for it.
            logits = functional.pad(logits, (0, 1))
        if config.loss == "perceptron":
            return compute_sample_losses(logits, labels, recipe).mean()
        # This is nll too: it applies log_softmax, which leaves log-probabilities unchanged.
        return functional.cross_entropy(
            logits, labels, class_weights, label_smoothing=config.label_smoothing
        )

    return compute_loss


def reports_batch_losses(recipe: Recipe) -> bool:
    """Whether the history averages the criterion's values, instead of `compute_sample_losses`."""
    return recipe.learning.loss in ("mse", OWN) or bool(recipe.learning.class_weights)


def compute_sample_losses(logits: Tensor, labels: Tensor, recipe: Recipe) -> Tensor:
    """Each sample's cross-entropy, without label smoothing, or its perceptron loss: (N,)."""
    # The gradient of the maximum is the perceptron rule: away from the predicted class.
    is_perceptron = recipe.learning.loss == "perceptron"
    normalizer = logits.max(1).values if is_perceptron else logits.logsumexp(1)
    return normalizer - logits.gather(1, labels[:, None])[:, 0]


def compute_class_weights(plan: TrainingPlan, device: torch.device) -> Tensor | None:
    """The `weight` argument of cross-entropy, or None without `class_weights`."""
    setting, class_count = plan.recipe.learning.class_weights, len(plan.dataset.classes)
    if not setting:
        return None
    if setting == BALANCED:
        counts = np.bincount(plan.dataset.train.labels[plan.train_indices], minlength=class_count)
        mean_count = counts[counts > 0].mean()
        weights = [mean_count / count if count else 1.0 for count in counts]
    elif len(setting) == class_count:
        weights = list(map(float, setting))
    else:
        raise RecipeError("training.class_weight_count", expected=class_count, actual=len(setting))
    outlier_weights = [1.0] if plan.recipe.augmentation.outliers else []
    return torch.tensor(weights + outlier_weights, dtype=torch.float32, device=device)


class _CallFormat(NamedTuple):
    output_shape: tuple[int, ...]
    has_float_targets: bool  # in the output's shape, instead of class indices


class RawOutputLoss:
    """Calls `loss` as a plain loop does: on the module's own output, not on the adapter's logits.

    The targets are the class indices or, if `loss` needs them, floats in the output's shape.
    """

    def __init__(
        self, loss: LossFunction, plan: TrainingPlan, network: Network, store: ImageStore
    ) -> None:
        if isinstance(loss, nn.Module) and any(b.device != store.device for b in loss.buffers()):
            loss = copy.deepcopy(loss).to(store.device)
        adapter = network.model if isinstance(network.model, ModuleAdapter) else None
        self._loss, self._class_count = loss, len(plan.dataset.classes)
        self._is_binary = adapter is not None and adapter.output_count == 1
        self._outputs_probabilities = adapter is not None and adapter.outputs_probabilities[True]
        is_nll = isinstance(loss, nn.NLLLoss) or loss is functional.nll_loss
        if is_nll and not _outputs_log_probabilities(network, store, plan):
            raise TrainingError("training.nll_needs_log_probabilities")  # it has no lower bound
        self._format = self._select_format(store.device)

    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        output = logits[:, 1] if self._is_binary else logits  # these lines invert the adapter
        output = output.exp() if self._outputs_probabilities else output
        return self._call_loss(output, labels, self._format)

    def _call_loss(self, output: Tensor, labels: Tensor, call_format: _CallFormat) -> Tensor:
        output, targets = output.reshape(call_format.output_shape), labels
        if call_format.has_float_targets:
            targets = labels if self._is_binary else functional.one_hot(labels, self._class_count)
            targets = targets.to(output.dtype).view_as(output)
        try:
            value = self._loss(output, targets)
        except (RuntimeError, ValueError, TypeError, IndexError) as error:
            raise TrainingError(
                "training.loss_failed",
                output_shape=tuple(output.shape),
                target_shape=tuple(targets.shape),
                cause=str(error),
            ) from error
        if not isinstance(value, Tensor) or value.numel() != 1:
            actual = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
            raise TrainingError("training.loss_not_scalar", actual=actual)
        if output.requires_grad and not value.requires_grad:
            raise TrainingError("training.loss_not_differentiable")
        return value.reshape(())

    def _select_format(self, device: torch.device) -> _CallFormat:
        """The first format that `loss` accepts on a synthetic batch with outputs from 0 to 1."""
        shapes = [(-1, 1), (-1,)] if self._is_binary else [(-1, self._class_count)]
        formats = [_CallFormat(shape, is_float) for is_float in (False, True) for shape in shapes]
        batch_size = 5 if self._class_count != 5 else 7  # a square output would broadcast
        value_count = batch_size * shapes[0][1]
        output = torch.linspace(0.3, 0.95, value_count, device=device).pow(3).requires_grad_()
        labels = (torch.arange(batch_size, device=device) >= batch_size - 2).long()
        with warnings.catch_warnings(action="ignore"), torch.enable_grad():
            for call_format in formats:
                with suppress(TrainingError, RuntimeError):
                    value = self._call_loss(output, labels, call_format)
                    torch.autograd.grad(value, output)  # some losses check the dtype only here
                    # If (B, 1) and (B,) broadcast, the order of the labels has no effect.
                    if not value.isclose(self._call_loss(output, labels.flip(0), call_format)):
                        return call_format
        return formats[0]  # the first batch reports the error


@torch.no_grad()
def _outputs_log_probabilities(network: Network, store: ImageStore, plan: TrainingPlan) -> bool:
    inputs = store.get_eval_inputs(plan.dataset.train, slice(2))
    with preserve_module_state(network.model, store.device):
        return bool(network.model.train()(*inputs).logsumexp(1).max() < 0.01)
