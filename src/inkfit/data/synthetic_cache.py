"""Full-size sets of synthetic images, which take seconds to generate and are cached on disk."""

import hashlib
import io
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np

from inkfit.data.download import get_cache_directory
from inkfit.imaging.ops import Array
from inkfit.imaging.transforms import InkTransform
from inkfit.io import write_atomic

type Generate = Callable[[int, InkTransform, np.random.Generator], tuple[Array, Array]]

_SOURCE_PATTERNS = ("data/synthetic*.py", "imaging/*.py")  # the code that determines the images


def load_synthetic(generate: Generate, count: int, transform: InkTransform) -> tuple[Array, Array]:
    """Return the images and labels of `generate` for seed 0, whatever the cache contains."""
    path = get_cache_directory() / "synthetic" / f"{generate.__name__}-{transform.shape[0]}.npz"
    key = _compute_key(count, transform)
    with (
        suppress(OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile),
        path.open("rb") as file,
    ):
        stored = np.load(file)
        if str(stored["key"]) == key:
            return stored["images"], stored["labels"]  # reading verifies their CRC
    images, labels = generate(count, transform, np.random.default_rng(0))
    np.savez(content := io.BytesIO(), key=key, images=images, labels=labels)
    with suppress(OSError):  # the directory may be read-only or full
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomic(path, content.getvalue())
    return images, labels


def _compute_key(count: int, transform: InkTransform) -> str:
    """Hash the arguments, the source code and the library versions."""
    import onnxruntime

    versions = [library.__version__ for library in (np, cv2, onnxruntime)]
    digest = hashlib.sha256(repr((count, transform, versions)).encode())
    for pattern in _SOURCE_PATTERNS:
        for path in sorted(Path(__file__).parents[1].glob(pattern)):
            digest.update(path.read_bytes())
    return digest.hexdigest()
