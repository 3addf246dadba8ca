"""The trainer: every recipe, seeds, resuming, custom modules, weights files and devices."""

from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import inkfit
from inkfit.config import RECIPE_DESCRIPTIONS
from inkfit.errors import DivergedError, ModelError, RecipeError, TrainingError
from inkfit.training import devices
from inkfit.training.pretrained import ENCODER_FILES
from testkit.datasets import write_shapes_dataset
from testkit.drawings import draw_sheet, draw_symbol
from testkit.files import write_file

SHORT_RUN = {"epochs": 1, "epoch_size": 256}

GATE_INPUTS = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])


class TutorialNet(nn.Module):
    def __init__(self, hidden=128):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(784, hidden), nn.Linear(hidden, 10)

    def forward(self, x):
        return self.fc2(self.fc1(x).relu())


def read_weights(model):
    return (model.run.folder / "weights.safetensors").read_bytes()


@pytest.mark.parametrize("recipe", RECIPE_DESCRIPTIONS)
@pytest.mark.parametrize("kind", ["drawings", "colour arrays"])
def test_every_recipe_writes_a_complete_reproducible_run(recipe, kind, shapes):
    noise = np.random.default_rng(0).integers(0, 256, (30, 20, 24, 3), np.uint8)
    data = shapes if kind == "drawings" else ((noise, np.arange(30) % 3),) * 2
    model = inkfit.train(data, recipe, batch_size=32, epochs=1, epoch_size=64)
    files = {path.name for path in model.run.folder.iterdir()}
    assert files >= {
        "model.onnx",
        "weights.safetensors",
        "checkpoint.safetensors",
        "recipe.toml",
        "history.csv",
    }
    assert model.accuracy == model.history[-1].eval_accuracy
    assert model.predict(draw_symbol("circle")).label in model.classes
    assert read_weights(inkfit.train(data, model.run.folder / "recipe.toml")) == read_weights(model)


def test_seed_changes_weights_and_preserves_global_rng_state(small_mnist):
    state = torch.get_rng_state()
    first, second = (inkfit.train(small_mnist, "quick", seed=seed, **SHORT_RUN) for seed in (1, 2))
    first.module()
    assert read_weights(first) != read_weights(second)
    assert first.path != second.path
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("pixels", ["0..1", "-1..1", "standard", "per-pixel"])
def test_exported_model_uses_training_input_scaling(small_mnist, pixels):
    model = inkfit.train(small_mnist, "softmax", pixels=pixels, epochs=10)
    assert model.evaluate(small_mnist).accuracy == model.accuracy > 0.6


def test_quick_reaches_mnist_accuracy(mnist):
    model = inkfit.train(mnist, "quick")
    assert model.accuracy > 0.988
    assert model.evaluate(mnist).accuracy == pytest.approx(model.accuracy, abs=0.0005)


@pytest.mark.parametrize("recipe", ["mlp", "dnn"])
def test_resumed_run_equals_uninterrupted_run(small_mnist, recipe):
    uninterrupted = inkfit.train(small_mnist, recipe, epochs=10, device="cpu")
    inkfit.train(small_mnist, recipe, epochs=5, out="resumed", device="cpu")
    resumed = inkfit.train(small_mnist, epochs=10, out="resumed", resume=True, device="cpu")
    assert read_weights(resumed) == read_weights(uninterrupted)
    assert resumed.history == uninterrupted.history


