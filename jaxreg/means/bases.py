"""Well-conditioned columns for models that are linear in their parameters.

A fit is computed for the coefficients θ of these columns, and reported as β = matrix · θ
in the user's terms. Columns and matrix can both be made in double-double precision.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Protocol, cast

import jax
import numpy as np
from jaxtyping import Float

from jaxreg.numerics.double_double import DoubleDouble, concatenate
from jaxreg.numerics.stacks import compute_weighted_mean


class Basis(Protocol):
    """A pytree of stacks. With an intercept, its first column is all ones."""

    refinable: ClassVar[bool]
    """Whether columns and matrix can be made in double-double."""

    @property
    def center(self) -> Float[np.ndarray, "datasets d 1"]:
        """A value of x at which every column is moderate."""

    @property
    def intercept(self) -> bool:
        """Whether the first parameter is an intercept."""

    def columns[Number: (np.ndarray, DoubleDouble)](self, x: Number) -> Number:
        """Map points ``(datasets, d, n)`` to columns ``(datasets, p, n)``."""

    def matrix(self, precise: bool = False) -> Any:
        """Return the map ``(datasets, p, p)`` from θ to the user's parameters."""

    def removed(self) -> Float[np.ndarray, "datasets p"]:
        """Return the typical magnitude that centering subtracts from each column's entries."""

    def penalty(self, x: np.ndarray, weights: np.ndarray | None, ridge: float) -> np.ndarray | None:
        """Return the matrix ``(datasets, k, p)`` whose product with θ is penalised, if any."""


def _build_standardized_penalty(
    terms: np.ndarray, coefficients: np.ndarray, weights: np.ndarray | None, ridge: float
) -> np.ndarray:
    """Penalise each term's coefficient times its sd, given the map from θ to coefficients."""
    weights = None if weights is None else weights[:, None]
    variances = compute_weighted_mean((terms - compute_weighted_mean(terms, weights)) ** 2, weights)
    return np.sqrt(ridge * variances) * coefficients


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class CenteredBasis:
    """A column of ones and the centered predictors or, with no intercept, the raw predictors."""

    refinable: ClassVar[bool] = True
    center: np.ndarray
    intercept: bool = field(metadata={"static": True})

    def columns[Number: (np.ndarray, DoubleDouble)](self, x: Number) -> Number:
        if isinstance(x, np.ndarray):
            # Written in place, since copies of a large design take longer than its fit.
            _, d, n = x.shape
            first = int(self.intercept)
            columns = np.empty((max(len(x), len(self.center)), first + d, n))
            columns[:, :first] = 1
            np.subtract(x, self.center, out=columns[:, first:])
            return cast("Number", columns)
        centered = x - self.center
        ones = np.ones((centered.shape[0], int(self.intercept), centered.shape[2]))
        return concatenate([ones, centered], axis=1)

    def matrix(self, precise: bool = False) -> np.ndarray:
        n_datasets, d, _ = self.center.shape
        matrix = np.tile(np.eye(d + int(self.intercept)), (n_datasets, 1, 1))
        if self.intercept:
            matrix[:, 0, 1:] = -self.center[..., 0]
        return matrix

    def removed(self) -> np.ndarray:
        zero = np.zeros((len(self.center), int(self.intercept)))
        return np.concatenate([zero, np.abs(self.center[..., 0])], axis=1)

    def penalty(self, x: np.ndarray, weights: np.ndarray | None, ridge: float) -> np.ndarray | None:
        if not ridge:
            return None
        return _build_standardized_penalty(
            x, self.matrix()[:, int(self.intercept) :], weights, ridge
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ChebyshevBasis:
    """Chebyshev polynomials of ``(x - center) * scale``, times x if there is no intercept."""

    refinable: ClassVar[bool] = True
    center: np.ndarray
    scale: np.ndarray
    size: int = field(metadata={"static": True})
    intercept: bool = field(metadata={"static": True})

    def columns[Number: (np.ndarray, DoubleDouble)](self, x: Number) -> Number:
        t = (x - self.center) * self.scale
        ones = np.ones(t.shape)
        return self._run_recurrence(
            ones if self.intercept else x * ones, lambda column: t * column, 1
        )

    def matrix(self, precise: bool = False) -> Any:
        def multiply_by_t(powers: Any) -> Any:
            shifted = concatenate([powers[:, :1] * 0.0, powers[:, :-1]], axis=1)
            return (shifted - powers * self.center) * self.scale

        one = np.tile(np.eye(self.size, 1), (len(self.center), 1, 1))
        return self._run_recurrence(DoubleDouble(one) if precise else one, multiply_by_t, 2)

    def removed(self) -> np.ndarray:
        center = np.abs(self.center[..., 0])
        magnitude = 1 if self.intercept else center
        return center * self.scale[..., 0] * np.arange(self.size) * magnitude

    def penalty(self, x: np.ndarray, weights: np.ndarray | None, ridge: float) -> np.ndarray | None:
        if not ridge:
            return None
        # Powers of x less its mean, so that the fitted curve does not depend on the origin.
        mean = compute_weighted_mean(x[:, 0], weights)[:, None]
        origin = mean if self.intercept else np.zeros_like(mean)
        matrix = replace(self, center=self.center - origin).matrix()[:, int(self.intercept) :]
        powers = (x - origin) ** np.arange(1, matrix.shape[1] + 1)[:, None]
        return _build_standardized_penalty(powers, matrix, weights, ridge)

    def _run_recurrence(self, first: Any, multiply_by_t: Callable[[Any], Any], axis: int) -> Any:
        terms = [first, multiply_by_t(first)]
        while len(terms) < self.size:
            terms.append(multiply_by_t(terms[-1]) * 2.0 - terms[-2])
        return concatenate(terms[: self.size], axis)
