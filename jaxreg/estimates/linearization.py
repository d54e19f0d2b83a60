"""The least-squares problem that a fit is, or that approximates it at its optimum."""

from dataclasses import replace
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxreg.data.columns import factorize_codes
from jaxreg.data.observations import Observations
from jaxreg.data.subsets import select_stack
from jaxreg.numerics.stacks import get_namespace, propagate_errors, select_datasets, sum_squares
from jaxreg.solvers.least_squares import LeastSquaresSolution
from jaxreg.solvers.sandwich import (
    FULL_LEVERAGE,
    compute_leverage,
    compute_meat,
    compute_unidentified_projector,
)
from jaxreg.solvers.summary import Deferred, FitSummary


def estimate_sd(rss: np.ndarray, df: np.ndarray) -> np.ndarray:
    """Return ``sqrt(rss / df)``, or NaN where `df` is not positive."""
    xp = get_namespace(rss)
    return xp.sqrt(rss / xp.where(df > 0, df, np.nan))


class Linearization:
    """A least-squares solution with its degrees of freedom. Failed fits have NaN statistics."""

    def __init__(
        self,
        data: Observations,
        summary: FitSummary,
        solution: Deferred[LeastSquaresSolution],
        is_sd_estimated: bool,
        absorbed_count: np.ndarray | int = 0,
    ) -> None:
        """Take the residuals' sd from `summary.known_sd`, or else from their sum of squares.

        `absorbed_count` more parameters were fitted to the rows, but are not coordinates of δ.
        """
        self.data = data
        self.summary = summary
        self._solution = solution
        self.is_sd_estimated = is_sd_estimated
        """Whether leaving out rows changes `noise_sd`."""
        self.failed = np.isnan(summary.params[:, 0])
        # A deferred solution has full rank and no penalty.
        is_deferred = summary.unit_covariance is not None
        self.penalty = None if is_deferred else self.solution.penalty
        self.coordinate_count = (summary.params if is_deferred else self.solution.theta).shape[1]
        self.effective_param_count: np.ndarray | int = self.coordinate_count
        df = np.where(self.failed, np.nan, data.n_used - self.coordinate_count - absorbed_count)
        if self.penalty is not None:
            self.effective_param_count -= np.einsum("...ii->...", self.penalty)
            df += sum_squares(self.penalty).sum(axis=-1)
        self.df = np.where(np.abs(df) < 1e-9, 0, df)
        self.rss = np.where(self.failed, np.nan, summary.rss)
        self.residual_sd = estimate_sd(self.rss, self.df)
        self.noise_sd = self.residual_sd
        """The sd of `residuals` under the model."""
        if summary.known_sd is not None:
            self.noise_sd = np.where(self.failed, np.nan, summary.known_sd)

    @property
    def solution(self) -> LeastSquaresSolution:
        """The factors and residuals, which a large stack computes only now."""
        return self._solution.value

    @property
    def q(self) -> Float[np.ndarray, "datasets p n"]:
        return self.solution.q

    @property
    def residuals(self) -> Float[np.ndarray, "datasets n"]:
        return self.solution.residuals

    @property
    def to_params(self) -> Float[np.ndarray, "datasets p p"]:
        return self.solution.to_params

    @cached_property
    def leverage(self) -> Float[np.ndarray, "datasets n"]:
        """The diagonal of the hat matrix."""
        return compute_leverage(self.solution)

    @cached_property
    def unidentified_projector(self) -> Float[np.ndarray, "datasets p p"] | None:
        """The projector on the directions of δ that one group alone determines, or None."""
        if self.data.groups is None:
            return None
        projectors = [part.compute_group_projector() for part in self.one_way_parts[:2] or [self]]
        projectors = [projector for projector in projectors if projector is not None]
        return np.sum(projectors, axis=0) if projectors else None

    def compute_group_projector(self) -> Float[np.ndarray, "datasets p p"] | None:
        """Return `unidentified_projector` for one grouping."""
        assert self.data.groups is not None
        return compute_unidentified_projector(self.solution, self.leverage, self.data.groups)

    @property
    def has_full_leverage(self) -> Bool[np.ndarray, "datasets n"]:
        """Which rows alone determine a direction of δ."""
        return self.leverage > FULL_LEVERAGE

    @cached_property
    def cluster_df(self) -> Float[np.ndarray, " datasets"]:
        """The rows less the parameters that Stata's factor for a clustered covariance counts."""
        return self.df

    @cached_property
    def one_way_parts(self) -> list["Linearization"]:
        """Under two-way clustering, this problem by each grouping and by their intersection."""
        first = self.data.groups
        second = self.data.second_groups
        if first is None or second is None:
            return []
        cells = factorize_codes(first * (second.max() + 1) + second)[0]
        parts = [self.regroup(groups) for groups in (first, second, cells)]
        for part in parts:
            part.cluster_df = self.cluster_df
        return parts

    @property
    def coarsest_part(self) -> "Linearization":
        """This problem, clustered only by the grouping that has fewer groups if it has two."""
        return min(self.one_way_parts[:2] or [self], key=lambda part: part.data.unit_sizes.shape[1])

    def get_variant[Base](self, base: type[Base]) -> type[Base]:
        """Return the subclass of `base`, a class that reads the hat matrix, that suits this."""
        return base

    def compute_residuals(self, values: Float[np.ndarray, "datasets m n"]) -> np.ndarray:
        """Return what the fit would leave of whitened responses with these `values`."""
        return values - values @ self.q.mT @ self.q

    def remove_effects(self, values: Float[np.ndarray, "datasets m n"]) -> np.ndarray:
        """Return unweighted `values`, less their best fit by any absorbed effects."""
        return values

    @cached_property
    def spanning_columns(self) -> Float[np.ndarray, "datasets k n"] | None:
        """Orthonormal columns that fit a resample as the model would; None if they are many."""
        return self.q

    def find_unidentified(self, gradients: np.ndarray) -> np.ndarray | np.bool_:
        """Flag the functions of δ that owe over a tenth of their variance to one group alone."""
        if self.unidentified_projector is None:
            return np.False_
        hidden_variance = propagate_errors(gradients, self.unidentified_projector) ** 2
        return hidden_variance > 0.1 * sum_squares(gradients)

    def compute_meat(self, kind: str, noise_sd: np.ndarray) -> Float[np.ndarray, "datasets p p"]:
        """Return the covariance of δ of this `kind`, with no correction for degrees of freedom."""
        leverage = self.leverage if kind in ("hc2", "hc3") else None
        return compute_meat(self.solution, kind, noise_sd, self.data.groups, leverage)

    def select_datasets(self, datasets: np.ndarray) -> "Linearization":
        """Return only these `datasets`. A deferred solution is computed for them alone."""
        return self.rebuild(
            select_stack(self.data, datasets),
            select_datasets(self.summary, datasets),
            self._solution.select_datasets(datasets),
            self.is_sd_estimated,
            datasets,
        )

    def regroup(self, groups: Int[np.ndarray, " n"]) -> "Linearization":
        """Return the same problem, clustered only by `groups`."""
        data = replace(self.data, groups=groups, group_labels=None, second_groups=None)
        return self.rebuild(data, self.summary, self._solution, self.is_sd_estimated)

    def rebuild(
        self,
        data: Observations,
        summary: FitSummary,
        solution: Deferred[LeastSquaresSolution],
        is_sd_estimated: bool,
        datasets: np.ndarray | None = None,
    ) -> "Linearization":
        """Return a problem of this type on the same design, or on that of some `datasets`."""
        return Linearization(data, summary, solution, is_sd_estimated)

    def with_residuals(self, residuals: np.ndarray) -> "Linearization":
        """Return the same design with other `residuals`, whose sd is known to be `noise_sd`."""
        solution = self.solution._replace(residuals=residuals)
        summary = FitSummary.from_solution(solution, self.summary.status, self.noise_sd)
        return self.rebuild(self.data, summary, Deferred.from_value(solution), False)
