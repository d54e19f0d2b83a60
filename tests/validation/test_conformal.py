"""Jackknife+ and CV+ bands equal their definitions."""

import math
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jaxreg
from jaxreg import GP, Linear, families, kernels, splits

POINTS = np.array([-3.0, 0.1, 0.5, 2.0])


def draw_data(seed, row_count):
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, 1, row_count)
    return x, 2 + np.sin(3 * x) + 0.2 * rng.standard_t(4, row_count)


def compute_ends(predict, y, labels, scale=1):
    """Return each row's interval at `POINTS`. `predict` maps a training mask to predictions."""
    ends = np.empty((len(y), len(POINTS), 2))
    for label in np.unique(labels):
        is_test = labels == label
        at_rows, at_points = predict(~is_test)
        errors = (np.abs(y - at_rows) * scale)[is_test]
        ends[is_test] = at_points[:, None] + errors[:, None, None] * [-1, 1]
    return ends


def select_limits(ends, level):
    rank = math.ceil(Fraction(str(level)) * (len(ends) + 1))
    if rank > len(ends):
        return np.tile([-np.inf, np.inf], (len(POINTS), 1))
    ordered = np.sort(ends, axis=0)
    return np.column_stack([ordered[-rank, :, 0], ordered[rank - 1, :, 1]])


def make_line_predictor(x, y, weights):
    def predict(is_training):
        line = np.polyfit(x[is_training], y[is_training], 1, w=np.sqrt(weights[is_training]))
        return np.polyval(line, x), np.polyval(line, POINTS)

    return predict


@given(
    seed=st.integers(0, 1000),
    row_count=st.sampled_from([9, 18, 19, 39, 60]),
    level=st.sampled_from([0.3, 0.8, 0.9, 0.95]),
    fold_count=st.sampled_from([None, 3, 7]),
)
def test_weighted_band_equals_a_loop(seed, row_count, level, fold_count):
    x, y = draw_data(seed, row_count)
    weights = 1.0 + np.arange(row_count) % 3
    fit = jaxreg.fit(Linear(), x, y, weights=weights)
    validation = (
        jaxreg.cross_validate(fit, splits.KFold(fold_count), seed=seed)
        if fold_count
        else jaxreg.loo(fit)
    )
    predict = make_line_predictor(x, y, weights)
    ends = compute_ends(predict, y, validation.split, np.sqrt(weights / 4))
    prediction = validation.predict(POINTS, weights=4)
    assert_allclose(prediction.prediction_band(level), select_limits(ends, level), atol=1e-10)
    assert_allclose(prediction.mean, predict(weights > 0)[1])


FIXED_KERNEL = kernels.RBF(fixed={"length_scale": 0.3, "amplitude": 1})


@pytest.mark.parametrize(
    ("model", "arguments"),
    [
        (jaxreg.RadialBasis(0.3, ridge=0.1), {}),
        *(
            pytest.param(*case, marks=pytest.mark.extended)
            for case in [
                (GP(FIXED_KERNEL, mean="linear"), {"sigma": 0.2}),
                (GP(FIXED_KERNEL, inducing=np.linspace(0, 1, 4)), {"sigma": 0.2}),
                (Linear(family=families.Gamma()), {}),
                (Linear(family=families.Quantile(0.3)), {}),
                (jaxreg.Curve(lambda x, a, b: a * 2 ** (b * x), [2, 0]), {}),
            ]
        ),
    ],
    ids=["radial", "gp", "sparse gp", "gamma", "quantile", "curve"],
)
def test_other_models_equal_a_loop(model, arguments):
    x, y = draw_data(0, 19)
    fit = jaxreg.fit(model, x, y, **arguments)

    def predict(is_training):
        refit = jaxreg.fit(model, x[is_training], y[is_training], **arguments)
        return refit.predict(x).mean, refit.predict(POINTS).mean

    for validation in (jaxreg.loo(fit), jaxreg.cross_validate(fit, splits.KFold(10), seed=0)):
        expected = select_limits(compute_ends(predict, y, validation.split), 0.8)
        prediction = validation.predict(POINTS)
        assert_allclose(prediction.prediction_band(0.8), expected, rtol=1e-5)
        assert_allclose(prediction.mean, fit.predict(POINTS).mean)


@pytest.mark.extended
def test_errors_of_counts_are_scaled_by_the_root_of_the_exposure(rng):
    x = rng.uniform(0, 1, 20)
    exposure = rng.uniform(1, 9, 20)
    y = rng.poisson(exposure * np.exp(1 + x))

    def predict(is_training):
        design = sm.add_constant(x[is_training])
        glm = sm.GLM(y[is_training], design, sm.families.Poisson(), exposure=exposure[is_training])
        line = glm.fit().params[::-1]
        return exposure * np.exp(np.polyval(line, x)), 5 * np.exp(np.polyval(line, POINTS))

    fit = jaxreg.fit(Linear(family=families.Poisson()), x, y, exposure=exposure)
    band = jaxreg.loo(fit).predict(POINTS, exposure=5).prediction_band(0.8)
    ends = compute_ends(predict, y, np.arange(20), np.sqrt(5 / exposure))
    assert_allclose(band, select_limits(ends, 0.8), rtol=1e-5)


