"""Train the ink finder on synthetic scenes. It takes about twenty minutes on two cores:

    python -m scripts.finder DATA_DIRECTORY

DATA_DIRECTORY contains omniglot.npz and pendigits.npz, each with `images` (light on black). The
other symbols come from MNIST's training split, synthetic strokes and fonts.
"""

import sys
from pathlib import Path

import cv2
import numpy as np
import torch
from joblib import Parallel, delayed
from torch import nn
from torch.nn import functional

from inkfit.config import Recipe
from inkfit.imaging.components import FINDER_FILE
from inkfit.training.devices import has_native_bf16
from inkfit.training.networks import Network
from inkfit.training.optim import Optimizer, compute_learning_rate
from scripts.finder.network import InkFinder
from scripts.finder.scenes import render_scene
from scripts.finder.symbols import SymbolSampler

# The number of scenes of each (height, width).
SCENE_COUNTS = {
    (64, 64): 90_000, (64, 48): 18_000, (48, 64): 10_000, (64, 32): 10_000, (32, 64): 5_000,
    (64, 16): 8_000, (16, 64): 4_000, (96, 96): 9_000, (96, 64): 7_000, (64, 96): 7_000,
    (96, 32): 2_000, (32, 96): 3_000, (128, 128): 7_000, (64, 192): 2_000, (192, 192): 1_500,
}  # fmt: skip
RECIPE = Recipe(optimizer="muon", momentum=0.9, weight_decay=0.02, schedule="decay")
BATCH_PIXELS = 48 * 64 * 64


def generate_scenes(directory, seed, fraction):
    """Render `fraction` of SCENE_COUNTS, as one array per shape."""
    cv2.setNumThreads(1)
    random = np.random.default_rng(seed)
    symbols = SymbolSampler(directory, random)
    return [
        np.stack([render_scene(shape, symbols, random) for _ in range(round(fraction * count))])
        for shape, count in SCENE_COUNTS.items()
    ]


def sample_batch(scenes):
    """Return images (B, 3, H, W) and ink masks (B, 1, H, W), with flip and colour augmentation."""
    count = max(BATCH_PIXELS // scenes[0, ..., 0].numel(), 8)
    batch = scenes[torch.randint(len(scenes), (count,))]
    batch[::4] = batch[::4].flip(2)
    batch = batch.permute(0, 3, 1, 2).float()
    pixels = batch[:, torch.randperm(3)]
    pixels[1::6] = (
        pixels[1::6]
        .mean(1, keepdim=True)
        .where(_has_luminance_contrast(pixels[1::6]), pixels[1::6])
    )
    return pixels, batch[:, 3:] / 255


def _has_luminance_contrast(pixels):
    """Return whether each image keeps most of its contrast in greyscale."""
    return (pixels.mean(1).std((1, 2)) > 0.7 * pixels.std((2, 3)).amax(1))[:, None, None, None]


def compute_mask_loss(logits, ink):
    """Cross-entropy plus each 16x16 block's maximum: one false positive corrupts a bounding box."""
    losses = functional.binary_cross_entropy_with_logits(logits, ink, reduction="none")
    entropy = -(torch.xlogy(ink, ink) + torch.xlogy(1 - ink, 1 - ink))  # of soft targets
    max_losses = functional.max_pool2d(losses - entropy, 16)
    return losses.mean() + 0.1 * max_losses.mean()


def train_finder(finder, scenes, steps, lr):
    learning = RECIPE.but(lr=lr).learning
    finder.to(memory_format=torch.channels_last)
    optimizer = Optimizer(Network(finder, finder, nn.Sequential(), finder.head), learning)
    weights = torch.tensor([float(images.numel()) for images in scenes])
    bf16, loss_sum = has_native_bf16(torch.device("cpu")), 0.0
    for step, shape_index in enumerate(torch.multinomial(weights, steps, replacement=True), 1):
        pixels, ink = sample_batch(scenes[shape_index])
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            logits = finder(pixels)
        loss = compute_mask_loss(logits.float(), ink)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step(compute_learning_rate(learning, step / steps))
        loss_sum += loss.item()
        if step % 500 == 0:
            print(f"step {step}  loss {loss_sum / 500:.4f}", flush=True)
            loss_sum = 0.0


def export_onnx(finder, path):
    dynamic_axes = {0: "batch", 2: "height", 3: "width"}
    torch.onnx.export(
        nn.Sequential(finder, nn.Sigmoid()).eval(), (torch.zeros(1, 3, 64, 64),), path,
        input_names=["pixels"], output_names=["ink"], opset_version=17, dynamo=False,
        dynamic_axes={"pixels": dynamic_axes, "ink": dynamic_axes},
    )  # fmt: skip


def main(directory):
    shards = Parallel(-1)(
        delayed(generate_scenes)(Path(directory), seed, 1 / 4) for seed in range(4)
    )
    scenes = [torch.from_numpy(np.concatenate(images)) for images in zip(*shards, strict=True)]
    torch.manual_seed(0)
    finder = InkFinder()
    train_finder(finder.train(), scenes, steps=24_000, lr=0.02)
    # Batch statistics depend on the batch's shape, so the last phase uses the running statistics.
    train_finder(finder.eval(), scenes, steps=9_000, lr=0.003)
    export_onnx(finder, FINDER_FILE)


if __name__ == "__main__":
    main(*sys.argv[1:])
