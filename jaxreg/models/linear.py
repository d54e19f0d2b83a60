"""Models that are linear in their parameters."""

__lazy_modules__ = ["jaxreg.models.absorbed.fitting"]

from abc import abstractmethod
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from jaxreg.data.columns import format_truncated_list
from jaxreg.data.observations import Observations
from jaxreg.data.settings import MAX_DEGREE, check_count, check_flag, check_number
from jaxreg.estimates.estimate import Estimate, Model
from jaxreg.estimates.linearized import LinearizedEstimate
from jaxreg.families import Family, Gaussian
from jaxreg.families.base import check_family
from jaxreg.means.bases import Basis, CenteredBasis, ChebyshevBasis
from jaxreg.models.absorbed.fitting import fit_absorbed
from jaxreg.models.design_checks import check_design
from jaxreg.models.iterative.linear_estimate import (
    IterativeLinearEstimate,
    LinearSearch,
    prepare_linear_search,
)
from jaxreg.models.iterative.noise_estimate import NoiseLinearEstimate
from jaxreg.models.iterative.noise_fits import check_noise_family, solve_with_noise
from jaxreg.models.iterative.solution import IterativeSolution
from jaxreg.models.iterative.stacks import fit_stack
from jaxreg.models.least_squares.estimate import LeastSquaresEstimate
from jaxreg.noise.settings import BoundNoise, NoiseArgument, check_noise
from jaxreg.numerics.blas import limit_blas_threads
from jaxreg.numerics.stacks import compute_weighted_mean
from jaxreg.solvers.iterative.problem import SolverResult
from jaxreg.solvers.least_squares import LeastSquaresSolution
from jaxreg.status import Status


