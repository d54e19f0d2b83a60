import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import Ridge
from sklearn.metrics.pairwise import rbf_kernel

import jaxreg
from jaxreg import RadialBasis, metrics, splits


def compute_rbf_basis(x, centers, width):
    return rbf_kernel(x.reshape(len(x), -1), centers.reshape(len(centers), -1), 0.5 / width**2)


def predict_reference(model, x, y, weights, x_new):
    centers = x if model.centers is None else np.array(model.centers)
    basis_values = compute_rbf_basis(x, centers, model.width)
    sqrt_weights = np.sqrt(weights)
    if model.ridge:
        return (
            Ridge(model.ridge)
            .fit(basis_values, y, weights)
            .predict(compute_rbf_basis(x_new, centers, model.width))
        )
    means = np.average(basis_values, 0, weights)
    offset = np.average(y, 0, weights)
    coefficients = np.linalg.pinv((basis_values - means) * sqrt_weights[:, None], model.rcond) @ (
        (y - offset) * sqrt_weights
    )
    return offset + (compute_rbf_basis(x_new, centers, model.width) - means) @ coefficients


MODELS = [
    RadialBasis(0.1),
    RadialBasis(3.0),
    RadialBasis(0.3, ridge=0.01),
    RadialBasis(4, ridge=1e-3),
    RadialBasis(0.7, centers=np.linspace(0, 5, 8)),
]


@pytest.mark.parametrize("model", MODELS, ids=lambda model: str(model.width))
def test_fit_and_every_split_match_independent_fits(rng, model):
    x = np.linspace(0, 5, 40)
    weights = rng.uniform(0.5, 2, 40)
    y = np.sin(x) + rng.normal(0, 0.05, 40)
    weights = weights / weights.mean()
    fit = jaxreg.fit(model, x, y, weights=weights)
    assert_allclose(
        fit.predict(x + 0.03).mean, predict_reference(model, x, y, weights, x + 0.03), atol=1e-7
    )
    centers = x if model.centers is None else np.array(model.centers)
    assert_allclose(
        fit.params[0] + compute_rbf_basis(x, centers, model.width) @ fit.params[1:],
        fit.fitted,
        atol=1e-7,
    )
    for cv in (jaxreg.loo(fit), jaxreg.cross_validate(fit, splits.KFold(4), seed=0)):
        for split, params in enumerate(cv.params):
            test = cv.split == split
            expected = predict_reference(model, x[~test], y[~test], weights[~test], x[test])
            assert_allclose(cv.predictions[test], expected, atol=1e-6)
            assert_array_equal(np.isnan(params[1:]), test if model.centers is None else False)


def test_stack_of_different_ranks_equals_separate_fits(rng):
    x = rng.uniform(size=(3, 25, 2)) * [[[1]], [[3]], [[9]]]
    y = rng.normal(size=(3, 25))
    y[1, :5] = np.nan
    model = RadialBasis([4, 6], rcond=1e-4)
    stack = jaxreg.fit_many(model, x, y, missing="drop")
    assert len(set(stack.rank)) == 3
    for k in range(3):
        single_fit = jaxreg.fit(model, x[k], y[k], missing="drop")
        for name in ("rank", "noise_sd", "aic"):
            assert_allclose(getattr(stack, name)[k], getattr(single_fit, name))
        assert_allclose(stack.predict(x[:1]).sd[k], single_fit.predict(x[0]).sd, rtol=1e-6)
        assert_allclose(
            jaxreg.loo(stack).scores().loc[k], jaxreg.loo(single_fit).scores(), rtol=1e-6
        )


def test_loo_predictions_are_equivariant_under_a_change_of_units(rng):
    x = rng.uniform(0, 5, 30)
    y = rng.normal(size=30)
    first = jaxreg.loo(jaxreg.fit(RadialBasis(1, ridge=0.1), x, y))
    second = jaxreg.loo(jaxreg.fit(RadialBasis(1e-6, ridge=0.1), 1e-6 * x + 1e-3, 1e9 * y))
    assert_allclose(second.predictions, 1e9 * first.predictions, rtol=1e-7)


