"""The wild bootstrap, with pooled residuals for the rows whose leverage hides their own."""

from dataclasses import replace

import numpy as np
from jaxtyping import Bool, Float

from jaxreg.engine.padding import pad_rows
from jaxreg.engine.samplers import LookupSampler, MaskedSampler, RowLookupSampler, TwoPointSampler
from jaxreg.estimates.estimate import Estimate
from jaxreg.estimates.linearized import LinearizedEstimate
from jaxreg.estimates.refit import SamplerPlan
from jaxreg.families.glm import GLMFamily
from jaxreg.families.perturbation import Perturbation
from jaxreg.numerics.stacks import compute_weighted_mean, divide
from jaxreg.resampling.options import SchemeOptions
from jaxreg.resampling.residuals import pool_row_noise
from jaxreg.resampling.schemes.residual import make_pool_sampler
from jaxreg.resampling.schemes.wild import Wild
from jaxreg.solvers.sandwich import FULL_LEVERAGE

MAX_WILD_LEVERAGE = 0.8
"""Above this leverage, a row's residual is mostly the other rows' noise."""


class WildPooled(Wild):
    """As `Wild`, but a row above `MAX_WILD_LEVERAGE` gets the residual of a random row."""

    name = "wild_pooled"
    perturbation = Perturbation.MIXED_RESIDUALS
    needs_nonzero_residual = False

    def suits_responses(self, estimate: Estimate) -> bool:
        return super().suits_responses(estimate) and not estimate.has_single_trials

    def find_unreliable_errors(self, estimate: Estimate) -> Bool[np.ndarray, " datasets"]:
        # HC3 would divide by the very residuals that this scheme replaces.
        return ((estimate.leverage > MAX_WILD_LEVERAGE) & (estimate.leverage < FULL_LEVERAGE)).any(
            axis=-1
        )

    def make_plan(self, estimate: LinearizedEstimate, options: SchemeOptions) -> SamplerPlan:
        residuals, is_pooled = pool_row_noise(estimate)
        uses_pool = np.broadcast_to(estimate.leverage > MAX_WILD_LEVERAGE, is_pooled.shape)
        if isinstance(family := estimate.family, GLMFamily):
            pool = make_pool_sampler(residuals, is_pooled)
            sampler = _make_count_response_sampler(estimate, family, residuals, pool, uses_pool)
            return self.make_noise_plan(estimate, sampler, estimate.response_scale, "hc3")
        plan = super().make_plan(estimate, options)
        # Multipliers keep a mean square of 1, which the influence on the noise sd assumes.
        rms = np.sqrt(np.nan_to_num(compute_weighted_mean(residuals**2, is_pooled)))
        pool = make_pool_sampler(residuals / np.where(rms > 0, rms, 1), is_pooled)
        problem = plan.problem._replace(noise=np.where(uses_pool, rms, plan.problem.noise))
        return replace(
            plan, sampler=MaskedSampler(plan.sampler, pool, pad_rows(uses_pool)), problem=problem
        )


def _make_count_response_sampler(
    estimate: LinearizedEstimate,
    family: GLMFamily,
    pearson_residuals: Float[np.ndarray, "datasets n"],
    pool: LookupSampler,
    uses_pool: Bool[np.ndarray, "datasets n"],
) -> MaskedSampler:
    """Return a sampler of responses that stay in the family's range, but need not be integers.

    A row's response has the fitted mean, and its own squared residual as its variance. A row that
    `uses_pool` gets a pooled residual instead, before the link, where it cannot leave the range.
    """
    data = estimate.data
    sizes = np.where(data.used, data.row_sizes, 1)
    predictor = np.nan_to_num(estimate.compute_predictor(data.x.values))
    unit_mean = family.compute_mean(predictor)
    mean = sizes * unit_mean
    sd = np.sqrt(
        family.compute_variance(estimate.build_response_params(unit_mean)._replace(sizes=sizes))
    )
    # The working residuals include any dispersion, which `sd` has too.
    unit_sd = np.nan_to_num(divide(sd, estimate.noise_sd[:, None]))
    residuals = np.nan_to_num(pearson_residuals * unit_sd)
    two_point = _make_two_point_sampler(mean, family.mean_bounds[1] * sizes - mean, residuals)

    pooled_row_count = max(uses_pool.sum(axis=-1).max(), 1)
    rows = np.argsort(~uses_pool, axis=-1, kind="stable")[:, :pooled_row_count]
    predictor_sd = np.nan_to_num(
        divide(unit_sd, sizes * family.link_function.compute_mean_derivative(predictor)), posinf=0
    )

    def select_rows(values: np.ndarray) -> np.ndarray:
        return np.take_along_axis(np.broadcast_to(values, mean.shape), rows, axis=-1)[..., None]

    perturbed = select_rows(predictor) + select_rows(predictor_sd) * pool.values[:, None]
    table = select_rows(sizes) * family.compute_mean(perturbed)
    table_indices = np.maximum(uses_pool.cumsum(axis=-1) - 1, 0).astype(np.int32)
    pooled = RowLookupSampler(pool.index_sampler, pad_rows(table_indices), pad_rows(table, axis=1))
    return MaskedSampler(two_point, pooled, pad_rows(uses_pool))


def _make_two_point_sampler(
    mean: np.ndarray, max_increase: np.ndarray, residuals: np.ndarray
) -> TwoPointSampler:
    """Step down or up by the residual. A step that the range limits is taken more often."""
    magnitude = np.abs(residuals)
    down = np.fmin(divide(magnitude**2, np.minimum(magnitude, max_increase)), mean)
    up = np.fmin(divide(magnitude**2, np.minimum(magnitude, mean)), max_increase)
    down = np.where(magnitude > 0, down, 0)
    up = np.where(magnitude > 0, up, 0)
    up_probability = np.nan_to_num(divide(down, down + up))
    return TwoPointSampler(pad_rows(mean - down), pad_rows(mean + up), pad_rows(up_probability))
