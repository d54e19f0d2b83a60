"""One least-squares refit on the device, as a step δ from the full fit.

A replicate holds one number for each unit, which is a row or a group of rows: either the
unit's weight, or the multiplier that turns its residuals into new noise.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int, Num

from jaxreg.engine.chunks import KernelCost
from jaxreg.engine.padding import compute_padded_size, pad_rows
from jaxreg.numerics.gram import (
    compute_packed_gram,
    compute_quadratic_forms,
    compute_weighted_gram,
    compute_weighted_sums,
    count_table_bytes,
    get_packed_indices,
    unpack_symmetric,
    uses_table,
)
from jaxreg.numerics.small_systems import (
    solve_packed,
    solve_positive_definite,
)
from jaxreg.numerics.stacks import compute_binary_scale, sum_by_group
from jaxreg.solvers.sandwich import estimate_row_variances

# A Gram matrix with a larger inverse could cost δ more than 5 of its digits; or in float32, 2.
_MAX_INVERSE_NORM = 1e5
_MAX_FLOAT32_INVERSE_NORM = 100
_MIN_FLOAT32_RSS_FRACTION = 0.01
# What remains of an exact fit's sum of squares is the rounding error of a subtraction.
_RSS_ROUNDOFF = {"float64": 1e-13, "float32": 1e-6}


class RowColumns(NamedTuple):
    """The orthonormal columns of the design, followed by the residuals."""

    columns: Float[Any, "p+1 n"]
    groups: Int[Any, " n"] | None

    def compute_moments(self, weights: Num[Array, " units"]) -> Float[Array, " pairs"]:
        """Return the products of all pairs of columns, packed, under these unit `weights`."""
        row_weights = weights if self.groups is None else weights[self.groups]
        return compute_packed_gram(self.columns, row_weights)

    def compute_unit_products(
        self, combination: Float[Array, " p+1"], unit_count: int
    ) -> Float[Array, "p+1 units"]:
        """Return each unit's products of the columns with one `combination` of them."""
        products = self.columns * (combination @ self.columns)[None, :]
        if self.groups is None:
            return products
        return jax.ops.segment_sum(products.T, self.groups, unit_count).T


class GroupMoments(NamedTuple):
    """The products of `RowColumns`, summed within groups, so that a refit reads no rows."""

    packed: Float[Any, "pairs units"]

    def compute_moments(self, weights: Num[Array, " units"]) -> Float[Array, " pairs"]:
        return compute_weighted_sums(self.packed, weights)

    def compute_unit_products(
        self, combination: Float[Array, " p+1"], unit_count: int
    ) -> Float[Array, "p+1 units"]:
        return jnp.tensordot(combination, unpack_symmetric(self.packed), 1)


class LeastSquaresRefitProblem(NamedTuple):
    """The least-squares problems to which a scheme's replicates apply, as stacks on the host."""

    q: Float[np.ndarray, "datasets p n"]
    noise: Float[np.ndarray, "datasets n"]
    """The residuals, or else the noise that a multiplier of 1 adds."""
    groups: Int[np.ndarray, " n"] | None
    df: Float[np.ndarray, " datasets"]
    noise_sd: Float[np.ndarray, " datasets"]
    penalty: Float[np.ndarray, "datasets p p"] | None
    penalty_gradient: Float[np.ndarray, "datasets p"] | None = None
    """The penalty's term in the right-hand side of the normal equations."""
    unit_sizes: Float[np.ndarray, "datasets units"] | None = None
    """The rows in each unit, where their total varies from replicate to replicate."""
    noise_sd_influence: Float[np.ndarray, "datasets units"] | None = None
    """What a multiplier of 1 adds to the log of the noise sd, if that is not refitted."""
    is_padded: bool = True
    """Whether its replicates are."""

    @property
    def unit_count(self) -> int:
        """The number of rows, or of groups."""
        return self.q.shape[-1] if self.groups is None else int(self.groups.max()) + 1

    def get_device_length(self, length: int) -> int:
        """Return the length on the device of an axis of rows or units."""
        return compute_padded_size(length) if self.is_padded else length

    def build_unit_table(self, dtype: str) -> RowColumns | GroupMoments:
        """Arrange the columns and the noise in the form that is cheapest to refit."""
        p, n = self.q.shape[1:]
        dataset_count = max(len(self.q), len(self.noise))
        columns = np.empty((dataset_count, p + 1, self.get_device_length(n)), dtype)
        columns[:, :p, :n] = self.q
        columns[:, p, :n] = self.noise
        columns[..., n:] = 0
        if self.groups is None:
            return RowColumns(columns, None)
        moment_count = self.get_device_length(self.unit_count) * (p + 2) * (p + 1) // 2
        if moment_count > max(4 * columns[0].size, 2**20):
            return RowColumns(columns, pad_rows(self.groups[None].astype(np.int32)))
        columns = columns[..., :n]
        sums = [
            sum_by_group(columns[:, j, None] * columns[:, j:], self.groups) for j in range(p + 1)
        ]
        return GroupMoments(pad_rows(np.concatenate(sums, axis=1, dtype=dtype)))

    def build_loadings(self, dtype: str) -> np.ndarray:
        """Return the effect of each multiplier on δ, and then any `noise_sd_influence`."""
        p = self.q.shape[1]
        n = self.unit_count
        row_count = p if self.noise_sd_influence is None else p + 1
        dataset_count = max(len(self.q), len(self.noise))
        loadings = np.zeros((dataset_count, row_count, self.get_device_length(n)), dtype)
        if self.groups is None:
            np.multiply(self.q, self.noise[:, None], out=loadings[:, :p, :n])
        else:
            loadings[:, :p, :n] = sum_by_group(self.q * self.noise[:, None], self.groups)
        if self.noise_sd_influence is not None:
            loadings[:, p, :n] = self.noise_sd_influence
        return loadings


