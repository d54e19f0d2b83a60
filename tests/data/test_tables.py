"""Labeled containers: text labels, coordinates, single rows, and copying on input."""

import dataclasses
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import jaxreg
from jaxreg import Linear
from jaxreg.data.functions import snapshot_function
from tests.helpers import fit_least_squares

X = np.array([1.0, 2, 4, 7, 8, 9])
Y = np.array([3.0, 1, 6, 5, 9, 12])


def fit_labels(labels, term="v"):
    values = labels.split("|") * 3
    return jaxreg.fit(Linear(f"y ~ {term}"), data={"v": values, "y": np.cos(range(len(values)))})


@pytest.mark.parametrize(
    "labels",
    [
        "5€|10€|n/a",
        "¥500|¥1,200",
        "USD 5|USD 7.50",
        "5mg|10mg|1g",
        "5µg/mL|7µg/mL",
        "20°C|25°C",
        "3ppm|12ppm",
        "5 kilometres|12 kilometres",
        "1\u00a0000|2\u202f500",
        "1’000|2’500",
        "1.2k|3M",
        "１２|３４",
        "2020-01|2020-02",
        "01/2020|02/2020",
        "2020Q1|2020Q2",
        "Jan 2020|Feb 2020",
        "5-Mar-21|6-Mar-21",
        "09:30|10:45",
    ],
)
def test_numeric_text_raises_unless_declared_categorical(labels):
    with pytest.raises(ValueError, match=r"looks like numbers or dates.*C\(v\)"):
        fit_labels(labels)
    assert len(fit_labels(labels, "C(v)").names) == len(labels.split("|"))
    assert len(fit_labels(labels, f"I(v == {labels.split('|')[0]!r})").names) == 2


@pytest.mark.parametrize(
    "labels",
    [
        "AA|Aa|aa",
        "1st|2nd|3rd",
        "4th|5th|6th",
        "1st class|2nd class",
        "1. Low|2. High",
        "0-4 years|5-9 years|10+ years",
        "1–5mg|6–10mg",
        "0-2.5|2.5-5",
        "1 to 5|6 to 10|11 or more",
        "(0, 5]|(5, 10]",
        "2010-11|2011-12",
        "1990-1999|2000-2009",
        "1A|1B|2A|2B",
        "T1|T2|T3",
        "May|June",
        "site 1 11|site 11 1",
    ],
)
def test_ordinals_ranges_and_codes_are_categories(labels):
    assert len(fit_labels(labels).names) == len(labels.split("|"))


@pytest.mark.parametrize(
    "labels",
    [
        "a|a ",
        "a b|a  b",
        "a b|a\u00a0b",
        "a b|ab",
        "caf\u00e9|cafe\u0301",
        "a|\ufeffa",
        "a|a\t\x01",
        "µ|μ",
    ],
)
def test_labels_that_differ_only_in_spaces_or_unicode_form_raise(labels):
    groups = labels.split("|") * 3
    calls = [
        lambda: fit_labels(labels),
        lambda: jaxreg.fit(Linear(), X, Y, groups=groups),
        lambda: jaxreg.bootstrap(jaxreg.fit(Linear(), X, Y), strata=groups),
    ]
    for call in calls:
        with pytest.raises(ValueError, match="differ only in spaces, Unicode form"):
            call()
    categorical_fit = fit_labels(labels, "C(v)")
    expected = np.cos(range(len(groups))).reshape(3, -1).mean(axis=0)
    assert_allclose(categorical_fit.predict({"v": labels.split("|")}).mean, expected)


def test_text_with_a_negative_exponent_is_not_a_range():
    with pytest.raises(ValueError, match="held as text"):
        fit_labels("1e-3|2.5e-4|1E-5")


def test_stack_predict_rejects_reordered_datasets():
    coords = {"dims": ("sample", "row"), "coords": {"sample": ["a", "b"]}}
    new_points = xr.DataArray([[1.0, 2], [3, 4]], **coords)
    fits = jaxreg.fit_many(Linear(), X, xr.DataArray([X, 2 * X], **coords))
    named_fits = jaxreg.fit_many(Linear(), {"x": X}, pd.DataFrame([X, 2 * X], ["a", "b"]))
    assert_allclose(fits.predict(new_points).mean, [[1, 2], [6, 8]])
    assert_allclose(named_fits.predict({"x": new_points}).mean, [[1, 2], [6, 8]])
    calls = [
        lambda: fits.predict(new_points[::-1]),
        lambda: fits.predict(new_points[::-1].to_pandas()),
        lambda: fits.predict(new_points, sigma=new_points[::-1]),
        lambda: named_fits.predict({"x": new_points[::-1]}),
    ]
    for call in calls:
        with pytest.raises(ValueError, match="The fit's data sets and those of"):
            call()


