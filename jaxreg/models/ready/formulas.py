"""The formulas of the ready curves, and what follows from their parameters.

A function's name appears in its curve's `repr`, and so in saved files.
"""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg.models.ready.grids import GAS_CONSTANT
from jaxreg.models.ready.matched_filter import HALF_WIDTH_PER_SD
from jaxreg.numerics.voigt import (
    UNIT_VARIANCE,
    Values,
    compute_voigt,
    compute_voigt_terms,
    solve_voigt_half_width,
)

type HostParams = Mapping[str, np.ndarray]

_GAUSSIAN_AREA = math.sqrt(2 * math.pi)


def exponential_decay(x: Array, amplitude: Array, rate: Array, offset: Array) -> Array:
    return amplitude * jnp.exp(-rate * x) + offset


def biexponential(
    x: Array, amplitude1: Array, rate1: Array, amplitude2: Array, rate2: Array, offset: Array
) -> Array:
    return amplitude1 * jnp.exp(-rate1 * x) + amplitude2 * jnp.exp(-rate2 * x) + offset


def damped_sine(
    x: Array, amplitude: Array, rate: Array, frequency: Array, phase: Array, offset: Array
) -> Array:
    return amplitude * jnp.exp(-rate * x) * jnp.sin(2 * math.pi * frequency * x + phase) + offset


def power_law(x: Array, amplitude: Array, exponent: Array) -> Array:
    return amplitude * x**exponent


def michaelis_menten(x: Array, vmax: Array, km: Array) -> Array:
    return vmax * x / (km + x)


def arrhenius(x: Array, prefactor: Array, energy: Array) -> Array:
    return prefactor * jnp.exp(-energy / (GAS_CONSTANT * x))


def logistic4(x: Array, left: Array, right: Array, midpoint: Array, width: Array) -> Array:
    return left + (right - left) * jax.nn.sigmoid((x - midpoint) / width)


def hill(x: Array, baseline: Array, plateau: Array, ec50: Array, slope: Array) -> Array:
    # The logarithm never reads a dose of 0, at which every derivative would be NaN.
    log_ratio = jnp.log(jnp.where(x == 0, 1, x)) - jnp.log(ec50)
    response = jnp.where(x == 0, slope < 0, jax.nn.sigmoid(slope * log_ratio))
    return baseline + (plateau - baseline) * response


def polynomial(x: Array, *coefficients: Array) -> Array:
    value = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        value = value * x + coefficient
    return jnp.broadcast_to(value, jnp.shape(x))


def gaussian_peak(x: Array, height: Array, center: Array, width: Array, offset: Array) -> Array:
    return height * jnp.exp(-0.5 * ((x - center) / width) ** 2) + offset


def lorentzian_peak(x: Array, height: Array, center: Array, width: Array, offset: Array) -> Array:
    return height / (1 + ((x - center) / width) ** 2) + offset


def pseudo_voigt_peak(
    x: Array, height: Array, center: Array, width: Array, fraction: Array, offset: Array
) -> Array:
    squares = ((x - center) / width) ** 2
    gaussian = jnp.exp(-math.log(2) * squares)
    return height * (gaussian + fraction * (1 / (1 + squares) - gaussian)) + offset


def voigt_peak(
    x: Array, height: Array, center: Array, width: Array, fraction: Array, offset: Array
) -> Array:
    fraction = jnp.asarray(fraction, float)
    maximum = compute_voigt(jnp.zeros_like(fraction), fraction)
    return height / maximum * compute_voigt(jnp.asarray((x - center) / width), fraction) + offset


# The measures of peaks, on the host. Each takes the parameters by their names without a prefix.


def measure_gaussian(params: HostParams) -> dict[str, Values]:
    """Return the area and the full width at half maximum."""
    width = abs(params["width"])
    return {
        "area": _GAUSSIAN_AREA * params["height"] * width,
        "fwhm": 2 * HALF_WIDTH_PER_SD * width,
    }


def measure_lorentzian(params: HostParams) -> dict[str, Values]:
    """As `measure_gaussian`."""
    width = abs(params["width"])
    return {"area": math.pi * params["height"] * width, "fwhm": 2 * width}


def measure_pseudo_voigt(params: HostParams) -> dict[str, Values]:
    """As `measure_gaussian`."""
    width = abs(params["width"])
    fraction = params["fraction"]
    unit_area = fraction * math.pi + (1 - fraction) * _GAUSSIAN_AREA / HALF_WIDTH_PER_SD
    return {"area": unit_area * params["height"] * width, "fwhm": 2 * width}


def measure_voigt(params: HostParams) -> dict[str, Values]:
    """As `measure_gaussian`, with the Gaussian's sd and the Lorentzian's half width."""
    width = abs(params["width"])
    fraction = np.asarray(params["fraction"], float)
    return {
        "area": math.pi * params["height"] * width / compute_voigt_terms(0.0, fraction)[0],
        "fwhm": 2 * width * solve_voigt_half_width(fraction),
        "sigma": width * np.sqrt(UNIT_VARIANCE * np.maximum(1 - fraction, 0)),
        "gamma": width * fraction,
    }


# A search measures x from `origin`. These return the parameters that differ when x is measured
# from 0, and choose among any that give the same curve.


def restore_decay(params: HostParams, origin: np.ndarray) -> dict[str, np.ndarray]:
    """Return the amplitude at 0."""
    return {"amplitude": params["amplitude"] * np.exp(params["rate"] * origin)}


def restore_biexponential(params: HostParams, origin: np.ndarray) -> dict[str, np.ndarray]:
    """Return the amplitudes at 0, and the rates, with the faster decay first."""
    rates = np.stack([params["rate1"], params["rate2"]])
    amplitudes = np.stack([params["amplitude1"], params["amplitude2"]]) * np.exp(rates * origin)
    pairs = np.stack([amplitudes, rates], axis=1)
    pairs = np.where(rates[0] >= rates[1], pairs, pairs[::-1]).reshape(4, -1)
    return dict(zip(("amplitude1", "rate1", "amplitude2", "rate2"), pairs, strict=True))


def restore_sine(params: HostParams, origin: np.ndarray) -> dict[str, np.ndarray]:
    """Return a positive amplitude at 0, and a phase there from -π to π."""
    amplitude = restore_decay(params, origin)["amplitude"]
    phase = params["phase"] - 2 * np.pi * params["frequency"] * origin
    phase = np.where(amplitude < 0, phase, phase + np.pi) % (2 * np.pi) - np.pi
    return {"amplitude": np.abs(amplitude), "phase": phase}


def restore_polynomial(params: HostParams, origin: np.ndarray) -> dict[str, np.ndarray]:
    """Return the coefficients of the powers of x, by a Taylor shift."""
    coefficients = list(params.values())
    for lowest in range(len(coefficients) - 1):
        for power in range(len(coefficients) - 2, lowest - 1, -1):
            coefficients[power] = coefficients[power] - origin * coefficients[power + 1]
    return dict(zip(params, coefficients, strict=True))
