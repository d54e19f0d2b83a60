"""Powers of I - H for a hat matrix H that is known only by its products (Lanczos's method)."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxreg.numerics.stacks import compute_norm
from jaxreg.solvers.absorbed.projection import invert_positive

type Operator = Callable[[Float[np.ndarray, "m n"]], Float[np.ndarray, "m n"]]

# This suffices to show that no part of a vector lies along the eigenvalue 1.
_ABSENCE_TOLERANCE = 1e-3
_MAX_STEPS = 400
_MAX_UNCONVERGED_ERROR = 1e-4
_FULL_LEVERAGE = 1 - 1e-8
# Beyond this many values the basis is generated a second time, and not stored.
_MAX_STORED_VALUES = 2**25


class InflatedValues(NamedTuple):
    """Vectors, split at the eigenvalue 1 of H."""

    inflated: Float[np.ndarray, "m n"]
    """The part below that eigenvalue, times ``(I - H)**-power``."""
    unidentified: Float[np.ndarray, "m n"] | None
    """The part along it, if that was asked for."""


def inflate_values(
    multiply: Operator,
    values: Float[np.ndarray, "m n"],
    power: float,
    tolerance: float,
    returns_unidentified: bool,
) -> InflatedValues:
    """Apply the generalised power of I - H to `values`, where `multiply` applies H.

    `tolerance` is relative to the norm of each vector.
    """
    norms = compute_norm(values)[:, None]
    start = values * invert_positive(norms)
    basis = []
    diagonal = []
    off_diagonal = []
    weights = np.zeros(0)
    error = np.inf
    is_absent = False
    for vector, alpha, beta in islice(_generate_basis(multiply, start), _MAX_STEPS):
        diagonal.append(alpha)
        off_diagonal.append(beta)
        if len(diagonal) * values.size <= _MAX_STORED_VALUES:
            basis.append(vector)
        if len(diagonal) < 20 or len(diagonal) % 10 == 0:
            weights, error = _solve_tridiagonal(
                np.array(diagonal).T, np.array(off_diagonal).T, power
            )
            is_absent = power == 0 and error < _ABSENCE_TOLERANCE and not weights[1].any()
            if is_absent or error < tolerance:
                break
    if not (is_absent or error < max(tolerance, _MAX_UNCONVERGED_ERROR)):
        raise ValueError(
            f"The leverage correction of the groups did not converge in {_MAX_STEPS} iterations, "
            'because too few rows connect the levels of the effects. Use `covariance="cluster"`.'
        )
    vectors = basis
    if len(basis) < len(diagonal):
        vectors = (vector for vector, _, _ in _generate_basis(multiply, start))
    outputs = np.zeros((2 if returns_unidentified else 1, *values.shape))
    for step, vector in zip(range(len(diagonal)), vectors, strict=False):
        outputs += (weights[: len(outputs), :, step, None] * norms) * vector
    return InflatedValues(outputs[0], outputs[1] if returns_unidentified else None)


def _generate_basis(
    multiply: Operator, vector: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield each Lanczos vector, with its diagonal and next entry of the tridiagonal matrix."""
    previous_term: np.ndarray | float = 0.0
    while True:
        image = multiply(vector)
        image -= previous_term
        alpha = np.vecdot(image, vector)
        image -= alpha[:, None] * vector
        beta = compute_norm(image)
        # Below this, the Krylov space is exhausted, and what remains is rounding error.
        beta[beta < 1e-13] = 0
        yield vector, alpha, beta
        previous_term = beta[:, None] * vector
        vector = image * invert_positive(beta)[:, None]


def _solve_tridiagonal(
    diagonal: Float[np.ndarray, "m k"], off_diagonal: Float[np.ndarray, "m k"], power: float
) -> tuple[Float[np.ndarray, "2 m k"], float]:
    """Return the basis's weights for both fields of `InflatedValues`, and their relative error."""
    indices = np.arange(diagonal.shape[1])
    matrices = np.zeros((*diagonal.shape, len(indices)))
    matrices[:, indices, indices] = diagonal
    matrices[:, indices[1:], indices[:-1]] = off_diagonal[:, :-1]
    eigenvalues, eigenvectors = np.linalg.eigh(matrices)
    is_full = eigenvalues > _FULL_LEVERAGE
    gaps = np.where(is_full, np.inf, 1 - eigenvalues)
    factors = np.stack([gaps**-power, is_full, gaps ** (-power - 1)]) * eigenvectors[:, 0]
    weights = (eigenvectors @ factors[..., None])[..., 0]
    # The next vector would get about this weight.
    errors = off_diagonal[:, -1] * np.abs(weights[1:, :, -1]).sum(axis=0)
    return weights[:2], float(errors.max())
