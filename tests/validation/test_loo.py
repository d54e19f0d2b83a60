import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics

import jaxreg
from jaxreg import Linear
from tests.helpers import fit_least_squares, make_design, make_regression_data


@given(st.integers(0, 2**32 - 1), st.sampled_from([0, 2.0]), st.booleans(), st.booleans())
def test_closed_form_equals_refitting_without_each_unit(seed, ridge, weighted, grouped):
    x, y = make_regression_data(25, seed=seed)
    rng = np.random.default_rng(seed)
    random_weights = rng.uniform(0.2, 3, 25)
    weights = random_weights if weighted else np.ones(25)
    weights /= weights.mean()
    units = (
        np.unique(rng.integers(8, size=25), return_inverse=True)[1] if grouped else np.arange(25)
    )
    fit = jaxreg.fit(Linear(ridge=ridge), x, y, weights=weights, groups=units if grouped else None)
    loo = jaxreg.loo(fit)

    penalty = ridge * np.diag(np.cov(x.T, aweights=weights, ddof=0))
    params = np.array(
        [
            fit_least_squares(x, y, np.where(units != k, weights, 0), penalty)
            for k in np.unique(units)
        ]
    )
    predicted = (make_design(x) * params[units]).sum(axis=1)
    assert_allclose(loo.params, params, atol=1e-11)
    assert_allclose(loo.predictions, predicted, atol=1e-11)
    assert_allclose(loo.stderr, np.sqrt(len(params) - 1) * params.std(axis=0))
    assert_allclose(loo.bias, (len(params) - 1) * (params.mean(axis=0) - fit.params), atol=1e-10)
    assert_allclose(loo.scores()["r2"], metrics.r2_score(y, predicted, sample_weight=weights))
    errors = np.bincount(units, weights * np.abs(y - predicted)) / np.bincount(units, weights)
    assert_allclose(loo.fold_scores()["mae"], errors, atol=1e-11)


def test_scores_come_from_the_pooled_predictions():
    x = np.arange(6.0)
    y = np.array([3.0, -1, 4, 1, -5, 9])
    predicted = [np.polyval(np.polyfit(x[x != v], y[x != v], 1), v) for v in x]
    scores = jaxreg.loo(jaxreg.fit(Linear(), x, y)).scores()
    reference_metrics = (
        metrics.r2_score,
        metrics.mean_absolute_error,
        metrics.root_mean_squared_error,
        metrics.max_error,
    )
    assert_allclose(
        scores[["r2", "mae", "rmse", "max_error"]], [f(y, predicted) for f in reference_metrics]
    )
    assert scores["r2"] < 0 and scores["rmse"] > scores["mae"]


def test_a_row_of_leverage_one_is_undefined_and_named():
    anscombe_four = jaxreg.datasets.anscombe().query("dataset == 'IV'")
    loo = jaxreg.loo(jaxreg.fit(Linear(), "x", "y", data=anscombe_four))
    assert_array_equal(np.isnan(loo.predictions), anscombe_four["x"] == 19)
    assert_array_equal(loo.status != 0, anscombe_four["x"] == 19)
    assert "row 7" in repr(loo) and np.isfinite(loo.scores()).all() and np.isnan(loo.stderr).all()
    assert loo.influence()["leverage"].idxmax() == anscombe_four["x"].idxmax()


@pytest.mark.parametrize("outlier_x", [1e3, 1e7])
def test_prediction_is_accurate_at_leverage_near_one(rng, outlier_x):
    x = np.append(rng.normal(size=12), outlier_x)
    y = rng.normal(size=13)
    expected = np.polyval(np.polyfit(x[:-1], y[:-1], 1), outlier_x)
    assert_allclose(jaxreg.loo(jaxreg.fit(Linear(), x, y)).predictions[-1], expected, rtol=1e-8)
