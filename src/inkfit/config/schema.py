"""Every setting of a run: its default, its allowed values and the metadata that `Setting` lists.

Users write flat settings, as in `Recipe(lr=0.1)`. The code reads them from typed groups, as in
`recipe.learning.lr`.
"""

import math
import numbers
import os
import re
from dataclasses import dataclass, field, fields
from enum import Flag, auto
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from inkfit.errors import RecipeError, suggest_choice

# The values of `weights` that name an encoder in the package.
STROKE_ENCODER, SMALL_STROKE_ENCODER = "strokes", "strokes-small"
# The values of `network` that name a pretrained photo backbone.
DINOV2, MOBILENET = BACKBONE_FAMILIES = "dinov2", "mobilenet"

SETTING_ALIASES = {
    "optimizer": "optimiser",
    "color": "colour",
    "learning_rate": "lr",
    "time": "seconds",
    "scheduler": "schedule",
    "class_weight": "class_weights",
}

OWN = "own"  # the value of a setting for which the user passes a torch object
BALANCED = "balanced"

# Other spellings of a choice, after `_normalize_choice`. Most are the names of torch's classes.
_CHOICE_ALIASES = {
    "ce": "cross-entropy",
    "negativeloglikelihood": "nll",
    "meansquarederror": "mse",
    "sgdnesterov": "nesterov",
    "nesterovsgd": "nesterov",
    "nag": "nesterov",
    "cosineannealing": "cosine",
    "exp": "exponential",
    "1cycle": "one-cycle",
    "reducelronplateau": "plateau",
    "reduceonplateau": "plateau",
}

# Values that a choice brings with it, since those tuned for another choice would not train.
_CHOICE_DEFAULTS: dict[tuple[str, str], dict[str, float]] = {
    ("optimiser", "nesterov"): {"lr": 0.01, "momentum": 0.9, "weight_decay": 0},
    ("optimiser", "adamw"): {"lr": 0.001, "momentum": 0, "weight_decay": 0.01},
    ("optimiser", "rmsprop"): {"lr": 0.001, "momentum": 0, "weight_decay": 0},
    ("optimiser", "adadelta"): {"lr": 1, "momentum": 0, "weight_decay": 0},
    ("optimiser", "adagrad"): {"lr": 0.01, "momentum": 0, "weight_decay": 0},
    ("optimiser", OWN): {"lr": 0.01, "momentum": 0, "weight_decay": 0, "epoch_size": 0},
    ("schedule", "exponential"): {"gamma": 0.9},
}

_MAX_LAYERS = 100


class Requirement(Flag):
    """A condition without which a setting has no effect. The first unmet one is reported.

    `resolve` evaluates the conditions, and the message catalogs explain each one.
    """

    NONE = 0
    IMAGES = auto()
    KNOWN_RANGE = auto()
    INK = auto()
    UNIT_PIXELS = auto()
    BUILTIN_NETWORK = auto()
    NO_BACKBONE = auto()
    BACKBONE = auto()
    TRAINABLE_BODY = auto()
    LINEAR_HEAD = auto()
    FINE_TUNING = auto()
    NO_FINE_TUNING = auto()
    CONVOLUTIONAL_NETWORK = auto()
    BATCH_NORM = auto()
    HIDDEN_LAYER = auto()
    DROPOUT_POSITION = auto()
    DROPOUT = auto()
    ENCODER_ARCHITECTURE = auto()
    NO_STORED_WEIGHTS = auto()
    PRETRAINED_CONVNET = auto()
    SOFT_TARGETS = auto()
    WEIGHTED_LOSS = auto()
    BUILTIN_CLASS_LOSS = auto()
    NAMED_OPTIMIZER = auto()
    MOMENTUM_OPTIMIZER = auto()
    MULTIPLICATIVE_SCHEDULE = auto()
    STEP_SCHEDULE = auto()
    PLATEAU_SCHEDULE = auto()
    BOUNDED_SCHEDULE = auto()
    CUSTOM_SCHEDULE = auto()
    TRAINING = auto()
    CROSS_VALIDATION = auto()
    NO_TIME_BUDGET = auto()
    CALIBRATION = auto()
    NO_TEST_SPLIT = auto()


