"""Bounds on the default sandwich covariance, where one row nearly determines a parameter.

Such a row's variance would rest on its one residual: with about 1 degree of freedom, and an
interval many times too wide. A floor at the pooled variance removes the underestimates that
the t quantile would have to allow for, so 3 degrees of freedom suffice.
"""

import numpy as np
from jaxtyping import Float

from jaxreg.estimates.linearization import Linearization
from jaxreg.solvers.sandwich import FULL_LEVERAGE

HIGH_LEVERAGE = 0.5
# The bounds take effect over this range, so that intervals are continuous in the data.
_LEVERAGE_RANGE = (HIGH_LEVERAGE, 0.6)
_DF_RANGE = (1, 3)


def compute_pooling_weights(leverage: np.ndarray) -> np.ndarray:
    """Return 0 where a row's residual measures its noise, rising to 1 at a high `leverage`."""
    return np.interp(leverage, _LEVERAGE_RANGE, (0, 1))


def bound_residuals(linearization: Linearization) -> Float[np.ndarray, "datasets n"]:
    """Return the absolute residuals. One of high leverage is at least its pooled expectation."""
    leverage = linearization.leverage
    relative_floor = np.sqrt(compute_pooling_weights(leverage) * (1 - leverage))
    floor = relative_floor * linearization.residual_sd[:, None]
    return np.fmax(np.abs(linearization.residuals), floor)


def compute_min_df(linearization: Linearization) -> Float[np.ndarray, "datasets 1"]:
    """Return the minimum degrees of freedom of a variance from `bound_residuals`."""
    leverage = linearization.leverage
    max_leverage = leverage.max(axis=-1, keepdims=True, where=leverage < FULL_LEVERAGE, initial=0)
    return np.interp(max_leverage, _LEVERAGE_RANGE, _DF_RANGE)
