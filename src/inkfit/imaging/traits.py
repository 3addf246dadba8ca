"""Traits: the size, position and colour that framing a symbol discards, as one row of bytes.

Inside inkfit they are an (N, TRAIT_BYTES) array beside the images. The model file's `prepared`
output, `Model.module` and stored checksums have them packed, as constant channels after the image.
"""

import numpy as np

from inkfit.imaging.ops import Array

# Each trait's measures, as indices into the row: size relative to the image and (for tight crops)
# in pixels; and the ink's and the paper's RGB.
MEASURES = {
    "size": ((0,), (1,)),
    "position": ((2, 3),),
    "colour": ((4, 5, 6), (7, 8, 9)),
}
TRAIT_BYTES = 10


def pack_traits(images: Array, traits: Array) -> Array:
    """Convert (..., H, W, 1) images and their traits to (..., H, W, 1 + TRAIT_BYTES)."""
    channels = np.broadcast_to(traits[..., None, None, :], (*images.shape[:-1], TRAIT_BYTES))
    return np.concatenate([images, channels], axis=-1)


def unpack_traits(packed: Array) -> tuple[Array, Array]:
    """The inverse of `pack_traits`."""
    return packed[..., :1], packed[..., 0, 0, 1:]
