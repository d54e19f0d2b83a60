"""`compare` and `plots.corner` on ArviZ trees, laid out as Bambi 0.22 and NumPyro lay them out."""

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxreg
from jaxreg.draws.arviz import DIMENSIONS
from jaxreg.draws.foreign_names import match_variables
from jaxreg.draws.names import build_variable_names

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {"g": RNG.choice(["a", "b", "c"], 90), "h": RNG.choice(["u", "v"], 90)}
    | dict(zip("xwy", RNG.normal(size=(3, 90)), strict=True))
)
FIT = jaxreg.fit(
    jaxreg.Linear("y ~ g * h + I(x**2) + poly(w, 2)"), data=TABLE, covariance="classical"
)
DRAWS = RNG.multivariate_normal(FIT.params, FIT.covariance(), (2, 1000))
BAMBI_VARIABLES = {
    "Intercept": ("intercept", None),
    "I(x ** 2)": ("I(x ** 2)", None),
    "g": (["g[T.c]", "g[T.b]"], ["c", "b"]),
    "h": (["h[T.v]"], ["v"]),
    "g:h": (["g[T.b]:h[T.v]", "g[T.c]:h[T.v]"], ["b, v", "c, v"]),
    "poly(w, 2)": (["poly(w, 2)[1]", "poly(w, 2)[2]"], [0, 1]),
}


def make_bambi_tree(**replaced_levels):
    index = pd.Series(range(len(FIT.names)), FIT.names)
    variables = {name: DRAWS[..., index[columns]] for name, (columns, _) in BAMBI_VARIABLES.items()}
    variables |= {"sigma": np.exp(DRAWS[..., 0]), "mu": np.zeros((2, 1000, 500))}
    levels = {name: labels for name, (_, labels) in BAMBI_VARIABLES.items() if labels}
    return az.from_dict(
        {"posterior": variables},
        coords={f"{name}_dim": labels for name, labels in (levels | replaced_levels).items()},
        dims={name: [f"{name}_dim"] for name in levels},
    )


def test_each_of_bambis_variables_is_compared_with_our_parameter():
    table = jaxreg.compare(fit=FIT, bambi=make_bambi_tree())
    rows = table.xs("bambi", level="method")
    assert tuple(rows.index) == FIT.names and "bambi agrees with fit." in table.attrs["notes"]
    assert_allclose(rows["centre"], np.median(DRAWS, axis=(0, 1)), atol=1e-3)
    expected = np.quantile(DRAWS, [0.025, 0.975], axis=(0, 1), method="weibull").T
    assert_allclose(rows[["lower", "upper"]], expected, atol=1e-3)


def test_levels_with_another_baseline_are_not_compared():
    table = jaxreg.compare(bambi=make_bambi_tree(g=["a", "c"]), fit=FIT)
    assert set(FIT.names) - set(table.index.get_level_values(0)) == {"g[T.b]", "g[T.c]"}


def test_trees_are_compared_without_any_fit():
    tree = make_bambi_tree()
    table = jaxreg.compare(first=tree, second=2 * tree.posterior.to_dataset())
    assert_allclose(table.xs("second", level="method")["width_ratio"], 2)
    assert "other priors or another model" in table.attrs["notes"][0]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.extended
def test_corner_draws_a_tree_beside_our_result_and_alone():
    boot = jaxreg.bootstrap(FIT, 199, scheme="parametric", seed=0)
    grid = jaxreg.plots.corner(boot, bambi=make_bambi_tree(), names=["g[T.b]", "noise_sd"])
    assert [len(panel.collections) for panel in np.diagonal(grid)] == [2, 2]
    assert grid[1, 1].get_xlim()[1] > np.quantile(np.exp(DRAWS[..., 0]), 0.99)
    grid = jaxreg.plots.corner(make_bambi_tree(), names="intercept")
    assert grid[0, 0].get_legend().get_texts()[0].get_text() == "tree"
    plt.close("all")


def test_our_own_names_have_priority_over_aliases():
    variables = {"sigma": [], "Intercept": [], "1|site_sigma": [], "x|site_sigma": []}
    expected = [["sigma"], ["intercept"], ["group_sd"], ["group_sd[x]"]]
    assert list(match_variables(variables, ["sigma", "noise_sd"]).values()) == expected
    assert match_variables({"b": [["0", "1"]]}, ["b[1]", "b[2]"]) == {"b": ["b[0]", None]}


@given(st.lists(st.text("a/% é", min_size=1, max_size=3), max_size=6, unique=True))
def test_the_names_in_our_own_tree_are_restored(names):
    variables = dict.fromkeys(build_variable_names(names, DIMENSIONS), ())
    assert list(match_variables(variables, names).values()) == [[name] for name in names]


@pytest.mark.parametrize(
    ("results", "message"),
    [
        ((FIT, az.from_dict({"prior": {"a": DRAWS[..., 0]}})), "needs a group `posterior`"),
        ((FIT, az.from_dict({"posterior": {"beta": DRAWS}})), r"no parameter in common.*beta\[0\]"),
        ((jaxreg.fit_many(jaxreg.Linear(), [0, 1, 2], np.eye(3)), make_bambi_tree()), "a stack"),
    ],
)
def test_a_tree_that_cannot_be_compared_is_rejected(results, message):
    with pytest.raises(ValueError, match=message):
        jaxreg.compare(fit=results[0], tree=results[1])
