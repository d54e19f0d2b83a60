"""Whitening autoregressive series on the device, exactly and in time linear in the rows.

`coordinates` are the inverse tanh of the partial autocorrelations. The marginal variance is 1.
"""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jaxreg.data.observations import Observations
from jaxreg.engine.padding import pad_rows
from jaxreg.numerics.autoregression import compute_prediction_filters, shift_rows


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Timeline:
    """The time steps of all series, laid end to end. A step may have no row."""

    is_start: Bool[Any, " steps"]
    """Whether a series begins at each step."""
    step_rows: Int[Any, " steps"] | None
    """The row at each step, or -1. None if the rows are the steps."""
    row_steps: Int[Any, " n"] | None
    has_gaps: bool = field(metadata={"static": True})
    """Whether any series has an unobserved step between two observed ones."""

    @classmethod
    def from_data(cls, data: Observations) -> Self:
        """Order the user's rows by group and by level of `by`, including any that were dropped."""
        row_count = data.y.shape[1]
        rows = np.arange(row_count) if data.source.rows is None else data.source.rows
        labels = data.source.groups
        if data.levels is not None:
            # Codes and groups are -1 where the label is missing.
            codes = data.levels.codes + 1
            labels = codes if labels is None else codes * (labels.max() + 2) + labels + 1
        if labels is None:
            steps = rows - rows[0]
            is_start = np.arange(steps[-1] + 1) == 0
        else:
            order = np.argsort(labels, kind="stable")
            steps = np.argsort(order)[rows]
            is_start = np.diff(labels[order], prepend=-2) != 0
        step_rows = np.full(len(is_start), -1, np.int32)
        step_rows[steps] = np.arange(row_count)

        is_observed = data.used[:, step_rows] & (step_rows >= 0)
        lacks_predecessor = is_start | ~shift_rows(is_observed, 1)
        datasets, run_starts = np.nonzero(is_observed & lacks_predecessor)
        series = np.cumsum(is_start)[run_starts]
        has_gaps = bool(((np.diff(datasets) == 0) & (np.diff(series) == 0)).any())
        if np.array_equal(step_rows, np.arange(row_count)):
            return cls(is_start[None], None, None, has_gaps)
        return cls(
            pad_rows(is_start[None]),
            pad_rows(step_rows[None], -1),
            steps[None].astype(np.int32),
            has_gaps,
        )

    def pad_rows(self) -> Self:
        """Extend the arrays that have an entry for each row."""
        if self.row_steps is None:
            return replace(self, is_start=pad_rows(self.is_start))
        return replace(self, row_steps=pad_rows(self.row_steps))

    def whiten(
        self, values: Float[Array, "... n"], is_observed: Array, coordinates: Array
    ) -> tuple[Float[Array, "... n"], Float[Array, " n"]]:
        """Return each row's standardised error of prediction from the past, and that log sd."""
        values = self._to_steps(values)
        is_observed = self._to_steps(is_observed)
        if not self.has_gaps:
            outputs = _run_lattice_filter(values, is_observed, self.is_start, coordinates)
        else:
            outputs = _run_kalman_filter(values, is_observed, self.is_start, coordinates)
        return self._to_rows(outputs[0]), self._to_rows(outputs[1])

    def correlate(self, errors: Array, is_observed: Array, coordinates: Array) -> Array:
        """Invert `whiten`."""
        errors = self._to_steps(errors)
        is_observed = self._to_steps(is_observed)
        outputs = _run_kalman_filter(errors, is_observed, self.is_start, coordinates, inverts=True)
        return self._to_rows(outputs[0])

    def condition_on_other_rows(
        self, values: Float[Array, " n"], is_observed: Array, coordinates: Array
    ) -> tuple[Array, Array]:
        """Return each row's standardised error of prediction from all others, and that log sd."""
        values = self._to_steps(values)
        is_observed = self._to_steps(is_observed)

        def compute_terms(values: Array, added_variances: Array) -> tuple[Array, Array]:
            errors, log_sd = _run_kalman_filter(
                values, is_observed, self.is_start, coordinates, added_variances
            )
            return errors @ errors / 2, 2 * log_sd.sum()

        # With precision matrix P, the gradients are P times the values, and the diagonal of P.
        zeros = jnp.zeros_like(values)
        products = jax.grad(lambda values: compute_terms(values, zeros)[0])(values)
        precision = jax.grad(lambda variances: compute_terms(values, variances)[1])(zeros)
        precision = jnp.where(is_observed, precision, 1)
        return self._to_rows(products * lax.rsqrt(precision)), self._to_rows(
            -jnp.log(precision) / 2
        )

    def _to_steps(self, values: Array) -> Array:
        if self.step_rows is None:
            return values
        gathered = values[..., self.step_rows]
        has_row = jnp.broadcast_to(self.step_rows >= 0, gathered.shape)
        return jnp.where(has_row, gathered, jnp.zeros_like(gathered))

    def _to_rows(self, values: Array) -> Array:
        return values if self.row_steps is None else values[..., self.row_steps]


