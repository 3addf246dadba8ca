import gc
import os
import subprocess
import sys
from unittest.mock import patch

import pytest
from hypothesis import HealthCheck, settings
from playwright.sync_api import sync_playwright

import inkfit
from inkfit.data.download import fetch_backbone
from testkit.browser import NPM_PACKAGE, find_chromium
from testkit.datasets import write_shapes_dataset

ORIGINAL_ENVIRONMENT = dict(os.environ)

# These start first, so that no xdist worker finishes long after the others.
SLOWEST_FILES = {
    "test_classic.py",
    "test_docs.py",
    "test_model.py",
    "test_trainer.py",
    "test_web.py",
}

# Without GPU emulation and optimized WebAssembly, an exported page loads in half the CPU time.
CHROMIUM_ARGUMENTS = [
    "--disable-gpu",
    "--disable-software-rasterizer",
    "--js-flags=--no-wasm-tier-up --no-wasm-dynamic-tiering",
]

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=100,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure(config):
    """Limit each xdist worker to one thread. They inherit this before they import NumPy."""
    if config.getoption("numprocesses", None):
        os.environ.update(OMP_NUM_THREADS="1", OPENCV_FOR_THREADS_NUM="1")
        config.option.loadscopereorder = False  # it would sort the files by their test count


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in SLOWEST_FILES)


def pytest_collection_finish():
    gc.freeze()  # otherwise each full collection traverses every imported library


@pytest.fixture(autouse=True, scope="session")
def offline_hub():
    """Disable the Hugging Face hub, so photos train from scratch unless a test uses `backbone`."""
    os.environ.pop("INKFIT_BACKBONE", None)
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_CACHE=os.devnull)


@pytest.fixture(autouse=True, scope="session")
def disabled_fsync():
    """Skip the wait for the disk, whose effect only a power failure could show."""
    with patch("os.fsync", lambda _: None):
        yield


@pytest.fixture(autouse=True)
def isolated_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("INKFIT_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def mnist():
    return inkfit.load_data("mnist")


@pytest.fixture(scope="session")
def small_mnist(mnist):
    train, test = mnist.train, mnist.test
    return (train.array[:600], train.labels[:600]), (test.array[:200], test.labels[:200])


@pytest.fixture(scope="session")
def digit_model(tmp_path_factory):
    """The model of `inkfit train mnist`. Use it in one file only, since each worker trains it."""
    return inkfit.train("mnist", out=tmp_path_factory.mktemp("digits"))


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    return write_shapes_dataset(tmp_path_factory.mktemp("data") / "shapes", each=12)


@pytest.fixture(scope="session")
def shape_model(shapes, tmp_path_factory):
    return inkfit.train(shapes, out=tmp_path_factory.mktemp("shapes"), epoch_size=640)


@pytest.fixture(scope="session")
def backbone():
    return _download_backbone("dinov2")


@pytest.fixture(scope="session")
def small_backbone():
    return _download_backbone("mobilenet")


def _download_backbone(network):
    """Return the directory of a photo backbone's weights."""
    # A subprocess, because the hub's client reads HF_HUB_OFFLINE once, at import.
    script = f"from {fetch_backbone.__module__} import {fetch_backbone.__name__} as fetch\n"
    script += f"print(fetch(None, {network!r}).parent)"
    process = subprocess.run(
        [sys.executable, "-c", script], env=ORIGINAL_ENVIRONMENT, capture_output=True, text=True
    )
    if "DownloadError" in process.stderr:
        pytest.skip("needs the photo backbone, from the Hugging Face hub")
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()


def _skip_or_fail_in_ci(requirement):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {requirement}")


@pytest.fixture(scope="session")
def npm_package():
    if not NPM_PACKAGE.is_dir():
        _skip_or_fail_in_ci("onnxruntime-web, which `make test` installs with npm")
    return NPM_PACKAGE


@pytest.fixture(scope="module")
def browser():
    if not find_chromium():
        _skip_or_fail_in_ci("chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=find_chromium(), args=CHROMIUM_ARGUMENTS)


@pytest.fixture
def page(browser):
    """A page on which any error, dialog or request to another origin fails the test."""
    page, errors = browser.new_page(locale="en", viewport={"width": 1000, "height": 900}), []
    local_prefixes = ("data:", "blob:", "file:", "http://127.0.0.1:")
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("dialog", lambda dialog: (errors.append(dialog.message), dialog.dismiss()))
    page.on(
        "request",
        lambda request: request.url.startswith(local_prefixes) or errors.append(request.url),
    )
    yield page
    page.close()
    assert not errors
