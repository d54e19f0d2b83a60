"""The analytic errors of a linearised fit, and the rule behind ``covariance="auto"``."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from jaxtyping import Float, Int

from jaxreg.estimates.covariance_kinds import (
    AUTOMATIC_KINDS,
    NAMED_KINDS,
    CovarianceKind,
    build_kind,
)
from jaxreg.estimates.diagnosis import Diagnosis
from jaxreg.estimates.joint_df import JointReference
from jaxreg.estimates.sparsity import Sparsity
from jaxreg.estimates.two_way import AutomaticTwoWay, TwoWay
from jaxreg.estimates.uncertainty import AUTOMATIC, GROUPED_KINDS, RESTRICTED, StudentUncertainty
from jaxreg.numerics.stacks import compute_norm, select_datasets

type _Datasets = slice | Int[np.ndarray, " count"]
type EstimatorSubsets = list[tuple[_Datasets, CovarianceKind]]


@dataclass(eq=False)
class CovarianceEstimator(StudentUncertainty):
    """Computes each data set's errors by the `CovarianceKind` that applies to it."""

    diagnosis: Diagnosis
    _estimators_by_kind: dict[str, EstimatorSubsets] = field(default_factory=dict, init=False)

    @cached_property
    def automatic_kinds(self) -> np.ndarray:
        """Classical unless the residuals contradict it, and otherwise robust to what they show."""
        diagnosis = self.diagnosis
        if diagnosis.family.quantile_level is not None:
            return np.full(len(self.params), "sparsity")
        if self.has_groups:
            return np.full(len(self.params), "cluster" if self._is_two_way else "cr2")
        is_robust = diagnosis.is_uneven | diagnosis.is_overdispersed
        kinds = np.where(is_robust, diagnosis.robust_kinds, "classical")
        return np.where(diagnosis.is_serial, "hac", kinds)

    @property
    def _is_two_way(self) -> bool:
        return self.diagnosis.linearization.data.second_groups is not None

    def resolve_kind(self, kind: str | None) -> str:
        if (kind := super().resolve_kind(kind)) == RESTRICTED:
            raise ValueError(f"A {kind} covariance needs a model with `noise=`.")
        return kind

    def describe_evidence(self) -> list[str]:
        return [] if self.has_groups else self.diagnosis.describe_evidence()

    def compute_stderr(self, kind: str | None) -> np.ndarray:
        return self._gather_values(kind, lambda estimator, _: estimator.param_errors)

    def compute_param_df(self, kind: str | None) -> np.ndarray:
        return self._gather_values(kind, lambda estimator, _: estimator.param_df)

    def compute_param_covariance(self, kind: str | None) -> Float[np.ndarray, "datasets p p"]:
        """Return the covariance of the parameters."""
        return self._gather_values(kind, lambda estimator, _: estimator.param_covariance)

    def compute_step_covariance(self, kind: str | None) -> Float[np.ndarray, "datasets p p"]:
        """Return the covariance of δ."""
        return self._gather_values(kind, lambda estimator, _: estimator.step_covariance)

    def compute_function_errors(
        self, gradients: Float[np.ndarray, "datasets k p"], kind: str | None
    ) -> Float[np.ndarray, "datasets k"]:
        """Return the standard errors of the linear functions of δ that have these `gradients`."""
        errors = self._gather_values(
            kind,
            lambda estimator, datasets: estimator.compute_errors(
                select_datasets(gradients, datasets)
            ),
        )
        if (is_undetermined := self.diagnosis.linearization.solution.is_undetermined) is not None:
            # Far from a discontinuity, a curve's gradient in its location is tiny but not 0.
            is_nonzero = np.abs(gradients) > 1e-8 * compute_norm(gradients)[..., None]
            errors[(is_nonzero & is_undetermined[:, None]).any(axis=-1)] = np.nan
        return errors

    def compute_function_df(
        self, gradients: Float[np.ndarray, "datasets k p"], kind: str | None
    ) -> Float[np.ndarray, "datasets k"]:
        """Return the degrees of freedom of those errors. The last axis may have length 1."""
        return self._gather_values(
            kind,
            lambda estimator, datasets: estimator.compute_df(select_datasets(gradients, datasets)),
        )

    def compute_joint_reference(
        self, gradients: Float[np.ndarray, "datasets k p"], kind: str | None
    ) -> JointReference:
        """Return the F distribution of a Wald test of these uncorrelated functions of δ."""
        return self._gather_values(
            kind,
            lambda estimator, datasets: estimator.compute_joint_reference(
                select_datasets(gradients, datasets)
            ),
        )

    def _gather_values(
        self, kind: str | None, compute: Callable[[CovarianceKind, _Datasets], np.ndarray]
    ) -> np.ndarray:
        """Return what `compute` gives for each data set, with NaN where it has no errors."""
        kind = self.resolve_kind(kind)
        if kind not in self._estimators_by_kind:
            self._estimators_by_kind[kind] = self.build_estimators(kind)
        estimators = self._estimators_by_kind[kind]
        blocks = [compute(estimator, datasets) for datasets, estimator in estimators]
        shape = np.broadcast_shapes(*(block.shape[1:] for block in blocks))
        values = np.empty((len(self.params), *shape))
        for (datasets, _), block in zip(estimators, blocks, strict=True):
            values[datasets] = block
        values[self.diagnosis.linearization.failed | ~self.has_standard_errors] = np.nan
        return values

    def build_estimators(self, kind: str) -> EstimatorSubsets:
        """Return estimators with their data sets. A later one overrides an earlier one."""
        diagnosis = self.diagnosis
        if "sparsity" in self.list_kinds(kind):
            return [(slice(None), Sparsity(diagnosis))]
        if self._is_two_way and kind == AUTOMATIC:
            return [(slice(None), AutomaticTwoWay(diagnosis))]
        if self._is_two_way and kind in GROUPED_KINDS:
            return [(slice(None), TwoWay(diagnosis, NAMED_KINDS[kind]))]
        if kind != AUTOMATIC:
            return [(slice(None), build_kind(NAMED_KINDS[kind], diagnosis))]
        estimators: EstimatorSubsets = []
        for name, kind_type in AUTOMATIC_KINDS.items():
            is_chosen = self.automatic_kinds == name
            # Classical errors cost less than selecting their data sets would.
            if is_chosen.all() or (name == "classical" and is_chosen.any()):
                estimators.append((slice(None), build_kind(kind_type, diagnosis)))
            elif (datasets := np.flatnonzero(is_chosen)).size:
                estimators.append(
                    (datasets, build_kind(kind_type, diagnosis.select_datasets(datasets)))
                )
        return estimators
