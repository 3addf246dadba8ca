"""Figures, the report, the sweep table and label issues."""

import re
import shlex
import shutil
import warnings
from dataclasses import replace
from html import unescape
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest

import inkfit
from inkfit import figures
from inkfit.i18n import LANGUAGE_VARIABLE, Message
from inkfit.inference.metrics import Evaluation
from inkfit.inference.run import Run
from inkfit.inference.sweep import Sweep, SweepRow
from testkit.datasets import write_shapes_dataset
from testkit.drawings import draw_symbol
from testkit.files import write_file


def render_report(*runs, **options):
    return inkfit.write_report(*runs, out="report.html", **options).read_text(encoding="utf-8")


def extract_section(html, title):
    return html.split(f"<h2>{title}</h2>")[1].split("</section>")[0]


def extract_thumbnails(html):
    """The thumbnail of each mistake, by image name."""
    tile_pattern = (
        r'<li>\s*(?:<img src="([^"]*)" alt="">)?\s*<div>.*?<small>(?:[^<]* · )?([^<]*)</small>'
    )
    mistakes = extract_section(html, "The most confident mistakes")
    return {name: image for image, name in re.findall(tile_pattern, mistakes, re.DOTALL)}


def test_every_training_label_is_checked_even_if_never_sampled(small_mnist):
    model = inkfit.train(small_mnist, "softmax", epochs=1, epoch_size=500)
    assert len(model.run.scores["train"].rows) == 600


def test_a_swapped_test_label_ranks_among_the_top_suspects(mnist):
    images, labels = mnist.train.array[:9000], mnist.train.labels[:9000].copy()
    labels[8000] = (labels[8000] + 1) % 10
    data = (images[:8000], labels[:8000]), (images[8000:], labels[8000:])
    suspects = inkfit.suspected_labels(inkfit.train(data, "quick"), "test", count=3)
    assert (0, str(mnist.train.labels[8000])) in [(s.row, s.likely) for s in suspects]


def test_swapped_labels_in_a_directory_are_reported_by_name(mnist):
    swapped = set()
    for index in range(600):
        label = (mnist.train.labels[index] + (index % 20 == 0) * (1 + index % 7)) % 10
        write_file(f"data/{label}/{index}.png", mnist.train.array[index, ..., 0])
        swapped |= {f"{label}/{index}.png"} if index % 20 == 0 else set()
    model = inkfit.train("data", epoch_size=200)
    suspects = {suspect.name for suspect in inkfit.suspected_labels(model, count=60)}
    assert len(suspects & swapped) >= 27


def test_every_figure_saves_with_korean_names_and_no_missing_glyph(shapes):
    dataset = inkfit.load_data(shapes, classes=["동그라미", "$가위$", "_세모"])
    model = inkfit.train(dataset, "softmax", out="실행")
    inspection = inkfit.inspect("mlp", dataset)
    all_figures = [
        figures.samples(dataset, language="ko"),
        figures.curves(model, model, language="ko"),
        figures.predictions(model, dataset, language="ko"),
        figures.confusion(model.evaluate(dataset), language="ko"),
        figures.probabilities(model, draw_symbol("cross"), language="ko"),
        figures.gradients(inspection, model, language="ko"),
        figures.first_layer(model, language="ko"),
        figures.autograd_graph(inspection.graph, language="ko"),
        figures.learning_rates(inkfit.find_lr(dataset, "softmax"), language="ko"),
        figures.activations(language="ko"),
        figures.embedding(model, language="ko"),
        figures.explanation(inkfit.explain_prediction(model, draw_symbol("cross")), language="ko"),
        figures.pixel_values(draw_symbol("7", side=8, pen=1), language="ko"),
    ]
    assert len(all_figures) == len(figures.__all__)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for figure in all_figures:
            figure.savefig("figure.png")
        assert b"NanumGothic" in all_figures[3].to_bytes("svg")
    assert "<img" in dataset._repr_html_()
    assert "<img" in model._repr_html_()


def test_mistakes_are_marked(shape_model):
    figure = figures.predictions(
        shape_model, [draw_symbol("cross"), draw_symbol("circle")], ["cross", "cross"]
    )
    colors = {text.get_text().split()[0]: text.get_color() for text in figure.axes[0].texts}
    assert colors["cross"] != colors["circle"]


def test_the_mnist_report_is_small_and_complete(mnist):
    model = inkfit.train(mnist, "softmax", epochs=1)
    html = render_report(model)
    assert len(html.encode()) < 600_000
    assert f"{model.accuracy:.2%}" in html
    assert "inkfit train mnist --recipe recipe.toml" in html


@pytest.fixture
def untrained_model():
    """A model with its own data directory, whose negligible learning rate leaves mistakes."""
    return inkfit.train(write_shapes_dataset("data", 10), "softmax", epochs=1, lr=1e-9, holdout=0.5)


