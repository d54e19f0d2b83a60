"""Default intervals for independent rows or groups, beside SciPy's and the classical interval."""

import warnings

import numpy as np
import pandas as pd
import scipy.stats

import jaxreg
from benchmarks.coverage.designs import HELD_OUT_DESIGNS, TUNING_DESIGNS
from jaxreg.studies import Analytic, Bootstrapped

DESIGN_SETS = {"Tuning designs": TUNING_DESIGNS, "Held-out designs": HELD_OUT_DESIGNS}


def compute_scipy_interval(x, y, seed, data):
    """Return SciPy's default interval for least squares: BCa, from 9,999 resamples of the units."""
    x = np.reshape(x, (len(y), -1))
    weights = np.broadcast_to(data.get("sigma", 1.0), y.shape) ** -2
    rows = np.column_stack([np.ones(len(y)), x, y])
    k = rows.shape[1]
    units = np.asarray(data.get("groups", np.arange(len(y))))
    moments = np.eye(units.max() + 1)[units].T @ (
        (weights[:, None] * rows)[:, :, None] * rows[:, None]
    ).reshape(len(y), -1)

    def compute_slope(indices, axis):
        resample_indices = np.atleast_2d(indices).astype(int)
        flat_indices = resample_indices + len(moments) * np.arange(len(resample_indices))[:, None]
        counts = np.bincount(flat_indices.ravel(), minlength=len(resample_indices) * len(moments))
        sums = (counts.reshape(len(resample_indices), -1) @ moments).reshape(-1, k, k)
        # As `lstsq` would, this gives 0 for a column that is all zeros in a resample.
        gram = sums[:, :-1, :-1] + 1e-12 * np.eye(k - 1)
        return np.linalg.solve(gram, sums[:, :-1, -1:])[:, 1, 0].reshape(indices.shape[:-1])

    unit_indices = np.arange(len(moments))
    with warnings.catch_warnings(action="ignore"):
        limits = scipy.stats.bootstrap((unit_indices,), compute_slope, rng=seed).confidence_interval
    return {"x" if x.shape[1] == 1 else "x0": (compute_slope(unit_indices, -1), *limits)}


def audit_design(name, design, store_directory):
    """Return the study summary of `design`, and the fraction of each default scheme and method."""
    model = design.model
    resample_count = 999 if design.is_iterative else 9999
    methods = {
        "default": Bootstrapped(model, resample_count),
        "percentile": Bootstrapped(model, resample_count, method="percentile"),
        "analytic": model,
        "classical": Analytic(model, covariance="cluster" if design.has_groups else "classical"),
    }
    if isinstance(model, jaxreg.Linear) and not design.is_iterative:
        methods["SciPy"] = compute_scipy_interval
    else:
        # The same interval as SciPy's, whose loop over iterative fits would take days.
        methods["SciPy"] = Bootstrapped(model, resample_count, scheme="pairs", method="bca")
    result = jaxreg.study(
        lambda key, scenario: design.simulate(key),
        methods,
        truth=design.truth,
        scenarios=[{"design": name}],
        n_datasets=200 if design.is_iterative else 2000,
        seed=0,
        store=store_directory / "".join(c if c.isalnum() else "_" for c in name),
    )
    rows = result.rows().query("method == 'default'")
    rows = rows[rows["parameter"] == next(iter(design.truth))]
    choice_counts = (rows["scheme"].astype(str) + " " + rows["interval"].astype(str)).value_counts()
    return result.summary().droplevel("design"), choice_counts / choice_counts.sum()


def summarize_design(name, design, table, choice_fractions):
    """Return the report row of `design`, from the results of `audit_design`."""
    target, *other_names = design.truth
    default_row = table.loc["default", target]
    percentile_row = table.loc["percentile", target]
    coverage_percent = 100 * table["coverage"]

    def find_worst_coverage(method):
        values = [coverage_percent[method, other] for other in other_names]
        return max(values, key=lambda value: abs(value - 95))

    return {
        "Design": name,
        "Bootstrap": coverage_percent["default", target],
        "±": 100 * default_row["coverage_mc_error"],
        "Other": find_worst_coverage("default"),
        "Width": f"{default_row['median_width'] / percentile_row['median_width']:.2f}",
        "90th percentile": f"{default_row['p90_width'] / percentile_row['p90_width']:.2f}",
        "Commonest choice": f"{choice_fractions.index[0]}, {choice_fractions.iloc[0]:.0%}",
        "Fit": coverage_percent["analytic", target],
        "Fit, other": find_worst_coverage("analytic"),
        "SciPy": coverage_percent["SciPy", target],
        "Classical": coverage_percent["classical", target],
    }


def plot_coverage(tables, path):
    import matplotlib.pyplot as plt

    height_ratios = [len(table) + 1 for table in tables.values()]
    figure_size = 8, 1.2 + 0.22 * sum(height_ratios)
    figure, axes = plt.subplots(
        len(tables),
        squeeze=False,
        sharex=True,
        height_ratios=height_ratios,
        figsize=figure_size,
        layout="constrained",
    )
    for ax, (title, table) in zip(axes[:, 0], tables.items(), strict=True):
        ax.axvspan(92, 97.5, color="0.92")
        ax.axvline(95, color="0.5", linewidth=0.8)
        for label, marker, color in (
            ("Classical", "x", "0.45"),
            ("SciPy", "s", "C1"),
            ("Fit", "^", "C2"),
        ):
            values = table[label].clip(lower=70)
            ax.plot(values, table["Design"], marker, color=color, markersize=4.5, label=label)
        ax.errorbar(
            table["Bootstrap"],
            table["Design"],
            xerr=2 * table["±"],
            fmt="o",
            markersize=4.5,
            label="Bootstrap",
        )
        ax.set(title=title, ylim=(len(table) - 0.4, -0.6))
        ax.tick_params(axis="y", labelsize=8)
    ax.set(xlim=(69, 100.5), xlabel="Coverage of a 95% interval, % (any below 70 is at 70)")
    figure.legend(*ax.get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.savefig(path, dpi=110)


def run_audit(store_directory):
    """Return a table for each set of designs, and draw them in `store_directory`."""
    tables = {
        title: pd.DataFrame(
            summarize_design(name, design, *audit_design(name, design, store_directory))
            for name, design in designs.items()
        )
        for title, designs in DESIGN_SETS.items()
    }
    plot_coverage(tables, store_directory / "coverage.png")
    return tables
