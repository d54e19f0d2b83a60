"""What a single fit's diagnosis means for its stated model, and the remedy for each finding."""

import re

import numpy as np
from jaxtyping import Float

from jaxreg.data.observations import Observations
from jaxreg.data.predictors import Predictors
from jaxreg.estimates.bayesian import format_group_sd_name
from jaxreg.estimates.covariance_kinds import HAC, Classical, Unordered, build_kind
from jaxreg.estimates.diagnosis import Diagnosis
from jaxreg.estimates.record import Misfit
from jaxreg.families.base import LikelihoodFamily
from jaxreg.numerics.distributions import compute_chi2_tail, compute_f_tail
from jaxreg.numerics.stacks import compute_norm, divide, sum_by_group, sum_squares
from jaxreg.solvers.sandwich import FULL_LEVERAGE

_ALPHA = 0.01
_MAX_SLOPE_COUNT = 15
_MAX_COMPARED_ROWS = 4096
_NEWTON_STEPS = 12
# The log likelihood by which each form of a column must exceed that of `Power`.
_COLUMN_PENALTY = 2.0
_LOG_PENALTY = 2.5
_SQUARE_PENALTY = 4.0
_MAX_MEAN_CORRELATION = 0.95
# The variance of an absolute Gaussian value, over its squared mean.
_MAGNITUDE_DISPERSION = np.pi / 2 - 1
_RELY_ON_BOOTSTRAP = "Rely on the default bootstrap's interval, which allows for it"
_CHANGE_NOISE_MODEL = (
    "Change `noise`, which takes one variance model and one `AR`, or rely on the default "
    "bootstrap's interval"
)


@np.errstate(divide="ignore", invalid="ignore", over="ignore")
def find_misfits(diagnosis: Diagnosis, names: tuple[str, ...], fitted: np.ndarray) -> list[Misfit]:
    """Return the findings for a stack of one, whose parameters have these `names`."""
    linearization = diagnosis.linearization
    family = diagnosis.family
    takes_noise_models = family.is_least_squares and linearization.data.errors.has_exact_x
    classical = build_kind(Classical, diagnosis).param_errors[0]
    scatter = np.full(len(names), divide(linearization.residual_sd, linearization.noise_sd)[0])
    misfits = _find_varying_slopes(diagnosis, names)

    def add_misfit(cause: str, model: str, error_ratios: np.ndarray, option: str = "") -> None:
        remedy = f"Fit with `noise=jaxreg.noise.{model}`{option}"
        if diagnosis.has_noise_model:
            remedy = _CHANGE_NOISE_MODEL
        misfits.append(
            Misfit(cause, remedy if takes_noise_models else _RELY_ON_BOOTSTRAP, error_ratios)
        )

    if linearization.data.unit_sigma is not None:
        p_value = compute_chi2_tail(linearization.df, linearization.df * scatter[0] ** 2)[0]
        cause = f"scatter of {scatter[0]:.2g} times what the error bars allow"
        if p_value < _ALPHA:
            add_misfit(cause, "Extra()", scatter)
        elif p_value > 1 - _ALPHA:
            misfits.append(Misfit(cause, "Pass `weights=1/sigma**2` in place of `sigma`", scatter))
    if diagnosis.is_overdispersed[0]:
        cause = f"overdispersion, with {scatter[0]:.2g} times the scatter that the family allows"
        misfits.append(Misfit(cause, family.overdispersion_remedy or _RELY_ON_BOOTSTRAP, scatter))
    if diagnosis.is_uneven[0]:
        if (variable := diagnosis.get_uneven_factor()) is None:
            variable, noise_model = _choose_variance_model(diagnosis, fitted)
        else:
            noise_model = f'LogLinear("~ C({_quote_name(variable)})")'
        ratios = build_kind(Unordered, diagnosis).param_errors[0] / classical
        add_misfit(f"unequal variance, which follows {variable}", noise_model, ratios)
    if diagnosis.is_serial[0]:
        order = diagnosis.serial_noise.partials.shape[1]
        ratios = (
            build_kind(HAC, diagnosis).param_errors[0]
            / build_kind(Unordered, diagnosis).param_errors[0]
        )
        option = f", or `AR({order})` for the order that the residuals show" if order > 1 else ""
        add_misfit("serial correlation between nearby rows", "AR()", ratios, option)
    return misfits


