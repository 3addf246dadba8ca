"""The run directory: a run's recipe, summary, history, weights and per-image scores."""

import base64
import csv
import io
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from inkfit.config import Recipe
from inkfit.errors import ModelError
from inkfit.i18n import LANGUAGES, Message, join_messages, load_catalog
from inkfit.imaging.ops import Array
from inkfit.inference.metrics import Evaluation
from inkfit.inference.migrations import FORMAT_VERSION, migrate_note_codes, parse_versioned_json
from inkfit.inference.recipe_file import format_recipe_file, parse_recipe_file
from inkfit.inference.runtime import MODEL_FILE
from inkfit.io import StrPath, expand_path, write_atomic

if TYPE_CHECKING:
    from inkfit.inference.model import Model

RECIPE_FILE = "recipe.toml"
SUMMARY_FILE = "run.json"
HISTORY_FILE = "history.csv"
WEIGHTS_FILE = "weights.safetensors"
CHECKPOINT_FILE = "checkpoint.safetensors"
SCORES_FILE = "scores.safetensors"
RUN_FILES = (
    RECIPE_FILE, SUMMARY_FILE, HISTORY_FILE, WEIGHTS_FILE, CHECKPOINT_FILE, SCORES_FILE, MODEL_FILE,
)  # fmt: skip
METADATA_FILE = "metadata.json"  # replaces the model file of a module that cannot be exported
INITIAL_WEIGHTS_FILE = "initial-weights.safetensors"  # of a custom module that is refitted
OPTIONAL_RUN_FILES = (METADATA_FILE, INITIAL_WEIGHTS_FILE)

STAGING_DIRECTORY = ".next"  # where a finished run is trained further
COMPLETE_MARKER = "complete"

SIGNATURE_SIZE = 48

_CHECKSUMS_KEY = "inkfit.learned"
_MAX_EMBEDDED_CHECKSUMS = 5000  # 53 kB in the model file

_EMBEDDING_PREFIX = "embedding."
_SCORE_COLUMNS = ("labels", "predicted", "confidence", "margin")


@dataclass(frozen=True)
class HistoryRecord:
    """One row of history. `loss` and `accuracy` are running means, unless `score_train` is set."""

    epoch: int
    step: int
    loss: float
    accuracy: float
    eval_loss: float
    eval_accuracy: float


@dataclass(frozen=True)
class RunSummary:
    """The content of run.json."""

    classes: list[str]
    source: str | None  # None for data that was in memory
    source_options: dict[str, Any]
    fingerprint: str  # of the data
    scored_on: str  # "test", "held-out" or "train"
    finished: bool = False
    refitted: bool = False  # retrained on every image; `accuracy` is the first model's
    accuracy: float = 0.0
    train_seconds: float = 0.0
    device: str = ""
    parameters: int = 0
    layers: list[str] = field(default_factory=list)  # the order of the state dict
    gradients: dict[str, list[float]] = field(default_factory=dict)  # by layer and record
    sources: list[str] = field(default_factory=list)  # where several were combined
    changes: list[dict[str, Any]] = field(default_factory=list)  # on, count, before and after
    notes: list[Message] = field(default_factory=list)  # warnings about the data or the recipe
    best_epoch: int | None = None  # chosen by early stopping, counted from 1
    export_error: str | None = None  # why the run has no model file
    format: int = FORMAT_VERSION

    @property
    def data_location(self) -> str | list[str] | None:
        """The argument with which `load_data` reloads the data."""
        return self.sources or self.source


@dataclass(frozen=True)
class SampleScores:
    """Per-image results. `rows` are indices into the split as it was loaded."""

    rows: Array
    names: Sequence[str] | None
    evaluation: Evaluation

    def get_name(self, index: int) -> str:
        return f"#{self.rows[index]}" if self.names is None else self.names[index]

    def matches_split(self, rows: Array, names: Sequence[str] | None, labels: Array) -> bool:
        """Whether every scored image has the same row, name and label in these arrays."""
        if not np.isin(self.rows, rows).all():
            return False
        indices = np.searchsorted(rows, self.rows)
        has_names = self.names == (None if names is None else [names[index] for index in indices])
        return has_names and np.array_equal(labels[indices], self.evaluation.labels)


