"""Sandwich variances of a global fit, from one small matrix for each level."""

from dataclasses import dataclass, field, replace
from typing import Self

import jax
import numpy as np
from jaxtyping import Float, Int

from jaxreg.numerics.factor import map_eigenvalues
from jaxreg.numerics.level_layout import LevelLayout


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class LevelGradients:
    """The gradients of some functions, with an *entry* for each level that one depends on.

    The leading axes, over data sets and perhaps draws, broadcast against those of a covariance.
    """

    shared: Float[np.ndarray, "... functions s"]
    local: Float[np.ndarray, "... entries k"]
    functions: Int[np.ndarray, " entries"] = field(metadata={"static": True})
    """In increasing order."""
    levels: Int[np.ndarray, " entries"] = field(metadata={"static": True})

    @classmethod
    def from_points(
        cls, layout: LevelLayout, values: Float[np.ndarray, "... points m"], levels: np.ndarray
    ) -> Self:
        """Describe functions that each depend on one of `levels`, with the compact `values`."""
        functions = np.arange(len(levels))
        return cls(values[..., layout.shared], values[..., layout.local], functions, levels)

    @classmethod
    def from_dense(cls, layout: LevelLayout, gradients: Float[np.ndarray, "... k p"]) -> Self:
        """Keep the levels in which any of the full `gradients` of a function is not 0."""
        indices = layout.indices[:, layout.local]
        is_nonzero = (gradients != 0).any(axis=tuple(range(gradients.ndim - 2)))
        functions, levels = np.nonzero(is_nonzero[:, indices].any(axis=-1))
        shared = gradients[..., layout.indices[0, layout.shared]]
        return cls(shared, gradients[..., functions[:, None], indices[levels]], functions, levels)

    @classmethod
    def from_identity(cls, layout: LevelLayout) -> Self:
        """Describe the entries of the vector themselves."""
        shared = np.zeros((1, layout.size, layout.shared_count))
        shared[0, layout.indices[0, layout.shared], np.arange(layout.shared_count)] = 1
        functions = layout.indices[:, layout.local].T.ravel()
        local = np.eye(layout.local_count).repeat(layout.level_count, axis=0)[None]
        levels = np.tile(np.arange(layout.level_count), layout.local_count)
        return cls(shared, local, functions, levels)

    def sum_entries(self, values: Float[np.ndarray, "... entries c"]) -> np.ndarray:
        """Add `values` over the entries of each function."""
        sums = np.zeros((*values.shape[:-2], self.shared.shape[-2], values.shape[-1]))
        if len(self.functions):
            starts = np.flatnonzero(np.diff(self.functions, prepend=-1))
            is_single = len(starts) == len(self.functions)
            totals = values if is_single else np.add.reduceat(values, starts, axis=-2)
            sums[..., self.functions[starts], :] = totals
        return sums

    def multiply_blocks(
        self, blocks: Float[np.ndarray, "... levels m m"], layout: LevelLayout
    ) -> "LevelGradients":
        """Multiply by the matrix of `blocks`, in which no shared row has a local entry."""
        products = np.einsum(
            "...ej,...ejm->...em", self.local, blocks[..., self.levels, layout.local, :]
        )
        shared = self.shared @ blocks[..., 0, layout.shared, layout.shared]
        shared = shared + self.sum_entries(products[..., layout.shared])
        return replace(self, shared=shared, local=products[..., layout.local])

    def join_entries(self) -> Float[np.ndarray, "... entries m"]:
        """Return each entry's compact gradient."""
        shared = self.shared[..., self.functions, :]
        shape = np.broadcast_shapes(shared.shape[:-1], self.local.shape[:-1])
        parts = (np.broadcast_to(part, (*shape, part.shape[-1])) for part in (shared, self.local))
        return np.concatenate(list(parts), axis=-1)


def compute_block_variances(
    layout: LevelLayout, gradients: LevelGradients, meat: Float[np.ndarray, "... levels m m"]
) -> Float[np.ndarray, "... functions"]:
    """Return the variances of functions of scores, of which each level adds its own `meat`."""
    total = meat[..., layout.shared, layout.shared].sum(axis=-3)
    variances = ((gradients.shared @ total) * gradients.shared).sum(axis=-1)
    products = _multiply_local(layout, gradients, meat)
    local_terms = (products[..., layout.local] * gradients.local).sum(axis=-1)
    shared = gradients.shared[..., gradients.functions, :]
    local_terms = local_terms + 2 * (products[..., layout.shared] * shared).sum(axis=-1)
    return np.maximum(variances + gradients.sum_entries(local_terms[..., None])[..., 0], 0)


def compute_block_covariance(
    layout: LevelLayout, gradients: LevelGradients, meat: Float[np.ndarray, "datasets levels m m"]
) -> Float[np.ndarray, "datasets p p"]:
    """Return the full covariance of functions that have the entries of `from_identity`."""
    total = meat[..., layout.shared, layout.shared].sum(axis=-3)
    products = _multiply_local(layout, gradients, meat)
    cross = gradients.shared @ total / 2 + gradients.sum_entries(products[..., layout.shared])
    covariance = cross @ gradients.shared.mT
    covariance += covariance.mT.copy()
    shape = (layout.local_count, layout.level_count, layout.local_count)
    left, right = (
        values.reshape(len(values), *shape).swapaxes(1, 2)
        for values in (products[..., layout.local], gradients.local)
    )
    indices = layout.indices[:, layout.local]
    covariance[:, indices[:, :, None], indices[:, None]] += left @ right.mT
    return covariance


def _multiply_local(layout: LevelLayout, gradients: LevelGradients, meat: np.ndarray) -> np.ndarray:
    return np.einsum(
        "...ej,...ejm->...em", gradients.local, meat[..., gradients.levels, layout.local, :]
    )


def eliminate_curvature(
    layout: LevelLayout, hessians: Float[np.ndarray, "datasets levels m m"]
) -> tuple[np.ndarray, np.ndarray]:
    """Factor the inverse of the sum of `hessians` as ``E @ D @ E.T``; return the blocks of E and D.

    D is block diagonal. A direction without curvature keeps that of least squares, which is 1.
    """

    def invert_blocks(matrices: np.ndarray) -> np.ndarray:
        return map_eigenvalues(lambda values: 1 / np.where(values > 1e-12, values, 1), matrices)

    shared = layout.shared
    local = layout.local
    diagonal = np.zeros(hessians.shape)
    diagonal[..., local, local] = invert_blocks(hessians[..., local, local])
    elimination = np.zeros(hessians.shape) + np.eye(hessians.shape[-1])
    elimination[..., local, shared] = -diagonal[..., local, local] @ hessians[..., local, shared]
    complement = (hessians[..., shared, :] @ elimination[..., shared]).sum(axis=1, keepdims=True)
    diagonal[..., shared, shared] = invert_blocks(complement)
    return elimination, diagonal
