"""The `Model` and `Estimate` protocols. An estimate is all that a verb sees of a fitted model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from functools import cached_property, partial, singledispatch
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from jaxtyping import Float

from jaxreg.data.columns import collect_table
from jaxreg.data.folds import Assignment
from jaxreg.data.observations import Observations
from jaxreg.data.predictors import Predictors, read_new_points, repeat_scalars
from jaxreg.draws.quantities import AffineQuantity, Quantity
from jaxreg.estimates.bayesian import BayesianModel
from jaxreg.estimates.fitted_data import FittedData
from jaxreg.estimates.folds import FoldFits
from jaxreg.estimates.implied_values import ImpliedValues
from jaxreg.estimates.refit import Plan, Refit, RefitResults, RefitSettings
from jaxreg.estimates.state_errors import AbsorbedErrors, StateErrors
from jaxreg.families.base import Family
from jaxreg.families.perturbation import Perturbation
from jaxreg.noise.settings import NoiseArgument, split_noise
from jaxreg.predictions.gathered import join_predictions, predict_own_levels
from jaxreg.predictions.new_rows import NewRows
from jaxreg.predictions.result import Prediction


@dataclass(frozen=True, repr=False, eq=False)
class Model(ABC):
    """An immutable description of what to fit. It holds no data."""

    has_data_dependent_basis: ClassVar[bool] = False
    """Whether its basis is made from the fit's rows, so that a resample must hold x fixed."""
    is_linear: ClassVar[bool] = False
    """Whether the predictor is linear in the parameters."""
    is_affine_in_x: ClassVar[bool] = False
    """Whether the predictor is also affine in `x`, after any formula is applied."""
    has_latent_curve: ClassVar[bool] = False
    """Whether its estimates are `LatentEstimate`, whose cost is cubic in the rows."""

    def __repr__(self) -> str:
        arguments = []
        for setting in sorted(fields(self), key=lambda setting: bool(setting.kw_only)):
            value = getattr(self, setting.name)
            if value != setting.default:
                text = f"<{len(value)} points>" if setting.name == "centers" else repr(value)
                arguments.append(f"{setting.name}={text}")
        return f"{type(self).__name__}({', '.join(arguments)})"

    @property
    @abstractmethod
    def resolved_family(self) -> Family:
        """The family, with its default link filled in."""

    @abstractmethod
    def fit_observations(self, data: Observations) -> "Estimate":
        """Fit every data set. A single one that fails raises an error that names the cause."""

    @property
    def noise_setting(self) -> NoiseArgument:
        """Its setting `noise`, or None if it has no such setting."""
        return getattr(self, "noise", None)

    @property
    def has_noise_model(self) -> bool:
        """Whether a model of the noise is to be estimated with it."""
        return self.noise_setting is not None

    def find_incomplete_rows(self, data: Observations) -> np.ndarray | None:
        """Flag the user's rows that lack a value which the model reads beside those in `data`."""
        if not self.has_noise_model:
            return None
        return split_noise(self.noise_setting)[0].find_incomplete_rows(data)

    @property
    def is_closed_form(self) -> bool:
        """Whether, with exact x, it is fitted by linear least squares and needs no search."""
        family = self.resolved_family
        is_least_squares = family.is_least_squares and not family.has_link_scale
        return self.is_linear and is_least_squares and not self.has_noise_model

    @property
    def components(self) -> dict[str, list[int]]:
        """The labels of the terms that a curve adds up, each with the indices of its functions.

        :meta private:
        """
        return {}

    def build_implied_values(self) -> ImpliedValues | None:
        """Return what it names beside its parameters, if anything."""
        return None

    def list_automatic_rules(self) -> set[str]:
        """Return the keys of ``RULE_VERSIONS`` that its settings leave in use.

        :meta private:
        """
        return set()

    def get_formula(self) -> tuple[str, bool] | None:
        """Return the formula that makes x and y, and whether to add an intercept; or None."""
        return None

    def select_dataset(self, index: int) -> Self:
        """Return the model with only the settings of data set `index` of a stack."""
        return self

    def select_datasets(self, datasets: np.ndarray, dataset_count: int) -> Self:
        """Return the model with only the settings of these `datasets`, of `dataset_count`."""
        return self

    def allows_padding(self, data: Observations) -> bool:
        """Return whether rows of weight 0 can be added to `data` without changing its fit."""
        return True

    @property
    def level_name(self) -> str | None:
        """For the model of a global fit, the name of `by`; otherwise None."""
        return None

    @property
    def shared_names(self) -> tuple[str, ...]:
        """The parameters that the levels of a global fit have in common."""
        return ()

    def list_held_fixed(self, data: Observations) -> list[str]:
        """Name what is learned from all the rows, and not learned again in each split."""
        return list(data.x.data_dependent_factors)


