"""The `BayesianModel` protocol: a fit as a likelihood, a starting point and a default prior."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import copy
from functools import cached_property
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from jaxreg.data.predictors import Predictors
from jaxreg.engine.arrays import AnyArray
from jaxreg.estimates.draw_blocks import count_values
from jaxreg.estimates.fitted_data import FittedData
from jaxreg.estimates.layout import NOISE_SD
from jaxreg.numerics.stacks import (
    apply_weights,
    build_block_diagonal,
    compute_weighted_mean,
    divide,
    sum_by_group,
)
from jaxreg.predictions.new_rows import NewRows
from jaxreg.status import Status

DEFAULT_PRIOR_WIDTH = 2.5
"""A default prior's sd, in units of the sd of y."""
CURVE_PRIOR_WIDTH = 10
"""That of a curve's parameter, in units of the error that one row would leave."""
GROUP_SD = "group_sd"
GROUP_SCALE = "group_scale"
"""The role of each sd and correlation of a model with random slopes."""
INTERCEPT = "intercept"

type DrawTable = Float[np.ndarray, "datasets draws points"]


class DefaultPrior(NamedTuple):
    """Under it ``rows @ (v - anchor)`` is standard normal, where v has logs at `is_log`."""

    rows: Float[np.ndarray, "datasets k k"]
    anchor: Float[np.ndarray, "datasets k"]
    is_log: Bool[np.ndarray, " k"]


class Scales(NamedTuple):
    """The parameters that follow the state: scalars on the device, draws on the host."""

    noise_sd: Any
    group_sd: Any
    nuisance: Any = None
    """The family's or the noise model's, along the last axis."""
    group_scales: Any = None
    """With random slopes, the effects' sds and partial correlations, along the last axis."""
    latent: Any = None
    """The latent values that are sampled, and not integrated out."""


class Likelihood(Protocol):
    """A hashable log likelihood of one data set, up to a constant, marginal of latent values."""

    def __call__(self, data: Any, state: Array, scales: Scales) -> Array: ...


class ConditionalLikelihood(Protocol):
    """The hashable likelihood of one data set, where `effects` add to each row's predictor."""

    def compute_row_densities(
        self, data: Any, state: Array, scales: Scales, effects: Array
    ) -> Float[Array, " n"]:
        """Return each row's log density given the earlier rows of its group, up to a constant."""

    def compute_state_columns(self, data: Any, state: Array) -> Float[Array, "k n"]:
        """Return the predictor's derivatives in the state."""

    def linearize_rows(
        self, data: Any, state: Array, scales: Scales, effects: Array, columns: Array
    ) -> tuple[Float[Array, "m n"], Float[Array, "m n"]]:
        """Return `columns` whitened, and each row's term of the gradient in their coefficients."""


class Reparameterization(Protocol):
    """A hashable change of the sampler's coordinates, which leaves the posterior as it is."""

    @property
    def indices(self) -> tuple[int, ...]:
        """The entries of the state that are sampled as standard scores."""

    @property
    def has_density_zeros(self) -> bool:
        """Whether the other entries' density can vanish between modes, so the sampler must jump."""

    def __call__(self, data: Any, values: Array, noise_sd: Array) -> tuple[Array, Array]:
        """Replace the scores in `values` by the state's entries, and return the log Jacobian."""