_INK_IMAGES = Requirement.IMAGES | Requirement.INK
_BUILTIN_LAYERS = Requirement.BUILTIN_NETWORK | Requirement.NO_BACKBONE
_AUGMENTATION = Requirement.IMAGES | Requirement.NO_BACKBONE | Requirement.TRAINABLE_BODY


class Setting(NamedTuple):
    """The metadata of one setting."""

    name: str
    group: str | None
    default: Any  # as users write it
    note: str  # the comment beside it in recipe.toml
    allowed: tuple[Any, ...] = ()  # the choices, or the minimum and the maximum
    requires: Requirement = Requirement.NONE
    inherited: bool = True  # fine-tuning starts from the pretrained model's value, not the default
    fixed_by_model: bool = False  # fine-tuning cannot change it
    fixed_by_encoder: bool = False  # another value rules out a packaged encoder's weights
    resumable: bool = False  # it may change when a run resumes
    is_path: bool = False  # it may reveal a user's directories, so shared files shorten it
    scriptable: bool = True  # the exported plain script honours a value other than the default


def _define(default: Any, note: str, *allowed: Any, optional: bool = False, **metadata: Any) -> Any:
    """Define a setting's field. An `optional` field is None where users write `default`."""
    metadata |= {"default": default, "note": note, "allowed": allowed}
    return field(default=None if optional else default, metadata=metadata)


# fmt: off
@dataclass(frozen=True)
class InputConfig:
    """How images are preprocessed."""

    preparation: str = _define(
        "classic", "ink crops and centres the symbol; photo resizes; classic leaves arrays alone",
        "ink", "photo", "classic",
        requires=Requirement.IMAGES, fixed_by_model=True, fixed_by_encoder=True)
    size: int = _define(
        28, "side of the network's input, in pixels", 8, 512,
        requires=Requirement.IMAGES, fixed_by_model=True, fixed_by_encoder=True)
    colour: bool = _define(
        False, "keep the images' colour", requires=Requirement.IMAGES, fixed_by_model=True)
    keep_size: bool = _define(
        False, "a symbol's size may decide its class", requires=_INK_IMAGES, fixed_by_model=True)
    keep_position: bool = _define(
        False, "a symbol's position may decide its class",
        requires=_INK_IMAGES, fixed_by_model=True)
    pixels: str = _define(
        "0..1", "pixel scaling", "0..1", "-1..1", "standard", "per-pixel",
        requires=Requirement.KNOWN_RANGE | Requirement.NO_BACKBONE, fixed_by_model=True)

    @property
    def frames_ink(self) -> bool:
        return self.preparation == "ink"

    @property
    def traits(self) -> list[str]:
        """The traits that are inputs in addition to a framed symbol's shape."""
        enabled = {"size": self.keep_size, "position": self.keep_position, "colour": self.colour}
        return [name for name in enabled if enabled[name] and self.frames_ink]


