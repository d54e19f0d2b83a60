"""The inputs and outputs of a search.

On the host every array is a stack, with a first axis of data sets. A kernel sees one data set.
"""

from enum import Enum, auto
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jaxreg.data.observations import Observations
from jaxreg.engine.padding import pad_rows
from jaxreg.error_structures.base import ErrorStructure
from jaxreg.families.base import Family
from jaxreg.noise.design import NoiseDesign
from jaxreg.numerics.levenberg import LMState


class ReplicateKind(Enum):
    """What the values of a replicate are."""

    INITIAL_PARAMS = auto()
    """Starting values, for a fit to the data as they are."""
    WEIGHTS = auto()
    """A weight for each row or group."""
    NOISE = auto()
    """Multipliers of `IterativeProblem.noise_scale`."""
    OMITTED_ROWS = auto()
    """The indices of correlated rows to leave out, padded with -1."""


class IterativeProblem(NamedTuple):
    """What the fits of one data set share. Fields that are None cost nothing."""

    x: Float[Any, "d n"]
    y: Float[Any, " n"]
    sqrt_weights: Float[Any, " n"]
    """The square roots of the weights; or, for counts, of the trials or exposure."""
    errors: ErrorStructure
    """In its solver form."""
    start: Float[Any, " p"]
    lower: Float[Any, " p"]
    upper: Float[Any, " p"]
    scale: Float[Any, ""]
    """A robust family's scale, or a start for it, if above 0. For a quantile, the bandwidth."""
    nuisance: Float[Any, " k"] | None = None
    """Starting values of the family's nuisance parameters, or of those of `noise`."""
    noise: NoiseDesign | None = None
    fitted_df: Float[Any, ""] | None = None
    """With `nuisance`, the rows less the residual degrees of freedom."""
    fixed: Any = None
    """Whatever else the mean function needs."""
    ridge: Float[Any, "k p"] | None = None
    groups: Int[Any, " n"] | None = None
    noise_scale: Float[Any, " n"] | None = None
    """The weighted noise that a multiplier of 1 adds to `y`."""
    step_to_state: Float[Any, "p p"] | None = None
    """The change in the searched parameters for a step δ in the full fit's coordinates."""
    family_constants: Float[Any, " c"] | None = None
    """The values for `Family.bind_constants`."""
    noise_sd_loadings: Float[Any, " units"] | None = None
    """Their dot product with a replicate is returned as `SolverResult.noise_sd_statistic`."""

    @property
    def value_count(self) -> int:
        """The size of one data set of a stack."""
        return sum(leaf[0].size for leaf in jax.tree.leaves(self))

    def pad_rows(self) -> "IterativeProblem":
        """Add rows of weight 0, at an x where the model is defined."""
        return self._replace(
            x=pad_rows(self.x, None),
            y=pad_rows(self.y),
            sqrt_weights=pad_rows(self.sqrt_weights),
            errors=self.errors.pad_rows(),
            noise=None if self.noise is None else self.noise.pad_rows(),
            groups=pad_rows(self.groups),
            noise_scale=pad_rows(self.noise_scale),
        )

    def with_groups(self, groups: np.ndarray | None) -> "IterativeProblem":
        """Return the problem whose replicates have a value for each of these `groups`."""
        return self._replace(groups=None if groups is None else groups[None].astype(np.int32))


class SolverResult(NamedTuple):
    """Where a search ended, even if it failed."""

    params: Float[Any, " p"]
    loss: Float[Any, ""]
    scale: Float[Any, ""]
    nuisance: Float[Any, " k"]
    status: Int[Any, ""]
    divergence: Float[Any, " p"]
    """After `Status.RAN_AWAY`: for a linear predictor, the direction; for a curve, ±inf for the
    parameters that diverged, NaN for those that are undetermined, and the others' values."""
    noise_sd_statistic: Float[Any, ""]

    def overwrite_members(
        self, indices: np.ndarray, other: "SolverResult", source: np.ndarray | slice = slice(None)
    ) -> None:
        """Replace the entries of this stack at `indices` by those of `other` at `source`."""
        for output, values in zip(self, other, strict=True):
            output[indices] = values[source]


class SearchResult(NamedTuple):
    """The final state of a search, with the nuisance parameters that were estimated along it."""

    state: LMState
    scale: Float[Array, ""]
    nuisance: Float[Array, " k"] | None


CONVERGENCE_TOLERANCE = 1e-6
"""A search succeeds if the remaining step is this small beside the norm of the noise."""


def fill_unused_rows(x: Float[np.ndarray, "datasets d n"], is_used: np.ndarray) -> np.ndarray:
    """Replace each unused row of `x` by the first used one, at which the model is defined."""
    x = np.broadcast_to(x, (max(len(x), len(is_used)), *x.shape[1:]))
    first_used = np.take_along_axis(x, is_used.argmax(-1)[:, None, None], -1)
    return np.where(is_used[:, None], x, first_used)


def build_iterative_problem(
    data: Observations, family: Family, start: np.ndarray
) -> IterativeProblem:
    """Return the problem of a fit with no bounds. Counts are divided by their sizes."""
    is_used = data.used
    x = data.x.values
    y = data.y
    weights = np.where(is_used, 1.0 if data.weights is None else data.weights, 0)
    if not is_used.all():
        y = np.where(is_used, y, 0)
        x = fill_unused_rows(x, is_used)
    if family.size_name is not None:
        y = y / data.row_sizes
        weights = np.where(is_used, data.row_sizes, 0)
    sqrt_weights = np.sqrt(weights)
    scale = data.unit_sigma
    if scale is None:
        scale = family.estimate_residual_scale(y, sqrt_weights)
    upper = np.full((1, start.shape[-1]), np.inf)
    errors = data.errors.to_solver_form(scale)
    problem = IterativeProblem(x, y, sqrt_weights, errors, start, -upper, upper, scale)
    if not family.nuisance_names:
        return problem
    # From a dispersion of 0, one large count of high leverage can hide the variance of the others.
    nuisance = np.ones((1, len(family.nuisance_names)))
    return problem._replace(nuisance=nuisance, fitted_df=np.zeros(1))
