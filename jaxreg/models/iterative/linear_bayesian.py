"""Linear models as Bayesian ones, with a joint default prior that suits any choice of columns."""

import math
from abc import abstractmethod
from functools import cached_property

import numpy as np
from jaxtyping import Float

from jaxreg.engine.padding import pad_rows
from jaxreg.estimates.bayesian import DEFAULT_PRIOR_WIDTH, DefaultPrior, Reparameterization
from jaxreg.estimates.fitted_data import FittedData
from jaxreg.models.iterative.bayesian import IterativeBayesianModel, RowwiseBayesianModel
from jaxreg.models.iterative.parameterization import LinearParameterization
from jaxreg.models.iterative.reparameterizations import BoundedIntercept, InterceptConditional
from jaxreg.models.iterative.solution import IterativeSolution
from jaxreg.numerics.factor import compute_qr_r
from jaxreg.numerics.stacks import (
    apply_matrices,
    apply_weights,
    concatenate_stacks,
    divide,
    sum_squares,
)
from jaxreg.solvers.iterative.problem import fill_unused_rows

# The greatest prior sd of the log of a row's mean, before it is widened towards the fit.
_MAX_LOG_SD = 4
_REWEIGHTING_STEPS = 6


class LinearBayesianModel(RowwiseBayesianModel):
    """The default prior is Zellner's: each orthogonal column may move the predictor equally.

    On a link's scale the spread of y does not bound the coefficients, so it is widened towards the
    fit. Under a log link it is first narrowed wherever a row's mean could be enormous.
    """

    is_linear = True
    has_intercept: bool
    has_ridge: bool

    @abstractmethod
    def compute_columns(
        self, x: np.ndarray
    ) -> tuple[np.ndarray, Float[np.ndarray, "datasets k points"]]:
        """Return the predictor at `x` for a state of 0, and its derivatives in the state."""

    @abstractmethod
    def get_penalty(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the penalised values at a state of 0, and their derivatives."""

    def compute_predictor(
        self, x: np.ndarray, states: np.ndarray, noise_sd: np.ndarray
    ) -> tuple[np.ndarray, None]:
        offset, columns = self.compute_columns(x)
        return offset[:, None] + apply_matrices(columns.mT, states), None

    @cached_property
    def typical_response(self) -> np.ndarray:
        return super().typical_response if self.has_intercept else np.zeros((len(self.data.y), 1))

    def build_default_prior(self) -> DefaultPrior:
        data = self.data
        offset, columns = self.compute_columns(data.x.values)
        width = DEFAULT_PRIOR_WIDTH * np.where(self.is_usable, self.predictor_sd, 1)
        weights = (1 if data.weights is None else data.weights) / np.maximum(data.n_used, 1)[
            :, None
        ]
        row_scales = np.broadcast_to(np.sqrt(weights) / width[:, None], data.y.shape)
        level = self._compute_typical_predictor() - offset
        if self.has_exponential_mean and not self.has_ridge:
            deviations = np.nan_to_num(apply_matrices(columns.mT, self.state) - level)
            row_scales = _limit_row_sds(columns, row_scales, np.hypot(_MAX_LOG_SD, deviations))
        target = apply_weights(level, row_scales)
        system = np.concatenate(
            [apply_weights(columns, row_scales[:, None]), target[:, None]], axis=1
        )
        if self.has_ridge:
            # The penalty is then the prior, and this one describes only the mean level.
            system = (system * row_scales[:, None]).sum(axis=-1, keepdims=True)
            system *= width[:, None, None] if self.has_intercept else 0
        if self.family.has_link_scale:
            system = _widen_towards_state(system, self.state)
        if (penalty := self.get_penalty()) is not None:
            values, jacobian = penalty
            jacobian = np.broadcast_to(jacobian.mT, (len(data.y), *jacobian.mT.shape[1:]))
            penalty_system = np.concatenate([jacobian, -values[:, None]], axis=1)
            system = concatenate_stacks(
                system, divide(penalty_system, self.noise_sd[:, None, None])
            )
        k = self.state.shape[-1]
        factor = compute_qr_r(np.nan_to_num(system).mT)[:, :k]
        rows = np.where(self.is_usable[:, None, None], factor[..., :k], np.eye(k))
        return DefaultPrior(rows, np.linalg.solve(rows, factor[..., k:])[..., 0], np.zeros(k, bool))

    def _compute_typical_predictor(self) -> Float[np.ndarray, "datasets 1"]:
        data = self.data
        if not (self.family.has_link_scale and self.has_intercept):
            return self.typical_response
        y_total, size_total = (
            apply_weights(values, data.weights).sum(axis=-1, keepdims=True)
            for values in np.broadcast_arrays(data.y, data.row_sizes)
        )
        with np.errstate(divide="ignore", invalid="ignore"):
            return self.family.estimate_predictor(y_total, size_total)


def _limit_row_sds(
    columns: Float[np.ndarray, "datasets k n"],
    row_scales: Float[np.ndarray, "datasets n"],
    max_sds: Float[np.ndarray, "datasets n"],
) -> np.ndarray:
    """Increase `row_scales` until the predictor's prior sd in each row is about `max_sds` at most.

    Zellner's prior gives a row a variance in proportion to its leverage. One step is exact for the
    levels of a category.
    """
    columns = np.nan_to_num(apply_weights(columns, row_scales[:, None] > 0))
    for _ in range(_REWEIGHTING_STEPS):
        scaled = columns * row_scales[:, None]
        covariance = np.linalg.pinv(scaled @ scaled.mT, hermitian=True)
        sds = np.sqrt(np.abs(np.einsum("dkn,dkn->dn", covariance @ columns, columns)))
        row_scales = row_scales * np.maximum(sds / max_sds, 1)
    return row_scales


def _widen_towards_state(
    system: Float[np.ndarray, "datasets k+1 m"], state: Float[np.ndarray, "datasets k"]
) -> np.ndarray:
    """Add ``d @ d.T`` to a prior's covariance, where d is `state` less the prior's mean.

    The prior's log density is minus half the sum of squares of the residuals of `system`, whose
    last row is the target. Afterwards `state` is always within one sd of the mean.
    """
    system = np.nan_to_num(system)
    residuals = np.nan_to_num(apply_matrices(system[:, :-1].mT, state) - system[:, -1])
    scale_factor = np.sqrt(1 + sum_squares(residuals))[:, None]
    projections = apply_matrices(system, residuals) / (scale_factor * (1 + scale_factor))
    return system - projections[..., None] * residuals[:, None]


class IterativeLinearBayesianModel(IterativeBayesianModel, LinearBayesianModel):
    """A linear model with a family or with errors in x."""

    def __init__(
        self,
        estimate: FittedData,
        solution: IterativeSolution,
        parameterization: LinearParameterization,
    ) -> None:
        super().__init__(estimate, solution)
        self._parameterization = parameterization
        self.has_intercept = parameterization.basis.intercept
        self.has_ridge = solution.problem.ridge is not None
        self.has_constrained_state = self.family.max_predictor < math.inf

    def compute_columns(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._parameterization.origin, self._parameterization.compute_columns(x)

    def get_penalty(self) -> tuple[np.ndarray, np.ndarray] | None:
        ridge = self.solution.problem.ridge
        return None if ridge is None else (np.zeros((len(self.state), ridge.shape[1])), ridge)

    def make_reparameterization(
        self, is_unbounded: np.ndarray, prior_precision: np.ndarray, is_retry: bool
    ) -> tuple[Reparameterization, InterceptConditional] | None:
        if not (self.has_constrained_state and self.has_intercept and is_unbounded.all()):
            return None
        information = self.information_root.mT @ self.information_root
        precision = np.where(self.is_usable, information[:, 0, 0], 1)
        regression = -information[:, 0] / precision[:, None]
        regression[:, 0] = 0
        # The first column of a design with an intercept stays constant when it is orthonormalised.
        problem = self.solution.problem
        columns = pad_rows(fill_unused_rows(problem.x, problem.sqrt_weights > 0), None)
        conditional = InterceptConditional(self.state, regression, precision**-0.5, columns)
        return BoundedIntercept(self.family.max_predictor), conditional
