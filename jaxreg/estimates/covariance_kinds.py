"""The kinds of analytic covariance, each with its degrees of freedom."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import ClassVar

import numpy as np
from jaxtyping import Float

from jaxreg.engine.host_blocks import map_host_blocks
from jaxreg.estimates.diagnosis import Diagnosis
from jaxreg.estimates.high_leverage import HIGH_LEVERAGE, bound_residuals, compute_min_df
from jaxreg.estimates.jackknife import inflate_rows
from jaxreg.estimates.joint_df import (
    JointReference,
    compute_wishart_df,
    convert_wishart_df,
    pool_df,
)
from jaxreg.estimates.linearization import Linearization
from jaxreg.estimates.satterthwaite import (
    AdjustedDesign,
    compute_satterthwaite_df,
    compute_score_df,
)
from jaxreg.estimates.uncertainty import MIN_DF
from jaxreg.numerics.matrix_maximum import compute_matrix_maximum
from jaxreg.numerics.stacks import (
    compress_rows,
    compute_diagonal_roots,
    divide,
    propagate_errors,
    sum_by_group,
    sum_squares,
)
from jaxreg.solvers.least_squares import LeastSquaresSolution
from jaxreg.solvers.sandwich import FULL_LEVERAGE, compute_meat, compute_score_covariance
from jaxreg.solvers.screening import INFLUENTIAL_LEVERAGE

# The delta method understates the degrees of freedom near a unit root.
MIN_SERIAL_DF = 3


class CovarianceKind(ABC):
    """One estimator of the covariance of δ, for the data sets of one `Diagnosis`."""

    compares_groups: ClassVar[bool] = False
    """Whether it can say nothing of a function that one group alone determines."""

    def __init__(self, diagnosis: Diagnosis) -> None:
        self.diagnosis = diagnosis
        self.linearization = diagnosis.linearization

    @property
    @abstractmethod
    def step_covariance(self) -> Float[np.ndarray, "datasets p p"]:
        """The covariance of δ."""

    @property
    def param_covariance(self) -> Float[np.ndarray, "datasets p p"]:
        """The covariance of the parameters."""
        to_params = self.linearization.to_params
        return to_params @ self.step_covariance @ to_params.mT

    @property
    def param_errors(self) -> Float[np.ndarray, "datasets p"]:
        """The standard errors of the parameters."""
        return self.compute_errors(self.linearization.to_params)

    @cached_property
    def param_df(self) -> Float[np.ndarray, "datasets p"]:
        """The degrees of freedom of `param_errors`. Either axis may have length 1."""
        return self.compute_df(None)

    @property
    def max_df(self) -> Float[np.ndarray, "datasets 1"]:
        """The degrees of freedom of a function to which all units contribute equally."""
        df = self.linearization.df
        if self.compares_groups:
            return np.minimum(self.linearization.data.n_units - 1, df)[:, None]
        return np.where(df >= MIN_DF, df, np.nan)[:, None]

    def compute_errors(self, gradients: Float[np.ndarray, "datasets k p"]) -> np.ndarray:
        """Return the standard errors of the linear functions of δ that have these `gradients`."""
        errors = propagate_errors(gradients, self.step_covariance)
        if not self.compares_groups:
            return errors
        return np.where(self.linearization.find_unidentified(gradients), np.nan, errors)

    def compute_df(self, gradients: Float[np.ndarray, "datasets k p"] | None) -> np.ndarray:
        """Return the degrees of freedom of those errors; with None, of the parameters'."""
        return self.max_df

    def compute_joint_reference(
        self, gradients: Float[np.ndarray, "datasets k p"]
    ) -> JointReference:
        """Return the F distribution of a Wald test of these uncorrelated functions of δ."""
        return pool_df(self.compute_df(gradients))

    def clip_df(self, df: np.ndarray) -> np.ndarray:
        """Keep `df` between 1 and `max_df`, which also replaces the NaN of a constant function."""
        return np.minimum(np.maximum(np.where(np.isnan(df), np.inf, df), 1), self.max_df)

    def scale_covariance(self, covariance: np.ndarray, factor: np.ndarray | float) -> np.ndarray:
        """Multiply by `factor`, and give NaN to a data set that has no residuals to read."""
        is_defined = (self.linearization.df > 0) & np.isfinite(factor)
        return np.where(is_defined, factor, np.nan)[:, None, None] * covariance


