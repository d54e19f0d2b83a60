"""`fit_many` of an image keeps its leading axes."""

import numpy as np
import pandas as pd
import pytest
import xarray
from numpy.testing import assert_allclose, assert_array_equal

import jaxreg
from jaxreg import Linear

X = np.linspace(0, 3, 12)
SLOPES = np.arange(6.0).reshape(2, 3)
CUBE = 1 + SLOPES[..., None] * X + np.random.default_rng(0).normal(0, 0.1, (2, 3, 12))


def test_results_keep_the_leading_axes():
    fits = jaxreg.fit_many(Linear(), X, CUBE)
    expected = jaxreg.fit(Linear(), X, CUBE[1, 2])
    assert_allclose(fits["x"][1, 2], np.polyfit(X, CUBE[1, 2], 1)[0])
    for name in ("params", "stderr", "status", "noise_sd", "r2", "residuals", "at_bound", "aic"):
        assert getattr(fits, name).shape[:2] == (2, 3)
        assert_allclose(getattr(fits, name)[1, 2], getattr(expected, name), atol=1e-12)
    assert_allclose(fits.interval()[1, 2], expected.interval())
    assert_allclose(fits.covariance()[1, 2], expected.covariance())
    assert_allclose(fits[1, -1].stderr, expected.stderr)
    assert_allclose(fits.summary().loc[1, 2], expected.summary())
    assert fits.derive(lambda p: 2 * p["x"]).stderr.shape == (2, 3, 1)
    band = expected.predict([1.0, 5.0]).prediction_band()
    assert_allclose(fits.predict([1.0, 5.0]).prediction_band()[1, 2], band)
    assert_allclose(fits.predict(SLOPES[..., None]).mean[1, 2], expected.predict(5.0).mean)
    assert_allclose(jaxreg.loo(fits).scores().loc[1, 2], jaxreg.loo(expected).scores())
    with pytest.raises(TypeError, match="needs 2 indices"):
        fits[0]
    with pytest.raises(IndexError, match="Index 3 is out of range"):
        fits[0, 3]


@pytest.mark.parametrize("shape", [(), (12,), (2, 3, 1), (1, 3, 12), (2, 3, 12)])
def test_error_bars_and_x_broadcast_against_y(shape):
    rng = np.random.default_rng(1)
    sigma = rng.uniform(0.1, 0.2, shape)
    x = X + rng.uniform(size=(2, 1, 12))
    fits = jaxreg.fit_many(Linear(), x, CUBE, sigma=sigma)
    row_sigma = np.broadcast_to(sigma, CUBE.shape)[1, 2]
    expected = jaxreg.fit(Linear(), x[1, 0], CUBE[1, 2], sigma=row_sigma)
    assert_allclose(fits.interval()[1, 2], expected.interval())


def test_masked_pixels_do_not_stop_the_others():
    cube = np.ma.masked_array(CUBE.copy())
    cube[0, 1] = np.ma.masked
    cube[1, 0, :4] = np.nan
    sigma = np.where(cube.mask, 0, 0.1)
    fits = jaxreg.fit_many(Linear(), X, cube, sigma=sigma)
    assert_array_equal(fits.status != 0, [[False, True, False], [False] * 3])
    assert_allclose(fits.params[1, 0], np.polyfit(X[4:], CUBE[1, 0, 4:], 1)[::-1])
    assert_array_equal(fits.n_dropped, [[0, 12, 0], [4, 0, 0]])
    with pytest.raises(ValueError, match=r"data set \(0, 1\) failed"):
        fits[0, 1]


def test_xarray_dimensions_are_matched_by_name():
    coords = {"row": [10, 20], "column": list("abc"), "time": X}
    cube = xarray.DataArray(CUBE, coords, name="signal").transpose("time", "row", "column")
    sigma = xarray.DataArray([0.1, 0.2, 0.3], {"column": list("abc")})
    expected = jaxreg.fit(Linear(), X, CUBE[1, 2], sigma=0.3)
    fits = jaxreg.fit_many(Linear(), cube["time"], cube, sigma=sigma)
    assert fits.summary().index.names == ["row", "column", "parameter"]
    assert_allclose(fits.summary().loc[20, "c"], expected.summary())
    named = jaxreg.fit_many(Linear(), "time", "signal", data={"time": cube["time"], "signal": cube})
    assert_allclose(named["time"][1, 2], expected["x"])
    with pytest.raises(ValueError, match="different pandas indexes or xarray coordinates"):
        jaxreg.fit_many(Linear(), cube["time"][::-1], cube)
    with pytest.raises(ValueError, match=r"`sigma` must be a scalar .* got \(2, 3\)"):
        jaxreg.fit_many(Linear(), X, CUBE, sigma=SLOPES + 1)


@pytest.mark.extended
def test_draws_of_a_curve_keep_the_leading_axes_through_a_file(tmp_path):
    cube = CUBE.copy()
    cube[0, 0] = np.nan
    model = jaxreg.Curve(lambda x, a, b: a + b * x, {"a": 0, "b": SLOPES})
    fits = jaxreg.fit_many(model, X, cube)
    assert_allclose(fits[1, 2].params, np.polyfit(X, CUBE[1, 2], 1)[::-1], rtol=1e-7)
    boot = jaxreg.bootstrap(fits, 199, scheme="residual", seed=0)
    post = jaxreg.posterior(fits, draws=300, warmup=300, seed=0)
    for result in (boot, post):
        assert_allclose(np.median(result["b"][1], axis=-1), SLOPES[1], atol=0.15)
        assert result.interval().shape == (2, 3, 2, 2)
        assert result.predict([1.0]).confidence_band().shape == (2, 3, 1, 2)
        assert result.to_arviz().posterior["b"].shape[-1] == 6
        jaxreg.save(result, tmp_path / "result.npz")
        for loaded in (
            jaxreg.load(tmp_path / "result.npz"),
            jaxreg.load(tmp_path / "result.npz", fit=fits),
        ):
            assert_allclose(loaded.draws, result.draws)
            assert_allclose(loaded.fit.stderr, fits.stderr)
            pd.testing.assert_index_equal(loaded.summary().index, result.summary().index)
    table = jaxreg.compare(bootstrap=boot, bayes=post)
    assert table.index.names[:2] == ["axis_0", "axis_1"]
    validation = jaxreg.cross_validate(fits, seed=0)
    jaxreg.save(validation, tmp_path / "validation.npz")
    assert jaxreg.load(tmp_path / "validation.npz").predictions.shape == (2, 3, 12)
    assert validation.summary().index.nlevels == 3
