"""The ink finder: a small U-Net that maps an image to per-pixel ink logits."""

import torch
from torch import nn
from torch.nn import functional


def create_conv_block(in_channels, out_channels, kernel_size=3, stride=1):
    convolution = nn.Conv2d(
        in_channels, out_channels, kernel_size, stride, (kernel_size - 1) // 2, bias=False
    )
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU())


class InkFinder(nn.Module):
    """Takes RGB in 0..255, (N, 3, H, W), with sides that are multiples of 16."""

    def __init__(self):
        super().__init__()
        self.stem = create_conv_block(5, 32, kernel_size=4, stride=2)
        widths = [(32, 32), (32, 48), (48, 64)]
        self.down = nn.ModuleList(
            nn.Sequential(create_conv_block(a, b, stride=2), create_conv_block(b, b))
            for a, b in widths
        )
        self.global_context = nn.Sequential(
            create_conv_block(128, 64, kernel_size=1), nn.Conv2d(64, 64, 1)
        )
        self.projections = nn.ModuleList(nn.Conv2d(b, a, 1) for a, b in widths[::-1])
        self.up = nn.ModuleList(
            [create_conv_block(48, 48), create_conv_block(32, 32), create_conv_block(32, 16)]
        )
        self.head = nn.Conv2d(16, 4, 3, padding=1)

    def forward(self, pixels):
        levels = [self.stem(compute_input_features(pixels))]
        for down in self.down:
            levels.append(down(levels[-1]))
        x = levels.pop()
        # Distinguishing ink from paper needs global context.
        pooled = torch.cat([x.mean((2, 3), keepdim=True), x.amax((2, 3), keepdim=True)], 1)
        x = (x + self.global_context(pooled)).relu()
        for project, up in zip(self.projections, self.up, strict=True):
            x = up((functional.interpolate(project(x), scale_factor=2) + levels.pop()).relu())
        return functional.pixel_shuffle(self.head(x), 2)


def compute_input_features(pixels):
    """Stack contrast-normalized colour, brightness and a normalized high-pass channel."""
    centered = pixels - pixels.mean((2, 3), keepdim=True)
    normalized = centered / (centered.abs().amax((1, 2, 3), keepdim=True) + 16)
    gray = pixels.mean(1, keepdim=True)
    high_pass = gray - functional.avg_pool2d(gray, 5, 1, 2, count_include_pad=False)
    stacked = torch.cat([2 * normalized, gray / 255 - 0.5, high_pass / (high_pass.abs() + 10)], 1)
    return stacked.contiguous(memory_format=torch.channels_last)
