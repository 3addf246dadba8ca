"""The named recipes: constant classic recipes, and each regime's preset for the adaptive ones."""

from dataclasses import dataclass
from enum import Enum
from typing import Literal

from inkfit.config.schema import (
    DINOV2,
    MOBILENET,
    OWN,
    SETTINGS,
    SMALL_STROKE_ENCODER,
    STROKE_ENCODER,
    AugmentationConfig,
    Recipe,
)
from inkfit.i18n import Message

_MLP = Recipe("mlp", hidden=(128,), pixels="-1..1", batch_size=500, seed=123, eval_draws=True)
_ADAM = Recipe(optimiser="adam", lr=0.001, eval_draws=True)

# The models that PyTorch courses teach.
CLASSIC_RECIPES = {
    recipe.name: recipe
    for recipe in (
        Recipe("perceptron", loss="perceptron", lr=0.1, batch_size=100, epochs=5, schedule="decay"),
        Recipe("softmax", lr=0.1, batch_size=100, drop_last=True, epochs=15, seed=777),
        _MLP,
        _MLP.but(name="mlp-deep", hidden=(128, 128)),
        _MLP.but(name="mlp-sigmoid", hidden=(128, 128), activation="sigmoid"),
        _ADAM.but(name="mlp-adam", hidden=(256,), init="kaiming", batch_size=256),
        _ADAM.but(
            name="dnn", hidden=(256, 128), dropout=0.25, dropout_layers=1,
            batch_size=100, shuffle=False, epochs=5, eval_every=50,
        ),
        _ADAM.but(
            name="cnn", network="cnn", dropout=0.25, pixels="-1..1", epochs=50,
            convolutions=("28 pad=1", "28 pad=1 pool", "56 pad=1", "56 pad=1 pool"),
        ),
    )
}  # fmt: skip

ADAPTIVE_RECIPES = ("auto", "quick", "best")

RECIPE_DESCRIPTIONS: dict[str, str] = {
    name: Message(f"config.recipe.{name}") for name in (*ADAPTIVE_RECIPES, *CLASSIC_RECIPES)
}

_CONVNET = Recipe(
    network="convnet", optimiser="muon", momentum=0.85, schedule="decay", label_smoothing=0.2,
    batch_size=256, balance=True, calibration=0.2,
)  # fmt: skip

# The network that scripts/pretrain_encoder.py and scripts/refine_encoder.py train.
ENCODER = _CONVNET.but(
    preparation="ink", size=32, precision="auto",
    convolutions=(
        "32 kernel=4 stride=2 pad=1", "64 pad=1 pool",
        "96 pad=1", "128 pad=1 pool", "128 pad=1", "192 pad=1 pool",
    ),
    distort=0.08, shift=0.025, elastic=0.025, tone=0.4,
)  # fmt: skip

# The network that scripts/pretrain_small_encoder.py trains. It needs a tenth of the computation.
SMALL_ENCODER = _CONVNET.but(
    preparation="ink", precision="auto", weight_decay=0.1,
    convolutions=("32 kernel=6 stride=2 pad=2 pool", "64", "64"), hidden=(128,),
    distort=0.07, shift=0.025, elastic=0.015, tone=0.3,
)  # fmt: skip

ENCODERS = {STROKE_ENCODER: ENCODER, SMALL_STROKE_ENCODER: SMALL_ENCODER}

# A smaller data set gains from the larger encoder, and needs its calibration images for training.
_LARGE_DATASET = 10_000
# On a smaller data set, longer training only degrades the pretrained features.
_TINY_DATASET = 1_000
# With fewer images, the held-out accuracy is too noisy to justify training twice.
_MIN_FINE_TUNE_HOLDOUT_COUNT = 50

_FINE_TUNE_LENGTH_FACTORS = {"quick": 0.5, "auto": 1, "best": 6}

# The time that a run on each backbone needs: in seconds, and in seconds per training image.
_BACKBONE_SECONDS = {DINOV2: (8, 0.1), MOBILENET: (4, 0.015)}


