"""The posterior of `Fit.invert`."""

from dataclasses import replace
from functools import partial

import numpy as np

from jaxreg.bayes.bands import PosteriorBands
from jaxreg.bayes.point_groups import read_point_groups
from jaxreg.bayes.record import PosteriorRecord
from jaxreg.bayes.simulation import Simulation
from jaxreg.effects.inverse_draws import apply_variance_function, draw_solutions
from jaxreg.effects.inversion import InvertedReadings, ReadingErrors
from jaxreg.effects.readings import InversionArguments, Readings
from jaxreg.estimates.estimate import Estimate
from jaxreg.families.generative import AdditiveFamily
from jaxreg.fitting.result import get_estimate
from jaxreg.predictions.new_rows import NewRows

# It follows the key of the chains, so that no other random stream is the same.
_READING_STREAM = 0x72656164


def invert_draws(record: PosteriorRecord, arguments: InversionArguments) -> PosteriorRecord:
    """Return the record of the x of some readings, under the draws behind `record`."""
    simulation = record.get_context()
    estimate = get_estimate(record.fit)
    inverted = InvertedReadings(Readings.from_arguments(estimate, arguments))
    draw_responses = partial(_draw_responses, simulation, estimate, dict(arguments.at or {}))
    draw_rescaled, notes = apply_variance_function(estimate, draw_responses)
    draws = draw_solutions(inverted, draw_rescaled, simulation.points.shape[1])
    return record.replace_quantities(inverted.names, draws, inverted.solutions.notes + notes)


def _draw_responses(
    simulation: Simulation,
    estimate: Estimate,
    at: dict[str, object],
    rows: NewRows,
    replicates: np.ndarray,
    reading_index: int,
) -> np.ndarray:
    """Return each draw's curve, plus the noise of a mean of `replicates` new responses."""
    key = np.append(simulation.key, [_READING_STREAM, reading_index])
    simulation = replace(simulation, key=key, shares_noise=True)
    predictor = simulation.draw_predictor(*simulation.compute_predictor(rows.points.values, 0))
    curves = estimate.family.compute_mean(np.asarray(predictor)).mT
    if not np.isfinite(replicates).any():
        return curves
    if isinstance(estimate.family, AdditiveFamily):
        variables = rows.points.variables
        columns = variables[0] if len(variables) == 1 else variables.swapaxes(0, 1)
        table = dict(zip(estimate.data.x.input_names, columns, strict=False)) | at
        rows = rows._replace(group_terms=simulation.model.read_group_terms(table, rows.points))
        groups = read_point_groups(simulation, at, rows, None, False)
        blocks = PosteriorBands(simulation, rows, groups).iterate_responses(simulation)
        responses = np.concatenate([np.asarray(block) for _, block in blocks], axis=-1).mT
        return curves + (responses - curves) / np.sqrt(replicates)[..., None]
    # Other families' samplers are not smooth in the mean, so their noise is taken as Gaussian.
    errors = ReadingErrors.from_prediction(estimate.predict_rows(rows, None), replicates)
    noise = np.random.default_rng(key).standard_normal(simulation.points.shape[:2])
    return curves + errors.noise_sd[..., None] * noise[:, None]
