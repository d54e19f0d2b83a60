"""The checks that every parametric model makes before a fit."""

from jaxreg.data.observations import Observations
from jaxreg.data.settings import MAX_PARAMETERS, check_size
from jaxreg.estimates.layout import NOISE_SD
from jaxreg.families.base import Family


def check_design(
    data: Observations, names: tuple[str, ...], family: Family, is_regularized: bool
) -> None:
    """Raise `ValueError` unless `data` can determine parameters with these `names`."""
    p = len(names)
    n = int(data.n_used.max())
    if not 0 < p <= MAX_PARAMETERS:
        raise ValueError(f"A model needs from 1 to {MAX_PARAMETERS:,} parameters; got {p:,}.")
    all_names = (*names, NOISE_SD, *family.nuisance_names)
    if len(set(all_names)) < len(all_names):
        duplicate = next(name for name in names if all_names.count(name) > 1)
        raise ValueError(f"Two parameters would be named {duplicate!r}. Rename that column of `x`.")
    if n < p and not is_regularized:
        raise ValueError(
            f"There are fewer rows ({n}) than parameters ({p}), so the fit is not determined. "
            "Use a smaller model, or set `ridge`."
        )
    if data.groups is not None and data.n_units.max() < 2:
        raise ValueError("`groups` has only one group; cluster-robust errors need at least 2.")
    design_count = max(len(data.x.values), len(data.used))
    check_size(design_count * p * data.y.shape[1], "The design", "Fit fewer rows at a time.")
