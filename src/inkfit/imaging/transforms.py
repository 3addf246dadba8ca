"""Transforms from one input to the array that a network takes. A model file records its transform.

`TabularTransform` validates rows of numbers. `ResizeTransform` and `InkTransform` run the ONNX
graph that the model file embeds, so training and prediction preprocess images identically.
"""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from inkfit.errors import ImageError
from inkfit.i18n import Message
from inkfit.imaging.decode import ImageLike, decode_image
from inkfit.imaging.ops import Array, as_array
from inkfit.imaging.parallel import create_session, map_parallel
from inkfit.imaging.traits import TRAIT_BYTES, pack_traits, unpack_traits

if TYPE_CHECKING:
    from inkfit.imaging.onnx_builder import Value
    from inkfit.imaging.onnx_preprocess import Frame

MIN_CONTRAST = 4  # grey levels, in an image that is not blank
DYNAMIC_IMAGE_SHAPE = ("batch", "channels", "height", "width")

_IDENTITY_SAMPLE_SIZE = 200
_BATCH_SIZE, _INK_BATCH_SIZE = 32, 16


@dataclass(frozen=True)
class Transform(ABC):
    """A callable that converts one input to an array of `shape`."""

    shape: tuple[int, ...]  # (height, width, channels), or the shape of a row of features
    has_traits: bool = field(default=False, kw_only=True)  # only framed ink can have them

    dtype: ClassVar[type[np.generic]] = np.uint8
    takes_images: ClassVar[bool] = True
    max_blank_fraction: ClassVar[float] = 0.1  # of a class; more blank images are not accidental

    @abstractmethod
    def __call__(self, image: ImageLike) -> Array: ...

    @abstractmethod
    def load_pixels(self, image: ImageLike) -> Array:
        """Decode one input for the model file, but with channels last."""

    @abstractmethod
    def build_graph(self, inputs: "Value") -> "Value":
        """Add the ONNX nodes that convert the model file's inputs to the network's."""

    @property
    @abstractmethod
    def description(self) -> Message: ...

    def __str__(self) -> str:
        return self.description

    def is_blank(self, prepared: Array) -> bool:
        """Whether a prepared image is uniform."""
        return self.takes_images and int(np.ptp(prepared, axis=(0, 1)).max()) < MIN_CONTRAST

    def find_blank_classes(self, prepared: Array, labels: Array) -> Array:
        """Which classes have uniform images as valid examples, such as colour swatches: bool."""
        counts = np.bincount(labels)
        if not self.takes_images:
            return np.zeros(len(counts), bool)
        blank_counts = np.bincount(labels, np.ptp(prepared, axis=(1, 2)).max(1) < MIN_CONTRAST)
        # One blank image among others is an accident even in a small class.
        is_repeated = blank_counts >= np.minimum(counts, 2)
        is_blank_class: Array = is_repeated & (blank_counts > self.max_blank_fraction * counts)
        return is_blank_class

    @abstractmethod
    def to_metadata(self) -> dict[str, Any]: ...

    @classmethod
    @abstractmethod
    def from_metadata(cls, metadata: dict[str, Any]) -> Self:
        """The inverse of `to_metadata`. Invalid values raise ValueError."""

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one network input, with channels first."""
        return (self.shape[2], *self.shape[:2])

    def to_channels_first(self, prepared: Array) -> Array:
        """A view of prepared images, (N, *shape), as (N, *input_shape)."""
        return prepared.transpose(0, 3, 1, 2)

    @property
    def packed_shape(self) -> tuple[int, ...]:
        """`input_shape` with any traits packed in, as in the model file's `prepared` output."""
        return (1 + TRAIT_BYTES, *self.shape[:2]) if self.has_traits else self.input_shape

    def unpack(self, packed: Array) -> tuple[Array, Array | None]:
        """Separate the graph's channels-last output into images and their traits, if any."""
        return unpack_traits(packed) if self.has_traits else (packed, None)

    def extract(self, image: ImageLike) -> tuple[Array, Array | None]:
        """Transform one input, and also return its traits, if any."""
        return self(image), None

    def matches_shape(self, images: Array) -> bool:
        """Whether a batch has this transform's shape and dtype, and so needs no decoding."""
        return images.shape[1:] == self.shape and images.dtype == self.dtype

    @abstractmethod
    def extract_batch(self, images: Array) -> tuple[Array, Array | None]:
        """`extract` for a batch. A batch that needs no change is not copied."""