@singledispatch
def share_parameters(model: Model, by: str, shared: tuple[str, ...]) -> Model:
    """Return the model of a global fit, in which the levels of `by` have `shared` in common.

    A type of model that allows it registers its own.
    """
    level = by if by.isidentifier() else f"`{by}`"
    raise TypeError(
        f"A global fit, with `by`, takes a `Curve`; got a `{type(model).__name__}`. For a "
        f"linear model, put the levels in a formula: `Linear('y ~ 0 + C({level}) + x')` shares "
        f"the slope, and `Linear('y ~ C({level}):x')` the intercept. To share nothing, use "
        f"`fit_many(model, ..., by={by!r})`."
    )


class StudentizedResiduals(NamedTuple):
    """Each row's held-out residual over its standard error; NaN where there is none."""

    t: Float[np.ndarray, "datasets n"]
    df: Float[np.ndarray, " datasets"]
    cooks_distance: Float[np.ndarray, "datasets n"]


class NuisanceInterval(NamedTuple):
    """The analytic error and interval of a nuisance parameter."""

    stderr: Float[np.ndarray, " datasets"]
    limits: Float[np.ndarray, "datasets 2"]
    method: str


class Estimate(FittedData):
    """A model fitted to a stack of data sets. Subclass `LinearizedEstimate` or `LatentEstimate`."""

    model: Model
    tabulates_nuisance: ClassVar[bool] = False
    """Whether a summary has a row for each nuisance parameter."""

    @property
    def has_noise_at_any_point(self) -> bool:
        """Whether the predictors of a new point determine its noise."""
        return self.data.equal_noise and self.data.errors.has_exact_x

    @property
    def models_groups(self) -> bool:
        """Whether the model states how the rows of a group depend on one another."""
        return False

    @property
    def has_inexact_curve(self) -> bool:
        """Whether the predictor may be smooth in x only to the tolerance of a solver."""
        return False

    @property
    def supports_float32(self) -> bool:
        """Whether its refits can run mostly in single precision."""
        return False

    @property
    def rank(self) -> np.ndarray:
        """How many independent parameters each fit has."""
        return np.array([len(self.names)])

    @property
    def absorbed_rank(self) -> np.ndarray | int:
        """How many independent fixed effects each fit has beside its parameters."""
        return 0

    @property
    def simulation_source(self) -> "Estimate":
        """This fit, with any dependence that its residuals show and that only groups can state."""
        return self

    @property
    def fitted_model(self) -> Model:
        """The model, with any user's function bound to the values that the fit read."""
        return self.model

    @cached_property
    def implied_values(self) -> ImpliedValues | None:
        return self.fitted_model.build_implied_values()

    @property
    def title(self) -> str:
        """A description of the model and the data, for summaries."""
        data = self.data
        rows = f"{data.n_used.max():,} rows"
        if data.groups is not None:
            crossed = "" if data.second_groups is None else f" by {data.second_groups.max() + 1:,}"
            rows += f" in {data.n_units.max():,}{crossed} groups"
        if data.stacked:
            qualifier = "" if data.used.all() else "up to "
            rows = f"{len(data.y):,} data sets of {qualifier}{rows}"
        is_default = self.family.is_least_squares and not self.family.has_link_scale
        family = "" if is_default else f"{self.family!r} "
        return f"{type(self.model).__name__} {family}fit to {rows}{data.errors.title_suffix}"

    # From a state to what users see.

    @property
    @abstractmethod
    def param_quantity(self) -> AffineQuantity:
        """The parameters, as a function of a state."""

    @abstractmethod
    def make_predictor_quantity(self, x: Float[np.ndarray, "datasets d m"]) -> Quantity:
        """Return the predictor at the points `x`, as a function of a state."""

    def make_component_quantity(self, name: str, x: Float[np.ndarray, "datasets d m"]) -> Quantity:
        """Return the term `name` of `Model.components` at the points `x`."""
        raise NotImplementedError

    def predict_components(
        self, x: object, predict_component: Callable[[str, NewRows], Prediction]
    ) -> dict[str, Prediction]:
        """Apply `predict_component` to the name of each of `Model.components`, at `x`."""
        if not self.model.components:
            raise TypeError(
                f"`components` needs a `Curve`, or the fit of a `GP` itself; got a result for "
                f"{type(self.model).__name__}. Use `predict`."
            )
        x = collect_table(x)
        return {
            name: self.predict_points(x, partial(predict_component, name))
            for name in self.model.components
        }

    @abstractmethod
    def compute_coordinates(self, params: Float[np.ndarray, "datasets p"]) -> np.ndarray:
        """Invert `param_quantity`, for a bootstrap's `truth`. Raise if that is out of bounds."""

    def convert_states(
        self, states: np.ndarray, source: "Estimate", dataset: int, out: np.ndarray
    ) -> None:
        """Convert the `states` of `source`, a fit to resamples of `dataset`, into `out`."""
        out[:] = states

    # Analytic inference.

    @property
    @abstractmethod
    def state_errors(self) -> StateErrors:
        """The joint errors of the parameters and the nuisance parameters."""

    @abstractmethod
    def compute_param_covariance(self, kind: str | None) -> Float[np.ndarray, "datasets p p"]:
        """Return the covariance matrix of the parameters."""

    @abstractmethod
    def compute_profile_limits(
        self, tail: float, kind: str | None
    ) -> Float[np.ndarray, "datasets p 2"]:
        """Return profile-likelihood intervals that leave probability `tail` on each side."""

    @abstractmethod
    def compute_nuisance_intervals(
        self, tail: float, kind: str | None = None
    ) -> dict[str, NuisanceInterval]:
        """Return the intervals of those nuisance parameters that have analytic ones.

        Only the ``"classical"`` `kind` of covariance takes the noise to be Gaussian and even.
        """

    @abstractmethod
    def predict_rows(self, rows: NewRows, kind: str | None) -> Prediction:
        """Return the prediction at `rows`, with analytic bands from this `kind` of covariance."""

    def compute_curve_covariance(
        self, x: Float[np.ndarray, "datasets d m"], kind: str | None
    ) -> Float[np.ndarray, "datasets m m"]:
        """Return the covariance of the predictor at the points `x`."""
        gradients = self.make_predictor_quantity(x).compute_gradients(self.state[..., None])[:, 0]
        errors = self.state_errors
        return errors.compute_covariance(errors.convert_gradients(gradients), kind)

    def compute_absorbed_errors(
        self, row_gradients: Float[np.ndarray, "datasets k n"], kind: str | None
    ) -> AbsorbedErrors:
        """Return the errors of weighted sums of the rows' absorbed effects, at fixed slopes."""
        raise NotImplementedError(f"{self.model!r} has no absorbed effects.")

    @abstractmethod
    def studentize_residuals(self) -> StudentizedResiduals:
        """Return residuals that follow Student's t under the model."""

    @property
    def is_expensive(self) -> bool:
        """Whether each evaluation of the model runs a solver, as that of an ODE does."""
        return False

    def read_points(self, x: object) -> Predictors:
        """Check new points against the fit's predictors."""
        return read_new_points(x, self.data.x, self.dataset_count, self.data.stacked)

    def read_new_rows(
        self,
        x: object,
        read_group_terms: Callable[[object, Predictors], np.ndarray | None] | None = None,
        **arguments: Any,
    ) -> NewRows:
        """Check the points `x` of a prediction, and find the columns that `arguments` name."""
        # A lazy query may order its rows differently each time, so it runs once.
        x = collect_table(x)
        if self.data.axes is not None:
            x = self.data.axes.flatten_argument(x)
            arguments = self.data.axes.flatten_argument(arguments)
        points = self.read_points(x)
        group_terms = None if read_group_terms is None else read_group_terms(x, points)
        return NewRows(points, group_terms=group_terms, **arguments).resolve_columns(x)

    def predict_points(
        self, x: object, predict_rows: Callable[[NewRows], Prediction], **arguments: Any
    ) -> Prediction:
        """Apply `predict_rows` at `x`. A table with a stack's `by` picks a data set in each row."""
        x = collect_table(x)
        long_rows = self.data.long_rows
        levels = None if long_rows is None else long_rows.source.levels
        if long_rows is None or levels is None or not levels.is_in_table(x):
            return predict_rows(self.read_new_rows(x, **arguments))
        x = repeat_scalars(x, (*self.data.x.input_names, levels.name))
        codes = levels.encode_table(x)
        rows = self.read_new_rows(x, **arguments)
        part = predict_own_levels(rows, codes, long_rows.levels, predict_rows)
        return join_predictions([part], (1, len(codes)), False)

    @abstractmethod
    def extract_dataset(self, index: int) -> "Estimate":
        """Return data set `index` of a stack as a single fit, without refitting it."""

    # For the verbs that refit or sample.

    def get_incompatibility(self, perturbation: Perturbation) -> str | None:
        """Return why a scheme that makes this `perturbation` is invalid, as a predicate."""
        return self.data.errors.get_incompatibility(
            perturbation is Perturbation.WEIGHTS, perturbation is Perturbation.FAMILY_DRAWS
        )

    def check_nuisance_truth(self, state: np.ndarray) -> None:
        """Raise `ValueError` unless data can be simulated from the nuisance values of `state`."""
        for name, (lower, upper) in self.nuisance_bounds.items():
            values = state[:, self.layout.get_index(name)]
            is_outside = (values < lower) | (values > upper) | np.isinf(values)
            if is_outside.any() or np.isnan(values).all():
                limits = "" if np.isinf(lower) else f" from {lower:g} to {upper:g}"
                limits = " of 0 or more" if lower == 0 else limits
                raise ValueError(f"`truth` needs a finite {name!r}{limits}; got {values}.")

    @abstractmethod
    def make_simulation_plan(self, truth: np.ndarray | None) -> Plan:
        """Plan resamples that are drawn from the fitted model, or from the state `truth`."""

    @abstractmethod
    def make_refit(self, plan: Plan, settings: RefitSettings, origin: np.ndarray) -> Refit:
        """Return the refits of the resamples that `plan` draws about the state `origin`.

        That is a `LeastSquaresRefit`; an `IterativeRefit`, for a curve or a family; or a `GPRefit`.
        """

    @abstractmethod
    def fit_folds(
        self, assignment: Assignment, batch_size: int | None, progress: bool | None
    ) -> FoldFits:
        """Fit every split, by the cheapest route that equals fitting it from scratch."""

    def check_predicts_held_out(self) -> None:
        """Raise `ValueError` if no split could predict any row that it holds out."""

    def list_held_fixed(self) -> tuple[str, ...]:
        """Name what splits take from this fit, beyond `Model.list_held_fixed`."""
        return ()

    def fit_leave_one_out(self, assignment: Assignment, progress: bool | None) -> FoldFits:
        """Fit the splits of an `assignment` that omits each unit in turn."""
        return self.fit_folds(assignment, None, progress)

    def check_has_posterior(self) -> None:
        """Raise `ValueError` if no priors or group effects could give this fit a posterior."""
        self.data.check_one_way(
            "A posterior", "Fit with one of them as `groups`, and the other as `C(column)`."
        )

    @abstractmethod
    def make_bayesian_model(self) -> BayesianModel:
        """Return the likelihood and default prior of the posterior."""


class LatentEstimate(Estimate):
    """An estimate whose curve is a random function, which its likelihood integrates out.

    Its state holds the parameters themselves, and its only bootstrap is parametric.
    """

    @abstractmethod
    def simulate_responses(self, keys: np.ndarray) -> Float[np.ndarray, "count n"]:
        """Draw a new curve and new noise for each of `keys`, from a single fit."""

    @abstractmethod
    def iterate_simulated_fits(
        self, dataset: int, key: np.ndarray, count: int
    ) -> Iterator[Estimate]:
        """Yield stacks of fits to `count` data sets in all, simulated from one `dataset`."""

    @abstractmethod
    def compute_state_curves(
        self, x: np.ndarray, states: Float[np.ndarray, "datasets size draws"]
    ) -> tuple[Float[np.ndarray, "datasets draws m"], Float[np.ndarray, "datasets draws m m"]]:
        """Return the curve's posterior mean and covariance at `x`, under each of `states`."""

    @abstractmethod
    def predict_mixture(
        self, rows: NewRows, results: RefitResults, key: np.ndarray, counts_failures: bool
    ) -> Prediction:
        """Return the mixture of the curve's posteriors under each of the refits' `results`."""
