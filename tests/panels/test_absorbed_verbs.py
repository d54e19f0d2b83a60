"""The verbs that refit a model with absorbed effects, against refits with indicator columns."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import plots
from jaxreg.families import Poisson, QuasiPoisson
from tests.panels.reference import (
    build_design,
    fit_panel,
    make_panel,
    solve_least_squares,
    solve_poisson,
)

TWO_WAY = "y ~ x + z | firm + year"
COUNTS = "count ~ x + z | firm + year"
INDICATORS = "y ~ x + z + C(firm) + C(year)"
EFFECTS = ["firm", "year"]
EXTENDED = pytest.mark.extended


@pytest.fixture
def panel():
    return make_panel()


@pytest.mark.parametrize(
    ("groups", "family"),
    [
        (None, None),
        pytest.param("firm", None, marks=EXTENDED),
        pytest.param("site", None, marks=EXTENDED),
        pytest.param("firm", Poisson(), marks=EXTENDED),
    ],
)
def test_resamples_absorb_the_effects_again(groups, family):
    panel = make_panel(kept_share=0.95)
    fit = fit_panel(TWO_WAY if family is None else COUNTS, panel, family, groups=groups)
    units = np.arange(len(panel)) if groups is None else panel[groups].to_numpy()
    indices = np.random.default_rng(0).integers(units.max() + 1, size=(12, units.max() + 1))
    boot = jaxreg.bootstrap(fit, indices=indices)
    design = build_design(panel, EFFECTS)
    for draw, row in zip(boot.draws, indices, strict=True):
        counts = np.bincount(row, minlength=len(row))[units]
        if family is None:
            expected = solve_least_squares(design, panel["y"], counts)
        else:
            expected = solve_poisson(design, panel["count"], counts=counts)
        assert_allclose(draw, expected[:2], atol=1e-7)


@EXTENDED
@pytest.mark.parametrize(
    ("scheme", "groups"),
    [
        ("residual", None),
        ("wild", None),
        ("bayesian", None),
        ("wild_cluster", "firm"),
        ("wild_cluster", "site"),
    ],
)
def test_scheme_gives_the_draws_and_t_statistics_of_the_indicator_model(scheme, groups):
    panel = make_panel(kept_share=0.95)
    boot, expected = (
        jaxreg.bootstrap(
            fit_panel(formula, panel, groups=groups, weights="w"), 199, scheme=scheme, seed=0
        )
        for formula in (TWO_WAY, INDICATORS)
    )
    assert_allclose(boot.draws, expected.draws[:, 1:3], atol=1e-7)
    limits = expected.interval(method="studentized")[1:3]
    assert_allclose(boot.interval(method="studentized"), limits, atol=1e-6)
    if scheme != "bayesian":
        assert_allclose(boot["noise_sd"], expected["noise_sd"], rtol=1e-7)


@EXTENDED
def test_parametric_bootstrap_reproduces_classical_errors_and_bands(panel):
    fit = fit_panel(TWO_WAY, panel, covariance="classical")
    boot = jaxreg.bootstrap(fit, scheme="parametric", seed=0)
    assert_allclose(boot.stderr, fit.stderr, rtol=4 / np.sqrt(2 * 9999))
    assert_allclose(boot["noise_sd"].std(), fit.noise_sd / np.sqrt(2 * fit.df_residual), rtol=0.04)
    bands = boot.predict(panel[:9])
    expected = fit.predict(panel[:9])
    assert_allclose(np.diff(bands.confidence_band()), np.diff(expected.confidence_band()), rtol=0.1)
    assert_allclose(np.diff(bands.prediction_band()), np.diff(expected.prediction_band()), rtol=0.1)


@EXTENDED
@pytest.mark.parametrize(
    ("family", "scheme", "kind"),
    [
        (Poisson(), "parametric", "classical"),
        (Poisson(), "auto", "hc2"),
        (QuasiPoisson(), "auto", "hc2"),
    ],
)
def test_bootstrap_of_counts_has_the_analytic_errors(family, scheme, kind):
    panel = make_panel(30, 6)
    panel.loc[panel["firm"] == 0, "count"] = 0
    fit = fit_panel(COUNTS, panel, family, exposure="w")
    boot = jaxreg.bootstrap(fit, 999, scheme=scheme, seed=0)
    assert boot.n_failed == 0
    assert_allclose(boot.stderr, np.sqrt(np.diag(fit.covariance(kind))), rtol=0.1)
    assert np.isfinite(boot.summary()[["lower", "upper"]]).all(axis=None)


def test_scheme_for_one_series_is_refused(panel):
    for scheme in ("block", "sieve"):
        with pytest.raises(ValueError, match="pass that column as `groups`"):
            jaxreg.bootstrap(fit_panel(TWO_WAY, panel), scheme=scheme)


@pytest.mark.parametrize("family", [None, Poisson()])
@pytest.mark.parametrize("verb", [jaxreg.loo, lambda fit: jaxreg.cross_validate(fit, seed=0)])
def test_held_out_predictions_come_from_the_training_rows_alone(family, verb):
    panel = make_panel(8, 5)
    panel.loc[0, "firm"] = 99
    validation = verb(fit_panel(TWO_WAY if family is None else COUNTS, panel, family))
    design = build_design(panel, EFFECTS)
    points = panel[1:4]
    for split, params in enumerate(validation.params):
        is_training = validation.split != split
        if family is None:
            coefficients = solve_least_squares(design, panel["y"], is_training)
        else:
            coefficients = solve_poisson(design, panel["count"], counts=is_training)
        means = design @ coefficients if family is None else np.exp(design @ coefficients)
        is_known = panel["firm"].isin(panel["firm"][is_training]) & panel["year"].isin(
            panel["year"][is_training]
        )
        assert_allclose(params, coefficients[:2], atol=1e-7)
        expected = np.where(is_known, means, np.nan)[~is_training]
        assert_allclose(validation.predictions[~is_training], expected, rtol=1e-6)
    assert "whose fixed effects their split does not determine" in str(validation)
    assert validation.predict(points).prediction_band(0.5).shape == (3, 2)


def test_loo_says_why_groups_with_their_own_effects_have_no_scores(panel):
    loo = jaxreg.loo(fit_panel(TWO_WAY, panel, groups="firm"))
    assert "influence and jackknife errors" in " ".join(str(loo).split())


def test_influence_and_jackknife_bands_match_the_indicator_model(panel):
    loo, expected = (
        jaxreg.loo(fit_panel(formula, panel, weights="w")) for formula in (TWO_WAY, INDICATORS)
    )
    assert_allclose(loo.influence(), expected.influence(), rtol=1e-8)
    assert_allclose(loo.stderr, expected.stderr[1:3], rtol=1e-8)
    bands = (
        result.predict(panel[:5], weights="w").prediction_band(0.8) for result in (loo, expected)
    )
    assert_allclose(*bands, rtol=1e-8)


@pytest.mark.parametrize("groups", ["firm", "site"])
def test_leaving_out_a_group_matches_refitting(panel, groups):
    loo = jaxreg.loo(fit_panel(TWO_WAY, panel, groups=groups))
    design = build_design(panel, EFFECTS)
    for label, params in enumerate(loo.params):
        expected = solve_least_squares(design, panel["y"], panel[groups] != label)
        assert_allclose(params, expected[:2], atol=1e-8)
    assert np.isnan(loo.predictions).all() == (groups == "firm")
    assert "Leave-one-group-out" in str(loo)


def test_validation_that_can_predict_no_row_is_refused(panel):
    fit = fit_panel(TWO_WAY, panel, groups="firm")
    for verb in (jaxreg.cross_validate, lambda fit: jaxreg.select(fit, [fit.model])):
        with pytest.raises(ValueError, match="fit without `groups`"):
            verb(fit)


def test_select_compares_models_on_the_rows_that_all_can_predict(panel):
    panel.loc[0, "firm"] = 99
    models = {"pooled": jaxreg.Linear("y ~ x + z"), "absorbed": jaxreg.Linear(TWO_WAY)}
    selection = jaxreg.select(fit_panel("y ~ x", panel), models)
    for label, model in models.items():
        errors = (jaxreg.loo(jaxreg.fit(model, data=panel)).predictions - panel["y"])[1:]
        assert_allclose(selection.summary().loc[label, "rmse"], np.sqrt(np.mean(errors**2)))


def test_residual_checks_match_the_indicator_model(panel):
    panel = panel.sort_values(EFFECTS)
    checks, expected = (
        jaxreg.check_residuals(fit_panel(formula, panel)) for formula in (TWO_WAY, INDICATORS)
    )
    names = ["normality", "independence", "outliers", "influence"]
    assert_allclose(checks.loc[names, "statistic"], expected.loc[names, "statistic"], rtol=1e-8)
    assert_allclose(checks.loc[names, "p_value"], expected.loc[names, "p_value"], atol=0.05)


def test_posterior_names_the_alternatives(panel):
    with pytest.raises(ValueError, match=r'C\(firm\).*groups="firm"'):
        jaxreg.posterior(fit_panel(TWO_WAY, panel, groups="firm"))


def test_saved_and_pickled_results_keep_the_effects(panel, tmp_path):
    fit = fit_panel("y ~ x + z | firm + shift:year", make_panel(30, 4))
    jaxreg.save(jaxreg.loo(fit), tmp_path / "loo.npz")
    for restored in (jaxreg.load(tmp_path / "loo.npz").fit, pickle.loads(pickle.dumps(fit))):
        assert_allclose(restored.interval(), fit.interval())
        assert all(
            restored.fixed_effects[name].equals(values)
            for name, values in fit.fixed_effects.items()
        )
    assert jaxreg.load(tmp_path / "loo.npz", fit=fit).fit is fit


@EXTENDED
@pytest.mark.parametrize(("family", "groups"), [(None, None), (None, "firm"), (Poisson(), None)])
def test_check_coverage_finds_nominal_coverage(family, groups):
    fit = fit_panel(TWO_WAY if family is None else COUNTS, make_panel(30, 5), family, groups=groups)
    check = jaxreg.check_coverage(fit, 400, methods=["analytic"], seed=0)
    coverage = check.summary()["coverage"].xs("x", level="parameter")
    assert_allclose(coverage, 0.95, atol=3.5 * np.sqrt(0.95 * 0.05 / 400))


@EXTENDED
def test_plots_draw_or_name_the_alternative(panel):
    fit = fit_panel("y ~ x | firm", panel)
    offsets = plots.parity(fit).collections[0].get_offsets()
    assert_allclose(np.sort(offsets, axis=None), np.sort([*fit.fitted, *panel["y"]]))
    assert plots.diagnostics(fit) is not None
    with pytest.raises(ValueError, match=r"plots\.parity"):
        plots.fit(fit)
