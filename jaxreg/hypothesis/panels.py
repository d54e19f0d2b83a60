"""Bootstrap tests of fits that have absorbed effects, or two groupings that cross.

The effects take part of a resample's noise, unless they are nested in the groups. The residuals
that studentize it must lack that part too. Of two groupings, the one with fewer groups gets the
multipliers (MacKinnon, Nielsen and Webb 2021).
"""

import numpy as np
from jaxtyping import Float, Int

from jaxreg.data.settings import check_size
from jaxreg.engine.chunks import KernelCost
from jaxreg.engine.padding import compute_padded_size, pad_rows
from jaxreg.estimates.linearization import Linearization
from jaxreg.hypothesis.kernels import QuadraticTables
from jaxreg.hypothesis.tables import MIN_GROUP_SIZE, ResamplingProblem, StatisticTables
from jaxreg.numerics.matrix_maximum import compute_matrix_maximum
from jaxreg.numerics.stacks import divide, make_slices, sum_by_group, sum_squares

# For each data set. Beyond these, the effects' part is taken as a constant share of the variance.
_MAX_COLUMN_VALUES = 2**19
_MAX_PROJECTED_VALUES = 2**24
_MAX_QUADRATIC_GROUPS = 500
# With so few groups, that share varies too much between resamples.
_MAX_ALWAYS_PROJECTED_GROUPS = 30
_MAX_TWO_WAY_VALUES = 2**28
_PROBE_COUNT = 16


def add_effect_columns(
    linearization: Linearization, problem: ResamplingProblem
) -> ResamplingProblem | None:
    """Return `problem` with columns for the effects, or None if they would be too many."""
    data = linearization.data
    if data.second_groups is not None:
        return None
    if (columns := linearization.spanning_columns) is linearization.q:
        return problem
    if columns is None and data.groups is None:
        columns = _find_fitted_space(linearization)
    if columns is None:
        return None
    return problem._replace(q=columns, directions=problem.directions @ problem.q @ columns.mT)


def _find_fitted_space(linearization: Linearization) -> Float[np.ndarray, "datasets r n"] | None:
    """Return an orthonormal basis of the fitted values, from those of random responses."""
    used = linearization.data.used
    rank = int(np.nanmax(linearization.data.n_used - linearization.df))
    if rank * used.shape[1] > _MAX_COLUMN_VALUES:
        return None
    shape = rank + _PROBE_COUNT, used.shape[1]
    check_size(len(linearization.q) * shape[0] * shape[1], "The effects", "Test fewer data sets.")
    responses = np.random.default_rng(0).normal(size=shape) * used[:, None]
    fitted = (responses - linearization.compute_residuals(responses)) * used[:, None]
    values, vectors = np.linalg.eigh(fitted @ fitted.mT)
    norms = np.sqrt(np.where(values > 1e-9 * values[:, -1:], values, np.inf))
    return ((vectors / norms[:, None]).mT @ fitted)[:, -rank:]


def needs_quadratic_tables(linearization: Linearization) -> bool:
    """Return whether to use `build_quadratic_tables` where `add_effect_columns` gives None."""
    data = linearization.data
    if data.groups is None or data.second_groups is not None:
        return data.groups is not None
    group_count = data.unit_sizes.shape[1]
    is_small = group_count * len(data.groups) <= _MAX_PROJECTED_VALUES
    return group_count <= (_MAX_QUADRATIC_GROUPS if is_small else _MAX_ALWAYS_PROJECTED_GROUPS)


