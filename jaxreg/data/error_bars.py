"""Validation of the noise arguments: `sigma`, `weights`, `sigma_x` and `cov`."""

__lazy_modules__ = ["scipy.linalg"]

import numpy as np
from jaxtyping import Bool, Float
from scipy.linalg import get_lapack_funcs

from jaxreg.data.columns import (
    Column,
    Table,
    check_aligned,
    collect_table,
    convert_to_float64,
    format_argument_label,
    format_truncated_list,
    get_column,
    get_names_by_text,
    get_row_index,
    get_series_name,
    is_table,
)
from jaxreg.data.predictors import Predictors, format_locations
from jaxreg.data.settings import check_size
from jaxreg.numerics.stacks import compute_weighted_mean, get_dataset, make_slices


def read_error_bars(
    values: Column, label: str, shape: tuple[int, ...], stacked: bool, allow_zero: bool
) -> np.ndarray:
    """Return `values` as a 2-D array that broadcasts to `shape`, which is (datasets, rows)."""
    array = convert_to_float64(values, label)
    error_bars = np.atleast_2d(
        array[:, 0] if not stacked and array.shape == (shape[1], 1) else array
    )
    is_per_dataset = stacked and array.shape == (shape[0], 1)
    if not (array.ndim == 0 or is_per_dataset or error_bars.shape in (shape, (1, shape[1]))):
        stack_shapes = f", {(shape[0], 1)} or {shape}" if stacked else ""
        raise ValueError(
            f"{label} must be a scalar or have shape {shape[1:]}{stack_shapes}; got {array.shape}."
        )
    is_invalid = np.isfinite(error_bars) & (error_bars < 0 if allow_zero else error_bars <= 0)
    if is_invalid.any():
        location = f" at {format_locations(is_invalid)}" if array.ndim else ""
        requirement = "0 or above" if allow_zero else "above 0"
        raise ValueError(
            f"{label} must be {requirement}; got {error_bars[is_invalid][0]:g}{location}."
        )
    return np.where(np.isfinite(error_bars), error_bars, np.nan)


def resolve_column(value: Column, table: Table, argument: str) -> tuple[Column, str]:
    """Return `value`, or the column of `table` that it names, and its label for error messages."""
    if isinstance(value, str):
        return get_column(table, value, argument), format_argument_label(argument, value)
    return value, format_argument_label(argument, get_series_name(value))


def split_sigma_x(
    sigma_x: Table | Column, x: Predictors, table: Table, stacked: bool
) -> list[tuple[Column, str]]:
    """Split `sigma_x` into one pair of values and error label for each predictor in `x`."""
    predictor_count = len(x.names)
    sigma_x = collect_table(sigma_x)
    if x.formula is not None:
        raise ValueError("`sigma_x` is not supported with a formula. Pass the columns as `x`.")
    if is_table(sigma_x) and not (stacked and hasattr(sigma_x, "columns")):
        sigma_names = get_names_by_text(sigma_x)
        if set(sigma_names) <= set(x.names):
            columns = [
                get_column(sigma_x, sigma_names[name], "sigma_x") if name in sigma_names else 0
                for name in x.names
            ]
        elif hasattr(sigma_x, "columns") and not set(sigma_names) & set(x.names):
            columns = [get_column(sigma_x, name, "sigma_x") for name in sigma_names.values()]
        else:
            raise ValueError(
                f"`sigma_x` names {format_truncated_list(list(sigma_names))}, but the "
                f"predictors are {format_truncated_list(x.names)}."
            )
    elif predictor_count == 1 or isinstance(sigma_x, str):
        columns = [
            sigma_x[0] if np.shape(sigma_x) == (1,) and isinstance(sigma_x, list) else sigma_x
        ]
    elif isinstance(sigma_x, list | tuple) and any(isinstance(item, str) for item in sigma_x):
        columns = list(sigma_x)
    else:
        array = convert_to_float64(sigma_x, "`sigma_x`")
        columns = list(np.moveaxis(array, -1, 0)) if array.ndim else [array] * predictor_count
    if len(columns) != predictor_count:
        raise ValueError(
            f"`sigma_x` needs a value or a column for each of the {predictor_count} predictors; "
            f"got {len(columns)}. A dict may omit the predictors that have no errors."
        )
    if predictor_count == 1:
        return [resolve_column(columns[0], table, "sigma_x")]
    return [
        (resolve_column(column, table, "sigma_x")[0], f"`sigma_x` for {name!r}")
        for column, name in zip(columns, x.names, strict=True)
    ]


