"""The protocol of analytic errors and intervals, with the two forms that intervals take."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Float

from jaxreg.data.settings import check_choice
from jaxreg.numerics.distributions import compute_normal_quantile, compute_t_quantile
from jaxreg.predictions.bands import make_symmetric_limits

AUTOMATIC = "auto"
RESTRICTED = "reml"
GROUPED_KINDS = ("cluster", "cr2", "cr3")
_ROW_KINDS = ("classical", "hc0", "hc1", "hc2", "hc3", "hac")
COVARIANCE_KINDS = (AUTOMATIC, *_ROW_KINDS, *GROUPED_KINDS, "sparsity", RESTRICTED)
# A light ridge can leave a small fraction of a degree of freedom, whose t quantile is enormous.
MIN_DF = 0.5


def check_covariance_kind(kind: object) -> str:
    """Return the name of a kind of covariance in lower case, or raise if there is no such kind."""
    name = kind.lower() if isinstance(kind, str) else kind
    return check_choice("covariance", name, COVARIANCE_KINDS)


def get_plain_kind(groups: np.ndarray | None) -> str:
    """Return the textbook kind of covariance, which depends on no diagnosis or leverage."""
    return "classical" if groups is None else "cluster"


class Uncertainty(ABC):
    """Analytic errors of the parameters. Arrays are stacks, and are NaN where a fit failed."""

    bounds: Float[np.ndarray, "datasets p 2"]
    """The lower and upper bound of each parameter."""
    has_standard_errors: np.ndarray | np.bool_ = np.True_

    @abstractmethod
    def resolve_kind(self, kind: str | None) -> str:
        """Check the name of a kind of covariance, or return the default one for None."""

    @abstractmethod
    def compute_stderr(self, kind: str | None) -> Float[np.ndarray, "datasets p"]:
        """Return the parameters' standard errors."""

    @abstractmethod
    def compute_wald_limits(
        self, tail: float, kind: str | None
    ) -> Float[np.ndarray, "datasets p 2"]:
        """Return intervals, within `bounds`, that leave probability `tail` on each side."""

    @abstractmethod
    def compute_param_df(self, kind: str | None) -> Float[np.ndarray, "datasets p"]:
        """Return the errors' degrees of freedom: infinite if the noise is known.

        An axis along which they do not vary may have length 1.
        """

    def list_kinds(self, kind: str | None) -> np.ndarray:
        """Return the name of the kind that each data set uses, which is never ``"auto"``."""
        return np.array([self.resolve_kind(kind)])

    def is_classical(self, kind: str | None) -> bool:
        """Return whether every data set uses the classical covariance."""
        return bool((self.list_kinds(kind) == "classical").all())

    def describe_evidence(self) -> list[str]:
        """Name what made ``"auto"`` choose its kind for a single fit."""
        return []

    def describe_errors(self, kind: str | None, is_stacked: bool) -> str:
        """Name the kinds of error, with the evidence for them or with their shares of a stack."""
        names, counts = np.unique(self.list_kinds(kind), return_counts=True)
        if len(names) > 1:
            shares = (f"{name} ({count:,})" for name, count in zip(names, counts, strict=True))
            return f"{' or '.join(shares)} errors"
        is_chosen = self.resolve_kind(kind) == AUTOMATIC and not is_stacked
        evidence = self.describe_evidence() if is_chosen else []
        return f"{names[0]} errors" + (f" ({'; '.join(evidence)})" if evidence else "")

    @property
    def noise_error(self) -> str | None:
        """The error message if the noise cannot be estimated from this fit, and otherwise None."""
        return None

    def check_noise_estimable(self) -> None:
        """Raise `ValueError` if the noise cannot be estimated from this fit."""
        if (message := self.noise_error) is not None:
            raise ValueError(message)


