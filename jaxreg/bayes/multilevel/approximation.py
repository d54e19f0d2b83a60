"""A Gaussian approximation of a multilevel posterior, by which the sampler's position is whitened.

The fit ignores the groups, so its errors and its noise can be wrong by orders of magnitude. These
fixed-point iterations correct them. They affect the sampler's efficiency, but not the posterior.
"""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float

from jaxreg.bayes.multilevel.covariance import (
    apply_group_matrices,
    build_covariance_root,
    compute_partial_scales,
    invert_precision_factors,
)
from jaxreg.bayes.multilevel.likelihoods import GroupedRows, GroupStatistics
from jaxreg.bayes.multilevel.linearization import (
    ExpansionPoint,
    Linearization,
    LinearizationKernel,
)
from jaxreg.engine.arrays import fetch_arrays
from jaxreg.engine.elements import ElementBatch, ElementCost
from jaxreg.engine.run import map_batched
from jaxreg.estimates.bayesian import BayesianModel, DefaultPrior
from jaxreg.numerics.factor import compute_qr_r
from jaxreg.numerics.stacks import (
    PyTree,
    apply_matrices,
    build_block_diagonal,
    select_datasets,
    sum_squares,
)

_MAX_ITERATIONS = 30
# An iteration that moves everything by less than this many posterior sds is the last.
_TOLERANCE = 0.05
# A step may cover this fraction of the distance to a bound.
_MAX_BOUND_FRACTION = 0.7
_MIN_RELATIVE_EIGENVALUE = 1e-14
_DIFFERENCE_STEP = 1e-6


class Approximation(NamedTuple):
    """Stacks of the data sets that are usable."""

    statistics: GroupStatistics
    point: Float[np.ndarray, "datasets size"]
    information_root: Float[np.ndarray, "datasets size size"]


class ApproximationInputs(NamedTuple):
    """What both kinds of likelihood need. The arrays are stacks of every data set."""

    model: BayesianModel
    """The model without group effects."""
    datasets: np.ndarray
    """The indices of the data sets to approximate."""
    state_prior: DefaultPrior
    prior_sds: Float[np.ndarray, "datasets q"]
    """The scales of the half-normal priors of the effects' sds."""


class _Update(NamedTuple):
    """One iteration's results, given a covariance and a noise sd."""

    state: Float[np.ndarray, "datasets k"]
    state_information: Float[np.ndarray, "datasets k k"]
    standardized_effects: Float[np.ndarray, "datasets q groups"]
    reliabilities: Float[np.ndarray, "datasets q q groups"]
    """The prior covariance of the standardized effects, less their conditional covariance."""
    root_factor: Float[np.ndarray, "datasets q q"]
    """Multiplies the covariance's root from the right, to give a better one."""
    chi2: Float[np.ndarray, " datasets"]
    """The sum of the squared whitened residuals, where the statistics have one."""

    @property
    def effect_df(self) -> Float[np.ndarray, " datasets"]:
        return np.einsum("diig->d", self.reliabilities)

    @property
    def covariance_change(self) -> Float[np.ndarray, " datasets"]:
        """The size of `root_factor`'s step, roughly in posterior sds."""
        step = self.root_factor - np.eye(self.root_factor.shape[-1])
        return np.abs(step).max(axis=(1, 2)) * np.sqrt(1 + self.effect_df)


