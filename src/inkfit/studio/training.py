"""Training in a worker process, which can be cancelled and leaves the server responsive.

`studio/worker.py` is the other end of the pipes.
"""

import json
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from inkfit.errors import InkfitError, TrainingError
from inkfit.i18n import Message
from inkfit.inference.runtime import MODEL_FILE
from inkfit.io import find_unique_path, write_atomic
from inkfit.studio.examples import ExampleStore
from inkfit.studio.layout import SheetMode
from inkfit.studio.models import START_TIME_FILE, ModelRegistry
from inkfit.studio.payloads import Json, serialize_error

# -P prevents imports from the working directory, which holds the user's files.
_WORKER_COMMAND = [sys.executable, "-P", "-m", "inkfit.studio.worker"]

PhotoRecipe = Literal["auto", "quick"]  # the accurate model, and the small one


class TrainingOptions(NamedTuple):
    """The page's choices, which are arguments of the worker's `run_training`."""

    recipe: PhotoRecipe
    sheet_mode: SheetMode


def _create_status(state: str) -> Json:
    return {"state": state, "fraction": 0, "history": [], "warnings": [], "incompatible": None}


class _Job(NamedTuple):
    output_directory: Path
    base: Path | None
    options: TrainingOptions
    move_count: int  # of the examples, at `start_time`
    start_time: float


class _Worker:
    """A worker process and its pipes."""

    def __init__(self) -> None:
        # In its own process group it does not receive Ctrl-C; the server terminates it instead.
        self.process = subprocess.Popen(
            _WORKER_COMMAND, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True,
            process_group=0, creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )  # fmt: skip

    def send_request(self, request: Json | None) -> None:
        with suppress(OSError):  # if the process has exited, its events end without `finished`
            print(json.dumps(request), file=self.process.stdin, flush=True)

    def iterate_events(self) -> Iterator[Json]:
        with suppress(ValueError):  # `terminate` may truncate a line, and closes the pipe
            yield from map(json.loads, self.process.stdout or ())

    def terminate(self) -> None:
        self.process.terminate()
        self.process.wait()
        with suppress(OSError), self.process:  # closes the pipes
            pass


class TrainingProcess:
    """Keeps at most one worker process, which runs one training at a time."""

    def __init__(self, examples: ExampleStore, models: ModelRegistry, prewarm: bool) -> None:
        """Without `prewarm`, only a training starts the worker."""
        self._status = _create_status("idle")
        self._examples, self._models, self._prewarm = examples, models, prewarm
        self._worker: _Worker | None = None
        self._condition = threading.Condition()  # notified when a training ends

    def get_status(self, timeout: float = 0) -> Json:
        """Return the status as soon as no training is running, or after `timeout` seconds."""
        with self._condition:
            self._condition.wait_for(lambda: self._status["state"] != "running", timeout)
            return dict(self._status)

    def warm_up_worker(self) -> None:
        """Start the worker ahead of a likely training, unless there is one."""
        with self._condition, suppress(OSError):  # `start_training` reports a failure to start
            if self._prewarm and self._worker is None:
                self._worker = _Worker()
                self._worker.send_request(None)

    def start_training(self, options: TrainingOptions) -> None:
        with self._condition:
            if self._status["state"] == "running":
                raise TrainingError("studio.already_training")
            is_from_scratch = self._models.is_from_scratch(self._examples.list_examples())
            self._start_job(None if is_from_scratch else self._models.find_base_model(), options)

    def cancel_training(self) -> None:
        with self._condition:
            if self._status["state"] == "running":
                self.stop_worker()
                self.warm_up_worker()

    def stop_worker(self) -> None:
        """Terminate the worker, which cancels a running training."""
        with self._condition:
            if self._status["state"] == "running":
                self._status["state"] = "cancelled"
                self._condition.notify_all()
            self._discard_worker()

    def _discard_worker(self) -> None:
        if self._worker is not None:
            self._worker.terminate()
            self._worker = None

    def _start_job(self, base: Path | None, options: TrainingOptions) -> None:
        if self._worker is None or self._worker.process.poll() is not None:
            self._discard_worker()
            self._worker = _Worker()
        run_directory = find_unique_path(
            self._examples.runs_directory / time.strftime("%Y%m%d-%H%M%S")
        )
        job = _Job(run_directory, base, options, self._examples.get_move_count(), time.time())
        self._status = _create_status("running") | {"revision": self._examples.revision}
        request = {
            "data_directory": str(self._examples.directory),
            "run_directory": str(run_directory),
            "start_from": base and str(base),
            **options._asdict(),
        }
        self._worker.send_request(request)
        arguments = self._worker, self._status, job
        threading.Thread(target=self._monitor_job, args=arguments, daemon=True).start()

    def _monitor_job(self, worker: _Worker, status: Json, job: _Job) -> None:
        run_directory = job.output_directory
        error = serialize_error(Message("studio.training_stopped"))
        # The worker lists the files first and reads them later, before it reports progress.
        # A move in between drops or mislabels examples, so the job is then restarted.
        has_read_files = is_finished = False
        for event in worker.iterate_events():
            if is_finished := "finished" in event:
                error = event["error"]
                break
            if "fraction" in event and not has_read_files:
                if self._examples.get_move_count() != job.move_count:
                    break
                has_read_files = True
            status["fraction"] = event.get("fraction", status["fraction"])
            status["history"] += [event["record"]] if event.get("record") else []
            status["warnings"] += [event["warning"]] if "warning" in event else []
            status["incompatible"] = event.get("incompatible", status["incompatible"])
        with self._condition:
            if status["state"] != "running":
                return
            self._condition.notify_all()  # takes effect when this block ends
            try:
                if not is_finished:
                    self._discard_worker()
                if not has_read_files and self._examples.get_move_count() != job.move_count:
                    shutil.rmtree(run_directory, ignore_errors=True)
                    self._start_job(job.base, job.options)
                    return
                if error:
                    status.update(error=error, state="failed")
                    return
                write_atomic(run_directory / START_TIME_FILE, str(job.start_time).encode())
                path = str((run_directory / MODEL_FILE).resolve())
                self._models.activate_model(path)
                status.update(model=path, state="done")
            except (InkfitError, OSError) as failure:
                status.update(error=serialize_error(failure), state="failed")
