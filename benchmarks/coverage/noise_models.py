"""The coverage of default intervals and bands under the models of `jaxreg.noise`.

The correction of an autoregression was chosen on the tuning designs. The others are held out.
"""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.signal import lfilter

import jaxreg
from jaxreg.noise import AR, Extra, LogLinear, Power
from jaxreg.studies import Bootstrapped

FIT_DATASETS = 2000
BOOTSTRAP_DATASETS = 400
RESAMPLES = 199
_BURN_IN = 200


class Design(NamedTuple):
    """The line ``1 + 2 * x`` on an even grid in [0, 1], with noise that `noise` describes."""

    noise: Any
    row_count: int
    truth: dict[str, float]
    """The true values of the noise's parameters. The first is reported."""
    compute_sd: Callable[[np.ndarray], np.ndarray] = np.ones_like
    coefficients: tuple[float, ...] = ()
    is_skewed: bool = False
    has_bootstrap: bool = True

    @property
    def x(self) -> np.ndarray:
        return np.linspace(0, 1, self.row_count)

    def compute_sigma(self, x: np.ndarray) -> np.ndarray | None:
        """Return the known error bars, which only `Extra` has."""
        return 0.5 + x if isinstance(self.noise, Extra) else None

    def draw_responses(self, rng: np.random.Generator, x: np.ndarray, count: int) -> np.ndarray:
        """Draw `count` data sets at `x`."""
        shape = (count, _BURN_IN + len(x))
        innovations = rng.exponential(size=shape) - 1 if self.is_skewed else rng.normal(size=shape)
        polynomial = np.r_[1, -np.array(self.coefficients)]
        impulse_response = lfilter([1], polynomial, np.eye(1, 1000)[0])
        noise = lfilter([1], polynomial, innovations)[:, _BURN_IN:]
        return 1 + 2 * x + self.compute_sd(x) * noise / np.linalg.norm(impulse_response)


def _make_series(row_count: int, *coefficients: float, **options: Any) -> Design:
    truth = {"ar1": coefficients[0]}
    return Design(AR(len(coefficients)), row_count, truth, coefficients=coefficients, **options)


def _make_extra(row_count: int, extra_sd: float, **options: Any) -> Design:
    truth = {"extra_sd": extra_sd}
    return Design(Extra(), row_count, truth, lambda x: np.hypot(0.5 + x, extra_sd), **options)


def _compute_proportional_sd(x: np.ndarray) -> np.ndarray:
    return 0.1 * (1 + 2 * x)


def _make_power(row_count: int, **options: Any) -> Design:
    return Design(Power(), row_count, {"noise_power": 1}, _compute_proportional_sd, **options)


TUNING_DESIGNS = {
    f"AR(1) of {coefficient}, n={row_count}": _make_series(row_count, coefficient)
    for row_count in (30, 100)
    for coefficient in (0, 0.5, 0.8)
}
HELD_OUT_DESIGNS = {
    "AR(1) of -0.5, n=30": _make_series(30, -0.5),
    "AR(1) of 0.7, exponential innovations, n=100": _make_series(100, 0.7, is_skewed=True),
    "AR(1) of 0.95, n=100": _make_series(100, 0.95),
    "AR(2) of 0.4 and 0.3, n=100": _make_series(100, 0.4, 0.3, has_bootstrap=False),
    "Power of 1, n=30": _make_power(30),
    "Power of 1, exponential noise, n=30": _make_power(30, is_skewed=True),
    "Power of 1, n=100": _make_power(100, has_bootstrap=False),
    "LogLinear, sd from 1 to 7, n=30": Design(
        LogLinear("~ x"), 30, {"log_sd[x]": 2}, lambda x: np.exp(2 * x)
    ),
    "Extra of 0.3, n=15": _make_extra(15, 0.3),
    "Extra of 1.5, n=15": _make_extra(15, 1.5),
    "Power of 1 and AR(1) of 0.6, n=100": Design(
        [Power(), AR()],
        100,
        {"noise_power": 1},
        _compute_proportional_sd,
        (0.6,),
        has_bootstrap=False,
    ),
}


def _measure_coverage(limits: np.ndarray, truth: np.ndarray | float) -> np.ndarray:
    return 100 * ((limits[..., 0] <= truth) & (truth <= limits[..., 1])).mean(axis=0)


def audit_design(name: str, design: Design, store_directory: Path | None) -> dict[str, float]:
    """Return the percentages covered. A failed fit counts as a miss."""
    seed = zlib.crc32(name.encode())
    rng = np.random.default_rng(seed)
    x = design.x
    model = jaxreg.Linear(noise=design.noise)
    sigma = design.compute_sigma(x)
    fits = jaxreg.fit_many(model, x, design.draw_responses(rng, x, FIT_DATASETS), sigma=sigma)
    noise_name = next(iter(design.truth))
    truth = {"intercept": 1, "x": 2, noise_name: design.truth[noise_name]}
    labels = dict(zip(truth, ("intercept", "slope", "noise"), strict=True))
    limits = fits.summary()[["lower", "upper"]]
    row = {
        f"fit: {labels[key]}": _measure_coverage(
            limits.xs(key, level="parameter").to_numpy(), value
        )
        for key, value in truth.items()
    }
    points = np.array([0.1, 0.5, 0.9])
    band = fits.predict(points, sigma=design.compute_sigma(points)).prediction_band()
    # A new point is independent of the data, and of the other points.
    new_y = np.hstack([design.draw_responses(rng, point[None], FIT_DATASETS) for point in points])
    row["band, worst of 3 points"] = min(_measure_coverage(band, new_y))
    if not design.has_bootstrap:
        return row

    def simulate(rng: np.random.Generator, scenario: object) -> dict[str, np.ndarray]:
        arguments = {"x": x, "y": design.draw_responses(rng, x, 1)[0]}
        return arguments if sigma is None else arguments | {"sigma": sigma}

    result = jaxreg.study(
        simulate,
        {"bootstrap": Bootstrapped(model, RESAMPLES)},
        truth=truth,
        n_datasets=BOOTSTRAP_DATASETS,
        seed=seed,
        store=None if store_directory is None else store_directory / f"noise-{seed:08x}",
        progress=False,
    )
    rows = result.rows().reset_index()
    for key, value in truth.items():
        limits = rows.loc[rows["parameter"] == key, ["lower", "upper"]].to_numpy()
        row[f"bootstrap: {labels[key]}"] = _measure_coverage(limits, value)
    return row


def run_audit(store_directory: Path) -> dict[str, pd.DataFrame]:
    """Return the tables of the tuning and the held-out designs."""
    return {
        f"Noise models, {label} designs": pd.DataFrame.from_dict(
            {name: audit_design(name, design, store_directory) for name, design in designs.items()},
            orient="index",
        ).round(1)
        for label, designs in (("tuning", TUNING_DESIGNS), ("held-out", HELD_OUT_DESIGNS))
    }
