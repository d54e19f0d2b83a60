"""What a task defines, and the implementations that run it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

type Data = tuple[np.ndarray, ...]


class Backend(NamedTuple):
    """The library that owns a worker process's device, and whether that device is the GPU."""

    library: str
    on_gpu: bool


JAX_GPU = Backend("jax", True)
TORCH_GPU = Backend("torch", True)
JAX_CPU = Backend("jax", False)


class Implementation(NamedTuple):
    """One way to run a task."""

    name: str
    backend: Backend
    library: str = "jaxreg"
    """The package that must be installed."""
    factory: str | None = None
    """A peer's ``module:function`` in `peers`. It maps the task and its data to a list of jobs."""
    count_fraction: float = 1
    """The fraction of the task's `count` that a peer runs. Peers are compared by rate."""


JAXREG_GPU = Implementation("jaxreg", JAX_GPU)
JAXREG_CPU = Implementation("jaxreg on the CPU", JAX_CPU)


class Answer(NamedTuple):
    """The values of a result that are compared, and the unit of their differences."""

    values: ArrayLike
    scale: ArrayLike
    """It broadcasts against `values`. It is usually their standard errors."""

    @classmethod
    def from_limits(cls, limits: np.ndarray) -> Self:
        """Return the answer of 95% intervals ``(..., 2)``, in units of their standard errors."""
        return cls(limits, np.diff(limits) / (2 * 1.96))


@dataclass(frozen=True)
class Task(ABC):
    """`count` units of work on data of `row_count` rows, from NumPy arrays to NumPy arrays."""

    name: str
    count: int
    row_count: int
    param_count: int = 2
    target_rate: float | None = None
    """The target on an H100, in `unit` a second."""
    is_small: bool = False
    """Whether jaxreg should keep the job on the CPU. It then has no peer."""

    description: ClassVar[str]
    """A format string, whose fields are those of the task."""
    unit: ClassVar[str]
    smoke_count: ClassVar[int] = 20
    smoke_row_count: ClassVar[int] = 40
    tolerance: ClassVar[float] = 1e-4
    """The maximum difference between answers, in units of `Answer.scale`."""
    agreement_quantile: ClassVar[float] = 1
    """The quantile of the differences that must be within the tolerance."""

    @abstractmethod
    def simulate_data(self) -> Data:
        """Return the arguments of `run_jaxreg`. They are the same in every process."""

    @abstractmethod
    def run_jaxreg(self, *data: np.ndarray) -> Any:
        """Run the timed job. A peer's job returns the same type."""

    @abstractmethod
    def summarize_result(self, result: Any) -> Answer:
        """Return what is compared of a job's `result`."""

    def get_peers(self) -> tuple[Implementation, ...]:
        """Return the other libraries' implementations of the same job on a GPU."""
        return ()

    def get_tolerance(self, implementation: Implementation) -> float:
        """Return how far the answer of `implementation` may be from that of `JAXREG_GPU`."""
        return self.tolerance

    def measure_work(self, result: Any) -> float:
        """Return how many of `unit` a job's `result` contains."""
        return self.count

    @property
    def title(self) -> str:
        return self.description.format_map(vars(self))

    @property
    def peers(self) -> tuple[Implementation, ...]:
        return () if self.is_small else self.get_peers()

    @property
    def implementations(self) -> tuple[Implementation, ...]:
        return JAXREG_GPU, JAXREG_CPU, *self.peers

    def scale_count(self, fraction: float) -> Self:
        """Return this task with `fraction` of its `count`, but no less than in a smoke test."""
        min_count = min(self.count, self.smoke_count)
        return replace(self, count=max(round(self.count * fraction), min_count))

    def shrink_for_smoke_test(self) -> Self:
        """Return this task at a size that a CPU runs in about the time that it takes to compile."""
        return replace(
            self.scale_count(0),
            row_count=min(self.row_count, self.smoke_row_count),
            param_count=min(self.param_count, 4),
        )
