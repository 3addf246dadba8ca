"""Creating, checking and locking run directories, and staging the resume of a finished run."""

import itertools
import logging
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from inkfit.config import Recipe
from inkfit.errors import DivergedError, ModelError, TrainingError
from inkfit.i18n import Message
from inkfit.inference.run import (
    CHECKPOINT_FILE,
    COMPLETE_MARKER,
    INITIAL_WEIGHTS_FILE,
    OPTIONAL_RUN_FILES,
    RECIPE_FILE,
    RUN_FILES,
    STAGING_DIRECTORY,
    SUMMARY_FILE,
    Run,
)
from inkfit.inference.runtime import MODEL_FILE
from inkfit.io import PARTIAL_SUFFIX, StrPath, expand_path, replace_with_retry
from inkfit.output_paths import check_output_directory

log = logging.getLogger("inkfit")

RUNS_DIRECTORY = Path("runs")
_LOCK_FILE = ".lock"


def build_directory_name(*words: str) -> str:
    """Join `words` into a name that is safe on every file system and in a shell."""
    return "-".join(re.sub(r"[^\w.=-]+", "_", word)[:40].strip("._-") or "data" for word in words)


def create_run_directory(stem: str) -> Path:
    """Create runs/STEM-N for the first unused N. Concurrent calls get different directories."""
    RUNS_DIRECTORY.mkdir(exist_ok=True)
    for number in itertools.count(1):
        with suppress(FileExistsError):
            (RUNS_DIRECTORY / f"{stem}-{number}").mkdir()
            break
    return RUNS_DIRECTORY / f"{stem}-{number}"


def find_latest_run(source: str | None, recipe: str | None) -> Run:
    """Return the latest run under runs/ with this data `source` and, unless None, `recipe`."""
    summaries = RUNS_DIRECTORY.glob(f"*/{SUMMARY_FILE}")
    for path in sorted(summaries, key=lambda path: -path.stat().st_mtime):
        run = Run(path.parent)
        with suppress(ModelError):
            if run.summary.source == source and recipe in (None, run.recipe.name):
                return run
    raise TrainingError("inference.no_run_for_data", directory=RUNS_DIRECTORY)


def check_run_directory(out: StrPath) -> None:
    """Raise unless a new run can be written to `out`. Unrelated files there are allowed."""
    if expand_path(out).suffix == ".onnx":
        raise TrainingError("inference.run_path_is_model", path=out, name=MODEL_FILE)
    if Run(check_output_directory(out, overwrite=True)).has_files():
        raise TrainingError("inference.run_exists", path=out)


def check_resumable(out: StrPath) -> None:
    """Raise if resuming in `out` would start a new run, or overwrite a model."""
    run = Run(out)
    if not run.has_files() and not (run.folder / _LOCK_FILE).exists():
        raise TrainingError("inference.no_run_to_resume", path=out)
    is_finished = run.has_files() and run.summary.finished  # also rejects a newer format
    has_model = is_finished or (run.folder / MODEL_FILE).exists()
    if has_model and not (run.folder / CHECKPOINT_FILE).exists():
        raise TrainingError("inference.checkpoint_missing", path=out, name=CHECKPOINT_FILE)


@contextmanager
def lock_run(directory: Path, resume: bool) -> Iterator[Run]:
    """Lock `directory` for one run, and clean it up if the run fails before a checkpoint."""
    import filelock

    directory.mkdir(parents=True, exist_ok=True)
    run, lock = Run(directory), filelock.FileLock(directory / _LOCK_FILE, timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout as error:
        raise TrainingError("inference.run_locked", path=directory) from error
    was_empty = not run.has_files()
    try:
        if not resume:
            check_run_directory(directory)
        for name in (*RUN_FILES, *OPTIONAL_RUN_FILES):
            for partial_file in directory.glob(f".{name}.*{PARTIAL_SUFFIX}"):
                partial_file.unlink()
        yield run
    except BaseException:
        if was_empty and not (directory / CHECKPOINT_FILE).exists():
            for name in (RECIPE_FILE, SUMMARY_FILE, INITIAL_WEIGHTS_FILE):
                (directory / name).unlink(missing_ok=True)
        raise
    finally:
        lock.release()
        with suppress(OSError):
            if not run.has_files():
                (directory / _LOCK_FILE).unlink(missing_ok=True)
                directory.rmdir()


def find_staged_run(run: Run) -> Run | None:
    """Return the staged continuation of a finished run, if it stopped after a checkpoint."""
    staged = Run(run.folder / STAGING_DIRECTORY)
    has_checkpoint = (staged.folder / CHECKPOINT_FILE).exists()
    return staged if has_checkpoint and not run.is_superseded() else None


@contextmanager
def stage_run(run: Run, recipe: Recipe) -> Iterator[tuple[Run, Run]]:
    """Yield the run to resume from and the staged run, whose files replace `run`'s on success."""
    staged = Run(run.folder / STAGING_DIRECTORY)
    if run.is_superseded() and (locked_names := _commit_staged_files(run)):
        raise TrainingError("inference.file_locked", path=run.folder / locked_names[0])
    previous = find_staged_run(run)
    if previous and not _is_continuation(previous.recipe, recipe):
        previous = None  # discard an attempt with other settings
    if previous is None:
        shutil.rmtree(staged.folder, ignore_errors=True)
    staged.folder.mkdir(mode=0o700, exist_ok=True)  # the run's files may be private
    (staged.folder / COMPLETE_MARKER).unlink(missing_ok=True)
    try:
        yield previous or run, staged
    except BaseException as error:
        if isinstance(error, DivergedError) or not find_staged_run(run):
            shutil.rmtree(staged.folder, ignore_errors=True)
        raise
    staged.write(COMPLETE_MARKER, b"")
    try:  # this single rename commits the staged run; without a model file, the marker has
        if not run.is_superseded():
            replace_with_retry(staged.folder / MODEL_FILE, run.folder / MODEL_FILE)
    except PermissionError as error:
        raise TrainingError("inference.model_locked", path=run.folder / MODEL_FILE) from error
    for name in _commit_staged_files(run):
        log.warning(
            Message("inference.file_left_staged", path=run.folder / name, directory=staged.folder)
        )


def _is_continuation(previous: Recipe, recipe: Recipe) -> bool:
    is_long_enough = recipe.length.epochs >= previous.length.epochs
    return is_long_enough and previous.learning.lr == recipe.learning.lr


def _commit_staged_files(run: Run) -> list[str]:
    """Move the remaining staged files into the run, and return the names that are locked."""
    directory, locked_names = run.folder / STAGING_DIRECTORY, []
    has_stale_model = run.summary.export_error is not None
    for name in (*RUN_FILES, *OPTIONAL_RUN_FILES):
        try:
            if (directory / name).exists():
                replace_with_retry(directory / name, run.folder / name)
            elif name == MODEL_FILE and has_stale_model:
                (run.folder / name).unlink(missing_ok=True)
        except PermissionError:
            locked_names.append(name)
    if not locked_names:
        shutil.rmtree(directory, ignore_errors=True)
    return locked_names
