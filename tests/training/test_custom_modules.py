"""A user's module: the same losses as a plain loop, its model file, and `evaluate(module)`."""

import copy
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional as F  # noqa: N812
from torch.utils.data import DataLoader, TensorDataset

import inkfit
from inkfit.errors import InkfitError, ModelError, TrainingError
from inkfit.training.networks.custom import ModuleAdapter

from .course_modules import (
    Inception,
    LeNet,
    MatrixRegression,
    Mlp,
    ResidualBlock,
    RowRnn,
    TimeMajorGru,
    VisionTransformer,
    ZeroStateLstm,
    build_lazy_net,
    build_pooled_net,
    build_vgg,
)

SEED, BATCH_SIZE, LR = 3, 16, 0.01
SETTINGS = {
    "seed": SEED,
    "batch_size": BATCH_SIZE,
    "lr": LR,
    "epochs": 1,
    "epoch_size": 0,
    "device": "cpu",
}


def to_rows(images):
    return images.reshape(-1, 28, 28)


def to_flat(images):
    return images.view(-1, 784)


def create_case(build, reshape=lambda images: images, loss=F.cross_entropy):
    """A module's constructor, and the reshape and the loss that its plain loop applies."""
    return build, reshape, loss


CASES = {
    "lenet-view-size": create_case(LeNet),
    "lenet-view-len": create_case(lambda: LeNet(lambda x: x.view(len(x), -1))),
    "lenet-view-features": create_case(lambda: LeNet(lambda x: x.view(-1, 64))),
    "vgg": create_case(build_vgg),
    "feature-map-dropout": create_case(lambda: build_pooled_net(2, nn.Dropout())),
    "resnet": create_case(lambda: build_pooled_net(1, ResidualBlock(4))),
    "adaptive-pool-4": create_case(lambda: build_pooled_net(4)),
    "depthwise-group-norm": create_case(
        lambda: build_pooled_net(
            2, nn.Conv2d(4, 4, 3, 1, 1, groups=4), nn.GroupNorm(2, 4), nn.SiLU()
        )
    ),
    "inception-auxiliary-output": create_case(Inception),
    "all-convolutional": create_case(
        lambda: nn.Sequential(nn.Conv2d(1, 10, 7, 7), nn.AvgPool2d(4))
    ),
    "mlp-view-784": create_case(Mlp),
    "mlp-batch-norm": create_case(
        lambda: nn.Sequential(nn.Linear(784, 16), nn.BatchNorm1d(16), nn.Linear(16, 10)), to_flat
    ),
    "matrix-regression": create_case(MatrixRegression, to_flat),
    "log-softmax": create_case(lambda: Mlp(ending=partial(F.log_softmax, dim=1)), loss=F.nll_loss),
    "tuple-output": create_case(lambda: Mlp(ending=lambda x: (x, x.softmax(1)))),
    "functional-dropout": create_case(
        lambda: Mlp(lambda module, x: F.dropout(x, 0.3, training=module.training))
    ),
    "lstm-rows": create_case(lambda: RowRnn(nn.LSTM), to_rows),
    "lstm-zero-state": create_case(ZeroStateLstm, to_rows),
    "lstm-bidirectional-view": create_case(lambda: RowRnn(nn.LSTM, to_rows, bidirectional=True)),
    "gru-squeeze-channel": create_case(lambda: RowRnn(nn.GRU, lambda x: x.squeeze(1))),
    "gru-squeeze-all": create_case(lambda: RowRnn(nn.GRU, torch.squeeze)),
    "gru-time-major": create_case(TimeMajorGru, lambda images: to_rows(images).permute(1, 0, 2)),
    "rnn-rows": create_case(lambda: RowRnn(nn.RNN), to_rows),
    "conv1d-rows": create_case(
        lambda: nn.Sequential(nn.Conv1d(28, 4, 5), nn.Flatten(), nn.Linear(96, 10)), to_rows
    ),
    "vision-transformer": create_case(VisionTransformer),
}


