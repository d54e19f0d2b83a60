"""Fits of composite curves, their components and peaks, and the verbs that take them."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import leastsq

import jaxreg
from jaxreg import Curve, curves
from jaxreg.studies import Analytic
from tests.composites.helpers import (
    TRUTH,
    X,
    compute_gaussian,
    compute_spectrum,
    fit_with_scipy,
    make_model,
    make_spectrum,
)

POINTS = np.array([3.0, 4.2, 5.1])
AREA_FACTOR = np.sqrt(2 * np.pi)
FWHM_FACTOR = np.sqrt(8 * np.log(2))


@pytest.fixture(scope="module")
def fit():
    return jaxreg.fit(make_model(), X, make_spectrum(), covariance="classical")


def test_fit_components_and_peaks_match_scipy_and_the_delta_method(fit):
    params, covariance = fit_with_scipy(compute_spectrum, X, make_spectrum(), TRUTH)
    assert_allclose(fit.params, params, rtol=1e-7)
    components = fit.components(POINTS)
    assert list(components) == ["a", "b", "polynomial"]
    assert_allclose(sum(term.mean for term in components.values()), fit.predict(POINTS).mean)
    height, center, width = params[3:6]
    values = compute_gaussian(POINTS, height, center, width)
    u = (POINTS - center) / width
    gradients = values * np.array([np.full(3, 1 / height), u / width, u**2 / width])
    variances = np.diag(gradients.T @ covariance[3:6, 3:6] @ gradients)
    assert_allclose([components["b"].mean, components["b"].sd ** 2], [values, variances], 1e-5)
    with pytest.raises(ValueError, match="no prediction band"):
        components["b"].prediction_band()

    peaks = fit.peaks()
    assert peaks.names == ("a_area", "a_fwhm", "b_area", "b_fwhm")
    gradients = np.array([[AREA_FACTOR * width, 0, AREA_FACTOR * height], [0, 0, FWHM_FACTOR]])
    assert_allclose(peaks.params[2:], [AREA_FACTOR * height * width, FWHM_FACTOR * width], 1e-7)
    assert_allclose(
        peaks.covariance()[2:, 2:], gradients @ covariance[3:6, 3:6] @ gradients.T, 1e-5
    )
    ratio = fit.derive(lambda p: p["b_area"] / p["a_area"]).params
    assert_allclose(ratio, fit["b_area"] / fit["a_area"])


def test_an_equal_construction_compiles_nothing(fit):
    events = []

    def record_event(event, *_, **__):
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        other = jaxreg.fit(make_model(), X[1:], make_spectrum(1)[1:], covariance="classical")
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)
    assert other.names == fit.names and not any("backend_compile" in event for event in events)


@pytest.mark.extended
def test_draws_give_components_and_peaks_and_survive_saving(fit, tmp_path):
    boot = jaxreg.bootstrap(fit, 199, scheme="residual", seed=0)
    post = jaxreg.posterior(fit, draws=400, seed=0)
    for result, options in ((boot, {"method": "percentile"}), (post, {})):
        draws = result.draws.T
        term = result.components(POINTS, **options)["b"]
        values = compute_gaussian(POINTS[:, None], *draws[3:6])
        assert_allclose(term.sd, values.std(axis=1), rtol=5e-3)
        assert_allclose(
            term.confidence_band(0.8),
            np.quantile(values, [0.1, 0.9], 1, method="weibull").T,
            atol=2e-4,
        )
        assert_allclose(result.peaks()["a_area"], AREA_FACTOR * draws[0] * draws[2])
        assert_allclose(result["b_fwhm"], FWHM_FACTOR * draws[5])
        assert_allclose(result.peaks().interval(), fit.peaks().interval(), rtol=0.04)
        jaxreg.save(result, tmp_path / "draws.npz")
        for copy in (
            jaxreg.load(tmp_path / "draws.npz", fit=fit),
            pickle.loads(pickle.dumps(result)),
        ):
            assert_array_equal(copy.peaks().draws, result.peaks().draws)
        jaxreg.save(result.peaks(), tmp_path / "peaks.npz")
        assert_array_equal(jaxreg.load(tmp_path / "peaks.npz").draws, result.peaks().draws)


@pytest.mark.extended
def test_validation_and_a_stored_study_take_a_composite(fit, tmp_path):
    y = make_spectrum()
    params = fit_with_scipy(compute_spectrum, np.delete(X, 50), np.delete(y, 50), TRUTH)[0]
    assert_allclose(jaxreg.loo(fit).params[50], params, rtol=1e-6)

    def simulate(rng, scenario):
        return X, compute_spectrum(X, *TRUTH) + rng.normal(0, 0.03, len(X))

    def run_study(model):
        truth = {"a_center": TRUTH[1]}
        methods = {"peaks": Analytic(model)}
        return jaxreg.study(
            simulate, methods=methods, truth=truth, n_datasets=20, seed=0, store=tmp_path / "store"
        )

    rows = run_study(make_model()).rows()
    assert_allclose(rows["estimate"], TRUTH[1], atol=0.06)
    pd.testing.assert_frame_equal(run_study(make_model()).rows(), rows)
    with pytest.raises(ValueError, match="different study"):
        run_study(make_model({"start": {"center": 3}}))


@pytest.mark.extended
def test_a_tied_doublet_matches_scipy_and_is_bound_to_its_variables():
    def compute_doublet(x, height, center, width, *line):
        return compute_spectrum(x, height, center, width, 0.6 * height, center + 1.5, width, *line)

    ratio = 0.6
    ties = {
        "a_height": lambda p: p["b_height"] / ratio,
        "b_center": lambda p: p["a_center"] + 1.5,
        "b_width": lambda p: p["a_width"],
    }
    y = make_spectrum()
    fit = jaxreg.fit(Curve(make_model(), tied=ties), X, y, covariance="classical")
    ratio = 0.1
    fit = pickle.loads(pickle.dumps(fit.derive(lambda p: p["a_height"]).fit))
    params, covariance = fit_with_scipy(compute_doublet, X, y, np.delete(TRUTH, [3, 4, 5]))
    assert fit.names == ("a_center", "a_width", "b_height", "c0", "c1")
    tied = fit.derive(lambda p: [p["a_height"], p["b_center"] - 1.5, p["b_width"]])
    assert_allclose(tied.params, params[:3], rtol=1e-7)
    assert_allclose(tied.covariance(), covariance[:3, :3], rtol=1e-5, atol=1e-12)
    assert_allclose(fit.predict(POINTS).mean, compute_doublet(POINTS, *params), rtol=1e-7)


@pytest.mark.extended
def test_a_tie_in_a_function_of_the_user_reports_a_violated_bound():
    model = Curve(lambda x, a, b: a + b * jnp.sin(x), [1], tied={"b": lambda p: -2 * p["a"]})
    y = 3 - 6 * np.sin(X)
    assert_allclose(jaxreg.fit(model, X, y)["b"], -6)
    with pytest.raises(ValueError, match="tied parameter 'b' is -6"):
        jaxreg.fit(Curve(model, bounds={"b": (0, None)}), X, y)


@pytest.mark.extended
@pytest.mark.parametrize("is_bounded", [False, True])
def test_ethanol_band_matches_scipy_and_lmfit(reference, is_bounded):
    from lmfit.models import GaussianModel, LinearModel

    x, y = reference("ethanol/ethanol_IR.csv").to_numpy().T
    x, y = (values[(x > 2650) & (x < 3150)] for values in (x, y))
    bounds = {"height": (0, None)} if is_bounded else {}
    model = sum(curves.gaussian_peak(prefix=f"p{j}_", bounds=bounds) for j in range(3))
    fit = jaxreg.fit(model + curves.polynomial(1), x, y, covariance="classical")
    rng = np.random.default_rng(0)
    start = fit.params + 0.5 * fit.stderr * rng.normal(size=11)
    params, covariance = fit_with_scipy(compute_spectrum, x, y, start, x_scale="jac")
    assert_allclose(fit.params, params, rtol=1e-6)
    assert_allclose(fit.stderr, np.sqrt(np.diag(covariance)), rtol=1e-5)

    peer = sum((GaussianModel(prefix=f"p{j}_") for j in range(3)), LinearModel())
    values = {"intercept": start[-2], "slope": start[-1]}
    for j, (height, center, width) in enumerate(start[:-2].reshape(3, 3)):
        values |= {f"p{j}_amplitude": AREA_FACTOR * height * width}
        values |= {f"p{j}_center": center, f"p{j}_sigma": width}
    options = dict.fromkeys(("xtol", "ftol", "gtol"), 1e-15) | {"jac": "3-point", "x_scale": "jac"}
    result = peer.fit(y, peer.make_params(**values), x=x, method="least_squares", fit_kws=options)
    expected = [result.params[name.replace("area", "amplitude")] for name in fit.peaks().names]
    assert_allclose(fit.peaks().params[::2], [item.value for item in expected[::2]], rtol=1e-6)
    assert_allclose(fit.peaks().stderr, [item.stderr for item in expected], rtol=1e-4)

    # No search from 30 random starts with positive heights does better.
    for start in rng.uniform([0.1, 2850, 10], [0.8, 3000, 50], (30, 3, 3)):
        peer_params = leastsq(
            lambda p: compute_spectrum(x, *p) - y, [*start.ravel(), 0, 0], full_output=True
        )[0]
        if (peer_params[:-2:3] > 0).all():
            rss = ((compute_spectrum(x, *peer_params) - y) ** 2).sum()
            assert rss > (1 - 1e-9) * fit.residuals @ fit.residuals
