"""Layers and initialization that the network families share."""

import torch
from torch import Tensor, nn

from inkfit.training.augment import build_pixel_basis

Shape = tuple[int, ...]  # of one image, with the channels first
Layers = tuple[list[nn.Module], nn.Linear]  # a body and a head


def init_weights(module: nn.Module, init: str) -> None:
    for layer in module.modules():
        if init != "default" and isinstance(layer, nn.Linear | nn.Conv2d):
            (nn.init.xavier_uniform_ if init == "xavier" else nn.init.kaiming_normal_)(layer.weight)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


def to_channels_last(module: nn.Module) -> None:
    """Use the channels-last memory format, in which convolutions are fastest."""

    def register_layout_hook(_: nn.Module, inputs: tuple[Tensor]) -> None:
        # Flatten returns a channels-first gradient, which triples the previous layer's cost.
        if inputs[0].requires_grad and inputs[0].ndim == 4:
            inputs[0].register_hook(lambda g: g.contiguous(memory_format=torch.channels_last))

    module.to(memory_format=torch.channels_last)
    for layer in module.modules():
        if isinstance(layer, nn.Flatten):
            layer.register_forward_pre_hook(register_layout_hook)


class FrozenBatchNorm(nn.BatchNorm2d):
    """Batch norm that uses its stored statistics in training too, for inputs of any rank."""

    def forward(self, x: Tensor) -> Tensor:
        statistics = self.running_mean, self.running_var
        return nn.functional.batch_norm(x, *statistics, self.weight, self.bias, eps=self.eps)


class SmallMapConv2d(nn.Conv2d):
    """An unpadded convolution that trains as a matrix product over its input's patches.

    With AVX2, oneDNN's backward pass on a small feature map takes twice as long.
    """

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and x.is_cpu and torch.backends.cpu.get_cpu_capability() == "AVX2"):
            return super().forward(x)
        (batch_size, _, height, width), kernel = x.shape, self.kernel_size[0]
        pixel_indices = torch.arange(height * width).view(height, width)
        patch_indices = pixel_indices.unfold(0, kernel, 1).unfold(1, kernel, 1)  # (H', W', K, K)
        patches = x.permute(0, 2, 3, 1).flatten(1, 2).index_select(1, patch_indices.flatten())
        patches = patches.view(batch_size, *patch_indices.shape[:2], -1)  # (B, H', W', K * K * C)
        weight = self.weight.permute(0, 2, 3, 1).flatten(1)
        return nn.functional.linear(patches, weight, self.bias).permute(0, 3, 1, 2)


class Deskew(nn.Module):
    """Centres each image and shears it by its second moments, which removes the slant."""

    moment_basis: Tensor
    grid_basis: Tensor

    def __init__(self, side: int) -> None:
        super().__init__()
        x, y, one = build_pixel_basis(side, side)
        zero = torch.zeros_like(one)
        grids = [torch.stack(axes, 1) for axes in ((one, zero), (zero, one), (y, zero), (x, y))]
        self.register_buffer(
            "moment_basis", torch.stack([one, x, y, x * y, y * y], 1), persistent=False
        )
        self.register_buffer("grid_basis", torch.stack(grids).flatten(1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        with torch.autocast(images.device.type, enabled=False):
            sums = images.flatten(1) @ self.moment_basis
            x, y, xy, yy = (sums[:, 1:] / (sums[:, :1] + 1e-6)).split(1, dim=1)
            slant = ((xy - x * y) / (yy - y * y + 1e-3)).clamp(-1, 1)
            grid = torch.addmm(self.grid_basis[3], torch.cat([x, y, slant], 1), self.grid_basis[:3])
            grid = grid.view(-1, *images.shape[2:], 2)
            return nn.functional.grid_sample(images, grid, align_corners=False)
