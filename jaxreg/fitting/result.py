"""The result of a fit."""

__lazy_modules__ = ["pandas"]

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, singledispatch
from typing import Any, SupportsIndex, overload

import numpy as np
import pandas as pd

from jaxreg.data.columns import format_truncated_list
from jaxreg.data.settings import check_choice, check_level
from jaxreg.effects.contrasts import EffectPlan
from jaxreg.effects.inversion import InvertedReadings
from jaxreg.effects.marginal import linearize_effects
from jaxreg.effects.readings import InversionArguments, Readings
from jaxreg.estimates.components import predict_component
from jaxreg.estimates.delta_method import LinearizedQuantities
from jaxreg.estimates.estimate import Estimate, Model
from jaxreg.estimates.record import EstimateRecord, NeedsFitError
from jaxreg.fitting.derived import Derived
from jaxreg.fitting.implied import (
    extend_function,
    list_implied_names,
    make_implied_function,
    make_peak_function,
)
from jaxreg.fitting.indexing import find_dataset
from jaxreg.fitting.significance import HypothesisTest
from jaxreg.fitting.summaries import build_fit_summary
from jaxreg.fitting.wald import run_wald_test
from jaxreg.numerics.stack_axes import StackAxes
from jaxreg.numerics.stacks import to_public_array
from jaxreg.predictions.result import Prediction
from jaxreg.reports import SummaryMixin, build_level_series, copy_table