def approximate_least_squares(
    inputs: ApproximationInputs, statistics: GroupStatistics
) -> Approximation:
    """Approximate the posterior whose sufficient `statistics` are whitened by the fit's noise."""
    statistics = _select_rows(statistics, inputs.datasets)
    priors = _select_priors(inputs)
    root = _make_initial_root(priors[1])
    sd_ratio = np.ones(len(root))
    estimates_noise = bool(inputs.model.scale_names)
    is_active = np.ones(len(root), bool)
    iteration_count = 0
    while True:
        iteration_count += 1
        update = _update_covariance(statistics, root, sd_ratio, *priors)
        residual_df = np.maximum(statistics.row_count - update.effect_df, 1)
        noise_factor = np.ones(len(root))
        if estimates_noise:
            noise_factor = np.sqrt((np.maximum(update.chi2, 0) + 1) / residual_df)
        noise_change = np.abs(noise_factor - 1) * np.sqrt(residual_df)
        is_active &= np.maximum(update.covariance_change, noise_change) > _TOLERANCE
        if not is_active.any() or iteration_count == _MAX_ITERATIONS:
            break
        root = np.where(is_active[:, None, None], root @ update.root_factor, root)
        sd_ratio = np.where(is_active, np.clip(sd_ratio * noise_factor, 1e-7, 2), sd_ratio)
    scales = (statistics.noise_sd * sd_ratio)[:, None][:, : int(estimates_noise)]
    scale_information = (2 * residual_df[:, None] / scales**2)[..., None] * np.eye(scales.shape[1])
    return _assemble_approximation(statistics, update, scales, scale_information, root)


def approximate_rows(
    inputs: ApproximationInputs, kernel: LinearizationKernel, rows: GroupedRows, group_count: int
) -> Approximation:
    """Approximate any other posterior, by penalized quasi-likelihood (Breslow and Clayton 1993)."""
    model = inputs.model
    priors = _select_priors(inputs)
    root = _make_initial_root(priors[1])
    state, scales = _select_rows((model.state, model.approximate_scales()[0]), inputs.datasets)
    # An estimate may be on a bound, where a sampler cannot start.
    scales = np.where(scales == model.scale_bounds[:, 0], scales + _DIFFERENCE_STEP, scales)
    point = ExpansionPoint(state, scales, root, np.zeros((*root.shape[:2], group_count)))
    memory_bytes = 32 * rows.columns[0].size * (state.shape[1] + root.shape[1] + 8)
    batch = ElementBatch(
        (rows, model.noise_sd),
        point,
        ElementCost(memory_bytes, mode="quick compilation"),
        inputs.datasets,
    )
    is_active = np.ones(len(root), bool)
    accepted: tuple[ExpansionPoint, Linearization] | None = None
    iteration_count = 0
    while True:
        iteration_count += 1
        linearization = fetch_arrays(map_batched(kernel, batch.with_elements(point)))
        is_active &= _find_finite(linearization)
        current = point, jax.tree.map(_replace_nonfinite, linearization)
        accepted = current if accepted is None else _select_where(is_active, current, accepted)
        point, linearization = accepted
        update = _update_covariance(linearization.statistics, point.root, np.ones(1), *priors)
        scales, scale_information, scale_change = _update_scales(model, point.scales, linearization)
        state = point.state + _limit_step(point.state, update.state - point.state, model.bounds)
        step = state - point.state
        state_change = np.sqrt(np.abs(np.vecdot(step, np.matvec(update.state_information, step))))
        changes = update.covariance_change, scale_change, state_change
        is_active &= np.max(changes, axis=0) > _TOLERANCE
        if not is_active.any() or iteration_count == _MAX_ITERATIONS:
            break
        start = np.linalg.solve(update.root_factor, linearization.standardized_effects)
        proposal = ExpansionPoint(state, scales, point.root @ update.root_factor, start)
        point = _select_where(is_active, proposal, point)
    row_counts = _select_rows(model.data.n_used, inputs.datasets)
    scale_information *= np.maximum(1 - update.effect_df / row_counts, 0.1)[:, None, None]
    return _assemble_approximation(
        linearization.statistics,
        update._replace(state=state),
        point.scales,
        scale_information,
        point.root,
    )


def _select_rows[Tree](tree: Tree, datasets: np.ndarray) -> Tree:
    """Return a row of each stack for each of `datasets`, even where they share one."""
    return jax.tree.map(lambda leaf: leaf[datasets % len(leaf)], tree)


def _select_where[Tree](condition: Bool[np.ndarray, " datasets"], new: Tree, old: Tree) -> Tree:
    return jax.tree.map(lambda first, second: np.where(condition, first.T, second.T).T, new, old)


