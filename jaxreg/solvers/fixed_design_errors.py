"""Robust standard errors of linear functions of δ, in least-squares refits that hold x fixed.

Each row's loading on each function is then the same in every refit. So an error is one sum over the
rows, as the refit itself is, where a covariance of δ would take one for each pair of parameters.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int, Num

from jaxreg.engine.chunks import KernelCost
from jaxreg.engine.padding import pad_rows
from jaxreg.numerics.stacks import compute_norm, sum_squares
from jaxreg.solvers.least_squares_refit import (
    LeastSquaresArgs,
    LeastSquaresKernel,
    LeastSquaresRefitProblem,
)
from jaxreg.solvers.sandwich import estimate_row_variances

_MIN_CHUNK_SIZE = 25
# A cluster error below this fraction of the classical one is 0, apart from rounding.
_ERROR_ROUNDOFF = 1e-10


class _GroupBlock(NamedTuple):
    """Groups of about one size, padded with loadings of 0."""

    rows: Int[Any, "groups size"]
    loadings: Float[Any, "groups size k"]


class FixedDesignArgs(NamedTuple):
    """What the errors need beside a replicate. With `groups`, `blocks` hold the loadings."""

    refit: LeastSquaresArgs
    q: Float[Any, "p n"]
    noise: Float[Any, " n"]
    leverage: Float[Any, " n"]
    squared_loadings: Float[Any, "k n"] | None = None
    groups: Int[Any, " n"] | None = None
    blocks: tuple[_GroupBlock, ...] = ()
    min_errors: Float[Any, " k"] | None = None


@dataclass(frozen=True)
class FixedDesignErrorKernel:
    """Maps multipliers of the noise to HC3 errors or, with groups, to cluster errors."""

    is_noise_known: bool

    def build_args(
        self, problem: LeastSquaresRefitProblem, gradients: Float[np.ndarray, "datasets k p"]
    ) -> FixedDesignArgs:
        """Return the padded arrays for the functions that have these `gradients` in δ."""
        refit_args = self._refit_kernel.build_args(problem._replace(noise_sd_influence=None))
        # The design may have padding columns, on which no function depends.
        loadings = gradients @ problem.q[:, : gradients.shape[-1]]
        q = pad_rows(problem.q)
        args = FixedDesignArgs(refit_args, q, pad_rows(problem.noise), sum_squares(q.mT))
        if problem.groups is None:
            return args._replace(squared_loadings=pad_rows(loadings**2))
        return args._replace(
            groups=pad_rows(problem.groups[None].astype(np.int32)),
            blocks=_build_group_blocks(loadings, problem.groups),
            min_errors=_ERROR_ROUNDOFF * compute_norm(loadings) * problem.noise_sd[:, None],
        )

    def estimate_cost(self, args: FixedDesignArgs) -> KernelCost:
        """Estimate the work and memory of one replicate."""
        n = args.noise.shape[-1]
        score_count = sum(block.loadings[0, :, 0].size for block in args.blocks)
        return KernelCost(n, 8 * (4 * n + score_count), _MIN_CHUNK_SIZE)

    def __call__(self, args: FixedDesignArgs, replicate: Num[Array, " units"]) -> Array:
        state = self._refit_kernel(args.refit, replicate)[0]
        multipliers = replicate if args.groups is None else replicate[args.groups]
        residuals = args.noise * multipliers - state[:-1] @ args.q
        if args.squared_loadings is not None:
            variances = estimate_row_variances(residuals, args.leverage, 2, state[-1] ** 2)
            return jnp.sqrt(args.squared_loadings @ variances)
        assert args.min_errors is not None
        scores = (jnp.einsum("gs,gsk->gk", residuals[rows], table) for rows, table in args.blocks)
        errors = jnp.sqrt(sum((block_scores**2).sum(axis=0) for block_scores in scores))
        return jnp.where(errors < args.min_errors, 0, errors)

    @property
    def _refit_kernel(self) -> LeastSquaresKernel:
        return LeastSquaresKernel(reweights=False, is_noise_known=self.is_noise_known)


def _build_group_blocks(
    loadings: Float[np.ndarray, "datasets k n"], groups: Int[np.ndarray, " n"]
) -> tuple[_GroupBlock, ...]:
    """Make one block for each range of group sizes between powers of 4."""
    order = np.argsort(groups, kind="stable")
    sizes = np.bincount(groups)
    starts = np.cumsum(sizes) - sizes
    size_classes = np.frexp(sizes)[1] // 2
    blocks = []
    for size_class in np.unique(size_classes):
        members = np.flatnonzero(size_classes == size_class)
        offsets = np.arange(sizes[members].max())
        is_row = offsets < sizes[members, None]
        rows = order[starts[members, None] + np.where(is_row, offsets, 0)]
        table = np.where(is_row[..., None], loadings.mT[:, rows], 0)
        blocks.append(_GroupBlock(rows[None].astype(np.int32), table))
    return tuple(blocks)
