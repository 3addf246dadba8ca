"""The lessons run, and so do the commands and the Python in the docs."""

import re
import shlex
import shutil
import subprocess
import sys
from functools import partial
from importlib.machinery import ModuleSpec
from itertools import pairwise
from pathlib import Path

import nbformat
import numpy as np
import pytest
from jupyter_client import AsyncKernelManager
from jupyter_core.utils import run_sync
from nbclient import NotebookClient
from PIL import Image
from typer.testing import CliRunner

import inkfit
from inkfit.cli.app import app
from inkfit.config.resolve import resolve_recipe
from inkfit.data import loading as load
from inkfit.i18n import LANGUAGE_VARIABLE
from scripts.run_lessons import (
    LESSONS,
    NOTEBOOK_DIRECTORIES,
    SOURCES,
    build_notebook,
    get_notebook_path,
    list_figures,
    parse_cells,
)
from testkit.datasets import encode_idx, write_shapes_dataset
from testkit.drawings import draw_sheet
from testkit.files import ROOT, require_public_data, write_file
from testkit.sheets import compose_sheet

PAGES = [ROOT / "README.md", ROOT / "README.ko.md", *sorted((ROOT / "docs").glob("*.md"))]


def read_notebook(lesson, language):
    return nbformat.read(get_notebook_path(lesson, language), as_version=4)


@pytest.mark.parametrize("language", NOTEBOOK_DIRECTORIES)
def test_the_notebooks_are_what_their_sources_build(language):
    def get_sources(notebook):
        return [(cell.cell_type, cell.source) for cell in notebook.cells]

    assert sorted(path.stem for path in NOTEBOOK_DIRECTORIES[language].glob("*.ipynb")) == LESSONS
    for lesson in LESSONS:
        notebook = read_notebook(lesson, language)
        assert get_sources(notebook) == get_sources(build_notebook(lesson, language)), (
            "run `make lessons`"
        )
        for figure in list_figures(notebook):
            del figure["image/png"]  # base64 can spell a path by chance
        outputs = str([cell.get("outputs") for cell in notebook.cells])
        assert not re.search(r"/(tmp|home|Users|var)/|site-packages|\.py:\d", outputs), lesson


# A typical mistake in each exercise, as a replacement in its solution.
EXERCISE_MISTAKES = {
    "1-perceptron": [("1.5", "1"), ("x.grad.item()", "x.item()"), ("optimizer.zero_grad()", "")],
    "2-softmax": [
        ("self.transform(self.images[index])", "self.images[index]"),
        (" - logits.amax(dim=1, keepdim=True)", ""),
        (".mean()", ".sum()"),
    ],
    "3-mlp": [(" + 1", ""), ("-=", "= parameter -"), ("2 / input_count", "2 / output_count")],
    "4-fashion-dropout": [(" / (1 - p)", ""), ("network.eval()", ""), ("dim=1", "dim=0")],
    "5-your-drawings": [("2 * padding", "padding"), ("]])", "]]).T"), ("(15)", "((15, 15))")],
    "6-overfitting": [("[validation_count:]", ""), (">=", ">"), ("1 + math", "1 - math")],
}


def build_answer_cells(notebook, mistakes):
    """For each exercise, its check after the solution, and its check after a wrong answer."""
    cells = []
    exercises = [pair for pair in pairwise(notebook.cells) if "<details>" in pair[1].source]
    for (exercise, details), mistake in zip(exercises, mistakes, strict=True):
        check = exercise.source[exercise.source.index("hint = ") :]
        solution = re.search(r"```python\n(.*)```", details.source, re.DOTALL)[1]
        for answer in (solution, solution.replace(*mistake)):
            cells.append(nbformat.v4.new_code_cell(answer + check))
    return cells


@pytest.fixture(scope="module")
def kernel_manager():
    """One kernel for all lessons, so that torch is imported once."""
    manager = AsyncKernelManager()
    run_sync(manager.start_kernel)()
    yield manager
    run_sync(manager.shutdown_kernel)(now=True)