def test_each_group_has_equal_weight():
    sizes = np.resize([1, 2, 4], 14)
    groups = np.arange(14).repeat(sizes)
    x, y = draw_data(0, len(groups))
    ends = compute_ends(make_line_predictor(x, y, np.ones(len(x))), y, groups)
    # Each group has 4 equal shares, and so does the new one, which lies at infinity.
    ends = np.sort(ends.repeat(4 // sizes[groups], axis=0), axis=0)
    rank = 4 * 15 * 8 // 10
    band = (
        jaxreg.loo(jaxreg.fit(Linear(), x, y, groups=groups)).predict(POINTS).prediction_band(0.8)
    )
    assert_allclose(band, np.column_stack([ends[-rank, :, 0], ends[rank - 1, :, 1]]))


def test_each_data_set_of_a_ragged_stack_gets_its_own_band():
    x, y = np.array([draw_data(seed, 50) for seed in range(4)]).swapaxes(0, 1)
    y[1, :20] = y[2, 10:] = y[3, 1:] = np.nan
    prediction = jaxreg.loo(jaxreg.fit_many(Linear(), x, y, missing="drop")).predict(POINTS)
    bands = prediction.prediction_band()
    for index in range(3):
        single = jaxreg.loo(jaxreg.fit(Linear(), x[index], y[index], missing="drop"))
        assert_allclose(bands[index], single.predict(POINTS).prediction_band())
    assert np.isinf(bands[2]).all() and np.isnan(bands[3]).all()
    assert "at least 19 rows" in "".join(prediction.summary().attrs["notes"])


def test_a_failed_split_counts_as_an_infinite_error():
    x, y = draw_data(0, 30)
    fit = jaxreg.fit(Linear(), np.column_stack([x, np.arange(30) == 0]), y)
    prediction = jaxreg.loo(fit).predict(np.column_stack([POINTS, 0 * POINTS]))
    ends = compute_ends(make_line_predictor(x[1:], y[1:], np.ones(29)), y[1:], np.arange(29))
    ends = np.concatenate([ends, np.tile([-np.inf, np.inf], (1, len(POINTS), 1))])
    for level in (0.8, 0.95):
        assert_allclose(prediction.prediction_band(level), select_limits(ends, level))
    assert "infinite errors" in "".join(prediction.summary().attrs["notes"])


@pytest.mark.parametrize(
    ("splitter", "message"),
    [
        (splits.KFold(3, repeats=2), "hold out some rows 2 times"),
        (splits.HoldOut(), "never hold out"),
        ([(range(10, 19), range(10)), (range(10), range(10, 20))], "omit or repeat"),
    ],
)
def test_splits_must_partition_the_rows(splitter, message):
    validation = jaxreg.cross_validate(jaxreg.fit(Linear(), *draw_data(0, 20)), splitter, seed=0)
    with pytest.raises(ValueError, match=message):
        validation.predict(POINTS)


def test_error_bars_are_checked():
    x, y = draw_data(0, 20)
    with pytest.raises(ValueError, match="exchangeable"):
        jaxreg.loo(jaxreg.fit(Linear(), x, y, cov=np.eye(20) + 0.1)).predict(POINTS)
    with pytest.raises(ValueError, match="the fit has no `sigma`"):
        jaxreg.loo(jaxreg.fit(Linear(), x, y)).predict(POINTS, sigma=1)
    validation = jaxreg.loo(jaxreg.fit(Linear(), x, y, sigma=1 + x))
    with pytest.raises(ValueError, match=r"predict\(x, sigma=...\)"):
        validation.predict(POINTS).prediction_band()
    ends = compute_ends(make_line_predictor(x, y, (1 + x) ** -2), y, np.arange(20), 3 / (1 + x))
    assert_allclose(
        validation.predict(POINTS, sigma=3).prediction_band(), select_limits(ends, 0.95)
    )


def test_a_loaded_validation_predicts_with_its_fit(tmp_path):
    fit = jaxreg.fit(Linear(), *draw_data(0, 40))
    validation = jaxreg.cross_validate(fit, seed=0)
    jaxreg.save(validation, tmp_path / "cv.npz")
    band = jaxreg.load(tmp_path / "cv.npz", fit=fit).predict(POINTS).prediction_band()
    assert_array_equal(band, validation.predict(POINTS).prediction_band())
    assert validation.predict([]).prediction_band().shape == (0, 2)
    with pytest.raises(ValueError, match="fit=fit"):
        jaxreg.load(tmp_path / "cv.npz").predict(POINTS)


def test_memory_does_not_grow_with_rows_times_points():
    prediction = jaxreg.loo(jaxreg.fit(Linear(), *draw_data(0, 20_000))).predict(np.zeros(2000))
    tracemalloc.start()
    try:
        prediction.prediction_band()
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 8 * 20_000 * 2000 / 4
