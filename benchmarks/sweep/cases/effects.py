"""Derived quantities, marginal effects and inverse prediction, with the fits that they need.

Where no library computes the errors, the peer computes only the estimates.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
import statsmodels.formula.api as smf
from scipy.optimize import brentq
from scipy.special import expit

import jaxreg
from benchmarks.sweep.case import Case, Comparison, Peer, Size
from benchmarks.sweep.cases.grid import make_case
from benchmarks.sweep.noise_problems import PowerNoise
from benchmarks.sweep.problems import GP, Curve, Linear, PeerFit, Polynomial, Problem, RadialBasis
from benchmarks.timing import make_closeness_check

_DIFFERENCE_STEP = 1e-4
_MONOTONIC_RANGES: dict[type[Problem], tuple[float, float]] = {
    Linear: (-1, 1),
    Polynomial: (-0.9, 0.9),
    RadialBasis: (2, 4),
    Curve: (5.5, 8),
    GP: (2, 4),
    PowerNoise: (-0.9, 0.9),
}
_PARAM_COUNTS = {Linear: 2, Polynomial: 3, RadialBasis: 1, Curve: 4, GP: 1, PowerNoise: 2}


def _compare_estimates(
    problem: Problem,
    compute_summary: Callable[[jaxreg.Fit], pd.DataFrame],
    compute_estimates: Callable[[PeerFit], np.ndarray],
) -> Comparison:
    peers = [
        Peer(label, lambda fitter=fitter: compute_estimates(fitter(*problem.data)))
        for label, fitter in problem.get_fitters().items()
    ]
    return Comparison(
        lambda: compute_summary(problem.fit_model())["estimate"].to_numpy(),
        peers,
        make_closeness_check(max(problem.tolerance, 1e-4)),
    )


def compare_derive(problem: Problem, _: int) -> Comparison:
    name = problem.first_param_name
    return _compare_estimates(
        problem,
        lambda fit: fit.derive(lambda params: params[name] ** 2).summary(),
        lambda fit: fit.params[:1] ** 2,
    )


def compare_marginal_effects(problem: Problem, _: int) -> Comparison:
    x = problem.data[0]

    def compute_mean_slope(fit: PeerFit) -> np.ndarray:
        differences = fit.predict(x + _DIFFERENCE_STEP) - fit.predict(x - _DIFFERENCE_STEP)
        return differences.mean(keepdims=True) / (2 * _DIFFERENCE_STEP)

    comparison = _compare_estimates(
        problem, lambda fit: fit.marginal_effects().summary(), compute_mean_slope
    )
    # The mean slope of a peak is near 0, so the tolerance is absolute.
    check = partial(np.testing.assert_allclose, rtol=0, atol=max(problem.tolerance, 1e-4))
    return comparison._replace(check_agreement=check)


def compare_inversion(problem: Problem, count: int) -> Comparison:
    """Compare the solutions for `count` readings. The peer runs a root search for each."""
    bounds = _MONOTONIC_RANGES[type(problem)]
    row_shape = problem.data[0].shape[1:]
    points = np.interp(np.linspace(0.3, 0.7, count), (0, 1), bounds)
    readings = problem.compute_true_mean(points.reshape(count, *row_shape))

    def solve_readings(fit: PeerFit) -> np.ndarray:
        def compute_error(point: float, reading: float) -> float:
            return fit.predict(np.full((1, *row_shape), point))[0] - reading

        return np.array([brentq(compute_error, *bounds, (reading,)) for reading in readings])

    return _compare_estimates(
        problem, lambda fit: fit.invert(readings, within=bounds).summary(), solve_readings
    )


def compare_logistic_effects(size: Size) -> Comparison:
    """Compare effects with their standard errors, where two of the predictors are Boolean."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(size.n, size.p - 1))).add_prefix("x")
    table[["x0", "x1"]] = table[["x0", "x1"]] > 0
    predictor = table.to_numpy(float) @ rng.normal(size=size.p - 1) / np.sqrt(size.p)
    formula = f"y ~ {' + '.join(table.columns)}"
    table["y"] = rng.binomial(1, expit(predictor))

    def run_jaxreg() -> np.ndarray:
        model = jaxreg.Linear(formula, family=jaxreg.families.Binomial())
        effects = jaxreg.fit(model, data=table, covariance="classical").marginal_effects()
        return np.array([effects.params, effects.stderr])

    def run_statsmodels() -> np.ndarray:
        effects = smf.logit(formula, table).fit(disp=0).get_margeff(dummy=True)
        return np.array([effects.margeff, effects.margeff_se])

    return Comparison(
        run_jaxreg, [Peer("statsmodels", run_statsmodels)], make_closeness_check(1e-6)
    )


CASES = [
    *(
        make_case(verb, problem_type, build_comparison, n=(211,), p=(p,), count=(count,))
        for verb, build_comparison, count in (
            ("derive", compare_derive, 0),
            ("marginal_effects", compare_marginal_effects, 0),
            ("invert", compare_inversion, 97),
        )
        for problem_type, p in _PARAM_COUNTS.items()
    ),
    Case("marginal_effects", "logistic", compare_logistic_effects, (503, 50_021), (7,)),
]
