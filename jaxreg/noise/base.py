"""The protocols of estimated noise models.

A model has *values*, which users see, and *coordinates*, in which searches and errors are computed.
Both lie along the last axis. Methods that take them run in NumPy and in JAX.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
from jaxtyping import Float

from jaxreg.data.observations import Observations

if TYPE_CHECKING:
    from jaxreg.data.term_columns import TermColumns


class VarianceInputs(NamedTuple):
    """What the sd of some rows may depend on. Leading axes broadcast with the coordinates'."""

    mean: Float[Any, "... n"]
    weights: Float[Any, "... n"]
    """The inverse variances that the user gave, relative to a row of weight 1."""
    terms: Float[Any, "... k n"] | None
    constant: Float[Any, "... 1"]
    """The result of `VarianceModel.get_constant`."""


@dataclass(frozen=True)
class NoiseModel(ABC):
    """An immutable, hashable description of one aspect of the noise."""

    coordinate_bounds: ClassVar[tuple[float, float]] = (-np.inf, np.inf)

    @abstractmethod
    def list_names(self, term_names: tuple[str, ...]) -> tuple[str, ...]:
        """Name its values."""

    def get_bounds(self, count: int) -> Float[np.ndarray, "count 2"]:
        """Return the range of each of its `count` values."""
        return np.tile([-np.inf, np.inf], (count, 1))

    def to_values(self, coordinates: Any, constant: Any) -> Any:
        """Map `coordinates` to values, given `VarianceInputs.constant`."""
        return coordinates

    def to_coordinates(self, values: Any, constant: Any) -> Any:
        """Invert `to_values`."""
        return values


class VarianceModel(NoiseModel):
    """Says by what factor each row's sd differs from the one that its weight gives it."""

    depends_on_mean: ClassVar[bool] = False
    adds_to_sigma: ClassVar[bool] = False
    """Whether it needs known error bars. Any other model replaces them."""
    failure_hint: ClassVar[str] = ""
    """The usual reason why its likelihood has no maximum. It is empty if there always is one."""

    @abstractmethod
    def compute_log_factors(self, coordinates: Any, inputs: VarianceInputs) -> Any:
        """Return the logarithm of each row's factor."""

    def check_data(self, data: Observations) -> None:
        """Raise `ValueError` if it has no meaning for `data`."""
        if data.unit_sigma is not None:
            raise ValueError(
                f"`sigma` states the noise sd, which {self!r} would estimate. For relative errors, "
                "pass `weights=1/sigma**2`; for noise beyond `sigma`, use `noise.Extra()`."
            )

    def get_constant(self, data: Observations) -> Float[np.ndarray, " datasets"]:
        """Return the number that its formula needs, which kernels take as an argument."""
        return np.ones(1)

    def to_kernel_form(self) -> Self:
        """Return the model without the settings that `VarianceInputs` carry."""
        return self

    def find_incomplete_rows(self, data: Observations) -> np.ndarray | None:
        """Flag the rows of the user's table that lack a column of its terms, if it has any."""
        return None

    def read_terms(self, data: Observations) -> "TermColumns | None":
        """Evaluate its terms, if it has any."""
        return None

    def compute_prior_root(
        self, terms: np.ndarray | None, used: np.ndarray, response_sd: np.ndarray
    ) -> Float[np.ndarray, "datasets k k"] | float:
        """Return an upper triangular map from its values to ones of order 1, with no units."""
        return 1.0

    def propose_start(self, mean_square: np.ndarray, constant: np.ndarray) -> np.ndarray | None:
        """Return values to search from as well as 0, given the unweighted residuals' square."""
        return None


@dataclass(frozen=True)
class ConstantVariance(VarianceModel):
    """The variance that the weights state, for a model that has only `AR`."""

    def list_names(self, term_names: tuple[str, ...]) -> tuple[str, ...]:
        return ()

    def check_data(self, data: Observations) -> None:
        return

    def compute_log_factors(self, coordinates: Any, inputs: VarianceInputs) -> Any:
        return 0 * inputs.weights
