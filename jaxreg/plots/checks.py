"""Observations against predictions: those of a `Fit`, or the held-out ones of a `Validation`."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from jaxreg import metrics
from jaxreg.data.columns import (
    Column,
    check_aligned,
    convert_to_float64,
    encode_labels,
    get_column,
    get_row_index,
    get_series_name,
    is_categorical,
)
from jaxreg.estimates.linearized import LinearizedEstimate
from jaxreg.families.glm import DistributionFamily, GLMFamily
from jaxreg.fitting.result import Fit, get_estimate
from jaxreg.gp.validation import GPValidation
from jaxreg.numerics.distributions import compute_normal_quantile, compute_t_p_value
from jaxreg.numerics.stacks import divide, get_dataset
from jaxreg.plots.adaptive import AdaptiveCurves
from jaxreg.plots.arguments import check_result
from jaxreg.plots.canvas import (
    BLUE,
    INK,
    MAX_MARKERS,
    RED,
    SKY,
    AxesGrid,
    draw_histogram,
    draw_points,
    get_axes,
    get_panels,
    label_axes,
)
from jaxreg.plots.reliability import draw_reliability
from jaxreg.reports.numbers import format_estimate, format_number
from jaxreg.validation.result import Validation

_MAX_QUANTILES = 2000
_TRAINING = "training"


class _ScaledResiduals(NamedTuple):
    values: np.ndarray
    name: str
    has_unit_sd: bool
    """If not, `values` have the units of y."""


@dataclass(frozen=True)
class _PredictionPairs:
    fit: Fit
    rows: np.ndarray
    observed: np.ndarray
    predicted: np.ndarray
    weights: np.ndarray | None
    outside: np.ndarray
    kind: str

    @cached_property
    def scaled_residuals(self) -> _ScaledResiduals:
        """The residuals, scaled so that they have equal variance if the model is right."""
        estimate = get_estimate(self.fit)
        family = estimate.family
        errors = self.observed - self.predicted
        if isinstance(family, GLMFamily):
            params = get_dataset(jax.tree.map(np.atleast_2d, estimate.build_response_params()), 0)
            params = jax.tree.map(
                lambda values: values if len(values) == 1 else values[self.rows], params
            )
            params = params._replace(mean=self.predicted / params.sizes)
            if isinstance(family, DistributionFamily):
                scores = family.compute_normal_scores(self.observed, params)
                return _ScaledResiduals(scores, f"{self.kind} quantile residual", True)
            scores = divide(errors, np.sqrt(family.compute_variance(params)))
            return _ScaledResiduals(scores, f"{self.kind} Pearson residual", True)
        if self.kind == _TRAINING and estimate.model.has_noise_model:
            assert isinstance(estimate, LinearizedEstimate)
            scores = estimate.linearization.residuals[0, self.rows] / estimate.noise_sd[0]
            return _ScaledResiduals(scores, "whitened training residual", True)
        name = f"{self.kind} residual"
        if self.weights is None:
            return _ScaledResiduals(errors, name, False)
        errors = errors * self.weights**0.5
        if (sigma := estimate.data.unit_sigma) is not None and estimate.data.errors.has_exact_x:
            return _ScaledResiduals(errors / sigma[0], f"{name} / sigma", True)
        return _ScaledResiduals(errors, f"weighted {name}", False)


def _build_pairs(result: Fit | Validation) -> _PredictionPairs:
    fit = check_result(result, Fit, Validation)
    data = get_estimate(fit).data
    held_out = isinstance(result, Validation)
    predicted = np.atleast_2d(result.predictions if isinstance(result, Validation) else fit.fitted)
    is_plotted = ~np.isnan(predicted) & data.used
    rows = np.nonzero(is_plotted)[1]
    outside = np.zeros(len(rows), bool)
    if isinstance(result, Validation) and len(rows) <= MAX_MARKERS:
        outside = np.atleast_2d(result.outside)[is_plotted]
    weights = None if data.weights is None else data.weights[0, rows]
    kind = "held-out" if held_out else _TRAINING
    return _PredictionPairs(
        fit, rows, data.y[0, rows], predicted[is_plotted], weights, outside, kind
    )


def _mark_extrapolations(ax: Axes, x: np.ndarray, y: np.ndarray, outside: np.ndarray) -> None:
    if outside.any():
        text = "outside training range"
        size, width = (70, 1.2) if outside.sum() <= 20 else (35, 0.4)
        style: dict[str, Any] = {"facecolors": "none", "edgecolors": RED, "linewidths": width}
        ax.scatter(x[outside], y[outside], s=size, label=text, zorder=0.9, **style)


def parity(result: Fit | Validation, *, color: Column = None, ax: Axes | None = None) -> Axes:
    """Plot predictions against observations, coloured by a value for each row or a column."""
    pairs = _build_pairs(result)
    ax = get_axes(ax)
    name, values, levels = (None, None, None) if color is None else _read_color(pairs.fit, color)
    values = None if values is None else values[pairs.rows]
    n_levels = 0 if levels is None else len(levels)
    collection = draw_points(ax, pairs.observed, pairs.predicted, values, n_levels)
    if name is not None:
        colorbar = ax.figure.colorbar(collection, ax=ax)
        colorbar.set_label(name, parse_math=False)
        if levels is not None:
            ticks = range(0, len(levels), 1 + len(levels) // 16)
            colorbar.set_ticks(
                list(ticks), labels=[str(levels[k]) for k in ticks], parse_math=False
            )
    _mark_extrapolations(ax, pairs.observed, pairs.predicted, pairs.outside)
    r2 = metrics.r2(pairs.observed, pairs.predicted, weights=pairs.weights)
    # Two points, since a line given by its slope cannot be drawn on log axes.
    first = float(pairs.observed.mean())
    second = first + (np.ptp(pairs.observed) / 1000 or abs(first) / 1000 or 1)
    text = f"equality; {pairs.kind} R² = {format_number(float(r2), 3)}"
    ax.axline((first, first), (second, second), color=BLUE, label=text)
    y_name = pairs.fit.record.responses.y_name
    return label_axes(ax, f"observed {y_name}", f"predicted {y_name}")


def _read_color(fit: Fit, color: Column) -> tuple[str, np.ndarray, np.ndarray | None]:
    data = get_estimate(fit).data
    name = color if isinstance(color, str) else get_series_name(color) or "color"
    if isinstance(color, str) and color in data.x.names:
        return name, data.x.values[0, data.x.names.index(color)], None
    color = get_column(data.table, color, "color") if isinstance(color, str) else color
    check_aligned({"The fit's data": data.row_index, "`color`": get_row_index(color)})
    levels = None
    if is_categorical(color) or any(isinstance(v, str) for v in np.asarray(color).flat[:100]):
        codes, levels = encode_labels(color, "`color`", len(color))
        color = np.where(codes < 0, np.nan, codes)
    values = convert_to_float64(color, "`color`")
    if values.shape not in (data.kept.shape, data.y.shape[1:]):
        raise ValueError(
            f"`color` needs shape {data.kept.shape}, one value per row; got {values.shape}."
        )
    return name, values[data.kept] if values.shape == data.kept.shape else values, levels


def residuals(result: Fit | Validation, *, ax: Axes | None = None) -> Axes:
    """Plot residuals against predictions. Curvature or unequal spread indicates misfit."""
    pairs = _build_pairs(result)
    ax = get_axes(ax)
    draw_points(ax, pairs.predicted, pairs.scaled_residuals.values)
    _mark_extrapolations(ax, pairs.predicted, pairs.scaled_residuals.values, pairs.outside)
    ax.axhline(0, color=BLUE)
    return label_axes(
        ax, f"predicted {pairs.fit.record.responses.y_name}", pairs.scaled_residuals.name
    )


def residual_histogram(result: Fit | Validation, *, ax: Axes | None = None) -> Axes:
    """Plot the residuals' density, with the Gaussian of the residual sd or held-out RMSE."""
    pairs = _build_pairs(result)
    ax = get_axes(ax)
    values, name, has_unit_sd = pairs.scaled_residuals
    edges = draw_histogram(ax, values)
    sd = pairs.fit.residual_sd if result is pairs.fit else np.sqrt(np.mean(values**2))
    sd = 1.0 if has_unit_sd else sd
    if sd > 0:
        seeds = np.array([edges[0], -3 * sd, 0, 3 * sd, edges[-1]])
        text = "1" if has_unit_sd else format_estimate(sd, sd / np.sqrt(2 * len(values)))
        curves = AdaptiveCurves(ax, partial(_compute_normal_density, sd), seeds)
        curves.draw_line(0, INK, f"Gaussian, sd {text}")
    return label_axes(ax, name, "density")


