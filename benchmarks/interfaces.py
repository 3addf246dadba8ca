"""Latency of the Python API, the commands and the studio, on typical and unusual inputs."""

import logging
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import cv2
import numpy as np

import inkfit
from benchmarks.harness import INKFIT, compute_median_seconds, run_process, time_function
from testkit.commands import run_studio
from testkit.datasets import write_color_dataset, write_digit_dataset, write_shapes_dataset
from testkit.drawings import draw_symbol
from testkit.files import ROOT, encode_image, write_file
from testkit.sheets import compose_sheet

SAMPLE_IMAGE = ROOT / "examples/seven.png"
_DRAWING_SECONDS = 15  # in which the worker warms up; drawing 30 examples takes longer


def measure_prediction(bench):
    import torch

    path = bench.run_training("mnist", "--seed", 0)["model"]
    commands = (sys.executable, "-c", "import torch"), (INKFIT, "predict", path, SAMPLE_IMAGE)
    pairs = [[run_process(*command) for command in commands] for _ in range(9)]
    times = map(compute_median_seconds, zip(*pairs, strict=True))
    bench.print_ratio("inkfit predict, cold: speedup over importing torch", *times, minimum=4)
    model, images = inkfit.load(path), inkfit.load_data("mnist").test.array[..., 0]
    network = model.module()

    @torch.inference_mode()
    def predict_eager(batch):
        return network(torch.from_numpy(batch)[:, None] / 255).softmax(1).max(1)

    times = (
        time_function(lambda: [predict_eager(images[i : i + 1]) for i in range(1000)]),
        time_function(lambda: [model.predict(image) for image in images[:1000]]),
    )
    bench.print_ratio("Model.predict, 1,000 single images: speedup over eager", *times, minimum=4)
    times = [time_function(partial(predict, images)) for predict in (predict_eager, model.predict)]
    bench.print_ratio("Model.predict, batch of 10,000: speedup over eager", *times, minimum=2)


def measure_report(bench):
    run_directory = Path(bench.run_training("mnist", "--seed", 0)["model"]).parent
    runs = [run_process(INKFIT, "report", run_directory) for _ in range(3)]
    bench.print_relative_time("MNIST report", runs, maximum=1)
    megabytes = (run_directory / "report.html").stat().st_size / 1e6
    bench.print_metric("MNIST report: size", megabytes, "MB", maximum=2)


def measure_commands(bench):
    """Time commands on small and large inputs: cold as a process, and warm from Python."""
    logging.getLogger("inkfit").setLevel(logging.ERROR)

    def time_command(name, arguments, function, output_name="out"):
        cold = run_process(INKFIT, *arguments, "--out", bench.create_directory() / output_name)
        warm_seconds = time_function(
            lambda: function(out=bench.create_directory() / output_name), 2
        )
        note = f"warm {warm_seconds:.2f} s, {cold.megabytes:.0f} MB"
        bench.print_metric(f"{name}: cold", cold.seconds, "s", note)

    def read_to_spreadsheet(photo, out):
        inkfit.save_spreadsheet(inkfit.read(photo), out)

    for rows, columns, cell in (5, 3, (110, 48)), (40, 12, (230, 90)):
        photo = bench.create_directory() / "sheet.jpg"
        cv2.imwrite(photo, compose_sheet(7, rows, columns, cell=cell, tilt=2, desk=True).photo)
        read = partial(read_to_spreadsheet, photo)
        time_command(f"read, {rows * columns} cells", ["read", photo], read, "out.xlsx")
    for name in ("wild-digits", "canvas-digits"):
        data = bench.find_dataset(name)
        train = partial(inkfit.train, data, start_from="digits")
        time_command(f"train {name} --from digits", ["train", data, "--from", "digits"], train)
    for name, recipe in ("shapes", "cnn"), ("mnist", "mlp"), ("cifar-sample", "quick"):
        run = bench.run_training(bench.find_dataset(name), "--recipe", recipe, "--epochs", 1)
        arguments = ["export", run["model"], "--to", "script"]
        export = partial(inkfit.export, run["model"], to="script")
        time_command(f"export --to script, {name}", arguments, export, "train.py")


@contextmanager
def _connect_to_studio(*arguments):
    """Start a studio process and yield an HTTP client that has its token."""
    import httpx

    with (
        run_studio(*arguments) as url,
        httpx.Client(
            base_url=url.partition("?")[0], params=httpx.URL(url).params, trust_env=False
        ) as client,
    ):
        yield client


