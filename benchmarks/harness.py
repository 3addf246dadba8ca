"""Timing processes and functions, and printing each measurement with its target."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import zipfile
from dataclasses import dataclass, field
from pathlib import Path

INKFIT = str(Path(sys.executable).with_name("inkfit"))
BASELINES = str(Path(__file__).with_name("baselines.py"))
# A child inherits its parent's peak memory, so a minimal wrapper process starts and measures it.
_WRAPPER_SCRIPT = """
import resource, subprocess, sys, time
start_time = time.perf_counter()
status = subprocess.call(sys.argv[1:])
print(time.perf_counter() - start_time, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(status)
"""


@dataclass
class ProcessResult:
    """The wall time, peak memory and output of a process. Indexing reads the output as JSON."""

    seconds: float
    megabytes: float
    stdout: str

    def __getitem__(self, key):
        return json.loads(self.stdout)[key]


def run_process(*command):
    process = subprocess.run(
        [sys.executable, "-S", "-c", _WRAPPER_SCRIPT, *map(str, command)],
        capture_output=True,
        text=True,
    )
    if process.returncode:
        sys.exit(f"{command} failed:\n{process.stderr[-2000:]}")
    stdout, _, last_line = process.stdout.rstrip().rpartition("\n")
    seconds, max_rss = map(float, last_line.split())
    return ProcessResult(seconds, max_rss / (2**20 if sys.platform == "darwin" else 2**10), stdout)


def run_baseline(name, seed=0, *arguments):
    return run_process(sys.executable, BASELINES, name, seed, *arguments)


def time_function(function, repeats=3):
    """Return the minimum seconds over `repeats` calls, which has the least interference."""
    timings = []
    for _ in range(repeats):
        start_time = time.perf_counter()
        function()
        timings.append(time.perf_counter() - start_time)
    return min(timings)


def compute_median_seconds(runs, key=None):
    """Return the median wall time of `runs`, or the median of their JSON field `key`."""
    return statistics.median(run.seconds if key is None else run[key] for run in runs)


def get_accuracies(runs):
    return [run["accuracy"] for run in runs]


def disable_bf16():
    """Limit PyTorch's libraries to AVX2, the newest instruction set of many laptops."""
    os.environ.update(
        ONEDNN_MAX_CPU_ISA="AVX2", ATEN_CPU_CAPABILITY="avx2", MKL_ENABLE_INSTRUCTIONS="AVX2"
    )


@dataclass
class Benchmark:
    """The state that sections share: data sets, a temporary directory and a cache of runs."""

    data_directory: Path | None
    seed_count: int
    temporary_directory: Path
    missed_target_count: int = 0
    plot_points: list = field(default_factory=list)  # (name, seconds, accuracy) on MNIST
    _run_cache: dict = field(default_factory=dict)

    def get_seeds(self, max_count=3):
        return range(min(self.seed_count, max_count))

    def create_directory(self):
        return Path(tempfile.mkdtemp(dir=self.temporary_directory))

    def find_dataset(self, name):
        if name == "mnist":
            return name
        if self.data_directory is None:
            sys.exit(f"This section needs {name}. Set INKFIT_TEST_DATA to its parent directory.")
        path = self.data_directory / name
        return path if path.is_dir() else self.data_directory / f"{name}.zip"

    def extract_dataset(self, name):
        """Return the data set as a directory, extracting its archive if necessary."""
        if (source := self.find_dataset(name)).is_dir():
            return source
        with zipfile.ZipFile(source) as archive:
            archive.extractall(directory := self.create_directory())
        return directory

    def run_training(self, data, *options):
        """Run `inkfit train`, or return the cached result for the same arguments."""
        key = data, *options
        if key not in self._run_cache:
            self._run_cache[key] = run_process(
                INKFIT, "train", data, *options, "--out", self.create_directory(), "--json"
            )
        return self._run_cache[key]

    def run_one_cycle(self, seed):
        if seed not in self._run_cache:
            self._run_cache[seed] = run_baseline("one-cycle", seed)
        return self._run_cache[seed]

    def print_metric(self, name, value, unit="", note="", minimum=None, maximum=None):
        """Print one measurement, and whether it meets the target `minimum` or `maximum`."""
        status = ""
        if minimum is not None or maximum is not None:
            is_met = round(value, 6) >= minimum if maximum is None else round(value, 6) <= maximum
            self.missed_target_count += not is_met
            target = f">= {minimum}" if maximum is None else f"<= {maximum}"
            status = f"{target} {'met' if is_met else 'MISSED'}"
        print(f"{name:<58}{value:>9.4g} {unit:<3} {status:<17}{note}", flush=True)

    def print_accuracy(self, name, accuracies, minimum=None):
        """Print the mean of one accuracy per seed, as a percentage."""
        values, note = [100 * accuracy for accuracy in accuracies], "1 seed"
        if len(values) > 1:
            note = f"{len(values)} seeds ± {statistics.stdev(values):.2f}, min {min(values):.2f}"
        self.print_metric(name, statistics.fmean(values), "%", note, minimum)

    def print_rate(self, name, outcomes, **target):
        """Print the percentage of `outcomes` that are true."""
        count, total = sum(outcomes), len(outcomes)
        self.print_metric(name, 100 * count / total, "%", f"{count} of {total}", **target)

    def print_ratio(self, name, numerator, denominator, **target):
        """Print the ratio of two durations in seconds."""
        note = f"{numerator:.3g} s / {denominator:.3g} s"
        self.print_metric(name, numerator / denominator, "x", note, **target)

    def print_relative_time(self, name, runs, maximum):
        """Print the median wall time of `runs` relative to that of the one-cycle baseline."""
        baseline_runs = [self.run_one_cycle(seed) for seed in range(max(self.seed_count, 3))]
        times = map(compute_median_seconds, (runs, baseline_runs))
        self.print_ratio(f"{name}: wall time / one-cycle's", *times, maximum=maximum)
