"""Seeded problems for the ready curves, with NumPy formulas and lmfit's guesses to compare with.

Half of the problems have evenly spaced x, and half uniformly random x. The noise sd is a fraction
of the signal: the curve's range, or for a sum of peaks the least height.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import expit, voigt_profile

from jaxreg import Curve, curves

SIGNALS = {"high": (20, 100), "low": (2.5, 6)}
"""The range of the signal over the noise sd, within which it is log-uniform."""

_GAS_CONSTANT = 8.31446261815324
_LN2 = np.log(2)


class Design(NamedTuple):
    """A curve, and how to draw its x and true parameters."""

    model: Curve
    f: Callable
    draw_truth: Callable
    """From a generator and some points of [0, 1] to x, the parameters, and the signal or None."""
    row_count: int
    guess_start: Callable | None
    """From x and y to a start, by the `guess` of lmfit's models, if it has a suitable one."""


def draw_problems(design, signal, seed, count):
    """Return stacks of x, y and the true parameters."""
    problems = []
    for index in range(count):
        rng = np.random.default_rng([seed, index])
        n = design.row_count
        points = np.sort(rng.uniform(size=n)) if index % 2 else np.linspace(0, 1, n)
        x, truth, size = design.draw_truth(rng, points)
        mean = design.f(x, *truth)
        noise_sd = (size or np.ptp(mean)) / _draw_log_uniform(rng, *SIGNALS[signal])
        problems.append((x, mean + noise_sd * rng.normal(size=n), truth))
    return tuple(map(np.array, zip(*problems, strict=True)))


def _draw_log_uniform(rng, lower, upper, size=None):
    return np.exp(rng.uniform(np.log(lower), np.log(upper), size))


def _draw_amplitude(rng):
    return rng.choice([-1, 1]) * _draw_log_uniform(rng, 0.01, 100)


# Peaks of height 1, as functions of the distance from the center in widths.


def _compute_pseudo_voigt(u, fraction):
    return fraction / (1 + u**2) + (1 - fraction) * np.exp(-_LN2 * u**2)


def _compute_voigt(u, fraction):
    fraction = np.clip(fraction, 0, 1)
    sigma = np.sqrt((1 - fraction) / (2 * _LN2))
    return voigt_profile(u, sigma, fraction) / voigt_profile(0, sigma, fraction)


_PROFILES = {
    "gaussian_peak": lambda u: np.exp(-0.5 * u**2),
    "lorentzian_peak": lambda u: 1 / (1 + u**2),
    "pseudo_voigt_peak": _compute_pseudo_voigt,
    "voigt_peak": _compute_voigt,
}
_LMFIT_PEAKS = {
    "gaussian_peak": "GaussianModel",
    "lorentzian_peak": "LorentzianModel",
    "pseudo_voigt_peak": "PseudoVoigtModel",
    "voigt_peak": "VoigtModel",
}


def _compute_peaks(kinds, x, *params):
    params = list(params)
    total = 0
    for kind in kinds:
        height, center, width = (params.pop(0) for _ in range(3))
        fraction = [params.pop(0)] if "voigt" in kind else []
        total = total + height * _PROFILES[kind]((x - center) / width, *fraction)
    return total + params[0] + (params[1] * x if params[1:] else 0)


def _draw_peak(kind, rng, points):
    height = _draw_amplitude(rng)
    truth = [height, rng.uniform(10, 90), _draw_log_uniform(rng, 0.8, 12)]
    truth += [rng.uniform(0.1, 0.9)] if "voigt" in kind else []
    return 100 * points, [*truth, height * rng.normal()], abs(height)


def _draw_peaks(kinds, rng, points):
    """Neighbours are 1.1 to 3 times the sum of their widths apart. A fifth are all dips."""
    count = len(kinds)
    widths = _draw_log_uniform(rng, 1, 2.5, count)
    centers = np.cumsum(np.append(0, (widths[1:] + widths[:-1]) * rng.uniform(1.1, 3, count - 1)))
    scale = min(rng.uniform(1, 2), 70 / centers[-1])
    centers = scale * centers + rng.uniform(15, 85 - scale * centers[-1])
    heights = rng.uniform(0.3, 1, count) * (-1 if rng.uniform() < 0.2 else 1)
    truth = []
    for kind, index in zip(kinds, rng.permutation(count), strict=True):
        truth += [heights[index], centers[index], scale * widths[index]]
        truth += [rng.uniform(0.1, 0.9)] if "voigt" in kind else []
    return 100 * points, [*truth, rng.normal(), rng.normal(0, 0.004)], np.abs(heights).min()


