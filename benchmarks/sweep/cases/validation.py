"""Leave-one-out, cross-validation, selection and scores."""

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
import scipy.linalg
import statsmodels.api as sm
from sklearn import metrics
from sklearn.linear_model import RidgeCV

import jaxreg
from benchmarks.sweep.case import Case, Comparison, Peer, Size
from benchmarks.sweep.cases.fits import fit_fixed_gp, make_prefix_check
from benchmarks.sweep.cases.grid import make_case
from benchmarks.sweep.problems import (
    GP,
    NOISE_SD,
    Curve,
    Fitter,
    Linear,
    Polynomial,
    Problem,
    RadialBasis,
    compute_rbf_kernel,
    fit_sklearn_gp,
)
from benchmarks.timing import make_closeness_check
from jaxreg.splits import KFold

_FOLD_COUNT = 5


def _predict_held_out(fitter: Fitter, problem: Problem, test_mask: np.ndarray) -> np.ndarray:
    x, y = problem.data
    return fitter(x[~test_mask], y[~test_mask]).predict(x[test_mask])


def _compute_gp_loo_residuals(cholesky_factor: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return leave-one-out residuals, from the lower Cholesky factor of a GP's covariance."""
    inverse = scipy.linalg.lapack.dtrtri(cholesky_factor, lower=True)[0]
    multiply_inverse = partial(scipy.linalg.blas.dgemv, 1, inverse)
    precision_diagonal = np.einsum("ij,ij->j", inverse, inverse)
    return multiply_inverse(multiply_inverse(y), trans=True) / precision_diagonal


def compare_loo(problem: Problem, _: int) -> Comparison:
    x, y = problem.data
    rows = np.arange(problem.n)

    def run_numpy_qr() -> np.ndarray:
        q = np.linalg.qr(problem.compute_basis(x))[0]
        return y - (y - q @ (q.T @ y)) / (1 - np.einsum("ij,ij->i", q, q))

    def run_statsmodels() -> np.ndarray:
        return y - sm.OLS(y, problem.compute_basis(x)).fit().get_influence().resid_press

    def run_closed_form() -> np.ndarray:
        covariance = compute_rbf_kernel(x, x, 2) + NOISE_SD**2 * np.eye(len(y))
        return y - _compute_gp_loo_residuals(scipy.linalg.cholesky(covariance, lower=True), y)

    if isinstance(problem, GP):
        peer = Peer("SciPy closed form", run_closed_form)
        return Comparison(
            lambda: jaxreg.loo(fit_fixed_gp(problem)).predictions,
            [peer],
            make_closeness_check(1e-8),
        )
    peers: Iterable[Peer] = [Peer("NumPy QR", run_numpy_qr), Peer("statsmodels", run_statsmodels)]
    if isinstance(problem, Curve | RadialBasis):
        peers = problem.make_loop_peers(
            problem.n, lambda fitter, index: _predict_held_out(fitter, problem, rows == index)[0]
        )
    return Comparison(
        lambda: jaxreg.loo(problem.fit_model()).predictions,
        peers,
        make_prefix_check(problem.tolerance),
    )


def compare_jackknife_plus(problem: Linear, count: int) -> Comparison:
    """Compare 95% jackknife+ bands at `count` points. The peer uses rank-one downdates."""
    x, y = problem.data
    x_new = problem.sample_x(count, 1)

    def run_numpy() -> np.ndarray:
        design = problem.compute_basis(x)
        pseudo_inverse = np.linalg.solve(design.T @ design, design.T)
        params = pseudo_inverse @ y
        errors = (y - design @ params) / (1 - np.einsum("ij,ji->i", design, pseudo_inverse))
        predictions = problem.compute_basis(x_new) @ (params[:, None] - pseudo_inverse * errors)
        upper_index = int(np.ceil(0.95 * (problem.n + 1))) - 1
        lower_index = problem.n - 1 - upper_index
        lower = np.partition(predictions - np.abs(errors), lower_index)[:, lower_index]
        upper = np.partition(predictions + np.abs(errors), upper_index)[:, upper_index]
        return np.column_stack([lower, upper])

    return Comparison(
        lambda: jaxreg.loo(problem.fit_model()).predict(x_new).prediction_band(),
        [Peer("NumPy closed form", run_numpy)],
        make_closeness_check(1e-9),
    )


def compare_cross_validate(problem: Problem, count: int) -> Comparison:
    """Compare `count` splits of repeated 5-fold cross-validation. The peers use jaxreg's splits."""
    splits = KFold(_FOLD_COUNT, repeats=count // _FOLD_COUNT)
    test_masks = []

    def run_jaxreg() -> tuple[np.ndarray, object]:
        result = jaxreg.cross_validate(problem.fit_model(), splits, seed=0)
        return np.atleast_2d(result.predictions), result.scores()

    def make_peers() -> Iterator[Peer]:
        constant_fit = jaxreg.fit(jaxreg.Polynomial(0), np.arange(problem.n), problem.data[1])
        split_indices = np.atleast_2d(jaxreg.cross_validate(constant_fit, splits, seed=0).split)
        test_masks.extend(split_indices[index // _FOLD_COUNT] == index for index in range(count))
        yield from problem.make_loop_peers(
            count, lambda fitter, index: _predict_held_out(fitter, problem, test_masks[index])
        )

    def check_agreement(
        jaxreg_result: tuple[np.ndarray, object], peer_result: list[np.ndarray]
    ) -> None:
        predictions = [
            jaxreg_result[0][index // _FOLD_COUNT, test_masks[index]]
            for index in range(len(peer_result))
        ]
        make_closeness_check(3 * problem.tolerance)(
            np.concatenate(predictions), np.concatenate(peer_result)
        )

    return Comparison(run_jaxreg, make_peers(), check_agreement)


def compare_select(problem: Problem, _: int) -> Comparison:
    """Compare selection among a few candidate models by 5-fold cross-validation."""
    candidates = problem.get_candidates()
    y = problem.data[1]
    folds = np.array_split(np.arange(problem.n), _FOLD_COUNT)
    test_masks = [np.isin(np.arange(problem.n), fold) for fold in folds]

    def run_jaxreg() -> np.ndarray:
        models = {index: candidate.model for index, candidate in enumerate(candidates)}
        splits = KFold(_FOLD_COUNT, shuffle=False)
        return (
            jaxreg.select(problem.fit_model(), models, splits=splits).summary()["rmse"].to_numpy()
        )

    def run_peer(label: str) -> list[float]:
        predictions = [
            np.concatenate(
                [_predict_held_out(fitter, problem, test_mask) for test_mask in test_masks]
            )
            for fitter in (candidate.get_fitters()[label] for candidate in candidates)
        ]
        return np.sqrt(np.mean((predictions - y) ** 2, axis=1))

    peers = [
        Peer(f"{label} loop", lambda label=label: run_peer(label))
        for label in problem.get_fitters()
    ]
    return Comparison(run_jaxreg, peers, make_closeness_check(10 * problem.tolerance))


def compare_select_ridge(problem: Linear, count: int) -> Comparison:
    x, y = problem.data
    ridges = np.logspace(-3, 3, count)

    def run_sklearn() -> float:
        search = RidgeCV(ridges, fit_intercept=problem.p > 1).fit(x / x.std(axis=0), y)
        return np.sqrt(-search.best_score_)

    def run_jaxreg() -> float:
        return jaxreg.select(problem.fit_model(), ridge=ridges).summary()["rmse"].min()

    return Comparison(
        run_jaxreg, [Peer("scikit-learn `RidgeCV`", run_sklearn)], make_closeness_check(1e-5)
    )


def compare_select_kernel(problem: GP, _: int) -> Comparison:
    x, y = problem.data

    def run_jaxreg() -> np.ndarray:
        kernels = [jaxreg.kernels.RBF(), jaxreg.kernels.Matern(2.5)]
        return jaxreg.select(problem.fit_model(), kernel=kernels).summary()["rmse"].to_numpy()

    def run_sklearn() -> np.ndarray:
        residuals = [
            _compute_gp_loo_residuals(fit_sklearn_gp(x, y, nu).L_, y - y.mean())
            for nu in (np.inf, 2.5)
        ]
        return np.sqrt(np.mean(np.square(residuals), axis=1))

    return Comparison(run_jaxreg, [Peer("scikit-learn", run_sklearn)], make_closeness_check(0.1))


def compare_metrics(size: Size) -> Comparison:
    y, errors = np.random.default_rng(0).normal(size=(2, size.n))
    observed_and_predicted = y, y + errors
    jaxreg_metrics = (
        jaxreg.metrics.r2,
        jaxreg.metrics.rmse,
        jaxreg.metrics.mae,
        jaxreg.metrics.median_error,
    )
    sklearn_metrics = (
        metrics.r2_score,
        metrics.root_mean_squared_error,
        metrics.mean_absolute_error,
        metrics.median_absolute_error,
    )
    peer = Peer(
        "scikit-learn", lambda: [metric(*observed_and_predicted) for metric in sklearn_metrics]
    )
    return Comparison(
        lambda: [metric(*observed_and_predicted) for metric in jaxreg_metrics],
        [peer],
        make_closeness_check(1e-12),
    )


_NEARBY_OPTIONS = {"nearby_axes": ("n",)}
_SPLIT_OPTIONS = {"count": (55, 5, 555), "nearby_axes": ("n",)}
CASES = [
    make_case("loo", Linear, compare_loo),
    make_case("loo", Polynomial, compare_loo),
    make_case("loo", RadialBasis, compare_loo, complexity_exponents={"n": 4}),
    make_case("loo", Curve, compare_loo, complexity_exponents={"n": 2, "p": 3}, **_NEARBY_OPTIONS),
    make_case("loo", GP, compare_loo, **_NEARBY_OPTIONS),
    make_case("jackknife+", Linear, compare_jackknife_plus, n=(503, 5003), p=(7,), count=(997,)),
    make_case(
        "cross_validate",
        Linear,
        compare_cross_validate,
        headline_sizes=(Size(10_000, 10, 1000),),
        **_SPLIT_OPTIONS,
    ),
    *(
        make_case("cross_validate", problem_type, compare_cross_validate, **_SPLIT_OPTIONS)
        for problem_type in (Polynomial, RadialBasis)
    ),
    make_case("cross_validate", Curve, compare_cross_validate, p=(4,), **_SPLIT_OPTIONS),
    make_case(
        "cross_validate", GP, compare_cross_validate, p=(1,), count=(5, 55), **_NEARBY_OPTIONS
    ),
    make_case("select", Linear, compare_select_ridge, count=(31, 3, 307)),
    make_case("select", Polynomial, compare_select, complexity_exponents={"p": 4}),
    make_case("select", RadialBasis, compare_select),
    make_case("select", Curve, compare_select, p=(4,), **_NEARBY_OPTIONS),
    make_case("select", GP, compare_select_kernel, p=(1,), **_NEARBY_OPTIONS),
    Case(
        "metrics",
        "four",
        compare_metrics,
        (503, 1_000_003),
        (1,),
    ),
]