def _find_varying_slopes(diagnosis: Diagnosis, names: tuple[str, ...]) -> list[Misfit]:
    """Test whether each coefficient differs between groups, given an intercept for each group."""
    linearization = diagnosis.linearization
    data = linearization.data
    to_params = linearization.to_params[0]
    if data.groups is None or to_params.shape[0] != to_params.shape[1]:
        return []
    columns = np.linalg.pinv(to_params / compute_norm(to_params)[:, None]).T @ linearization.q[0]
    level = data.used[0] * (1.0 if data.weights is None else np.sqrt(data.weights[0]))
    if "intercept" in names:
        level = columns[names.index("intercept")]

    statistics = _select_varying_columns(columns, level, linearization.residuals[0], data)
    terms = {index: _format_term(names[index], data.x) for index in sorted(statistics)}
    formula = " + ".join(dict.fromkeys(["1", *filter(None, terms.values())]))
    argument = repr(formula) if '"' in formula else f'"{formula}"'

    def describe_remedy(term: str | None) -> str:
        if term is None or not isinstance(diagnosis.family, LikelihoodFamily):
            return "Rely on the cluster bootstrap's interval, which allows for it"
        return f"Sample it with `jaxreg.posterior(fit, group_effects={argument})`"

    return [
        Misfit(
            f"a missing random slope, as the coefficient of {names[index]} differs between groups",
            describe_remedy(term),
            np.where(np.arange(len(names)) == index, np.sqrt(statistics[index]), 1),
            format_group_sd_name(names[index] if names[index] in data.x.names else term or ""),
        )
        for index, term in terms.items()
    ]


def _select_varying_columns(
    columns: Float[np.ndarray, "p n"], level: np.ndarray, residuals: np.ndarray, data: Observations
) -> dict[int, float]:
    """Return the F statistic of each column that forward selection gives a slope in each group."""
    groups = data.groups

    def remove_within_groups(values: np.ndarray, column: np.ndarray) -> np.ndarray:
        slopes = sum_by_group(values * column, groups) / sum_by_group(column**2, groups)
        return values - np.nan_to_num(slopes)[..., groups] * column

    min_squares = 1e-12 * sum_squares(columns)[:, None]
    residual_df = data.n_used[0] - data.n_units[0]
    selected: dict[int, float] = {}
    while len(selected) < _MAX_SLOPE_COUNT:
        residuals = remove_within_groups(residuals, level)
        columns = remove_within_groups(columns, level)
        squares = sum_by_group(columns**2, groups)
        varies = squares > min_squares
        products = np.where(varies, sum_by_group(columns * residuals, groups), 0)
        explained = np.where(varies, products**2 / squares, 0).sum(axis=-1)
        pooled = products.sum(axis=-1) ** 2 / squares.sum(axis=-1)
        slope_df = varies.sum(axis=-1) - 1
        df = residual_df - slope_df - 1
        statistics = (explained - pooled) / slope_df / ((sum_squares(residuals) - explained) / df)
        is_testable = (slope_df > 0) & (df > 0)
        p_values = compute_f_tail(slope_df, df, statistics) * is_testable.sum()
        if not (is_significant := is_testable & (p_values < _ALPHA)).any():
            break
        index = int(np.argmax(np.where(is_significant, explained - pooled, -np.inf)))
        selected[index] = statistics[index]
        level = columns[index] * varies[index, groups]
        residual_df = df[index]
    return selected


