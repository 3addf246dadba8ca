"""torch Datasets: recovering their pixels, drawing their transforms again, and their classes."""

import random

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, TensorDataset
from torchvision import datasets
from torchvision import transforms as v1
from torchvision.transforms import v2

import inkfit
from inkfit.data import torch_bulk
from inkfit.data.profiling import compute_fingerprint
from inkfit.errors import DataError
from inkfit.imaging.transforms import TabularTransform
from testkit.datasets import SPLITS, generate_idx_files, write_directory_dataset

DIGITS, LABELS = SPLITS["train"]
PHOTOS = np.random.default_rng(0).integers(256, size=(12, 16, 16, 3), dtype=np.uint8)
MEAN, STD = (0.49, 0.48, 0.45), (0.25, 0.24, 0.26)
NORMALIZE = v1.Normalize(0.3, 0.4)
PLAIN_SETTINGS = {"batch_size": 8, "epoch_size": 0, "epochs": 2, "seed": 3, "device": "cpu"}


def create_mnist(*steps, **options):
    root = write_directory_dataset(generate_idx_files("MNIST/raw/"))
    return datasets.MNIST(root, transform=v1.Compose(steps), **options)


class CustomDataset(Dataset):
    def __init__(self, images, convert):
        self.images, self.convert, self.read_count = images, convert, 0

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        self.read_count += 1
        return self.convert(self.images[index]), index % 2


class RecordingNetwork(nn.Sequential):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(nn.Flatten(), nn.Dropout(0.2), nn.Linear(784, 10))
        self.batches = []

    def forward(self, images):
        if self.training and len(images) == 8:
            self.batches.append(images.clone())
        return super().forward(images)


def add_noise(image):
    return image + 0.1 * torch.randn_like(image)


def add_global_offsets(image):
    return image + 0.02 * random.random() + 0.02 * np.random.rand()


@pytest.mark.parametrize(
    "convert",
    [
        v1.Compose([v1.ToTensor(), v1.Normalize(MEAN, STD)]),
        v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]),
        v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32), v2.Normalize([120], [60])]),
        v1.Compose([v1.ToTensor(), v1.Normalize(MEAN, STD), NORMALIZE]),
        lambda image: torch.tensor((image / 255 - MEAN) / STD).permute(2, 0, 1),
        lambda image: image / 127.5 - 1,
        lambda image: image / 77.0,
    ],
)
def test_pixels_are_recovered(convert):
    dataset = CustomDataset(PHOTOS, convert)
    wrapped = DataLoader(ConcatDataset([Subset(dataset, range(5)), Subset(dataset, range(5, 12))]))
    assert np.array_equal(inkfit.load_data(wrapped).train.array, PHOTOS)


def test_declared_normalization_recovers_pixels_of_low_contrast():
    photos = PHOTOS // 4 + 90
    dataset = CustomDataset(photos, v1.Compose([v1.ToTensor(), v1.Normalize(MEAN, STD)]))
    assert np.array_equal(inkfit.load_data(dataset).train.array, photos)


def test_unknown_scaling_is_reported(caplog):
    dataset = CustomDataset(PHOTOS, lambda image: (image - image.mean()) / image.std())
    assert inkfit.load_data(dataset).train.is_tabular
    assert "treated as numeric features" in caplog.text


def test_invalid_datasets_are_rejected():
    parts = [create_mnist(v1.ToTensor(), v1.Normalize(mean, 1)) for mean in (0.1, 0.2)]
    with pytest.raises(DataError, match="different Normalize"):
        inkfit.load_data(ConcatDataset(parts))
    noisy = create_mnist(v1.ToTensor(), target_transform=lambda _: random.randrange(10))
    with pytest.raises(DataError, match="different label"):
        inkfit.train(noisy, "softmax", epochs=1, device="cpu")


def test_only_deterministic_datasets_are_cached():
    plain = create_mnist(v1.Resize(28), v1.ToTensor(), NORMALIZE)
    tensors = TensorDataset(torch.tensor(DIGITS), torch.tensor(LABELS))
    for source in (plain, tensors, DataLoader(Subset(ConcatDataset([plain, plain]), [0, 30]))):
        assert inkfit.load_data(source).train.reader is None
    blurred = create_mnist(v1.GaussianBlur(3), v1.ToTensor(), NORMALIZE)
    collated = DataLoader(
        plain, 5, collate_fn=lambda items: torch.utils.data.default_collate(items)
    )
    for source in (ConcatDataset([plain, blurred]), CustomDataset(PHOTOS, np.copy), collated):
        assert inkfit.load_data(source).train.reader is not None