@dataclass(frozen=True)
class NetworkConfig:
    """The network and its initial weights."""

    network: str = _define(
        "mlp",
        "mlp; cnn, as in courses; convnet; dinov2 or mobilenet, for photos; own, as net=",
        fixed_by_model=True, fixed_by_encoder=True)
    deskew: bool = _define(
        False, "a first layer removes the slant of framed ink",
        requires=_INK_IMAGES | _BUILTIN_LAYERS | Requirement.UNIT_PIXELS,
        fixed_by_model=True, scriptable=False)
    convolutions: tuple[str, ...] = _define(
        (), "channels, then kernel=, stride=, pad=, pool",
        requires=_BUILTIN_LAYERS | Requirement.CONVOLUTIONAL_NETWORK,
        fixed_by_model=True, fixed_by_encoder=True)
    hidden: tuple[int, ...] = _define(
        (), "widths of the hidden linear layers", 1, 65536,
        requires=_BUILTIN_LAYERS, fixed_by_model=True, fixed_by_encoder=True)
    activation: str = _define(  # leaky-relu has torch's default slope, 0.01
        "relu", "after each layer", "relu", "leaky-relu", "sigmoid", "tanh", "gelu", "silu",
        requires=_BUILTIN_LAYERS | Requirement.HIDDEN_LAYER,
        fixed_by_model=True, fixed_by_encoder=True)
    dropout: float = _define(
        0.0, "after hidden layers and, in cnn, after pooling", 0, 0.99,
        requires=_BUILTIN_LAYERS | Requirement.DROPOUT_POSITION)
    dropout_layers: int | None = _define(
        0, "only the first N layers have dropout; 0 is all", 0, 1000,
        optional=True, requires=_BUILTIN_LAYERS | Requirement.DROPOUT)
    norm_momentum: float = _define(
        0.3, "momentum of batch norm's statistics; 0 freezes them", 0, 1,
        requires=_BUILTIN_LAYERS | Requirement.BATCH_NORM)
    init: str = _define(
        "default", "weight initialisation", "default", "xavier", "kaiming",
        requires=(
            Requirement.NO_BACKBONE | Requirement.NO_FINE_TUNING | Requirement.NO_STORED_WEIGHTS),
        inherited=False, fixed_by_encoder=True)
    weights: str | None = _define(
        "", "a run, weights file or encoder to start from",
        optional=True, requires=Requirement.NO_FINE_TUNING | Requirement.ENCODER_ARCHITECTURE,
        inherited=False, is_path=True, scriptable=False)
    start_from: str | None = _define(
        "", "a model to fine-tune, keeping its classes",
        optional=True, is_path=True, scriptable=False)
    frozen: bool = _define(
        False, "train only the last layer", requires=Requirement.LINEAR_HEAD, scriptable=False)
    frozen_layers: int = _define(
        0, "the first N convolutions keep their pretrained weights", 0, _MAX_LAYERS,
        requires=Requirement.PRETRAINED_CONVNET, inherited=False, scriptable=False)
    backbone: str | None = _define(
        "", "a directory with the backbone's weights, instead of the download",
        optional=True, requires=Requirement.BACKBONE | Requirement.NO_FINE_TUNING,
        inherited=False, is_path=True)
    keep_direction: bool = _define(
        False, "the backbone also distinguishes a photo from its mirror image",
        requires=Requirement.BACKBONE, fixed_by_model=True)
    views: int = _define(
        1, "the model averages this many shifted or mirrored views", 1, 5,
        requires=_AUGMENTATION, scriptable=False)

    @property
    def has_backbone(self) -> bool:
        return self.network in BACKBONE_FAMILIES

    @property
    def is_frozen(self) -> bool:
        return self.frozen or self.has_backbone


@dataclass(frozen=True)
class OptimizationConfig:
    """The loss, the optimiser and the learning rate schedule."""

    # nll is NLLLoss on log_softmax(output); mse is MSELoss on the output and one-hot labels.
    loss: str = _define(
        "cross-entropy", "loss function", "cross-entropy", "nll", "mse", "perceptron", OWN)
    label_smoothing: float = _define(
        0.0, "fraction of each target spread over all classes", 0, 0.9,
        requires=Requirement.SOFT_TARGETS, scriptable=False)
    # The loss's `weight`. "balanced" is sample_count / (class_count * np.bincount(labels)).
    class_weights: str | tuple[float, ...] = _define(
        (), 'the weight of each class in the loss, or "balanced"',
        requires=Requirement.WEIGHTED_LOSS, inherited=False)
    # `torch_calls` has the torch class and the arguments of each optimiser and schedule.
    optimiser: str = _define(
        "sgd", "muon updates hidden layers, and Adam the rest",
        "sgd", "nesterov", "adam", "adamw", "rmsprop", "adadelta", "adagrad", "muon", OWN)
    lr: float = _define(
        0.01, "learning rate", 1e-12, 1e9, requires=Requirement.NAMED_OPTIMIZER, resumable=True)
    momentum: float = _define(
        0.0, "for sgd, nesterov, rmsprop and muon", 0, 0.999,
        requires=Requirement.NAMED_OPTIMIZER | Requirement.MOMENTUM_OPTIMIZER)
    weight_decay: float = _define(
        0.0, "shrinks the weights at each step", 0, 10, requires=Requirement.NAMED_OPTIMIZER)
    schedule: str = _define(
        "constant", "decay warms up, holds, then falls to 0",
        "constant", "decay", "cosine", "step", "exponential", "one-cycle", "plateau", OWN)
    gamma: float = _define(
        0.1, "step, exponential and plateau multiply lr by this", 1e-6, 0.999999,
        requires=Requirement.MULTIPLICATIVE_SCHEDULE, inherited=False)
    step_size: int = _define(
        5, "epochs between the reductions of step", 1, 10**6,
        requires=Requirement.STEP_SCHEDULE, inherited=False)
    plateau_epochs: int = _define(  # ReduceLROnPlateau's `patience`
        10, "plateau reduces lr after more than N epochs without a lower loss", 0, 10**6,
        requires=Requirement.PLATEAU_SCHEDULE, inherited=False)
    min_lr: float = _define(
        0.0, "the lowest lr of cosine and plateau", 0, 1e9,
        requires=Requirement.BOUNDED_SCHEDULE, inherited=False)
    schedule_interval: str = _define(
        "auto", "when your own scheduler steps", "auto", "epoch", "batch",
        requires=Requirement.CUSTOM_SCHEDULE, inherited=False)
    precision: str = _define(
        "fp32", "auto is bf16 where that is faster, and int8 for a backbone",
        "fp32", "bf16", "auto", scriptable=False)