@pytest.mark.parametrize("formula", [None, "y ~ x", "y ~ center(x)"])
def test_predict_reads_row_as_one_point_and_rejects_other_columns(formula):
    table = pd.DataFrame({"x": X, "y": Y, "z": -X, "label": list("abcdef")})
    fit = jaxreg.fit(Linear(formula), *(() if formula else ("x", "y")), data=table)
    expected = np.polyval(np.polyfit(X, Y, 1), X)
    dataset = table.to_xarray()
    rows = [table.iloc[0], next(table.itertuples()), table.to_records()[0], dataset.isel(index=0)]
    for row in rows:
        assert_allclose(fit.predict(row).mean, expected[:1], strict=True)
    for column in (table["x"], table["x"].rename("grid"), pl.Series("x", X), dataset["x"]):
        assert_allclose(fit.predict(column).mean, expected)
    for column in (table["y"], table["z"], pl.Series("z", X), dataset["z"]):
        with pytest.raises(ValueError, match="another column"):
            fit.predict(column)
    with pytest.raises(ValueError, match="needs the column 'x'"):
        fit.predict(table[["y", "z"]].iloc[0])


def test_a_row_is_scaled_as_one_point():
    table = pd.DataFrame({"x": X, "y": Y})
    scaler = jaxreg.Scaler("x", "y", data=table)
    assert_allclose(scaler.x.scale(table.iloc[0]), [(X[0] - X.mean()) / X.std()])


def label_axes(values, *dims):
    coords = {dim: 10 * np.arange(size) for dim, size in zip(dims, values.shape, strict=True)}
    return xr.DataArray(values, coords, dims)


