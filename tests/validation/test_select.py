import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import RidgeCV

import jaxreg
from jaxreg import Linear, Polynomial, RadialBasis, splits
from tests.helpers import make_regression_data


@pytest.mark.parametrize(("n", "d"), [(60, 5), (15, 30)])
def test_ridge_grid_equals_ridge_cv(n, d):
    x, y = make_regression_data(n, d)
    ridges = np.logspace(-4, 4, 17)
    reference = RidgeCV(ridges, store_cv_results=True).fit(x / x.std(axis=0), y)
    selection = jaxreg.select(jaxreg.fit(Linear(ridge=1), x, y + 1e3), ridge=ridges)
    assert_allclose(selection.summary()["rmse"] ** 2, reference.cv_results_.mean(axis=0), rtol=1e-7)
    assert selection.best.ridge == reference.alpha_


@pytest.mark.parametrize("score", ["rmse", "mae"])
@pytest.mark.parametrize("model", [Linear(), Polynomial(3), Linear(intercept=False)])
def test_ridge_path_equals_fitting_each_value(rng, score, model):
    x = rng.normal(size=(2, 30))
    y = rng.normal(size=(2, 30))
    y[1, :3] = np.nan
    ridges = [0, 1e-12, 0.1, 10, 1e12]
    fit = jaxreg.fit_many(model, x, y, weights=rng.uniform(1, 3, 30), missing="drop")
    path = jaxreg.select(fit, ridge=ridges, score=score)
    individual_fits = jaxreg.select(fit, path.models, score=score)
    assert_allclose(path.summary(), individual_fits.summary(), rtol=1e-8, atol=1e-10)
    assert_allclose(
        path.summary()[score].xs(10.0, level="ridge"), path.validation(10).scores()[score]
    )


def test_errors_are_those_of_paired_differences_and_choose_the_simplest(rng):
    x = np.linspace(-1, 1, 50)
    y = x**2 + 0.25 * x**3 + rng.normal(0, 0.1, 50)
    fit = jaxreg.fit(Polynomial(1), x, y)
    splitter = splits.KFold(5, repeats=3)
    selection = jaxreg.select(fit, degree=range(7), splits=splitter, score="mae", seed=4)
    runs = (
        jaxreg.cross_validate(jaxreg.fit(Polynomial(k), x, y), splitter, seed=4) for k in range(7)
    )
    losses = np.array([np.abs(cv.predictions - y).mean(axis=0) for cv in runs])
    means = losses.mean(axis=1)
    best = losses.mean(axis=1).argmin()
    table = selection.summary()
    stderr = losses.std(axis=1, ddof=1) / np.sqrt(50)
    assert_allclose(table[["mae", "stderr"]].T, [means, stderr])
    assert_allclose(
        table["difference_stderr"],
        (losses - losses[best]).std(axis=1, ddof=1) / np.sqrt(50),
        atol=1e-12,
    )
    assert selection.best.degree == best
    assert selection.one_se.degree == np.argmax(means <= means[best] + stderr[best])


def test_grid_of_two_settings(rng):
    x = np.linspace(0, 5, 30)
    y = np.sin(x) + rng.normal(0, 0.1, 30)
    table = jaxreg.select(
        jaxreg.fit(RadialBasis(1), x, y), width=[0.5, 2], ridge=[0.01, 1]
    ).summary()
    expected = jaxreg.loo(jaxreg.fit(RadialBasis(2, ridge=0.01), x, y)).scores()["rmse"]
    assert_allclose(table.loc[(2, 0.01), "rmse"], expected)


def test_formulas_are_compared_on_the_same_rows_and_response(rng):
    table = pd.DataFrame(rng.uniform(1, 2, (30, 4)), columns=list("yabc"))
    table.loc[3, "a"] = np.nan
    table.loc[5, "c"] = np.nan
    fit = jaxreg.fit(Linear("y ~ a"), data=table, missing="drop")
    selection = jaxreg.select(fit, {"b": Linear("y ~ b"), "square": Polynomial(2)})
    expected = jaxreg.loo(jaxreg.fit(Linear(), "b", "y", data=table.drop(3))).scores()["rmse"]
    assert_allclose(selection.summary().loc["b", "rmse"], expected)
    for formula, message in {
        "y ~ c": "row 5.*same rows",
        "log(y) ~ b": "cannot be compared",
    }.items():
        with pytest.raises(ValueError, match=message):
            jaxreg.select(fit, [Linear(formula)])


def test_a_model_that_fails_in_a_split_is_not_ranked(rng):
    fit = jaxreg.fit(Polynomial(1), np.arange(6), rng.normal(size=6))
    selection = jaxreg.select(fit, degree=[1, 5])
    assert selection.best.degree == 1 and "Not ranked" in repr(selection)


def test_candidates_use_a_table_snapshot_and_exclude_the_response(rng):
    table = pd.DataFrame(rng.uniform(1, 2, (30, 2)), columns=["y", "a"])
    fit = jaxreg.fit(Linear("log(y) ~ log(a)"), data=table)
    expected = jaxreg.loo(jaxreg.fit(Linear(), table["a"], np.log(table["y"]))).scores()["rmse"]
    table.loc[:, "a"] = np.sort(table["a"])
    assert_allclose(
        jaxreg.select(fit, [Linear("a"), Linear("."), Polynomial(1)]).summary()["rmse"], expected
    )
