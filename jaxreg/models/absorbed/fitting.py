"""Which models can absorb effects, and why a fit with them failed."""

import numpy as np

from jaxreg.data.columns import format_truncated_list
from jaxreg.data.observations import Observations
from jaxreg.data.settings import check_size
from jaxreg.estimates.estimate import Model
from jaxreg.families import Poisson, QuasiPoisson
from jaxreg.models.absorbed.estimate import AbsorbedEstimate
from jaxreg.models.absorbed.poisson import AbsorbedPoissonEstimate
from jaxreg.models.design_checks import check_design
from jaxreg.numerics.blas import limit_blas_threads
from jaxreg.numerics.stacks import compute_norm
from jaxreg.solvers.absorbed.levels import sum_by_index
from jaxreg.status import Status

_COLLINEAR_FRACTION = 1e-10


def fit_absorbed(model: Model, data: Observations, ridge: float) -> AbsorbedEstimate:
    """Fit the predictors of `data` beside the effects whose level codes follow them."""
    assert data.x.formula is not None
    labels = data.x.formula.absorbed_labels
    estimate_type = _select_estimate_type(model, data, ridge)
    if not (names := data.x.drop_absorbed().names):
        raise ValueError(
            "A formula needs a predictor before its `|`. For the effects alone, write "
            f"`y ~ C({next(iter(labels))})`."
        )
    check_design(data, names, model.resolved_family, is_regularized=True)
    check_size(
        len(data.y) * (len(names) + 1) * sum(map(len, labels.values())),
        "The fixed effects",
        "Fit fewer data sets at a time.",
    )
    with limit_blas_threads(data.y.size * len(names) ** 2):
        estimate = estimate_type(model, names, data, estimate_type.solve_observations(data))
    if not data.stacked and estimate.failed[0]:
        raise ValueError(_explain_failure(estimate))
    return estimate


def _select_estimate_type(model: Model, data: Observations, ridge: float) -> type[AbsorbedEstimate]:
    assert data.x.formula is not None
    family = model.resolved_family
    # A subclass may have another loss.
    is_poisson = type(family) in (Poisson, QuasiPoisson) and not family.link_function.is_identity
    unsupported = {
        "`ridge`": bool(ridge),
        "`noise`": model.has_noise_model,
        "`cov`": not data.errors.is_independent,
        "`sigma_x`": not data.errors.has_exact_x,
        repr(family): not (is_poisson or (family.is_least_squares and not family.has_link_scale)),
    }
    for subject, is_used in unsupported.items():
        if is_used:
            terms = " + ".join(
                ":".join(f"C({name})" for name in labels.names)
                for labels in data.x.formula.absorbed_labels.values()
            )
            raise ValueError(
                f"Effects are absorbed only for least squares, and for `Poisson` or `QuasiPoisson` "
                f"with a log link, so they cannot be used with {subject}. Replace the `|` and what "
                f"follows it by `+ {terms}`."
            )
    return AbsorbedPoissonEstimate if is_poisson else AbsorbedEstimate


def _explain_failure(estimate: AbsorbedEstimate) -> str:
    fits = estimate.fits
    effects = " + ".join(estimate.effect_labels)
    if not fits.is_active.any():
        return "Every response is 0, so each fixed effect is infinite and no slope is determined."
    if estimate.status[0] == Status.NOT_CONVERGED or not fits.solution.is_dependent.any():
        return (
            f"The search for the optimum of {estimate.family!r} did not converge. A predictor may "
            f"be nearly collinear with the effects {effects}, or nearly separate the rows where "
            "`y` is 0."
        )
    names = np.array(estimate.names)
    weights = fits.projection.row_weights
    x = np.where(weights > 0, estimate.data.x.drop_absorbed().values[0], 0)
    within_norms = fits.projection.compute_norms(fits.solution.problem.x)[0]
    is_absorbed = within_norms <= _COLLINEAR_FRACTION * fits.projection.compute_norms(x[None])[0]
    is_named = is_absorbed if is_absorbed.any() else fits.solution.is_dependent[0]
    text = format_truncated_list(list(map(repr, names[is_named].tolist())), 10)
    is_single = is_named.sum() == 1
    if estimate.status[0] == Status.RAN_AWAY:
        return (
            f"The data show separation: with the effects {effects}, the likelihood rises without "
            f"end as {text} {'goes' if is_single else 'go'} to infinity, since some rows where `y` "
            "is 0 can be predicted perfectly. Remove or merge the predictors that cause it."
        )
    if not is_absorbed.any():
        return (
            f"{text} {'is' if is_single else 'are'} collinear once the effects {effects} are "
            "absorbed, so their coefficients are not determined. Remove one of them."
        )
    levels = fits.projection.levels
    cause = f"collinear with the absorbed effects {effects}"
    for index, codes, count in zip(levels.order, levels.codes, levels.counts, strict=True):
        totals = np.maximum(sum_by_index(weights, codes, count), 1e-300)
        means = sum_by_index(x[is_named] * weights, codes, count) / totals
        deviations = (x[is_named] - means[:, codes]) * (weights > 0)
        if (compute_norm(deviations) <= _COLLINEAR_FRACTION * compute_norm(x[is_named])).all():
            name = list(estimate.effect_labels)[index]
            cause = (
                f"constant within each level of {name!r}, and so collinear with its fixed effect"
            )
    has_interaction = any(":" in name for name in names[~is_named])
    remedy = " `a * b - b` removes only a main effect." if has_interaction else ""
    if is_single:
        return f"{text} is {cause}. Its coefficient is not determined, so remove it.{remedy}"
    return f"{text} are {cause}. Their coefficients are not determined, so remove them.{remedy}"
