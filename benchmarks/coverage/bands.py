"""The coverage of 95% bands, in percent: ``python -m benchmarks.coverage.bands``.

With ``JAXREG_REFERENCE_DATA`` set, it also checks a GP's band on the ethanol spectrum.
"""

import os
from pathlib import Path

import numpy as np
import pandas as pd

import jaxreg
from benchmarks.coverage.band_designs import HELD_OUT_DESIGNS, TUNING_DESIGNS
from jaxreg import kernels

DATASET_COUNT = 400
BOOTSTRAP_DATASET_COUNT = 60
NEW_RESPONSE_COUNT = 200
GP_DATASET_COUNT = 150

# The rows, length scale and noise sd of a process of amplitude 1 on [0, 10], and the fitted model.
GP_DESIGNS = {
    "tuning: RBF, 12": (12, 1.5, 0.2, jaxreg.GP()),
    "tuning: RBF, little noise, 20": (20, 1, 0.05, jaxreg.GP()),
    "tuning: RBF, much noise, 30": (30, 2, 0.5, jaxreg.GP()),
    "held out: RBF, short scale, 40": (40, 0.4, 0.1, jaxreg.GP()),
    "held out: Matérn fit, 20": (20, 1.5, 0.3, jaxreg.GP(kernels.Matern())),
    "held out: 16 inducing points, 40": (40, 1.5, 0.3, jaxreg.GP(inducing=16)),
}
ETHANOL_RANGES = {"tuning": [(2750, 3100), (800, 1500)], "held out": [(2600, 3600), (1200, 1600)]}


def compute_coverage(band, values):
    """Return the percentage of `values` within `band`, at each point of their last axis."""
    is_inside = (band[..., 0] <= values) & (values <= band[..., 1])
    return 100 * is_inside.reshape(-1, is_inside.shape[-1]).mean(axis=0)


def format_percentages(values):
    return ", ".join(f"{value:.1f}" for value in values)


def simulate_design(design, dataset_count, rng):
    """Return the fits of a stack, the points with their arguments, the true means and new y."""
    x = design.x_distribution.rvs((dataset_count, design.row_count), random_state=rng)
    extra = rng.normal(size=(*x.shape, design.extra_predictor_count))
    y = design.draw_responses(rng, design.compute_mean(x) + extra.sum(axis=-1), x)
    points = design.x_distribution.ppf([0.1, 0.5, 0.9])
    new_x = np.broadcast_to(points, (NEW_RESPONSE_COUNT, dataset_count, 3))
    new_y = design.draw_responses(rng, design.compute_mean(new_x), new_x)
    fit_arguments = {}
    arguments = {"x": np.pad(new_x[0, ..., None], [(0, 0), (0, 0), (0, extra.shape[-1])])}
    if design.compute_weights is not None:
        fit_arguments["weights"] = design.compute_weights(x)
        arguments["weights"] = design.compute_weights(new_x[0])
    fits = jaxreg.fit_many(design.model, np.dstack([x, extra]), y, **fit_arguments)
    return fits, arguments, design.compute_mean(points), new_y


def audit_fit(design):
    """Return the coverage of the analytic bands."""
    fits, arguments, mean, new_y = simulate_design(design, DATASET_COUNT, np.random.default_rng(0))
    prediction = fits.predict(**arguments)
    classical = fits.predict(**arguments, covariance="classical")
    coverages = {
        "prediction": compute_coverage(prediction.prediction_band(), new_y),
        "classical prediction": compute_coverage(classical.prediction_band(), new_y),
    }
    if design.estimates_mean:
        coverages["confidence"] = compute_coverage(prediction.confidence_band(), mean)
    return {name: format_percentages(values) for name, values in coverages.items()}


def audit_bootstrap(design):
    """Return the coverage of the default bootstrap's prediction band."""
    rng = np.random.default_rng(1)
    fits, arguments, _, new_y = simulate_design(design, BOOTSTRAP_DATASET_COUNT, rng)
    band = jaxreg.bootstrap(fits, 999, seed=0).predict(**arguments).prediction_band()
    return {"bootstrap prediction": format_percentages(compute_coverage(band, new_y))}


