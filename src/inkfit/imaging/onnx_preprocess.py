"""The preprocessing graphs that model files embed: resizing, and finding and framing a symbol.

Images are (N, C, H, W). A position or a length is a (y, x) pair of shape (N, 2, 1, 1), and a
scalar per image is (N, 1, 1, 1), so both broadcast against images.
"""

from typing import NamedTuple

import numpy as np

from inkfit.imaging.components import FINDER_FILE, FINDER_STRIDE
from inkfit.imaging.onnx_builder import (
    BOOL,
    FLOAT,
    INT,
    Value,
    build_batch_loop,
    build_if,
    build_loop,
    inline_model,
    op,
)

_LUMA_WEIGHTS = np.reshape([0.299, 0.587, 0.114], (3, 1, 1))
_GRADIENT_KERNELS = np.array([[[[1, -1], [0, 0]]], [[[1, 0], [-1, 0]]]], np.float32)
_MAX_COORDINATE = 4096  # larger than any measured image, and still exact in float32
_SUPERSAMPLING = 3  # strokes are dilated at this multiple of the output size
_SIZE_STEPS_PER_OCTAVE = 28  # of a size trait, which is one byte on a log scale

# The finder's longer input side for a small image or a zoomed crop, for a large image, and for a
# large image in which the first pass detected nothing.
_ZOOM_SIDE, _OVERVIEW_SIDE, _SEARCH_SIDE = 64.0, 96.0, 256.0
_LARGE_IMAGE_SIDE = 200
_MIN_SYMBOL_SIDE = 32  # pixels; the finder zooms in on a smaller symbol
_ZOOM_WINDOW = 1.7  # times the symbol's size, which shows whether a rule continues past it
_MAX_FINDER_PASSES = 4
_MIN_INK_PIXELS = 4  # fewer are a speck

_MIN_RECTANGLE_CONTRAST = 24  # grey levels
_MIN_ENCLOSED_FRACTION = 0.75  # of the bounding box; it admits a tilt of about 9 degrees
# A rectangle that spans more of the image is a cropped form box. Such crops come from scans and
# photos and are hollow, so the limit is higher on a noise-free background and for a dark fill.
_MAX_SPAN, _MAX_RENDERED_SPAN, _MAX_FILLED_SPAN = 0.77, 0.86, 0.93


class Frame(NamedTuple):
    """The standard format of a symbol: light on black, scaled to a box and centred by mass."""

    size: int
    box: int  # the symbol's longer side
    stroke: float  # thinner strokes are dilated to this width
    stretch: float  # 0 keeps the aspect ratio, and 1 would make the symbol square


# Whole images


def build_resize_graph(images: Value, shape: tuple[int, ...], inverts: bool) -> Value:
    """Resize `images` to (N, *shape), channels first. Those of that size are not resampled."""
    channels, height, width = shape
    image_size, size = get_image_size(images), op.Identity([float(height), float(width)])
    has_size = op.Abs(image_size - np.reshape([height, width], (2, 1, 1))).max(1) < 0.5
    resized = build_if(
        has_size,
        lambda: images,
        lambda: op.Round(resample_window(images, 0 * image_size, image_size, size, pad_edge=True)),
        FLOAT,
    )
    resized = convert_to_grey(resized) if channels == 1 else op.Expand(resized, [1, 3, 1, 1])
    if not inverts:
        return resized
    return op.Where(_is_dark_on_light(resized, height, width), 255 - resized, resized)


def convert_to_grey(images: Value) -> Value:
    """Convert (N, 1 or 3, H, W) to (N, 1, H, W)."""
    is_grey = op.Shape(images, start=1, end=2).float() < 2
    return build_if(
        is_grey, lambda: images, lambda: op.Round((images * _LUMA_WEIGHTS).sum(1)), FLOAT
    )


def _is_dark_on_light(images: Value, height: int, width: int) -> Value:
    """Bool (N, 1, 1, 1). The background covers most of an image and most of its border."""
    is_border = np.ones((height, width), bool)
    is_border[1:-1, 1:-1] = False
    grey = images.mean(1)
    flat = op.Reshape(grey, [-1, 1, 1, height * width])
    border = op.Gather(flat, np.flatnonzero(is_border), axis=3)
    max_plus_min = grey.max(2, 3) + op.ReduceMin(grey, axes=[2, 3])
    is_light = grey.mean(2, 3) + border.mean(3) > max_plus_min
    # A light object may cover most of a black background, as in Fashion-MNIST.
    is_on_black = ((border < 1).float().mean(3) > 0.1) & ((border > 249).float().mean(3) < 0.25)
    return is_light & ~is_on_black


