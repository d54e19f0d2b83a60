"""A `Curve` as the mean of a Gaussian process, against dense formulas and SciPy's optimizer."""

import pickle

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.stats import multivariate_normal

import jaxreg
from jaxreg import GP, Curve
from jaxreg import kernels as k

START = {"level": 0.5, "depth": 0.5, "center": 14.6}
TRUTH = (1.0, 1.5, 15.0)


def dip(x, level, depth, center, xp=jnp):
    return level - depth * xp.exp(-((x - center) ** 2) / 2)


def compute_matern(a, b, length, amplitude):
    r = 3**0.5 * np.abs(a[:, None] - b) / length
    return amplitude**2 * (1 + r) * np.exp(-r)


def make_dip(n, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, 30, n)
    covariance = compute_matern(x, x, 4, 0.5) + 0.01 * np.eye(n)
    return x, dip(x, *TRUTH, np) + np.linalg.cholesky(covariance) @ rng.normal(size=n)


def compute_log_likelihood(x, y, state):
    length, amplitude, *params, noise_sd = state
    covariance = compute_matern(x, x, length, amplitude) + noise_sd**2 * np.eye(len(x))
    return multivariate_normal(cov=covariance).logpdf(y - dip(x, *params, np))


def maximize_likelihood(x, y, max_depth=None):
    bounds = [
        (0.1, None),
        (0.01, None),
        (None, None),
        (None, max_depth),
        (None, None),
        (0.01, None),
    ]
    return minimize(
        lambda state: -compute_log_likelihood(x, y, state),
        [4, 0.5, 1, 1, 15, 0.1],
        bounds=bounds,
        tol=1e-12,
    )


@pytest.mark.extended
@pytest.mark.parametrize(
    ("n", "has_inducing"), [(50, False), (120, False), (50, True)], ids=["dense", "scan", "sparse"]
)
def test_each_solver_finds_the_joint_maximum_and_its_errors(n, has_inducing):
    x, y = make_dip(n)
    model = GP(k.Matern(1.5), mean=Curve(dip, START), inducing=x if has_inducing else None)
    fit = jaxreg.fit(model, x, y)
    assert fit.record.solution.problem.uses_state_space == (n > 100)
    assert fit.names == ("length_scale", "amplitude", *START)
    expected = maximize_likelihood(x, y)
    assert_allclose(fit.log_likelihood, -expected.fun, rtol=0, atol=1e-4)
    assert_allclose([*fit.params, fit.noise_sd], expected.x, rtol=2e-3)

    # Universal kriging, with the curve's Jacobian as the basis.
    length, amplitude, *params = fit.params
    x_new = np.array([-1, 14, 15.5, 33])
    basis, new_basis = (
        np.array([dip(points, *(params + 1e-20j * step), np).imag * 1e20 for step in np.eye(3)]).T
        for points in (x, x_new)
    )
    inverse = np.linalg.inv(compute_matern(x, x, length, amplitude) + fit.noise_sd**2 * np.eye(n))
    cross = compute_matern(x_new, x, length, amplitude)
    covariance = np.linalg.inv(basis.T @ inverse @ basis)
    unexplained = new_basis - cross @ inverse @ basis
    variance = amplitude**2 - np.diag(
        cross @ inverse @ cross.T - unexplained @ covariance @ unexplained.T
    )
    prediction = fit.predict(x_new)
    mean = dip(x_new, *params, np)
    assert_allclose(prediction.mean, mean + cross @ inverse @ (y - dip(x, *params, np)), atol=1e-4)
    assert_allclose(prediction.sd**2, variance, rtol=1e-4)
    assert_allclose(fit.components(x_new)["mean"].mean, mean, atol=1e-4)
    assert_allclose(np.diag(fit.covariance("classical"))[2:], np.diag(covariance), rtol=0.1)


@pytest.mark.extended
def test_a_parameter_on_its_bound_has_no_standard_error(tmp_path):
    x, y = make_dip(50)
    curve = Curve(dip, START, bounds={"depth": (0, 1), "center": (0, None)})
    fit = jaxreg.fit(GP(k.Matern(1.5), mean=curve), x, y)
    assert_allclose(fit.log_likelihood, -maximize_likelihood(x, y, 1).fun, rtol=0, atol=1e-5)
    assert fit["depth"] == 1
    assert np.isnan(fit.stderr).tolist() == [False, False, False, True, False]
    assert_allclose(fit.interval()[-1].mean(), fit["center"])
    assert_allclose(fit.fitted, fit.predict(x).mean, atol=1e-6)
    jaxreg.save(jaxreg.loo(fit), tmp_path / "fit")
    assert_allclose(jaxreg.load(tmp_path / "fit").fit.interval(), fit.interval())


@pytest.mark.extended
def test_folds_stacks_and_resamples_fit_the_curve_again():
    x, y = make_dip(50)
    model = GP(k.Matern(1.5), mean=Curve(dip, START))
    fit = jaxreg.fit(model, x, y)
    other = make_dip(50, seed=1)
    fits = jaxreg.fit_many(model, [x, other[0]], [y, other[1]])
    assert_allclose(fits.log_likelihood[1], -maximize_likelihood(*other).fun, rtol=0, atol=1e-5)
    assert_allclose(fits[0].predict([15]).sd, fit.predict([15]).sd, rtol=1e-4)
    assert_allclose(pickle.loads(pickle.dumps(fit)).predict([15]).sd, fit.predict([15]).sd)

    splits = [(np.arange(5, 50), np.arange(5))]
    expected = jaxreg.fit(model, x[5:], y[5:]).predict(x[:5]).mean
    assert_allclose(np.ravel(jaxreg.cross_validate(fit, splits).predictions)[:5], expected, 1e-4)

    boot = jaxreg.bootstrap(fit, 199, seed=0)
    assert_allclose(np.nanstd(boot["depth"]), fit.stderr[3], rtol=0.3)
    assert abs(np.nanmean(boot["depth"]) - fit["depth"]) < 0.3 * fit.stderr[3]


@pytest.mark.extended
def test_the_density_of_a_posterior_is_the_dense_likelihood():
    import jax

    from jaxreg.models.gp.density import GPDensity
    from jaxreg.numerics.stacks import get_dataset

    x, y = make_dip(120)
    fit = jaxreg.fit(GP(k.Matern(1.5), mean=Curve(dip, START)), x, y)
    density, data = GPDensity.from_solution(fit.record.solution)
    state = np.array([3, 0.7, 0.8, 1.1, 15.4, 0.15])
    with jax.enable_x64(True):
        value, gradient = jax.jit(
            jax.value_and_grad(lambda s, data: density.compute_log_likelihood(data, s[:-1], s[-1]))
        )(state, get_dataset(data, 0))
    assert_allclose(value, compute_log_likelihood(x, y, state), rtol=1e-10)
    differences = [
        compute_log_likelihood(x, y, state + step) - compute_log_likelihood(x, y, state - step)
        for step in 1e-6 * np.eye(6)
    ]
    assert_allclose(gradient, np.array(differences) / 2e-6, rtol=1e-5)


def test_a_mean_with_its_own_noise_model_is_refused():
    with pytest.raises(ValueError, match="takes no `family` or `noise`"):
        GP(mean=Curve(dip, START, family=jaxreg.families.Huber()))
    with pytest.raises(ValueError, match="or a `Curve`"):
        GP(mean=dip)
