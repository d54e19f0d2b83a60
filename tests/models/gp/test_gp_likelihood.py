"""Kernels, likelihoods and predictions at given hyperparameters, against references."""

import pickle
from dataclasses import replace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.stats import multivariate_normal
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as sk

import jaxreg
from jaxreg import kernels as k
from jaxreg.engine.compiled import Compiled
from jaxreg.models.gp.density import GPDensity
from jaxreg.numerics.stacks import select_datasets
from jaxreg.tuning import CPU_TUNING
from tests.models.gp.helpers import (
    compute_rbf,
    fit_at_start,
    fix_hyperparameters,
    make_data,
    predict_dense,
)

C = sk.ConstantKernel
# The column count, jaxreg's kernel with starts, and the equal kernel of scikit-learn.
KERNEL_CASES = {
    "rbf": (2, k.RBF([0.7, 2], 1.5), sk.RBF([0.7, 2]) * C(2.25)),
    "matern 1/2": (2, k.Matern(0.5, [0.7, 2], 1.5), sk.Matern([0.7, 2], nu=0.5) * C(2.25)),
    "matern 3/2": (2, k.Matern(1.5, 0.7, 1.5, shared=True), sk.Matern(0.7, nu=1.5) * C(2.25)),
    "matern 5/2, 12 inputs": (
        12,
        k.Matern(2.5, np.arange(3, 15), 1.5),
        sk.Matern(np.arange(3.0, 15), nu=2.5) * C(2.25),
    ),
    "rational": (
        1,
        k.RationalQuadratic(0.7, 1.5, 0.7),
        sk.RationalQuadratic(0.7, 0.7) * C(2.25),
    ),
    "sum of products": (
        1,
        k.Periodic(1.3, 0.8, 1.5) * k.RBF(3) + k.Linear(0.5, center=0) + k.Constant(2),
        sk.ExpSineSquared(0.8, 1.3) * C(2.25) * sk.RBF(3)
        + C(0.25) * sk.DotProduct(0, "fixed")
        + C(4),
    ),
}
# The permutation from jaxreg's free hyperparameters to scikit-learn's θ, where they differ.
THETA_ORDERS = {"rational": [2, 0, 1, 3], "sum of products": [1, 0, 2, 3, 4, 5, 6]}


@pytest.mark.extended
@pytest.mark.parametrize(
    ("name", "n"), [*((name, 32) for name in KERNEL_CASES), ("rbf", 301), ("sum of products", 120)]
)
def test_likelihood_gradient_and_predictions_equal_scikit_learn(name, n):
    d, kernel, reference_kernel = KERNEL_CASES[name]
    x, y = make_data(n, d)
    x_new = make_data(9, d, seed=5)[0]
    regressor = GaussianProcessRegressor(
        reference_kernel + sk.WhiteKernel(0.09), alpha=0, optimizer=None
    ).fit(x, y)
    expected, expected_gradient = regressor.log_marginal_likelihood(
        regressor.kernel_.theta, eval_gradient=True
    )

    fit, theta = fit_at_start(jaxreg.GP(kernel, mean="zero"), x, y, 0.3)
    problem = fit.record.solution.problem
    evaluation = fix_hyperparameters(problem).evaluate_loss(np.zeros(1, int), theta, gradient=True)
    # scikit-learn's θ holds the logarithms of variances, where jaxreg's holds sds.
    powers = np.where(problem.rescale_mask, 2, 1)
    log_gradient = (-evaluation.gradient * theta / powers)[0, problem.free_indices]
    assert_allclose(-evaluation.loss, expected, 0, 1e-8)
    assert_allclose(log_gradient[THETA_ORDERS.get(name, ...)], expected_gradient, 0, 1e-8)

    mean, covariance = regressor.predict(x_new, return_cov=True)
    prediction = fit.predict(x_new)
    assert_allclose(prediction.mean, mean, 0, 1e-8)
    assert_allclose(prediction.observed_sd, np.sqrt(np.diag(covariance)), 0, 1e-8)
    if name == "rbf":
        assert_allclose(prediction.covariance(), covariance - 0.09 * np.eye(9), 0, 1e-8)