def test_bootstrap_holds_the_basis_fixed(rng):
    x = np.linspace(0, 5, 60)
    fit = jaxreg.fit(RadialBasis(1.0), x, np.sin(x) + rng.normal(0, 0.1, 60))
    boot = jaxreg.bootstrap(fit, 20_000, scheme="parametric", seed=0)
    assert_allclose(boot.predict(x).sd, fit.predict(x).sd, rtol=0.03)
    assert jaxreg.bootstrap(fit, 99).scheme in ("wild", "residual")
    assert f"rank is {fit.rank} of 61" in repr(fit)


def test_interpolating_fit_error_suggests_ridge():
    fit = jaxreg.fit(RadialBasis(0.5), np.arange(9), np.arange(9) % 3)
    assert fit.rank == 9
    for call in (fit.predict([1]).confidence_band, lambda: jaxreg.bootstrap(fit)):
        with pytest.raises(ValueError, match="`ridge`"):
            call()


def test_ethanol_peak_gives_the_published_scores(reference):
    published = reference("ethanol/chapter_numbers.json")
    x, y = reference("ethanol/ethanol_IR.csv").to_numpy()[475:575].T

    def cross_validate_width(width, data_splits):
        return jaxreg.cross_validate(jaxreg.fit(RadialBasis(width), x, y), data_splits)

    every_third = cross_validate_width(10, splits.EveryNth(3))
    assert_allclose(every_third.scores()["r2"], published["every_third"]["r2_heldout"], rtol=1e-10)
    all_predictions = jaxreg.fit(RadialBasis(10), x[::3], y[::3]).predict(x).mean
    assert_allclose(metrics.r2(y, all_predictions), published["every_third"]["r2_all"], rtol=1e-10)
    holdout = published["split_60_40"]
    assert_allclose(
        cross_validate_width(5, [(holdout["train_idx"], holdout["test_idx"])]).scores()["r2"],
        holdout["r2_test"],
        rtol=1e-10,
    )
    folds = [(np.setdiff1d(range(100), test), test) for test in published["kfold"]["test_idx"]]
    assert_allclose(
        cross_validate_width(100, folds).fold_scores()["r2"], published["kfold"]["r2"], rtol=1e-8
    )

    loo = jaxreg.loo(jaxreg.fit(RadialBasis(10), x, y))
    assert_allclose(np.abs(loo.predictions - y), published["loo"]["abs_errors"], atol=1e-9)
    # The published mean of one-point RMSEs equals the mean absolute error.
    expected = published["loo"]["rmse_mean"], published["loo"]["pooled_rmse"]
    assert_allclose(loo.scores()[["mae", "rmse"]], expected, rtol=1e-8)
    assert (
        loo.fit.rank
        == 1 + published["condition_numbers"]["loo_all_points"]["rank_centered"]["1e-06"]
    )


def test_anscombe_gives_the_published_scores_and_band(reference):
    published = reference("ethanol/chapter_numbers.json")
    fits = {}
    for name, table in jaxreg.datasets.anscombe().groupby("dataset"):
        fit = jaxreg.fit(jaxreg.Linear(), "x", "y", data=table)
        fits[name] = fit
        for score in ("r2", "mae", "rmse", "max_error"):
            assert_allclose(
                getattr(metrics, score)(table["y"], fit.fitted), published["anscombe"][name][score]
            )
        sd = metrics.residual_sd(table["y"], fit.fitted, 2)
        assert_allclose(sd, published["anscombe"][name]["residual_sd_ddof2"])
    band = published["prediction_band_dataset_I"]
    assert_allclose(fits["I"].predict(band["x_dense"]).observed_sd, band["y_error"])


def test_confidence_band_raises_when_residual_df_is_near_zero(rng):
    fit = jaxreg.fit(RadialBasis(0.2, ridge=1e-3), np.linspace(0, 10, 30), rng.normal(size=30))
    with pytest.raises(ValueError, match="larger `ridge`"):
        fit.predict([5]).confidence_band()
