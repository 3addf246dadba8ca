"""Whole runs: call forms, refits, early stopping, epochs=0, export failures and TensorBoard."""

import copy
import json
import logging
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from typer.testing import CliRunner

import inkfit
from inkfit.cli.app import app
from inkfit.errors import ExportError, InkfitError, TrainingError
from inkfit.training import fit

FEATURES = np.random.default_rng(0).normal(size=(100, 4)).astype(np.float32)
LABELS = (FEATURES[:, 0] > 0).astype(np.int64)
RANDOM_LABELS = np.random.default_rng(1).integers(2, size=100)
TABLE = FEATURES, LABELS
PLAIN_LOOP = {"epoch_size": 0, "batch_size": 20, "shuffle": False}


def build_module():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 2))


def build_loader(count):
    return DataLoader(TensorDataset(*(torch.tensor(array[:count]) for array in TABLE)), 16)


def build_torch_objects(module):
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1, momentum=0.9)
    return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)


def assert_same_state(actual, expected, tolerance=0):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), atol=tolerance, rtol=0)


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor, np.ndarray.tolist])
def test_labels_may_be_second_argument(convert):
    expected = inkfit.train(TABLE, "softmax", epochs=1).history
    features, labels = map(convert, TABLE)
    assert inkfit.train(features, labels, "softmax", epochs=1).history == expected
    assert inkfit.train(features, labels, recipe="softmax", epochs=1).history == expected


def test_second_loader_is_test_split():
    run = inkfit.train(build_loader(100), build_loader(30), epochs=1).run
    assert (run.summary.scored_on, run.scores["eval"].evaluation.count) == ("test", 30)


@pytest.mark.parametrize(
    "arguments",
    [
        (nn.Linear(4, 2), TABLE), (TABLE, nn.Linear(4, 2)), (*TABLE, *TABLE), (TABLE, 5),
        (TABLE, {"epochs": 1}), ("mnist", LABELS), (FEATURES, build_loader(100)),
        (FEATURES, TABLE), (TABLE, LABELS),
    ],
)  # fmt: skip
def test_invalid_arguments_show_valid_calls(arguments):
    with pytest.raises(InkfitError, match=r"inkfit\.train\(data, net=module\)"):
        inkfit.train(*arguments)


def test_refit_of_custom_objects_equals_plain_loop_on_all_data():
    module, expected = build_module(), build_module()
    optimizer, scheduler = build_torch_objects(expected)
    for _ in range(3):
        for inputs, labels in zip(*(torch.tensor(array).split(20) for array in TABLE), strict=True):
            optimizer.zero_grad()
            nn.functional.cross_entropy(expected(inputs), labels).backward()
            optimizer.step()
        scheduler.step()
    optimizer, scheduler = build_torch_objects(module)
    model = inkfit.train(
        TABLE, net=module, optimizer=optimizer, schedule=scheduler, loss=nn.CrossEntropyLoss(),
        epochs=3, device="cpu", **PLAIN_LOOP,
    )  # fmt: skip
    assert model.run.summary.refitted
    assert scheduler.last_epoch == 3
    assert_same_state(module, expected, tolerance=1e-5)
    assert inkfit.inspect(model, TABLE, net=module).parameters == 146


def test_resumed_refit_starts_from_initial_weights():
    module, expected = build_module(), build_module()
    inkfit.train(TABLE, net=expected, epochs=3, **PLAIN_LOOP)
    inkfit.train(TABLE, net=module, epochs=2, out="run", **PLAIN_LOOP)
    inkfit.train(TABLE, net=module, epochs=3, out="run", resume=True)
    assert_same_state(module, expected)


def test_resume_without_initial_weights_skips_refit():
    inkfit.train(TABLE, net=build_module(), epochs=1, out="run", **PLAIN_LOOP)
    Path("run/initial-weights.safetensors").unlink()
    summary = inkfit.train(TABLE, net=build_module(), epochs=2, out="run", resume=True).run.summary
    assert not summary.refitted
    assert [note.code for note in summary.notes] == ["training.refit_skipped"]


