"""Lowering the confidence of an image that is far from the training examples in feature space.

Logits only rank the known classes, so a model of circles and triangles confidently labels a
rectangle a triangle. The features of the stroke encoder or a photo backbone still separate the two.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional

from inkfit.config.presets import ENCODER
from inkfit.config.schema import STROKE_ENCODER
from inkfit.data.splits import group_bursts, sample_per_class
from inkfit.training.inputs import BackboneFeatureCache, ImageStore
from inkfit.training.networks import Network
from inkfit.training.plan import TrainingPlan

_MAX_EXEMPLARS, _MIN_CLASS_EXEMPLARS, _MAX_CLASS_EXEMPLARS = 500, 5, 60
# A class's threshold lies this fraction of the way from the similarity of generated outliers to
# that of its own examples. The cap covers near-duplicate examples, such as one writer's.
_THRESHOLD_FRACTION, _MAX_THRESHOLD = 0.7, 0.87
_DEFAULT_CLASS_SIMILARITY = 0.88  # for a class with one example
_RAMP_WIDTH = 0.06  # of cosine similarity, from a uniform distribution to unchanged probabilities
_MIN_WEIGHT = 0.05  # positive, so that the ranking of the classes is preserved

_MAX_CLASS_PHOTOS = 200  # of each split; enough to estimate a mean and a quantile
_MAX_PHOTO_EXEMPLARS = 100  # besides the class means; each adds up to 5 kB to the model file
# The left-out training photos that may be below the threshold: overall, and in any one class.
_REJECTED_FRACTION, _CLASS_REJECTED_FRACTION = 0.05, 0.15
_DUPLICATE_SIMILARITY = 0.9


class FeatureSpace(NamedTuple):
    """The features of a backbone that the gate compares, and the range of its threshold."""

    width: int  # the leading features, which encode content
    min_threshold: float  # most documents are below it, however varied the classes are
    max_threshold: float  # a typical photo of a class is above it, however alike the examples are


FEATURE_SPACES = {
    "dinov2": FeatureSpace(384, 0.1, 0.4),  # the class token
    "mobilenet": FeatureSpace(1280, 0.47, 0.62),  # never negative, so all similarities are high
}


class NoveltyGate(nn.Module):
    """Mixes probabilities with a uniform distribution, by similarity to the nearest exemplar."""

    exemplars: Tensor  # (M, features), of unit length
    labels: Tensor  # (M,)
    thresholds: Tensor  # (M,) the cosine similarity below which a prediction is unsure

    def __init__(self, exemplars: Tensor, labels: Tensor, thresholds: Tensor) -> None:
        super().__init__()
        self.register_buffer("exemplars", exemplars)
        self.register_buffer("labels", labels)
        self.register_buffer("thresholds", thresholds)

    def forward(self, probabilities: Tensor, features: Tensor) -> Tensor:
        features = functional.normalize(features[:, : int(self.exemplars.shape[1])])
        # Not `features @ exemplars.T`: the exporter would store the transpose under another name.
        similarities = (self.exemplars @ features.t()).t()  # (N, M)
        is_predicted = probabilities.argmax(1, keepdim=True) == self.labels
        margin = (similarities - self.thresholds).where(is_predicted, -1).amax(1, keepdim=True)
        # `unsure_below` is 2/3 of the way from uniform to certain, so it is crossed at margin 0.
        weight = (2 / 3 + margin / _RAMP_WIDTH).clamp(_MIN_WEIGHT, 1)
        return weight * probabilities + (1 - weight) / int(probabilities.shape[1])


@torch.no_grad()
def fit_novelty_gate(network: Network, plan: TrainingPlan, store: ImageStore) -> NoveltyGate | None:
    """The gate of a trained network, or None where its features do not support one."""
    if isinstance(store, BackboneFeatureCache):
        return _fit_backbone_gate(plan, store)
    class_count = len(plan.dataset.classes)
    if not _supports_gate(plan):
        return None
    all_labels, real_count = store.labels.cpu().numpy(), len(plan.dataset.train)
    limit = int(np.clip(_MAX_EXEMPLARS // class_count, _MIN_CLASS_EXEMPLARS, _MAX_CLASS_EXEMPLARS))
    real_indices = sample_per_class(all_labels[:real_count], limit, seed=0)
    extra_indices = real_count + sample_per_class(all_labels[real_count:], limit, seed=0)
    indices = torch.as_tensor(np.concatenate([real_indices, extra_indices]), device=store.device)
    features = functional.normalize(store.get_features(network, indices)).cpu()
    labels = store.labels[indices].cpu()
    is_outlier = labels == class_count
    exemplars, labels, outliers = features[~is_outlier], labels[~is_outlier], features[is_outlier]
    if len(labels.unique()) < class_count or not len(outliers):
        return None
    return NoveltyGate(exemplars, labels, compute_thresholds(exemplars, labels, outliers)[labels])


def compute_thresholds(exemplars: Tensor, labels: Tensor, outliers: Tensor) -> Tensor:
    """Each class's similarity threshold, (classes,), from features of unit length."""
    thresholds = []
    for label in labels.unique():
        members = exemplars[labels == label]
        baseline = float((outliers @ members.T).amax(1).median())
        nearest = (members @ members.T).fill_diagonal_(0).amax(1)  # leave-one-out
        typical = float(nearest.quantile(0.25)) if len(members) > 1 else _DEFAULT_CLASS_SIMILARITY
        thresholds.append(baseline + _THRESHOLD_FRACTION * (typical - baseline))
    return torch.tensor(thresholds).clamp(max=_MAX_THRESHOLD)


