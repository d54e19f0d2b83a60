"""The error message of a curve whose fit failed."""

import numpy as np

from jaxreg.data.columns import format_truncated_list
from jaxreg.families import Family
from jaxreg.status import Status


def explain_curve_failure(
    family: Family,
    status: int,
    names: np.ndarray,
    params: np.ndarray,
    divergence: np.ndarray,
    is_dependent: np.ndarray,
) -> str:
    """Return the message for a search that ended with `status` at these `params`."""
    param_text = ", ".join(f"{name}={value:.6g}" for name, value in zip(names, params, strict=True))
    if status == Status.NOT_FINITE:
        is_bounded = np.isfinite(family.mean_bounds).any()
        alternative = f", or is no possible mean for {family!r}," if is_bounded else ""
        return (
            f"`f` or its slope is not finite{alternative} at {param_text}. "
            "Change `start` or `bounds`."
        )
    if status == Status.RAN_AWAY:
        hint = " With counts, the usual cause is separation." if family.is_discrete else ""
        return (
            f"{format_truncated_list(names[np.isinf(divergence)], 20)} ran away: the fit goes "
            f"on improving toward infinity ({param_text}). Try another `start`, `bounds`, "
            f"or a simpler curve.{hint}"
        )
    if status == Status.RANK_DEFICIENT:
        is_undetermined = is_dependent if is_dependent.any() else np.isnan(divergence)
        undetermined = [repr(str(name)) for name in names[is_undetermined]]
        verb = "is" if len(undetermined) == 1 else "are"
        return (
            f"{format_truncated_list(undetermined, 20)} {verb} not identifiable at "
            f"{param_text}: other values fit equally well. Hold one with `fixed`, "
            "simplify the curve, or try another `start`."
        )
    return (
        f"The fit stopped at {param_text} and did not converge. Try another `start` or `restarts`."
    )