def _run_lattice_filter(
    values: Array, is_observed: Array, is_start: Array, coordinates: Array
) -> tuple[Array, Array]:
    """Add one lag at a time to the forward and backward prediction errors."""
    forward = values
    backward = values
    log_sd = jnp.zeros(len(is_start))
    has_history = is_observed
    for coordinate in coordinates:
        has_history = shift_rows(has_history, 1) & is_observed & ~is_start
        mask = jnp.broadcast_to(has_history, values.shape)
        cosh = jnp.cosh(coordinate)
        sinh = jnp.sinh(coordinate)
        delayed = shift_rows(backward, 1)
        backward = cosh * delayed - sinh * forward
        forward = jnp.where(mask, cosh * forward - sinh * delayed, forward)
        log_sd -= jnp.where(has_history, jnp.log(cosh), 0)
    return forward, log_sd


def _run_kalman_filter(
    inputs: Array,
    is_observed: Array,
    is_start: Array,
    coordinates: Array,
    added_variances: Array | None = None,
    inverts: bool = False,
) -> tuple[Array, Array]:
    """Map values to standardised errors, or the reverse if it `inverts`; return log sds too.

    The state is the mean and covariance of the latest values, newest first.
    """
    order = len(coordinates)
    filters = compute_prediction_filters(jnp.tanh(coordinates))
    coefficients = filters.coefficients[-1]
    innovation_variance = 1 / jnp.prod(jnp.cosh(coordinates)) ** 2
    correlations = jnp.ones(1)
    for lag in range(1, order):
        correlations = jnp.append(
            correlations, filters.coefficients[lag, :lag] @ correlations[::-1]
        )
    stationary = correlations[np.abs(np.arange(order)[:, None] - np.arange(order))]
    newest_only = np.outer(np.eye(order)[0], np.eye(order)[0])

    def advance_state(state: Array) -> Array:
        newest = (coefficients[:, None] * state).sum(axis=0, keepdims=True)
        return jnp.concatenate([newest, state[:-1]])

    def run_step(state: tuple[Array, Array], step: tuple[Any, ...]) -> tuple[Any, Any]:
        value, observed, starts, added_variance = step
        mean = jnp.where(starts, 0, advance_state(state[0]))
        covariance = advance_state(advance_state(state[1]).T) + innovation_variance * newest_only
        covariance = jnp.where(starts, stationary, covariance)
        variance = covariance[0, 0] + (0 if added_variance is None else added_variance)
        sd = jnp.sqrt(variance)
        errors = value if inverts else (value - mean[0]) / sd
        gain = jnp.where(observed, covariance[:, :1] / sd, 0)
        outputs = jnp.where(observed, mean[0] + sd * errors if inverts else errors, 0)
        state = mean + gain * errors[None], covariance - gain * gain.T
        return state, (outputs, jnp.where(observed, variance, 1))

    columns = inputs.reshape(-1, len(is_start)).T
    initial = jnp.zeros((order, columns.shape[1])), stationary
    steps = columns, is_observed, is_start, added_variances
    outputs, variances = lax.scan(run_step, initial, steps)[1]
    return outputs.T.reshape(inputs.shape), jnp.log(variances) / 2