def _guess_peaks(kinds, x, y):
    """Guess each peak in its own part of x, above a baseline through the ends, with either sign."""
    from lmfit import models

    ends = np.r_[: len(x) // 10, -(len(x) // 10) : 0]
    degree = min(len(kinds) - 1, 1)
    baseline = np.polyfit(x[ends], y[ends], degree)
    y = y - np.polyval(baseline, x)
    sign = 1 if y.max() > -y.min() else -1
    start = []
    # The parts have equal shares of the area.
    area = np.cumsum(np.maximum(sign * y, 0))
    cuts = np.searchsorted(area, area[-1] * np.arange(1, len(kinds)) / len(kinds))
    for kind, rows in zip(kinds, np.split(np.arange(len(x)), cuts), strict=True):
        rows = rows if len(rows) > 2 else np.arange(len(x))
        params = _make_lmfit_model(models, _LMFIT_PEAKS[kind]).guess(sign * y[rows], x=x[rows])
        width = params["sigma"].value if kind == "gaussian_peak" else params["fwhm"].value / 2
        start += [sign * params["height"].value, params["center"].value, width]
        start += [0.5] if "voigt" in kind else []
    return [*start, *baseline[::-1]]


_lmfit_models = {}


def _make_lmfit_model(models, name, **settings):
    if name not in _lmfit_models:
        _lmfit_models[name] = getattr(models, name)(**settings)
    return _lmfit_models[name]


def _guess_values(name, x, y, **settings):
    from lmfit import models

    return _make_lmfit_model(models, name, **settings).guess(y, x=x).valuesdict()


def _guess_decay(x, y):
    offset = y[-len(y) // 10 :].mean()
    sign = np.sign(y.mean() - offset)
    values = _guess_values("ExponentialModel", x, sign * (y - offset))
    return [sign * values["amplitude"], 1 / values["decay"], offset]


def _guess_power_law(x, y):
    values = _guess_values("PowerLawModel", x, np.abs(y))
    return [np.sign(y.mean()) * values["amplitude"], values["exponent"]]


def _guess_arrhenius(x, y):
    values = _guess_values("ExponentialModel", 1 / x, y)
    return [values["amplitude"], _GAS_CONSTANT / values["decay"]]


def _guess_step(x, y):
    values = _guess_values("StepModel", x, y, form="logistic")
    levels = [y.min(), y.min() + abs(values["amplitude"])]
    is_rising = y[len(y) // 2 :].mean() > y[: len(y) // 2].mean()
    return [*(levels if is_rising else levels[::-1]), values["center"], abs(values["sigma"])]


def _guess_hill(x, y):
    left, right, midpoint, width = _guess_step(np.log(x[x > 0]), y[x > 0])
    return [left, right, np.exp(midpoint), 1 / width]


def _guess_sine(x, y):
    values = _guess_values("SineModel", x, y - y.mean())
    return [values["amplitude"], 0, values["frequency"] / (2 * np.pi), values["shift"], y.mean()]


def _guess_cubic(x, y):
    return list(_guess_values("PolynomialModel", x, y, degree=3).values())[:4]


def _draw_decay(rng, points):
    amplitude = _draw_amplitude(rng)
    return (
        10 * points,
        [amplitude, _draw_log_uniform(rng, 0.15, 1.5), amplitude * rng.normal()],
        None,
    )


def _draw_biexponential(rng, points):
    amplitude = _draw_amplitude(rng)
    slow = _draw_log_uniform(rng, 0.2, 0.6)
    fast = [amplitude * rng.uniform(0.5, 2), slow * _draw_log_uniform(rng, 6, 30)]
    return 10 * points**2, [*fast, amplitude, slow, amplitude * rng.normal()], abs(amplitude)


def _draw_sine(rng, points):
    amplitude = abs(_draw_amplitude(rng))
    truth = [amplitude, rng.uniform(0, 0.4), _draw_log_uniform(rng, 0.15, 3), rng.uniform(-3, 3)]
    return 10 * points, [*truth, amplitude * rng.normal()], amplitude


def _draw_power_law(rng, points):
    return 1 + 9 * points, [_draw_amplitude(rng), rng.choice([-1, 1]) * rng.uniform(0.3, 3)], None


def _draw_saturation(rng, points):
    return 10 * points, [abs(_draw_amplitude(rng)), _draw_log_uniform(rng, 0.2, 5)], None


def _draw_arrhenius(rng, points):
    return 280 + 80 * points, [_draw_log_uniform(rng, 1e3, 1e12), rng.uniform(1e4, 8e4)], None


def _draw_step(rng, points):
    left = _draw_amplitude(rng)
    levels = [left, left * (1 + rng.choice([-1, 1]) * rng.uniform(0.5, 2))]
    return 10 * points, [*levels, rng.uniform(2.5, 7.5), _draw_log_uniform(rng, 0.3, 1.2)], None


def _draw_doses(rng, points):
    x, (left, right, midpoint, width), _ = _draw_step(rng, points)
    doses = np.where(np.arange(len(x)) < 3, 0, 1e-9 * np.exp(x))
    return doses, [left, right, 1e-9 * np.exp(midpoint), 1 / width], None


def _draw_cubic(rng, points):
    return 10 * points, list(rng.normal(size=4) / 5.0 ** np.arange(4)), None


@np.errstate(divide="ignore")
def _compute_hill(x, baseline, plateau, ec50, slope):
    return baseline + (plateau - baseline) / (1 + (ec50 / x) ** slope)


def _make_peak_design(*kinds):
    if len(kinds) == 1:
        model = getattr(curves, kinds[0])()
        draw_truth = partial(_draw_peak, kinds[0])
    else:
        peaks = (getattr(curves, kind)(prefix=f"p{j}_") for j, kind in enumerate(kinds))
        model = sum(peaks) + curves.polynomial(1)
        draw_truth = partial(_draw_peaks, kinds)
    return Design(
        model, partial(_compute_peaks, kinds), draw_truth, 160, partial(_guess_peaks, kinds)
    )


DESIGNS = {
    "exponential_decay": Design(
        curves.exponential_decay(),
        lambda x, a, k, c: a * np.exp(-k * x) + c,
        _draw_decay,
        64,
        _guess_decay,
    ),
    "biexponential": Design(
        curves.biexponential(),
        lambda x, a, j, b, k, c: a * np.exp(-j * x) + b * np.exp(-k * x) + c,
        _draw_biexponential,
        160,
        None,
    ),
    "damped_sine": Design(
        curves.damped_sine(),
        lambda x, a, k, f, phase, c: a * np.exp(-k * x) * np.sin(2 * np.pi * f * x + phase) + c,
        _draw_sine,
        160,
        _guess_sine,
    ),
    "power_law": Design(
        curves.power_law(), lambda x, a, b: a * x**b, _draw_power_law, 64, _guess_power_law
    ),
    "michaelis_menten": Design(
        curves.michaelis_menten(), lambda x, v, k: v * x / (k + x), _draw_saturation, 64, None
    ),
    "arrhenius": Design(
        curves.arrhenius(),
        lambda x, a, energy: a * np.exp(-energy / (_GAS_CONSTANT * x)),
        _draw_arrhenius,
        64,
        _guess_arrhenius,
    ),
    "logistic4": Design(
        curves.logistic4(),
        lambda x, left, right, m, w: left + (right - left) * expit((x - m) / w),
        _draw_step,
        64,
        _guess_step,
    ),
    "hill": Design(curves.hill(), _compute_hill, _draw_doses, 64, _guess_hill),
    "polynomial": Design(
        curves.polynomial(3), lambda x, *c: np.polyval(c[::-1], x), _draw_cubic, 64, _guess_cubic
    ),
    **{kind: _make_peak_design(kind) for kind in _PROFILES},
    **{f"{k} Gaussians": _make_peak_design(*["gaussian_peak"] * k) for k in range(2, 6)},
    "3 Lorentzians": _make_peak_design(*["lorentzian_peak"] * 3),
    "3 unlike peaks": _make_peak_design("pseudo_voigt_peak", "gaussian_peak", "lorentzian_peak"),
}
