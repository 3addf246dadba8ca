"""Training on a GPU: agreement with the CPU, and time beside the one-cycle baseline.

Everything runs in this process, on the packaged MNIST and on generated images.
"""

import statistics
import sys
import time
import traceback
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from safetensors.torch import save_file
from torch import nn

import inkfit
from benchmarks.baselines import train_one_cycle
from inkfit.config.presets import CLASSIC_RECIPES
from inkfit.data.download import fetch_backbone
from inkfit.training.networks.dinov2 import DEPTH, PATCH_SIZE, WIDTH, Dinov2
from testkit.drawings import draw_symbol, generate_noise_image

# Each device has its own generator, so dropout and augmentation differ as between two seeds.
_MAX_ACCURACY_DIFFERENCE = 1  # percentage points, on MNIST's test split
_MAX_GENERATED_DIFFERENCE = 5  # percentage points, on the small generated test splits
_MAX_LOSS_DIFFERENCE = 2  # percent, for runs that draw no random numbers on the device
_MAX_FEATURE_ERROR = 1  # percent of the norm; a GPU computes convolutions in TF32


def measure_cuda(bench, device="cuda"):
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit(f"The cuda section needs an NVIDIA GPU, and torch {torch.__version__} finds none.")
    device_name = torch.cuda.get_device_name() if device == "cuda" else device
    print(f"{device_name}, torch {torch.__version__}, {torch.get_num_threads()} CPU threads")
    start_time, mnist = time.perf_counter(), inkfit.load_data("mnist")
    for check in (
        _measure_speed, _check_recipes, _check_fine_tuning, _check_custom_module, _check_resuming,
        _check_backbone,
    ):  # fmt: skip
        with _report_failure(bench, check.__name__):
            check(bench, mnist, device)
    bench.print_metric("cuda: wall time", time.perf_counter() - start_time, "s", maximum=300)


def _measure_speed(bench, mnist, device):
    """Compare warm training times. The first run of each loads kernels, and repeats seed 0."""
    seeds, baseline_runs = [0, *range(bench.seed_count)], []
    for seed in seeds:
        accuracy, start_time = train_one_cycle(seed, device)
        baseline_runs.append((accuracy, time.perf_counter() - start_time))
    accuracies, timings = zip(*baseline_runs[1:], strict=True)
    baseline_seconds = statistics.median(timings)
    bench.print_accuracy("one-cycle: accuracy", accuracies)
    for recipe, min_accuracy, min_speedup in (("quick", 99, 5), ("auto", 99.5, None)):
        with _report_failure(bench, recipe):
            cold, *models = (_train_model(bench, mnist, device, recipe, seed=s) for s in seeds)
            seconds = statistics.median(model.train_seconds for model in models)
            bench.print_accuracy(f"{recipe}: accuracy", [m.accuracy for m in models], min_accuracy)
            name = f"{recipe}: warm training speedup"
            bench.print_ratio(name, baseline_seconds, seconds, minimum=min_speedup)
            difference = abs(cold.history[-1].loss - models[0].history[-1].loss)
            name = f"{recipe}: loss difference between runs of one seed"
            bench.print_metric(name, 1e6 * difference, "e-6", maximum=0)


def _check_recipes(bench, mnist, device):
    for name, recipe in CLASSIC_RECIPES.items():
        train = partial(_train_model, bench, mnist, recipe=name, epochs=1)
        _compare_with_cpu(bench, name, train, device, compare_loss=not recipe.architecture.dropout)
    for name, settings in (
        ("quick", {}),
        ("auto", {}),
        ("best", {"epochs": 2, "epoch_size": 20_000}),
    ):
        train = partial(_train_model, bench, mnist, recipe=name, **settings)
        _compare_with_cpu(bench, name, train, device)


def _check_fine_tuning(bench, mnist, device):
    """Train the encoder, then add classes to `digits` and to a model file without its run."""
    shapes = _generate_symbols("circle", "square", "triangle")
    signs = _generate_symbols("+", "=", "÷")

    def train_from_model_file(device):
        path = _train_model(bench, shapes, device).save(bench.create_directory() / "shapes.onnx")
        return _train_model(bench, signs, device, start_from=path)

    for name, train in (
        ("few examples", partial(_train_model, bench, shapes)),
        ("--from digits", partial(_train_model, bench, signs, start_from="digits")),
        ("--from a model file", train_from_model_file),
    ):
        _compare_with_cpu(bench, name, train, device, _MAX_GENERATED_DIFFERENCE)


def _check_custom_module(bench, mnist, device):
    def train_module(device, use_torch_objects):
        torch.manual_seed(0)
        module = nn.Sequential(
            nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2),
            nn.Flatten(), nn.Linear(8 * 13 * 13, 10),
        )  # fmt: skip
        objects = {}
        if use_torch_objects:
            optimizer = torch.optim.AdamW(module.parameters())
            objects = {
                "optimizer": optimizer,
                "schedule": torch.optim.lr_scheduler.StepLR(optimizer, 1),
                "loss": nn.CrossEntropyLoss(weight=torch.linspace(1, 2, 10)),
            }
        model = _train_model(bench, mnist, device, net=module, epochs=1, **objects)
        assert all(p.is_cpu for p in module.parameters()), "the module was left on the device"
        return model

    for name, use_torch_objects in (("module", False), ("module with torch objects", True)):
        train = partial(train_module, use_torch_objects=use_torch_objects)
        _compare_with_cpu(bench, name, train, device, compare_loss=True)


