"""The table of each group's effects."""

__lazy_modules__ = ["pandas"]

import itertools

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxreg.data.settings import check_level
from jaxreg.draws.moments import compute_mean_and_sd
from jaxreg.draws.quantiles import check_draw_count, compute_quantile_limits
from jaxreg.numerics.stack_axes import Stacking
from jaxreg.reports import build_summary, build_table


def summarize_group_effects(
    effects: Float[np.ndarray, "datasets draws groups q"],
    labels: np.ndarray,
    terms: tuple[str, ...],
    stacking: Stacking,
    level: float,
) -> "pd.DataFrame":
    """Return a row for each group and term of `effects`."""
    tail = check_level(level)
    draws = np.ascontiguousarray(effects.reshape(*effects.shape[:2], -1).mT)
    check_draw_count(draws.shape[-1], tail, level)
    mean, sd = compute_mean_and_sd(draws, np.zeros(draws.shape[:2]))
    limits = compute_quantile_limits(draws, np.array([tail, 1 - tail]), True)[0]
    columns = {"mean": mean, "sd": sd, "lower": limits[..., 0], "upper": limits[..., 1]}
    rows = list(itertools.product(pd.Index(labels).tolist(), terms))
    title = f"What each group adds to the coefficients: {level * 100:g}% equal-tailed intervals"
    return build_summary(build_table(columns, rows, ("group", "term"), stacking), title, {}, [])
