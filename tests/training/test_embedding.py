"""The features that training records for the report's map."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import inkfit
from inkfit.training import fit
from inkfit.training.embedding import record_embedding

IMAGES = np.random.default_rng(0).integers(0, 256, (1200, 12, 12), np.uint8)


class UnorderedNet(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.head, self.hidden, self.unused = nn.Linear(6, 2), nn.Linear(144, 6), nn.Linear(3, 3)
        self.dropout = dropout

    def forward(self, x):
        # `functional.dropout` draws random numbers in evaluation mode too.
        return self.head(functional.dropout(self.hidden(x.flatten(1)).tanh(), self.dropout))


def train_model(class_count, *arguments, **options):
    labels = np.arange(len(IMAGES)) % class_count
    data = (IMAGES[:200], labels[:200]), (IMAGES[200:], labels[200:])
    options |= {"preparation": "photo", "size": 12, "pixels": "0..1", "epochs": 1}
    return inkfit.train(data, *arguments, **options)


def test_a_custom_module_records_the_input_of_the_last_layer_that_runs():
    net = UnorderedNet(dropout=0)
    arrays = train_model(2, net=net).run.read_embedding()
    expected = net.hidden(torch.tensor(IMAGES[200:][arrays["indices"]]).flatten(1) / 255).tanh()
    assert np.bincount(arrays["indices"] % 2).tolist() == [250, 250]
    np.testing.assert_allclose(arrays["features"], expected.detach(), atol=1e-5)


def test_recording_changes_neither_the_random_state_nor_the_module(monkeypatch):
    net, states = UnorderedNet(dropout=0.5), []

    def append_state():
        layers = [(layer.training, len(layer._forward_pre_hooks)) for layer in net.modules()]
        states.append((torch.get_rng_state().tolist(), layers))

    def record_and_append_states(trainer):
        net.unused.eval()
        append_state()
        record_embedding(trainer)
        append_state()
        raise KeyboardInterrupt  # the rest of the run is irrelevant

    monkeypatch.setattr(fit, "record_embedding", record_and_append_states)
    with pytest.raises(KeyboardInterrupt):
        train_model(2, net=net)
    assert states[0] == states[1]


def test_many_classes_and_wide_features_are_bounded_and_keep_their_distances():
    arrays = train_model(100, "softmax").run.read_embedding()
    assert arrays["features"].shape == (300, 128)
    assert np.unique(arrays["indices"] % 100, return_counts=True)[1].tolist() == [10] * 30
    pixels = torch.tensor(IMAGES[200:][arrays["indices"]]).flatten(1) / 255
    ratios = torch.pdist(torch.tensor(arrays["features"])) / torch.pdist(pixels)
    assert ratios.min() > 0.8 and ratios.max() < 1.2
