"""Every verb on a global fit, against the same fit written as one ordinary curve."""

from dataclasses import replace

import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import plots
from jaxreg.studies import Analytic
from tests.levels.helpers import DECAY, fit_as_one_curve, fit_decays, make_decays

pytestmark = pytest.mark.extended

TABLE = make_decays([14, 9, 20])
POINTS = {"t": [0.5, 3.0, 1.0], "run": [2, 0, 2]}


@pytest.fixture(scope="module")
def fit():
    return fit_decays(TABLE)


@pytest.fixture(scope="module")
def dense_fit():
    return fit_as_one_curve(TABLE)


def test_profile_intervals_match(fit, dense_fit):
    settings = {"method": "profile", "covariance": "classical"}
    assert_allclose(fit.interval(**settings), dense_fit.interval(**settings), rtol=1e-6)


@pytest.mark.parametrize("scheme", ["residual", "wild"])
def test_refits_and_their_t_statistics_match(fit, dense_fit, scheme):
    boot, expected = (jaxreg.bootstrap(f, 399, scheme=scheme, seed=0) for f in (fit, dense_fit))
    assert_allclose(boot.draws, expected.draws, rtol=1e-5)
    for method in ("studentized", "bca"):
        assert_allclose(boot.interval(method=method), expected.interval(method=method), rtol=1e-4)
    bands = (b.predict(POINTS, method="studentized").confidence_band() for b in (boot, expected))
    assert_allclose(*bands, rtol=1e-4)
    ratios = (
        b.derive(lambda p, name=b.names[1]: p[name] / p["rate"] + p["noise_sd"])
        for b in (boot, expected)
    )
    assert_allclose(*(ratio.interval(method="studentized") for ratio in ratios), rtol=1e-4)


def test_no_level_vanishes_from_a_resample():
    model = replace(DECAY, fixed={"offset": 2})
    fit = fit_decays(make_decays([40, 2, 30]), model)
    # Without strata, 13% of the resamples would have no row of the second level.
    assert jaxreg.bootstrap(fit, 199, scheme="pairs", seed=0).n_failed == 0
    with pytest.raises(ValueError, match="could omit a level of 'run'"):
        jaxreg.bootstrap(fit, scheme="block")
    validation = jaxreg.cross_validate(fit, jaxreg.splits.KFold(2, repeats=20), seed=0)
    assert not validation.status.any()
    clustered = fit_decays(make_decays([40, 2, 30]), model, groups="run")
    with pytest.raises(ValueError, match="a group has no other to be resampled with"):
        jaxreg.bootstrap(clustered, scheme="cluster")


def test_validation_matches(fit, dense_fit):
    loo, expected = jaxreg.loo(fit), jaxreg.loo(dense_fit)
    assert_allclose(loo.predictions, expected.predictions, rtol=1e-6)
    assert_allclose(loo.cooks_distance, expected.cooks_distance, rtol=1e-3)
    bands = (result.predict(POINTS).prediction_band(0.8) for result in (loo, expected))
    assert_allclose(*bands, rtol=1e-6)
    selection = jaxreg.select(fit, shared=[["rate"], ["amplitude", "rate"]])
    assert selection.best.shared == ("rate",)
    assert_allclose(selection.summary()["rmse"].iloc[0], expected.scores()["rmse"], rtol=1e-6)
    assert jaxreg.select(fit, {"same": replace(DECAY)}).validation("same").fit.names == fit.names


def test_posterior_is_near_the_fit_and_survives_a_file(fit, tmp_path):
    post = jaxreg.posterior(fit, seed=0)
    half_widths = np.diff(fit.interval(covariance="classical")) / 2
    assert_allclose((post.interval() - fit.params[:, None]) / half_widths, [[-1, 1]] * 7, atol=0.2)
    assert_allclose(post.predict(POINTS).mean, fit.predict(POINTS).mean, atol=0.02)
    boot = jaxreg.bootstrap(fit, 399, scheme="residual", seed=0)
    comparison = jaxreg.compare(bootstrap=boot, bayes=post).xs("bayes", level="method")
    assert_allclose(comparison["width_ratio"], 1, atol=0.2)
    for result in (post, boot):
        jaxreg.save(result, tmp_path / "result.npz")
        assert_allclose(jaxreg.load(tmp_path / "result.npz").interval(), result.interval())
        loaded = jaxreg.load(tmp_path / "result.npz", fit=fit_decays(TABLE))
        assert_allclose(loaded.predict(POINTS).sd, result.predict(POINTS).sd, rtol=1e-6)


def test_coverage_check_simulates_each_levels_noise():
    fit = fit_decays(make_decays([14, 9, 20], sd=[0.02, 0.02, 0.3]))
    check = jaxreg.check_coverage(fit, 300, methods=["analytic", "classical"], seed=0)
    coverage = check.summary()["coverage"].xs("amplitude[2]", level="parameter")
    assert coverage["classical"] < 0.88
    assert coverage["analytic"] > 0.91


def test_study_takes_by_and_shared():
    def simulate(rng, scenario):
        y = TABLE["mean"].to_numpy() + rng.normal(0, 0.1, len(TABLE))
        labels = np.array(list("abc"))[TABLE["run"]]
        return {"x": TABLE["t"].to_numpy(), "y": y, "by": labels, "shared": ["rate"]}

    truth = {"rate": 0.8, "amplitude[b]": 5}
    study = jaxreg.study(simulate, {"fit": Analytic(DECAY)}, truth=truth, n_datasets=40, seed=0)
    assert (study.summary()["coverage"] > 0.84).all()


def test_serial_noise_is_found_within_interleaved_levels():
    table = make_decays([120] * 3, sd=0)
    rng = np.random.default_rng(0)
    for _, rows in table.groupby("run"):
        innovations = rng.normal(0, 0.05, 220)
        table.loc[rows.index, "y"] += np.convolve(innovations, 0.8 ** np.arange(100))[100:220]
    fit = fit_decays(table)
    assert fit.covariance_kind == "hac"
    # The sd of a mean of such a series is 3 times that of independent rows.
    assert (fit.stderr / np.sqrt(fit.covariance("classical").diagonal()))[4:].min() > 1.8
    assert_allclose(fit_decays(table.sort_values(["run", "t"])).interval(), fit.interval(), 1e-7)
    boot = jaxreg.bootstrap(fit, 399, seed=0)
    assert boot.scheme == "sieve"
    assert_allclose(boot.stderr[4:], fit.stderr[4:], rtol=0.4)
    assert_allclose(np.diff(boot.interval()), np.diff(fit.interval()), rtol=0.3)


def test_plot_has_each_levels_curve():
    table = TABLE.assign(run=TABLE["run"].map({0: "$a$", 1: "_b", 2: "c"}))
    fit = fit_decays(table)
    main, lower = plots.fit(fit, residuals=True)
    assert [text.get_text() for text in main.get_legend().get_texts()] == ["$a$", "_b", "c"]
    for line, label in zip(main.lines, fit.levels, strict=True):
        x, y = line.get_data()
        assert_allclose(y, fit.predict({"t": x, "run": label}).mean)
    assert sum(len(points.get_offsets()) for points in lower.collections) == len(table)
    plt.close(main.figure)
