"""How often a default fit finds the true period of a series in which Lomb-Scargle finds it.

``python -m benchmarks.gp_periods [first seed] [series per design] [Periodic or SHO] [design ...]``

Lomb-Scargle is SciPy's, with a floating mean, up to 10 cycles for each row. A period counts as
found if it is within half a cycle of the truth over the whole series.
"""

import sys
import time

import numpy as np
from scipy.signal import lombscargle

import jaxreg
from jaxreg import kernels

DESIGNS = ("sine", "noisy", "sawtooth", "nightly", "jittered")
_SPAN = 100


def simulate_cycle(design: str, seed: int) -> tuple[np.ndarray, np.ndarray, float]:
    """Return 40 times, their responses, and the period, which is from 0.3 to 20."""
    rng = np.random.default_rng([seed, DESIGNS.index(design)])
    n = 40
    x = rng.uniform(0, _SPAN, n)
    if design == "nightly":
        x = rng.choice(_SPAN, n, replace=False) + rng.normal(0, 0.06, n)
    if design == "jittered":
        x = np.linspace(0, _SPAN, n) + rng.normal(0, 0.15, n)
    period = np.exp(rng.uniform(np.log(0.3), np.log(20)))
    phases = 2 * np.pi * (x / period + rng.random())
    harmonics = (1, 2, 3, 4) if design == "sawtooth" else (1,)
    signal = sum(np.sin(harmonic * phases) / harmonic for harmonic in harmonics)
    return x, signal + rng.normal(0, 0.7 if design == "noisy" else 0.1, n), period


def is_found(estimate: float, period: float) -> bool:
    """Return whether `estimate` is on the same peak as `period`."""
    return abs(_SPAN / estimate - _SPAN / period) < 0.5


def find_lomb_scargle_period(x: np.ndarray, y: np.ndarray) -> float:
    """Return the period of the highest peak."""
    frequencies = np.arange(1, 10 * len(x), 0.125) / _SPAN
    return 1 / frequencies[lombscargle(x, y, 2 * np.pi * frequencies, floating_mean=True).argmax()]


def audit_design(design: str, first_seed: int, count: int, kernel: kernels.Kernel) -> None:
    """Print the result for the first `count` series in which Lomb-Scargle finds the period."""
    misses = []
    seconds = []
    seed = first_seed
    while len(seconds) < count:
        x, y, period = simulate_cycle(design, seed)
        seed += 1
        if is_found(find_lomb_scargle_period(x, y), period):
            start = time.perf_counter()
            estimate = jaxreg.fit(jaxreg.GP(kernel), x, y).params[0]
            seconds.append(time.perf_counter() - start)
            if not is_found(estimate, period):
                misses.append(f"seed {seed - 1}: {estimate:.3f} for {period:.3f}")
    cells = design, seed - first_seed, count, count - len(misses), f"{np.median(seconds):.3f} s"
    print("|", " | ".join(map(str, cells)), "|", "; ".join(misses), "|", flush=True)


def main(
    first_seed: str = "1000", count: str = "200", kind: str = "Periodic", *designs: str
) -> None:
    print("| Design | Drawn | Lomb-Scargle | jaxreg | Time | Misses |\n|---|--:|--:|--:|--:|---|")
    for design in designs or DESIGNS:
        audit_design(design, int(first_seed), int(count), getattr(kernels, kind)())


if __name__ == "__main__":
    main(*sys.argv[1:])
