"""Tuning a Gaussian process: reference optima, edge cases, standard errors and invalid input."""

import re
from unittest import mock

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats
from scipy.optimize import minimize
from scipy.stats import multivariate_normal

import jaxreg
from benchmarks.gp_problems import compute_sklearn_log_likelihood, generate_problems
from jaxreg import GP, Status
from jaxreg import kernels as k
from jaxreg.engine.devices import DeviceGroup
from jaxreg.engine.elements import ElementBatch
from jaxreg.models.gp.local_optimizer import optimize_locally
from jaxreg.models.gp.problem import GPProblem
from jaxreg.models.gp.restarts import BatchedLikelihood
from tests.engine.helpers import use_gpu_plan
from tests.models.gp.helpers import compute_rbf, make_data, predict_dense

pytestmark = pytest.mark.optimized


def get_notes(fit):
    return " ".join(fit.summary().attrs["notes"])


@pytest.fixture(scope="module")
def ethanol(reference):
    expected = reference("ethanol/chapter_numbers.json")["gp"]
    x, y = reference("ethanol/ethanol_IR.csv").to_numpy()[475:575].T
    return x, y, expected


@pytest.mark.parametrize(("unit", "start"), [(1, 10), (1, None), (100, None), (100, 100), (1, 100)])
def test_ethanol_peak_reaches_the_chapter_optimum_from_any_start_in_any_unit(ethanol, unit, start):
    x, y, expected = ethanol
    train = expected["train_idx"]
    model = GP(k.RBF(start, fixed={"amplitude": 1}), mean="zero")
    fit = jaxreg.fit(model, unit * x[train], y[train], sigma=5e-5**0.5)
    assert_allclose(fit.params / unit, 49.0123, 0, 5e-5)
    assert_allclose(fit.log_likelihood, expected["log_marginal_likelihood"], 0, 1e-8)
    assert_allclose(fit.predict(unit * x).mean, expected["mean_at_all_100"], 0, 1e-6)


def test_motorcycle_fit_equals_r(reference):
    expected = reference("classics/mcycle.json")["gp_ml"]
    table = reference("classics/mcycle.csv").drop_duplicates("times")
    fit = jaxreg.fit(GP(), "times", "accel", data=table)
    values = [expected["length_scale"], expected["signal_variance"] ** 0.5, expected["mean"]]
    assert_allclose([*fit.params, fit.noise_sd], [*values, expected["noise_variance"] ** 0.5], 1e-4)
    assert_allclose(fit.log_likelihood, expected["log_marginal_likelihood"], 0, 1e-6)


@pytest.mark.extended
def test_mauna_loa_period_is_estimated_without_a_start():
    kernel = k.RBF(name="trend") + k.Periodic() * k.RBF(name="decay") + k.Matern(1.5, name="short")
    fit = jaxreg.fit(GP(kernel), "time", "co2", data=jaxreg.datasets.co2().tail(240))
    assert abs(fit.params[fit.names.index("periodic.period")] - 1) < 0.002
    assert "decay.amplitude" not in fit.names and fit.noise_sd < 0.3


@pytest.mark.extended
@pytest.mark.parametrize("problem", list(generate_problems(9, (32,)))[:11:2], ids=lambda p: p.name)
def test_default_fit_is_no_worse_than_scikit_learn_with_restarts(problem):
    fit = jaxreg.fit(GP(problem.kernel), 1e6 * problem.x, 1e-6 * problem.y)
    expected = compute_sklearn_log_likelihood(problem.x, problem.y, problem.nu, restarts=10)
    assert fit.log_likelihood + 32 * np.log(1e-6) > expected - 0.01


