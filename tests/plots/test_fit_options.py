"""The residual panel, overlays and legend of `plots.fit`, and the titles of a corner plot."""

import re

import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.colors import to_hex
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import plots

X = np.linspace(0, 10, 200)
Y = 1 + 0.1 * X + np.random.default_rng(0).uniform(-1, 1, len(X))


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_residual_panel_shows_each_residual_against_x():
    top, bottom = plots.fit(jaxreg.fit(jaxreg.Linear(), X, Y), residuals=True)
    expected = np.column_stack([X, Y - np.polyval(np.polyfit(X, Y, 1), X)])
    assert_allclose(bottom.collections[0].get_offsets(), expected, atol=1e-10)
    assert (top.get_xlabel(), bottom.get_xlabel()) == ("", "x")
    assert top.get_shared_x_axes().joined(top, bottom)


def test_overlaid_fits_have_one_legend_entry_and_one_color_each():
    ax = None
    for offset, (label, color) in enumerate([("$a$", None), ("b", None), ("c", "#123456")]):
        ax = plots.fit(jaxreg.fit(jaxreg.Linear(), X, Y + offset), label=label, color=color, ax=ax)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["$a$", "b", "c"]
    colors = [to_hex(line.get_color()) for line in ax.lines]
    assert len(set(colors)) == 3
    assert colors[2] == to_hex(ax.collections[-3].get_facecolor()[0]) == "#123456"


@pytest.mark.parametrize("row_count", [2000, 30_000])
@pytest.mark.parametrize("residuals", [False, True])
def test_legend_covers_no_point_of_data_that_fill_the_axes(row_count, residuals):
    x, y = np.random.default_rng(1).uniform(size=(2, row_count))
    ax = np.ravel(plots.fit(jaxreg.fit(jaxreg.Linear(), x, y), residuals=residuals))[0]
    ax.figure.draw_without_rendering()
    box = ax.get_legend().get_window_extent()
    assert box.count_contains(ax.transData.transform(np.column_stack([x, y]))) == 0


@pytest.mark.extended
def test_components_are_drawn_as_the_fit_reports_them():
    fit = jaxreg.fit(jaxreg.GP(), X[::5], np.sin(X[::5]) + Y[::5] / 5)
    lines = {line.get_label(): line for line in plots.fit(fit, components=True).lines}
    for name in fit.components(X):
        x, y = lines[name].get_data()
        assert_allclose(y, fit.components(x)[name].mean, atol=1e-9)


def test_corner_titles_give_the_mode_and_hdi_of_every_parameter():
    boot = jaxreg.bootstrap(jaxreg.fit(jaxreg.Linear(), X, Y), 2000, seed=0)
    grid = plots.corner(boot, names=["x", "noise_sd"], titles=True)
    for panel, name in zip(np.diagonal(grid), ["x", "noise_sd"], strict=True):
        mode, lower, upper = map(float, re.findall(r"[\d.]+", panel.get_title()))
        draws = boot[name]
        assert abs(mode - np.median(draws)) < 0.4 * draws.std()
        assert np.mean((lower <= draws) & (draws <= upper)) == pytest.approx(0.95, abs=0.015)
    (dot,) = (line for line in grid[1, 0].lines if line.get_marker() == "o")
    assert np.isfinite(dot.get_xydata()).all()


def test_residuals_of_known_error_bars_are_in_units_of_those():
    sigma = np.linspace(0.5, 3, len(X))
    fit = jaxreg.fit(jaxreg.Linear(), X, Y, sigma=sigma)
    np.testing.assert_allclose(
        plots.residuals(fit).collections[0].get_offsets()[:, 1], fit.residuals / sigma
    )


@pytest.mark.extended
def test_residuals_of_a_noise_model_are_whitened():
    fit = jaxreg.fit(
        jaxreg.Linear(noise=jaxreg.noise.Power()), "income", "food", data=jaxreg.datasets.engel()
    )
    sd = fit["noise_sd"] * fit.fitted ** fit["noise_power"]
    np.testing.assert_allclose(
        plots.residuals(fit).collections[0].get_offsets()[:, 1], fit.residuals / sd
    )
