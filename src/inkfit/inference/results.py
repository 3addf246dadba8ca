"""Results of inspection, learning-rate search and training, as data that needs no torch."""

from dataclasses import dataclass

from inkfit.i18n import Message
from inkfit.imaging.ops import Array
from inkfit.inference.run import HistoryRecord
from inkfit.text_table import format_table


@dataclass(frozen=True)
class AutogradGraph:
    """The autograd graph of a loss. Node 0 is the loss; edges run from input to result."""

    nodes: list[str]
    edges: list[tuple[int, int]]


@dataclass(frozen=True)
class LayerStep:
    before: Array
    gradient: Array
    after: Array


@dataclass(frozen=True, repr=False)
class TrainingStep:
    """The inputs, outputs and parameter updates of one training step."""

    inputs: Array
    labels: Array
    outputs: Array
    loss: float
    lr: float
    layers: dict[str, LayerStep]

    def __repr__(self) -> str:
        overview = Message(
            "inference.training_step",
            input_shape=self.inputs.shape, low=self.inputs.min(), high=self.inputs.max(),
            label_shape=self.labels.shape, labels=str(self.labels[:10].tolist()),
            output_shape=self.outputs.shape,
            outputs=" ".join(f"{value:.3f}" for value in self.outputs[0, :10]),
            loss=self.loss, lr=self.lr,
        )  # fmt: skip
        keys = "before", "gradient", "after"
        rows = [["", *(Message(f"inference.step_heading.{key}") for key in keys)]]
        for name, layer in self.layers.items():
            index = abs(layer.gradient).argmax()
            rows.append([f"  {name}", *(f"{getattr(layer, key).flat[index]:.6f}" for key in keys)])
        return f"{overview}\n{format_table(rows, gap=3)}"


@dataclass(frozen=True, repr=False)
class Inspection:
    name: str
    table: str  # torchinfo's
    parameters: int
    graph: AutogradGraph
    gradients: dict[str, float]  # mean absolute, by layer, on the first 500 scored images
    step: TrainingStep | None  # None, like empty gradients, if no data was available

    def __repr__(self) -> str:
        return self.table


@dataclass(frozen=True, repr=False)
class LearningRateSearch:
    rates: list[float]
    losses: list[float]  # smoothed
    suggestion: float

    def __repr__(self) -> str:
        return f"LearningRateSearch(suggestion={self.suggestion:g})"


@dataclass(frozen=True)
class Progress:
    """Passed to the `progress` callback every few steps. An exception from it stops the run."""

    fraction: float  # of the whole run
    epochs: int
    record: HistoryRecord | None  # set when the network has just been evaluated
    ends_epoch: bool
