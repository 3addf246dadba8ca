"""The registry of network families, and `Network`, through which training uses any of them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn

from inkfit.config import Recipe
from inkfit.config.schema import NetworkConfig
from inkfit.errors import RecipeError, TrainingError, suggest_choice
from inkfit.training.devices import supports_channels_last
from inkfit.training.networks.builders import build_cnn, build_convnet, build_mlp
from inkfit.training.networks.dinov2 import build_dinov2
from inkfit.training.networks.layers import Deskew, Layers, Shape, init_weights, to_channels_last
from inkfit.training.networks.mobilenet import build_mobilenet
from inkfit.training.networks.trait_classifier import TraitClassifier

# Each builds a body and a head from the settings, one input's shape and the number of classes.
FAMILIES: dict[str, Callable[[NetworkConfig, Shape, int], Layers]] = {
    "mlp": build_mlp,
    "cnn": build_cnn,
    "convnet": build_convnet,
    "dinov2": build_dinov2,
    "mobilenet": build_mobilenet,
}


@dataclass(frozen=True)
class Network:
    """Several views of the same layers."""

    module: nn.Module  # its state dict is stored, and `Model.module` returns it
    model: nn.Module  # maps a batch to logits: `module`, its adapter or, if frozen, the head
    body: nn.Sequential  # maps images to features; empty for a custom module
    head: nn.Module  # maps features to logits
    is_frozen: bool = False  # only the head trains, on cached features

    @classmethod
    def from_layers(cls, body: list[nn.Module], head: nn.Module) -> Self:
        module = nn.Sequential(*body, head)
        return cls(module, module, nn.Sequential(*body), head)

    @property
    def full_model(self) -> nn.Module:
        """Maps images to logits, through a frozen body too."""
        return self.module if self.is_frozen else self.model

    @property
    def trainable_module(self) -> nn.Module:
        """What a checkpoint stores. A frozen backbone would add a hundred megabytes."""
        return self.head if self.is_frozen else self.module

    @property
    def parameters(self) -> dict[str, Tensor]:
        """The trainable parameters, by name."""
        return {name: p for name, p in self.module.named_parameters() if p.requires_grad}

    @property
    def has_batch_norm(self) -> bool:
        """Whether a layer needs more than one sample in a batch."""
        return any(isinstance(layer, nn.BatchNorm1d) for layer in self.module.modules())

    def move_to(self, device: torch.device) -> None:
        self.module.to(device)
        if supports_channels_last(device):
            to_channels_last(self.module)

    def measure_gradients(self) -> dict[str, float]:
        """The mean absolute gradient of each layer's weights, from the last backward pass."""
        return {
            name: float(parameter.grad.abs().mean())
            for name, parameter in self.parameters.items()
            if parameter.grad is not None and parameter.ndim > 1
        }


def create_network(recipe: Recipe, shape: Shape, class_count: int) -> Network:
    """Build the layers in a hand-written script's order, which draws the same initial weights."""
    config = recipe.architecture
    if config.network == "own":
        raise TrainingError("training.custom_module_required")
    if config.network not in FAMILIES:
        hint = suggest_choice(config.network, FAMILIES)
        raise RecipeError("training.unknown_family", family=config.network, hint=hint)
    body, head = FAMILIES[config.network](config, shape, class_count)
    network = Network.from_layers([Deskew(shape[1]), *body] if config.deskew else body, head)
    init_weights(network.module, config.init)
    if config.is_frozen:
        network.body.requires_grad_(False)
        return replace(network, model=network.head, is_frozen=True)
    if recipe.inputs.traits:
        module = TraitClassifier(network.module, class_count, recipe.learning.label_smoothing)
        return replace(network, module=module, model=module)
    return network
