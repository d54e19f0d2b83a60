"""The kinds of covariance whose leverages or degrees of freedom depend on absorbed effects."""

from abc import abstractmethod
from functools import cached_property

import numpy as np
from jaxtyping import Float

from jaxreg.estimates.covariance_kinds import CR2, CovarianceKind, Unordered
from jaxreg.estimates.jackknife import inflate_residuals
from jaxreg.estimates.satterthwaite import AdjustedDesign
from jaxreg.models.absorbed.diagnosis import AbsorbedDiagnosis
from jaxreg.models.absorbed.linearization import AbsorbedLinearization
from jaxreg.numerics.matrix_maximum import compute_matrix_maximum
from jaxreg.numerics.stacks import (
    compute_binary_scale,
    compute_norm,
    divide,
    select_datasets,
    sum_by_group,
    sum_squares,
)
from jaxreg.solvers.absorbed.levels import sum_by_index
from jaxreg.solvers.absorbed.projection import invert_positive
from jaxreg.solvers.sandwich import FULL_LEVERAGE, compute_score_covariance

# Each function costs a pass over the rows. For more, all get the least df of any parameter.
_MAX_FUNCTION_ROWS = 2**23
_MAX_FUNCTIONS = 500


class _AbsorbedKind(CovarianceKind):
    linearization: AbsorbedLinearization
    diagnosis: AbsorbedDiagnosis

    @abstractmethod
    def compute_direction_df(
        self, directions: Float[np.ndarray, "datasets p"]
    ) -> Float[np.ndarray, " datasets"]:
        """Return the degrees of freedom of one function, whose gradient has a norm of 1 or 0."""

    def compute_df(self, gradients: np.ndarray | None) -> np.ndarray:
        _, p, n = self.linearization.q.shape
        gradients = self.linearization.to_params if gradients is None else gradients
        if not 0 < gradients.shape[1] <= max(p, min(_MAX_FUNCTIONS, _MAX_FUNCTION_ROWS // n)):
            return self.param_df.min(axis=-1, keepdims=True)
        scaled = divide(gradients, np.abs(gradients).max(axis=-1, keepdims=True))
        directions = np.nan_to_num(scaled / compute_norm(scaled)[..., None]).swapaxes(0, 1)
        return self.clip_df(np.column_stack(list(map(self.compute_direction_df, directions))))


class AbsorbedCR2(_AbsorbedKind, CR2):
    """The blocks of the hat matrix include the effects (Pustejovsky and Tipton 2018)."""

    @cached_property
    def step_covariance(self) -> np.ndarray:
        # The blocks are symmetric, so one inflated vector serves all the parameters.
        linearization = self.linearization
        data = linearization.data
        residuals = inflate_residuals(linearization, data.groups, self.power)[0]
        scores = sum_by_group(linearization.q * residuals[:, None], data.groups)
        covariance = compute_score_covariance(scores, None)
        return self.scale_covariance(covariance, np.where(data.n_units > 1, 1, np.nan))

    def compute_direction_df(self, directions: np.ndarray) -> np.ndarray:
        hats = self.linearization.group_hats
        loadings = (directions[:, None] @ self.design.adjusted)[:, 0]
        return np.array(
            [hats[index % len(hats)].compute_df(row) for index, row in enumerate(loadings)]
        )

    @property
    def complete_design(self) -> AdjustedDesign | None:
        columns = self.linearization.spanning_columns
        return None if columns is None else self.design._replace(q=columns)


class AbsorbedCR3(AbsorbedCR2):
    """The sum of the squared changes in δ as each group is left out."""

    power = 1


class AbsorbedHC(_AbsorbedKind):
    """HC3 or HC2, as the diagnosis's `robust_kinds` say, with Satterthwaite's df."""

    @cached_property
    def step_covariance(self) -> np.ndarray:
        linearization = self.linearization
        kinds = self.diagnosis.robust_kinds
        covariance = np.zeros(1)
        for kind in np.unique(kinds).tolist():
            meat = linearization.compute_meat(kind, linearization.noise_sd)
            covariance = np.where((kinds == kind)[:, None, None], meat, covariance)
        return self.scale_covariance(covariance, 1.0)

    def compute_direction_df(self, directions: np.ndarray) -> np.ndarray:
        """Rows are taken to be correlated only through the primary effect, which dominates."""
        linearization = self.linearization
        projection = linearization.projection
        codes = projection.levels.codes[0]
        complement = (1 - linearization.leverage) * (linearization.leverage < FULL_LEVERAGE)
        power = np.where(self.diagnosis.robust_kinds == "hc3", 2, 1)[:, None]
        factors = (directions[:, None] @ linearization.q)[:, 0] ** 2
        factors = factors * invert_positive(complement) ** power
        expected = factors * complement
        shared = factors * projection.row_weights * projection.primary_scale[:, codes] ** 2
        level_sums = sum_by_index(shared, codes, projection.levels.primary_count)
        variance = sum_squares(expected) + sum_squares(level_sums) - sum_squares(shared)
        residuals = linearization.residuals
        observed = factors * (residuals / compute_binary_scale(residuals)[:, None]) ** 2
        # The second is from the spread of the scores, as in `compute_score_df`.
        return np.fmin(
            divide(expected.sum(axis=-1) ** 2, variance),
            3 * divide(observed.sum(axis=-1) ** 2, sum_squares(observed)),
        )


class LevelHAC(CovarianceKind):
    """Any correlation within the levels of one effect (Arellano 1987), as `AbsorbedCR2` finds it.

    No error is smaller, and none has more degrees of freedom, than with `Unordered`.
    """

    diagnosis: AbsorbedDiagnosis

    @cached_property
    def _unordered(self) -> Unordered:
        return Unordered(self.diagnosis)

    @cached_property
    def _parts(self) -> list[tuple[np.ndarray, AbsorbedCR2]]:
        mask = np.ones(len(self.linearization.df), bool)
        grouped = self.diagnosis.iterate_grouped(mask)
        return [(datasets, AbsorbedCR2(diagnosis)) for datasets, diagnosis in grouped]

    @cached_property
    def step_covariance(self) -> np.ndarray:
        independent = self._unordered.step_covariance
        clustered = np.empty(independent.shape)
        for datasets, part in self._parts:
            clustered[datasets] = np.nan_to_num(part.step_covariance)
        return compute_matrix_maximum(clustered, independent)

    def compute_df(self, gradients: np.ndarray | None) -> np.ndarray:
        gradients = self.linearization.to_params if gradients is None else gradients
        df = np.empty((len(self.linearization.df), gradients.shape[1]))
        df[:] = self._unordered.compute_df(gradients)
        for datasets, part in self._parts:
            clustered = np.maximum(part.compute_df(select_datasets(gradients, datasets)), 1)
            df[datasets] = np.minimum(df[datasets], clustered)
        return df
