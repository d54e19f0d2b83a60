"""Input containers, missing values, and the errors for invalid arguments."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxreg
from jaxreg import Linear, Polynomial
from tests.helpers import fit_least_squares, make_regression_data

X = np.array([1.0, 2, 4, 7, 8, 9])
Y = np.array([3.0, 1, 6, 5, 9, 12])
CONTAINER_CONVERTERS = {
    "list": lambda values: values.tolist(),
    "int": lambda values: values.astype(np.uint8),
    "float32": lambda values: values.astype(np.float32),
    "jax": jnp.asarray,
    "pandas": pd.Series,
    "nullable": lambda values: pd.Series(values, dtype="Int64"),
    "objects": lambda values: values.astype(object),
    "polars": pl.Series,
    "column": lambda values: values[:, None],
    "frame": lambda values: pd.DataFrame({"v": values}),
    "masked": np.ma.array,
}


@pytest.mark.parametrize("convert", CONTAINER_CONVERTERS.values(), ids=CONTAINER_CONVERTERS)
def test_any_container_matches_float64_result(convert):
    fit = jaxreg.fit(Linear(), convert(X), convert(Y), weights=convert(X))
    assert type(fit.params) is np.ndarray and fit.params.dtype == np.float64
    assert_allclose(fit.params, fit_least_squares(X, Y, X), rtol=1e-13)


@pytest.mark.parametrize("table_type", [pd.DataFrame, pl.DataFrame, dict])
def test_columns_are_named_and_matched_by_name(table_type):
    x, y = make_regression_data()
    names = ["wavenumber [cm^-1]", "<b>coût</b> $"]
    data = table_type({names[0]: x[:, 0], names[1]: x[:, 1], "y": y})
    fit = jaxreg.fit(Linear(), names, "y", data=data)
    assert fit.names == ("intercept", *names)
    assert_allclose(
        fit.predict(table_type({names[1]: x[:, 1], names[0]: x[:, 0]})).mean, fit.fitted
    )
    for result in (fit, jaxreg.bootstrap(fit, 99, seed=0)):
        assert "&lt;b&gt;coût" in result._repr_html_() and "<b>" not in result._repr_html_()


INCOMPLETE_COLUMNS = {
    "nan": np.where(X == 4, np.nan, X),
    "inf": np.where(X == 4, np.inf, X),
    "na": pd.Series([1, 2, pd.NA, 7, 8, 9], dtype="Int64"),
    "null": pl.Series([1, 2, None, 7, 8, 9]),
    "none": [1, 2, None, 7, 8, 9],
    "mask": np.ma.masked_equal(X, 4),
}


@pytest.mark.parametrize("argument", ["x", "y", "sigma"])
@pytest.mark.parametrize("incomplete_column", INCOMPLETE_COLUMNS.values(), ids=INCOMPLETE_COLUMNS)
def test_missing_values_raise_or_drop_the_row(argument, incomplete_column):
    arguments = {"x": X, "y": Y, "sigma": X, "groups": np.array([0, 0, 1, 2, 2, 3])}
    with pytest.raises(ValueError, match=f"`{argument}`.*row 2"):
        jaxreg.fit(Linear(), **arguments | {argument: incomplete_column})
    fit = jaxreg.fit(Linear(), **arguments | {argument: incomplete_column}, missing="drop")
    expected = jaxreg.fit(
        Linear(), **{name: values[X != 4] for name, values in (arguments | {argument: X}).items()}
    )
    assert_allclose(fit.params, expected.params)
    assert_allclose(fit.stderr, expected.stderr, atol=1e-12)
    assert fit.n_dropped == 1 and "dropped for missing values: 1" in repr(fit)
    assert_array_equal(fit.kept, X != 4)


INVALID_FIT_ARGUMENTS = {
    "different pandas indexes": {"x": pd.Series(X), "y": pd.Series(Y)[::-1]},
    "dates or times.*days": {"x": pd.date_range("2020-01-01", periods=6)},
    "column 'v'.*text, such as '1,5'": {"x": pd.DataFrame({"v": ["1,5", "2.0 ", "n/a"] * 2})},
    "'x0', 'x1' are collinear": {"x": np.column_stack([X, 0.1 * X])},
    "'x1' of `x` is constant": {"x": np.column_stack([X, np.full(6, 0.1)])},
    r"fewer rows \(6\) than parameters \(7\)": {"x": np.eye(6)},
    "no rows": {"x": [], "y": []},
    "`sigma` must be above 0; got 0 at row 0": {"sigma": X - 1},
    "`groups` holds several columns": {"groups": [X, X]},
    "`sigma` must be above 0; got -1": {"sigma": -1},
    "`weights` must be 0 or above": {"weights": -X},
    "not both": {"sigma": 1, "weights": X},
    "complex": {"y": Y + 1j},
    "expected shape .6,., got .5,.": {"y": Y[1:]},
    "fit_many": {"y": np.ones((3, 6))},
    "only one group": {"groups": ["a"] * 6},
    "`groups` has missing.*row 1": {"groups": ["a", None, "b", "b", "c", "c"]},
    "no column of that name": {"x": "z", "data": {"x": X}},
    "named 'intercept'": {"x": {"intercept": X}},
    "Change its units": {"x": X * 1e200},
    "got the class Linear": {"model": Linear},
    "2 distinct values": {"model": Polynomial(2), "x": X > 4},
    "one predictor": {"model": Polynomial(2), "x": np.column_stack([X, Y])},
    "from 1 to 5,000 parameters": {"model": Linear(ridge=1), "x": np.ones((6, 5000))},
}


@pytest.mark.parametrize("message", INVALID_FIT_ARGUMENTS)
def test_invalid_fit_argument_raises_specific_error(message):
    with pytest.raises((ValueError, TypeError), match=message):
        jaxreg.fit(**{"model": Linear(), "x": X, "y": Y} | INVALID_FIT_ARGUMENTS[message])


INVALID_BOOTSTRAP_ARGUMENTS = {
    "`n_resamples` must be a whole number": {"n_resamples": 0},
    "GiB": {"n_resamples": 2_000_000_000},
    "`scheme` must be one of": {"scheme": "cases"},
    "`seed` must be": {"seed": -1},
    "needs groups": {"scheme": "cluster"},
    "`truth` is for the scheme 'parametric'": {"scheme": "pairs", "truth": [1, 2]},
    "`truth` needs the parameters intercept, x": {"truth": {"slope": 1}},
    "row numbers from 0 to 5; got 6": {"indices": [[1, 2, 3, 4, 5, 6]]},
    "`indices` has 1 rows": {"indices": [[0, 1, 2, 3, 4, 5]], "n_resamples": 5},
    "Every stratum has one member": {"strata": X},
    "below the number of rows": {"block_length": 6},
}


@pytest.mark.parametrize("message", INVALID_BOOTSTRAP_ARGUMENTS)
def test_invalid_bootstrap_argument_raises_specific_error(message):
    with pytest.raises(ValueError, match=message):
        jaxreg.bootstrap(jaxreg.fit(Linear(), X, Y), **INVALID_BOOTSTRAP_ARGUMENTS[message])


@pytest.mark.parametrize(
    "make_model", [lambda: Polynomial(-1), lambda: Polynomial(1.5), lambda: Polynomial(51)]
)
def test_invalid_degree_raises(make_model):
    with pytest.raises(ValueError, match="`degree`"):
        make_model()