class Regime(Enum):
    """How a network is initialised and trained. Each regime has its own preset."""

    SCRATCH = "scratch"
    ENCODER = "encoder"  # a packaged stroke encoder, trained further
    LINEAR_PROBE = "linear probe"  # a new head on a frozen photo backbone
    FINE_TUNE = "fine-tune"  # the model that `start_from` names
    TABULAR = "tabular"
    CUSTOM = "custom"  # a user's module


@dataclass(frozen=True)
class DataSummary:
    """The properties of a data set that presets depend on. The defaults describe MNIST."""

    kind: Literal["ink", "photo", "numbers"] = "ink"
    count: int = 60_000  # of training images
    class_count: int = 10
    side: int = 28  # of the median image, in pixels
    colour: bool = False
    western_digits: bool = True  # 0 to 9 are among the classes
    is_framing_safe: bool = True  # framing the ink changes no array that a user's own code sees
    traits: tuple[str, ...] = ()  # size, position or colour, where classes of ink depend on them
    allows_flip: bool = False  # horizontal flips preserve every label
    array_shape: tuple[int, ...] | None = None  # of one example, if the data is one array
    has_test_split: bool = False
    has_mirrored_classes: bool = False
    has_backbone: bool = True  # the photo backbone is cached or can be downloaded
    pretrained_recipe: Recipe | None = None  # of the model that `start_from` names
    pretrained_class_count: int = 0
    new_class_count: int = 0  # classes of the data that the pretrained model lacks
    lacks_replay_data: bool = False  # some pretrained class has no examples to replay

    @property
    def is_only_digits(self) -> bool:
        return self.western_digits and self.class_count == 10

    @property
    def is_large(self) -> bool:
        return self.count >= _LARGE_DATASET

    @property
    def needs_color(self) -> bool:
        return self.colour or "colour" in self.traits


def choose_encoder(summary: DataSummary) -> str:
    """Return the `weights` value of the packaged encoder that suits the number of images."""
    return SMALL_STROKE_ENCODER if summary.is_large else STROKE_ENCODER


def choose_timed_preset(seconds: float) -> str:
    """Return the name of the largest preset that converges in `seconds`."""
    return "best" if seconds >= 150 else "auto" if seconds >= 8 else "quick"


def choose_backbone(name: str, summary: DataSummary, seconds: float) -> str | None:
    """Return the most accurate backbone of the recipe `name` that fits a budget of `seconds`."""
    for family in (MOBILENET,) if name == "quick" else (DINOV2, MOBILENET):
        fixed_seconds, image_seconds = _BACKBONE_SECONDS[family]
        if not seconds or seconds >= fixed_seconds + image_seconds * summary.count:
            return family
    return None


def build_preset(
    name: str, regime: Regime, summary: DataSummary, seconds: float = 0, backbone: str | None = None
) -> Recipe:
    """Build the adaptive recipe `name` for `regime`. `seconds` is the time budget of `auto`."""
    match regime:
        case Regime.FINE_TUNE:
            return _build_fine_tune_preset(name, summary)
        case Regime.CUSTOM:
            return _build_custom_preset(summary)
        case Regime.TABULAR:
            return _build_tabular_preset(name, summary)
        case Regime.LINEAR_PROBE:
            recipe = _build_linear_probe_preset(name, summary, seconds, backbone or DINOV2)
        case _ if seconds:
            recipe = _build_timed_recipe(seconds, regime, summary)
        case _:
            recipe = _build_image_preset(name, regime, summary)
    if not recipe.inputs.frames_ink:
        return recipe.but(name=name, colour=summary.needs_color)
    traits = summary.traits
    return recipe.but(
        name=name,
        colour="colour" in traits,
        keep_size="size" in traits,
        keep_position="position" in traits,
    )


def _build_image_preset(name: str, regime: Regime, summary: DataSummary) -> Recipe:
    if regime is Regime.ENCODER:
        return _build_encoder_preset(name, summary)
    if name == "quick":
        return _build_quick_preset(summary)
    if summary.kind == "photo":
        return _build_photo_scratch_preset(name, summary)
    return _build_ink_scratch_preset(name, summary)


