import jax
import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import Linear, plots, splits
from tests.helpers import make_regression_data

NAME = r"cost $\oops$ <b>"


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def build_plot_functions(n):
    x, y = make_regression_data(n, 1)
    fit = jaxreg.fit(Linear(), NAME, "$y^$", data={NAME: x[:, 0], "$y^$": y})
    boot = jaxreg.bootstrap(fit, 99, seed=0)
    cv = jaxreg.cross_validate(fit, splits.KFold(3), seed=0)
    return {
        "fit": lambda ax: plots.fit(boot, truth=lambda x: 1 + x, ax=ax),
        "effect": lambda ax: plots.effect(boot, NAME, ax=ax),
        "ensemble": lambda ax: plots.ensemble(boot, ax=ax),
        "folds": lambda ax: plots.folds(cv, ax=ax),
        "parameters": lambda ax: plots.parameters(boot, NAME, ax=ax)[0],
        "parity": lambda ax: plots.parity(cv, color=NAME, ax=ax),
        "residuals": lambda ax: plots.residuals(cv, ax=ax),
        "residual_histogram": lambda ax: plots.residual_histogram(fit, ax=ax),
        "qq": lambda ax: plots.qq(fit, ax=ax),
        "calibration": lambda ax: plots.calibration(fit, ax=ax),
        "scores": lambda ax: plots.scores({NAME: cv}, ax=ax),
        "selection": lambda ax: plots.selection(jaxreg.select(fit, {NAME: Linear()}), ax=ax),
    }


@pytest.mark.parametrize("n", [30, 50_000])
def test_each_plot_draws_on_ax_sets_labels_and_does_not_parse_tex(n):
    before = dict(mpl.rcParams)
    plot_functions = build_plot_functions(n)
    overlays = {"bands", "corner", "forest", "predictive", "trace"}  # Tested with the draws.
    studies = {"coverage", "power", "ranks", "zip_plot"}  # Tested with the studies.
    assert {*plot_functions, *overlays, *studies, "diagnostics"} == set(plots.__all__)
    for name, draw_plot in plot_functions.items():
        ax = plt.figure().subplots()
        assert draw_plot(ax) is ax and ax.get_ylabel(), name
        # Drawing would raise if the names were read as TeX.
        ax.figure.canvas.draw()
        assert sum(len(collection.get_offsets()) for collection in ax.collections) <= 5000, name
    assert dict(mpl.rcParams) == before


def test_plotted_values_match_reference_values():
    x, y = make_regression_data(d=1)
    fit = jaxreg.fit(Linear(), x, y, sigma=np.linspace(1, 2, 40))
    ax = plots.fit(fit)
    bars = np.array(ax.collections[0].get_segments())
    assert_allclose(np.diff(bars[..., 1]).ravel(), 2 * np.linspace(1, 2, 40))
    grid, curve = ax.lines[-1].get_data()
    assert_allclose(curve, np.polyval(np.polyfit(x[:, 0], y, 1, w=1 / np.linspace(1, 2, 40)), grid))
    fit = jaxreg.fit(Linear(), x, y)
    expected = scipy.stats.norm.ppf((np.arange(40) + 0.5) / 40), np.sort(fit.residuals)
    assert_allclose(plots.qq(fit).collections[0].get_offsets().T, expected)
    levels, covered = plots.calibration(np.linspace(0.25, 0.75, 1000)).lines[-1].get_data()
    assert_allclose(covered, np.minimum(2 * levels, 1), atol=0.003)


def test_degenerate_fits_can_be_drawn():
    anscombe_fit = jaxreg.fit(
        Linear("y ~ x"), data=jaxreg.datasets.anscombe().query("dataset == 'IV'")
    )
    assert "row 7" in plots.diagnostics(anscombe_fit)[4].get_legend().get_texts()[0].get_text()
    pairs = jaxreg.bootstrap(anscombe_fit, 199, scheme="pairs", seed=0)
    assert "failed" in plots.parameters(pairs)[0].get_legend().get_texts()[0].get_text()
    exact = jaxreg.fit(Linear(), np.arange(9), np.full(9, 1e20))
    spline = jaxreg.fit(Linear("co2 ~ bs(time, df=5)"), data=jaxreg.datasets.co2())
    for ax in (
        plots.fit(pairs),
        plots.ensemble(pairs),
        plots.fit(spline),
        plots.residual_histogram(exact),
    ):
        ax.figure.canvas.draw()


def test_a_curve_needs_one_predictor():
    with pytest.raises(ValueError, match="parity"):
        plots.fit(jaxreg.fit(Linear(), *make_regression_data()))


def test_categories_color_points_and_tuples_label_models():
    x, y = make_regression_data(d=1)
    fit = jaxreg.fit(jaxreg.RadialBasis(1), x, y)
    ax = plots.parity(fit, color=["p", "q", None, "$r"] * 10)
    assert [text.get_text() for text in ax.figure.axes[1].get_yticklabels()] == ["$r", "p", "q"]
    assert ax.collections[0].get_cmap().N == 3
    selection = jaxreg.select(fit, centers=[np.linspace(-2, 2, k) for k in (2, 5)])
    assert [text.get_text() for text in plots.selection(selection).get_xticklabels()] == [
        "-2, 2",
        "5 values",
    ]


def simulate_noise(key, scenario):
    return tuple(jax.random.normal(key, (2, 3)))


def test_coverage_bars_are_wilson_intervals_even_at_full_coverage():
    methods = {"always": lambda x: {"x": (1, 0, 2)}, "half": lambda x: {"x": (1, 1 + x[0], 99)}}
    study = jaxreg.study(simulate_noise, methods, truth={"x": 1}, n_datasets=20, seed=0)
    (ax,) = plots.coverage(study)
    for bars, coverage in zip(ax.containers, study.summary()["coverage"], strict=True):
        expected = scipy.stats.binomtest(round(20 * coverage), 20).proportion_ci(method="wilson")
        assert_allclose(bars.lines[2][0].get_segments()[0][:, 0] / 100, expected, atol=1e-4)