@settings(max_examples=10)
@given(st.integers(0, 1000), *[st.floats(-6, 6)] * 3, st.floats(-1e4, 1e4))
def test_fit_is_invariant_to_units_and_origins(seed, log_x0, log_x1, log_y, shift):
    x, y = make_data(32, 2, seed)
    x_scale = 10 ** np.array([log_x0, log_x1])
    y_scale = 10**log_y
    baseline = jaxreg.fit(GP(), x, y)
    scaled = jaxreg.fit(GP(), x_scale * (x + shift), y_scale * (y + shift))
    assert_allclose(scaled.log_likelihood + 32 * np.log(y_scale), baseline.log_likelihood, 0, 1e-5)
    assert_allclose(scaled.fitted / y_scale - shift, baseline.fitted, 0, 1e-4)


@pytest.mark.extended
def test_timestamps_lose_no_precision():
    x = np.arange(32.0)
    y = np.sin(np.arange(32) / 3) + 0.1 * make_data(32, 1)[1]
    assert_allclose(jaxreg.fit(GP(), x + 1.7e9, y).params, jaxreg.fit(GP(), x, y).params, 1e-6)


def make_loss(x, y):
    def compute_loss(state):
        matrix = compute_rbf(x, x, state[0], state[1]) + state[3] ** 2 * np.eye(len(y))
        return -multivariate_normal(cov=matrix).logpdf(y - state[2])

    return compute_loss


def test_covariance_is_the_inverse_hessian_and_profile_limits_match_the_chi_square():
    x, y = make_data(32, 1)
    fit = jaxreg.fit(GP(), x, y)
    loss = make_loss(x, y)
    state = np.r_[fit.params, fit.noise_sd]
    steps = 1e-4 * np.eye(4)
    hessian = [
        [sum(s * t * loss(state + s * a + t * b) for s in (1, -1) for t in (1, -1)) for a in steps]
        for b in steps
    ]
    expected = np.linalg.inv(np.array(hessian) / 4e-8)
    assert_allclose(fit.covariance("classical"), expected[:3, :3], 1e-3, 1e-6)
    assert_allclose(fit.summary(covariance="classical")["stderr"], np.sqrt(np.diag(expected)), 1e-3)
    assert_allclose(np.sqrt(fit.interval()[:2].prod(axis=1)), fit.params[:2])
    for length in fit.interval(method="profile")[0]:
        best = minimize(lambda others, length=length: loss(np.r_[length, others]), state[1:])
        assert_allclose(2 * (best.fun - loss(state)), 3.8415, 0, 2e-3)


def test_the_interval_of_the_mean_under_white_noise_is_students():
    x, y = make_data(32, 1)
    fit = jaxreg.fit(GP(k.RBF(fixed={"length_scale": 1, "amplitude": 1e-9})), x, y)
    expected = stats.ttest_1samp(y, 0)
    assert fit.covariance_kind == "reml"
    assert_allclose(fit.interval()[0], expected.confidence_interval(), 1e-4)
    assert_allclose(fit.derive(lambda p: 2 * p["intercept"]).stderr, 2 * stats.sem(y), 1e-4)
    assert_allclose(fit.wald_test("intercept = 0").p_value, expected.pvalue, 1e-3)
    assert_allclose(fit.covariance("classical"), y.var() / 32, 1e-4)


@pytest.mark.extended
def test_the_default_bootstrap_interval_of_the_mean_encloses_the_fits_own():
    fit = jaxreg.fit(GP(), *make_data(32, 1))
    boot = jaxreg.bootstrap(fit, 199, seed=0)
    assert_allclose(boot.interval()[-1], fit.interval()[-1])
    assert_allclose(boot.interval()[:-1], boot.interval(method="bca")[:-1])


def test_a_saved_result_keeps_both_kinds_of_interval_and_matches_its_fit(tmp_path):
    fit = jaxreg.fit(GP(), *make_data(32, 1))
    jaxreg.save(jaxreg.loo(fit), tmp_path / "loo")
    loaded = jaxreg.load(tmp_path / "loo").fit
    for kind in (None, "classical"):
        assert_allclose(loaded.interval(covariance=kind), fit.interval(covariance=kind))
    assert jaxreg.load(tmp_path / "loo", fit=fit).fit is fit