def _build_timed_recipe(seconds: float, regime: Regime, summary: DataSummary) -> Recipe:
    """`auto` with a time budget. A larger network is better only if it has time to converge."""
    recipe = _build_image_preset(choose_timed_preset(seconds), regime, summary)
    if regime is Regime.ENCODER and summary.count < _TINY_DATASET:  # more steps, so a lower rate
        recipe = recipe.but(lr=round(recipe.learning.lr * min(seconds**-0.5, 1), 6))
    if summary.is_large and seconds >= 30:  # there is time to train every layer
        recipe = recipe.but(frozen_layers=0)
    # The first epoch measures the evaluation time that the last epoch must reserve.
    return recipe.but(epochs=max(recipe.length.epochs, 2), epoch_size=0)


def _build_quick_preset(summary: DataSummary) -> Recipe:
    """The shortest training from random weights that reaches a good accuracy."""
    is_ink = summary.kind == "ink"
    recipe = _CONVNET.but(
        preparation="ink" if is_ink else "photo",
        convolutions=("16 kernel=6 stride=2 pool", "64 pool"), hidden=(128,),
        lr=0.07, label_smoothing=0.3, epochs=1, epoch_size=max(40_000, 2 * summary.count // 3),
    )  # fmt: skip
    if not summary.is_large:
        return recipe.but(
            batch_size=128, epochs=2, epoch_size=12_000, calibrate_after=1,
            distort=0.1, shift=0.03, elastic=0.02, flip=summary.allows_flip,
        )  # fmt: skip
    if summary.is_only_digits:  # deskewing is safe, since no digit is a sheared other digit
        epoch_size = max(19_968, summary.count // 3)
        return recipe.but(deskew=True, hard_examples=0.5, epoch_size=epoch_size)
    return recipe.but(hard_examples=0.5 if is_ink else 0)


def _build_ink_base(summary: DataSummary) -> Recipe:
    """The settings for ink that do not depend on the initial weights."""
    has_digits, class_count = summary.western_digits, summary.class_count
    if summary.is_large:
        return SMALL_ENCODER.but(
            batch_size=384, epochs=4, epoch_size=max(33_000, summary.count // 2),
            hard_examples=0.4, tone=0.4,
            drawn_digits=0.3 if has_digits and class_count <= 20 else 0, outliers=0.09,
        )  # fmt: skip
    return ENCODER.but(
        epochs=3, calibrate_after=1, distort=0.1, tone=0.6,
        drawn_digits=round(min(0.15, 3 / class_count), 3) if has_digits else 0, outliers=0.1,
    )  # fmt: skip


def _build_encoder_preset(name: str, summary: DataSummary) -> Recipe:
    base = _build_ink_base(summary).but(weights=choose_encoder(summary))
    if summary.is_large and summary.is_only_digits:  # the encoder is pretrained on digits
        return base.but(
            frozen_layers=2, lr=0.012, batch_size=256, hard_examples=0.5, distort=0.09, tone=0.55,
            epochs=2, epoch_size=max(55_000, 11 * summary.count // 12),
        )  # fmt: skip
    if summary.is_large:
        return base.but(frozen_layers=1, lr=0.006)
    is_tiny = summary.count < _TINY_DATASET
    is_extended = name == "best" and not is_tiny
    # With few examples per class, the batch statistics should barely move.
    is_few_shot = is_tiny and summary.count < 15 * summary.class_count
    min_epoch_size = min(16 * summary.count, 768) * (1.5 if summary.western_digits else 1)
    epoch_size = int(max(min_epoch_size, 384, 2 * summary.count, 20 * summary.class_count))
    return base.but(
        frozen_layers=2 if is_tiny else 0,
        lr=0.008 if is_extended else 0.004,
        norm_momentum=0.01 if is_few_shot else ENCODER.architecture.norm_momentum,
        label_smoothing=0.04,
        batch_size=48 if is_tiny else 96,
        epoch_size=4 * epoch_size if is_extended else epoch_size,
        views=5 if name == "best" else 1,
    )


def _build_ink_scratch_preset(name: str, summary: DataSummary) -> Recipe:
    base, is_best = _build_ink_base(summary).but(lr=0.04), name == "best"
    if not summary.is_large:  # as cheap as the small encoder, to allow the steps that it needs
        epoch_size = max(8_000, 3 * summary.count, 60 * summary.class_count)
        return base.but(
            convolutions=("32 kernel=6 stride=2 pad=2 pool", "64 pad=1", "64 pad=1 pool"),
            hidden=(128,), label_smoothing=0.1, weight_decay=0.1, batch_size=128,
            epoch_size=4 * epoch_size if is_best else epoch_size, views=5 if is_best else 1,
        )  # fmt: skip
    if not is_best:
        return base
    return _apply_large_network(base).but(
        deskew=summary.is_only_digits, views=5, epochs=6, epoch_size=max(150_000, summary.count),
        distort=0.085, elastic=0.025, tone=0.3,
        drawn_digits=base.augmentation.drawn_digits / 3, outliers=0.04,
    )  # fmt: skip


def _build_photo_scratch_preset(name: str, summary: DataSummary) -> Recipe:
    count, size = summary.count, 28 if summary.side <= 28 else 32 if summary.side < 48 else 64
    recipe = _CONVNET.but(
        preparation="photo", size=size, pixels="standard", hidden=(128,), views=2,
        lr=0.05, precision="auto", flip=summary.allows_flip,
        epochs=3, epoch_size=max(int(0.45 * count), min(25_000, 10 * count), 2_000),
    )  # fmt: skip
    if summary.is_large:
        recipe = recipe.but(
            convolutions=(_choose_stem(size), "64 pool", "96 pad=1 pool"),
            weight_decay=0.1, hard_examples=0.3, shift=0.015,
            batch_size=192, epochs=2, epoch_size=max(2 * count // 3, 40_000),
        )  # fmt: skip
    else:
        recipe = recipe.but(
            convolutions=(_choose_stem(size), "64 pad=1 pool", "96 pad=1", "128 pad=1 pool"),
            weight_decay=0.2, batch_size=128, calibrate_after=1, shift=0.06, tone=0.2,
        )  # fmt: skip
    if name != "best":
        return recipe
    return _apply_large_network(recipe).but(
        epochs=3, epoch_size=max(min(320_000, 30 * count), count, 20_000),
        shift=max(recipe.augmentation.shift, 0.03), tone=0.2, views=3,
    )  # fmt: skip


def _apply_large_network(recipe: Recipe) -> Recipe:
    """Give `recipe` the layers, learning rate and batch size of `best`."""
    stem = _choose_stem(recipe.inputs.size)
    convolutions = (stem, "64 pad=1", "64 pad=1 pool", "128 pad=1", "128 pad=1 pool")
    return recipe.but(convolutions=convolutions, hidden=(256,), lr=0.04, batch_size=256)


def _choose_stem(size: int) -> str:
    """Choose a first layer whose output is about 16 pixels per side."""
    return "32 kernel=4 stride=2 pad=1 pool" if size > 32 else "32 pad=1 pool"


def _build_linear_probe_preset(
    name: str, summary: DataSummary, seconds: float, backbone: str
) -> Recipe:
    if backbone == MOBILENET:
        size = 224 if summary.side >= 100 else 160
    elif name == "best":
        size = 280 if summary.side >= 200 else 196
    else:
        size = 196 if summary.side >= 100 else 140
    # On a tiny data set, leave-one-out regression initialises and calibrates the head.
    is_calibrated = summary.count <= _TINY_DATASET
    recipe = Recipe(
        preparation="photo", size=size, network=backbone, precision="auto",
        keep_direction=summary.has_mirrored_classes,
        lr=0.3 if is_calibrated else 3, momentum=0.9, schedule="decay", label_smoothing=0.01,
        epochs=3, epoch_size=max(4 * summary.count, 640), balance=True,
        calibration=0 if is_calibrated else 0.1,
    )  # fmt: skip
    return recipe.but(epoch_size=0, lr=round(min(2 / seconds, 0.1), 6)) if seconds else recipe


def _build_custom_preset(summary: DataSummary) -> Recipe:
    """Conservative settings for a network of unknown architecture."""
    frames_ink = summary.kind == "ink" and summary.is_framing_safe and not summary.traits
    return Recipe(
        name="own",
        network="own",
        preparation="ink" if frames_ink else "classic",
        colour=summary.needs_color and summary.array_shape is None,  # arrays are not converted
        optimiser="adam",
        lr=0.03 if summary.count < 64 and summary.kind == "numbers" else 0.001,
        epoch_size=64 * 50 if summary.count < _TINY_DATASET else 0,
    )


def _build_tabular_preset(name: str, summary: DataSummary) -> Recipe:
    """An MLP, since feature columns have no spatial structure to convolve."""
    return _build_custom_preset(summary).but(
        name=name, network="mlp", hidden=(128, 128), pixels="per-pixel", lr=0.003,
        schedule="decay", calibration=0.1, calibrate_after=5,
    )  # fmt: skip


def _build_fine_tune_preset(name: str, summary: DataSummary) -> Recipe:
    """The pretrained network at a low learning rate, on new data mixed with replayed old data."""
    pretrained = summary.pretrained_recipe
    assert pretrained is not None
    network, augmentation = pretrained.architecture, pretrained.augmentation
    is_frozen = network.has_backbone or summary.lacks_replay_data
    class_count = summary.pretrained_class_count + summary.new_class_count
    class_coverage = summary.class_count / class_count
    is_small = summary.count < 500
    if is_small:  # batches full of a few examples would bias the model to their classes
        new_fraction = min(max(class_coverage / 2.5, 0.05), 0.25)
    else:
        new_fraction = min(max(class_coverage, 0.2), 0.6)
    min_epoch_size = 2_000 if is_small else 4_000
    epoch_size = max(min_epoch_size, 100 * class_count, int(1.5 * summary.count / new_fraction))
    is_too_small = summary.count < _MIN_FINE_TUNE_HOLDOUT_COUNT and not summary.has_test_split
    inherited = {key: v for key, v in pretrained.settings().items() if SETTINGS[key].inherited}
    # A run does not store the user's torch objects.
    if inherited["optimiser"] == OWN:
        inherited |= {"optimiser": "adam", "lr": 0.001}
    if inherited["loss"] == OWN:
        del inherited["loss"]
    recipe = Recipe(**inherited).but(
        name=name,
        frozen=is_frozen,
        norm_momentum=0 if network.network == "convnet" else network.norm_momentum,
        rehearsal=round(1 - new_fraction, 3),
        epochs=2,
        epoch_size=int(_FINE_TUNE_LENGTH_FACTORS[name] * epoch_size),
        batch_size=48 if is_small else 96,
        schedule="decay",
        balance=True,
        holdout=0 if is_too_small and not is_frozen else 0.2,
        precision="fp32" if pretrained.learning.precision == "fp32" else "auto",
    )
    if is_frozen:
        disabled = vars(AugmentationConfig(outliers=augmentation.outliers))
        lr = 0.01 if network.has_backbone else 0.0005  # the backbone's features have a smaller norm
        return recipe.but(**disabled, views=1, optimiser="adam", momentum=0, weight_decay=0, lr=lr)
    if is_small and network.network == "convnet":  # a few examples cannot improve the first layers
        recipe = recipe.but(frozen_layers=(len(network.convolutions) + 1) // 2)
    if summary.new_class_count:  # strong augmentation blurs a new class into a similar old one
        distort, tone = min(augmentation.distort, 0.05), min(augmentation.tone, 0.15)
        recipe = recipe.but(distort=distort, tone=tone)
    if pretrained.learning.optimiser == "muon":
        return recipe.but(lr=0.003, weight_decay=0)
    return recipe
