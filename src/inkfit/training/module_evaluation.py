"""Scoring a user's trained `nn.Module` in PyTorch, without a run or a model file."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import nn

from inkfit.imaging.ops import Array
from inkfit.inference.metrics import Evaluation
from inkfit.training.devices import preserve_device, seed_training, select_device
from inkfit.training.inputs import ImageStore
from inkfit.training.networks.custom import create_adapter, preserve_module_state
from inkfit.training.plan import TrainingPlan


def score_module(module: nn.Module, plan: TrainingPlan, device_name: str | None) -> Evaluation:
    """The module's predictions for `plan.eval_split`, on the inputs that the plan trains on."""
    device, split, classes = select_device(device_name), plan.eval_split, plan.dataset.classes
    labels = split.labels
    with seed_training(plan.recipe.sampling.seed, device), preserve_device(module):
        store = ImageStore(plan, device)
        example = store.scale_images(plan.dataset.train.array[[0, -1, 0]])
        adapter = create_adapter(module, plan.recipe, example)
        if indices := adapter.find_output_indices(len(classes), classes):
            # As in a plain loop, predicting a class that the data lacks is an error.
            names = dict(zip(indices, classes, strict=True))
            classes = tuple(names.get(i, f"#{i}") for i in range(adapter.output_count))
            labels = np.array(indices)[labels]
        batch_size = store.eval_batch_size

        def iterate_outputs() -> Iterator[tuple[Array, Array]]:
            for start in range(0, len(split), batch_size):
                inputs = store.get_eval_inputs(split, slice(start, start + batch_size))
                logits = adapter(*inputs).cpu()
                yield logits.softmax(1).numpy(), logits.numpy()

        with preserve_module_state(adapter, device), torch.no_grad():
            adapter.eval()
            return Evaluation.from_batches(classes, labels, iterate_outputs())