def audit_jackknife(design):
    """Return the coverage of jackknife+ over new rows with random x, which is what it promises."""
    rng = np.random.default_rng(2)
    fits = simulate_design(design, DATASET_COUNT, rng)[0]
    x = design.x_distribution.rvs((DATASET_COUNT, 50), random_state=rng)
    extra = rng.normal(size=(*x.shape, design.extra_predictor_count))
    y = design.draw_responses(rng, design.compute_mean(x) + extra.sum(axis=-1), x)
    weights = None if design.compute_weights is None else design.compute_weights(x)
    band = jaxreg.loo(fits).predict(np.dstack([x, extra]), weights=weights).prediction_band()
    return {"jackknife+, over all x": f"{compute_coverage(band, y).mean():.1f}"}


def audit_design(design):
    """Return one row of a table. Refits that need a search would take too long."""
    row = audit_fit(design)
    if design.model.is_closed_form:
        row |= audit_bootstrap(design) | audit_jackknife(design)
    return row


def audit_gp(row_count, length_scale, noise_sd, model):
    """Return the mean coverage at 19 points, for curves that are drawn from an RBF process."""
    rng = np.random.default_rng(0)
    points = np.linspace(0.5, 9.5, 19)
    x = np.r_[np.sort(rng.uniform(0, 10, row_count)), points]
    covariance = np.exp(-(((x[:, None] - x) / length_scale) ** 2) / 2)
    curves = rng.multivariate_normal(np.zeros(len(x)), covariance, GP_DATASET_COUNT)
    y = curves + noise_sd * rng.normal(size=curves.shape)
    fits = jaxreg.fit_many(model, x[:row_count], y[:, :row_count])
    row = {}
    for prefix, kind in (("", "auto"), ("classical ", "classical")):
        prediction = fits.predict(points, covariance=kind)
        for name, band, values in (
            ("prediction", prediction.prediction_band(), y),
            ("confidence", prediction.confidence_band(), curves),
        ):
            row[prefix + name] = f"{compute_coverage(band, values[:, row_count:]).mean():.1f}"
    return row


def audit_spectrum(spectrum, lower, upper):
    """Fit every fourth to eighth point, at every offset, and return the coverage of the others."""
    x, y = spectrum[(lower <= spectrum[:, 0]) & (spectrum[:, 0] <= upper)].T
    coverages = {"auto": [], "classical": []}
    for step in range(4, 9):
        for offset in range(step):
            is_fitted = np.arange(len(x)) % step == offset
            fit = jaxreg.fit(jaxreg.GP(), x[is_fitted], y[is_fitted])
            for kind, values in coverages.items():
                band = fit.predict(x[~is_fitted], covariance=kind).prediction_band()
                values.append(compute_coverage(band, y[~is_fitted]).mean())
    return {
        label: format_percentages([min(coverages[kind]), np.mean(coverages[kind])])
        for label, kind in (("least, mean", "auto"), ("classical least, mean", "classical"))
    }


def build_table(rows):
    return pd.DataFrame.from_dict(rows, orient="index").fillna("").reset_index(names="Design")


def audit_gp_tables():
    """Return the tables of Gaussian processes."""
    rows = {name: audit_gp(*design) for name, design in GP_DESIGNS.items()}
    tables = {"Bands of simulated Gaussian processes": build_table(rows)}
    if (directory := os.environ.get("JAXREG_REFERENCE_DATA")) is not None:
        spectrum = pd.read_csv(Path(directory, "ethanol", "ethanol_IR.csv")).to_numpy()
        rows = {
            f"{label}: {lower} to {upper} per cm": audit_spectrum(spectrum, lower, upper)
            for label, ranges in ETHANOL_RANGES.items()
            for lower, upper in ranges
        }
        tables["A GP's prediction band on the ethanol spectrum"] = build_table(rows)
    return tables


def run_audit(store_directory: Path) -> dict[str, pd.DataFrame]:
    """Return each table by its title. The audit is short, so it stores nothing."""
    tables = {
        f"Bands, {label} designs": build_table(
            {name: audit_design(design) for name, design in designs.items()}
        )
        for label, designs in (("tuning", TUNING_DESIGNS), ("held-out", HELD_OUT_DESIGNS))
    }
    return tables | audit_gp_tables()
