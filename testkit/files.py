"""Encoding and writing files, and locating the public data sets."""

import io
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

ROOT = Path(__file__).parents[1]
# Resolved at import, because each test changes the working directory.
_PUBLIC_DATA_DIRECTORY = (
    os.environ.get("INKFIT_TEST_DATA") and Path(os.environ["INKFIT_TEST_DATA"]).resolve()
)


def encode_image(image, image_format="PNG", **options):
    if isinstance(image, np.ndarray):
        image = Image.fromarray(image)
    file = io.BytesIO()
    image.save(file, image_format, **options)
    return file.getvalue()


def write_file(path, content):
    """Write bytes, or an image as PNG, creating parent directories."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else encode_image(content))
    return path


def require_public_data(name):
    """Return the path of an external data set, or skip the test if it is missing."""
    if not _PUBLIC_DATA_DIRECTORY or not (_PUBLIC_DATA_DIRECTORY / name).exists():
        pytest.skip(f"needs {name} in the directory INKFIT_TEST_DATA")
    return _PUBLIC_DATA_DIRECTORY / name