@dataclass(frozen=True)
class DurationConfig:
    """The length of training."""

    epochs: int = _define(10, "passes over the data; 0 only evaluates", 0, 10**6, resumable=True)
    epoch_size: int | None = _define(
        0, "images per epoch; 0 is the whole split", 0, 10**8,
        optional=True, requires=Requirement.NO_TIME_BUDGET, scriptable=False)
    seconds: float | None = _define(
        0.0, "time budget for all epochs; 0 is none", 0, 10**6,
        optional=True, inherited=False, resumable=True, scriptable=False)


@dataclass(frozen=True)
class SamplingConfig:
    """How batches are sampled."""

    batch_size: int = _define(64, "images per step", 1, 10**8)
    shuffle: bool = _define(True, "a new order in each epoch", inherited=False)
    drop_last: bool = _define(False, "skip an epoch's last, smaller batch", inherited=False)
    balance: bool = _define(False, "sample small classes as often as large ones", scriptable=False)
    hard_examples: float = _define(
        0.0, "fraction of later batches sampled from hard examples", 0, 0.9,
        inherited=False, scriptable=False)
    rehearsal: float = _define(
        0.0, "fraction of each batch sampled from start_from's data", 0, 0.99,
        requires=Requirement.FINE_TUNING)
    seed: int = _define(
        0, "the same seed gives the same run on the same CPU", 0, 2**63 - 1, inherited=False)


@dataclass(frozen=True)
class AugmentationConfig:
    """Random transforms of the images, and synthetic images."""

    distort: float = _define(
        0.0, "random rotation, shear and scaling", 0, 0.5, requires=_AUGMENTATION, scriptable=False)
    rotation: float = _define(  # uniform, as in torchvision's RandomRotation(rotation)
        0.0, "random rotation of up to this many degrees each way", 0, 180,
        requires=_AUGMENTATION, scriptable=False)
    shift: float = _define(
        0.0, "random translation, as a fraction of the side", 0, 0.5,
        requires=_AUGMENTATION, scriptable=False)
    elastic: float = _define(
        0.0, "random elastic deformation", 0, 0.2, requires=_AUGMENTATION, scriptable=False)
    tone: float = _define(
        0.0, "random stroke weight or, in photos, brightness", 0, 1,
        requires=_AUGMENTATION, scriptable=False)
    flip: bool = _define(
        False, "mirror half of the images", requires=_AUGMENTATION, scriptable=False)
    drawn_digits: float = _define(
        0.0, "fraction of synthetic digits; needs classes 0 to 9", 0, 0.5,
        requires=_INK_IMAGES, scriptable=False)
    outliers: float = _define(
        0.0, "fraction of synthetic symbols of no class", 0, 0.5,
        requires=_INK_IMAGES | Requirement.BUILTIN_CLASS_LOSS, scriptable=False)

    @property
    def has_warp(self) -> bool:
        return bool(self.distort or self.rotation or self.shift or self.elastic or self.flip)


