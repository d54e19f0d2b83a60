"""Common curves, which take their starting values from the data.

Each function returns a `Curve`, and passes on its keyword arguments, such as ``prefix``,
``bounds``, ``fixed``, ``tied``, ``family`` and ``noise``. ``start`` may give only some values.
Curves add and multiply; in a sum, a peak has no ``offset``.

Examples
--------
>>> import jaxreg
>>> treated = jaxreg.datasets.puromycin().query("state == 'treated'")
>>> fit = jaxreg.fit(jaxreg.curves.michaelis_menten(), "conc", "rate", data=treated)
>>> print(fit.names, fit.params.round(3).tolist())
('vmax', 'km') [212.684, 0.064]
>>> print(jaxreg.curves.gaussian_peak(prefix="a_") + jaxreg.curves.polynomial(1))
Curve(gaussian_peak + polynomial: a_height, a_center, a_width, c0, c1)
"""

import math
from numbers import Real
from typing import Any

from jaxreg.data.settings import check_count
from jaxreg.means.composite import CompositeFunction, Term
from jaxreg.models.curve import Curve
from jaxreg.models.ready import formulas

__all__ = [
    "arrhenius",
    "biexponential",
    "damped_sine",
    "exponential_decay",
    "gaussian_peak",
    "hill",
    "logistic4",
    "lorentzian_peak",
    "michaelis_menten",
    "polynomial",
    "power_law",
    "pseudo_voigt_peak",
    "voigt_peak",
]

_MAX_DEGREE = 20


def exponential_decay(**options: Any) -> Curve:
    """Return ``amplitude * exp(-rate * x) + offset``. For no offset, fix it at 0."""
    return Curve(formulas.exponential_decay, **options)


def biexponential(**options: Any) -> Curve:
    """Return ``amplitude1 * exp(-rate1 * x) + amplitude2 * exp(-rate2 * x) + offset``.

    Unless its parameters are constrained or started, ``rate1`` is the faster.
    """
    return Curve(formulas.biexponential, **options)


def damped_sine(**options: Any) -> Curve:
    """Return ``amplitude * exp(-rate * x) * sin(2π * frequency * x + phase) + offset``.

    ``frequency`` is in cycles per unit of x. For a steady sine, fix ``rate`` at 0.
    """
    return Curve(formulas.damped_sine, **options)


def power_law(**options: Any) -> Curve:
    """Return ``amplitude * x**exponent``."""
    return Curve(formulas.power_law, **options)


def michaelis_menten(**options: Any) -> Curve:
    """Return ``vmax * x / (km + x)``, with `km` of 0 or more."""
    return Curve(formulas.michaelis_menten, **options)


def arrhenius(**options: Any) -> Curve:
    """Return ``prefactor * exp(-energy / (R * x))``, for x in kelvin and energy in J/mol."""
    return Curve(formulas.arrhenius, **options)


def logistic4(**options: Any) -> Curve:
    """Return ``left + (right - left) / (1 + exp((midpoint - x) / width))``.

    For a dose-response curve, let x be the logarithm of the dose, or use `hill`.
    """
    return Curve(formulas.logistic4, **options)


def hill(**options: Any) -> Curve:
    """Return ``baseline + (plateau - baseline) / (1 + (ec50 / x)**slope)``, for doses of 0 or more.

    ``slope`` is positive, so ``baseline`` is the response at a dose of 0, also for an inhibitor.
    """
    return Curve(formulas.hill, **options)


def polynomial(degree: int = 1, *, origin: float = 0.0, **options: Any) -> Curve:
    """Return ``c0 + c1 * t + ... + c<degree> * t**degree``, where t is ``x - origin``.

    If x is far from 0 for its range, an `origin` within the data keeps the powers distinct.
    """
    names = tuple(f"c{power}" for power in range(check_count("degree", degree, 0, _MAX_DEGREE) + 1))
    if not isinstance(origin, Real) or not math.isfinite(origin):
        raise ValueError(f"`origin` must be a finite number; got {origin!r}.")
    term = Term(formulas.polynomial, names, origin=float(origin))
    return Curve(CompositeFunction((term,)), **options)


def gaussian_peak(**options: Any) -> Curve:
    """Return ``height * exp(-((x - center) / width)**2 / 2) + offset``; `width` is an sd."""
    return Curve(formulas.gaussian_peak, **options)


def lorentzian_peak(**options: Any) -> Curve:
    """Return ``height / (1 + ((x - center) / width)**2) + offset``; `width` is half the FWHM."""
    return Curve(formulas.lorentzian_peak, **options)


def pseudo_voigt_peak(**options: Any) -> Curve:
    """Return ``height * (fraction * L + (1 - fraction) * G) + offset``.

    L and G are a Lorentzian and a Gaussian of height 1 at ``center``, each with a FWHM of twice
    ``width``.
    """
    return Curve(formulas.pseudo_voigt_peak, **options)


def voigt_peak(**options: Any) -> Curve:
    """Return the convolution of a Lorentzian with a Gaussian, of ``height`` above ``offset``.

    The Lorentzian's half width is ``fraction * width``, and the Gaussian's is
    ``sqrt(1 - fraction) * width``, so ``width`` is within 1.3% of half the FWHM. Unlike the
    Gaussian's sd, ``fraction`` stays identifiable when the peak is purely Lorentzian.
    """
    return Curve(formulas.voigt_peak, **options)
