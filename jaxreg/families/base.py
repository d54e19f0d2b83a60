"""The `Family` and `LikelihoodFamily` protocols.

A model gives each row a *predictor*, which the family's link maps to the mean for one trial or one
unit of exposure. Methods that take `DeviceRows` see one data set on the device, and those that take
NumPy arrays see stacks on the host.
"""

import copy
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from jaxreg.data.observations import Observations
from jaxreg.error_structures.independent import IndependentErrors
from jaxreg.families.links import LINKS, Link
from jaxreg.families.perturbation import Perturbation
from jaxreg.notes import Note

if TYPE_CHECKING:
    from numpyro.distributions import Distribution

type HostValues = np.ndarray | float

BOUNDARY_TOLERANCE = 1e-5
"""A predictor this near `Family.max_predictor` is on the boundary."""


class DeviceRows(NamedTuple):
    """One data set at given parameters."""

    y: Float[Array, " n"]
    """Counts are divided by their trials or exposure."""
    predictor: Float[Array, " n"]
    sqrt_weights: Float[Array, " n"]
    """The square roots of the weights; or, for counts, of the trials or exposure."""
    scale: Float[Array, ""]
    """The noise sd of a row of weight 1. For a quantile, the kernel bandwidth."""
    nuisance: Float[Array, " k"] | None = None
    """The values of the family's `nuisance_names`."""


class ResponseParams(NamedTuple):
    """The parameters of the responses' distributions, as arrays that broadcast together."""

    mean: np.ndarray
    """For one trial or one unit of exposure."""
    sizes: HostValues = 1.0
    """The trials or exposure."""
    weights: HostValues = 1.0
    noise_sd: HostValues = 1.0
    """That of a row of weight 1."""
    nuisance: tuple[np.ndarray, ...] = ()
    """An array for each of the family's `nuisance_names`."""

    def add_axis(self, axis: int) -> "ResponseParams":
        """Insert an axis of length 1 at the negative index `axis` of every array."""

        def expand(values: HostValues) -> np.ndarray:
            return np.expand_dims(np.atleast_2d(values), axis)

        *arrays, nuisance = self
        mean, sizes, weights, noise_sd = map(expand, arrays)
        return ResponseParams(mean, sizes, weights, noise_sd, tuple(map(expand, nuisance)))


class LossTerms(NamedTuple):
    """Each row's loss, minus half its derivative in the predictor, and half its curvature."""

    loss: Array
    score: Array
    weight: Array
    """Any non-negative approximation serves, since it only scales the solver's steps."""


class WorkingProblem(NamedTuple):
    """The weighted least-squares problem that approximates a fit near its optimum."""

    sqrt_weights: Array
    residuals: Array
    sd: Array
    """The sd of `residuals` according to the family."""
    relative_curvature: Array | None = None
    """Each row's curvature of the loss over `mean_curvature`, if that varies."""
    mean_curvature: Array | float = 1.0
    """Relative to that of least squares."""


