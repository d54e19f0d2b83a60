"""A kernel as a linear stochastic system, whose state has the identity as its prior covariance.

For a ≤ b, ``k(a, b) = h(b)ᵀ A(b - a) h(a)``. The *transition* A is a sum of constant matrices,
with *coefficients* that depend on the gap. A kernel is expanded into a sum of products. Each has a
diagonal block of A, which is the Kronecker product of its factors' transitions, and one nonzero
entry of h, its *loading*. The functions here run in NumPy or in a compiled function.
"""

import itertools
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, Self

import numpy as np
from jax import Array
from jaxtyping import Float

from jaxreg.models.gp import standard
from jaxreg.models.gp.layout import CovarianceFunction, LeafCovariance, expand_products
from jaxreg.models.gp.oscillator import compute_oscillation
from jaxreg.numerics.stacks import get_namespace

MAX_STATE_SIZE = 27


class _MarkovForm(ABC):
    """The state-space form of a base kernel. `values` are its hyperparameters, in order."""

    @abstractmethod
    def make_matrices(self) -> list[np.ndarray]:
        """Return the constant matrices of the transition."""

    @abstractmethod
    def compute_coefficients(self, gaps: Any, *values: Any) -> list[Any]:
        """Return the coefficient of each matrix at `gaps`."""

    def compute_loading(self, x: Any, *values: Any) -> Any:
        """Return the loading at `x`, or a value that broadcasts to it."""
        return values[-1]


@dataclass(frozen=True)
class _MaternForm(_MarkovForm):
    """The state is the curve and its derivatives, whitened."""

    size: int

    def make_matrices(self) -> list[np.ndarray]:
        drift = np.eye(self.size, k=1)
        drift[-1] = [-math.comb(self.size, k) for k in range(self.size)]
        stationary = np.eye(self.size)
        if self.size == 3:
            stationary = np.array([[3, 0, -1], [0, 1, 0], [-1, 0, 3]]) / 3
        factor = np.linalg.cholesky(stationary)
        # The drift's only eigenvalue is -1, so the series of its exponential ends.
        nilpotent = drift + np.eye(self.size)
        return [
            np.linalg.solve(factor, np.linalg.matrix_power(nilpotent, k) @ factor)
            / math.factorial(k)
            for k in range(self.size)
        ]

    def compute_coefficients(self, gaps: Any, *values: Any) -> list[Any]:
        distance = gaps * ((2 * self.size - 1) ** 0.5 / values[0])
        decay = get_namespace(gaps).exp(-distance)
        return [decay, *(decay * distance**k for k in range(1, self.size))]


@dataclass(frozen=True)
class _OscillatorForm(_MarkovForm):
    """The state is the position, and the velocity over the natural frequency."""

    def make_matrices(self) -> list[np.ndarray]:
        return [np.eye(2), np.array([[0.0, 1], [-1, 0]]), np.diag([1.0, -1])]

    def compute_coefficients(self, gaps: Any, *values: Any) -> list[Any]:
        return list(compute_oscillation(gaps, values[0], values[1]))


@dataclass(frozen=True)
class _ConstantForm(_MarkovForm):
    def make_matrices(self) -> list[np.ndarray]:
        return [np.eye(1)]

    def compute_coefficients(self, gaps: Any, *values: Any) -> list[Any]:
        return [get_namespace(gaps).ones_like(gaps)]


@dataclass(frozen=True)
class _LinearForm(_ConstantForm):
    def compute_loading(self, x: Any, *values: Any) -> Any:
        slope, center = values
        return slope * (x - center)


def _find_form(leaf: LeafCovariance) -> _MarkovForm | None:
    """Return the form of the function of `leaf`, which a subclass of a kernel may have replaced."""
    forms = (
        (standard.evaluate_matern_12, _MaternForm(1)),
        (standard.evaluate_matern_32, _MaternForm(2)),
        (standard.evaluate_matern_52, _MaternForm(3)),
        (standard.evaluate_oscillator, _OscillatorForm()),
        (standard.evaluate_constant, _ConstantForm()),
        (standard.evaluate_linear, _LinearForm()),
    )
    return next((form for function, form in forms if function is leaf.function), None)


def _get_form(leaf: LeafCovariance) -> _MarkovForm:
    form = _find_form(leaf)
    assert form is not None
    return form


