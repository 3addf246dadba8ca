"""`InkfitClassifier` follows scikit-learn's conventions, on features and on images."""

import pickle
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import inkfit
from inkfit.sklearn import InkfitClassifier

SHORT_TRAINING = {"epochs": 2, "epoch_size": 320}


@parametrize_with_checks([InkfitClassifier(**SHORT_TRAINING)])
def test_estimator_check(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    "classes",
    [
        np.array([10, -1, 2], np.int16),
        np.array([3.0, 1.0, 20.0]),
        np.array([True, False, False]),
        np.array(["10", "9", "붓꽃"], object),
        np.array(["a", "a ", "b"]),
    ],
)
def test_labels_keep_their_type(classes):
    features, indices = load_iris(return_X_y=True)
    labels = classes[indices]
    classifier = InkfitClassifier(**SHORT_TRAINING).fit(features, labels)
    predicted = classifier.predict(features)
    assert predicted.dtype == labels.dtype
    assert (predicted == labels).mean() > 0.75
    assert classifier.classes_.tolist() == sorted(set(classes.tolist()))


def test_image_layouts_and_pixel_ranges_give_the_same_probabilities(small_mnist):
    (images, labels), (test_images, test_labels) = small_mnist
    results = []
    for convert in (
        lambda batch: batch[..., 0],
        lambda batch: batch.reshape(len(batch), 784).astype(np.int64),
        lambda batch: torch.tensor(batch).permute(0, 3, 1, 2) / 255,
    ):
        classifier = InkfitClassifier(epoch_size=640).fit(convert(images), labels)
        results.append(classifier.predict_proba(convert(test_images)))
        single = classifier.predict_proba(convert(test_images[:1]))
        assert single == pytest.approx(results[0][:1], abs=1e-5)
        assert results[-1] == pytest.approx(results[0], abs=1e-5)
    assert (results[0].argmax(1) == test_labels).mean() > 0.7
    with pytest.raises(ValueError, match=r"\(1, 28, 28\).*\(1, 14, 14\)"):
        classifier.predict(np.zeros((2, 1, 14, 14)))


def test_pixel_scale_is_fixed_by_fit(small_mnist):
    (images, labels), (test_images, _) = small_mnist
    rows, test_rows = images.reshape(-1, 784) / 255, test_images.reshape(-1, 784) / 255
    classifier = InkfitClassifier("softmax", epochs=2).fit(rows, labels)
    expected = classifier.predict_proba(test_rows)
    test_rows[0, 400] = 3  # as MinMaxScaler returns for a value above the training maximum
    assert classifier.predict_proba(test_rows)[1:] == pytest.approx(expected[1:])
    assert classifier.predict_proba(np.zeros((1, 784))).sum() == pytest.approx(1)


def test_grid_search_sets_settings_in_a_pipeline_and_leaves_no_files(monkeypatch, caplog):
    monkeypatch.setattr(tempfile, "tempdir", str(Path.cwd()))
    features, labels = load_iris(return_X_y=True)
    pipeline = make_pipeline(StandardScaler(), InkfitClassifier(**SHORT_TRAINING))
    grid = {"inkfitclassifier__lr": [1e-9, 0.01]}
    search = GridSearchCV(pipeline, grid, cv=2, error_score="raise").fit(features, labels)
    untrained, trained = search.cv_results_["mean_test_score"]
    assert trained > max(untrained, 0.9)
    assert not [path for path in Path().iterdir() if not path.name.startswith("torchinductor")]
    assert "api.nothing_held_out" not in [getattr(r.msg, "code", None) for r in caplog.records]


def test_a_pickled_classifier_saves_a_model_file_with_its_labels():
    iris = load_iris()
    classifier = InkfitClassifier(**SHORT_TRAINING).fit(iris.data, iris.target_names[iris.target])
    model = inkfit.load(pickle.loads(pickle.dumps(classifier)).model_.save("iris.onnx"))
    labels = [prediction.label for prediction in model.predict(iris.data)]
    assert labels == classifier.predict(iris.data).tolist()


def test_a_custom_module_is_not_modified_and_random_state_is_the_seed():
    features, labels = load_iris(return_X_y=True)
    net = torch.nn.Linear(4, 3)
    initial_weight = net.weight.clone()
    classifier = InkfitClassifier(net=net, random_state=1, **SHORT_TRAINING)
    first, repeated, reseeded = (
        estimator.fit(features, labels).predict_proba(features)
        for estimator in (
            classifier,
            clone(classifier),
            clone(classifier).set_params(random_state=2),
        )
    )
    assert torch.equal(net.weight, initial_weight)
    assert np.array_equal(first, repeated)
    assert not np.array_equal(first, reseeded)


def test_an_unknown_setting_is_rejected_by_fit():
    with pytest.raises(inkfit.InkfitError, match="epochs"):
        InkfitClassifier(epoch=3).fit(*load_iris(return_X_y=True))
