"""The t statistics of a noise sd, which allow for tails of any weight.

A variance is a mean of squares, so this is the bootstrap-t of a mean. Its standard error must come
from each resample's own fourth moment: with one for all, a 95% interval covers as little as 70%.
"""

import numpy as np
from jaxtyping import Float

from jaxreg.bootstrapping.replicates import BootstrapRun
from jaxreg.engine.arrays import AnyArray, fetch_writable, run_where_stored
from jaxreg.engine.chunks import KernelCost
from jaxreg.engine.padding import pad_rows
from jaxreg.engine.run import map_batched
from jaxreg.estimates.linearized import LinearizedEstimate
from jaxreg.estimates.linearized_refit import LinearizedRefit
from jaxreg.numerics.distributions import compute_t_scores
from jaxreg.numerics.gram import compute_weighted_sums
from jaxreg.numerics.stacks import compute_norm, divide, get_namespace
from jaxreg.resampling.options import SchemeOptions
from jaxreg.resampling.residuals import compute_noise_sd_influence
from jaxreg.resampling.schemes.pairs import Pairs

MAX_UNBOUNDED_FRACTION = 0.005
"""The fraction of t statistics that may be infinite, or else meaningless."""


def has_noise_pivots(run: BootstrapRun) -> bool:
    """Return whether the noise sd is a root mean square of independently resampled units."""
    scheme = run.job.scheme
    estimate = run.job.estimate
    is_least_squares = estimate.family.is_least_squares and not estimate.model.has_noise_model
    return is_least_squares and scheme.assumes_independence and not scheme.draws_from_family


def compute_noise_pivots(
    run: BootstrapRun,
) -> tuple[AnyArray, Float[np.ndarray, "datasets 1 1"]]:
    """Return the t statistics of resampled rows or groups, and the standard error in the fit."""
    estimate = run.job.estimate
    refit = run.refit
    settings = refit.settings
    assert isinstance(estimate, LinearizedEstimate) and isinstance(refit, LinearizedRefit)
    data = estimate.data
    plan = (
        refit.plan
        if run.job.scheme.picks_independent_units
        else Pairs().make_plan(estimate, SchemeOptions())
    )
    influence = compute_noise_sd_influence(estimate)
    table = pad_rows(
        np.stack(np.broadcast_arrays(data.unit_sizes > 0, influence, influence**2), axis=1)
    )
    unit_count = table.shape[-1]
    batch = refit.make_batch(plan.sampler, table, KernelCost(unit_count, 8 * unit_count, 25))
    sums = map_batched(compute_weighted_sums, batch, settings.progress)
    noise_index = estimate.layout.noise_index
    pivots, unbounded_fraction = _studentize_sums(sums, run.results.states, noise_index=noise_index)
    # Residuals vary less than the noise that they came from, and so do sums over few units.
    df_correction = np.maximum(
        divide(data.n_used, estimate.df), divide(data.n_units, data.n_units - 1)
    )
    with np.errstate(invalid="ignore", over="ignore"):
        log_error = (compute_norm(influence) * df_correction)[:, None]
        # Very few units give resamples of no variance, so Student's t on the log replaces them.
        if (has_few := np.asarray(unbounded_fraction) > MAX_UNBOUNDED_FRACTION).any():
            df = np.broadcast_to(data.n_units, len(has_few))[has_few] - 1
            t = compute_t_scores(df, settings.n_resamples)
            scores = np.nan_to_num(divide(-np.expm1(-t * log_error[has_few]), log_error[has_few]))
            pivots = fetch_writable(pivots)
            pivots[has_few] = np.where(np.isnan(pivots[has_few]), np.nan, scores[:, None])
        return pivots, (refit.origin[:, noise_index, None] * log_error)[..., None]


@run_where_stored
def _studentize_sums(
    sums: Float[np.ndarray, "datasets 3 resamples"], states: np.ndarray, *, noise_index: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the t statistics, with NaN where a refit failed, and the fraction that is infinite."""
    xp = get_namespace(sums, states)
    count, shift, squares = sums.swapaxes(0, 1)
    centered_squares = squares - shift**2 / count
    sd_ratio = xp.sqrt(xp.maximum(1 + 2 * shift, 0))
    errors = xp.sqrt(xp.where(centered_squares > 1e-12 * squares, centered_squares, 0))
    pivots = xp.where(shift == 0, 0, 2 * shift * sd_ratio / ((1 + sd_ratio) * errors))
    return xp.where(xp.isnan(states[:, noise_index]), np.nan, pivots)[:, None], xp.isinf(
        pivots
    ).mean(axis=-1)
