"""The part of an estimate that is stored in a file."""

__lazy_modules__ = ["pandas"]

from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Protocol

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from jaxreg.estimates.implied_values import ImpliedValues
from jaxreg.estimates.uncertainty import Uncertainty
from jaxreg.notes import Note
from jaxreg.numerics.stack_axes import StackAxes, Stacking
from jaxreg.numerics.stacks import to_public_array
from jaxreg.status import Status


class NeedsFitError(ValueError):
    """A loaded result was asked for something that only its fit can give."""

    def __init__(
        self,
        message: str = (
            "This needs the model and its data, which a saved result does not hold. Fit again, "
            "and use `jaxreg.load(path, fit=fit)`."
        ),
    ) -> None:
        super().__init__(message)


class Misfit(NamedTuple):
    """A way in which the data contradict the stated model. The names are keys in a file."""

    cause: str
    remedy: str
    error_ratios: Float[np.ndarray, " p"]
    """Each parameter's standard error with an allowance for it, over that without."""
    scale_name: str | None = None
    """The scale with which a posterior would allow for it, such as ``"group_sd[x]"``."""


class FixedEffect(NamedTuple):
    """The estimates of one absorbed term."""

    labels: "pd.Index"
    values: Float[np.ndarray, "datasets levels"]


class Responses(Protocol):
    """The members of `Observations` that are stored in a file."""

    @property
    def y(self) -> Float[np.ndarray, "datasets n"]: ...
    @property
    def y_name(self) -> str: ...
    @property
    def stacked(self) -> bool: ...
    @property
    def stacking(self) -> Stacking: ...
    @property
    def kept(self) -> Bool[np.ndarray, " given"]: ...
    @property
    def groups(self) -> Int[np.ndarray, " n"] | None: ...
    @property
    def group_labels(self) -> np.ndarray | None: ...
    @property
    def n_units(self) -> Int[np.ndarray, " datasets"]: ...


class EstimateRecord(ABC):
    """Estimates with their errors. Every array is a stack, with a first axis of data sets."""

    names: tuple[str, ...]
    params: Float[np.ndarray, "datasets p"]
    status: Int[np.ndarray, " datasets"]
    responses: Responses
    is_noise_known: bool
    """Whether error bars or the family give the variance, and not the residuals."""
    device: str | None = None
    """The name of what ran the fit, unless this was read from a file."""
    saved_summary: "pd.DataFrame | None" = None
    """The default summary, if this was read from a file."""

    @property
    @abstractmethod
    def uncertainty(self) -> Uncertainty:
        """The analytic errors."""

    @property
    @abstractmethod
    def nuisance(self) -> dict[str, Float[np.ndarray, " datasets"]]:
        """The nuisance parameters that were estimated."""

    @property
    @abstractmethod
    def nuisance_bounds(self) -> dict[str, Float[np.ndarray, " 2"]]:
        """The range of each nuisance parameter."""

    @property
    @abstractmethod
    def reported_noise_sd(self) -> Float[np.ndarray, " datasets"] | None:
        """The noise sd, estimated or known, if the family has one."""

    @property
    @abstractmethod
    def df(self) -> Float[np.ndarray, " datasets"]:
        """The residual degrees of freedom."""

    @property
    @abstractmethod
    def reduced_chi2(self) -> Float[np.ndarray, " datasets"]:
        """The squared ratio of the scatter to what the error bars, or the family, allow."""

    @property
    @abstractmethod
    def max_leverage(self) -> Float[np.ndarray, " datasets"]:
        """The largest leverage of any row."""

    @abstractmethod
    def get_notes(self, rests_on_known_noise: bool) -> list[Note]:
        """Return the notes of a summary, whose errors may rest on a known variance."""

    def find_misfits(self) -> list[Misfit]:
        """Return what the diagnosis of a single fit shows. A stack has none."""
        return []

    @property
    def fixed_effects(self) -> dict[str, FixedEffect]:
        """The absorbed effects, by their names in the formula."""
        return {}

    @property
    def implied_values(self) -> ImpliedValues | None:
        """What the model names beside its parameters, if anything."""
        return None

    @property
    def is_penalized(self) -> bool:
        """Whether a penalty shrinks the parameters, so that a test of one has no valid p-value."""
        return False

    @property
    def failed(self) -> Bool[np.ndarray, " datasets"]:
        """Which fits failed."""
        return self.status != Status.SUCCESS

    @property
    def dataset_count(self) -> int:
        """The number of data sets, which is 1 for a single fit."""
        return len(self.responses.y)

    def to_public(self, stack: np.ndarray | None) -> Any:
        """Return a read-only view of `stack`, without the first axis for a single fit."""
        if stack is None:
            return None
        stack = np.broadcast_to(stack, (self.dataset_count, *stack.shape[1:]))
        return to_public_array(stack, self.responses.stacking)

    def to_stack(self, values: Any) -> Any:
        """Invert `to_public`."""
        stacking = self.responses.stacking
        if values is not None and isinstance(stacking, StackAxes):
            return values.reshape(self.dataset_count, *values.shape[len(stacking.shape) :])
        return values if values is None or stacking else np.asarray(values)[None]
