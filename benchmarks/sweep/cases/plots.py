"""Each plot, from an existing result to a rendered figure, against direct Matplotlib calls.

The peer draws the main artists on a figure of the same size and layout, with axis labels and a
legend, from precomputed values. The lower bound is that figure with empty axes.
"""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np
import scipy.stats
from matplotlib.axes import Axes
from scipy.ndimage import gaussian_filter

import jaxreg
from benchmarks.sweep.case import Case, Comparison, Peer, Size
from benchmarks.sweep.problems import Linear
from jaxreg import plots

PanelPlotter = Callable[[Axes, int], object]
"""Draws on the axes of the panel with that index."""
type Layout = tuple[tuple[float, ...], bool, list[tuple[int, int, int, int]]]
"""A figure's size in inches, whether it is constrained, and the geometry of each subplot."""


class PlotInputs:
    """The results that the plots take as input, each computed on first access."""

    def __init__(self, size: Size) -> None:
        self.count = size.count
        self.problem = Linear(size.n, size.p)
        self.x, self.y = self.problem.data
        self.fit = self.problem.fit_model()
        self.grid = np.linspace(self.x.min(), self.x.max(), 400)

    @cached_property
    def boot(self) -> jaxreg.Bootstrap:
        return jaxreg.bootstrap(self.fit, self.count, scheme="pairs", seed=0)

    @cached_property
    def post(self) -> jaxreg.Posterior:
        return jaxreg.posterior(self.fit, draws=self.count, seed=0)

    @cached_property
    def cv(self) -> jaxreg.Validation:
        splits = jaxreg.splits.KFold(5, repeats=self.count // 5)
        return jaxreg.cross_validate(self.fit, splits, seed=0)

    @cached_property
    def selection(self) -> jaxreg.Selection:
        return jaxreg.select(self.fit, ridge=np.logspace(-3, 3, self.count))

    @cached_property
    def study(self) -> jaxreg.Study:
        def simulate_data(key: jax.Array, scenario: object) -> tuple[np.ndarray, jax.Array]:
            return self.x, self.x[:, 0] + jax.random.normal(key, self.y.shape)

        model = self.problem.model
        methods = {
            kind: jaxreg.studies.Analytic(model, covariance=kind) for kind in ("classical", "hc3")
        }
        truth = {self.fit.names[1]: 1}
        return jaxreg.study(simulate_data, methods, truth=truth, n_datasets=self.count, seed=0)

    @cached_property
    def power_study(self) -> jaxreg.Study:
        def simulate_data(rng: np.random.Generator, scenario: dict) -> tuple:
            return self.x, scenario["effect"] * self.x[:, 0] + rng.normal(size=self.y.shape)

        methods = {"Wald": jaxreg.studies.WaldTested(self.problem.model, self.fit.names[1:2])}
        scenarios = {"effect": np.linspace(0, 0.5, 6)}
        return jaxreg.study(
            simulate_data, methods, scenarios=scenarios, n_datasets=self.count, seed=0
        )

    @cached_property
    def rank_study(self) -> jaxreg.Study:
        def simulate_data(rng: np.random.Generator, scenario: dict) -> tuple:
            slope = rng.normal()
            y = slope * self.x[:, 0] + rng.normal(size=self.y.shape)
            return self.x, y, {self.fit.names[1]: slope}

        method = jaxreg.studies.Bayesian(self.problem.model, draws=250, warmup=250)
        return jaxreg.study(simulate_data, {"posterior": method}, n_datasets=self.count, seed=0)


def _make_scatter_plotter(x: np.ndarray, y: np.ndarray) -> PanelPlotter:
    return lambda ax, _: ax.plot(x, y, ".", label="data")


def _make_band_plotter(inputs: PlotInputs, result: jaxreg.Fit | jaxreg.Bootstrap) -> PanelPlotter:
    prediction = result.predict(inputs.grid)
    mean = prediction.mean
    limits = prediction.confidence_band()
    return lambda ax, _: (
        ax.plot(inputs.x, inputs.y, ".", inputs.grid, mean),
        ax.fill_between(inputs.grid, *limits.T, alpha=0.3, label="band"),
    )


def _make_curves_plotter(inputs: PlotInputs, params: np.ndarray) -> PanelPlotter:
    curves = params[:, 0] + params[:, 1] * inputs.grid[:, None]
    return lambda ax, _: (
        ax.plot(inputs.grid, curves, "C0", alpha=0.1),
        _make_scatter_plotter(inputs.x, inputs.y)(ax, 0),
    )


def _make_histogram_plotter(columns: np.ndarray) -> PanelPlotter:
    return lambda ax, index: ax.hist(columns[index], 30, histtype="stepfilled", label="density")


def _make_qq_plotter(inputs: PlotInputs) -> PanelPlotter:
    return lambda ax, _: (
        scipy.stats.probplot(inputs.fit.residuals, plot=ax),
        ax.plot([], label="rows"),
    )


def _make_calibration_plotter(inputs: PlotInputs) -> PanelPlotter:
    levels = np.abs(2 * scipy.stats.norm.cdf(inputs.fit.residuals / inputs.fit.noise_sd) - 1)
    return lambda ax, _: ax.ecdf(levels, label="observed")


def _make_diagnostics_plotter(inputs: PlotInputs) -> PanelPlotter:
    fitted = inputs.fit.fitted
    residuals = inputs.fit.residuals
    panels = [
        _make_scatter_plotter(inputs.y, fitted),
        _make_scatter_plotter(fitted, residuals),
        _make_histogram_plotter(residuals[None]),
        _make_qq_plotter(inputs),
        _make_scatter_plotter(jaxreg.loo(inputs.fit).leverage, residuals),
        _make_calibration_plotter(inputs),
    ]
    return lambda ax, index: panels[index](ax, 0)


def _make_corner_plotter(inputs: PlotInputs) -> PanelPlotter:
    draws = inputs.boot.draws.T
    rows, columns = np.tril_indices(len(inputs.fit.names))

    def plot_panel(ax: Axes, index: int) -> None:
        if rows[index] == columns[index]:
            _make_histogram_plotter(draws)(ax, rows[index])
        else:
            counts, x, y = np.histogram2d(draws[columns[index]], draws[rows[index]], 40)
            ax.contour(x[1:], y[1:], gaussian_filter(counts, 1.5).T, 2)

    return plot_panel


def _make_forest_plotter(inputs: PlotInputs) -> PanelPlotter:
    limits = inputs.boot.interval()
    return lambda ax, index: ax.plot(limits[index], [0, 0], label="interval")


def _make_trace_plotter(rows: np.ndarray) -> PanelPlotter:
    return lambda ax, index: ax.plot(rows[index].T, linewidth=0.4)


def _make_predictive_plotter(inputs: PlotInputs) -> PanelPlotter:
    samples = np.vstack([inputs.post.predictive()[:50], inputs.y])
    return lambda ax, _: [ax.ecdf(row, color="C0", linewidth=0.8) for row in samples]


def _make_scores_plotter(inputs: PlotInputs) -> PanelPlotter:
    values = inputs.cv.fold_scores()["rmse"].to_numpy()
    return lambda ax, _: (
        ax.boxplot(values),
        _make_scatter_plotter(np.ones(len(values)), values)(ax, 0),
    )


def _make_selection_plotter(inputs: PlotInputs) -> PanelPlotter:
    table = inputs.selection.summary()
    x = table.index.to_numpy(float)
    y = table["rmse"]
    errors = table["stderr"]
    return lambda ax, _: (
        ax.semilogx(x, y, ".-", label="rmse"),
        ax.fill_between(x, y - errors, y + errors, alpha=0.2),
    )


def _make_coverage_plotter(inputs: PlotInputs) -> PanelPlotter:
    values, errors = inputs.study.summary()[["coverage", "coverage_mc_error"]].to_numpy().T
    return lambda ax, _: ax.errorbar(values, [0, 1], xerr=2 * errors, fmt="o")


def _make_zip_plotter(inputs: PlotInputs) -> PanelPlotter:
    rows = inputs.study.rows().sort_values(["method", "estimate"])
    limits = rows[["lower", "upper"]].to_numpy().reshape(2, -1, 2)
    return lambda ax, index: ax.hlines(
        np.arange(limits.shape[1]), *limits[index].T, label="intervals"
    )


def _make_power_plotter(inputs: PlotInputs) -> PanelPlotter:
    rates, errors = inputs.power_study.summary().filter(like="rejection_rate").to_numpy().T
    return lambda ax, _: ax.errorbar(range(len(rates)), rates, 2 * errors, label="Wald")


def _make_rank_plotter(inputs: PlotInputs) -> PanelPlotter:
    return _make_histogram_plotter([inputs.rank_study.rows()["truth_rank"].dropna()])


def _render_figure(axes: Axes | list[Axes] | np.ndarray) -> Layout:
    """Render the figure that contains `axes`, close it, and return its layout."""
    figure = np.ravel(axes)[0].figure
    figure.canvas.draw()
    plt.close(figure)
    geometries = [ax.get_subplotspec().get_geometry() for ax in figure.axes if ax.get_visible()]
    return tuple(figure.get_size_inches()), figure.get_constrained_layout(), geometries


def _plot_with_matplotlib(layout: Layout, plot_panel: PanelPlotter | None) -> Layout:
    size, constrained, geometries = layout
    figure = plt.figure(figsize=size, layout="constrained" if constrained else None)
    for index, (rows, columns, cell_index, _) in enumerate(geometries):
        ax = figure.add_subplot(rows, columns, cell_index + 1, xlabel="x", ylabel="y")
        if plot_panel is not None:
            plot_panel(ax, index)
            if index == 0 and ax.get_legend_handles_labels()[0]:
                ax.legend()
    return _render_figure(figure.axes)


def compare_plot(
    name: str, input_name: str, make_plotter: Callable[[PlotInputs], PanelPlotter], size: Size
) -> Comparison:
    plt.switch_backend("agg")
    inputs = PlotInputs(size)
    layouts = []
    result = getattr(inputs, input_name)
    arguments = inputs.fit.names[1:2] if name == "effect" else ()

    def run_jaxreg() -> Layout:
        layouts.append(_render_figure(getattr(plots, name)(result, *arguments)))
        return layouts[-1]

    def make_peers() -> Iterator[Peer]:
        yield Peer("Matplotlib", partial(_plot_with_matplotlib, layouts[0], make_plotter(inputs)))

    lower_bound = Peer("empty axes", lambda: _plot_with_matplotlib(layouts[0], None))
    return Comparison(run_jaxreg, make_peers(), np.testing.assert_equal, lower_bound)


_FIT_SIZES = {"n": (503, 23, 5003), "p": (2,)}
_BOOTSTRAP_SIZES = {"n": (503,), "p": (2,), "count": (1999, 199, 19_999)}
_POSTERIOR_SIZES = {"n": (503,), "p": (2,), "count": (997, 9973)}
_VALIDATION_SIZES = {"n": (503,), "p": (2,), "count": (55, 5, 555)}
_STUDY_SIZES = {"n": (53,), "p": (2,), "count": (307, 3067)}
_PLOTS: dict[str, tuple[str, Callable[[PlotInputs], PanelPlotter], dict[str, Any]]] = {
    "fit": ("fit", lambda inputs: _make_band_plotter(inputs, inputs.fit), _FIT_SIZES),
    "effect": ("fit", lambda inputs: _make_band_plotter(inputs, inputs.fit), _FIT_SIZES),
    "parity": (
        "fit",
        lambda inputs: _make_scatter_plotter(inputs.y, inputs.fit.fitted),
        _FIT_SIZES | {"n": (503, 1_000_003)},
    ),
    "residuals": (
        "fit",
        lambda inputs: _make_scatter_plotter(inputs.fit.fitted, inputs.fit.residuals),
        _FIT_SIZES,
    ),
    "residual_histogram": (
        "fit",
        lambda inputs: _make_histogram_plotter(inputs.fit.residuals[None]),
        _FIT_SIZES,
    ),
    "qq": ("fit", _make_qq_plotter, _FIT_SIZES),
    "calibration": ("fit", _make_calibration_plotter, _FIT_SIZES),
    "diagnostics": ("fit", _make_diagnostics_plotter, _FIT_SIZES),
    "ensemble": (
        "boot",
        lambda inputs: _make_curves_plotter(inputs, inputs.boot.draws[:200]),
        _BOOTSTRAP_SIZES,
    ),
    "bands": ("boot", lambda inputs: _make_band_plotter(inputs, inputs.boot), _BOOTSTRAP_SIZES),
    "parameters": (
        "boot",
        lambda inputs: _make_histogram_plotter(inputs.boot.draws.T),
        _BOOTSTRAP_SIZES | {"p": (2, 19)},
    ),
    "forest": ("boot", _make_forest_plotter, _BOOTSTRAP_SIZES | {"p": (2, 19)}),
    "corner": (
        "boot",
        _make_corner_plotter,
        _BOOTSTRAP_SIZES | {"p": (3, 2, 11), "complexity_exponents": {"p": 2}},
    ),
    "folds": (
        "cv",
        lambda inputs: _make_curves_plotter(inputs, inputs.cv.params[:100]),
        _VALIDATION_SIZES,
    ),
    "scores": ("cv", _make_scores_plotter, _VALIDATION_SIZES),
    "selection": ("selection", _make_selection_plotter, _VALIDATION_SIZES),
    "trace": (
        "post",
        lambda inputs: _make_trace_plotter(
            np.reshape([inputs.post[name] for name in (*inputs.fit.names, "noise_sd")], (3, 4, -1))
        ),
        _POSTERIOR_SIZES,
    ),
    "predictive": (
        "post",
        _make_predictive_plotter,
        _POSTERIOR_SIZES | {"n": (503, 5003), "count": (997,)},
    ),
    "coverage": ("study", _make_coverage_plotter, _STUDY_SIZES),
    "zip_plot": ("study", _make_zip_plotter, _STUDY_SIZES),
    "power": ("power_study", _make_power_plotter, _STUDY_SIZES),
    "ranks": ("rank_study", _make_rank_plotter, _STUDY_SIZES | {"count": (307,)}),
}
CASES = [
    Case("plot", name, partial(compare_plot, name, input_name, make_plotter), **sizes)
    for name, (input_name, make_plotter, sizes) in _PLOTS.items()
]
