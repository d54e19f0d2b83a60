"""The analytic errors of a fit whose noise model was estimated."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jaxreg.estimates.covariance import CovarianceEstimator, EstimatorSubsets
from jaxreg.estimates.covariance_kinds import CovarianceKind
from jaxreg.estimates.diagnosis import Diagnosis
from jaxreg.estimates.uncertainty import AUTOMATIC, RESTRICTED, StudentUncertainty
from jaxreg.numerics.factor import compute_matrix_root
from jaxreg.numerics.stacks import divide, propagate_errors, select_datasets
from jaxreg.solvers.iterative.noise_errors import NoiseErrors

MIN_COMPARED_SERIES = 6
"""With fewer groups than this, `AR` alone describes the dependence within them."""


class Restricted(CovarianceKind):
    """The model's own covariance, at the corrected estimate of its noise."""

    def __init__(self, diagnosis: Diagnosis, errors: NoiseErrors) -> None:
        super().__init__(diagnosis)
        self.errors = errors

    @cached_property
    def step_covariance(self) -> np.ndarray:
        r = self.linearization.solution.r
        p = r.shape[-1]
        return r @ self.errors.covariance[:, :p, :p] @ r.mT

    def compute_df(self, gradients: np.ndarray | None) -> np.ndarray:
        gradients = self.linearization.to_params if gradients is None else gradients
        df = self.errors.compute_df(gradients @ self.linearization.solution.r)
        return np.maximum(np.nan_to_num(df, nan=np.inf, posinf=np.inf), 1)


class CorrectedSandwich(CovarianceKind):
    """A robust kind of the whitened rows, which also allows for the error in their whitening."""

    def __init__(self, sandwich: CovarianceKind, errors: NoiseErrors) -> None:
        super().__init__(sandwich.diagnosis)
        self.sandwich = sandwich
        self.restricted = Restricted(sandwich.diagnosis, errors)

    @cached_property
    def step_covariance(self) -> np.ndarray:
        linearization = self.linearization
        r = linearization.solution.r
        # The sandwich has its own correction for the degrees of freedom of a constant variance.
        variance = linearization.noise_sd**2 * divide(linearization.data.n_used, linearization.df)
        ratios = r @ self.restricted.errors.gls_covariance @ r.mT / variance[:, None, None]
        root = compute_matrix_root(ratios)
        return root @ self.sandwich.step_covariance @ root

    def compute_errors(self, gradients: np.ndarray) -> np.ndarray:
        return propagate_errors(gradients, self.step_covariance)

    def compute_df(self, gradients: np.ndarray | None) -> np.ndarray:
        return np.minimum(
            self.sandwich.compute_df(gradients), self.restricted.compute_df(gradients)
        )


@dataclass(eq=False)
class NoiseCovarianceEstimator(CovarianceEstimator):
    """Where ``"auto"`` would be classical, it is ``"reml"``. Other kinds read the whitened rows."""

    errors: NoiseErrors
    models_groups: bool
    """Whether the noise model states how the rows of a group are correlated."""

    @cached_property
    def automatic_kinds(self) -> np.ndarray:
        kinds = super().automatic_kinds
        has_few_series = self.diagnosis.linearization.data.n_units < MIN_COMPARED_SERIES
        is_restricted = (kinds == "classical") | (has_few_series & self.models_groups)
        return np.where(is_restricted, RESTRICTED, kinds)

    def resolve_kind(self, kind: str | None) -> str:
        return StudentUncertainty.resolve_kind(self, kind)

    def build_estimators(self, kind: str) -> EstimatorSubsets:
        if kind not in (AUTOMATIC, RESTRICTED):
            return super().build_estimators(kind)
        estimators: EstimatorSubsets = [(slice(None), Restricted(self.diagnosis, self.errors))]
        if kind == RESTRICTED:
            return estimators
        for datasets, sandwich in super().build_estimators(kind):
            errors = select_datasets(self.errors, datasets)
            estimator = sandwich if self.has_groups else CorrectedSandwich(sandwich, errors)
            estimators.append((datasets, estimator))
        return estimators
