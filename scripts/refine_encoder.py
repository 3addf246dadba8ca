"""Stage 2 of the stroke encoder: fine-tuning on real handwriting.

It overwrites the weights from scripts/pretrain_encoder.py, so run it once after that script. The
training data excludes MNIST. It needs the same fonts, and takes about ten minutes on one core with
native bf16:

    python -m scripts.refine_encoder DATA_DIRECTORY

DATA_DIRECTORY contains omniglot.npz (Lake, Salakhutdinov and Tenenbaum; without Hangul) and
pendigits.npz (Alpaydin and Alimoglu), each with `images` (light on black) and `labels`.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from joblib import Parallel, delayed
from torch.nn import functional

from inkfit.config.presets import ENCODER
from inkfit.config.schema import STROKE_ENCODER
from inkfit.training.augment import Augmenter
from inkfit.training.networks import Network, create_network
from inkfit.training.networks.layers import to_channels_last
from inkfit.training.optim import Optimizer, compute_learning_rate
from inkfit.training.pretrained import ENCODER_FILES
from inkfit.training.weights import load_weights, read_weights, serialize_tensors
from scripts.pretrain_encoder import TRANSFORM, generate_classes, render_class

RECIPE = ENCODER.but(lr=0.012, weight_decay=0.02, elastic=0.03)
INPUT_SHAPE = TRANSFORM.input_shape
STEP_COUNT = 2800
OMNIGLOT_BATCH_SIZE, DIGIT_BATCH_SIZE, SYNTHETIC_BATCH_SIZE = 128, 16, 112
LOGIT_SCALE = 14  # multiplies cosine similarities
# About five Omniglot alphabets are held out, to measure accuracy on unseen writing systems.
HELD_OUT_CLASSES = np.r_[95:136, 202:280, 366:400]


class PrototypeTask:
    """Classification by the nearest class mean, which is how `auto` initializes a new head.

    Sources and orientations have symbols in common, so each is a separate task.
    """

    def __init__(self, images, labels, batch_size):
        self.images, self.batch_size = images, batch_size
        self.labels = torch.as_tensor(np.unique(labels, return_inverse=True)[1])

    @torch.no_grad()
    def init_prototypes(self, body):
        """Initialize each prototype from up to six samples of its class."""
        indices = torch.randperm(len(self.labels))
        indices = indices[self.labels[indices].argsort(stable=True)]
        indices = torch.cat(
            [class_indices[:6] for class_indices in indices.split(self.labels.bincount().tolist())]
        )
        features = torch.cat(
            [extract_features(body, self.images[chunk]) for chunk in indices.split(256)]
        )
        self.center = features.mean(0)
        sums = torch.zeros(int(self.labels.max()) + 1, len(self.center))
        sums.index_add_(0, self.labels[indices], features - self.center)
        self.prototypes = functional.normalize(sums)

    def sample_batch(self):
        indices = torch.randint(len(self.labels), (self.batch_size,))
        return self.images[indices], self.labels[indices]

    def compute_loss(self, features, labels):
        """Return the summed loss, and update the prototypes as moving averages of `features`."""
        self.center = self.center.detach().lerp(features.mean(0), 0.1)
        features = functional.normalize(features - self.center)
        logits = LOGIT_SCALE * (features.bfloat16() @ self.prototypes.bfloat16().T).float()
        self.prototypes[labels] = functional.normalize(
            self.prototypes[labels].lerp(features.detach(), 0.15)
        )
        return functional.cross_entropy(logits, labels, reduction="sum")


def extract_features(body, images):
    with torch.autocast("cpu", torch.bfloat16):
        return body(images / 255).float()


def to_nchw_tensor(images):
    return torch.as_tensor(images).permute(0, 3, 1, 2)


def create_real_tasks(directory):
    """Return the digit task, then one Omniglot task for each of eight orientations."""
    omniglot, pendigits = (np.load(directory / f"{name}.npz") for name in ("omniglot", "pendigits"))
    is_kept = ~np.isin(omniglot["labels"], HELD_OUT_CLASSES)
    upright = to_nchw_tensor(TRANSFORM.frame_batch(omniglot["images"][is_kept]))
    orientations = [
        view.rot90(turns, (2, 3)) for view in (upright, upright.flip(3)) for turns in range(4)
    ]
    return [
        PrototypeTask(
            to_nchw_tensor(TRANSFORM.frame_batch(pendigits["images"])),
            pendigits["labels"],
            DIGIT_BATCH_SIZE,
        ),
        *(
            PrototypeTask(images, omniglot["labels"][is_kept], OMNIGLOT_BATCH_SIZE)
            for images in orientations
        ),
    ]


def create_synthetic_task():
    """Return the stage 1 classes with a sixth of their samples, to prevent forgetting."""
    classes = generate_classes(np.random.default_rng(0))
    reduced_classes = [
        [(forms, count // 6, wobble) for forms, count, wobble in styles] for styles in classes
    ]
    images = Parallel(-1)(
        delayed(render_class)(styles, seed) for seed, styles in enumerate(reduced_classes)
    )
    labels = np.repeat(np.arange(len(images)), list(map(len, images)))
    return PrototypeTask(to_nchw_tensor(np.concatenate(images)), labels, SYNTHETIC_BATCH_SIZE)


def refine_weights(weights, synthetic, digits, *orientations):
    torch.manual_seed(0)
    body = create_network(RECIPE, INPUT_SHAPE, 2).body
    load_weights(body, weights, ENCODER_FILES[STROKE_ENCODER])
    to_channels_last(body)
    for task in (synthetic, digits, *orientations):
        task.init_prototypes(body.eval())
    body.train()
    optimizer = Optimizer(Network.from_layers(list(body), torch.nn.Identity()), RECIPE.learning)
    augment = Augmenter(RECIPE, INPUT_SHAPE, torch.device("cpu"))
    for step in range(STEP_COUNT):
        tasks = synthetic, digits, orientations[step % len(orientations)]
        images, labels = zip(*(task.sample_batch() for task in tasks), strict=True)
        features = extract_features(body, augment(torch.cat(images), 1))
        task_features = features.split([task.batch_size for task in tasks])
        loss = sum(map(PrototypeTask.compute_loss, tasks, task_features, labels)) / len(features)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step(compute_learning_rate(RECIPE.learning, (step + 0.5) / STEP_COUNT))
        if step % 200 == 0:
            print(f"step {step} of {STEP_COUNT}: loss {loss.item():.3f}", flush=True)
    return body.half().state_dict()


def main(directory):
    path = ENCODER_FILES[STROKE_ENCODER]
    weights = refine_weights(
        read_weights(path), create_synthetic_task(), *create_real_tasks(Path(directory))
    )
    path.write_bytes(serialize_tensors(weights))


if __name__ == "__main__":
    main(*sys.argv[1:])
