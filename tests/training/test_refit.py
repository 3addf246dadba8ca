"""The refit of a pretrained network, which continues from the scored model."""

import numpy as np
import pytest

import inkfit
from inkfit.config import Recipe
from inkfit.config.presets import CLASSIC_RECIPES, ENCODER
from inkfit.config.schema import STROKE_ENCODER
from inkfit.training import refit
from inkfit.training.trainer import Trainer
from testkit.datasets import write_shapes_dataset
from testkit.drawings import STROKES, draw_symbol
from testkit.files import ROOT


@pytest.fixture
def trainers(monkeypatch):
    """Every trainer that has trained, in order."""
    recorded, train = [], Trainer.train

    def train_and_record(trainer, *arguments, **options):
        recorded.append(trainer)
        train(trainer, *arguments, **options)

    monkeypatch.setattr(Trainer, "train", train_and_record)
    return recorded


def test_only_pretrained_networks_with_decay_continue():
    pretrained = ENCODER.but(weights=STROKE_ENCODER)
    assert refit.can_continue(pretrained)
    assert not refit.can_continue(pretrained.but(schedule="constant"))
    for recipe in (ENCODER, Recipe(network="own", schedule="decay"), *CLASSIC_RECIPES.values()):
        assert not refit.can_continue(recipe)


def test_a_continuation_learns_the_held_out_images(trainers):
    # All shapes differ, and their labels are arbitrary, so only memorising classifies them.
    images = np.stack([draw_symbol(name) for name in STROKES])
    data = images, np.arange(len(images)) % 2
    settings = {"epochs": 2, "epoch_size": 384, "batch_size": 16, "holdout": 0.34}
    model = inkfit.train(data, **settings)
    scored, continued = trainers
    assert continued.network is scored.network
    assert (scored.state.step, continued.state.step) == (48, 12)
    assert continued.margins.get_margin_sums()[0].all()
    assert model.accuracy < 1
    assert model.evaluate(data).accuracy == 1
    assert (model.metadata.recipe["epochs"], model.metadata.recipe["epoch_size"]) == (2, 384)


def test_a_resumed_run_continues_to_the_same_weights():
    data = write_shapes_dataset("data", 5)
    settings = {"epochs": 1, "epoch_size": 32, "batch_size": 16}
    expected = inkfit.train(data, out="run", **settings).run.read("weights.safetensors")
    run = inkfit.train(data, out="run", resume=True).run
    assert run.summary.refitted
    assert run.read("weights.safetensors") == expected


def test_a_linear_probe_is_fitted_again_on_the_same_backbone(backbone, trainers):
    data = write_shapes_dataset("data", 3)
    model = inkfit.train(data, network="dinov2", preparation="photo", size=56, backbone=backbone)
    scored, continued = trainers
    assert continued.network is scored.network
    features = continued.store.run_backbone(continued.plan.dataset.train.array)
    np.testing.assert_allclose(continued.network.body[1].centre, features.mean(0), atol=1e-4)
    assert model.evaluate(data).accuracy == 1


@pytest.mark.parametrize(
    "settings",
    [
        {"seconds": 1},
        {"epochs": 2, "epoch_size": 32, "early_stopping": 1},
        {"epochs": 1, "epoch_size": 32, "keep_size": True},
        {"epochs": 1, "epoch_size": 32, "start_from": ROOT / "tests/fixtures/format-3"},
    ],
)
def test_a_continuation_reports_increasing_progress_up_to_one(trainers, settings):
    data, updates = write_shapes_dataset("data", 10), []
    model = inkfit.train(data, batch_size=16, progress=updates.append, **settings)
    scored, continued = trainers
    fractions = [update.fraction for update in updates]
    assert continued.network is scored.network
    assert (fractions, fractions[-1]) == (sorted(fractions), 1)
    assert model.evaluate(data).accuracy == 1
