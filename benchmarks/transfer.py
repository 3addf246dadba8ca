"""Transfer learning: fine-tuning `digits`, and linear probes on the photo backbones."""

import statistics

import numpy as np

import inkfit
from benchmarks.harness import compute_median_seconds, get_accuracies, run_baseline
from inkfit.data.splits import sample_per_class
from testkit.files import write_file

SIGNS = ("dot", "minus", "plus", "slash")
WRITER_COUNT, MAX_SEEDS, SAMPLES_PER_DIGIT = 4, 5, 3
TIMED_SAMPLES_PER_DIGIT = 3, 16  # the second is scored on held-out images, and refitted
# By recipe: the minimum accuracy on each data set, the maximum megabytes of the model file, and
# the maximum wall time relative to the photo fine-tune's.
PHOTO_TARGETS = {
    "auto": ({"ants-bees": 94, "flowers": 94}, 25, 0.5),
    "quick": ({"ants-bees": 90, "flowers": 85}, 6, 0.2),
}


def measure_writer_adaptation(bench):
    """Fine-tune `digits` on a few samples from each writer on whom its error rate is highest."""
    dataset = inkfit.load_data(bench.find_dataset("pen-digits"))
    split = dataset.train
    writers = np.array([name.rpartition("/")[2].partition("_")[0] for name in split.names])
    was_wrong = _find_errors(inkfit.load("digits"), dataset, split)
    ranking = sorted(sorted(set(writers)), key=lambda writer: -was_wrong[writers == writer].mean())
    runs, errors_before, errors_after, train_errors = [], 0, 0, 0
    for writer in ranking[:WRITER_COUNT]:
        indices = np.flatnonzero(writers == writer)
        for seed in bench.get_seeds(MAX_SEEDS):
            order = np.random.default_rng(seed).permutation(indices)
            train_indices = np.concatenate(
                [order[split.labels[order] == digit][:SAMPLES_PER_DIGIT] for digit in range(10)]
            )
            _copy_samples(dataset, split, train_indices, directory := bench.create_directory())
            runs.append(bench.run_training(directory, "--from", "digits", "--seed", seed))
            is_wrong = _find_errors(inkfit.load(runs[-1]["model"]), dataset, split.take(indices))
            is_train = np.isin(indices, train_indices)
            errors_before += was_wrong[indices][~is_train].sum()
            errors_after += is_wrong[~is_train].sum()
            train_errors += is_wrong[is_train].sum()
    reduction = 100 * (1 - errors_after / errors_before)
    note = f"{errors_before} to {errors_after} in {len(runs)} runs"
    bench.print_metric("one writer: error reduction", reduction, "%", note, minimum=40)
    bench.print_metric("one writer: errors on the training samples", train_errors, maximum=0)
    _print_retention_and_time(bench, "one writer", runs)


def measure_fine_tuning_time(bench):
    """Time `--from digits` on 30 and on 160 images, and score it on the remaining images."""
    dataset = inkfit.load_data(bench.find_dataset("pen-digits"))
    split = dataset.train
    for count in TIMED_SAMPLES_PER_DIGIT:
        indices = sample_per_class(split.labels, count, seed=0)
        _copy_samples(dataset, split, indices, directory := bench.create_directory())
        runs = [bench.run_training(directory, "--from", "digits", "--seed", i) for i in range(3)]
        remaining = split.take(np.setdiff1d(np.arange(len(split)), indices))
        errors = [_find_errors(inkfit.load(run["model"]), dataset, remaining) for run in runs]
        name = f"from digits, {len(indices)} images"
        bench.print_accuracy(f"{name}: other pen-digits", [1 - mask.mean() for mask in errors])
        bench.print_metric(f"{name}: wall time", compute_median_seconds(runs), "s")


def measure_added_classes(bench):
    dataset = inkfit.load_data(bench.find_dataset("maths-symbols"))
    directory = bench.create_directory()
    for name, split in dataset.splits.items():
        is_sign = np.isin(np.array(dataset.classes)[split.labels], SIGNS)
        _copy_samples(dataset, split, np.flatnonzero(is_sign), directory / name)
    runs = [bench.run_training(directory, "--from", "digits", "--seed", seed) for seed in range(3)]
    bench.print_accuracy("four signs added to digits", get_accuracies(runs), 95)
    _print_retention_and_time(bench, "four signs", runs)


def measure_backbone(bench):
    for name in ("ants-bees", "flowers"):
        data = bench.find_dataset(name)
        baseline = run_baseline("photo-fine-tune", 0, data)
        bench.print_accuracy(f"{name}: photo fine-tune", [baseline["accuracy"]])
        for recipe, (min_accuracies, max_megabytes, max_ratio) in PHOTO_TARGETS.items():
            label, options = f"{name}, {recipe}", ("--recipe", recipe)
            runs = [bench.run_training(data, *options, "--seed", i) for i in bench.get_seeds()]
            bench.print_accuracy(f"{label}: accuracy", get_accuracies(runs), min_accuracies[name])
            model = inkfit.load(runs[0]["model"])
            difference = 100 * abs(model.evaluate(data).accuracy - model.accuracy)
            bench.print_metric(f"{label}: file's score - reported", difference, "%", maximum=0)
            megabytes = model.path.stat().st_size / 1e6
            bench.print_metric(f"{label}: model file", megabytes, "MB", maximum=max_megabytes)
            seconds = compute_median_seconds(runs)
            times = seconds, baseline.seconds
            bench.print_ratio(f"{label}: wall time / photo fine-tune's", *times, maximum=max_ratio)
            if recipe == "auto":
                times = seconds, bench.run_training(data, "--set", "precision=fp32").seconds
                bench.print_ratio(f"{label}: wall time / fp32's", *times)
                _print_coverage(bench, label, runs)


def _print_coverage(bench, label, runs):
    coverages, accuracies = [], []
    for model in (inkfit.load(run["model"]) for run in runs):
        evaluation = model.run.scores["eval"].evaluation
        is_confident = evaluation.confidence >= model.metadata.unsure_below
        is_correct = evaluation.predicted == evaluation.labels
        coverages.append(is_confident.mean())
        accuracies.append(statistics.fmean(is_correct[is_confident]))
    bench.print_accuracy(f"{label}: not unsure", coverages, 80)
    bench.print_accuracy(f"{label}: accuracy when not unsure", accuracies, 97)


def _copy_samples(dataset, split, indices, directory):
    for index in indices:
        class_name = dataset.classes[split.labels[index]]
        write_file(directory / class_name / f"{index}.png", split.images[index].read())


def _find_errors(model, dataset, split):
    """Return a mask of the samples in `split` that `model` misclassifies."""
    labels = [prediction.label for prediction in model.predict(list(split.images))]
    return np.array(labels) != np.array(dataset.classes)[split.labels]


def _print_retention_and_time(bench, name, runs):
    accuracies = [inkfit.evaluate(run["model"], "mnist").accuracy for run in runs]
    bench.print_accuracy(f"{name}: MNIST", accuracies, 99.3)
    bench.print_relative_time(name, runs, maximum=1)
