"""QR factorisation of a stack of designs, with a test of their rank.

It runs once for each fit, in NumPy: compiling it would cost more than running it.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxreg.numerics.stacks import compute_diagonal_roots, compute_norm, sum_squares

EPS = float(np.finfo(float).eps)
JACOBIAN_ROUNDOFF_FACTOR = 100
"""Derivatives have about this many times the rounding error of data."""

# Cholesky QR is several times faster than Householder's on tall designs, but leaves Q
# orthonormal only to condition² · eps. A second pass repairs that (Yamamoto et al. 2015).
_ONE_PASS_CONDITION = 4.0
_TWO_PASS_CONDITION = 1e4


class QRFactors(NamedTuple):
    """``columns.T = q.T @ r``. A design that lacks full rank has ``q`` and ``inverse`` of 0."""

    q: Float[np.ndarray, "datasets p n"]
    r: Float[np.ndarray, "datasets p p"]
    inverse: Float[np.ndarray, "datasets p p"]
    condition: Float[np.ndarray, " datasets"]
    """The root mean square of 1/(singular value), with the columns scaled to norm 1."""
    dependent: Bool[np.ndarray, "datasets p"]
    """The columns in the first linear dependence, if there is one."""

    @property
    def full_rank(self) -> Bool[np.ndarray, " datasets"]:
        """Whether each design determines all its coefficients."""
        return ~np.asarray(self.dependent.any(axis=-1))


def factorize_qr(
    columns: Float[np.ndarray, "datasets p n"], centering_norms: Float[np.ndarray, "datasets p"]
) -> QRFactors:
    """Factorise designs that are stored a column to a row, with ``n >= p``.

    `centering_norms` are the norms of what centring subtracted from each column. The data were
    rounded at their size before centring, and a dependence is judged against that roundoff.
    """
    gram = columns @ columns.mT
    column_norms = compute_diagonal_roots(gram)
    roundoff = EPS * (8 * centering_norms + max(columns.shape[-1], 16) * column_norms)
    roundoff = np.where(roundoff > 0, roundoff, 1.0)
    with np.errstate(over="ignore", invalid="ignore"):
        try:
            q, r, inverse = _factorize_by_cholesky(columns, gram, column_norms)
        except np.linalg.LinAlgError:
            q, r, inverse = _factorize_by_householder(columns, roundoff)
        dependent = _find_first_dependence(roundoff[..., None] * inverse)
    if dependent.any():
        failed = np.reshape(dependent.any(axis=-1), (-1, 1, 1))
        q = np.where(failed, 0, q)
        inverse = np.where(failed, 0, inverse)
    return QRFactors(q, r, inverse, _estimate_condition(inverse, column_norms), dependent)


def factorize_jacobian(columns: Float[np.ndarray, "datasets p n"]) -> QRFactors:
    """As `factorize_qr`, with a test of rank that allows for the rounding error of derivatives."""
    return factorize_qr(columns, JACOBIAN_ROUNDOFF_FACTOR * compute_norm(columns))


def compute_qr_r(matrices: np.ndarray) -> np.ndarray:
    """Return R from the QR factorisations of matrices."""
    return np.asarray(np.linalg.qr(matrices, "r"))


def find_row_space(matrices: np.ndarray) -> np.ndarray | None:
    """Return a few orthonormal columns that span each matrix's rows to rounding, if so few do.

    This is the range finder of Halko, Martinsson and Tropp (2011), with fixed probes and a check.
    """
    probe_count = 32
    matrix_norms = np.linalg.norm(matrices, axis=(-2, -1))
    while 3 * probe_count <= min(matrices.shape[-2:]):
        probes = np.random.default_rng(0).standard_normal((matrices.shape[-2], probe_count))
        basis = np.linalg.qr(matrices.mT @ probes)[0]
        residual_norms = np.linalg.norm(matrices - matrices @ basis @ basis.mT, axis=(-2, -1))
        if (residual_norms <= 16 * EPS * matrix_norms).all():
            return basis
        probe_count *= 2
    return None


def map_eigenvalues(
    function: Callable[[np.ndarray], np.ndarray], matrices: np.ndarray
) -> np.ndarray:
    """Apply `function` to the eigenvalues of symmetric `matrices`, in which NaN counts as 0."""
    eigenvalues, eigenvectors = np.linalg.eigh(np.nan_to_num(matrices))
    return (eigenvectors * function(eigenvalues)[..., None, :]) @ eigenvectors.mT


def compute_matrix_root(matrices: np.ndarray) -> np.ndarray:
    """Return the symmetric square roots of `matrices`, whose negative eigenvalues count as 0."""
    return map_eigenvalues(lambda values: np.sqrt(np.maximum(values, 0)), matrices)


def invert_near_identity(matrices: np.ndarray, min_eigenvalue: float) -> np.ndarray:
    """Invert symmetric matrices. One with an eigenvalue up to `min_eigenvalue` gives NaN."""
    return map_eigenvalues(
        lambda values: 1 / np.where(values > min_eigenvalue, values, np.nan), matrices
    )


def _estimate_condition(inverse: np.ndarray, column_norms: np.ndarray) -> np.ndarray:
    return np.sqrt(sum_squares(column_norms[..., None] * inverse).mean(axis=-1))


def _factorize_by_cholesky(
    columns: np.ndarray, gram: np.ndarray, column_norms: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    r = np.linalg.cholesky(gram).mT
    inverse = np.linalg.inv(r)
    max_condition = _estimate_condition(inverse, column_norms).max()
    if not max_condition < _TWO_PASS_CONDITION:
        raise np.linalg.LinAlgError("Too ill-conditioned for Cholesky QR.")
    q = inverse.mT @ columns
    if max_condition < _ONE_PASS_CONDITION:
        return q, r, inverse
    q, second_r, second_inverse = _factorize_by_cholesky(q, q @ q.mT, np.ones_like(column_norms))
    return q, second_r @ r, inverse @ second_inverse


def _factorize_by_householder(
    columns: np.ndarray, roundoff: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    q, r = np.linalg.qr(columns.mT)
    diagonal = np.einsum("...ii->...i", r)
    signs = np.where(diagonal < 0, -1.0, 1.0)[..., None]
    r *= signs
    # A zero pivot would stop the whole stack; one this small still fails the rank test.
    np.maximum(diagonal, roundoff / 16, out=diagonal)
    return q.mT * signs, r, np.linalg.inv(r)


def _find_first_dependence(scaled_inverse: np.ndarray) -> np.ndarray:
    """Find the first column of Q that is made of rounding errors, and what it combines."""
    is_roundoff = ~(sum_squares(scaled_inverse.mT) < 1)
    if not is_roundoff.any():
        return is_roundoff
    first_index = is_roundoff.argmax(axis=-1)[:, None, None]
    coefficients = np.abs(np.take_along_axis(scaled_inverse, first_index, axis=-1)[..., 0])
    is_negligible = coefficients < 1e-6 * coefficients.max(-1, keepdims=True)
    return is_roundoff.any(axis=-1, keepdims=True) & ~is_negligible
