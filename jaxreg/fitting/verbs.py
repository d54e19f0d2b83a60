"""Fitting a model to one data set, or to a stack of them."""

__lazy_modules__ = ["jaxreg.data.formulas"]

from dataclasses import replace
from typing import Any

from jaxreg.data.arguments import Arguments, read_observations
from jaxreg.data.columns import collect_table
from jaxreg.data.cubes import is_cube, read_cube
from jaxreg.data.formulas import read_formula
from jaxreg.data.levels import get_level_name, read_levels, read_shared_names
from jaxreg.data.long_tables import append_level_column
from jaxreg.data.observations import Observations
from jaxreg.data.predictors import check_no_missing
from jaxreg.engine.devices import track_devices
from jaxreg.estimates.estimate import Model, share_parameters
from jaxreg.estimates.uncertainty import AUTOMATIC, check_covariance_kind
from jaxreg.fitting.partitioned import fit_levels
from jaxreg.fitting.result import Fit, wrap_estimate


def fit(
    model: Model,
    x: Any = None,
    y: Any = None,
    *,
    data: Any = None,
    by: Any = None,
    shared: Any = None,
    sigma: Any = None,
    weights: Any = None,
    cov: Any = None,
    sigma_x: Any = None,
    groups: Any = None,
    trials: Any = None,
    exposure: Any = None,
    missing: str = "raise",
    covariance: str = "auto",
) -> Fit:
    """Fit a model. Later verbs take the data from the result.

    Parameters
    ----------
    model
        Such as ``Linear()`` or ``Polynomial(3)``.
    x
        Predictors: shape ``(n,)`` or ``(n, d)``, a data frame, or column names in `data`.
    y
        Responses, shape ``(n,)``. A formula takes the place of `x`, and of `y` if it names one.
    data
        A pandas or polars data frame, which may be lazy, or a dict of columns. Any string then
        names a column.
    by, shared
        For a global fit of a `Curve`: a level for each row, and the names of the parameters that
        all levels have in common. Each level has its own value of the others, such as
        ``vmax[treated]``.
    sigma
        Known standard deviations of the noise: one number, or one for each row. Standard
        errors then come from these, and not from the scatter about the fit.
    weights
        Relative inverse variances; only their ratios matter. They are not repeat counts.
    cov
        The known covariance matrix of the errors in `y`, shape ``(n, n)``.
    sigma_x
        Known standard deviations of the errors in `x`, along with `sigma`: one number, one for
        each predictor, or one for each entry of `x`. A dict names the predictors that have any.
    trials, exposure
        The size of each row's sample, for `Binomial` and for the families of event counts.
    groups
        A label for each row, where rows of one group may be correlated. Standard errors
        become cluster-robust, and refits take whole groups. The estimate does not change.
        A list of two columns of `data` clusters by both.
    missing
        ``"drop"`` leaves out every row with a NaN, infinite, NA or masked entry.
    covariance
        The kind of covariance behind standard errors, intervals and bands; see
        `Fit.covariance`. ``"auto"`` is classical unless the residuals contradict that, and is
        otherwise robust to what they show. ``"classical"`` gives the numbers of ``curve_fit``,
        R's ``lm`` and NIST.

    Examples
    --------
    >>> import jaxreg
    >>> engel = jaxreg.datasets.engel()
    >>> fit = jaxreg.fit(jaxreg.Linear(), "income", "food", data=engel)
    >>> print(fit.names, fit.params.round(3), fit.stderr.round(3))
    ('intercept', 'income') [147.475   0.485] [60.399  0.068]
    """
    arguments = Arguments(
        sigma,
        weights,
        cov,
        sigma_x,
        groups,
        trials,
        exposure,
        missing,
        False,
        check_covariance_kind(covariance),
        by=by,
        shared=shared,
    )
    check_model(model)
    if by is None and model.level_name is None:
        if shared is not None:
            raise ValueError("`shared` needs `by`, the column whose levels share those parameters.")
        return fit_observations(model, _read_data(model, x, y, data, arguments))
    return _fit_globally(model, x, y, data, arguments)


