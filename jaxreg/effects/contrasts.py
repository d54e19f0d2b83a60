"""Which marginal effects a fit has: their columns, levels and names."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float

from jaxreg.data.columns import format_truncated_list
from jaxreg.data.observations import Observations
from jaxreg.effects.inputs import Inputs
from jaxreg.notes import Note, NoteCode
from jaxreg.numerics.slopes import EXACT, Accuracy, Derivatives, Evaluate, differentiate_pointwise


class Contrast(NamedTuple):
    """The effects of one column: a slope, or each later level's difference from the first."""

    column: str
    levels: dict[object, float] | None
    """The values of the levels, by label, with the baseline first; None for a slope."""
    first_output: int

    @property
    def names(self) -> list[str]:
        """The name of each effect."""
        labels = [] if self.levels is None else list(self.levels)[1:]
        if self.levels is None or labels[0] is True:
            return [self.column]
        return [f"{self.column}[{label}]" for label in labels]

    def build_level_matrix(self, output_count: int) -> Float[np.ndarray, "k levels"]:
        """Return the map from the mean response at each level to all the effects."""
        assert self.levels is not None
        matrix = np.zeros((output_count, len(self.levels)))
        outputs = slice(self.first_output, self.first_output + len(self.levels) - 1)
        matrix[outputs, 0] = -1
        matrix[outputs, 1:] = np.eye(len(self.levels) - 1)
        return matrix


@dataclass(frozen=True, eq=False)
class EffectPlan:
    """The effects that were asked of the fit to `data`."""

    data: Observations
    inputs: Inputs
    contrasts: tuple[Contrast, ...]

    @classmethod
    def from_observations(cls, data: Observations, predictors: str | Sequence[str] | None) -> Self:
        """Plan the effects of the columns `predictors`, or of all in the order of the design."""
        inputs = Inputs.from_observations(data)
        columns = sorted(inputs.names, key=lambda name: inputs.roles[name].design_indices[:1])
        columns = [name for name in columns if name not in inputs.absorbed_names]
        if predictors is not None:
            columns = [predictors] if isinstance(predictors, str) else list(predictors)
            if absorbed := [name for name in columns if name in inputs.absorbed_names]:
                raise ValueError(
                    f"`predictors` names {absorbed[0]!r}, whose effect is absorbed. Read it from "
                    "`fixed_effects`."
                )
            columns = inputs.check_names(columns, "predictors")
        contrasts = []
        output_count = 0
        for column in columns:
            levels = inputs.list_levels(column)
            if levels is None or len(levels) > 1:
                levels = levels and _move_baseline_first(inputs, column, levels)
                contrasts.append(Contrast(column, levels, output_count))
                output_count += len(contrasts[-1].names)
        if not contrasts:
            raise ValueError("Marginal effects need at least one predictor that varies; got none.")
        return cls(data, inputs, tuple(contrasts))

    @property
    def names(self) -> tuple[str, ...]:
        """The name of each effect."""
        return tuple(name for contrast in self.contrasts for name in contrast.names)

    @property
    def notes(self) -> tuple[Note, ...]:
        """What a summary says of the baselines and the units."""
        notes = []
        baselines = [
            f"{contrast.column} = {next(iter(contrast.levels))}"
            for contrast in self.contrasts
            if contrast.levels is not None
        ]
        if baselines:
            text = format_truncated_list(baselines, 8)
            notes.append(Note(NoteCode.EFFECT_BASELINES, {"baselines": text}))
        if (size_name := self.data.size_name) is not None:
            unit = "trial" if size_name == "trials" else "unit of exposure"
            notes.append(Note(NoteCode.EFFECT_SIZES, {"unit": unit, "size_name": size_name}))
        return tuple(notes)

    def differentiate_column(
        self,
        column: str,
        evaluate: Evaluate,
        values: Float[np.ndarray, "datasets q n"],
        accuracy: Accuracy = EXACT,
        sizes: np.ndarray | None = None,
    ) -> Derivatives:
        """Differentiate a function of the rows in `column`. A single fit needs finite slopes."""
        derivatives = differentiate_pointwise(
            evaluate, self.inputs.get_column(column), values, accuracy, sizes
        )
        if not self.data.stacked and derivatives.is_infinite.any():
            rows = self.data.locate_rows(derivatives.is_infinite & self.data.used)
            raise ValueError(
                f"The fit has no finite slope in {column!r} at {rows}, counting from 0, and so no "
                "average slope. Compare values of `predict`, or name the other columns in "
                "`predictors`."
            )
        return derivatives


def _move_baseline_first(
    inputs: Inputs, column: str, levels: dict[object, float]
) -> dict[object, float]:
    """The baseline is the level that the formula codes as 0, or else the first."""
    if inputs.roles[column].is_boolean:
        return levels
    codes = np.array(list(levels.values()))
    design = inputs.encode_rows({column: codes}, np.zeros(len(codes), int)).values[0]
    is_zero = ~design[(design != design[:, :1]).any(axis=1)].any(axis=0)
    baseline = list(levels)[is_zero.argmax()]
    return {baseline: levels[baseline]} | levels
