"""A block of refits of one data set, each of which absorbs the effects again."""

from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np
from jaxtyping import Float, Int

from jaxreg.numerics.stacks import make_slices, sum_by_group
from jaxreg.solvers.absorbed.projection import Projection, invert_positive
from jaxreg.solvers.absorbed.selection import build_projection, count_projection_values
from jaxreg.solvers.absorbed.steps import JointStep, maximize_poisson, solve_joint_step
from jaxreg.solvers.sandwich import FULL_LEVERAGE
from jaxreg.status import Status

# A block's arrays stay in a core's cache.
_BLOCK_VALUES = 2**18
_POISSON_TOLERANCE = 1e-4


class RefitDesign:
    """What the refits of one data set share. All are measured from its own fit."""

    def __init__(
        self,
        projection: Projection,
        columns: Float[np.ndarray, "1 p n"],
        groups: Int[np.ndarray, " n"] | None,
        df: float,
    ) -> None:
        self.projection = projection
        self.columns = columns
        """The gradients in δ of the rows' predictors."""
        self.groups = groups
        self.df = df

    def make_blocks(self, count: int) -> list[slice]:
        """Divide `count` refits into blocks."""
        size = self.columns.size + count_projection_values(self.projection.levels)
        return make_slices(count, size, _BLOCK_VALUES)

    @cached_property
    def row_df(self) -> Float[np.ndarray, " n"]:
        """What a copy of each row adds to the degrees of freedom."""
        return (self.projection.row_weights[0] > 0) * (1 - self.projection.leverage[0])


class RowRefits(ABC):
    """Refits in which each row is repeated `counts` times, or once if that is None."""

    steps: Float[np.ndarray, "refits p"]
    """δ, which is NaN where a refit failed."""
    effects: Float[np.ndarray, "refits levels"]
    """The changes in the effects, beyond those that follow δ."""
    status: Int[np.ndarray, " refits"]
    weights: Float[np.ndarray, "refits n"]
    """The working weight of one copy of each row."""
    scores: Float[np.ndarray, "refits n"]
    """The derivative of its log likelihood in its predictor, at a noise sd of 1."""

    def __init__(self, design: RefitDesign, counts: Float[np.ndarray, "refits n"] | None) -> None:
        self.design = design
        self.counts = counts

    @cached_property
    def projection(self) -> Projection:
        """The projection under the refits' own weights."""
        if self.counts is None and self.weights is self.design.projection.row_weights:
            return self.design.projection
        return build_projection(self.design.projection.levels, self.repeat_rows(self.weights))

    @property
    @abstractmethod
    def final_step(self) -> JointStep:
        """A step under `projection`, for its `within` and `bread`."""

    def repeat_rows(self, values: np.ndarray) -> np.ndarray:
        """Multiply the rows' `values` by their counts."""
        return values if self.counts is None else values * self.counts

    def compute_variance(self) -> Float[np.ndarray, " refits"]:
        """Return Pearson's χ² over its degrees of freedom."""
        df = np.array(self.design.df)
        if self.counts is not None:
            df = df + (self.counts - 1) @ self.design.row_df
        squares = self.repeat_rows(self.scores**2 * invert_positive(self.weights))
        return squares.sum(axis=-1) / np.where(df > 0, df, np.nan)

    def compute_covariance(
        self, kind: str, noise_sd: np.ndarray
    ) -> Float[np.ndarray, "refits p p"]:
        """Return the "classical", "hc3" or "cluster" covariance of δ, with no factor for df."""
        within = self.final_step.within
        bread = self.final_step.bread
        if kind == "classical":
            return noise_sd[:, None, None] ** 2 * bread
        counts = np.ones((1, 1)) if self.counts is None else self.counts
        scores = self.scores * np.sqrt(counts)
        if kind == "hc3":
            variances = self.projection.compute_variances(None)
            variances = variances + np.einsum("dpn,dpn->dn", bread @ within, within)
            # The leverage of one copy of a row, or of the fraction of it that is present.
            leverage = variances * self.weights * np.minimum(counts, 1)
            scores = scores * invert_positive((1 - leverage) * (leverage < FULL_LEVERAGE))
        sums = sum_by_group(within * scores[:, None], self.design.groups)
        return bread @ sums @ sums.mT @ bread


class LeastSquaresRefits(RowRefits):
    """Refits to the fitted values plus `noise`, which is whitened as the residuals are."""

    def __init__(
        self, design: RefitDesign, counts: np.ndarray | None, noise: Float[np.ndarray, "refits n"]
    ) -> None:
        super().__init__(design, counts)
        self.weights = design.projection.row_weights
        scores = noise * np.sqrt(self.weights)
        self._step = solve_joint_step(self.projection, design.columns, self.repeat_rows(scores))
        self.steps = self._step.slopes
        self.effects = self._step.effects
        self.scores = scores - self.weights * self._step.fitted
        self.status = np.where(np.isnan(self.steps[:, 0]), Status.RANK_DEFICIENT, Status.SUCCESS)

    @property
    def final_step(self) -> JointStep:
        return self._step


class PoissonRefits(RowRefits):
    """Refits to the responses `y`, from the predictor `start`, which includes any offset."""

    def __init__(
        self,
        design: RefitDesign,
        counts: np.ndarray | None,
        y: Float[np.ndarray, "refits n"],
        start: Float[np.ndarray, "1 n"],
    ) -> None:
        super().__init__(design, counts)
        projection = design.projection
        row_counts = self.repeat_rows(projection.row_weights > 0)
        optimum = maximize_poisson(
            projection.levels, design.columns, y, row_counts, start, _POISSON_TOLERANCE
        )
        self.steps = optimum.slopes
        self.effects = optimum.effects
        # No last state is kept for a separated refit, so it counts as any other failure does.
        is_separated = optimum.status == Status.RAN_AWAY
        self.status = np.where(is_separated, Status.RANK_DEFICIENT, optimum.status)
        self.weights = optimum.is_active * np.exp(optimum.predictor)
        self.scores = optimum.is_active * y - self.weights

    @cached_property
    def final_step(self) -> JointStep:
        return solve_joint_step(self.projection, self.design.columns, self.repeat_rows(self.scores))
