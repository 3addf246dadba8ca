"""The command: its imports, output streams and exit status."""

import csv
import io
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from typer.main import get_command

import inkfit
from inkfit.cli.app import app
from inkfit.data.loading import LoadOptions
from inkfit.i18n import load_catalog
from inkfit.text_table import format_table
from testkit.commands import build_command, invoke_cli, parse_json_lines, run_cli
from testkit.datasets import write_shapes_dataset, write_zip_dataset
from testkit.drawings import create_paper, draw_strokes, draw_symbol
from testkit.files import encode_image, write_file


def list_imported_modules(*arguments):
    process = subprocess.run(
        [sys.executable, "-X", "importtime", *map(str, arguments)], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}


@pytest.mark.parametrize("arguments", [("-c", "import inkfit"), ("-m", "inkfit", "--help")])
def test_startup_imports_no_heavy_module(arguments):
    modules = list_imported_modules(*arguments)
    assert "inkfit" in modules
    assert not modules & {"torch", "onnxruntime", "cv2", "matplotlib", "numpy", "rich.table"}


@pytest.mark.parametrize("command", ["predict", "evaluate", "report"])
def test_using_a_model_never_imports_torch(command, shape_model, shapes):
    arguments = ["--out", "r.html"] if command == "report" else [shapes]
    modules = list_imported_modules("-m", "inkfit", command, shape_model.path, *arguments)
    assert "onnxruntime" in modules
    assert "torch" not in modules


def test_train_prints_json_and_plain_progress(shapes):
    process = run_cli(
        "train", shapes, "--recipe", "mlp", "--epochs", 2, "--set", "hidden=8,8", "--json"
    )
    (result,) = parse_json_lines(process)
    assert result["classes"] == ["circle", "cross", "triangle"]
    assert result["history"][1].keys() == {
        "epoch",
        "step",
        "loss",
        "accuracy",
        "eval_loss",
        "eval_accuracy",
    }
    assert result["accuracy"] == result["history"][1]["eval_accuracy"]
    assert Path(result["model"]) == Path("runs/shapes-mlp-1/model.onnx")
    assert result["train_seconds"] > 0
    assert "epoch 2/2" in process.stderr
    assert "\x1b" not in process.stderr
    assert "Next: inkfit predict" in process.stderr.splitlines()[-1]


@pytest.mark.skipif(os.name == "nt", reason="needs a pseudo-terminal")
def test_a_terminal_shows_a_progress_bar_and_minority_class_recall():
    write_shapes_dataset("data", 20, ["circle"])
    write_shapes_dataset("data", 3, ["cross"])
    master_fd, slave_fd = os.openpty()
    arguments = build_command("train", "data", "--recipe", "mlp")
    output = b""
    with subprocess.Popen(
        arguments, stdout=slave_fd, stderr=slave_fd, env=os.environ | {"TERM": "xterm"}
    ):
        while b"Next:" not in output and b"Error" not in output:
            output += os.read(master_fd, 9999)
    os.close(master_fd)
    os.close(slave_fd)
    assert b"left" in output
    assert b"epoch 10/10" in output
    assert b"'cross' has only 2 examples; its recall is" in output


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("train missing", "missing: "),
        ("train mnist --recipe quik", "Did you mean 'quick'"),
        ("train mnist --set lr", "KEY=VALUE"),
        ("train mnist --epochs 0", "epochs"),
        ("train mnist --recipe mlp --device tpu", "'tpu'"),
        ("predict missing x.png", "no such model"),
        ("report missing", "expected a run directory"),
        ("recipes mine.toml", "No such file"),
    ],
)
def test_invalid_input_prints_one_error(arguments, cause):
    process = invoke_cli(*arguments.split(), status=1)
    assert process.stderr.count("Error:") == 1
    assert cause in process.stderr
    assert not process.stdout
    assert not list(Path().glob("runs/*"))