def _find_finite(tree: PyTree) -> Bool[np.ndarray, " datasets"]:
    leaves = jax.tree.leaves(tree)
    return np.all([np.isfinite(leaf).all(axis=tuple(range(1, leaf.ndim))) for leaf in leaves], 0)


def _replace_nonfinite(values: np.ndarray) -> np.ndarray:
    return np.nan_to_num(values, posinf=0, neginf=0)


def _select_priors(inputs: ApproximationInputs) -> tuple[tuple[np.ndarray, np.ndarray], np.ndarray]:
    """Return the precision and mean of the state's prior, and the scales of the sds' priors."""
    rows, anchor, is_log = inputs.state_prior
    rows, anchor = select_datasets((np.where(is_log, 0, rows), anchor), inputs.datasets)
    return (rows.mT @ rows, anchor), _select_rows(inputs.prior_sds, inputs.datasets)


def _make_initial_root(prior_sds: np.ndarray) -> np.ndarray:
    return prior_sds[..., None] * np.eye(prior_sds.shape[1]) / 5


def _update_covariance(
    statistics: GroupStatistics,
    root: np.ndarray,
    sd_ratio: np.ndarray,
    state_prior: tuple[np.ndarray, np.ndarray],
    prior_sds: np.ndarray,
) -> _Update:
    """Solve for the state, and take MacKay's step towards the mode of the log covariance.

    `sd_ratio` is the noise sd over that of `statistics`.
    """
    dataset_count, size, term_count, _ = statistics.cross_products.shape
    identity = np.eye(term_count)
    precision = sd_ratio[:, None, None] ** -2
    inverse_factors = invert_precision_factors(root * np.sqrt(precision), statistics.information)
    loadings = (root.mT * precision)[:, None] @ statistics.cross_products
    loadings = apply_group_matrices(inverse_factors[:, None], loadings)
    loadings = loadings.reshape(dataset_count, size, -1)
    gram = statistics.gram * precision - loadings @ loadings.mT
    prior_precision, prior_mean = state_prior
    information = gram[:, :-1, :-1]
    inverse_root = _compute_symmetric_root(information + prior_precision, is_inverse=True)
    gradient = gram[:, :-1, -1] + apply_matrices(prior_precision, prior_mean - statistics.origin)
    step = np.matvec(inverse_root.mT, np.matvec(inverse_root, gradient))
    combination = np.column_stack([-step, np.ones(dataset_count)])
    whitened_means = np.vecmat(combination, loadings).reshape(dataset_count, term_count, -1)
    effects = apply_group_matrices(inverse_factors.swapaxes(1, 2), whitened_means)
    covariances = np.einsum("dlig,dljg->dijg", inverse_factors, inverse_factors)
    reliabilities = identity[..., None] - covariances

    # At the mode these two are equal. The identity is the Jacobian of a logarithm.
    observed = effects @ effects.mT + identity
    relative_root = root / prior_sds[..., None]
    expected = reliabilities.sum(axis=-1) + relative_root.mT @ relative_root
    values, vectors = np.linalg.eigh(expected)
    whitener = vectors / np.sqrt(np.maximum(values, 1e-4))[:, None] @ vectors.mT
    chi2 = np.vecdot(combination, np.matvec(gram, combination)) - sum_squares(effects).sum(axis=-1)
    root_factor = np.linalg.cholesky(whitener @ observed @ whitener)
    return _Update(statistics.origin + step, information, effects, reliabilities, root_factor, chi2)


