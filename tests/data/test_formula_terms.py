"""Terms that read other rows, unusual column names, Booleans, and limits on size."""

import itertools
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import Linear
from tests.helpers import fit_least_squares


@pytest.fixture
def table(rng):
    """A table whose `t` is sorted from 0, so that many functions of it look elementwise."""
    numbers = {name: rng.uniform(1, 5, 40) for name in ("y", "a", "b")}
    flags = {name: rng.random(40) < 0.5 for name in ("on", "off")}
    return pd.DataFrame(numbers | flags | {"t": np.arange(40.0), "g": list("pqrs") * 10})


DEPENDENT_TERMS = [
    "I(t - t[0])",
    "I(t - t.iloc[0])",
    "I(t - t[7])",
    "I(t / np.amax(t))",
    "I(t / np.linalg.norm(t))",
    "I(t / t.size)",
    "I(t.size)",
    "t.cummax()",
    "np.maximum.accumulate(t)",
    "np.sort(t)",
    "t.rank()",
    "t.shift(1)",
    "np.diff(t)",
    "I(t.index)",
    "I(t.ewm(alpha=0.5).mean())",
    "I(t > t.median())",
    "C(t > t.median())",
    "I(a.groupby(g).transform('mean'))",
    "I(t.where(t != 31).ffill())",
    "t.where(t != 31, t.max())",
    "t.clip(upper=t.mean() + 4 * t.std())",
    "I(t + t.duplicated())",
    "I((lambda v: v - v.mean())(t))",
    "scale(t - t[0])",
    "bs(t / t.max(), df=4)",
    "scale(t, center=a)",
    "I(t + np.linspace(0, 1, 40))",
]


@pytest.mark.parametrize("term", DEPENDENT_TERMS)
def test_row_dependent_term_raises_and_is_named_in_error(table, term):
    with pytest.raises(ValueError, match="depend on other rows") as error:
        jaxreg.fit(Linear(f"y ~ b + on:{term}"), data=table)
    assert f"`{term}`" in str(error.value)


@given(st.integers(1, 998))
def test_dependence_in_any_single_row_is_detected(row):
    data = {"t": np.arange(1000.0), "y": np.ones(1000)}
    with pytest.raises(ValueError, match="depend on other rows"):
        jaxreg.fit(Linear(f"y ~ t.where(t != {row}, t.max())"), data=data)


ROW_WISE_TERMS = {
    "np.where(a > 3, a, 0)": lambda d: np.where(d.a > 3, d.a, 0),
    "np.max([a, b], axis=0)": lambda d: np.maximum(d.a, d.b),
    "np.linalg.norm([a, b], axis=0)": lambda d: np.hypot(d.a, d.b),
    "np.dot([1, -1], [a, b])": lambda d: d.a - d.b,
    "a.apply(lambda v: max(v, 3))": lambda d: np.maximum(d.a, 3),
    "np.squeeze(a.to_numpy())": lambda d: d.a,
    "np.where(g == 'p', 'first', 'other')": lambda d: d.g != "p",
    "I(scale(a) * scale(a))": lambda d: (d.a - d.a.mean()) ** 2,
    "scale(a, center=a.median())": lambda d: d.a,
    "np.column_stack([scale(v) for v in (a, t)])": lambda d: d[["a", "t"]],
    "bs(a, knots=[a.median()], degree=1)": lambda d: np.c_[d.a, abs(d.a - d.a.median())],
    "C(g, levels=g.unique().tolist())": lambda d: pd.get_dummies(d.g, drop_first=True),
    "exp10(a)": lambda d: 10**d.a,
    "I(on + off)": lambda d: d.on.astype(int) + d.off.astype(int),
    "I(on - off)": lambda d: d.on.astype(int) - d.off.astype(int),
    "I((a > 2) + (a > 4))": lambda d: np.digitize(d.a, [2, 4]),
    "np.add(on, off)": lambda d: d.on.astype(int) + d.off.astype(int),
    "on.add(off)": lambda d: d.on.astype(int) + d.off.astype(int),
    "I(a * -on + a)": lambda d: np.where(d.on, 0, d.a),
    "I(a + np.exp(on))": lambda d: d.a + np.where(d.on, np.e, 1),
    "I(~(on * off) | (a > 4))": lambda d: ~(d.on & d.off) | (d.a > 4),
}


@pytest.mark.parametrize("term", ROW_WISE_TERMS)
def test_row_wise_and_stateful_terms_match_least_squares_predictions(table, term):
    x = np.asarray(ROW_WISE_TERMS[term](table), float)
    expected = np.column_stack([np.ones(40), x]) @ fit_least_squares(x, table["y"].to_numpy())
    fit = jaxreg.fit(Linear(f"y ~ {term}"), data=table)
    assert_allclose(fit.predict(table.iloc[[9, 2]]).mean, expected[[9, 2]], rtol=1e-9)


