"""Train the small stroke encoder, from which `auto` starts on large data sets.

The training data is Omniglot, the Pen-Based Handwritten Digits and synthetic digits; it excludes
MNIST. It takes about two minutes on two cores:

    python -m scripts.pretrain_small_encoder DATA_DIRECTORY

DATA_DIRECTORY contains omniglot.npz and pendigits.npz, each with `images` (light on black) and
`labels`.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

import inkfit
from inkfit.config.presets import SMALL_ENCODER
from inkfit.config.schema import SMALL_STROKE_ENCODER
from inkfit.data.synthetic import generate_digits
from inkfit.imaging.transforms import InkTransform
from inkfit.training.pretrained import ENCODER_FILES
from inkfit.training.weights import serialize_tensors

TRANSFORM = InkTransform.from_size(SMALL_ENCODER.inputs.size)
RECIPE = SMALL_ENCODER.but(
    name="small-encoder", lr=0.03, label_smoothing=0.1, epochs=20, epoch_size=120_000,
    distort=0.09, elastic=0.025, tone=0.5, balance=False, calibration=0, holdout=0.01,
)  # fmt: skip


def build_dataset(directory):
    omniglot, pendigits = (np.load(directory / f"{name}.npz") for name in ("omniglot", "pendigits"))
    is_kept = omniglot["labels"] % 2 == 0  # the network lacks the capacity for more classes
    synthetic, synthetic_labels = generate_digits(30_000, TRANSFORM, np.random.default_rng(1))
    real = [
        TRANSFORM.frame_batch(images)
        for images in (omniglot["images"][is_kept], pendigits["images"])
    ]
    labels = omniglot["labels"][is_kept] + 10, pendigits["labels"], synthetic_labels
    return np.concatenate([*real, synthetic]), np.concatenate(labels)


def main(directory):
    with tempfile.TemporaryDirectory() as run_directory:
        model = inkfit.train(build_dataset(Path(directory)), RECIPE, out=run_directory)
        print(model.run.summary_text)
        body = model.module()[:-1]
    ENCODER_FILES[SMALL_STROKE_ENCODER].write_bytes(serialize_tensors(body.half().state_dict()))


if __name__ == "__main__":
    main(*sys.argv[1:])