@pytest.fixture(scope="module")
def data(small_mnist):
    """Training and test pairs of tensors, as `ToTensor` gives them."""
    return tuple(
        (
            torch.tensor(images[:count, None, :, :, 0] / 255)
            .float()
            .clone(memory_format=torch.contiguous_format),
            torch.tensor(labels[:count]).long(),
        )
        for (images, labels), count in zip(small_mnist, (96, 41), strict=True)
    )


def build_seeded(build):
    torch.manual_seed(0)
    return build()


def compute_logits(module, inputs):
    output = module(inputs)
    return (output[0] if isinstance(output, tuple) else output).flatten(1)


def train_plain_epoch(module, pair, reshape=lambda images: images, criterion=F.cross_entropy):
    """Return the mean loss after each step of a course's loop."""
    torch.manual_seed(SEED)
    optimizer, losses = torch.optim.Adam(module.parameters(), LR), []
    for images, labels in DataLoader(TensorDataset(*pair), BATCH_SIZE, shuffle=True):
        loss = criterion(compute_logits(module, reshape(images)), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return np.cumsum(losses) / np.arange(1, len(losses) + 1)


def assert_model_matches(model, logits, images):
    expected = logits.detach().softmax(1).numpy()
    for count in (1, 5, len(images)):
        actual = np.stack([prediction.scores for prediction in model.predict(images[:count])])
        np.testing.assert_allclose(actual, expected[:count], atol=1e-4)


def copy_state(module):
    return copy.deepcopy(module.state_dict()), [layer.training for layer in module.modules()]


@pytest.mark.parametrize("name", CASES)
def test_module_matches_plain_loop_and_model_file(name, data, capfd, recwarn):
    (build, reshape, criterion), (test_images, _) = CASES[name], data[1]
    reference, module = build_seeded(build), build_seeded(build)
    expected_losses = train_plain_epoch(reference, data[0], reshape, criterion)
    recwarn.clear()
    model = inkfit.train(data, net=module, eval_every=1, **SETTINGS)
    assert capfd.readouterr() == ("", "")
    assert not recwarn.list
    assert [record.loss for record in model.history] == pytest.approx(expected_losses, abs=1e-4)
    assert_model_matches(model, compute_logits(module.eval(), reshape(test_images)), test_images)
    onnx.checker.check_model(model.path)
    assert Path(__file__).parent.as_posix().encode() not in model.path.read_bytes()


def test_lazy_layers_are_initialized_from_the_seed(data):
    modules = build_lazy_net(), build_lazy_net()
    models = [inkfit.train(data, net=module, **SETTINGS) for module in modules]
    assert models[0].history == models[1].history
    assert modules[0][1].num_batches_tracked == 96 // BATCH_SIZE
    assert_model_matches(models[0], modules[0].eval()(data[1][0]), data[1][0])
    flat_module = nn.Sequential(nn.LazyLinear(10))
    inkfit.train(data, net=flat_module, **SETTINGS)
    assert flat_module[0].in_features == 784


def test_probing_preserves_module_and_random_state(data):
    module = build_vgg()
    module[1].eval()
    expected_state, expected_rng_state = copy_state(module), torch.get_rng_state()
    ModuleAdapter(module, data[0][0][:3], BATCH_SIZE)
    torch.testing.assert_close(copy_state(module), expected_state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), expected_rng_state)


