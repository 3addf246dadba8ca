"""Detecting one mislabelled image in a small data set."""

import statistics
import time
from unittest import mock

import numpy as np

import inkfit
from inkfit.training import fit

# Each data set, and the number of images per class that is sampled from it.
CASES = ("shapes", 10), ("shapes", 25), ("sketches", 10), ("sketches", 25), ("maths-symbols", 10)
TRIAL_COUNT = 4


def measure_label_issues(bench):
    random = np.random.default_rng(0)
    detections, false_positives, time_fractions, durations = [], [], [], []
    predict_leave_one_out = fit.predict_leave_one_out

    def time_label_check(*arguments, **options):
        start_time = time.perf_counter()
        result = predict_leave_one_out(*arguments, **options)
        durations.append(time.perf_counter() - start_time)
        return result

    for name, per_class in CASES:
        dataset = inkfit.load_data(bench.find_dataset(name))
        for seed in range(TRIAL_COUNT):
            data = _sample_with_label_error(dataset, per_class, random)
            with mock.patch.object(fit, predict_leave_one_out.__name__, time_label_check):
                model = inkfit.train(data, out=bench.create_directory(), seed=seed)
            flagged_indices = [issue.row for issue in inkfit.labels_to_check(model)]
            detections.append(len(data.train) - 1 in flagged_indices)
            false_positives.append(len(flagged_indices) - detections[-1])
            time_fractions.append(durations[-1] / model.train_seconds)
    bench.print_rate("mislabelled images detected", detections, minimum=95)
    bench.print_metric("false positives per trial", statistics.fmean(false_positives), maximum=1)
    percentage = 100 * max(time_fractions)
    bench.print_metric("label check time / training time", percentage, "%", "max", maximum=10)


def _sample_with_label_error(dataset, per_class, random):
    """Sample `per_class` images per class, and append a duplicate with another class's label."""
    train, class_count = dataset.train, len(dataset.classes)
    order = random.permutation(len(train))
    indices = np.concatenate(
        [order[train.labels[order] == label][:per_class] for label in range(class_count)]
    )
    split = train.take(np.append(indices, random.choice(indices)))
    split.labels[-1] = (split.labels[-1] + random.integers(1, class_count)) % class_count
    return inkfit.Dataset(dataset.classes, type(split)(split.images, split.labels))
