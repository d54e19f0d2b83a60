"""Models of how the noise sd varies between rows."""

__lazy_modules__ = ["jaxreg.data.term_columns"]

import math
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np

from jaxreg.data.observations import Observations
from jaxreg.data.term_columns import TermColumns, find_incomplete_rows, read_term_columns
from jaxreg.noise.base import VarianceInputs, VarianceModel
from jaxreg.numerics.factor import compute_qr_r
from jaxreg.numerics.stacks import divide, get_namespace


@dataclass(frozen=True, repr=False)
class Power(VarianceModel):
    """Noise whose sd is ``noise_sd * abs(mean)**noise_power``.

    The mean enters the variance, so both inform the curve. No row may have a mean of 0.

    Parameters
    ----------
    power
        The exponent, such as 1 for proportional noise. By default it is estimated.

    Examples
    --------
    >>> import jaxreg
    >>> model = jaxreg.Linear(noise=jaxreg.noise.Power())
    >>> fit = jaxreg.fit(model, "income", "food", data=jaxreg.datasets.engel())
    >>> print(round(fit["income"], 3), round(fit["noise_power"], 2))
    0.583 1.31
    """

    power: float | None = None

    depends_on_mean: ClassVar[bool] = True
    failure_hint: ClassVar[str] = (
        "The mean may be nearly constant, or may reach 0 at a row whose `y` is 0. Fix the "
        "exponent, as in `Power(1)`, or use `LogLinear`."
    )

    def __post_init__(self) -> None:
        power = self.power
        if power is None:
            return
        if isinstance(power, bool) or not isinstance(power, Real) or not math.isfinite(power):
            raise ValueError(
                f"`power` must be a finite number, or None to estimate it; got {power!r}."
            )
        object.__setattr__(self, "power", float(power))

    def __repr__(self) -> str:
        return "Power()" if self.power is None else f"Power({self.power:g})"

    def list_names(self, term_names: tuple[str, ...]) -> tuple[str, ...]:
        return ("noise_power",) if self.power is None else ()

    def get_constant(self, data: Observations) -> np.ndarray:
        return np.array([self.power or 0.0])

    def to_kernel_form(self) -> Self:
        return replace(self, power=None if self.power is None else 1.0)

    def compute_log_factors(self, coordinates: Any, inputs: VarianceInputs) -> Any:
        xp = get_namespace(coordinates, inputs.mean)
        power = coordinates if self.power is None else inputs.constant
        return power * xp.log(xp.abs(inputs.mean))


@dataclass(frozen=True, repr=False)
class LogLinear(VarianceModel):
    """Noise whose log sd is linear in some terms.

    The coefficient of a term is named like ``"log_sd[income]"``. The terms are centred, so
    ``noise_sd`` is the geometric mean of the rows' sds.

    Parameters
    ----------
    formula
        Such as ``"~ log(income) + site"``. It reads the columns of ``data=``; without a table, it
        reads the predictors by their names. A formula is evaluated as Python code.
    """

    formula: str

    failure_hint: ClassVar[str] = (
        "A level may have so few rows that the curve can pass through them, which makes its sd 0. "
        "Merge rare levels, or remove a term."
    )

    def __post_init__(self) -> None:
        if not isinstance(self.formula, str):
            raise TypeError(f"`formula` must be a string, such as '~ x'; got {self.formula!r}.")

    def __repr__(self) -> str:
        return f"LogLinear({self.formula!r})"

    def list_names(self, term_names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(f"log_sd[{name}]" for name in term_names)

    def to_kernel_form(self) -> Self:
        return replace(self, formula="")

    def find_incomplete_rows(self, data: Observations) -> np.ndarray:
        return find_incomplete_rows(self.formula, data)

    def read_terms(self, data: Observations) -> "TermColumns":
        return read_term_columns(self.formula, data, repr(self))

    def compute_prior_root(
        self, terms: np.ndarray | None, used: np.ndarray, response_sd: np.ndarray
    ) -> np.ndarray:
        assert terms is not None
        return compute_qr_r(terms.mT) / np.sqrt(np.maximum(used.sum(axis=-1), 1))[:, None, None]

    def compute_log_factors(self, coordinates: Any, inputs: VarianceInputs) -> Any:
        assert inputs.terms is not None
        return sum(
            coordinates[..., index, None] * inputs.terms[..., index, :]
            for index in range(coordinates.shape[-1])
        )


@dataclass(frozen=True)
class Extra(VarianceModel):
    """Noise beyond the fit's `sigma`: the variance is ``sigma**2 + extra_sd**2``."""

    # The coordinate is the log factor of a row of weight 1. Its likelihood is smooth at 0.
    coordinate_bounds: ClassVar[tuple[float, float]] = (0, np.inf)
    adds_to_sigma: ClassVar[bool] = True

    def list_names(self, term_names: tuple[str, ...]) -> tuple[str, ...]:
        return ("extra_sd",)

    def get_bounds(self, count: int) -> np.ndarray:
        return np.array([[0, np.inf]])

    def check_data(self, data: Observations) -> None:
        if data.unit_sigma is None:
            raise ValueError(
                "`Extra()` adds to known error bars, so the fit needs `sigma`. Without them, leave "
                "it out: the fit already estimates `noise_sd`."
            )

    def get_constant(self, data: Observations) -> np.ndarray:
        assert data.unit_sigma is not None
        return data.unit_sigma

    def compute_prior_root(
        self, terms: np.ndarray | None, used: np.ndarray, response_sd: np.ndarray
    ) -> np.ndarray:
        return divide(1, response_sd)[:, None, None]

    def propose_start(self, mean_square: np.ndarray, constant: np.ndarray) -> np.ndarray:
        # With very unequal error bars, the likelihood can have a second maximum there.
        return np.sqrt(mean_square)[:, None]

    def to_values(self, coordinates: Any, constant: Any) -> Any:
        xp = get_namespace(coordinates)
        return constant * xp.sqrt(xp.expm1(2 * coordinates))

    def to_coordinates(self, values: Any, constant: Any) -> Any:
        return get_namespace(values).log1p((values / constant) ** 2) / 2

    def compute_log_factors(self, coordinates: Any, inputs: VarianceInputs) -> Any:
        xp = get_namespace(coordinates)
        return xp.log1p(inputs.weights * xp.expm1(2 * coordinates)) / 2
