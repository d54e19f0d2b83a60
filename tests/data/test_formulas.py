"""Formulas against statsmodels, with missing values, categories and invalid input."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import Linear


@pytest.fixture
def table(rng):
    numbers = {name: rng.uniform(1, 5, 60) for name in ("y", "a", "scale")}
    return pd.DataFrame(
        numbers | {"site": list("pqr") * 20, "k": np.arange(60) % 4, "on": np.arange(60) < 25}
    )


FORMULAS = [
    "y ~ a + scale",
    "y ~ 1",
    "y ~ C(k) + a:k",
    "y ~ a * site",
    "np.log(y) ~ I(a**2) + C(k) + on",
    "y ~ 0 + site + a",
    "y ~ bs(a, df=5) + center(k)",
    "y ~ C(site, Treatment('q')):a",
]


@pytest.mark.parametrize("formula", FORMULAS)
@pytest.mark.parametrize("table_type", [pd.DataFrame, pl.DataFrame, dict])
def test_formulas_match_statsmodels(table, formula, table_type):
    reference = smf.ols(formula, table).fit()
    fit = jaxreg.fit(
        Linear(formula), data=table_type(table.to_dict("list")), covariance="classical"
    )
    assert_allclose(fit.fitted, reference.fittedvalues)
    assert_allclose(np.sort(fit.stderr), np.sort(reference.bse))
    new_points = table.iloc[4:6, ::-1]
    band = (
        pickle.loads(pickle.dumps(fit))
        .predict(table_type(new_points.to_dict("list")))
        .confidence_band()
    )
    assert_allclose(band, reference.get_prediction(new_points).conf_int())


def test_column_names_appear_in_fit_and_bootstrap_summaries(table):
    table = table.rename(columns={"a": "wavenumber [cm^-1]", "scale": "coût <b>$"})
    fit = jaxreg.fit(Linear("y ~ `wavenumber [cm^-1]` + log(`coût <b>$`) + site"), data=table)
    assert fit.names[:2] == ("intercept", "wavenumber [cm^-1]") and fit.names[-1] == "site[T.r]"
    for result in (fit, jaxreg.bootstrap(fit, 99, seed=0)):
        assert list(result.summary().index[:5]) == list(fit.names)
        assert "<b>" not in result._repr_html_()


def test_equivalent_model_specifications_give_equal_params(table):
    table = table[["y", "a", "scale"]]
    expected = jaxreg.fit(Linear(), "a", "y", data=table, weights="scale").params
    for formula, y in [("y ~ .", None), ("a", "y"), ("~ Q('a')", table["y"])]:
        assert_allclose(
            jaxreg.fit(Linear(formula), y=y, data=table, weights="scale").params, expected
        )
    assert jaxreg.fit(Linear("y ~ a", intercept=False), table).names == ("a",)
    stack = jaxreg.fit_many(Linear("y + scale ~ a"), data=table)
    assert_allclose(stack.params[1], jaxreg.fit(Linear(), "a", "scale", data=table).params)


def test_category_order_sets_reference_level(table):
    order = ["r", "unused", "p", "q"]
    polars_table = pl.DataFrame(table.to_dict("list")).cast({"site": pl.Enum(order)})
    for data in (table.assign(site=pd.Categorical(table["site"], order)), polars_table):
        assert jaxreg.fit(Linear("y ~ site"), data=data).names == (
            "intercept",
            "site[T.p]",
            "site[T.q]",
        )
    assert (
        len(jaxreg.fit(Linear("y ~ site"), data=polars_table.cast({"site": pl.Categorical})).names)
        == 3
    )


@pytest.mark.parametrize("column", ["y", "a", "site", "scale"])
@pytest.mark.parametrize("table_type", [pd.DataFrame, pl.DataFrame])
def test_a_dropped_row_sets_no_knot_and_adds_no_level(table, column, table_type):
    model = Linear("y ~ bs(a, df=4) + site")
    columns = table.to_dict("list")
    columns["a"][7] = 99.0
    columns["site"][7] = "only here"
    columns[column][7] = None if column == "site" else np.nan
    with pytest.raises(ValueError, match=f"'{column}'.*row 7"):
        jaxreg.fit(model, data=table_type(columns), sigma="scale")
    fit = jaxreg.fit(model, data=table_type(columns), sigma="scale", missing="drop")
    assert_allclose(fit.params, jaxreg.fit(model, data=table.drop(7), sigma="scale").params)
    assert fit.n_dropped == 1 and "held fixed in each split: bs(a, df=4)" in repr(jaxreg.loo(fit))


INVALID_FORMULAS = {
    "'text' looks like numbers.*C.text.": "y ~ text",
    "'day' looks like numbers or dates": "y ~ day",
    "'time' holds dates": "y ~ time",
    "differ only in spaces": "y ~ padded",
    "no column of that name": "y ~ absent",
    "In the formula": "y ~ log(absent)",
    "backticks": "y ~ a +* site",
    r"column 'log\(k\)'.*missing or infinite.*rows 0, 4": "y ~ log(k)",
    "`mean`.*depend on other rows": "y ~ I(a - a.mean())",
    "`lag`": "y ~ lag(a)",
    "constraints='center'": "y ~ cr(a, df=4)",
    "one column of numbers": "site ~ a",
    "Name the response once": "~ a",
    "collinear": "y ~ a + I(2 * a)",
}


@pytest.mark.parametrize("message", INVALID_FORMULAS)
def test_invalid_formula_or_column_raises_specific_error(table, message):
    table = table.assign(text=["1,5", "2.0 ", "n/a"] * 20, padded=["p", "p "] * 30)
    table = table.assign(
        time=pd.date_range("2020", periods=60), day=["2020-01-02", "2020-01-03"] * 30
    )
    with pytest.raises((ValueError, TypeError), match=message):
        jaxreg.fit(Linear(INVALID_FORMULAS[message]), data=table)


def test_c_transform_treats_numeric_text_as_categorical(table):
    assert (
        len(jaxreg.fit(Linear("y ~ C(t)"), data=table.assign(t=["1,5", "2", "n/a"] * 20)).names)
        == 3
    )


def test_identifier_column_raises_before_expansion():
    data = {"y": np.ones(20_000), "id": [f"part{k}" for k in range(20_000)]}
    with pytest.raises(ValueError, match="20,000 levels"):
        jaxreg.fit(Linear("y ~ id"), data=data)


def test_predict_rejects_unknown_levels_nan_and_out_of_bounds_values(table):
    fit = jaxreg.fit(Linear("y ~ bs(a, df=4) + site + C(k)"), data=table)
    valid_point = {"a": [2.0], "site": ["q"], "k": [1]}
    assert_allclose(
        fit.predict(valid_point | {"k": [1.0]}).mean,
        fit.predict(pd.DataFrame(valid_point).iloc[0]).mean,
    )
    cases = [({"site": ["z"]}, "'site' has the level 'z'"), ({"k": [9]}, "'k' has the level 9")]
    for change, message in [*cases, ({"a": [np.nan]}, "'a'.*missing"), ({"a": [50]}, "bounds")]:
        with pytest.raises(ValueError, match=message):
            fit.predict(valid_point | change)


def test_boolean_columns_support_logical_operators(table):
    fit = jaxreg.fit(Linear("y ~ I(~on & (a > 2))"), data=table)
    assert_allclose(
        fit.predict(table).mean,
        table.groupby(~table["on"] & (table["a"] > 2))["y"].transform("mean"),
    )


def test_each_response_of_a_stack_drops_only_its_own_rows(table):
    table.loc[3, "y"] = np.nan
    table.loc[7, "scale"] = np.nan
    stack = jaxreg.fit_many(Linear("y + scale ~ a"), data=table, missing="drop")
    assert_allclose(stack.params[1], jaxreg.fit(Linear(), "a", "scale", data=table.drop(7)).params)


def test_range_labels_are_categorical_and_scalars_broadcast(table):
    table = table.assign(age=["<25", "25-29", "30-35", ">35"] * 15)
    fit = jaxreg.fit(Linear("y ~ age + a"), data=table)
    new_points = {"a": [2.0, 3.0], "age": ">35"}
    expected = smf.ols("y ~ age + a", table).fit().predict(pd.DataFrame(new_points))
    assert_allclose(fit.predict(new_points).mean, expected)
    column_fit = jaxreg.fit(Linear(), ["a", "k"], "y", data=table)
    new_points = {"a": [2.0, 3.0], "k": 1}
    expected = smf.ols("y ~ a + k", table).fit().predict(pd.DataFrame(new_points))
    assert_allclose(column_fit.predict(new_points).mean, expected)
    with pytest.raises(ValueError, match="looks like numbers"):
        jaxreg.fit(Linear("y ~ low"), data=table.assign(low=["<0.1", "0.2", "0.4"] * 20))


def test_remedies_in_error_messages_resolve_the_errors(table):
    table = table.rename(columns={"a": "Solar.R"})
    with pytest.raises(ValueError, match=r"backticks: `Solar\.R`"):
        jaxreg.fit(Linear("y ~ log(Solar.R)"), data=table)
    with pytest.raises(ValueError, match=r"write I\(site == 'r'\)"):
        jaxreg.fit(Linear("site ~ k"), data=table)
    assert_allclose(jaxreg.fit(Linear("I(site == 'r') ~ 1"), data=table).params, 1 / 3)
    table.loc[3, "scale"] = np.nan
    fit = jaxreg.fit(Linear("y ~ scale"), data=table, missing="drop")
    with pytest.raises(ValueError, match=r"row 3.*data\[fit\.kept\]"):
        fit.predict(table)
    assert_allclose(fit.predict(table[fit.kept]).mean, fit.fitted)


def test_predict_accepts_column_name_as_sigma(table):
    fit = jaxreg.fit(Linear("y ~ a"), data=table, sigma="scale")
    prediction = fit.predict(table, sigma="scale")
    assert_allclose(prediction.observed_sd, np.hypot(prediction.sd, table["scale"]))
    with pytest.raises(ValueError, match="`x` must be a table"):
        fit.predict([1.0], sigma="scale")


@pytest.mark.parametrize(
    ("term", "remedy"),
    [
        ("I(a^2)", r"I\(a\*\*2\)"),
        ("as.factor(a)", r"write `C\(a\)`"),
        ("ns(a, 3)", "natural spline"),
        ("i(a)", r"C\(year\):x"),
        ("ifelse(a > 1, 1, 0)", "np.where"),
        ("time", r"reset_index\(\)"),
    ],
)
def test_syntax_of_other_libraries_gets_a_remedy(term, remedy):
    table = pd.DataFrame({"a": [0, 1, 2, 3], "y": [1, 0, 3, 2]}).rename_axis("time")
    with pytest.raises(ValueError, match=remedy):
        jaxreg.fit(jaxreg.Linear(f"y ~ {term}"), data=table)
