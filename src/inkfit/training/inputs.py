"""The training data on the device, as images or, for a frozen body, as cached features.

An index is a position among the plan's training samples, followed by those of its extra splits.
"""

import logging
import math
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from inkfit.data.dataset import Split
from inkfit.data.normalization import UNIT_RANGE, Normalization
from inkfit.data.random_streams import RandomStreams
from inkfit.i18n import Message
from inkfit.imaging.ops import Array
from inkfit.imaging.parallel import create_session, map_parallel
from inkfit.imaging.transforms import compute_checksums
from inkfit.training.augment import Augmenter
from inkfit.training.devices import should_use_bf16, supports_channels_last
from inkfit.training.networks import Network
from inkfit.training.onnx_tracing import FEATURES_NAME, INPUT_NAME, trace_backbone
from inkfit.training.plan import TrainingPlan

log = logging.getLogger("inkfit")

_CHUNK_VALUES = {"cpu": 1 << 20, "cuda": 1 << 25, "mps": 1 << 23}  # a CPU's chunk fits in cache
# Feature maps are far larger than the inputs, and must fit in a CPU's cache or in a small GPU.
_MAX_EVAL_BATCH_SIZES = {"cpu": 128, "cuda": 2048, "mps": 2048}

Inputs = tuple[Tensor, ...]  # the arguments of `Network.model`: images or features, then any traits


class InputScaling(nn.Module):
    """Normalizes pixels in 0..255, or tabular features. It is part of the exported graph."""

    gain: Tensor
    offset: Tensor

    def __init__(self, mean: Tensor, std: Tensor) -> None:
        super().__init__()
        self.register_buffer("gain", 1 / std.float())
        self.register_buffer("offset", (-mean / std).float())
        self._has_offset = bool(mean.any())

    def forward(self, images: Tensor) -> Tensor:
        scaled = images.to(torch.float32, copy=True).mul_(self.gain)
        return scaled.add_(self.offset) if self._has_offset else scaled