def test_moved_data_is_reported_without_absolute_paths(untrained_model):
    assert "no longer at" not in render_report(untrained_model)
    shutil.rmtree("data")
    html = render_report(untrained_model)
    assert "no longer at data" in html
    assert str(Path.cwd()) not in html


def test_thumbnails_are_stable_when_files_are_added_or_removed(untrained_model):
    before = extract_thumbnails(render_report(untrained_model))
    assert len(before) > 2 and all(before.values())
    write_file("data/circle/0.png", draw_symbol("circle", 99))
    write_shapes_dataset("data", 1, ["+"])
    html = render_report(untrained_model)
    assert extract_thumbnails(html) == before and "no longer at" not in html
    Path("data", removed := next(iter(before))).unlink()
    html = render_report(untrained_model)
    assert extract_thumbnails(html) == before | {removed: ""}
    assert "no longer at data, and so are not shown: 1." in html


def test_rows_of_an_array_are_shown_only_while_their_indices_are_unchanged(small_mnist):
    images, labels = small_mnist[0]
    model = inkfit.train((images[:200], labels[:200]), "softmax", epochs=1)
    before = extract_thumbnails(render_report(model, data=(images[:200], labels[:200])))
    assert before and all(before.values())
    assert extract_thumbnails(render_report(model)) == before  # the model keeps its data
    assert extract_thumbnails(render_report(model, data=(images, labels))) == before
    assert not any(extract_thumbnails(render_report(model, data=(images[1:], labels[1:]))).values())


@pytest.mark.parametrize("language", ["en", "ko"])
def test_every_section_is_explained_in_the_requested_language(shape_model, language):
    headers = re.findall(
        "<header>.*?</header>", render_report(shape_model, language=language), re.S
    )
    assert len(headers) >= 10
    for header in headers:
        explanation = header.split('<p class="note">')[1]
        assert bool(re.search("[가-힣]", explanation)) == (language == "ko")


def test_the_evaluation_images_have_one_name_and_augmentation_is_explained(
    shape_model, untrained_model
):
    html = render_report(shape_model)
    assert "</i>held-out images" in html and "test images" not in html
    assert "(augmentation)" in html
    assert "(augmentation)" not in render_report(untrained_model)


def test_changes_and_notes_are_shown_as_text(untrained_model):
    change = {"on": "known", "count": 2000, "before": 0.997, "after": 0.994}
    run = untrained_model.run
    run.write_summary(replace(run.summary, changes=[change], notes=["No <backbone>."]))
    html = render_report(untrained_model)
    assert "the original data<td>99.7%<td>99.4%<td>2,000" in html
    assert "No &lt;backbone&gt;." in html


def test_figures_and_reports_default_to_the_current_language(shape_model, monkeypatch):
    monkeypatch.setenv(LANGUAGE_VARIABLE, "ko")
    assert figures.curves(shape_model).axes[0].get_title("left") == "손실"
    assert '<html lang="ko">' in render_report(shape_model)
    assert '<html lang="en">' in render_report(shape_model, language="en")


def test_notes_are_rendered_in_the_language_of_the_report(untrained_model):
    note, run = Message("report.images_omitted", path="<b>"), untrained_model.run
    run.write_summary(replace(run.summary, notes=[note]))
    assert note.render("ko").replace("<b>", "&lt;b&gt;") in render_report(run, language="ko")


def test_the_sweep_table_neither_parses_markup_nor_wraps():
    value = "[bold]:smile:" + " long name" * 30
    row = SweepRow({"start_from": value}, [Path("a"), Path("b")], [0.7, 0.8], [1, 2], diverged=1)
    header, line = repr(Sweep(Path("sweep"), [row])).splitlines()
    assert header.split() == ["start_from", "accuracy", "spread", "seconds", "runs"]
    assert re.split(" {2,}", line) == [value, "75.00%", "±7.07%", "1.5", "2 (1 diverged)"]


def extract_result_rows(html):
    return extract_section(html, "Results").split("<tr")[2:]


def set_accuracy(run, accuracy):
    Run(run).write_summary(replace(Run(run).summary, accuracy=accuracy))


def test_a_sweep_is_ranked_by_its_means_and_lists_diverged_points(shapes):
    sweep = inkfit.sweep(shapes, "mlp-deep", {"lr": [0.1, 0.01, 1e8]}, seeds=2, jobs=1, epochs=4)
    for run, accuracy in zip(sweep.runs, [0.3, 0.9, 0.7, 0.8], strict=True):
        set_accuracy(run, accuracy)
    high_variance, low_variance, diverged = extract_result_rows(html := render_report(sweep))
    assert "6 runs compared" in html
    assert "lr=0.1" in high_variance and "60.00%" in high_variance and "★" not in high_variance
    assert (
        "★ lr=0.01" in low_variance
        and "75.00%" in low_variance
        and "±7.07%, 2 seeds" in low_variance
    )
    assert "2 of 2 diverged" in diverged
    assert "2개 중 2개 발산" in render_report(*sweep.folder.glob("[56]-*"), language="ko")


