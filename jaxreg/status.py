"""The outcome of one fit in a batch."""

from enum import IntEnum

import numpy as np


class Status(IntEnum):
    """What became of a fit or refit. Anything but ``SUCCESS`` has NaN parameters."""

    SUCCESS = 0
    """The result can be used."""
    RANK_DEFICIENT = 1
    """The rows that were used do not determine every parameter: it is not identifiable."""
    NO_RESIDUALS = 2
    """The data set has no more rows than parameters, so there is nothing to resample."""
    NOT_FINITE = 3
    """The curve, or a function of the parameters, gave NaN or infinity."""
    NOT_CONVERGED = 4
    """The search stopped before it reached a minimum, or the chains failed their diagnostics."""
    RAN_AWAY = 5
    """The fit went on improving as some parameter went to infinity; or, in a refit, a bound
    removed a term, and left its other parameters undetermined."""


def describe_failures(status: np.ndarray) -> str:
    """Return a phrase such as ``"3 rank deficient"`` that counts each kind of failure."""
    codes, counts = np.unique(status[status != Status.SUCCESS], return_counts=True)
    return ", ".join(
        f"{count:,} {Status(code).name.lower().replace('_', ' ')}"
        for code, count in zip(codes, counts, strict=True)
    )
