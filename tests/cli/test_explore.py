"""inspect, sweep and the learning-rate finder."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from distributed import Client, LocalCluster
from torch import nn
from typer.testing import CliRunner

import inkfit
from inkfit.cli.app import app
from inkfit.errors import RecipeError
from testkit.commands import invoke_cli, parse_json_lines


def test_inspect_exposes_one_training_step(small_mnist):
    step = inkfit.inspect("mlp", small_mnist).step
    assert (step.inputs.shape, step.outputs.shape) == ((500, 1, 28, 28), (500, 10))
    loss = nn.functional.cross_entropy(torch.tensor(step.outputs), torch.tensor(step.labels))
    assert step.loss == pytest.approx(float(loss))
    for layer in step.layers.values():
        assert layer.gradient.any()
        assert np.allclose(layer.after, layer.before - 0.01 * layer.gradient, atol=1e-7)


def test_inspect_does_not_modify_the_module(small_mnist):
    network = nn.Sequential(nn.Linear(784, 10))
    before = network[0].weight.clone()
    inspection = inkfit.inspect(data=small_mnist, net=network)
    assert "0.weight\n(10, 784)" in inspection.graph.nodes
    assert torch.equal(network[0].weight, before)


def test_a_run_and_a_bare_model_can_be_inspected(shape_model):
    run, bare = (
        inkfit.inspect(shape_model.run.folder),
        inkfit.inspect(shape_model.save("bare.onnx")),
    )
    assert run.parameters == bare.parameters == shape_model.run.summary.parameters
    assert all(run.gradients.values())
    assert (bare.gradients, bare.step) == ({}, None)


def test_inspect_prints_gradients_in_columns():
    process = invoke_cli("inspect", "mlp-deep", "mlp-sigmoid", "--step", "--graph", "graph.svg")
    assert any("0.000848" in line and "0.000175" in line for line in process.stdout.splitlines())
    assert "118,282" in process.stdout
    assert "<svg" in Path("graph.svg").read_text()


def test_the_suggested_rate_beats_rates_far_from_it(small_mnist):
    lr = inkfit.find_lr(small_mnist, "mlp", batch_size=50).suggestion
    grid = {"lr": [lr / 100, lr, lr * 100]}
    low, suggested, high = inkfit.sweep(small_mnist, "mlp", grid, batch_size=50, jobs=1).rows
    assert suggested.mean > max(low.mean, high.mean or 0, 0.7)


def test_a_sweep_produces_ordinary_runs_and_a_row_for_divergence(shapes):
    arguments = (
        "sweep",
        shapes,
        "--recipe",
        "mlp-deep",
        "lr=0.01,1e8",
        "--seeds",
        2,
        "--jobs",
        1,
        "--json",
    )
    (result,) = parse_json_lines(invoke_cli(*arguments))
    converged, diverged = result["rows"]
    assert (diverged["diverged"], diverged["mean"], diverged["runs"]) == (2, None, [])
    assert converged["spread"] == pytest.approx(np.std(converged["accuracies"], ddof=1))
    single_run = inkfit.train(shapes, "mlp-deep", seed=124)
    assert inkfit.load(converged["runs"][1]).path.read_bytes() == single_run.path.read_bytes()


def test_folds_hold_out_each_example_once_and_keep_copies_together(small_mnist):
    images, labels = (np.concatenate([array[:90], array[:30]]) for array in small_mnist[0])
    result = inkfit.sweep(
        (images, labels), "softmax", {"lr": [0.001, 0.1]}, folds=3, seeds=2, epochs=2, jobs=1
    )
    assert [row.settings for row in result.rows] == [{"lr": 0.001}, {"lr": 0.1}]
    runs = [inkfit.load(path).run for path in result.rows[1].runs]
    assert [(run.recipe.seed, run.recipe.fold) for run in runs] == [
        (seed, fold) for seed in (777, 778) for fold in range(3)
    ]
    held_out = [run.scores["eval"].rows for run in runs[:3]]
    assert sorted(np.concatenate(held_out)) == list(range(120))
    for rows in held_out:
        assert set(rows[rows < 30]) == set(rows[rows >= 90] - 90)
    mean = np.mean([run.summary.accuracy for run in runs])
    assert result.rows[1].mean == pytest.approx(mean)
    html = inkfit.write_report(result).read_text(encoding="utf-8")
    assert f"<td>{mean:.2%}" in html
    assert html.count("6 folds</small>") == 2


@pytest.mark.parametrize("arguments", [("--folds", 3), ("folds=3",), ("--set", "folds=3")])
def test_folds_need_no_grid(shapes, arguments):
    command = ["sweep", shapes, "--recipe", "softmax", "--set", "epochs=1", "--jobs", 1, "--json"]
    result = CliRunner().invoke(app, list(map(str, [*command, *arguments])))
    (row,) = json.loads(result.stdout)["rows"]
    assert [inkfit.load(run).run.recipe.fold for run in row["runs"]] == [0, 1, 2]
    assert row["mean"] == pytest.approx(np.mean(row["accuracies"]))


@pytest.mark.parametrize("folds", [1, -2, 90])
def test_an_invalid_fold_count_is_rejected_before_training(shapes, folds):
    with pytest.raises(inkfit.InkfitError, match="folds"):
        inkfit.sweep(shapes, "softmax", folds=folds, jobs=1)
    assert not Path("runs").exists()


def test_an_invalid_grid_is_rejected_before_training(small_mnist):
    with pytest.raises(RecipeError, match="-1"):
        inkfit.sweep(small_mnist, "mlp", {"lr": [0.1, -1]})
    assert not Path("runs").exists()


def test_a_sweep_runs_on_a_dask_cluster_without_shared_files(shapes):
    Path("worker").mkdir()
    grid = {"hidden": [8, (8, 8)]}
    with LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address=None) as cluster:
        address = cluster.scheduler_address
        command = [
            sys.executable,
            "-m",
            "distributed.cli.dask_worker",
            address,
            "--no-nanny",
            "--no-dashboard",
        ]
        with (
            subprocess.Popen([*command, "--nthreads", "2"], cwd="worker") as worker,
            Client(address) as client,
        ):
            try:
                client.wait_for_workers(1, timeout=60)
                result = inkfit.sweep(shapes, "mlp", grid, scheduler=address, out="out", seeds=2)
            finally:
                worker.kill()
    local = inkfit.sweep(shapes, "mlp", grid, jobs=1, seeds=2)
    for remote_run, local_run in zip(result.runs, local.runs, strict=True):
        assert inkfit.load(remote_run).history[-1].loss == pytest.approx(
            inkfit.load(local_run).history[-1].loss, abs=1e-5
        )
    assert not list(Path("worker").rglob("*.onnx"))
    assert "8x8" in repr(result)
