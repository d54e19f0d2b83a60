"""The level at which a percentile interval covers as it should (Beran 1987; Martin 1990).

An outer resample's interval covers the truth if its tails are no larger than the truth's *depth*:
the fraction of inner refits on the side of it that has fewer. A quantile of the depths is the tail.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxreg.bootstrapping.distribution import RefitDistribution
from jaxreg.bootstrapping.double_bootstrap import DoubleBootstrap
from jaxreg.bootstrapping.replicates import BootstrapRun
from jaxreg.draws.quantiles import compute_quantile_limits, count_successes, find_tied_tails
from jaxreg.draws.quantities import AffineQuantity, Quantity
from jaxreg.engine.arrays import AnyArray, run_where_stored
from jaxreg.numerics.distributions import compute_normal_cdf, compute_t_quantile
from jaxreg.numerics.stacks import get_namespace
from jaxreg.solvers.sides import SideCounts

_MIN_OUTER_COUNT = 20
MIN_TAIL_FRACTION = 0.08
"""The floor on a calibrated tail, over the stated one. Inner refits cannot resolve a smaller tail,
and without a floor widths would grow with the number of draws."""


class CalibratedTails(NamedTuple):
    """Tail probabilities, and their Monte Carlo errors."""

    values: Float[np.ndarray, "datasets k"]
    errors: Float[np.ndarray, "datasets k"]


class _DepthBlock(NamedTuple):
    datasets: np.ndarray
    depths: AnyArray
    """``(datasets, k, outer)``."""


class Calibration:
    """Finds the calibrated tails of any quantities of one bootstrap."""

    def __init__(self, run: BootstrapRun, cached_quantities: list[Quantity]) -> None:
        """The depths of `cached_quantities` are stored, since each level needs them again."""
        self._double_bootstrap = DoubleBootstrap(run.job, run.refit)
        self._run = run
        self._depths: dict[Quantity, list[_DepthBlock]] = {
            quantity: [] for quantity in cached_quantities
        }

    def compute_tails(
        self, quantities: Iterable[Quantity], tail: float, mask: Bool[np.ndarray, " datasets"]
    ) -> list[CalibratedTails]:
        """Calibrate the data sets in `mask`. The others keep `tail`."""
        quantities = list(quantities)
        origin = self._run.refit.origin
        shapes = (quantity.evaluate(origin[..., None]).shape[:2] for quantity in quantities)
        outputs = [CalibratedTails(np.full(shape, tail), np.zeros(shape)) for shape in shapes]
        datasets = np.flatnonzero(mask & self._run.has_draws)

        def store_tails(output: CalibratedTails, block: _DepthBlock) -> None:
            values, errors = _compute_depth_quantiles(block.depths, tail)
            output.values[block.datasets] = values
            output.errors[block.datasets] = errors

        first = quantities[0] if len(quantities) == 1 else None
        if isinstance(first, AffineQuantity) and first in self._depths:
            for block in self._get_cached_depths(first, datasets):
                store_tails(outputs[0], block)
            return outputs
        for dataset in datasets.tolist():
            for quantity, output in zip(quantities, outputs, strict=True):
                counts = self._double_bootstrap.count_dataset_sides(quantity, dataset)
                store_tails(output, _DepthBlock(np.array([dataset]), _compute_depths(counts)))
        return outputs

    def _get_cached_depths(
        self, quantity: AffineQuantity, datasets: np.ndarray
    ) -> list[_DepthBlock]:
        blocks = self._depths[quantity]
        known = [block.datasets for block in blocks]
        missing = np.setdiff1d(datasets, np.concatenate(known)) if known else datasets
        for indices, counts in self._double_bootstrap.count_stack_sides(quantity, missing):
            blocks.append(_DepthBlock(indices, _compute_depths(counts)))
        return blocks


def replace_tied_tails(
    tails: CalibratedTails, distribution: RefitDistribution, tail: float
) -> CalibratedTails:
    """Use Student's tail where a tail of the draws ties with the estimate, as on a bound.

    The truth's depth then counts those ties, and says nothing of the other limit.
    """
    draws = distribution.get_ranked_draws(counts_failures=False)
    is_tied = find_tied_tails(draws, distribution.estimate, tail)
    if not is_tied.any():
        return tails
    estimate = distribution.run.job.estimate
    unit_count = estimate.data.n_units
    df = np.fmax(np.minimum(estimate.df, unit_count - 1), 1)
    # This is the expanded percentile interval of Hesterberg (2015).
    expanded = compute_normal_cdf(compute_t_quantile(df, tail) * np.sqrt(unit_count / df))
    values = np.where(
        is_tied, np.maximum(expanded, MIN_TAIL_FRACTION * tail)[:, None], tails.values
    )
    return CalibratedTails(values, np.where(is_tied, 0, tails.errors))


@run_where_stored
def _compute_depths(counts: SideCounts) -> Float[np.ndarray, "datasets k outer"]:
    """Return the truth's depth in each outer resample; NaN if that could not be fitted."""
    xp = get_namespace(counts.total)
    outer_count = counts.total.shape[-1]
    minority_count = (counts.total - abs(counts.balance)) / 2
    # With an even offset within its step, the depth of a pivot is exactly uniform.
    offsets = ((np.arange(outer_count) + 0.5) / outer_count)[None, None]
    return xp.where(counts.total > 0, (minority_count + offsets) / (counts.total + 1), np.nan)


def _compute_depth_quantiles(depths: AnyArray, tail: float) -> tuple[np.ndarray, np.ndarray]:
    values, errors = (
        array[..., 0] for array in compute_quantile_limits(depths, np.array([2 * tail] * 2), False)
    )
    count = count_successes(depths)[..., 0]
    # The smallest depth only bounds a quantile that lies beyond it.
    values = values * np.minimum(2 * tail * (count + 1), 1)
    is_usable = count >= _MIN_OUTER_COUNT
    min_tail = MIN_TAIL_FRACTION * tail
    values = np.where(is_usable, np.clip(values, min_tail, 0.5), tail)
    return values, np.where(is_usable & (values > min_tail), np.nan_to_num(errors, posinf=0), 0)