class Run:
    """A run directory. Writes are atomic, and run.json is marked as finished last."""

    def __init__(self, path: StrPath) -> None:
        path = expand_path(path)
        self.folder = path.parent if path.name == MODEL_FILE and path.is_file() else path

    @property
    def name(self) -> str:
        return self.folder.resolve().name

    def has_files(self) -> bool:
        """Whether training here would overwrite something."""
        return any((self.folder / name).exists() for name in RUN_FILES)

    def is_superseded(self) -> bool:
        """Whether a staged run's model has replaced this run's. Other files may still be staged."""
        staging = self.folder / STAGING_DIRECTORY
        return (staging / COMPLETE_MARKER).exists() and not (staging / MODEL_FILE).exists()

    def read(self, name: str) -> bytes:
        """Read one of the run's files. A symlink is rejected."""
        relative_path = Path(name)
        if self.is_superseded() and (self.folder / STAGING_DIRECTORY / name).exists():
            relative_path = STAGING_DIRECTORY / relative_path
        path = self.folder / relative_path
        if not path.is_file() or path.resolve() != self.folder.resolve() / relative_path:
            raise ModelError("inference.run_file_missing", path=self.folder, name=name)
        return path.read_bytes()

    def write(self, name: str, content: bytes) -> None:
        write_atomic(self.folder / name, content)

    @property
    def summary(self) -> RunSummary:
        stored = parse_versioned_json(self.read(SUMMARY_FILE), str(self.folder / SUMMARY_FILE))
        try:
            stored["notes"] = list(
                map(_restore_note, stored.get("notes", ()), migrate_note_codes(stored))
            )
            stored.pop("note_codes", None)
            return RunSummary(**stored)
        except TypeError as error:
            raise ModelError(
                "inference.file_corrupt", path=self.folder / SUMMARY_FILE, cause=error
            ) from error

    def read_finished_summary(self) -> RunSummary:
        """Return the summary, or raise if the run is unfinished and its files may disagree."""
        summary = self.summary
        if not summary.finished:
            raise ModelError("inference.run_unfinished", path=self.folder)
        return summary

    @property
    def summary_text(self) -> Message:
        """The run's accuracy, what it was measured on, and the run's notes."""
        summary, evaluation = self.summary, self.scores["eval"].evaluation
        is_untrained = summary.scored_on == "train" and not self.recipe.length.epochs
        split_name = "all" if is_untrained else summary.scored_on
        sentences = [evaluation.format_score(f"inference.accuracy.{split_name}")]
        if summary.best_epoch is not None:
            sentences.append(Message("inference.best_epoch", epoch=summary.best_epoch))
        if summary.refitted:
            sentences.append(Message("inference.refitted"))
        sentences += [Message(f"inference.change.{row['on']}", **row) for row in summary.changes]
        return join_messages([*sentences, *summary.notes])

    def write_summary(self, summary: RunSummary) -> None:
        stored = vars(summary).copy()
        for key in ("best_epoch", "export_error"):  # earlier releases reject unknown keys
            if stored[key] is None:
                del stored[key]
        if summary.notes:
            stored["note_codes"] = serialize_notes(summary.notes)
        self.write(SUMMARY_FILE, json.dumps(stored, indent=1).encode())

    @property
    def recipe(self) -> Recipe:
        recipe = parse_recipe_file(self.read(RECIPE_FILE), self.folder / RECIPE_FILE).base
        if not isinstance(recipe, Recipe):
            raise ModelError("inference.recipe_incomplete", path=self.folder / RECIPE_FILE)
        return recipe

    def write_recipe(self, recipe: Recipe) -> None:
        self.write(RECIPE_FILE, format_recipe_file(recipe).encode())

    @property
    def history(self) -> list[HistoryRecord]:
        try:
            rows = list(csv.reader(io.StringIO(self.read(HISTORY_FILE).decode("utf-8-sig"))))[1:]
            return [HistoryRecord(int(row[0]), int(row[1]), *map(float, row[2:])) for row in rows]
        except (ValueError, TypeError, IndexError) as error:
            raise ModelError(
                "inference.file_corrupt", path=self.folder / HISTORY_FILE, cause=error
            ) from error

    def write_history(self, history: list[HistoryRecord]) -> None:
        text = io.StringIO()
        csv.writer(text).writerows(
            [[f.name for f in fields(HistoryRecord)], *map(astuple, history)]
        )
        self.write(HISTORY_FILE, text.getvalue().encode())

    def read_arrays(self, name: str) -> dict[str, Array]:
        """Read one of the run's safetensors files."""
        from safetensors import SafetensorError
        from safetensors.numpy import load

        try:
            return load(self.read(name))
        except SafetensorError as error:
            raise ModelError("inference.file_truncated", path=self.folder / name) from error

    @cached_property
    def scores(self) -> dict[str, SampleScores]:
        """Scores by split: `eval` of the final model, and `train` averaged over training.

        A run may also have `validation`, and `left_out`: leave-one-out scores of training images.
        """
        classes, arrays = tuple(self.read_finished_summary().classes), self.read_arrays(SCORES_FILE)
        return {
            split: SampleScores(
                arrays[f"{split}.rows"],
                json.loads(arrays[f"{split}.names"].tobytes()),
                Evaluation(classes, **_select_score_columns(arrays, split)),
            )
            for split in ("train", "eval", "validation", "left_out")
            if f"{split}.rows" in arrays
        }

    def read_train_checksums(self) -> Array | None:
        """Read the checksums of the training images, if the run stores them."""
        return self.read_arrays(SCORES_FILE).get("learned")

    def read_signatures(self) -> Array | None:
        """Read the training images' signatures, (N, SIGNATURE_SIZE), if the run stores them."""
        return self.read_arrays(SCORES_FILE).get("signatures")

    def read_embedding(self) -> dict[str, Array]:
        """Read the arrays of `training.embedding.record_embedding`; empty if the run has none."""
        return {
            key.removeprefix(_EMBEDDING_PREFIX): array
            for key, array in self.read_arrays(SCORES_FILE).items()
            if key.startswith(_EMBEDDING_PREFIX)
        }

    def write_scores(
        self,
        scores: dict[str, SampleScores],
        checksums: Array,
        signatures: Array | None = None,
        embedding: dict[str, Array] | None = None,
    ) -> None:
        from safetensors.numpy import save

        arrays: dict[str, Any] = {"learned": np.sort(checksums)}
        arrays |= {_EMBEDDING_PREFIX + key: array for key, array in (embedding or {}).items()}
        if signatures is not None:
            arrays["signatures"] = signatures
        for split, samples in scores.items():
            arrays[f"{split}.rows"] = samples.rows
            arrays[f"{split}.names"] = np.frombuffer(json.dumps(samples.names).encode(), np.uint8)
            arrays |= {f"{split}.{key}": getattr(samples.evaluation, key) for key in _SCORE_COLUMNS}
        self.write(SCORES_FILE, save({k: np.ascontiguousarray(v) for k, v in arrays.items()}))


