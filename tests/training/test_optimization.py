"""Optimizers, schedules, losses and early stopping, each against a plain torch loop."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn, optim
from torch.nn import functional
from torch.optim import lr_scheduler

import inkfit
from inkfit.errors import ExportError, InkfitError

EPOCHS, BATCH_SIZE, STEPS_PER_EPOCH = 6, 16, 4
SETTINGS = {
    "epochs": EPOCHS,
    "batch_size": BATCH_SIZE,
    "epoch_size": 0,
    "shuffle": False,
    "pixels": "0..1",
    "calibration": 0,
    "device": "cpu",
}


@pytest.fixture(autouse=True)
def skip_export(monkeypatch):
    """The export takes longer than the training, and no test here reads the model file."""

    def fail_export(trainer):
        raise ExportError("skipped")

    monkeypatch.setattr("inkfit.training.fit.export_onnx", fail_export)


def create_splits(class_count=3):
    """Noisy, imbalanced labels, on which the loss soon stops improving. The last batch is short."""
    rng, splits = np.random.default_rng(0), {}
    for name, count in (("train", 60), ("validation", 30), ("test", 40)):
        features = rng.normal(size=(count, 5)).astype(np.float32)
        scores = features[:, :class_count] + rng.normal(size=(count, class_count))
        splits[name] = features, (scores + 0.4 * np.arange(class_count)).argmax(1)
    return splits


def create_net(output_count=3, *final_layers):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 16), nn.Tanh(), nn.Linear(16, output_count), *final_layers)


def train_inkfit(splits, net, **settings):
    np.savez(
        "data.npz",
        **{
            f"{prefix}_{name}": array
            for name, split in splits.items()
            for prefix, array in zip("xy", split, strict=True)
        },
    )
    return inkfit.train("data.npz", net=net, **SETTINGS | settings)


def run_epoch(net, split, loss_function, optimizer=None, batch_scheduler=None):
    """The mean loss, as a course's script prints it."""
    total = 0.0
    for inputs, labels in zip(*(torch.tensor(a).split(BATCH_SIZE) for a in split), strict=True):
        loss = loss_function(net(inputs), labels)
        total += loss.item() * len(labels)
        if optimizer is not None:
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if batch_scheduler is not None:
            batch_scheduler.step()
    return total / len(split[1])


def train_plain(splits, net, optimizer, scheduler=None, loss=functional.cross_entropy,
                per_batch=False):  # fmt: skip
    """Each epoch's training and test loss."""
    losses = []
    for _ in range(EPOCHS):
        train_loss = run_epoch(
            net, splits["train"], loss, optimizer, scheduler if per_batch else None
        )
        losses.append((train_loss, run_epoch(net, splits["test"], loss)))
        if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
            split = splits.get("validation")
            scheduler.step(run_epoch(net, split, loss) if split else train_loss)
        elif scheduler is not None and not per_batch:
            scheduler.step()
    return losses


def assert_losses_equal(model, expected):
    actual = [(record.loss, record.eval_loss) for record in model.history]
    np.testing.assert_allclose(actual, expected, rtol=2e-5)


@pytest.mark.parametrize(
    ("settings", "create_optimizer"),
    [
        ({"optimizer": "AdamW"}, optim.AdamW),
        ({"optimizer": "AdamW", "lr": 0.1, "weight_decay": 0}, partial(optim.Adam, lr=0.1)),
        (
            {"optimizer": "RMSprop", "lr": 0.01, "momentum": 0.5},
            partial(optim.RMSprop, momentum=0.5),
        ),
        ({"optimizer": "Adadelta"}, optim.Adadelta),
        ({"optimizer": "Adagrad"}, optim.Adagrad),
        ({"optimizer": "Nesterov"}, partial(optim.SGD, lr=0.01, momentum=0.9, nesterov=True)),
    ],
)
def test_named_optimizer_matches_a_plain_loop(settings, create_optimizer):
    splits, net = create_splits(), create_net()
    expected = train_plain(splits, net, create_optimizer(net.parameters()))
    assert_losses_equal(train_inkfit(splits, create_net(), **settings), expected)