def assert_items_equal(split, dataset):
    images, labels = next(iter(DataLoader(dataset, len(dataset))))
    assert np.array_equal(split.tensors, images.permute(0, 2, 3, 1))
    assert np.array_equal(split.labels, labels)


@pytest.mark.parametrize(
    ("steps", "is_bulk"),
    [
        ([v1.ToTensor(), NORMALIZE], True),
        ([v1.Resize((30, 32)), v1.Pad(2), v1.ToTensor(), NORMALIZE], True),
        ([v1.Grayscale(3), v1.ToTensor(), v1.Normalize(MEAN, STD)], True),
        ([v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.3], [0.4])], True),
        ([v1.ToTensor(), v1.Pad(2), NORMALIZE], False),
    ],
)
def test_bulk_reading_gives_the_items(steps, is_bulk, monkeypatch):
    monkeypatch.setattr(torch_bulk, "_CHUNK_VALUES", 7 * 784)
    dataset = Subset(create_mnist(*steps), range(len(DIGITS) - 1, 2, -1))
    assert (torch_bulk.read_in_bulk(dataset, range(len(dataset))) is not None) == is_bulk
    assert_items_equal(inkfit.load_data(dataset).train, dataset)


def test_bulk_reading_gives_the_items_of_cifar():
    dataset = datasets.CIFAR10.__new__(datasets.CIFAR10)  # the constructor verifies checksums
    dataset.data, dataset.targets, dataset.target_transform = PHOTOS, [0, 1, 2] * 4, None
    dataset.transform = v1.Compose([v1.ToTensor(), v1.Normalize(MEAN, STD)])
    assert torch_bulk.read_in_bulk(dataset, range(12)) is not None
    assert_items_equal(inkfit.load_data(dataset).train, dataset)


def test_bulk_result_that_differs_from_the_items_is_discarded(monkeypatch):
    dataset = create_mnist(v1.ToTensor())
    monkeypatch.setattr(torch_bulk, "split_transform", lambda _: ([], [v1.ToTensor(), NORMALIZE]))
    assert_items_equal(inkfit.load_data(dataset).train, dataset)


def test_loading_is_repeatable_and_preserves_the_random_streams():
    dataset = create_mnist(v1.RandomRotation(30), v1.ToTensor(), add_global_offsets)
    fingerprints = set()
    for seed in (1, 2):
        torch.manual_seed(seed)
        random.seed(seed)
        fingerprints.add(compute_fingerprint(inkfit.load_data(dataset)))
        assert torch.rand(1) == torch.rand(1, generator=torch.Generator().manual_seed(seed))
        assert random.random() == random.Random(seed).random()
    assert len(fingerprints) == 1


@pytest.mark.parametrize(
    "steps",
    [
        [v1.ToTensor(), NORMALIZE],
        [v1.RandomRotation(20), v1.ToTensor(), NORMALIZE, v1.RandomErasing()],
        [v1.ToTensor(), add_noise, add_global_offsets],
    ],
    ids=["normalized", "rotated", "noisy"],
)
def test_custom_module_gets_the_batches_of_a_plain_loop(steps):
    loader = DataLoader(create_mnist(*steps), 8, shuffle=True)
    test_set = create_mnist(*[s for s in steps if isinstance(s, v1.ToTensor | v1.Normalize)])
    network, expected = RecordingNetwork(), RecordingNetwork()
    model = inkfit.train((loader, test_set), net=network, **PLAIN_SETTINGS)
    for seed_generator in (torch.manual_seed, random.seed, np.random.seed):
        seed_generator(3)
    for _ in range(2):
        for images, _ in loader:
            expected(images)
    assert torch.equal(torch.stack(network.batches[-6:]), torch.stack(expected.batches))

    Image.fromarray(DIGITS[0]).save("digit.png")
    probabilities = network.eval()(test_set[0][0][None]).softmax(1)
    assert model.predict("digit.png").confidence == pytest.approx(probabilities.max().item(), 1e-4)
    assert model.evaluate(test_set).accuracy == model.history[-1].eval_accuracy


