"""Draws of the x of each reading: where each draw's curve, plus its noise, crosses that reading.

Curves are evaluated on one grid for all the draws, and interpolated linearly between its points.
"""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float

from jaxreg.data.settings import check_size
from jaxreg.effects.inversion import InvertedReadings, compute_reading_band
from jaxreg.estimates.estimate import Estimate
from jaxreg.estimates.linearized import LinearizedEstimate
from jaxreg.notes import Note, NoteCode
from jaxreg.numerics.stacks import divide
from jaxreg.predictions.new_rows import NewRows

type DrawResponses = Callable[[NewRows, np.ndarray, int], Float[np.ndarray, "datasets g draws"]]
"""Takes rows, their numbers of replicates and the reading's index. A draw is smooth in x."""

# In standard errors: an eighth apart near the estimate, and up to 200 from it.
_OFFSETS = np.sinh(np.arange(49) / 8)
_BLOCK_SIZE = 8
_MIN_RELATIVE_ERROR = 1e-12
_MATCHED_TAIL = 0.025


def apply_variance_function(
    estimate: Estimate, draw_responses: DrawResponses
) -> tuple[DrawResponses, tuple[Note, ...]]:
    """Rescale `draw_responses`, which assumes constant variance, where `estimate` does not.

    At each x the factor is the width of the fit's default band over that of its classical one.
    """
    if not (
        isinstance(estimate, LinearizedEstimate)
        and estimate.family.has_noise_sd
        and not estimate.has_noise_model
        and estimate.data.groups is None
        and estimate.data.covariance != "classical"
        and (is_uneven := estimate.diagnosis.needs_variance_function).any()
    ):
        return draw_responses, ()

    def draw_rescaled(rows: NewRows, replicates: np.ndarray, reading_index: int) -> np.ndarray:
        predictions = (estimate.predict_rows(rows, kind) for kind in (None, "classical"))
        default_width, classical_width = (
            np.diff(compute_reading_band(estimate, prediction, replicates, _MATCHED_TAIL))
            for prediction in predictions
        )
        factors = divide(default_width, classical_width)
        factors = np.where(is_uneven[:, None, None] & np.isfinite(factors), factors, 1)
        responses = draw_responses(rows, replicates, reading_index)
        center = np.median(responses, axis=-1, keepdims=True)
        return np.where(np.isfinite(center), center + factors * (responses - center), responses)

    return draw_rescaled, (Note(NoteCode.RESCALED_READINGS),)


@np.errstate(all="ignore")
def draw_solutions(
    inverted: InvertedReadings, draw_responses: DrawResponses, draw_count: int
) -> Float[np.ndarray, "datasets readings draws"]:
    """Return each draw's first crossing from the fit's solution, in the direction of the reading.

    A draw with none gives the end of the curve's domain or of `within`, or else infinity.
    """
    solutions = inverted.solutions
    readings = solutions.readings
    check_size(inverted.values.size * draw_count, "The draws of x", "Pass fewer readings.")
    lower, upper = readings.section.data_range
    span = upper - lower
    scales = np.fmax(np.fmin(inverted.compute_stderr(None), span), _MIN_RELATIVE_ERROR * span)
    draws = np.empty((*inverted.values.shape, draw_count))
    for index in range(len(readings.names)):
        column = slice(index, index + 1)

        def compute_residuals(
            offsets: np.ndarray, index: int = index, column: slice = column
        ) -> tuple[np.ndarray, np.ndarray]:
            x = np.clip(inverted.values[:, column] + scales[:, column] * offsets, *readings.within)
            rows, is_defined, replicates = readings.read_rows(x[:, None], column)
            residuals = draw_responses(rows, replicates, index) - readings.y[:, column, None]
            residuals *= np.sign(solutions.slopes[:, column, None])
            return x, np.where(is_defined[..., None], residuals, np.nan)

        draws[:, index] = _find_crossings(compute_residuals, readings.within)
    return draws


def _find_crossings(
    compute_residuals: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]],
    within: tuple[float, float],
) -> Float[np.ndarray, "datasets draws"]:
    """Move each draw outward along `_OFFSETS` until its residual, which rises with x, is 0."""
    x, residuals = compute_residuals(_OFFSETS[:1])
    is_upward = residuals[:, 0] < 0
    last_gaps = np.abs(residuals[:, 0])
    last_x = x + 0 * last_gaps
    crossings = np.where(is_upward, within[1], within[0]) + 0 * last_gaps
    is_pending = ~np.isnan(last_gaps)
    for offsets in _OFFSETS[1:].reshape(-1, _BLOCK_SIZE):
        if not is_pending.any():
            break
        block_x, residuals = compute_residuals(np.r_[-offsets, offsets])
        for below in range(_BLOCK_SIZE):
            above = below + _BLOCK_SIZE
            x = np.where(is_upward, block_x[:, above, None], block_x[:, below, None])
            gaps = np.where(is_upward, -residuals[:, above], residuals[:, below])
            has_ended = is_pending & ~(gaps > 0)
            fractions = np.nan_to_num(divide(last_gaps, last_gaps - gaps))
            np.copyto(crossings, last_x + fractions * (x - last_x), where=has_ended)
            is_pending &= ~has_ended
            last_x = x
            last_gaps = gaps
    return crossings