def _measure_teaching(bench):
    """Time the page's requests from Train to the new model's prediction, for 3 classes of 10."""
    baseline_seconds = compute_median_seconds(map(bench.run_one_cycle, range(3)))
    drawing = encode_image(draw_symbol("cross", seed=99))

    def train_and_predict(client):
        status = client.post("api/train").json()
        while status["state"] == "running":
            status = client.get("api/training", params=client.params.set("timeout", 0.25)).json()
        client.get("api/state").raise_for_status()
        label = client.post("api/predict", content=drawing).json()["label"]
        if (status["state"], label) != ("done", "cross"):
            sys.exit(f"Training in the studio ended as {status['state']}, and predicts {label}.")

    for name, from_scratch in ("afresh", True), ("from digits", False):
        with _connect_to_studio(write_shapes_dataset(bench.create_directory(), 10)) as client:
            client.post("api/from-scratch", params=client.params.set("enabled", from_scratch))
            time.sleep(_DRAWING_SECONDS)
            seconds = time_function(partial(train_and_predict, client), 1)
        title = f"studio, Train to the answer, {name} / one-cycle"
        bench.print_ratio(title, seconds, baseline_seconds, maximum=0.2)


def measure_studio(bench):
    _measure_teaching(bench)
    canvas, frames = np.full((320, 320, 4), 255, np.uint8), []
    for angle in range(5, 360, 5):
        cv2.ellipse(canvas, (160, 160), (70, 110), 0, 0, angle, (17, 17, 17, 255), 14, cv2.LINE_AA)
        frames.append(cv2.imencode(".png", canvas)[1].tobytes())
    directory = write_digit_dataset(bench.create_directory(), 300)
    start_time = time.perf_counter()
    with _connect_to_studio(directory) as client:

        def time_prediction(frame):
            """Return the latency in milliseconds, after one frame interval at 60 Hz."""
            time.sleep(1 / 60)
            return 1000 * time_function(
                lambda: client.post("api/predict", content=frame).raise_for_status(), 1
            )

        time_prediction(frames[0])
        startup_seconds = time.perf_counter() - start_time
        bench.print_metric("studio: time to first prediction", startup_seconds, "s")
        model_path = client.get("api/state").json()["model"]["path"]
        warm_up_latency = np.percentile(list(map(time_prediction, frames * 3)), 95)
        client.post("api/train").raise_for_status()
        latencies = []
        while (status := client.get("api/training").json())["state"] == "running":
            latencies += map(time_prediction, frames[::7])
        # The worker trains only after its warm-up, so it is idle now.
        model_params = client.params.set("path", model_path)
        client.post("api/activate-model", params=model_params).raise_for_status()
        latency = np.percentile(list(map(time_prediction, frames * 3)), 95)
        bench.print_metric("prediction latency, 95th percentile", latency, "ms", maximum=30)
        bench.print_metric("  during the worker's warm-up", warm_up_latency, "ms", maximum=100)
        latency, note = np.percentile(latencies, 95), f"training {status['state']}"
        bench.print_metric("  during training", latency, "ms", note, maximum=100)


def measure_unusual_inputs(bench):
    """Time every command on inputs that were not used in tuning, then under CPU contention."""
    tiny = bench.create_directory()
    for index, image in enumerate(inkfit.load_data("mnist").train.array[:15]):
        write_file(tiny / "abc"[index % 3] / f"{index}.png", ~image[..., 0])
    create_directory = bench.create_directory
    datasets = {
        "3 classes of 5": tiny,
        "200 classes of 20": write_digit_dataset(create_directory(), 4000, 200),
        "600 in colour, 64x64": write_color_dataset(create_directory(), 600, (64, 64)),
        "30 photos of 12 megapixels": write_color_dataset(create_directory(), 30, (4000, 3000)),
    }
    for name, directory in datasets.items():
        _measure_all_commands(bench, name, directory)
    _measure_contention(bench)


def _measure_all_commands(bench, name, directory):
    run = bench.run_training(directory)
    path = run["model"]
    commands = {
        "predict": [path, directory],
        "evaluate": [path, directory],
        "report": [path],
        "inspect": [path],
    }
    note = ", ".join(
        f"{command} {run_process(INKFIT, command, *arguments).seconds:.1f} s"
        for command, arguments in commands.items()
    )
    bench.print_metric(f"{name}: train", run.seconds, "s", note)
    model = inkfit.load(path)
    functions = {
        "load_data": partial(inkfit.load_data, directory),
        "evaluate": partial(model.evaluate, directory),
        "write_report": partial(inkfit.write_report, model),
        "inspect": partial(inkfit.inspect, model),
        "suspected_labels": partial(inkfit.suspected_labels, model),
        "module": model.module,
    }
    note = ", ".join(
        f"{key} {time_function(function, 2):.2f} s" for key, function in functions.items()
    )
    bench.print_metric(f"{name}: load, warm", time_function(partial(inkfit.load, path)), "s", note)


def _measure_contention(bench):
    def time_training():
        options = "--recipe", "quick", "--out", bench.create_directory()
        return run_process(INKFIT, "train", "mnist", *options).seconds

    idle_seconds = time_training()
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy_process:
        try:
            bench.print_ratio("quick with a busy process: slowdown", time_training(), idle_seconds)
        finally:
            busy_process.kill()
    if hasattr(os, "sched_setaffinity"):
        cores = os.sched_getaffinity(0)
        os.sched_setaffinity(0, {min(cores)})
        bench.print_ratio("quick on one core: slowdown", time_training(), idle_seconds)
        os.sched_setaffinity(0, cores)
