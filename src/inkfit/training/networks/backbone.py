"""What the pretrained photo backbones share. A body is a `Backbone`, then a `FeatureScaler`."""

from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from inkfit.data.download import BACKBONES
from inkfit.errors import ModelError, RecipeError
from inkfit.training.networks.layers import Layers, Shape

_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's
_MIN_SIZE = 28


class Backbone(nn.Module):
    """From images in 0..1, grey or colour, to groups of features of `widths`.

    The groups encode content, position, colour and, with `direction`, left-right orientation.
    The last layer is invariant to all but content, so the others come from earlier layers.
    """

    family: str  # the value of the setting `network`
    ridge_penalty: float  # of the linear probe, for features of about unit length
    widths: list[int]
    mean: Tensor
    std: Tensor
    ramps: Tensor  # (2, side * side): right minus left, and bottom minus top

    def __init__(self, side: int, direction: bool) -> None:
        """`side` is that of the feature map from which position is measured."""
        super().__init__()
        self.side, self.direction = side, direction
        self.register_buffer("mean", torch.tensor(_MEAN).view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(_STD).view(3, 1, 1), persistent=False)
        ramp = torch.linspace(-1, 1, side) / side**2
        ramps = torch.stack([ramp.repeat(side), ramp.repeat_interleave(side)])
        self.register_buffer("ramps", ramps, persistent=False)

    def load_hub_weights(self, path: Path) -> None:
        """Load a safetensors file whose keys are those of the Hugging Face model."""
        try:
            self.load_state_dict(self._convert_state(load_file(path)))
        except (SafetensorError, KeyError, RuntimeError) as error:
            repository = BACKBONES[self.family].repository
            raise ModelError(
                "training.invalid_backbone", path=path, repository=repository
            ) from error

    def _convert_state(self, hub_state: dict[str, Tensor]) -> dict[str, Tensor]:
        raise NotImplementedError


class FeatureScaler(nn.Module):
    """Centres the features, and scales each group by the gain that the linear probe selects."""

    centre: Tensor
    gain: Tensor

    def __init__(self, widths: list[int]) -> None:
        super().__init__()
        self.widths = widths
        self.register_buffer("centre", torch.zeros(sum(widths)))
        self.register_buffer("gain", torch.ones(sum(widths)))

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.centre) * self.gain


def check_input_shape(family: str, shape: Shape) -> None:
    if len(shape) != 3 or shape[1] != shape[2] or shape[1] < _MIN_SIZE:
        raise RecipeError(
            "training.backbone_input_shape", network=family, min_size=_MIN_SIZE, shape=shape
        )


def attach_head(backbone: Backbone, class_count: int) -> Layers:
    return [backbone, FeatureScaler(backbone.widths)], nn.Linear(sum(backbone.widths), class_count)