def test_a_posterior_curve_is_conditional_on_the_draw_of_the_mean():
    x, y = make_data(32, 1)
    fit = jaxreg.fit(GP(), x, y)
    states = np.array([[[0.7, 1.2, 5.0]]])
    model = fit.record.make_bayesian_model()
    x_new = np.array([[2.0], [100.0]])
    mean, variance = model.compute_predictor(x_new.T[None], states, np.array([[0.2]]))
    expected = predict_dense(x, y - 5, 0.04, x_new, 0.7, 1.2, "zero")
    assert_allclose(mean[0, 0], 5 + expected.mean)
    assert_allclose(variance[0, 0], np.diag(expected.covariance))


@pytest.mark.extended
def test_the_intervals_of_a_linear_mean_cover_with_few_independent_rows():
    rng = np.random.default_rng(5)
    count = 400
    x = rng.uniform(0, 30, (50, 1))
    factor = np.linalg.cholesky(compute_rbf(x, x, 2, 0.5) + 0.01 * np.eye(50))
    y = 1 + 0.1 * x.T + rng.normal(size=(count, 50)) @ factor.T
    lower, upper = jaxreg.fit_many(GP(mean="linear"), x[:, 0], y).interval()[:, -1].T
    coverage = np.mean((lower < 0.1) & (upper > 0.1))
    assert_allclose(coverage, 0.95, atol=3 * np.sqrt(0.95 * 0.05 / count))


def test_extra_noise_is_the_noise_in_excess_of_sigma():
    x, y = make_data(32, 1, noise=0.3)
    baseline = jaxreg.fit(GP(), x, y)
    extra_fit = jaxreg.fit(GP(extra_noise=True), x, y, sigma=0.1)
    assert extra_fit.names == ("length_scale", "amplitude", "extra_sd", "intercept")
    assert_allclose(np.hypot(extra_fit.params[2], 0.1), baseline.noise_sd, 1e-4)
    assert_allclose(
        extra_fit.predict([1, 9]).observed_sd, baseline.predict([1, 9]).observed_sd, 1e-4
    )
    assert "extra_noise=True" in get_notes(
        jaxreg.fit(GP(k.RBF(bounds={"length_scale": (0.5, 9)})), x, y, sigma=0.05)
    )


def test_an_active_bound_is_enforced_and_reported():
    x, y = make_data(32, 1)
    fit = jaxreg.fit(GP(k.RBF(bounds={"length_scale": (None, 0.4)}), noise_bounds=(0.5, 1)), x, y)
    fixed_fit = jaxreg.fit(GP(k.RBF(fixed={"length_scale": 0.4})), x, y, sigma=0.5)
    assert fit.params[0] == 0.4 and fit.noise_sd == 0.5 and fit.at_bound.tolist() == [1, 0, 0]
    assert_allclose([fit.params[1:], fit.stderr[1:]], [fixed_fit.params, fixed_fit.stderr], 1e-4)
    assert np.isnan(fit.stderr[0]) and "widen: length_scale, noise_sd" in get_notes(fit)


def test_degenerate_fits_and_irrelevant_inputs_are_reported():
    x, y = make_data(32, 2)
    assert "finds no curve" in get_notes(jaxreg.fit(GP(), np.arange(32), np.resize([1, -1], 32)))
    fit = jaxreg.fit(GP(), np.column_stack([x[:, 0], np.ones(32)]), y)
    assert "length_scale[x1]" in get_notes(fit) and np.isnan(fit.stderr).tolist() == [0, 1, 0, 0]
    assert fit.interval()[1].tolist() == [0, np.inf]


