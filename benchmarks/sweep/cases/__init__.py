"""The sweep's cases, by section of the table."""

from benchmarks.sweep.cases import (
    effects,
    families,
    fits,
    hypotheses,
    intervals,
    laboratory,
    large_gp,
    noise,
    panels,
    plots,
    posteriors,
    schemes,
    series,
    studies,
    validation,
)

SECTIONS = {
    "Fits and predictions": fits.CASES,
    "Validation": validation.CASES,
    "Bootstrap schemes": schemes.CASES + series.SCHEME_CASES,
    "Intervals and summaries": intervals.CASES + series.INTERVAL_CASES,
    "Families and kinds of error": families.CASES + noise.CASES,
    "Composites, global fits and functions": laboratory.CASES,
    "Large Gaussian processes": large_gp.CASES,
    "Tests, effects and panels": hypotheses.CASES + effects.CASES + panels.CASES,
    "Posteriors": posteriors.CASES,
    "Studies": studies.CASES,
    "Plots": plots.CASES,
}
CASES = {case.name: case for cases in SECTIONS.values() for case in cases}
