"""Run notes and evaluations in both languages, and migrations of stored names."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import inkfit
from inkfit.errors import format_names
from inkfit.i18n import LANGUAGE_VARIABLE, Message
from inkfit.inference.migrations import migrate_class_directory_name
from inkfit.inference.run import SUMMARY_FILE, Run
from testkit.files import ROOT


@pytest.fixture
def run():
    return Run(shutil.copytree(ROOT / "tests/fixtures/format-2", "run"))


def test_stored_notes_render_in_either_language(run):
    notes = [
        Message("api.unknown_classes", names=format_names("abc", 1)),
        Message("api.held_out", count=np.int64(1200)),
        Message("api.recipe", name=Path("a"), parts=[Message("api.no_augmentation"), "b"]),
    ]
    run.write_summary(replace(run.summary, notes=notes))
    assert json.loads(run.read(SUMMARY_FILE))["notes"] == notes
    for language in "en", "ko":
        expected = [note.render(language) for note in notes]
        assert [note.render(language) for note in run.summary.notes] == expected
        assert run.summary_text.render(language).endswith(" ".join(expected))


@pytest.mark.parametrize(
    "note_codes",
    [None, [], [None], [{"code": "removed", "params": {}}], [{"code": "api.recipe", "params": {}}]],
)
def test_a_note_without_a_usable_code_falls_back_to_its_text(run, note_codes):
    stored = json.loads(run.read(SUMMARY_FILE)) | {"notes": ["A {stored} note."]}
    if note_codes is not None:
        stored["note_codes"] = note_codes
    run.write(SUMMARY_FILE, json.dumps(stored).encode())
    assert [note.render("ko") for note in run.summary.notes] == ["A {stored} note."]


def test_an_evaluation_prints_in_the_current_language(run, monkeypatch):
    evaluation = run.scores["eval"].evaluation
    assert "95% interval" in str(evaluation)
    monkeypatch.setenv(LANGUAGE_VARIABLE, "ko")
    assert "신뢰구간" in repr(evaluation)
    assert "클래스" in repr(inkfit.load("run"))


@pytest.mark.parametrize(("name", "expected"), [("%D14C스트", "테스트"), ("a%2F", "a%2F")])
def test_only_a_leading_code_point_escape_is_decoded(name, expected):
    assert migrate_class_directory_name(name) == expected
