"""A GP's bands allow for the error in its hyperparameters."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxreg
from jaxreg import GP, kernels

POINTS = np.array([0.5, 5.0, 11.0])


def draw_data(seed, row_count=32):
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, 10, row_count)
    return x, np.sin(x) + 0.2 * rng.normal(size=row_count)


def compute_half_width(band):
    return np.diff(band)[..., 0] / 2


def integrate_prediction_variance(x, y, mean):
    """Return the mean squared distance of a new y from `mean`, on a grid of hyperparameters."""
    grids = [np.linspace(-3.3, -0.7, 16), np.linspace(-1.5, 2, 16), np.linspace(-2.5, 0, 16)]
    logs = np.array(np.meshgrid(*grids)).reshape(3, -1, 1, 1)
    length, amplitude, noise = np.exp(logs) * np.reshape(
        [np.ptp(x), y.std(), y.std()], (3, 1, 1, 1)
    )
    both = np.r_[x, POINTS]
    joint = amplitude**2 * np.exp(-(((both[:, None] - both) / length) ** 2) / 2)
    # A large constant term stands for a flat prior of the mean.
    joint += noise**2 * np.eye(len(both))[None] + 1e4
    n = len(x)
    precision = np.linalg.inv(joint[:, :n, :n])
    log_density = (np.linalg.slogdet(precision)[1] - precision @ y @ y) / 2
    log_density -= np.abs(logs[:, :, 0, 0]).T @ [1, 1, 2]
    gains = joint[:, n:, :n] @ precision
    variances = np.einsum("kii->ki", joint[:, n:, n:] - gains @ joint[:, :n, n:])
    squares = variances + (gains @ y - mean[None]) ** 2
    return np.average(squares, axis=0, weights=np.exp(log_density - log_density.max()))


def test_band_matches_integration_over_a_grid():
    x, y = draw_data(0)
    fit = jaxreg.fit(GP(), x, y)
    prediction = fit.predict(POINTS)
    expected = stats.norm.ppf(0.975) * np.sqrt(integrate_prediction_variance(x, y, prediction.mean))
    errors = compute_half_width(prediction.prediction_band()) / expected - 1
    # Outside the data the variance follows the squared amplitude, whose relative sd is about 0.6.
    # Its mean over 16 nodes gives the width a Monte Carlo error of 0.6 / 4 / 2.
    assert (np.abs(errors) < [0.04, 0.04, 2 * 0.075]).all()
    simultaneous = compute_half_width(prediction.confidence_band(simultaneous=True))
    ratios = simultaneous / compute_half_width(prediction.confidence_band())
    assert_allclose(ratios, stats.norm.ppf((1 + 0.95 ** (1 / 3)) / 2) / 1.96, rtol=0.03)


def test_classical_band_takes_the_hyperparameters_as_known():
    x, y = draw_data(0)
    default = jaxreg.fit(GP(), x, y).predict(POINTS)
    classical = jaxreg.fit(GP(), x, y, covariance="classical").predict(POINTS)
    half_width = compute_half_width(classical.prediction_band())
    assert_allclose(half_width, stats.norm.ppf(0.975) * default.observed_sd)
    assert (compute_half_width(default.prediction_band()) > half_width).all()
    assert_array_equal(default.mean, classical.mean)


def test_fixed_hyperparameters_keep_their_band():
    kernel = kernels.RBF(fixed={"length_scale": 1, "amplitude": 1})
    fit = jaxreg.fit(GP(kernel), *draw_data(0), sigma=0.2)
    classical = fit.predict(POINTS, covariance="classical")
    assert_array_equal(fit.predict(POINTS).prediction_band(), classical.prediction_band())


@pytest.mark.extended
def test_band_depends_on_neither_units_nor_the_stack():
    x, y = np.array([draw_data(seed) for seed in range(3)]).swapaxes(0, 1)
    y[2] = np.nan
    bands = jaxreg.fit_many(GP(), x, y, missing="drop").predict(POINTS).prediction_band()
    assert np.isnan(bands[2]).all()
    for index in range(2):
        fit = jaxreg.fit(GP(), 1e3 * x[index] - 7, 1e-4 * y[index] + 1)
        band = fit.predict(1e3 * POINTS - 7).prediction_band()
        assert_allclose((band - 1) * 1e4, bands[index], atol=2e-3)


@pytest.mark.extended
def test_band_covers_the_ethanol_spectrum_although_the_noise_sd_falls_to_zero(reference):
    spectrum = reference("ethanol/ethanol_IR.csv").to_numpy()
    x, y = spectrum[(spectrum[:, 0] >= 2750) & (spectrum[:, 0] <= 3100)].T
    noise_sds = []
    for step in range(4, 9):
        for offset in range(step):
            is_fitted = np.arange(len(x)) % step == offset
            fit = jaxreg.fit(GP(), x[is_fitted], y[is_fitted])
            band = fit.predict(x[~is_fitted]).prediction_band()
            assert jaxreg.metrics.coverage(y[~is_fitted], band) >= 0.86
            noise_sds.append(fit.noise_sd)
            if (step, offset) == (6, 1):
                boot = jaxreg.bootstrap(fit, 99, seed=0)
                band = boot.predict(x[~is_fitted]).prediction_band()
                assert jaxreg.metrics.coverage(y[~is_fitted], band) >= 0.86
    assert min(noise_sds) < 1e-6
