"""The least-squares problem of the slopes, with what the absorbed effects add to its hat matrix."""

__lazy_modules__ = ["jaxreg.solvers.absorbed.group_hat"]

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxreg.data.columns import factorize_codes
from jaxreg.data.groupings import is_nested
from jaxreg.data.observations import Observations
from jaxreg.estimates.jackknife import UnitLeverages, inflate_groups
from jaxreg.estimates.linearization import Linearization
from jaxreg.numerics.stacks import get_dataset, sum_by_group
from jaxreg.solvers.absorbed.group_hat import DF_TOLERANCE, RESIDUAL_TOLERANCE, GroupHat
from jaxreg.solvers.absorbed.projection import Projection
from jaxreg.solvers.absorbed.selection import build_projection, select_projection
from jaxreg.solvers.least_squares import LeastSquaresSolution
from jaxreg.solvers.sandwich import FULL_LEVERAGE, compute_leverage
from jaxreg.solvers.summary import Deferred, FitSummary

# A group with less of the slopes' leverage cannot give one a tenth of its variance alone.
_MIN_DETERMINING_LEVERAGE = 0.05
_MAX_SPANNED_LEVELS = 100
_MAX_SPANNED_VALUES = 2**26
# A resample omits all the groups that hold a level with a probability below e to minus this.
_MIN_GROUPS_PER_LEVEL = 12


class AbsorbedLinearization(Linearization):
    """`q` is orthogonal to the effects. Its `data` use only the rows that inform the slopes."""

    def __init__(
        self,
        data: Observations,
        summary: FitSummary,
        solution: Deferred[LeastSquaresSolution],
        is_sd_estimated: bool,
        projection: Projection,
        variants: Mapping[type, type],
    ) -> None:
        """`variants` maps each class that reads the hat matrix to the subclass that suits this."""
        self.projection = projection
        self._variants = variants
        self._is_active = projection.row_weights > 0
        self.singleton_counts = self._is_active.sum(axis=-1) - data.n_used
        """The rows that have weight, but that `data` do not use because they are singletons."""
        super().__init__(
            data, summary, solution, is_sd_estimated, projection.rank - self.singleton_counts
        )
        self.effective_param_count = self.coordinate_count + projection.rank

    def get_variant[Base](self, base: type[Base]) -> type[Base]:
        return self._variants.get(base, base)

    def rebuild(
        self,
        data: Observations,
        summary: FitSummary,
        solution: Deferred[LeastSquaresSolution],
        is_sd_estimated: bool,
        datasets: np.ndarray | None = None,
    ) -> "AbsorbedLinearization":
        projection = self.projection
        projection = projection if datasets is None else select_projection(projection, datasets)
        return AbsorbedLinearization(
            data, summary, solution, is_sd_estimated, projection, self._variants
        )

    @cached_property
    def slope_leverage(self) -> Float[np.ndarray, "datasets n"]:
        """The part of `leverage` that the slopes add to that of the effects."""
        return compute_leverage(self.solution)

    @cached_property
    def is_absorbed_row(self) -> Bool[np.ndarray, "datasets n"]:
        """Which rows the effects fit exactly, or that have no weight."""
        return (self.projection.leverage == 1) | ~self.data.used

    @cached_property
    def leverage(self) -> np.ndarray:
        leverage = self.slope_leverage + self.projection.leverage
        np.minimum(leverage, 1, out=leverage)
        if not self.data.used.all():
            leverage = np.where(self.data.used, leverage, self._is_active)
        return leverage

    @property
    def has_full_leverage(self) -> np.ndarray:
        return super().has_full_leverage & ~self.is_absorbed_row

    @cached_property
    def nested_effects(self) -> list[int]:
        """The effects each of whose levels lies within one group, of either grouping."""
        is_used = self.data.used.any(axis=0)
        rows = slice(None) if is_used.all() else is_used
        return [
            effect
            for effect, codes in enumerate(self.projection.levels.codes)
            if any(is_nested(codes[rows], groups[rows]) for groups in self.data.groupings)
        ]

    @cached_property
    def cluster_df(self) -> np.ndarray:
        """Nested effects change no group's score, so all but their constant are free."""
        if not self.nested_effects:
            return self.df
        levels = self.projection.levels.select_effects(self.nested_effects)
        weights = None if self.data.used.all() else self.data.used.astype(float)
        return self.df + build_projection(levels, weights).rank - 1

    def remove_effects(self, values: np.ndarray) -> np.ndarray:
        return self.projection.remove_effects(values)[0]

    def compute_residuals(self, values: np.ndarray) -> np.ndarray:
        sqrt_weights = np.sqrt(self.projection.row_weights)[:, None]
        unweighted = np.divide(
            values, sqrt_weights, out=np.zeros_like(values * sqrt_weights), where=sqrt_weights > 0
        )
        within = self.projection.subtract_effects(unweighted)[0] * sqrt_weights
        return super().compute_residuals(within)

    @cached_property
    def group_hats(self) -> "list[GroupHat]":
        """Those of the data sets, or one that they all share."""
        assert self.data.groups is not None
        return [
            GroupHat(select_projection(self.projection, [index]), q, self.data.groups)
            for index, q in enumerate(self.q)
        ]

    @cached_property
    def unidentified_design(self) -> Float[np.ndarray, "datasets p n"] | None:
        """The part of `q` that one group alone determines; None if that is negligible."""
        assert self.data.groups is not None
        if not self._has_dominant_group():
            return None
        leverage = self.leverage
        if 0 in self.nested_effects and self.data.second_groups is None:
            projection = self.projection
            primary_variances = projection.primary_scale[:, projection.levels.codes[0]] ** 2
            leverage = leverage - projection.row_weights * primary_variances
        if sum_by_group(leverage, self.data.groups).max() < FULL_LEVERAGE:
            return None
        pairs = zip(self.group_hats, self.q, strict=True)
        parts = (
            hat.inflate_values(q, 0, RESIDUAL_TOLERANCE, returns_unidentified=True)
            for hat, q in pairs
        )
        return np.array([part.unidentified for part in parts])

    def _has_dominant_group(self) -> bool:
        """Return whether one group has `_MIN_DETERMINING_LEVERAGE` of any direction of δ."""
        groups = self.data.groups
        totals = sum_by_group(self.slope_leverage, groups).max(axis=0)
        for group in np.argsort(-totals)[: np.count_nonzero(totals >= _MIN_DETERMINING_LEVERAGE)]:
            block = self.q[..., groups == group]
            if np.linalg.eigvalsh(block @ block.mT).max() >= _MIN_DETERMINING_LEVERAGE:
                return True
        return False

    def compute_group_projector(self) -> np.ndarray | None:
        if (design := self.unidentified_design) is None:
            return None
        projector = design @ design.mT
        return projector if np.einsum("dii->d", projector).max() > 1e-6 else None

    @cached_property
    def spanning_columns(self) -> Float[np.ndarray, "datasets k n"] | None:
        """`q`, then orthonormal columns of the secondary effects, if the primary one is nested.

        A weight or a multiplier for each group then keeps these orthogonal to the primary effect,
        so they are a complete design for such refits. None if they would be many.
        """
        projection = self.projection
        levels = projection.levels
        groups = self.data.groups
        if groups is None or not is_nested(levels.codes[0], groups):
            return None
        if not (count := levels.secondary_count):
            return self.q
        if count > _MAX_SPANNED_LEVELS or count * projection.row_weights.size > _MAX_SPANNED_VALUES:
            return None
        cells = factorize_codes((groups * count + levels.secondary_indices).ravel())[1]
        if np.bincount(cells % count).min() < min(groups.max() + 1, _MIN_GROUPS_PER_LEVEL):
            return None
        assert projection.inverse_factor is not None
        is_independent = projection.inverse_factor.any(axis=1)
        if (is_independent != is_independent[0]).any():
            return None
        secondary = projection.inverse_factor.mT[:, is_independent[0]]
        primary = -projection.multiply_table(secondary) * projection.primary_scale[:, None]
        columns = levels.expand_coefficients(np.concatenate([primary, secondary], axis=-1))
        columns *= np.sqrt(projection.row_weights)[:, None]
        columns = np.broadcast_to(columns, (len(self.q), *columns.shape[1:]))
        return np.concatenate([self.q, columns], axis=1)

    def group_by_effect(self, effect: int, datasets: np.ndarray) -> Linearization:
        """Return these `datasets`, with the levels of one `effect` as their groups."""
        subset = self if len(datasets) == len(self.df) else self.select_datasets(datasets)
        return subset.regroup(factorize_codes(self.projection.levels.codes[effect])[0])