def embed_checksums(model: bytes, checksums: Array) -> bytes:
    """Append `checksums` to the metadata of the ONNX file `model`, unless they are too many."""
    import onnx

    if len(checksums) > _MAX_EMBEDDED_CHECKSUMS:
        return model
    extra, encoded = onnx.ModelProto(), base64.b64encode(checksums.astype("<u8").tobytes())
    extra.metadata_props.add(key=_CHECKSUMS_KEY, value=encoded.decode())
    return model + bytes(extra.SerializeToString())  # concatenated protobuf messages merge


def read_embedded_checksums(model_file: Path) -> Array:
    """Read the checksums that `embed_checksums` stored in `model_file`; empty if there are none."""
    import onnx

    entries = onnx.load_model_from_string(model_file.read_bytes()).metadata_props
    encoded = next((entry.value for entry in entries if entry.key == _CHECKSUMS_KEY), "")
    try:
        return np.frombuffer(base64.b64decode(encoded), "<u8")
    except ValueError as error:
        raise ModelError(
            "inference.metadata_corrupt", path=model_file, cause=_CHECKSUMS_KEY
        ) from error


def find_run(model_file: Path) -> Run | None:
    """Return the run whose directory contains `model_file`, if there is one."""
    is_in_run = model_file.name == MODEL_FILE and model_file.with_name(SUMMARY_FILE).exists()
    return Run(model_file.parent) if is_in_run else None


def resolve_run(source: "Run | Model | StrPath") -> Run:
    """Return the run of a path or a trained model."""
    if isinstance(source, str | os.PathLike):
        return Run(source)
    return source if isinstance(source, Run) else source.run


def serialize_notes(notes: Sequence[str]) -> list[dict[str, Any] | None]:
    """Return each note's `code` and `params` as JSON values, or None if it has only text."""
    return [_serialize_value(note) if isinstance(note, Message) else None for note in notes]


def _serialize_value(value: Any) -> Any:
    if isinstance(value, Exception):
        value = getattr(value, "message", value)
    if isinstance(value, Message):
        params = {key: _serialize_value(param) for key, param in value.params.items()}
        return {"code": value.code, "params": params}
    if isinstance(value, list):
        return list(map(_serialize_value, value))
    value = value.item() if isinstance(value, np.generic) else value
    return value if isinstance(value, int | float | None) else str(value)


def _deserialize_value(value: Any) -> Any:
    if isinstance(value, dict):
        if value["code"] not in load_catalog("en"):
            raise KeyError(value["code"])
        params = {key: _deserialize_value(param) for key, param in value["params"].items()}
        return Message(value["code"], **params)
    return list(map(_deserialize_value, value)) if isinstance(value, list) else value


def _select_score_columns(arrays: dict[str, Array], split: str) -> dict[str, Any]:
    return {key: arrays[f"{split}.{key}"] for key in _SCORE_COLUMNS}


def _restore_note(text: str, serialized: object) -> Message:
    """Rebuild a note from its code, or fall back to `text` if this release cannot render it."""
    with suppress(LookupError, AttributeError, TypeError, ValueError, RecursionError):
        if isinstance(note := _deserialize_value(serialized), Message):
            for language in LANGUAGES:
                note.render(language)
            return note
    return Message("inference.stored_text", text=text)
