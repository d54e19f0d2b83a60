"""The types that define a case of the sweep."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from benchmarks.timing import AgreementCheck, Job


class Size(NamedTuple):
    n: int
    p: int
    count: int = 0
    """The number of resamples, data sets, splits, candidates, draws or points."""
    setting: int = 0
    """The number of small increments applied to a model setting, such as `ridge`."""


class Peer(NamedTuple):
    """Another implementation of a job. Of the peers with one label, the fastest is reported."""

    label: str
    job: Job
    time_scale: float | Callable[[Any, Any], float] = 1
    """Scales the time of a peer that runs part of the job. A callable takes both results."""


class Comparison(NamedTuple):
    """A jaxreg job, the peers to time it against, and the check of their results."""

    jaxreg_job: Job
    peers: Iterable[Peer]
    """A generator, if constructing the peers is slow."""
    check_agreement: AgreementCheck
    lower_bound: Peer | None = None
    """A part of the job that every implementation must run."""


@dataclass(frozen=True)
class Case:
    verb: str
    model: str
    build_comparison: Callable[[Size], Comparison]
    n: tuple[int, ...]
    """The usual value comes first, here and in `p` and `count`."""
    p: tuple[int, ...]
    count: tuple[int, ...] = (0,)
    complexity_exponents: Mapping[str, float] = field(default_factory=dict)
    """The exponent of the job's operation count along each axis, where that is not 1."""
    nearby_axes: tuple[str, ...] = ()
    """The fields of `Size` to increment through 20 consecutive values."""
    headline_sizes: tuple[Size, ...] = ()
    """Round sizes at which a user of the other libraries waits for the result."""

    @property
    def name(self) -> str:
        return f"{self.verb} {self.model}"

    @property
    def usual_size(self) -> Size:
        return Size(self.n[0], self.p[0], self.count[0])

    def get_sizes(self) -> list[tuple[str, Size]]:
        """Return the sizes, each with the one axis along which it differs from the usual one."""
        varied = [
            (axis, self.usual_size._replace(**{axis: value}))
            for axis in ("n", "p", "count")
            for value in getattr(self, axis)[1:]
        ]
        return [
            ("usual", self.usual_size),
            *varied,
            *(("headline", size) for size in self.headline_sizes),
        ]
