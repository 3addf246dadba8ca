"""Writing a run's curves and gradients as TensorBoard event files."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from inkfit.errors import TrainingError

if TYPE_CHECKING:
    from inkfit.training.trainer import TrainState

_FILENAME_SUFFIX = ".inkfit"


def require_tensorboard() -> None:
    """Import TensorBoard, or raise an error that says how to install it."""
    try:
        import tensorboard  # noqa: F401
    except ImportError as error:
        raise TrainingError("training.tensorboard_missing", cause=str(error)) from error


class EventWriter:
    """Mirrors the history of `state` in one event file in `directory`."""

    def __init__(self, directory: Path, state: "TrainState", scored_on: str) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # A resumed run rewrites its history, since an earlier file may go past the checkpoint.
        for path in directory.glob(f"events.out.tfevents.*{_FILENAME_SUFFIX}"):
            with suppress(OSError):
                path.unlink()
        self._writer = SummaryWriter(str(directory), filename_suffix=_FILENAME_SUFFIX)
        self._state, self._written_count = state, 0
        self._eval_name = "eval" if scored_on == "train" else scored_on

    def write_new_records(self) -> None:
        """Write the records since the last call, and flush them for a running TensorBoard."""
        history = self._state.history
        for index, record in enumerate(history[self._written_count :], self._written_count):
            scalars = {
                "loss/train": record.loss,
                "accuracy/train": record.accuracy,
                f"loss/{self._eval_name}": record.eval_loss,
                f"accuracy/{self._eval_name}": record.eval_accuracy,
            }
            for name, magnitudes in self._state.gradient_history.items():
                if len(history) - index <= len(magnitudes):  # epoch 0 has no gradients
                    scalars[f"gradients/{name}"] = magnitudes[index - len(history)]
            for tag, value in scalars.items():
                self._writer.add_scalar(tag, value, record.step)
        self._written_count = len(history)
        self._writer.flush()

    def close(self) -> None:
        self.write_new_records()
        self._writer.close()
