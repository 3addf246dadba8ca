"""The map of learned features, saliency, and the reports of runs that lack a part."""

import re
from dataclasses import replace

import numpy as np
import pytest
from torch import nn

import inkfit
from inkfit import figures
from inkfit.errors import ModelError
from inkfit.inference.run import METADATA_FILE
from inkfit.report.explanations import render_saliency
from inkfit.report.tsne import compute_tsne
from testkit.drawings import draw_symbol
from testkit.files import ROOT
from tests.report.test_report import extract_section, render_report


@pytest.fixture
def data(small_mnist):
    return tuple((images[:100], labels[:100]) for images, labels in small_mnist)


@pytest.fixture
def model(data):
    return inkfit.train(data, "softmax", epochs=3)


def test_tsne_separates_clusters_that_two_principal_components_cannot():
    labels = np.arange(160) % 16
    points = compute_tsne(np.eye(16)[labels] + np.random.default_rng(0).normal(0, 0.1, (160, 16)))
    distances = np.linalg.norm(points[:, None] - points, axis=2)
    assert (labels[distances.argsort(1)[:, 1]] == labels).all()


@pytest.mark.parametrize("features", [[[1]], [[1], [2]], [[0, 0]] * 3, [[0], [0], [1], [np.nan]]])
def test_tsne_of_degenerate_features_is_finite(features):
    points = compute_tsne(np.array(features))
    assert points.shape == (len(features), 2) and np.isfinite(points).all()


def test_the_map_plots_each_class_and_circles_the_mistakes(model, data):
    counts = {
        line.get_label(): len(line.get_xdata()) for line in figures.embedding(model).axes[0].lines
    }
    assert counts.pop(" misclassified") == round(100 * (1 - model.accuracy))
    assert counts == {f" {label}": count for label, count in enumerate(np.bincount(data[1][1]))}


def test_a_run_of_an_earlier_release_has_no_map():
    run = ROOT / "tests/fixtures/format-3"
    assert "Learned features" not in render_report(run)
    with pytest.raises(ModelError, match="recorded no features"):
        figures.embedding(run)


def test_positive_saliency_is_red_and_negative_saliency_is_blue():
    result = inkfit.explain_prediction("digits", draw_symbol("7"))
    saliency = np.zeros_like(result.saliency)
    saliency[0, :2] = 1, -1
    positive, negative, zero = render_saliency(replace(result, saliency=saliency))[0, :3]
    assert (positive.argmax(), negative.argmax(), np.ptp(zero)) == (0, 2, 0)


def test_the_report_has_the_map_the_saliency_and_the_best_epoch(model, data):
    assert not figures.curves(model).axes[0].lines[2:]
    model.run.write_summary(replace(model.run.summary, best_epoch=2))
    assert list(figures.curves(model).axes[0].lines[2].get_xdata()) == [2, 2]
    html = render_report(model, data=data)
    assert "one of 100 test images" in extract_section(html, "Learned features")
    assert extract_section(html, "One mistake in detail").count("<img") == 3
    assert "marks epoch 2" in html and "</i>best epoch" in html


def test_the_report_says_why_a_run_has_no_model_file(model, data):
    run = model.run
    run.write(METADATA_FILE, model.metadata.to_json().encode())
    run.write_summary(replace(run.summary, export_error="<fft> is unsupported."))
    model.path.unlink()
    html = render_report(run, data=data)
    assert "no model file" in html and "&lt;fft&gt; is unsupported." in html
    assert "Learned features" in html and "One mistake in detail" not in html


def test_the_report_of_an_untrained_run_has_no_curves_or_gradients(data):
    model = inkfit.train(data, net=nn.Sequential(nn.Flatten(), nn.Linear(784, 10)), epochs=0)
    html = render_report(model, data=data)
    assert "epochs=0" in extract_section(html, "Learning curves")
    assert "Gradients by layer" not in html and "Learned features" in html
    assert figures.curves(model).axes[0].get_xlabel() == "epoch"


def test_the_mistake_in_detail_is_never_a_correct_prediction(small_mnist):
    images, labels = (array[:100] for array in small_mnist[0])
    model = inkfit.train((images, labels), "softmax", epochs=20, optimizer="adam", lr=0.02)
    assert model.run.summary.refitted
    assert [int(result.label) for result in model.predict(images)] == labels.tolist()
    html = render_report(model)
    first_mistake = re.search(r"label (\d)</span>\s*<b>predicted (\d)", html)
    detail = extract_section(html, "One mistake in detail")
    assert f"whose label is {first_mistake[1]}," in detail and "recorded in training" in detail
    assert re.findall(r"<tr><td>(\d)", detail) == [first_mistake[2]]
    assert detail.count("<img") == 2
