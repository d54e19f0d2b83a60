"""Every exported model keeps the contracts of `Estimate`, which are all that the verbs rely on."""

import inspect

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg.estimates.estimate import Model
from jaxreg.estimates.linearized import LinearizedEstimate
from jaxreg.resampling.options import SchemeOptions
from jaxreg.resampling.schemes import Residual

# A model whose constructor has required arguments lists them here.
REQUIRED_ARGUMENTS = {
    "Polynomial": [2],
    "RadialBasis": [1.0],
    "Curve": [lambda x, a, b: a + b * x + (b * x) ** 3 / 50, [1, 1]],
}
MODEL_NAMES = [
    name
    for name in jaxreg.__all__
    if inspect.isclass(value := getattr(jaxreg, name))
    and issubclass(value, Model)
    and not inspect.isabstract(value)
    # Its points have a level as well as an x. It is tested in tests/levels.
    and value is not jaxreg.GlobalCurve
]
X = np.random.default_rng(0).normal(size=40)
Y = 1 + X + np.sin(2 * X) + np.random.default_rng(1).normal(0, 0.3, 40)


@pytest.fixture(
    scope="module", params=[*MODEL_NAMES, pytest.param("noise", marks=pytest.mark.extended)]
)
def fit(request):
    if request.param == "noise":
        return jaxreg.fit(jaxreg.Linear(noise=jaxreg.noise.AR()), X, Y)
    model = getattr(jaxreg, request.param)(*REQUIRED_ARGUMENTS.get(request.param, []))
    return jaxreg.fit(model, X, Y)


def test_state_reproduces_the_parameters_and_the_fitted_values(fit):
    estimate = fit.record
    states = estimate.state[..., None]
    assert states.shape == (1, estimate.layout.size, 1)
    assert_allclose(estimate.param_quantity.evaluate(states)[0, :, 0], fit.params)
    assert_allclose(
        estimate.make_predictor_quantity(X[None, None]).evaluate(states)[0, :, 0],
        fit.fitted,
        rtol=1e-6,
    )
    assert_allclose(fit.predict(X).mean, fit.fitted, rtol=1e-6)
    assert estimate.state[0, estimate.layout.noise_index] == fit["noise_sd"]
    if not fit.model.has_data_dependent_basis:
        coordinates = estimate.compute_coordinates(estimate.params)
        assert_allclose(coordinates, estimate.state[:, estimate.layout.coordinates], atol=1e-12)


def test_split_equals_a_fresh_fit_to_its_training_rows(fit):
    validation = jaxreg.cross_validate(fit, [(np.arange(36), np.arange(36, 40))])
    expected = jaxreg.fit(fit.model, X[:36], Y[:36]).predict(X[36:]).mean
    assert_allclose(validation.predictions[36:], expected, atol=1e-3 * fit.noise_sd)


def test_refit_equals_a_fresh_fit_to_the_same_resample(fit):
    if isinstance(fit.record, LinearizedEstimate):
        indices = np.random.default_rng(2).integers(40, size=(1, 40))
        noise = fit.residuals / np.sqrt(1 - jaxreg.loo(fit).leverage)
        y = fit.fitted + (noise - noise.mean())[indices[0]]
        if fit.model.has_noise_model:
            sampler, scale = Residual().make_dataset_sampler(fit.record, SchemeOptions())
            y = fit.record.build_noisy_datasets(0, scale, sampler.values[0, indices]).y[0]
        refitted = jaxreg.bootstrap(fit, scheme="residual", indices=indices).draws[0]
    else:
        resamples = next(fit.record.iterate_simulated_fits(0, np.array([1, 2], np.uint32), 4))
        y = resamples.data.y[0]
        refitted = resamples.params[0]
    assert_allclose((refitted - jaxreg.fit(fit.model, X, y).params) / fit.stderr, 0, atol=1e-2)
