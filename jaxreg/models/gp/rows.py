"""The inputs, results and noise model that all the solvers share.

θ ends with two noise terms: an extra sd for every row, and the sd of a row of weight 1.
The containers hold NumPy arrays on the host, and JAX arrays inside compiled functions.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jaxreg.means.base import MeanFunction
from jaxreg.models.gp.layout import CovarianceFunction
from jaxreg.numerics.small_systems import solve_positive_definite

type _OptionalArray = Any
"""An array, or None if the call that made it did not request it."""

EPSILON = float(np.finfo(float).eps)
EXTRA_NOISE_INDEX = -2
NOISE_INDEX = -1
PEAK_MATRIX_COUNT = 6
"""The number of covariance matrices in memory at once, for a likelihood with its gradient."""
_MIN_SCALE = 1e-8


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class CurveRows[A: (np.ndarray, Array)]:
    """A mean curve, whose values at `anchor` have been subtracted from the rows' y."""

    function: MeanFunction = field(metadata={"static": True})
    fixed: Float[A, "*datasets held"]
    points: Float[A, "*datasets d points"] | None
    """The unpadded, unsorted x, unless `function` is pointwise."""
    limits: Float[A, "*datasets q 2"]
    anchor: Float[A, "*datasets q"]
    units: Float[A, "*datasets q"]
    """The change in each parameter for a coefficient of 1."""


class GPRows[A: (np.ndarray, Array)](NamedTuple):
    """One data set, or a stack. An unused row has the x of a used one, and 0 for y and basis."""

    x: Float[A, "*datasets d n"]
    y: Float[A, "*datasets n"]
    basis: Float[A, "*datasets q n"]
    """The columns of the mean function."""
    relative_variance: Float[A, "*datasets n"]
    """The reciprocal of each row's weight."""
    used: Bool[A, "*datasets n"]
    inducing: Float[A, "*datasets d m"] | None = None
    """The inducing points of a sparse fit."""
    inducing_used: Bool[A, "*datasets m"] | None = None
    """The mask of inducing points that are not padding. None before padding."""
    order: Int[A, "*datasets n"] | None = None
    """For rows that are sorted for the state-space solver, the original index of each."""
    curve: CurveRows[A] | None = None
    """For padded rows, any mean that is not linear."""

    @property
    def support_size(self) -> int:
        """The order of the covariance matrix that is factorized."""
        return (self.x if self.inducing is None else self.inducing).shape[-1]

    def map_arrays(self, function: Callable[[A], A]) -> "GPRows[A]":
        """Apply `function` to each array that has a row axis, and drop any inducing points."""
        arrays = self.x, self.y, self.basis, self.relative_variance, self.used
        x, y, basis, relative_variance, used = map(function, arrays)
        return GPRows(x, y, basis, relative_variance, used)

    def take_rows(self: "GPRows[np.ndarray]", indices: np.ndarray) -> "GPRows[np.ndarray]":
        """Return the rows at `indices`, of shape ``(datasets, size)``, of each data set."""

        def gather_rows(values: np.ndarray) -> np.ndarray:
            if len(indices) == 1:
                return values.take(indices[0], axis=-1)
            return np.take_along_axis(values, indices[:, None] if values.ndim > 2 else indices, -1)

        return self.map_arrays(gather_rows)


class LossEvaluation[A: (np.ndarray, Array)](NamedTuple):
    """The loss, which is the negative log marginal likelihood, and its by-products."""

    loss: A
    scale: A
    """The factor to apply to every sd in θ to obtain this loss."""
    coefficients: A
    """The optimal coefficients of the mean."""
    information: A
    """The inverse covariance of `coefficients`, before any rescaling."""
    gradient: _OptionalArray = None
    alpha: _OptionalArray = None
    """The gradient of the loss in y. Only a sampler needs it."""
    df: _OptionalArray = None
    """The effective degrees of freedom of the curve."""
    roundoff: _OptionalArray = None
    """An estimate of the rounding error of the loss."""


