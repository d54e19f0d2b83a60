"""Fits with their standard errors, stacks of fits, predictions, residual checks and formulas."""

from collections.abc import Callable, Iterator
from functools import cache, partial

import jax.numpy as jnp
import numpy as np
import pandas as pd
import scipy.stats
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy.optimize import curve_fit
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from statsmodels.regression.linear_model import RegressionResults
from statsmodels.stats.diagnostic import het_breuschpagan

import jaxreg
from benchmarks.curve_peers import BATCH_SIZE, compile_optimistix_solver
from benchmarks.curve_problems import make_peaks_function
from benchmarks.sweep.case import Case, Comparison, Peer, Size
from benchmarks.sweep.cases.grid import DEFAULT_SIZES, make_case
from benchmarks.sweep.problems import (
    GP,
    NOISE_SD,
    Curve,
    Linear,
    Polynomial,
    Problem,
    RadialBasis,
    SlopingCurve,
)
from benchmarks.timing import AgreementCheck, add_intercept, make_closeness_check


@cache
def get_optimistix_solver(n: int, p: int) -> Callable[..., np.ndarray]:
    return compile_optimistix_solver(make_peaks_function(jnp), n, p)


def make_prefix_check(tolerance: float) -> AgreementCheck:
    """Return a check for a peer that computes only a prefix of jaxreg's result."""
    return lambda jaxreg_result, peer_result: make_closeness_check(tolerance)(
        jaxreg_result[: len(peer_result)], np.asarray(peer_result)
    )


def check_likelihoods(jaxreg_result: float | np.ndarray, peer_result: float | np.ndarray) -> None:
    """Compare mean log likelihoods, because the optimisers may converge to different optima."""
    jaxreg_mean = np.mean(np.atleast_1d(jaxreg_result)[: np.size(peer_result)])
    assert jaxreg_mean > np.mean(peer_result) - 0.05, (jaxreg_result, peer_result)


def compare_gp_fit(problem: GP, _: int) -> Comparison:
    peers = [
        Peer(label, lambda fitter=fitter: fitter(*problem.data).log_likelihood)
        for label, fitter in problem.get_fitters().items()
    ]
    return Comparison(lambda: problem.fit_model().log_likelihood, peers, check_likelihoods)


def compare_fit(problem: Problem, _: int) -> Comparison:
    x, y = problem.data

    def run_jaxreg() -> tuple[np.ndarray, np.ndarray]:
        result = problem.fit_model()
        return result.stderr, result.fitted

    def run_statsmodels() -> tuple[np.ndarray, np.ndarray]:
        result = sm.OLS(y, problem.compute_basis(x)).fit()
        return result.bse, result.fittedvalues

    def run_polyfit() -> tuple[np.ndarray, np.ndarray]:
        params, covariance = np.polyfit(x[:, 0], y, problem.p - 1, cov=True)
        return np.sqrt(np.diag(covariance)), np.polyval(params, x[:, 0])

    peers = [
        Peer(label, lambda fitter=fitter: (None, fitter(x, y).predict(x)))
        for label, fitter in problem.get_fitters().items()
    ]
    if type(problem) in (Linear, Polynomial):
        uses_monomials = isinstance(problem, Polynomial) and problem.p < 10
        peers = [Peer("statsmodels", run_statsmodels)]
        if uses_monomials:
            peers.append(Peer("`polyfit`", run_polyfit))
    return Comparison(
        run_jaxreg,
        peers,
        lambda actual, expected: make_closeness_check(problem.tolerance)(actual[1], expected[1]),
    )


def compare_gp_fit_many(problem: GP, count: int) -> Comparison:
    x, y = problem.simulate_stack(count)
    timed_count = min(count, problem.timed_iterations if problem.n < 100 else 2)

    def make_peers() -> Iterator[Peer]:
        from benchmarks.gp_peers import fit_stack

        def run_tinygp(uses_optax: bool) -> np.ndarray:
            return fit_stack("tinygp", x[:timed_count], y[:timed_count], uses_optax=uses_optax)[0]

        for label, uses_optax in (("tinygp loop", False), ("tinygp in one `jit`", True)):
            yield Peer(label, partial(run_tinygp, uses_optax), count / timed_count)

    return Comparison(
        lambda: jaxreg.fit_many(problem.model, x, y).log_likelihood, make_peers(), check_likelihoods
    )