def _update_scales(
    model: BayesianModel, scales: np.ndarray, linearization: Linearization
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Take a scoring step. Return the new scales, their information, and the step's size in sds."""
    lower, upper = model.scale_bounds.T
    # The log Jacobian of the sampler's map keeps the mode away from the bounds.
    barriers = 1 / (scales - lower), 1 / (scales - upper)
    gradient = linearization.scale_gradient + barriers[0] + barriers[1]
    curvature = barriers[0] ** 2 + barriers[1] ** 2
    information = linearization.scale_information + curvature[..., None] * np.eye(len(lower))
    inverse_root = _compute_symmetric_root(information, is_inverse=True)
    whitened_step = np.matvec(inverse_root, gradient)
    step = np.matvec(inverse_root.mT, whitened_step)
    # A positive scale steps in its logarithm, in which it trades off with an exponent.
    is_positive = (lower == 0) & np.isinf(upper)
    log_step = np.clip(np.where(is_positive, step * barriers[0], 0), -20, 20)
    proposal = np.where(
        is_positive,
        scales * np.exp(log_step),
        scales + _limit_step(scales, step, model.scale_bounds),
    )
    is_invalid = model.find_invalid_scales(proposal).any(axis=-1, keepdims=True)
    return np.where(is_invalid, scales, proposal), information, np.sqrt(sum_squares(whitened_step))


def _limit_step(values: np.ndarray, step: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    return np.clip(step, *(_MAX_BOUND_FRACTION * (bound - values) for bound in bounds.T))


def _compute_symmetric_root(matrices: np.ndarray, is_inverse: bool = False) -> np.ndarray:
    """Return R, where ``R.T @ R`` is each of `matrices` or its inverse, whatever their units."""
    diagonal = np.abs(np.diagonal(matrices, 0, 1, 2))
    norms = np.sqrt(np.where(diagonal > 0, diagonal, 1))[:, None]
    values, vectors = np.linalg.eigh(matrices / norms / norms.mT)
    exponent = -1 if is_inverse else 1
    roots = np.sqrt(np.maximum(values, _MIN_RELATIVE_EIGENVALUE))[..., None]
    return (roots * norms) ** exponent * vectors.mT


def _compute_covariance_information(
    scales: Float[np.ndarray, "datasets m"], reliabilities: np.ndarray
) -> Float[np.ndarray, "datasets m m"]:
    """Return the expected information about the sds and partial correlations in `scales`."""
    term_count = reliabilities.shape[1]
    identity = np.eye(scales.shape[1])
    is_sd = np.arange(len(identity)) < term_count
    # The derivative of each scale in its logarithm or its inverse hyperbolic tangent.
    units = np.where(is_sd, scales, 1 - scales**2)
    root = build_covariance_root(scales)[:, None]
    shifted = build_covariance_root(scales[:, None] + _DIFFERENCE_STEP * units[:, None] * identity)
    row_scales = scales[:, None, :term_count, None]
    derivatives = np.linalg.solve(root / row_scales, (shifted - root) / row_scales)
    derivatives = (derivatives + derivatives.mT) / _DIFFERENCE_STEP
    derivatives = derivatives.reshape(*scales.shape, -1)
    flattened = reliabilities.reshape(len(scales), term_count**2, -1)
    products = (flattened @ flattened.mT).reshape(-1, *[term_count] * 4).swapaxes(2, 3)
    products = products.reshape(len(scales), term_count**2, -1)
    information = derivatives @ products @ derivatives.mT / 2 + identity / 2
    return information / units[:, None] / units[..., None]


def _assemble_approximation(
    statistics: GroupStatistics,
    update: _Update,
    scales: np.ndarray,
    scale_information: np.ndarray,
    root: np.ndarray,
) -> Approximation:
    group_scales = compute_partial_scales(root)
    term_count = root.shape[-1]
    group_scales[:, term_count:] = np.clip(group_scales[:, term_count:], -1 + 1e-9, 1 - 1e-9)
    group_information = _compute_covariance_information(group_scales, update.reliabilities)
    information_root = _compute_symmetric_root(update.state_information)
    for block in (scale_information, group_information):
        block_root = _compute_symmetric_root(block)
        information_root = build_block_diagonal(information_root, block_root, len(root))
    # This factor is unique, so that a seed's draws do not depend on the signs of eigenvectors.
    information_root = compute_qr_r(information_root)
    information_root *= np.sign(np.diagonal(information_root, 0, 1, 2))[..., None]
    point = np.concatenate([update.state, scales, group_scales], axis=1)
    return Approximation(statistics, point, information_root)
