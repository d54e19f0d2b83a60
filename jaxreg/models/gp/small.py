"""`exact.evaluate_loss` for a batch of small data sets, with the batch as the last axis."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg.models.gp.exact import compute_diagonal_terms, compute_noise_variances
from jaxreg.models.gp.layout import CovarianceFunction
from jaxreg.models.gp.rows import GPRows, LossEvaluation, compute_concentrated_loss, fit_mean
from jaxreg.numerics.sweep import (
    Band,
    compute_band_indices,
    compute_trace_weights,
    gather_entries,
    read_rows,
    scan_band,
    sweep_band,
    write_rows,
)

MAX_ROWS = 100
# A large stack fills its batches, so this implementation is the faster one up to more rows.
MAX_ROWS_IN_LARGE_STACK = 200


def evaluate_loss(
    covariance: CovarianceFunction, theta: Array, rows: GPRows[Array], rescale: Array
) -> LossEvaluation[Array]:
    """Return the loss and its gradient. Every array and result is a stack; `rows` is padded."""
    batch_size, q, n = rows.basis.shape
    d = rows.x.shape[1]
    order = n + q + 1
    noise = jax.vmap(partial(compute_noise_variances, covariance))(theta, rows)
    total_variances = jax.vmap(covariance)(theta, rows.x, rows.x) + noise
    max_variance = jnp.where(rows.used, total_variances, 0).max(axis=1)

    def pad_border(stack: Array, mode: str = "constant") -> Array:
        """Pad the row axis of `stack` to `order`, and move the batch axis last."""
        padding = [(0, 0)] * (stack.ndim - 1) + [(0, q + 1)]
        return jnp.moveaxis(jnp.pad(stack, padding, mode), 0, -1)

    # The matrix is scaled to a diagonal of at most 1, and bordered by the basis and y.
    x = pad_border(rows.x, "edge")
    row_scales = pad_border(jnp.where(rows.used, 1.0, 0.0) / jnp.sqrt(max_variance)[:, None])
    band_theta = theta.T[:, None, None]
    identity_band = np.eye(order // 2 + 1, 1)[None]
    scaled_noise = pad_border(jnp.where(rows.used, noise / max_variance[:, None], 1))

    def write_covariance(band: Band, start: Array | int, a: Array, b: Array) -> Band:
        entries = a[d] * b[d] * covariance(band_theta, a[:d], b[:d])
        return write_rows(band, start, entries + identity_band * a[d + 1])

    band = jnp.zeros((order, order // 2 + 1, batch_size))
    band = scan_band(write_covariance, band, jnp.vstack([x, row_scales[None], scaled_noise[None]]))
    right_sides = pad_border(jnp.concatenate([rows.basis, rows.y[:, None]], axis=1))
    border_indices = compute_band_indices(order)[n:]
    flat_band = band.reshape(-1, batch_size).at[border_indices].set(right_sides)
    band, pivots = sweep_band(flat_band.reshape(band.shape), n)

    border = gather_entries(band, border_indices)
    gram = -jnp.moveaxis(border[:, n:], -1, 0)
    coefficients, information = jax.vmap(fit_mean)(gram)
    # The residuals are this linear combination of the basis and y.
    residual_weights = jnp.concatenate([-coefficients, jnp.ones((batch_size, 1))], axis=1)
    chi2 = jnp.maximum((gram[:, -1] * residual_weights).sum(axis=1), 0) / max_variance
    n_used = rows.used.sum(axis=1)
    log_determinant = jnp.log(pivots).sum(axis=0) + n_used * jnp.log(max_variance)
    loss, scale = compute_concentrated_loss(log_determinant, chi2, n_used, rescale)
    alpha = (border * residual_weights.T[:, None]).sum(axis=0)
    alpha = jnp.where(row_scales > 0, alpha, 0) / (max_variance * scale)[None]

    precision_diagonal = (2 - band[:n, 0].T) / max_variance[:, None]
    terms = jax.vmap(partial(compute_diagonal_terms, covariance))(
        theta, rows, precision_diagonal, alpha[:n].T
    )

    def add_gradient(gradient: Array, start: Array | int, a: Array, b: Array) -> Array:
        precision = (2 * identity_band - read_rows(band, start, a.shape[1])) * a[d] * b[d]
        adjoint = (precision - a[d + 1] * b[d + 1]) * (compute_trace_weights(order)[None] / 2)
        _, kernel_vjp = jax.vjp(lambda theta: covariance(theta, a[:d], b[:d]), band_theta)
        return gradient + kernel_vjp(adjoint + identity_band * a[d + 2])[0]

    vectors = jnp.vstack(
        [x, row_scales[None], alpha[None], pad_border(terms.variance_adjoint)[None]]
    )
    gradient = scan_band(add_gradient, terms.noise_gradient.T[:, None, None], vectors)
    return LossEvaluation(
        loss=loss,
        scale=scale,
        coefficients=coefficients,
        information=information / max_variance[:, None, None],
        gradient=gradient[:, 0, 0].T,
        df=terms.df,
        roundoff=terms.roundoff,
    )