def test_predict_continues_after_an_unreadable_image(shape_model):
    write_file("in/a.png", draw_symbol("cross", 90))
    write_file("in/b.png", b"corrupt")
    write_file("in/notes.txt", b"hi")
    write_file("in/nested/c.JPG", create_paper(40, 40))
    archive = write_zip_dataset({"d.png": encode_image(draw_symbol("circle", 90))})
    rows = parse_json_lines(run_cli("predict", shape_model.path, "in", archive, "--json", status=1))
    assert [
        (Path(row["path"]).name, row["label"], row["unsure"], "error" in row) for row in rows
    ] == [
        ("a.png", "cross", False, False),
        ("b.png", None, True, True),
        ("c.JPG", None, True, False),
        ("d.png", "circle", False, False),
    ]
    assert [row["code"] in load_catalog("en") for row in rows if "code" in row] == [True]


def test_a_pixel_table_produces_a_submission(mnist):
    header = ",".join(f"pixel{i}" for i in range(784))
    np.savetxt(
        "test.csv", mnist.test.array[:3].reshape(3, -1), "%d", ",", header=header, comments=""
    )
    assert (
        invoke_cli("predict", "digits", "test.csv", "--csv").stdout
        == "ImageId,Label\n1,7\n2,2\n3,1\n"
    )


def test_many_prints_and_saves_boxes():
    write_file(
        "page.png",
        draw_strokes(draw_strokes(create_paper(400, 200), "3", 50, 50, 80, 5), "7", 140, 50, 80, 5),
    )
    (row,) = parse_json_lines(
        invoke_cli("predict", "digits", "page.png", "--many", "--json", "--boxes", "marked")
    )
    assert [(symbol["label"], len(symbol["box"])) for symbol in row["symbols"]] == [
        ("3", 4),
        ("7", 4),
    ]
    assert row["label"] == "37"
    assert Path("marked/page-boxes.png").stat().st_size > 0


def test_evaluate_prints_scores(shape_model, shapes):
    (result,) = parse_json_lines(invoke_cli("evaluate", shape_model.path, shapes, "--json"))
    assert (result["accuracy"], result["count"], result["confusion"][1]) == (1, 36, [0, 12, 0])
    assert "precision" in invoke_cli("evaluate", shape_model.path, shapes).stdout


@pytest.mark.skipif(os.name == "nt", reason="needs control characters in file names")
def test_names_are_escaped_in_terminal_and_csv_output():
    names = ["=1+cmd|'/c calc'!A0", "[red]\x1b[2J"]
    images = [draw_symbol(name, seed) for name in "37" for seed in range(3)]
    model = inkfit.train((images, [0, 0, 0, 1, 1, 1]), classes=names, epoch_size=128, holdout=0)
    files = write_file("@sum.png", images[0]), write_file("\x1b]0;x\x07.png", images[3])
    assert "[red]\\u001b[2J" in (text := invoke_cli("predict", model.path, *files).stdout)
    assert "\x1b" not in text
    rows = list(
        csv.DictReader(io.StringIO(invoke_cli("predict", model.path, *files, "--csv").stdout))
    )
    assert (rows[0]["path"], rows[0]["label"]) == ("'@sum.png", f"'{names[0]}")
    assert (
        parse_json_lines(invoke_cli("predict", model.path, *files, "--json"))[1]["label"]
        == names[1]
    )


@pytest.mark.parametrize("name", ["train", "evaluate", "sweep", "find-lr"])
def test_a_command_that_loads_data_has_every_load_option(name):
    parameters = get_command(app).commands[name].params
    assert {parameter.name for parameter in parameters} >= LoadOptions.__annotations__.keys()


def test_table_cells_are_not_parsed_wrapped_or_truncated():
    long_name = "word " * 200
    lines = format_table([("[red]:smile:\n", "1"), (long_name, "20"), ("", "")]).split("\n")
    assert lines == ["[red]:smile:\\u000a".ljust(1000) + "   1", f"{long_name}  20", ""]
