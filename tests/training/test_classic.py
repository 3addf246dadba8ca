"""The classic recipes reproduce the metrics that their courses publish."""

from dataclasses import astuple

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import inkfit
from testkit.files import require_public_data


def matches_record(record, *expected):
    """Loss, accuracy, eval_loss and eval_accuracy; None where no value is published."""
    rows = zip(astuple(record)[2:], expected, (0.0005, 0.001, 0.0005, 0.001), strict=True)
    return all(target is None or abs(value - target) <= atol for value, target, atol in rows)


def train_on_cpu(data, recipe, **settings):
    return inkfit.train(data, recipe, device="cpu", **settings)


@pytest.fixture(scope="module")
def models_by_batch_size(mnist, tmp_path_factory):
    grid, out = {"batch_size": [500, 200, 100, 50]}, tmp_path_factory.mktemp("sweep")
    rows = inkfit.sweep(mnist, "mlp", grid, out=out, device="cpu").rows
    return {row.settings["batch_size"]: inkfit.load(row.runs[0]) for row in rows}


@pytest.mark.parametrize(
    ("batch_size", "epoch", "expected"),
    [
        (500, 1, (1.82932, 0.56960, 1.32629, 0.74660)),
        (500, 10, (0.37875, 0.89313, 0.35741, 0.89930)),
        (200, 10, (0.30229, 0.91278, 0.28928, 0.91760)),
        (100, 10, (0.24618, 0.92952, 0.23854, 0.93200)),
        (50, 10, (0.17366, 0.95130, 0.17183, 0.94890)),
    ],
)
def test_mlp(models_by_batch_size, batch_size, epoch, expected):
    assert matches_record(models_by_batch_size[batch_size].history[epoch - 1], *expected)


def test_mlp_deep(mnist):
    assert matches_record(
        train_on_cpu(mnist, "mlp-deep").history[-1], 0.38195, 0.89187, 0.35886, 0.89880
    )


def test_softmax(mnist):
    model = train_on_cpu(mnist, "softmax")
    assert matches_record(model.history[0], 0.53515, None, None, None)
    assert matches_record(model.history[-1], 0.27442, None, None, 0.92260)
    assert model.evaluate(mnist).accuracy == pytest.approx(0.92260, abs=0.001)


def test_mlp_adam(mnist):
    model = train_on_cpu(mnist, "mlp-adam")
    assert model.accuracy >= 0.975
    assert model.history[-1].loss == pytest.approx(0.030, abs=0.012)
    assert model.evaluate((mnist.train.array, mnist.train.labels)).accuracy == pytest.approx(
        0.995, abs=0.003
    )


def test_score_train_evaluates_the_train_split_without_changing_training(small_mnist):
    x, y = small_mnist[0]
    running, evaluated = (
        train_on_cpu((x, y), "dnn", epochs=2, shuffle=True, eval_every=3, score_train=flag)
        for flag in (False, True)
    )
    assert [r.eval_loss for r in evaluated.history] == [r.eval_loss for r in running.history]

    model = train_on_cpu(small_mnist, "dnn", epochs=1, score_train=True)
    logits, labels = model.module()(torch.tensor(x) / 255).detach(), torch.tensor(y)
    loss, correct = nn.functional.cross_entropy(logits, labels), logits.argmax(1) == labels
    assert matches_record(model.history[-1], float(loss), float(correct.float().mean()), None, None)


def test_perceptron(mnist):
    assert train_on_cpu(mnist, "perceptron").accuracy >= 0.85


def test_dnn():
    model = train_on_cpu(require_public_data("fashion-mnist"), "dnn")
    assert model.accuracy >= 0.865
    assert [record.step for record in model.history] == list(range(50, 3001, 50))
    assert model.evaluate(require_public_data("fashion-mnist")).accuracy == pytest.approx(
        model.accuracy, abs=0.0005
    )


def test_cnn():
    model = train_on_cpu(require_public_data("shapes.zip"), "cnn")
    assert model.accuracy >= 0.85
    assert model.history[-1].accuracy > 0.95
    assert model.history[-1].loss < 0.1
    assert model.module()[-1].weight.shape == (3, 2744)


@pytest.mark.parametrize(
    ("recipe", "parameters", "gradient"),
    [
        ("mlp", 101_770, None),
        ("mlp-deep", 118_282, 0.00084880),
        ("mlp-sigmoid", 118_282, 0.00017515),
    ],
)
def test_parameters_and_gradients(mnist, recipe, parameters, gradient):
    inspection = inkfit.inspect(recipe, mnist)
    assert inspection.parameters == parameters
    if gradient:
        assert next(iter(inspection.gradients.values())) == pytest.approx(gradient, rel=0.01)


@pytest.mark.parametrize(
    ("settings", "create_optimizer"),
    [
        ({"optimiser": "adam", "lr": 0.001}, lambda p: torch.optim.Adam(p, 0.001)),
        (
            {"momentum": 0.9, "weight_decay": 0.01},
            lambda p: torch.optim.SGD(p, 0.01, 0.9, weight_decay=0.01),
        ),
        ({"shuffle": False, "drop_last": True}, lambda p: torch.optim.SGD(p, 0.01)),
    ],
)
def test_weights_match_a_plain_pytorch_script(small_mnist, settings, create_optimizer):
    model = train_on_cpu(small_mnist, "mlp", batch_size=64, epochs=3, dropout=0.25, **settings)

    train_set, test_set = (
        TensorDataset((torch.tensor(x) / 255 - 0.5) / 0.5, torch.tensor(y)) for x, y in small_mnist
    )
    torch.manual_seed(123)
    network = nn.Sequential(
        nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Dropout(0.25), nn.Linear(128, 10)
    )
    optimizer = create_optimizer(network.parameters())
    loader_options = {
        "shuffle": settings.get("shuffle", True),
        "drop_last": settings.get("drop_last", False),
    }
    for record in model.history:
        network.train()
        for x, y in DataLoader(train_set, 64, **loader_options):
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(x), y).backward()
            optimizer.step()
        network.eval()
        correct = sum((network(x).argmax(1) == y).sum() for x, y in DataLoader(test_set, 64))
        assert record.eval_accuracy == pytest.approx(int(correct) / 200, abs=0.006)
    for name, weights in model.module().state_dict().items():
        assert (weights - network.state_dict()[name]).abs().mean() < 1e-5
