"""Stage 1 of the stroke encoder, from which `auto` starts on small data sets.

It trains a classifier on synthetic symbols only. It needs `npm` to download fonts, and takes about
80 minutes on two cores:

    pip install -e '.[encoder]'
    python -m scripts.pretrain_encoder

scripts/refine_encoder.py then fine-tunes these weights on real handwriting.
"""

import tempfile
from dataclasses import replace

import cv2
import numpy as np
from joblib import Parallel, delayed

import inkfit
from inkfit.config.presets import ENCODER
from inkfit.config.schema import STROKE_ENCODER
from inkfit.data.synthetic import Glyph, sample_bar, sample_glyph
from inkfit.imaging.transforms import InkTransform
from inkfit.training.pretrained import ENCODER_FILES
from inkfit.training.weights import serialize_tensors
from scripts.font_glyphs import COMMON_CHARACTERS, trace_characters
from scripts.glyph_styles import to_noisy_glyph
from scripts.glyph_templates import build_hangul_templates, build_western_templates

TRANSFORM = InkTransform.from_size(ENCODER.size)
RECIPE = ENCODER.but(
    name="encoder", hidden=(256,), lr=0.04, weight_decay=0.05, label_smoothing=0.05, epochs=7,
    distort=0.07, elastic=0.03, balance=False, calibration=0, holdout=0.005,
)  # fmt: skip
REFLECTIONS = np.array([[[-1, 0], [0, 1]], [[1, 0], [0, -1]], [[0, 1], [1, 0]]])
REORIENTATIONS = (*REFLECTIONS, [[0, 1], [-1, 0]], [[0, -1], [1, 0]])
ASYMMETRIC_CHARACTERS = "457aefghjkry?&GJRFQ"  # no reorientation is a common symbol


def transform_glyph(glyph, matrix):
    return type(glyph)(tuple((stroke - 0.5) @ matrix + 0.5 for stroke in glyph.strokes))


def mutate_glyph(glyph, random):
    """Return a hard negative for `glyph`: one stroke added or removed, or a reflection."""
    strokes, change = list(glyph.strokes), random.random()
    if change < 0.5:
        return Glyph((*strokes, *sample_bar(random)))
    if change < 0.7 and len(strokes) > 2:
        del strokes[random.integers(len(strokes))]
        return Glyph(tuple(strokes))
    return transform_glyph(glyph, random.choice(REFLECTIONS))


def create_polygon(radii, bulges, random, angle_jitter=0.0):
    """Create a closed shape with a vertex at each of `radii`, and sides curved by `bulges`."""
    count = len(radii)
    angles = (
        2 * np.pi * (np.arange(count) + 0.5 + angle_jitter * random.uniform(-1, 1, count)) / count
    )
    corners = np.stack([np.cos(angles), np.sin(angles)], axis=1) * np.array(radii)[:, None] / 2
    sides = []
    for start, end, bulge in zip(corners, np.roll(corners, -1, axis=0), bulges, strict=True):
        normal = bulge * (end - start)[::-1] * (1, -1)
        arc = [start + t * (end - start) + 4 * t * (1 - t) * normal for t in (0.2, 0.5, 0.8)]
        sides.append(np.array([start, *arc, end] if bulge else [start, end]) + 0.5)
    return Glyph(tuple(sides))


def sample_pose(glyph, random):
    """Apply a random aspect ratio and a rotation, usually near a multiple of 90 degrees."""
    angle = np.pi / 2 * random.integers(4) + random.normal(0, random.choice([0.05, 0.05, 0.6]))
    rotation = [[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]]
    return transform_glyph(
        glyph, np.diag(random.permutation([1, random.uniform(0.25, 1)])) @ rotation
    )


