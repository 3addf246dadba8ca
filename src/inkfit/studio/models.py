"""The models that the studio offers, the base of the next training, and their label issues."""

import copy
import json
import os
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import inkfit
from inkfit.errors import DataError, ImageError, ModelError
from inkfit.imaging.components import is_ink_image
from inkfit.imaging.decode import decode_image, split_pages
from inkfit.inference.label_issues import LabelIssue, labels_to_check
from inkfit.inference.metadata import METADATA_KEY
from inkfit.inference.run import Run
from inkfit.inference.runtime import DIGITS_FILE, DIGITS_NAME, MODEL_FILE, resolve_model_path
from inkfit.studio.examples import ExampleStore, normalize_nfc
from inkfit.studio.layout import DirectoryLayout
from inkfit.studio.payloads import Json, serialize_message

DIGITS_PATH = DIGITS_FILE.resolve()
START_TIME_FILE = "started.txt"  # in a studio run: the time at which it listed the examples
_MAX_SAMPLED_CLASSES = 7


class ModelRegistry:
    """Models are identified by the path of their file. The page predicts with `active`."""

    def __init__(
        self, examples: ExampleStore, opened: inkfit.Model | None = None, is_user_data: bool = False
    ) -> None:
        """Without `opened`, the directory's latest model is active, or else the digit model."""
        self._examples, self.is_user_data = examples, is_user_data
        self._external_models = {DIGITS_PATH: tuple("0123456789")}  # maps a path to its classes
        if opened:
            self._external_models[opened.path.resolve()] = opened.classes
        self.active = opened or inkfit.load(self.list_models()[0]["path"])
        self.from_scratch: bool | None = None  # None until the user chooses

    @property
    def active_path(self) -> Path:
        return self.active.path.resolve()

    def list_models(self) -> list[Json]:
        """List the directory's finished runs, newest first, then the external models."""
        run_models = sorted(self._examples.runs_directory.glob(f"*/{MODEL_FILE}"), reverse=True)
        details_by_path = {}
        for path in [*run_models, *reversed(self._external_models)]:
            if details := _get_run_details(path):
                details_by_path[path.resolve()] = details
            elif path in self._external_models:
                details_by_path[path] = {"classes": self._external_models[path]}
        return [
            {"path": str(path), "name": get_model_name(path), **details}
            for path, details in details_by_path.items()
        ]

    def activate_model(self, path: str) -> None:
        if path not in [model["path"] for model in self.list_models()]:
            raise ModelError("studio.unknown_model", path=path)
        self.active, self.from_scratch = inkfit.load(path), False

    def _is_trained_on_directory(self, path: Path) -> bool:
        if not _get_run_details(path):
            return False
        # If the directory is moved with a run inside it, the run's source is the old path.
        is_inside = path.parent.parent == self._examples.runs_directory
        return is_inside or Run(path).summary.source == str(self._examples.directory)

    def get_training_time(self) -> float | None:
        """Return when the active model's training began; None if it used other data."""
        path = self.active_path
        if not self._is_trained_on_directory(path):
            return None
        try:
            return float(path.with_name(START_TIME_FILE).read_bytes())
        except (OSError, ValueError):  # trained outside the studio
            return path.stat().st_mtime

    def get_renamed_model(self) -> inkfit.Model:
        """Return the active model with the current names of its classes."""
        model = copy.copy(self.active)
        model.metadata = replace(model.metadata, classes=tuple(self.get_current_names().values()))
        return model

    def encode_renamed_model(self) -> bytes:
        """Return the active model's file with the current names of its classes."""
        names = list(self.get_current_names().values())
        if names == list(self.active.classes):
            return self.active.runtime.content
        if merged := next((name for name in names if names.count(name) > 1), None):
            raise ModelError("studio.merged_model", name=merged)
        return _replace_class_names(self.active.runtime.content, names)

    def get_current_names(self) -> dict[str, str]:
        """Map each class of the active model to its name after the renames since training.

        A class of the base model keeps its name: a rename relabels only the user's examples.
        """
        classes, training_time = self.active.classes, self.get_training_time()
        names = {name: name for name in classes}
        if training_time is None:
            return names
        base = self.find_base_model()
        try:
            inherited = _read_classes(base, base.stat().st_mtime) if base else ()
        except (ModelError, OSError):
            return names  # without the base model, any class may be inherited
        journal = self._examples.journal
        return names | {
            name: journal.resolve_class_name(name, training_time)
            for name in classes
            if name not in inherited
        }

    def find_base_model(self) -> Path | None:
        """Return the active model's nearest ancestor that was not trained on the directory.

        Fine-tuning from it forgets removed classes, and has never seen the held-out examples.
        """
        path = self.active_path
        while self._is_trained_on_directory(path):
            start_from = Run(path).recipe.architecture.start_from
            if start_from is None:
                return None
            path = (
                DIGITS_PATH
                if start_from == DIGITS_NAME
                else resolve_model_path(start_from).resolve()
            )
        return path

    def is_from_scratch(self, examples_by_class: dict[str, list[str]]) -> bool:
        """The user's choice or, by default, whether the examples are unrelated to `digits`."""
        if self.from_scratch is not None:
            return self.from_scratch
        has_no_digit = examples_by_class.keys().isdisjoint(self.active.classes)
        return self.active_path == DIGITS_PATH and (
            (self.is_user_data and has_no_digit) or self.are_photos(examples_by_class)
        )

    def are_photos(self, examples_by_class: dict[str, list[str]]) -> bool:
        """Whether most of the first examples of the first classes are photos, and not ink."""
        classes = list(filter(None, examples_by_class.values()))[:_MAX_SAMPLED_CLASSES]
        sample = [example for examples in classes for example in examples[:3]]
        directory, get_version = self._examples.directory, self._examples.get_version
        photo_count = sum(_is_photo(directory / name, get_version(name)) for name in sample)
        return 2 * photo_count >= len(sample) > 0


