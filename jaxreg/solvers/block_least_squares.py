"""The least-squares problem of a global fit, factorised in time linear in the levels.

Each level's local columns are made orthonormal, and then what they leave of the shared columns.
So a row has a *compact* set of coordinates: the shared ones, followed by those of its own level.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxreg.data.settings import MAX_PARAMETERS
from jaxreg.numerics.factor import (
    JACOBIAN_ROUNDOFF_FACTOR,
    factorize_jacobian,
    factorize_qr,
    invert_near_identity,
)
from jaxreg.numerics.level_layout import LevelLayout
from jaxreg.numerics.stacks import batch_groups_by_size, compute_norm
from jaxreg.solvers.least_squares import LeastSquaresProblem, make_identity_basis

MAX_DENSE_VALUES = 2**27


def check_dense_size(value_count: int, param_count: int) -> None:
    """Raise, before allocation, if a full matrix of a global fit would be too large."""
    if value_count > MAX_DENSE_VALUES or param_count > MAX_PARAMETERS:
        raise ValueError(
            f"This needs a full matrix of the global fit's {param_count:,} parameters, with "
            f"{value_count:,} entries. The limits are {MAX_PARAMETERS:,} parameters and "
            f"{MAX_DENSE_VALUES:,} entries. Use `stderr`, `interval`, `predict`, `bootstrap` or "
            "`cross_validate`, without `groups`; or fit fewer levels."
        )


def compute_level_grams(
    columns: Float[np.ndarray, "datasets m n"],
    codes: Int[np.ndarray, " n"],
    weights: Float[np.ndarray, "datasets n"] | None = None,
) -> Float[np.ndarray, "datasets levels m m"]:
    """Return the Gram matrix of each level's part of `columns`, with these row `weights`."""
    weighted = columns if weights is None else columns * weights[:, None]
    grams = np.empty((len(weighted), codes.max() + 1, columns.shape[1], columns.shape[1]))
    for levels, rows in batch_groups_by_size(codes):
        grams[:, levels] = gather_levels(weighted, rows) @ gather_levels(columns, rows).mT
    return grams


def gather_levels(
    columns: Float[np.ndarray, "datasets m n"], rows: Int[np.ndarray, "levels size"]
) -> Float[np.ndarray, "datasets levels m size"]:
    """Return the `columns` of levels that have equally many `rows`."""
    return np.ascontiguousarray(columns[..., rows].swapaxes(1, 2))


class BlockFactors(NamedTuple):
    """The QR factorisation. A table of `r` maps a level's parameters to its coordinates."""

    q: Float[np.ndarray, "datasets m n"]
    r: Float[np.ndarray, "datasets levels m m"]
    inverse: Float[np.ndarray, "datasets levels m m"]
    is_dependent: Bool[np.ndarray, "datasets p"]


