"""Parsing, serialisation and resolution of recipes."""

import dataclasses
import re

import pytest

import inkfit
from inkfit.config import RECIPE_DESCRIPTIONS, DataSummary
from inkfit.config.resolve import resolve_recipe
from inkfit.config.schema import SETTINGS, Requirement
from inkfit.config.serialization import format_recipe_toml
from inkfit.errors import RecipeError
from inkfit.i18n import load_catalog
from inkfit.inference.recipe_file import load_overrides
from testkit.files import ROOT, write_file


def load_recipe(recipe, summary=None, **settings):
    return load_overrides(recipe, **settings).resolve(summary or DataSummary())


@pytest.mark.parametrize("name", RECIPE_DESCRIPTIONS)
@pytest.mark.parametrize("encode_text", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
def test_a_recipe_round_trips_through_toml(name, encode_text):
    recipe = inkfit.recipes()[name]
    assert (
        load_recipe(write_file("mine.toml", encode_text(format_recipe_toml(recipe)).encode()))
        == recipe
    )


def test_a_file_overrides_its_base_and_options_override_the_file():
    path = write_file("mine.toml", b'base = "mlp"\nhidden = [64, 32]\nlr = 0.5\n')
    assert load_recipe(path, lr="0.25") == load_recipe("mlp", hidden="64x32", lr=0.25, name="mine")


def test_recipes_are_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        inkfit.Recipe().learning.lr = 1


@pytest.mark.parametrize(
    ("settings", "code", "expected_text"),
    [
        ({"epoch": 3}, "unknown_setting", "'epochs'"),
        ({"epochs": -1}, "expected_integer", "epochs: .* from 0"),
        ({"class_weights": "1,-2"}, "invalid_class_weights", "1,-2"),
        ({"class_weights": "auto"}, "invalid_class_weights", "'balanced'"),
        ({"schedule": "adam"}, "expected_choice", "one-cycle"),
        ({"epochs": 2.5}, "expected_integer", "2.5"),
        ({"lr": "nan"}, "expected_number", "lr: "),
        ({"lr": True}, "expected_number", "True"),
        ({"shuffle": "maybe"}, "expected_boolean", "maybe"),
        ({"activation": "rleu"}, "expected_choice", "relu, leaky-relu, sigmoid"),
        ({"hidden": "12,a"}, "expected_integer", "'a'"),
        ({"convolutions": "lots"}, "invalid_convolution", "'lots'"),
        ({"strangers": 0.1}, "unknown_setting", "strangers"),
        ({"review": 0.1}, "unknown_setting", "review"),
        ({"upright": True}, "unknown_setting", "upright"),
    ],
)
def test_an_invalid_setting_is_named(settings, code, expected_text):
    with pytest.raises(RecipeError, match=expected_text) as caught:
        load_overrides("mlp", **settings)
    assert caught.value.code == f"config.{code}"


def test_alternative_spellings_are_accepted():
    recipe = inkfit.Recipe(optimizer="adam", color=True, learning_rate=0.5, time=3)
    assert recipe == inkfit.Recipe(optimiser="adam", colour=True, lr=0.5, seconds=3)


@pytest.mark.parametrize(
    ("key", "expected", "spellings"),
    [
        ("optimiser", "adamw", ["AdamW", "adam_w"]),
        ("optimiser", "nesterov", ["Nesterov", "SGD-Nesterov"]),
        ("schedule", "one-cycle", ["OneCycleLR", "one_cycle", "onecycle", "1cycle"]),
        ("schedule", "cosine", ["CosineAnnealingLR", "cosine annealing"]),
        ("schedule", "step", ["StepLR"]),
        ("schedule", "plateau", ["ReduceLROnPlateau"]),
        ("loss", "nll", ["NLL", "NLLLoss", "nll_loss"]),
        ("loss", "cross-entropy", ["CrossEntropyLoss", "cross_entropy"]),
        ("activation", "leaky-relu", ["LeakyReLU", "leaky_relu"]),
        ("class_weights", (1.0, 2.5), ["1,2.5", "[1, 2.5]", [1, 2.5]]),
        ("class_weights", "balanced", ["Balanced"]),
    ],
)
def test_each_spelling_of_a_value_is_parsed_and_round_trips(key, expected, spellings):
    for spelling in spellings:
        recipe = load_recipe("mlp", **{key: spelling})
        assert getattr(recipe, key) == expected
    assert load_recipe(write_file("mine.toml", format_recipe_toml(recipe).encode())) == recipe


def test_a_named_optimizer_replaces_the_tuned_values_of_the_base_but_not_overrides():
    adamw = load_recipe("quick", optimizer="adamw")
    assert (adamw.lr, adamw.momentum, adamw.weight_decay) == (0.001, 0, 0.01)
    assert load_recipe("quick", optimizer="adadelta", lr=0.5).lr == 0.5
    assert adamw.but(lr=0.5).but(optimizer="adamw").lr == 0.5
    assert inkfit.Recipe(optimizer="nesterov").momentum == 0.9


@pytest.mark.parametrize(
    ("settings", "code"),
    [
        ({"gamma": 0.5}, "ineffective_setting"),
        ({"schedule": "cosine", "step_size": 2}, "ineffective_setting"),
        ({"optimizer": "own", "lr": 0.5}, "ineffective_setting"),
        ({"loss": "mse", "class_weights": "balanced"}, "ineffective_setting"),
        ({"epochs": 0, "early_stopping": 2}, "ineffective_setting"),
        ({"optimizer": "nesterov", "momentum": 0}, "nesterov_without_momentum"),
        ({"folds": 1}, "single_fold"),
        ({"folds": 3, "fold": 3}, "fold_out_of_range"),
    ],
)
def test_conflicting_settings_are_rejected(settings, code):
    with pytest.raises(RecipeError) as caught:
        load_recipe("mlp", **settings)
    assert caught.value.code == f"config.{code}"


def test_class_weights_replace_oversampling_unless_both_are_set():
    assert load_recipe("auto").balance
    assert not load_recipe("auto", class_weights="balanced").balance
    assert load_recipe("auto", class_weights="balanced", balance=True).balance


def test_every_requirement_has_a_message():
    codes = {f"config.requirement.{requirement.name.lower()}" for requirement in Requirement}
    assert codes <= load_catalog("en").keys()


@pytest.mark.parametrize("name", ["quick", "auto", "best"])
@pytest.mark.parametrize("count", [15, 900, 60_000])
def test_ink_is_never_mirrored_and_quick_trains_from_scratch(name, count):
    recipe = load_recipe(name, DataSummary(count=count))
    assert not recipe.flip
    assert name != "quick" or not recipe.weights


def test_a_setting_that_an_override_makes_ineffective_is_dropped_and_logged(shapes, caplog):
    model = inkfit.train(shapes, epochs=1, epoch_size=96, holdout=0, optimiser="adam", size=48)
    assert not model.run.recipe.momentum and not model.run.recipe.weights
    assert "momentum" in caplog.text
    assert "from scratch" in caplog.text


def test_resolution_reports_dropped_settings_and_dropped_pretraining():
    result = resolve_recipe(load_overrides(optimiser="adam", size=48), DataSummary())
    assert result.dropped_settings["momentum"].code == "config.requirement.momentum_optimizer"
    assert result.drops_pretraining
    assert not resolve_recipe(load_overrides("quick"), DataSummary()).drops_pretraining


@pytest.mark.parametrize("count", [200, 20_000])
@pytest.mark.parametrize("base", ["auto", "best", "timed", "stored"])
@pytest.mark.parametrize(
    "override",
    [
        {"hidden": 64},
        {"size": 48},
        {"activation": "gelu"},
        {"convolutions": "16 pool"},
        {"init": "kaiming"},
        {"preparation": "classic"},
        {"weights": ""},
    ],
)
def test_an_override_that_drops_the_encoder_selects_the_scratch_preset(override, base, count):
    summary = DataSummary(count=count, class_count=40, western_digits=False)
    pretrained = load_recipe("auto", summary)
    if base == "timed":
        recipe = load_recipe("auto", summary, seconds=20, **override)
    else:
        recipe = load_recipe(pretrained if base == "stored" else base, summary, **override)
        assert recipe.epochs * recipe.epoch_size >= 20_000
    assert not recipe.weights
    assert recipe.lr >= 3 * pretrained.lr
    assert recipe.norm_momentum > 0.1


def test_an_override_that_matches_the_encoder_keeps_it():
    summary = DataSummary(count=200)
    assert load_recipe("auto", summary, size=32, activation="relu") == load_recipe("auto", summary)


def test_the_network_override_selects_its_own_preset():
    photos = DataSummary(kind="photo", count=100, side=200, western_digits=False)
    probe, scratch = load_recipe("auto", photos), load_recipe("auto", photos, network="convnet")
    assert load_recipe(probe, photos, network="convnet") == scratch
    assert load_recipe("auto", DataSummary(count=100), network="dinov2").lr == probe.lr


@pytest.mark.parametrize(
    "header", ["", 'base = "softmax"\n', 'network = "mlp"\nhard_examples = 0.1\n']
)
def test_a_hand_written_file_is_not_migrated(header):
    text = f'{header}eval_draws = true\npreparation = "ink"\ncolour = true\n'
    assert load_recipe(write_file("mine.toml", text.encode())).colour


def test_a_printed_recipe_that_was_edited_is_not_migrated():
    edited = inkfit.recipes()["mlp"].but(preparation="ink", colour=True, pixels="0..1")
    assert load_recipe(write_file("mine.toml", format_recipe_toml(edited).encode())) == edited


def test_flat_settings_and_zeros_map_to_groups_and_none():
    recipe = inkfit.Recipe(lr=0.5, epoch_size=0, hard_examples=0.25).but(eval_every=7)
    assert (recipe.lr, recipe.epoch_size, recipe.hard_examples) == (0.5, 0, 0.25)
    assert (recipe.learning.lr, recipe.length.epoch_size) == (0.5, None)
    assert recipe.but(eval_every=0).scoring.eval_every is None


def test_every_setting_is_documented():
    documented = re.findall(r"`(\w+)`", (ROOT / "docs/recipes.md").read_text(encoding="utf-8"))
    assert set(SETTINGS) <= set(documented)