def compare_fit_many(problem: Problem, count: int) -> Comparison:
    x, y = problem.simulate_stack(count)

    def run_numpy_qr() -> np.ndarray:
        design = problem.compute_basis(x.reshape(-1, x.shape[-1])).reshape(count, problem.n, -1)
        q, r = np.linalg.qr(design)
        return (design @ np.linalg.solve(r, q.mT @ y[..., None]))[..., 0]

    def run_optimistix() -> np.ndarray:
        rows = np.arange(BATCH_SIZE) % count
        params = get_optimistix_solver(problem.n, problem.p)(
            problem.initial_params, x[rows], y[rows], 1.0
        )
        return problem.mean_function(x[rows], *params.T[..., None])[:count]

    def make_peers() -> Iterator[Peer]:
        yield from problem.make_loop_peers(
            count, lambda fitter, index: fitter(x[index], y[index]).predict(x[index])
        )
        if type(problem) in (Linear, Polynomial):
            yield Peer("batched NumPy QR", run_numpy_qr)
        if isinstance(problem, Curve) and count > BATCH_SIZE and problem.p < 10:
            yield Peer("optimistix", run_optimistix, count / BATCH_SIZE)

    def run_jaxreg() -> np.ndarray:
        return jaxreg.fit_many(problem.model, x, y).fitted

    return Comparison(run_jaxreg, make_peers(), make_prefix_check(problem.tolerance))


def fit_fixed_gp(problem: GP) -> jaxreg.Fit:
    """Fit a GP with fixed hyperparameters, so that a peer can use an identical process."""
    kernel = jaxreg.kernels.RBF(fixed={"length_scale": 2, "amplitude": 1})
    return jaxreg.fit(jaxreg.GP(kernel, mean="zero"), *problem.data, sigma=NOISE_SD)


def compare_predict(problem: Problem, count: int) -> Comparison:
    """Compare prediction bands at `count` points, excluding the time of the fit."""
    x, y = problem.data
    x_new = problem.sample_x(count, 1)
    fit = fit_fixed_gp(problem) if isinstance(problem, GP) else problem.fit_model()

    def compute_band(mean: np.ndarray, variance: np.ndarray, df: float) -> np.ndarray:
        return mean[:, None] + np.sqrt(variance)[:, None] * scipy.stats.t.ppf([0.025, 0.975], df)

    def make_peers() -> Iterator[Peer]:
        if isinstance(problem, GP):
            model = GaussianProcessRegressor(kernels.RBF(2), alpha=NOISE_SD**2, optimizer=None)
            model.fit(x, y)

            def run_sklearn() -> np.ndarray:
                mean, sd = model.predict(x_new, return_std=True)
                return compute_band(mean, sd**2 + NOISE_SD**2, np.inf)

            yield Peer("scikit-learn", run_sklearn)
        elif isinstance(problem, Curve):
            params, covariance = curve_fit(problem.mean_function, x, y, problem.initial_params)
            noise_variance = np.sum((y - problem.mean_function(x, *params)) ** 2) / (
                df := problem.n - problem.p
            )

            def run_delta_method() -> np.ndarray:
                jacobian = problem.compute_jacobian(x_new, params)
                variance = np.einsum("ij,ij->i", jacobian @ covariance, jacobian)
                return compute_band(
                    problem.mean_function(x_new, *params), variance + noise_variance, df
                )

            yield Peer("NumPy delta method", run_delta_method)
        else:
            basis = problem.get_full_rank_basis()[0]
            result = sm.OLS(y, basis(x)).fit()
            yield Peer(
                "statsmodels", lambda: result.get_prediction(basis(x_new)).conf_int(obs=True)
            )

    return Comparison(
        lambda: fit.predict(x_new, covariance="classical").prediction_band(),
        make_peers(),
        make_closeness_check(1e-4),
    )


def compute_residual_statistics(result: RegressionResults, x: np.ndarray) -> list[float]:
    """Return the statistics of `jaxreg.check_residuals` for a statsmodels fit."""
    influence = result.get_influence()
    df = result.df_resid
    # statsmodels refits n times for externally studentized residuals, so use the closed form.
    studentized = influence.resid_studentized_internal
    t = np.abs(studentized * np.sqrt((df - 1) / (df - studentized**2))).max()
    scipy.stats.t.sf(t, df - 1)
    normality_test = scipy.stats.shapiro if len(x) <= 5000 else scipy.stats.jarque_bera
    return [
        normality_test(studentized).statistic,
        het_breuschpagan(result.resid, add_intercept(x))[0],
        sm.stats.durbin_watson(result.resid),
        t,
        influence.cooks_distance[0].max(),
    ]


def compare_residual_checks(problem: Problem, _: int) -> Comparison:
    x, y = problem.data

    def run_statsmodels() -> list[float]:
        if isinstance(problem, Curve):
            params = curve_fit(problem.mean_function, x, y, problem.initial_params)[0]
            result = sm.OLS(
                y - problem.mean_function(x, *params), problem.compute_jacobian(x, params)
            ).fit()
        else:
            result = sm.OLS(y, problem.get_full_rank_basis()[0](x)).fit()
        return compute_residual_statistics(result, x)

    def run_jaxreg() -> np.ndarray:
        return jaxreg.check_residuals(problem.fit_model())["statistic"].to_numpy()

    return Comparison(
        run_jaxreg, [Peer("statsmodels", run_statsmodels)], make_closeness_check(1e-3)
    )