FIXED_RBF = k.RBF(fixed={"length_scale": [0.7, 2], "amplitude": 1.5})


@pytest.mark.extended
@pytest.mark.parametrize("mean", ["constant", "linear"])
def test_mean_is_generalized_least_squares_and_its_variance_widens_the_bands(mean, rng):
    x, y = make_data(32, 2)
    sigma = rng.uniform(0.1, 0.5, 32)
    x_new = 3 * make_data(9, 2, seed=5)[0]
    fit = jaxreg.fit(jaxreg.GP(FIXED_RBF, mean=mean), x, y + 50, sigma=sigma)
    expected = predict_dense(x, y + 50, sigma**2, x_new, [0.7, 2], 1.5, mean)
    assert_allclose(fit.params, expected.coefficients, 1e-10)
    assert_allclose(fit.covariance(), expected.coefficient_covariance, 1e-9)
    assert_allclose(fit.log_likelihood, expected.log_likelihood, 1e-11)
    prediction = fit.predict(x_new, sigma=0.2)
    assert_allclose(prediction.mean, expected.mean, 1e-11)
    assert_allclose(prediction.covariance(), expected.covariance, 0, 1e-10)
    assert_allclose(prediction.observed_sd**2, np.diag(expected.covariance) + 0.04, 1e-9)
    with pytest.raises(ValueError, match="sigma="):
        fit.predict(x_new).prediction_band()


@given(st.integers(0, 1000), st.floats(-6, 6), st.floats(-6, 6))
def test_likelihood_is_the_gaussian_density_in_any_units(seed, log_x, log_y):
    x, y = make_data(32, 2, seed)
    x_scale = 10**log_x
    y_scale = 10**log_y
    kernel = k.RBF(fixed={"length_scale": [0.7 * x_scale, 2 * x_scale], "amplitude": 1.5 * y_scale})
    fit = jaxreg.fit(jaxreg.GP(kernel, mean="zero"), x_scale * x, y_scale * y, sigma=0.3 * y_scale)
    expected = multivariate_normal(cov=compute_rbf(x, x, [0.7, 2], 1.5) + 0.09 * np.eye(32)).logpdf(
        y
    )
    assert_allclose(fit.log_likelihood + 32 * np.log(y_scale), expected, 0, 1e-9)


@pytest.mark.extended
def test_components_sum_to_the_fit_and_match_the_dense_posteriors():
    x, y = make_data(32, 2)
    first = k.RBF(columns="a", name="slow", fixed={"length_scale": 2, "amplitude": 1})
    second = k.RBF(columns=1, fixed={"length_scale": 0.5, "amplitude": 0.4})
    table = {"a": x[:, 0], "b": x[:, 1]}
    fit = jaxreg.fit(jaxreg.GP(first + second), table, y, sigma=0.3)
    components = fit.components(table)
    assert list(components) == ["mean", "slow", "rbf"]
    assert_allclose(sum(component.mean for component in components.values()), fit.fitted, 0, 1e-12)
    # An unknown mean is the limit of a constant term with a very large variance.
    terms = [
        np.full((32, 32), 1e6),
        compute_rbf(x[:, :1], x[:, :1], 2, 1),
        compute_rbf(x[:, 1:], x[:, 1:], 0.5, 0.4),
    ]
    total = sum(terms) + 0.09 * np.eye(32)
    for component, term in zip(list(components.values())[1:], terms[1:], strict=True):
        assert_allclose(component.mean, term @ np.linalg.solve(total, y), 0, 1e-5)
        assert_allclose(
            component.sd**2, np.diag(term - term @ np.linalg.solve(total, term)), 0, 1e-5
        )
    assert_allclose(components["mean"].sd, fit.stderr[0], 1e-10)


