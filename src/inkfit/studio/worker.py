"""The studio's training process, which stays alive so that torch is imported only once.

It reads requests as JSON Lines on stdin until the server closes the pipe, and reports events as
JSON Lines on stdout. A training request's last event has the key `finished`.
"""

import json
import logging
import os
import sys
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import inkfit
from inkfit.errors import IncompatibleModelError, InkfitError
from inkfit.i18n import Message
from inkfit.process import limit_openmp_spinning
from inkfit.studio.payloads import serialize_error, serialize_message

if TYPE_CHECKING:
    from inkfit.studio.layout import SheetMode

log = logging.getLogger("inkfit")


def serve_requests() -> None:
    """The entry point. A request has the arguments of `run_training`, or is null to warm up."""
    if hasattr(os, "nice"):
        os.nice(10)  # keeps the server's predictions responsive
    limit_openmp_spinning()
    for line in sys.stdin:
        if (request := json.loads(line)) is not None:
            run_training(**request)
            continue
        log.handlers = [logging.NullHandler()]
        with suppress(Exception):  # a training request raises it again, and reports it
            from inkfit.api.warm_up import warm_up_training

            warm_up_training()


def run_training(
    data_directory: str,
    run_directory: str,
    start_from: str | None,
    recipe: str = "auto",
    sheet_mode: "SheetMode" = "auto",
) -> None:
    from inkfit.studio.layout import load_examples  # a slow import, so it follows `os.nice`

    log.handlers = [_EventLogHandler(), logging.StreamHandler()]
    try:
        dataset = load_examples(Path(data_directory), sheet_mode)
        eval_count = len(dataset.test) if dataset.test else len(dataset.train) // 5
        # Evaluate more often, for a smoother live curve, if the evaluation set is small.
        eval_every = 10 if eval_count <= 200 else 0
        train = partial(
            inkfit.train,
            dataset,
            recipe=recipe,
            out=run_directory,
            progress=_send_progress,
            eval_every=eval_every,
        )
        try:
            train(start_from=start_from)
        except IncompatibleModelError as error:
            _send_event(incompatible=serialize_error(error))
            train()
    except (InkfitError, OSError) as error:
        _send_event(finished=True, error=serialize_error(error))
    else:
        _send_event(finished=True, error=None)


def _send_event(**event: Any) -> None:
    try:
        print(json.dumps(event), flush=True)
    except OSError:  # the server was killed; a normal exit would fail to flush stdout again
        os._exit(1)


class _EventLogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        message = record.msg if isinstance(record.msg, Message) else record.getMessage()
        _send_event(warning=serialize_message(message))


def _send_progress(progress: inkfit.Progress) -> None:
    _send_event(fraction=progress.fraction, record=progress.record and asdict(progress.record))


if __name__ == "__main__":
    serve_requests()
