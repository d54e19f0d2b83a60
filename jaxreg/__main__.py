"""A demonstration of jaxreg on real data: ``python -m jaxreg``."""

__lazy_modules__ = ["matplotlib.figure"]

import itertools
import time
from pathlib import Path

from matplotlib.figure import Figure

import jaxreg
import jaxreg.plots

RESAMPLE_COUNT = 10_000


def main() -> None:
    """Fit Engel's food budgets, resample them, sample their posterior and validate the fit."""
    engel = jaxreg.datasets.engel()
    print("Spending on food against income, for 235 Belgian households.")
    print(f"Data: {engel.attrs['credit']}\n")
    fit = jaxreg.fit(jaxreg.Linear(), "income", "food", data=engel)
    print(fit, end="\n\n")

    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        bootstrap = jaxreg.bootstrap(fit, RESAMPLE_COUNT, seed=0)
        seconds.append(time.perf_counter() - start)
    print(bootstrap, end="\n\n")
    print("How often would each interval be right, with only the first 15 households?")
    subset_fit = jaxreg.fit(jaxreg.Linear(), "income", "food", data=engel[:15])
    methods = ["percentile", "bca", "auto"]
    print(jaxreg.check_coverage(subset_fit, 250, methods=methods, seed=0), end="\n\n")
    posterior = jaxreg.posterior(fit, seed=0)
    print(posterior, jaxreg.compare(bootstrap=bootstrap, bayes=posterior), sep="\n\n", end="\n\n")
    print(jaxreg.loo(fit), end="\n\n")
    print(jaxreg.check_residuals(fit), end="\n\n")
    polynomial_fit = jaxreg.fit(jaxreg.Polynomial(1), "income", "food", data=engel)
    splits = jaxreg.splits.KFold(10, repeats=20)
    print(
        jaxreg.select(polynomial_fit, degree=range(4), splits=splits, score="mae", seed=0),
        end="\n\n",
    )
    median_model = jaxreg.Linear(family=jaxreg.families.Quantile(0.5))
    print("The median household, by quantile regression.")
    print(
        jaxreg.bootstrap(jaxreg.fit(median_model, "income", "food", data=engel), seed=0), end="\n\n"
    )
    treated = jaxreg.datasets.puromycin().query("state == 'treated'")
    print("An enzyme's rate against its substrate, as a Michaelis-Menten curve (Treloar 1974).")
    kinetics_fit = jaxreg.fit(jaxreg.curves.michaelis_menten(), "conc", "rate", data=treated)
    print(jaxreg.bootstrap(kinetics_fit, RESAMPLE_COUNT, seed=0), end="\n\n")
    print("The same rates with no formula for the curve, as a Gaussian process.")
    print(jaxreg.fit(jaxreg.GP(), "conc", "rate", data=treated), end="\n\n")
    plot_path = _save_corner_plot(bootstrap, posterior)
    print(f"The corner plot of the bootstrap and the posterior is in {plot_path}.")
    print(f"Device: {bootstrap.device}")
    print(f"First bootstrap, with compilation: {seconds[0]:.2f} s")
    refit_rate = RESAMPLE_COUNT / seconds[1]
    print(f"Second: {seconds[1] * 1000:.1f} ms, or {refit_rate:,.0f} refits a second")


def _save_corner_plot(bootstrap: jaxreg.Bootstrap, posterior: jaxreg.Posterior) -> Path:
    """Save a corner plot to an unused file name in the working directory, and return its path."""
    names = itertools.chain(["corner.png"], (f"corner-{k}.png" for k in itertools.count(2)))
    path = next(path for path in map(Path, names) if not path.exists())
    figure = Figure((6.2, 6), layout="constrained")
    jaxreg.plots.corner(bootstrap=bootstrap, bayes=posterior, ax=figure.subplots(2, 2))
    figure.savefig(path, dpi=110)
    return path


if __name__ == "__main__":
    main()
