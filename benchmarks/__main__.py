"""Run benchmark sections. The timings are valid only on an otherwise idle machine."""

import argparse
import os
import tempfile
from pathlib import Path
from pkgutil import resolve_name

from benchmarks import training
from benchmarks.harness import Benchmark, disable_bf16

# A section is imported when it runs, so that it needs only its own dependencies.
SECTIONS = {
    "mnist": "training:measure_mnist",
    "predict": "interfaces:measure_prediction",
    "handwriting": "handwriting:measure_handwriting",
    "tables": "ocr:measure_tables",
    "numbers": "ocr:measure_numbers",
    "reading-speed": "ocr:measure_reading_speed",
    "few": "training:measure_few_shot",
    "photos": "training:measure_photos",
    "writers": "transfer:measure_writer_adaptation",
    "signs": "transfer:measure_added_classes",
    "from": "transfer:measure_fine_tuning_time",
    "modules": "modules:measure_custom_modules",
    "backbone": "transfer:measure_backbone",
    "unrelated": "novelty:measure_unrelated_photos",
    "labels": "label_issues:measure_label_issues",
    "commands": "interfaces:measure_commands",
    "classic": "training:measure_classic_recipes",
    "decode": "loading:measure_decoding",
    "scale": "loading:measure_scaling",
    "report": "interfaces:measure_report",
    "studio": "interfaces:measure_studio",
    "web": "web:measure_web_page",
    "budget": "training:measure_time_budgets",
    "wide": "interfaces:measure_unusual_inputs",
    "fine-tune": "training:measure_fine_tune_baseline",
    "best": "training:measure_best_on_mnist",
    "best-elsewhere": "training:measure_best_on_other_data",
    "cuda": "gpu:measure_cuda",
}
DEFAULT_SECTIONS = ["mnist", "predict"]


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "sections", nargs="*", help=f"all (except cuda), or any of: {', '.join(SECTIONS)}"
    )
    parser.add_argument(
        "--seeds", type=int, default=5, help="seed count on MNIST; other data sets use at most 3"
    )
    parser.add_argument("--without-bf16", action="store_true", help="limit the CPU to AVX2")
    parser.add_argument("--plot", type=Path, help="save a plot of MNIST accuracy against seconds")
    arguments = parser.parse_args()
    sections = arguments.sections
    if sections == ["all"]:
        sections = [name for name in SECTIONS if name != "cuda"]
    if unknown := set(sections) - set(SECTIONS):
        parser.error(f"unknown section: {', '.join(sorted(unknown))}")
    if arguments.without_bf16:
        disable_bf16()
    data_directory = os.environ.get("INKFIT_TEST_DATA")
    data_directory = Path(data_directory).resolve() if data_directory else None
    with tempfile.TemporaryDirectory() as temporary_directory:
        bench = Benchmark(data_directory, arguments.seeds, Path(temporary_directory))
        for name in sections or DEFAULT_SECTIONS:
            print(f"\n== {name}", flush=True)
            resolve_name(f"benchmarks.{SECTIONS[name]}")(bench)
    if arguments.plot:
        training.plot_accuracy(bench.plot_points, arguments.plot)
    print(f"\n{bench.missed_target_count} targets missed")


if __name__ == "__main__":
    main()
