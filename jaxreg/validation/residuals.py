"""Tests of the assumptions behind classical errors, from a fit's residuals."""

__lazy_modules__ = ["pandas", "scipy"]


import numpy as np
import pandas as pd
from scipy import stats

from jaxreg.data.columns import format_truncated_list
from jaxreg.data.settings import check_level
from jaxreg.estimates.estimate import Estimate
from jaxreg.estimates.linearized import LinearizedEstimate
from jaxreg.fitting.result import Fit, get_estimate
from jaxreg.numerics.blas import limit_blas_threads
from jaxreg.numerics.distributions import (
    compute_chi2_tail,
    compute_f_quantile,
    compute_normal_cdf,
    compute_t_p_value,
    compute_t_quantile,
)
from jaxreg.numerics.stacks import divide, get_dataset, make_slices, sum_squares
from jaxreg.reports import build_summary, build_table
from jaxreg.solvers.sandwich import FULL_LEVERAGE

_CHECKS = ("normality", "constant variance", "independence", "outliers", "influence")
_TESTS = (
    "Jarque-Bera",
    "Koenker-Breusch-Pagan",
    "Durbin-Watson",
    "Bonferroni t",
    "Cook's distance",
)
# Shapiro and Wilk's p-value is calibrated up to this many rows.
_MAX_SHAPIRO = 5000
_MIN_DF = 3
_SIMULATED_VALUES = 2**22
_SIMULATION_COUNTS = (40, 2000)


def check_residuals(fit: Fit, level: float = 0.95) -> "pd.DataFrame":
    """Test the residuals for normality, constant variance, independence and unusual rows.

    A check is `flagged` if its p-value is below ``1 - level``; influence, if leaving out one
    row moves the estimate beyond its 50% confidence region. With few rows the tests miss much,
    and with very many they flag departures too small to matter, so look at the plots too.
    For counts, `Gamma` and `StudentT`, each residual is first mapped to a normal score.

    Examples
    --------
    >>> import jaxreg
    >>> third = jaxreg.datasets.anscombe().query("dataset == 'III'")
    >>> checks = jaxreg.check_residuals(jaxreg.fit(jaxreg.Linear(), "x", "y", data=third))
    >>> print(checks.loc["outliers", ["flagged", "rows"]].tolist())
    [np.True_, '2']
    """
    estimate = get_estimate(fit)
    data = estimate.data
    alpha = 2 * check_level(level)
    if not isinstance(estimate, LinearizedEstimate):
        raise ValueError(
            "These tests need independent residuals, which a `GP` does not leave. Use the "
            "`z_scores` and `coverage()` of `loo(fit)`, or `plots.diagnostics`."
        )
    is_testable = (estimate.df >= _MIN_DF) & (estimate.linearization.rss > 0)
    if not is_testable.any():
        raise ValueError(
            f"Residual checks need at least {_MIN_DF} more rows than parameters, and a fit that "
            "is not exact."
        )
    studentized = estimate.studentize_residuals()
    rows = np.flatnonzero(data.kept)
    gaussian = estimate.build_gaussian_linearization()
    results = np.full((len(data.y), len(_CHECKS), 2), np.nan)
    arrays = (data.used, gaussian.q, gaussian.residuals, estimate.leverage, *studentized)
    flagged_rows = np.full(results.shape[:2], "", object)
    for dataset in np.flatnonzero(is_testable).tolist():
        used, q, residuals, leverage, t, df, cooks = get_dataset(arrays, dataset)
        q, residuals, leverage, t, cooks = (
            np.compress(used, array, axis=-1) for array in (q, residuals, leverage, t, cooks)
        )
        # P-values are slow, so only the largest |t| gets one. The others use a critical value.
        test_count = np.count_nonzero(~np.isnan(t))
        max_abs_t = np.nanmax(np.abs(t))
        critical = -compute_t_quantile(df[None], alpha / (2 * test_count))
        # A row of leverage 1 has no Cook's distance, and is treated as infinitely influential.
        cooks = np.where(np.isnan(cooks), np.inf, cooks)
        with limit_blas_threads(q.size * len(q)):
            results[dataset] = [
                _test_normality(residuals, leverage),
                _test_constant_variance(estimate, dataset, residuals),
                _test_absorbed_independence(estimate, dataset, residuals)
                if data.x.absorbed_count
                else _test_independence(q, residuals),
                (max_abs_t, np.minimum(compute_t_p_value(df, max_abs_t) * test_count, 1)),
                (cooks.max(), np.nan),
            ]
        median = compute_f_quantile(get_dataset(estimate.rank, dataset), df + 1, 0.5)
        for check, flags in {3: np.abs(t) > critical, 4: cooks > median}.items():
            flagged_rows[dataset, check] = format_truncated_list(rows[used][flags])

    uses_shapiro = np.broadcast_to(data.n_used <= _MAX_SHAPIRO, len(data.y))
    columns = {
        "test": np.array([_TESTS, ("Shapiro-Wilk", *_TESTS[1:])], object)[uses_shapiro.astype(int)],
        "statistic": results[..., 0],
        "p_value": results[..., 1],
        "flagged": (results[..., 1] < alpha) | (flagged_rows != ""),
        "rows": flagged_rows,
    }
    table = build_table(columns, _CHECKS, "check", data.stacking)
    notes = ["Independence is tested in the order of the rows. Rows count from 0."]
    if data.groups is not None:
        notes.append(
            "These tests treat rows as independent; cluster-robust errors do not need that."
        )
    return build_summary(table, f"Residual checks of a {estimate.title}", {}, notes)


