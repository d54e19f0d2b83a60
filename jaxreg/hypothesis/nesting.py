"""Checking that one fit is another under restrictions, and finding those restrictions."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float

from jaxreg.estimates.contrasts import Contrast
from jaxreg.estimates.linearized import LinearizedEstimate
from jaxreg.noise.base import ConstantVariance
from jaxreg.noise.settings import split_noise
from jaxreg.numerics.stacks import apply_matrices, compute_norm

_SPAN_TOLERANCE = 1e-6
# In variances of the noise. So small a distance changes no statistic noticeably.
_MAX_SQUARED_DISTANCE = 1e-4
_ALTERNATIVE = "To compare models that are not nested, use `select` or `aic`."


class Nesting(NamedTuple):
    """How a reduced model lies in a full one."""

    contrast: Contrast | None
    """The restrictions on the mean, in the full fit's coordinates.

    None if there are none, or if some are on absorbed effects, which have no coordinates.
    """
    mean_count: int
    """The number of restrictions on the mean."""
    nuisance_names: tuple[str, ...]
    """The nuisance parameters that only the full model has."""
    is_nested: Bool[np.ndarray, " datasets"]
    is_identified: Bool[np.ndarray, " datasets"]
    """Whether the full model's parameters are determined where the reduced model is true."""

    @property
    def restriction_count(self) -> int:
        """The number of restrictions, on the mean and on the noise."""
        return self.mean_count + len(self.nuisance_names)


def find_nesting(reduced: LinearizedEstimate, full: LinearizedEstimate) -> Nesting:
    """Return how `reduced` is nested in `full`. Raise `ValueError` if it is in no data set."""
    _check_same_data(reduced, full)
    nuisance_names = _find_added_nuisance(reduced, full)
    is_fitted = ~(reduced.failed | full.failed)
    ranks = np.column_stack(np.broadcast_arrays(reduced.rank, full.rank, is_fitted)[:2])
    reduced_rank, full_rank = ranks[is_fitted.argmax()]
    count = int(full_rank - reduced_rank)
    if count < 0 or count + len(nuisance_names) == 0:
        hint = "Pass the smaller model first." if count else _ALTERNATIVE
        raise ValueError(
            f"`full` must have more parameters than `reduced`; got {full_rank} and "
            f"{reduced_rank}. {hint}"
        )
    if (np.diff(ranks[is_fitted]) != count).any():
        raise ValueError(
            "The number of restrictions differs between data sets. Test each `fits[i]` alone."
        )

    predictor, gradients = reduced.linearize_predictor(reduced.data.x.values)
    span = _Span(full)
    reduced_steps, is_spanned = span.project_columns(gradients)
    change = _replace_infinite(span.predictor) - _replace_infinite(predictor)
    step, has_predictor = span.project_columns(change[..., None], predictor)
    is_nested = is_spanned & has_predictor
    is_identified = np.ones_like(is_nested)
    if not full.model.is_linear:
        is_nested, is_identified = _search_full_model(reduced, full, predictor)
    if is_fitted.any() and not (is_nested & is_fitted).any():
        raise ValueError(
            "The models are not nested: no parameters of `full` were found that give the fitted "
            f"values of `reduced`. {_ALTERNATIVE}"
        )
    contrast = None
    if count and np.all(reduced.absorbed_rank == full.absorbed_rank):
        start = reduced.layout.coordinate_count if full.data.x.absorbed_count else reduced_rank
        # The directions of δ that are orthogonal to all that the reduced model can move along.
        directions = np.linalg.svd(reduced_steps)[0][..., start : start + count].mT
        contrast = Contrast(directions, apply_matrices(directions, step[..., 0]))
    return Nesting(contrast, count, nuisance_names, is_nested & is_fitted, is_identified)


class _Span:
    """The changes in the predictor that the linearised full model can make."""

    def __init__(self, estimate: LinearizedEstimate) -> None:
        self._linearization = estimate.linearization
        data = self._linearization.data
        self.predictor, gradients = estimate.linearize_predictor(estimate.data.x.values)
        self._scale = data.used if data.weights is None else np.sqrt(data.weights)
        self._columns = self._weight_rows(gradients)
        self._inverse = np.linalg.pinv(self._columns.mT @ self._columns, hermitian=True)

    def project_columns(
        self, columns: Float[np.ndarray, "datasets n m"], reference: np.ndarray | None = None
    ) -> tuple[Float[np.ndarray, "datasets p m"], Bool[np.ndarray, " datasets"]]:
        """Return the δ nearest each of `columns`, and whether all are in the span.

        A column that is a difference from `reference` has the rounding error of that.
        """
        tolerance = _SPAN_TOLERANCE * compute_norm(self._weight_rows(columns).mT)
        within = self._linearization.remove_effects(_replace_infinite(columns).mT)
        columns = self._weight_rows(within.mT)
        steps = self._inverse @ (self._columns.mT @ columns)
        errors = compute_norm((columns - self._columns @ steps).mT)
        if reference is not None:
            tolerance = tolerance + 1e-10 * compute_norm(self._weight_rows(reference[..., None]).mT)
        return steps, (errors <= tolerance).all(axis=-1)

    def _weight_rows(self, columns: np.ndarray) -> np.ndarray:
        return _replace_infinite(columns) * self._scale[..., None]


