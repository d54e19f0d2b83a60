"""The `cross_validate` verb."""

from typing import Any

from jaxreg.data.folds import Assignment
from jaxreg.data.settings import check_count
from jaxreg.engine.random import Seed, resolve_seed
from jaxreg.fitting.result import Fit, get_estimate
from jaxreg.splits import KFold
from jaxreg.validation.assign import assign_splits
from jaxreg.validation.context import FoldContext
from jaxreg.validation.leave_one_out import run_validation
from jaxreg.validation.result import Validation

_FIVE_FOLDS = KFold(5)


def cross_validate(
    fit: Fit,
    splits: Any = _FIVE_FOLDS,
    *,
    seed: Seed | None = None,
    batch_size: int | None = None,
    progress: bool | None = None,
) -> Validation:
    """Refit the model to the training rows of each split, and predict the rows held out.

    Parameters
    ----------
    splits
        A splitter from `jaxreg.splits`, a scikit-learn splitter, or a list of (train, test)
        pairs of row numbers or masks, which count the rows as they were given to the fit.
        A split that divides one of the fit's `groups` is refused. By default, ``KFold(5)``.
    seed
        Fixes the splits of jaxreg's random splitters, which give each data set of a stack
        its own. None draws a fresh one, which the result records.
    batch_size, progress
        As for `bootstrap`.

    Examples
    --------
    >>> import jaxreg
    >>> fit = jaxreg.fit(jaxreg.Linear(), "income", "food", data=jaxreg.datasets.engel())
    >>> cv = jaxreg.cross_validate(fit, jaxreg.splits.KFold(5, shuffle=False))
    >>> print(cv.params.shape, round(cv.scores()["r2"], 3))
    (5, 2) 0.75
    """
    batch_size = None if batch_size is None else check_count("batch_size", batch_size)
    seed, key = resolve_seed(seed)
    assignment, name = assign_splits(splits, get_estimate(fit).data, key)
    return validate_splits(fit, seed, name, assignment, batch_size, progress)


def validate_splits(
    fit: Fit,
    seed: Seed | None,
    name: str,
    assignment: Assignment,
    batch_size: int | None,
    progress: bool | None,
) -> Validation:
    """Fit the splits of `assignment`, which the splitter `name` made."""
    context = FoldContext(get_estimate(fit), assignment, False, batch_size, progress)
    return run_validation(fit, seed, f"Cross-validation by {name}", context)
