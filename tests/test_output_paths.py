"""Output paths: what may be replaced, `~`, symlinks and permissions."""

import os
import shutil
import stat
import struct
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import inkfit
from inkfit import figures
from inkfit.cli.app import app
from inkfit.io import replace_with_retry, write_atomic
from testkit.drawings import draw_symbol
from testkit.files import ROOT, write_file
from tests.ocr.test_spreadsheet import build_document

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")


def get_mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


@pytest.fixture
def home_directory(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def run_directory():
    return shutil.copytree(ROOT / "tests/fixtures/format-2", "run")


@posix_only
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o400, 0o666, 0o755], ids=oct)
def test_replacing_keeps_the_mode_and_never_widens_it(mode, monkeypatch):
    path, temporary_modes = write_file("marks.csv", b"old"), []
    path.chmod(mode)
    monkeypatch.setattr(
        os, "fsync", lambda descriptor: temporary_modes.append(get_mode(descriptor))
    )
    write_atomic(path, b"new")
    assert (path.read_bytes(), get_mode(path)) == (b"new", mode)
    assert [temporary_mode & ~mode for temporary_mode in temporary_modes] == [0]
    replace_with_retry(write_file("staged", b"newer"), path)
    assert get_mode(path) == mode


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux ACLs")
def test_replacing_keeps_the_acl():
    path, attribute = write_file("marks.csv", b"old"), "system.posix_acl_access"
    # (tag, permissions, ID): the owner and user 1234 may read, and the group may not.
    entries = [(1, 6, -1), (2, 4, 1234), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(path, attribute, acl)
    except OSError:
        pytest.skip("the file system has no ACLs")
    write_atomic(path, b"new")
    assert os.getxattr(path, attribute) == acl


@posix_only
def test_only_a_symlink_that_the_user_names_is_followed():
    target, link = write_file("private/marks.csv", b"old"), Path("marks.csv")
    target.chmod(0o600)
    link.symlink_to(target)
    inkfit.save_spreadsheet(build_document([["1"]]), link, overwrite=True)
    assert (link.is_symlink(), target.read_text(), get_mode(target)) == (True, "1\n", 0o600)
    write_atomic(link, b"internal")
    assert (link.is_symlink(), target.read_text(), get_mode(link)) == (False, "1\n", 0o600)


def test_a_report_replaces_only_a_report_without_overwrite(run_directory):
    path = write_file("index.html", b"<!doctype html><body>\nMy inkfit report")
    with pytest.raises(inkfit.InkfitError, match="--overwrite"):
        inkfit.write_report(run_directory, out=path)
    assert path.read_bytes().endswith(b"My inkfit report")
    arguments = ["report", run_directory, "--out", str(path), "--language", "ko", "--overwrite"]
    assert CliRunner().invoke(app, arguments).exit_code == 0
    for _ in range(2):
        assert 'lang="en"' in inkfit.write_report(run_directory, out=path).read_text("utf-8")


@pytest.mark.parametrize("suffix", [".png", ".svg", ".pdf"])
def test_a_figure_replaces_only_a_figure_without_overwrite(suffix):
    path, figure = write_file(f"photo{suffix}", b"mine"), figures.activations()
    for arguments in (["inspect", "mlp", "--graph"], ["find-lr", "missing", "--plot"]):
        assert "--overwrite" in str(CliRunner().invoke(app, [*arguments, str(path)]).exception)
    assert path.read_bytes() == b"mine"
    figure.save(path, overwrite=True)
    figure.save(path)


def test_tilde_is_the_home_directory(home_directory, run_directory, shapes):
    write_file(home_directory / "images/seven.png", draw_symbol("7"))
    assert inkfit.predict("digits", "~/images/seven.png").label == "7"
    assert CliRunner().invoke(app, ["predict", "digits", "~/images"]).exit_code == 0
    inkfit.write_report(run_directory, out="~/report.html")
    inkfit.sweep(shapes, "softmax", epochs=1, jobs=1, out="~/sweep")
    inkfit.export("digits", out="~/site")
    figures.activations().save("~/new/figure.svg")
    figures.activations().savefig("~/figure.svg")
    expected = {"report.html", "sweep", "site", "new", "figure.svg"}
    assert expected <= {path.name for path in home_directory.iterdir()}
    assert not Path("~").exists()
    assert inkfit.save_spreadsheet(build_document([["1"]]), "~draft.csv") == Path("~draft.csv")


@pytest.mark.parametrize(
    ("out", "code"),
    [("~", "not_empty"), ("~/file", "not_a_directory"), ("~/file/sweep", "not_writable")],
)
def test_a_sweep_checks_its_directory_before_loading_data(home_directory, out, code):
    write_file(home_directory / "file", b"mine")
    with pytest.raises(inkfit.InkfitError) as caught:
        inkfit.sweep("missing-data", "softmax", out=out)
    assert caught.value.code == f"output_paths.{code}"
