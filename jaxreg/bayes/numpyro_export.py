"""The same model as a plain NumPyro program, for users to extend."""

__lazy_modules__ = ["jaxreg.bayes.composite", "numpyro", "numpyro.distributions"]

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array
from numpyro import distributions as dist

from jaxreg.bayes.composite import build_constraint
from jaxreg.bayes.distributions import get_support
from jaxreg.bayes.model import read_priors
from jaxreg.bayes.priors import Priors, PriorsArgument
from jaxreg.draws.names import make_distinct
from jaxreg.estimates.bayesian import split_scales
from jaxreg.estimates.draw_blocks import copy_first_dataset
from jaxreg.fitting.result import Fit
from jaxreg.numerics.factor import compute_qr_r


def numpyro_model(
    fit: Fit, *, priors: PriorsArgument = None, group_effects: str | None = None
) -> Callable[[], dict[str, Array]]:
    """Return a NumPyro model of no arguments, with the same posterior as `posterior` samples.

    It has a site for each parameter, in your units, and observes the site ``"y"``. Group effects
    and true values of x are sites too. It returns a dict of all those, with the ``"predictor"``.
    Any of these names that a parameter has gets the suffix ``_``. With random slopes, an sd or
    correlation whose prior is for orthogonalized terms is computed from ``..._working`` sites.

    It runs at JAX's own precision, so call ``numpyro.enable_x64()`` first. It is not whitened:
    give NUTS ``dense_mass=True``, and start it at the fit.

    Examples
    --------
    >>> import jaxreg, numpyro
    >>> model = jaxreg.bayes.numpyro_model(jaxreg.fit(jaxreg.Linear(), [0, 1, 2, 3], [1, 3, 4, 8]))
    >>> list(numpyro.handlers.trace(numpyro.handlers.seed(model, 0)).get_trace())
    ['intercept', 'x', 'noise_sd', 'rows', 'y']
    """
    model_priors = read_priors(fit, priors, group_effects)
    if fit.record.responses.stacked:
        raise ValueError(
            f"`fit` must be of one data set; got a stack of {fit.record.dataset_count:,}. Select "
            "one with `fits[index]`."
        )

    def run_model() -> dict[str, Array]:
        sites, state = _sample_parameters(model_priors)
        return model_priors.report_sites(sites) | _observe_responses(model_priors, sites, state)

    return run_model


def _sample_parameters(priors: Priors) -> tuple[dict[str, Array], Array]:
    """Create a sample site for each parameter and scale, and return them with the state."""
    model = priors.model
    sites: dict[str, Array] = {}
    p = len(model.estimate.names)
    k = model.state.shape[-1]
    mean, sd = (moment[0] for moment in priors.default_moments)
    base = priors.base[0, :p]
    matrix = priors.matrix[0, :p, :k]

    def sample_site(index: int, default_prior: "dist.Distribution | None") -> Array:
        name = priors.argument_names[index]
        lower, upper = priors.bounds[index]
        prior = priors.user_priors.get(index, default_prior)
        support = build_constraint(lower, upper)
        if prior is not None and get_support(prior) == (lower, upper):
            return jnp.asarray(numpyro.sample(name, prior))
        value = numpyro.sample(name, dist.ImproperUniform(support, (), ()))
        if prior is not None:
            numpyro.factor(make_distinct(f"{name}_prior", priors.names), prior.log_prob(value))
        return jnp.asarray(value)

    if model.is_linear and model.has_data_dependent_basis:
        z_scores = jnp.asarray(numpyro.sample("directions", dist.Normal().expand([k]).to_event(1)))
        state = (
            copy_first_dataset(priors.location)[:k]
            + copy_first_dataset(priors.covariance_root)[:k, :k] @ z_scores
        )
        sites["heights"] = jnp.asarray(
            numpyro.deterministic("heights", base.copy() + matrix.copy() @ state)
        )
    else:
        # The joint default prior, as each parameter's distribution conditional on the earlier ones.
        default_indices = [j for j in range(p) if j not in priors.user_priors]
        factor = (
            compute_qr_r((matrix @ priors.covariance_root[0, :k, :k])[default_indices].T).T
            if default_indices
            else np.eye(0)
        )
        z_scores = []
        for index, name in enumerate(model.estimate.names):
            if index in priors.user_priors:
                sites[name] = sample_site(index, None)
            elif model.is_linear:
                row = factor[len(z_scores)]
                center = mean[index] + sum(a * b for a, b in zip(row, z_scores, strict=False))
                sites[name] = sample_site(index, dist.Normal(center, abs(row[len(z_scores)])))
                z_scores.append((sites[name] - center) / row[len(z_scores)])
            elif priors.is_log[index]:
                sites[name] = sample_site(index, dist.LogNormal(mean[index], sd[index]))
            else:
                low, high = (float(b) if np.isfinite(b) else None for b in priors.bounds[index])
                sites[name] = sample_site(
                    index, dist.TruncatedNormal(mean[index], sd[index], low=low, high=high)
                )
        state = jnp.array(list(sites.values()))
        state = np.linalg.inv(matrix) @ (state - base.copy()) if model.is_linear else state
    indices = range(p, len(priors.names))
    whitener = priors.whitener[0, k:, k:]
    # A scale's default prior may be conditional on later ones, which then go first.
    for index in indices[::-1] if np.triu(whitener, 1).any() else indices:
        is_default = index not in priors.user_priors
        default_prior = _build_scale_prior(priors, index, sites) if is_default else None
        sites[priors.names[index]] = sample_site(index, default_prior)
    return sites, state


def _build_scale_prior(priors: Priors, index: int, sites: dict[str, Array]) -> "dist.Distribution":
    """Return the default prior of the scale at `index`, given the later ones in `sites`."""
    entry = priors.get_point_index(index)
    row = priors.whitener[0, entry]
    location = priors.location[0]
    center = location[entry] - sum(
        row[later] / row[entry] * (sites[name] - location[later])
        for later, name in enumerate(priors.names[index + 1 :], entry + 1)
        if row[later]
    )
    sd = 1 / abs(row[entry])
    lower, upper = priors.bounds[index]
    if priors.is_log_normal(index):
        return dist.LogNormal(center, sd)
    if lower == 0:
        return dist.HalfNormal(sd)
    if np.isinf(lower):
        return dist.Normal(center, sd)
    return dist.TruncatedNormal(center, sd, low=lower, high=upper)


def _observe_responses(priors: Priors, sites: dict[str, Array], state: Array) -> dict[str, Array]:
    model = priors.model
    values = jnp.array([sites[name] for name in priors.names[len(model.estimate.names) :]])
    scales = split_scales(model.scale_roles, values, jnp.array(float(model.noise_sd[0])))
    return model.observe_in_numpyro(state, scales, partial(make_distinct, reserved=priors.names))
