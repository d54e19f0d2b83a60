"""``fit["name"]``, ``fits[index]``, and pickling of results and predictions."""

import pickle
from copy import copy as shallow_copy
from copy import deepcopy

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxreg
from jaxreg import GP, Curve, Linear, Polynomial, RadialBasis, families

RNG = np.random.default_rng(3)
X = np.sort(RNG.uniform(0.5, 5, (3, 24)))
Y = 3 * X / (1 + X) + RNG.normal(0, 0.1, X.shape)
COUNTS = RNG.poisson(2 * X).astype(float)
SIGMA = RNG.uniform(0.05, 0.2, X.shape)
LAGS = np.abs(np.subtract.outer(range(24), range(24)))
NEW_X = [1.0, 2.5]


def evaluate_saturation(x, top, half):
    return top * x / (half + x)


# Each entry has a model, responses and other arguments of `fit_many`.
LEAST_SQUARES_CASES = {
    "linear": (Linear(), Y, {}),
    "weights": (Polynomial(2, ridge=0.1), Y, {"weights": SIGMA}),
    "groups": (Linear(), Y, {"groups": np.arange(24) // 2}),
    "cov": (Linear(), Y, {"cov": 0.01 * 0.5**LAGS}),
    "radial": (RadialBasis(2.0, ridge=0.01), Y, {}),
}
ITERATIVE_CASES = {
    "curve": (Curve(evaluate_saturation, {"top": [3, 2.9, 3.1], "half": 1}), Y, {"sigma": SIGMA}),
    "poisson": (Linear(family=families.Poisson()), COUNTS, {"exposure": 10 * SIGMA}),
    "gp": (GP(), Y, {}),
}
MISSING = np.zeros(X.shape, bool)
MISSING[1, [4, 5, 23]] = True


def fit_stack(model, y, arguments):
    return jaxreg.fit_many(model, X, np.where(MISSING, np.nan, y), missing="drop", **arguments)


def fit_single_dataset(model, y, arguments):
    """Fit data set 1 of `fit_stack`, which has missing rows."""
    arguments = {k: v[1] if np.shape(v) == X.shape else v for k, v in arguments.items()}
    return jaxreg.fit(model, X[1], np.where(MISSING, np.nan, y)[1], missing="drop", **arguments)


@pytest.mark.parametrize("case", LEAST_SQUARES_CASES.values(), ids=LEAST_SQUARES_CASES)
def test_indexed_fit_equals_the_fit_of_its_dataset(case):
    indexed_fit = fit_stack(*case)[-2]
    expected = fit_single_dataset(*case)
    assert indexed_fit.names == expected.names and indexed_fit.n_dropped == 3
    assert_array_equal(indexed_fit.kept, expected.kept)
    for name in ("params", "stderr", "fitted", "aic", "df_residual"):
        assert_allclose(getattr(indexed_fit, name), getattr(expected, name), 1e-6, err_msg=name)
    assert repr(indexed_fit.predict(NEW_X)) == repr(expected.predict(NEW_X))


@pytest.mark.parametrize("case", ITERATIVE_CASES.values(), ids=ITERATIVE_CASES)
def test_indexed_fit_keeps_the_stack_solution_and_can_be_pickled(case):
    fits = fit_stack(*case)
    indexed_fit = pickle.loads(pickle.dumps(fits[1]))
    assert type(indexed_fit) is type(fits) and len(indexed_fit.fitted) == 21
    assert [indexed_fit[name] for name in indexed_fit.names] == fits.params[1].tolist()
    if isinstance(indexed_fit.model, Curve):
        assert indexed_fit.model.start == {"top": 2.9, "half": 1}
    prediction = pickle.loads(pickle.dumps(fits.predict(NEW_X)))
    assert_allclose(indexed_fit.predict(NEW_X).summary(), prediction.summary().loc[1])


def test_bootstrap_validation_and_selection_accept_an_indexed_fit():
    indexed_fit = fit_stack(Linear(), Y, {})[1]
    expected = fit_single_dataset(Linear(), Y, {})
    for compute_result in (
        lambda fit: jaxreg.bootstrap(fit, 99, scheme="residual", seed=0),
        jaxreg.loo,
        lambda fit: jaxreg.cross_validate(fit, seed=0),
        lambda fit: jaxreg.select(fit, [Linear(), Polynomial(2)]),
    ):
        result = pickle.loads(pickle.dumps(compute_result(indexed_fit)))
        assert_allclose(result.summary(), compute_result(expected).summary(), rtol=1e-6, atol=1e-12)


def test_a_bootstrap_derived_by_a_lambda_can_be_pickled():
    boot = jaxreg.bootstrap(jaxreg.fit(Linear(), X[0], Y[0]), 99, scheme="residual", seed=0)
    derived = boot.derive(lambda p: np.exp(p["x"]))
    copy = pickle.loads(pickle.dumps(derived))
    assert_array_equal(copy.interval(method="bca"), derived.interval(method="bca"))
    assert_array_equal(pickle.loads(pickle.dumps(boot.predict(NEW_X))).sd, boot.predict(NEW_X).sd)


def test_copies_of_a_bootstrap_prediction_ignore_later_closure_changes():
    is_linear = True
    fit = jaxreg.fit(Curve(lambda x, top: top * x if is_linear else top, [1]), X[0], Y[0])
    boot = jaxreg.bootstrap(fit, 99, scheme="residual", seed=0)
    prediction = boot.predict(NEW_X, method="percentile")
    is_linear = False
    copies = [
        pickle.loads(pickle.dumps(prediction)),
        shallow_copy(prediction),
        deepcopy(prediction),
    ]
    for copy in copies:
        assert_array_equal(copy.confidence_band(), prediction.confidence_band())


def test_fitted_custom_kernel_ignores_later_closure_changes():
    power = 1
    brownian = jaxreg.kernels.Custom(lambda a, b: jnp.minimum(a, b) ** power)
    fit = jaxreg.fit(GP(brownian, mean="zero"), X[0], Y[0], sigma=0.1)
    power = 2
    covariance = np.minimum.outer(X[0], X[0])
    expected = covariance @ np.linalg.solve(covariance + 0.01 * np.eye(24), Y[0])
    selected = jaxreg.select(fit, restarts=[0]).best
    assert_allclose(jaxreg.fit(selected, X[0], Y[0], sigma=0.1).fitted, expected)


def test_a_prediction_is_pickled_without_its_model():
    fit = jaxreg.fit(Curve(lambda x, top: top * x, [1]), X[0], Y[0], sigma=SIGMA[0])
    copy = pickle.loads(pickle.dumps(fit.predict(NEW_X)))
    assert_allclose(copy.mean, fit["top"] * np.array(NEW_X))
    with pytest.raises(ValueError, match="sigma="):
        copy.prediction_band()


def test_indexing_by_name_returns_the_estimate():
    fit = jaxreg.fit(Linear(), X[0], Y[0])
    (slope, intercept), (rss,), *_ = np.polyfit(X[0], Y[0], 1, full=True)
    expected = [intercept, slope, np.sqrt(rss / 22)]
    assert_allclose([fit["intercept"], fit["x"], fit["noise_sd"]], expected)
    assert_allclose(jaxreg.fit_many(Linear(), X, Y)["noise_sd"][0], expected[2])
    assert "noise_sd" in fit and "slope" not in fit
    with pytest.raises(KeyError, match="intercept, x"):
        jaxreg.fit(Linear(), X[0], Y[0], sigma=1)["noise_sd"]


def test_invalid_index_error_names_the_cause():
    fits = jaxreg.fit_many(Linear(), [X[0], np.zeros_like(X[0])], Y[:2])
    for key, error, message in [
        (2, IndexError, "2 data sets"),
        (1, ValueError, "RANK_DEFICIENT"),
        (0.0, TypeError, "float"),
        (True, TypeError, "bool"),
        (slice(1), TypeError, "slice"),
    ]:
        with pytest.raises(error, match=message):
            fits[key]
    with pytest.raises(TypeError, match="fit_many"):
        fits[np.int64(0)][0]