class ImageStore:
    """Holds the preprocessed images, and augments and scales them into network inputs."""

    def __init__(self, plan: TrainingPlan, device: torch.device) -> None:
        self._plan, self.device = plan, device
        splits = [plan.dataset.train, *(split for _, split in plan.extra_splits)]
        labels = np.concatenate([split.labels for split in splits])
        self.labels = torch.as_tensor(labels, device=device)
        traits = [split.traits for split in splits if split.traits is not None]
        self._traits = self._to_trait_tensor(np.concatenate(traits)) if traits else None
        # A synthetic replay split has labels but no images.
        self._extra_arrays = [split.array for split in splits[1:] if len(split.images)]
        self._real_images = self.to_tensor(plan.dataset.train.array)
        self._extra_images = (
            self.to_tensor(np.concatenate(self._extra_arrays)) if self._extra_arrays else None
        )
        # With thousands of classes, an image's logits take more memory than its pixels.
        sample_size = max(math.prod(plan.transform.shape), len(plan.dataset.classes))
        self.chunk_size = max(_CHUNK_VALUES[device.type] // sample_size, 1)  # in images
        self.eval_batch_size = max(self.chunk_size // 2, 1)
        if plan.recipe.architecture.network != "mlp":
            self.eval_batch_size = min(self.eval_batch_size, _MAX_EVAL_BATCH_SIZES[device.type])
        self._augmenter = Augmenter(plan.recipe, plan.transform.input_shape, device)
        self.reader = plan.dataset.train.reader  # None if the images are the same in every epoch
        self.random_streams = (
            None if self.reader is None else RandomStreams(plan.recipe.sampling.seed)
        )
        self._normalization = _select_normalization(plan)
        tensors = _select_tensors(plan)
        self._real_tensors = None if tensors is None else self.to_tensor(tensors)

    @cached_property
    def scaling(self) -> InputScaling:
        """Computed from the training data, unless `load_pretrained` assigns a model's own."""
        return InputScaling(*self._compute_mean_and_std()).to(self.device)

    def get_train_inputs(self, indices: Tensor, strength: float) -> Inputs:
        """The inputs at `indices`, augmented at `strength` times the recipe's magnitude."""
        images = self._augment_and_scale(self._select_train_images(indices), indices, strength)
        return (images,) if self._traits is None else (images, self._traits[indices])

    def draw_train_inputs(self, indices: Tensor, strength: float) -> Inputs:
        """As `get_train_inputs`, but a Dataset whose items may vary is read again."""
        if self.reader is None or not (is_real := indices < len(self._real_images)).any():
            return self.get_train_inputs(indices, strength)
        drawn, images = self._draw_split(indices[is_real]), self._select_train_images(indices)
        if self._real_tensors is not None and drawn.tensors is not None:
            images[is_real] = self.to_tensor(drawn.tensors)
        else:
            drawn = drawn.preprocess(self._plan.transform)
            images[is_real] = self.to_tensor(drawn.array)
        images = self._augment_and_scale(images, indices, strength)
        if self._traits is None or drawn.traits is None:
            return (images,)
        traits = self._traits[indices]
        traits[is_real] = self._to_trait_tensor(drawn.traits)
        return images, traits

    def get_eval_inputs(self, split: Split, rows: slice) -> Inputs:
        """The inputs for `rows` of any preprocessed `split`, without augmentation."""
        return self.get_image_inputs(split, rows)

    def get_image_inputs(self, split: Split, rows: slice) -> Inputs:
        """As `get_eval_inputs`, for `Network.full_model`."""
        if self._real_tensors is None or split.tensors is None:
            images = self.scale_images(split.array[rows])
        else:
            images = self.to_tensor(split.tensors[rows]).clone()
            if self._normalization is None:
                images = self.scaling(_to_levels(images, split.normalization))
        if split.traits is None:
            return (images,)
        return images, self._to_trait_tensor(split.traits[rows])

    def get_features(self, network: Network, indices: Tensor) -> Tensor:
        """The head's input for the samples at `indices`: (N, features)."""
        body, chunks = network.body.eval(), indices.split(256)
        return torch.cat([body(self.get_train_inputs(chunk, 0)[0]) for chunk in chunks])

    def refresh_features(self) -> None:
        """Recompute any cached features. Call it after loading the body's weights."""

    def scale_images(self, images: Array) -> Tensor:
        scaled: Tensor = self.scaling(self.to_tensor(images))
        return scaled

    def to_tensor(self, images: Array) -> Tensor:
        """`images` on the device, channels first. On a CPU it shares the array's memory."""
        array = self._plan.transform.to_channels_first(np.require(images, requirements="W"))
        tensor = torch.as_tensor(array, device=self.device)
        return tensor if supports_channels_last(self.device) else tensor.contiguous()

    def _draw_split(self, indices: Tensor) -> Split:
        assert self.reader and self.random_streams
        with self.random_streams.activate():
            return self.reader(self._plan.dataset.train.source_indices[indices.cpu().numpy()])

    def _select_train_images(self, indices: Tensor) -> Tensor:
        """Copy the real images, or the Dataset's tensors. An extra sample gets a placeholder."""
        images = self._real_images if self._real_tensors is None else self._real_tensors
        return _select_images(images, indices.clamp(max=len(images) - 1))

    def _augment_and_scale(self, images: Tensor, indices: Tensor, strength: float) -> Tensor:
        """Convert the result of `_select_train_images` to inputs."""
        config, real_count = self._plan.recipe.augmentation, len(self._real_images)
        if self._real_tensors is not None:
            if self._normalization and not (config.has_warp or config.tone or self._extra_arrays):
                return images
            images = _to_levels(images, self._plan.dataset.train.normalization)
        if self._extra_images is not None:
            extra = _select_images(self._extra_images, (indices - real_count).clamp(min=0))
            is_real = (indices < real_count).view(-1, *[1] * (images.ndim - 1))
            images = torch.where(is_real, images, extra)
        scaled: Tensor = self.scaling(self._augmenter(images, strength))
        return scaled

    def _to_trait_tensor(self, traits: Array) -> Tensor:
        return torch.as_tensor(traits, dtype=torch.float32, device=self.device)

    def _compute_mean_and_std(self) -> tuple[Tensor, Tensor]:
        mode, is_image = self._plan.recipe.inputs.pixels, self._plan.transform.takes_images
        if self._normalization not in (None, UNIT_RANGE):
            return _get_mean_and_std(self._normalization, self._plan.transform.input_shape[0])
        if mode in ("0..1", "-1..1"):
            constants = {"0..1": (0, 255), "-1..1": (127.5, 127.5)}[mode] if is_image else (0, 1)
            mean, std = torch.tensor(constants, dtype=torch.float64)
            return mean, std
        indices = torch.as_tensor(self._plan.train_indices, device=self.device)
        sums = torch.zeros(2, *self._real_images.shape[1:], dtype=torch.float64)
        for chunk in indices.split(self.chunk_size):
            values = _select_images(self._real_images, chunk).cpu().double()
            sums += torch.stack([values.sum(0), values.square_().sum(0)])
        sums = sums if mode == "per-pixel" else sums.flatten(1).mean(1)
        mean, mean_square = sums / len(indices)
        std = (mean_square - mean**2).clamp(min=0).sqrt()
        if not is_image:
            return mean, torch.where(std > 1e-6 * mean.abs(), std, 1)
        # A pixel that is constant in training must stay bounded when it varies in a new image.
        return mean, std.clamp(min=255 / 16 if mode == "per-pixel" else 1)


class FeatureCache(ImageStore):
    """Passes each image through a frozen body once. Its inputs are the head's: (N, features)."""

    def __init__(self, plan: TrainingPlan, device: torch.device, network: Network) -> None:
        super().__init__(plan, device)
        self._network = network
        self.features = torch.empty(0)  # one row for each index

    def get_train_inputs(self, indices: Tensor, strength: float) -> Inputs:
        return (self.features[indices],)

    def draw_train_inputs(self, indices: Tensor, strength: float) -> Inputs:
        features = self.features[indices]
        if self.reader is not None and (is_real := indices < len(self._real_images)).any():
            drawn = self._draw_split(indices[is_real]).preprocess(self._plan.transform)
            features[is_real] = self._extract_features(drawn.array).to(features)
        return (features,)

    def get_eval_inputs(self, split: Split, rows: slice) -> Inputs:
        return (self._extract_features(split.array[rows]),)

    def get_features(self, network: Network, indices: Tensor) -> Tensor:
        return self.features[indices]

    def refresh_features(self) -> None:
        arrays = [self._plan.dataset.train.array, *self._extra_arrays]
        features = torch.cat([self._extract_features(array) for array in arrays])
        synthetic_features = self.features[len(features) :].to(features)
        self.features = torch.cat([features, synthetic_features])

    def sample_background_features(self) -> Tensor:
        """Features of arbitrary images, from which those of missing classes are synthesized."""
        extra_features = self.features[len(self._plan.dataset.train) :]
        return extra_features if len(extra_features) >= 100 else self.features

    @torch.no_grad()
    def _extract_features(self, images: Array) -> Tensor:
        body = self._network.body.eval()
        return torch.cat([body(self.scale_images(chunk)) for chunk in self._split_chunks(images)])

    def _split_chunks(self, array: Array) -> list[Array]:
        size = self.chunk_size
        return [array[start : start + size] for start in range(0, len(array), size)]


class BackboneFeatureCache(FeatureCache):
    """Runs the backbone as the model file does, so that the score is that file's.

    It keeps the slow backbone's outputs in the plan, where refits and sweeps reuse them.
    """

    def __init__(
        self,
        plan: TrainingPlan,
        device: torch.device,
        network: Network,
        on_progress: Callable[[int], None],
    ) -> None:
        super().__init__(plan, device, network)
        self._on_progress = on_progress  # receives the number of cached images
        self._eval_features = torch.empty(0)  # of the plan's evaluation split
        self.eval_batch_size = _MAX_EVAL_BATCH_SIZES["cpu"]  # enough images for every thread
        if self.reader is not None:  # each epoch would take as long as the whole run does now
            log.warning(Message("training.backbone_reads_once"))
            self.reader = None

    @cached_property
    def backbone_graph(self) -> bytes:
        """The model file's part from pixels to features. Read it after the weights are loaded."""
        backbone, shape = self._network.body[0], self._plan.transform.input_shape
        return trace_backbone(backbone, self.scaling, shape, self._plan.recipe.is_quantized)

    def get_eval_inputs(self, split: Split, rows: slice) -> Inputs:
        if split is self._plan.eval_split:
            return (self._eval_features[rows],)
        return (self._extract_features(split.array[rows], is_scored=True),)

    def refresh_features(self) -> None:
        super().refresh_features()
        self._eval_features = self._extract_features(self._plan.eval_split.array, is_scored=True)

    def sample_background_features(self) -> Tensor:
        # The backbone's features are centred, and of about unit length.
        noise = torch.randn(2000, self.features.shape[1]).to(self.features)
        return 0.5 * functional.normalize(noise)

    def run_backbone(self, images: Array, is_scored: bool = False) -> Tensor:
        """The output of the body's first layer, computed only for images that are not cached.

        A GPU approximates the model file's features faster, for images that are not scored.
        """
        cache, keys = self._plan.feature_cache, compute_checksums(images).tolist()
        use_gpu = self.device.type != "cpu" and not is_scored
        missing = [i for i, key in enumerate(keys) if key not in cache or cache[key][0] > use_gpu]
        if missing:
            run = self._run_on_gpu if use_gpu else self._run_graph
            for index, row in zip(missing, run(images, missing), strict=True):
                cache[keys[index]] = use_gpu, row
                self._on_progress(len(cache))
        return torch.as_tensor(np.stack([cache[key][1] for key in keys]), device=self.device)

    @cached_property
    def _session(self) -> Any:
        return create_session(self.backbone_graph)

    def _run_graph(self, images: Array, indices: list[int]) -> Iterator[Array]:
        session, transform = self._session, self._plan.transform

        def run_image(index: int) -> Array:
            pixels = transform.to_channels_first(images[index, None]).astype(np.float32, "C")
            features: Array = session.run([FEATURES_NAME], {INPUT_NAME: pixels})[0][0]
            return features

        return map_parallel(run_image, indices, tasks_per_worker=2)

    def _run_on_gpu(self, images: Array, indices: list[int]) -> Iterator[Array]:
        use_bf16 = should_use_bf16(self._plan.recipe.learning.precision, self.device)
        for chunk in self._split_chunks(np.array(indices)):
            with torch.no_grad(), torch.autocast(self.device.type, torch.bfloat16, use_bf16):
                features = self._network.body[0](self.scale_images(images[chunk]))
            yield from features.cpu().numpy()

    @torch.no_grad()
    def _extract_features(self, images: Array, is_scored: bool = False) -> Tensor:
        features: Tensor = self._network.body.eval()[1:](self.run_backbone(images, is_scored))
        return features


def create_input_store(
    plan: TrainingPlan,
    device: torch.device,
    network: Network,
    on_backbone_progress: Callable[[int], None],
) -> ImageStore:
    """The store whose inputs `network.model` takes."""
    if plan.recipe.architecture.has_backbone:
        return BackboneFeatureCache(plan, device, network, on_backbone_progress)
    return FeatureCache(plan, device, network) if network.is_frozen else ImageStore(plan, device)


def _select_normalization(plan: TrainingPlan) -> Normalization | None:
    """The Dataset's normalization, if the network is a user's and `pixels` does not replace it."""
    normalization, recipe = plan.dataset.train.normalization, plan.recipe
    is_replaced = normalization == UNIT_RANGE and recipe.inputs.pixels != "0..1"
    return normalization if recipe.architecture.network == "own" and not is_replaced else None


def _select_tensors(plan: TrainingPlan) -> Array | None:
    """The Dataset's tensors, if the network is a user's and preprocessing changed no image."""
    train = plan.dataset.train
    if plan.recipe.architecture.network != "own" or train.tensors is None:
        return None
    assert train.normalization
    rows = slice(None, None, max(len(train) // 200, 1))
    is_unchanged = np.array_equal(
        train.normalization.to_pixels(train.tensors[rows]), train.array[rows]
    )
    return train.tensors if is_unchanged else None


def _get_mean_and_std(normalization: Normalization | None, channels: int) -> tuple[Tensor, Tensor]:
    """Both as (1 or `channels`, 1, 1), averaged if preprocessing converts RGB to grey."""
    assert normalization
    values = torch.tensor([normalization.mean, normalization.std], dtype=torch.float64)
    values = values.mean(1, keepdim=True) if channels == 1 else values
    return values[0, :, None, None], values[1, :, None, None]


def _to_levels(tensors: Tensor, normalization: Normalization | None) -> Tensor:
    """Convert a Dataset's (N, C, H, W) to pixel levels, without rounding."""
    mean, std = _get_mean_and_std(normalization, tensors.shape[1])
    return tensors * std.to(tensors) + mean.to(tensors)


def _select_images(images: Tensor, indices: Tensor) -> Tensor:
    """`images[indices]`, preserving a channels-last memory format."""
    if images.ndim != 4 or images.is_contiguous():
        return images.index_select(0, indices)
    return images.permute(0, 2, 3, 1).index_select(0, indices).permute(0, 3, 1, 2)