def _get_values(leaf: LeafCovariance, theta: Any) -> list[Any]:
    return [theta[start] for start, _ in leaf.theta_ranges]


@dataclass(frozen=True)
class StateSpaceModel:
    """A sum of `products` of Markov kernels, which read one `column` of x."""

    products: tuple[tuple[LeafCovariance, ...], ...]
    column: int

    @classmethod
    def find_model(cls, covariance: CovarianceFunction) -> Self | None:
        """Return the model of `covariance`, or None if it has none within `MAX_STATE_SIZE`."""
        products = tuple(itertools.islice(expand_products(covariance), MAX_STATE_SIZE + 1))
        leaves = list(itertools.chain(*products))
        columns = {
            column
            for leaf in leaves
            if leaf.function is not standard.evaluate_constant
            for column in leaf.columns
        }
        if len(columns) > 1 or any(_find_form(leaf) is None for leaf in leaves):
            return None
        model = cls(products, min(columns, default=0))
        return model if model.state_size <= MAX_STATE_SIZE else None

    @classmethod
    def from_covariance(cls, covariance: CovarianceFunction) -> Self:
        """Return the model of a `covariance` that is known to have one."""
        model = cls.find_model(covariance)
        assert model is not None
        return model

    @cached_property
    def block_sizes(self) -> list[int]:
        """The size of each product's part of the state."""
        return [
            math.prod(len(_get_form(leaf).make_matrices()[0]) for leaf in product)
            for product in self.products
        ]

    @cached_property
    def state_size(self) -> int:
        """The length of the state."""
        return sum(self.block_sizes)

    @cached_property
    def loading_indices(self) -> list[int]:
        """The index in the state of each product's loading."""
        return [0, *itertools.accumulate(self.block_sizes[:-1])]

    @cached_property
    def matrices(self) -> Float[np.ndarray, "coefficients state state"]:
        """The constant matrices of the transition."""
        size = self.state_size
        matrices = []
        for product, start in zip(self.products, self.loading_indices, strict=True):
            for factors in itertools.product(
                *(_get_form(leaf).make_matrices() for leaf in product)
            ):
                block = reduce(np.kron, factors)
                matrices.append(np.pad(block, (start, size - start - len(block))))
        return np.array(matrices)

    def compute_coefficients[A: (np.ndarray, Array)](self, theta: A | list[A], gaps: A) -> list[A]:
        """Return the coefficient of each matrix. Each ``theta[i]`` broadcasts with `gaps`."""
        by_leaf = {
            leaf: _get_form(leaf).compute_coefficients(gaps, *_get_values(leaf, theta))
            for leaf in dict.fromkeys(itertools.chain(*self.products))
        }
        return [
            math.prod(factors[1:], start=factors[0])
            for product in self.products
            for factors in itertools.product(*(by_leaf[leaf] for leaf in product))
        ]

    def compute_loadings[A: (np.ndarray, Array)](self, theta: A | list[A], x: A) -> list[A]:
        """Return the loading of each product at `x`, the values of the model's column."""
        ones = get_namespace(x).ones_like(x)
        return [
            math.prod(
                (_get_form(leaf).compute_loading(x, *_get_values(leaf, theta)) for leaf in product),
                start=ones,
            )
            for product in self.products
        ]

    def compute_variances(self, theta: Array, a: Array, b: Array) -> Array:
        """Return the covariance of the points `a` with `b`, which must be the same points."""
        first, *others = (loading**2 for loading in self.compute_loadings(theta, a[self.column]))
        return sum(others, first)

    def make_transitions(
        self, theta: np.ndarray, gaps: np.ndarray
    ) -> Float[np.ndarray, "*gaps state state"]:
        """Return A at each of `gaps`."""
        coefficients = np.broadcast_arrays(*self.compute_coefficients(theta, gaps))
        return np.tensordot(np.array(coefficients), self.matrices, (0, 0))

    def make_observations(
        self, theta: np.ndarray, x: np.ndarray, term: CovarianceFunction | None = None
    ) -> Float[np.ndarray, "*x state"]:
        """Return h at each of `x`, for the whole kernel or for only one additive `term`."""
        included = self.products if term is None else list(expand_products(term))
        loadings = np.array(np.broadcast_arrays(*self.compute_loadings(theta, x)))
        selection = np.eye(self.state_size)[self.loading_indices]
        selection[[product not in included for product in self.products]] = 0
        return np.tensordot(loadings, selection, (0, 0))
