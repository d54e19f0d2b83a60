"""Tests of hypotheses, with the fits that they need.

Where no library has the test, the peer only fits the model, and its fitted values are checked.
"""

from collections.abc import Callable

import numpy as np
import statsmodels.api as sm

import jaxreg
from benchmarks.sweep.case import Comparison, Peer
from benchmarks.sweep.cases.grid import make_case
from benchmarks.sweep.noise_problems import PowerNoise
from benchmarks.sweep.problems import GP, Curve, Fitter, Linear, Polynomial, Problem, RadialBasis
from benchmarks.timing import make_closeness_check

_NOISE_SIZES = {"n": (211,), "p": (2,)}


def compare_wald_test(problem: Linear, count: int) -> Comparison:
    x, y = problem.data
    design = problem.compute_basis(x)
    matrix = np.eye(design.shape[1])[min(1, problem.p - 1) :]

    def run_jaxreg() -> float:
        return problem.fit_model().wald_test(matrix, covariance="classical").statistic

    peer = Peer("statsmodels", lambda: sm.OLS(y, design).fit().f_test(matrix).fvalue)
    return Comparison(run_jaxreg, [peer], make_closeness_check(1e-6))


def compare_likelihood_ratio_test(problem: Problem, count: int) -> Comparison:
    x, y = problem.data

    def run_jaxreg() -> float:
        fits = jaxreg.fit(jaxreg.Polynomial(0), np.arange(len(y)), y), problem.fit_model()
        test = jaxreg.likelihood_ratio_test(*fits, covariance="classical")
        return test.statistic * test.df[0] / test.df[1]

    def compute_ratio(fitter: Fitter) -> float:
        return y.var() / np.mean((y - fitter(x, y).predict(x)) ** 2) - 1

    peers = [
        Peer(label, lambda fitter=fitter: compute_ratio(fitter))
        for label, fitter in problem.get_fitters().items()
    ]
    return Comparison(run_jaxreg, peers, make_closeness_check(1e-3))


def compare_wild_test(problem: Linear, count: int) -> Comparison:
    x, y = problem.data
    design = problem.compute_basis(x)
    fit = problem.fit_model()
    null = fit.params[-1] + fit.stderr[-1]

    def run_jaxreg() -> float:
        hypothesis = np.eye(problem.p)[-1:], null
        return jaxreg.bootstrap_test(
            problem.fit_model(), hypothesis, count, scheme="wild", seed=0
        ).p_value

    def run_numpy() -> float:
        q = np.linalg.qr(design)[0]
        shifted = y - null * design[:, -1]
        restricted = shifted - q[:, :-1] @ (shifted @ q[:, :-1])
        signs = np.random.default_rng(0).integers(2, size=(count + 1, len(y)), dtype=np.int8)
        signs[0] = 1
        noise = restricted * (2 * signs - 1)
        steps = noise @ q
        weights = (q[:, -1] / (1 - (q**2).sum(axis=1))) ** 2
        statistics = steps[:, -1] ** 2 / ((noise - steps @ q.T) ** 2 @ weights)
        return np.mean(statistics >= statistics[0])

    return Comparison(run_jaxreg, [Peer("NumPy", run_numpy)], make_closeness_check(0.15))


def make_fit_comparison(run_test: Callable[[jaxreg.Fit, Problem, int], object]) -> Callable:
    """Compare with fits alone: one, or two for each resample."""

    def build_comparison(problem: Problem, count: int) -> Comparison:
        x, y = problem.data

        def run_jaxreg() -> np.ndarray:
            fit = problem.fit_model()
            run_test(fit, problem, count)
            return fit.fitted

        peers = problem.make_loop_peers(2 * count + 1, lambda fitter, _: fitter(x, y).predict(x))
        check = make_closeness_check(problem.tolerance)
        return Comparison(run_jaxreg, peers, lambda ours, fits: check(ours, fits[0]))

    return build_comparison


def _run_wald_test(fit: jaxreg.Fit, problem: Problem, count: int) -> object:
    return fit.wald_test(fit.names[-1:])


def _run_noise_test(fit: jaxreg.Fit, problem: Problem, count: int) -> object:
    constant_noise = jaxreg.fit(jaxreg.Polynomial(problem.p - 1), *problem.data)
    return jaxreg.likelihood_ratio_test(constant_noise, fit)


def _run_bootstrap_test(fit: jaxreg.Fit, problem: Problem, count: int) -> object:
    hypothesis = {fit.names[-1]: fit.params[-1] + fit.stderr[-1]}
    return jaxreg.bootstrap_test(fit, hypothesis, count, scheme="parametric", seed=0)


CASES = [
    make_case("wald_test", Linear, compare_wald_test),
    make_case("wald_test", Polynomial, compare_wald_test, p=(3, 7)),
    make_case("wald_test", Curve, make_fit_comparison(_run_wald_test)),
    make_case("wald_test", GP, make_fit_comparison(_run_wald_test), p=(1,)),
    make_case("wald_test", PowerNoise, make_fit_comparison(_run_wald_test), **_NOISE_SIZES),
    make_case("likelihood_ratio_test", Linear, compare_likelihood_ratio_test, p=(7, 71)),
    make_case("likelihood_ratio_test", Polynomial, compare_likelihood_ratio_test),
    make_case("likelihood_ratio_test", RadialBasis, compare_likelihood_ratio_test),
    make_case("likelihood_ratio_test", Curve, compare_likelihood_ratio_test, p=(4,)),
    make_case(
        "likelihood_ratio_test", PowerNoise, make_fit_comparison(_run_noise_test), **_NOISE_SIZES
    ),
    make_case("bootstrap_test", Linear, compare_wild_test, count=(9973,)),
    make_case("bootstrap_test", Polynomial, compare_wild_test, p=(3, 7), count=(9973,)),
    make_case(
        "bootstrap_test", Curve, make_fit_comparison(_run_bootstrap_test), p=(4,), count=(1999,)
    ),
    make_case(
        "bootstrap_test",
        PowerNoise,
        make_fit_comparison(_run_bootstrap_test),
        count=(1999,),
        **_NOISE_SIZES,
    ),
]
