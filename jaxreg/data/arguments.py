"""The arguments of a fit, and their conversion to `Observations`."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxreg.data.alignment import AxisRoles, find_indexes, get_axis_roles
from jaxreg.data.columns import (
    Column,
    Table,
    collect_table,
    convert_to_float64,
    copy_data,
    get_names_by_text,
    get_series_name,
    is_data_array,
    is_table,
)
from jaxreg.data.error_bars import (
    compute_whiteners,
    normalize_weights,
    read_covariance,
    read_error_bars,
    resolve_column,
    split_sigma_x,
)
from jaxreg.data.groupings import Grouping, remove_nested_grouping, split_groups
from jaxreg.data.observations import Observations, SourceRows
from jaxreg.data.predictors import (
    MISSING_ROWS_REMEDY,
    Predictors,
    check_no_missing,
    copy_stack,
    find_columns,
    format_locations,
    read_predictors,
)
from jaxreg.data.settings import check_choice
from jaxreg.engine.host_blocks import BLOCK_VALUES, run_host_blocks
from jaxreg.error_structures.base import ErrorStructure
from jaxreg.error_structures.errors_in_x import ErrorsInX
from jaxreg.error_structures.independent import IndependentErrors
from jaxreg.error_structures.known_covariance import KnownCovariance
from jaxreg.numerics.stacks import make_slices

# Squares and their sums must stay within the range of float64.
_MAX_MAGNITUDE = 1e70

type _LabeledColumn = tuple[Column, str]
"""Values, with their label in error messages."""


class Arguments(NamedTuple):
    """The options of `fit` other than the model, x, y and table; of `fit_many` if `stacked`."""

    sigma: Column = None
    weights: Column = None
    cov: Column = None
    sigma_x: Column = None
    groups: Column = None
    trials: Column = None
    exposure: Column = None
    missing: str = "raise"
    stacked: bool = False
    covariance: str = "auto"
    is_incomplete: Bool[np.ndarray, "datasets n_input"] | None = None
    """The rows with a missing value in `by`, or in a column that the `noise` model reads."""
    by: Column = None
    shared: Column = None
    second_groups: Column = None
    """The second column that `groups` named, once `split_groups` has separated them."""

    @property
    def size_name(self) -> str | None:
        """The name of the argument that gives each row's sample size, if one was passed."""
        if self.trials is not None:
            return "trials"
        return None if self.exposure is None else "exposure"

    def split_groups(self, table: Table) -> "Arguments":
        """Return the arguments with a list of column names in `groups` separated."""
        if self.second_groups is not None:
            return self
        groups, second_groups = split_groups(self.groups, table)
        return self._replace(groups=groups, second_groups=second_groups)

    def check_consistency(self) -> None:
        """Raise `ValueError` if the arguments are mutually inconsistent."""
        check_choice("missing", self.missing, ("raise", "drop"))
        supplied = {name for name, value in self._asdict().items() if value is not None}
        if len(supplied & {"sigma", "weights", "cov"}) > 1:
            raise ValueError(
                "Give `sigma` (known standard deviations), `weights` (relative inverse "
                "variances) or `cov` (a covariance matrix), not both or all."
            )
        if {"trials", "exposure"} <= supplied:
            raise ValueError("Give `trials` (binomial) or `exposure` (Poisson), not both.")
        if {"cov", "groups"} <= supplied:
            raise ValueError("`cov` already says how rows are correlated, so leave out `groups`.")
        if "sigma_x" in supplied and "sigma" not in supplied:
            raise ValueError(
                "`sigma_x` needs `sigma` as well: the fit depends on the ratio of the errors in x "
                "and y, which the data cannot tell."
            )

    def get_column_names(self, y: Column) -> tuple[str, ...]:
        """Return the column names, or Series names, of `y` and the per-row arguments."""
        groupings = self.groups, self.second_groups
        values = y, self.sigma, self.weights, *groupings, self.trials, self.exposure, self.by
        names = (value if isinstance(value, str) else get_series_name(value) for value in values)
        return tuple(name for name in names if name is not None)


