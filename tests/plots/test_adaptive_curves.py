"""Drawn curves and bands stay within a pixel of `predict`, at any axis scale and zoom."""

import pickle

import matplotlib.pyplot as plt
import numpy as np
import pytest

import jaxreg
from jaxreg import plots

CENTER = 1713.37
WIDTH = 0.15


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def compute_saturation(x, top, half):
    return top * x / (half + x)


# The curves are formulas, which need no compilation.
@pytest.fixture(scope="module")
def dose_fit():
    x = np.append(0, np.geomspace(1e-10, 1e-4, 39))
    y = compute_saturation(x, 1, 1e-9) + np.random.default_rng(0).normal(0, 0.02, 40)
    return jaxreg.fit(jaxreg.Linear("y ~ 0 + I(x / (1e-9 + x))"), data={"x": x, "y": y})


@pytest.fixture(scope="module")
def spectrum_fit():
    # Too many rows for all to be seeds, and a line that is much narrower than a pixel.
    x = np.linspace(400, 4000, 36_001)
    noise = np.random.default_rng(0).normal(0, 0.01, len(x))
    y = np.exp(-0.5 * ((x - CENTER) / WIDTH) ** 2) + noise
    model = jaxreg.Linear(f"y ~ 0 + exp(-0.5 * ((x - {CENTER}) / {WIDTH}) ** 2)")
    return jaxreg.fit(model, data={"x": x, "y": y})


def assert_within_a_pixel(ax, vertices, function, domain, extra_x=()):
    """Compare a polyline with `function` vertically, at dense visible points."""
    width = np.linspace(ax.bbox.x0, ax.bbox.x1, 4001)
    x = np.append(
        ax.transData.inverted().transform(np.c_[width, np.zeros_like(width)])[:, 0], extra_x
    )
    lower, upper = sorted(ax.get_xlim())
    x = x[(x >= max(lower, domain[0])) & (x <= min(upper, domain[1]))]
    expected = ax.transData.transform(np.c_[x, function(x)])
    expected = expected[(expected[:, 1] > ax.bbox.y0) & (expected[:, 1] < ax.bbox.y1)]
    drawn = ax.transData.transform(vertices)
    drawn = drawn[np.argsort(drawn[:, 0])]
    assert len(expected) > 100
    assert np.abs(np.interp(expected[:, 0], *drawn.T) - expected[:, 1]).max() < 1


def get_upper_edge(band):
    vertices = band.get_paths()[0].vertices
    return vertices[len(vertices) // 2 + 1 : -1]


@pytest.mark.parametrize("scale_first", [True, False])
def test_curve_band_and_truth_follow_a_log_axis(dose_fit, scale_first):
    ax = plt.figure().subplots()
    if scale_first:
        ax.set_xscale("log")
    plots.fit(dose_fit, truth=lambda x: compute_saturation(x, 1, 1e-9), ax=ax)
    ax.set_xscale("log")
    for limits in ((1e-11, 1e-3), (3e-9, 2e-10)):
        ax.set_xlim(limits)
        ax.figure.canvas.draw()
        curve, truth = (line.get_xydata() for line in ax.lines)
        assert_within_a_pixel(
            ax, curve, lambda x: compute_saturation(x, dose_fit.params[0], 1e-9), (0, 1e-4)
        )
        assert_within_a_pixel(ax, truth, lambda x: compute_saturation(x, 1, 1e-9), (0, 1e-4))
        assert_within_a_pixel(
            ax,
            get_upper_edge(ax.collections[-1]),
            lambda x: dose_fit.predict(x).confidence_band()[:, 1],
            (0, 1e-4),
        )


def test_a_narrow_line_is_resolved_at_every_zoom(spectrum_fit):
    (height,) = spectrum_fit.params
    ax = plots.fit(spectrum_fit)
    for x_limits, y_limits in [
        (None, None),
        ((1712, 1715), None),
        ((CENTER - 0.01, CENTER + 0.01), (0.995 * height, 1.001 * height)),
        ((400, 4000), (-0.1, 1.1)),
    ]:
        if x_limits:
            ax.set_xlim(x_limits)
        if y_limits:
            ax.set_ylim(y_limits)
        ax.figure.canvas.draw()
        assert_within_a_pixel(
            ax,
            ax.lines[-1].get_xydata(),
            lambda x: height * np.exp(-0.5 * ((x - CENTER) / WIDTH) ** 2),
            (400, 4000),
            CENTER + np.linspace(-1, 1, 501),
        )
        assert len(ax.lines[-1].get_xdata()) < 2000


def test_refits_and_overlaid_bands_follow_a_log_axis():
    x = np.geomspace(1e-6, 1, 40)
    y = np.log(x) + np.random.default_rng(1).normal(size=40)
    fit = jaxreg.fit(jaxreg.Linear("y ~ log(x)"), data={"x": x, "y": y})
    boot = jaxreg.bootstrap(fit, 99, scheme="residual", seed=0)
    validation = jaxreg.loo(fit)
    axes = plots.ensemble(boot), plots.folds(validation), plots.bands(fit)
    for ax in axes:
        ax.set_xscale("log")
        ax.figure.canvas.draw()
    for ax, params in zip(axes, (boot.draws[0], validation.params[0]), strict=False):
        vertices = ax.collections[1].get_segments()[0]
        assert_within_a_pixel(ax, vertices, lambda x, p=params: p[0] + p[1] * np.log(x), (1e-6, 1))
    vertices = axes[2].lines[0].get_xydata()
    assert_within_a_pixel(
        axes[2], vertices, lambda x: fit.predict(x).confidence_band()[:, 0], (1e-6, 1)
    )


def test_a_figure_of_a_closure_can_be_pickled(dose_fit):
    ax = plots.fit(dose_fit, truth=lambda x: 1)
    copy = pickle.loads(pickle.dumps(ax.figure))
    copy.axes[0].set_xlim(0, 1e-6)
    copy.canvas.draw()
    assert len(copy.axes[0].lines) == 2


def test_a_removed_band_stays_removed(dose_fit):
    ax = plots.fit(dose_fit)
    ax.collections[-1].remove()
    ax.set_xlim(0, 1e-8)
    ax.figure.canvas.draw()
    assert len(ax.collections) == 2


def test_parity_can_be_drawn_on_log_axes(dose_fit):
    ax = plots.parity(dose_fit)
    ax.set(xscale="log", yscale="log")
    ax.figure.canvas.draw()
