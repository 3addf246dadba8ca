"""Rendering a run as a plain PyTorch script, with notes on how it differs from the run."""

import io
import logging
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from inkfit.config import Recipe
from inkfit.config.presets import ADAPTIVE_RECIPES
from inkfit.config.schema import OWN, SETTINGS
from inkfit.config.torch_calls import TorchCall, build_optimizer_call, build_scheduler_call
from inkfit.data.dataset import PlainReader
from inkfit.errors import ModelError
from inkfit.exporters.script.layers import SCRIPTABLE_NETWORKS, NetworkSource
from inkfit.exporters.script.run_data import RunData, load_run_data
from inkfit.i18n import Message, resolve_language, translate
from inkfit.imaging.transforms import Transform
from inkfit.inference.run import Run
from inkfit.output_paths import check_output_file, write_output_file

log = logging.getLogger("inkfit")

_MAX_LINES = 119
_MAX_INLINE_INDICES = 16  # indices that fit on one line; more are written to a file
_PLAIN_SAMPLE_COUNT = 20_000  # enough samples for Adam to fit a small set from random weights
_WRAP_WIDTHS = {"en": 96, "ko": 60}  # Hangul is twice as wide
# What the adaptive recipes choose themselves. Any other value is the user's choice.
_PRESET_OPTIMIZERS = ("sgd", "adam", "muon")
# The arguments of torch's classes that the script writes in terms of its constants.
_ARGUMENT_SOURCES = {
    "lr": "LEARNING_RATE",
    "max_lr": "LEARNING_RATE",
    "T_max": "EPOCHS",
    "total_steps": "EPOCHS * len(train_loader)",
}


@dataclass(frozen=True)
class Script:
    source: str
    data_files: dict[Path, bytes]  # written next to the script, which reads them
    notes: list[Message]  # how the script differs from the run


def write_script(
    run: Run, transform: Transform, out: Path, overwrite: bool, language: str | None, data: Any
) -> None:
    """Write the script to `out`. `data` replaces the data that the run refers to."""
    language = resolve_language(language)
    _check_scriptable(run)
    check_output_file(out, overwrite, suffixes=[".py"])  # before the slow loading
    run_data = load_run_data(run, transform, data, _follows_early_stopping(run.recipe))
    script = _render_script(run, run_data, run_data.reader, out, language)
    # Reading images takes 20 lines, which a deep network may not leave room for.
    reads_images = run_data.reader is not None and run_data.reader.kind == "images"
    if reads_images and script.source.count("\n") > _MAX_LINES:
        script = _render_script(run, run_data, None, out, language)
    files = script.data_files | {out: script.source.encode()}
    for path in files:
        check_output_file(path, overwrite, inputs=filter(None, [run_data.dataset.source]))
    for path, content in files.items():
        write_output_file(path, content)
    for note in script.notes:
        log.warning(note)
    for path in script.data_files:
        log.warning(Message("script.keep_data_file", path=path))


def _check_scriptable(run: Run) -> None:
    network = run.recipe.architecture.network
    if network not in SCRIPTABLE_NETWORKS:
        code = "script.custom_network" if network == "own" else "script.unsupported_network"
        advice = Message("script.network_advice")
        raise ModelError(code, directory=run.folder, network=network, advice=advice)
    if not run.recipe.length.epochs:
        raise ModelError("script.no_epochs", directory=run.folder)
    settings = run.recipe.settings()
    if keys := [key for key in ("optimiser", "schedule", "loss") if settings[key] == OWN]:
        raise ModelError("script.custom_objects", directory=run.folder, keys=keys)


def _render_script(
    run: Run, data: RunData, reader: PlainReader | None, out: Path, language: str
) -> Script:
    """Render a script that reads the original data with `reader`, or else a preprocessed copy."""
    data_files = {}
    is_copy = reader is None
    if reader is None:
        reader = _create_copy_reader(data, out.with_name(f"{out.stem}-data.npz"))
        data_files[reader.path] = _encode_npz(data)
    index_files = {}
    for name, indices in (("held-out", data.held_out), ("validation", data.validation)):
        if len(indices) > _MAX_INLINE_INDICES:
            index_files[name] = path = out.with_name(f"{out.stem}-{name}.txt")
            data_files[path] = "".join(f"{index}\n" for index in indices).encode()
    recipe, omitted = _simplify_recipe(run.recipe, data.train_count)
    notes = _describe_differences(run, recipe, data, reader, is_copy, omitted)
    width, classes = _WRAP_WIDTHS[language], data.dataset.classes
    scheduler_call = build_scheduler_call(recipe.learning, recipe.length.epochs, steps_per_epoch=1)
    template = _create_environment(language).get_template("train.py.jinja")
    source = template.render(
        data=data,
        reader=reader,
        is_copy=is_copy,
        recipe=recipe,
        notes=[textwrap.fill(n.render(language), width, break_long_words=False) for n in notes],
        network=NetworkSource.from_config(recipe.architecture, data.input_shape, len(classes)),
        optimizer=_format_call(build_optimizer_call(recipe.learning), "model.parameters()"),
        scheduler=scheduler_call and _format_call(scheduler_call, "optimizer"),
        index_files=index_files,
        weights_file=f"{out.stem}-weights.pth",
    )
    return Script(source, data_files, notes)