class _RowColumns(NamedTuple):
    """The arguments, other than `x` and `y`, that have a value for each row."""

    error_bars: _LabeledColumn
    """`sigma`, `weights` or the roots of the diagonal of `cov`. Its values may be None."""
    sigma_x: list[_LabeledColumn]
    sizes: list[_LabeledColumn]
    """`trials` or `exposure`, if either was passed."""
    groupings: list[_LabeledColumn]

    @classmethod
    def from_arguments(
        cls, arguments: Arguments, x: Predictors, table: Table, cov: np.ndarray | None
    ) -> "_RowColumns":
        """Look up in `table` each argument that is a column name."""

        def resolve_argument(name: str) -> _LabeledColumn:
            return resolve_column(getattr(arguments, name), table, name)

        error_bars = resolve_argument("sigma" if arguments.weights is None else "weights")
        if cov is not None:
            error_bars = np.sqrt(np.diagonal(cov, 0, 1, 2)), "The diagonal of `cov`"
        groupings = arguments.groups, arguments.second_groups
        sigma_x = arguments.sigma_x
        return cls(
            error_bars,
            [] if sigma_x is None else split_sigma_x(sigma_x, x, table, arguments.stacked),
            [] if arguments.size_name is None else [resolve_argument(arguments.size_name)],
            [resolve_column(value, table, "groups") for value in groupings if value is not None],
        )

    def read_numbers(self, shape: tuple[int, ...], arguments: Arguments) -> dict[str, np.ndarray]:
        """Return each numeric column by its label, checked against the `shape` of `y`."""
        stacked = arguments.stacked
        numbers = {}
        if (values := self.error_bars[0]) is not None:
            label = self.error_bars[1]
            allow_zero = arguments.weights is not None
            numbers[label] = read_error_bars(values, label, shape, stacked, allow_zero)
        for values, label in self.sigma_x:
            numbers[label] = _read_row_values(values, label, shape, stacked)
        for values, label in self.sizes:
            numbers[label] = _read_row_values(values, label, shape, stacked)
            if (is_zero := numbers[label] == 0).any():
                raise ValueError(
                    f"{label} must be above 0; got 0 at {format_locations(is_zero)}. Such a row "
                    'has no information: remove it, or set it to NaN and pass `missing="drop"`.'
                )
        return numbers


