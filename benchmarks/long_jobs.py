"""Jobs that users wait for, each in a new process, beside another checkout of jaxreg.

    python -m benchmarks.long_jobs CHECKOUT [name ...]

`CHECKOUT` is a directory that holds the other version's `jaxreg` package.
"""

import argparse
import compileall
import json
import subprocess
import sys
import tempfile
import time
from os import environ
from pathlib import Path

from benchmarks.timing import describe_machine, format_duration

_ROOT = Path(__file__).parents[1]
_PREAMBLE = """
import json, time
import jax, jax.numpy as jnp, numpy as np
import jaxreg
from jaxreg import Linear, bootstrap, families, fit, fit_many
rng = np.random.default_rng(11)
classical = {"covariance": "classical"} if hasattr(jaxreg.Fit, "covariance_kind") else {}
def make_lines(*shape):
    x = rng.normal(size=shape)
    return x, x @ np.linspace(0.3, -0.4, shape[-1]) + rng.normal(size=shape[:-1])
def make_peaks(count, n):
    x = np.linspace(-3, 3, n)
    f = lambda x, a, mu, sd, c: a * jnp.exp(-0.5 * ((x - mu) / sd) ** 2) + c
    y = 2 * np.exp(-x**2 / 2) + 0.3 + rng.normal(0, 0.1, (count, n))
    return jaxreg.Curve(f, [1.7, 0.2, 1.2, 0.2]), x, y
def simulate(key, scenario):
    x, noise = jax.random.normal(key, (2, 43))
    return x, 1 + 2 * x + noise * abs(x)
"""
_TIMER = """
seconds = []
while len(seconds) < 2 or (len(seconds) < 25 and sum(seconds[1:]) < 1.5):
    start = time.perf_counter()
    work = {expression}
    seconds.append(time.perf_counter() - start)
print(json.dumps([seconds[0], np.median(seconds[1:]) / (work if {is_work} else 1)]))
"""
# Each job's title, setup and timed expression.
JOBS = {
    "study": (
        "A study's default intervals, 150 data sets of 43 rows",
        "methods = {'default': jaxreg.studies.Bootstrapped(Linear(), 999)}",
        "jaxreg.study(simulate, methods, truth={'x': 2}, n_datasets=150, seed=0).summary()",
    ),
    "stack": (
        "Calibrated intervals of a stack, 70 × 57 rows × 4 parameters",
        "x, y = make_lines(70, 57, 3)",
        "bootstrap(fit_many(Linear(), x, y), 1999, scheme='pairs', seed=0).interval()",
    ),
    "curves": (
        "`fit_many` of 100,000 peaks of 83 rows, with standard errors",
        "data = make_peaks(100_000, 83)",
        "fit_many(*data).stderr",
    ),
    "classical": (
        'The same with `covariance="classical"`',
        "data = make_peaks(100_000, 83)",
        "fit_many(*data, **classical).stderr",
    ),
    "lines": (
        "`fit_many` of 150,000 linear models, 47 rows × 4, with standard errors",
        "x, y = make_lines(150_000, 47, 3)",
        "fit_many(Linear(), x, y).stderr",
    ),
    "posteriors": (
        "Posteriors of 1,000 lines of 43 rows",
        "fits = fit_many(Linear(), *make_lines(1000, 43, 1))",
        "jaxreg.posterior(fits, seed=0).draws",
    ),
    "logistic": (
        "1,000 effective draws of a logistic posterior, 3,700 rows × 14",
        "x, y = make_lines(3700, 13); logistic = fit(Linear(family=families.Binomial()), x, y > 0)",
        "jaxreg.posterior(logistic, seed=0).summary()['ess_bulk'].min() / 1000",
    ),
    "loo": (
        "Poisson `loo`, 10,000 rows × 6",
        "x, y = make_lines(10_000, 5); y = rng.poisson(np.exp(y / 3)); "
        "counts = fit(Linear(family=families.Poisson()), x, y)",
        "jaxreg.loo(counts).scores()",
    ),
    "gp": (
        "One `GP` of 100 rows",
        "x = rng.uniform(0, 10, 100); y = np.sin(x) + rng.normal(0, 0.3, 100)",
        "fit(jaxreg.GP(), x, y).params",
    ),
    "pairs": (
        "Pairs bootstrap and percentile interval, 1,100 rows × 9 × 9,999",
        "x, y = make_lines(1100, 8)",
        "bootstrap(fit(Linear(), x, y), scheme='pairs', seed=0).interval(method='percentile')",
    ),
    "peak": (
        "Pairs refits of a peak, 110 rows × 9,999",
        "curve, x, y = make_peaks(1, 110)",
        "bootstrap(fit(curve, x, y[0]), scheme='pairs', seed=0).draws",
    ),
}
# These expressions give the amount of work, by which the time is divided.
_WORK_COUNTING_JOBS = ("logistic",)
SCRIPT = """
import numpy as np, jaxreg
x = np.linspace(0.2, 4, 23)
noise = np.random.default_rng(3).normal(0, 0.1, 23)
print(jaxreg.bootstrap(jaxreg.fit(jaxreg.Linear(), x, 1 + x + noise), seed=0))
decay = jaxreg.curves.exponential_decay()
print(jaxreg.bootstrap(jaxreg.fit(decay, x, 3 * np.exp(-x) + noise), seed=0))
"""


def run_code(code: str, checkout: Path, cache_directory: str) -> tuple[float, str]:
    """Run `code` with the jaxreg of `checkout`. Return its seconds and its output."""
    settings = {"XDG_CACHE_HOME": cache_directory, "JAX_ENABLE_COMPILATION_CACHE": "true"}
    start = time.perf_counter()
    output = subprocess.check_output(
        [sys.executable, "-c", code], cwd=checkout, env=environ | settings, text=True
    )
    return time.perf_counter() - start, output


def time_job(name: str, checkout: Path) -> list[float]:
    """Return the seconds of the first call, with an empty cache, and of a repeat."""
    _, setup, expression = JOBS[name]
    timer = _TIMER.format(expression=expression, is_work=name in _WORK_COUNTING_JOBS)
    with tempfile.TemporaryDirectory() as directory:
        return json.loads(run_code(_PREAMBLE + setup + timer, checkout, directory)[1])


def time_script(checkout: Path) -> list[float]:
    """Return the seconds of the first ever run of `SCRIPT`, and of the next."""
    with tempfile.TemporaryDirectory() as directory:
        return [run_code(SCRIPT, checkout, directory)[0] for _ in range(2)]


def main() -> None:
    """Print a row for each job."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("names", nargs="*", choices=[*JOBS, "script"], metavar="name")
    options = parser.parse_args()
    for checkout in (_ROOT, options.checkout):
        # An installed package has its bytecode, as the libraries that it imports do.
        compileall.compile_dir(checkout / "jaxreg", quiet=1)
    print(describe_machine(), end="\n\n")
    print("| Job | First | Ratio | Repeat | Ratio |\n|---|--:|--:|--:|--:|")
    for name in options.names or [*JOBS, "script"]:
        title = JOBS[name][0] if name in JOBS else "A script with two default bootstraps, whole"
        current, other = (
            time_job(name, checkout) if name in JOBS else time_script(checkout)
            for checkout in (_ROOT, options.checkout)
        )
        cells = (f"{format_duration(a)} | {b / a:.3g}" for a, b in zip(current, other, strict=True))
        print(f"| {title} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
