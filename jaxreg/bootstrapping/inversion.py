"""The bootstrap of `Fit.invert`."""

from functools import partial

import numpy as np

from jaxreg.bootstrapping.bands import predict_from_refits
from jaxreg.bootstrapping.calibration import CalibratedTails
from jaxreg.bootstrapping.distribution import DrawDistribution
from jaxreg.bootstrapping.interval_estimators import (
    IntervalRequest,
    PercentileEstimator,
    RefitIntervalEstimator,
)
from jaxreg.bootstrapping.intervals import DRAW_METHODS, Interval
from jaxreg.bootstrapping.record import BootstrapRecord
from jaxreg.bootstrapping.replicates import BootstrapRun
from jaxreg.draws.moments import compute_mean_and_sd
from jaxreg.effects.inverse_draws import draw_solutions
from jaxreg.effects.inversion import BandInversion, InvertedReadings, ReadingErrors
from jaxreg.effects.readings import InversionArguments, Readings
from jaxreg.effects.solutions import Solutions
from jaxreg.predictions.new_rows import NewRows

# It follows the key of the refits, so that no other random stream is the same.
_READING_STREAM = 0x72656164
# A band's Monte Carlo error is several times this fraction of its width.
_BAND_TOLERANCE = 1e-3


class InversionEstimator(PercentileEstimator):
    """The default interval inverts the bootstrap's own bands. Other methods read the draws."""

    automatic_method = InvertedReadings.method

    def __init__(
        self,
        distribution: DrawDistribution,
        parameters: RefitIntervalEstimator,
        solutions: Solutions,
    ) -> None:
        super().__init__(distribution)
        self._parameters = parameters
        self._solutions = solutions

    def _apply_method(
        self, name: str, request: IntervalRequest, mask: np.ndarray, tails: CalibratedTails | None
    ) -> Interval:
        if name in DRAW_METHODS:
            return super()._apply_method(name, request, mask, tails)
        predict = partial(
            predict_from_refits, self._parameters, method="auto", failed=request.failed
        )
        limits = BandInversion(self._solutions, predict, _BAND_TOLERANCE).compute_limits(
            request.tail
        )
        # The bands' quantiles are as uncertain as those of these draws.
        errors = super()._apply_method("percentile", request, mask, tails).errors
        return Interval(limits, errors, name)


def invert_refits(record: BootstrapRecord, arguments: InversionArguments) -> BootstrapRecord:
    """Return the record of the x of some readings, under the refits behind `record`."""
    parameters = record.get_context()
    run = parameters.distribution.run
    if run.job.options.truth is not None:
        raise ValueError(
            "`invert` needs a bootstrap of the data, but this one was simulated from a `truth`. "
            "Leave out `truth`."
        )
    inverted = InvertedReadings(Readings.from_arguments(run.job.estimate, arguments))
    draws = draw_solutions(inverted, partial(_draw_responses, run), run.job.settings.n_resamples)
    distribution = DrawDistribution.from_values(inverted.values, draws)
    estimator = InversionEstimator(distribution, parameters, inverted.solutions)
    return record.replace_quantities(inverted.names, estimator, inverted.solutions.notes)


def _draw_responses(
    run: BootstrapRun, rows: NewRows, replicates: np.ndarray, reading_index: int
) -> np.ndarray:
    """Return each refit's curve plus Student's t noise, of the size that the fit's bands have."""
    estimate = run.job.estimate
    predictors = run.evaluate_quantity(estimate.make_predictor_quantity(rows.points.values))[0]
    curves = estimate.family.compute_mean(np.asarray(predictors))
    prediction = estimate.predict_rows(rows, None)
    errors = ReadingErrors.from_prediction(prediction, replicates)
    rng = np.random.default_rng([*run.job.settings.key.ravel(), _READING_STREAM, reading_index])
    noise = rng.standard_normal(run.results.status.shape)
    if estimate.is_noise_sd_estimated:
        df = np.where(estimate.df > 0, estimate.df, 1)[:, None]
        noise *= np.sqrt(df / rng.chisquare(df, noise.shape))
    sd = errors.noise_sd
    # A refit's state holds neither a random curve nor any absorbed effects.
    if estimate.model.has_latent_curve:
        sd = np.hypot(*errors)
    elif estimate.data.x.absorbed_count:
        refit_sd = compute_mean_and_sd(curves, estimate.to_stack(prediction.mean))[1]
        sd = np.sqrt(sd**2 + np.maximum(errors.curve_sd**2 - refit_sd**2, 0))
    return curves + sd[..., None] * noise[:, None]