@pytest.mark.extended
def test_sample_paths_have_the_predicted_moments_and_simultaneous_bands_cover_them():
    x, y = make_data(32, 2)
    fit = jaxreg.fit(jaxreg.GP(FIXED_RBF), x, y, sigma=0.3)
    x_new = make_data(9, 2, seed=5)[0]
    assert_allclose(
        fit.prior(x_new).covariance(), compute_rbf(x_new, x_new, [0.7, 2], 1.5), 0, 1e-12
    )
    assert_allclose(fit.prior(x_new).mean, fit.params[0])
    for prediction in (fit.prior(x_new), fit.predict(x_new)):
        paths = prediction.sample(40_000, seed=1)
        scale = np.outer(prediction.sd, prediction.sd)
        # Five Monte Carlo standard errors.
        assert_allclose((paths.mean(axis=0) - prediction.mean) / prediction.sd, 0, atol=5 / 200)
        assert_allclose(np.cov(paths.T) / scale, prediction.covariance() / scale, atol=7 / 200)
        lower, upper = prediction.confidence_band(0.9, simultaneous=True).T
        assert abs(((paths > lower) & (paths < upper)).all(axis=1).mean() - 0.9) < 0.012
    assert_allclose(prediction.sample(3, seed=1), paths[:3], 1e-12)


def test_blockwise_prediction_at_many_points_matches_the_dense_formulas():
    x, y = make_data(32, 2)
    fit = jaxreg.fit(jaxreg.GP(FIXED_RBF), x, y, sigma=0.3)
    x_new = make_data(20_001, 2, seed=5)[0]
    prediction = fit.predict(x_new)
    indices = [0, 8191, 8192, 20_000]
    expected = predict_dense(x, y, 0.09, x_new[indices], [0.7, 2], 1.5, "constant")
    assert_allclose(prediction.mean[indices], expected.mean, 0, 1e-10)
    assert_allclose(prediction.sd[indices] ** 2, np.diag(expected.covariance), 0, 1e-10)
    with pytest.raises(ValueError, match="coarser"):
        prediction.sample()


@pytest.mark.extended
def test_the_device_loop_of_a_large_search_stays_within_its_memory_estimate(monkeypatch):
    def measure_memory(compiled, *arguments):
        executable = compiled.get_jitted().lower(*arguments).compile()
        raise InterruptedError(executable.memory_analysis().temp_size_in_bytes)

    tune = mock.Mock(side_effect=InterruptedError)
    monkeypatch.setattr("jaxreg.models.gp.model.tune_hyperparameters", tune)
    with pytest.raises(InterruptedError):
        jaxreg.fit(jaxreg.GP(), *make_data(2000, 6))
    problem = tune.call_args.args[0]
    monkeypatch.setattr(Compiled, "__call__", measure_memory)
    with pytest.raises(InterruptedError) as caught:
        problem.evaluate_loss(np.zeros(1, int), np.ones((1, 9)), gradient=True)
    assert caught.value.args[0] <= problem.evaluation_bytes


def compute_exponential(a, b, length):
    return jnp.exp(-jnp.sqrt(jnp.sum(((a - b) / length) ** 2)))


@pytest.mark.extended
def test_custom_kernel_with_a_nan_derivative_at_0_matches_the_standard_kernel():
    x, y = make_data(32, 2)
    custom = jaxreg.fit(
        jaxreg.GP(k.Custom(compute_exponential, {"length": 1}) * k.Constant()), x, y
    )
    standard = jaxreg.fit(jaxreg.GP(k.Matern(0.5, shared=True)), x, y)
    assert custom.names == ("custom.length", "constant.amplitude", "intercept")
    assert_allclose(custom.params, standard.params, 1e-3)
    assert_allclose(custom.log_likelihood, standard.log_likelihood, 0, 1e-6)
    assert_allclose(pickle.loads(pickle.dumps(custom)).fitted, standard.fitted, 0, 1e-4)


