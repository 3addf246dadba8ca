"""Training the points of a sweep in parallel, on this machine or on a Dask cluster."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import joblib

from inkfit.config import RecipeOverrides
from inkfit.errors import DivergedError, TrainingError
from inkfit.inference.run import OPTIONAL_RUN_FILES, RUN_FILES, Run
from inkfit.training.plan import Planner

# A point's index, with its run's files by name or with the reason why it diverged.
PointResult = tuple[int, dict[str, bytes] | str]


def run_sweep_points(
    planner: Planner,
    points: dict[int, RecipeOverrides],
    jobs: int | None,
    scheduler: str | None,
    device: str | None,
) -> Iterator[PointResult]:
    """Yield results in completion order. Files are bytes, since workers may not share a disk."""
    with ExitStack() as stack:
        if scheduler:
            try:
                from distributed import Client
            except ImportError as error:
                raise TrainingError("sweep.dask_missing") from error
            try:
                stack.enter_context(Client(scheduler, timeout=10))
            except (OSError, ValueError) as error:
                raise TrainingError("sweep.scheduler_unreachable", address=scheduler) from error
            stack.enter_context(joblib.parallel_config("dask", scatter=[planner]))
        else:
            jobs = jobs or min(joblib.cpu_count(only_physical_cores=True), len(points))
        parallel = joblib.Parallel(
            jobs or -1, return_as="generator_unordered", batch_size=1, mmap_mode="c"
        )
        yield from parallel(
            joblib.delayed(_train_point)(planner, index, overrides, device)
            for index, overrides in points.items()
        )


def _train_point(
    planner: Planner, index: int, overrides: RecipeOverrides, device: str | None
) -> PointResult:
    from inkfit.training.fit import TrainOptions, fit_run

    with tempfile.TemporaryDirectory() as directory:
        run = Run(Path(directory))
        try:
            fit_run(planner.build_plan(overrides), run, None, TrainOptions(device))
        except DivergedError as error:
            return index, error.message
        names = (*RUN_FILES, *OPTIONAL_RUN_FILES)
        return index, {name: run.read(name) for name in names if (run.folder / name).exists()}
