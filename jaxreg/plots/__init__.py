"""Figures of fits, resamples, held-out predictions and studies.

Each function draws on `ax`, or on a new figure, and returns the axes. Those with several
panels take and return an array of axes. No Matplotlib setting is changed.
"""

from jaxreg.plots.checks import calibration, diagnostics, parity, qq, residual_histogram, residuals
from jaxreg.plots.corners import corner
from jaxreg.plots.curves import ensemble, fit, folds
from jaxreg.plots.distributions import parameters, scores, selection
from jaxreg.plots.effects import effect
from jaxreg.plots.overlays import bands, forest, predictive, trace
from jaxreg.plots.studies import coverage, power, ranks, zip_plot

__all__ = [
    "bands",
    "calibration",
    "corner",
    "coverage",
    "diagnostics",
    "effect",
    "ensemble",
    "fit",
    "folds",
    "forest",
    "parameters",
    "parity",
    "power",
    "predictive",
    "qq",
    "ranks",
    "residual_histogram",
    "residuals",
    "scores",
    "selection",
    "trace",
    "zip_plot",
]