class PosteriorFactors[A: (np.ndarray, Array)](NamedTuple):
    """A process conditioned on data, through its values at m support points."""

    support: Float[A, "d m"]
    used: Bool[A, " m"]
    upper_factor: Float[A, "m m"] | None
    """Lᵀ, where L whitens the covariances with the support. None if only the mean is needed."""
    inner_factor: Float[A, "m m"] | None
    """For a sparse fit, the Cholesky factor of the posterior precision of the whitened support."""
    weights: Float[A, " m"]
    basis: Float[A, "m q"]
    """The posterior mean of the whitened support, given each column of the mean function."""
    coefficients: Float[A, " q"]
    information: Float[A, "q q"]


class RowPrecisions[A: (np.ndarray, Array)](NamedTuple):
    """The rows' inverse covariance: its diagonal, and its product with residuals and basis."""

    diagonal: Float[A, " n"]
    alpha: Float[A, " n"]
    basis: Float[A, "q n"]
    information: Float[A, "q q"]
    noise: Float[A, " n"]
    unexplained: Float[A, " n"]
    """The prior variance that the inducing points do not explain."""


def compute_cross_covariance(
    covariance: CovarianceFunction, theta: Array, a: Array, b: Array
) -> Float[Array, "a b"]:
    """Return the covariance of each of the points `a` with each of `b`."""
    return covariance(theta, a[:, :, None], b[:, None])


def compute_nominal_variances[A: (np.ndarray, Array)](theta: A, relative_variance: A) -> A:
    """Return the noise variances at `theta` with no jitter, for one data set or a stack."""
    weighted_variances = theta[..., NOISE_INDEX, None] ** 2 * relative_variance
    return cast(A, weighted_variances + theta[..., EXTRA_NOISE_INDEX, None] ** 2)


def compute_floored_variances(
    theta: Array, rows: GPRows[Array], floor: Array | np.ndarray
) -> Float[Array, " n"]:
    """Return each row's noise variance, raised smoothly to `floor`; 1 for an unused row."""
    nominal = jnp.where(rows.used, compute_nominal_variances(theta, rows.relative_variance), 1)
    # Unlike added jitter, this leaves a variance that is well above the floor unchanged.
    return jnp.where(rows.used, _compute_hypot(nominal, floor), 1)


@jax.custom_jvp
def _compute_hypot(a: Array, b: Array | np.ndarray) -> Array:
    """`jnp.hypot` for a positive ``a + b``, with much less code to compile."""
    return (a + b) * jnp.sqrt((a / (a + b)) ** 2 + (b / (a + b)) ** 2)


@_compute_hypot.defjvp
def _compute_hypot_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    a, b = primals
    hypot = _compute_hypot(a, b)
    return hypot, a / hypot * tangents[0] + b / hypot * tangents[1]


def compute_cholesky(matrix: Array) -> Array:
    """Return the lower Cholesky factor, which is NaN if `matrix` is not positive definite."""
    return lax.linalg.cholesky(matrix, symmetrize_input=False)


def whiten_columns(factor: Array, columns: Array, transpose: bool = False) -> Array:
    """Multiply `columns` by L⁻¹, or by L⁻ᵀ if `transpose`, for the lower triangular `factor` L."""
    return lax.linalg.triangular_solve(
        factor, columns, left_side=True, lower=True, transpose_a=transpose
    )


def fit_mean(gram: Float[Array, "q+1 q+1"]) -> tuple[Array, Array]:
    """Return the mean's coefficients and information, from `gram` of the whitened basis and y."""
    information = gram[:-1, :-1]
    # A column of zeros is a parameter that is held, and gets a coefficient of 0.
    information = jnp.where(
        np.eye(len(information), dtype=bool) & (information == 0), 1, information
    )
    right_side = gram[:-1, -1:]
    if len(right_side) < 2:
        return right_side[:, 0] / jnp.diagonal(information), information
    return solve_positive_definite(information, right_side)[:, 0], information


def compute_concentrated_loss(
    log_determinant: Array, chi2: Array, n: Array, rescale: Array
) -> tuple[Array, Array]:
    """Return the Gaussian loss and a common factor for all sds: optimal if `rescale`, else 1."""
    scale = jnp.where(rescale, jnp.maximum(jnp.sqrt(chi2 / n), _MIN_SCALE), 1)
    return (log_determinant + chi2 / scale**2 + n * jnp.log(2 * np.pi * scale**2)) / 2, scale