def test_interrupted_auto_run_resumes_to_the_same_model(shapes, shape_model, monkeypatch):
    def interrupt(progress):
        if progress.fraction > 0.6:  # in the last epoch before the refit
            raise KeyboardInterrupt

    monkeypatch.setattr("inkfit.training.fit._CHECKPOINT_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        inkfit.train(shapes, epoch_size=640, progress=interrupt)
    epochs = []
    model = inkfit.train(
        shapes, resume=True, progress=lambda p: p.record and epochs.append(p.record.epoch)
    )
    assert epochs == [3]
    assert model.path.read_bytes() == shape_model.path.read_bytes()


def test_run_is_not_overwritten_or_resumed_with_other_settings(small_mnist):
    before = read_weights(model := inkfit.train(small_mnist, "mlp", out="run", epochs=2))
    with pytest.raises(TrainingError, match="--resume"):
        inkfit.train(small_mnist, "mlp", out="run")
    with pytest.raises(RecipeError, match=r"batch_size.*500"):
        inkfit.train(small_mnist, out="run", resume=True, batch_size=5)
    with pytest.raises(TrainingError, match="other data"):
        inkfit.train(small_mnist[::-1], out="run", resume=True)
    with pytest.raises(TrainingError, match=r"epochs=1 .* 2 completed"):
        inkfit.train(small_mnist, out="run", resume=True, epochs=1)
    with pytest.raises(DivergedError):
        inkfit.train(small_mnist, out="run", resume=True, epochs=9, lr=1e9)
    assert read_weights(model) == before


def test_small_dataset_changes_encoder_statistics_less(shapes):
    def measure_drift(data):
        means = inkfit.train(data, epoch_size=192, holdout=0).module()[8].running_mean
        return (means - load_file(ENCODER_FILES["strokes"])["8.running_mean"]).norm()

    assert 3 * measure_drift(shapes) < measure_drift(write_shapes_dataset("more", 20))


def test_frozen_layers_keep_the_encoders_weights_and_statistics(shape_model):
    state, encoder = shape_model.module().state_dict(), load_file(ENCODER_FILES["strokes"])
    keys = [key for key in encoder if key.endswith(("weight", "running_mean"))]
    changed = {int(key.split(".")[0]) for key in keys if not state[key].half().equal(encoder[key])}
    assert min(changed) == 7  # the third convolution


def test_divergence_suggests_a_lower_lr_and_removes_the_run(small_mnist):
    with pytest.raises(DivergedError, match=r"--lr 0\.1"):
        inkfit.train(small_mnist, "mlp-deep", lr=1e8, out="run")
    assert not Path("run").exists()


def test_time_budget_sets_the_step_count(small_mnist, monkeypatch):
    timestamps = iter(np.arange(1, 10**5) / 20)
    monkeypatch.setattr("time.perf_counter", lambda: next(timestamps))
    short, long = (
        inkfit.train(small_mnist, "mlp", seconds=s, epochs=2).history[-1].step for s in (4, 16)
    )
    assert 3 * short < long < 7 * short


@pytest.mark.parametrize("labels", [[0, 0, 0, 1], [0, 1, 1, 1]], ids=["AND", "OR"])
def test_perceptron_learns_linearly_separable_gates(labels):
    model = inkfit.train((GATE_INPUTS, labels), "perceptron", epochs=100)
    assert [prediction.label for prediction in model.predict(GATE_INPUTS)] == list(map(str, labels))


@pytest.mark.parametrize(
    "output_layers", [[nn.Linear(16, 2)], [nn.Linear(16, 1)], [nn.Linear(16, 1), nn.Sigmoid()]]
)
def test_custom_module_learns_xor(output_layers):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), *output_layers)
    model = inkfit.train(
        (torch.tensor(GATE_INPUTS).float(), torch.tensor([0, 1, 1, 0])), net=network
    )
    assert [model.predict(row).label for row in GATE_INPUTS.tolist()] == list("0110")


def test_custom_module_trains_in_place_and_resumes(small_mnist):
    torch.manual_seed(0)
    uninterrupted, interrupted = TutorialNet(), TutorialNet()
    interrupted.load_state_dict(uninterrupted.state_dict())
    model = inkfit.train(small_mnist, "mlp-adam", net=uninterrupted, epochs=4)
    assert torch.equal(model.module(TutorialNet()).fc1.weight, uninterrupted.fc1.weight.cpu())
    assert all(parameter.grad is None for parameter in uninterrupted.parameters())
    with pytest.raises(TrainingError, match="net=my_module"):
        model.module()
    inkfit.train(small_mnist, "mlp-adam", net=interrupted, epochs=2, out="run")
    assert read_weights(
        inkfit.train(small_mnist, net=TutorialNet(), epochs=4, out="run", resume=True)
    ) == read_weights(model)


def test_custom_module_may_mutate_its_input(small_mnist):
    class CenteringNet(TutorialNet):
        def forward(self, x):
            return super().forward(x.sub_(0.5).flatten(1))

    model = inkfit.train(small_mnist, "mlp-adam", net=CenteringNet(), epochs=5)
    assert model.accuracy == model.evaluate(small_mnist).accuracy > 0.6