@lru_cache(maxsize=100)  # the page requests the state after every change
def _is_photo(path: Path, version: str) -> bool:
    try:
        return not is_ink_image(decode_image(split_pages(path)[0], 256).pixels)
    except ImageError:
        return False


def _replace_class_names(content: bytes, names: list[str]) -> bytes:
    """Replace the names in a model file's metadata, and in the table of its `label` output."""
    import onnx

    model = onnx.load_model_from_string(content)
    for entry in model.metadata_props:
        if entry.key == METADATA_KEY:
            stored = json.loads(entry.value) | {"classes": names}
            entry.value = json.dumps(stored, ensure_ascii=False)
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.STRING:
            tensor.string_data[: len(names)] = [name.encode() for name in names]
    return bytes(model.SerializeToString())


def get_model_name(path: Path) -> str:
    if path == DIGITS_PATH:
        return DIGITS_NAME
    return path.parent.name if path.name == MODEL_FILE else path.name


@lru_cache(maxsize=8)
def _read_classes(path: Path, mtime: float) -> tuple[str, ...]:
    return inkfit.load(path).classes


def _get_run_details(path: Path) -> Json | None:
    """Summarize the run of a model without loading the model. None if the run is incomplete."""
    try:
        return _read_run_details(path, path.stat().st_mtime)
    except (ModelError, OSError):
        return None


@lru_cache(maxsize=1000)  # the page requests the list after every change
def _read_run_details(path: Path, mtime: float) -> Json:
    run = Run(path)
    summary, evaluation = run.read_finished_summary(), run.scores["eval"].evaluation
    return {
        "classes": summary.classes,
        "time": mtime,
        "size": path.stat().st_size,
        "accuracy": summary.accuracy,
        "score": {
            "count": evaluation.count,
            "interval": evaluation.interval,
            "on": summary.scored_on,
        },
        "changes": summary.changes,
        "notes": [serialize_message(note) for note in summary.notes],
    }


def list_open_label_issues(models: ModelRegistry, examples: ExampleStore) -> list[Json] | None:
    """List the label issues whose example the user has not moved, removed or confirmed.

    Return None if the active model was not trained on `examples`.
    """
    if (training_time := models.get_training_time()) is None:
        return None
    issues, journal = _read_label_issues(models.active_path, training_time), examples.journal
    current_names = models.get_current_names()
    paths = journal.resolve_paths([issue.name for issue in issues], training_time)
    layout, confirmed = DirectoryLayout(examples.directory), journal.get_confirmed_labels()
    open_issues = []
    for issue, path in zip(issues, paths, strict=True):
        label = journal.resolve_class_name(issue.label, training_time)
        likely = current_names.get(issue.likely, issue.likely)
        file = _resolve_normalized_path(examples.directory, path)
        if label == likely or not any(
            map(file.is_relative_to, layout.find_class_directories(label))
        ):
            continue
        example = file.relative_to(examples.directory).as_posix()
        try:
            if (label, examples.compute_digest(example)) not in confirmed:
                version = examples.get_version(example)
                open_issues.append(
                    {"name": example, "version": version, "label": label, "likely": likely}
                )
        except DataError:
            continue  # deleted, or a crop of a sheet, which has no file to move
    return open_issues


@lru_cache(maxsize=8)  # the page requests them after every change
def _read_label_issues(model_file: Path, training_time: float) -> list[LabelIssue]:
    return labels_to_check(model_file.parent)


def _resolve_normalized_path(directory: Path, path: str) -> Path:
    """Find the file of an NFC `path`, whichever Unicode normalization the disk uses."""
    for part in path.split("/"):
        names = os.listdir(directory) if directory.is_dir() else []
        directory /= (
            part
            if part in names
            else next((name for name in names if normalize_nfc(name) == part), part)
        )
    return directory