def build_kind(kind_type: type[CovarianceKind], diagnosis: Diagnosis) -> CovarianceKind:
    """Return an estimator of this type, in the variant that suits the problem of `diagnosis`."""
    return diagnosis.linearization.get_variant(kind_type)(diagnosis)


class Classical(CovarianceKind):
    """Independent noise of the stated size, or of one estimated size."""

    @cached_property
    def step_covariance(self) -> np.ndarray:
        return self.linearization.compute_meat("classical", self.linearization.noise_sd)

    @property
    def param_covariance(self) -> np.ndarray:
        if (unit_covariance := self.linearization.summary.unit_covariance) is None:
            return super().param_covariance
        return self.linearization.noise_sd[:, None, None] ** 2 * unit_covariance

    @property
    def param_errors(self) -> np.ndarray:
        if (unit_covariance := self.linearization.summary.unit_covariance) is None:
            return super().param_errors
        return self.linearization.noise_sd[:, None] * compute_diagonal_roots(unit_covariance)

    @property
    def max_df(self) -> np.ndarray:
        linearization = self.linearization
        if self.diagnosis.family.states_variance or linearization.data.unit_sigma is not None:
            return np.where(np.isnan(linearization.df), np.nan, np.inf)[:, None]
        return super().max_df

    def compute_errors(self, gradients: np.ndarray) -> np.ndarray:
        if self.linearization.penalty is not None:
            return super().compute_errors(gradients)
        return self.linearization.noise_sd[:, None] * np.sqrt(sum_squares(gradients))


class HC0(CovarianceKind):
    """Each row's variance is its squared residual (White 1980)."""

    @cached_property
    def step_covariance(self) -> np.ndarray:
        meat = self.linearization.compute_meat("hc0", self.linearization.noise_sd)
        return self.scale_covariance(meat, self.compute_factor())

    def compute_factor(self) -> np.ndarray | float:
        """Return the correction for degrees of freedom."""
        return 1.0


class HC1(HC0):
    """`HC0`, corrected for the residual degrees of freedom."""

    def compute_factor(self) -> np.ndarray:
        return divide(self.linearization.data.n_used, self.linearization.df)


class HC2(CovarianceKind):
    """Each squared residual is divided by 1 less its leverage (MacKinnon and White 1985)."""

    name: ClassVar[str] = "hc2"

    @cached_property
    def step_covariance(self) -> np.ndarray:
        linearization = self.linearization
        factor = check_leverage(linearization, self.name)
        meat = linearization.compute_meat(self.name, linearization.noise_sd)
        return self.scale_covariance(meat, factor)


def check_leverage(linearization: Linearization, name: str) -> Float[np.ndarray, " datasets"]:
    """Return 1, or NaN for a data set that has a leverage of 1. A single fit raises instead."""
    data = linearization.data
    has_full_leverage = linearization.has_full_leverage
    if has_full_leverage.any() and not data.stacked:
        raise ValueError(
            f"{name} is undefined at leverage 1 ({data.locate_rows(has_full_leverage)}): "
            'such a row\'s residual is always 0. Use "auto", or a residual bootstrap.'
        )
    return np.where(has_full_leverage.any(axis=-1), np.nan, 1)


class HC3(HC2):
    """As `HC2`, with the square of that divisor."""

    name = "hc3"


class Cluster(CovarianceKind):
    """Scores are summed within groups, with Stata's correction for degrees of freedom."""

    compares_groups = True

    @cached_property
    def step_covariance(self) -> np.ndarray:
        linearization = self.linearization
        data = linearization.data
        factor = divide(
            data.n_units * (data.n_used - 1), (data.n_units - 1) * linearization.cluster_df
        )
        meat = linearization.compute_meat("cluster", linearization.noise_sd)
        return self.scale_covariance(meat, factor)


