"""The linear probe: a head on a frozen backbone, fitted by ridge regression."""

import math
from itertools import product

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from inkfit.data.splits import sample_per_class
from inkfit.inference.label_issues import fit_kernel_ridge, is_only_group_of_class
from inkfit.training.inputs import BackboneFeatureCache
from inkfit.training.networks import Network
from inkfit.training.networks.backbone import Backbone, FeatureScaler
from inkfit.training.plan import TrainingPlan

_TARGET_SAMPLE_COUNT, _MAX_SAMPLE_COUNT = 600, 3000
_GROUP_GAINS = (0.0, 1.0, 2.5)  # candidates for each feature group after the first
_MIN_ERROR_RATIO = 0.85  # that an added group must reach; a smaller improvement is often noise


@torch.no_grad()
def fit_linear_probe(network: Network, plan: TrainingPlan, cache: BackboneFeatureCache) -> None:
    """Select the backbone's feature groups by leave-one-out error, and fit the head on them."""
    backbone, scaler = network.body
    assert isinstance(backbone, Backbone) and isinstance(scaler, FeatureScaler)
    train, class_count, penalty = (
        plan.dataset.train,
        len(plan.dataset.classes),
        backbone.ridge_penalty,
    )
    count_per_class = max(_TARGET_SAMPLE_COUNT // class_count, 2)
    sample = sample_per_class(train.labels[plan.train_indices], count_per_class, seed=0)
    indices = plan.train_indices[sample[:_MAX_SAMPLE_COUNT]]
    features = cache.run_backbone(train.array[indices]).cpu()
    labels, folds = torch.as_tensor(train.labels[indices]), plan.duplicate_groups[indices]
    # Duplicates are left out together, unless that would leave out their whole class.
    singleton_folds = folds.max() + 1 + np.arange(len(folds))
    folds = np.where(is_only_group_of_class(labels.numpy(), folds), singleton_folds, folds)

    targets = functional.one_hot(labels, class_count).double()
    mean = features.double().mean(0)
    centered = features - mean
    groups = centered.split(scaler.widths, dim=1)
    group_norms = torch.stack([group.norm(dim=1).mean() + 1e-9 for group in groups])
    kernels = torch.stack([group @ group.T for group in groups])

    def solve_ridge(gains: tuple[float, ...]) -> tuple[Tensor, Tensor]:
        kernel = torch.einsum("g,gij->ij", (torch.tensor(gains) / group_norms) ** 2, kernels)
        kernel += 1  # for the bias
        duals, scores = fit_kernel_ridge(kernel.numpy(), targets.numpy(), folds, penalty)
        return torch.as_tensor(duals), torch.as_tensor(scores)

    def compute_penalized_error(gains: tuple[float, ...]) -> float:
        error = float((solve_ridge(gains)[1] - targets).square().mean())
        return error / _MIN_ERROR_RATIO ** sum(map(bool, gains[1:]))

    candidates = ((1.0, *gains) for gains in product(_GROUP_GAINS, repeat=len(groups) - 1))
    gains = min(candidates, key=compute_penalized_error)
    duals, leave_one_out_scores = solve_ridge(gains)
    gain = (torch.tensor(gains) / group_norms).repeat_interleave(torch.tensor(scaler.widths))
    norm = math.hypot(*gains)  # the head receives features of about unit length
    scaler.load_state_dict({"centre": mean, "gain": gain / norm})
    scale = _fit_logit_scale(leave_one_out_scores, labels)
    weight = duals.T @ (centered * gain)
    network.head.load_state_dict({"weight": scale * norm * weight, "bias": scale * duals.sum(0)})


def _fit_logit_scale(scores: Tensor, labels: Tensor) -> float:
    """The factor that converts ridge scores to calibrated logits."""
    smoothing = 1 / (len(labels) + 2)  # a few correct predictions do not justify certainty

    def compute_scaled_loss(scale: float) -> float:
        return float(functional.cross_entropy(scale * scores, labels, label_smoothing=smoothing))

    return float(min(torch.logspace(0.3, 1.4, 23).tolist(), key=compute_scaled_loss))