def _check_resuming(bench, mnist, device):
    """Compare a run that changes its device after one epoch with one that stays on the CPU."""

    def train_and_resume(device, recipe, device_epoch):
        directory = bench.create_directory()
        for epoch in (1, 2):
            model = _train_model(
                bench, mnist, device if epoch == device_epoch else "cpu", recipe,
                out=directory, epochs=epoch, resume=epoch > 1,
            )  # fmt: skip
        return model

    for recipe in ("mlp-adam", "quick"):
        for direction, device_epoch in ((f"{device} to cpu", 1), (f"cpu to {device}", 2)):
            name = f"{recipe}, {direction}"
            train = partial(train_and_resume, recipe=recipe, device_epoch=device_epoch)
            _compare_with_cpu(bench, name, train, device, compare_loss=recipe == "mlp-adam")


def _check_backbone(bench, mnist, device):
    try:
        path = fetch_backbone(None)
    except (inkfit.InkfitError, ImportError):
        print("backbone: the pretrained weights are unavailable; using seeded random weights")
        path = _write_random_backbone(bench.create_directory() / "model.safetensors")
    backbone = Dinov2(side=10, direction=True).requires_grad_(False)
    backbone.load_hub_weights(path)
    side = backbone.side * PATCH_SIZE
    images = torch.rand(2, 3, side, side, generator=torch.Generator().manual_seed(0))
    expected, actual = backbone(images), backbone.to(device)(images.to(device)).cpu()
    error = 100 * float((actual - expected).norm() / expected.norm())
    bench.print_metric("backbone: feature error", error, "%", maximum=_MAX_FEATURE_ERROR)

    random = np.random.default_rng(0)

    def generate_photo(label):
        return generate_noise_image(random, (64, 64), 12, 200, offset=50 * np.eye(3)[label])

    photos = _generate_splits(lambda label, _: generate_photo(int(label)), ("0", "1", "2"))
    train = partial(_train_model, bench, photos, network="dinov2", backbone=str(path))
    _compare_with_cpu(bench, "backbone", train, device, _MAX_GENERATED_DIFFERENCE)


@contextmanager
def _report_failure(bench, name):
    """Print an exception and count it as a missed target, so that later checks still run."""
    try:
        yield
    except Exception:
        bench.missed_target_count += 1
        print(f"{name}: FAILED\n{traceback.format_exc()}", flush=True)


def _compare_with_cpu(
    bench, name, train, device, max_difference=_MAX_ACCURACY_DIFFERENCE, compare_loss=False
):
    """Print how the model that `train(device)` returns differs from that of `train("cpu")`."""
    with _report_failure(bench, name):
        actual, expected = train(device), train("cpu")
        note = "; ".join(
            f"{model.run.summary.device}: {model.accuracy:.2%} in {model.train_seconds:.2f} s"
            for model in (actual, expected)
        )
        difference = 100 * abs(actual.accuracy - expected.accuracy)
        bench.print_metric(
            f"{name}: accuracy difference", difference, "pp", note, maximum=max_difference
        )
        if compare_loss:
            difference = 100 * abs(actual.history[-1].loss / expected.history[-1].loss - 1)
            bench.print_metric(
                f"{name}: loss difference", difference, "%", maximum=_MAX_LOSS_DIFFERENCE
            )


def _train_model(bench, dataset, device, recipe=None, **settings):
    """Train on `device`, and verify that the model file reproduces the run's predictions."""
    settings.setdefault("out", bench.create_directory())
    model = inkfit.train(dataset, recipe=recipe, device=device, **settings)
    summary = model.run.summary
    assert summary.device.startswith(device), f"expected {device}, trained on {summary.device}"
    assert summary.export_error is None, summary.export_error
    if device != "cpu":
        accuracy = model.evaluate(dataset).accuracy
        is_close = abs(accuracy - model.accuracy) <= 0.001 + 1 / len(dataset.test)
        assert is_close, f"the model file scores {accuracy:.2%}, the run {model.accuracy:.2%}"
    return model


def _generate_symbols(*classes):
    return _generate_splits(draw_symbol, classes)


def _generate_splits(generate_image, classes):
    """Return 10 training and 20 test images of each class, from `generate_image(label, seed)`."""
    train, test = (
        (
            np.stack([generate_image(label, seed) for seed in seeds for label in classes]),
            list(classes) * len(seeds),
        )
        for seeds in (range(10), range(10, 30))
    )
    return inkfit.load_data((train, test))


def _write_random_backbone(path):
    """Write seeded random weights with the keys and shapes of the Hugging Face model."""
    weight_shapes = {
        "embeddings.patch_embeddings.projection": (WIDTH, 3, PATCH_SIZE, PATCH_SIZE),
        "layernorm": (WIDTH,),
    }
    generator = torch.Generator().manual_seed(0)

    def draw_tensor(*shape):
        return 0.02 * torch.randn(shape, generator=generator)

    state = {
        "embeddings.cls_token": draw_tensor(1, 1, WIDTH),
        "embeddings.position_embeddings": draw_tensor(1, 1 + 16**2, WIDTH),
    }
    for layer in (f"encoder.layer.{index}" for index in range(DEPTH)):
        for name in ("attention.query", "attention.key", "attention.value", "output.dense"):
            weight_shapes[f"{layer}.attention.{name}"] = WIDTH, WIDTH
        weight_shapes[f"{layer}.mlp.fc1"] = 4 * WIDTH, WIDTH
        weight_shapes[f"{layer}.mlp.fc2"] = WIDTH, 4 * WIDTH
        for branch in (1, 2):
            weight_shapes[f"{layer}.norm{branch}"] = (WIDTH,)
            state[f"{layer}.layer_scale{branch}.lambda1"] = torch.ones(WIDTH)
    for name, shape in weight_shapes.items():
        state[f"{name}.weight"] = torch.ones(shape) if len(shape) == 1 else draw_tensor(*shape)
        state[f"{name}.bias"] = draw_tensor(shape[0])
    save_file(state, path)
    return path
