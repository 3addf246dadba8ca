"""The splits of a plan: validation for early stopping, folds, and none for epochs=0."""

from dataclasses import replace

import numpy as np
import pytest

import inkfit
from inkfit.errors import DataError, RecipeError
from inkfit.inference.recipe_file import load_overrides
from inkfit.training.holdout import assign_folds
from inkfit.training.plan import Planner


def build_plan(data, recipe="softmax", **settings):
    return Planner(inkfit.load_data(data)).build_plan(load_overrides(recipe, **settings))


@pytest.fixture(scope="module")
def duplicated():
    """Sixty images in three classes, each of which is also at its index plus 60."""
    images = np.random.default_rng(0).integers(256, size=(60, 8, 8), dtype=np.uint8)
    return np.concatenate([images, images]), np.arange(120) % 3


@pytest.mark.parametrize("settings", [{}, {"holdout": 0}, {"folds": 3}, {"calibration": 0.1}])
def test_validation_split_shares_no_image_with_other_splits(duplicated, settings):
    plan = build_plan(duplicated, early_stopping=2, **settings)
    validation = set(plan.validation_split.source_indices % 60)
    assert validation.isdisjoint(plan.eval_split.source_indices % 60)
    assert validation.isdisjoint(plan.train_indices % 60)
    assert len(set(np.bincount(plan.validation_split.labels, minlength=3))) == 1


def test_validation_split_of_the_data_is_used_whole(small_mnist):
    dataset = inkfit.load_data(small_mnist)
    plan = build_plan(
        replace(dataset, validation=dataset.test.take(np.arange(50))), early_stopping=1
    )
    assert (len(plan.train_indices), len(plan.validation_split)) == (600, 50)
    plan = build_plan(dataset, early_stopping=1)
    assert len(plan.train_indices) + len(plan.validation_split) == 600
    assert (plan.scored_on, len(plan.eval_split)) == ("test", 200)


def test_early_stopping_rejects_data_that_cannot_be_split():
    with pytest.raises(DataError, match="early_stopping needs a validation split"):
        build_plan((np.array([[0, 0], [0, 1], [1, 0], [1, 1]]), [0, 1, 1, 0]), early_stopping=1)


def test_folds_partition_training_data_and_ignore_test_split(duplicated):
    data = duplicated, (duplicated[0][:9, ::-1], duplicated[1][:9])
    plans = [build_plan(data, folds=4, fold=fold) for fold in range(4)]
    scored = [plan.eval_split.source_indices for plan in plans]
    assert sorted(np.concatenate(scored)) == list(range(120))
    for plan, indices in zip(plans, scored, strict=True):
        assert np.bincount(plan.eval_split.labels).tolist() == [10, 10, 10]
        assert set(indices % 60).isdisjoint(plan.train_indices % 60)
        assert (plan.scored_on, plan.needs_refit) == ("held-out", False)
    assert set(build_plan(data, folds=4, seed=1).eval_split.source_indices) != set(scored[0])


def test_folds_balance_unequal_groups_and_reject_too_few():
    groups = np.repeat([0, 4, 6, 8, 9, 10, 11], [4, 2, 2, 1, 1, 1, 1])
    assert np.bincount(assign_folds(np.zeros(12, int), groups, 3, seed=0)).tolist() == [4, 4, 4]
    with pytest.raises(DataError, match="folds=8 is more than the 7"):
        assign_folds(np.zeros(12, int), groups, 8, seed=0)


@pytest.mark.parametrize("recipe", ["auto", "mlp"])
def test_zero_epochs_require_trained_weights(small_mnist, recipe):
    with pytest.raises(RecipeError, match="epochs=0 trains nothing"):
        build_plan(small_mnist, recipe, epochs=0)
