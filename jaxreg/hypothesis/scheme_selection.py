"""Which schemes can impose a null, and the rule behind ``scheme="auto"`` in a bootstrap test."""

import numpy as np

from jaxreg.estimates.diagnosis import MIN_DIAGNOSED_DF
from jaxreg.estimates.linearized import LinearizedEstimate
from jaxreg.estimates.uncertainty import RESTRICTED
from jaxreg.hypothesis.noise_plans import perturbs_working_residuals
from jaxreg.hypothesis.problem import NullProblem
from jaxreg.numerics.stacks import sum_squares
from jaxreg.resampling.options import SchemeOptions
from jaxreg.resampling.schemes import Scheme, check_scheme, get_scheme, get_scheme_names
from jaxreg.resampling.schemes.wild_pooled import MAX_WILD_LEVERAGE
from jaxreg.solvers.sandwich import FULL_LEVERAGE

# A wild scheme is invalid if rows of high leverage contribute more of the tested variance.
_MAX_HIGH_LEVERAGE_FRACTION = 0.1
# The signs of m rows give no p-value below 2**(1 - m), however large their effect.
_MIN_DESIGNED_ROWS = 12


def get_incompatibility(estimate: LinearizedEstimate, scheme: Scheme) -> str | None:
    """Return why `scheme` cannot test the parameters of `estimate`, as a predicate."""
    if scheme.reweights_rows:
        return "resamples the rows as they are, so it cannot impose the null"
    has_units = scheme.accepts_ungrouped if estimate.data.groups is None else scheme.accepts_grouped
    has_units &= scheme.assumes_independence or estimate.diagnosis.reads_row_order
    if perturbs_working_residuals(scheme) and has_units and estimate.data.errors.has_exact_x:
        return None
    if estimate.family.has_link_scale and estimate.restricted_search is None:
        return "needs a fit under the restrictions, which absorbed effects of counts lack"
    return scheme.get_incompatibility(estimate)


def check_test_scheme(problem: NullProblem, scheme: Scheme) -> None:
    """Raise `ValueError` if a `scheme` that the user named has no meaning for `problem`."""
    estimate = problem.estimate
    if (reason := get_incompatibility(estimate, scheme)) is not None:
        names = " or ".join(map(repr, _list_compatible_names(estimate)))
        raise ValueError(f"The scheme {scheme.name!r} {reason}. Use {names}.")
    if not scheme.draws_from_family and not estimate.has_residuals.any():
        raise ValueError(
            'The fit leaves no residuals to resample. Use `scheme="parametric"`, or more rows.'
        )
    needs_residual = scheme.needs_nonzero_residual and estimate.data.groups is None
    if needs_residual and _find_high_leverage_tests(problem, FULL_LEVERAGE).any():
        raise ValueError(
            f"The scheme {scheme.name!r} cannot use leverage 1: the hypothesis rests on a row "
            'whose residual is always 0. Use `scheme="auto"`.'
        )
    if not perturbs_working_residuals(scheme):
        check_scheme(estimate, scheme, SchemeOptions())


def select_scheme_names(problem: NullProblem) -> np.ndarray:
    """Return the scheme of each data set: the first that suits both its model and its diagnosis."""
    estimate = problem.estimate
    count = estimate.dataset_count
    names = _list_compatible_names(estimate)
    is_robust = ~np.isin(estimate.uncertainty.automatic_kinds, ("classical", RESTRICTED))
    if estimate.data.groups is not None:
        rules = [("parametric", ~is_robust), ("wild_cluster", True)]
    else:
        diagnosis = estimate.diagnosis
        is_additive = not (estimate.family.has_link_scale or estimate.has_noise_model)
        has_high_leverage = _find_high_leverage_tests(problem, MAX_WILD_LEVERAGE)
        has_few_rows = ~(estimate.df >= MIN_DIAGNOSED_DF)
        rules = [
            ("parametric", has_few_rows | (estimate.data.unit_sigma is not None)),
            ("sieve", diagnosis.is_series),
            ("wild", is_robust & ~_find_high_leverage_tests(problem, FULL_LEVERAGE)),
            ("wild_pooled", is_robust),
            ("wild", is_additive & ~has_high_leverage & ~_find_small_designed_tests(problem)),
            ("residual", is_additive),
            ("parametric", True),
            ("wild_pooled", has_high_leverage),
            ("wild", True),
        ]
    rules = [(name, np.broadcast_to(mask, count)) for name, mask in rules if name in names]
    return np.select([mask for _, mask in rules], [name for name, _ in rules], names[0])


def _list_compatible_names(estimate: LinearizedEstimate) -> list[str]:
    return [
        name for name in get_scheme_names() if not get_incompatibility(estimate, get_scheme(name))
    ]


def _find_high_leverage_tests(problem: NullProblem, max_leverage: float) -> np.ndarray:
    """Flag the data sets in which rows above `max_leverage` dominate the tested variance."""
    linearization = problem.estimate.linearization
    is_above = linearization.leverage > max_leverage
    if not is_above.any():
        return np.zeros(1, bool)
    return (_compute_variance_fractions(problem) * is_above).sum(
        axis=-1
    ) > _MAX_HIGH_LEVERAGE_FRACTION


def _find_small_designed_tests(problem: NullProblem) -> np.ndarray:
    """Flag tests of a curve or an indicator with under `_MIN_DESIGNED_ROWS` effective rows."""
    estimate = problem.estimate
    is_designed = np.array([not estimate.model.is_linear])
    x = estimate.data.x
    tested_names = {estimate.names[index] for index in problem.restrictions.involved}
    for index, name in enumerate(x.names):
        if name in tested_names:
            values = x.values[:, index]
            is_indicator = (values == 0) | (values == 1) | ~estimate.data.used
            is_designed = is_designed | is_indicator.all(axis=-1)
    if not is_designed.any():
        return is_designed
    concentration = problem.count * sum_squares(_compute_variance_fractions(problem))
    return is_designed & (concentration * _MIN_DESIGNED_ROWS > 1)


def _compute_variance_fractions(problem: NullProblem) -> np.ndarray:
    """Return each row's share of the variance of the restrictions, under even noise."""
    loadings = problem.contrast.directions @ problem.estimate.linearization.q
    return sum_squares(loadings.mT) / problem.count