@dataclass(frozen=True)
class Family(ABC):
    """An immutable description of the response's distribution, or of the loss that a fit minimises.

    To add one, subclass ``GLMFamily``, ``DistributionFamily`` or ``RobustFamily``.
    """

    has_noise_sd: ClassVar[bool] = False
    """Whether there is a `noise_sd`, to be estimated or given as `sigma`."""
    nuisance_names: ClassVar[tuple[str, ...]] = ()
    """Its other estimated parameters, such as a dispersion. All are non-negative."""
    nuisance_affects_fit: ClassVar[bool] = False
    """Whether the optimal coefficients depend on those, so that a solver must alternate."""
    size_name: ClassVar[str | None] = None
    """For counts, the argument of `fit` that gives each row's sample size."""
    states_variance: ClassVar[bool] = False
    """Whether standard errors take the variance from the family, and not from the residuals."""
    is_least_squares: ClassVar[bool] = False
    """Whether the loss is the sum of squared residuals."""
    is_differentiable: ClassVar[bool] = True
    """Whether the loss has a continuous derivative."""
    has_smooth_scale: ClassVar[bool] = True
    """Whether the estimate of `noise_sd` is a smooth function of the residuals, unlike a median."""
    is_discrete: ClassVar[bool] = False
    perturbations: ClassVar[frozenset[Perturbation]] = frozenset({Perturbation.WEIGHTS})
    """The kinds of bootstrap scheme that it accepts. Reweighting suits any family."""
    score_name: ClassVar[str] = "mae"
    """The default held-out score."""
    constant_names: ClassVar[tuple[str, ...]] = ()
    """Attributes that device methods read. They are passed as data, so changes compile nothing."""
    posterior_alternative: ClassVar[str] = ""
    """For a loss that is no likelihood, the start of the advice in the error of `posterior`."""
    overdispersion_remedy: ClassVar[str] = ""
    """For counts, the advice of `compare` where they scatter more than the family allows."""

    @property
    def link_function(self) -> Link:
        """The link, once `resolve_link` has set any default."""
        return LINKS["identity"]

    @property
    def has_link_scale(self) -> bool:
        """Whether a response is anything other than the predictor plus noise."""
        return not self.link_function.is_identity

    @property
    def quantile_level(self) -> float | None:
        """The fraction of the responses below the curve, if the curve is a quantile."""
        return None

    @property
    def mean_bounds(self) -> tuple[float, float]:
        """The range of the mean for one trial or one unit of exposure."""
        return -math.inf, math.inf

    @property
    def max_predictor(self) -> float:
        """The predictor's upper bound, if the link does not keep the mean within `mean_bounds`."""
        return math.inf

    @property
    def wild_multipliers(self) -> tuple[float, float, float] | None:
        """Two multipliers of absolute residuals and the second's probability, to replace signs."""
        return None

    def resolve_link(self, is_linear: bool) -> Self:
        """Return the family with its default link for a linear model or for a curve."""
        return self

    def is_nested_in(self, other: "Family") -> bool:
        """Return whether `other` is this family, or becomes it at some values of its nuisance."""
        return self == other

    def split_constants(self) -> tuple[Self, np.ndarray | None]:
        """Return one family for all values of `constant_names`, and these values as a stack."""
        if not self.constant_names:
            return self, None
        return type(self)(), _get_constants(self)

    def bind_constants(self, values: np.ndarray | Array | None) -> Self:
        """Invert `split_constants`, on the device."""
        if values is None:
            return self
        bound = copy.copy(self)
        vars(bound).update(zip(self.constant_names, values, strict=True))
        return bound

    def check_data(self, data: Observations) -> None:
        """Raise `ValueError` for data, or arguments of the fit, that the family cannot use."""
        if data.size_name not in (None, self.size_name):
            expected = "Binomial" if data.size_name == "trials" else "Poisson"
            raise ValueError(
                f"`{data.size_name}` is for a model with `family=jaxreg.families.{expected}()`; "
                f"got {self!r}."
            )
        if not self.is_least_squares and not isinstance(data.errors, IndependentErrors):
            raise ValueError(f"`cov` and `sigma_x` describe Gaussian errors, not {self!r}.")
        if not self.has_noise_sd and data.unit_sigma is not None:
            raise ValueError(f"{self!r} has no noise sd for `sigma` to give. Leave it out.")

    def has_standard_errors(self, row_counts: np.ndarray, df: np.ndarray) -> np.ndarray | np.bool_:
        """Flag the fits whose `row_counts` and residual `df` suffice for standard errors."""
        return np.True_

    def has_single_trials(self, sizes: np.ndarray) -> bool:
        """Return whether every response is 0 or 1, so that its mean fixes its variance."""
        return False

    def get_notes(self, row_counts: np.ndarray, noise_sd: np.ndarray) -> list[Note]:
        """Return the notes for a summary of fits with these `row_counts` and `noise_sd`."""
        return []

    # On the host.

    def compute_mean(self, predictor: np.ndarray) -> np.ndarray:
        """Return the mean for one trial or one unit of exposure."""
        return self.link_function.compute_mean(predictor)

    def estimate_predictor(self, y: np.ndarray, sizes: HostValues) -> np.ndarray:
        """Return a finite predictor for each response, from which a linear model starts."""
        return y

    def estimate_residual_scale(self, y: np.ndarray, sqrt_weights: np.ndarray) -> np.ndarray:
        """Return the order of magnitude of each data set's working residuals, for tolerances."""
        return np.ones(1)

    def compute_score_losses(self, y: np.ndarray, params: ResponseParams) -> np.ndarray:
        """Return each row's term of the score that `score_name` names."""
        return np.abs(y - params.mean)

    def compute_normal_scores(self, y: np.ndarray, params: ResponseParams) -> np.ndarray:
        """Return residuals that are standard normal if the family is right."""
        raise ValueError(
            f"{self!r} assumes nothing of its residuals' distribution, so there is nothing "
            "to check. Use `loo`, or `plots.residuals`."
        )

    # On the device.

    @abstractmethod
    def compute_loss_terms(self, rows: DeviceRows) -> LossTerms:
        """Return each row's loss, with its derivatives in the predictor."""

    @abstractmethod
    def linearize_loss(self, rows: DeviceRows, counts: Array, param_count: int) -> WorkingProblem:
        """Approximate the loss at an optimum, where each row is repeated `counts` times."""

    def find_extreme_responses(self, y: Array) -> tuple[Bool[Array, " n"], Bool[Array, " n"]]:
        """Flag the rows whose loss is least at a predictor of -inf, and those at +inf."""
        return jnp.zeros(y.shape, bool), jnp.zeros(y.shape, bool)

    def update_nuisance(self, rows: DeviceRows, counts: Array, df: Array) -> Float[Array, " k"]:
        """Return a better estimate than `rows.nuisance`, given `df` residual degrees of freedom."""
        raise NotImplementedError(f"{self!r} lists `nuisance_names` but cannot estimate them.")

    def compute_nuisance_scores(self, rows: DeviceRows, counts: Array) -> Float[Array, "k n"]:
        """If `nuisance_affects_fit`, return each row's log likelihood's gradient in those."""
        raise NotImplementedError(f"{self!r} has no likelihood of its `nuisance_names`.")

    def compute_nuisance_influence(self, rows: DeviceRows, counts: Array) -> Float[Array, "k n"]:
        """Return the first-order effect of each row on the estimates in `rows.nuisance`."""
        raise NotImplementedError(f"{self!r} lists `nuisance_names` but cannot estimate them.")


