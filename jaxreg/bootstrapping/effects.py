"""The bootstrap of marginal effects."""

from collections.abc import Sequence

import numpy as np

from jaxreg.bootstrapping.calibration import CalibratedTails
from jaxreg.bootstrapping.distribution import DrawDistribution, RefitDistribution
from jaxreg.bootstrapping.interval_estimators import (
    IntervalEstimator,
    IntervalRequest,
    PercentileEstimator,
    RefitIntervalEstimator,
)
from jaxreg.bootstrapping.intervals import Interval
from jaxreg.bootstrapping.record import BootstrapRecord
from jaxreg.effects.contrasts import EffectPlan
from jaxreg.effects.latent import LatentEffects
from jaxreg.effects.marginal import (
    add_absorbed_errors,
    build_effect_quantity,
    depends_on_absorbed_effects,
)
from jaxreg.estimates.estimate import LatentEstimate
from jaxreg.estimates.uncertainty import AUTOMATIC
from jaxreg.numerics.distributions import compute_normal_quantile, scale_normals

# It follows the key of the refits, so that no other random stream is the same.
_ABSORBED_STREAM = 0x61627362


def estimate_effects(
    record: BootstrapRecord, predictors: str | Sequence[str] | None
) -> BootstrapRecord:
    """Return the record of the effects of `predictors`, under the refits behind `record`."""
    parameters = record.get_context()
    run = parameters.distribution.run
    estimate = run.job.estimate
    plan = EffectPlan.from_observations(estimate.data, predictors)
    if isinstance(estimate, LatentEstimate):
        effects = LatentEffects.from_plan(estimate, plan)
        states = np.where(run.results.status[:, None] == 0, run.results.states, np.nan)
        draws = effects.draw_effects(states, run.job.settings.key)
        drawn = DrawDistribution.from_values(effects.compute_values(), draws)
        return record.replace_quantities(plan.names, PercentileEstimator(drawn), plan.notes)
    quantity = build_effect_quantity(estimate, plan)
    covariance = None
    if depends_on_absorbed_effects(quantity, estimate):
        origin = run.refit.origin
        quantity, covariance = add_absorbed_errors(estimate, quantity, origin, AUTOMATIC)
    distribution = RefitDistribution(run, quantity)
    estimator: IntervalEstimator = RefitIntervalEstimator(distribution, parameters.calibration)
    if covariance is not None:
        estimator = _AbsorbedEstimator(estimator, covariance, run.job.settings.key)
    return record.replace_quantities(plan.names, estimator, plan.notes)


class _AbsorbedEstimator(PercentileEstimator):
    """Refits hold only the slopes, so the error in the absorbed effects is added to theirs."""

    automatic_method = "widened"

    def __init__(self, slopes: IntervalEstimator, covariance: np.ndarray, key: np.ndarray) -> None:
        distribution = slopes.distribution
        rng = np.random.default_rng([*key.ravel(), _ABSORBED_STREAM])
        noise = scale_normals(covariance, rng.standard_normal(distribution.draws.shape))
        super().__init__(
            DrawDistribution.from_values(distribution.estimate, distribution.draws + noise)
        )
        self._slopes = slopes
        self._sd = np.sqrt(np.abs(np.einsum("...ii->...i", covariance)))

    def compute_interval(
        self, request: IntervalRequest, tails: CalibratedTails | None = None
    ) -> Interval:
        if request.method != "auto":
            return super().compute_interval(request, tails)
        interval = self._slopes.compute_interval(request, tails)
        center = self.distribution.estimate[..., None]
        margins = compute_normal_quantile(request.tail) * self._sd[..., None]
        limits = center + np.array([-1, 1]) * np.hypot(interval.limits - center, margins)
        return Interval(limits, interval.errors, self.automatic_method, interval.notes)