def build_quadratic_tables(
    linearization: Linearization, problem: ResamplingProblem
) -> StatisticTables:
    """Fit each group's noise alone, so that a covariance is quadratic in the multipliers."""
    groups = linearization.coarsest_part.data.groups
    assert groups is not None
    group_count = int(groups.max()) + 1
    parts = problem.parts
    loadings = problem.directions @ problem.q
    channel_count = parts.shape[1] * loadings.shape[1]
    terms = _list_covariance_terms(linearization)
    unit_count = max(int(codes.max()) + 1 for codes, _ in terms)
    value_count = channel_count * group_count * max(unit_count, channel_count * group_count)
    if value_count > _MAX_TWO_WAY_VALUES:
        raise ValueError(
            f"A bootstrap test by {group_count:,} groups would need {value_count:,} sums here, "
            f"above the limit of {_MAX_TWO_WAY_VALUES:,}. Use `fit.wald_test`."
        )
    check_size(len(parts) * value_count, "The sums over groups", "Test fewer data sets.")

    scores: list[list[np.ndarray]] = [[] for _ in terms]
    for block in make_slices(group_count, parts.size * loadings.shape[1]):
        is_member = groups == np.arange(group_count)[block, None]
        noise = (is_member[:, None] * parts[:, None]).reshape(len(parts), -1, len(groups))
        residuals = linearization.compute_residuals(noise)
        products = residuals[:, :, None] * loadings[:, None]
        for blocks, (codes, _) in zip(scores, terms, strict=True):
            blocks.append(sum_by_group(products, codes).reshape(len(parts), -1, codes.max() + 1))
    forms = 0
    covariances = []
    for blocks, (codes, factor) in zip(scores, terms, strict=True):
        table = np.concatenate(blocks, axis=1)
        forms = forms + factor * (table @ table.mT)
        observed = sum_by_group(loadings * linearization.residuals[:, None], codes)
        covariances.append(factor * (observed @ observed.mT))
    covariance = np.sum(covariances, axis=0)
    if len(terms) > 1:
        # As in the fit's default errors, no variance is below that of the intersection.
        covariance = compute_matrix_maximum(covariance, -covariances[-1])
    forms = np.reshape(forms, (-1, group_count, channel_count, group_count, channel_count))
    forms = pad_rows(pad_rows(forms.transpose(0, 1, 2, 4, 3)), axis=1)
    estimates = sum_by_group(parts[:, :, None] * loadings[:, None], groups)
    size = compute_padded_size(group_count)
    tables = QuadraticTables(
        pad_rows(estimates.reshape(len(parts), channel_count, -1)),
        forms.reshape(len(forms), size, -1),
    )
    cost = KernelCost(size, 8 * size * (1 + channel_count**2), MIN_GROUP_SIZE)
    return StatisticTables(tables, cost, covariance)


def _list_covariance_terms(
    linearization: Linearization,
) -> list[tuple[Int[np.ndarray, " n"], Float[np.ndarray, "datasets 1 1"]]]:
    """Return each grouping of a clustered covariance, with its sign times G / (G - 1)."""
    terms = []
    for part, sign in zip(linearization.one_way_parts or [linearization], (1, 1, -1), strict=False):
        counts = np.maximum(part.data.n_units, 2)[:, None, None]
        assert part.data.groups is not None
        terms.append((part.data.groups, sign * counts / (counts - 1)))
    return terms


def estimate_variance_ratio(
    linearization: Linearization, problem: ResamplingProblem, kind: str
) -> Float[np.ndarray, " datasets"]:
    """Return the mean of a resample's variance with the effects fitted, over that without."""
    groups = linearization.data.groups
    q, parts, directions, _ = problem
    unit_count = linearization.data.unit_sizes.shape[1]
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (_PROBE_COUNT, unit_count))
    loadings = directions @ q
    if kind != "cluster":
        inflation = np.nan_to_num(divide(1, 1 - linearization.leverage), posinf=0)
        loadings = (
            np.sqrt(sum_squares(loadings.mT)) * inflation if kind == "hc3" else np.ones((1, 1))
        )
        loadings = loadings[:, None]
    variances = np.zeros((2, len(parts)))
    for multipliers in signs:
        noise = parts[:, :1] * (multipliers if groups is None else multipliers[groups])
        pair = linearization.compute_residuals(noise), noise - noise @ q.mT @ q
        variances += [sum_squares(sum_by_group(loadings * e, groups)).sum(axis=-1) for e in pair]
    return divide(*variances)