@dataclass(frozen=True)
class TabularTransform(Transform):
    """Passes numeric features through as float32."""

    dtype = np.float32
    takes_images = False

    def __call__(self, image: ImageLike) -> Array:
        row = as_array(image)
        if row.dtype.kind not in "biuf":
            type_name = type(image).__name__
            raise ImageError("imaging.invalid_row_type", expected=self.shape, type=type_name)
        if row.shape != self.shape:
            raise ImageError("imaging.invalid_row_shape", expected=self.shape, shape=row.shape)
        if not np.isfinite(row).all():
            raise ImageError("imaging.non_finite_row")
        return row.astype(np.float32)

    @property
    def description(self) -> Message:
        return Message("imaging.tabular_transform", shape=self.shape)

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.shape

    def to_channels_first(self, prepared: Array) -> Array:
        return prepared

    def load_pixels(self, image: ImageLike) -> Array:
        return self(image)

    def build_graph(self, inputs: "Value") -> "Value":
        return inputs

    def extract_batch(self, images: Array) -> tuple[Array, Array | None]:
        return images if self.matches_shape(images) else np.stack(list(map(self, images))), None

    def to_metadata(self) -> dict[str, Any]:
        return {"method": "numbers", "shape": self.shape}

    @classmethod
    def from_metadata(cls, metadata: dict[str, Any]) -> Self:
        return cls(tuple(map(int, metadata["shape"])))


