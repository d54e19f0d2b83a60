"""The terms of `group_effects`: their columns, their names, and the limits on their size."""

__lazy_modules__ = ["jaxreg.data.term_columns"]

import itertools
import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxreg.data.columns import Column, Table
from jaxreg.data.observations import Observations
from jaxreg.data.predictors import Predictors
from jaxreg.data.settings import check_size
from jaxreg.data.term_columns import evaluate_terms, parse_terms
from jaxreg.estimates.bayesian import GROUP_SD, INTERCEPT, format_group_sd_name
from jaxreg.numerics.factor import factorize_qr
from jaxreg.numerics.stacks import compute_norm, divide, sum_squares

if TYPE_CHECKING:
    # A dataclass would resolve a lazy import, and so load formulaic with jaxreg.
    from jaxreg.data.term_columns import TermColumns

MAX_TERMS = 16
MAX_EFFECTS = 1_000_000
"""The limit on the number of groups times the number of terms."""
GROUP_CORRELATION = "group_corr"


@dataclass(frozen=True, eq=False)
class GroupTerms:
    """The columns whose coefficients vary between groups, in the user's units."""

    formula: str
    slopes: "TermColumns"
    """Every column but the intercept's."""
    is_used: Bool[np.ndarray, "datasets n"]

    @property
    def has_intercept(self) -> bool:
        """Whether each group has its own intercept, which is then the first term."""
        return self.slopes.encoder.has_intercept

    @property
    def names(self) -> tuple[str, ...]:
        """The name of each term."""
        return (INTERCEPT, *self.slopes.names) if self.has_intercept else self.slopes.names

    @property
    def pairs(self) -> list[tuple[int, int]]:
        """The indices of the two terms of each correlation."""
        return list(itertools.combinations(range(len(self.names)), 2))

    @property
    def scale_names(self) -> tuple[str, ...]:
        """The names of the terms' sds, followed by those of their correlations."""
        names = self.names
        return (
            *([GROUP_SD] if self.has_intercept else []),
            *map(format_group_sd_name, self.slopes.names),
            *(f"{GROUP_CORRELATION}[{names[i]}, {names[j]}]" for i, j in self.pairs),
        )

    @property
    def columns(self) -> Float[np.ndarray, "datasets q n"]:
        """The values of the terms at the fit's rows, which are 0 in unused rows."""
        return self._prepend_intercept(self.slopes.values) * self.is_used[:, None]

    def encode_points(
        self, x: Table | Column, points: Predictors, fitted: Predictors
    ) -> Float[np.ndarray, "datasets q points"] | None:
        """Evaluate the terms at `points`, which were read from `x`. None if it lacks a column."""
        if (values := self.slopes.encode_points(x, points, fitted)) is None:
            return None
        if not np.isfinite(values).all():
            raise ValueError(f"A term of `group_effects={self.formula!r}` is not finite at `x`.")
        return self._prepend_intercept(values)

    def _prepend_intercept(self, values: np.ndarray) -> np.ndarray:
        return np.insert(values, 0, 1, axis=1) if self.has_intercept else values


class WorkingBasis(NamedTuple):
    """The columns on whose coefficients the priors are stated, and the sampler works."""

    columns: Float[np.ndarray, "datasets q n"]
    to_effects: Float[np.ndarray, "datasets q q"]
    """Maps the coefficients of `columns` to those of the user's terms."""
    unit_sds: Float[np.ndarray, "datasets q"]
    """The sd of each coefficient, if each orthonormal column moves the predictor by an sd of 1."""
    dependent: Bool[np.ndarray, "datasets q"]
    """The terms in the first linear dependence, if there is one."""


def read_group_formula(group_effects: object) -> str:
    """Return the argument `group_effects` as the right side of a formula."""
    if not isinstance(group_effects, str):
        raise TypeError(
            '`group_effects` must be "random" or a formula, such as "1 + x"; got '
            f"{group_effects!r}."
        )
    formula = group_effects.strip().removeprefix("~").strip()
    code = re.sub(r"`[^`]*`|'[^']*'|\"[^\"]*\"|\w\([^()]*\)", "", formula)
    if not formula or "|" in code or "~" in code:
        raise ValueError(
            f'`group_effects` lists only the terms that vary, such as "1 + x"; got '
            f"{group_effects!r}. Name the grouping in the fit's `groups`."
        )
    return "1" if formula == "random" else formula


def read_group_terms(formula: str, data: Observations) -> GroupTerms | None:
    """Evaluate `formula` at the rows of `data`. None if its only term is the intercept."""
    if formula == "1":
        return None
    label = f"`group_effects={formula!r}`"
    side = parse_terms(formula, data)
    if data.y_name in side.variables and data.y_name in data.reserved:
        raise ValueError(
            f"{label} reads the response {data.y_name!r}, on which a likelihood cannot condition."
        )
    if not side.terms:
        raise ValueError(f'{label} has no terms. For random intercepts, pass "random".')
    if not side.expressions:
        return None
    slopes = evaluate_terms(formula, data, label, partial(_check_term_count, data, label))
    if slopes.encoder.has_intercept and INTERCEPT in slopes.names:
        raise ValueError(f"In {label}, {INTERCEPT!r} names two terms. Rename that column.")
    return GroupTerms(formula, slopes, data.used)


def build_working_basis(terms: GroupTerms, retained_terms: Collection[int]) -> WorkingBasis:
    """Orthogonalize the columns in order, so that no default prior depends on an origin.

    A column at `retained_terms` is subtracted from no other, so its coefficient is unchanged.
    """
    columns = terms.columns
    dataset_count, term_count, row_count = columns.shape
    original_norms = compute_norm(columns)
    transform = np.tile(np.eye(term_count), (dataset_count, 1, 1))
    remaining = list(range(term_count))
    for index in sorted(set(remaining) - set(retained_terms)):
        remaining.remove(index)
        pivot = columns[:, index, None]
        products = divide(np.vecdot(columns[:, remaining], pivot), sum_squares(pivot))
        coefficients = np.nan_to_num(products)[..., None]
        columns[:, remaining] -= coefficients * pivot
        transform[:, remaining] -= coefficients * transform[:, index, None]
    padding = ((0, 0), (0, 0), (0, max(term_count - row_count, 0)))
    factors = factorize_qr(np.pad(columns, padding), original_norms)
    unit_sds = compute_norm(factors.inverse) * np.sqrt(terms.is_used.sum(axis=-1, keepdims=True))
    unit_sds = np.where(factors.full_rank[:, None], unit_sds, 1)
    return WorkingBasis(columns, transform.mT, unit_sds, factors.dependent)


def _check_term_count(data: Observations, label: str, term_count: int) -> None:
    if term_count > MAX_TERMS:
        raise ValueError(
            f"{label} has {term_count:,} terms; the limit is {MAX_TERMS}. A category counts one "
            "term for each level but its first."
        )
    assert data.group_labels is not None
    group_count = len(data.group_labels)
    if group_count * term_count > MAX_EFFECTS:
        raise ValueError(
            f"{label} gives {group_count:,} groups {group_count * term_count:,} effects; the limit "
            f"is {MAX_EFFECTS:,}. Use fewer terms, or `bootstrap`."
        )
    check_size(data.y.size * term_count, f"The columns of {label}", "Use fewer terms.")
