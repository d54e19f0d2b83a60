"""Predictions that are assembled from those of one or more stacks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter, methodcaller
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from jaxreg.data.long_tables import build_row_table, fill_row_table
from jaxreg.numerics.stack_axes import Stacking
from jaxreg.predictions.new_rows import NewRows
from jaxreg.predictions.result import Prediction

_ROW_ARGUMENTS = ("sigma", "weights", "trials", "exposure")


class PredictionPart(NamedTuple):
    """Entries of a stack's prediction, and their indices in the assembled one."""

    prediction: Prediction
    source: Any
    target: Any


def predict_own_levels(
    rows: NewRows,
    codes: Int[np.ndarray, " m"],
    levels: np.ndarray,
    predict_rows: Callable[[NewRows], Prediction],
) -> PredictionPart:
    """Predict each of `rows` whose code is among `levels` from that level's data set alone."""
    table = build_row_table(codes, levels)[0]
    indices = fill_row_table(table)
    if len(codes) != rows.points.values.shape[-1]:
        raise ValueError(
            f"`x` needs one level for each of its {rows.points.values.shape[-1]:,} points; got "
            f"{len(codes):,}."
        )
    if not len(codes):
        indices = indices[:, :0]

    def gather_rows(values: np.ndarray | None) -> Any:
        return None if values is None else np.moveaxis(values[0][..., indices], -2, 0)

    points = rows.points._replace(
        values=gather_rows(rows.points.values), inputs=gather_rows(rows.points.inputs)
    )
    arguments = {}
    for name in _ROW_ARGUMENTS:
        if np.ndim(value := getattr(rows, name)):
            if np.shape(value) != codes.shape:
                raise ValueError(
                    f"`{name}` must be a scalar or have shape {codes.shape}; got {np.shape(value)}."
                )
            arguments[name] = np.asarray(value)[indices]
    rows = rows._replace(points=points, noise_terms=gather_rows(rows.noise_terms), **arguments)
    rows = rows._replace(group_terms=gather_rows(rows.group_terms))
    source = np.nonzero(table >= 0)
    return PredictionPart(predict_rows(rows), source, (0, table[source]))


def join_predictions(
    parts: Sequence[PredictionPart], shape: tuple[int, int], stacking: Stacking
) -> Prediction:
    """Return the prediction ``(datasets, points)`` of `parts`, which is NaN outside them."""
    joined = _JoinedParts(tuple(parts), shape)
    mean = joined.gather_values(attrgetter("mean"))
    return Prediction(mean, joined.gather_sd, joined.gather_noise_sd, joined, stacking)


@dataclass(frozen=True, eq=False)
class _JoinedParts:
    """The `Bands` of an assembled prediction."""

    parts: tuple[PredictionPart, ...]
    shape: tuple[int, int]

    @property
    def label(self) -> str:
        return self.parts[0].prediction.band_label

    def gather_values(self, get_values: Callable[[Prediction], np.ndarray]) -> np.ndarray:
        """Assemble what `get_values` returns for each part."""
        blocks = [get_values(part.prediction) for part in self.parts]
        output = np.full((*self.shape, *blocks[0].shape[2:]), np.nan)
        for part, values in zip(self.parts, blocks, strict=True):
            output[part.target] = values[part.source]
        return output

    def gather_sd(self) -> np.ndarray:
        """Return the standard error of the curve."""
        return self.gather_values(attrgetter("sd"))

    def gather_noise_sd(self) -> np.ndarray:
        """Return the sd of a new observation about the true curve."""
        observed_sd = self.gather_values(attrgetter("observed_sd"))
        return np.sqrt(np.maximum(observed_sd**2 - self.gather_sd() ** 2, 0))

    def compute_confidence_band(self, tail: float, simultaneous: bool) -> np.ndarray:
        return self.gather_values(
            methodcaller("confidence_band", 1 - 2 * tail, simultaneous=simultaneous)
        )

    def compute_prediction_band(self, tail: float, noise_sd: np.ndarray) -> np.ndarray:
        return self.gather_values(methodcaller("prediction_band", 1 - 2 * tail))