def execute_in_empty_namespace(notebook, kernel_manager, directory):
    setup = f"""import os
os.chdir({str(directory)!r})
os.environ.pop({LANGUAGE_VARIABLE!r}, None)
os.environ["INKFIT_CACHE"] = {str(directory / "cache")!r}
%reset -f"""
    notebook.cells.insert(0, nbformat.v4.new_code_cell(setup))
    client = NotebookClient(notebook, kernel_manager, coalesce_streams=True)
    try:
        return client.execute()
    finally:
        client.kc.stop_channels()


@pytest.mark.parametrize("lesson", LESSONS)
def test_a_lesson_agrees_with_inkfit_and_checks_its_exercises(lesson, kernel_manager, tmp_path):
    """The code is the same in both languages, and holds its own check against inkfit."""
    if "fashion" in lesson:  # the cache is filled, so that nothing is downloaded
        shutil.copytree(require_public_data("fashion-mnist"), tmp_path / "cache/fashion-mnist")
    notebook = build_notebook(lesson, "ko")
    assert any("\ntorch.testing.assert_close(" in cell.source for cell in notebook.cells)
    notebook.cells += build_answer_cells(notebook, EXERCISE_MISTAKES[lesson])
    notebook = execute_in_empty_namespace(notebook, kernel_manager, tmp_path)

    checks = [cell for cell in notebook.cells if "with check_exercise(" in cell.source]
    results = [cell.outputs[-1].text.partition(".")[0] for cell in checks]
    assert results == ["아직 풀지 않았습니다"] * 3 + ["정답입니다", "오답입니다"] * 3
    figure_count = len(list_figures(notebook))
    for language in NOTEBOOK_DIRECTORIES:
        assert len(list_figures(read_notebook(lesson, language))) == figure_count > 0


@pytest.mark.parametrize("after", ["", "<!-- en -->\nTwo\n<!-- ko -->\n둘\n"])
def test_prose_without_its_korean_is_refused(after):
    source = Path("lesson.md")
    source.write_text(f"<!-- en -->\nOne\n\n{after}", encoding="utf-8")
    with pytest.raises(ValueError, match=r"lesson\.md: expected .* Korean, at .*One"):
        parse_cells(source, "en")


@pytest.fixture
def install_cell(monkeypatch):
    """Runs the lessons' first code cell with pip replaced, and gives the commands that it ran."""

    def run_cell(address, spec=None, pip_status=0, has_torchvision=True):
        commands = []
        specs = {"inkfit": spec, "torchvision": None}
        if has_torchvision:
            specs["torchvision"] = ModuleSpec("torchvision", None)

        def mock_pip(command, *, capture_output, text):
            if "list" in command:
                return subprocess.CompletedProcess(command, 0, "pillow==11.3.0\n")
            constraints = Path(command[command.index("--constraint") + 1])
            assert constraints.read_text() == "pillow==11.3.0\n"
            commands.append(command)
            return subprocess.CompletedProcess(command, pip_status, "", "pip's reason")

        code = parse_cells(SOURCES / "install.md", "en")[-1].source
        with monkeypatch.context() as patch:
            patch.setattr("importlib.util.find_spec", specs.get)
            patch.setattr("subprocess.run", mock_pip)
            exec(code.replace('INSTALL_FROM = ""', f"INSTALL_FROM = {address!r}"), {})
        return commands

    return run_cell


def test_the_install_cell_skips_an_installed_package(install_cell):
    assert install_cell("https://example.org/inkfit.git", spec=inkfit.__spec__) == []


def test_the_install_cell_adds_torchvision_if_it_is_missing(install_cell):
    [command] = install_cell("", spec=inkfit.__spec__, has_torchvision=False)
    assert command[-2:] == ["--", "torchvision"]
    [command] = install_cell("https://example.org/inkfit.whl", has_torchvision=False)
    assert command[-3:] == ["--", "torchvision", "https://example.org/inkfit.whl"]


@pytest.mark.parametrize(
    ("address", "target"),
    [
        (" https://example.org/inkfit.git ", "git+https://example.org/inkfit.git"),
        ("git+https://example.org/inkfit@v1", "git+https://example.org/inkfit@v1"),
        ("https://example.org/inkfit.whl", "https://example.org/inkfit.whl"),
    ],
)
def test_the_install_cell_passes_a_url(install_cell, address, target):
    [command] = install_cell(address)
    assert command[:4] == [sys.executable, "-m", "pip", "install"]
    assert command[-2:] == ["--", target]


