"""The ways in which a bootstrap scheme can alter a data set."""

from enum import Enum, auto


class Perturbation(Enum):
    """A scheme has one of these, and a family lists those that leave its responses valid."""

    WEIGHTS = auto()
    """Rows or groups are reweighted, and no response changes."""
    POOLED_RESIDUALS = auto()
    """Each row gets the residual of a random row."""
    SCALED_RESIDUALS = auto()
    """Each row gets the standardised residual of a random row, times its own sd."""
    ROW_MULTIPLIERS = auto()
    """Each row's residual is multiplied by its own random number."""
    GROUP_MULTIPLIERS = auto()
    """The residuals of a group are multiplied by one random number."""
    MIXED_RESIDUALS = auto()
    """Row multipliers, but pooled residuals for rows of high leverage."""
    SERIAL_RESIDUALS = auto()
    """The noise is an autoregression, driven by multiples of the rows' own innovations."""
    FAMILY_DRAWS = auto()
    """Responses are drawn from the family's distribution."""


ADDITIVE_PERTURBATIONS = frozenset(Perturbation)
"""For symmetric noise that is added to the mean, and so leaves any response valid."""