def _compute_normal_density(sd: float, x: np.ndarray) -> np.ndarray:
    return np.exp(-((x[None] / sd) ** 2) / 2) / (sd * np.sqrt(2 * np.pi))


def qq(result: Fit | Validation, *, ax: Axes | None = None) -> Axes:
    """Plot sorted residuals against Gaussian quantiles, with a line through the quartiles."""
    pairs = _build_pairs(result)
    ax = get_axes(ax)
    sorted_residuals = np.sort(pairs.scaled_residuals.values)
    n = len(sorted_residuals)
    ranks = np.arange(n)
    if n > _MAX_QUANTILES:
        # Geometrically spaced ranks, which keep every point in the tails.
        lower_ranks = np.unique(np.geomspace(1, n / 2, _MAX_QUANTILES // 2).astype(int)) - 1
        ranks = np.concatenate([lower_ranks, n - 1 - lower_ranks[::-1]])
    draw_points(ax, compute_normal_quantile((ranks + 0.5) / n), sorted_residuals[ranks])
    quartiles = np.quantile(sorted_residuals[:: max(1, n // 10_000)], [0.25, 0.75])
    first, second = zip(compute_normal_quantile([0.25, 0.75]), quartiles, strict=True)
    ax.axline(first, second, color=BLUE)
    return label_axes(ax, "Gaussian quantile", pairs.scaled_residuals.name)


def calibration(result: Fit | Validation | ArrayLike, *, ax: Axes | None = None) -> Axes:
    """Plot how often central prediction intervals cover, against their stated level.

    `result` is a `Fit`, each of whose rows is then predicted from the others with the basis
    held fixed; a `GP`'s `Validation`; or an array of PIT values from `jaxreg.metrics.pit`.

    For a fit to binary responses, or any binomial `Validation`, it plots instead how often the
    outcome was 1 against its training or held-out probability.
    """
    if isinstance(result, Fit | Validation):
        estimate = get_estimate(check_result(result, Fit, Validation))
        is_binomial = isinstance(result, Validation) and estimate.family.size_name == "trials"
        if is_binomial or estimate.has_single_trials:
            pairs = _build_pairs(result)
            trials = estimate.data.row_sizes[0, pairs.rows]
            probabilities = np.clip(pairs.predicted / trials, 0, 1)
            # A row that is held out several times is still one observation.
            weights = trials / np.bincount(pairs.rows)[pairs.rows]
            weights *= 1 if pairs.weights is None else pairs.weights
            labels = estimate.data.y_name, pairs.kind
            return draw_reliability(pairs.observed / trials, probabilities, weights, labels, ax)
    if isinstance(result, GPValidation):
        check_result(result, Validation)
        result = result.pit
    if isinstance(result, Fit):
        t, df, _ = get_estimate(check_result(result, Fit)).studentize_residuals()
        covering_levels = 1 - compute_t_p_value(df, t[0])
    else:
        covering_levels = np.abs(
            2 * convert_to_float64(result, "`result`, if not a `Fit`,").ravel() - 1
        )
    covering_levels = np.sort(covering_levels[~np.isnan(covering_levels)])
    if not len(covering_levels) or covering_levels[-1] > 1:
        raise ValueError(
            "Calibration needs `result` to be a fit with residuals, or PIT values from 0 to 1."
        )
    ax = get_axes(ax)
    levels = np.linspace(0, 1, 201)
    half_width = 1.96 * np.sqrt(levels * (1 - levels) / len(covering_levels))
    lower, upper = np.clip([levels - half_width, levels + half_width], 0, 1)
    ax.fill_between(
        levels, lower, upper, color=SKY, alpha=0.3, linewidth=0, label="95% range by chance"
    )
    ax.plot(levels, levels, color=BLUE)
    ax.plot(
        levels,
        np.searchsorted(covering_levels, levels, "right") / len(covering_levels),
        color=INK,
        label="observed",
    )
    return label_axes(
        ax, "level of the prediction interval", "share of points covered", "upper left"
    )


def diagnostics(fit: Fit, *, ax: AxesGrid | None = None) -> np.ndarray:
    """Draw six panels: parity, residuals, their histogram and Q-Q, influence and calibration."""
    studentized = get_estimate(check_result(fit, Fit)).studentize_residuals()
    if np.isnan(studentized.t).all():
        raise ValueError(
            "The fit has too few residuals to diagnose. Plot `jaxreg.loo(fit)` instead."
        )
    grid = get_panels(ax, 6, (4.0, 3.2))
    for plot, panel in zip((parity, residuals, residual_histogram, qq), grid, strict=False):
        plot(fit, ax=panel)
    leverage = get_estimate(fit).leverage[0]
    t = studentized.t[0]
    draw_points(grid[4], leverage, t)
    grid[4].axhline(0, color=BLUE)
    grid[4].margins(x=0.12)
    grid[4].locator_params("x", nbins=4)
    for row in np.argsort(np.nan_to_num(studentized.cooks_distance[0], nan=np.inf))[-3:]:
        position = (leverage[row], t[row])
        original_row = np.flatnonzero(fit.kept)[row]
        if np.isfinite(t[row]):
            grid[4].annotate(original_row, position, (4, 0), textcoords="offset points", color=RED)
        elif leverage[row] > 0.99:
            grid[4].axvline(
                leverage[row], color=RED, label=f"row {original_row}, which has no residual"
            )
    label_axes(grid[4], "leverage (most influential rows numbered)", "studentized residual")
    calibration(fit, ax=grid[5])
    return grid
