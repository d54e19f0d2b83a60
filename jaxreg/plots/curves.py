"""Curves over the data, for fits with one predictor."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from jaxreg.bootstrapping.result import Bootstrap
from jaxreg.data.functions import snapshot_function
from jaxreg.data.settings import check_count
from jaxreg.engine.padding import pad_rows
from jaxreg.error_structures.errors_in_x import ErrorsInX
from jaxreg.families.generative import PredictiveFamily
from jaxreg.fitting.draws import Draws
from jaxreg.fitting.result import Fit, get_estimate
from jaxreg.models.gp.prediction import GPPrediction
from jaxreg.plots.adaptive import AdaptiveCurves, FixedCurves
from jaxreg.plots.arguments import check_result
from jaxreg.plots.canvas import (
    AXES_SIZE,
    BLUE,
    COLORS,
    GREEN,
    INK,
    MAX_MARKERS,
    RED,
    SKY,
    AxesGrid,
    build_segments,
    choose_evenly,
    draw_lines,
    draw_points,
    get_axes,
    get_panels,
    label_axes,
)
from jaxreg.plots.legends import make_room_for_legend
from jaxreg.plots.levels import LevelPlot
from jaxreg.plots.sampling import Evaluate
from jaxreg.predictions.result import Prediction
from jaxreg.reports.numbers import format_percent
from jaxreg.validation.result import Validation

_BAND_STYLES = {"confidence": (BLUE, 0.35), "prediction": (SKY, 0.2)}
_PROBE_BLOCK = 512
_SEED_BINS = 2048
_MAX_ERROR_BARS = 2000

Truth = Callable[[np.ndarray], ArrayLike] | None


def fit(
    result: Fit | Draws,
    *,
    level: float = 0.95,
    truth: Truth = None,
    components: bool = False,
    residuals: bool = False,
    label: str | None = None,
    color: str | None = None,
    ax: AxesGrid | None = None,
) -> Any:
    """Plot the data with their error bars, the curve and its bands, and a true curve if known.

    The bands are analytic for a `Fit` and otherwise from the draws. The prediction band is
    left out where the rows' noise differs, and both where the fit has no residuals. Counts are
    drawn over their trials or exposure. A global fit has a curve and a confidence band for each
    level, in a color of its own.

    Parameters
    ----------
    components
        Whether to draw each term of a sum of curves or of kernels.
    residuals
        Whether to add a panel of the residuals against x. `ax` and the result are then two axes.
    label, color
        For overlaying fits on one `ax`. A labelled fit has one entry in the legend, and by
        default the next color.
    """
    fitted = check_result(result, Fit, Draws)
    name = _get_predictor_name(fitted, allows_levels=True)
    terms = (
        list(fitted.components(list_seeds(fitted))) if components and fitted.levels is None else []
    )
    panels = _get_fit_panels(ax, residuals)
    main = panels[0]
    estimate = get_estimate(fitted)
    if fitted.levels is None:
        if color is None and label is not None:
            color = COLORS[sum(line.get_gid() == "fit" for line in main.lines) % len(COLORS)]
        draw_data(fitted, main, color or INK, "data" if label is None else None)
        _draw_curve_and_bands(main, result, fitted, level, color, label)
        if terms:
            _draw_components(main, fitted, terms, color)
        add_truth_and_labels(main, fitted, name, truth)
        if residuals:
            _draw_rows(panels[1], fitted, estimate.residuals, color or INK, None)
    else:
        plot = LevelPlot(fitted, color, label)
        plot.draw_rows(main, estimate.data.y, _draw_rows)
        plot.draw_curves(main, result, level if _list_band_kinds(fitted) else None)
        if components:
            plot.draw_components(main)
        add_truth_and_labels(main, fitted, name, truth)
        plot.draw_legend(main)
        make_room_for_legend(main)
        if residuals:
            plot.draw_rows(panels[1], estimate.residuals, _draw_rows)
    if not residuals:
        return main
    panels[1].axhline(0, color=INK, linewidth=0.8)
    label_axes(panels[1], name, "residual", legend=False)
    main.set_xlabel("")
    return panels


def _draw_curve_and_bands(
    ax: Axes, result: Fit | Draws, fitted: Fit, level: float, color: str | None, label: str | None
) -> None:
    kinds = _list_band_kinds(fitted)

    def evaluate_curves(x: np.ndarray) -> np.ndarray:
        prediction = result.predict(x)
        return np.vstack([prediction.mean, *(compute_band(prediction, k, level) for k in kinds)])

    curves = sample_curves(ax, fitted, evaluate_curves)
    for index, kind in enumerate(kinds):
        band_color, alpha = _BAND_STYLES[kind]
        text = f"{level * 100:g}% {kind}" if label is None else None
        alpha *= 0.6 if color else 1
        curves.draw_band(1 + 2 * index, color or band_color, text, alpha=alpha, zorder=0.5)
    curves.draw_line(0, color or BLUE, "fit" if label is None else label, gid="fit")


def _get_fit_panels(ax: AxesGrid | None, has_residuals: bool) -> np.ndarray:
    if ax is None and has_residuals:
        figure = plt.figure(figsize=(5.6, 5.0), layout="constrained")
        return figure.subplots(2, sharex=True, height_ratios=(3, 1))
    return get_panels(ax, 1 + has_residuals, AXES_SIZE)


def _draw_components(ax: Axes, fitted: Fit, terms: list[str], color: str | None) -> None:
    """Draw each term in a color of its own, with its name; or all in `color`, without."""

    def evaluate_terms(x: np.ndarray) -> np.ndarray:
        return np.array([term.mean for term in fitted.components(x).values()])

    curves = sample_curves(ax, fitted, evaluate_terms)
    for index, (term, term_color) in enumerate(zip(terms, cycle(COLORS[1:]), strict=False)):
        text = None if color else term
        curves.draw_line(index, color or term_color, text, linestyle="--", linewidth=1.1)


def ensemble(
    boot: Bootstrap, *, n_curves: int = 200, truth: Truth = None, ax: Axes | None = None
) -> Axes:
    """Plot the curves of the first `n_curves` refits that succeeded, over the data."""
    fitted = check_result(boot, Bootstrap)
    estimate = get_estimate(fitted)
    ax, name = draw_data(fitted, ax)
    indices = np.flatnonzero(boot.status == 0)[: check_count("n_curves", n_curves)]
    run = boot.record.get_context().distribution.run
    states = np.concatenate(
        [run.refit.origin[..., None], np.asarray(run.results.states)[..., indices]],
        axis=-1,
    )

    def evaluate_curves(x: np.ndarray) -> np.ndarray:
        quantity = estimate.make_predictor_quantity(estimate.read_points(x).values)
        predictors = quantity.evaluate(states)[0].T
        return fitted.model.resolved_family.compute_mean(predictors)

    text = f"{len(indices)} {boot.scheme} refits"
    if boot.n_failed:
        text += f" ({format_percent(boot.n_failed / boot.n_resamples)} of all failed)"
    curves = sample_curves(ax, fitted, evaluate_curves)
    _draw_collection(ax, curves, slice(1, None), [BLUE], text)
    curves.draw_line(0, RED, "fit")
    return add_truth_and_labels(ax, fitted, name, truth)


def folds(
    validation: Validation, *, n_curves: int = 100, truth: Truth = None, ax: Axes | None = None
) -> Axes:
    """Plot each split's curve, or `n_curves` evenly chosen, with its held-out predictions."""
    fitted = check_result(validation, Validation)
    ax, name = draw_data(fitted, ax)
    split_count = len(validation.status)
    curve_count = min(split_count, check_count("n_curves", n_curves))
    indices = choose_evenly(split_count, curve_count)

    def evaluate_curves(x: np.ndarray) -> np.ndarray:
        points = get_estimate(fitted).read_points(x).values
        return validation.record.get_context().fits.compute_curves(points, indices)[0].T

    colors = COLORS if curve_count <= len(COLORS) else (BLUE,)
    text = "each split's fit"
    if curve_count < split_count:
        text = f"fits of {curve_count:,} of {split_count:,} splits"
    _draw_collection(ax, sample_curves(ax, fitted, evaluate_curves), slice(None), colors, text)
    split, predictions = np.atleast_2d(validation.split, validation.predictions)
    layers, rows = np.nonzero(np.isin(split, indices))
    if len(rows) <= MAX_MARKERS / 10:
        color_indices = np.searchsorted(indices, split[layers, rows]) % len(colors)
        x = get_estimate(fitted).data.x.variables[0, 0, rows]
        y = _divide_by_sizes(fitted, predictions)[layers, rows]
        color = np.array(colors)[color_indices] if len(colors) > 1 else RED
        ax.scatter(x, y, s=22, color=color, marker="x", linewidths=1, label="held out", zorder=3)
    return add_truth_and_labels(ax, fitted, name, truth)