def test_a_secondary_optimum_with_a_similar_likelihood_is_reported():
    x = np.linspace(0, 1, 32)
    noise = 0.1 * np.random.default_rng(0).normal(size=32)
    y = np.sin(4 * x) + 0.18 * np.sin(30 * x) + noise
    fit = jaxreg.fit(GP(), x, y)
    loss = make_loss(x[:, None], y)
    optima = [
        minimize(lambda s: loss([*np.exp(s[:2]), s[2], np.exp(s[3])]), [np.log(start), 0, 0, -2])
        for start in (0.05, 0.5)
    ]
    best, second = sorted(optima, key=lambda optimum: optimum.fun)
    assert_allclose(fit.log_likelihood, -best.fun, 0, 1e-6)
    length, gap = re.search(r"length_scale ([\d.]+).* within ([\d.]+)", get_notes(fit)).groups()
    assert_allclose([float(length), float(gap)], [np.exp(second.x[0]), second.fun - best.fun], 0.1)
    assert "second optimum" not in get_notes(jaxreg.fit(GP(), x, y + 0.1 * np.sin(30 * x)))


@pytest.mark.extended
def test_repeated_x_and_constant_y_give_a_fit():
    fit = jaxreg.fit(GP(), [0, 0, 1], [0, 1, 2])
    assert (
        fit.log_likelihood >= multivariate_normal(cov=np.eye(3) * 2 / 3).logpdf([-1, 0, 1]) - 1e-6
    )
    constant_fit = jaxreg.fit(GP(), [0, 0, 1], [5, 5, 5])
    assert_allclose(constant_fit.predict([0.5]).prediction_band(), 5)
    assert "GP fit" in repr(constant_fit)


@pytest.mark.parametrize("kernel", [k.RBF(), k.RBF(fixed={"length_scale": 0.3})], ids=repr)
def test_noise_free_data_are_interpolated_with_reported_jitter(kernel):
    x = np.linspace(0, 1, 100)
    small, large = (jaxreg.fit(GP(kernel), x, unit * np.sin(6 * x)) for unit in (1e-6, 1e6))
    assert_allclose(large.predict(x + 0.003).mean / 1e6, np.sin(6 * x + 0.018), 0, 1e-4)
    assert (large.predict(x).sd / 1e6 < 1e-4).all()
    assert 0 < small.jitter == large.jitter < 1e-10 and "Jitter" in get_notes(large)


@pytest.mark.extended
def test_stack_equals_single_fits_and_a_failure_keeps_its_index():
    x, y = map(np.array, zip(*(make_data(32, 1, seed) for seed in range(20)), strict=True))
    y[1, 25:] = np.nan
    y[2, 1:] = np.nan
    stack = jaxreg.fit_many(GP(), x, y, missing="drop")
    assert stack.status[2] == Status.RANK_DEFICIENT and np.isnan(stack.params[2]).all()
    assert np.count_nonzero(stack.status) == 1 and "1 rank deficient" in get_notes(stack)
    for index in (0, 1, 19):
        single = jaxreg.fit(GP(), x[index], y[index], missing="drop")
        assert_allclose(
            [stack.params[index], stack.stderr[index]], [single.params, single.stderr], 2e-4, 1e-5
        )
        assert_allclose(stack.predict([1, 7]).sd[index], single.predict([1, 7]).sd, 2e-4)
        assert_allclose(jaxreg.loo(stack).scores().loc[index], jaxreg.loo(single).scores(), 0, 1e-4)


def record_calls(monkeypatch, owner, name):
    spy = mock.create_autospec(getattr(owner, name), side_effect=getattr(owner, name))
    monkeypatch.setattr(owner, name, spy)
    return spy.call_args_list


def test_an_expensive_search_returns_after_each_evaluation_and_resumes_exactly(monkeypatch):
    x, y = make_data(32, 1)
    expected = jaxreg.fit(GP(restarts=0), x, y)
    monkeypatch.setattr(GPProblem, "evaluation_work", 2**40)
    calls = record_calls(monkeypatch, BatchedLikelihood, "advance_restarts")
    assert_allclose(jaxreg.fit(GP(restarts=0), x, y).params, expected.params, 1e-12)
    assert len(calls) > 5 and all(call.args[3].remaining_evaluations == 1 for call in calls)


