"""A Gaussian process at new points, with variances that allow for its hyperparameters' error."""

from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float

from jaxreg.models.gp.importance import NODE_COUNT
from jaxreg.models.gp.predict import GPMarginal
from jaxreg.models.gp.uncertainty import GPUncertainty
from jaxreg.numerics.stacks import make_slices, select_datasets


@dataclass(frozen=True, eq=False)
class AveragedMarginal:
    """The mean of `tuned`, and the second moments about it of the posteriors at several nodes.

    No variance is below that of `tuned`.
    """

    tuned: GPMarginal
    mean: Float[np.ndarray, "datasets points"]
    uncertainty: GPUncertainty

    def compute_mean(self) -> Float[np.ndarray, "datasets points"]:
        """Return the mean at the tuned hyperparameters."""
        return self.mean

    def compute_variance(self) -> Float[np.ndarray, "datasets points"]:
        """Return the mean squared distance of the curve from that mean."""
        variance = self.tuned.compute_variance()
        dataset_count, point_count = variance.shape
        for points in make_slices(point_count, dataset_count * NODE_COUNT):
            nodes = self._build_node_marginal(points)
            squares = nodes.compute_variance().reshape(dataset_count, NODE_COUNT, -1)
            squares += self._compute_shifts(nodes, points) ** 2
            variance[:, points] = np.fmax(variance[:, points], squares.mean(axis=1))
        return variance

    def compute_covariance(self) -> Float[np.ndarray, "datasets points points"]:
        """Return the second moments between the points, whose diagonal is `compute_variance`."""
        nodes = self._build_node_marginal(slice(None))
        shifts = self._compute_shifts(nodes, slice(None))
        moments = shifts.mT @ shifts
        for chunk in make_slices(NODE_COUNT, moments.size):
            members = (NODE_COUNT * np.arange(len(moments))[:, None] + np.r_[chunk]).ravel()
            subset = nodes
            if len(members) < len(nodes.solution.theta):
                solution = nodes.solution.select_datasets(members)
                subset = replace(nodes, solution=solution, x=select_datasets(nodes.x, members))
            matrices = subset.compute_covariance()
            moments += matrices.reshape(len(moments), -1, *moments.shape[1:]).sum(axis=1)
        moments /= NODE_COUNT
        diagonal = np.einsum("dii->di", moments)
        # The nodes have compiled the full covariance, whereas the variances would compile again.
        tuned_variances = np.einsum("dii->di", self.tuned.compute_covariance())
        ratios = tuned_variances / np.where(diagonal > 0, diagonal, np.inf)
        factors = np.sqrt(np.maximum(ratios, 1))
        return moments * (factors[:, None] * factors[..., None])

    def _build_node_marginal(self, points: slice) -> GPMarginal:
        """Return the posteriors at some `points`, as a stack of data sets times nodes."""
        datasets = np.arange(len(self.mean)).repeat(NODE_COUNT)
        x = select_datasets(self.tuned.x[..., points], datasets)
        return replace(self.tuned, solution=self.uncertainty.node_solution, x=x)

    def _compute_shifts(
        self, nodes: GPMarginal, points: slice
    ) -> Float[np.ndarray, "datasets nodes points"]:
        means = nodes.compute_mean().reshape(len(self.mean), NODE_COUNT, -1)
        return means - self.mean[:, None, points]
