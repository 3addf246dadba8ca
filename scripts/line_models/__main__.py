"""Train a line model on composed samples. Each takes up to an hour on one core:

    python -m scripts.line_models cells DATA_DIRECTORY
    python -m scripts.line_models hangul

DATA_DIRECTORY contains pendigits.npz and omniglot.npz. `fonts.py` lists the fonts to install.
"""

import sys
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import nn

from inkfit.config import Recipe
from inkfit.ocr.readers.line_models import CELL_MODEL, HANGUL_MODEL, HEIGHT, STEP, frame_line
from inkfit.training.networks import Network
from inkfit.training.optim import Optimizer, compute_learning_rate
from scripts.line_models.cells import CellComposer
from scripts.line_models.hangul import HangulComposer

LEARNING = Recipe(
    optimizer="muon", lr=0.02, momentum=0.9, weight_decay=0.03, schedule="decay"
).learning
STEP_COUNTS = {"cells": 15_000, "hangul": 7500}
BATCH_SIZE, BATCHES_PER_ROUND = 48, 24


def create_block(in_channels, out_channels, kernel, stride=1, padding=0, dilation=1, pool=None):
    convolution = nn.Conv2d(
        in_channels, out_channels, kernel, stride, padding, dilation, bias=False
    )
    pooling = [nn.MaxPool2d(pool)] if pool else []
    return nn.Sequential(convolution, *pooling, nn.BatchNorm2d(out_channels), nn.ReLU())


class LineNetwork(nn.Module):
    """Maps ink, (B, 1, HEIGHT, W), to logits, (B, W / STEP, classes)."""

    def __init__(self, class_count, width=160):
        super().__init__()
        self.features = nn.Sequential(
            create_block(1, 24, 4, stride=2, padding=1),  # 16 x W / 2
            create_block(24, 48, 3, padding=1, pool=2),  # 8 x W / 4
            create_block(48, 64, 3, padding=1, pool=(2, 1)),
            create_block(64, 96, 3, padding=1),
            create_block(96, width, (4, 1)),  # 1 x W / 4
        )
        self.context = nn.ModuleList(
            create_block(width, width, (1, 3), padding=(0, dilation), dilation=dilation)
            for dilation in (1, 2, 4)
        )
        self.head = nn.Conv2d(width, class_count, 1)

    def forward(self, ink):
        x = self.features(ink)
        for block in self.context:
            x = x + block(x)
        return self.head(x)[:, :, 0].transpose(1, 2)


def iterate_batches(composer, alphabet, random):
    """Yield the images, labels, step counts and label lengths of samples of similar widths."""
    while True:
        samples = [composer.compose_sample() for _ in range(BATCH_SIZE * BATCHES_PER_ROUND)]
        samples = [(frame_line(ink, height), text) for ink, height, text in samples]
        samples.sort(key=lambda sample: sample[0].shape[1] + random.uniform(0, 24))
        for index in random.permutation(BATCHES_PER_ROUND):
            images, texts = zip(*samples[index * BATCH_SIZE :][:BATCH_SIZE], strict=True)
            widths = [image.shape[1] for image in images]
            batch = np.zeros((BATCH_SIZE, 1, HEIGHT, max(widths) + -max(widths) % 8), np.uint8)
            for row, image in zip(batch, images, strict=True):
                row[0, :, : image.shape[1]] = image
            labels = [alphabet.index(character) + 1 for character in "".join(texts)]
            step_counts = [width // STEP for width in widths]
            yield (
                torch.from_numpy(batch) / 255,
                torch.tensor(labels),
                step_counts,
                list(map(len, texts)),
            )


def export_onnx(network, path):
    torch.onnx.export(
        nn.Sequential(network, nn.Softmax(2)), (torch.zeros(1, 1, HEIGHT, 64),), path,
        input_names=["ink"], output_names=["probabilities"], opset_version=17, dynamo=False,
        dynamic_axes={"ink": {3: "width"}, "probabilities": {1: "steps"}},
    )  # fmt: skip


def main(name, directory=None):
    cv2.setNumThreads(1)
    torch.manual_seed(0)
    random = np.random.default_rng(0)
    model = CELL_MODEL if name == "cells" else HANGUL_MODEL
    composer = CellComposer(Path(directory), random) if name == "cells" else HangulComposer(random)
    network = LineNetwork(1 + len(model.alphabet)).to(memory_format=torch.channels_last)
    optimizer = Optimizer(Network(network, network, nn.Sequential(), network.head), LEARNING)
    batches = iterate_batches(composer, model.alphabet, random)
    step_count, loss_sum = STEP_COUNTS[name], 0
    criterion = nn.CTCLoss(reduction="sum", zero_infinity=True)
    for step in range(1, step_count + 1):
        images, labels, step_counts, label_lengths = next(batches)
        log_probabilities = network(images).log_softmax(2).transpose(0, 1)
        lengths = step_counts, label_lengths
        loss = criterion(log_probabilities, labels, *lengths) / BATCH_SIZE
        optimizer.zero_grad()
        loss.backward()
        optimizer.step(compute_learning_rate(LEARNING, step / step_count))
        loss_sum += loss.item()
        if step % 250 == 0:
            print(f"step {step}  loss {loss_sum / 250:.4f}", flush=True)
            export_onnx(network, model.path)
            loss_sum = 0


if __name__ == "__main__":
    main(*sys.argv[1:])