SCHEDULES = {
    "cosine": (
        {"min_lr": 0.01},
        partial(lr_scheduler.CosineAnnealingLR, T_max=EPOCHS, eta_min=0.01),
    ),
    "step": ({"step_size": 2, "gamma": 0.5}, partial(lr_scheduler.StepLR, step_size=2, gamma=0.5)),
    "exponential": ({}, partial(lr_scheduler.ExponentialLR, gamma=0.9)),
    "one-cycle": (
        {},
        partial(lr_scheduler.OneCycleLR, max_lr=0.3, total_steps=EPOCHS * STEPS_PER_EPOCH),
    ),
    "plateau": ({"plateau_epochs": 0}, partial(lr_scheduler.ReduceLROnPlateau, patience=0)),
}


@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.parametrize("source", ["named", "named with own optimizer", "own"])
def test_schedule_matches_a_plain_loop(name, source):
    (settings, create_scheduler), splits, net = SCHEDULES[name], create_splits(), create_net()
    optimizer = optim.Adam(net.parameters(), 0.3)
    scheduler = create_scheduler(optimizer)
    expected = train_plain(splits, net, optimizer, scheduler, per_batch=name == "one-cycle")
    assert optimizer.param_groups[0]["lr"] < 0.2
    optimizer = optim.Adam((net := create_net()).parameters(), 0.3)
    if source == "own":
        settings = {"optimizer": optimizer, "schedule": create_scheduler(optimizer)}
    elif source == "named":
        settings = settings | {"optimizer": "adam", "lr": 0.3, "schedule": name}
    else:
        settings = settings | {"optimizer": optimizer, "schedule": name}
    assert_losses_equal(train_inkfit(splits, net, **settings), expected)


def test_plateau_monitors_the_training_loss_without_a_validation_split():
    splits, net = create_splits(), create_net()
    del splits["validation"]
    optimizer = optim.Adam(net.parameters(), 0.8)
    expected = train_plain(splits, net, optimizer, SCHEDULES["plateau"][1](optimizer))
    assert optimizer.param_groups[0]["lr"] < 0.8
    model = train_inkfit(splits, create_net(), lr=0.8, schedule="plateau", plateau_epochs=0)
    assert_losses_equal(model, expected)


@pytest.mark.parametrize(
    ("create_scheduler", "interval"),
    [
        (partial(lr_scheduler.CyclicLR, base_lr=0.01, max_lr=0.3, step_size_up=5), "auto"),
        (partial(lr_scheduler.CosineAnnealingLR, T_max=EPOCHS * STEPS_PER_EPOCH), "auto"),
        (partial(lr_scheduler.LambdaLR, lr_lambda=lambda step: (step + 1) / 24), "batch"),
    ],
)
def test_own_per_batch_scheduler_with_parameter_groups(create_scheduler, interval):
    def create_objects():
        net = create_net()
        groups = [{"params": net[0].parameters(), "lr": 0.02}, {"params": net[2].parameters()}]
        optimizer = optim.SGD(groups, 0.2, momentum=0.9)
        return net, optimizer, create_scheduler(optimizer)

    splits, (net, optimizer, scheduler) = create_splits(), create_objects()
    model = train_inkfit(
        splits, net, optimizer=optimizer, schedule=scheduler, schedule_interval=interval
    )
    assert_losses_equal(model, train_plain(splits, *create_objects(), per_batch=True))


def test_own_one_cycle_scheduler_covers_a_refit_with_more_steps():
    net = create_net()
    optimizer = optim.SGD(net.parameters(), 0.1)
    scheduler = lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=EPOCHS * 5)
    splits = {"train": create_splits()["train"]}
    model = train_inkfit(splits, net, optimizer=optimizer, schedule=scheduler, batch_size=10)
    assert model.run.summary.refitted
    assert scheduler.last_epoch == EPOCHS * 5 - 1


def with_one_hot(loss):
    return lambda output, labels: loss(output, functional.one_hot(labels, 3).float())


def with_float_labels(loss):
    return lambda output, labels: loss(output, labels.float().view_as(output))