def _format_term(name: str, x: Predictors) -> str | None:
    """Return the formula term whose coefficient is `name`, or None for a curve's parameter."""
    if name in x.input_names:
        return _quote_name(name)
    if x.formula is not None and name in x.names:
        factors = re.sub(r"\[[^\[\]]*\](?=:|$)", "", name).split(":")
        return ":".join(_quote_name(part) if part in x.input_names else part for part in factors)
    column, _, power = name.rpartition("^")
    return f"I({_quote_name(column)} ** {power})" if column in x.names else None


def _quote_name(name: str) -> str:
    return name if name.isidentifier() else f"`{name}`"


def _choose_variance_model(diagnosis: Diagnosis, fitted: np.ndarray) -> tuple[str, str]:
    """Return what the noise follows, and the text of the likeliest model of one term."""
    linearization = diagnosis.linearization
    leverage = linearization.leverage[0]
    rows = np.flatnonzero(linearization.data.used[0] & (leverage < FULL_LEVERAGE))
    rows = rows[np.linspace(0, len(rows) - 1, min(len(rows), _MAX_COMPARED_ROWS)).astype(int)]
    magnitudes = np.abs(linearization.residuals[0, rows]) / np.sqrt(1 - leverage[rows])
    mean = fitted[0, rows]
    has_one_sign = bool((mean > 0).all() or (mean < 0).all())
    log_mean = np.log(np.abs(mean)) if has_one_sign else np.full(len(rows), np.nan)
    candidates = [("the mean", "Power()", log_mean, 0.0)]
    for term, values in _list_columns(linearization.data.x):
        values = values[rows]
        forms = []
        # `Power` can stand for any monotone function of a column that determines the mean.
        if not (has_one_sign and abs(np.corrcoef(values, mean)[0, 1]) > _MAX_MEAN_CORRELATION):
            forms.append((term, values, _COLUMN_PENALTY))
            forms.append((f"log({term})", np.log(values), _LOG_PENALTY))
        if len(np.unique(values)) > 2:
            forms.append((f"poly({term}, 2)", (values - values.mean()) ** 2, _SQUARE_PENALTY))
        candidates += [(term, f'LogLinear("~ {text}")', *rest) for text, *rest in forms]
    variables, noise_models, covariates, penalties = zip(*candidates, strict=True)
    gains = _compute_likelihood_gains(np.array(covariates), magnitudes) - np.array(penalties)
    best = int(np.argmax(np.nan_to_num(gains, nan=-np.inf)))
    return variables[best], noise_models[best]


def _list_columns(x: Predictors) -> list[tuple[str, Float[np.ndarray, " n"]]]:
    """Return the user's numeric columns and each indicator, as the terms of a formula."""
    columns = list(zip(x.names, x.values[0], strict=True))
    if x.formula is not None:
        indicators = [(name, values) for name, values in columns if "[" in name and ":" not in name]
        inputs = [] if x.inputs is None else x.inputs[0]
        columns = list(zip(x.formula.numeric_columns, inputs, strict=False))
        columns += [
            (name[: name.index("[")], values)
            for name, values in indicators
            if np.isin(values, (0, 1)).all()
        ]
    return [
        (name if name.startswith("C(") else _quote_name(name), values) for name, values in columns
    ]


def _compute_likelihood_gains(
    covariates: Float[np.ndarray, "m n"], magnitudes: Float[np.ndarray, " n"]
) -> Float[np.ndarray, " m"]:
    """Return the quasi-likelihood that each covariate gains, as a linear term of the log sd."""
    z = covariates - covariates.mean(axis=-1, keepdims=True)
    z /= z.std(axis=-1, keepdims=True)
    slopes = np.zeros((len(z), 1))
    for _ in range(_NEWTON_STEPS):
        weights = magnitudes * np.exp(-slopes * z)
        weights /= weights.sum(axis=-1, keepdims=True)
        mean = np.vecdot(weights, z)[:, None]
        slopes += np.clip(mean / np.vecdot(weights, (z - mean) ** 2)[:, None], -0.3, 0.3)
    ratios = (magnitudes * np.exp(-slopes * z)).mean(axis=-1) / magnitudes.mean()
    return -len(magnitudes) * np.log(ratios) / _MAGNITUDE_DISPERSION
