"""Reading what earlier releases stored. No other module knows the details of an old format."""

import json
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from inkfit.errors import ModelError

if TYPE_CHECKING:
    import onnx

    from inkfit.data.dataset import Dataset, Split
    from inkfit.imaging.ops import Array
    from inkfit.imaging.transforms import Transform
    from inkfit.inference.run import Run

FORMAT_VERSION = 3

# For each format version, the settings that it renamed. None marks a removed setting.
_RENAMED_SETTINGS: dict[int, dict[str, str | None]] = {
    3: {"strangers": "outliers", "review": "hard_examples", "upright": "deskew", "neighbours": None}
}

_FORMAT_1_SETTINGS = {
    "name", "preparation", "size", "colour", "pixels", "network", "upright", "convolutions",
    "hidden", "activation", "dropout", "dropout_layers", "init", "weights", "loss",
    "label_smoothing", "optimiser", "lr", "momentum", "weight_decay", "schedule", "precision",
    "epochs", "epoch_size", "seconds", "batch_size", "shuffle", "drop_last", "balance", "review",
    "seed", "distort", "shift", "elastic", "tone", "flip", "drawn_digits", "strangers", "views",
    "holdout", "calibration", "calibrate_after", "eval_every", "eval_draws",
}  # fmt: skip


def parse_versioned_json(text: str | bytes, location: str) -> dict[str, Any]:
    """Parse a JSON object, and check that this release supports its `format`."""
    try:
        stored = dict(json.loads(text))
    except (TypeError, ValueError, RecursionError):
        stored = {}
    check_format(stored.get("format"), location)
    return stored


def check_format(version: object, location: str) -> None:
    if not isinstance(version, int):
        raise ModelError("inference.format_missing", path=location)
    if version > FORMAT_VERSION:
        raise ModelError(
            "inference.format_too_new", path=location, version=version, supported=FORMAT_VERSION
        )


# Recipes


def migrate_settings(settings: dict[str, Any], version: int) -> dict[str, Any]:
    """Convert the settings of a complete recipe from format `version` to the current format."""
    for next_version in range(version + 1, FORMAT_VERSION + 1):
        renamed = _RENAMED_SETTINGS.get(next_version, {})
        names = {key: renamed.get(key, key) for key in settings}
        settings = {name: settings[key] for key, name in names.items() if name is not None}
    if version < 3 and settings.get("preparation") == "ink":
        settings["colour"] = False  # it had no effect on ink before format 3
    return settings


def migrate_recipe_file(table: dict[str, Any], location: str) -> dict[str, Any]:
    """Return the settings of a recipe's TOML table, which states its format from format 3 on."""
    settings = {key: value for key, value in table.items() if key != "format"}
    version = table.get("format", 2 if _is_format_2_recipe(table) else FORMAT_VERSION)
    check_format(version, location)
    return migrate_settings(settings, version)


def _is_format_2_recipe(table: dict[str, Any]) -> bool:
    """Whether inkfit wrote `table` in format 1 or 2, whose files list every setting."""
    return "neighbours" in table or table.keys() - {"norm_momentum"} == _FORMAT_1_SETTINGS


# Model files


def migrate_metadata(stored: dict[str, Any]) -> dict[str, Any]:
    """Fill in `features`, which format 1 lacks, and `detects_blank`, added during format 3."""
    recipe = migrate_settings(stored["recipe"], stored["format"])
    return {"features": [], "detects_blank": True, **stored, "recipe": recipe}


def has_preprocessing_graph(session: Any) -> bool:
    """Whether an onnxruntime session preprocesses its images, as files do from format 3 on."""
    return any(output.name == "prepared" for output in session.get_outputs())


def run_bare_network(session: Any, transform: "Transform", pixels: "Array") -> list["Array"]:
    """Compute the fields of `ModelOutputs` with a session that does not preprocess."""
    prepared, _ = transform.extract_batch(pixels)
    inputs = {"input": transform.to_channels_first(prepared).astype(np.float32, "C")}
    blank = np.array([transform.is_blank(image) for image in prepared])
    return [*session.run(["probabilities", "logits"], inputs), blank, prepared]


