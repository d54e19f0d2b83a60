"""Splitters of data for `cross_validate` and `select`.

They divide a fit's *units*: its rows or, if it has `groups`, its entire groups, in the order
in which those first appear.
"""

import itertools
import math
from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass, replace

import numpy as np

from jaxreg.data.folds import Folds, TrainingRanges, TrainingTable
from jaxreg.data.settings import check_between, check_count, check_flag

__all__ = ["EveryNth", "Forward", "HoldOut", "KFold", "LeavePOut", "OutOfBag"]

MAX_SPLITS = 1_000_000
MAX_HELD_OUT = 100_000_000


class Splitter(ABC):
    """The base class of the splitters."""

    @property
    def is_random(self) -> bool:
        """Whether the splits depend on the seed."""
        return False

    @abstractmethod
    def make_folds(self, n: int, rng: np.random.Generator) -> Folds:
        """Split `n` units."""

    def _check_sizes(
        self, n: int, min_units: int = 0, n_splits: int = 1, held_out_count: float = 0
    ) -> None:
        """Raise if `n` is below `min_units`, or `n_splits` of `held_out_count` exceed a limit."""
        if n < min_units:
            raise ValueError(f"{self!r} needs at least {min_units} rows or groups; there are {n}.")
        if n_splits > MAX_SPLITS or n_splits * math.ceil(held_out_count) > MAX_HELD_OUT:
            count = f"{n_splits:,}" if n_splits < 1e18 else f"about 10^{math.log10(n_splits):.0f}"
            remedy = "Pass `samples=` to draw some" if isinstance(self, LeavePOut) else "Use fewer"
            raise ValueError(
                f"{self!r} makes {count} splits of {n:,} rows or groups. The limits are "
                f"{MAX_SPLITS:,} splits and {MAX_HELD_OUT:,} held-out predictions. {remedy}."
            )


def _draw_subsets(n: int, size: int, count: int, rng: np.random.Generator) -> Folds:
    held_out = np.array([rng.choice(n, size, replace=False) for _ in range(count)])
    return Folds.from_held_out(held_out, n)


@dataclass(frozen=True)
class HoldOut(Splitter):
    """Hold out a random `fraction`, rounded up, and do so `repeats` times."""

    fraction: float = 0.25
    repeats: int = 1

    def __post_init__(self) -> None:
        check_between("fraction", self.fraction, 0, 1)
        object.__setattr__(self, "repeats", check_count("repeats", self.repeats))

    @property
    def is_random(self) -> bool:
        return True

    def make_folds(self, n: int, rng: np.random.Generator) -> Folds:
        size = max(1, math.ceil(self.fraction * n - 1e-9))
        min_units = math.ceil(1 / (1 - self.fraction) - 1e-9)
        self._check_sizes(n, min_units, n_splits=self.repeats, held_out_count=size)
        return _draw_subsets(n, size, self.repeats, rng)


@dataclass(frozen=True)
class EveryNth(Splitter):
    """Train on units ``offset, offset + step, ...`` and hold out the rest.

    With `hold_out`, those units are the held-out ones instead.
    """

    step: int
    offset: int = 0
    _: KW_ONLY
    hold_out: bool = False

    def __post_init__(self) -> None:
        check_count("offset", self.offset, 0, check_count("step", self.step, 2) - 1)
        check_flag("hold_out", self.hold_out)

    def make_folds(self, n: int, rng: np.random.Generator) -> Folds:
        self._check_sizes(n, min_units=max(2, self.offset + 1))
        is_selected = np.arange(n) % self.step == self.offset
        return Folds.from_held_out(np.flatnonzero(is_selected == self.hold_out)[None], n)


