"""Batched data augmentation on the device, and test-time augmentation."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from inkfit.config import Recipe


class Augmenter:
    """Applies random warps and intensity changes to images, (N, C, H, W) in 0..255."""

    def __init__(self, recipe: Recipe, shape: tuple[int, ...], device: torch.device) -> None:
        self._config, self._is_ink = recipe.augmentation, recipe.inputs.frames_ink
        if self._config.has_warp:
            self._basis = build_pixel_basis(shape[1], shape[2], bool(self._config.elastic)).to(
                device
            )
            self._pixel_size = torch.tensor([2 / shape[2], 2 / shape[1]], device=device)

    def __call__(self, images: Tensor, strength: float) -> Tensor:
        config, batch_size = self._config, len(images)
        if config.has_warp:
            images = self._warp_images(images.float(), strength)
        if not config.tone:
            return images
        images = images.float()
        amount = (
            config.tone * strength * (2 * torch.rand(batch_size, 1, 1, 1, device=images.device) - 1)
        )
        if self._is_ink:
            # Strokes have soft edges: amplifying them widens a stroke, and clipping them thins it.
            gain = 1 + amount.abs() + 1.5 * amount.clamp(min=0)
            return images.mul_(gain).add_(255 * amount.clamp(max=0)).clamp_(0, 255)
        return images.mul_(1 + amount).add_(64 * amount.roll(1, 0))

    def _warp_images(self, images: Tensor, strength: float) -> Tensor:
        config, (batch_size, _, height, width) = self._config, images.shape
        # Each sampling grid is a random combination of the basis, so one matmul builds all.
        coefficients = torch.randn(batch_size, 2, len(self._basis), device=images.device) * strength
        coefficients[..., :2] *= config.distort
        coefficients[..., 2] *= 2 * config.shift
        coefficients[..., 3:] *= config.elastic
        if not self._is_ink:  # whole pixels, since resampling would blur fine texture
            coefficients[..., 2] = (
                coefficients[..., 2] / self._pixel_size
            ).round() * self._pixel_size
        coefficients[:, 0, 0] += 1
        coefficients[:, 1, 1] += 1
        if config.rotation:
            angles = torch.rand(batch_size, device=images.device) * 2 - 1
            angles *= math.radians(config.rotation) * strength
            # Both axes span -1..1, so the aspect ratio scales the off-diagonal terms.
            cos, sin, aspect_ratio = angles.cos(), angles.sin(), width / height
            rotations = torch.stack([cos, -sin / aspect_ratio, sin * aspect_ratio, cos], 1)
            coefficients[..., :2] = coefficients[..., :2] @ rotations.view(-1, 2, 2)
        if config.flip:
            coefficients[:, 0] *= torch.randint(2, (batch_size, 1), device=images.device) * 2 - 1
        grid = (
            (coefficients.flatten(0, 1) @ self._basis)
            .view(batch_size, 2, height, width)
            .permute(0, 2, 3, 1)
        )
        padding_mode = "zeros" if self._is_ink else "reflection"
        return functional.grid_sample(images, grid, padding_mode=padding_mode, align_corners=False)


class TestTimeAugmentation(nn.Module):
    """A network's mean logits over a few fixed views, each shifted by a pixel or flipped."""

    def __init__(self, network: nn.Module, recipe: Recipe) -> None:
        super().__init__()
        self.network, self.use_flip = network, recipe.augmentation.flip
        shifts = [(1, 1), (-1, -1), (1, -1), (-1, 1)]
        if self.use_flip:
            shifts.insert(0, (0, 0))
        self.shifts = shifts[: recipe.architecture.views - 1]

    def forward(self, images: Tensor, *traits: Tensor) -> Tensor:
        total: Tensor = self.network(images, *traits)
        for index, shift in enumerate(self.shifts):
            view = images.flip(3) if self.use_flip and index % 2 == 0 else images
            total = total + self.network(view.roll(shift, (2, 3)) if any(shift) else view, *traits)
        return total / (len(self.shifts) + 1)


def wrap_with_tta(network: nn.Module, recipe: Recipe) -> nn.Module:
    """`network` with test-time augmentation, if the recipe has more than one view."""
    return TestTimeAugmentation(network, recipe) if recipe.architecture.views > 1 else network


def build_pixel_basis(height: int, width: int, with_sinusoids: bool = False) -> Tensor:
    """x, y and 1 at each pixel, then sinusoids in four directions: (K, height * width)."""
    axes = ((2 * torch.arange(side) + 1) / side - 1 for side in (height, width))
    y, x = (axis.flatten() for axis in torch.meshgrid(*axes, indexing="ij"))
    directions = (3 * x, 3 * y, 2.4 * (x + y), 2.4 * (x - y)) if with_sinusoids else ()
    sinusoids = [wave(phase) for phase in directions for wave in (torch.sin, torch.cos)]
    return torch.stack([x, y, torch.ones_like(x), *sinusoids])
