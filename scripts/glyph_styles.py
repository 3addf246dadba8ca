"""`Glyph` variants with stronger stroke noise, to which the encoder learns to be invariant."""

from functools import cached_property

import numpy as np

from inkfit.data.synthetic import Glyph, sample_sparse_uniform


class NoisyGlyph(Glyph):
    """A glyph whose strokes have jittered endpoints, tremor and entry serifs."""

    def sample_paths(self, count, random, wobble):
        offset_scale, tremor_scale, serif_scale = (
            sample_sparse_uniform(fraction, count, random) * wobble / 0.04
            for fraction in (0.7, 0.5, 0.4)
        )
        curves = []
        for curve, can_have_serif in zip(
            self.sample_base_curves(count, random, wobble), self._can_have_serif, strict=True
        ):
            curve = _add_tremor(
                _jitter_endpoints(curve, offset_scale, random), tremor_scale, random
            )
            curves.append(_add_serif(curve, serif_scale, random) if can_have_serif else curve)
        return curves

    def sample_base_curves(self, count, random, wobble):
        """Return each stroke before noise is added, as (count, samples, 2)."""
        return super().sample_paths(count, random, wobble)

    @cached_property
    def _can_have_serif(self):
        """Whether each stroke starts downwards from a point that no other stroke touches."""
        lines = [np.linspace(stroke[:-1], stroke[1:], 9).reshape(-1, 2) for stroke in self.strokes]
        flags = []
        for stroke in self.strokes:
            dx, dy = stroke[1 + len(stroke) // 5] - stroke[0]
            touching_count = sum(
                np.linalg.norm(line - stroke[0], axis=1).min() < 0.06 for line in lines
            )
            flags.append(dy > abs(dx) and touching_count == 1)
        return flags


class TracedGlyph(NoisyGlyph):
    """A glyph traced from a font. Its points are dense, so a smooth warp displaces them."""

    def sample_base_curves(self, count, random, wobble):
        amplitude = wobble * random.uniform(0.4, 1.4, (count, 1, 1))
        affine = np.eye(2) + random.normal(size=(count, 2, 2)) * [[0.17, 0.06], [0.12, 0.1]]
        frequencies = random.normal(size=(count, 2, 8)) * [3, 3, 3, 3, 5, 5, 7, 12]
        phases = random.uniform(0, 2 * np.pi, (count, 1, 8))
        displacements = (
            amplitude * random.normal(size=(count, 8, 2)) / np.c_[[2, 2, 2, 2, 3, 3, 4, 8]]
        )
        bulge = 1.3 * wobble * random.normal(size=(count, 1, 2))
        return [
            (
                stroke
                + np.sin(stroke @ frequencies + phases) @ displacements
                + bulge * np.sin(np.pi * stroke)
            )
            @ affine
            for stroke in self.strokes
        ]


def to_noisy_glyph(glyph):
    return glyph if isinstance(glyph, NoisyGlyph) else NoisyGlyph(glyph.strokes)


def _compute_arc_lengths(curve):
    """Return the cumulative arc length at each sample, as (count, samples, 1)."""
    steps = np.linalg.norm(np.diff(curve, axis=1, prepend=curve[:, :1]), axis=2, keepdims=True)
    return steps.cumsum(axis=1)


def _jitter_endpoints(curve, offset_scale, random):
    """Offset each end of a stroke, and extend or shorten it along its tangent."""
    count, arc_lengths = len(curve), _compute_arc_lengths(curve)
    length = arc_lengths[:, -1:] + 1e-6
    inner = 1 + curve.shape[1] // 5
    tangents = curve[:, [0, -1]] - curve[:, [inner, -1 - inner]]
    tangents /= np.linalg.norm(tangents, axis=2, keepdims=True) + 1e-6
    overshoot = (0.08 * offset_scale * random.normal(0.4, 1, (count, 2, 1))).clip(
        -length / 4, length / 2
    )
    offsets = 0.03 * offset_scale * random.normal(size=(count, 2, 2)) * np.sqrt(length.clip(max=1))
    fraction = arc_lengths / length
    endpoint_weights = np.concatenate([1 - fraction, fraction], axis=2)  # (count, samples, 2 ends)
    shift = 0.015 * offset_scale * random.normal(size=(count, 1, 2))
    curve = (
        curve
        + shift
        + endpoint_weights @ offsets
        + endpoint_weights**2 @ (overshoot.clip(max=0) * tangents)
    )
    tips = curve[:, [0, -1]] + overshoot.clip(min=0) * tangents
    return np.concatenate([tips[:, :1], curve, tips[:, 1:]], axis=1)


def _add_tremor(curve, tremor_scale, random):
    """Add the low-frequency tremor of a mouse or of slow handwriting."""
    count = len(curve)
    oscillations = np.sin(
        _compute_arc_lengths(curve) * random.uniform(5, 20, (count, 1, 3))
        + random.uniform(0, 2 * np.pi, (count, 1, 3))
    )
    return curve + 0.015 * tremor_scale * (oscillations @ random.normal(size=(count, 3, 2)))


def _add_serif(curve, serif_scale, random):
    """Prepend an entry serif from the left, as in brush, cursive or print-like writing."""
    count = len(curve)
    size = np.sqrt(serif_scale) * (random.random((count, 1, 1)) < 0.8)
    size *= (_compute_arc_lengths(curve)[:, -1:] + 0.2).clip(max=1)
    start = curve[:, :1] - size * random.uniform((0.08, -0.04), (0.36, 0.1), (count, 1, 2))
    return np.concatenate([start, curve], axis=1)
