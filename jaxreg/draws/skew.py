"""A monotonic transform that makes skewed draws symmetric, so that one bandwidth suits them."""

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float

# A smaller log ratio of the two tails' lengths biases a kernel estimate by a negligible amount.
_MIN_LOG_RATIO = 0.15
# About three standard errors of that log ratio, times the square root of the number of draws.
_LOG_RATIO_NOISE = 7.5


class SkewTransform(NamedTuple):
    """``asinh((x - origin) / width)``, which is a shifted logarithm defined for every x."""

    origin: float
    width: float

    @classmethod
    def estimate(cls, draws: Float[np.ndarray, " draws"]) -> Self | None:
        """Match a shifted log-normal to `draws`; None if they have no skew of that form."""
        low, median, high = np.quantile(draws, [0.1, 0.5, 0.9])
        left = median - low
        right = high - median
        if min(left, right) <= 1e-9 * max(left, right):
            return None
        noise = _LOG_RATIO_NOISE / np.sqrt(len(draws))
        if abs(np.log(right / left)) < max(_MIN_LOG_RATIO, noise):
            return None
        origin = median - left * right / (right - left)
        extreme, inner = np.quantile(draws, [0.005, 0.02] if right > left else [0.995, 0.98])
        width = max(abs(extreme - origin), abs(inner - extreme))
        if width == 0:
            return None
        transform = cls(origin, width)
        # Quartiles that stay asymmetric indicate another cause, such as a second mode.
        below, above = np.diff(transform.apply(np.quantile(draws, [0.25, 0.5, 0.75])))
        if max(below, above) > min(below, above) * np.exp(2 * max(_MIN_LOG_RATIO, noise)):
            return None
        return transform

    def apply(self, values: np.ndarray) -> np.ndarray:
        """Map `values` to the symmetric scale."""
        return np.arcsinh((values - self.origin) / self.width)

    def invert(self, transformed: np.ndarray) -> np.ndarray:
        """Map values on the symmetric scale back."""
        return self.origin + self.width * np.sinh(transformed)

    def compute_derivative(self, values: np.ndarray) -> np.ndarray:
        """Return the derivative of `apply` at `values`."""
        return 1 / np.hypot(values - self.origin, self.width)