@pytest.mark.parametrize("argument", ["x", "y", "sigma", "sigma_x", "groups"])
def test_xarray_coordinates_must_agree(argument):
    values = {"x": X, "y": Y, "sigma": X, "sigma_x": np.zeros_like(X), "groups": X // 3}
    arguments = {name: label_axes(value, "time") for name, value in values.items()}
    assert_allclose(jaxreg.fit(Linear(), **arguments).params, fit_least_squares(X, Y, X**-2))
    for reversed_argument in (arguments[argument][::-1], arguments[argument].to_series()[::-1]):
        with pytest.raises(ValueError, match="different pandas indexes or xarray coordinates"):
            jaxreg.fit(Linear(), **arguments | {argument: reversed_argument})


def test_every_axis_of_an_xarray_argument_is_checked():
    x = label_axes(X, "time")
    y = label_axes(Y, "time")
    stack = label_axes(np.outer(X, Y), "run", "time")
    matrix = label_axes(np.c_[X, X**2], "time", "feature")
    cov = label_axes(np.diag(X), "time", "other")
    assert_allclose(
        jaxreg.fit_many(Linear(), x, stack, sigma=stack).params[0], fit_least_squares(X, Y, Y**-2)
    )
    assert_allclose(jaxreg.fit(Linear(), x, y, cov=cov).params, fit_least_squares(X, Y, 1 / X))
    assert_allclose(jaxreg.metrics.rmse(y, stack)[0], 0)
    fit = jaxreg.fit(Linear(), matrix, y)
    unindexed = [array.swap_dims(time="row") for array in (x, y)]
    calls = [
        lambda: jaxreg.fit_many(Linear(), x[::-1], stack),
        lambda: jaxreg.fit_many(Linear(), stack[::-1], stack),
        lambda: jaxreg.fit_many(Linear(), {"a": stack[::-1]}, stack),
        lambda: jaxreg.fit_many(Linear(), x, stack, sigma=stack[:, ::-1]),
        lambda: jaxreg.fit_many(Linear(), x, stack.T),
        lambda: jaxreg.fit(Linear(), matrix[::-1], y),
        lambda: jaxreg.fit(Linear(), matrix, y, sigma=1, sigma_x=matrix[:, ::-1]),
        lambda: jaxreg.fit(Linear(), x, y, cov=cov.assign_coords(other=cov.other.values[::-1])),
        lambda: jaxreg.fit(Linear(), unindexed[0][::-1], unindexed[1]),
        lambda: jaxreg.fit(Linear("y ~ x"), data={"x": x[::-1], "y": y}),
        lambda: jaxreg.bootstrap(fit, strata=(x > 3)[::-1]),
        lambda: jaxreg.metrics.rmse(y, stack[:, ::-1]),
        lambda: fit.predict(matrix[:, ::-1]),
        lambda: fit.predict(matrix, sigma=x[::-1]),
    ]
    for call in calls:
        with pytest.raises(ValueError, match=r"xarray coordinates|Reorder the axes"):
            call()


TABLE_TYPES = {
    "polars": pl.DataFrame,
    "lazy": pl.LazyFrame,
    "pandas": partial(pd.DataFrame, copy=False),
    "arrays": dict,
    "pandas series": lambda data: {
        name: pd.Series(column, copy=False) for name, column in data.items()
    },
    "polars series": lambda data: {name: pl.Series(column) for name, column in data.items()},
    "xarray": lambda data: xr.Dataset({name: ("row", column) for name, column in data.items()}),
}


@pytest.mark.parametrize("make_table", TABLE_TYPES.values(), ids=TABLE_TYPES)
def test_mutating_input_after_fit_leaves_results_unchanged(make_table):
    def compute_results(fit):
        scores = jaxreg.select(fit, [Linear("y ~ x"), Linear("y ~ z")]).summary()["rmse"]
        return np.concatenate([scores, fit.predict([3.0]).mean, fit.residuals])

    arrays = {"x": X.copy(), "y": Y.copy(), "z": X**2}
    expected = compute_results(jaxreg.fit(Linear("y ~ scale(x)"), data=arrays))
    fit = jaxreg.fit(Linear("y ~ scale(x)"), data=make_table(arrays))
    for array in arrays.values():
        array[:3] = -5
    assert_array_equal(compute_results(fit), expected)


def test_models_copy_their_settings():
    values = np.array([1.0, 2.0])
    gp = jaxreg.GP(jaxreg.kernels.RBF(values, bounds={"amplitude": values}), inducing=values)
    curve = jaxreg.curves.power_law(
        bounds={"amplitude": values}, fixed={"exponent": values[0, ...]}
    )
    values += 5
    curve = dataclasses.replace(curve)
    for copied in (gp.inducing, gp.kernel.length_scale, gp.kernel.bounds["amplitude"]):
        assert_array_equal(copied, [1, 2])
    assert_array_equal([*curve.bounds["amplitude"], curve.fixed["exponent"]], [1, 2, 1])


def test_an_empty_column_of_any_type_gives_an_empty_prediction():
    fit = jaxreg.fit(Linear(), "x", "y", data={"x": X, "y": Y})
    assert fit.predict(pl.read_csv(b"x,y\n")).mean.shape == (0,)


def test_snapshot_function_copies_referenced_arrays():
    array = np.ones(1)
    nested = {"key": [(array,)]}
    series = pd.Series(array, copy=False)

    def compute_sum(first, second=array, *, third=array):
        return first + second + third + nested["key"][0][0] + series.to_numpy()

    bound_function = snapshot_function(partial(compute_sum, array))
    array += 1
    assert_array_equal(bound_function(), [5])


@pytest.mark.parametrize("formula", ["y ~ x", "y ~ bs(x, df=3) + g", "y ~ 1", None])
@pytest.mark.parametrize("table_type", [pd.DataFrame, pl.DataFrame, pl.LazyFrame, dict])
def test_an_empty_table_gives_an_empty_prediction(formula, table_type):
    data = table_type({"x": X, "y": Y, "g": list("pq") * 3})
    fit = jaxreg.fit(Linear(formula), *(() if formula else ("x", "y")), data=data)
    assert_allclose(fit.predict(data).mean, fit.fitted)
    prediction = fit.predict(table_type({"x": [], "g": []}))
    assert prediction.mean.shape == (0,)
    assert prediction.prediction_band().shape == (0, 2)