def _supports_gate(plan: TrainingPlan) -> bool:
    """Whether the network is the stroke encoder, and every class has examples available."""
    config = plan.recipe.architecture
    if not plan.recipe.augmentation.outliers:
        return False
    if plan.pretrained is None:
        return config.weights == STROKE_ENCODER
    is_encoder = config.convolutions == ENCODER.architecture.convolutions
    return is_encoder and not len(plan.pretrained.missing_classes)


def _fit_backbone_gate(plan: TrainingPlan, cache: BackboneFeatureCache) -> NoveltyGate | None:
    """The gate of the training and replayed photos. A missing class keeps its old exemplars."""
    sources = [(plan.dataset.train, plan.duplicate_groups)]
    for _, split in plan.extra_splits:
        if len(split.images):  # a synthetic replay split has only labels
            sources.append((split, group_bursts(split.names or (), np.arange(len(split)))))
    samples, offset = [], 0
    for split, groups in sources:
        indices = sample_per_class(split.labels, _MAX_CLASS_PHOTOS, seed=0)
        # In chunks, since indexing copies the images.
        chunks = np.split(indices, range(256, len(indices), 256))
        features = torch.cat([cache.run_backbone(split.array[chunk]).cpu() for chunk in chunks])
        labels = torch.as_tensor(split.labels[indices]).long()
        samples.append((features, labels, offset + torch.as_tensor(groups[indices])))
        offset += len(split)
    features, labels, group_ids = map(torch.cat, zip(*samples, strict=True))
    space = FEATURE_SPACES[plan.recipe.architecture.network]
    gate = fit_photo_gate(features, labels, group_ids, space)
    if plan.pretrained is None or not len(plan.pretrained.missing_classes):
        return gate
    if (parent := _read_gate(plan.pretrained.path)) is None:
        return None
    missing = torch.as_tensor(plan.pretrained.missing_classes)
    # A few corrections of such a class must not lower its threshold.
    is_correction, is_kept = torch.isin(gate.labels, missing), torch.isin(parent.labels, missing)
    gate.thresholds[is_correction] = gate.thresholds[is_correction].maximum(parent.thresholds.min())
    pairs = zip(gate.buffers(), parent.buffers(), strict=True)
    return NoveltyGate(*(torch.cat([new, old[is_kept]]) for new, old in pairs))


