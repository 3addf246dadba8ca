"""MobileNetV4-Conv-Small (Qin et al., 2024), trained on ImageNet, with a new head.

The backbone is frozen, so each batch norm is folded into its convolution when it is loaded.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from inkfit.config.schema import NetworkConfig
from inkfit.training.networks.backbone import Backbone, attach_head, check_input_shape
from inkfit.training.networks.layers import Layers, Shape

# Each block's `start_kernel`, `middle_kernel` and `expansion`, at 1/16 and at 1/32 of the input.
_MIDDLE_BLOCKS = (5, 5, 3), (0, 3, 2), (0, 3, 2), (0, 3, 2), (0, 3, 2), (3, 0, 4)
_LATE_BLOCKS = (3, 3, 6), (5, 5, 4), (0, 5, 4), (0, 5, 3), (0, 3, 4), (0, 3, 4)
_EARLY_WIDTH, _MIDDLE_WIDTH, _LATE_WIDTH, _POOLED_WIDTH, _OUTPUT_WIDTH = 64, 96, 128, 960, 1280
_MIDDLE_STRIDE = 16
_NORM_EPSILON = 1e-5
# The checkpoint's convolutions and their batch norms, in order of execution.
_HUB_LAYERS = [
    ("conv_stem", "bn1"),
    *((f"blocks.{name}.conv", f"blocks.{name}.bn1") for name in ("0.0", "0.1", "1.0", "1.1")),
    *(
        (f"blocks.{stage}.{index}.{name}.conv", f"blocks.{stage}.{index}.{name}.bn")
        for stage, blocks in ((2, _MIDDLE_BLOCKS), (3, _LATE_BLOCKS))
        for index, (start, middle, _) in enumerate(blocks)
        for name, kernel in {"dw_start": start, "pw_exp": 1, "dw_mid": middle, "pw_proj": 1}.items()
        if kernel
    ),
    ("blocks.4.0.conv", "blocks.4.0.bn1"),
    ("conv_head", "norm_head"),
]


def build_mobilenet(config: NetworkConfig, shape: Shape, class_count: int) -> Layers:
    check_input_shape(MobileNet.family, shape)
    side = math.ceil(shape[1] / _MIDDLE_STRIDE)
    return attach_head(MobileNet(side, config.keep_direction), class_count)


class InvertedBottleneck(nn.Sequential):
    """Widens the channels and narrows them again. A kernel of 0 omits a depthwise convolution."""

    def __init__(
        self, in_width: int, out_width: int, start_kernel: int, middle_kernel: int, expansion: int
    ) -> None:
        super().__init__()
        self.is_residual = in_width == out_width  # otherwise the block halves the resolution
        width, stride = expansion * in_width, 1 if self.is_residual else 2
        if start_kernel:
            self.append(_create_conv(in_width, in_width, start_kernel, groups=in_width))
        self.extend([_create_conv(in_width, width), nn.ReLU()])
        if middle_kernel:
            self.extend([_create_conv(width, width, middle_kernel, stride, width), nn.ReLU()])
        self.append(_create_conv(width, out_width))

    def forward(self, x: Tensor) -> Tensor:
        output = x
        for layer in self:
            output = layer(output)
        return x + output if self.is_residual else output


class MobileNet(Backbone):
    family = "mobilenet"
    ridge_penalty = 0.3
    pooling_weights: Tensor

    def __init__(self, side: int, direction: bool) -> None:
        super().__init__(side, direction)
        self.widths = [_OUTPUT_WIDTH + _POOLED_WIDTH, 2 * _MIDDLE_WIDTH, _EARLY_WIDTH]
        self.widths += [_MIDDLE_WIDTH] if direction else []
        self.early = nn.Sequential(
            _create_conv(3, 32, 3, stride=2), nn.ReLU(),
            _create_conv(32, 32, 3, stride=2), nn.ReLU(), _create_conv(32, 32), nn.ReLU(),
            _create_conv(32, 96, 3, stride=2), nn.ReLU(), _create_conv(96, _EARLY_WIDTH), nn.ReLU(),
        )  # fmt: skip
        self.middle = _create_stage(_EARLY_WIDTH, _MIDDLE_WIDTH, _MIDDLE_BLOCKS)
        self.late = nn.Sequential(
            *_create_stage(_MIDDLE_WIDTH, _LATE_WIDTH, _LATE_BLOCKS),
            _create_conv(_LATE_WIDTH, _POOLED_WIDTH), nn.ReLU(),
        )  # fmt: skip
        self.output = nn.Sequential(_create_conv(_POOLED_WIDTH, _OUTPUT_WIDTH), nn.ReLU())
        # A photo's subject is usually near its centre, so the edges weigh less in the average.
        window = torch.hann_window(math.ceil(side / 2) + 4, periodic=False)[2:-2]
        weights = window.outer(window) / window.mean() ** 2
        self.register_buffer("pooling_weights", weights, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        images = (images - self.mean) / self.std
        early = self.early(images)  # (N, _EARLY_WIDTH, H / 8, W / 8)
        middle = self.middle(early)  # (N, _MIDDLE_WIDTH, side, side)
        # (N, _POOLED_WIDTH, 1, 1), and less specific to ImageNet's classes than the output.
        pooled = (self.late(middle) * self.pooling_weights).mean((2, 3), keepdim=True)
        # The square root keeps a few large activations from dominating the distances.
        roots = [x.flatten(1).float().sqrt() for x in (self.output(pooled), pooled)]
        position = self.ramps @ middle.flatten(2).transpose(1, 2)
        groups = [*map(functional.normalize, roots), position.flatten(1).float()]
        groups.append(early.float().mean((2, 3)))
        if self.direction:
            mirrored = self.middle(self.early(images.flip(3)))
            groups.append((middle.float() - mirrored).mean((2, 3)))
        return torch.cat(groups, dim=1)

    def _convert_state(self, hub_state: dict[str, Tensor]) -> dict[str, Tensor]:
        names = [name for name, layer in self.named_modules() if isinstance(layer, nn.Conv2d)]
        state = {}
        for name, (conv, norm) in zip(names, _HUB_LAYERS, strict=True):
            std = (hub_state[f"{norm}.running_var"] + _NORM_EPSILON).sqrt()
            gain, mean = hub_state[f"{norm}.weight"] / std, hub_state[f"{norm}.running_mean"]
            state[f"{name}.weight"] = hub_state[f"{conv}.weight"] * gain.view(-1, 1, 1, 1)
            state[f"{name}.bias"] = hub_state[f"{norm}.bias"] - mean * gain
        return state


def _create_conv(
    in_width: int, out_width: int, kernel: int = 1, stride: int = 1, groups: int = 1
) -> nn.Conv2d:
    return nn.Conv2d(in_width, out_width, kernel, stride, kernel // 2, groups=groups)


def _create_stage(
    in_width: int, width: int, blocks: tuple[tuple[int, int, int], ...]
) -> nn.Sequential:
    first = InvertedBottleneck(in_width, width, *blocks[0])
    return nn.Sequential(first, *(InvertedBottleneck(width, width, *spec) for spec in blocks[1:]))
