"""Accuracy of the default MNIST model, and of `digits`, on real handwriting.

Single images run directly on onnxruntime, so the figures measure the model file alone.
"""

import json
import re
import zipfile
from functools import cache

import numpy as np
import onnxruntime

import inkfit
from benchmarks.harness import time_function
from inkfit.imaging.decode import decode_image
from testkit.crops import crop_digit_tightly, extract_sudoku_cells
from testkit.pages import compose_page, count_correct_symbols

ROTATED_PAGES = ("page-21", "page-23")
DESK_PAGES = ("p-desk", "tilt-4")


def measure_handwriting(bench):
    runs = [bench.run_training("mnist", "--seed", seed) for seed in bench.get_seeds()]
    _measure_models(bench, [inkfit.load(run["model"]) for run in runs])
    print("-- digits, the bundled model")
    bench.print_accuracy("MNIST", [inkfit.evaluate("digits", "mnist").accuracy])
    _measure_models(bench, [inkfit.load("digits")])


def _measure_models(bench, models):
    _measure_images(bench, models)
    _measure_pages(bench, models)
    _measure_throughput(bench, models[0])


def _measure_images(bench, models):
    def check_output(name, images, expected, target=None, output="label"):
        accuracies = [np.mean(_run_onnx(model, images, output) == expected) for model in models]
        bench.print_accuracy(name, accuracies, target)

    for name, target in ("pen", 99), ("wild", 99), ("phone", 100), ("canvas", 99.8):
        check_output(f"{name}-digits", *_load_images(bench, f"{name}-digits"), target)
    pen_images, labels = _load_images(bench, "pen-digits")
    # The default recipe was tuned on writers 1 to 4.
    names = inkfit.load_data(bench.find_dataset("pen-digits")).train.names
    held_out = np.flatnonzero([name.rpartition("/")[2] > "0005" for name in names])
    check_output("pen-digits, writers 5 to 8", [pen_images[i] for i in held_out], labels[held_out])
    test = inkfit.load_data("mnist").test
    crops = [crop_digit_tightly(image[..., 0]) for image in test.array]
    crops[::2] = [~crop for crop in crops[::2]]
    check_output("MNIST as tight, thick 16x16 crops", crops, test.labels.astype(str), 98.5)
    cells = list(extract_sudoku_cells(bench.find_dataset("tables")))
    empty = [image for image, digit in cells if not digit]
    filled = [image for image, digit in cells if digit]
    check_output("empty sudoku cells: blank", empty, True, 98, "blank")
    check_output("filled sudoku cells: not blank", filled, False, 99.5, "blank")
    check_output("Hangul letters: unsure", _load_images(bench, "hangul")[0], True, 80, "unsure")
    check_output("pen-digits: not unsure", pen_images, False, 97, "unsure")
    accuracies = [_score_synthetic_pages(model, pen_images, labels) for model in models]
    bench.print_accuracy("synthetic pages of pen-digits: detected and correct", accuracies, 98)


def _measure_pages(bench, models):
    def extract_digits(text):
        return re.sub(r"\D", "", text)

    pages = list(_load_real_pages(bench))
    failures = [
        [
            name
            for name, content, text in pages
            if extract_digits(model.read_page(content).text) != extract_digits(text)
        ]
        for model in models
    ]
    mean_count, note = np.mean(list(map(len, failures))), f"of {len(pages)}: {failures}"
    bench.print_metric("real pages with a wrong digit", mean_count, "", note, maximum=2)


def _measure_throughput(bench, model):
    split = inkfit.load_data(bench.find_dataset("pen-digits")).train
    contents = [image.read() for image in split.images]
    rate = len(contents) / time_function(lambda: model.predict(contents))
    bench.print_metric("small images per second, decoded and classified", rate, minimum=1000)


@cache
def _load_session(path):
    return onnxruntime.InferenceSession(path)


def _run_onnx(model, images, output):
    session = _load_session(model.path)
    batches = (np.atleast_3d(image).transpose(2, 0, 1)[None].astype(np.float32) for image in images)
    return np.concatenate([session.run([output], {"input": batch})[0] for batch in batches])


def _load_images(bench, name):
    """Return the decoded images and class names of the test split, or else the training split."""
    dataset = inkfit.load_data(bench.find_dataset(name))
    split = dataset.test or dataset.train
    images = [decode_image(image).pixels for image in split.images]
    return images, np.take(dataset.classes, split.labels)


def _score_synthetic_pages(model, images, labels, page_count=40, images_per_page=50):
    order = np.random.default_rng(0).permutation(len(labels))[: page_count * images_per_page]
    correct_count = 0
    for seed, indices in enumerate(np.array_split(order, page_count)):
        page, centers = compose_page([images[index] for index in indices], 10, seed)
        correct_count += count_correct_symbols(model.read_page(page), centers, labels[indices])
    return correct_count / len(order)


def _load_real_pages(bench):
    """Yield the name, encoded image and expected text of each upright page."""
    with zipfile.ZipFile(bench.find_dataset("pages")) as archive:
        for path in archive.namelist():
            match = re.fullmatch(r"(.*(page-\d+))\.(png|jpe?g)", path)
            if match and match[2] not in ROTATED_PAGES:
                yield match[2], archive.read(path), archive.read(f"{match[1]}.txt").decode()
    with zipfile.ZipFile(bench.find_dataset("awkward")) as archive:
        paths = {path.rpartition("/")[2]: path for path in archive.namelist() if "pages/" in path}
        lines = json.loads(archive.read(paths["labels.json"]))
        for name in DESK_PAGES:
            yield name, archive.read(paths[f"{name}.jpg"]), " ".join(lines[name])