def compute_titsias_bound(x, y, noise, points, lengths, amplitude):
    k_mn = compute_rbf(points, x, lengths, amplitude)
    k_mm = compute_rbf(points, points, lengths, amplitude)
    low_rank = k_mn.T @ np.linalg.solve(k_mm, k_mn)
    density = multivariate_normal(cov=low_rank + np.diag(noise)).logpdf(y)
    return density - ((amplitude**2 - np.diag(low_rank)) / noise).sum() / 2


def test_sparse_bound_gradient_and_predictions_follow_the_dense_formulas(rng, monkeypatch):
    tuning = replace(CPU_TUNING, gp_sparse_rows=40)
    monkeypatch.setattr("jaxreg.models.gp.sparse.get_tuning", lambda: tuning)
    x, y = make_data(101, 2)
    points = make_data(7, 2, seed=3)[0]
    x_new = make_data(9, 2, seed=5)[0]
    weights = rng.uniform(0.5, 2, 101)
    weights /= weights.mean()
    model = jaxreg.GP(k.RBF([0.7, 2], 1.5), mean="zero", inducing=points)
    fit, theta = fit_at_start(model, x, y, 0.3, weights=weights)

    def compute_bound(values):
        return compute_titsias_bound(x, y, values[3] ** 2 / weights, points, values[:2], values[2])

    problem = fit.record.solution.problem
    values = np.array([0.7, 2, 1.5, 0.3])
    evaluation = fix_hyperparameters(problem).evaluate_loss(np.zeros(1, int), theta, gradient=True)
    expected_gradient = [
        (compute_bound(values + step) - compute_bound(values - step)) / 2e-6
        for step in 1e-6 * np.eye(4)
    ]
    assert_allclose(-evaluation.loss, compute_bound(values), 1e-8)
    assert_allclose(-evaluation.gradient[0, problem.free_indices], expected_gradient, 1e-6)

    k_mm, k_mn, k_m_new = (
        compute_rbf(points, other, [0.7, 2], 1.5) for other in (points, x, x_new)
    )
    posterior_covariance = np.linalg.inv(k_mm + k_mn * weights / 0.09 @ k_mn.T)
    variance = 2.25 - np.diag(k_m_new.T @ (np.linalg.inv(k_mm) - posterior_covariance) @ k_m_new)
    assert_allclose(
        fit.predict(x_new).mean,
        k_m_new.T @ posterior_covariance @ k_mn @ (weights * y) / 0.09,
        0,
        1e-7,
    )
    assert_allclose(fit.predict(x_new).sd ** 2, variance, 0, 1e-7)


@pytest.mark.extended
@pytest.mark.parametrize("inducing", [None, 32])
def test_density_for_samplers_is_differentiable_in_every_parameter(inducing):
    x, y = make_data(32, 2)
    fit = jaxreg.fit(jaxreg.GP(mean="linear", inducing=inducing, restarts=0), x, y)
    density, data = GPDensity.from_solution(fit.record.solution)
    data = jax.tree.map(lambda leaf: leaf[0], select_datasets(data, [0]))
    state = [0.7, 2, 1.5, 1, 0.2, -0.4, 0.3]

    def compute_expected(s):
        covariance = compute_rbf(x, x, s[:2], s[2]) + s[6] ** 2 * np.eye(32)
        return multivariate_normal(s[3] + x @ s[4:6], covariance).logpdf(y)

    with jax.enable_x64(True):
        value_and_grad = jax.value_and_grad(
            lambda s: density.compute_log_likelihood(data, s[:-1], s[-1])
        )
        value, gradient = jax.jit(value_and_grad)(np.array(state))
    expected_gradient = [
        (compute_expected(state + step) - compute_expected(state - step)) / 2e-6
        for step in 1e-6 * np.eye(7)
    ]
    assert_allclose(value, compute_expected(np.array(state)), 1e-7)
    assert_allclose(gradient, expected_gradient, 1e-5)