# Finding the symbol


def build_symbol_graph(images: Value, frame: Frame, with_traits: bool) -> Value:
    """Frame the symbol of each image, (N, 1 or 3, H, W) in 0..255. A blank image gives zeros."""
    batch_size = op.Shape(images, end=1)
    if with_traits:
        return build_batch_loop(
            lambda index: _extract_symbol(op.Gather(images, index), frame, True), batch_size
        )
    has_frame_size = op.Abs(get_image_size(images) - frame.size).max(1) < 0.5
    are_framed = build_if(
        has_frame_size,
        lambda: is_framed(convert_to_grey(images), frame),
        lambda: op.Expand(False, batch_size),
        BOOL,
    )

    def preprocess_image(index: Value) -> Value:
        image = op.Gather(images, index)
        return build_if(
            op.Gather(are_framed, index),
            lambda: convert_to_grey(image),
            lambda: _extract_symbol(image, frame, False),
            FLOAT,
        )

    are_all_framed = (~are_framed).float().sum(0) < 1
    return build_if(
        are_all_framed,
        lambda: convert_to_grey(images),
        lambda: build_batch_loop(preprocess_image, batch_size),
        FLOAT,
    )


def _extract_symbol(image: Value, frame: Frame, with_traits: bool) -> Value:
    """Run the finder on one image, zooming in until the symbol is large enough, and frame it."""
    image_size = get_image_size(image)
    is_large = image_size.max(1) > _LARGE_IMAGE_SIDE

    def run_pass(
        iteration: Value, start: Value, length: Value, side: Value, *_: Value
    ) -> list[Value]:
        size = FINDER_STRIDE * op.Max(op.Round(length / length.max(1) * side / FINDER_STRIDE), 1.0)
        view = resample_window(image, start, length, op.Reshape(size, [2]), pad_edge=True)
        view = op.Expand(view, [1, 3, 1, 1])
        (ink,) = inline_model(FINDER_FILE.read_bytes(), view)
        is_rectangle, rectangle = restore_rectangle(view, ink)
        # A large image is searched first, since its box may contain writing too small to see yet.
        may_search = is_large & (iteration.float() < 1)
        ink *= (~is_rectangle).float()
        ink += (is_rectangle & ~may_search).float() * rectangle
        ink, ink_start, ink_length = _isolate_main_symbol(ink)
        pixel_size = length / size  # of `view`, in the pixels of `image`
        center = start + (ink_start + ink_length / 2) * pixel_size
        extent = (ink_length * pixel_size).max(1)

        has_ink = ink.max(2, 3) > 0.5
        is_small = ink_length.max(1) < op.Min(
            _MIN_SYMBOL_SIDE * pixel_size.max(1), float(_MIN_SYMBOL_SIDE)
        )
        should_search = ~has_ink & may_search
        zoom_length = op.Min(op.Max(_ZOOM_WINDOW * extent + 4 * pixel_size, 24.0), image_size)
        should_continue = should_search | (
            has_ink & is_small & (zoom_length.max(1) < 0.85 * length.max(1))
        )
        next_length = op.Where(should_search, image_size, zoom_length)
        next_start = op.Min(op.Relu(center - next_length / 2), image_size - next_length)
        next_side = op.Where(should_search, _SEARCH_SIDE, _ZOOM_SIDE)
        traits = extent  # a placeholder, because the loop state has a fixed length
        if with_traits:
            traits = _compute_traits(view, ink, center / image_size, extent, image_size)
        next_state = [next_start, next_length, next_side, ink, pixel_size, traits]
        return [op.Squeeze(should_continue), *next_state]

    window = [0 * image_size, image_size, op.Where(is_large, _OVERVIEW_SIDE, _ZOOM_SIDE)]
    placeholders = [image_size] * 3  # for the outputs, which `run_pass` does not read
    *_, ink, pixel_size, traits = build_loop(run_pass, window + placeholders, _MAX_FINDER_PASSES)
    symbol = frame_ink(ink, pixel_size, frame)
    if not with_traits:
        return symbol
    channels = op.Expand(traits * (ink.max(2, 3) > 0.5).float(), [1, 1, frame.size, frame.size])
    return op.Concat(symbol, channels, axis=1)