def factorize_blocks(
    layout: LevelLayout, columns: Float[np.ndarray, "datasets m n"], codes: Int[np.ndarray, " n"]
) -> BlockFactors:
    """Factorise the compact `columns`. Each level needs as many rows as it has parameters."""
    shared = layout.shared
    local = layout.local
    dataset_count, column_count, _ = columns.shape
    q = columns.copy()
    r, inverse = np.zeros((2, dataset_count, layout.level_count, column_count, column_count))
    is_dependent = np.zeros(r.shape[:3], bool)
    for levels, rows in batch_groups_by_size(codes) if layout.local_count else ():
        block = gather_levels(columns, rows).reshape(-1, column_count, rows.shape[1])
        factors = factorize_jacobian(block[:, local])
        block[:, local] = factors.q
        coupling = 0.0
        # A second pass restores the orthogonality that cancellation loses.
        for _ in range(2):
            projection = block[:, shared] @ factors.q.mT
            block[:, shared] -= projection @ factors.q
            coupling = coupling + projection
        outputs = (
            block,
            np.swapaxes(coupling, 1, 2),
            factors.r,
            factors.inverse,
            factors.dependent,
        )
        block, coupling, local_r, local_inverse, local_dependent = (
            values.reshape(dataset_count, len(levels), *values.shape[1:]) for values in outputs
        )
        q[..., rows] = block.swapaxes(1, 2)
        r[:, levels, local, shared] = coupling
        r[:, levels, local, local] = local_r
        inverse[:, levels, local, local] = local_inverse
        is_dependent[:, levels, local] = local_dependent
    if layout.shared_count:
        factors = factorize_qr(
            q[:, shared], JACOBIAN_ROUNDOFF_FACTOR * compute_norm(columns[:, shared])
        )
        q[:, shared] = factors.q
        r[..., shared, shared] = factors.r[:, None]
        inverse[..., shared, shared] = factors.inverse[:, None]
        inverse[..., local, shared] = (
            -inverse[..., local, local] @ r[..., local, shared] @ factors.inverse[:, None]
        )
        is_dependent[..., shared] = factors.dependent[:, None]
    return BlockFactors(q, r, inverse, layout.flatten_table(is_dependent))


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class BlockSolution:
    """A `LeastSquaresSolution` whose full matrices are made only for a caller that reads them."""

    layout: LevelLayout = field(metadata={"static": True})
    level_codes: Int[np.ndarray, "1 n"]
    factors: BlockFactors
    """They are 0 where a fit failed. A robust family scales `r` and `inverse`."""
    params: Float[np.ndarray, "datasets p"]
    residuals: Float[np.ndarray, "datasets n"]
    predictor: Float[np.ndarray, "datasets n"]
    relative_curvature: Float[np.ndarray, "datasets n"] | None

    penalty: ClassVar[None] = None
    quantile_residuals: ClassVar[None] = None
    is_undetermined: ClassVar[None] = None

    @property
    def codes(self) -> Int[np.ndarray, " n"]:
        """The level of each row."""
        return self.level_codes[0]

    @property
    def compact_q(self) -> Float[np.ndarray, "datasets m n"]:
        """The entries of `q` that can differ from 0."""
        return self.factors.q

    @property
    def theta(self) -> np.ndarray:
        return np.nan_to_num(self.params)

    @property
    def failed(self) -> np.ndarray:
        return np.isnan(self.params[:, 0])

    @property
    def is_dependent(self) -> np.ndarray:
        return self.factors.is_dependent

    @cached_property
    def q(self) -> Float[np.ndarray, "datasets p n"]:
        check_dense_size(self.params.size * len(self.codes), self.layout.size)
        return self.layout.scatter_columns(self.compact_q, self.codes)

    @cached_property
    def r(self) -> Float[np.ndarray, "datasets p p"]:
        return self.scatter_blocks(self.factors.r)

    @cached_property
    def to_theta(self) -> Float[np.ndarray, "datasets p p"]:
        return self.scatter_blocks(self.factors.inverse)

    @property
    def to_params(self) -> Float[np.ndarray, "datasets p p"]:
        return self.to_theta

    @cached_property
    def bread(self) -> Float[np.ndarray, "datasets p p"] | None:
        if self.relative_curvature is None:
            return None
        return invert_near_identity((self.q * self.relative_curvature[:, None]) @ self.q.mT, 1e-12)

    @cached_property
    def problem(self) -> LeastSquaresProblem:
        basis = make_identity_basis(self.layout.size)
        return LeastSquaresProblem(basis, self.r.mT @ self.q, self.residuals, None, None)

    def scatter_blocks(
        self, blocks: Float[np.ndarray, "datasets levels m m"]
    ) -> Float[np.ndarray, "datasets p p"]:
        """Return the full matrix of `blocks`, whose shared entries are the same in every level."""
        size = self.layout.size
        check_dense_size(len(blocks) * size * size, size)
        indices = self.layout.indices
        matrix = np.zeros((len(blocks), size, size))
        matrix[:, indices[:, :, None], indices[:, None]] = blocks
        return matrix

    def _replace(self, **changes: Any) -> Self:
        """As for the named tuple that this stands in for."""
        return replace(self, **changes)
