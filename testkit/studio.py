"""A studio for browser tests: served from this process, with stubs for training."""

import builtins
import io
import os
import shutil
import socket
import sys
import threading
import unicodedata
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
import uvicorn
from playwright.sync_api import expect

from inkfit.inference.label_issues import LabelIssue
from inkfit.studio.launch import open_workspace
from inkfit.studio.server import create_app
from testkit.drawings import create_paper, generate_strokes
from testkit.files import ROOT

expect.set_options(timeout=30_000)


SHAPES_RUN = ROOT / "tests/fixtures/format-3"  # of circle, cross and triangle

PHONE = {"width": 390, "height": 664}

# Runs a script for each training request, with the globals `request`, `run`, `data` and `out`.
_STUB_WORKER = """
import json, sys
script, run = sys.argv[1:]
for request in filter(None, map(json.loads, sys.stdin)):
    data, out = request["data_directory"], request["run_directory"]
    exec(script)
    print(json.dumps({"finished": True, "error": None}), flush=True)
"""

_STUB_TRAINING = """
import json, pathlib, shutil
count = len(list(pathlib.Path(data).glob("[!.]*/*.png")))
record = {"step": 8, "loss": 1.7, "accuracy": 0.5, "eval_loss": 1.2, "eval_accuracy": 0.6}
print(json.dumps({"fraction": 1, "record": record, "warning": f"Learned {count} images."}))
shutil.copytree(run, out, copy_function=shutil.copy)
"""


@contextmanager
def run_server(source=None, port=0):
    """Serve a studio from a thread, and yield its URL with the token."""
    app = create_app(*open_workspace(source, None))
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", port)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/?token={app.state.token}"
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def open_studio(page, tab, source=None):
    with run_server(source) as url:
        try:
            page.goto(f"{url}#{tab}")
            expect(page.locator(f"#{tab}-page")).to_be_visible()
            yield url
        finally:
            page.goto("about:blank")  # first, or a late request would find the server gone


def stub_training(monkeypatch, script=_STUB_TRAINING):
    """Make workers that start from now on run `script` for each training request."""
    command = [sys.executable, "-c", _STUB_WORKER, script, str(SHAPES_RUN)]
    monkeypatch.setattr("inkfit.studio.training._WORKER_COMMAND", command)


def stub_run(monkeypatch, labels_by_file):
    """Add a run to data/ whose label issues map each file to its label and its prediction."""
    shutil.copytree(SHAPES_RUN, "data/.inkfit/runs/1")
    issues = [LabelIssue(name, "train", 0, *labels, -1) for name, labels in labels_by_file.items()]
    monkeypatch.setattr("inkfit.studio.models.labels_to_check", lambda _: issues)


def simulate_case_insensitive_disk(monkeypatch, decomposes=False):
    """Make paths in the working directory ignore case and Unicode normalization, as APFS does.

    With `decomposes`, new names are stored in NFD, as on HFS+.
    """
    root, list_directory = os.getcwd(), os.listdir

    def fold_name(name):
        return unicodedata.normalize("NFD", name).casefold()

    def encode_name(name):
        return unicodedata.normalize("NFD", name) if decomposes else name

    def resolve_path(path):
        if not isinstance(path, str | Path) or not os.path.abspath(path).startswith(f"{root}/"):
            return path
        resolved = root
        for part in os.path.relpath(path, root).split("/"):
            try:
                names = {fold_name(name): name for name in list_directory(resolved)}
            except OSError:
                names = {}
            resolved += f"/{names.get(fold_name(part), encode_name(part))}"
        return resolved

    def wrap_function(function):
        return lambda path=".", *args, **kwargs: function(resolve_path(path), *args, **kwargs)

    def wrap_rename(function):
        def rename_path(source, target):
            source, resolved = resolve_path(source), resolve_path(target)
            if source == resolved:  # only the spelling changes
                resolved = Path(source).with_name(encode_name(Path(target).name))
            function(source, resolved)

        return rename_path

    for name in ("stat", "lstat", "mkdir", "listdir", "unlink", "open"):
        monkeypatch.setattr(os, name, wrap_function(getattr(os, name)))
    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, wrap_rename(getattr(os, name)))
    for module in (io, builtins):
        monkeypatch.setattr(module, "open", wrap_function(module.open))
    # An entry's path must start with the caller's spelling, which `scandir` would not keep.
    monkeypatch.setattr(Path, "iterdir", lambda path: (path / name for name in os.listdir(path)))


def draw_repeated_parts(name, seed=0):
    """Draw 川 or ㅋㅋㅋ, each of which is one symbol of three similar parts."""
    strokes, step = {
        "川": ([[(0, 0), (0, 150)]], 65),
        "ㅋㅋㅋ": ([[(0, 0), (60, 0), (50, 70)], [(0, 35), (55, 33)]], 85),
    }[name]
    page, random = create_paper(320, 320), np.random.default_rng(seed)
    for index in range(3):
        offset = np.array([45 + step * index, 90]) + random.integers(-4, 5, 2)
        lines = [(np.array(stroke) + offset).astype(np.int32) for stroke in strokes]
        cv2.polylines(page, lines, False, (20, 20, 20), 7, cv2.LINE_AA)
    return page


def draw_on_pad(page, pad, name, seed=None):
    page.locator(pad).scroll_into_view_if_needed()
    box = page.locator(pad).bounding_box()
    corner = box["x"], box["y"]
    for stroke in generate_strokes(name, seed):
        first, *rest = (stroke[:: 1 + len(stroke) // 23] * 0.6 + 0.2) * box["width"] + corner
        page.mouse.move(*first)
        page.mouse.down()
        for point in rest:
            page.mouse.move(*point)
        page.mouse.up()


def drop_files(page, target, *paths):
    """Drop files and directories as a file manager does."""
    page.locator(target).scroll_into_view_if_needed()
    box = page.locator(target).bounding_box()
    files = [str(Path(path).resolve()) for path in paths]
    data = {"items": [], "files": files, "dragOperationsMask": 1}
    session = page.context.new_cdp_session(page)
    for step in ("dragEnter", "dragOver", "drop"):
        event = {"type": step, "x": box["x"] + 9, "y": box["y"] + 9, "data": data}
        session.send("Input.dispatchDragEvent", event)


@contextmanager
def delay_requests(page, route):
    """Hold the page's requests to `route` until the block ends."""
    held_requests, is_holding = [], True
    page.route(
        f"**/api/{route}*",
        lambda request: held_requests.append(request) if is_holding else request.continue_(),
    )
    yield
    is_holding = False
    for request in held_requests:
        request.continue_()


def count_images_by_class(directory="data"):
    """Count the PNG files in each subdirectory of `directory`."""
    directories = Path(directory).glob("[!.]*")
    return {child.name: len(list(child.rglob("*.png"))) for child in directories}