def fit_many(
    model: Model,
    x: Any = None,
    y: Any = None,
    *,
    data: Any = None,
    by: Any = None,
    sigma: Any = None,
    weights: Any = None,
    cov: Any = None,
    sigma_x: Any = None,
    groups: Any = None,
    trials: Any = None,
    exposure: Any = None,
    missing: str = "raise",
    covariance: str = "auto",
) -> Fit:
    """Fit a model to each of a stack of data sets. Every array gains a leading axis.

    `y` has shape ``(datasets, n)``. `x` is ``(n,)`` when shared, or else ``(datasets, n)``
    or ``(datasets, n, d)``, where a leading 1 also shares it. `sigma`, `weights`, `trials`,
    `exposure` and each predictor's `sigma_x` are one number, ``(n,)``, ``(datasets, 1)`` or
    ``(datasets, n)``. `cov` may have a leading axis too, but `groups` is ``(n,)``.

    A data set that cannot be fitted gets NaN parameters and a nonzero `status`. For data
    sets of unequal length, pad with NaN and pass ``missing="drop"``; or use `by`.

    With `by`, a column name or a label for each row, the arguments are those of `fit` for one long
    table, and each level is a data set, in the order of `Fit.levels`.

    `y` may have several leading axes, as an image with a spectrum in each pixel does. Results keep
    those axes, and masked or NaN values of such a `y` are always left out.

    Examples
    --------
    >>> import jaxreg
    >>> print(jaxreg.fit_many(jaxreg.Linear(), [0, 1, 2], [[1, 2, 3], [5, 3, 1]]).params)
    [[ 1.  1.]
     [ 5. -2.]]
    """
    arguments = Arguments(
        sigma,
        weights,
        cov,
        sigma_x,
        groups,
        trials,
        exposure,
        missing,
        True,
        check_covariance_kind(covariance),
        by=by,
    )
    check_model(model)
    if model.level_name is not None:
        raise TypeError("`model` is that of a global fit. Use `fit`, or pass its `curve`.")
    if by is not None:
        table = _read_data(model, x, y, data, arguments._replace(stacked=False))
        return fit_levels(model, table, fit_observations)
    if model.get_formula() is None and x is not None and is_cube(y, data):
        return fit_observations(model, read_cube(x, y, data, arguments))
    return fit_observations(model, _read_data(model, x, y, data, arguments))


def _fit_globally(model: Model, x: Any, y: Any, table: Any, arguments: Arguments) -> Fit:
    by = model.level_name if arguments.by is None else arguments.by
    name = get_level_name(by)
    shared = model.shared_names if arguments.shared is None else arguments.shared
    model = share_parameters(model, name, read_shared_names(shared))
    data = _read_data(model, x, y, table, arguments._replace(by=by))
    return fit_observations(model, append_level_column(replace(data, shared=model.shared_names)))


def _read_data(model: Model, x: Any, y: Any, table: Any, arguments: Arguments) -> Observations:
    x = collect_table(x)
    table = collect_table(table)
    data = _read_columns(model, x, y, table, arguments)
    is_incomplete = model.find_incomplete_rows(data)
    levels = None
    if arguments.by is not None:
        levels = read_levels(arguments.by, data.table, data.source.count, data.row_index)
        lacks_level = levels.codes[None] < 0
        if arguments.missing == "raise":
            check_no_missing(lacks_level, "`by`", 'Pass `missing="drop"` to leave those rows out.')
        is_incomplete = lacks_level if is_incomplete is None else is_incomplete | lacks_level
    if is_incomplete is not None and is_incomplete.any():
        data = _read_columns(model, x, y, table, arguments._replace(is_incomplete=is_incomplete))
    return data if levels is None else replace(data, levels=levels)


def _read_columns(model: Model, x: Any, y: Any, table: Any, arguments: Arguments) -> Observations:
    if (formula := model.get_formula()) is not None:
        return read_formula(*formula, x, y, table, arguments)
    if x is None or y is None:
        raise TypeError("A fit needs `x` and `y`, or a formula such as `Linear('y ~ x')`.")
    return read_observations(x, y, table, arguments)


def check_model(model: object) -> None:
    """Raise `TypeError` unless `model` is a `Model`."""
    if not isinstance(model, Model):
        actual = f"the class {model.__name__}" if isinstance(model, type) else type(model).__name__
        raise TypeError(f"`model` must be a model, such as `jaxreg.Linear()`; got {actual}.")


def fit_observations(model: Model, data: Observations) -> Fit:
    """Fit `model` to `data` that have been read and checked."""
    if data.levels is not None and model.level_name is None:
        model = share_parameters(model, data.levels.name, data.shared)
    model.resolved_family.check_data(data)
    if (
        model.has_noise_model
        or model.has_latent_curve
        or not model.resolved_family.is_differentiable
    ):
        data.check_one_way("A `GP`, a `Quantile` or `noise`", "Pass one column as `groups`.")
    with track_devices() as get_device_name:
        estimate = model.fit_observations(data)
    estimate.device = get_device_name()
    if data.covariance != AUTOMATIC:
        estimate.uncertainty.resolve_kind(data.covariance)
    return wrap_estimate(estimate)