def infer_tensor_names(
    graph: "onnx.GraphProto", constants: Mapping[str, "onnx.TensorProto"], has_tta: bool
) -> dict[str, Any]:
    """Derive the record of `training.onnx_weights` for a file that predates it.

    The exporter of such files kept most state-dict keys, and gave the weights that it transposed
    or fused with batch norm names such as "onnx::Conv_57".
    """
    from onnx import numpy_helper

    # The network's names share a prefix, which distinguishes them from the preprocessing graph's.
    aliases = (n for n in graph.node if n.op_type == "Identity" and n.output[0] == "logits")
    logits_name = next((node.input[0] for node in aliases), "logits")
    prefix = logits_name.removesuffix("logits")
    nodes = [node for node in graph.node if node.output[0].startswith(prefix)]

    def find_renamed_inputs(op_type: str) -> list[list[str]]:
        return [
            list(node.input[1:])
            for node in nodes
            if node.op_type == op_type and re.search(rf"onnx::{op_type}_\d+$", node.input[1])
        ]

    key_prefixes = {"scaling.": "scaling.", "model.network." if has_tta else "model.": "model."}
    divisors = (n.input[1] for n in nodes if n.op_type == "Div" and n.input[0] == logits_name)
    return {
        "unchanged": {
            key_prefix + name.removeprefix(prefix + stored_prefix): name
            for stored_prefix, key_prefix in key_prefixes.items()
            for name in constants
            if name.startswith(prefix + stored_prefix)
        },
        "transposed": find_renamed_inputs("MatMul"),
        "fused": find_renamed_inputs("Conv"),
        "temperature": next((numpy_helper.to_array(constants[n]).item() for n in divisors), 1.0),
    }


# Run directories


def has_legacy_fingerprint(version: int) -> bool:
    """Whether a run's fingerprint covers the output of a preprocessing that no longer exists."""
    return version < 3


def matches_legacy_run(run: "Run", dataset: "Dataset", eval_split: "Split") -> bool:
    """Whether `run` has a legacy fingerprint and was trained on the images of `dataset`."""
    summary = run.summary
    if not has_legacy_fingerprint(summary.format) or tuple(summary.classes) != dataset.classes:
        return False
    if not summary.finished:
        return summary.source == dataset.source
    # The fingerprint cannot be recomputed, so each image's index, name and label must agree.
    return all(
        run.scores[key].matches_split(split.source_indices, split.names, split.labels)
        for key, split in (("train", dataset.train), ("eval", eval_split))
    )


def estimate_learned_count(
    run: "Run", dataset: "Dataset", scored_count: int, fingerprinter: Callable[["Dataset"], str]
) -> int | None:
    """Count the scored images that `run` trained on, if it predates per-image checksums.

    Such a run identifies only its data set as a whole. None means that the count is unknown.
    """
    summary = run.summary
    is_same_source = dataset.source is not None and dataset.source == summary.source
    if dataset.test is not None:
        return 0 if is_same_source else None
    if is_same_source or fingerprinter(dataset) == summary.fingerprint:
        return min(len(run.scores["train"].rows), scored_count)
    return None


def migrate_note_codes(stored: dict[str, Any]) -> list[Any]:
    """Return a run.json's `note_codes`, with None for each note of a run that predates them."""
    codes, note_count = stored.get("note_codes"), len(stored.get("notes", ()))
    return codes if isinstance(codes, list) and len(codes) == note_count else [None] * note_count


def migrate_checkpoint_key(name: str) -> str:
    """Rename a checkpoint's tensor. Before format 3, the prefix `margins/` was `tally/`."""
    return name.replace("tally/", "margins/", 1) if name.startswith("tally/") else name


# Studio examples


def migrate_class_directory_name(name: str) -> str:
    """Decode a leading code-point escape, as in `%D14C스트` for `테스트`, or else return `name`.

    Format 3 wrote this escape only for a class named like a split, which the caller must check.
    """
    return re.sub("^%([0-9A-F]{4})", lambda match: chr(int(match[1], 16)), name)