def _test_normality(residuals: np.ndarray, leverage: np.ndarray) -> tuple[float, float]:
    has_residual = leverage < FULL_LEVERAGE
    standardized = residuals[has_residual] / np.sqrt(1 - leverage[has_residual])
    test = stats.shapiro if len(standardized) <= _MAX_SHAPIRO else stats.jarque_bera
    return tuple(test(standardized / np.abs(standardized).max()))


def _test_constant_variance(
    estimate: Estimate, dataset: int, residuals: np.ndarray
) -> tuple[float, float]:
    """Regress the squared residuals on the predictors; n R² is then chi-square."""
    used, x = get_dataset((estimate.data.used, estimate.data.x.drop_absorbed().values), dataset)
    x = x[:, used].T
    squares = (residuals / np.abs(residuals).max()) ** 2
    if x.shape[1] > len(x) / 2:
        x = estimate.fitted[dataset, used, None]
    x = x - x.mean(axis=0)
    squares = squares - squares.mean()
    x = np.nan_to_num(divide(x, np.linalg.norm(x, axis=0)))
    coefficients, _, rank, _ = np.linalg.lstsq(x, squares, 1e-10)
    statistic = len(x) * divide(squares @ (x @ coefficients), squares @ squares)
    return float(statistic), float(compute_chi2_tail(rank, statistic)) if rank else np.nan


def _test_independence(q: np.ndarray, residuals: np.ndarray) -> tuple[float, float]:
    """Return Durbin and Watson's d, with a two-sided p-value from its exact mean and variance."""
    n = len(residuals)
    first_differences = np.diff(q)
    df = n - np.vdot(q, q)
    gram = first_differences @ first_differences.T
    second_differences = np.diff(first_differences, prepend=0, append=0)
    trace = 2 * (n - 1) - np.trace(gram)
    trace_of_square = (
        2 * (3 * n - 4) - 2 * np.vdot(second_differences, second_differences) + np.vdot(gram, gram)
    )
    variance = 2 * (trace_of_square - trace**2 / df) / (df * (df + 2))
    return _compare_durbin_watson(residuals, trace / df, variance)


def _test_absorbed_independence(
    estimate: LinearizedEstimate, dataset: int, residuals: np.ndarray
) -> tuple[float, float]:
    """Simulate the mean and variance of d, since no design matrix holds the absorbed effects."""
    linearization = estimate.linearization.select_datasets(np.array([dataset]))
    is_used = get_dataset(estimate.data.used, dataset)
    count = int(np.clip(_SIMULATED_VALUES // len(is_used), *_SIMULATION_COUNTS))
    rng = np.random.default_rng(0)
    statistics = []
    for block in make_slices(count, len(is_used), 2**20):
        noise = rng.standard_normal((1, block.stop - block.start, len(is_used)))
        simulated = linearization.compute_residuals(noise)[0][:, is_used]
        statistics.extend(sum_squares(np.diff(simulated)) / sum_squares(simulated))
    return _compare_durbin_watson(residuals, np.mean(statistics), np.var(statistics, ddof=1))


def _compare_durbin_watson(
    residuals: np.ndarray, mean: float | np.floating, variance: float | np.floating
) -> tuple[float, float]:
    d = np.sum(np.diff(residuals) ** 2) / (residuals @ residuals)
    return d, float(2 * compute_normal_cdf(-divide(abs(d - mean), np.sqrt(max(variance, 0)))))
