"""The cache of synthetic images never changes a result."""

from unittest.mock import Mock

import numpy as np
import pytest

from inkfit.data.download import get_cache_directory
from inkfit.data.synthetic import generate_outliers
from inkfit.data.synthetic_cache import load_synthetic
from inkfit.imaging.transforms import InkTransform

TRANSFORM = InkTransform.from_size(28)


@pytest.fixture
def generate():
    return Mock(wraps=generate_outliers, __name__="generate_outliers")


def assert_loads_generated_images(generate, count=4):
    expected = generate_outliers(count, TRANSFORM, np.random.default_rng(0))
    np.testing.assert_equal(load_synthetic(generate, count, TRANSFORM), expected)


def test_images_are_generated_again_only_if_the_key_changes(generate, monkeypatch):
    assert_loads_generated_images(generate)
    assert_loads_generated_images(generate)
    assert generate.call_count == 1
    assert_loads_generated_images(generate, count=6)
    monkeypatch.setattr("cv2.__version__", "0")
    assert_loads_generated_images(generate, count=6)
    assert generate.call_count == 3


@pytest.mark.parametrize(
    "corrupt",
    [lambda _: b"", lambda data: data[:-100], lambda data: data[:2000] + b"\1\2" + data[2002:]],
    ids=["empty", "truncated", "altered"],
)
def test_a_corrupt_file_is_replaced(generate, corrupt):
    load_synthetic(generate, 4, TRANSFORM)
    (path,) = get_cache_directory().glob("synthetic/*")
    path.write_bytes(corrupt(path.read_bytes()))
    assert_loads_generated_images(generate)
    assert_loads_generated_images(generate)
    assert generate.call_count == 2


def test_an_unwritable_cache_is_skipped(generate):
    get_cache_directory().touch()
    assert_loads_generated_images(generate)
