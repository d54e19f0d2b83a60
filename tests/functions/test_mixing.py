"""Functions whose value at a point depends on the other points."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg
from tests.functions.helpers import START, X, evaluate_decay, fit_curve, fit_with_scipy

RESPONSE = np.array([0.1, 0.4, 0.3, 0.2])
# Two experiments at the same times, so that x alone does not identify a row.
TIMES = np.tile(X[::2], 2)
GAINS = np.repeat([1, 2], len(X) // 2)


def convolve_decay(x, a, k, c):
    return np.convolve(evaluate_decay(x, a, k, 0), RESPONSE)[: len(x)] + c


def scale_by_row(x, a, k, c):
    return GAINS * evaluate_decay(x, a, k, c)


def simulate_response(f, x):
    return f(x, 3, 0.8, 0.5) + np.random.default_rng(2).normal(0, 0.05, len(x))


Y = simulate_response(convolve_decay, X)


def test_convolution_is_drawn_at_its_own_x_and_refuses_other_points():
    y = simulate_response(convolve_decay, X[::-1])
    fit = fit_curve(convolve_decay, X[::-1], y)
    expected = fit_with_scipy(convolve_decay, X[::-1], y, START)[0]
    ax = jaxreg.plots.fit(fit)
    (line,) = (line for line in ax.lines if line.get_label() == "fit")
    assert_allclose(line.get_xdata(), X)
    assert_allclose(line.get_ydata(), convolve_decay(X[::-1], *expected)[::-1], rtol=1e-7)
    plt.close(ax.figure)
    with pytest.raises(ValueError, match="uses other points"):
        fit.predict(X[5:])


def test_rows_of_weight_zero_stay_in_a_convolution():
    weights = 1.0 * (np.arange(len(X)) % 7 > 0)
    fit = jaxreg.fit(jaxreg.Curve(convolve_decay, START), X, Y, weights=weights)
    assert_allclose(fit.params, fit_with_scipy(convolve_decay, X, Y, START, weights)[0], rtol=1e-7)


def test_loo_leaves_rows_out_by_their_weight():
    predictions = jaxreg.loo(fit_curve(convolve_decay, X, Y)).predictions
    for row in (0, 3, 29):
        params = fit_with_scipy(convolve_decay, X, Y, START, 1.0 * (np.arange(len(X)) != row))[0]
        assert_allclose(predictions[row], convolve_decay(X, *params)[row], rtol=1e-5)


@pytest.mark.extended
def test_calibrated_intervals_and_bands_keep_each_row_with_its_own_data():
    y = simulate_response(scale_by_row, TIMES)
    mixing = fit_curve(scale_by_row, TIMES, y)
    columns = np.column_stack([TIMES, GAINS])
    pointwise = fit_curve(
        lambda x, a, k, c: x[:, 1] * a * np.e ** (-k * x[:, 0]) + x[:, 1] * c, columns, y
    )
    actual, expected = (
        jaxreg.bootstrap(fit, 199, scheme="pairs", seed=0) for fit in (mixing, pointwise)
    )
    assert_allclose(
        actual.interval(method="calibrated"), expected.interval(method="calibrated"), rtol=1e-3
    )
    assert_allclose(
        actual.predict(TIMES, method="percentile").confidence_band(),
        expected.predict(columns, method="percentile").confidence_band(),
        rtol=1e-5,
    )
