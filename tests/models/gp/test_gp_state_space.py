"""The state-space solver, against dense formulas, the dense solver and tinygp."""

import pickle
from dataclasses import replace

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import expm
from scipy.stats import multivariate_normal

import jaxreg
from jaxreg import GP
from jaxreg import kernels as k
from jaxreg.engine.random import derive_key, draw_normals
from jaxreg.models.gp.oscillator import compute_oscillation
from jaxreg.models.gp.problem import GPProblem
from jaxreg.tuning import GPU_TUNING
from tests.engine.helpers import use_gpu_plan
from tests.models.gp.helpers import fit_at_start

SPACINGS = ("uniform", "grid", "repeats", "clusters", "timestamps")


def draw_x(rng, n, spacing):
    """Return `n` unsorted values whose range is about 30."""
    gaps = {
        "uniform": rng.exponential(size=n),
        "grid": np.ones(n),
        "repeats": rng.random(n) < 0.3,
        "clusters": 10 ** rng.uniform(-12, 2, n),
        "timestamps": rng.exponential(size=n),
    }[spacing]
    origin = 1.7e9 if spacing == "timestamps" else -5
    return rng.permutation(origin + 30 * np.cumsum(gaps) / gaps.sum())


def draw_leaf(rng, kind, origin):
    """Return a base kernel with random starts, and its textbook covariance function."""
    amplitude, length = np.exp(rng.uniform([-1, -3], [1, 4]))
    if kind == "constant":
        return k.Constant(amplitude), lambda a, b: np.full((a - b).shape, amplitude**2)
    if kind == "linear":
        slope = amplitude / 10
        return k.Linear(slope, origin), lambda a, b: slope**2 * (a - origin) * (b - origin)
    if kind == "sho":
        quality = np.exp(rng.uniform(-3, 5))

        def compute_oscillator(a, b):
            # Equation 23 of Foreman-Mackey et al. (2017), as two complex exponentials.
            eta = np.sqrt(1 - 1 / (4 * quality**2) + 0j)
            phase = 2 * np.pi * abs(a - b) / length
            terms = (
                (1 + 1 / (2j * root * quality)) * np.exp((1j * root - 0.5 / quality) * phase)
                for root in (eta, -eta)
            )
            return amplitude**2 * sum(terms).real / 2

        return k.SHO(length, quality, amplitude), compute_oscillator

    def compute_matern(a, b):
        r = np.sqrt(2 * kind) * abs(a - b) / length
        return amplitude**2 * {0.5: 1, 1.5: 1 + r, 2.5: 1 + r + r**2 / 3}[kind] * np.exp(-r)

    return k.Matern(kind, length, amplitude), compute_matern


def draw_kernel(rng, structure, origin):
    """Return a kernel and its covariance. In `structure` a list is a sum, and a tuple a product."""
    if not isinstance(structure, list | tuple):
        return draw_leaf(rng, structure, origin)
    parts, functions = zip(*(draw_kernel(rng, part, origin) for part in structure), strict=True)
    reduction = np.add if isinstance(structure, list) else np.multiply
    kernel = reduction.reduce(np.array(parts, object))
    return kernel, lambda a, b: reduction.reduce([function(a, b) for function in functions])


def krige(covariance, x, y, noise, x_new):
    """Return the log likelihood, and the mean and covariance of ordinary kriging."""
    matrix = covariance(x[:, None], x) + np.diag(noise)
    cross = covariance(x_new[:, None], x)
    weights = np.linalg.solve(matrix, np.ones(len(x)))
    intercept = weights @ y / weights.sum()
    unexplained = 1 - cross @ weights
    posterior = covariance(x_new[:, None], x_new) - cross @ np.linalg.solve(matrix, cross.T)
    return (
        multivariate_normal(cov=matrix).logpdf(y - intercept),
        intercept + cross @ np.linalg.solve(matrix, y - intercept),
        posterior + np.outer(unexplained, unexplained) / weights.sum(),
    )


def make_series(n, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, 30, n).round(1)
    return x, np.sin(x) + np.cos(x / 4) + 0.3 * rng.normal(size=n)


@pytest.fixture
def use_blocks(monkeypatch):
    """Cut even a short series into blocks, as on a GPU. Only these tests have 250 rows."""
    monkeypatch.setattr("jaxreg.models.gp.state_space.scans.get_tuning", lambda: GPU_TUNING)


def assert_digits(actual, expected, digits=8):
    assert_allclose(actual, expected, rtol=0, atol=10.0**-digits * np.abs(expected).max())


@pytest.mark.parametrize("quality", [1e-3, 0.3, 0.5 - 1e-9, 0.5, 0.5 + 1e-9, 0.7, 3, 1e4])
def test_oscillation_matches_the_matrix_exponential(quality):
    gaps = np.r_[0, np.geomspace(1e-9, 50, 60)]
    cosine, sine, damped_sine = compute_oscillation(gaps, np.array(2 * np.pi), np.array(quality))
    expected = expm(gaps[:, None, None] * np.array([[0, 1], [-1, -1 / quality]]))
    actual = np.array([[cosine + damped_sine, sine], [-sine, cosine - damped_sine]])
    assert_allclose(np.moveaxis(actual, -1, 0), expected, rtol=0, atol=1e-11)