def test_recipe_trains_as_without_normalize():
    settings = {"epochs": 1, "epoch_size": 64, "holdout": 0, "device": "cpu"}
    plain = inkfit.train(create_mnist(v1.ToTensor()), **settings)
    normalized = inkfit.train(create_mnist(v1.ToTensor(), NORMALIZE), **settings)
    assert normalized.history == plain.history


@pytest.mark.parametrize(
    "settings",
    [
        {"recipe": "softmax"},
        {"recipe": "quick", "keep_size": True, "outliers": 0.2, "epoch_size": 32},
        {"recipe": "mlp", "frozen": True},
    ],
)
def test_recipe_trains_on_new_draws(settings):
    """The draws after the loading pass are mirrored, which must change the loss."""
    losses = []
    for mirrors in (False, True):
        dataset = CustomDataset(DIGITS, v1.ToTensor())
        loaded = inkfit.load_data((dataset, CustomDataset(DIGITS[:4], v1.ToTensor())))
        dataset.images = DIGITS[:, :, ::-1].copy() if mirrors else DIGITS
        model = inkfit.train(loaded, epochs=1, batch_size=8, device="cpu", **settings)
        losses.append(model.history[-1].eval_loss)
    assert losses[0] != losses[1]


def test_resumed_run_continues_the_draws():
    data = (
        create_mnist(v1.RandomRotation(20), v1.ToTensor(), add_global_offsets),
        create_mnist(v1.ToTensor()),
    )
    settings = {"batch_size": 8, "device": "cpu"}
    expected = inkfit.train(data, "softmax", epochs=2, **settings)
    inkfit.train(data, "softmax", epochs=1, out="run", **settings)
    resumed = inkfit.train(data, "softmax", epochs=2, out="run", resume=True, **settings)
    assert resumed.history == expected.history


def test_digits_model_scores_torchvision_mnist():
    evaluation = inkfit.evaluate("digits", create_mnist(v1.ToTensor(), NORMALIZE))
    assert evaluation.accuracy == 1


def test_class_indices_equal_the_labels():
    rows = np.flatnonzero(np.isin(LABELS, [1, 4]))
    tensors = TensorDataset(torch.tensor(DIGITS), torch.tensor(LABELS))
    for source, names in ((create_mnist(), "0123456789"), (tensors, "01234")):
        dataset = inkfit.load_data(Subset(source, rows))
        assert dataset.classes == tuple(names)
        assert np.array_equal(dataset.train.labels, LABELS[rows])
    assert inkfit.load_data(Subset(create_mnist(), np.flatnonzero(LABELS < 2))).classes == (
        "0",
        "1",
    )
    renumbered = create_mnist(target_transform={4: 0, 1: 1}.__getitem__)
    assert inkfit.load_data(Subset(renumbered, rows)).classes == ("4", "1")


def test_old_models_class_names_and_numeric_inputs_still_match():
    dataset = inkfit.load_data(source := create_mnist(v1.ToTensor(), NORMALIZE))
    aligned = dataset.with_classes(datasets.MNIST.classes)
    assert list(aligned.classes) == datasets.MNIST.classes
    assert np.array_equal(aligned.train.labels, LABELS)
    numbers = dataset.train.preprocess(TabularTransform((1, 28, 28)))
    assert np.array_equal(numbers.array[0], source[0][0])


def test_module_on_augmented_mnist_gets_its_draws_and_frames_new_images():
    train_set = create_mnist(v1.RandomAffine(0, scale=(0.5, 0.6)), v1.ToTensor())
    network = RecordingNetwork()
    model = inkfit.train((train_set, create_mnist(v1.ToTensor())), net=network, **PLAIN_SETTINGS)
    inked_rows = network.batches[-1].view(-1, 28, 28).amax(2).gt(0).sum(1)
    assert inked_rows.max() <= 13  # framing would enlarge each digit to 20 pixels
    page = np.pad(255 - DIGITS[0], 50, constant_values=255)
    assert (model.predict(page).seen.max(axis=(1, 2)) > 0).sum() >= 18