def read_covariance(cov: Table | Column, shape: tuple[int, ...], stacked: bool) -> np.ndarray:
    """Return `cov` with shape (1 or datasets, rows, rows), where `shape` is (datasets, rows)."""
    if (
        hasattr(cov, "columns")
        and (index := get_row_index(cov)) is not None
        and set(index) == set(cov.columns)
    ):
        check_aligned({"The rows of `cov`": index, "its columns": cov.columns})
    n = shape[1]
    check_size(4 * n * n, "`cov` and its factors", "Use `sigma` with `groups` instead.")
    matrices = convert_to_float64(cov, "`cov`")
    if matrices.shape != (n, n) and not (stacked and matrices.shape == (shape[0], n, n)):
        stack_shape = f" or {(shape[0], n, n)}" if stacked else ""
        raise ValueError(
            f"`cov` must have shape {(n, n)}{stack_shape}; got "
            f"{matrices.shape}. For independent errors, pass their sds as `sigma`."
        )
    matrices = matrices.reshape(-1, n, n)
    variances = np.diagonal(matrices, 0, 1, 2)
    if (is_invalid := variances <= 0).any():
        raise ValueError(
            f"The diagonal of `cov` must be above 0; got {variances[is_invalid][0]:g} at "
            f"{format_locations(is_invalid)}."
        )
    return matrices


def compute_whiteners(
    matrices: Float[np.ndarray, "datasets n_input n_input"],
    is_kept: Bool[np.ndarray, " n_input"],
    is_used: Bool[np.ndarray, "datasets n"],
) -> Float[np.ndarray, "datasets n n"]:
    """Return the inverse Cholesky factor of the correlation matrix of each of `matrices`.

    Rows outside `is_kept` are removed, and rows outside `is_used` are treated as uncorrelated.
    """
    dataset_count = max(len(matrices), len(is_used))
    n = is_used.shape[1]
    check_size(dataset_count * n * n, "The factors of `cov`", "Fit fewer data sets at a time.")
    matrices = matrices if is_kept.all() else matrices[:, is_kept][..., is_kept]
    whiteners = np.empty((dataset_count, n, n))
    dpotrf, dtrtri = get_lapack_funcs(("potrf", "trtri"), dtype=np.float64)
    for dataset_index, buffer in enumerate(whiteners):
        matrix, row_mask = get_dataset((matrices, is_used), dataset_index)
        scales = np.where(row_mask, np.diagonal(matrix), 1) ** -0.5
        np.multiply(matrix, scales, out=buffer)
        buffer *= scales[:, None]
        buffer[~row_mask] = 0
        buffer[:, ~row_mask] = 0
        np.fill_diagonal(buffer, 1)
        row_slices = make_slices(n, 1, 64)
        if not all(
            np.abs(buffer[rows, : rows.stop] - buffer[: rows.stop, rows].T).max() <= 1e-6
            for rows in row_slices
        ):
            raise ValueError("`cov` must be finite and symmetric.")
        # The transpose is in Fortran order, so LAPACK overwrites it without a copy.
        factor, info = dpotrf(buffer.T, lower=True, overwrite_a=True)
        if info or np.diagonal(factor).min() < 1e-7:
            raise ValueError(
                "`cov` is not positive definite: some combination of the errors would have zero "
                "or negative variance. If it was estimated, or omits independent "
                "noise, add that noise's variance to its diagonal."
            )
        dtrtri(factor, lower=True, overwrite_c=True)
    return whiteners.mT


def normalize_weights(
    precision: np.ndarray, is_missing: np.ndarray
) -> tuple[np.ndarray | None, np.ndarray]:
    """Return weights that average 1 (None if all are equal), and the divisor of `precision`."""
    if precision.shape[1] == 1 and not is_missing.any() and precision.all():
        return None, precision[:, 0]
    weights = np.where(is_missing, 0, precision)
    if not weights.any():
        raise ValueError("`weights` are all 0, so there is nothing to fit.")
    mean = compute_weighted_mean(weights, weights > 0)
    mean = np.where(mean > 0, mean, 1)
    return weights / mean, mean[:, 0]
