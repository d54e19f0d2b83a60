"""A basis of Gaussian functions, which is often singular by design."""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import numpy as np
from jaxtyping import Bool, Float

from jaxreg.numerics.factor import compute_qr_r
from jaxreg.numerics.stacks import apply_matrices, make_slices


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class GaussianBasis:
    """A column of ones, then the leading singular directions of the centred Gaussian functions."""

    refinable: ClassVar[bool] = False
    centers: Float[np.ndarray, "datasets d m"]
    width: Float[np.ndarray, "1 d 1"]
    means: Float[np.ndarray, "datasets m 1"]
    directions: Float[np.ndarray, "datasets k m"]
    """A data set whose rank is below k has rows of zeros at the end."""

    @property
    def intercept(self) -> bool:
        return True

    @property
    def center(self) -> np.ndarray:
        return self.centers[..., :1]

    @property
    def active(self) -> Bool[np.ndarray, "datasets k"]:
        """Which directions each data set has."""
        return np.asarray(self.directions.any(axis=-1))

    def evaluate_functions(self, x: np.ndarray) -> Float[np.ndarray, "datasets m n"]:
        """Evaluate each Gaussian function at each point."""
        return evaluate_gaussians(self.centers, self.width, x)

    def columns(self, x: Any) -> Any:
        dataset_count = max(len(x), len(self.directions))
        columns = np.ones((dataset_count, self.directions.shape[1] + 1, x.shape[-1]))
        for chunk in make_slices(x.shape[-1], dataset_count * self.centers.shape[-1], 2**20):
            columns[:, 1:, chunk] = self.directions @ (
                self.evaluate_functions(x[..., chunk]) - self.means
            )
        return columns

    def matrix(self, precise: bool = False) -> np.ndarray:
        matrix = np.pad(self.directions.mT, ((0, 0), (1, 0), (1, 0)))
        matrix[:, 0, 0] = 1
        matrix[:, 0, 1:] = -apply_matrices(self.directions, self.means[..., 0])
        return matrix

    def removed(self) -> np.ndarray:
        return np.zeros((1, 1))

    def penalty(self, x: np.ndarray, weights: np.ndarray | None, ridge: float) -> np.ndarray | None:
        if not ridge and self.active.all():
            return None
        # A penalty also holds the coefficient of a column of zeros at 0.
        size = self.directions.shape[1] + 1
        return np.where(self.active, np.sqrt(ridge), 1)[..., None] * np.eye(size)[1:]


def evaluate_gaussians(centers: np.ndarray, width: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Return the value of the Gaussian function at each of `centers`, at each point of `x`."""
    squares: Any = sum(
        ((x[:, None, j] - centers[:, j, :, None]) / width[0, j]) ** 2 for j in range(x.shape[1])
    )
    return np.exp(-0.5 * squares)


def compute_right_singular_vectors(
    matrices: np.ndarray, row_space: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return singular values and right vectors, working in a `row_space` that spans the rows."""
    reduced = matrices if row_space is None else matrices @ row_space
    # The R factor has the same singular directions, and is smaller when rows are many.
    _, values, directions = np.linalg.svd(compute_qr_r(reduced), full_matrices=False)
    return values, directions if row_space is None else directions @ row_space.mT