@dataclass(frozen=True)
class KFold(Splitter):
    """Hold out each of `k` folds in turn, and do so `repeats` times with a new shuffle.

    Without `shuffle` the folds are consecutive, so on sorted data they test extrapolation.
    """

    k: int = 5
    shuffle: bool = True
    repeats: int = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "k", check_count("k", self.k, 2))
        object.__setattr__(self, "repeats", check_count("repeats", self.repeats))
        if not check_flag("shuffle", self.shuffle) and self.repeats > 1:
            raise ValueError(
                "`repeats` needs `shuffle=True`, or every repeat would be the same; got "
                f"repeats={self.repeats} with shuffle=False."
            )

    @property
    def is_random(self) -> bool:
        return self.shuffle

    def make_folds(self, n: int, rng: np.random.Generator) -> Folds:
        n_splits = self.k * self.repeats
        self._check_sizes(n, min_units=self.k, n_splits=n_splits, held_out_count=n // self.k)
        positions = np.tile(np.arange(n), (self.repeats, 1))
        if self.shuffle:
            rng.permuted(positions, axis=1, out=positions)
        fold_sizes = np.full(self.k, n // self.k)
        fold_sizes[: n % self.k] += 1
        sizes = np.tile(fold_sizes, self.repeats)
        return Folds(n_splits, n, np.repeat(np.arange(n_splits), sizes), positions.ravel())


@dataclass(frozen=True)
class LeavePOut(Splitter):
    """Hold out every set of `p` units; or, with `samples`, that many sets drawn at random."""

    p: int
    samples: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "p", check_count("p", self.p))
        if self.samples is not None:
            object.__setattr__(self, "samples", check_count("samples", self.samples))

    @property
    def is_random(self) -> bool:
        return self.samples is not None

    def make_folds(self, n: int, rng: np.random.Generator) -> Folds:
        self._check_sizes(n, min_units=self.p + 1)
        if self.samples is not None:
            self._check_sizes(n, n_splits=self.samples, held_out_count=self.p)
            return _draw_subsets(n, self.p, self.samples, rng)
        # The exact count can have so many digits that computing it would delay the error.
        log10_count = (
            math.lgamma(n + 1) - math.lgamma(self.p + 1) - math.lgamma(n - self.p + 1)
        ) / math.log(10)
        n_splits = math.comb(n, self.p) if log10_count < 100 else 10 ** round(log10_count)
        self._check_sizes(n, n_splits=n_splits, held_out_count=self.p)
        positions = itertools.chain.from_iterable(itertools.combinations(range(n), self.p))
        return Folds.from_held_out(np.fromiter(positions, int).reshape(-1, self.p), n)


@dataclass(frozen=True)
class OutOfBag(Splitter):
    """Train on each of `repeats` bootstrap resamples, and hold out the units that it omits.

    A resample has only about 63% of the distinct units, so these scores are pessimistic.
    """

    repeats: int = 200

    def __post_init__(self) -> None:
        object.__setattr__(self, "repeats", check_count("repeats", self.repeats))

    @property
    def is_random(self) -> bool:
        return True

    def make_folds(self, n: int, rng: np.random.Generator) -> Folds:
        self._check_sizes(n, min_units=2, n_splits=self.repeats, held_out_count=n / math.e)
        counts = np.empty((self.repeats, n), np.uint8)
        for row in counts:
            row[:] = np.bincount(rng.integers(n, size=n), minlength=n)
        splits, positions = np.nonzero(counts == 0)
        return Folds(self.repeats, n, splits, positions, TrainingTable(counts))


@dataclass(frozen=True)
class Forward(Splitter):
    """Predict each of the last `k` segments of a time series from the units before it.

    Parameters
    ----------
    size
        The length of a segment; by default ``n // (k + 1)``.
    gap
        How many units to skip between the training data and the segment.
    window
        The maximum number of training units; by default, all the earlier ones.
    """

    k: int = 5
    _: KW_ONLY
    size: int | None = None
    gap: int = 0
    window: int | None = None

    def __post_init__(self) -> None:
        for name, minimum in {"k": 1, "size": 1, "gap": 0, "window": 1}.items():
            if getattr(self, name) is not None:
                object.__setattr__(self, name, check_count(name, getattr(self, name), minimum))

    def make_folds(self, n: int, rng: np.random.Generator) -> Folds:
        size = self.size or max(1, n // (self.k + 1))
        min_units = self.k * size + self.gap + 1
        self._check_sizes(n, min_units, n_splits=self.k, held_out_count=size)
        held_out = np.arange(n - self.k * size, n).reshape(self.k, size)
        stops = held_out[:, 0] - self.gap
        training = TrainingRanges(stops - min(self.window or n, n), stops)
        return replace(Folds.from_held_out(held_out, n), training=training)