def test_custom_module_may_use_view_on_color_input():
    class ViewNet(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.fc = nn.Conv2d(3, 4, 3), nn.Linear(4 * 36, 2)

        def forward(self, x):
            return self.fc(self.conv(x).view(-1, 4 * 36))

    labels = np.arange(40) % 2
    images = np.random.default_rng(0).random((40, 3, 8, 8)) / 2 + labels[:, None, None, None] / 2
    assert inkfit.train((images, labels), net=ViewNet(), epochs=2).accuracy == 1


def test_incompatible_custom_module_is_rejected_before_training(small_mnist):

    with pytest.raises(TrainingError, match=r"layer '1'.*in_features=100.*\(3, 784\)"):
        inkfit.train(small_mnist, net=nn.Sequential(nn.Flatten(), nn.Linear(100, 10)))
    with pytest.raises(TrainingError, match=r"3 outputs.*10 classes"):
        inkfit.train(small_mnist, net=nn.Linear(784, 3))


def test_weights_round_trip_with_hand_written_networks(small_mnist):
    model = inkfit.train(small_mnist, "mlp", epochs=1)
    hand_written = nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    hand_written.load_state_dict(load_file(model.run.folder / "weights.safetensors"))
    torch.save(model.module(TutorialNet()).state_dict(), "course.pth")
    reloaded = inkfit.train(small_mnist, "mlp", weights="course.pth", lr=1e-12, epochs=1, seed=5)
    assert torch.allclose(reloaded.module()[1].weight, hand_written[1].weight)


def test_mismatched_weights_error_names_the_tensor(small_mnist):
    torch.save(TutorialNet(64).state_dict(), "narrow.pth")
    with pytest.raises(ModelError, match=r"'fc1.weight' has shape \(64, 784\).*\(128, 784\)"):
        inkfit.train(small_mnist, "mlp", weights="narrow.pth")


def test_mirrored_classes_and_a_rare_class_are_learned():
    write_shapes_dataset("data/train", 40, ["left", "circle"])
    write_shapes_dataset("data/train", 4, ["right"])
    write_shapes_dataset("data/test", 10, ["left", "circle", "right"], first_seed=100)
    assert inkfit.train("data", epoch_size=640).evaluate("data").recall.tolist() == [1, 1, 1]


def test_one_sheet_per_class_is_enough():
    for name in ("circle", "가", "triangle"):
        write_file(f"sheets/{name}.png", draw_sheet(name, rows=2))
    model = inkfit.train("sheets", epoch_size=640, holdout=0)
    assert [model.predict(draw_symbol(name, 99)).label for name in model.classes] == [
        "circle",
        "triangle",
        "가",
    ]
    assert "".join(s.label for s in model.read_page(draw_sheet("가", 1, 4)).symbols) == "가가가가"


def test_bf16_requires_native_support(small_mnist, monkeypatch):
    monkeypatch.setattr(devices, "has_native_bf16", lambda _: False)
    assert (
        "fp32"
        in inkfit.train(small_mnist, "quick", precision="auto", **SHORT_RUN).run.summary.device
    )
    with pytest.raises(TrainingError, match="no native bf16"):
        inkfit.train(small_mnist, "quick", precision="bf16")


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_accelerator_trains_resumes_and_exports(mnist, device):
    if not torch.get_device_module(device).is_available():
        pytest.skip(f"needs a {device} device")
    inkfit.train(mnist, epochs=1, out="run", device=device)
    model = inkfit.train(mnist, epochs=2, out="run", device=device, resume=True)
    assert model.accuracy > 0.99
    assert model.evaluate(mnist).accuracy == pytest.approx(model.accuracy, abs=0.0005)


def test_state_dict_loads_from_a_checkpoint_with_extra_entries(small_mnist):
    network = TutorialNet()
    extra_entries = {"best": np.float64(0.9), "curve": np.ones(3, "f4"), "args": Namespace(lr=0.1)}
    torch.save({"net": network.state_dict(), **extra_entries}, "checkpoint.pth")
    model = inkfit.train(small_mnist, "mlp", weights="checkpoint.pth", lr=1e-12, epochs=1)
    assert torch.allclose(model.module()[1].weight, network.fc1.weight)


@pytest.mark.parametrize(
    "saved",
    [
        TutorialNet(),
        {"model": TutorialNet(), "epoch": 3},
        {"net": TutorialNet().state_dict(), "at": Path()},
    ],
)
def test_conversion_script_in_the_pickle_error_works(small_mnist, saved):
    torch.save(saved, "saved.pth")
    with pytest.raises(ModelError, match="can run any code") as caught:
        inkfit.train(small_mnist, "mlp", weights="saved.pth")
    script = caught.value.params["script"]
    assert script in str(caught.value)
    exec(script)
    assert inkfit.train(small_mnist, "mlp", weights="weights.pth", epochs=1).accuracy > 0
