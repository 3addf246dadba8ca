"""A recipe's network as Python source: its layers, and the statements of `forward`."""

import math
from dataclasses import dataclass, field
from typing import Self

from inkfit.config.schema import ConvolutionSpec, NetworkConfig

SCRIPTABLE_NETWORKS = ("mlp", "cnn", "convnet")


@dataclass
class NetworkSource:
    """Layers are listed in the order in which training creates them, so seeding is identical."""

    config: NetworkConfig
    layers: dict[str, str] = field(default_factory=dict)  # "fc1": "nn.Linear(784, 128)"
    steps: list[tuple[str, tuple[int, ...]]] = field(default_factory=list)  # source, output shape
    dropout_count: int = 0

    @classmethod
    def from_config(cls, config: NetworkConfig, shape: tuple[int, ...], class_count: int) -> Self:
        network = cls(config)
        convolutions = () if config.network == "mlp" else config.convolutions
        for number, text in enumerate(convolutions, 1):
            shape = network._add_convolution(f"conv{number}", ConvolutionSpec.parse(text), shape)
        width = math.prod(shape)
        if len(shape) > 1:
            network.steps.append(("x.flatten(1)", (width,)))
        for number, hidden in enumerate(config.hidden, 1):
            network._add_hidden(f"fc{number}", width, hidden)
            width = hidden
        network.steps.append(
            (network._add_layer("out", f"nn.Linear({width}, {class_count})"), (class_count,))
        )
        return network

    @property
    def has_batch_norm(self) -> bool:
        return self.config.network == "convnet"

    @property
    def _bias_argument(self) -> str:
        return ", bias=False" if self.has_batch_norm else ""

    def _add_convolution(
        self, name: str, conv: ConvolutionSpec, shape: tuple[int, ...]
    ) -> tuple[int, ...]:
        options = f"{shape[0]}, {conv.channels}, kernel_size={conv.kernel}"
        options += f", stride={conv.stride}" if conv.stride > 1 else ""
        options += f", padding={conv.pad}" if conv.pad else ""
        x = self._add_layer(name, f"nn.Conv2d({options}{self._bias_argument})")
        if self.has_batch_norm:
            x = _apply_pooling(x) if conv.pool else x
            x = self._apply_activation(
                self._add_layer(f"{name}_norm", f"nn.BatchNorm2d({conv.channels})", x)
            )
        else:
            x = (
                self._apply_dropout(_apply_pooling(self._apply_activation(x)))
                if conv.pool
                else self._apply_activation(x)
            )
        sides = [(side + 2 * conv.pad - conv.kernel) // conv.stride + 1 for side in shape[1:]]
        shape = (conv.channels, *(side // 2 if conv.pool else side for side in sides))
        self.steps.append((x, shape))
        return shape

    def _add_hidden(self, name: str, inputs: int, outputs: int) -> None:
        x = self._add_layer(name, f"nn.Linear({inputs}, {outputs}{self._bias_argument})")
        if self.has_batch_norm:
            x = self._add_layer(f"{name}_norm", f"nn.BatchNorm1d({outputs})", x)
        self.steps.append((self._apply_dropout(self._apply_activation(x)), (outputs,)))

    def _add_layer(self, name: str, layer: str, x: str = "x") -> str:
        self.layers[name] = layer
        return f"self.{name}({x})"

    def _apply_activation(self, x: str) -> str:
        return f"F.{self.config.activation.replace('-', '_')}({x})"

    def _apply_dropout(self, x: str) -> str:
        if not self.config.dropout or self.dropout_count == self.config.dropout_layers:
            return x
        self.dropout_count += 1
        return self._add_layer("dropout", f"nn.Dropout({self.config.dropout})", x)


def _apply_pooling(x: str) -> str:
    return f"F.max_pool2d({x}, 2)"
