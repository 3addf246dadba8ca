"""Initializing a network from pretrained weights, and its head from the new data."""

import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from inkfit.config import Recipe
from inkfit.config.schema import SMALL_STROKE_ENCODER, STROKE_ENCODER
from inkfit.data.download import fetch_backbone
from inkfit.data.splits import sample_per_class
from inkfit.errors import ModelError
from inkfit.inference.run import find_run
from inkfit.inference.runtime import OnnxRuntime
from inkfit.io import expand_path
from inkfit.training.augment import wrap_with_tta
from inkfit.training.finetune import PretrainedModel
from inkfit.training.inputs import BackboneFeatureCache, FeatureCache, ImageStore, InputScaling
from inkfit.training.linear_probe import fit_linear_probe
from inkfit.training.networks import Network, create_network
from inkfit.training.networks.backbone import Backbone
from inkfit.training.onnx_weights import OnnxWeights
from inkfit.training.plan import TrainingPlan
from inkfit.training.weights import load_weights, read_weights

ENCODER_FILES = {
    STROKE_ENCODER: Path(__file__).parent / "stroke-encoder.safetensors",
    SMALL_STROKE_ENCODER: Path(__file__).parent / "small-stroke-encoder.safetensors",
}
_INITIAL_LOGIT_SCALE = 5  # of a new head, for a sample that is aligned with its class mean
_SYNTHETIC_CONFIDENCE = 0.97  # that the head typically has on a synthetic feature vector


def has_pretrained_features(recipe: Recipe) -> bool:
    """Whether the body gives useful features before training."""
    config = recipe.architecture
    return config.weights in ENCODER_FILES or config.has_backbone or bool(config.start_from)


@torch.no_grad()
def load_pretrained(network: Network, plan: TrainingPlan, store: ImageStore) -> float:
    """Load the recipe's `start_from` model, encoder, `weights` file or backbone, if it has one.

    Outputs that these weights lack are initialized from the data. Returns the softmax temperature.
    """
    config, temperature = plan.recipe.architecture, 1.0
    class_count = initialized_count = len(plan.dataset.classes)
    if plan.pretrained is not None:
        state, scaling, temperature = _read_pretrained_model(plan.pretrained)
        _load_with_added_classes(network.module, state)
        store.scaling = scaling.to(store.device)
        initialized_count = len(plan.pretrained.metadata.classes)
    elif config.weights in ENCODER_FILES:
        load_weights(network.body, read_weights(ENCODER_FILES[config.weights]), config.weights)
        initialized_count = 0
    elif config.weights is not None:
        load_weights(network.module, read_weights(expand_path(config.weights)), config.weights)
    elif isinstance(store, BackboneFeatureCache):
        backbone = network.body[0]
        assert isinstance(backbone, Backbone)
        backbone.load_hub_weights(fetch_backbone(config.backbone, config.network))
        fit_linear_probe(network, plan, store)
    store.refresh_features()
    if isinstance(store, FeatureCache) and len(store.features) < len(store.labels):
        _add_synthetic_replay(network.head, plan, store, initialized_count, temperature)
    if initialized_count < class_count:
        indices = _sample_head_indices(plan, store, is_new_head=initialized_count == 0)
        features, labels = store.get_features(network, indices), store.labels[indices]
        init_head_from_class_means(network.head, features, labels, initialized_count)
    return temperature


@torch.no_grad()
def init_head_from_class_means(
    head: nn.Module, features: Tensor, labels: Tensor, old_count: int
) -> None:
    """Align the weights of each class after the first `old_count` with its mean features.

    The network is then a nearest-mean classifier for these classes from step 0.
    """
    assert isinstance(head, nn.Linear)
    weight, bias = head.weight, head.bias
    sums = features.new_zeros(len(weight) + 1, weight.shape[1])  # the last row is for outliers
    if old_count == 0:
        center = features.mean(0)
        centered = features - center
        directions = functional.normalize(sums.index_add_(0, labels, centered)[:-1])
        directions = directions * _INITIAL_LOGIT_SCALE / centered.norm(dim=1).mean()
        base_weight = base_bias = features.new_zeros(())
    else:
        counts = labels.bincount(minlength=len(sums)).clamp(min=1)[:, None]
        means = (sums.index_add_(0, labels, features) / counts)[:-1]
        center = means[:old_count].mean(0)
        base_weight, base_bias = weight[:old_count].mean(0), bias[:old_count].mean()
        # A new class's samples get the same mean logit margin as the samples of an old class.
        margin = ((weight[:old_count] - base_weight) * (means[:old_count] - center)).sum(1).mean()
        offsets = means[old_count:] - center
        directions = margin * offsets / (offsets.square().sum(1, keepdim=True) + 1e-9)
    weight[old_count:], bias[old_count:] = base_weight + directions, base_bias - directions @ center