@dataclass(frozen=True)
class LikelihoodFamily(Family):
    """A family whose loss is a log likelihood, so that it has information criteria and a posterior.

    A row's log density is ``compute_saturated_log_prob - compute_loss_precision * loss / 2``.
    """

    @abstractmethod
    def compute_log_prob(self, y: np.ndarray, params: ResponseParams) -> np.ndarray:
        """Return the log density, or log probability, of each response."""

    @abstractmethod
    def to_numpyro(self, rows: DeviceRows) -> "Distribution":
        """Return the distribution of the responses, with counts not divided by their sizes."""

    @abstractmethod
    def compute_saturated_log_prob(self, rows: DeviceRows) -> Array:
        """Return each row's log density at a loss of 0, up to terms that depend on no parameter."""

    def compute_loss_precision(self, rows: DeviceRows) -> Array | float:
        """Return the factor that makes the loss minus twice a log likelihood ratio."""
        return 1.0


@lru_cache
def _get_constants(family: Family) -> np.ndarray:
    return np.array([[getattr(family, name) for name in family.constant_names]], float)


def check_family(family: object) -> Family:
    """Return a model's `family`, or raise `TypeError` if it is not a `Family`."""
    if not isinstance(family, Family):
        actual = f"the class {family.__name__}" if isinstance(family, type) else repr(family)
        raise TypeError(
            "`family` must be a family, such as `jaxreg.families.Poisson()`, `Binomial()` or "
            f"`Huber()`; got {actual}."
        )
    return family
