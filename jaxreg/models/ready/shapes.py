"""What the search for starting values, and a sum of curves, need to know of each ready curve."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
from jax import Array

from jaxreg.models.ready import formulas, grids
from jaxreg.models.ready.formulas import HostParams
from jaxreg.models.ready.grids import Grid
from jaxreg.models.ready.matched_filter import HALF_WIDTH_PER_SD
from jaxreg.models.ready.periodogram import propose_sines
from jaxreg.models.ready.rows import SortedRows
from jaxreg.numerics.voigt import Values

type Bounds = Mapping[str, tuple[float | None, float | None]]

_POSITIVE = (0, None)
_MIXED_PEAK_BOUNDS: Bounds = {"width": _POSITIVE, "fraction": (0, 1)}
# A feature that lowers the sum of squares by fewer noise variances may be a local minimum.
_MIN_PEAK_GAIN = 60
_MIN_STEP_GAIN = 300


@dataclass(frozen=True, eq=False)
class Shape:
    """A ready curve. Parameters are named without a prefix."""

    name: str
    """The name of its function in `jaxreg.curves`."""
    f: Callable[..., Array]
    nonlinear_names: tuple[str, ...]
    """The curve is linear in the other parameters."""
    propose_grid: Callable[[np.ndarray, np.ndarray, np.ndarray], Grid] | None = None
    """Candidates for the curve alone, given x, y and weights. The best one may be the start."""
    min_grid_gain: float = 0
    """The start comes from the full search if that candidate explains fewer noise variances."""
    propose_candidates: Callable[[SortedRows, np.ndarray], Grid] | None = None
    """The full search's candidates, given the residuals; by default, `propose_grid`."""
    bounds: Bounds = field(default_factory=dict)
    level_names: tuple[str, ...] = ()
    """The parameters that are values of the curve. A sum may omit the first."""
    restore_origin: Callable[[HostParams, np.ndarray], dict[str, np.ndarray]] | None = None
    """If it is set, the search may measure x from a point within the data."""
    measure_peak: Callable[[HostParams], dict[str, Values]] | None = None
    half_width_ratio: float = 1.0
    """A peak's half width at half maximum over its ``width``."""

    @property
    def is_peak(self) -> bool:
        """Whether it has a ``height``, a ``center`` and a ``width``."""
        return self.measure_peak is not None


def _make_peak(
    name: str,
    f: Callable[..., Array],
    measure_peak: Callable[[HostParams], dict[str, Values]],
    half_width_ratio: float = 1.0,
) -> Shape:
    is_mixed = "fraction" in f.__code__.co_varnames
    return Shape(
        name,
        f,
        ("center", "width", "fraction") if is_mixed else ("center", "width"),
        grids.propose_mixed_peaks if is_mixed else grids.propose_peaks,
        min_grid_gain=_MIN_PEAK_GAIN,
        bounds=_MIXED_PEAK_BOUNDS if is_mixed else {"width": _POSITIVE},
        level_names=("offset",),
        measure_peak=measure_peak,
        half_width_ratio=half_width_ratio,
    )


SHAPES = (
    Shape(
        "exponential_decay",
        formulas.exponential_decay,
        ("rate",),
        grids.propose_rates,
        level_names=("offset",),
        restore_origin=formulas.restore_decay,
    ),
    Shape(
        "biexponential",
        formulas.biexponential,
        ("rate1", "rate2"),
        propose_candidates=grids.propose_rate_pairs,
        level_names=("offset",),
        restore_origin=formulas.restore_biexponential,
    ),
    Shape(
        "damped_sine",
        formulas.damped_sine,
        ("rate", "frequency", "phase"),
        propose_candidates=propose_sines,
        bounds={"frequency": _POSITIVE},
        level_names=("offset",),
        restore_origin=formulas.restore_sine,
    ),
    Shape("power_law", formulas.power_law, ("exponent",), grids.propose_exponents),
    Shape(
        "michaelis_menten",
        formulas.michaelis_menten,
        ("km",),
        grids.propose_half_saturations,
        bounds={"km": _POSITIVE},
    ),
    Shape("arrhenius", formulas.arrhenius, ("energy",), grids.propose_energies),
    Shape(
        "logistic4",
        formulas.logistic4,
        ("midpoint", "width"),
        grids.propose_steps,
        _MIN_STEP_GAIN,
        grids.propose_fine_steps,
        bounds={"width": _POSITIVE},
        level_names=("left", "right"),
    ),
    Shape(
        "hill",
        formulas.hill,
        ("ec50", "slope"),
        grids.propose_doses,
        _MIN_STEP_GAIN,
        grids.propose_fine_doses,
        bounds={"ec50": _POSITIVE, "slope": _POSITIVE},
        level_names=("baseline", "plateau"),
    ),
    Shape(
        "polynomial",
        formulas.polynomial,
        (),
        level_names=("c0",),
        restore_origin=formulas.restore_polynomial,
    ),
    _make_peak(
        "gaussian_peak", formulas.gaussian_peak, formulas.measure_gaussian, HALF_WIDTH_PER_SD
    ),
    _make_peak("lorentzian_peak", formulas.lorentzian_peak, formulas.measure_lorentzian),
    _make_peak("pseudo_voigt_peak", formulas.pseudo_voigt_peak, formulas.measure_pseudo_voigt),
    _make_peak("voigt_peak", formulas.voigt_peak, formulas.measure_voigt),
)


def find_shape(f: object) -> Shape | None:
    """Return the ready curve whose function is `f` or a snapshot of it, or else None."""
    code = getattr(f, "__code__", None)
    return next((shape for shape in SHAPES if shape.f.__code__ is code), None)
