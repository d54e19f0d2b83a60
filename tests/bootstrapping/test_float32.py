"""Single precision changes a refit by a small fraction of its standard error, in any units."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxreg
from jaxreg import Linear
from jaxreg.families import Huber, Poisson, Quantile
from tests.helpers import fit_least_squares, make_count_data, make_groups, make_regression_data


@pytest.mark.parametrize("scheme", ["pairs", "cluster", "residual", "wild"])
def test_float32_draws_match_float64_beyond_the_float32_range(scheme):
    x, y = make_regression_data()
    for unit in (1, 1e60, 1e-60):
        fit = jaxreg.fit(Linear(), x / unit + 1e6 / unit, y * unit, groups=make_groups(scheme))
        single, double = (
            jaxreg.bootstrap(fit, 500, scheme=scheme, seed=0, precision=precision)
            for precision in ("float32", "float64")
        )
        assert 0 < np.abs((single.draws - double.draws) / double.stderr).max() < 1e-4
        assert_allclose(single["noise_sd"], double["noise_sd"], rtol=1e-5)
    assert (single.precision, double.precision) == ("float32", "float64")
    assert single.draws.dtype == np.float64


def test_nearly_singular_refits_fall_back_to_float64(rng):
    x, y = make_regression_data()
    x[:, 1] *= np.where(np.arange(40) < 2, 1, 1e-3)
    x[:37, 0] = 0
    indices = rng.integers(40, size=(200, 40))
    boot = jaxreg.bootstrap(jaxreg.fit(Linear(), x, y), indices=indices, precision="float32")
    assert_array_equal(boot.status != 0, indices.max(axis=1) <= 36)
    expected = [fit_least_squares(x[rows], y[rows]) for rows in indices[boot.status == 0]]
    assert_allclose(boot.draws[boot.status == 0], expected, rtol=1e-4, atol=1e-4)


def test_noise_sd_is_accurate_in_resamples_that_omit_an_outlier():
    x, y = make_regression_data()
    y[15] = 1e5
    single, double = (
        jaxreg.bootstrap(
            jaxreg.fit(Linear(), x, y), 500, scheme="pairs", seed=0, precision=precision
        )
        for precision in ("float32", "float64")
    )
    assert_allclose(single["noise_sd"], double["noise_sd"], rtol=1e-4)


@pytest.mark.extended
@pytest.mark.parametrize("family", [Poisson(), Huber()], ids=repr)
def test_searches_of_a_family_end_where_float64_does(family):
    x, y, _ = make_count_data(Poisson())
    assert_searches_agree(jaxreg.fit(Linear(family=family), x, y))


@pytest.mark.parametrize("offset", [0, 1e9])
@pytest.mark.extended
def test_searches_of_a_curve_end_where_float64_does_even_if_float32_fails(rng, offset):
    x = np.linspace(0.1, 3, 30)
    curve = jaxreg.Curve(lambda x, a, rate, c: a * jnp.exp(-rate * x) + c, [3, 1, offset])
    assert_searches_agree(jaxreg.fit(curve, x, offset + 3 * np.exp(-x) + rng.normal(0, 0.1, 30)))


def assert_searches_agree(fit):
    single, double = (
        jaxreg.bootstrap(fit, 200, scheme="pairs", seed=0, precision=precision)
        for precision in ("float32", "float64")
    )
    assert_array_equal(single.status, double.status)
    assert (single.draws != double.draws).any() or fit.params[-1] > 1e8
    assert np.abs((single.draws - double.draws) / fit.stderr).max() < 1e-3


def test_a_quantile_rejects_float32():
    x, y, _ = make_count_data(Poisson())
    with pytest.raises(ValueError, match="`Quantile`"):
        jaxreg.bootstrap(jaxreg.fit(Linear(family=Quantile()), x, y), precision="float32")
    with pytest.raises(ValueError, match="`precision`"):
        jaxreg.bootstrap(jaxreg.fit(Linear(), x, y), precision="half")