@pytest.mark.parametrize("name", ["inkfit", "my files (1)/inkfit.whl"])
def test_the_install_cell_passes_an_absolute_path_and_never_a_name(install_cell, name):
    write_file("inkfit/pyproject.toml", b"")
    write_file("my files (1)/inkfit.whl", b"")
    [command] = install_cell(name, spec=ModuleSpec("inkfit", None, is_package=True))
    assert command[-1] == str(Path(name).resolve())


@pytest.mark.parametrize("address", ["", "inkfit", "not-uploaded.whl"])
def test_the_install_cell_rejects_an_invalid_source(install_cell, address):
    with pytest.raises(ValueError, match="set it to an uploaded wheel"):
        install_cell(address)


def test_the_install_cell_shows_why_pip_failed(install_cell):
    with pytest.raises(RuntimeError, match="pip's reason"):
        install_cell("https://example.org/inkfit.git", pip_status=1)


@pytest.fixture
def user_directory(mnist, small_mnist, monkeypatch):
    """The files that the docs refer to, with a truncated `mnist` and shortened recipes."""
    marks = compose_sheet(0, rows=3, columns=3).photo  # first, since it caches MNIST's digits
    for name, split in zip(("train", "t10k"), small_mnist, strict=True):
        write_file(f"small/{name}-images-idx3-ubyte", encode_idx(split[0][..., 0]))
        write_file(f"small/{name}-labels-idx1-ubyte", encode_idx(split[1]))
    monkeypatch.setattr(load, "get_dataset_directory", lambda _: Path("small"))

    def resolve_short_recipe(*arguments):
        resolved = resolve_recipe(*arguments)
        limit = {"seconds": 1} if resolved.recipe.length.seconds else {"epoch_size": 32}
        return resolved._replace(recipe=resolved.recipe.but(**limit))

    for module in ("finetune", "lineage"):  # its cache would keep the small MNIST for other tests
        monkeypatch.setattr(
            f"inkfit.training.{module}.load_mnist", partial(inkfit.load_data, "mnist")
        )
    monkeypatch.setattr("inkfit.training.plan.resolve_recipe", resolve_short_recipe)
    monkeypatch.setattr("uvicorn.Server.run", lambda _, sockets: sockets[0].close())
    monkeypatch.setattr("webbrowser.open", lambda _: True)
    monkeypatch.setattr("joblib.cpu_count", lambda **_: 1)
    shutil.copytree(ROOT / "examples", "examples")
    shutil.make_archive("shapes", "zip", write_shapes_dataset("shapes", 5))
    write_shapes_dataset("my-hand", 2, ["3", "7"])
    write_shapes_dataset("photos", 3)
    write_shapes_dataset("signs", 3, ["+", "="])
    for name in ("circle", "triangle"):
        write_file(f"sheets/{name}.jpg", draw_sheet(name, rows=1))
    write_file("page.jpg", draw_sheet("7", rows=1))
    write_file("marks.jpg", marks)
    write_file("scans/first.jpg", marks)
    Image.fromarray(marks).save("marks.pdf", resolution=200)
    np.savetxt("test.csv", mnist.test.array[:3].reshape(3, -1), "%d", ",")


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_documented_links_commands_and_code_work(page, request):
    text = page.read_text(encoding="utf-8")
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    if not re.search(r"```(sh|python)\n", text):
        return
    request.getfixturevalue("user_directory")
    if "runs/digits" in text and "--out runs/digits" not in text:
        inkfit.train("mnist", "quick", out="runs/digits")
    names = {}
    for language, block in re.findall(r"```(sh|python)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            exec(block, names)
        for line in re.findall(r"^inkfit (.*)", block * (language == "sh"), re.MULTILINE):
            command, _, saved_as = line.partition(" > ")
            result = CliRunner().invoke(app, shlex.split(command, comments=True))
            assert result.exit_code == 0, (line, result.output, result.exception)
            if saved_as:
                write_file(saved_as.split()[0], result.stdout.encode())