def _isolate_main_symbol(ink: Value) -> tuple[Value, Value, Value]:
    """Erase the ink that is far from the densest region. Also return its box's start and length."""
    coordinates, mask = get_pixel_centers(ink), (ink > 0.5).float()
    coarse = op.AveragePool(mask, kernel_shape=[4, 4], strides=[4, 4])
    density = op.AveragePool(coarse, kernel_shape=[5, 5], pads=[2] * 4, count_include_pad=1)
    is_dense = op.Resize(
        (density > 0.3 * density.max(2, 3)).float(), np.empty(0), [1.0, 1.0, 4.0, 4.0]
    )
    start, length = compute_bounding_box(mask * is_dense, coordinates)
    for _ in range(2):  # grow the box to include nearby parts, such as the dots of ÷
        margin = length.max(1) / 2
        neighborhood = build_box_mask(start - margin, length + 2 * margin, coordinates)
        start, length = compute_bounding_box(mask * neighborhood, coordinates)
    symbol_mask = build_box_mask(start - 1, length + 2, coordinates)
    symbol_mask *= (mask.sum(2, 3) > _MIN_INK_PIXELS - 0.5).float()
    return symbol_mask * op.Relu(ink - 0.1) / 0.9, start, length


def _compute_traits(
    view: Value, ink: Value, position: Value, extent: Value, image_size: Value
) -> Value:
    """The bytes that `traits.MEASURES` describes, (1, TRAIT_BYTES, 1, 1)."""
    relative_size = extent / image_size.max(1)
    # A large image may have been decoded at reduced size, so its side is capped at 500 pixels.
    sizes = op.Concat(512 * relative_size, relative_size * op.Min(image_size.max(1), 500.0), axis=1)
    ink_color, paper_color = (
        (view * mask).sum(2, 3) / (mask.sum(2, 3) + 1e-6)
        for mask in ((ink > 0.8 * ink.max(2, 3)).float(), (ink < 0.01).float())
    )
    log_sizes = _SIZE_STEPS_PER_OCTAVE / np.log(2) * op.Log(sizes)
    xy = 255 * op.Gather(position, [1, 0], axis=1)
    return op.Round(op.Clip(op.Concat(log_sizes, xy, ink_color, paper_color, axis=1), 0.0, 255.0))


def restore_rectangle(view: Value, ink: Value) -> tuple[Value, Value]:
    """Whether the finder's `ink` misses a rectangle in `view`, and that rectangle's own ink.

    `view` is (1, 3, H, W) in 0..255, and both ink maps are (1, 1, H, W) in 0..1.
    """
    size, coordinates = get_image_size(view), get_pixel_centers(view)
    # Interpolating each row between its end pixels follows uneven lighting.
    left, right = (op.Gather(view, [column], axis=3) for column in (0, -1))
    difference = view - left - (right - left) * (coordinates[1] / op.Gather(size, [1], axis=1))
    contrast = op.Abs(difference).max(1)
    peak = contrast.max(2, 3)
    rectangle = op.Clip((contrast / (peak + 1e-3) - 0.15) / 0.3, 0.0, 1.0)
    mask = (rectangle > 0.5).float()
    start, length = compute_bounding_box(mask, coordinates)
    interior = build_box_mask(start + 0.2 * length, 0.6 * length, coordinates)
    interior_fill = (mask * interior).sum(2, 3) / (interior.sum(2, 3) + 1e-6)

    is_rendered = op.Abs(left - left.mean(2)).max(1, 2) < 1
    is_filled, is_dark = interior_fill > 0.99, difference.sum(1, 2, 3) < 0
    max_span = op.Where(is_rendered, _MAX_RENDERED_SPAN, _MAX_SPAN)
    max_span = op.Where(is_filled & is_dark, _MAX_FILLED_SPAN, max_span)
    is_within_span = op.ReduceMin(length / size, axes=[1]) < max_span
    # In a photo, a light filled rectangle is a sheet of paper on a desk.
    is_uniform = (interior_fill < 0.01) | (is_filled & (is_rendered | is_dark))
    # Grid lines and a cropped cell's walls reach the image border.
    has_margin = op.ReduceMin(op.Min(start, size - start - length), axes=[1]) > 0.5
    is_candidate = (peak > _MIN_RECTANGLE_CONTRAST) & is_uniform & has_margin & is_within_span

    def verify_candidate() -> Value:
        area, finder_mask = _count_enclosed_pixels(mask), (ink > 0.5).float()
        is_closed = area > _MIN_ENCLOSED_FRACTION * op.ReduceProd(length, axes=[1])
        is_missed = _count_enclosed_pixels(finder_mask) < 0.75 * area
        # The finder may also invert the polarity, and mark the margin around a large fill.
        is_missed |= is_filled & is_rendered & ((finder_mask * mask).sum(2, 3) < area / 2)
        # Writing inside a box takes priority. On a flat fill, the finder's ink is spurious.
        is_flat_fill = ((peak - contrast) * interior).max(2, 3) < 2
        has_writing = ((finder_mask * interior).sum(2, 3) > 0) & ~is_flat_fill
        return is_closed & is_missed & ~has_writing

    return build_if(is_candidate, verify_candidate, lambda: is_candidate, BOOL), rectangle


