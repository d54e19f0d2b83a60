"""The exact marginal likelihood of one data set, its gradient, and the factors for prediction."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxreg.models.gp.layout import CovarianceFunction
from jaxreg.models.gp.rows import (
    EPSILON,
    PEAK_MATRIX_COUNT,
    GPRows,
    LossEvaluation,
    PosteriorFactors,
    RowPrecisions,
    compute_cholesky,
    compute_concentrated_loss,
    compute_cross_covariance,
    compute_floored_variances,
    fit_mean,
    whiten_columns,
)
from jaxreg.tuning import get_tuning

MAX_ROWS = 15_000


def compute_jitter(row_count: Array | np.ndarray) -> Array | np.ndarray:
    """Return the smallest ratio of noise to kernel variance that the factorization resolves."""
    return 1e-13 * (row_count.clip(0, MAX_ROWS) + 10)


def estimate_memory(covariance: CovarianceFunction, rows: GPRows[np.ndarray]) -> int:
    """Return the bytes needed to evaluate one likelihood with its gradient."""
    return 8 * PEAK_MATRIX_COUNT * rows.y.shape[-1] ** 2


def estimate_work(covariance: CovarianceFunction, rows: GPRows[np.ndarray]) -> int:
    """Return a rough count of the operations in one likelihood with its gradient."""
    _, d, n = rows.x.shape
    work_per_covariance = 20 * (d + 4)
    return n * rows.support_size * (rows.support_size + work_per_covariance)


def compute_noise_variances(
    covariance: CovarianceFunction, theta: Array, rows: GPRows[Array]
) -> Float[Array, " n"]:
    """Return the noise variances, with the jitter times the kernel variance as a floor."""
    return _floor_noise(theta, covariance(theta, rows.x, rows.x), rows)


def _floor_noise(theta: Array, prior_variances: Array, rows: GPRows[Array]) -> Array:
    return compute_floored_variances(theta, rows, compute_jitter(rows.used.sum()) * prior_variances)


def _compute_kernel_matrix(
    covariance: CovarianceFunction, theta: Array, rows: GPRows[Array]
) -> Float[Array, "n n"]:
    """Return the covariance of `rows`, with 0 in the row and column of each unused one."""
    is_used_pair = rows.used[:, None] & rows.used[None]
    return jnp.where(is_used_pair, compute_cross_covariance(covariance, theta, rows.x, rows.x), 0)


class _GLSSolution(NamedTuple):
    """The Cholesky factor of the covariance, and the generalized least-squares fit of the mean."""

    factor: Float[Array, "n n"]
    whitened_basis: Float[Array, "n q"]
    whitened_residuals: Float[Array, " n"]
    coefficients: Float[Array, " q"]
    information: Float[Array, "q q"]


def _solve_gls(kernel_matrix: Array, noise: Array, rows: GPRows[Array]) -> _GLSSolution:
    factor = compute_cholesky(kernel_matrix + jnp.diag(noise))
    whitened = whiten_columns(factor, jnp.concatenate([rows.basis, rows.y[None]]).T)
    coefficients, information = fit_mean((whitened[:, :, None] * whitened[:, None]).sum(axis=0))
    residuals = whitened[:, -1] - (whitened[:, :-1] * coefficients[None]).sum(axis=1)
    return _GLSSolution(factor, whitened[:, :-1], residuals, coefficients, information)


def _invert_factor(factor: Float[Array, "n n"]) -> tuple[Array, Array]:
    """Return L⁻¹ and (L Lᵀ)⁻¹ for L = `factor`. Block recursion skips most products with zeros."""
    n = len(factor)
    if n <= get_tuning().gp_inverse_order:
        inverse = whiten_columns(factor, jnp.eye(n))
        return inverse, inverse.T @ inverse
    half = n // 2
    inverse_11, precision_11 = _invert_factor(factor[:half, :half])
    inverse_22, precision_22 = _invert_factor(factor[half:, half:])
    inverse_21 = -inverse_22 @ (factor[half:, :half] @ inverse_11)
    precision_21 = inverse_22.T @ inverse_21
    inverse = jnp.block([[inverse_11, jnp.zeros((half, n - half))], [inverse_21, inverse_22]])
    precision_11 += inverse_21.T @ inverse_21
    return inverse, jnp.block([[precision_11, precision_21.T], [precision_21, precision_22]])


def _compute_kernel_gradient(
    covariance: CovarianceFunction,
    theta: Array,
    rows: GPRows[Array],
    precision: Array,
    alpha: Array,
    variance_adjoint: Array,
) -> Array:
    """Return ½ tr (K⁻¹ - ααᵀ) ∂K/∂θ, so that no factorization is differentiated.

    It sums over blocks of rows, since the derivative holds a matrix for each input and each term.
    `variance_adjoint` is added to the diagonal of the adjoint of K.
    """
    n = len(alpha)
    block_size = min(n, max(16, get_tuning().gp_gradient_values // n))

    def add_block(gradient: Array, start: Array) -> tuple[Array, None]:
        # The last block's start is clamped, so mask the rows that overlap the previous block.
        x, used, block_alpha, block_precision, row_indices = (
            lax.dynamic_slice_in_dim(array, start, block_size)
            for array in (rows.x.T, rows.used, alpha, precision, jnp.arange(n))
        )
        mask = (used & (row_indices >= start))[:, None] & rows.used[None]
        adjoint = (block_precision - block_alpha[:, None] * alpha[None]) / 2
        adjoint += jnp.where(row_indices[:, None] == jnp.arange(n)[None], variance_adjoint[None], 0)
        _, kernel_vjp = jax.vjp(
            lambda theta: compute_cross_covariance(covariance, theta, x.T, rows.x), theta
        )
        return gradient + kernel_vjp(jnp.where(mask, adjoint, 0))[0], None

    return lax.scan(add_block, jnp.zeros_like(theta), jnp.arange(0, n, block_size))[0]


def make_gram_function(
    covariance: CovarianceFunction, theta: Array, rows: GPRows[Array]
) -> Callable[[Array], Array]:
    """Return the map from columns ``(k, n)`` to their products under the inverse covariance."""
    noise = compute_noise_variances(covariance, theta, rows)
    factor = compute_cholesky(_compute_kernel_matrix(covariance, theta, rows) + jnp.diag(noise))

    def compute_gram(columns: Array) -> Array:
        whitened = whiten_columns(factor, columns.T)
        return whitened.T @ whitened

    return compute_gram


def evaluate_loss(
    covariance: CovarianceFunction,
    theta: Array,
    rows: GPRows[Array],
    rescale: Array,
    gradient: bool,
) -> LossEvaluation[Array]:
    """Return the negative log marginal likelihood at the optimal mean.

    If `rescale` is true, the loss is also minimized over a common scale of all sds.
    """
    noise = compute_noise_variances(covariance, theta, rows)
    gls = _solve_gls(_compute_kernel_matrix(covariance, theta, rows), noise, rows)
    log_determinant = 2 * jnp.log(jnp.diagonal(gls.factor)).sum()
    loss, scale = compute_concentrated_loss(
        log_determinant, (gls.whitened_residuals**2).sum(), rows.used.sum(), rescale
    )
    evaluation = LossEvaluation(loss, scale, gls.coefficients, gls.information)
    if not gradient:
        return evaluation
    inverse_factor, precision = _invert_factor(gls.factor)
    alpha = gls.whitened_residuals @ inverse_factor / scale
    terms = compute_diagonal_terms(covariance, theta, rows, jnp.diagonal(precision), alpha)
    kernel_gradient = _compute_kernel_gradient(
        covariance, theta, rows, precision, alpha, terms.variance_adjoint
    )
    return evaluation._replace(
        gradient=kernel_gradient + terms.noise_gradient,
        alpha=alpha / scale,
        df=terms.df,
        roundoff=terms.roundoff,
    )


class DiagonalTerms(NamedTuple):
    """What the diagonal of the inverse covariance gives. See also `LossEvaluation`."""

    noise_gradient: Float[Array, " theta"]
    variance_adjoint: Float[Array, " n"]
    """The derivative of the loss in each prior variance, through the floor on the noise."""
    df: Array
    roundoff: Array


def compute_diagonal_terms(
    covariance: CovarianceFunction,
    theta: Array,
    rows: GPRows[Array],
    precision_diagonal: Array,
    alpha: Array,
) -> DiagonalTerms:
    """Return the terms of one data set. `alpha` is K⁻¹ times the residuals, over their scale."""
    prior_variances = covariance(theta, rows.x, rows.x)
    noise, noise_vjp = jax.vjp(partial(_floor_noise, rows=rows), theta, prior_variances)
    precision = jnp.where(rows.used, precision_diagonal, 0)
    noise_gradient, variance_adjoint = noise_vjp((precision - alpha**2) / 2)
    df_terms = jnp.where(rows.used, 1, 0) - noise * precision
    roundoff_terms = EPSILON * (prior_variances + noise) * (precision + alpha**2)
    df, roundoff = jnp.stack([df_terms, roundoff_terms]).sum(axis=-1)
    return DiagonalTerms(noise_gradient, variance_adjoint, df, roundoff)


def compute_factors(
    covariance: CovarianceFunction, theta: Array, rows: GPRows[Array]
) -> PosteriorFactors[Array]:
    """Condition the process on `rows`, and return the factors that prediction uses."""
    kernel_matrix = _compute_kernel_matrix(covariance, theta, rows)
    gls = _solve_gls(kernel_matrix, compute_noise_variances(covariance, theta, rows), rows)
    weights = whiten_columns(gls.factor, gls.whitened_residuals[:, None], transpose=True)[:, 0]
    return PosteriorFactors(
        support=rows.x,
        used=rows.used,
        upper_factor=gls.factor.T,
        inner_factor=None,
        weights=weights,
        basis=gls.whitened_basis,
        coefficients=gls.coefficients,
        information=gls.information,
    )


def compute_precisions(
    covariance: CovarianceFunction, theta: Array, rows: GPRows[Array]
) -> RowPrecisions[Array]:
    """Return the terms of the inverse covariance that closed-form leave-one-out uses."""
    noise = compute_noise_variances(covariance, theta, rows)
    gls = _solve_gls(_compute_kernel_matrix(covariance, theta, rows), noise, rows)
    inverse_factor = _invert_factor(gls.factor)[0]
    return RowPrecisions(
        diagonal=(inverse_factor**2).sum(axis=0),
        alpha=gls.whitened_residuals @ inverse_factor,
        basis=gls.whitened_basis.T @ inverse_factor,
        information=gls.information,
        noise=noise,
        unexplained=jnp.zeros_like(noise),
    )


def transform_normals(
    covariance: CovarianceFunction, theta: Array, rows: GPRows[Array], standard_normals: Array
) -> Array:
    """Transform `standard_normals` of shape ``(draws, n)`` into responses with a mean of 0."""
    noise = compute_noise_variances(covariance, theta, rows)
    factor = compute_cholesky(_compute_kernel_matrix(covariance, theta, rows) + jnp.diag(noise))
    return standard_normals @ factor.T
