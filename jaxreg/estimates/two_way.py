"""Clustering by two groupings that cross (Cameron, Gelbach and Miller 2011)."""

from functools import cached_property

import numpy as np

from jaxreg.estimates.covariance_kinds import CR2, Cluster, CovarianceKind, build_kind
from jaxreg.estimates.diagnosis import Diagnosis
from jaxreg.estimates.joint_df import JointReference
from jaxreg.numerics.matrix_maximum import compute_matrix_maximum
from jaxreg.numerics.stacks import propagate_errors

# A negative eigenvalue this small beside the largest is a rounding error.
_ROUNDOFF = 1e-12


class TwoWay(CovarianceKind):
    """The covariance by each grouping, less that by their intersection, which both include.

    Along a direction in which that is negative, the larger one-way variance replaces it. The
    directions are those of δ, so they depend on no unit or origin.
    """

    compares_groups = True

    def __init__(self, diagnosis: Diagnosis, one_way_type: type[CovarianceKind]) -> None:
        super().__init__(diagnosis)
        self.diagnoses = [diagnosis.rebuild(part) for part in self.linearization.one_way_parts]
        self.parts = [build_kind(one_way_type, part) for part in self.diagnoses]
        """By the first grouping, by the second, and by their intersection."""

    @cached_property
    def step_covariance(self) -> np.ndarray:
        first, second, intersection = (part.step_covariance for part in self.parts)
        covariance = first + second - intersection
        variances, axes = np.linalg.eigh(np.nan_to_num(covariance))
        if not (
            is_negative := variances < -_ROUNDOFF * np.abs(variances).max(-1, keepdims=True)
        ).any():
            return covariance
        one_way = np.fmax(*(propagate_errors(axes.mT, part) ** 2 for part in (first, second)))
        changes = np.where(is_negative, one_way - variances, 0)
        return covariance + axes * changes[:, None] @ axes.mT

    @property
    def max_df(self) -> np.ndarray:
        return np.minimum(self.parts[0].max_df, self.parts[1].max_df)

    def compute_df(self, gradients: np.ndarray | None) -> np.ndarray:
        return np.minimum(self.parts[0].compute_df(gradients), self.parts[1].compute_df(gradients))

    def compute_joint_reference(self, gradients: np.ndarray) -> JointReference:
        return _select_stricter(
            *(part.compute_joint_reference(gradients) for part in self.parts[:2])
        )


class AutomaticTwoWay(TwoWay):
    """``"cluster"``, with no variance below the intersection's, and Bell and McCaffrey's df."""

    def __init__(self, diagnosis: Diagnosis) -> None:
        super().__init__(diagnosis, Cluster)

    @cached_property
    def step_covariance(self) -> np.ndarray:
        return compute_matrix_maximum(super().step_covariance, self.parts[2].step_covariance)

    @cached_property
    def _corrected_parts(self) -> list[CovarianceKind]:
        return [build_kind(CR2, diagnosis) for diagnosis in self.diagnoses[:2]]

    def compute_df(self, gradients: np.ndarray | None) -> np.ndarray:
        return np.minimum(*(part.compute_df(gradients) for part in self._corrected_parts))

    def compute_joint_reference(self, gradients: np.ndarray) -> JointReference:
        return _select_stricter(
            *(part.compute_joint_reference(gradients) for part in self._corrected_parts)
        )


def _select_stricter(first: JointReference, second: JointReference) -> JointReference:
    return np.where(first[:, :1] <= second[:, :1], first, second)
