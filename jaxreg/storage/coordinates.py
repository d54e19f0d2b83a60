"""Conversion of saved parameters to the internal coordinates of a fit.

Files hold parameters in the user's units, which are stable across versions. Rounding them loses
the curve of a high-degree polynomial, so for such a fit the coordinates are saved too. Saved
coordinates are used only if they reproduce the saved parameters.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxreg.numerics.stacks import compute_norm, divide

Values = Float[np.ndarray, "datasets p draws"]
Coordinates = Float[np.ndarray, "datasets k draws"]


class CoordinateMap(NamedTuple):
    """The affine map ``params = base + matrix @ coordinates``. It is NaN for a failed fit."""

    base: Float[np.ndarray, "datasets p"]
    matrix: Float[np.ndarray, "datasets p k"]

    def select_for_saving(self, coordinates: Coordinates) -> Coordinates | None:
        """Return `coordinates` if they cannot be recovered from the parameters, otherwise None."""
        with np.errstate(all="ignore"):
            actual = self._solve_coordinates(self._compute_params(coordinates))
        return None if _is_close(actual, coordinates, 1e-10, 0) else coordinates

    def recover_coordinates(self, values: Values, saved: Coordinates | None) -> Coordinates:
        """Return the coordinates of the parameters `values`: `saved`, if it reproduces them."""
        with np.errstate(all="ignore"):
            has_matching_shape = saved is not None and saved.shape[1] == self.matrix.shape[-1]
            if (
                saved is not None
                and has_matching_shape
                and _is_close(self._compute_params(saved), values, 1e-6, 1e-12)
            ):
                return saved
            return self._solve_coordinates(values)

    def _compute_params(self, coordinates: Coordinates) -> Values:
        return self.base[..., None] + self.matrix @ coordinates

    def _solve_coordinates(self, values: Values) -> Coordinates:
        p, k = self.matrix.shape[1:]
        if p == k and not self.base.any() and (self.matrix == np.eye(p)[None]).all():
            return values
        # Normalize the rows, so that the parameters' units do not affect the rank. The weights of
        # a radial basis (p > k) share their units, so there the columns are normalized instead.
        norms = (
            compute_norm(self.matrix.mT)[:, None] if p > k else compute_norm(self.matrix)[..., None]
        )
        norms = np.where(norms > 0, norms, 1)
        inverse = np.linalg.pinv(np.nan_to_num(divide(self.matrix, norms)))
        offsets = values - self.base[..., None]
        return inverse @ offsets / norms.mT if p > k else inverse @ (offsets / norms)


def _is_close(
    actual: np.ndarray, expected: np.ndarray, range_tolerance: float, relative_tolerance: float
) -> bool:
    """Return whether `actual` is within tolerances relative to the range and size of `expected`."""
    with np.errstate(invalid="ignore"):
        value_range = (np.fmax.reduce(expected, axis=-1) - np.fmin.reduce(expected, axis=-1))[
            ..., None
        ]
        return not (
            np.abs(actual - expected)
            > range_tolerance * value_range + relative_tolerance * np.abs(expected)
        ).any()