def _sample_head_indices(plan: TrainingPlan, store: ImageStore, is_new_head: bool) -> Tensor:
    """The samples that class means are computed from. Old classes need their replay samples."""
    if is_new_head:
        sample_count = 8 * len(plan.dataset.classes) + 100
        indices = np.random.default_rng(0).permutation(plan.train_indices)[:sample_count]
    else:
        labels = store.labels.cpu().numpy()
        candidates = np.union1d(plan.train_indices, np.arange(len(plan.dataset.train), len(labels)))
        indices = candidates[sample_per_class(labels[candidates], 16, seed=0)]
    return torch.as_tensor(indices, device=store.device)


def _read_pretrained_model(
    pretrained: PretrainedModel,
) -> tuple[dict[str, Tensor], InputScaling, float]:
    """A model's state dict, from its run directory if it has one, its scaling and temperature."""
    weights = OnnxWeights(pretrained.path, has_tta=pretrained.recipe.architecture.views > 1)
    scaling = weights.read_scaling()
    if (run := find_run(pretrained.path)) is not None:
        return read_weights(run.folder), scaling, weights.temperature
    recipe, transform = pretrained.recipe, pretrained.metadata.transform
    if transform.has_traits:
        raise ModelError("training.weights_not_recoverable", path=pretrained.path)
    with torch.random.fork_rng([]):
        network = create_network(recipe, transform.input_shape, len(pretrained.metadata.classes))
    weights.load_into(network.module)
    if weights.is_quantized:  # the file rounds its activations, so the logits would differ
        return network.module.state_dict(), scaling, weights.temperature
    # Verify the recovered weights against the file's own logits.
    shape = (*transform.shape[:2], 1) if transform.takes_images else transform.shape
    noise = np.random.default_rng(0).integers(256, size=(1, *shape)).astype(transform.dtype)
    expected = OnnxRuntime(pretrained.path).run(noise)
    inputs = scaling(torch.as_tensor(transform.to_channels_first(expected.prepared)))
    logits = wrap_with_tta(network.module, recipe).eval()(inputs)
    if not np.allclose(logits, expected.logits, 0.01, 0.01):
        raise ModelError("training.weights_not_recoverable", path=pretrained.path)
    return network.module.state_dict(), scaling, weights.temperature


def _load_with_added_classes(module: nn.Module, state: dict[str, Tensor]) -> None:
    """Load `state`. Tensors with one row for each class get rows of zeros for added classes."""
    target = module.state_dict()
    if target.keys() != state.keys() or any(
        tensor.shape[1:] != state[name].shape[1:] for name, tensor in target.items()
    ):
        raise ModelError("training.architecture_mismatch")
    for name, tensor in target.items():
        (tensor.zero_()[: len(state[name])] if tensor.ndim else tensor).copy_(state[name])


def _add_synthetic_replay(
    head: nn.Module, plan: TrainingPlan, cache: FeatureCache, old_count: int, temperature: float
) -> None:
    """Append synthetic features for the old classes whose data is unavailable."""
    assert isinstance(head, nn.Linear)
    weight, bias = head.weight[:old_count], head.bias[:old_count]
    labels, background = cache.labels[len(cache.features) :], cache.sample_background_features()
    synthetic = _synthesize_features(weight, bias, temperature, background, labels)
    cache.features = torch.cat([cache.features, synthetic])
    # Zero the gradients of absent classes; synthetic features serve only as negatives.
    is_absent = torch.as_tensor(plan.dataset.count_by_class() == 0, device=cache.device)
    absent_classes = is_absent.nonzero()[:, 0]
    for parameter in (head.weight, head.bias):
        parameter.register_hook(lambda grad: grad.index_fill(0, absent_classes, 0))


def _synthesize_features(
    weight: Tensor, bias: Tensor, temperature: float, background: Tensor, labels: Tensor
) -> Tensor:
    """Features that a head of `weight` and `bias` classifies as `labels`: (N, features).

    Each is a row of `background` plus the smallest displacement that gives its class's logits,
    measured under the covariance of `background`.
    """
    class_count, centered = len(weight), background - background.mean(0)
    weight, bias = weight - weight.mean(0), bias - bias.mean()  # softmax is shift-invariant
    variance = float(centered.square().mean()) + 1e-6
    # (features, classes)
    directions = centered.T @ (centered @ weight.T) / len(centered) + 0.1 * variance * weight.T
    odds = (class_count - 1) * _SYNTHETIC_CONFIDENCE / (1 - _SYNTHETIC_CONFIDENCE)
    jitter = 0.6 + 0.8 * torch.rand(len(labels), 1, device=labels.device)
    margins = temperature * math.log(odds) * jitter
    target_logits = margins * (functional.one_hot(labels, class_count) - 1 / class_count)
    initial = background[torch.randint(len(background), labels.shape, device=labels.device)]
    inverse = torch.linalg.pinv(weight @ directions, rtol=1e-4, hermitian=True)
    residuals = target_logits - initial @ weight.T - bias
    features: Tensor = initial + residuals @ inverse @ directions.T
    return features