@pytest.mark.parametrize(
    "structure",
    [
        2.5,
        pytest.param([([1.5, "constant"], "sho"), ("linear", 0.5)], marks=pytest.mark.extended),
    ],
    ids=str,
)
@pytest.mark.usefixtures("use_blocks")
def test_random_kernels_and_spacings_match_dense_formulas_to_8_digits(structure, request):
    n = 250
    for seed in range(20):
        rng = np.random.default_rng(seed)
        x = draw_x(rng, n, SPACINGS[seed % len(SPACINGS)])
        kernel, covariance = draw_kernel(rng, structure, x.mean())
        weights = np.exp(rng.normal(size=n))
        weights /= weights.mean()
        noise_sd = 10 ** rng.uniform(-1.7, 0.5)
        noise = noise_sd**2 / weights
        y = 3 + np.linalg.cholesky(covariance(x[:, None], x) + np.diag(noise)) @ rng.normal(size=n)
        x_new = np.r_[x[:3], x[0], x.min(), x.max(), x.min() + rng.uniform(-10, 40, 20)]
        fit, theta = fit_at_start(GP(kernel), x, y, noise_sd, weights=weights)
        problem = fit.record.solution.problem
        assert problem.uses_state_space
        log_likelihood, mean, posterior = krige(covariance, x, y, noise, x_new)
        prediction = fit.predict(x_new, covariance="classical")
        assert_digits(fit.log_likelihood, log_likelihood)
        assert_digits(prediction.mean, mean)
        assert_digits(prediction.sd**2, np.diag(posterior))
        assert_digits(prediction.covariance(), posterior)
        if request.node.get_closest_marker("extended"):
            fixed = replace(problem, specs=tuple(s._replace(free=False) for s in problem.specs))
            actual, expected = (
                solver.evaluate_loss(np.zeros(1, int), theta, gradient=True)
                for solver in (fixed, fixed.as_dense())
            )
            free = problem.free_indices
            assert_digits((actual.gradient * theta)[:, free], (expected.gradient * theta)[:, free])
            assert_digits(actual.df, expected.df)


@pytest.mark.extended
def test_100000_rows_match_tinygp_to_8_digits():
    from tinygp import GaussianProcess
    from tinygp.kernels import quasisep

    rng = np.random.default_rng(0)
    x = np.sort(rng.uniform(0, 5000, 100_000))
    y = np.sin(x) + np.cos(x / 7) + 0.3 * rng.normal(size=len(x))
    x_new = np.sort(rng.uniform(-5, 5005, 200))
    fit, theta = fit_at_start(GP(k.SHO(6, 3, 1.2), mean="zero"), x, y, 0.3)

    def build_process(values):
        kernel = quasisep.SHO(2 * np.pi / values[0], values[1], values[2])
        return GaussianProcess(kernel, x, diag=values[3] ** 2, assume_sorted=True)

    with jax.enable_x64(True):
        values = np.array([6, 3, 1.2, 0.3])
        compute_likelihood = jax.value_and_grad(lambda v: build_process(v).log_probability(y))
        log_likelihood, gradient = jax.jit(compute_likelihood)(values)
        mean = jax.jit(lambda v: build_process(v).predict(y, x_new))(values)
    problem = fit.record.solution.problem
    fixed = replace(problem, specs=tuple(spec._replace(free=False) for spec in problem.specs))
    evaluation = fixed.evaluate_loss(np.zeros(1, int), theta, gradient=True)
    assert_digits(fit.log_likelihood, np.asarray(log_likelihood))
    assert_allclose(-evaluation.gradient[0, problem.free_indices], gradient, rtol=1e-8)
    assert_digits(fit.predict(x_new).mean, np.asarray(mean))


@pytest.mark.extended
def test_every_verb_matches_the_dense_solver(monkeypatch):
    x, y = make_series(120)
    weights = np.r_[0, np.ones(119)]
    x_new = np.linspace(-2, 33, 9)

    def run_verbs():
        fit = jaxreg.fit(GP(k.Matern(1.5) + k.Matern(0.5), mean="linear"), x, y, weights=weights)
        solution = fit.record.solution
        fit, _ = fit_at_start(
            GP(k.Matern(1.5, 2, 1) + k.Matern(0.5, 9, 0.4), mean="linear"),
            x,
            y,
            0.3,
            weights=weights,
        )
        loo = jaxreg.loo(fit)
        parts = fit.components(x_new, covariance="classical").values()
        return solution, {
            "fitted": fit.fitted,
            "stderr": np.nan_to_num(fit.stderr),
            "held out": loo.z_scores[1:],
            "jackknife+": loo.predict(x_new, weights=1).prediction_band(),
            "components": [(part.mean, part.sd) for part in parts],
            "prior": fit.prior(x_new).covariance(),
            "resamples": fit.record.simulate_responses(np.array([[1, 2]], np.uint32)),
            "pickle": pickle.loads(pickle.dumps(fit)).predict(x_new).sd,
        }

    solution, actual = run_verbs()
    assert solution.problem.uses_state_space
    monkeypatch.setattr(GPProblem, "uses_state_space", False)
    dense_solution, expected = run_verbs()
    assert_allclose(solution.loss, dense_solution.loss, rtol=0, atol=1e-4)
    for name, values in expected.items():
        assert_digits(actual[name], values, 5 if name == "stderr" else 8)


