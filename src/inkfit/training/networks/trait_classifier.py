"""Separating classes of the same shape by their traits: size, position or colour."""

import torch
from torch import Tensor, nn

from inkfit.data.confusable import fit_traits
from inkfit.imaging.traits import TRAIT_BYTES
from inkfit.training.plan import TrainingPlan

_MIN_PROBABILITY = 1e-4  # a trait never excludes a class
_SHAPE_WEIGHT = 0.3  # within a group, the network's shape logits are mostly noise


class TraitClassifier(nn.Module):
    """Redistributes probability within each group of confusable classes, by a linear model.

    The conditional probabilities in a group sum to 1, so traits never move an image out of the
    group that its shape selects: a class trained in one pen colour is still recognised in another.
    """

    weight: Tensor
    bias: Tensor
    group: Tensor

    def __init__(self, network: nn.Module, class_count: int, label_smoothing: float) -> None:
        super().__init__()
        # Below the smoothed labels' floor, the network would learn to cancel the traits.
        self.train_min_probability = _MIN_PROBABILITY + label_smoothing / class_count / (
            1 - label_smoothing
        )
        self.network = network
        self.register_buffer("weight", torch.zeros(class_count, TRAIT_BYTES))
        self.register_buffer("bias", torch.zeros(class_count))
        self.register_buffer("group", torch.zeros(class_count, dtype=torch.int64))  # 0 is no group

    def fit_groups(self, plan: TrainingPlan) -> None:
        train = plan.dataset.train
        self.group.zero_()
        assert train.traits is not None
        traits, labels = train.traits[plan.train_indices], train.labels[plan.train_indices]
        for group_id, group in enumerate(plan.confusable_groups, 1):
            weight, bias = map(torch.Tensor, fit_traits(group, traits, labels))
            members = list(group.labels)
            self.weight[members], self.bias[members] = weight.to(self.weight), bias.to(self.bias)
            self.group[members] = group_id

    def forward(self, images: Tensor, traits: Tensor | None = None) -> Tensor:
        """`traits` are bytes. Without them, `images` has them packed in, scaled to 0..1."""
        if traits is None:
            images, traits = images[:, :1], 255 * images[:, 1:, 0, 0]
        logits: Tensor = self.network(images).float()
        with torch.autocast(images.device.type, enabled=False):
            scores = traits @ self.weight.T + self.bias  # (N, classes)
            group_ids = torch.arange(int(self.group.max()) + 1, device=images.device)
            members = (self.group == group_ids[:, None]).float()  # (groups, classes)
            log_normalizers = (scores[:, None] - 1e9 * (1 - members)).logsumexp(2)[:, self.group]
            probabilities = (scores - log_normalizers).exp() + (
                self.train_min_probability if self.training else _MIN_PROBABILITY
            )
            means = (logits @ members.T / members.sum(1).clamp(min=1))[:, self.group]
            adjusted = means + _SHAPE_WEIGHT * (logits - means) + probabilities.log()
            return torch.where(self.group > 0, adjusted, logits)
