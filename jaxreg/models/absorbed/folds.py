"""Validation of a fit with absorbed effects. Each split learns the effects from its own rows."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool, Float

from jaxreg.data.folds import Assignment
from jaxreg.estimates.linearized import LinearizedFoldFits
from jaxreg.models.absorbed.base import PanelEstimate
from jaxreg.models.absorbed.row_refits import RowRefits
from jaxreg.numerics.blas import limit_blas_threads
from jaxreg.numerics.stacks import apply_matrices, divide, get_dataset, make_slices
from jaxreg.solvers.absorbed.selection import MAX_FACTORIZED_LEVELS
from jaxreg.solvers.sandwich import FULL_LEVERAGE
from jaxreg.status import Status

# Splits times rows, for one data set.
_MAX_REFITTED_ROWS = 2**31
_EXACT_POISSON_ROWS = 2**21
_EXACT_POISSON_GROUP_ROWS = 2**25


class AbsorbedFoldFits(LinearizedFoldFits):
    """A held-out row has no prediction unless its split determines the sum of its effects."""

    estimate: PanelEstimate

    def __init__(self, estimate: PanelEstimate, assignment: Assignment) -> None:
        """Make the arrays, which `refit_splits` or a subclass then fills."""
        super().__init__(estimate, assignment)
        shape = estimate.dataset_count, assignment.folds.n_splits
        self._steps = np.full((shape[0], len(estimate.names), shape[1]), np.nan)
        self._status = np.repeat(estimate.status[:, None], shape[1], axis=1)
        self._displacement = np.full(shape, np.nan)
        self._predicted = np.full((shape[0], *assignment.row_splits.shape[1:]), np.nan)

    @property
    def status(self) -> np.ndarray:
        return self._status

    @property
    def param_changes(self) -> np.ndarray:
        return self.estimate.solution.to_params @ self._steps

    @property
    def predicted(self) -> np.ndarray:
        return self._predicted

    @property
    def has_unknown_level(self) -> Bool[np.ndarray, "datasets layers n"]:
        splits = np.broadcast_to(self.assignment.row_splits, self._predicted.shape)
        datasets = np.arange(len(splits))[:, None, None]
        has_fit = (self._status[datasets, splits] == Status.SUCCESS) & (splits >= 0)
        return np.isnan(self._predicted) & has_fit & self.estimate.data.used[:, None]

    def compute_displacement(self) -> np.ndarray:
        return self._displacement

    def compute_curves(self, x: np.ndarray, splits: np.ndarray) -> np.ndarray:
        estimate = self.estimate
        predictor, gradients = estimate.linearize_predictor(x)
        codes = estimate.split_points(x).codes
        curves = np.full((*predictor.shape, len(splits)), np.nan)
        for dataset in np.flatnonzero(~estimate.failed).tolist():
            for block, refits in self._iterate_refits(dataset, splits):
                changes = _compute_changes(refits, get_dataset(gradients, dataset).T, codes)
                curves[dataset, :, block] = (predictor[dataset] + changes).T
        return estimate.family.compute_mean(curves)

    def refit_splits(self, dataset: int, splits: np.ndarray) -> None:
        """Fit these `splits` of one `dataset`, and store the results."""
        estimate = self.estimate
        row_splits, sizes, gradients, predictor = get_dataset(
            (
                self.assignment.row_splits,
                estimate.data.row_sizes,
                estimate.row_gradients,
                np.asarray(estimate.solution.predictor),
            ),
            dataset,
        )
        for block, refits in self._iterate_refits(dataset, splits):
            changes = _compute_changes(refits, gradients, None)
            self._steps[dataset, :, splits[block]] = refits.steps
            self._status[dataset, splits[block]] = refits.status
            displacement = np.nan_to_num(changes) ** 2 @ refits.design.projection.row_weights[0]
            self._displacement[dataset, splits[block]] = np.where(
                refits.status, np.nan, displacement
            )
            positions = np.full(self.assignment.folds.n_splits + 1, -1)
            positions[splits[block]] = np.arange(len(changes))
            layers, rows = np.nonzero(positions[row_splits] >= 0)
            held_out = predictor[rows] + changes[positions[row_splits[layers, rows]], rows]
            means = sizes[rows] * estimate.family.compute_mean(held_out)
            # The full fit has no predictor to change in a row that it gave no weight.
            is_active = refits.design.projection.row_weights[0, rows] > 0
            self._predicted[dataset, layers, rows] = np.where(is_active, means, np.nan)

    def _iterate_refits(
        self, dataset: int, splits: np.ndarray
    ) -> Iterator[tuple[slice, RowRefits]]:
        design = self.estimate.build_refit_design(dataset)
        with limit_blas_threads():
            for block in design.make_blocks(len(splits)):
                counts = self.assignment.get_row_counts(np.array([dataset]), splits[block])
                yield block, self.estimate.refit_rows(design, dataset, counts)


def _compute_changes(
    refits: RowRefits, gradients: Float[np.ndarray, "p m"], codes: np.ndarray | None
) -> Float[np.ndarray, "refits m"]:
    """Return the changes in the predictor at points with `codes`, or else at the rows."""
    projection = refits.projection
    changes = refits.steps @ gradients + projection.levels.expand_coefficients(
        refits.effects, codes
    )
    return np.where(projection.find_estimable(codes), changes, np.nan)


class JackknifeFoldFits(AbsorbedFoldFits):
    """Each unit is left out in closed form. Groups hold a nested effect, so none is predicted."""

    def __init__(self, estimate: PanelEstimate, assignment: Assignment) -> None:
        super().__init__(estimate, assignment)
        self._steps = self.jackknife.steps.copy()
        self._displacement = self.jackknife.displacement.copy()
        is_undefined = np.isnan(self._steps[:, 0]) & (self._status == Status.SUCCESS)
        self._status[is_undefined] = Status.RANK_DEFICIENT


class RowJackknifeFoldFits(JackknifeFoldFits):
    """Each row is left out in closed form, which is exact for least squares."""

    def __init__(self, estimate: PanelEstimate, assignment: Assignment) -> None:
        super().__init__(estimate, assignment)
        sqrt_weights = np.sqrt(estimate.fits.projection.row_weights)
        has_residual = (estimate.leverage < FULL_LEVERAGE) & (sqrt_weights > 0)
        errors = np.where(has_residual, divide(self.jackknife.residuals, sqrt_weights), np.nan)
        if estimate.family.has_link_scale:
            self._predict_counts(errors)
        else:
            self._predicted[:, 0] = estimate.data.y - errors

    def compute_curves(self, x: np.ndarray, splits: np.ndarray) -> np.ndarray:
        estimate = self.estimate
        projection = estimate.fits.projection
        levels = projection.levels
        predictor, gradients = estimate.linearize_predictor(x)
        codes = estimate.split_points(x).codes
        is_known = np.isfinite(predictor)[..., None]
        errors = (self.jackknife.residuals * np.sqrt(projection.row_weights))[:, None, splits]
        curves = predictor[..., None] + gradients @ self._steps[..., splits]
        for block in make_slices(codes.shape[1], estimate.dataset_count * levels.size):
            indicators = levels.build_indicators(codes[:, block]) * is_known[:, block]
            norms = np.sqrt(apply_matrices(indicators, 1 / np.maximum(projection.totals, 1e-300)))
            loadings = projection.solve_sums(indicators, norms)
            curves[:, block] -= (
                levels.expand_coefficients(loadings, levels.codes[:, splits]) * errors
            )
        return estimate.family.compute_mean(curves)

    def _predict_counts(self, errors: Float[np.ndarray, "datasets n"]) -> None:
        """Solve each row's primary effect exactly, and take one Newton step in all the rest.

        The rows for which that step is longest are then refitted, as many as a budget allows.
        """
        estimate = self.estimate
        projection = estimate.fits.projection
        levels = projection.levels
        means = projection.row_weights
        y = np.where(means > 0, estimate.data.y, 0)
        totals = projection.totals[:, levels.codes[0]]
        primary_leverage = divide(means, totals)
        with np.errstate(invalid="ignore"):
            changes = -errors * divide(estimate.leverage - primary_leverage, 1 - primary_leverage)
        is_last = (levels.expand_coefficients((levels.sum_rows(y > 0) == 1) * 1.0) > 0) & (y > 0)
        ratios = np.where(is_last, np.nan, divide(np.maximum(totals - y, 0), totals - means))
        self._predicted[:, 0] = means * ratios * np.exp(np.minimum(changes, 100))
        priorities = np.nan_to_num(np.abs(changes))
        count = max(_EXACT_POISSON_ROWS // levels.row_count, 1)
        for dataset in np.flatnonzero(~estimate.failed).tolist():
            rows = np.argsort(-priorities[dataset], kind="stable")[:count]
            self.refit_splits(dataset, rows[priorities[dataset, rows] > 0])


def fit_absorbed_folds(estimate: PanelEstimate, assignment: Assignment) -> AbsorbedFoldFits:
    """Refit every split of `assignment`."""
    splits = np.arange(assignment.folds.n_splits)
    if len(splits) * estimate.data.y.shape[1] > _MAX_REFITTED_ROWS:
        raise ValueError(
            f"Each of {len(splits):,} splits would absorb the effects of "
            f"{estimate.data.y.shape[1]:,} rows again; the limit is {_MAX_REFITTED_ROWS:,} rows "
            "in all. Use `cross_validate` with fewer splits."
        )
    fits = AbsorbedFoldFits(estimate, assignment)
    for dataset in np.flatnonzero(~estimate.failed).tolist():
        fits.refit_splits(dataset, splits)
    return fits


def leave_out_units(estimate: PanelEstimate, assignment: Assignment) -> AbsorbedFoldFits:
    """Fit the splits that omit each row or group, in closed form where there is one."""
    linearization = estimate.linearization
    levels = linearization.projection.levels
    if estimate.data.groups is None:
        if levels.secondary_count > MAX_FACTORIZED_LEVELS:
            raise ValueError(
                f"Leaving out each row needs exact leverages, which are limited to "
                f"{MAX_FACTORIZED_LEVELS:,} levels outside the largest effect; got "
                f"{levels.secondary_count:,}. Use `cross_validate`, or `select` with `splits`."
            )
        return RowJackknifeFoldFits(estimate, assignment)
    is_small = assignment.folds.n_splits * levels.row_count <= _EXACT_POISSON_GROUP_ROWS
    if (
        linearization.nested_effects
        and not (estimate.family.has_link_scale and is_small)
        and all(hat.is_exact for hat in linearization.group_hats)
    ):
        return JackknifeFoldFits(estimate, assignment)
    return fit_absorbed_folds(estimate, assignment)
