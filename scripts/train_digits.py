"""Train `digits`, the bundled model. It takes about five minutes on two cores:

    python -m scripts.train_digits DATA_DIRECTORY

The training data is MNIST's training split and the Pen-Based Handwritten Digits.
DATA_DIRECTORY contains the latter as pendigits.npz, with `images` (light on black) and `labels`.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

import inkfit
from inkfit.imaging.transforms import InkTransform
from inkfit.inference.runtime import DIGITS_FILE

# Overrides of `best`: a narrower network and one view for fast inference, and more varied data.
SETTINGS = {
    "name": "digits", "views": 1, "deskew": False, "drawn_digits": 0.25, "outliers": 0.08,
    "convolutions": ("32 pad=1 pool", "48 pad=1", "64 pad=1 pool", "96 pad=1", "96 pad=1 pool"),
    "hidden": (128,), "hard_examples": 0.3, "epochs": 6, "epoch_size": 160_000, "tone": 0.55,
}  # fmt: skip


def main(directory):
    mnist, pendigits = inkfit.load_data("mnist"), np.load(Path(directory) / "pendigits.npz")
    images = np.concatenate(
        [mnist.train.array, InkTransform.from_size(28).frame_batch(pendigits["images"])]
    )
    labels = np.concatenate([mnist.train.labels, pendigits["labels"]])
    with tempfile.TemporaryDirectory() as run_directory:
        data = (images, labels), (mnist.test.array, mnist.test.labels)
        model = inkfit.train(data, "best", out=run_directory, **SETTINGS)
        print(model.run.summary_text)
        model.save(DIGITS_FILE)


if __name__ == "__main__":
    main(*sys.argv[1:])