def read_observations(
    x: Table | Column, y: Column, table: Table, arguments: Arguments
) -> Observations:
    """Check and copy the data of a fit."""
    arguments.check_consistency()
    x = collect_table(x)
    table = collect_table(table)
    arguments = arguments.split_groups(table)
    stacked = arguments.stacked
    reserved = arguments.get_column_names(y)
    table_columns = (*(get_names_by_text(table) if is_table(table) else ()), *reserved)
    predictors = read_predictors(x, table, stacked)._replace(table_columns=table_columns)
    y_name = y if isinstance(y, str) else get_series_name(y) or "y"
    y, y_label = resolve_column(y, table, "y")
    responses = _read_responses(y, y_label, predictors, stacked)
    shape = responses.shape
    cov = None if arguments.cov is None else read_covariance(arguments.cov, shape, stacked)
    columns = _RowColumns.from_arguments(arguments, predictors, table, cov)

    # Only in a stack can a named column have more axes than `predictors.row_index` describes.
    by_row = (find_columns(x, table, stacked) if stacked else None) or {"`x`": x}
    labeled = (y, y_label), columns.error_bars, *columns.groupings, *columns.sigma_x, *columns.sizes
    by_row |= {label: values for values, label in labeled}
    axes = _assign_axis_roles(by_row, arguments, len(predictors.names))
    row_index, dataset_index = find_indexes(axes, predictors.row_index, stacked)
    predictors = predictors._replace(dataset_index=dataset_index)

    numbers = {y_label: responses} | columns.read_numbers(shape, arguments)
    groupings = [Grouping.from_column(*column, shape[1]) for column in columns.groupings]
    is_missing = _find_missing_rows(predictors, numbers, groupings, arguments)
    kept = ~is_missing[0] | stacked
    all_groupings = remove_nested_grouping(groupings, ~is_missing.all(axis=0))
    kept_groupings = [grouping.select_rows(kept) for grouping in all_groupings]
    source = SourceRows(len(kept), None, all_groupings[0].codes if groupings else None)
    n_dropped = is_missing.sum(axis=-1) + np.zeros(len(responses), int)

    error_bars = numbers.get(columns.error_bars[1], np.ones((1, 1)))
    equal_noise = error_bars.shape[1] == 1
    if not kept.all():
        predictors = predictors.select_rows(kept)
        responses = responses[:, kept]
        is_missing = is_missing[:, kept]
        error_bars = error_bars if equal_noise else error_bars[:, kept]
    if is_missing.any():
        # Infinities become NaN, which passes through arithmetic without a warning.
        for values in (predictors.values, responses):
            values[np.isinf(values)] = np.nan

    def select_numbers(selected: list[_LabeledColumn]) -> list[np.ndarray]:
        return [np.nan_to_num(numbers[label][:, kept], nan=1) for _, label in selected]

    has_weights = arguments.weights is not None
    has_sigma = arguments.sigma is not None or cov is not None
    weights, unit = normalize_weights(error_bars if has_weights else error_bars**-2, is_missing)
    errors: ErrorStructure = IndependentErrors(weights)
    if cov is not None:
        errors = KnownCovariance(weights, compute_whiteners(cov, kept, ~is_missing))
    elif any(map(np.any, x_sd := select_numbers(columns.sigma_x))):
        errors = ErrorsInX(weights, np.stack(np.broadcast_arrays(*x_sd), axis=1))
    return Observations(
        x=predictors,
        y=responses,
        y_name=y_name,
        errors=errors,
        unit_sigma=unit**-0.5 if has_sigma else None,
        unit_weight=unit if has_weights else None,
        equal_noise=equal_noise,
        groups=kept_groupings[0].codes if groupings else None,
        group_labels=kept_groupings[0].labels if groupings else None,
        second_groups=kept_groupings[1].codes if len(kept_groupings) > 1 else None,
        kept=kept,
        source=source.select_rows(kept),
        n_dropped=n_dropped,
        stacked=stacked,
        row_index=row_index,
        # Other formulas and `strata` read it later, by when the user may have changed theirs.
        table=copy_data(table),
        reserved=reserved,
        sizes=next(iter(select_numbers(columns.sizes)), None),
        size_name=arguments.size_name,
        covariance=arguments.covariance,
    )


def _find_missing_rows(
    x: Predictors,
    numbers: dict[str, np.ndarray],
    groupings: list[Grouping],
    arguments: Arguments,
) -> Bool[np.ndarray, "datasets n_input"]:
    """Flag the rows that have a missing value, or raise unless `arguments.missing` is "drop"."""
    # One pass over x shows that most columns are finite and in range, so they are skipped below.
    magnitudes = _compute_max_magnitudes(x.values)
    is_valid = (magnitudes >= 1 / _MAX_MAGNITUDE) & (magnitudes <= _MAX_MAGNITUDE)
    columns = {x.format_label(j): x.values[:, j] for j in np.flatnonzero(~is_valid).tolist()}
    masks = [(label, _find_missing(values, label)) for label, values in (columns | numbers).items()]
    masks += [(grouping.name, grouping.codes[None] < 0) for grouping in groupings]
    if arguments.is_incomplete is not None:
        masks.append(("A column of the formula in `noise`", arguments.is_incomplete))
    is_missing = np.zeros((1, x.values.shape[-1]), bool)
    for label, mask in masks:
        if arguments.missing == "raise":
            check_no_missing(mask, label, MISSING_ROWS_REMEDY)
        if mask.any():
            is_missing = is_missing | mask
    if is_missing.all():
        raise ValueError("Every row has a missing value, so there is nothing to fit.")
    return is_missing