@dataclass(eq=False)
class StudentUncertainty(Uncertainty):
    """Intervals that are multiples of the standard error, by Student's t."""

    params: Float[np.ndarray, "datasets p"]
    bounds: Float[np.ndarray, "datasets p 2"]
    residual_df: Float[np.ndarray, " datasets"]
    has_groups: bool
    is_noise_known: bool
    has_standard_errors: np.ndarray | np.bool_ = field()
    default_kind: str

    @property
    @abstractmethod
    def automatic_kinds(self) -> np.ndarray:
        """The kind that ``"auto"`` chooses for each data set."""

    def resolve_kind(self, kind: str | None) -> str:
        kind = check_covariance_kind(self.default_kind if kind is None else kind)
        if kind in GROUPED_KINDS and not self.has_groups:
            raise ValueError(f"A {kind} covariance needs groups: pass `groups=` to the fit.")
        if kind == "hac" and self.has_groups:
            raise ValueError(
                "A hac covariance takes all rows as one series, but the fit has `groups`. Use "
                '"cr2", which allows for any correlation within a group.'
            )
        return kind

    def list_kinds(self, kind: str | None) -> np.ndarray:
        is_automatic = self.resolve_kind(kind) == AUTOMATIC
        return self.automatic_kinds if is_automatic else super().list_kinds(kind)

    def compute_wald_limits(self, tail: float, kind: str | None) -> np.ndarray:
        factor = compute_t_quantile(self.compute_param_df(kind), 1 - tail)
        limits = make_symmetric_limits(self.params, factor * self.compute_stderr(kind))
        return np.clip(limits, self.bounds[..., :1], self.bounds[..., 1:])

    @property
    def noise_error(self) -> str | None:
        if not np.any(self.has_standard_errors):
            return (
                "There are too few rows to measure this quantile's error. It needs 3 more than the "
                "parameters, and enough to expect one on each side."
            )
        if not self.is_noise_known and not (self.residual_df >= MIN_DF).any():
            return (
                "The fit has as many parameters as rows, so nothing is left to estimate the "
                "noise from. Pass `sigma`, use a smaller model, or set a larger `ridge`."
            )
        return None


class LogWaldUncertainty(Uncertainty):
    """Intervals that are symmetric in the logarithm of any value that must be positive."""

    default_kind = "classical"

    def __init__(
        self,
        states: Float[np.ndarray, "datasets p+1"],
        state_bounds: Float[np.ndarray, "p+1 2"],
        mean_count: int = 0,
    ) -> None:
        """Describe `states` that hold the parameters themselves, and then the noise sd.

        The last `mean_count` parameters are a mean's, whose intervals are plainly symmetric.
        """
        self.mean_count = mean_count
        self.is_logarithmic = state_bounds[:, 0] >= 0
        self.is_logarithmic[-1 - mean_count : -1] = False
        self.states = states
        self.state_bounds = state_bounds
        self.bounds = state_bounds[None, :-1]

    @abstractmethod
    def compute_state_stderr(self) -> Float[np.ndarray, "datasets p+1"]:
        """Return the standard error of each entry of a state."""

    def resolve_kind(self, kind: str | None) -> str:
        kind = self.default_kind if kind is None else kind
        if kind not in (AUTOMATIC, RESTRICTED, "classical"):
            raise ValueError(
                f'A `GP` has only the "classical" and "reml" covariances; got {kind!r}. Use '
                "`bootstrap` for intervals that follow the likelihood's shape."
            )
        return "classical" if kind == "classical" else RESTRICTED

    def compute_param_df(self, kind: str | None) -> np.ndarray:
        return np.full((1, 1), np.inf)

    def compute_stderr(self, kind: str | None) -> np.ndarray:
        return self.compute_state_stderr()[:, :-1]

    def compute_wald_limits(self, tail: float, kind: str | None) -> np.ndarray:
        self.resolve_kind(kind)
        return compute_log_wald_limits(
            self.states[:, :-1],
            self.compute_stderr(kind),
            self.state_bounds[:-1],
            tail,
            self.is_logarithmic[:-1],
            self.compute_param_df(kind),
        )

    def compute_state_limits(self, tail: float) -> Float[np.ndarray, "datasets p+1 2"]:
        """Return the interval of each entry of a state."""
        return compute_log_wald_limits(
            self.states, self.compute_state_stderr(), self.state_bounds, tail, self.is_logarithmic
        )


def compute_log_wald_limits(
    values: np.ndarray,
    stderr: np.ndarray,
    bounds: Float[np.ndarray, "k 2"],
    tail: float,
    is_logarithmic: np.ndarray | bool = True,
    df: np.ndarray | None = None,
) -> np.ndarray:
    """Return limits within `bounds`, which stand in where `stderr` is NaN."""
    factor = compute_normal_quantile(1 - tail) if df is None else compute_t_quantile(df, 1 - tail)
    half_width = factor * stderr
    with np.errstate(all="ignore"):
        logarithmic = np.exp(make_symmetric_limits(np.log(values), half_width / values))
    symmetric = make_symmetric_limits(values, half_width)
    limits = np.where(np.expand_dims(is_logarithmic, -1), logarithmic, symmetric)
    limits = np.where(np.isnan(limits), bounds, np.clip(limits, bounds[:, :1], bounds[:, 1:]))
    return np.where(np.isfinite(values)[..., None], limits, np.nan)