class CR2(CovarianceKind):
    """Unbiased under even, independent noise, with the df of Bell and McCaffrey (2002)."""

    compares_groups = True
    power: ClassVar[float] = 0.5

    @cached_property
    def design(self) -> AdjustedDesign:
        """The design, inflated as the residuals are."""
        linearization = self.linearization
        q = linearization.q
        adjusted, leverages = inflate_rows(linearization, q, linearization.data.groups, self.power)
        return AdjustedDesign(q, adjusted, leverages.max_below_one)

    @cached_property
    def step_covariance(self) -> np.ndarray:
        linearization = self.linearization
        data = linearization.data
        scores = sum_by_group(self.design.adjusted * linearization.residuals[:, None], data.groups)
        covariance = compute_score_covariance(scores, linearization.solution.bread)
        return self.scale_covariance(covariance, np.where(data.n_units > 1, 1, np.nan))

    def compute_df(self, gradients: np.ndarray | None) -> np.ndarray:
        linearization = self.linearization
        gradients = linearization.to_params if gradients is None else gradients
        # The others have no standard error, and a model may have hundreds of them.
        is_needed = np.ones(gradients.shape[1], bool)
        if linearization.unidentified_projector is not None:
            is_needed &= ~np.all(linearization.find_unidentified(gradients), axis=0)
        df = np.full((max(len(gradients), len(linearization.q)), len(is_needed)), np.inf)
        if is_needed.any():
            weights = _apply_bread(linearization, gradients[:, is_needed])
            df[:, is_needed] = compute_satterthwaite_df(
                self.design, weights, linearization.data.groups, self.power
            )
        return self.clip_df(df)

    @property
    def complete_design(self) -> AdjustedDesign | None:
        """`design`, with a `q` that gives the whole hat matrix between groups; or None."""
        return self.design

    def compute_joint_reference(self, gradients: np.ndarray) -> JointReference:
        groups = self.linearization.data.groups
        assert groups is not None
        design = self.complete_design
        weights = _apply_bread(self.linearization, gradients)
        df = None if design is None else compute_wishart_df(design, weights, groups)
        df = self.compute_df(gradients).min(axis=-1) if df is None else df
        return convert_wishart_df(self.clip_df(df[:, None])[:, 0], gradients.shape[1])


class CR3(CR2):
    """The sum of the squared changes in δ as each group is left out."""

    power = 1


class AutomaticHC3(CovarianceKind):
    """`HC3` of `bound_residuals`, with Satterthwaite's df. A row of leverage 1 is pooled."""

    @cached_property
    def _solution(self) -> LeastSquaresSolution:
        linearization = self.linearization
        if (linearization.leverage <= HIGH_LEVERAGE).all():
            return linearization.solution
        return linearization.solution._replace(residuals=bound_residuals(linearization))

    @cached_property
    def step_covariance(self) -> np.ndarray:
        linearization = self.linearization
        meat = compute_meat(
            self._solution, "hc3", linearization.noise_sd, None, linearization.leverage
        )
        return self.scale_covariance(meat, 1.0)

    @cached_property
    def param_covariance(self) -> np.ndarray:
        if (covariance := self.linearization.summary.hc3_covariance) is None:
            return super().param_covariance
        has_high_leverage = self.diagnosis.screen.max_leverage > HIGH_LEVERAGE
        if (datasets := np.flatnonzero(np.isnan(covariance[:, 0, 0]) | has_high_leverage)).size:
            subset = AutomaticHC3(self.diagnosis.select_datasets(datasets))
            covariance[datasets] = super(AutomaticHC3, subset).param_covariance
        return covariance

    @property
    def param_errors(self) -> np.ndarray:
        return compute_diagonal_roots(self.param_covariance)

    def compute_df(self, gradients: np.ndarray | None) -> np.ndarray:
        linearization = self.linearization
        gradients = linearization.to_params if gradients is None else gradients
        # The other rows' part of a variance is so precise that it counts as known.
        leverage = linearization.leverage
        is_influential = (leverage > INFLUENTIAL_LEVERAGE) & (leverage < FULL_LEVERAGE)
        if not is_influential.any():
            return self.max_df
        q, leverage, residuals, is_influential = compress_rows(
            (linearization.q, leverage, self._solution.residuals, is_influential),
            is_influential.any(axis=0),
        )
        leverage = leverage * is_influential
        design = AdjustedDesign(q, q * (is_influential / (1 - leverage))[:, None], leverage)
        scores = design.adjusted * residuals[:, None]
        weights = _apply_bread(linearization, gradients)
        df = np.fmin(
            compute_satterthwaite_df(design, weights, None, 1), compute_score_df(scores, weights)
        )
        fraction = divide(
            propagate_errors(weights, scores @ scores.mT), self.compute_errors(gradients)
        )
        return self.clip_df(np.maximum(divide(df, fraction**4), compute_min_df(linearization)))


