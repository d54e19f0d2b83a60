"""The audit of serially correlated noise, and of false alarms in real cross-sectional tables."""

from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy.linalg import toeplitz
from scipy.signal import lfilter
from scipy.stats import norm

import jaxreg
from benchmarks.coverage.tables import compare_row_orders
from jaxreg.studies import Bootstrapped

FIT_DATASET_COUNT = 4000
BOOTSTRAP_DATASET_COUNT = 500
RESAMPLE_COUNT = 999
_RESPONSE_LENGTH = 2000


class Process(NamedTuple):
    """Stationary ARMA noise of variance 1."""

    ar: tuple[float, ...] = ()
    ma: tuple[float, ...] = ()

    @property
    def label(self):
        terms = (("AR", self.ar), ("MA", self.ma))
        labels = [f"{name} {', '.join(map(str, values))}" for name, values in terms if values]
        return " and ".join(labels) or "independent"

    def compute_factor(self, row_count):
        """Return the Cholesky factor of the correlation matrix."""
        impulse = np.eye(1, _RESPONSE_LENGTH)[0]
        response = lfilter([1, *self.ma], [1, *np.negative(self.ar)], impulse)
        covariances = np.correlate(response, response, "full")[_RESPONSE_LENGTH - 1 :]
        return np.linalg.cholesky(toeplitz(covariances[:row_count] / covariances[0]))


class Mean(NamedTuple):
    """A model with its truth. `linearize(x)` returns the true mean and its Jacobian."""

    model: object
    truth: dict
    linearize: Callable
    label: str


def linearize_line(x):
    return 1 + 2 * x, np.stack([np.ones_like(x), x], axis=-1)


def evaluate_peak(x, offset, height, center):
    return offset + height * jnp.exp(-2 * (x - center) ** 2)


def linearize_peak(x):
    shape = np.exp(-2 * x**2)
    return 1 + 12 * shape, np.stack([np.ones_like(x), shape, 48 * x * shape], axis=-1)


def linearize_quadratic(x):
    return 1 + 2 * x - x**2, np.stack([np.ones_like(x), x, x**2], axis=-1)


def linearize_octic(x):
    return 1 + 2 * x, x[..., None] ** np.arange(9)


PEAK_TRUTH = {"offset": 1, "height": 12, "center": 0}
LINE = Mean(jaxreg.Linear(), {"intercept": 1, "x": 2}, linearize_line, "trend")
PEAK = Mean(jaxreg.Curve(evaluate_peak, PEAK_TRUTH), PEAK_TRUTH, linearize_peak, "peak")
QUADRATIC = Mean(
    jaxreg.Polynomial(2), {"intercept": 1, "x": 2, "x^2": -1}, linearize_quadratic, "quadratic"
)
OCTIC_TRUTH = LINE.truth | {f"x^{power}": 0 for power in range(2, 9)}
OCTIC = Mean(jaxreg.Polynomial(8), OCTIC_TRUTH, linearize_octic, "degree 8")


class Design(NamedTuple):
    row_count: int
    noise: Process
    regressor: Process | None = None
    """None is a trend."""
    mean: Mean = LINE
    log_sd_slope: float = 0
    """The noise sd is ``exp(log_sd_slope * x)``."""
    is_skewed: bool = False

    @property
    def label(self):
        parts = [
            f"n={self.row_count}",
            self.mean.label if self.regressor is None else f"{self.regressor.label} x",
            f"{'skewed ' * self.is_skewed}{'uneven ' * bool(self.log_sd_slope)}{self.noise.label}",
        ]
        return "; ".join(parts)


def draw_datasets(design, factors, rng, count):
    """Return x and y, given the `factors` of the regressor and of the noise."""
    shape = count, design.row_count
    x = np.broadcast_to(np.linspace(-1.7, 1.7, design.row_count), shape)
    if design.regressor is not None:
        x = rng.standard_normal(shape) @ factors[0].T
    innovations = rng.exponential(size=shape) - 1 if design.is_skewed else rng.normal(size=shape)
    noise = np.exp(design.log_sd_slope * x) * (innovations @ factors[1].T)
    return x, design.mean.linearize(x)[0] + noise


def simulate_dataset(design, factors, rng, scenario):
    x, y = draw_datasets(design, factors, rng, 1)
    return {"x": x[0], "y": y[0]}


def compute_ideal_widths(design, factors, x):
    """Return the median width of each interval that knows the covariance of the noise."""
    loadings = (
        np.linalg.pinv(design.mean.linearize(x)[1]) * np.exp(design.log_sd_slope * x)[:, None]
    )
    sd = np.linalg.norm(loadings @ factors[1], axis=-1)
    return 2 * norm.ppf(0.975) * np.median(sd, axis=0)