def test_only_runs_on_the_same_data_are_ranked(untrained_model, shape_model):
    run_copy = shutil.copytree(untrained_model.run.folder, "run_copy")
    set_accuracy(run_copy, 1)
    assert [
        "★" in row for row in extract_result_rows(render_report(untrained_model, run_copy))
    ] == [False, True]
    html = render_report(untrained_model, shape_model)
    assert "★" not in html and "cannot be ranked" in html


@pytest.mark.parametrize("draw", [figures.curves, figures.gradients])
def test_a_legend_of_long_names_stays_inside_its_figure(shape_model, draw):
    names = [f"{n}-학습률=0.001-배치 크기=128-hidden=128x128-seed=123" for n in range(4)]
    figure = draw(*(shutil.copytree(shape_model.run.folder, name) for name in names))
    figure.draw_without_rendering()
    (legend,) = figure.legends
    assert all(figure.bbox.contains(*corner) for corner in legend.get_window_extent().corners())
    assert legend.get_texts()[-1].get_text().strip() == names[-1]


def test_long_hangul_names_do_not_overlap_in_figures(shapes):
    dataset = inkfit.load_data(shapes, classes=[f"아주길게지은클래스의이름{n}" for n in "하둘셋"])
    model = inkfit.train(dataset, "softmax", epochs=1)
    all_figures = (
        figures.predictions(model, dataset),
        figures.first_layer(model),
        figures.samples(dataset),
    )
    for figure in all_figures:
        boxes = [text.get_window_extent() for text in figure.axes[0].texts]
        assert not any(first.overlaps(second) for first, second in combinations(boxes, 2))
        assert min(box.x0 for box in boxes) >= 0


def test_two_hundred_classes_stay_readable():
    data = np.random.default_rng(0).integers(0, 256, (1000, 8, 8), np.uint8), np.arange(1000) % 200
    model = inkfit.train(data, "softmax", epochs=1)
    assert len(figures.confusion(model.evaluate(data)).axes[0].get_xticklabels()) == 30
    assert "the other 180 classes" in inkfit.write_report(model, data=data).read_text(
        encoding="utf-8"
    )


def test_a_run_near_chance_has_a_warning(untrained_model, shape_model):
    assert "near chance: always predicting the majority class scores 36%" in render_report(
        untrained_model
    )
    assert "near chance" not in render_report(shape_model)


def test_overfitting_is_judged_by_accuracy_if_labels_are_smoothed(shape_model, untrained_model):
    smoothed, plain = (
        extract_section(render_report(model), "Learning curves")
        for model in (shape_model, untrained_model)
    )
    assert "label smoothing" in smoothed and "solid loss curve rises" not in smoothed
    assert "label smoothing" not in plain and "solid loss curve rises" in plain


def test_frozen_layers_are_explained_and_keep_their_numbers(shape_model, untrained_model):
    assert shape_model.run.recipe.architecture.frozen_layers == 2
    first_bar = figures.gradients(shape_model).axes[0].patches[0]
    assert first_bar.get_center()[0] == pytest.approx(3)
    assert "frozen_layers" in extract_section(render_report(shape_model), "Gradients by layer")
    assert "frozen" not in extract_section(render_report(untrained_model), "Gradients by layer")


def test_a_korean_report_does_not_call_a_label_the_correct_answer(untrained_model):
    html = render_report(untrained_model, language="ko")
    assert "<span>레이블 circle</span>" in html and "정답" not in html


@pytest.mark.parametrize(
    ("home", "expected"), [("users/kim", "~/my data"), (".", "../users/kim/my data")]
)
def test_the_command_repeats_a_run_whose_data_is_elsewhere(tmp_path, monkeypatch, home, expected):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / home))
    data = write_shapes_dataset(tmp_path / "users/kim/my data", 4)
    Path("project").mkdir()
    monkeypatch.chdir("project")
    model = inkfit.train(data, "softmax", epochs=1)
    html = render_report(model)
    command, recipe = map(unescape, re.findall("<pre>(.*?)</pre>", html, re.DOTALL))
    _, _, source, _, recipe_path = shlex.split(command)
    assert Path(source) == Path(expected) and tmp_path.name not in html
    write_file(recipe_path, recipe.encode())
    assert inkfit.train(source, recipe_path).history == model.history


def test_the_command_names_the_new_location_of_moved_data(untrained_model):
    shutil.move("data", "moved")
    assert "inkfit train moved --recipe" in render_report(untrained_model, data="moved")


def test_the_confusion_figure_has_whole_names_and_upright_letters():
    names, labels = ("N", "ㄱ", "아주길게지은클래스의이름"), np.arange(3)
    figure = figures.confusion(Evaluation.from_outputs(names, labels, np.eye(3), np.eye(3)))
    ticks = [(tick.get_text(), tick.get_rotation()) for tick in figure.axes[0].get_xticklabels()]
    assert ticks == list(zip(names, [0, 0, 90], strict=True))