def _apply_bread(linearization: Linearization, gradients: np.ndarray) -> np.ndarray:
    bread = linearization.solution.bread
    return gradients if bread is None else gradients @ bread


class Unordered(CovarianceKind):
    """The kind that ``"auto"`` would choose for each data set if it ignored the order of rows."""

    def __init__(self, diagnosis: Diagnosis) -> None:
        super().__init__(diagnosis)
        self.is_robust = diagnosis.is_uneven | diagnosis.is_overdispersed
        self._classical = Classical(diagnosis)
        self._robust = (
            build_kind(AutomaticHC3, diagnosis) if self.is_robust.any() else self._classical
        )

    @cached_property
    def step_covariance(self) -> np.ndarray:
        covariances = self._robust.step_covariance, self._classical.step_covariance
        return np.where(self.is_robust[:, None, None], *covariances)

    def compute_df(self, gradients: np.ndarray | None) -> np.ndarray:
        return np.where(
            self.is_robust[:, None], self._robust.compute_df(gradients), self._classical.max_df
        )


class HAC(CovarianceKind):
    """The covariance under an autoregression of the residuals, in which each row keeps its scale.

    No error is smaller, and none has more degrees of freedom, than with `Unordered`.
    """

    def __init__(self, diagnosis: Diagnosis) -> None:
        super().__init__(diagnosis)
        self._unordered = Unordered(diagnosis)

    @cached_property
    def step_covariance(self) -> np.ndarray:
        covariance = self.diagnosis.serial_noise.score_covariance
        if (bread := self._bread) is not None:
            covariance = bread @ covariance @ bread.mT
        covariance = map_host_blocks(
            compute_matrix_maximum, covariance, self._unordered.step_covariance
        )
        return self.scale_covariance(covariance, 1.0)

    def compute_df(self, gradients: np.ndarray | None) -> np.ndarray:
        """Add the error of the autoregression to that of the variance, as Satterthwaite does."""
        gradients = self.linearization.to_params if gradients is None else gradients
        df = np.minimum(self._unordered.compute_df(gradients), self.max_df)
        weights = gradients if self._bread is None else gradients @ self._bread
        log_errors = self.diagnosis.serial_noise.compute_log_variance_errors(weights)
        return np.maximum(df / (1 + df * log_errors**2 / 2), np.minimum(df, MIN_SERIAL_DF))

    @cached_property
    def _bread(self) -> np.ndarray | None:
        """That of a robust loss, for the data sets in which `Unordered` has it."""
        if (bread := self.linearization.solution.bread) is None:
            return None
        return np.where(self._unordered.is_robust[:, None, None], bread, np.eye(bread.shape[-1]))


NAMED_KINDS: dict[str, type[CovarianceKind]] = {
    "classical": Classical,
    "hc0": HC0,
    "hc1": HC1,
    "hc2": HC2,
    "hc3": HC3,
    "hac": HAC,
    "cluster": Cluster,
    "cr2": CR2,
    "cr3": CR3,
}
"""What each value of `covariance=` selects."""

AUTOMATIC_KINDS = NAMED_KINDS | {"hc2": AutomaticHC3, "hc3": AutomaticHC3}
"""What each name stands for where ``"auto"`` chose it."""