def compare_formula(terms: str, size: Size) -> Comparison:
    x, y = Linear(size.n, size.p).data
    table = pd.DataFrame(x).add_prefix("x")
    formula = "y ~ " + (terms or " + ".join(table))
    table = table.assign(y=y, g=np.resize(list("pqrs"), size.n))
    return Comparison(
        lambda: jaxreg.fit(jaxreg.Linear(formula), data=table).fitted,
        [Peer("statsmodels", lambda: smf.ols(formula, table).fit().fittedvalues)],
        make_closeness_check(1e-9),
    )


def compare_summary(problem: Linear, _: int) -> Comparison:
    x, y = problem.data

    def run_statsmodels() -> tuple[str, np.ndarray]:
        result = sm.OLS(y, problem.compute_basis(x)).fit()
        return str(result.summary()), result.bse

    def run_jaxreg() -> tuple[str, np.ndarray]:
        result = problem.fit_model()
        summary = result.summary(covariance="classical")
        return str(summary), summary["stderr"].to_numpy()

    return Comparison(
        run_jaxreg,
        [Peer("statsmodels", run_statsmodels)],
        lambda actual, expected: make_closeness_check(1e-9)(actual[1], expected[1]),
    )


def compare_grouped_interval(problem: Linear, _: int) -> Comparison:
    """Compare CR2 intervals with statsmodels' CR1 ones, which they approach with many groups.

    statsmodels computes neither the leverage correction nor a df for each estimate.
    """
    x, y = problem.data
    groups = np.arange(problem.n) // 5
    y = y + np.random.default_rng(2).normal(0, NOISE_SD, groups[-1] + 1)[groups]

    def run_statsmodels() -> np.ndarray:
        model = sm.OLS(y, problem.compute_basis(x))
        return model.fit(cov_type="cluster", cov_kwds={"groups": groups}, use_t=True).conf_int()

    def check_agreement(limits: np.ndarray, peer_limits: np.ndarray) -> None:
        np.testing.assert_allclose(limits.mean(axis=1), peer_limits.mean(axis=1), rtol=1e-9)
        np.testing.assert_allclose(np.diff(limits), np.diff(peer_limits), rtol=0.03)

    return Comparison(
        lambda: jaxreg.fit(problem.model, x, y, groups=groups).interval(),
        [Peer("statsmodels", run_statsmodels)],
        check_agreement,
    )


_FIT_OPTIONS = {"nearby_axes": ("n", "setting")}
_STACK_OPTIONS = {"nearby_axes": ("n", "count")}
CASES = [
    make_case("fit", Linear, compare_fit, n=(503, 53, 100_003)),
    *(
        make_case("fit", problem_type, compare_fit, **_FIT_OPTIONS)
        for problem_type in (Polynomial, RadialBasis, Curve)
    ),
    make_case("fit", SlopingCurve, compare_fit, n=(211,), p=(4,), nearby_axes=("setting",)),
    make_case("fit", GP, compare_gp_fit, **_FIT_OPTIONS),
    make_case("fit_many", Linear, compare_fit_many, count=(53, 7, 523)),
    make_case("fit_many", Polynomial, compare_fit_many, count=(307, 31, 3067)),
    make_case(
        "fit_many",
        Curve,
        compare_fit_many,
        count=(307, 31, 3067),
        headline_sizes=(Size(100, 4, 30_000),),
        **_STACK_OPTIONS,
    ),
    make_case("fit_many", RadialBasis, compare_fit_many, count=(11, 3, 113)),
    make_case(
        "fit_many", GP, compare_gp_fit_many, n=(37, 373), p=(1,), count=(31, 307), **_STACK_OPTIONS
    ),
    *(
        make_case(
            "predict",
            problem_type,
            compare_predict,
            count=(997, 11, 9973),
            nearby_axes=("n", "count"),
        )
        for problem_type in DEFAULT_SIZES
    ),
    *(
        make_case("check_residuals", problem_type, compare_residual_checks)
        for problem_type in DEFAULT_SIZES
        if problem_type is not GP
    ),
    make_case("summary of a fit", Linear, compare_summary),
    make_case("interval with groups", Linear, compare_grouped_interval, n=(503, 5003), p=(7,)),
    Case(
        "formula of columns",
        "Linear",
        partial(compare_formula, ""),
        **DEFAULT_SIZES[Linear] | {"p": (7, 2, 71)},
    ),
    Case(
        "formula with a spline and levels",
        "Linear",
        partial(compare_formula, "x0 * g + bs(x1, df=5)"),
        DEFAULT_SIZES[Linear]["n"],
        (3,),
    ),
]
