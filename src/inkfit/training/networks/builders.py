"""The sequential network families: `mlp`, `cnn` and `convnet`."""

import math
from itertools import pairwise

from torch import nn

from inkfit.config.schema import ConvolutionSpec, NetworkConfig
from inkfit.errors import RecipeError
from inkfit.training.networks.layers import FrozenBatchNorm, Layers, Shape, SmallMapConv2d

_ACTIVATIONS = {
    "relu": nn.ReLU,
    "leaky-relu": nn.LeakyReLU,
    "sigmoid": nn.Sigmoid,
    "tanh": nn.Tanh,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
}
_MAX_PARAMETERS = 200_000_000
_MAX_SMALL_MAP_SIDE = 6


def build_mlp(config: NetworkConfig, shape: Shape, class_count: int) -> Layers:
    """A multi-layer perceptron. Without hidden layers it is softmax regression."""
    return _append_mlp([], config, shape, class_count)


def build_cnn(config: NetworkConfig, shape: Shape, class_count: int) -> Layers:
    """The textbook convolutional network: convolution, activation, pooling and dropout."""
    body: list[nn.Module] = []
    for conv in map(ConvolutionSpec.parse, config.convolutions):
        in_channels, shape = shape[0], _compute_output_shape(conv, shape)
        body.append(nn.Conv2d(in_channels, conv.channels, conv.kernel, conv.stride, conv.pad))
        body.append(_ACTIVATIONS[config.activation]())
        if conv.pool:
            body.append(nn.MaxPool2d(2))
            _append_dropout(body, config)
    return _append_mlp(body, config, shape, class_count)


def build_convnet(config: NetworkConfig, shape: Shape, class_count: int) -> Layers:
    """The convolutional network of the fast recipes, with batch norm after every layer."""
    activation, momentum = _ACTIVATIONS[config.activation], config.norm_momentum
    norm_1d = nn.BatchNorm1d if momentum else FrozenBatchNorm
    norm_2d = nn.BatchNorm2d if momentum else FrozenBatchNorm
    body: list[nn.Module] = []
    for index, conv in enumerate(map(ConvolutionSpec.parse, config.convolutions)):
        is_small = shape[-1] <= _MAX_SMALL_MAP_SIDE and conv.stride == 1 and not conv.pad
        in_channels, shape = shape[0], _compute_output_shape(conv, shape)
        is_frozen = index < config.frozen_layers
        convolution = (SmallMapConv2d if is_small else nn.Conv2d)(
            in_channels, conv.channels, conv.kernel, conv.stride, conv.pad, bias=False
        )
        norm = (FrozenBatchNorm if is_frozen else norm_2d)(conv.channels, momentum=momentum)
        # Pooling first leaves the norm and the activation a quarter of the values.
        block = [convolution, *([nn.MaxPool2d(2)] if conv.pool else []), norm, activation()]
        body += [layer.requires_grad_(not is_frozen) for layer in block]
    body.append(nn.Flatten())
    widths = _compute_linear_widths(config, shape, class_count)
    for in_features, out_features in pairwise(widths):
        body.append(nn.Linear(in_features, out_features, bias=False))
        body += [norm_1d(out_features, momentum=momentum), activation()]
        _append_dropout(body, config)
    head = nn.Linear(widths[-1], class_count)
    nn.init.zeros_(head.weight)
    return body, head


def _append_mlp(
    body: list[nn.Module], config: NetworkConfig, shape: Shape, class_count: int
) -> Layers:
    """`body`, whose output has `shape`, followed by the linear layers."""
    body = [*body, nn.Flatten()]
    widths = _compute_linear_widths(config, shape, class_count)
    for in_features, out_features in pairwise(widths):
        body += [nn.Linear(in_features, out_features), _ACTIVATIONS[config.activation]()]
        _append_dropout(body, config)
    return body, nn.Linear(widths[-1], class_count)


def _append_dropout(body: list[nn.Module], config: NetworkConfig) -> None:
    dropout_count = sum(isinstance(layer, nn.Dropout) for layer in body)
    if config.dropout and (config.dropout_layers is None or dropout_count < config.dropout_layers):
        body.append(nn.Dropout(config.dropout))


def _compute_output_shape(conv: ConvolutionSpec, shape: Shape) -> Shape:
    """The shape after a convolution and its pooling."""
    sides = [(side + 2 * conv.pad - conv.kernel) // conv.stride + 1 for side in shape[1:]]
    if conv.pool:
        sides = [side // 2 for side in sides]
    if len(sides) != 2 or min(sides) < 1:
        raise RecipeError("training.convolution_does_not_fit", channels=conv.channels, shape=shape)
    return (conv.channels, *sides)


def _compute_linear_widths(config: NetworkConfig, shape: Shape, class_count: int) -> list[int]:
    """The input width of each linear layer, from the flattened `shape` to the head."""
    widths = [math.prod(shape), *config.hidden, class_count]
    if sum(a * b for a, b in pairwise(widths)) > _MAX_PARAMETERS:
        raise RecipeError("training.too_many_parameters", widths=widths, limit=_MAX_PARAMETERS)
    return widths[:-1]