def test_refit_after_early_stopping_has_best_epoch_count(caplog):
    module, data = build_module(), (FEATURES, RANDOM_LABELS)
    optimizer = torch.optim.Adam(module.parameters(), lr=0.05)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=50 * 5)
    with caplog.at_level(logging.INFO, "inkfit"):
        model = inkfit.train(
            data, net=module, optimizer=optimizer, schedule=scheduler, epochs=50, early_stopping=2,
            **PLAIN_LOOP,
        )  # fmt: skip
    best_epoch = model.run.summary.best_epoch
    assert len(model.history) == best_epoch + 2 < 50
    assert module[1].num_batches_tracked == scheduler.last_epoch == best_epoch * 5
    assert f"chose epoch {best_epoch}." in model.run.summary_text
    assert f"best after epoch {best_epoch} of {best_epoch + 2}" in caplog.text


def test_command_reports_best_epoch():
    np.savez("table.npz", x_train=FEATURES, y_train=RANDOM_LABELS)
    command = "train table.npz --epochs 50 --set epoch_size=0 --early-stopping 2 --json"
    result = json.loads(CliRunner().invoke(app, command).stdout)
    assert len(result["history"]) == result["best_epoch"] + 2


@pytest.mark.parametrize("has_test_split", [False, True])
def test_zero_epochs_score_unchanged_module(has_test_split):
    module = build_module()
    module(torch.tensor(FEATURES) + 1)  # moves the batch-norm statistics
    expected = copy.deepcopy(module).eval()
    data = (TABLE, TABLE) if has_test_split else TABLE
    model = inkfit.train(data, net=module, epochs=0, init="xavier", calibration=0.2)
    predicted = expected(torch.tensor(FEATURES)).argmax(1).numpy()
    assert_same_state(module, expected)
    assert model.accuracy == np.mean(predicted == LABELS)
    assert [int(prediction.label) for prediction in model.predict(FEATURES)] == predicted.tolist()
    assert [len(model.run.scores[name].rows) for name in ("train", "eval")] == [100, 100]
    assert ("on all 100" in model.run.summary_text) != has_test_split


def test_zero_epochs_reproduce_weights_file(small_mnist):
    trained = inkfit.train(small_mnist, "softmax", epochs=1)
    torch.save(trained.module().state_dict(), "weights.pth")
    model = inkfit.train(small_mnist, "softmax", weights="weights.pth", epochs=0)
    assert model.accuracy == trained.accuracy
    assert model.run.read("weights.safetensors") == trained.run.read("weights.safetensors")
    assert inkfit.inspect(model, small_mnist).parameters == 7850


def test_export_failure_keeps_run_and_removes_stale_model(monkeypatch):
    def fail_export(_):
        raise ExportError("unsupported operator")

    inkfit.train(TABLE, net=build_module(), epochs=1, out="run", **PLAIN_LOOP)
    with monkeypatch.context() as patch:
        patch.setattr(fit, "export_onnx", fail_export)
        run = inkfit.train(TABLE, net=build_module(), epochs=2, out="run", resume=True).run
    assert (run.summary.export_error, len(run.history)) == ("unsupported operator", 2)
    assert "unsupported operator" in run.summary_text
    assert not Path("run/model.onnx").exists()
    assert json.loads(run.read("metadata.json"))["classes"] == ["0", "1"]
    assert run.read_embedding()["features"].shape == (20, 16)
    model = inkfit.train(TABLE, net=build_module(), epochs=3, out="run", resume=True)
    assert model.run.summary.export_error is None
    assert len(model.predict(FEATURES)) == 100


def test_tensorboard_events_are_live_and_match_history():
    def read_scalars(tag):
        return [
            (event.step, event.value) for event in EventAccumulator("run").Reload().Scalars(tag)
        ]

    def count_events(progress):
        if progress.record:
            event_counts.append(len(read_scalars("loss/train")))

    event_counts = []
    arguments = {"out": "run", "tensorboard": True, "progress": count_events}
    inkfit.train(TABLE, "softmax", epochs=2, **arguments)
    model = inkfit.train(TABLE, epochs=3, resume=True, **arguments)
    assert event_counts == [1, 2, 3]
    expected = [(record.step, pytest.approx(record.eval_loss)) for record in model.history]
    assert read_scalars("loss/held-out") == expected
    ((name, magnitudes),) = model.run.summary.gradients.items()
    assert [value for _, value in read_scalars(f"gradients/{name}")] == pytest.approx(magnitudes)


def test_missing_tensorboard_is_reported_before_training(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(TrainingError, match="pip install tensorboard"):
        inkfit.train(TABLE, tensorboard=True)
    assert not Path("runs").exists()
