"""The map from a search's coordinates to the user's parameters and the predictor, on the host."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import jax
import numpy as np
from jaxtyping import Float

from jaxreg.engine.arrays import AnyArray, fetch_writable
from jaxreg.means.bases import Basis
from jaxreg.means.traced import TracedCurve
from jaxreg.models.iterative.points import evaluate_merged, is_same_points
from jaxreg.numerics.stacks import apply_matrices, compute_norm
from jaxreg.solvers.iterative.problem import SolverResult
from jaxreg.status import Status


class Parameterization(ABC):
    """A pytree of stacks. `coordinates` have the shape ``(datasets, m, p)``."""

    @property
    @abstractmethod
    def to_params(
        self,
    ) -> tuple[Float[np.ndarray, "datasets p"], Float[np.ndarray, "datasets p p"]]:
        """The parameters at coordinates of 0, and their derivatives."""

    @property
    def y_offset(self) -> np.ndarray | float:
        """What was subtracted from `y`, and so from the predictor, before the search."""
        return 0.0

    @abstractmethod
    def compute_params(self, coordinates: np.ndarray) -> Float[np.ndarray, "datasets m p"]:
        """Return the user's parameters."""

    @abstractmethod
    def compute_predictor(
        self, x: np.ndarray, coordinates: np.ndarray
    ) -> Float[np.ndarray, "datasets m n"]:
        """Evaluate the model at the points `x`."""

    @abstractmethod
    def compute_jacobian(
        self, x: np.ndarray, coordinates: np.ndarray
    ) -> Float[np.ndarray, "datasets m p n"]:
        """Return the derivatives of `compute_predictor`."""

    @abstractmethod
    def compute_divergent_limits(
        self, coordinates: np.ndarray, divergence: np.ndarray
    ) -> np.ndarray:
        """Return the limits of the parameters, given `SolverResult.divergence`."""

    def convert_changes(self, changes: Float[np.ndarray, "datasets p m"]) -> np.ndarray:
        """Return the changes in the parameters that these `changes` in the coordinates make."""
        return self.to_params[1] @ changes

    def compute_diverged_params(self, results: SolverResult) -> Float[np.ndarray, "datasets m p"]:
        """Return the parameters of `results`: limits if they diverged, or NaN if they failed."""
        status = results.status[..., None]
        limits = self.compute_divergent_limits(results.params, results.divergence)
        limits = np.where(status == Status.RAN_AWAY, limits, np.nan)
        return np.where(status == Status.SUCCESS, self.compute_params(results.params), limits)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class LinearParameterization(Parameterization):
    """θ is ``to_theta @ coordinates``, plus `origin` in its first entry."""

    basis: Basis
    origin: Float[np.ndarray, "datasets 1"]
    to_theta: Float[np.ndarray, "datasets p p"]
    has_exact_x: bool = field(metadata={"static": True})

    @property
    def to_params(self) -> tuple[np.ndarray, np.ndarray]:
        matrix = self.basis.matrix()
        return matrix[..., 0] * self.origin, matrix @ self.to_theta

    @property
    def y_offset(self) -> np.ndarray:
        return self.origin

    def compute_columns(self, x: np.ndarray) -> Float[np.ndarray, "datasets p n"]:
        """Return the predictor's derivatives in the coordinates."""
        return self.to_theta.mT @ self.basis.columns(x)

    def compute_params(self, coordinates: np.ndarray) -> np.ndarray:
        offset, matrix = self.to_params
        return offset[:, None] + apply_matrices(matrix, coordinates)

    def compute_predictor(self, x: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
        return self.origin[..., None] + apply_matrices(self.compute_columns(x).mT, coordinates)

    def compute_jacobian(self, x: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
        return self.compute_columns(x)[:, None]

    def compute_divergent_limits(
        self, coordinates: np.ndarray, divergence: np.ndarray
    ) -> np.ndarray:
        params = self.compute_params(coordinates)
        if not self.has_exact_x:
            return np.full_like(params, np.nan)
        matrix = self.to_params[1]
        direction = apply_matrices(matrix, divergence)
        magnitude = compute_norm(matrix)[:, None] * compute_norm(divergence)[..., None]
        return np.where(
            np.abs(direction) > 1e-6 * magnitude, np.copysign(np.inf, direction), params
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class CurveParameterization(Parameterization):
    """The coordinates are the curve's free parameters."""

    curve: TracedCurve = field(metadata={"static": True})
    fixed: Float[np.ndarray, "1 held"]
    fit_points: Float[np.ndarray, "datasets d n"] | None = None
    """The x of the fit, unless the curve `is_pointwise`."""

    @property
    def to_params(self) -> tuple[np.ndarray, np.ndarray]:
        p = sum(self.curve.free)
        return np.zeros((1, p)), np.eye(p)[None]

    def compute_params(self, coordinates: np.ndarray) -> np.ndarray:
        return coordinates

    def compute_predictor(self, x: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
        return fetch_writable(self.evaluate_on_device(x, coordinates))

    def convert_changes(self, changes: np.ndarray) -> np.ndarray:
        return changes

    def compute_jacobian(self, x: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
        return fetch_writable(self.evaluate_on_device(x, coordinates, differentiates=True))

    def evaluate_on_device(
        self, x: np.ndarray, coordinates: np.ndarray, differentiates: bool = False
    ) -> AnyArray:
        """Return the predictor or its Jacobian, which may stay on an accelerator."""
        curve = self.curve
        if (fit_points := self.fit_points) is not None:
            if is_same_points(fit_points, x):
                x = fit_points
            elif curve.is_inexact:
                return evaluate_merged(
                    curve, fit_points, x, coordinates, self.fixed[0], differentiates
                )
        return curve.evaluate_on_device(x, coordinates, self.fixed[0], differentiates)

    def compute_divergent_limits(
        self, coordinates: np.ndarray, divergence: np.ndarray
    ) -> np.ndarray:
        return divergence