NAME_PAIRS = [
    ("CD4+", "CD4-"),
    ("a b", "a_b"),
    ("µ", "μ"),
    ("x²", "x2"),
    ("class", "lambda"),
    ("1", "0"),
    (".", "~"),
    ("C", "scale"),
    ("np", "I"),
    ("it's", "a:b"),
]
TEMPLATES = [
    "y ~ scale({0}) + scale({1})",
    "y ~ poly({0}, 2) + poly({1}, 2)",
    "y ~ bs({0}, df=4) + bs({1}, df=4)",
    "y ~ I({0} * np.log({1})) + C({0} > 3) + C({1} > 3):{0}",
    "y ~ .",
]


@pytest.mark.parametrize("names", NAME_PAIRS, ids="".join)
def test_fit_is_independent_of_column_names(table, names):
    table = table[["y", "a", "b"]]
    renamed = table.set_axis(["y", *names], axis=1)
    for template in TEMPLATES:
        expected = jaxreg.fit(Linear(template.format("a", "b")), data=table)
        fit = jaxreg.fit(Linear(template.format(*(f"`{name}`" for name in names))), data=renamed)
        assert_allclose(fit.params, expected.params)
        assert_allclose(fit.predict(renamed[:3]).mean, expected.fitted[:3])
    assert fit.names == ("intercept", *names)


@pytest.mark.parametrize("name", ["µ", "x²", "class", "lambda", "scale"])
def test_alphanumeric_name_needs_no_backticks(table, name):
    fit = jaxreg.fit(Linear(f"y ~ I(scale({name}) * 2)"), data=table.rename(columns={"a": name}))
    x = 2 * (table["a"] - table["a"].mean()) / table["a"].std()
    assert_allclose(fit.params, fit_least_squares(x.to_numpy(), table["y"].to_numpy()))


@pytest.mark.parametrize("response", ["scale(y)", "Q('y')"])
def test_dot_excludes_transformed_response(table, response):
    assert jaxreg.fit(Linear(f"{response} ~ ."), data=table[["y", "a"]]).names == ("intercept", "a")


def test_boolean_column_accepts_proportion_only_when_untransformed(table):
    fit = jaxreg.fit(Linear("y ~ on * a"), data=table)
    low, middle, high = fit.predict({"on": [0, 0.5, 1], "a": 2}).mean
    assert_allclose(middle, (low + high) / 2)
    fit = jaxreg.fit(Linear("y ~ np.where(on, a, b)"), data=table.to_dict("list"))
    with pytest.raises(ValueError, match=r"'on' is Boolean.*got 0\.5"):
        fit.predict({"on": 0.5, "a": 1, "b": 2})
    with pytest.raises(ValueError, match="needs a Boolean"):
        jaxreg.fit(Linear("y ~ I(~(on + off))"), data=table)


def test_a_missing_response_stays_missing_in_a_comparison(table):
    table.loc[3, "y"] = np.nan
    fit = jaxreg.fit(Linear("I(y > 3) ~ 1"), data=table, missing="drop")
    assert_allclose(fit.params, (table["y"].dropna() > 3).mean())


@pytest.fixture
def get_peak_memory():
    """Return a function that gives the peak allocation, in bytes, since the test began."""
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()


@pytest.mark.parametrize(
    "terms",
    [
        "C(g) + C(h)",
        "C(g // 2) * x + C(h // 2) * x",
        "C(np.round(x * 1e6))",
        "bs(x, df=3000) + bs(y, df=3000)",
        "bs(x, df=100):poly(y, 100)",
        "C(g):cr(x, df=4)",
        "scale(poly(x, 10**6))",
        "hashed(g, levels=10**9)",
        "C(g, levels=range(10**9))",
    ],
)
def test_oversized_design_raises_before_allocation(rng, terms, get_peak_memory):
    rows = np.arange(10_400)
    data = {"y": rng.random(10_400), "x": rng.random(10_400), "g": rows % 2600, "h": rows // 4}
    with pytest.raises(ValueError, match="5,000 parameters"):
        jaxreg.fit(Linear(f"y ~ {terms}"), data=data)
    assert get_peak_memory() < 8e6


def test_oversized_iterables_raise_before_materialization(table, get_peak_memory):
    fit = jaxreg.fit(Linear(), "a", "y", data=table)
    calls = [
        lambda: jaxreg.select(fit, ridge=range(10**9)),
        lambda: jaxreg.select(fit, ridge=itertools.count()),
        lambda: jaxreg.select(fit, itertools.repeat(Linear())),
        lambda: jaxreg.RadialBasis(1, centers=range(10**9)),
        lambda: jaxreg.GP(inducing=range(10**9)),
        lambda: jaxreg.Curve(lambda x, *params: x, range(10**9)),
        lambda: fit.predict(range(10**10)),
    ]
    for call in calls:
        with pytest.raises(ValueError, match=r"at most|limit"):
            call()
    assert get_peak_memory() < 8e6
