"""Loading images and data sets: speed against Pillow and pandas, and scaling with size."""

import io

import numpy as np
from PIL import Image

import inkfit
from benchmarks.harness import INKFIT, run_process, time_function
from inkfit.imaging.transforms import InkTransform, ResizeTransform
from testkit.datasets import encode_idx, write_digit_dataset

INK, RESIZE = InkTransform.from_size(28), ResizeTransform((28, 28, 1))


def measure_decoding(bench):
    import pandas

    def compare_with_pillow(name, directory, transform, target=None):
        pillow_seconds = time_function(lambda: _decode_with_pillow(directory))
        seconds = time_function(lambda: inkfit.load_data(directory).preprocess(transform))
        bench.print_ratio(f"{name}: speedup over Pillow", pillow_seconds, seconds, minimum=target)

    compare_with_pillow("pen-digits, ink transform", bench.extract_dataset("pen-digits"), INK)
    digits = write_digit_dataset(bench.create_directory(), 10_000)
    compare_with_pillow("10,000 small PNGs, resized", digits, RESIZE, 1)
    photos = bench.extract_dataset("phone-digits")
    compare_with_pillow("phone photos, resized", photos, RESIZE, 4)
    compare_with_pillow("phone photos, ink transform", photos, INK)

    photo = max(photos.rglob("*.jpg"), key=lambda path: path.stat().st_size).read_bytes()
    pillow_seconds = time_function(lambda: Image.open(io.BytesIO(photo)).load(), 5)
    seconds = time_function(lambda: INK(photo), 5)
    bench.print_ratio("12-megapixel JPEG: speedup over Pillow", pillow_seconds, seconds, minimum=1)

    mnist, csv_path = inkfit.load_data("mnist").train, bench.create_directory() / "train.csv"
    frame = pandas.DataFrame(mnist.array.reshape(-1, 784)).add_prefix("pixel")
    frame.insert(0, "label", mnist.labels)
    frame.to_csv(csv_path, index=False)
    pandas_seconds = time_function(lambda: pandas.read_csv(csv_path), 2)
    seconds = time_function(lambda: inkfit.load_data(csv_path), 2)
    bench.print_ratio("MNIST as CSV: speedup over pandas", pandas_seconds, seconds)


def measure_scaling(bench):
    """Compare time and peak memory between data sets whose sizes differ tenfold."""
    by_images = [_write_repeated_mnist(bench.create_directory(), count) for count in (1, 10)]
    by_files = [write_digit_dataset(bench.create_directory(), count) for count in (10_000, 100_000)]
    by_classes = [
        write_digit_dataset(bench.create_directory(), 20 * count, count) for count in (100, 1000)
    ]
    for name, directories, added_image_count in (
        ("600,000 images", by_images, 540_000),
        ("100,000 files", by_files, 90_000),
        ("1,000 classes", by_classes, 18_000),
    ):
        small, large = (bench.run_training(path, "--recipe", "quick") for path in directories)
        times = large.seconds, small.seconds
        bench.print_ratio(f"{name}: time / that of a tenth of the size", *times, maximum=12)
        added_megabytes = added_image_count * 784 / 2**20
        note = f"{small.megabytes:.0f} to {large.megabytes:.0f} MB; data +{added_megabytes:.0f} MB"
        overhead = large.megabytes - small.megabytes - 1.5 * added_megabytes
        bench.print_metric(f"{name}: memory beyond 1.5 times the added data", overhead, "MB", note)
    model = bench.run_training(by_files[0], "--recipe", "quick")["model"]
    small, large = (run_process(INKFIT, "predict", model, path, "--json") for path in by_files)
    ratio = large.megabytes / small.megabytes
    note = f"{small.megabytes:.0f} to {large.megabytes:.0f} MB, in {large.seconds:.1f} s"
    bench.print_metric("predict: memory for 100,000 files / 10,000", ratio, "x", note, maximum=1.1)


def _decode_with_pillow(directory):
    for path in sorted(directory.rglob("*.*")):
        np.asarray(Image.open(path))


def _write_repeated_mnist(directory, repeats):
    """Write MNIST's training split `repeats` times over, as IDX files."""
    mnist = inkfit.load_data("mnist").train
    images = np.concatenate([mnist.array[..., 0]] * repeats)
    # Change one pixel in each repetition, so that few images are exact duplicates.
    images[:, 14, 14] |= (np.arange(len(images)) // len(mnist)).astype(np.uint8)
    (directory / "train-images-idx3-ubyte").write_bytes(encode_idx(images))
    (directory / "train-labels-idx1-ubyte").write_bytes(encode_idx(np.tile(mnist.labels, repeats)))
    return directory
