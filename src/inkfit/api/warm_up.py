"""Paying the one-time costs of training in advance, in a process that waits for a user."""

import gc

import cv2
import numpy as np

from inkfit.data.loading import load_data
from inkfit.inference.recipe_file import load_overrides
from inkfit.training.plan import Planner


def warm_up_training() -> None:
    """Import torch, and preprocess, train on and export a few drawings. It writes no file."""
    from inkfit.training.fit import fit_in_memory
    from inkfit.training.threads import use_one_thread

    labels = np.arange(6) % 2
    images = [np.full((96, 96, 3), 255, np.uint8) for _ in labels]
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        origin, black = (24 + index, 72), (0, 0, 0)
        cv2.putText(image, "OX"[label], origin, cv2.FONT_HERSHEY_SIMPLEX, 2, black, 3)
    overrides = load_overrides(None, epochs=1, epoch_size=16, batch_size=16)
    with use_one_thread():  # leaves the other cores to live predictions
        fit_in_memory(Planner(load_data((images, labels))).build_plan(overrides))
    gc.collect()
    gc.freeze()  # later collections skip the imported objects
