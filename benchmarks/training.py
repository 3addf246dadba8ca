"""Training accuracy and time, against the baselines."""

import statistics

from benchmarks.harness import (
    INKFIT,
    compute_median_seconds,
    get_accuracies,
    run_baseline,
    run_process,
)

FEW_SHOT_TARGETS = {"shapes": 100, "hangul": 97.5, "maths-symbols": 97, "sketches": 98.5}


def measure_mnist(bench):
    one_cycle, quick, auto = [], [], []
    for seed in range(bench.seed_count):  # interleaved, so that machine load affects all equally
        one_cycle.append(bench.run_one_cycle(seed))
        quick.append(bench.run_training("mnist", "--seed", seed, "--recipe", "quick"))
        auto.append(bench.run_training("mnist", "--seed", seed))
    print(f"auto ran on: {auto[0]['device']}")
    for name, runs, target in (
        ("one-cycle", one_cycle, None),
        ("quick", quick, 99.05),
        ("auto", auto, 99.5),
    ):
        bench.print_accuracy(f"{name}: accuracy", get_accuracies(runs), target)
        _add_plot_point(bench, name, runs)
    has_bf16 = "bf16" in auto[0]["device"]
    times = [compute_median_seconds(runs, "train_seconds") for runs in (one_cycle, quick)]
    bench.print_ratio("quick: training speedup", *times, minimum=10 if has_bf16 else 8)
    times = map(compute_median_seconds, (one_cycle, quick))
    bench.print_ratio("quick: wall time speedup", *times, minimum=2.5)
    times = map(compute_median_seconds, (auto, one_cycle))
    bench.print_ratio("auto: wall time / one-cycle's", *times, maximum=0.7 if has_bf16 else 1)
    bench.print_metric("auto: training time", compute_median_seconds(auto, "train_seconds"), "s")
    bench.print_metric("auto: peak memory", max(run.megabytes for run in auto), "MB", maximum=1000)
    differences = []
    for run in quick + auto:
        evaluation = run_process(INKFIT, "evaluate", run["model"], "mnist", "--json")
        differences.append(abs(evaluation["accuracy"] - run["accuracy"]))
    name = "model.onnx: max difference from the reported accuracy"
    bench.print_metric(name, max(differences), maximum=0.0005)


def measure_classic_recipes(bench):
    tutorial, mlp = run_baseline("tutorial", 123), bench.run_training("mnist", "--recipe", "mlp")
    _add_plot_point(bench, "tutorial", [tutorial])
    _add_plot_point(bench, "mlp", [mlp])
    times = tutorial["train_seconds"], mlp["train_seconds"]
    bench.print_ratio("mlp: training speedup over the tutorial", *times, minimum=25)
    options = "--recipe", "mlp", "batch_size=500,200,100,50", "--out", bench.create_directory()
    times = run_process(INKFIT, "sweep", "mnist", *options).seconds, tutorial.seconds
    bench.print_ratio("sweep of 4 batch sizes: wall time / the tutorial's", *times, maximum=0.333)
    for recipe, name in ("mlp-adam", "mnist"), ("dnn", "fashion-mnist"):
        data = bench.find_dataset(name)
        baseline = ("tutorial", recipe) if name == "mnist" else ("tutorial", recipe, data)
        times = _time_interleaved(bench, baseline, (data, "--recipe", recipe))
        bench.print_ratio(f"{recipe}: training speedup over the tutorial", *times)
    for batch_size, target in (500, 1), (50, None):
        arguments = "mnist", "--recipe", "mlp", "--batch-size", batch_size
        times = _time_interleaved(bench, ("jax", batch_size), arguments)
        name = f"mlp at batch size {batch_size}: training speedup over jax"
        bench.print_ratio(name, *times, minimum=target)


def measure_few_shot(bench):
    for name, target in FEW_SHOT_TARGETS.items():
        _measure_dataset(bench, name, target, 1.6)


def measure_photos(bench):
    _measure_dataset(bench, "fashion-mnist", 92.5, 2.5)
    _measure_dataset(bench, "cifar-sample", 70, 10)