def _create_copy_reader(data: RunData, path: Path) -> PlainReader:
    keys: dict[str, tuple[str, ...]] = {name: (f"x_{name}", f"y_{name}") for name in data.splits}
    options = {"is_unit_range": False}
    return PlainReader("npz", path, keys, options, data.dataset.classes, data.splits)


def _encode_npz(data: RunData) -> bytes:
    arrays: dict[str, Any] = {}
    for name, split in data.splits.items():
        arrays |= {f"x_{name}": split.array, f"y_{name}": split.labels}
    content = io.BytesIO()
    np.savez_compressed(content, **arrays)
    return content.getvalue()


def _has_plain_loop(recipe: Recipe) -> bool:
    """Whether the recipe's optimiser and length also work without the omitted features."""
    is_pretrained = recipe.architecture.weights or recipe.architecture.start_from
    uses_muon = recipe.learning.optimiser == "muon"
    return not (recipe.name in ADAPTIVE_RECIPES or is_pretrained or uses_muon)


def _follows_early_stopping(recipe: Recipe) -> bool:
    return recipe.scoring.early_stopping is not None and _has_plain_loop(recipe)


def _simplify_recipe(recipe: Recipe, train_count: int) -> tuple[Recipe, list[Message]]:
    """Return the recipe that a plain training loop can follow, and the features that it omits."""
    values, architecture = recipe.settings(), recipe.architecture
    is_followed = {
        "early_stopping": _follows_early_stopping(recipe),
        # The script rotates scaled batches, and per-pixel scaling does not commute with that.
        "rotation": recipe.inputs.pixels != "per-pixel",
    }
    features = (
        Message(f"script.setting.{key}")
        for key, setting in SETTINGS.items()
        if not setting.scriptable and values[key] != setting.default and not is_followed.get(key)
    )
    omitted = list(dict.fromkeys(features))  # several settings belong to one feature
    if recipe.inputs.traits:
        omitted.append(Message("script.omitted_traits"))
    if architecture.network == "convnet":
        omitted.append(Message("script.omitted_convnet_details"))
    recipe = recipe.but(**{key: 0 for key in is_followed if not is_followed[key]})
    if _has_plain_loop(recipe):
        return recipe, omitted
    # The learning rate and epochs were tuned with the omitted features, and fail without them.
    recipe = recipe.but(
        batch_size=32 if train_count < _PLAIN_SAMPLE_COUNT else 128,
        shuffle=True, epochs=min(max(_PLAIN_SAMPLE_COUNT // train_count, 3), 100),
    )  # fmt: skip
    omitted.append(Message("script.omitted_length"))
    if recipe.learning.optimiser in _PRESET_OPTIMIZERS:
        recipe = recipe.but(optimiser="adam", lr=0.001, momentum=0, weight_decay=0)
        omitted.append(Message("script.omitted_optimizer"))
    if recipe.learning.schedule == "decay":
        recipe = recipe.but(schedule="constant")
        omitted.append(Message("script.omitted_schedule"))
    return recipe, omitted


def _describe_differences(
    run: Run,
    recipe: Recipe,
    data: RunData,
    reader: PlainReader,
    is_copy: bool,
    omitted: list[Message],
) -> list[Message]:
    conditions = {
        "script.note_changed_data": data.has_changed,
        "script.note_preprocessed_copy": is_copy,
        "script.note_refitted": run.summary.refitted,
        "script.note_rotation": recipe.augmentation.rotation,
        # These small differences are negligible next to omitted features.
        "script.note_approximate_resize": not omitted and reader.options.get("is_approximate"),
        "script.note_gpu": not omitted and not run.summary.device.startswith("cpu"),
    }
    notes = [Message("script.note_omitted_features", features=omitted)] if omitted else []
    return notes + [Message(code) for code, applies in conditions.items() if applies]


def _create_environment(language: str) -> Environment:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent / "templates"),
        trim_blocks=True,
        undefined=StrictUndefined,
        keep_trailing_newline=True,
    )
    environment.filters |= {"literal": _format_literal, "indices": _format_indices}
    environment.globals["translate"] = lambda code, **params: translate(code, language, **params)
    return environment


def _format_call(call: TorchCall, first_argument: str) -> str:
    keywords = (
        f"{key}={_ARGUMENT_SOURCES.get(key, call.arguments[key])}" for key in call.arguments
    )
    return f"{call.class_name}({', '.join([first_argument, *keywords])})"


def _format_literal(value: object) -> str:
    """Format a string, a number or a list as Python source, escaping any user-supplied name."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_format_literal, value))}]"
    source = repr(value)
    return f'"{source[1:-1]}"' if isinstance(value, str) and '"' not in value else source


def _format_indices(indices: list[int]) -> str:
    is_range = indices == list(range(indices[0], indices[-1] + 1))
    return f"range({indices[0]}, {indices[-1] + 1})" if is_range else str(indices)