def draw_data(
    fitted: Fit, ax: Axes | None, color: str = INK, label: str | None = "data"
) -> tuple[Axes, str]:
    """Draw the data, and return the axes and the name of x."""
    name = _get_predictor_name(fitted)
    ax = get_axes(ax)
    _draw_rows(ax, fitted, get_estimate(fitted).data.y, color, label)
    return ax, name


def _get_predictor_name(fitted: Fit, allows_levels: bool = False) -> str:
    data = get_estimate(fitted).data
    formula = data.x.formula
    names = data.x.names if formula is None else formula.numeric_columns
    if data.levels is not None and len(names) == 1:
        if allows_levels:
            return names[0]
        raise ValueError(
            f"This plot draws one curve, but a global fit has one for each level of "
            f"{data.levels.name!r}. Use `plots.fit`, which also takes a bootstrap or a posterior."
        )
    if len(names) != 1 or len(data.x.input_names) != 1:
        raise ValueError(
            "A curve can be drawn only against one numeric predictor. For this fit, use "
            "`plots.effect`, `plots.parity` or `plots.diagnostics`."
        )
    return names[0]


def _draw_rows(
    ax: Axes,
    fitted: Fit,
    values: np.ndarray,
    color: str,
    label: str | None,
    used: np.ndarray | None = None,
) -> None:
    """Draw `values`, which are in the units of y, against x, with the rows' error bars."""
    data = get_estimate(fitted).data
    used = data.used[0] if used is None else used
    x = data.x.variables[0, 0, used]
    y = _divide_by_sizes(fitted, values)[0, used]
    if data.unit_sigma is not None and len(x) <= _MAX_ERROR_BARS:
        sigma = data.unit_sigma[0] * (1 if data.weights is None else data.weights[0, used] ** -0.5)
        x_sd = data.errors.x_sd[0, 0, used] if isinstance(data.errors, ErrorsInX) else None
        ax.errorbar(x, y, sigma, x_sd, fmt="none", ecolor=color, elinewidth=0.8, alpha=0.6)
    draw_points(ax, x, y, color=color, label=label, zorder=2.5)


