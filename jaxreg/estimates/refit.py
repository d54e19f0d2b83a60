"""The `Refit` protocol: how a model refits the resamples that a `Plan` describes."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxreg.draws.quantities import Quantity
from jaxreg.engine.arrays import AnyArray
from jaxreg.engine.chunks import KernelCost
from jaxreg.engine.replicates import ReplicateBatch, ReplicateSampler
from jaxreg.notes import Note
from jaxreg.numerics.stacks import PyTree
from jaxreg.solvers.least_squares_refit import LeastSquaresRefitProblem

PRECISIONS = ("float64", "float32")


@dataclass(frozen=True, eq=False, kw_only=True)
class Plan:
    """What a scheme decided for one estimate. A model that simulates for itself needs no more."""

    covariance_kind: str = "classical"
    """The covariance estimator that suits the scheme, for studentized intervals."""
    block_length: Float[np.ndarray, " datasets"] | None = None
    notes: tuple[Note, ...] = ()


@dataclass(frozen=True, eq=False, kw_only=True)
class SamplerPlan(Plan):
    """A plan whose replicates are a weight, or a multiplier of the noise, for each unit."""

    sampler: ReplicateSampler
    problem: LeastSquaresRefitProblem
    reweights: bool

    @property
    def noise_scale(self) -> Float[np.ndarray, "datasets n"] | None:
        """The weighted noise that a multiplier of 1 adds to each row; None for row weights."""
        return None if self.reweights else self.problem.noise


@dataclass(frozen=True, eq=False)
class RefitSettings:
    """How many refits to run, from which random stream, and how."""

    n_resamples: int
    key: np.ndarray
    batch_size: int | None = None
    progress: bool | None = None
    precision: str = "float64"
    expects_studentizing: bool = False
    """Whether a studentized interval will follow, so that one pass may serve it and the refits."""


class RefitResults(NamedTuple):
    """Every refit's state. A failed refit has NaN, but one that diverged keeps its last state."""

    states: AnyArray
    """``(datasets, size, resamples)``."""
    status: Int[np.ndarray, "datasets resamples"]
    diverged_params: Float[np.ndarray, "datasets p resamples"] | None = None
    """If any refit diverged, the parameters, with ±inf for those that did."""


class Refit(ABC):
    """The refits of one estimate under one plan. Constructing it runs nothing."""

    is_iterative: ClassVar[bool] = False
    """Whether each refit is a search, which can fail and which ends only near its optimum."""
    preferred_method: ClassVar[str | None] = None
    """The interval method that "auto" stands for, if the model decides that."""

    def __init__(self, plan: Plan, settings: RefitSettings, origin: np.ndarray) -> None:
        self.plan = plan
        self.settings = settings
        self.origin: Float[np.ndarray, "datasets size"] = origin
        """The state that the resamples are drawn from: the fit's, or a stated truth."""

    def make_batch(
        self,
        sampler: ReplicateSampler,
        operand: PyTree,
        cost: KernelCost,
        extra_inputs: AnyArray | None = None,
    ) -> ReplicateBatch:
        """Return the engine's batch of what `sampler` draws, with `operand` on the device."""
        settings = self.settings
        counts = len(self.origin), settings.n_resamples
        return ReplicateBatch(
            sampler,
            operand,
            settings.key,
            counts,
            cost,
            settings.batch_size,
            extra_inputs=extra_inputs,
        )

    @abstractmethod
    def run_refits(
        self, is_usable: Bool[np.ndarray, " datasets"], uses_fallback: bool
    ) -> RefitResults:
        """Refit every resample. With `uses_fallback`, a slower solver redoes any doubtful one."""

    @property
    @abstractmethod
    def state_scale(self) -> Float[np.ndarray, "datasets size"]:
        """The typical change in each entry of a state, which sets finite-difference steps."""

    @abstractmethod
    def compute_origin_errors(
        self, quantity: Quantity, kind: str
    ) -> Float[np.ndarray, "datasets k"]:
        """Return the analytic standard errors of `quantity` in the full fit."""

    @abstractmethod
    def compute_refit_errors(self, quantity: Quantity, kind: str, states: AnyArray) -> AnyArray:
        """Return the analytic errors ``(datasets, k, resamples)`` of the refits with `states`."""

    def compute_nuisance_pivots(
        self, name: str, kind: str, states: AnyArray
    ) -> tuple[AnyArray, Float[np.ndarray, "datasets 1 1"]] | None:
        """Return t statistics of the nuisance parameter `name`, with the error that they multiply.

        None means that its draws are to be divided by `compute_refit_errors`.
        """
        return None

    @abstractmethod
    def compute_score_skewness(
        self, gradients: Float[np.ndarray, "datasets k size"]
    ) -> Float[np.ndarray, "datasets k"]:
        """Return the skewness, under the model, of the linear functions with these `gradients`."""