class OnnxTransform(Transform):
    """An image transform that is implemented by running `build_graph` in ONNX Runtime."""

    @property
    @abstractmethod
    def max_side(self) -> int:
        """Larger images are decoded at this longer side, since more detail has no effect."""

    def load_pixels(self, image: ImageLike) -> Array:
        return np.atleast_3d(decode_image(image, self.max_side).pixels)

    def __call__(self, image: ImageLike) -> Array:
        return self.extract(image)[0]

    def extract(self, image: ImageLike) -> tuple[Array, Array | None]:
        return self.unpack(self._run_preprocessing(self.load_pixels(image)[None])[0])

    def extract_batch(self, images: Array) -> tuple[Array, Array | None]:
        if self.is_identity_on(images):
            return images, None
        prepared = np.empty((len(images), *self.shape), self.dtype)
        traits = np.empty((len(images), TRAIT_BYTES), np.uint8) if self.has_traits else None

        def transform_chunk(start: int) -> None:
            rows = slice(start, start + _BATCH_SIZE)
            chunk = np.stack(list(map(self.load_pixels, images[rows])))
            prepared[rows], chunk_traits = self.unpack(self._run_preprocessing(chunk))
            if traits is not None and chunk_traits is not None:
                traits[rows] = chunk_traits

        for _ in map_parallel(transform_chunk, range(0, len(images), _BATCH_SIZE)):
            pass
        return prepared, traits

    def is_identity_on(self, images: Array) -> bool:
        """Whether the graph leaves at least 98% of a sample of `images` unchanged."""
        if self.has_traits or not self.matches_shape(images):
            return False
        # Also test the image with the lightest corners: the sample may miss a few on white paper.
        corners = images[:, [0, 0, -1, -1], [0, -1, 0, -1], 0].sum(axis=1)
        lightest, sample = (
            images[[corners.argmax()]],
            images[:: max(1, len(images) // _IDENTITY_SAMPLE_SIZE)],
        )
        return all(self.find_unchanged(chunk).mean() >= 0.98 for chunk in (lightest, sample))

    def find_unchanged(self, images: Array) -> Array:
        """Which images of `shape` pass through the graph unchanged: bool (N,)."""
        is_unchanged: Array = (self._run_preprocessing(images) == images).all(axis=(1, 2, 3))
        return is_unchanged

    def _run_preprocessing(self, pixels: Array) -> Array:
        return self.run(type(self).build_graph, pixels).transpose(0, 2, 3, 1)

    def run(self, method: Callable[[Self, "Value"], "Value"], images: Array) -> Array:
        """Run the graph that `method` builds on `images`, (N, H, W, C). The result is uint8."""
        inputs = {"input": self.to_channels_first(images).astype(np.float32, "C")}
        result: Array = _compile_method(method, self).run(None, inputs)[0]
        return result


@lru_cache(maxsize=16)
def _compile_method(method: Callable[[Any, "Value"], "Value"], transform: OnnxTransform) -> Any:
    from inkfit.imaging.onnx_builder import BYTE, build_model, op

    def build_uint8_outputs(images: "Value") -> list["Value"]:
        return [op.Cast(method(transform, images), to=BYTE)]

    model = build_model(build_uint8_outputs, DYNAMIC_IMAGE_SHAPE, {"result": (BYTE, None)})
    return create_session(model.SerializeToString())


@dataclass(frozen=True)
class InkTransform(OnnxTransform):
    """Finds the symbol in an image and frames it. The fields are those of `Frame`."""

    box: int
    stroke: float
    stretch: float

    max_blank_fraction: ClassVar[float] = 0.9  # a collection sheet may have many empty cells

    @classmethod
    def from_size(cls, size: int, traits: bool = False) -> Self:
        """Size 28 gives MNIST's frame. Other sizes have smaller margins and widen narrow ink."""
        box, stretch = (20, 0.0) if size == 28 else (round(0.84 * size), 0.3)
        return cls((size, size, 1), box, round(1.35 + box / 36, 1), stretch, has_traits=traits)

    @property
    def max_side(self) -> int:
        return 1000  # a quarter of a 12-megapixel photo, which a JPEG decodes to directly

    def build_graph(self, inputs: "Value") -> "Value":
        from inkfit.imaging.onnx_preprocess import build_symbol_graph

        return build_symbol_graph(inputs, self._get_frame(), self.has_traits)

    def frame_batch(self, inks: Array) -> Array:
        """Frame segmented ink, uint8 (N, H, W) on black, as (N, size, size, 1)."""
        batches = [
            inks[start : start + _INK_BATCH_SIZE, ..., None]
            for start in range(0, len(inks), _INK_BATCH_SIZE)
        ]
        frames = map_parallel(partial(self.run, InkTransform._build_framing_graph), batches)
        return np.concatenate(list(frames)).transpose(0, 2, 3, 1)

    def find_unchanged(self, images: Array) -> Array:
        # Run only the graph's `is_framed` test, which avoids loading the finder.
        return self.run(InkTransform._build_is_framed_graph, images).astype(bool)

    def _build_framing_graph(self, inks: "Value") -> "Value":
        from inkfit.imaging.onnx_builder import op
        from inkfit.imaging.onnx_preprocess import frame_ink

        return frame_ink(inks / 255, op.Identity(np.ones((1, 2, 1, 1))), self._get_frame())

    def _build_is_framed_graph(self, images: "Value") -> "Value":
        from inkfit.imaging.onnx_preprocess import is_framed

        return is_framed(images, self._get_frame())

    def _get_frame(self) -> "Frame":
        from inkfit.imaging.onnx_preprocess import Frame

        return Frame(self.shape[0], self.box, self.stroke, self.stretch)

    @property
    def description(self) -> Message:
        return Message("imaging.ink_transform", width=self.shape[1], height=self.shape[0])

    def to_metadata(self) -> dict[str, Any]:
        frame = {"box": self.box, "stroke": self.stroke, "stretch": self.stretch}
        return {"method": "ink", "shape": (*self.shape[:2], self.packed_shape[0]), **frame}

    @classmethod
    def from_metadata(cls, metadata: dict[str, Any]) -> Self:
        height, width, channels = map(int, metadata["shape"])
        box, stroke, stretch = (
            int(metadata["box"]),
            float(metadata["stroke"]),
            float(metadata["stretch"]),
        )
        is_valid = 0 < stroke <= box <= height == width <= 512 and 0 <= stretch <= 1
        if not is_valid or channels not in (1, 1 + TRAIT_BYTES):
            raise ValueError(metadata)
        return cls((height, width, 1), box, stroke, stretch, has_traits=channels > 1)


@dataclass(frozen=True)
class ResizeTransform(OnnxTransform):
    """Resizes the whole image, and converts it to grey or RGB."""

    inverts: bool = False  # dark on light becomes light on dark, as in MNIST

    @property
    def max_side(self) -> int:
        return 8 * max(self.shape)

    def build_graph(self, inputs: "Value") -> "Value":
        from inkfit.imaging.onnx_preprocess import build_resize_graph

        return build_resize_graph(inputs, self.input_shape, self.inverts)

    @property
    def description(self) -> Message:
        height, width, channels = self.shape
        code = "imaging.color_transform" if channels == 3 else "imaging.grey_transform"
        return Message(code, width=width, height=height)

    def to_metadata(self) -> dict[str, Any]:
        return {"method": "invert" if self.inverts else "resize", "shape": self.shape}

    @classmethod
    def from_metadata(cls, metadata: dict[str, Any]) -> Self:
        height, width, channels = map(int, metadata["shape"])
        if channels not in (1, 3):
            raise ValueError(metadata)
        return cls((height, width, channels), metadata["method"] == "invert")


# The `method` in a model file's metadata, and the class that implements it.
TRANSFORMS_BY_METHOD: dict[str, type[Transform]] = {
    "ink": InkTransform,
    "resize": ResizeTransform,
    "invert": ResizeTransform,
    "numbers": TabularTransform,
}


def compute_checksums(images: Array, traits: Array | None = None) -> Array:
    """Return a uint64 for each preprocessed image, which identifies it across data sets."""
    rows = images if traits is None else map(pack_traits, images, traits)
    buffers = map(np.ndarray.tobytes, rows)
    return np.fromiter((zlib.crc32(row) << 32 | zlib.adler32(row) for row in buffers), np.uint64)