class LeastSquaresArgs(NamedTuple):
    """What a refit needs beside its replicate. Fields that are None cost nothing."""

    units: RowColumns | GroupMoments | None
    df: Float[Any, ""]
    noise_sd: Float[Any, ""]
    penalty: Float[Any, "p p"] | None = None
    penalty_gradient: Float[Any, " p"] | None = None
    unit_sizes: Float[Any, " units"] | None = None
    loadings: Float[Any, "p units"] | Float[Any, "p+1 units"] | None = None
    noise_squares: Float[Any, " units"] | None = None
    """Each unit's sum of squares at a multiplier of 1."""
    y_scale: Float[Any, ""] | None = None
    """What y was divided by, to keep its squares within the range of float32."""


@dataclass(frozen=True)
class LeastSquaresKernel:
    """Maps a replicate to δ followed by the noise sd, and a flag that asks for the QR fallback.

    With a `covariance_kind`, which is "classical", "hc3" or "cluster", it also returns that
    estimate of the covariance of δ.
    """

    reweights: bool
    is_noise_known: bool
    covariance_kind: str | None = None
    has_noise_sd_loading: bool = False
    """Whether the last of the loadings is on the log of the noise sd."""
    precision: str = "float64"
    """That of the sums over the rows. The small systems that they make are always float64."""

    def build_args(self, problem: LeastSquaresRefitProblem) -> LeastSquaresArgs:
        """Return the arrays of `problem` that this kernel reads, padded."""
        dtype = self.precision
        y_scale = None
        if dtype == "float32":
            y_scale = compute_binary_scale(problem.noise)
            gradient = problem.penalty_gradient
            problem = problem._replace(
                noise=problem.noise / y_scale[:, None],
                noise_sd=problem.noise_sd / y_scale,
                penalty_gradient=None if gradient is None else gradient / y_scale[:, None],
            )
        args = LeastSquaresArgs(
            units=problem.build_unit_table(dtype)
            if self.reweights or self.covariance_kind
            else None,
            df=problem.df,
            noise_sd=problem.noise_sd,
            penalty=problem.penalty,
            penalty_gradient=problem.penalty_gradient,
            y_scale=y_scale,
        )
        if self.reweights:
            return args._replace(
                unit_sizes=None if self.is_noise_known else pad_rows(problem.unit_sizes)
            )
        squares = sum_by_group(problem.noise**2, problem.groups).astype(dtype, copy=False)
        squares = pad_rows(squares, size=problem.get_device_length(problem.unit_count))
        return args._replace(loadings=problem.build_loadings(dtype), noise_squares=squares)

    def estimate_cost(
        self, problem: LeastSquaresRefitProblem, args: LeastSquaresArgs
    ) -> KernelCost:
        """Estimate the work and memory of one replicate."""
        p = problem.q.shape[1]
        unit_count = problem.get_device_length(problem.unit_count)
        n = args.units.columns.shape[-1] if isinstance(args.units, RowColumns) else unit_count
        value_count = n + (4 * (p + 1) ** 2 if self.reweights else 2 * p)
        if self.covariance_kind is not None:
            values_per_row = 2 * p if self.covariance_kind == "cluster" else 4
            value_count += 6 * (p + 1) ** 2 + n * values_per_row
        if args.units is None:
            return KernelCost(unit_count, 8 * value_count, 25)
        if not uses_table(p + 1):
            return KernelCost(value_count, 8 * (value_count + (p + 1) * min(n, 2048)), 1)
        return KernelCost(
            unit_count, 8 * value_count, 250, shared_bytes=count_table_bytes(p + 1, n)
        )

    def __call__(
        self, args: LeastSquaresArgs, replicate: Num[Array, " units"]
    ) -> tuple[Array, ...]:
        if self.reweights:
            assert args.units is not None
            moments = args.units.compute_moments(replicate)
            df = args.df
            if args.unit_sizes is not None:
                df += args.unit_sizes @ replicate.astype(float) - args.unit_sizes.sum()
            state, is_inaccurate = self.solve_moments(args, moments, df)
            residual_sd = state[-1]
        else:
            moments = None
            state, residual_sd = self._add_noise(args, replicate)
            is_inaccurate = jnp.bool_(False)
        if self.covariance_kind is None:
            return state if args.y_scale is None else state * args.y_scale, is_inaccurate
        if moments is not None:
            gram = unpack_symmetric(moments)[:-1, :-1]
        else:
            # The rows are those of the full fit, which are orthonormal with the penalty's.
            gram = jnp.eye(len(state) - 1) - _get_or_zero(args.penalty)
        return (
            state,
            is_inaccurate,
            self._compute_covariance(args, replicate, state[:-1], gram, residual_sd),
        )

    def solve_moments(
        self, args: LeastSquaresArgs, moments: Float[Array, "pairs ..."], df: Array
    ) -> tuple[Float[Array, "p+1 ..."], Array]:
        """Return the state and the flag of a reweighted refit. Further axes are a batch."""
        size = math.isqrt(2 * len(moments))
        system = moments
        if args.penalty is not None:
            assert args.penalty_gradient is not None
            penalty = jnp.pad(
                jnp.column_stack([args.penalty, args.penalty_gradient]), ((0, 1), (0, 0))
            )
            system += _append_axes(penalty[np.triu_indices(size)], moments.ndim)
        step, inverse_norm = solve_packed(system)
        rhs = moments[get_packed_indices(size)[:-1, -1]]
        noise_sd = self._compute_noise_sd(args, step, rhs, moments[-1], df)
        is_accurate = inverse_norm < _MAX_INVERSE_NORM
        if args.y_scale is not None:
            is_accurate = inverse_norm < _MAX_FLOAT32_INVERSE_NORM * len(step)
            if not self.is_noise_known:
                # Without an outlier that dominated the full fit, little of the squares remains.
                is_accurate &= noise_sd**2 * args.df > _MIN_FLOAT32_RSS_FRACTION * moments[-1]
        return jnp.concatenate([step, noise_sd[None]]), ~is_accurate

    def _add_noise(
        self, args: LeastSquaresArgs, multipliers: Array
    ) -> tuple[Float[Array, " p+1"], Array]:
        """Return the state of a refit that holds x fixed, and the sd of its residuals."""
        assert args.loadings is not None and args.noise_squares is not None
        sums = compute_weighted_sums(args.loadings, multipliers)
        rhs = sums[:-1] if self.has_noise_sd_loading else sums
        step = rhs + _get_or_zero(args.penalty_gradient)
        total_squares = (
            args.noise_squares * multipliers.astype(args.noise_squares.dtype) ** 2
        ).sum()
        residual_sd = self._compute_noise_sd(args, step, rhs, total_squares, args.df)
        noise_sd = args.noise_sd * jnp.exp(sums[-1]) if self.has_noise_sd_loading else residual_sd
        return jnp.append(step, noise_sd), residual_sd

    def _compute_noise_sd(
        self, args: LeastSquaresArgs, step: Array, rhs: Array, total_squares: Array, df: Array
    ) -> Array:
        if self.is_noise_known:
            return jnp.broadcast_to(args.noise_sd, step.shape[1:])
        explained = rhs
        if args.penalty_gradient is not None:
            explained -= _append_axes(args.penalty_gradient, rhs.ndim)
        if args.penalty is not None:
            explained += jnp.tensordot(args.penalty, step, 1)
        rss = total_squares - (step * explained).sum(axis=0)
        return jnp.sqrt(jnp.where(rss > _RSS_ROUNDOFF[self.precision] * total_squares, rss, 0) / df)

    def _compute_covariance(
        self, args: LeastSquaresArgs, replicate: Array, step: Array, gram: Array, noise_sd: Array
    ) -> Array:
        assert args.units is not None
        replicate = replicate.astype(float)
        bread = jnp.eye(len(step))
        if self.reweights:
            bread = solve_positive_definite(gram + _get_or_zero(args.penalty), bread)
        weights = replicate if self.reweights else 1.0
        multipliers = 1.0 if self.reweights else replicate
        if self.covariance_kind == "classical":
            meat = noise_sd**2 * gram
        elif self.covariance_kind == "cluster":
            noise = args.units.compute_unit_products(jnp.eye(len(step) + 1)[-1], len(replicate))
            fitted = args.units.compute_unit_products(jnp.append(step, 0), len(replicate))
            scores = noise[:-1] * jnp.atleast_2d(multipliers) - fitted[:-1]
            meat = (scores * jnp.atleast_2d(weights)) @ scores.T
        else:
            assert isinstance(args.units, RowColumns)
            q = args.units.columns[:-1]
            residuals = args.units.columns[-1] * multipliers - step @ q
            # The leverage of one copy of a row, or of the fraction of it that is present.
            leverage = compute_quadratic_forms(q, bread) * jnp.minimum(weights, 1)
            variances = estimate_row_variances(residuals, leverage, 2, noise_sd**2)
            meat = compute_weighted_gram(q, weights * variances)
        return bread @ meat @ bread if self.reweights else meat


def _get_or_zero(value: Array | None) -> Array | float:
    return 0.0 if value is None else value


def _append_axes(vector: Array, ndim: int) -> Array:
    return vector.reshape(-1, *[1] * (ndim - 1))