@pytest.mark.extended
@pytest.mark.usefixtures("use_blocks")
def test_resamples_of_sorted_rows_use_the_cholesky_factor(monkeypatch):
    x, y = make_series(250)

    def simulate():
        fit, _ = fit_at_start(GP(k.Matern(1.5, 2, 1)), np.sort(x), y, 0.3)
        return fit.record.simulate_responses(np.array([[1, 2]], np.uint32))

    actual = simulate()
    monkeypatch.setattr(GPProblem, "uses_state_space", False)
    assert_digits(actual, simulate())


@pytest.mark.extended
def test_resamples_of_over_3000_unsorted_rows_use_the_cholesky_factor_in_row_order():
    x, y = make_series(3010)
    key = np.array([1, 2], np.uint32)
    fit, _ = fit_at_start(GP(k.Matern(0.5, 2, 1), mean="zero"), x, y, 0.3)
    assert fit.record.solution.problem.uses_state_space
    with jax.enable_x64(True):
        normals = np.asarray(jax.jit(lambda: draw_normals(derive_key(key, 0, 0), len(x)))())
    covariance = np.exp(-np.abs(x[:, None] - x) / 2) + 0.09 * np.eye(len(x))
    expected = np.linalg.cholesky(covariance) @ normals
    assert_digits(fit.record.simulate_responses(key[None])[0], expected)


@pytest.mark.extended
def test_long_paths_have_the_posterior_covariance(monkeypatch):
    x, y = make_series(120)
    fit, _ = fit_at_start(GP(k.Matern(1.5, 2, 1) + k.Matern(0.5, 9, 0.4)), x, y, 0.3)
    x_new = np.array([31, 4.05, 4.1, 4.1, -3, 17, x[0]])
    count = 2000
    for prediction in (fit.predict(x_new), fit.components(x_new)["matern1"]):
        covariance = prediction.covariance()
        with monkeypatch.context() as patch:
            patch.setattr("jaxreg.models.gp.prediction.MAX_JOINT_POINTS", 3)
            paths = prediction.sample(count, seed=0)
            assert_allclose(prediction.sample(2, seed=0), paths[:2])
        deviations = paths - prediction.mean
        stderr = np.sqrt((covariance**2 + np.outer(prediction.sd, prediction.sd) ** 2) / count)
        assert (np.abs(deviations.T @ deviations / count - covariance) < 4.5 * stderr).all()


@pytest.mark.extended
def test_each_series_of_a_ragged_stack_gets_its_own_fit():
    x, y = map(np.array, zip(*(make_series(120, seed) for seed in range(3)), strict=True))
    y[1, :9] = np.nan
    model = GP(k.Matern(1.5))
    fits = jaxreg.fit_many(model, x, y, missing="drop")
    for index, is_kept in enumerate(~np.isnan(y)):
        alone = jaxreg.fit(model, 1e3 * x[index, is_kept] + 1e9, 1e-6 * y[index, is_kept])
        assert_allclose(fits.params[index], alone.params / [1e3, 1e-6, 1e-6], rtol=1e-3)
        assert_allclose(fits[index].predict([7]).sd, 1e6 * alone.predict([1e9 + 7e3]).sd, 1e-3)


def test_the_error_for_a_long_series_names_the_kernels_that_scale():
    x = np.arange(20_000.0)
    with pytest.raises(ValueError, match=r"`kernels.Matern`, `SHO`, `Constant` and `Linear`"):
        jaxreg.fit(GP(), x, np.sin(x))


@pytest.mark.extended
def test_a_gpu_plan_gives_the_same_fits(monkeypatch):
    x, y = map(np.array, zip(*(make_series(300, seed) for seed in range(2)), strict=True))
    expected = jaxreg.fit_many(GP(k.Matern(0.5)), x, y)
    expected_sd = expected.predict([7], covariance="classical").sd
    use_gpu_plan(monkeypatch)
    actual = jaxreg.fit_many(GP(k.Matern(0.5)), x, y)
    assert_allclose(actual.log_likelihood, expected.log_likelihood, rtol=0, atol=1e-6)
    assert_allclose(actual.predict([7], covariance="classical").sd, expected_sd, rtol=1e-4)
