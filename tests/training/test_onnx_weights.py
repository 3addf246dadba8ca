"""A model file's weights are recovered from its record of tensor names, or without one."""

from pathlib import Path

import onnx
import pytest
import torch

import inkfit
from inkfit.errors import ModelError
from inkfit.training.networks import create_network
from inkfit.training.onnx_weights import TENSOR_NAMES_KEY, OnnxWeights


def save_with_record(model, edit_record):
    """Save `model` with the result of `edit_record` as its record, or with none if it is None."""
    proto = onnx.load(model.path)
    properties = {entry.key: entry.value for entry in proto.metadata_props}
    if (record := edit_record(properties.pop(TENSOR_NAMES_KEY))) is not None:
        properties[TENSOR_NAMES_KEY] = record
    onnx.helper.set_model_props(proto, properties)
    onnx.save(proto, "edited.onnx")
    return Path("edited.onnx")


def recover_state(model, path):
    recipe = model.run.recipe
    module = create_network(recipe, (1, 28, 28), 10).module
    weights = OnnxWeights(path, has_tta=recipe.views > 1)
    weights.load_into(module)
    return module.state_dict(), weights.read_scaling().state_dict(), weights.temperature


@pytest.mark.parametrize(("recipe", "views"), [("mlp", 1), ("quick", 1), ("quick", 3)])
def test_record_needs_no_node_names_and_agrees_with_the_legacy_lookup(
    small_mnist, monkeypatch, recipe, views
):
    model = inkfit.train(small_mnist, recipe, epochs=1, epoch_size=256, views=views)
    expected = recover_state(model, save_with_record(model, lambda _: None))
    monkeypatch.delattr("inkfit.training.onnx_weights.infer_tensor_names")
    torch.testing.assert_close(recover_state(model, model.path), expected, rtol=0, atol=0)


@pytest.mark.parametrize("record", ["{", "[]", '{"unchanged": {}, "temperature": 1}'])
def test_damaged_record_raises_a_model_error(small_mnist, record):
    model = inkfit.train(small_mnist, "softmax", epochs=1)
    with pytest.raises(ModelError) as caught:
        recover_state(model, save_with_record(model, lambda _: record))
    assert caught.value.code == "training.weights_not_recoverable"


def test_packaged_digits_model_has_a_record():
    entries = onnx.load(inkfit.load("digits").path).metadata_props
    assert TENSOR_NAMES_KEY in {entry.key for entry in entries}
