"""Default intervals where one row nearly determines a parameter."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg
from tests.helpers import make_design

DOSES = 2.0 ** np.arange(8)


@pytest.mark.parametrize("power", [0, 0.5, 1])
def test_robust_intervals_cover_at_a_moderate_width(rng, power):
    row_sd = DOSES**power
    fits = jaxreg.fit_many(jaxreg.Linear(), DOSES, row_sd * rng.normal(size=(3000, len(DOSES))))
    lower, upper = fits.interval()[fits.covariance_kind == "hc3", 1].T
    true_sd = np.linalg.norm(np.linalg.pinv(make_design(DOSES))[1] * row_sd)
    assert np.mean((lower < 0) & (upper > 0)) > 0.92
    # With 1 degree of freedom, the t quantile alone would be 6.5 times the normal one.
    assert np.median(upper - lower) < 5 * (2 * 1.96 * true_sd)


def test_small_residual_of_high_leverage_gets_the_pooled_variance():
    x = np.r_[np.linspace(0, 1, 30), 6]
    design = make_design(x)
    y = np.r_[np.resize([1, -1], 30) * np.geomspace(3, 0.03, 30), 0]
    y[-1] = design[-1] @ np.linalg.lstsq(design[:-1], y[:-1])[0]
    fit = jaxreg.fit(jaxreg.Linear(), x, y)
    loadings = np.linalg.pinv(design)
    complement = 1 - np.diag(design @ loadings)
    variances = (fit.residuals / complement) ** 2
    variances[-1] = fit.residuals @ fit.residuals / (len(x) - 2) / complement[-1]
    assert fit.covariance_kind == "hc3"
    assert_allclose(fit.stderr**2, loadings**2 @ variances)