def _replace_infinite(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), values, 0)


def _search_full_model(
    reduced: LinearizedEstimate, full: LinearizedEstimate, predictor: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return whether a nonlinear `full` can give `predictor`, and whether in only one way."""
    search = full.restricted_search
    assert search is not None
    matched = full.params.copy()
    for index, name in enumerate(full.names):
        if name in reduced.names:
            matched[:, index] = reduced.params[:, reduced.names.index(name)]
    is_nested = np.zeros(full.dataset_count, bool)
    is_identified = is_nested.copy()
    for start in (matched, full.params):
        projection = search.project_predictor(predictor, start)
        is_matched = ~is_nested & (projection.squared_distance < _MAX_SQUARED_DISTANCE)
        is_identified |= is_matched & projection.is_identified
        is_nested |= is_matched
        if (is_nested | reduced.failed | full.failed).all():
            break
    return is_nested, is_identified


def _check_same_data(reduced: LinearizedEstimate, full: LinearizedEstimate) -> None:
    first = reduced.data
    second = full.data
    if first.y.shape != second.y.shape or first.stacked != second.stacked:
        hint = ""
        if first.n_dropped.any() or second.n_dropped.any():
            hint = " Fit `reduced` to the rows that `full` used, which are `data[full.kept]`."
        raise ValueError(
            "`reduced` and `full` must be fits to the same data; got `y` of shapes "
            f"{reduced.to_public(first.y).shape} and {full.to_public(second.y).shape}.{hint}"
        )
    pairs = {
        "used rows": (first.used, second.used),
        "`y`": (np.where(first.used, first.y, 0), np.where(first.used, second.y, 0)),
        "`groups`": (first.groupings, second.groupings),
        "`trials` or `exposure`": (first.sizes, second.sizes),
        "`sigma`, `weights` or `cov`": (
            (first.weights, first.unit_sigma, first.errors.has_exact_x and first.errors),
            (second.weights, second.unit_sigma, second.errors.has_exact_x and second.errors),
        ),
    }
    for name, pair in pairs.items():
        leaves, other_leaves = map(jax.tree.leaves, pair)
        if len(leaves) != len(other_leaves) or not all(map(_are_equal, leaves, other_leaves)):
            raise ValueError(
                f"`reduced` and `full` must be fits to the same data, but their {name} differ."
            )


def _are_equal(first: np.ndarray, second: np.ndarray) -> bool:
    return bool(np.all(first == second)) or np.allclose(first, second, 1e-13, 0, equal_nan=True)


def _find_added_nuisance(reduced: LinearizedEstimate, full: LinearizedEstimate) -> tuple[str, ...]:
    """Return the nuisance parameters of `full` alone, and raise if the noise is not nested."""
    if not reduced.family.is_nested_in(full.family):
        raise ValueError(
            f"The models are not nested: `reduced` has the family {reduced.family!r}, and `full` "
            f"has {full.family!r}. {_ALTERNATIVE}"
        )
    added = tuple(name for name in full.nuisance_names if name not in reduced.nuisance_names)
    variance = split_noise(reduced.model.noise_setting)[0]
    full_variance, correlation = split_noise(full.model.noise_setting)
    lag_names = () if correlation is None else correlation.list_names(())
    has_added_variance_params = isinstance(
        variance, ConstantVariance | type(full_variance)
    ) and any(name not in lag_names for name in added)
    has_all_names = set(reduced.nuisance_names) <= set(full.nuisance_names)
    if not (has_all_names and (variance == full_variance or has_added_variance_params)):
        raise ValueError(
            f"The models are not nested: `reduced` has `noise={reduced.model.noise_setting!r}`, "
            f"and `full` has `noise={full.model.noise_setting!r}`. {_ALTERNATIVE}"
        )
    return added
