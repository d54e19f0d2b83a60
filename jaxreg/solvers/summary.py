"""What a fit reports at once. A large stack computes its row-wise arrays only on demand."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxreg.data.observations import Observations
from jaxreg.numerics.gram import compute_gram
from jaxreg.numerics.row_sums import materialize
from jaxreg.numerics.small_systems import combine_rows, invert_cholesky_factor, sum_column_squares
from jaxreg.numerics.stacks import get_namespace, select_datasets, sum_squares
from jaxreg.solvers.least_squares import LeastSquaresSolution
from jaxreg.solvers.sandwich import FULL_LEVERAGE
from jaxreg.solvers.screening import MAX_TESTED_ROWS, ResidualRows, ResidualScreen, screen_residuals

type Datasets = slice | np.ndarray

MIN_DEFERRED_DATASETS = 1000
"""A shorter stack is usually resampled next, which needs its rows."""
# Normal equations lose this factor of their precision. Beyond it a fit is factorised by QR.
_MAX_VARIANCE_INFLATION = 1e5


class Deferred[Value]:
    """A stack that is computed on first use. It pickles if `compute` does."""

    def __init__(self, compute: Callable[[Datasets], Value]) -> None:
        """`compute` returns the value for the data sets that it is given."""
        self._compute = compute
        self._retained: tuple[np.ndarray, Value] | None = None

    @classmethod
    def from_value(cls, value: Value) -> "Deferred[Value]":
        """Wrap a value that is already known."""
        deferred = cls(partial(_select_value, value))
        deferred.value = value
        return deferred

    @cached_property
    def value(self) -> Value:
        """The value for every data set."""
        return self._compute(slice(None))

    def compute_subset(self, datasets: Datasets) -> Value:
        """Return the value for only these `datasets`, without computing the others'."""
        if isinstance(datasets, slice) and datasets == slice(None):
            return self.value
        if "value" in vars(self):
            return _select_value(self.value, datasets)
        if isinstance(datasets, slice):
            return self._compute(datasets)
        # A diagnosis and then a covariance ask for the same data sets.
        if (retained := self._retained) is not None:
            indices, value = retained
            if np.array_equal(indices, datasets):
                return value
            positions = np.searchsorted(indices, datasets) % len(indices)
            if (indices[positions] == datasets).all():
                return _select_value(value, positions)
        value = self._compute(datasets)
        if retained is None and len(datasets):
            self._retained = datasets, value
        return value

    def select_datasets(self, datasets: np.ndarray) -> "Deferred[Value]":
        """Defer `compute_subset`."""
        return Deferred(partial(_compute_nested_subset, self, datasets))


def _select_value[Value](value: Value, datasets: Datasets) -> Value:
    return jax.tree.map(
        lambda leaf: select_datasets(leaf, datasets) if np.ndim(leaf) else leaf, value
    )


def _compute_nested_subset[Value](
    deferred: Deferred[Value], outer: np.ndarray, inner: Datasets
) -> Value:
    return deferred.compute_subset(outer[inner])


class FitSummary(NamedTuple):
    """Stacks with no axis of rows. A fit that failed has NaN `params`."""

    params: Float[Any, "datasets p"]
    status: Int[Any, " datasets"]
    rss: Float[Any, " datasets"]
    """The sum of squares of the working residuals."""
    known_sd: Float[Any, " datasets"] | None
    """Their sd, if the family or `sigma` gives it."""
    unit_covariance: Float[Any, "datasets p p"] | None = None
    """The classical covariance of `params` at an sd of 1, if the solution is deferred."""
    screen: ResidualScreen | None = None
    """The statistics of the residuals, if the kernel of a deferred solution computed them."""
    hc3_covariance: Float[Any, "datasets p p"] | None = None
    """With `screen`, the HC3 covariance of `params`."""

    @classmethod
    def from_solution(
        cls, solution: LeastSquaresSolution, status: np.ndarray, known_sd: np.ndarray | None
    ) -> Self:
        """Summarise a `solution` that has been computed in full."""
        return cls(solution.params, status, sum_squares(solution.residuals), known_sd)

    def overwrite_datasets(
        self, datasets: np.ndarray, other: "FitSummary", solution: LeastSquaresSolution
    ) -> None:
        """Replace the entries of `datasets` by `other`, which summarises their full `solution`.

        Their `screen` and `hc3_covariance` become NaN, which says to compute those again.
        """
        other = other._replace(unit_covariance=solution.to_params @ solution.to_params.mT)
        for output, values in zip(self, other, strict=True):
            for leaf in jax.tree.leaves(output):
                leaf[datasets] = np.nan if values is None else values


def needs_screen(data: Observations) -> bool:
    """Return whether the fit of a large stack should call `screen_fit`."""
    is_diagnosed = data.covariance == "auto" and data.groups is None and data.unit_sigma is None
    return is_diagnosed and data.y.shape[1] <= MAX_TESTED_ROWS


def compute_whitener(gram: Float[Any, "... p p"]) -> tuple[Float[Any, "... p p"], Any]:
    """Return W with ``W @ gram @ W.T`` equal to the identity, and whether it is accurate."""
    whitener = invert_cholesky_factor(gram)
    inflation = sum_column_squares(whitener) * gram.diagonal(axis1=-2, axis2=-1)
    return whitener, (inflation < _MAX_VARIANCE_INFLATION).all(axis=-1)


def screen_fit(
    q: Float[Any, "... p n"],
    residuals: Float[Any, "... n"],
    is_used: Bool[Any, "... n"],
    x: Float[Any, "... d n"],
    predictor: Float[Any, "... n"],
    has_gaps: bool,
) -> tuple[ResidualScreen, Float[Any, "... p p"]]:
    """Return a fit's `screen`, and the HC3 covariance of the coefficients of the orthonormal `q`.

    That is NaN if a row has leverage 1, whose variance only the full solution gives.
    """
    xp = get_namespace(q)
    leverage = materialize(xp.minimum(sum_column_squares(q), 1))
    if has_gaps:
        x = xp.where(is_used[..., None, :], x, 0)
        predictor = xp.where(is_used, predictor, 0)
    rows = ResidualRows(q, leverage, residuals, is_used, x, predictor)
    deleted_residuals = residuals / xp.where(leverage < FULL_LEVERAGE, 1 - leverage, xp.nan)
    scores = q * deleted_residuals[..., None, :]
    return screen_residuals(rows, has_gaps), compute_gram(scores)


def transform_covariance(matrix: Float[Any, "... k p"], covariance: Float[Any, "... p p"]) -> Any:
    """Return ``matrix @ covariance @ matrix.T``."""
    return combine_rows(matrix, combine_rows(matrix, covariance).mT)
