"""The result of sampling a posterior."""

__lazy_modules__ = ["pandas"]

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jaxreg.bayes.bands import draw_predictive, predict_component, predict_curve
from jaxreg.bayes.effects import draw_effects
from jaxreg.bayes.inversion import invert_draws
from jaxreg.bayes.multilevel.summary import summarize_group_effects
from jaxreg.bayes.record import PosteriorRecord, squeeze_intercepts
from jaxreg.data.settings import check_choice, check_level
from jaxreg.draws.quantiles import check_draw_count, compute_quantile_limits
from jaxreg.effects.contrasts import EffectPlan
from jaxreg.effects.readings import InversionArguments
from jaxreg.engine.random import Seed, resolve_seed
from jaxreg.fitting.draws import Draws
from jaxreg.fitting.implied import extend_function
from jaxreg.fitting.result import get_estimate
from jaxreg.predictions.result import Prediction


@dataclass(frozen=True, eq=False, repr=False)
class Posterior(Draws):
    """Draws from a posterior, with the chains one after another.

    ``["noise_sd"]``, ``["dispersion"]`` and ``["group_sd"]`` give those where they are estimated.
    Random slopes add names such as ``"group_sd[days]"`` and ``"group_corr[intercept, days]"``.
    """

    record: PosteriorRecord
    """:meta private:"""
    seed: Seed
    """The seed that repeats this result; a fresh one, if none was given."""

    @property
    def priors(self) -> dict[str, str]:
        """Each parameter's prior, as text; in a stack, the first data set's."""
        return self.record.prior_texts

    @property
    def status(self) -> Any:
        """A `Status` code; 0 is success. Only a member of a stack can have another."""
        return self.fit.record.to_public(self.record.chains.status)

    @property
    def device(self) -> str | None:
        """What ran the chains: ``"cpu"``, or the name of the GPU. None if read from a file."""
        return self.record.device

    @property
    def sampler(self) -> Any:
        """What made the draws: ``"hmc"`` for a nearly Gaussian posterior, or else ``"nuts"``.

        It is ``""`` for a member of a stack that has no fit.
        """
        chains = self.record.chains
        names = np.select([chains.is_hmc, chains.attempts > 0], ["hmc", "nuts"], "")
        return self.fit.record.to_public(names)

    @property
    def n_divergent(self) -> Any:
        """How many draws came from a trajectory that diverged."""
        return self.fit.record.to_public(self.record.chains.divergence_counts)

    @property
    def mean(self) -> np.ndarray:
        """The posterior means."""
        return self.fit.record.to_public(self.record.moments[0][:, : len(self.names)])

    @property
    def sd(self) -> np.ndarray:
        """The posterior standard deviations."""
        return self.fit.record.to_public(self.record.moments[1][:, : len(self.names)])

    @property
    def group_effects(self) -> np.ndarray:
        """Draws of what each group adds to the coefficients, with the labels sorted.

        The shape is ``(draws, groups)`` for random intercepts, and ``(draws, groups, terms)`` with
        random slopes.
        """
        self.record.check_has_groups()
        return self.fit.record.to_public(
            squeeze_intercepts(self.record.group_effects, self.group_terms)
        )

    @property
    def group_labels(self) -> np.ndarray:
        """The label of each group in `group_effects`."""
        self.record.check_has_groups()
        return np.array(self.fit.record.responses.group_labels)

    @property
    def group_terms(self) -> tuple[str, ...]:
        """The name of each term in `group_effects`, such as ``("intercept", "days")``."""
        self.record.check_has_groups()
        return self.record.group_term_names

    def group_summary(self, level: float = 0.95) -> "pd.DataFrame":
        """Return the mean, sd and interval of `group_effects`, for each group and term."""
        labels = self.group_labels
        stacking = self.fit.record.responses.stacking
        return summarize_group_effects(
            self.record.group_effects, labels, self.group_terms, stacking, level
        )

    def interval(
        self, level: float = 0.95, *, method: str = "auto", failed: str = "count"
    ) -> np.ndarray:
        """Return equal-tailed credible intervals, of shape ``(parameters, 2)``.

        `failed` says whether draws at which a derived quantity is NaN count against each limit.
        """
        if method not in ("auto", "percentile"):
            raise ValueError(
                f"`method={method!r}` corrects a bootstrap, and has no meaning for a posterior. "
                'Use "percentile", or `hdi`.'
            )
        tail = check_level(level)
        count_failures = check_choice("failed", failed, ("count", "drop")) == "count"
        check_draw_count(self.record.values.shape[-1], tail, level)
        probabilities = np.array([tail, 1 - tail])
        limits = compute_quantile_limits(self.record.values, probabilities, count_failures)[0]
        return self.fit.record.to_public(limits)

    def map_estimate(self) -> np.ndarray:
        """Return the joint mode of the parameters and scales, by optimizing their density.

        Group effects and true values of x are integrated out. For derived quantities, and for
        random slopes in any model but linear least squares, it is the mode of a smoothed density of
        the draws, and `map_error` is then not 0.
        """
        return super().map_estimate()

    def derive(self, fn: Callable[[dict[str, Any]], Any]) -> Self:
        """Return the posterior of a function of the parameters, as `Bootstrap.derive` does."""
        fn = extend_function(self.fit.record, fn)
        return replace(self, record=self.record.derive_quantities(fn))

    def marginal_effects(self, predictors: str | Sequence[str] | None = None) -> Self:
        """Return the posterior of `Fit.marginal_effects`, averaged over any group effects."""
        estimate = get_estimate(self.fit)
        plan = EffectPlan.from_observations(estimate.data, predictors)
        draws = draw_effects(self.record.get_context(), estimate, plan)
        return replace(self, record=self.record.replace_quantities(plan.names, draws, plan.notes))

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
        """Return draws of `Fit.invert`, each with its own curve and its own noise in `y`."""
        arguments = InversionArguments(y, replicates, sigma, weights, within, at, unsolved)
        return replace(self, record=invert_draws(self.record, arguments))

    def predict(
        self,
        x: object,
        *,
        sigma: ArrayLike | str | None = None,
        weights: ArrayLike | str | None = None,
        trials: ArrayLike | str | None = None,
        exposure: ArrayLike | str | None = None,
        groups: object = None,
        allow_new_groups: bool = False,
    ) -> Prediction:
        """Return the curve's posterior at new points. The other arguments are as for `Fit.predict`.

        Parameters
        ----------
        groups
            The label of each point's group, one label for all, or the name of a column of `x`. The
            curve and both bands are then for those groups. By default the curve is for a group
            whose effects are 0, and the prediction band for a new group.
        allow_new_groups
            Whether a label that the fit lacks is a new group, and not an error. Both bands then
            include the variation between groups.
        """
        return predict_curve(
            self.record.get_context(),
            get_estimate(self.fit),
            x,
            groups,
            allow_new_groups,
            sigma=sigma,
            weights=weights,
            trials=trials,
            exposure=exposure,
        )

    def components(self, x: object) -> dict[str, Prediction]:
        """Return the posterior of each term of a sum of curves; see `Fit.components`."""
        estimate = get_estimate(self.fit)
        predict = partial(predict_component, self.record.get_context(), estimate)
        return estimate.predict_components(x, predict)

    def predictive(
        self, x: object = None, *, seed: Seed | None = None, **rows: object
    ) -> np.ndarray:
        """Return new responses, of shape ``(draws, points)``: by default, for the fit's own rows.

        With `x`, the other arguments are as for `predict`. The default seed is the posterior's.
        """
        simulation = self.record.get_context()
        if seed is not None:
            simulation = replace(simulation, key=resolve_seed(seed)[1])
        return self.fit.record.to_public(
            draw_predictive(simulation, get_estimate(self.fit), x, rows)
        )

    def summary(self, level: float = 0.95) -> "pd.DataFrame":
        """Return means, sds, intervals and diagnostics, and then medians, modes and HDIs.

        ``ess_tail`` is for the interval's limits, as in ``arviz.summary(ci_prob=level)``.
        """
        return self._append_distribution_columns(self.record.build_table(level), level)