@dataclass(frozen=True, repr=False)
class LinearModel(Model):
    """What linear models share. A subclass gives its `terms` and its `basis`."""

    _: KW_ONLY
    ridge: float = 0

    is_linear: ClassVar[bool] = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "ridge", check_number("ridge", self.ridge, 0))
        if self.has_noise_model:
            check_noise_family(self.resolved_family)
            if self.ridge:
                raise ValueError(
                    "`ridge` is relative to a constant variance, so it cannot be used with "
                    "`noise`. Leave out one of them."
                )
        if not self.resolved_family.is_differentiable and self.ridge:
            raise ValueError(
                "A sum of squares added to a quantile's loss would depend on the units of `y`, so "
                "`Quantile` takes no `ridge`. For a penalised robust fit, use `Huber`."
            )

    @abstractmethod
    def terms(self, data: Observations) -> tuple[str, ...]:
        """Name the parameters that follow the intercept."""

    @abstractmethod
    def basis(self, data: Observations) -> Basis:
        """Return the columns in which to compute a fit to `data`."""

    @cached_property
    def resolved_family(self) -> Family:
        return check_family(getattr(self, "family", Gaussian())).resolve_link(is_linear=True)

    def has_intercept(self, data: Observations) -> bool:
        """Return whether the first parameter is an intercept."""
        return getattr(self, "intercept", True)

    def list_param_names(self, data: Observations) -> tuple[str, ...]:
        """Name all the parameters."""
        return ("intercept", *self.terms(data)) if self.has_intercept(data) else self.terms(data)

    def fit_observations(self, data: Observations) -> Estimate:
        names = self.list_param_names(data)
        is_regularized = bool(self.ridge) or self.has_data_dependent_basis
        check_design(data, names, self.resolved_family, is_regularized)
        if not data.errors.has_exact_x and self.ridge:
            raise ValueError("`ridge` cannot be used with `sigma_x`. Leave out one of them.")
        with limit_blas_threads(data.y.size * len(names) ** 2):
            estimate = self.fit_basis(data, names)
        if not data.stacked:
            self._check_rank(data, names, estimate.linearization.solution)
        return estimate

    def fit_basis(self, data: Observations, names: tuple[str, ...]) -> LinearizedEstimate:
        """Make the basis for `data` and fit it, in closed form if the family and errors allow."""
        basis = self.basis(data)
        if self.has_noise_model:
            return self._fit_with_noise(basis, data, names)
        if self.is_closed_form and data.errors.has_exact_x:
            return LeastSquaresEstimate.fit_in_basis(self, names, data, basis, self.ridge)
        kernel, problem, parameterization, initial = self._prepare_search(basis, data, names)
        fits, result = fit_stack(kernel, problem, data, parameterization, 0, initial.failed)
        estimate = IterativeLinearEstimate(self, names, data, fits, self.ridge)
        if not data.stacked and estimate.failed[0]:
            raise ValueError(self._explain_search(data, names, estimate.solution, result))
        return estimate

    def _prepare_search(
        self, basis: Basis, data: Observations, names: tuple[str, ...]
    ) -> LinearSearch:
        """Return the search. A single fit whose columns are dependent raises before it compiles."""
        search = prepare_linear_search(basis, data, self.ridge, self.resolved_family)
        self._check_rank(data, names, search.initial)
        return search

    def _check_rank(
        self, data: Observations, names: tuple[str, ...], solution: LeastSquaresSolution
    ) -> None:
        if not data.stacked and solution.failed[0]:
            flags = zip(names, solution.is_dependent[0], strict=False)
            raise ValueError(self.explain_dependence(data, [name for name, flag in flags if flag]))

    def _fit_with_noise(
        self, basis: Basis, data: Observations, names: tuple[str, ...]
    ) -> NoiseLinearEstimate:
        noise = BoundNoise.from_data(self.noise_setting, data, names)
        kernel, problem, parameterization, initial = self._prepare_search(basis, data, names)
        fits = solve_with_noise(kernel, problem, data, parameterization, noise, initial.failed)
        return NoiseLinearEstimate(self, names, data, fits)

    def list_held_fixed(self, data: Observations) -> list[str]:
        scales = [] if self.has_data_dependent_basis else ["the standard deviations"]
        if data.weights is not None:
            scales.append("the mean weight")
        items = super().list_held_fixed(data)
        if self.ridge and scales:
            items.append(f"the scale of `ridge` ({' and '.join(scales)})")
        return items

    def explain_dependence(self, data: Observations, names: list[str]) -> str:
        """Return the error message for linearly dependent columns with these `names`."""
        if len(names) == 1 or (len(names) == 2 and names[0] == "intercept"):
            hint = " An intercept is added for you." if self.has_intercept(data) else ""
            return (
                f"The column {names[-1]!r} of `x` is constant, to within rounding, so its "
                f"coefficient is not determined. Remove it.{hint}"
            )
        hint = ""
        if any(":" in name and "[" in name for name in names):
            hint = " An interaction of categories needs a row in every combination of their levels."
        if any(name.startswith(("cr(", "cc(")) for name in names):
            return "The columns of `cr` and `cc` sum to 1. Pass them `constraints='center'`."
        return (
            f"{format_truncated_list([repr(name) for name in names], 10)} are collinear, so their "
            f"coefficients are not determined. Remove one of them, or set `ridge`.{hint}"
        )

    def _explain_search(
        self,
        data: Observations,
        names: tuple[str, ...],
        solution: IterativeSolution,
        result: SolverResult,
    ) -> str:
        family = self.resolved_family
        if not data.errors.has_exact_x:
            return (
                "The fit has no finite optimum, or did not reach one. That happens when `sigma_x` "
                "is as large as the spread of `x`, which then says nothing of the slope."
            )
        # Least squares diverges only under a log link, where it is not called separation.
        if solution.status[0] != Status.RAN_AWAY or family.is_least_squares:
            message = f"The search for the optimum of {family!r} did not converge."
            if family.is_least_squares:
                message += " There is none if `y` averages 0 or less at some level of a predictor."
            return message
        stacked = SolverResult(*(values[:, None] for values in result))
        is_divergent = np.isinf(solution.parameterization.compute_diverged_params(stacked)[0, 0])
        divergent = [name for name, flag in zip(names, is_divergent, strict=True) if flag]
        if divergent == ["intercept"]:
            return (
                "Every count is 0, or all its trials. That is separation: 'intercept' is infinite."
            )
        return (
            "The data show separation: some rows can be predicted perfectly, so the likelihood "
            f"rises without end as {format_truncated_list(list(map(repr, divergent)), 10)} "
            f"{'goes' if len(divergent) == 1 else 'go'} to infinity. Set `ridge`, or remove or "
            "merge the predictors or levels that cause it."
        )


