"""The methods that a study compares: a model, with a way to get its intervals."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, ClassVar

import numpy as np

from jaxreg.bayes.result import Posterior
from jaxreg.bayes.verb import posterior
from jaxreg.bootstrapping.intervals import METHODS
from jaxreg.bootstrapping.result import Bootstrap
from jaxreg.bootstrapping.scheme_selection import select_dataset_schemes
from jaxreg.bootstrapping.verb import run_bootstrap
from jaxreg.data.columns import Column
from jaxreg.data.settings import check_choice, check_count, check_level
from jaxreg.draws.quantiles import check_draw_count
from jaxreg.engine.random import Seed
from jaxreg.estimates.estimate import Model
from jaxreg.estimates.refit import PRECISIONS
from jaxreg.estimates.uncertainty import check_covariance_kind
from jaxreg.fitting.result import Fit, get_estimate
from jaxreg.fitting.significance import HypothesisTest
from jaxreg.fitting.verbs import check_model
from jaxreg.hypothesis.multipliers import MULTIPLIER_VALUES
from jaxreg.hypothesis.verb import bootstrap_test
from jaxreg.resampling.schemes import get_scheme, get_scheme_names
from jaxreg.studies.estimates import (
    EstimatesByName,
    extract_bootstrap_estimates,
    extract_fit_estimates,
    extract_posterior_estimates,
)
from jaxreg.studies.records import TEST, Estimates

Derive = Callable[[dict[str, Any]], object]
type MethodResult = Fit | Bootstrap | Posterior | HypothesisTest

# Approximate costs, in refits. They affect only the sizes of stacks and blocks.
_FIT_COST = 20
_CALIBRATION_COST = 30_000
_LINEAR_CALIBRATION_COST = 4000
_POSTERIOR_DRAW_COST = 30


@dataclass(frozen=True, eq=False)
class Method:
    """A model, and the inference to run on its fit to each data set."""

    model: Model
    estimates_parameters: ClassVar[bool] = True
    """False for a test.

    :meta private:
    """
    _extraction_settings: ClassVar[tuple[str, ...]] = ()
    """The settings that affect `extract_estimates`, but not `compute_result`."""

    def __post_init__(self) -> None:
        check_model(self.model)

    @property
    def refit_cost(self) -> int:
        """The approximate cost of one data set, in refits."""
        return _FIT_COST

    @property
    def is_stackable(self) -> bool:
        """Whether a data set's result is independent of its index and of the rest of its stack."""
        return not self.model.has_latent_curve

    @property
    def needs_fixed_shapes(self) -> bool:
        """Whether its iterative kernel would round differently in a stack of another length."""
        return is_iterative_model(self.model)

    @property
    def has_iterative_refits(self) -> bool:
        """Whether each resample needs a search, which makes the padding of a stack expensive."""
        return False

    @property
    def has_full_precision(self) -> bool:
        """Whether its results are those of closed-form least squares in float64."""
        return self.model.is_closed_form

    def list_automatic_rules(self) -> set[str]:
        """Return the keys of `RULE_VERSIONS` that its settings leave in use, not its model's."""
        raise NotImplementedError

    def check_draw_count(self, level: float) -> None:
        """Raise if the method has too few draws for an interval at `level`."""

    def shares_result_with(self, other: "Method") -> bool:
        """Return whether one call of `compute_result` serves both this method and `other`."""
        names = [
            field.name for field in fields(self) if field.name not in self._extraction_settings
        ]
        return type(self) is type(other) and all(
            _are_settings_equal(getattr(self, name), getattr(other, name)) for name in names
        )

    def select_schemes(self, fit: Fit) -> np.ndarray:
        """Return each data set's scheme. Only those with the same one may run in a stack."""
        return np.full(len(fit.record.responses.y), "auto")

    def compute_result(self, fit: Fit, seed: Seed, selected_scheme: str = "auto") -> MethodResult:
        """Return the `Fit`, `Bootstrap` or `Posterior` from which estimates are extracted."""
        return fit

    def extract_estimates(
        self, result: MethodResult, level: float, requested_names: Collection[str]
    ) -> EstimatesByName:
        """Return the estimates and intervals in `result`, for at least `requested_names`."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Analytic(Method):
    """A fit's own interval. `covariance` and `method` are as for `Fit.interval`.

    For least squares, the noise sd gets a chi-square interval. It assumes even, Gaussian noise
    only with ``covariance="classical"``.
    """

    _: KW_ONLY
    covariance: str | None = None
    method: str = "wald"
    _extraction_settings = ("covariance", "method")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("method", self.method, ("wald", "profile"))
        if (kind := self.covariance) is not None:
            check_covariance_kind(kind)

    @property
    def refit_cost(self) -> int:
        return _FIT_COST * (1 if self.method == "wald" else 20)

    @property
    def is_stackable(self) -> bool:
        return True

    def list_automatic_rules(self) -> set[str]:
        return _list_covariance_rules(self.covariance)

    def extract_estimates(
        self, result: MethodResult, level: float, requested_names: Collection[str]
    ) -> EstimatesByName:
        assert isinstance(result, Fit)
        return extract_fit_estimates(result, level, requested_names, self.method, self.covariance)


@dataclass(frozen=True, eq=False)
class Bootstrapped(Method):
    """A bootstrap interval. The settings are as for `bootstrap` and `Bootstrap.interval`.

    ``"auto"`` decides for each data set, as it would for that one alone. `derive` is as for
    `Bootstrap.derive`, and its quantities can be scored along with the parameters.
    """

    n_resamples: int = 9999
    _: KW_ONLY
    scheme: str = "auto"
    method: str = "auto"
    failed: str = "count"
    strata: Column = None
    block_length: float | None = None
    precision: str = "float64"
    derive: Derive | None = None
    _extraction_settings = ("method", "failed", "derive")

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "n_resamples", check_count("n_resamples", self.n_resamples))
        check_choice("scheme", self.scheme, ("auto", *get_scheme_names()))
        check_choice("method", self.method, METHODS)
        check_choice("failed", self.failed, ("count", "drop"))
        check_choice("precision", self.precision, PRECISIONS)
        _check_derive(self.derive)

    @property
    def _uses_blocks(self) -> bool:
        """Whether `scheme` names one that resamples runs of rows."""
        return self.scheme != "auto" and "block_length" in get_scheme(self.scheme).option_names

    @property
    def is_stackable(self) -> bool:
        return super().is_stackable and not self._uses_blocks

    @property
    def has_iterative_refits(self) -> bool:
        return is_iterative_model(self.model)

    @property
    def has_full_precision(self) -> bool:
        return super().has_full_precision and self.precision == "float64"

    def list_automatic_rules(self) -> set[str]:
        is_used = {
            "scheme": self.scheme == "auto",
            "interval": self.method == "auto",
            "block_length": self._uses_blocks and self.block_length is None,
        }
        return {rule for rule in is_used if is_used[rule]}

    @property
    def refit_cost(self) -> int:
        calibration_cost = 0
        if self.method == "calibrated" or (
            self.method == "auto" and not self.model.has_noise_model
        ):
            calibration_cost = (
                _LINEAR_CALIBRATION_COST if self.model.is_closed_form else _CALIBRATION_COST
            )
        return _FIT_COST + self.n_resamples + calibration_cost

    def check_draw_count(self, level: float) -> None:
        check_draw_count(self.n_resamples, check_level(level), level)

    def select_schemes(self, fit: Fit) -> np.ndarray:
        if self.scheme == "auto" and self.strata is None and self.block_length is None:
            return select_dataset_schemes(get_estimate(fit))
        return super().select_schemes(fit)

    def compute_result(self, fit: Fit, seed: Seed, selected_scheme: str = "auto") -> Bootstrap:
        return run_bootstrap(
            fit,
            self.n_resamples,
            scheme=self.scheme,
            seed=seed,
            strata=self.strata,
            block_length=self.block_length,
            precision=self.precision,
            progress=False,
            method=self.method,
            selected_scheme=selected_scheme,
        )

    def extract_estimates(
        self, result: MethodResult, level: float, requested_names: Collection[str]
    ) -> EstimatesByName:
        assert isinstance(result, Bootstrap)
        estimates: EstimatesByName = {}
        for boot in _append_derived(result, self.derive):
            estimates |= extract_bootstrap_estimates(
                boot, level, requested_names, self.method, self.failed
            )
        return estimates


@dataclass(frozen=True, eq=False)
class Bayesian(Method):
    """A posterior's mean, sd and equal-tailed interval. The settings are as for `posterior`.

    `derive` is as for `Posterior.derive`. Chains that fail their diagnostics count as a failure.
    """

    _: KW_ONLY
    priors: Mapping[str, object] | str | None = None
    draws: int = 1000
    warmup: int = 1000
    chains: int = 4
    group_effects: str | None = None
    derive: Derive | None = None
    _extraction_settings = ("derive",)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("draws", "warmup", "chains"):
            object.__setattr__(self, name, check_count(name, getattr(self, name)))
        _check_derive(self.derive)

    @property
    def needs_fixed_shapes(self) -> bool:
        return True

    def list_automatic_rules(self) -> set[str]:
        return {"sampler"} if isinstance(self.priors, str) else {"sampler", "priors"}

    @property
    def refit_cost(self) -> int:
        return _FIT_COST + _POSTERIOR_DRAW_COST * self.chains * (self.draws + self.warmup)

    def check_draw_count(self, level: float) -> None:
        check_draw_count(self.chains * self.draws, check_level(level), level)

    def compute_result(self, fit: Fit, seed: Seed, selected_scheme: str = "auto") -> Posterior:
        names = ("priors", "draws", "warmup", "chains", "group_effects")
        settings = {name: getattr(self, name) for name in names}
        return posterior(fit, seed=seed, progress=False, **settings)

    def extract_estimates(
        self, result: MethodResult, level: float, requested_names: Collection[str]
    ) -> EstimatesByName:
        assert isinstance(result, Posterior)
        estimates: EstimatesByName = {}
        for sample in _append_derived(result, self.derive):
            estimates |= extract_posterior_estimates(sample, level)
        return estimates


@dataclass(frozen=True, eq=False)
class _Tested(Method):
    hypothesis: Any
    estimates_parameters = False

    def extract_estimates(
        self, result: MethodResult, level: float, requested_names: Collection[str]
    ) -> EstimatesByName:
        assert isinstance(result, HypothesisTest)
        return {TEST: Estimates.from_p_values(result.record.p_value, TEST)}


@dataclass(frozen=True, eq=False)
class WaldTested(_Tested):
    """The p-value of `Fit.wald_test`, whose settings these are."""

    _: KW_ONLY
    covariance: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if (kind := self.covariance) is not None:
            check_covariance_kind(kind)

    def list_automatic_rules(self) -> set[str]:
        return {"test"} | _list_covariance_rules(self.covariance)

    def compute_result(self, fit: Fit, seed: Seed, selected_scheme: str = "auto") -> HypothesisTest:
        return fit.wald_test(self.hypothesis, covariance=self.covariance)


@dataclass(frozen=True, eq=False)
class BootstrapTested(_Tested):
    """The p-value of `bootstrap_test`, whose settings these are."""

    n_resamples: int = 9999
    _: KW_ONLY
    scheme: str = "auto"
    multipliers: str = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "n_resamples", check_count("n_resamples", self.n_resamples))
        check_choice("scheme", self.scheme, ("auto", *get_scheme_names()))
        check_choice("multipliers", self.multipliers, ("auto", *MULTIPLIER_VALUES))

    @property
    def refit_cost(self) -> int:
        return _FIT_COST + self.n_resamples

    def list_automatic_rules(self) -> set[str]:
        return {"test", "covariance"} if self.scheme == "auto" else {"test"}

    def compute_result(self, fit: Fit, seed: Seed, selected_scheme: str = "auto") -> HypothesisTest:
        return bootstrap_test(
            fit,
            self.hypothesis,
            self.n_resamples,
            scheme=self.scheme,
            seed=seed,
            multipliers=self.multipliers,
            progress=False,
        )


def is_iterative_model(model: Model) -> bool:
    """Return whether `model` is fitted by the solvers of `jaxreg.solvers.iterative`."""
    return not (model.is_closed_form or model.has_latent_curve)


def _check_derive(derive: Derive | None) -> None:
    if derive is not None and not callable(derive):
        raise TypeError(f"`derive` must be a function of a dict of the parameters; got {derive!r}.")


def _list_covariance_rules(kind: str | None) -> set[str]:
    return {"covariance"} if (kind or "auto").lower() == "auto" else set()


def _append_derived[Result: (Bootstrap, Posterior)](
    result: Result, derive: Derive | None
) -> list[Result]:
    """Return `result`, followed by the result of `derive` if that is given and defined."""
    if derive is None:
        return [result]
    try:
        derived = result.derive(derive)
    except ValueError:
        if len(result.fit.record.responses.y) > 1:
            raise
        # `derive` is undefined at this estimate. As later in a stack, only its quantities fail.
        return [result]
    if duplicate_names := set(derived.names) & set(result.record.all_names):
        raise ValueError(
            f"`derive` returns {min(duplicate_names)!r}, which is a parameter. Rename it."
        )
    return [result, derived]


def _are_settings_equal(first: object, second: object) -> bool:
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(
            _are_settings_equal(first[k], second[k]) for k in first
        )
    return first is second or (isinstance(first, str | int | float | Model) and first == second)