def audit_design(design, seed=0, includes_bootstrap=True):
    """Return the lowest coverage and the largest relative width among the parameters."""
    processes = design.regressor or Process(), design.noise
    factors = [process.compute_factor(design.row_count) for process in processes]
    x, y = draw_datasets(design, factors, np.random.default_rng(seed), FIT_DATASET_COUNT)
    model, truth, *_ = design.mean
    ideal_widths = compute_ideal_widths(design, factors, x[:BOOTSTRAP_DATASET_COUNT])
    true_values = np.array(list(truth.values()))

    def fit_datasets(count):
        shared_x = x[0] if design.regressor is None else x[:count, :, None]
        return jaxreg.fit_many(model, shared_x, y[:count])

    def score_limits(name, limits):
        is_covered = (limits[..., 0] <= true_values) & (true_values <= limits[..., 1])
        widths = limits[..., 1] - limits[..., 0]
        coverage = (is_covered & np.isfinite(widths)).mean(axis=0)
        return format_scores(name, coverage, np.median(widths, axis=0))

    def format_scores(name, coverage, widths):
        return {name: 100 * coverage.min(), f"{name} width": (widths / ideal_widths).max()}

    fits = fit_datasets(FIT_DATASET_COUNT)
    row = {
        "Design": design.label,
        "Serial": 100 * np.mean(fits.covariance_kind == "hac"),
        "Classical": score_limits("Classical", fits.interval(covariance="classical"))["Classical"],
        **score_limits("Fit", fits.interval()),
    }
    if not includes_bootstrap:
        return row
    summary = jaxreg.study(
        partial(simulate_dataset, design, factors),
        {"default": Bootstrapped(model, RESAMPLE_COUNT)},
        truth=truth,
        n_datasets=BOOTSTRAP_DATASET_COUNT,
        seed=seed,
    ).summary()
    summary = summary.loc["default"].loc[list(truth)]
    row |= format_scores("Bootstrap", summary["coverage"], summary["median_width"])
    block = jaxreg.bootstrap(
        fit_datasets(BOOTSTRAP_DATASET_COUNT), RESAMPLE_COUNT, scheme="block", seed=seed
    )
    return row | score_limits("Block", block.interval())


INDEPENDENT = Process()
TUNING_DESIGNS = [
    *(Design(30, noise) for noise in (INDEPENDENT, *(Process((a,)) for a in (0.35, 0.5, 0.8)))),
    Design(30, Process(ma=(0.9,))),
    Design(30, Process((0.8,)), Process((0.8,))),
    Design(30, Process((0.8,)), INDEPENDENT),
    Design(30, Process((0.8,)), log_sd_slope=0.6),
    *(Design(100, noise) for noise in (INDEPENDENT, *(Process((a,)) for a in (0.15, 0.5, 0.8)))),
    Design(100, Process(ma=(0.9,))),
    *(Design(100, Process(ar)) for ar in ((0.05, 0.15), (0.1, 0.6), (0.5, 0.2))),
    Design(100, Process((0.8,)), Process((0.8,))),
    Design(100, Process((0.8,)), INDEPENDENT),
    Design(100, Process((0.5,)), log_sd_slope=0.6),
]
"""The designs on which the rules were chosen."""

HELD_OUT_DESIGNS = [
    Design(30, Process((0.6,)), Process((0.5,)), is_skewed=True),
    Design(30, Process((0.7,)), mean=QUADRATIC),
    Design(30, Process(ma=(0.4,)), Process((0.9,))),
    Design(30, Process((0.7,)), mean=PEAK),
    Design(60, Process((0.4,))),
    Design(100, Process((0.7,)), mean=PEAK),
    Design(100, Process((0.7,)), mean=QUADRATIC, is_skewed=True),
    Design(100, Process((0.25, 0.45)), Process((0.9,))),
    Design(100, Process((0.6,)), Process((0.5,)), log_sd_slope=0.5),
    Design(100, Process(ma=(1.0,)), INDEPENDENT),
    *(Design(100, Process((a,)), mean=OCTIC) for a in (0.7, 0.9)),
    Design(300, Process((0.1,))),
    Design(300, Process((0.3, 0.4)), log_sd_slope=-0.4),
    Design(300, Process((0.9,), (-0.5,))),
]
"""Designs that played no part in choosing the rules."""


REPLICATED_DESIGNS = {
    "6 doubling doses": 2.0 ** np.arange(6),
    "6 evenly spaced doses": np.arange(1.0, 7),
}


def simulate_replicates(x, power, rng, scenario):
    return {"x": x, "y": linearize_line(x)[0] + x**power * rng.normal(size=len(x))}


def audit_replicates():
    """Return the default bootstrap's coverage where each dose is replicated."""
    rows = []
    for (name, doses), count in product(REPLICATED_DESIGNS.items(), (2, 4)):
        row = {"Design": f"{name}, {count} replicates"}
        for label, power in (("Even noise", 0), ("Proportional noise", 1)):
            result = jaxreg.study(
                partial(simulate_replicates, doses.repeat(count), power),
                {"default": Bootstrapped(LINE.model, RESAMPLE_COUNT)},
                truth=LINE.truth,
                n_datasets=2 * BOOTSTRAP_DATASET_COUNT,
                seed=0,
            )
            row[label] = 100 * result.summary()["coverage"].min()
        rows.append(row)
    return pd.DataFrame(rows)


def run_audit(store_directory: Path) -> dict[str, pd.DataFrame]:
    """Return the tables of the section on serial correlation in docs/reference/coverage.md."""
    return {
        "Series: tuning designs": pd.DataFrame(map(audit_design, TUNING_DESIGNS)),
        "Series: held-out designs": pd.DataFrame(map(audit_design, HELD_OUT_DESIGNS)),
        "Replicated x": audit_replicates(),
        "Cross-sectional tables": compare_row_orders(),
    }