def compute_focal_loss(output, labels):
    losses = functional.cross_entropy(output, labels, reduction="none")
    return ((1 - (-losses).exp()) ** 2 * losses).mean()


def compute_binary_loss(output, labels):
    return functional.binary_cross_entropy_with_logits(output.squeeze(1), labels.float())


WEIGHTS = torch.tensor([3.0, 1.0, 0.5])
BALANCED_WEIGHTS = 20 / torch.tensor(create_splits()["train"][1]).bincount()


@pytest.mark.parametrize(
    ("output_count", "final_layers", "settings", "plain_loss"),
    [
        (3, [nn.LogSoftmax(1)], {"loss": "NLL"}, nn.NLLLoss()),
        (3, [], {"loss": "NLL"}, nn.CrossEntropyLoss()),
        (3, [], {"loss": "MSE"}, with_one_hot(nn.MSELoss())),
        (3, [nn.Sigmoid()], {"loss": "MSE"}, with_one_hot(nn.MSELoss())),
        (1, [nn.Sigmoid()], {"loss": "MSE"}, with_float_labels(nn.MSELoss())),
        (3, [], {"class_weights": WEIGHTS}, nn.CrossEntropyLoss(WEIGHTS)),
        (3, [], {"class_weights": "balanced"}, nn.CrossEntropyLoss(BALANCED_WEIGHTS)),
        (3, [nn.LogSoftmax(1)], {"loss": nn.NLLLoss(reduction="sum")}, None),
        (3, [nn.Softmax(1)], {"loss": nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.1)}, None),
        (3, [], {"loss": compute_focal_loss}, None),
        (3, [], {"loss": nn.BCEWithLogitsLoss()}, with_one_hot(nn.BCEWithLogitsLoss())),
        (1, [], {"loss": nn.BCEWithLogitsLoss()}, with_float_labels(nn.BCEWithLogitsLoss())),
        (1, [nn.Sigmoid(), nn.Flatten(0)], {"loss": nn.BCELoss()}, with_float_labels(nn.BCELoss())),
        (1, [], {"loss": compute_binary_loss}, None),
        (1, [], {"loss": lambda x, y: (x - y).square().mean()}, with_float_labels(nn.MSELoss())),
    ],
)
def test_loss_matches_a_plain_loop(output_count, final_layers, settings, plain_loss):
    splits, net = create_splits(max(output_count, 2)), create_net(output_count, *final_layers)
    model = train_inkfit(splits, copy.deepcopy(net), optimizer="sgd", lr=0.05, **settings)
    optimizer = optim.SGD(net.parameters(), 0.05)
    expected = train_plain(splits, net, optimizer, loss=plain_loss or settings["loss"])
    assert_losses_equal(model, expected)


def create_sgd(net):
    return optim.SGD(net.parameters(), 0.1)


@pytest.mark.parametrize(
    ("create_settings", "code"),
    [
        (lambda net: {"optimizer": create_sgd(create_net())}, "optimizer_of_another_module"),
        (lambda net: {"optimizer": optim.LBFGS(net.parameters())}, "optimizer_needs_closure"),
        (lambda net: {"optimizer": optim.Adam}, "invalid_optimizer"),
        (lambda net: {"optimizer": "own"}, "custom_object_required"),
        (
            lambda net: {
                "optimizer": create_sgd(net),
                "schedule": lr_scheduler.StepLR(create_sgd(net), 1),
            },
            "scheduler_of_another_optimizer",
        ),
        (
            lambda net: {
                "optimizer": (optimizer := create_sgd(net)),
                "schedule": lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=5),
            },
            "scheduler_too_short",
        ),
        (lambda net: {"loss": nn.CrossEntropyLoss}, "invalid_loss"),
        (lambda net: {"loss": nn.CrossEntropyLoss(reduction="none")}, "loss_not_scalar"),
        (lambda net: {"loss": nn.CrossEntropyLoss(torch.ones(7))}, "loss_failed"),
        (lambda net: {"loss": nn.BCELoss()}, "loss_failed"),
        (lambda net: {"loss": nn.NLLLoss()}, "nll_needs_log_probabilities"),
        (lambda net: {"loss": lambda x, y: (x.argmax(1) != y).sum()}, "loss_not_differentiable"),
        (lambda net: {"class_weights": [1, 2]}, "class_weight_count"),
    ],
)
def test_invalid_object_is_rejected(create_settings, code):
    net = create_net()
    with pytest.raises(InkfitError) as caught:
        train_inkfit(create_splits(), net, **create_settings(net))
    assert caught.value.code == f"training.{code}"


