"""Coverage of the default intervals and bands of global fits.

    python -m benchmarks.coverage.global_fits [tuning | held-out] [--bootstrap]

Each design's data sets are fitted as one stack. "Noisy" and "quiet" are the levels with the larger
and the smaller sd. A width is that of the default interval over that of the classical one.
"""

import sys
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy.signal import lfilter

import jaxreg
from jaxreg.data.subsets import select_design
from jaxreg.fitting.result import get_estimate
from jaxreg.fitting.verbs import fit_observations

DECAY = jaxreg.Curve(lambda t, a, k, c: a * jnp.exp(-k * t) + c, {"a": 5, "k": 1, "c": 2})
SATURATION = jaxreg.Curve(lambda t, a, k: a * t / (k + t), {"a": 5, "k": 1})
NOISE_KINDS = ("even", "by level", "by mean", "serial")
MAX_ROWS = 150_000
MAX_BOOTSTRAP_ROWS = 6000


class Design(NamedTuple):
    """A curve whose `k` is shared, and the ratio of the levels' sds where those differ."""

    curve: jaxreg.Curve
    level_count: int
    row_count: int
    sd_ratio: float


DESIGNS = {
    "tuning": [Design(DECAY, 2, 12, 3), Design(DECAY, 10, 8, 3), Design(DECAY, 50, 40, 2)],
    "held-out": [
        Design(SATURATION, 3, 10, 4),
        Design(SATURATION, 4, 60, 2),
        Design(SATURATION, 100, 12, 3),
    ],
}


def draw_noise(
    rng: np.random.Generator, kind: str, mean: np.ndarray, is_noisy: np.ndarray, design: Design
) -> np.ndarray:
    """Return noise of the shape of `mean`, which is ``(datasets, levels, rows)``."""
    if kind == "serial":
        innovations = rng.normal(0, 0.08, (*mean.shape[:2], design.row_count + 30))
        return lfilter([1], [1, -0.6], innovations)[..., 30:]
    sd = {"even": 1, "by level": np.where(is_noisy, design.sd_ratio, 1), "by mean": mean / 3}[kind]
    return 0.1 * sd * rng.normal(size=mean.shape)


def measure_design(design: Design, kind: str, uses_bootstrap: bool) -> str:
    """Return one row of the table."""
    rng = np.random.default_rng(0)
    level_count = design.level_count
    max_rows = MAX_BOOTSTRAP_ROWS if uses_bootstrap else MAX_ROWS
    count = int(np.clip(max_rows // (level_count * design.row_count), 10, 2000))
    levels = np.arange(level_count)
    t = np.linspace(0.1, 5, design.row_count)
    amplitudes = 4.0 + levels % 3
    extra = [2.0] * (design.curve is DECAY)
    mean = np.array(design.curve.f(t[None], amplitudes[:, None], 0.8, *extra), float)
    mean = np.broadcast_to(mean, (count, *mean.shape))
    is_noisy = (levels % 2 == 1)[:, None]
    y, new_y = (mean + draw_noise(rng, kind, mean, is_noisy, design) for _ in range(2))
    table = {"t": np.tile(t, level_count), "run": levels.repeat(design.row_count)}
    first = jaxreg.fit(design.curve, "t", y[0].ravel(), data=table, by="run", shared="k")
    data = select_design(get_estimate(first).data, 0, y.reshape(count, -1))
    fits = fit_observations(first.model, data)
    if uses_bootstrap:
        method = jaxreg.studies.Bootstrapped(first.model, 399)
        schemes = method.select_schemes(fits)
        limits = np.empty((count, len(fits.names), 2))
        for scheme in np.unique(schemes):
            is_chosen = schemes == scheme
            subset = select_design(data, 0, data.y[is_chosen])
            boot = method.compute_result(fit_observations(first.model, subset), 0, scheme)
            limits[is_chosen] = boot.interval()
        detail = " ".join(f"{name} {np.mean(schemes == name):.0%}" for name in np.unique(schemes))
    else:
        limits = fits.interval()
        band = fits.predict(table).prediction_band().reshape(*mean.shape, 2)
        is_inside = (band[..., 0] < new_y) & (new_y < band[..., 1])
        detail = f"band {is_inside[:, 1::2].mean():.3f} {is_inside[:, ::2].mean():.3f}"
        detail += f" classical kind {np.mean(fits.covariance_kind == 'classical'):.0%}"
    truth = np.append(amplitudes, 0.8)
    classical = fits.interval(covariance="classical")[:, : len(truth)]
    limits = limits[:, : len(truth)]
    covers, classical_covers = (
        (v[..., 0] < truth) & (truth < v[..., 1]) for v in (limits, classical)
    )
    widths = np.median(np.diff(limits) / np.diff(classical))
    return (
        f"{level_count:4} x {design.row_count:2} {kind:9} {count:5} sets: shared "
        f"{covers[:, -1].mean():.3f} noisy {covers[:, 1:-1:2].mean():.3f} (classical "
        f"{classical_covers[:, 1:-1:2].mean():.3f}) quiet {covers[:, :-1:2].mean():.3f} width "
        f"{widths:.2f} {detail}"
    )


def main() -> None:
    """Print the table for the designs that the command line names."""
    arguments = sys.argv[1:]
    for design in DESIGNS["tuning" if "tuning" in arguments else "held-out"]:
        for kind in NOISE_KINDS:
            print(measure_design(design, kind, "--bootstrap" in arguments), flush=True)


if __name__ == "__main__":
    main()