@pytest.mark.extended
def test_gpu_plan_uploads_a_stack_once_and_optimizes_it_in_one_call(monkeypatch):
    x, y = map(np.array, zip(*(make_data(32, 1, seed) for seed in range(60)), strict=True))
    expected = jaxreg.fit_many(GP(), x, y).record.solution
    use_gpu_plan(monkeypatch)
    launches = record_calls(monkeypatch, ElementBatch, "launch_chunks")
    uploads = record_calls(monkeypatch, DeviceGroup, "replicate_inputs")
    for count in (60, 20):
        launches.clear()
        datasets = np.arange(count)
        starts = expected.theta[:count] * [1.1, 0.8, 1, 1.3]
        optima = optimize_locally(expected.problem, datasets, starts, 1e-8)
        assert_allclose(optima.loss, expected.loss[:count], 0, 1e-6)
        assert len(launches) == 1
    assert sum(bool(jax.tree.leaves(call.args[1])) for call in uploads) == 1


@pytest.mark.extended
def test_large_and_sparse_fits_reach_the_optimum_of_scipy_minimize():
    x, y = make_data(400, 1)
    exact, sparse = (jaxreg.fit(GP(inducing=m), x, y) for m in (None, 30))
    loss = make_loss(x, y)
    best = minimize(
        lambda s: loss([*np.exp(s[:2]), s[2], np.exp(s[3])]), [0, 0.5, 0, -1.6], tol=1e-2
    )
    assert exact.log_likelihood > -best.fun - 1e-4
    assert exact.log_likelihood - 1e-3 < sparse.log_likelihood < exact.log_likelihood + 1e-5
    assert sparse.inducing.shape == (30, 1) and "use more" not in get_notes(sparse)
    assert_allclose(sparse.stderr, exact.stderr, 0.02)
    assert_allclose(jaxreg.loo(sparse).z_scores, jaxreg.loo(exact).z_scores, 0, 1e-3)


X = np.arange(32.0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jaxreg.fit(GP(), np.arange(2e4), np.arange(2e4)), "inducing=256"),
        (lambda: jaxreg.fit(GP(), X, X, groups=X % 3), "takes no `groups`"),
        (lambda: jaxreg.fit(GP(), X, X, cov=np.eye(32)), "takes no `cov`"),
        (lambda: jaxreg.fit(GP(), X, X, sigma=1, sigma_x=1), "takes no `sigma_x`"),
        (lambda: jaxreg.fit(GP(), X, X, trials=40), "Binomial"),
        (lambda: jaxreg.fit(GP(extra_noise=True), X, X), "adds to `sigma`"),
        (lambda: jaxreg.fit(GP(noise_bounds=(0, 1)), X, X, sigma=1), "fixes the noise"),
        (lambda: jaxreg.fit(GP(mean="linear"), np.c_[X, 2 * X], X), "collinear"),
        (lambda: jaxreg.fit(GP(k.RBF([1, 2])), X, X), "has 2 values"),
        (lambda: jaxreg.fit(GP(k.RBF(columns="t")), X, X), "`columns` must be"),
        (lambda: jaxreg.fit(GP(k.Custom(lambda a, b: np.exp(a * b))), X, X), "jax.numpy.exp"),
        (
            lambda: jaxreg.fit(GP(k.Custom(lambda a, b: a - b - 1)), X, X, sigma=1),
            "positive definite",
        ),
        (lambda: jaxreg.fit(GP(), X, X).covariance("hc3"), "only the"),
        (lambda: k.Custom(lambda a, b, c: c), "needs a value"),
        (lambda: k.Custom(lambda a, b, c: c, {"c": -1}), "two finite"),
        (lambda: k.RBF(-1), "above 0"),
        (lambda: k.RBF(5, bounds={"length_scale": (1, 2)}), "outside its bounds"),
        (lambda: k.RBF(fixed={"lengthscale": 1}), "length_scale, amplitude"),
        (lambda: k.Matern(1), "0.5, 1.5 or 2.5"),
        (lambda: 2 * k.RBF(), "amplitude"),
        (lambda: GP(k.RBF), "must be a kernel"),
        (lambda: GP(inducing=10**6), "limited to"),
    ],
)
def test_invalid_input_raises_an_error_that_names_the_cause(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
