"""The marginal effects of any model, from its mean response at points near its rows."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float

from jaxreg.draws.quantities import Quantity, States
from jaxreg.effects.contrasts import EffectPlan
from jaxreg.effects.inputs import Inputs
from jaxreg.estimates.estimate import Estimate
from jaxreg.numerics.slopes import EXACT, INEXACT
from jaxreg.numerics.stacks import make_slices, select_datasets

type DrawFunction = Callable[[slice], Float[np.ndarray, "datasets draws j m"]]
"""Evaluates j functions at m points, under a slice of the draws."""

MAX_LEVEL_COUNT = 100
"""Each level takes a pass over all the rows for each draw."""
_BLOCK_ROWS = 4096
_BLOCK_VALUES = 2**20


class Shift(NamedTuple):
    """A weighted sum of the changes in the mean response as one column takes other values."""

    column: str
    values: Float[np.ndarray, "datasets n"]
    weights: Float[np.ndarray, "datasets n"]
    outputs: Float[np.ndarray, " k"]
    """How much of that sum each effect takes."""


@dataclass(frozen=True, eq=False)
class RowShifts:
    """The shifts that add up to the effects. Their steps suit the fitted curve."""

    inputs: Inputs
    shifts: tuple[Shift, ...]

    @classmethod
    def from_plan(cls, estimate: Estimate, plan: EffectPlan) -> Self:
        """Return the shifts of the effects in `plan`."""
        if estimate.get_fixed_points() is not None:
            raise ValueError(
                "`f` uses other points than the one at hand, as a convolution does, so it has no "
                "slope in x at one point. Use `derive`."
            )
        inputs = plan.inputs
        output_count = len(plan.names)

        def predict_fit(x: np.ndarray) -> np.ndarray:
            return estimate.make_predictor_quantity(x).evaluate(estimate.state[..., None]).mT

        shifts = []
        for contrast in plan.contrasts:
            column = contrast.column
            values = inputs.get_column(column)
            if contrast.levels is not None:
                if len(contrast.levels) > MAX_LEVEL_COUNT:
                    raise ValueError(
                        f"This model's effects are limited to {MAX_LEVEL_COUNT} levels of a "
                        f"category; {column!r} has {len(contrast.levels):,}. Name the other "
                        "columns in `predictors`."
                    )
                matrix = contrast.build_level_matrix(output_count)
                for code, outputs in zip(contrast.levels.values(), matrix.T, strict=True):
                    codes = np.broadcast_to(code, values.shape)
                    shifts.append(Shift(column, codes, inputs.weights, outputs))
                continue
            derivatives = plan.differentiate_column(
                column,
                lambda x, rows, name=column: predict_fit(
                    inputs.encode_rows({name: x}, rows).values
                ),
                predict_fit(inputs.design),
                INEXACT if estimate.has_inexact_curve else EXACT,
            )
            outputs = np.eye(1, output_count, contrast.first_output)[0]
            for offsets, weights in zip(derivatives.offsets, derivatives.weights, strict=True):
                shifts.append(Shift(column, values + offsets, weights * inputs.weights, outputs))
        return cls(inputs, tuple(shifts))

    def sum_changes(
        self,
        make_function: Callable[[Float[np.ndarray, "datasets columns m"], slice], DrawFunction],
        shape: tuple[int, int, int],
    ) -> Float[np.ndarray, "datasets draws k j"]:
        """Return the effects on j functions, where `shape` is ``(datasets, draws, j)``.

        `make_function` takes values of the inputs, and the rows that they replace.
        """
        inputs = self.inputs
        dataset_count, draw_count, function_count = shape
        effects = np.zeros((dataset_count, draw_count, len(self.shifts[0].outputs), function_count))
        for rows in make_slices(inputs.values.shape[-1], 1, _BLOCK_ROWS):
            compute_unshifted = make_function(inputs.values[..., rows], rows)
            functions = [
                make_function(inputs.change_rows({shift.column: shift.values[:, rows]}, rows), rows)
                for shift in self.shifts
            ]
            cost = dataset_count * function_count * (rows.stop - rows.start)
            for draws in make_slices(draw_count, cost, _BLOCK_VALUES):
                unshifted_means = compute_unshifted(draws)
                for shift, compute_shifted in zip(self.shifts, functions, strict=True):
                    with np.errstate(invalid="ignore", over="ignore"):
                        changes = compute_shifted(draws) - unshifted_means
                        sums = np.vecdot(changes, shift.weights[:, None, None, rows])
                    for output in np.flatnonzero(shift.outputs):
                        effects[:, draws, output] += shift.outputs[output] * sums
        return effects

    def select_datasets(self, datasets: slice) -> Self:
        """Return the shifts of the slice `datasets` of the stack."""
        shifts = tuple(
            shift._replace(
                values=select_datasets(shift.values, datasets),
                weights=select_datasets(shift.weights, datasets),
            )
            for shift in self.shifts
        )
        return replace(self, inputs=self.inputs.select_datasets(datasets), shifts=shifts)


@dataclass(frozen=True, eq=False)
class PointwiseEffects:
    """Marginal effects, as a `Quantity`."""

    estimate: Estimate
    shifts: RowShifts
    datasets: slice = field(default_factory=lambda: slice(None))
    """Those of `estimate` that `shifts` are for."""

    def evaluate(self, states: States) -> np.ndarray:
        def make_function(values: np.ndarray, _: slice) -> DrawFunction:
            predictor = self._make_predictor(values)
            compute_mean = self.estimate.family.compute_mean
            return lambda draws: compute_mean(predictor.evaluate(states[..., draws])).mT[:, :, None]

        return self.shifts.sum_changes(make_function, (*states.shape[::2], 1))[..., 0].mT

    def compute_gradients(self, states: States) -> np.ndarray:
        link = self.estimate.family.link_function

        def differentiate_means(predictor: Quantity, draws: slice) -> np.ndarray:
            gradients = predictor.compute_gradients(states[..., draws]).mT
            if link.is_identity:
                return gradients
            derivatives = link.compute_mean_derivative(predictor.evaluate(states[..., draws]).mT)
            return gradients * np.expand_dims(derivatives, 2)

        dataset_count, size, draw_count = states.shape
        return self.shifts.sum_changes(
            lambda values, _: partial(differentiate_means, self._make_predictor(values)),
            (dataset_count, draw_count, size),
        )

    def select_datasets(self, datasets: slice) -> Self:
        indices = range(self.estimate.dataset_count)[self.datasets][datasets]
        selected = slice(indices.start, indices.stop, indices.step)
        return replace(self, shifts=self.shifts.select_datasets(datasets), datasets=selected)

    def _make_predictor(self, values: np.ndarray) -> Quantity:
        x = self.shifts.inputs.encode_values(values).values
        if len(x) not in (1, self.estimate.dataset_count):
            padded = np.repeat(x[:1], self.estimate.dataset_count, axis=0)
            padded[self.datasets] = x
            x = padded
        return self.estimate.make_predictor_quantity(x).select_datasets(self.datasets)