def add_truth_and_labels(ax: Axes, fitted: Fit, name: str, truth: Truth) -> Axes:
    """Draw the curve `truth`, if any, and label the axes, with `name` for x."""
    if truth is not None:
        function = snapshot_function(truth)
        curves = AdaptiveCurves(
            ax, lambda x: np.full((1, len(x)), function(x), float), list_seeds(fitted)
        )
        curves.draw_line(0, GREEN, "truth", linestyle="--")
    y_label = fitted.record.responses.y_name
    if get_estimate(fitted).data.sizes is not None:
        y_label += f" / {get_estimate(fitted).data.size_name}"
    label_axes(ax, name, y_label)
    make_room_for_legend(ax)
    return ax


def compute_band(prediction: Prediction, kind: str, level: float) -> np.ndarray:
    """Return the ``"confidence"`` or ``"prediction"`` band, shape ``(2, points)``."""
    if kind == "confidence":
        return prediction.confidence_band(level).T
    return prediction.prediction_band(level).T


def list_seeds(fitted: Fit) -> np.ndarray:
    """Return the data's x, where any narrow feature of the fitted curve must lie.

    With many rows, return those with the extreme fitted values in each of `_SEED_BINS` bins of x.
    """
    if (points := get_estimate(fitted).get_fixed_points()) is not None:
        return points[0, 0]
    used = get_estimate(fitted).data.used[0]
    x = get_estimate(fitted).data.x.variables[0, 0, used]
    if len(x) <= 2 * _SEED_BINS:
        return x
    fitted_values = _divide_by_sizes(fitted, get_estimate(fitted).fitted_and_residuals[0])[0, used]
    bins = ((x - x.min()) * ((_SEED_BINS - 1) / (np.ptp(x) or 1))).astype(int)
    seeds = [[x.min(), x.max()]]
    for reduction, initial in ((np.minimum, np.inf), (np.maximum, -np.inf)):
        extremes = np.full(_SEED_BINS, initial)
        reduction.at(extremes, bins, fitted_values)
        rows = np.flatnonzero(fitted_values == extremes[bins])
        seeds.append(x[rows[np.unique(bins[rows], return_index=True)[1]]])
    return np.concatenate(seeds)


