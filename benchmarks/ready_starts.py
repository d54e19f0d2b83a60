"""How often a ready curve's default fit reaches the loss of a search that starts at the truth.

    python -m benchmarks.ready_starts [--seed 7] [--count 200] [--signal low] [DESIGN ...]

SciPy runs the searches from the truth and from lmfit's guess. A fit that fails is a miss, even
where the search from the truth diverges too. The search was tuned on seeds 0 to 4.
"""

import argparse
import time
import warnings

import numpy as np
from scipy.optimize import least_squares, leastsq

import jaxreg
from benchmarks.ready_problems import DESIGNS, SIGNALS, draw_problems

RELATIVE_TOLERANCE = 1e-6


def search_rss(design, x, y, start):
    """Return the least sum of squares that SciPy finds from `start`, within the curve's bounds."""
    model = design.model
    names = model.start.function.argument_names
    bounds = np.array([model.bounds.get(name, (None, None)) for name in names], float)
    lower, upper = np.where(np.isnan(bounds), [-np.inf, np.inf], bounds).T

    def compute_residuals(params):
        return design.f(x, *params) - y

    if not np.isfinite(compute_residuals(start)).all():
        return np.inf
    params = leastsq(compute_residuals, start, ftol=1e-10)[0]
    # MINPACK has no bounds. A peak's formula is even in its width.
    if "center" in "".join(names):
        params = np.where([name.endswith("width") for name in names], np.abs(params), params)
    if ((params < lower) | (params > upper)).any():
        start = np.clip(start, lower, upper)
        params = least_squares(compute_residuals, start, bounds=(lower, upper), x_scale="jac").x
    return np.nan_to_num((compute_residuals(params) ** 2).sum(), nan=np.inf)


def search_stack(design, x, y, starts):
    """Return `search_rss` for each problem."""
    with warnings.catch_warnings(action="ignore"):
        return np.array([search_rss(design, *row) for row in zip(x, y, starts, strict=True)])


def count_successes(design, signal, seed, count):
    """Return the columns of the table, from the third on."""
    x, y, truth = draw_problems(design, signal, seed, count)
    target = search_stack(design, x, y, truth) * (1 + RELATIVE_TOLERANCE)
    begin = time.perf_counter()
    fits = jaxreg.fit_many(design.model, x, y)
    seconds = time.perf_counter() - begin
    successes = np.count_nonzero((fits.residuals**2).sum(axis=-1) <= target)
    guess_successes = None
    if design.guess_start is not None:
        with warnings.catch_warnings(action="ignore"):
            guesses = np.array([design.guess_start(*row) for row in zip(x, y, strict=True)])
        guess_successes = np.count_nonzero(search_stack(design, x, y, guesses) <= target)
    failed = fits.status != 0
    divergences = 0
    if failed.any():
        from_truth = jaxreg.Curve(design.model, truth[failed])
        divergences = np.count_nonzero(jaxreg.fit_many(from_truth, x[failed], y[failed]).status)
    return successes, guess_successes, np.count_nonzero(failed), divergences, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("designs", nargs="*", choices=DESIGNS, metavar="DESIGN")
    parser.add_argument("--seed", type=int, default=7)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--signal", choices=SIGNALS)
    arguments = parser.parse_args()
    print("| Curve | Signal | jaxreg | lmfit's guess | Failed | Also from the truth | Seconds |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for name in arguments.designs or DESIGNS:
        for signal in [arguments.signal] if arguments.signal else SIGNALS:
            *counts, seconds = count_successes(
                DESIGNS[name], signal, arguments.seed, arguments.count
            )
            cells = " | ".join("" if count is None else str(count) for count in counts)
            print(f"| {name} | {signal} | {cells} | {seconds:.1f} |", flush=True)


if __name__ == "__main__":
    main()
