"""Small real data sets, and simulated data with a known truth.

Each table records its source in ``attrs["credit"]``.
"""

__lazy_modules__ = ["pandas"]

from importlib.resources import files
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxreg.data.settings import check_count, check_number

__all__ = ["Simulated", "anscombe", "co2", "engel", "noisy_line", "puromycin", "stackloss"]


def anscombe() -> "pd.DataFrame":
    """Return Anscombe's quartet: `dataset` ("I" to "IV"), `x` and `y`, 11 rows each.

    The four have the same least-squares line and R², but different distributions.
    """
    return _load_table(
        "anscombe",
        "F. J. Anscombe (1973), Graphs in statistical analysis, The American Statistician 27, "
        "17-21.",
    )


def engel() -> "pd.DataFrame":
    """Return the yearly `income` and spending on `food`, in francs, of 235 Belgian households."""
    return _load_table(
        "engel",
        "Ernst Engel (1857), as given by R. Koenker and G. Bassett (1982), Econometrica 50, "
        "43-61. Public domain; taken from statsmodels.",
    )


def stackloss() -> "pd.DataFrame":
    """Return 21 days of a plant that oxidises ammonia.

    The response is `stack_loss`; the settings are `air_flow`, `water_temp` and `acid_conc`.
    """
    return _load_table(
        "stackloss",
        "K. A. Brownlee (1965), Statistical Theory and Methodology in Science and Engineering, "
        "2nd edition, Wiley. Public domain; taken from statsmodels.",
    )


def puromycin() -> "pd.DataFrame":
    """Return the `rate` of an enzyme reaction, in counts/min², at each substrate `conc`, in ppm.

    `state` records whether the cells were "treated" with puromycin or "untreated".
    """
    return _load_table(
        "puromycin",
        "M. A. Treloar (1974), Effects of Puromycin on Galactosyltransferase in Golgi Membranes, "
        "M.Sc. thesis, University of Toronto.",
    )


def co2() -> "pd.DataFrame":
    """Return 521 monthly means of the `co2` in the air at Mauna Loa, in ppm, 1958 to 2001.

    `time` is the middle of each month, in years. Five months have no readings and no row.
    """
    table = _load_table(
        "co2",
        "C. D. Keeling and T. P. Whorf (2004), Scripps Institution of Oceanography. Public "
        "domain; the means of the weekly readings in statsmodels.",
    )
    table.insert(2, "time", table["year"] + (table["month"] - 0.5) / 12)
    return table


def _load_table(name: str, credit: str) -> "pd.DataFrame":
    with (files(__name__) / f"{name}.csv").open("rb") as file:
        table = pd.read_csv(file)
    table.attrs["credit"] = credit
    return table


class Simulated(NamedTuple):
    """Simulated data, and their true parameters in the form that ``truth=`` takes."""

    x: np.ndarray
    y: np.ndarray
    truth: dict[str, float]


def noisy_line(
    n: int = 50,
    *,
    intercept: float = 1.0,
    slope: float = 2.0,
    noise_sd: float = 1.0,
    n_datasets: int | None = None,
    seed: int | None = None,
) -> Simulated:
    """Simulate a straight line with Gaussian noise, at `n` equally spaced points from 0 to 10.

    With `n_datasets`, `y` is a stack for `fit_many`.

    Examples
    --------
    >>> import jaxreg
    >>> x, y, truth = jaxreg.datasets.noisy_line(20, n_datasets=1000, seed=0)
    >>> print(y.shape, truth)
    (1000, 20) {'intercept': 1.0, 'x': 2.0, 'noise_sd': 1.0}
    """
    x = np.linspace(0, 10, check_count("n", n))
    shape = x.shape if n_datasets is None else (check_count("n_datasets", n_datasets), len(x))
    noise = np.random.default_rng(seed).normal(0, check_number("noise_sd", noise_sd, 0), shape)
    truth = {"intercept": float(intercept), "x": float(slope), "noise_sd": float(noise_sd)}
    return Simulated(x, intercept + slope * x + noise, truth)
