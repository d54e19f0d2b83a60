"""Gaussian radial basis functions as a linear model."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from jaxreg.data.columns import convert_to_float64
from jaxreg.data.folds import Assignment
from jaxreg.data.observations import Observations
from jaxreg.data.predictors import read_new_points
from jaxreg.data.settings import MAX_PARAMETERS, check_count, check_number
from jaxreg.error_structures.independent import IndependentErrors
from jaxreg.estimates.folds import FoldFits
from jaxreg.estimates.linearized import check_fold_sizes
from jaxreg.means.gaussian_basis import (
    GaussianBasis,
    compute_right_singular_vectors,
    evaluate_gaussians,
)
from jaxreg.models.least_squares.estimate import LeastSquaresEstimate, solve_in_basis
from jaxreg.models.linear import LinearModel
from jaxreg.models.radial_folds import RadialSettings, RebuiltBasisFoldFits
from jaxreg.notes import Note, NoteCode
from jaxreg.numerics.factor import EPS, find_row_space
from jaxreg.numerics.stacks import apply_weights, compress_rows, compute_weighted_mean, copy_dataset


@dataclass(frozen=True, repr=False)
class RadialBasis(LinearModel):
    """An intercept plus Gaussian bumps ``exp(-distance**2 / (2 * width**2))``.

    Overlapping bumps are nearly collinear, so many sets of heights fit equally well. The
    answer is the one of least norm, after centring the columns. Interpret the curve, and
    not the heights.

    Parameters
    ----------
    width
        In the units of x: one number, or one for each predictor.
    centers
        Shape ``(m,)`` or ``(m, d)``. By default there is a bump at each training point, so a
        split has none at the points that it holds out.
    ridge
        Adds ``ridge * sum(heights**2)`` to the sum of squares.
    rcond
        Directions whose singular value is below this fraction of the largest are left out.
        It smooths, and can change scores greatly, so choose it as you would `ridge`.

    Examples
    --------
    >>> import jaxreg, numpy as np
    >>> x = np.linspace(0, 6, 50)
    >>> fit = jaxreg.fit(jaxreg.RadialBasis(2.0), x, np.sin(x))
    >>> print(len(fit.params), fit.rank, fit.predict([1.0]).mean.round(3))
    51 9 [0.841]
    """

    width: Any
    _: KW_ONLY
    centers: Any = None
    rcond: float = 1e-6

    has_data_dependent_basis: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        width = convert_to_float64(self.width, "`width`")
        if width.ndim > 1 or not (np.isfinite(width) & (width > 0)).all():
            raise ValueError(f"`width` must be above 0, as a number or a list; got {self.width!r}.")
        object.__setattr__(self, "width", tuple(width.tolist()) if width.ndim else float(width))
        if check_number("rcond", self.rcond, 1e-15) >= 1:
            raise ValueError(f"`rcond` must be below 1; got {self.rcond!r}.")
        if isinstance(self.centers, range):
            check_count("len(centers)", len(self.centers), 1, MAX_PARAMETERS - 1)
        if self.centers is not None:
            centers = convert_to_float64(self.centers, "`centers`")
            if centers.ndim not in (1, 2) or not centers.size or not np.isfinite(centers).all():
                raise ValueError(
                    "`centers` must be finite positions, of shape (m,) or (m, d), such as "
                    f"`numpy.linspace(x.min(), x.max(), 10)`; got {self.centers!r}."
                )
            rows = centers.tolist()
            object.__setattr__(
                self, "centers", tuple(map(tuple, rows) if centers.ndim > 1 else rows)
            )

    def terms(self, data: Observations) -> tuple[str, ...]:
        count = data.y.shape[1] if self.centers is None else len(self.centers)
        if count >= MAX_PARAMETERS:
            raise ValueError(
                f"`RadialBasis` would have {count:,} bumps; the limit is {MAX_PARAMETERS - 1:,}. "
                "Pass fewer `centers`."
            )
        return tuple(f"bump{j}" for j in range(count))

    def basis(self, data: Observations) -> GaussianBasis:
        x = np.nan_to_num(data.x.values)
        d = len(data.x.names)
        if np.size(self.width) not in (1, d):
            raise ValueError(f"`width` needs 1 or {d} values, one for each predictor.")
        width = np.broadcast_to(self.width, d).reshape(1, d, 1)
        if self.centers is None:
            centers = x
            is_present = data.used[..., None]
        else:
            centers = read_new_points(self.centers, data.x._replace(formula=None), 1, False).values
            is_present = np.ones((1, 1, 1))
        design = evaluate_gaussians(centers, width, x)
        weights = None if data.weights is None else data.weights[:, None]
        means = compute_weighted_mean(design, weights)
        centered = (
            apply_weights(design - means, None if weights is None else np.sqrt(weights))
            * is_present
        )
        # Wide functions span few dimensions, even to the last digit.
        row_space = find_row_space(design.mT if data.used.all() else design.mT * is_present.mT)
        values, directions = compute_right_singular_vectors(centered.mT, row_space)
        # LAPACK's signs are arbitrary, and a seed's parametric draws would follow them.
        projections = directions @ np.cos(np.arange(1.0, directions.shape[-1] + 1) ** 2)
        directions *= np.where(projections < 0, -1, 1)[..., None]
        penalized = np.sqrt(values**2 + self.ridge)
        is_kept = penalized > self.rcond * penalized[:, :1]
        # Centring lowers the rank by 1, and leaves rounding errors relative to the functions.
        is_kept &= np.arange(is_kept.shape[1]) < data.n_used[:, None] - 1
        is_kept &= values > EPS * np.linalg.norm(design, axis=(1, 2))[:, None]
        rank = is_kept.sum(axis=-1).max()
        return GaussianBasis(
            centers, width, means, (directions * is_kept[..., None] * is_present.mT)[:, :rank]
        )

    def fit_basis(self, data: Observations, names: tuple[str, ...]) -> "RadialBasisEstimate":
        if not isinstance(data.errors, IndependentErrors):
            raise ValueError("A `RadialBasis` takes no `cov` or `sigma_x`. Use another model.")
        solution = solve_in_basis(self.basis(data), data, self.ridge, refine=True)
        return RadialBasisEstimate(self, names, data, solution, self.ridge)

    def explain_dependence(self, data: Observations, names: list[str]) -> str:
        return (
            f"At rcond={self.rcond:g} the bumps' smallest directions are rounding. Raise `rcond`."
        )


class RadialBasisEstimate(LeastSquaresEstimate):
    """Its rank may be below the number of parameters, and its splits each have their own basis."""

    model: RadialBasis

    @property
    def rank(self) -> np.ndarray:
        return 1 + self._basis.active.sum(axis=-1)

    def get_model_notes(self) -> list[Note]:
        ranks = sorted({self.rank.min(), self.rank.max()})
        values = {
            "ranks": " to ".join(map(str, ranks)),
            "param_count": len(self.names),
            "rcond": self.model.rcond,
        }
        code = NoteCode.REDUCED_RANK if ranks[0] < len(self.names) else NoteCode.FULL_RANK
        return [Note(code, values), *super().get_model_notes()]

    def extract_dataset(self, index: int) -> Self:
        single = super().extract_dataset(index)
        if self.model.centers is not None:
            return single
        # The functions that were centered on dropped rows go with them.
        is_kept = single.data.kept
        basis = copy_dataset(self._basis, index)
        centers, directions = compress_rows((basis.centers, basis.directions), is_kept)
        basis = replace(
            basis, centers=centers, means=basis.means[:, is_kept], directions=directions
        )
        solution = single.solution
        with_intercept = np.append(True, is_kept)
        solution = solution._replace(
            problem=solution.problem._replace(basis=basis),
            params=solution.params[:, with_intercept],
            to_params=solution.to_params[:, with_intercept],
        )
        names = self.model.list_param_names(single.data)
        return type(self)(self.model, names, single.data, solution, self.ridge)

    def fit_folds(
        self, assignment: Assignment, batch_size: int | None, progress: bool | None
    ) -> FoldFits:
        check_fold_sizes(self, assignment)
        settings = RadialSettings(self.ridge, self.model.rcond, self.model.centers is None)
        return RebuiltBasisFoldFits(self, assignment, self._basis, settings, progress)

    def fit_leave_one_out(self, assignment: Assignment, progress: bool | None) -> FoldFits:
        if self._keeps_basis_without_one_row():
            return super().fit_leave_one_out(assignment, progress)
        return self.fit_folds(assignment, None, progress)

    @property
    def _basis(self) -> GaussianBasis:
        basis = self.solution.problem.basis
        assert isinstance(basis, GaussianBasis)
        return basis

    def _keeps_basis_without_one_row(self) -> bool:
        has_full_rank = (self.rank == len(self.names)).all()
        if self.model.centers is None or self.data.groups is not None or not has_full_rank:
            return False
        # Leaving out a row shrinks no singular value by more than this, so all exceed `rcond`.
        values = np.einsum("...ii->...i", self.solution.r)[:, 1:]
        min_value = values.min(axis=-1) * np.sqrt(1 - self.max_leverage)
        return bool((min_value > self.model.rcond * values.max(axis=-1)).all())