@pytest.mark.parametrize(
    ("flatten", "expected"),
    [
        (lambda x: x.view(-1, 64), True),
        (lambda x: F.dropout(x).flatten(1), True),
        (lambda x: x.as_strided((len(x), 64), (64, 1)), False),
        (lambda x: x.transpose(0, 0)[..., None].view(-1, 64), False),
    ],
    ids=["view", "dropout", "different-outputs", "error"],
)
def test_channels_last_is_used_only_if_results_are_equal(flatten, expected, data):
    reference, module = (build_seeded(lambda: LeNet(flatten)) for _ in range(2))
    formats = set()
    module.conv2.register_forward_hook(
        lambda _, __, output: formats.add("contiguous" if output.is_contiguous() else "last")
    )
    adapter = ModuleAdapter(module, data[0][0][:3], BATCH_SIZE)
    formats.clear()
    for network in (adapter, reference):
        torch.manual_seed(0)
        F.cross_entropy(network(data[0][0]), data[0][1]).backward()
    assert formats == {"last" if expected else "contiguous"}
    for actual, original in zip(module.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(actual.grad, original.grad)
        assert actual.stride() == original.stride()
        assert actual.grad.is_contiguous()


@pytest.mark.parametrize(("fused", "expected"), [(None, True), (False, False)])
def test_custom_adam_is_fused_only_during_its_step(fused, expected, data):
    module, values = build_seeded(Mlp), set()
    optimizer = torch.optim.Adam(module.parameters(), LR, fused=fused)
    optimizer.register_step_pre_hook(lambda *_: values.add(optimizer.param_groups[0]["fused"]))
    expected_groups = optimizer.state_dict()["param_groups"]
    settings = {name: value for name, value in SETTINGS.items() if name != "lr"}
    model = inkfit.train(data, net=module, optimizer=optimizer, **settings)
    assert values == {expected}
    assert optimizer.state_dict()["param_groups"] == expected_groups
    expected_loss = train_plain_epoch(build_seeded(Mlp), data[0])[-1]
    assert model.history[0].loss == pytest.approx(expected_loss, abs=1e-4)


@pytest.mark.parametrize("build", [LeNet, MatrixRegression, lambda: ZeroStateLstm(64)])
def test_inspection_starts_at_the_module(build, data):
    module = build()
    table = inkfit.inspect("auto", data, net=module).table
    assert table.splitlines()[3].startswith(type(module).__name__)


def test_unconditional_dropout_applies_only_in_training(data, caplog):
    reference, module = (build_seeded(lambda: Mlp(lambda _, x: F.dropout(x))) for _ in range(2))
    expected_loss = train_plain_epoch(reference, data[0])[-1]
    model = inkfit.train(data, net=module, **SETTINGS)
    assert model.history[0].loss == pytest.approx(expected_loss, abs=1e-4)
    assert caplog.text.count("training=self.training") == 1
    assert model.accuracy == inkfit.evaluate(module, data).accuracy
    reference.activation = lambda _, x: x
    assert_model_matches(model, reference(data[1][0]), data[1][0])


def test_softmax_in_eval_mode_only_is_not_applied_twice(data):
    module = Mlp()
    module.ending = lambda x: x if module.training else x.softmax(1).squeeze()
    model = inkfit.train(data, net=module, **SETTINGS)
    assert_model_matches(model, module.train()(data[1][0]), data[1][0])


def test_extra_outputs_are_selected_by_integer_label(data, caplog):
    module, (images, labels) = Mlp(), data[0]
    mask = (labels == 1) | (labels == 7) | (labels == 9)
    model = inkfit.train((images[mask], labels[mask]), net=module, **SETTINGS)
    assert "10 outputs, but the data has 3 classes" in caplog.text
    assert_model_matches(model, module(images)[:, [1, 7, 9]], images)


def test_dynamo_model_file_preprocesses_image_files(shapes):
    module = nn.Sequential(nn.AdaptiveAvgPool2d(5), nn.Flatten(), nn.Linear(25, 3))
    model = inkfit.train(shapes, net=module, **SETTINGS)
    assert onnx.load(model.path).opset_import[0].version == 18
    expected = inkfit.evaluate(module, shapes).confidence
    np.testing.assert_allclose(model.evaluate(shapes).confidence, expected, atol=1e-4)


def apply_numpy_gate(_, x):
    return x * torch.from_numpy(x.detach().numpy() > 0)


@pytest.mark.parametrize(
    ("build", "reshape", "cause"),
    [
        (lambda: Mlp(apply_numpy_gate), to_flat, "Both ONNX exporters failed"),
        (lambda: Mlp(lambda _, x: x + torch.randn_like(x)), to_flat, "different outputs"),
        (lambda: ZeroStateLstm(BATCH_SIZE), to_rows, "only batches of size 16"),
    ],
    ids=["numpy", "noise", "fixed-batch-size"],
)
def test_run_without_model_file_keeps_its_results(build, reshape, cause, data, capfd):
    module, expected_losses = (
        build_seeded(build),
        train_plain_epoch(build_seeded(build), data[0], reshape),
    )
    inkfit.train(data, net=module, out="run", **SETTINGS)
    assert "graph" not in "".join(capfd.readouterr())
    model = inkfit.load("run")
    assert not model.has_model_file
    assert model.history[0].loss == pytest.approx(expected_losses[-1], abs=1e-4)
    torch.testing.assert_close(model.module(build()).state_dict(), module.state_dict())
    for call in (
        lambda: model.predict(data[1][0]),
        lambda: model.predict_each([]),
        lambda: model.read_page(data[1][0][0]),
        lambda: model.evaluate(data),
        lambda: model.save("copy.onnx"),
        lambda: inkfit.export(model, out="site"),
    ):
        with pytest.raises(ModelError, match=f"no model file.*{cause}"):
            call()


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (LeNet(lambda x: x.view(-1, 100)), r"after layer 'conv2'.*\(3, 4, 8, 8\)"),
        (LeNet(lambda x: x.view(-1, 32)), r"layer 'fc1'.*received shape \(6, 32\)"),
        (nn.Linear(100, 10), r"received shape \(3, 784\)"),
        (nn.Conv2d(3, 10, 28), r"received shape \(3, 1, 28, 28\).*3 channels"),
        (Mlp(ending=lambda x: None), r"\(3, classes\), but got NoneType"),
    ],
)
def test_forward_error_names_its_location(module, message, data):
    with pytest.raises(TrainingError, match=message):
        inkfit.train(data, net=module, **SETTINGS)