@dataclass(frozen=True)
class EvaluationConfig:
    """The held-out splits, and when the network is evaluated."""

    holdout: float = _define(
        0.2, "fraction held out where there is no test split", 0, 0.5,
        requires=Requirement.NO_TEST_SPLIT)
    folds: int | None = _define(
        0, "cross-validate in this many folds; 0 is none", 0, 1000, optional=True, inherited=False)
    fold: int = _define(
        0, "the fold that is held out, counted from 0", 0, 999,
        requires=Requirement.CROSS_VALIDATION, inherited=False)
    early_stopping: int | None = _define(
        0, "stop after N epochs without a lower validation loss; 0 is never", 0, 10**6,
        optional=True, requires=Requirement.TRAINING, inherited=False, scriptable=False)
    calibration: float = _define(
        0.0, "fraction held out to calibrate confidence", 0, 0.5, inherited=False, scriptable=False)
    calibrate_after: int | None = _define(
        0, "epoch after which those images rejoin training; 0 is never", 0, 10**6,
        optional=True, requires=Requirement.CALIBRATION, inherited=False)
    eval_every: int | None = _define(
        0, "also evaluate every N steps; 0 is never", 0, 10**9, optional=True, inherited=False)
    eval_draws: bool = _define(
        False, "draw a random number when evaluating, as a DataLoader does", inherited=False)
    score_train: bool = _define(False, "evaluate the training split, instead of running means")
# fmt: on


GROUPS: dict[str, type[Any]] = {
    "inputs": InputConfig,
    "architecture": NetworkConfig,
    "learning": OptimizationConfig,
    "length": DurationConfig,
    "sampling": SamplingConfig,
    "augmentation": AugmentationConfig,
    "scoring": EvaluationConfig,
}

SETTINGS = {"name": Setting("name", None, "custom", "the recipe's name in runs and reports")} | {
    member.name: Setting(member.name, group, **member.metadata)
    for group, config_class in GROUPS.items()
    for member in fields(config_class)
}

PATH_SETTINGS = tuple(key for key, setting in SETTINGS.items() if setting.is_path)


@dataclass(frozen=True, init=False)
class Recipe:
    """Every setting of a run, validated. It takes flat settings: `Recipe(lr=0.1, epochs=3)`."""

    name: str
    inputs: InputConfig
    architecture: NetworkConfig
    learning: OptimizationConfig
    length: DurationConfig
    sampling: SamplingConfig
    augmentation: AugmentationConfig
    scoring: EvaluationConfig

    def __init__(self, name: str = "custom", **settings: Any) -> None:
        parsed = parse_settings({"name": name, **settings})
        parsed = _get_choice_defaults(parsed) | parsed
        object.__setattr__(self, "name", parsed["name"])
        # Default values are omitted, so that an optional field stays None.
        changed = {key: value for key, value in parsed.items() if value != SETTINGS[key].default}
        for group, config_class in GROUPS.items():
            values = {key: value for key, value in changed.items() if SETTINGS[key].group == group}
            object.__setattr__(self, group, config_class(**values))

    def but(self, **settings: Any) -> "Recipe":
        """Return a copy in which `settings` replace this recipe's values."""
        current, parsed = self.settings(), parse_settings(settings)
        changed = {key: value for key, value in parsed.items() if value != current[key]}
        return Recipe(**current | _get_choice_defaults(changed) | parsed)

    @property
    def is_quantized(self) -> bool:
        """Whether the model file stores a backbone's weights in int8."""
        return self.architecture.has_backbone and self.learning.precision != "fp32"

    def settings(self) -> dict[str, Any]:
        """Return every setting by name, as users write it."""
        values = {"name": self.name}
        for group in GROUPS:
            values |= vars(getattr(self, group))
        return {
            key: SETTINGS[key].default if value is None else value for key, value in values.items()
        }

    if not TYPE_CHECKING:  # users may read recipe.lr; inkfit's own code reads the typed groups

        def __getattr__(self, key: str) -> Any:
            if SETTING_ALIASES.get(key, key) not in SETTINGS.keys() - {"name"}:
                raise AttributeError(f"A recipe has no setting {key!r}.")
            return self.settings()[SETTING_ALIASES.get(key, key)]


class ConvolutionSpec(NamedTuple):
    """One entry of `convolutions`, such as "32 kernel=6 stride=2 pad=2 pool"."""

    channels: int
    kernel: int = 3
    stride: int = 1
    pad: int = 0
    pool: bool = False

    @classmethod
    def parse(cls, text: str) -> Self:
        size = r"[1-9]\d{0,2}"
        if not re.fullmatch(rf"({size}|1024)( (kernel|stride)={size}| pad=\d)*( pool)?", text):
            raise RecipeError("config.invalid_convolution", value=text)
        options = {key: int(value) for key, value in re.findall(r"(\w+)=(\d+)", text)}
        return cls(int(text.split()[0]), pool=text.endswith("pool"), **options)


