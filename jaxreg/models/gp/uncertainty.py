"""The analytic errors of a Gaussian process's parameters."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from jaxreg.estimates.state_errors import Moments
from jaxreg.estimates.uncertainty import LogWaldUncertainty
from jaxreg.models.gp.curvature import Curvature, compute_curvature
from jaxreg.models.gp.importance import NODE_COUNT, HyperparameterNodes, sample_hyperparameters
from jaxreg.models.gp.solution import GPSolution


class GPUncertainty(LogWaldUncertainty):
    """Errors from the curvature of the marginal likelihood.

    The kind ``"reml"`` corrects those of the mean for the error in the hyperparameters.
    """

    def __init__(self, solution: GPSolution, default_kind: str) -> None:
        super().__init__(solution.states, solution.bounds, solution.coefficients.shape[1])
        self._solution = solution
        self.default_kind = default_kind

    @cached_property
    def curvature(self) -> Curvature:
        """The inverse of the observed information, which takes several likelihood evaluations."""
        return compute_curvature(self._solution)

    @cached_property
    def nodes(self) -> HyperparameterNodes:
        """Values of the hyperparameters that represent their error in bands."""
        return sample_hyperparameters(self._solution, self.curvature)

    @cached_property
    def node_solution(self) -> GPSolution:
        """The data at each of `nodes`, as a stack of data sets times nodes."""
        datasets = np.arange(len(self.states)).repeat(NODE_COUNT)
        theta = self.nodes.theta.reshape(len(datasets), -1)
        return replace(self._solution.select_datasets(datasets), theta=theta)

    def compute_state_stderr(self) -> np.ndarray:
        return self.curvature.stderr

    def compute_moments(self, kind: str | None) -> Moments:
        """Return the covariance of a state, with NaN for a flat entry, and each entry's df."""
        curvature = self.curvature
        covariance = curvature.restricted_covariance
        df = curvature.restricted_df
        if self.resolve_kind(kind) == "classical":
            covariance = curvature.covariance
            df = np.full(df.shape, np.inf)
        is_flat_pair = curvature.flat[:, None] | curvature.flat[..., None]
        return Moments(np.where(is_flat_pair, np.nan, covariance), df)

    def compute_stderr(self, kind: str | None) -> np.ndarray:
        variances = np.einsum("dii->di", self.compute_moments(kind).covariance)
        return np.sqrt(np.maximum(variances[:, :-1], 0))

    def compute_param_df(self, kind: str | None) -> np.ndarray:
        return self.compute_moments(kind).df[:, :-1]

    def is_classical(self, kind: str | None) -> bool:
        # Both kinds assume that the model of the noise is right.
        return True