def test_early_stopping_restores_the_epoch_with_the_lowest_validation_loss():
    splits, net, criterion = create_splits(), create_net(), nn.CrossEntropyLoss()
    optimizer, losses, snapshots = optim.Adam(net.parameters(), 0.03), [], []
    while not losses or len(losses) - 1 - np.argmin(losses) < 3:
        run_epoch(net, splits["train"], criterion, optimizer)
        losses.append(run_epoch(net, splits["validation"], criterion))
        snapshots.append(copy.deepcopy(net))
    best_net = snapshots[best_index := np.argmin(losses)]
    model = train_inkfit(splits, net := create_net(), lr=0.03, epochs=50, early_stopping=3)
    assert 1 < model.run.summary.best_epoch == best_index + 1
    assert len(model.history) == len(losses) < 50
    torch.testing.assert_close(net.state_dict(), best_net.state_dict())
    features, labels = map(torch.tensor, splits["test"])
    accuracy = float((best_net(features).argmax(1) == labels).double().mean())
    assert model.accuracy == model.history[best_index].eval_accuracy == pytest.approx(accuracy)
    expected_losses = [run_epoch(snapshot, splits["test"], criterion) for snapshot in snapshots]
    assert [r.eval_loss for r in model.history] == pytest.approx(expected_losses, rel=1e-4)


def test_zero_epochs_evaluates_a_frozen_module_without_changing_it():
    splits, net, criterion = (
        create_splits(),
        create_net().requires_grad_(False),
        nn.CrossEntropyLoss(),
    )
    model = train_inkfit(splits, net, epochs=0, optimizer="adamw", schedule="cosine")
    torch.testing.assert_close(net.state_dict(), create_net().state_dict(), rtol=0, atol=0)
    assert [(record.epoch, record.step) for record in model.history] == [(0, 0)]
    losses = [run_epoch(net, splits[name], criterion) for name in ("train", "test")]
    assert_losses_equal(model, [losses])


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": "adamw", "schedule": "one-cycle"},
        {"optimizer": "nesterov", "schedule": "cosine"},
        {"optimizer": "adadelta", "schedule": "one-cycle"},
        {"optimizer": "adagrad", "schedule": "step", "step_size": 2},
        {"optimizer": "muon", "schedule": "exponential"},
        {"optimizer": "rmsprop", "schedule": "plateau", "plateau_epochs": 0, "early_stopping": 4},
        {"optimizer": "adam", "early_stopping": 4},
    ],
)
def test_resumed_run_equals_an_uninterrupted_run(settings, monkeypatch):
    monkeypatch.setattr("inkfit.training.fit._CHECKPOINT_SECONDS", 0)

    def interrupt(progress):
        if progress.record and progress.record.epoch == 4:
            raise KeyboardInterrupt

    settings = settings | {"recipe": "mlp", "activation": "leaky-relu", "lr": 0.05}
    expected = train_inkfit(create_splits(), None, out="whole", **settings)
    with pytest.raises(KeyboardInterrupt):
        train_inkfit(create_splits(), None, out="resumed", progress=interrupt, **settings)
    model = inkfit.train("data.npz", out="resumed", resume=True, device="cpu")
    assert model.history == expected.history
    assert model.run.summary.best_epoch == expected.run.summary.best_epoch
    weights = (load_file(f"{name}/weights.safetensors") for name in ("resumed", "whole"))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_run_with_an_own_optimizer_does_not_resume():
    net = create_net()
    train_inkfit(create_splits(), net, optimizer=create_sgd(net), out="run")
    with pytest.raises(InkfitError, match="only named optimizers resume"):
        inkfit.train(
            "data.npz", net=net, optimizer=create_sgd(net), out="run", resume=True, epochs=9
        )