def _count_enclosed_pixels(mask: Value) -> Value:
    """The number of pixels that have `mask` on all four sides, their own position included."""
    sums = (op.CumSum(mask, axis, reverse=reverse) for axis in (2, 3) for reverse in (0, 1))
    return op.Sign(op.Min(*sums)).sum(2, 3)


# Framing


def frame_ink(ink: Value, pixel_size: Value, frame: Frame) -> Value:
    """Frame `ink`, (N, 1, H, W) in 0..1, with output in 0..255. Its pixels may not be square."""
    start, length = compute_bounding_box((ink > 0.3).float(), get_pixel_centers(ink))
    true_length = length * pixel_size
    aspect = true_length / true_length.max(1)
    if frame.stretch:
        # A narrow symbol is widened to preserve its detail, unless it is a single bar.
        length_in_strokes = true_length / (_estimate_stroke_width(ink) * pixel_size.mean(1) + 1e-3)
        aspect *= op.Max(op.Min(op.Pow(aspect, -frame.stretch), length_in_strokes / 2.5), 1.0)
    max_radius = int(frame.stroke * _SUPERSAMPLING / 2)
    side = frame.box * _SUPERSAMPLING + 2 * max_radius
    symbol_length = aspect * (frame.box * _SUPERSAMPLING)
    window = length * side / symbol_length
    canvas = resample_window(ink, start + (length - window) / 2, window, _build_square_size(side))
    canvas = _normalize_intensity(canvas)
    canvas, radius = _dilate_strokes(canvas, frame.stroke * _SUPERSAMPLING, max_radius)
    return op.Round(255 * _center_by_mass(canvas, side, symbol_length + 2 * radius, frame))


def is_framed(images: Value, frame: Frame) -> Value:
    """Which grey images of the frame's size are already framed, as MNIST's are: bool (N,)."""
    size = frame.size
    profiles = op.Concat(
        op.Reshape(images.max(3), [-1, 1, size]), op.Reshape(images.max(2), [-1, 1, size]), axis=1
    )
    first, last = (
        op.ArgMax(op.Sign(profiles), axis=2, keepdims=0, select_last_index=is_last).float()
        for is_last in (0, 1)
    )  # (N, 2), as are the conditions below
    offsets = np.indices((size, size), np.float32).reshape(2, -1).T - size / 2
    flat = op.Flatten(images)
    is_centered = op.Abs(flat @ offsets) < 1.6 * flat.sum(1)
    touches_border = first * (size - 1 - last) < 1  # which limits the centring shift
    fills_box = op.Abs((last - first).max(1) - (frame.box - 2)) < 2.5
    is_match = fills_box & (is_centered | touches_border) & (flat.max(1) > 150)
    return op.ReduceMin(is_match.float(), axes=[1], keepdims=0) > 0


def _normalize_intensity(ink: Value) -> Value:
    """Scale the mean stroke intensity to 1, so that pen pressure has no effect."""
    is_stroke = (ink > ink.max(2, 3) / 4).float()
    return op.Min(ink * is_stroke.sum(2, 3) / ((ink * is_stroke).sum(2, 3) + 1e-6), 1.0)


def _estimate_stroke_width(ink: Value) -> Value:
    """The graph version of `components.estimate_stroke_width`."""
    perimeter = op.Abs(op.Conv(ink, _GRADIENT_KERNELS, pads=[1, 1, 1, 1])).sum(1, 2, 3)
    return 8 / np.pi * ink.sum(2, 3) / (perimeter + 1e-6)


def _dilate_strokes(ink: Value, min_width: float, max_radius: int) -> tuple[Value, Value]:
    """Dilate `ink` until its strokes are `min_width` wide. Also return the dilation radius."""
    radius = op.Clip(
        op.Round((min_width - _estimate_stroke_width(ink)) / 2), 0.0, float(max_radius)
    )
    for step in range(max_radius):  # alternating cross and square kernels approximate a disc
        along_x = op.MaxPool(ink, kernel_shape=[1, 3], pads=[0, 1, 0, 1])
        along_y = op.MaxPool(along_x if step % 2 else ink, kernel_shape=[3, 1], pads=[1, 0, 1, 0])
        ink += op.Clip(radius - step, 0.0, 1.0) * (op.Max(along_x, along_y) - ink)
    return ink, radius


