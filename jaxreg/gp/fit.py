"""The result of fitting a Gaussian process."""

__lazy_modules__ = ["pandas"]

from dataclasses import dataclass
from typing import Any

import pandas as pd

from jaxreg.data.settings import check_level
from jaxreg.estimates.layout import NOISE_SD
from jaxreg.fitting.result import Fit, get_estimate
from jaxreg.fitting.summaries import get_statistics
from jaxreg.gp.validation import GPLeaveOneOut, GPValidation
from jaxreg.models.gp.estimate import GPEstimate
from jaxreg.models.gp.model import GP
from jaxreg.models.gp.predict import GPMarginal, evaluate_zero_kernel
from jaxreg.models.gp.prediction import GPPrediction
from jaxreg.models.gp.series_marginal import build_marginal
from jaxreg.notes import format_notes
from jaxreg.predictions.new_rows import NewRows
from jaxreg.reports import build_summary, build_table
from jaxreg.validation.leave_one_out import get_validation_type
from jaxreg.validation.result import Validation


@dataclass(frozen=True, eq=False, repr=False)
class GPFit(Fit):
    """A `Fit` whose parameters are the tuned hyperparameters, and then those of the mean.

    `log_likelihood` is the marginal one. `stderr` and `covariance` come from its curvature, and are
    NaN for a value that is on a bound or that the data do not determine. Wald intervals are
    symmetric in a hyperparameter's logarithm. A profile interval tunes the others again at each
    value, and so also limits one that has no standard error; the mean's intervals stay as they are.

    Unless the covariance is ``"classical"``, the errors of the mean's parameters allow for the bias
    and the error of the hyperparameters, with Satterthwaite's degrees of freedom.
    """

    model: GP

    @property
    def jitter(self) -> Any:
        """The floor on the noise variance, as a fraction of the kernel's; 0 if it had no effect."""
        return self.record.to_public(self._gp_estimate.solution.jitter)

    @property
    def inducing(self) -> Any:
        """The inducing points, shape ``(m, d)``, or None for an exact fit."""
        points = self._gp_estimate.solution.problem.rows.inducing
        return self.record.to_public(None if points is None else points.mT)

    def predict(
        self,
        x: Any,
        *,
        sigma: Any = None,
        weights: Any = None,
        trials: Any = None,
        exposure: Any = None,
        covariance: str | None = None,
    ) -> GPPrediction:
        """Return the posterior of the curve at new points.

        Its mean, sds, covariance and paths are those at the tuned hyperparameters. Its bands also
        allow for the error in those, unless `covariance` is ``"classical"``. `sigma` or `weights`
        give the new points' noise, as for any `Fit`.
        """
        estimate = self._gp_estimate
        rows = estimate.read_new_rows(
            x, sigma=sigma, weights=weights, trials=trials, exposure=exposure
        )
        return estimate.predict_rows(rows, covariance)

    def prior(self, x: Any) -> GPPrediction:
        """Return the process at some points as it was before the data, at the tuned values."""
        estimate = self._gp_estimate
        points = estimate.read_points(x)
        return estimate.build_prediction(
            NewRows(points), GPMarginal(estimate.solution, points.values, prior=True), "classical"
        )

    def components(self, x: Any, *, covariance: str | None = None) -> dict[str, GPPrediction]:
        """Return the posterior of the mean function, and of each term of a sum of kernels.

        Their means add up to that of `predict`. Their variances do not, since terms trade off.
        `covariance` is as for `predict`.
        """
        estimate = self._gp_estimate
        points = estimate.read_points(x)
        terms = estimate.solution.problem.layout.terms
        if self.model.mean != "zero":
            terms = {"mean": evaluate_zero_kernel} | terms
        return {
            name: estimate.build_prediction(
                NewRows(points), build_marginal(estimate.solution, points.values, term), covariance
            )
            for name, term in terms.items()
        }

    def _build_summary(self, level: float, covariance: str | None) -> "pd.DataFrame":
        estimate = self._gp_estimate
        uncertainty = estimate.uncertainty
        names = self.names
        if estimate.is_noise_sd_estimated or not names:
            names = (*names, NOISE_SD)
        tail = check_level(level)
        limits = uncertainty.compute_state_limits(tail)
        limits[:, :-1] = uncertainty.compute_wald_limits(tail, covariance)
        stderr = uncertainty.compute_state_stderr()
        stderr[:, :-1] = uncertainty.compute_stderr(covariance)
        columns = {"estimate": estimate.state, "stderr": stderr}
        columns |= {"lower": limits[..., 0], "upper": limits[..., 1]}
        columns = {label: values[:, : len(names)] for label, values in columns.items()}
        table = build_table(columns, names, "parameter", estimate.data.stacking)
        title = f"{estimate.title}, with {self.model.kernel!r}: {level * 100:g}% intervals"
        statistics = get_statistics(self, "log_likelihood", "r2")
        return build_summary(table, title, statistics, format_notes(estimate.get_notes(True)))

    @property
    def _gp_estimate(self) -> GPEstimate:
        estimate = get_estimate(self)
        assert isinstance(estimate, GPEstimate)
        return estimate


@get_validation_type.register
def _get_gp_validation_type(fit: GPFit, is_leave_one_out: bool) -> type[Validation]:
    return GPLeaveOneOut if is_leave_one_out else GPValidation
