"""Restrictions in a fit's coordinates δ, and their Wald statistic."""

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float

from jaxreg.data.restrictions import Restrictions
from jaxreg.data.settings import check_size
from jaxreg.estimates.estimate import Estimate
from jaxreg.estimates.linearized import LinearizedEstimate
from jaxreg.estimates.uncertainty import GROUPED_KINDS
from jaxreg.numerics.distributions import compute_chi2_tail, compute_f_tail
from jaxreg.numerics.stacks import apply_matrices, compute_norm, divide

# An error this small beside the largest is rounding: the covariance is singular.
_MIN_RELATIVE_ERROR = 1e-6
_TIE_BREAK = 1e-7


class Contrast(NamedTuple):
    """The hypothesis that the true δ is at ``-distances`` along the orthonormal `directions`."""

    directions: Float[np.ndarray, "datasets k p"]
    distances: Float[np.ndarray, "datasets k"]
    """NaN where the fit failed, or does not determine the functions."""

    @classmethod
    def from_gradients(cls, gradients: np.ndarray, deviations: np.ndarray) -> Self:
        """Describe functions with these `gradients`, which exceed their nulls by `deviations`."""
        count = gradients.shape[1]
        norms = compute_norm(gradients)
        is_valid = (np.isfinite(norms) & (norms > 0)).all(axis=-1)
        identity = np.eye(*gradients.shape[1:])
        rows = np.where(is_valid[:, None, None], divide(gradients, norms[..., None]), identity)
        q, r = np.linalg.qr(rows.mT)
        signs = np.sign(np.einsum("dii->di", r))
        is_valid &= signs.all(axis=-1)
        inverse = np.linalg.inv(np.where(is_valid[:, None, None], r.mT, np.eye(count)))
        deviations = np.where(is_valid[:, None], divide(deviations, norms), np.nan)
        signs = np.where(signs == 0, 1, signs)
        return cls(q.mT * signs[..., None], apply_matrices(inverse, deviations) * signs)


class WaldStatistic(NamedTuple):
    """A statistic that follows F with k and `df` degrees of freedom, or NaN if there is none."""

    value: Float[np.ndarray, " datasets"]
    df: Float[np.ndarray, " datasets"]
    variances: Float[np.ndarray, "datasets k"]
    """The eigenvalues of the covariance of the contrast, over any factor for the statistic."""


def check_testable(estimate: Estimate) -> None:
    """Raise `ValueError` if no test of the parameters of `estimate` has a valid p-value."""
    if estimate.is_penalized:
        raise ValueError(
            "`ridge` shrinks the estimates toward 0, so a test of them has no valid p-value. Use "
            "a fit without `ridge`, or compare penalised models with `select`."
        )
    estimate.uncertainty.check_noise_estimable()


def check_identified(estimate: Estimate) -> None:
    """Raise `ValueError` if the parameters of `estimate` have no true values to test."""
    if estimate.model.has_data_dependent_basis:
        raise ValueError(
            f"The data do not determine the parameters of a `{type(estimate.model).__name__}`, so "
            "a restriction on them has no test. Use `likelihood_ratio_test` against a simpler "
            "model, or `select`."
        )


def compute_function_values(
    estimate: Estimate, restrictions: Restrictions
) -> Float[np.ndarray, "datasets k"]:
    """Return the left sides of `restrictions` at the estimates."""
    return restrictions.apply_matrix(estimate.params[..., None])[..., 0]


def compute_function_gradients(
    estimate: LinearizedEstimate, restrictions: Restrictions
) -> Float[np.ndarray, "datasets k p"]:
    """Return the gradients in δ of the left sides of `restrictions`."""
    check_size(
        estimate.dataset_count * restrictions.matrix.size,
        "The restrictions",
        "Test fewer data sets at a time.",
    )
    return restrictions.apply_matrix(estimate.linearization.to_params)


def compute_wald_statistic(
    estimate: LinearizedEstimate, contrast: Contrast, kind: str | None
) -> WaldStatistic:
    """Return the statistic of `contrast` under this `kind` of covariance."""
    uncertainty = estimate.uncertainty
    directions, distances = contrast
    count = directions.shape[1]
    if count == 1:
        errors = uncertainty.compute_function_errors(directions, kind)
        df = uncertainty.compute_function_df(directions, kind)[:, 0]
        return WaldStatistic(divide(distances, errors)[:, 0] ** 2, df, errors**2)
    # The principal axes do not depend on how the restrictions were written. Equal variances would
    # leave them to rounding, so the order of the coordinates breaks ties.
    covariance = np.nan_to_num(
        directions @ uncertainty.compute_step_covariance(kind) @ directions.mT
    )
    order = np.linspace(0, _TIE_BREAK, directions.shape[-1])
    tie_break = np.einsum("dii->d", covariance)[:, None, None] * (
        directions * order @ directions.mT
    )
    axes = np.linalg.eigh(covariance + tie_break)[1].mT
    directions = axes @ directions
    df, factor = uncertainty.compute_joint_reference(directions, kind).T
    has_errors = ~np.isnan(uncertainty.compute_function_errors(directions, kind)).any(axis=-1)
    if estimate.data.groups is not None:
        is_clustered = np.isin(uncertainty.list_kinds(kind), GROUPED_KINDS)
        has_errors &= ~is_clustered | (count_groups(estimate) > count)
    variances, vectors = np.linalg.eigh(covariance)
    is_singular = variances[:, 0] < _MIN_RELATIVE_ERROR**2 * variances[:, -1]
    variances = np.where((has_errors & ~is_singular)[:, None], variances / factor[:, None], np.nan)
    statistic = divide(apply_matrices(vectors.mT, distances) ** 2, variances).mean(axis=-1)
    return WaldStatistic(statistic, df, variances)


def count_groups(estimate: Estimate) -> np.ndarray:
    """Return how many groups each data set has; of two groupings, in the one with fewer."""
    parts = estimate.linearization.one_way_parts if isinstance(estimate, LinearizedEstimate) else []
    return np.min([part.data.n_units for part in parts or [estimate]], axis=0)


def compute_p_value(statistic: np.ndarray, count: int | np.ndarray, df: np.ndarray) -> np.ndarray:
    """Return the probability that F exceeds `statistic`. `df` may be infinite."""
    is_known = np.isinf(df)
    tail = compute_f_tail(np.asarray(count), np.where(is_known, 1, df), statistic)
    return np.where(is_known, compute_chi2_tail(np.asarray(count), count * statistic), tail)


def explain_undefined_statistic(estimate: Estimate, count: int) -> str:
    """Return the error message for a single fit in which `count` restrictions have no statistic."""
    data = estimate.data
    if data.groups is not None and count >= (group_count := count_groups(estimate)[0]):
        return (
            f"{group_count} groups can test at most {group_count - 1} restrictions; got "
            f"{count}. Test fewer at a time."
        )
    if data.groups is not None:
        return (
            "The clustered covariance of these restrictions is singular, or one group alone "
            "determines one of them, so comparing groups cannot test them. If the rows of a group "
            "are independent, fit without `groups`."
        )
    return (
        "The covariance of these restrictions is singular or undefined: the fit does not "
        "determine one of their parameters, or leaves no residual to measure its error."
    )