def _center_by_mass(canvas: Value, side: int, length: Value, frame: Frame) -> Value:
    """Downscale the symbol in the middle of `canvas` to the box, and shift it by whole pixels."""
    scale, start = length.max(1) / frame.box, (side - length) / 2
    centroid = (compute_centroid(canvas, get_pixel_centers(canvas)) - start) / scale
    max_margin = op.Floor(frame.size + 0.01 - length / scale)
    margin = op.Min(op.Relu(op.Round(frame.size / 2 + 0.5 - centroid)), max_margin)
    window = frame.size * op.Concat(scale, scale, axis=1)
    framed = resample_window(canvas, start - margin * scale, window, _build_square_size(frame.size))
    return framed * build_box_mask(
        margin, op.Ceil(length / scale - 0.01), get_pixel_centers(framed)
    )


# Geometry and resampling


def get_image_size(images: Value) -> Value:
    return op.Reshape(op.Shape(images, start=2).float(), [1, 2, 1, 1])


def get_pixel_centers(images: Value) -> tuple[Value, Value]:
    """The y of each row's centre, (H, 1), and the x of each column's, (W,)."""
    y, x = (_build_centers(op.Shape(images, start=axis, end=axis + 1)) for axis in (2, 3))
    return op.Unsqueeze(y, [1]), x


def compute_bounding_box(mask: Value, coordinates: tuple[Value, Value]) -> tuple[Value, Value]:
    """The start and the length of the bounding box of the ones in `mask`, (N, 1, H, W)."""
    rows, columns = mask.max(3), mask.max(2)
    y, x = coordinates
    last = op.Concat((rows * y).max(2), (columns * x).max(3), axis=1)
    mirrored_first = op.Concat(
        (rows * (_MAX_COORDINATE - y)).max(2), (columns * (_MAX_COORDINATE - x)).max(3), axis=1
    )
    start = op.Min(_MAX_COORDINATE - 0.5 - mirrored_first, last)
    return start, last + 0.5 - start


def build_box_mask(start: Value, length: Value, coordinates: tuple[Value, Value]) -> Value:
    """1 inside the box, and 0 outside."""
    center, half_length = start + length / 2, length / 2
    rows, columns = (
        (op.Abs(centers - _select_axis(center, axis)) < _select_axis(half_length, axis)).float()
        for axis, centers in enumerate(coordinates)
    )
    return rows * columns


def compute_centroid(images: Value, coordinates: tuple[Value, Value]) -> Value:
    rows, columns = images.sum(3), images.sum(2)
    moments = op.Concat((rows * coordinates[0]).sum(2), (columns * coordinates[1]).sum(3), axis=1)
    return moments / (rows.sum(2) + 1e-6)


def resample_window(
    images: Value, start: Value, length: Value, size: Value, pad_edge: bool = False
) -> Value:
    """Resample a window to `size`, (2,). Downscaling averages, which preserves thin strokes.

    The padding is zero, or with `pad_edge` a copy of the border pixels.
    """
    input_counts = (op.Shape(images, start=axis, end=axis + 1) for axis in (2, 3))
    y_weights, x_weights = (
        _compute_weights(
            _select_axis(start, axis),
            _select_axis(length, axis),
            op.Gather(size, axis),
            count,
            pad_edge,
        )
        for axis, count in enumerate(input_counts)
    )
    return y_weights @ images @ op.Transpose(x_weights, perm=[0, 1, 3, 2])


def _compute_weights(
    start: Value, length: Value, output_count: Value, input_count: Value, pad_edge: bool
) -> Value:
    """The overlap of output and input pixels on one axis: (N, 1, output_count, input_count)."""
    step = length / output_count
    centers = start + op.Unsqueeze(_build_centers(op.Cast(output_count, to=INT)), [1]) * step
    width = op.Max(step, 1.0)  # when upscaling, a width of one input pixel interpolates linearly
    overlap = op.Clip((width + 1) / 2 - op.Abs(_build_centers(input_count) - centers), 0.0, 1.0)
    return overlap / (overlap.sum(3) if pad_edge else width)


def _build_centers(count: Value) -> Value:
    return op.Range(0, op.Squeeze(count), 1).float() + 0.5


def _build_square_size(side: int) -> Value:
    return op.Identity([float(side)] * 2)


def _select_axis(pair: Value, axis: int) -> Value:
    return op.Gather(pair, [axis], axis=1)
