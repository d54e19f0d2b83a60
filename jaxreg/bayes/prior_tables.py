"""Draws from the prior, and its log density at the posterior's draws, as ArviZ takes them."""

__lazy_modules__ = ["scipy.special"]

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy.special import ndtr

from jaxreg.bayes.distributions import compute_log_prior
from jaxreg.bayes.priors import Priors
from jaxreg.bayes.simulation import Simulation
from jaxreg.estimates.bayesian import GROUP_SCALE, GROUP_SD
from jaxreg.numerics.stacks import apply_matrices

PRIOR_DRAW_COUNT = 1000
_MAX_REJECTION_ATTEMPTS = 200
_PRIOR_STREAM = 5


class PriorTables(NamedTuple):
    """The names are keys in a file. A flat prior has NaN draws, and a log density of 0."""

    draws: Float[np.ndarray, "datasets named prior_draws"]
    group_effects: Float[np.ndarray, "datasets prior_draws groups"] | None
    """Only for a model of random intercepts alone."""
    log_densities: Float[np.ndarray, "datasets named draws"]


def build_prior_tables(priors: Priors, simulation: Simulation) -> PriorTables:
    """Describe `priors`, whose posterior has the draws and the key of `simulation`."""
    model = priors.model
    key = np.array([*simulation.key, _PRIOR_STREAM])
    points, is_invalid = priors.sample_candidates(PRIOR_DRAW_COUNT, key, _MAX_REJECTION_ATTEMPTS)
    draws = priors.map_draws_to_named(points)
    _replace_invalid_draws(draws, is_invalid.mT)
    draws[:, priors.flat_indices] = np.nan
    scales = draws[:, len(model.estimate.names) :]
    is_group_scale = np.isin(model.scale_roles, [GROUP_SD, GROUP_SCALE])
    is_undefined = np.isnan(scales[:, is_group_scale]).any(axis=1)
    # These values depend on the other scales of the groups, as the effects do.
    is_transformed = np.array(priors.argument_names) != priors.names
    draws[is_undefined[:, None] & is_transformed[:, None]] = np.nan
    effects = None
    if GROUP_SD in model.scale_roles:
        effects = Simulation(model, points, key, is_prior=True).group_effects[..., 0]
        effects[is_undefined] = np.nan
    return PriorTables(draws, effects, _compute_log_densities(priors, simulation.points))


def _replace_invalid_draws(
    draws: Float[np.ndarray, "datasets named count"],
    is_invalid: Bool[np.ndarray, "datasets size count"],
) -> None:
    """Repeat the valid draws of any value whose bounds leave it little of its prior's mass."""
    for dataset, entry in np.argwhere(is_invalid.any(axis=-1)):
        # The two arrays are aligned at their last entries.
        values = draws[dataset, entry - is_invalid.shape[1]]
        valid_values = values[~is_invalid[dataset, entry]]
        values[:] = np.resize(valid_values, len(values)) if len(valid_values) else np.nan


@np.errstate(divide="ignore", invalid="ignore")
def _compute_log_densities(priors: Priors, points: np.ndarray) -> np.ndarray:
    """Return terms that sum to the joint log density. Each is conditional on some of the others."""
    arguments = priors.map_draws_to_arguments(points)
    log_densities = np.zeros(arguments.shape)
    is_log = priors.has_log_default
    deviations = np.where(is_log, np.log(points), points) - priors.location[:, None]
    scores = apply_matrices(priors.whitener, deviations).mT
    log_precisions = np.log(np.abs(np.diagonal(priors.whitener, 0, 1, 2)))
    indices = [index for index in range(len(priors.names)) if index not in priors.user_priors]
    if priors.model.is_linear:
        parameter_count = len(priors.model.estimate.names)
        parameters = [index for index in indices if index < parameter_count]
        indices = indices[len(parameters) :]
        terms = _compute_linear_terms(priors, deviations, parameters)
        log_densities[:, parameters[: terms.shape[1]]] = terms
    for index in indices:
        entry = priors.get_point_index(index)
        terms = _compute_normal_terms(scores[:, entry], log_precisions[:, entry, None])
        if is_log[entry]:
            terms -= np.log(arguments[:, index])
        bounds = np.log(priors.bounds[index]) if is_log[entry] else priors.bounds[index]
        mean, sd = (moment[:, index, None] for moment in priors.default_moments)
        log_densities[:, index] = terms - np.log(np.diff(ndtr((bounds - mean) / sd)))
    for index, prior in priors.proper_priors.items():
        log_densities[:, index] = compute_log_prior(prior, arguments[:, index])
    return log_densities


def _compute_linear_terms(priors: Priors, deviations: np.ndarray, indices: list[int]) -> np.ndarray:
    """Return the log density of each parameter at `indices`, given the earlier ones.

    The heights of a radial basis may outnumber the state. The later ones then have no term.
    """
    k = priors.model.state.shape[-1]
    root = np.where(
        priors.model.is_usable[:, None, None], priors.covariance_root[:, :k, :k], np.eye(k)
    )
    basis, factor = np.linalg.qr(np.nan_to_num(priors.matrix[:, indices, :k] @ root).mT)
    scores = basis.mT @ np.linalg.inv(root) @ deviations[..., :k].mT
    return _compute_normal_terms(scores, -np.log(np.abs(np.diagonal(factor, 0, 1, 2)))[..., None])


def _compute_normal_terms(scores: np.ndarray, log_precisions: np.ndarray) -> np.ndarray:
    return log_precisions - (scores**2 + math.log(2 * math.pi)) / 2
