"""The result of a bootstrap."""

__lazy_modules__ = ["pandas"]

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd

from jaxreg.bootstrapping.bands import predict_component_from_refits, predict_from_refits
from jaxreg.bootstrapping.effects import estimate_effects
from jaxreg.bootstrapping.intervals import METHODS
from jaxreg.bootstrapping.inversion import invert_refits
from jaxreg.bootstrapping.record import BootstrapRecord
from jaxreg.data.settings import check_choice
from jaxreg.effects.readings import InversionArguments
from jaxreg.engine.random import Seed
from jaxreg.fitting.draws import Draws
from jaxreg.fitting.implied import extend_function
from jaxreg.fitting.result import get_estimate
from jaxreg.predictions.result import Prediction


@dataclass(frozen=True, eq=False, repr=False)
class Bootstrap(Draws):
    """Refits to resampled data. A refit that failed keeps its slot, with NaN and a status.

    `bias`, `stderr` and `correlation` use the refits that succeeded. Intervals count the
    failures against themselves. For a stack, every array has a leading axis of data sets.
    """

    record: BootstrapRecord
    """:meta private:"""
    seed: Seed
    """The seed that repeats this result; a fresh one, if none was given."""

    @property
    def scheme(self) -> str:
        """The scheme that was used, never ``"auto"``."""
        return self.record.run_info.scheme_name

    @property
    def method(self) -> str:
        """The interval method that ``"auto"`` stands for here."""
        return self.record.estimators[0].default_method

    @property
    def n_resamples(self) -> int:
        """The number of refits of each data set."""
        return self.record.run_info.status.shape[1]

    @property
    def block_length(self) -> Any:
        """The mean block length, or None for another scheme."""
        return self.fit.record.to_public(self.record.run_info.block_length)

    @property
    def device(self) -> str:
        """What ran the refits: ``"cpu"``, or the name of the GPU."""
        return self.record.run_info.device

    @property
    def precision(self) -> str:
        """That of the refits' sums over rows: ``"float64"``, unless ``"float32"`` was asked for."""
        return self.record.run_info.precision

    @property
    def estimate(self) -> np.ndarray:
        """The values in the full fit, or at the `truth` if one was given."""
        return self.fit.record.to_public(self.record.distribution.estimate)

    @property
    def status(self) -> np.ndarray:
        """A `Status` code for each refit; 0 is success."""
        return self.fit.record.to_public(self.record.status)

    @property
    def n_failed(self) -> Any:
        """How many refits failed."""
        return self.fit.record.to_public(np.count_nonzero(self.record.status, axis=-1))

    @property
    def bias(self) -> np.ndarray:
        """The mean of the draws, less `estimate`."""
        return self.fit.record.to_public(self.record.distribution.bias_and_sd[0])

    @property
    def stderr(self) -> np.ndarray:
        """The standard deviation of the draws."""
        return self.fit.record.to_public(self.record.distribution.stderr)

    def interval(
        self,
        level: float = 0.95,
        *,
        method: str = "auto",
        failed: str = "count",
        covariance: str | None = None,
    ) -> np.ndarray:
        """Return confidence intervals, shape ``(parameters, 2)``.

        Parameters
        ----------
        method
            ``"percentile"``, ``"basic"``, ``"normal"``, ``"bca"``, ``"studentized"``;
            ``"calibrated"``, the percentile interval at a level that a double bootstrap sets; or
            ``"widened"``, an interval that is stretched to allow for serial correlation.
            The `method` attribute says what ``"auto"`` chooses.
        failed
            ``"count"`` puts every failed refit beyond each limit, which can make a limit
            infinite. ``"drop"`` ignores them, which makes the interval too narrow.
        covariance
            What a studentized interval divides by. By default it suits the scheme: HC3,
            cluster or classical. ``"classical"`` is the other choice.
        """
        interval = self.record.compute_interval(level, method, failed, covariance)
        return self.fit.record.to_public(interval.limits)

    def interval_error(self, level: float = 0.95, **settings: Any) -> np.ndarray:
        """Return how much each limit of `interval` varies from seed to seed, as an sd."""
        return self.fit.record.to_public(self.record.compute_interval(level, **settings).errors)

    def derive(self, fn: Callable[[dict[str, Any]], Any]) -> Self:
        """Return the bootstrap of a function of the parameters, with the same intervals.

        `fn` takes a dict of scalars, which includes any estimated ``"noise_sd"`` or
        ``"dispersion"``, and returns a number, or a dict or sequence of numbers. It may use JAX,
        NumPy or plain Python. A draw where it gives NaN counts as a failure.

        Examples
        --------
        >>> import jaxreg
        >>> fit = jaxreg.fit(jaxreg.Linear(), "income", "food", data=jaxreg.datasets.engel())
        >>> boot = jaxreg.bootstrap(fit, seed=0)
        >>> share = boot.derive(lambda p: {"share": p["intercept"] / 1000 + p["income"]})
        >>> print(share.names, share.interval().round(2))
        ('share',) [[0.61 0.66]]
        """
        fn = extend_function(self.fit.record, fn)
        return replace(self, record=self.record.derive_quantities(fn))

    def marginal_effects(self, predictors: str | Sequence[str] | None = None) -> Self:
        """Return the bootstrap of `Fit.marginal_effects`. Each refit averages the fit's rows."""
        return replace(self, record=estimate_effects(self.record, predictors))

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
    ) -> Self:
        """Return the bootstrap of `Fit.invert`. Its default interval inverts `predict`'s bands."""
        arguments = InversionArguments(y, replicates, sigma, weights, within, at, unsolved)
        return replace(self, record=invert_refits(self.record, arguments))

    def predict(
        self,
        x: Any,
        *,
        sigma: Any = None,
        weights: Any = None,
        trials: Any = None,
        exposure: Any = None,
        method: str = "auto",
        failed: str = "count",
    ) -> Prediction:
        """Return the fitted curve at new points, with bands from the refits.

        `method` and `failed` are as for `interval`, and the rest as for `Fit.predict`.
        """
        check_choice("method", method, METHODS)
        check_choice("failed", failed, ("count", "drop"))
        estimate = get_estimate(self.fit)
        context = self.record.get_context()
        predict_rows = partial(predict_from_refits, context, method=method, failed=failed)
        return estimate.predict_points(
            x, predict_rows, sigma=sigma, weights=weights, trials=trials, exposure=exposure
        )

    def components(
        self, x: Any, *, method: str = "auto", failed: str = "count"
    ) -> dict[str, Prediction]:
        """Return each term of a sum of curves, as `Fit.components` does, with bands from refits."""
        check_choice("method", method, METHODS)
        check_choice("failed", failed, ("count", "drop"))
        estimate = get_estimate(self.fit)
        predict = partial(predict_component_from_refits, self.record.get_context(), method, failed)
        return estimate.predict_components(x, predict)

    def summary(
        self, level: float = 0.95, *, method: str = "auto", failed: str = "count"
    ) -> "pd.DataFrame":
        """Return estimates, bias, errors and intervals, with each limit's Monte Carlo error.

        Then come the mean, median, mode and HDI of the refits that succeeded.
        """
        return self._append_distribution_columns(
            self.record.build_table(level, method, failed), level
        )
