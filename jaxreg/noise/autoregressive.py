"""Autoregressive errors."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from jaxreg.data.settings import check_count
from jaxreg.noise.base import NoiseModel
from jaxreg.numerics.autoregression import compute_coefficients, compute_partials
from jaxreg.numerics.stacks import get_namespace

MAX_ORDER = 24


@dataclass(frozen=True, repr=False)
class AR(NoiseModel):
    """Stationary autoregressive errors in row order, within any `groups` and levels of `by`.

    The coefficients are named ``"ar1"``, ``"ar2"`` and so on. ``noise_sd`` is the sd of the errors
    themselves, and not that of their innovations. A row that is dropped as missing, has a weight
    of 0 or is held out still counts as one time step.

    Parameters
    ----------
    order
        The number of lags, up to 24.
    """

    order: int = 1

    # The coordinates are the inverse tanh of the partial autocorrelations.
    coordinate_bounds: ClassVar[tuple[float, float]] = (-10, 10)

    def __post_init__(self) -> None:
        object.__setattr__(self, "order", check_count("order", self.order, 1, MAX_ORDER))

    def __repr__(self) -> str:
        return f"AR({self.order})"

    def list_names(self, term_names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(f"ar{lag}" for lag in range(1, self.order + 1))

    def get_bounds(self, count: int) -> np.ndarray:
        return np.array([[-1.0, 1.0]]) * [[math.comb(count, lag + 1)] for lag in range(count)]

    def to_values(self, coordinates: Any, constant: Any) -> Any:
        return compute_coefficients(get_namespace(coordinates).tanh(coordinates))

    def to_coordinates(self, values: Any, constant: Any) -> Any:
        return get_namespace(values).arctanh(compute_partials(values))