def parse_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Validate `settings`, and convert their names and values, which may be command-line text."""
    parsed: dict[str, Any] = {}
    for name, value in settings.items():
        key = name.strip().lower().replace("-", "_")
        key = SETTING_ALIASES.get(key, key)
        if key not in SETTINGS:
            suggestion = suggest_choice(key, SETTINGS)
            raise RecipeError("config.unknown_setting", name=name, suggestion=suggestion)
        setting = SETTINGS[key]
        if key == "network" and isinstance(value, str):
            parsed[key] = value.strip().lower()  # training checks it against its registry
        elif key == "class_weights":
            parsed[key] = _parse_class_weights(value)
        elif value is None and key in ("early_stopping", "folds", "schedule"):
            parsed[key] = setting.default
        elif isinstance(setting.default, tuple):
            parsed[key] = _parse_layers(setting, value)
        else:
            parsed[key] = _parse_scalar(setting, type(setting.default), value)
    return parsed


def _get_choice_defaults(settings: dict[str, Any]) -> dict[str, Any]:
    defaults: dict[str, Any] = {}
    for (key, choice), values in _CHOICE_DEFAULTS.items():
        if settings.get(key) == choice:
            defaults |= parse_settings(values)
    return defaults


def _parse_class_weights(value: Any) -> str | tuple[float, ...]:
    items = value.tolist() if hasattr(value, "tolist") else value  # an array or a tensor
    if isinstance(value, str):
        if value.strip().lower() == BALANCED:
            return BALANCED
        items = value.strip("[]() ").replace(",", " ").split()
    if value is None or isinstance(items, list | tuple):
        weights = tuple(float(_parse_number(item)) for item in items or ())
        if all(0 < weight < math.inf for weight in weights):
            return weights
    raise RecipeError("config.invalid_class_weights", value=value)


def _normalize_choice(text: str) -> str:
    """Drop case, separators and the suffix of a torch class: "OneCycleLR" becomes "onecycle"."""
    return re.sub(r"(lr|loss)$", "", re.sub(r"[\s_]|-(?=[a-z])", "", text.lower()))


def _parse_layers(setting: Setting, value: Any) -> tuple[Any, ...]:
    if isinstance(value, str):
        parts = re.split(r",|(?<=\d)x", value.strip("[]() "))  # 128,64 or 128x64
        value = [part.strip(" '\"") for part in parts if part.strip()]
    layers = value if isinstance(value, list | tuple) else [value]
    if len(layers) > _MAX_LAYERS:
        raise RecipeError(
            "config.too_many_layers", name=setting.name, maximum=_MAX_LAYERS, count=len(layers)
        )
    if setting.name == "hidden":
        return tuple(_parse_scalar(setting, int, layer) for layer in layers)
    specs = tuple(" ".join(str(layer).split()) for layer in layers)
    for spec in specs:
        ConvolutionSpec.parse(spec)
    return specs


def _parse_scalar(setting: Setting, value_type: type, value: Any) -> Any:
    name, allowed = setting.name, setting.allowed
    if value_type is bool:
        if (text := str(value).strip().lower()) in ("true", "false"):
            return text == "true"
        raise RecipeError("config.expected_boolean", name=name, value=value)
    if value_type is str and not allowed:
        if isinstance(value, str | os.PathLike):
            return os.fspath(value)
        raise RecipeError("config.expected_text", name=name, value=value)
    if value_type is str:
        if isinstance(value, str) and value in allowed:
            return value
        choices = _CHOICE_ALIASES | {_normalize_choice(choice): choice for choice in allowed}
        if isinstance(value, str) and (choice := choices.get(_normalize_choice(value))) in allowed:
            return choice
        raise RecipeError("config.expected_choice", name=name, value=value, choices=list(allowed))
    number, (minimum, maximum) = _parse_number(value), allowed
    if minimum <= number <= maximum and (value_type is float or number == int(number)):
        return value_type(number)
    code = "config.expected_integer" if value_type is int else "config.expected_number"
    raise RecipeError(code, name=name, value=value, minimum=minimum, maximum=maximum)


def _parse_number(value: Any) -> Any:
    """Convert `value` to a number, or to NaN, which fails every range check."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        return value
    try:
        return int(value) if value.strip().isdigit() else float(value)
    except (AttributeError, ValueError):
        return math.nan
