"""Fits with absorbed effects, against the same models with indicator columns."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import sparse, stats
from scipy.sparse.linalg import splu

import jaxreg
from jaxreg.families import Binomial, Poisson, QuasiPoisson
from jaxreg.solvers.absorbed import group_hat, selection
from jaxreg.solvers.absorbed import sparse as sparse_projections
from tests.panels.reference import (
    SLOPES,
    build_design,
    compute_corrected_errors,
    fit_panel,
    make_chain,
    make_panel,
    solve_least_squares,
    solve_poisson,
)

TWO_WAY = "y ~ x + z | firm + year"
COUNTS = "count ~ x + z | firm + year"


@pytest.fixture
def panel():
    return make_panel()


@pytest.fixture(params=["dense", "sparse", "iterative"])
def projection(request, monkeypatch):
    """Force each kind of projection on small data."""
    if request.param != "dense":
        monkeypatch.setattr(selection, "_MAX_TABLE_ENTRIES_PER_ROW", 0)
    if request.param == "iterative":
        monkeypatch.setattr(selection, "MAX_FACTORIZED_LEVELS", 0)
    return request.param


def build_full_rank_design(data, effects):
    indicators = [pd.get_dummies(data[name], drop_first=True).to_numpy(float) for name in effects]
    return np.column_stack([data[SLOPES], np.ones(len(data)), *indicators])


@pytest.mark.parametrize("effects", [["firm"], ["year", "firm"], ["firm", "year", "shift"]])
@pytest.mark.parametrize("weights", [None, "w"])
def test_least_squares_matches_statsmodels(panel, projection, effects, weights):
    fit = fit_panel(f"y ~ x + z | {' + '.join(effects)}", panel, weights=weights)
    design = build_full_rank_design(panel, effects)
    row_weights = 1.0 if weights is None else panel["w"] / panel["w"].mean()
    expected = sm.WLS(panel["y"].to_numpy(), design, row_weights).fit()
    assert fit.names == ("x", "z")
    assert fit.df_residual == expected.df_resid
    assert_allclose(fit.params, expected.params[:2], rtol=1e-10)
    assert_allclose(fit.fitted, expected.fittedvalues, atol=1e-9)
    assert_allclose([fit.r2, fit.log_likelihood], [expected.rsquared, expected.llf], rtol=1e-9)
    assert_allclose(fit.aic, expected.aic + 2, rtol=1e-9)
    assert_allclose(fit.interval(covariance="classical"), expected.conf_int()[:2], rtol=1e-9)
    for kind in ("hc0", "hc1") if projection == "iterative" else ("hc0", "hc1", "hc2", "hc3"):
        covariance = expected.get_robustcov_results(kind.upper()).cov_params()
        assert_allclose(fit.covariance(kind), covariance[:2, :2], rtol=1e-9)
    prediction = fit.predict(panel, covariance="classical")
    assert_allclose(prediction.mean, expected.fittedvalues, atol=1e-9)
    if projection != "iterative":
        assert_allclose(prediction.sd, expected.get_prediction(design).se_mean, rtol=1e-9)


def test_fixed_effects_are_the_coefficients_of_indicators(panel):
    effects = fit_panel("y ~ x + z | year + firm", panel).fixed_effects
    design = np.column_stack(
        [build_design(panel, ["year"]), pd.get_dummies(panel["firm"]).iloc[:, 1:]]
    )
    expected = solve_least_squares(design, panel["y"])
    assert list(effects) == ["year", "firm"]
    assert effects["year"].index.tolist() == list(range(2000, 2006))
    assert_allclose(effects["year"], expected[2:8], atol=1e-10)
    assert_allclose(effects["firm"], [0, *expected[8:]], atol=1e-10)
    assert fit_panel("y ~ x", panel).fixed_effects == {}


@pytest.mark.parametrize("groups", ["firm", "region", "year", "site"])
@pytest.mark.parametrize("effects", [["firm"], ["firm", "year", "shift"]])
def test_corrected_cluster_errors_include_the_effects(panel, groups, effects):
    fit = fit_panel(f"y ~ x + z | {' + '.join(effects)}", panel, groups=groups, weights="w")
    roots = np.sqrt(panel["w"].to_numpy())
    design = build_design(panel, effects) * roots[:, None]
    assert fit.covariance_kind == "cr2"
    for kind, power in (("cr2", 0.5), ("cr3", 1)):
        stderr, df = compute_corrected_errors(design, fit.residuals * roots, panel[groups], power)
        assert_allclose(np.sqrt(np.diag(fit.covariance(kind))), stderr, rtol=1e-8)
        df = np.minimum(df, panel[groups].nunique() - 1)
        half_widths = np.diff(fit.interval(covariance=kind))[:, 0] / 2
        assert_allclose(half_widths, stats.t.ppf(0.975, df) * stderr, rtol=1e-7)


def test_effects_nested_in_clusters_cost_no_degrees_of_freedom():
    panel = make_panel(20, 2, kept_share=1).sort_values(["firm", "year"])
    fit = fit_panel("y ~ x + z | firm + year", panel, groups="firm")
    differences = panel.groupby("firm")[["y", *SLOPES]].diff().dropna()
    expected = sm.OLS(differences["y"], sm.add_constant(differences[SLOPES])).fit()
    assert_allclose(fit.stderr, expected.HC2_se[SLOPES], rtol=1e-8)
    # Stata's factor counts the two slopes and the two years.
    factor = np.sqrt(20 / 19 * 39 / 36)
    stderr = np.sqrt(np.diag(fit.covariance("cluster")))
    assert_allclose(stderr, factor * expected.HC0_se[SLOPES], rtol=1e-9)


def test_slope_that_one_cluster_determines_has_no_error(panel):
    panel["z"] = (panel["firm"] == 3) & (panel["year"] > 2002)
    fit = fit_panel(TWO_WAY, panel, groups="firm")
    expected = fit_panel("y ~ x + z + C(firm) + C(year)", panel, groups="firm")
    assert np.isnan(fit.stderr[1]) and np.isnan(expected.stderr[2])
    assert_allclose(fit.stderr[0], expected.stderr[1], rtol=1e-7)


def test_degrees_of_freedom_count_connected_components(panel, projection):
    other = make_panel(seed=1).assign(firm=lambda d: d["firm"] + 100, year=lambda d: d["year"] + 50)
    data = pd.concat([panel, other], ignore_index=True)
    fit = fit_panel(TWO_WAY, data)
    assert fit.df_residual == len(data) - np.linalg.matrix_rank(
        build_design(data, ["firm", "year"])
    )
    assert fit.fixed_effects["year"][[2000, 2050]].tolist() == [0, 0]
    with pytest.raises(ValueError, match="no chain of rows connects"):
        fit.predict({"x": 0, "z": 0, "firm": 100, "year": 2000})


def test_redundant_third_effect_adds_no_rank(panel, projection):
    fit = fit_panel("y ~ x + z | firm + year + region", panel)
    expected = fit_panel(TWO_WAY, panel)
    assert fit.df_residual == expected.df_residual
    assert_allclose(fit.params, expected.params, rtol=1e-10)


def test_singletons_are_counted_and_change_no_error(panel):
    # The last row is a singleton only once the one before it is removed.
    extra = panel.iloc[:3].assign(firm=[90, 91, 91], year=[2000, 1990, 2001])
    data = pd.concat([panel, extra], ignore_index=True)
    fit = fit_panel(TWO_WAY, data, groups="firm")
    expected = fit_panel(TWO_WAY, panel, groups="firm")
    assert "Singletons: 3." in str(fit)
    assert_allclose(fit.residuals[-3:], 0, atol=1e-12)
    for kind in ("classical", "hc1", "hc3", "cluster", "cr2"):
        assert_allclose(
            fit.interval(covariance=kind), expected.interval(covariance=kind), rtol=1e-8
        )


@pytest.mark.parametrize("family", [Poisson(), QuasiPoisson()])
def test_counts_match_statsmodels(panel, projection, family):
    fit = fit_panel(COUNTS, panel, family, exposure="w", covariance="classical")
    design = build_full_rank_design(panel, ["firm", "year"])
    model = sm.GLM(panel["count"].to_numpy(), design, sm.families.Poisson(), exposure=panel["w"])
    expected = model.fit(tol=1e-14, scale="X2" if "dispersion" in fit else None)
    assert_allclose(fit.params, expected.params[:2], rtol=1e-9)
    assert_allclose(fit.stderr, expected.bse[:2], rtol=1e-8)
    assert_allclose(fit.deviance, expected.deviance, rtol=1e-9)
    assert_allclose(fit.predict(panel, exposure="w").mean, expected.mu, rtol=1e-8)
    robust = model.fit(tol=1e-14, cov_type="HC0").cov_params()
    assert_allclose(fit.covariance("hc0"), robust[:2, :2], rtol=1e-7)


def test_level_whose_counts_are_all_zero_has_a_mean_of_zero(panel):
    is_zero = panel["firm"] == 4
    panel.loc[is_zero, "count"] = 0
    fit = fit_panel(COUNTS, panel, Poisson(), groups="firm")
    expected = fit_panel(COUNTS, panel[~is_zero], Poisson(), groups="firm")
    assert fit.fixed_effects["firm"][4] == -np.inf
    assert f"fitted mean are 0: {is_zero.sum()}." in str(fit)
    assert (fit.predict(panel).mean[is_zero] == 0).all()
    assert_allclose([fit.df_residual, fit.deviance], [expected.df_residual, expected.deviance])
    for kind in ("classical", "cluster", "cr2"):
        assert_allclose(
            fit.interval(covariance=kind), expected.interval(covariance=kind), rtol=1e-8
        )


def test_rows_that_two_effects_separate_are_given_no_weight(panel):
    # Only a count of 0 links the two halves, so one half's effects can run off together.
    other = make_panel(seed=1).assign(firm=lambda d: d["firm"] + 100, year=lambda d: d["year"] + 50)
    link = panel.iloc[:1].assign(year=2050, count=0)
    data = pd.concat([panel, other, link], ignore_index=True)
    fit = fit_panel(COUNTS, data, Poisson())
    expected = solve_poisson(build_design(data[:-1], ["firm", "year"]), data["count"][:-1])
    assert_allclose(fit.params, expected[:2], rtol=1e-9)
    assert fit.fitted[-1] == fit.predict(data).mean[-1] == 0


def test_predictor_that_separates_counts_is_named(panel):
    panel["z"] = panel.index < 3
    panel.loc[panel["z"], "count"] = 0
    with pytest.raises(ValueError, match=r"separation.*'z' goes to infinity"):
        fit_panel(COUNTS, panel, Poisson())


@pytest.mark.parametrize("firm_count", [300, 6000])
def test_poorly_connected_panel_converges(firm_count):
    data = make_chain(firm_count)
    fit = fit_panel("y ~ x + z | worker + firm", data, covariance="classical")
    rows = np.arange(len(data))
    blocks = [
        sparse.csc_array((np.ones(len(data)), (rows, data[name]))) for name in ("worker", "firm")
    ]
    indicators = sparse.hstack([blocks[0], blocks[1][:, 1:]], format="csc")
    values = data[[*SLOPES, "y"]].to_numpy()
    within = values - indicators @ splu((indicators.T @ indicators).tocsc()).solve(
        indicators.T @ values
    )
    assert_allclose(fit.params, np.linalg.lstsq(within[:, :2], within[:, 2])[0], rtol=1e-9)
    assert_allclose(fit.residuals, within[:, 2] - within[:, :2] @ fit.params, atol=1e-6)
    assert fit.df_residual == len(data) - 2 - indicators.shape[1]


def test_projection_that_does_not_converge_raises(monkeypatch):
    monkeypatch.setattr(sparse_projections, "_MAX_FACTOR_ENTRIES", 0)
    monkeypatch.setattr(sparse_projections, "_MAX_ITERATIONS", 10)
    with pytest.raises(ValueError, match="did not converge in 10 iterations"):
        fit_panel("y ~ x + z | worker + firm", make_chain(2500))


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("region", "'region' is constant within each level of 'firm'"),
        (
            "I(year * 0.1 + firm * 1e4)",
            r"'I\(.*' is collinear with the absorbed effects firm \+ year",
        ),
        ("I(0.3 * x + firm)", r"'x', 'I\(.*' are collinear once the effects"),
    ],
)
@pytest.mark.parametrize("family", [None, Poisson()])
def test_collinear_predictors_are_named(panel, projection, term, message, family):
    with pytest.raises(ValueError, match=message):
        fit_panel(f"count ~ x + z + {term} | firm + year", panel, family)


@pytest.mark.parametrize("seed", range(4))
def test_results_depend_on_no_unit_origin_label_or_row_order(seed):
    panel = make_panel(30, 5, seed)
    panel["y"] += panel["x"] * np.random.default_rng(seed).normal(size=len(panel)) * (seed % 2)
    fit = fit_panel(TWO_WAY, panel)
    changed = panel.assign(
        x=1e-9 * (panel["x"] + 1e5 * panel["firm"]),
        y=1e6 * (panel["y"] + 1e4 * panel["year"]),
        firm=pd.Categorical([f"firm {97 * index % 31}" for index in panel["firm"]]),
    )
    other = fit_panel(TWO_WAY, changed.sample(frac=1, random_state=0))
    assert_allclose(other.params / [1e15, 1e6], fit.params, rtol=1e-6)
    for kind in ("classical", "hc3", "hac"):
        limits = other.interval(covariance=kind) / [[1e15], [1e6]]
        assert_allclose(limits, fit.interval(covariance=kind), rtol=1e-5)
    assert (
        fit_panel(TWO_WAY, panel[::-1].assign(firm=-panel["firm"])).covariance_kind
        == fit.covariance_kind
    )


def test_missing_values_polars_and_interactions_give_the_clean_result(panel):
    expected = fit_panel(
        "y ~ x + z | firm + cell", panel[2:].assign(cell=panel["year"] * 2 + (panel["region"] > 2))
    )
    data = panel.assign(
        half=np.where(panel["region"] > 2, "north", "south"), firm=panel["firm"] * 1.0
    )
    data.loc[0, "firm"] = np.nan
    data.loc[1, "y"] = np.nan
    table = pl.DataFrame({name: column.tolist() for name, column in data.items()})
    for formula in ("y ~ x + z | C(firm) + half:year", "y ~ 0 + x + z|firm+half^year"):
        fit = fit_panel(formula, table, missing="drop")
        assert_allclose(fit.stderr, expected.stderr, rtol=1e-10)
        assert_allclose(fit.predict(data[2:]).mean, expected.fitted, atol=1e-10)
    assert fit.fixed_effects["half:year"].index.names == ["half", "year"]
    assert fit_panel("y ~ . | firm", panel[["y", "x", "firm"]]).names == ("x",)
    with pytest.raises(ValueError, match="The column 'firm' has missing"):
        fit_panel(TWO_WAY, data)


@pytest.mark.parametrize("family", [None, Poisson()])
@pytest.mark.parametrize("groups", [None, "firm"])
def test_each_data_set_of_a_stack_gets_its_own_fit(panel, projection, family, groups):
    y = np.random.default_rng(0).poisson(panel["count"] + 1, (3, len(panel))).astype(float)
    y[0, panel["firm"] == 2] = np.nan
    y[1, :5] = np.nan
    model = jaxreg.Linear("~ x + z | firm + year", family=family or jaxreg.families.Gaussian())
    fits = jaxreg.fit_many(model, y=y, data=panel, groups=groups, missing="drop")
    for index, responses in enumerate(y):
        single = jaxreg.fit(model, y=responses, data=panel, groups=groups, missing="drop")
        assert fits.covariance_kind[index] == single.covariance_kind
        assert_allclose(fits.interval()[index], single.interval(), rtol=1e-7)
        assert_allclose(fits[index].stderr, single.stderr, rtol=1e-7)
        effects = fits.fixed_effects["firm"][index].dropna()
        assert_allclose(effects, single.fixed_effects["firm"], atol=1e-8)


def test_long_table_absorbs_effects_in_each_level():
    data = pd.concat([make_panel(9 + seed, seed=seed).assign(sample=seed) for seed in range(3)])
    fits = jaxreg.fit_many(jaxreg.Linear(TWO_WAY), data=data, by="sample")
    single = fit_panel(TWO_WAY, data[data["sample"] == 1])
    assert_allclose(fits.interval()[1], single.interval(), rtol=1e-9)
    assert_allclose(fits.fixed_effects["firm"][1], single.fixed_effects["firm"], atol=1e-10)


def test_default_errors_allow_for_correlation_within_a_firm():
    rng = np.random.default_rng(0)
    firm = np.arange(40).repeat(10)
    x = rng.normal(size=(40, 10)).cumsum(axis=1).ravel()
    y = rng.normal(size=(400, 40, 10)).cumsum(axis=2).reshape(400, -1)
    fits = jaxreg.fit_many(jaxreg.Linear("~ x | firm"), y=y, data={"x": x, "firm": firm})
    coverage = {
        kind: (fits.interval(covariance=kind)[:, 0].prod(axis=-1) < 0).mean()
        for kind in ("classical", "auto")
    }
    assert coverage["classical"] < 0.8
    assert abs(coverage["auto"] - 0.95) < 3 * np.sqrt(0.95 * 0.05 / 400)
    assert "correlation within firm" in str(fits[int(np.argmax(fits.covariance_kind == "hac"))])


def test_unknown_level_is_named_in_a_prediction(panel):
    with pytest.raises(ValueError, match=r"'firm' has the level 99.*fixed effect is unknown"):
        fit_panel(TWO_WAY, panel).predict({"x": 0, "z": 0, "firm": 99, "year": 2000})


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (jaxreg.Linear("y ~ x | firm", ridge=1), r"`ridge`.*\+ C\(firm\)"),
        (jaxreg.Linear("y ~ x | firm", noise=jaxreg.noise.AR()), "`noise`"),
        (jaxreg.Linear("I(y > 0) ~ x | firm:year", family=Binomial()), r"C\(firm\):C\(year\)"),
        (jaxreg.Linear("y ~ 1 | firm"), "needs a predictor before"),
        (jaxreg.Linear("y ~ x |"), "must be followed by column names"),
        (jaxreg.Linear("y ~ x | log(firm)"), "got 'log"),
        (jaxreg.Linear("y ~ x | firm * year"), r"got '\*'"),
        (jaxreg.Linear("y ~ x | firm | z ~ w"), "instrumental variables"),
        (jaxreg.Linear("y ~ x | frim"), "needs the column 'frim'"),
        (jaxreg.Linear("y ~ x | " + " + ".join(f"f{j}" for j in range(17))), "the limit is 16"),
    ],
)
def test_unsupported_formula_is_refused(panel, model, message):
    with pytest.raises(ValueError, match=message):
        jaxreg.fit(model, data=panel)


def test_too_many_levels_are_refused(panel, monkeypatch):
    monkeypatch.setattr("jaxreg.data.absorbed_levels.MAX_ABSORBED_LEVELS", 19)
    with pytest.raises(ValueError, match=r"20 levels; the limit is 19.*'firm', with 14"):
        fit_panel(TWO_WAY, panel)


@pytest.mark.parametrize(
    ("term", "effects"),
    [("(days | subject)", "1 + days"), ("(1|subject)", "1"), ("(0 + days || subject)", "0 + days")],
)
def test_random_effects_term_is_translated(term, effects):
    data = {"y": [1.0, 2.0], "days": [0.0, 1.0], "subject": ["a", "b"]}
    with pytest.raises(ValueError, match='groups="subject"') as error:
        fit_panel(f"y ~ days + {term}", data)
    assert f'posterior(fit, group_effects="{effects}")' in str(error.value)


def test_bar_inside_a_python_factor_is_an_operator(panel):
    fit = fit_panel("y ~ I((x > 0) | (z > 0)) | firm", panel)
    expected = fit_panel("y ~ a | firm", panel.assign(a=(panel["x"] > 0) | (panel["z"] > 0)))
    assert_allclose(fit.params, expected.params)


def test_tolerances_of_a_large_panel_keep_the_digits_of_errors_and_intervals(monkeypatch):
    data = make_panel(60, 6)
    design = build_design(data, ["firm", "year"])
    residuals = data["y"].to_numpy() - design @ solve_least_squares(design, data["y"])
    stderr, df = compute_corrected_errors(design, residuals, data["site"].to_numpy(), 0.5)
    monkeypatch.setattr(group_hat, "_MAX_PRECISE_ROWS", 0)
    fit = fit_panel(TWO_WAY, data, groups="site")
    assert_allclose(fit.stderr, stderr, rtol=1e-5)
    assert_allclose(np.diff(fit.interval())[:, 0], 2 * stats.t.ppf(0.975, df) * stderr, rtol=1e-4)


def test_error_of_a_nested_effect_follows_its_own_rows():
    rng = np.random.default_rng(0)
    firm, year = np.indices((600, 20)).reshape(2, -1)
    state = firm // 30
    data = pd.DataFrame({"firm": firm, "year": year, "state": state})
    data["x"] = rng.normal(size=len(firm))
    # The variance is 4 times the mean. A tenth of it is shared within each state and year.
    shocks = rng.normal(size=(20, 20))[state, year]
    noise = np.sqrt(0.1) * shocks + np.sqrt(0.9) * rng.normal(size=len(firm))
    data["count"] = np.round(400 + 40 * noise)
    fit = fit_panel("count ~ x | firm + year", data, Poisson(), groups="state")
    # The errors of a firm's 20 rows and of a year's 20 states, less their common part.
    expected = 40 * np.sqrt(1 / 20 + 0.1 / 20 + 0.9 / 600)
    assert_allclose(fit.predict({"x": 0, "firm": 0, "year": 0}).sd, expected, rtol=0.05)


def test_absorbed_main_effect_of_an_interaction_has_a_remedy(panel):
    with pytest.raises(ValueError, match=r"`a \* b - b` removes only a main effect"):
        fit_panel("y ~ x * region | firm", panel)
    assert fit_panel("y ~ x * region - region | firm", panel).names == ("x", "x:region")