class BayesianModel(ABC):
    """The *state* is what the likelihood takes. Arrays are stacks, and NaN where a fit failed."""

    is_linear: bool = False
    """Whether the parameters are combinations of the state, and not the state itself."""
    is_least_squares: bool = False
    """Whether the likelihood is that of `get_least_squares_columns`."""
    group_formula: str = "1"
    group_term_names: tuple[str, ...] = (INTERCEPT,)
    has_data_dependent_basis: bool = False
    has_constrained_state: bool = False
    """Whether the likelihood is 0 outside a region that `make_reparameterization` maps into."""
    has_extra_noise: bool = False
    has_noise_model: bool = False
    """Whether it estimates a model of the noise, and so has the methods that need one."""
    min_target_acceptance: float = 0.0
    """A floor on the acceptance rate to which NUTS adapts its step size."""
    likelihood: Likelihood
    likelihood_data: Any
    state: Float[np.ndarray, "datasets k"]
    information_root: Float[np.ndarray, "datasets k k"]
    """A square root of the information in the data about the state."""
    bounds: Float[np.ndarray, "k 2"]

    def __init__(self, estimate: FittedData) -> None:
        self.estimate = estimate
        self.data = estimate.data
        self.family = estimate.family
        self.group_count = 0 if self.data.groups is None else int(self.data.groups.max()) + 1
        self.noise_sd = np.broadcast_to(estimate.noise_sd, estimate.dataset_count)
        self.scale_names = estimate.nuisance_names
        """The names of the parameters that follow the fit's own."""
        if self.group_count:
            self.scale_names = (*self.scale_names, GROUP_SD)

    @abstractmethod
    def build_default_prior(self) -> DefaultPrior:
        """Return the default prior on the state."""

    @abstractmethod
    def compute_predictor(
        self, x: np.ndarray, states: Float[np.ndarray, "datasets m k"], noise_sd: np.ndarray
    ) -> tuple[AnyArray, DrawTable | None]:
        """Return the predictor at `x` in each of `states`, and any variance that remains in it."""

    @abstractmethod
    def observe_in_numpyro(
        self, state: Array, scales: Scales, make_site_name: Callable[[str], str]
    ) -> dict[str, Array]:
        """Add the latent and observed sites of one data set, and return the values to report."""

    @property
    def to_params(self) -> tuple[np.ndarray, np.ndarray]:
        """The parameters at a state of 0, and their derivatives in the state."""
        k = self.state.shape[-1]
        return np.zeros((1, k)), np.eye(k)[None]

    @property
    def is_usable(self) -> Bool[np.ndarray, " datasets"]:
        """Which fits succeeded, with noise that is known or can be estimated."""
        return ~self.estimate.failed & (self.noise_sd > 0)

    @property
    def may_be_gaussian(self) -> Bool[np.ndarray, " datasets"]:
        """Which posteriors are worth testing for fixed-length HMC. That test compiles a kernel."""
        return self.is_usable

    @property
    def status(self) -> np.ndarray:
        """The `Status` of each data set before it is sampled."""
        status = np.array(np.broadcast_to(self.estimate.status, len(self.state)), np.int8)
        status[(status == 0) & ~self.is_usable] = Status.NO_RESIDUALS
        return status

    @property
    def scale_roles(self) -> tuple[str, ...]:
        """What `split_scales` takes in place of `scale_names`."""
        return self.scale_names

    @property
    def latent_size(self) -> int:
        """The length of `Scales.latent`, whose entries are nearly independent standard normals."""
        return 0

    @property
    def row_weights(self) -> Float[np.ndarray, "datasets n"] | None:
        """The inverse variances of the responses about the curve at their measured x."""
        return self.data.weights

    @property
    def padding_dimension_count(self) -> int:
        """How many dimensions to append to the state, so that nearby sizes share their code."""
        return 0

    def get_sampled_likelihood(self) -> tuple[Likelihood, Any]:
        """Return the likelihood that the sampler takes, and its data."""
        return self.likelihood, self.likelihood_data

    def pad_likelihood_data(self) -> Any:
        """Return those data for a state that has the padding dimensions."""
        return self.get_sampled_likelihood()[1]

    def count_gradient_values(self) -> int:
        """Return about how many values a gradient of the likelihood computes with."""
        return count_values(self.pad_likelihood_data())

    @property
    def typical_noise_sd(self) -> Float[np.ndarray, " datasets"]:
        """The noise sd of a typical row, in the units of y."""
        return self.noise_sd

    @property
    def scale_bounds(self) -> Float[np.ndarray, "scales 2"]:
        """The range of each scale."""
        return np.tile([0, np.inf], (len(self.scale_names), 1))

    def find_invalid_scales(self, scales: np.ndarray) -> np.ndarray:
        """Flag the entries of `scales` that are jointly impossible, though within their bounds."""
        return np.zeros(scales.shape, bool)

    def approximate_scales(self) -> tuple[np.ndarray, Float[np.ndarray, "datasets scales scales"]]:
        """Return starting values of the scales, and a root of the information about them."""
        values, roots = np.empty((2, len(self.state), len(self.scale_names)))
        for index, name in enumerate(self.scale_names):
            values[:, index], roots[:, index] = self.estimate_scale(name)
        with np.errstate(invalid="ignore"):
            return values, np.eye(len(self.scale_names)) * roots[..., None]

    def approximate_likelihood(self) -> tuple[np.ndarray, Float[np.ndarray, "datasets size size"]]:
        """Return the fitted state and scales, and a square root of the information about them."""
        scales, scale_root = self.approximate_scales()
        point = np.column_stack([self.state, scales])
        return point, build_block_diagonal(self.information_root, scale_root, len(point))

    def without_group_effects(self) -> Self:
        """Return the model in which only a noise model relates the rows of a group."""
        model = copy(self)
        model.group_count = 0
        model.scale_names = self.estimate.nuisance_names
        return model

    def get_least_squares_columns(self) -> Float[np.ndarray, "datasets k+1 n"]:
        """Return the weighted derivatives of the predictor in the state, and then the residuals."""
        raise NotImplementedError(f"{type(self).__name__} is not linear least squares.")

    def make_conditional_likelihood(self) -> tuple[ConditionalLikelihood, Any, int]:
        """Return the likelihood given the groups' effects, its data, and their padded row count."""
        raise NotImplementedError(f"{type(self).__name__} has no group effects.")

    def observe_given_effects(
        self,
        state: Array,
        scales: Scales,
        make_site_name: Callable[[str], str],
        effects: Array | float,
    ) -> dict[str, Array]:
        """As `observe_in_numpyro`, where `effects` add to each row's predictor."""
        raise NotImplementedError(f"{type(self).__name__} has no group effects.")

    @cached_property
    def response_sd(self) -> Float[np.ndarray, " datasets"]:
        """How much y varies about `typical_response`, or by its noise."""
        data = self.data
        variance = compute_weighted_mean((data.y - self.typical_response) ** 2, data.weights)[:, 0]
        return np.sqrt(variance + np.nan_to_num(self.typical_noise_sd) ** 2)

    @cached_property
    def typical_response(self) -> Float[np.ndarray, "datasets 1"]:
        """The value of y about which the default prior is centered."""
        return compute_weighted_mean(self.data.y, self.data.weights)

    @property
    def predictor_sd(self) -> Float[np.ndarray, " datasets"]:
        """How much the predictor could plausibly vary: as y does, or by 1 on a link's scale."""
        return np.ones(len(self.data.y)) if self.family.has_link_scale else self.response_sd

    @property
    def has_exponential_mean(self) -> bool:
        """Whether the mean is the exponential of the predictor, with no upper bound."""
        family = self.family
        return not family.link_function.is_identity and family.mean_bounds[1] == np.inf

    def estimate_group_spread(self) -> Float[np.ndarray, " datasets"]:
        """Return `predictor_sd` or, on a link's scale, the groups' offsets' sd if greater."""
        if not self.family.has_link_scale:
            return self.predictor_sd
        data = self.data
        observed, fitted, sizes = (
            sum_by_group(apply_weights(values, data.weights), data.groups)
            for values in np.broadcast_arrays(data.y, self.estimate.fitted, data.row_sizes)
        )
        with np.errstate(divide="ignore", invalid="ignore"):
            offsets = self.family.estimate_predictor(observed, sizes)
            offsets = offsets - self.family.estimate_predictor(fitted, sizes)
            is_valid = np.isfinite(offsets)
            deviations = offsets - compute_weighted_mean(offsets, is_valid)
        sd = np.sqrt(compute_weighted_mean(deviations**2, is_valid)[:, 0])
        return np.fmax(sd, self.predictor_sd)

    def estimate_scale(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Return a starting value of the scale `name`, and the root of its information."""
        data = self.data
        if name == NOISE_SD:
            return self.noise_sd, divide(np.sqrt(2 * data.n_used), self.noise_sd)
        if self.family.has_link_scale:
            group_sd = self.predictor_sd / 2
        else:
            totals = sum_by_group(apply_weights(self.estimate.residuals, data.used), data.groups)
            means = divide(totals, data.unit_sizes)
            rms = np.sqrt(compute_weighted_mean(means**2, data.unit_sizes > 0)[:, 0])
            group_sd = np.hypot(rms, self.typical_noise_sd / 5)
        return group_sd, divide(np.sqrt(self.group_count), group_sd)

    def build_default_scale_prior(self) -> DefaultPrior:
        """Return the default prior on the scales, which is half-normal."""
        count = len(self.scale_names)
        widths = np.ones((len(self.data.y), count))
        for index, name in enumerate(self.scale_names):
            if name == NOISE_SD:
                widths[:, index] = self.response_sd
            elif name == GROUP_SD:
                widths[:, index] = self.estimate_group_spread()
            else:
                # A dispersion is a squared coefficient of variation, and so has no units.
                widths[:, index] = np.fmax(self.estimate.nuisance[name], 1)
        rows = divide(np.eye(count), DEFAULT_PRIOR_WIDTH * widths[..., None])
        return DefaultPrior(rows, np.zeros((len(rows), count)), np.zeros(count, bool))

    def make_reparameterization(
        self, is_unbounded: np.ndarray, prior_precision: np.ndarray, is_retry: bool
    ) -> tuple[Reparameterization, Any] | None:
        """Return a reparameterization of the state's unbounded entries and its data, or None."""
        return None

    def sample_prior_predictor(
        self, x: np.ndarray, states: np.ndarray, noise_sd: np.ndarray, rng: np.random.Generator
    ) -> DrawTable:
        """Return the predictor at `x` in each of `states`, with nothing learned from `y`."""
        return np.asarray(self.compute_predictor(x, states, noise_sd)[0])

    def add_extra_noise(self, noise_sd: np.ndarray, states: np.ndarray) -> np.ndarray:
        """Return each row's `noise_sd`, together with any noise that is part of `states`."""
        return noise_sd

    def apply_noise_model(
        self, stated_sd: np.ndarray, mean: DrawTable, scales: Scales, rows: NewRows, points: slice
    ) -> np.ndarray:
        """Return the noise sd at some `points` of `rows`, given that under the family alone."""
        raise NotImplementedError(f"{type(self).__name__} has no noise model.")

    def unwhiten_errors(self, states: np.ndarray, scales: Scales, normals: DrawTable) -> DrawTable:
        """Turn independent standard `normals` into errors of the fit's rows."""
        raise NotImplementedError(f"{type(self).__name__} has no noise model.")

    def condition_errors(
        self, states: np.ndarray, scales: Scales, errors: DrawTable
    ) -> tuple[DrawTable, DrawTable]:
        """Return each row's entry of `errors` less its mean given all the others, and its sd."""
        raise NotImplementedError(f"{type(self).__name__} has no noise model.")

    def draw_group_effects(
        self, states: np.ndarray, scales: Scales, rng: np.random.Generator
    ) -> Float[np.ndarray, "datasets draws groups q"]:
        """Draw each group's effects from their distribution given each draw."""
        raise NotImplementedError(f"{type(self).__name__} has no group effects.")

    def compute_group_root(self, scales: Scales) -> Float[np.ndarray, "datasets draws q q"]:
        """Return a square root of the covariance of a group's effects."""
        return scales.group_sd[..., None, None]

    @cached_property
    def group_columns(self) -> Float[np.ndarray, "datasets q n"]:
        """The values at the fit's rows of the terms that vary between groups."""
        return np.ones((1, 1, self.data.y.shape[1]))

    def read_group_terms(self, x: object, points: Predictors) -> np.ndarray | None:
        """Return those values at `points`, which were read from `x`. None if it lacks a column."""
        return np.ones((1, 1, points.values.shape[-1])) if self.group_count else None

    def compute_held_out_errors(
        self, states: np.ndarray, scales: Scales
    ) -> tuple[DrawTable, DrawTable] | None:
        """If a latent function is integrated out, return what `condition_errors` does for `y`."""
        return None

    def compute_integrated_log_densities(
        self, states: np.ndarray, scales: Scales
    ) -> DrawTable | None:
        """Return each row's log density if latent values must be integrated out, or else None."""
        return None


def format_group_sd_name(term: str) -> str:
    """Return the name of the sd, between groups, of the coefficient of `term`."""
    return f"{GROUP_SD}[{term}]"


def split_scales(names: tuple[str, ...], values: Any, known_noise_sd: Any) -> Scales:
    """Divide `values`, whose last axis has the ``scale_roles`` in `names`, in NumPy or JAX."""
    other_names = NOISE_SD, GROUP_SD, GROUP_SCALE
    indices = [index for index, name in enumerate(names) if name not in other_names]
    return Scales(
        noise_sd=values[..., names.index(NOISE_SD)] if NOISE_SD in names else known_noise_sd,
        group_sd=values[..., names.index(GROUP_SD)] if GROUP_SD in names else None,
        nuisance=values[..., indices[0] : indices[-1] + 1] if indices else None,
        group_scales=values[..., names.index(GROUP_SCALE) :] if GROUP_SCALE in names else None,
    )