def _probe_fit(fitted: Fit, x: np.ndarray) -> np.ndarray:
    """Return the fitted curve, and its analytic error limits where those are cheap."""
    # Blocks of one size share their compiled code.
    padded = pad_rows(x, None, size=-(-len(x) // _PROBE_BLOCK) * _PROBE_BLOCK)
    curves = []
    for block in padded.reshape(-1, _PROBE_BLOCK):
        prediction = fitted.predict(block)
        if isinstance(prediction, GPPrediction):
            curves.append(prediction.mean[None])
        else:
            curves.append(prediction.mean + np.outer([0, -2, 2], prediction.sd))
    return np.hstack(curves)[:, : len(x)]


def sample_curves(
    ax: Axes, fitted: Fit, evaluate_curves: Evaluate, seeds: np.ndarray | None = None
) -> AdaptiveCurves:
    """Sample curves that have the features of `fitted`, by default over the range of its data."""
    if (points := get_estimate(fitted).get_fixed_points()) is not None:
        return FixedCurves(ax, evaluate_curves, points[0, 0])
    return AdaptiveCurves(
        ax,
        evaluate_curves,
        list_seeds(fitted) if seeds is None else seeds,
        partial(_probe_fit, fitted),
        discrete=fitted.model.resolved_family.is_discrete,
    )


def _list_band_kinds(fitted: Fit) -> list[str]:
    """Return the bands that `fitted` defines at any x, with the wider one first."""
    if not (fitted.record.is_noise_known or fitted.df_residual > 0):
        return []
    data = get_estimate(fitted).data
    family = fitted.model.resolved_family
    has_unit_size = family.size_name is None and isinstance(family, PredictiveFamily)
    has_unit_exposure = family.size_name == "exposure" and data.sizes is None
    if get_estimate(fitted).has_noise_at_any_point and (has_unit_size or has_unit_exposure):
        return ["prediction", "confidence"]
    return ["confidence"]


def _divide_by_sizes(fitted: Fit, values: np.ndarray) -> np.ndarray:
    sizes = get_estimate(fitted).data.sizes
    return values if sizes is None else values / sizes


def _draw_collection(
    ax: Axes, curves: AdaptiveCurves, rows: slice, colors: Sequence[str], text: str
) -> None:
    alpha = float(np.clip(15 / max(len(curves.values[rows]), 1), 0.04, 0.9))
    collection = draw_lines(
        ax, curves.x, curves.values[rows], text, colors, alpha=alpha, linewidths=1
    )
    curves.add_listener(lambda x, values: collection.set_segments(build_segments(x, values[rows])))
