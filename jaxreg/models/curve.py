"""A curve given by any function."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, InitVar, dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
from jaxtyping import Float

from jaxreg.data.columns import convert_to_float64, copy_data
from jaxreg.data.observations import Observations
from jaxreg.data.settings import check_count
from jaxreg.data.signatures import get_defaults, list_parameter_names, pass_by_position
from jaxreg.engine.lookahead import compile_ahead
from jaxreg.estimates.estimate import Model
from jaxreg.estimates.implied_values import ImpliedValues
from jaxreg.families import Family, Gaussian
from jaxreg.families.base import check_family
from jaxreg.means.binding import (
    Probe,
    bind_function,
    calibrate_hosts,
    is_provably_pointwise,
    raise_host_error,
)
from jaxreg.means.composite import PRODUCT, SUM, CompositeFunction
from jaxreg.means.ties import check_ties
from jaxreg.models.composition import CurveSettings, combine_settings
from jaxreg.models.curve_arguments import check_names, read_bounds, read_starts
from jaxreg.models.curve_fitting import raise_fit_failure, solve_curve_with_noise
from jaxreg.models.design_checks import check_design
from jaxreg.models.implied_values import CurveImpliedValues, check_tied_bounds
from jaxreg.models.iterative.curve_estimate import CurveEstimate, solve_curve
from jaxreg.models.iterative.noise_estimate import NoiseCurveEstimate
from jaxreg.models.iterative.noise_fits import check_noise_family
from jaxreg.models.iterative.parameterization import CurveParameterization
from jaxreg.models.iterative.rounding import check_rounding
from jaxreg.models.ready.shapes import find_shape
from jaxreg.models.ready.start import AutomaticStart
from jaxreg.noise.settings import BoundNoise, NoiseArgument, check_noise
from jaxreg.numerics.blas import limit_blas_threads
from jaxreg.numerics.stacks import copy_dataset
from jaxreg.solvers.iterative.problem import IterativeProblem, build_iterative_problem
from jaxreg.status import Status

MAX_CURVE_PARAMETERS = 200
# The settings that belong to a whole composite, with their defaults.
_SHARED_DEFAULTS = {"restarts": 0, "family": Gaussian(), "noise": None}


@dataclass(frozen=True, repr=False, eq=False)
class Curve(Model):
    """A function ``f(x, a, b, ...)``, which is fastest if written with `jax.numpy`.

    Curves add and multiply, if their parameters have distinct names.

    Parameters
    ----------
    f
        Gives each point's value from that point's x, which is ``(n,)`` or ``(n, d)``. Its
        other arguments name the parameters; one with a default keeps it unless `start` has it.
        It may use NumPy or SciPy, or solve an ODE. It may also be a `Curve`, such as a sum,
        whose settings the other arguments then update.
    start
        Starting values, as a dict or in order. For `fit_many`, each may have one value for
        each data set. Or a function ``start(x, y, weights)`` of stacks that returns such a dict.
        A ready curve takes any that are missing from the data.
    bounds
        Such as ``{"a": (0, None)}``.
    fixed
        Values for parameters that are not to be fitted, such as ``{"offset": 0}``.
    tied
        Parameters that are functions of the others, such as ``{"b": lambda p: 2 * p["a"]}``.
    prefix
        Text to put before each parameter's name. The other arguments may omit it.
    restarts
        How many more starts to try: uniform between two bounds, and otherwise within a factor
        of about 3 of `start`. The best fit is kept.
    family
        The kind of noise, from `jaxreg.families`. For counts, `f` gives the probability or the
        rate, unless the family has a `link`.
    noise
        As for `Linear`. Its search begins at the least-squares fit.

    Examples
    --------
    >>> import jax.numpy as jnp, jaxreg
    >>> decay = jaxreg.Curve(lambda t, a, rate: a * jnp.exp(-rate * t), {"a": 1, "rate": 1})
    >>> print(jaxreg.fit(decay, [0, 1, 2, 3], [8, 4, 2, 1]).params.round(4))
    [8.     0.6931]
    """

    f: Any
    start: Any = None
    _: KW_ONLY
    bounds: Mapping[str, tuple[float | None, float | None]] | None = None
    fixed: Mapping[str, float] | None = None
    tied: Mapping[str, Callable[[Mapping[str, Any]], Any]] | None = None
    prefix: InitVar[str] = ""
    restarts: int = 0
    family: Family = Gaussian()  # noqa: RUF009
    noise: NoiseArgument = None

    def __post_init__(self, prefix: str) -> None:
        if isinstance(self.f, Curve):
            for name, default in _SHARED_DEFAULTS.items():
                if getattr(self, name) == default:
                    object.__setattr__(self, name, getattr(self.f, name))
        check_family(self.family)
        object.__setattr__(self, "noise", check_noise(self.noise))
        if self.has_noise_model:
            check_noise_family(self.family)
        if isinstance(self.start, range) and len(self.start) > MAX_CURVE_PARAMETERS:
            raise ValueError(f"`start` is limited to {MAX_CURVE_PARAMETERS} parameters.")
        for name in ("bounds", "fixed", "tied"):
            mapping = getattr(self, name)
            if not isinstance(mapping, Mapping | None):
                raise TypeError(
                    f"`{name}` must be a dict whose keys are parameters; got {mapping!r}."
                )
            object.__setattr__(self, name, copy_data(mapping or {}))
        self._apply_composition(prefix)
        object.__setattr__(self, "restarts", check_count("restarts", self.restarts, 0, 10_000))
        if not 0 < len(self.free_names) <= MAX_CURVE_PARAMETERS:
            raise ValueError(
                f"`f` needs from 1 to {MAX_CURVE_PARAMETERS} free parameters after x; "
                f"got {len(self.free_names)}."
            )
        if any(np.ndim(value) for value in (self.fixed or {}).values()):
            raise ValueError(f"`fixed` takes one number for each parameter; got {self.fixed!r}.")
        lower, upper = self.param_bounds
        if not (lower < upper).all():
            raise ValueError(
                f"Each of `bounds` needs lower < upper; got {self.bounds!r}. "
                "To hold a value, use `fixed`."
            )
        if not callable(self.start):
            starts = read_starts(self.start, self.free_names, self._argument_names)
            if not np.isfinite(starts).all():
                raise ValueError(f"`start` must be finite; got {self.start!r}.")
            if (outside := ((starts < lower) | (starts > upper)).any(axis=0)).any():
                raise ValueError(
                    f"`start` for {self.free_names[outside.argmax()]!r} is outside its bounds."
                )
            values = dict(zip(self.free_names, starts.T, strict=True)) | dict(self.fixed or {})
            object.__setattr__(self, "start", {name: values[name] for name in self._argument_names})

    def __repr__(self) -> str:
        name = getattr(self.f, "__name__", "f").lstrip("_")
        family = "" if self.family == Gaussian() else f"; {self.family!r}"
        noise = f"; noise={self.noise!r}" if self.has_noise_model else ""
        return f"Curve({name}: {', '.join(self.free_names)}{family}{noise})"

    def __add__(self, other: "Curve") -> "Curve":
        return self._combine_curves(SUM, other)

    def __mul__(self, other: "Curve") -> "Curve":
        return self._combine_curves(PRODUCT, other)

    def __radd__(self, other: int) -> "Curve":
        # The built-in `sum` starts from 0.
        return self if isinstance(other, int) and other == 0 else NotImplemented

    @cached_property
    def components(self) -> dict[str, list[int]]:
        return self._get_settings().function.list_components()

    def build_implied_values(self) -> ImpliedValues | None:
        implied = CurveImpliedValues(self._get_settings().function, self.fixed or {})
        return implied if implied.names else None

    def list_automatic_rules(self) -> set[str]:
        """Return the names of the rules that choose its start and its optimum.

        :meta private:
        """
        if not isinstance(self.start, AutomaticStart):
            return {"wide_search"}
        rules = {"wide_search", "curve_start"}
        return rules if self.start.uses_only_grid else rules | {"curve_search"}

    @cached_property
    def resolved_family(self) -> Family:
        return self.family.resolve_link(is_linear=False)

    def fit_observations(self, data: Observations) -> CurveEstimate:
        family = self.resolved_family
        names = self.free_names
        check_design(data, names, family, is_regularized=False)
        noise = BoundNoise.from_data(self.noise, data, names) if self.has_noise_model else None
        with limit_blas_threads(data.y.size * len(names) ** 2):
            problem = build_iterative_problem(data, family, self.param_bounds[:1])
            if (curve := self.hold_defaults(problem)) is not self:
                return curve.fit_observations(data)
            with compile_ahead(partial(self._compile_search, problem, data)):
                starts = self.compute_starts(problem)
            parameterization, problem = self._bind_function(problem, data, starts)
            if noise is not None:
                return self._fit_with_noise(parameterization, problem, data, noise)
            fits, result = solve_curve(
                parameterization, problem, self.param_bounds, data, family, self.restarts
            )
        estimate = CurveEstimate(self, names, data, fits)
        if not data.stacked and estimate.failed[0]:
            raise_fit_failure(estimate, result, self.family, problem.x)
        self._finish_fit(estimate, problem)
        if not data.errors.has_exact_x:
            estimate.check_pointwise()
        if self.tied and not data.stacked:
            check_tied_bounds(estimate, self.bounds or {})
        return estimate

    def _fit_with_noise(
        self,
        parameterization: CurveParameterization,
        problem: IterativeProblem,
        data: Observations,
        noise: BoundNoise,
    ) -> NoiseCurveEstimate:
        lower, upper = self.param_bounds[:, None]
        fits = solve_curve_with_noise(
            parameterization,
            problem._replace(lower=lower, upper=upper, fixed=parameterization.fixed),
            data,
            self.resolved_family,
            self.restarts,
            noise,
            lambda: replace(self, noise=None).fit_observations(data),
        )
        estimate = NoiseCurveEstimate(self, self.free_names, data, fits)
        self._finish_fit(estimate, problem)
        return estimate

    def _finish_fit(self, estimate: CurveEstimate, problem: IterativeProblem) -> None:
        curve = estimate.parameterization.curve
        data = estimate.data
        if not data.stacked:
            raise_host_error(curve, Status.SUCCESS)
        calibrate_hosts(
            curve, Probe(problem.x, estimate.params, self._fixed_values, self.param_bounds)
        )
        check_rounding(curve.eager_function, self._argument_names, self.fixed or {}, data, estimate)

    def select_dataset(self, index: int) -> Self:
        if isinstance(self.start, AutomaticStart) and self.start.values:
            return replace(self, start=self.start.select_datasets(np.array([index])))
        if callable(self.start):
            return self
        columns = {name: np.ravel(values) for name, values in self.start.items()}
        if all(len(values) == 1 for values in columns.values()):
            return self
        start = {name: copy_dataset(values, index).item() for name, values in columns.items()}
        return replace(self, start=start)

    def select_datasets(self, datasets: np.ndarray, dataset_count: int) -> Self:
        if isinstance(self.start, AutomaticStart) and self.start.values:
            return replace(self, start=self.start.select_datasets(datasets))
        if callable(self.start):
            return self
        start = {
            name: np.ravel(values)[datasets] if np.size(values) == dataset_count else values
            for name, values in self.start.items()
        }
        return replace(self, start=start)

    def allows_padding(self, data: Observations) -> bool:
        f = pass_by_position(self.f, self._argument_names)
        return is_provably_pointwise(f, len(self._argument_names), *data.x.values.shape[1:])

    @cached_property
    def free_names(self) -> tuple[str, ...]:
        """The names of the parameters that are fitted.

        :meta private:
        """
        return tuple(name for name in self._argument_names if name not in (self.fixed or {}))

    @cached_property
    def param_bounds(self) -> Float[np.ndarray, "2 p"]:
        """The lower and upper bounds of `free_names`.

        :meta private:
        """
        return read_bounds(self.bounds or {}, self.free_names)

    def fit_as_start(self, data: Observations) -> tuple[CurveEstimate, np.ndarray]:
        """Return a fit that may have failed, and its starts, for a model that contains the curve.

        :meta private:
        """
        family = self.resolved_family
        check_design(data, self.free_names, family, is_regularized=False)
        problem = build_iterative_problem(data, family, self.param_bounds[:1])
        if (curve := self.hold_defaults(problem)) is not self:
            return curve.fit_as_start(data)
        parameterization, problem = self._bind_function(problem, data, self.compute_starts(problem))
        fits, _ = solve_curve(
            parameterization, problem, self.param_bounds, data, family, self.restarts
        )
        estimate = CurveEstimate(self, self.free_names, data, fits)
        self._finish_fit(estimate, problem)
        return estimate, problem.start

    def _compile_search(self, problem: IterativeProblem, data: Observations, _: object) -> None:
        """Compile the first search of ready terms, which any starts allow, for `compile_ahead`."""
        if isinstance(self.start, AutomaticStart) and self.start.has_only_ready_terms:
            starts = np.ones((len(problem.y), len(self.free_names)))
            parameterization, problem = self._bind_function(problem, data, starts)
            solve_curve(parameterization, problem, self.param_bounds, data, self.resolved_family, 0)

    def _bind_function(
        self, problem: IterativeProblem, data: Observations, starts: np.ndarray
    ) -> tuple[CurveParameterization, IterativeProblem]:
        """Prepare `f` for `problem`. Also return the problem with `starts`, and the x for `f`."""
        problem = problem._replace(start=starts)
        x = problem.x
        if not data.used.all():
            # A row of weight 0 is still among the points of a convolution or of an ODE.
            x = np.where(np.isfinite(data.x.values).all(axis=1, keepdims=True), data.x.values, x)
        bound = self.bind_at_points(x, problem.start)
        return bound, problem if bound.fit_points is None else problem._replace(x=x)

    def bind_at_points(self, x: np.ndarray, starts: np.ndarray) -> CurveParameterization:
        """Prepare `f` for a stack that has this `x` and these `starts`.

        :meta private:
        """
        if isinstance(self.f, CompositeFunction):
            check_ties(self.f.argument_names, self.f.ties)
        is_free = tuple(name in self.free_names for name in self._argument_names)
        probe = Probe(x, starts, self._fixed_values, self.param_bounds)
        curve = bind_function(pass_by_position(self.f, self._argument_names), is_free, probe)
        fixed = curve.append_handles(probe.fixed)[None]
        return CurveParameterization(curve, fixed, None if curve.is_pointwise else x)

    def _apply_composition(self, prefix: str) -> None:
        """Make `f` hold any prefix and ties, and `start` complete what ready terms lack."""
        if not isinstance(prefix, str):
            raise TypeError(f"`prefix` must be text, such as 'a_'; got {prefix!r}.")
        inner = self.f if isinstance(self.f, Curve) else None
        f: Any = self.f if inner is None else inner.f
        is_composite = bool(prefix or self.tied) or isinstance(f, CompositeFunction)
        if not (is_composite or inner or find_shape(f)):
            for name in ("bounds", "fixed"):
                check_names(name, getattr(self, name), self._argument_names)
            object.__setattr__(self, "tied", None)
            return
        settings = (
            CurveSettings.from_function(f, self._list_argument_names(prefix))
            if inner is None
            else inner._get_settings()  # noqa: SLF001
        )
        settings = (settings.add_prefix(prefix) if prefix else settings).update_arguments(
            self.start, prefix, bounds=self.bounds, fixed=self.fixed, tied=self.tied
        )
        # The tie of a term with a prefix may read the parameters of a term that is yet to be added.
        has_prefix = any(tie.prefixes for tie in settings.function.ties.values())
        fields = settings.build_fields(self.resolved_family, has_prefix)
        fields["f"] = settings.function if is_composite else f
        fields["tied"] = dict(settings.function.ties) or None
        if not is_composite and settings.start_functions and not settings.start_values:
            fields["start"] = settings.start_functions[0].function
        vars(self).pop("_argument_names", None)
        for name, value in fields.items():
            object.__setattr__(self, name, value)

    def _get_settings(self) -> CurveSettings:
        settings = CurveSettings.from_function(self.f, self._argument_names)
        return settings.update_arguments(self.start, bounds=self.bounds, fixed=self.fixed)

    def _combine_curves(self, symbol: str, other: "Curve") -> "Curve":
        if not isinstance(other, Curve):
            return NotImplemented
        shared: dict[str, Any] = {"restarts": max(self.restarts, other.restarts)}
        for name in ("family", "noise"):
            first, second = (getattr(curve, name) for curve in (self, other))
            if first != second and _SHARED_DEFAULTS[name] not in (first, second):
                raise ValueError(f"The curves differ in `{name}`: {first!r} and {second!r}.")
            shared[name] = second if first == _SHARED_DEFAULTS[name] else first
        settings = combine_settings(symbol, self._get_settings(), other._get_settings())  # noqa: SLF001
        return Curve(settings.function, **settings.build_fields(Gaussian(), True), **shared)

    def compute_starts(self, problem: IterativeProblem) -> Float[np.ndarray, "datasets p"]:
        """Return the start of each data set of `problem`, or one for all.

        :meta private:
        """
        start = self._call_start(problem) if callable(self.start) else self.start
        starts = np.clip(
            read_starts(start, self.free_names, self._argument_names), *self.param_bounds
        )
        if len(starts) not in (1, len(problem.y)):
            raise ValueError(
                f"`start` has values for {len(starts)} data sets, not {len(problem.y)}."
            )
        return starts

    def _call_start(self, problem: IterativeProblem) -> Any:
        x = problem.x[:, 0] if problem.x.shape[1] == 1 else problem.x.mT
        with np.errstate(all="ignore"):
            return self.start(x, problem.y, problem.sqrt_weights**2)

    def hold_defaults(self, problem: IterativeProblem) -> Self:
        """Fix at its default each argument that a `start` function gives no value for `problem`.

        :meta private:
        """
        defaults = get_defaults(self.f) if callable(self.start) else {}
        if defaults.keys().isdisjoint(self.free_names):
            return self
        supplied_names = list_parameter_names(
            self.f, self._call_start(problem), self.fixed or {}, ()
        )
        held = {name: defaults[name] for name in self.free_names if name not in supplied_names}
        return replace(self, fixed={**(self.fixed or {}), **held}) if held else self

    def _list_argument_names(self, prefix: str) -> tuple[str, ...]:
        """Return the parameters of `f`. The keys of the settings may begin with `prefix`."""
        if isinstance(self.f, CompositeFunction):
            return self.f.argument_names
        start = self.start
        if hasattr(start, "keys"):
            start = [str(name).removeprefix(prefix) for name in start.keys()]  # noqa: SIM118
            start = dict.fromkeys(start)
        fixed, bounds, tied = (
            [f"{name}".removeprefix(prefix) for name in mapping or {}]
            for mapping in (self.fixed, self.bounds, self.tied)
        )
        return list_parameter_names(self.f, start, fixed, bounds + tied)

    @cached_property
    def _argument_names(self) -> tuple[str, ...]:
        return self._list_argument_names("")

    @cached_property
    def _fixed_values(self) -> np.ndarray:
        fixed = self.fixed or {}
        values = [fixed[name] for name in self._argument_names if name in fixed]
        return convert_to_float64(values, "`fixed`")