@dataclass(frozen=True, repr=False)
class Linear(LinearModel):
    """An intercept, and one coefficient for each column of `x`.

    Parameters
    ----------
    formula
        Such as ``"y ~ x + C(site) + bs(depth, df=4)"``, in the notation of formulaic, to make
        `x` and `y` from ``data=``. A formula is evaluated as Python code. With
        ``"y ~ x | firm + year"``, a fixed effect is absorbed for each level of those columns.
    intercept
        Whether to fit an intercept. It comes first and is named ``"intercept"``.
    ridge
        Adds ``ridge * sum((sd[j] * coefficient[j])**2)`` to the sum of squares, where
        ``sd[j]`` is the population standard deviation of column ``j``. The intercept is not
        penalised, and refits keep the full data's ``sd``. For counts, the penalty adds to the
        deviance.
    family
        The kind of noise, from `jaxreg.families`.
    noise
        A model from `jaxreg.noise` to estimate too, or a list of a variance model and an ``AR``.

    Examples
    --------
    >>> import jaxreg
    >>> print(jaxreg.fit(jaxreg.Linear(), [0, 1, 2, 3], [1, 3, 4, 8]).params)
    [0.7 2.2]
    """

    formula: str | None = None
    _: KW_ONLY
    intercept: bool = True
    family: Family = Gaussian()  # noqa: RUF009
    noise: NoiseArgument = None

    is_affine_in_x: ClassVar[bool] = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "noise", check_noise(self.noise))
        super().__post_init__()
        if not isinstance(self.formula, str | None):
            raise TypeError(f"`formula` must be a string, such as 'y ~ x'; got {self.formula!r}.")
        object.__setattr__(self, "intercept", check_flag("intercept", self.intercept))

    def has_intercept(self, data: Observations) -> bool:
        return data.x.formula.has_intercept if self.formula and data.x.formula else self.intercept

    def terms(self, data: Observations) -> tuple[str, ...]:
        return data.x.names

    def fit_observations(self, data: Observations) -> Estimate:
        if data.x.absorbed_count:
            return fit_absorbed(self, data, self.ridge)
        return super().fit_observations(data)

    def get_formula(self) -> tuple[str, bool] | None:
        return None if self.formula is None else (self.formula, self.intercept)

    def basis(self, data: Observations) -> CenteredBasis:
        x = data.x.values
        if not self.has_intercept(data):
            return CenteredBasis(np.zeros((len(x), x.shape[1], 1)), False)
        weights = None if data.weights is None else data.weights[:, None]
        return CenteredBasis(compute_weighted_mean(x, weights), True)


@dataclass(frozen=True, repr=False)
class Polynomial(LinearModel):
    """The coefficients of 1, x, x², ... up to `degree`, for a single predictor.

    The fit is computed in a Chebyshev basis, so `predict` stays accurate even where the
    reported coefficients cancel one another, as they do when x is a calendar year.

    `intercept`, `ridge`, `family` and `noise` are as for `Linear`. With an intercept, the penalised
    terms are the powers of x less its mean, so moving the origin of x does not change the curve.

    Examples
    --------
    >>> import jaxreg
    >>> fit = jaxreg.fit(jaxreg.Polynomial(2), [0, 1, 2, 3], [1, 6, 17, 34])
    >>> print(fit.names, fit.params)
    ('intercept', 'x', 'x^2') [1. 2. 3.]
    """

    degree: int
    _: KW_ONLY
    intercept: bool = True
    family: Family = Gaussian()  # noqa: RUF009
    noise: NoiseArgument = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "noise", check_noise(self.noise))
        super().__post_init__()
        object.__setattr__(self, "intercept", check_flag("intercept", self.intercept))
        degree = check_count("degree", self.degree, int(not self.intercept), MAX_DEGREE)
        object.__setattr__(self, "degree", degree)

    def terms(self, data: Observations) -> tuple[str, ...]:
        if len(data.x.names) != 1:
            raise ValueError(
                f"`Polynomial` takes one predictor, but `x` has {len(data.x.names)} columns. "
                "For several, make the powers as columns and use `Linear`."
            )
        (name,) = data.x.names
        return tuple(name if k == 1 else f"{name}^{k}" for k in range(1, self.degree + 1))

    def basis(self, data: Observations) -> ChebyshevBasis:
        x, is_used = np.broadcast_arrays(data.x.values, data.used[:, None])
        has_rows = is_used.any(axis=-1, keepdims=True)
        min_x = np.where(has_rows, x.min(axis=-1, keepdims=True, initial=np.inf, where=is_used), 0)
        max_x = np.where(has_rows, x.max(axis=-1, keepdims=True, initial=-np.inf, where=is_used), 0)
        half_width = np.where(max_x > min_x, max_x - min_x, 2) / 2
        exponents = np.log10([half_width, np.maximum(np.maximum(-min_x, max_x) / half_width, 1)])
        if np.abs(exponents).sum(axis=0).max() * self.degree > 80:
            raise ValueError(
                f"The coefficients of degree {self.degree} would leave the range of float64 "
                "for this `x`. Shift and rescale it to lie nearer to -1 and 1."
            )
        size = self.degree + int(self.intercept)
        return ChebyshevBasis((min_x + max_x) / 2, 1 / half_width, size, self.intercept)

    def explain_dependence(self, data: Observations, names: list[str]) -> str:
        count = len(np.unique(data.x.values[0, 0, data.used[0]]))
        return (
            f"`x` has {count} distinct {'values' if count > 1 else 'value'}: too few, or too close "
            f"together, to determine a polynomial of degree {self.degree}. Lower `degree`."
        )