def test_evaluate_scores_module_without_side_effects(data):
    module, (images, labels) = build_seeded(build_vgg), data[1]
    train_plain_epoch(module, data[0])
    expected_state, expected_rng_state = copy_state(module), torch.get_rng_state()
    evaluations = inkfit.evaluate(module, data), inkfit.evaluate(module, (images, labels))
    torch.testing.assert_close(copy_state(module), expected_state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), expected_rng_state)
    assert not Path("runs").exists()
    expected = module.eval()(images).softmax(1).max(1)
    for evaluation in evaluations:
        predicted = [evaluation.classes[index].lstrip("#") for index in evaluation.predicted]
        assert list(map(int, predicted)) == expected.indices.tolist()
        np.testing.assert_allclose(evaluation.confidence, expected.values.detach(), atol=1e-5)


def test_evaluate_matches_integer_labels_to_outputs(data):
    module, (images, labels) = build_seeded(Mlp), data[0]
    train_plain_epoch(module, data[0])
    mask = (labels == 1) | (labels == 7) | (labels == 9)
    expected = (module(images[mask]).argmax(1) == labels[mask]).float().mean().item()
    assert 0 < expected < 1
    assert inkfit.evaluate(module, (images[mask], labels[mask])).accuracy == pytest.approx(expected)


def test_evaluate_applies_dataset_transforms(data):
    from torchvision import transforms

    class TransformedDataset(torch.utils.data.Dataset):
        transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 0.5)])

        def __len__(self):
            return len(data[0][1])

        def __getitem__(self, index):
            return self.transform(transforms.ToPILImage()(data[0][0][index])), data[0][1][index]

    module, dataset = build_seeded(Mlp), TransformedDataset()
    images, _ = next(iter(DataLoader(dataset, len(dataset))))
    expected = module(images).softmax(1).amax(1).detach()
    np.testing.assert_allclose(inkfit.evaluate(module, dataset).confidence, expected, atol=1e-5)


def test_invalid_calls_name_the_correct_one(data):
    with pytest.raises(InkfitError, match=r"\(images, labels\)"):
        inkfit.evaluate(Mlp(), *data[1])
    with pytest.raises(ModelError, match="epochs=0"):
        inkfit.predict(Mlp(), data[1][0])


def test_class_index_compares_with_integer_labels(data):
    images, labels = data[1]
    predictions = inkfit.predict("digits", torch.cat([images, torch.zeros_like(images[:1])]))
    assert [prediction.class_index for prediction in predictions] == [*labels.tolist(), None]