def measure_fine_tune_baseline(bench):
    for name in FEW_SHOT_TARGETS:
        data = bench.find_dataset(name)
        baseline, auto = run_baseline("fine-tune", 0, data), bench.run_training(data, "--seed", 0)
        bench.print_accuracy(f"{name}: fine-tune accuracy", [baseline["accuracy"]])
        bench.print_ratio(f"{name}: speedup of auto over fine-tune", baseline.seconds, auto.seconds)


def measure_time_budgets(bench):
    budgets = ("mnist", 5), ("mnist", 10), ("mnist", 40), ("cifar-sample", 20), ("hangul", 8)
    for name, budget in budgets:
        run = bench.run_training(bench.find_dataset(name), "--time", budget)
        error = 100 * abs(run.seconds / budget - 1)
        note = f"{run.seconds:.1f} s, {run['accuracy']:.2%}"
        bench.print_metric(f"{name} --time {budget}: timing error", error, "%", note, maximum=10)
        if name == "mnist":
            _add_plot_point(bench, f"--time {budget}", [run])


def measure_best_on_mnist(bench):
    runs = _measure_dataset(bench, "mnist", 99.7, 60, "--recipe", "best", max_seeds=2)
    _add_plot_point(bench, "best", runs)


def measure_best_on_other_data(bench):
    _measure_dataset(bench, "fashion-mnist", 94.6, 60, "--recipe", "best", max_seeds=2)
    for name in (*FEW_SHOT_TARGETS, "cifar-sample"):
        auto = bench.run_training(bench.find_dataset(name), "--seed", 0)
        target = round(100 * auto["accuracy"], 6)
        _measure_dataset(bench, name, target, 60, "--recipe", "best", max_seeds=1)


def _measure_dataset(bench, name, min_accuracy, max_relative_time, *options, max_seeds=3):
    data = bench.find_dataset(name)
    runs = [
        bench.run_training(data, "--seed", seed, *options) for seed in bench.get_seeds(max_seeds)
    ]
    bench.print_accuracy(f"{name}: accuracy", get_accuracies(runs), min_accuracy)
    bench.print_relative_time(name, runs, max_relative_time)
    return runs


def _time_interleaved(bench, baseline, train_arguments):
    """Return the median training seconds of a baseline and of inkfit, over up to three seeds."""
    name, *baseline_arguments = baseline
    pairs = [
        (
            run_baseline(name, seed, *baseline_arguments),
            bench.run_training(*train_arguments, "--seed", seed),
        )
        for seed in bench.get_seeds()
    ]
    return [compute_median_seconds(runs, "train_seconds") for runs in zip(*pairs, strict=True)]


def _add_plot_point(bench, name, runs):
    accuracy = statistics.fmean(get_accuracies(runs))
    bench.plot_points.append((name, compute_median_seconds(runs), accuracy))


def plot_accuracy(points, path):
    """Save a log-log plot of MNIST accuracy against wall time."""
    from matplotlib.ticker import FixedLocator, FuncFormatter, NullLocator

    from inkfit.report.style import BLUE, GRAY, Figure, apply_style

    @apply_style
    def draw_figure():
        figure = Figure((7, 3.8), layout="constrained")
        axes = figure.subplots()
        for name, seconds, accuracy in points:
            color = GRAY if name in ("one-cycle", "tutorial") else BLUE
            point = seconds, 1 - accuracy
            axes.plot(*point, "o", color=color)
            axes.annotate(name, point, (0, 7), textcoords="offset points", color=color, ha="center")
        axes.set(xscale="log", yscale="log", xlabel="wall time (s)", ylim=(0.14, 0.0018))
        axes.set_title("MNIST test accuracy: inkfit in blue, baselines in grey")
        axes.yaxis.set_major_locator(FixedLocator([0.1, 0.03, 0.01, 0.005, 0.003]))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda error, _: f"{1 - error:.1%}"))
        axes.yaxis.set_minor_locator(NullLocator())
        ticks = [2, 5, 10, 20, 50, 100, 200, 500]
        axes.set_xticks(ticks, ticks)
        axes.grid()
        return figure

    draw_figure().save(path)
