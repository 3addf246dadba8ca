"""`inkfit train`."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

import inkfit
from inkfit.cli import options
from inkfit.cli.output import print_json, print_result, print_status, quote_path
from inkfit.i18n import Message
from inkfit.process import import_in_background, limit_openmp_spinning

if TYPE_CHECKING:
    from inkfit.inference.results import Progress

_START_TIME = time.perf_counter()
_MINORITY_CLASS_RATIO = 0.34  # of the largest class's example count


@options.add_load_options
def train(
    data: Annotated[list[str], Argument(help=f"{options.DATA_HELP} Several are combined.")],
    start_from: Annotated[
        str | None,
        Option("--from", metavar="MODEL", help="Build on a run, a model file or digits."),
    ] = None,
    recipe: options.RecipeName = None,
    out: Annotated[
        str | None, Option(metavar="RUN", help="[default: a new directory in runs/]")
    ] = None,
    seed: int | None = None,
    device: options.Device = None,
    resume: Annotated[bool, Option("--resume", help="Resume from the last checkpoint.")] = False,
    epochs: int | None = None,
    batch_size: int | None = None,
    lr: Annotated[float | None, Option(help="Learning rate.")] = None,
    early_stopping: Annotated[
        int | None,
        Option(metavar="N", help="Stop after N epochs without gain, and keep the best epoch."),
    ] = None,
    tensorboard: Annotated[
        bool, Option("--tensorboard", help="Write TensorBoard event files in the run directory.")
    ] = False,
    seconds: Annotated[
        float | None,
        Option("--time", metavar="SECONDS", help="A time budget for the whole command."),
    ] = None,
    changes: options.Settings = None,
    as_json: options.AsJson = False,
    **load_options: Any,
) -> None:
    """Train a classifier and save it in a run directory.

    \b
      inkfit train mnist --recipe quick
      inkfit train shapes.zip --out runs/shapes
      inkfit train my-hand --from digits
      inkfit train mnist --recipe mlp --epochs 20 --set hidden=256,64
    """
    from dataclasses import asdict

    from inkfit.api.train import import_training
    from inkfit.inference.run import serialize_notes

    settings = options.parse_overrides(
        changes, seed=seed, epochs=epochs, batch_size=batch_size, lr=lr, seconds=seconds,
        early_stopping=early_stopping,
    )  # fmt: skip
    limit_openmp_spinning()
    try:
        with import_in_background(import_training), _display_progress() as callback:
            model = inkfit.train(
                data, recipe, start_from=start_from, out=out, device=device, resume=resume,
                tensorboard=tensorboard, progress=callback, start_time=_START_TIME,
                **load_options, **settings,
            )  # fmt: skip
    except KeyboardInterrupt:
        print_status(Message("cli.train_interrupted"))
        raise Exit(130) from None
    summary, evaluation = model.run.summary, model.run.scores["eval"].evaluation
    _print_minority_recall(model)
    has_model_file = summary.export_error is None
    message = Message(
        "cli.trained" if has_model_file else "cli.trained_without_model",
        summary=model.run.summary_text, seconds=summary.train_seconds,
        model=model.path, run=quote_path(model.run.folder),
    )  # fmt: skip
    (print_status if as_json else print_result)(message)
    if as_json:
        print_json(
            {
                "model": str(model.path) if has_model_file else None,
                "classes": summary.classes,
                "accuracy": summary.accuracy,
                "count": evaluation.count,
                "interval": evaluation.interval,
                "refitted": summary.refitted,
                "best_epoch": summary.best_epoch,
                "scored_on": summary.scored_on,
                "changes": summary.changes,
                "notes": summary.notes,
                "note_codes": serialize_notes(summary.notes),
                "train_seconds": summary.train_seconds,
                "device": summary.device,
                "history": [asdict(record) for record in model.history],
            }
        )


@contextmanager
def _display_progress() -> Iterator[Callable[["Progress"], None]]:
    """Yield a callback that prints a line for each epoch and, in a terminal, updates a bar."""

    def print_epoch(progress: "Progress") -> None:
        if (record := progress.record) and progress.ends_epoch:
            print_status(Message("cli.epoch", epochs=progress.epochs, **vars(record)))

    if not sys.stderr.isatty():
        yield print_epoch
        return
    from rich import progress as bars
    from rich.console import Console

    columns = (
        Message("cli.bar_training"),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeRemainingColumn(),
        Message("cli.bar_remaining"),
    )
    bar = bars.Progress(
        *columns, console=Console(stderr=True), transient=True, refresh_per_second=5
    )
    task = bar.add_task("", total=1)

    def update_bar(progress: "Progress") -> None:
        bar.start()  # only now, since a download has a bar of its own
        bar.update(task, completed=progress.fraction)
        print_epoch(progress)

    try:
        yield update_bar
    finally:
        bar.stop()


def _print_minority_recall(model: "inkfit.Model") -> None:
    """Print the recall of each minority class, which the overall accuracy hides."""
    scores = model.run.scores
    counts, evaluation = scores["train"].evaluation.support, scores["eval"].evaluation
    for name, count, recall, support in zip(
        model.classes, counts, evaluation.recall, evaluation.support, strict=True
    ):
        if support and 0 < count < _MINORITY_CLASS_RATIO * counts.max():
            print_status(
                Message(
                    "cli.minority_class", name=name, count=count, recall=recall, support=support
                )
            )
