"""Checking that a fit has a posterior."""

import math
from collections.abc import Collection

from jaxreg.bayes.multilevel.model import build_multilevel_model
from jaxreg.bayes.multilevel.priors import MultilevelPriors, find_retained_terms
from jaxreg.bayes.multilevel.terms import read_group_formula, read_group_terms
from jaxreg.bayes.priors import Priors, PriorsArgument
from jaxreg.families.base import LikelihoodFamily
from jaxreg.fitting.result import Fit, get_estimate


def read_priors(
    fit: Fit,
    priors: PriorsArgument,
    group_effects: str | None,
    retained_terms: Collection[int] | None = None,
) -> Priors:
    """Return the priors of the Bayesian model of `fit`, which they hold.

    `retained_terms` are as for `build_working_basis`. By default they follow from `priors`.
    """
    estimate = get_estimate(fit)
    estimate.check_has_posterior()
    data = estimate.data
    family = estimate.family
    if not isinstance(family, LikelihoodFamily):
        raise ValueError(
            f"The loss of {family!r} is not a likelihood, so it has no posterior. Use "
            f'{family.posterior_alternative}`bootstrap(fit, scheme="bayesian")`.'
        )
    if data.groups is not None and group_effects is None and not estimate.models_groups:
        raise ValueError(
            "The fit's rows are in `groups`, so they are not independent. Pass "
            '`group_effects="random"` to give each group its own intercept, or a formula such as '
            '"1 + x" for its own slope too. Slopes then describe changes within a group more than '
            "differences between groups."
        )
    terms = None
    if group_effects is not None:
        formula = read_group_formula(group_effects)
        if data.groups is None:
            raise ValueError("`group_effects` needs groups: pass `groups=` to the fit.")
        if not data.errors.has_exact_x:
            raise ValueError("Group effects cannot be combined with `sigma_x`. Use `bootstrap`.")
        if family.has_link_scale and estimate.model.has_noise_model:
            raise ValueError(
                f"With `noise`, group effects need the identity link, and not {family!r}. Use "
                "`bootstrap`."
            )
        if family.has_link_scale and family.link_function.is_identity:
            raise ValueError(
                "A group's effect could make this mean impossible. Give the family a `link`."
            )
        if family.max_predictor < math.inf:
            raise ValueError(
                f"Under {family!r} a group's effect could make a probability exceed 1. Use another "
                "`link`, or `bootstrap`."
            )
        terms = read_group_terms(formula, data)
    model = estimate.make_bayesian_model()
    if group_effects is None and estimate.models_groups:
        model = model.without_group_effects()
    if not model.is_usable.any():
        raise ValueError(
            "The fit leaves no scatter from which to learn the noise, so it has no posterior. "
            "Pass `sigma`, or use a smaller model."
        )
    if terms is None:
        return Priors(model, priors)
    if retained_terms is None:
        retained_terms = find_retained_terms(terms, priors, estimate.names)
    return MultilevelPriors(build_multilevel_model(model, terms, retained_terms), priors)