def select_informative_rows(data: Observations, projection: Projection) -> Observations:
    """Drop the level codes, and give weight 0 to singletons and to rows that `projection` omits."""
    levels = projection.levels
    is_active = projection.row_weights > 0
    is_informative = is_active.copy()
    may_have_singletons = np.ones(len(is_active), bool)
    if projection.weights is None:
        may_have_singletons = (projection.totals == 1).any(axis=-1)
    for dataset in np.flatnonzero(may_have_singletons):
        is_informative[dataset] &= ~levels.find_singletons(is_active[dataset])
    data = replace(data, x=data.x.drop_absorbed())
    if (is_informative == data.used).all():
        return data
    weights = is_informative * (1.0 if data.weights is None else data.weights)
    return replace(data, errors=replace(data.errors, weights=weights))


@inflate_groups.register
def _inflate_absorbed_groups(
    linearization: AbsorbedLinearization,
    values: Float[np.ndarray, "datasets m n"],
    groups: Int[np.ndarray, " n"],
    power: float,
) -> tuple[np.ndarray, UnitLeverages]:
    """A group's leverage is here its share of the slopes', since effects often make it 1."""
    assert groups is linearization.data.groups
    # The inflated design enters only degrees of freedom, which need fewer digits than errors do.
    tolerance = DF_TOLERANCE if values is linearization.q else RESIDUAL_TOLERANCE
    hats = linearization.group_hats
    if len(hats) == 1:
        rows = values.reshape(-1, values.shape[-1])
        inflated = hats[0].inflate_values(rows, power, tolerance).inflated.reshape(values.shape)
    else:
        inflated = np.array(
            [
                hat.inflate_values(get_dataset(values, index), power, tolerance).inflated
                for index, hat in enumerate(hats)
            ]
        )
    leverage = np.minimum(sum_by_group(linearization.slope_leverage, groups), 1)
    return inflated, UnitLeverages(leverage, leverage * (leverage < FULL_LEVERAGE))
