"""Allowing for the search over parameters that have no effect under the null (Davies 1987).

A fit places a peak wherever the noise most resembles one, so it is the best of several trials.
Their effective number is measured by fitting the model, with its own starts and searches, to data
that are simulated under the null. A test exists only where its fit succeeded, so failures are
left out.
"""

import jax
import numpy as np
from jaxtyping import Float

from jaxreg.data.subsets import select_design
from jaxreg.estimates.linearized import LinearizedEstimate
from jaxreg.families.generative import PredictiveFamily
from jaxreg.numerics.stacks import select_datasets

_SIMULATION_COUNT = 199
_MIN_SUCCESS_COUNT = 20
_QUANTILE = 0.25
# A count below this is within the simulation's error of 1.
_MIN_TRIAL_COUNT = 1.3


def simulate_null_responses(
    estimate: LinearizedEstimate, dataset: int, predictor: Float[np.ndarray, "datasets n"]
) -> Float[np.ndarray, "count n"]:
    """Draw responses about the `predictor` of one `dataset`, with the noise of `estimate`."""
    family = estimate.family
    data = estimate.data
    # A fixed seed, so that a test is repeatable.
    scores = np.random.default_rng(0).normal(size=(_SIMULATION_COUNT, data.y.shape[1]))
    mean = np.nan_to_num(family.compute_mean(predictor))
    if family.has_link_scale and isinstance(family, PredictiveFamily):
        params = estimate.build_response_params(mean)
        params = select_datasets(jax.tree.map(np.atleast_2d, params), [dataset])
        return family.compute_quantile(params, scores)
    sd = estimate.residual_sd if estimate.has_noise_model else estimate.noise_sd
    errors, mean = select_datasets((data.errors, mean), [dataset])
    return mean + errors.unwhiten(sd[dataset] * scores[None])[0]


def fit_responses(
    estimate: LinearizedEstimate, dataset: int, y: Float[np.ndarray, "count n"]
) -> LinearizedEstimate:
    """Fit the model of `estimate` from scratch to each of `y`, on the design of one `dataset`."""
    model = estimate.fitted_model.select_dataset(dataset)
    fits = model.fit_observations(select_design(estimate.data, dataset, y))
    assert isinstance(fits, LinearizedEstimate)
    return fits


def estimate_trial_count(null_p_values: np.ndarray) -> float:
    """Return how many independent tests have a least p-value like these `null_p_values`."""
    p_values = null_p_values[~np.isnan(null_p_values)]
    if len(p_values) < _MIN_SUCCESS_COUNT:
        return 1.0
    quantile = np.clip(np.quantile(p_values, _QUANTILE), 1e-12, _QUANTILE)
    count = float(np.log1p(-_QUANTILE) / np.log1p(-quantile))
    return count if count >= _MIN_TRIAL_COUNT else 1.0


def correct_p_value(p_value: np.ndarray, trial_counts: np.ndarray) -> np.ndarray:
    """Return the probability that the least of `trial_counts` p-values is at most `p_value`."""
    with np.errstate(divide="ignore"):
        corrected = -np.expm1(trial_counts * np.log1p(-p_value))
    return np.where(trial_counts > 1, corrected, p_value)