def _read_row_values(
    values: Column, label: str, shape: tuple[int, ...], stacked: bool
) -> Float[np.ndarray, "datasets n"]:
    """Return non-negative `values`, repeated for each row if they are one number."""
    array = read_error_bars(values, label, shape, stacked, allow_zero=True)
    return np.broadcast_to(array, (len(array), shape[1]))


def _read_responses(y: Column, label: str, x: Predictors, stacked: bool) -> np.ndarray:
    array = convert_to_float64(y, label)
    n_datasets, _, n = x.values.shape
    if stacked:
        if array.ndim != 2:
            raise ValueError(f"{label} must have shape (datasets, n); got {array.shape}.")
        if array.shape[1] != n or n_datasets not in (1, len(array)):
            raise ValueError(
                f"{label} holds {len(array)} data sets of {array.shape[1]} rows, but `x` was read "
                f"as {n_datasets} of {n}. To share an `x` of shape (n, d), pass `x[None]`."
            )
    elif array.shape not in ((n,), (n, 1)):
        hint = " For several data sets, use `fit_many`." if array.ndim > 1 else ""
        if array.ndim == 0:
            hint = " Only a string names a column."
        raise ValueError(
            f"{label} needs one value a row of `x`: expected shape {(n,)}, got {array.shape}.{hint}"
        )
    if array.size == 0:
        raise ValueError("`x` and `y` have no rows, so there is nothing to fit.")
    return copy_stack(array.reshape(-1, 1, n)).reshape(-1, n)


def _assign_axis_roles(
    by_row: dict[str, Column], arguments: Arguments, predictor_count: int
) -> dict[str, tuple[Column, AxisRoles]]:
    """Pair each argument with what its axes run over. Those in `by_row` are laid out as `y` is."""
    stacked = arguments.stacked
    axes = {label: (value, get_axis_roles(value, stacked)) for label, value in by_row.items()}
    cov = arguments.cov
    if is_data_array(cov) or not stacked:
        axes["`cov`"] = cov, ("data sets", "rows", "rows")[-getattr(cov, "ndim", 2) :]
    sigma_x = arguments.sigma_x
    if is_data_array(sigma_x) and predictor_count > 1:
        axes["`sigma_x`"] = sigma_x, ("data sets", "rows", "predictors")[-sigma_x.ndim :]
    return axes


def _compute_max_magnitudes(x: Float[np.ndarray, "datasets d n"]) -> Float[np.ndarray, " d"]:
    if len(x) > x.shape[2]:
        # NumPy is several times faster along the longer axis. A block is read from memory once.
        extremes = []
        blocks = [x[block] for block in make_slices(len(x), x[0].size, BLOCK_VALUES)]
        run_host_blocks(lambda block: extremes.extend([block.max(0), block.min(0)]), blocks)
        x = np.stack(extremes)
    return np.maximum(x.max(axis=(0, 2)), -x.min(axis=(0, 2)))


def _find_missing(values: np.ndarray, label: str) -> np.ndarray:
    """Return a mask of non-finite `values`. Raise if their squares would be out of range."""
    max_abs = max(-values.min(), values.max())
    is_missing = np.zeros((1, 1), bool)
    if not np.isfinite(max_abs):
        is_missing = ~np.isfinite(values)
        max_abs = np.abs(values[~is_missing]).max(initial=0)
    if max_abs > _MAX_MAGNITUDE or 0 < max_abs < 1 / _MAX_MAGNITUDE:
        raise ValueError(
            f"{label} reaches {max_abs:.3g}, outside the supported range of "
            f"{1 / _MAX_MAGNITUDE:g} to {_MAX_MAGNITUDE:g}. Change its units."
        )
    return is_missing