def fit_photo_gate(
    features: Tensor, labels: Tensor, groups: Tensor, space: FeatureSpace
) -> NoveltyGate:
    """A gate whose exemplars are the class means, and the photos that those would reject.

    `features` is the backbone's output. Duplicates and a burst's frames have equal `groups`.
    """
    features = functional.normalize(features[:, : space.width].float())
    classes, class_indices = labels.unique(return_inverse=True)
    means = features.new_zeros(len(classes), space.width)
    weights, left_out = torch.zeros(2, len(labels))
    class_rows = [(labels == label).nonzero()[:, 0] for label in classes]
    for index, rows in enumerate(class_rows):
        means[index], weights[rows], left_out[rows] = _fit_class_mean(features[rows], groups[rows])
    similarities = features @ means.T  # (N, classes)
    own_similarities = similarities.gather(1, class_indices[:, None])[:, 0]
    # A mislabelled photo is scored by the class that it resembles, as its prediction would be.
    others = similarities.scatter(1, class_indices[:, None], -1).amax(1)
    left_out = left_out.maximum(others)
    overall = _compute_quantile(left_out, weights, _REJECTED_FRACTION)
    quantiles = [
        _compute_quantile(left_out[rows], weights[rows], _CLASS_REJECTED_FRACTION)
        for rows in class_rows
    ]
    # If every class is one photo or one burst, nothing can be left out, and the minimum applies.
    thresholds = torch.tensor(quantiles).fmin(torch.tensor(overall)).nan_to_num(0)
    thresholds = thresholds.clamp(space.min_threshold, space.max_threshold)

    # A rare kind of photo, such as a correction, is far from its class's mean.
    margins = own_similarities - thresholds[class_indices]
    added: list[int] = []
    while margins.min() < _RAMP_WIDTH / 3 and len(added) < _MAX_PHOTO_EXEMPLARS:
        added.append(index := int(margins.argmin()))
        added_margins = features @ features[index] - space.max_threshold
        margins = margins.maximum(added_margins.where(labels == labels[index], -1))
    thresholds = functional.pad(thresholds, (0, len(added)), value=space.max_threshold)
    exemplars = torch.cat([means, features[added]])
    return NoveltyGate(exemplars, torch.cat([classes, labels[added]]), thresholds)


def _fit_class_mean(features: Tensor, groups: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The unit mean, each photo's weight in it, and its similarity to the mean of the others.

    A photo and its duplicates weigh 1 in total, and are left out together. If no other photo
    remains, the similarity is NaN.
    """
    is_duplicate = (groups[:, None] == groups) | (features @ features.T > _DUPLICATE_SIMILARITY)
    weights = 1 / is_duplicate.sum(1)
    left_out_means = functional.normalize((weights * ~is_duplicate) @ features)
    similarities = (features * left_out_means).sum(1).masked_fill(is_duplicate.all(1), torch.nan)
    return functional.normalize(weights @ features, dim=0), weights, similarities


def _compute_quantile(values: Tensor, weights: Tensor, fraction: float) -> float:
    """The weighted quantile of the `values` that are not NaN, or NaN if there are none."""
    if not (is_known := ~values.isnan()).any():
        return torch.nan
    known, counts = values[is_known].numpy(), weights[is_known].numpy()
    return float(np.quantile(known, fraction, weights=counts, method="inverted_cdf"))


def _read_gate(path: Path) -> NoveltyGate | None:
    """The gate in the model file at `path`, if it has one."""
    constants = onnx.load_from_string(path.read_bytes()).graph.initializer
    buffers = {
        constant.name.rpartition(".")[2]: torch.tensor(onnx.numpy_helper.to_array(constant))
        for constant in constants
        if "/gate." in constant.name
    }
    return NoveltyGate(**buffers) if "exemplars" in buffers else None