type DatasetKey = SupportsIndex | tuple[SupportsIndex, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Fit(SummaryMixin):
    """A model fitted to data. After `fit_many`, every array has a leading axis of data sets.

    Arrays are read-only. Those with an entry for each row leave out the rows that a single
    fit dropped as missing; `kept` says which remain. After `fit_many` of a long table, they follow
    that table's rows.
    """

    model: Model
    """The model that was fitted."""
    names: tuple[str, ...]
    """The parameters' names. Nuisance parameters, such as `noise_sd`, are not listed."""
    record: EstimateRecord
    """An `Estimate`; or for a result loaded without its fit, what the file kept of one.

    :meta private:
    """

    @overload
    def __getitem__(self, key: str) -> float | np.ndarray: ...
    @overload
    def __getitem__(self, key: DatasetKey) -> "Fit": ...
    def __getitem__(self, key: str | DatasetKey) -> "float | np.ndarray | Fit":
        """Return the estimate named `key`, or data set number `key` of a stack as a single fit.

        A name is one of `names`, an estimated nuisance parameter such as ``"noise_sd"``, a tied
        parameter, or a measure of a peak such as ``"a_area"``. A data set is not fitted again, and
        one whose fit failed raises. That of an image has an index for each axis, ``fits[i, j]``,
        and that of a long table may be given by its text label.

        Examples
        --------
        >>> import jaxreg
        >>> fits = jaxreg.fit_many(jaxreg.Linear(), [0, 1, 2], [[1, 2, 3], [5, 3, 1]])
        >>> print(fits["x"], fits[1]["x"])
        [ 1. -2.] -2.0
        """
        stacking = self.record.responses.stacking
        if isinstance(key, str) and (key in self or not self._has_dataset_label(key)):
            return self._get_named_value(key)
        estimate = get_estimate(self).extract_dataset(find_dataset(key, stacking, self.status))
        estimate.device = self.device
        return wrap_estimate(estimate)

    def __contains__(self, name: object) -> bool:
        """Return whether ``fit[name]`` is an estimate."""
        return name in (*self.names, *self.record.nuisance) or name in list_implied_names(
            self.record
        )

    @property
    def device(self) -> str | None:
        """What ran the fit: ``"cpu"``, or the name of the GPU. None if it was read from a file."""
        return self.record.device

    @property
    def levels(self) -> "pd.Index | None":
        """The distinct values of `by`, in the order of the data sets or parameters; or None."""
        if isinstance(self.record, Estimate) and (levels := self.record.data.levels) is not None:
            return levels.labels.rename(levels.name)
        axes = self.record.responses.stacking
        if isinstance(axes, StackAxes) and len(axes.names) == 1:
            return axes.labels[0].rename(axes.names[0])
        return None

    @property
    def params(self) -> np.ndarray:
        """The estimates, in the order of `names`."""
        return self.record.to_public(self.record.params)

    @property
    def fixed_effects(self) -> "dict[str, pd.Series]":
        """For each term after the formula's ``|``, a Series of its effects, indexed by level.

        The first term holds the constant. Each other is 0 at its first level in each connected set
        of levels. For a stack, the index starts with the data set.
        """
        stacking = self.record.responses.stacking
        return {
            name: build_level_series(effect.values, effect.labels, name, stacking)
            for name, effect in self.record.fixed_effects.items()
        }

    @property
    def stderr(self) -> np.ndarray:
        """Standard errors, of the kind that `covariance_kind` names."""
        return self.record.to_public(self.record.uncertainty.compute_stderr(None))

    @property
    def covariance_kind(self) -> Any:
        """The kind of covariance that was named, or that ``"auto"`` chose for each data set."""
        return self.record.to_public(self.record.uncertainty.list_kinds(None))

    @property
    def noise_sd(self) -> Any:
        """The noise sd of a row of average weight: from `sigma`, or else estimated.

        For a robust family, or a model with ``noise=``, it is the scale. It is None for a quantile,
        and for a family whose variance follows from its mean.
        """
        return self.record.to_public(self.record.reported_noise_sd)

    @property
    def residual_sd(self) -> Any:
        """The scatter about the fit of a row of average weight, on `df_residual`."""
        return self.record.to_public(get_estimate(self).residual_sd)

    @property
    def df_residual(self) -> Any:
        """Rows less parameters. With `ridge`, it is n - 2 tr(H) + tr(H²) for hat matrix H."""
        return self.record.to_public(self.record.df)

    @property
    def rank(self) -> Any:
        """How many independent parameters were fitted; fewer than all only for `RadialBasis`."""
        return self.record.to_public(get_estimate(self).rank)

    @property
    def at_bound(self) -> np.ndarray:
        """Whether each parameter rests on one of its bounds."""
        return self.record.to_public(
            (self.record.params[..., None] == self.record.uncertainty.bounds).any(axis=-1)
        )

    @property
    def fitted(self) -> np.ndarray:
        """The curve at the fit's own points; for counts, times their trials or exposure."""
        return self._to_public_rows(get_estimate(self).fitted)

    @property
    def residuals(self) -> np.ndarray:
        """`y` less `fitted`, without weights."""
        return self._to_public_rows(get_estimate(self).residuals)

    @property
    def r2(self) -> Any:
        """The weighted R² of the training data. With no intercept, y is measured from 0."""
        return self.record.to_public(get_estimate(self).r2)

    @property
    def reduced_chi2(self) -> Any:
        """Chi-square over `df_residual`, for counts or known errors; otherwise None."""
        return self.record.to_public(
            self.record.reduced_chi2 if self.record.is_noise_known else None
        )

    @property
    def deviance(self) -> Any:
        """The deviance, for a family whose variance follows from its mean; otherwise None."""
        return self.record.to_public(get_estimate(self).deviance)

    @property
    def log_likelihood(self) -> Any:
        """At `sigma`, the best noise sd, or the dispersion. It is None for a mere loss."""
        return self.record.to_public(get_estimate(self).log_likelihood)

    @property
    def aic(self) -> Any:
        """Akaike's criterion. An estimated noise sd or dispersion is a parameter, as in R."""
        return self.record.to_public(get_estimate(self).compute_information_criterion(2))

    @property
    def bic(self) -> Any:
        """Schwarz's criterion, counting parameters as `aic` does."""
        estimate = get_estimate(self)
        penalty = np.log(np.maximum(estimate.data.n_used, 1))
        return self.record.to_public(estimate.compute_information_criterion(penalty))

    @property
    def status(self) -> Any:
        """A `Status` code; 0 is success. Only a member of a stack can have another."""
        return self.record.to_public(self.record.status)

    @property
    def n_dropped(self) -> Any:
        """How many rows ``missing="drop"`` left out."""
        return self.record.to_public(get_estimate(self).data.n_dropped)

    @property
    def kept(self) -> np.ndarray:
        """Whether each row that was given has an entry in `fitted` and `residuals`."""
        responses = self.record.responses
        if isinstance(self.record, Estimate) and self.record.data.long_rows is not None:
            responses = self.record.data.long_rows.source
        return to_public_array(responses.kept, True)

    def covariance(self, kind: str | None = None) -> np.ndarray:
        """Return the covariance matrix of the parameters; by default, that behind `stderr`.

        `kind` is ``"auto"``; ``"classical"``; ``"hc0"`` to ``"hc3"``, which allow unequal noise
        (MacKinnon and White 1985); ``"hac"``, which allows serial correlation too; or, with
        groups, ``"cr2"`` or ``"cr3"`` (Bell and McCaffrey 2002), or ``"cluster"``, which has
        the factor G/(G-1) · (n-1)/(n-p) for G groups. A model with ``noise=``, or a `GP`, also has
        ``"reml"``, and a quantile ``"sparsity"``.
        """
        return self.record.to_public(get_estimate(self).compute_param_covariance(kind))

    def interval(
        self, level: float = 0.95, *, method: str = "wald", covariance: str | None = None
    ) -> np.ndarray:
        """Return confidence intervals, shape ``(parameters, 2)``, within any bounds.

        ``"wald"`` intervals are multiples of the standard error, by Student's t, or normal with
        `sigma`. ``"profile"`` intervals hold the values at which the other parameters can still
        give a good enough fit; they follow the loss's asymmetry, and may be unbounded.
        """
        tail = check_level(level)
        uncertainty = self.record.uncertainty
        uncertainty.check_noise_estimable()
        if check_choice("method", method, ("wald", "profile")) == "wald":
            return self.record.to_public(uncertainty.compute_wald_limits(tail, covariance))
        return self.record.to_public(get_estimate(self).compute_profile_limits(tail, covariance))

    def predict(
        self,
        x: Any,
        *,
        sigma: Any = None,
        weights: Any = None,
        trials: Any = None,
        exposure: Any = None,
        covariance: str | None = None,
    ) -> Prediction:
        """Return the curve at new points, with analytic bands.

        A table's columns are matched by name. `sigma` or `weights` give the new points'
        noise, which prediction bands need if the fit's rows had error bars of their own.
        Counts are predicted for `trials` or an `exposure` of 1, unless those are given. If `x` is
        a table, each of these may name one of its columns. After a fit with `by`, a table that has
        that column gets one prediction a row, from the row's own level.
        """
        estimate = get_estimate(self)
        predict_rows = partial(estimate.predict_rows, kind=covariance)
        return estimate.predict_points(
            x, predict_rows, sigma=sigma, weights=weights, trials=trials, exposure=exposure
        )

    def components(self, x: Any, *, covariance: str | None = None) -> Mapping[str, Prediction]:
        """Return each term of a sum of curves at new points, with confidence bands.

        A term is named by its prefix, without the last underscore, or else by its function. The
        means add up to the curve, before any link. `covariance` is as for `predict`.
        """
        estimate = get_estimate(self)
        return estimate.predict_components(x, partial(predict_component, estimate, covariance))

    def peaks(self) -> "Derived[Fit]":
        """Return the area and the full width at half maximum of each ready peak, as `derive` does.

        For the prefix ``"a_"``, they are named ``"a_area"`` and ``"a_fwhm"``.
        """
        return replace(self.derive(make_peak_function(self.record)), title="Peaks")

    def derive(self, fn: Callable[[dict[str, Any]], Any]) -> "Derived[Fit]":
        """Return a function of the parameters, with errors by the delta method.

        `fn` is as for `Bootstrap.derive`. The intervals are symmetric, and suit a function that is
        nearly linear within a few standard errors of the fit. For any other, use `bootstrap`.

        Examples
        --------
        >>> import jaxreg
        >>> fit = jaxreg.fit(jaxreg.Linear(), "income", "food", data=jaxreg.datasets.engel())
        >>> share = fit.derive(lambda p: {"share": p["intercept"] / 1000 + p["income"]})
        >>> print(share.names, share.params.round(3), share.stderr.round(3))
        ('share',) [0.633] [0.011]
        """
        quantities = LinearizedQuantities.from_estimate(get_estimate(self))
        return Derived(self, quantities).derive(extend_function(self.record, fn))

    def marginal_effects(self, predictors: str | Sequence[str] | None = None) -> "Derived[Fit]":
        """Return the average change in the mean response with each column in `predictors`.

        That is a slope for a number. For a Boolean or a category it is each level's difference from
        the baseline. The average is over the fit's rows. By default all the columns are included.
        """
        estimate = get_estimate(self)
        plan = EffectPlan.from_observations(estimate.data, predictors)
        return Derived(self, linearize_effects(estimate, plan), "Marginal effects", plan.notes)

    def invert(
        self,
        y: Any,
        *,
        replicates: Any = 1,
        sigma: Any = None,
        weights: Any = None,
        within: tuple[float, float] | None = None,
        at: Mapping[str, Any] | None = None,
        unsolved: str = "raise",
    ) -> "Derived[Fit]":
        """Return the x at which the curve is each `y`, with intervals that include its noise.

        Parameters
        ----------
        y
            A number, or one for each sample. For a stack it may have a row for each data set.
        replicates
            How many independent readings each `y` is the mean of; ``math.inf`` if it is exact.
        sigma, weights
            The noise of one reading, as for `predict`.
        within
            The range of x to search. By default it is the data's, and the curve is followed
            beyond that only for a reading that it does not reach there.
        at
            The value of each other predictor column, if the fit has several.
        unsolved
            What a reading with no solution, or with several, does: ``"raise"``, or ``"nan"``. In a
            stack it always gives NaN.
        """
        arguments = InversionArguments(y, replicates, sigma, weights, within, at, unsolved)
        inverted = InvertedReadings(Readings.from_arguments(get_estimate(self), arguments))
        return Derived(self, inverted, "Inverse prediction", inverted.solutions.notes)

    def wald_test(self, hypothesis: Any, *, covariance: str | None = None) -> HypothesisTest:
        """Test linear restrictions on the parameters, all together.

        Parameters
        ----------
        hypothesis
            Equations such as ``"a = b, 2 * c = 1"``; or a list of names, each tested against 0,
            in which a term such as ``"C(site)"`` stands for all its levels. A dict from
            expressions to values, or a pair of a matrix and its values, also works.
        covariance
            As for `summary`, whose p-value a test of one parameter repeats. Several restrictions
            under ``"cr2"`` or ``"cr3"`` get the HTZ test (Pustejovsky and Tipton 2018).

        Examples
        --------
        >>> import jaxreg
        >>> fit = jaxreg.fit(jaxreg.Polynomial(3), "income", "food", data=jaxreg.datasets.engel())
        >>> test = fit.wald_test(["income^2", "income^3"], covariance="classical")
        >>> print(round(test.statistic, 1), test.df)
        33.9 (2, 231.0)
        """
        return run_wald_test(get_estimate(self), hypothesis, covariance)

    def summary(self, level: float = 0.95, *, covariance: str | None = None) -> "pd.DataFrame":
        """Return estimates, errors, intervals and tests, with the fit's statistics below."""
        if (
            level == 0.95
            and covariance is None
            and (saved := self.record.saved_summary) is not None
        ):
            return copy_table(saved)
        return self._build_summary(level, covariance)

    def _build_summary(self, level: float, covariance: str | None) -> "pd.DataFrame":
        return build_fit_summary(self, get_estimate(self), level, covariance)

    def _has_dataset_label(self, label: str) -> bool:
        levels = self.levels
        return self.record.responses.stacked and levels is not None and label in levels

    def _get_named_value(self, name: str) -> float | np.ndarray:
        if name in self.names:
            return self.record.to_public(self.record.params[:, self.names.index(name)])
        nuisance = self.record.nuisance
        if name in nuisance:
            return self.record.to_public(nuisance[name])
        if name in list_implied_names(self.record):
            return self.derive(make_implied_function(self.record, [name]))[name]
        names = format_truncated_list((*self.names, *nuisance), 20)
        raise KeyError(f"There is no estimate {name!r}. The names are {names}.")

    def _to_public_rows(self, stack: np.ndarray) -> np.ndarray:
        """Apply `to_public`, except that a long table's values return to the order of its rows."""
        if (long_rows := get_estimate(self).data.long_rows) is None:
            return self.record.to_public(stack)
        return to_public_array(long_rows.scatter_rows(stack), True)


def check_fit(fit: object) -> Fit:
    """Return the first argument of a verb, or raise `TypeError` if it is not a `Fit`."""
    if not isinstance(fit, Fit):
        raise TypeError(
            f"`fit` must be the result of `jaxreg.fit(model, x, y)`; got {type(fit).__name__}."
        )
    return fit


def get_estimate(fit: object) -> Estimate:
    """Return the estimate behind `fit`. One that was read from a file raises `NeedsFitError`."""
    record = check_fit(fit).record
    if not isinstance(record, Estimate):
        raise NeedsFitError
    return record


@singledispatch
def wrap_estimate(estimate: Estimate) -> Fit:
    """Return the public result for `estimate`. A model may register its own subclass of `Fit`."""
    return Fit(estimate.model, estimate.names, estimate)