def generate_shape_classes(random):
    """Return classes of closed shapes in random poses: basic shapes, then random ones."""
    angles = np.arange(120) * np.pi / 4
    circle = np.stack([np.cos(angles), np.sin(angles)], axis=1) / 2
    basic = [
        [create_polygon([1] * 3, [0] * 3, random, 0.25) for _ in range(200)],
        *([create_polygon([1] * corners, [0] * corners, random)] * 200 for corners in (4, 5, 6)),
        [Glyph((circle[:length] + 0.5,)) for length in (9, 9, 9, 10)] * 50,
        [create_polygon([1, 0.4] * 5, [0] * 10, random)] * 50,
        [Glyph((circle * np.linspace(0, 1, 120)[:, None] + 0.5,))]
        * 50,  # a filled dot, as a spiral
    ]
    random_shapes = []
    while len(random_shapes) < 200:
        count = random.integers(2, 8)
        radii = random.choice([1, 1, 1, 0.35], count)
        bulges = random.choice([0, 0, 0, 0.45, -0.25], count)
        glyph = create_polygon(radii, bulges, random, 0.3 * random.integers(2))
        if random.random() < 0.3:
            glyph += Glyph(tuple(sample_bar(random))).map_to_box(0.15, 0.15, 0.85, 0.85)
        if bulges.any() or (count > 4 and np.ptp(radii)):
            random_shapes.append([glyph] * 20)
    return [[sample_pose(glyph, random) for glyph in forms] for forms in basic + random_shapes]


def add_short_stroke(glyph, random):
    """Return `glyph` with one short stroke added, as ㅏ differs from ㅣ."""
    stroke = glyph.strokes[random.integers(len(glyph.strokes))]
    index = random.integers(len(stroke) - 1)
    segment = stroke[index + 1] - stroke[index]
    root = stroke[index] + random.uniform(0.3, 0.7) * segment
    normal = segment[::-1] * (1, -1) / (np.linalg.norm(segment) + 1e-6) * random.choice([-1, 1])
    return Glyph((*glyph.strokes, np.array([root, root + random.uniform(0.15, 0.3) * normal])))


def generate_classes(random):
    """Return each class as a list of styles: (glyphs, sample count, wobble)."""
    templates, traced = build_western_templates() | build_hangul_templates(), trace_characters()
    classes = []
    for name in templates | traced:
        count = 3000 if name in templates else 1200 if name in COMMON_CHARACTERS else 280
        styles = [(traced[name], count, 0.04)] if name in traced else []
        if name in templates:
            styles.append((templates[name], 2400, 0.043))
        classes.append(styles)
    for name in ASYMMETRIC_CHARACTERS:  # each reorientation is a new class
        classes += [
            [([transform_glyph(glyph, matrix) for glyph in traced[name]], 900, 0.04)]
            for matrix in REORIENTATIONS
        ]
    classes += [[(forms, 30 * len(forms), 0.02)] for forms in generate_shape_classes(random)]
    for _ in range(900):
        glyph = sample_glyph(random)
        family = glyph, mutate_glyph(glyph, random), add_short_stroke(glyph, random)
        classes += [[([symbol], 120, 0.045)] for symbol in family]
    return classes


def simulate_scan(image, random):
    """Simulate a low-resolution scan, with ink bleed and uneven pen pressure."""
    pressure = cv2.resize(random.uniform(0.5, 1, (4, 4)), (TRANSFORM.shape[0] + 4,) * 2)
    ink = cv2.GaussianBlur(np.pad(image, 2), (0, 0), random.uniform(0.4, 1)) * pressure
    return cv2.convertScaleAbs((ink / ink.max() - 0.15).clip(min=0), alpha=random.uniform(350, 700))


def render_class(styles, seed):
    random = np.random.default_rng(seed)
    inks = [
        glyph.draw(-(-count // len(forms)), random, wobble)
        for forms, count, wobble in styles
        for glyph in map(to_noisy_glyph, forms)
    ]
    images = TRANSFORM.frame_batch(np.concatenate(inks))
    scans = np.stack([simulate_scan(image, random) for image in images[::3, ..., 0]])
    images[::3] = replace(TRANSFORM, stretch=0).frame_batch(scans)
    return images


def generate_dataset():
    classes = generate_classes(np.random.default_rng(0))
    images = Parallel(-1)(
        delayed(render_class)(styles, seed) for seed, styles in enumerate(classes)
    )
    return np.concatenate(images), np.repeat(np.arange(len(images)), list(map(len, images)))


def main():
    with tempfile.TemporaryDirectory() as run_directory:
        network = inkfit.train(
            generate_dataset(), RECIPE, out=run_directory,
            progress=lambda progress: progress.record and print(progress.record),
        ).module()  # fmt: skip
    # Drop the hidden layer: it is specific to the synthetic classes and transfers worse.
    ENCODER_FILES[STROKE_ENCODER].write_bytes(serialize_tensors(network[:-4].half().state_dict()))


if __name__ == "__main__":
    main()
