"""Resuming never loses a finished run."""

import os
from pathlib import Path

import pytest

import inkfit
from inkfit.errors import DivergedError, TrainingError


@pytest.fixture
def original_files(small_mnist, monkeypatch):
    monkeypatch.setattr("inkfit.training.fit._CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr("time.sleep", lambda _: None)
    inkfit.train(small_mnist, "mlp", out="run", epochs=2)
    return read_run_files()


def read_run_files():
    return {path.name: path.read_bytes() for path in Path("run").iterdir() if path.is_file()}


def resume_run(data, **settings):
    return inkfit.train(data, out="run", resume=True, **settings)


def lock_file(monkeypatch, name, failure_count):
    """As on Windows, where a file that is open cannot be replaced."""
    replace, failures = os.replace, iter(range(failure_count))

    def replace_or_fail(source, target):
        if Path(target) == Path("run", name) and next(failures, None) is not None:
            raise PermissionError(13, "Access is denied")
        replace(source, target)

    monkeypatch.setattr(os, "replace", replace_or_fail)


def test_missing_directory_is_not_trained_from_scratch(small_mnist):
    with pytest.raises(TrainingError, match="no run to resume"):
        resume_run(small_mnist)
    assert not Path("run").exists()


def test_run_without_a_checkpoint_is_not_overwritten(small_mnist, original_files):
    Path("run/checkpoint.safetensors").unlink()
    with pytest.raises(TrainingError, match="weights=run"):
        resume_run(small_mnist[::-1])
    assert read_run_files()["model.onnx"] == original_files["model.onnx"]


def test_diverging_resume_leaves_the_run_unchanged(small_mnist, original_files):
    with pytest.raises(DivergedError):
        resume_run(small_mnist, epochs=9, lr=1e9)
    assert read_run_files() == original_files
    assert resume_run(small_mnist, epochs=3).run.recipe.lr == 0.01


def test_interrupted_resume_keeps_the_run_and_the_staged_checkpoint(small_mnist, original_files):
    def interrupt(progress):
        if progress.fraction > 0.7:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        resume_run(small_mnist, epochs=6, progress=interrupt)
    assert read_run_files() == original_files
    epochs = []
    model = resume_run(small_mnist, progress=lambda p: p.record and epochs.append(p.record.epoch))
    assert epochs == [5, 6]
    assert model.history == inkfit.train(small_mnist, "mlp", epochs=6).history


@pytest.mark.parametrize("name", ["run.json", "model.onnx"])
def test_briefly_locked_file_is_retried(small_mnist, original_files, monkeypatch, name):
    lock_file(monkeypatch, name, failure_count=3)
    assert len(resume_run(small_mnist, epochs=3).history) == 3
    assert read_run_files()[name] != original_files[name]


def test_locked_history_does_not_lose_training(small_mnist, original_files, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        lock_file(patch, "history.csv", failure_count=999)
        assert len(resume_run(small_mnist, epochs=3).history) == 3
    assert "history.csv open" in caplog.text
    assert len(resume_run(small_mnist, epochs=4).history) == 4
    assert not Path("run/.next").exists()


def test_locked_model_keeps_the_run_consistent(small_mnist, original_files, monkeypatch):
    with monkeypatch.context() as patch:
        lock_file(patch, "model.onnx", failure_count=999)
        with pytest.raises(TrainingError, match="close that program"):
            resume_run(small_mnist, epochs=3)
    assert len(inkfit.load("run").history) == 2
    steps = []
    assert len(resume_run(small_mnist, epochs=3, progress=steps.append).history) == 3
    assert not steps
