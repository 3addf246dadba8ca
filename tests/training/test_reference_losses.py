"""Seeded losses of every training regime, which any refactoring must reproduce."""

import cv2
import numpy as np
import pytest

import inkfit

SHORT_RUN = {"epochs": 2, "precision": "fp32", "device": "cpu"}


# The loss and the eval loss of each of two short epochs.
MNIST_LOSSES = {
    ("quick", 600): [1.7671, 1.8239, 0.808, 0.7016],
    ("quick", 12_000): [1.9524, 2.2337, 1.0016, 2.0548],
    ("auto", 600): [0.2695, 0.0753, 0.0827, 0.0653],
    ("auto", 12_000): [0.3632, 0.2809, 0.4785, 0.2705],
    ("best", 12_000): [2.0606, 2.2897, 1.241, 2.3346],
}

FINE_TUNE_LOSSES = [0.2235, 0.2343, 0.2214, 0.2415]

SCRATCH_PHOTO_LOSSES = [0.8667, 1.0897, 0.2797, 1.0545]

LINEAR_PROBE_LOSSES = [0.0094, 0.6644, 0.0094, 0.6642]

TABLE_LOSSES = [0.3487, 0.1899, 0.0729, 0.1626]


def assert_losses(expected, data, recipe=None, **settings):
    history = inkfit.train(data, recipe, **SHORT_RUN, **settings).history
    losses = [loss for record in history for loss in (record.loss, record.eval_loss)]
    assert losses == pytest.approx(expected, rel=0.01, abs=1e-4)


def generate_photos(count, seed):
    """Smooth colour noise, with a weak tint for each of three classes."""
    labels = np.arange(count) % 3
    noise = np.random.default_rng(seed).integers(0, 200, (count, 6, 6, 3))
    tinted = (noise + 30 * np.eye(3)[labels, None, None]).astype(np.uint8)
    return np.stack([cv2.resize(image, (48, 48)) for image in tinted]), labels


@pytest.mark.parametrize(("recipe", "count"), MNIST_LOSSES)
def test_named_recipes_on_mnist(mnist, small_mnist, recipe, count):
    data = (mnist.train.array[:count], mnist.train.labels[:count]), small_mnist[1]
    assert_losses(MNIST_LOSSES[recipe, count], data, recipe, epoch_size=768)


def test_fine_tuning_with_a_new_class(small_mnist):
    def add_flipped_class(images, labels):
        is_four = labels == 4
        return np.where(is_four[:, None, None, None], images[:, ::-1], images), labels + 6 * is_four

    data = [add_flipped_class(images[:100], labels[:100]) for images, labels in small_mnist]
    assert_losses(FINE_TUNE_LOSSES, data, start_from="digits", epoch_size=384)


def test_photos_from_scratch():
    data = generate_photos(60, seed=0), generate_photos(30, seed=1)
    assert_losses(SCRATCH_PHOTO_LOSSES, data, "quick", network="convnet", epoch_size=384)


def test_linear_probe_on_the_backbone(backbone):
    data = generate_photos(18, seed=0), generate_photos(9, seed=1)
    settings = {"network": "dinov2", "backbone": backbone, "size": 112, "epoch_size": 384}
    assert_losses(LINEAR_PROBE_LOSSES, data, **settings)


def test_table_of_features():
    features = np.random.default_rng(0).normal(size=(400, 6)).astype(np.float32)
    assert_losses(TABLE_LOSSES, (features, (features[:, 0] * features[:, 1] > 0).astype(int)))
