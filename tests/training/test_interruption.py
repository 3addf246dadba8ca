"""A training process that is killed at any point leaves a resumable run."""

import multiprocessing
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import inkfit
from inkfit.errors import TrainingError
from inkfit.inference.run import Run
from inkfit.inference.staging import lock_run
from testkit.commands import build_command, run_cli

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and resource limits")


SETTINGS = {"recipe": "dnn", "epochs": 4, "hidden": "16", "batch_size": 16, "device": "cpu"}

READERS = {
    "run.json": lambda run: run.summary,
    "recipe.toml": lambda run: run.recipe,
    "history.csv": lambda run: run.history[3],
    "model.onnx": lambda run: inkfit.load(run.folder),
    **{
        f"{name}.safetensors": lambda run, name=name: run.read_arrays(f"{name}.safetensors")
        for name in ("weights", "checkpoint", "scores")
    },
}


@pytest.fixture
def data(small_mnist):
    np.savez("data.npz", x=small_mnist[0][0], y=small_mnist[0][1])
    return Path("data.npz").resolve()


def train_with_every_checkpoint(data, out, ready_connection):
    from inkfit.training import fit

    fit._CHECKPOINT_SECONDS = 0
    ready_connection.send(True)
    inkfit.train(data, out=out, **SETTINGS)


def read_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir()}


def test_training_resumes_after_fifty_kills(small_mnist):
    # Few images, so that most signals arrive while the run directory is being written.
    data = Path("data.npz").resolve()
    np.savez(data, x=small_mnist[0][0][:100], y=small_mnist[0][1][:100])
    # Children fork from a server that has run the imports, so that signals arrive in training.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        [
            __name__,
            "inkfit.api.train",
            "inkfit.training.fit",
            "onnx",
            "torch.onnx.utils",
            "filelock",
            "numpy.ma",
        ]
    )

    def start_training(out):
        receiver, sender = context.Pipe()
        process = context.Process(
            target=train_with_every_checkpoint, args=(data, Path(out).resolve(), sender)
        )
        process.start()
        receiver.recv()
        return process

    process, start_time = start_training("reference"), time.perf_counter()
    process.join()
    duration, reference = time.perf_counter() - start_time, read_files("reference")
    rng, file_counts = random.Random(0), set()
    for index in range(50):
        process, run = start_training(f"run-{index}"), Run(f"run-{index}")
        time.sleep(rng.uniform(0, duration))
        if process.is_alive():
            os.kill(process.pid, signal.SIGINT if index % 5 == 0 else signal.SIGKILL)
        process.join()
        existing = [name for name in READERS if (run.folder / name).exists()]
        assert all(READERS[name](run) for name in existing)
        assert (
            len(existing) == len(READERS) or "run.json" not in existing or not run.summary.finished
        )
        file_counts.add(len(existing))
        inkfit.train(data, out=run.folder, resume=bool(existing), **SETTINGS)
        assert run.read("weights.safetensors") == reference["weights.safetensors"]
        assert run.read("history.csv") == reference["history.csv"]
        assert not list(run.folder.glob("*.partial"))
    assert len(file_counts) > 1
    assert read_files("reference") == reference


def test_full_disk_is_reported_and_preserves_the_run(data):
    import resource

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    inkfit.train(data, "mlp", out="run", epochs=1)
    before = read_files("run")
    result = run_cli(
        "train",
        data,
        "--out",
        "run",
        "--resume",
        "--epochs",
        2,
        status=1,
        preexec_fn=limit_file_size,
    )
    assert "checkpoint.safetensors: File too large" in result.stderr
    assert read_files("run") == before
    assert len(inkfit.train(data, out="run", resume=True, epochs=2).history) == 2


def test_sigint_prints_the_resume_option(data):
    arguments = build_command("train", data, "--recipe", "mlp", "--epochs", 100_000)
    with subprocess.Popen(
        arguments,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        next(line for line in process.stderr if line.startswith("epoch"))
        process.send_signal(signal.SIGINT)
        assert "--resume" in process.stderr.read().splitlines()[-1]
    assert process.returncode == 130


def test_concurrent_runs_get_separate_directories(data):
    arguments = build_command("train", data, "--recipe", "softmax", "--epochs", 1)
    processes = [subprocess.Popen(arguments) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
    assert len(list(Path("runs").glob("*/model.onnx"))) == 2


def test_locked_directory_is_rejected(data):
    with lock_run(Path("run"), resume=False), pytest.raises(TrainingError, match="Another run"):
        inkfit.train(data, "softmax", out="run")
