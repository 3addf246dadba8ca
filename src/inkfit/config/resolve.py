"""Resolution of a recipe for a data set.

`resolve_recipe` chooses the regime from the data and the overrides together, builds that regime's
preset, applies the overrides, and then checks every setting's requirements.
"""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from inkfit.config.presets import (
    ADAPTIVE_RECIPES,
    CLASSIC_RECIPES,
    ENCODERS,
    RECIPE_DESCRIPTIONS,
    DataSummary,
    Regime,
    build_preset,
    choose_backbone,
    choose_encoder,
    choose_timed_preset,
)
from inkfit.config.schema import BACKBONE_FAMILIES, OWN, SETTINGS, Recipe, Requirement
from inkfit.errors import RecipeError
from inkfit.i18n import Message


@dataclass(frozen=True)
class RecipeOverrides:
    """A base recipe, which may depend on the data, and the parsed settings that override it."""

    base: str | Recipe = "auto"
    changes: dict[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        """The name of the resolved recipe."""
        base_name = self.base if isinstance(self.base, str) else self.base.name
        return str(self.changes.get("name", base_name))

    @property
    def start_from(self) -> str | None:
        """The model to fine-tune."""
        stored = self.base.architecture.start_from if isinstance(self.base, Recipe) else None
        return self.changes.get("start_from", stored) or None

    def resolve(self, summary: DataSummary, own_network: bool = False) -> Recipe:
        """Return the recipe for the data that `summary` describes."""
        return resolve_recipe(self, summary, own_network).recipe


class ResolvedRecipe(NamedTuple):
    recipe: Recipe
    dropped_settings: dict[str, str]  # the base's ineffective settings, with a Message as reason
    drops_pretraining: bool  # the overrides rule out the base's encoder or backbone


def resolve_recipe(
    overrides: RecipeOverrides, summary: DataSummary, own_network: bool = False
) -> ResolvedRecipe:
    """Resolve `overrides`. An ineffective setting is an error if overridden, and else is reset."""
    changes = overrides.changes | ({"network": "own"} if own_network else {})
    if changes.get("class_weights"):  # oversampling too would correct the imbalance twice
        changes.setdefault("balance", False)
    recipe = _build_base(overrides, summary, own_network).but(**changes)
    ineffective = find_ineffective_settings(recipe, summary)
    for key in changes:
        if key in ineffective:
            raise RecipeError("config.ineffective_setting", name=key, reason=ineffective[key])
    dropped = {key: ineffective[key] for key in _get_changed_keys(recipe) if key in ineffective}
    recipe = recipe.but(**{key: SETTINGS[key].default for key in dropped})
    if summary.pretrained_recipe is not None:
        _check_fixed_settings(recipe, summary.pretrained_recipe)
    if recipe.inputs.traits and recipe.inputs.pixels != "0..1":
        raise RecipeError("config.traits_need_unit_pixels", pixels=recipe.inputs.pixels)
    _check_value_combinations(recipe)
    network = recipe.architecture
    is_scratch = not (network.weights or network.has_backbone or network.start_from)
    drops_pretraining = is_scratch and _is_base_pretrained(overrides, summary, own_network)
    return ResolvedRecipe(recipe, dropped, drops_pretraining)


def recipes() -> dict[str, Recipe]:
    """Return the named recipes. The adaptive ones are resolved for MNIST."""
    return {name: RecipeOverrides(name).resolve(DataSummary()) for name in RECIPE_DESCRIPTIONS}


def choose_regime(
    name: str, summary: DataSummary, changes: dict[str, Any], own_network: bool = False
) -> Regime:
    """Choose the regime of the adaptive recipe `name`, using pretrained weights where they fit."""
    if summary.pretrained_recipe is not None:
        return Regime.FINE_TUNE
    if own_network:
        return Regime.CUSTOM
    if summary.kind == "numbers":
        return Regime.TABULAR
    if _select_backbone(name, summary, changes):
        return Regime.LINEAR_PROBE
    if name == "quick" or summary.kind == "photo":
        return Regime.SCRATCH
    seconds = _get_time_budget(name, changes)
    preset_name = choose_timed_preset(seconds) if seconds else name
    if summary.is_large and preset_name != "auto":  # only `auto` has the small encoder's layers
        return Regime.SCRATCH
    is_pretrained = changes.get("weights", _fits_encoder(choose_encoder(summary), changes))
    return Regime.ENCODER if is_pretrained else Regime.SCRATCH


def _get_time_budget(name: str, changes: dict[str, Any]) -> float:
    """Only `auto` adapts its preset to `seconds`."""
    return float(changes.get("seconds", 0)) if name == "auto" else 0


def _select_backbone(name: str, summary: DataSummary, changes: dict[str, Any]) -> str | None:
    """Return the backbone that `changes` name, or else the one that suits them and the data."""
    if changes.get("network") in BACKBONE_FAMILIES:
        return str(changes["network"])
    # On thousands of tiny images, a small network is as accurate and far faster.
    prefers_scratch = summary.count >= 2_000 and summary.side < 48
    # An override that the backbone would ignore is a request for a network from scratch.
    has_conflict = changes.get("size", 224) < 100 or any(
        value
        and (key in ("network", "weights") or Requirement.NO_BACKBONE in SETTINGS[key].requires)
        for key, value in changes.items()
    )
    if summary.kind != "photo" or not summary.has_backbone or prefers_scratch or has_conflict:
        return None
    return choose_backbone(name, summary, _get_time_budget(name, changes))


def _fits_encoder(encoder: str, settings: dict[str, Any]) -> bool:
    """Whether `settings` preserve the architecture that the weights of `encoder` belong to."""
    expected = ENCODERS[encoder].settings()
    return all(settings[key] == expected[key] for key in settings if SETTINGS[key].fixed_by_encoder)


def _build_base(overrides: RecipeOverrides, summary: DataSummary, own_network: bool) -> Recipe:
    """Build the recipe to which the overrides are applied."""
    base, changes = overrides.base, overrides.changes
    if isinstance(base, Recipe) and base.architecture.start_from:
        return base
    if summary.pretrained_recipe and (own_network or base not in ADAPTIVE_RECIPES):
        raise RecipeError("config.fine_tuning_recipe", choices=list(ADAPTIVE_RECIPES))
    if isinstance(base, Recipe):
        is_fixed = own_network or summary.kind == "numbers"
        return base if is_fixed else _adapt_complete_recipe(base, summary, changes)
    if base in CLASSIC_RECIPES:
        return CLASSIC_RECIPES[base]
    kind = changes.get("preparation")
    if kind in ("ink", "photo") and summary.kind != "numbers" and not own_network:
        has_digits = summary.western_digits and kind == "ink"
        summary = replace(summary, kind=kind, western_digits=has_digits)
    regime = choose_regime(base, summary, changes, own_network)
    backbone = _select_backbone(base, summary, changes)
    return build_preset(base, regime, summary, _get_time_budget(base, changes), backbone)


def _adapt_complete_recipe(base: Recipe, summary: DataSummary, changes: dict[str, Any]) -> Recipe:
    """Return `base` or, if `changes` rule out its pretrained weights, its scratch counterpart."""
    stored, settings = base.settings(), base.settings() | changes
    if base.architecture.has_backbone and settings["network"] not in BACKBONE_FAMILIES:
        scratch = build_preset("auto", Regime.SCRATCH, summary)
        return scratch.but(name=base.name, seed=stored["seed"], seconds=stored["seconds"])
    encoder = stored["weights"]
    if encoder not in ENCODERS or changes.get("weights", _fits_encoder(encoder, settings)):
        return base
    # Values above the scratch preset's are kept, since only the recipe's author can have set them.
    minimum = build_preset("auto", Regime.SCRATCH, replace(summary, kind="ink")).settings()
    keys = ["norm_momentum", "epochs", *([] if settings["seconds"] else ["epoch_size"])]
    keys += ["lr"] if stored["optimiser"] == minimum["optimiser"] else []
    return base.but(weights="", **{key: max(stored[key], minimum[key]) for key in keys})


def _is_base_pretrained(
    overrides: RecipeOverrides, summary: DataSummary, own_network: bool
) -> bool:
    """Whether the base would use an encoder or the backbone, with only a time budget set."""
    base, time_budget = overrides.base, {"seconds": overrides.changes.get("seconds", 0)}
    if isinstance(base, Recipe):
        return base.architecture.weights in ENCODERS or base.architecture.has_backbone
    regime = choose_regime(base, summary, time_budget, own_network)
    return base in ADAPTIVE_RECIPES and regime in (Regime.ENCODER, Regime.LINEAR_PROBE)


def find_ineffective_settings(recipe: Recipe, summary: DataSummary) -> dict[str, str]:
    """Map each setting whose value can have no effect to a Message with the reason."""
    unmet = _find_unmet_requirements(recipe, summary)
    reasons: dict[str, str] = {}
    for key in _get_changed_keys(recipe):
        if requirement := next(iter(SETTINGS[key].requires & unmet), None):
            reasons[key] = Message(f"config.requirement.{str(requirement.name).lower()}")
    inputs = recipe.inputs
    if inputs.preparation == "classic" and summary.array_shape and summary.kind != "numbers":
        # The array's shape decides these two, so even their defaults may be ineffective.
        height, width, channels = summary.array_shape
        if not height == width == inputs.size:
            reasons["size"] = Message("config.arrays_are_unchanged")
        if inputs.colour != (channels == 3):
            reasons["colour"] = Message("config.arrays_are_unchanged")
    return reasons


def _find_unmet_requirements(recipe: Recipe, summary: DataSummary) -> Requirement:
    inputs, layers, weights = recipe.inputs, recipe.architecture, recipe.architecture.weights
    learning, has_images = recipe.learning, summary.kind != "numbers"
    loss, optimizer, schedule = learning.loss, learning.optimiser, learning.schedule
    is_met = {
        Requirement.IMAGES: has_images,
        Requirement.KNOWN_RANGE: has_images or inputs.pixels != "-1..1",
        Requirement.INK: inputs.frames_ink,
        Requirement.UNIT_PIXELS: inputs.pixels == "0..1",
        Requirement.BUILTIN_NETWORK: layers.network != "own",
        Requirement.NO_BACKBONE: not layers.has_backbone,
        Requirement.BACKBONE: layers.has_backbone,
        Requirement.TRAINABLE_BODY: not layers.frozen,
        Requirement.LINEAR_HEAD: layers.network != "own" and not inputs.traits,
        Requirement.FINE_TUNING: layers.start_from,
        Requirement.NO_FINE_TUNING: not layers.start_from,
        Requirement.CONVOLUTIONAL_NETWORK: layers.network != "mlp",
        Requirement.BATCH_NORM: layers.network not in ("mlp", "cnn"),
        Requirement.HIDDEN_LAYER: layers.hidden
        or (layers.network != "mlp" and layers.convolutions),
        Requirement.DROPOUT_POSITION: (
            layers.hidden or (layers.network == "cnn" and layers.convolutions)
        ),
        Requirement.DROPOUT: layers.dropout,
        Requirement.ENCODER_ARCHITECTURE: (
            weights not in ENCODERS or _fits_encoder(str(weights), recipe.settings())
        ),
        Requirement.NO_STORED_WEIGHTS: not weights or weights in ENCODERS,
        Requirement.PRETRAINED_CONVNET: (
            layers.network == "convnet" and (weights or layers.start_from)
        ),
        Requirement.SOFT_TARGETS: loss == "cross-entropy",
        Requirement.WEIGHTED_LOSS: loss in ("cross-entropy", "nll"),
        Requirement.BUILTIN_CLASS_LOSS: loss not in ("mse", OWN),
        Requirement.NAMED_OPTIMIZER: optimizer != OWN,
        Requirement.MOMENTUM_OPTIMIZER: optimizer in ("sgd", "nesterov", "rmsprop", "muon"),
        Requirement.MULTIPLICATIVE_SCHEDULE: schedule in ("step", "exponential", "plateau"),
        Requirement.STEP_SCHEDULE: schedule == "step",
        Requirement.PLATEAU_SCHEDULE: schedule == "plateau",
        Requirement.BOUNDED_SCHEDULE: schedule in ("cosine", "plateau"),
        Requirement.CUSTOM_SCHEDULE: schedule == OWN,
        Requirement.TRAINING: recipe.length.epochs,
        Requirement.CROSS_VALIDATION: recipe.scoring.folds,
        Requirement.NO_TIME_BUDGET: not recipe.length.seconds,
        Requirement.CALIBRATION: recipe.scoring.calibration,
        Requirement.NO_TEST_SPLIT: not summary.has_test_split,
    }
    return Requirement(sum(member.value for member in Requirement if not is_met[member]))


def _get_changed_keys(recipe: Recipe) -> list[str]:
    """Return the names of the settings that differ from their defaults."""
    return [key for key, value in recipe.settings().items() if value != SETTINGS[key].default]


def _check_value_combinations(recipe: Recipe) -> None:
    folds, fold, learning = recipe.scoring.folds, recipe.scoring.fold, recipe.learning
    if folds == 1:
        raise RecipeError("config.single_fold")
    if folds and fold >= folds:
        raise RecipeError("config.fold_out_of_range", fold=fold, folds=folds, maximum=folds - 1)
    if learning.optimiser == "nesterov" and not learning.momentum:
        raise RecipeError("config.nesterov_without_momentum")


def _check_fixed_settings(recipe: Recipe, pretrained: Recipe) -> None:
    expected = pretrained.settings()
    for key, value in recipe.settings().items():
        if SETTINGS[key].fixed_by_model and value != expected[key]:
            raise RecipeError("config.fixed_setting", name=key, value=value, expected=expected[key])
